"""The paths in a folder, and which of them have changed, without a walk of the folder for each question."""

import glob
import os
import re
import select
import stat
import struct
import sys
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from toh_cli.core import paths

# From inotify(7).
MODIFY, ATTRIB, CLOSE_WRITE = 0x2, 0x4, 0x8
MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x40, 0x80, 0x100, 0x200
DELETE_SELF, UNMOUNT, OVERFLOW, IGNORED, IS_FOLDER = 0x400, 0x2000, 0x4000, 0x8000, 0x40000000
_ARRIVING = CREATE | MOVED_TO
RENAMING = _ARRIVING | MOVED_FROM | DELETE
_EDITING = RENAMING | MODIFY
CHANGING = _EDITING | ATTRIB | CLOSE_WRITE | DELETE_SELF
_ONLY_FOLDERS, _DONT_FOLLOW, _SKIP_UNLINKED = 0x1000000, 0x2000000, 0x4000000
_EVENT = struct.Struct("iIII")

CACHE_FOLDERS = frozenset(("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"))
CACHE_MARKER = "CACHEDIR.TAG"
VERSION_CONTROL_FOLDERS = frozenset((".git", ".hg", ".svn", ".jj"))
# These folders, and any that holds one of `_SKIP_MARKERS`, are listed but not entered.
SKIPPED_NAMES = CACHE_FOLDERS | VERSION_CONTROL_FOLDERS | {"node_modules", "site-packages", ".tox", ".nox"}
_SKIP_MARKERS = (CACHE_MARKER, "pyvenv.cfg")

_MAX_PATHS_IN_A_REPOSITORY = 2_000_000
_MAX_PATHS_ELSEWHERE = 200_000  # Such a folder may be a whole home.
_CLOCK_TICK = 2 * 10**9  # Nanoseconds, on the coarsest file systems.
# The kernel does not hear of what another machine, or a virtual machine's host, writes to these.
_REMOTE_FILE_SYSTEMS = r"nfs4?|cifs|smb3|9p|fuse|fuse\.\S+|virtiofs|vboxsf|drvfs|ceph|afs|lustre|fakeowner"

_MAX_PACKAGE_WATCHES = 10_000
_MAX_PACKAGE_FOLDERS = 500


class Inotify:
    """inotify, read synchronously: a read has every event so far, while watcher libraries report later."""

    def __init__(self) -> None:
        import ctypes

        self._libc = ctypes.CDLL(None)
        self._descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError("No inotify instance is left.")
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)
        self.max_watches = 4096
        with suppress(OSError):  # The user's editor needs some too.
            self.max_watches = int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 2

    def watch(self, folder: str, kinds: int) -> int:
        """The watch descriptor, which is negative if `folder` cannot be watched."""
        mask = kinds | _ONLY_FOLDERS | _DONT_FOLLOW | _SKIP_UNLINKED
        return int(self._libc.inotify_add_watch(self._descriptor, os.fsencode(folder), mask))

    def unwatch(self, watch: int) -> None:
        self._libc.inotify_rm_watch(self._descriptor, watch)

    def has_events(self) -> bool:
        return bool(self._poll.poll(0))

    def events(self) -> Iterator[tuple[int, int, int, str]]:
        """For each event: the watch, the kind, the cookie that pairs the halves of a move, and the name."""
        with suppress(BlockingIOError):
            data, offset = os.read(self._descriptor, 1 << 16), 0
            if self.has_events():  # One read, so that a busy writer cannot keep this going.
                data += os.read(self._descriptor, 1 << 23)
            while offset < len(data):
                watch, kind, move, length = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + length
                yield watch, kind, move, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))

    def close(self) -> None:
        os.close(self._descriptor)


def is_bulky(folder: os.PathLike[str]) -> bool:
    """Whether `folder` holds dependencies, a cache or version control's files. `FileTree` skips those."""
    markers = (os.path.join(folder, name) for name in _SKIP_MARKERS)
    return os.path.basename(folder) in SKIPPED_NAMES or any(map(os.path.exists, markers))


def is_recent(status: os.stat_result) -> bool:
    """Whether a further change could fall in the same tick of the file system's clock."""
    return status.st_ctime_ns > time.time_ns() - _CLOCK_TICK


class TreeChanges(NamedTuple):
    paths: set[str]  # These may have changed. No other path has.
    # Where something was moved in from elsewhere, and was replaced or removed before anyone could see it.
    lost_arrivals: set[str]
    mark: int  # To pass to the next call of `changes_since`.


class FileTree:
    """Walks a folder once, then tracks its changes. Folders that cannot be watched are rescanned instead.

    Paths are relative, and links are not followed. Any thread may call any method. All but
    `is_unchanged_since` and `is_skipped` can block.
    """

    def __init__(self, root: Path, *, watch: bool = True) -> None:
        self.root = root
        self.is_complete = True  # False if the folder is so large that its deepest parts were skipped.
        self._prefix = os.path.join(root, "")
        self._may_watch = watch and sys.platform == "linux"
        self._lock = threading.Lock()
        self._is_walked = self._is_closed = False
        self._inotify: Inotify | None = None
        self._identity: tuple[int, int] | None = None
        self._names: dict[str, dict[str, bool]] = {}  # As `folders` gives them.
        self._skipped: set[str] = set()
        self._watch_of: dict[str, int] = {}
        self._folder_of: dict[int, str] = {}
        self._scanned: dict[str, dict[str, int | None]] = {}  # The stamps in each folder that has no watch.
        self._count = 0
        self._mark = 0
        self._changed: dict[str, int] = {}  # The mark of each path's last change, oldest first.
        self._lost_arrivals: dict[str, int] = {}

    def folders(self) -> dict[str, dict[str, bool]]:
        """For each folder that was entered, its names and whether each is a folder. The root is ""."""
        with self._lock:
            self._refresh()
            return {folder: names.copy() for folder, names in self._names.items()}

    def paths(self, prefix: str = "") -> list[str]:
        """Every file, link and folder, ignored ones too. A folder comes before what it holds."""
        return [prefix + _join(folder, name) for folder, names in self.folders().items() for name in names]

    def mark(self) -> int:
        """The present moment, for `changed_since`."""
        with self._lock:
            self._refresh()
            return self._mark

    def changed_since(self, mark: int) -> set[str]:
        """The paths that may have been made, changed or removed."""
        return self.changes_since(mark).paths

    def changes_since(self, mark: int) -> TreeChanges:
        with self._lock:
            self._refresh()
            return TreeChanges(_after(mark, self._changed), _after(mark, self._lost_arrivals), self._mark)

    def is_unchanged_since(self, mark: int) -> bool:
        """A check that never blocks. False also if the answer would take a scan or a wait for the lock."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            if self._scanned or not self._inotify or self._inotify.has_events():
                return False
            return mark == self._mark and self._identity == paths.identity_of(self.root)
        finally:
            self._lock.release()

    def is_skipped(self, folder: str) -> bool:
        """Whether a folder is listed without what it holds."""
        return folder in self._skipped

    def close(self) -> None:
        self._is_closed = True  # Ends a walk.
        with self._lock:
            if self._inotify:
                self._inotify.close()
            self._inotify = None

    def _refresh(self) -> None:
        if self._is_closed:
            return
        if not self._is_walked:
            self._prepare()
        touched = self._read_events()
        identity = paths.identity_of(self.root)
        if touched is None or identity != self._identity or not self._is_walked:
            self._identity = identity
            self._leave("")
            self.is_complete = True
            self._enter([""] if identity else [])
            self._is_walked = True
            return
        for folder in list(self._scanned):
            touched |= self._scan(folder)
        # A moved folder keeps its watch, so all the old places are left before any new one is entered.
        for path, is_replaced in touched.items():
            if is_replaced:
                self._leave(path)
        self._enter([path for path in touched if self._update(path)])

    def _prepare(self) -> None:
        self._own_folders = {os.path.realpath(folder) for folder in (paths.data_dir(), paths.cache_dir())}
        is_repository = paths.repository_root(self.root)
        self._max_paths = _MAX_PATHS_IN_A_REPOSITORY if is_repository else _MAX_PATHS_ELSEWHERE
        if self._may_watch:
            with suppress(OSError, ImportError):
                self._remote_mounts = _remote_mounts()
                self._inotify = Inotify()

    def _read_events(self) -> dict[str, bool] | None:
        """Each touched path, and whether it was created, moved or deleted. None if events were lost."""
        touched: dict[str, bool] = {}
        arrivals: set[str] = set()
        moves: dict[int, str] = {}  # For each move that has begun, the arrival that it takes away, if any.
        lost, has_all_events = set(), True
        for watch, kind, move, name in self._inotify.events() if self._inotify else ():
            folder = self._folder_of.get(watch)
            # A root that was removed and made again can have the same inode, but has lost its watch.
            if kind & (OVERFLOW | UNMOUNT) or (kind & DELETE_SELF and folder == ""):
                has_all_events = False
            if not name or folder is None:
                continue
            path = _join(folder, name)
            touched[path] = touched.get(path) or bool(kind & RENAMING)
            if kind & MOVED_FROM:
                moves[move] = path if path in arrivals else ""
                arrivals.discard(path)
            elif kind & (MOVED_TO | DELETE):
                lost |= arrivals & {path}
                arrivals.discard(path)
                if kind & MOVED_TO and moves.pop(move, path):
                    arrivals.add(path)
        for path in lost.union(filter(None, moves.values())):
            self._note(path, self._lost_arrivals)
        return touched if has_all_events else None

    def _scan(self, folder: str) -> dict[str, bool]:
        before, now = self._scanned[folder], self._stamps(folder)
        if now is None:  # If the folder is gone, its parent reports that.
            return {}
        self._scanned[folder] = now
        changed = [name for name, stamp in now.items() if stamp is None or stamp != before.get(name)]
        return {_join(folder, name): True for name in (*changed, *before.keys() - now.keys())}

    def _stamps(self, folder: str) -> dict[str, int | None] | None:
        """A stamp for each entry. A subfolder's ignores its content, and a just-changed file's is None."""
        stamps: dict[str, int | None] = {}
        try:
            with os.scandir(self._prefix + folder) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        if stat.S_ISDIR(status.st_mode):
                            traits = (status.st_ino, status.st_mode, status.st_uid, status.st_gid)
                            stamps[entry.name] = hash(traits)
                        else:
                            stamps[entry.name] = None if is_recent(status) else paths.stamp_of(status)
        except OSError:
            return None
        return stamps

    def _update(self, path: str) -> bool:
        """Record what is at `path` now. True if that is a folder to enter."""
        folder, _, name = path.rpartition("/")
        if (names := self._names.get(folder)) is None:
            return False
        self._note(path, self._changed)
        self._count -= name in names
        try:
            is_folder = stat.S_ISDIR(os.lstat(self._prefix + path).st_mode)
        except PermissionError:
            is_folder = False
        except OSError:
            names.pop(name, None)
            return False
        names[name] = is_folder
        self._count += 1
        return is_folder and path not in self._names and path not in self._skipped

    def _enter(self, folders: Iterable[str]) -> None:
        """List and watch `folders` breadth first, so that the limit leaves out only the deepest folders."""
        queue = deque(folders)
        while queue and not self._is_closed:
            folder = queue.popleft()
            location = self._prefix + folder
            self.is_complete = self.is_complete and self._count < self._max_paths
            is_excluded = folder.rpartition("/")[2] in SKIPPED_NAMES or location in self._own_folders
            if is_excluded or self._count >= self._max_paths:
                self._skipped.add(folder)
                continue
            if not self._watch(folder):  # Before the listing, so that nothing falls between the two.
                self._scanned[folder] = self._stamps(folder) or {}
            names: dict[str, bool] = {}
            with suppress(OSError):
                names = {entry.name: entry.is_dir(follow_symlinks=False) for entry in os.scandir(location)}
            if folder and not names.keys().isdisjoint(_SKIP_MARKERS):
                self._leave(folder)
                self._skipped.add(folder)
                continue
            self._names[folder] = names
            self._count += len(names)
            queue += [_join(folder, name) for name, is_folder in names.items() if is_folder]
            if self._is_walked:
                for name in names:
                    self._note(_join(folder, name), self._changed)

    def _leave(self, top: str) -> None:
        """Forget a folder, with all that it held."""
        stack = [top]
        while stack:
            folder = stack.pop()
            self._skipped.discard(folder)
            self._scanned.pop(folder, None)
            if self._inotify and (watch := self._watch_of.pop(folder, None)):
                del self._folder_of[watch]
                self._inotify.unwatch(watch)
            for name in self._names.pop(folder, ()):
                stack.append(path := _join(folder, name))
                self._note(path, self._changed)
                self._count -= 1

    def _watch(self, folder: str) -> bool:
        location = self._prefix + folder
        if not self._inotify or len(self._watch_of) >= self._inotify.max_watches:
            return False
        if f"{location}/".startswith(self._remote_mounts):
            return False
        watch = self._inotify.watch(location, CHANGING)
        if watch < 0 or watch in self._folder_of:  # A bind mount gives one folder two names.
            return False
        self._watch_of[folder], self._folder_of[watch] = watch, folder
        return True

    def _note(self, path: str, marks: dict[str, int]) -> None:
        self._mark += 1
        marks.pop(path, None)
        marks[path] = self._mark


def _join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _after(mark: int, marks: dict[str, int]) -> set[str]:
    found = set()
    for path in reversed(marks):
        if marks[path] <= mark:
            break
        found.add(path)
    return found


def _remote_mounts() -> tuple[str, ...]:
    mounts = os.fsdecode(Path("/proc/self/mounts").read_bytes())
    found = re.findall(rf"(?m)^\S+ (\S+) (?:{_REMOTE_FILE_SYSTEMS}) ", mounts)
    return tuple(os.path.join(place.replace(r"\040", " "), "") for place in found)


class Packages:
    """Notices a change in a folder of installed packages, which is too large to list or to copy.

    Subfolders are watched up to a limit. Beyond it, only an added or removed package is noticed.
    """

    def __init__(self) -> None:
        self._inotify: Inotify | None = None
        self._places: dict[int, tuple[str, str]] = {}  # By watch: the top folder, and the watched folder.
        self._unwatched: deque[tuple[str, str]] = deque()
        self._changes: Counter[str] = Counter()

    def follow(self, folder: str) -> None:
        """Queue `folder` for `watch_one`, which skips it if it is already watched."""
        if sys.platform == "linux":
            with suppress(OSError, ImportError):
                self._inotify = self._inotify or Inotify()
                self._unwatched.append((folder, folder))

    def watch_one(self) -> bool:
        """Watch the next queued folder, and queue its subfolders. False if the queue is empty."""
        if not (self._unwatched and self._inotify):
            return False
        top, folder = place = self._unwatched.popleft()
        if len(self._places) >= min(_MAX_PACKAGE_WATCHES, self._inotify.max_watches // 2):
            self._unwatched.clear()
        elif (watch := self._inotify.watch(folder, _EDITING)) >= 0 and self._places.get(watch) != place:
            self._places[watch] = place
            with suppress(OSError), os.scandir(folder) as entries:
                inside = (each for each in entries if each.is_dir(follow_symlinks=False))
                self._unwatched += ((top, each.path) for each in inside if not _is_cache(each.name))
        return True

    def has_events(self) -> bool:
        return bool(self._inotify and self._inotify.has_events())

    def catch_up(self, covered: Container[str]) -> None:
        """Count the pending changes, except to `covered` paths and to temp files that came and went."""
        touched: dict[str, tuple[str, int]] = {}  # By path: the top folder, and the kind of the first event.
        for watch, kind, _, name in self._inotify.events() if self._inotify else ():
            if kind & IGNORED:
                self._places.pop(watch, None)
            elif watch in self._places and not _is_cache(name):
                top, folder = self._places[watch]
                touched.setdefault(path := f"{folder}/{name}", (top, kind))
                if kind & IS_FOLDER and kind & _ARRIVING:
                    self._unwatched.append((top, path))
        for path, (top, kind) in touched.items():
            if path not in covered and (not kind & _ARRIVING or os.path.lexists(path)):
                self._changes[top] += 1

    def stamp(self, folder: str) -> int:
        """A number that changes whenever something in `folder` does."""
        places = [folder]
        if os.path.exists(f"{folder}/pyvenv.cfg"):
            places += glob.glob(f"{glob.escape(folder)}/lib/*/site-packages")
        with suppress(OSError):
            listings = (_listing_stamp(place, os.stat(place).st_mtime_ns) for place in places)
            return hash((self._changes[folder], *listings))
        return 0

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()


def _is_cache(name: str) -> bool:
    """Tools keep caches, such as `.vite`, among the packages. `.pnpm` holds the packages themselves."""
    return name.startswith((".", "__pycache__")) and name != ".pnpm"


@lru_cache(maxsize=_MAX_PACKAGE_FOLDERS)
def _listing_stamp(folder: str, _modified: int) -> int:
    entries = (each for each in os.scandir(folder) if not _is_cache(each.name))
    return sum(zlib.crc32(os.fsencode(each.name)) * each.inode() for each in entries)
