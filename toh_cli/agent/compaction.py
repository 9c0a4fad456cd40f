"""Making room in the context window by summarising the older part of a conversation."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from toh_cli.agent import tokens
from toh_cli.agent.model import ModelClient
from toh_cli.agent.overview import describe_work
from toh_cli.agent.system_prompt import join_sections
from toh_cli.agent.turn import TurnContext
from toh_cli.core import messages as parts
from toh_cli.core.errors import TohError, suggest
from toh_cli.core.events import CompactionFinished, CompactionStarted, Event, Notice, Retrying
from toh_cli.core.messages import AssistantMessage, Message, Note, Text, ToolResult, UserMessage
from toh_cli.providers.route import Model, Route
from toh_cli.sessions.session import Summary, UsageRecord
from toh_cli.transports.request import Request

# Shares of the context window.
_TRIGGER_SHARE = 0.8
_INPUT_LIMIT_SHARE = 0.9  # Of the input limit, for a model that has a lower one.
_OUTPUT_SHARE = 0.25
_TAIL_SHARE = 0.16
_PROMPTS_SHARE = 0.1
_SUMMARY_SHARE = 0.125

# Shares of the room for messages. Results within their budget are never shortened by a compaction.
_RESULTS_SHARE = 0.4  # For one step's results, after up to a third has gone to its reply.
_UNSEEN_STEP_SHARE = 0.6  # A reply and its unseen results stay as they are up to this size.
_QUOTED_SHARE = 0.3  # Beyond it, the reply is summarised and the results are quoted.

_MAX_TAIL_TOKENS = 40_000
_MAX_SUMMARY_TOKENS = 32_000  # Thinking counts towards it.
_MIN_WINDOW = 16_000
_MAX_ATTEMPTS = 3
_QUOTED_CALL_TOKENS = 50
_MIN_QUOTED_TOKENS = 250
_MAX_PART_LENGTH = 2_000  # Characters of each tool call and result in a transcript.

_CUT_OFF_HINT = suggest("Raise {}, or choose another model.", "--max-tokens")
_SUMMARY = "<summary of the earlier conversation>\n{summary}\n</summary>\n{work}Carry on from here."
_ASK_FOR_SUMMARY = """\
The conversation so far will be replaced by your summary of it. Call no tool; reply with the summary alone.
Write what is needed to carry on: the user's goals and constraints, decisions and their reasons, files read \
or changed, what commands and searches showed, what failed, and what remains to do. \
Keep paths, names, URLs and error messages exact."""


class Compactor:
    def __init__(self, turn: TurnContext) -> None:
        self._turn = turn
        self._session = turn.session
        self._attempts = 0  # Compactions in a row that left the context window too full.
        self._max_window = sys.maxsize  # Lowered when the provider refuses a request as too large.

    def result_budget(self, model: Model, reply: AssistantMessage) -> int:
        """The tokens that the results of a reply's calls may take together."""
        room = self._room_for_messages(model)
        return int((room - min(tokens.estimate_message(reply), room / 3)) * _RESULTS_SHARE)

    async def make_room(self, route: Route) -> None:
        """Compact if the next request, with room for its output, is close to filling the window."""
        turn, model, window = self._turn, route.model, route.model.context_window
        reserve = min(turn.model.max_output_tokens(route) or 0, window * _OUTPUT_SHARE)
        threshold = min(window * _TRIGGER_SHARE, window - reserve, model.prompt_window * _INPUT_LIMIT_SHARE)
        if self._tokens() <= threshold:
            self._attempts = 0
            return
        if self._attempts < _MAX_ATTEMPTS:
            self._attempts += await self.compact(route)
            if self._tokens() <= window or model.window_is_guess:
                return
            if await self._quote_unseen(route) and self._tokens() <= window:
                return
        raise _too_large(model, tokens.estimate_fixed(turn.system, turn.tools.specs), self._session.context)

    async def after_overflow(self, attempt: int) -> bool:
        """Compact after the provider refused a request as too large. False if nothing more can be done."""
        self._max_window = max(self._tokens(), _MIN_WINDOW)
        route = self._turn.model.resolve()
        return (attempt == 1 and await self.compact(route)) or (
            attempt < _MAX_ATTEMPTS and await self._quote_unseen(route)
        )

    async def compact(self, route: Route, focus: str = "", *, keeps_unseen_step: bool = True) -> bool:
        """Summarise all but a recent tail. False if there was nothing to summarise."""
        turn, session, window = self._turn, self._session, min(route.model.prompt_window, self._max_window)
        cut = _tail_start(session.context, min(window * _TAIL_SHARE, _MAX_TAIL_TOKENS))
        step, room = _unseen_step(session.context), self._room_for_messages(route.model)
        if keeps_unseen_step and tokens.estimate(session.context[step:cut]) <= room * _UNSEEN_STEP_SHARE:
            cut = min(cut, step)
        older, kept = session.context[:cut], len(session.context) - cut
        prompts = _prompts_to_keep(older, int(window * _PROMPTS_SHARE))
        gains_little = tokens.estimate(older) - tokens.estimate(prompts) < window * _SUMMARY_SHARE
        if gains_little and all(isinstance(message, UserMessage) for message in older):
            return False
        for hook in turn.hooks:
            await hook.before_compact(turn)
        before = self._tokens()
        turn.emit(CompactionStarted())
        summary = await self._summarise(route, older, focus, window)
        note = Note(_SUMMARY.format(summary=summary, work=await describe_work(turn)))
        quoted = _quote_results(older[step:], int(room * _QUOTED_SHARE))
        turn.store(Summary((*prompts, UserMessage((note, *quoted))), kept, summary))
        if (stored := session.system_prompt) and stored.system != join_sections(stored.sections):
            # The summary replaced the system prompt's update notes, and the cache is lost anyway.
            session.append(replace(stored, system=join_sections(stored.sections)))
        turn.emit(CompactionFinished(before, self._tokens(), turn.redactor.redact(summary)))
        for hook in turn.hooks:
            await hook.after_compact(turn)
        return True

    async def _quote_unseen(self, route: Route) -> bool:
        """The last resort, when the newest step is itself what does not fit."""
        context = self._session.context
        return _unseen_step(context) < len(context) and await self.compact(route, keeps_unseen_step=False)

    def _room_for_messages(self, model: Model) -> float:
        window = min(model.prompt_window, self._max_window)
        fixed = tokens.estimate_fixed(self._turn.system, self._turn.tools.specs)
        return max(window * (1 - _OUTPUT_SHARE) - fixed, 0)

    def _tokens(self) -> int:
        return self._turn.context_usage().tokens

    async def _summarise(self, route: Route, older: list[Message], focus: str, window: int) -> str:
        """A summary that is empty or was cut off is never used, so the history stays."""
        instruction = Note(_ASK_FOR_SUMMARY + (f"\nFocus on: {focus}" if focus else ""))
        max_tokens = min(int(window * _SUMMARY_SHARE), _MAX_SUMMARY_TOKENS)
        failure = TohError("EMPTY_RESPONSE", "The model wrote no summary, so nothing was compacted.")
        for model, request, size in self._summary_requests(older, instruction, window - max_tokens):
            request = replace(request, max_tokens=max_tokens, purpose="compaction")
            usage = tokens.ContextUsage(size, 0)
            try:
                reply, route = await model.complete(request, usage, self._report_retry, route)
            except TohError as error:
                if error.reason != "CONTEXT_WINDOW_EXCEEDED":
                    raise
                failure = error
                continue
            self._session.append(UsageRecord.of(reply))
            if reply.stop == "length":
                message = "The summary was cut off by the output limit, so nothing was compacted."
                is_own_limit = (model.max_output_tokens(route) or max_tokens) >= max_tokens
                hint = "Try again, or choose another model." if is_own_limit else _CUT_OFF_HINT
                failure = TohError("MAX_TOKENS", message, hint)
            elif reply.stop == "end" and reply.text.strip() and not reply.calls:
                return reply.text.strip()
        raise failure

    def _summary_requests(
        self, older: list[Message], instruction: Note, room: int
    ) -> Iterator[tuple[ModelClient, Request, int]]:
        """First a request that extends the cached prefix, then ever shorter transcripts of it as text."""
        turn, tail = self._turn, self._session.context[len(older) :]
        size = self._tokens() - tokens.estimate(tail) + tokens.estimate_text(instruction.text)
        if size <= room:
            messages = [*older, UserMessage((instruction,))]
            yield turn.model, Request(system=turn.system, tools=turn.tools.specs, messages=messages), size
        # Transcribe only the two ends, since the whole history can be a hundred times the window.
        start = [*_transcribe(older, room // 4)]
        end = [*_transcribe(reversed(older[len(start) :]), room // 4)]
        transcript = "\n\n".join(filter(None, (*start, *reversed(end))))
        budget = min(room, max(size, tokens.estimate_text(transcript)))
        for _ in range(_MAX_ATTEMPTS - 1):
            budget //= 2
            conversation = Note(f"<conversation>\n{_clip(transcript, budget)}\n</conversation>")
            request = Request(messages=[UserMessage((conversation, instruction))])
            yield replace(turn.model, thinking="off"), request, budget * 3 // 2

    def _report_retry(self, event: Event) -> None:
        if isinstance(event, Retrying):
            self._turn.emit(Notice(f"Retrying the summary in {event.delay:.0f} s: {event.error.message}"))
        elif isinstance(event, Notice):
            self._turn.emit(event)


def require_room(model: Model, fixed: int, prompt: UserMessage) -> None:
    """Refuse a prompt that no summary could make room for. `fixed` counts the system prompt and tools."""
    if fixed + tokens.estimate_message(prompt) > model.context_window and not model.window_is_guess:
        raise _too_large(model, fixed, [prompt])


def _too_large(model: Model, fixed: int, messages: Sequence[Message]) -> TohError:
    message = (
        f"The request cannot be made to fit the {model.context_window:,}-token context window of"
        f" {model.id}: the system prompt, AGENTS.md and tools take about {fixed:,} tokens,"
        f" and the messages {tokens.estimate(messages):,}."
    )
    hint = "Shorten the larger part, or choose a model with a larger context window."
    return TohError("CONTEXT_WINDOW_EXCEEDED", message, hint)


def _tail_start(context: Sequence[Message], budget: float) -> int:
    """Where the kept tail starts: after the first reply, never at a tool result or after a new prompt."""
    first_reply = next((n for n, message in enumerate(context) if isinstance(message, AssistantMessage)), -1)
    budget = min(budget, tokens.estimate(context) / 2)
    start = len(context)
    for position in reversed(range(first_reply + 1, len(context))):
        message = context[position]
        budget -= tokens.estimate_message(message)
        unanswered = isinstance(message, UserMessage) and position == len(context) - 1
        if budget < 0 and not unanswered:
            break
        if not isinstance(message, ToolResult):
            start = position
    return start


def _unseen_step(context: Sequence[Message]) -> int:
    """The position of the last reply if results follow it, which the model has yet to see; else the end."""
    for position in reversed(range(len(context))):
        if isinstance(message := context[position], AssistantMessage):
            return position if message.calls else len(context)
    return len(context)


def _quote_results(step: Sequence[Message], budget: int) -> Iterator[parts.UserPart]:
    """A step's results as parts of a user message, shortened only as far as `budget` requires."""
    calls = {call.id: call for each in step if isinstance(each, AssistantMessage) for call in each.calls}
    results = [each for each in step if isinstance(each, ToolResult) and each.call_id in calls]
    sizes = sorted(tokens.estimate_text(result.output) for result in results)
    # The largest cap per result that fits the budget, given that the smaller results use less.
    limit = max(((budget - sum(sizes[:n])) // (len(sizes) - n) for n in range(len(sizes))), default=0)
    for result in results:
        call = f"{result.name} {_clip(calls[result.call_id].arguments, _QUOTED_CALL_TOKENS)}"
        output = _clip(result.output, max(limit, _MIN_QUOTED_TOKENS))
        cut = "" if output == result.output else ". Its middle did not fit, so ask for less at a time"
        yield Note(f"Your last step called {call}\n<result ({result.status}){cut}>\n{output}\n</result>")
        yield from result.images


def _prompts_to_keep(older: Sequence[Message], budget: int) -> list[UserMessage]:
    """The user's own words: always the latest task, then the first and the newest others that fit."""
    prompts = [message for message in older if isinstance(message, UserMessage) and message.text]
    if not prompts:
        return []
    task = max((position for position, prompt in enumerate(prompts) if prompt.turn), default=0)
    whole = prompts[task]
    if tokens.estimate_message(whole) > budget * 2:
        whole = UserMessage((Text(_clip(whole.text, budget * 2)),), whole.turn)
    kept = {task: whole}
    for position in (0, *reversed(range(len(prompts)))):
        words = UserMessage((Text(prompts[position].text),), prompts[position].turn)
        if position not in kept and (size := tokens.estimate_message(words)) <= budget:
            kept[position] = words
            budget -= size
    return [kept[position] for position in sorted(kept)]


def _transcribe(messages: Iterable[Message], budget: int) -> Iterator[str]:
    """Each message as text, until the total passes `budget` tokens."""
    for message in messages:
        yield (text := "\n\n".join(_transcript_lines(message)))
        if (budget := budget - tokens.estimate_text(text)) < 0:
            return


def _transcript_lines(message: Message) -> Iterator[str]:
    part_budget = _MAX_PART_LENGTH // tokens.BYTES_PER_TOKEN
    if isinstance(message, ToolResult):
        yield f"Result ({message.status}): {_clip(message.output, part_budget)}"
        return
    speaker = "Assistant" if isinstance(message, AssistantMessage) else "User"
    for part in message.content:
        match part:
            case Text() | Note():
                yield f"{speaker}: {part.text}"
            case parts.ToolCall():
                yield f"Call {part.name}: {_clip(part.arguments, part_budget)}"
            case parts.Search():
                yield f"Web search {'; '.join(part.queries)}: {' '.join(s.url for s in part.sources)}"


def _clip(text: str, budget: int) -> str:
    """The start and the end of `text`, in about `budget` tokens."""
    size = tokens.estimate_text(text)
    if size <= budget:
        return text
    half = max(len(text) * budget // size // 2, 1)
    return f"{text[:half]}\n[…]\n{text[-half:]}"
