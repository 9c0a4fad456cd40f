"""The project that trust, saved rules and sessions belong to, and the lock that detects another toh."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.storage import PRIVATE, Versioned, acquire_lock, read_document, write_atomically

_VERSION = 1

originals: dict[Path, Path] = {}  # In an attempt's process: the original of each folder that was copied.

SHARED_FOLDER = "Another toh is running in this folder, and may change the same files."


class _Locations(Versioned):
    """Every path at which one repository has been used."""

    paths: list[bytes]


class Project(Struct, frozen=True):
    """A git worktree is the same project as its main checkout, and a renamed repository stays the same."""

    folder: Path  # The working folder.
    main_folder: Path  # The same place in the main checkout.
    former_folders: tuple[Path, ...] = ()  # The same place before the repository was renamed.

    @classmethod
    def of(cls, folder: Path) -> Project:
        if copy := next(filter(folder.is_relative_to, originals), None):
            original = cls.of(originals[copy] / folder.relative_to(copy))
            return cls(folder, original.main_folder, tuple(original.folders))
        if not (root := paths.repository_root(folder)):
            return cls(folder, folder)
        main, inside = paths.main_checkout(root), folder.relative_to(root)
        # A former path that exists again is another project's now.
        former = (path / inside for path in _known_locations(main) if not os.path.lexists(path))
        return cls(folder, main / inside, tuple(former))

    @property
    def folders(self) -> list[Path]:
        """Every folder under whose name something of this project may be stored, its own first."""
        return list(dict.fromkeys((self.folder, self.main_folder, *self.former_folders)))

    def save_location(self) -> None:
        """Note where the repository is, so that it is recognised after a rename."""
        root = paths.repository_root(self.main_folder)
        if root and root not in (known := _known_locations(root)):
            locations = _Locations(_VERSION, [os.fsencode(path) for path in (root, *known)])
            with suppress(TohError, OSError):  # A read-only home must not stop a turn.
                write_atomically(_locations_file(root), msgspec.json.encode(locations), PRIVATE)


def _locations_file(root: Path) -> Path:
    """Named for the inode and change time of `.git/description`, which survive a rename but not a copy."""
    if os.path.islink(root / ".git"):
        raise FileNotFoundError(root)  # It could lead into any other repository.
    status = os.lstat(root / ".git/description")
    return paths.data_dir() / "projects" / f"{status.st_ino}-{status.st_ctime_ns}.json"


def _known_locations(root: Path) -> list[Path]:
    try:
        stored = read_document(_locations_file(root), _Locations, _VERSION)
    except (OSError, ValueError):
        return []
    return [Path(os.fsdecode(path)) for path in stored.paths] if stored else []


def owning_folder(folder: Path) -> Path:
    """The folder whose settings and sessions apply: for a worktree that toh made, the main checkout."""
    return Project.of(folder).main_folder if paths.is_within(folder, paths.worktrees_dir()) else folder


class Presence:
    """Marks a folder as in use, by a shared file lock that the kernel releases however the process ends."""

    def __init__(self, folder: Path) -> None:
        self._file = paths.cache_dir() / f".{paths.name_for(folder)}.lock"
        self._descriptor: int | None = None

    def announce(self) -> bool:
        """Take the lock, and return whether another agent holds it too. Never waits or raises."""
        try:
            if self._descriptor is None:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, PRIVATE)
            is_alone = acquire_lock(self._descriptor, 0)
            fcntl.flock(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return not is_alone

    def close(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                if acquire_lock(self._descriptor, 0):  # No other agent holds the lock.
                    self._file.unlink()
            os.close(self._descriptor)
            self._descriptor = None
