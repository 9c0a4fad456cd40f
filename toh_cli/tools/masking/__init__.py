"""Masks the user's secrets in what tools return, and keeps those masks out of files."""

import asyncio
import base64
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from toh_cli.core.errors import ToolError
from toh_cli.core.messages import Message, ToolResult
from toh_cli.core.secret_patterns import (
    JWT_START,
    PUBLIC_BLOCK,
    Span,
    is_credential_name,
    looks_random,
    random_pieces,
    shaped_secrets,
)
from toh_cli.core.secrets import MASK, Redactor, mask_spans
from toh_cli.core.text import occurrences
from toh_cli.tools.masking.parsing import SecretValue
from toh_cli.tools.masking.sources import SecretSources
from toh_cli.tools.permissions.paths import GuardedFiles, PathPolicy

_MIN_EMBEDDED_LENGTH = 12  # A shorter value inside a longer word is there by chance.
_LABEL_LENGTH = 100
_BETWEEN_NAME_AND_VALUE = " \t\"'`:=>\\"
_WRITES = (
    r"(?<![\d&=-])>(?!&|\s*/dev/null)|\b(tee|patch|apply|write\w*|dd)\b|\b(sed|perl|yq)\b.* -(\w*i|-in-place)"
)
_REMOVES_FILES = r"\b(rm|mv|shred|unlink|git)\b"
_REFUSAL = (
    f"Nothing was written: {MASK} is a mask, and would take the place of a secret that you cannot see.",
    "Use edit on the text beside it, so that the secret stays as it is. To use the secret elsewhere, read it "
    "from its variable or file, copy it with a command, or ask the user. If you mean the word itself, join "
    "two strings.",
)

_SIZE = 8  # The shortest fragment that is looked for. As one machine word, it is compared without a loop.
_MIN_PIECES = 4  # Of digits, capitals and small letters. A fragment with fewer could be part of a name.
_NEAR = 200  # Within so many characters of a fragment, shorter ones count too: a dump splits its lines.
_NEAR_SIZE = 4
_MAX_FRAGMENTS = 200_000  # To bound the memory. Further secrets are looked for only as a whole.
_BLANKS = b" \t\r\n\\"  # Wrapping and escaping add these.
_DUMP_OFFSET = rb"000[0-9a-f]{3,5}:?(?= )"
# As xxd, hexdump and od print it: the bytes in hex, then as characters, or od's second format below.
_DUMP_LINE = (
    rb"(?m)^(?:%b((?:  ?[0-9a-fA-F]{2,8}\b){,16})(?: +[|>](?=.*[|<]$))?(.*?)[|<]?| {7}(.*))$" % _DUMP_OFFSET
)
_MARK = 0xFF  # No character of ASCII text.
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_MAX_SEARCHES = 100  # To look for so many values one by one takes as long as one pass for any number.


class ResultRedactor:
    """Knows toh's own keys and the user's secrets. An agent shares one with its subagents."""

    def __init__(self, keys: Redactor, root: Path, guarded_files: Callable[[Path], GuardedFiles]) -> None:
        self._keys = keys
        self._secrets = _KnownSecrets()
        self._sources = SecretSources(root, guarded_files, self._secrets.add)
        self._masked_labels: set[str] = set()  # The word before each mask that the model has been shown.
        self._sessions: set[str] = set()
        # A result is masked again once its call has ended, and mostly nothing has been learnt by then.
        self._last_clean: object = None

    def recall(self, session: str, messages: Iterable[Message]) -> None:
        """Take note of the masks that a resumed conversation holds."""
        if session not in self._sessions:
            self._sessions.add(session)
            self._masked_labels.update(*(_labels(m.output) for m in messages if isinstance(m, ToolResult)))

    def warm_up(self, policy: PathPolicy) -> None:
        """Do now what the next call would wait for. It blocks, and leaves a failure to that call."""
        with suppress(OSError):
            self._sources.update(policy, "", "", ())

    async def prepare(self, policy: PathPolicy, call: str) -> None:
        """Before a call, read what it could print and then remove. The rest can wait until it has run."""
        if not self._sources.is_current(policy) or re.search(_REMOVES_FILES, call):
            await self.update(policy, call)

    async def update(
        self, policy: PathPolicy, call: str = "", output: str = "", paths: Sequence[Path] = ()
    ) -> None:
        """Look for new secrets, also in the files that a call or its output names, and in `paths`."""
        if self._sources.has_news(policy, call, output, paths):
            await asyncio.to_thread(self._sources.update, policy, call, output, paths)

    def holds_key(self, text: str) -> bool:
        return self._keys.holds_key(text)

    def redact(self, text: str) -> str:
        """No line break is ever masked, so lines keep their numbers."""
        state = (text.rstrip("\n"), self._keys.keys, self._secrets.count)
        if state == self._last_clean:
            return text
        spans = self.find(text)
        self._last_clean = None if spans else state
        self._masked_labels.update(_label(text, start) for start, _ in spans)
        return mask_spans(text, spans)

    def find(self, text: str) -> list[Span]:
        """Where the secrets are, in order and apart from each other."""
        spans = list(shaped_secrets(text))
        for key in self._keys.keys:
            spans += ((start, start + len(key)) for start in occurrences(text, key))
        spans += self._secrets.find_whole(text)
        spans += self._secrets.find_fragments(text, spans)
        merged: list[Span] = []
        for start, end in sorted(spans):
            if merged and start <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(merged[-1][1], end))
            else:
                merged.append((start, end))
        return merged

    def check_change(self, before: str, after: str) -> None:
        """Raise `ToolError` if a file's new content has a mask that stands for a secret."""
        if MASK not in after:
            return
        old_lines = set(before.splitlines())
        labels = _labels("\n".join(line for line in after.splitlines() if line not in old_lines))
        secrets = {before[start:end] for start, end in self.find(before)}
        is_lost = any(after.count(secret) < before.count(secret) for secret in secrets)
        if is_lost and after.count(MASK) > before.count(MASK):
            raise ToolError(*_REFUSAL)
        if any(map(self._stands_for_secret, labels - _labels(before))):
            raise ToolError(*_REFUSAL)

    def check_command(self, command: str) -> None:
        """Raise `ToolError` if a command seems to write such a mask."""
        if any(map(self._stands_for_secret, _labels(command))) and re.search(_WRITES, command):
            raise ToolError(*_REFUSAL)

    def _stands_for_secret(self, label: str) -> bool:
        """Whether a mask after this word was copied from a result, and is not meant as plain text."""
        if label in self._masked_labels or label in self._sources.variable_names:
            return True
        return bool(self._masked_labels) and is_credential_name(label)


class _KnownSecrets:
    """Finds a secret whole, or cut, wrapped, reversed, dumped, in another case, or in base64 or hex.

    One thread may add to them while another searches.
    """

    def __init__(self) -> None:
        self.count = 0
        self._values: dict[int, set[SecretValue]] = {}  # By the first word, and under 0 if there is none.
        # By a fragment's first word: the fragment, and the secret that it is from.
        self._fragments: dict[int, list[tuple[bytes, bytes]]] = {}

    def add(self, values: Iterable[SecretValue]) -> None:
        for value in values:
            start = value.text.encode("ascii", "replace")[:_SIZE]
            alike = self._values.setdefault(_words(start)[0] if len(start) == _SIZE else 0, set())
            if value in alike:
                continue
            if not value.only_after:
                self._add_fragments(value.text)
            alike.add(value)
            self.count += 1

    def _add_fragments(self, text: str) -> None:
        secret = text.encode(errors="replace")
        parts = list(_random_parts(text)) if len(self._fragments) < _MAX_FRAGMENTS else []
        fragments = {(form, secret) for part in (secret, *parts) for form in _forms(part)}
        # Only a random value: in another case, `shop_db_main_login` would be a variable's name.
        for change in (bytes.upper, bytes.lower) if parts else ():
            fragments |= {(change(part), change(secret)) for part in (secret, *parts)}
        for fragment, whole in fragments:
            if _is_long(fragment):
                self._fragments.setdefault(_words(fragment)[0], []).append((fragment, whole))

    def find_whole(self, text: str) -> Iterator[Span]:
        if len(self._values) <= _MAX_SEARCHES:
            words = set(self._values)
        else:
            data = text.encode("ascii", "replace")
            words = {0}.union(*(self._values.keys() & _words(data[offset:]) for offset in range(_SIZE)))
        for value in [
            value for word in words for value in tuple(self._values.get(word, ())) if value.text in text
        ]:
            found = ((start, start + len(value.text)) for start in occurrences(text, value.text))
            yield from (span for span in found if _is_secret_at(text, span, value.only_after))

    def find_fragments(self, text: str, masked: Iterable[Span]) -> list[Span]:
        """Apart from what is `masked` already. No span holds a line break."""
        if not self._fragments:
            return []
        data = bytearray(text, "ascii", "replace")  # One byte for each character.
        # A certificate repeats parts of its private key.
        for start, end in (*masked, *(block.span() for block in re.finditer(PUBLIC_BLOCK, text))):
            data[start:end] = bytes(end - start)
        for view in _views(bytes(data)):
            if found := self._positions(view.translate(None, _BLANKS)):
                places = [place for place, byte in enumerate(view) if byte not in _BLANKS]
                for position in found:
                    data[places[position]] = _MARK
        return [run.span() for run in re.finditer(rb"\xff(?:[ \t\\]*+\xff)*+", data)]

    def _positions(self, text: bytes) -> set[int]:
        """Of the characters to mask, in a text without blanks."""
        near: dict[bytes, set[int]] = {}
        for offset in range(_SIZE):
            words = _words(text[offset:])
            if self._fragments.keys().isdisjoint(words):
                continue
            for start, word in zip(range(offset, len(text), _SIZE), words, strict=False):
                for fragment, secret in self._fragments.get(word, ()):
                    if text.startswith(fragment, start):
                        blocks = range(start // _NEAR - 1, (start + len(fragment)) // _NEAR + 2)
                        near.setdefault(secret, set()).update(block for block in blocks if block >= 0)
        found: set[int] = set()
        for secret, blocks_near in near.items():
            short = {form[n : n + _NEAR_SIZE] for form in _forms(secret) for n in range(len(form) - 3)}
            for start in (n for block in blocks_near for n in range(block * _NEAR, (block + 1) * _NEAR)):
                if text[start : start + _NEAR_SIZE] in short:
                    found.update(range(start, start + _NEAR_SIZE))
        return found


def _views(data: bytes) -> Iterator[bytes]:
    """The text, and each column of a dump with the rest blanked, so that a value's lines join up."""
    yield data
    for column in (1, 2, 3) if re.search(rb"\n" + _DUMP_OFFSET, data) else ():
        view = bytearray(b" " * len(data))
        for line in re.finditer(_DUMP_LINE, data):
            if line[column]:
                view[line.start(column) : line.end(column)] = line[column]
        yield bytes(view)


def _is_long(form: bytes) -> bool:
    """Enough not to turn up by chance. Digits need more, since output is full of them."""
    return len(form) >= (_SIZE + _NEAR_SIZE if form.isdigit() else _SIZE)


def _words(data: bytes) -> memoryview:
    return memoryview(data)[: len(data) - len(data) % _SIZE].cast("Q")


def _random_parts(value: str) -> Iterator[bytes]:
    """Those that no other text has."""
    value = re.sub(JWT_START, "", value)
    if looks_random(re.sub(r"[\W_]", "", value)):
        for start in range(0, len(value) - _SIZE + 1, len(value) // (2 * _SIZE) or 1):
            part = value[start : start + _SIZE]
            if part.isalnum() and len(random_pieces(part)) >= _MIN_PIECES:
                yield part.encode()


def _forms(data: bytes) -> Iterator[bytes]:
    plain = data.decode().encode("ascii", "replace").translate(None, _BLANKS)
    yield from (plain, plain[::-1], data.hex().encode(), data.hex().upper().encode())
    for lead in range(2):  # hexdump swaps each pair of bytes.
        pairs = array("H", data[lead : len(data) - (len(data) - lead) % 2])
        pairs.byteswap()
        yield pairs.tobytes().hex().encode()
    for lead in range(3):  # Base64 depends on how many bytes come before, and at its ends on what they are.
        encoded = base64.b64encode(bytes(lead) + data)[(0, 2, 3)[lead] : (lead + len(data)) * 4 // 3]
        yield from (encoded, encoded.translate(_URL_SAFE))


def _is_secret_at(text: str, span: Span, name: str) -> bool:
    start, end = span
    if name and not _before(text, start).endswith(name):
        return False
    if not name and end - start >= _MIN_EMBEDDED_LENGTH:
        return True
    starts_word = not text[start - 1 : start].isalnum() or text[start - 2 : start - 1] == "\\"
    return starts_word and not text[end : end + 1].isalnum()


def _before(text: str, start: int) -> str:
    """The line up to a value, without the punctuation that would join it to a name."""
    return text[max(0, start - _LABEL_LENGTH) : start].rpartition("\n")[2].rstrip(_BETWEEN_NAME_AND_VALUE)


def _label(text: str, start: int) -> str:
    """The last word before `start` on its line. A line number does not count, nor does `echo`."""
    words = re.findall(r"[^\W\d]\w*", _before(text, start))
    return words[-1] if words and words[-1] not in ("echo", "printf") else ""


def _labels(text: str) -> set[str]:
    return {_label(text, start) for start in occurrences(text, MASK)}
