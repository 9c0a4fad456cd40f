"""From a Chat Completions stream to a reply."""

from __future__ import annotations

from typing import Any, ClassVar

from toh_cli.core.messages import AssistantMessage, Json, Opaque, StopReason, ToolCall, as_text
from toh_cli.net.classify import error_from_payload
from toh_cli.transports.accumulator import UNOPENED, MessageAccumulator, PartBuffer
from toh_cli.transports.reader import Endings, OpenAiUsage, Shape, StreamReader, decoder_for

_FINISHED = ("stop", "tool_calls", "function_call", "tool_use", "end", "end_turn", "stop_sequence", "eos")
_MAX_REFUSAL_LENGTH = 4000
_DETAIL_TEXT = {"reasoning.text": "text", "reasoning.summary": "summary"}


class Function(Shape):
    name: str | None = None
    arguments: Any = None  # Text, by the standard.


class CallFragment(Shape):
    index: int | None = None
    id: str | int | None = None
    function: Function | None = None
    extra_content: Json | None = None  # Gemini's thought signature.


class ContentPart(Shape):
    text: str | None = None
    thinking: str | list[ContentPart] | None = None


class ChatDelta(Shape):
    content: str | list[ContentPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_text: str | None = None
    reasoning_details: list[Json] | None = None
    reasoning_opaque: str | None = None
    extra_content: Json | None = None
    refusal: str | None = None
    tool_calls: list[CallFragment] | None = None
    function_call: Function | None = None


class ChatChoice(Shape):
    delta: ChatDelta | None = None
    message: ChatDelta | None = None  # From a server that does not stream.
    finish_reason: str | None = None
    usage: OpenAiUsage | None = None
    error: Any = None


class GroqExtras(Shape):
    usage: OpenAiUsage | None = None


class ChatChunk(Shape):
    choices: list[ChatChoice] | None = None
    usage: OpenAiUsage | None = None
    x_groq: GroqExtras | None = None
    error: Any = None
    # An error that is not wrapped in `error` has these.
    message: Any = None
    code: Any = None


class CallJoiner:
    """Assembles tool calls from fragments, whose ids and indexes many servers omit or reuse."""

    def __init__(self, accumulator: MessageAccumulator) -> None:
        self._accumulator = accumulator
        self._by_id: dict[tuple[int | None, str], PartBuffer] = {}
        self._by_index: dict[int | None, PartBuffer] = {}  # The key None holds the latest call.
        self._labelled: set[str] = set()  # The calls for which the server has given an id.
        self._ends_in_brace: dict[str, bool] = {}  # Spares parsing the arguments at every delta.

    def read(self, fragment: CallFragment) -> None:
        function = fragment.function or Function()
        name, arguments = function.name or "", as_text(function.arguments or "")
        id, index = "" if fragment.id is None else str(fragment.id), fragment.index
        if name and not id and (last := self._by_index.get(index)) and self._is_half_named(last, name):
            name = last.name = last.name + name
        call = self._continued(id, index, name, arguments)
        if call and self._is_second_object(call, arguments):
            if call.text == "{}" and not name:  # A placeholder came before the real arguments.
                call.rewrite("")
            elif call.text == arguments and (id or not name):  # The last chunk repeats them.
                return
            else:
                name, call = name or call.name, None
        if not call:
            if not (id or name or arguments):
                return
            call = self._accumulator.call(id, name)
        if id:
            self._by_id[index, id] = self._by_id[None, id] = call
            self._labelled.add(call.id)
        self._by_index[index] = self._by_index[None] = call
        call.name = call.name or name
        if fragment.extra_content:
            call.native = {"extra_content": fragment.extra_content}
        if arguments:
            self._accumulator.append(call, arguments)
            self._ends_in_brace[call.id] = arguments.endswith("}")

    def _is_half_named(self, call: PartBuffer, name: str) -> bool:
        """A server that gives ids would have given one to a new call, so this is the rest of a name."""
        return call.id in self._labelled and call.is_empty and call.name != name

    def _continued(self, id: str, index: int | None, name: str, arguments: str) -> PartBuffer | None:
        """The call that the fragment continues, going by its id and index. None if it starts a new one."""
        call = self._by_index.get(index)
        if id:
            if known := self._by_id.get((index, id)) or (not name and self._by_id.get((None, id))):
                call = known
            elif name or not call or (call.id in self._labelled and not arguments):
                return None
        if not name:
            return call or self._by_index.get(None)
        return call if call and call.name in ("", name) else None

    def _is_second_object(self, call: PartBuffer, arguments: str) -> bool:
        """Whether `arguments` starts a new JSON object, after the call's arguments are already whole."""
        if not (self._ends_in_brace.get(call.id) and (arguments.startswith('{"') or arguments == "{}")):
            return False
        return ToolCall(call.id, call.name, call.text).parsed_arguments() is not None


class Reader(StreamReader[ChatChunk]):
    decoder = decoder_for(ChatChunk)
    endings: ClassVar[Endings] = {
        **dict.fromkeys((*_FINISHED, "eos_token", "tool_call", "completed", "normal"), "end"),
        **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
        **dict.fromkeys(("content_filter", "refusal", "sensitive", "safety", "recitation"), "CONTENT_FILTER"),
        "insufficient_system_resource": "INSUFFICIENT_SYSTEM_RESOURCE",
        "model_context_window_exceeded": "CONTEXT_WINDOW_EXCEEDED",
    }

    def start(self) -> None:
        self._calls = CallJoiner(self.accumulator)
        self._details: list[tuple[Json, list[str]]] = []  # OpenRouter's entries, each with its text so far.
        self._echoed_fields: Json = {}
        self._refusal = ""
        self._assumed_tag: bool | None = None  # Decided at the first visible text.

    def read(self, event: ChatChunk) -> None:
        if event.error:
            raise error_from_payload({"error": event.error})
        if event.choices:
            choice = event.choices[0]
            if choice.error:
                raise error_from_payload({"error": choice.error})
            # Some servers repeat the whole message after the deltas.
            if delta := choice.delta or (None if self.accumulator.parts else choice.message):
                self._read_delta(delta)
            if choice.finish_reason:
                self.finish_reason = choice.finish_reason
            if choice.usage:
                self._read_usage(choice.usage)
        elif event.message and isinstance(event.message, str):
            raise error_from_payload({"message": event.message, "code": event.code})
        if counts := event.usage or (event.x_groq and event.x_groq.usage):
            self._read_usage(counts)

    def read_other(self, data: bytes) -> None:
        if data == b"[DONE]":
            self.done = True
        else:
            super().read_other(data)

    def is_complete(self) -> bool:
        return self.done or (bool(self.finish_reason) and not self.route.quirks.needs_done)

    def stop(self) -> StopReason:
        usage, window = self.accumulator.usage, self.route.model.context_window
        if self._refusal:
            self.finish_reason, self.explanation = "refusal", self._refusal
        elif self.finish_reason == "length" and not usage.output and usage.prompt >= 0.99 * window:
            self.finish_reason = "model_context_window_exceeded"  # Xiaomi's only sign of an overflow.
        return super().stop()

    def conclude(self) -> None:
        is_cut = self.endings.get(self.finish_reason) == "length"
        self.accumulator.settle_unopened_reasoning(assumed=bool(self._assumed_tag), is_cut=is_cut)
        if self._details:
            self._echoed_fields["reasoning_details"] = [
                entry | {_DETAIL_TEXT[entry["type"]]: "".join(pieces)} if pieces else entry
                for entry, pieces in self._details
            ]
        if self._echoed_fields:
            self.accumulator.add(Opaque(self._echoed_fields))

    def _read_delta(self, delta: ChatDelta) -> None:
        # Some gateways send the same reasoning under two names.
        if delta.reasoning_content:
            self._read_reasoning(delta.reasoning_content, "reasoning_content")
        elif delta.reasoning:
            self._read_reasoning(delta.reasoning, "reasoning")
        elif delta.reasoning_text:
            self._read_reasoning(delta.reasoning_text, "reasoning_text")
        if delta.reasoning_details:
            shown = delta.reasoning_content or delta.reasoning or delta.reasoning_text
            for entry in delta.reasoning_details:
                self._read_detail(entry, show=not shown)
        if content := delta.content:
            if isinstance(content, str):
                if self._assumed_tag is None and (start := content.lstrip()):
                    self._assumed_tag = start[0] != "<" and self._expects_unopened_reasoning()
                    content = f"<think>{content}" if self._assumed_tag else content
                self.accumulator.text(content)
            else:
                self._read_parts(content)
        if delta.tool_calls:
            for fragment in delta.tool_calls:
                self._calls.read(fragment)
        elif delta.function_call and (delta.function_call.name or delta.function_call.arguments):
            self._calls.read(CallFragment(function=delta.function_call))
        if delta.refusal:
            self._refusal = (self._refusal + delta.refusal)[:_MAX_REFUSAL_LENGTH]
            self.accumulator.size += len(delta.refusal)
        if delta.reasoning_opaque:
            self._echoed_fields["reasoning_opaque"] = delta.reasoning_opaque
        if delta.extra_content:
            self._echoed_fields["extra_content"] = delta.extra_content

    def _expects_unopened_reasoning(self) -> bool:
        """Judged by the model's last reply, so that reasoning is shown as reasoning while it streams."""
        replies = (each for each in reversed(self.accumulator.history) if isinstance(each, AssistantMessage))
        last = None if self.accumulator.parts else next(replies, None)
        return last is not None and last.origin == self.route.origin and last.content[0].native == UNOPENED

    def _read_reasoning(self, text: str, field: str) -> None:
        block = self.accumulator.reasoning_block()
        if not block.native:
            block.native = {"field": field}
        self.accumulator.reasoning(text)

    def _read_parts(self, parts: list[ContentPart]) -> None:
        for part in parts:
            if isinstance(thinking := part.thinking, list):
                thinking = "".join(inner.text or "" for inner in thinking)
            if thinking:
                self._read_reasoning(thinking, "content")
            self.accumulator.text(part.text or "")

    def _read_detail(self, entry: Json, *, show: bool) -> None:
        """Neighbouring deltas of one text are joined; a signature can come alone, after its text."""
        key = _DETAIL_TEXT.get(str(entry.get("type")))
        last = self._details[-1][0] if self._details else {}
        if key and all(last.get(name) == entry.get(name) for name in ("type", "index")):
            last |= {name: value for name, value in entry.items() if value}
        else:
            self._details.append((entry, []))
        if key and isinstance(text := entry.get(key), str):
            self._details[-1][1].append(text)
            if show:
                self.accumulator.reasoning(text)

    def _read_usage(self, counts: OpenAiUsage) -> None:
        if counts.prompt_tokens or counts.completion_tokens:
            self.accumulator.usage = counts.usage()
        if isinstance(counts.cost, int | float):
            self.accumulator.cost = float(counts.cost)
