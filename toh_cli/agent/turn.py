"""What one turn works with, and the hooks through which features take part in it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from toh_cli.agent import tokens
from toh_cli.agent.model import ModelClient
from toh_cli.agent.system_prompt import Sections, join_sections, update_system_prompt
from toh_cli.core.events import AttemptResult, CheckResult, Decision, Emit, ToolCallSummary, TurnResult
from toh_cli.core.messages import AssistantMessage, FileChange, Json, ToolCall, ToolResult, UserMessage
from toh_cli.core.secrets import Redactor
from toh_cli.providers.route import Route
from toh_cli.sessions.session import LogEntry, Session, new_id
from toh_cli.tools.permissions import Permissions
from toh_cli.tools.registry import ToolRegistry
from toh_cli.tools.tool import ToolContext
from toh_cli.tools.workspace import Workspace


class Hooks:
    """Subclass this, and override the methods that you need. The loop awaits each, in the order given.

    An exception ends the turn as a failure.
    """

    runs_in_subagents = True  # A subagent's turn has a `turn.parent`.

    async def before_prompt(self, turn: TurnContext, prompt: UserMessage) -> UserMessage | None:
        """Before the prompt is stored. Return another to replace it. It is empty when a turn is retried."""

    async def before_steering(self, turn: TurnContext, message: UserMessage) -> UserMessage | None:
        """Before a message joins the running turn. Return another to replace it; an empty one drops it."""

    async def after_reply(self, turn: TurnContext, reply: AssistantMessage, route: Route) -> None:
        """The model's reply is stored, and its calls have yet to run."""

    async def before_tool(self, turn: TurnContext, call: ToolCall) -> ToolCall | None:
        """Return a call to run instead, or raise `ToolDenied` to block it. Permissions apply afterwards."""

    async def before_change(self, turn: TurnContext, call: ToolCall, paths: list[Path]) -> None:
        """The call is permitted, and is about to change `paths`, or any file if there are none.

        This runs inside the call, so an exception fails the call and not the turn.
        """

    async def after_tool(self, turn: TurnContext, call: ToolCall, result: ToolResult) -> ToolResult | None:
        """Return another result to replace the one that the model will see."""

    async def after_step(self, turn: TurnContext) -> None:
        """Every call of a reply has its result, and the model is about to be asked again."""

    async def before_compact(self, turn: TurnContext) -> None:
        """The older part of the conversation is about to be summarised."""

    async def after_compact(self, turn: TurnContext) -> None:
        """The summary is stored."""

    async def before_stop(self, turn: TurnContext, answer: AssistantMessage) -> str | None:
        """The model has answered. Return a message for it to keep the turn going."""

    async def after_turn(self, turn: TurnContext) -> None:
        """The turn has ended, also by failure or cancellation. Its result has yet to be reported."""


def overridden_methods(hook: Hooks) -> list[str]:
    methods = ((name, method) for name, method in vars(Hooks).items() if iscoroutinefunction(method))
    return [name for name, base in methods if getattr(getattr(hook, name), "__func__", None) is not base]


class TurnContext(Struct, kw_only=True, eq=False):
    """The state of one turn. `TurnBuilder` sets the first group of fields; the loop and hooks, the second."""

    id: str = field(default_factory=new_id)
    started: float = field(default_factory=time.monotonic)
    session: Session
    model: ModelClient
    tools: ToolRegistry
    sections: Sections  # What the system prompt should say now.
    hooks: Sequence[Hooks]
    workspace: Workspace
    permissions: Permissions
    emit: Emit
    take_steering: Callable[[], list[UserMessage]]
    max_steps: int | None = None
    schema: Json | None = None  # For vendors with structured output.
    parent: TurnContext | None = None  # For a subagent, the turn that started it.
    subagent: str = ""  # For a subagent, its name, if it has one.

    is_prompt_stored: bool = False
    steps: int = 0
    last_reply: AssistantMessage | None = None
    text: str = ""  # The model's latest text, which is its answer once the turn ends.
    tool_calls: list[ToolCallSummary] = []
    decisions: dict[str, Decision] = {}  # The hooks' permission decisions, by call id.
    changes: tuple[FileChange, ...] = ()
    data: Any = None
    check: CheckResult | None = None
    attempts: list[AttemptResult] = []

    @property
    def cwd(self) -> Path:
        return self.workspace.root

    @property
    def redactor(self) -> Redactor:
        return self.workspace.redactor

    @property
    def system(self) -> str:
        """The system prompt that the next request carries."""
        stored = self.session.system_prompt
        return stored.system if stored else join_sections(self.sections)

    def context_usage(self) -> tokens.ContextUsage:
        return tokens.measure(self.session, self.system, self.tools.specs)

    def store(self, *entries: LogEntry) -> None:
        """Add to the session, with any key in their text masked."""
        self.session.append(*map(self.redactor.redact_content, entries))

    def store_system_prompt(self) -> None:
        """Between two steps: tell the model how `sections` have changed, and note new `tools`."""
        prompt, note = update_system_prompt(self.session.system_prompt, self.sections, self.tools.specs)
        if prompt != self.session.system_prompt:
            self.store(*([UserMessage((note,))] if note else ()), prompt)

    def result(self) -> TurnResult:
        """The fields of the turn's result that the loop knows."""
        return TurnResult(
            session_id=self.session.id if self.is_prompt_stored or self.steps else None,
            text=self.text,
            reasoning=self.last_reply.reasoning if self.last_reply else "",
            steps=self.steps,
            changes=self.redactor.redact_content(self.changes),
            tool_calls=self.tool_calls,
            usage=self.model.tracker.usage,
            cost_usd=self.model.tracker.cost,
            cost_is_estimate=self.model.tracker.is_estimate,
            seconds=time.monotonic() - self.started,
            data=self.data,
            check=self.check,
            attempts=self.attempts,
        )

    def tool_context(self, call: ToolCall) -> ToolContext:
        return ToolContext(
            call=call,
            session=self.session,
            workspace=self.workspace,
            permissions=self.permissions,
            emit=self.emit,
            decisions=self.decisions,
            on_change=partial(self._before_change, call),
        )

    async def _before_change(self, call: ToolCall, paths: list[Path]) -> None:
        for hook in self.hooks:
            await hook.before_change(self, call, paths)
