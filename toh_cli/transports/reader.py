"""What the stream readers share: events in, a whole reply or an error out."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Generic, Protocol, TypeVar, cast

import msgspec

from toh_cli.core.errors import Reason, TohError
from toh_cli.core.messages import AssistantMessage, Json, Source, StopReason, Usage
from toh_cli.net.classify import error_from_payload
from toh_cli.net.sse import EventSplitter, oversized
from toh_cli.providers.route import Route
from toh_cli.transports.accumulator import TOO_DEEP, MessageAccumulator, malformed

T = TypeVar("T")

_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
# Whole escapes are consumed from the left, so that an escaped backslash cannot start a match.
_SURROGATE = rb'\\\\|%b%b|(?P<open>%b(?="))|(?P<lone>%b|%b)' % (_HIGH, _LOW, _HIGH, _HIGH, _LOW)

_BURST_BYTES = 32 * 1024  # A larger chunk means that the provider is writing faster than toh reads.
REPLY_LIMIT = 32_000_000  # Characters of text, reasoning and arguments.
STREAM_LIMIT = 1024**3  # Bytes on the wire, where a token takes about 300.

Endings = dict[str, StopReason | Reason]
CLAUDE_ENDINGS: Endings = {
    **dict.fromkeys(("end_turn", "stop_sequence", "tool_use"), "end"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
    "refusal": "CONTENT_FILTER",
}

_COUNTS = ("usage", "usageMetadata")
_HOLDS_COUNTS = ("choices", "x_groq", "response", "message", "metadata")
_ANNOUNCES_CALLS = ("tool_calls", "tool_call", "tool_use", "function_call")
_FAILURES: dict[Reason, str] = {
    "CONTENT_FILTER": "The provider refused or filtered the reply",
    "CONTEXT_WINDOW_EXCEEDED": "The conversation is larger than the model's context window",
    "INSUFFICIENT_SYSTEM_RESOURCE": "The provider ran out of capacity in the middle of the reply",
    "MALFORMED_RESPONSE": "The provider could not read what the model wrote",
}

WireEvent = TypeVar("WireEvent")


class Shape(msgspec.Struct, gc=False):
    """The fields of a provider's JSON that toh reads. Any others are skipped."""


class WebLink(Shape):
    url: str | None = None
    title: str | None = None


def sources_in(links: Iterable[WebLink]) -> tuple[Source, ...]:
    return tuple(Source(link.url, link.title or "") for link in links if link.url)


class TokenDetails(Shape):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class OpenAiUsage(Shape):
    """Token counts under the names of Chat Completions, then under those of Responses."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    prompt_cache_hit_tokens: int | None = None
    cached_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None
    cost: Any = None

    def usage(self) -> Usage:
        prompt = self.prompt_tokens_details or self.input_tokens_details or TokenDetails()
        output = self.completion_tokens_details or self.output_tokens_details or TokenDetails()
        read = self.prompt_cache_hit_tokens or prompt.cached_tokens or self.cached_tokens or 0
        written = prompt.cache_write_tokens or 0
        uncached = max(0, (self.prompt_tokens or self.input_tokens or 0) - read - written)
        generated = self.completion_tokens or self.output_tokens or 0
        return Usage(uncached, read, written, generated, output.reasoning_tokens or 0)


def decoder_for(shape: type[T]) -> msgspec.json.Decoder[T]:
    return msgspec.json.Decoder(shape, strict=False)  # Some gateways write counts as strings or floats.


class SurrogateFixer:
    """Makes valid Unicode of events that hold invalid UTF-8 or half a surrogate pair."""

    def __init__(self) -> None:
        self._open_half = b""  # Gateways written in JavaScript can split an emoji between two deltas.

    def fix(self, event: bytes) -> bytes:
        return re.sub(_SURROGATE, self._replace, event.decode(errors="replace").encode())

    def _replace(self, match: re.Match[bytes]) -> bytes:
        if match["open"]:
            self._open_half = match[0]
            return b""
        if not match["lone"]:
            return match[0]
        half, self._open_half = self._open_half, b""
        return half + match[0] if half and re.match(_LOW, match[0]) else rb"\ufffd"


class Framer(Protocol):
    def feed(self, chunk: bytes) -> Iterator[bytes]: ...
    def finish(self) -> Iterator[bytes]: ...


class StreamReader(ABC, Generic[WireEvent]):
    """Synchronous, so that a delta costs no await."""

    decoder: msgspec.json.Decoder[WireEvent]
    framer: ClassVar[type[Framer]] = EventSplitter
    # The meaning of each finish reason, by its lower-case name. Any other reason is a server failure.
    endings: ClassVar[Endings]
    known_types: tuple[str, ...] = ()  # If given, events of other types are ignored, whatever their shape.

    def __init__(self, route: Route, accumulator: MessageAccumulator) -> None:
        self.route = route
        self.accumulator = accumulator
        self.done = False  # Whether the last event has come. The socket may stay open after it.
        self.finish_reason = ""
        self.explanation = ""  # The vendor's words about a refusal.
        self._events = self.framer()
        self._surrogates = SurrogateFixer()
        self._received = 0
        self.start()

    def start(self) -> None:
        """Set up the reader's own state."""

    @abstractmethod
    def read(self, event: WireEvent) -> None: ...

    def is_complete(self) -> bool:
        return self.done

    def feed(self, chunk: bytes) -> None:
        self.accumulator.is_batching = len(chunk) > _BURST_BYTES
        self._read_all(self._events.feed(chunk))
        self.accumulator.flush()
        self._received += len(chunk)
        if self.accumulator.size > REPLY_LIMIT or self._received > STREAM_LIMIT:
            raise oversized(f"a reply of over {REPLY_LIMIT:,} characters or {STREAM_LIMIT >> 30} GiB")

    def finish(self) -> AssistantMessage:
        """The reply, once `done` is set or the body has ended."""
        cut = TohError("STREAM_CLOSED", "The provider's reply ended before it was complete.")
        if not self.done:
            try:
                self._read_all(self._events.finish())
            except TohError as error:
                if error.reason == "MALFORMED_RESPONSE":  # The body ended inside an event.
                    raise cut from error
                raise
        if not self.is_complete():
            raise cut
        self.conclude()
        try:
            reply = self.accumulator.finish(self.route.origin, self.stop())
            if self.finish_reason.lower() in _ANNOUNCES_CALLS and not reply.calls:
                raise malformed("it ends for a tool call, but holds none")
        except TohError as error:
            error.usage = self.accumulator.usage
            raise
        return reply

    def conclude(self) -> None:
        """Write to the accumulator what had to wait for the last event."""

    def stop(self) -> StopReason:
        meaning = self.endings.get(self.finish_reason.lower(), "SERVER") if self.finish_reason else "end"
        if meaning in ("end", "length", "pause"):
            return cast(StopReason, meaning)
        reason = cast(Reason, meaning)
        what = _FAILURES.get(reason, "The provider gave up on the reply")
        raise TohError(reason, what, quote=f"({self.finish_reason}). {self.explanation}")

    def read_other(self, data: bytes) -> None:
        """An event that `decoder` refused: an error, one of an unknown type, or a broken one."""
        if data.strip() in (b"", b"[DONE]"):
            return
        payload = msgspec.json.decode(self._surrogates.fix(data), type=Json | None) or {}
        if payload.get("error") or payload.get("type") == "error":
            raise error_from_payload(payload)
        if self.known_types and payload.get("type") not in self.known_types:
            return
        try:
            event = msgspec.convert(payload, self.decoder.type, strict=False)
        except msgspec.ValidationError:  # Token counts that make no sense must not cost the reply.
            event = msgspec.convert(_without_counts(payload), self.decoder.type, strict=False)
        self.read(event)

    def _read_all(self, events: Iterable[bytes]) -> None:
        decode, read = self.decoder.decode, self.read
        try:
            for data in events:
                try:
                    event = decode(data)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    self.read_other(data)
                else:
                    read(event)
                if self.done:
                    return
        except msgspec.DecodeError as error:
            raise malformed(error) from error
        except RecursionError as error:
            raise malformed(TOO_DEEP) from error


def _without_counts(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(_without_counts, value)) if isinstance(value, list) else value
    return {
        key: _without_counts(inner) if key in _HOLDS_COUNTS else inner
        for key, inner in value.items()
        if key not in _COUNTS
    }
