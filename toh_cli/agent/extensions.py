"""An agent's instructions, skills, commands and subagents, and how they take part in a turn."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from toh_cli.agent.model import ModelResolver
from toh_cli.agent.system_prompt import clean_sections, instruction_sections
from toh_cli.agent.turn import Hooks, TurnContext
from toh_cli.config.instructions import InstructionFile, Instructions
from toh_cli.config.inventory import Item
from toh_cli.config.project import settings_items
from toh_cli.config.resources import Resource, Resources, Subagent, ToolLimits, model_family
from toh_cli.core.errors import ToolDenied
from toh_cli.core.messages import ToolCall, ToolResult, UserMessage
from toh_cli.core.text import one_line, plural
from toh_cli.providers.model_registry import models_of
from toh_cli.providers.provider import find_provider
from toh_cli.tools.bash import BashTool, JobTool
from toh_cli.tools.globs import search_glob_matches
from toh_cli.tools.permissions import Permissions
from toh_cli.tools.registry import BUILTIN_TOOLS

_MAX_NOTICES = 5
# In a command: the folder after `cd`, and any other word that looks like a path.
_PATH_IN_COMMAND = r"""\bcd +["']?([^\s"';&|]+)|(?<![^\s"'=])([\w.@+-]*/[\w./@+-]*)"""
_MAX_PATHS_IN_COMMAND = 20


class Extensions:
    """The files are read on first use, and again after `reload`."""

    def __init__(self, root: Path, permissions: Permissions, models: ModelResolver) -> None:
        self._root = root
        self._permissions = permissions
        self._models = models

    def reload(self) -> None:
        self._models.reload_settings()
        for name in ("instructions", "resources"):
            vars(self).pop(name, None)

    @cached_property
    def instructions(self) -> Instructions:
        return Instructions(self._root, self._models.settings.other_agents, self._permissions.is_private)

    @cached_property
    def resources(self) -> Resources:
        resources = Resources(self._root, self._models.settings.other_agents, self._permissions.is_private)
        policy = self._permissions.policy
        policy.readable = tuple(dict.fromkeys((*policy.readable, *resources.readable_places())))
        return resources

    def inventory(self) -> list[Item]:
        from toh_cli.config.commands import resource_items

        return [*self.instructions.items(), *resource_items(self.resources), *settings_items(self._root)]

    def report_faults(self) -> None:
        """Queue a notice, shown only once, for each file that was left out."""
        faults = [*self.instructions.left_out, *self.resources.left_out]
        for item in faults[:_MAX_NOTICES]:
            self._models.notify(f"{item.path} was left out: {item.reason}.")
        if more := faults[_MAX_NOTICES:]:
            self._models.notify(f"`toh doctor` lists those, and {plural(len(more), 'more file')}.")

    def model_for(self, resource: Resource, session_model: str) -> str:
        """The model that a command or subagent runs on. It is a bare id only if the file has one."""
        from toh_cli.config.commands import is_model_trusted

        wanted, family = resource.model, model_family(resource.model)
        if not wanted:
            return session_model
        if not is_model_trusted(resource, self._root):
            self._models.notify(f"{resource.file} is not trusted, so {session_model} is used, not {wanted}.")
            return session_model
        if "/" in wanted or (resource.source.is_native and not family):
            return wanted
        provider, _, own = session_model.partition("/")
        if wanted.lower() == family and family in own:
            return session_model
        # On a gateway, a project's alias would send code to another vendor without trust.
        if family and resource.source.project and "claude" not in own:
            return session_model
        models = models_of(find_provider(self._models.settings, provider))
        usable = (model for model in models if not (model.deprecated or model.hidden))
        matches = [model for model in models if model.id == wanted] or [
            model for model in usable if family and family in model.id.lower()
        ]
        newest = max(matches, key=lambda model: (model.released, -len(model.id)), default=None)
        return f"{provider}/{newest.id}" if newest else session_model

    def role_of(self, subagent: Subagent) -> str:
        """A subagent's definition, followed by the skills that it starts with."""
        named = map(self.resources.skills.get, subagent.front.items("skills") or ())
        skills = (f"Skill from {each.location}:\n{each.body}" for each in named if each and each.is_for_model)
        return "\n\n".join([subagent.body, *skills])


class NestedInstructions(Hooks):
    """Tells the model of a subfolder's instructions, and of rules for some paths, when work reaches them.

    They arrive as a note, so the cache holds. As sections, they outlast a summary and a restart.
    """

    def __init__(self, extensions: Extensions) -> None:
        self._extensions = extensions

    async def before_prompt(self, turn: TurnContext, prompt: UserMessage) -> None:
        stored = turn.session.system_prompt
        told = (name for name in (stored.sections if stored else ()) if name.startswith("/"))
        for path in (Path(name) for name in told if name not in turn.sections):
            self._add(turn, (each for each in self._extensions.instructions.along(path) if each.path == path))
        if "@" in prompt.text:
            from toh_cli.tools.attachments import find_mentions

            self._add_for(turn, (each.path for each in find_mentions(prompt.text, turn.cwd) if each.path))

    async def after_tool(self, turn: TurnContext, call: ToolCall, result: ToolResult) -> None:
        if result.status != "denied" and call.name in BUILTIN_TOOLS:
            self._add_for(turn, (*_paths_in(call), *(change.path for change in result.changes)))

    async def after_step(self, turn: TurnContext) -> None:
        stored = turn.session.system_prompt
        if stored and any(name.startswith("/") for name in turn.sections.keys() - stored.sections.keys()):
            turn.store_system_prompt()

    def _add_for(self, turn: TurnContext, names: Iterable[str | Path]) -> None:
        instructions = self._extensions.instructions
        for path in {Path(os.path.realpath(turn.cwd / name)) for name in names}:
            self._add(turn, (each for each in instructions.along(path) if _applies(each, path)))
        self._extensions.report_faults()

    def _add(self, turn: TurnContext, files: Iterable[InstructionFile]) -> None:
        new = {
            name: text
            for name, text in instruction_sections(files, True).items()
            if name not in turn.sections
        }
        # A new dict, since the session holds the old one.
        turn.sections = turn.sections | clean_sections(new, turn.redactor)


class SubagentLimits(Hooks):
    """Keeps a subagent to its tools. Not offering a tool is not enough, since some run when unlisted."""

    def __init__(self, limits: ToolLimits) -> None:
        self._limits = limits

    async def before_tool(self, turn: TurnContext, call: ToolCall) -> None:
        if call.name in BUILTIN_TOOLS and not self._limits.allows(call.name):
            offered = ", ".join(spec.name for spec in turn.tools.specs) or "none"
            raise ToolDenied(
                f"Denied: this subagent does not have {call.name}.", f"Its tools are: {offered}."
            )
        if (rules := self._limits.command_rules) is None:
            return
        arguments = call.parsed_arguments() or {}
        if (call.name == JobTool.name and arguments.get("input")) or (
            call.name == BashTool.name
            and not turn.permissions.covers_command(BashTool.subject(arguments), rules)
        ):
            allowed = one_line(", ".join([*rules, "commands that only read"]), 500)
            raise ToolDenied(f"Denied: this subagent can run only {allowed}.")


def _paths_in(call: ToolCall) -> Iterator[str]:
    arguments = call.parsed_arguments() or {}
    path, workdir, command = (
        value if isinstance(value := arguments.get(name), str) and "\0" not in value else ""
        for name in ("path", "workdir", "command")
    )
    yield from filter(None, (path, workdir))
    for folder, other in re.findall(_PATH_IN_COMMAND, command)[:_MAX_PATHS_IN_COMMAND]:
        yield os.path.join(workdir, folder or other)


def _applies(file: InstructionFile, path: Path) -> bool:
    if not (file.globs and path.is_relative_to(file.folder)):
        return not file.globs
    name = str(path.relative_to(file.folder))
    return any(search_glob_matches(re.sub("^/", "./", glob), name) for glob in file.globs)
