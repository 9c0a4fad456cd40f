"""How full the context window is: counted from reported usage, and estimated only for what is newer."""

from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct

from toh_cli.core import messages as parts
from toh_cli.core.messages import AssistantMessage, Message, ToolResult, ToolSpec
from toh_cli.sessions.session import Session

BYTES_PER_TOKEN = 4
_FRAMING_TOKENS = 4  # Tokens around each message and each part.
_IMAGE_TOKENS = 1024
_TEMPLATE_TOKENS = 256  # Tokens that a vendor's chat template adds.
_MIN_OUTPUT_TOKENS = 256
_CATEGORIES: dict[type, str] = {
    parts.Note: "Attachments and summaries",
    parts.Image: "Images",
    parts.Reasoning: "Reasoning",
    parts.ToolCall: "Tool calls",
    parts.Search: "Searches",
}


class ContextUsage(Struct, frozen=True):
    reported: int
    estimated: int

    @property
    def tokens(self) -> int:
        return self.reported + self.estimated

    def output_room(self, window: int) -> int:
        """Digits and dense code take up to twice the estimate, so some room is held in reserve."""
        room = window - self.tokens - _TEMPLATE_TOKENS
        return max(room - min(self.estimated, room // 2), _MIN_OUTPUT_TOKENS)


def measure(session: Session, system: str, tools: Sequence[ToolSpec]) -> ContextUsage:
    end, reply = last_counted_reply(session)
    if reply is None:
        return ContextUsage(0, estimate_fixed(system, tools) + estimate(session.context))
    return ContextUsage(reply.usage.prompt + reply.usage.output, estimate(session.context[end:]))


def last_counted_reply(session: Session) -> tuple[int, AssistantMessage | None]:
    """The position after the newest reply that has token counts, and that reply."""
    # Counts from before the last summary describe a prompt that no longer exists.
    for position in reversed(range(session.inherited, len(session.context))):
        if isinstance(message := session.context[position], AssistantMessage) and message.usage.prompt:
            return position + 1, message
    return 0, None


def breakdown(system: str, tools: Sequence[ToolSpec], messages: Iterable[Message]) -> dict[str, int]:
    shares = Counter({"System prompt": estimate_text(system), "Tool definitions": estimate_json(tools)})
    for message in messages:
        if isinstance(message, ToolResult):
            shares["Tool results"] += estimate_message(message)
            continue
        default = "Answers" if isinstance(message, AssistantMessage) else "Your messages"
        for part in message.content:
            shares[_CATEGORIES.get(type(part), default)] += _FRAMING_TOKENS + _estimate_part(part)
    return dict(shares)


def estimate(messages: Iterable[Message]) -> int:
    return sum(map(estimate_message, messages))


def estimate_fixed(system: str, tools: Sequence[ToolSpec]) -> int:
    return estimate_text(system) + estimate_json(tools)


def estimate_message(message: Message) -> int:
    if isinstance(message, ToolResult):
        return _FRAMING_TOKENS + estimate_text(message.output) + _IMAGE_TOKENS * len(message.images)
    return _FRAMING_TOKENS + sum(_FRAMING_TOKENS + _estimate_part(part) for part in message.content)


def estimate_text(text: str) -> int:
    return len(text if text.isascii() else text.encode()) // BYTES_PER_TOKEN


def estimate_json(value: object) -> int:
    return len(msgspec.json.encode(value)) // BYTES_PER_TOKEN


def _estimate_part(part: parts.UserPart | parts.AssistantPart) -> int:
    match part:
        case parts.Text() | parts.Note() | parts.Reasoning():
            return estimate_text(part.text)
        case parts.ToolCall():
            return estimate_text(part.arguments)
        case parts.Image():
            return _IMAGE_TOKENS
        case _:  # A search is sent back as its native data; the queries and sources are only for show.
            return estimate_json(part.native)
