"""Server-sent events: from bytes, however they are split, to each event's data."""

from collections.abc import Iterator

from toh_cli.core.errors import TohError
from toh_cli.net.classify import error_from_body

EVENT_LIMIT = 64 * 1024 * 1024  # Responses repeats the whole reply in its last event.

_BOM = b"\xef\xbb\xbf"
_DONE = b"[DONE]"
_KEEP_ALIVES = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")  # Their data need not be JSON.


def oversized(what: str) -> TohError:
    """The error for a reply that is too large. It is final, since a retry would cost as much again."""
    hint = "Set an output limit with --max-tokens, or choose another model."
    return TohError("MALFORMED_RESPONSE", f"The provider sent {what}.", hint, is_final=True)


class EventSplitter:
    """Beyond the standard, this yields a bare JSON object as an event, and raises on an `error` event."""

    def __init__(self) -> None:
        self._unended = bytearray()  # The line that is still arriving.
        self._data: list[bytes] = []
        self._bare: list[bytes] = []  # Lines of JSON that came without `data:`.
        self._size = 0  # Of the lines in `_data` and `_bare`.
        self._name = b""
        self._after_cr = False

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        start, end = chunk.find(b"\n\n") + 2, chunk.rfind(b"\n\n")
        if start < end and b"\r" not in chunk:
            yield from self._feed_lines(chunk[:start])
            middle, chunk = chunk[start:end], chunk[start:]
            # The usual run of one-line JSON events is split in one call, and not line by line.
            is_usual = middle.count(b"\n") == 2 * middle.count(b"\n\ndata: {")
            if is_usual and middle.startswith(b"data: {") and not self._bare:
                yield from middle[6:].split(b"\n\ndata: ")
                chunk = chunk[len(middle) + 2 :]
        yield from self._feed_lines(chunk)

    def _feed_lines(self, chunk: bytes) -> Iterator[bytes]:
        data = self._data
        for line in self._lines(chunk):
            if not line:
                name, self._name = self._name, b""
                if name == b"error":
                    raise error_from_body(self._take())
                if data and name in _KEEP_ALIVES and not data[0].startswith(b"{"):
                    self._take()
                elif data:
                    yield self._take()
            elif line[:7] == b"data: {":
                if data and data[-1].endswith(b"}"):  # `}{` is never valid JSON, so a blank line is missing.
                    yield self._take()
                data.append(line[6:])
                self._size += len(line)
            elif line[:7] == b"event: ":
                self._name = line[7:]
            else:
                yield from self._unusual(line)
        if self._size + len(self._unended) > EVENT_LIMIT:
            raise oversized(f"an event of over {EVENT_LIMIT >> 20} MiB")

    def finish(self) -> Iterator[bytes]:
        """What is left when the body ends without a blank line."""
        yield from self.feed(b"\n\n\n")
        if self._bare:
            yield b"\n".join(self._bare)

    def _take(self) -> bytes:
        event = b"\n".join(self._data)
        self._data.clear()
        self._size = 0
        return event

    def _lines(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if lines and self._unended:
            lines[0] = b"".join((self._unended, lines[0]))
            self._unended.clear()
        self._unended += rest
        return lines

    def _unusual(self, line: bytes) -> Iterator[bytes]:
        line = line.removeprefix(_BOM)
        name, _, value = line.partition(b":")
        if name == b"data" and value.strip() == _DONE:
            # Some servers send nothing after this line, not even the blank one.
            yield from filter(None, (self._take(), _DONE))
        elif name == b"data":
            self._data.append(value.removeprefix(b" "))
            self._size += len(line)
        elif name == b"event":
            self._name = value.strip()
        elif name == b"error":  # llama.cpp
            raise error_from_body(value)
        elif name and (self._bare or line.startswith(b"{")):
            self._bare.append(line)
            self._size += len(line)
            if line.rstrip() == b"}" or (len(self._bare) == 1 and line.rstrip().endswith(b"}")):
                yield b"\n".join(self._bare)
                self._bare.clear()
                self._size = 0
