"""A stored conversation as a reader sees it, for the chat, an editor and the exports alike."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Literal, NamedTuple

from msgspec import Struct

from toh_cli.core.messages import (
    AssistantMessage,
    Image,
    Message,
    Note,
    Reasoning,
    Search,
    Text,
    ToolCall,
    ToolResult,
    UserMessage,
)
from toh_cli.sessions.session import Session, Summary


class Step(NamedTuple):
    message: UserMessage | AssistantMessage | Summary
    results: list[ToolResult]  # Kept with their reply, since another reply may reuse the call ids.


class Call(Struct, frozen=True):
    call: ToolCall
    result: ToolResult | None  # None if toh was killed while it ran.


class Interruption(Struct, frozen=True):
    """The user stopped the reply here."""


Part = Text | Reasoning | Search | Image | Note | Call | Interruption


class Section(NamedTuple):
    """A prompt, a summary, or an unbroken run of one model's replies."""

    kind: Literal["prompt", "reply", "summary"]
    title: str
    parts: Iterable[Part]


def steps_of(messages: Iterable[Message | Summary]) -> Iterator[Step]:
    step = None
    for message in messages:
        if not isinstance(message, ToolResult):
            if step:
                yield step
            step = Step(message, [])
        elif step:
            step.results.append(message)
    if step:
        yield step


def sections(messages: Iterable[Message | Summary]) -> Iterator[Section]:
    """Sections are lazy, so consume the parts of one before taking the next."""
    for model, steps in groupby(steps_of(filter(is_shown, messages)), lambda step: model_of(step.message)):
        if model:
            yield Section("reply", model, chain.from_iterable(map(parts_of, steps)))
            continue
        for step in steps:
            if isinstance(step.message, Summary):
                yield Section("summary", "Compacted to this summary", parts_of(step))
            else:
                yield Section("prompt", "You", parts_of(step))


def recent_messages(session: Session) -> Iterable[Message]:
    """Messages that include the last reply. The log is read only if a summary has replaced that reply."""
    has_reply = any(isinstance(message, AssistantMessage) for message in session.context)
    return session.history() if session.inherited and not has_reply else session.context


def last_exchange(session: Session) -> list[Message]:
    """The last prompt, the last reply to it, and what followed."""
    exchange: list[Message] = []
    for message in recent_messages(session):
        if isinstance(message, UserMessage) and message.text:
            exchange.clear()
        elif isinstance(message, AssistantMessage):
            del exchange[1:]
        exchange.append(message)
    return exchange


def parts_of(step: Step) -> Iterator[Part]:
    match step.message:
        case Summary(shown=text):
            yield Text(text)
        case UserMessage(content):
            for part in content:
                if isinstance(part, Note) and part.command:
                    yield Call(*part.command)
                elif not isinstance(part, Note) or part.label:
                    yield part
        case AssistantMessage() as reply:
            yield from _reply_parts(reply, {result.call_id: result for result in step.results})


def is_shown(message: Message | Summary) -> bool:
    """A message that holds only toh's own notes is for the model alone."""
    return not isinstance(message, UserMessage) or any(parts_of(Step(message, [])))


def model_of(message: Message | Summary) -> str:
    """`PROVIDER/MODEL` for a reply, and empty for any other message."""
    if not isinstance(message, AssistantMessage):
        return ""
    return f"{message.origin.provider}/{message.origin.model}"


def _reply_parts(reply: AssistantMessage, results: dict[str, ToolResult]) -> Iterator[Part]:
    for part in _joined(reply.content):
        match part:
            case Text(text) | Reasoning(text) if text.strip():
                yield part
            case Search():
                yield part
            case ToolCall():
                result = results.get(part.id)
                yield Call(_as_it_ran(part, result), result)
                yield from result.images if result else ()
    if reply.stop == "aborted":
        yield Interruption()


def _joined(content: Sequence[object]) -> list[object]:
    """Merge neighbouring texts, since a provider may split a sentence at a citation."""
    parts: list[object] = []
    for part in content:
        last = parts[-1] if parts else None
        if isinstance(part, Text) and isinstance(last, Text):
            parts[-1] = Text(last.text + part.text)
        elif isinstance(part, Reasoning) and isinstance(last, Reasoning):
            parts[-1] = Reasoning(f"{last.text}\n\n{part.text}", seconds=last.seconds + part.seconds)
        else:
            parts.append(part)
    return parts


def _as_it_ran(call: ToolCall, result: ToolResult | None) -> ToolCall:
    """Resolve an alias in the logged call, unless the result shows that the user's tool of that name ran."""
    from toh_cli.tools.aliases import forwarded  # Late, to keep the tools out of start-up.
    from toh_cli.tools.registry import respell_builtin

    call = forwarded(call)
    respelled = respell_builtin(call)
    return call if result and result.name != respelled.name else respelled
