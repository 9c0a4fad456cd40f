"""Commands that ask for proof of a turn's work."""

from toh_cli.core.errors import TohError
from toh_cli.core.options import MAX_ATTEMPTS
from toh_cli.core.text import plural
from toh_cli.render.notices import reports
from toh_cli.tui.chat import Chat, SlashCommand
from toh_cli.tui.dialogs import Pager


async def check(chat: Chat, typed: str) -> None:
    agent = chat.agent
    if typed:
        agent.check = "" if typed == "off" else chat.state.pastes.unfold(typed)
    if agent.check:
        chat.note(f"The check is `{agent.redactor.redact(agent.check)}`. /check off removes it.")
    else:
        chat.note("There is no check. /check COMMAND sets one, which every turn must then pass.")


async def attempts(chat: Chat, typed: str) -> None:
    agent, (word, *task) = chat.agent, typed.split(maxsplit=1) or [""]
    if not word and chat.last_attempts:
        await chat.view.open(Pager("The last attempts", reports(chat.last_attempts, is_whole=True)))
    elif typed == "off":
        agent.attempts = None
        chat.note("Prompts run in the workspace again.")
    elif word not in map(str, range(1, MAX_ATTEMPTS + 1)):
        hint = "/attempts 4 TASK tries one task four times, and /attempts 4 every later prompt."
        raise TohError("USAGE", f"/attempts needs a number from 1 to {MAX_ATTEMPTS}.", hint)
    elif task:
        usual, agent.attempts = agent.attempts, int(word)
        try:
            await chat.send(*task)
        finally:
            agent.attempts = usual
        chat.retry_command = chat.retry_command and f"/attempts {typed}"  # Not in the workspace itself.
    else:
        agent.attempts = int(word)
        chat.note(f"Each prompt runs as {plural(agent.attempts, 'attempt')}, until /attempts off.")


COMMANDS = (
    SlashCommand("check", "Set a command that must pass", check, (), "[command|off]", between_turns=True),
    SlashCommand(
        "attempts", "Try a task several times at once", attempts, (), "[n|off] [task]", between_turns=True
    ),
)
