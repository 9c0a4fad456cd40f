"""Output of any size, cut down to what a model should read, with the rest in a file.

Secrets are masked before any cut is made.
"""

from __future__ import annotations

import asyncio
import os
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Protocol

from toh_cli.core.storage import PRIVATE
from toh_cli.core.text import printable

if TYPE_CHECKING:
    from toh_cli.tools.masking import ResultRedactor
    from toh_cli.tools.permissions.paths import PathPolicy

MAX_STORED_BYTES = 32 * 2**20  # From the start of one output.
_KEPT_BYTES = 96 * 1024  # Held in memory from each end of one output.
_EXCERPT_BYTES = 12_000  # How much the model is shown of an output that is saved in a file.
_PIECE_BYTES = 2**20
_MARGIN = 4096  # Characters dropped beside a cut made before masking, which may hold part of a key.
_MAX_LINES = 2000
_MAX_LINE_LENGTH = 2000
_NEAR_CUT = 200  # A line break this near a cut becomes the cut.
_LINE_BREAKS = bytes.maketrans(b"\r\0", b"\n\n")
_UNFINISHED_KEY = rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----\s+(?:.*[A-Za-z0-9+/=]{32}\s+)*+"
_CUT_WORD = r"\A[A-Za-z0-9_+/=.~-]{1,100}+(?![A-Za-z0-9_+/=.~-])"
_UNFINISHED_SECRET = rb"(?<![\w+/=.~-])(?![A-Za-z]+\.*\Z)[\w+/=.~-]{8,}+\Z"

SAVED_PATH = r"/toh-\w+/output/\d+\.log"  # The end of a saved output's path.
_ANY_SAVED_FILE = r"[*?\]}$]\w*\.log|/output/\d*[*?]"  # A saved output named by a wildcard or a variable.
_MAX_TOTAL_BYTES = 256 * 2**20
_WRITTEN_AT_ONCE_BYTES = 2 * 2**20


class Redacts(Protocol):
    def redact(self, text: str) -> str: ...


def clip_line(line: str, width: int) -> str:
    """`line` must be masked already, since the cut could split a key."""
    return line if len(line) <= width else f"{line[:width]}[… line cut]"


def clean(data: bytes | bytearray, redactor: Redacts) -> str:
    """Printable, masked text. Escapes are removed first, since a colour code can split a key."""
    lines = data.replace(b"\r\n", b"\n").translate(_LINE_BREAKS)
    return redactor.redact(printable(lines.decode(errors="replace")))


class Capture:
    """A stream: its start and its end in memory, and up to `max_bytes` of it in a file that has no name."""

    def __init__(self, kept_bytes: int = _KEPT_BYTES, max_bytes: int = MAX_STORED_BYTES) -> None:
        self.size = 0
        self.stored_size = 0  # The size of the head plus the file that continues it.
        self._kept_bytes, self._max_bytes = kept_bytes, max_bytes
        self._head = bytearray()
        self._tail = bytearray()
        self._file: IO[bytes] | None = None

    def add(self, data: bytes) -> None:
        self.size += len(data)
        room = self._kept_bytes - len(self._head)
        self._head += data[:room]
        self.stored_size += min(room, len(data))
        self._tail += data[max(room, len(data) - self._kept_bytes) :]
        del self._tail[: -self._kept_bytes]
        if len(data) > room and self.stored_size < self._max_bytes:
            self._store(data[room : room + self._max_bytes - self.stored_size])

    def text(self, limit: int, redactor: Redacts, save: Callable[[Capture], Path] | None = None) -> str:
        """The whole output if it fits in `limit` bytes. Else its start, its end, and where `save` put it."""
        kept = self._head + self._tail
        if _is_binary(kept):
            return f"[{self.size:,} bytes of binary output. Redirect it to a file, or pipe it to xxd.]"
        whole = clean(kept, redactor) if self.size == len(kept) else None
        if whole is not None and len(whole.encode()) <= limit and whole.count("\n") <= _MAX_LINES:
            return whole
        advice = "To see it, narrow the output."
        with suppress(OSError):
            if save:
                what = "All of it is" if self._missing <= 0 else f"Its first {self.stored_size:,} bytes are"
                advice, limit = f"{what} in {save(self)} to search or read.", min(limit, _EXCERPT_BYTES)
        if whole is not None:
            head, tail = _first_lines(whole[: len(whole) // 2]), _last_lines(whole[len(whole) // 2 :])
        else:
            head, tail = self._ends(limit, redactor)
        return _joined(
            head, f"[… output truncated: the middle of {self.size:,} bytes is cut. {advice}]", tail, limit
        )

    def ending(self, redactor: Redacts) -> str:
        """As many of its last lines as are held in memory."""
        if _is_binary(kept := self._head + self._tail):
            return f"[{self.size:,} bytes of binary output]"
        if self.size == len(kept):
            return clean(kept, redactor)
        return "…\n" + clean(self._tail, redactor)[_MARGIN:].split("\n", 1)[-1]

    def pieces(self) -> Iterator[bytes]:
        """All that is stored, in runs of whole lines that can be masked one by one."""
        lines = WholeLines(self._max_bytes + 2 * self._kept_bytes)
        yield lines.feed(bytes(self._head))
        if self._file:
            for offset in range(0, self.stored_size - len(self._head), _PIECE_BYTES):
                yield lines.feed(os.pread(self._file.fileno(), _PIECE_BYTES, offset))
        if self._missing <= 0:
            yield lines.feed(bytes(self._tail[-self._missing :])) + lines.flush()
        else:
            yield lines.flush()[:-_MARGIN] + f"\n[… about {self._missing:,} bytes were not kept]\n".encode()
            yield bytes(self._tail[_MARGIN:])

    @property
    def _missing(self) -> int:
        """The bytes between what is stored and the tail. It is negative where those overlap."""
        return self.size - self.stored_size - len(self._tail)

    def _store(self, data: bytes) -> None:
        import tempfile

        try:
            if not self._file:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self.stored_size += (written := self._file.write(data))
        except OSError:
            written = 0
        if written < len(data):  # The disk is full, and what follows would leave a gap.
            self._max_bytes = self.stored_size

    def _ends(self, limit: int, redactor: Redacts) -> tuple[str, str]:
        """The masked start and end. Masking is slow, so a part just large enough is tried first."""
        for size in (limit // 2 + 2 * _MARGIN, self._kept_bytes):
            head = _first_lines(clean(self._head[:size], redactor)[:-_MARGIN])
            tail = _last_lines(clean(self._tail[-size:], redactor)[_MARGIN:])
            if all(len(end) >= limit // 2 or end.count("\n") + 1 >= _MAX_LINES // 2 for end in (head, tail)):
                break
        return head, tail


class WholeLines:
    """Holds back an unfinished line or private key, so that no secret or escape sequence is split in two."""

    def __init__(self, max_line_bytes: int = _KEPT_BYTES) -> None:
        self.pending = b""
        self._max_line_bytes = max_line_bytes
        self._overlong = False

    def feed(self, data: bytes) -> bytes:
        data = self.pending + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1  # A last CR may be half of a CRLF.
        if (begin := data.rfind(b"-----BEGIN ", max(0, end - _MARGIN), end)) >= 0:
            end = begin if re.fullmatch(_UNFINISHED_KEY, data[begin:end]) else end
        lines, self.pending = data[:end], data[end:]
        if self._overlong and lines:
            lines, self._overlong = re.sub(rb"^[^\r\n]*", b"[line cut]", lines), False
        if len(self.pending) > self._max_line_bytes:
            self.pending, self._overlong = b"", True
        return lines

    def peek(self) -> bytes:
        """The unfinished line, such as a prompt, without a last word that could be the start of a secret."""
        return b"" if self._overlong else re.sub(_UNFINISHED_SECRET, b"", self.pending)

    def flush(self) -> bytes:
        rest, self.pending = self.pending, b""
        return b"[line cut]" if self._overlong else rest


def _is_binary(data: bytearray) -> bool:
    """A few NULs do not make output binary: `find -print0` separates names with them."""
    if b"\0" not in data:
        return False
    return (data.count(0) + data.decode(errors="replace").count("\ufffd")) * 4 > len(data)


def _first_lines(text: str) -> str:
    return "\n".join(map(_shorten, text.split("\n")[: _MAX_LINES // 2]))


def _last_lines(text: str) -> str:
    return "\n".join(map(_shorten, text.split("\n")[-_MAX_LINES // 2 :]))


def _shorten(line: str) -> str:
    if len(line) <= _MAX_LINE_LENGTH:
        return line
    start, end = _without_cut_words(line[: _MAX_LINE_LENGTH // 2], line[-_MAX_LINE_LENGTH // 2 :])
    return f"{start}[… line cut …]{end}"


def _without_cut_words(start: str, end: str) -> tuple[str, str]:
    """Half a word could be half of a secret that is only found once the command has ended."""
    return re.sub(_CUT_WORD, "", start[::-1])[::-1], re.sub(_CUT_WORD, "", end)


def _joined(head: str, note: str, tail: str, limit: int) -> str:
    half = max(1, (limit - len(note.encode())) // 2 - 1)
    start, end = head.encode()[:half].decode(errors="ignore"), tail.encode()[-half:].decode(errors="ignore")
    start, end = _without_cut_words(start, end)
    if "\n" in start[-_NEAR_CUT:]:
        start = start.rpartition("\n")[0]
    if "\n" in end[:_NEAR_CUT].rstrip("\n"):
        end = end.partition("\n")[2]
    return f"{start}\n{note}\n{end}"


def output_folder(policy: PathPolicy) -> Path:
    """Beside the folder that commands write to, so that none can put a link in a file's place."""
    return policy.temp.path.with_name("output")


class SavedOutputs:
    """Files that the model and its subagents can read in every mode. They go with the temp folder.

    Only masked text is ever written. That takes time, so a large file is written once a call names it.
    """

    def __init__(self, redactor: ResultRedactor) -> None:
        self._redactor = redactor
        self._count = 0
        self._sizes: dict[Path, int] = {}  # The oldest first.
        self._unwritten: dict[Path, tuple[Capture, PathPolicy, str]] = {}
        self._writing = asyncio.Lock()

    def add(self, capture: Capture, policy: PathPolicy, call: str) -> Path:
        """The path that `write` will save `capture` at. Raises OSError if there is no temp folder."""
        folder = output_folder(policy)
        folder.mkdir(exist_ok=True)
        if folder not in policy.readable:
            policy.readable += (folder,)
        self._count += 1
        path = folder / f"{self._count}.log"
        self._sizes[path], self._unwritten[path] = capture.stored_size, (capture, policy, call)
        while sum(self._sizes.values()) > _MAX_TOTAL_BYTES:
            self._remove(next(iter(self._sizes)))
        return path

    async def write(self, call: str = "") -> None:
        """Write the small files, and the large ones that `call` names. Naming just the folder names all."""
        named = re.findall(r"\b\d+\.log", call)
        names_all = not named or re.search(_ANY_SAVED_FILE, call)
        async with self._writing:
            for path, (capture, policy, source) in list(self._unwritten.items()):
                is_named = path.parent.parent.name in call and (names_all or path.name in named)
                if is_named or capture.stored_size <= _WRITTEN_AT_ONCE_BYTES:
                    try:
                        await self._write(path, capture, policy, source)
                    except OSError:  # A partly written file would pass for the whole output.
                        self._remove(path)
                    self._unwritten.pop(path, None)

    def close(self) -> None:
        for path in list(self._sizes):
            self._remove(path)

    def _remove(self, path: Path) -> None:
        self._sizes.pop(path, None)
        self._unwritten.pop(path, None)
        with suppress(OSError):
            path.unlink()

    async def _write(self, path: Path, capture: Capture, policy: PathPolicy, call: str) -> None:
        for lines in capture.pieces():  # A first pass, since a late line can show an early one to be secret.
            await self._redactor.update(policy, call, lines.decode(errors="replace"))
        path.touch(PRIVATE)
        with path.open("w", encoding="utf-8") as file:
            for lines in capture.pieces():
                file.write(await asyncio.to_thread(clean, lines, self._redactor))
