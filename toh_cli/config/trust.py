"""What the user has agreed to have run or allowed, by its exact content.

A project has one record, which its worktrees share. One more covers the user's own files for other agents.
"""

import hashlib
import os
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from toh_cli.core import paths
from toh_cli.core.paths import is_within, real_path, repository_root, stamp_of
from toh_cli.core.project import Project
from toh_cli.core.storage import PRIVATE, Versioned, locked, read_document, write_atomically
from toh_cli.core.text import visible

_VERSION = 2

_PROJECT_FOLDER = r"\$CLAUDE_PROJECT_DIR\b|\$\{CLAUDE_PROJECT_DIR(:-[^}]*)?\}|\$PWD\b|\$\{PWD\}|\$\(pwd\)"
_REPOSITORY = r"\$\(git rev-parse --show-toplevel[^)]*\)"
_FOLDER_MARK, _REPOSITORY_MARK = "\x01", "\x02"  # Replace those two while a command is split into words.
# Words that can come before the script that a command runs.
_LEADS_TO_SCRIPT = (
    r"\w+=.*|-.*|[\d.]+s?|(.*/)?(python[\d.]*|(ba|z|da|fi)?sh|node|deno|bunx?|tsx|ts-node|ruby|perl|php|pwsh"
    r"|env|uvx?|npx|pnpm|yarn|poetry|pipenv|pdm|go)|run|exec|source|\.|timeout|nohup|time|nice|command|xargs"
    r"|if|then|else|elif|do|while|!|\{"
)
# How a script names another: as a file, or as a module to import.
_NAMES_CODE = r"""([\w./-]+\.(?:sh|bash|py|[cm]?[jt]s|rb))\b|["'](\.[\w./-]+)["']|(?:from|import) +([\w.]+)"""
_MAX_FOLLOWED_BYTES = 1 << 20
# Without a script, Python looks in the working folder first, even for `json`.
_PYTHON_WITHOUT_SCRIPT = r"\bpython[\d.]* +(-\w+ +)*(-[cm]\b|-\s|<<)"
# Programs that run whatever a project defines, and the files that show it to be such a project.
_BUILD_TOOLS = {
    r"np[mx]|pnpm|yarn|bunx?|eslint|prettier|jest|vitest": ("package.json", ".npmrc", "node_modules"),
    r"uv|poetry|pipenv|pdm|pytest|tox|nox|mypy": ("pyproject.toml", "setup.cfg", "conftest.py", "tests"),
    r"make": ("Makefile", "makefile", "GNUmakefile"),
    r"just": ("justfile", "Justfile"),
    r"cargo": ("Cargo.toml",),
    r"go": ("go.mod",),
    r"bundle|rake": ("Gemfile", "Rakefile"),
    r"gradle|mvn": ("build.gradle", "build.gradle.kts", "pom.xml"),
    r"pre-commit": (".pre-commit-config.yaml",),
}

# "own" is the user's config.toml, which needs no trust. "user" is their other files, trusted once everywhere.
Origin = Literal["own", "user", "project"]
_Role = Literal["folder", "launcher", "module", "script"]


class TrustItem(Struct, frozen=True):
    """A part of a file that runs or allows something, and so needs trust."""

    path: Path
    content: str  # All that trust covers.
    asks: tuple[str, ...]  # One line for each thing that it does, such as "allow bash:ls without asking".
    part: str = ""  # Tells apart several items of one file.

    @property
    def digest(self) -> str:
        return _digest(self.content.encode(errors="surrogatepass"))


class _Record(Versioned):
    path: str  # For whoever reads the file, whose name is a hash.
    digests: dict[str, str]


class _V1Record(Versioned):
    """The format of version 1, which is read but never written. It covers one `.toh` folder."""

    digest: str  # Of the settings, and of the models that subagents name.
    command_models: list[tuple[str, str]] = msgspec.field(default_factory=list)


class _Store:
    """The trust records that apply in one working folder."""

    def __init__(self, root: Path) -> None:
        self.project = Project.of(paths.repository_root(root) or root)
        self.files = [_record_file(folder) for folder in self.project.folders]
        self.user_file = _record_file("user")
        own = (paths.claude_dir(), paths.codex_dir(), paths.claude_state_file(), Path.home() / ".agents")
        # A home folder can be the project, or be kept in git.
        self._users_own = [place for place in own if place.is_relative_to(self.project.folder)]

    def locate(self, item: TrustItem) -> tuple[list[Path], str]:
        """The files that may record `item`, and its key in them. New trust goes into the first file."""
        folder = next(filter(item.path.is_relative_to, self.project.folders), None)
        if not folder or any(map(item.path.is_relative_to, self._users_own)):
            return [self.user_file], f"{item.path.as_uri()}#{item.part}"
        return self.files, f"{item.path.as_uri().removeprefix(folder.as_uri()).lstrip('/')}#{item.part}"


def is_trusted(root: Path, item: TrustItem) -> bool:
    return not untrusted(root, [item])


def untrusted(root: Path, items: Sequence[TrustItem]) -> list[TrustItem]:
    if not items:
        return []
    store = _Store(root)
    records = {file: _read_digests(file) for file in (*store.files, store.user_file)}

    def is_recorded(item: TrustItem) -> bool:
        files, key = store.locate(item)
        return item.digest in (records[f].get(key) for f in files)

    waiting = [item for item in items if not is_recorded(item)]
    folders = {folder for item in waiting for folder in item.path.parents[:2] if folder.name == ".toh"}
    covered = {each for folder in folders for each in _covered_by_v1(folder)}
    return [item for item in waiting if (item.path, item.part, item.content) not in covered]


def predates_scripts(item: TrustItem) -> bool:
    """Whether a version 1 record trusts these settings. It then also covers their servers' scripts."""
    return (item.path, item.part, item.content) in _covered_by_v1(item.path.parent)


def was_trusted(root: Path, path: Path) -> bool:
    """Whether the user has trusted some content of this settings file."""
    files, key = _Store(root).locate(TrustItem(path, "", ()))
    return any(key in _read_digests(file) for file in files) or any(_v1_records(path.parent))


def trust(root: Path, items: Iterable[TrustItem]) -> None:
    """Trust the content that the user was shown, whatever the files hold by now."""
    store, added = _Store(root), defaultdict[Path, dict[str, str]](dict)
    for item in items:
        (file, *_), key = store.locate(item)
        added[file][key] = item.digest
    for file, digests in added.items():
        owner = Path.home() if file == store.user_file else store.project.folder
        with locked(file):
            record = _Record(_VERSION, owner.as_uri(), _read_digests(file) | digests)
            write_atomically(file, msgspec.json.encode(record), PRIVATE)
    store.project.save_location()


def revoke_trust(root: Path) -> None:
    """Revoke all that is trusted in `root`: the project's files, and the user's files for other agents."""
    store = _Store(root)
    older = (file for folder in paths.up_to_repository_root(root) for file in _v1_files(folder / ".toh"))
    for file in (*store.files, store.user_file, *older):
        file.unlink(missing_ok=True)


def asks_by_file(items: Iterable[TrustItem]) -> dict[Path, list[str]]:
    """The lines of the trust question. Escaped, not stripped, so that the user sees all that would run."""
    lines = defaultdict[Path, list[str]](list)
    for item in items:
        lines[item.path] += (visible(ask, keep="") for ask in item.asks)
    return lines


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _record_file(key: Path | str) -> Path:
    return paths.data_dir() / "trusted" / f"{paths.name_for(key)}.json"


def _read_digests(file: Path) -> dict[str, str]:
    with suppress(ValueError):  # A damaged record trusts nothing.
        if record := read_document(file, _Record, _VERSION):
            return record.digests
    return {}


# Records of version 1, which stay valid for what they covered


def _v1_files(folder: Path) -> list[Path]:
    return [_record_file(each / ".toh/config.toml") for each in Project.of(folder.parent).folders]


def _v1_records(folder: Path) -> Iterator[_V1Record]:
    for file in _v1_files(folder):
        with suppress(ValueError):
            if record := read_document(file, _V1Record, 1):
                yield record


def _covered_by_v1(folder: Path) -> Iterator[tuple[Path, str, str]]:
    """The path, part and content of each item in a `.toh` folder that a version 1 record covers."""
    for record in _v1_records(folder):
        settings, subagents = folder / "config.toml", _models_in(folder / "agents")
        text = _text_of(settings)
        if _digest(msgspec.json.encode([text, list(subagents.values())])) == record.digest:
            commands = _models_in(folder / "commands").items()
            models = subagents | {path: named for path, named in commands if named in record.command_models}
            yield settings, "", text
            yield from ((path, "model", model) for path, (_, model) in models.items())


def _models_in(folder: Path) -> dict[Path, tuple[str, str]]:
    """The name and the model of each file that has one, as version 1 recorded them."""
    found = {}
    for path in sorted(folder.glob("*.md")):
        front = re.match(r"(?ms)\A\s*---[ \t]*\n(.*?)^---[ \t]*$", _text_of(path))
        block = front[1] if front else ""
        fields = dict(re.findall(r"""(?m)^(name|model):[ \t]*["']?(.*?)["']?[ \t]*$""", block))
        if fields.get("model", "") not in ("", "inherit"):
            found[path] = ("-".join((fields.get("name") or path.stem).split()), fields["model"])
    return found


def _text_of(path: Path) -> str:
    with suppress(OSError):
        if path.is_file():
            return path.read_text(encoding="utf-8-sig", errors="replace")
    return ""


class Program(Struct, frozen=True):
    """A command that runs outside the sandbox, and the code of the project that it would run.

    Trust in the command alone would mean little if that code could then change, or come from any clone.
    """

    command: str
    folder: Path  # Where it runs.
    project: Path  # The value of its CLAUDE_PROJECT_DIR.
    owner: str  # Such as "a hook".
    origin: Origin

    def scripts(self) -> list[Path]:
        """The project files that the command runs, and the neighbouring code that those files refer to."""
        top, named = self._top, self._named_files()
        found = [path for path in named if is_within(path, top)]
        # Code at the project's top, or outside a script's folder, is taken for the script's input.
        folders = tuple(f"{script.parent}/" for script in found if script.parent not in (top, self.project))
        folders = tuple(each for each in folders if "/node_modules/" not in each)  # A package is too large.
        for script in found if folders else ():  # The list grows in the loop, so helpers are followed too.
            names = _paths_in(self._code_of(script), script.parent)
            helpers = (Path(name) for name in names if name.startswith(folders) and os.path.isfile(name))
            found += [path for path in helpers if path not in found]
        code = "\n".join([self.command, *map(self._code_of, named)])
        if re.search(_PYTHON_WITHOUT_SCRIPT, code) and is_within(self.folder, top):
            found += _modules_in(self.folder, set(re.findall(r"(?:from|import) +(\w+)", code)))
        return list(dict.fromkeys(found))

    def trust_items(self) -> Iterator[TrustItem]:
        for script in self.scripts() if self.origin != "own" else ():
            with suppress(OSError):
                real = real_path(script)
                is_inside = is_within(real, self._top)
                content = _file_digest(real, stamp_of(real.stat())) if is_inside else str(real)
                yield TrustItem(script, content, (f"run as a script of {self.owner}",), "script")
        for tool, file in self._build_files() if self.origin == "user" else ():
            ask = f"let {tool}, for {self.owner} of your own, run this project's code, also after it changes"
            yield TrustItem(file, "", (ask,), "build")

    def obstacle(self, root: Path) -> str:
        """Why the command may not run although its settings file is trusted. Empty if it may."""
        waiting = untrusted(root, list(self.trust_items()))
        if scripts := [item.path.name for item in waiting if item.part == "script"]:
            return f"its script {', '.join(scripts)} is new or has changed"
        return "it would run code of this project, which is not trusted" if waiting else ""

    @property
    def _top(self) -> Path:
        return repository_root(self.project) or self.project

    def _named_files(self) -> list[Path]:
        places = {ord(_FOLDER_MARK): str(self.project), ord(_REPOSITORY_MARK): str(self._top)}
        found, folder = list[Path](), self.folder
        for role, word in _words(self.command):
            name = word.replace(".", "/") if role == "module" else os.path.expanduser(word.translate(places))
            path = Path(os.path.normpath(folder / name))
            if role == "folder":
                folder = path
            elif role == "module":
                found += (Path(f"{path}.py"), path / "__main__.py")
            elif role == "script":
                found.append(path)
        return list(filter(os.path.isfile, found))

    def _code_of(self, script: Path) -> str:
        """The script's text. Empty for a link in the project that leads out of it."""
        real = real_path(script)
        with suppress(OSError):
            if is_within(real, self._top) or not is_within(script, self._top):
                return _read_code(real, stamp_of(real.stat()))
        return ""

    def _build_files(self) -> Iterator[tuple[str, Path]]:
        """For each build tool in the command, the first file that it would find."""
        programs = [os.path.basename(word) for role, word in _words(self.command) if role != "folder"]
        for pattern, names in _BUILD_TOOLS.items():
            if tool := next(filter(re.compile(pattern).fullmatch, programs), None):
                folders = (each for each in (self.folder, *self.folder.parents) if is_within(each, self._top))
                if file := next(filter(os.path.lexists, (f / name for f in folders for name in names)), None):
                    yield tool, file


@lru_cache(maxsize=256)
def _file_digest(file: Path, stamp: int) -> str:
    """`stamp` only invalidates the cache."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@lru_cache(maxsize=64)
def _read_code(file: Path, stamp: int) -> str:
    with file.open("rb") as stream:
        data = stream.read(_MAX_FOLLOWED_BYTES)
    return "" if b"\0" in data else data.decode(errors="replace")


@lru_cache(maxsize=64)
def _paths_in(code: str, folder: Path) -> list[str]:
    """Every path that `code` might refer to. A leading variable, as in `$DIR/a.sh`, stands for `folder`."""
    names: list[str] = []
    for file, relative, module in re.findall(_NAMES_CODE, code):
        if file:
            names += (file.lstrip("/"), file.partition("/")[2], os.path.basename(file))
        elif relative:
            names += (f"{relative}.js", f"{relative}.ts")
        else:
            names += (module.strip(".").replace(".", "/") + end for end in (".py", "/__init__.py"))
    return list(dict.fromkeys(os.path.normpath(f"{folder}/{name}") for name in names if name))


def _modules_in(folder: Path, imported: set[str]) -> Iterator[Path]:
    """The files in `folder` that would shadow a standard module, or supply one of the `imported` names."""
    with suppress(OSError):
        for name in sorted(os.listdir(folder)):
            if (stem := name.partition(".")[0]) in sys.stdlib_module_names or stem in imported:
                files = (folder / name, *(folder / name).glob("__init__.*"))
                yield from (each for each in files if each.suffix in (".py", ".pyc", ".so"))


@lru_cache(maxsize=64)
def _words(command: str) -> list[tuple[_Role, str]]:
    """The words that say what the command runs, and the folders that it changes to."""
    command = re.sub(r"(?m)^\s*#.*", "", command)
    command = re.sub(_REPOSITORY, _REPOSITORY_MARK, re.sub(_PROJECT_FOLDER, _FOLDER_MARK, command))
    with_tilde = re.sub(r"\$HOME\b|\$\{HOME\}", "~", command)
    lexer = shlex.shlex(with_tilde, posix=True, punctuation_chars=";|&()`\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    found, previous, wants_script = list[tuple[_Role, str]](), "", True
    with suppress(ValueError):  # A quote that is not closed.
        for word in lexer:
            if not word.strip(lexer.punctuation_chars):
                wants_script = True
            elif "$(" in word or (wants_script and re.fullmatch(r"-\w*c", previous)):
                found += _words(word) if len(word) < len(command) else ()
            elif previous in ("cd", "--directory"):
                found.append(("folder", word))
            elif wants_script and re.fullmatch(_LEADS_TO_SCRIPT, word):
                found.append(("launcher", word))
            elif wants_script:
                found.append(("module" if previous == "-m" else "script", word))
                is_option_value = previous.startswith("-") and previous != "-m"
                wants_script = is_option_value and not re.search(r"[/.]", word)
            previous = word
    return found
