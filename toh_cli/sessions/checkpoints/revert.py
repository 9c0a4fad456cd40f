"""Reverting recorded changes on top of whatever the workspace holds now."""

import os
import shutil
import stat
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from toh_cli.core.diffs import merge
from toh_cli.core.errors import TohError
from toh_cli.core.file_tree import CACHE_FOLDERS
from toh_cli.core.storage import copy_attributes
from toh_cli.sessions.checkpoints import (
    Call,
    Change,
    CheckpointWriter,
    Contents,
    Version,
    digest_of,
    folders_above,
    read_file,
    same,
    shown,
)

MAX_REPLACED_BYTES = 256 << 20  # What is larger cannot be saved first, so it is never replaced.
_PLAIN_FOLDER = Version(stat.S_IFDIR | 0o755)


class Obstacle(Struct, frozen=True):
    """Why a path is not reverted, or is only by force."""

    path: bytes
    why: str
    current: Version | None = None
    wanted: Version | None = None
    forceable: bool = True
    is_conflict: bool = True  # If not, the rest goes ahead without a decision about it.
    is_secret: bool = False


class _Blocked(Exception):
    """The path cannot be changed, even by force."""


class Reversion:
    """Works out the result in memory, step by step. Only `write` changes the workspace."""

    def __init__(self, root: Path, contents: Contents, *, force: bool = False, skip: Collection[str] = ()):
        self.contents = contents
        self.obstacles: dict[bytes, Obstacle] = {}
        self.merged: set[bytes] = set()
        self.steps: dict[bytes, Change] = {}  # For each planned path, the newest step that was reverted.
        self._root = bytes(root)
        self._force = force
        self._skip = skip
        self._statuses: dict[bytes, os.stat_result | None] = {}
        self._on_disk: dict[bytes, Version | None] = {}
        self._planned: dict[bytes, Version | None] = {}
        self._known_folders: set[bytes] = set()
        self._written: dict[tuple[object, Version], bytes] = {}  # Locations, by the file that was replaced.

    @property
    def changes(self) -> list[Change]:
        planned = (Change(path, self._on_disk[path], self._planned[path]) for path in sorted(self._planned))
        return [change for change in planned if not same(change.before, change.after)]

    def revert(self, history: Iterable[list[Change]], *, outright: bool = False) -> None:
        """`history` has each path's steps, oldest first. With `outright`, later work is simply replaced."""
        ranked = [(age, step) for steps in history for age, step in enumerate(reversed(steps))]
        self._known_folders.update(_as_parent(step.path) for _, step in ranked if step.is_folder)

        def order(item: tuple[int, Change]) -> tuple[int, bool, int]:
            """Removals go first and deepest first, since they make room. Then folders before their files."""
            age, step = item
            return age, bool(step.before), step.path.count(b"/") * (1 if step.before else -1)

        for _, step in sorted(ranked, key=order):
            path = step.path
            if shown(path) in self._skip or (path in self.obstacles and not self._force):
                continue
            try:
                self._revert_step(step, outright)
            except _Blocked as blocked:
                self.obstacles[path] = Obstacle(path, str(blocked), forceable=False)
            if (obstacle := self.obstacles.get(path)) and not (self._force and obstacle.forceable):
                self._planned.pop(path, None)  # It stays as it is, and is not taken back halfway.

    def _revert_step(self, change: Change, outright: bool) -> None:
        """`left` is the version that the step left, and `wanted` the one from before it."""
        path, left, wanted = change.path, change.after, change.before
        current = self._current(path)
        if same(current, wanted):
            return
        if change.is_folder and not (current and current.is_folder) and (left or current):
            return  # The folder has gone since, or given way to a file.
        if current and current.is_folder and not (wanted and wanted.is_folder) and not self._is_empty(path):
            if wanted:
                raise _Blocked("a folder stands in its place")
            return
        why = change.conflict
        if change.is_folder and not left and current:
            return  # It has been made again.
        if not (why or outright or same(current, left)):
            if current and left and wanted and (merged := self._merge(current, left, wanted)):
                wanted = merged
                self.merged.add(path)
            elif wanted or not (current and left and current.digest == left.digest):  # A mode is no loss.
                why = f"it was {'deleted' if not current else 'created' if not left else 'changed'} since"
        if outright and wanted:
            why = ""
        self._check_access(path, current, wanted)
        if keep := change.keep or why:
            is_conflict = not (change.keep or change.is_ignored or change.is_folder or outright)
            self.obstacles.setdefault(
                path, Obstacle(path, keep, self._on_disk[path], wanted, True, is_conflict, change.is_secret)
            )
            if not self._force:
                return
        for folder in folders_above(path) if wanted else ():
            if not self._current(folder):
                self._planned[folder] = _PLAIN_FOLDER
        self._planned[path] = wanted
        self.steps.setdefault(path, change)

    def _merge(self, current: Version, left: Version, wanted: Version) -> Version | None:
        if len({stat.S_IFMT(version.mode) for version in (current, left, wanted)}) > 1:
            return None
        if current.digest in (left.digest, wanted.digest):
            digest = wanted.digest
        elif left.digest == wanted.digest:
            digest = current.digest
        elif not (left.digest and stat.S_ISREG(left.mode)):
            return None
        else:
            content = merge(*(self.contents.get(version.digest) for version in (left, current, wanted)))
            if content is None:
                return None
            self.contents.add(digest := digest_of(content), lambda: content)
        mode = wanted.mode if current.mode == left.mode else current.mode
        return Version(mode, digest, wanted.owner if current.owner == left.owner else current.owner)

    def _check_access(self, path: bytes, current: Version | None, wanted: Version | None) -> None:
        if wanted and wanted.digest and wanted.digest not in self.contents:
            raise _Blocked("its earlier content is not in the checkpoint")
        for folder in folders_above(path) if wanted else ():
            if (version := self._current(folder)) and not version.is_folder:
                raise _Blocked("a file or link stands where its folder was")
        if current and wanted and current.is_folder and wanted.is_folder:
            return
        parent = next((each for each in folders_above(path) if self._status(each)), b"")
        status = self._status(parent)
        # A folder that was made or changed along with the file is opened for the while.
        can_open = parent in self._known_folders and status and status.st_uid == os.geteuid()
        is_folder = not parent or (status and stat.S_ISDIR(status.st_mode))
        if is_folder and not can_open and not os.access(self._location(parent), os.W_OK | os.X_OK):
            raise _Blocked("its folder is read-only")
        if (status := self._status(path)) and stat.S_ISREG(status.st_mode):
            seems_writable = status.st_mode & stat.S_IWUSR and os.geteuid() in (0, status.st_uid)
            if seems_writable and not os.access(self._location(path), os.W_OK):
                raise _Blocked("it is locked")

    def _current(self, path: bytes) -> Version | None:
        if path in self._planned:
            return self._planned[path]
        if path not in self._on_disk:
            self._on_disk[path] = self._read(path)
        return self._on_disk[path]

    def _status(self, path: bytes) -> os.stat_result | None:
        """None if nothing is there. What lies behind a link is somewhere else, so it does not count."""
        if path not in self._statuses:
            folder = path.rpartition(b"/")[0]
            try:
                is_reachable = not folder or ((above := self._status(folder)) and stat.S_ISDIR(above.st_mode))
                self._statuses[path] = os.lstat(self._location(path)) if is_reachable else None
            except FileNotFoundError:
                self._statuses[path] = None
            except OSError:
                raise _Blocked("its folder is unreadable") from None
        return self._statuses[path]

    def _read(self, path: bytes) -> Version | None:
        if not (status := self._status(path)):
            return None
        location, digest = self._location(path), b""
        try:
            if not stat.S_ISDIR(status.st_mode):
                digest = digest_of(read_file(location, MAX_REPLACED_BYTES)[1])
        except OSError:
            raise _Blocked("it is now very large, unreadable or not a plain file") from None
        self.contents.add(digest, lambda: read_file(location, MAX_REPLACED_BYTES)[1])
        return Version.of(status.st_mode, digest, (status.st_uid, status.st_gid))

    def _is_empty(self, folder: bytes) -> bool:
        """Whether the plan so far leaves no file in it, caches apart."""
        if not ((status := self._status(folder)) and stat.S_ISDIR(status.st_mode)):
            return not any(
                version and path.startswith(folder + b"/") for path, version in self._planned.items()
            )
        try:
            names = os.listdir(self._location(folder))
        except OSError:
            return False
        inside = (folder + b"/" + name for name in names if os.fsdecode(name) not in CACHE_FOLDERS)
        return all(self._planned.get(path, True) is None for path in inside)

    def save(self, writer: CheckpointWriter, *, is_reversible: bool = True, prefix: bytes = b"") -> None:
        """For before `write`, so that a kill loses nothing. `prefix` is a folder to join the paths to."""
        changes = []
        for change in self.changes:
            is_secret = change.path in self.steps and self.steps[change.path].is_secret
            changes.append(replace(change, path=os.path.join(prefix, change.path), is_secret=is_secret))
            if is_secret and change.before and change.after and change.before.digest == change.after.digest:
                continue
            # A redo may have to merge, so it needs both.
            for version in (change.before, change.after if is_reversible else None):
                if version and version.digest:
                    writer.save(version.digest, self.contents.get(version.digest))
        writer.add(Call("", time.time_ns(), changes))
        writer.sync()

    def write(self) -> dict[bytes, str]:
        """Returns the paths that could not be changed, each with the reason. The others are still done."""
        changes, failures = self.changes, dict[bytes, str]()
        parents = {change.path.rpartition(b"/")[0] for change in changes} & self._known_folders
        closed = {path: status for path in parents if (status := self._status(path))}
        closed = {path: status for path, status in closed.items() if not status.st_mode & stat.S_IWUSR}
        for path, status in closed.items():
            with suppress(OSError):
                os.chmod(self._location(path), status.st_mode | stat.S_IWUSR)
        work = [
            *((self._remove, change) for change in reversed(changes)),
            *((self._put, change) for change in changes),
            *((self._close_folder, change) for change in reversed(changes)),
        ]
        for act, change in work:
            if change.path not in failures and failures.keys().isdisjoint(folders_above(change.path)):
                try:
                    act(change)
                except OSError as error:
                    failures[change.path] = (error.strerror or str(error)).lower()
                except (TohError, _Blocked):
                    failures[change.path] = "it has just changed, or its saved content is damaged"
            else:
                failures.setdefault(change.path, "its folder could not be changed")
        done = {_as_parent(change.path) for change in changes if change.path not in failures}
        for path in closed.keys() - done:
            with suppress(OSError):
                os.chmod(self._location(path), closed[path].st_mode)
        return failures

    def _remove(self, change: Change) -> None:
        """Unless a file replaces a file, which is done in one move."""
        before, after, location = change.before, change.after, self._location(change.path)
        if not before or (after and after.is_folder == before.is_folder):
            return
        if before.is_folder:
            for name in CACHE_FOLDERS:
                shutil.rmtree(os.path.join(os.fsdecode(location), name), ignore_errors=True)
            os.rmdir(location)
        else:
            self._require_unchanged(change.path)
            os.unlink(location)
        self._statuses[change.path] = None

    def _put(self, change: Change) -> None:
        version, location = change.after, self._location(change.path)
        if not version:
            return
        if version.is_folder:
            if not (change.before and change.before.is_folder):
                os.mkdir(location, 0o700)
            return
        content, seen = self.contents.get(version.digest), self._statuses[change.path]
        file = (seen.st_dev, seen.st_ino) if seen else location
        temp = os.path.join(os.path.dirname(location), f".toh-{os.urandom(6).hex()}.tmp".encode())
        try:
            if stat.S_ISLNK(version.mode):
                os.symlink(content, temp)
            elif other_name := self._written.get((file, version)):  # Hard links stay one file.
                os.link(other_name, temp)
            else:
                with open(os.open(temp, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as opened:
                    opened.write(content)
                if seen and stat.S_ISREG(seen.st_mode):
                    copy_attributes(os.fsdecode(location), os.fsdecode(temp))
            _set_attributes(temp, version)
            self._require_unchanged(change.path)
            os.replace(temp, location)
            self._written[file, version] = location
        except BaseException:
            with suppress(OSError):
                os.unlink(temp)
            raise

    def _close_folder(self, change: Change) -> None:
        """Last, since the mode may not allow what was done inside."""
        if change.after and change.after.is_folder:
            _set_attributes(self._location(change.path), change.after)

    def _require_unchanged(self, path: bytes) -> None:
        """What is replaced must be what was saved."""
        seen, location = self._statuses[path], self._location(path)
        now = os.lstat(location) if os.path.lexists(location) else None
        if (seen and _content_stamp(seen)) != (now and _content_stamp(now)):
            raise _Blocked

    def _location(self, path: bytes) -> bytes:
        return os.path.join(self._root, path)


def _as_parent(folder: bytes) -> bytes:
    """The workspace is "." in a change, and empty as the folder that holds a path."""
    return b"" if folder == b"." else folder


def _content_stamp(status: os.stat_result) -> object:
    """Removing one of a file's names changes the others' stamp."""
    return status.st_ino, status.st_mtime_ns, status.st_size


def _set_attributes(location: bytes, version: Version) -> None:
    """The owner comes first, since a new one clears the set-user-ID bit."""
    if version.owner:
        with suppress(PermissionError):  # Only root can give a file away, but any member can keep its group.
            os.chown(location, -1, version.owner[1], follow_symlinks=False)
            os.chown(location, version.owner[0], -1, follow_symlinks=False)
    if not stat.S_ISLNK(version.mode):
        os.chmod(location, stat.S_IMODE(version.mode))
