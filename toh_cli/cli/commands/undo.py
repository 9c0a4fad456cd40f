"""`toh undo`, `redo`, `diff` and `checkpoints`. Those that change files show a plan and confirm it first."""

import os
import re
import sys
import time
from collections.abc import Sequence
from typing import Annotated

import typer

from toh_cli.cli.commands import JsonFlag, YesFlag
from toh_cli.cli.output import confirm, mask_known_keys, print_json, redactor, say
from toh_cli.core.errors import TohError
from toh_cli.core.paths import relative_if_inside, working_folder
from toh_cli.core.text import one_line, plural, printable, visible
from toh_cli.sessions.checkpoints.history import changes_of, list_checkpoints
from toh_cli.sessions.checkpoints.undo import (
    Conflict,
    OnConflict,
    UndoPlan,
    apply,
    plan_redo,
    plan_restore,
    plan_undo,
)

KeepFlag = Annotated[bool, typer.Option("--keep", help="Leave files in conflict alone, and do the rest.")]
ForceFlag = Annotated[
    bool, typer.Option("--force", help="Also change files in conflict or in doubt. They are saved first.")
]
ExceptOption = Annotated[
    list[str] | None, typer.Option("--except", metavar="PATH", help="Leave this file or folder as it is.")
]

_MAX_LINES = 40
_MAX_CHOICES = 2000  # Files listed per tool call, when the user can pick among them.
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}

app = typer.Typer(add_completion=False)
redo_app = typer.Typer(add_completion=False)
diff_app = typer.Typer(add_completion=False)
checkpoints_app = typer.Typer(add_completion=False, help="List and restore what turns and undos replaced.")


@app.command()
def undo(
    yes: YesFlag = False,
    keep: KeepFlag = False,
    force: ForceFlag = False,
    leave: ExceptOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Take back the last turn's changes to files in this folder. Your own work is kept."""
    plan = plan_undo(working_folder(), force=force)
    _confirm_and_apply(plan, yes, _conflict_policy(keep, force), leave, as_json)


@redo_app.command()
def redo(
    yes: YesFlag = False,
    keep: KeepFlag = False,
    force: ForceFlag = False,
    leave: ExceptOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Bring back what the last `toh undo` took away."""
    _confirm_and_apply(plan_redo(working_folder()), yes, _conflict_policy(keep, force), leave, as_json)


@diff_app.command()
def diff(as_json: JsonFlag = False) -> None:
    """Show the last turn's own changes to files in this folder."""
    mask_known_keys()
    changes = changes_of(working_folder(), last_turn=True)
    if as_json:
        print_json([{name: getattr(change, name) for name in change.__struct_fields__} for change in changes])
        return
    if not changes:
        say("There are no changes to show in this folder.")
    for change in redactor.redact_content(changes):
        name = visible(change.path, keep="")
        if not change.diff:
            typer.secho(f"Files a/{name} and b/{name} differ", bold=True)
            continue
        typer.secho(f"--- a/{name}\n+++ b/{name}", bold=True)
        for line in printable(change.diff).split("\n")[:-1]:
            typer.secho(line, fg=_DIFF_COLOURS.get(line[:1]))


@checkpoints_app.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List this folder's checkpoints, newest first."""
    checkpoints = list_checkpoints(working_folder())
    if as_json:
        print_json(checkpoints)
        return
    if not checkpoints:
        say("No checkpoints in this folder.")
    for each in checkpoints:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(each.time))
        files = one_line(f"{plural(len(each.files), 'file')}: {', '.join(each.files)}".rstrip(": "), 90)
        print(f"{each.id:10}  {when}  {each.kind:7}  {one_line(each.title, 60)}".rstrip() + f"\n    {files}")


@checkpoints_app.command()
def restore(
    id: Annotated[str, typer.Argument(metavar="ID", help="A checkpoint's id, or the start of it.")],
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="[PATH]...", help="Default: all its files.")
    ] = None,
    yes: YesFlag = False,
    keep: KeepFlag = False,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Restore files as they were just before a checkpoint. What they hold now is saved first."""
    plan = plan_restore(working_folder(), id, paths or ())
    _confirm_and_apply(plan, yes, _conflict_policy(keep, force), None, as_json)


def _conflict_policy(keep: bool, force: bool) -> OnConflict:
    if keep and force:
        raise TohError("USAGE", "--keep and --force contradict each other.", "Give one of them.")
    return "overwrite" if force else "keep" if keep else "refuse"


def _confirm_and_apply(
    plan: UndoPlan, yes: bool, on_conflict: OnConflict, leave: list[str] | None, as_json: bool
) -> None:
    mask_known_keys()
    is_forced, skip = on_conflict == "overwrite", _paths_under(plan, leave or [])
    will_ask = not yes and sys.stdin.isatty()
    choices = _show_plan(plan, skip, is_forced, _MAX_CHOICES if will_ask else _MAX_LINES)
    plan.require_no_conflict(on_conflict, skip)
    question = f"{plan.action.capitalize()} it{' by force' if is_forced else ''}?"
    if will_ask and len(choices) > 1:
        skip |= _ask_what_to_leave(question, choices)
    else:
        confirm(question, yes)
    outcome = apply(plan, on_conflict, skip)

    def untouched_paths(files: Sequence[Conflict]) -> list[str]:
        return [each.path for each in files if each.path in skip or not (is_forced and each.forceable)]

    for failure in outcome.failures:
        say(f"  conflict  {failure.path}: {failure.why}")
    in_conflict = untouched_paths(plan.conflicts) + [each.path for each in outcome.failures]
    kept = untouched_paths(plan.kept)
    has_failed = bool(outcome.failures) and on_conflict != "keep"
    if as_json:
        lists = {"conflicts": in_conflict, "kept": kept, "uncovered": [each.path for each in plan.uncovered]}
        print_json({"ok": not has_failed, "files": outcome.effects, **lists, "checkpoint": outcome.id})
    else:
        remark = f", and left {plural(len(in_conflict), 'file')} in conflict alone" if in_conflict else ""
        back = {"undo": "redo", "redo": "undo"}.get(plan.action, f"checkpoints restore {outcome.id}")
        way_back = f" `toh {back}` reverses this." if outcome.effects else ""
        print(f"Changed {plural(len(outcome.effects), 'file')}{remark}.{way_back}")
        if kept and not is_forced and plan.action == "undo":
            print(f"Kept {plural(len(kept), 'file')} in doubt. `toh undo --force` takes back the rest.")
    if has_failed:
        raise typer.Exit(2)


def _paths_under(plan: UndoPlan, given: list[str]) -> set[str]:
    known = [each.path for each in plan.effects] + [each.path for each in (*plan.conflicts, *plan.kept)]
    found: set[str] = set()
    for path in given:
        name = relative_if_inside(plan.root / os.path.normpath(plan.root / path), plan.root)
        if not (matches := [each for each in known if each == name or each.startswith(f"{name}/")]):
            raise TohError("USAGE", f"This would not change {path}.", "Leave it out of --except.")
        found.update(matches)
    return found


def _show_plan(plan: UndoPlan, skip: set[str], is_forced: bool, limit: int) -> list[str]:
    """Print the plan, numbering the paths that it would change. Returns those paths in order."""
    prompt = plan.header.prompt
    subject = prompt if plan.action == "restore" else f'the turn "{prompt}"' if prompt else "a turn"
    say(f"{plan.action.capitalize()} {subject}:")
    choices: list[str] = []

    def row(action: str, path: str, why: str = "", *, is_changed: bool = False) -> str:
        if path in skip:
            action, is_changed = "leave", False
        if is_changed:
            choices.append(path)
        what = visible(f"{path}: {why}" if why else path, keep="")
        return f"  {len(choices) if is_changed else '':>3} {action:9} {what}"

    for label, effects in plan.calls.items():
        if label:
            say(f"  {label}")
        _say_truncated([row(effect.action, effect.path, is_changed=True) for effect in effects], limit)
    if plan.kept or plan.conflicts or plan.uncovered:
        say("  In conflict, in doubt or not covered")
    for word, files in (("conflict", plan.conflicts), ("keep", plan.kept), ("leave", plan.uncovered)):
        rows = []
        for each in files:
            forced = is_forced and each.forceable
            rows.append(row("force" if forced else word, each.path, each.why, is_changed=forced))
        _say_truncated(rows, limit)
    for conflict in plan.conflicts:
        if conflict.diff and conflict.path not in skip:
            say(f"\nOverwriting {conflict.path} would do this:")
            _say_truncated(conflict.diff.splitlines(), _MAX_LINES)
    return choices


def _ask_what_to_leave(question: str, choices: list[str]) -> set[str]:
    while True:
        prompt = f"{question} [y/N, or the numbers of files to leave as they are]"
        answer = typer.prompt(prompt, default="n", show_default=False, err=True).strip().lower()
        if answer in ("y", "yes"):
            return set()
        if answer in ("n", "no", ""):
            raise typer.Abort
        if re.fullmatch(r"(\d{1,7}(-\d{1,7})?([ ,]+|$))+", answer):  # Such as "1, 3-5".
            ranges = [(int(first), int(last or first)) for first, last in re.findall(r"(\d+)-?(\d*)", answer)]
            if all(1 <= first <= last <= len(choices) for first, last in ranges):
                return {path for first, last in ranges for path in choices[first - 1 : last]}
        say(f"Answer y, n, or numbers from 1 to {len(choices)}, such as 1 or 1-2.")


def _say_truncated(lines: Sequence[str], limit: int) -> None:
    for line in lines[:limit]:
        say(line)
    if len(lines) > limit:
        say(f"  … and {len(lines) - limit:,} more")
