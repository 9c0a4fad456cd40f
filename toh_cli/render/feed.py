"""Turns events and stored messages into blocks. A front end collects the blocks once a frame."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from toh_cli.core import events
from toh_cli.core.messages import (
    Image,
    Message,
    Reasoning,
    Search,
    Text,
    ToolCall,
    ToolResult,
    UserMessage,
)
from toh_cli.render.calls import SearchBlock, ToolCallBlock, adjust_gap
from toh_cli.render.formatting import describe_call, format_seconds, format_tokens
from toh_cli.render.history import Call, Interruption, Step, is_shown, parts_of, steps_of
from toh_cli.render.markdown import AnswerBlock, MarkdownStream, parse_markdown
from toh_cli.render.markdown.blocks import link_definitions
from toh_cli.render.notices import (
    AttemptRow,
    Dimmed,
    ErrorBlock,
    ImageBlock,
    NoticeBlock,
    SummaryBlock,
    Thinking,
    Thought,
    TurnSummary,
    attempt_reports,
    user_blocks,
)
from toh_cli.render.rows import INDENT, Block
from toh_cli.sessions.session import Summary

# Seconds between frames, keyed by the minimum events a second. Text too fast to read gets fewer frames.
_FRAME_SECONDS = {1000: 1 / 5, 400: 1 / 10, 0: 1 / 20}
_MAX_ARGUMENTS_LENGTH = 2000  # Enough to name what a call works on.
_MAX_OUTPUT_LENGTH = 20_000

_CallEvent = events.ToolCallDelta | events.ToolCallStarted | events.ToolCallProgress | events.SubagentEvent


class FrameThrottle:
    def __init__(self, draw: Callable[[], None]) -> None:
        self._draw = draw
        self._timer: asyncio.TimerHandle | None = None
        self._requests = 0
        self._drawn_at = 0.0
        self._interval = 0.0

    def request(self) -> None:
        """Have `draw` called soon: at once after a pause, and else when the next frame is due."""
        self._requests += 1
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_at(self._drawn_at + self._interval, self._frame)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _frame(self) -> None:
        now = asyncio.get_running_loop().time()
        elapsed = now - self._drawn_at
        self._interval = next(
            wait for rate, wait in _FRAME_SECONDS.items() if self._requests >= rate * elapsed
        )
        self._timer, self._requests, self._drawn_at = None, 0, now
        self._draw()


class _TextRun:
    """A run of deltas of one kind, and the blocks that it becomes."""

    def __init__(self, indent: str) -> None:
        self.deltas: list[str] = []  # Appending is all that a delta costs until the next frame.
        self.parsed: list[str] = []
        self.committed: list[Block] = []
        self._stream = MarkdownStream(indent)

    def advance(self) -> Sequence[Block]:
        """The blocks that the new deltas complete."""
        self.parsed.append("".join(self.deltas))
        self.deltas.clear()
        return self._styled(self._stream.feed(self.parsed[-1]))

    def tail(self) -> Sequence[Block]:
        return self._styled(self._stream.tail())

    def finish(self) -> Sequence[Block]:
        """The blocks after the last `advance`."""
        return self._styled(self._stream.finish())

    def _styled(self, blocks: Sequence[Block]) -> Sequence[Block]:
        return blocks


class _DimmedReasoning(_TextRun):
    def _styled(self, blocks: Sequence[Block]) -> Sequence[Block]:
        return [Dimmed(block, gap=block.gap) for block in blocks]


class _FoldedReasoning(_TextRun):
    """Shows the last rows of the reasoning as it streams, and one line once it has ended."""

    def __init__(self, indent: str) -> None:
        super().__init__(indent)
        self._began = time.monotonic()
        self._latest: deque[Block] = deque(maxlen=30)

    def advance(self) -> Sequence[Block]:
        self._latest += super().advance()
        return []

    def tail(self) -> Sequence[Block]:
        return [Thinking((*self._latest, *super().tail()))]

    def finish(self) -> Sequence[Block]:
        text = "".join(self.parsed)
        return [Thought(text, time.monotonic() - self._began)] if text.strip() else []


class FeedUpdate(NamedTuple):
    removed: list[Block]  # Committed earlier, and now to be removed.
    committed: list[Block]  # Finished, and to be added after those committed earlier.
    live: list[Block]  # To be shown last, in place of the previous update's.


class Feed:
    """With `append_only` (a scrollback) nothing is folded or removed, and the caller shows errors."""

    def __init__(self, *, append_only: bool = False, retry_key: str = "") -> None:
        self._append_only = append_only
        self._retry_key = retry_key
        self._indent = "" if append_only else INDENT  # A terminal's own selection would copy it.
        self._removed: list[Block] = []
        self._committed: list[Block] = []
        self._last: Block | None = None
        self._run: _TextRun | None = None
        self._reply_blocks: list[Block] = []  # The blocks of the current reply, which a retry discards.
        self._held: list[Block] = []  # Notices that wait for the end of the text run.
        self._calls: dict[str, ToolCallBlock] = {}
        self._attempt_rows: dict[int, AttemptRow] = {}
        self._compacting = False

    def show(self, event: events.Event) -> None:
        match event:
            case events.TextDelta():
                self._run_of(_TextRun, self._indent).deltas.append(event.delta)
            case events.ReasoningDelta():
                kind = _DimmedReasoning if self._append_only else _FoldedReasoning
                self._run_of(kind, INDENT).deltas.append(event.delta)
            case _ if isinstance(event, _CallEvent):
                self._end_run()
                self._update_call(event)
            case events.ToolCallFinished(result):
                self._end_call(result)
            case events.WebSearched(search):
                self._end_run()
                self._commit_reply([SearchBlock(search)])
            case events.StepStarted() | events.StepFinished():
                self._end_run()
                self._reply_blocks, self._compacting = [], False
            case events.Retrying():
                self._discard_reply(event)
            case events.AttemptUpdated(attempt, call):
                self._attempt_rows[attempt.n] = AttemptRow(attempt, call, gap=attempt.n == 1)
                if all(row.attempt.has_ended for row in self._attempt_rows.values()):
                    self._commit(self._attempt_rows.values())
                    self._attempt_rows = {}
            case events.Steered(message):
                self.add(*user_blocks(message))
            case events.CompactionStarted():
                self._compacting = True
            case events.CompactionFinished(before, after, summary):
                self._compacting = False
                title = f"Compacted from {format_tokens(before)} to {format_tokens(after)} tokens"
                self.add(NoticeBlock(title) if self._append_only else SummaryBlock(summary, title))
            case events.Notice():
                self.add(NoticeBlock(event.message if self._append_only else event.for_chat(), "!"))
            case events.TurnResult():
                self._finish(event)

    def add(self, *blocks: Block) -> None:
        """Add blocks that are not the model's. They are held back while its text is streaming."""
        if self._run:
            self._held += blocks
        else:
            self._commit(blocks)

    def end_turn(self) -> None:
        """Commit all that is live."""
        self._end_run()
        self._commit(replace(block, interrupted=True) for block in self._calls.values())
        self._calls, self._reply_blocks, self._compacting = {}, [], False

    def take(self) -> FeedUpdate:
        self._advance()
        live: list[Block] = [*self._attempt_rows.values()]
        if self._run:
            live += (*self._run.tail(), *self._held)
        for call in self._calls.values():
            live.append(adjust_gap(call, live[-1] if live else self._last))
        if self._compacting:
            live.append(NoticeBlock("Compacting the conversation…"))
        update = FeedUpdate(self._removed, self._committed, live)
        self._removed, self._committed = [], []
        return update

    def _commit(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            self._last = adjust_gap(block, self._last)
            self._committed.append(self._last)

    def _commit_reply(self, blocks: Sequence[Block]) -> None:
        self._commit(blocks)
        self._reply_blocks += blocks

    def _remove(self, blocks: list[Block]) -> None:
        gone = set(map(id, blocks))
        untaken = set(map(id, self._committed))
        self._removed += [block for block in blocks if id(block) not in untaken]
        self._committed = [block for block in self._committed if id(block) not in gone]
        self._reply_blocks = [block for block in self._reply_blocks if id(block) not in gone]

    def _run_of(self, kind: type[_TextRun], indent: str) -> _TextRun:
        if not self._run or type(self._run) is not kind:
            self._end_run()
            self._run = kind(indent)
        return self._run

    def _advance(self) -> None:
        if self._run and self._run.deltas:
            blocks = self._run.advance()
            self._run.committed += blocks
            self._commit_reply(blocks)

    def _end_run(self) -> None:
        if not (run := self._run):
            return
        self._advance()
        # A link can be defined after its use, so such a text is parsed again.
        if type(run) is _TextRun and not self._append_only and link_definitions(text := "".join(run.parsed)):
            self._remove(run.committed)
            self._commit_reply(parse_markdown(text, self._indent))
        else:
            self._commit_reply(run.finish())
        self._commit(self._held)
        self._run, self._held = None, []

    def _update_call(self, event: _CallEvent) -> None:
        call_id = event.call.id if isinstance(event, events.ToolCallStarted) else event.id
        block = self._calls.get(call_id)
        match event:
            case events.ToolCallDelta(name=name, delta=delta):
                arguments, size = (block.call.arguments, block.streamed_size or 0) if block else ("", 0)
                call = ToolCall(call_id, name, (arguments + delta)[:_MAX_ARGUMENTS_LENGTH])
                self._calls[call_id] = ToolCallBlock(call, streamed_size=size + len(delta))
            case events.ToolCallStarted(call):
                # A transport may have renamed the calls whose arguments it streamed.
                self._calls = {key: each for key, each in self._calls.items() if each.streamed_size is None}
                self._calls[call_id] = ToolCallBlock(call)
            case events.ToolCallProgress(text=text) if block:
                self._calls[call_id] = replace(block, output=(block.output + text)[-_MAX_OUTPUT_LENGTH:])
            case events.SubagentEvent(event=events.ToolCallStarted(call)) if block:
                self._calls[call_id] = replace(block, steps=(*block.steps, describe_call(call)))

    def _end_call(self, result: ToolResult) -> None:
        block = self._calls.pop(result.call_id, ToolCallBlock(ToolCall(result.call_id, result.name, "")))
        self._commit([replace(block, result=result, output="")])
        self._commit(ImageBlock(image, gap=False) for image in result.images)

    def _discard_reply(self, retry: events.Retrying) -> None:
        self._end_run()
        self._calls = {key: block for key, block in self._calls.items() if block.streamed_size is None}
        if not self._append_only:
            self._remove(self._reply_blocks)
            self._commit_reply([NoticeBlock(f"Retry {retry.attempt} · {retry.error.message}", "↻")])
            return
        wait = f" in {format_seconds(retry.delay)}" if retry.delay >= 0.05 else ""
        text = f"Retry {retry.attempt}{wait} · {retry.error.message}"
        discarded = "\nThe unfinished reply above is discarded." if self._reply_blocks else ""
        self._commit([NoticeBlock(text + discarded, "↻", gap=bool(discarded) or retry.attempt == 1)])
        self._reply_blocks = []

    def _finish(self, turn: events.TurnResult) -> None:
        self.end_turn()
        if turn.has_only_failed_attempts:
            self.add(*attempt_reports(turn.attempts, is_whole=self._append_only))
        if (error := turn.exception) and not self._append_only:
            is_aborted = error.reason == "ABORTED"
            self.add(NoticeBlock("Interrupted", "⊘") if is_aborted else ErrorBlock(error, self._retry_key))
        if not turn.error or turn.changes or turn.usage.prompt:
            stats = turn.usage, turn.cost_usd, turn.seconds
            self.add(TurnSummary(turn.changes, *stats, turn.check, turn.cost_is_estimate))


def blocks_of(messages: Iterable[Message | Summary], indent: str = INDENT) -> list[Block]:
    """The blocks of a stored conversation. Nothing is parsed until it is drawn."""
    blocks: list[Block] = []
    for step in steps_of(filter(is_shown, messages)):
        for block in _step_blocks(step, indent):
            blocks.append(adjust_gap(block, blocks[-1] if blocks else None))
    return blocks


def _step_blocks(step: Step, indent: str) -> Iterator[Block]:
    if isinstance(step.message, UserMessage):
        yield from user_blocks(step.message)
    elif isinstance(step.message, Summary):
        yield SummaryBlock(step.message.shown)
    else:
        for part in parts_of(step):
            match part:
                case Text(text):
                    yield AnswerBlock(text, indent)
                case Reasoning(text):
                    yield Thought(text, part.seconds)
                case Search():
                    yield SearchBlock(part)
                case Call(call, result):
                    yield ToolCallBlock(call, result, interrupted=result is None)
                case Image():
                    yield ImageBlock(part, gap=False)
                case Interruption():
                    yield NoticeBlock("Interrupted", "⊘")
