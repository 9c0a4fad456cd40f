"""What `grep` and `find` share: ripgrep, else git, else what every system has."""

import asyncio
import os
import subprocess
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from toh_cli.core.errors import ToolError
from toh_cli.core.git import git_environment, is_large_repository
from toh_cli.core.ignore import RuleFile, read_rules, verdict
from toh_cli.core.messages import Json, as_text
from toh_cli.core.paths import as_typed, find_program, real_path, repository_root
from toh_cli.tools.globs import has_wildcard, search_glob_matches
from toh_cli.tools.tool import Arguments, Tool, ToolContext

USUALLY_IGNORED = ("node_modules", ".venv")
_IGNORE_FILES = (".git/info/exclude", ".gitignore")

# Only git's ignore rules count, since only git can say which tracked files they hide.
_RIPGREP = ("rg", "--no-config", "--no-messages", "--hidden", "--no-ignore-dot", "--glob=!.git", "--null")
# A repository's own settings must not change the format of the output.
_GIT = ("git", "--literal-pathspecs", "-c", "grep.fullName=false", "-c", "submodule.recurse=false")
_GIT_LS_FILES = (*_GIT, "ls-files", "-z", "--cached", "--exclude-standard")
_INHERITED = ("HOME", "XDG_CONFIG_HOME")

_TIMEOUT = 60
_SKIPPED_TIMEOUT = 0.2  # Ignored folders can be huge, and finding nothing must stay quick.
_MAX_NAMED_FILES = 5
_MAX_RECORD_BYTES = 16 * 1024
_CHUNK = 64 * 1024
_MAX_FILES = 500_000


def is_ignored(folder: Path, top: Path | None = None) -> bool:
    """By the rules from `top` down, which is by default the top of its repository."""
    top = top or repository_root(folder) or Path(folder.anchor)
    rules = _rules_in(top)
    for name in folder.relative_to(top).parts:
        top /= name
        if verdict(f"{top}/", rules, default=name in USUALLY_IGNORED):
            return True
        own = _rules_in(top)
        if [each.lines for each in own] == [["*"]]:  # Virtual environments and caches ignore themselves.
            return True
        rules += own
    return False


def _rules_in(folder: Path) -> list[RuleFile]:
    return [rules for name in _IGNORE_FILES for rules in read_rules(folder / name, folder)]


class Searcher:
    """Searches `folder`, for the workspace `root`. Ignored files are left out, unless `everything` is set."""

    def __init__(self, folder: Path, root: Path, everything: bool = False) -> None:
        self.folder = folder
        self.met_unreadable = False
        repository = repository_root(folder)
        # Rules that ignore the whole workspace, as a dotfiles repository's do, are not the project's.
        has_own_repository = repository is not None and repository.is_relative_to(root)
        self._is_foreign = folder.is_relative_to(root) and not has_own_repository and is_ignored(root)
        self._in_repository = repository is not None and not self._is_foreign
        top = root if folder.is_relative_to(root) and not self._in_repository else None
        self.everything = everything or is_ignored(folder, top)
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self._environment = git_environment(root, inherited)
        self._installed = [name for name in ("rg", "git", "find") if find_program(name, root)]
        self.program = next((name for name in ("rg", "git") if name in self._installed), None)
        if top:
            self._environment["GIT_CEILING_DIRECTORIES"] = str(root.parent)

    @property
    def ripgrep(self) -> list[str]:
        if self.everything:
            return [*_RIPGREP, "--no-ignore"]
        if self._is_foreign:
            return [*_RIPGREP, "--no-require-git", "--no-ignore-parent", "--no-ignore-global"]
        # In a repository that option would also apply the .gitignore files above it.
        return [*_RIPGREP, *([] if self._in_repository else ["--no-require-git"])]

    @property
    def git_grep(self) -> list[str]:
        """Without the index, git also enters submodules and nested repositories."""
        rules = "--no-exclude-standard" if self.everything else "--exclude-standard"
        return [*_GIT, "grep", "--no-index", rules, "--no-color", "-z"]

    @property
    def pruned(self) -> list[str]:
        """The folders for `grep` and `find` to skip, since they know no .gitignore."""
        return [".git", *([] if self.everything else USUALLY_IGNORED)]

    async def files(self, keep: Callable[[str], bool]) -> list[str]:
        if self.program == "rg":
            command = [*self.ripgrep, "--files"]
        elif self.program == "git" and not (self.everything and "find" in self._installed):
            # Every file lacks a random text. Unlike ls-files, this also works outside a repository.
            command = [*self.git_grep, "--files-without-match", "-F", "-e", os.urandom(16).hex()]
        else:
            command = self._find_command("f")
        found, tracked = await asyncio.gather(self._list(command, keep), self.tracked_but_ignored(keep))
        return sorted({*found, *tracked})

    async def tracked_but_ignored(self, keep: Callable[[str], bool]) -> list[str]:
        """They are part of the project, but a walk that obeys the ignore rules misses them."""
        if self._asks_git:
            with suppress(ToolError):  # Git refuses a repository of another user's, for one.
                names = await self._list([*_GIT_LS_FILES, "--ignored"], keep)
                paths = {name: os.path.join(self.folder, name) for name in names}
                return [
                    n for n, path in paths.items() if os.path.isfile(path) and os.path.realpath(path) == path
                ]
        return []

    async def links(self, keep: Callable[[str], bool]) -> list[str]:
        """The programs that list files leave symbolic links out, unless they follow them."""
        command = [*_GIT_LS_FILES, "--others"] if self._asks_git else self._find_command("l")
        folder = os.path.join(self.folder, "")
        try:
            return await self._list(command, lambda name: os.path.islink(folder + name) and keep(name))
        except (ToolError, FileNotFoundError):
            return []

    @property
    def _asks_git(self) -> bool:
        return self._in_repository and "git" in self._installed and not self.everything

    def _find_command(self, kind: str) -> list[str]:
        skipped = [word for name in self.pruned for word in ("-o", "-name", name)][1:]
        return ["find", ".", "(", *skipped, ")", "-prune", "-o", "-type", kind, "-print0"]

    async def _list(self, command: Sequence[str], keep: Callable[[str], bool]) -> list[str]:
        names: list[str] = []

        def take(record: bytes) -> bool:
            if keep(name := os.fsdecode(record).removeprefix("./")):
                names.append(name)
            return len(names) < _MAX_FILES

        if (stderr := await self.run(command, b"\0", take)) and not names:
            raise ToolError(f"Cannot list {self.folder}: {stderr}")
        return sorted(names)

    async def run(
        self, arguments: Sequence[str], separator: bytes, take: Callable[[bytes], bool], locale: str = "C"
    ) -> str:
        """Give `take` each record of the output until it returns False. Returns any error text."""
        process = await asyncio.create_subprocess_exec(
            *arguments,
            cwd=self.folder,
            env=self._environment | {"LC_ALL": locale},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        assert process.stdout
        assert process.stderr
        stderr = asyncio.create_task(_start_of(process.stderr))
        try:
            async with asyncio.timeout(_TIMEOUT):
                pending = b""
                while chunk := await process.stdout.read(_CHUNK):
                    *records, pending = (pending + chunk).split(separator)
                    pending = pending[:_MAX_RECORD_BYTES]
                    if not all(map(take, records)):
                        return ""
                status, errors = await process.wait(), await stderr
                # Ripgrep and grep give only a status. Git and find name the file, which may be secret.
                if "Permission denied" in errors or (status == 2 and not errors):
                    self.met_unreadable = True
                    return ""
                return errors if status else ""
        except TimeoutError:
            raise ToolError(f"The search took over {_TIMEOUT} s.", "Give a narrower path.") from None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    process.kill()
            await asyncio.gather(stderr, _start_of(process.stdout), process.wait(), return_exceptions=True)


async def _start_of(stream: asyncio.StreamReader) -> str:
    start = b""
    while chunk := await stream.read(_CHUNK):
        start = (start + chunk)[:2000]
    return start.decode(errors="replace").strip()


async def list_files(root: Path) -> list[str]:
    """The workspace's files, as sorted paths relative to it."""
    return await Searcher(root, root).files(lambda _: True)


async def require_place(given: str, context: ToolContext, *, may_be_file: bool = False) -> Path:
    """Where a search starts, once the model may read there."""
    path = context.resolve(given)
    await context.require_permission("read", str(path))
    if os.path.isdir(path) or (may_be_file and os.path.isfile(path)):
        return path
    if os.path.exists(path):
        raise ToolError(f"{given} is not a folder.")
    from toh_cli.tools.read import missing_path

    raise await asyncio.to_thread(missing_path, path, context)


def split_glob(context: ToolContext, path: str, glob: str) -> tuple[str, str]:
    """Where to search and the glob from there, if the glob starts at a folder that a walk would not reach."""
    names = PurePosixPath(glob).parts
    fixed = next((n for n, name in enumerate(names) if has_wildcard(name)), len(names))
    folder = context.resolve(path)
    if fixed == len(names) and not os.path.isdir(folder / os.path.expanduser(glob)):
        fixed -= 1
    if fixed <= 0 or "/" not in glob:
        return path, glob
    start = os.path.expanduser(PurePosixPath(*names[:fixed]))
    named = folder / start
    is_out_of_reach = glob.startswith(("/", "~/", "../")) or (
        os.path.isdir(named) and (real_path(named) != named or is_ignored(named))
    )
    if not is_out_of_reach:
        return path, glob
    return str(PurePosixPath(path, start)), "./" + ("/".join(names[fixed:]) or "**")


def glob_filter(glob: str, folder: Path, context: ToolContext) -> Callable[[str], bool]:
    """For names below `folder`. Models write a glob from there or from the workspace, so either will do."""
    pattern, label = as_typed(glob.removeprefix("!")), context.workspace.label(folder)
    prefixes = ("",) if label == "." else ("", f"{label}/")

    def passes(name: str) -> bool:
        matches = not glob or any(search_glob_matches(pattern, as_typed(each + name)) for each in prefixes)
        return matches != glob.startswith("!")

    return passes


async def finishes_quickly(search: Awaitable[object]) -> bool:
    """For a search that only explains an empty result."""
    with suppress(TimeoutError, ToolError, FileNotFoundError):
        async with asyncio.timeout(_SKIPPED_TIMEOUT):
            await search
            return True
    return False


def name_some(names: Collection[str], folder: Path, context: ToolContext) -> str:
    """The few that are nearest the top."""
    nearest = sorted(names, key=lambda name: (name.count("/"), name))[:_MAX_NAMED_FILES]
    labels = ", ".join(context.workspace.label(folder / name) for name in nearest)
    return f"{labels} and more" if len(names) > len(nearest) else labels


async def skipped_notes(
    searcher: Searcher,
    context: ToolContext,
    kinds: str,
    search_all: Callable[[Searcher, set[str]], Awaitable[object]],
    keep_link: Callable[[str], bool],
) -> list[str]:
    """Why a search may have found nothing. `search_all` adds to a set the matches that may be named."""
    folder, found = searcher.folder, set[str]()
    if (folder / ".git").exists() and is_large_repository(folder):  # A look would time out.
        return [f"[Skipped links and {kinds} files. To search them, give one or its folder as `path`.]"]

    def leads_out(name: str) -> bool:
        target = real_path(folder / name)
        if target.is_relative_to(folder) or not (os.path.isdir(target) or keep_link(name)):
            return False
        permissions = context.permissions
        return not any(
            permissions.denies_reading(p) or permissions.policy.is_secret(p) for p in (folder / name, target)
        )

    everywhere = Searcher(folder, context.workspace.root, everything=True)
    finished, links = await asyncio.gather(
        finishes_quickly(search_all(everywhere, found)), searcher.links(leads_out)
    )
    notes = [
        f"[{what}: {name_some(names, folder, context)}. Give one, or its folder, as `path`.]"
        for what, names in ((f"Skipped {kinds} files that match", found), ("Links not followed", links))
        if names
    ]
    if not (found or finished):
        notes.append(f"[Skipped {kinds} files. To search them, give a file or its folder as `path`.]")
    return notes


class SearchTool(Tool[Arguments]):
    kind = "search"
    concurrent = True

    @classmethod
    def subject(cls, arguments: Json) -> str:
        """For example `TODO in src *.py`."""
        pattern = as_text(arguments.get("pattern", ""))
        places = [as_text(arguments[key]) for key in ("path", "glob") if (arguments.get(key) or ".") != "."]
        return f"{pattern} in {' '.join(places)}" if places else pattern
