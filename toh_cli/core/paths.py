"""Where things are: toh's own folders, the project's, and the programs that toh runs."""

import hashlib
import os
import pwd
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, wraps
from itertools import chain
from pathlib import Path
from typing import Any

from toh_cli.core.errors import TohError

_FOLDER_VARIABLES = (
    *("TOH_HOME", "HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"),
    *("CLAUDE_CONFIG_DIR", "CODEX_HOME"),
)
WORKTREE_SOURCE = ".source"  # A file beside a project's worktrees, which names the checkout they came from.


def folder_variables() -> tuple[str | None, ...]:
    """The variables that locate toh's and other agents' folders, as a cache key."""
    return tuple(map(os.environ.get, _FOLDER_VARIABLES))


def _cached(find: Callable[[], Path]) -> Callable[[], Path]:
    """Cache a path until one of `folder_variables` changes. Every request and call looks these paths up."""
    for_variables = lru_cache(maxsize=1)(lambda *_: find())
    return wraps(find)(lambda: for_variables(*folder_variables()))


@_cached
def config_dir() -> Path:
    """Settings, and what the user writes by hand."""
    return _home() or _platform_folders().user_config_path


@_cached
def data_dir() -> Path:
    """What cannot be made again: keys, sessions, images and checkpoints."""
    return _home() or _platform_folders().user_data_path


@_cached
def cache_dir() -> Path:
    """What can be deleted at any time."""
    return home / "cache" if (home := _home()) else _platform_folders().user_cache_path


@_cached
def claude_dir() -> Path:
    """Where Claude Code keeps the user's own files."""
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude").expanduser().absolute()


@_cached
def claude_state_file() -> Path:
    """The file that lists the MCP servers which the user has added to Claude Code."""
    return (claude_dir() if os.environ.get("CLAUDE_CONFIG_DIR") else Path.home()) / ".claude.json"


@_cached
def codex_dir() -> Path:
    return Path(os.environ.get("CODEX_HOME") or "~/.codex").expanduser().absolute()


@_cached
def worktrees_dir() -> Path:
    return real_path(data_dir() / "worktrees")


def require_home() -> None:
    """A container or a service can run without `HOME`, and as a user whom the system does not know."""
    if not os.path.isabs(os.environ.get("HOME", "")):
        try:
            os.environ["HOME"] = pwd.getpwuid(os.getuid()).pw_dir
        except KeyError:
            raise TohError("CONFIG", "There is no home folder.", "Set HOME to a full path.") from None


def home_folders() -> list[Path]:
    """`HOME`, and the account's home if that differs. A system folder such as /usr/sbin does not count."""
    homes = [Path.home()]
    with suppress(KeyError):
        homes.append(Path(pwd.getpwuid(os.getuid()).pw_dir))
    system = ("/", "/usr/sbin", "/usr/bin", "/bin", "/sbin", "/tmp")
    return [home for home in dict.fromkeys(homes) if home.is_absolute() and str(home) not in system]


def holds_home(folder: Path) -> bool:
    return folder == folder.parent or any(is_within(real_path(home), folder) for home in home_folders())


def real_path(path: str | Path) -> Path:
    """Where `path` leads once every link is followed, whether or not it exists."""
    return Path(os.path.realpath(path))


def is_within(path: Path, folder: Path) -> bool:
    """As `Path.is_relative_to`, and many times faster."""
    return path.parts[: len(folder.parts)] == folder.parts


def as_typed(name: str) -> str:
    """`name` as a keyboard gives it: with plain spaces, and in Unicode's composed form (NFC)."""
    if name.isascii():
        return name
    from unicodedata import category, normalize

    return "".join(" " if category(char) == "Zs" else char for char in normalize("NFC", name))


def as_on_disk(path: Path) -> Path:
    """`path`, or else the one that differs from it only by Unicode spaces or normal form.

    macOS puts a narrow space in a screenshot's name, which nobody types and models do not copy.
    """
    if (str(path).isascii() and " " not in str(path)) or os.path.lexists(path):
        return path
    found = Path()
    for part in path.parts:
        names = []
        if not os.path.lexists(found / part):
            with suppress(OSError, ValueError):
                names = [name for name in os.listdir(found) if as_typed(name) == as_typed(part)]
        found /= names[0] if len(names) == 1 else part
    return found


def typed_path(name: str, root: Path) -> Path:
    """What the user means by a name in a prompt, which no shell has expanded."""
    return as_on_disk(Path.home() / name[2:] if name.startswith("~/") else root / name)


def _home() -> Path | None:
    home = os.environ.get("TOH_HOME")
    return Path(home).expanduser().absolute() if home else None


def _platform_folders() -> Any:
    from platformdirs import PlatformDirs

    return PlatformDirs("toh")


def attempts_dir() -> Path:
    """The copies that attempts work on."""
    return cache_dir() / "attempts"


@_cached
def settings_file() -> Path:
    return config_dir() / "config.toml"


def working_folder(given: str | Path | None = None) -> Path:
    """The real path of `given`, or of the current directory."""
    try:
        folder = real_path(os.path.expanduser(given or "."))
    except FileNotFoundError:
        raise TohError("USAGE", "The working folder has been deleted.", "Change to another one.") from None
    if not folder.is_dir():
        raise TohError("USAGE", f"{given} is not a folder.", "Check the path.")
    return folder


def identity_of(folder: Path) -> tuple[int, int] | None:
    """The device and inode, which change if the folder is replaced. None if it does not exist."""
    try:
        status = os.stat(folder)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def stamp_of(status: os.stat_result) -> int:
    """A number that changes when the file does, except within one tick of the file system's clock."""
    return hash((status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_mode))


def change_folder(given: str) -> None:
    folder = working_folder(given)
    try:
        os.chdir(folder)
    except OSError as error:
        raise TohError("USAGE", f"Cannot start in {given}: {error.strerror}.", "Check the path.") from error
    os.environ["PWD"] = str(folder)


def name_for(key: Path | str) -> str:
    """A file name that stands for a folder, or for any other text."""
    return hashlib.sha256(os.fsencode(key)).hexdigest()[:16]


def relative_if_inside(path: Path, folder: Path) -> str:
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


def short_path(path: Path, folder: Path | None = None) -> str:
    """`path` for display: relative to `folder` if it is inside, else with `~` for the home folder."""
    if folder and path.is_relative_to(folder):
        return str(path.relative_to(folder))
    return str("~" / path.relative_to(Path.home()) if path.is_relative_to(Path.home()) else path)


def relocated(text: str, moves: Iterable[tuple[Path | str, Path | str]]) -> str:
    """`text` with each old folder replaced by the new one. /app does not match in /apple or src/app."""
    targets = {str(old): str(new) for old, new in moves if str(old).strip("/")}
    names = "|".join(map(re.escape, sorted(targets, key=len, reverse=True)))
    pattern = rf"(?<![\w.~-])(?:{names})(?![\w-]|\.\w)"
    return re.sub(pattern, lambda match: targets[match[0]], text) if targets else text


def follow_git_pointer(file: Path) -> Path | None:
    """The real folder that a worktree's or a submodule's `.git` or `commondir` file names, if it is one."""
    if not os.path.isfile(file):
        return None
    target = os.fsdecode(file.read_bytes()).removeprefix("gitdir:").strip()
    return real_path(file.parent / target) if target and "\0" not in target else None


def repository_root(folder: Path) -> Path | None:
    for parent in chain([folder], folder.parents):
        marker = f"{parent}/.git"  # A file in a worktree or a submodule.
        if os.access(f"{marker}/HEAD", os.F_OK) or os.path.isfile(marker):
            return parent
    return None


def main_checkout(root: Path) -> Path:
    """The main checkout of the worktree `root`. It must list `root`, since anyone can write a pointer."""
    own = follow_git_pointer(root / ".git")
    if own and own.parts[-3:-1] == (".git", "worktrees"):
        listed = follow_git_pointer(own / "gitdir")
        if listed and listed.parent == root:
            return own.parents[2]
    # Git keeps no pointer back to a submodule, or to a checkout whose repository is elsewhere.
    if own and root.parent.parent == worktrees_dir():
        return follow_git_pointer(root.with_name(WORKTREE_SOURCE)) or root
    return root


def up_to_repository_root(folder: Path) -> list[Path]:
    """`folder`, then its parents as far as the top of its repository, if it is in one."""
    top = repository_root(folder) or folder
    return [folder, *folder.parents[: len(folder.parts) - len(top.parts)]]


def toh_folder(root: Path) -> Path:
    """The nearest `.toh` from `root` up to the top of its repository, or else where a new one belongs."""
    candidates = [folder / ".toh" for folder in up_to_repository_root(root)]
    # An empty one does not count: an earlier release could leave one in the working folder.
    return next((each for each in candidates if each.is_dir() and any(each.glob("*"))), candidates[-1])


def trusted_path(root: Path) -> str:
    """PATH without the folders of the workspace, such as `.venv/bin`, where the model can put a program."""

    def is_outside(folder: str) -> bool:
        return not any(is_within(each, root) for each in (Path(folder), real_path(folder)))

    folders = (each for each in os.get_exec_path() if os.path.isabs(each) and is_outside(each))
    return os.pathsep.join(folders) or os.defpath


def find_program(name: str, root: Path) -> str | None:
    """For a program that runs without asking, while the model works in `root`."""
    from shutil import which

    return which(name, path=trusted_path(root))


def chosen_editor() -> str | None:
    return os.environ.get("VISUAL") or os.environ.get("EDITOR")


def editor_command(file: Path) -> list[str]:
    """Through the shell, as git does it, so that `code --wait` works. The file's name stays an argument."""
    return ["/bin/sh", "-c", f'{chosen_editor() or "vi"} "$1"', "sh", str(file)]
