"""Turns whose calls are shell commands, run by the test under a real recorder."""

import os
import stat
import subprocess
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from toh_cli.core.file_tree import FileTree
from toh_cli.sessions.checkpoints import Header, history, undo
from toh_cli.sessions.checkpoints.recorder import Recorder, TurnRecorder

COMMIT = "git -c user.name=t -c user.email=t@example.com commit -qm message"


def sh(command):
    subprocess.run(["bash", "-ec", command], check=True, capture_output=True)


def contents(root):
    """Every file, link and folder under `root`, with its mode and bytes."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in folders + files):
            mode = path.lstat().st_mode
            held = os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and path.read_bytes()
            found[str(path.relative_to(root))] = (oct(mode), held)
    return found


def stored_content(home):
    """Every file's content that the checkpoints hold."""
    from toh_cli.sessions.checkpoints import Contents, read_checkpoints

    held = Contents(each for store in home.glob("checkpoints/v2/*") for each in read_checkpoints(store))
    return set(map(held.get, held._sources))


class Turns:
    """One toh, in the current folder. Turn ids count from "1"."""

    def __init__(self, watch=True):
        self.notices, self.changes = [], ()
        self._watch, self._ids = watch, count(1)
        self._recorder = self._tree = self._record = None

    @contextmanager
    def turn(self, session="session", prompt="prompt"):
        if not self._recorder:
            self._recorder = Recorder(Path.cwd(), lambda path: path.name == ".env")
            self._tree = FileTree(Path.cwd(), watch=self._watch)
        self._record = TurnRecorder(
            self._recorder, Header("turn", session, str(next(self._ids)), prompt), [self._tree]
        )
        yield
        checkpoint = self._record.finish()
        self.changes = history.describe([checkpoint]) if checkpoint else ()
        self.notices += filter(None, [checkpoint and history.uncovered_notice(checkpoint)])

    @contextmanager
    def call(self, command="", file=None, jobs=(), is_job=False):
        key = object()
        files = [Path(file).absolute()] if file else []
        self._record.begin(key, command, "" if file else command, files, jobs)
        yield
        self._record.end(key, [*jobs, command] if is_job else jobs)

    def bash(self, command, **options):
        with self.call(command, **options):
            sh(command)

    def run(self, *commands, session="session"):
        """The paths that the turn changed."""
        with self.turn(session, commands[0]):
            for command in commands:
                self.bash(command)
        return self.changed

    @property
    def changed(self):
        return [change.path for change in self.changes]

    def undo(self, on_conflict="refuse", skip=()):
        plan = undo.plan_undo(Path.cwd(), force=on_conflict == "overwrite")
        return undo.apply(plan, on_conflict, skip).effects

    def redo(self, on_conflict="refuse"):
        return undo.apply(undo.plan_redo(Path.cwd()), on_conflict).effects

    def restore(self, id, *paths):
        return undo.apply(undo.plan_restore(Path.cwd(), id, paths)).effects

    def close(self):
        if self._recorder:
            self._recorder.discard()
            self._tree.close()
            self._recorder = None
