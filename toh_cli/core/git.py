"""How git is started without the user's approval, and what toh asks of it."""

import os
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.paths import trusted_path

# Without these, git could run a program that came with a clone, or that a model wrote.
_SAFE_SETTINGS = (
    "core.fsmonitor=",  # Before git 2.35, "false" would be run as a program.
    f"core.hooksPath={os.devnull}",
    "safe.bareRepository=explicit",
)
_QUERY_TIMEOUT = 20
_LARGE_INDEX_BYTES = 400_000  # About 4,000 files, which git checks in 10 ms.


def reading_environment(root: Path, inherited: Mapping[str, str]) -> dict[str, str]:
    """For a program that nobody approved. Git runs nothing from `root`, and neither locks nor fetches."""
    # The variable by which `git -c` reaches its children. It outranks GIT_CONFIG_COUNT, which needs git 2.31.
    settings = [inherited.get("GIT_CONFIG_PARAMETERS", ""), *(f"'{each}'" for each in _SAFE_SETTINGS)]
    return {
        **inherited,
        "PATH": trusted_path(root),
        "GIT_CONFIG_PARAMETERS": " ".join(filter(None, settings)),
        "GIT_OPTIONAL_LOCKS": "0",
        "GIT_ALLOW_PROTOCOL": "",  # A partial clone would fetch what it lacks.
    }


def git_environment(root: Path, inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    """For toh's own git calls. Variables such as GIT_DIR are dropped: they could name another repository."""
    names = (name for name in inherited if not name.startswith("GIT_") or name.startswith("GIT_CONFIG_"))
    return reading_environment(root, {name: inherited[name] for name in names})


def git_folders(root: Path) -> list[Path]:
    """The git folder of the checkout around `root`, and the common folder that all its worktrees share."""
    marker = (paths.repository_root(root) or root) / ".git"
    own = paths.follow_git_pointer(marker) or paths.real_path(marker)
    return [own, paths.follow_git_pointer(own / "commondir") or own]


def is_large_repository(folder: Path) -> bool:
    with suppress(OSError):
        return os.path.getsize(git_folders(folder)[0] / "index") > _LARGE_INDEX_BYTES
    return False


def require_repository(folder: Path, purpose: str) -> Path:
    """The top of the repository that `folder` is in."""
    if top := paths.repository_root(folder):
        run_git(top, "rev-parse", "--git-dir")  # Git may be missing, or refuse another user's repository.
        return top
    raise TohError("USAGE", f"{purpose} needs a git repository, and {folder} is in none.", "Run `git init`.")


def run_git(top: Path, *arguments: str | Path, stdin: bytes = b"", **options: Any) -> bytes:
    """What git prints. If it fails, the error has its message. `options` are for `subprocess.run`."""
    environment = git_environment(top) | {"GIT_TERMINAL_PROMPT": "0"}
    del environment["GIT_ALLOW_PROTOCOL"]  # The user asked for this, so a partial clone may fetch.
    command = ["git", "-c", "core.quotePath=false", *arguments]
    try:
        done = subprocess.run(command, cwd=top, env=environment, input=stdin, capture_output=True, **options)
    except FileNotFoundError as error:
        raise TohError("USAGE", f"Cannot run git: {error.filename} was not found.", "Install git.") from None
    if done.returncode:
        message = done.stderr.decode(errors="replace").strip().rpartition("fatal: ")[2]
        raise TohError("USAGE", f"git {arguments[0]} failed: {message}", "Put that right, and try again.")
    return bytes(done.stdout)


def try_git(top: Path, *arguments: str | Path, stdin: bytes = b"", **options: Any) -> bytes | None:
    """What git prints, or None if it fails."""
    try:
        return run_git(top, *arguments, stdin=stdin, **options)
    except TohError:
        return None


def query_git(folder: Path, root: Path, *arguments: str, lines: Iterable[bytes] = ()) -> bytes:
    """What git's plumbing printed, even if it then failed. `root` is the workspace, and `lines` the input."""
    try:
        return subprocess.run(
            ["git", *arguments],
            input=b"".join(line + b"\n" for line in lines),
            capture_output=True,
            cwd=folder,
            env=git_environment(root),
            timeout=_QUERY_TIMEOUT,
            start_new_session=True,
        ).stdout
    except subprocess.TimeoutExpired as error:
        return error.stdout or b""
    except OSError:
        return b""


def tracked_files(folder: Path, root: Path, places: Iterable[Path]) -> list[str]:
    """The absolute paths that git tracks in `places`, or in all of `folder` if `places` is empty."""
    names = query_git(folder, root, "--literal-pathspecs", "ls-files", "-z", "--", *map(str, places))
    return [os.path.join(folder, name) for name in split_paths(names)]


def split_paths(output: bytes | None) -> list[str]:
    """The names that git has printed with `-z`."""
    return os.fsdecode(output or b"").split("\0")[:-1]
