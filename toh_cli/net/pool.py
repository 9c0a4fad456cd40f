"""Sends requests through httpx, except the plain calls to a model, which `direct` sends."""

import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import httpx
from socksio import SOCKSError

from toh_cli.core.errors import TohError
from toh_cli.net import (
    CONNECT_TIMEOUT,
    KEEPALIVE,
    USER_AGENT,
    IdleTimeout,
    NetworkError,
    Response,
    proxy_for,
    tls_context,
)

WrapTransport = Callable[[httpx.AsyncBaseTransport], httpx.AsyncBaseTransport]


class HttpxPool:
    def __init__(self, wrap: WrapTransport | None) -> None:
        transport = _ByProxy()
        self._client = httpx.AsyncClient(
            transport=wrap(transport) if wrap else transport, headers={"user-agent": USER_AGENT}
        )

    @asynccontextmanager
    async def stream(self, method: str, url: str, timeout: float, **request: Any) -> AsyncIterator[Response]:
        limits = httpx.Timeout(timeout, connect=min(timeout, CONNECT_TIMEOUT))
        with _as_network_errors(url):
            async with self._client.stream(method, url, timeout=limits, **request) as response:
                yield Response(
                    response.status_code, response.reason_phrase, response.headers, _chunks(response)
                )
        # The response and its stream refer to each other, which would keep the request's body in
        # memory, one for each step, until the collector next runs.
        response.stream = httpx.ByteStream(b"")

    async def aclose(self) -> None:
        await self._client.aclose()


async def _chunks(response: httpx.Response) -> AsyncIterator[bytes]:
    with _as_network_errors(str(response.url)):
        async for chunk in response.aiter_bytes():
            yield chunk


@contextmanager
def _as_network_errors(url: str) -> Iterator[None]:
    try:
        yield
    except httpx.InvalidURL as error:
        raise TohError("PROVIDER_BASE_URL_INVALID", f"{url} is not a valid URL: {error}") from error
    except httpx.ConnectTimeout:
        raise NetworkError("no answer") from None
    except httpx.TimeoutException as error:
        raise IdleTimeout from error
    except (httpx.RequestError, ssl.SSLError) as error:
        raise NetworkError from error


class _ByProxy(httpx.AsyncBaseTransport):
    """One connection pool for each proxy in use. httpx's own proxy setup fails if any variable is bad."""

    def __init__(self) -> None:
        self._pools: dict[str | None, httpx.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        _, proxy = proxy_for(str(request.url)) or (None, None)
        if proxy not in self._pools:
            limits = httpx.Limits(keepalive_expiry=KEEPALIVE)
            self._pools[proxy] = httpx.AsyncHTTPTransport(tls_context(), proxy=proxy, limits=limits)
        try:
            return await self._pools[proxy].handle_async_request(request)
        except SOCKSError as error:  # httpx lets these through as they are.
            raise httpx.ProxyError(str(error)) from error

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()
