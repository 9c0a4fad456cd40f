"""The HTML export: one page with no script, and a content security policy that forbids any fetch."""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from toh_cli.core.messages import Image, Note, Reasoning, Search, Text, ToolCall, ToolResult
from toh_cli.core.text import one_line, plural, printable
from toh_cli.render.formatting import caption, data_url, describe_outcome, exact_subject, format_seconds
from toh_cli.render.history import Call, Interruption, Part, Section

_MAX_HIGHLIGHT_LENGTH = 50_000  # Some lexers are slow on large odd input.
_SUBJECT_WIDTH = 80
_MAX_OPEN_DIFF_LINES = 60
_DIFF_LINES = {"+": "added", "-": "removed", " ": "same"}

_PAGE_START = """\
<!doctype html>
<html>
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta http-equiv="X-DNS-Prefetch-Control" content="off">
<meta name="referrer" content="no-referrer">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<header><h1>{title}</h1><p>{details}</p></header>
<main>
"""


def _is_web_link(url: str) -> bool:
    return url.lower().startswith(("http://", "https://", "mailto:"))


class _Renderer(RendererHTML):
    """Each method replaces the markup for the token of its name."""

    def link_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        url = str(tokens[idx].attrs["href"])
        return f'<a {"href" if _is_web_link(url) else "title"}="{escape(url)}">'

    def image(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return escape(f"[image: {tokens[idx].content}] ({tokens[idx].attrs['src']})")

    def td_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        """The page's policy forbids the `style` attribute that aligns a column."""
        side = str(tokens[idx].attrs.get("style", "left")).removeprefix("text-align:")
        return f'<{tokens[idx].tag} class="{side}">'

    th_open = td_open


def _highlighted(code: str, language: str, _: str) -> str:
    """Returning an empty string tells the parser to escape the code itself."""
    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return ""
    return highlight(code, lexer, HtmlFormatter(nowrap=True)) if len(code) <= _MAX_HIGHLIGHT_LENGTH else ""


_parser = MarkdownIt("js-default", {"highlight": _highlighted}, renderer_cls=_Renderer)


def render(title: str, details: str, sections: Iterable[Section]) -> Iterator[str]:
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    sources = f"default-src 'none'; img-src data:; style-src 'sha256-{digest}'"
    policy = f"{sources}; base-uri 'none'; form-action 'none'"
    yield _PAGE_START.format(policy=policy, title=_text(title), style=style, details=_text(details))
    for kind, title, parts in sections:
        body = (_part(part, is_typed=kind == "prompt") + "\n" for part in parts)
        if kind == "summary":
            yield _folded(title, "".join(body), "thought") + "\n"
        else:
            yield f'<section class="{kind}">\n<h2 class="speaker">{_text(title)}</h2>\n'
            yield from body
            yield "</section>\n"
    yield "</main>\n</body>\n</html>\n"


def _part(part: Part, is_typed: bool) -> str:
    match part:
        case Text(text):
            return f'<p class="typed" dir="auto">{_text(text)}</p>' if is_typed else _prose(text)
        case Reasoning(text, seconds=seconds):
            summary = f"Thought for {format_seconds(seconds)}" if seconds >= 1 else "Reasoning"
            return _folded(summary, _prose(text), "thought")
        case Call(call, result):
            return _call(call, result)
        case Search():
            return _search(part)
        case Image():
            return _figure(part)
        case Note(text, label):
            return _folded(_summary("attached", label), _preformatted(text))
        case Interruption():
            return '<p class="notice">Interrupted</p>'


def _prose(text: str) -> str:
    markup = printable(_parser.render(printable(text)))  # An entity can spell a reordering mark.
    return f'<div class="prose" dir="auto">{markup}</div>'


def _call(call: ToolCall, result: ToolResult | None) -> str:
    subject = exact_subject(call)
    summary = _summary(call.name, subject)
    if result and (changes := result.changes):
        added, removed = sum(c.added for c in changes), sum(c.removed for c in changes)
        summary += f'<span class="good">+{added}</span> <span class="bad">−{removed}</span>'
        return _folded(summary, _diff(result.diff), unfolded=result.diff.count("\n") <= _MAX_OPEN_DIFF_LINES)
    if ending := describe_outcome(result):
        css_class = "good" if result and result.status == "ok" else "bad"
        summary += f'<span class="{css_class}">{_text(ending)}</span>'
    whole_subject = "" if one_line(subject, _SUBJECT_WIDTH) == subject else _preformatted(subject)
    return _folded(summary, whole_subject + _preformatted((result and result.shown) or "No output."))


def _search(search: Search) -> str:
    items = []
    for source in search.sources:
        link = f' href="{_text(source.url)}"' if _is_web_link(source.url) else ""
        items.append(f"<li><a{link}>{_text(source.title or source.url)}</a></li>")
    summary = _summary("search", "; ".join(search.queries))
    return _folded(f"{summary}<span>{plural(len(items), 'source')}</span>", f"<ul>{''.join(items)}</ul>")


def _diff(diff: str) -> str:
    lines = _text(diff).removesuffix("\n").split("\n")
    spans = (f'<span class="{_DIFF_LINES.get(line[:1], "hunk")}">{line}\n</span>' for line in lines)
    return f'<pre class="diff">{"".join(spans)}</pre>'


def _figure(image: Image) -> str:
    name = _text(caption(image))
    if url := data_url(image):
        return f'<figure><img src="{escape(url)}" alt="{name}"><figcaption>{name}</figcaption></figure>'
    return f'<p class="notice">The image {name} is no longer stored.</p>'


def _summary(name: str, subject: str) -> str:
    return f"<b>{_text(name)}</b> <code>{_text(one_line(printable(subject), _SUBJECT_WIDTH))}</code> "


def _folded(summary: str, body: str, kind: str = "call", unfolded: bool = False) -> str:
    state = " open" if unfolded else ""
    return f'<details class="{kind}"{state}><summary>{summary}</summary>{body}</details>'


def _preformatted(text: str) -> str:
    return f"<pre>{_text(text)}</pre>"


def _text(text: str) -> str:
    return escape(printable(text))
