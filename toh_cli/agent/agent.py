"""The agent: toh's Python API, which the command line, the chat and the editor protocol also drive."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from msgspec.structs import replace

from toh_cli.agent import tokens
from toh_cli.agent.arguments import Prompt, RunOptions, check_prompt, is_in_event_loop
from toh_cli.agent.base import BaseAgent
from toh_cli.agent.compaction import Compactor
from toh_cli.agent.model import UsageTracker, thinking_level
from toh_cli.agent.plan import began_planning, was_planning
from toh_cli.agent.runner import Queued, Work
from toh_cli.config.inventory import Item
from toh_cli.config.settings import Settings
from toh_cli.core.commands import CommandInfo
from toh_cli.core.errors import TohError, ToolError, unapproved_plan_error
from toh_cli.core.events import Emit, Event, Notice, TurnResult, discard
from toh_cli.core.messages import Note, Text, ToolCall, as_text
from toh_cli.core.options import Thinking, check_options
from toh_cli.core.text import one_line, well_formed
from toh_cli.providers.route import Route
from toh_cli.sessions.session import ModelSelection, Session
from toh_cli.tools.attachments import check_images
from toh_cli.tools.bash import MAX_TIMEOUT
from toh_cli.tools.jobs import Job, JobInfo
from toh_cli.tools.permissions import Permissions, RuleInfo
from toh_cli.tools.task import SubagentInfo
from toh_cli.transports.history import HistoryCache
from toh_cli.transports.request import Request

if TYPE_CHECKING:
    from toh_cli.tools.mcp import ServerStatus


class Agent(BaseAgent):
    """A conversation with a model. One turn runs at a time, and others wait in order.

    async with Agent(model="deepseek/deepseek-flash", mode="auto") as agent:
        result = await agent.run("Make the tests pass")
    """

    # Turns

    async def run(self, prompt: Prompt, *, attach: Sequence[str | Path] = ()) -> TurnResult:
        """Run one turn. A failure is in the result, and is not raised."""
        check_prompt(prompt, attach)
        return await self._runner.run(partial(self._run_prompt, prompt, attach), self._report_result)

    async def stream(self, prompt: Prompt, *, attach: Sequence[str | Path] = ()) -> AsyncIterator[Event]:
        """Run one turn, and yield the events that `--jsonl` prints. Leaving the loop early cancels it."""
        check_prompt(prompt, attach)
        queue: asyncio.Queue[Event | None] = asyncio.Queue()
        work = partial(self._run_prompt, prompt, attach)
        running = asyncio.create_task(self._runner.run(work, self._report_result, queue.put_nowait))
        running.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while event := await queue.get():
                if event.json_fields:
                    yield event
            running.result()
        finally:
            if running.cancel():
                await asyncio.wait([running])

    async def retry(self) -> TurnResult:
        """Continue the last turn. Its prompt is sent again if it never joined the conversation."""
        return await self._runner.run(partial(self._run_prompt, self._unsent, ()), self._report_result)

    async def compact(self, focus: str = "") -> TurnResult:
        """Summarise the older part of the conversation now."""

        async def work() -> None:
            self._choose_image_store()
            route = self._models.route()
            await self._builder.connect_mcp(self._runner.emit)  # The same tools keep the cache warm.
            self._builder.load_hooks()
            self._turn = turn = self._prepare_turn(route)
            if not await Compactor(turn).compact(route, self.redactor.redact(focus)):
                turn.emit(Notice("There is nothing to compact yet."))

        return await self._runner.run(work, self._report_result)

    async def run_command(self, command: str) -> None:
        """Run the user's own shell command. It needs no approval, and the model is told what it printed."""
        from toh_cli.agent.commands import run_for_user

        async def work() -> None:
            turn = self._prepare_turn(None)
            permissions = Permissions(self.cwd, "full", (), self.redactor)
            permissions.policy = self._permissions.policy
            result = await run_for_user(turn, command, permissions, MAX_TIMEOUT)
            report = f"The user ran a command themselves.\n$ {command}\n{result.output}"
            label = f"$ {one_line(self.redactor.redact(command), 200)}"
            call = ToolCall(result.call_id, result.name, as_text({"command": well_formed(command)}))
            turn.store(self._message([Note(report, label, (call, replace(result, seen=None)))]))

        result = await self._runner.run(work, self._end_turn)
        if result.exception and result.exception.reason != "ABORTED":
            raise result.exception

    async def generate_text(self, instruction: str, text: str, *, max_tokens: int) -> str:
        """One small request outside the conversation, with thinking off. It can run beside a turn."""
        session, messages = self.session, [self._message([Text(text)])]
        request = Request(system=instruction, messages=messages, max_tokens=max_tokens, purpose="other")
        size = tokens.ContextUsage(0, tokens.estimate_text(instruction) + tokens.estimate(messages))
        model = replace(
            self._builder.model_client(session), thinking="off", tracker=UsageTracker(), max_tokens=None
        )

        async def work() -> str:
            with self._recording_cost(model.tracker):
                reply, _ = await model.complete(request, size, discard, model.resolve())
            return self.redactor.redact(reply.text.strip())

        return await self._runner.run_beside(work)

    async def btw(self, question: str, emit: Emit = discard) -> str:
        """Answer from the conversation, and add nothing to it. It can run beside a turn. Raises on failure.

        `emit` gets the answer's events, which the subscribers do not.
        """

        async def work() -> str:
            if not self._runner.is_running:
                await self._builder.connect_mcp(None, retry=False)  # The same tools keep the cache warm.
            turn = self._turn or self._prepare_turn(self.route, discard)
            model = replace(turn.model, tracker=UsageTracker(), history_cache=HistoryCache())
            model = replace(model, fallbacks={**model.fallbacks})
            return await self._answer_aside(replace(turn, model=model, emit=emit), [Text(question)])

        try:
            return await self._runner.run_beside(work)
        except TohError as error:
            raise error.redact(self.redactor) from None

    @property
    def is_busy(self) -> bool:
        return self._runner.is_busy

    def subscribe(self, listener: Emit) -> Callable[[], None]:
        """Call `listener` with every event from now on. Returns the function that unsubscribes it."""
        return self._runner.subscribe(listener)

    # The queue

    def steer(self, prompt: Prompt, *, label: str = "") -> bool:
        """Add a message to the running turn at its next step. False if no turn can take it."""
        if self._is_steerable:
            message = self._message([Text(prompt)] if isinstance(prompt, str) else prompt)
            check_images(message.content, self.route)
            self._runner.steer(label or message.text, message)
        return self._is_steerable

    def follow_up(self, work: str | Work, *, label: str = "") -> None:
        """Run a prompt, or await a function, after the running turn and any earlier follow-ups."""
        if isinstance(work, str):
            check_prompt(work, ())
            self._runner.follow_up(label or work, partial(self.run, work))
        else:
            self._runner.follow_up(label, work)

    @property
    def queued(self) -> list[Queued]:
        return self._runner.queued

    def clear_queue(self) -> list[str]:
        """Drop the steering messages and follow-ups that are waiting, and return their labels."""
        return self._runner.clear_queue()

    async def wait_until_idle(self) -> None:
        await self._runner.wait_until_idle()

    # Jobs and subagents

    def jobs(self) -> list[JobInfo]:
        """Every background command that the model has started, running or not."""
        return [
            JobInfo(job.number, job.command, job.is_running, job.state) for job in self._workspace.jobs.all
        ]

    async def job_output(self, id: int) -> str:
        """The end of a job's output, masked. It stays unread for the model. Raises for an unknown job."""
        job, redactor = self._find_job(id), self._workspace.result_redactor
        output = job.latest_output(redactor)
        await redactor.update(self._permissions.policy, f"{job.command}\n{job.typed}", output)
        return job.latest_output(redactor)

    async def stop_job(self, id: int) -> None:
        """Stop a job, and tell the model at its next step. Raises for an unknown job."""
        await self._find_job(id).stop()

    @property
    def can_move_to_background(self) -> bool:
        return self._workspace.jobs.has_foreground

    def move_to_background(self) -> bool:
        """Make the running command a job, and tell the model so. False if there is none."""
        return self._workspace.jobs.move_to_background()

    def subagents(self) -> list[SubagentInfo]:
        """The subagents that are running."""
        running = self._subagents.items()
        return [SubagentInfo(id, prompt, [*child.session.context]) for id, (prompt, child) in running]

    def stop_subagent(self, id: str) -> bool:
        """Cancel a subagent; the turn goes on, and the model is told. False if it is not running."""
        return id in self._subagents and self._subagents[id][1].cancel()

    def shares_folder(self) -> bool:
        """Whether another agent is working in the same folder, in this process or another."""
        return self._presence.announce()

    def _find_job(self, id: int) -> Job:
        try:
            return self._workspace.jobs.get(id)
        except ToolError as error:
            raise TohError("USAGE", str(error), "Give the id of a job.") from None

    # The session

    def switch_session(self, session: Session, *, as_at_start: bool = False) -> None:
        """Close this session and continue another, on its own model unless `as_at_start` applies options."""
        self.session.close()
        self.session, self._unsent = session, ()
        (self._models.start_from if as_at_start else self._models.restore)(session.selection)
        self._permissions.trusted_urls.clear()
        self._resume_planning()

    async def rewind(self, turn: str) -> None:
        """Go back to before a turn. If it began in plan mode, its prompt will be planned again."""
        if await asyncio.to_thread(began_planning, self.session, turn):
            self.mode = "plan"
        await asyncio.to_thread(self.session.rewind, turn)

    async def switch_branch(self, turn: str) -> None:
        """Go to the end of a turn. If that turn ended in plan mode, plan mode is turned on again."""
        await asyncio.to_thread(self.session.switch, turn)
        if was_planning(self.session):
            self.mode = "plan"

    async def run_start_hooks(self) -> None:
        """Run the `SessionStart` hooks now, and not before the first prompt."""
        self._builder.load_hooks()
        if hooks := self._builder.command_hooks:
            await self._runner.run(lambda: hooks.open_session(self._prepare_turn(None)), self._end_turn)

    def context_tokens(self) -> int:
        """How much of the context window the next request would fill."""
        return (self._turn or self._prepare_turn(self.route, discard)).context_usage().tokens

    def context_breakdown(self) -> dict[str, int]:
        """Estimated tokens, by what fills the context window."""
        turn = self._turn or self._prepare_turn(self.route, discard)
        return tokens.breakdown(turn.system, turn.tools.specs, self.session.context)

    # The settings and the model

    @property
    def settings(self) -> Settings:
        """The settings as they are now, or the last good ones while an edit has broken them."""
        return self._models.reload_settings()

    def apply_settings(self) -> None:
        """Apply the mode, rules and model of a project's settings, once the user has trusted them."""
        settings = self.settings
        if self.mode != "plan":
            self.mode = self.options.get("mode") or settings.mode
        self._permissions.set_settings_rules(settings.allow)
        self._models.reset_default()

    def take_notices(self) -> list[Notice]:
        """Notices about the settings, for a front end that shows them before the first turn would."""
        return self.redactor.redact_content(self._models.take_notices())

    @property
    def route(self) -> Route:
        """Where the next request would go. Raises if no model is usable."""
        return self._models.route()

    @property
    def selection(self) -> ModelSelection:
        """The chosen provider, model and thinking level. Raises if there is none."""
        self._models.reload_settings()
        return self._models.selection

    def set_model(self, reference: str) -> None:
        """Switch to PROVIDER/MODEL from the next request on."""
        self._models.select(reference)

    @property
    def thinking(self) -> Thinking:
        """The level that the next request will use."""
        return thinking_level(self.route, self._models.selection.thinking)

    def set_thinking(self, level: Thinking | None) -> None:
        """Set the thinking level. None restores the model's default."""
        self._models.set_thinking(level)

    @property
    def check(self) -> str:
        """The command that must pass: the one set here, or else that of the settings. Empty if none."""
        return self._builder.check_command

    @check.setter
    def check(self, command: str) -> None:
        self.options["check"] = command

    @property
    def attempts(self) -> int | None:
        """How many attempts each turn runs. With None, a turn runs directly in the workspace."""
        return self._builder.attempts

    @attempts.setter
    def attempts(self, count: int | None) -> None:
        check_options({"attempts": count})
        self.options["attempts"] = count

    def rules(self) -> list[RuleInfo]:
        """The deny and allow rules in force, and where each comes from."""
        self._permissions.reload_deny_rules()
        return self._permissions.rules()

    async def remove_rule(self, text: str) -> None:
        """Take back an allow rule. Raises for a deny rule, and for one in a settings file."""
        await self._permissions.remove_rule(text)

    # Commands, skills and MCP servers

    def commands(self) -> list[CommandInfo]:
        """The commands, skills and MCP prompts that a prompt can start with, as `/NAME`."""
        from toh_cli.agent.commands import list_commands

        self._reload_extensions()
        prompts = [CommandInfo(*each) for each in self._builder.mcp.commands()] if self._builder.mcp else []
        return self.redactor.redact_content([*list_commands(self._extensions.resources), *prompts])

    def inventory(self) -> list[Item]:
        """Each piece of the set-up, from instructions to MCP servers, with its file and its state."""
        self._reload_extensions()
        return [replace(item, name=self.redactor.redact(item.name)) for item in self._extensions.inventory()]

    def _reload_extensions(self) -> None:
        if not self._runner.is_running:  # A running turn keeps the extensions that it began with.
            self._extensions.reload()

    async def mcp_servers(self, emit: Emit | None = None, *, retry: bool = True) -> list[ServerStatus]:
        """Start the MCP servers, and list what they offer. `emit` gets their notices in place of a turn."""
        if not (self._runner.is_running and self._builder.mcp):  # A running turn must keep its servers.
            self._models.reload_settings()
            await self._builder.connect_mcp(emit, retry=retry, ahead=True)
        if not (servers := self._builder.mcp):
            return []
        await servers.refresh("prompts", "resources")
        return servers.statuses


def run(prompt: str, *, attach: Sequence[str | Path] = (), **options: Unpack[RunOptions]) -> TurnResult:
    """Run one turn in a new agent, from code that is not async. The options are those of `Agent`."""
    return run_once(partial(Agent, **options), prompt, attach)


def run_once(new_agent: Callable[[], Agent], prompt: str, attach: Sequence[str | Path] = ()) -> TurnResult:
    if is_in_event_loop():
        raise RuntimeError("An event loop is running, so use `async with` an agent, and await its `run`.")
    agent = new_agent()

    async def run_and_close() -> TurnResult:
        async with agent:
            return await run_only_turn(agent, prompt, attach)

    # With a factory, the runner leaves the thread's current event loop as it was.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(run_and_close())


async def run_only_turn(agent: Agent, prompt: Prompt, attach: Sequence[str | Path] = ()) -> TurnResult:
    """Run a turn that no other will follow. It fails if it ends in plan mode with its check not run."""
    result = await agent.run(prompt, attach=attach)
    is_unchecked = result.ok and agent.options.get("check") and not result.check
    return replace(result, exception=unapproved_plan_error()) if is_unchecked else result
