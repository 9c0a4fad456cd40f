"""A change to a file, as numbered lines."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from rich.segment import Segment

from toh_cli.core.messages import FileChange
from toh_cli.core.text import common_ends, one_line, visible
from toh_cli.render.markdown.blocks import highlight
from toh_cli.render.rows import (
    BAD,
    GOOD,
    MARGIN,
    MUTED,
    STRONG,
    TINTS,
    Band,
    Block,
    Row,
    Spans,
    highlighted,
    literal,
    revealed,
    text_of,
    wrap,
)

_HUNK = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)")
_BANDS: dict[str, Band | None] = {"+": "added", "-": "removed", " ": None}
_MAX_HIGHLIGHT_LENGTH = 20_000  # Characters. Lexing more at once would stall the screen.


class DiffLine(NamedTuple):
    sign: str  # "+", "-", " ", or "" for a note
    number: int  # In the old file for a removed line, otherwise in the new file.
    text: str
    counterpart: str | None = None  # The text that it replaces or is replaced by.


BETWEEN_HUNKS = DiffLine("", 0, "⋮")


class Diff(Block, frozen=True):
    change: FileChange
    has_heading: bool = False

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        change, rows = self.change, []
        if self.has_heading:
            path = Segment(one_line(change.path, 500), STRONG)
            rows = wrap([path, Segment("  "), *change_counts(change.added, change.removed)], width, MARGIN)
        return [*rows, *diff_rows(change, width)] or [Row()]


def change_counts(added: int, removed: int) -> Spans:
    return (
        Segment(f"+{added:,}", GOOD if added else MUTED),
        Segment(f" -{removed:,}", BAD if removed else MUTED),
    )


def total_counts(changes: Sequence[FileChange]) -> Spans:
    return change_counts(sum(each.added for each in changes), sum(each.removed for each in changes))


def diff_rows(change: FileChange, width: int, *, is_exact: bool = False) -> Iterator[Row]:
    layout = DiffLayout(change, is_exact=is_exact, has_colours=len(change.diff) <= _MAX_HIGHLIGHT_LENGTH)
    for line in layout.lines:
        yield from layout.rows(line, width)


class DiffLayout:
    """Draws a diff a line at a time. With `is_exact`, hidden characters are shown and not dropped."""

    def __init__(self, change: FileChange, *, is_exact: bool, has_colours: bool = True) -> None:
        self.lines = list(_paired(_parse(change.diff)))
        self._digits = len(str(max((line.number for line in self.lines), default=0)))
        self._language = change.path.rpartition(".")[2] if has_colours else ""
        self._is_exact = is_exact

    def rows(self, line: DiffLine, width: int) -> list[Row]:
        if not line.sign:
            return wrap([literal(line.text, MUTED)], width, [*MARGIN, Segment(" " * self._digits)])
        spans, band = self._spans(line.text), _BANDS[line.sign]
        if line.counterpart is not None:
            start, end = _changed_part(text_of(spans), text_of(self._spans(line.counterpart)))
            spans = highlighted(spans, ((start, end, STRONG),))
        gutter = Segment(f" {line.number:>{self._digits}} {line.sign} ", TINTS.get(band, MUTED))
        blank = Segment(" " * len(gutter.text))
        return wrap(spans, width, (*MARGIN, gutter), (*MARGIN, blank), words=False, band=band)

    def _spans(self, text: str) -> Spans:
        if self._is_exact and visible(text := text.expandtabs(4)) != text:
            return revealed(text)
        return highlight(literal(text).text, self._language if len(text) <= _MAX_HIGHLIGHT_LENGTH else "")


def _parse(diff: str) -> Iterator[DiffLine]:
    old = new = 1
    for index, line in enumerate(diff.removesuffix("\n").split("\n") if diff else ()):
        if (sign := line[:1]) in _BANDS:
            yield DiffLine(sign, old if sign == "-" else new, line[1:].removesuffix("\r"))
            old, new = old + (sign != "+"), new + (sign != "-")
        elif hunk := _HUNK.match(line):
            old, new = int(hunk[1]), int(hunk[2])
            if index:
                yield BETWEEN_HUNKS
        else:
            yield DiffLine("", 0, line)


def _paired(lines: Iterable[DiffLine]) -> Iterator[DiffLine]:
    """Set each line's `counterpart` where lines were replaced one for one."""
    for changed, group in groupby(lines, key=lambda line: line.sign in ("+", "-")):
        run = list(group)
        half = len(run) // 2
        if changed and [line.sign for line in run] == ["-"] * half + ["+"] * half:
            run = [DiffLine(*line[:3], run[index - half].text) for index, line in enumerate(run)]
        yield from run


def _changed_part(text: str, other: str) -> tuple[int, int]:
    """Where `text` differs from `other`; nowhere when they have too little in common for it to help."""
    start, same_end = common_ends(text, other)
    end = len(text) - same_end
    return (start, end) if end - start < 0.7 * len(text.strip()) else (0, 0)
