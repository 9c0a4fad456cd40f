"""The parent process's handle on one attempt, and the messages that the two exchange over a socket."""

import asyncio
import os
import pickle
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from toh_cli.agent.model import UsageTracker
from toh_cli.agent.turn import Hooks, TurnContext
from toh_cli.config.settings import McpSettings
from toh_cli.core import events
from toh_cli.core.errors import Hint, Reason, TohError, ToolDenied, ToolError, explain
from toh_cli.core.events import AttemptResult, AttemptStatus, AttemptUpdated, Event, TurnResult
from toh_cli.core.messages import ToolCall, ToolSpec, Usage, UserPart
from toh_cli.core.options import Options
from toh_cli.core.paths import relocated
from toh_cli.core.storage import acquire_lock
from toh_cli.core.text import one_line
from toh_cli.providers.route import Route
from toh_cli.sessions.session import LogEntry, Session
from toh_cli.tools.workspace import Workspace

SIZE_BYTES = 8
STOP_SECONDS = 5  # How long an attempt has to stop before it is killed.

# Takes the parent's `sys.path`, to import the same toh. As in `__main__`, httpx must not load its CLI.
_PROGRAM = """
import gc, sys
gc.set_threshold(50_000)
sys.path[:], sys.modules["httpx._main"] = sys.argv[2:], None
from toh_cli.agent.attempts import worker
worker.main([*map(int, sys.argv[1].split())])
"""


class Copy(NamedTuple):
    original: Path
    folder: Path


class HookSpec(NamedTuple):
    methods: list[str]  # The methods that the hook overrides.
    runs_in_subagents: bool


class RouteName(NamedTuple):
    """Stands for a route among a hook's arguments."""

    reference: str


class Job(Struct, kw_only=True):
    """The first message to an attempt. The end of the stream tells it to stop."""

    checkpoints: Path  # The attempt's own store, apart from the workspace's.
    copies: list[Copy]
    roots: list[Path]  # The working folder, then the added ones.
    options: Options
    mcp: dict[str, McpSettings]
    session_id: str
    entries: list[LogEntry]  # The session so far.
    prompt: Sequence[UserPart]
    overview: dict[str, str]  # Sections of the system prompt that are the same for all.
    images: Path | None  # The temporary image folder, if the session is not stored.
    hooks: list[HookSpec]
    tools: list[ToolSpec]


class Spent(Struct):
    """The cost of one request. An attempt reports its own, and is told of the other attempts'."""

    usage: Usage
    cost: float | None


class Callback(Struct):
    """Asks for one of the program's hooks or tools to be run."""

    id: int
    hook: int | None  # None for a tool.
    method: str
    arguments: tuple[Any, ...]
    entries: list[LogEntry]  # What the attempt has added to the session.
    fields: dict[str, Any]  # The current values of some of the attempt's `TurnContext` fields.
    is_subagent: bool


class Reply(Struct):
    id: int
    value: Any  # The return value, or a `ToolError` to raise.


class Error(NamedTuple):
    """The arguments of a `TohError`, which cannot be pickled."""

    reason: Reason
    message: str
    hint: Hint

    @classmethod
    def of(cls, error: TohError) -> "Error":
        return cls(error.reason, error.message, error.hint)


class Finished(Struct):
    """An attempt's last message."""

    result: TurnResult
    error: Error | None
    entries: list[LogEntry] = []
    is_mounted: bool = True
    is_overlaid: bool = False
    raced: list[bytes] = []  # Paths that a command changed after the user had saved the real file.

    @property
    def has_passed(self) -> bool:
        """Whether the check passed. A call that was blocked for want of approval does not void the pass."""
        is_complete = not self.error or self.error.reason == "PERMISSION_DENIED"
        return is_complete and bool(self.result.check and self.result.check.ok)

    @property
    def is_inconclusive(self) -> bool:
        """Whether the check failed in an unmounted copy, where it may have tested the original files."""
        has_failed = self.error is not None and self.error.reason == "CHECK_FAILED"
        return has_failed and not self.is_mounted and bool(self.result.changes)


def encode(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(SIZE_BYTES) + data


async def run_processes(attempts: Sequence["Attempt"], log: Path) -> None:
    """Returns once all have ended. Imports are most of a start, so one program does them and then forks."""
    can_fork = sys.platform == "linux"  # On macOS a forked process may crash.
    groups = [attempts] if can_fork else [[each] for each in attempts]
    processes = []
    with ExitStack() as cleanup:
        for attempt in attempts:
            cleanup.enter_context(attempt.child_socket)
        errors = cleanup.enter_context(log.open("ab"))
        acquire_lock(errors.fileno(), 0)  # The children inherit it, and so show that they still run.
        for group in groups:
            sockets = [attempt.child_socket.fileno() for attempt in group]
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-c", _PROGRAM, " ".join(map(str, sockets))),
                *map(os.path.abspath, sys.path),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=errors,
                stderr=errors,
                pass_fds=sockets,
                env=_environment(),
                start_new_session=True,  # Ctrl+C goes to the parent, which stops them cleanly.
            )
            processes.append(process)
    for process in processes:
        await process.wait()


class Attempt:
    def __init__(
        self, number: int, route: Route, job: Job, turn: TurnContext, hooks: Sequence[Hooks]
    ) -> None:
        """`hooks` are those that the Python program gave to `Agent`. They run in this process."""
        self.route = route
        self.job = job
        self.result = AttemptResult(number, route.reference)
        self.events: list[Event] = []
        self.finished = asyncio.Future[Finished]()
        self.spent = UsageTracker()
        self._socket, self.child_socket = socket.socketpair()
        self._turn = turn
        self._hooks = hooks
        self._workspace = Workspace(Path(relocated(str(turn.cwd), job.copies)), turn.redactor)
        self._writer: asyncio.StreamWriter | None = None
        self._is_stopping = False

    async def run(self, on_spent: Callable[["Attempt", Spent], None], log: Path) -> None:
        """Returns once its process has hung up. Raises what one of the program's hooks has raised."""
        self.update("running")
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        try:
            self._writer.write(encode(self.job))
            if self._is_stopping:
                self._writer.write_eof()
            await self._follow(reader, on_spent)
        finally:
            self._is_stopping = True
            self._writer.close()
            await self._workspace.aclose()
        if not self.finished.done():
            said = one_line(log.read_text(errors="replace")[-200:], 200)
            message = f"Its process ended without a result. {said}".strip()
            self.finished.set_result(Finished(TurnResult(), Error("INTERNAL", message, Hint("Try again."))))

    def send(self, message: object) -> None:
        if self._writer and not (self._is_stopping or self._writer.is_closing()):
            self._writer.write(encode(message))

    def stop(self) -> None:
        if self._writer and not self._is_stopping:
            with suppress(OSError):
                self._writer.write_eof()
        self._is_stopping = True

    def update(self, status: AttemptStatus, call: ToolCall | None = None, **fields: Any) -> None:
        spent = {"usage": self.spent.usage, "cost_usd": self.spent.cost}
        self.result = self._turn.redactor.redact_content(
            replace(self.result, status=status, **spent | fields)
        )
        self._turn.emit(AttemptUpdated(self.result, call))

    async def _follow(
        self, reader: asyncio.StreamReader, on_spent: Callable[["Attempt", Spent], None]
    ) -> None:
        answering: set[asyncio.Task[None]] = set()
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    size = int.from_bytes(await reader.readexactly(SIZE_BYTES))
                    match message := pickle.loads(await reader.readexactly(size)):
                        case Spent():
                            self.spent.add(message.usage, message.cost)
                            on_spent(self, message)
                        case Callback():
                            answering.add(asyncio.create_task(self._answer(message)))
                        case Finished(result):
                            diffs = {change.path: change.diff for change in result.changes}
                            self.result = replace(self.result, diffs=diffs)
                            self.spent.is_estimate = result.cost_is_estimate
                            self.finished.set_result(message)
                        case _:
                            self._take_event(message)
        finally:
            for task in answering:
                task.cancel()
        for task in answering:
            with suppress(asyncio.CancelledError):
                await task

    def _take_event(self, event: Event) -> None:
        match event:
            case events.StepStarted(n):
                self.update("running", steps=n)
            case events.CheckStarted():
                self.update("checking", check_runs=self.result.check_runs + 1)
            case events.CheckFinished(result, ok=ok):
                self.result = replace(self.result, failure="" if ok else result.shown)
            case events.ToolCallStarted(call):
                self.update("running", call)
        self.events.append(event)

    async def _answer(self, callback: Callback) -> None:
        """An exception in a hook ends the turn, as it does without attempts."""
        try:
            value = await self._call(callback)
        except Exception as error:
            if not (callback.method == "before_change" or isinstance(error, ToolError)):
                self.stop()
                raise
            value = error if type(error) in (ToolError, ToolDenied) else ToolError(explain(error).message)
        self.send(Reply(callback.id, value))

    async def _call(self, callback: Callback) -> object:
        """A hook or a tool gets a turn whose `cwd` is the attempt's copy."""
        session = Session(self.job.session_id, self._turn.cwd)
        session.append(*self.job.entries, *callback.entries)
        turn = replace(self._turn, session=session, workspace=self._workspace, hooks=(), **callback.fields)
        turn.id, turn.parent = f"{turn.id}-{self.result.n}", self._turn if callback.is_subagent else None
        if callback.hook is None:
            return await turn.tools.run(turn.tool_context(*callback.arguments))
        method = getattr(self._hooks[callback.hook], callback.method)
        return await method(turn, *map(self._as_argument, callback.arguments))

    def _as_argument(self, sent: object) -> object:
        if isinstance(sent, RouteName):
            return self._turn.model.resolver.route(sent.reference)
        return Path(relocated(str(sent), self.job.copies)) if isinstance(sent, Path) else sent


def _environment() -> dict[str, str]:
    """The environment with TOH_HOME made absolute, since an attempt changes its working folder."""
    home = os.environ.get("TOH_HOME")
    return os.environ | ({"TOH_HOME": os.path.abspath(os.path.expanduser(home))} if home else {})
