"""The leaves of a Markdown document. Each knows the lists and quotes around it only as a margin."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import replace
from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style

from toh_cli.core.text import printable
from toh_cli.render.rows import (
    ACCENT,
    BAD,
    DEFINITION,
    EMPHASIS,
    GOOD,
    INDENT,
    KEYWORD,
    MUTED,
    PLAIN,
    STRONG,
    STRUCK,
    Block,
    Row,
    Spans,
    literal,
    text_of,
    width_of,
    wrap,
)

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_inline import StateInline
    from pygments.lexer import Lexer

Links = tuple[tuple[str, str], ...]  # The label and address of each `[label]: address` line.

_MARKUP = re.compile(r"[*_`\[<&\\~]")
_WILDCARD = re.compile(r"\*(?=\.\w)|(?<=/)\*\*(?=/)")  # The stars of `*.py` and `src/**/x`.
_DEFINITION = re.compile(r"^ {0,3}\[([^\[\]\n^]{1,200})\]:[ \t]*<?([^\s<>]+)", re.MULTILINE)
_BREAK_TAG = re.compile(r"<br ?/?>", re.IGNORECASE)
_WEB_ADDRESS = re.compile(r"(?:https?://|mailto:)[!-~]{1,2000}")
_INLINE_STYLES = {"strong_open": STRONG, "em_open": EMPHASIS, "s_open": STRUCK}

# Keyed by Pygments token type; the longest match counts.
_TOKEN_STYLES: dict[tuple[str, ...], Style] = {
    (): PLAIN,
    ("Comment",): MUTED,
    ("Comment", "Preproc"): KEYWORD,
    ("Keyword",): KEYWORD,
    ("Keyword", "Constant"): ACCENT,
    ("Keyword", "Type"): ACCENT,
    ("Operator", "Word"): KEYWORD,
    ("Literal", "String"): GOOD,
    ("Literal", "Number"): ACCENT,
    ("Name", "Class"): DEFINITION,
    ("Name", "Decorator"): DEFINITION,
    ("Name", "Function"): DEFINITION,
    ("Name", "Tag"): DEFINITION,
    ("Generic", "Deleted"): BAD,
    ("Generic", "Heading"): STRONG,
    ("Generic", "Inserted"): GOOD,
    ("Generic", "Prompt"): MUTED,
    ("Generic", "Subheading"): ACCENT,
}

Alignment = Literal["left", "center", "right"]

_PIPE = re.compile(r"(?<!\\)\|")
_DASHES = re.compile(r":?-+:?")
_MIN_COLUMN_WIDTH = 8
_LEFT, _BETWEEN, _RIGHT = Segment("│ ", MUTED), Segment(" │ ", MUTED), Segment(" │", MUTED)


def link_definitions(markdown: str) -> Links:
    return tuple(_DEFINITION.findall(markdown))


def link_style(address: str) -> Style:
    """Underlined, and clickable if it is a plain web address: a terminal opens whatever it is given."""
    return Style(underline=True, link=address if _WEB_ADDRESS.fullmatch(address) else None)


@lru_cache(maxsize=512)  # An open table is drawn again for every frame.
def inline_spans(source: str, base: Style = PLAIN, links: Links = ()) -> Spans:
    if not _MARKUP.search(source):
        return (literal(source, base),)

    if _DEFINITION.match(source):
        links = ()  # Show definitions as written: in a scrollback, their earlier uses cannot be redrawn.
    spans: list[Segment] = []
    stack = [base]
    address, link_start = "", 0
    for token in _parser().parseInline(source, _environment(links))[0].children or ():
        match token.type:
            case "text":
                spans.append(literal(_BREAK_TAG.sub("\n", token.content), stack[-1]))
            case "code_inline":
                spans.append(literal(token.content, stack[-1] + ACCENT))
            case "softbreak" | "hardbreak":
                spans.append(Segment("\n"))
            case "image":
                spans.append(literal(f"[{token.content or 'image'}]", stack[-1]))
                spans.append(literal(f" ({token.attrs['src']})", MUTED))
            case "link_open":
                address, link_start = printable(str(token.attrs["href"])), len(spans)
                stack.append(stack[-1] + link_style(address))
            case "link_close":
                stack.pop()
                # The label can say anything, so where the link leads is shown too.
                if address.removeprefix("mailto:") not in ("", text_of(spans[link_start:])):
                    spans.append(literal(f" ({address})", MUTED))
            case "strong_open" | "strong_close" if token.markup == "__":  # As in __init__.py.
                spans.append(Segment(token.markup, stack[-1]))
            case "strong_close" | "em_close" | "s_close":
                stack.pop()
            case opening:
                stack.append(stack[-1] + _INLINE_STYLES[opening])
    return [span for span in spans if span.text]


@lru_cache(maxsize=1)
def _environment(links: Links) -> dict[str, object]:
    from markdown_it.common.utils import normalizeReference

    targets = {normalizeReference(label): {"href": address, "title": ""} for label, address in links[::-1]}
    return {"references": targets}


@cache
def _parser() -> MarkdownIt:
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark", {"html": False}).enable("strikethrough")
    parser.inline.ruler.before("emphasis", "wildcard", _keep_wildcard)
    return parser


def _keep_wildcard(state: StateInline, silent: bool) -> bool:
    """An inline rule that keeps a glob's stars as text. Two globs would otherwise read as emphasis."""
    if wildcard := _WILDCARD.match(state.src, state.pos, state.posMax):
        state.pending += "" if silent else wildcard[0]
        state.pos = wildcard.end()
    return bool(wildcard)


def highlight(code: str, language: str) -> Spans:
    lexer = _lexer(language) if language else None
    if lexer is None:
        return (Segment(code, PLAIN),)
    spans: list[Segment] = []
    run, run_style = "", PLAIN
    for kind, text in lexer.get_tokens(code + "\n"):
        if (style := _style(kind)) is not run_style:
            spans.append(Segment(run, run_style))
            run, run_style = "", style
        run += text
    spans.append(Segment(run.removesuffix("\n"), run_style))
    return [span for span in spans if span.text]


@cache
def _style(kind: tuple[str, ...]) -> Style:
    return _TOKEN_STYLES[kind] if kind in _TOKEN_STYLES else _style(kind[:-1])


@lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    from pygments.lexers import get_lexer_by_name
    from pygments.util import ClassNotFound

    try:
        return get_lexer_by_name(language, stripnl=False, ensurenl=False, startinline=True)
    except ClassNotFound:
        return None


class Margin(Struct, frozen=True):
    """What stands to the left of a block's rows: bullets, numbers and quote bars."""

    first: str = ""
    rest: str = ""
    above: str = ""  # Beside the gap, where the bar of a quote continues.


class Leaf(Block, frozen=True, kw_only=True):
    margin: Margin = Margin()
    links: Links = ()

    def gap_row(self) -> Row:
        return Row(margin=_margin(self.margin.above.rstrip()))

    def margins(self, width: int) -> tuple[Spans, Spans]:
        """The margins of the first row and of the others. Deep nesting gets half of the width at most."""
        return _margin(self.margin.first[-(width // 2) :]), _margin(self.margin.rest[-(width // 2) :])


class Paragraph(Leaf, frozen=True):
    content: str
    heading: int = 0

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        style = {0: PLAIN, 1: STRONG + ACCENT, 2: STRONG + ACCENT}.get(self.heading, STRONG)
        return wrap(inline_spans(self.content.strip(), style, self.links), width, *self.margins(width))


class Rule(Leaf, frozen=True):
    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        first, _ = self.margins(width)
        yield Row((Segment("─" * (width - len(first[0].text)), MUTED),), first)


class Code(Leaf, frozen=True):
    lines: tuple[str, ...] = ()
    language: str = ""
    joiner: str = "\n"  # Empty when its first line is the rest of a very long one.

    @property
    def content(self) -> str:
        return "\n".join(self.lines)

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        first, rest = ((*margin, Segment(INDENT)) for margin in self.margins(width))
        spans = highlight(self.content.expandtabs(4), self.language)
        top, *others = wrap(spans, width, first, rest, words=False, band="code")
        return [replace(top, joiner=self.joiner), *others]


def _margin(text: str) -> Spans:
    return (Segment(text, MUTED if text.strip() else None),)


def split_cells(line: str) -> tuple[str, ...]:
    cells = _PIPE.split(line.strip().removeprefix("|"))
    if len(cells) > 1 and not cells[-1]:
        cells.pop()
    return tuple(cell.strip().replace("\\|", "|") for cell in cells)


def read_alignments(line: str) -> tuple[Alignment, ...]:
    """The columns that a line such as `|:--|--:|` declares; none for any other line."""
    cells = split_cells(line) if "|" in line else ()
    if not all(_DASHES.fullmatch(cell) for cell in cells):
        return ()
    return tuple("left" if cell[-1] != ":" else "center" if cell[0] == ":" else "right" for cell in cells)


class Table(Leaf, frozen=True):
    header: str
    alignments: tuple[Alignment, ...]
    lines: tuple[str, ...] = ()

    @property
    def content(self) -> str:
        return "\n".join((self.header, *self.lines))

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        first, rest = self.margins(width)
        room = width - width_of(first)
        records = [self._cells(self.header, STRONG), *(self._cells(line, PLAIN) for line in self.lines)]
        wanted = [max(map(_widest_line, column)) for column in zip(*records, strict=True)]
        widths = _column_widths(wanted, room - 3 * len(wanted) - 1)
        cramped = any(got < min(want, _MIN_COLUMN_WIDTH) for got, want in zip(widths, wanted, strict=True))
        bodies = _as_labelled_lines(records, room) if cramped else self._grid(records, widths)
        return [Row(body, rest if index else first) for index, body in enumerate(bodies)]

    def _cells(self, line: str, style: Style) -> list[Spans]:
        count = len(self.alignments)
        cells = split_cells(line)
        # Text after a stray pipe stays in the last column rather than being lost.
        cells = (*cells[: count - 1], " | ".join(cells[count - 1 :]), *[""] * count)[:count]
        return [inline_spans(cell, style, self.links) for cell in cells]

    def _grid(self, records: list[list[Spans]], widths: list[int]) -> Iterator[Spans]:
        def border(left: str, between: str, right: str) -> Spans:
            return (Segment(left + between.join("─" * (width + 2) for width in widths) + right, MUTED),)

        wrapped = [[wrap(*cell) for cell in zip(record, widths, strict=True)] for record in records]
        heights = [max(map(len, record)) for record in wrapped]
        ruled = any(height > 1 for height in heights[1:])
        yield border("╭", "┬", "╮")
        for index, (record, height) in enumerate(zip(wrapped, heights, strict=True)):
            if index == 1 or (index and ruled):
                yield border("├", "┼", "┤")
            for line in range(height):
                spans = [_LEFT]
                for cell, width, alignment in zip(record, widths, self.alignments, strict=True):
                    text = cell[line].body if line < len(cell) else ()
                    spans += (*_aligned(text, width, alignment), _BETWEEN)
                yield (*spans[:-1], _RIGHT)
        yield border("╰", "┴", "╯")


def _as_labelled_lines(records: list[list[Spans]], width: int) -> Iterator[Spans]:
    names, *others = records
    blank: list[Spans] = [()] * len(names)
    for index, record in enumerate(others or [blank]):
        if index:
            yield ()
        for name, value in zip(names, record, strict=True):
            yield from (row.body for row in wrap((*name, Segment(": ", MUTED), *value), width))


def _widest_line(cell: Spans) -> int:
    return max(map(cell_len, text_of(cell).split("\n")))


def _column_widths(wanted: Sequence[int], room: int) -> list[int]:
    """Narrow columns get what they want, and wide ones share the rest equally."""
    widths = list(wanted)
    for served, column in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        widths[column] = min(wanted[column], room // (len(wanted) - served))
        room -= widths[column]
    return widths


def _aligned(spans: Spans, width: int, alignment: Alignment) -> Spans:
    spare = width - width_of(spans)
    if alignment == "left":
        return (*spans, Segment(" " * spare))
    before = spare if alignment == "right" else spare // 2
    return (Segment(" " * before), *spans, Segment(" " * (spare - before)))
