"""From a Messages stream to a reply."""

from typing import Any, ClassVar

import msgspec

from toh_cli.core.messages import AssistantMessage, Json, Opaque, Search, ToolCall, Usage, as_text
from toh_cli.net.classify import error_from_payload
from toh_cli.transports.accumulator import PartBuffer
from toh_cli.transports.reader import (
    CLAUDE_ENDINGS,
    Endings,
    Shape,
    StreamReader,
    WebLink,
    decoder_for,
    sources_in,
)

_BLOCK_EVENTS = ("content_block_start", "content_block_delta", "content_block_stop")


class OutputDetails(Shape):
    thinking_tokens: int | None = None


class MessagesUsage(Shape):
    input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: OutputDetails | None = None

    def merged_with(self, earlier: Usage) -> Usage:
        """Counts are cumulative, and a later event leaves out those that it does not know."""
        given = (self.input_tokens, self.cache_read_input_tokens, self.cache_creation_input_tokens)
        known = (earlier.input, earlier.cache_read, earlier.cache_write)
        input, cache_read, cache_write = (
            old if new is None or not any(given) else new  # Some gateways write zeros for "not known".
            for new, old in zip(given, known, strict=True)
        )
        reasoning = (self.output_tokens_details or OutputDetails()).thinking_tokens or earlier.reasoning
        return Usage(input, cache_read, cache_write, self.output_tokens or earlier.output, reasoning)


class MessageStart(Shape):
    usage: MessagesUsage | None = None


class StopDetails(Shape):
    explanation: str | None = None


class MessagesDelta(Shape):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    citation: Json | None = None
    stop_reason: str | None = None
    stop_details: StopDetails | None = None


class MessagesEvent(Shape):
    type: str
    index: int = 0
    delta: MessagesDelta | None = None
    content_block: Json | None = None
    message: MessageStart | None = None
    usage: MessagesUsage | None = None
    error: Any = None


class BlockStart(MessagesDelta):
    """What a text, thinking or call block holds when it starts. Gateways can put all of it here."""

    citations: list[Json] | None = None
    id: str | None = None
    name: str | None = None


class Reader(StreamReader[MessagesEvent]):
    decoder = decoder_for(MessagesEvent)
    known_types = ("message_start", *_BLOCK_EVENTS, "message_delta")
    endings: ClassVar[Endings] = {
        **CLAUDE_ENDINGS,
        "pause_turn": "pause",
        "schema_enforcement_failed": "MALFORMED_RESPONSE",
    }

    def start(self) -> None:
        self._started: dict[int, Json] = {}  # The open blocks, as they began.
        self._calls: dict[int, PartBuffer] = {}
        self._inputs: dict[int, list[str]] = {}  # The JSON input of the calls that the server runs itself.

    def read(self, event: MessagesEvent) -> None:
        match event.type:
            case "content_block_delta" if event.delta:
                self._read_delta(event.index, event.delta)
            case "content_block_start" if event.content_block:
                self._start(event.index, event.content_block)
            case "content_block_stop":
                self._stop(event.index)
            case "message_start" if event.message and event.message.usage:
                self.accumulator.usage = event.message.usage.merged_with(self.accumulator.usage)
            case "message_delta":
                if event.usage:
                    self.accumulator.usage = event.usage.merged_with(self.accumulator.usage)
                if event.delta and event.delta.stop_reason:
                    self.finish_reason = event.delta.stop_reason
                    self.explanation = (event.delta.stop_details or StopDetails()).explanation or ""
            case "message_stop":
                for index in list(self._started):
                    self._stop(index)
                self.done = True
            case "error":
                raise error_from_payload({"error": event.error})

    def _read_delta(self, index: int, delta: MessagesDelta) -> None:
        if delta.text:
            self.accumulator.text(delta.text)
        elif delta.thinking:
            self.accumulator.reasoning(delta.thinking)
        elif delta.partial_json:
            if call := self._calls.get(index):
                self.accumulator.append(call, delta.partial_json)
            else:
                self._inputs.setdefault(index, []).append(delta.partial_json)
        elif delta.signature:
            block = self.accumulator.reasoning_block()
            block.native = {"signature": (block.native or {}).get("signature", "") + delta.signature}
        elif delta.citation:
            block = self.accumulator.text_block()
            block.native = block.native or {"citations": []}
            block.native["citations"].append(delta.citation)

    def _start(self, index: int, block: Json) -> None:
        self._started[index] = block
        kind, accumulator = block.get("type"), self.accumulator
        accumulator.end_block()
        if kind == "redacted_thinking":
            accumulator.reasoning_block().native = block
        elif kind == "thinking":
            start = msgspec.convert(block, BlockStart)
            accumulator.reasoning_block().native = {"signature": start.signature or ""}
            accumulator.reasoning(start.thinking or "")
        elif kind == "text":
            start = msgspec.convert(block, BlockStart)
            if accumulator.parts and isinstance(accumulator.parts[-1], Search):
                accumulator.paragraph()
            if start.citations:
                accumulator.text_block().native = {"citations": start.citations}
            accumulator.text(start.text or "")
        elif kind == "tool_use":
            start = msgspec.convert(block, BlockStart)
            self._calls[index] = accumulator.call(start.id, start.name or "")

    def _stop(self, index: int) -> None:
        block, call = self._started.pop(index, None), self._calls.pop(index, None)
        if not block or block.get("type") in ("text", "thinking", "redacted_thinking"):
            self.accumulator.end_block()
        elif call:
            if call.is_empty and block.get("input"):
                self.accumulator.append(call, as_text(block["input"]))
        elif block.get("type") == "web_search_tool_result":
            self.accumulator.add(self._search(block))
        else:
            if pieces := self._inputs.pop(index, None):
                block["input"] = ToolCall("", "", "".join(pieces)).parsed_arguments() or {}
            self.accumulator.add(Opaque(block))

    def _search(self, block: Json) -> Search:
        content = block.get("content")  # An object in place of the list is the search's error.
        results = msgspec.convert(content, list[WebLink]) if isinstance(content, list) else []
        return Search(self._queries(block.get("tool_use_id")), sources_in(results), block)

    def _queries(self, call_id: object) -> tuple[str, ...]:
        """A search's queries. After a pause, its call is in the previous reply."""
        replies = [message for message in self.accumulator.history if isinstance(message, AssistantMessage)]
        for part in (*self.accumulator.parts, *(replies[-1].content if replies else ())):
            match part:
                case Opaque({"id": id, "input": {"query": str(query)}}) if id == call_id:
                    return (query,)
        return ()
