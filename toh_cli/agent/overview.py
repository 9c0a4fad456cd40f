"""What the model is told about the project without asking: before each prompt, and after a summary."""

import asyncio
import os
import subprocess
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

from toh_cli.agent.system_prompt import Sections, bullet_list, update_system_prompt
from toh_cli.agent.turn import Hooks, TurnContext
from toh_cli.core.git import git_environment, git_folders, is_large_repository
from toh_cli.core.messages import ToolResult, UserMessage
from toh_cli.core.paths import repository_root
from toh_cli.core.text import one_line
from toh_cli.tools.permissions import Permissions
from toh_cli.tools.permissions.paths import runs_only_git
from toh_cli.tools.workspace import Workspace

# Looking inside a submodule would obey that submodule's settings.
_GIT_STATUS = (
    *("git", "-c", "core.quotePath=false", "status", "--porcelain", "--branch"),
    *("--no-ahead-behind", "--no-renames", "--ignore-submodules=dirty"),
)
_MAX_STATUS_BYTES = 2_000
# Seconds that git may take before toh goes on without its answer.
_SMALL_REPOSITORY_WAIT, _LARGE_REPOSITORY_WAIT, _SUMMARY_WAIT = 0.3, 0.02, 2.0
_LOW_PRIORITY = 19
_MAX_SCANNED_ENTRIES = 1_000
_MAX_LISTING_BYTES = 600
_MAX_EDITED_FILES = 50
_BRANCH = "ref: refs/heads/"
_STATUS = "git status"  # The name of the system prompt's section.


class ProjectOverview(Hooks):
    """Adds to the system prompt whether the working tree is dirty, as soon as git has answered."""

    def __init__(self) -> None:
        self._status: _GitStatus | None = None  # Set until the model has been told.

    def start(self, workspace: Workspace) -> None:
        """Call as early in a turn as possible, so that git works while toh prepares the request."""
        self._status = _GitStatus(workspace)

    def stop(self) -> None:
        if self._status:
            self._status.stop()
            self._status = None

    async def before_prompt(self, turn: TurnContext, prompt: UserMessage) -> None:
        if turn.parent or not (status := self._status):  # A parent's work has made it stale for a subagent.
            return
        if await status.wait():
            self.stop()
            _set_status(turn, status.describe())
        elif stored := turn.session.system_prompt:  # What the model was last told stands until git answers.
            _set_status(turn, stored.sections.get(_STATUS, ""))

    async def after_step(self, turn: TurnContext) -> None:
        """In a large repository, git's answer comes too late for the first request."""
        is_paused = turn.last_reply and turn.last_reply.stop == "pause"  # Nothing may follow such a reply.
        if (status := self._status) and status.is_done and not (turn.parent or is_paused):
            self.stop()
            _set_status(turn, status.describe())
            prompt, note = update_system_prompt(turn.session.system_prompt, turn.sections, turn.tools.specs)
            if note:
                turn.session.append(UserMessage((note,)), prompt)


def describe_folder(folder: Path, permissions: Permissions) -> Sections:
    """The sections of the system prompt that need no process."""
    if top := repository_root(folder):
        repository = ", ".join(filter(None, (f"Git repository: {top}", _head(top))))
    else:
        repository = "The working folder is not in a git repository."
    return {"repository": repository, "entries": _list_entries(folder, permissions)}


async def describe_work(turn: TurnContext) -> str:
    """The running jobs and the changed files, which a summary is apt to leave out or get wrong."""
    status = _GitStatus(turn.workspace)
    results = (each for each in turn.session.history() if isinstance(each, ToolResult))
    try:
        changed = await asyncio.to_thread(
            lambda: [change.path for each in results for change in each.changes]
        )
        await status.wait(_SUMMARY_WAIT)
    finally:
        status.stop()
    edited = list(dict.fromkeys(reversed(changed)))
    if len(edited) > _MAX_EDITED_FILES:
        edited[_MAX_EDITED_FILES:] = [f"and {len(edited) - _MAX_EDITED_FILES} more"]
    jobs = (f"job {job.number}: {one_line(job.command, 200)}" for job in turn.workspace.jobs.running)
    lists = (
        bullet_list("Jobs still running:", jobs),
        bullet_list("Files that you have edited or written in this session, newest first:", edited),
        bullet_list("Uncommitted changes now, the user's included (git status):", status.lines[1:]),
    )
    return "".join(f"{text}\n" for text in lists if text)


class _GitStatus:
    """`git status` in the background. It is not run if the repository's settings name a program."""

    def __init__(self, workspace: Workspace) -> None:
        self.lines: list[str] = []  # The branch, then the changed paths. Empty until git has answered.
        self._root = workspace.root
        self._process: subprocess.Popen[bytes] | None = None
        self._reading: asyncio.Future[None] | None = None
        self._started = time.monotonic()
        if not (top := repository_root(self._root)):
            return
        with suppress(OSError):  # Git may not be installed.
            if runs_only_git(top, top):
                self._process = subprocess.Popen(
                    _GIT_STATUS,
                    cwd=top,
                    env=git_environment(top, workspace.environment()),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
                self._reading = asyncio.get_running_loop().run_in_executor(None, self._read, self._process)
                if is_large_repository(top):  # git's threads would slow undo's baseline scan.
                    os.setpriority(os.PRIO_PROCESS, self._process.pid, _LOW_PRIORITY)

    @property
    def is_done(self) -> bool:
        return not self._reading or self._reading.done()

    async def wait(self, seconds: float | None = None) -> bool:
        """Whether git has ended within `seconds` of its start. The default is too short to notice."""
        if self._reading:
            if seconds is None:
                is_large = is_large_repository(self._root)
                seconds = _LARGE_REPOSITORY_WAIT if is_large else _SMALL_REPOSITORY_WAIT
            await asyncio.wait([self._reading], timeout=max(self._started + seconds - time.monotonic(), 0))
        return self.is_done

    def stop(self) -> None:
        if self._process:
            self._process.kill()

    def describe(self) -> str:
        if not self.lines:
            return ""
        state = "had uncommitted changes" if self.lines[1:] else "was clean"
        # Only git can name the branch of a repository that keeps its references in a reftable.
        branch = "" if _head(self._root) else f" Branch: {self.lines[0][3:].partition('...')[0]}"
        return f"At the user's latest prompt, the working tree {state}.{branch}"

    def _read(self, process: subprocess.Popen[bytes]) -> None:
        with process:  # Closing the pipe ends a git that has more to say.
            output = process.stdout.read(_MAX_STATUS_BYTES) if process.stdout else b""
        *lines, _unfinished = output.decode(errors="replace").split("\n")
        if len(output) == _MAX_STATUS_BYTES:
            self.lines = [*lines, "and more"]
        elif process.returncode == 0:
            self.lines = lines


def _set_status(turn: TurnContext, text: str) -> None:
    if text:  # A new dict, since the session holds the old one.
        turn.sections = turn.sections | {_STATUS: turn.redactor.redact(text)}


def _head(folder: Path) -> str:
    """Describe HEAD by reading its file, which needs no process and is as fast in a large repository."""
    head = ""
    with suppress(OSError):
        if os.path.isfile(file := git_folders(folder)[0] / "HEAD"):
            head = file.read_text("utf-8", "replace").strip()
    if head.startswith(_BRANCH) and not head.endswith("/.invalid"):  # A reftable's HEAD names no real one.
        return f"on branch {one_line(head.removeprefix(_BRANCH), 200)}"
    return f"detached at {head[:12]}" if len(head) in (40, 64) and head.isalnum() else ""


def _list_entries(folder: Path, permissions: Permissions) -> str:
    """Hidden entries come last, so that they are the first to be left out."""
    try:
        with os.scandir(folder) as scan:
            entries = [entry for entry in islice(scan, _MAX_SCANNED_ENTRIES) if entry.name != ".git"]
    except OSError:
        return ""
    names, room = [], _MAX_LISTING_BYTES
    for entry in sorted(entries, key=lambda entry: (entry.name.startswith("."), entry.name)):
        if permissions.denies_reading(Path(entry)):
            continue
        name = one_line(entry.name, 255) + ("/" if os.path.isdir(entry) else "")
        if (room := room - len(name.encode()) - len(", ")) < 0:
            names.append("and more")
            break
        names.append(name)
    return f"In the working folder: {', '.join(names) or 'nothing'}"
