"""What an editor sends, as toh's own values."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from acp import schema

from toh_cli.config.settings import McpSettings, SuppliedMcpSettings
from toh_cli.core.errors import TohError
from toh_cli.core.messages import Note, Text, UserMessage, UserPart
from toh_cli.core.paths import relative_if_inside
from toh_cli.core.text import one_line
from toh_cli.images.store import store_image
from toh_cli.tools.attachments import attach_bytes, attach_file, attach_files, note_if_denied

ContentBlock = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)
McpServer = schema.McpServerStdio | schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer


def workspace_root(cwd: str) -> Path:
    if not (Path(cwd).is_absolute() and Path(cwd).is_dir()):
        raise TohError("USAGE", f"{cwd!r} is not the absolute path of a folder.", "Open a project first.")
    return Path(cwd).resolve()


async def prompt_parts(blocks: Sequence[ContentBlock], root: Path, deny: Sequence[str]) -> list[UserPart]:
    parts = [_denied(block, root, deny) or await _part(block, root) for block in blocks]
    if parts := [part for part in parts if not isinstance(part, Text) or part.text.strip()]:
        mentioned = await attach_files(UserMessage(tuple(parts)).text, root, deny=deny)
        return [*parts, *(part for part in mentioned if part not in parts)]
    raise TohError("USAGE", "The prompt is empty.", "Type a message.")


def _denied(block: ContentBlock, root: Path, deny: Sequence[str]) -> Note | None:
    """An editor sends a mentioned file as a link or with its content."""
    source = block.resource if isinstance(block, schema.EmbeddedResourceContentBlock) else block
    uri = getattr(source, "uri", None) or ""
    path = _local_path(uri)
    return note_if_denied(path, _name(uri, root), root, deny) if path else None


async def _part(block: ContentBlock, root: Path) -> UserPart:
    match block:
        case schema.TextContentBlock(text=text):
            return Text(text)
        case schema.ImageContentBlock(data=data, uri=uri):
            return await store_image(_decoded(data), _name(uri, root) if uri else "image")
        case schema.EmbeddedResourceContentBlock(resource=resource):
            is_text = isinstance(resource, schema.TextResourceContents)
            content = resource.text.encode(errors="replace") if is_text else _decoded(resource.blob)
            return await attach_bytes(content, _name(resource.uri, root))
        case schema.ResourceContentBlock(uri=uri):
            name = _name(uri, root)
            if (path := _local_path(uri)) and path.is_file():
                with suppress(TohError):  # The model can still search a large file, or run a tool on it.
                    return await attach_file(path, name)
            return Note(f"The user points to {name}.", name)
        case _:
            raise TohError("UNSUPPORTED_CONTENT", "toh cannot take audio.", "Send text or an image.")


def _local_path(uri: str) -> Path | None:
    return Path(unquote(urlsplit(uri).path)) if uri.startswith("file:") else None


def _name(uri: str, root: Path) -> str:
    """A file's path, with the fragment by which an editor names the selected lines."""
    if path := _local_path(uri):
        fragment = urlsplit(uri).fragment
        uri = relative_if_inside(path, root) + (f"#{fragment}" if fragment else "")
    return one_line(uri, 2000)


def _decoded(data: str) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError as error:
        message = "An attachment is not valid base64."
        raise TohError("UNSUPPORTED_CONTENT", message, "Attach it again.") from error


def mcp_settings(servers: Sequence[McpServer]) -> dict[str, McpSettings]:
    return {server.name: _server_settings(server) for server in servers}


def _server_settings(server: McpServer) -> McpSettings:
    match server:
        case schema.McpServerStdio(command=command, args=args, env=env):
            return SuppliedMcpSettings(command, tuple(args), {pair.name: pair.value for pair in env})
        case schema.HttpMcpServer() | schema.SseMcpServer():
            headers = {pair.name: pair.value for pair in server.headers}
            return SuppliedMcpSettings(url=server.url, headers=headers, transport=server.type)
        case _:
            message = f"The MCP server {server.name} uses {server.type}, which toh does not speak."
            raise TohError("USAGE", message, "Give it a command or a URL.")
