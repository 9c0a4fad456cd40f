"""A question that opens by itself, perhaps while the user is typing something else."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from toh_cli.render.approval import EnterDelay, answer_key
from toh_cli.tui.dialogs import Body, Menu, MenuItem

T = TypeVar("T")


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
