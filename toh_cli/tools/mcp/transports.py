"""The three ways to reach an MCP server: a program's standard streams, streamable HTTP and the older SSE."""

import asyncio
import logging
import os
import re
import ssl
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from toh_cli.config.settings import McpSettings, expand_variables
from toh_cli.core.errors import TohError
from toh_cli.core.paths import up_to_repository_root
from toh_cli.core.secrets import Redactor
from toh_cli.net import USER_AGENT, proxy_for

# Passed on besides the few that the `mcp` package passes. A server gets others only through `env`.
_INHERITED = (
    r"LANG|LC_\w+|TZ|TMPDIR|XDG_\w+|SSL_CERT_(FILE|DIR)|NODE_EXTRA_CA_CERTS|(?i:(https?|all|no)_proxy)"
)

_GRACE_SECONDS = 0.5  # Between closing a server's stdin and sending SIGTERM.

# The `mcp` package hides the process, so the signals come from a watcher in the server's own group.
# The watcher reads a named pipe that toh holds open: a line means SIGTERM, and end of file SIGKILL.
# The pipe is first opened for writing, so that opening it for reading does not block.
_WATCHER_SCRIPT = """
exec 4<>"$1" 3<"$1" 4>&-; command -p rm -f "$1"; shift
( (trap '' TERM; while read -r _; do kill -s TERM -- -$$; done; kill -s KILL -- -$$) <&3 >/dev/null 2>&1 & )
exec "$@" 3<&-
"""

_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
_MAX_EVENT_BYTES = 32 << 20  # The package's own limit is too small for a screenshot.


@asynccontextmanager
async def stdio_transport(
    settings: McpSettings, root: Path, redactor: Redactor, stderr: TextIO
) -> AsyncIterator[Any]:
    project = {"CLAUDE_PROJECT_DIR": str(up_to_repository_root(root)[-1])}  # As Claude Code sets it.
    inherited = {
        name: value for name, value in redactor.environment().items() if re.fullmatch(_INHERITED, name)
    }
    given = _expand(settings.env, "env entry", {**os.environ, **project})
    variables = {**given, **os.environ, **project}
    command = os.path.expanduser(expand_variables(settings.command or "", "its command", variables))
    arguments = [expand_variables(each, "an argument", variables) for each in settings.args]
    folder = root / os.path.expanduser(expand_variables(settings.cwd or "", "its cwd", variables))
    if not folder.is_dir():
        raise TohError("CONFIG", f"its cwd, {folder}, is not a folder.")
    with _named_pipe() as (path, pipe), ExitStack() as timers:
        program = StdioServerParameters(
            command="/bin/sh",
            args=["-c", _WATCHER_SCRIPT, "sh", str(path), command, *arguments],
            env=inherited | project | given,
            cwd=folder,
        )
        async with stdio_client(program, stderr) as streams:
            try:
                yield streams
            finally:
                timers.callback(
                    asyncio.get_running_loop().call_later(_GRACE_SECONDS, os.write, pipe, b"\n").cancel
                )


@contextmanager
def _named_pipe() -> Iterator[tuple[Path, int]]:
    path = Path(tempfile.gettempdir(), f"toh-{os.urandom(8).hex()}")
    os.mkfifo(path, 0o600)
    descriptor = os.open(path, os.O_RDWR)
    try:
        yield path, descriptor
    finally:
        os.close(descriptor)
        path.unlink(missing_ok=True)


@asynccontextmanager
async def http_transport(
    settings: McpSettings,
    auth: httpx2.Auth,
    on_response: Callable[[httpx2.Response], Awaitable[None]],
    *,
    is_sse: bool,
) -> AsyncIterator[Any]:
    """`auth` is used unless the settings have credentials of their own."""
    url = server_url(settings)
    http = http_client(url)
    http.headers.update({name: value.strip() for name, value in _expand(settings.headers, "header").items()})
    http.event_hooks = {"response": [on_response]}
    if not ("authorization" in http.headers or httpx2.URL(url).userinfo):
        http.auth = auth
    if is_sse:
        async with sse_client(
            url, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=_MAX_EVENT_BYTES
        ) as streams:
            yield streams
    else:
        async with (
            http,
            streamable_http_client(
                url, http_client=http, max_sse_event_size=_MAX_EVENT_BYTES, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams


def server_url(settings: McpSettings) -> str:
    url = expand_variables(settings.url or "", "its url")
    if not url.startswith(("http://", "https://")):
        raise TohError("CONFIG", f"its url, {settings.url}, does not start with http:// or https://.")
    return url


def http_client(url: str) -> httpx2.AsyncClient:
    """A client with no timeout, since its callers set their own."""
    _, proxy = proxy_for(url) or (None, None)
    transport = httpx2.AsyncHTTPTransport(
        verify=_tls_context(*map(os.environ.get, _CERTIFICATE_VARIABLES)), proxy=proxy
    )
    return httpx2.AsyncClient(transport=transport, headers={"user-agent": USER_AGENT}, timeout=None)


@lru_cache(maxsize=1)
def _tls_context(*_variables: str | None) -> ssl.SSLContext:
    """One for all clients, since it takes 30 ms to load the certificates."""
    return httpx2.create_ssl_context()


@contextmanager
def quiet_logs() -> Iterator[None]:
    """In a program that has not set up logging, the package would print its tracebacks on stderr."""
    with ExitStack() as cleanup:
        for logger in map(logging.getLogger, ("mcp", "client")):
            logger.addHandler(handler := logging.NullHandler())
            cleanup.callback(logger.removeHandler, handler)
        yield


def _expand(
    values: Mapping[str, str], kind: str, variables: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """`kind` is what an error calls one of the `values`."""
    return {name: expand_variables(value, f"its {kind} {name}", variables) for name, value in values.items()}
