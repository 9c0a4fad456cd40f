"""From a Converse stream to a reply."""

import struct
from base64 import b64decode, b64encode
from collections.abc import Iterator
from functools import lru_cache
from typing import ClassVar
from zlib import crc32

import msgspec

from toh_cli.core.errors import TohError
from toh_cli.core.messages import Usage
from toh_cli.net.classify import error_from_body, error_from_payload
from toh_cli.net.sse import EVENT_LIMIT
from toh_cli.transports.accumulator import PartBuffer, malformed
from toh_cli.transports.reader import CLAUDE_ENDINGS, Endings, Shape, StreamReader, decoder_for

_PRELUDE = struct.Struct(">III")  # The frame's length, its headers' length, and a checksum of the two.
_CHECKSUM = struct.Struct(">I")
_MIN_FRAME_BYTES = _PRELUDE.size + _CHECKSUM.size
_FIXED_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}  # By header type. Others give a length.


class FrameSplitter:
    """Splits AWS event frames, yielding `{"<event type>": <payload>}`. An exception frame is raised."""

    def __init__(self) -> None:
        self._unended: list[bytes] = []
        self._missing = _PRELUDE.size  # The bytes still needed before parsing can go on.

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        self._unended.append(chunk)
        self._missing -= len(chunk)
        if self._missing > 0:
            return
        data, start, needed = b"".join(self._unended), 0, _PRELUDE.size
        while len(data) - start >= _PRELUDE.size:
            length, headers_length, checksum = _PRELUDE.unpack_from(data, start)
            end = start + length
            if not _MIN_FRAME_BYTES + headers_length <= length <= EVENT_LIMIT:
                raise malformed(f"a frame's length is damaged, or over {EVENT_LIMIT >> 20} MiB")
            if end > len(data):
                if crc32(data[start : start + 8]) != checksum:  # A whole frame's checksum covers this too.
                    raise malformed("a frame's length is damaged")
                needed = length
                break
            if crc32(data[start : end - 4]) != _CHECKSUM.unpack_from(data, end - 4)[0]:
                raise malformed("a frame is damaged")
            payload_at = start + _PRELUDE.size + headers_length
            headers, payload = data[start + _PRELUDE.size : payload_at], data[payload_at : end - 4]
            if not (opening := _json_prefix(headers)):
                raise _error(headers, payload)
            yield opening + (payload or b"{}") + b"}"
            start = end
        self._unended = [data[start:]]
        self._missing = needed - (len(data) - start)

    def finish(self) -> Iterator[bytes]:
        return iter(())


@lru_cache(maxsize=16)  # Every delta has the same headers.
def _json_prefix(headers: bytes) -> bytes | None:
    fields = _parse_headers(headers)
    if fields.get(":message-type", "event") != "event":
        return None
    return b"{%b:" % msgspec.json.encode(fields.get(":event-type", ""))


def _error(headers: bytes, payload: bytes) -> TohError:
    fields = _parse_headers(headers)
    if kind := fields.get(":exception-type"):
        return error_from_body(payload, label=kind)
    return error_from_payload({"code": fields.get(":error-code"), "message": fields.get(":error-message")})


def _parse_headers(data: bytes) -> dict[str, str]:
    fields, at = {}, 0
    while at < len(data):
        type_at = at + 1 + data[at]
        if type_at >= len(data):
            raise malformed("a frame's headers are damaged")
        name, at = data[at + 1 : type_at], type_at + 1
        if (size := _FIXED_SIZES.get(data[type_at])) is None:
            size, at = int.from_bytes(data[at : at + 2]), at + 2
            fields[name.decode(errors="replace")] = data[at : at + size].decode(errors="replace")
        at += size
    return fields


class ToolUse(Shape, rename="camel"):
    tool_use_id: str | None = None
    name: str = ""
    input: str = ""


class ReasoningContent(Shape, rename="camel"):
    text: str = ""
    signature: str = ""
    redacted_content: bytes = b""


class ConverseContent(Shape, rename="camel"):
    text: str = ""
    tool_use: ToolUse | None = None
    reasoning_content: ReasoningContent | None = None


class BlockEvent(Shape, rename="camel"):
    content_block_index: int = 0
    start: ConverseContent | None = None
    delta: ConverseContent | None = None


class MessageStop(Shape, rename="camel"):
    stop_reason: str = "end_turn"


class ConverseUsage(Shape, rename="camel"):
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int | None = None
    cache_write_input_tokens: int | None = None


class Metadata(Shape):
    usage: ConverseUsage | None = None


class ConverseEvent(Shape, rename="camel"):
    content_block_delta: BlockEvent | None = None
    content_block_start: BlockEvent | None = None
    content_block_stop: BlockEvent | None = None
    message_stop: MessageStop | None = None
    metadata: Metadata | None = None


class Reader(StreamReader[ConverseEvent]):
    decoder = decoder_for(ConverseEvent)
    framer = FrameSplitter
    endings: ClassVar[Endings] = {
        **CLAUDE_ENDINGS,
        **dict.fromkeys(("guardrail_intervened", "content_filtered"), "CONTENT_FILTER"),
        **dict.fromkeys(("malformed_model_output", "malformed_tool_use"), "MALFORMED_RESPONSE"),
    }

    def start(self) -> None:
        self._calls: dict[int, PartBuffer] = {}
        self._has_metadata = False

    def read(self, event: ConverseEvent) -> None:
        if (block := event.content_block_delta) and (delta := block.delta):
            if delta.text:
                self.accumulator.text(delta.text)
            elif delta.reasoning_content:
                self._read_reasoning(delta.reasoning_content)
            elif delta.tool_use and (call := self._calls.get(block.content_block_index)):
                self.accumulator.append(call, delta.tool_use.input)
            return
        if (block := event.content_block_start) and block.start and (use := block.start.tool_use):
            self._calls[block.content_block_index] = self.accumulator.call(use.tool_use_id, use.name)
        elif event.content_block_stop:
            self.accumulator.end_block()
        elif event.message_stop:
            self.finish_reason = event.message_stop.stop_reason
        elif event.metadata:
            counts = event.metadata.usage or ConverseUsage()
            cached = (counts.cache_read_input_tokens or 0, counts.cache_write_input_tokens or 0)
            self.accumulator.usage = Usage(counts.input_tokens, *cached, counts.output_tokens)
            self._has_metadata = True
        self.done = self._has_metadata and bool(self.finish_reason)

    def _read_reasoning(self, delta: ReasoningContent) -> None:
        self.accumulator.reasoning(delta.text)
        block = self.accumulator.reasoning_block()
        native = block.native = block.native or {"signature": ""}
        if delta.signature:
            native["signature"] += delta.signature
        if delta.redacted_content:
            whole = b64decode(native.get("redactedContent", "")) + delta.redacted_content
            native["redactedContent"] = b64encode(whole).decode()
