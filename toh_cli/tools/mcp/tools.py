"""A server's tools as toh's own: whole while they are few, and otherwise as names to look up."""

from __future__ import annotations

import base64
import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta, Struct

from toh_cli.core.errors import TohError, ToolError
from toh_cli.core.events import Notice
from toh_cli.core.messages import Image, Json, ToolResult, ToolSpec, as_text
from toh_cli.core.text import one_line
from toh_cli.images.store import store_image
from toh_cli.tools.aliases import MCP_CALL, decoded_json
from toh_cli.tools.tool import Tool, ToolContext

if TYPE_CHECKING:
    from mcp import types

    from toh_cli.tools.mcp.connection import Connection

_MAX_NAME_LENGTH = 64  # With letters, digits, `_` and `-` only, this is what every provider accepts.
_MAX_SERVER_NAME_LENGTH = 32
_MAX_DESCRIPTION_LENGTH = 4000
_MAX_IMAGES = 8

_MAX_LISTED_BYTES = 16_000  # About 4,000 tokens in every request.
_MAX_LISTED_TOOLS = 40
_MAX_NAMES = 400  # Listed for each server. `mcp_lookup` finds the others.
_MAX_MATCHES = 5


class RemoteTool(Tool[Json]):
    arguments = Json
    changes_files = True  # A server's read-only hint is not trusted, since a wrong one would break undo.

    def __init__(self, name: str, tool: types.Tool, connection: Connection) -> None:
        self.name = name
        self.connection = connection
        description = connection.redactor.redact(tool.description or tool.title or tool.name)
        self.description = description[:_MAX_DESCRIPTION_LENGTH]
        self._schema = connection.redactor.redact_content(tool.input_schema)
        self._own_name = tool.name

    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, self.description, self._schema)

    async def run(self, arguments: Json, context: ToolContext) -> ToolResult:
        await context.require_permission("mcp", msgspec.json.encode(arguments).decode())
        await context.before_change()
        result = await self.connection.request(lambda client: client.call_tool(self._own_name, arguments))
        images: list[Image] = []
        lines = [await _as_text(block, images, context) for block in result.content]
        if (structured := result.structured_content) is not None and not _repeats(structured, result.content):
            lines.append(msgspec.json.encode(structured).decode())
        output = "\n".join(lines) or "(no output)"
        return context.result(output, status="error" if result.is_error else "ok", images=tuple(images))


def remote_tools(connections: Sequence[Connection]) -> Iterator[RemoteTool]:
    listed = [(connection, tool) for connection in connections for tool in connection.catalog.tools]
    name_counts = Counter(qualified_name(connection.name, tool.name) for connection, tool in listed)
    for connection, tool in listed:
        name = qualified_name(connection.name, tool.name)
        altered = name != f"mcp__{connection.name}__{tool.name}"
        if len(name) > _MAX_NAME_LENGTH or (altered and name_counts[name] > 1):
            digest = hashlib.sha256(msgspec.json.encode([connection.name, tool.name])).hexdigest()[:8]
            name = f"{name[: _MAX_NAME_LENGTH - len(digest) - 1]}_{digest}"
        yield RemoteTool(name, tool, connection)


def qualified_name(server: str, tool: str) -> str:
    # Two underscores end the server's part, or the rule `mcp:a` would cover a server named `a__b`.
    server = re.sub(r"[^A-Za-z0-9-]+", "_", server)[:_MAX_SERVER_NAME_LENGTH].strip("_")
    return f"mcp__{server}__{re.sub(r'[^A-Za-z0-9_-]', '_', tool)}"


def _repeats(structured: Any, blocks: Sequence[types.ContentBlock]) -> bool:
    """Most servers send a result twice: as blocks, and as a value, which they may wrap in one key."""
    is_wrapped = isinstance(structured, dict) and len(structured) == 1
    inner = next(iter(structured.values())) if is_wrapped else structured
    texts = [block.text for block in blocks if block.type == "text"]
    as_sent = [block.model_dump(by_alias=True, mode="json", exclude_unset=True) for block in blocks]
    readings = (texts, [*map(decoded_json, texts)], as_sent) if blocks else ()
    return any(structured in each or inner in each or inner == each for each in readings)


async def _as_text(block: types.ContentBlock, images: list[Image], context: ToolContext) -> str:
    """What the model reads for a block. An image is added to `images`."""
    if block.type == "text":
        return block.text
    if block.type == "image":
        return await _take_image(block.data, images, context)
    if block.type == "resource_link":
        return f"[link: {block.name} at {block.uri}]"
    if block.type == "audio":
        return "[audio omitted]"
    resource = block.resource
    if hasattr(resource, "text"):
        return f"{resource.uri}:\n{resource.text}"
    if (resource.mime_type or "").startswith("image/"):
        return await _take_image(resource.blob, images, context)
    return f"[binary data omitted: {resource.uri}]"


async def _take_image(encoded: str, images: list[Image], context: ToolContext) -> str:
    if not context.sees_images:
        tool = context.call.name
        context.emit(Notice(f"This model cannot see images, so it was not shown the one from {tool}."))
        return "[image omitted: this model cannot see images]"
    if len(images) == _MAX_IMAGES:
        return f"[image omitted: a result can hold {_MAX_IMAGES}]"
    try:
        image = await store_image(base64.b64decode(encoded), f"{context.call.name} image")
    except (TohError, ValueError) as error:
        return f"[image omitted: {error}]"
    images.append(image)
    return f"[image {len(images)}: {image.width}x{image.height}]"


class LookupArguments(Struct):
    query: Annotated[str, Meta(description="Tool names, or words to search for")]


class LookupTool(Tool[LookupArguments]):
    name = "mcp_lookup"
    description = "Get the description and input schema of MCP tools. Do this before you first call one."
    arguments = LookupArguments
    kind = "search"
    concurrent = True

    def __init__(self, tools: Sequence[RemoteTool]) -> None:
        self._tools = tools

    async def run(self, arguments: LookupArguments, context: ToolContext) -> ToolResult:
        words = re.findall(r"[\w-]+", arguments.query.lower())
        named = [t for t in self._tools if any(f"__{t.name.lower()}".endswith(f"__{word}") for word in words)]
        if not (found := named or self._search(words)):
            raise ToolError("No MCP tool matches that.", "Try other words.")
        return context.result("\n".join(as_text(tool.spec()) for tool in found))

    def _search(self, words: Sequence[str]) -> list[RemoteTool]:
        def score(tool: RemoteTool) -> int:
            return sum(2 * (word in tool.name.lower()) + (word in tool.description.lower()) for word in words)

        return sorted(filter(score, self._tools), key=score, reverse=True)[:_MAX_MATCHES]


class CallArguments(Struct):
    name: Annotated[str, Meta(description="The full name, mcp__SERVER__TOOL")]
    arguments: Json = {}


class CallTool(Tool[CallArguments]):
    """Some providers let a model call only listed tools. `respell` makes this a call of the tool itself."""

    name = MCP_CALL
    description = "Call an MCP tool, with arguments that fit the schema from mcp_lookup."
    arguments = CallArguments

    async def run(self, arguments: CallArguments, context: ToolContext) -> ToolResult:
        raise ToolError(
            f"There is no MCP tool {one_line(arguments.name, 100)!r}.", "Find it with mcp_lookup."
        )


def offer_tools(tools: Sequence[RemoteTool]) -> tuple[list[Tool[Any]], dict[str, str]]:
    """The tools for a turn's registry, and sections for its system prompt.

    Past the budget, only the names are listed, in a section. A change to a section causes no cache miss.
    """
    size = len(msgspec.json.encode([tool.spec() for tool in tools]))
    are_listed = size <= _MAX_LISTED_BYTES and len(tools) <= _MAX_LISTED_TOOLS
    sections = {}
    for connection, own in itertools.groupby(tools, lambda tool: tool.connection):
        prefix = qualified_name(connection.name, "")
        if not are_listed:
            names = [tool.name.removeprefix(prefix) for tool in own]
            more = f", and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
            listing = ", ".join(names[:_MAX_NAMES]) + more
            sections[f"the tools {prefix}*"] = f"For mcp_lookup and mcp_call, as {prefix}NAME: {listing}"
    for tool in tools:
        tool.is_listed = are_listed
    return [*tools] if are_listed else [*tools, LookupTool(tools), CallTool()], sections
