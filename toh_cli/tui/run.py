"""Starts the chat, and ends it cleanly whatever ends it.

Importing Textual and the agent is most of the start. So the first frame is drawn without them.
"""

from __future__ import annotations

import asyncio
import gc
import os
import re
import shutil
import signal
import sys
import termios
import time
import tty
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Self

from rich.color import ColorSystem
from rich.segment import Segment

from toh_cli.config.project import settings_for
from toh_cli.core.errors import Command, Hint, TohError
from toh_cli.core.events import Notice
from toh_cli.core.paths import working_folder
from toh_cli.core.text import printable
from toh_cli.render.rows import MATCH, MUTED, PLAIN, Row, literal, wrap
from toh_cli.sessions.session import Session
from toh_cli.tui import ChatStart, check_theme
from toh_cli.tui.document import Document, Viewport, session_blocks
from toh_cli.tui.drawing import BLANK, IDLE_PROMPT, PROMPT_MARK, filled, rule
from toh_cli.tui.status import FooterInfo, current_branch, footer_rows

if TYPE_CHECKING:
    from toh_cli.tui.app import ChatApp

_STDIN = 0
# The alternate screen, no cursor, no wrapping, and pastes that are marked as such.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l\x1b[?2004h", "\x1b[?2004l\x1b[?7h\x1b[?25h\x1b[?1049l"
_PLAIN_TYPING = re.compile(rb"[^\x00-\x1f]*")
_MAX_FPS = "240"  # Streams are throttled elsewhere, so this only speeds up a key's echo.
_ESCAPE_MILLISECONDS = 40  # How long a lone Esc might still be the start of another key.
# What Textual's app and themes import from `textual.command`.
_PALETTE_NAMES = "CommandListItem CommandPalette DiscoveryHit Hit Hits Provider SimpleProvider"


def run_chat(start: ChatStart) -> ChatStart | None:
    """After `/worktree` it returns how the chat starts again there. The caller closes that worktree."""
    app = asyncio.run(_run(start))
    chat, session = app.chat, app.chat.agent.session
    if not os.isatty(1):  # The terminal is gone, and printing to it would be one more error.
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    if session.context and not (app.error or chat.next_start):
        from toh_cli.tui.external import print_farewell

        print_farewell(session, chat.agent.redactor, chat.status.footer.cost_is_estimate, chat.failure)
    for event in app.closing_events:
        if isinstance(event, Notice):  # Such as which jobs were left running.
            print(f"toh: {printable(event.message)}", file=sys.stderr)
    resume = f"toh {f'--worktree {start.worktree.name} ' if start.worktree else ''}-r {session.id}"
    if app.error and session.is_stored:
        app.error.hint = Hint(str(app.error.hint), "Resume with {}.", Command(resume))
    if app.error:
        raise app.error
    if session.is_stored and not chat.next_start:
        print(f"Resume this session with: {resume}", file=sys.stderr)
    return chat.next_start


async def _run(start: ChatStart) -> ChatApp:
    root = working_folder(start.options.get("cwd"))
    settings = settings_for(root)[0].chat
    check_theme(settings.theme)
    signals = asyncio.Queue[signal.Signals]()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    with FirstFrame(root, start.session) as frame:
        app_class = await asyncio.to_thread(_import_app)
        app = app_class(start, settings, frame.document, frame.stop_reading(), frame.shell_mode)
        app.chat.tasks.start(_end_on_signal(app, signals))
        await app.run_async()
    return app


async def _end_on_signal(app: ChatApp, signals: asyncio.Queue[signal.Signals]) -> None:
    await app.chat.ready.wait()
    number = await signals.get()
    while number == signal.SIGINT and app.is_suspended:  # It was meant for the user's editor.
        number = await signals.get()
    app.error = TohError("ABORTED", f"Ended by {number.name}.", "An unsent draft is kept under ↑.")
    app.leave()


def _import_app() -> type[ChatApp]:
    # Textual imports its palette, with five widgets, even when it is off.
    stand_in = ModuleType("textual.command")
    vars(stand_in).update(dict.fromkeys(_PALETTE_NAMES.split(), object))
    sys.modules.setdefault(stand_in.__name__, stand_in)
    os.environ.update(defaults := textual_defaults(os.environ))
    gc.disable()  # Imports leave nothing to collect.
    from toh_cli.tui.app import ChatApp

    gc.freeze()  # What has been imported is never scanned again.
    gc.enable()
    for name in defaults:  # So that commands do not inherit them.
        del os.environ[name]
    return ChatApp


def textual_defaults(environment: Mapping[str, str]) -> dict[str, str]:
    """Variables that Textual reads as it is imported. The user's own values stand."""
    wanted = {"ESCDELAY": str(_ESCAPE_MILLISECONDS), "TEXTUAL_ANIMATIONS": "none", "TEXTUAL_FPS": _MAX_FPS}
    if environment.get("TERM_PROGRAM") == "iTerm.app" or environment.get("LC_TERMINAL") == "iTerm2":
        wanted["TEXTUAL_DISABLE_KITTY_KEY"] = "1"  # With that protocol, iTerm2 loses what an IME composes.
    return {name: value for name, value in wanted.items() if name not in environment}


class FirstFrame:
    """The chat's screen until Textual takes it over.

    It shows what is typed, up to the first key that is neither text nor Backspace. It acts on none: the
    chat then reads them all from the first byte on.
    """

    def __init__(self, root: Path, session: Session) -> None:
        self.document = Document(session_blocks(session))
        self.shell_mode = termios.tcgetattr(_STDIN)
        self._footer = FooterInfo(folder=root, branch=current_branch(root))
        self._bursts = [b""]  # What was typed, split at each pause: only a pause tells Esc from Alt.
        self._read_at = time.monotonic()

    def __enter__(self) -> Self:
        mode = termios.tcgetattr(_STDIN)
        mode[tty.IFLAG] &= ~(termios.IXON | termios.ICRNL)
        mode[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN | termios.ISIG)
        mode[tty.CC][termios.VMIN] = mode[tty.CC][termios.VTIME] = 0  # A read does not wait.
        termios.tcsetattr(_STDIN, termios.TCSANOW, mode)
        self._add(as_pressed(os.read(_STDIN, 1 << 16)))
        asyncio.get_running_loop().add_reader(_STDIN, self._read)
        asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, self._draw)
        self._draw(_ENTER)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.stop_reading()
        with suppress(OSError, termios.error):  # The terminal may be gone.
            termios.tcsetattr(_STDIN, termios.TCSANOW, self.shell_mode)
            os.write(1, _LEAVE.encode())
            if failure and (typed := printable(_as_text(b"".join(self._bursts))).strip()):
                print(f"You had typed: {typed}", file=sys.stderr)

    def stop_reading(self) -> list[bytes]:
        """Returns all that was typed, with a pause between each part and the next."""
        asyncio.get_running_loop().remove_reader(_STDIN)
        asyncio.get_running_loop().remove_signal_handler(signal.SIGWINCH)
        self._add(b"")
        return self._bursts

    def _add(self, data: bytes) -> None:
        before, self._read_at = self._read_at, time.monotonic()
        if (self._read_at - before) * 1000 > _ESCAPE_MILLISECONDS:
            self._bursts.append(b"")
        self._bursts[-1] += data

    def _read(self) -> None:
        with suppress(OSError):
            if data := os.read(_STDIN, 1 << 16):
                self._add(data)
                self._draw()
                return
        self.stop_reading()  # The terminal is gone, which the chat will find too.

    def _draw(self, prefix: str = "") -> None:
        columns, lines = shutil.get_terminal_size()
        width, draft = max(columns - 2, 12), plain_draft(b"".join(self._bursts))
        placeholder = [Segment(IDLE_PROMPT[0], MATCH), Segment(IDLE_PROMPT[1:], MUTED)]  # Under the cursor.
        editor = wrap([literal(draft), Segment(" ", MATCH)] if draft else placeholder, width, PROMPT_MARK)[
            -max(lines // 3, 1) :
        ]
        dock = [BLANK, rule(width), *editor, rule(width), *footer_rows(self._footer, width)]
        viewport = Viewport(self.document)
        viewport.resize(width - 1, max(lines - len(dock), 0))
        rows = filled([line.row for line in viewport.lines()], viewport.height) + dock
        drawn = (f"\x1b[{y}H {_styled(row)}\x1b[K" for y, row in enumerate(rows, 1))
        print(prefix, *drawn, sep="", end="", flush=True)


def _styled(row: Row) -> str:
    spans = Segment.remove_color(row.spans) if "NO_COLOR" in os.environ else row.spans
    return "".join(
        (style or PLAIN).render(text, color_system=ColorSystem.STANDARD) for text, style, _ in spans
    )


def plain_draft(typed: bytes) -> str:
    return _as_text(_PLAIN_TYPING.findall(typed)[0])


def _as_text(typed: bytes) -> str:
    draft = ""
    for character in typed.decode(errors="ignore").replace("\r", "\n"):
        draft = draft[:-1] if character == "\x7f" else draft + character
    return draft


def as_pressed(typed_ahead: bytes) -> bytes:
    """Undo the terminal's line editing of keys that came before the first frame.

    It has made Enter a line feed, and Ctrl+D a NUL. Several lines are a paste, which must not be sent.
    """
    pasted, mark, typed = typed_ahead.rpartition(b"\x1b[201~")
    if typed.count(b"\n") == 1:
        typed = typed.replace(b"\n", b"\r")
    return pasted + mark + typed.replace(b"\0", b"\x04")
