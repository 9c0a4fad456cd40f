"""The agent's side of the Agent Client Protocol, on stdin and stdout."""

import asyncio
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

import acp
from acp import Client, RequestError, schema

from toh_cli.acp.session import ContentBlock, EditorSession, request_error
from toh_cli.config.settings import McpSettings, Settings, SuppliedMcpSettings
from toh_cli.core import __version__
from toh_cli.core.errors import TohError, explain_and_log
from toh_cli.core.options import Options
from toh_cli.core.secrets import Redactor
from toh_cli.providers.auth import add_known_keys
from toh_cli.sessions import store

McpServer = schema.McpServerStdio | schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer


async def serve(defaults: Options) -> None:
    """Until the editor hangs up or a signal arrives. Running turns and their commands end first."""
    server = Server(defaults)
    # The library asks for no more of an agent than the methods that it advertises.
    serving = asyncio.create_task(acp.run_agent(cast(acp.Agent, server)))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    try:
        await serving
    finally:
        await server.aclose()


class Server:
    """The library calls the method that is named for each request."""

    def __init__(self, defaults: Options) -> None:
        self._defaults = defaults
        self._sessions: dict[str, EditorSession] = {}
        self._capabilities = schema.ClientCapabilities()

    def on_connect(self, conn: Client) -> None:
        self._editor = conn

    async def aclose(self) -> None:
        await asyncio.gather(*(session.aclose() for session in self._sessions.values()))

    async def initialize(
        self, client_capabilities: schema.ClientCapabilities | None = None, **_: Any
    ) -> schema.InitializeResponse:
        self._capabilities = client = client_capabilities or schema.ClientCapabilities()
        # Older editors say in `_meta` that they can run a sign-in in a terminal.
        meta = client.field_meta or {}
        has_terminal = (client.auth and client.auth.terminal) or meta.get("terminal-auth")
        capabilities = schema.AgentCapabilities(
            load_session=True,
            prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
            mcp_capabilities=schema.McpCapabilities(http=True, sse=True),
            session_capabilities=schema.SessionCapabilities(
                list=schema.SessionListCapabilities(),
                resume=schema.SessionResumeCapabilities(),
                close=schema.SessionCloseCapabilities(),
            ),
        )
        login = schema.TerminalAuthMethod(id="login", name="Log in to a provider", args=["--login"])
        return schema.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION,
            agent_capabilities=capabilities,
            auth_methods=[login] if has_terminal else [],
            agent_info=schema.Implementation(name="toh", version=__version__),
        )

    async def new_session(
        self, cwd: str, mcp_servers: list[McpServer] | None = None, **_: Any
    ) -> schema.NewSessionResponse:
        with self._request_errors():
            session = await self._open(cwd, mcp_servers)
            session.report_commands_soon()
            return schema.NewSessionResponse(session_id=session.id, **session.pickers())

    async def resume_session(
        self, session_id: str, cwd: str, mcp_servers: list[McpServer] | None = None, **_: Any
    ) -> schema.ResumeSessionResponse:
        with self._request_errors():
            session = await self._reopen(session_id, cwd, mcp_servers)
            session.report_commands_soon()
            return schema.ResumeSessionResponse(**session.pickers())

    async def load_session(
        self, session_id: str, cwd: str, mcp_servers: list[McpServer] | None = None, **_: Any
    ) -> schema.LoadSessionResponse:
        with self._request_errors():
            session = await self._reopen(session_id, cwd, mcp_servers)
            await session.replay()
            session.report_commands_soon()
            return schema.LoadSessionResponse(**session.pickers())

    async def list_sessions(self, cwd: str | None = None, **_: Any) -> schema.ListSessionsResponse:
        with self._request_errors():
            sessions = [
                schema.SessionInfo(
                    session_id=info.id,
                    cwd=cwd or info.folder,
                    title=info.title or None,
                    updated_at=datetime.fromtimestamp(info.updated, UTC).isoformat(),
                )
                for info in store.list_sessions(Path(cwd).resolve() if cwd else None)
                if cwd or info.folder  # A damaged log may not say where it belongs.
            ]
            return schema.ListSessionsResponse(sessions=sessions)

    async def close_session(self, session_id: str, **_: Any) -> None:
        with self._request_errors():
            await self._sessions.pop(self._session(session_id).id).aclose()

    async def prompt(self, session_id: str, prompt: list[ContentBlock], **_: Any) -> schema.PromptResponse:
        with self._request_errors():
            return schema.PromptResponse(stop_reason=await self._session(session_id).prompt(prompt))

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session := self._sessions.get(session_id):
            session.cancel()

    async def set_session_mode(self, session_id: str, mode_id: str, **_: Any) -> None:
        with self._request_errors():
            await self._session(session_id).set_option("mode", mode_id)

    async def set_config_option(
        self, session_id: str, config_id: str, value: str | bool, **_: Any
    ) -> schema.SetSessionConfigOptionResponse:
        with self._request_errors():
            session = self._session(session_id)
            await session.set_option(config_id, str(value))
            return schema.SetSessionConfigOptionResponse(config_options=[*session.options()])

    async def _open(
        self, cwd: str, mcp_servers: list[McpServer] | None, resume: str | None = None
    ) -> EditorSession:
        if not ((folder := Path(cwd)).is_absolute() and folder.is_dir()):
            raise TohError("USAGE", f"{cwd!r} is not the absolute path of a folder.", "Open a project first.")
        options = self._defaults | {"cwd": folder.resolve(), "resume": resume}
        mcp = {server.name: _mcp_settings(server) for server in mcp_servers or ()}
        # In a thread, since opening a session can wait for its lock.
        session = await asyncio.to_thread(
            EditorSession, self._editor, self._capabilities, folder, mcp, options
        )
        self._sessions[session.id] = session
        return session

    async def _reopen(self, id: str, cwd: str, mcp_servers: list[McpServer] | None) -> EditorSession:
        if id in self._sessions:
            return self._sessions[id]
        try:
            store.find_session(id)
        except TohError as error:
            raise RequestError.session_not_found(id) from error
        return await self._open(cwd, mcp_servers, id)

    def _session(self, id: str) -> EditorSession:
        if id not in self._sessions:
            raise RequestError.session_not_found(id)
        return self._sessions[id]

    @contextmanager
    def _request_errors(self) -> Iterator[None]:
        """Around a request's handler. The protocol library would log a traceback, with no key masked."""
        try:
            yield
        except RequestError:
            raise
        except Exception as error:
            redactor = add_known_keys(Redactor(), Settings())
            for session in self._sessions.values():
                redactor.add(*session.agent.redactor.keys)
            raise request_error(explain_and_log(error, redactor).failure) from error


def _mcp_settings(server: McpServer) -> McpSettings:
    match server:
        case schema.McpServerStdio(command=command, args=args, env=env):
            return SuppliedMcpSettings(command, tuple(args), {pair.name: pair.value for pair in env})
        case schema.HttpMcpServer() | schema.SseMcpServer():
            headers = {pair.name: pair.value for pair in server.headers}
            return SuppliedMcpSettings(url=server.url, headers=headers, transport=server.type)
        case _:
            message = f"The MCP server {server.name} uses {server.type}, which toh does not speak."
            raise TohError("USAGE", message, "Give it a command or a URL.")
