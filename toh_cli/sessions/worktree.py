"""`--worktree`: a checkout of the branch toh/NAME, which is removed again unless it holds work.

Each is in toh's data folder. A file beside it is locked while toh or its git uses it, and outlasts a kill.
"""

from __future__ import annotations

import fcntl
import filecmp
import os
import re
import shlex
import shutil
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.events import WorktreeInfo
from toh_cli.core.file_tree import CACHE_FOLDERS
from toh_cli.core.git import git_folders, require_repository, run_git, split_paths, try_git
from toh_cli.core.project import Project
from toh_cli.core.storage import (
    LOCK_TIMEOUT,
    acquire_lock,
    lock_error,
    locked,
    read_small_text,
    write_atomically,
)

_NAME = r"(?a)\w[\w.-]{0,63}(/\w[\w.-]{0,63}){0,2}"
_INCLUDE_FILE = ".worktreeinclude"
# The user's own set-up for a project, which git is usually told to ignore.
_ALWAYS_INCLUDED = (".toh/", ".claude/", ".codex/", ".agents/", ".mcp.json", "AGENTS.md", "CLAUDE*.md")
_CACHES = CACHE_FOLDERS | {".hypothesis", ".DS_Store"}
_LOCK = ".lock"  # No branch can end in this.
_DISPOSABLE = b"disposable"  # In the lock file while the checkout is being made or removed.


class Worktree:
    """Its methods wait for git and for other tohs."""

    def __init__(self, main: Path, path: Path) -> None:
        self.name = path.name.replace("+", "/")
        self.path = self.folder = path  # The top, and the working folder in it.
        self._main = main
        self._lock_file = path.with_name(path.name + _LOCK)
        self._lock: int | None = None

    @property
    def branch(self) -> str:
        return f"toh/{self.name}"

    @property
    def info(self) -> WorktreeInfo:
        return WorktreeInfo(str(self.path), self.branch)

    @classmethod
    def open(cls, folder: Path, name: str) -> Worktree:
        """Make it from the commit that `folder` is on, or go back to it."""
        if not re.fullmatch(_NAME, name) or re.search(r"\.\.|(\.|\.lock)(/|$)", name):
            hint = "Use letters, digits, `-`, `_` and `/`, as in fix-login."
            raise TohError("USAGE", f"A worktree cannot be named {name!r}.", hint)
        top = require_repository(folder, "A worktree")
        project = Project.of(top)
        worktree = cls(project.main_folder, _home_of(project) / name.replace("/", "+"))
        worktree.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with locked(worktree.path.parent):
            project.save_location()
            source = worktree.path.with_name(paths.WORKTREE_SOURCE)
            write_atomically(source, bytes(project.main_folder), sync=False)
            worktree._lock = os.open(worktree._lock_file, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                worktree._prepare(top)
            except BaseException:
                worktree._release()
                raise
        worktree.folder = worktree.path / folder.relative_to(top)
        worktree.folder.mkdir(parents=True, exist_ok=True)  # git has no empty folders.
        return worktree

    def close(self, *, keep: bool = False) -> str:
        """Remove it unless it holds work, or another toh uses it. Returns what to tell the user."""
        with locked(self.path.parent):
            return "" if self._lock is None else self._release(keep=keep)

    def _prepare(self, source: Path) -> None:
        assert self._lock is not None
        if self._lock_file.read_bytes() == _DISPOSABLE:
            if not acquire_lock(self._lock, LOCK_TIMEOUT):  # A killed toh's git may still be at work.
                raise lock_error(self.path)
            self._remove()
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        if self.path.is_dir():
            try_git(self._main, "worktree", "repair", self.path)  # The repository may have been renamed.
            return
        if not try_git(source, "rev-parse", "--verify", "HEAD"):
            raise TohError("USAGE", "A worktree starts from a commit, and there is none.", "Commit first.")
        self._lock_file.write_bytes(_DISPOSABLE)
        try_git(self._main, "worktree", "remove", self.path)  # git remembers one that was deleted by hand.
        exists = try_git(source, "rev-parse", "--verify", f"refs/heads/{self.branch}")
        target = (self.path, self.branch) if exists else ("-b", self.branch, self.path)
        run_git(source, "worktree", "add", "--quiet", *target, pass_fds=[self._lock])
        self._copy_included(source)
        self._lock_file.write_bytes(b"")

    def _copy_included(self, source: Path) -> None:
        for parent, names in groupby(_included_files(source), os.path.dirname):
            if (folder := self.path / parent).resolve() != folder:
                continue
            folder.mkdir(parents=True, exist_ok=True)
            for name in names:
                if os.path.lexists(copy := f"{self.path}/{name}"):
                    continue
                if os.path.islink(original := f"{source}/{name}"):  # It must not lead back to the source.
                    os.symlink(paths.relocated(os.readlink(original), [(source, self.path)]), copy)
                else:
                    shutil.copy2(original, copy)

    def _release(self, *, keep: bool = False) -> str:
        assert self._lock is not None
        try:
            if not acquire_lock(self._lock, 0):
                return ""
            is_disposable = self._lock_file.read_bytes() == _DISPOSABLE or not self.path.is_dir()
            advice = "" if is_disposable else self._advice()
            if not (advice or keep):
                self._lock_file.write_bytes(_DISPOSABLE)
                self._remove()
            self._lock_file.unlink()
            return advice
        finally:
            os.close(self._lock)
            self._lock = None

    def _remove(self) -> None:
        assert self._lock is not None
        shutil.rmtree(self.path, ignore_errors=True)
        try_git(self._main, "worktree", "remove", "--force", "--force", self.path, pass_fds=[self._lock])
        with suppress(OSError):  # A git that was killed with toh has left it.
            (git_folders(self._main)[1] / f"refs/heads/{self.branch}{_LOCK}").unlink()
        if not self._has_own_commits():
            # If it were killed with toh, it would leave all the repository's references locked.
            try_git(self._main, "branch", "-D", self.branch, pass_fds=[self._lock], start_new_session=True)

    def _advice(self) -> str:
        """What to do with the work that it holds. Empty only if it is certain that it holds none."""
        where, merge = f"The worktree {self.path}", f"git merge {self.branch}"
        try:
            head, *changes = split_paths(
                run_git(self.path, "status", "-z", "--branch", "--untracked-files", "--ignore-submodules")
            )
            if head.partition("...")[0] != f"## {self.branch}":
                return f"{where} is kept, since it is no longer on the branch {self.branch}."
            if changes:
                git = f"git -C {shlex.quote(str(self.path))}"
                return f"{where} has changes. To merge them:\n  {git} add -A\n  {git} commit\n  {merge}"
            if self._has_own_commits():
                return f"{where} has new commits. To merge them:\n  {merge}"
            if name := self._file_outside_git():
                remove = f"git worktree remove --force {shlex.quote(str(self.path))}"
                return f"{where} is kept, since git does not have {name}. To remove it:\n  {remove}"
        except (TohError, OSError) as error:
            return f"{where} is kept, since it could not be checked for work. {error}"
        return ""

    def _has_own_commits(self) -> bool:
        others = ("--exclude=toh/*", "--branches", "HEAD")
        return (
            try_git(self._main, "rev-list", "-1", f"refs/heads/{self.branch}", "--not", *others, "--") != b""
        )

    def _file_outside_git(self) -> str | None:
        """A file that `git status` passes over, and that is neither a cache nor in the main checkout too."""
        ignored = run_git(self.path, "ls-files", "-z", "--others", "--ignored", "--exclude-standard")
        index = run_git(self.path, "ls-files", "-z", "-v", "--stage")
        entries = [each.split("\t", 1) for each in split_paths(index)]
        # Those with another tag are marked assume-unchanged or skip-worktree.
        marked = (name for tag, name in entries if tag[0] != "H" and os.path.lexists(self.path / name))
        for name in (*split_paths(ignored), *marked):
            is_cache = not _CACHES.isdisjoint(name.split("/"))
            if not (is_cache or self._is_copy(name)):
                return name
        submodules = (name for tag, name in entries if " 160000 " in tag)
        return next((name for name in submodules if any((self.path / name).glob("*"))), None)

    def _is_copy(self, name: str) -> bool:
        own, original = self.path / name, self._main / name
        if own.is_symlink() and original.is_symlink():
            return paths.relocated(os.readlink(own), [(self.path, self._main)]) == os.readlink(original)
        return not own.is_symlink() and own.is_file() and original.is_file() and filecmp.cmp(own, original)


def list_worktrees(folder: Path) -> list[str]:
    """The names of the project's worktrees."""
    project = Project.of(require_repository(folder, "A worktree"))
    return sorted(Worktree(project.main_folder, each).name for each in _home_of(project).glob("*/"))


def remove_abandoned_worktrees() -> None:
    """Those that a killed toh has left, if they hold no work."""
    for lock_file in paths.worktrees_dir().glob(f"*/*{_LOCK}"):
        path = lock_file.with_suffix("")
        with suppress(TohError, OSError), lock_file.open("rb") as lock:
            if acquire_lock(lock.fileno(), 0) and (main := Project.of(path).main_folder) != path:
                fcntl.flock(lock, fcntl.LOCK_UN)
                worktree = Worktree(main, path)
                worktree._lock = os.dup(lock.fileno())
                worktree.close()


def _home_of(project: Project) -> Path:
    """The folder of a project's worktrees. It keeps its name when the repository is renamed."""
    homes = [
        paths.worktrees_dir() / f"{folder.name}-{paths.name_for(folder)[:8]}"
        for folder in (project.main_folder, *project.former_folders)
    ]
    return next(filter(Path.is_dir, homes), homes[0])


def _included_files(top: Path) -> list[str]:
    """The ignored files that `.worktreeinclude` lists, in the syntax of `.gitignore`."""
    if "\0" in (text := read_small_text(top / _INCLUDE_FILE)):
        raise TohError("CONFIG", f"{top / _INCLUDE_FILE} is not UTF-8 text.", "Save it as UTF-8.")
    lines = [line.rstrip(" ") for line in text.splitlines() if not line.startswith("#")]
    patterns = [f"--exclude={pattern}" for pattern in (*lines, *_ALWAYS_INCLUDED) if pattern]
    listed = run_git(top, "ls-files", "-z", "--others", "--ignored", *patterns)
    ignored = split_paths(try_git(top, "check-ignore", "-z", "--stdin", stdin=listed))
    return [name for name in ignored if not name.endswith("/")]  # With a slash it is another repository.
