"""A workspace's checkpoints, read: which turns stand, what they changed, and what can be restored."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from toh_cli.core import paths
from toh_cli.core.diffs import MAX_DIFF_LENGTH, describe_change, is_binary, merge
from toh_cli.core.errors import TohError
from toh_cli.core.messages import FileChange
from toh_cli.core.project import Project
from toh_cli.core.text import one_line
from toh_cli.sessions.checkpoints import (
    Change,
    Checkpoint,
    Contents,
    Version,
    delete_checkpoint,
    folders_above,
    make_private_folder,
    read_checkpoint,
    read_checkpoints,
    same,
    shown,
    steps_of,
    store_of,
    stores_folder,
)
from toh_cli.sessions.checkpoints.provenance import MOVED_IN
from toh_cli.sessions.checkpoints.recorder import recover

# Of the diffs of all files together. One may take a quarter, and those past it keep only their counts.
_MAX_SUMMARY_LENGTH, MAX_REVIEW_LENGTH = 4 << 20, 64 << 20
_MAX_NAMES_LENGTH = 300

Kind = Literal["turn", "undo", "restore"]
_KINDS: dict[str, Kind] = {"turn": "turn", "undo": "undo", "rewind": "undo"}


class CheckpointInfo(Struct, frozen=True):
    """Restoring it gives its files as they were just before it."""

    id: str
    kind: Kind
    time: float
    files: list[str]
    title: str


class History:
    def __init__(self, root: Path) -> None:
        project, store = Project.of(root), store_of(root)
        # A renamed repository keeps its checkpoints. A worktree has its own.
        for former in project.former_folders if project.main_folder == root else ():
            for file in store_of(former).glob("*-*.*"):
                make_private_folder(store)
                with suppress(FileNotFoundError):  # Another toh was faster.
                    file.rename(store / file.name)
        _catch_up(root)
        self.checkpoints = read_checkpoints(store)
        self.turns = {each.id: each for each in self.checkpoints if each.header.action == "turn"}
        # Both by a turn's id, and in the order in which the turns became so.
        self.standing: dict[str, Checkpoint] = {}
        self.undone: dict[str, Checkpoint] = {}
        self.undos: dict[str, list[Checkpoint]] = {}  # Since the turn last stood, those cut short included.
        for checkpoint in self.checkpoints:
            action = checkpoint.header.action
            if action == "turn":
                self.standing[checkpoint.id] = checkpoint
            for target in reversed(checkpoint.header.targets):
                if action != "redo":
                    self.undos.setdefault(target, []).append(checkpoint)
                if not checkpoint.finished:
                    continue
                if action == "redo":
                    self.undos.pop(target, None)
                self.standing.pop(target, None)
                self.undone.pop(target, None)
                if target in self.turns:
                    (self.standing if action == "redo" else self.undone)[target] = self.turns[target]
        for id, files in self._reverted_paths().items():
            if id in self.standing:
                self.standing[id] = rest = self.standing[id].without(files)
                if rest.is_empty():
                    del self.standing[id]

    def _reverted_paths(self) -> dict[str, set[bytes]]:
        """By turn, the files that were reverted one by one, and not restored since."""
        reverts: list[tuple[Change, tuple[str, ...]]] = []
        for checkpoint in (each for each in self.checkpoints if each.finished):
            changes = {change.path: change for change in checkpoint.changes()}
            if turn_ids := checkpoint.header.reverted:
                reverts += ((change, turn_ids) for change in changes.values())
            elif checkpoint.header.action == "restore":
                reverts = [
                    (change, ids)
                    for change, ids in reverts
                    if not (change.path in changes and same(changes[change.path].after, change.before))
                ]
        files: dict[str, set[bytes]] = {}
        for change, turn_ids in reverts:
            for id in turn_ids:
                files.setdefault(id, set()).add(change.path)
        return files

    def restorable(self) -> dict[str, tuple[Checkpoint, list[Change]]]:
        """By id, oldest first.

        Where someone saved a file between two calls that changed it, that version has an id of its own.
        """
        found = {}
        for checkpoint in self.checkpoints:
            histories = checkpoint.steps().values()
            for n in range(max(map(len, histories), default=checkpoint.header.action == "turn")):
                id = f"{checkpoint.id}.{n + 1}" if n else checkpoint.id
                found[id] = (checkpoint, [steps[n] for steps in histories if n < len(steps)])
        return found


def own_turns(
    turns: dict[str, Checkpoint], session_id: str | None, inherited: Collection[str]
) -> list[Checkpoint]:
    """Those of one session, or of any. `inherited` has the ids of turns that a fork took over."""
    headers = ((each, each.header) for each in turns.values())
    return [
        each
        for each, header in headers
        if session_id in (None, header.session_id) or header.turn in inherited
    ]


def list_checkpoints(root: Path) -> list[CheckpointInfo]:
    """Newest first."""
    listed = []
    for id, (checkpoint, steps) in reversed(History(root).restorable().items()):
        action, title = checkpoint.header.action, checkpoint.header.prompt
        files = sorted(shown(step.path) for step in steps if not step.is_folder)
        if id != checkpoint.id:
            title = f"saved during: {title}"
        elif action == "redo":
            title = f"redo: {title}"
        listed.append(CheckpointInfo(id, _KINDS.get(action, "restore"), checkpoint.time / 1e9, files, title))
    return listed


def standing_turns(
    root: Path, session_id: str | None = None, inherited: Collection[str] = (), *, last_turn: bool = False
) -> list[Checkpoint]:
    return own_turns(History(root).standing, session_id, inherited)[-1 if last_turn else 0 :]


def changes_of(
    root: Path, session_id: str | None = None, inherited: Collection[str] = (), *, last_turn: bool = False
) -> tuple[FileChange, ...]:
    """What the turns that stand, or just the last of them, did."""
    return describe(standing_turns(root, session_id, inherited, last_turn=last_turn), MAX_REVIEW_LENGTH)


def describe(turns: Sequence[Checkpoint], limit: int = _MAX_SUMMARY_LENGTH) -> tuple[FileChange, ...]:
    """The turns' own changes, without what others did to the same files. Some have a name but no diff."""
    contents, room = Contents(turns), limit
    found = {
        each.path: FileChange(shown(each.path)) for turn in turns for each in turn.uncovered() if each.is_file
    }
    for path, steps in steps_of(change for turn in turns for change in turn.changes()).items():
        if not (changes := [step for step in steps if not step.is_folder]):
            continue
        pairs = [
            (_text(contents, each.before), _text(contents, each.after))
            for each in changes
            if not each.is_binary
        ]
        texts = [(old, new) for old, new in pairs if old is not None and new is not None]
        parts = [diff_of(shown(path), *pair, limit // 4) for pair in _as_one(texts)]
        is_shown = room > 0 and not any(change.is_secret for change in changes)
        hunks = "".join(part.diff for part in parts) if is_shown else ""
        room -= len(hunks)
        added, removed = sum(part.added for part in parts), sum(part.removed for part in parts)
        found[path] = FileChange(shown(path), added, removed, hunks)
    return tuple(found[path] for path in sorted(found))


def uncovered_notice(turn: Checkpoint) -> str:
    """Empty if undo would take back all of the turn."""
    reasons = {path: first.keep for path, [first, *_] in turn.steps().items() if first.keep}
    reasons |= dict.fromkeys(turn.losses(), MOVED_IN)  # Unless there is another reason.
    reasons |= {each.path: each.reason for each in turn.uncovered()}
    names: dict[str, list[str]] = {}
    for path, reason in sorted(reasons.items()):
        if reasons.keys().isdisjoint(folders_above(path)):
            names.setdefault(reason, []).append(shown(path))
    parts = [f"{one_line(', '.join(paths), _MAX_NAMES_LENGTH)} ({reason})" for reason, paths in names.items()]
    return f"Undo does not cover {'; '.join(parts)}." if parts else ""


def diff_of(path: str, before: bytes, after: bytes, limit: int = MAX_DIFF_LENGTH) -> FileChange:
    if before == after or is_binary(before) or is_binary(after):
        return FileChange(path)
    old, new = (each.decode(errors="surrogateescape") for each in (before, after))
    return describe_change(path, old, new, limit)


def _text(contents: Contents, version: Version | None) -> bytes | None:
    """None if it was not saved."""
    if not version or version.is_folder:
        return b""
    with suppress(TohError):
        return contents.get(version.digest)
    return None


def _as_one(pairs: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """The last content, and what it would be without any of these changes. As they are, if they overlap."""
    if len(pairs) < 2:
        return pairs
    without: bytes | None = pairs[-1][0]
    for before, after in reversed(pairs[:-1]):
        without = merge(after, without, before) if without is not None else None
    return pairs if without is None else [(without, pairs[-1][1])]


def forget_session(
    root: Path, session_id: str, turns: Collection[str] = (), shared: Collection[str] = ()
) -> None:
    """Delete the checkpoints of a session and its `turns`, in any folder, unless a fork has `shared` them."""
    _catch_up(root)
    for note in stores_folder().parent.glob(f"*/*/notes/{paths.name_for(session_id)}"):
        note.unlink(missing_ok=True)
    for checkpoint in filter(None, map(read_checkpoint, stores_folder().glob("*/*.log"))):
        header = checkpoint.header
        if (header.session_id == session_id or header.turn in turns) and header.turn not in shared:
            delete_checkpoint(checkpoint.file)


def _catch_up(root: Path) -> None:
    if os.path.isdir(store_of(root, "v1") / "turns"):
        from toh_cli.sessions.checkpoints.migration import migrate

        migrate(root)
    recover(root)
