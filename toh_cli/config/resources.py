"""Skills, commands and subagents: toh's own, and those of Claude Code and codex, read where they are."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar, TypeVar

from msgspec import Struct

from toh_cli.config import markdown_files
from toh_cli.config.inventory import Item, Kind
from toh_cli.config.markdown_files import FrontMatter, FrontMatterCache, Unusable, plain_name
from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.text import one_line

_MAX_NAME_LENGTH = 64
_MAX_DESCRIPTION_LENGTH = 1536
_MIN_CACHED_FILES = 20  # In one folder.
_MODEL_ALIAS = r"(?i)(?:claude-[\w.-]*?)?(sonnet|opus|haiku|fable)[\w.-]*(?:\[1m\])?"
_LIMITS_TOOLS = r"(?m)^(tools|disallowedTools):"
_NO_IMPLICIT_USE = r"(?mi)^\s*allow_implicit_invocation:\s*false\b"

# A tool that does the work of several others is allowed only if each of them is.
_STANDS_FOR = {
    "apply_patch": ("write", "edit"),
    "str_replace_editor": ("read", "write", "edit"),
}
_BUILT_IN = ("read", "write", "edit", "bash", "grep", "find", "web_search", "web_fetch")
_BY_PLAIN_NAME = {
    **{plain_name(name): (name,) for name in _BUILT_IN},
    **{plain_name(name): tools for name, tools in _STANDS_FOR.items()},
    "glob": ("find",),
    "ls": ("find",),
    "multiedit": ("edit",),
    "shell": ("bash",),
    "job": (),
}


class ToolLimits:
    """What a subagent's `tools` and `disallowedTools` leave it, in toh's names or Claude Code's."""

    def __init__(
        self, allowed: Sequence[str] | None, denied: Sequence[str], only_reads: bool, root: Path
    ) -> None:
        """`allowed` is None for all tools. An entry that toh cannot honour allows nothing."""
        self.unknown: list[str] = []  # The entries of `allowed` that stand for no built-in or MCP tool.
        # If not None, the subagent can run only read-only commands and those that these rules allow.
        self.command_rules: list[str] | None = [] if only_reads else None
        self._allowed: set[str] = set()  # Names, and wildcards.
        self._denied = {tool for entry in denied for tool in _tools_of(entry.partition("(")[0])}
        self._denied |= {"write", "edit"} if only_reads else set()
        if allowed is None or " ".join(allowed).lower() in ("all", "all tools", "inherit"):
            allowed = ["*"]
        rules: list[str] = []
        for entry in allowed:
            name, _, scope = entry.removesuffix(")").partition("(")
            if scope in ("", "*"):
                self._allowed.update(_tools_of(name))
                is_known = plain_name(name) in _BY_PLAIN_NAME or name.startswith(("mcp__", "*"))
            else:
                from toh_cli.config.claude_rules import read_rule

                rule = read_rule(entry, "allow", root, root).converted if name == "Bash" else ""
                is_known = bool(rule)
                if is_known:
                    rules.append(rule)
            self.unknown += () if is_known else [entry]
        if rules and "bash" not in self._allowed:
            self._allowed.add("bash")
            self.command_rules = [] if only_reads else rules

    def allows(self, tool: str) -> bool:
        needed = ("bash",) if tool == "job" else _STANDS_FOR.get(tool, (tool,))
        return all(_is_in(name, self._allowed) and not _is_in(name, self._denied) for name in needed)


def _tools_of(entry: str) -> tuple[str, ...]:
    if re.fullmatch(r"mcp__((?!__).)+", entry):  # A whole server.
        return (f"{entry}__*",)
    return _BY_PLAIN_NAME.get(plain_name(entry), (entry,))


def _is_in(tool: str, patterns: set[str]) -> bool:
    return any(fnmatchcase(tool, pattern) for pattern in patterns)


class Source(Struct, frozen=True):
    """A folder such as `.toh` or `~/.claude`."""

    folder: Path
    project: Path | None  # The folder that its files must stay inside. None for the user's files.
    is_native: bool  # Whether it is toh's own.


class Resource(Struct, frozen=True, dict=True):
    """A skill, command or subagent file. Every prompt reads many, so most fields are parsed only on use."""

    kind: ClassVar[Kind]
    keys: ClassVar[tuple[str, ...]]  # The fields that toh acts on.

    name: str
    alias: str  # A second name by which it can be called.
    front: FrontMatter
    file: str
    real_file: str
    source: Source

    @cached_property
    def body(self) -> str:
        """Read on first use, since keeping hundreds of bodies would slow every turn."""
        try:
            _, text, start = _parse(markdown_files.read_text(self.real_file), self.file)
        except Unusable as reason:
            raise TohError("CONFIG", f"Cannot use {self.file}: {reason}.", "Fix that file.") from reason
        return text[start:].strip()

    @property
    def path(self) -> Path:
        return Path(self.file)

    @property
    def location(self) -> str:
        """The path to give the model. The sandbox shows where a skill really is, but not every link to it."""
        is_moved_whole = self.file.rsplit("/", 2)[1:] == self.real_file.rsplit("/", 2)[1:]
        return self.real_file if is_moved_whole else self.file

    @property
    def description(self) -> str:
        text = self.front.text("description") or self.body.partition("\n")[0].lstrip("# ")
        return f"{text} {self.front.text('when_to_use')}".strip()[:_MAX_DESCRIPTION_LENGTH]

    @property
    def model(self) -> str:
        """The model as written, whether or not it is trusted. Empty means the session's model."""
        model = self.front.word("model")
        return "" if model.lower() in ("inherit", "default") else model


class CustomCommand(Resource, frozen=True):
    kind: ClassVar[Kind] = "command"
    keys = ("argument-hint", "arguments", "allowed-tools", "user-invocable", "disable-model-invocation")

    @property
    def is_for_user(self) -> bool:
        return self.front.flag("user-invocable", True)

    def project(self, root: Path) -> Path:
        return self.source.folder.parent if self.source.project else paths.repository_root(root) or root

    def variables(self, root: Path) -> dict[str, str]:
        folders = {"CLAUDE_SKILL_DIR": Path(self.location).parent, "CLAUDE_PROJECT_DIR": self.project(root)}
        return {name: str(folder) for name, folder in folders.items()}


class Skill(CustomCommand, frozen=True):
    """A command with a folder of its own, which the model also reads by itself when a task calls for it."""

    kind = "skill"

    @property
    def is_for_model(self) -> bool:
        policy = f"{self.file.rpartition('/')[0]}/agents/openai.yaml"  # codex keeps its setting here.
        if self.source.folder.name in (".agents", ".codex") and os.access(policy, os.R_OK):
            with suppress(Unusable):
                if re.search(_NO_IMPLICIT_USE, markdown_files.read_text(policy)):
                    return False
        return not self.front.flag("disable-model-invocation", False)


class Subagent(Resource, frozen=True):
    kind = "subagent"
    keys = ("tools", "allowed-tools", "disallowedTools", "maxTurns", "skills")

    @property
    def max_steps(self) -> int | None:
        return int(turns) if re.fullmatch(r"[0-9]{1,9}", turns := self.front.word("maxTurns")) else None

    def limits(self, root: Path) -> ToolLimits:
        # People who write `allowed-tools` here, as in a command, mean `tools`.
        lists = (self.front.items(key) for key in ("tools", "allowed-tools"))
        allowed = next((each for each in lists if each is not None), None)
        return ToolLimits(allowed, self.front.items("disallowedTools") or (), self.only_reads, root)

    @property
    def only_reads(self) -> bool:
        return self.front.word("permissionMode") == "plan" or self.front.word("sandbox_mode") == "read-only"


ResourceType = TypeVar("ResourceType", bound=Resource)


class Resources:
    """The skills, commands and subagents in force in a folder, by name.

    toh's own win a clash. Next come the user's, so that a cloned project cannot replace one of them.
    """

    def __init__(
        self, root: Path, other_agents: bool, is_private: Callable[[Path], bool] = lambda _: False
    ) -> None:
        """`is_private` says whether a file is secret, or a rule forbids reading it."""
        self.skills: dict[str, Skill] = {}
        self.commands: dict[str, CustomCommand] = {}  # Includes the skills that the user can call.
        self.subagents: dict[str, Subagent] = {}
        self.left_out: list[Item] = []  # Files skipped for a fault, which the user should be told about.
        self.passed_over: list[Item] = []
        self.root = root
        self._is_private = is_private
        self._seen: set[tuple[Kind, str]] = set()
        self._sources = list(_sources(root, other_agents))
        for source in self._sources:
            self._load(source)

    def command(self, name: str) -> CustomCommand | None:
        """`skill:NAME` and `command:NAME` work too, in case a front end has a command of that name."""
        commands = self.commands.values()
        aliased = (each for each in commands if name in (each.alias, f"{each.kind}:{each.name}"))
        return self.commands.get(name) or next(aliased, None)

    def readable_places(self) -> list[Path]:
        """Where the user's skills really are, for the model to read."""
        folders = (source.folder / "skills" for source in self._sources if not source.project)
        places = {os.path.realpath(folder) for folder in folders if os.path.isdir(folder)}
        for skill in self.skills.values():
            if not skill.source.project and skill.file != skill.real_file:
                places |= {os.path.realpath(os.path.dirname(skill.location)), skill.real_file}
        # Each place becomes a mount in the sandbox, so drop those that a parent covers.
        places = {each for each in places if os.path.dirname(each) not in places}
        return list(map(Path, sorted(places)))

    def in_force(self) -> list[Resource]:
        commands = (each for each in self.commands.values() if not isinstance(each, Skill))
        return [*self.skills.values(), *commands, *self.subagents.values()]

    def _load(self, source: Source) -> None:
        is_users_codex = source.folder == paths.codex_dir()
        is_codex = is_users_codex or source.folder.name == ".codex"
        skills = self._read(Skill, source, "skills", markdown_files.SKILL_FILE)
        callable_skills = [each for each in skills if self._add(each, self.skills) and each.is_for_user]
        commands = self._read(CustomCommand, source, "commands", ".md")
        commands += self._read(CustomCommand, source, "prompts", ".md") if is_users_codex else ()
        # In Claude Code, a skill comes before a command.
        for each in (*commands, *callable_skills) if source.is_native else (*callable_skills, *commands):
            if isinstance(each, Skill):
                self.commands.setdefault(each.name, each)
            else:
                self._add(each, self.commands)
        for subagent in self._read(Subagent, source, "agents", ".toml" if is_codex else ".md"):
            self._add(subagent, self.subagents)

    def _add(self, new: ResourceType, by_name: dict[str, ResourceType]) -> bool:
        """Returns False, and records the clash, if the name is taken."""
        if (first := by_name.setdefault(new.name, new)) is not new:
            reason = f"{paths.short_path(first.path, self.root)} has the same name"
            self.passed_over.append(Item(new.kind, new.name, new.path, "skipped", reason))
        return first is new

    def _read(
        self, kind: type[ResourceType], source: Source, subfolder: str, ending: str
    ) -> list[ResourceType]:
        folder, found, cache = source.folder / subfolder, [], None
        files = list(markdown_files.find_files(folder, ending, source.project))
        read: Callable[[str], FrontMatter] = partial(_read_front_matter, kind)
        if len(files) >= _MIN_CACHED_FILES:
            read = (cache := FrontMatterCache(folder, read)).read
        start = len(str(folder)) + 1
        for file, real in files:
            if (kind.kind, real) in self._seen or (file.endswith("/README.md") and not source.is_native):
                continue
            self._seen.add((kind.kind, real))
            name, alias = _names_by_path(kind, file[start:] or subfolder)
            name = f"prompts:{name}" if subfolder == "prompts" else name
            try:
                if source.project and file != real:
                    self._check_link(Path(file), Path(real), source.project)
                front = read(file)
            except Unusable as reason:
                self.left_out.append(Item(kind.kind, name, Path(file), "skipped", str(reason)))
                continue
            if declared := _as_name(front.word("name")):
                # Claude Code calls a skill or a command by its path, whatever its front matter says.
                name, alias = (declared, name) if source.is_native or kind is Subagent else (name, declared)
            found.append(kind(name, alias, front, file, real, source))
        if cache:
            cache.save()
        return found

    def _check_link(self, link: Path, real: Path, project: Path) -> None:
        markdown_files.check_inside(link, real, project)
        if self._is_private(link):
            raise Unusable(markdown_files.IS_PRIVATE)
        if real.suffix != link.suffix:
            raise Unusable("it links to another kind of file")


def model_family(model: str) -> str:
    """`sonnet` for that alias, or for an id such as `claude-sonnet-4-5`. Empty for any other model."""
    return found[1].lower() if (found := re.fullmatch(_MODEL_ALIAS, model)) else ""


def _sources(root: Path, other_agents: bool) -> Iterator[Source]:
    limits, own = markdown_files.project_folders(root), paths.toh_folder(root)
    sources = [Source(paths.config_dir(), None, True), Source(own, limits[own.parent], True)]
    if other_agents:
        users = (Path.home() / ".agents", paths.claude_dir(), paths.codex_dir())
        sources += (Source(folder, None, False) for folder in users)
        names = (".agents", ".claude", ".codex")
        sources += (Source(folder / name, limit, False) for folder, limit in limits.items() for name in names)
    return (source for source in sources if os.path.isdir(source.folder))


def _read_front_matter(kind: type[Resource], file: str) -> FrontMatter:
    front, text, body_start = _parse(markdown_files.read_text(file), file)
    if kind is Subagent and not body_start and not file.endswith(".toml") and re.search(_LIMITS_TOOLS, text):
        raise Unusable("its fields are not at the top, between two --- lines")
    return front


def _parse(text: str, file: str) -> tuple[FrontMatter, str, int]:
    """The fields, the text that holds the body, and the body's offset in that text."""
    if not file.endswith(".toml"):
        front, start = markdown_files.split_front_matter(text)
        return front, text, start
    import tomllib

    try:
        fields = {key: str(value) for key, value in tomllib.loads(text).items()}
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Unusable(f"it is not valid TOML: {error}") from error
    body = fields.pop("developer_instructions", "").strip()
    return FrontMatter([*fields], [*fields.values()]), body, 0


def _names_by_path(kind: type[Resource], path: str) -> tuple[str, str]:
    """The command `git/pr.md` is `git:pr`, and also answers to `pr`."""
    *folders, stem = (path.rpartition(".")[0] or path).split("/")
    last = _as_name(folders[-1] if kind is Skill and folders else stem)
    return _as_name(":".join([*folders, stem])) if kind is CustomCommand and folders else last, last


def _as_name(text: str) -> str:
    is_plain = len(text) <= _MAX_NAME_LENGTH and text.isprintable() and " " not in text
    return text if is_plain else one_line(text, _MAX_NAME_LENGTH).replace(" ", "-")
