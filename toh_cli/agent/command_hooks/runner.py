"""Chooses the hooks for an event, runs them, and tells the user what went wrong."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from toh_cli.agent.checkpointer import Checkpointer
from toh_cli.agent.command_hooks.calls import UNNAMED_SUBAGENT, ToolUse
from toh_cli.agent.command_hooks.process import Answer, run_hook
from toh_cli.agent.turn import TurnContext
from toh_cli.config.hooks import Hook
from toh_cli.config.project import REVIEW_TRUST
from toh_cli.config.tables import HookEvent
from toh_cli.core.errors import ToolError
from toh_cli.core.events import Notice
from toh_cli.core.messages import Json
from toh_cli.core.text import one_line, sentence
from toh_cli.tools.read import digest, read_whole
from toh_cli.tools.tool import ToolContext

_CLOSING_SECONDS = 2.0  # For hooks in the background to end in, when the agent closes.
_MAX_NOTICE_LENGTH = 400
_MODES = {"read-only": "plan", "ask": "default", "auto": "auto", "full": "bypassPermissions"}

Run = tuple[Hook, Json]  # A hook, and the fields of its input that are particular to the event.


class HookRunner:
    def __init__(self, checkpointer: Checkpointer) -> None:
        self.hooks: list[Hook] = []
        self._checkpointer = checkpointer
        self._reported: set[tuple[str, Hook]] = set()  # Once in each turn, that a hook does not run.
        self._background: set[asyncio.Task[Answer]] = set()

    async def aclose(self) -> None:
        if self._background:
            _, running = await asyncio.wait(self._background, timeout=_CLOSING_SECONDS)
            await asyncio.gather(*(task for task in running if task.cancel()), return_exceptions=True)

    def runs_for_use(self, event: HookEvent, use: ToolUse, context: ToolContext, **fields: Any) -> list[Run]:
        fields["tool_use_id"] = context.call.id
        return [
            (hook, {"tool_name": seen.name, "tool_input": seen.input, **fields})
            for hook in self.hooks
            if hook.event == event and (seen := use.as_seen_by(hook))
            if not hook.condition or use.falls_under(hook.condition, context)
        ]

    def runs_for(self, event: HookEvent, fields: Json, name: str | None = None) -> list[Run]:
        """`name` is what a matcher is tested on, if the event has anything."""
        hooks = (hook for hook in self.hooks if hook.event == event and not hook.condition)
        return [(hook, fields) for hook in hooks if name is None or hook.matches(name)]

    async def fire(
        self, turn: TurnContext, event: HookEvent, name: str | None = None, **fields: Any
    ) -> list[Answer]:
        return await self._run_groups(turn, [self.runs_for(event, fields, name)])

    async def run_on_files(
        self, turn: TurnContext, groups: list[list[Run]], seen: dict[str, str]
    ) -> tuple[list[Answer], dict[str, str]]:
        """What these change belongs to the turn. Also gives the new digests of the known files."""
        if not (first := next((hook for runs in groups for hook, _ in runs), None)):
            return [], {}
        before = await asyncio.to_thread(_digests, seen)
        answers = await self._checkpointer.run_attributed(
            f"hook {first.event}", self._run_groups, turn, groups
        )
        after = await asyncio.to_thread(_digests, [path for path in before if before[path] == seen[path]])
        return answers, {path: now for path, now in after.items() if now != seen[path]}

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
        answer = await run_hook(hook, common | subagent | fields, main)
        answer.given = fields
        if answer.problem:
            tell(turn, f"{_describe(turn, hook)} {answer.problem}")
        if answer.message:
            main.emit(Notice(answer.message))
        if hook.in_background or hook.event == "Notification":
            report_blocks(turn, [answer])
        return answer


def _digests(paths: Iterable[str]) -> dict[str, str]:
    found = {}
    for path in paths:
        with suppress(ToolError, OSError):
            if (data := read_whole(Path(path))) is not None:
                found[path] = digest(data)
    return found


def report_blocks(turn: TurnContext, answers: Sequence[Answer]) -> None:
    """For the events that cannot be blocked."""
    for answer in answers:
        if answer.block:
            tell(turn, f"{_describe(turn, answer.hook)} failed: {answer.block}")


def _describe(turn: TurnContext, hook: Hook) -> str:
    command = turn.workspace.result_redactor.redact(hook.program.command)
    return f"The {hook.event} hook `{one_line(command, 80)}`"


def brief(text: str) -> str:
    return sentence(one_line(text, _MAX_NOTICE_LENGTH))


def tell(turn: TurnContext, text: str) -> None:
    (turn.parent or turn).emit(Notice(brief(text)))
