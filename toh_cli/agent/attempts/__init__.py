"""`--attempts`: several agents work at once on copies of the workspace, and the first to pass is applied."""

import asyncio
import itertools
import os
import re
from pathlib import Path
from typing import Any, TypeGuard, cast

from msgspec.structs import replace

from toh_cli.agent.attempts.attempt import Attempt, Copy, Finished, HookSpec, Job, Spent, run_processes
from toh_cli.agent.attempts.results import AttemptsFolder, AttemptWork, saved_since
from toh_cli.agent.denied_files import record_file
from toh_cli.agent.turn import TurnContext, overridden_methods
from toh_cli.agent.turn_builder import TurnBuilder
from toh_cli.core import events, paths
from toh_cli.core.cancellation import to_its_end
from toh_cli.core.errors import TohError, suggest
from toh_cli.core.events import Notice, discard
from toh_cli.core.git import git_folders
from toh_cli.core.messages import AssistantMessage, Note, Text, UserMessage, UserPart
from toh_cli.core.options import Options
from toh_cli.core.paths import real_path
from toh_cli.core.text import listed, one_line, plural
from toh_cli.images.store import temporary_folder
from toh_cli.providers.auth import request_headers
from toh_cli.providers.route import Route
from toh_cli.sessions.checkpoints import shown
from toh_cli.sessions.session import (
    LogEntry,
    ModelSelection,
    SessionHeader,
    SystemPrompt,
    UsageRecord,
)
from toh_cli.tools.sandbox import sandbox_status

# An attempt gets the other options from the state of the agent, or has no use for them.
_INHERITED = (
    *("fallback_model", "system", "web_search", "no_tools", "tool_set"),
    *("max_tokens", "max_steps", "max_cost", "schema"),
)
_MAX_REPORTED_LENGTH = 1500  # How much of a failed attempt's diff, and of its check's output, the model sees.


class Race:
    def __init__(self, builder: TurnBuilder, turn: TurnContext) -> None:
        self._builder = builder
        self._turn = turn
        self._attempts: list[Attempt] = []
        self._running: list[asyncio.Task[None]] = []
        self._winner: Attempt | None = None
        self._check = builder.new_check(is_required=True)
        turn.hooks = ()  # The hooks run in the attempts instead.

    async def run(self, prompt: UserMessage, route: Route) -> Route:
        """Returns the route of the attempt that was applied."""
        turn = self._turn
        for notice in self._builder.models.take_notices():
            turn.emit(notice)
        await self._require_possible()
        routes = await self._routes(route)
        self._check.require_allowed(turn)
        if record_file(turn.cwd).exists():  # An earlier turn changed a denied file; copies cannot tell.
            await self._check.begin(turn)
            await self._check.require_unchanged()
        turn.hooks = [self._check, self._builder.checkpointer]
        prompt = await self._builder.checkpointer.before_prompt(turn, prompt) or prompt
        self._builder.checkpointer.postpone(turn)  # Starting the attempts comes first.
        turn.sections = {}  # Git is asked once, which also gives every attempt the same system prompt.
        await self._builder.overview.before_prompt(turn, prompt)
        self._builder.overview.stop()
        history = await asyncio.to_thread(lambda: [*turn.session.active_entries()])
        self._folder = AttemptsFolder.create()
        try:
            log = self._folder.log
            for number, each in enumerate(routes, 1):
                job = self._job(self._folder.path / str(number), each, history, prompt)
                self._attempts.append(Attempt(number, each, job, turn, self._builder.own_hooks))
            runs = (attempt.run(self._share_cost, log) for attempt in self._attempts)
            self._running = [*map(asyncio.create_task, (run_processes(self._attempts, log), *runs))]
            await self._find_winner()
        finally:
            await to_its_end(self._end())
        if not self._winner:
            raise self._failure()
        return self._winner.route

    async def _require_possible(self) -> None:
        builder, policy = self._builder, self._turn.permissions.policy
        if not builder.check_command:
            hint = suggest("Give one with {}.", "--check COMMAND", "/check COMMAND")
            raise TohError("USAGE", "Attempts need a check, to tell which of them has succeeded.", hint)
        if builder.permissions.is_planning:
            hint = suggest("Plan first, with {}.", "no --attempts", "/attempts off")
            raise TohError("USAGE", "Attempts cannot run in plan mode.", hint)
        if builder.permissions.effective_mode != "auto":
            hint = suggest("Choose it with {}, in a project's folder.", "--mode auto", "/mode auto")
            raise TohError("USAGE", "Attempts run only in the mode auto.", hint)
        if builder.models.cassette:
            raise TohError("USAGE", "Attempts cannot be recorded or replayed.", "Leave one option out.")
        if any(real_path(paths.attempts_dir()).is_relative_to(top) for top in policy.tops):
            message = "Attempts cannot copy a workspace that holds toh's own folder."
            raise TohError("USAGE", message, "Set TOH_HOME to a folder outside it.")
        has_sandbox, why = await asyncio.to_thread(sandbox_status, policy.root)
        if not has_sandbox:
            raise TohError("USAGE", f"Attempts need the sandbox: {why}.", "Or use a check without attempts.")

    async def _routes(self, own: Route) -> list[Route]:
        """A route for each attempt. An unusable model fails now, before any request is paid for."""
        named = self._builder.options.get("attempt_model") or ()
        routes = [
            self._builder.models.route(name if "/" in name else f"{own.provider}/{name}") for name in named
        ]
        for route in routes:
            self._turn.model.tracker.require_price(route)
            await request_headers(self._builder.http, route)
        if all(route.reference != own.reference for route in routes):
            routes.append(own)
        return list(itertools.islice(itertools.cycle(routes), self._builder.attempts))

    def _job(self, folder: Path, route: Route, history: list[LogEntry], prompt: UserMessage) -> Job:
        builder, turn, policy = self._builder, self._turn, self._turn.permissions.policy
        # A worktree's `.git` is only a pointer, and the attempt must not write where that leads.
        places = {*policy.tops, *(each for top in policy.tops for each in git_folders(top) if each.is_dir())}
        outermost = sorted(place for place in places if places.isdisjoint(place.parents))
        options = cast(Options, {key: value for key, value in builder.options.items() if key in _INHERITED})
        if (schema := options.get("schema")) and not isinstance(schema, dict):
            options["schema"] = os.path.abspath(schema)
        rules = turn.permissions.rules()
        options["allow"] = [rule.text for rule in rules if rule.effect == "allow"]
        # The attempt reads the settings' rules itself, but a full path among them may have to move with it.
        denied = (rule for rule in rules if rule.effect == "deny")
        options["deny"] = [
            rule.text for rule in denied if rule.source == "flag" or re.search(":[/~]", rule.text)
        ]
        selection = ModelSelection(route.provider, route.model.id, builder.models.selection.thinking)
        folder.mkdir()
        return Job(
            checkpoints=folder / "checkpoints",
            copies=[Copy(place, folder / str(n) / place.name) for n, place in enumerate(outermost)],
            roots=policy.roots,
            options=options | {"mode": "auto", "check": builder.check_command},
            mcp=dict(builder.extra_mcp),
            session_id=turn.session.id,
            entries=[*(entry for entry in history if not isinstance(entry, SessionHeader)), selection],
            prompt=[_escape_command(part) for part in prompt.content],
            overview=turn.sections,
            images=temporary_folder(),
            hooks=[HookSpec(overridden_methods(hook), hook.runs_in_subagents) for hook in builder.own_hooks],
            tools=[tool.spec() for tool in builder.own_tools],
        )

    def _share_cost(self, spender: Attempt, spent: Spent) -> None:
        self._turn.model.tracker.add(spent.usage, spent.cost)
        for attempt in self._attempts:
            if attempt is not spender:
                attempt.send(spent)

    async def _find_winner(self) -> None:
        waiting = list(self._attempts)
        while waiting:
            watched: list[asyncio.Future[Any]] = [task for task in self._running if not task.done()]
            watched += (attempt.finished for attempt in waiting)
            await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
            for task in filter(asyncio.Task.done, self._running):
                task.result()
            for attempt in [each for each in waiting if each.finished.done()]:
                waiting.remove(attempt)
                if not (finished := attempt.finished.result()).has_passed:
                    attempt.update("failed", error=finished.error.message if finished.error else "")
                elif await self._apply(attempt):
                    return
        for attempt in self._attempts:
            if attempt.finished.result().is_inconclusive and await self._apply(attempt):
                return
        await asyncio.gather(*self._running)  # One of the program's hooks may have raised.
        if any(attempt.finished.result().is_overlaid for attempt in self._attempts):
            await self._report_user_saves()

    async def _report_user_saves(self) -> None:
        """Name the files saved meanwhile. They showed through the overlays, and may have failed the check."""
        turn = self._turn
        paths = (
            path for top in turn.permissions.policy.tops for path in turn.workspace.tree(top).paths(f"{top}/")
        )
        if saved := await asyncio.to_thread(list[str], saved_since(self._folder.made, paths)):
            names = one_line(listed([turn.workspace.label(Path(path)) for path in saved]), 300)
            turn.emit(Notice(f"The attempts could see what changed in the workspace meanwhile: {names}."))

    async def _apply(self, attempt: Attempt) -> bool:
        """Apply an attempt, and keep it only if the check passes again in the real workspace.

        The user may have saved files since, and the attempt may have relied on what is not applied.
        """
        turn, check = self._turn, self._check
        attempt.update("applying")
        await check.begin(turn)
        work = await asyncio.to_thread(AttemptWork, turn.cwd, attempt.job, attempt.finished.result().raced)
        try:
            if problem := await self._write(attempt, work):
                attempt.update("failed", error=problem)
            elif await check.run(turn, discard):
                attempt.update("failed", error="The check failed once it was applied.", failure=check.printed)
            else:
                self._folder.keep()
                self._winner = attempt
                attempt.update("applied", error="", failure="")
        except TohError as error:
            attempt.update("failed", error=error.message)
        finally:
            if not self._winner and (left := await self._take_back(work)):
                turn.emit(Notice(f"The attempt could not be taken back from {', '.join(left)}."))
        return self._winner is not None

    async def _write(self, attempt: Attempt, work: AttemptWork) -> str:
        """Write an attempt's changes to the workspace. Returns why that failed, or empty on success."""

        async def apply(turn: TurnContext) -> dict[str, str]:
            return await to_its_end(asyncio.to_thread(self._folder.apply, work))

        label = f"attempt {attempt.result.n}"
        if conflicts := await self._builder.checkpointer.run_attributed(label, apply, self._turn):
            reasons = ", ".join(f"{path} ({why})" for path, why in conflicts.items())
            return f"It is in conflict with the workspace: {one_line(reasons, 300)}."
        await asyncio.to_thread(self._folder.backdate_outputs)
        if left := ", ".join(sorted(map(shown, work.left_out))):
            attempt.events.append(Notice(f"The attempt's changes to {one_line(left, 300)} were not applied."))
        return ""

    async def _take_back(self, work: AttemptWork) -> list[str]:
        """Revert an applied attempt. Returns the paths that could not be reverted."""

        async def take_back(turn: TurnContext) -> list[str]:
            if so_far := await self._builder.checkpointer.so_far(turn):
                await asyncio.to_thread(work.remove_check_output, so_far)
            return await asyncio.to_thread(self._folder.take_back)

        return await to_its_end(self._builder.checkpointer.run_attributed("take back", take_back, self._turn))

    async def _end(self) -> None:
        turn, winner, attempts = self._turn, self._winner, self._attempts
        try:
            if winner:  # Before the wait for the others, in which toh could be killed.
                self._continue_from(winner.finished.result())
        finally:
            for attempt in attempts:
                attempt.stop()
            await asyncio.gather(*self._running, return_exceptions=True)
            await asyncio.to_thread(self._folder.remove)
        for attempt in attempts:
            if not attempt.result.has_ended:
                attempt.update("stopped")
        if not winner:
            self._store_failures()
        spent = (each.spent for each in attempts if each is not winner and each.spent.usage.prompt)
        turn.store(*(UsageRecord(each.usage, each.cost, each.is_estimate) for each in spent))
        turn.model.tracker.is_estimate = any(each.spent.is_estimate for each in attempts)
        turn.attempts = [attempt.result for attempt in attempts]
        self._check.runs = sum(each.result.check_runs for each in ([winner] if winner else attempts))
        for attempt in attempts:  # Also emit the losers' step usage, so that it adds up to the turn's.
            for event in attempt.events:
                if attempt is winner or isinstance(event, events.StepFinished):
                    turn.emit(event)

    def _continue_from(self, winner: Finished) -> None:
        turn, result = self._turn, winner.result
        turn.text, turn.data = result.text, result.data
        turn.steps, turn.tool_calls = result.steps, result.tool_calls
        turn.last_reply = [each for each in winner.entries if isinstance(each, AssistantMessage)][-1]
        # A first system prompt that names the copy's path is written anew in the next turn.
        is_kept = winner.is_mounted or turn.session.system_prompt
        self._store([each for each in winner.entries if is_kept or not isinstance(each, SystemPrompt)])

    def _store_failures(self) -> None:
        """Log the failures with an attempt's copy of the prompt. There is none if the prompt was refused."""
        ended = (attempt.finished.result() for attempt in self._attempts if attempt.finished.done())
        if prompt := next((entry for each in ended for entry in each.entries if _is_prompt(entry)), None):
            reports = ["This was tried on copies of the workspace. Nothing of it was applied."]
            reports += (each.result.report(_MAX_REPORTED_LENGTH) for each in self._attempts)
            self._store([replace(prompt, content=(*prompt.content, Note("\n\n".join(reports))))])

    def _store(self, entries: list[LogEntry]) -> None:
        """Log an attempt's entries as this turn's. The session keeps its own model selection."""
        turn = self._turn
        own = (replace(entry, turn=turn.id) if _is_prompt(entry) else entry for entry in entries)
        turn.store(*own, self._builder.models.selection)
        turn.is_prompt_stored = True

    def _failure(self) -> TohError:
        """The turn's error. A spent budget, or a fault that kept all attempts from the check, comes first."""
        ended = [attempt.finished.result() for attempt in self._attempts]
        errors = [each.error for each in ended if each.error and not each.has_passed]
        reasons = {error.reason for error in errors}
        if "MAX_COST" in reasons:
            self._turn.model.tracker.check_budget()
        if len(errors) == len(ended) and "CHECK_FAILED" not in reasons:
            return TohError(*errors[0])
        where = "" if len(errors) == len(ended) else " in the workspace"
        message = f"None of {plural(len(ended), 'attempt')} passed the check{where}, so none was applied."
        return TohError("CHECK_FAILED", message, "Say more about the task, or try another model.")


def _is_prompt(entry: LogEntry) -> TypeGuard[UserMessage]:
    return isinstance(entry, UserMessage) and bool(entry.turn)


def _escape_command(part: UserPart) -> UserPart:
    """Add a space before a leading `/`, so that an attempt does not expand the prompt a second time."""
    return Text(f" {part.text}") if isinstance(part, Text) and part.text.startswith("/") else part
