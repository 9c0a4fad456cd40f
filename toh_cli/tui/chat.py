"""The chat without its screen: it turns each draft into a prompt, a steering message or a command."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeVar

from msgspec import Struct

from toh_cli.agent.agent import Agent
from toh_cli.core.commands import AS_PROMPT, COMMAND_LINE
from toh_cli.core.errors import Hint, TohError, explain_and_log, login_command
from toh_cli.core.events import AttemptResult, Event, TurnResult
from toh_cli.core.messages import Image, Text, UserMessage, UserPart
from toh_cli.core.project import SHARED_FOLDER
from toh_cli.core.text import one_typo_apart
from toh_cli.providers.auth import needs_key
from toh_cli.providers.provider import find_provider
from toh_cli.render.markdown import plain_text
from toh_cli.render.notices import ErrorBlock, NoticeBlock
from toh_cli.render.rows import Block
from toh_cli.sessions.session import Session
from toh_cli.tools.attachments import attach_files
from toh_cli.tui import ChatStart
from toh_cli.tui.dialogs import Body, Dialog, Menu, MenuItem, Waiting
from toh_cli.tui.document import Document, session_blocks
from toh_cli.tui.drafts import History, PasteStore
from toh_cli.tui.status import Activity, Status
from toh_cli.tui.tasks import Tasks
from toh_cli.tui.title import Title

if TYPE_CHECKING:
    from toh_cli.tui.transcript import Transcript

T = TypeVar("T")

_FIXED_BY_SETUP = ("NO_MODEL", "MISSING_CREDENTIAL", "PROVIDER_NOT_FOUND", "PROVIDER_DISABLED")
_MAX_OUTCOME_LENGTH = 1000
_UNSEEN_WAIT = 0.2  # Seconds before a spinner shows.


class View(Protocol):
    """What the chat and its commands need of the screen."""

    draft: str
    theme_name: str
    captures_mouse: bool

    @property
    def transcript(self) -> Transcript: ...

    async def open(self, dialog: Dialog[T]) -> T | None:
        """Show a dialog in the editor's place, after any that is open, until it is closed."""

    async def typing_pause(self) -> None:
        """Wait while the user is in the middle of typing, so as not to interrupt with a question."""

    def ring(self, message: str) -> None:
        """Ring the bell and show a desktop notification, if the user is in another window."""

    def redraw(self) -> None:
        """The status has changed."""

    def copy(self, text: str) -> None:
        """Put text on the clipboard, and say how that went."""

    def suspended(self) -> AbstractContextManager[None]:
        """Leave the terminal to another program. A running turn continues meanwhile."""

    def leave(self) -> None:
        """Close the chat. What is queued does not start."""


class SlashCommand(Struct, frozen=True):
    name: str
    summary: str
    run: Callable[[Chat, str], Awaitable[None]]  # With what follows the name. It may raise a TohError.
    argument: str = ""  # As help shows it: "[title]".
    aliases: tuple[str, ...] = ()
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
                name, custom.description, run, custom.argument_hint, aliases, between_turns=True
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

    def __init__(self, agent: Agent, view: View, start: ChatStart, commands: Sequence[SlashCommand]) -> None:
        self.agent, self.view, self.start = agent, view, start
        self.root = agent.cwd
        self.is_stored = start.session.log is not None  # Whether conversations and prompts go to disk.
        self.commands = CommandTable(commands, agent)
        self.status = Status(agent)
        self.tasks = Tasks(self.report)
        self.title = self._new_title()
        self.pastes = start.handover.pastes if start.handover else PasteStore()
        self.history = History(self.root, stored=self.is_stored)
        self.ready = asyncio.Event()  # Set by the view once it has taken what was typed ahead.
        self.resources: list[str] = []  # Those of the MCP servers, as SERVER:URI.
        self.retry_command = ""  # The command that retries the work that has just failed.
        self.failure = ""  # Why the last turn failed.
        self.last_attempts: Sequence[AttemptResult] = ()
        self.next_start: ChatStart | None = None  # Set to open the chat again, elsewhere, once it has closed.
        self._is_turn_running = False  # Unlike a shell command or a compaction, a turn can be steered.
        self._steering_order = asyncio.Lock()
        self._unsent = ""  # The prompt that went back to the editor because it never joined the conversation.
        self._shares_folder = False  # When that was last looked at.
        self._outcome = ""  # Of the queued work, for a notification.
        agent.subscribe(self._show)

    async def aclose(self) -> None:
        """Whatever is still unsent goes to the history."""
        self.shelve_queue()
        for draft in (self.history.leave(), self.view.draft):
            self.remember(draft)
        await self.tasks.aclose()
        with suppress(TohError, OSError):  # There is no screen left to say it on.
            await asyncio.to_thread(self.history.save)
        await self.agent.aclose()

    # Drafts

    def submit(self, draft: str, *, follow_up: bool = False) -> None:
        """Send a prompt, or run a `/` or `!` command: now, at the turn's next step, or after the turn."""
        if call := self.commands.parse(draft):
            work = partial(self._run_slash_command, draft)
            if call[0].between_turns:
                self.enqueue(partial(work, is_late=self.agent.is_busy), draft)
            else:
                self.tasks.start(self._report_errors(draft, work))
        elif draft.startswith("!"):
            self.enqueue(partial(self._run_shell, draft[1:]), draft)
        elif self._is_turn_running and not follow_up:
            self.tasks.start(self._report_errors(draft, partial(self._steer, draft)))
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
        """Stop what is running, and return the queue to the editor. False if there is neither."""
        if has_stopped := self.agent.cancel() or bool(self.agent.queued):
            self.restore_queue()
        return has_stopped

    def restore_queue(self, *first: str) -> None:
        self.restore_drafts(*first, *self.agent.clear_queue())
        self.view.redraw()

    def shelve_queue(self) -> None:
        """Move what is queued to the history."""
        for draft in self.agent.clear_queue():
            self.remember(draft)

    def restore_drafts(self, *drafts: str) -> None:
        """Return drafts to the editor, ahead of whatever has been typed since."""
        kept = [*filter(None, drafts)]
        if (len(kept) > 1 or self.view.draft) and any(map(self.is_command, kept)):
            # Joined to other text, a command would take that for its argument.
            kept = [draft for draft in kept if not self.is_command(draft)]
            self.flash("Your command is under ↑")
        if kept:
            self.view.draft = "\n\n".join(filter(None, (*kept, self.view.draft)))

    def is_command(self, draft: str) -> bool:
        return draft.startswith("!") or bool(self.commands.parse(draft))

    def remember(self, draft: str) -> None:
        """Put a draft in the history. A slow or full disk must not keep it from being sent."""

        async def save() -> None:
            try:
                await asyncio.to_thread(self.history.save)
            except (TohError, OSError) as error:
                self.flash(f"The prompt history was not saved. {error}")

        if self.history.add(self.agent.redactor.redact(self.pastes.unfold(draft))):
            self.tasks.start(save())

    async def parts_of(self, draft: str) -> list[UserPart]:
        """Its text, then its attachments. An `@` in a long paste, such as a log, names no file."""
        text = self.pastes.unfold(draft)
        mentioned = await attach_files(draft, self.root, deny=self.agent.options.get("deny") or ())
        files = [*self.pastes.attached_to(text), *mentioned, *await self._resources(draft)]
        unique = {part.id if isinstance(part, Image) else part: part for part in files}
        return [Text(text), *unique.values()]

    # Turns and sessions

    async def send(self, draft: str) -> None:
        """Run a turn. A command that calls this must be marked `between_turns`."""
        if not await self.offer_setup():
            self.restore_queue(draft)
            return
        parts = await self.parts_of(draft)
        self.mention_other_toh()
        self.view.transcript.add_user(UserMessage(tuple(parts)))
        await self._run_prompt(self.agent.run(parts), draft)

    async def retry(self) -> None:
        if not (self._unsent or self.agent.session.context):
            self.flash("There is nothing to retry")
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
        answer = plain_text(result.text[:_MAX_OUTCOME_LENGTH]) or self._outcome
        self._outcome = f"Failed: {result.error.message}" if result.error else answer
        self.last_attempts = result.attempts or self.last_attempts
        if result.error:
            self.restore_queue()
        self.retry_command = retry_command if result.error and result.error.reason != "ABORTED" else ""
        return result

    def start_servers(self) -> None:
        """Start the MCP servers in the background, and learn their prompts and resources for completion."""

        async def start() -> None:
            servers = await self.agent.mcp_servers(self.view.transcript.show, retry=False)
            self.resources = [f"{server.name}:{uri}" for server in servers for uri in server.resources]

        self.tasks.start(start())

    async def switch_to(self, session: Session, *, as_at_start: bool = False) -> None:
        self.agent.switch_session(session, as_at_start=as_at_start)
        self.title = self._new_title()
        await self.show_branch()

    async def show_branch(self) -> None:
        """The conversation has become another, in which there is nothing to retry."""
        self.retry_command = self.failure = self._unsent = ""
        self.status.footer.speed = None
        self.view.transcript.load(Document(await asyncio.to_thread(session_blocks, self.agent.session)))

    # Telling and asking the user

    def note(self, note: Block | str) -> None:
        """Add something to the transcript, and bring it into view."""
        self.view.transcript.add_note(note)
        self.view.transcript.follow()

    def report(self, error: Exception) -> None:
        self.view.transcript.add_note(ErrorBlock(explain_and_log(error, self.agent.redactor)))

    def flash(self, message: str) -> None:
        self.status.flash(message)
        self.view.redraw()

    def refresh(self) -> None:
        self.status.refresh()
        self.view.redraw()

    def mention_other_toh(self) -> None:
        """Once, until the chat has had the folder to itself again."""
        was_shared, self._shares_folder = self._shares_folder, self.agent.shares_folder()
        if self._shares_folder and not was_shared:
            self.note(NoticeBlock(SHARED_FOLDER, "!"))

    async def confirm(self, title: str, body: Body, yes: str, no: str = "No") -> bool:
        """Enter alone says no."""
        choices = [MenuItem("y", yes, True), MenuItem("n", no, False)]
        return await self.view.open(Menu(title, body, choices, default=1)) or False

    async def wait(self, label: str, work: Awaitable[T]) -> T | None:
        """Await `work` behind a spinner. Esc cancels it, and gives None."""
        dialog, task = Waiting(label), asyncio.ensure_future(work)
        task.add_done_callback(lambda _: dialog.close())
        try:
            await self.view.open(dialog)
            return task.result() if task.done() else None
        finally:
            task.cancel()

    def _new_title(self) -> Title:
        return Title(self.agent, self.status, self.tasks, self.view.redraw, is_stored=self.is_stored)

    def _show(self, event: Event) -> None:
        self.view.transcript.show(event)
        if self.status.update(event):
            self.view.redraw()

    @contextmanager
    def _show_activity(self) -> Iterator[None]:
        self.status.activity = Activity()
        self.view.redraw()
        try:
            yield
        finally:
            self.status.activity = None

    async def _report_errors(
        self, draft: str, work: Callable[[], Awaitable[None]], *, is_queued: bool = False
    ) -> None:
        """Whatever goes wrong is shown. The draft returns to the editor, with any queued behind it."""
        try:
            await work()
        except Exception as error:
            self.report(error)
            self._outcome = f"Failed: {draft}" if is_queued else self._outcome
            self.view.transcript.follow()
            if is_queued:
                self.restore_queue()
            is_bare_command = draft.startswith("/") and self.commands.get(draft[1:].strip())
            self.restore_drafts("" if is_bare_command else draft)
        self.refresh()

    async def _resources(self, draft: str) -> list[UserPart]:
        reading = asyncio.ensure_future(self.agent.attach_resources(draft))
        if (await asyncio.wait([reading], timeout=_UNSEEN_WAIT))[0]:
            return reading.result()
        if (parts := await self.wait("Reading the resources", reading)) is None:
            raise TohError("ABORTED", "The prompt was not sent.", "It is back in the editor.")
        return parts

    async def _run_slash_command(self, draft: str, *, is_late: bool = False) -> None:
        """Looked up only now, since its file, or the trust in it, may have changed while it waited."""
        if is_late:  # A letter of the next prompt must not answer its dialog.
            await self.view.typing_pause()
        if call := self.commands.parse(draft):
            command, argument = call
            await command.run(self, argument)

    async def _run_shell(self, command: str) -> None:
        self.view.transcript.follow()
        with self._show_activity():
            await self.agent.run_command(self.pastes.unfold(command).strip())

    async def _steer(self, draft: str) -> None:
        async with self._steering_order:
            parts = await self.parts_of(draft)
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
        if not self._unsent:
            self.failure = result.error.message if result.error else ""
        self.restore_drafts(self._unsent)
        self.start_servers()  # What they offer may have changed.
        await self.title.after_turn(succeeded=result.ok)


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
