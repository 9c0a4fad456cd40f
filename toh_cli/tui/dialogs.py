"""Dialogs, which take the editor's place. Each is a plain object that takes keys and draws rows."""

import asyncio
import re
import sys
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct
from rich.cells import cell_len
from rich.segment import Segment

from toh_cli.core.errors import TohError
from toh_cli.core.text import exact_start, plural
from toh_cli.render.approval import EnterDelay, answer_key
from toh_cli.render.rows import (
    ACCENT,
    BAD,
    GOOD,
    INDENT,
    MUTED,
    PLAIN,
    STRONG,
    WARNING,
    Block,
    Row,
    Spans,
    literal,
    rows_of,
    width_of,
    wrap,
)
from toh_cli.tui.drawing import BLANK, TextBlock, key_name, line, padded, phrase, spread
from toh_cli.tui.status import spinner

T = TypeVar("T")
Body = Sequence[Block | str]

_CHECK_MARK = Segment(" ✓", GOOD)


class Field(NamedTuple):
    """The dialog's text input, as it starts."""

    text: str = ""
    placeholder: str = ""
    secret: bool = False


class Layout(NamedTuple):
    above: Sequence[Row] = ()  # Before the field, if there is one.
    below: Sequence[Row] = ()


class Dialog(Generic[T]):
    """`await view.open(dialog)` gives what it was closed with: None if the user backed out."""

    field: Field | None = None
    is_animated = False  # Whether time alone changes what it shows.

    def __init__(self, title: str) -> None:
        self.title = title
        self.hints = {"Esc": "cancel"}
        self.answer: asyncio.Future[T | None] = asyncio.get_running_loop().create_future()
        self.redraw: Callable[[], None] = lambda: None  # For changes that no key caused.

    def close(self, answer: T | None = None) -> None:
        if not self.answer.done():
            self.answer.set_result(answer)

    def press(self, key: str) -> bool:
        """Act on a key. False leaves it to the field."""
        if key in ("escape", "ctrl+c"):
            self.close()
            return True
        return False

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
        return Layout()


class Excerpt:
    """As much of a dialog's body as fits. It says how much it leaves out, and scrolls."""

    def __init__(self, body: Body) -> None:
        self.replace(body)
        self._rows: list[Row] = []
        self._top = 0
        self._page = 1

    def replace(self, body: Body) -> None:
        """Show another body from the same row on."""
        self._blocks = [TextBlock(part) if isinstance(part, str) else part for part in body]
        self._width = 0

    def press(self, key: str) -> bool:
        steps = {"pageup": -self._page, "pagedown": self._page, "shift+up": -1, "shift+down": 1}
        return key in steps and self.scroll(steps[key])

    def scroll(self, rows: int) -> bool:
        """False if all of it is in view."""
        self._top = max(0, min(self._top + rows, len(self._rows) - self._page))
        return len(self._rows) > self._page

    def draw(self, width: int, height: int) -> list[Row]:
        if width != self._width:
            self._rows, self._width = rows_of(self._blocks, width, expanded=True), width
        self._page = len(self._rows) if len(self._rows) <= height else max(height - 1, 1)
        if not self.scroll(0):
            return [*self._rows]
        left = len(self._rows) - self._top - self._page
        above = f"↑ {plural(self._top, 'line')} above (PgUp)" if self._top else ""
        below = f"↓ {plural(left, 'more line')} (PgDn)" if left else ""
        shown = self._rows[self._top : self._top + self._page]
        return [*shown, line([Segment(f"{above}  {below}".strip(), WARNING)], width)]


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
        super().__init__(title)
        self.field = Field(text, placeholder, secret)
        self.hints = {"Enter": "confirm", "Esc": "cancel"}
        self._body = Excerpt(body)
        self._text = text
        self._check = check
        self._error_blocks: list[TextBlock] = []

    def typed(self, text: str) -> None:
        self._text, self._error_blocks = text, []

    def press(self, key: str) -> bool:
        if key != "enter":
            return self._body.press(key) or super().press(key)
        try:
            self._check(self._text.strip())
        except TohError as error:
            hint = error.hint.for_chat()
            self._error_blocks = [TextBlock(error.message, BAD), TextBlock(hint, MUTED, gap=False)]
        else:
            self.close(self._text.strip())
        return True

    def draw(self, width: int, height: int) -> Layout:
        problem = rows_of(self._error_blocks, width)
        body = self._body.draw(width, height - len(problem) - 1)
        return Layout([*body, BLANK] if body else [], problem)


class Waiting(Dialog[None]):
    is_animated = True

    def __init__(self, label: str) -> None:
        super().__init__("")
        self._label = label

    def draw(self, width: int, height: int) -> Layout:
        return Layout(wrap([literal(self._label)], width, [spinner()])[:height])


class MenuItem(Struct, Generic[T], frozen=True):
    key: str
    label: str
    value: T


class Menu(Dialog[T]):
    """Enter gives the choice at `default` until the user moves."""

    def __init__(self, title: str, body: Body, choices: Sequence[MenuItem[T]], *, default: int = 0) -> None:
        super().__init__(title)
        self.choices = choices
        self.hints = {"↑↓": "move", "Enter": "choose", "Esc": "cancel"}
        self._body = Excerpt(body)
        self._position = default
        self._drawn: list[int] = []  # The index of the choice in each row.

    def press(self, key: str) -> bool:
        keyed = next((choice for choice in self.choices if choice.key == key.lower()), None)
        if keyed or key == "enter":
            self.close((keyed or self.choices[self._position]).value)
        elif key in ("up", "down"):
            self._position = (self._position + (1 if key == "down" else -1)) % len(self.choices)
        else:
            return self._body.press(key) or super().press(key)
        return True

    def point_at(self, row: int) -> bool:
        if is_choice := row < len(self._drawn):
            self._position = self._drawn[row]
        return is_choice

    def draw(self, width: int, height: int) -> Layout:
        drawn = [
            (index, row) for index in range(len(self.choices)) for row in self._choice_rows(index, width)
        ]
        self._drawn, choices = [index for index, _ in drawn], [row for _, row in drawn]
        body = self._body.draw(width, height - len(choices) - 1)
        return Layout([*body, BLANK] if body else [], choices)

    def _choice_rows(self, index: int, width: int) -> list[Row]:
        choice, pointed = self.choices[index], index == self._position
        column = max(len(self._key_label(each)) for each in self.choices) + 2
        key = Segment(self._key_label(choice).ljust(column), ACCENT)
        label = literal(choice.label, ACCENT + STRONG if pointed else PLAIN)
        return wrap([label], width, [*line([], width, pointed=pointed).margin, key])

    def _key_label(self, choice: MenuItem[T]) -> str:
        return key_name(choice.key)


class Pager(Dialog[None]):
    def __init__(self, title: str, body: Body) -> None:
        super().__init__(title)
        self.hints = {"Esc": "close"}
        self._body = Excerpt(body)

    def press(self, key: str) -> bool:
        steps = {"up": -1, "down": 1, "home": -sys.maxsize, "end": sys.maxsize}
        if key in ("enter", "q", "question_mark"):
            self.close()
        elif key in steps:
            self._body.scroll(steps[key])
        else:
            return self._body.press("pagedown" if key == "space" else key) or super().press(key)
        return True

    def draw(self, width: int, height: int) -> Layout:
        return Layout(self._body.draw(width, height))


def fuzzy_matcher(letters: str) -> Callable[[str], object]:
    """A test of whether a text contains `letters` in order, which takes one pass over the text."""
    return re.compile("".join(f"[^{letter}]*+{letter}" for letter in map(re.escape, letters))).match


class Option(Struct, Generic[T], frozen=True):
    value: T
    label: str
    detail: str = ""  # Dimmed, in a column after the labels.
    note: str = ""  # Dimmed, at the right edge.
    group: str = ""  # The heading over its run of options.
    keywords: str = ""  # Searched, but not shown.
    current: bool = False  # Has a check mark, and is selected at first.
    is_exact: bool = False  # Whether the label keeps its spaces, as a command must.

    def aside(self, width: int) -> Spans:
        """What stands at the right edge of a row this wide."""
        return [phrase(self.note, MUTED)]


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
        label, style = self._label(option), ACCENT + STRONG if pointed else PLAIN
        left = [Segment(exact_start(label, width), style) if option.is_exact else phrase(label, style)]
        if option.current:
            left.append(_CHECK_MARK)
        if option.detail:
            column = max(min(self._label_width, width * 2 // 5), width_of(left))
            detail = phrase(option.detail, PLAIN if pointed else MUTED)
            left = [*padded(left, column), Segment(INDENT), detail]
        return line(spread(left, option.aside(width), width - len(INDENT)), width, pointed=pointed)


class Question(Menu[T]):
    """It stands above the editor, which keeps its draft and takes every printable key.

    Enter takes what the pointer is at: a choice, or the draft. Typing moves the pointer to the draft or, if
    that is a whole answer such as "yes", to its choice. `answer_with` makes an answer of any other draft;
    without it, the draft is sent as usual. An optional question gives way to whatever else the user does.
    """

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

    def press(self, key: str) -> bool:
        if key in ("up", "down"):
            places = len(self.choices) + bool(self._draft)
            self._position = (self._position + (1 if key == "down" else -1)) % places
        elif key in ("escape", "ctrl+c"):
            self.close()
        elif key != "enter":
            return self._body.press(key)
        elif not self.points_at_draft:
            self.close(self.choices[self._position].value)
        elif self.answer_with:
            self.close(self.answer_with(self._draft))
        return True

    def _key_label(self, choice: MenuItem[T]) -> str:
        return choice.key  # It is a word to type, not the name of a key.
