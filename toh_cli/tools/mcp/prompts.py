"""A server's prompts and resources as parts of the user's message."""

from __future__ import annotations

import base64
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from toh_cli.core.errors import TohError, ToolError, suggest
from toh_cli.core.messages import Text, UserPart
from toh_cli.core.text import one_line
from toh_cli.images.store import store_image
from toh_cli.tools.attachments import CLOSING_PUNCTUATION, attach_bytes

if TYPE_CHECKING:
    from mcp import Client, types

    from toh_cli.tools.mcp.connection import Connection

T = TypeVar("T")

_WORD = r"""(?:[\w.-]+=)?(?:"[^"]*"|'[^']*')(?!\S)|\S+"""
_MENTION = r"(?<![A-Za-z0-9_@/\\.`])@{}:([^\s，。；！？、]+)"
_LINE_WIDTH = 300
SEE_SERVERS = suggest("{} shows what each server offers.", "toh mcp list --check", "/mcp")


def argument_hint(prompt: types.Prompt) -> str:
    hints = (f"<{each.name}>" if each.required else f"[{each.name}]" for each in prompt.arguments or ())
    return one_line(" ".join(hints), _LINE_WIDTH)


async def prompt_parts(connection: Connection, prompt: types.Prompt, typed: str) -> list[UserPart]:
    """`typed` is what follows the command. A prompt without arguments is followed by it."""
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
        raise TohError("USAGE", f"The MCP server {connection.name} gave an empty prompt.", SEE_SERVERS)
    text = "\n\n".join(texts if prompt.arguments else [*texts, typed]).strip()
    return [Text(text), *attached] if text else attached


async def mentioned_uris(connection: Connection, text: str) -> list[str]:
    """Each once, and without the punctuation that ends a sentence, unless the server lists it with that."""
    uris = []
    for typed in re.findall(_MENTION.format(re.escape(connection.name)), text):
        if (bare := typed.rstrip(CLOSING_PUNCTUATION)) != typed:
            await connection.refresh("resources")
        listed = (each.uri for each in connection.catalog.resources)
        uris.append(max([bare, *filter(typed.startswith, listed)], key=len))
    return [*filter(None, dict.fromkeys(uris))]


async def resource_parts(connection: Connection, uri: str) -> list[UserPart]:
    failure = f"Cannot attach {connection.name}:{uri}."
    result = await _ask(connection, lambda client: client.read_resource(uri), failure)
    if not result.contents:
        raise TohError("USAGE", one_line(f"{failure} It is empty.", _LINE_WIDTH), SEE_SERVERS)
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
    if len(words) > len(unnamed) > 0:  # As it was typed, with its line breaks, where that is possible.
        rest = words[len(unnamed) - 1 :]
        as_typed = re.search(r"\s+".join(map(re.escape, rest)) + r"\s*$", typed)
        given[unnamed.pop()] = as_typed[0].strip() if as_typed else " ".join(rest)
    given |= zip(unnamed, map(_unquoted, words), strict=False)
    if missing := [each.name for each in prompt.arguments or () if each.required and each.name not in given]:
        raise _wrong_arguments(prompt, f"needs {', '.join(missing)}")
    return given


def _wrong_arguments(prompt: types.Prompt, problem: str) -> TohError:
    message = one_line(f"The prompt {prompt.name} {problem}.", _LINE_WIDTH)
    return TohError("USAGE", message, f"It takes {argument_hint(prompt)}.")


def _unquoted(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "\"'" else word


async def _ask(connection: Connection, send: Callable[[Client], Awaitable[T]], failure: str) -> T:
    try:
        return await connection.request(send)
    except ToolError as error:
        message = one_line(connection.redactor.redact(f"{failure} {error}"), 2 * _LINE_WIDTH)
        raise TohError("USAGE", message, SEE_SERVERS) from error


async def _attach(
    connection: Connection, contents: types.TextResourceContents | types.BlobResourceContents
) -> UserPart:
    data = contents.text.encode() if hasattr(contents, "text") else _decode(contents.blob)
    return await attach_bytes(data, one_line(f"{connection.name}:{contents.uri}", _LINE_WIDTH))


def _decode(encoded: str) -> bytes:
    try:
        return base64.b64decode(encoded)
    except ValueError as error:
        raise TohError("UNSUPPORTED_CONTENT", "The MCP server sent data that is not base64.") from error
