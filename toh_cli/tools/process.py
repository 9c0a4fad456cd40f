"""Child processes, which cannot take the user's terminal or hold up a call, and end with toh."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec import Struct, field

from toh_cli.core.errors import ToolError

OnOutput = Callable[[bytes], None]

_READ_SIZE = 256 * 1024
_POLL = 0.01
_FEW_PROCESSES = 16
_UNKNOWN_STATUS = 255

# Keeps the last line that toh sent, and when toh is gone, however it went, ends the groups named there.
_WATCHDOG = """
while read -r line && [ "$line" != end ]; do groups=$line; done
for group in $groups; do kill -s KILL -- "-$group"; pkill -KILL -s "$group"; done
"""

# Takes toh's place at the end of a pipe. It fills the file `$0` up to 32 MiB, and then drops the rest.
_LOGGER = """
exec 3<&0
(trap '' XFSZ; ulimit -f 65536; cat >"$0"; exec cat >/dev/null) <&3 &
"""

GRACE = 1.0  # Seconds between asking a process group to end and forcing it.
_TERMINAL_SIZE = (50, 200)  # Rows and columns.
_TYPING_SECONDS = 5


class Launch(Struct):
    """How to start a program."""

    arguments: list[str]
    folder: Path
    environment: dict[str, str]
    pass_fds: list[int] = []
    sandboxed: bool = False
    explain: Callable[[str], list[str]] | None = None  # Given some output, says what the sandbox did to it.
    ends_children: bool = False  # Whether nothing that it starts can outlive it.
    has_terminal: bool = False
    outlives_toh: bool = False  # Whether it can be detached.
    cleanup: ExitStack = field(default_factory=ExitStack)  # Closed when its whole group has ended.


class Watchdog:
    """Ends the process groups that are still running if toh is killed."""

    def __init__(self) -> None:
        self._groups: set[int] = set()
        self._shell: subprocess.Popen[bytes] | None = None

    def watch(self, group: int) -> None:
        self._groups.add(group)
        self.start()
        self._report()

    def start(self) -> None:
        self._shell = self._shell or subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            env={},
            start_new_session=True,
        )

    def forget(self, group: int) -> None:
        self._groups.discard(group)
        self._report()

    def close(self) -> None:
        """This waits for the shell to exit, so async code calls it in a thread."""
        if self._shell:
            self._shell.communicate(b"end\n")  # A fork of this process can hold the pipe open.
            self._shell = None

    def _report(self) -> None:
        if self._shell and self._shell.stdin:
            with suppress(BrokenPipeError):
                self._shell.stdin.write(f"{' '.join(map(str, self._groups))}\n".encode())


class Process:
    """A program in a session of its own, with stdout and stderr joined. Its stdin is empty or a terminal."""

    def __init__(self, launch: Launch, on_output: OnOutput, watchdog: Watchdog) -> None:
        """Start the program. asyncio's subprocess would wait for the pipe, and die with its event loop."""
        self.on_output = on_output
        self.launch = launch
        self._watchdog = watchdog
        self._exited, self._drained = asyncio.Event(), asyncio.Event()
        self._released = self._is_alone = False
        watchdog.start()  # First, so that a failure here leaves nothing running.
        self._pipe, writing = _open_terminal() if launch.has_terminal else os.pipe()
        try:
            self._leader = subprocess.Popen(
                launch.arguments,
                stdin=writing if launch.has_terminal else subprocess.DEVNULL,
                stdout=writing,
                stderr=writing,
                cwd=launch.folder,
                env=launch.environment,
                pass_fds=launch.pass_fds,
                start_new_session=True,
            )
        except BaseException:
            os.close(self._pipe)
            raise
        finally:
            os.close(writing)
        watchdog.watch(self.group)
        os.set_blocking(self._pipe, False)
        asyncio.get_running_loop().add_reader(self._pipe, self._read)
        _collect_on_exit(self._leader, self._exited.set, outlives_loop=launch.outlives_toh)

    @property
    def group(self) -> int:
        return self._leader.pid

    @property
    def exit_code(self) -> int | None:
        """As a shell reports it; None while the program runs."""
        code = self._leader.returncode
        return 128 - code if code and code < 0 else code

    async def type(self, keys: bytes) -> None:
        """Send `keys` to the terminal that it was started with."""
        try:
            async with asyncio.timeout(_TYPING_SECONDS):
                while keys and not self._drained.is_set():
                    with suppress(BlockingIOError):
                        keys = keys[os.write(self._pipe, keys) :]
                    await asyncio.sleep(_POLL)
        except OSError:  # Also the timeout.
            pass
        if keys:
            raise ToolError(f"The job is not reading, so the input's last {len(keys):,} bytes were not sent.")

    async def wait(self, seconds: float | None = None) -> bool:
        """Whether the program itself exited in time. Its children may run on."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._exited.wait()
        return self.exit_code is not None

    async def drain(self, seconds: float) -> None:
        """Take the output that is still on its way."""
        if not self._drained.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._drained.wait()
            self._read()

    def has_survivors(self) -> bool:
        """Whether children run on after the program has exited."""
        self._is_alone = self._is_alone or self.launch.ends_children or not self._signal(0)
        if self._is_alone:  # This cannot change, since no process is left to start another.
            return False
        members = _groups_by_member(self.group)
        return not (members and all(map(_has_ended, members)))

    async def wait_for_survivors(self, interval: float) -> None:
        while self.has_survivors():  # noqa: ASYNC110 - Nothing signals the end of a group.
            await asyncio.sleep(interval)

    async def end(self, grace: float) -> None:
        """End the whole group: gently, and after `grace` seconds by force."""
        try:
            if self._signal(signal.SIGTERM):
                if self.launch.has_terminal:  # A shell on a terminal ends only when that hangs up.
                    self._read()
                    self._close_pipe()
                with suppress(TimeoutError):
                    async with asyncio.timeout(grace):
                        await self._exited.wait()
                        await self.wait_for_survivors(_POLL)
                await self.drain(_POLL)
        finally:
            self._signal(signal.SIGKILL)
            self.release()
        await self.wait(grace)

    def detach(self, log: Path) -> None:
        """Let the program run on. A logger takes over its output, or its next write would raise SIGPIPE."""
        if not self._drained.is_set():
            os.set_blocking(self._pipe, True)
            quiet = subprocess.DEVNULL
            logger = ["/bin/sh", "-c", _LOGGER, str(log)]
            subprocess.run(
                logger, stdin=self._pipe, stdout=quiet, stderr=quiet, cwd="/", env={}, start_new_session=True
            )
        self._close_pipe()
        self._released = True
        self.release()

    def release(self) -> None:
        """Stop reading, and never signal this group again: its id may be reused."""
        if self.launch.outlives_toh and self.launch.ends_children:  # Its sandbox is tied to no parent.
            self._signal(signal.SIGKILL)
        self._read()
        self._close_pipe()
        self._released = True
        self._watchdog.forget(self.group)
        self.launch.cleanup.close()

    def _signal(self, number: int) -> bool:
        """Signal the session's processes, and return whether any received it."""
        if self._released:
            return False
        leader, members = self.group, _groups_by_member(self.group, is_quick=not number)
        if number == signal.SIGTERM and self.launch.ends_children:
            # Spare the sandbox itself, whose exit would kill the rest at once. The oldest go first, or a
            # shell could see its child end, and exit without running its trap. Pids can wrap around.
            targets = sorted(members.keys() - {leader}, key=lambda pid: (pid < leader, pid))
        else:
            targets = [-group for group in dict.fromkeys((leader, *members.values()))]
        reached = False
        for target in targets:
            # macOS raises PermissionError for a group of zombies.
            with suppress(ProcessLookupError, PermissionError):
                os.kill(target, number)
                reached = True
        return reached

    def _read(self) -> None:
        if self._drained.is_set():
            return
        try:
            data = os.read(self._pipe, _READ_SIZE)
        except BlockingIOError:
            return
        except OSError:  # This is how Linux says that a terminal has been closed.
            data = b""
        if data:
            self.on_output(data)
        else:
            self._close_pipe()

    def _close_pipe(self) -> None:
        if not self._drained.is_set():
            asyncio.get_running_loop().remove_reader(self._pipe)
            os.close(self._pipe)
            self._drained.set()


def _open_terminal() -> tuple[int, int]:
    """Bash, as the leader of a session, makes the terminal on its stdin the controlling one."""
    import termios

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, _TERMINAL_SIZE)
    return ours, theirs


def _collect_on_exit(
    child: subprocess.Popen[bytes], then: Callable[[], None], *, outlives_loop: bool
) -> None:
    loop = asyncio.get_running_loop()

    def on_readable(descriptor: int) -> None:
        loop.remove_reader(descriptor)
        os.close(descriptor)
        _collect(child)
        then()

    def wait_in_thread() -> None:
        _collect(child)
        with suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(then)

    if sys.platform == "linux" and not outlives_loop:  # A thread would add a tenth to a quick step's time.
        with suppress(AttributeError, OSError):  # An old kernel has no such descriptors.
            descriptor = os.pidfd_open(child.pid)
            loop.add_reader(descriptor, on_readable, descriptor)
            return
    threading.Thread(target=wait_in_thread, daemon=True).start()


def _collect(child: subprocess.Popen[bytes]) -> None:
    """Reap `child`. `Popen.wait` would report success if a program that embeds toh had reaped it first."""
    try:
        child.returncode = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
    except ChildProcessError:
        child.returncode = _UNKNOWN_STATUS


def _has_ended(pid: int) -> bool:
    """Whether `pid` is gone or a zombie. In a container, init may never reap an orphan."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    except OSError:
        return True


def _groups_by_member(session: int, *, is_quick: bool = False) -> dict[int, int]:
    """The group of each process in `session`, on Linux only. Programs such as `timeout` start their own."""
    groups = {}
    with suppress(FileNotFoundError, PermissionError):
        for pid in (is_quick and _few_started_since(session)) or _all_pids():
            with suppress(ProcessLookupError, PermissionError):
                if os.getsid(pid) == session:
                    groups[pid] = os.getpgid(pid)
    return groups


def _all_pids() -> Iterable[int]:
    return map(int, filter(str.isdecimal, os.listdir("/proc")))


def _few_started_since(pid: int) -> range | None:
    """Pids count up, so after a short command there is no need to look at every process."""
    with open("/proc/loadavg", "rb", buffering=0) as file:
        newest = int(file.read().split()[-1])
    return range(pid, newest + 1) if pid <= newest < pid + _FEW_PROCESSES else None
