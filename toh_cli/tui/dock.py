"""Everything under the transcript: the status, the editor, a dialog or a question, and the footer."""

import asyncio
from collections.abc import Sequence
from typing import Any, TypeVar

from rich.segment import Segment
from textual import events
from textual.app import ComposeResult
from textual.containers import HorizontalGroup, VerticalGroup
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from toh_cli.render.rows import ACCENT, MUTED, STRONG, WARNING, Row, clipped
from toh_cli.tui.chat import Chat
from toh_cli.tui.dialogs import Dialog, Layout, Question
from toh_cli.tui.drawing import (
    BLANK,
    FRAME_SECONDS,
    IDLE_PROMPT,
    PROMPT_MARK,
    filled,
    hint_rows,
    line,
    phrase,
    rule,
)
from toh_cli.tui.editor import Autocomplete, Editor
from toh_cli.tui.transcript import Transcript

T = TypeVar("T")

_SIDE_MARGINS = 2
_JOB_POLL_SECONDS = 1.0  # A job can end while nothing else happens.
_MIN_TRANSCRIPT_ROWS = 2  # What the tallest dialog leaves of it.
_MAX_SUGGESTION_ROWS = 8
_MAX_DRAFT_ROWS = 3  # Under a question. The style sheet says so too.
_BUSY_PROMPT = "Enter steers this turn · Alt+Enter queues a follow-up"


class Pane(Widget):
    ALLOW_SELECT = False

    def __init__(self, transcript: Transcript, *, id: str) -> None:
        super().__init__(id=id)
        self._transcript = transcript  # It knows the shades that suit the terminal.
        self._rows: Sequence[Row] = ()

    def show(self, rows: Sequence[Row]) -> None:
        """Only a new height sets off a layout, and only rows that differ are painted."""
        before, self._rows = self._rows, rows
        if len(rows) != len(before):
            self.styles.height = len(rows)
            self.refresh()
        elif changed := [Region(0, y, self.size.width, 1) for y, row in enumerate(rows) if row != before[y]]:
            self.refresh(*changed)

    def render_line(self, y: int) -> Strip:
        return self._transcript.paint(self._rows[y] if y < len(self._rows) else BLANK, self.size.width)


class Dock(VerticalGroup):
    ALLOW_SELECT = False

    def __init__(self, chat: Chat) -> None:
        super().__init__()
        self.editor = Editor()
        self._dialogs: list[Dialog[Any]] = []  # The last is in view.
        self.autocomplete = Autocomplete(self.editor, chat)
        self._status, self._transcript = chat.status, chat.view.transcript
        panes = (Pane(self._transcript, id=id) for id in ("above", "mark", "below"))
        self._above, self._mark, self._below = panes
        self._input = HorizontalGroup(self._mark, self.editor)
        self._waiting = 0  # Dialogs that have yet to be shown.
        self._first_choice_row = 0  # Of a question, in the pane above the editor.
        self._next_frame: asyncio.TimerHandle | None = None

    def compose(self) -> ComposeResult:
        yield from (self._above, self._input, self._below)

    def on_mount(self) -> None:
        self.watch(self._transcript, "has_unseen_output", self.redraw, init=False)
        self.redraw()

    def on_unmount(self) -> None:
        self._stop_frames()

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._scroll_dialog(event, "up")

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._scroll_dialog(event, "down")

    def on_click(self, click: events.Click) -> None:
        dialog, row = self.dialog, click.screen_y - self._below.region.y
        if click.button != 1:
            return
        if question := self.question:
            # A click that only brings the window forward must not answer, nor take Enter from the draft.
            row = click.screen_y - self._above.region.y - self._first_choice_row
            is_double = click.chain == 2
            if row >= 0 and (is_double or not self.editor.text) and question.point_at(row) and is_double:
                self.app.post_message(events.Key("enter", None))
        elif row < 0:
            return
        elif dialog is None:
            if self.autocomplete.suggestions.point_at(row - 1):  # Under a rule.
                self.app.post_message(events.Key("tab", None))
        else:
            dialog.click(click.screen_x - self._below.region.x, row, click.chain)
        self.redraw()

    @property
    def dialog(self) -> Dialog[object] | None:
        return self._dialogs[-1] if self._dialogs else None

    @property
    def question(self) -> Question[Any] | None:
        return self.dialog if isinstance(self.dialog, Question) else None

    async def open(self, dialog: Dialog[T]) -> T | None:
        """What the user opens covers a question, so that they can look around before they answer."""
        if self.dialog and isinstance(dialog, Question) and dialog.is_optional:
            return None
        if self.question and self.question.is_optional:
            self.question.close()
        if isinstance(dialog, Question) or not self.question or self.question.answer.done():
            await self._wait_for_turn()
        self._status.flash("")
        if dialog.field:
            self.editor.open_field(dialog.field)
        self._dialogs.append(dialog)
        dialog.redraw = self.redraw
        self.redraw()
        self.restart_delay()
        try:
            return await dialog.answer
        finally:
            self._dialogs.remove(dialog)
            if dialog.field:
                self.editor.close_field()
            self.redraw()
            self.restart_delay()

    async def _wait_for_turn(self) -> None:
        """A dialog's owner hears of its answer first. So nothing comes between it and one that follows it."""
        self._waiting += 1
        try:
            while self.dialog:
                self.redraw()
                await asyncio.wait([self.dialog.answer])
        finally:
            self._waiting -= 1

    def restart_delay(self) -> None:
        """A question is about to come into view. The time until it is painted does not count."""
        if question := self.question:
            question.delay.restart()
            self.call_after_refresh(question.delay.restart)

    def redraw(self) -> None:
        self._stop_frames()
        if not self.is_attached:
            return
        width, height = max(self.app.size.width - _SIDE_MARGINS, 12), self.app.size.height
        dialog, status = self.dialog, self._status
        if question := self.question:
            question.typed(self.editor.text)
            rows = self._question_rows(question, width, height)
        else:
            rows = self._dialog_rows(dialog, width, height) if dialog else self._editor_rows(width, height)
        self._above.show([self._top_row(width), *rows.above[1:]])
        self._below.show(rows.below)
        self._show_input(dialog)
        if status.flashed or (dialog.is_animated if dialog else status.activity):
            self._next_frame = asyncio.get_running_loop().call_later(FRAME_SECONDS, self.redraw)
        elif status.footer.jobs:
            self._next_frame = asyncio.get_running_loop().call_later(_JOB_POLL_SECONDS, self.redraw)

    def _top_row(self, width: int) -> Row:
        """The gap under the transcript, with which every layout starts."""
        if not self._transcript.has_unseen_output:
            return BLANK
        key = "PgDn" if self.editor.text or self.dialog else "Ctrl+End"
        return line([Segment("↓ New output", ACCENT), Segment(f" · {key}", MUTED)], width)

    def _scroll_dialog(self, event: events.MouseEvent, direction: str) -> None:
        if self.dialog:
            column, row = event.screen_offset - self._below.region.offset
            if not (self.dialog.wheel(column, row, direction) or self.question):  # The wheel picks no answer.
                self.dialog.press(direction)
            self.redraw()

    def _stop_frames(self) -> None:
        if self._next_frame:
            self._next_frame.cancel()

    def _show_input(self, dialog: Dialog[object] | None) -> None:
        self._mark.show([Row(PROMPT_MARK)])
        question = self.question
        self.editor.set_class(question is not None, "under-question")
        if question and question.answer_with:
            self.editor.set_placeholder(question.placeholder)
        elif dialog is None or question:
            self.editor.set_placeholder(_BUSY_PROMPT if self._status.activity else IDLE_PROMPT)
        elif dialog.field:
            self.editor.set_placeholder(dialog.field.placeholder)
        if self._input.display != (wanted := dialog is None or bool(question or dialog.field)):
            self._input.display = wanted
            self.screen.set_focus(self.editor if wanted else None)
            self.call_after_refresh(self.screen.refresh)  # Textual can miss what a hidden widget has moved.

    def _editor_rows(self, width: int, height: int) -> Layout:
        status = self._status
        is_shell = self.editor.document[0].startswith("!")
        style = WARNING if is_shell else MUTED
        label = [Segment("shell command", WARNING)] if is_shell else []
        title = clipped([phrase(status.title, MUTED)], width // 2)
        corner = [phrase(status.flashed, ACCENT)] if status.flashed else title
        above = [
            BLANK,
            *status.activity_rows(width),
            *status.queue_rows(width),
            rule(width, label, corner, style),
        ]
        footer = status.footer_rows(width)
        room = min(self.autocomplete.max_height, _MAX_SUGGESTION_ROWS, height // 3)
        if suggested := self.autocomplete.suggestions.draw(width, room):
            footer = filled(suggested, max(room, len(footer)))
        return Layout(above, [rule(width, style=style), *footer])

    def _question_rows(self, question: Question[Any], width: int, height: int) -> Layout:
        status = self._status
        title = rule(width, [phrase(question.title, STRONG)], [phrase(status.flashed, ACCENT)])
        top = [BLANK, *status.queue_rows(width)[-1:], title]
        meaning = question.draft_label if question.answer_with else "Send this message"
        if self.editor.text.startswith(("/", "!")):
            meaning = "Run this command"
        label = [Segment(meaning, ACCENT + STRONG)] if question.points_at_draft else []
        bottom = hint_rows(question.hints, width) + (
            status.footer_rows(width) if question.is_optional else []
        )
        room = min(self.autocomplete.max_height, height // 6)
        if suggested := self.autocomplete.suggestions.draw(width, room):
            bottom = filled(suggested, max(room, len(bottom)))
        editor_rows = min(self.editor.wrapped_document.height, _MAX_DRAFT_ROWS) + 2  # Between two rules.
        used = _MIN_TRANSCRIPT_ROWS + len(top) + editor_rows + len(bottom)
        body, choices = question.draw(width, max(height - used, 1))
        self._first_choice_row = len(top) + len(body)
        return Layout([*top, *body, *choices, rule(width, label)], [rule(width), *bottom])

    def _dialog_rows(self, dialog: Dialog[object], width: int, height: int) -> Layout:
        corner = phrase(self._status.flashed, ACCENT)
        if not corner.text and self._waiting + len(self._dialogs) > 1:
            corner = Segment("A question is waiting", WARNING)
        top = [BLANK, rule(width, [phrase(dialog.title, STRONG)], [corner])]
        bottom = [rule(width), *hint_rows(dialog.hints, width)]
        field_rows = max(self.editor.outer_size.height, 1) if dialog.field else 0
        layout = dialog.draw(
            width, max(height - _MIN_TRANSCRIPT_ROWS - len(top) - len(bottom) - field_rows, 1)
        )
        return Layout([*top, *layout.above], [*layout.below, *bottom])
