"""What the user's repository knows: which files it holds byte for byte.

Nothing is written to it, and none of its hooks, filters or remotes is run.
"""

from __future__ import annotations

import os
import re
import struct
import subprocess
import sys
import tempfile
from binascii import hexlify
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import IO

from msgspec import Struct

from toh_cli.core.git import git_environment
from toh_cli.core.paths import follow_git_pointer, stamp_of
from toh_cli.core.storage import read_small_text
from toh_cli.sessions.checkpoints.scratch import Entry

_ASSUME_UNCHANGED, _EXTENDED, _STAGE = 0x8000, 0x4000, 0x3000
_NOT_VOUCHED_FOR = _ASSUME_UNCHANGED | _EXTENDED | _STAGE
_POLL_SECONDS = 0.01
_MAX_BATCH = 1000
_SAMPLED_BLOBS = 20
_CONVERTED = (".", ":(exclude,attr:!filter !ident !working-tree-encoding)")


def start_git(
    git_folder: Path, root: Path, *arguments: str, output: IO[bytes] | None = None, **variables: str
) -> subprocess.Popen[bytes]:
    inherited = {name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME") if name in os.environ}
    return subprocess.Popen(
        ["git", "--no-replace-objects", *arguments],
        cwd=variables.get("GIT_WORK_TREE", "/"),
        env=git_environment(root, inherited) | {"GIT_DIR": str(git_folder)} | variables,
        stdin=subprocess.PIPE,
        stdout=output or subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl+C must not cut short the checkpoint that ends the turn.
    )


class Batch(Struct, gc=False):
    """Some of the tracked files in one folder, by name."""

    folder: str
    clean: dict[str, Entry] = {}  # As git last read them.
    others: list[str] = []
    linked: list[str] = []  # The clean ones that have a second name.


class Repository:
    def __init__(self, top: Path, workspace: Path) -> None:
        self.top = top
        own = follow_git_pointer(top / ".git") or top / ".git"
        self._git_folder, self._shared_folder = own, follow_git_pointer(own / "commondir") or own
        self._workspace = workspace
        self._reader: subprocess.Popen[bytes] | None = None
        self._identity = self._identify()

    @property
    def is_gone(self) -> bool:
        return self._identify() != self._identity

    def tracked_files(self, folders: Container[str], max_size: int) -> Iterator[Batch]:
        """Those in `folders`, as far as the index can be read. One over `max_size` is never clean."""
        with suppress(OSError, ValueError, IndexError, struct.error):
            yield from self._read_index(folders, max_size)

    def read_blob(self, blob: bytes) -> bytes | None:
        try:
            reader = self._reader = self._reader or self.start_git("cat-file", "--batch")
            assert reader.stdin and reader.stdout  # noqa: PT018
            reader.stdin.write(hexlify(blob) + b"\n")
            reader.stdin.flush()
            if (size := reader.stdout.readline().split()[-1]) == b"missing":
                return None
            if len(content := reader.stdout.read(int(size) + 1)) > int(size):
                return content[:-1]
        except (OSError, IndexError, ValueError):
            pass
        self.close()
        return None

    def start_git(self, *arguments: str, output: IO[bytes] | None = None) -> subprocess.Popen[bytes]:
        return start_git(
            self._git_folder, self._workspace, *arguments, output=output, GIT_WORK_TREE=str(self.top)
        )

    def close(self) -> None:
        if reader := self._reader:
            self._reader = None
            with suppress(OSError), reader:
                reader.kill()

    def _identify(self) -> object:
        """A folder that is made again can get the same inode, but git writes `description` only once."""
        with suppress(OSError):
            return os.stat(self._shared_folder / "description").st_ctime_ns
        return os.path.isdir(self._shared_folder)

    def _read_index(self, folders: Container[str], max_size: int) -> Iterator[Batch]:
        """See gitformat-index(5). No git command gives the times in a form that is meant to be parsed.

        This loop is most of a large repository's cost.
        """
        with (self._git_folder / "index").open("rb") as file:
            data, written = file.read(), os.fstat(file.fileno()).st_mtime_ns
        signature, version, count = struct.unpack_from(">4sII", data)
        if signature != b"DIRC" or version not in (2, 3, 4):
            return
        is_sha256 = re.search(
            r"(?i)objectformat\s*=\s*sha256", read_small_text(self._shared_folder / "config")
        )
        entry, encoding = struct.Struct(f">4I20xI{32 if is_sha256 else 20}sH"), sys.getfilesystemencoding()
        path, offset, top = b"", 12, os.path.join(self.top, "")
        batch, is_wanted = Batch(""), False
        for _ in range(count):
            changed, changed_ns, modified, modified_ns, size, blob, flags = entry.unpack_from(data, offset)
            start = offset + entry.size + (2 if flags & _EXTENDED else 0)
            if version == 4:  # It says how much to cut off the path before, and what to add.
                cut = data[start] & 0x7F
                while data[start] & 0x80:
                    start += 1
                    cut = (cut + 1) << 7 | data[start] & 0x7F
                offset = data.index(0, start + 1) + 1
                path = path[: len(path) - cut] + data[start + 1 : offset - 1]
            else:
                path = data[start : (end := data.index(0, start))]
                offset += (end - offset + 8) & ~7
            location = top + path.decode(encoding, "surrogateescape")
            folder, _, name = location.rpartition("/")
            if folder != batch.folder or len(batch.clean) == _MAX_BATCH:
                yield batch  # Even an empty one, so that the caller can give up.
                batch, is_wanted = Batch(folder), folder in folders
            if not is_wanted:
                continue
            try:
                now = os.lstat(location)
            except OSError:
                continue
            # A file that is as new as the index may have changed again within the clock's tick.
            if (
                now.st_ctime_ns == changed * 10**9 + changed_ns < written
                and now.st_mtime_ns == modified * 10**9 + modified_ns
                and now.st_size == size <= max_size
                and not flags & _NOT_VOUCHED_FOR
            ):
                batch.clean[name] = Entry(
                    now.st_mode, now.st_uid, now.st_gid, size, now.st_ino, stamp_of(now), blob
                )
                if now.st_nlink > 1:
                    batch.linked.append(name)
            else:
                batch.others.append(name)
        yield batch


class BlobCheck:
    """Finds the files whose blob is missing, or may not be the bytes that git read. Git works meanwhile.

    Converting line ends always changes the size. A filter need not, so any file that has one counts.
    """

    def __init__(self, repository: Repository, scratch: Path) -> None:
        self._repository = repository
        self._batches: list[tuple[str, str, bytes]] = []  # The folder, names, and sizes as git prints them.
        self._samples: list[bytes] = []
        with ExitStack() as self._cleanup:
            self._sizes = self._start(scratch, "cat-file", "--buffer", "--batch-check=%(objectsize)")
            self._filtered = self._start(scratch, "ls-files", "-z", "--", *_CONVERTED)
            self._cleanup = self._cleanup.pop_all()

    def add(self, batch: Batch) -> None:
        entries = batch.clean.values()
        ids, first = b"".join([entry.blob for entry in entries]), next(iter(entries))
        questions = self._sizes[0].stdin
        assert questions
        with suppress(BrokenPipeError):  # Then the answers are missing.
            questions.write(hexlify(ids, "\n", len(first.blob)) + b"\n")
        sizes = b"%d\n" * len(entries) % tuple([entry.size for entry in entries])
        self._batches.append((batch.folder, "/".join(batch.clean), sizes))
        if first.size < 1 << 20:
            self._samples.append(first.blob)

    def failures(self, check: Callable[[], None]) -> Iterator[str]:
        """Absolute paths, some of which may not have been added. `check` can raise to end the work."""
        # Git keeps a pack open once it has read from it, so even `rm -rf .git` does not take those blobs.
        for blob in self._samples[:: len(self._samples) // _SAMPLED_BLOBS + 1]:
            self._repository.read_blob(blob)
        for process, output in (self._sizes, self._filtered):
            while process.returncode is None:
                check()
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=_POLL_SECONDS)
            output.seek(0)
        has_failed = self._filtered[0].returncode
        for folder, names, sizes in self._batches:
            check()
            answers = [] if has_failed else list(islice(self._sizes[1], sizes.count(b"\n")))
            if b"".join(answers) != sizes:
                for name, size, answer in zip_longest(names.split("/"), sizes.splitlines(True), answers):
                    if size != answer:
                        yield f"{folder}/{name}"
        for name in filter(None, os.fsdecode(self._filtered[1].read()).split("\0")):
            yield os.path.join(self._repository.top, name)

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._cleanup.close()

    def _start(self, scratch: Path, *arguments: str) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        """It prints to a file, which unlike a pipe never makes it wait."""
        output = self._cleanup.enter_context(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
        process = self._cleanup.enter_context(self._repository.start_git(*arguments, output=output))
        self._cleanup.callback(process.kill)
        return process, output
