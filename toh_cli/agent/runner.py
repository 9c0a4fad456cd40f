"""One piece of work at a time: the busy lock, cancellation, the queues, and the event channel."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from toh_cli.core.errors import TohError
from toh_cli.core.events import Emit, Event, Notice, WebSearched
from toh_cli.core.messages import UserMessage
from toh_cli.core.secrets import Redactor

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, object]]
Finish = Callable[[Exception | None], Awaitable[T]]


class Queued(NamedTuple):
    label: str  # What the user typed, to show and to hand back.
    is_steering: bool


class Runner:
    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._listeners: list[Emit] = []
        self._lock = asyncio.Lock()
        self._task: asyncio.Task[object] | None = None
        self._callback_error: Exception | None = None
        self._steering: deque[tuple[str, UserMessage]] = deque()
        self._follow_ups: deque[tuple[str, Work]] = deque()
        self._follow_up_task: asyncio.Task[None] | None = None
        self._side_tasks: set[asyncio.Task[Any]] = set()
        self._is_closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: int | None = None  # The id of the event loop's thread.

    async def run(self, work: Work, finish: Finish[T], listener: Emit | None = None) -> T:
        """Run `work` after any earlier work. `finish` then gets its error, and is never cancelled."""
        loop = asyncio.get_running_loop()
        if self._loop not in (None, loop):  # Connections and jobs are bound to the first loop.
            raise RuntimeError("An agent stays on the event loop of its first turn. Resume it in a new one.")
        self._loop, self._thread = loop, threading.get_ident()
        async with self._lock:
            if self._is_closed:
                raise RuntimeError("The agent is closed.")
            unsubscribe = self.subscribe(listener) if listener else None
            self._task = asyncio.Task(work())  # Never eager: work must not start before `_task` is set.
            finishing = asyncio.create_task(self._finish(self._task, finish))
            try:
                return await asyncio.shield(finishing)
            except asyncio.CancelledError:
                self.cancel()
                while not finishing.done():  # Ignore further cancels, or the next turn would overlap.
                    with suppress(asyncio.CancelledError):
                        await asyncio.wait([finishing])
                raise
            finally:
                if unsubscribe:
                    unsubscribe()

    async def run_beside(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run `work` concurrently with any turn. `aclose` cancels it, lest its cost reopen the log."""
        if not self._is_closed:
            self._side_tasks.add(task := asyncio.create_task(work()))
            task.add_done_callback(self._side_tasks.discard)
            try:
                return await task
            except asyncio.CancelledError:
                if (caller := asyncio.current_task()) and caller.cancelling():
                    raise
        raise TohError("ABORTED", "The agent was closed.")

    @property
    def is_running(self) -> bool:
        return self._lock.locked()

    @property
    def is_busy(self) -> bool:
        return self.is_running or self._follow_up_task is not None

    def cancel(self) -> None:
        if task := self._task:
            self._task = None  # A second cancellation would interrupt the clean-up.
            if threading.get_ident() == self._thread:
                task.cancel()
            else:
                task.get_loop().call_soon_threadsafe(task.cancel)

    def fail(self, error: Exception) -> None:
        """Cancel the work and report `error`, which a running tool would otherwise catch as its own."""
        if self._task:
            self._callback_error = error
        self.cancel()

    def subscribe(self, listener: Emit) -> Callable[[], None]:
        def unsubscribe() -> None:
            self._listeners = [other for other in self._listeners if other is not listener]

        self._listeners = [*self._listeners, listener]  # A new list, since `emit` may be reading the old one.
        return unsubscribe

    def emit(self, event: Event) -> None:
        if isinstance(event, (Notice, WebSearched)):  # The text of other events is masked at its source.
            event = self._redactor.redact_content(event)
        for listener in self._listeners:
            try:
                listener(event)
            except Exception as error:
                self.fail(error)

    def steer(self, label: str, message: UserMessage) -> None:
        self._steering.append((label, message))

    def take_steering(self) -> list[UserMessage]:
        messages = [message for _, message in self._steering]
        self._steering.clear()
        return messages

    def follow_up(self, label: str, work: Work) -> None:
        self._follow_ups.append((label, work))
        self._follow_up_task = self._follow_up_task or asyncio.Task(self._run_follow_ups())

    @property
    def queued(self) -> list[Queued]:
        steering = (Queued(label, True) for label, _ in self._steering)
        return [*steering, *(Queued(label, False) for label, _ in self._follow_ups if label)]

    def clear_queue(self) -> list[str]:
        labels = [item.label for item in self.queued]
        self._steering.clear()
        self._follow_ups.clear()
        return labels

    async def wait_until_idle(self) -> None:
        while self.is_busy:
            if self._follow_up_task:
                await asyncio.shield(self._follow_up_task)
            async with self._lock:
                pass

    async def aclose(self) -> None:
        self._is_closed = True
        self.clear_queue()
        self.cancel()
        if tasks := [task for task in (self._follow_up_task, *self._side_tasks) if task and task.cancel()]:
            await asyncio.wait(tasks)
        self._follow_up_task = None  # A task that is cancelled before it starts does not reset this.
        async with self._lock:
            pass

    async def run_last(self, work: Work) -> None:
        """Run clean-up work after `aclose`. `cancel` interrupts it, as it does a turn."""
        self._task = asyncio.Task(work())
        with suppress(asyncio.CancelledError):
            await self._task
        self._task = None

    async def _finish(self, task: asyncio.Task[object], finish: Finish[T]) -> T:
        error: Exception | None = None
        try:
            await task
        except asyncio.CancelledError:
            error = TohError("ABORTED", "Interrupted.")
        except Exception as failure:
            error = failure
        error, self._callback_error, self._task = self._callback_error or error, None, None
        return await finish(error)

    async def _run_follow_ups(self) -> None:
        try:
            while self._follow_ups:
                async with self._lock:  # Until the running turn ends, the next one stays in the queue.
                    if not self._follow_ups:
                        return
                _, work = self._follow_ups.popleft()
                await work()
        except Exception:
            self._follow_up_task = asyncio.Task(self._run_follow_ups())  # The rest still run.
            raise
        finally:
            if self._follow_up_task is asyncio.current_task():
                self._follow_up_task = None
