"""A prompt that starts with `/NAME`, and the shell commands that the user runs without the model."""

import asyncio
import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from toh_cli.agent.turn import TurnContext
from toh_cli.config.commands import Piece, allow_rules, fill_in, may_run_and_allow
from toh_cli.config.markdown_files import IS_PRIVATE, Unusable, check_inside, project_folders
from toh_cli.config.project import REVIEW_TRUST
from toh_cli.config.resources import CustomCommand, Resources, Skill
from toh_cli.core import events
from toh_cli.core.commands import AS_PROMPT, PLAN, CommandInfo, built_in_command, split_command
from toh_cli.core.errors import TohError
from toh_cli.core.events import Notice
from toh_cli.core.messages import USER_CALL_PREFIX, Note, Text, ToolCall, ToolResult, UserPart, as_text
from toh_cli.core.paths import is_within, real_path, relative_if_inside, short_path
from toh_cli.core.text import one_line, one_typo_apart, well_formed
from toh_cli.sessions.session import new_id
from toh_cli.tools.attachments import attach_mention
from toh_cli.tools.bash import BashTool
from toh_cli.tools.permissions import Permissions
from toh_cli.tools.registry import ToolRegistry

_SHELL_TIMEOUT = 120  # As in Claude Code.
_MAX_SUMMARY_LENGTH = 300


def list_commands(resources: Resources) -> list[CommandInfo]:
    return [
        CommandInfo(
            name,
            one_line(each.description, _MAX_SUMMARY_LENGTH),
            one_line(each.front.text("argument-hint"), _MAX_SUMMARY_LENGTH),
            (each.alias,) if each.alias not in resources.commands else (),
            each.kind,
        )
        for name, each in sorted(resources.commands.items())
        if each.is_for_user
    ]


def take_built_in(parts: list[UserPart], resources: Resources) -> tuple[CommandInfo | None, list[UserPart]]:
    """`/plan` or `/btw`, and the prompt without it. The user's own command of that name wins."""
    text = parts[0].text if parts and isinstance(parts[0], Text) else ""
    command, rest = built_in_command(text)
    if not command or ((own := resources.command(command.name)) and own.is_for_user):
        return None, parts
    if not (rest or parts[1:]):
        missing = "a task" if command is PLAN else "a question"
        raise TohError("USAGE", f"/{command.name} needs {missing}.", "Type it after the command.")
    return command, [Text(rest), *parts[1:]] if rest else parts[1:]


class Invocation(Struct, frozen=True):
    """A command or a skill, with what the user typed after its name."""

    command: CustomCommand
    arguments: str
    is_trusted: bool  # Whether it may run its shell commands, and allow its tools.

    @classmethod
    def find(cls, parts: Sequence[UserPart], resources: Resources, root: Path) -> Self | None:
        """None for an ordinary prompt, such as one that starts with a path. A mistyped name raises."""
        name, arguments = split_command(parts)
        if not name:
            return None
        command = resources.command(name)
        if command and command.is_for_user:
            return cls(command, arguments, may_run_and_allow(command, root))
        if command or name in resources.skills:
            raise TohError("USAGE", f"/{name} is not a command: it sets user-invocable to false.", AS_PROMPT)
        for item in resources.left_out:
            if item.name == name and item.kind != "subagent":
                raise TohError("CONFIG", f"{item.path} was left out: {item.reason}.", "Fix that file.")
        near = next((known for known in resources.commands if one_typo_apart(name.lower(), known)), None)
        if near and not os.path.exists(f"/{name}"):
            raise TohError("USAGE", f"There is no command /{name}.", f"Did you mean /{near}? {AS_PROMPT}")
        return None

    def allow_rules(self, root: Path) -> list[str]:
        return list(filter(None, allow_rules(self.command, root).values())) if self.is_trusted else []

    async def expand(self, parts: Sequence[UserPart], turn: TurnContext) -> list[UserPart]:
        """`parts` with the command's prompt in place of its name. Output is never searched for files."""
        command = self.command
        if not self.is_trusted:
            file = short_path(command.path, turn.cwd)
            text = f"{file} or what it runs is not trusted, so its commands and allowed tools are left out."
            turn.emit(Notice(text, REVIEW_TRUST))
        variables = command.variables(turn.cwd) | {"CLAUDE_SESSION_ID": turn.session.id}
        pieces = fill_in(command.body, self.arguments, command.front.items("arguments") or (), variables)
        files = await self._attachments("\n".join(each.text for each in pieces if not each.is_shell), turn)
        text = "".join([await self._text_of(piece, turn) for piece in pieces]).strip()
        about = [Note(f"That is the skill {command.location}.")] if isinstance(command, Skill) else []
        prompt = Text(text or command.description or command.name)
        return [prompt, *about, *parts[1:], *(file for file in files if file not in parts)]

    async def _text_of(self, piece: Piece, turn: TurnContext) -> str:
        if not (piece.is_shell and self.is_trusted):
            return piece.written or piece.text
        permissions = copy.copy(turn.permissions)  # Trust stands for approval. Deny rules still apply.
        permissions.mode = "read-only" if permissions.mode == "read-only" else "full"
        result = await run_for_user(turn, piece.text, permissions, _SHELL_TIMEOUT)
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError
        return result.output

    async def _attachments(self, text: str, turn: TurnContext) -> list[UserPart]:
        """The files that the body mentions. Those in the arguments are attached as in any prompt."""
        if "@" not in text:
            return []
        from toh_cli.tools.attachments import find_mentions

        command, root = self.command, turn.cwd
        folders = (command.path.parent, command.project(root), root)
        found = (mention for folder in folders for mention in find_mentions(text, folder))
        mentioned = {each.name: each for each in sorted(found, key=lambda each: bool(each.path))}
        typed, parts = {each.name for each in find_mentions(self.arguments, root)}, []
        project = command.source.project or project_folders(root)[root]
        for mention in (each for each in mentioned.values() if each.name not in typed):
            try:
                if not (path := mention.path):
                    raise Unusable("it was not found")
                # The user's own command can name any file, but no link may lead out of a project.
                if command.source.project or is_within(Path(os.path.normpath(path)), project):
                    check_inside(path, real_path(path), project)
                if turn.permissions.is_private(path):
                    raise Unusable(IS_PRIVATE)
            except Unusable as reason:
                turn.emit(Notice(f"/{command.name} does not attach {mention.name}: {reason}."))
            else:
                lines = ":{}-{}".format(*mention.lines) if mention.lines else ""
                named = replace(mention, name=relative_if_inside(path, root) + lines)
                parts.append(await attach_mention(named, turn.permissions.denies_reading))
        return parts


async def run_for_user(turn: TurnContext, command: str, permissions: Permissions, timeout: int) -> ToolResult:
    """Run a shell command that is not the model's. An interruption is in the result, and is not raised."""
    arguments = as_text({"command": well_formed(command), "timeout": timeout})
    context = turn.tool_context(ToolCall(USER_CALL_PREFIX + new_id(), BashTool.name, arguments))
    context.permissions, context.on_change = permissions, None
    turn.emit(events.ToolCallStarted(turn.redactor.redact_content(context.call)))
    try:
        result = await ToolRegistry([BashTool()]).run(context)
    except asyncio.CancelledError:
        result = context.result(
            context.partial_output, ["[Interrupted]"], state="interrupted", status="error"
        )
    turn.emit(events.ToolCallFinished(result))
    return result
