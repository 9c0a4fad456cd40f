"""The hook behind undo. It tells the recorder when each call that may change files begins and ends."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from toh_cli.agent.hooks import HEAD_START
from toh_cli.agent.turn import Hooks, TurnContext, overridden_methods
from toh_cli.core.errors import TohError, explain
from toh_cli.core.events import Notice
from toh_cli.core.git import is_large_repository
from toh_cli.core.messages import AssistantMessage, FileChange, Note, ToolCall, ToolResult, UserMessage
from toh_cli.core.paths import identity_of
from toh_cli.core.text import one_line, well_formed
from toh_cli.sessions.store import read_undo_notes, update_undo_notes

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

    from toh_cli.sessions.checkpoints import Checkpoint
    from toh_cli.sessions.checkpoints.recorder import Recorder, TurnRecorder

T = TypeVar("T")

_MAX_LABEL_LENGTH = 100
_GIT_OR_PARENT = r"\bgit\b|(?<![\w.])\.\.(?![\w.])"  # Not the dots of `go test ./...`.


class _TurnState:
    def __init__(self, turn: TurnContext) -> None:
        self.turn = turn
        self.folder = identity_of(turn.cwd)
        self.prompt = ""
        self.undo_notes = 0  # How many undo notes the prompt carried.
        self.timer: asyncio.TimerHandle | None = None
        self.recorder: TurnRecorder | None = None
        self.roots: tuple[Path, ...] = ()  # The folders that the recorder follows.
        self.covers_repository = False  # Whether `roots` was widened to the whole repository.
        self.open_calls: set[tuple[str, Hashable]] = set()  # (turn id, call key): subagents reuse keys.
        self.has_begun = False
        self.has_failed = False
        self.edits: dict[str, FileChange] = {}  # The tools' own line counts, summed by path.


class Checkpointer(Hooks):
    """Records each turn's checkpoint, and tells the model of an undo. Subagents share their parent's."""

    def __init__(self) -> None:
        self._state: _TurnState | None = None
        self._recorder: Recorder | None = None
        self._worker: ThreadPoolExecutor | None = None  # One thread, so that the work is done in order.
        self._last_job: Future[Any] | None = None

    def attributing(self, hook: Hooks) -> Hooks:
        """Wrap `hook` so that the files that it changes count as the turn's changes."""
        wrapped = Hooks()
        wrapped.runs_in_subagents = hook.runs_in_subagents
        for name in overridden_methods(hook):
            label = f"hook {type(hook).__name__}.{name}"
            setattr(wrapped, name, partial(self.run_attributed, label, getattr(hook, name)))
        return wrapped

    async def before_prompt(self, turn: TurnContext, prompt: UserMessage) -> UserMessage | None:
        if turn.parent:
            return None
        self.name_turn(turn, prompt.text)
        state = self._state_of(turn)
        if turn.permissions.mode != "read-only" and turn.tools.get("write"):
            delay = 0 if is_large_repository(turn.cwd) else HEAD_START  # A large scan can outlast the reply.
            state.timer = asyncio.get_running_loop().call_later(delay, self._prepare, state)
        if not turn.session.context:
            return None
        state.undo_notes = len(notes := read_undo_notes(turn.cwd, turn.session.id))
        return UserMessage((*map(Note, notes), *prompt.content))

    async def before_tool(self, turn: TurnContext, call: ToolCall) -> None:
        self._require_folder(turn)

    async def before_change(self, turn: TurnContext, call: ToolCall, paths: list[Path]) -> None:
        self._require_folder(turn)  # The folder may have gone during the approval prompt.
        tool = turn.tools.get(call.name)
        subject = well_formed(tool.subject(call.parsed_arguments() or {}) if tool else "")
        # Without a session, nothing of the conversation is stored.
        label = f"{call.name} {subject}" if (turn.parent or turn).session.log else call.name
        await self.begin_call(turn, call.id, label, "" if paths else subject, paths)

    async def after_tool(self, turn: TurnContext, call: ToolCall, result: ToolResult) -> None:
        await self.end_call(turn, call.id, has_failed=result.status != "ok" and not result.change)
        for edit in result.changes:
            edits = self._state_of(turn).edits
            total = edits.get(edit.path, FileChange(edit.path))
            edits[edit.path] = FileChange(edit.path, total.added + edit.added, total.removed + edit.removed)

    async def after_step(self, turn: TurnContext) -> None:
        self._require_folder(turn)

    async def before_stop(self, turn: TurnContext, answer: AssistantMessage) -> None:
        if self._state_of(turn).has_begun:
            self._require_folder(turn)

    async def after_turn(self, turn: TurnContext) -> None:
        state = self._state_of(turn)
        if turn.parent:
            for key in [key for id, key in state.open_calls if id == turn.id]:  # They were interrupted.
                await self.end_call(turn, key)
            return
        self.postpone(turn)
        self._state = None
        if state.recorder and self._recorder:
            if state.has_begun and (state.open_calls or not self._is_idle):
                self._recorder.hurry()
            finishing = self._submit(_finish, state.recorder, state.edits)
            if state.has_begun:  # Otherwise an interrupt need not wait for the baseline scan.
                turn.changes, notice = await self._outcome_of(state, finishing) or ((), "")
                if notice:
                    turn.emit(Notice(notice))
        if state.has_failed:
            turn.changes = tuple((state.edits | {change.path: change for change in turn.changes}).values())
        if state.undo_notes and turn.is_prompt_stored:
            await asyncio.to_thread(update_undo_notes, turn.cwd, turn.session.id, drop=state.undo_notes)

    def name_turn(self, turn: TurnContext, prompt: str) -> None:
        """The first prompt that is given becomes the checkpoint's title, unless no session is stored."""
        if not (state := self._state_of(turn)).prompt and not turn.parent and turn.session.log:
            state.prompt = one_line(turn.redactor.redact(prompt), _MAX_LABEL_LENGTH)

    def postpone(self, turn: TurnContext) -> None:
        """Put off the baseline scan of the workspace until the turn's first change."""
        if timer := self._state_of(turn).timer:
            timer.cancel()

    async def so_far(self, turn: TurnContext) -> Checkpoint | None:
        """What the running turn's finished calls have changed."""
        recorder = self._state_of(turn).recorder
        return await asyncio.to_thread(recorder.so_far) if recorder else None

    async def has_changes(self, turn: TurnContext) -> bool:
        """Whether the running turn has changed files, or may have without a checkpoint."""
        saved, state = await self.so_far(turn), self._state_of(turn)
        return bool(saved and not saved.is_empty()) or (state.has_failed and state.has_begun)

    def is_up_to_date(self, turn: TurnContext) -> bool:
        """Whether `so_far` covers the whole turn. It misses a call that was interrupted."""
        return not ((state := self._state_of(turn)).open_calls or state.has_failed)

    async def aclose(self) -> None:
        if self._recorder and self._worker:
            self._recorder.closing.set()
            await asyncio.shield(asyncio.wrap_future(self._submit(self._recorder.discard)))
            self._worker.shutdown(wait=False)
            self._recorder = self._worker = None

    async def run_attributed(
        self, label: str, method: Callable[..., Awaitable[T]], turn: TurnContext, *args: Any
    ) -> T:
        """Await `method(turn, *args)`, and count whatever it changes as the turn's."""
        if args and isinstance(args[0], UserMessage):
            self.name_turn(turn, args[0].text)
        key = object()
        if self._state_of(turn).folder == identity_of(turn.cwd):
            await self.begin_call(turn, key, label, "", ())
        try:
            return await method(turn, *args)
        finally:
            await self.end_call(turn, key)

    async def begin_call(
        self, turn: TurnContext, key: Hashable, label: str, command: str, paths: Sequence[Path]
    ) -> None:
        """Count what changes until `end_call` as the turn's work. `paths`, if any, limits that to them."""
        state, call = self._state_of(turn), (turn.id, key)
        if state.has_failed:
            return
        await self.end_call(turn, key)  # A call can announce one change after another.
        state.covers_repository = state.covers_repository or _reaches_repository(turn, command, paths)
        recorder, jobs = self._recorder_of(state), _job_commands(turn)
        label = one_line(turn.redactor.redact(label), _MAX_LABEL_LENGTH)
        command = turn.redactor.redact(command)  # Other tohs read it from a file.
        state.open_calls.add(call)
        if paths or not self._try_inline(recorder.begin_at_once, call, label, command, jobs):
            await self._outcome_of(state, self._submit(recorder.begin, call, label, command, paths, jobs))
        state.has_begun = True

    async def end_call(self, turn: TurnContext, key: Hashable, *, has_failed: bool = False) -> None:
        state, call = self._state_of(turn), (turn.id, key)
        if call in state.open_calls and (recorder := state.recorder):
            state.open_calls.remove(call)
            if not self._try_inline(recorder.end_at_once, call, jobs := _job_commands(turn)):
                await self._outcome_of(state, self._submit(recorder.end, call, jobs, has_failed))

    def _state_of(self, turn: TurnContext) -> _TurnState:
        main = turn.parent or turn
        if not self._state or self._state.turn is not main:
            self._state = _TurnState(main)
        return self._state

    def _require_folder(self, turn: TurnContext) -> None:
        if not (folder := identity_of(turn.cwd)) or folder != self._state_of(turn).folder:
            message = f"The workspace {turn.cwd} has been renamed or deleted."
            raise TohError("STORAGE", message, "Start toh again where it is now.")

    def _recorder_of(self, state: _TurnState) -> TurnRecorder:
        turn, policy = state.turn, state.turn.permissions.policy
        roots = tuple(policy.tops if state.covers_repository else policy.roots)
        if not state.recorder:
            from toh_cli.sessions.checkpoints import Header
            from toh_cli.sessions.checkpoints.recorder import Recorder, TurnRecorder

            self._recorder = self._recorder or Recorder(turn.cwd, _secret_test(turn))
            state.recorder = TurnRecorder(
                self._recorder, Header("turn", turn.session.id, turn.id, state.prompt), []
            )
        if roots != state.roots:  # A folder can be added in the middle of a turn.
            outermost = (root for root in dict.fromkeys(roots) if not any(up in roots for up in root.parents))
            state.roots, state.recorder.trees = roots, [*map(turn.workspace.tree, outermost)]
        return state.recorder

    def _prepare(self, state: _TurnState) -> None:
        if not state.recorder and state.folder:  # A failure here recurs in the first call, which reports it.
            self._submit(self._recorder_of(state).prepare)

    @property
    def _is_idle(self) -> bool:
        return not self._last_job or self._last_job.done()

    def _try_inline(self, work: Callable[..., bool], *args: Any) -> bool:
        """Try `work` on the event loop: most commands change nothing, and a thread would cost more."""
        with suppress(OSError):  # The thread tries again, and reports it.
            return self._is_idle and work(*args)
        return False

    def _submit(self, work: Callable[..., T], *args: Any) -> Future[T]:
        from concurrent.futures import ThreadPoolExecutor

        self._worker = self._worker or ThreadPoolExecutor(1, "checkpoints")
        self._last_job = job = self._worker.submit(work, *args)
        return job

    async def _outcome_of(self, state: _TurnState, job: Future[T]) -> T | None:
        """Await `job`. A failure becomes a notice, and never ends the turn."""
        waiting = asyncio.wrap_future(job)
        # Retrieve the exception even after an interrupt, or asyncio would log it.
        waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            return await asyncio.shield(waiting)
        except (TohError, OSError) as error:
            if self._recorder:
                self._submit(self._recorder.discard)
            if not state.has_failed:
                state.has_failed, cause = True, explain(error)
                scope = "The rest of this turn" if state.has_begun else "This turn"
                state.turn.emit(
                    Notice(f"{scope} has no checkpoint, so it cannot be undone. {cause.message} {cause.hint}")
                )
            return None


def _finish(recorder: TurnRecorder, edits: dict[str, FileChange]) -> tuple[tuple[FileChange, ...], str]:
    """What the turn changed, and the notice about what undo does not cover."""
    if not (checkpoint := recorder.finish()):
        return (), ""
    from toh_cli.sessions.checkpoints.history import describe, uncovered_notice

    uncovered = {os.fsdecode(each.path) for each in checkpoint.uncovered()} & edits.keys()
    changes = (edits[each.path] if each.path in uncovered else each for each in describe([checkpoint]))
    return tuple(changes), uncovered_notice(checkpoint)


def _reaches_repository(turn: TurnContext, command: str, paths: Sequence[Path]) -> bool:
    """Whether a call may change the repository outside the workspace, as `git reset --hard` does."""
    if (top := turn.permissions.policy.repository) == turn.cwd:
        return False
    is_named = any(path.is_relative_to(top) and not path.is_relative_to(turn.cwd) for path in paths)
    rest = re.sub(rf"{re.escape(str(turn.cwd))}(?![\w.-])", "", command)
    return is_named or str(top) in rest or bool(re.search(_GIT_OR_PARENT, command))


def _job_commands(turn: TurnContext) -> list[str]:
    return [job.command for each in (turn, turn.parent) if each for job in each.workspace.jobs.running]


def _secret_test(turn: TurnContext) -> Callable[[Path], bool]:
    """A predicate for secret files. Links are found first, since one with a secret name marks its target."""
    policy = turn.permissions.policy
    follow_links = cache(partial(turn.workspace.secret_files, policy))

    def is_secret(path: Path) -> bool:
        follow_links()
        return policy.is_secret(path)

    return is_secret
