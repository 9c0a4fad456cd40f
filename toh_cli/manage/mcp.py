"""Adding, listing and removing MCP servers, and signing in to them."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from toh_cli.config.credentials import delete_key, stored_keys
from toh_cli.config.editing import editing_settings, merge
from toh_cli.config.inventory import State
from toh_cli.config.project import settings_entries, settings_for
from toh_cli.config.settings import McpSettings, load_settings
from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.events import Notice
from toh_cli.core.messages import Json
from toh_cli.core.secrets import Redactor
from toh_cli.manage.login import open_in_browser
from toh_cli.providers.auth import add_known_keys
from toh_cli.providers.oauth import AuthPrompt
from toh_cli.tools.mcp import McpServers, ServerStatus

_NAME = r"(?=.{1,32}$)[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*"


class ServerInfo(Struct, frozen=True):
    name: str
    source: Literal["user", "project"]
    path: str
    state: State
    reason: str  # Why it is skipped.
    ignored: tuple[str, ...]  # The fields that toh ignores.
    command: str | None = None
    args: tuple[str, ...] = ()
    url: str | None = None
    enabled: bool = False  # Whether toh starts it.
    status: ServerStatus | None = None


def add_server(name: str, fields: Json) -> None:
    """`fields` are the keys of an `[mcp.NAME]` table. Empty ones are left out."""
    if not re.fullmatch(_NAME, name):
        hint = "Use up to 32 letters, digits, hyphens and single underscores."
        raise TohError("USAGE", "That is not a name for an MCP server.", hint)
    table = {key: value for key, value in fields.items() if value}
    if add_known_keys(Redactor(), load_settings()).holds_key(msgspec.json.encode(table).decode()):
        raise TohError(
            "USAGE", "That holds a key.", "Put it in a variable, and write ${VARIABLE} in env or a header."
        )
    try:
        msgspec.convert(table, McpSettings)
    except msgspec.ValidationError as error:
        raise TohError("USAGE", f"{error}.", "See `toh mcp add --help`.") from error
    with editing_settings() as document:
        if name in document.get("mcp", ()):
            hint = f"Choose another name, or run `toh mcp remove {name}` first."
            raise TohError("USAGE", f"There already is an MCP server named {name}.", hint)
        merge(document, {"mcp": {name: table}})


def remove_server(name: str) -> None:
    with editing_settings() as document:
        if name not in document.get("mcp", ()):
            hint = "`toh mcp list` shows each server's file. Remove another file's server there."
            raise TohError("USAGE", f"Your settings have no MCP server named {name}.", hint)
        merge(document, {"mcp": {name: None}})


def list_servers(root: Path) -> tuple[list[ServerInfo], list[Notice]]:
    """The servers of every settings file, with their keys masked, and notices about those files."""
    (settings, notices), listed = settings_for(root), []
    redactor = add_known_keys(Redactor(), settings)
    own_files = (paths.settings_file(), paths.claude_state_file(), paths.codex_dir() / "config.toml")
    for entry in (entry for entry in settings_entries(root, lists_all=True) if entry.item.kind == "mcp"):
        item = entry.item
        source: Literal["user", "project"] = "user" if item.path in own_files else "project"
        info = ServerInfo(item.name, source, str(item.path), item.state, item.reason, item.ignored)
        if isinstance(server := entry.value, McpSettings):
            redactor.add(*server.keys())
            enabled = server.enabled and item.state == "loaded"
            info = replace(info, command=server.command, args=server.args, url=server.url, enabled=enabled)
        listed.append(redactor.redact_content(info))
    return sorted(listed, key=lambda info: info.name), notices


async def check_servers(root: Path, listed: list[ServerInfo]) -> list[ServerInfo]:
    """Connect to each server that is in force, and fill in its status."""
    settings, _ = settings_for(root)
    servers = McpServers(root, add_known_keys(Redactor(), settings))
    try:
        await servers.connect(settings.mcp)
        await servers.refresh("prompts", "resources")
        statuses = {status.name: status for status in servers.statuses}
    finally:
        await servers.aclose()
    return [replace(s, status=statuses.get(s.name)) if s.state == "loaded" else s for s in listed]


async def log_in(root: Path, name: str, scopes: list[str], show: Callable[[AuthPrompt, bool], None]) -> str:
    """`show` gets the link, and whether a browser was opened on it. Returns what to tell the user."""
    from toh_cli.tools.mcp import sign_in

    settings, _ = settings_for(root)
    if not (server := settings.mcp.get(name)):
        hint = "`toh mcp list` shows the servers, and which wait for `toh config trust`."
        raise TohError("USAGE", f"No MCP server named {name} is in use here.", hint)
    if not server.url or "authorization" in map(str.lower, server.headers):
        hint = "A sign-in is for a server with a url and no Authorization header."
        raise TohError("USAGE", f"{name} gets its credentials from its settings.", hint)

    def open_link(prompt: AuthPrompt) -> None:
        show(prompt, open_in_browser(prompt.url, settings))

    where = await sign_in.log_in(name, server, scopes, open_link, add_known_keys(Redactor(), settings))
    return f"Signed in to {name}. Its tokens are {where}."


async def log_out(name: str) -> list[str]:
    """Revoke and delete each sign-in under that name, whatever its URL. Returns what to tell the user."""
    notes = []
    for stored_as, entry in stored_keys().items():
        if stored_as.rpartition(":")[0] == f"mcp:{name}":
            from toh_cli.tools.mcp import sign_in

            is_revoked = await sign_in.revoke(name, entry)
            await delete_key(stored_as)
            notes.append(f"Signed out of {name} at {entry.origin}.")
            if not is_revoked:
                notes.append("The sign-in could not be revoked, so disconnect toh in the account's settings.")
    return notes
