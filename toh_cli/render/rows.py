"""The unit of drawing: a block is a frozen value that lays itself out as rows for a width.

Rich's own wrapping and tables cost several times as much, and forget where a line was wrapped.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Literal

from msgspec import Struct
from rich.cells import cell_len, get_character_cell_size
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.style import Style

from toh_cli.core.text import escaped_runs, printable

# The palette is the terminal's own sixteen colours with no backgrounds, to suit any dark or light scheme.
# No meaning rests on colour alone: each state also has a mark or a word.
PLAIN = Style()
STRONG = Style(bold=True)
MUTED = Style(dim=True)
EMPHASIS = Style(italic=True)
STRUCK = Style(strike=True)
THOUGHT = MUTED + EMPHASIS

ACCENT = Style(color="cyan")
GOOD = Style(color="green")
BAD = Style(color="red")
WARNING = Style(color="yellow")
TINTS: dict[str | None, Style] = {"added": GOOD, "removed": BAD}  # For the lines of a diff.

KEYWORD = Style(color="magenta")
DEFINITION = Style(color="blue")

MATCH = Style(reverse=True)
CURRENT_MATCH = MATCH + WARNING + Style(bold=True, underline=True)

Spans = Sequence[Segment]
Band = Literal["prompt", "code", "added", "removed"]
Highlights = tuple[tuple[int, int, Style], ...]  # Ranges of characters, each with a style to add.

INDENT = "  "  # Marks stand in the first two columns and text after them.
MARGIN = (Segment(INDENT),)
DOT = Segment(" · ", MUTED)  # Between the parts of a line.
_MIN_WIDTH = 4

_HIDDEN = WARNING + MATCH


class Row(Struct, frozen=True, gc=False):
    body: Spans = ()
    margin: Spans = ()  # Marks, indentation and line numbers.
    joiner: str = "\n"  # What stood between the previous row and this one before wrapping.
    band: Band | None = None  # A faint background, from the margin's last span to the right edge.

    @property
    def spans(self) -> Spans:
        """The row for where no band can be drawn: a changed line's text takes the band's colour."""
        if tint := TINTS.get(self.band):
            return (*self.margin, *highlighted(self.body, ((0, len(text_of(self.body)), tint),)))
        return (*self.margin, *self.body)


class Block(Struct, frozen=True, kw_only=True):
    """A piece of a conversation. Any block is also a Rich renderable."""

    gap: bool = True  # Whether an empty row sets it apart from the block before.

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        """At least one row, none wider than `width`."""
        raise NotImplementedError

    @property
    def content(self) -> str:
        """The block's text, cheap and approximate: enough to search it and to guess its height."""
        return ""

    def estimate(self, width: int) -> int:
        content = self.content
        return self.gap + 1 + content.count("\n") + len(content) // (width + 1)

    def rows(self, width: int, expanded: bool = False) -> list[Row]:
        drawn = self.draw(width, expanded)
        return [self.gap_row(), *drawn] if self.gap else list(drawn)

    def gap_row(self) -> Row:
        return Row()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        return segments_of(self.draw(options.max_width, False))


def rows_of(blocks: Iterable[Block], width: int, expanded: bool = False, *, at_top: bool = True) -> list[Row]:
    """With `at_top` nothing stands above the first block, so its gap is left out."""
    rows: list[Row] = []
    for block in blocks:
        rows += block.draw(width, expanded) if at_top and not rows else block.rows(width, expanded)
    return rows


def segments_of(rows: Iterable[Row]) -> Iterator[Segment]:
    for row in rows:
        yield from row.spans
        yield Segment.line()


def literal(text: str, style: Style = PLAIN) -> Segment:
    """Untrusted text as a span, without control characters."""
    return Segment(printable(text).expandtabs(4), style)


def text_of(spans: Spans) -> str:
    return "".join([span.text for span in spans])


def width_of(spans: Spans) -> int:
    return cell_len(text_of(spans))


def highlighted(spans: Spans, highlights: Highlights) -> Spans:
    pieces, start = [], 0
    for text, style, _ in spans:
        end = start + len(text)
        edges = {edge for highlight in highlights for edge in highlight[:2] if start < edge < end}
        for left, right in pairwise(sorted({start, end, *edges})):
            added = [extra for first, stop, extra in highlights if first <= left < stop]
            pieces.append(Segment(text[left - start : right - start], Style.chain(style or PLAIN, *added)))
        start = end
    return pieces


def dotted(parts: Iterable[Spans]) -> Spans:
    return [span for part in parts if width_of(part) for span in (DOT, *part)][1:]


def dotted_rows(parts: Iterable[Spans], width: int, first: Spans = MARGIN) -> list[Row]:
    """Parts side by side, with dots between them. A line breaks between parts, never inside one."""
    room = width - len(INDENT)
    lines: list[Spans] = []
    for part in parts:
        if lines and width_of(longer := dotted([lines[-1], part])) <= room:
            lines[-1] = longer
        else:
            lines.append(clipped(part, room))
    return [Row(line, MARGIN if index else first) for index, line in enumerate(lines)]


def clipped(spans: Spans, width: int) -> Spans:
    """One line of at most `width` cells, which ends in an ellipsis if it was longer."""
    if width_of(spans) <= width:
        return spans
    return [*Segment.adjust_line_length(list(spans), max(width - 1, 0)), Segment("…", MUTED)]


def wrap(
    spans: Spans,
    width: int,
    first: Spans = (),
    rest: Spans | None = None,
    *,
    words: bool = True,
    band: Band | None = None,
) -> list[Row]:
    """Rows for `spans`: the first after the margin `first`, the others after `rest`, which is as wide.

    Lines break between words. Without `words` every space is kept, the one at a break on the next row.
    """
    indent = width_of(first)
    if rest is None:
        rest = (Segment(" " * indent),) if indent else ()
    room = max(width - indent, _MIN_WIDTH)
    text = text_of(spans)
    if "\n" not in text and cell_len(text) <= room:
        return [Row(spans, first, band=band)]

    rows: list[Row] = []
    index = span_start = previous_end = 0
    for start, end in _lines(text, room, words):
        body = []
        while index < len(spans) and span_start < end:
            span = spans[index]
            span_end = span_start + len(span.text)
            if piece := text[max(start, span_start) : min(end, span_end)]:
                body.append(Segment(piece, span.style))
            if span_end > end:
                break
            index, span_start = index + 1, span_end
        joiner = text[previous_end:start] if rows else "\n"
        rows.append(Row(body, rest if rows else first, joiner, band))
        previous_end = end
    return rows


def _lines(text: str, room: int, words: bool) -> Iterator[tuple[int, int]]:
    """Where each row starts and ends."""
    start = 0
    for line in text.split("\n"):
        stop = start + len(line)
        is_short = len(line) <= room and (line.isascii() or cell_len(line) <= room)
        while not is_short and (end := _fit(text, start, stop, room)) < stop:
            space = text.rfind(" ", start + (1 if words else room * 2 // 3), end + 1)
            # Scripts with wide characters have no spaces, and break anywhere.
            if space < 0 or (space < end and get_character_cell_size(text[end]) == 2):
                yield start, end
                start = end
            else:
                yield start, space
                start = space + 1 if words else space
        yield start, stop
        start = stop + 1


def _fit(text: str, start: int, stop: int, room: int) -> int:
    """The end of the longest piece of `text[start:stop]` that fits in `room` cells."""
    end = min(start + room, stop)
    if not text[start : end + 1].isascii():
        while end < stop and get_character_cell_size(text[end]) == 0:
            end += 1
        while (excess := cell_len(text[start:end]) - room) > 0:
            end -= (excess + 1) // 2
    return end


def revealed(text: str, style: Style = PLAIN) -> Spans:
    """`text` with its hidden characters escaped and highlighted."""
    return [Segment(run, _HIDDEN if is_hidden else style) for run, is_hidden in escaped_runs(text)]


def exact_line(line: str, style: Style = PLAIN) -> Spans:
    """Trailing spaces are marked too: after a backslash they change what a shell does."""
    text = line.rstrip(" ")
    return [*revealed(text, style), *([Segment(line[len(text) :], _HIDDEN)] if text != line else ())]


def exact_rows(text: str, width: int, prompt: str = "$ ") -> Iterator[Row]:
    # A wrapped line is marked, since in a command a real line break starts another command.
    wrapped = (Segment(INDENT), Segment("↪ ", MUTED))
    for index, line in enumerate(text.split("\n")):
        first = (Segment(INDENT), Segment(INDENT if index else prompt, MUTED))
        yield from wrap(exact_line(line), width, first, wrapped, words=False, band="code")
