"""The folder of a turn's attempts, and applying one attempt to the workspace. All of this blocks.

What is applied is first written to a journal in that folder. From there it is taken back if the check fails
on it, or by the next toh if a kill has left it half written.
"""

import os
import shutil
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from toh_cli.agent.attempts.attempt import STOP_SECONDS, Job
from toh_cli.agent.check import drop_bytecode
from toh_cli.core.errors import TohError
from toh_cli.core.file_tree import is_bulky
from toh_cli.core.messages import CHECK_CALL
from toh_cli.core.paths import attempts_dir, relocated
from toh_cli.core.storage import acquire_lock
from toh_cli.sessions import checkpoints
from toh_cli.sessions.checkpoints import (
    Change,
    Checkpoint,
    CheckpointWriter,
    Contents,
    Finished,
    Header,
    delete_checkpoint,
    folders_above,
    new_name,
    read_checkpoint,
    read_checkpoints,
    shown,
)
from toh_cli.sessions.checkpoints.revert import Reversion

_RACED = "it was saved before the attempt's command changed it"
_VERSION = ".v2"  # Ends a folder's name, so that toh never cleans up a journal of another format.


class AttemptWork:
    """An attempt's changes, with their paths mapped to the workspace at `root`."""

    def __init__(self, root: Path, job: Job, raced: Collection[bytes]) -> None:
        self.root = root
        # The checkpoint of the attempt's only turn, unless that changed nothing.
        self.sources = [*filter(None, map(read_checkpoint, job.checkpoints.glob("*/*/*.log")))][:1]
        self._raced = raced
        self._began = time.time_ns()
        moves = [(copy.folder, copy.original) for copy in job.copies]

        def moved(path: bytes) -> bytes:
            return os.fsencode(relocated(os.fsdecode(path), moves))

        self._steps = {moved(path): steps for each in self.sources for path, steps in each.steps().items()}
        calls = [call for each in self.sources for call in each.calls if call.label != CHECK_CALL]
        # What only its check wrote is left to the check in the workspace, which writes it again.
        self._output = self._steps.keys() - {moved(change.path) for call in calls for change in call.changes}
        folders = {folder for path in self._steps for folder in folders_above(path)}
        bulky = {folder for folder in folders if is_bulky(root / os.fsdecode(folder))}
        # Dependencies, and what was too large to save.
        self.left_out = {path for path in self._steps if not bulky.isdisjoint(folders_above(path))}
        self.left_out.update(moved(each.path) for source in self.sources for each in source.uncovered())
        for call in calls:  # A deletion may be half of a rename whose new file is left out.
            if any(each.is_file and each.effect == "made" for each in call.uncovered):
                self.left_out.update(moved(each.path) for each in call.changes if not each.after)

    def backwards(self) -> Iterator[list[Change]]:
        """Each path's steps with `before` and `after` swapped, so that reverting them applies them."""
        for path, steps in self._steps.items():
            if path not in self.left_out and path not in self._output:
                swapped = [Change(path, c.after, c.before, is_ignored=c.is_ignored) for c in steps]
                if path in self._raced:  # Its earlier version may not be the one that the attempt built on.
                    swapped[0] = replace(swapped[0], conflict=_RACED)
                yield swapped[::-1]

    def remove_check_output(self, turn: Checkpoint) -> None:
        """Revert what a failed check wrote in the workspace.

        This is limited to what the attempt's own check also wrote, since the user may have saved the rest.
        """
        calls = [call for call in turn.calls if call.label == CHECK_CALL and call.time > self._began]
        reversion = Reversion(self.root, Contents([turn]))
        reversion.revert(
            steps
            for path, steps in replace(turn, calls=calls).steps().items()
            if not self._output.isdisjoint((path, *folders_above(path)))
        )
        if reversion.changes:
            header = replace(turn.header, action="restore", prompt="a failed check's output, removed")
            with closing(CheckpointWriter(checkpoints.store_of(self.root), new_name(), header)) as writer:
                reversion.save(writer)
                reversion.write()


class AttemptsFolder:
    """Holds the copies and the journal. It is locked while toh runs, and hidden from tools and commands."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.made = time.time()
        self._outputs: list[Path] = []  # The ignored files that were last applied.
        self._lock = os.open(path, os.O_RDONLY)
        if not acquire_lock(self._lock, 0):
            os.close(self._lock)
            raise BlockingIOError

    @classmethod
    def create(cls) -> "AttemptsFolder":
        """Lock the folder under a hidden name first, or another toh could remove it as abandoned."""
        name = os.urandom(6).hex() + _VERSION
        (hidden := Path(os.path.realpath(attempts_dir()), f".{name}")).mkdir(0o700, parents=True)
        folder = cls(hidden)
        folder.path = hidden.rename(hidden.with_name(name))
        return folder

    @property
    def log(self) -> Path:
        """What the attempts' processes print."""
        return self.path / "stderr"

    def apply(self, work: AttemptWork) -> dict[str, str]:
        """Make an attempt's changes, merged with the user's. Returns the paths in conflict."""
        reversion = Reversion(work.root, Contents(work.sources))
        reversion.revert(work.backwards())
        conflicts = {shown(path): each.why for path, each in reversion.obstacles.items() if each.is_conflict}
        if conflicts:
            return conflicts
        header = Header("turn", prompt=shown(bytes(work.root)))
        with closing(CheckpointWriter(self.path, new_name(), header)) as journal:
            reversion.save(journal, prefix=bytes(work.root))
            if not (failures := reversion.write()):
                journal.add(Finished())
        self._outputs = [work.root / os.fsdecode(s.path) for s in reversion.steps.values() if s.is_ignored]
        return {shown(path): why for path, why in failures.items()}

    def backdate_outputs(self) -> None:
        """Give the applied ignored files this folder's date, or a build would skip the user's later saves.

        Call it after the checkpoint is recorded: undo takes a new file with an old date for one moved in.
        """
        for path in self._outputs:
            with suppress(OSError):
                os.utime(path, (self.made,) * 2, follow_symlinks=False)

    def keep(self) -> None:
        """Delete the journal, so that the applied changes can no longer be taken back."""
        for journal in self.path.glob("*.log"):
            delete_checkpoint(journal)

    def take_back(self) -> list[str]:
        """Revert the journal. Returns the paths left as they are, as when the user changed the same lines."""
        left: list[str] = []
        for journal in read_checkpoints(self.path):
            for folder in {Path(os.fsdecode(path)).parent for path in journal.steps()}:
                for temp in folder.glob(f".toh-{'?' * 12}.tmp"):  # Left by a write that a kill cut short.
                    temp.unlink(missing_ok=True)
            reversion = Reversion(Path("/"), Contents([journal]))
            reversion.revert(journal.steps().values())
            left += map(shown, (*reversion.obstacles, *reversion.write()))
            drop_bytecode(Path("/"), journal)
        self.keep()
        return left

    def remove(self) -> None:
        try:
            self.take_back()
            for parent, names, _ in os.walk(self.path):  # Projects and overlays can have unwritable folders.
                for folder in (f"{parent}/{name}" for name in names):
                    if not (os.path.islink(folder) or os.access(folder, os.R_OK | os.W_OK | os.X_OK)):
                        os.chmod(folder, 0o700)
            shutil.rmtree(self.path, ignore_errors=True)
        finally:
            os.close(self._lock)


def remove_abandoned() -> Iterator[str]:
    """Remove the attempt folders of killed toh processes. Yields notices for the user."""
    # Skipped inside an attempt's process, which would revert the changes only in its copy.
    for path in () if checkpoints.private_stores else attempts_dir().glob(f"[!.]*{_VERSION}"):
        with suppress(OSError, TohError):  # It is in use, or another toh was faster.
            folder = AttemptsFolder(path)
            with suppress(FileNotFoundError), folder.log.open("rb") as log:
                acquire_lock(log.fileno(), STOP_SECONDS)  # Wait for attempts that could still write here.
            for journal in read_checkpoints(path):
                fate = "It is taken back"
                if journal.finished:  # The user may have built on it since.
                    fate = "Its last check did not end, and undo covers it"
                    folder.keep()
                yield f"toh was killed while it applied an attempt in {journal.header.prompt}. {fate}."
            folder.remove()


def saved_since(moment: float, files: Iterable[str]) -> Iterator[str]:
    for file in files:
        with suppress(OSError):
            if (status := os.lstat(file)).st_ctime > moment and not stat.S_ISDIR(status.st_mode):
                yield file
