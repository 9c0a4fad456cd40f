"""`/btw`: a question that is answered from the conversation, and does not join it."""

from collections.abc import Sequence

from msgspec.structs import replace

from toh_cli.agent import tokens
from toh_cli.agent.turn import TurnContext
from toh_cli.core.errors import TohError
from toh_cli.core.events import Retrying
from toh_cli.core.messages import AssistantMessage, Message, Note, ToolResult, UserMessage
from toh_cli.transports.request import Request

_INSTRUCTION = Note(
    "The user has a side question. Answer it briefly from the conversation so far, or say that you do not "
    "know. Call no tool, since none will run, and do not go on with the task."
)
_STILL_RUNNING = "This call has given no result so far."
_NOT_RUN = "Not run: no tool can run now. Answer from what you know."
_MAX_ATTEMPTS = 2


async def answer_aside(turn: TurnContext, question: UserMessage) -> str:
    """Answer a side question. The request repeats the last one, tools included, to hit the prompt cache."""
    if not question.text.strip():
        raise TohError("USAGE", "/btw needs a question.", "Type it after the command.")
    history = _answerable(turn.session.context)
    added: list[Message] = [UserMessage((_INSTRUCTION, *question.content))]
    request = Request(system=turn.system, tools=turn.tools.specs, messages=history, purpose="aside")
    known = turn.context_usage()
    failure = TohError("EMPTY_RESPONSE", "The model wanted a tool to answer that.", "Ask it as a prompt.")
    for attempt in range(_MAX_ATTEMPTS):
        if attempt:
            turn.emit(Retrying(attempt, 0.0, failure.failure))
        size = tokens.ContextUsage(known.reported, known.estimated + tokens.estimate(added))
        asked = replace(request, messages=[*history, *added])
        reply, _ = await turn.model.complete(asked, size, turn.emit, turn.model.resolve())
        if reply.stop == "length":
            raise TohError("MAX_TOKENS", "The answer was cut off by the output limit.", "Ask for less.")
        if reply.stop == "end" and not reply.calls:
            return turn.redactor.redact(reply.text.strip())
        added += (reply, *(ToolResult(call.id, call.name, _NOT_RUN, "error") for call in reply.calls))
    raise failure


def _answerable(context: Sequence[Message]) -> list[Message]:
    """`context` made valid for a question mid-step: paused replies go, and running calls get a result."""
    messages = [*context]
    while messages and isinstance(last := messages[-1], AssistantMessage) and last.stop == "pause":
        messages.pop()
    answered = set[str]()
    for message in reversed(messages):
        if isinstance(message, ToolResult):
            answered.add(message.call_id)
        elif isinstance(message, AssistantMessage):
            waiting = (call for call in message.calls if call.id not in answered)
            return [*messages, *(ToolResult(call.id, call.name, _STILL_RUNNING) for call in waiting)]
        else:
            break
    return messages
