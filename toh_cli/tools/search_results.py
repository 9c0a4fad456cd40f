"""What `grep` and `find` tell the model. An empty result says what was skipped that could have matched."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TypeVar

from toh_cli.core.errors import ToolError
from toh_cli.core.git import is_large_repository
from toh_cli.core.messages import ToolResult
from toh_cli.core.paths import as_typed, real_path
from toh_cli.core.text import printable
from toh_cli.tools.globs import has_wildcard, required_text, search_glob_matches
from toh_cli.tools.output import clip_line
from toh_cli.tools.read import missing_path
from toh_cli.tools.search import Keep, Line, Query, Searcher, is_ignored
from toh_cli.tools.tool import ToolContext

T = TypeVar("T")

_MAX_LISTED_FILES = 500
_MAX_HITS = 200
_MAX_LINES = 600
_MAX_CONTEXT = 100
_MAX_LINE_LENGTH = 300
_MAX_NAMED_FILES = 5
_TIMEOUT = 60
_SKIPPED_TIMEOUT = 1  # Ignored folders can be huge, and finding nothing must stay quick.
_BETWEEN_GLOBS = r",(?![^{]*\}|[^[]*\]) *| +(?=!)"
_FROM_OUTSIDE = ("/", "~/", "../")
# The characters to escape in pasted code. The group is regex syntax to keep, such as `.*`, `\w+` or `(a|b)`.
_METACHARACTER = r"((?:\\.|\.)[*+?]?|\((?:\?[a-z]+|[^()]*\|[^()]*)\)\??)|[][()*+?]|\$(?=[\w{(])"
# Why a pattern may not mean what the model thinks.
_PATTERN_NOTES = {
    r"(?<!\\)\\([nrR]|x0[aAdD])": "[A pattern cannot match a line break, nor the CR of a CRLF.]",
    r"\\<\w+\\>|\[\[:[<>]:\]\]": "[Write `\\b` for the edge of a word.]",
    r"(?<!\\)\\\|": "[`\\|` is a literal bar. Write `a|b` for alternatives.]",
    r"[^\0-\xff]": "[This text cannot match in another encoding than Unicode, such as GBK.]",
}


async def find(context: ToolContext, path: str, glob: str) -> ToolResult:
    path, glob = _split_glob(context, path, "*" if glob in ("", ".", "./") else glob)
    folder = await _require_place(path, context)
    searcher, passes_glob = Searcher(folder, context.cwd), _glob_filter(glob, folder, context)

    def is_wanted(name: str) -> bool:
        return passes_glob(name) and not context.permissions.denies_reading(folder / name)

    names = await _in_time(searcher.files(is_wanted))
    shown = sorted(_nearest_the_top(names, _MAX_LISTED_FILES))
    notes = []
    if len(names) > len(shown):
        notes.append(f"[{len(shown)} of {len(names):,} files. Narrow the pattern or the path.]")
    if not names:
        notes += await _skipped(
            searcher,
            context,
            "ignored",
            lambda everywhere, found: everywhere.files(lambda name: is_wanted(name) and found(name)),
            is_wanted,
        )
    if searcher.met_unreadable:
        notes.append("[Some folders could not be read.]")
    listing = "\n".join(_label(folder / name, context) for name in shown)
    return context.result(listing or "No files match.", notes, details={"files": len(shown)})


async def grep(context: ToolContext, start: str, query: Query) -> ToolResult:
    if not query.pattern or re.search(r"[\0\n]", query.pattern):
        raise ToolError("The pattern must be one line, and not empty.")
    is_glob = "*" in start and not (query.glob or os.path.lexists(context.resolve(start)))
    start, glob = _split_glob(context, ".", start) if is_glob else _split_glob(context, start, query.glob)
    path = await _require_place(start, context, may_be_file=True)
    folder, only, glob = (path, "", glob) if path.is_dir() else (path.parent, path.name, "")
    query = query._replace(glob=glob, context=min(max(query.context, 0), _MAX_CONTEXT), in_binary=bool(only))
    searcher = Searcher(folder, context.cwd, everything=bool(only))
    passes_glob = _glob_filter(glob, folder, context)
    lines: dict[tuple[str, int], Line] = {}
    hits, is_cut = 0, False

    @cache
    def is_shown(name: str) -> bool:
        """Whether a match in this file may be reported. Even a count of the others could reveal a secret."""
        return context.permissions.shows_hit(real_path(folder / name), path)

    def take(line: Line) -> bool:
        nonlocal hits, is_cut
        place, is_hit = (line.name, line.number), line.column is not None
        # A file can be searched twice, and what was context the first time may match the second.
        is_new = place not in lines or (is_hit and lines[place].column is None)
        if is_new and not is_cut and is_shown(line.name):
            is_cut = len(lines) == _MAX_LINES or hits + is_hit > _MAX_HITS
            if not is_cut:
                lines[place], hits = line, hits + is_hit
        return not is_cut

    async def search_all(everywhere: Searcher, found: Keep) -> None:
        anywhere = query._replace(context=0, in_binary=True, first_only=True)
        await everywhere.lines(
            anywhere, passes_glob, lambda line: not is_shown(line.name) or found(line.name)
        )

    async def finds(pattern: str) -> bool:
        await searcher.lines(query._replace(pattern=pattern), passes_glob, take, only)
        return bool(lines)

    escaped = await _in_time(_search_as_meant(query.pattern, finds))
    await context.find_secrets(*{folder / name for name, _ in lines})
    shown = _format(sorted(lines.values()), folder, context, has_context=query.context > 0)
    notes = [f"[Stopped at {hits} matches. Narrow the pattern, the path or the glob.]"] if is_cut else []
    if escaped:
        notes.append(f"[The pattern matches nothing. These lines match `{escaped}`.]")
    if not (lines or only):
        notes += await _skipped(searcher, context, "ignored or binary", search_all, passes_glob)
        if await asyncio.to_thread(_has_unsearched_secrets, folder, context, passes_glob):
            notes.append("[Skipped secret files. Give one as `path` to ask for it.]")
    if not lines:
        notes += (note for sign, note in _PATTERN_NOTES.items() if re.search(sign, query.pattern))
    if searcher.met_unreadable:
        notes.append("[Some files or folders could not be read.]")
    listing = await asyncio.to_thread("\n".join, shown)
    return context.result(listing or "No matches.", notes, details={"hits": hits})


async def _search_as_meant(pattern: str, finds: Callable[[str], Awaitable[bool]]) -> str:
    """Retry with pasted code such as `Get(` escaped. Returns the escaped pattern if only that one matches."""
    escaped, failure = re.sub(_METACHARACTER, lambda found: found[1] or f"\\{found[0]}", pattern), None
    try:
        if await finds(pattern):
            return ""
    except ToolError as error:
        failure = error
    with suppress(ToolError):
        if escaped != pattern and re.search(r"\w", pattern) and await finds(escaped):
            return escaped
    if failure:
        raise failure
    return ""


def _format(lines: list[Line], folder: Path, context: ToolContext, *, has_context: bool) -> Iterator[str]:
    redact, previous = context.redactor.redact, None
    masked = redact("\n".join(printable(line.text) for line in lines))  # Together: a key can span lines.
    for line, text in zip(lines, masked.split("\n"), strict=False):
        if has_context and previous not in (None, (line.name, line.number - 1)):
            yield "--"
        previous = line.name, line.number
        if len(text) > _MAX_LINE_LENGTH and (line.column or 0) > _MAX_LINE_LENGTH // 2:
            column = len(redact(printable(line.text[: line.column])))
            text = f"[line cut …]{text[max(0, column - _MAX_LINE_LENGTH // 2) :]}"
        label, mark = _label(folder / line.name, context), "-" if line.column is None else ":"
        yield f"{label}{mark}{line.number}{mark}{clip_line(text, _MAX_LINE_LENGTH)}"


def _label(path: Path, context: ToolContext) -> str:
    """A path on one line. After a line break, its end would pass for another file's name."""
    return context.workspace.label(path).replace("\n", "\\n")


async def _in_time(search: Awaitable[T]) -> T:
    try:
        return await asyncio.wait_for(search, _TIMEOUT)
    except TimeoutError:
        raise ToolError(f"The search took over {_TIMEOUT} s.", "Give a narrower path.") from None


async def _require_place(given: str, context: ToolContext, *, may_be_file: bool = False) -> Path:
    """Where a search starts, once the model may read there."""
    path = context.resolve(given)
    await context.require_permission("read", str(path))
    if os.path.isdir(path) or (may_be_file and os.path.isfile(path)):
        return path
    if os.path.exists(path):
        raise ToolError(f"{given} is not a folder.")
    raise await asyncio.to_thread(missing_path, path, context)


def _split_glob(context: ToolContext, path: str, glob: str) -> tuple[str, str]:
    """Where to search and the glob from there, if the glob starts at a folder that a walk would not reach."""
    folder = context.resolve(path)
    if re.search(_BETWEEN_GLOBS, glob):
        glob = re.sub(rf"(?<![^,! ]){re.escape(str(folder))}/", "./", glob)
        if any(each.startswith(_FROM_OUTSIDE) for each in re.split(_BETWEEN_GLOBS, glob)):
            raise ToolError("The globs of a list must start in one folder. Give that as `path`.")
        return path, glob
    names = PurePosixPath(glob).parts
    fixed = next((n for n, name in enumerate(names) if has_wildcard(name)), len(names))
    if fixed == len(names) and not os.path.isdir(folder / os.path.expanduser(glob)):
        fixed -= 1
    if fixed <= 0 or "/" not in glob:
        return path, glob
    start = os.path.expanduser(PurePosixPath(*names[:fixed]))
    named = folder / start
    is_out_of_reach = glob.startswith(_FROM_OUTSIDE) or (
        os.path.isdir(named) and (real_path(named) != named or is_ignored(named))
    )
    # A denied folder is then refused, as it is in `path`, and not said to have no matches.
    if not (is_out_of_reach or context.permissions.denies_reading(named)):
        return path, glob
    return str(PurePosixPath(path, start)), "./" + ("/".join(names[fixed:]) or "**")


def _glob_filter(glob: str, folder: Path, context: ToolContext) -> Keep:
    """A filter for names below `folder`. The glob may be relative to `folder` or to the workspace."""
    glob, label = as_typed(glob), as_typed(context.workspace.label(folder))
    prefix, parts = "" if label == "." else f"{label}/", re.split(_BETWEEN_GLOBS, glob)
    unwanted = _with_required_text(part[1:] for part in parts if part.startswith("!"))
    # The whole is a glob too, since a name can hold a comma.
    wanted = _with_required_text(part for part in (*parts, glob) if part[:1] not in ("", "!"))

    def matches(globs: dict[str, str], path: str) -> bool:
        return any(needed in path and search_glob_matches(each, path) for each, needed in globs.items())

    def passes(name: str) -> bool:
        paths = {name := as_typed(name), prefix + name}
        is_wanted = not wanted or any(matches(wanted, path) for path in paths)
        return is_wanted and not (unwanted and any(matches(unwanted, path) for path in paths))

    return passes if glob not in ("", "*", "**/*") else bool


def _with_required_text(globs: Iterable[str]) -> dict[str, str]:
    """Each glob with text that its matches must hold. `**/fixtures` is widened to match in a folder too."""
    return {re.sub(r"\*.*/[^*?/]+$", r"\g<0>{,/}", glob): required_text(glob) for glob in globs}


async def _skipped(
    searcher: Searcher,
    context: ToolContext,
    kinds: str,
    search_all: Callable[[Searcher, Keep], Awaitable[object]],
    keep_link: Keep,
) -> list[str]:
    """Notes on why a search found nothing. `search_all` repeats the search, and reports each file found."""
    folder, permissions = searcher.folder, context.permissions
    matching, links = set[str](), list[str]()

    def found(name: str) -> bool:
        if "__pycache__/" not in name:  # Bytecode only repeats the source.
            matching.add(name)
        return len(matching) < _MAX_HITS

    def leads_out(name: str) -> bool:
        if not os.path.islink(f"{folder}/{name}"):
            return False
        if (target := real_path(folder / name)).is_relative_to(folder):
            return False
        places = (folder / name, target)
        is_private = any(permissions.denies_reading(p) or permissions.policy.is_secret(p) for p in places)
        return not is_private and (os.path.isdir(target) or keep_link(name))

    unseen = f"links and {kinds}"
    if not ((folder / ".git").exists() and is_large_repository(folder)):  # A large one would only time out.
        with suppress(TimeoutError, ToolError):
            async with asyncio.timeout(_SKIPPED_TIMEOUT):
                links, unseen = await searcher.files(leads_out), kinds
                await search_all(Searcher(folder, context.cwd, everything=True), found)
                unseen = ""
    notes = []
    for what, names in ((f"Skipped {kinds} files that match", [*matching]), ("Links not followed", links)):
        if named := [_label(folder / name, context) for name in _nearest_the_top(names, _MAX_NAMED_FILES)]:
            more = " and more" if len(names) > len(named) else ""
            notes.append(f"[{what}: {', '.join(named)}{more}. Give one, or its folder, as `path`.]")
    if unseen and not matching:
        notes.append(f"[Skipped {unseen} files. To search them, give one or its folder as `path`.]")
    return notes


def _has_unsearched_secrets(folder: Path, context: ToolContext, passes_glob: Keep) -> bool:
    """Judged by file names alone, so that the answer reveals nothing of their content."""
    permissions = context.permissions
    return any(
        passes_glob(str(file.relative_to(folder)))
        and not (permissions.denies_reading(file) or permissions.shows_hit(file, folder))
        for file in context.workspace.secret_files(permissions.policy)
        if file.is_relative_to(folder)
    )


def _nearest_the_top(names: list[str], count: int) -> list[str]:
    """The `count` shallowest paths, which say the most about a project."""
    return sorted(names, key=lambda name: (name.count("/"), name))[:count]
