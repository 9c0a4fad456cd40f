"""Keys that cannot be printed by accident, and the redactor that masks them in text."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

MASK = "[redacted]"
_MIN_LENGTH = 8
# Dummy keys for a server that needs none: one word, or one of these. Masking them would garble prose.
_PLACEHOLDER = re.compile(r"[a-z]{,12}|lm-studio|not-needed|not-required")
_SAFE_PREFIX = 3  # This many of a key's first characters, such as "sk-", give nothing away.
# Fields that identify a record or link it to another. They are toh's own words, or the provider's ids.
_STRUCTURAL_FIELDS = frozenset(
    {"id", "call_id", "name", "tool", "kind", "turn", "origin", "stop", "status", "media_type", "seen"}
)

T = TypeVar("T")


def mask_spans(text: str, spans: Iterable[tuple[int, int]]) -> str:
    pieces, position = [], 0
    for start, end in spans:
        pieces += [text[position:start], MASK]
        position = end
    return "".join([*pieces, text[position:]])


def bare_key(text: str) -> str:
    """A key without a BOM, spaces or quotes around it. `docker run --env-file` keeps a value's quotes."""
    text = text.lstrip("\ufeff").strip()
    return text.strip("\"'") or text


class Secret:
    """A key or token. Its value is only shown by `reveal`."""

    __slots__ = ("_value",)

    def __init__(self, value: str) -> None:
        self._value = value

    def reveal(self) -> str:
        return self._value

    def __repr__(self) -> str:
        return MASK

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and other._value == self._value

    def __hash__(self) -> int:
        return hash(self._value)


class Redactor:
    """The keys that one agent or command knows. It masks them, and keeps them from child processes."""

    def __init__(self) -> None:
        self.keys: tuple[str, ...] = ()  # Longest first, so that a key which holds another is masked whole.
        self._variables: set[str] = set()

    def add(self, *keys: str | None) -> None:
        new = {key for key in keys if key and len(key) >= _MIN_LENGTH and key not in self.keys}
        if new := {key for key in new if not _PLACEHOLDER.fullmatch(key)}:
            self.keys = tuple(sorted([*self.keys, *new], key=len, reverse=True))

    def add_variables(self, names: Iterable[str]) -> None:
        """Mask the values of these environment variables, and leave them out of `environment`."""
        self._variables.update(names)
        self.add(*(bare_key(os.environ.get(name, "")) for name in self._variables))

    def holds_key(self, text: str) -> bool:
        return any(key in text for key in self.keys)

    def redact(self, text: str) -> str:
        for key in self.keys:
            text = text.replace(key, MASK)
        return text

    def redact_bytes(self, data: bytes) -> bytes:
        for key in self.keys:
            data = data.replace(os.fsencode(key), MASK.encode())
        return data

    def redact_content(self, value: T) -> T:
        """A message, record or JSON value with its text masked, and its structure as it was."""
        with suppress(UnicodeEncodeError):  # A path or a key can hold bytes that are not UTF-8.
            encoded = msgspec.json.encode(value) if self.keys else b""
            if not any(msgspec.json.encode(key)[1:-1] in encoded for key in self.keys):
                return value
        masked: T = self._redact_inside(value)
        return masked

    def environment(self) -> dict[str, str]:
        """This process's environment, without any variable that holds a key."""
        names = (name for name in os.environ if name not in self._variables)
        return {name: value for name in names if not self.holds_key(value := os.environ[name])}

    def _redact_inside(self, value: Any) -> Any:
        match value:
            case str():
                return self.redact(value)
            case list() | tuple():
                return type(value)(map(self._redact_inside, value))
            case dict():
                return {self.redact(name): self._redact_inside(item) for name, item in value.items()}
            case Struct():
                names = (name for name in value.__struct_fields__ if name not in _STRUCTURAL_FIELDS)
                return replace(value, **{name: self._redact_inside(getattr(value, name)) for name in names})
            case _:
                return value


class StreamRedactor:
    """Masks a key that arrives in pieces. Text is held back only while it matches the start of a key."""

    __slots__ = ("_redactor", "_shown", "held")

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._shown = ""  # The last few characters that were let through.
        self.held = ""  # To be shown as it is when the stream ends.

    def feed(self, delta: str) -> str:
        text = self._shown + self.held + delta
        for key in self._redactor.keys:
            if key[: _SAFE_PREFIX + 1] in text:
                return self._feed_near_key(delta)
        self._shown = text[-_SAFE_PREFIX:]
        return delta

    def _feed_near_key(self, delta: str) -> str:
        keys = self._redactor.keys
        start, text = len(self._shown), self._shown + self._redactor.redact(self.held + delta)
        for key in keys:
            text = text.replace(key, key[:_SAFE_PREFIX] + MASK)
        end = min(_partial_key_start(text, key) for key in keys)
        self._shown, self.held = text[:end][-_SAFE_PREFIX:], text[end:]
        return text[start:end]


def _partial_key_start(text: str, key: str) -> int:
    """Where `text` goes beyond the safe prefix of `key`, if it ends in the middle of that key."""
    at = max(len(text) - len(key), -1)
    while (at := text.find(key[: _SAFE_PREFIX + 1], at + 1)) >= 0:
        if key.startswith(text[at:]):
            return at + _SAFE_PREFIX
    return len(text)
