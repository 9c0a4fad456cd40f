"""A turn from its prompt to its answer: ask the model, run its tool calls, and repeat."""

import asyncio
import io
import itertools
import re
import time
from collections import deque
from typing import TypeVar

from msgspec.structs import asdict, replace

from toh_cli.agent import compaction
from toh_cli.agent.model import Completion
from toh_cli.agent.system_prompt import update_system_prompt
from toh_cli.agent.tokens import BYTES_PER_TOKEN, estimate_fixed, estimate_message
from toh_cli.agent.turn import TurnContext
from toh_cli.core import events
from toh_cli.core.errors import TohError, ToolError
from toh_cli.core.events import Emit, Event, Retrying, TextDelta
from toh_cli.core.messages import AssistantMessage, Note, Text, ToolCall, ToolResult, Usage, UserMessage
from toh_cli.core.text import is_visible, plural
from toh_cli.providers.route import Model, Route
from toh_cli.sessions.session import LogEntry, UsageRecord, Withheld
from toh_cli.tools.registry import error_result
from toh_cli.tools.tool import MAX_OUTPUT_BYTES
from toh_cli.transports.request import Request

T = TypeVar("T")

MAX_CORRECTIONS = 2  # For a cut-off call, a call written as prose, and an answer that misses the schema.
_MAX_PAUSES = 20
MAX_CONCURRENCY = 8
_RESULT_SHARE = 0.15  # Of the context window, for one result.
_MIN_RESULT_BYTES = 1_000  # However many calls share a step's budget.

_CUT_OFF = "Not run: the output hit its limit in the middle of this call.", "Work in smaller pieces."
INTERRUPTED = "Interrupted by the user. It may have partly run."
NOT_STARTED = "Not run: the user interrupted the turn before this call began."
_USE_REAL_CALLS = "Your last reply wrote a tool call as text, so it did not run. Make a real tool call."
# Most replies hold none of these, so the patterns below are compiled only on first use.
_SIGNS_OF_CALL = ("<", '"name"', "[TOOL_CALLS]")
_QUOTED_CODE = r"(?ms)^ *(```|~~~).*?^ *\1|`[^`\n]+`"
_CALL_MARKUP = (  # The tool-call syntax of various models' chat templates.
    r"</?[｜|]+ ?DSML ?[｜|]+ ?(invoke|parameter|function_calls|tool_calls)|<｜tool▁calls?▁begin｜>"
    r"""|<tool_call>\s*(\{\s*"name"|<function=|[\w.-]+\s*<arg_key>)"""
    r"""|<function=[\w.-]+>\s*(<parameter=|</function>|\{\s*")"""
    r"""|(tool_call|function_calls)>\s*(\]<\]minimax\[>\[)?<invoke name="""
    r"|<\|tool_call_argument_begin\|>|\[TOOL_CALLS\]\s*([\w.-]*\[ARGS\]|[\w.-]*\{|\[\s*\{)"
)
_CALL_AS_JSON = (  # The lookahead skips a tool's definition, which has a schema in place of arguments.
    r'(?m)^\s*\[?\s*\{\s*"name":\s*"([^"]+)",\s*"(?:arguments|parameters)":(?!\s*\{\s*"type":\s*"object")'
)


async def run_turn(turn: TurnContext, prompt: UserMessage, route: Route) -> None:
    """Returns once the model has given its answer; anything less is a `TohError`.

    An empty `prompt` continues the conversation where it stopped.
    """
    await _store_prompt(turn, prompt, route)
    try:
        await _run_steps(turn, route)
    except TohError as error:
        if error.reason in ("CONTENT_FILTER", "CONTEXT_WINDOW_EXCEEDED") or error.status == 413:
            _withdraw_refused(turn, error)
        raise


async def _run_steps(turn: TurnContext, route: Route) -> None:
    cut_offs = pauses = 0
    compactor = compaction.Compactor(turn)
    while True:
        reply, route = await _step(turn, compactor, route)
        cut_offs = cut_offs + 1 if reply.stop == "length" else 0
        pauses = pauses + 1 if reply.stop == "pause" else 0
        await _run_tool_calls(turn, reply, route.model, compactor.result_budget(route.model, reply))
        if cut_offs > (MAX_CORRECTIONS if reply.calls else 0):
            raise TohError("MAX_TOKENS", "The reply was cut off by the output limit.")
        if pauses > _MAX_PAUSES:
            raise TohError("STUCK", f"The provider paused its reply {pauses} times in a row.")
        if reply.calls or pauses:
            for hook in turn.hooks:
                await hook.after_step(turn)
            _check_limits(turn)
            if not pauses:
                await _add_steering(turn)
        elif not await _continues_after(turn, reply):
            return
        route = turn.model.resolve()


async def _store_prompt(turn: TurnContext, prompt: UserMessage, route: Route) -> None:
    """Log the prompt, followed by the model selection and the system prompt if those have changed."""
    session, is_retry = turn.session, not prompt.content
    for hook in turn.hooks:
        prompt = _replaced(prompt, await hook.before_prompt(turn, prompt))
    system_prompt, update = update_system_prompt(session.system_prompt, turn.sections, turn.tools.specs)
    parts = [update, *prompt.content] if update else [*prompt.content]
    if is_retry and all(isinstance(message, AssistantMessage) for message in session.context[-1:]):
        parts.append(Note("Continue."))
    prompt = UserMessage(tuple(parts), turn.id)
    compaction.require_room(route.model, estimate_fixed(system_prompt.system, turn.tools.specs), prompt)
    entries: list[LogEntry] = [turn.redactor.redact_content(prompt)] if parts else []
    if (selection := turn.model.resolver.selection) != session.selection:
        entries.append(selection)
    if system_prompt != session.system_prompt:
        entries.append(system_prompt)
    session.append(*entries)
    turn.is_prompt_stored = True


def _withdraw_refused(turn: TurnContext, refusal: TohError) -> None:
    """Take back what the provider refused, or it would be refused again in every later turn."""
    if turn.last_reply is None:
        turn.session.rewind(turn.id)
        turn.session.append(turn.model.resolver.selection)  # The choice of model stands.
        turn.is_prompt_stored = False
    elif refusal.reason == "CONTENT_FILTER" and refusal.status in (400, 403):
        turn.store(Withheld("The call ran, but the provider's content filter refused its output."))


async def _step(turn: TurnContext, compactor: compaction.Compactor, route: Route) -> Completion:
    _emit_notices(turn)
    await compactor.make_room(route)
    turn.steps += 1
    turn.emit(events.StepStarted(turn.steps))
    overflows = 0
    try:
        while True:
            try:
                return await _ask_model(turn, route)
            except TohError as error:
                overflows += 1
                if error.reason != "CONTEXT_WINDOW_EXCEEDED" or not await compactor.after_overflow(overflows):
                    raise
                turn.emit(Retrying(overflows, 0.0, error.failure))
                route = turn.model.resolve()
    finally:
        _emit_notices(turn)


async def _ask_model(turn: TurnContext, route: Route) -> Completion:
    for attempt in range(1, MAX_CORRECTIONS + 2):
        partial = _PartialReply(turn.emit)
        messages = turn.session.context
        request = Request(system=turn.system, tools=turn.tools.specs, messages=messages, schema=turn.schema)
        try:
            reply, route = await turn.model.complete(request, turn.context_usage(), partial.emit, route)
        except asyncio.CancelledError:
            if text := partial.text.getvalue().rstrip():
                _store_reply(turn, AssistantMessage((Text(text),), route.origin, "aborted"))
            raise
        if not (turn.tools.specs and _has_call_as_text(reply, turn)):
            _store_reply(turn, reply)
            turn.emit(events.StepFinished(**asdict(reply.usage), seconds=partial.seconds))
            for hook in turn.hooks:
                await hook.after_reply(turn, reply, route)
            return reply, route
        turn.store(UsageRecord.of(reply))  # The reply is not kept: the model would imitate it.
        hint = "This host does not parse the model's tool calls. Use another provider for this model."
        message = "The model wrote a tool call as text (DSML or the like)."
        error = TohError("MALFORMED_RESPONSE", message, hint)
        if attempt <= MAX_CORRECTIONS:
            turn.store(UserMessage((Note(_USE_REAL_CALLS),)))
            turn.emit(Retrying(attempt, 0.0, error.failure))
    raise error


def _has_call_as_text(reply: AssistantMessage, turn: TurnContext) -> bool:
    """Whether the host passed a tool call on as prose. Markup quoted as code is an explanation."""
    text = reply.text
    if reply.calls or not any(sign in text for sign in _SIGNS_OF_CALL):
        return False
    prose = re.sub(_QUOTED_CODE, "", text)
    # A reply that is nothing but a code block is no explanation, so that block counts too.
    named = () if turn.schema else re.findall(_CALL_AS_JSON, prose.strip() or text)
    return any(map(turn.tools.get, named)) or re.search(_CALL_MARKUP, prose) is not None


def _store_reply(turn: TurnContext, reply: AssistantMessage) -> None:
    turn.last_reply = reply = turn.redactor.redact_content(reply)
    if is_visible(reply.text):
        turn.text = reply.text
    turn.session.append(reply)


async def _continues_after(turn: TurnContext, answer: AssistantMessage) -> bool:
    """Whether steering or a hook keeps the turn going. If so, its message has been stored."""
    if await _add_steering(turn):
        return True
    for hook in turn.hooks:
        if feedback := _replaced("", await hook.before_stop(turn, answer)):
            _check_limits(turn)
            turn.store(UserMessage((Note(feedback),)))
            return True
    return await _add_steering(turn)  # A message may have come while the hooks ran.


async def _add_steering(turn: TurnContext) -> bool:
    has_added = False
    while messages := turn.take_steering():
        for message in messages:
            for hook in turn.hooks:
                message = _replaced(message, await hook.before_steering(turn, message))
            if message.content:
                has_added = True
                turn.store(message)
                turn.emit(events.Steered(message))
    return has_added


def _replaced(original: T, returned: T | None) -> T:
    """A hook's replacement for `original`. A wrong type raises, since False may be meant to block."""
    if returned is None:
        return original
    if not isinstance(returned, kind := type(original)):
        raise TypeError(f"A hook returned a {type(returned).__name__}, and not a {kind.__name__} or None.")
    return returned


def _check_limits(turn: TurnContext) -> None:
    turn.model.tracker.check_budget()
    if turn.max_steps and turn.steps >= turn.max_steps:
        raise TohError("MAX_STEPS", f"Stopped after {plural(turn.steps, 'step')}, with work still to do.")


def _emit_notices(turn: TurnContext) -> None:
    for notice in turn.model.resolver.take_notices() if turn.parent is None else ():
        turn.emit(notice)


class _PartialReply:
    """Passes a reply's events on, and keeps the text that an interruption would otherwise lose."""

    def __init__(self, emit: Emit) -> None:
        self.text = io.StringIO()
        self._emit = emit
        self._first_at: float | None = None

    def emit(self, event: Event) -> None:
        if self._first_at is None:
            self._first_at = time.monotonic()
        if type(event) is TextDelta:
            self.text.write(event.delta)
        elif type(event) is Retrying:
            self.text, self._first_at = io.StringIO(), None
        self._emit(event)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._first_at if self._first_at else 0.0


async def _run_tool_calls(turn: TurnContext, reply: AssistantMessage, model: Model, budget: int) -> None:
    """Adjacent calls to concurrent tools run side by side. Every call gets a result, in call order.

    The results share `budget` tokens evenly, and what one leaves unused goes to those that start later.
    """
    runs = [_CallRun(turn, call, model, _is_cut_off(call, reply)) for call in reply.calls]
    unreported, slots = deque(runs), asyncio.Semaphore(MAX_CONCURRENCY)
    for run in runs:
        turn.emit(events.ToolCallStarted(run.shown_call))
    try:
        for concurrent, group in itertools.groupby(runs, lambda run: run.is_concurrent):
            for batch in [list(group)] if concurrent else [[run] for run in group]:
                share = min(budget / len(unreported), model.context_window * _RESULT_SHARE)
                limit = min(max(int(share * BYTES_PER_TOKEN), _MIN_RESULT_BYTES), MAX_OUTPUT_BYTES)
                tasks = [asyncio.create_task(run.execute(slots, limit)) for run in batch]
                try:
                    for task in tasks:
                        await asyncio.wait([task])  # Unlike `await task`, a tool cannot swallow a cancel.
                        task.result()
                        budget -= estimate_message(unreported.popleft().report())
                finally:
                    if unfinished := [task for task in tasks if task.cancel()]:
                        await asyncio.wait(unfinished)
    finally:
        for run in unreported:  # After an interruption. A call that had finished keeps its result.
            run.report()


class _CallRun:
    def __init__(self, turn: TurnContext, call: ToolCall, model: Model, is_cut_off: bool) -> None:
        call = turn.tools.respell(call)
        tool = turn.tools.get(call.name)
        self.is_concurrent = tool is not None and tool.concurrent
        self.shown_call = turn.redactor.redact_content(call)
        self._turn = turn
        self._context = turn.tool_context(call)
        self._context.sees_images = model.images
        self._is_cut_off = is_cut_off
        self._has_started = False
        self._result: ToolResult | None = None

    async def execute(self, slots: asyncio.Semaphore, output_limit: int) -> None:
        turn, context = self._turn, self._context
        call, context.output_limit = context.call, output_limit
        async with slots:
            try:
                if self._is_cut_off:
                    raise ToolError(*_CUT_OFF)
                for hook in turn.hooks:
                    if (changed := await hook.before_tool(turn, context.call)) is not None:
                        context.call = replace(_replaced(call, changed), id=call.id)
            except ToolError as error:
                result = error_result(error, context)
            else:
                self._has_started = True
                result = await turn.tools.run(context)
        # `_result` is set only after every hook has run, since a hook may withhold the output.
        for hook in turn.hooks:
            result = _replaced(result, await hook.after_tool(turn, call, result))
        self._result = replace(result, call_id=call.id, name=call.name)

    def report(self) -> ToolResult:
        turn, call = self._turn, self.shown_call
        result = turn.redactor.redact_content(self._result or self._interrupted_result())
        turn.tool_calls.append(
            events.ToolCallSummary(call.id, call.name, call.parsed_arguments(), result.status)
        )
        if result.cost:
            turn.model.tracker.add(Usage(), result.cost)
        turn.session.append(result)
        turn.emit(events.ToolCallFinished(result))
        return result

    def _interrupted_result(self) -> ToolResult:
        context, call = self._context, self.shown_call
        if self._has_started and not context.is_waiting:
            result = context.result(context.partial_output, [INTERRUPTED], state="interrupted")
        else:
            result = context.result("", [NOT_STARTED], state="not run")
        return replace(result, call_id=call.id, name=call.name, status="error")


def _is_cut_off(call: ToolCall, reply: AssistantMessage) -> bool:
    """The last call is suspect even when it parses, since some servers close the JSON that they cut."""
    if reply.stop != "length":
        return False
    return call is reply.calls[-1] or not call.arguments or call.parsed_arguments() is None
