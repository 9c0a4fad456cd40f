"""The one HTTP client. It raises every failure as a `TohError` with keys masked, and never retries."""

from __future__ import annotations

import asyncio
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from toh_cli.core.errors import TohError
from toh_cli.core.secrets import Redactor
from toh_cli.net import IdleTimeout, NetworkError, Response, host_of, proxy_for
from toh_cli.net.classify import error_from_response
from toh_cli.net.direct import ConnectionPool, is_plain

if TYPE_CHECKING:
    from toh_cli.net.pool import HttpxPool, WrapTransport

_DRAIN_TIMEOUT = 0.05
_MAX_ERROR_BYTES = 64 * 1024
_MAX_FETCH_BYTES = 64 * 1024 * 1024


class HttpClient:
    """Redirects are not followed unless asked for, so a key goes only to the host it was meant for."""

    def __init__(self, redactor: Redactor | None = None, wrap: WrapTransport | None = None) -> None:
        self.redactor = redactor or Redactor()  # Holds every key that is sent, to mask it in errors.
        self._wrap = wrap
        self._direct = ConnectionPool()
        self._httpx: HttpxPool | None = None

    @asynccontextmanager
    async def stream(
        self, method: str, url: str, *, timeout: float, **request: Any
    ) -> AsyncIterator[Response]:
        """Open a successful response. `timeout` bounds each silence; `request` is httpx's keywords."""
        is_open = False
        try:
            async with self._send(method, url, timeout, request) as response:
                if not 200 <= response.status < 300:
                    body = b""
                    with suppress(NetworkError):  # The status stands even if its explanation is cut.
                        body = await _read_up_to(response, _MAX_ERROR_BYTES)
                    raise error_from_response(response, body)
                is_open = True
                yield response
                await _drain(response)
        except TohError as error:
            error.redact(self.redactor)
            raise
        except NetworkError as error:
            raise _explain(error, url, timeout, is_open).redact(self.redactor) from error

    async def fetch(self, method: str, url: str, *, timeout: float = 30.0, **request: Any) -> bytes:
        """The whole body of a successful response."""
        async with self.stream(method, url, timeout=timeout, **request) as response:
            body = await _read_up_to(response, _MAX_FETCH_BYTES + 1)
        if len(body) > _MAX_FETCH_BYTES:
            raise TohError("MALFORMED_RESPONSE", f"{url} sent more than {_MAX_FETCH_BYTES >> 20} MiB.")
        return body

    async def aclose(self) -> None:
        self._direct.close()
        if self._httpx:
            await self._httpx.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _send(
        self, method: str, url: str, timeout: float, request: dict[str, Any]
    ) -> AbstractAsyncContextManager[Response]:
        headers = request.get("headers", {})
        if "content" in request and not self._wrap and is_plain(url, headers) and not proxy_for(url):
            return self._direct.stream(method, url, headers, request["content"], timeout)
        from toh_cli.net.pool import HttpxPool

        self._httpx = self._httpx or HttpxPool(self._wrap)
        return self._httpx.stream(method, url, timeout, **request)


async def _read_up_to(response: Response, limit: int) -> bytes:
    body = bytearray()
    async for chunk in response.chunks:
        body += chunk
        if len(body) >= limit:
            break
    return bytes(body[:limit])


async def _drain(response: Response) -> None:
    """Read the end of the body so that the connection can be reused. Some proxies never send it."""
    with suppress(TimeoutError, NetworkError):
        async with asyncio.timeout(_DRAIN_TIMEOUT):
            async for _ in response.chunks:
                pass


def _explain(error: NetworkError, url: str, timeout: float, is_open: bool) -> TohError:
    host, cause = host_of(url), _root_cause(error)
    if isinstance(error, IdleTimeout):
        return TohError("TIMEOUT", f"{host} sent nothing for {timeout:g} s.")
    if is_open:
        return TohError("STREAM_CLOSED", f"The connection to {host} broke in the middle of the reply.")
    if isinstance(cause, ssl.SSLCertVerificationError):
        hint = "Add its root certificate to the system's store, or point SSL_CERT_FILE at it."
        why = str(getattr(cause, "verify_message", None) or cause).rstrip(".")
        return TohError("TRANSPORT", f"The certificate of {host} is not trusted: {why}.", hint, is_final=True)
    if isinstance(cause, ConnectionError) and cause.errno:
        detail = os.strerror(cause.errno)  # asyncio's own words only repeat the address.
    else:
        detail = str(cause).rstrip(".") or type(cause).__name__
    if proxy := proxy_for(url):
        hint = f"Check the proxy in {proxy[0]}, or add {urlsplit(url).hostname} to NO_PROXY."
        return TohError("TRANSPORT", f"Cannot reach {host} through the proxy in {proxy[0]}: {detail}.", hint)
    return TohError("TRANSPORT", f"Cannot reach {host}: {detail}.")


def _root_cause(error: BaseException) -> BaseException:
    """Follows `__context__` as well as `__cause__`, because httpcore does not chain its errors."""
    if error.__cause__ is None:
        return error
    while (cause := error.__cause__ or error.__context__) and isinstance(cause, Exception):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return cause
        error = cause
    return error
