"""A conversation: its append-only log, one JSON record a line, and the state that the records add up to."""

import fcntl
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct

from toh_cli.core.errors import TohError, suggest
from toh_cli.core.messages import (
    AssistantMessage,
    Message,
    Note,
    Origin,
    Refusal,
    ToolResult,
    Usage,
    UserMessage,
    Value,
    encode_json,
)
from toh_cli.core.options import Thinking, ToolSet
from toh_cli.core.storage import PRIVATE, acquire_lock
from toh_cli.core.text import one_line, plural, well_formed

FORMAT_VERSION = 1
TITLE_WIDTH = 72
START = ""  # Stands for the point before the first turn.
_MAX_TEXT_LENGTH = 300


class SessionHeader(Value, frozen=True, tag="session"):
    """The first record. It holds what a listing shows, so that one reads no further."""

    version: int
    folder: str = ""
    created: float = 0.0
    title: str = ""
    model: str = ""


class SystemPrompt(Value, frozen=True, tag="briefing"):
    """The system prompt in force, which is stored so that it is the same bytes after a restart."""

    system: str
    sections: dict[str, str]  # What the model has been told, in the system prompt or in a later note.
    tools: str = ""  # A digest of the tool definitions.


class ModelSelection(Value, frozen=True, tag="selection"):
    provider: str
    model: str
    thinking: Thinking | None = None  # None follows the model's default.
    tool_set: ToolSet | None = None  # So does this.

    @property
    def reference(self) -> str:
        return f"{self.provider}/{self.model}"


class Summary(Value, frozen=True, tag="summary"):
    """From here on the model sees `lead` in place of all but the last `kept` messages."""

    lead: tuple[UserMessage, ...]
    kept: int
    text: str = ""  # The summary itself.

    @property
    def shown(self) -> str:
        """In the logs of 0.1 it is only in the note to the model, between two lines of tags."""
        notes = (part.text for each in self.lead[-1:] for part in each.content if isinstance(part, Note))
        return self.text or next(notes, "").partition("\n")[2].rpartition("\n</summary>")[0]


class UsageRecord(Value, frozen=True, tag="spent"):
    """A model call whose reply is no message of this session: a summary, a title, a subagent's step."""

    usage: Usage
    cost: float | None = None
    cost_is_estimate: bool = False

    @classmethod
    def of(cls, spent: "AssistantMessage | Session") -> "UsageRecord":
        return cls(spent.usage, spent.cost, spent.cost_is_estimate)


class Withheld(Value, frozen=True, tag="withheld"):
    """From here on the model sees `note` in place of the tool results since its last reply."""

    note: str


class Seen(Value, frozen=True, tag="seen"):
    """Files that the model knew whole still count as known with these digests, as after a formatter."""

    digests: dict[str, str]


class Rewound(Value, frozen=True, tag="rewound"):
    """The conversation goes back to just before the prompt that opened `turn`."""

    turn: str


class Switched(Value, frozen=True, tag="switched"):
    """The conversation goes to the end of `turn`, on whichever branch that is."""

    turn: str


LogEntry = (
    SessionHeader
    | SystemPrompt
    | ModelSelection
    | Summary
    | UsageRecord
    | Rewound
    | Switched
    | Withheld
    | Seen
    | Refusal
    | Message
)


@cache
def _decoder() -> msgspec.json.Decoder[LogEntry]:
    """Slow to make, and a new session reads nothing."""
    return msgspec.json.Decoder(LogEntry)


class SessionLog:
    """One process at a time can write it. The kernel lets go of the lock when that process dies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged = 0  # How many unreadable records the last reading skipped.
        self._file: BinaryIO | None = None

    def __iter__(self) -> Iterator[LogEntry]:
        self.damaged = 0
        with self.path.open("rb") as file:
            for line in file:
                try:
                    entries = [_decoder().decode(line)]
                except (ValueError, RecursionError):
                    entries = _salvage(line)
                    self.damaged += not line.isspace()
                for entry in entries:
                    if isinstance(entry, SessionHeader) and entry.version > FORMAT_VERSION:
                        message = f"Session {self.path.stem} was written by a newer toh."
                        raise TohError("STORAGE", message, "Upgrade toh to open it.")
                    yield entry

    def lock(self, timeout: float = 0) -> BinaryIO:
        if self._file is None:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, PRIVATE)
            if not acquire_lock(descriptor, timeout):
                os.close(descriptor)
                raise TohError("SESSION_BUSY", f"Session {self.path.stem} is open in another toh.")
            self._file = os.fdopen(descriptor, "a+b", buffering=0)
        return self._file

    def append(self, entry: LogEntry) -> None:
        record = encode_json(entry) + b"\n"
        try:
            file = self.lock()
            size = os.fstat(file.fileno()).st_size
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":  # A killed toh left half a record.
                record = b"\n" + record
            while record:
                record = record[file.write(record) :]
        except OSError as error:
            hint = suggest("Free some disk space or fix the permissions, or run with {}.", "--no-session")
            raise TohError("STORAGE", f"Cannot write {self.path}: {error.strerror}.", hint) from error

    def close(self) -> None:
        if self._file:
            fcntl.flock(self._file, fcntl.LOCK_UN)  # A child that another thread is starting shares it.
            self._file.close()
            self._file = None


def _salvage(line: bytes) -> list[LogEntry]:
    """A power cut leaves a run of NUL bytes, which can have whole records on either side."""
    entries = []
    for piece in filter(None, line.split(b"\0")):
        with suppress(ValueError, RecursionError):
            entries.append(_decoder().decode(piece))
    return entries


class Turn(Struct):
    id: str
    parent: str
    prompt: str  # Its start, as one line.
    first: int  # The positions in the log of its prompt, and of its last entry.
    last: int
    is_answered: bool = False
    answer: str = ""  # The start of its last one.


class TurnTree:
    """Going back and prompting again starts a branch, and the old one stays."""

    def __init__(self, entries: Iterable[LogEntry]) -> None:
        self.turns = {START: Turn(START, START, "", -1, -1)}
        self.current = self.turns[START]
        self._previous: list[int] = []  # For each entry, the position of the one before it on its branch.
        self._end = -1
        for position, entry in enumerate(entries):
            self._previous.append(self._end)
            if isinstance(entry, Rewound | Switched):
                self._move(entry)
                continue
            if isinstance(entry, UserMessage) and entry.turn:
                prompt = one_line(entry.text, _MAX_TEXT_LENGTH)
                self.current = Turn(entry.turn, self.current.id, prompt, position, position)
                self.turns[entry.turn] = self.current
            self.current.last = self._end = position
            if isinstance(entry, AssistantMessage):
                self.current.is_answered = True
                self.current.answer = entry.text[:_MAX_TEXT_LENGTH] or self.current.answer

    def off_branch(self, turn: str | None = None) -> set[int]:
        """The positions of the entries off the current branch, or off the one that ends with `turn`."""
        found, position = (
            set(range(len(self._previous))),
            self._end if turn is None else self.turns[turn].last,
        )
        while position >= 0:
            found.remove(position)
            position = self._previous[position]
        return found

    def path_to(self, turn: str) -> list[Turn]:
        """The turns from the first to `turn`."""
        path: dict[str, Turn] = {}
        while turn != START and turn not in path:  # A log that was edited by hand could repeat an id.
            path[turn] = self.turns[turn]
            turn = path[turn].parent
        return [*path.values()][::-1]

    def outline(self) -> Iterator[tuple[int, bool, Turn]]:
        """Each turn, depth first, with its number of forks above it and whether it starts a branch.

        A prompt that was withdrawn before any reply is no branch.
        """
        children: dict[str, list[Turn]] = {}
        needed = {turn.parent for turn in self.turns.values()} | {self.current.id}
        for turn in self.turns.values():
            if turn.id != START and (turn.is_answered or turn.id in needed):
                children.setdefault(turn.parent, []).append(turn)
        waiting = [(0, False, self.turns[START])]
        while waiting:
            depth, _, turn = item = waiting.pop()
            if turn.id != START:
                yield item
            is_fork = len(following := children.get(turn.id, [])) > 1
            waiting += ((depth + is_fork, is_fork, each) for each in reversed(following))

    def other_branches(self) -> list[Turn]:
        """The last turn of each."""
        shown = [turn for *_, turn in self.outline()]
        continued = {turn.parent for turn in shown} | {self.current.id}
        return [turn for turn in shown if turn.id not in continued]

    def _move(self, entry: Rewound | Switched) -> None:
        if (turn := self.turns.get(entry.turn)) is None:  # Its prompt is a damaged record.
            return
        if isinstance(entry, Switched):
            self.current, self._end = turn, turn.last
        elif turn.id != START:
            self.current, self._end = self.turns[turn.parent], self._previous[turn.first]


def new_id() -> str:
    return os.urandom(6).hex()


class Session:
    """Only what the model still sees stays in memory; `history` reads the rest from the log."""

    def __init__(self, id: str, folder: Path, log: SessionLog | None = None) -> None:
        self.id = id
        self.folder = folder
        self.log = log
        self.usage = Usage()
        self.cost: float | None = None
        self.cost_is_estimate = False
        self.refusals: dict[Origin, Refusal] = {}
        self._unstored: list[LogEntry] = []  # Every entry, when there is no log.
        self._started = False
        self._off_branch: set[int] | None = set()  # Positions in the log. None from a move to its replay.
        self._damaged = 0
        # The state of the current branch.
        self.context: list[Message] = []
        self.inherited = 0  # How many messages at the start of `context` date from the last summary.
        self.system_prompt: SystemPrompt | None = None
        self.selection: ModelSelection | None = None
        self.seen: dict[str, str] = {}  # Digests, by real path, of the files that the model knows whole.
        self.partly_seen: dict[Path, tuple[str, set[tuple[int, int]]]] = {}  # A digest, and the lines read.

    def load(self) -> None:
        for entry in self._entries():
            self._apply(self._count(entry))
        self._started = True
        self._damaged = self.log.damaged if self.log else 0
        if self._off_branch is None:
            self._replay()

    def append(self, *entries: LogEntry) -> None:
        store = self.log.append if self.log else self._unstored.append
        if entries and not self._started:
            store(self._header(entries))
            self._started = True
        for entry in entries:
            store(entry)
            self._apply(self._count(entry))

    def history(self) -> Iterator[Message]:
        """Every message of the current branch, those that a summary replaced included."""
        return (entry for entry in self.active_entries() if isinstance(entry, Message))

    def transcript(self, branch: str | None = None) -> Iterator[Message | Summary]:
        """The history, with each summary where it was written."""
        return (entry for entry in self.active_entries(branch) if isinstance(entry, Message | Summary))

    def active_entries(self, branch: str | None = None) -> Iterator[LogEntry]:
        """Those of the current branch, or of the one that ends with the turn `branch`, read as needed."""
        if not self._started:
            return iter(())
        if self._off_branch is None:  # What is appended later joins the branch, so this is found once.
            self._off_branch = self.tree().off_branch()
        skipped = self.tree().off_branch(branch) if branch else self._off_branch
        return (entry for position, entry in enumerate(self._entries()) if position not in skipped)

    def tree(self) -> TurnTree:
        return TurnTree(self._entries() if self._started else ())

    def rewind(self, turn: str) -> None:
        """Go back to just before the prompt that opened `turn`. What followed stays, as another branch."""
        self.append(Rewound(turn))
        self._replay()

    def switch(self, turn: str) -> None:
        """Go to the end of `turn`."""
        self.append(Switched(turn))
        self._replay()

    @property
    def is_stored(self) -> bool:
        """Whether there is anything on disk to resume."""
        return self.log is not None and self._started

    def take_damage_report(self) -> str | None:
        """What to tell the user, once, about the records that could not be read."""
        if not (self.log and self._damaged):
            return None
        damaged, self._damaged = plural(self._damaged, "damaged record"), 0
        return f"Skipped {damaged} in {self.log.path}, which is left as it was."

    def close(self) -> None:
        if self.log:
            self.log.close()

    def _header(self, opening: Sequence[LogEntry]) -> SessionHeader:
        title = next((entry.text for entry in opening if isinstance(entry, UserMessage)), "")
        model = next((entry.reference for entry in opening if isinstance(entry, ModelSelection)), "")
        folder, title = well_formed(str(self.folder)), one_line(title, TITLE_WIDTH)
        return SessionHeader(FORMAT_VERSION, folder, time.time(), title, model)

    def _entries(self) -> Iterable[LogEntry]:
        return self.log or self._unstored

    def _replay(self) -> None:
        """Into a copy, since this can run in a thread while another reads the state."""
        new = Session(self.id, self.folder)
        for entry in self.active_entries():
            new._apply(entry)
        self.context, self.inherited = new.context, new.inherited
        self.system_prompt, self.selection = new.system_prompt, new.selection
        self.seen, self.partly_seen = new.seen, new.partly_seen

    def _apply(self, entry: LogEntry) -> None:
        match entry:
            case UserMessage() | AssistantMessage():
                self.context.append(entry)
            case ToolResult():
                self.context.append(entry)
                self.seen.update(entry.seen or {})
            case Seen(digests):
                self.seen.update(digests)
            case SystemPrompt():
                self.system_prompt = entry
            case ModelSelection():
                self.selection = entry
            case Summary(lead, kept):
                self.context = [*lead, *(self.context[-kept:] if kept else ())]
                self.inherited = len(self.context)
            case Rewound() | Switched():
                self._off_branch = None
            case Withheld(note):
                self._withhold_results(note)

    def _withhold_results(self, note: str) -> None:
        for position, message in reversed(list(enumerate(self.context))):
            if isinstance(message, AssistantMessage):
                break
            if isinstance(message, ToolResult):
                self.context[position] = ToolResult(message.call_id, message.name, note, message.status)

    def _count(self, entry: LogEntry) -> LogEntry:
        """Note what was spent and what was refused, which no rewind takes back."""
        if isinstance(entry, Refusal):
            self.refusals[entry.origin] = entry
        if isinstance(entry, AssistantMessage | UsageRecord):
            self.usage += entry.usage
            self.cost_is_estimate |= entry.cost_is_estimate
        if isinstance(entry, AssistantMessage | UsageRecord | ToolResult) and entry.cost:
            self.cost = (self.cost or 0.0) + entry.cost
        return entry
