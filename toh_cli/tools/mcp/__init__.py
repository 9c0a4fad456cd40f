"""The configured MCP servers, and their prompts and resources as parts of the user's message.

`mcp` is slow to import, so it is loaded with the first `Connection`.
"""

from __future__ import annotations

import asyncio
import base64
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from msgspec import Struct

from toh_cli.config.settings import McpSettings
from toh_cli.core.commands import split_command
from toh_cli.core.errors import TohError, ToolError, suggest
from toh_cli.core.events import Emit, Notice
from toh_cli.core.messages import Text, UserPart
from toh_cli.core.secrets import Redactor
from toh_cli.core.text import one_line, plural
from toh_cli.images.store import store_image
from toh_cli.tools.attachments import CLOSING_PUNCTUATION, attach_bytes
from toh_cli.tools.mcp.tools import offer_tools, qualified_name, remote_tools
from toh_cli.tools.tool import Tool

if TYPE_CHECKING:
    from mcp import Client, types

    from toh_cli.tools.mcp.connection import Connection

_MAX_INSTRUCTIONS_LENGTH = 4000
_WIDTH = 300

T = TypeVar("T")

_WORD = r"""(?:[\w.-]+=)?(?:"[^"]*"|'[^']*')(?!\S)|\S+"""
_MENTION = r"(?<![A-Za-z0-9_@/\\.`])@{}:([^\s，。；！？、]+)"
_SEE_SERVERS = suggest("{} shows what each server offers.", "toh mcp list --check", "/mcp")


class ServerStatus(Struct, frozen=True):
    name: str
    state: Literal["starting", "connected", "failed", "disabled"]
    tools: tuple[str, ...] = ()  # By the server's own names for them.
    error: str = ""
    prompts: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()  # Their URIs.
    malformed: tuple[str, ...] = ()  # What was left out of those lists, and why.

    @property
    def summary(self) -> str:
        offered = {"tool": self.tools, "prompt": self.prompts, "resource": self.resources}
        counts = (plural(len(names), noun) for noun, names in offered.items() if names)
        left_out = f"; left out: {', '.join(self.malformed)}" if self.malformed else ""
        return self.error or ", ".join([self.state, *counts]) + left_out


class McpServers:
    def __init__(self, root: Path, redactor: Redactor) -> None:
        self._root = root
        self._redactor = redactor
        self._wanted: Mapping[str, McpSettings] = {}
        self._connections: dict[str, Connection] = {}
        self._stopped: list[Connection] = []
        self._reported: dict[str, list[str]] = {}

    @property
    def statuses(self) -> list[ServerStatus]:
        return [self._redactor.redact_content(self._status(name)) for name in sorted(self._wanted)]

    async def connect(
        self, servers: Mapping[str, McpSettings], *, retry: bool = True, wait: float | None = None
    ) -> None:
        """Start `servers` concurrently, and wait `wait` seconds at most. `retry` restarts failed ones too."""
        self._wanted = servers
        for server in servers.values():
            self._redactor.add(*server.keys())
        if any(server.enabled for server in servers.values()):
            module = await asyncio.to_thread(import_module, "toh_cli.tools.mcp.connection")
        if self._wanted != servers:  # Closed or changed during the import.
            return
        for name, connection in list(self._connections.items()):
            if servers.get(name) != connection.settings:
                connection.stop()
                self._stopped.append(self._connections.pop(name))
        # In the order of their names, which is that of their tools.
        self._connections = {
            name: self._connections.get(name) or module.Connection(name, server, self._root, self._redactor)
            for name, server in sorted(servers.items())
            if server.enabled
        }
        starting = asyncio.gather(*(each.start(retry=retry) for each in self._connections.values()))
        with suppress(TimeoutError):
            await asyncio.wait_for(starting, wait)
        await self.refresh("tools")

    async def refresh(self, *kinds: str) -> None:
        """Fetch the lists of "tools", "prompts" or "resources" that are missing, or have changed."""
        await asyncio.gather(*(connection.refresh(*kinds) for connection in self._connections.values()))

    def report(self, emit: Emit) -> None:
        """Emit a notice for each problem that has not been reported yet."""
        for status in self.statuses:
            problems = [f"is not available: {status.error}"] if status.error else []
            if status.state == "starting" and not status.error:
                problems.append("is still starting. The model gets its tools once it has.")
            if status.malformed:
                problems.append(f"lists what toh cannot use: {one_line(', '.join(status.malformed), 400)}.")
            for problem in (each for each in problems if each not in self._reported.get(status.name, ())):
                emit(Notice(f"The MCP server {one_line(status.name, _WIDTH)} {problem}"))
            self._reported[status.name] = problems

    async def aclose(self) -> None:
        connections = [*self._connections.values(), *self._stopped]
        self._wanted, self._connections, self._stopped = {}, {}, []
        await asyncio.gather(*(connection.aclose() for connection in connections))

    @property
    def listing(self) -> object:
        """A cheap cache key for `offer`: it stays equal for as long as `offer` would return the same."""
        lists = [(each, each.catalog.tools, each.catalog.instructions) for each in self._connections.values()]
        return lists, self._redactor.keys

    def offer(self, keep: Callable[[str], bool] = bool) -> tuple[list[Tool[Any]], dict[str, str]]:
        """The tools whose names `keep` accepts, and what the system prompt says of their servers."""
        connections = [*self._connections.values()]
        kept = [tool for tool in remote_tools(connections) if keep(tool.name)]
        tools, sections = offer_tools(kept)
        for each in connections:
            is_usable = not each.catalog.tools or any(tool.connection is each for tool in kept)
            if is_usable and (text := self._redactor.redact(each.catalog.instructions)):
                text = f"The MCP server {each.name} says how to use it:\n{text[:_MAX_INSTRUCTIONS_LENGTH]}"
                sections[f"the instructions of the MCP server {each.name}"] = text
        return tools, sections

    def commands(self) -> Iterator[tuple[str, str, str]]:
        """The name, description and argument hint of each prompt that has been listed."""
        for name, (_, prompt) in self._prompts().items():
            description = self._redactor.redact(prompt.description or prompt.title or "")
            yield name, one_line(description, _WIDTH), _argument_hint(prompt)

    async def expand_prompt(self, parts: list[UserPart]) -> list[UserPart]:
        """`parts`, with the server's prompt in place of `/mcp__SERVER__PROMPT ARGUMENTS`."""
        name, arguments = split_command(parts)
        if not re.fullmatch(r"mcp__[\w.-]+", name):
            return parts
        own = [each for each in self._connections.values() if name.startswith(qualified_name(each.name, ""))]
        for connection in own:
            await connection.start(retry=False)
            await connection.refresh("prompts")
        if found := self._prompts().get(name.replace(".", "_")):
            return [*await _prompt_parts(*found, arguments), *parts[1:]]
        why = next((f" Its server is not available: {each.error}" for each in own if each.error), "")
        raise TohError("USAGE", f"There is no command /{one_line(name, _WIDTH)}.{why}", _SEE_SERVERS)

    async def attach_resources(self, text: str) -> list[UserPart]:
        """The resources that `text` mentions as `@SERVER:URI`, each once."""
        parts = []
        for connection in [*self._connections.values()]:
            for uri in await _mentioned_uris(connection, text):
                parts += await _resource_parts(connection, uri)
        return parts

    def _prompts(self) -> dict[str, tuple[Connection, types.Prompt]]:
        return {
            qualified_name(name, prompt.name): (connection, prompt)
            for name, connection in self._connections.items()
            for prompt in connection.catalog.prompts
        }

    def _status(self, name: str) -> ServerStatus:
        if not (connection := self._connections.get(name)):
            return ServerStatus(name, "starting" if self._wanted[name].enabled else "disabled")
        catalog = connection.catalog
        return ServerStatus(
            name,
            connection.state,
            tuple(tool.name for tool in catalog.tools),
            connection.error,
            tuple(prompt.name for prompt in catalog.prompts),
            tuple(resource.uri for resource in catalog.resources),
            tuple(entry for entries in catalog.malformed.values() for entry in entries),
        )


def _argument_hint(prompt: types.Prompt) -> str:
    hints = (f"<{each.name}>" if each.required else f"[{each.name}]" for each in prompt.arguments or ())
    return one_line(" ".join(hints), _WIDTH)


async def _prompt_parts(connection: Connection, prompt: types.Prompt, typed: str) -> list[UserPart]:
    """`typed` fills the prompt's arguments. If the prompt takes none, `typed` is appended to it."""
    arguments = _arguments(prompt, typed)
    failure = f"Cannot get the prompt {prompt.name}."
    result = await _ask(connection, lambda client: client.get_prompt(prompt.name, arguments), failure)
    texts: list[str] = []
    attached: list[UserPart] = []
    for message in result.messages:
        block = message.content
        if block.type == "text":
            texts.append(block.text if message.role == "user" else f"<assistant>\n{block.text}\n</assistant>")
        elif block.type == "image":
            attached.append(await store_image(_decode(block.data), f"{connection.name} image"))
        elif block.type == "resource":
            attached.append(await _attach(connection, block.resource))
        else:
            texts.append(f"[link: {block.uri}]" if block.type == "resource_link" else "[audio omitted]")
    if not (attached or "".join(texts).strip()):
        raise TohError("USAGE", f"The MCP server {connection.name} gave an empty prompt.", _SEE_SERVERS)
    text = "\n\n".join(texts if prompt.arguments else [*texts, typed]).strip()
    return [Text(text), *attached] if text else attached


async def _mentioned_uris(connection: Connection, text: str) -> list[str]:
    """The distinct URIs mentioned. Closing punctuation is dropped, unless it is part of a listed URI."""
    uris = []
    for typed in re.findall(_MENTION.format(re.escape(connection.name)), text):
        if (bare := typed.rstrip(CLOSING_PUNCTUATION)) != typed:
            await connection.refresh("resources")
        listed = (each.uri for each in connection.catalog.resources)
        uris.append(max([bare, *filter(typed.startswith, listed)], key=len))
    return [*filter(None, dict.fromkeys(uris))]


async def _resource_parts(connection: Connection, uri: str) -> list[UserPart]:
    failure = f"Cannot attach {connection.name}:{uri}."
    result = await _ask(connection, lambda client: client.read_resource(uri), failure)
    if not result.contents:
        raise TohError("USAGE", one_line(f"{failure} It is empty.", _WIDTH), _SEE_SERVERS)
    return [await _attach(connection, contents) for contents in result.contents]


def _arguments(prompt: types.Prompt, typed: str) -> dict[str, str]:
    """Words fill the arguments in order, unless they say NAME=VALUE. The last argument takes the rest."""
    names = [argument.name for argument in prompt.arguments or ()]
    given: dict[str, str] = {}
    words = []
    for word in re.findall(_WORD, typed):
        name, is_named, value = word.partition("=")
        if is_named and name in names:
            given[name] = _unquoted(value)
        else:
            words.append(word)
    unnamed = [name for name in names if name not in given]
    if words and names and not unnamed:
        raise _wrong_arguments(prompt, "was given too many arguments")
    if len(words) > len(unnamed) > 0:  # The last argument keeps its spacing and line breaks, if possible.
        rest = words[len(unnamed) - 1 :]
        as_typed = re.search(r"\s+".join(map(re.escape, rest)) + r"\s*$", typed)
        given[unnamed.pop()] = as_typed[0].strip() if as_typed else " ".join(rest)
    given |= zip(unnamed, map(_unquoted, words), strict=False)
    if missing := [each.name for each in prompt.arguments or () if each.required and each.name not in given]:
        raise _wrong_arguments(prompt, f"needs {', '.join(missing)}")
    return given


def _wrong_arguments(prompt: types.Prompt, problem: str) -> TohError:
    message = one_line(f"The prompt {prompt.name} {problem}.", _WIDTH)
    return TohError("USAGE", message, f"It takes {_argument_hint(prompt)}.")


def _unquoted(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "\"'" else word


async def _ask(connection: Connection, send: Callable[[Client], Awaitable[T]], failure: str) -> T:
    try:
        return await connection.request(send)
    except ToolError as error:
        message = one_line(connection.redactor.redact(f"{failure} {error}"), 2 * _WIDTH)
        raise TohError("USAGE", message, _SEE_SERVERS) from error


async def _attach(
    connection: Connection, contents: types.TextResourceContents | types.BlobResourceContents
) -> UserPart:
    data = contents.text.encode() if hasattr(contents, "text") else _decode(contents.blob)
    return await attach_bytes(data, one_line(f"{connection.name}:{contents.uri}", _WIDTH))


def _decode(encoded: str) -> bytes:
    try:
        return base64.b64decode(encoded)
    except ValueError as error:
        raise TohError("UNSUPPORTED_CONTENT", "The MCP server sent data that is not base64.") from error
