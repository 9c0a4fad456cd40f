"""Instruction files such as `AGENTS.md`, the files that they import, and rules for some paths only."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from toh_cli.config.inventory import Item
from toh_cli.config.markdown_files import (
    IS_PRIVATE,
    FrontMatter,
    Unusable,
    check_inside,
    find_files,
    project_folders,
    read_text,
    split_front_matter,
)
from toh_cli.core import paths

FILE_NAMES = ("AGENTS.override.md", "AGENTS.md", "CLAUDE.md", "CLAUDE.local.md")

_MAX_IMPORT_DEPTH = 4
# An `@path` import, in group 3. Code and comments are matched only so that they are skipped.
_IMPORT = (
    r"(?ms)^[ \t]*(`{3,}|~{3,}).*?(?:^[ \t]*\1|\Z)|(`+)[^\n]+?\2|<!--.*?-->"
    r"|(?<![\w@/\\.])@((?:\\ |[^\s`，。；：、])+)"
)
_CLOSING_PUNCTUATION = ".,;:!?)]}>*_\"'"
# Files in these folders are installed, not written by the project, so they may not instruct the model.
_FOREIGN_FOLDERS = ("node_modules", "site-packages", ".git", ".toh", ".agents", ".claude", ".codex")


class InstructionFile(Struct, frozen=True):
    path: Path
    text: str
    imports: tuple[InstructionFile, ...]
    folder: Path  # The folder that the instructions apply to.
    globs: tuple[str, ...] = ()  # If given, they apply only to these paths in the folder.
    ignored: tuple[str, ...] = ()

    def with_imports(self) -> Iterator[InstructionFile]:
        yield self
        for imported in self.imports:
            yield from imported.with_imports()


class Instructions:
    """Reads each folder once, and each file once however many names it has."""

    def __init__(self, root: Path, other_agents: bool, is_private: Callable[[Path], bool]) -> None:
        """`is_private` says whether a file is secret, or a rule forbids reading it."""
        self.left_out: list[Item] = []  # Files skipped for a fault, which the user should be told about.
        self._passed_over: list[Item] = []
        self._other_agents = other_agents
        self._is_private = is_private
        self._boundaries = project_folders(root)
        self._top = self._boundaries[root]
        self._seen: set[str] = set()
        self._users = self._read_users()
        self._by_folder = {folder: self._read_folder(folder) for folder in reversed(self._boundaries)}
        self._at_start = [*self._users, *(each for files in self._by_folder.values() for each in files)]

    def at_start(self) -> list[InstructionFile]:
        """The user's, then the project's from the top of the repository down to the working folder."""
        return [each for each in self._at_start if not each.globs]

    def along(self, path: Path) -> list[InstructionFile]:
        """The further files that may apply to a real path: rules with globs, and files in its subfolders."""
        found, folder = [each for each in self._at_start if each.globs], self._top
        for name in path.relative_to(folder).parts if path.is_relative_to(folder) else ():
            if name in _FOREIGN_FOLDERS:
                break
            if (folder := folder / name) not in self._by_folder:
                self._by_folder[folder] = self._read_folder(folder) if os.path.isdir(folder) else []
            if folder not in self._boundaries:
                found += self._by_folder[folder]
        return found

    def items(self) -> list[Item]:
        """The inventory of the folders that have been read so far."""
        files = (*self._users, *(each for files in self._by_folder.values() for each in files))
        loaded = [item for each in files for item in self._items_of(each)]
        known = {item.path for item in loaded}  # A skipped file may still have been imported.
        return [*loaded, *self.left_out, *(item for item in self._passed_over if item.path not in known)]

    def _items_of(self, file: InstructionFile) -> Iterator[Item]:
        scope = ", ".join(file.globs) or ("" if file.folder in self._boundaries else f"{file.folder.name}/")
        when = scope and f"once work reaches {scope}"
        for each in file.with_imports():
            reason = when if each is file else f"imported by {file.path.name}"
            yield Item("instructions", each.path.name, each.path, "loaded", reason, each.ignored)

    def _read_users(self) -> list[InstructionFile]:
        own, claude, codex = paths.config_dir(), paths.claude_dir(), paths.codex_dir()
        choices = [[own / "AGENTS.md"], [own / "CLAUDE.md"]]
        if not self._other_agents:
            return self._read_all(self._first_of(choices), (), self._top, None)
        choices += [[claude / "CLAUDE.md"], [codex / "AGENTS.override.md"], [codex / "AGENTS.md"]]
        return self._read_all(self._first_of(choices), [claude / "rules"], self._top, None)

    def _read_folder(self, folder: Path) -> list[InstructionFile]:
        override, agents, claude, local = (folder / name for name in FILE_NAMES)
        boundary = self._boundaries.get(folder, self._top)
        if not self._other_agents:
            choices = [[agents], [claude]] if folder in self._boundaries else [[agents]]
            return self._read_all(self._first_of(choices), (), folder, boundary)
        main = self._first_of([[override], [agents], [claude, folder / ".claude/CLAUDE.md"]])
        return self._read_all(
            [*main, *self._first_of([[local]])], [folder / ".claude/rules"], folder, boundary
        )

    def _first_of(self, choices: list[list[Path]]) -> list[Path]:
        """The files of the first choice that has any. Empty ones, which tools leave behind, come last."""
        present = [found for choice in choices if (found := list(filter(os.path.lexists, choice)))]
        if len(present) > 1:
            present.sort(key=lambda files: all(map(_is_blank, files)))
        chosen, *others = present or [[]]
        for path in (path for other in others for path in other):
            if os.path.realpath(path) != os.path.realpath(chosen[0]):
                reason = f"{paths.short_path(chosen[0], self._top)} is used instead"
                self._passed_over.append(Item("instructions", path.name, path, "skipped", reason))
        return chosen

    def _read_all(
        self, files: list[Path], rule_folders: Iterable[Path], folder: Path, boundary: Path | None
    ) -> list[InstructionFile]:
        rules = [Path(path) for each in rule_folders for path, _ in find_files(each, ".md", boundary)]
        found = [self._read(path, folder, boundary) for path in files]
        found += (self._read(path, folder, boundary, is_rule=True) for path in rules)
        return list(filter(None, found))

    def _read(
        self, path: Path, folder: Path, boundary: Path | None, depth: int = 0, *, is_rule: bool = False
    ) -> InstructionFile | None:
        """`boundary` is the project that the file must be inside, or None for a file of the user's."""
        if (real := os.path.realpath(path)) in self._seen:
            return None
        try:
            self._check(path, Path(real), boundary, depth)
            text = read_text(path)
            front, start = split_front_matter(text) if is_rule else (FrontMatter(), 0)
            text = text[start:].strip()
        except Unusable as reason:
            self.left_out.append(Item("instructions", path.name, path, "skipped", str(reason)))
            return None
        globs, ignored = tuple(front.items("paths", r",\n") or ()), front.keys_other_than("paths")
        # A path rule or a subfolder's file may never be sent, so what it imports must not count as seen.
        is_conditional = not depth and (globs or folder not in self._boundaries)
        earlier = set(self._seen) if is_conditional else self._seen
        self._seen.add(real)
        imported = (
            self._read(each, folder, boundary, depth + 1) for each in _imports(text, path, Path(real))
        )
        file = InstructionFile(path, text, tuple(filter(None, imported)), folder, globs, ignored)
        self._seen = earlier
        return file

    def _check(self, path: Path, real: Path, boundary: Path | None, depth: int) -> None:
        if depth > _MAX_IMPORT_DEPTH:
            raise Unusable(f"imports go only {_MAX_IMPORT_DEPTH} deep")
        if boundary:
            check_inside(path, real, boundary)
        # toh's config folder counts as secret, but the user's Markdown files in it are meant to be read.
        if (boundary or (depth and real.suffix != ".md")) and self._is_private(path):
            raise Unusable(IS_PRIVATE)


def _is_blank(path: Path) -> bool:
    try:
        return not read_text(path).strip()
    except Unusable:
        return False


def _imports(text: str, path: Path, real: Path) -> Iterator[Path]:
    """An `@word` that names no file is prose, unless it ends in `.md`."""
    for match in re.finditer(_IMPORT, text) if "@" in text else ():
        if not match[3]:
            continue
        word = match[3].replace("\\ ", " ").partition("#")[0]
        names = [os.path.expanduser(name) for name in (word, word.rstrip(_CLOSING_PUNCTUATION))]
        places = [os.path.normpath(base.parent / name) for name in names for base in (path, real)]
        if found := next(filter(os.path.isfile, places), places[2] if names[1].endswith(".md") else ""):
            yield Path(found)
