"""The chat without its screen: it turns each draft into a prompt, a steering message or a command."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from toh_cli.agent.agent import Agent
from toh_cli.core import events
from toh_cli.core.commands import AS_PROMPT, COMMAND_LINE
from toh_cli.core.errors import Hint, TohError, login_command
from toh_cli.core.events import TurnResult
from toh_cli.core.messages import Image, Text, UserMessage, UserPart
from toh_cli.core.project import SHARED_FOLDER
from toh_cli.core.text import one_line, one_typo_apart
from toh_cli.providers.auth import needs_key
from toh_cli.providers.provider import find_provider
from toh_cli.render.notices import NoticeBlock
from toh_cli.render.rows import Block
from toh_cli.sessions import store
from toh_cli.sessions.session import TITLE_WIDTH, Session
from toh_cli.tools.attachments import attach_files
from toh_cli.tui.dialogs import Waiting
from toh_cli.tui.state import ChatState
from toh_cli.tui.status import Activity, FooterInfo, Running, current_branch

T = TypeVar("T")

_FIXED_BY_SETUP = ("NO_MODEL", "MISSING_CREDENTIAL", "PROVIDER_NOT_FOUND", "PROVIDER_DISABLED")
_UNSEEN_WAIT = 0.2  # Seconds before a spinner shows.
_MIN_TIMED_STEP = 0.05  # Seconds. A reply that arrives at once has no speed to speak of.
_TITLE_INSTRUCTION = (
    "Write a title of at most six words for a conversation that begins with the message below, in that "
    "message's language. Do not answer the message. Reply with the title alone."
)
_MAX_TITLE_PROMPT_LENGTH, _MAX_TITLE_TOKENS = 2000, 60


class SlashCommand(Struct, frozen=True):
    """A slash command."""

    name: str
    summary: str
    run: Callable[[Chat, str], Awaitable[None]]  # With what follows the name. It may raise a TohError.
    aliases: tuple[str, ...] = ()
    argument: str = ""  # As help shows it: "[title]".
    between_turns: bool = False  # Whether it waits for the running turn to end.
    is_replaceable: bool = False  # Whether a command file of its name is used instead.

    @property
    def usage(self) -> str:
        return f"/{self.name} {self.argument}".rstrip()


class CommandTable:
    def __init__(self, built_in: Sequence[SlashCommand], agent: Agent) -> None:
        self._built_in = built_in
        self._by_name = {name: command for command in built_in for name in (command.name, *command.aliases)}
        self._agent = agent

    def __iter__(self) -> Iterator[SlashCommand]:
        """Files are read again each time, so that a new one works at once."""
        customs = self._agent.commands()
        names = {custom.name for custom in customs}
        yield from (each for each in self._built_in if not (each.is_replaceable and each.name in names))
        for custom in customs:
            name = f"{custom.kind}:{custom.name}" if self.is_reserved(custom.name) else custom.name
            aliases = tuple(alias for alias in custom.aliases if not self.is_reserved(alias))
            run = partial(_run_custom, name)
            yield SlashCommand(
                name, custom.description, run, aliases, custom.argument_hint, between_turns=True
            )

    def is_reserved(self, name: str) -> bool:
        """Whether a built-in command has the name, and keeps it."""
        built_in = self._by_name.get(name.lower())
        return built_in is not None and not built_in.is_replaceable

    def get(self, name: str) -> SlashCommand | None:
        found = (each for each in self if name in (each.name, *each.aliases))
        return (None if self.is_reserved(name) else next(found, None)) or self._by_name.get(name.lower())

    def parse(self, draft: str) -> tuple[SlashCommand, str] | None:
        """An unknown command is one that fails. A draft that starts with a path is a prompt."""
        if not (call := re.fullmatch(COMMAND_LINE, draft)):
            return None
        name, argument = call[1], (call[2] or "").strip()
        if command := self.get(name):
            return command, argument
        if name.startswith("mcp__") and self._agent.settings.mcp:  # Its server may still be starting.
            return SlashCommand(name, "", partial(_run_custom, name), between_turns=True), argument
        return None if os.path.exists(f"/{name}") else (SlashCommand(name, "", self._unknown), name)

    async def _unknown(self, chat: Chat, name: str) -> None:
        near = nearest_name(name.lower(), [*self._by_name, *(each.name for each in self)])
        guess = f"Did you mean /{near}?" if near else "/help lists them."
        items = (each for each in self._agent.inventory() if each.kind in ("skill", "command"))
        why = next((f" {each.path}: {each.reason}." for each in items if each.name == name), "")
        raise TohError("USAGE", f"There is no command /{name}.{why}", f"{guess} {AS_PROMPT}")


def nearest_name(typed: str, names: Sequence[str]) -> str:
    """One that `typed` could be a slip for, or else an empty string. Any two short words are a slip apart."""
    from difflib import get_close_matches

    slips = (name for name in names if min(len(typed), len(name)) > 2 and one_typo_apart(typed, name.lower()))
    return next(slips, "") or "".join(get_close_matches(typed, names, n=1, cutoff=0.8))


async def _run_custom(name: str, chat: Chat, arguments: str) -> None:
    await chat.send(f"/{name} {arguments}".rstrip())  # The agent expands it.


class Chat:
    """Prompts, shell commands and the commands marked `between_turns` wait in the agent's queue."""

    def __init__(self, agent: Agent, state: ChatState, commands: Sequence[SlashCommand]) -> None:
        self.agent = agent
        self.state = state
        self.view = state.view
        self.commands = CommandTable(commands, agent)
        self.title = Title(agent, state)
        self.retry_command = ""  # The command that retries the work that has just failed.
        self.last_attempts: Sequence[events.AttemptResult] = ()
        self._status = state.status
        self._is_turn_running = False  # Unlike a shell command or a compaction, a turn can be steered.
        self._steering_order = asyncio.Lock()
        self._unsent = ""  # The prompt that went back to the editor because it never joined the conversation.
        self._speed: float | None = None
        self._shared_folder = False  # When that was last looked at.
        self._outcome = ""  # Of the queued work, for a notification.
        state.redactor, self._status.queued = agent.redactor, lambda: agent.queued
        self._status.running = partial(_running, agent)
        agent.subscribe(self._show)

    def submit(self, draft: str, *, follow_up: bool = False) -> None:
        """Send a prompt, or run a `/` or `!` command: now, at the turn's next step, or after the turn."""
        if call := self.commands.parse(draft):
            work = partial(self._run_slash_command, draft)
            if call[0].between_turns:
                self.enqueue(work, draft)
            else:
                self.state.tasks.start(self._report_errors(draft, work))
        elif draft.startswith("!"):
            self.enqueue(partial(self._run_shell, draft[1:]), draft)
        elif self._is_turn_running and not follow_up:
            self.state.tasks.start(self._report_errors(draft, partial(self._steer, draft)))
        else:
            self.enqueue(partial(self.send, draft), draft)

    def enqueue(self, work: Callable[[], Awaitable[None]], draft: str = "") -> None:
        async def run() -> None:
            self._outcome = "Waiting for you"
            await self._report_errors(draft, work, is_queued=True)
            if draft and not self.agent.queued:
                self.view.ring(self._outcome)

        was_busy = self.agent.is_busy
        self.agent.follow_up(run, label=draft)
        if was_busy:
            self.view.redraw()

    def interrupt(self) -> bool:
        """Stop what is running, and return the queue to the editor. False if nothing is running."""
        if is_running := self.agent.cancel():
            self.restore_queue()
        return is_running

    def restore_queue(self, *first: str) -> None:
        self.state.restore_drafts(*first, *self.agent.clear_queue())
        self.view.redraw()

    async def send(self, draft: str) -> None:
        """Run a turn. A command that calls this must be marked `between_turns`."""
        if not await self.offer_setup():
            self.restore_queue(draft)
            return
        parts = await self._parts(draft)
        self.mention_other_toh()
        self.view.transcript.add_user(UserMessage(tuple(parts)))
        await self._run_prompt(self.agent.run(parts), draft)

    async def retry(self) -> None:
        if not (self._unsent or self.agent.session.context):
            self.state.flash("There is nothing to retry")
            return
        if self._unsent and self.view.draft == self._unsent:
            self.view.draft = ""
        self.view.transcript.follow()
        await self._run_prompt(self.agent.retry(), self._unsent)

    async def offer_setup(self) -> bool:
        """Open setup if it is needed. False if the user left it with no usable model."""
        if not (problem := preflight_error(self.agent)):
            return True
        if problem.reason not in _FIXED_BY_SETUP or not (setup := self.commands.get("setup")):
            raise problem
        await setup.run(self, "")
        self.refresh()
        return preflight_error(self.agent) is None

    async def run_turn(self, work: Awaitable[TurnResult], retry_command: str) -> TurnResult:
        """Show the agent's work to its end. If it fails, what was queued goes back to the editor."""
        with self._show_activity():
            result = await work
        self._outcome = f"Failed: {result.error.message}" if result.error else result.text or self._outcome
        self.last_attempts = result.attempts or self.last_attempts
        if result.error:
            self.restore_queue()
        self.retry_command = retry_command if result.error and result.error.reason != "ABORTED" else ""
        return result

    async def wait(self, label: str, work: Awaitable[T]) -> T | None:
        """Await `work` behind a spinner. Esc cancels it, and gives None."""
        dialog, task = Waiting(label), asyncio.ensure_future(work)
        task.add_done_callback(lambda _: dialog.close())
        try:
            await self.view.open(dialog)
            return task.result() if task.done() else None
        finally:
            task.cancel()

    def note(self, note: Block | str) -> None:
        """Add something to the transcript, and bring it into view."""
        self.view.transcript.add_note(note)
        self.view.transcript.follow()

    def mention_other_toh(self) -> None:
        """Once, until the chat has had the folder to itself again."""
        was_shared, self._shared_folder = self._shared_folder, self.agent.shares_folder()
        if self._shared_folder and not was_shared:
            self.note(NoticeBlock(SHARED_FOLDER, "!"))

    def refresh(self) -> None:
        """Bring the footer up to date. It is done after every step and command."""
        self._status.footer = _footer_info(self.agent, self._speed)
        self.view.redraw()

    def start_servers(self) -> None:
        """Start the MCP servers in the background, and learn their prompts and resources for completion."""

        async def start() -> None:
            servers = await self.agent.mcp_servers(self.view.transcript.show, retry=False)
            self.state.resources = [f"{server.name}:{uri}" for server in servers for uri in server.resources]

        self.state.tasks.start(start())

    def switch_to(self, session: Session, *, as_at_start: bool = False) -> None:
        self.agent.switch_session(session, as_at_start=as_at_start)
        self.title = Title(self.agent, self.state)
        self.show_branch()

    def show_branch(self) -> None:
        """The conversation has become another, in which there is nothing to retry."""
        self.retry_command, self._unsent, self._speed = "", "", None
        self.state.show_session(self.agent.session)

    def _show(self, event: events.Event) -> None:
        self.view.transcript.show(event)
        if activity := self._status.activity:
            activity.update(event)
        if type(event) is events.StepFinished:
            self._speed = event.output / event.seconds if event.seconds > _MIN_TIMED_STEP else None
            self.refresh()
        elif self._status.footer.mode != self.agent.mode:  # An approval has switched it.
            self.refresh()

    @contextmanager
    def _show_activity(self) -> Iterator[None]:
        self._status.activity = Activity()
        self.view.redraw()
        try:
            yield
        finally:
            self._status.activity = None

    async def _report_errors(
        self, draft: str, work: Callable[[], Awaitable[None]], *, is_queued: bool = False
    ) -> None:
        """Whatever goes wrong is shown. The draft returns to the editor, with any queued behind it."""
        try:
            await work()
        except Exception as error:
            self.state.report(error)
            self._outcome = f"Failed: {draft}" if is_queued else self._outcome
            self.view.transcript.follow()
            if is_queued:
                self.restore_queue()
            is_bare_command = draft.startswith("/") and self.commands.get(draft[1:].strip())
            self.state.restore_drafts("" if is_bare_command else draft)
        self.refresh()

    async def _parts(self, draft: str) -> list[UserPart]:
        """An `@` in a long paste, such as a log, names no file."""
        text = self.state.pastes.unfold(draft)
        mentioned = await attach_files(draft, self.state.root, deny=self.agent.options.get("deny") or ())
        files = [*self.state.pastes.attached_to(text), *mentioned, *await self._resources(draft)]
        unique = {part.id if isinstance(part, Image) else part: part for part in files}
        return [Text(text), *unique.values()]

    async def _resources(self, draft: str) -> list[UserPart]:
        reading = asyncio.ensure_future(self.agent.attach_resources(draft))
        if (await asyncio.wait([reading], timeout=_UNSEEN_WAIT))[0]:
            return reading.result()
        if (parts := await self.wait("Reading the resources", reading)) is None:
            raise TohError("ABORTED", "The prompt was not sent.", "It is back in the editor.")
        return parts

    async def _run_slash_command(self, draft: str) -> None:
        """Looked up only now, since its file, or the trust in it, may have changed while it waited."""
        if call := self.commands.parse(draft):
            command, argument = call
            await command.run(self, argument)

    async def _run_shell(self, command: str) -> None:
        self.view.transcript.follow()
        with self._show_activity():
            await self.agent.run_command(self.state.pastes.unfold(command).strip())

    async def _steer(self, draft: str) -> None:
        async with self._steering_order:
            parts = await self._parts(draft)
        if not self.agent.steer(parts, label=draft):  # The turn ended while the files were read.
            self.enqueue(partial(self.send, draft), draft)

    async def _run_prompt(self, work: Awaitable[TurnResult], draft: str) -> None:
        last_before = self.agent.session.context[-1:]
        self._is_turn_running = True
        try:
            result = await self.run_turn(work, "/retry")
        finally:
            self._is_turn_running = False
        self._unsent = draft if result.error and self.agent.session.context[-1:] == last_before else ""
        self.state.restore_drafts(self._unsent)
        self.start_servers()  # What they offer may have changed.
        await self.title.after_turn(succeeded=result.ok)


class Title:
    """The title of the agent's current session: the user's, or one that the model writes after a turn."""

    def __init__(self, agent: Agent, state: ChatState) -> None:
        self._agent, self._session, self._state = agent, agent.session, state
        self._should_generate = self._session.log is not None and not self._session.is_stored
        self._unsaved = ""  # A session can be named before there is anything of it on disk.
        self._saving = asyncio.Lock()
        state.status.title = store.find_session(self._session.id).title if self._session.is_stored else ""

    async def set(self, title: str) -> None:
        self._state.status.title = title = one_line(self._agent.redactor.redact(title), TITLE_WIDTH)
        self._should_generate = False
        self._state.view.redraw()
        await self._save(title)

    async def after_turn(self, succeeded: bool) -> None:
        await self._save()
        if succeeded and self._should_generate and self._agent.settings.chat.titles:
            self._should_generate = False
            self._state.tasks.start(self._generate())

    async def _save(self, title: str = "") -> None:
        async with self._saving:
            self._unsaved = title or self._unsaved
            if self._unsaved and self._session.is_stored:
                await asyncio.to_thread(store.rename_session, self._session, self._unsaved)
                self._unsaved = ""

    async def _generate(self) -> None:
        prompts = (message.text for message in self._session.context if isinstance(message, UserMessage))
        prompt = next(filter(None, prompts), "")[:_MAX_TITLE_PROMPT_LENGTH]
        with suppress(TohError):  # The start of the prompt, which the log keeps, is a fair title too.
            reply = await self._agent.generate_text(_TITLE_INSTRUCTION, prompt, max_tokens=_MAX_TITLE_TOKENS)
            title = reply.partition("\n")[0].strip("\"'“”#*. ")
            if title and self._session is self._agent.session and not self._state.status.title:
                await self.set(title)


def preflight_error(agent: Agent) -> TohError | None:
    """What would stop a turn, as far as is known without the network or the keyring."""
    try:
        provider = agent.route.provider
        if needs_key(find_provider(agent.settings, provider)):
            hint = Hint("", "Run {}.", login_command(provider))
            return TohError("MISSING_CREDENTIAL", f"{provider} has no key.", hint)
    except TohError as error:
        return error
    return None


def _running(agent: Agent) -> Running:
    jobs = sum(job.is_running for job in agent.jobs())
    return Running(jobs, len(agent.subagents()), agent.can_move_to_background)


def _footer_info(agent: Agent, speed: float | None) -> FooterInfo:
    usage = agent.session.usage
    info = FooterInfo(
        folder=agent.cwd,
        branch=current_branch(agent.cwd),
        model="",
        mode=agent.mode,
        cache_hit_rate=usage.cache_hit_rate if usage.prompt else None,
        cost=agent.session.cost,
        speed=speed,
    )
    try:
        route, thinking, context = agent.route, agent.thinking, agent.context_tokens()
    except TohError:  # The next turn says what is wrong.
        return info
    return replace(
        info,
        model=route.model.id,
        thinking="" if thinking == "omit" else thinking,
        context_tokens=context,
        context_window=route.model.context_window,
        window_is_guess=route.model.window_is_guess,
        cost_is_estimate=route.price_is_stale,
    )
