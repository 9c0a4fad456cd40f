"""Commands that move between the branches of a session, and take its files along."""

import asyncio

from toh_cli.core.text import one_line, plural
from toh_cli.sessions.checkpoints import undo
from toh_cli.sessions.session import Turn, TurnTree
from toh_cli.tui.chat import Chat, SlashCommand
from toh_cli.tui.commands.changes import (
    MAX_QUOTE_LENGTH,
    UndoChoice,
    ask_and_apply,
    describe_failures,
    turn_prompts,
)
from toh_cli.tui.dialogs import MenuItem, Option
from toh_cli.tui.pickers import Picker

_MAX_DRAWN_FORKS = 8
_LEAVE_FILES = MenuItem[UndoChoice]("c", "Only the conversation; leave the files", "leave")


async def rewind(chat: Chat, _: str) -> None:
    prompts = await asyncio.to_thread(turn_prompts, chat.agent.session)
    options = [Option(at, each.text, keywords=each.text) for at, each in enumerate(prompts) if each.text]
    if not options:
        chat.state.flash("There is no earlier prompt")
        return
    if (position := await chat.view.open(Picker("Go back to before a prompt", options[::-1]))) is None:
        return
    prompt, turns = prompts[position], {each.turn for each in prompts[position:]}
    plan = await asyncio.to_thread(undo.plan_rewind, chat.state.root, turns)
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
    chat.show_branch()
    chat.note(f"Went back {plural(len(turns), 'turn')}.{done} /tree leads forward again.")
    chat.state.restore_drafts(chat.state.pastes.draft_of(prompt))


async def tree(chat: Chat, query: str) -> None:
    turns = await asyncio.to_thread(chat.agent.session.tree)
    here = {turn.id for turn in turns.path_to(turns.current.id)}
    options = [
        Option(
            turn.id,
            guide + (turn.prompt or "(no text)"),
            turn.answer,
            note="" if turn.id in here else "other branch",
            current=turn is turns.current,
            is_exact=True,
        )
        for guide, turn in _with_guides(turns)
    ]
    if not options:
        chat.state.flash("There is no turn yet")
        return
    chosen = await chat.view.open(Picker("Continue after a turn", options, query=query))
    if chosen is None or chosen == turns.current.id:
        return
    path = [turn.id for turn in turns.path_to(chosen)]
    title = f"Go to “{one_line(turns.turns[chosen].prompt, MAX_QUOTE_LENGTH)}”"
    if (done := await _switch_files(chat, title, path, turns.turns.keys() - path)) is None:
        return
    chat.agent.switch_branch(chosen)
    chat.show_branch()
    chat.note(f"The conversation continues from here.{done}")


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
    root, changed, failures, has_asked = chat.state.root, set[str](), "", False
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


COMMANDS = (
    SlashCommand("rewind", "Go back to an earlier prompt", rewind, ("back",), between_turns=True),
    SlashCommand("tree", "Show the branches, and switch to one", tree, (), "[search]", between_turns=True),
)
