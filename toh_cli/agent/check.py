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
from toh_cli.core.errors import TohError, ToolDenied, suggest, unapproved_plan_error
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
from toh_cli.tools.output import clip_line
from toh_cli.tools.registry import ToolRegistry

_MAX_FIX_ROUNDS = 3  # How often a failure goes back to the model.
_OUTPUT_BYTES = 10_000
_FAILURE_LINE = re.compile(r"FAIL|ERROR|[eE]rror\b|Exception\b|panic|not ok|[✕✗●]")
_MAX_FAILURE_LINES = 20

_TESTS = re.compile(
    r"(^|/)(?i:tests?|specs?|__tests__|__snapshots__|__mocks__|testdata|e2e|cypress|.*\.tests)/"
    r"|(^|/)(test_[^/]*|tests?\.\w+|[^/]*([._-](test|spec|cy|unittest)|[a-z](Tests?|Spec))\.\w+)$"
)
# Files that change how the existing tests run, even when the file is new.
_TEST_SETTINGS = re.compile(
    r"(^|/)(conftest\.py|\.?pytest\.(ini|toml)|tox\.(ini|toml)|noxfile\.py|\.coveragerc|\.rspec|\.mocharc.*"
    r"|phpunit\.xml.*|nextest\.toml|(jest|vitest|playwright|cypress|karma|ava)\.(conf|setup|workspace).*)$"
)
# Files that can hold test settings, or the command that runs the tests.
_PROJECT_SETTINGS = re.compile(
    r"(^|/)(pyproject\.toml|setup\.cfg|package\.json|vite\.config\.\w+|deno\.jsonc?|(GNUm|[Mm])akefile"
    r"|[Jj]ustfile|Rakefile|Cargo\.toml|pom\.xml|build\.gradle(\.kts)?|CMakeLists\.txt)$"
)
# Each program that a command starts, or else the script that it gives to an interpreter.
_PROGRAMS = (
    r"""(?:^|[;&|(\n])\s*(?:\w+=\S*\s+)*(?:\S*(?:sh|python[\d.]*|node)\s+(?:-\S+\s+)*)?["']?([\w./-]+)"""
)

_Changes = dict[bytes, Change | Uncovered]  # The first change to each file, by path.


class Check(Hooks):
    """Runs the command when the model has answered, and sends a failure back to it."""

    runs_in_subagents = False

    def __init__(
        self, command: str, timeout: float, checkpointer: Checkpointer, *, is_required: bool
    ) -> None:
        """Without `is_required`, the check applies only to a turn that changes files."""
        self._command = command
        self._timeout = timeout
        self._checkpointer = checkpointer
        self._is_required = is_required
        self._denied: DeniedFiles | None = None  # If there are deny rules.
        self.runs = 0
        self.printed = ""  # The last run's output, without the notes for the model.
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
        is_touched = await asyncio.to_thread(self._denied.are_touched) if self._denied else False
        if is_touched:
            await self._record_denied(turn, await self._changed_files(turn))  # In case toh is killed.

    async def before_stop(self, turn: TurnContext, answer: AssistantMessage) -> str | None:
        if turn.permissions.is_planning:  # The check may write files, and the model could fix nothing.
            return None
        if not (self._is_required or await self._checkpointer.has_changes(turn)):
            return None
        if not (failure := await self.run(turn, turn.emit)):
            return None
        if self.runs > _MAX_FIX_ROUNDS:
            message = f"The check `{one_line(self._command, 80)}` failed {plural(self.runs, 'time')}."
            raise TohError("CHECK_FAILED", message)
        return f"The check failed. Fix the cause, then answer again.\n$ {self._command}\n{failure}"

    async def after_turn(self, turn: TurnContext) -> None:
        changed = await self._changed_files(turn)
        # With a user to approve it, planning can take several turns. The check is for the work after it.
        is_due = self._is_required and not (turn.permissions.is_planning and turn.tools.get("exit_plan_mode"))
        if is_due or changed or await self._checkpointer.has_changes(turn):
            tests = list(_changed_tests(changed, self._command))
            result = CheckResult(self._command, self._has_passed, self.runs, tests)
            turn.check = turn.redactor.redact_content(result)
        await self._record_denied(turn, changed)
        if turn.check and not self._has_passed:  # If the turn has failed already, that error stands.
            if turn.permissions.is_planning:
                raise unapproved_plan_error()
            raise TohError("CHECK_FAILED", "The check did not run on the turn's changes.", "Try again.")

    async def _changed_files(self, turn: TurnContext) -> _Changes:
        if not (checkpoint := await self._checkpointer.so_far(turn)):
            return {}
        changes = (steps[0] for steps in checkpoint.steps().values())
        uncovered = {each.path: each for each in checkpoint.uncovered() if each.is_file}
        return {**{each.path: each for each in changes if not each.is_folder}, **uncovered}

    async def _record_denied(self, turn: TurnContext, changed: _Changes) -> None:
        if self._denied:
            own = {str(turn.cwd / os.fsdecode(name)) for name in changed}
            is_known = self._checkpointer.is_up_to_date(turn)
            await asyncio.to_thread(self._denied.save_record, lambda path: path in own or not is_known)

    async def begin(self, turn: TurnContext) -> None:
        """Snapshot the paths under deny rules. The check cannot pass if any of them changes afterwards."""
        if any(rule.effect == "deny" for rule in turn.permissions.rules()):
            self._denied = await asyncio.to_thread(DeniedFiles, turn.permissions, turn.workspace)

    async def require_unchanged(self) -> None:
        if self._denied:
            _refuse_if_any(await asyncio.to_thread(self._denied.before_check))

    def require_allowed(self, turn: TurnContext) -> None:
        """Raise if a rule denies the check's command, before any request is paid for."""
        if self._is_required:
            try:
                turn.permissions.check_denied(ApprovalRequest("", BashTool.name, "command", self._command))
            except ToolDenied as denial:
                raise _cannot_run(denial.message) from None

    async def run(self, turn: TurnContext, emit: Emit) -> str:
        """The failed check's output, or empty if it passed. Raises if the model could not fix the cause."""
        self._is_required, self._has_passed = True, False
        await self.require_unchanged()
        if checkpoint := await self._checkpointer.so_far(turn):
            await asyncio.to_thread(drop_bytecode, turn.cwd, checkpoint)
        self.runs += 1
        arguments = as_text({"command": self._command, "timeout": self._timeout})
        call = ToolCall(new_id(), BashTool.name, arguments)
        emit(CheckStarted(turn.redactor.redact_content(replace(call, name=CHECK_CALL))))
        try:
            result = await self._execute(turn, call, emit)
            changed = await asyncio.to_thread(self._denied.after_check) if self._denied else []
        except BaseException:  # Front ends would otherwise show the check as running for ever.
            emit(CheckFinished(ToolResult(call.id, CHECK_CALL, "", "error", state="interrupted")))
            raise
        self._has_passed = result.status == "ok" and result.exit_code == 0 and not changed
        if result.status == "ok" and not self._has_passed:
            result = replace(result, status="error")
        self.printed = result.shown
        emit(CheckFinished(replace(result, name=CHECK_CALL)))
        _refuse_if_any(changed)
        if result.status == "denied":
            raise _cannot_run(result.shown)
        return "" if self._has_passed else result.output

    async def _execute(self, turn: TurnContext, call: ToolCall, emit: Emit) -> ToolResult:
        """Run the command with no hook but the checkpointer, so that no hook can change the verdict."""
        context = turn.tool_context(call)
        context.can_background = False
        context.emit, context.output_limit = emit, _OUTPUT_BYTES
        context.on_change = partial(self._checkpointer.begin_call, turn, call.id, CHECK_CALL, self._command)
        if turn.permissions.mode != "auto":  # In auto it stays sandboxed: it may run unreviewed code.
            context.permissions = copy.copy(turn.permissions)
            context.permissions.mode = "full"
        result = await ToolRegistry([BashTool()]).run(context)
        await self._checkpointer.end_call(turn, call.id)
        if result.status == "error" and (saved := context.saved_output):
            await turn.workspace.saved_outputs.write(str(saved))
            with suppress(OSError):
                return replace(
                    result, output=await asyncio.to_thread(_with_cut_failures, result.output, saved)
                )
        return result


def drop_bytecode(root: Path, checkpoint: Checkpoint) -> None:
    """Delete the changed modules' bytecode. Python misses an edit of the same size in the same second."""
    for name in {change.path for call in checkpoint.calls for change in call.changes}:
        source = root / os.fsdecode(name)
        if source.suffix == ".py" and real_path(cache := source.with_name("__pycache__")) == cache:
            with suppress(OSError):
                for compiled in cache.glob(f"{glob.escape(source.stem)}.*.pyc"):
                    compiled.unlink()


def _with_cut_failures(output: str, saved: Path) -> str:
    """Add the failure lines that truncation cut from `output`, since many runners print them mid-run."""
    with saved.open(errors="replace") as lines:
        found = (line.rstrip() for line in lines if _FAILURE_LINE.search(line))
        new = islice((line for line in found if line not in output), _MAX_FAILURE_LINES)
        failures = "".join(f"{clip_line(line, 200)}\n" for line in new)
    after_cut = output.find("\n", output.find(str(saved))) + 1  # The line that marks the cut names the file.
    return output[:after_cut] + failures + output[after_cut:]


def _changed_tests(changed: _Changes, command: str) -> Iterator[str]:
    scripts = {os.path.normpath(name) for name in re.findall(_PROGRAMS, command)}
    for name, change in sorted(changed.items()):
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
