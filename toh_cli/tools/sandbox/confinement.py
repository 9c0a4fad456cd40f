"""Puts an agent's commands in the sandbox, and keeps what one of them leaves for the next."""

import asyncio
import os
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from itertools import chain, filterfalse
from pathlib import Path

import msgspec

from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.file_tree import FileTree
from toh_cli.core.git import git_folders, tracked_files
from toh_cli.core.paths import holds_home, is_within, real_path
from toh_cli.core.project import Project
from toh_cli.core.secret_patterns import is_credential_variable
from toh_cli.core.storage import PRIVATE, Versioned, read_document, write_atomically
from toh_cli.tools.permissions import Permissions
from toh_cli.tools.permissions.paths import AGENT_NAMES, GuardedFiles, PathPolicy
from toh_cli.tools.permissions.readers import mentions_git
from toh_cli.tools.process import Launch
from toh_cli.tools.sandbox import Bubblewrap, Seatbelt, working_backend
from toh_cli.tools.sandbox.layout import (
    Identity,
    NoSandbox,
    Snapshot,
    file_identity,
    places_outside,
    plan_layout,
)
from toh_cli.tools.sandbox.notes import Explainer
from toh_cli.tools.visibility import INSTALLED_IN_CACHE, user_cache

_OWN_NETWORK_NOTE = "[In this sandbox other commands cannot reach a job's ports. Start both in one command.]"

_VERSION = 1
_MAX_MADE = 1000


class Sandbox:
    """One for an agent and its subagents, so that a command finds the servers of earlier ones."""

    def __init__(self, permissions: Permissions, guarded_files: Callable[[Path], GuardedFiles]) -> None:
        self.reported_failure = ""  # What the user was last told about why there is no sandbox.
        self._permissions = permissions
        self._policy = permissions.policy
        self._guarded_files = guarded_files
        self._secrets = SecretAccess(self._policy)
        self._backend: Bubblewrap | Seatbelt | None = None
        self._lock = threading.Lock()
        self._asking = asyncio.Lock()
        self._new_repositories: set[int] = set()  # The inodes of the `.git` entries that commands made.
        self._denied: list[set[Path]] = []
        self._marks: dict[object, dict[FileTree, int]] = {}  # Of the last search for those, by its rules.

    async def ask_about_secret_files(self, ask: Callable[[list[Path]], Awaitable[None]]) -> None:
        """Have `ask` put the withheld files to the user, once for each project. Raises `NoSandbox`."""

        def unasked() -> list[Path]:
            with self._lock:
                files = [] if self._secrets.was_asked else self._withheld(self._snapshot())
            return list(filterfalse(self._permissions.denies_reading, files))

        def note_asked() -> None:
            with self._lock:
                self._secrets.note_asked()

        async with self._asking:
            if files := await asyncio.to_thread(unasked):
                await ask(files)
                await asyncio.to_thread(note_asked)

    def prepare(self) -> None:
        """Do now what the next command would wait for. It is that command which reports a failure."""
        with suppress(OSError):
            if self._try_snapshot():
                places_outside(self._policy.fresh_visibility())

    def confine(
        self, launch: Launch, command: str, *, is_writable: bool, background: bool
    ) -> tuple[Snapshot, Explainer]:
        """Change `launch` so that it runs in the sandbox, or raise `NoSandbox`. This blocks."""
        permissions, environment = self._permissions, launch.environment
        with self._lock:
            now = self._snapshot()
            allowed = [*permissions.named_places(), *filter(permissions.allows_secret_file, now.secret_files)]
            withheld = self._withheld(now, only_reading="" if is_writable else command)
            layout = plan_layout(
                self._policy, now, allowed, withheld, self._new_repositories, is_writable=is_writable
            )
            if is_writable:
                _link_installed_caches(layout.temp)
            assert self._backend
            self._backend.confine(launch, layout, background=background)
        credentials = (name for name, value in environment.items() if is_credential_variable(name, value))
        variables = sorted(filterfalse(permissions.allows_variable, credentials))
        for name in variables:
            del environment[name]
        files = list(filterfalse(permissions.denies_reading, layout.withheld))
        explainer = Explainer(
            command, layout, self._policy, files, variables, sorted(now.denied_edits | now.denied_reads)
        )
        explainer.only_reads = lambda: permissions.only_reads(command, sandboxed=True)
        launch.sandboxed, launch.explain = True, explainer.notes
        return now, explainer

    @asynccontextmanager
    async def watching(self, notes: list[str]) -> AsyncIterator[None]:
        """While a call waits for a job, what appears is the job's. Adds to `notes` what `finish` says."""
        before = await asyncio.to_thread(self._try_snapshot)
        yield
        notes += await asyncio.to_thread(self.finish, before) if before else ()

    def finish(self, before: Snapshot) -> list[str]:
        """Take in what a command has made, and say what had to be taken back. This blocks.

        What a job makes between two calls cannot be told from the user's own work.
        """
        with self._lock, suppress(NoSandbox):
            after = self._snapshot()
            self._secrets.note_made(before.secret_files, after.secret_files)
            repositories = {inode for path, inode in after.protected.items() if path.name == ".git"}
            self._new_repositories |= repositories - set(before.protected.values())
            self._new_repositories &= repositories
            return list(self._take_back(before, after))
        return []

    def notes_on_jobs(self) -> list[str]:
        """What the model must know when it starts one."""
        return [_OWN_NETWORK_NOTE] if self._backend and not self._backend.shares_network else []

    def close(self) -> None:
        if self._backend:
            self._backend.close()

    def _try_snapshot(self) -> Snapshot | None:
        with self._lock, suppress(NoSandbox):
            return self._snapshot()
        return None

    def _snapshot(self) -> Snapshot:
        policy = self._policy
        if not self._backend and holds_home(policy.root):
            raise NoSandbox("the workspace holds your home folder; start toh in a project's folder")
        self._backend = self._backend or working_backend(policy.root)
        guarded = [self._guarded_files(top) for top in policy.tops]
        files = {file: file_identity(file) for each in guarded for file in each.secret_files(policy)}
        if not all(each.tree.is_complete for each in guarded):
            raise NoSandbox("the workspace is too large to search for secrets; start toh in a part of it")
        protected = {path: file_identity(path).inode for each in guarded for path in each.protected()}
        edits, reads = self._denied_paths([each.tree for each in guarded])
        links = {path: os.readlink(path) for path in self._agent_files() if os.path.islink(path)}
        return Snapshot(files, protected, edits, reads, links)

    def _agent_files(self) -> list[Path]:
        return [root / name for root in self._policy.roots for name in AGENT_NAMES]

    def _denied_paths(self, trees: list[FileTree]) -> list[set[Path]]:
        """For edits and reads. Patterns are matched against every path once, and then against the changes."""
        rules = tuple(rule for rule in self._permissions.rules() if rule.effect == "deny")
        marks, new_marks = self._marks.get(rules, {}), {tree: tree.mark() for tree in trees if rules}

        def candidates() -> Iterator[str | Path]:
            yield from chain(*self._denied)
            for tree in trees:
                changed = tree.changed_since(marks[tree]) if tree in marks else tree.paths()
                yield from (f"{tree.root}/{path}" for path in changed)

        denied = (self._permissions.denied_paths(kind, candidates) for kind in ("edit", "read"))
        self._denied = [set(filter(os.path.lexists, each)) for each in denied]
        self._marks = {rules: new_marks}
        return self._denied

    def _withheld(self, snapshot: Snapshot, only_reading: str = "") -> list[Path]:
        """A command that only reads has no use for a secret file, but git would take one for changed."""
        files = snapshot.secret_files
        withheld = {file for file in files if not self._permissions.allows_secret_file(file)}
        if not only_reading:
            withheld -= self._secrets.made(files)
        if not only_reading or mentions_git(only_reading):
            new = [path for path, inode in snapshot.protected.items() if inode in self._new_repositories]
            withheld -= self._secrets.tracked(sorted(withheld), new)
        return sorted(filterfalse(self._policy.is_harmless, withheld))

    def _take_back(self, before: Snapshot, after: Snapshot) -> Iterator[str]:
        """No mount can protect a link, or a path that does not exist yet."""
        kept = (link for link, _ in before.links.items() & after.links.items())
        existed = {*before.protected, *before.denied_edits, *kept}
        for path in sorted({*after.denied_edits, *self._agent_files()} - existed):
            if self._policy.is_in_workspace(path) and os.path.lexists(path):
                yield self._take_away(path)
        for link, target in before.links.items() - after.links.items():
            with suppress(OSError):
                link.symlink_to(target)
                yield f"[A command in the sandbox may not change {link.name}, so it was put back.]"

    def _take_away(self, path: Path) -> str:
        """It is moved and not deleted, since the user may have made it at that very moment."""
        parent = real_path(paths.cache_dir())
        with suppress(OSError):
            parent.mkdir(parents=True, exist_ok=True)
        if is_within(parent, path) or not os.access(parent, os.W_OK):
            parent = self._policy.temp.path
        name = paths.relative_if_inside(path, self._policy.root)
        try:
            moved = shutil.move(path, tempfile.mkdtemp(prefix="refused-", dir=parent))
        except OSError as error:
            return f"[A command in the sandbox may not create {name}. Tell the user to remove it: {error}.]"
        return f"[A command in the sandbox may not create {name}, so it was moved to {moved}.]"


def _link_installed_caches(temp: Path) -> None:
    """Commands get a cache of their own, in the temp folder, with what is installed in the user's."""
    cache = temp / ".cache"
    if not os.path.lexists(cache):
        cache.mkdir()
        for name in INSTALLED_IN_CACHE:
            if os.path.isdir(installed := user_cache() / name) and not name.startswith("uv/"):
                (cache / name).parent.mkdir(exist_ok=True)
                (cache / name).symlink_to(installed)


class _Record(Versioned):
    was_asked: bool = False
    # The user may put real values in a file that a command made, and it is then no longer the command's.
    made: list[Identity] = msgspec.field(default_factory=list)


class SecretAccess:
    """Which secret files commands may read: those that git tracks or a command made. Its methods block."""

    def __init__(self, policy: PathPolicy) -> None:
        self._policy = policy
        self._tracked: dict[Path, tuple[object, set[Path]]] = {}  # By repository, with what it depends on.

    @property
    def was_asked(self) -> bool:
        return self._record.was_asked

    def note_asked(self) -> None:
        self._record.was_asked = True
        self._save()

    def made(self, files: dict[Path, Identity]) -> set[Path]:
        made = set(self._record.made) if files else set()
        return {file for file, identity in files.items() if identity in made}

    def note_made(self, before: dict[Path, Identity], after: dict[Path, Identity]) -> None:
        """Compare the secret files around a command. One that it only moved or changed stays what it was."""
        others, known = before.keys() - self.made(before), set(before.values())
        new = [
            identity
            for file, identity in after.items()
            if identity not in known and file not in others and self._policy.is_in_workspace(file)
        ]
        if new:
            self._record.made = [*self._record.made, *new][-_MAX_MADE:]
            self._save()

    def tracked(self, files: Iterable[Path], new_repositories: Collection[Path]) -> set[Path]:
        """A repository that a command made proves nothing, since the command chose what it tracks."""
        by_repository = defaultdict(list)
        for file in files:
            if top := paths.repository_root(file.parent):
                by_repository[top].append(file)
        tracked: set[Path] = set()
        for top, inside in by_repository.items():
            is_ours = any(top.is_relative_to(each) or each.is_relative_to(top) for each in self._policy.tops)
            if is_ours and top / ".git" not in new_repositories:
                tracked |= self._tracked_in(top, inside)
        return tracked

    def _tracked_in(self, top: Path, files: list[Path]) -> set[Path]:
        state = (file_identity(git_folders(top)[0] / "index"), files)
        if self._tracked.get(top, (None,))[0] != state:
            self._tracked[top] = (state, set(map(Path, tracked_files(top, self._policy.root, files))))
        return self._tracked[top][1]

    @cached_property
    def _record(self) -> _Record:
        for folder in Project.of(self._policy.root).folders:
            with suppress(ValueError, OSError, TohError):  # Without it, the user is only asked again.
                if record := read_document(_file(folder), _Record, _VERSION):
                    return record
        return _Record(_VERSION)

    def _save(self) -> None:
        with suppress(TohError):  # A read-only home must not stop a command.
            file = _file(Project.of(self._policy.root).main_folder)
            write_atomically(file, msgspec.json.encode(self._record), PRIVATE)


def _file(folder: Path) -> Path:
    return paths.data_dir() / "sandbox" / f"{paths.name_for(folder)}.json"
