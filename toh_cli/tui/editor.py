"""The text input, and its suggestions for the `/command` or `@file` that is being typed."""

import asyncio
import heapq
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from rich.text import Text
from textual import events
from textual.binding import Binding
from textual.content import Content
from textual.widgets import TextArea
from textual.widgets.text_area import EditHistory, Selection

from toh_cli.core.errors import ToolError
from toh_cli.core.text import occurrences, printable
from toh_cli.render.rows import ACCENT
from toh_cli.tui.chat import Chat, SlashCommand
from toh_cli.tui.dialogs import Field
from toh_cli.tui.drafts import TAG
from toh_cli.tui.pickers import Option, OptionList, fuzzy_matcher

_ACTIONS = {binding.key: binding.action for binding in Binding.make_bindings(TextArea.BINDINGS)} | {
    **dict.fromkeys(("ctrl+underscore", "ctrl+minus", "ctrl+slash"), "undo"),
    **dict.fromkeys(("alt+left", "alt+b"), "cursor_word_left"),
    **dict.fromkeys(("alt+right", "alt+f"), "cursor_word_right"),
    "shift+backspace": "delete_left",
    "alt+d": "delete_word_right",
    "ctrl+b": "cursor_left",
}

_COMMAND = re.compile(r"/[^\s/]*")
_MENTION = re.compile(r"(?<![A-Za-z0-9_@/\\.`])@[^\s@]*$")
_MAX_MENTION_LENGTH = 300
_MAX_FILES = 50
_FETCH_TIMEOUT = 1.0  # Seconds that Tab or Enter waits for suggestions that are on their way.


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
        elif text := typed_by(event):
            self.type(text)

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


def typed_by(event: events.Key) -> str:
    """Not `is_printable`, which leaves out the ideographic space and the joiners of Persian and emoji."""
    text = event.character or ""
    return "" if text < " " or event.key.startswith(("alt+", "ctrl+")) else printable(text)


def _new_history() -> EditHistory:
    return EditHistory(max_checkpoints=50, checkpoint_timer=2.0, checkpoint_max_characters=100)


class Autocomplete:
    def __init__(self, editor: Editor, chat: Chat) -> None:
        self.suggestions: OptionList[str] = OptionList()  # Each value replaces the word at the cursor.
        self.max_height = 0  # Since the word was begun, so that the editor stays put as the list narrows.
        self._editor = editor
        self._chat = chat
        self._word = ""
        self._fetching: asyncio.Task[None] | None = None
        self._listing: asyncio.Task[list[str]] | None = None

    def update(self) -> None:
        if (word := word_to_complete(self._editor.text, self._editor.before_cursor)) != self._word:
            if self._fetching:
                self._fetching.cancel()
            self._word = word
            if word:
                self._fetching = self._chat.tasks.start(self._fetch(word))
            else:
                self._close()

    async def press(self, key: str) -> bool:
        """False leaves the key to the draft. Enter also sends a command, or a word that is complete."""
        if not self._word:
            return False
        self.update()  # A click may have moved the cursor.
        if self._fetching and key in ("tab", "enter"):
            await asyncio.wait([self._fetching], timeout=_FETCH_TIMEOUT)
        is_stale = self._fetching and not self._fetching.done()
        if is_stale or not (selected := self.suggestions.selected):
            return False
        if key in ("up", "down"):
            self.suggestions.move(1 if key == "down" else -1)
        elif key == "escape":
            self._close()
        elif key in ("tab", "enter"):
            can_run = self._word.startswith("/") and " <" not in selected.label  # It needs no argument.
            sends = key == "enter" and (can_run or selected.value == self._word)
            goes_on = key == "tab" and selected.value.endswith("/")  # Into the folder.
            self._editor.type(selected.value if goes_on else f"{selected.value} ", replacing=len(self._word))
            self.update()
            return not sends
        return key in ("up", "down", "escape")

    def _close(self) -> None:
        if self._listing:
            self._listing.cancel()
        self.suggestions, self.max_height, self._listing = OptionList(), 0, None

    async def _fetch(self, word: str) -> None:
        options = self._commands(word[1:].lower()) if word.startswith("/") else await self._files(word[1:])
        self.suggestions, self.max_height = OptionList(options), max(self.max_height, len(options))
        self._chat.view.redraw()

    def _commands(self, typed: str) -> list[Option[str]]:
        def names(command: SlashCommand) -> tuple[str, ...]:
            return command.name.lower(), *command.aliases

        found = [each for each in self._chat.commands if any(name.startswith(typed) for name in names(each))]
        found.sort(key=lambda each: (typed not in names(each), not names(each)[0].startswith(typed)))
        return [Option(f"/{command.name}", command.usage, command.summary) for command in found]

    async def _files(self, typed: str) -> list[Option[str]]:
        self._listing = self._listing or asyncio.create_task(_list_paths(self._chat.root))
        files = await asyncio.shield(self._listing)  # Once for each mention, however fast it is typed.
        resources = {name for name in self._chat.resources if name.isprintable() and " " not in name}
        best = await asyncio.to_thread(best_paths, typed.removeprefix("./"), [*files, *resources], _MAX_FILES)
        return [Option(f"@{name}" if name in resources else _mention(name), name) for name in best]


def word_to_complete(draft: str, before_cursor: str) -> str:
    """Empty if there is none. `before_cursor` is the start of the cursor's line."""
    if draft == before_cursor and _COMMAND.fullmatch(draft):
        return draft
    mention = _MENTION.search(before_cursor[-_MAX_MENTION_LENGTH:])
    return mention[0] if mention and not draft.startswith("!") else ""


def best_paths(query: str, paths: Iterable[str], count: int) -> list[str]:
    """The best matches first: in the file's name before in its folders, whole before scattered."""
    query = query.casefold()
    fuzzy_match = fuzzy_matcher(query)

    def rank(path: str) -> tuple[object, ...]:
        folded = path.casefold()
        name = folded.removesuffix("/").rpartition("/")[2]
        closeness = (
            folded == query,
            name.startswith(query),
            query in name,
            query in folded,
            fuzzy_match(name),
        )
        tier = next((tier for tier, holds in enumerate(closeness) if holds), len(closeness))
        return tier, path.startswith("."), path.count("/", 0, -1), len(path) if query else 0, path

    return heapq.nsmallest(count, (path for path in paths if fuzzy_match(path.casefold())), key=rank)


async def _list_paths(root: Path) -> list[str]:
    """The files, and their folders with a slash at the end."""
    from toh_cli.tools.search import list_files

    try:
        files = [name for name in await list_files(root) if _can_be_typed(name)]
    except ToolError:
        return []
    parents = {name.rpartition("/")[0] + "/" for name in files if "/" in name}
    return [*files, *{parent[: slash + 1] for parent in parents for slash in occurrences(parent, "/")}]


def _can_be_typed(name: str) -> bool:
    """A screenshot's narrow space and Persian's joiners are not printable to Python."""
    return name.isprintable() or (printable(name) == name and not re.search("[\t\n\u2028\u2029]", name))


def _mention(path: str) -> str:
    return f"@{path}" if re.fullmatch(r"[\w./+-]+", path) else f"@'{path}'" if '"' in path else f'@"{path}"'
