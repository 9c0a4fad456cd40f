"""What every front end knows of a prompt that starts with `/NAME`."""

import re
from collections.abc import Sequence

from msgspec import Struct

from toh_cli.core.messages import Text, UserPart

COMMAND_LINE = r"(?s)/([^\s/]+)(?:\s+(.*))?"
AS_PROMPT = "To send this as a prompt, start it with a space."


class CommandInfo(Struct, frozen=True):
    """A command as a front end lists it."""

    name: str
    description: str
    argument_hint: str = ""
    aliases: tuple[str, ...] = ()
    kind: str = "command"  # "command" or "skill". Either can also be typed as `KIND:NAME`.


PLAN = CommandInfo("plan", "Investigate and propose a plan before anything changes", "[task]")
BTW = CommandInfo("btw", "Ask a side question, which does not join the conversation", "<question>")
REVIEW = CommandInfo("review", "Review the uncommitted work", "[--base REF | --commit SHA] [focus]")


def built_in_command(
    prompt: str, among: Sequence[CommandInfo] = (PLAN, BTW)
) -> tuple[CommandInfo | None, str]:
    """The command that `prompt` starts with, and its arguments. Otherwise None and the whole prompt."""
    name, rest = split_command([Text(prompt)])
    return next(((command, rest) for command in among if command.name == name), (None, prompt))


def split_command(parts: Sequence[UserPart]) -> tuple[str, str]:
    """The name and the arguments of a prompt of the form `/NAME ARGUMENTS`. Both are empty for any other."""
    text = parts[0].text if parts and isinstance(parts[0], Text) else ""
    line = re.fullmatch(COMMAND_LINE, text) if text.startswith("/") else None
    return (line[1], (line[2] or "").strip()) if line else ("", "")
