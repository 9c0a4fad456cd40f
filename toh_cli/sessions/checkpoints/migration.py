"""Converts the checkpoints of version 1, which were two snapshots of each turn in a private git store."""

import os
import shutil
import stat
import subprocess
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from toh_cli.core.errors import TohError
from toh_cli.core.git import git_environment
from toh_cli.core.storage import LOCK_TIMEOUT, acquire_lock, lock_error
from toh_cli.sessions.checkpoints import (
    Call,
    Change,
    CheckpointWriter,
    Finished,
    Header,
    Uncovered,
    Version,
    delete_checkpoint,
    digest_of,
    is_locked,
    store_of,
)
from toh_cli.sessions.checkpoints.git import Blobs
from toh_cli.sessions.checkpoints.recorder import KILLED

_OldVersion = tuple[int, str] | None  # The mode, and git's id for the content. A folder has none.
_OldChange = tuple[bytes, _OldVersion, _OldVersion]


class _Snapshot(Struct):
    modes: dict[bytes, int]  # Those that git cannot tell from 644 and 755.


class _Turn(Struct):
    session_id: str
    turn: str
    prompt: str
    time: int
    trees: list[str]  # Before the turn and, once it has ended, after.
    opening: _Snapshot | None = None  # Only if it never ended.
    changes: list[_OldChange] = []  # Of the undo, if it is undone.
    uncovered: list[bytes] = []
    doubts: dict[bytes, str] = {}
    undone_at: int = 0


def migrate(root: Path) -> None:
    """The old store is emptied only at the end, so this can be cut short and run again."""
    old = store_of(root, "v1")
    descriptor = os.open(old, os.O_RDONLY)
    try:
        if not acquire_lock(descriptor, LOCK_TIMEOUT):
            raise lock_error(old)
        files = sorted(old.glob("turns/[0-9]*"))
        if any(map(is_locked, files)):
            raise TohError(
                "SESSION_BUSY", "An older toh is changing files here.", "Wait for it, or close it."
            )
        try:
            turns = [msgspec.msgpack.decode(file.read_bytes(), type=_Turn) for file in files]
            for turn, following in zip(turns, [*turns[1:], None], strict=False):
                if turn.opening:
                    _complete(root, turn, turn.opening.modes, following)
                _convert(root, turn)
        except (msgspec.DecodeError, OSError, ValueError) as error:
            message = f"The checkpoints of an older toh cannot be read: {error}."
            raise TohError("STORAGE", message, f"They need git. If you have it, delete {old}.") from error
        if files:
            (old / "turns").rename(old / "converted")
        for path in old.iterdir():
            if path.name != "notes":
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    finally:
        os.close(descriptor)


def _complete(root: Path, turn: _Turn, modes: dict[bytes, int], following: _Turn | None) -> None:
    """A turn that never ended has changed whatever differs when the next began, or differs now."""
    if not following:
        (store_of(root, "v1") / "index.lock").unlink(missing_ok=True)
        _git(root, "add", "--all", "--ignore-errors")
    tree = following.trees[0] if following else _git(root, "write-tree").decode().strip()
    fields = _git(root, "diff-tree", "-r", "-z", "--no-renames", turn.trees[0], tree).split(b"\0")
    turn.changes, turn.doubts = [], {}
    for summary, path in zip(fields[::2], fields[1::2], strict=False):
        old_mode, new_mode, old_blob, new_blob, _ = summary[1:].decode().split()
        before, after = (
            (modes.get(path, mode), blob) if stat.S_ISREG(mode) or stat.S_ISLNK(mode) else None
            for mode, blob in ((int(old_mode, 8), old_blob), (int(new_mode, 8), new_blob))
        )
        if before or after:
            turn.changes.append((path, before, after))
            turn.doubts[path] = KILLED


def _convert(root: Path, turn: _Turn) -> None:
    header = Header("turn", turn.session_id, turn.turn, turn.prompt)
    done = [(path, new, old) if turn.undone_at else (path, old, new) for path, old, new in turn.changes]
    if done or turn.uncovered:
        id = _write(root, turn, header, turn.time, done)
        if turn.undone_at:
            _write(root, turn, replace(header, action="undo", targets=(id,)), turn.undone_at, turn.changes)


def _write(root: Path, turn: _Turn, header: Header, time: int, changes: list[_OldChange]) -> str:
    store, id = store_of(root), digest_of(b"%d" % time).hex()[:8]
    delete_checkpoint(store / f"{time}-{id}.log")

    def saved(version: _OldVersion) -> Version | None:
        if not (version and version[1]):
            return version and Version(version[0])
        if (content := blobs.read(bytes.fromhex(version[1]))) is None:
            raise OSError(f"git cannot read {version[1]}")
        writer.save(digest := digest_of(content), content)
        return Version.of(version[0], digest, None)

    with (
        closing(Blobs(store_of(root, "v1"), root)) as blobs,
        closing(CheckpointWriter(store, f"{time}-{id}", header)) as writer,
    ):
        new = [Change(path, saved(a), saved(b), turn.doubts.get(path, "")) for path, a, b in changes]
        writer.add(Call("", time, new, [Uncovered(path, "not saved", "changed") for path in turn.uncovered]))
        writer.add(Finished())
        writer.sync()
    return id


def _git(root: Path, *arguments: str) -> bytes:
    """Without the user's settings, as the old store was made."""
    places = {"GIT_DIR": str(store_of(root, "v1")), "GIT_WORK_TREE": str(root), "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(
        ["git", *arguments], cwd=root, env=git_environment(root, {}) | places, capture_output=True
    )
    if done.returncode:
        raise OSError(f"git failed with status {done.returncode}")
    return done.stdout
