"""What every format of an export shows, and the JSON export, which is little more than that."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain, groupby

import msgspec
from msgspec import Struct

from toh_cli.core.errors import TohError
from toh_cli.core.messages import (
    AssistantMessage,
    Image,
    Json,
    Message,
    Note,
    Opaque,
    ToolResult,
    Usage,
    UserMessage,
    images_in,
)
from toh_cli.core.secrets import Redactor
from toh_cli.core.text import one_line, well_formed
from toh_cli.images.store import ImageLost, load_image
from toh_cli.render.feed import blocks_of
from toh_cli.render.formatting import format_cost, format_tokens
from toh_cli.render.history import steps_of
from toh_cli.render.rows import Block
from toh_cli.sessions.session import Session, SessionHeader, Summary
from toh_cli.sessions.store import find_session

JSON_VERSION = 1


class Reply(Struct, frozen=True):
    """All that one model did between two prompts."""

    model: str
    blocks: Iterator[Block]


class Conversation(Struct, frozen=True):
    id: str
    title: str
    folder: str
    created: datetime
    usage: Usage
    cost: float | None
    cost_is_estimate: bool
    model: str | None
    system: str
    other_branches: list[str]  # The last turn of each.
    messages: Iterator[Message | Summary]

    @classmethod
    def of(cls, session: Session, redactor: Redactor, branch: str | None) -> Conversation:
        """Keys are masked here, since escaping or highlighting could break one up later."""
        tree = session.tree()
        if branch is not None and branch not in tree.turns:
            hint = (
                f"Its other branches are: {', '.join(turn.id for turn in tree.other_branches()) or 'none'}."
            )
            raise TohError("USAGE", f"Session {session.id} has no turn {branch!r}.", hint)
        first = next(session.active_entries(), None)
        header = first if isinstance(first, SessionHeader) else None
        title = find_session(session.id).title if session.is_stored else header.title if header else ""
        created = datetime.fromtimestamp(header.created, UTC) if header else datetime.now(UTC)
        return cls(
            session.id,
            redactor.redact(title) or "Untitled",
            well_formed(str(session.folder)),
            created.replace(microsecond=0),
            session.usage,
            session.cost,
            session.cost_is_estimate,
            session.selection.reference if session.selection else None,
            redactor.redact(session.system_prompt.system) if session.system_prompt else "",
            [turn.id for turn in tree.other_branches() if turn.id != branch],
            map(redactor.redact_content, session.transcript(branch)),
        )

    def details(self) -> list[str]:
        usage = self.usage
        details = [f"toh session {self.id}", f"{self.created:%Y-%m-%d %H:%M} UTC"]
        details.append(f"{format_tokens(usage.prompt)} tokens in, {format_tokens(usage.output)} out")
        details += [] if self.cost is None else [format_cost(self.cost, self.cost_is_estimate)]
        return details + [f"other branches: {', '.join(self.other_branches)}"] * bool(self.other_branches)


def sections(messages: Iterable[Message | Summary]) -> Iterator[UserMessage | Summary | Reply]:
    """Use up a reply's blocks before taking the next section."""

    def model_of(step: list[Message | Summary]) -> str:
        reply = step[0]
        return f"{reply.origin.provider}/{reply.origin.model}" if isinstance(reply, AssistantMessage) else ""

    for model, steps in groupby(steps_of(filter(_is_shown, messages)), model_of):
        if model:
            yield Reply(model, chain.from_iterable(map(blocks_of, steps)))
        else:
            yield from (step[0] for step in steps if isinstance(step[0], UserMessage | Summary))


def _is_shown(message: Message | Summary) -> bool:
    """A message that holds only toh's own notes is for the model alone."""
    return not isinstance(message, UserMessage) or any(
        not isinstance(part, Note) or part.label for part in message.content
    )


def caption(image: Image) -> str:
    return f"{one_line(image.name, 200) or 'image'} ({image.width}×{image.height})"


def data_url(image: Image) -> str | None:
    try:
        return f"data:{image.media_type};base64,{base64.b64encode(load_image(image)).decode()}"
    except ImageLost:
        return None


def to_json(conversation: Conversation) -> Iterator[str]:
    images: dict[str, Image] = {}
    summaries: list[Json] = []

    def messages() -> Iterator[Json]:
        for position, message in enumerate(conversation.messages):
            if isinstance(message, Summary):
                summaries.append({"after": position - len(summaries), "text": message.shown})
            else:
                images.update((image.id, image) for image in images_in(message))
                yield _public(message)

    before = {
        "version": JSON_VERSION,
        "id": conversation.id,
        "title": conversation.title,
        "folder": conversation.folder,
        "created": conversation.created,
        "usage": conversation.usage,
        "cost_usd": conversation.cost,
        "cost_is_estimate": conversation.cost_is_estimate,
        "other_branches": conversation.other_branches,
    }
    return json_around(
        before,
        "messages",
        messages(),
        lambda: {"summaries": summaries, "images": {id: data_url(each) for id, each in images.items()}},
    )


def json_around(before: Json, name: str, items: Iterable[Json], after: Callable[[], Json]) -> Iterator[str]:
    """An indented object with one long list, of which only an item at a time is in memory."""

    def indented(value: Json) -> str:
        return msgspec.json.format(msgspec.json.encode(value)).decode()

    yield indented(before).removesuffix("\n}") + f',\n  "{name}": ['
    for number, item in enumerate(items):
        yield ("," if number else "") + f"\n{indented(item)}".replace("\n", "\n    ")
    yield f"\n  ],{indented(after()).removeprefix('{')}\n"


def _public(message: Message) -> Json:
    """The message without what only toh or its provider can read."""
    record: Json = msgspec.to_builtins(message)
    if isinstance(message, ToolResult):
        return _without("seen", record) | {"status": message.status}
    parts = (msgspec.to_builtins(part) for part in message.content if not isinstance(part, Opaque))
    return record | {"content": [_without("native", part) for part in parts]}


def _without(name: str, record: Json) -> Json:
    return {key: value for key, value in record.items() if key != name}
