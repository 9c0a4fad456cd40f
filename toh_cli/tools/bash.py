"""The `bash` tool, and the `job` tool that reads, types into and stops its background commands."""

from __future__ import annotations

import asyncio
import os
import re
import shlex
import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict

from toh_cli.core.errors import ToolError
from toh_cli.core.events import Notice, ToolCallProgress
from toh_cli.core.git import reading_environment
from toh_cli.core.messages import Json, ToolResult, as_text, without_advice
from toh_cli.core.shell_syntax import redirects_into_a_file
from toh_cli.core.text import listed, printable
from toh_cli.tools.jobs import Job, Jobs
from toh_cli.tools.output import Capture, WholeLines
from toh_cli.tools.permissions.rules import rule_for_path
from toh_cli.tools.process import GRACE, Launch, OnOutput, Process
from toh_cli.tools.tool import Tool, ToolContext, ToolKind

if TYPE_CHECKING:
    from toh_cli.tools.sandbox.layout import Snapshot
    from toh_cli.tools.sandbox.notes import Explainer

_DEFAULT_TIMEOUT = 120
MAX_TIMEOUT = 3600
_MAX_JOB_WAIT = 600
_STATUS_ROOM = 400  # Bytes of a result kept for the lines that follow a command's output.
_MAX_COMMAND_BYTES = 120_000  # Linux refuses an argument over 128 KiB.
_DRAIN_SECONDS = 0.2  # Seconds for which a child that outlives the shell can still add to the result.
_CANCEL_GRACE = 0.2
_STARTUP_SECONDS = 0.5  # Seconds in which a background command's first lines, or its failure, are awaited.
_REPLY_SECONDS = 3  # Seconds in which an interactive job's next prompt is awaited, by default.
_MAX_TYPED_LINE_BYTES = 4000  # A terminal drops what a line has over 4,095.
_FRAME_SECONDS = 0.05  # Seconds between two pieces of live output.
_MASKING_SHARE = 0.02  # Of the time. A flood is shown less often, so that masking it does not slow it.
_MAX_FRAME_BYTES = 16_000
_FRAME_KEPT_BYTES = 20_000  # From each end. All that is kept has to be masked.
_MAX_FILES_IN_QUESTION = 10

_NO_HOOKS = " 'core.hooksPath=/dev/null'"
_MOVED_NOTE = "[The user moved this command to the background.]"
_TIMEOUT_NOTE = "[Timed out after {:g} s and was stopped.{}]"
_AMPERSAND_NOTE = "[In the sandbox, what `&` starts ends with the command. Use `background`.]"


class BashArguments(Struct):
    command: str
    timeout: Annotated[float, Meta(ge=0)] = _DEFAULT_TIMEOUT
    workdir: str = ""
    background: bool = False
    interactive: bool = False
    unsandboxed: bool = False

    def __post_init__(self) -> None:
        self.background |= self.interactive


class BashTool(Tool[BashArguments]):
    name = "bash"
    description = (
        "Run a command in a new shell in `workdir` or the workspace, with no stdin. "
        f"`timeout` is in seconds (default {_DEFAULT_TIMEOUT}). Output over 48 KB goes to a file. "
        "`background` starts a job, such as a server; `interactive` starts one on a terminal. "
        "Use `job` on them. Jobs end with toh. "
        "`unsandboxed` asks the user to let it out of the sandbox, if there is one."
    )
    arguments = BashArguments
    kind = "execute"
    changes_files = True

    @classmethod
    def subject(cls, arguments: Json) -> str:
        command, workdir = as_text(arguments.get("command", "")), as_text(arguments.get("workdir") or ".")
        return command if workdir == "." else f"cd {shlex.quote(workdir)} && {command}"

    @classmethod
    def kind_of(cls, arguments: Json) -> ToolKind:
        from toh_cli.tools.permissions.readers import is_plain_read

        is_plain = not any(map(arguments.get, ("background", "interactive", "unsandboxed")))
        return "read" if is_plain and is_plain_read(as_text(arguments.get("command", ""))) else cls.kind

    async def run(self, arguments: BashArguments, context: ToolContext) -> ToolResult:
        from toh_cli.tools.shown_files import PrintedFiles

        command = arguments.command
        if not command.strip() or "\0" in command:
            raise ToolError("The command is empty or holds a NUL character.")
        if len(command.encode()) > _MAX_COMMAND_BYTES:
            raise ToolError("The command is too long.", "Write it to a file and run that.")
        shown = context.workspace.redactor.redact(self.subject(asdict(arguments)))
        output = _Output(command, context)
        run = _Run(arguments, context)
        process = await run.start(output.add)
        jobs = context.workspace.jobs
        if arguments.background:
            return await _start_job(jobs.add(shown, process), run, context)
        timeout = min(arguments.timeout or _DEFAULT_TIMEOUT, MAX_TIMEOUT)
        try:
            printed_files = PrintedFiles(shown, context)  # Found while the command runs.
            if not context.can_background:
                await process.wait(timeout)
            elif not await jobs.in_foreground(process.wait(timeout)):
                output.hand_over(job := jobs.add(shown, process))
                reports = await run.finish(background=True)
                return _job_result(job, context, reports, [_MOVED_NOTE, *run.notes])
            in_time = process.exit_code is not None
            await (process.drain(_DRAIN_SECONDS) if in_time else process.end(GRACE))
            if process.has_survivors():  # A helper, such as esbuild, can end just after its parent.
                await asyncio.sleep(_DRAIN_SECONDS)
        except BaseException:
            await process.end(_CANCEL_GRACE)
            context.partial_output = output.text()
            await run.finish()
            raise
        finally:
            output.close()
        text = output.text()
        if in_time:
            notes, state = _release(process, shown, jobs)
        else:
            advice = " Raise `timeout`, or use `background`." if context.can_background else ""
            notes, state = [_TIMEOUT_NOTE.format(timeout, advice)], f"timed out after {timeout:g} s"
        printed = "\n".join(filter(None, (text, *await run.finish())))
        explained = process.launch.explain(text) if process.launch.explain else []
        return context.result(
            printed,
            [*notes, *run.notes, *explained] or ([] if printed else ["(no output)"]),
            state=state or ("in the sandbox" if explained and process.exit_code else ""),
            status="ok" if in_time and not process.exit_code else "error",
            exit_code=process.exit_code if in_time else None,
            seen=printed_files.seen_in(text) or None,
        )


class JobArguments(Struct):
    id: int
    wait: Annotated[float, Meta(ge=0)] = 0
    input: str = ""
    stop: bool = False


class JobTool(Tool[JobArguments]):
    name = "job"
    description = (
        f"Get a job's new output, after waiting up to `wait` seconds ({_MAX_JOB_WAIT} at most) for its end, "
        "or stop it. `input` is typed into an interactive one; \\n is Enter."
    )
    arguments = JobArguments
    kind = "execute"
    changes_files = True

    async def run(self, arguments: JobArguments, context: ToolContext) -> ToolResult:
        job, reports, notes = context.workspace.jobs.get(arguments.id), list[str](), list[str]()
        can_write = job.is_running and job.process.launch.sandboxed and context.permissions.mode == "auto"
        async with (
            context.workspace.sandbox(context.permissions).watching(reports) if can_write else nullcontext()
        ):
            await self._attend(job, arguments, context, notes)
        await context.find_secrets(command=f"{job.command}\n{job.typed}")
        return _job_result(job, context, reports, notes)

    async def _attend(
        self, job: Job, arguments: JobArguments, context: ToolContext, notes: list[str]
    ) -> None:
        seconds = min(arguments.wait, _MAX_JOB_WAIT)
        if not arguments.input:
            if not await context.workspace.jobs.in_foreground(job.wait(seconds)):
                notes.append(_MOVED_NOTE)
        elif not job.is_running:
            ended = _job_result(job, context)
            raise ToolError(f"{ended.shown}\nThe input was not sent: job {job.number} {job.state}.".lstrip())
        else:
            await _type(arguments.input, job, context)
            await job.wait_for_prompt(seconds or _REPLY_SECONDS)
            if job.is_running and arguments.input.isprintable():
                notes.append("[Enter was not pressed: the input has no line break.]")
        if arguments.stop:
            await job.stop()


class _Run:
    """Starts one command as the permissions require: in the sandbox, restricted to reading, or approved."""

    def __init__(self, arguments: BashArguments, context: ToolContext) -> None:
        self._arguments, self._context = arguments, context
        self._command = self._script = arguments.command  # As it is judged and shown, and as it runs.
        if arguments.workdir and (folder := context.resolve(arguments.workdir)) != context.cwd:
            cd = f"cd {shlex.quote(os.path.join('.', context.workspace.label(folder)))}"
            self._command, self._script = f"{cd} && {arguments.command}", f"{cd} || exit; {arguments.command}"
        self._before: Snapshot | None = None  # Set if it can write, and is in the sandbox.
        self._is_abandoned = False
        self.notes: list[str] = []  # For the model.

    async def start(self, on_output: OnOutput) -> Process:
        context, command = self._context, self._command
        workspace, permissions = context.workspace, context.permissions
        permissions.check_denied(context.request("command", command))
        environment = self._not_denied(workspace.environment())
        launch = Launch([workspace.shell, "-c", "--", self._script], workspace.root, environment)
        launch.has_terminal = self._arguments.interactive
        launch.outlives_toh = self._arguments.background and workspace.jobs.outlive_toh
        try:
            only_reads = await self._prepare(launch)
            if only_reads:  # Nobody approved it, so it must be the program that it seems.
                launch.environment = reading_environment(launch.folder, launch.environment)
                # Git runs hooks only when it writes, which it cannot here. So show the project's own path.
                if launch.sandboxed:
                    settings = launch.environment["GIT_CONFIG_PARAMETERS"]
                    launch.environment["GIT_CONFIG_PARAMETERS"] = settings.replace(_NO_HOOKS, "")
            launch.environment |= self._not_denied(self._added_variables(launch, only_reads))
            if not only_reads or (not launch.sandboxed and redirects_into_a_file(command)):
                await context.before_change()
            return Process(launch, on_output, workspace.watchdog)
        except BaseException:
            self._is_abandoned = True
            launch.cleanup.close()
            raise

    async def finish(self, *, background: bool = False) -> list[str]:
        """Call this when the call returns. It says what the sandbox had to take back."""
        if not self._before:
            return []
        sandbox = self._context.workspace.sandbox(self._context.permissions)
        self.notes += sandbox.notes_on_jobs() if background else ()
        return await asyncio.to_thread(sandbox.finish, self._before)

    def _added_variables(self, launch: Launch, only_reads: bool) -> dict[str, str]:
        if only_reads and not launch.sandboxed:  # Any variable could make it do more than read.
            return {}
        leaves_sandbox = self._arguments.unsandboxed and self._context.permissions.mode == "auto"
        return self._context.workspace.added_variables(may_load_code=not (only_reads or leaves_sandbox))

    def _not_denied(self, variables: dict[str, str]) -> dict[str, str]:
        denies = self._context.permissions.denies_variable
        return {name: value for name, value in variables.items() if not denies(name)}

    async def _prepare(self, launch: Launch) -> bool:
        """Confine the command or get permission for it. True if it runs because it only reads."""
        permissions, command = self._context.permissions, self._command
        mode, why = permissions.effective_mode, ""
        # What would leave the sandbox without a question, because it only reads, has no reason to.
        if self._arguments.unsandboxed and not permissions.only_reads(command, sandboxed=False):
            why = "outside the sandbox" if mode == "auto" else ""
        elif mode == "auto" and not self._arguments.unsandboxed:
            if concern := permissions.concern_in_sandbox(command):
                await self._context.require_permission("command", command, concern)
            why = await self._confine(launch, is_writable=True)
        elif mode != "full" and permissions.only_reads(command, sandboxed=True):
            await self._confine(launch, is_writable=False)
        if launch.sandboxed:
            return not self._before
        await self._context.require_permission("command", command, why)
        temp = permissions.policy.temp
        launch.environment["TMPDIR"] = temp.variable(is_private=mode == "auto")
        for name in launch.cleanup.enter_context(temp.outside_sandbox(command)):
            self.notes.append(
                f"[Outside the sandbox /tmp/{name} is another file. Yours is {temp.path / name}.]"
            )
        return permissions.only_reads(command, sandboxed=False)

    async def _confine(self, launch: Launch, *, is_writable: bool) -> str:
        """Why `launch` could not be put in the sandbox; empty if it was."""
        from toh_cli.tools.sandbox.layout import NoSandbox

        context, command, background = self._context, self._command, self._arguments.background
        sandbox = context.workspace.sandbox(context.permissions)

        def confine() -> tuple[Snapshot, Explainer]:
            try:
                return sandbox.confine(launch, command, is_writable=is_writable, background=background)
            finally:
                if self._is_abandoned:  # An interrupt does not stop this thread.
                    launch.cleanup.close()

        try:
            if is_writable and context.permissions.can_ask:
                await sandbox.ask_about_secret_files(self._ask_about)
            before, explainer = await asyncio.to_thread(confine)
        except NoSandbox as reason:
            if is_writable and sandbox.reported_failure != str(reason):
                sandbox.reported_failure = str(reason)
                context.emit(Notice(f"There is no sandbox, so commands need approval: {reason}."))
            return f"there is no sandbox: {reason}"
        if is_writable:
            self._before, told = before, context.workspace.told_withheld
            explainer.can_leave = partial(
                context.permissions.could_leave_sandbox, context.request("command", command)
            )
            withheld = {*map(str, explainer.files), *explainer.variables}
            explainer.is_news = not withheld <= told
            told |= withheld
        return ""

    async def _ask_about(self, files: list[Path]) -> None:
        context, permissions = self._context, self._context.permissions
        names = listed([context.workspace.label(file) for file in files], _MAX_FILES_IN_QUESTION)
        question = (
            f"May sandboxed commands read this project's secret files: {names}? "
            "Their values stay masked in what commands print. Yes saves a `read:` rule for each, "
            "which also lets the model's `read` tool show it."
        )
        if await context.ask_user(question):
            for rule in filter(None, (rule_for_path("read", file, context.cwd) for file in files)):
                await permissions.add_rule(rule, context.emit, save=True)


async def _start_job(job: Job, run: _Run, context: ToolContext) -> ToolResult:
    try:
        await (
            job.wait_for_prompt(_REPLY_SECONDS)
            if job.process.launch.has_terminal
            else job.wait(_STARTUP_SECONDS)
        )
    except asyncio.CancelledError:
        await job.stop(_CANCEL_GRACE)
        await run.finish()
        raise
    reports, notes = await run.finish(background=True), run.notes
    if job.is_running and context.workspace.parent:
        notes.append("[It will be stopped when you give your report.]")
    elif job.is_running and job.process.launch.outlives_toh:
        where = ", but in the sandbox, where nobody can reach its ports" * job.process.launch.ends_children
        notes.append(f"[The user keeps jobs, so it will run on after toh exits{where}.]")
    return _job_result(job, context, reports, notes)


async def _type(text: str, job: Job, context: ToolContext) -> None:
    """What is typed can do whatever a command can, so it needs the same permission."""
    permissions, launch = context.permissions, job.process.launch
    if not launch.has_terminal:
        raise ToolError(f"Job {job.number} has no terminal to type on.", "Start it with `interactive`.")
    text = re.sub(r"\r\n?", "\n", text)
    typed = (job.typed + text)[-_MAX_COMMAND_BYTES:]
    new_lines = job.typed.rpartition("\n")[2] + text  # A line can be typed in pieces.
    if any(len(line.encode()) > _MAX_TYPED_LINE_BYTES for line in new_lines.split("\n")):
        raise ToolError(f"A terminal takes lines of up to {_MAX_TYPED_LINE_BYTES:,} bytes.", "Use a file.")
    as_command = f"{job.command} <<< {shlex.quote(new_lines.rstrip())}"
    for script in (_as_edited(new_lines), _as_edited(typed), as_command):
        permissions.check_denied(context.request("command", script), sandboxed=launch.sandboxed)
    if not (launch.sandboxed and permissions.effective_mode == "auto"):
        await context.require_permission("command", as_command, f"input to job {job.number}")
    await context.before_change()
    await job.type(text)


def _as_edited(keys: str) -> str:
    """The lines that a shell gets: Backspace takes a character back, and Ctrl-C or Ctrl-U starts anew."""
    kept: list[str] = []
    for key in re.sub("[\x03\x15]", "\n", keys):
        if key not in "\b\x7f":
            kept.append(key)
        elif kept[-1:] not in ([], ["\n"]):
            kept.pop()
    return printable("".join(kept))


def _job_result(
    job: Job, context: ToolContext, reports: Sequence[str] = (), notes: Sequence[str] = ()
) -> ToolResult:
    output, explain = context.show(job.take_output(), _STATUS_ROOM), job.process.launch.explain
    job.is_end_known = not job.is_running
    printed = "\n".join(filter(None, (output, *reports)))
    lines = [*([] if printed else ["(no new output)"]), f"[Job {job.number} {job.state}.]", *notes]
    return context.result(
        printed,
        [*lines, *(explain(output) if explain else ())],
        state="" if job.exit_code else f"job {job.number} {job.state}",
        status="error" if job.exit_code else "ok",
        exit_code=job.exit_code,
    )


def _release(process: Process, command: str, jobs: Jobs) -> tuple[list[str], str]:
    """Release a command that has exited. Gives the notes for the model, and the state for the user."""
    notes = [f"[Exit code {process.exit_code}]"] if process.exit_code else []
    if process.launch.ends_children and re.search(r"(?<![&|])&(\s|$)", command):
        notes.append(_AMPERSAND_NOTE)
    if process.has_survivors():
        number = jobs.add(command, process).number
        return [*notes, f"[What it left running is now job {number}.]"], f"left job {number} running"
    process.release()
    return notes, ""


class _Output:
    """Collects a command's output for the result, and shows it live at a rate that a screen can follow."""

    def __init__(self, command: str, context: ToolContext) -> None:
        self._command = command  # Until the files that it names have been searched for secrets.
        self._context = context
        self._all = Capture()
        self._lines = WholeLines()
        self._frame = Capture(_FRAME_KEPT_BYTES, max_bytes=0)
        self._pause = _FRAME_SECONDS
        self._showing: asyncio.Task[None] | None = None

    def add(self, data: bytes) -> None:
        self._all.add(data)
        self._frame.add(self._lines.feed(data))
        self._showing = self._showing or asyncio.Task(self._show())  # An eager one could end before this.

    def text(self) -> str:
        return self._context.show(self._all, _STATUS_ROOM)

    def hand_over(self, job: Job) -> None:
        """From here on the output is the job's, also what came before."""
        self.close()
        for piece in self._all.pieces():
            job.add_output(piece)

    def close(self) -> None:
        """What has not been shown yet arrives with the result."""
        if self._showing:
            self._showing.cancel()
            self._showing = None

    async def _show(self) -> None:
        while self._frame.size:
            await asyncio.sleep(self._pause)
            frame, self._frame = self._frame, Capture(_FRAME_KEPT_BYTES, max_bytes=0)
            await self._context.find_secrets(command=self._command)  # It may have made a secret file, too.
            self._command = ""
            started = time.thread_time()
            text = frame.text(_MAX_FRAME_BYTES, self._context.redactor)
            self._pause = max(_FRAME_SECONDS, (time.thread_time() - started) / _MASKING_SHARE)
            if text:
                self._context.emit(ToolCallProgress(self._context.call.id, without_advice(text)))
        self._showing = None
