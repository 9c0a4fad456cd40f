"""`/diff`: review what the session changed, take back a file, and turn remarks into the next prompt."""

import asyncio
from collections.abc import Iterable, Iterator
from functools import partial

from toh_cli.core.errors import TohError
from toh_cli.core.messages import FileChange
from toh_cli.core.text import exact_start, one_line
from toh_cli.render.diff import DiffLine
from toh_cli.render.rows import Block, Row
from toh_cli.sessions.checkpoints import Checkpoint, history, undo
from toh_cli.tui.chat import Chat, SlashCommand
from toh_cli.tui.commands.changes import ask_and_apply, describe_failures, for_session
from toh_cli.tui.dialogs import MenuItem, Option, TextPrompt
from toh_cli.tui.drafts import PasteStore
from toh_cli.tui.pickers import Picker
from toh_cli.tui.review import FileView, Remarks, ReviewScreen

_MAX_QUOTE_LENGTH = 300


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
        chat.state.flash("The last turn changed no files" if scope else "This session has changed no files")
        return
    screen = ReviewScreen(changes, "the last turn" if scope else "this session")
    try:
        while action := await chat.view.open(screen.opened()):
            if action == "remark":
                await _remark(chat, screen)
            elif action == "find":
                await _find(chat, screen)
            elif await _revert(chat, screen.change.path, [turn.id for turn in turns]):
                if not (changes := [each for each in screen.changes if each is not screen.change]):
                    break
                screen.set_changes(changes)
    finally:
        chat.state.restore_drafts("\n\n".join(_paragraphs(screen.remarks, chat.state.pastes)))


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
        chat.state.flash("A file can be reverted once the turn has ended")
        return False
    name = one_line(path, 200)
    try:
        plan = await asyncio.to_thread(
            undo.plan_revert, chat.state.root, chat.agent.session.id, turn_ids, path
        )
        if not (plan.effects or plan.conflicts or plan.kept or plan.uncovered):
            chat.state.flash("It is already as it was before")
            return False
        outcome = await ask_and_apply(
            chat, plan, f"Revert {name}", "Revert it", MenuItem("n", "Cancel", "leave")
        )
    except TohError as error:
        chat.state.report(error)
        chat.state.flash(error.message)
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
            text = exact_start(line.text.strip(), _MAX_QUOTE_LENGTH) if line.sign else ""
            yield f"In {quoted(_place(path, line))}\n" + (f"> {quoted(text)}\n" if text else "") + remark


def _place(path: str, line: DiffLine) -> str:
    where = f" (removed line {line.number})" if line.sign == "-" else f":{line.number}" if line.sign else ""
    return exact_start(path, 500) + where


COMMANDS = (SlashCommand("diff", "Review what this session changed", diff, ("changes",), "[last]"),)
