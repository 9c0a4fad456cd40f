"""The folder that a running toh keeps for undo. It is deleted when toh ends, and outlives only a kill.

Other tohs read there which calls are running, and leave word of what they changed themselves.
"""

from __future__ import annotations

import marshal
import os
import shutil
import stat
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec
from msgspec import Struct

from toh_cli.core.storage import LOCK_TIMEOUT, acquire_lock, lock_error
from toh_cli.sessions.checkpoints import (
    KEPT_SECONDS,
    Change,
    Header,
    append,
    frame,
    is_locked,
    make_private_folder,
    open_for_append,
    read_frames,
    stores_folder,
)

_FRAMES_PER_WRITE = 100

GRACE = 1.0  # Seconds in which the commands of a killed toh end.


class RunningCall(Struct, frozen=True):
    label: str
    started: int  # By the file system's clock.
    command: str = ""
    file: bytes = b""  # The one file that it changes, if it says so beforehand.


class Activity(Struct, frozen=True):
    roots: list[bytes]  # The workspace, then the other folders that belong to it.
    checkpoint: str  # The name that the turn's checkpoint has, or will have.
    header: Header
    calls: list[RunningCall]


_activity_decoder = msgspec.msgpack.Decoder(Activity)
_changes_decoder = msgspec.msgpack.Decoder(list[Change])


class Scratch:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._activity = os.open(folder / "activity", os.O_RDWR | os.O_CREAT, 0o600)
        if not acquire_lock(self._activity, 0):
            os.close(self._activity)
            raise BlockingIOError
        self.copies, self.entries, self._inbox = (
            open_for_append(folder / name) for name in ("copies", "entries", "inbox")
        )
        self._inbox_offset = 0

    @classmethod
    def create(cls) -> Scratch:
        """It gets its name once it is locked, or another toh could take it for a killed one's."""
        name = os.urandom(6).hex()
        make_private_folder(hidden := stores_folder() / "running" / f".{name}")
        scratch = cls(hidden)
        scratch.folder = hidden.rename(hidden.with_name(name))
        return scratch

    @classmethod
    def abandoned(cls, root: Path) -> Iterator[tuple[Scratch, Activity]]:
        """Those of the tohs that were killed during a call in `root`. Any that hold nothing are deleted."""
        for folder in _folders():
            with suppress(OSError):  # It is in use, or another toh was faster.
                scratch = cls(folder)
                activity = _activity_in(folder)
                if activity and activity.roots[0] == bytes(root):
                    yield scratch, activity
                elif activity and time.time() - activity.calls[0].started / 1e9 < KEPT_SECONDS:
                    scratch.close()
                else:
                    scratch.delete()

    def announce(self, activity: Activity | None) -> None:
        os.pwrite(self._activity, (frame(activity) if activity else b"") + bytes(4), 0)

    def take_claims(self) -> dict[bytes, list[Change]]:
        """What other tohs have changed since the last time, by absolute path."""
        start, self._inbox_offset = self._inbox_offset, os.fstat(self._inbox).st_size
        unread = os.pread(self._inbox, self._inbox_offset - start, start)
        claims: dict[bytes, list[Change]] = {}
        for changes in read_frames(unread, _changes_decoder):
            for change in changes:
                claims.setdefault(change.path, []).append(change)
        return claims

    def close(self) -> None:
        for descriptor in (self.copies, self.entries, self._inbox, self._activity):
            os.close(descriptor)

    def delete(self) -> None:
        self.announce(None)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.close()


def busy_tohs(own: Scratch | None = None) -> dict[Path, Activity]:
    """The other tohs that are in the middle of a call, by their scratch folders."""
    others = (folder for folder in _folders() if not own or folder != own.folder)
    found = {folder: activity for folder in others if (activity := _activity_in(folder))}
    return {folder: activity for folder, activity in found.items() if is_locked(folder / "activity")}


def claim(root: Path, changes: Sequence[Change], own: Scratch | None = None) -> None:
    """Tell the other tohs, so that they do not take these changes for those of a command of theirs."""
    for folder in busy_tohs(own):
        absolute = [Change(os.path.join(bytes(root), each.path), each.before, each.after) for each in changes]
        with suppress(OSError), open(os.open(folder / "inbox", os.O_WRONLY | os.O_APPEND), "wb") as inbox:
            append(inbox.fileno(), frame(absolute))


def _folders() -> list[Path]:
    running = stores_folder() / "running"
    try:
        return [running / name for name in os.listdir(running) if not name.startswith(".")]
    except OSError:
        return []


def _activity_in(folder: Path) -> Activity | None:
    try:
        return next(read_frames((folder / "activity").read_bytes(), _activity_decoder), None)
    except OSError:
        return None


class Entry(Struct, array_like=True, omit_defaults=True, gc=False):
    mode: int
    uid: int
    gid: int
    size: int
    inode: int
    stamp: int
    blob: bytes = b""  # Git's id for the content.
    offset: int | None = None  # Of the copy. A negative one is the key of a secret file's.
    reason: str = ""  # Why there is no way back to the content.
    group: str = ""  # For an ignored path: the ignored folder around it, or a pattern such as `*.log`.
    is_recent: bool = False  # If so, the stamp could miss a change.

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


# What the paths start with, the rest of each joined by NULs, and their entries. None is for a removed path.
_entries_decoder = msgspec.msgpack.Decoder(tuple[bytes, bytes, list[Entry | None]])


class Entries(MutableMapping[str, Entry]):
    """By absolute path. A turn touches few folders, so the others stay packed, at a fifth of the memory."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._entries: dict[str, Entry] = {}
        self._packed: dict[str, list[bytes]] = {}  # Frames, by their folder.
        self._unwritten_frames: list[bytes] = []
        self._unwritten: set[str] = set()

    def __getitem__(self, path: str) -> Entry:
        if path not in self._entries:
            folder, _, name = path.rpartition("/")
            if any(os.fsencode(name) in data for data in self._packed.get(folder, ())):
                self._unpack(folder)
        return self._entries[path]

    def __setitem__(self, path: str, entry: Entry) -> None:
        self._entries[path] = entry
        self._unwritten.add(path)

    def __delitem__(self, path: str) -> None:
        self._unpack(path.rpartition("/")[0])
        del self._entries[path]
        self._unwritten.add(path)

    def __iter__(self) -> Iterator[str]:
        for folder in list(self._packed):
            self._unpack(folder)
        return iter(self._entries)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @property
    def is_written(self) -> bool:
        return not (self._unwritten or self._unwritten_frames)

    def add_packed(self, folder: str, files: dict[str, Entry]) -> None:
        """`files` are by name."""
        self._packed.setdefault(folder, []).append(data := _frame(f"{folder}/", files))
        self._unwritten_frames.append(data)

    def write(self) -> None:
        if self._unwritten:
            self._unwritten_frames.append(_frame("", {path: self.get(path) for path in self._unwritten}))
        for start in range(0, len(self._unwritten_frames), _FRAMES_PER_WRITE):
            append(self._descriptor, b"".join(self._unwritten_frames[start : start + _FRAMES_PER_WRITE]))
        self._unwritten, self._unwritten_frames = set(), []

    def load(self) -> None:
        written = dict(_read(os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)))
        self._entries = {path: entry for path, entry in written.items() if entry}

    def _unpack(self, folder: str) -> None:
        for path, entry in _read(b"".join(self._packed.pop(folder, ()))):
            assert entry
            self._entries.setdefault(path, entry)


def _frame(start: str, entries: Mapping[str, Entry | None]) -> bytes:
    return frame((os.fsencode(start), os.fsencode("\0".join(entries)), [*entries.values()]))


def _read(frames: bytes) -> Iterator[tuple[str, Entry | None]]:
    for start, names, entries in read_frames(frames, _entries_decoder):
        paths = (os.fsdecode(start + name) for name in names.split(b"\0"))
        yield from zip(paths, entries, strict=True)


class SecretCopies:
    """A copy's key is negative, which tells it from an offset on disk."""

    def __init__(self, scratch: Path) -> None:
        self.is_guarded = True
        self._scratch = scratch
        self._copies: dict[int, tuple[str, bytes]] = {}
        self._retired: set[int] = set()
        self._keys = count(-1, -1)
        self._keeper: subprocess.Popen[bytes] | None = None

    def add(self, path: str, content: bytes) -> int:
        self._copies[key := next(self._keys)] = (path, content)
        self.is_guarded = False
        return key

    def get(self, key: int) -> bytes | None:
        return self._copies[key][1] if key in self._copies else None

    def retire(self, key: int) -> None:
        """Its file has changed. It can be read until the next `guard`."""
        if key in self._copies:
            self._retired.add(key)
            self.is_guarded = False

    def guard(self) -> None:
        """While a call runs, a kill must not take the only copy of a secret file with it."""
        if self._keeper and self._keeper.poll() is not None:
            self.close()
        if self.is_guarded:
            return
        self._copies = {key: copy for key, copy in self._copies.items() if key not in self._retired}
        self._retired.clear()
        self._keeper = self._keeper or self._start_keeper()
        assert self._keeper.stdin
        copies = {key: (os.fsencode(path), content) for key, (path, content) in self._copies.items()}
        append(self._keeper.stdin.fileno(), marshal.dumps(copies))
        self.is_guarded = True

    def left_by_keeper(self) -> dict[int, bytes | None]:
        """After a kill: the earlier content by its key, or None for a file that had not changed."""
        with suppress(FileNotFoundError, EOFError), (self._scratch / "secrets").open("rb") as file:
            if not acquire_lock(file.fileno(), LOCK_TIMEOUT):
                raise lock_error(self._scratch)
            return dict(marshal.load(file))
        return {}

    def close(self) -> None:
        if keeper := self._keeper:
            self._keeper, self.is_guarded = None, False
            with keeper:
                keeper.kill()

    def _start_keeper(self) -> subprocess.Popen[bytes]:
        program = [sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py"))]
        with open(open_for_append(self._scratch / "secrets"), "wb") as output:
            acquire_lock(output.fileno(), 0)  # The keeper inherits it, and so holds it until it is done.
            return subprocess.Popen(
                [*program, str(self._scratch / "activity"), str(GRACE)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                start_new_session=True,
            )
