"""What checkpoints cost, beside `git status`."""

import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

from figures import Row

from toh_cli.core.file_tree import FileTree
from toh_cli.sessions.checkpoints import Header
from toh_cli.sessions.checkpoints.history import describe
from toh_cli.sessions.checkpoints.recorder import Recorder, TurnRecorder
from toh_cli.tools.permissions.paths import PathPolicy

RUNS = 9


class Timings:
    def __init__(self) -> None:
        self._samples: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._samples[name].append(time.perf_counter() - start)

    def rows(self) -> list[Row]:
        return [Row(name, 1000 * statistics.median(samples), "ms") for name, samples in self._samples.items()]


def measure(files: int = 50_000) -> list[Row]:
    timings = Timings()
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, TOH_HOME=f"{scratch}/toh"):
        for count in (5, files):
            root = _repository(Path(scratch, str(count)).resolve(), count)
            for _ in range(RUNS):
                _turn(root, timings, f"{count:,} files")
        for _ in range(RUNS):
            with timings.of(f"{files:,} files: git status"):
                _git(root, "status", "--porcelain")
    *_, command, end, status = rows = timings.rows()
    ratio = (command.value + end.value) / status.value
    return [*rows, Row("A command and the end of its turn", ratio, "times `git status`", 1)]


def _turn(root: Path, timings: Timings, label: str) -> None:
    """A new toh. The user changes one file while the model thinks, and its command changes another."""
    recorder = Recorder(root, PathPolicy(root).is_secret)
    with closing(FileTree(root)) as tree:
        turn = TurnRecorder(recorder, Header("turn"), [tree])
        with timings.of(f"{label}: first look, while the model thinks"):
            turn.prepare().complete()
        (root / "0/0.py").write_text(os.urandom(8).hex())
        with timings.of(f"{label}: before and after a command"):
            turn.begin("call", "bash", "make", (), ())
            (root / "0/1.py").write_text(os.urandom(8).hex())
            turn.end("call")
        with timings.of(f"{label}: end of the turn, with the diff"):
            checkpoint = turn.finish()
            changes = describe([checkpoint] if checkpoint else [])
        recorder.discard()
    assert [change.path for change in changes] == ["0/1.py"]


def _repository(root: Path, files: int) -> Path:
    for n in range(files):
        path = root / f"{n // 20}/{n}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"value = {n}\n" * 50)
    _git(root, "init")
    _git(root, "add", ".")
    _git(root, "-c", "user.name=toh", "-c", "user.email=toh@example.com", "-c", "gc.auto=0", "commit", "-m.")
    _git(root, "gc")
    return root


def _git(root: Path, *arguments: str) -> None:
    environment = {"PATH": os.environ["PATH"]}
    subprocess.run(["git", *arguments], cwd=root, env=environment, check=True, capture_output=True)
