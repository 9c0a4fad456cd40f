"""The folder that the tools work in, and what they keep between calls."""

from __future__ import annotations

import asyncio
import os
import re
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from toh_cli.core.paths import (
    find_program,
    is_within,
    real_path,
    relative_if_inside,
    repository_root,
    worktrees_dir,
)
from toh_cli.core.project import Project, originals
from toh_cli.core.secrets import Redactor
from toh_cli.core.text import well_formed
from toh_cli.tools.jobs import Job, Jobs
from toh_cli.tools.output import SavedOutputs
from toh_cli.tools.permissions.paths import GuardedFiles, PathPolicy
from toh_cli.tools.process import Watchdog
from toh_cli.tools.temp_folder import TempFolder

if TYPE_CHECKING:
    from toh_cli.core.file_tree import FileTree
    from toh_cli.tools.masking import ResultRedactor
    from toh_cli.tools.permissions import Permissions
    from toh_cli.tools.sandbox.confinement import Sandbox

_NON_INTERACTIVE = {
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR"), "false"),
    **dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER"), "cat"),
    "GIT_MERGE_AUTOEDIT": "no",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "false",
    "GCM_INTERACTIVE": "never",
    "SSH_ASKPASS_REQUIRE": "never",
    "DEBIAN_FRONTEND": "noninteractive",
    "PIP_NO_INPUT": "1",
    "PYTHONUNBUFFERED": "1",
    "TERM": "dumb",
    "NO_COLOR": "1",
}
# CDPATH would send `cd` somewhere other than where it was judged to go. GPG_TTY names the user's terminal.
_UNSET = frozenset({"CDPATH", "GPG_TTY"})
# Variables that can name code to load, which the model may have written.
_LOADS_CODE = (
    r"(?i)PYTHON|RUBY|PERL|PHP|LUA_|JAVA_|NPM_CONFIG_|RIPGREP_|OPENSSL_|LESS|ZDOTDIR|\w*(PATH|OPTIONS|OPTS)$"
)


class Workspace:
    def __init__(self, root: Path, redactor: Redactor, *, keeps_jobs: bool = False) -> None:
        self.root = real_path(root)
        self.redactor = redactor
        self.watchdog = Watchdog()
        self.jobs = Jobs(outlive_toh=keeps_jobs)
        self.parent: Workspace | None = None  # Set in a subagent, which shares its trees and sandbox.
        self.temp = TempFolder()  # A subagent's is unused: the path policy holds the main agent's.
        self.told_withheld: set[str] = set()  # The withheld variables and files that the model was told of.
        self.variables: dict[str, str] = {}  # What trusted settings and hooks set for commands and hooks.
        self._guarded_files: dict[Path, GuardedFiles] = {}
        self._sandbox: Sandbox | None = None
        self._cleanup = ExitStack()  # Closed once every command has ended.
        self._cleanup.callback(self.temp.close)
        self._cleanup.callback(self.watchdog.close)

    @cached_property
    def shell(self) -> str:
        return find_program("bash", self.root) or "/bin/sh"

    @cached_property
    def import_variables(self) -> dict[str, str]:
        """Makes commands in a worktree or a copy import its code. Not for hooks: the model writes there."""
        if not (originals or is_within(self.root, worktrees_dir())):
            return {}
        return {"PYTHONPATH": path} if (path := python_path_for(self.root)) else {}

    @cached_property
    def result_redactor(self) -> ResultRedactor:
        from toh_cli.tools.masking import ResultRedactor

        if self.parent:
            return self.parent.result_redactor
        return ResultRedactor(self.redactor, self.root, self.guarded_files)

    @cached_property
    def saved_outputs(self) -> SavedOutputs:
        if self.parent:
            return self.parent.saved_outputs
        self._cleanup.callback((outputs := SavedOutputs(self.result_redactor)).close)
        return outputs

    def label(self, path: Path) -> str:
        return well_formed(relative_if_inside((self.parent or self).temp.as_seen(path), self.root))

    def tree(self, root: Path) -> FileTree:
        """The shared list of a folder's paths, which spares each user a walk of its own."""
        return self.guarded_files(root).tree

    def guarded_files(self, root: Path) -> GuardedFiles:
        if self.parent:
            return self.parent.guarded_files(root)
        if root not in self._guarded_files:
            from toh_cli.core.file_tree import FileTree

            # Two threads may get here, and the second tree is dropped unused.
            self._cleanup.callback(
                self._guarded_files.setdefault(root, GuardedFiles(FileTree(root))).tree.close
            )
        return self._guarded_files[root]

    def secret_files(self, policy: PathPolicy) -> list[Path]:
        """The secret files in the repository and added folders. Blocks, but only the first call is slow."""
        return [file for top in policy.tops for file in self.guarded_files(top).secret_files(policy)]

    def environment(self) -> dict[str, str]:
        """A child's environment: without toh's keys under any name, and set so that nothing prompts."""
        inherited = {name: value for name, value in self.redactor.environment().items() if name not in _UNSET}
        return inherited | _NON_INTERACTIVE | {"PWD": str(self.root)}

    def added_variables(self, *, may_load_code: bool) -> dict[str, str]:
        """The `variables` that a child gets. Set `may_load_code` if it may run the project's code anyway."""
        added = {
            name: value
            for name, value in self.variables.items()
            if name not in _NON_INTERACTIVE and not self.redactor.holds_key(value)
            if may_load_code or not re.match(_LOADS_CODE, name)
        }
        return added | self.import_variables if may_load_code else added

    def sandbox(self, permissions: Permissions) -> Sandbox:
        from toh_cli.tools.sandbox.confinement import Sandbox

        if self.parent:
            return self.parent.sandbox(permissions)
        if not self._sandbox:
            self._sandbox = Sandbox(permissions, self.guarded_files)
            self._cleanup.callback(self._sandbox.close)
        return self._sandbox

    async def release_jobs(self) -> list[str]:
        """Stop the running jobs, or leave them running for good. Returns a sentence on each."""
        return await asyncio.gather(*map(self._release_job, self.jobs.running))

    async def _release_job(self, job: Job) -> str:
        if not (self.jobs.outlive_toh and job.can_detach):
            await job.stop()
            return f"Stopped {job}."
        await job.detach(log := self.temp.keep() / f"job-{job.number}.log")
        network = " It is in the sandbox, with no network." if job.process.launch.ends_children else ""
        return f"Left {job} running as process group {job.process.group}. Its output goes to {log}.{network}"

    async def aclose(self) -> None:
        try:
            await self.release_jobs()
        finally:  # In a thread, since it waits for processes and deletes the sandbox's files.
            await asyncio.shield(asyncio.to_thread(self._cleanup.close))


def python_path_for(root: Path) -> str:
    """A PYTHONPATH with which imports find this checkout's code first. Empty if none is needed."""
    from toh_cli.tools.visibility import import_folders

    top = repository_root(root) or root
    main = Project.of(top).main_folder
    inherited = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    folders = map(real_path, (*filter(os.path.isabs, inherited), *import_folders(main, root)))
    moved = (top / folder.relative_to(main) for folder in folders if is_within(folder, main))
    own = [str(folder) for folder in dict.fromkeys(moved) if folder.is_dir()]
    return os.pathsep.join([*own, *inherited]) if own else ""
