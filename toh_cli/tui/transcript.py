"""The transcript widget: scrolling, selection, find and folding.

Events only join a buffer, which a timer empties into the document. Only rows that changed are painted.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from rich.segment import Segment
from textual import events
from textual.color import Color
from textual.geometry import Region, Size
from textual.reactive import var
from textual.scroll_view import ScrollView
from textual.selection import Selection
from textual.strip import Strip
from textual.widget import Widget

from toh_cli.core.events import Event, TurnResult
from toh_cli.core.messages import UserMessage
from toh_cli.render.feed import FrameThrottle
from toh_cli.render.notices import ImageBlock, NoticeBlock, user_blocks
from toh_cli.render.rows import CURRENT_MATCH, MATCH, Block, Highlights, Row
from toh_cli.tui.document import (
    START,
    BlockEntry,
    Document,
    Finder,
    PositionedRow,
    SearchHit,
    Viewport,
    selected_text,
)
from toh_cli.tui.themes import Painter

_RIGHT_MARGIN = 2  # A space and the scrollbar, kept while that is hidden so that nothing rewraps.
_WHEEL_ROWS = 3
_BLANK = Row()


class _Painted(NamedTuple):
    row: Row  # Held so that its id is not used again.
    highlights: Highlights
    strip: Strip


class Transcript(ScrollView, can_focus=False):
    """It draws its own rows edge to edge, so give it a margin rather than padding or a border."""

    # The scrollbar is removed, and not made invisible. For an invisible one Textual lays the screen out
    # again without painting it, and then finds nothing to paint when the layout really changes.
    DEFAULT_CSS = """
    Transcript {
        height: 1fr;
        overflow: hidden hidden;
        scrollbar-size-vertical: 1;
        &.-scrolled { overflow-y: scroll; }
    }
    """

    has_unseen_output = var(False, init=False)  # It came while the view was scrolled up.

    def __init__(self, document: Document) -> None:
        super().__init__()
        self._throttle = FrameThrottle(self.flush)
        self._terminal_background: Color | None = None
        self._painter: Painter | None = None
        self._painted: list[_Painted] = []
        self.load(document)

    def load(self, document: Document) -> None:
        """Show another conversation in place of everything."""
        self._document, self._viewport = document, Viewport(document)
        self._finder: Finder | None = None
        self._lines: list[PositionedRow] = []
        self._previewed: set[int] = set()
        self._drawn_size = Size()
        self._draw()

    def show(self, event: Event) -> None:
        """Cheap enough to call for every token."""
        self._document.feed.show(event)
        if type(event) is TurnResult:
            self._document.fold(() if self.following else {line.position.key for line in self._lines})
        self._throttle.request()

    def add_user(self, message: UserMessage) -> None:
        self._viewport.top = None
        self._document.feed.add(*user_blocks(message))
        self.flush()

    def add_note(self, note: Block | str) -> None:
        """Add something from toh itself. A string is shown as it is."""
        self._document.feed.add(NoticeBlock(note) if isinstance(note, str) else note)
        self.flush()

    def flush(self) -> None:
        """Draw what has been buffered, without waiting for the next frame."""
        self._document.update()
        self.has_unseen_output = not self.following
        self._draw()

    @property
    def following(self) -> bool:
        return self._viewport.top is None

    def follow(self) -> None:
        """Go to the end and stay there."""
        self._viewport.top = None
        self._draw()

    def scroll_to_start(self) -> None:
        self._viewport.top = START
        self._draw()

    def scroll_rows(self, rows: int) -> None:
        """Scroll down, or up for a negative number."""
        self._viewport.scroll(rows)
        self._draw()

    def scroll_pages(self, pages: int) -> None:
        self.scroll_rows(pages * max(self._viewport.height - 2, 1))

    def toggle_expanded(self) -> None:
        """Unfold all reasoning, output and diffs, or fold them again."""
        self._document.toggle_all()
        self._after_relayout()

    def shade_from(self, terminal_background: Color) -> None:
        """Draw bands in the terminal's own colours too."""
        self._terminal_background = terminal_background
        self.notify_style_update()

    def paint(self, row: Row, width: int) -> Strip:
        """A row of another widget, with the same bands."""
        return (self._painter or self._new_painter()).paint(row, (), width, width)

    def find(self, query: str) -> int:
        """Show the nearest match upwards, and count them all. An empty query ends the search."""
        if self._finder and query:
            self._finder.refold()
        self._finder = Finder(self._document, query) if query else None
        return self._finder.count() if self.find_next() and self._finder else 0

    def find_next(self, backwards: bool = True) -> bool:
        match = None
        if self._finder and self._lines:
            bottom = SearchHit(self._lines[-1].position, self._document.width)
            if match := self._finder.step(self._finder.current or bottom, backwards):
                self._viewport.reveal(match.position)
        self._draw()
        return match is not None

    @property
    def allow_vertical_scroll(self) -> bool:
        return True  # A selection that reaches an edge scrolls, also while there is no scrollbar.

    def render_lines(self, crop: Region) -> list[Strip]:
        # The base class would pad, filter and copy every row again for each frame.
        if self._painter is None or self._drawn_size != self.size:
            self._lay_out()
            self.call_next(self.refresh)  # Any row can have changed, and this paint may cover only some.
        return [painted.strip.crop(crop.x, crop.right) for painted in self._painted[crop.y : crop.bottom]]

    def render_line(self, y: int) -> Strip:
        """Textual calls this only to learn which character is under the mouse."""
        if not self._lines:
            return Strip.blank(self.size.width)
        line = self._lines[min(y, len(self._lines) - 1)]
        # An empty row needs a character to carry its offset.
        return Strip([*line.row.spans, Segment(" ")]).apply_offsets(0, line.position.y)

    def get_selection(self, selection: Selection) -> tuple[str, str]:
        return selected_text(self._document, selection), "\n"

    def selection_updated(self, selection: Selection | None) -> None:
        self._draw()

    def text_select_all(self) -> None:
        """A double click selects nothing, where it would select the whole conversation."""

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._painter = None
        self.refresh()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        """The scrollbar was dragged, or a selection has reached an edge."""
        rows = round(new_value) - round(old_value)
        if abs(rows) > self._viewport.height:
            self._viewport.jump(round(new_value))
        elif rows:
            self._viewport.scroll(rows)
        if rows and (new_value == 0 or new_value == self.max_scroll_y):
            self._viewport.top = None if new_value else START
        self._draw()

    def on_unmount(self) -> None:
        self._throttle.cancel()

    def on_resize(self) -> None:
        self._draw()

    def on_mouse_down(self) -> None:
        self._sync_scrollbar()  # Textual scrolls during a drag only if it sees room to.

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        event.prevent_default().stop()
        self.scroll_rows(-_WHEEL_ROWS)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        event.prevent_default().stop()
        self.scroll_rows(_WHEEL_ROWS)

    def on_click(self, event: events.Click) -> None:
        event.prevent_default()
        if event.widget is not self or self.text_selection or event.y >= len(self._lines):
            return
        entry = self._document.entry_at(self._lines[event.y].position)
        self._viewport.toggle(entry)
        self._draw()

    def _after_relayout(self) -> None:
        """Rows have new numbers, so a selection or a current match would point at other text."""
        if self._finder:
            self._finder.current = None
        if self.text_selection:
            self.screen.clear_selection()
        self._draw()

    def _draw(self) -> None:
        if not self.is_mounted or not self.size:
            return
        before = self._painted
        self._lay_out()
        changed = [y for y, now in enumerate(self._painted) if y >= len(before) or before[y] is not now]
        if changed:
            self.refresh(Region(0, changed[0], self.size.width, changed[-1] - changed[0] + 1))
        if self.has_class("-scrolled") == self.following:
            self.toggle_class("-scrolled")
            self.refresh(layout=True)
        if self.following:
            self.has_unseen_output = False
        else:
            self._sync_scrollbar()

    def _lay_out(self) -> None:
        size = self.size
        if self._painter is None or size.width != self._drawn_size.width:
            self._painter, self._painted = self._new_painter(), []
        if size.width != self._drawn_size.width:
            self.call_next(self._after_relayout)
        self._viewport.resize(size.width - _RIGHT_MARGIN, size.height)
        self._drawn_size, self._lines = size, self._viewport.lines()

        known = {id(painted.row): painted for painted in self._painted}
        rows = [*self._highlighted_rows(), *[(_BLANK, ())] * (size.height - len(self._lines))]
        self._painted = []
        for row, highlights in rows:
            painted = known.get(id(row))
            if painted is None or painted.highlights != highlights:
                strip = self._painter.paint(row, highlights, self._document.width, size.width)
                painted = known[id(row)] = _Painted(row, highlights, strip)
            self._painted.append(painted)

    def _highlighted_rows(self) -> Iterator[tuple[Row, Highlights]]:
        selection, finder = self.text_selection, self._finder
        for key, group in groupby(self._lines, key=lambda line: line.position.key):
            entry = self._document.entries[self._document.index_of(key)]
            self._load_preview(entry)
            found = finder.pieces(key, self._document.rows(entry)) if finder else {}
            for line in group:
                highlights: Highlights = ()
                if finder:
                    highlights += tuple(
                        (start, end, CURRENT_MATCH if match == finder.current else MATCH)
                        for start, end, match in found.get(line.position.row, ())
                    )
                if selection and (selected := line.selected_range(selection)):
                    highlights += ((*selected, MATCH),)
                yield line.row, highlights

    def _load_preview(self, entry: BlockEntry) -> None:
        async def load(picture: ImageBlock) -> None:
            document = self._document
            document.replace(entry, await picture.with_preview())
            self._draw()

        if isinstance(entry.block, ImageBlock) and entry.key not in self._previewed and not self.app.no_color:
            self._previewed.add(entry.key)
            self.run_worker(load(entry.block))

    def _new_painter(self) -> Painter:
        background = self.background_colors[1]
        backdrop = self._terminal_background if self.app.native_ansi_color else background
        if self.app.no_color:
            backdrop = None
        return Painter(self.rich_style, backdrop, self.get_line_filters(), background)

    def _sync_scrollbar(self) -> None:
        """Tell Textual where the view is, without the screen layout that a new virtual size sets off."""
        above, total = self._viewport.extent()
        self.set_reactive(Widget.virtual_size, Size(self._document.width, total))
        self.set_reactive(Widget.scroll_y, above + self.scroll_y - round(self.scroll_y))
        self.set_reactive(Widget.scroll_target_y, above)
        if not self.following:
            bar = self.vertical_scrollbar
            bar.window_size, bar.window_virtual_size, bar.position = self._viewport.height, total, above
