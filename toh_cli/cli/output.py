"""How commands print and confirm."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, NoReturn, TextIO

from toh_cli.core.errors import TohError
from toh_cli.core.messages import encode_json
from toh_cli.core.secrets import Redactor
from toh_cli.core.text import printable, printable_json

if TYPE_CHECKING:
    from rich.console import Console

BROKEN_PIPE = 141

# The keys that this run of the program knows. An agent has a redactor of its own.
redactor = Redactor()


def print_json(value: object) -> None:
    sys.stdout.buffer.write(_json_line(value) + b"\n")
    sys.stdout.buffer.flush()


def print_json_with_list(fields: Mapping[str, object], name: str, items: Iterable[object]) -> None:
    """Print `fields` and a long list as one object, holding one item at a time in memory."""
    out = sys.stdout.buffer
    out.write(_json_line({**fields, name: []}).removesuffix(b"]}"))
    out.writelines((b"," if number else b"") + _json_line(item) for number, item in enumerate(items))
    out.write(b"]}\n")
    out.flush()


def _json_line(value: object) -> bytes:
    return printable_json(encode_json(redactor.redact_content(value)))


def say(message: str) -> None:
    """Tell the user something on stderr, which keeps stdout for the result."""
    try:
        print(redactor.redact(printable(message)), file=sys.stderr, flush=True)
    except OSError:  # A broken stderr must not stop the work.
        abandon(sys.stderr)


def abandon(stream: TextIO) -> None:
    """Discard all further output. Python flushes once more on exit, and would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def exit_quietly(status: int = BROKEN_PIPE) -> NoReturn:
    """Exit when stdout can no longer be written."""
    abandon(sys.stdout)
    sys.exit(status)


def mask_known_keys() -> None:
    """Load the known keys into `redactor`, before printing outside text or starting another program."""
    from toh_cli.config.settings import Settings, load_settings
    from toh_cli.providers.auth import add_known_keys

    with suppress(TohError, OSError, RuntimeError):  # RuntimeError: there is no home folder.
        add_known_keys(redactor, Settings())  # The vendors' own variables, even if the settings are broken.
        add_known_keys(redactor, load_settings())


def report_error(error: TohError, as_json: bool = False) -> None:
    if as_json:
        from toh_cli.core.events import TurnResult

        print_json(TurnResult(exception=error).to_json())
    else:
        say(f"toh: {error.message}\n{error.hint}")


def confirm(question: str, yes: bool) -> None:
    """Return only if the user agrees, now or with --yes."""
    if yes:
        return
    if not sys.stdin.isatty():
        raise TohError("USAGE", f"{question} There is no terminal to confirm on.", "Add --yes to go ahead.")
    import typer

    typer.confirm(printable(question), abort=True, err=True)


@cache
def console(stderr: bool = False) -> Console:
    """A Rich console that takes strings literally."""
    from rich.console import Console

    class PipeAwareConsole(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError  # Rich would exit with status 1.

    return PipeAwareConsole(stderr=stderr, markup=False, emoji=False, highlight=False)
