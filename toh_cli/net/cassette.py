"""Transports that record HTTP responses, and that play them back without a network."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from itertools import accumulate
from typing import Annotated, Literal

import httpx
from msgspec import Meta, Struct, field

from toh_cli.core.secrets import Redactor
from toh_cli.core.text import common_ends
from toh_cli.net.classify import REQUEST_ID_HEADERS

# The only headers that toh reads. Others can hold cookies and account ids.
_KEPT_HEADERS = ("content-type", "retry-after", "retry-after-ms", *REQUEST_ID_HEADERS)
_REPLAY_CHUNK = 4096  # As small as a network's chunks, so that a replay gives the same deltas.
_STRING_FIELD = re.compile(rb'"(\w+)"\s*:\s*"((?:[^"\\]++|\\.)*+)"')


class RecordedResponse(Struct, omit_defaults=True):
    """One response, as much of it as arrived. A status of 0 means that no response came."""

    status: Annotated[int, Meta(ge=0, le=999)] = 0
    headers: dict[str, str] = field(default_factory=dict)
    text: str = ""
    base64: bytes = b""  # The body, when it is not text.
    fault: Literal["", "timeout", "broken"] = ""

    def keep_body(self, body: bytes, redactor: Redactor) -> None:
        body = _redact_across_deltas(redactor.redact_bytes(body), redactor)
        try:
            self.text = body.decode()
        except UnicodeDecodeError:
            self.base64 = body

    def keep_fault(self, error: httpx.RequestError) -> None:
        self.fault = "timeout" if isinstance(error, httpx.ReadTimeout) else "broken"

    @property
    def error(self) -> httpx.RequestError:
        return (httpx.ReadTimeout if self.fault == "timeout" else httpx.ReadError)("as it was recorded")


class RecordingTransport(httpx.AsyncBaseTransport):
    """Fills in the `RecordedResponse` that `slot_for` gives for a request, if it gives one."""

    def __init__(
        self,
        network: httpx.AsyncBaseTransport,
        slot_for: Callable[[httpx.Request], RecordedResponse | None],
        redactor: Redactor,
    ) -> None:
        self._network = network
        self._slot_for = slot_for
        self._redactor = redactor

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        recorded = self._slot_for(request)
        if recorded is None:
            return await self._network.handle_async_request(request)
        try:
            response = await self._network.handle_async_request(request)
        except httpx.RequestError as error:
            recorded.keep_fault(error)
            raise
        headers = response.headers.copy()
        headers.pop("content-encoding", None)  # `_Tee` decompresses the body, so that keys can be masked.
        recorded.status = response.status_code
        recorded.headers = {
            name: self._redactor.redact(headers[name]) for name in _KEPT_HEADERS if name in headers
        }
        stream = _Tee(response, recorded, self._redactor)
        return httpx.Response(recorded.status, headers=headers, stream=stream, extensions=response.extensions)

    async def aclose(self) -> None:
        await self._network.aclose()


class ReplayTransport(httpx.AsyncBaseTransport):
    def __init__(self, response_for: Callable[[httpx.Request], RecordedResponse]) -> None:
        self._response_for = response_for

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        recorded = self._response_for(request)
        if not recorded.status:
            raise recorded.error

        async def body() -> AsyncIterator[bytes]:
            data = recorded.base64 or recorded.text.encode()
            for start in range(0, len(data), _REPLAY_CHUNK):
                yield data[start : start + _REPLAY_CHUNK]
            if recorded.fault:
                raise recorded.error

        headers = httpx.Headers(recorded.headers, encoding="utf-8")
        return httpx.Response(recorded.status, headers=headers, content=body())


class _Tee(httpx.AsyncByteStream):
    def __init__(self, response: httpx.Response, recorded: RecordedResponse, redactor: Redactor) -> None:
        self._response = response
        self._recorded = recorded
        self._redactor = redactor
        self._body = bytearray()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._response.aiter_bytes():
                self._body += chunk
                yield chunk
        except httpx.RequestError as error:
            self._recorded.keep_fault(error)
            raise

    async def aclose(self) -> None:
        self._recorded.keep_body(bytes(self._body), self._redactor)
        await self._response.aclose()


def _redact_across_deltas(body: bytes, redactor: Redactor) -> bytes:
    """A stream spells a key out a few letters at a time, in successive values of one JSON field."""
    fields: defaultdict[bytes, list[re.Match[bytes]]] = defaultdict(list)
    for match in _STRING_FIELD.finditer(body):
        fields[match[1]].append(match)
    rewritten: dict[int, bytes] = {}
    for deltas in fields.values():
        whole = b"".join(delta[2] for delta in deltas)
        if (masked := redactor.redact_bytes(whole)) != whole:
            pieces = _split_like([delta[2] for delta in deltas], masked)
            rewritten |= {delta.start(): piece for delta, piece in zip(deltas, pieces, strict=True)}
    if not rewritten:
        return body
    return _STRING_FIELD.sub(lambda m: b'"%s":"%s"' % (m[1], rewritten.get(m.start(), m[2])), body)


def _split_like(pieces: list[bytes], masked: bytes) -> list[bytes]:
    """Split `masked` like `pieces`. Unchanged pieces at both ends are kept, and one holds all the change."""
    whole = b"".join(pieces)
    start, end = common_ends(whole, masked)
    head, tail = _leading(pieces, start), _leading(pieces[::-1], end)[::-1]
    middle = masked.removeprefix(b"".join(head)).removesuffix(b"".join(tail))
    return [*head, middle, *[b""] * (len(pieces) - len(head) - len(tail) - 1), *tail]


def _leading(pieces: list[bytes], size: int) -> list[bytes]:
    return [piece for piece, end in zip(pieces, accumulate(map(len, pieces)), strict=True) if end <= size]
