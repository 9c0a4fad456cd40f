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
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain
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
from toh_cli.sessions.checkpoints import append
from toh_cli.sessions.checkpoints.git import Batch, BlobCheck, Repository
from toh_cli.sessions.checkpoints.scratch import Entries, Entry, Scratch, SecretCopies

MAX_FILE_BYTES = 10 << 20
MAX_COPIED_BYTES = 256 << 20  # For the whole workspace at first, and then for what one call changes.
MAX_IGNORED_FILES = 200  # In one ignored folder, or with one suffix.
_MAX_NAMED_BYTES = 64 << 20  # For a file that a call names, which is more than `edit` takes.
_MAX_EARLY_BYTES = 32 << 20  # Copied before it is known that the turn will change anything.
_MAX_POLLED = 500
_BYTES_PER_FILE = 4096  # What a copy counts as at least, since each takes time.
# A repository this small is copied all the same: that is as fast, and survives anything done to `.git`.
SMALL_REPOSITORY_BYTES = 8 << 20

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


class Closed(Exception):
    """The agent is closing, so the work is given up."""


class Baseline:
    def __init__(
        self,
        trees: Sequence[FileTree],
        scratch: Scratch,
        is_secret: Callable[[Path], bool],
        is_closing: threading.Event,
    ) -> None:
        self.trees = {os.path.join(tree.root, ""): tree for tree in trees}
        self.scratch = scratch
        self.is_secret = is_secret
        self.deadline = inf  # Set, from any thread, when the turn is interrupted.
        self._was_late = False
        self._closing = is_closing
        self._entries = Entries(scratch.entries)
        self._marks: dict[str, int] = {}
        self._ignore_rules: dict[str, IgnoreRules] = {}
        self._repositories: list[Repository] = []  # Those that entries rely on, innermost first.
        self._bulky: set[str] = set()
        self._polled: set[str] = set()  # Folders of packages and files with a second name change unwatched.
        self._packages = Packages()
        self.secrets = SecretCopies(scratch.folder)
        self._uncopied: list[str] = []  # The most wanted last.
        self._room_for_repositories = SMALL_REPOSITORY_BYTES
        self._copied_bytes = 0

    def survey(self) -> None:
        """Look at everything. `complete` must follow before anything is changed."""
        unseen: dict[str, dict[str, bool]] = {}  # The names in each folder.
        for prefix, tree in self.trees.items():
            self._marks[prefix] = tree.mark()
            if tree.is_complete:
                unseen |= {(prefix + folder).rstrip("/"): names for folder, names in tree.folders().items()}
        tops = {Path(folder) for folder, names in unseen.items() if ".git" in names}
        tops.update(filter(None, (paths.repository_root(tree.root) for tree in self.trees.values())))
        tracked = {path for top in sorted(tops) for path in self._take_from_git(top, unseen)}
        unsaved = []
        for path in (f"{folder}/{name}" for folder, names in unseen.items() for name in names):
            self._check_closing()
            with suppress(PermissionError):
                if entry := self._look_at(path):
                    self._set(path, entry)
                    unsaved.append(path)
        self._uncopied = self._choose_copies(unsaved, tracked)[::-1]
        self.complete(_MAX_EARLY_BYTES)

    def complete(self, max_bytes: int = MAX_COPIED_BYTES) -> None:
        """Make the copies that are still missing, and put on disk what a later toh needs after a kill."""
        while self._uncopied and max_bytes > 0:
            max_bytes -= self._entries[path := self._uncopied.pop()].size
            self._copy(path)
        while not (self._packages.is_watching or self.is_late()):
            self._check_closing()
            self._packages.watch_one()
        self._entries.write()

    def load(self) -> None:
        """Take over from a toh that was killed. The next `sync` looks at everything."""
        self._entries.load()
        left = self.secrets.left_by_keeper()
        secret = {path: each for path, each in self._entries.items() if (each.offset or 0) < 0}
        self.is_secret = lambda path: str(path) in secret
        for path, entry in secret.items():
            if entry.offset not in left:  # The keeper was killed too, so go by the stamp.
                entry.offset, entry.is_recent = None, False
            elif (content := left[entry.offset]) is not None:
                entry.offset = self.secrets.add(path, content)
            else:  # The call left the content as it was, so any other is the user's.
                try:
                    entry.offset = self.secrets.add(path, read_file(path, _MAX_NAMED_BYTES)[1])
                except OSError:
                    del self._entries[path]
        roots = [tree.root for tree in self.trees.values()]
        tops = {Path(path).parent for path in self._entries if path.endswith("/.git")}
        tops.update(filter(None, map(paths.repository_root, roots)))
        self._repositories = [Repository(top, roots[0]) for top in sorted(tops, reverse=True)]
        self._bulky = {entry.group for entry in self._entries.values() if entry.reason == BULKY}
        self._polled = {path for path in self._entries if self._has_folder(path)}
        for prefix, tree in self.trees.items():
            self._marks[prefix] = tree.mark()
            self._polled.update(prefix + path for path in tree.paths() if tree.is_complete)

    @property
    def is_worn_out(self) -> bool:
        """Whether a new baseline is due: a repository has gone, or copies have piled up."""
        return (
            self._was_late
            or any(each.is_gone for each in self._repositories)
            or self._copied_bytes > 3 * MAX_COPIED_BYTES
        )

    def is_late(self, grace: float = 0) -> bool:
        """Whether there is no more time to save new files. If so, the next turn starts afresh."""
        is_late = time.monotonic() > self.deadline + grace
        self._was_late |= is_late
        return is_late

    def is_current(self) -> bool:
        """True only if that is known at once."""
        if self._uncopied or not (self._entries.is_written and self.secrets.is_guarded):
            return False
        if self._packages.has_events() or not self._packages.is_watching:
            return False
        if not all(tree.is_unchanged_since(self._marks[prefix]) for prefix, tree in self.trees.items()):
            return False
        return all(self._is_unchanged(path) for path in self._polled)

    def sync(self, named: Collection[str] = ()) -> tuple[list[Difference], set[str]]:
        """Catch up with the disk. Returns what differs, and the file trees' lost arrivals.

        The `named` paths are covered wherever they are and whatever the limits.
        """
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
        differences, unsaved = [], []
        for path in self._with_other_names(suspects):
            before = self._entries.get(path)
            try:
                after = self._look_at(path) if path in named or self._has_folder(path) else None
            except PermissionError:  # It has been locked away, which is not to say that it is gone.
                continue
            is_same = before and after and (before.stamp, before.inode) == (after.stamp, after.inode)
            if not (before or after):
                continue
            if before and is_same and (path not in named if before.reason else not before.is_recent):
                continue
            if before and before.offset:
                self.secrets.retire(before.offset)
            if after:
                self._set(path, after)
                unsaved.append(path)
            else:
                del self._entries[path]
                self._polled.discard(path)
                self._bulky.discard(path)
            if not (before and before.reason and is_same):
                differences.append(Difference(path, before, after))
        covered = {each.path for each in differences if each.before and not each.before.reason}
        for path in self._choose_copies(unsaved, covered, named):
            if path in covered or not self.is_late():
                self._copy(path)
            else:
                self._entries[path].reason = INTERRUPTED
        return differences, lost_arrivals

    def read(self, path: str, entry: Entry) -> bytes | None:
        """None if git has dropped the content, or it was a secret that a kill took with it."""
        if entry.blob:
            holders = (each for each in self._repositories if path.startswith(os.path.join(each.top, "")))
            found = (repository.read_blob(entry.blob) for repository in holders)
            return next((content for content in found if content is not None), None)
        if entry.offset is None or entry.offset < 0:
            return self.secrets.get(entry.offset or 0)
        return os.pread(self.scratch.copies, entry.size, entry.offset)

    def covers(self, path: str) -> bool:
        return path.startswith(tuple(self.trees))

    def is_in_packages(self, path: str) -> bool:
        return any(
            each.reason == PACKAGES for up in Path(path).parents if (each := self._entries.get(str(up)))
        )

    def close(self) -> None:
        for repository in self._repositories:
            repository.close()
        self._packages.close()
        self.secrets.close()

    def _check_closing(self) -> None:
        if self._closing.is_set():
            raise Closed

    def _with_other_names(self, paths: set[str]) -> Iterator[str]:
        """A folder comes before what it holds.

        Then, for a file that a look at these has found a hard link to, come its names that no watch reports.
        """
        polled = set(self._polled)
        yield from sorted(paths)
        linked = (self._entries.get(path) for path in self._polled - polled)
        if inodes := {entry.inode for entry in linked if entry and not entry.is_folder}:
            yield from [
                path for path, each in self._entries.items() if each.inode in inodes and path not in paths
            ]

    def _take_from_git(self, top: Path, unseen: dict[str, dict[str, bool]]) -> Iterator[str]:
        """Take the files that a repository holds exactly out of `unseen`, and yield its other files."""
        repository = Repository(top, Path(next(iter(self.trees))))
        batches = repository.tracked_files(unseen, MAX_FILE_BYTES)
        first: list[Batch] = []
        room, blobs = self._room_for_repositories, None
        while room >= 0 and (batch := next(batches, None)):
            self._check_closing()
            first.append(batch)
            room -= sum(entry.size + _BYTES_PER_FILE for entry in batch.clean.values())
        with ExitStack() as cleanup:
            if room >= 0:
                self._room_for_repositories = room
            else:
                with suppress(OSError):  # Without git, everything is copied.
                    blobs = cleanup.enter_context(closing(BlobCheck(repository, self.scratch.folder)))
                    self._repositories.insert(0, repository)
            for batch in chain(first, batches):
                self._check_closing()
                yield from (
                    f"{batch.folder}/{name}" for name in chain(batch.others, () if blobs else batch.clean)
                )
                if blobs and batch.clean:
                    blobs.add(batch)
                    self._entries.add_packed(batch.folder, batch.clean)
                    for name in batch.clean:
                        unseen[batch.folder].pop(name, None)
                    for name in batch.linked:
                        self._poll(f"{batch.folder}/{name}")
            for path in blobs.failures(self._check_closing) if blobs else ():
                if self._entries.pop(path, None):
                    folder, _, name = path.rpartition("/")
                    unseen[folder][name] = False
                    yield path

    def _set(self, path: str, entry: Entry) -> None:
        if entry.reason == PACKAGES:
            self._packages.follow(path)
        self._entries[path] = entry

    def _look_at(self, path: str) -> Entry | None:
        try:
            status = os.lstat(path)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return None
            raise PermissionError from error
        entry = Entry(status.st_mode, status.st_uid, status.st_gid, 0, status.st_ino, stamp_of(status))
        if entry.is_folder:
            entry.reason = self._why_skipped(path)
            entry.stamp = self._packages.stamp(path) if entry.reason == PACKAGES else 0
            entry.stamp += 0 if entry.reason else hash((entry.mode, entry.uid, entry.gid))
        elif stat.S_ISREG(entry.mode) or stat.S_ISLNK(entry.mode):
            entry.size = status.st_size
        else:
            entry.reason, entry.stamp = SPECIAL, 0
        is_linked = status.st_nlink > 1 and not entry.is_folder
        if (entry.reason == PACKAGES or is_linked) and self._has_folder(path):
            self._poll(path)
        return entry

    def _poll(self, path: str) -> None:
        if len(self._polled) < _MAX_POLLED:
            self._polled.add(path)

    def _is_unchanged(self, path: str) -> bool:
        with suppress(OSError):
            before, now = self._entries.get(path), self._look_at(path)
            return bool(before and now and before.stamp == now.stamp and not before.is_recent)
        return False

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
        self, candidates: list[str], favoured: Collection[str], named: Collection[str] = ()
    ) -> list[str]:
        """Those within the limits, the most wanted first. Each of the others is given its reason."""
        entries = {path: entry for path in candidates if not (entry := self._entries[path]).reason}
        for path, entry in entries.items():
            entry.group = self._ignored_group(path, entry)
        groups = Counter(entry.group for path, entry in entries.items() if path not in favoured)
        self._bulky.update(group for group, count in groups.items() if group and count > MAX_IGNORED_FILES)
        files = []
        for path, entry in entries.items():
            is_bulky = entry.group in self._bulky and path not in favoured and path not in named
            if is_bulky and not (path.rpartition("/")[2].startswith(".env") and not entry.is_folder):
                entry.reason = BULKY
            elif entry.size > (_MAX_NAMED_BYTES if path in named else MAX_FILE_BYTES):
                entry.reason = TOO_LARGE
            elif not entry.is_folder:
                files.append(path)
        # A flood of small files in one place must not crowd out the project's own.
        places = {path: self._place_of(path) for path in files}
        crowds = Counter(places.values())

        def rank(path: str) -> tuple[object, ...]:
            is_crowded = crowds[places[path]] * _BYTES_PER_FILE * 10 > MAX_COPIED_BYTES
            return path not in named, path not in favoured, is_crowded, entries[path].size

        chosen, total = [], 0
        for path in sorted(files, key=rank):
            total += max(entries[path].size, _BYTES_PER_FILE)
            if total <= MAX_COPIED_BYTES or path in named:
                chosen.append(path)
            else:
                entries[path].reason = TOO_MUCH
        return chosen

    def _place_of(self, path: str) -> str:
        """The folder at the top of the workspace or, for a file there, its suffix."""
        top, is_inside, _ = path[len(self._prefix_of(path)) :].partition("/")
        return top if is_inside else os.path.splitext(top)[1]

    def _ignored_group(self, path: str, entry: Entry) -> str:
        prefix = self._prefix_of(path)
        if prefix not in self._ignore_rules:
            self._ignore_rules[prefix] = IgnoreRules(Path(prefix), self._entries)
        ignored = self._ignore_rules[prefix].ignored_part(path, is_folder=entry.is_folder)
        if ignored != path or entry.is_folder:
            return ignored
        suffix = os.path.splitext(path)[1]
        return f"{prefix}*{suffix}" if suffix else path

    def _copy(self, path: str) -> None:
        self._check_closing()
        self._entries[path] = entry = self._entries[path]  # So that it is written again.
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
            entry.offset = self.secrets.add(path, content)
        else:
            entry.offset = os.lseek(self.scratch.copies, 0, os.SEEK_END)
            append(self.scratch.copies, content)


def read_file(path: str | bytes, max_bytes: int) -> tuple[os.stat_result, bytes]:
    """A file's content, or a link's target. Raises OSError for anything else, and past the limit."""
    if stat.S_ISLNK((status := os.lstat(path)).st_mode):
        return status, os.readlink(os.fsencode(path))
    if stat.S_ISREG(status.st_mode) and status.st_size <= max_bytes:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as file:
            return status, file.read() or b""
    raise OSError(errno.EINVAL, "Not a plain file of a size that can be saved")
