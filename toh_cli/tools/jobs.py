"""Background jobs: what each has printed, how it ended, and what becomes of it when toh exits."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import NamedTuple

from toh_cli.core.errors import ToolError
from toh_cli.core.text import exact_start
from toh_cli.tools.output import Capture, Redacts, WholeLines, clean
from toh_cli.tools.process import GRACE, Process

_GROUP_POLL = 0.5
_PROMPT_POLL = 0.05
_PROMPT_SECONDS = 0.3  # A job that is silent this long in the middle of a line is waiting for input.
_MAX_LINE_BYTES = 4 * 2**20
_SHOWN_BYTES = 16_000  # How much of the output's end the user can see.


class JobInfo(NamedTuple):
    id: int
    command: str
    is_running: bool
    state: str  # Such as "is running" or "ended with exit code 1".


class Job:
    """A process group, followed until its last member ends."""

    def __init__(self, number: int, command: str, process: Process) -> None:
        self.number = number
        self.command = command
        self.process = process
        self.typed = ""  # All the input that it has been sent.
        self.is_end_known = False  # Whether the model has been told that the job ended.
        self._lines = WholeLines(_MAX_LINE_BYTES)
        self._unread = Capture()  # The output that the model has not read yet.
        self._shown = Capture(_SHOWN_BYTES, max_bytes=0)
        self._printed_at = math.inf  # When the job last printed; infinite if not since the last input.
        self._stopped = False
        process.on_output = self.add_output
        self._following = asyncio.create_task(self._follow())

    def __str__(self) -> str:
        return f"job {self.number} ({exact_start(self.command, 80)})"

    @property
    def is_running(self) -> bool:
        return not self._following.done()

    @property
    def exit_code(self) -> int | None:
        return None if self.is_running or self._stopped else self.process.exit_code

    @property
    def state(self) -> str:
        if self._stopped:
            return "was stopped"
        return "is running" if self.exit_code is None else f"ended with exit code {self.exit_code}"

    @property
    def has_unread_output(self) -> bool:
        return bool(self._unread.size or self._lines.pending)

    @property
    def can_detach(self) -> bool:
        """A command that began in the foreground is tied to toh for as long as its shell runs."""
        return self.process.launch.outlives_toh or self.process.exit_code is not None

    async def wait(self, seconds: float) -> None:
        await asyncio.wait([self._following], timeout=seconds)

    async def wait_for_prompt(self, seconds: float) -> None:
        """As `wait`, but a new prompt ends it too."""
        deadline = time.monotonic() + seconds
        while self.is_running and (now := time.monotonic()) < deadline:
            if self._lines.pending and self._printed_at < now - _PROMPT_SECONDS:
                return
            await self.wait(_PROMPT_POLL)

    async def type(self, text: str) -> None:
        self.typed, self._printed_at = self.typed + text, math.inf
        await self.process.type(text.replace("\n", "\r").encode())  # What the Enter key sends.

    async def stop(self, grace: float = GRACE) -> None:
        if self.is_running:
            self._stopped = True
            await self.process.end(grace)
            self._following.cancel()
            await self.wait(grace)

    async def detach(self, log: Path) -> None:
        """Let it run on after toh, with what it prints from now on in `log`."""
        self._following.cancel()
        await self.wait(GRACE)
        self.process.detach(log)

    def take_output(self) -> Capture:
        """The output since the last call. An unfinished line, such as a prompt, is repeated once it ends."""
        if not self.is_running:
            self._add_lines(self._lines.flush())
        elif self.process.launch.has_terminal:
            self._unread.add(self._lines.peek())
        unread, self._unread = self._unread, Capture()
        return unread

    def latest_output(self, redactor: Redacts) -> str:
        """The end of the output, for the user. It stays unread for the model."""
        if not self.is_running:
            self._add_lines(self._lines.flush())
        is_in_key = b"\n" in self._lines.pending
        unfinished = b"" if is_in_key or len(self._lines.pending) > _SHOWN_BYTES else self._lines.peek()
        return (self._shown.ending(redactor) + clean(unfinished, redactor)).rstrip("\n")

    def add_output(self, data: bytes) -> None:
        self._add_lines(self._lines.feed(data))
        self._printed_at = time.monotonic()

    def _add_lines(self, lines: bytes) -> None:
        self._unread.add(lines)
        self._shown.add(lines)

    async def _follow(self) -> None:
        await self.process.wait()
        await self.process.drain(_GROUP_POLL)
        await self.process.wait_for_survivors(_GROUP_POLL)
        self.process.release()


class Jobs:
    def __init__(self, *, outlive_toh: bool) -> None:
        self.outlive_toh = outlive_toh
        self.all: list[Job] = []
        self._foreground: asyncio.Timeout | None = None

    @property
    def running(self) -> list[Job]:
        return [job for job in self.all if job.is_running]

    @property
    def has_foreground(self) -> bool:
        return self._foreground is not None

    async def in_foreground(self, waiting: Awaitable[object]) -> bool:
        """Await a command. False if the user moved it to the background first."""
        try:
            async with asyncio.timeout(None) as self._foreground:
                await waiting
        except TimeoutError:
            return False
        finally:
            self._foreground = None
        return True

    def move_to_background(self) -> bool:
        """False if no command is being awaited."""
        foreground, self._foreground = self._foreground, None
        if foreground:
            foreground.reschedule(0)
        return foreground is not None

    def add(self, command: str, process: Process) -> Job:
        self.all.append(job := Job(len(self.all) + 1, command, process))
        return job

    def get(self, number: int) -> Job:
        if not 1 <= number <= len(self.all):
            known = "; ".join(f"{job} {job.state}" for job in self.all)
            raise ToolError(f"There is no job {number}: {known or 'none has started since toh did'}.")
        return self.all[number - 1]
