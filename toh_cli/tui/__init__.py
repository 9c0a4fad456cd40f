"""The Textual chat. `run.run_chat` opens it, from what is defined here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from toh_cli.core.errors import TohError
from toh_cli.core.messages import UserPart
from toh_cli.core.options import AgentMode, Options
from toh_cli.sessions.session import Session

if TYPE_CHECKING:
    from toh_cli.sessions.worktree import Worktree
    from toh_cli.tui.drafts import PasteStore

THEME_NAMES = (
    "auto",
    "dark",
    "light",
    "catppuccin-mocha",
    "catppuccin-latte",
    "dracula",
    "gruvbox",
    "nord",
    "tokyo-night",
)


class Handover(Struct, frozen=True):
    """What a chat that moves to another checkout takes along, besides its options and its session."""

    mode: AgentMode
    check: str | None  # Empty if it was turned off, and None if it is left to the settings.
    queued: Sequence[str]
    draft: str
    pastes: PasteStore


class ChatStart(Struct, frozen=True):
    options: Options
    session: Session
    prompt: Sequence[UserPart] = ()
    with_picker: bool = False  # Of a session to resume.
    handover: Handover | None = None
    worktree: Worktree | None = None  # The open one that `options["cwd"]` is in.
    is_piped: bool = False  # Whether the prompt's text came from a pipe, and so is not the user's words.


def check_theme(name: str) -> None:
    if name not in THEME_NAMES:
        hint = f"The themes are {', '.join(THEME_NAMES)}."
        raise TohError("CONFIG", f"There is no chat theme {name!r}.", hint)
