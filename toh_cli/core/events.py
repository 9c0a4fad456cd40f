"""What happens during a turn, in order. Every front end consumes these events.

Those with `json_fields` are public: `--jsonl` prints those fields, `Agent.stream` yields the events, and
`scripts/build_output_schema.py` turns their types and docstrings into `docs/output.schema.json`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Literal

from msgspec import Struct

from toh_cli.core import messages
from toh_cli.core.errors import Failure, Hint, TohError
from toh_cli.core.messages import FileChange, Json, Source, ToolCall, ToolResult, ToolStatus, Usage
from toh_cli.core.options import Mode
from toh_cli.core.text import sentence

ApprovalKind = Literal["read", "edit", "command", "fetch", "mcp", "question"]
Severity = Literal["low", "medium", "high"]


class Decision(Struct, frozen=True):
    """A hook's decision on whether to ask about a call. It never overrides a deny rule."""

    effect: Literal["allow", "ask"]
    why: str = ""


class ApprovalRequest(Struct, frozen=True):
    """What the user is asked before a tool call that needs permission."""

    call_id: str
    tool: str
    kind: ApprovalKind
    subject: str  # The real path, the exact command, the URL, an MCP tool's arguments, or the question.
    rule: str = ""  # The narrow rule that "always" would add; empty when none is safe.
    why: str = ""  # What makes it need approval, if not just the mode: "outside the workspace".
    change: FileChange | None = None
    more_changes: tuple[FileChange, ...] = ()  # The other files of a patch, which are asked about next.
    offers_auto: bool = False  # The mode is `ask`, and in `auto` this call would not have asked.
    decision: Decision | None = None

    @property
    def changes(self) -> tuple[FileChange, ...]:
        return (self.change, *self.more_changes) if self.change else ()


class ApprovalResponse(Struct, frozen=True):
    allow: bool
    rule: str = ""  # With `allow`: add this rule.
    feedback: str = ""  # Without `allow`: what the model should do instead.
    cancel: bool = False  # Without `allow`: stop the whole turn.
    save: bool = True  # Whether `rule` is saved for the project, or lasts for this session only.
    mode: Mode | None = None  # With `allow`: switch to this mode.
    allows_more: bool = False  # With `allow`: also the request's `more_changes`, without further questions.


class BaseEvent(Struct, frozen=True):
    type: ClassVar[str]  # A literal in each event, so that a type checker can tell them apart by it.
    json_fields: ClassVar[tuple[str, ...]] = ()

    def to_json(self) -> Json:
        """The object that `--jsonl` prints."""
        return {"type": self.type} | {name: getattr(self, name) for name in self.json_fields}


class TurnStarted(BaseEvent, frozen=True):
    """The turn has passed the checks that need no request."""

    type: ClassVar[Literal["start"]] = "start"
    json_fields = ("session_id", "provider", "model")

    session_id: str
    provider: str
    model: str


class StepStarted(BaseEvent, frozen=True):
    """A model call begins. The first is 1."""

    type: ClassVar[Literal["step"]] = "step"
    json_fields = ("n",)

    n: int


class ReasoningDelta(BaseEvent, frozen=True, gc=False):
    """More of the model's reasoning."""

    type: ClassVar[Literal["reasoning"]] = "reasoning"
    json_fields = ("delta",)

    delta: str


class TextDelta(BaseEvent, frozen=True, gc=False):
    """More of the model's message."""

    type: ClassVar[Literal["text"]] = "text"
    json_fields = ("delta",)

    delta: str


class ToolCallDelta(BaseEvent, frozen=True, gc=False):
    """More of a call's arguments. The first one for a call can be empty."""

    type: ClassVar[Literal["tool_call_delta"]] = "tool_call_delta"
    json_fields = ("id", "name", "delta")

    id: str
    name: str
    delta: str


class WebSearched(BaseEvent, frozen=True):
    """A web search that the provider ran itself."""

    type: ClassVar[Literal["search"]] = "search"
    json_fields = ("queries", "sources")

    search: messages.Search

    @property
    def queries(self) -> tuple[str, ...]:
        return self.search.queries

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.search.sources


class StepFinished(BaseEvent, frozen=True):
    """The model's reply is whole, with these token counts. Its calls follow."""

    type: ClassVar[Literal["usage"]] = "usage"
    json_fields = Usage.__struct_fields__

    input: int
    cache_read: int
    cache_write: int
    output: int
    reasoning: int
    seconds: float  # From the first delta to the last.


class Retrying(BaseEvent, frozen=True):
    """The step starts over after `delay` seconds, and its earlier deltas are void."""

    type: ClassVar[Literal["retry"]] = "retry"
    json_fields = ("attempt", "delay", "error")

    attempt: int
    delay: float
    error: Failure

    @property
    def message(self) -> str:
        """The error, and when the retry comes. A fallback model or a corrected request has no delay."""
        when = f"Retry {self.attempt} in {self.delay:.1f} s." if self.delay else "Trying again."
        return f"{sentence(self.error.message)} {when}"


class ToolCallStarted(BaseEvent, frozen=True):
    """A call is whole. `arguments` is null unless they are a JSON object. Results follow in call order."""

    type: ClassVar[Literal["tool_call", "check_start"]] = "tool_call"
    json_fields: ClassVar[tuple[str, ...]] = ("id", "name", "arguments")

    call: ToolCall

    @property
    def id(self) -> str:
        return self.call.id

    @property
    def name(self) -> str:
        return self.call.name

    @property
    def arguments(self) -> Json | None:
        return self.call.parsed_arguments()


class ApprovalRequested(BaseEvent, frozen=True):
    """A call waits for the agent's `approve` function. Requests come one at a time."""

    type: ClassVar[Literal["approval"]] = "approval"

    request: ApprovalRequest


class ToolCallProgress(BaseEvent, frozen=True):
    """More output from a running call, printable already."""

    type: ClassVar[Literal["tool_progress"]] = "tool_progress"

    id: str
    text: str


class SubagentEvent(BaseEvent, frozen=True):
    """An event of the subagent that the `task` call `id` started."""

    type: ClassVar[Literal["subagent"]] = "subagent"

    id: str
    event: Event


class ToolCallFinished(BaseEvent, frozen=True):
    """What the model is told of a call."""

    type: ClassVar[Literal["tool_result", "check"]] = "tool_result"
    json_fields: ClassVar[tuple[str, ...]] = ("id", "status", "output")

    result: ToolResult

    @property
    def id(self) -> str:
        return self.result.call_id

    @property
    def status(self) -> ToolStatus:
        return self.result.status

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def output(self) -> str:
        return self.result.output


class CheckStarted(ToolCallStarted, frozen=True):
    """The check runs. Front ends show it as they show a command."""

    type = "check_start"
    json_fields = ()


class CheckFinished(ToolCallFinished, frozen=True):
    """One run of the check has ended."""

    type = "check"
    json_fields = ("ok", "output")


class Steered(BaseEvent, frozen=True):
    """A message that was queued during the turn has joined the conversation."""

    type: ClassVar[Literal["steered"]] = "steered"

    message: messages.UserMessage


AttemptStatus = Literal["running", "checking", "applying", "applied", "failed", "stopped"]


class AttemptResult(Struct, frozen=True):
    n: int
    model: str
    status: AttemptStatus = "running"
    steps: int = 0
    check_runs: int = 0
    usage: Usage = Usage()
    cost_usd: float | None = None
    diffs: dict[str, str] = {}  # Unified hunks, by path.
    error: str = ""  # Why it was not applied.
    failure: str = ""  # What the check printed when it last failed.

    @property
    def has_ended(self) -> bool:
        return self.status in ("applied", "failed", "stopped")

    def report(self, limit: int | None = None) -> str:
        """As plain text, with at most `limit` characters of the diff's start and of the failure's end."""
        diff = "\n".join(f"--- {path}\n{hunks.rstrip()}" for path, hunks in self.diffs.items())
        parts = (f"Attempt {self.n} {self.status}. {self.error}", diff[:limit], self.failure[-(limit or 0) :])
        return "\n".join(filter(None, parts))


class AttemptUpdated(BaseEvent, frozen=True):
    """An attempt has moved on. The events of the one that is applied follow once all have ended."""

    type: ClassVar[Literal["attempt"]] = "attempt"
    json_fields = ("attempt",)

    attempt: AttemptResult
    call: ToolCall | None = None  # The call that the attempt has just begun.


class CompactionStarted(BaseEvent, frozen=True):
    """A summary is being written."""

    type: ClassVar[Literal["compaction_start"]] = "compaction_start"


class CompactionFinished(BaseEvent, frozen=True):
    """The older part of the conversation has been replaced by a summary."""

    type: ClassVar[Literal["compaction"]] = "compaction"
    json_fields = ("tokens_before", "tokens_after")

    tokens_before: int
    tokens_after: int
    summary: str = ""


class Notice(BaseEvent, frozen=True):
    """Something that toh tells the user."""

    type: ClassVar[Literal["notice"]] = "notice"
    json_fields = ("message",)

    text: str
    hint: Hint = Hint()

    @property
    def message(self) -> str:
        """The text and the hint, worded for the shell."""
        return str(self.hint.after(self.text))

    def for_chat(self) -> str:
        return self.hint.after(self.text).for_chat()


class ToolCallSummary(Struct, frozen=True):
    id: str
    name: str
    arguments: Json | None
    status: ToolStatus


class CheckResult(Struct, frozen=True):
    command: str
    ok: bool
    runs: int
    tests_changed: list[str]  # The existing tests, and the settings of tests, that the turn changed.


class WorktreeInfo(Struct, frozen=True):
    path: str
    branch: str


class Finding(Struct, frozen=True):
    """A fault that a review has found."""

    path: str  # From the top of the repository.
    line: int
    severity: Severity
    title: str
    body: str


class TurnResult(BaseEvent, frozen=True, kw_only=True):
    """All that --json prints, and the last line of --jsonl. The last fields come with their options."""

    type: ClassVar[Literal["result"]] = "result"
    json_fields = (
        *("ok", "session_id", "provider", "model", "text", "reasoning", "steps", "files_changed"),
        *("tool_calls", "usage", "cost_usd", "error", "data", "check", "worktree", "attempts"),
    )

    session_id: str | None = None
    provider: str | None = None
    model: str | None = None
    text: str = ""
    reasoning: str = ""
    steps: int = 0
    changes: tuple[FileChange, ...] = ()
    tool_calls: list[ToolCallSummary] = []
    usage: Usage = Usage()  # Like the cost, it includes subagents and summaries.
    cost_usd: float | None = None
    cost_is_estimate: bool = False
    seconds: float = 0.0
    has_schema: bool = False
    data: Any = None  # The validated value.
    check: CheckResult | None = None
    worktree: WorktreeInfo | None = None
    attempts: list[AttemptResult] = []
    exception: TohError | None = None

    @property
    def ok(self) -> bool:
        return self.exception is None

    @property
    def error(self) -> Failure | None:
        return self.exception.failure if self.exception else None

    @property
    def has_only_failed_attempts(self) -> bool:
        return {attempt.status for attempt in self.attempts} == {"failed"}

    @property
    def files_changed(self) -> list[str]:
        return [change.path for change in self.changes]

    def to_json(self) -> Json:
        is_present = {
            "data": self.has_schema,
            "check": self.check,
            "worktree": self.worktree,
            "attempts": self.attempts,
        }
        return {name: value for name, value in super().to_json().items() if is_present.get(name, True)}


Event = (
    TurnStarted
    | StepStarted
    | ReasoningDelta
    | TextDelta
    | ToolCallDelta
    | WebSearched
    | StepFinished
    | Retrying
    | ToolCallStarted
    | ApprovalRequested
    | ToolCallProgress
    | SubagentEvent
    | ToolCallFinished
    | CheckStarted
    | CheckFinished
    | AttemptUpdated
    | Steered
    | CompactionStarted
    | CompactionFinished
    | Notice
    | TurnResult
)
Emit = Callable[[Event], None]


def discard(event: Event) -> None:
    """The `Emit` for work that nobody watches."""
