"""Reviews of what changed: the user's own with `/diff`, and the model's with `/review`.

Only the lines in view are laid out, so the size of a diff does not matter.
"""

import asyncio
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Literal, Self

from msgspec.structs import replace
from rich.cells import cell_len, set_cell_size
from rich.segment import Segment

from toh_cli.core.errors import TohError
from toh_cli.core.events import Finding
from toh_cli.core.messages import FileChange
from toh_cli.core.text import exact_start, one_line, plural
from toh_cli.render.diff import BETWEEN_HUNKS, DiffLayout, DiffLine, change_counts
from toh_cli.render.markdown import plain_text
from toh_cli.render.review import FindingBlock, findings_in, format_finding, place_of, title_of
from toh_cli.render.rows import (
    ACCENT,
    INDENT,
    MARGIN,
    MUTED,
    STRONG,
    Block,
    Row,
    Spans,
    literal,
    width_of,
    wrap,
)
from toh_cli.sessions.checkpoints import Checkpoint, history, undo
from toh_cli.tui.chat import Chat
from toh_cli.tui.commands.changes import ask_and_apply, describe_failures, for_session
from toh_cli.tui.dialogs import Dialog, Layout, MenuItem, TextPrompt
from toh_cli.tui.drafts import PasteStore
from toh_cli.tui.drawing import choice_style, filled, padded, pointer, rule, spread
from toh_cli.tui.pickers import Checklist, Option, Picker

Action = Literal["remark", "revert", "find"]
Remarks = dict[DiffLine, str]

_ACTIONS: dict[str, Action] = {"enter": "remark", "c": "remark", "r": "revert", "slash": "find"}
_NO_DIFF = DiffLine(
    "", 0, "No lines to show: it is empty, binary, secret or very large, or its mode changed."
)
_REVERT = " revert "
_SIDE_BY_SIDE_WIDTH = 120
_MAX_LIST_COLUMNS, _MAX_LIST_ROWS = 48, 4
_MAX_LINE_ROWS = 10
_MAX_CACHED_LINES = 500
_WHEEL_LINES = 3

_MAX_CITED_LENGTH = 300


class FileView:
    """One file's diff, with a pointer at one of its lines."""

    def __init__(self, change: FileChange, remarks: Remarks) -> None:
        self._layout = DiffLayout(change, is_exact=True)
        self._remarks = remarks
        self._line_rows = lru_cache(_MAX_CACHED_LINES)(self._lay_out)
        self.lines = lines = self._layout.lines or [_NO_DIFF]
        starts = [0, *(index + 1 for index, line in enumerate(lines) if line is BETWEEN_HUNKS)]
        # Each hunk's first changed line.
        self.hunks = [
            next((index for index in range(start, len(lines)) if lines[index].sign != " "), start)
            for start in starts
        ]
        self.position, self._top = self.hunks[0], 0
        self.drawn: list[int] = []  # The index of the line in each row.

    def move(self, lines: int, *, scrolls: bool = False) -> None:
        self.position = max(0, min(self.position + lines, len(self.lines) - 1))
        self._top = max(0, self._top + lines * scrolls)

    def go_to_hunk(self, position: int) -> None:
        self.position, self._top = position, max(0, position - 3)

    def draw(self, width: int, height: int) -> list[Row]:
        lowest, highest = (
            self._top_for(last, width, height) for last in (self.position, len(self.lines) - 1)
        )
        self._top = max(lowest, min(self._top, self.position, highest))
        rows: list[Row] = []
        self.drawn = []
        for index in range(self._top, min(self._top + height, len(self.lines))):
            rows += self.rows(index, width)
            self.drawn += [index] * (len(rows) - len(self.drawn))
            if len(rows) >= height:
                break
        return rows[:height]

    def rows(self, index: int, width: int) -> list[Row]:
        line = self.lines[index]
        rows = [*self._line_rows(line, width)]
        if index == self.position:
            rows[0] = replace(rows[0], margin=[*pointer(True), *rows[0].margin[1:]])
        if remark := self._remarks.get(line):
            rows += wrap([literal(remark, ACCENT)], width, [*MARGIN, Segment(" ↳ ", ACCENT)], band="prompt")
        return rows

    def _lay_out(self, line: DiffLine, width: int) -> list[Row]:
        rows = self._layout.rows(line._replace(text=line.text[: _MAX_LINE_ROWS * width]), width)
        if len(rows) > _MAX_LINE_ROWS:
            size = Segment(f"… {plural(len(line.text), 'character')} in all", MUTED)
            rows[_MAX_LINE_ROWS - 1 :] = [replace(rows[-1], body=[size])]
        return rows

    def _top_for(self, last: int, width: int, height: int) -> int:
        """The first line of a view that ends with the line `last`."""
        if last - self._top > 2 * height and last != self.position:  # Too far below to matter.
            return last
        for index in range(last, -1, -1):
            if (height := height - len(self.rows(index, width))) < 0:
                return min(index + 1, last)
        return 0


class ReviewScreen(Dialog[Action]):
    """Gives what the user wants to do with the line or file at the pointer, and can then be opened again."""

    def __init__(self, changes: Sequence[FileChange], scope: str) -> None:
        super().__init__("")
        self.remarks: dict[str, Remarks] = {}  # By path.
        self._scope = scope
        self._position = 0
        self._list_columns = self._list_rows = self._list_top = self._width = 0
        self.keys |= {key: partial(self.close, action) for key, action in _ACTIONS.items()}
        for back, forward in (("up", "down"), ("k", "j")):
            self.bind_steps(back, forward, lambda lines: self.file.move(lines))
        for back, forward in (("left", "right"), ("shift+tab", "tab")):
            self.bind_steps(
                back, forward, lambda step: self.select((self._position + step) % len(self.changes))
            )
        self.bind_steps("home", "end", lambda lines: self.file.move(lines), sys.maxsize)
        self.bind_steps(
            "shift+up", "shift+down", lambda lines: self.file.move(lines, scrolls=True), _WHEEL_LINES
        )
        self.bind_steps("pageup", "pagedown", self._turn_page)
        self.keys |= {"space": self.keys["pagedown"], "p": self._previous_hunk, "n": self._next_hunk}
        self.keys["q"] = self.close
        self.set_changes(changes)

    @property
    def change(self) -> FileChange:
        return self.changes[self._position]

    def set_changes(self, changes: Sequence[FileChange]) -> None:
        self.changes = changes
        self.select(min(self._position, len(changes) - 1))

    def select(self, position: int) -> None:
        self._position = position
        self.file = FileView(self.change, self.remarks.setdefault(self.change.path, {}))

    def reopened(self) -> Self:
        added, removed = sum(c.added for c in self.changes), sum(c.removed for c in self.changes)
        self.title = f"{plural(len(self.changes), 'file')} changed by {self._scope} · +{added:,} -{removed:,}"
        remarks = sum(map(len, self.remarks.values()))
        self.hints = {
            "↑↓": "line",
            "n p": "hunk",
            "←→": "file",
            "/": "find",
            "Enter": "remark",
            "r": "revert",
        }
        self.hints["Esc"] = f"put {plural(remarks, 'remark')} in the prompt" if remarks else "close"
        return super().reopened()

    def click(self, column: int, row: int, count: int) -> None:
        """A click points at a file or a line, and a double click remarks on the line."""
        diff_row = row - self._list_rows - 1
        if self._is_in_list(column, row):
            if count == 1 and self._list_top + row < len(self.changes):
                self.select(self._list_top + row)
        elif diff_row < 0:
            if column >= self._width - len(_REVERT) - 1:
                self.close("revert")
        elif diff_row < len(self.file.drawn):
            self.file.position = self.file.drawn[diff_row]
            if count == 2:
                self.close("remark")

    def wheel(self, column: int, row: int, direction: str) -> bool:
        if not self._is_in_list(column, row):
            return super().wheel(column, row, direction)
        if 0 <= (position := self._position + (1 if direction == "down" else -1)) < len(self.changes):
            self.select(position)
        return True

    def draw(self, width: int, height: int) -> Layout:
        """The list is beside the diff where there is room, and else above it."""
        self._width = width
        if width < _SIDE_BY_SIDE_WIDTH:
            self._list_columns, self._list_rows = 0, min(len(self.changes), _MAX_LIST_ROWS, height // 4)
            files = map(Row, self._file_list(width, self._list_rows))
            return Layout(below=[*files, *self._diff(width, height - self._list_rows)])
        self._list_columns, self._list_rows = min(width // 4, _MAX_LIST_COLUMNS), 0
        names, bar = [*self._file_list(self._list_columns, height), *[()] * height], Segment(" │ ", MUTED)
        rows = self._diff(width - self._list_columns - len(bar.text), height)
        return Layout(
            below=[
                replace(row, margin=[*padded(name, self._list_columns), bar, *row.margin])
                for name, row in zip(names, rows, strict=False)
            ]
        )

    def _is_in_list(self, column: int, row: int) -> bool:
        return column < self._list_columns or row < self._list_rows

    def _file_list(self, width: int, height: int) -> Iterator[Spans]:
        top = max(min(self._list_top, self._position - 1), self._position - height + 2)
        self._list_top = top = max(min(top, self._position, len(self.changes) - height), 0)
        for change in self.changes[top : top + height]:
            is_current = change is self.change
            remarks = len(self.remarks.get(change.path, ()))
            aside = [
                Segment(f"↳{remarks} " if remarks else "", ACCENT),
                *change_counts(change.added, change.removed),
            ]
            path = _path_end(change.path, width - width_of(aside) - 2 * len(INDENT))
            name = Segment(path, choice_style(is_current))
            yield spread([*pointer(is_current), name], aside, width)

    def _diff(self, width: int, height: int) -> list[Row]:
        file = self.file
        hunk = max(sum(start <= file.position for start in file.hunks), 1)
        place = f" · file {self._position + 1}/{len(self.changes)} · hunk {hunk}/{len(file.hunks)}"
        path = _path_end(self.change.path, width - len(place) - len(_REVERT) - 10)
        heading = rule(width - len(_REVERT) - 1, [Segment(path, STRONG), Segment(place, MUTED)])
        heading = Row([*heading.body, Segment(_REVERT, ACCENT), Segment("─", MUTED)])
        return filled([heading, *file.draw(width, max(height - 1, 1))], height)

    def _turn_page(self, direction: int) -> None:
        self.file.move(direction * max(len(set(self.file.drawn)) - 1, 1), scrolls=True)

    def _next_hunk(self) -> None:
        if later := [start for start in self.file.hunks if start > self.file.position]:
            self.file.go_to_hunk(later[0])
        elif self._position + 1 < len(self.changes):
            self.select(self._position + 1)

    def _previous_hunk(self) -> None:
        if earlier := [start for start in self.file.hunks if start < self.file.position]:
            self.file.go_to_hunk(earlier[-1])
        elif self._position:
            self.select(self._position - 1)
            self.file.go_to_hunk(self.file.hunks[-1])


def _path_end(path: str, width: int) -> str:
    """A path that is too long loses its start, since the end tells files apart."""
    path = exact_start(path, 5000)
    if cell_len(path) <= width:
        return path
    return "…" + set_cell_size(path[::-1], max(width - 1, 1))[::-1]


class _AroundPointer(Block, frozen=True):
    file: FileView

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        position = self.file.position
        for index in range(max(position - 2, 0), min(position + 3, len(self.file.lines))):
            yield from self.file.rows(index, width)


async def diff(chat: Chat, scope: str) -> None:
    if scope not in ("", "last"):
        raise TohError("USAGE", f"/diff does not take {scope!r}.", "Use /diff, or /diff last for one turn.")
    # A turn that begins meanwhile does not change what is under review.
    turns = await for_session(chat, partial(history.standing_turns, last_turn=bool(scope)))
    if not (changes := await asyncio.to_thread(_masked_changes, chat, turns)):
        chat.flash("The last turn changed no files" if scope else "This session has changed no files")
        return
    screen = ReviewScreen(changes, "the last turn" if scope else "this session")
    try:
        while action := await chat.view.open(screen.reopened()):
            if action == "remark":
                await _remark(chat, screen)
            elif action == "find":
                await _find(chat, screen)
            elif await _revert(chat, screen.change.path, [turn.id for turn in turns]):
                if not (changes := [each for each in screen.changes if each is not screen.change]):
                    break
                screen.set_changes(changes)
    finally:
        chat.restore_drafts("\n\n".join(_paragraphs(screen.remarks, chat.pastes)))


def _masked_changes(chat: Chat, turns: list[Checkpoint]) -> list[FileChange]:
    return [*map(chat.agent.redactor.redact_content, history.describe(turns, history.MAX_REVIEW_LENGTH))]


async def _remark(chat: Chat, screen: ReviewScreen) -> None:
    path, line = screen.change.path, screen.file.lines[screen.file.position]
    remarks = screen.remarks[path]
    prompt = TextPrompt(
        f"Remark on {_place(path, line)}",
        [_AroundPointer(screen.file)],
        text=remarks.get(line, ""),
        placeholder="What should change here?",
    )
    if text := await chat.view.open(prompt):
        remarks[line] = text
    elif text is not None:
        remarks.pop(line, None)


async def _find(chat: Chat, screen: ReviewScreen) -> None:
    options = [
        Option(position, each.path, note=f"+{each.added:,} -{each.removed:,}", current=each is screen.change)
        for position, each in enumerate(screen.changes)
    ]
    if (position := await chat.view.open(Picker("Go to a file", options))) is not None:
        screen.select(position)


async def _revert(chat: Chat, path: str, turn_ids: list[str]) -> bool:
    """Whether the turns' changes to the file are gone."""
    if chat.agent.is_busy:
        chat.flash("A file can be reverted once the turn has ended")
        return False
    name = one_line(path, 200)
    try:
        plan = await asyncio.to_thread(undo.plan_revert, chat.root, chat.agent.session.id, turn_ids, path)
        if not (plan.effects or plan.conflicts or plan.kept or plan.uncovered):
            chat.flash("It is already as it was before")
            return False
        outcome = await ask_and_apply(
            chat, plan, f"Revert {name}", "Revert it", MenuItem("n", "Cancel", "leave")
        )
    except TohError as error:
        chat.report(error)
        chat.flash(error.message)
        return False
    if outcome and outcome.failures:
        chat.note(describe_failures(outcome).strip())
    elif outcome and any(effect.path == path for effect in outcome.effects):
        chat.note(f"Reverted {name}. /checkpoints brings it back.")
        return True
    return False


def _paragraphs(remarks: dict[str, Remarks], pastes: PasteStore) -> Iterator[str]:
    """Paths and lines are not the user's words, so none can start a `!command` or attach a file."""

    def quoted(text: str) -> str:
        return pastes.tag_for(text) if "@" in text else text

    for path, by_line in sorted(remarks.items()):
        for line, remark in sorted(by_line.items(), key=lambda item: item[0].number):
            text = exact_start(line.text.strip(), _MAX_CITED_LENGTH) if line.sign else ""
            yield f"In {quoted(_place(path, line))}\n" + (f"> {quoted(text)}\n" if text else "") + remark


def _place(path: str, line: DiffLine) -> str:
    where = f" (removed line {line.number})" if line.sign == "-" else f":{line.number}" if line.sign else ""
    return exact_start(path, 500) + where


async def review(chat: Chat, typed: str) -> None:
    from toh_cli.agent.review import review_for

    if not await chat.offer_setup():
        return
    chat.view.transcript.follow()
    result = await chat.wait("Reviewing", review_for(chat.agent, typed, chat.view.transcript.show))
    if result and result.exception:
        raise result.exception
    if not (result and result.steps):
        return
    findings = findings_in(result)
    for finding in findings:
        chat.note(FindingBlock(finding))
    if not findings:
        chat.note("The review found nothing to fix.")
    elif chosen := await _choose_findings(chat, findings):
        listed = "\n\n".join(format_finding(finding) for finding in findings if finding in chosen)
        chat.restore_drafts(f"A review found these. Check each, and fix it if it is real:\n\n{listed}")


async def _choose_findings(chat: Chat, findings: list[Finding]) -> set[Finding] | None:
    options = [
        Option(each, plain_text(title_of(each)), note=place_of(each), group=each.severity.title())
        for each in findings
    ]
    title = f"{plural(len(findings), 'finding')}: tick those to fix"
    await chat.view.typing_pause()
    return await chat.view.open(
        Checklist(title, options, {each for each in findings if each.severity != "low"})
    )
