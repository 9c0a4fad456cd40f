"""What each key does, strictly in the order in which keys arrive."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from textual import events
from textual.app import App

from toh_cli.core.errors import TohError
from toh_cli.core.messages import Image
from toh_cli.render.approval import EnterDelay
from toh_cli.tui.chat import Chat
from toh_cli.tui.dialogs import Dialog, Question
from toh_cli.tui.dock import Dock
from toh_cli.tui.editor import typable
from toh_cli.tui.terminal import PastedEnter

_COMMAND_KEYS = {
    "ctrl+p": "/palette",
    "ctrl+f": "/find",
    "ctrl+g": "/editor",
    "shift+tab": "/mode next",
    "f5": "/refresh",
}
_DOUBLE_PRESS_SECONDS = 1.5
_TYPING_PAUSE_SECONDS = 0.8
_TOO_SOON = "Too soon; wait, then press Enter"
_HANDOVER_SECONDS = 0.01  # In which a command puts up its dialog, to take the keys that were typed ahead.


class Keyboard:
    def __init__(self, app: App[None], chat: Chat, dock: Dock) -> None:
        self._app, self._chat, self._dock = app, chat, dock
        self._editor, self._autocomplete = dock.editor, dock.autocomplete
        self._last_key, self._last_pressed = "", 0.0
        self._is_repeat = False
        self._last_drafted = 0.0  # When a key last went into a draft that is still unsent.
        self._after_answer: EnterDelay | None = None  # While only Enter has followed a question's answer.
        transcript = self._transcript = chat.view.transcript
        self._anywhere: dict[str, Callable[[], object]] = {
            "pageup": lambda: transcript.scroll_pages(-1),
            "pagedown": lambda: transcript.scroll_pages(1),
            "ctrl+o": transcript.toggle_expanded,
            "ctrl+z": app.action_suspend_process,
            "ctrl+l": lambda: app.refresh(layout=True),
        }
        # An action that returns False leaves the key to the editor.
        self._at_draft: dict[str, Callable[[], bool | None]] = {
            "enter": self._submit,
            "alt+enter": lambda: self._submit(follow_up=True),
            "tab": lambda: self._submit(follow_up=True) if chat.status.activity else None,
            "ctrl+j": self._new_line,
            "shift+enter": self._new_line,
            "up": lambda: self._browse_history(1),
            "down": lambda: self._browse_history(-1),
            "alt+up": chat.restore_queue,
            "escape": self._escape,
            "ctrl+c": self._control_c,
            "ctrl+r": lambda: self.send(("" if chat.agent.is_busy else chat.retry_command) or "/history"),
            "ctrl+b": chat.agent.move_to_background,
        }
        self._at_empty_draft: dict[str, Callable[[], object]] = {
            "ctrl+d": chat.view.leave,
            "ctrl+home": transcript.scroll_to_start,
            "ctrl+end": transcript.follow,
            "shift+up": lambda: transcript.scroll_rows(-1),
            "shift+down": lambda: transcript.scroll_rows(1),
            "question_mark": lambda: self.send("/keys"),
        }

    def send(self, draft: str, *, follow_up: bool = False) -> None:
        if question := self._dock.question:
            question.delay.restart()  # The Enter that sent the draft may be doubled.
            if question.is_optional:
                question.close()
        self._chat.submit(draft, follow_up=follow_up)

    async def press(self, event: events.Key) -> None:
        now, dialog = time.monotonic(), self._dock.dialog
        self._is_repeat = event.key == self._last_key and now - self._last_pressed < _DOUBLE_PRESS_SECONDS
        self._last_key, self._last_pressed = event.key, now
        if event.key not in ("enter", "ctrl+j"):
            self._after_answer = None
        if self._after_answer and not self._after_answer.accepts(event.time):
            self._chat.flash(_TOO_SOON if dialog else "")  # A doubled Enter must not send the draft, either.
        elif dialog and not self._dock.question:
            await self._press_in(dialog, event)
        else:
            await self._press_at_draft(event)

    async def paste(self, pasted: str) -> None:
        """A paste is one insertion, whatever it holds."""
        text, dialog = typable(pasted), self._dock.dialog
        if dialog is None or self._dock.question:
            if not await self._attach(lambda: self._dropped_images(text)):
                self._editor.type(self._chat.pastes.fold(text))
            self._autocomplete.update()
        elif dialog.field:
            self._editor.type(text.strip().replace("\n", " "))
            dialog.typed(self._editor.text)
        self._chat.view.redraw()

    async def typing_pause(self) -> None:
        # Each key moves the deadline, so there is no event to wait for.
        while (left := self._last_drafted + _TYPING_PAUSE_SECONDS - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(left)

    async def _press_in(self, dialog: Dialog[object], event: events.Key) -> None:
        key = event.key
        if key == "ctrl+d" and not self._editor.text:
            self._chat.view.leave()
        elif dialog.press(key):
            self._last_drafted = 0.0
        elif action := self._anywhere.get(key):
            action()
        elif dialog.field:
            before = self._editor.text
            await self._editor.press(event)
            if self._editor.text != before:
                dialog.typed(self._editor.text)
        if key == "escape":
            self._last_key = ""  # One that closes a dialog is not the first of two.
        if dialog.answer.done():
            await asyncio.sleep(_HANDOVER_SECONDS)
        self._chat.view.redraw()

    def _press_at_question(self, question: Question[Any], event: events.Key) -> bool:
        """False leaves the key to the draft."""
        key = event.key
        if key == "enter":
            self._enter_at_question(question, event)
        elif key == "ctrl+c" and (self._editor.text or self._app.screen.get_selected_text()):
            return False
        elif question.press(key):
            self._last_key = "" if key == "escape" else key  # An Esc that closes it is not the first of two.
        elif question.is_optional:
            return False
        elif key == "question_mark":
            self._editor.type("?")
        else:  # These would change the draft or the mode under the question.
            return key in _COMMAND_KEYS or key == "ctrl+r"
        return True

    def _enter_at_question(self, question: Question[Any], event: events.Key) -> None:
        draft, is_typed_answer = self._editor.text, question.typed_choice is not None
        # A key is judged by when it was read, since a busy event loop can handle it much later.
        is_deliberate = not isinstance(event, PastedEnter) and question.delay.accepts(event.time)
        if not question.points_at_draft and is_deliberate:
            question.press("enter")
        elif not question.points_at_draft or (is_typed_answer and not question.is_optional):
            question.point_at_typed_choice()
            self._chat.status.flash(_TOO_SOON)
        elif is_deliberate and question.answer_with and draft.strip() and not self._chat.is_command(draft):
            question.press("enter")
            self._clear_draft(draft)
        else:
            self._submit()
        if is_typed_answer or not draft.strip():
            self._editor.draft = ""
        question.delay.restart()
        self._after_answer = question.delay if question.answer.done() else None

    async def _press_at_draft(self, event: events.Key) -> None:
        key = event.key
        if key == "enter" and self._continues_line():
            self._autocomplete.update()
        elif await self._autocomplete.press(key):
            self._last_key = ""  # An Esc that closes the list is not the first of two.
        elif (question := self._dock.question) and self._press_at_question(question, event):
            pass
        elif key in _COMMAND_KEYS:
            self.send(_COMMAND_KEYS[key])
        elif action := self._anywhere.get(key) or (not self._editor.text and self._at_empty_draft.get(key)):
            action()
        elif key == "ctrl+v":
            self._chat.flash("Reading the clipboard…")
            found = await self._attach(self._clipboard_images)
            self._chat.flash("" if found else "The clipboard holds no image")
        elif key not in self._at_draft or self._at_draft[key]() is False:
            await self._editor.press(event)
            self._autocomplete.update()
        self._last_drafted = time.monotonic() if self._editor.draft and not self._after_answer else 0.0
        if key in _COMMAND_KEYS or key in self._at_draft or key in self._at_empty_draft:
            await asyncio.sleep(_HANDOVER_SECONDS)
        self._chat.view.redraw()

    def _new_line(self) -> None:
        if self._editor.text:  # Some terminals end Enter with a line feed, which would start the next draft.
            self._editor.type("\n")

    def _continues_line(self) -> bool:
        """After a backslash, Enter starts a new line. A shell command keeps the backslash, which it needs."""
        editor, question = self._editor, self._dock.question
        if not editor.before_cursor.endswith("\\") or (question and not question.points_at_draft):
            return False
        editor.type("\n", replacing=0 if editor.text.startswith("!") else 1)
        return True

    def _submit(self, *, follow_up: bool = False) -> None:
        if (draft := self._editor.text.rstrip()) in ("", "!"):
            return
        self._chat.status.flash("")
        self._clear_draft(draft)
        self.send(draft, follow_up=follow_up)

    def _clear_draft(self, draft: str) -> None:
        """Clear the editor. The history keeps the draft, and one that browsing had set aside."""
        self._editor.draft = ""
        self._autocomplete.update()
        self._chat.remember(self._chat.history.leave())
        self._chat.remember(draft)

    def _browse_history(self, back: int) -> bool:
        editor, lines = self._editor, self._editor.navigator
        is_at_edge = lines.is_first_wrapped_line if back > 0 else lines.is_last_wrapped_line
        if not is_at_edge(editor.cursor_location):
            return False
        if (prompt := self._chat.history.step(back, editor.text)) is None:
            return False
        editor.draft = self._chat.pastes.fold_if_huge(prompt)
        if back > 0 and editor.wrapped_document.height > 1:
            editor.move_cursor(editor.document.start)  # So that the next ↑ goes further back.
        return True

    def _escape(self) -> None:
        app = self._app
        if self._chat.interrupt():
            self._last_key = ""
        elif app.screen.get_selected_text() or not self._transcript.following:
            app.clear_selection()
            self._transcript.follow()
            self._last_key = ""
        elif self._is_repeat:
            self.send("/rewind")
        elif self._chat.agent.session.context:
            self._chat.flash("Esc again to go back to an earlier prompt")

    def _control_c(self) -> None:
        app, is_repeat, self._last_key = self._app, self._is_repeat, ""
        if selected := self._editor.selected_text or app.screen.get_selected_text():
            self._chat.view.copy(selected)
            app.clear_selection()
            self._editor.move_cursor(self._editor.cursor_location)
        elif self._editor.text:
            self._clear_draft(self._editor.text)
            self._chat.flash("Cleared; ↑ brings it back")
        elif is_repeat:
            self._chat.view.leave()
        else:
            self._chat.interrupt()
            self._last_key = "ctrl+c"
            self._chat.flash("Ctrl+C again to quit")

    async def _attach(self, fetch: Callable[[], Awaitable[list[Image]]]) -> bool:
        """False if there are no images to fetch."""
        try:
            images = await fetch()
        except TohError as error:
            self._chat.report(error)
            return True
        for image in images:
            self._editor.type(f"{self._chat.pastes.attach(image)} ")
        return bool(images)

    async def _dropped_images(self, pasted: str) -> list[Image]:
        from toh_cli.images.input import dropped_images
        from toh_cli.tools.attachments import attach_file

        is_command = self._editor.text.startswith(("!", "/"))
        files = [] if is_command else dropped_images(pasted, self._chat.root)
        parts = [await attach_file(file, file.name) for file in files]
        return [part for part in parts if isinstance(part, Image)]

    async def _clipboard_images(self) -> list[Image]:
        from toh_cli.images.input import clipboard_image

        image = await clipboard_image(self._chat.agent.redactor.environment())
        return [image] if image else []
