"""An attempt's private copy of the workspace. All of this blocks, and runs in the attempt's own process.

On Linux that process mounts the copy over the workspace, so that every path leads into it, also those that an
editable install or a link has stored. What is too large to copy is an overlay: the original shows through
until the attempt changes it. Without mounts everything is copied, and the stored paths are rewritten.
"""

import ctypes
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from toh_cli.agent.attempts.attempt import Copy
from toh_cli.core.file_tree import CACHE_FOLDERS, is_bulky
from toh_cli.core.paths import relocated

_MAX_COPIED_FILES, _MAX_COPIED_BYTES = 2000, 64 << 20  # Past these, an overlay is used if possible.
# Where installers write the project's path: editable installs, and the launchers of commands.
_STORES_PATHS = re.compile(r"/site-packages/([^/]*\.(pth|egg-link)|__editable__[^/]*\.py)$|/\.?bin/[^/]+$")
_MAX_LAUNCHER_BYTES = 1 << 20

# From unshare(2), mount(2) and capset(2).
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
_CAPABILITY_VERSION = 0x20080522


class Underlay(NamedTuple):
    """The real folder beneath an overlay. What is saved there shows through, unlike in a copy."""

    folder: Path
    descriptor: int  # The only way to it, once the overlay is mounted at its path.
    since: int  # When the overlay was made, by the file system's clock.

    def has_changed(self, path: Path) -> bool:
        """Whether the real file has been saved since. One that is gone conflicts with any change anyway."""
        with suppress(OSError, ValueError):
            name = path.relative_to(self.folder)
            own, *above = (os.lstat(each, dir_fd=self.descriptor) for each in (name, *name.parents))
            # Moving a folder leaves the times of its files alone, and sets only one of its own.
            moved = (each for each in above if each.st_ctime_ns != each.st_mtime_ns)
            return not stat.S_ISDIR(own.st_mode) and any(s.st_ctime_ns >= self.since for s in (own, *moved))
        return False


def enter_mount_namespace() -> bool:
    """False if this system allows no private mounts. The process must have no threads yet."""
    if sys.platform != "linux":
        return False
    if not (child := os.fork()):  # A trial, since a process cannot leave a namespace that it may not use.
        status = 1
        try:
            _unshare()
            status = 0
        finally:
            os._exit(status)
    if os.waitpid(child, 0)[1]:
        return False
    _unshare()
    return True


def mount_copies(copies: Sequence[Copy], *, may_overlay: bool) -> list[Underlay]:
    """Only this process and its children see the mounts, so they end with it however it ends."""
    underlays = []
    for original, folder in copies:
        folder.mkdir(parents=True)
        since = folder.stat().st_ctime_ns
        if may_overlay and _is_large(original) and _overlay(original, folder, folder.parent):
            underlays.append(Underlay(original, os.open(original, os.O_RDONLY), since))
        else:
            for bulky in _copy_files(original, folder, leave_bulky=may_overlay):
                place = folder / bulky.relative_to(original)
                if not _overlay(bulky, place, folder.parent):
                    _copy_files(bulky, place)
        _mount(str(folder), original, flags=_BIND | _RECURSIVE)
    if os.geteuid():  # A new user namespace grants capabilities, with which a file's mode would not count.
        _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)())
    return underlays


def make_separate_copies(copies: Sequence[Copy]) -> None:
    """Make copies that work without mounts, by rewriting the paths that lead to the originals."""
    for original, folder in copies:
        folder.mkdir(parents=True)
        _copy_files(original, folder)
        for entry, _ in _walk(folder):
            with suppress(OSError):
                _retarget(entry, Copy(original, folder), copies)
    os.environ.update({name: relocated(value, copies) for name, value in os.environ.items()})


def _walk(top: Path, *, leave_bulky: bool = False) -> Iterator[tuple[os.DirEntry[str], bool]]:
    """Each entry except caches, parents first, and whether it is a bulky folder that is not entered."""
    pending = [str(top)]
    while pending:
        entries: list[os.DirEntry[str]] = []
        with suppress(PermissionError, FileNotFoundError):
            entries = [entry for entry in os.scandir(pending.pop()) if entry.name not in CACHE_FOLDERS]
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            is_skipped = is_folder and leave_bulky and is_bulky(entry)
            yield entry, is_skipped
            if is_folder and not is_skipped:
                pending.append(entry.path)


def _is_large(top: Path) -> bool:
    size = 0
    for count, (entry, _) in enumerate(_walk(top, leave_bulky=True)):
        with suppress(OSError):
            size += entry.stat(follow_symlinks=False).st_size
        if count > _MAX_COPIED_FILES or size > _MAX_COPIED_BYTES:
            return True
    return False


def _copy_files(original: Path, folder: Path, *, leave_bulky: bool = False) -> list[Path]:
    """Returns the bulky folders, whose copies are empty. Pipes, sockets and unreadable files are left out."""
    folders, bulky = [(str(original), str(folder))], []
    for entry, is_skipped in _walk(original, leave_bulky=leave_bulky):
        target = f"{folder}{entry.path.removeprefix(str(original))}"
        with suppress(PermissionError, FileNotFoundError):
            if entry.is_dir(follow_symlinks=False):
                os.mkdir(target)
                folders.append((entry.path, target))
                bulky += [Path(entry)] if is_skipped else []
            elif entry.is_symlink() or entry.is_file():
                shutil.copyfile(entry, target, follow_symlinks=False)
                _copy_attributes(entry.path, target)
    for source, target in reversed(folders):  # Last, since a read-only mode would block the copying.
        with suppress(FileNotFoundError):
            _copy_attributes(source, target)
    return bulky


def _copy_attributes(source: str | Path, target: str | Path) -> None:
    status = os.lstat(source)
    with suppress(OSError):  # Only root can give a file away.
        os.chown(target, status.st_uid, status.st_gid, follow_symlinks=False)
    if not stat.S_ISLNK(status.st_mode):
        os.chmod(target, stat.S_IMODE(status.st_mode))
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))  # Build tools compare these times.


def _retarget(entry: os.DirEntry[str], copy: Copy, copies: Sequence[Copy]) -> None:
    if entry.is_symlink():
        text = os.readlink(entry)
        if not Path(os.path.normpath(Path(entry).parent / text)).is_relative_to(copy.folder):
            at_original = copy.original / Path(entry).parent.relative_to(copy.folder)
            os.unlink(entry)
            os.symlink(relocated(os.path.normpath(at_original / text), copies), entry)
    elif _STORES_PATHS.search(entry.path) and entry.stat().st_size < _MAX_LAUNCHER_BYTES:
        is_installed = any(os.path.exists(up / "pyvenv.cfg") for up in Path(entry).parents[:4])
        text = os.fsdecode(Path(entry).read_bytes())
        if (is_installed or "/node_modules/" in entry.path) and "\0" not in text:
            Path(entry).write_bytes(os.fsencode(relocated(text, copies)))


def _overlay(original: Path, place: Path, storage: Path) -> bool:
    """Mount an overlay of `original` at `place`. False if that fails, or would differ from a copy."""
    status = original.stat()
    # A user namespace cannot write another owner's files, and an overlay leaves out the mounts in a folder.
    is_foreign = os.geteuid() and (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())
    inside = b" " + os.fsencode(f"{original}/").replace(b" ", rb"\040")  # As the mount table spells it.
    if is_foreign or inside in Path("/proc/self/mounts").read_bytes():
        return False
    upper, work = (tempfile.mkdtemp(dir=storage) for _ in range(2))
    _copy_attributes(original, upper)
    # By descriptor, since a comma or a colon in a path would be taken for a separator.
    layers = [os.open(folder, os.O_RDONLY) for folder in (original, upper, work)]
    options = "lowerdir={},upperdir={},workdir={}".format(*(f"/proc/self/fd/{each}" for each in layers))
    try:
        # Without `volatile`, unmounting would sync the whole disk.
        _mount("overlay", place, "overlay", options=f"{options},userxattr,volatile")
    except OSError:
        return False
    finally:
        for layer in layers:
            os.close(layer)
    return True


def _unshare() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", _NEW_MOUNTS)  # Root needs no user namespace, in which other owners would be unknown.
    except PermissionError:
        _call("unshare", _NEW_MOUNTS | _NEW_USER)
        settings = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in settings.items():
            Path("/proc/self", name).write_text(text)
    _mount("none", Path("/"), flags=_RECURSIVE | _SLAVE)  # Keeps these mounts from other processes.


def _mount(source: str, target: Path, kind: str = "", *, flags: int = 0, options: str = "") -> None:
    _call("mount", os.fsencode(source), bytes(target), kind.encode(), ctypes.c_ulong(flags), options.encode())


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(number := ctypes.get_errno(), f"{function} failed: {os.strerror(number)}")
