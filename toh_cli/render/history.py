"""The blocks of a stored conversation. Nothing is parsed until it is drawn."""

from collections.abc import Iterable, Iterator

from toh_cli.core.messages import (
    Message,
    ToolResult,
)
from toh_cli.sessions.session import Summary


def steps_of(messages: Iterable[Message | Summary]) -> Iterator[list[Message | Summary]]:
    """Each reply with the results of its calls, and anything else alone."""
    step: list[Message | Summary] = []
    for message in messages:
        if step and not isinstance(message, ToolResult):
            yield step
            step = []
        step.append(message)
    yield from filter(None, [step])
