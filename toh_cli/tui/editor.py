"""The text input. It holds the draft, and saves that while it serves as a dialog's field."""

from typing import NamedTuple

from rich.text import Text
from textual import events
from textual.binding import Binding
from textual.content import Content
from textual.widgets import TextArea
from textual.widgets.text_area import EditHistory, Selection

from toh_cli.core.text import printable
from toh_cli.render.rows import ACCENT
from toh_cli.tui.dialogs import Field
from toh_cli.tui.drafts import TAG

_ACTIONS = {binding.key: binding.action for binding in Binding.make_bindings(TextArea.BINDINGS)} | {
    **dict.fromkeys(("ctrl+underscore", "ctrl+minus", "ctrl+slash"), "undo"),
    **dict.fromkeys(("alt+left", "alt+b"), "cursor_word_left"),
    **dict.fromkeys(("alt+right", "alt+f"), "cursor_word_right"),
    "shift+backspace": "delete_left",
    "alt+d": "delete_word_right",
    "ctrl+b": "cursor_left",
}


class _SavedDraft(NamedTuple):
    text: str
    selection: Selection
    history: EditHistory


class Editor(TextArea):
    """Keys reach it through `press`. Textual's own route lets a Backspace fall behind later letters."""

    ALLOW_SELECT = False

    def __init__(self) -> None:
        self._field: Field | None = None
        self._saved: _SavedDraft | None = None
        super().__init__(highlight_cursor_line=False, compact=True)
        self.set_reactive(TextArea.cursor_blink, False)  # Blinking would be all that an idle chat does.
        self.set_reactive(TextArea.match_cursor_bracket, False)

    @property
    def draft(self) -> str:
        return self._saved.text if self._saved else self.text

    @draft.setter
    def draft(self, text: str) -> None:
        text = typable(text)
        if self._saved:
            end = Selection.cursor((text.count("\n"), len(text.rpartition("\n")[2])))
            self._saved = _SavedDraft(text, end, _new_history())
        else:
            self.replace(text, self.document.start, self.document.end, maintain_selection_offset=False)

    @property
    def before_cursor(self) -> str:
        """What its line holds before the cursor."""
        row, column = self.cursor_location
        return self.document[row][:column]

    def open_field(self, field: Field) -> None:
        self._saved = _SavedDraft(self.text, self.selection, self.history)
        self._field, self.history = field, _new_history()
        self.load_text(typable(field.text))
        self.move_cursor(self.document.end)

    def close_field(self) -> None:
        if saved := self._saved:
            self._field = self._saved = None
            self.load_text(saved.text)
            self.selection, self.history = saved.selection, saved.history

    def set_placeholder(self, placeholder: str) -> None:
        if str(self.placeholder) != (placeholder := printable(placeholder)):
            self.placeholder = Content(placeholder)  # A plain string would be read as markup.

    def type(self, text: str, replacing: int = 0) -> None:
        """Insert at the cursor, in place of the selection and of so many characters before it."""
        (row, column), end = sorted(self.selection)
        self.replace(typable(text), (row, column - replacing), end, maintain_selection_offset=False)

    async def press(self, event: events.Key) -> None:
        if event.key == "backspace" and self.selection.is_empty and (tag := self._tag_before_cursor()):
            self.type("", replacing=len(tag))
        elif action := _ACTIONS.get(event.key):
            await self.run_action(action)
        elif event.is_printable and event.character and not event.key.startswith(("alt+", "ctrl+")):
            self.type(event.character)

    def get_line(self, line_index: int) -> Text:
        line = super().get_line(line_index)
        if self._field and self._field.secret:
            line.plain = "•" * len(line)
        elif not self._field:
            for tag in TAG.finditer(line.plain):
                line.stylize(ACCENT, *tag.span())
        return line

    def _tag_before_cursor(self) -> str:
        last_bracketed = "".join(self.before_cursor.rpartition("[")[1:])
        return last_bracketed if TAG.fullmatch(last_bracketed) else ""


def typable(text: str) -> str:
    """Pasted text with plain line ends, and nothing that the terminal would obey."""
    return printable(text.replace("\r\n", "\n").replace("\r", "\n"))


def _new_history() -> EditHistory:
    return EditHistory(max_checkpoints=50, checkpoint_timer=2.0, checkpoint_max_characters=100)
