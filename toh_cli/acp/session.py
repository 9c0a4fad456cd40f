"""One session that an editor has open: its prompts, its pickers, and the updates that it is sent."""

from __future__ import annotations

import asyncio
import base64
import re
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote, urlsplit

import msgspec
from acp import Client, RequestError, schema

from toh_cli.acp import updates
from toh_cli.agent.agent import Agent
from toh_cli.config.settings import McpSettings
from toh_cli.core.commands import BTW, PLAN, REVIEW, CommandInfo, built_in_command
from toh_cli.core.errors import Failure, TohError
from toh_cli.core.events import ApprovalRequest, ApprovalResponse, Emit, Event, Notice, TurnResult
from toh_cli.core.messages import Note, Text, UserMessage, UserPart
from toh_cli.core.options import THINKING_LEVELS, AgentMode, Options
from toh_cli.core.paths import relative_if_inside
from toh_cli.core.questions import Answers, PlanRequest, PlanResponse, QuestionRequest
from toh_cli.core.text import one_line, visible
from toh_cli.images.store import store_image
from toh_cli.manage.models import list_models
from toh_cli.render.formatting import fenced
from toh_cli.tools.attachments import attach_bytes, attach_file, attach_files, note_if_denied, warnings_about

if TYPE_CHECKING:
    from toh_cli.acp.questions import EditorQuestions

T = TypeVar("T")
ContentBlock = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)
ConfigOption = schema.SessionConfigOptionSelect | schema.SessionConfigOptionBoolean

_JOBS = CommandInfo("jobs", "Show the background commands, or stop one", "[stop ID]")
_BUILT_IN = (PLAN, BTW, REVIEW, _JOBS)
_MAX_JOB_OUTPUT_LENGTH = 2000
_MODES: dict[AgentMode, tuple[str, str]] = {
    "read-only": ("Read-only", "Reads the project and changes nothing."),
    "ask": ("Ask", "Asks before each edit and command."),
    "auto": ("Auto", "Edits the project, and runs commands in a sandbox."),
    "plan": ("Plan", "Changes nothing until you approve a plan."),
    "full": ("Full access", "Does everything without asking."),
}
_DEFAULT_LEVEL = "default"
_AUTH_REQUIRED, _QUOTA_EXCEEDED, _INVALID_PARAMS, _INTERNAL_ERROR = -32000, -32003, -32602, -32603
_BY_EXIT_STATUS = {2: _INVALID_PARAMS, 3: _AUTH_REQUIRED}
_STOP_REASONS: dict[str, schema.StopReason] = {"MAX_TOKENS": "max_tokens", "MAX_STEPS": "max_turn_requests"}


class EditorSession:
    def __init__(
        self,
        editor: Client,
        capabilities: schema.ClientCapabilities,
        folder: Path,
        mcp: dict[str, McpSettings],
        options: Options,
    ) -> None:
        """Paths are reported under `folder`, as the editor spells it: links need not be resolved."""
        self.agent = Agent(
            mcp=mcp, approve=self._approve, answer=self._answer, review_plan=self._review_plan, **options
        )
        self.id = options.get("resume") or self.agent.session.id
        self._editor = editor
        self._shows_forms = bool(capabilities.elicitation and capabilities.elicitation.form)
        self._mapper = updates.UpdateMapper(
            folder, bool(capabilities.session and capabilities.session.notices)
        )
        self._outbox: asyncio.Queue[Event | None] = asyncio.Queue()
        self._busy = asyncio.Lock()  # The agent's own would not cover attachments and the last updates.
        self._is_cancelled = False
        self._asides: set[asyncio.Task[Any]] = set()
        self._reporting: set[asyncio.Task[None]] = set()
        # As the editor was last told.
        self._mode = self.agent.mode
        self._commands: list[CommandInfo] = []

    async def prompt(self, blocks: Sequence[ContentBlock]) -> schema.StopReason:
        """A failure that the protocol has no stop reason for is raised."""
        command, rest = self._built_in_command(blocks)
        if command is PLAN and not rest:
            await self.set_option("mode", "plan")
            return "end_turn"
        if command is _JOBS:
            await self._send(updates.message(f"\n\n{await self._jobs(rest)}\n\n"))
            return "end_turn"
        if command is BTW and (self._busy.locked() or self.agent.check):  # A check refuses it as a turn.
            return await self._answer_beside_the_turn(rest)
        async with self._idle():
            self._is_cancelled = False
            result = await (self._review(rest) if command is REVIEW else self._run(blocks))
        return _stop_reason(result) if result and not self._is_cancelled else "cancelled"

    async def replay(self) -> None:
        async with self._idle():
            transcript = map(self.agent.redactor.redact_content, self.agent.session.transcript())
            for update in self._mapper.for_history(transcript):
                await self._send(update)

    def cancel(self) -> None:
        self._is_cancelled = True
        self.agent.cancel()
        for task in self._asides:
            task.cancel()

    async def aclose(self) -> None:
        self.cancel()
        async with self._busy:
            for task in self._reporting:
                task.cancel()
            await self.agent.aclose()

    def _idle(self) -> asyncio.Lock:
        if self._busy.locked():
            raise TohError("SESSION_BUSY", "The last prompt is still running.", "Wait for it, or cancel it.")
        return self._busy

    # Turns

    async def _run(self, blocks: Sequence[ContentBlock]) -> TurnResult | None:
        parts = await _prompt_parts(blocks, self.agent.cwd, self.agent.options.get("deny") or ())
        parts += await self.agent.attach_resources(UserMessage(tuple(parts)).text)
        if self._is_cancelled:
            return None
        async with self._sending_events() as emit:
            for warning in warnings_about(parts):
                emit(Notice(warning))
            unsubscribe = self.agent.subscribe(emit)
            try:
                result = await self.agent.run(parts)
            finally:
                unsubscribe()
        if result.usage.prompt:
            await self._report_usage()
        await self._report_commands()
        self.report_commands_soon()
        return result

    async def _review(self, typed: str) -> TurnResult | None:
        """An editor has no list to tick, so the findings join the conversation for a prompt to name."""
        from toh_cli.agent.review import review_for
        from toh_cli.render.review import as_markdown, findings_in

        async with self._sending_events() as emit:
            result = await self._unless_cancelled(review_for(self.agent, typed, emit))
        if result and result.ok and result.steps:
            text = self.agent.redactor.redact(as_markdown(findings_in(result)))
            note = Note(f"A review of the changes says:\n{text}", "/review")
            self.agent.session.append(UserMessage((note,)))
            await self._send(updates.message(f"\n\n{text}\n\n"))
        return result

    async def _answer_beside_the_turn(self, question: str) -> schema.StopReason:
        """In one piece, so that it is not mixed with the turn's text."""
        if (answer := await self._unless_cancelled(self.agent.btw(question))) is None:
            return "cancelled"
        await self._send(updates.message(f"\n\n{answer}\n\n"))
        return "end_turn"

    async def _jobs(self, typed: str) -> str:
        """Each with the end of its output, as Markdown."""
        if stopping := re.fullmatch(r"stop\s+(\d{1,9})", typed):
            await self.agent.stop_job(int(stopping[1]))
        elif typed:
            raise TohError("USAGE", f"/jobs does not take {typed!r}.", "Use /jobs, or /jobs stop ID.")
        listed: list[str] = []
        for job in self.agent.jobs():
            command = visible(self.agent.redactor.redact(job.command))
            output = (await self.agent.job_output(job.id))[-_MAX_JOB_OUTPUT_LENGTH:]
            listed += f"Job {job.id} {job.state}.", fenced(f"$ {command}\n{output}")
        return "\n\n".join(listed) or "There are no jobs."

    async def _unless_cancelled(self, work: Coroutine[Any, Any, T]) -> T | None:
        self._asides.add(task := asyncio.create_task(work))
        task.add_done_callback(self._asides.discard)
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    # Updates

    async def _send(self, update: Any) -> None:
        await self._editor.session_update(self.id, update)

    @asynccontextmanager
    async def _sending_events(self) -> AsyncIterator[Emit]:
        """All that is emitted has been sent by the end."""
        self._outbox = asyncio.Queue()  # Without what an earlier turn could not send.
        sender = asyncio.create_task(self._empty_outbox())
        try:
            yield self._outbox.put_nowait
            self._outbox.put_nowait(None)
            await sender
        finally:
            sender.cancel()

    async def _empty_outbox(self) -> None:
        """Until it holds None. If the editor is gone, the turn ends."""
        outbox, redact = self._outbox, self.agent.redactor.redact_content
        batch: list[Event | None] = []
        try:
            while None not in batch[-1:]:
                batch = [await outbox.get(), *(outbox.get_nowait() for _ in range(outbox.qsize()))]
                await self._report_mode()
                # A notice can quote an MCP server's error.
                masked = (redact(each) if isinstance(each, Notice) else each for each in batch if each)
                for update in self._mapper.for_events(masked):
                    await self._send(update)
                for _ in batch:
                    outbox.task_done()
        except Exception:
            self.agent.cancel()
            raise

    async def _report_usage(self) -> None:
        agent = self.agent
        amount, meta = agent.session.cost, {"estimate": True} if agent.session.cost_is_estimate else None
        cost = schema.Cost(amount=amount, currency="USD", field_meta=meta) if amount else None
        window = agent.route.model.context_window
        await self._send(schema.UsageUpdate(used=agent.context_tokens(), size=window, cost=cost))

    # Questions

    async def _approve(self, request: ApprovalRequest) -> ApprovalResponse:
        questions = await self._questions(request.call_id, request.tool)
        response = await questions.approve(request, self._mapper.folder)
        if response.mode:
            await self.set_option("mode", response.mode)
        if response.allow:
            await self._send(updates.running(questions.call_id))
        return response

    async def _answer(self, request: QuestionRequest) -> Answers:
        return await (await self._questions(request.call_id, "ask_user_question")).answer(request.questions)

    async def _review_plan(self, request: PlanRequest) -> PlanResponse:
        return await (await self._questions(request.call_id, "exit_plan_mode")).review(request.plan)

    async def _questions(self, call_id: str, tool: str) -> EditorQuestions:
        from toh_cli.acp.questions import EditorQuestions  # It loads Rich.

        await self._outbox.join()  # The editor has to know of the call first.
        id = self._mapper.id_for(call_id, tool)
        return EditorQuestions(self._editor, self.id, id, self._shows_forms, self.cancel)

    # Commands

    def report_commands_soon(self) -> None:
        """After the response that names the session, since an editor drops an update that comes before."""

        async def report() -> None:
            await asyncio.sleep(0.01)  # The library takes a few turns of the loop to queue the response.
            with suppress(ConnectionError):
                await self._report_commands()
                if await self.agent.mcp_servers(retry=False):  # Their prompts come when they have started.
                    await self._report_commands()

        self._reporting.add(task := asyncio.create_task(report()))
        task.add_done_callback(self._reporting.discard)

    async def _report_commands(self) -> None:
        """For the editor to complete. It sends one as an ordinary prompt."""
        if (commands := self._all_commands()) != self._commands:
            self._commands = commands
            await self._send(schema.AvailableCommandsUpdate(available_commands=[*map(_available, commands)]))

    def _all_commands(self) -> list[CommandInfo]:
        own = self.agent.commands()
        return [*own, *(each for each in _BUILT_IN if all(each.name != other.name for other in own))]

    def _built_in_command(self, blocks: Sequence[ContentBlock]) -> tuple[CommandInfo | None, str]:
        """For a prompt of text alone. The agent reads any other."""
        texts = [block.text for block in blocks if isinstance(block, schema.TextContentBlock)]
        command, rest = built_in_command("\n\n".join(texts) if len(texts) == len(blocks) else "", _BUILT_IN)
        return command if command and command in self._all_commands() else None, rest

    # Pickers

    def pickers(self) -> dict[str, Any]:
        """The modes, in the protocol's older form, and the config options."""
        modes = [
            schema.SessionMode(id=id, name=name, description=text) for id, (name, text) in _MODES.items()
        ]
        state = schema.SessionModeState(current_mode_id=self.agent.mode, available_modes=modes)
        return {"modes": state, "config_options": [*self.options()]}

    def options(self) -> Iterator[ConfigOption]:
        agent = self.agent
        yield _select("mode", "mode", agent.mode, {str(id): name for id, (name, _) in _MODES.items()})
        with suppress(TohError):  # Until a model is set up, the first prompt says how to do that.
            selection = agent.selection
            names = (*(model.reference for model in list_models(agent.settings)), selection.reference)
            yield _select("model", "model", selection.reference, {name: name for name in names})
            if levels := agent.route.model.thinking_levels:
                level = agent.thinking if selection.thinking and agent.thinking in levels else _DEFAULT_LEVEL
                names = (_DEFAULT_LEVEL, *levels)
                yield _select("thinking", "thought_level", level, {name: name.capitalize() for name in names})

    async def set_option(self, option: str, value: str) -> None:
        mode = next((mode for mode in _MODES if mode == value), None)
        level = next((level for level in THINKING_LEVELS if level == value), None)
        if option == "mode" and mode:
            self.agent.mode = mode
            await self._report_mode()
        elif option == "model":
            self.agent.set_model(value)
        elif option == "thinking" and (level or value == _DEFAULT_LEVEL):
            self.agent.set_thinking(level)
        else:
            raise TohError("USAGE", f"There is no {option} {value!r}.", "Choose one that the session lists.")

    async def _report_mode(self) -> None:
        """In both forms, since an editor may follow either."""
        if self._mode != self.agent.mode:
            self._mode = self.agent.mode
            await self._send(schema.CurrentModeUpdate(current_mode_id=self._mode))
            await self._send(schema.ConfigOptionUpdate(config_options=[*self.options()]))


def request_error(failure: Failure) -> RequestError:
    """An editor may show the message alone, so that holds the hint too."""
    code = _BY_EXIT_STATUS.get(failure.exit_status, _INTERNAL_ERROR)
    if failure.reason == "QUOTA":
        code = _QUOTA_EXCEEDED
    return RequestError(code, f"{failure.message}\n{failure.hint}", msgspec.to_builtins(failure))


def _stop_reason(turn: TurnResult) -> schema.StopReason:
    if turn.error is None:
        return "end_turn"
    # A refusal tells the editor that the prompt has left the conversation, as one does that got no reply.
    if turn.error.reason == "CONTENT_FILTER" and not (turn.tool_calls or turn.text):
        return "refusal"
    if turn.error.reason in _STOP_REASONS:
        return _STOP_REASONS[turn.error.reason]
    raise request_error(turn.error)


def _available(command: CommandInfo) -> schema.AvailableCommand:
    hint = schema.UnstructuredCommandInput(hint=command.argument_hint or "arguments")
    return schema.AvailableCommand(
        name=command.name, description=command.description, input=schema.AvailableCommandInput(hint)
    )


def _select(id: str, category: str, current: str, names: dict[str, str]) -> ConfigOption:
    options = [schema.SessionConfigSelectOption(value=value, name=name) for value, name in names.items()]
    return schema.SessionConfigOptionSelect(
        id=id, name=id.capitalize(), category=category, current_value=current, options=options
    )


async def _prompt_parts(blocks: Sequence[ContentBlock], root: Path, deny: Sequence[str]) -> list[UserPart]:
    parts = [_denied(block, root, deny) or await _part(block, root) for block in blocks]
    if parts := [part for part in parts if not isinstance(part, Text) or part.text.strip()]:
        mentioned = await attach_files(UserMessage(tuple(parts)).text, root, deny=deny)
        return [*parts, *(part for part in mentioned if part not in parts)]
    raise TohError("USAGE", "The prompt is empty.", "Type a message.")


def _denied(block: ContentBlock, root: Path, deny: Sequence[str]) -> Note | None:
    """An editor sends a mentioned file as a link or with its content."""
    source = block.resource if isinstance(block, schema.EmbeddedResourceContentBlock) else block
    uri = getattr(source, "uri", None) or ""
    path = _local_path(uri)
    return note_if_denied(path, _name(uri, root), root, deny) if path else None


async def _part(block: ContentBlock, root: Path) -> UserPart:
    match block:
        case schema.TextContentBlock(text=text):
            return Text(text)
        case schema.ImageContentBlock(data=data, uri=uri):
            return await store_image(_decoded(data), _name(uri, root) if uri else "image")
        case schema.EmbeddedResourceContentBlock(resource=resource):
            is_text = isinstance(resource, schema.TextResourceContents)
            content = resource.text.encode(errors="replace") if is_text else _decoded(resource.blob)
            return await attach_bytes(content, _name(resource.uri, root))
        case schema.ResourceContentBlock(uri=uri):
            name = _name(uri, root)
            if (path := _local_path(uri)) and path.is_file():
                with suppress(TohError):  # The model can still search a large file, or run a tool on it.
                    return await attach_file(path, name)
            return Note(f"The user points to {name}.", name)
        case _:
            raise TohError("UNSUPPORTED_CONTENT", "toh cannot take audio.", "Send text or an image.")


def _local_path(uri: str) -> Path | None:
    return Path(unquote(urlsplit(uri).path)) if uri.startswith("file:") else None


def _name(uri: str, root: Path) -> str:
    """A file's path, with the fragment by which an editor names the selected lines."""
    if path := _local_path(uri):
        fragment = urlsplit(uri).fragment
        uri = relative_if_inside(path, root) + (f"#{fragment}" if fragment else "")
    return one_line(uri, 2000)


def _decoded(data: str) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError as error:
        message = "An attachment is not valid base64."
        raise TohError("UNSUPPORTED_CONTENT", message, "Attach it again.") from error
