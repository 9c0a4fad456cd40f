"""Commands that undo what turns changed, and that move between a session's branches with its files."""

import asyncio
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, TypeVar

from toh_cli.core.messages import FileChange, UserMessage
from toh_cli.core.secrets import Redactor
from toh_cli.core.text import one_line, plural, visible
from toh_cli.render.diff import Diff
from toh_cli.render.markdown import plain_text
from toh_cli.render.rows import WARNING, Block
from toh_cli.sessions.checkpoints import history, undo
from toh_cli.sessions.session import Session, Turn, TurnTree
from toh_cli.tui.chat import Chat
from toh_cli.tui.dialogs import Menu, MenuItem
from toh_cli.tui.drawing import Listing, TextBlock
from toh_cli.tui.pickers import Checklist, Option, Picker

T = TypeVar("T")

MAX_QUOTE_LENGTH = 60
_MAX_LISTED_FILES = 200
_WORDS = {"undo": ("Undid", "/redo"), "redo": ("Redid", "/undo"), "restore": ("Restored", "/checkpoints")}
UndoChoice = undo.OnConflict | Literal["choose", "leave"]

_MAX_DRAWN_FORKS = 8
_LEAVE_FILES = MenuItem[UndoChoice]("c", "Only the conversation; leave the files", "leave")


async def undo_turn(chat: Chat, _: str) -> None:
    await _confirm_and_apply(chat, await for_session(chat, undo.plan_undo))


async def redo_turn(chat: Chat, _: str) -> None:
    await _confirm_and_apply(chat, await for_session(chat, undo.plan_redo))


async def checkpoints(chat: Chat, _: str) -> None:
    root = chat.root
    options = [
        Option(
            each.id,
            f"{each.kind:7} {one_line(each.title, MAX_QUOTE_LENGTH)}",
            one_line(", ".join(each.files), 200),
            time.strftime("%b %d %H:%M", time.localtime(each.time)),
            keywords=each.id,
            is_exact=True,
        )
        for each in await asyncio.to_thread(history.list_checkpoints, root)
    ]
    if not options:
        chat.flash("There are no checkpoints in this folder")
    elif id := await chat.view.open(Picker("Restore files as they were before", options)):
        await _confirm_and_apply(chat, await asyncio.to_thread(undo.plan_restore, root, id))


def turn_prompts(session: Session) -> list[UserMessage]:
    return [each for each in session.history() if isinstance(each, UserMessage) and each.turn]


async def for_session(chat: Chat, look_up: Callable[[Path, str, set[str]], T]) -> T:
    """A fork's turns include those that it was copied with."""
    root, session = chat.root, chat.agent.session
    return await asyncio.to_thread(
        lambda: look_up(root, session.id, {each.turn for each in turn_prompts(session)})
    )


async def _confirm_and_apply(chat: Chat, plan: undo.UndoPlan) -> None:
    verb, subject = plan.action.capitalize(), one_line(plan.header.prompt, MAX_QUOTE_LENGTH)
    subject = subject if plan.action == "restore" else f"“{subject}”" if subject else "the turn"
    cancel = MenuItem[UndoChoice]("n", "Cancel", "leave")
    outcome = await ask_and_apply(chat, plan, f"{verb} {subject}", f"{verb} the files", cancel)
    if outcome and outcome.id:
        did, opposite = _WORDS[plan.action]
        files = plural(len(outcome.effects), "file")
        chat.note(f"{did} {subject} in {files}.{describe_failures(outcome)} {opposite} reverses that.")


async def ask_and_apply(
    chat: Chat, plan: undo.UndoPlan, title: str, label: str, leave: MenuItem[UndoChoice]
) -> undo.Outcome | None:
    """None if the user backed out. The outcome is empty if they chose `leave`."""
    forceable = [each for each in (*plan.conflicts, *plan.kept) if each.forceable]
    choices: list[MenuItem[UndoChoice]] = [
        MenuItem("k", f"{label}, but keep those in conflict", "keep")
        if plan.conflicts
        else MenuItem("y", label, "refuse")
    ]
    if plan.header.reverted and not plan.effects:  # Without its one file, there is no rest to do.
        choices = []
    default = 0 if choices else -1
    if forceable:
        how = "overwriting your later work" if plan.conflicts else "also those in doubt"
        choices.append(MenuItem("o", f"{label}, {how}", "overwrite"))
    if len(plan.effects) + len(forceable) > 1:
        choices.append(MenuItem("f", "Choose which files…", "choose"))
    choices.append(leave)
    body = [*_describe(plan, chat.agent.redactor)]
    while (
        answer := await chat.view.open(Menu(title, body, choices, default=default % len(choices)))
    ) == "choose":
        options = [
            *(
                Option(e.path, e.path, note=e.action, group=call)
                for call, es in plan.calls.items()
                for e in es
            ),
            *(Option(each.path, each.path, each.why, group="In conflict or in doubt") for each in forceable),
        ]
        ticked = await chat.view.open(Checklist(title, options, {effect.path for effect in plan.effects}))
        if ticked is not None:
            skip = {option.value for option in options} - ticked
            return await asyncio.to_thread(undo.apply, plan, "overwrite", skip)
    if answer is None or answer == "leave":
        return None if answer is None else undo.Outcome()
    return await asyncio.to_thread(undo.apply, plan, answer)


def _describe(plan: undo.UndoPlan, redactor: Redactor) -> Iterator[Block]:
    """Conflicts come first."""
    for conflict in plan.conflicts[:_MAX_LISTED_FILES]:
        outcome = " Overwriting it would do this:" if conflict.diff else ""
        yield TextBlock(f"{conflict.path} is in conflict: {conflict.why}.{outcome}", WARNING)
        if conflict.diff:
            yield Diff(FileChange(conflict.path, diff=redactor.redact(conflict.diff)), gap=False)
    groups: dict[str, list[tuple[str, str]]]
    groups = {call: [(each.action, each.path) for each in effects] for call, effects in plan.calls.items()}
    groups["Kept, in doubt"] = [(each.path, each.why) for each in plan.kept]
    groups["Not covered"] = [(each.path, each.why) for each in plan.uncovered]
    for heading, rows in groups.items():
        if rows:
            more = [("…", f"and {len(rows) - _MAX_LISTED_FILES:,} more")] * (len(rows) > _MAX_LISTED_FILES)
            shown = [(visible(term, ""), visible(text, "")) for term, text in rows[:_MAX_LISTED_FILES]]
            yield Listing([*shown, *more], heading)


def describe_failures(outcome: undo.Outcome) -> str:
    names = one_line(", ".join(f"{each.path} ({each.why})" for each in outcome.failures), 300)
    return f" Could not change {names}." if names else ""


async def rewind(chat: Chat, _: str) -> None:
    prompts = await asyncio.to_thread(turn_prompts, chat.agent.session)
    options = [Option(at, each.text, keywords=each.text) for at, each in enumerate(prompts) if each.text]
    if not options:
        chat.flash("There is no earlier prompt")
        return
    if (position := await chat.view.open(Picker("Go back to before a prompt", options[::-1]))) is None:
        return
    prompt, turns = prompts[position], {each.turn for each in prompts[position:]}
    plan = await asyncio.to_thread(undo.plan_rewind, chat.root, turns)
    done = ""
    if plan.effects or plan.conflicts or plan.kept:
        title = f"Go back to before “{one_line(prompt.text, MAX_QUOTE_LENGTH)}”"
        if (outcome := await ask_and_apply(chat, plan, title, "Restore the files too", _LEAVE_FILES)) is None:
            return
        done = (
            f" Restored {plural(len(outcome.effects), 'file')}.{describe_failures(outcome)}"
            if outcome.id
            else ""
        )
    await chat.agent.rewind(prompt.turn)
    await chat.show_branch()
    chat.note(f"Went back {plural(len(turns), 'turn')}.{done} /tree leads forward again.")
    chat.restore_drafts(chat.pastes.draft_of(prompt))


async def tree(chat: Chat, query: str) -> None:
    turns = await asyncio.to_thread(chat.agent.session.tree)
    if not (options := await asyncio.to_thread(_turn_options, turns)):
        chat.flash("There is no turn yet")
        return
    chosen = await chat.view.open(Picker("Continue after a turn", options, query=query))
    if chosen is None or chosen == turns.current.id:
        return
    path = [turn.id for turn in turns.path_to(chosen)]
    title = f"Go to “{one_line(turns.turns[chosen].prompt, MAX_QUOTE_LENGTH)}”"
    if (done := await _switch_files(chat, title, path, turns.turns.keys() - path)) is None:
        return
    await chat.agent.switch_branch(chosen)
    await chat.show_branch()
    chat.note(f"The conversation continues from here.{done}")


def _turn_options(turns: TurnTree) -> list[Option[str]]:
    here = {turn.id for turn in turns.path_to(turns.current.id)}
    return [
        Option(
            turn.id,
            guide + (turn.prompt or "(no text)"),
            plain_text(turn.answer),
            note="" if turn.id in here else "other branch",
            current=turn is turns.current,
            is_exact=True,
        )
        for guide, turn in _with_guides(turns)
    ]


def _with_guides(turns: TurnTree) -> list[tuple[str, Turn]]:
    """Each turn after the lines that lead to it. Of many forks only the nearest are drawn."""
    rows: list[tuple[str, Turn]] = []
    goes_on: list[bool] = []  # For each fork above, whether a branch of it follows further down.
    for depth, starts_branch, turn in reversed([*turns.outline()]):
        goes_on = (goes_on + [False] * depth)[:depth]
        marks = ["│ " if each else "  " for each in goes_on[-_MAX_DRAWN_FORKS:]]
        if starts_branch:
            marks[-1], goes_on[-1] = "├ " if goes_on[-1] else "└ ", True
        rows.append(("".join(marks), turn))
    return rows[::-1]


async def _switch_files(chat: Chat, title: str, path: list[str], others: set[str]) -> str | None:
    """Take back the turns of other branches, and bring back those of `path`. None if the user backed out.

    One rewind can have covered turns of both kinds, so this goes on until neither is left.
    """
    root, changed, failures, has_asked = chat.root, set[str](), "", False
    while True:
        plan = await asyncio.to_thread(undo.plan_rewind, root, others)
        plan = plan if plan.sources else await asyncio.to_thread(undo.plan_return, root, path)
        if not plan.sources:
            break
        if plan.conflicts or plan.kept or (plan.effects and not has_asked):
            outcome = await ask_and_apply(
                chat, plan, title, "Switch these files and that branch's", _LEAVE_FILES
            )
            if outcome is None and not changed:
                return None
            has_asked = True
        else:
            outcome = await asyncio.to_thread(undo.apply, plan)
        if not (outcome and outcome.id):
            break
        changed.update(effect.path for effect in outcome.effects)
        failures += describe_failures(outcome)
    return f" Switched {plural(len(changed), 'file')}.{failures}" if changed or failures else ""
