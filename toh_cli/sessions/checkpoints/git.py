"""The user's repository: the files that it holds byte for byte, which need no copy, and how HEAD moves.

Nothing in it is changed, and none of its hooks, filters or remotes is run.
"""

import glob
import os
import re
import struct
import subprocess
import sys
from binascii import hexlify
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, suppress
from itertools import islice, zip_longest
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from toh_cli.core.git import git_environment, git_folders, query_git
from toh_cli.core.paths import stamp_of
from toh_cli.core.storage import read_small_text
from toh_cli.core.text import one_line
from toh_cli.sessions.checkpoints.scratch import Entry

MAX_FILE_BYTES = 10 << 20
_MAX_REFLOG_BYTES = 1 << 20
_ASSUME_UNCHANGED, _EXTENDED, _STAGE = 0x8000, 0x4000, 0x3000
_NOT_VOUCHED_FOR = _ASSUME_UNCHANGED | _EXTENDED | _STAGE
_MAX_BATCH = 1000
_MAX_DESCRIPTORS = 100  # Two for each pack, and git joins its packs once there are 50.
_POLL_SECONDS = 0.01
_CONVERTED = (".", ":(exclude,attr:!filter !ident !working-tree-encoding)")
_USES_SHA256 = r"(?i)objectformat\s*=\s*sha256"
_SHA256_CONFIG = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"

# By name: the seconds and nanoseconds of the ctime and of the mtime, the size, the blob's id, and flags.
IndexEntries = dict[str, tuple[int, int, int, int, int, bytes, int]]


class Reflog:
    """Git's record of where HEAD has been, to which it only adds."""

    def __init__(self, root: Path) -> None:
        self._file = str(git_folders(root)[0] / "logs/HEAD")

    def size(self) -> int:
        with suppress(OSError):
            return os.path.getsize(self._file)
        return 0

    def since(self, size: int) -> bytes:
        if (added := min(self.size() - size, _MAX_REFLOG_BYTES)) > 0:
            with suppress(OSError), open(os.open(self._file, os.O_NONBLOCK), "rb") as file:
                return os.pread(file.fileno(), added, size)
        return b""


def describe_moves(reflog: bytes) -> str:
    """What these lines of a reflog come to. Empty if HEAD is back where it was, as after `git stash`."""
    text = reflog.decode(errors="replace")
    if not (moves := re.findall(r"(?m)^([0-9a-f]{40,}) ([0-9a-f]{40,}) [^\t\n]*\t?([^:\n]*)", text)):
        return ""
    first, last = moves[0][0], moves[-1][1]
    switches = re.findall(r"\tcheckout: moving from (\S+) to (\S+)", text)
    branch = switches[0][0] if switches and switches[0][0] not in (switches[-1][1], first) else ""
    if first == last and not branch:
        return ""
    if not int(first, 16):  # There was no commit yet.
        return "new commits"
    if {action for old, new, action in moves if old != new} == {"commit"} and not branch:
        return f"new commits after {first[:7]}"
    return f"HEAD was {one_line(branch, 60)} at {first[:7]}" if branch else f"HEAD was at {first[:7]}"


def may_delete_references(command: str) -> bool:
    return bool(re.search(r"(?s)\bgit\b.*\b(branch|tag|stash|update-ref)\b", command))


def references(root: Path) -> dict[str, str]:
    """The branches, tags and stashes, each with the words that say what it was."""
    form = "--format=%(refname) %(refname:lstrip=2) was at %(objectname:short=7)"
    named = query_git(root, root, "for-each-ref", form, "refs/heads", "refs/tags")
    stashes = query_git(root, root, "rev-list", "--walk-reflogs", "refs/stash", "--").decode().split()
    found = dict(line.split(" ", 1) for line in named.decode(errors="replace").split("\n")[:-1])
    return found | {id: f"a stash was at {id[:7]}" for id in stashes}


def _start_git(
    git_folder: Path, work_tree: Path, root: Path, *arguments: str, **options: Any
) -> subprocess.Popen[bytes]:
    """`root` is the workspace, and `options` are for `Popen`."""
    places = {"GIT_DIR": str(git_folder), "GIT_WORK_TREE": str(work_tree)}
    home = {name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME") if name in os.environ}
    return subprocess.Popen(
        ["git", "--no-replace-objects", *arguments],
        cwd=work_tree,
        env=git_environment(root, home) | places,
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl+C must not cut short the checkpoint that ends the turn.
        **options,
    )


class Blobs:
    """A git folder of toh's own, in which the repositories' blobs outlive `rm -rf .git` and `git gc`.

    It has hard links to their loose objects. Their packs are held open instead, since a link cannot
    lead to another file system, and an overlay would copy the whole pack for it.
    """

    def __init__(self, folder: Path, root: Path) -> None:
        self._folder = folder
        self._root = root
        self.packs: dict[str, int] = {}  # Their descriptors, by the link through which git reads each.
        # macOS allows a process only 256, and one process can run several agents.
        self._max_descriptors = min(_MAX_DESCRIPTORS, os.sysconf("SC_OPEN_MAX") // 8)
        self._reader: subprocess.Popen[bytes] | None = None

    @property
    def has_deleted_packs(self) -> bool:
        """If so, they still take room on the disk."""
        return any(os.fstat(each).st_nlink == 0 for each in self.packs.values())

    def borrow(self, objects: Path, is_sha256: bool) -> None:
        config = _SHA256_CONFIG if is_sha256 else ""
        if not self._folder.exists():
            for name in ("refs", "objects/info", "objects/pack"):
                (self._folder / name).mkdir(parents=True)
            (self._folder / "HEAD").write_text("ref: refs/heads/main\n")
            (self._folder / "config").write_text(config)
        if config != (self._folder / "config").read_text():
            raise OSError("One git folder cannot hold two kinds of id.")
        # A shared clone's way to its source would be deleted with it.
        sources = re.findall(r"(?m)^[^#\n].*", read_small_text(objects / "info/alternates"))
        with (self._folder / "objects/info/alternates").open("ab") as alternates:
            alternates.writelines(bytes(each) + b"\n" for each in (objects, *map(objects.joinpath, sources)))
        packs = glob.glob("pack/*.pack", root_dir=objects)
        for name in sorted(packs, key=lambda name: os.path.getsize(objects / name), reverse=True):
            self._hold(objects, name)
            self._hold(objects, f"{name.removesuffix('.pack')}.idx")

    def link(self, objects: Path, file: str) -> bool:
        """False if the file is not safe from deletion."""
        link = f"{self._folder}/objects/{file}"
        with suppress(OSError):
            if not os.path.isdir(os.path.dirname(link)):
                os.mkdir(os.path.dirname(link))
            os.link(f"{objects}/{file}", link)
        return os.path.exists(link)

    def read(self, blob: bytes) -> bytes | None:
        with suppress(OSError, IndexError, ValueError):
            reader = self._reader = self._reader or self._start_reader()
            assert reader.stdin and reader.stdout  # noqa: PT018
            reader.stdin.write(hexlify(blob) + b"\n")
            reader.stdin.flush()
            if (size := reader.stdout.readline().split()[-1]) == b"missing":
                return None
            if len(content := reader.stdout.read(int(size) + 1)) > int(size):
                return content[:-1]
        self._stop_reader()
        return None

    def close(self) -> None:
        self._stop_reader()
        while self.packs:
            os.close(self.packs.popitem()[1])

    def _hold(self, objects: Path, file: str) -> None:
        if len(self.packs) >= self._max_descriptors:
            self.link(objects, file)
        elif (link := f"{self._folder}/objects/{file}") not in self.packs:  # Worktrees share theirs.
            with suppress(FileNotFoundError):
                self.packs[link] = os.open(objects / file, os.O_RDONLY | os.O_NONBLOCK)
                os.symlink(f"/dev/fd/{self.packs[link]}", link)

    def _start_reader(self) -> subprocess.Popen[bytes]:
        for descriptor in self.packs.values():  # On macOS, /dev/fd shares the offset with an earlier reader.
            os.lseek(descriptor, 0, os.SEEK_SET)
        options = {"stdout": subprocess.PIPE, "pass_fds": [*self.packs.values()]}
        return _start_git(self._folder, self._folder, self._root, "cat-file", "--batch", **options)

    def _stop_reader(self) -> None:
        if reader := self._reader:
            self._reader = None
            with suppress(OSError), reader:
                reader.kill()


class Repository:
    """The tracked files in some `folders`, as far as the index can be read. Paths are absolute.

    `check` is called often, and can raise to end the work.
    """

    def __init__(self, top: Path, root: Path, folders: Container[str], check: Callable[[], None]) -> None:
        self.unclean: list[str] = []  # After `survey`: those whose blob is missing, or may be other bytes.
        self.linked: list[str] = []  # And the clean ones that have a second name.
        self._top, self._root, self._folders, self._check = top, root, folders, check
        self._git_folder, shared = git_folders(top)
        self._objects = shared / "objects"
        self._is_sha256 = bool(re.search(_USES_SHA256, read_small_text(shared / "config")))
        self._index, self._written = b"", 0
        with suppress(OSError), open(os.open(self._git_folder / "index", os.O_NONBLOCK), "rb") as file:
            self._index, self._written = file.read() or b"", os.fstat(file.fileno()).st_mtime_ns

    def files(self) -> Iterator[tuple[str, int]]:
        """Each with its size."""
        for folder, batch in self._read():
            yield from ((f"{folder}/{name}", size) for name, (*_, size, _blob, _flags) in batch.items())

    def survey(self, blobs: Blobs, scratch: Path, accept: Callable[[str, dict[str, Entry]], None]) -> None:
        """Give `accept` each folder's files that are as git last read them. Some then prove `unclean`.

        Git looks for those meanwhile. Converting line ends always changes a file's size. A filter need
        not, so any file that has one counts. Without git, this raises OSError.
        """
        blobs.borrow(self._objects, self._is_sha256)
        loose = {name.replace("/", ""): name for name in glob.iglob("??/*", root_dir=self._objects)}
        asked = []  # For each batch: its folder, its names, and its sizes as git prints them.
        with ExitStack() as stack:
            sizer, sizes = self._start(stack, scratch, "cat-file", "--buffer", "--batch-check=%(objectsize)")
            lister, filtered = self._start(stack, scratch, "ls-files", "-z", "--", *_CONVERTED)
            assert sizer.stdin
            for folder, batch in self._read():
                if not (clean := self._clean_ones(folder, batch)):
                    continue
                accept(folder, clean)
                ids, numbers = [each.blob for each in clean.values()], [each.size for each in clean.values()]
                sizer.stdin.write(hexlify(b"".join(ids), "\n", len(ids[0])) + b"\n")
                asked.append((folder, "/".join(clean), b"%d\n" * len(numbers) % tuple(numbers)))
                for name, each in clean.items() if loose else ():
                    if (file := loose.get(each.blob.hex())) and not blobs.link(self._objects, file):
                        self.unclean.append(f"{folder}/{name}")
            self._wait(sizer, sizes)
            self._wait(lister, filtered)
            for folder, names, expected in asked:
                answers = list(islice(sizes, expected.count(b"\n")))
                if b"".join(answers) != expected:
                    rows = zip_longest(names.split("/"), expected.splitlines(keepends=True), answers)
                    self.unclean += (f"{folder}/{name}" for name, size, answer in rows if size != answer)
            paths = (os.path.join(self._top, name) for name in os.fsdecode(filtered.read()).split("\0")[:-1])
            self.unclean += (path for path in paths if path.rpartition("/")[0] in self._folders)

    def _start(
        self, stack: ExitStack, scratch: Path, *arguments: str
    ) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        """It prints to a file, which unlike a pipe never makes it wait."""
        output = stack.enter_context(TemporaryFile(dir=scratch))  # noqa: SIM115
        process = _start_git(self._git_folder, self._top, self._root, *arguments, stdout=output)
        stack.callback(process.communicate)
        stack.callback(process.kill)
        return process, output

    def _wait(self, process: subprocess.Popen[bytes], output: IO[bytes]) -> None:
        while process.returncode is None:
            self._check()
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_POLL_SECONDS)
        if process.returncode:
            raise OSError(f"git failed with status {process.returncode}")
        output.seek(0)

    def _clean_ones(self, folder: str, batch: IndexEntries) -> dict[str, Entry]:
        """This loop is most of a large repository's cost."""
        clean: dict[str, Entry] = {}
        try:
            descriptor = os.open(f"{folder}/", os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            return clean
        for name, (changed, changed_ns, modified, modified_ns, size, blob, flags) in batch.items():
            try:
                now = os.lstat(name, dir_fd=descriptor)
            except OSError:
                continue
            # A file that is as new as the index may have changed again within the clock's tick.
            if (
                now.st_ctime_ns == changed * 10**9 + changed_ns < self._written
                and now.st_mtime_ns == modified * 10**9 + modified_ns
                and now.st_size == size <= MAX_FILE_BYTES
                and not flags & _NOT_VOUCHED_FOR
            ):
                clean[name] = Entry(
                    now.st_mode, now.st_uid, now.st_gid, size, now.st_ino, stamp_of(now), blob
                )
                if now.st_nlink > 1:
                    self.linked.append(f"{folder}/{name}")
            else:
                self.unclean.append(f"{folder}/{name}")
        os.close(descriptor)
        return clean

    def _read(self) -> Iterator[tuple[str, IndexEntries]]:
        """Some of one folder's files at a time."""
        with suppress(ValueError, IndexError, struct.error):
            for folder, batch in _parse_index(self._index, 32 if self._is_sha256 else 20):
                self._check()
                if (folder := os.path.join(self._top, folder).rstrip("/")) in self._folders:
                    yield folder, batch


def _parse_index(data: bytes, id_size: int) -> Iterator[tuple[str, IndexEntries]]:
    """See gitformat-index(5). No git command gives the times in a form that is meant to be parsed."""
    signature, version, count = struct.unpack_from(">4sII", data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        return
    layout, encoding = struct.Struct(f">4I20xI{id_size}sH"), sys.getfilesystemencoding()
    path, offset, current, batch = b"", 12, "", IndexEntries()
    for _ in range(count):
        entry = layout.unpack_from(data, offset)
        start = offset + layout.size + (2 if entry[6] & _EXTENDED else 0)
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
        folder, _, name = path.decode(encoding, "surrogateescape").rpartition("/")
        if folder != current or len(batch) == _MAX_BATCH:
            yield current, batch
            current, batch = folder, {}
        batch[name] = entry
    yield current, batch
