"""The settings in force in a folder: the user's, and a project's as far as the user trusts them.

Anyone may have written a cloned repository. Until its files are trusted, they can only make toh more careful.
Most projects have no such files, so the modules that read them are imported only when one is found.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import msgspec
from msgspec.structs import replace

from toh_cli.config.settings import (
    Settings,
    load_settings,
    overlay,
    parse_settings,
    parse_table,
    read_settings_text,
)
from toh_cli.core import paths
from toh_cli.core.errors import TohError, explain, suggest
from toh_cli.core.events import Notice
from toh_cli.core.messages import Json
from toh_cli.core.options import Mode
from toh_cli.core.project import Project, owning_folder
from toh_cli.core.secrets import mask_spans
from toh_cli.core.storage import PRIVATE, Versioned, read_document, write_atomically

if TYPE_CHECKING:
    from toh_cli.config.entries import Entry, SettingsFile
    from toh_cli.config.inventory import Item
    from toh_cli.config.trust import TrustItem

_NARROWEST_FIRST = get_args(Mode)
_OTHER_AGENTS = (".claude/settings.json", ".claude/settings.local.json", ".codex", ".mcp.json")
_SETS_DENY = r"""(?im)^[^#\n]*\bdeny["']?[ \t]*[=:.\[\]]"""
REVIEW_TRUST = suggest("Review them with {}.", "toh config trust", "/trust")

ChatMode = Literal["ask", "auto"]

_MODE_VERSION = 1


class _ProjectFile(msgspec.Struct, frozen=True):
    path: Path
    text: str
    table: Json
    settings: Settings
    is_trusted: bool


class _Places:
    """Where a folder's settings files can be. Every request and call checks, so the paths are cached."""

    def __init__(self, root: Path, top: Path | None) -> None:
        folders = paths.up_to_repository_root(root)
        self._root, self.user_file = root, paths.settings_file()
        self._projects = {f"{owning_folder(each)}/.toh/config.toml": each for each in folders}
        owners = {*map(owning_folder, folders), paths.main_checkout(top or root)}
        users = (paths.claude_dir() / "settings.json", paths.claude_state_file(), paths.codex_dir())
        self._others = [
            *(f"{folder}/{name}" for folder in owners for name in _OTHER_AGENTS),
            *map(str, users),
        ]

    def project_files(self) -> dict[Path, Path]:
        """The project's config.toml files, each with the folder that it applies to."""
        present = (file for file in self._projects if os.access(file, os.F_OK) and os.path.isfile(file))
        return {Path(file): self._projects[file] for file in present}

    def has_other_agent_files(self) -> bool:
        return any(os.access(place, os.F_OK, follow_symlinks=False) for place in self._others)

    def other_agent_files(self) -> list[SettingsFile]:
        if not self.has_other_agent_files():
            return []
        from toh_cli.config.other_agents import read_other_agents

        return read_other_agents(self._root)


def _places(root: Path) -> _Places:
    return _cached_places(root, paths.repository_root(root), paths.folder_variables())


@lru_cache(maxsize=8)
def _cached_places(root: Path, top: Path | None, _folder_variables: object) -> _Places:
    return _Places(root, top)


class _Snapshot:
    """The settings files that apply in a folder, as they are now."""

    def __init__(self, root: Path) -> None:
        self.root, self._places = root, _places(root)
        self.own = load_settings(self._places.user_file)
        self.settings = self.own  # The user's, overlaid below with the project's if those are trusted.
        self.notices: list[Notice] = []
        self.project: _ProjectFile | None = None
        try:
            self.project = _read_project(root) if self._places.project_files() else None
        except (TohError, OSError) as error:
            from toh_cli.config.trust import was_trusted

            # The user relies on a file that they once trusted, and may be editing it.
            if was_trusted(root, project_settings_file(root)):
                raise
            self.notices.append(Notice(f"{explain(error).message} Its settings are ignored."))
        if (project := self.project) and project.is_trusted:
            self.settings = _merge(self.own, project.table)
        elif project and "mode" in project.table and not _widens(project.settings.mode, self.own.mode):
            self.settings = replace(self.own, mode=project.settings.mode)

    @property
    def has_entries(self) -> bool:
        """Whether there can be a hook, a rule or a server that `settings` does not give."""
        project = self.project and self.project.settings
        has_others = self.settings.other_agents and self._places.has_other_agent_files()
        return bool(has_others or self.settings.hooks or (project and (project.hooks or project.mcp)))

    def files(self) -> list[SettingsFile]:
        """Other agents' files, then toh's. toh's come last so that they win a clash."""
        from toh_cli.config.entries import SettingsFile

        files = self._places.other_agent_files() if self.settings.other_agents else []
        folders = paths.up_to_repository_root(self.root)
        files.append(SettingsFile.of_toh(self.own, paths.settings_file(), self.root, folders[-1]))
        if project := self.project:
            # A worktree can have the main checkout's settings, but their hooks must work on the worktree.
            folder = next((f for f in folders if owning_folder(f) == project.path.parents[1]), folders[-1])
            files.append(SettingsFile.of_toh(project.settings, project.path, folder, folder, project.text))
        return files


def project_settings_file(root: Path) -> Path:
    return paths.toh_folder(owning_folder(root)) / "config.toml"


def settings_for(root: Path) -> tuple[Settings, list[Notice]]:
    """The settings in force in `root`, and notices about what was left out of them."""
    snapshot, waiting = _Snapshot(root), []
    settings, project, notices = snapshot.settings, snapshot.project, snapshot.notices
    if project and not project.is_trusted and any(_requests(project, settings)):
        waiting.append(project.path)
    if snapshot.has_entries:
        from toh_cli.config.entries import resolve, with_entries

        entries = resolve(root, files := snapshot.files())
        settings = with_entries(settings, entries)
        notices += (Notice(warning) for file in files for warning in file.warnings)
        for item in (entry.item for entry in entries if entry.item.state == "untrusted"):
            if item.reason:  # Its file is trusted, but not what it runs.
                text = f"The MCP server {item.name} does not start: {item.reason}."
                notices.append(Notice(text, REVIEW_TRUST))
            else:
                waiting.append(item.path)
    if waiting:
        names = ", ".join(map(str, dict.fromkeys(waiting)))
        text = f"The settings in {names} are not trusted, so they run and allow nothing."
        notices.append(Notice(text, REVIEW_TRUST))
    return settings, notices


def settings_entries(root: Path, *, lists_all: bool = False) -> list[Entry]:
    """The hooks, rules and MCP servers. Without `lists_all`, empty if they add nothing to `Settings`."""
    if not ((snapshot := _Snapshot(root)).has_entries or lists_all):
        return []
    from toh_cli.config.entries import resolve

    return resolve(root, snapshot.files())


def settings_items(root: Path) -> list[Item]:
    """What became of each hook, rule and MCP server, with any key in a command masked."""
    from toh_cli.core.secret_patterns import shaped_secrets

    items = (entry.listed(root) for entry in settings_entries(root, lists_all=True))
    return [replace(each, name=mask_spans(each.name, sorted(shaped_secrets(each.name)))) for each in items]


def deny_rules(root: Path) -> Iterator[tuple[str, Path]]:
    """The user's deny rules and the project's, each with the folder that its relative path starts from.

    They need no trust. A broken file that seems to set some raises, since skipping it would allow more.
    """
    places = _places(root)
    for file, folder in (places.project_files() | {places.user_file: root}).items():
        try:
            yield from ((rule, folder) for rule in load_settings(file).deny)
        except TohError:
            if file.is_file() and re.search(_SETS_DENY, file.read_bytes().decode(errors="replace")):
                raise
    if reads_others := places.has_other_agent_files():
        with suppress(TohError, OSError):
            reads_others = _Snapshot(root).settings.other_agents
    if reads_others:
        yield from ((rule, root) for file in places.other_agent_files() for rule in file.deny_rules())


def settings_choose_mode(root: Path) -> bool:
    """Whether the mode in force is written in a settings file, and is not just the default."""
    try:
        project, own = _Snapshot(root).project, paths.settings_file()
        applies = project and (project.is_trusted or not _widens(project.settings.mode, "ask"))
        if project and applies and "mode" in project.table:
            return True
        return "mode" in parse_table(read_settings_text(own), own)
    except (TohError, OSError):  # The broken file may set the mode.
        return True


def trust_items(root: Path) -> list[TrustItem]:
    """Everything in `root` that needs trust, whether or not it is trusted already."""
    from toh_cli.config import commands
    from toh_cli.config.entries import needed_trust
    from toh_cli.config.resources import Resources
    from toh_cli.config.trust import TrustItem

    snapshot = _Snapshot(root)
    items = needed_trust(root, snapshot.files())
    if project := snapshot.project:
        items.insert(0, TrustItem(project.path, project.text, tuple(_requests(project, snapshot.own))))
    for resource in Resources(root, snapshot.settings.other_agents).in_force():
        items += commands.trust_items(resource, root)
    return [item for item in items if item.asks]


def trust_request(root: Path) -> list[TrustItem]:
    """The items that the user has yet to trust."""
    from toh_cli.config.trust import untrusted

    return untrusted(root, trust_items(root))


def _read_project(root: Path) -> _ProjectFile | None:
    path = project_settings_file(root)
    # With TOH_HOME=~/.toh, the home folder's "project" file is the user's own.
    if not path.is_file() or path.parent.resolve() == paths.config_dir().resolve():
        return None
    from toh_cli.config.trust import TrustItem, is_trusted

    text = read_settings_text(path)
    table, settings = parse_table(text, path), parse_settings(text, path)
    return _ProjectFile(path, text, table, settings, is_trusted(root, TrustItem(path, text, ())))


def _widens(mode: Mode, current: Mode) -> bool:
    return _NARROWEST_FIRST.index(mode) > _NARROWEST_FIRST.index(current)


def _merge(own: Settings, project: Json) -> Settings:
    table = msgspec.to_builtins(own)
    merged = overlay(table, project)
    merged["allow"] = [*own.allow, *project.get("allow", ())]
    merged["mcp"] = table.get("mcp", {})  # A project's servers are judged one by one, as entries.
    try:
        return msgspec.convert(merged, Settings)
    except msgspec.ValidationError as error:
        raise TohError("CONFIG", f"The project's settings do not fit with your own: {error}.") from error


def _requests(project: _ProjectFile, own: Settings) -> Iterator[str]:
    """What the project's file asks for, in words for the trust question."""
    wanted = project.settings
    for key, value in project.table.items():
        match key:
            case "version" | "deny" | "mcp" | "hooks":  # `Entry.asks` describes servers and hooks.
                pass
            case "mode":
                if _widens(wanted.mode, own.mode):
                    yield f"work in the mode {wanted.mode} instead of {own.mode}"
            case "model":
                yield f"send your prompts and code to {wanted.model}"
            case "fallback_model":
                yield from (f"send your prompts and code to {each}" for each in wanted.fallback_models)
            case "allow":
                yield from (f"allow {rule} without asking" for rule in wanted.allow)
            case _:
                yield from _assignments(key, value)


def _assignments(key: str, value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _assignments(f"{key}.{name}", inner)
    else:
        yield f"set {key} to {msgspec.json.encode(value).decode()}"


class _SavedMode(Versioned):
    path: str  # For whoever reads the file, whose name is a hash.
    mode: ChatMode


def saved_chat_mode(repository: Path) -> ChatMode | None:
    """The mode that the repository's chats start in, which the user chose when offered `auto`."""
    for file in _mode_files(repository):
        with suppress(ValueError, OSError):  # A damaged record is no answer.
            if saved := read_document(file, _SavedMode, _MODE_VERSION):
                return saved.mode
    return None


def save_chat_mode(repository: Path, mode: ChatMode) -> None:
    (project := Project.of(repository)).save_location()
    record = _SavedMode(_MODE_VERSION, project.main_folder.as_uri(), mode)
    write_atomically(_mode_file(project.main_folder), msgspec.json.encode(record), PRIVATE)


def forget_chat_mode(repository: Path) -> None:
    for file in _mode_files(repository):
        file.unlink(missing_ok=True)


def _mode_files(repository: Path) -> list[Path]:
    return [_mode_file(folder) for folder in Project.of(repository).folders]


def _mode_file(folder: Path) -> Path:
    return paths.data_dir() / "chat-modes" / f"{paths.name_for(folder)}.json"
