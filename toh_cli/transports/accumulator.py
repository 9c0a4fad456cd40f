"""The reply as it arrives. Every stream reader writes to an accumulator, which emits the deltas."""

import re
import time
from collections.abc import Sequence
from io import StringIO
from typing import Literal

from msgspec import Struct, field

from toh_cli.core.errors import TohError
from toh_cli.core.events import Emit, Event, ReasoningDelta, TextDelta, ToolCallDelta, WebSearched
from toh_cli.core.messages import (
    NESTING_LIMIT,
    AssistantMessage,
    AssistantPart,
    Json,
    Message,
    Opaque,
    Origin,
    Reasoning,
    Search,
    StopReason,
    Text,
    ToolCall,
    Usage,
    too_deep,
)
from toh_cli.core.secrets import Redactor, StreamRedactor
from toh_cli.core.text import is_visible

TOO_DEEP = f"it nests more than {NESTING_LIMIT} levels deep"
_OPEN, _CLOSE = "<think>", "</think>"
UNOPENED = {"tag": "unopened"}  # Marks reasoning whose opening tag the chat template put in the prompt.


class ThinkTags:
    """Splits a leading `<think>` block from the text. Either tag can be cut in two between deltas."""

    def __init__(self) -> None:
        self._place: Literal["before", "inside", "after"] = "before"
        self._blank: list[str] = []
        self._held = ""  # What may be the start of a tag.
        self.passed = False  # Whether all further deltas are plain text.

    def split(self, delta: str) -> tuple[str, str]:
        """The reasoning and the text that are certain by now."""
        rest, self._held, reasoning = self._held + delta, "", ""
        if self._place == "before":
            start = rest.lstrip()
            if not start.startswith(_OPEN):
                if not _OPEN.startswith(start):
                    self.passed = True
                    return "", "".join(self._blank) + rest
                self._blank.append(rest.removesuffix(start))
                self._held = start
                return "", ""
            self._place, rest = "inside", start.removeprefix(_OPEN)
        if self._place == "inside":
            reasoning, closed, rest = rest.partition(_CLOSE)
            if not closed:
                tail = reasoning.rfind("<")
                if tail >= 0 and _CLOSE.startswith(reasoning[tail:]):
                    reasoning, self._held = reasoning[:tail], reasoning[tail:]
                return reasoning, ""
            self._place = "after"
        text = rest.lstrip("\r\n")
        self.passed = bool(text)
        return reasoning, text

    @property
    def is_inside(self) -> bool:
        return self._place == "inside"

    def flush(self) -> tuple[str, str]:
        """What was held back for a tag that never came."""
        held, self._held = self._held, ""
        if self._place != "before":
            return held, ""
        text = "".join(self._blank) + held
        self._blank.clear()
        self.passed = bool(held)
        return "", text


class PartBuffer(Struct):
    """A part that is still growing."""

    kind: Literal["text", "reasoning", "call"]
    mask: StreamRedactor
    buffer: StringIO = field(default_factory=StringIO)  # A list would take 60 bytes for each delta.
    native: Json | None = None
    id: str = ""
    name: str = ""
    began: float = field(default_factory=time.monotonic)
    ended: float = 0.0

    @property
    def text(self) -> str:
        return self.buffer.getvalue()

    @property
    def is_empty(self) -> bool:
        return not self.buffer.tell()

    def event(self, delta: str) -> Event:
        if self.kind == "call":
            return ToolCallDelta(self.id, self.name, delta)
        return TextDelta(delta) if self.kind == "text" else ReasoningDelta(delta)

    def rewrite(self, text: str) -> None:
        self.buffer = StringIO()
        self.buffer.write(text)

    def part(self) -> AssistantPart:
        if self.kind == "call":
            is_nothing = self.text.strip() in ("", "null")  # Groq writes null for a tool without parameters.
            return ToolCall(self.id, self.name, "" if is_nothing else self.text, self.native)
        if self.kind == "text":
            return Text(self.text, self.native)
        return Reasoning(self.text, self.native, round(self.ended - self.began, 1))


class MessageAccumulator:
    def __init__(self, emit: Emit, redactor: Redactor, history: Sequence[Message] = ()) -> None:
        self.history = history  # The conversation that is being replied to.
        self.redactor = redactor
        self._emit = emit
        self._tags: ThinkTags | None = ThinkTags()
        self._text: PartBuffer | None = None  # At most one of these two is open.
        self._reasoning: PartBuffer | None = None
        self._has_text = False  # Since the last paragraph break.
        self._call_ids: set[str] = set()
        self.parts: list[PartBuffer | AssistantPart] = []
        self.is_batching = False  # While set, deltas are held until `flush`, and emitted as one.
        self._last_part: PartBuffer | None = None
        self._unsent: list[str] = []
        self.size = 0  # Characters so far.
        self.usage = Usage()
        self.cost: float | None = None

    def text(self, delta: str) -> None:
        if tags := self._tags:
            reasoning, delta = tags.split(delta)
            self.reasoning(reasoning)
            if tags.passed:
                self._tags = None
        if delta:
            self.append(self._text or self.text_block(), delta)

    def reasoning(self, delta: str) -> None:
        if delta:
            self.append(self._reasoning or self.reasoning_block(), delta)

    def append(self, part: PartBuffer, delta: str) -> None:
        if part is not self._last_part:
            self.flush()
            self._last_part = part
        self._unsent.append(delta)
        self.size += part.buffer.write(delta)
        if not self.is_batching:
            self.flush()

    def flush(self) -> None:
        """Emit what has been appended as one delta."""
        text, self._unsent = "".join(self._unsent), []
        if text and (part := self._last_part) and (shown := part.mask.feed(text)):
            self._emit(part.event(shown))

    def text_block(self) -> PartBuffer:
        """The block that text goes to now."""
        if not self._text:
            self._text = self._open(PartBuffer("text", StreamRedactor(self.redactor)))
        return self._text

    def reasoning_block(self) -> PartBuffer:
        if not self._reasoning:
            self._reasoning = self._open(PartBuffer("reasoning", StreamRedactor(self.redactor)))
        return self._reasoning

    def complete(self, block: PartBuffer, whole: str) -> None:
        """Make up for deltas that a gateway lost, given the `whole` text of the block."""
        so_far = block.text
        if len(whole) <= len(so_far) or ThinkTags().split(whole) != ("", whole):
            return
        if block is self._text and not self._tags and whole.startswith(so_far):
            self.text(whole.removeprefix(so_far))
        elif so_far:
            block.rewrite(whole)

    def end_block(self) -> None:
        """Make the next delta start a part of its own."""
        self.flush()
        if self._reasoning:
            self._reasoning.ended = time.monotonic()
            if held := self._reasoning.mask.held:
                self._emit(ReasoningDelta(held))
        if self._text and not self._text.is_empty:
            self._has_text = True
            if held := self._text.mask.held:
                self._emit(TextDelta(held))
        self._text = self._reasoning = None

    def paragraph(self) -> None:
        """Set the next text apart from any before it. The break is a part of its own, never replayed."""
        self.end_block()
        if self._has_text:
            self._has_text = False
            self.parts.append(Text("\n\n"))
            self._emit(TextDelta("\n\n"))

    def call(self, id: str | None, name: str, native: Json | None = None) -> PartBuffer:
        self.release_text()
        while not id or id in self._call_ids:
            id = f"{id or 'call'}_{len(self.history)}_{len(self._call_ids) + 1}"
        self._call_ids.add(id)
        block = self._open(PartBuffer("call", StreamRedactor(self.redactor), native=native, id=id, name=name))
        if name:
            self._emit(ToolCallDelta(id, name, ""))
        return block

    def add(self, part: Search | Opaque) -> None:
        self.release_text()
        self.end_block()
        self.parts.append(part)
        if isinstance(part, Search):
            self._emit(WebSearched(self.redactor.redact_content(part)))

    def release_text(self) -> None:
        """Give up waiting for the rest of what looked like a `<think>` tag."""
        if tags := self._tags:
            reasoning, text = tags.flush()
            self._tags = None
            self.reasoning(reasoning)
            self.text(text)
            self._tags = None if tags.passed else tags

    def settle_unopened_reasoning(self, *, assumed: bool, is_cut: bool) -> None:
        """Treat the text before a `</think>` as reasoning, if the tag is alone on its line and outside code.

        `assumed` says that the reader inserted the opening tag, because it expected such a closing one.
        """
        self.release_text()
        first = self.parts[0] if self.parts else None
        if not isinstance(first, PartBuffer):
            return
        text = first.text
        if assumed and first.kind == "reasoning":
            first.native = UNOPENED
            if self._tags and self._tags.is_inside and not is_cut:  # No closing tag came: it was the answer.
                self.end_block()
                self._tags, _ = None, self.parts.pop(0)
                self.text(text)
        elif first.kind == "text" and _CLOSE in text:
            for tag in re.finditer(rf"(?m)^[ \t]*{_CLOSE}[ \t\r]*$\s*", text):
                before = text[: tag.start()]
                if _OPEN not in before and not len(re.findall(r"(?m)^ *(```|~~~)", before)) % 2:
                    self.parts.insert(0, Reasoning(before, UNOPENED))
                    first.rewrite(text[tag.end() :])
                    return

    def finish(self, origin: Origin, stop: StopReason) -> AssistantMessage:
        self.release_text()
        self.end_block()
        content = tuple(part.part() if isinstance(part, PartBuffer) else part for part in self.parts)
        if any(part.native and too_deep(part.native) for part in content):
            raise malformed(TOO_DEEP)
        if stop == "end" and not says_something(content):
            raise TohError("EMPTY_RESPONSE", "The model ended its reply without an answer.")
        return AssistantMessage(content, origin, stop, self.usage, self.cost)

    def _open(self, block: PartBuffer) -> PartBuffer:
        self.end_block()
        self.parts.append(block)
        return block


def malformed(what: object) -> TohError:
    return TohError("MALFORMED_RESPONSE", f"The provider sent a reply that toh cannot read: {what}.")


def says_something(content: Sequence[AssistantPart]) -> bool:
    return any(
        isinstance(part, ToolCall) or (isinstance(part, Text) and is_visible(part.text)) for part in content
    )
