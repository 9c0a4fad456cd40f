"""Exports a stored conversation, streaming it from the log.

This module writes toh's own JSON, and the Agent Trajectory Interchange Format (ATIF), which Harbor reads.
"""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Literal

import msgspec

from toh_cli.core import __version__
from toh_cli.core.errors import TohError
from toh_cli.core.messages import (
    Image,
    Json,
    Message,
    Opaque,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
    UserPart,
    encode_json,
    images_in,
)
from toh_cli.core.secrets import Redactor
from toh_cli.core.storage import write_atomically
from toh_cli.core.text import printable_json, well_formed
from toh_cli.render.formatting import caption, data_url, format_cost, format_tokens
from toh_cli.render.history import Step, model_of, sections, steps_of
from toh_cli.sessions.session import Session, SessionHeader, Summary
from toh_cli.sessions.store import find_session

Format = Literal["markdown", "json", "html", "atif"]

JSON_VERSION = 1
_ATIF_VERSION = "ATIF-v1.7"
_SUFFIXES: dict[str, Format] = {".json": "json", ".html": "html", ".htm": "html"}


def save_export(
    session: Session, path: Path, redactor: Redactor, format: Format | None = None, branch: str | None = None
) -> None:
    """Without `format`, the file's suffix decides."""
    format = format or _SUFFIXES.get(path.suffix.lower(), "markdown")
    document = export_session(session, format, redactor, branch)
    if path.is_char_device() or path.is_fifo():  # Such as /dev/null, which must not be replaced.
        with path.open("wb") as file:
            file.writelines(document)
    else:
        write_atomically(path, document)


def export_session(
    session: Session, format: Format, redactor: Redactor, branch: str | None = None
) -> Iterator[bytes]:
    """Export one branch, including the messages that a summary has replaced."""
    metadata = _metadata(session, redactor, branch)
    # Keys are masked first, since escaping or highlighting could break one up.
    messages = map(redactor.redact_content, session.transcript(branch))
    if format == "json":
        return _json(metadata, messages)
    if format == "atif":
        return _trajectory(session, redactor, messages)
    from toh_cli.render.export import html, markdown

    render = html.render if format == "html" else markdown.render
    return map(str.encode, render(metadata["title"], " · ".join(_details(metadata)), sections(messages)))


def _metadata(session: Session, redactor: Redactor, branch: str | None) -> Json:
    """The fields that the JSON export starts with."""
    tree = session.tree()
    others = [turn.id for turn in tree.other_branches() if turn.id != branch]
    if branch is not None and branch not in tree.turns:
        hint = f"Its other branches are: {', '.join(others) or 'none'}."
        raise TohError("USAGE", f"Session {session.id} has no turn {branch!r}.", hint)
    first = next(session.active_entries(), None)
    header = first if isinstance(first, SessionHeader) else None
    title = find_session(session.id).title if session.is_stored else header.title if header else ""
    created = datetime.fromtimestamp(header.created, UTC) if header else datetime.now(UTC)
    return {
        "version": JSON_VERSION,
        "id": session.id,
        "title": redactor.redact(title) or "Untitled",
        "folder": well_formed(str(session.folder)),
        "created": created.replace(microsecond=0),
        "usage": session.usage,
        "cost_usd": session.cost,
        "cost_is_estimate": session.cost_is_estimate,
        "other_branches": others,
    }


def _details(metadata: Json) -> Iterator[str]:
    yield f"toh session {metadata['id']}"
    yield f"{metadata['created']:%Y-%m-%d %H:%M} UTC"
    usage = metadata["usage"]
    yield f"{format_tokens(usage.prompt)} tokens in, {format_tokens(usage.output)} out"
    if metadata["cost_usd"] is not None:
        yield format_cost(metadata["cost_usd"], metadata["cost_is_estimate"])
    if metadata["other_branches"]:
        yield f"other branches: {', '.join(metadata['other_branches'])}"


def _json(metadata: Json, messages: Iterable[Message | Summary]) -> Iterator[bytes]:
    images: dict[str, Image] = {}
    summaries: list[Json] = []

    def records() -> Iterator[Json]:
        for position, message in enumerate(messages):
            if isinstance(message, Summary):
                summaries.append({"after": position - len(summaries), "text": message.shown})
            else:
                images.update((image.id, image) for image in images_in(message))
                yield _public(message)

    def ending() -> Json:
        return {"summaries": summaries, "images": {id: data_url(each) for id, each in images.items()}}

    return _stream_json(metadata, "messages", records(), ending)


def _public(message: Message) -> Json:
    """The message without what only toh or its provider can read."""

    def without(name: str, value: object) -> Json:
        return {key: field for key, field in msgspec.to_builtins(value).items() if key != name}

    if isinstance(message, ToolResult):
        return without("seen", message) | {"status": message.status}
    parts = [without("native", part) for part in message.content if not isinstance(part, Opaque)]
    return {**msgspec.to_builtins(message), "content": parts}


def _trajectory(
    session: Session, redactor: Redactor, messages: Iterable[Message | Summary]
) -> Iterator[bytes]:
    model = session.selection.reference if session.selection else None
    system = redactor.redact(session.system_prompt.system) if session.system_prompt else ""
    metadata = {
        "schema_version": _ATIF_VERSION,
        "session_id": session.id,
        "agent": {"name": "toh", "version": __version__, "model_name": model},
    }
    steps = chain([{"source": "system", "message": system}], map(_atif_step, steps_of(messages)))
    # The session's totals also count subagents, summaries and other branches.
    totals = {f"total_{name}": value for name, value in _metrics(session.usage, session.cost).items()}
    totals |= {"extra": {"cost_is_estimate": True}} if session.cost_is_estimate else {}
    numbered = ({"step_id": number, **step} for number, step in enumerate(steps, 1))
    return _stream_json(metadata, "steps", numbered, lambda: {"final_metrics": totals})


def _atif_step(step: Step) -> Json:
    message, results = step
    if isinstance(message, UserMessage):
        return {"source": "user", "message": _as_text(message.content)}
    if isinstance(message, Summary):
        return {"source": "system", "message": f"The older steps were summarised:\n\n{message.shown}"}
    observed = [
        {
            "source_call_id": result.call_id,
            "content": _as_text([Text(result.output), *result.images]),
            "extra": {"status": result.status},
        }
        for result in results
        if any(call.id == result.call_id for call in message.calls)
    ]
    optional = {
        "reasoning_content": message.reasoning,
        "tool_calls": [_atif_call(call) for call in message.calls],
        "observation": observed and {"results": observed},
    }
    return {
        "source": "agent",
        "model_name": model_of(message),
        "message": message.text,
        **{name: value for name, value in optional.items() if value},
        "metrics": _metrics(message.usage, message.cost),
    }


def _atif_call(call: ToolCall) -> Json:
    arguments = call.parsed_arguments()
    extra = {"extra": {"unparsed_arguments": call.arguments}} if arguments is None else {}
    return {"tool_call_id": call.id, "function_name": call.name, "arguments": arguments or {}, **extra}


def _metrics(usage: Usage, cost: float | None) -> Json:
    """In ATIF, unlike in toh's own counts, prompt tokens include the cached ones."""
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.output,
        "cached_tokens": usage.cache_read,
        "cost_usd": cost,
    }


def _as_text(parts: Iterable[UserPart]) -> str:
    return "\n\n".join(
        f"[Image: {caption(part)}]" if isinstance(part, Image) else part.text for part in parts
    )


def _stream_json(
    before: Json, name: str, items: Iterable[Json], after: Callable[[], Json]
) -> Iterator[bytes]:
    """An indented object with one long list, holding one item at a time in memory."""

    def indented(value: Json) -> bytes:
        return printable_json(msgspec.json.format(encode_json(value)))

    yield indented(before).removesuffix(b"\n}") + f',\n  "{name}": ['.encode()
    for number, item in enumerate(items):
        yield (b"," if number else b"") + (b"\n" + indented(item)).replace(b"\n", b"\n    ")
    yield b"\n  ]," + indented(after()).removeprefix(b"{") + b"\n"
