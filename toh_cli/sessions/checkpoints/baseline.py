"""The workspace as it was last seen, with a way back to each file's content once a call has changed it.

That way is git's blob where that is provably the same bytes, and else a copy in the scratch folder.
A secret file's copy stays in memory. Paths are absolute.
"""

import errno
import os
import stat
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import NamedTuple

from toh_cli.core import paths
from toh_cli.core.file_tree import (
    CACHE_FOLDERS,
    CACHE_MARKER,
    VERSION_CONTROL_FOLDERS,
    FileTree,
    Packages,
    is_recent,
)
from toh_cli.core.ignore import IgnoreRules
from toh_cli.core.paths import stamp_of
from toh_cli.sessions.checkpoints import append, read_file
from toh_cli.sessions.checkpoints.git import MAX_FILE_BYTES, Blobs, Repository
from toh_cli.sessions.checkpoints.scratch import Entries, Entry, Scratch

MAX_COPIED_BYTES = 256 << 20  # For the whole workspace at first, and then for what one call changes.
MAX_IGNORED_FILES = 200  # In one ignored folder, or with one suffix.
SMALL_REPOSITORY_BYTES = 8 << 20  # To copy one this small is as fast as to start git.
_MAX_NAMED_BYTES = 64 << 20  # For a file that a call names, which is more than `edit` takes.
_MAX_EARLY_BYTES = 32 << 20  # Copied before it is known that the turn will change anything.
_MAX_POLLED = 500
_BYTES_PER_FILE = 4096  # What a copy counts as at least, since each takes time.

# Why there is no way back to a path's content.
TOO_LARGE = f"over {MAX_FILE_BYTES >> 20} MiB"
TOO_MUCH = "too much to copy at once"
BULKY = f"over {MAX_IGNORED_FILES} ignored files"
INTERRUPTED = "not saved, since the turn was interrupted"
UNREADABLE = "unreadable"
SPECIAL = "a pipe, socket or device"
HISTORY = "version control's own files"
PACKAGES = "installed packages"
CACHE = "a cache"


class Difference(NamedTuple):
    """The content may be the same all the same, as after `touch`."""

    path: str
    before: Entry | None
    after: Entry | None

    @property
    def is_in_place(self) -> bool:
        return bool(self.before and self.after and self.before.inode == self.after.inode)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in (self.before, self.after) if entry)


class Closed(Exception):
    """The agent is closing, so the work is given up."""


class Baseline:
    def __init__(
        self,
        root: Path,
        trees: Sequence[FileTree],
        scratch: Scratch,
        is_secret: Callable[[Path], bool],
        is_closing: threading.Event,
    ) -> None:
        self.trees = {os.path.join(tree.root, ""): tree for tree in trees}
        self.scratch = scratch
        self.is_secret = is_secret
        self.deadline = inf  # Set, from any thread, when the turn is interrupted.
        self._root = root
        self._closing = is_closing
        self._entries = Entries(scratch.entries)
        self._blobs = Blobs(scratch.folder / "git", root)
        self._packages = Packages()
        self._marks: dict[str, int] = {}
        self._ignore_rules: dict[str, IgnoreRules] = {}
        self._bulky: set[str] = set()
        # No watch reports on these: the roots, as `root/.`, folders of packages and files with a second name.
        self._polled = {f"{prefix}." for prefix in self.trees}
        self._secrets: dict[bytes, bytes] = {}
        self._uncopied: list[tuple[str, Entry]] = []  # The most wanted last.
        self._copied_bytes = 0
        self._is_complete = self._was_late = False

    def survey(self) -> None:
        """Look at everything. `complete` must follow before anything is changed."""
        unseen: dict[str, set[str]] = {}  # The names in each folder.
        for prefix, tree in self.trees.items():
            self._marks[prefix] = tree.mark()
            for folder, names in tree.folders().items() if tree.is_complete else ():
                unseen[(prefix + folder).rstrip("/")] = set(names)
        tracked, found = self._take_from_git(unseen), {}
        others = (f"{folder}/{name}" for folder, names in unseen.items() for name in names)
        for path in sorted(tracked.union(others, (f"{prefix}." for prefix in self.trees))):
            self._check_closing()
            with suppress(PermissionError):
                self._put(path, entry := self._look_at(path))
                if entry:
                    found[path] = entry
        self._uncopied = self._choose_copies(found, tracked)[::-1]
        self._copy_and_watch(_MAX_EARLY_BYTES)

    def take_over(self) -> bool:
        """In place of `survey`, with the scratch of a killed toh. The next `sync` looks at everything.

        False if that has no entries, as after a power cut. Every file would then seem new.
        """
        entries, left = self._entries.all(), self.scratch.left_by_keeper()
        copied = os.fstat(self.scratch.copies).st_size
        for entry in entries.values():
            if entry.offset is not None and not 0 <= entry.offset <= copied - entry.size:  # Cut short.
                entry.offset, entry.is_recent = None, False
        secret = {path: entry for path, entry in entries.items() if entry.secret is not None}
        self.is_secret = lambda path: str(path) in secret
        for path, entry in secret.items():
            entry.secret = left.get(os.fsencode(path))
            if os.fsencode(path) not in left:  # The keeper was killed too, so go by the stamp.
                entry.is_recent = False
            elif entry.secret is None:  # The call left the content as it was, so any other is the user's.
                try:
                    entry.secret = read_file(path, _MAX_NAMED_BYTES)[1]
                except OSError:
                    self._entries.put(path, None)
        self._bulky = {entry.group for entry in entries.values() if entry.reason == BULKY}
        self._polled = set(filter(self._has_folder, entries))
        for prefix, tree in self.trees.items():
            self._marks[prefix] = tree.mark()
            self._polled.update(tree.paths(prefix) if tree.is_complete else ())
        return bool(entries)

    def complete(self) -> None:
        """Make the copies that are still missing, and put in place what a later toh needs after a kill."""
        self._copy_and_watch(inf)
        self.scratch.guard(self._secrets.copy(), self._blobs.packs)
        self._is_complete = True

    def sync(self, named: Collection[str] = ()) -> tuple[list[Difference], set[str]]:
        """Catch up with the disk. Returns what differs, and the file trees' lost arrivals.

        The `named` paths are covered wherever they are and whatever the limits.
        """
        self._is_complete = False
        suspects, lost_arrivals = {*self._polled, *named}, set[str]()
        self._packages.catch_up(named)
        for prefix, tree in self.trees.items():
            changes = tree.changes_since(self._marks[prefix])
            self._marks[prefix] = changes.mark
            if tree.is_complete:
                suspects.update(prefix + path for path in changes.paths)
                lost_arrivals.update(prefix + path for path in changes.lost_arrivals)
        if any(path.endswith("/.gitignore") for path in suspects):
            self._ignore_rules.clear()
        differences, found = [], dict[str, Entry]()
        for path in self._with_other_names(suspects):
            before = self._entries.get(path)
            try:
                after = self._look_at(path) if path in named or self._has_folder(path) else None
            except PermissionError:  # It has been locked away, which is not to say that it is gone.
                if path not in self._polled:
                    differences.append(Difference(path, None, Entry(0, 0, 0, 0, 0, 0, reason=UNREADABLE)))
                continue
            if _is_unchanged(before, after):
                # Copy a named file now. Git's blob may differ from it, if a filter has since been removed.
                if before and after and (before.reason or before.blob) and path in named:
                    self._put(path, found.setdefault(path, after))
                continue
            self._put(path, after)
            differences.append(Difference(path, before, after))
            if after:
                found[path] = after
        covered = {each.path for each in differences if each.before and not each.before.reason}
        for path, entry in self._choose_copies(found, covered, named):
            if path in covered or not self.is_late():
                self._copy(path, entry)
            else:
                entry.reason = INTERRUPTED
        return differences, lost_arrivals

    def is_current(self) -> bool:
        """Whether `sync` and `complete` would do nothing. True only if that is known at once."""
        if not self._is_complete or self.scratch.has_lost_keeper or self._packages.has_events():
            return False
        for prefix, tree in self.trees.items():
            if not (tree.is_complete and tree.is_unchanged_since(self._marks[prefix])):
                return False
        with suppress(PermissionError):
            return all(_is_unchanged(self._entries.get(path), self._look_at(path)) for path in self._polled)
        return False

    def is_late(self, grace: float = 0) -> bool:
        """Whether there is no more time to save new files. If so, the next turn starts afresh."""
        is_late = time.monotonic() > self.deadline + grace
        self._was_late |= is_late
        return is_late

    def is_usable_for(self, trees: Sequence[FileTree]) -> bool:
        """If not, a new baseline is due."""
        is_worn_out = self._was_late or self._copied_bytes > 3 * MAX_COPIED_BYTES
        return [*self.trees.values()] == trees and not (is_worn_out or self._blobs.has_deleted_packs)

    def read(self, entry: Entry | None) -> bytes | None:
        """Empty for a folder, or for nothing. None if there is no way back to the content."""
        if not entry or entry.is_folder:
            return b""
        if entry.blob:
            return self._blobs.read(entry.blob)
        if entry.offset is None:
            return entry.secret
        return os.pread(self.scratch.copies, entry.size, entry.offset)

    def covers(self, path: str) -> bool:
        return path.startswith(tuple(self.trees))

    def needs_naming(self, path: str) -> bool:
        """Whether the limits leave the path out, unless a call names it."""
        if (entry := self._entries.get(path)) and (entry.reason == BULKY or entry.size > MAX_FILE_BYTES):
            return True
        while path := path.rpartition("/")[0]:
            if (folder := self._entries.get(path)) and folder.reason == PACKAGES:
                return True
        return False

    def worth_naming(self, paths: Iterable[str]) -> Iterator[str]:
        """Those of a command's files to copy despite the limits. It may just read them, so they share one."""
        room = _MAX_NAMED_BYTES
        for path in sorted(filter(self.needs_naming, paths)):
            with suppress(OSError):
                if stat.S_ISREG((status := os.lstat(path)).st_mode) and status.st_size <= room:
                    room -= status.st_size
                    yield path

    def close(self) -> None:
        self._blobs.close()
        self._packages.close()

    def _check_closing(self) -> None:
        if self._closing.is_set():
            raise Closed

    def _take_from_git(self, unseen: dict[str, set[str]]) -> set[str]:
        """Take the files that a repository holds out of `unseen`. Returns the other tracked files."""

        def accept(folder: str, clean: dict[str, Entry]) -> None:
            self._entries.put_packed(folder, clean)
            unseen[folder] = unseen[folder].difference(clean)

        tops = {Path(folder) for folder, names in unseen.items() if ".git" in names}
        tops.update(filter(None, (paths.repository_root(tree.root) for tree in self.trees.values())))
        tracked, room = set[str](), SMALL_REPOSITORY_BYTES
        for top in sorted(tops):
            repository = Repository(top, self._root, unseen, self._check_closing)
            if (cost := _cost_of_copying(repository, room)) <= room:
                room -= cost
            else:
                with suppress(OSError):  # Without git, everything is copied.
                    repository.survey(self._blobs, self.scratch.folder, accept)
                    tracked.update(repository.unclean)
                    self._polled.update(repository.linked[: _MAX_POLLED - len(self._polled)])
                    continue
            tracked.update(path for path, _ in repository.files())
        return tracked

    def _copy_and_watch(self, max_bytes: float) -> None:
        """Make the copies that are due, and watch the folders of packages."""
        while self._uncopied and max_bytes > 0:
            path, entry = self._uncopied.pop()
            max_bytes -= entry.size
            self._copy(path, entry)
        while not self.is_late() and self._packages.watch_one():
            self._check_closing()
        self._entries.write()

    def _with_other_names(self, paths: set[str]) -> Iterator[str]:
        """A folder comes before what it holds.

        Then, for a file that a look at these has found a hard link to, come its names that no watch reports.
        """
        polled = set(self._polled)
        yield from sorted(paths)
        linked = map(self._entries.get, self._polled - polled)
        if inodes := {entry.inode for entry in linked if entry and not entry.is_folder}:
            yield from {path for path, entry in self._entries.all().items() if entry.inode in inodes} - paths

    def _put(self, path: str, entry: Entry | None) -> None:
        self._entries.put(path, entry)
        self._secrets.pop(os.fsencode(path), None)
        if not entry:
            self._polled.discard(path)
            self._bulky.discard(path)
        elif entry.reason == PACKAGES:
            self._packages.follow(path)

    def _look_at(self, path: str) -> Entry | None:
        try:
            status = os.lstat(path)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return None
            raise PermissionError from error
        entry = Entry(status.st_mode, status.st_uid, status.st_gid, 0, status.st_ino, 0)
        if stat.S_ISREG(entry.mode) or stat.S_ISLNK(entry.mode):
            entry.size, entry.stamp = status.st_size, stamp_of(status)
        else:
            entry.reason = self._why_skipped(path) if entry.is_folder else SPECIAL
            if not entry.reason:
                entry.stamp = hash((entry.mode, entry.uid, entry.gid))
            elif entry.reason == PACKAGES:
                entry.stamp = self._packages.stamp(path)
            elif entry.reason == HISTORY:  # A new one can get the old inode, but git writes this only once.
                with suppress(OSError):
                    entry.stamp = os.lstat(f"{path}/description").st_mtime_ns
        is_unwatched = entry.reason == PACKAGES or (status.st_nlink > 1 and not entry.is_folder)
        if is_unwatched and len(self._polled) < _MAX_POLLED and self._has_folder(path):
            self._polled.add(path)
        return entry

    def _why_skipped(self, folder: str) -> str:
        prefix, name = self._prefix_of(folder), folder.rpartition("/")[2]
        if not self.trees[prefix].is_skipped(folder[len(prefix) :]):
            return ""
        if name in VERSION_CONTROL_FOLDERS:
            return HISTORY
        is_own = folder in {os.path.realpath(each) for each in (paths.data_dir(), paths.cache_dir())}
        is_tagged = os.path.exists(f"{folder}/{CACHE_MARKER}") and not os.path.exists(f"{folder}/pyvenv.cfg")
        return CACHE if name in CACHE_FOLDERS or is_own or is_tagged else PACKAGES

    def _has_folder(self, path: str) -> bool:
        """What lies behind a link is somewhere else, so it does not count."""
        folder = self._entries.get(parent := path.rpartition("/")[0])
        return folder.is_folder if folder else f"{parent}/" in self.trees

    def _prefix_of(self, path: str) -> str:
        return next(filter(path.startswith, self.trees))

    def _choose_copies(
        self, found: dict[str, Entry], favoured: Collection[str], named: Collection[str] = ()
    ) -> list[tuple[str, Entry]]:
        """Those within the limits, the most wanted first. Each of the others is given its reason."""
        entries = {path: entry for path, entry in found.items() if not entry.reason}
        for path, entry in entries.items():
            entry.group = self._ignored_group(path, entry)
        groups = Counter(entry.group for path, entry in entries.items() if path not in favoured)
        self._bulky.update(group for group, count in groups.items() if group and count > MAX_IGNORED_FILES)
        places = {}
        for path, entry in entries.items():
            is_bulky = entry.group in self._bulky and path not in favoured and path not in named
            if is_bulky and (entry.is_folder or not path.rpartition("/")[2].startswith(".env")):
                entry.reason = BULKY
            elif entry.size > (_MAX_NAMED_BYTES if path in named else MAX_FILE_BYTES):
                entry.reason = TOO_LARGE
            elif not entry.is_folder:
                top, is_inside, _ = path[len(self._prefix_of(path)) :].partition("/")
                places[path] = top if is_inside else os.path.splitext(top)[1]
        # A flood of small files in one folder, or with one suffix, must not crowd out the project's own.
        crowds = Counter(places.values())

        def rank(path: str) -> tuple[object, ...]:
            is_crowded = crowds[places[path]] * _BYTES_PER_FILE * 10 > MAX_COPIED_BYTES
            return path not in named, path not in favoured, is_crowded, entries[path].size, path

        chosen, total = [], 0
        for path in sorted(places, key=rank):
            total += max(entries[path].size, _BYTES_PER_FILE)
            if total <= MAX_COPIED_BYTES or path in named:
                chosen.append((path, entries[path]))
            else:
                entries[path].reason = TOO_MUCH
        return chosen

    def _ignored_group(self, path: str, entry: Entry) -> str:
        prefix = self._prefix_of(path)
        if prefix not in self._ignore_rules:
            self._ignore_rules[prefix] = IgnoreRules(Path(prefix), self._entries)
        ignored = self._ignore_rules[prefix].ignored_part(path, is_folder=entry.is_folder)
        if ignored != path or entry.is_folder:
            return ignored
        suffix = os.path.splitext(path)[1]
        return f"{prefix}*{suffix}" if suffix else path

    def _copy(self, path: str, entry: Entry) -> None:
        self._check_closing()
        self._entries.put(path, entry)
        try:
            status, content = read_file(path, _MAX_NAMED_BYTES)
        except OSError:
            entry.reason = UNREADABLE
            return
        # It may have changed since it was looked at.
        entry.mode, entry.size, entry.stamp = status.st_mode, len(content), stamp_of(status)
        entry.is_recent = is_recent(status)
        self._copied_bytes += len(content)
        if stat.S_ISREG(entry.mode) and self.is_secret(Path(path)):
            entry.secret = self._secrets[os.fsencode(path)] = content
        else:
            entry.offset = os.lseek(self.scratch.copies, 0, os.SEEK_END)
            append(self.scratch.copies, content)


def _cost_of_copying(repository: Repository, limit: int) -> int:
    """In bytes. The count stops once it is past the limit."""
    cost = 0
    for _, size in repository.files():
        if (cost := cost + size + _BYTES_PER_FILE) > limit:
            break
    return cost


def _is_unchanged(before: Entry | None, after: Entry | None) -> bool:
    if not (before and after):
        return before is after
    return (before.stamp, before.inode) == (after.stamp, after.inode) and not before.is_recent
