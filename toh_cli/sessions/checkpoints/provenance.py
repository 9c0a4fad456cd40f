"""Where a file came from: a command, a job, or elsewhere, in which case it may be the only copy."""

import glob
import os
import re
import stat
import struct
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from math import inf
from pathlib import Path
from typing import Any

from toh_cli.sessions.checkpoints.baseline import Baseline, Difference

MOVED_IN = "moved in from elsewhere"

_COARSE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which Linux stamps files by. It lags the exact one.
_AT_CWD, _NO_FOLLOW, _BIRTH_TIME = -100, 0x100, 0x800  # From statx(2).
_MAX_NAMED_PATHS = 1000
_WORD = r"""(?:[^\s;&|<>()'"`=,\\]|\\.|'[^'\n]*'|"[^"\n]*")+"""
# These give a new file an old date, and leave the original where it was.
_COPIERS = (
    r"\b(\w*tar|tarfile|\w*zip\w*|7z\w*|\w*rar|\w*xz|\w*zstd|cpio|unpack\w*|extract\w*"
    r"|s?cp|copy\w*|rsync|install|wget|curl|touch|git|np[mx]|pip3?)\b"
)

Span = tuple[int, float]  # When a call started and ended, by `file_clock`.

_ENOUGH_SIGHTINGS = 2  # One could be a save of the user's.


def file_clock() -> int:
    """No file that is made from now on is older than this."""
    return time.clock_gettime_ns(_COARSE_CLOCK) if sys.platform == "linux" else time.time_ns()


def is_born_in(path: str, spans: Sequence[Span]) -> bool:
    """Goes by the last change of content where the file system keeps no birth time."""
    try:
        return _is_within(_birth_time(path) or os.lstat(path).st_mtime_ns, spans)
    except OSError:
        return False


def was_created(path: str, command: str, spans: Sequence[Span]) -> bool:
    """Whether the calls of these `spans` can be shown to have made the file or folder."""
    try:
        status = os.lstat(path)
    except OSError:
        return True  # It is gone again, so there is nothing to keep.
    is_file = stat.S_ISREG(status.st_mode)
    if is_file and status.st_nlink > 1:
        return True  # It has another name.
    if (born := _birth_time(path)) and not _is_within(born, spans):
        return False
    # A move from another file system makes a new file with the old date, and so does unpacking.
    is_copier = re.search(_COPIERS, command) and "--remove-" not in command
    return bool(not (is_file and status.st_size) or is_copier or _is_within(status.st_mtime_ns, spans))


def has_written(command: str, started: int, path: str, before: os.stat_result | None) -> bool:
    """Whether a command that names a file made or changed it. Another program may be adding to a log."""
    if not ((now := status_of(path)) and stat.S_ISREG(now.st_mode) and now.st_ctime_ns >= started):
        return False
    if not before:
        return is_born_in(path, [(started, inf)])
    is_rewritten = now.st_ino != before.st_ino or now.st_size <= before.st_size or _writes_to(command, path)
    return is_rewritten and now.st_mtime_ns != before.st_mtime_ns


def is_temporary(path: str, root: Path) -> bool:
    """Whether it is in a temp folder, other than one that holds the workspace."""
    folders = {os.path.realpath(folder) for folder in ("/tmp", os.environ.get("TMPDIR") or "/tmp")}
    return any(path.startswith(f"{folder}/") and not root.is_relative_to(folder) for folder in folders)


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def may_name_paths(command: str) -> bool:
    """Whether it can name anything but what is at the top of the working folder."""
    return bool(re.search(r"[/~]|\.\.|\$\{?[A-Z]", command.replace("/dev/null", "")))


def named_paths(command: str, root: Path) -> set[str]:
    """The existing paths among a command's words, from `root` and from any folder that it changes to."""
    if not may_name_paths(command):
        return set()
    # Once with quotes, and once without, for the words of a script that is itself in quotes.
    words = [*re.findall(_WORD, command), *re.split(r"""[\s;&|<>()'"`=,]+""", command)]
    plain = dict.fromkeys(re.sub(r"""\\(.)|['"]""", r"\1", word) for word in words[:_MAX_NAMED_PATHS])
    bases = [str(root)]
    for folder in re.findall(rf"\b(?:cd|pushd|-C) +({_WORD})", command)[:10]:
        bases.append(os.path.join(bases[-1], _expand(folder.strip("'\""))))
    found: set[str] = set()
    for path in (os.path.join(base, _expand(word)) for word in plain if word for base in bases):
        with suppress(OSError, ValueError):
            # A wildcard among the folders could match without end.
            matches = glob.iglob(os.path.join(glob.escape(os.path.dirname(path)), os.path.basename(path)))
            for match in islice(matches, _MAX_NAMED_PATHS):
                folder, name = os.path.split(os.path.normpath(match))
                found.add(os.path.join(os.path.realpath(folder), name))
    return {
        path for path in found if not path.startswith(("/dev/", "/proc/")) or path.startswith("/dev/shm/")
    }


def words_as_paths(command: str, root: Path) -> set[str]:
    """What a command may name at the top of the working folder, without a look at the disk."""
    return {f"{root}/{word}" for word in re.findall(r"[\w.+-]+", command)[:_MAX_NAMED_PATHS]}


def mentions(command: str, path: str) -> bool:
    return bool(re.search(rf"(?<![\w.-]){re.escape(os.path.basename(path))}(?![\w.-])", command))


def _writes_to(command: str, path: str) -> bool:
    name = re.escape(os.path.basename(path))
    return bool(re.search(rf"""(>|\btee( -a)? |\btouch ) *['"]?(\S*/)?{name}(?![\w./-])""", command))


def _expand(word: str) -> str:
    return os.path.expanduser(os.path.expandvars(word))


def _is_within(moment: int, spans: Sequence[Span]) -> bool:
    slack = 0 if moment % 10**9 else 2 * 10**9  # Some file systems count whole seconds, or even two.
    return any(start - slack <= moment <= end for start, end in spans)


def _birth_time(path: str) -> int:
    """Zero if it is not known."""
    if sys.platform != "linux":
        return int(getattr(os.lstat(path), "st_birthtime", 0) * 1e9)
    if not (library := _libc()):
        return 0
    libc, make_buffer = library
    if libc.statx(_AT_CWD, os.fsencode(path), _NO_FOLLOW, _BIRTH_TIME, result := make_buffer(256)):
        return 0
    known, seconds, nanoseconds = struct.unpack_from("I76xqI", result)
    return seconds * 10**9 + nanoseconds if known & _BIRTH_TIME else 0


@cache
def _libc() -> Any:
    with suppress(ImportError, OSError):
        import ctypes

        if hasattr(libc := ctypes.CDLL(None), "statx"):
            return libc, ctypes.create_string_buffer
    return None


class JobWrites:
    """Tells what a background job writes from the changes of a command that runs at the same time.

    A job's log is a file that its command redirects to, or that keeps growing while it runs. Only making
    or adding to one goes unrecorded, so that what a file held before is always saved.
    """

    def __init__(self, baseline: Baseline) -> None:
        self.outputs: set[str] = set()  # What was made or added to by the calls that started jobs.
        self._baseline = baseline
        self._commands: Sequence[str] = ()
        self._sightings: Counter[str] = Counter()

    def after_pause(self, commands: Sequence[str], differences: Sequence[Difference]) -> None:
        """`commands` are those of the running jobs."""
        self._commands = commands
        if not commands:
            self.outputs.clear()
            self._sightings.clear()
        for each in differences if commands else ():
            self._sightings[each.path] = self._sightings[each.path] + 1 if self._is_added(each) else 0

    def after_call(self, commands: Sequence[str], differences: Sequence[Difference]) -> None:
        if commands and Counter(commands) - Counter(self._commands):  # It has started a job.
            self._commands = commands
            for each in filter(self._is_added, differences):
                self.outputs.add(each.path)
                self._sightings[each.path] = _ENOUGH_SIGHTINGS

    def owns(self, difference: Difference, command: str) -> bool:
        """Whether it is a job's change, and not that of `command`, during which it happened."""
        path, before, _ = difference
        is_log = (before and self._sightings[path] >= _ENOUGH_SIGHTINGS) or self._redirects_to(path)
        return bool(is_log) and not mentions(command, path) and self._is_added(difference)

    def may_own(self, difference: Difference, command: str) -> bool:
        """Whether a file that was written over could be a job's work."""
        path = difference.path
        return difference.is_in_place and self._redirects_to(path) and not mentions(command, path)

    def _redirects_to(self, path: str) -> bool:
        return any(_writes_to(command, path) for command in self._commands)

    def _is_added(self, difference: Difference) -> bool:
        """Whether a file is new, or was only added to. Of one that is too large to copy, the size must do."""
        _, before, after = difference
        if not (after and stat.S_ISREG(after.mode)):
            return False
        if not before:
            return True
        if not difference.is_in_place or before.size >= after.size:
            return False
        old, new = self._baseline.read(before), self._baseline.read(after)
        return old is None or new is None or new.startswith(old)
