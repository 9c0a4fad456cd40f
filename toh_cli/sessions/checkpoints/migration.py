"""Converts the checkpoints of version 1, which were two snapshots of each turn in a private git store."""

from __future__ import annotations

import io
import os
import shutil
import stat
import subprocess
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec import Struct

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
from toh_cli.sessions.checkpoints.recorder import KILLED

_BATCH_SIZE = 64
_OldVersion = tuple[int, str] | None  # The mode, and git's id for the content. A folder has none.


class _Snapshot(Struct):
    modes: dict[bytes, int]  # Those that git cannot tell from 644 and 755.


class _Turn(Struct):
    session_id: str
    turn: str
    prompt: str
    time: int
    trees: list[str]  # Before the turn and, once it has ended, after.
    opening: _Snapshot | None = None  # Only if it never ended.
    changes: list[tuple[bytes, _OldVersion, _OldVersion]] = []  # Of the undo, if it is undone.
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
                _Converter(root, old, turn).convert(following)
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


class _Converter:
    def __init__(self, root: Path, old: Path, turn: _Turn) -> None:
        self._root, self._old, self._turn = root, old, turn

    def convert(self, following: _Turn | None) -> None:
        turn = self._turn
        if turn.opening:
            turn.changes = self._changes_until(following.trees[0] if following else self._snapshot())
            turn.doubts = {path: KILLED for path, _, _ in turn.changes}
        header = Header("turn", turn.session_id, turn.turn, turn.prompt)
        done = [(path, new, old) if turn.undone_at else (path, old, new) for path, old, new in turn.changes]
        if done or turn.uncovered:
            id = self._write(header, turn.time, done)
            if turn.undone_at:
                self._write(
                    msgspec.structs.replace(header, action="undo", targets=(id,)),
                    turn.undone_at,
                    turn.changes,
                )

    def _write(self, header: Header, time: int, changes: list[tuple[bytes, _OldVersion, _OldVersion]]) -> str:
        store, id, digests = store_of(self._root), digest_of(b"%d" % time).hex()[:8], {"": b""}
        delete_checkpoint(store / f"{time}-{id}.log")
        blobs = sorted({version[1] for _, *pair in changes for version in pair if version} - {""})
        with closing(CheckpointWriter(store, f"{time}-{id}", header)) as writer:
            for start in range(0, len(blobs), _BATCH_SIZE):
                batch = blobs[start : start + _BATCH_SIZE]
                stream = io.BytesIO(self._git("cat-file", "--batch", stdin="\n".join(batch).encode()))
                for blob in batch:
                    content = stream.read(int(stream.readline().rpartition(b" ")[2]) + 1)[:-1]
                    digests[blob] = digest_of(content)
                    writer.save(digests[blob], content)

            def converted(version: _OldVersion) -> Version | None:
                return Version.of(version[0], digests[version[1]], None) if version else None

            doubts = self._turn.doubts
            new = [Change(path, converted(a), converted(b), doubts.get(path, "")) for path, a, b in changes]
            uncovered = [Uncovered(path, "not saved", "changed") for path in self._turn.uncovered]
            writer.add(Call("", time, new, uncovered))
            writer.add(Finished())
            writer.sync()
        return id

    def _snapshot(self) -> str:
        (self._old / "index.lock").unlink(missing_ok=True)
        self._git("add", "--all", "--ignore-errors")
        return self._git("write-tree").decode().strip()

    def _changes_until(self, tree: str) -> list[tuple[bytes, _OldVersion, _OldVersion]]:
        fields = self._git("diff-tree", "-r", "-z", "--no-renames", self._turn.trees[0], tree).split(b"\0")
        modes, changes = self._turn.opening.modes if self._turn.opening else {}, []
        for summary, path in zip(fields[::2], fields[1::2], strict=False):
            old_mode, new_mode, old_blob, new_blob, _ = summary[1:].decode().split()
            before, after = (
                (modes.get(path, mode), blob) if stat.S_ISREG(mode) or stat.S_ISLNK(mode) else None
                for mode, blob in ((int(old_mode, 8), old_blob), (int(new_mode, 8), new_blob))
            )
            changes.append((path, before, after))
        return [change for change in changes if change[1] or change[2]]

    def _git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        """Without the user's settings, as the old store was made."""
        places = {"GIT_DIR": str(self._old), "GIT_WORK_TREE": str(self._root), "GIT_CONFIG_NOSYSTEM": "1"}
        environment = git_environment(self._root, {}) | places
        done = subprocess.run(
            ["git", *arguments], cwd=self._root, env=environment, input=stdin, capture_output=True
        )
        if done.returncode:
            raise OSError(f"git failed with status {done.returncode}")
        return done.stdout
