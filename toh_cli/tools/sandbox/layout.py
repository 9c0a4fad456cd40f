"""Works out, for one command, which places it may change, read, or not see."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import filterfalse, islice
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from toh_cli.core.file_tree import SKIPPED_NAMES
from toh_cli.core.git import git_folders
from toh_cli.core.paths import is_within, real_path
from toh_cli.tools.permissions.paths import (
    AMBIGUOUS_NAME,
    SECRET_FOLDERS,
    PathPolicy,
    is_secret_name,
    links_to,
)
from toh_cli.tools.temp_folder import IS_MOUNTED, TMP, name_in_tmp
from toh_cli.tools.visibility import Visibility

# What is hidden is not there at all. What is blocked is there, and opening it fails.
Access = Literal["write", "read", "hidden", "blocked"]

_MAX_OUTSIDE_FOLDERS = 2000  # Of those that skills and rules show. Each command waits for their search.
_MAX_PLACES = 2000  # Bubblewrap takes 9,000 arguments.


class NoSandbox(Exception):
    """Commands cannot be confined here. The message says why, and what would help."""


class Identity(NamedTuple):
    """Of one version of a file. A move keeps it."""

    inode: int = 0
    written: int = 0
    size: int = 0


def file_identity(path: Path) -> Identity:
    try:
        status = os.stat(path)
    except OSError:
        return Identity()
    return Identity(status.st_ino, status.st_mtime_ns, status.st_size)


class Snapshot(Struct, frozen=True):
    """What the sandbox guards, at one moment."""

    secret_files: dict[Path, Identity]
    protected: dict[Path, int]  # Each `.git`, `.toh` and the like, with its inode.
    denied_edits: set[Path]
    denied_reads: set[Path]
    links: dict[Path, str]  # Those of the agents' files that are links.


class Layout(Struct):
    temp: Path  # Its parent is toh's own, and out of a command's reach.
    is_writable: bool
    places: dict[Path, Access] = {}  # Real paths that exist. A deeper one overrides those around it.
    links: dict[Path, str] = {}  # The links on the way to those, with their targets.
    withheld: list[Path] = []  # The secret files among those that are blocked.

    def access(self, path: Path) -> Access:
        return next(filter(None, map(self.places.get, _with_parents(path))), "hidden")

    def outermost_first(self) -> list[tuple[Path, Access]]:
        return sorted(self.places.items(), key=lambda place: len(place[0].parts))

    def show(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if self.access(path) not in ("read", "write") and os.path.exists(path):
                self.places[path] = "read"

    def keep_from_change(self, paths: Iterable[Path]) -> None:
        writable = [path for path, access in self.places.items() if access == "write"]
        for path in filter(os.path.exists, paths):
            inside = (each for each in writable if is_within(each, path))
            self.places |= {each: "read" for each in (path, *inside) if self.access(each) == "write"}

    def block(self, paths: Iterable[Path]) -> None:
        """With all that is shown inside them."""
        for path in filter(os.path.exists, paths):
            inside = [each for each in self.places if is_within(each, path)] if os.path.isdir(path) else []
            if inside or self.access(path) != "hidden":
                for each in inside:
                    del self.places[each]
                self.places[path] = "blocked"

    def pin(self, paths: Iterable[Path]) -> None:
        """A place cannot be renamed. Renaming a folder would move what is guarded in it out of the way."""
        for path in filter(os.path.exists, paths):
            self.places |= {each: "write" for each in _with_parents(path)[1:] if self.access(each) == "write"}


@lru_cache(maxsize=1024)
def _with_parents(path: Path) -> tuple[Path, ...]:
    """Each command asks about the same paths, and making them is most of the time that planning takes."""
    return (path, *path.parents)


def plan_layout(
    policy: PathPolicy,
    now: Snapshot,
    allowed: Sequence[Path],
    withheld: Sequence[Path],
    new_repositories: Collection[int],
    *,
    is_writable: bool,
) -> Layout:
    """`allowed` is what rules let commands read. Each step overrides those before it."""
    _check_workspace(policy)
    allowed = (*policy.readable, *allowed)
    places, links, foreign_secrets = places_outside(policy.visibility)
    links = links | _link_targets(link for file in now.secret_files for link in policy.secret_links(file))
    layout = Layout(policy.temp.path, is_writable, dict(places), links)
    layout.show((*policy.tops, *allowed, *_git_folders(policy)))
    shared = filter(_is_plain, (TMP / name for name in tuple(policy.temp.shared)))
    layout.places |= dict.fromkeys((*policy.roots, *shared), "write" if is_writable else "read")
    guarded = list(filter(os.path.exists, dict.fromkeys(policy.protected_places())))
    layout.keep_from_change(
        path for path in (*now.protected, *guarded) if file_identity(path).inode not in new_repositories
    )
    for path in (*policy.private, *foreign_secrets):
        if layout.access(path) != "hidden" and os.path.exists(path):
            layout.places[path] = "hidden" if path.is_dir() else "blocked"
            guarded.append(path)
    layout.show(allowed)
    # A folder that is shown can hold secret files too, as a skill can have its `.env`.
    outside = _secret_files_in(filterfalse(policy.is_in_project, allowed), _MAX_OUTSIDE_FOLDERS)
    layout.withheld = [
        *withheld,
        *(file for file in outside if not (file in allowed or policy.is_in_project(file))),
    ]
    layout.places |= dict.fromkeys(layout.withheld, "blocked")
    layout.keep_from_change(now.denied_edits)
    layout.block((*now.denied_reads, *_outside_sockets(policy)))
    layout.pin(filter(policy.is_in_workspace, (*guarded, *now.denied_edits, *now.denied_reads)))
    # Around a place in /tmp a command must not write to the temp folder, and think it the real thing.
    for name in set(map(name_in_tmp, (*layout.places, *layout.links))) - {""} if IS_MOUNTED else ():
        policy.temp.mounted.add(name)
        if TMP not in layout.places and TMP / name not in layout.links:
            layout.places.setdefault(TMP / name, "hidden")
    if len(layout.places) > _MAX_PLACES:
        raise NoSandbox(f"the workspace has over {_MAX_PLACES:,} secret or denied files to close")
    return layout


def _check_workspace(policy: PathPolicy) -> None:
    for root in policy.roots:
        if link := next((name for name in (".git", ".toh") if (root / name).is_symlink()), None):
            raise NoSandbox(f"{link} is a symbolic link, which the sandbox cannot keep from being replaced")
    if policy.root in policy.private:
        raise NoSandbox("the workspace is a folder that the sandbox hides")
    for folder in filter(policy.is_in_workspace, policy.own_folders):  # Or a command could create it.
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)


@lru_cache(maxsize=1)
def places_outside(visibility: Visibility) -> tuple[dict[Path, Access], dict[Path, str], list[Path]]:
    """The places and links outside the repository, and the files to close in those."""
    places: dict[Path, Access] = dict.fromkeys(visibility.places, "read")
    places |= dict.fromkeys(filter(os.path.isdir, visibility.hidden), "hidden")
    links = _link_targets((*visibility.named, Path.home()))
    return places, links, [*visibility.profiles, *_secret_files_in(visibility.pointed_at)]


def _link_targets(reached: Iterable[Path]) -> dict[Path, str]:
    """The links on the way to these paths."""
    return {link: os.readlink(link) for path in reached for link in links_to(path)}


def _secret_files_in(folders: Iterable[Path], subfolders: int = 0) -> list[Path]:
    """For what is shown outside the project. So many `subfolders` are searched too, the nearest first.

    A certificate is left, since it is as likely to be what a folder is shown for.
    """
    found, pending = [], list(map(str, folders))
    for folder in islice(pending, len(pending) + subfolders):
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                name, is_folder = entry.name, entry.is_dir(follow_symlinks=False)
                if name in SECRET_FOLDERS if is_folder else is_secret_name(name):
                    is_left = name.endswith(".pem") or re.fullmatch(AMBIGUOUS_NAME, name)
                    found += [] if is_left else [Path(entry.path)]
                elif is_folder and name not in SKIPPED_NAMES:
                    pending.append(entry.path)
    return list(filter(_is_plain, found))


def _git_folders(policy: PathPolicy) -> Iterator[Path]:
    """A worktree's are outside it, and a clone can borrow its objects. A pointer could name any folder."""
    for folder in {folder for root in policy.roots for folder in git_folders(root)}:
        if os.path.isfile(folder / "HEAD") and not policy.is_secret(folder):
            yield folder
            with suppress(OSError):
                for line in (folder / "objects/info/alternates").read_text(errors="replace").splitlines():
                    if (objects := real_path(folder / "objects" / line)).name == "objects":
                        yield objects


def _is_plain(path: Path) -> bool:
    return not path.is_symlink() and (path.is_file() or path.is_dir())


def _outside_sockets(policy: PathPolicy) -> Iterator[Path]:
    """A read-only mount does not keep a command from connecting to a socket, and through it from leaving.

    The sandbox has its own network namespace, so the sockets of its commands are not in this list.
    """
    try:
        lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()[1:]
    except OSError:
        return
    for name in {fields[7] for line in lines if len(fields := line.split(maxsplit=7)) > 7}:
        # The list does not say which folder a relative name starts from.
        for folder in (policy.repository, *policy.roots) if name[0] not in "/@" else [Path("/")]:
            with suppress(OSError):
                if (folder / name).is_socket():
                    yield real_path(folder / name)
