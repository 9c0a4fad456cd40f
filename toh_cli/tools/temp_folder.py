"""The one temp folder of an agent, its commands, its file tools and its subagents.

On Linux the sandbox shows a private folder at /tmp. The file tools and the commands that run outside the
sandbox are led to the same files. macOS cannot put one folder in another's place, so there /tmp is itself.
"""

import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import filterfalse
from pathlib import Path

from toh_cli.core.paths import real_path

TMP = Path("/tmp")
IS_MOUNTED = sys.platform != "darwin"
_CLOCK_SLACK = 20_000_000  # Nanoseconds by which a file's time can lag behind the clock.


def name_in_tmp(path: Path) -> str:
    """The entry of /tmp that `path` is, or is inside; empty if none."""
    return path.parts[2] if path.parts[:2] == TMP.parts and len(path.parts) > 2 else ""


def is_free_in_tmp(path: Path) -> bool:
    """Whether `path` is under an unused name in the real /tmp. Hidden names are left to other programs."""
    return name_in_tmp(path)[:1] not in ("", ".") and not os.path.lexists(TMP / name_in_tmp(path))


def _remove_folder(top: Path) -> None:
    """Remove a tree, even one with read-only folders such as Go makes."""
    from shutil import rmtree

    for parent, names, _ in os.walk(top):
        for folder in filterfalse(os.path.islink, (os.path.join(parent, name) for name in names)):
            with suppress(OSError):
                os.chmod(folder, 0o700)
    rmtree(top, ignore_errors=True)


class TempFolder:
    def __init__(self) -> None:
        self.shared: set[str] = set()  # The entries of the real /tmp that calls outside the sandbox made.
        self.mounted: set[str] = set()  # The entries that are only mount points, such as a workspace in /tmp.
        self._path: Path | None = None
        self._lock = threading.Lock()

    @property
    def path(self) -> Path:
        """Made on first use. Its parent is toh's own, and out of a command's reach."""
        with self._lock:
            if not self._path:
                import tempfile

                self._path = real_path(tempfile.mkdtemp(prefix="toh-")) / "tmp"
                self._remove = weakref.finalize(self, _remove_folder, self._path.parent)
            if not os.path.isdir(self._path):  # Also if the system has cleaned it away.
                self._path.mkdir(parents=True, exist_ok=True)
            return self._path

    def keep(self) -> Path:
        """Leave the folder in place for a job that outlives toh. Returns its parent."""
        parent = self.path.parent
        self._remove.detach()
        return parent

    def close(self) -> None:
        if self._path:
            self._remove()
            self._path = None

    def holds(self, path: Path) -> bool:
        if self._path and path.is_relative_to(self._path):
            return True
        return name_in_tmp(path) in self.shared if IS_MOUNTED else path.is_relative_to("/private/tmp")

    def locate(self, path: Path, *, is_private: bool) -> Path:
        """Where a path in /tmp really is. `is_private` decides for a name that this folder does not have."""
        name = name_in_tmp(path)
        if not (IS_MOUNTED and path.is_relative_to(TMP)) or name in self.mounted or self.holds(path):
            return path
        if is_private or (self._path and name and os.path.lexists(self._path / name)):
            return self.path / path.relative_to(TMP)
        return path

    def as_seen(self, path: Path) -> Path:
        """The name that the model knows a real path by."""
        is_inside = IS_MOUNTED and self._path and path.is_relative_to(self._path)
        return TMP / path.relative_to(self.path) if is_inside else path

    def variable(self, *, is_private: bool) -> str:
        """The value of `TMPDIR` for a command outside the sandbox."""
        own = os.environ.get("TMPDIR") or str(TMP)
        if IS_MOUNTED and Path(own) == TMP:
            return str(TMP)
        return str(self.path) if is_private or self._path else own

    def share(self, path: Path) -> None:
        """Add a file about to be written in the real /tmp to `shared`, unless its folder is another's."""
        if (name := name_in_tmp(path)) and (path.parent == TMP or not os.path.lexists(TMP / name)):
            self.shared.add(name)

    @contextmanager
    def outside_sandbox(self, command: str) -> Iterator[list[str]]:
        """Link the files into the real /tmp while a command runs there, and add those it makes to `shared`.

        Yields the names in `command` that could not be linked, since the real /tmp has other files by them.
        """
        mentioned = set(re.findall(r"(?:/tmp|\$\{?TMPDIR\}?)[\"']?/[\"']?(\w[\w.@+-]*)", command))
        if not IS_MOUNTED or not (mentioned or self._path):
            yield []
            return
        started, linked = time.time_ns() - _CLOCK_SLACK, []
        own = {name for name in os.listdir(self.path) if not name.startswith(".")} if self._path else set()
        own -= self.mounted
        folders = {name for name in mentioned if os.path.isdir(TMP / name)}
        for name in own:
            with suppress(OSError):
                (TMP / name).symlink_to(self.path / name)
                linked.append(name)
        try:
            yield sorted(name for name in own & mentioned if not self._is_linked(name))
        finally:
            for name in linked:
                with suppress(OSError):
                    self._unlink(name)
            for name in mentioned - folders - own:
                with suppress(OSError):
                    status = os.lstat(TMP / name)
                    if status.st_uid == os.geteuid() and status.st_ctime_ns >= started:
                        self.shared.add(name)

    def _is_linked(self, name: str) -> bool:
        return os.path.islink(TMP / name) and os.readlink(TMP / name) == str(self.path / name)

    def _unlink(self, name: str) -> None:
        """The command may have removed the link, or replaced it as `sed -i` does."""
        import shutil

        if self._is_linked(name):
            (TMP / name).unlink()
        elif os.path.isfile(TMP / name) and os.lstat(TMP / name).st_uid == os.geteuid():
            shutil.move(TMP / name, self.path / name)
        elif not os.path.lexists(TMP / name):
            shutil.rmtree(self.path / name, ignore_errors=True)
            (self.path / name).unlink(missing_ok=True)
