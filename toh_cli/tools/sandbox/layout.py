"""Works out, for one command, which places it may change, read, or not see."""

import os
import re
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Literal

from msgspec import Struct

from toh_cli.core import paths
from toh_cli.core.file_tree import SKIPPED_NAMES
from toh_cli.core.git import git_folders
from toh_cli.core.paths import is_within, real_path
from toh_cli.core.text import one_line
from toh_cli.tools.permissions.paths import (
    SECRET_FOLDERS,
    SOURCE_CODE,
    PathPolicy,
    is_secret_name,
    links_to,
)
from toh_cli.tools.process import Launch
from toh_cli.tools.temp_folder import IS_MOUNTED, TMP, name_in_tmp
from toh_cli.tools.visibility import Visibility

_PROBE_TIMEOUT = 10

# What is hidden is not there at all. What is blocked is there, and opening it fails.
Access = Literal["write", "read", "hidden", "blocked"]

_MAX_PLACES = 2000  # Bubblewrap takes 9,000 arguments.


class NoSandbox(Exception):
    """Commands cannot be confined here. The message says why, and what would help."""


class Layout(Struct):
    temp: Path  # Its parent is toh's own, and out of a command's reach.
    is_writable: bool
    places: dict[Path, Access] = {}  # Real paths that exist. A deeper one overrides those around it.
    links: dict[Path, str] = {}  # The links on the way to those, with their targets.

    def access(self, path: Path) -> Access:
        return next((self.places[each] for each in _with_parents(path) if each in self.places), "hidden")

    def outermost_first(self) -> list[tuple[Path, Access]]:
        return sorted(self.places.items(), key=lambda place: len(place[0].parts))


@lru_cache(maxsize=1024)
def _with_parents(path: Path) -> tuple[Path, ...]:
    """Each command asks about the same paths, and making them is most of the time that planning takes."""
    return (path, *path.parents)


class Backend(ABC):
    name: str
    remedy: str  # What to do when it is installed and does not start.
    shares_network = True  # Whether a command can reach the server of a job.

    @abstractmethod
    def confine(self, launch: Launch, layout: Layout, *, background: bool) -> None:
        """Change `launch` so that it runs inside the sandbox."""

    def close(self) -> None:  # noqa: B027 - Most have nothing to end.
        pass


def probe_failure(arguments: Sequence[str], pass_fds: Sequence[int] = ()) -> str:
    """Why a program that should do nothing and succeed does not; empty if it does."""
    try:
        trial = subprocess.run(
            arguments,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            pass_fds=pass_fds,
            env={},
            timeout=_PROBE_TIMEOUT,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return one_line(str(error), 200)
    if not trial.returncode:
        return ""
    return one_line(trial.stderr.decode(errors="replace"), 200) or f"exit code {trial.returncode}"


def plan_layout(
    policy: PathPolicy,
    *,
    is_writable: bool,
    allowed: Sequence[Path],
    read_only: Iterable[Path],
    withheld: Iterable[Path],
    denied_edits: Collection[Path],
    denied_reads: Collection[Path],
) -> Layout:
    """`allowed` are the user's skills, saved output, and what rules let commands read."""
    _check_workspace(policy)
    places, links, foreign_secrets = places_outside(policy.visibility)
    layout = Layout(policy.temp.path, is_writable, dict(places), dict(links))
    for path in (*policy.tops, *allowed, *_git_folders(policy)):
        _show(layout, path)
    shared = (TMP / name for name in tuple(policy.temp.shared))
    for path in (*policy.roots, *(path for path in shared if _is_plain(path))):
        layout.places[path] = "write" if is_writable else "read"
    _keep_from_change(layout, read_only)
    private = [*policy.private, *foreign_secrets]
    for path in private:
        if os.path.exists(path) and layout.access(path) != "hidden":
            layout.places[path] = "hidden" if path.is_dir() else "blocked"
    for path in allowed:
        _show(layout, path)
    for path in withheld:
        layout.places[path] = "blocked"
    _keep_from_change(layout, denied_edits)
    for path in denied_reads:
        _block(layout, path)
    _block_outside_sockets(layout, policy)
    _pin_parents(layout, (*policy.protected_places(), *private, *denied_edits, *denied_reads), policy)
    if IS_MOUNTED:
        _separate_from_temp(layout, policy)
    if len(layout.places) > _MAX_PLACES:
        raise NoSandbox(f"the workspace has over {_MAX_PLACES:,} secret or denied files to close")
    return layout


def _check_workspace(policy: PathPolicy) -> None:
    for root in policy.roots:
        if link := next((name for name in (".git", ".toh") if (root / name).is_symlink()), None):
            raise NoSandbox(f"{link} is a symbolic link, which the sandbox cannot keep from being replaced")
    if policy.root in policy.private:
        raise NoSandbox("the workspace is a folder that the sandbox hides")
    for folder in map(real_path, (paths.config_dir(), paths.data_dir(), paths.cache_dir())):
        if policy.is_in_workspace(folder):  # Or a command could be the one to create it.
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)


@lru_cache(maxsize=1)
def places_outside(visibility: Visibility) -> tuple[dict[Path, Access], dict[Path, str], list[Path]]:
    """The places and links outside the repository, and the files to close in those."""
    places: dict[Path, Access] = dict.fromkeys(visibility.places, "read")
    places |= dict.fromkeys(filter(os.path.isdir, visibility.homes), "hidden")
    links = link_targets((*visibility.named, Path.home()))
    return places, links, [*visibility.profiles, *secret_files_in(visibility.pointed_at)]


def link_targets(reached: Iterable[Path]) -> dict[Path, str]:
    """The links on the way to these paths."""
    return {link: os.readlink(link) for path in reached for link in links_to(path)}


def secret_files_in(folders: Iterable[Path], subfolders: int = 0) -> list[Path]:
    """For what is shown outside the project. So many `subfolders` are searched too, the nearest first.

    A certificate is left, since it is as likely to be what a folder is shown for.
    """
    found, pending = [], list(map(str, folders))
    for folder in islice(pending, len(pending) + subfolders):
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                name, is_folder = entry.name, entry.is_dir(follow_symlinks=False)
                if name in SECRET_FOLDERS if is_folder else is_secret_name(name):
                    is_left = name.endswith(".pem") or re.fullmatch(SOURCE_CODE, name)
                    found += [] if is_left else [Path(entry.path)]
                elif is_folder and name not in SKIPPED_NAMES:
                    pending.append(entry.path)
    return list(filter(_is_plain, found))


def _git_folders(policy: PathPolicy) -> Iterator[Path]:
    """A worktree's are outside it, and a clone can borrow its objects. A pointer could name any folder."""
    for folder in (folder for root in policy.roots for folder in git_folders(root)):
        if os.path.isfile(folder / "HEAD") and not policy.is_secret(folder):
            yield folder
            with suppress(OSError):
                for line in (folder / "objects/info/alternates").read_text(errors="replace").splitlines():
                    if (objects := real_path(folder / "objects" / line)).name == "objects":
                        yield objects


def _is_plain(path: Path) -> bool:
    return not path.is_symlink() and (path.is_file() or path.is_dir())


def _show(layout: Layout, path: Path) -> None:
    if os.path.exists(path) and layout.access(path) not in ("read", "write"):
        layout.places[path] = "read"


def _keep_from_change(layout: Layout, kept: Iterable[Path]) -> None:
    writable = [path for path, access in layout.places.items() if access == "write"]
    for path in filter(os.path.exists, kept):
        inside = (each for each in writable if is_within(each, path))
        layout.places |= {each: "read" for each in (path, *inside) if layout.access(each) == "write"}


def _block(layout: Layout, path: Path) -> None:
    inside = [each for each in layout.places if is_within(each, path)] if os.path.isdir(path) else []
    if os.path.exists(path) and (inside or layout.access(path) != "hidden"):
        for each in inside:
            del layout.places[each]
        layout.places[path] = "blocked"


def _block_outside_sockets(layout: Layout, policy: PathPolicy) -> None:
    """A read-only mount does not keep a command from connecting to a socket, and through it from leaving.

    The sandbox has its own network namespace, so the sockets of its commands are not in this list.
    """
    try:
        lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()[1:]
    except OSError:
        return
    names = {fields[7] for line in lines if len(fields := line.split(maxsplit=7)) > 7}
    for name in names:
        # The list does not say which folder a relative name starts from.
        for folder in (policy.repository, *policy.roots) if name[0] not in "/@" else [Path("/")]:
            with suppress(OSError):
                if (path := folder / name).is_socket() and layout.access(real_path(path)) != "hidden":
                    layout.places[real_path(path)] = "blocked"


def _pin_parents(layout: Layout, guarded: Iterable[Path], policy: PathPolicy) -> None:
    """A place cannot be renamed. Renaming a folder would move what is guarded in it out of the way."""
    for path in guarded:
        if policy.is_in_workspace(path) and os.path.exists(path):
            layout.places |= {each: "write" for each in path.parents if layout.access(each) == "write"}


def _separate_from_temp(layout: Layout, policy: PathPolicy) -> None:
    """Around a place in /tmp a command must not write to the temp folder, and think it the real thing."""
    for name in set(map(name_in_tmp, (*layout.places, *layout.links))) - {""}:
        policy.temp.mounted.add(name)
        if TMP not in layout.places and TMP / name not in layout.links:
            layout.places.setdefault(TMP / name, "hidden")
