"""The user's hook commands, in Claude Code's protocol, and its permission rules that toh's cannot express."""

from __future__ import annotations

import asyncio
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from toh_cli.agent.checkpointer import Checkpointer
from toh_cli.agent.hook_runner import (
    UNNAMED_SUBAGENT,
    Answer,
    HookRunner,
    Run,
    brief,
    excerpt,
    report_blocks,
    tell_user,
)
from toh_cli.agent.turn import Hooks, TurnContext
from toh_cli.config.claude_rules import ClaudeRule
from toh_cli.config.entries import Entry, Hook
from toh_cli.config.settings import HookEvent
from toh_cli.core.errors import TohError, ToolDenied, ToolError, suggest
from toh_cli.core.events import ApprovalRequest, Decision, Notice
from toh_cli.core.messages import AssistantMessage, Json, Note, ToolCall, ToolResult, UserMessage, as_text
from toh_cli.core.text import sentence
from toh_cli.sessions.session import Seen
from toh_cli.tools.permissions.shell_scan import scan_commands
from toh_cli.tools.tool import MAX_OUTPUT_BYTES, ToolContext

_TOOLS = {  # Claude Code's name for each of toh's tools.
    **{name: name.title() for name in ("bash", "read", "write", "edit", "grep")},
    "find": "Glob",
    "task": "Agent",
    "web_search": "WebSearch",
    "web_fetch": "WebFetch",
    "exit_plan_mode": "ExitPlanMode",
    "ask_user_question": "AskUserQuestion",
}
_ARGUMENTS = {  # Claude Code's name for each argument, where it differs.
    "old_text": "old_string",
    "new_text": "new_string",
    "background": "run_in_background",
    "unsandboxed": "dangerouslyDisableSandbox",
    "ignore_case": "-i",
    "context": "-C",
    "agent": "subagent_type",
}
_FILE_TOOLS = ("Read", "Write", "Edit")
_KINDS = {"Read": "read", "Grep": "read", "Glob": "read", "Edit": "edit", "Write": "edit"}
_PATCHED_FILE = r"(?m)^\*\*\* (Add File|Update File|Delete File|Move to): *(.*\S)[ \t]*\n"

MAX_CONTINUATIONS = 8
IDLE_SECONDS = 60.0
_LIST_HOOKS = suggest("{} lists the hooks.", "toh doctor", "/hooks")


class ToolUse(Struct, frozen=True):
    """A tool call in Claude Code's terms. A call that changes several files has one use for each."""

    name: str
    input: Json
    aliases: tuple[str, ...] = ()  # The other names that a matcher can have for it.
    is_exact: bool = True  # Whether a call with just this input would do the same.

    @property
    def file(self) -> str:
        return as_text(self.input.get("file_path", "")) if self.name in _FILE_TOOLS else ""

    def as_seen_by(self, hook: Hook) -> ToolUse | None:
        """This use in the form that `hook` expects, or None if it does not match. codex's expect a patch."""
        if self.name in ("Edit", "Write") and "apply_patch" in hook.matcher and hook.matches("apply_patch"):
            return ToolUse("apply_patch", self.input | {"command": self._as_patch()}, is_exact=False)
        return self if hook.matches(self.name, *self.aliases) else None

    def response(self, result: ToolResult) -> Json:
        fields: Json = {"success": True, "output": result.output}
        if self.name == "Bash":
            return fields | {
                "stdout": result.output,
                "stderr": "",
                "interrupted": False,
                "exit_code": result.exit_code,
            }
        return fields | {"filePath": self.file} if self.file else fields

    def request(self, context: ToolContext) -> ApprovalRequest:
        """The approval request for this use, to show to the user or to match against a rule."""
        if kind := _KINDS.get(self.name):
            return context.request("read" if kind == "read" else "edit", self.file or self.input["path"])
        if self.name == "Bash":
            return context.request("command", as_text(self.input.get("command", "")))
        if self.name == "WebFetch":
            return context.request("fetch", as_text(self.input.get("url", "")))
        if self.name.startswith("mcp__"):
            return replace(context.request("mcp", as_text(self.input)), tool=self.name)
        return context.request(
            "question", f"May the model call {context.call.name} with {as_text(self.input)}?"
        )

    def falls_under(self, rule: ClaudeRule, context: ToolContext) -> bool:
        """Whether `rule` matches this use, read as broadly as a deny rule would be."""
        if rule.converted:
            is_for_tool = not (self.name == "Bash" and rule.converted.startswith("edit:"))
            return is_for_tool and context.permissions.matches(rule.converted, self.request(context))
        if not any(fnmatchcase(name, rule.tool) for name in (self.name, *self.aliases)):
            return False
        pattern, texts = rule.specifier, [as_text(self.input.get("subagent_type", ""))]
        if (option := re.fullmatch(r"(\w+) *: *(.*)", pattern)) and option[1] in self.input:
            pattern, texts = option[2], [as_text(self.input[option[1]])]
        elif self.name == "Bash":
            texts = [command := as_text(self.input.get("command", ""))]
            with suppress(RecursionError):
                texts += (" ".join(word.source for word in each.words) for each in scan_commands(command))
        pattern = pattern.replace("[", "[[]").replace("?", "[?]")
        return not pattern or any(fnmatchcase(f"{text}{end}", pattern) for text in texts for end in ("", " "))

    def _as_patch(self) -> str:
        parts = (("-", "old_string"), ("+", "new_string"), ("+", "content"))
        lines = (
            sign + line for sign, name in parts for line in as_text(self.input.get(name, "")).splitlines()
        )
        header = f"Add File: {self.file}" if self.name == "Write" else f"Update File: {self.file}\n@@"
        return "\n".join(["*** Begin Patch", f"*** {header}", *lines, "*** End Patch\n"])


def tool_uses(context: ToolContext) -> list[ToolUse]:
    """The call in Claude Code's terms. Empty if the tool is sure to refuse its arguments."""
    name, arguments = context.call.name, context.call.parsed_arguments()
    if arguments is None:
        return []
    given = {key: value for key, value in arguments.items() if value is not None}
    match name, given.get("command"):
        case "apply_patch", _:
            uses = _patch_uses(as_text(given.get("input", "")))
        case "str_replace_editor", command:
            uses = [_editor_use(command, given)]
        case "job", _ if given.get("input"):  # What is typed into a shell is a command too.
            uses = [ToolUse("Bash", {"command": given["input"]}, is_exact=False)]
        case _ if name in _TOOLS:
            uses = [_own_use(name, given)]
        case _:
            return [ToolUse(name, arguments)]
    try:
        return [replace(_with_real_path(use, context), aliases=(*use.aliases, name)) for use in uses]
    except ToolError:
        return []


def _own_use(name: str, given: Json) -> ToolUse:
    tool, fields = _TOOLS[name], _renamed(given)
    if tool in _FILE_TOOLS:
        fields["file_path"] = fields.pop("path", "")
    if tool == "Bash" and isinstance(fields.get("timeout"), int | float):
        fields["timeout"] = round(fields["timeout"] * 1000)
    if tool == "Agent":
        return ToolUse(tool, {"subagent_type": UNNAMED_SUBAGENT} | fields, ("Task",))
    if not (tool == "Edit" and isinstance(fields.get("edits"), list) and fields["edits"]):
        return ToolUse(tool, fields)
    # A script that looks only at `new_string` must still see all that is written.
    edits = [_renamed(edit) for edit in fields["edits"] if isinstance(edit, dict)]
    for key in ("old_string", "new_string"):
        fields[key] = "\n".join(as_text(each[key]) for each in (fields, *edits) if each.get(key))
    return ToolUse(tool, fields | {"edits": edits}, ("MultiEdit",), is_exact=False)


def _renamed(given: Json) -> Json:
    return {_ARGUMENTS.get(name, name): value for name, value in given.items()}


def _editor_use(command: object, given: Json) -> ToolUse:
    file = {"file_path": given.get("path", "")}
    if command == "view":
        return ToolUse("Read", file, is_exact="view_range" not in given)
    if command == "create":
        return ToolUse("Write", file | {"content": given.get("file_text", "")})
    strings = {"old_string": given.get("old_str", ""), "new_string": given.get("new_str", "")}
    return ToolUse("Edit", file | strings, is_exact=command == "str_replace")


def _patch_uses(patch: str) -> list[ToolUse]:
    """A use for each file that the patch names, including those that it deletes or moves."""
    _, *parts = re.split(_PATCHED_FILE, patch.replace("\r\n", "\n"))
    uses = []
    for action, path, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        old, new = ("\n".join(line[1:] for line in text.split("\n") if line[:1] == sign) for sign in "-+")
        if action == "Add File":
            uses.append(ToolUse("Write", {"file_path": path, "content": f"{new}\n"}, is_exact=False))
        else:
            uses.append(
                ToolUse("Edit", {"file_path": path, "old_string": old, "new_string": new}, is_exact=False)
            )
    return uses


def _with_real_path(use: ToolUse, context: ToolContext) -> ToolUse:
    if use.name not in _KINDS:
        return use
    key = "file_path" if use.name in _FILE_TOOLS else "path"
    path = context.resolve(as_text(use.input.get(key) or "."), may_create=use.name == "Write")
    return replace(use, input=use.input | {key: str(path)})


class CommandHooks(Hooks):
    """Runs the user's hooks for an agent and its subagents. A turn keeps the hooks that it began with."""

    def __init__(self, checkpointer: Checkpointer) -> None:
        self._checkpointer = checkpointer
        self._runner = HookRunner(checkpointer)
        self._rules: list[ClaudeRule] = []
        self._latest_turn: TurnContext | None = None  # None unless a session is open.
        self._start_notes: list[Note] = []  # From `SessionStart` hooks, until a prompt carries them.
        self._prompt_notes: list[Note] | None = None  # None until the hooks accept this turn's prompt.
        # By turn and call id: the call's uses, and the notes to add to its result.
        self._calls: dict[tuple[str, str], tuple[list[ToolUse], list[str]]] = {}
        self._edited: set[str] = set()
        self._continuations = Counter[str]()  # By turn.
        self._stop_reason = ""
        self._idle_timer: asyncio.TimerHandle | None = None

    def load(self, entries: Iterable[Entry]) -> None:
        values = [entry.value for entry in entries]
        self._runner.hooks = [value for value in values if isinstance(value, Hook)]
        self._rules = [value for value in values if isinstance(value, ClaudeRule)]
        if not any(hook.event == "SessionStart" for hook in self._runner.hooks):
            self._runner.exports = {}

    @property
    def exports(self) -> dict[str, str]:
        return self._runner.exports

    # The session

    async def open_session(self, turn: TurnContext, *, in_turn: bool = False) -> None:
        """Run the `SessionStart` hooks once for each session, after `SessionEnd` for the previous one."""
        earlier = self._latest_turn
        if not earlier or earlier.session is not turn.session:
            switch = "resume" if turn.session.context else "clear"
            await self.end_session(switch)
            source = switch if earlier or turn.session.context else "startup"
            self._start_notes = await self._start_session(turn, source, in_turn=in_turn)
        self._latest_turn = turn

    async def submit(self, turn: TurnContext, prompt: UserMessage) -> None:
        """Run the prompt hooks, once in a turn. They see a `/command` before it is expanded."""
        if self._prompt_notes is None:
            self._stop_idle_timer()
            self._checkpointer.name_turn(turn, prompt.text)
            await self.open_session(turn, in_turn=True)
            self._prompt_notes = (
                await self.review_message(turn, prompt, in_turn=True) if prompt.content else []
            )
            self._check_stopped()

    async def review_message(
        self, turn: TurnContext, prompt: UserMessage, *, in_turn: bool = False
    ) -> list[Note]:
        """What the prompt hooks add to a message of the user's. Raises if one blocks it."""
        answers = await self._runner.fire(turn, "UserPromptSubmit", {"prompt": prompt.text}, in_turn=in_turn)
        if reason := _block_reasons(answers) or _stop_reason(answers):
            raise TohError("PERMISSION_DENIED", f"A hook blocked the prompt: {sentence(reason)}", _LIST_HOOKS)
        return _notes(answers)

    async def before_prompt(self, turn: TurnContext, prompt: UserMessage) -> UserMessage | None:
        if turn.parent:
            return None
        await self.submit(turn, prompt)
        return replace(prompt, content=(*prompt.content, *(self._prompt_notes or ()), *self._start_notes))

    async def before_steering(self, turn: TurnContext, message: UserMessage) -> UserMessage:
        try:
            notes = await self.review_message(turn, message, in_turn=True)
            return replace(message, content=(*message.content, *notes))
        except TohError as error:
            turn.emit(Notice(error.message))
            return UserMessage(())

    async def before_compact(self, turn: TurnContext) -> None:
        trigger = "auto" if turn.is_prompt_stored else "manual"
        fields = {"trigger": trigger, "custom_instructions": ""}
        answers = await self._runner.fire(turn, "PreCompact", fields, trigger, in_turn=turn.is_prompt_stored)
        if (reason := _block_reasons(answers)) and trigger == "manual":
            raise TohError("PERMISSION_DENIED", f"A hook blocked the compaction: {reason}", _LIST_HOOKS)
        if reason:
            tell_user(turn, f"The context window is full, so toh compacts although a hook objects: {reason}")

    async def after_compact(self, turn: TurnContext) -> None:
        if not turn.parent and (
            notes := await self._start_session(turn, "compact", in_turn=turn.is_prompt_stored)
        ):
            turn.store(UserMessage(tuple(notes)))

    async def after_step(self, turn: TurnContext) -> None:
        self._check_stopped()

    async def before_stop(self, turn: TurnContext, answer: AssistantMessage) -> str | None:
        fields: Json = {
            "stop_hook_active": turn.id in self._continuations,
            "last_assistant_message": answer.text,
        }
        runs = (
            self._runner.runs_for("SubagentStop", fields, turn.subagent or UNNAMED_SUBAGENT)
            if turn.parent
            else self._runner.runs_for("Stop", fields)
        )
        # Track only edited files: stop hooks can be slow, and the user may edit a file that was only read.
        edited = {path: known for path, known in turn.session.seen.items() if path in self._edited}
        answers, changed = await self._runner.run_on_files(turn, [runs], edited)
        if changed:
            turn.session.append(Seen(changed))
        if stop := _stop_reason(answers):
            tell_user(turn, f"A hook ended the turn: {stop}")
        elif feedback := "\n".join(text for each in answers for text in (each.block, each.context) if text):
            self._continuations[turn.id] += 1
            if self._continuations[turn.id] > MAX_CONTINUATIONS:
                message = f"A hook still objects after {MAX_CONTINUATIONS} more tries: {brief(feedback)}"
                raise TohError("STUCK", message, _LIST_HOOKS)
            tell_user(turn, f"A hook sent the model back to work: {feedback}")
            return f"The user's hook says that you are not done:\n{feedback}"
        return None

    async def after_turn(self, turn: TurnContext) -> None:
        del self._continuations[turn.id]
        if turn.parent:
            return
        self._calls.clear()
        self._stop_reason, self._prompt_notes = "", None
        if turn.is_prompt_stored:
            self._start_notes = []
        if turn.permissions.can_ask:
            self._stop_idle_timer()
            self._idle_timer = asyncio.get_running_loop().call_later(
                IDLE_SECONDS, self._notify, "idle_prompt", "toh is waiting for your input"
            )

    def notify_of(self, request: object) -> None:
        if isinstance(request, ApprovalRequest):
            self._notify("permission_prompt", f"toh needs your permission to use {request.tool}")
        else:
            self._notify("permission_prompt", "toh needs your answer")

    async def aclose(self) -> None:
        self._stop_idle_timer()
        await self._runner.aclose()

    async def _start_session(self, turn: TurnContext, source: str, *, in_turn: bool) -> list[Note]:
        fields = {"source": source, "model": turn.model.resolver.selection.model}
        answers = await self._runner.fire(turn, "SessionStart", fields, source, in_turn=in_turn)
        self._note_stop(answers)
        report_blocks(turn, answers)
        return _notes(answers)

    async def end_session(self, reason: str = "other") -> None:
        turn, self._latest_turn = self._latest_turn, None
        if turn:
            report_blocks(turn, await self._runner.fire(turn, "SessionEnd", {"reason": reason}, reason))

    def _notify(self, kind: str, message: str) -> None:
        fields = {"notification_type": kind, "title": "toh", "message": message}
        for run in self._runner.runs_for("Notification", fields, kind):
            if self._latest_turn:
                self._runner.start_in_background(self._latest_turn, *run)

    def _stop_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()

    def _note_stop(self, answers: Sequence[Answer]) -> None:
        self._stop_reason = self._stop_reason or _stop_reason(answers)

    def _check_stopped(self) -> None:
        if reason := self._stop_reason:
            raise TohError("PERMISSION_DENIED", f"A hook stopped the turn: {sentence(reason)}", _LIST_HOOKS)

    # Calls

    def _runs_for_use(self, event: HookEvent, use: ToolUse, context: ToolContext, **fields: Any) -> list[Run]:
        fields["tool_use_id"] = context.call.id
        return [
            (hook, {"tool_name": seen.name, "tool_input": seen.input, **fields})
            for hook in self._runner.hooks
            if hook.event == event and (seen := use.as_seen_by(hook))
            if not hook.condition or use.falls_under(hook.condition, context)
        ]

    async def before_tool(self, turn: TurnContext, call: ToolCall) -> ToolCall | None:
        """Deny beats ask, and ask beats allow. The deny rules have the last word, in the call itself."""
        turn.decisions.pop(call.id, None)
        if not turn.tools.get(call.name):
            return None
        context = turn.tool_context(call)
        uses = tool_uses(context)
        runs = [self._runs_for_use("PreToolUse", use, context) for use in uses if not self._stop_reason]
        answers, _ = await self._runner.run_on_files(turn, runs, {})
        self._note_stop(answers)
        if reason := self._stop_reason or _block_reasons(answers):
            raise ToolDenied(f"Denied by the user's hook: {reason}")
        allowed = [each.given["tool_input"].get("file_path") for each in answers if each.allows]
        is_allowed = all(use.input.get("file_path") in allowed for use in uses)
        if updated := _updated_call(turn, call, uses, answers):
            uses = tool_uses(context := turn.tool_context(updated))
        self._calls[turn.id, call.id] = (uses, [note.text for note in _notes(answers)])
        rules = [rule for rule in self._rules if any(use.falls_under(rule, context) for use in uses)]
        if denying := next((rule for rule in rules if rule.effect == "deny"), None):
            raise ToolDenied(f"Denied by the user's rule {denying.text}.", "Do not try it another way.")
        asks = [f"a hook asks: {brief(each.ask)}" for each in answers if each.ask]
        asks += (f"the rule {rule.text} asks" for rule in rules)
        if uses and (asks or is_allowed):
            await _decide(turn, context, uses[0], Decision("ask", asks[0]) if asks else Decision("allow"))
        return updated

    async def after_tool(self, turn: TurnContext, call: ToolCall, result: ToolResult) -> ToolResult | None:
        uses, notes = self._calls.pop((turn.id, call.id), ([], []))
        self._edited.update(result.seen or () if result.change else ())
        context = turn.tool_context(call)
        runs = [
            self._runs_for_use("PostToolUse", use, context, tool_response=use.response(result))
            for use in uses
            if result.status == "ok" and (not use.file or Path(use.file).exists())
        ]
        answers, changed = await self._runner.run_on_files(
            turn, runs, turn.session.seen | (result.seen or {})
        )
        self._note_stop(answers)
        if changed:
            names = ", ".join(turn.workspace.label(Path(path)) for path in changed)
            notes.append(f"The user's hook then changed {names}.")
        notes += (f"The user's hook objects:\n{each.block}" for each in answers if each.block)
        notes += (note.text for note in _notes(answers))
        output = next((each.updated_output for each in answers if each.updated_output), result.output)
        if not notes and output == result.output:
            return None
        added = excerpt("".join(f"\n\n{note}" for note in notes), MAX_OUTPUT_BYTES // 2, turn.redactor)
        if len(output.encode(errors="replace")) > (room := MAX_OUTPUT_BYTES - len(added.encode())):
            output = excerpt(output, room, turn.redactor)
        note = result.model_note if output.endswith(result.model_note) else ""
        # The user sees what their hooks say, so it goes before the note.
        output = f"{output.removesuffix(note).rstrip()}{added}\n{note}" if note and added else output + added
        return replace(result, output=output, model_note=note, seen=(result.seen or {}) | changed or None)


async def _decide(turn: TurnContext, context: ToolContext, use: ToolUse, decision: Decision) -> None:
    """Apply a hook's decision. An edit asks later, with its diff; other calls might never, so ask here."""
    request = replace(use.request(context), decision=decision)
    if decision.effect == "ask" and request.kind != "edit":
        await turn.permissions.require(request, turn.emit)
        decision = Decision("allow")
    leaves_sandbox = turn.permissions.mode == "auto" and use.input.get("dangerouslyDisableSandbox")
    if not leaves_sandbox:
        turn.decisions[context.call.id] = decision


def _updated_call(
    turn: TurnContext, call: ToolCall, uses: list[ToolUse], answers: list[Answer]
) -> ToolCall | None:
    for answer in answers:
        if answer.updated_input not in (None, answer.given["tool_input"]):
            if not uses[0].is_exact or answer.given["tool_name"] != uses[0].name:
                raise ToolError(
                    "Not run: a hook needs to rewrite it.", "Use write, or edit with one replacement."
                )
            return turn.tools.respell(ToolCall(call.id, uses[0].name, as_text(answer.updated_input)))
    return None


def _block_reasons(answers: Sequence[Answer]) -> str:
    return "\n".join(dict.fromkeys(answer.block for answer in answers if answer.block))


def _stop_reason(answers: Sequence[Answer]) -> str:
    return next((answer.stop for answer in answers if answer.stop), "")


def _notes(answers: Sequence[Answer]) -> list[Note]:
    return [
        Note(f"The user's {each.hook.event} hook adds:\n{each.context}") for each in answers if each.context
    ]
