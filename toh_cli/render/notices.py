"""The blocks around answers and calls: prompts, reasoning, images, notices, errors and summaries."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from msgspec.structs import replace
from rich.color import Color
from rich.segment import Segment
from rich.style import Style

from toh_cli.core.errors import TohError
from toh_cli.core.events import AttemptResult, CheckResult
from toh_cli.core.messages import USER_CALL_PREFIX, FileChange, Image, Note, ToolCall, Usage, UserMessage
from toh_cli.core.text import one_line, plural
from toh_cli.render.calls import SearchBlock, ToolCallBlock, last_lines
from toh_cli.render.diff import Diff, total_counts
from toh_cli.render.formatting import (
    call_subject,
    describe_call,
    format_changed_tests,
    format_cost,
    format_input,
    format_seconds,
    format_tokens,
    format_verdict,
    is_command,
    tool_for,
)
from toh_cli.render.markdown import parse_markdown
from toh_cli.render.rows import (
    ACCENT,
    BAD,
    GOOD,
    INDENT,
    MARGIN,
    MUTED,
    STRONG,
    THOUGHT,
    WARNING,
    Block,
    Row,
    Spans,
    clipped,
    dotted,
    dotted_rows,
    literal,
    wrap,
)

_THUMBNAIL_COLUMNS, _THUMBNAIL_ROWS = 40, 10
_MAX_PROMPT_ROWS = 12
_MAX_THINKING_ROWS, _MAX_EXPANDED_THINKING_ROWS = 4, 60

_MARKS = {"applied": ("✓ ", GOOD), "failed": ("✗ ", BAD), "stopped": ("⊘ ", WARNING)}
_DIFF_ROWS, _FAILURE_ROWS = 12, 5


class ImageBlock(Block, frozen=True):
    image: Image
    pixels: list[list[tuple[int, int, int]]] | None = None

    @property
    def content(self) -> str:
        return f"▣ {one_line(self.image.name, 200) or 'image'} · {self.image.width}×{self.image.height}"

    async def with_preview(self) -> ImageBlock:
        from toh_cli.images.versions import thumbnail

        return replace(self, pixels=await thumbnail(self.image, _THUMBNAIL_COLUMNS, _THUMBNAIL_ROWS))

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        margin, room = [*MARGIN], width - len(INDENT)
        yield Row(clipped([Segment(self.content, MUTED)], room), margin)
        pixels = self.pixels or []
        for upper, lower in zip(pixels[::2], pixels[1::2], strict=True):
            cells = [
                Segment("▀", Style.from_color(Color.from_rgb(*top), Color.from_rgb(*bottom)))
                for top, bottom in zip(upper, lower, strict=True)
            ]
            yield Row(margin=margin + cells[:room])


class PromptBlock(Block, frozen=True):
    content: str

    def estimate(self, width: int) -> int:
        return min(super().estimate(width), _MAX_PROMPT_ROWS + 2)

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        text = self.content.strip("\n")
        start = text if expanded else text[: (_MAX_PROMPT_ROWS + 2) * width]
        rows = wrap([literal(start, STRONG)], width, [Segment("› ", ACCENT + STRONG)], band="prompt")
        if expanded or (start == text and len(rows) <= _MAX_PROMPT_ROWS + 1):
            return rows
        size = Segment(f"… {plural(len(text), 'character')} in all", MUTED)
        return [*rows[:_MAX_PROMPT_ROWS], *wrap([size], width, MARGIN, band="prompt")]


class NoticeBlock(Block, frozen=True):
    """A line from toh itself. A `mark` draws attention to it."""

    content: str
    mark: Literal["", "!", "↻", "⊘"] = ""

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        return wrap([literal(self.content, MUTED)], width, [Segment(self.mark.ljust(len(INDENT)), WARNING)])


class ErrorBlock(Block, frozen=True):
    error: TohError
    retry_key: str = ""

    @property
    def content(self) -> str:
        return f"{self.error.message}\n{self.error.hint.for_chat()}"

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        failure = self.error.failure
        yield from wrap([literal(failure.message, BAD)], width, [Segment("✗ ", BAD + STRONG)])
        details: list[Spans] = [[literal(failure.reason, MUTED)]] if expanded else []
        if failure.request_id:
            details.append([literal(f"request {one_line(failure.request_id, 100)}", MUTED)])
        yield from dotted_rows(details, width)
        yield from wrap([literal(self.error.hint.for_chat())], width, MARGIN)
        if self.retry_key:
            yield from wrap([Segment(self.retry_key, ACCENT), Segment(" to retry", MUTED)], width, MARGIN)


class TurnSummary(Block, frozen=True):
    """What a turn changed and cost."""

    changes: tuple[FileChange, ...]
    usage: Usage
    cost: float | None
    seconds: float
    check: CheckResult | None = None
    cost_is_estimate: bool = False

    @property
    def content(self) -> str:
        return " ".join(change.path for change in self.changes)

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        parts: list[Spans] = [[Segment(stat, MUTED)] for stat in self._stats()]
        if changes := self.changes:
            what = one_line(changes[0].path, 200) if len(changes) == 1 else plural(len(changes), "file")
            parts.insert(0, [Segment(f"{what} ", MUTED), *total_counts(changes)])
        if check := self.check:
            parts.insert(0, [Segment(format_verdict(check), GOOD if check.ok else BAD)])
        yield from dotted_rows(parts, width, [Segment("─ ", MUTED)])
        if check and check.tests_changed:
            yield from wrap([Segment(format_changed_tests(check), WARNING)], width, MARGIN)
        for change in changes if expanded and len(changes) > 1 else ():
            path = Segment(f"{one_line(change.path, 500)} ", MUTED)
            yield from wrap([path, *total_counts([change])], width, MARGIN)

    def _stats(self) -> Iterator[str]:
        usage = self.usage
        if usage.prompt:
            yield format_input(usage)
        if usage.output:
            yield f"{format_tokens(usage.output)} out"
        if self.cost is not None:
            yield format_cost(self.cost, self.cost_is_estimate)
        yield format_seconds(max(self.seconds, 0.1))


def user_blocks(message: UserMessage) -> Iterator[Block]:
    """The prompt, then a line for each attachment. Notes without a label are for the model alone."""
    text = message.text
    if text:
        yield PromptBlock(text)
    for index, part in enumerate(message.content):
        gap = not (text or index)
        if isinstance(part, Image):
            yield ImageBlock(part, gap=gap)
        elif isinstance(part, Note) and part.command:
            yield ToolCallBlock(*part.command)
        elif isinstance(part, Note) and part.label:
            label = part.label if part.is_warning else f"+ {part.label}"
            yield NoticeBlock(label, "!" if part.is_warning else "", gap=gap)


class Dimmed(Block, frozen=True):
    """A block of reasoning."""

    block: Block

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        return map(_dimmed, self.block.draw(width, expanded))


class Thinking(Block, frozen=True):
    """The last rows of reasoning that is still arriving."""

    latest: tuple[Block, ...]

    @property
    def content(self) -> str:
        return "\n".join(block.content for block in self.latest)

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        count = _MAX_EXPANDED_THINKING_ROWS if expanded else _MAX_THINKING_ROWS
        rows: list[Row] = []
        for block in reversed(self.latest):
            rows[:0] = block.rows(width) if expanded else block.draw(width, False)
            if len(rows) >= count:
                break
        return [_fold_title("Thinking", width, expanded), *map(_dimmed, rows[-count:])]


class Thought(Block, frozen=True):
    content: str
    seconds: float

    def estimate(self, width: int) -> int:
        return self.gap + 1

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        took = f" for {format_seconds(max(1, round(self.seconds)))}" if self.seconds else ""
        yield _fold_title(f"Thought{took}", width, expanded)
        for block in parse_markdown(self.content, INDENT) if expanded else ():
            yield from map(_dimmed, block.rows(width))


class SummaryBlock(Block, frozen=True):
    """A compaction, which opens to show the summary."""

    content: str
    title: str = "Compacted the conversation"

    def estimate(self, width: int) -> int:
        return self.gap + 1

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        hint = "" if expanded else " · Ctrl+O shows the summary"
        yield _fold_title(self.title + hint, width, expanded, MUTED)
        for block in parse_markdown(self.content, INDENT) if expanded else ():
            yield from block.rows(width)


def _fold_title(text: str, width: int, expanded: bool, style: Style = THOUGHT) -> Row:
    mark = Segment("▾ " if expanded else "▸ ", MUTED)
    return Row(clipped([Segment(text, style)], width - len(INDENT)), [mark])


def _dimmed(row: Row) -> Row:
    return replace(row, body=[Segment(span.text, THOUGHT + span.style) for span in row.body], band=None)


class AttemptRow(Block, frozen=True):
    attempt: AttemptResult
    call: ToolCall | None = None  # The call that the attempt is running.

    @property
    def content(self) -> str:
        return f"attempt {self.attempt.n} {self.attempt.model} {self.attempt.error}"

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        attempt = self.attempt
        mark, style = _MARKS.get(attempt.status, ("● ", ACCENT))
        facts = (
            one_line(attempt.model.partition("/")[2], 60),
            plural(attempt.steps, "step") if attempt.steps else "",
            "" if attempt.cost_usd is None else format_cost(attempt.cost_usd),
            describe_call(self.call) if self.call else one_line(attempt.error, 500),
        )
        title = [Segment(f"attempt {attempt.n} ", STRONG), Segment(attempt.status, style)]
        spans = dotted([title, *([Segment(fact, MUTED)] for fact in facts)])
        return [Row(clipped(spans, width - len(INDENT)), [Segment(mark, style)])]


class AttemptReport(Block, frozen=True):
    """An attempt's diff and last failure."""

    attempt: AttemptResult
    is_whole: bool = False

    @property
    def content(self) -> str:
        return self.attempt.report()

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        attempt, expanded = self.attempt, expanded or self.is_whole
        summary = attempt.error or f"It was {attempt.status}."
        yield from wrap([Segment(f"attempt {attempt.n} ", STRONG), literal(summary, MUTED)], width, MARGIN)
        diffs = (Diff(change, has_heading=True) for change in _changes(attempt))
        rows = [row for diff in diffs for row in diff.draw(width, True)]
        yield from rows if expanded else rows[:_DIFF_ROWS]
        if not rows or (len(rows) > _DIFF_ROWS and not expanded):
            note = "… /attempts shows all" if rows else "no changes"
            yield from wrap([Segment(note, MUTED)], width, MARGIN)
        yield from last_lines(attempt.failure, _FAILURE_ROWS, width, expanded)


def attempt_reports(attempts: Sequence[AttemptResult], *, is_whole: bool) -> list[Block]:
    return [AttemptReport(attempt, is_whole) for attempt in attempts]


def _changes(attempt: AttemptResult) -> Iterator[FileChange]:
    for path, diff in attempt.diffs.items():
        yield FileChange(path, diff.count("\n+"), diff.count("\n-"), diff)


def is_foldable(block: Block) -> bool:
    """Reasoning and successful reads fold. Changes, failures, denials and images stay in view."""
    return isinstance(block, Thought) or _kind(block) in ("read", "search", "fetch", "command")


class Fold(Block, frozen=True):
    """One line that stands for a turn's foldable blocks."""

    members: tuple[Block, ...]

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        text = " · ".join(self._facts())
        return [_fold_title(text[0].upper() + text[1:], width, expanded)]

    def _facts(self) -> Iterator[str]:
        if times := [each.seconds for each in self.members if isinstance(each, Thought)]:
            yield f"thought for {format_seconds(max(1, round(sum(times))))}" if any(times) else "thought"
        calls = (each for each in self.members if isinstance(each, ToolCallBlock))
        if paths := {call_subject(each.call) for each in calls if _kind(each) == "read"}:
            yield f"read {plural(len(paths), 'file')}"
        counts = Counter(map(_kind, self.members))
        if searches := counts["search"]:
            yield f"{searches:,} searches" if searches > 1 else "1 search"
        if counts["command"]:
            yield plural(counts["command"], "read-only command")
        if counts["fetch"]:
            yield f"fetched {plural(counts['fetch'], 'page')}"


def _kind(block: Block) -> str:
    """The kind of a search or of a successful call. Empty for any other block."""
    match block:
        case ToolCallBlock(call) if call.id.startswith(USER_CALL_PREFIX):
            return ""
        case SearchBlock():
            return "search"
        case ToolCallBlock(call, result) if result and result.status == "ok" and not result.images:
            kind = tool_for(call.name).kind_of(call.parsed_arguments() or {})
            return "command" if kind == "read" and is_command(call) else kind
        case _:
            return ""
