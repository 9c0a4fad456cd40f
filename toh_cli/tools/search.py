"""Which files a search covers, and their lines that match. Ripgrep finds those if it is installed."""

import asyncio
import codecs
import errno
import io
import os
import re
import signal
import tempfile
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from toh_cli.core.cancellation import in_thread
from toh_cli.core.errors import ToolError
from toh_cli.core.git import query_git, split_paths
from toh_cli.core.ignore import RuleFile, ignored_by, read_rules, repository_rules
from toh_cli.core.paths import find_program, repository_root
from toh_cli.tools.patterns import compile_search, portable
from toh_cli.tools.read import UTF16_MARKS, open_regular

Keep = Callable[[str], bool]  # A filter on a file's path, relative to the folder that is searched.

_USUALLY_IGNORED = ("node_modules", ".venv")
_MAX_FILES = 500_000
_FILES_PER_COMMAND = 500
_CHUNK = 64 * 1024  # As much as ripgrep looks through for a NUL before it shows a match.
_MAX_SNIFFED_BYTES = 4 * 2**20
_MARGIN = 4000  # Kept on each side of a match in a long line, so that a secret near it is masked whole.
_MAX_LINE_SIZE = 8 * 2**20  # Held in memory at once.
_MAX_LINE_SECONDS = 2  # For matching one line, which an interrupt has to wait for.
_MAX_CHUNK_SECONDS = 0.02

_RIPGREP = (
    *("--no-config", "--no-messages", "--hidden", "--glob=!.git", "--engine=auto", "--crlf"),
    *("--null", "--with-filename", "--line-number", "--column"),
    "--no-ignore-dot",  # Only git's ignore rules count, since only git can say which tracked files they hide.
)
# A file's name, the line's number, and a dash for context. A match has a column, unless that is unknown.
_RECORD = re.compile(rb"\./([^\0]+)\0(\d+)(?:(-)|:(?:(\d+):)?)")
_REMARK = re.compile(rb"(?s)--\r?|.*: (WARNING: stopped searching binary file|binary file matches) .*")
# Patterns that ripgrep matches in raw bytes. Any other may need valid UTF-8, for a wildcard or for PCRE2.
_PLAIN_PATTERN = r"""(?a)(?:[\w "'<>/:;=,|^$#@!-]|\\[][b.()])+"""
_ESCAPED_AS_LATIN1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}
_SEES_PAST_ITS_LINE = re.compile(r"\(\?<?!|[*+?}]\+|\(\?>")


class Query(NamedTuple):
    pattern: str
    ignore_case: bool = False
    context: int = 0
    glob: str = ""
    in_binary: bool = False  # Whether binary files count too.
    first_only: bool = False  # Whether one match in a file is enough.

    @property
    def reads_latin1(self) -> bool:
        """Whether the pattern's non-ASCII text is all Latin-1, which is then tried on non-UTF-8 files."""
        return "\x7f" < max(self.pattern, default="") <= "\xff"


class Line(NamedTuple):
    name: str
    number: int
    text: str  # A long line is cut to the part around the match.
    column: int | None  # Where the match starts in `text`. None for a line of context.


Take = Callable[[Line], bool]
_Search = Callable[[str, float], Any]  # Gives the first match in a text, within that many seconds.


class Searcher:
    """Searches `folder`, for the workspace `root`. Ignored files are left out, unless `everything` is set."""

    def __init__(self, folder: Path, root: Path, *, everything: bool = False) -> None:
        self.folder = folder
        self.met_unreadable = False
        self._root = root
        self._prefix = os.path.join(folder, "")
        repository = repository_root(folder)
        # Rules that ignore the whole workspace, as a dotfiles repository's do, are not the project's.
        has_own_repository = repository is not None and repository.is_relative_to(root)
        self._is_foreign = folder.is_relative_to(root) and not has_own_repository and is_ignored(root)
        self._is_in_repository = repository is not None and not self._is_foreign
        self._rules = None if everything else _rules_for(folder, root if self._is_foreign else None)

    async def files(self, keep: Keep) -> list[str]:
        """The sorted paths that `keep` accepts. Symbolic links are listed, but not followed."""
        walked, tracked = await asyncio.gather(
            in_thread(lambda stop: [*islice(self._walk(keep, stop), _MAX_FILES)]),
            asyncio.to_thread(self._tracked_but_ignored, keep),
        )
        return sorted({*walked, *tracked})

    async def lines(self, query: Query, keep: Keep, take: Take, only: str = "") -> None:
        """Give `take` the lines, in any order, until it returns False. `only` names a single file."""
        query, ripgrep = query._replace(pattern=portable(query.pattern)), find_program("rg", self._root)
        search = partial(self._ripgrep, ripgrep) if ripgrep else self._scan
        _, tracked = await asyncio.gather(
            search(query, keep, take, [only] if only else []),
            asyncio.to_thread(self._tracked_but_ignored, keep),
        )
        for start in range(0, len(tracked), _FILES_PER_COMMAND):
            await search(query, keep, take, tracked[start : start + _FILES_PER_COMMAND])

    def _walk(self, keep: Keep, stop: threading.Event) -> Iterator[str]:
        pending = [("", self._rules)]
        while pending and not stop.is_set():
            folder, rules = pending.pop()
            try:
                entries = {entry.name: entry for entry in os.scandir(self._prefix + folder)}
            except OSError:
                self.met_unreadable = True
                continue
            if folder and rules is not None and (".gitignore" in entries or ".git" in entries):
                rules = _with_rules_of(self.folder / folder, rules)
            entries.pop(".git", None)
            for name, entry in entries.items():
                if entry.is_dir(follow_symlinks=False):
                    if not (rules and ignored_by(f"{entry.path}/", rules)):
                        pending.append((f"{folder}{name}/", rules))
                elif (entry.is_symlink() or entry.is_file()) and keep(folder + name):
                    yield from () if rules and ignored_by(entry.path, rules) else (folder + name,)

    def _tracked_but_ignored(self, keep: Keep) -> list[str]:
        """Tracked files are part of the project, but a walk misses those that match an ignore rule."""
        if self._rules is None or not self._is_in_repository:
            return []
        listed = query_git(self.folder, self._root, "ls-files", "-z", "--cached", "-i", "--exclude-standard")
        paths = {name: self._prefix + name for name in split_paths(listed) if keep(name)}
        return [
            name for name, path in paths.items() if os.path.isfile(path) and os.path.realpath(path) == path
        ]

    async def _ripgrep(self, program: str, query: Query, keep: Keep, take: Take, names: list[str]) -> None:
        options = {
            "--ignore-case": query.ignore_case,
            f"--context={query.context}": query.context,
            "--text": query.in_binary,
            "--max-count=1": query.first_only,
            "--no-ignore": self._rules is None,
            # In a repository this would also apply the .gitignore files above it.
            "--no-require-git": not self._is_in_repository,
            **dict.fromkeys(("--no-ignore-parent", "--no-ignore-global"), self._is_foreign),
        }
        command = [program, *_RIPGREP, *filter(options.get, options), "-e", query.pattern]
        # A type spares ripgrep the other files. Its --glob would bring ignored files back.
        if by_ending := re.fullmatch(r"(?a)(?:\*\*/)?(\*\.(\w+|\{\w+(,\w+)+\}))", query.glob):
            command += (f"--type-add=wanted:{by_ending[1]}", "--type=wanted")
        command += [f"./{name}" for name in names] or ["."]

        @cache
        def is_wanted(name: str, encoding: str) -> bool:
            # A file with invalid bytes is read both ways, since most of it may still be UTF-8.
            return keep(name) and (encoding == "utf-8" or not _is_utf8(self._prefix + name))

        def take_record(encoding: str, record: bytes) -> bool:
            if not ((head := _RECORD.match(record)) and is_wanted(name := os.fsdecode(head[1]), encoding)):
                return True
            data = record[head.end() :].removeprefix(codecs.BOM_UTF8 if head[2] == b"1" else b"")
            start = int(head[4] or 1) - 1  # Past the end of `data` if the line was cut before its match.
            column = (
                None if head[3] else len(data[: start if start <= len(data) else 0].decode(errors="replace"))
            )
            return take(_line(name, int(head[2]), data.decode(errors="replace"), column))

        for encoding in ("utf-8", "latin1") if query.reads_latin1 else ("utf-8",):
            # Decoding is slower, and plain text does not need it.
            decoding = [] if re.fullmatch(_PLAIN_PATTERN, query.pattern) else [f"--encoding={encoding}"]
            await self._run([*command, *decoding], partial(take_record, encoding))

    async def _run(self, command: list[str], take: Callable[[bytes], bool]) -> None:
        homes = {name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME") if name in os.environ}
        with tempfile.TemporaryFile() as errors:
            process = await asyncio.create_subprocess_exec(
                *command,
                cwd=self.folder,
                env=homes,  # For git's global ignore file.
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
            assert process.stdout
            try:
                has_output = False
                async for record in _records(process.stdout):
                    has_output = True
                    if not take(record):
                        return
                status = await process.wait()
            finally:
                if process.returncode is None:
                    with suppress(ProcessLookupError):
                        os.kill(process.pid, signal.SIGKILL)  # `process.kill` can reap it, and asyncio warns.
                    await process.communicate()
            said = os.pread(errors.fileno(), 2000, 0).decode(errors="replace").strip()
        if status not in (0, 1) and (said or status != 2) and not has_output:
            raise ToolError(f"The search failed: {said or f'ripgrep ended with status {status}.'}")
        self.met_unreadable |= status not in (0, 1)

    async def _scan(self, query: Query, keep: Keep, take: Take, names: list[str]) -> None:
        """Find in Python what ripgrep would find."""

        def scan(stop: threading.Event) -> None:
            compiled = compile_search(query.pattern, ignore_case=query.ignore_case)

            def search(text: str, seconds: float) -> Any:
                return None if stop.is_set() else compiled(text, timeout=seconds, concurrent=True)

            for name in names or self._walk(keep, stop):
                try:
                    chunks = takewhile(lambda _: not stop.is_set(), _chunks(self._prefix + name, query))
                    if stop.is_set() or not all(map(take, _matching_lines(name, chunks, search, query))):
                        return
                except TimeoutError:
                    raise ToolError("The pattern is too slow to match.", "Simplify it.") from None
                except OSError as error:
                    self.met_unreadable |= error.errno != errno.ELOOP  # ELOOP only means a symbolic link.

        await in_thread(scan)


async def list_files(root: Path) -> list[str]:
    """The workspace's files, as sorted paths relative to it."""
    return await Searcher(root, root).files(bool)


def is_ignored(folder: Path) -> bool:
    """Whether `folder` is ignored, or lies in a folder that is."""
    return _rules_for(folder) is None


def _rules_for(folder: Path, top: Path | None = None) -> list[RuleFile] | None:
    """The ignore rules from `top`, or the repository's top, down to `folder`. None if `folder` is ignored."""
    outer = [] if top else repository_rules(Path(folder.anchor))
    top = top or repository_root(folder) or Path(folder.anchor)
    rules = _with_rules_of(top, outer)
    for name in folder.relative_to(top).parts:
        top /= name
        if ignored_by(f"{top}/", rules, default=name in _USUALLY_IGNORED):
            return None
        earlier, rules = len(rules), _with_rules_of(top, rules)
        if [each.lines for each in rules[earlier:]] == [["*"]]:  # As virtual environments and caches have.
            return None
    return rules


def _with_rules_of(folder: Path, outer: list[RuleFile]) -> list[RuleFile]:
    """`outer` plus the folder's own rules. Outer rules do not reach into a nested repository."""
    if os.path.exists(folder / ".git"):
        outer = repository_rules(folder)
    return [*outer, *read_rules(folder / ".gitignore", folder)]


def _is_utf8(path: str) -> bool:
    with suppress(OSError, ToolError, UnicodeDecodeError), open_regular(Path(path)) as file:
        # Incremental, since the read may end in the middle of a character.
        codecs.getincrementaldecoder("utf-8")().decode(file.read(_MAX_SNIFFED_BYTES))
        return True
    return False


async def _records(output: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """Ripgrep's lines, each with the whole name of its file, which can have line breaks of its own."""
    pending, name_so_far = bytearray(), b""
    while chunk := await output.read(_CHUNK):
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            record, name_so_far = name_so_far + pending + end, b""
            pending.clear()
            if b"\0" in record:
                yield record
            elif not _REMARK.fullmatch(record):
                name_so_far = record + b"\n"
        if len(pending) < _MAX_LINE_SIZE:
            pending += rest


def _chunks(path: str, query: Query) -> Iterator[str]:
    """Whole lines that end in LF, until the file turns out to be binary. A huge line comes in parts."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb", _CHUNK) as file:
        overlap = ""
        for text in _decoded(file, query):
            text = overlap + text
            overlap = "" if text.endswith("\n") else text[-_MARGIN:]
            yield text.replace("\r\n", "\n") if "\r" in text else text


def _decoded(file: BinaryIO, query: Query) -> Iterator[str]:
    data = file.read(_CHUNK).removeprefix(codecs.BOM_UTF8)
    if data.startswith(UTF16_MARKS):
        file.seek(0)
        # Used for every file, this wrapper would slow a search by half.
        with io.TextIOWrapper(file, "utf-16", "replace", newline="\n") as wide:
            while (text := wide.read(_CHUNK)) and (query.in_binary or "\0" not in text):
                yield text + wide.readline(_MAX_LINE_SIZE)
        return
    reads_latin1 = query.reads_latin1
    while data and (query.in_binary or b"\0" not in data):
        data += file.readline(_MAX_LINE_SIZE)
        text = data.decode(errors="replace")
        if reads_latin1 and "\ufffd" in text:
            text = data.decode(errors="surrogateescape").translate(_ESCAPED_AS_LATIN1)
        yield text
        data = file.read(_CHUNK)


def _matching_lines(name: str, chunks: Iterable[str], search: _Search, query: Query) -> Iterator[Line]:
    before = deque[tuple[int, str]](maxlen=query.context)
    passed = shown_until = 0
    for chunk in chunks:
        may_match = _may_match(chunk, search, query)
        if may_match or query.context:
            for number, text in enumerate(chunk.removesuffix("\n").split("\n"), passed + 1):
                if match := may_match and search(text, _MAX_LINE_SECONDS):
                    yield from (_line(name, *each, None) for each in before)
                    yield _line(name, number, text, match.start())
                    if query.first_only:
                        return
                    before.clear()
                    shown_until = number + query.context
                elif number <= shown_until:
                    yield _line(name, number, text, None)
                else:
                    before.append((number, text))
        passed += chunk.count("\n")


def _may_match(chunk: str, search: _Search, query: Query) -> bool:
    """Most chunks have no match, and one search of all their lines is far quicker than one for each."""
    try:
        return bool(_SEES_PAST_ITS_LINE.search(query.pattern) or search(chunk, _MAX_CHUNK_SECONDS))
    except TimeoutError:  # A pattern such as `[\w\s]+;` is slower this way, as it runs over line breaks.
        return True


def _line(name: str, number: int, text: str, column: int | None) -> Line:
    start = max(0, (column or 0) - _MARGIN)
    return Line(name, number, text[start : start + 2 * _MARGIN].removesuffix("\r"), column and column - start)
