"""What an agent is made of, and how it takes a prompt to its result."""

from __future__ import annotations

import asyncio
import copy
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, aclosing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from msgspec.structs import replace

from toh_cli.agent import arguments
from toh_cli.agent.arguments import Approve, Prompt
from toh_cli.agent.extensions import Extensions
from toh_cli.agent.loop import run_turn
from toh_cli.agent.model import ModelResolver, UsageTracker
from toh_cli.agent.plan import was_planning
from toh_cli.agent.runner import Runner
from toh_cli.agent.turn import Hooks, TurnContext
from toh_cli.agent.turn_builder import TurnBuilder
from toh_cli.config.project import deny_rules
from toh_cli.config.resources import Subagent
from toh_cli.config.settings import McpSettings
from toh_cli.core import events
from toh_cli.core.commands import BTW, PLAN, split_command
from toh_cli.core.errors import Hint, TohError, explain_and_log, suggest
from toh_cli.core.events import ApprovalRequest, ApprovalResponse, Emit, Notice, TurnResult
from toh_cli.core.messages import Image, Note, Text, UserMessage, UserPart
from toh_cli.core.options import AgentMode, Options, check_options
from toh_cli.core.paths import working_folder
from toh_cli.core.project import Presence, Project
from toh_cli.core.secrets import Redactor
from toh_cli.core.text import one_line, plural, well_formed
from toh_cli.images.store import TemporaryImages
from toh_cli.net.client import HttpClient
from toh_cli.providers.auth import add_known_keys, request_headers
from toh_cli.providers.model_registry import suggest_model
from toh_cli.providers.provider import find_provider
from toh_cli.providers.route import Route
from toh_cli.sessions.session import Session, UsageRecord
from toh_cli.sessions.store import notice_of_move
from toh_cli.tools.attachments import check_images, prompt_parts, warnings_about
from toh_cli.tools.permissions import Permissions
from toh_cli.tools.tool import Tool, ToolContext
from toh_cli.tools.workspace import Workspace

if TYPE_CHECKING:
    from toh_cli.agent.commands import Invocation
    from toh_cli.core.questions import Answer, ReviewPlan


class BaseAgent:
    """Builds an agent's parts and runs its turns. `Agent` adds the public methods."""

    def __init__(
        self,
        *,
        tools: Sequence[Callable[..., Any] | Tool[Any]] = (),
        hooks: Sequence[Hooks] = (),
        approve: Approve | None = None,
        answer: Answer | None = None,
        review_plan: ReviewPlan | None = None,
        mcp: Mapping[str, McpSettings] | None = None,
        session: Session | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Raises for a wrong option. A front end that has already opened the session passes `session`."""
        check_options(options)
        arguments.require_exit_statuses()
        arguments.check_functions(approve=approve, answer=answer, review_plan=review_plan)
        self.redactor = Redactor()
        self._temporary_images = TemporaryImages()
        own_tools, own_hooks = arguments.checked_tools(tools), arguments.checked_hooks(hooks)
        schema_hook, extra_mcp = arguments.schema_hook(options), arguments.checked_servers(mcp)
        with ExitStack() as on_error:
            self._worktree = arguments.open_worktree(options)
            if self._worktree:
                on_error.callback(self._worktree.close)
                options["cwd"] = self._worktree.folder
            self.options, self.cwd = options, working_folder(options.get("cwd"))
            cassette = arguments.open_cassette(options, self.cwd, self.redactor)
            self.http = HttpClient(self.redactor, cassette.wrap if cassette else None)
            self._parent: TurnContext | None = None  # Set in a subagent.
            self._start_conversation(
                session or arguments.open_session(options), bool(options.get("keep_jobs"))
            )
            on_error.callback(self.session.close)
            self._models = ModelResolver(self.cwd, options, self.session.selection, cassette)
            settings = self._models.settings
            add_known_keys(self.redactor, settings, options.get("provider"))
            self._permissions = Permissions(
                self.cwd,
                options.get("mode") or settings.mode,
                options.get("allow") or (),
                self.redactor,
                approve=partial(self._approve, approve) if approve else None,
                deny=options.get("deny") or (),
                read_deny_rules=partial(deny_rules, self.cwd),
            )
            self._permissions.set_settings_rules(settings.allow)
            self._permissions.policy.temp = self._workspace.temp
            for folder in options.get("add_dir") or ():
                self.add_dir(folder)
            self._models.check_options(self.redactor)
            on_error.pop_all()
        self._closing: asyncio.Task[None] | None = None
        self._presence = Presence(self.cwd)
        self._extensions = Extensions(self.cwd, self._permissions, self._models)
        self._builder = TurnBuilder(
            cwd=self.cwd,
            options=options,
            redactor=self.redactor,
            http=self.http,
            models=self._models,
            permissions=self._permissions,
            extensions=self._extensions,
            run_subagent=self._run_subagent,
            own_tools=own_tools,
            own_hooks=own_hooks,
            extra_mcp=extra_mcp,
            schema_hook=schema_hook,
            answer=partial(self._ask_user, answer) if answer else None,
            review_plan=partial(self._ask_user, review_plan) if review_plan else None,
        )
        for notice in arguments.remove_abandoned_attempts():
            self._models.notify(notice)
        if options.get("resume") or options.get("continue_"):
            self._models.notify(notice_of_move(self.session, self.cwd))
        self._resume_planning()

    def _start_conversation(self, session: Session, keeps_jobs: bool = False) -> None:
        """Set all the state that an agent does not share with its subagents."""
        self.session = session
        self._runner = Runner(self.redactor)
        self._workspace = Workspace(self.cwd, self.redactor, keeps_jobs=keeps_jobs)
        self._turn: TurnContext | None = None  # While one runs.
        self._subagents: dict[str, tuple[str, BaseAgent]] = {}  # (prompt, running child), by call id.
        self._route: Route | None = None
        self._unsent: Sequence[UserPart] = ()  # The last prompt, unless it joined the conversation.
        self._is_steerable = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Stop the running turn, background commands and MCP servers, and release the session."""
        self._closing = self._closing or asyncio.create_task(self._close())
        try:
            await asyncio.shield(self._closing)  # An interrupted close would leave the session locked.
        except asyncio.CancelledError:
            if not self._runner.is_running:  # The caller may be the running turn, and waiting would deadlock.
                await asyncio.wait([self._closing])
            raise

    async def _close(self) -> None:
        await self._runner.aclose()
        if self._builder.command_hooks:
            await self._runner.run_last(self._builder.command_hooks.end_session)
            await self._builder.command_hooks.aclose()
        await self._release_jobs()
        self._presence.close()
        self.session.close()
        # Concurrently: the checkpointer may be waiting on a directory walk that closing the workspace stops.
        await asyncio.gather(self._builder.checkpointer.aclose(), self._workspace.aclose())
        self._temporary_images.close()
        if self._builder.mcp:
            await self._builder.mcp.aclose()
        await self.http.aclose()
        is_in_use = bool(self.options.get("keep_jobs"))
        if self._worktree and (advice := await asyncio.to_thread(self._worktree.close, keep=is_in_use)):
            self._runner.emit(Notice(advice))

    def cancel(self) -> bool:
        """Stop the running turn, whose result is then ABORTED. False if none runs. Any thread can call it."""
        self._runner.cancel()
        return self._runner.is_running

    async def _release_jobs(self) -> None:
        """Stop or detach the background jobs. The user is told now, and the model on a resume."""
        hint = Hint() if self.options.get("keep_jobs") else suggest("{} leaves jobs running.", "--keep-jobs")
        for report in (reports := await self._workspace.release_jobs()):
            self._runner.emit(Notice(report, hint))
        if reports and self.session.is_stored:
            with suppress(TohError):  # A full disk must not keep the agent from closing.
                self.session.append(self._message([Note(f"[toh exited here. {' '.join(reports)}]")]))

    # State that a turn can also change

    @property
    def mode(self) -> AgentMode:
        return self._permissions.chosen_mode

    @mode.setter
    def mode(self, mode: AgentMode) -> None:
        if mode != "plan":
            check_options({"mode": mode})
        self._permissions.chosen_mode = mode

    def _resume_planning(self) -> None:
        """Resume plan mode in a session that was left in it, if a front end can approve a plan."""
        if self._builder.review_plan and not self.options.get("mode") and was_planning(self.session):
            self.mode = "plan"

    def add_dir(self, folder: str | Path) -> Path:
        """Make a folder part of the workspace, for edits, the sandbox and undo. Returns its real path."""
        return self._permissions.policy.add_root(folder)

    @property
    def added_dirs(self) -> list[Path]:
        """The real paths of the folders that were made part of the workspace."""
        return self._permissions.policy.roots[1:]

    @contextmanager
    def using_model(self, reference: str) -> Iterator[None]:
        """Use another model inside the block. A bare id names a model of the current provider."""
        previous, session = self._models.selection, self.session
        self._models.select(reference if "/" in reference else f"{previous.provider}/{reference}")
        try:
            yield
        finally:
            self._models.restore(previous)
            if session.selection not in (None, previous):  # A resume must not use the temporary model.
                session.append(previous)

    async def attach_resources(self, typed: str) -> list[UserPart]:
        """The MCP resources that the user's own words mention as `@SERVER:URI`, to go with their prompt."""
        if not any(f"@{name}:" in typed for name in self._builder.mcp_settings):
            return []
        if not self._turn:  # A server's script may have lost its trust meanwhile.
            self._models.reload_settings()
        await self._builder.connect_mcp(None, retry=False)
        return await self._builder.mcp.attach_resources(typed) if self._builder.mcp else []

    # Preparing and running a turn

    def _prepare_turn(
        self, route: Route | None, emit: Emit | None = None, subagent: Subagent | None = None
    ) -> TurnContext:
        emit, take_steering = emit or self._runner.emit, self._runner.take_steering
        return self._builder.build(
            route, self.session, self._workspace, emit, take_steering, self._parent, subagent
        )

    async def _run_prompt(self, prompt: Prompt, attach: Sequence[str | Path]) -> None:
        self._choose_image_store()
        deny = self.options.get("deny") or ()
        if isinstance(prompt, str):
            parts = await prompt_parts(prompt, self.cwd, attach, deny) + await self.attach_resources(prompt)
            for warning in warnings_about(parts):
                self._runner.emit(Notice(warning))
        else:
            parts = [*prompt]
        self._unsent, self._is_steerable = parts, not self._builder.attempts
        self._permissions.blocked.clear()
        command_settings = ExitStack()
        try:
            if not self.options.get("no_tools"):
                self._builder.overview.start(self._workspace)
            self._extensions.reload()
            built_in = None
            if may_be_command := any(split_command(parts)):
                from toh_cli.agent.commands import take_built_in

                built_in, parts = take_built_in(parts, self._extensions.resources)
            if built_in is PLAN:
                self.mode = "plan"
            elif built_in is BTW:
                await self._run_aside(parts)
                return
            invocation = self._find_command(parts, command_settings) if may_be_command else None
            route = await self._preflight(parts)
            await self._builder.connect_mcp(self._runner.emit)
            self._turn = turn = self._prepare_turn(route)
            self._extensions.report_faults()
            if may_be_command and self._builder.command_hooks and not self._builder.attempts:
                await self._builder.command_hooks.submit(turn, self._message(parts))
            if invocation:
                check_images(parts := await invocation.expand(parts, turn), route)
            elif self._builder.mcp:
                check_images(parts := await self._builder.mcp.expand_prompt(parts), route)
            if self._builder.attempts:
                from toh_cli.agent.attempts import Race

                self._route = await Race(self._builder, turn).run(self._message(parts), route)
            else:
                await run_turn(turn, self._message(parts), route)
        except TohError as error:
            if error.reason == "PROVIDER_MODEL_NOT_FOUND" and (failed := self._route):
                guess = suggest_model(find_provider(self._models.settings, failed.provider), failed.model.id)
                error.hint = error.hint.after(f"Did you mean {guess}?") if guess else error.hint
            raise
        finally:
            command_settings.close()
            self._builder.overview.stop()
            self._is_steerable = False
            if self._turn and self._turn.is_prompt_stored:
                self._unsent = ()
        if blocked := self._permissions.blocked:
            raise _approval_needed(blocked)

    def _find_command(self, parts: Sequence[UserPart], settings: ExitStack) -> Invocation | None:
        """The `/command` in the prompt, if any. Its model and allow rules apply until `settings` closes."""
        from toh_cli.agent.commands import Invocation

        if invocation := Invocation.find(parts, self._extensions.resources, self.cwd):
            model = self._extensions.model_for(invocation.command, self._models.selection.reference)
            if model != self._models.selection.reference:
                settings.enter_context(self.using_model(model))
            settings.enter_context(self._permissions.allowing(invocation.allow_rules(self.cwd)))
        return invocation

    def _choose_image_store(self) -> None:
        if not self.session.log:
            self._temporary_images.use()

    async def _preflight(self, parts: Sequence[UserPart]) -> Route:
        """Raise any error that can be found before a request, while nothing has been stored yet."""
        self._route = route = self._models.route()
        self._presence.announce()
        self._permissions.reload_deny_rules()
        self._builder.load_hooks()
        UsageTracker(self.options.get("max_cost")).require_price(route)
        check_images(parts, route)
        await request_headers(self.http, route)
        route = await self._models.probe_window(self.http, route)
        if self.session.log:
            await asyncio.to_thread(Project.of(self.cwd).save_location)
        self._runner.emit(events.TurnStarted(self.session.id, route.provider, route.model.id))
        if self.options.get("web_search") and route.web_search == "off":
            self._runner.emit(Notice(f"{route.reference} has no web search, so this turn goes without."))
        if damage := self.session.take_damage_report():
            self._runner.emit(Notice(damage))
        return route

    async def _run_subagent(
        self, prompt: str, subagent: Subagent | None, model: str, context: ToolContext
    ) -> TurnResult:
        """A subagent shares its parent's options, permissions, hooks and budget, but not its conversation."""
        child = copy.copy(self)
        child._start_conversation(Session(self.session.id, self.session.folder))
        child._parent, child._workspace.parent = self._turn, self._workspace
        child._runner.subscribe(lambda event: context.emit(events.SubagentEvent(context.call.id, event)))

        async def work() -> None:
            route = self._models.route(model)
            child._turn = turn = child._prepare_turn(route, subagent=subagent)
            turn.model.tracker.check_budget()
            await run_turn(turn, child._message([Text(prompt)]), route)

        async with aclosing(child._workspace):
            self._subagents[context.call.id] = self.redactor.redact(prompt), child
            try:
                result = await child._runner.run(work, child._end_turn)
            finally:
                self._subagents.pop(context.call.id, None)
                self.session.append(UsageRecord.of(child.session))
            context.partial_output = result.text  # Kept if an interrupt comes while the child's jobs stop.
            return result

    async def _report_result(self, error: Exception | None) -> TurnResult:
        """End the turn, and emit its result as the last event."""
        result = await self._end_turn(error)
        if cassette := self._models.cassette:
            result = replace(result, exception=await cassette.close(result.exception))
        self._runner.emit(result)
        return result

    async def _end_turn(self, error: Exception | None) -> TurnResult:
        turn, route = self._turn, self._route
        if turn:
            for hook in turn.hooks:
                try:
                    await hook.after_turn(turn)
                except Exception as hook_error:
                    error = error or hook_error
                except asyncio.CancelledError:  # From a task that the hook awaited. Later hooks still run.
                    error = error or TohError("ABORTED", "Interrupted.")
        while turn and route and route.reference in turn.model.fallbacks:
            route = turn.model.fallbacks[route.reference]
        self._turn = self._route = None
        exception = explain_and_log(error, self.redactor) if error else None
        if exception and exception.reason == "INTERNAL" and self._builder.own_hooks:
            exception.hint = "Check your hooks. `result.exception.__cause__` is the original error."
        return replace(
            turn.result() if turn else TurnResult(),
            provider=route.provider if route else None,
            model=route.model.id if route else None,
            has_schema=self._builder.schema_hook is not None,
            worktree=self._worktree.info if self._worktree else None,
            exception=exception,
        )

    # Side questions

    async def _run_aside(self, parts: Sequence[UserPart]) -> None:
        """Run a prompt that starts with `/btw`. It adds no turn, so only the user's prompt hooks run."""
        self._is_steerable = False
        if self.options.get("check") or self._builder.schema_hook:  # Neither would be enforced.
            hint = "To send it as an ordinary prompt, start it with a space."
            raise TohError("USAGE", "/btw cannot be used with a check, a schema or a review.", hint)
        route = await self._preflight(parts)
        await self._builder.connect_mcp(self._runner.emit)
        self._turn = turn = replace(self._prepare_turn(route), hooks=())
        turn.text = await self._answer_aside(turn, parts)
        self._unsent = ()

    async def _answer_aside(self, turn: TurnContext, parts: Sequence[UserPart]) -> str:
        from toh_cli.agent.aside import answer_aside

        self._choose_image_store()
        if not self._turn:
            self._builder.load_hooks()
        if hooks := self._builder.command_hooks:  # A hook may exist to keep some text from the provider.
            parts = [*parts, *await hooks.review_message(turn, self._message(parts))]
        with self._recording_cost(turn.model.tracker):
            return await answer_aside(turn, self._message(parts))

    @contextmanager
    def _recording_cost(self, tracker: UsageTracker) -> Iterator[None]:
        """Log the cost of the requests made inside the block, whose replies are not stored."""
        session = self.session
        try:
            yield
        finally:
            if session is self.session and session.context and (tracker.usage.prompt or tracker.cost):
                session.append(UsageRecord(tracker.usage, tracker.cost, tracker.is_estimate))

    # The user

    async def _approve(self, approve: Approve, request: ApprovalRequest) -> ApprovalResponse:
        answer = await self._ask_user(approve, request)
        if not isinstance(answer, ApprovalResponse):
            return ApprovalResponse(allow=answer is True)
        if not answer.cancel:
            return answer
        self._runner.cancel()
        return await asyncio.Future[ApprovalResponse]()  # The cancellation ends this wait.

    async def _ask_user(self, ask: Callable[..., object], request: object) -> Any:
        from toh_cli.tools.function import call_function

        if self._builder.command_hooks:
            self._builder.command_hooks.notify_of(request)
        try:
            return await call_function(ask, request)
        except Exception as error:
            self._runner.fail(error)
        return await asyncio.Future()  # The failure cancels this wait.

    def _message(self, parts: Sequence[UserPart]) -> UserMessage:
        """A message that is safe to store and to send: valid Unicode, with no key in it."""
        valid = (p if isinstance(p, Image) else replace(p, text=well_formed(p.text)) for p in parts)
        return self.redactor.redact_content(UserMessage(tuple(valid)))


def _approval_needed(blocked: Sequence[ApprovalRequest]) -> TohError:
    first = blocked[0]
    message = f"{plural(len(blocked), 'call')} needed approval, with no terminal to ask on"
    allow = f"--allow {shlex.quote(first.rule)}"
    hint = suggest("Allow it with {}, or choose another --mode.", allow) if first.rule else None
    if first.decision and first.decision.effect == "ask":  # No rule or mode can answer for the user.
        hint = Hint(f"Run it on a terminal, since {first.decision.why}.")
    return TohError("PERMISSION_DENIED", f"{message}: {first.tool} {one_line(first.subject, 80)}", hint)
