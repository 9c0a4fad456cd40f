"""Changes to `config.toml` that leave the rest of it as the user wrote it."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import msgspec

from toh_cli.config.settings import (
    ProviderSettings,
    describe_invalid_setting,
    overlay,
    parse_settings,
    read_settings_text,
)
from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.messages import Json
from toh_cli.core.storage import locked, write_atomically

if TYPE_CHECKING:
    from tomlkit import TOMLDocument

_HEADER = r"(?m)^(?=[ \t]*\[)"
_INLINE = ("headers", "env", "retry", "price", "image_limits")
# The keys of these tables are names that the user chose, so even an empty entry is kept.
_NAMED_TABLES = ("providers", "models", "mcp")


@contextmanager
def editing_settings() -> Iterator[TOMLDocument]:
    """The document to change. It is saved, under a lock, only if it is valid before and after."""
    import tomlkit

    path = paths.settings_file()
    with locked(path):
        before = read_settings_text(path)
        before = before and before.removesuffix("\n") + "\n"  # Else tomlkit appends to the last line.
        parse_settings(before, path)
        document = tomlkit.parse(before)
        yield document
        after = with_comments_in_place(before, tomlkit.dumps(document))
        parse_settings(after, path)
        write_atomically(path, after.encode())


def with_comments_in_place(before: str, after: str) -> str:
    """`after`, which is `before` as tomlkit edited it, with each table's leading comments kept above it.

    tomlkit counts those comments as the end of the previous table. They would be deleted with that table,
    and left behind when something is added to it.
    """
    earlier, tables = re.split(_HEADER, before), re.split(_HEADER, after)
    for number, table in enumerate(earlier[1:], 1):
        if "#" not in (comments := _closing_comments(table)):
            continue
        places = {_header(each): place for place, each in enumerate(tables) if place}
        following = (places[header] for header in map(_header, earlier[number + 1 :]) if header in places)
        above = next(following, len(tables)) - 1
        if (holder := places.get(_header(table))) is not None:
            in_place = holder == above and tables[holder].rstrip().endswith(comments.rstrip())
            if in_place or number == len(earlier) - 1:  # Comments that end the file lead no table.
                continue
            tables[holder] = "".join(tables[holder].rsplit(f"\n{comments.rstrip()}", 1))
        tables[above] = f"{tables[above].rstrip()}\n{comments}".lstrip("" if above else "\n")
    fixed = "".join(tables)
    with suppress(tomllib.TOMLDecodeError):  # A line inside a long string can look like a header.
        if tomllib.loads(fixed) == tomllib.loads(after):
            return fixed
    return after


def _header(table: str) -> str:
    return table.partition("\n")[0]


def _closing_comments(table: str) -> str:
    """The comments that end `table`. Any before a blank line are left out, as they belong to the table."""
    lines = table.splitlines(keepends=True)
    start = len(lines)
    while lines[start - 1].lstrip()[:1] in ("", "#"):
        start -= 1
    start = next((number for number in range(start, len(lines)) if lines[number].isspace()), start)
    return "".join(lines[start:])


def merge(document: TOMLDocument, changes: Json) -> None:
    """Write `changes` into the settings. None removes a key, and a dict is merged in turn."""
    import tomlkit

    # A header added among dotted keys would capture the lines below it, so the text is checked first.
    for inline in (False, True):
        trial = tomlkit.parse(document.as_string())
        _write(trial, changes, inline)
        with suppress(tomllib.TOMLDecodeError):
            if _values(tomllib.loads(trial.as_string())) == _values(trial.unwrap()):
                _write(document, changes, inline)
                return
    hint = "Make the change with `toh config edit`."
    raise TohError("CONFIG", "The layout of the settings does not allow this change to be written.", hint)


def _write(table: Any, changes: Json, all_inline: bool, holds_names: bool = False) -> None:
    """`holds_names` says that `table` is one of `_NAMED_TABLES`."""
    import tomlkit
    from tomlkit.items import InlineTable

    for key, value in changes.items():
        if value is None:
            table.pop(key, None)
        elif not isinstance(value, dict):
            table[key] = value
        else:
            of_names = key in _NAMED_TABLES and not holds_names
            inline = all_inline or isinstance(table, InlineTable)
            if key in table:
                _write(table[key], value, inline, of_names)
            else:
                inline = inline or (key in _INLINE and not holds_names)
                headless = of_names or list(value) == ["models"]
                fresh = tomlkit.inline_table() if inline else tomlkit.table(is_super_table=headless)
                _write(fresh, value, inline, of_names)
                table[key] = fresh
            if not holds_names and not table[key]:
                del table[key]


def _values(table: Json) -> Json:
    """`table` without its empty subtables, which tomlkit may not write at all."""
    inner = {key: _values(value) if isinstance(value, dict) else value for key, value in table.items()}
    return {key: value for key, value in inner.items() if value != {}}


def changed_table(table: ProviderSettings, changes: Json) -> ProviderSettings:
    """What the provider's table would be after `merge`. Raises USAGE if that is not valid."""
    values = overlay(msgspec.to_builtins(table), changes)
    if mistake := describe_invalid_setting(values, ProviderSettings, "provider"):
        raise TohError("USAGE", mistake, "Nothing was changed.")
    return msgspec.convert(values, ProviderSettings)
