"""Undo, redo and restore: first a plan to show, then applying it. All of this blocks."""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from toh_cli.core.errors import TohError, suggest
from toh_cli.core.storage import locked
from toh_cli.core.text import one_line, plural
from toh_cli.sessions.checkpoints import (
    Change,
    Checkpoint,
    CheckpointWriter,
    Contents,
    Finished,
    Header,
    Uncovered,
    folders_above,
    is_locked,
    new_name,
    prune,
    shown,
    store_of,
)
from toh_cli.sessions.checkpoints.history import History, diff_of, own_turns
from toh_cli.sessions.checkpoints.revert import Obstacle, Reversion
from toh_cli.sessions.checkpoints.scratch import busy_tohs, claim
from toh_cli.sessions.store import update_undo_notes

# What becomes of files in conflict: nothing at all is done; they stay as they are; they are replaced.
OnConflict = Literal["refuse", "keep", "overwrite"]

Steps = list[list[Change]]  # Of each path, oldest first.

_MAX_CONFLICT_DIFFS = 20
_MAX_NOTE_LENGTH = 2000
_LIST_HINT = suggest("{} shows what can be restored.", "toh checkpoints list", "/checkpoints")


class Effect(Struct, frozen=True):
    path: str  # A folder's ends in a slash.
    action: Literal["restore", "create", "delete", "merge"]  # A merge keeps the user's later edits.


class Conflict(Struct, frozen=True):
    path: str
    why: str
    diff: str = ""  # The hunks that overwriting would apply.
    forceable: bool = False


class UndoPlan:
    """What reverting `steps` would do. They are those of the `sources`, and both are newest first."""

    def __init__(
        self,
        root: Path,
        header: Header,
        sources: Sequence[Checkpoint] = (),
        steps: Sequence[Steps] = (),
        also_tell: str | None = None,
        uncovered: Iterable[Uncovered] = (),
    ) -> None:
        self.root, self.sources, self._steps = root, sources, steps
        self.header, self.action = header, header.action  # Of the checkpoint that applying it makes.
        self.session_ids = {*filter(None, (header.session_id, also_tell))}  # Their models are told of it.
        self._shown = reversion = self.work_out()

        effects = _effects(reversion, reversion.changes)
        labels = (call.label for source in reversed(sources) for call in source.calls)
        by_call: dict[str, list[Effect]] = {label: [] for label in labels}
        for path, effect in effects.items():
            by_call[reversion.steps[path].label].append(effect)
        self.calls = {label: effects for label, effects in by_call.items() if effects}
        self.effects = [effect for effects in self.calls.values() for effect in effects]

        occupied = {folder for path in reversion.obstacles for folder in folders_above(path)}
        obstacles = [each for path, each in sorted(reversion.obstacles.items()) if path not in occupied]
        conflicts = enumerate(each for each in obstacles if each.is_conflict)
        self.conflicts = tuple(_conflict(reversion, each, n < _MAX_CONFLICT_DIFFS) for n, each in conflicts)
        # In doubt, so they stay unless it is forced.
        self.kept = tuple(_conflict(reversion, each, False) for each in obstacles if not each.is_conflict)
        listed = {each.path for each in obstacles}
        reasons = {shown(each.path): each.reason for each in uncovered if each.path not in listed}
        self.uncovered = tuple(Conflict(*each) for each in sorted(reasons.items()))

    def work_out(self, *, force: bool = False, skip: Collection[str] = ()) -> Reversion:
        """With the files as they are now."""
        reversion = Reversion(self.root, Contents(self.sources), force=force, skip=skip)
        for steps in self._steps:
            reversion.revert(steps, outright=self.action == "restore")
        return reversion

    def require_no_conflict(self, on_conflict: OnConflict, skip: Collection[str]) -> None:
        if on_conflict == "refuse" and (found := [each for each in self.conflicts if each.path not in skip]):
            names = one_line(", ".join(each.path for each in found), 200)
            force = ", or --force to overwrite them" if any(each.forceable for each in found) else ""
            hint = suggest(f"Add {{}} to leave those files as they are and do the rest{force}.", "--keep")
            raise TohError("USAGE", f"Nothing was changed, because of a conflict in {names}.", hint)

    def is_still(self, reversion: Reversion) -> bool:
        return (reversion.changes, reversion.obstacles) == (self._shown.changes, self._shown.obstacles)


class Outcome(Struct, frozen=True):
    effects: tuple[Effect, ...] = ()
    failures: tuple[Conflict, ...] = ()  # Files that turned out not to be changeable.
    id: str = ""  # Of the checkpoint that holds what was replaced.


def plan_undo(
    root: Path, session_id: str | None = None, inherited: Collection[str] = (), *, force: bool = False
) -> UndoPlan:
    """Take back the newest turn that changed files here, of any session or of the one given.

    With `force`, an undo that has just kept some files is completed instead.
    """
    history = History(root)
    turns = own_turns(history.standing, session_id, inherited)[-1:]
    last = history.checkpoints[-1] if force and history.checkpoints else None
    if last and last.header.action == "undo" and last.finished and last.finished.has_kept_files:
        turns = [history.turns[id] for id in last.header.targets if id in history.turns] or turns
    busy = (each for each in busy_tohs().values() if each.roots[0] == bytes(root))
    if (turns and is_locked(turns[0].file)) or (not turns and any(busy)):
        raise _busy()
    if not turns:
        hint = "Undo takes back turns that changed files, from the folder that toh ran in."
        raise TohError("USAGE", f"There is nothing to undo in {root}.", hint)
    return _plan_for_turns(root, history, "undo", turns, session_id)


def plan_rewind(root: Path, turn_ids: Collection[str]) -> UndoPlan:
    """Take back these turns together. The plan is empty if none of them changed a file."""
    history = History(root)
    turns = [turn for turn in reversed(history.standing.values()) if turn.header.turn in turn_ids]
    return _plan_for_turns(root, history, "rewind", turns) if turns else UndoPlan(root, Header("rewind"))


def plan_revert(root: Path, session_id: str, turn_ids: Collection[str], path: str) -> UndoPlan:
    """Take back what these turns did to one file, and to folders that came or went with it.

    `turn_ids` are those of checkpoints, and `path` is as a diff names it.
    """
    history = History(root)
    turns = [turn for turn in reversed(history.standing.values()) if turn.id in turn_ids]
    if any(is_locked(turn.file) for turn in turns):
        raise _busy()

    def belongs(change: Change) -> bool:
        if change.is_folder:
            return path.startswith(f"{shown(change.path)}/") and not (change.before and change.after)
        return shown(change.path) == path

    steps = [
        _guard_new_files(history, turn, [each for each in turn.steps().values() if belongs(each[0])])
        for turn in turns
    ]
    header = Header("undo", session_id, prompt=f"revert {path}", reverted=tuple(turn.id for turn in turns))
    uncovered = (each for turn in turns for each in turn.uncovered() if shown(each.path) == path)
    return UndoPlan(root, header, turns, steps, uncovered=uncovered)


def plan_redo(root: Path, session_id: str | None = None, inherited: Collection[str] = ()) -> UndoPlan:
    """Bring back what the latest undo took away, whatever turns came after it."""
    history = History(root)
    if not (turns := own_turns(history.undone, session_id, inherited)):
        raise TohError(
            "USAGE", f"There is nothing to redo in {root}.", _LIST_HINT.after("Redo follows an undo.")
        )
    return _plan_redo(root, history.undos[turns[-1].id][::-1], session_id)


def plan_return(root: Path, turn_ids: Sequence[str]) -> UndoPlan:
    """Bring back what a rewind took away with the first of these turns. It is empty if there is none."""
    history = History(root)
    undos = {each.header.turn: history.undos[id][::-1] for id, each in history.undone.items()}
    rewinds = (undos[id] for id in turn_ids if id in undos and undos[id][0].header.action == "rewind")
    return _plan_redo(root, first, None) if (first := next(rewinds, None)) else UndoPlan(root, Header("redo"))


def _plan_redo(root: Path, undos: list[Checkpoint], session_id: str | None) -> UndoPlan:
    steps = [list(undo.steps().values()) for undo in undos]
    return UndoPlan(root, replace(undos[0].header, action="redo"), undos, steps, session_id)


def plan_restore(root: Path, id: str, paths: Sequence[str] = ()) -> UndoPlan:
    """Give a checkpoint's files, or those at or under `paths`, as they were just before it."""
    history = History(root)
    restorable = history.restorable()
    matches = (
        [id] if id in restorable else [each for each in restorable if "." not in each and each.startswith(id)]
    )
    if len(matches) != 1 or not id:
        problem = "More than one checkpoint starts with" if id and matches else "There is no checkpoint"
        raise TohError("USAGE", f"{problem} {id!r}.", _LIST_HINT)
    checkpoint, steps = restorable[matches[0]]
    # What a file held before is always given back. It is deleting that needs care.
    guarded = _guard_new_files(history, checkpoint, [[step] for step in steps])
    steps = [replace(step, keep="") if step.before else step for [step] in guarded]
    if paths:
        chosen = {path: _steps_under(root, path, steps) for path in paths}
        if missing := [path for path, found in chosen.items() if not found]:
            raise TohError("USAGE", f"Checkpoint {matches[0]} does not hold {missing[0]}.", _LIST_HINT)
        steps = list({step.path: step for found in chosen.values() for step in found}.values())
    header = Header("restore", prompt=f"checkpoint {matches[0]}")
    return UndoPlan(root, header, [checkpoint], [[[step] for step in steps]], checkpoint.header.session_id)


def apply(plan: UndoPlan, on_conflict: OnConflict = "refuse", skip: Collection[str] = ()) -> Outcome:
    """Carry out the plan but for the paths in `skip`, unless a file has changed since it was made."""
    skip = {path.rstrip("/") for path in skip}
    plan.require_no_conflict(on_conflict, skip)
    if not plan.sources:
        return Outcome()
    store = store_of(plan.root)
    with locked(store / "undo"):
        if not plan.is_still(reversion := plan.work_out()):
            raise TohError("USAGE", "Files have changed in the meantime, so nothing was done.", "Try again.")
        if skip or on_conflict == "overwrite":
            reversion = plan.work_out(force=on_conflict == "overwrite", skip=skip)
        changes, name = reversion.changes, new_name()
        with closing(CheckpointWriter(store, name, plan.header)) as writer:
            reversion.save(writer, is_reversible=plan.action != "restore")
            claim(plan.root, changes)
            failures = reversion.write()
            claim(plan.root, changes)  # For a command that has begun meanwhile.
            if not (failures and plan.header.reverted):  # The file's changes still stand then.
                writer.add(Finished(has_kept_files=bool(plan.kept) and on_conflict != "overwrite"))
        prune(store)
    done = [change for change in changes if change.path not in failures]
    if plan.action != "rewind" and (files := [shown(change.path) for change in done if not change.is_folder]):
        for session_id in plan.session_ids:
            update_undo_notes(plan.root, session_id, add=_note(plan.header, files))
    failed = tuple(Conflict(shown(path), why) for path, why in sorted(failures.items()))
    return Outcome(tuple(_effects(reversion, done).values()), failed, name.partition("-")[2])


def _busy() -> TohError:
    return TohError("SESSION_BUSY", "A turn is still changing files here.", "Wait for it, or cancel it.")


def _plan_for_turns(
    root: Path,
    history: History,
    action: Literal["undo", "rewind"],
    turns: list[Checkpoint],
    asker: str | None = None,
) -> UndoPlan:
    header = replace(turns[-1].header, action=action, targets=tuple(turn.id for turn in turns))
    steps = [_guard_new_files(history, turn, list(turn.steps().values())) for turn in turns]
    return UndoPlan(root, header, turns, steps, asker, (each for turn in turns for each in turn.uncovered()))


def _guard_new_files(history: History, turn: Checkpoint, histories: Steps) -> Steps:
    """A new file may be all that is left of what was destroyed, as an archive is of its source.

    That holds too for what a command made in an earlier turn. What the model wrote out itself is no copy.
    """
    own = turn.losses()
    later = [path for each in history.turns.values() if each.time > turn.time for path in each.losses()]
    if turn.header.action != "turn" or not (own or later):
        return histories
    why = f"{one_line(shown((own or later)[0]), 60)} cannot come back, and this may hold what is left of it"
    written = {change.path for call in turn.calls if call.names_its_file for change in call.changes}

    def is_guarded(change: Change) -> bool:
        return not change.before and not change.keep and bool(own or change.path not in written)

    return [[replace(step, keep=why) if is_guarded(step) else step for step in steps] for steps in histories]


def _steps_under(root: Path, path: str, steps: list[Change]) -> list[Change]:
    """With those of the folders above, so that one which has to be made gets its mode."""
    absolute = os.path.normpath(root / path)
    name = os.fsencode(absolute.removeprefix(os.path.join(root, "")))
    found = [
        replace(step, keep="") if step.path == name else step
        for step in steps
        if absolute == str(root) or name in (step.path, *folders_above(step.path))
    ]
    above = [step for step in steps if step.path in set(folders_above(name)) and not step.after]
    return found and [*above, *found]


def _effects(reversion: Reversion, changes: list[Change]) -> dict[bytes, Effect]:
    """A folder is named only where its files do not imply it."""
    occupied, effects = {folder for change in changes for folder in folders_above(change.path)}, {}
    for change in changes:
        path = shown(change.path) + ("/" if change.is_folder else "")
        if change.before and change.after:
            effects[change.path] = Effect(path, "merge" if change.path in reversion.merged else "restore")
        elif not (change.is_folder and change.path in occupied) and change.path in reversion.steps:
            effects[change.path] = Effect(path, "delete" if change.before else "create")
    return effects


def _conflict(reversion: Reversion, obstacle: Obstacle, with_diff: bool) -> Conflict:
    path, diff = shown(obstacle.path), ""
    if with_diff and obstacle.current and obstacle.forceable and not obstacle.is_secret:
        versions = (obstacle.current, obstacle.wanted)
        current, wanted = (reversion.contents.get(v.digest) if v and v.digest else b"" for v in versions)
        diff = diff_of(path, current, wanted).diff
    return Conflict(path, obstacle.why, diff, obstacle.forceable)


def _note(header: Header, files: list[str]) -> str:
    did = "undid" if header.action == "undo" else "brought back"
    what = f"{did} the changes that your turn for {header.prompt!r} made to"
    what = "restored earlier versions of" if header.action == "restore" else what
    what = "reverted your changes to" if header.reverted else what
    names = one_line(", ".join(files), _MAX_NOTE_LENGTH)
    return f"The user {what} {plural(len(files), 'file')}: {names}. Read those again before you rely on them."
