"""Whether anything under a deny rule has changed. A rule stops the calls that it sees, but not a script."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

import msgspec
from msgspec import Struct

from toh_cli.core.file_tree import CACHE_FOLDERS, VERSION_CONTROL_FOLDERS
from toh_cli.core.paths import is_within, stamp_of
from toh_cli.core.project import originals
from toh_cli.core.storage import PRIVATE, Versioned, read_document, write_atomically
from toh_cli.sessions.checkpoints import make_private_folder, read_file, store_of
from toh_cli.tools.permissions import Permissions
from toh_cli.tools.visibility import is_too_broad
from toh_cli.tools.workspace import Workspace

_VERSION = 1
_MAX_HASHED_FILES, _MAX_HASHED_BYTES = 5000, 1 << 20  # Past these, a touched file counts as changed.
_BYTECODE = "__pycache__"
# These change whenever tests or git run.
_UNWATCHED = (CACHE_FOLDERS | VERSION_CONTROL_FOLDERS) - {_BYTECODE}

Stamps = dict[str, int]  # By absolute path.


class _ChangedFile(Struct):
    path: bytes  # Relative to the workspace.
    digest: bytes | None  # The digest from before the change.
    touched: int  # Its ctime. A later one in the next turn means that the user has dealt with the file.


class _Record(Versioned):
    """The denied files that a turn left changed, which the next turn must not take as its baseline."""

    files: list[_ChangedFile]


def record_file(root: Path) -> Path:
    return store_of(root) / "denied.json"


class DeniedFiles:
    """Compares the denied files with their state at creation, or before an earlier turn. Methods block."""

    def __init__(self, permissions: Permissions, workspace: Workspace) -> None:
        self._permissions = permissions
        self._workspace = workspace
        self._trees = [workspace.tree(top) for top in permissions.policy.tops]
        self._stamps = self._scan()
        files = [path for path in self._stamps if not _is_bytecode(path)]
        self._digests = dict.fromkeys(files) | {path: _digest(path) for path in files[:_MAX_HASHED_FILES]}
        self._inherited = self._read_record()
        self._digests |= self._inherited
        self._touched = set(self._inherited)
        self._marks = [tree.mark() for tree in self._trees]

    def are_touched(self) -> bool:
        """Whether the file watches have reported a denied path since the last look. It needs no scan."""
        return bool(self._denied_among(self._take_seen()))

    def before_check(self) -> list[str]:
        """The paths whose content differs by now."""
        self._take_seen()
        self._rescan()
        for path in filter(_is_bytecode, self._touched):  # Python would run it in place of the source.
            with suppress(OSError):
                os.unlink(path)
        return self._names(self._changed())

    def after_check(self) -> list[str]:
        """The paths that were touched while the check ran, even if they have been put back."""
        touched = self._rescan()
        gone = [path for path in self._take_seen() if not os.path.lexists(path)]
        return self._names({*touched, *self._denied_among(gone)})

    def save_record(self, is_changed_by_turn: Callable[[str], bool]) -> None:
        self._rescan()
        paths = (path for path in self._changed() if path in self._inherited or is_changed_by_turn(path))
        names = {path: os.fsencode(os.path.relpath(path, self._workspace.root)) for path in paths}
        files = [
            _ChangedFile(name, self._digests.get(path, b""), _last_touched(path))
            for path, name in names.items()
            if not os.path.isdir(path)
        ]
        file = record_file(self._workspace.root)
        if files:
            make_private_folder(file.parent)
            write_atomically(file, msgspec.json.encode(_Record(_VERSION, files)), PRIVATE)
        elif file.exists():
            file.unlink()

    def _read_record(self) -> dict[str, bytes | None]:
        with suppress(ValueError):  # It is damaged.
            if record := read_document(record_file(root := self._workspace.root), _Record, _VERSION):
                files = {os.path.normpath(root / os.fsdecode(each.path)): each for each in record.files}
                untouched = [path for path, each in files.items() if each.touched == _last_touched(path)]
                return {path: files[path].digest for path in self._denied_among(untouched)}
        return {}

    def _take_seen(self) -> list[str]:
        """The paths, denied or not, that the watches have reported since the last time."""
        seen: list[str] = []
        for n, tree in enumerate(self._trees):
            paths, _, self._marks[n] = tree.changes_since(self._marks[n])
            seen += (f"{tree.root}/{path}" for path in paths if _UNWATCHED.isdisjoint(path.split("/")))
        return seen

    def _rescan(self) -> set[str]:
        """The paths that have been touched since the last scan."""
        earlier, self._stamps = self._stamps, self._scan()
        touched = {path for path, _ in earlier.items() ^ self._stamps.items()}
        self._touched |= touched
        return touched

    def _changed(self) -> Iterator[str]:
        for path in filterfalse(_is_bytecode, self._touched):
            if (digest := self._digests.get(path, b"")) is None or digest != _digest(path):
                yield path

    def _denied_among(self, paths: list[str]) -> list[str]:
        places = self._places(paths)
        return [path for path in paths if any(is_within(Path(path), place) for place in places)]

    def _names(self, paths: Iterable[str]) -> list[str]:
        return sorted(self._workspace.label(Path(path)) for path in paths if not _is_bytecode(path))

    def _places(self, candidates: list[str] | None = None) -> set[Path]:
        """The denied paths to watch. Outside the project: only edit rules, where no other program writes."""

        def paths() -> Iterable[str]:
            listed = (path for tree in self._trees for path in tree.paths(f"{tree.root}/"))
            return listed if candidates is None else candidates

        policy, places = self._permissions.policy, set[Path]()
        for kind in ("edit", "read"):
            for place in self._permissions.denied_paths(kind, paths):
                places.update(top for top in policy.tops if is_within(top, place))
                is_attempts_source = any(is_within(place, each) for each in originals.values())
                is_quiet = not (is_too_broad(place) or place in policy.private or is_attempts_source)
                if any(is_within(place, top) for top in policy.tops) or (kind == "edit" and is_quiet):
                    places.add(place)
        return places

    def _scan(self) -> Stamps:
        return {path: stamp for place in self._places() for path, stamp in _stamps_under(str(place))}


def _stamps_under(top: str) -> Iterator[tuple[str, int]]:
    """Each path with its stamp. A folder's stamp omits its times, which making a cache in it changes."""
    pending = [top]
    while pending:
        path = pending.pop()
        with suppress(OSError):
            if os.path.basename(path) in _UNWATCHED:
                continue
            if stat.S_ISDIR((status := os.lstat(path)).st_mode):
                yield path, hash((status.st_ino, status.st_mode))
                pending += (f"{path}/{name}" for name in os.listdir(path))
            else:
                yield path, hash((status.st_ino, stamp_of(status)))


def _digest(path: str) -> bytes | None:
    """Empty if nothing is there. None for a folder, and for a file that is too large."""
    with suppress(OSError):
        status, content = read_file(path, _MAX_HASHED_BYTES)
        return hashlib.sha256(b"%d " % status.st_mode + content).digest()
    return None if os.path.lexists(path) else b""


def _last_touched(path: str) -> int:
    """The path's ctime or, if the path was deleted, that of the nearest folder above it."""
    return os.lstat(path).st_ctime_ns if os.path.lexists(path) else _last_touched(os.path.dirname(path))


def _is_bytecode(path: str) -> bool:
    """Whether the path is `__pycache__`, a compiled module, or the temp file that becomes one."""
    folder, name = os.path.split(path)
    return name == _BYTECODE or (os.path.basename(folder) == _BYTECODE and ".pyc" in name)
