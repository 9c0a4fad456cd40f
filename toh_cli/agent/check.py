"""`--check`: a turn ends well only once the user's command has passed."""

import asyncio
import copy
import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from toh_cli.agent.checkpointer import Checkpointer
from toh_cli.agent.denied_files import DeniedFiles
from toh_cli.agent.turn import Hooks, TurnContext
from toh_cli.core.errors import TohError, ToolDenied, suggest
from toh_cli.core.events import ApprovalRequest, CheckFinished, CheckResult, CheckStarted, Emit
from toh_cli.core.messages import (
    CHECK_CALL,
    AssistantMessage,
    Note,
    ToolCall,
    ToolResult,
    UserMessage,
    as_text,
)
from toh_cli.core.paths import real_path
from toh_cli.core.text import one_line, plural
from toh_cli.providers.route import Route
from toh_cli.sessions.checkpoints import Change, Checkpoint, Uncovered, shown
from toh_cli.sessions.session import new_id
from toh_cli.tools.bash import BashTool
from toh_cli.tools.output import clip_line, output_folder
from toh_cli.tools.registry import ToolRegistry

MAX_RETURNS = 3  # How often a failure goes back to the model.
_OUTPUT_BYTES = 10_000
_TIMEOUT_NOTE = r"(?m)^\[Timed out after .*\]$"  # Its advice is for the model's own commands.
_CUT_NOTE = r"(?m)^\[… output truncated: .* in (/.*) to search or read\.\]$"
_FAILURE_LINE = re.compile(r"FAIL|ERROR|[eE]rror\b|Exception\b|panic|not ok|[✕✗●]")
_MAX_FAILURE_LINES = 20

_TESTS = re.compile(
    r"(^|/)(?i:tests?|specs?|__tests__|__snapshots__|__mocks__|testdata|e2e|cypress|.*\.tests)/"
    r"|(^|/)(test_[^/]*|tests?\.\w+|[^/]*([._-](test|spec|cy|unittest)|[a-z](Tests?|Spec))\.\w+)$"
)
# These change how the existing tests run even when they are new.
_TEST_SETTINGS = re.compile(
    r"(^|/)(conftest\.py|\.?pytest\.(ini|toml)|tox\.(ini|toml)|noxfile\.py|\.coveragerc|\.rspec|\.mocharc.*"
    r"|phpunit\.xml.*|nextest\.toml|(jest|vitest|playwright|cypress|karma|ava)\.(conf|setup|workspace).*)$"
)
# These can hold the settings of tests, or the command that runs them.
_PROJECT_SETTINGS = re.compile(
    r"(^|/)(pyproject\.toml|setup\.cfg|package\.json|vite\.config\.\w+|deno\.jsonc?|(GNUm|[Mm])akefile"
    r"|[Jj]ustfile|Rakefile|Cargo\.toml|pom\.xml|build\.gradle(\.kts)?|CMakeLists\.txt)$"
)
# Each program that a command starts, or else the script that it gives to an interpreter.
_PROGRAMS = (
    r"""(?:^|[;&|(\n])\s*(?:\w+=\S*\s+)*(?:\S*(?:sh|python[\d.]*|node)\s+(?:-\S+\s+)*)?["']?([\w./-]+)"""
)


class Check(Hooks):
    """Runs the command when the model has answered, and sends a failure back to it."""

    runs_in_subagents = False

    def __init__(
        self, command: str, timeout: float, checkpointer: Checkpointer, *, is_required: bool
    ) -> None:
        """Unless it `is_required`, it applies only to a turn that changes files."""
        self._command = command
        self._timeout = timeout
        self._checkpointer = checkpointer
        self._is_required = is_required
        self._denied: DeniedFiles | None = None
        self.runs = 0
        self.printed = ""  # By the last run, without the notes for the model.
        self._has_passed = False

    async def before_prompt(self, turn: TurnContext, prompt: UserMessage) -> UserMessage | None:
        self.require_allowed(turn)
        await self.begin(turn)
        when = "When you answer" if self._is_required else "If you change files, then when you answer"
        note = (
            f"{when}, toh runs this check, which must pass. Do not weaken it or its tests.\n$ {self._command}"
        )
        return UserMessage((*prompt.content, Note(note))) if prompt.content else None

    async def after_reply(self, turn: TurnContext, reply: AssistantMessage, route: Route) -> None:
        self._has_passed = False  # The turn has gone on, so a pass is out of date.

    async def after_step(self, turn: TurnContext) -> None:
        assert self._denied
        if await asyncio.to_thread(self._denied.are_touched):
            await self._save_denied_changes(turn)  # Now, since toh could be killed.

    async def before_stop(self, turn: TurnContext, answer: AssistantMessage) -> str | None:
        if turn.permissions.is_planning:  # The check may write, and the model could mend nothing.
            return None
        if not (self._is_required or await self._checkpointer.has_changes(turn)):
            return None
        if not (failure := await self.run(turn, turn.emit)):
            return None
        if self.runs > MAX_RETURNS:
            message = f"The check `{one_line(self._command, 80)}` failed {plural(self.runs, 'time')}."
            raise TohError("CHECK_FAILED", message)
        return f"The check failed. Fix the cause, then answer again.\n$ {self._command}\n{failure}"

    async def after_turn(self, turn: TurnContext) -> None:
        if self._is_required or await self._checkpointer.has_changes(turn):
            checkpoint = await self._checkpointer.so_far(turn)
            tests = list(_changed_tests(checkpoint, self._command))
            result = CheckResult(self._command, self._has_passed, self.runs, tests)
            turn.check = turn.redactor.redact_content(result)
        await self._save_denied_changes(turn)

    async def _save_denied_changes(self, turn: TurnContext) -> None:
        if self._denied:
            names = _changed_files(await self._checkpointer.so_far(turn))
            own = {str(turn.cwd / os.fsdecode(name)) for name in names}
            is_known = self._checkpointer.is_up_to_date(turn)
            await asyncio.to_thread(self._denied.save_record, lambda path: path in own or not is_known)

    async def begin(self, turn: TurnContext) -> None:
        """From now on no denied path may change."""
        self._denied = await asyncio.to_thread(DeniedFiles, turn.permissions, turn.workspace)

    async def require_unchanged(self) -> None:
        assert self._denied
        _refuse_if_any(await asyncio.to_thread(self._denied.before_check))

    def require_allowed(self, turn: TurnContext) -> None:
        """For before the model is paid."""
        if self._is_required:
            try:
                turn.permissions.check_denied(ApprovalRequest("", BashTool.name, "command", self._command))
            except ToolDenied as denial:
                raise _cannot_run(denial.message) from None

    async def run(self, turn: TurnContext, emit: Emit) -> str:
        """What a failure printed; empty if it passed. Raises if nothing that the model does could help."""
        assert self._denied
        self._is_required, self._has_passed = True, False
        await self.require_unchanged()
        if checkpoint := await self._checkpointer.so_far(turn):
            await asyncio.to_thread(drop_bytecode, turn.cwd, checkpoint)
        self.runs += 1
        arguments = as_text({"command": self._command, "timeout": self._timeout})
        call = ToolCall(new_id(), BashTool.name, arguments)
        emit(CheckStarted(turn.redactor.redact_content(replace(call, name=CHECK_CALL))))
        result = await self._execute(turn, call, emit)
        changed = await asyncio.to_thread(self._denied.after_check)
        self._has_passed = result.status == "ok" and result.exit_code == 0 and not changed
        stopped = f"[Stopped at its time limit of {self._timeout:g} s.]"
        output, note = (re.sub(_TIMEOUT_NOTE, stopped, text) for text in (result.output, result.model_note))
        output = output if self._has_passed else await _with_cut_failures(output, turn)
        status = "error" if result.status == "ok" and not self._has_passed else result.status
        result = replace(result, name=CHECK_CALL, output=output, model_note=note, status=status)
        self.printed = result.shown
        emit(CheckFinished(result))
        _refuse_if_any(changed)
        if result.status == "denied":
            raise _cannot_run(result.shown)
        return "" if self._has_passed else output

    async def _execute(self, turn: TurnContext, call: ToolCall, emit: Emit) -> ToolResult:
        """Of the hooks only the checkpointer takes part, so that none can change the verdict."""
        context = turn.tool_context(call)
        context.can_background = False
        context.emit, context.output_limit = emit, _OUTPUT_BYTES
        context.on_change = partial(self._checkpointer.begin_call, turn, call.id, CHECK_CALL, self._command)
        if turn.permissions.mode != "auto":  # There the model may have changed it unseen, so it is confined.
            context.permissions = copy.copy(turn.permissions)
            context.permissions.mode = "full"
        result = await ToolRegistry([BashTool()]).run(context)
        await self._checkpointer.end_call(turn, call.id)
        return result


def drop_bytecode(root: Path, checkpoint: Checkpoint) -> None:
    """Python takes a module for unchanged if it has the same size and was written in the same second."""
    for name in {change.path for call in checkpoint.calls for change in call.changes}:
        source = root / os.fsdecode(name)
        if source.suffix == ".py" and real_path(cache := source.with_name("__pycache__")) == cache:
            with suppress(OSError):
                for compiled in cache.glob(f"{glob.escape(source.stem)}.*.pyc"):
                    compiled.unlink()


async def _with_cut_failures(output: str, turn: TurnContext) -> str:
    """Many test runners report a failure where it happens, which can be in the part that was cut."""
    for cut in re.finditer(_CUT_NOTE, output):
        # The check can print such a note too, so it counts only for toh's own file, which is masked.
        if (saved := Path(cut[1])).parent == output_folder(turn.permissions.policy):
            await turn.workspace.saved_outputs.write(cut[1])
            with suppress(OSError):
                lines = await asyncio.to_thread(_failure_lines, saved, output)
                return "\n".join([output[: cut.end()], *lines]) + output[cut.end() :]
    return output


def _failure_lines(file: Path, shown_already: str) -> list[str]:
    with file.open(errors="replace") as lines:
        found = (line.rstrip() for line in lines if _FAILURE_LINE.search(line))
        new = (clip_line(line, 200) for line in found if line not in shown_already)
        return list(islice(new, _MAX_FAILURE_LINES))


def _changed_files(checkpoint: Checkpoint | None) -> dict[bytes, Change | Uncovered]:
    """The first change to each."""
    if not checkpoint:
        return {}
    changes = (steps[0].change for steps in checkpoint.steps().values())
    uncovered = {each.path: each for each in checkpoint.uncovered() if each.is_file}
    return {**{each.path: each for each in changes if not each.is_folder}, **uncovered}


def _changed_tests(checkpoint: Checkpoint | None, command: str) -> Iterator[str]:
    scripts = {os.path.normpath(name) for name in re.findall(_PROGRAMS, command)}
    for name, change in sorted(_changed_files(checkpoint).items()):
        if isinstance(change, Change) and change.is_ignored:
            continue
        existed = change.before if isinstance(change, Change) else change.effect != "made"
        is_test = (path := shown(name)) in scripts or _TESTS.search(path) or _PROJECT_SETTINGS.search(path)
        if _TEST_SETTINGS.search(path) or (is_test and existed):
            yield path


def _refuse_if_any(denied: list[str]) -> None:
    if denied:
        message = "The check cannot pass, since a path under a deny rule has changed:"
        hint = suggest(
            "{} takes a turn back. To accept the change, save the file again.", "toh undo", "/undo"
        )
        raise TohError("CHECK_FAILED", message, hint, quote=", ".join(denied))


def _cannot_run(denial: str) -> TohError:
    return TohError("CHECK_FAILED", f"The check could not run. {denial}", "Change the rules, or the check.")
