"""Colour schemes, and the painting of rows in them.

Everything is drawn in the sixteen ANSI colours, and a theme says what those are.
"""

from collections.abc import Sequence

from rich.segment import Segment
from rich.style import Style
from rich.terminal_theme import TerminalTheme
from textual.color import Color
from textual.filter import LineFilter
from textual.strip import Strip
from textual.theme import BUILTIN_THEMES, Theme

from toh_cli.render.rows import Band, Highlights, Row, highlighted, width_of

_CUSTOM = (
    Theme(
        "auto",
        ansi=True,
        primary="ansi_cyan",
        success="ansi_green",
        warning="ansi_yellow",
        error="ansi_red",
        foreground="ansi_default",
        background="ansi_default",
        surface="ansi_default",
        panel="ansi_default",
        boost="ansi_default",
        variables=BUILTIN_THEMES["ansi-dark"].variables,
    ),
    Theme(
        "dark",
        primary="#5ccfe6",
        secondary="#82aaff",
        accent="#c79bf2",
        success="#8fd67a",
        warning="#f2c66d",
        error="#f7768e",
        foreground="#dde1e8",
        background="#15181e",
    ),
    Theme(
        "light",
        dark=False,
        primary="#00738c",
        secondary="#2457c5",
        accent="#8a3fc2",
        success="#1c7c34",
        warning="#9a6400",
        error="#c92a3a",
        foreground="#1f2430",
        background="#fcfcfa",
    ),
)
THEMES = BUILTIN_THEMES | {theme.name: theme for theme in _CUSTOM}

_GREEN, _RED = Color(46, 160, 67), Color(248, 81, 73)
_MAX_CACHED_STYLES = 2000  # Each link and each pixel of a preview is a style of its own.


def ansi_colours(theme: Theme) -> TerminalTheme:
    """Not for `auto`, which leaves them to the terminal."""
    wanted = (
        *(theme.background, theme.error, theme.success, theme.warning),
        *(theme.secondary, theme.accent, theme.primary, theme.foreground),
    )
    colours = [Color.parse(colour or theme.primary).rgb for colour in wanted]
    return TerminalTheme(colours[0], colours[-1], colours)


class Painter:
    """Bands are faint shades of `backdrop`, and are left out where that is unknown."""

    def __init__(
        self, base: Style, backdrop: Color | None, filters: Sequence[LineFilter], background: Color
    ) -> None:
        self._base = base
        self._bands = _shades_of(backdrop) if backdrop else {}
        self._filters = filters
        self._background = background
        self._styles: dict[tuple[Band | None, Style | None], Style | None] = {}

    def paint(self, row: Row, highlights: Highlights, text_width: int, width: int) -> Strip:
        spans = (*row.margin, *row.body) if self._bands else row.spans
        used = width_of(spans)
        band_start = max(len(row.margin) - 1, 0)
        if highlights:
            spans = highlighted(spans, highlights)
            band_start = len(highlighted(row.margin[:-1], highlights))
        segments = [
            Segment(span.text, self._style(row.band if index >= band_start else None, span.style))
            for index, span in enumerate(spans)
            if span.text
        ]
        if row.band and used < text_width:
            segments.append(Segment(" " * (text_width - used), self._style(row.band, None)))
            used = text_width
        if used < width:
            segments.append(Segment(" " * (width - used), self._style(None, None)))
        return Strip(segments, max(used, width)).crop(0, width)

    def _style(self, band: Band | None, style: Style | None) -> Style | None:
        """Filtering each style once costs far less than filtering each strip."""
        try:
            return self._styles[band, style]
        except KeyError:
            if len(self._styles) > _MAX_CACHED_STYLES:
                self._styles.clear()
        sample = [Segment(" ", self._base + (self._bands.get(band) if band else None) + style)]
        for line_filter in self._filters:
            sample = line_filter.apply(sample, self._background)
        return self._styles.setdefault((band, style), sample[0].style)


def _shades_of(backdrop: Color) -> dict[Band, Style]:
    ink = backdrop.get_contrast_text(1)
    shades: dict[Band, Color] = {
        "prompt": backdrop.blend(ink, 0.07),
        "code": backdrop.blend(ink, 0.035),
        "added": backdrop.blend(_GREEN, 0.16),
        "removed": backdrop.blend(_RED, 0.16),
    }
    return {band: Style(bgcolor=shade.rich_color) for band, shade in shades.items()}
