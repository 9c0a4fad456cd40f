"""From the flags of `toh [chat]` to a one-shot turn or the chat."""

import atexit
import os
import select
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from msgspec import Struct

from toh_cli.cli.flags import PICK_SESSION
from toh_cli.cli.output import say
from toh_cli.core.errors import TohError
from toh_cli.core.messages import Text, UserPart
from toh_cli.core.options import MAX_ATTEMPTS, MAX_COST, Options
from toh_cli.core.paths import change_folder, working_folder, worktrees_dir
from toh_cli.core.text import plural, well_formed
from toh_cli.images import MAX_SOURCE_BYTES
from toh_cli.sessions.session import Session
from toh_cli.sessions.store import list_sessions, session_for

if TYPE_CHECKING:
    from toh_cli.sessions.worktree import Worktree

_ONE_SHOT_FLAGS = ("print", "json", "jsonl", "schema", "record", "replay")
_EXCLUSIVE_FLAGS = (
    *(("interactive", name) for name in _ONE_SHOT_FLAGS),
    *(("json", "jsonl"), ("continue_", "resume"), ("record", "replay")),
)
_STDIN = "stdin"
_SILENT_SECONDS = 2.0
_CHUNK = 1 << 20


class PromptInput(Struct, frozen=True):
    text: str
    piped: bytes
    files: list[str]
    deny: Sequence[str] = ()  # The rules of `--deny`, which hold for attachments too.

    async def parts(self, root: Path) -> list[UserPart]:
        from toh_cli.images.store import looks_like_image
        from toh_cli.tools.attachments import attach_bytes, attach_files, text_in

        parts: list[UserPart] = [Text(self.text)] if self.text.strip() else []
        if parts or looks_like_image(self.piped):
            parts += [await attach_bytes(self.piped, _STDIN)] if self.piped.strip() else []
        elif (piped := text_in(self.piped, _STDIN)).strip():
            parts.append(Text(piped))  # With no prompt argument, piped text is the prompt.
            if unreadable := piped.count("\ufffd"):
                say(f"toh: {_STDIN} ({plural(unreadable, 'character')} not UTF-8)")
        return [*parts, *await attach_files(self.text, root, self.files, self.deny)]


class _Worktrees(ExitStack):
    """Closes worktrees only after the chat has ended, so that the user can read what became of them."""

    def __init__(self) -> None:
        super().__init__()
        self.current: Worktree | None = None
        if worktrees_dir().is_dir():
            from toh_cli.sessions.worktree import remove_abandoned_worktrees

            remove_abandoned_worktrees()

    def hold(self, worktree: "Worktree | None", options: Options) -> None:
        if worktree:
            self.callback(_close_worktree, worktree, keep=bool(options.get("keep_jobs")))
            self.current = worktree


def _close_worktree(worktree: "Worktree", keep: bool) -> None:
    if advice := worktree.close(keep=keep):
        say(advice)


def read_piped_input() -> bytes:
    """Read stdin to its end, or until it is over the size limit. Empty if stdin is a terminal."""
    if sys.stdin.isatty():
        return b""
    descriptor, data = sys.stdin.fileno(), bytearray()
    timeout: float | None = _SILENT_SECONDS
    while len(data) <= MAX_SOURCE_BYTES:
        if not select.select([descriptor], [], [], timeout)[0]:
            say("toh: waiting for piped input to end. If none is coming, use --no-stdin.")
            timeout = None
        elif chunk := os.read(descriptor, _CHUNK):
            data += chunk
        else:
            break
    return bytes(data)


def options_from(given: Mapping[str, Any]) -> Options:
    """Check the flags, and return those that are the agent's options. Also changes to the `-C` folder."""
    values = {name: value for name, value in given.items() if value is not None}
    for first, second in _EXCLUSIVE_FLAGS:
        if first in values and second in values:
            names = " and ".join(f"--{name.rstrip('_')}" for name in (first, second))
            raise TohError("USAGE", f"{names} cannot be used together.", "Leave one of them out.")
    if not 0 < values.get("max_cost", 1) <= MAX_COST:
        raise TohError("USAGE", "--max-cost must be a positive number of US dollars.")
    if "check" in values and not values["check"].strip():  # An unset variable must not pass for a check.
        raise TohError("USAGE", "--check needs a command.")
    if values.get("attempts", 1) > MAX_ATTEMPTS:
        raise TohError("USAGE", f"--attempts can be {MAX_ATTEMPTS} at most.")
    if " " in values.get("resume", "").strip():
        hint = 'Use `toh -r ID "PROMPT"`, `toh -c "PROMPT"` for the newest session, or `toh -r` to pick one.'
        raise TohError("USAGE", "A session is resumed by its id, and this looks like a prompt.", hint)
    if "cwd" in values:  # As with git, every other relative path starts from there.
        change_folder(values.pop("cwd"))
    if "model" in values:
        values["model"] = well_formed(values["model"])
    return cast(Options, {name: value for name, value in values.items() if name in Options.__annotations__})


def output_format(given: Mapping[str, Any]) -> Literal["text", "json", "jsonl"]:
    return "json" if given.get("json") else "jsonl" if given.get("jsonl") else "text"


def launch(given: Mapping[str, Any]) -> int:
    """Run one turn or open the chat, as the flags say. Returns the exit status."""
    options = options_from(given)
    with _Worktrees() as worktrees:
        values = {name: value for name, value in given.items() if value is not None}
        if (name := options.get("worktree")) is not None:
            from toh_cli.sessions.worktree import Worktree

            values["attach"] = [os.path.abspath(file) for file in values.get("attach", ())]
            options["add_dir"] = [*map(working_folder, options.get("add_dir") or ())]
            worktree = Worktree.open(working_folder(), name)
            worktrees.hold(worktree, options)
            options["cwd"] = worktree.folder
        return _run(values, options, worktrees)


def _run(values: Mapping[str, Any], options: Options, worktrees: _Worktrees) -> int:
    if with_picker := options.get("resume") == PICK_SESSION:
        _check_picker(values)
        del options["resume"]
    session = session_for(options)
    if not session.log:  # Set up this early because attachments are read before the agent exists.
        from toh_cli.images.store import TemporaryImages

        images = TemporaryImages()
        images.use()
        atexit.register(images.close)
    piped = b"" if "no_stdin" in values else read_piped_input()
    prompt = PromptInput(values.get("prompt", ""), piped, values.get("attach", []), values.get("deny", ()))
    is_one_shot = piped or not values.keys().isdisjoint(("prompt", *_ONE_SHOT_FLAGS))
    if ("interactive" in values or not is_one_shot) and sys.stdout.isatty():
        _open_chat(options, session, prompt, worktrees, with_picker=with_picker)
        return 0
    if "interactive" in values:
        raise TohError("USAGE", "The chat needs a terminal.", "Leave out --interactive.")
    if "attempt_model" in values and "attempts" not in values:  # The chat has /attempts.
        raise TohError("USAGE", "--attempt-model needs --attempts.")
    from toh_cli.cli.one_shot import run_one_shot

    return run_one_shot(options, session, prompt.parts, output_format(values), typed=prompt.text)


def _check_picker(values: Mapping[str, Any]) -> None:
    hint = "Give the session's id, which `toh sessions list` shows, or use `toh -c` for the newest."
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise TohError("USAGE", "Picking a session needs a terminal.", hint)
    if not values.keys().isdisjoint(("prompt", *_ONE_SHOT_FLAGS)):
        raise TohError("USAGE", "A session cannot be picked for a prompt or a one-shot turn.", hint)
    if not list_sessions():
        raise TohError("USAGE", "There is no session to resume.", "Start one with `toh`.")


def _open_chat(
    options: Options, session: Session, first: PromptInput, worktrees: _Worktrees, *, with_picker: bool
) -> None:
    import asyncio

    from toh_cli.tui import ChatStart
    from toh_cli.tui.run import run_chat

    if os.environ.get("TERM") == "dumb":  # As in Emacs's shell, which would show the escapes as text.
        hint = 'Give a prompt: toh "...". If this terminal can do more, set TERM.'
        raise TohError("USAGE", "The chat cannot draw where TERM is dumb.", hint)
    root = working_folder(options.get("cwd"))
    parts = asyncio.run(first.parts(root)) if first.text or first.piped or first.files else []
    if not sys.stdin.isatty():
        try:
            os.dup2(os.open("/dev/tty", os.O_RDWR), 0)
        except OSError as error:
            raise TohError("USAGE", "The chat needs a terminal.", 'Give a prompt: toh "..."') from error
    options["worktree"] = None  # The worktree is already open, so the agent must not open it.
    is_piped = bool(first.piped) and not first.text.strip()
    start = ChatStart(options, session, parts, with_picker, worktree=worktrees.current, is_piped=is_piped)
    while moved := run_chat(start):
        worktrees.hold(moved.worktree, options)
        start = moved
