"""A conversation as vendor-neutral values.

These are written to the session log, so a field can be added, with a default, but never renamed.
`native` is the provider's own data for a part (signatures, item ids, encrypted content). Only the
transport that wrote it reads it, and only when the message's origin is the route in use.
"""

from __future__ import annotations

import re
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from toh_cli.core.options import WireApi

Json = dict[str, Any]
USER_CALL_PREFIX = "own-"  # Starts the id of a call that the user made, with `!command`.
CHECK_CALL = "check:"  # The tool name under which a run of the check is shown. No real tool can have it.
NESTING_LIMIT = 100  # Levels of a model's JSON. Far deeper values can be decoded, but not encoded again.
_OBJECT_DECODER = msgspec.json.Decoder(Json)


class Value(Struct, frozen=True, omit_defaults=True):
    pass


class Text(Value, frozen=True, tag="text"):
    text: str
    native: Json | None = None


NOT_UTF8, NOT_ATTACHED = "not UTF-8", "not attached"  # In the label of a note.


class Note(Value, frozen=True, tag="note"):
    """Text that toh adds to a user message for the model: changed facts, attached files, corrections."""

    text: str
    label: str = ""  # What a transcript shows in its place; nothing when empty.
    command: tuple[ToolCall, ToolResult] | None = None  # The user's `!command`, if the note reports one.

    @property
    def is_warning(self) -> bool:
        """Whether it is an attachment that did not arrive as the user would expect."""
        return self.label.endswith((f"{NOT_UTF8})", f"{NOT_ATTACHED})"))


class Image(Value, frozen=True, tag="image"):
    """A normalised image in the image store."""

    id: str  # "sha256:" and the digest of its bytes
    media_type: str
    width: int
    height: int
    size: int
    name: str = ""


class Reasoning(Value, frozen=True, tag="reasoning"):
    text: str
    native: Json | None = None
    seconds: float = 0.0


class ToolCall(Value, frozen=True, tag="tool_call"):
    id: str
    name: str
    arguments: str  # As the model wrote them, so possibly not JSON.
    native: Json | None = None

    def parsed_arguments(self) -> Json | None:
        """The arguments, or None when they are not a JSON object. They are never repaired."""
        text = self.arguments or "{}"
        try:
            parsed = _OBJECT_DECODER.decode(text)
        except (msgspec.DecodeError, RecursionError):
            return None
        return None if text.count("[") + text.count("{") > NESTING_LIMIT and too_deep(parsed) else parsed


class Source(Struct, frozen=True):
    url: str
    title: str = ""


class Search(Value, frozen=True, tag="search"):
    """A web search that the provider ran itself."""

    queries: tuple[str, ...] = ()
    sources: tuple[Source, ...] = ()
    native: Json | None = None


class Opaque(Value, frozen=True, tag="opaque"):
    """A block that toh cannot read, kept because its provider wants it back."""

    native: Json


UserPart = Text | Note | Image
AssistantPart = Text | Reasoning | ToolCall | Search | Opaque


class Usage(Struct, frozen=True):
    """Token counts. The three kinds of input do not overlap; `output` includes `reasoning`."""

    input: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0
    reasoning: int = 0

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_write

    @property
    def cache_hit_rate(self) -> float:
        return self.cache_read / self.prompt if self.prompt else 0.0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input + other.input,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            self.output + other.output,
            self.reasoning + other.reasoning,
        )


class Origin(Value, frozen=True):
    provider: str
    api: WireApi
    model: str


class Refusal(Value, frozen=True, tag="refusal"):
    """What a model's endpoint has refused so far, which the session's later requests do without."""

    origin: Origin
    parts: frozenset[str] = frozenset()  # Optional features and fields.
    max_tokens: int | None = None  # The highest output limit that it allows.


class FileChange(Value, frozen=True):
    path: str  # Relative to the workspace when inside it.
    added: int = 0
    removed: int = 0
    diff: str = ""  # Unified hunks, without the two header lines.


class UserMessage(Value, frozen=True, tag="user"):
    content: tuple[UserPart, ...]
    turn: str = ""  # The id of the turn that this prompt opened; empty for a message that joined one.

    @property
    def text(self) -> str:
        """What the user typed."""
        return "\n\n".join(part.text for part in self.content if isinstance(part, Text))


# "end": finished, with or without calls. "length": cut off by the output limit.
# "pause": the provider wants the reply sent back so that it can go on. "aborted": the user interrupted it.
StopReason = Literal["end", "length", "pause", "aborted"]


class AssistantMessage(Value, frozen=True, tag="assistant"):
    content: tuple[AssistantPart, ...]
    origin: Origin
    stop: StopReason = "end"
    usage: Usage = Usage()
    cost: float | None = None  # US dollars
    cost_is_estimate: bool = False

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content if isinstance(part, Text))

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.content if isinstance(part, Reasoning))

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.content if isinstance(part, ToolCall)]


ToolStatus = Literal["ok", "error", "denied"]
# The marker that replaces cut or binary output can be anywhere in a result, and ends with advice.
_ADVICE_IN_MARKER = r"( bytes (?:is cut|of binary output))\. [^\n]*\](?=\n|\Z)"


def without_advice(output: str) -> str:
    return re.sub(_ADVICE_IN_MARKER, r"\1]", output) if " bytes " in output else output


class ToolResult(Value, frozen=True, tag="tool"):
    call_id: str
    name: str
    output: str
    status: ToolStatus = "ok"
    images: tuple[Image, ...] = ()
    # The model sees nothing below this line.
    model_note: str = ""  # The end of `output` that is meant for the model alone.
    state: str = ""  # The user's short version of `model_note`, such as "timed out after 5 s".
    seconds: float = 0.0
    exit_code: int | None = None
    change: FileChange | None = None
    more_changes: tuple[FileChange, ...] = ()  # A patch can change several files.
    sources: tuple[Source, ...] = ()
    cost: float = 0.0  # US dollars that the call itself spent, as a paid search does.
    details: Json | None = None  # For the tool's own summary, such as how many lines it read.
    seen: dict[str, str] | None = None  # Digests, by path, of the files whose content the model now knows.

    @property
    def shown(self) -> str:
        """The output without the model's note. Logs of 0.1 lack `model_note`, so the exit code stands in."""
        note = self.model_note or f"[Exit code {self.exit_code}]"
        return without_advice(self.output.removesuffix(note)).rstrip()

    def with_note(self, note: str) -> ToolResult:
        """A copy with a paragraph added for the model alone."""
        earlier = self.model_note if self.output.endswith(self.model_note) else ""
        return replace(self, output=f"{self.output}\n\n{note}", model_note=f"{earlier}\n\n{note}")

    @property
    def changes(self) -> tuple[FileChange, ...]:
        return (self.change, *self.more_changes) if self.change else ()

    @property
    def diff(self) -> str:
        """The diffs of all changed files. If there are several, each is headed by its path."""
        return "".join(f"{c.path}\n{c.diff}" if self.more_changes else c.diff for c in self.changes)


Message = UserMessage | AssistantMessage | ToolResult


class ToolSpec(Value, frozen=True):
    name: str
    description: str
    parameters: Json


def images_in(message: Message) -> tuple[Image, ...]:
    match message:
        case UserMessage():
            return tuple(part for part in message.content if isinstance(part, Image))
        case ToolResult():
            return message.images
        case _:
            return ()


def encode_json(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # A lone surrogate, as in the name of a file that is not UTF-8.
        import json

        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="replace")


def as_text(value: object) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else encode_json(value).decode()


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING_LIMIT):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True
