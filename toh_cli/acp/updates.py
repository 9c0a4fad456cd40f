"""A conversation's events and stored messages as session updates."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from acp import schema
from msgspec import Struct

from toh_cli.core import events
from toh_cli.core.events import ApprovalRequest
from toh_cli.core.messages import (
    FileChange,
    Image,
    Message,
    Note,
    Reasoning,
    Search,
    Text,
    ToolCall,
    ToolResult,
    UserPart,
)
from toh_cli.core.text import exact_start, one_line, visible
from toh_cli.render.formatting import (
    caption,
    data_url,
    describe_call,
    describe_check,
    describe_outcome,
    fenced,
    tool_for,
)
from toh_cli.render.history import Call, sections
from toh_cli.sessions.session import Summary

ToolCallContent = (
    schema.ContentToolCallContent
    | schema.FileEditToolCallContent
    | schema.TerminalToolCallContent
    | schema.ToolCallContentSession
)
SessionUpdate = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.AgentThoughtChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.SessionUpdateNotice
)

_MAX_LIVE_OUTPUT_LENGTH = 4000  # Each update replaces the last, so only the end is sent.
_STARTING_OVER = "\n\n*That reply failed; starting over.*\n\n"


def _started(id: str, call: ToolCall, folder: Path, **state: Any) -> schema.ToolCallStart:
    arguments, kind = call.parsed_arguments(), tool_for(call.name).kind
    path, line = (arguments or {}).get("path"), (arguments or {}).get("offset")
    locations = None
    if kind in ("read", "edit") and isinstance(path, str):
        line = line if isinstance(line, int) and 0 < line < 2**32 else None
        locations = [schema.ToolCallLocation(path=str(folder / os.path.expanduser(path)), line=line)]
    return schema.ToolCallStart(
        tool_call_id=id,
        title=describe_call(call),
        name=call.name,
        kind=kind,
        locations=locations,
        raw_input=arguments,
        **state,
    )


def running(id: str, output: str = "") -> schema.ToolCallProgress:
    content = [_verbatim(output)] if output else None
    return schema.ToolCallProgress(tool_call_id=id, status="in_progress", content=content)


def _outcome(result: ToolResult | None, folder: Path) -> dict[str, Any]:
    """The fields that say how a call ended. A toh that was killed leaves one without a result."""
    if result is None:
        return {"status": "failed"}
    ending = f"({describe_outcome(result)})" if result.exit_code or result.state else ""
    text = f"{result.shown}\n{ending}".strip("\n")
    is_markdown = result.status == "ok" and tool_for(result.name).result_view == "markdown"
    return {
        "status": "completed" if result.status == "ok" else "failed",
        "content": [*_diffs(result.changes, folder)] or [markdown(text) if is_markdown else _verbatim(text)],
    }


def _searched(id: str, search: Search) -> schema.ToolCallStart:
    sources = "\n".join(f"{source.url} {source.title}" for source in search.sources)
    return schema.ToolCallStart(
        tool_call_id=id,
        title=one_line(f"search {'; '.join(search.queries)}", 160),
        kind="search",
        status="completed",
        content=[_verbatim(sources)] if sources else None,
    )


def awaiting_approval(id: str, approval: ApprovalRequest, folder: Path) -> schema.ToolCallUpdate:
    """The whole subject is shown, with any hidden character written out, since this is what gets approved."""
    subject, why = visible(approval.subject), f" ({visible(approval.why)})" if approval.why else ""
    return schema.ToolCallUpdate(
        tool_call_id=id,
        title=f"{approval.tool} {exact_start(subject, 160)}{why}",
        kind=tool_for(approval.tool).kind,
        status="pending",
        content=[*_diffs(approval.changes, folder)] or [_verbatim(subject)],
    )


def markdown(text: str) -> ToolCallContent:
    return schema.ContentToolCallContent(content=_text(text))


def message(text: str) -> schema.AgentMessageChunk:
    return schema.AgentMessageChunk(content=_text(text))


def _thought(text: str) -> schema.AgentThoughtChunk:
    return schema.AgentThoughtChunk(content=_text(text))


def _summary(text: str) -> SessionUpdate:
    """As reasoning, which every editor can fold away."""
    return _thought(f"\n\n**Compacted to this summary**\n\n{text}\n\n")


def _verbatim(text: str) -> ToolCallContent:
    return markdown(fenced(text))


def _diffs(changes: Iterable[FileChange], folder: Path) -> Iterator[ToolCallContent]:
    """The protocol takes the text before and after, which a change holds for each of its hunks."""
    for change in changes:
        path, was_empty = str(folder / change.path), change.diff.startswith("@@ -0,0 ")
        for hunk in re.split(r"(?m)^@@.*\n", change.diff)[1:] or [""]:
            old_text = None if was_empty else _side(hunk, "-")
            yield schema.FileEditToolCallContent(path=path, old_text=old_text, new_text=_side(hunk, "+"))


def _side(hunk: str, sign: str) -> str:
    lines = re.findall(rf"(?m)^[ {sign}](.*)\n(\\ No newline)?", hunk)
    return "".join(line if is_unended else f"{line}\n" for line, is_unended in lines)


class _OpenCall(Struct):
    id: str
    tool: str
    output: str = ""


class UpdateMapper:
    """Models reuse call ids from step to step, and the protocol wants them unique in a session."""

    def __init__(self, folder: Path, shows_notices: bool) -> None:
        self.folder = folder
        self._shows_notices = shows_notices
        self._uses: Counter[str] = Counter()
        self._open: dict[tuple[str, str], _OpenCall] = {}  # By the subagent's `task` call, and the call.
        self._step_has_text = False
        self._break = ""  # Sets a step's text apart from the last one's, when no call stands between.

    def for_events(self, batch: Iterable[events.Event]) -> Iterator[SessionUpdate]:
        """Neighbouring deltas go as one update, which costs both sides far more than a delta does."""
        for kind, group in groupby(batch, type):
            if kind is events.TextDelta:
                yield message(self._break + _joined(group))
                self._step_has_text, self._break = True, ""
            elif kind is events.ReasoningDelta:
                yield _thought(_joined(group))
            else:
                for event in group:
                    yield from self._for_event(event)

    def for_history(self, messages: Iterable[Message | Summary]) -> Iterator[SessionUpdate]:
        for section in sections(messages):
            for part in section.parts:
                match section.kind, part:
                    case _, Call(call, result):
                        outcome = _outcome(result, self.folder)
                        yield _started(self._unique(call.id), call, self.folder, **outcome)
                    case "prompt", Text() | Note() | Image():
                        yield schema.UserMessageChunk(content=_prompt_block(part))
                    case "summary", Text(text):
                        yield _summary(text)
                    case _, Text(text):
                        yield message(text)
                    case _, Reasoning(text):
                        yield _thought(text)
                    case _, Search():
                        yield _searched(self._unique("search"), part)

    def id_for(self, call_id: str, tool: str) -> str:
        """A question does not say which subagent asks. If that is unclear, it stands as a call of its own."""
        matches = [call.id for (_, id), call in self._open.items() if (id, call.tool) == (call_id, tool)]
        return matches[0] if len(matches) == 1 else self._unique(call_id)

    def _for_event(self, event: events.Event) -> Iterator[SessionUpdate]:
        match event:
            case events.StepStarted(n):
                self._break = "\n\n" if n > 1 and self._step_has_text else ""
                self._step_has_text = False
            case events.ToolCallStarted():
                self._step_has_text = False
                yield from self._for_call_event(event)
            case events.Retrying():
                yield self._notice(event.message)
                if self._step_has_text:  # The protocol cannot take text back.
                    yield message(_STARTING_OVER)
                    self._step_has_text = False
            case events.CompactionFinished(before, after, summary):
                yield self._notice(f"Compacted the conversation from {before:,} to {after:,} tokens.")
                yield _summary(summary)
            case events.Notice():
                yield self._notice(event.message)
            case events.AttemptUpdated(attempt) if attempt.has_ended:
                yield self._notice(f"Attempt {attempt.n} {attempt.status}. {attempt.error}".strip())
            case events.TurnResult(check=check) if check:
                yield self._notice(describe_check(check))
            case events.SubagentEvent(task, inner):
                yield from self._for_call_event(inner, task)
            case _:
                yield from self._for_call_event(event)

    def _for_call_event(self, event: events.Event, task: str = "") -> Iterator[SessionUpdate]:
        match event:
            case events.ToolCallStarted(call):
                self._open[task, call.id] = opened = _OpenCall(self._unique(call.id), call.name)
                yield _started(opened.id, call, self.folder, status="pending")
            case events.ToolCallProgress(id, text) if open_call := self._open.get((task, id)):
                open_call.output = (open_call.output + text)[-_MAX_LIVE_OUTPUT_LENGTH:]
                yield running(open_call.id, open_call.output)
            case events.ToolCallFinished(result) if ended := self._open.pop((task, result.call_id), None):
                yield schema.ToolCallProgress(tool_call_id=ended.id, **_outcome(result, self.folder))
            case events.WebSearched(search):
                yield _searched(self._unique("search"), search)

    def _unique(self, id: str) -> str:
        self._uses[id] += 1
        return id if self._uses[id] == 1 else f"{id}#{self._uses[id]}"

    def _notice(self, text: str) -> SessionUpdate:
        if self._shows_notices:
            return schema.SessionUpdateNotice(severity="info", title=text)
        return _thought(f"\n\ntoh: {text}\n\n")


def _joined(deltas: Iterable[Any]) -> str:
    return "".join([event.delta for event in deltas])


def _prompt_block(part: UserPart) -> schema.TextContentBlock | schema.ImageContentBlock:
    if not isinstance(part, Image):
        return _text(f" [{part.label}] " if isinstance(part, Note) else part.text)
    if url := data_url(part):
        return schema.ImageContentBlock(data=url.partition(",")[2], mime_type=part.media_type)
    return _text(f" [{caption(part)}] ")


def _text(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=text)
