"""The hooks, rules, variables and MCP servers of Claude Code and codex, as toh's own types."""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import Struct, field

from toh_cli.config.claude_rules import Effect, holds_key, read_rule
from toh_cli.config.entries import Entry, Hook, SettingsFile, Value, Variable
from toh_cli.config.inventory import Item, Kind
from toh_cli.config.settings import HookEvent, HookSettings, SuppliedMcpSettings, read_settings_text
from toh_cli.config.trust import Program
from toh_cli.config.variables import may_set
from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.messages import Json, as_text
from toh_cli.core.project import owning_folder
from toh_cli.core.text import syntax_problem, without_comments

_HOOK_FIELDS = ("type", "command", "args", "timeout", "if", "async", "matcher", "hooks")
_TOOLS_WITH_CALLS = ("Bash", "Read", "Write", "Edit", "MultiEdit", "Grep", "Glob", "Agent", "WebFetch")
_TRANSPORTS = {"stdio": "stdio", "http": "http", "streamable-http": "http", "sse": "sse"}
# The server fields that map directly to toh's, at most under another name.
_SERVER_FIELDS = {
    **{name: name for name in ("command", "args", "env", "cwd", "url", "headers", "enabled")},
    "enabled_tools": "tools",
    "disabled_tools": "disabled_tools",
    "startup_timeout_sec": "startup_timeout",
    "tool_timeout_sec": "timeout",
}
_CODEX_EFFECTS: dict[str, Effect] = {"allow": "allow", "prompt": "ask", "forbidden": "deny"}
_SETS_DENY = r""""deny"\s*:\s*[^\s\[]|"deny"\s*:\s*\[\s*[^\s\]]|["']forbidden["']"""


class _ClaudeServers(Struct, rename="camel"):
    mcp_servers: Json = field(default_factory=dict)
    disabled_mcp_servers: list[str] = []
    disabled_mcpjson_servers: list[str] = []


class _ClaudeState(_ClaudeServers):
    """The servers in `~/.claude.json`. The rest, which can be megabytes, is not decoded."""

    projects: dict[str, _ClaudeServers] = field(default_factory=dict)


def read_other_agents(root: Path) -> list[SettingsFile]:
    """The user's files, and then the project's from its top down to `root`. A later one wins a clash."""
    folders = paths.up_to_repository_root(root)[::-1]
    top, claude, codex = folders[0], paths.claude_dir(), paths.codex_dir()
    sources = {claude / "settings.json": top, **dict.fromkeys(_codex_files(codex), top)}
    own = set(sources)
    if (main := paths.main_checkout(top)) != top:  # git ignores this file, so a worktree has no copy.
        sources[main / ".claude/settings.local.json"] = top
    for folder in folders:
        names = (".mcp.json", ".claude/settings.json", ".claude/settings.local.json")
        owner = owning_folder(folder)
        for path in (*_codex_files(owner / ".codex"), *(owner / name for name in names)):
            sources.setdefault(path, folder)
    present = (path for path in sources if os.path.isfile(path) or os.path.islink(path))
    files = [_read(path, root, sources[path], path in own) for path in present]
    if not os.path.isfile(state := paths.claude_state_file()):
        return files
    everywhere, *here = _read_state(state, paths.stamp_of(state.stat()), (main, *folders))
    return [everywhere, *files, *here]


def _codex_files(folder: Path) -> list[Path]:
    if not os.path.isdir(folder):
        return []
    return [folder / "config.toml", folder / "hooks.json", *sorted(folder.glob("rules/*.rules"))]


def _read(path: Path, root: Path, project: Path, is_users: bool) -> SettingsFile:
    """A project's file may link out of the project only to a file of the same name, as shared settings do."""
    real, top = paths.real_path(path), paths.repository_root(path.parent) or project
    if not (is_users or real.name == path.name or paths.is_within(real, top)):
        return _left_out(path, f"{path} links to something outside the project.")
    if not os.path.isfile(real):
        return _left_out(path, f"{path} links to nothing that toh can read.")
    try:
        return _parse(path, read_settings_text(path), root, project, is_users)
    except TohError as error:
        return _broken(path, error.message)


@lru_cache(maxsize=32)  # The files are read again for every request and call, and seldom change.
def _parse(path: Path, text: str, root: Path, project: Path, is_users: bool) -> SettingsFile:
    reader = _Reader(SettingsFile(path, is_users=is_users), root, project)
    try:
        if path.suffix == ".rules":
            reader.read_codex_rules(text)
        elif path.suffix == ".toml":
            import tomllib

            reader.read_settings(tomllib.loads(text))
        else:
            reader.read_json(text := without_comments(text))
    except (ValueError, SyntaxError, RecursionError) as error:
        return _broken(path, f"{path} is not valid: {syntax_problem(error, text)}.")
    return reader.file


def _broken(path: Path, problem: str) -> SettingsFile:
    """Notes whether the broken file seems to set deny rules, since ignoring those would allow more."""
    data = path.read_bytes() if os.access(path, os.R_OK) else b""
    sets_deny = re.search(_SETS_DENY, data.replace(b"\0", b"").decode(errors="replace")) is not None
    return _left_out(path, problem, hides_deny_rules=sets_deny)


def _left_out(path: Path, problem: str, *, hides_deny_rules: bool = False) -> SettingsFile:
    entry = Entry(Item(_main_kind(path), path.name, path, "skipped", problem))
    warnings = [] if hides_deny_rules else [f"{problem} It is ignored."]
    return SettingsFile(path, [entry], warnings=warnings, hides_deny_rules=hides_deny_rules)


def _main_kind(path: Path) -> Kind:
    """The kind under which a problem with the file as a whole is listed."""
    if path.stem == "hooks":
        return "hook"
    return "rule" if path.suffix == ".rules" or "settings" in path.name else "mcp"


@lru_cache(maxsize=2)
def _read_state(path: Path, stamp: int, folders: tuple[Path, ...]) -> list[SettingsFile]:
    """The servers for every project, then those for this one. `stamp` only invalidates the cache."""
    try:
        state = msgspec.json.decode(read_settings_text(path).strip() or "{}", type=_ClaudeState)
    except TohError as error:
        return [_broken(path, error.message)]
    except (ValueError, RecursionError) as error:
        return [_broken(path, f"{path} is not valid: {error}.")]
    parts = {"": {"mcpServers": state.mcp_servers}}
    parts |= {
        name: msgspec.to_builtins(state.projects[name])
        for name in map(str, folders)
        if name in state.projects
    }
    files = [SettingsFile(path, part=part, is_users=True) for part in parts]
    for file in files:
        _Reader(file, folders[-1], folders[-1]).read_settings(parts[file.part])
    return files


class _Reader:
    """Fills in a `SettingsFile`. An entry that toh cannot use is skipped alone, with the reason."""

    def __init__(self, file: SettingsFile, root: Path, project: Path) -> None:
        """`root` is the working folder, and `project` the folder that the file is for."""
        self.file, self._root, self._project = file, root, project

    def read_json(self, text: str) -> None:
        json.loads(text)  # For the error: json gives its line, and msgspec only its byte offset.
        self.read_settings(msgspec.json.decode(text, type=Json))
        json.loads(text, object_pairs_hook=self._check_repeated_keys)

    def read_settings(self, document: Json) -> None:
        """Read either agent's settings. The keys that both agents have mean the same."""
        path, ignored = self.file.path, list[str]()
        if path.name == ".mcp.json" and "mcpServers" not in document:  # As a plugin writes it.
            document = {"mcpServers": document}
        for key, value in document.items():
            match key:
                case "hooks":
                    self._each("hook", key, value, self._read_event)
                case "mcpServers" | "mcp_servers" if "settings" not in path.name:
                    self._each("mcp", key, value, self._read_server)
                case "permissions" if path.suffix == ".json":
                    ignored += self._read_permissions(_table(value, key))
                case "env" if "settings" in path.name and isinstance(value, dict):
                    ignored += self._read_variables(value)
                case "disableAllHooks":
                    self.file.disables_hooks = value is True
                case "disabledMcpServers" | "disabledMcpjsonServers" if isinstance(value, list):
                    self.file.disabled_servers += map(str, value)
                case _ if key != "$schema":
                    ignored.append(key)
        if ignored:
            reason = "toh reads only hooks, rules, plain variables and MCP servers from this file"
            kind = "rule" if path.suffix == ".toml" else _main_kind(path)  # Else it is listed as a server.
            item = Item(kind, "other settings", path, "skipped", reason, tuple(ignored))
            self.file.entries.append(Entry(item))

    def read_codex_rules(self, text: str) -> None:
        """codex's rules are Starlark calls, which Python's parser can read."""
        import ast
        from itertools import product

        for call in (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)):
            with self._skipping("rule", f"line {call.lineno}", is_warning=True):
                if ast.unparse(call.func) != "prefix_rule":
                    raise ValueError("toh reads only prefix_rule")
                given = {each.arg: each.value for each in call.keywords}
                if not (pattern := given.get("pattern") or next(iter(call.args), None)):
                    raise ValueError("it has no pattern")
                choices = msgspec.convert(ast.literal_eval(pattern), list[str | list[str]])
                decision = ast.literal_eval(given["decision"]) if "decision" in given else "allow"
                if not (effect := _CODEX_EFFECTS.get(str(decision))) or not choices:
                    raise ValueError("its pattern or decision is wrong")
                for words in product(*([each] if isinstance(each, str) else each for each in choices)):
                    self._read_rule(f"Bash({shlex.join(words)} *)", effect)

    def _check_repeated_keys(self, pairs: list[tuple[str, Any]]) -> Json:
        """The last value wins, as in Claude Code. But a bad merge must not drop an ask or deny rule."""
        table: Json = {}
        for key, value in pairs:
            if key in table and table[key] != value:
                hidden = _table(table[key], key) if key == "permissions" else {key: table[key]}
                self._read_permissions({effect: hidden.get(effect) for effect in ("ask", "deny")})
                if key not in ("ask", "deny"):
                    self.file.warnings.append(f"{self.file.path} has the key {key} twice. The last counts.")
            table[key] = value
        return table

    def _each(self, kind: Kind, key: str, table: Any, read: Callable[[str, Any], None]) -> None:
        with self._skipping(kind, key):
            for name, value in _table(table, key).items():
                with self._skipping(kind, name):
                    read(name, value)

    @contextmanager
    def _skipping(self, kind: Kind, name: str, *, is_warning: bool = False) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.file.entries.append(Entry(Item(kind, name, self.file.path, "skipped", str(error))))
            if is_warning:
                self.file.warnings.append(f"toh cannot apply the {kind} {name} of {self.file.path}: {error}.")

    def _add(self, kind: Kind, name: str, value: Value, written: object, ignored: Iterable[str] = ()) -> None:
        """`written` is the entry as written, which trust covers. It is None if no trust is needed."""
        item = Item(kind, name, self.file.path, ignored=tuple(ignored))
        program = value.program if isinstance(value, Hook) else None
        self.file.entries.append(Entry(item, value, bool(written), program))
        self.file.covered += [written] if written else []

    def _read_variables(self, env: Json) -> Iterator[str]:
        """Yields the keys that are ignored."""
        for name, given in env.items():
            if given is not None and may_set(name, value := as_text(given)):
                self._add("variable", name, Variable(name, value), ["env", name, value])
            else:
                yield f"env.{name}"

    def _read_permissions(self, permissions: Json) -> list[str]:
        """Returns the keys that are ignored."""
        for effect in get_args(Effect):
            for text in msgspec.convert(permissions.get(effect) or [], list[str]):
                self._read_rule(text, effect)
        return [f"permissions.{key}" for key in permissions if key not in get_args(Effect)]

    def _read_rule(self, text: str, effect: Effect) -> None:
        path = self.file.path
        rule = read_rule(text, effect, path.parent if self.file.is_users else self._project, self._root)
        has_key = effect == "allow" and holds_key(text)
        name = f"{effect} {rule.tool}(…)" if has_key else f"{effect} {text}"
        with self._skipping("rule", name, is_warning=effect != "allow"):
            if has_key:
                raise ValueError("it holds a key, and the model is told the rules")
            if not rule.tool:
                raise ValueError("it is not of the form Tool or Tool(pattern)")
            if effect == "allow" and not rule.converted:
                raise ValueError("toh has no such rule")
            if rule.tool == "WebSearch" and effect != "allow":
                self.file.warnings.append(
                    f"The rule {effect} {text} of {path} cannot stop a search that the provider runs "
                    "itself. --no-web-search does."
                )
            elif not (rule.converted or rule.tool in _TOOLS_WITH_CALLS or re.search(r"\*|^mcp__", rule.tool)):
                raise ValueError(f"toh has no tool {rule.tool}")
            elif rule.tool == "WebFetch" and not rule.converted:
                raise ValueError("it takes domain:HOST")
            self._add("rule", name, rule, text if effect == "allow" else None)

    def _read_event(self, event: str, groups: Any) -> None:
        if event == "state":  # Where codex notes the hooks that it trusts.
            return
        for group in msgspec.convert(groups, list[Json]):
            for handler in msgspec.convert(group.get("hooks", [group]), list[Json]):
                command = handler.get("command") or handler.get("type")
                with self._skipping("hook", f"{event}: {command}"):
                    self._read_hook(event, group, handler)

    def _read_hook(self, event: Any, group: Json, handler: Json) -> None:
        if event not in get_args(HookEvent):
            raise ValueError(f"toh has no event {event}")
        if handler.get("type", "command") != "command":
            raise ValueError("toh runs only hooks of the type command")
        given = {"matcher": group.get("matcher"), **{key: handler.get(key) for key in ("command", "timeout")}}
        table = msgspec.convert({k: v for k, v in given.items() if v}, HookSettings, strict=False)
        is_users, command = self.file.is_users, table.command
        if "args" in handler:  # No shell splits these words, and only CLAUDE_PROJECT_DIR is expanded.
            words = map(shlex.quote, (command, *msgspec.convert(handler["args"], list[str])))
            command = " ".join(words).replace("${CLAUDE_PROJECT_DIR}", "'\"$CLAUDE_PROJECT_DIR\"'")
        condition = handler.get("if")
        folder = self._root if is_users else self._project
        hook = Hook(
            event,
            Program(command, folder, self._project, "a hook", "user" if is_users else "project"),
            table.matcher,
            table.timeout,
            read_rule(str(condition), "ask", self._project, self._root) if condition else None,
            bool(handler.get("async") or handler.get("asyncRewake")),
        )
        ignored = [key for key in group | handler if key not in _HOOK_FIELDS]
        self._add("hook", hook.name, hook, [event, table.matcher, handler], ignored)

    def _read_server(self, name: str, given: Any) -> None:
        fields, ignored = _server_fields(_table(given, "it"))
        if "command" in fields and not self.file.is_users and self._project != self._root:
            fields["cwd"] = os.path.join(self._project, str(fields.get("cwd", "")))
        server = msgspec.convert(fields, SuppliedMcpSettings, strict=False)
        self._add("mcp", name, server, [name, given], ignored)


def _table(value: Any, name: str) -> Json:
    if not isinstance(value, dict | None):
        raise ValueError(f"{name} must be an object")
    return value or {}


def _server_fields(given: Json) -> tuple[Json, list[str]]:
    """The keys of toh's table for a server, and those of `given` that have no place in it."""
    fields: Json = {}
    env: Json = {}
    headers: Json = {}
    ignored: list[str] = []
    for key, value in given.items():
        match key, value:
            case _, None | [] | "" if key != "enabled_tools":
                pass
            case "type", _:
                if not (transport := _TRANSPORTS.get(str(value))):
                    raise ValueError(f"toh has no transport {value}")
                fields["transport"] = transport
            case "env", dict():
                env |= {
                    name: each if isinstance(each, str) else str(each).lower() for name, each in value.items()
                }
            case "env_vars", list():
                passed = (each.get("name") if isinstance(each, dict) else each for each in value)
                env = {name: f"${{{name}:-}}" for name in map(str, passed)} | env
            case "headers" | "http_headers", dict():
                headers |= value
            case "env_http_headers", dict():
                headers |= {name: f"${{{variable}}}" for name, variable in value.items()}
            case "bearer_token_env_var", str():
                headers["Authorization"] = f"Bearer ${{{value}}}"
            case "disabled", True:
                fields["enabled"] = False
            case "timeout" | "startup_timeout_ms", int() | float() if value >= 1000:
                fields[key.removesuffix("_ms")] = value / 1000
            case "oauth", dict():
                names = {"clientId": "oauth_client_id", "callbackPort": "oauth_port"}
                fields |= {names[name]: each for name, each in value.items() if name in names}
                ignored += (f"oauth.{name}" for name in value if name not in names)
            case _ if key in _SERVER_FIELDS:
                fields[_SERVER_FIELDS[key]] = value
            case _:
                ignored.append(key)
    fields |= {key: table for key, table in (("env", env), ("headers", headers)) if table}
    for_other_transport = ("args", "env", "cwd") if "url" in fields else ("headers",)
    misplaced = [key for key in for_other_transport if key in fields]
    return {key: value for key, value in fields.items() if key not in misplaced}, ignored + misplaced
