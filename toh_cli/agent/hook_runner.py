"""Runs the user's hook commands for an event, reads their answers, and tells the user what went wrong."""

import asyncio
import json
import os
import re
import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from toh_cli.agent.checkpointer import Checkpointer
from toh_cli.agent.turn import TurnContext
from toh_cli.config.entries import Hook
from toh_cli.config.project import REVIEW_TRUST
from toh_cli.config.settings import HookEvent
from toh_cli.config.trust import Program
from toh_cli.config.variables import read_exports
from toh_cli.core.errors import ToolError
from toh_cli.core.events import Notice
from toh_cli.core.messages import Json, as_text
from toh_cli.core.storage import read_small_text
from toh_cli.core.text import one_line, printable, sentence
from toh_cli.tools.output import Capture, Redacts
from toh_cli.tools.read import digest, read_whole
from toh_cli.tools.tool import MAX_OUTPUT_BYTES

_DEFAULT_TIMEOUT = 600.0
_TIMEOUTS = {"UserPromptSubmit": 30.0, "SessionEnd": 10.0}  # The user is waiting for these.
_DRAIN_SECONDS = 0.2  # How long a child that outlives the hook can still add to its output.
_MAX_STREAM_BYTES = 4 << 20
_MAX_TEXT_BYTES = 10_000
_BLOCKING_STATUS = 2
_CONTEXT_ON_STDOUT = ("SessionStart", "UserPromptSubmit")
_DECIDES = r'"(decision|permissionDecision)"\s*:\s*"(block|deny|ask)"'
_NO_INTERPRETER = r"required file not found|bad interpreter|env: .*(\r|\\r)"

UNNAMED_SUBAGENT = "general-purpose"

_CLOSING_SECONDS = 2.0  # How long closing the agent waits for background hooks.
_MAX_NOTICE_LENGTH = 400
_MODES = {"read-only": "plan", "ask": "default", "auto": "auto", "full": "bypassPermissions"}

Run = tuple[Hook, Json]  # A hook, and the fields of its input that are particular to the event.


class Answer(Struct):
    """What a hook decided. Its texts are printable, masked and bounded."""

    hook: Hook
    block: str = ""  # `block`, `ask` and `stop` each hold the hook's reason, if it decided so.
    ask: str = ""
    stop: str = ""
    allows: bool = False
    context: str = ""  # For the model.
    message: str = ""  # For the user.
    problem: str = ""  # What went wrong, as in "timed out after 5 s".
    updated_input: Json | None = None
    updated_output: str = ""
    given: Json = {}  # The event's fields that the hook was given.


class _SpecificOutput(Struct, rename="camel"):
    hook_event_name: Any = None
    permission_decision: str | None = None
    permission_decision_reason: str | None = None
    updated_input: Json | None = None
    additional_context: str | None = None
    updated_tool_output: Any = None
    updated_mcp_output: Any = field(default=None, name="updatedMCPToolOutput")


class _Output(Struct, rename="camel"):
    goes_on: bool | None = field(default=True, name="continue")
    stop_reason: str | None = None
    system_message: str | None = None
    suppress_output: Any = None  # The output of a hook that succeeds is never shown.
    decision: str | None = None
    reason: str | None = None
    hook_specific_output: _SpecificOutput | None = None


class _Streams(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.exited, self.closed = asyncio.Event(), asyncio.Event()
        self._data = {1: bytearray(), 2: bytearray()}

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if len(self._data[fd]) < _MAX_STREAM_BYTES:
            self._data[fd] += data

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def text(self, fd: int) -> str:
        data = self._data[fd]
        if len(data) >= _MAX_STREAM_BYTES:  # The cut could be in the middle of a secret.
            data = data[: data.rfind(b"\n") + 1] + b"[The rest is left out.]"
        return data.decode("utf-8-sig", "replace").strip()


async def run_hook(hook: Hook, given: Json, turn: TurnContext, env_file: str = "") -> Answer:
    """Run one hook. A failure is not raised, but returned as the answer's `problem`."""
    timeout = hook.timeout or _TIMEOUTS.get(hook.event, _DEFAULT_TIMEOUT)
    try:
        async with asyncio.timeout(timeout):
            answer = _read_answer(hook, *await _run(hook.program, given, turn, env_file))
    except TimeoutError:
        return Answer(hook, problem=f"was stopped after {timeout:g} s")
    except OSError as error:
        return Answer(hook, problem=f"could not start: {error.strerror}")
    names = ("block", "ask", "stop", "context", "message", "problem", "updated_output")
    if texts := {name: printable(text) for name in names if (text := getattr(answer, name))}:
        redactor = turn.workspace.result_redactor
        await redactor.update(turn.permissions.policy, hook.program.command, "\n".join(texts.values()))
        for name, text in texts.items():
            limit = MAX_OUTPUT_BYTES if name == "updated_output" else _MAX_TEXT_BYTES
            setattr(answer, name, excerpt(text, limit, redactor) or "(nothing printable)")
    return answer


def excerpt(text: str, limit: int, redactor: Redacts) -> str:
    """`text` masked, and cut in the middle as a command's output is."""
    capture = Capture()
    capture.add(text.encode(errors="replace"))
    return capture.text(limit, redactor)


async def _run(program: Program, given: Json, turn: TurnContext, env_file: str) -> tuple[int, str, str]:
    """The exit status, stdout and stderr. A hook that ends in time may leave children running."""
    workspace = turn.workspace
    variables = workspace.environment() | workspace.added_variables(may_load_code=False)
    variables |= {"CLAUDE_PROJECT_DIR": str(program.project), "PWD": str(program.folder)}
    variables["CLAUDE_ENV_FILE"] = env_file or os.devnull  # Never that of a Claude Code that started toh.
    transport, streams = await asyncio.get_running_loop().subprocess_exec(
        _Streams,
        workspace.shell,
        "-c",
        "--",
        program.command.encode(),  # As in its file, whatever the locale.
        cwd=program.folder,
        env=variables,
        start_new_session=True,
    )
    group, stdin = transport.get_pid(), transport.get_pipe_transport(0)
    assert isinstance(stdin, asyncio.WriteTransport)
    with closing(transport):
        workspace.watchdog.watch(group)
        try:
            stdin.write(json.dumps(given, ensure_ascii=False).encode(errors="replace") + b"\n")
            stdin.close()
            await streams.exited.wait()
        except BaseException:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)
            await streams.exited.wait()
            raise
        finally:
            workspace.watchdog.forget(group)
        with suppress(TimeoutError):
            await asyncio.wait_for(streams.closed.wait(), _DRAIN_SECONDS)
    return transport.get_returncode() or 0, streams.text(1), streams.text(2)


def _read_answer(hook: Hook, status: int, stdout: str, stderr: str) -> Answer:
    """Parse a hook's output. JSON is obeyed at any exit status, but cannot lift the block of status 2."""
    try:
        document = msgspec.json.decode(stdout, type=Json)
    except (ValueError, RecursionError):
        is_context = status == 0 and hook.event in _CONTEXT_ON_STDOUT
        answer, document = Answer(hook, context=stdout if is_context else ""), {}
        if re.search(_DECIDES, stdout):  # Warn, or the user would rely on a guard that never blocks.
            answer.problem = f"gave an answer that toh ignores, since it is not one JSON object: {stdout}"
    else:
        answer = _read_json(hook, document)
    if status == _BLOCKING_STATUS:
        answer.block = answer.block or stderr or stdout or "It gave no reason."
    elif status and not document:
        output = stderr or stdout
        answer.problem = f"failed with exit status {status}" + (f": {output}" if output else "")
        if re.search(_NO_INTERPRETER, stderr):
            answer.problem += ". Check the script's #! line, and that it is not saved with CRLF line ends"
    return answer


def _read_json(hook: Hook, document: Json) -> Answer:
    try:
        output = msgspec.convert(document, _Output)
    except msgspec.ValidationError as error:
        return Answer(hook, problem=f"gave an answer that toh cannot read: {error}")
    specific = output.hook_specific_output or _SpecificOutput()
    decision = specific.permission_decision or output.decision
    reason = specific.permission_decision_reason or output.reason or "It gave no reason."
    ignored = [
        *_unknown(document, _Output),
        *_unknown(document.get("hookSpecificOutput") or {}, _SpecificOutput),
    ]
    if decision not in (None, "", "allow", "approve", "ask", "deny", "block"):
        ignored.append(f"the decision {decision}")
    updated = specific.updated_tool_output or specific.updated_mcp_output or ""
    if isinstance(updated, dict) and "stdout" in updated:
        updated = f"{updated['stdout']}\n{updated.get('stderr') or ''}".strip() or "(no output)"
    return Answer(
        hook,
        block=reason if {decision, output.decision} & {"deny", "block"} else "",
        ask=reason if decision == "ask" else "",
        stop=(output.stop_reason or reason) if output.goes_on is False else "",
        allows=decision in ("allow", "approve"),
        context=specific.additional_context or "",
        message=output.system_message or "",
        problem=f"answered with {', '.join(ignored)}, which toh ignores" if ignored else "",
        updated_input=specific.updated_input,
        updated_output=as_text(updated),
    )


def _unknown(document: Json, shape: type[Struct]) -> Iterator[str]:
    return (name for name in document if name not in shape.__struct_encode_fields__)


class HookRunner:
    def __init__(self, checkpointer: Checkpointer) -> None:
        self.hooks: list[Hook] = []
        self.exports: dict[str, str] = {}  # The variables that `SessionStart` hooks have set.
        self._checkpointer = checkpointer
        self._reported: set[tuple[str, Hook]] = set()  # (turn id, hook) whose skipping has been reported.
        self._background: set[asyncio.Task[Answer]] = set()

    async def aclose(self) -> None:
        if self._background:
            _, running = await asyncio.wait(self._background, timeout=_CLOSING_SECONDS)
            await asyncio.gather(*(task for task in running if task.cancel()), return_exceptions=True)

    def runs_for(self, event: HookEvent, fields: Json, name: str | None = None) -> list[Run]:
        """The hooks to run for `event`. Their matchers are tested against `name`, if the event has one."""
        hooks = (hook for hook in self.hooks if hook.event == event and not hook.condition)
        return [(hook, fields) for hook in hooks if name is None or hook.matches(name)]

    async def fire(
        self,
        turn: TurnContext,
        event: HookEvent,
        fields: Json,
        name: str | None = None,
        *,
        in_turn: bool = False,
    ) -> list[Answer]:
        run = self._run_in_turn if in_turn else self._run_groups
        return await run(turn, [self.runs_for(event, fields, name)])

    async def run_on_files(
        self, turn: TurnContext, groups: list[list[Run]], seen: dict[str, str]
    ) -> tuple[list[Answer], dict[str, str]]:
        """Run the hooks. Returns their answers, and new digests for the files in `seen` that they changed."""
        if not (seen and any(groups)):
            return await self._run_in_turn(turn, groups), {}
        before = await asyncio.to_thread(_digests, seen)
        answers = await self._run_in_turn(turn, groups)
        after = await asyncio.to_thread(_digests, [path for path in before if before[path] == seen[path]])
        return answers, {path: now for path, now in after.items() if now != seen[path]}

    async def _run_in_turn(self, turn: TurnContext, groups: list[list[Run]]) -> list[Answer]:
        """What these hooks change belongs to the turn, so undo takes it back."""
        if not (first := next((hook for runs in groups for hook, _ in runs), None)):
            return []
        return await self._checkpointer.run_attributed(f"hook {first.event}", self._run_groups, turn, groups)

    async def _run_groups(self, turn: TurnContext, groups: list[list[Run]]) -> list[Answer]:
        """The hooks of a group run side by side, and one command only once."""
        answers: list[Answer] = []
        for runs in groups:
            tasks = []
            unique = {(hook.program.command, hook.program.folder): (hook, fields) for hook, fields in runs}
            async with asyncio.TaskGroup() as group:
                for hook, fields in unique.values():
                    if hook.in_background:
                        self.start_in_background(turn, hook, fields)
                    else:
                        tasks.append(group.create_task(self._run(turn, hook, fields)))
            answers += (task.result() for task in tasks)
        return answers

    def start_in_background(self, turn: TurnContext, hook: Hook, fields: Json) -> None:
        self._background.add(task := asyncio.create_task(self._run(turn, hook, fields)))
        task.add_done_callback(self._background.discard)

    async def _run(self, turn: TurnContext, hook: Hook, fields: Json) -> Answer:
        main = turn.parent or turn
        if obstacle := hook.program.obstacle(turn.cwd):
            if (main.id, hook) not in self._reported:
                self._reported.add((main.id, hook))
                main.emit(Notice(f"{_describe(turn, hook)} does not run: {obstacle}.", REVIEW_TRUST))
            return Answer(hook, given=fields)
        common = {
            "session_id": main.session.id,
            "transcript_path": str(main.session.log.path) if main.session.log else "",
            "cwd": str(turn.cwd),
            "permission_mode": _MODES[turn.permissions.mode],
            "hook_event_name": hook.event,
        }
        subagent = (
            {"agent_id": turn.id, "agent_type": turn.subagent or UNNAMED_SUBAGENT} if turn.parent else {}
        )
        run = self._run_exporting if hook.event == "SessionStart" else run_hook
        answer = await run(hook, common | subagent | fields, main)
        answer.given = fields
        if answer.problem:
            tell_user(turn, f"{_describe(turn, hook)} {answer.problem}")
        if answer.message:
            main.emit(Notice(answer.message))
        if hook.in_background or hook.event == "Notification":
            report_blocks(turn, [answer])
        return answer

    async def _run_exporting(self, hook: Hook, given: Json, turn: TurnContext) -> Answer:
        """Run a `SessionStart` hook with a CLAUDE_ENV_FILE, where it can set variables for later commands."""
        from tempfile import TemporaryDirectory

        with TemporaryDirectory(prefix="toh-") as folder:
            (file := Path(folder, "env")).touch()
            answer = await run_hook(hook, given, turn, str(file))
            script = read_small_text(file)
        workspace = turn.workspace
        exports, ignored = read_exports(script, workspace.environment() | workspace.variables)
        self.exports |= exports
        workspace.variables |= exports
        if ignored:
            names = ", ".join(ignored)
            tell_user(turn, f"{_describe(turn, hook)} wrote to CLAUDE_ENV_FILE what toh ignores: {names}.")
        return answer


def _digests(paths: Iterable[str]) -> dict[str, str]:
    found = {}
    for path in paths:
        with suppress(ToolError, OSError):
            if (data := read_whole(Path(path))) is not None:
                found[path] = digest(data)
    return found


def report_blocks(turn: TurnContext, answers: Sequence[Answer]) -> None:
    """Show each block as a failure of its hook, for the events that cannot be blocked."""
    for answer in answers:
        if answer.block:
            tell_user(turn, f"{_describe(turn, answer.hook)} failed: {answer.block}")


def _describe(turn: TurnContext, hook: Hook) -> str:
    command = turn.workspace.result_redactor.redact(hook.program.command)
    return f"The {hook.event} hook `{one_line(command, 80)}`"


def brief(text: str) -> str:
    return sentence(one_line(text, _MAX_NOTICE_LENGTH))


def tell_user(turn: TurnContext, text: str) -> None:
    (turn.parent or turn).emit(Notice(brief(text)))
