"""Lists of options, and the dialogs that choose from them."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Generic, TypeVar

from msgspec import Struct
from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style

from toh_cli.core.text import exact_start
from toh_cli.render.rows import GOOD, INDENT, MUTED, PLAIN, STRONG, Row, Spans, width_of
from toh_cli.tui.dialogs import Body, Dialog, Field, Layout
from toh_cli.tui.drawing import (
    BLANK,
    TextBlock,
    choice_style,
    filled,
    line,
    padded,
    phrase,
    pointer,
    rule,
    spread,
)

T = TypeVar("T")
Name = TypeVar("Name", bound=str)

_LIST_ROWS = 11
_PREVIEW_ROWS = 9


class Option(Struct, Generic[T], frozen=True):
    value: T
    label: str
    detail: str = ""  # Dimmed, in a column after the labels.
    note: str = ""  # Dimmed, at the right edge.
    group: str = ""  # The heading over its run of options.
    keywords: str = ""  # Searched, but not shown.
    current: bool = False  # Has a check mark, and is selected at first.
    is_exact: bool = False  # Whether the label keeps its spaces, as a command must.
    note_style: Style = MUTED

    def aside(self, width: int) -> Spans:
        """What stands at the right edge of a row this wide."""
        return [phrase(self.note, self.note_style)]


class OptionList(Generic[T]):
    def __init__(
        self,
        options: Sequence[Option[T]] = (),
        position: int = 0,
        label: Callable[[Option[T]], str] = lambda option: option.label,
    ) -> None:
        self.options = options
        self._label = label
        self.position = position
        self._top = 0
        self._lines: list[int | str] = []  # An option's index, or a heading.
        self._drawn: list[int | str] = []
        for index, option in enumerate(options):
            if option.group and (not index or options[index - 1].group != option.group):
                self._lines.append(option.group)
            self._lines.append(index)
        self._label_width = max((cell_len(label(each)) + 2 * each.current for each in options), default=0)

    @property
    def selected(self) -> Option[T] | None:
        return self.options[self.position] if self.options else None

    @property
    def height(self) -> int:
        return len(self._lines)

    def move(self, steps: int) -> None:
        """A single step goes round the ends, and a longer one stops at them."""
        if count := len(self.options):
            moved = self.position + steps
            self.position = moved % count if abs(steps) == 1 else max(0, min(moved, count - 1))

    def point_at(self, row: int) -> bool:
        """False if no option was drawn in that row."""
        if 0 <= row < len(self._drawn) and isinstance(index := self._drawn[row], int):
            self.position = index
            return True
        return False

    def draw(self, width: int, height: int) -> list[Row]:
        if not self.options:
            return []
        pointed = self._lines.index(self.position)
        self._top = max(min(self._top, pointed - 1, self.height - height), pointed - height + 1, 0)
        self._drawn = self._lines[self._top : self._top + height]
        return [self._row(entry, width) for entry in self._drawn]

    def _row(self, index: int | str, width: int) -> Row:
        if isinstance(index, str):
            return line([phrase(index, MUTED + STRONG)], width)
        option, pointed = self.options[index], index == self.position
        label, style = self._label(option), choice_style(pointed)
        left = [Segment(exact_start(label, width), style) if option.is_exact else phrase(label, style)]
        if option.current:
            left.append(Segment(" ✓", GOOD))
        if option.detail:
            column = max(min(self._label_width, width * 2 // 5), width_of(left))
            detail = phrase(option.detail, PLAIN if pointed else MUTED)
            left = [*padded(left, column), Segment(INDENT), detail]
        return line(spread(left, option.aside(width), width - len(INDENT)), width, pointer(pointed))


class Checklist(Dialog[set[T]]):
    """Gives the values that are ticked."""

    def __init__(self, title: str, options: Sequence[Option[T]], ticked: set[T]) -> None:
        super().__init__(title)
        self._ticked = ticked
        self._list = OptionList(
            options, label=lambda each: f"[{'x' if each.value in ticked else ' '}] {each.label}"
        )
        self.hints = {"↑↓": "move", "Space": "tick", "G": "group", "Enter": "confirm", "Esc": "back"}
        self.keys |= {
            "space": self._tick,
            "g": partial(self._tick, True),
            "enter": partial(self.close, ticked),
        }
        self.bind_steps("up", "down", self._list.move)
        self.bind_steps("pageup", "pagedown", self._list.move, _LIST_ROWS)

    def point_at(self, row: int) -> bool:
        """A click ticks, and does not confirm."""
        if self._list.point_at(row):
            self._tick()
        return False

    def draw(self, width: int, height: int) -> Layout:
        return Layout(below=self._list.draw(width, height))

    def _tick(self, whole_group: bool = False) -> None:
        if selected := self._list.selected:
            group = {each.value for each in self._list.options if each.group == selected.group}
            toggle = self._ticked.difference_update if selected.value in self._ticked else self._ticked.update
            toggle(group if whole_group else {selected.value})


class Picker(Dialog[T]):
    """It opens at `start`, else at the current option.

    `extra` adds options for the typed text, such as that text itself. `preview` draws the selected option.
    """

    def __init__(
        self,
        title: str,
        options: Sequence[Option[T]],
        *,
        body: Body = (),
        start: T | None = None,
        query: str = "",
        placeholder: str = "Type to search",
        empty: str = "Nothing matches.",
        extra: Callable[[str], Sequence[Option[T]]] = lambda query: (),
        preview: Callable[[T, int], Sequence[Row]] | None = None,
        on_point: Callable[[T], object] = lambda value: None,
    ) -> None:
        super().__init__(title, body)
        self.field = Field(query, placeholder)
        self.query, self.empty = query.strip(), empty
        self.hints = {"↑↓": "move", "Enter": "choose", "Esc": "cancel"}
        self.keys["enter"] = lambda: self.close(self._list.selected.value) if self._list.selected else None
        self.bind_steps("up", "down", self._move)
        self.bind_steps("ctrl+p", "ctrl+n", self._move)
        self.bind_steps("pageup", "pagedown", self._move, _LIST_ROWS)
        self._extra, self._preview, self._on_point = extra, preview, on_point
        self._max_height = 1  # The list keeps its height as it narrows, so that the field stays in place.
        self.set_options(options, start)

    @property
    def shown(self) -> Sequence[Option[T]]:
        return self._list.options

    @property
    def pointed(self) -> T | None:
        return self._list.selected.value if self._list.selected else None

    def set_options(self, options: Sequence[Option[T]], start: T | None) -> None:
        self._options = options
        self._filter(lambda option: option.current if start is None else option.value == start)
        self.redraw()

    def typed(self, text: str) -> None:
        self.query = text.strip()
        self._filter(lambda option: option.label == self.query if self.query else option.current)
        self._move(0)

    def point_at(self, row: int) -> bool:
        return self._list.point_at(row - 1)  # Under a rule.

    def draw(self, width: int, height: int) -> Layout:
        body = self.body.draw(width, height // 2)
        above = [*body, BLANK] if body else []
        room = height - len(above) - 1
        preview_rows = min(_PREVIEW_ROWS, room // 2) if self._preview else 0
        list_rows = max(min(self._max_height, _LIST_ROWS, room - preview_rows), 1)
        rows = self._list.draw(width, list_rows) or list(TextBlock(self.empty, MUTED).draw(width, False))
        count = f"{self._list.position + 1}/{len(self.shown)}" if self._list.height > list_rows else ""
        below = [rule(width, right=[Segment(count, MUTED)]), *filled(rows, list_rows)]
        if self._preview and preview_rows > 1:
            preview = [] if self.pointed is None else self._preview(self.pointed, width)[: preview_rows - 1]
            below += [rule(width), *filled(preview, preview_rows - 1)]
        return Layout(above, below)

    def _filter(self, is_wanted: Callable[[Option[T]], bool]) -> None:
        shown = [*_matching(self._options, self.query), *(self._extra(self.query) if self.query else ())]
        self._list: OptionList[T] = OptionList(
            shown, next((at for at, option in enumerate(shown) if is_wanted(option)), 0)
        )
        self._max_height = max(self._max_height, self._list.height)

    def _move(self, steps: int) -> None:
        self._list.move(steps)
        if self.pointed is not None:
            self._on_point(self.pointed)


def named_options(descriptions: Mapping[Name, str], current: str) -> list[Option[Name]]:
    return [Option(name, name, text, current=name == current) for name, text in descriptions.items()]


def fuzzy_matcher(letters: str) -> Callable[[str], object]:
    """A test of whether a text contains `letters` in order, which takes one pass over the text."""
    return re.compile("".join(f"[^{letter}]*+{letter}" for letter in map(re.escape, letters))).match


def _matching(options: Sequence[Option[T]], query: str) -> list[Option[T]]:
    """Those that contain every word of the query or, if none does, whose label matches it fuzzily."""
    query = query.casefold()
    words = query.split()
    found = [
        option
        for option in options
        if (text := f"{option.group}/{option.label} {option.detail} {option.keywords}".casefold())
        and all(word in text for word in words)
    ]
    if not found:
        fuzzy_match = fuzzy_matcher("".join(words))
        return [option for option in options if fuzzy_match(option.label.casefold())]
    groups = {group: rank for rank, group in enumerate(dict.fromkeys(option.group for option in found))}
    return sorted(found, key=lambda option: (groups[option.group], query not in option.label.casefold()))
