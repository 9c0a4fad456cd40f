"""The connection to one MCP server, and what that server offers."""

import asyncio
import os
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, TextIO, TypeVar

import anyio
import httpx2
from mcp import Client, types
from mcp.client.oauth import OAuthError
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from toh_cli.config.settings import McpSettings
from toh_cli.core import __version__
from toh_cli.core.errors import TohError, ToolError
from toh_cli.core.messages import Json
from toh_cli.core.secrets import Redactor
from toh_cli.core.text import one_line
from toh_cli.tools.mcp import sign_in
from toh_cli.tools.mcp.transports import http_transport, quiet_logs, server_url, stdio_transport

_KINDS = ("tools", "prompts", "resources")

_MAX_PAGES = 100
_NAME_WIDTH = 80

T = TypeVar("T")

_STDERR_TAIL = 4096
_ERROR_WIDTH = 400
_NO_HANDSHAKE = (types.UNSUPPORTED_PROTOCOL_VERSION, types.METHOD_NOT_FOUND)
_NOT_STREAMABLE = (400, 404, 405)  # How a server with only the SSE transport answers a POST to its URL.


class Catalog:
    """A server's tools, prompts and resources. Each list is fetched on first use, and again on a change."""

    def __init__(self, settings: McpSettings) -> None:
        self.instructions = ""
        self.malformed: dict[str, list[str]] = {}  # By kind: the entries that were left out, and why.
        self._settings = settings
        self._lists: dict[str, list[Any]] = {kind: [] for kind in _KINDS}
        self._changes = dict.fromkeys(_KINDS, 0)
        self._listed_at: dict[str, int] = {}  # The count of changes when each list was asked for.

    @property
    def tools(self) -> list[types.Tool]:
        """The tools that the settings let through."""
        only, never = self._settings.tools, self._settings.disabled_tools
        return [
            tool
            for tool in self._lists["tools"]
            if (only is None or _matches(tool.name, only)) and not _matches(tool.name, never)
        ]

    @property
    def prompts(self) -> list[types.Prompt]:
        return self._lists["prompts"]

    @property
    def resources(self) -> list[types.Resource]:
        return self._lists["resources"]

    async def load(self, client: Client) -> None:
        """Fetch what every turn needs from a server that has just connected: its tools and instructions."""
        self._listed_at = {"tools": self._changes["tools"]}
        await self._fetch(client, "tools")
        self.instructions = (client.instructions or "").strip()

    async def refresh(self, client: Client, kind: str) -> None:
        """If the server fails to give the list, the old one stands."""
        if self._listed_at.get(kind) != (changes := self._changes[kind]):
            with suppress(MCPError, OAuthError, ValidationError, TimeoutError):
                await asyncio.wait_for(self._fetch(client, kind), self._settings.startup_timeout)
            self._listed_at[kind] = changes

    async def note_change(self, message: object) -> None:
        for kind in _KINDS:
            self._changes[kind] += getattr(message, "method", "") == f"notifications/{kind}/list_changed"

    async def subscribe(self, client: Client) -> None:
        """Since the protocol of 2026, a server reports changes only to a client that asks for them."""
        with suppress(ListenNotSupportedError, SubscriptionLost, MCPError):
            async with client.listen(
                tools_list_changed=True, prompts_list_changed=True, resources_list_changed=True
            ) as events:
                async for _ in events:
                    pass  # `note_change` gets each as well.

    async def drop_malformed(self, message: Any, call_next: Any) -> Json:
        """The client's middleware. The package would refuse a whole list for one bad entry."""
        page: Json = await call_next(message)
        kind = message.method.removesuffix("/list")
        if kind not in _KINDS or not isinstance(page.get(kind), list):
            return page
        if not message.params.get("cursor"):
            self.malformed[kind] = []
        valid = []
        for entry in map(_repaired, page[kind]):
            try:
                validate_server_result(
                    message.method, message.context.protocol_version, page | {kind: [entry]}
                )
                valid.append(entry)
            except ValidationError as error:
                name = entry.get("name", "without a name") if isinstance(entry, dict) else entry
                problem = first_problem(error).removeprefix(f"{kind}.0.")
                self.malformed[kind].append(f"{kind[:-1]} {one_line(str(name), _NAME_WIDTH)} ({problem})")
        return page | {kind: valid}

    async def _fetch(self, client: Client, kind: str) -> None:
        """Fetch every page of one list, and sort it so that its order does not depend on the server."""
        cursor = None
        found: dict[str, Any] = {}
        for _ in range(_MAX_PAGES if getattr(client.server_capabilities, kind) is not None else 0):
            page = await getattr(client, f"list_{kind}")(cursor=cursor)
            found |= {getattr(entry, "uri", entry.name): entry for entry in getattr(page, kind)}
            if not (cursor := page.next_cursor):
                break
        self._lists[kind] = [found[name] for name in sorted(found)]


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return one_line(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}", 2 * _NAME_WIDTH)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _repaired(entry: Any) -> Any:
    """A tool without the fields that toh has no use for, and with the type that many schemas leave out."""
    if not (isinstance(entry, dict) and isinstance(schema := entry.get("inputSchema"), dict)):
        return entry
    kept = {field: entry[field] for field in ("name", "title", "description") if field in entry}
    # PHP writes an empty object as `[]`, and Go as null.
    given = {keyword: value for keyword, value in schema.items() if value not in (None, [], {})}
    return kept | {"inputSchema": {"type": "object"} | given}


class Connection:
    """One server's client. Each run has its own task, since `mcp`'s contexts must exit where they entered."""

    def __init__(self, name: str, settings: McpSettings, root: Path, redactor: Redactor) -> None:
        self.name = name
        self.settings = settings
        self.state: Literal["starting", "connected", "failed"] = "failed"
        self.error = ""
        self.catalog = Catalog(settings)  # It outlasts a failure, so that requests keep their prefix.
        self.redactor = redactor
        self._root = root
        self._client: Client | None = None
        self._scope = anyio.CancelScope()
        self._settled = asyncio.Event()
        self._runs: set[asyncio.Task[None]] = set()
        self._http_status = 0  # The status of the last POST, if that failed.

    async def start(self, *, retry: bool = True) -> None:
        """Connect unless connected. A slow server is waited for once, then goes on starting unwatched."""
        if self.state == "failed" and (retry or not self.error):
            self.state, self._settled, self._scope = "starting", asyncio.Event(), anyio.CancelScope()
            run = asyncio.create_task(self._run(self._scope))
            self._runs.add(run)
            run.add_done_callback(self._runs.discard)
        try:
            async with asyncio.timeout(self.settings.startup_timeout):
                await self._settled.wait()
        except TimeoutError:
            self.error = f"it did not answer within its startup_timeout, {self.settings.startup_timeout:g} s."
            self._settled.set()

    async def refresh(self, *kinds: str) -> None:
        if client := self._client:
            await asyncio.gather(*(self.catalog.refresh(client, kind) for kind in kinds))

    def stop(self) -> None:
        self._scope.cancel()
        self._settled.set()

    async def aclose(self) -> None:
        self.stop()
        if self._runs:
            await asyncio.wait(self._runs)

    async def request(self, send: Callable[[Client], Awaitable[T]]) -> T:
        """Raises `ToolError` for whatever the server does wrong."""
        await self.start()
        if not (client := self._client):
            raise ToolError(f"The MCP server {self.name} is not available: {self.error}")
        server, timeout = f"The MCP server {self.name}", self.settings.timeout
        try:
            async with asyncio.timeout(timeout):
                return await send(client)
        except (TimeoutError, RequestTimeoutError) as error:
            message = f"{server} did not answer within {timeout:g} s. The call may have partly run."
            raise ToolError(message) from error
        except (ConnectionClosedError, SessionNotFoundError) as error:
            if self._client is client:  # A subagent's call may have connected again already.
                self._fail("its connection closed.")
            raise ToolError(
                f"{server} closed its connection, and the call may have partly run. "
                "The next call connects again."
            ) from error
        except OAuthError as error:
            raise ToolError(f"{server} refused the call: {self._explain(error)}") from error
        except MCPError as error:
            raise ToolError(f"{server} refused the call: {error}") from error
        except ValidationError as error:
            raise ToolError(f"{server} gave an answer that is not valid: {first_problem(error)}.") from error

    def _fail(self, error: str) -> None:
        self.state, self._client = "failed", None
        self.error = one_line(self.redactor.redact(error), _ERROR_WIDTH)
        self.stop()

    async def _run(self, scope: anyio.CancelScope) -> None:
        with tempfile.TemporaryFile("a+") as stderr, quiet_logs():
            try:
                with scope:
                    await self._serve(stderr)
            except Exception as error:  # Whatever a server does wrong is its status, and no more.
                if not scope.cancel_called:
                    self._fail(f"{self._explain(error)} {_last_line(stderr)}")

    async def _serve(self, stderr: TextIO) -> None:
        settings = self.settings
        # The handshake comes first: some older servers exit on the newer probe, or never answer it.
        try:
            await self._stay_connected("legacy", stderr, is_sse=settings.transport == "sse")
        except Exception as error:
            cause = _first_cause(error)
            if self.state != "starting":
                raise
            if isinstance(cause, MCPError) and cause.code in _NO_HANDSHAKE and self._http_status != 404:
                await self._stay_connected("auto", stderr, is_sse=False)
            elif settings.transport is None and self._http_status in _NOT_STREAMABLE:
                await self._stay_connected("legacy", stderr, is_sse=True)
            else:
                raise

    async def _stay_connected(self, mode: str, stderr: TextIO, *, is_sse: bool) -> None:
        settings, catalog = self.settings, self.catalog
        if settings.command:
            transport = stdio_transport(settings, self._root, self.redactor, stderr)
        else:
            auth = sign_in.stored_auth(self.name, server_url(settings), self.redactor)
            transport = http_transport(settings, auth, self._record_status, is_sse=is_sse)
        async with Client(
            transport,
            mode=mode,
            client_info=types.Implementation(name="toh", version=__version__),
            message_handler=catalog.note_change,
            middleware=[catalog.drop_malformed],
            validate_tool_results=False,
        ) as client:
            await catalog.load(client)
            self.state, self.error, self._client = "connected", "", client
            self._settled.set()
            await catalog.subscribe(client)
            await anyio.sleep_forever()

    async def _record_status(self, response: httpx2.Response) -> None:
        """Keep the status for `_explain`, since `mcp` reports every HTTP error in the same words."""
        if response.request.method == "POST":
            self._http_status = response.status_code if response.is_error else 0

    def _explain(self, error: Exception) -> str:
        match _first_cause(error):
            case TohError() as known:
                return known.message
            case OAuthError() as refusal:
                return sign_in.explain(refusal, self.name)
            case ConnectionClosedError() if self.settings.command:
                return "it exited."
            case ConnectionClosedError(__cause__=BaseException() as cause) | (httpx2.ConnectError() as cause):
                return f"cannot reach {self.settings.url}: {str(cause) or type(cause).__name__}."
            case httpx2.HTTPStatusError(response=response):  # Its own text has the URL, with any key in it.
                return f"it answered HTTP {response.status_code}. Check its url and headers."
            case ValidationError() as invalid:
                return f"its answer is not valid: {first_problem(invalid)}."
            case other if self._http_status:
                return f"it answered HTTP {self._http_status} ({other}). Check its url and headers."
            case other:
                return str(other) or type(other).__name__


def _first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _last_line(stderr: TextIO) -> str:
    size = os.fstat(stderr.fileno()).st_size
    tail = os.pread(stderr.fileno(), _STDERR_TAIL, max(size - _STDERR_TAIL, 0)).decode(errors="replace")
    return f"It last said: {tail.strip().splitlines()[-1]}" if tail.strip() else ""
