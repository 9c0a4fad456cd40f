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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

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

KEEPER_GRACE = 1.0  # Seconds in which the commands of a killed toh end.
_FRAMES_PER_WRITE = 100


class RunningCall(Struct):
    label: str
    command: str = ""
    files: frozenset[bytes] = frozenset()  # All that it changes, if it says so beforehand.
    started: int = 0  # By the file system's clock.


class Activity(Struct, frozen=True):
    roots: list[bytes]  # The workspace, then the other folders that belong to it.
    checkpoint: str  # The name that the turn's checkpoint has, or will have.
    header: Header
    calls: list[RunningCall]


class Entry(Struct, array_like=True, omit_defaults=True, gc=False):
    """What a path held when it was last seen. A file has one way back to its content, or a `reason`.

    The order of the fields is stored, and a later version may read it after a kill. New ones go last.
    """

    mode: int
    uid: int
    gid: int
    size: int
    inode: int
    stamp: int
    blob: bytes = b""  # Git's id for the content.
    offset: int | None = None  # Of its copy.
    reason: str = ""
    group: str = ""  # For an ignored path: the ignored folder around it, or a pattern such as `*.log`.
    is_recent: bool = False  # If so, the stamp could miss a change.
    secret: bytes | None = None  # A secret file's content. On disk this is always empty.

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


_activity_decoder = msgspec.msgpack.Decoder(Activity)
_changes_decoder = msgspec.msgpack.Decoder(list[Change])
# What the paths start with, the rest of each joined by NULs, and their entries.
_entries_decoder = msgspec.msgpack.Decoder(tuple[bytes, bytes, list[Entry | None]])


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
        self._keeper: subprocess.Popen[bytes] | None = None
        self._guarded: dict[bytes, bytes] = {}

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
            # It may be in use, or another toh was faster.
            with suppress(OSError), closing(cls(folder)) as scratch:
                activity = _activity_in(folder)
                if activity and activity.roots[0] == bytes(root):
                    yield scratch, activity
                elif not activity or time.time() - activity.calls[0].started / 1e9 > KEPT_SECONDS:
                    scratch.delete()

    def announce(self, activity: Activity | None) -> None:
        os.pwrite(self._activity, (frame(activity) if activity else b"") + bytes(4), 0)

    def take_claims(self) -> dict[bytes, list[Change]]:
        """What other tohs have changed since the last time, by absolute path."""
        start, self._inbox_offset = self._inbox_offset, os.lseek(self._inbox, 0, os.SEEK_END)
        claims: dict[bytes, list[Change]] = {}
        if size := self._inbox_offset - start:
            for changes in read_frames(os.pread(self._inbox, size, start), _changes_decoder):
                for change in changes:
                    claims.setdefault(change.path, []).append(change)
        return claims

    @property
    def has_lost_keeper(self) -> bool:
        return self._keeper is not None and self._keeper.poll() is not None

    def guard(self, secrets: dict[bytes, bytes], packs: dict[str, int]) -> None:
        """Give secret files' content and git's open packs to the keeper, so that a kill loses neither."""
        if self.has_lost_keeper:
            self._stop_keeper()
        if secrets != self._guarded or (packs and not self._keeper):
            self._keeper = self._keeper or self._start_keeper(packs.values())
            assert self._keeper.stdin
            append(self._keeper.stdin.fileno(), marshal.dumps((secrets, packs)))
            self._guarded = secrets

    def left_by_keeper(self) -> dict[bytes, bytes | None]:
        """After a kill: each secret file's earlier content, or None if it had not changed."""
        with suppress(FileNotFoundError, EOFError), (self.folder / "secrets").open("rb") as file:
            if not acquire_lock(file.fileno(), LOCK_TIMEOUT):
                raise lock_error(self.folder)
            return dict(marshal.load(file))
        return {}

    def close(self) -> None:
        self._stop_keeper()
        for descriptor in (self.copies, self.entries, self._inbox, self._activity):
            os.close(descriptor)

    def delete(self) -> None:
        os.ftruncate(self._activity, 0)  # Unlike a write, this works on a full disk.
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start_keeper(self, descriptors: Iterable[int]) -> subprocess.Popen[bytes]:
        program = [sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py"))]
        with open(open_for_append(self.folder / "secrets"), "wb") as output:
            acquire_lock(output.fileno(), 0)  # The keeper inherits it, and so holds it until it is done.
            return subprocess.Popen(
                [*program, str(self.folder / "activity"), str(KEEPER_GRACE)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.DEVNULL,
                pass_fds=[*descriptors],
                cwd="/",
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                start_new_session=True,
            )

    def _stop_keeper(self) -> None:
        if keeper := self._keeper:
            self._keeper, self._guarded = None, {}
            with keeper:
                keeper.kill()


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
    return list((stores_folder() / "running").glob("[!.]*"))


def _activity_in(folder: Path) -> Activity | None:
    with suppress(OSError):
        return next(read_frames((folder / "activity").read_bytes(), _activity_decoder), None)
    return None


class Entries:
    """By absolute path, in memory and in a file that a later toh can read.

    A turn touches few folders, so the others stay packed, at a fifth of the memory.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        written = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        self._entries = dict(_unpacked(written))
        self._packed: dict[str, list[bytes]] = {}  # Frames, by their folder.
        self._unwritten: dict[str, Entry | None] = {}
        self._unwritten_frames: list[bytes] = []

    def __contains__(self, path: object) -> bool:
        return bool(self.get(str(path)))

    def get(self, path: str) -> Entry | None:
        if path not in self._entries:
            folder, _, name = path.rpartition("/")
            if any(os.fsencode(name) in data for data in self._packed.get(folder, ())):
                self._unpack(folder)
        return self._entries.get(path)

    def all(self) -> dict[str, Entry]:
        for folder in list(self._packed):
            self._unpack(folder)
        return {path: entry for path, entry in self._entries.items() if entry}

    def put(self, path: str, entry: Entry | None) -> None:
        """It is written as it is at the next `write`."""
        self._entries[path] = self._unwritten[path] = entry

    def put_packed(self, folder: str, files: dict[str, Entry]) -> None:
        """`files` are by name."""
        self._packed.setdefault(folder, []).append(data := _packed(f"{folder}/", files))
        self._unwritten_frames.append(data)

    def write(self) -> None:
        if unwritten := self._unwritten:
            secret = {
                path: replace(each, secret=b"") for path, each in unwritten.items() if each and each.secret
            }
            self._unwritten_frames.append(_packed("", unwritten | secret))
        for start in range(0, len(self._unwritten_frames), _FRAMES_PER_WRITE):
            append(self._descriptor, b"".join(self._unwritten_frames[start : start + _FRAMES_PER_WRITE]))
        self._unwritten, self._unwritten_frames = {}, []

    def _unpack(self, folder: str) -> None:
        for path, entry in _unpacked(b"".join(self._packed.pop(folder))):
            self._entries.setdefault(path, entry)


def _packed(start: str, entries: Mapping[str, Entry | None]) -> bytes:
    return frame((os.fsencode(start), os.fsencode("\0".join(entries)), [*entries.values()]))


def _unpacked(frames: bytes) -> Iterator[tuple[str, Entry | None]]:
    for start, names, entries in read_frames(frames, _entries_decoder):
        yield from zip((os.fsdecode(start + name) for name in names.split(b"\0")), entries, strict=True)
