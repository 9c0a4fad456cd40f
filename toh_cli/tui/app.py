"""The Textual app. It joins the widgets, the keyboard and the chat, and decides nothing."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from rich.console import Console
from textual import events
from textual.app import App, ComposeResult
from textual.driver import Driver

from toh_cli.config.settings import ChatSettings
from toh_cli.core.errors import TohError, explain_and_log
from toh_cli.core.events import Event
from toh_cli.core.messages import UserPart
from toh_cli.core.options import Options
from toh_cli.core.paths import working_folder
from toh_cli.core.text import one_line, plural
from toh_cli.sessions.session import Session
from toh_cli.tui import themes
from toh_cli.tui.dialogs import Dialog
from toh_cli.tui.dock import Dock
from toh_cli.tui.keyboard import Keyboard
from toh_cli.tui.state import ChatState
from toh_cli.tui.terminal import BackgroundReported, Terminal
from toh_cli.tui.transcript import Transcript

if TYPE_CHECKING:
    from toh_cli.tui.chat import Chat

T = TypeVar("T")


class ChatApp(App[None], inherit_bindings=False):
    ENABLE_COMMAND_PALETTE = False
    CSS = """
    Screen { overflow: hidden; }
    Transcript {
        margin-left: 1;
        scrollbar-background: $background;
        scrollbar-background-hover: $background;
        scrollbar-background-active: $background;
        scrollbar-color: $primary;
        scrollbar-color-hover: $primary;
        scrollbar-color-active: $primary;
    }
    Dock { padding: 0 1; }
    Pane { height: 0; }
    #mark { width: 2; }
    Editor {
        height: auto;
        max-height: 35vh;
        padding: 0;
        background: $background;
        scrollbar-size-vertical: 0;
        &.under-question { max-height: 3; }
        & .text-area--cursor { color: $foreground; background: $background; text-style: reverse; }
        & .text-area--selection { color: $primary; background: $background; text-style: reverse; }
        & .text-area--placeholder { color: $foreground; text-style: dim; }
    }
    """

    def __init__(
        self, options: Options, session: Session, settings: ChatSettings, first: Sequence[UserPart] = ()
    ) -> None:
        self._terminal: Terminal | None = None
        # Told of ANSI colours only later, by the theme, Textual would turn NO_COLOR into black on black.
        ansi_color = "NO_COLOR" in os.environ or None
        super().__init__(driver_class=self._open_terminal, ansi_color=ansi_color)  # type: ignore[arg-type]
        self.error_console = Console(quiet=True)
        self.error: TohError | None = None  # Why it ended, unless the user quit.
        self.closing_events: list[Event] = []  # The agent's, which come too late for the screen.
        self.is_suspended = False  # Whether another program has the terminal.
        self.state: ChatState = ChatState(
            self, working_folder(options.get("cwd")), stored=session.log is not None
        )
        self.transcript: Transcript = Transcript(retry_key="Ctrl+R")
        self.dock: Dock = Dock(self.state)
        self.keyboard: Keyboard = Keyboard(self, self.state, self.dock)
        self._options, self._session, self._settings, self._first = options, session, settings, first
        self._captures_mouse = settings.mouse
        self._disable_tooltips = self._disable_notifications = True  # Each would be one more widget to style.
        self.theme_name = settings.theme
        self._styled_with = self.theme
        self.stylesheet.set_variables(self.get_css_variables())

    def compose(self) -> ComposeResult:
        yield from (self.transcript, self.dock)

    def on_mount(self) -> None:
        self.state.show_session(self._session)
        self.captures_mouse = self._captures_mouse
        self.app_resume_signal.subscribe(self, lambda _: self._resume())
        self.call_after_refresh(self._start_loading)

    async def on_unmount(self) -> None:
        queued = self.chat.agent.clear_queue() if self.chat else ()
        for draft in (*self.keyboard.early_drafts, *queued, self.state.history.leave(), self.draft):
            self.state.remember(draft)
        await self.state.aclose()
        if self.chat:
            self.chat.agent.subscribe(self.closing_events.append)
            await self.chat.agent.aclose()

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key):
            self.app_focus = True
            await self.keyboard.press(event)
        elif isinstance(event, events.Paste):
            await self.keyboard.paste(event.text)
        else:
            await super().on_event(event)

    def refresh_css(self, animate: bool = True) -> None:
        """Setting the first theme asks for this too, which would parse and apply every style twice."""
        if self._styled_with != self.theme:
            self._styled_with = self.theme
            super().refresh_css(animate)

    def on_resize(self) -> None:
        self.call_next(self.redraw)

    def on_background_reported(self, report: BackgroundReported) -> None:
        if self.console.color_system == "truecolor":  # Fewer colours hold no faint shade of it.
            self.transcript.shade_from(report.colour)

    def on_text_selected(self) -> None:
        if selected := self.screen.get_selected_text():
            self.copy(selected)

    @property
    def chat(self) -> Chat | None:
        return self.keyboard.chat

    @property
    def session(self) -> Session:
        return self.chat.agent.session if self.chat else self._session

    @property
    def draft(self) -> str:
        return self.dock.editor.draft

    @draft.setter
    def draft(self, text: str) -> None:
        self.dock.editor.draft = text

    @property
    def theme_name(self) -> str:
        return self.theme

    @theme_name.setter
    def theme_name(self, name: str) -> None:
        theme = themes.theme_named(name)
        if self.no_color:
            theme = themes.THEMES[themes.AUTO]
        if not theme.ansi:
            self.ansi_theme_dark = self.ansi_theme_light = themes.ansi_colours(theme)
        self.register_theme(theme)
        self.theme = theme.name

    @property
    def captures_mouse(self) -> bool:
        return self._captures_mouse

    @captures_mouse.setter
    def captures_mouse(self, wanted: bool) -> None:
        self._captures_mouse = wanted
        if self._terminal:
            self._terminal.capture_mouse(wanted)

    async def open(self, dialog: Dialog[T]) -> T | None:
        return await self.dock.open(dialog)

    async def typing_pause(self) -> None:
        await self.keyboard.typing_pause()

    def ring(self, message: str) -> None:
        from toh_cli.tui.terminal import notification

        async def notify() -> None:
            redactor, root = self.state.redactor, self.state.root
            sequence = await notification(root.name, redactor.redact(message), redactor.environment(), root)
            if self._terminal:
                self._terminal.write(sequence)

        if self._settings.bell and not self.app_focus:
            self.bell()
        if self._settings.notifications and not self.app_focus:
            self.state.tasks.start(notify())

    def redraw(self) -> None:
        self.dock.redraw()
        if self._terminal:
            self._terminal.set_title(one_line(f"toh · {self.state.status.title or self.state.root.name}", 80))

    def copy(self, text: str) -> None:
        from toh_cli.tui.external import copy_with_helper

        async def copy() -> None:
            size = plural(len(text), "character")
            known = await copy_with_helper(text, self.state.redactor.environment())
            self.state.flash(f"Copied {size}" if known else f"Asked the terminal to copy {size}")

        self.copy_to_clipboard(text)
        self.state.tasks.start(copy())

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self.is_suspended, suspension = True, self.suspend()
        suspension.__enter__()
        try:
            yield
        finally:
            suspension.__exit__(None, None, None)  # Given an exception, it would not resume.
            self.is_suspended = False

    def _handle_exception(self, error: Exception) -> None:
        """Textual would collect every local variable, and has no public way to hand over the error."""
        self.error = self.error or explain_and_log(error, self.state.redactor)
        self.panic()

    def _resume(self) -> None:
        """After Ctrl+Z and `fg`, or another program's use of the terminal."""
        self.refresh(layout=True)
        self.dock.restart_delay()

    def _open_terminal(self, app: App[Any], **options: Any) -> Driver:
        self._terminal = Terminal(app, **options)
        return self._terminal

    def _start_loading(self) -> None:
        self.state.tasks.start(self._load())

    async def _load(self) -> None:
        """Import the agent only now that the screen is up, and in a thread so that typing continues."""
        try:
            opening = await asyncio.to_thread(import_module, "toh_cli.tui.opening")
            chat = opening.open_chat(self._options, self._session, self.state, self._first)
        except Exception as error:
            self._handle_exception(error)
        else:
            self.keyboard.connect(chat)
            self.state.loaded.set()
