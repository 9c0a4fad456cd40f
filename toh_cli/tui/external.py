"""The user's other programs: the clipboard, the text editor and the terminal's scrollback."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from rich.console import Console
from rich.segment import Segments

from toh_cli.core.errors import TohError
from toh_cli.core.paths import editor_command
from toh_cli.core.secrets import Redactor
from toh_cli.render.feed import blocks_of
from toh_cli.render.formatting import format_totals
from toh_cli.render.history import last_exchange
from toh_cli.render.notices import NoticeBlock, Thought
from toh_cli.render.rows import MUTED, Block, rows_of, segments_of
from toh_cli.sessions.session import Session

_STDIN = 0
_COPY_TIMEOUT = 3.0


async def copy_with_helper(text: str, environment: dict[str, str]) -> bool:
    """Whether the clipboard in front of the user is known to hold `text` now."""
    for command, encoding in _clipboard_commands():
        if shutil.which(command[0]) and await _pipe_to(
            command, text.encode(encoding, "replace"), environment
        ):
            return "SSH_CONNECTION" not in os.environ
    return False


async def edit_text(text: str, environment: dict[str, str], terminal: BinaryIO | None = None) -> str:
    """Run the user's editor on `text`, on `terminal` or else toh's own. The caller must have given it up."""
    with tempfile.TemporaryDirectory(prefix="toh-") as folder:
        file = Path(folder, "prompt.md")
        file.write_text(text, encoding="utf-8")
        process = await asyncio.create_subprocess_exec(
            *editor_command(file), env=environment, stdin=terminal, stdout=terminal
        )
        if status := await process.wait():
            hint = "The text is as it was. VISUAL or EDITOR names the editor."
            raise TohError("USAGE", f"The editor ended with status {status}.", hint)
        return file.read_text(encoding="utf-8-sig", errors="replace").rstrip("\n")


async def print_and_wait(blocks: Sequence[Block]) -> None:
    """Print where the terminal's own scrollback and search reach. The caller must have given it up."""
    _print(blocks).print("\nPress Enter to go back to the chat.", style=MUTED, end="")
    entered = asyncio.Event()
    asyncio.get_running_loop().add_reader(_STDIN, entered.set)
    try:
        await entered.wait()
        os.read(_STDIN, 4096)
    finally:
        asyncio.get_running_loop().remove_reader(_STDIN)


def print_farewell(session: Session, redactor: Redactor, cost_is_estimate: bool, failure: str) -> None:
    """The last prompt, the last reply to it and the session's totals, since the chat's screen is gone."""
    exchange, usage = redactor.redact_content(last_exchange(session)), session.usage
    blocks = [block for block in blocks_of(exchange) if not isinstance(block, Thought)]
    if failure:  # The reply may claim otherwise.
        blocks.append(NoticeBlock(f"The turn did not succeed: {failure}", "!"))
    totals = format_totals(usage, session.cost, cost_is_estimate)
    _print([*blocks, NoticeBlock(f"Session total: {totals}")] if usage.prompt else blocks)


def _print(blocks: Sequence[Block]) -> Console:
    console = Console()
    console.print(Segments(segments_of(rows_of(blocks, console.width))))
    return console


def _clipboard_commands() -> Iterator[tuple[tuple[str, ...], str]]:
    if sys.platform == "darwin":
        yield ("pbcopy",), "utf-8"
    if os.environ.get("WSL_DISTRO_NAME"):
        yield ("clip.exe",), "utf-16"
    if os.environ.get("WAYLAND_DISPLAY"):
        yield ("wl-copy",), "utf-8"
    if os.environ.get("DISPLAY"):
        yield ("xclip", "-selection", "clipboard"), "utf-8"
        yield ("xsel", "--clipboard", "--input"), "utf-8"


async def _pipe_to(command: tuple[str, ...], data: bytes, environment: dict[str, str]) -> bool:
    silent = subprocess.DEVNULL  # Some stay behind to serve the clipboard, and would hold a pipe open.
    process = await asyncio.create_subprocess_exec(
        *command, stdin=subprocess.PIPE, stdout=silent, stderr=silent, env=environment
    )
    try:
        await asyncio.wait_for(process.communicate(data), _COPY_TIMEOUT)
    except TimeoutError:
        process.kill()
    return await process.wait() == 0
