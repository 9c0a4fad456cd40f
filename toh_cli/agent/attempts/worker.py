"""An attempt's process: an ordinary agent on a copy of the workspace, which reports to its parent."""

import asyncio
import itertools
import os
import pickle
import signal
import socket
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from msgspec.structs import replace

from toh_cli.agent.agent import Agent
from toh_cli.agent.attempts import copies
from toh_cli.agent.attempts.attempt import (
    SIZE_BYTES,
    STOP_SECONDS,
    Callback,
    Error,
    Finished,
    HookSpec,
    Job,
    Reply,
    RouteName,
    Spent,
    encode,
)
from toh_cli.agent.checkpointer import Checkpointer
from toh_cli.agent.model import UsageTracker
from toh_cli.agent.turn import Hooks, TurnContext
from toh_cli.core import events, project
from toh_cli.core.errors import ToolError, explain
from toh_cli.core.events import Event, TurnResult
from toh_cli.core.messages import Json, ToolResult, ToolSpec, Usage
from toh_cli.core.paths import relocated
from toh_cli.images.store import TemporaryImages
from toh_cli.providers.route import Route
from toh_cli.sessions import checkpoints
from toh_cli.sessions.session import LogEntry, Session
from toh_cli.tools.tool import Tool, ToolContext

_UNREPORTED = (events.ToolCallDelta, events.ToolCallProgress, events.SubagentEvent, events.TurnStarted)
_TURN_FIELDS = ("steps", "last_reply", "text", "tool_calls")  # The fields that a hook may read.


def main(sockets: list[int]) -> None:
    """Run an attempt for each socket, forking if there are several."""
    if len(sockets) == 1:
        _run_attempt(sockets[0])
    # Import these once before the fork, or each attempt would on demand.
    import toh_cli.agent.attempts.results
    import toh_cli.sessions.checkpoints.history
    import toh_cli.tools.masking
    import toh_cli.tools.permissions.commands
    import toh_cli.tools.sandbox.confinement  # noqa: F401

    children = []
    while sockets:
        own = sockets.pop()
        if not (child := os.fork()):
            for other in sockets:
                os.close(other)
            _run_attempt(own)
        children.append(child)
        os.close(own)
    for child in children:
        os.waitpid(child, 0)
    os._exit(0)  # Skips the slow freeing of every object at shutdown.


def _run_attempt(descriptor: int) -> NoReturn:
    channel = _Channel(descriptor)
    job: Job = channel.receive()
    is_mounted, underlays = copies.enter_mount_namespace(), []
    loop = asyncio.new_event_loop()
    threading.Thread(target=channel.listen, args=[loop], daemon=True).start()
    try:
        if is_mounted:
            # The program's own tools and hooks run outside this process, where no overlay can be seen.
            underlays = copies.mount_copies(job.copies, may_overlay=not (job.hooks or job.tools))
        else:
            copies.make_separate_copies(job.copies)
            _move_job(job)
        os.chdir(job.roots[0])
        checkpoints.private_stores = job.checkpoints
        loop.run_until_complete(_AttemptAgent(job, channel, underlays, is_mounted=is_mounted).work())
    except Exception as error:
        channel.send(Finished(TurnResult(), Error.of(explain(error))))
    os._exit(0)  # The listening thread holds the socket.


def _move_job(job: Job) -> None:
    """Rewrite the job's paths for copies that are not mounted, and deny edits to the originals."""

    def moved(rule: str) -> str:
        return relocated(rule.replace(":~/", f":{Path.home()}/", 1), job.copies)

    options, deny = job.options, job.options.get("deny") or ()
    options["allow"] = [*map(moved, options.get("allow") or ())]
    options["deny"] = [*map(moved, deny), *(f"edit:{copy.original}" for copy in job.copies)]
    options["check"] = relocated(options.get("check") or "", job.copies)
    job.roots = [Path(relocated(str(root), job.copies)) for root in job.roots]
    project.originals.update({copy.folder: copy.original for copy in job.copies})


class _Channel:
    """The socket to the parent."""

    def __init__(self, descriptor: int) -> None:
        self.has_ended = False
        self.is_in_use = False  # Whether an agent is running, and so needs time to stop cleanly.
        self.inbox = asyncio.Queue[object]()
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._stream = self._socket.makefile("rb")

    def send(self, message: object) -> None:
        with suppress(ConnectionError):
            self._socket.sendall(encode(message))

    def receive(self) -> Any:
        """None once toh has closed the stream, or has been killed."""
        with suppress(ConnectionError, EOFError, pickle.UnpicklingError):
            return pickle.loads(self._stream.read(int.from_bytes(self._stream.read(SIZE_BYTES))))
        return None

    def listen(self, loop: asyncio.AbstractEventLoop) -> None:
        """Forward messages to `inbox`. It runs in a thread, so that a stop is noticed during the copying."""
        while not self.has_ended:
            message = self.receive()
            self.has_ended = message is None
            loop.call_soon_threadsafe(self.inbox.put_nowait, message)
        if not self.is_in_use:
            os._exit(0)
        signal.alarm(STOP_SECONDS)


class _SharedTracker(UsageTracker):
    """Counts what all the attempts spend, since the budget is for the whole."""

    def __init__(self, budget: float | None, channel: _Channel) -> None:
        super().__init__(budget)
        self._channel = channel

    def add(self, usage: Usage, cost: float | None) -> None:
        super().add(usage, cost)
        self._channel.send(Spent(usage, cost))


class _SaveWatcher(Hooks):
    """Finds the files that a command changed after the user had saved them beneath the overlay.

    The command may have worked from the version before that save, so no merge can be trusted to keep it.
    A file tool reads what it replaces, and after any first change the overlay hides the real file.
    """

    def __init__(self, checkpointer: Checkpointer, underlays: list[copies.Underlay]) -> None:
        self.is_raced: dict[bytes, bool] = {}  # Has a key for every changed path.
        self._checkpointer = checkpointer
        self._underlays = underlays

    async def after_step(self, turn: TurnContext) -> None:
        checkpoint = await self._checkpointer.so_far(turn)
        for call in checkpoint.calls if checkpoint else ():
            for name in {change.path for change in call.changes} - self.is_raced.keys():
                is_saved = any(each.has_changed(turn.cwd / os.fsdecode(name)) for each in self._underlays)
                self.is_raced[name] = is_saved and not call.names_its_file

    after_turn = after_step


class _AttemptAgent(Agent):
    def __init__(
        self, job: Job, channel: _Channel, underlays: list[copies.Underlay], *, is_mounted: bool
    ) -> None:
        session = Session(job.session_id, job.roots[0])
        session.append(*job.entries)
        super().__init__(
            tools=[_RemoteTool(spec, self._call_tool) for spec in job.tools],
            hooks=[self._remote_hook(number, spec) for number, spec in enumerate(job.hooks)],
            mcp=job.mcp,
            session=session,
            **job.options | {"cwd": job.roots[0]},
        )
        self._job, self._channel, self._is_mounted = job, channel, is_mounted
        self._inherited = len([*session.active_entries()])
        self._tracker = _SharedTracker(job.options.get("max_cost"), channel)
        self._saves = _SaveWatcher(self._builder.checkpointer, underlays) if underlays else None
        self._call_ids = itertools.count()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._stop_reporting = self.subscribe(self._report)
        policy = self._permissions.policy
        policy.roots += job.roots[1:]
        if not is_mounted:  # The copies are in toh's data folder, which is otherwise secret.
            policy.readable += tuple(copy.folder for copy in job.copies)

    async def work(self) -> None:
        job = self._job
        if job.images:
            TemporaryImages(job.images).use()
        self.take_notices()  # The parent has shown the same.
        async with self:
            self._channel.is_in_use, self._listening = True, asyncio.create_task(self._listen())
            result = await (self.run(job.prompt) if job.prompt else self.retry())
            redact = self._workspace.result_redactor.redact
            changes = tuple(replace(change, diff=redact(change.diff)) for change in result.changes)
            error = Error.of(result.exception) if result.exception else None
            result = replace(result, changes=changes, exception=None)
            raced = (
                [path for path, is_raced in self._saves.is_raced.items() if is_raced] if self._saves else []
            )
            entries = self._new_entries()
            self._channel.send(Finished(result, error, entries, self._is_mounted, bool(self._saves), raced))

    def _prepare_turn(self, *args: Any, **kwargs: Any) -> TurnContext:
        turn = super()._prepare_turn(*args, **kwargs)
        if not turn.parent:
            self._builder.overview.stop()
            turn.model = replace(turn.model, tracker=self._tracker)
            turn.sections = turn.sections | self._job.overview
            if self._saves:  # Just before the checkpointer, which closes its record in `after_turn`.
                turn.hooks = [*turn.hooks[:-1], self._saves, turn.hooks[-1]]
        return turn

    def _choose_image_store(self) -> None:
        """Keep the parent session's image store, which `work` has selected."""

    async def _report_result(self, error: Exception | None) -> TurnResult:
        self._stop_reporting()  # What follows is about this process's own checkpoint.
        return await super()._report_result(error)

    def _report(self, event: Event) -> None:
        if not isinstance(event, _UNREPORTED):
            self._channel.send(event)

    async def _listen(self) -> None:
        while (message := await self._channel.inbox.get()) is not None:
            match message:
                case Spent(usage, cost):
                    UsageTracker.add(self._tracker, usage, cost)
                case Reply(id, value) if not (waiting := self._replies.pop(id)).done():
                    waiting.set_result(value)
        self.cancel()
        for waiting in self._replies.values():
            if not waiting.done():
                waiting.set_result(None)

    def _new_entries(self) -> list[LogEntry]:
        return [*self.session.active_entries()][self._inherited :]

    def _remote_hook(self, number: int, spec: HookSpec) -> Hooks:
        hook = Hooks()
        hook.runs_in_subagents = spec.runs_in_subagents
        for method in spec.methods:
            setattr(hook, method, partial(self._call_back, number, method))
        return hook

    async def _call_tool(self, context: ToolContext) -> ToolResult:
        assert self._turn
        await context.before_change()
        result = await self._call_back(None, "run", self._turn, context.call)
        return result or context.result("The attempt was stopped.", status="error")

    async def _call_back(self, hook: int | None, method: str, turn: TurnContext, *arguments: Any) -> Any:
        if self._channel.has_ended:
            return None
        id, fields = next(self._call_ids), {name: getattr(turn, name) for name in _TURN_FIELDS}
        arguments = tuple(
            RouteName(each.reference) if isinstance(each, Route) else each for each in arguments
        )
        self._replies[id] = waiting = asyncio.Future[Any]()
        self._channel.send(
            Callback(id, hook, method, arguments, self._new_entries(), fields, bool(turn.parent))
        )
        if isinstance(value := await waiting, ToolError):
            raise value
        return value


class _RemoteTool(Tool[Json]):
    arguments = Json
    changes_files = True

    def __init__(self, spec: ToolSpec, call: Callable[[ToolContext], Awaitable[ToolResult]]) -> None:
        self.name, self.description, self._spec, self._call = spec.name, spec.description, spec, call

    def spec(self) -> ToolSpec:
        return self._spec

    async def run(self, arguments: Json, context: ToolContext) -> ToolResult:
        return await self._call(context)
