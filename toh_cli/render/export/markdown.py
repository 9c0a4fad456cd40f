"""The Markdown export. It holds no HTML, and no message's markup can affect another message."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

from toh_cli.core.messages import Image, Note, Reasoning, Search, Text, ToolCall, ToolResult
from toh_cli.core.text import printable
from toh_cli.render.formatting import backticks_around, caption, describe_outcome, exact_subject, fenced
from toh_cli.render.history import Call, Interruption, Part, Section

# What could start inline markup. An underscore inside a word cannot.
_SYNTAX = re.compile(r"[\\`*\[\]<&#~]|(?<![^\W_])_|_(?![^\W_])")
_HARMLESS_LINK = re.compile(r"https?:|mailto:|(?![a-z][a-z0-9+.-]*:)", re.IGNORECASE)  # Or no scheme at all.
_MAX_INLINE_LENGTH = 100
_MAX_DEPTH = 16  # markdown-it stops parsing a little deeper than this, but other renderers go on.


class _PermissiveParser(MarkdownIt):
    """Reads Markdown as the least careful renderer would."""

    def validateLink(self, url: str) -> bool:  # noqa: N802
        return True


_parser = _PermissiveParser("commonmark", {"html": True}).enable("table")


def render(title: str, details: str, sections: Iterable[Section]) -> Iterator[str]:
    yield f"# {_inline(title)}\n\n{_inline(details)}\n"
    for section in sections:
        yield f"\n## {_inline(section.title)}\n"
        yield from (f"\n{paragraph}\n" for part in section.parts for paragraph in _paragraphs(part))


def _paragraphs(part: Part) -> Iterator[str]:
    match part:
        case Text(text):
            yield _prose(text)
        case Reasoning(text):
            quoted = f"**Reasoning**\n\n{_prose(text.expandtabs(4))}"
            yield "\n".join(f"> {line}".rstrip() for line in quoted.split("\n"))
        case Call(call, result):
            yield from _call(call, result)
        case Search(queries, sources):
            yield f"**search** {_inline('; '.join(queries))}"
            if sources:
                yield "\n".join(f"- {_code(source.url)} {_inline(source.title)}" for source in sources)
        case Image():
            yield f"Image: {_inline(caption(part))}"
        case Note(text, label):
            yield from (f"Attached: {_inline(label)}", fenced(text))
        case Interruption():
            yield "*Interrupted*"


def _call(call: ToolCall, result: ToolResult | None) -> Iterator[str]:
    subject, ending = exact_subject(call), describe_outcome(result)
    is_short = len(subject) <= _MAX_INLINE_LENGTH and subject == " ".join(subject.split())
    words = [f"**{_inline(call.name)}**", is_short and _code(subject), ending and f"({_inline(ending)})"]
    yield " ".join(word for word in words if word)
    if not is_short:
        yield fenced(subject)
    if result and result.change:
        yield fenced(result.diff, "diff")
    elif result and result.shown:
        yield fenced(result.shown)


def _prose(text: str) -> str:
    """The text as it was written, or in a fence if a renderer could act on any of it."""
    text = printable(text).strip("\n")
    definitions: dict[str, Any] = {}  # Link definitions would apply to every other message too.
    tokens = _parser.parse(f"{text}\n\n***", definitions)
    # An indented start would join a list before it, and an open fence swallows the rule after it.
    stands_alone = not text[:1].isspace() and tokens[-1].type == "hr"
    inner = (child for token in tokens for child in token.children or ())
    is_inert = stands_alone and not definitions and not any(map(_is_active, (*tokens, *inner)))
    return text if is_inert else fenced(text)


def _is_active(token: Token) -> bool:
    if token.type == "link_open":
        return not _HARMLESS_LINK.match(str(token.attrs["href"]))
    return token.type in ("html_block", "html_inline", "image") or token.level >= _MAX_DEPTH


def _code(text: str) -> str:
    text = " ".join(printable(text).split())
    ticks, pad = backticks_around(text, at_least=1), " " if "`" in text else ""
    return text and f"{ticks}{pad}{text}{pad}{ticks}"


def _inline(text: str) -> str:
    return _SYNTAX.sub(r"\\\g<0>", " ".join(printable(text).split()))
