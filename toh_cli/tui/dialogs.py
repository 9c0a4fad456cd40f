"""Dialogs, which take the editor's place. Each is a plain object that takes keys and draws rows."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple, Self, TypeVar

from msgspec import Struct
from rich.segment import Segment

from toh_cli.core.errors import TohError
from toh_cli.core.text import plural
from toh_cli.render.approval import EnterDelay, answer_key
from toh_cli.render.rows import ACCENT, BAD, MUTED, WARNING, Block, Row, literal, rows_of, wrap
from toh_cli.tui.drawing import BLANK, TextBlock, choice_style, key_name, line, pointer, spinner

T = TypeVar("T")
Body = Sequence[Block | str]


class Field(NamedTuple):
    """The dialog's text input, as it starts."""

    text: str = ""
    placeholder: str = ""
    secret: bool = False


class Layout(NamedTuple):
    above: Sequence[Row] = ()  # Before the field, if there is one.
    below: Sequence[Row] = ()


class Excerpt:
    """As much of a dialog's body as fits. It says how much it leaves out, and scrolls."""

    def __init__(self, body: Body) -> None:
        self.replace(body)
        self._rows: list[Row] = []
        self._top, self._page = 0, 1

    def replace(self, body: Body) -> None:
        """Show another body from the same row on."""
        self._blocks = [TextBlock(part) if isinstance(part, str) else part for part in body]
        self._width = 0

    def scroll(self, rows: int = 0, pages: int = 0) -> bool:
        """False if all of it is in view."""
        self._top = max(0, min(self._top + rows + pages * self._page, len(self._rows) - self._page))
        return len(self._rows) > self._page

    def draw(self, width: int, height: int) -> list[Row]:
        if width != self._width:
            self._rows, self._width = rows_of(self._blocks, width, expanded=True), width
        self._page = len(self._rows) if len(self._rows) <= height else max(height - 1, 1)
        if not self.scroll():
            return [*self._rows]
        left = len(self._rows) - self._top - self._page
        above = f"↑ {plural(self._top, 'line')} above (PgUp)" if self._top else ""
        below = f"↓ {plural(left, 'more line')} (PgDn)" if left else ""
        shown = self._rows[self._top : self._top + self._page]
        return [*shown, line([Segment(f"{above}  {below}".strip(), WARNING)], width)]


class Dialog(Generic[T]):
    """`await view.open(dialog)` gives what it was closed with: None if the user backed out."""

    field: Field | None = None
    is_animated = False  # Whether time alone changes what it shows.

    def __init__(self, title: str, body: Body = ()) -> None:
        self.title, self.body = title, Excerpt(body)
        self.hints = {"Esc": "cancel"}
        self.answer: asyncio.Future[T | None] = asyncio.get_running_loop().create_future()
        self.redraw: Callable[[], None] = lambda: None  # For changes that no key caused.
        # An action that returns False leaves its key to the field or the transcript.
        self.keys: dict[str, Callable[[], object]] = {"escape": self.close, "ctrl+c": self.close}
        self.bind_steps("shift+up", "shift+down", self.body.scroll)
        self.bind_steps("pageup", "pagedown", partial(self.body.scroll, 0))

    def bind_steps(self, back: str, forward: str, move: Callable[[int], object], size: int = 1) -> None:
        self.keys |= {back: partial(move, -size), forward: partial(move, size)}

    def close(self, answer: T | None = None) -> None:
        if not self.answer.done():
            self.answer.set_result(answer)

    def reopened(self) -> Self:
        """Itself, ready for another answer."""
        self.answer = asyncio.get_running_loop().create_future()
        return self

    def press(self, key: str) -> bool:
        """Whether it has taken the key."""
        return key in self.keys and self.keys[key]() is not False

    def point_at(self, row: int) -> bool:
        """Move the pointer to what was drawn in that row of `Layout.below`. False if that is no answer."""
        return False

    def click(self, column: int, row: int, count: int) -> None:
        # Half of a double click must not answer the dialog that its first half has opened.
        if self.point_at(row) and count == 1:
            self.press("enter")

    def wheel(self, column: int, row: int, direction: str) -> bool:
        """Scroll "up" or "down". False if there is nothing to scroll."""
        return self.press(f"shift+{direction}")

    def typed(self, text: str) -> None:
        """The field now holds `text`."""

    def draw(self, width: int, height: int) -> Layout:
        """At most `height` rows in all."""
        return Layout(self.body.draw(width, height))

    def _under_body(self, rows: Sequence[Row], width: int, height: int) -> Layout:
        body = self.body.draw(width, height - len(rows) - 1)
        return Layout([*body, BLANK] if body else [], rows)


class Pager(Dialog[None]):
    def __init__(self, title: str, body: Body) -> None:
        super().__init__(title, body)
        self.hints = {"Esc": "close"}
        self.bind_steps("up", "down", self.body.scroll)
        self.bind_steps("home", "end", self.body.scroll, sys.maxsize)
        self.keys |= dict.fromkeys(("enter", "q", "question_mark"), self.close)
        self.keys["space"] = self.keys["pagedown"]


class Waiting(Dialog[None]):
    is_animated = True

    def __init__(self, label: str) -> None:
        super().__init__("")
        self._label = label

    def draw(self, width: int, height: int) -> Layout:
        return Layout(wrap([literal(self._label)], width, [spinner()])[:height])


class TextPrompt(Dialog[str]):
    """Gives the text, stripped. If `check` raises a TohError, that is shown and the prompt stays."""

    def __init__(
        self,
        title: str,
        body: Body = (),
        *,
        text: str = "",
        placeholder: str = "",
        secret: bool = False,
        check: Callable[[str], object] = str,
    ) -> None:
        super().__init__(title, body)
        self.field = Field(text, placeholder, secret)
        self.hints = {"Enter": "confirm", "Esc": "cancel"}
        self.keys["enter"] = self._confirm
        self._check = check
        self.typed(text)

    def typed(self, text: str) -> None:
        self._text, self._messages = text.strip(), list[Block]()

    def draw(self, width: int, height: int) -> Layout:
        return self._under_body(rows_of(self._messages, width), width, height)

    def _confirm(self) -> None:
        try:
            self._check(self._text)
        except TohError as error:
            self._messages = [
                TextBlock(error.message, BAD),
                TextBlock(error.hint.for_chat(), MUTED, gap=False),
            ]
        else:
            self._accept()

    def _accept(self) -> None:
        self.close(self._text)


class MenuItem(Struct, Generic[T], frozen=True):
    key: str
    label: str
    value: T


class Menu(Dialog[T]):
    """Enter gives the choice at `default` until the user moves."""

    has_hotkeys = True  # Whether a choice's key gives it at once. If not, that is a word to type.

    def __init__(self, title: str, body: Body, choices: Sequence[MenuItem[T]], *, default: int = 0) -> None:
        super().__init__(title, body)
        self.choices = choices
        self.hints = {"↑↓": "move", "Enter": "choose", "Esc": "cancel"}
        self.keys["enter"] = self._choose
        self.bind_steps("up", "down", self._move)
        if self.has_hotkeys:
            for choice in choices:
                self.keys[choice.key] = self.keys[choice.key.upper()] = partial(self.close, choice.value)
        self._position = default
        self._drawn: list[int] = []  # The index of the choice in each row.

    def point_at(self, row: int) -> bool:
        if is_choice := row < len(self._drawn):
            self._position = self._drawn[row]
        return is_choice

    def draw(self, width: int, height: int) -> Layout:
        drawn = [(at, row) for at in range(len(self.choices)) for row in self._choice_rows(at, width)]
        self._drawn = [index for index, _ in drawn]
        return self._under_body([row for _, row in drawn], width, height)

    def _move(self, steps: int) -> None:
        self._position = (self._position + steps) % len(self.choices)

    def _choose(self) -> None:
        self.close(self.choices[self._position].value)

    def _choice_rows(self, index: int, width: int) -> list[Row]:
        keys = [key_name(each.key) if self.has_hotkeys else each.key for each in self.choices]
        is_pointed, key = index == self._position, keys[index].ljust(max(map(len, keys)) + 2)
        label = literal(self.choices[index].label, choice_style(is_pointed))
        return wrap([label], width, [*pointer(is_pointed), Segment(key, ACCENT)])


class Question(Menu[T]):
    """It stands above the editor, which keeps its draft and takes every printable key.

    Enter takes what the pointer is at: a choice, or the draft. Typing moves the pointer to the draft or, if
    that is a whole answer such as "yes", to its choice. `answer_with` makes an answer of any other draft;
    without it, the draft is sent as usual. An optional question gives way to whatever else the user does.
    """

    has_hotkeys = False
    # With `answer_with`: what the empty editor says, and what Enter would do with a draft.
    placeholder = "Or type what to do instead"
    draft_label = "No, and do this instead"

    def __init__(
        self,
        title: str,
        body: Body,
        choices: Sequence[MenuItem[T]],
        *,
        default: int = 0,
        answer_with: Callable[[str], T] | None = None,
        is_optional: bool = False,
    ) -> None:
        super().__init__(title, body, choices, default=default)
        self.hints["Esc"] = "not now" if is_optional else "interrupt the turn"
        self.delay = EnterDelay()
        self.answer_with = answer_with
        self.is_optional = is_optional
        self._default = default
        self._draft = ""
        self._began_empty = False  # Or a "y" in the editor was typed before the question.

    @property
    def points_at_draft(self) -> bool:
        return self._position == len(self.choices)

    @property
    def typed_choice(self) -> int | None:
        """The index of the choice that the whole draft names."""
        key = answer_key(self._draft)
        return next((index for index, choice in enumerate(self.choices) if choice.key == key), None)

    def typed(self, text: str) -> None:
        self._began_empty = self._began_empty or not text
        if text != self._draft:
            self._draft = text
            if self._began_empty and (index := self.typed_choice) is not None:
                self._position = index
            else:
                self._position = len(self.choices) if text else self._default

    def point_at_typed_choice(self) -> None:
        """The editor is about to be cleared of an answer that came too soon. A later Enter confirms it."""
        if (index := self.typed_choice) is not None:
            self._position, self._draft = index, ""

    def _move(self, steps: int) -> None:
        self._position = (self._position + steps) % (len(self.choices) + bool(self._draft))

    def _choose(self) -> None:
        if not self.points_at_draft:
            super()._choose()
        elif self.answer_with:
            self.close(self.answer_with(self._draft))
