"""The small hooks: a ready sandbox, cache notices, MCP tools, job news, trusted URLs and loop detection."""

from __future__ import annotations

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from toh_cli.agent.system_prompt import Sections, clean_sections
from toh_cli.agent.tokens import last_counted_reply
from toh_cli.agent.turn import Hooks, TurnContext
from toh_cli.core import messages
from toh_cli.core.errors import TohError
from toh_cli.core.events import Notice
from toh_cli.core.messages import AssistantMessage, Note, ToolCall, ToolResult, Usage, UserMessage
from toh_cli.providers.route import Route, cost_of
from toh_cli.sessions.session import SystemPrompt
from toh_cli.tools.output import SAVED_PATH
from toh_cli.tools.registry import ToolRegistry
from toh_cli.tools.tool import Tool

if TYPE_CHECKING:
    from toh_cli.tools.mcp import McpServers

HEAD_START = 0.05  # Seconds before background preparation starts. A quicker reply skips it.
_MIN_CACHED_TOKENS = 1024  # Vendors cache nothing shorter.
_LOW_HIT_RATE = 0.5
_URL = r"""https?://[^\s<>"'`，。；！？、（）“”]+"""

# Each repeat adds to a score. The third brings a warning, or the eleventh if the model waits in between.
_FAILURE_SCORE = 8  # The fifth failure ends the turn.
_SUCCESS_SCORE = 5  # The eighth success ends the turn.
_AFTER_WAIT_SCORE = 1  # A silent build or a queued CI run is worth polling for longer.
_WARN_AT_SUCCESS_SCORE, _WARN_AT_FAILURE_SCORE, _STOP_AT_SCORE = 15, 24, 40
_MIN_WAIT_SECONDS = 5
_NOISE = r"\b0x[0-9a-f]{6,}|\b[\d.]+ ?(?:ms|s|seconds)\b"  # Addresses and timings differ in every test run.
_FOOTER_LENGTH = 200  # Where a command that succeeds prints its timing.

_FAILURE_WARNING = "You have repeated this same failing call {} times. Try another way, or stop and say why."
_SUCCESS_WARNING = (
    "You have made this same call {} times with the same result, and more repeats will end the turn. "
    "Use the result or do something else. If you are waiting for something, wait longer in one call."
)


class SandboxWarmUp(Hooks):
    """Does the slow part of confining a command, and of masking its output, while the model thinks."""

    runs_in_subagents = False

    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None

    async def before_prompt(self, turn: TurnContext, prompt: UserMessage) -> None:
        await self.after_step(turn)

    async def after_step(self, turn: TurnContext) -> None:
        if turn.permissions.effective_mode == "auto" and turn.tools.get("bash"):
            self._timer = asyncio.get_running_loop().call_later(HEAD_START, self._start, turn)

    async def after_reply(self, turn: TurnContext, reply: AssistantMessage, route: Route) -> None:
        await self.after_turn(turn)

    async def after_turn(self, turn: TurnContext) -> None:
        if self._timer:
            self._timer.cancel()

    def _start(self, turn: TurnContext) -> None:
        loop, workspace = asyncio.get_running_loop(), turn.workspace
        loop.run_in_executor(None, workspace.sandbox(turn.permissions).prepare)
        loop.run_in_executor(None, workspace.result_redactor.warm_up, turn.permissions.policy)


class CacheMissDetector(Hooks):
    """Says when a request missed the provider's prompt cache, why, and what that cost."""

    runs_in_subagents = False

    def __init__(self) -> None:
        self._previous_reply: AssistantMessage | None = None
        self._previous_system: SystemPrompt | None = None
        self._has_compacted = False

    async def before_prompt(self, turn: TurnContext, prompt: UserMessage) -> None:
        _, self._previous_reply = last_counted_reply(turn.session)
        self._previous_system = turn.session.system_prompt

    async def before_compact(self, turn: TurnContext) -> None:
        self._has_compacted = True

    async def after_reply(self, turn: TurnContext, reply: AssistantMessage, route: Route) -> None:
        previous, cause = self._previous_reply, self._cause(reply, turn.session.system_prompt)
        self._previous_reply, self._previous_system = reply, turn.session.system_prompt
        self._has_compacted = False
        if previous is None:
            return
        missed = max(min(previous.usage.prompt, reply.usage.prompt) - reply.usage.cache_read, 0)
        has_expired = (
            missed >= _MIN_CACHED_TOKENS
            and previous.usage.cache_hit_rate >= _LOW_HIT_RATE
            and reply.usage.cache_read < previous.usage.prompt * _LOW_HIT_RATE
        )
        if missed and (cause or has_expired):
            cause = cause or "nothing changed in toh, so the provider's cache has probably expired"
            full, cached = cost_of(route, Usage(input=missed)), cost_of(route, Usage(cache_read=missed))
            extra = f", ${full - cached:.4f} more" if full and cached is not None else ""
            effect = f"{missed:,} earlier tokens were read at the full price{extra}"
            turn.emit(Notice(f"Cache miss: {cause}. {effect}."))

    def _cause(self, reply: AssistantMessage, system: SystemPrompt | None) -> str | None:
        before = self._previous_system or SystemPrompt("", {})
        now = system or before
        if self._previous_reply and self._previous_reply.origin != reply.origin:
            return "the model changed"
        if self._has_compacted:
            return "the history was compacted"
        if before.system != now.system:
            return "the system prompt changed"
        return "the tool list changed" if before.tools != now.tools else None


class McpTools(Hooks):
    """Gives a turn the tools and instructions of the MCP servers, and follows their changes."""

    runs_in_subagents = False  # Each subagent gets an instance of its own.

    def __init__(self, servers: McpServers, others: Sequence[Tool[Any]], keep: Callable[[str], bool]) -> None:
        """`others` are the turn's non-MCP tools. `keep` selects the allowed MCP tools by name."""
        self._servers, self._others, self._keep = servers, others, keep
        self._sections: Sections = {}
        self._listing: object = None

    def add_to(self, turn: TurnContext) -> None:
        kept = {name: text for name, text in turn.sections.items() if name not in self._sections}
        self._listing = self._servers.listing
        tools, self._sections = self._servers.offer(self._keep)
        turn.tools = ToolRegistry([*self._others, *tools])
        turn.sections = kept | clean_sections(self._sections, turn.redactor)

    async def after_step(self, turn: TurnContext) -> None:
        if not (turn.last_reply and turn.last_reply.calls):  # No message may follow a paused reply.
            return
        await self._servers.refresh("tools")
        if self._servers.listing != self._listing:
            self.add_to(turn)
        turn.store_system_prompt()


class JobWatcher(Hooks):
    """Tells the model of each background job that has ended since it last looked."""

    async def before_prompt(self, turn: TurnContext, prompt: UserMessage) -> UserMessage:
        return UserMessage((*self._take_notes(turn), *prompt.content))

    async def after_step(self, turn: TurnContext) -> None:
        is_paused = turn.last_reply and turn.last_reply.stop == "pause"  # Nothing may follow such a reply.
        if not is_paused and (notes := self._take_notes(turn)):
            turn.store(UserMessage(tuple(notes)))

    def _take_notes(self, turn: TurnContext) -> list[Note]:
        notes = []
        for job in turn.workspace.jobs.all:
            if not (job.is_running or job.is_end_known):
                job.is_end_known = True
                unread = " Call `job` for its last output." if job.has_unread_output else ""
                notes.append(Note(f"[Your {job} {job.state}.{unread}]"))
        return notes


class UrlTrust(Hooks):
    """Lets the model fetch, without asking, the URLs that the user typed or a search found."""

    async def before_tool(self, turn: TurnContext, call: ToolCall) -> None:
        if (tool := turn.tools.get(call.name)) and tool.kind == "fetch":
            self._collect(turn)

    async def before_compact(self, turn: TurnContext) -> None:
        self._collect(turn)

    async def after_tool(self, turn: TurnContext, call: ToolCall, result: ToolResult) -> None:
        turn.permissions.trusted_urls.update(source.url for source in result.sources)

    def _collect(self, turn: TurnContext) -> None:
        trusted = turn.permissions.trusted_urls
        for message in (turn.parent or turn).session.context:  # A subagent's prompt is not the user's.
            if isinstance(message, ToolResult):
                trusted.update(source.url for source in message.sources)
            elif isinstance(message, AssistantMessage):
                searches = (part for part in message.content if isinstance(part, messages.Search))
                trusted.update(source.url for search in searches for source in search.sources)
            else:
                for url in re.findall(_URL, message.text):
                    trusted |= {url, url.rstrip(".,;:!?)]")}


class _Repeats(Struct):
    name: str
    count: int = 0
    score: int = 0
    step: int = 0  # The step of the latest repeat.
    tool_seconds: float = 0.0  # The turn's total tool time at the latest repeat.


class _History(Struct):
    """One turn's calls, each known by the hash of its arguments and its result."""

    seen: set[int] = set()
    successes: dict[int, _Repeats] = {}  # Cleared when any call has a new result.
    failures: dict[int, _Repeats] = {}  # Cleared when any call, even a subagent's, may change a file.
    tool_seconds: float = 0.0


class LoopDetector(Hooks):
    """Warns, and then stops, a model that makes the same call with the same result again and again."""

    def __init__(self) -> None:
        self._histories: defaultdict[str, _History] = defaultdict(_History)

    async def after_tool(self, turn: TurnContext, call: ToolCall, result: ToolResult) -> ToolResult | None:
        history, key, is_ok = self._histories[turn.id], _fingerprint(call, result), result.status == "ok"
        history.tool_seconds += result.seconds
        if key not in history.seen:
            history.seen.add(key)
            history.successes.clear()
        if is_ok and (tool := turn.tools.get(call.name)) and tool.changes_files:
            for each in self._histories.values():
                each.failures.clear()
        repeats = (history.successes if is_ok else history.failures).setdefault(key, _Repeats(call.name))
        if repeats.step != turn.steps:  # Within one step, the model has not seen the earlier result.
            has_waited = repeats.count and history.tool_seconds - repeats.tool_seconds >= _MIN_WAIT_SECONDS
            success_score = _AFTER_WAIT_SCORE if has_waited else _SUCCESS_SCORE
            repeats.score += success_score if is_ok else _FAILURE_SCORE
            repeats.count += 1
            repeats.step, repeats.tool_seconds = turn.steps, history.tool_seconds
        if repeats.score < (_WARN_AT_SUCCESS_SCORE if is_ok else _WARN_AT_FAILURE_SCORE):
            return None
        warning = (_SUCCESS_WARNING if is_ok else _FAILURE_WARNING).format(repeats.count)
        return result.with_note(warning)

    async def after_step(self, turn: TurnContext) -> None:
        history = self._histories[turn.id]
        for kind, calls in (("failing ", history.failures), ("", history.successes)):
            for repeats in calls.values():
                if repeats.score >= _STOP_AT_SCORE:
                    what = f"the same {kind}{repeats.name} call {repeats.count} times"
                    raise TohError("STUCK", f"The model made {what}, with the same result.")


def _fingerprint(call: ToolCall, result: ToolResult) -> int:
    arguments = msgspec.json.encode(call.parsed_arguments(), order="sorted")
    split = -_FOOTER_LENGTH if result.status == "ok" else 0
    output = re.sub(SAVED_PATH, "", result.output[:split] + re.sub(_NOISE, "", result.output[split:]))
    return hash((call.name, arguments, result.status, output, result.images))
