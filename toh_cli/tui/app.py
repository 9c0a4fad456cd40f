"""The Textual app. It joins the widgets, the keyboard and the chat, and decides nothing."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from rich.console import Console
from textual import events
from textual.app import App, ComposeResult

from toh_cli.config.settings import ChatSettings
from toh_cli.core.errors import TohError, explain_and_log
from toh_cli.core.events import Event
from toh_cli.core.text import one_line, plural
from toh_cli.tui import ChatStart, check_theme, external, themes
from toh_cli.tui.dialogs import Dialog
from toh_cli.tui.dock import Dock
from toh_cli.tui.document import Document
from toh_cli.tui.keyboard import Keyboard
from toh_cli.tui.opening import begin, create_chat
from toh_cli.tui.terminal import BackgroundReported, KeyReader, Terminal, notification
from toh_cli.tui.transcript import Transcript

T = TypeVar("T")


class ChatApp(App[None], inherit_bindings=False):
    """It takes over from the first frame: its document, what was typed, and the terminal mode to restore."""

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
        self,
        start: ChatStart,
        settings: ChatSettings,
        document: Document,
        typed: Sequence[bytes],
        shell_mode: list[Any],
    ) -> None:
        def open_terminal(app: App[Any], **options: Any) -> Terminal:
            self._terminal = Terminal(app, reader, shell_mode, **options)
            return self._terminal

        reader = KeyReader()
        self._terminal: Terminal | None = None
        self._typed_ahead = [*reader.replay(typed)]
        # Told of ANSI colours only later, by the theme, Textual would turn NO_COLOR into black on black.
        ansi_color = "NO_COLOR" in os.environ or None
        super().__init__(driver_class=open_terminal, ansi_color=ansi_color)  # type: ignore[arg-type]
        self.error_console = Console(quiet=True)
        self.error: TohError | None = None  # Why it ended, unless the user quit.
        self.closing_events: list[Event] = []  # The agent's, which come too late for the screen.
        self.is_suspended = False  # Whether another program has the terminal.
        self.transcript: Transcript = Transcript(document)
        self.chat = create_chat(start, self)
        self.dock: Dock = Dock(self.chat)
        self.keyboard: Keyboard = Keyboard(self, self.chat, self.dock)
        self._settings, self._captures_mouse = settings, settings.mouse
        self.theme_name = settings.theme
        self._styled_with = self.theme
        self.stylesheet.set_variables(self.get_css_variables())

    def compose(self) -> ComposeResult:
        yield from (self.transcript, self.dock)

    def on_load(self) -> None:
        """From Python 3.12 Textual starts tasks eagerly, which would change the order of the chat's work."""
        asyncio.get_running_loop().set_task_factory(None)

    async def on_mount(self) -> None:
        self.captures_mouse = self._captures_mouse
        self.app_resume_signal.subscribe(self, lambda _: self._resume())
        await begin(self.chat)
        for event in self._typed_ahead:  # Before the first paint, which would show an empty editor.
            if isinstance(event, events.Key | events.Paste):
                await self.on_event(event)
            if isinstance(event, events.Key) and event.key == "ctrl+z":  # The rest was for the shell.
                break
        if not self._is_leaving:
            self.chat.ready.set()

    async def on_unmount(self) -> None:
        self.chat.agent.subscribe(self.closing_events.append)
        await self.chat.aclose()

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.Paste) and self._is_leaving:  # It is meant for the shell.
            return
        if isinstance(event, events.Key):
            self.app_focus = True
            await self.keyboard.press(event)
        elif isinstance(event, events.Paste):
            await self.keyboard.paste(event.text)
        else:
            await super().on_event(event)

    def leave(self) -> None:
        """Closing takes a moment, in which nothing more may start."""
        self.chat.shelve_queue()
        self.exit()

    @property
    def _is_leaving(self) -> bool:
        return self.return_code is not None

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
        check_theme(name)
        theme = themes.THEMES["auto" if self.no_color else name]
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
        async def notify() -> None:
            redactor, root = self.chat.agent.redactor, self.chat.root
            sequence = await notification(root.name, redactor.redact(message), redactor.environment(), root)
            if self._terminal:
                self._terminal.write(sequence)

        if self._settings.bell and not self.app_focus:
            self.bell()
        if self._settings.notifications and not self.app_focus:
            self.chat.tasks.start(notify())

    def redraw(self) -> None:
        self.dock.redraw()
        if self._terminal:
            self._terminal.set_title(one_line(f"toh · {self.chat.status.title or self.chat.root.name}", 80))

    def copy(self, text: str) -> None:
        async def copy() -> None:
            size = plural(len(text), "character")
            is_known = await external.copy_with_helper(text, self.chat.agent.redactor.environment())
            self.chat.flash(f"Copied {size}" if is_known else f"Asked the terminal to copy {size}")

        self.copy_to_clipboard(text)
        self.chat.tasks.start(copy())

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
        self.error = self.error or explain_and_log(error, self.chat.agent.redactor)
        self.panic()

    def _resume(self) -> None:
        """After Ctrl+Z and `fg`, or another program's use of the terminal."""
        self.refresh(layout=True)
        self.dock.restart_delay()
