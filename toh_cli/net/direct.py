"""Plain HTTP/1.1 requests on asyncio and llhttp, for calls to a model that need nothing of httpx.

httpx and its dependencies take a third of a one-shot turn to import, and a fifth of a long stream to parse.
"""

from __future__ import annotations

import asyncio
import re
import ssl
import time
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager
from typing import cast
from urllib.parse import urlsplit

import httptools

from toh_cli.net import (
    CONNECT_TIMEOUT,
    KEEPALIVE,
    USER_AGENT,
    IdleTimeout,
    NetworkError,
    Response,
    tls_context,
)

# A URL that needs no quoting, and whose port is certainly valid.
_PLAIN_URL = re.compile(r"https?://[\w.-]+(:\d{1,4}|:[1-5]\d{4}|:6[0-4]\d{3})?/[\w./%:=&?~-]*", re.ASCII)
_HAPPY_EYEBALLS_DELAY = 0.25
_MAX_HEADER_BYTES = 128 * 1024
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def is_plain(url: str, headers: Mapping[str, str]) -> bool:
    """Whether the request can be sent as it is, with nothing to quote, encode or refuse."""
    text = "".join((*headers, *headers.values()))
    return bool(_PLAIN_URL.fullmatch(url)) and text.isascii() and text.isprintable()


class ConnectionPool:
    def __init__(self) -> None:
        self._idle: defaultdict[tuple[str, str], list[_Connection]] = defaultdict(list)

    @asynccontextmanager
    async def stream(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes, timeout: float
    ) -> AsyncIterator[Response]:
        parts = urlsplit(url)
        fields = {"host": parts.netloc, "user-agent": USER_AGENT, "accept-encoding": "identity"}
        fields |= {name.lower(): value for name, value in headers.items()}
        fields["content-length"] = str(len(body))
        target = f"{parts.path}?{parts.query}" if parts.query else parts.path
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        idle = self._idle[parts.scheme, parts.netloc]
        while idle and not idle[-1].is_reusable():
            idle.pop().close()
        connection = idle.pop() if idle else await _connect(url, min(timeout, CONNECT_TIMEOUT))
        try:
            yield await connection.send(f"{method} {target} HTTP/1.1\r\n{head}\r\n".encode(), body, timeout)
        finally:
            if connection.is_reusable():
                idle.append(connection)
            else:
                connection.close()

    def close(self) -> None:
        for connections in self._idle.values():
            while connections:
                connections.pop().close()


async def _connect(url: str, timeout: float) -> _Connection:
    parts, loop = urlsplit(url), asyncio.get_running_loop()
    # The certificates load while the host is looked up and reached.
    tls = loop.run_in_executor(None, tls_context) if parts.scheme == "https" else None
    host, port = cast(str, parts.hostname), parts.port or (443 if tls else 80)
    # Up to Python 3.13.0, asyncio cannot race addresses on a loop that starts tasks eagerly.
    delay = None if loop.get_task_factory() else _HAPPY_EYEBALLS_DELAY
    try:
        async with asyncio.timeout(timeout):
            _, connection = await loop.create_connection(_Connection, host, port, happy_eyeballs_delay=delay)
            if tls:
                await connection.start_tls(tls, host)
    except (OSError, UnicodeError) as error:
        raise NetworkError("no answer") from (None if isinstance(error, TimeoutError) else error)
    return connection


class _Connection(asyncio.Protocol):
    """One HTTP/1.1 connection. The response parser calls the `on_` methods."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self._arrived = asyncio.Event()
        self._is_complete = True
        self._keeps_alive = False
        self._error: Exception | None = None  # Why the connection has ended, if it has.

    async def start_tls(self, loading: Awaitable[ssl.SSLContext], host: str) -> None:
        loop = asyncio.get_running_loop()
        try:
            context = await loading
            if self._error:
                raise self._error
            secure = await loop.start_tls(self._transport, self, context, server_hostname=host)
        except BaseException:
            self.close()
            raise
        self._transport = cast(asyncio.Transport, secure)

    async def send(self, head: bytes, body: bytes, timeout: float) -> Response:
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)  # h11 and curl allow this.
        self._body: list[bytes] = []
        self._status = self._header_bytes = 0
        self._is_complete = False
        self._transport.write(head)
        self._transport.write(body)  # Joining the two would copy the whole history.
        while not self._status:
            await self._wait(timeout)
        return Response(self._status, self._reason, self._headers, self._chunks(timeout))

    def is_reusable(self) -> bool:
        is_idle = self._is_complete and not (self._error or self._transport.get_write_buffer_size())
        return is_idle and self._keeps_alive and time.monotonic() - self._completed_at < KEEPALIVE

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            if self._is_complete:  # Such as the 408 with which a proxy closes an idle connection.
                raise ConnectionError("it sent something that was not asked for")
            self._parser.feed_data(data)
            if not self._status:
                self._header_bytes += len(data)
                if self._header_bytes > _MAX_HEADER_BYTES:
                    raise ConnectionError("its headers have no end")
        except (ConnectionError, httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._error = error
            self.close()
        self._arrived.set()

    def connection_lost(self, exc: Exception | None) -> None:
        if not (self._is_complete or exc or self._error) and self._status:
            # A body with no stated length ends with the connection.
            self._is_complete = not {"content-length", "transfer-encoding"} & self._headers.keys()
        self._error = self._error or exc or ConnectionError("it closed the connection without an answer")
        self._keeps_alive = False
        self._arrived.set()

    def on_message_begin(self) -> None:
        if self._is_complete:
            raise ConnectionError("it sent a second response")
        self._reason = ""
        self._headers: dict[str, str] = {}

    def on_status(self, reason: bytes) -> None:
        self._reason += reason.decode(errors="replace")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:  # What comes later is a trailer.
            self._headers[name.decode(errors="replace").lower()] = value.decode(errors="replace").strip()

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # The real response follows a 1xx one.
            self._status = status

    def on_body(self, data: bytes) -> None:
        self._body.append(data)

    def on_message_complete(self) -> None:
        self._is_complete, self._keeps_alive = bool(self._status), self._parser.should_keep_alive()
        self._completed_at = time.monotonic()

    async def _chunks(self, timeout: float) -> AsyncIterator[bytes]:
        # Some servers compress although toh asks them not to.
        is_compressed = self._headers.get("content-encoding", "").lower() in ("gzip", "deflate")
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if is_compressed else None
        while self._body or not self._is_complete:
            if not self._body:
                await self._wait(timeout)
                continue
            chunk, self._body = b"".join(self._body), []
            try:
                chunk = inflater.decompress(chunk) if inflater else chunk
            except zlib.error as error:
                raise NetworkError from error
            yield chunk

    async def _wait(self, timeout: float) -> None:
        """Wait for more of the response. While the request is still uploading, the timeout does not raise."""
        if self._error:
            raise NetworkError from self._error
        self._arrived.clear()
        unsent = self._transport.get_write_buffer_size()
        try:
            async with asyncio.timeout(timeout):
                await self._arrived.wait()
        except TimeoutError:
            if self._transport.get_write_buffer_size() >= unsent:
                raise IdleTimeout from None
