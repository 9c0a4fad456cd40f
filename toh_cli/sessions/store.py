"""The stored sessions: one log each, grouped by the folder in which they began."""

import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from toh_cli.core import paths
from toh_cli.core.errors import TohError, suggest
from toh_cli.core.messages import AssistantMessage, UserMessage
from toh_cli.core.options import Options
from toh_cli.core.project import Project, owning_folder
from toh_cli.core.storage import PRIVATE, STALE_LOCK_TIMEOUT, locked, write_atomically
from toh_cli.core.text import one_line, well_formed
from toh_cli.sessions.session import (
    TITLE_WIDTH,
    Session,
    SessionHeader,
    SessionLog,
    TurnTree,
    UsageRecord,
    new_id,
)

_LOG = ".jsonl"
_TITLE = ".title"  # Beside the log, so that a listing finds it at once.
_LIST_HINT = suggest("{} shows the stored sessions.", "toh sessions list --all", "/resume")
_IMAGE_ID = rb'"id":"(sha256:[0-9a-f]{64})"'
_TURN_ID = rb'"turn":"(\w+)"'
_EXCERPT_LEAD = 30  # Characters before a match.
_EXCERPT_WIDTH = 100


class SessionInfo(msgspec.Struct, frozen=True):
    id: str
    title: str
    folder: str
    model: str  # "provider/model", as the session began
    created: float
    updated: float
    path: str


class SearchHit(msgspec.Struct, frozen=True):
    session: SessionInfo
    excerpt: str
    branch: str | None = None  # The last turn of the branch that it is on, unless that is the current one.


def new_session(folder: Path, stored: bool = True) -> Session:
    """Nothing is written until the first entry."""
    id = new_id()
    return Session(id, folder, SessionLog(_sessions_dir(folder) / f"{id}{_LOG}") if stored else None)


def session_for(options: Options, lock_timeout: float = STALE_LOCK_TIMEOUT) -> Session:
    """The session that the options ask for: a new one, the newest in the folder, or one by its id."""
    folder, stored = paths.working_folder(options.get("cwd")), not options.get("no_session")
    id = newest_session_id(folder) if options.get("continue_") else options.get("resume")
    return new_session(folder, stored) if id is None else open_session(id, folder, stored, lock_timeout)


def open_session(id: str, folder: Path, stored: bool = True, timeout: float = STALE_LOCK_TIMEOUT) -> Session:
    """Open a session to continue it in `folder`. If not `stored`, what follows is kept in memory only."""
    info = find_session(id)
    if not stored:
        return fork_session(read_session(info), stored=False)
    log = SessionLog(Path(info.path))
    session = Session(info.id, Path(info.folder), log)
    log.lock(timeout)
    try:
        session.load()
        if not os.path.isdir(info.folder):  # Its folder was renamed, so it belongs to this one now.
            _move(log, _sessions_dir(folder))
            session.folder = folder
    except BaseException:
        log.close()
        raise
    return session


def notice_of_move(session: Session, folder: Path) -> str:
    """For a session that goes on in `folder`. Empty if it began there."""
    is_moved = session.folder != folder
    return f"This session began in {session.folder}. Its tools now work in this folder." if is_moved else ""


def read_session(info: SessionInfo) -> Session:
    """Open a session to look at it, even while another toh has it open."""
    session = Session(info.id, Path(info.folder), SessionLog(Path(info.path)))
    session.load()
    return session


def fork_session(original: Session, stored: bool = True) -> Session:
    """A new session with the same conversation."""
    fork = new_session(original.folder, stored)
    entries = original.active_entries()
    fork.append(*(entry for entry in entries if not isinstance(entry, SessionHeader | UsageRecord)))
    return fork


def newest_session_id(folder: Path) -> str:
    """The folder's own newest session or, if it has none, its project's."""
    logs = sorted(_logs(folder), key=lambda log: -log.stat().st_mtime_ns)
    if not logs:
        raise TohError("USAGE", f"There is no session to continue in {folder}.", _LIST_HINT)
    own = (log for log in logs if _belongs_to(folder, log))
    return next(own, logs[0]).name.removesuffix(_LOG)


def find_session(id: str) -> SessionInfo:
    """The session whose id is, or alone starts with, `id`."""
    matches = [log for log in _logs() if id and log.name.startswith(id)]
    if len(matches) > 1:
        raise TohError("USAGE", f"{len(matches)} sessions start with {id!r}.", "Give more of the id.")
    if not matches:
        raise TohError("USAGE", f"There is no session {id!r}.", _LIST_HINT)
    return _describe(matches[0])


def list_sessions(folder: Path | None = None) -> list[SessionInfo]:
    """Those of `folder`, or all of them, newest first."""
    found = []
    for log in _logs(folder):
        with suppress(FileNotFoundError):  # Another toh has just deleted it.
            found.append(_describe(log))
    return sorted(found, key=lambda info: info.updated, reverse=True)


def rename_session(session: Session, title: str) -> None:
    if session.log:
        write_atomically(session.log.path.with_suffix(_TITLE), one_line(title, TITLE_WIDTH).encode(), PRIVATE)


def delete_session(info: SessionInfo) -> None:
    """Delete the log, and the checkpoints and images that no other session uses."""
    from toh_cli.sessions.checkpoints.history import forget_session

    with closing(SessionLog(Path(info.path))) as log:
        log.lock(STALE_LOCK_TIMEOUT)
        images, turns = _ids_in(info.path, _IMAGE_ID), _ids_in(info.path, _TURN_ID)
        log.path.unlink()
        log.path.with_suffix(_TITLE).unlink(missing_ok=True)
    if images:
        from toh_cli.images.store import free_images

        free_images(images, {id for other in _logs() for id in _ids_in(other.path, _IMAGE_ID)})
    folder = Path(info.folder)
    in_forks = {id for other in _logs(folder) for id in _ids_in(other.path, _TURN_ID)}
    forget_session(folder, info.id, turns, in_forks)


def _move(log: SessionLog, destination: Path) -> None:
    destination.mkdir(0o700, exist_ok=True)
    title = log.path.with_suffix(_TITLE)
    log.path = log.path.rename(destination / log.path.name)
    with suppress(FileNotFoundError):
        title.rename(destination / title.name)


def _sessions_dir(folder: Path) -> Path:
    return paths.data_dir() / "sessions" / paths.name_for(owning_folder(folder))


def _belongs_to(folder: Path, log: os.DirEntry[str]) -> bool:
    """By where it is kept, which follows a rename. A worktree of toh shares that, so its header counts."""
    began = _describe(log).folder
    if any(paths.is_within(each, paths.worktrees_dir()) for each in (folder, Path(began))):
        return began == well_formed(str(folder))
    return Path(log.path).parent == _sessions_dir(folder)


def _logs(folder: Path | None = None) -> Iterator[os.DirEntry[str]]:
    """The logs of the project in `folder`, or all of them."""
    everywhere = (paths.data_dir() / "sessions").glob("*/")
    for directory in set(map(_sessions_dir, Project.of(folder).folders)) if folder else everywhere:
        yield from _logs_in(directory)


def _logs_in(directory: Path) -> Iterator[os.DirEntry[str]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory) as files:
        yield from (file for file in files if file.name.endswith(_LOG))


def _describe(log: os.DirEntry[str]) -> SessionInfo:
    updated = log.stat().st_mtime
    try:
        with open(log.path, "rb") as file:
            header = msgspec.json.decode(file.readline(), type=SessionHeader)
    except ValueError:
        header = SessionHeader(0, "", updated, "(damaged)")
    except PermissionError:  # `sudo toh` leaves such a log.
        header = SessionHeader(0, "", updated, "(unreadable)")
    id, title = log.name.removesuffix(_LOG), header.title
    title_file = log.path.removesuffix(_LOG) + _TITLE
    with suppress(FileNotFoundError, PermissionError), open(title_file, "rb") as file:
        title = file.read().decode(errors="replace")
    return SessionInfo(id, title, header.folder, header.model, header.created, updated, log.path)


def _ids_in(path: str, pattern: bytes) -> set[str]:
    with open(path, "rb") as file:
        return {id.decode() for line in file for id in re.findall(pattern, line)}


def search_sessions(query: str, sessions: Iterable[SessionInfo]) -> Iterator[SearchHit]:
    """Each session whose title, prompts or answers hold `query`, in any case."""
    needle = query.casefold()
    for info in sessions:
        # A newer toh or another user wrote it, or another toh has just deleted it.
        with suppress(TohError, PermissionError, FileNotFoundError):
            if excerpt := _excerpt(info.title, needle):
                yield SearchHit(info, excerpt)
            elif hit := _search_log(info, needle):
                yield hit


def _search_log(info: SessionInfo, needle: str) -> SearchHit | None:
    """A match on the current branch comes before one on another."""
    log = SessionLog(Path(info.path))
    texts = (entry.text if isinstance(entry, UserMessage | AssistantMessage) else "" for entry in log)
    if not (found := {at: excerpt for at, text in enumerate(texts) if (excerpt := _excerpt(text, needle))}):
        return None
    tree = TurnTree(log)
    for branch in (None, *(turn.id for turn in tree.other_branches())):
        if matches := found.keys() - tree.off_branch(branch):
            return SearchHit(info, found[min(matches)], branch)
    return None


def _excerpt(text: str, needle: str) -> str:
    if (found := text.casefold().find(needle)) < 0:
        return ""
    # Folding makes some letters longer, such as ß.
    position = bisect_left(range(len(text)), found, key=lambda end: len(text[:end].casefold()))
    return one_line(text[max(0, position - _EXCERPT_LEAD) :], _EXCERPT_WIDTH)


def read_undo_notes(root: Path, session_id: str) -> list[str]:
    notes = b"".join(file.read_bytes() for file in _note_files(root, session_id) if file.exists())
    return notes.decode().split("\0")[:-1]


def update_undo_notes(root: Path, session_id: str, *, drop: int = 0, add: str = "") -> None:
    """Forget the first `drop` notes, which the model has been given. It can wait for another toh."""
    old_file, file = _note_files(root, session_id)
    with locked(file.parent):
        if notes := [*read_undo_notes(root, session_id)[drop:], *filter(None, [add])]:
            write_atomically(file, "".join(f"{note}\0" for note in notes).encode(), PRIVATE)
        else:
            file.unlink(missing_ok=True)
        old_file.unlink(missing_ok=True)


def _note_files(root: Path, session_id: str) -> list[Path]:
    stores = (paths.data_dir() / "checkpoints" / version / paths.name_for(root) for version in ("v1", "v2"))
    return [store / "notes" / paths.name_for(session_id) for store in stores]
