"""Finding and reading the Markdown files that people write for agents, and their front matter."""

import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from textwrap import dedent
from threading import Thread

import msgspec

from toh_cli.core import __version__, paths
from toh_cli.core.errors import TohError
from toh_cli.core.storage import PRIVATE, write_atomically

MAX_FILE_SIZE = 256 * 1024
SKILL_FILE = "skill.md"  # Matched in any letter case.
IS_PRIVATE = "it is a secret file, or a rule denies reading it"

_MAX_DEPTH = 5  # Of subfolders.
# Front matter can follow a licence comment, or the code fence of the page that it was copied from.
_OPENING = r"\s*(?:<!--(?s:.*?)-->\s*|```\w*\s*)?---+[ \t]*(?=\n)"
_CLOSING = r"\n(?:[ \t]{0,1}---+|\.\.\.)[ \t]*(?:\n|\Z)"
# A field's key. Descriptions can hold unindented example dialogues, whose speakers are not keys.
_KEY = r"""\n[ \xa0]?(?!(?:[Uu]ser|[Aa]ssistant|Context):)["']?(\w[\w-]*)["']?[^\S\n]*[:\uff1a]"""
_COMMENT = r"(?m)(?:^|[ \t])#.*$"
_BRACKETED = r"\((?:[^()\n]|\([^()\n]*\))*\)|\{[^{}\n]*\}"

_compiled = cache(re.compile)  # Compiles on first use, since most runs need none of these patterns.

_SECOND = 10**9
_CLOCK_TICK = _SECOND // 20

_Entries = dict[str, tuple[int, Sequence[str], Sequence[str]]]  # Stamp, keys and values.


class Unusable(Exception):
    """Why a file is left out."""


class FrontMatter:
    """Not a YAML parser: many such files hold colons and brackets that YAML would refuse.

    A key is found in any spelling, so `disallowedTools` is also `disallowed-tools`.
    """

    def __init__(self, keys: Sequence[str] = (), values: Sequence[str] = ()) -> None:
        self.keys, self.values = keys, values
        self._by_key = dict(zip(map(plain_name, keys), values, strict=True))

    def text(self, key: str) -> str:
        """A field of prose, as one line. A `#` in it does not start a comment."""
        if not (value := self._by_key.get(plain_name(key), "").strip()):
            return ""
        if value[0] in "|>" and not value.split(maxsplit=1)[0].strip("|>+-12345"):  # A block's header.
            value = value.partition("\n")[2]
        return _unquoted(_as_line(value))

    def word(self, key: str) -> str:
        if not (value := self._by_key.get(plain_name(key))):
            return ""
        return _unquoted(_as_line(re.sub(_COMMENT, "", value) if "#" in value else value))

    def flag(self, key: str, default: bool) -> bool:
        word = self.word(key).lower()
        return word in ("true", "yes", "on", "1") if word else default

    def items(self, key: str, separators: str = r",\s") -> list[str] | None:
        """A list in any of its forms: flow, block or one string. None if there is no value."""
        if not (value := re.sub(_COMMENT, "", self._by_key.get(plain_name(key), "")).strip()):
            return None
        value = re.sub(r"""(?sm)\A["']?\[(.*)\]["']?\Z|\A[|>][+-]?$|^[ \t]*-[ \t]""", r"\1", value)
        found = re.findall(rf"(?:{_BRACKETED}|[^{separators}])+", value)
        return list(filter(None, (each.strip(" \t\"'") for each in found)))

    def keys_other_than(self, *known: str) -> tuple[str, ...]:
        plain = set(map(plain_name, known))
        return tuple(key for key in dict.fromkeys(self.keys) if plain_name(key) not in plain)


@lru_cache(maxsize=256)
def plain_name(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def split_front_matter(text: str) -> tuple[FrontMatter, int]:
    """The fields, and where the body starts."""
    if text.startswith("---\n"):
        start = len("---")
    elif opening := re.match(_OPENING, text):
        start = opening.end()
    else:
        return FrontMatter(), 0
    if not (closing := _compiled(_CLOSING).search(text, start)):
        if _compiled(_KEY).match(text, start):
            raise Unusable("its front matter has no closing ---")
        return FrontMatter(), 0
    block = text[start : closing.start()]
    block = re.sub(r"\n#.*", "", block) if "\n#" in block else block
    rest, *pieces = _compiled(_KEY).split(dedent(block) if block.lstrip("\n")[:1].isspace() else block)
    is_prose = rest.strip() and not pieces  # The two `---` lines were horizontal rules.
    return FrontMatter(pieces[::2], pieces[1::2]), 0 if is_prose else closing.end()


def read_text(path: str | Path) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a named pipe would block.
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise Unusable("it is not a plain file")
            if status.st_size > MAX_FILE_SIZE:
                raise Unusable(f"it is larger than {MAX_FILE_SIZE // 1024} KiB")
            data = os.read(descriptor, status.st_size)
        finally:
            os.close(descriptor)
    except OSError as error:
        is_broken_link = isinstance(error, FileNotFoundError) and os.path.islink(path)
        raise Unusable("it links to nothing" if is_broken_link else error.strerror) from error
    if b"\0" not in data:  # Null bytes suggest UTF-16 without a byte-order mark.
        with suppress(UnicodeDecodeError):
            text = data.decode().removeprefix("\ufeff")
            return text.replace("\r\n", "\n").replace("\r", "\n") if b"\r" in data else text
    raise Unusable("it is not UTF-8 text")


def find_files(folder: Path, ending: str, project: Path | None) -> Iterator[tuple[str, str]]:
    """The path and the real path of each file, at any depth, whose name has that `ending`.

    With the ending `SKILL_FILE`, a folder that has the file is not searched further. A link that is broken,
    or that leads out of `project`, is yielded as if it were a match, so that it gets reported.
    """
    seen: set[str] = set()

    def follow(link: str, depth: int) -> Iterator[tuple[str, str]]:
        real = os.path.realpath(link)
        if not os.path.isdir(real):
            if link.lower().endswith(ending) or not os.path.exists(real):
                yield link, real
        elif project and not Path(real).is_relative_to(project):
            yield link, real
        elif real not in seen:
            seen.add(real)
            yield from walk(link, real, depth)

    def walk(place: str, real: str, depth: int) -> Iterator[tuple[str, str]]:
        entries = []
        with suppress(OSError):  # A listing of each skill's folder would cost several times as much.
            if ending == SKILL_FILE and depth and stat.S_ISREG(os.lstat(f"{place}/SKILL.md").st_mode):
                yield f"{place}/SKILL.md", f"{real}/SKILL.md"
                return
        with suppress(OSError), os.scandir(place) as scan:
            entries = sorted((each.name, each) for each in scan if not each.name.startswith("."))
        if ending == SKILL_FILE and depth:
            entries = [each for each in entries if each[0].lower() == SKILL_FILE][:1] or entries
        for name, entry in entries if depth <= _MAX_DEPTH else ():
            if entry.is_symlink():
                yield from follow(entry.path, depth + 1)
            elif entry.is_dir():
                yield from walk(entry.path, f"{real}/{name}", depth + 1)
            elif name.lower().endswith(ending):
                yield entry.path, f"{real}/{name}"

    return follow(str(folder), 0) if os.path.isdir(folder) else iter(())


def check_inside(path: Path, real: Path, project: Path) -> None:
    """Anyone may have written a cloned project, so it must not make toh read the user's other files."""
    if not real.is_relative_to(project) or ".git" in real.relative_to(project).parts:
        raise Unusable(f"it {'is' if real == path else 'links to something'} outside the project")


def project_folders(root: Path) -> dict[Path, Path]:
    """`root` and its parents in the repository, each with the folder that its files may not reach out of."""
    folders = paths.up_to_repository_root(root)
    holds_home = Path.home().resolve().is_relative_to(folders[-1])  # As with a dotfiles repository.
    return {folder: folder if holds_home else folders[-1] for folder in folders}


def _as_line(text: str) -> str:
    text = text.strip()
    return " ".join(text.split()) if "\n" in text else text


def _unquoted(text: str) -> str:
    if (quote := text[:1]) not in ('"', "'"):
        return text
    inside, closing, rest = text[1:].rpartition(quote)
    if not closing or rest.lstrip()[:1] not in ("", "#"):
        return text
    if quote == "'":
        return inside.replace("''", "'")
    with suppress(ValueError):
        return msgspec.json.decode(f'"{inside}"', type=str)
    return inside.replace('\\"', '"')


class FrontMatterCache:
    """Caches a large folder's front matter, so that a turn need not read the unchanged files."""

    def __init__(self, folder: Path, read: Callable[[str], FrontMatter]) -> None:
        self._read = read
        # Another release may parse differently.
        self._file = paths.cache_dir() / "front-matter" / __version__ / paths.name_for(folder)
        self._stored: _Entries = {}
        self._current: _Entries = {}
        with suppress(OSError, ValueError):
            self._stored = msgspec.json.decode(self._file.read_bytes(), type=_Entries)

    def read(self, file: str) -> FrontMatter:
        try:
            stamp = paths.stamp_of(status := os.stat(file))
        except OSError:
            return self._read(file)  # Reports why the file cannot be read.
        if (entry := self._stored.get(file)) and entry[0] == stamp:
            self._current[file] = entry
            return FrontMatter(entry[1], entry[2])
        front = self._read(file)
        if _is_settled(status.st_ctime_ns):
            self._current[file] = (stamp, front.keys, front.values)
        return front

    def save(self) -> None:
        """Writes in a thread, so that the turn does not wait for the disk."""
        if self._current != self._stored:
            Thread(target=self._write).start()

    def _write(self) -> None:
        with suppress(TohError, UnicodeError):
            write_atomically(self._file, msgspec.json.encode(self._current), PRIVATE)


def _is_settled(changed: int) -> bool:
    """A second change within one tick of the clock would leave the same stamp. Some disks tick slowly."""
    return time.time_ns() - changed > (_CLOCK_TICK if changed % _SECOND else 2 * _SECOND)
