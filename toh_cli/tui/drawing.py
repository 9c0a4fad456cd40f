"""The pieces from which everything under the transcript is drawn. All text is taken literally."""

import time
from collections.abc import Iterable, Mapping, Sequence

from rich.segment import Segment
from rich.style import Style

from toh_cli.core import __version__
from toh_cli.core.text import one_line
from toh_cli.render.rows import (
    ACCENT,
    INDENT,
    MARGIN,
    MUTED,
    PLAIN,
    STRONG,
    Block,
    Row,
    Spans,
    clipped,
    dotted_rows,
    literal,
    width_of,
    wrap,
)

BLANK = Row()
FRAME_SECONDS = 0.2  # Each repaint costs as much as a hundred deltas.
_SPINNER = "⠋⠙⠸⠴⠦⠇"
PROMPT_MARK = (Segment("› ", ACCENT + STRONG),)
IDLE_PROMPT = "Ask, or describe a change"
_KEY_NAMES = {"escape": "Esc", "pageup": "PgUp", "pagedown": "PgDn", "up": "↑", "down": "↓"}
_MAX_PHRASE_LENGTH = 500
_LOGO = ("▄█▄ ▄▄▄ █▄▄", " █▄ █▄█ █ █")
_FIRST_KEYS = {"/": "commands", "@": "files", "!": "shell", "Ctrl+J": "new line", "?": "all keys"}


class TextBlock(Block, frozen=True):
    content: str
    style: Style = PLAIN

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        return wrap([literal(self.content, self.style)], width, MARGIN)


class Listing(Block, frozen=True):
    """Terms with their meanings beside them, under an optional heading."""

    entries: Sequence[tuple[str, str]]
    heading: str = ""

    @property
    def content(self) -> str:
        return "\n".join([self.heading, *map(" ".join, self.entries)]).strip()

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        if self.heading or not self.entries:
            yield from wrap([literal(self.heading, STRONG)], width, MARGIN)
        terms = [[phrase(term, ACCENT)] for term, _ in self.entries]
        column = min(max(map(width_of, terms), default=0), width // 2)
        for term, (_, meaning) in zip(terms, self.entries, strict=True):
            yield from wrap([literal(meaning)], width, [*MARGIN, *padded(term, column), Segment(INDENT)])


class Welcome(Block, frozen=True):
    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        name = [Segment("toh", STRONG), Segment(f" {__version__}", MUTED)]
        beside = (name, [Segment("A coding agent for the terminal", MUTED)])
        for mark, words in zip(_LOGO, beside, strict=True):
            yield line([Segment(f"{mark}   ", ACCENT), *words], width)
        yield BLANK
        yield from hint_rows(_FIRST_KEYS, width)


def phrase(text: str, style: Style = PLAIN) -> Segment:
    """Outside text as a span that stays on one line."""
    return Segment(one_line(text, _MAX_PHRASE_LENGTH), style)


def padded(spans: Spans, width: int) -> Spans:
    spans = clipped(spans, width)
    return [*spans, Segment(" " * (width - width_of(spans)))]


def filled(rows: Sequence[Row], height: int) -> list[Row]:
    return [*rows, *[BLANK] * (height - len(rows))]


def spread(left: Spans, right: Spans, width: int) -> Spans:
    """`left` and `right` at the two ends of a line. `left` gives way first."""
    if not width_of(right):
        return clipped(left, width)
    right = clipped(right, width * 3 // 4)
    return [*padded(left, width - width_of(right) - len(INDENT)), Segment(INDENT), *right]


def line(spans: Spans, width: int, margin: Spans = MARGIN) -> Row:
    return Row(clipped(spans, width - len(INDENT)), margin)


def pointer(is_pointed: bool) -> Spans:
    """The margin of a choice."""
    return (Segment("❯ ", ACCENT + STRONG),) if is_pointed else MARGIN


def choice_style(is_pointed: bool) -> Style:
    return ACCENT + STRONG if is_pointed else PLAIN


def spinner() -> Segment:
    return Segment(_SPINNER[int(time.monotonic() / FRAME_SECONDS) % len(_SPINNER)] + " ", ACCENT)


def rule(width: int, left: Spans = (), right: Spans = (), style: Style = MUTED) -> Row:
    start = [Segment("─ ", style), *clipped(left, width - 5), Segment(" ")] if width_of(left) else []
    room = width - width_of(start) - 5
    end = [Segment(" "), *clipped(right, room), Segment(" ─", style)] if width_of(right) and room > 8 else []
    return Row([*start, Segment("─" * (width - width_of(start) - width_of(end)), style), *end])


def key_name(key: str) -> str:
    """`ctrl+r` as `Ctrl+R`. A plain letter stays as it is typed."""
    return key if len(key) == 1 else "+".join(_KEY_NAMES.get(part, part.title()) for part in key.split("+"))


def hint_rows(hints: Mapping[str, str], width: int) -> list[Row]:
    """What each key does, on as few lines as hold them."""
    return dotted_rows(
        ([Segment(f"{key} "), phrase(meaning, MUTED)] for key, meaning in hints.items()), width
    )
