"""The hooks, rules, variables and MCP servers in any agent's settings files, and which of them apply."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from toh_cli.config.claude_rules import ClaudeRule
from toh_cli.config.inventory import Item, State
from toh_cli.config.settings import HookEvent, McpSettings, Settings, expand_variables, matcher_pattern
from toh_cli.config.trust import Origin, Program, TrustItem, predates_scripts, untrusted
from toh_cli.core.errors import TohError
from toh_cli.core.paths import repository_root
from toh_cli.core.secrets import Redactor


class Hook(Struct, frozen=True):
    event: HookEvent
    program: Program
    matcher: str = ""
    timeout: float | None = None
    condition: ClaudeRule | None = None  # If set, the hook runs only for the calls that this rule matches.
    in_background: bool = False

    @property
    def title(self) -> str:
        """Such as "PreToolUse(Bash)"."""
        scope = self.condition.text if self.condition else self.matcher
        return self.event if scope in ("", "*") else f"{self.event}({scope})"

    @property
    def name(self) -> str:
        return f"{self.title}: {self.program.command}"

    def matches(self, *names: str) -> bool:
        return any(re.search(matcher_pattern(self.matcher), name) for name in names)


class Variable(Struct, frozen=True):
    """A variable for commands and hooks. toh's own process never gets it, so it cannot set a key or a URL."""

    name: str
    text: str


Value = Hook | ClaudeRule | Variable | McpSettings


class Entry(Struct, frozen=True):
    """A hook, rule, variable or server. Listing and applying share its state, so the two always agree."""

    item: Item
    value: Value | None = None  # None for a rule of toh's, and for a mistake.
    needs_trust: bool = False
    program: Program | None = None  # What a hook or a server runs.

    @property
    def is_active_hook(self) -> bool:
        """Whether this is a loaded hook, or a rule that toh's syntax lacks and so is enforced like a hook."""
        if isinstance(rule := self.value, ClaudeRule):
            return rule.effect == "ask" or (rule.effect == "deny" and not rule.converted)
        return isinstance(self.value, Hook) and self.item.state == "loaded"

    @property
    def variables(self) -> dict[str, str]:
        is_loaded = self.item.state == "loaded"
        return {self.value.name: self.value.text} if is_loaded and isinstance(self.value, Variable) else {}

    def files(self) -> list[Path]:
        """The entry's settings file and scripts. Changing a script would disable it or run new code."""
        return [self.item.path, *(self.program.scripts() if self.program else ())]

    def marked(self, state: State, reason: str) -> Entry:
        return Entry(replace(self.item, state=state, reason=reason), self.value)

    def checked(self, root: Path) -> Entry:
        """The entry, marked as untrusted if it runs project code that is not trusted."""
        reason = self.program.obstacle(root) if self.program and self.item.state == "loaded" else ""
        return self.marked("untrusted", reason) if reason else self

    def listed(self, root: Path) -> Item:
        if self.item.state == "loaded" and isinstance(self.value, McpSettings) and not self.value.enabled:
            return self.marked("skipped", "it is disabled").item
        return self.checked(root).item

    def asks(self) -> Iterator[str]:
        """What the user is asked to trust."""
        match self.value:
            case Hook() as hook:
                yield f"at {hook.title}, run `{hook.program.command}`"
            case ClaudeRule(effect="allow") as rule:
                yield f"allow {rule.converted} without asking"
            case Variable(name, text):
                yield f"set {name}={shlex.quote(text)} for commands and hooks"
            case McpSettings() as server:
                keys, name = Redactor(), self.item.name
                keys.add(*filter(re.compile(r"[\w.+/=-]+").fullmatch, server.keys()))  # Never hide code.
                words = [*(f"{k}={v}" for k, v in server.env.items()), server.command or "", *server.args]
                action = f"connect to {server.url}" if server.url else f"run `{shlex.join(words)}`"
                place = f" in {server.cwd}" if server.cwd else ""
                yield keys.redact(f"{action}{place} as the MCP server {name}")
                for header, value in server.headers.items():
                    yield keys.redact(f"send {name} the header {header}: {value}")


class SettingsFile(Struct, dict=True):
    path: Path
    entries: list[Entry] = []
    covered: list[object] = []  # What trust covers in another agent's file. The rest can change freely.
    text: str = ""  # What trust covers in a project's config.toml: all of it.
    part: str = ""  # As in `TrustItem`.
    is_users: bool = False
    warnings: list[str] = []  # Shown to the user unasked, as notices.
    hides_deny_rules: bool = False  # The file is broken, and seems to set deny rules.
    disabled_servers: list[str] = []  # Names among the servers in Claude Code's files.
    disables_hooks: bool = False  # Claude Code's disableAllHooks. A project cannot disable the user's hooks.

    @classmethod
    def of_toh(
        cls, settings: Settings, path: Path, folder: Path, project: Path, text: str = ""
    ) -> SettingsFile:
        """`text` is the content of a project's file. It is empty for the user's, which needs no trust."""
        origin: Origin = "project" if text else "own"
        hooks = (
            Hook(event, Program(each.command, folder, project, "a hook", origin), each.matcher, each.timeout)
            for event, tables in settings.hooks.items()
            for each in tables
        )
        entries = (
            *(Entry(Item("hook", hook.name, path), hook, bool(text), hook.program) for hook in hooks),
            *(Entry(Item("mcp", name, path), server, bool(text)) for name, server in settings.mcp.items()),
            *(Entry(Item("rule", f"allow {rule}", path), None, bool(text)) for rule in settings.allow),
            *(Entry(Item("rule", f"deny {rule}", path)) for rule in settings.deny),
        )
        return cls(path, list(entries), text=text, is_users=not text)

    def deny_rules(self) -> list[str]:
        """The deny rules of another agent's file that toh's syntax can express."""
        if self.hides_deny_rules:
            hint = "Fix it, or set other_agents = false in toh's settings."
            raise TohError("CONFIG", f"{self.entries[0].item.reason} Its deny rules cannot be read.", hint)
        rules = (entry.value for entry in self.entries if isinstance(entry.value, ClaudeRule))
        return [rule.converted for rule in rules if rule.effect == "deny" and rule.converted]

    @cached_property
    def trust_item(self) -> TrustItem:
        return TrustItem(self.path, self.text or repr(self.covered), (), self.part)

    @property
    def is_claudes(self) -> bool:
        return self.path.suffix == ".json" and self.path.stem != "hooks"


def resolve(root: Path, files: Sequence[SettingsFile]) -> list[Entry]:
    """Every entry, with its state. Of two servers or variables with one name, the later one wins."""
    switched = list(_apply_switches(root, files))
    waiting = set(untrusted(root, list({file.trust_item for entry, file in switched if entry.needs_trust})))
    entries, winners = [], dict[object, Path]()
    for entry, file in reversed(switched):
        if entry.needs_trust and file.trust_item in waiting:
            entry = entry.marked("untrusted", "")
        elif isinstance(entry.value, McpSettings):  # A hook is checked each time that it is to run.
            entry = entry.checked(root)
        if entry.item.state == "loaded" and entry.item.kind != "rule":
            key = entry.value if entry.item.kind == "hook" else (entry.item.kind, entry.item.name)
            if key in winners:
                entry = entry.marked("skipped", f"{winners[key]} has it too")
            winners.setdefault(key, entry.item.path)
        entries.append(entry)
    return entries[::-1]


def with_entries(settings: Settings, entries: Sequence[Entry]) -> Settings:
    """`settings` with only the servers that are in force, and with other agents' allow rules added."""
    loaded = [(entry.item.name, entry.value) for entry in entries if entry.item.state == "loaded"]
    servers = {name: value for name, value in loaded if isinstance(value, McpSettings)}
    rules = (value for _, value in loaded if isinstance(value, ClaudeRule) and value.effect == "allow")
    return replace(settings, mcp=servers, allow=(*settings.allow, *(rule.converted for rule in rules)))


def needed_trust(root: Path, files: Sequence[SettingsFile]) -> list[TrustItem]:
    """A file's item lists all that trusting the file covers, even entries that are switched off for now."""
    needing = [(entry, file) for entry, file in _apply_switches(root, files) if entry.needs_trust]
    by_item = {file.trust_item: file for _, file in needing}
    return [
        *(
            replace(item, asks=tuple(ask for entry in file.entries for ask in entry.asks()))
            for item, file in by_item.items()
        ),
        *dict.fromkeys(item for entry, _ in needing if entry.program for item in entry.program.trust_items()),
    ]


def _apply_switches(root: Path, files: Sequence[SettingsFile]) -> Iterator[tuple[Entry, SettingsFile]]:
    """Each entry as it is in `root`: skipped if one of Claude Code's switches turns it off."""
    servers = {name: file.path for file in files for name in file.disabled_servers}
    for file in files:
        switches = (f.path for f in files if f.disables_hooks and (f.is_users or not file.is_users))
        hooks = next(switches, None)
        for entry in file.entries:
            switch = {"hook": hooks, "mcp": servers.get(entry.item.name)}.get(entry.item.kind)
            if switch and entry.value and file.is_claudes:
                entry = entry.marked("skipped", f"{switch} turns it off")
            elif entry.needs_trust and isinstance(entry.value, McpSettings):
                entry = replace(entry, program=_server_program(entry.item.name, entry.value, file, root))
            yield entry, file


def _server_program(name: str, server: McpSettings, file: SettingsFile, root: Path) -> Program | None:
    is_native = file.path.parent.name == ".toh"
    if not (server.enabled and server.command) or (is_native and predates_scripts(file.trust_item)):
        return None
    top = repository_root(root) or root
    variables = {**server.env, **os.environ, "CLAUDE_PROJECT_DIR": str(top)}
    with suppress(TohError):  # A variable is unset, so the server will not start.
        written = (server.cwd or "", server.command, *server.args)
        cwd, *words = (expand_variables(each, name, variables) for each in written)
        folder = Path(os.path.normpath(root / os.path.expanduser(cwd)))
        origin: Origin = "user" if file.is_users else "project"
        return Program(shlex.join(words), folder, top, f"the MCP server {name}", origin)
    return None
