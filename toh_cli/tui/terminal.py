"""Textual's driver, with what a chat needs besides: its own key reader, a title and notifications."""

import asyncio
import codecs
import os
import re
import select
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from textual import events
from textual._xterm_parser import XTermParser  # Every driver uses it, and it has no public name.
from textual.app import App
from textual.color import Color
from textual.constants import ESCAPE_DELAY
from textual.drivers.linux_driver import LinuxDriver
from textual.message import Message

from toh_cli.core.paths import find_program
from toh_cli.core.text import one_line

_PASTE_START, _PASTE_END = "\x1b[200~", "\x1b[201~"
# What Textual would misread passes through its parser as a control character that no key sends.
_PLACEHOLDERS = {
    "\x91": ("alt+enter", re.compile(r"\x1b\r|\x1b\[27;3;13~")),
    "\x92": ("shift+enter", re.compile(r"\x1b\[27;2;13~")),
    # With other keys close behind it, rather than the rest of a sequence or the one key held with Alt.
    "\x93": ("escape", re.compile(r"\x1b(?=[\x03\x04]|[^\[\]OP\x00-\x1f\x7f][ -~])")),
}
_ALT_LETTER = re.compile(r"\x1b([a-z])")  # Repeated, it would type "^d", unless put as kitty sends it.
_MODIFIER = re.compile(r"(left|right|iso_level\d)_(shift|control|alt|super|hyper|meta)$|_lock$")
_BACKGROUND = re.compile(
    r"\x1b\]11;(?:rgba?:([\da-f]{2})\w*/([\da-f]{2})\w*/([\da-f]{2}))?[\w/:#]*(?:\x07|\x1b\\)", re.I
)
_UNFINISHED = re.compile(r"\x1b(?:\][\w;:/]*\x1b?)?\Z")

_STDOUT = 1
_IDLE_SECONDS = 0.1
_ALTERNATE_SCREEN = "\x1b[?1049h"
_ASK_BACKGROUND = "\x1b]11;?\x07"
_MOUSE = {True: "\x1b[?1000h\x1b[?1002h", False: "\x1b[?1000l\x1b[?1002l\x1b[?1003l"}
_TITLE, _SAVE_TITLE, _RESTORE_TITLE = "\x1b]2;{}\x07", "\x1b[22;2t", "\x1b[23;2t"

# The text of OSC 9 must not start with a number, which would make it another command.
_OSC_9 = "\x1b]9;toh · {title}: {body}\x07"
_OSC_99 = "\x1b]99;i=toh:d=0;toh · {title}\x1b\\\x1b]99;i=toh:d=1:p=body;{body}\x1b\\"
_OSC_777 = "\x1b]777;notify;toh · {title};{body}\x07"
# By a part of the terminal's name. Any other gets none, since some print what they do not know.
_SEQUENCES = {
    **dict.fromkeys(("iterm", "ghostty", "wezterm"), _OSC_9),
    "kitty": _OSC_99,
    **dict.fromkeys(("foot", "rxvt"), _OSC_777),
}
_TMUX_TIMEOUT = 2
_MAX_TITLE_LENGTH, _MAX_BODY_LENGTH = 40, 160


class BackgroundReported(Message):
    def __init__(self, colour: Color) -> None:
        super().__init__()
        self.colour = colour


class PastedEnter(events.Key):
    """An Enter with text right behind it, as in a paste that the terminal did not mark as one."""


class KeyReader:
    """Pastes go round the parser, which turns what follows an escape sequence in one into keys."""

    def __init__(self) -> None:
        self.unfinished = ""  # An Esc that may yet be the start of something longer.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._parser = XTermParser()
        self._paste: list[str] | None = None

    def feed(self, data: bytes) -> Iterator[Message]:
        text, self.unfinished = self.unfinished + self._decoder.decode(data), ""
        while text:
            if self._paste is None:
                keys, started, text = text.partition(_PASTE_START)
                if not started and (end := _UNFINISHED.search(keys)):
                    keys, self.unfinished = keys[: end.start()], end[0]
                yield from self._parse(keys)
                self._paste = [] if started else None
                continue
            overlap = self._paste.pop() if self._paste else ""  # The end mark can be split over two reads.
            pasted, ended, text = (overlap + text).partition(_PASTE_END)
            self._paste += (pasted[: -len(_PASTE_END)], pasted[-len(_PASTE_END) :])
            if ended:
                yield events.Paste("".join(self._paste))
                self._paste = None

    def replay(self, bursts: Sequence[bytes]) -> Iterator[Message]:
        """What was read earlier, with a pause between each burst and the next."""
        for index, burst in enumerate(bursts):
            yield from self.tick() if index else ()
            yield from self.feed(burst)

    def tick(self) -> Iterator[Message]:
        """What has turned out to be whole, now that nothing followed it."""
        yield from self._parser.tick()
        if self.unfinished == "\x1b":
            yield events.Key("escape", None)
        self.unfinished = ""

    def _parse(self, keys: str) -> list[Message]:
        reports = [found for found in _BACKGROUND.findall(keys) if all(found)]
        messages: list[Message] = [BackgroundReported(Color.parse("#" + "".join(rgb))) for rgb in reports]
        keys = _BACKGROUND.sub("", keys)
        for placeholder, (_, sequence) in _PLACEHOLDERS.items():
            keys = sequence.sub(placeholder, keys)
        keys = _ALT_LETTER.sub(lambda held: f"\x1b[{ord(held[1])};3u", keys)
        try:
            parsed = self._parser.feed(keys) if keys else ()
            messages += [_restored(message) for message in parsed if not _is_modifier(message)]
        except (ValueError, OverflowError):  # A garbled sequence, which the parser does not survive.
            self._parser = XTermParser()
        return _mark_pasted_enters(messages)


def _mark_pasted_enters(messages: list[Message]) -> list[Message]:
    keys = [(at, message) for at, message in enumerate(messages) if isinstance(message, events.Key)]
    last_text = max((at for at, key in keys if key.is_printable), default=0)
    for at, key in keys:
        if key.key == "enter" and at < last_text:
            messages[at] = PastedEnter(key.key, key.character)
    return messages


def _is_modifier(message: Message) -> bool:
    """The kitty protocol reports Ctrl itself, which would come between the two presses of Ctrl+C."""
    return isinstance(message, events.Key) and not message.character and bool(_MODIFIER.search(message.key))


def _restored(message: Message) -> Message:
    if isinstance(message, events.Key) and message.character in _PLACEHOLDERS:
        return events.Key(_PLACEHOLDERS[message.character][0], None)
    return message


class Terminal(LinuxDriver):
    """It finds the terminal as the first frame has set it, and leaves it in `shell_mode`."""

    def __init__(self, app: App[Any], reader: KeyReader, shell_mode: list[Any], **options: Any) -> None:
        super().__init__(app, **options)
        self._reader, self._shell_mode = reader, shell_mode
        self._is_drawing = False
        self._is_first_start = True
        self._captures_mouse = True
        self._title = ""

    def capture_mouse(self, wanted: bool) -> None:
        self._captures_mouse = wanted
        self.write(_MOUSE[wanted])

    def set_title(self, title: str) -> None:
        """`title` must be printable."""
        if title != self._title:
            self._title = title
            self.write(_TITLE.format(title))

    def start_application_mode(self) -> None:
        self._is_drawing = True
        super().start_application_mode()  # type: ignore[no-untyped-call]
        self.attrs_before, self._is_first_start = self._shell_mode, False
        self.write(_SAVE_TITLE + _ASK_BACKGROUND + _TITLE.format(self._title))
        self.capture_mouse(self._captures_mouse)

    def stop_application_mode(self) -> None:
        self.write(_MOUSE[False] + _RESTORE_TITLE)
        super().stop_application_mode()
        self._is_drawing = False

    def resume_application_mode(self) -> None:
        """A terminal that closes sends SIGCONT too, and to start again while stopping would hang."""
        if os.isatty(_STDOUT):
            super().resume_application_mode()

    def write(self, data: str) -> None:
        """Textual's writer thread dies with the terminal, after which its full queue blocks for ever."""
        if self._is_first_start and data == _ALTERNATE_SCREEN:  # Asked again, some terminals would clear it.
            return
        unwritten = memoryview(data.encode(errors="replace") if self._is_drawing else b"")
        with suppress(OSError):
            while unwritten:
                select.select([], [_STDOUT], [])  # Another program may have left it non-blocking.
                unwritten = unwritten[os.write(_STDOUT, unwritten) :]

    def run_input_thread(self) -> None:
        while not self.exit_event.is_set():
            wait = ESCAPE_DELAY if self._reader.unfinished else _IDLE_SECONDS
            if not select.select([self.fileno], [], [], wait)[0]:
                messages = self._reader.tick()
            elif data := self._read():
                messages = self._reader.feed(data)
            else:
                os.kill(os.getpid(), signal.SIGHUP)  # Only a session's leader is told of a closed terminal.
                return
            for message in messages:
                self.process_message(message)

    def _read(self) -> bytes:
        try:
            return os.read(self.fileno, 1 << 16)
        except OSError:
            return b""


async def notification(title: str, body: str, environment: Mapping[str, str], root: Path) -> str:
    """What to write to the terminal. Empty if it is not known to show notifications."""
    if is_in_tmux := "TMUX" in environment:
        names = [await asyncio.to_thread(_tmux_client, environment, root)]
    else:
        names = [environment.get(name, "") for name in ("TERM", "TERM_PROGRAM", "LC_TERMINAL")]
    known = (sequence for name in names for part, sequence in _SEQUENCES.items() if part in name.lower())
    title, body = one_line(title, _MAX_TITLE_LENGTH), one_line(body, _MAX_BODY_LENGTH)
    sequence = next(known, "").format(title=title.replace(";", ","), body=body.replace(";", ","))
    return (
        "\x1bPtmux;" + sequence.replace("\x1b", "\x1b\x1b") + "\x1b\\"
        if is_in_tmux and sequence
        else sequence
    )


def _tmux_client(environment: Mapping[str, str], root: Path) -> str:
    """The names of the terminal that is attached now. The variables tell only of the first one."""
    with suppress(OSError, subprocess.TimeoutExpired):
        if tmux := find_program("tmux", root):
            command = [tmux, "display-message", "-p", "#{client_termname} #{client_termtype}"]
            answer = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=_TMUX_TIMEOUT
            )
            return answer.stdout.decode(errors="replace")
    return ""
