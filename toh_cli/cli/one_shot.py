"""One turn from the shell, and its output for pipes and scripts."""

from __future__ import annotations

import asyncio
import os
import select
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, TypeVar

from toh_cli.agent.agent import Agent, run_only_turn
from toh_cli.cli.output import abandon, print_json, report_error, say
from toh_cli.core import events
from toh_cli.core.errors import CONTINUE, REASONS, Hint, TohError
from toh_cli.core.events import ApprovalRequest, ApprovalResponse, Event, TurnResult
from toh_cli.core.messages import CHECK_CALL, ToolResult, UserPart
from toh_cli.core.options import Options
from toh_cli.core.paths import working_folder
from toh_cli.core.project import SHARED_FOLDER
from toh_cli.core.text import one_line, plural
from toh_cli.providers.catalog import daily_reminder
from toh_cli.render.formatting import (
    describe_call,
    describe_check,
    describe_outcome,
    exact_subject,
    is_command,
)
from toh_cli.sessions.session import Session
from toh_cli.tools.attachments import warnings_about

if TYPE_CHECKING:
    from toh_cli.core.questions import Answers, PlanRequest, PlanResponse, QuestionRequest

T = TypeVar("T")
Format = Literal["text", "json", "jsonl"]

ReadPrompt = Callable[[Path], Awaitable[list[UserPart]]]

_TERMINAL = "/dev/tty"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STALL_SECONDS = 1.0  # After a signal, how long a reader may keep toh waiting.


class Printer(Protocol):
    def show(self, event: Event) -> None: ...

    def paused(self) -> AbstractContextManager[None]:
        """Stop drawing while the user is asked something."""

    def close(self) -> None: ...


def run_one_shot(
    options: Options,
    session: Session,
    read_prompt: ReadPrompt,
    format: Format,
    new_agent: Callable[..., Agent] = Agent,
    printer: Printer | None = None,
    typed: str = "",
) -> int:
    """Returns the exit status. `typed` is the part of the prompt that was not piped in."""
    signals = _Signals()
    one_shot = _OneShot(new_agent, printer or _printer(format, bool(options.get("schema"))))
    result = asyncio.run(one_shot.run(options, session, read_prompt, typed, signals))
    if result.exception and format == "text":
        report_error(result.exception)
    elif result.ok and result.cost_is_estimate and format != "jsonl" and (reminder := daily_reminder("cli")):
        say(f"toh: {reminder}")
    signal.setitimer(signal.ITIMER_REAL, 0)
    if signals.has_lost_output:
        return REASONS["ABORTED"][0].exit_status
    return result.error.exit_status if result.error else 0


def _printer(format: Format, has_schema: bool) -> Printer:
    if format == "text" and sys.stdout.isatty() and not has_schema:
        from toh_cli.cli.terminal_view import TerminalView

        return TerminalView()
    return PipePrinter(format)


def _has_terminal() -> bool:
    try:
        os.close(os.open(_TERMINAL, os.O_RDWR))
    except OSError:
        return False
    return True


class _OneShot:
    def __init__(self, new_agent: Callable[..., Agent], printer: Printer) -> None:
        self._new_agent = new_agent
        self._printer = printer
        self._held: list[Event] | None = None  # The events that arrive while the user is being asked.

    async def run(
        self, options: Options, session: Session, read_prompt: ReadPrompt, typed: str, signals: _Signals
    ) -> TurnResult:
        if not (parts := await read_prompt(working_folder(options.get("cwd")))):
            hint = 'Give one as in `toh "explain this project"`, or pipe it in.'
            raise TohError("USAGE", "There is no prompt.", hint)

        async def review_plan(request: PlanRequest) -> PlanResponse:
            from toh_cli.cli.terminal_questions import ask_about_plan

            return await self._ask(ask_about_plan(_TERMINAL, agent.redactor.environment(), request))

        has_terminal = _has_terminal()
        # Piped output means a script, which must not wait for an answer.
        is_watched = has_terminal and not isinstance(self._printer, PipePrinter)
        with closing(self._printer):
            async with self._new_agent(
                **options,
                session=session,
                approve=self._approve if has_terminal else None,
                answer=self._answer if is_watched else None,
                review_plan=review_plan if is_watched else None,
            ) as agent:
                parts += await agent.attach_resources(typed)
                for warning in warnings_about(parts):
                    self._show(events.Notice(agent.redactor.redact(warning)))
                if is_watched and agent.shares_folder():
                    self._show(events.Notice(SHARED_FOLDER))
                agent.subscribe(self._show)
                signals.install(agent.cancel)
                result = await run_only_turn(agent, parts)
            if (error := result.exception) and error.hint.command == CONTINUE and not session.is_stored:
                error.hint = Hint(f"{error.hint.advice} Run it again.".strip())
            self._printer.show(result)
        return result

    def _show(self, event: Event) -> None:
        if self._held is not None:
            self._held.append(event)
        elif type(event) is not TurnResult:  # `run` shows the result, after the agent has closed.
            self._printer.show(event)

    async def _approve(self, request: ApprovalRequest) -> ApprovalResponse:
        from toh_cli.cli.terminal_questions import ask_approval

        return await self._ask(ask_approval(_TERMINAL, request))

    async def _answer(self, request: QuestionRequest) -> Answers:
        from toh_cli.cli.terminal_questions import ask_questions

        return await self._ask(ask_questions(_TERMINAL, request))

    async def _ask(self, asking: Awaitable[T]) -> T:
        held: list[Event] = []
        self._held = held
        try:
            with self._printer.paused():
                return await asking
        finally:
            self._held = None
            for event in held:
                self._show(event)


class _Signals:
    """Ends the turn cleanly on a signal, so that its commands end too and its log is complete.

    The handlers are not the event loop's, since a write to a pipe that nobody reads blocks the loop. They
    also stay once it has closed, or a late signal would print a second result.
    """

    def __init__(self) -> None:
        self.has_lost_output = False

    def install(self, cancel: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()

        def stop(*_: object) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(cancel)
            signal.signal(signal.SIGALRM, self._drop_stalled_output)
            signal.setitimer(signal.ITIMER_REAL, _STALL_SECONDS, _STALL_SECONDS)

        for number in _STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
                signal.signal(number, stop)
        # A dummy handler makes every signal wake the loop, whichever thread receives it.
        loop.add_signal_handler(signal.SIGURG, lambda: None)

    def _drop_stalled_output(self, *_: object) -> None:
        for stream in (sys.stdout, sys.stderr):
            if not select.select([], [stream], [], 0)[1]:
                abandon(stream)
                self.has_lost_output = True


class PipePrinter:
    """The answer or its JSON alone on stdout. Except with --jsonl, progress goes to stderr."""

    def __init__(self, format: Format) -> None:
        self._format = format

    def show(self, event: Event) -> None:
        if self._format == "jsonl":
            if event.json_fields:
                print_json(event.to_json())
            return
        match event:
            case events.TextDelta() | events.ReasoningDelta() | events.ToolCallDelta():
                pass  # A retry can discard deltas, so nothing is printed before the end.
            case events.ToolCallStarted(call) if is_command(call):
                say(f"› {call.name} {exact_subject(call)}".replace("\n", "\n  > "))
            case events.ToolCallStarted(call):
                say(f"› {describe_call(call)}")
            case events.ToolCallFinished(result) if result.status != "ok":
                say(f"  {_describe_failure(result)}")
            case events.AttemptUpdated(attempt) if attempt.has_ended:
                say(f"› attempt {attempt.n} {attempt.status} ({attempt.model})")
            case events.WebSearched(search):
                queries = one_line("; ".join(search.queries), 140)
                say(f"› search {queries} ({plural(len(search.sources), 'source')})")
            case events.CompactionFinished(before, after):
                say(f"toh: compacted the conversation from {before:,} to {after:,} tokens.")
            case events.Notice(message=message) | events.Retrying(message=message):
                say(f"toh: {message}")
            case TurnResult() if self._format == "json":
                print_json(event.to_json())
            case TurnResult():
                for attempt in event.attempts if event.has_only_failed_attempts else ():
                    say(f"\n{attempt.report()}\n")
                _print_answer(event)
                if event.check:
                    say(f"toh: {describe_check(event.check)}")

    def paused(self) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:
        pass


def _describe_failure(result: ToolResult) -> str:
    what = "failed" if result.name == CHECK_CALL else f"{result.name} {result.status}"
    if (outcome := describe_outcome(result)) != result.status:
        what += f" ({outcome})"
    # A refusal or a tool's error leads with its cause, and a command's output ends with it.
    cause = one_line(result.shown[-160:] if result.exit_code or result.state else result.shown, 160)
    return f"{what}: {cause}" if cause else what


def _print_answer(result: TurnResult) -> None:
    error = result.error
    has_answer = error is None or (error.code == "INCOMPLETE" and bool(result.text))
    if has_answer and not result.has_schema:
        sys.stdout.buffer.write(result.text.encode())
        sys.stdout.buffer.write(b"" if result.text.endswith("\n") else b"\n")
        sys.stdout.buffer.flush()
    elif error is None or (has_answer and result.data is not None):
        print_json(result.data)
    elif has_answer or (error.reason == "STORAGE" and result.text):
        say(result.text)  # An answer that missed the schema or was not stored would otherwise be lost.
