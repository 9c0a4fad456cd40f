"""Files that stay whole when toh is killed, or when two of them write at once."""

import fcntl
import os
import stat
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from toh_cli.core.errors import TohError

PRIVATE = 0o600
LOCK_TIMEOUT = 30.0
LOCK_POLL = 0.01
# A child shares its parent's locks from fork to exec, so a lock can outlive a killed toh by a moment.
STALE_LOCK_TIMEOUT = 0.5
_MAX_TEXT_BYTES = 1 << 20


class Versioned(Struct):
    """The base of a stored JSON document."""

    version: int


Document = TypeVar("Document", bound=Versioned)


def read_document(path: Path, kind: type[Document], version: int) -> Document | None:
    """None if there is no file; ValueError if it is damaged. A newer format is refused, not overwritten."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return None
    if msgspec.json.decode(text, type=Versioned).version > version:
        raise TohError("STORAGE", f"A newer toh wrote {path}.", "Upgrade toh.")
    return msgspec.json.decode(text, type=kind, dec_hook=lambda wrapper, value: wrapper(value))


def read_small_text(file: Path | str) -> str:
    """Read another program's small file. Empty if it is large, not a regular file, or unreadable."""
    with suppress(OSError):
        if stat.S_ISREG((status := os.stat(file)).st_mode) and status.st_size <= _MAX_TEXT_BYTES:
            return Path(file).read_text("utf-8-sig", "surrogateescape")
    return ""


def write_atomically(
    path: Path, data: bytes | Iterable[bytes], mode: int | None = None, *, sync: bool = True
) -> None:
    """Replace the file, or the one that it links to. Without `mode` it keeps its own.

    Without `sync` it is far quicker, but a power cut can leave the file empty.
    """
    target = path.resolve()
    temp = target.with_name(_temp_name(target, os.urandom(6).hex()))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if keeps_attributes := mode is None and target.exists():
            mode = stat.S_IMODE(target.stat().st_mode)
        descriptor = os.open(temp, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else mode)
        with open(descriptor, "wb") as file:
            if mode is not None:
                os.fchmod(descriptor, mode)  # The umask may have narrowed it.
            if keeps_attributes:
                copy_attributes(target, temp)
            file.writelines([data] if isinstance(data, bytes) else data)
            if sync:
                file.flush()
                os.fsync(descriptor)
        temp.replace(target)
    except BaseException as error:
        with suppress(OSError):
            temp.unlink()
        if isinstance(error, OSError):
            raise TohError("STORAGE", f"Cannot write {path}: {error.strerror}.") from error
        raise


def copy_attributes(original: Path | str, replacement: Path | str) -> None:
    """Copy the ACL and other attributes, but not the times, which would hide the change from a build."""
    import shutil

    with suppress(OSError):
        shutil.copystat(original, replacement)
    os.utime(replacement)


def acquire_lock(descriptor: int, timeout: float) -> bool:
    """Lock an open file until it is closed. False if another holder keeps it for `timeout` seconds.

    This blocks, so async code calls it in a thread, or with no timeout.
    """
    deadline = time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(LOCK_POLL)
        else:
            return True


def lock_error(what: Path | str) -> TohError:
    return TohError("STORAGE", f"Another toh has locked {what}.", "Close it, then try again.")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes out of a read, change and write of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("ab") as lock:
        if not acquire_lock(lock.fileno(), LOCK_TIMEOUT):
            raise lock_error(path)
        # A killed writer's temp file could hold a key that has since been removed.
        target = path.resolve()
        for temp in target.parent.glob(_temp_name(target, "*")):
            temp.unlink(missing_ok=True)
        yield


def _temp_name(target: Path, unique: str) -> str:
    return f".toh-{zlib.crc32(os.fsencode(target.name)):08x}-{unique}.tmp"
