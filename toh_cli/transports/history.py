"""Derives from the stored conversation a history that one route accepts.

Each message depends only on itself and earlier ones, so the prefix stays the same as the log grows.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from toh_cli.core.messages import (
    AssistantMessage,
    AssistantPart,
    Json,
    Message,
    Opaque,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    UserMessage,
    encode_json,
    images_in,
)
from toh_cli.core.text import is_visible
from toh_cli.providers.route import Route
from toh_cli.transports.accumulator import says_something

INTERRUPTED = "This call was interrupted before it gave a result. It may have partly run, so check first."
NO_OUTPUT = "(no output)"

# The first part of the reply that follows the provider's refusal of earlier signed reasoning.
FRESH_START = Opaque({"toh": "fresh_start"})

_OPENING = UserMessage((Text("(The start of this conversation is missing.)"),))
_PORTABLE_ID = r"[A-Za-z0-9_-]{1,40}"
_SHORT_ID = r"[A-Za-z0-9]{9}"
_PORTABLE_NAME = r"[A-Za-z_][A-Za-z0-9_-]{0,63}"


class HistoryCache:
    """The last history that was derived. A turn's next request usually only adds a step to it."""

    def __init__(self) -> None:
        self.key: object = None
        self.source: list[Message] = []
        self.derived: list[Message] = []
        self.call_ids: set[str] = set()
        self.has_images = False
        self._encoded: list[tuple[Json, bytes]] = []  # The last request's items, each with its JSON.

    def added_steps(self, messages: Sequence[Message], key: object) -> Sequence[Message] | None:
        """The messages after the cached ones. None if the whole history has to be derived again."""
        added = messages[len(self.source) :]
        if key != self.key or list(messages[: len(self.source)]) != self.source:
            return None
        if added and not isinstance(added[0], AssistantMessage):  # It belongs to the last cached step.
            return None
        replies = (message for message in added if isinstance(message, AssistantMessage))
        return None if any(FRESH_START in reply.content[:1] for reply in replies) else added

    def encode(self, body: Json) -> bytes:
        """Encode a body whose last field is the history, reusing the JSON of the last request's items."""
        *_, (name, items) = body.items()
        earlier, self._encoded = self._encoded, []
        for n, item in enumerate(items):
            if n < len(earlier) and earlier[n][0] == item:
                data = earlier[n][1]
            else:
                data = (b"," if n else b"") + encode_json(item)
            self._encoded.append((item, data))
        start = encode_json(body | {name: []}).removesuffix(b"]}")
        return b"".join([start, *(data for _, data in self._encoded), b"]}"])


def derive_history(
    messages: Sequence[Message], route: Route, *, fresh_start: bool = False, cache: HistoryCache | None = None
) -> list[Message]:
    """Every call has a legal id of its own, an object for arguments, and a result directly after its step.

    Provider data is kept only on replies from this route. `fresh_start` drops their signed reasoning too.
    """
    origin, short, cache = route.origin, route.quirks.short_call_ids, cache or HistoryCache()
    key = origin, short, fresh_start
    if (added := cache.added_steps(messages, key)) is None:
        added, cache.derived, cache.call_ids, cache.has_images = messages, [], set(), False
    cache.key, cache.source = key, list(messages)
    cache.has_images |= any(map(images_in, added))
    steps, history = list(_steps(added)), cache.derived
    own_replies = ((n, reply) for n, (reply, _, _) in enumerate(steps) if reply and reply.origin == origin)
    restarts = (n for n, reply in own_replies if FRESH_START in reply.content[:1])
    trusted_from = len(steps) if fresh_start else max(restarts, default=0)
    legal_id = partial(_legal_id, taken=cache.call_ids, short=short)
    for n, (reply, results, prompts) in enumerate(steps):
        if reply:
            own = reply.origin == origin and reply.stop != "aborted"
            content = _usable_parts(reply, own, trusted=n >= trusted_from)
            if says_something(content) or (own and content and reply.stop == "pause"):
                answers = _answer_calls(content, results, partial(legal_id, own=own))
                history.append(AssistantMessage(tuple(content), reply.origin, reply.stop))
                history += answers
        history += prompts
    return [_OPENING, *history] if history and not isinstance(history[0], UserMessage) else list(history)


def _steps(
    messages: Sequence[Message],
) -> Iterator[tuple[AssistantMessage | None, dict[str, ToolResult], list[UserMessage]]]:
    """Each reply, with the results and the user messages that came before the next."""
    reply: AssistantMessage | None = None
    results: dict[str, ToolResult] = {}
    prompts: list[UserMessage] = []
    for message in messages:
        if isinstance(message, AssistantMessage):
            yield reply, results, prompts
            reply, results, prompts = message, {}, []
        elif isinstance(message, ToolResult):
            results.setdefault(message.call_id, message)
        elif message.content:
            prompts.append(message)
    yield reply, results, prompts


def _usable_parts(reply: AssistantMessage, own: bool, *, trusted: bool) -> list[AssistantPart]:
    content = reply.content[1:] if reply.content[:1] == (FRESH_START,) else reply.content
    if own and trusted:
        return list(content)
    if own and reply.origin.api == "anthropic_messages":  # Its searches do not depend on the reasoning.
        return [part for part in content if not isinstance(part, Reasoning)]
    return [replace(part, native=None) for part in content if isinstance(part, Text | ToolCall)]


def _answer_calls(
    content: list[AssistantPart], results: dict[str, ToolResult], legal_id: Callable[[str], str]
) -> list[ToolResult]:
    """Make the calls in `content` legal, in place, and give their results in call order."""
    answers = []
    for place, call in enumerate(content):
        if not isinstance(call, ToolCall):
            continue
        id, name = legal_id(call.id), _legal_name(call.name)
        content[place] = ToolCall(id, name, call.arguments if call.parsed_arguments() else "{}", call.native)
        result = results.get(call.id) or ToolResult(id, name, INTERRUPTED, "error")
        output = result.output if is_visible(result.output) else NO_OUTPUT
        answers.append(ToolResult(id, name, output, result.status, result.images))
    return answers


def _legal_name(name: str) -> str:
    """A model can call a tool that does not exist, by a name that its provider then refuses."""
    return name if re.fullmatch(_PORTABLE_NAME, name) else "_" + re.sub(r"[^A-Za-z0-9_-]", "_", name[:63])


def _legal_id(id: str, taken: set[str], *, own: bool, short: bool) -> str:
    """`id`, or a stand-in that the route accepts. It is added to `taken`."""
    # A model's own ids stay as they are: Kimi goes astray without its `functions.read:0`.
    legal = bool(re.fullmatch(_SHORT_ID, id) if short else (own and id) or re.fullmatch(_PORTABLE_ID, id))
    while not legal or id in taken:
        digest = hashlib.sha256(f"{id} {len(taken)}".encode()).hexdigest()
        id, legal = digest[:9] if short else f"call_{digest[:24]}", True
    taken.add(id)
    return id
