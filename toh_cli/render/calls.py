"""Tool calls and searches: one line each, above the few rows that matter most."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from urllib.parse import urlsplit

from msgspec.structs import replace
from rich.segment import Segment
from rich.style import Style

from toh_cli.core.messages import USER_CALL_PREFIX, Search, Source, ToolCall, ToolResult
from toh_cli.core.text import one_line, plural, printable
from toh_cli.render.diff import diff_rows, total_counts
from toh_cli.render.formatting import (
    call_subject,
    describe_outcome,
    format_bytes,
    format_seconds,
    is_command,
    tool_for,
)
from toh_cli.render.markdown import AnswerBlock
from toh_cli.render.markdown.blocks import inline_spans, link_style
from toh_cli.render.rows import (
    ACCENT,
    BAD,
    DOT,
    GOOD,
    INDENT,
    MARGIN,
    MUTED,
    PLAIN,
    STRONG,
    WARNING,
    Block,
    Row,
    Spans,
    clipped,
    exact_line,
    exact_rows,
    literal,
    revealed,
    width_of,
    wrap,
)

_USER_OUTPUT_ROWS = 40  # The user wants to read more of a command that they ran.
_COMMAND_ROWS, _OUTPUT_ROWS, _DIFF_ROWS, _SOURCE_ROWS, _STEP_ROWS = 4, 5, 16, 4, 3
_EXPANDED_ROWS = 5000
_BAR = (Segment(INDENT), Segment("│ ", MUTED))
_RUNNING, _STOPPED = Segment("● ", ACCENT), Segment("⊘ ", WARNING)
_MARKS = {"ok": Segment("✓ ", GOOD), "error": Segment("✗ ", BAD), "denied": _STOPPED}


class ToolCallBlock(Block, frozen=True):
    call: ToolCall
    result: ToolResult | None = None
    interrupted: bool = False
    streamed_size: int | None = None  # Set while the arguments stream; `call` holds only their start.
    output: str = ""  # The end of what a running command has printed.
    steps: tuple[str, ...] = ()  # The calls that a subagent has made.

    @property
    def content(self) -> str:
        result = self.result
        shown = self.output if not result else result.diff if result.change else result.shown
        return f"{self.call.name} {call_subject(self.call)}\n{shown}"

    @property
    def is_one_line(self) -> bool:
        if self._is_user_command or (is_command(self.call) and "\n" in call_subject(self.call)):
            return False
        return not self._has_details

    @property
    def _has_details(self) -> bool:
        if not (result := self.result):
            return bool(self.output or self.steps)
        shows_output = is_command(self.call) or result.status != "ok" or self._result_view != "folded"
        return bool(result.change or result.sources or (shows_output and result.shown))

    @property
    def _result_view(self) -> str:
        is_good = self.result and self.result.status == "ok"
        return tool_for(self.call.name).result_view if is_good else "folded"

    @property
    def _is_markdown(self) -> bool:
        return tool_for(self.call.name).result_view == "markdown"

    @property
    def _is_user_command(self) -> bool:
        return self.call.id.startswith(USER_CALL_PREFIX)

    def estimate(self, width: int) -> int:
        return self.gap + 1 + (_OUTPUT_ROWS if self._has_details else 0)

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        mark = _MARKS[self.result.status] if self.result else _STOPPED if self.interrupted else _RUNNING
        subject = call_subject(self.call)
        if self._is_user_command:
            yield from _user_command_rows(subject, self._summary(), width)
        elif is_command(self.call):
            yield from _command_rows(mark, self.call.name, subject, self._summary(), width, expanded)
        else:
            is_whole = expanded and not self._is_markdown  # A Markdown subject goes in the details.
            yield from _headline(mark, self.call.name, subject, self._summary(), width, is_whole)
        if expanded or self._has_details:
            yield from self._details(width, expanded)

    def _summary(self) -> Spans:
        summary: list[Segment] = []
        if self.steps:
            summary += (DOT, Segment(plural(len(self.steps), "call"), MUTED))
        if not (result := self.result):
            if self.interrupted:
                summary += (DOT, Segment("interrupted", WARNING))
            elif self.streamed_size and self.streamed_size >= 1000:
                summary += (DOT, Segment(format_bytes(self.streamed_size), MUTED))
            return summary
        if result.status == "denied":
            summary += (DOT, literal(describe_outcome(result), WARNING))
        elif result.change:
            summary += (DOT, *total_counts(result.changes))
        elif result.exit_code or result.state:
            summary += (DOT, literal(describe_outcome(result), MUTED if result.status == "ok" else BAD))
        elif result.details and (text := tool_for(self.call.name).summary(result.details)):
            summary += (DOT, Segment(text, MUTED))
        if result.seconds >= (0.05 if is_command(self.call) else 1):
            summary += (DOT, Segment(format_seconds(result.seconds), MUTED))
        return summary

    def _details(self, width: int, expanded: bool) -> Iterator[Row]:
        result = self.result
        if result and result.change:
            rows = _change_rows(result, width)
            shown = list(islice(rows, _EXPANDED_ROWS if expanded else _DIFF_ROWS))
            yield from shown
            if following := next(rows, None):
                complete_lines = sum(row.joiner == "\n" for row in (*shown, following)) - 1
                hidden = result.diff.rstrip("\n").count("\n") - complete_lines
                yield _note_row(f"… {plural(hidden, 'more line')}", width)
        elif result and result.sources:
            yield from _source_rows(result.sources, width, expanded)
        elif result and self._result_view == "markdown":
            yield from AnswerBlock(result.shown).rows(width, expanded)
        elif result and self._result_view == "text":
            yield from wrap(inline_spans(result.shown), width, _BAR, _BAR)
        else:
            if expanded or not result:
                yield from last_lines("\n".join(self.steps), _STEP_ROWS, width, expanded)
            if result and result.status != "ok" and not is_command(self.call) and not expanded:
                # A refusal or a tool's error leads with its cause, and a command's output ends with it.
                yield from wrap([literal(one_line(result.shown, 2 * width - 20), MUTED)], width, _BAR, _BAR)
            else:
                limit, style = (_USER_OUTPUT_ROWS, PLAIN) if self._is_user_command else (_OUTPUT_ROWS, MUTED)
                yield from last_lines(result.shown if result else self.output, limit, width, expanded, style)
            if expanded and self._is_markdown:
                yield from AnswerBlock(call_subject(self.call)).rows(width, expanded)


class SearchBlock(Block, frozen=True):
    """A search that the provider ran itself."""

    search: Search

    @property
    def content(self) -> str:
        sources = (f"{source.title} {source.url}" for source in self.search.sources)
        return "\n".join(("search", *self.search.queries, *sources))

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        yield from _headline(_MARKS["ok"], "search", ", ".join(self.search.queries), (), width, expanded)
        yield from _source_rows(self.search.sources, width, expanded)


def adjust_gap(block: Block, previous: Block | None) -> Block:
    """`block`, without its gap if it is a call that follows a call of one line."""
    close = isinstance(block, ToolCallBlock) and isinstance(previous, ToolCallBlock) and previous.is_one_line
    return replace(block, gap=False) if close else block


def _headline(
    mark: Segment, name: str, subject: str, summary: Spans, width: int, expanded: bool
) -> list[Row]:
    title = Segment(one_line(name, 60), STRONG)
    if expanded:
        return wrap([title, literal(f" {subject}"), *summary], width, [mark])
    room = width - len(INDENT)
    first, _, more = subject.strip().partition("\n")
    words = [title, literal(f" {one_line(first, width)}{' …' if more else ''}".rstrip())]
    return [Row(clipped([*clipped(words, room - width_of(summary)), *summary], room), [mark])]


def _command_rows(
    mark: Segment, name: str, command: str, summary: Spans, width: int, expanded: bool
) -> Iterator[Row]:
    """A command that does not fit in the headline goes under it."""
    title, room = Segment(one_line(name, 60), STRONG), width - len(INDENT)
    if "\n" not in command and len(command) < room:
        line = [title, Segment(" "), *exact_line(command), *summary]
        if width_of(line) <= room:
            yield Row(line, [mark])
            return
    yield Row(clipped([title, *summary], room), [mark])
    start = command if expanded else command[: (_COMMAND_ROWS + 1) * width]
    rows = list(exact_rows(start, width))
    if expanded or (start == command and len(rows) <= _COMMAND_ROWS + 1):
        yield from rows
    else:
        lines = command.count("\n") + 1
        size = plural(lines, "line") if lines > 1 else plural(len(command), "character")
        yield from rows[:_COMMAND_ROWS]
        yield from wrap([Segment(f"… {size} in all", MUTED)], width, [*MARGIN, *MARGIN], band="code")


def _user_command_rows(command: str, summary: Spans, width: int) -> list[Row]:
    """A `!command` is drawn like a prompt."""
    spans = [*revealed(command, STRONG), *summary]
    return wrap(spans, width, [Segment("! ", WARNING + STRONG)], words=False, band="prompt")


def _change_rows(result: ToolResult, width: int) -> Iterator[Row]:
    for change in result.changes:
        if result.more_changes:
            yield Row(clipped([Segment(one_line(change.path, 500), STRONG)], width - len(INDENT)), MARGIN)
        yield from diff_rows(change, width)


def last_lines(text: str, count: int, width: int, expanded: bool, style: Style = MUTED) -> Iterator[Row]:
    if not (text := text.rstrip().lstrip("\n")):
        return
    if expanded:
        yield from wrap([literal(text, style)], width, _BAR, _BAR, words=False)
        return
    if (hidden := text.count("\n") + 1 - count) > 0:
        yield _note_row(f"… {plural(hidden, 'earlier line')}", width)
    for line in text.rsplit("\n", count)[-count:]:
        yield Row(clipped([literal(printable(line)[: 2 * width], style)], width - width_of(_BAR)), _BAR)


def _source_rows(sources: Sequence[Source], width: int, expanded: bool) -> Iterator[Row]:
    shown = sources if expanded else sources[:_SOURCE_ROWS]
    for source in shown:
        address = printable(source.url)
        place = Segment(one_line(address if expanded else _site(address), 500), MUTED + link_style(address))
        spans = [place, DOT, Segment(one_line(source.title, 300), PLAIN)] if source.title else [place]
        yield from wrap(spans if expanded else clipped(spans, width - width_of(_BAR)), width, _BAR, _BAR)
    if len(sources) > len(shown):
        yield _note_row(f"… {plural(len(sources) - len(shown), 'more source')}", width)


def _site(address: str) -> str:
    try:
        return (urlsplit(address).hostname or address).removeprefix("www.")
    except ValueError:
        return address


def _note_row(text: str, width: int) -> Row:
    return Row(clipped([Segment(text, MUTED)], width - width_of(_BAR)), _BAR)
