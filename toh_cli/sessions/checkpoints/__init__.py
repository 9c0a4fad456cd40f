"""Checkpoints: what a turn's calls changed, or one undo or restore. `recorder` makes them, `undo` uses them.

Each is two files that are only appended to, and needs nothing else. `TIME-ID.log` has its records, and
`TIME-ID.pack` the content that they name.
"""

import errno
import hashlib
import os
import shutil
import stat
import struct
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, Self, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.storage import PRIVATE, STALE_LOCK_TIMEOUT, acquire_lock

T = TypeVar("T")

# "rewind" is an undo that goes with cutting the conversation back, so the model needs no word of it.
Action = Literal["turn", "undo", "rewind", "redo", "restore"]
UncoveredEffect = Literal["made", "changed", "lost"]  # What is "lost" is gone for good.


class Version(Struct, frozen=True, array_like=True):
    """What a path held. A link's content is its target."""

    mode: int
    digest: bytes = b""  # Of the content. Empty for a folder, and for a file that could not be saved.
    owner: tuple[int, int] | None = None  # None if it is not known.

    @classmethod
    def of(cls, mode: int, digest: bytes, owner: tuple[int, int] | None) -> Self:
        return cls(stat.S_IFLNK if stat.S_ISLNK(mode) else mode, digest, owner)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


def same(a: Version | None, b: Version | None) -> bool:
    if a is None or b is None:
        return a is b
    return (a.mode, a.digest) == (b.mode, b.digest) and (a.owner or b.owner) == (b.owner or a.owner)


class Change(Struct, frozen=True, omit_defaults=True):
    path: bytes  # Relative to the workspace, or absolute in an added folder. A name need not be text.
    before: Version | None
    after: Version | None
    conflict: str = ""  # Why this may hold someone else's work too.
    keep: str = ""  # Why undo leaves it unless it is forced.
    is_ignored: bool = False  # A command changed it, and it is output: git ignores it, or a job made it.
    is_secret: bool = False
    is_binary: bool = False
    label: str = ""  # Of its call. Only `Checkpoint.changes` fills it in.

    @property
    def is_folder(self) -> bool:
        return all(version.is_folder for version in (self.before, self.after) if version)


class Uncovered(Struct, frozen=True, omit_defaults=True):
    """A change that undo cannot take back."""

    path: bytes
    reason: str
    effect: UncoveredEffect
    is_file: bool = True  # If not, it stands for many.


class Header(Struct, frozen=True, tag="header", omit_defaults=True):
    action: Action
    session_id: str = ""
    turn: str = ""
    prompt: str = ""
    targets: tuple[str, ...] = ()  # The ids of the turns' checkpoints that an undo or a redo is about.
    reverted: tuple[str, ...] = ()  # For an undo of one file: those of the turns, which otherwise stand.


class Call(Struct, frozen=True, tag="call", omit_defaults=True):
    label: str
    time: int  # When it ended, in nanoseconds since the epoch.
    changes: list[Change] = []
    uncovered: list[Uncovered] = []
    names_its_file: bool = False  # As `edit` and `write` do.


class Finished(Struct, frozen=True, tag="finished", omit_defaults=True):
    """An undo, a redo or a restore got to its end."""

    has_kept_files: bool = False  # Whether forcing it would have done more.


Record = Header | Call | Finished


class Checkpoint(Struct, eq=False):
    id: str
    file: Path
    header: Header
    calls: list[Call]
    finished: Finished | None = None

    @property
    def time(self) -> int:
        return self.calls[-1].time

    def changes(self) -> list[Change]:
        return [replace(change, label=call.label) for call in self.calls for change in call.changes]

    def steps(self) -> dict[bytes, list[Change]]:
        return steps_of(self.changes())

    def is_empty(self) -> bool:
        return not (self.uncovered() or self.steps())

    def without(self, paths: Collection[bytes]) -> "Checkpoint":
        calls = [
            replace(call, changes=[c for c in call.changes if c.path not in paths]) for call in self.calls
        ]
        return replace(self, calls=calls)

    def uncovered(self) -> list[Uncovered]:
        found: dict[bytes, Uncovered] = {}
        for each in (each for call in self.calls for each in call.uncovered):
            earlier = found.setdefault(each.path, each)
            if earlier.effect == "changed":  # Removing what the turn itself made loses nothing.
                found[each.path] = each
        return list(found.values())

    def losses(self) -> list[bytes]:
        """What the turn destroyed that undo cannot bring back."""
        lost = [each.path for each in self.uncovered() if each.effect == "lost"]
        changes = self.changes()
        moved_in = {change.path for change in changes if change.keep and not change.before}
        return lost + [change.path for change in changes if change.path in moved_in and not change.after]


def steps_of(changes: Iterable[Change]) -> dict[bytes, list[Change]]:
    """Each path's changes, oldest first, joined into one step wherever nobody else's came between them."""
    joined: dict[bytes, list[Change]] = {}
    for change in changes:
        steps = joined.setdefault(change.path, [])
        if steps and same((last := steps[-1]).after, change.before):
            steps[-1] = replace(
                change,
                before=last.before,
                conflict=last.conflict or change.conflict,
                keep=last.keep or change.keep,
                is_ignored=last.is_ignored and change.is_ignored,
            )
        else:
            steps.append(change)
    real = {
        path: [each for each in steps if not same(each.before, each.after)] for path, steps in joined.items()
    }
    return {path: steps for path, steps in real.items() if steps}


def shown(path: bytes) -> str:
    return path.decode(errors="backslashreplace")


def folders_above(path: bytes) -> Iterator[bytes]:
    """Nearest first."""
    while path := path.rpartition(b"/")[0]:
        yield path


def frame(value: object) -> bytes:
    """For a file that is only appended to. A frame that a kill cut short is ignored when it is read."""
    data = msgspec.msgpack.encode(value)
    return len(data).to_bytes(4) + data


def read_frames(data: bytes, decoder: msgspec.msgpack.Decoder[T]) -> Iterator[T]:
    view, offset = memoryview(data), 0
    while (end := offset + 4 + int.from_bytes(view[offset : offset + 4])) <= len(data):
        try:
            yield decoder.decode(view[offset + 4 : end])
        except msgspec.DecodeError:
            return
        offset = end


def append(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


KEPT_SECONDS = 30 * 24 * 3600
MAX_STORE_BYTES = 1 << 30

_CONTENT_HEADER = struct.Struct(">32sI")  # The digest, and the length of the compressed content.
_decoder: msgspec.msgpack.Decoder[Record] = msgspec.msgpack.Decoder(Record)

private_stores: Path | None = None  # An attempt's process sets this: its turn is no turn of the workspace.


def stores_folder(version: str = "v2") -> Path:
    """The last part is the format's version, so a later version's stores are never touched."""
    return (private_stores or paths.data_dir() / "checkpoints") / version


def store_of(root: Path, version: str = "v2") -> Path:
    return stores_folder(version) / paths.name_for(root)


def make_private_folder(folder: Path) -> None:
    stores_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def new_name() -> str:
    return f"{time.time_ns()}-{os.urandom(4).hex()}"


def read_file(path: str | bytes, max_bytes: int) -> tuple[os.stat_result, bytes]:
    """A file's content, or a link's target. Raises OSError for anything else, and past the limit."""
    if stat.S_ISLNK((status := os.lstat(path)).st_mode):
        return status, os.readlink(os.fsencode(path))
    if stat.S_ISREG(status.st_mode) and status.st_size <= max_bytes:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as file:
            return status, file.read() or b""
    raise OSError(errno.EINVAL, "Not a plain file of a size that can be saved")


def open_for_append(file: Path) -> int:
    return os.open(file, os.O_RDWR | os.O_CREAT | os.O_APPEND, PRIVATE)


class CheckpointWriter:
    """Adds to one checkpoint, which counts as running until this is closed or the process dies."""

    def __init__(self, store: Path, name: str, header: Header) -> None:
        make_private_folder(store)
        self.file = store / f"{name}.log"
        self._log = open_for_append(self.file)
        acquire_lock(self._log, STALE_LOCK_TIMEOUT)
        self._pack = open_for_append(self.file.with_suffix(".pack"))
        # A killed writer may have left half of a record, or half of a file's content.
        records = list(read_frames(self.file.read_bytes(), _decoder))
        places = _places(self.file.with_suffix(".pack"))
        self._saved = set(places)
        self.size = max((offset + length for offset, length in places.values()), default=0)
        os.ftruncate(self._log, sum(len(frame(record)) for record in records))
        os.ftruncate(self._pack, self.size)
        if not records:
            self.add(header)

    def save(self, digest: bytes, content: bytes) -> None:
        if digest not in self._saved:
            data = zlib.compress(content, 1 if _is_compressible(content) else 0)
            append(self._pack, _CONTENT_HEADER.pack(digest, len(data)) + data)
            self._saved.add(digest)
            self.size += _CONTENT_HEADER.size + len(data)

    def add(self, record: Record) -> None:
        """The content that it names must have been saved."""
        append(self._log, frame(record))

    def sync(self) -> None:
        os.fsync(self._pack)
        os.fsync(self._log)

    def close(self) -> None:
        os.close(self._pack)
        os.close(self._log)


def _is_compressible(content: bytes) -> bool:
    """Goes by a sample, since compressing photos and archives takes long and gains nothing."""
    sample = content[-4096:]
    return len(content) <= 4 * len(sample) or len(zlib.compress(sample, 1)) < 0.9 * len(sample)


class Contents:
    """File content by its digest, from some checkpoints and from whatever else is added."""

    def __init__(self, checkpoints: Iterable[Checkpoint]) -> None:
        self._sources: dict[bytes, Callable[[], bytes]] = {}
        for pack in (checkpoint.file.with_suffix(".pack") for checkpoint in checkpoints):
            self._sources |= {key: partial(_unpack, pack, *place) for key, place in _places(pack).items()}

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._sources

    def add(self, digest: bytes, read: Callable[[], bytes]) -> None:
        self._sources.setdefault(digest, read)

    def get(self, digest: bytes) -> bytes:
        with suppress(KeyError, OSError, zlib.error):
            if digest_of(content := self._sources[digest]()) == digest:
                return content
        raise TohError("STORAGE", "A checkpoint is damaged, or a file has just changed.", "Try again.")


def _places(pack: Path) -> dict[bytes, tuple[int, int]]:
    """The offset and the length of each content."""
    places = {}
    with suppress(FileNotFoundError), pack.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while len(header := file.read(_CONTENT_HEADER.size)) == _CONTENT_HEADER.size:
            digest, length = _CONTENT_HEADER.unpack(header)
            if (end := file.seek(length, os.SEEK_CUR)) <= size:
                places[digest] = (end - length, length)
    return places


def _unpack(pack: Path, offset: int, length: int) -> bytes:
    with pack.open("rb") as file:
        return zlib.decompress(os.pread(file.fileno(), length, offset))


def read_checkpoint(file: Path) -> Checkpoint | None:
    """None if it is gone, or has no call."""
    try:
        records = list(read_frames(file.read_bytes(), _decoder))
    except FileNotFoundError:
        return None
    calls = [record for record in records if isinstance(record, Call)]
    if not (calls and isinstance(header := records[0], Header)):
        return None
    finished = records[-1] if isinstance(records[-1], Finished) else None
    return Checkpoint(file.stem.partition("-")[2], file, header, calls, finished)


def read_checkpoints(store: Path) -> list[Checkpoint]:
    """Oldest first."""
    return sorted(filter(None, map(read_checkpoint, store.glob("*.log"))), key=lambda each: each.time)


def is_locked(file: Path) -> bool:
    """Whether the toh that writes the file is still at work."""
    with suppress(FileNotFoundError), file.open("rb") as opened:
        return not acquire_lock(opened.fileno(), 0)
    return False


def delete_checkpoint(file: Path) -> None:
    file.with_suffix(".pack").unlink(missing_ok=True)
    file.unlink(missing_ok=True)


def prune(store: Path) -> None:
    """Drop what has expired and, if the store is too large, the turns that are the largest and oldest.

    What an undo or a restore replaced stays until it expires, and so does the newest turn.
    """
    now = time.time()
    for folder in (*stores_folder().iterdir(), *stores_folder("v1").glob("*")):
        with suppress(OSError):  # Another toh was faster.
            if folder.name != "running" and now - folder.stat().st_mtime > KEPT_SECONDS:
                shutil.rmtree(folder)
    sizes, ages = {}, {}
    for name in (name for name in os.listdir(store) if name.endswith(".log")):
        with suppress(OSError):  # On strings, since each turn does this for all the earlier ones.
            status = os.stat(log := f"{store}/{name}")
            if now - status.st_mtime > KEPT_SECONDS:
                delete_checkpoint(Path(log))
            else:
                sizes[name] = status.st_size + os.stat(log.removesuffix(".log") + ".pack").st_size
                ages[name] = now - status.st_mtime
    if (excess := sum(sizes.values()) - MAX_STORE_BYTES) <= 0:
        return
    turns = [each.file.name for each in read_checkpoints(store) if each.header.action == "turn"][:-1]
    for name in sorted(sizes.keys() & turns, key=lambda name: sizes[name] * ages[name], reverse=True):
        # Dropping the many small turns would cost much, and gain little.
        if excess > 0 and sizes[name] * len(sizes) * 10 >= MAX_STORE_BYTES and not is_locked(store / name):
            delete_checkpoint(store / name)
            excess -= sizes[name]
