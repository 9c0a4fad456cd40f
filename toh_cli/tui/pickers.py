"""Dialogs that choose from a list of options."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

from msgspec import Struct
from rich.segment import Segment

from toh_cli.render.rows import MUTED, Row
from toh_cli.tui.dialogs import Body, Dialog, Excerpt, Field, Layout, Option, OptionList, fuzzy_matcher
from toh_cli.tui.drawing import BLANK, TextBlock, filled, key_name, rule

T = TypeVar("T")

_LIST_ROWS = 11
_LIST_STEPS = {"up": -1, "ctrl+p": -1, "down": 1, "ctrl+n": 1, "pageup": -_LIST_ROWS, "pagedown": _LIST_ROWS}
_PREVIEW_ROWS = 9


class Checklist(Dialog[set[T]]):
    """Gives the values that are ticked."""

    def __init__(self, title: str, options: Sequence[Option[T]], ticked: set[T]) -> None:
        super().__init__(title)
        self.hints = {"↑↓": "move", "Space": "tick", "G": "group", "Enter": "confirm", "Esc": "back"}
        self._ticked = ticked
        self._list = OptionList(
            options, label=lambda each: f"[{'x' if each.value in ticked else ' '}] {each.label}"
        )

    def answers_to(self, key: str) -> bool:
        return key in ("space", "g")

    def press(self, key: str) -> bool:
        steps, selected = {"up": -1, "down": 1, "pageup": -10, "pagedown": 10}, self._list.selected
        if key in steps:
            self._list.move(steps[key])
        elif self.answers_to(key) and selected:
            group = (each for each in self._list.options if each.group == selected.group)
            values = {each.value for each in (group if key == "g" else [selected])}
            (self._ticked.difference_update if selected.value in self._ticked else self._ticked.update)(
                values
            )
        elif key == "enter":
            self.close(self._ticked)
        else:
            return super().press(key)
        return True

    def point_at(self, row: int) -> bool:
        """A click ticks, and does not confirm."""
        if self._list.point_at(row):
            self.press("space")
        return False

    def draw(self, width: int, height: int) -> Layout:
        return Layout(below=self._list.draw(width, max(height, 1)))


class KeyBinding(Struct, Generic[T], frozen=True):
    """What a key does to the selected option, which is None in an empty list. It may close the picker."""

    label: str
    run: Callable[[T | None], object]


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
        actions: Mapping[str, KeyBinding[T]] | None = None,
    ) -> None:
        super().__init__(title)
        self.field = Field(query, placeholder)
        self.query = query.strip()
        self.empty = empty
        self._body = Excerpt(body)
        self._extra = extra
        self._preview = preview
        self._on_point = on_point
        self._actions = actions or {}
        named = {key_name(key): action.label for key, action in self._actions.items()}
        self.hints = {"↑↓": "move", "Enter": "choose", **named, "Esc": "cancel"}
        self._list: OptionList[T] = OptionList()
        self._max_height = 1  # The list keeps its height as it narrows, so that the field stays in place.
        self._options = options
        self._filter(lambda option: option.current if start is None else option.value == start)

    @property
    def shown(self) -> Sequence[Option[T]]:
        return self._list.options

    def set_options(self, options: Sequence[Option[T]]) -> None:
        """The pointer stays on its option."""
        pointed = self._list.selected
        self._options = options
        self._filter(lambda option: option.value == pointed.value if pointed else option.current)
        self.redraw()

    def typed(self, text: str) -> None:
        self.query = text.strip()
        self._filter(lambda option: option.label == self.query if self.query else option.current)
        self._pointer_moved()

    def press(self, key: str) -> bool:
        pointed = self._list.selected
        if key in self._actions:
            self._actions[key].run(pointed.value if pointed else None)
        elif key in _LIST_STEPS:
            self._list.move(_LIST_STEPS[key])
            self._pointer_moved()
        elif key != "enter":
            return super().press(key)
        elif pointed:
            self.close(pointed.value)
        return True

    def point_at(self, row: int) -> bool:
        return self._list.point_at(row - 1)  # Under a rule.

    def draw(self, width: int, height: int) -> Layout:
        body = self._body.draw(width, height // 2)
        above = [*body, BLANK] if body else []
        room = height - len(above) - 1
        preview_rows = min(_PREVIEW_ROWS, room // 2) if self._preview else 0
        list_rows = max(min(self._max_height, _LIST_ROWS, room - preview_rows), 1)
        rows = self._list.draw(width, list_rows) or list(TextBlock(self.empty, MUTED).draw(width, False))
        count = f"{self._list.position + 1}/{len(self.shown)}" if self._list.height > list_rows else ""
        below = [rule(width, right=[Segment(count, MUTED)]), *filled(rows, list_rows)]
        if self._preview and preview_rows > 1:
            pointed = self._list.selected
            preview = self._preview(pointed.value, width)[: preview_rows - 1] if pointed else []
            below += [rule(width), *filled(preview, preview_rows - 1)]
        return Layout(above, below)

    def _filter(self, is_wanted: Callable[[Option[T]], bool]) -> None:
        shown = [*_matching(self._options, self.query), *(self._extra(self.query) if self.query else ())]
        self._list = OptionList(shown, next((at for at, option in enumerate(shown) if is_wanted(option)), 0))
        self._max_height = max(self._max_height, self._list.height)

    def _pointer_moved(self) -> None:
        if pointed := self._list.selected:
            self._on_point(pointed.value)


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
