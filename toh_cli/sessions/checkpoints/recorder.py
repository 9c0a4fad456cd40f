"""Follows a turn's calls. What changes while one runs is that call's, and the rest is someone else's."""

import os
import stat
import threading
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import closing, suppress
from math import inf
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from toh_cli.core.diffs import is_binary
from toh_cli.core.file_tree import FileTree
from toh_cli.core.paths import identity_of
from toh_cli.sessions.checkpoints import (
    Call,
    Change,
    Checkpoint,
    CheckpointWriter,
    Header,
    Uncovered,
    UncoveredEffect,
    Version,
    delete_checkpoint,
    digest_of,
    new_name,
    provenance,
    prune,
    read_checkpoint,
    same,
    store_of,
)
from toh_cli.sessions.checkpoints import baseline as reasons
from toh_cli.sessions.checkpoints.baseline import Baseline, Difference
from toh_cli.sessions.checkpoints.provenance import JobWrites, status_of
from toh_cli.sessions.checkpoints.scratch import Activity, Entry, RunningCall, Scratch, busy_tohs, claim

MAX_TURN_BYTES = 512 << 20  # Past this, a turn saves only small files.
_SMALL_FILE_BYTES = 64 << 10
_SAVING_SECONDS = 0.3  # After an interrupt, for saving the new files that were copied in time.
# What a build writes anew each time, if git ignores it. To replace it is no loss.
_BUILD_OUTPUT = frozenset(
    (
        *("build", "_build", "dist", "out", "target", "bin", "obj", "coverage", "htmlcov", "site", "logs"),
        *(".next", ".nuxt", ".svelte-kit", ".turbo", ".gradle", ".cache", ".parcel-cache", ".hypothesis"),
        *("*.o", "*.obj", "*.d", "*.class", "*.pyc", "*.map", "*.log"),
    )
)

OUTSIDE = "outside the workspace"
_TOO_MANY = "too many files to follow"
_NOT_IN_GIT = "its earlier content is gone"
_SHARED = "another toh changed it too"
_OVERLAPPED = "another toh's command ran at the same time"

KILLED = "toh was killed during the turn, so this may be your work"
_HURRIED_SECONDS = 0.5


class OpenCall(Struct, eq=False):
    call: RunningCall
    file: str = ""
    named: set[str] = set()  # Paths to cover even where nothing is watched.
    outside: dict[str, os.stat_result | None] = {}  # What it names outside the workspace, as it was before.

    def may_change(self, difference: Difference) -> bool:
        is_new_parent = difference.path in self.named and not difference.before
        return not self.file or difference.path == self.file or is_new_parent


class TurnRecord(Struct, eq=False):
    header: Header
    trees: Sequence[FileTree]  # Of the outermost folders that belong to the workspace.
    name: str = field(default_factory=new_name)
    writer: CheckpointWriter | None = None
    calls: dict[Hashable, OpenCall] = {}
    spans: list[provenance.Span] = []


class CallReport:
    """Turns what differs into a call's changes, saving the content that those need."""

    def __init__(self, root: Path, turn: TurnRecord, opened: OpenCall, baseline: Baseline) -> None:
        self._root = root
        self._prefix = os.path.join(root, "")
        self._turn = turn
        self._opened = opened
        self._baseline = baseline
        self._changes: list[Change] = []
        self._uncovered: dict[bytes, Uncovered] = {}

    def add_differences(
        self,
        differences: list[Difference],
        others: list[Activity],
        claims: dict[bytes, list[Change]],
        jobs: JobWrites,
    ) -> None:
        moved_in, is_command = self._moved_in(differences), not self._opened.file
        for difference in sorted(differences, key=lambda each: _size_of(each.before) + _size_of(each.after)):
            path, before, after = difference
            theirs = claims.get(os.fsencode(path), [])
            if (doubt := self._doubt_from(others, path)) is None:
                continue
            if is_command:
                doubt = doubt or jobs.doubt(difference, self._opened.call.command)
            reason = self._why_uncovered(difference)
            old = self._content(path, before) if not reason else b""
            if old is None:
                reason, old = _NOT_IN_GIT, b""
            if reason:
                if not theirs:
                    self._add_uncovered(difference, reason)
                continue
            new = None if after and after.reason else self._content(path, after)
            change = Change(self._name(path), _version(before, old), _version(after, new))
            if same(change.before, change.after) or _is_explained(change, theirs):
                continue
            if after and after.reason:  # Its earlier content is worth having all the same.
                doubt = after.reason
                self._add_uncovered(Difference(path, None, after), after.reason)
            is_secret = not change.is_folder and self._baseline.is_secret(Path(path))
            for version, content in ((change.before, old), (change.after, new)):
                # To change a secret file's mode is no reason to store its content.
                if version and version.digest and content is not None and not (is_secret and old == new):
                    self._writer().save(version.digest, content)
            is_output = path in jobs.outputs or any(each.group for each in (before, after) if each)
            self._changes.append(
                replace(
                    change,
                    conflict=_SHARED if theirs else "",
                    keep=provenance.MOVED_IN if path in moved_in else doubt,
                    is_ignored=is_command and is_output,
                    is_secret=is_secret,
                    is_binary=is_binary(old) or is_binary(new or b""),
                )
            )

    def add_lost_arrivals(self, paths: Collection[str]) -> None:
        for path in paths if not self._opened.file else ():
            self._leave(path, provenance.MOVED_IN, "lost")

    def add_outside(self, differences: list[Difference]) -> None:
        """What the call is known to have done where nothing is watched."""
        opened, call = self._opened, self._opened.call
        if opened.file:
            for name, before in opened.outside.items():
                self._leave(name, OUTSIDE, "lost" if before else "made", is_file=True)
            return
        arrived = {each.after.inode for each in differences if each.after}
        for path, before in opened.outside.items():
            if before and not status_of(path) and before.st_ino not in arrived:
                self._leave(path, OUTSIDE, "lost")
        for path in provenance.named_paths(call.command, self._root):
            before = opened.outside.get(path)
            is_known = self._baseline.covers(path) or provenance.is_temporary(path, self._root)
            if not is_known and provenance.has_written(call.command, call.started, path, before):
                self._leave(path, OUTSIDE, "lost" if before else "made")
        for prefix, tree in self._baseline.trees.items():
            if not tree.is_complete:
                self._leave(f"{prefix}.", _TOO_MANY, "changed")

    def write(self, conflict: str = "") -> None:
        if not (self._changes or self._uncovered):
            return
        changes = [replace(each, conflict=conflict or each.conflict) for each in self._changes]
        changes.sort(key=lambda change: change.path)
        uncovered = sorted(self._uncovered.values(), key=lambda each: each.path)
        self._writer().add(
            Call(self._opened.call.label, time.time_ns(), changes, uncovered, bool(self._opened.file))
        )
        unsaved = [Change(each.path, None, None) for each in uncovered]
        claim(self._root, [*changes, *unsaved], self._baseline.scratch)

    def _moved_in(self, differences: list[Difference]) -> set[str]:
        """The paths that hold something which the turn cannot be shown to have created."""
        call, found = self._opened.call, set[str]()
        if self._opened.file:
            return found
        spans = [*self._turn.spans, (min(each.call.started for each in self._turn.calls.values()), inf)]
        # Where case is ignored, `mv a A` leaves a file under both names. That is no rename to take back.
        stayed = {old.inode for _, old, new in differences if old and new and old.inode == new.inode}
        renamed = {each.before.inode for each in differences if each.before} - stayed
        for path, before, after in differences:
            is_in_place = before and after and before.inode == after.inode
            if not after or after.reason or after.inode in renamed or is_in_place:
                continue
            if path.rpartition("/")[0] in found or not provenance.was_created(path, call.command, spans):
                found.add(path)
        return found

    def _doubt_from(self, others: list[Activity], path: str) -> str | None:
        """Why the change could be that of another toh's running call. None if it is that."""
        call, doubt = self._opened.call, ""
        for other in others if not self._opened.file else ():
            if not os.fsencode(path).startswith(tuple(other.roots[1:])):
                continue
            for theirs in other.calls:
                if theirs.file == os.fsencode(path):
                    return None
                if theirs.file or provenance.mentions(call.command, path):
                    continue
                with suppress(OSError):
                    if os.lstat(path).st_ctime_ns < theirs.started:
                        continue
                if provenance.mentions(theirs.command, path):
                    return None
                doubt = _OVERLAPPED
        return doubt

    def _why_uncovered(self, difference: Difference) -> str:
        _, before, after = difference
        if before and before.reason:
            return before.reason
        if after and after.reason and (not before or before.is_folder):
            return after.reason
        if after and not (before or after.is_folder) and self._baseline.is_late(_SAVING_SECONDS):
            return reasons.INTERRUPTED
        is_full = self._turn.writer and self._turn.writer.size > MAX_TURN_BYTES
        return reasons.TOO_MUCH if is_full and _size_of(before) + _size_of(after) > _SMALL_FILE_BYTES else ""

    def _add_uncovered(self, difference: Difference, reason: str) -> None:
        path, before, after = difference
        entry = before if before and before.reason else after or before
        if not entry or reason in (reasons.CACHE, reasons.SPECIAL):
            return
        is_bulky = reason == reasons.BULKY
        name, is_file = entry.group if is_bulky else path, not (is_bulky or entry.is_folder)
        is_replaceable = (
            os.path.basename(entry.group) in _BUILD_OUTPUT
            or (reason == reasons.PACKAGES and after)
            or (is_bulky and entry.is_folder)
        )
        earlier = self._uncovered.get(self._name(name))
        if before and not is_replaceable:
            self._leave(name, reason, "lost", is_file=is_file)
        elif not earlier or (path == name and earlier.effect != "lost"):
            self._leave(name, reason, "made" if not before and path == name else "changed", is_file=is_file)

    def _leave(self, path: str, reason: str, effect: UncoveredEffect, *, is_file: bool = False) -> None:
        name = self._name(path)
        self._uncovered[name] = Uncovered(name, reason, effect, is_file)

    def _content(self, path: str, entry: Entry | None) -> bytes | None:
        return self._baseline.read(path, entry) if entry and not entry.is_folder else b""

    def _name(self, path: str) -> bytes:
        return os.fsencode(path.removeprefix(self._prefix))

    def _writer(self) -> CheckpointWriter:
        turn = self._turn
        turn.writer = turn.writer or CheckpointWriter(store_of(self._root), turn.name, turn.header)
        return turn.writer


def _version(entry: Entry | None, content: bytes | None) -> Version | None:
    if not entry:
        return None
    digest = b"" if stat.S_ISDIR(entry.mode) or content is None else digest_of(content)
    return Version.of(entry.mode, digest, (entry.uid, entry.gid))


def _is_explained(change: Change, claims: list[Change]) -> bool:
    """Whether the changes of other tohs account for all of it."""
    is_start_theirs = any(same(each.before, change.before) for each in claims)
    return is_start_theirs and same(claims[-1].after, change.after)


def _size_of(entry: Entry | None) -> int:
    return entry.size if entry else 0


class Recorder:
    """One for each agent. The methods block, and only one may run at a time."""

    def __init__(self, root: Path, is_secret: Callable[[Path], bool]) -> None:
        self.closing = threading.Event()  # Once set, from any thread, slow work raises `Closed`.
        self._root = root
        self._identity = identity_of(root)
        self._folder: int | None = None  # The workspace, held open to see what becomes of it.
        self._is_secret = is_secret
        self._baseline: Baseline | None = None
        self._jobs = JobWrites()

    def prepare(self, trees: Sequence[FileTree]) -> Baseline:
        """The slow part of a first call, which can be done while the model thinks."""
        if self._baseline and not self._fits(self._baseline, trees):
            self.discard()
        if not self._baseline:
            recover(self._root)
            self._identity = identity_of(self._root)
            self._baseline = Baseline(trees, Scratch.create(), self._is_secret, self.closing)
            try:
                self._folder = os.open(self._root, os.O_RDONLY)
                self._baseline.survey()
            except BaseException:
                self.discard()
                raise
        return self._baseline

    def has_nothing_to_do(self, turn: TurnRecord) -> bool:
        """Whether `begin` or `end` would take no time, for a call that names no path."""
        if not (baseline := self._baseline):
            return False
        if any(each.file or provenance.may_name_paths(each.call.command) for each in turn.calls.values()):
            return False
        return self._fits(baseline, turn.trees) and baseline.is_current()

    def begin(
        self,
        turn: TurnRecord,
        key: Hashable,
        label: str,
        command: str,
        file: Path | None,
        jobs: Sequence[str] = (),
    ) -> None:
        baseline = self._baseline if turn.calls and self._baseline else self.prepare(turn.trees)
        call = RunningCall(label, 0, command, bytes(file) if file else b"")
        opened = OpenCall(call, str(file or ""))
        if not file:
            for path in provenance.named_paths(command, self._root):
                if not baseline.covers(f"{path}/"):
                    if not provenance.is_born_in(path, turn.spans):
                        opened.outside[path] = status_of(path)
                elif baseline.is_in_packages(path) and os.path.isfile(path):
                    opened.named.add(path)
        elif baseline.covers(opened.file):
            opened.named = set(filter(baseline.covers, map(str, (file, *file.parents))))
        else:
            opened.outside[opened.file] = status_of(opened.file)
        baseline.complete()
        self._jobs.after_pause(jobs, self._settle(turn, baseline, opened.named), baseline)
        baseline.complete()
        opened.call = replace(opened.call, started=provenance.file_clock())
        turn.calls[key] = opened
        self._announce(turn, baseline)

    def end(
        self, turn: TurnRecord, key: Hashable, jobs: Sequence[str] = (), *, has_failed: bool = False
    ) -> None:
        """A call that names its file and `has_failed` changed nothing, whatever became of that file."""
        if not (baseline := self._baseline) or not (opened := turn.calls.get(key)):
            return
        if opened.file and has_failed:
            del turn.calls[key]
        elif self._is_in_place():
            self._settle(turn, baseline, ending=opened, jobs=jobs)
        turn.calls.pop(key, None)
        turn.spans.append((opened.call.started, time.time_ns()))
        baseline.complete()
        self._announce(turn, baseline)

    def hurry(self) -> None:
        """For an interrupt, from any thread. What the turn replaced is still saved, if not all it made."""
        if baseline := self._baseline:
            baseline.deadline = time.monotonic() + _HURRIED_SECONDS

    def finish(self, turn: TurnRecord) -> Checkpoint | None:
        """None if the turn changed nothing. No checkpoint is kept of it then."""
        try:
            for key in reversed(list(turn.calls)):
                self.end(turn, key)
        finally:
            turn.calls.clear()
            if self._baseline:
                self._baseline.deadline = inf
            if turn.writer:
                turn.writer.close()
        if not turn.writer:
            return None
        checkpoint = read_checkpoint(turn.writer.file)
        if not checkpoint or not (checkpoint.steps() or checkpoint.uncovered()):
            delete_checkpoint(turn.writer.file)
            return None
        with suppress(OSError):  # The turn is saved, and the next one tries again.
            prune(turn.writer.file.parent)
        return checkpoint

    def discard(self) -> None:
        if baseline := self._baseline:
            self._baseline, self._jobs = None, JobWrites()
            baseline.close()
            baseline.scratch.delete()
        if self._folder is not None:
            os.close(self._folder)
            self._folder = None

    def _fits(self, baseline: Baseline, trees: Sequence[FileTree]) -> bool:
        is_same_place = [*baseline.trees.values()] == trees and identity_of(self._root) == self._identity
        return is_same_place and not baseline.is_worn_out

    def _is_in_place(self) -> bool:
        """A renamed workspace has lost none of its files, though none is where it was. A deleted one has."""
        is_deleted = self._folder is not None and os.fstat(self._folder).st_nlink == 0
        return is_deleted or identity_of(self._root) == self._identity

    def _announce(self, turn: TurnRecord, baseline: Baseline) -> None:
        if turn.calls:
            baseline.secrets.guard()
        roots = [bytes(self._root), *map(os.fsencode, baseline.trees)]
        calls = [opened.call for opened in turn.calls.values()]
        baseline.scratch.announce(Activity(roots, turn.name, turn.header, calls) if calls else None)

    def _settle(
        self,
        turn: TurnRecord,
        baseline: Baseline,
        named: Collection[str] = (),
        ending: OpenCall | None = None,
        jobs: Sequence[str] = (),
    ) -> list[Difference]:
        """Give what has changed since the last time to the open calls, newest first. Returns the rest."""
        calls = [*reversed(turn.calls.values())]
        differences, lost_arrivals = baseline.sync({*named}.union(*(each.named for each in calls)))
        # A path that is named for the first time only seems new.
        differences = [each for each in differences if each.before or each.path not in named]
        others = busy_tohs(baseline.scratch).values() if calls and differences else ()
        claims = baseline.scratch.take_claims()
        for opened in calls:
            own = [each for each in differences if opened.may_change(each)]
            differences = [each for each in differences if not opened.may_change(each)]
            if not opened.file:
                own = [each for each in own if not self._jobs.owns(each, opened.call.command, baseline)]
            if opened is ending:
                self._jobs.after_call(jobs, own, baseline)
            report = CallReport(self._root, turn, opened, baseline)
            report.add_differences(own, [*others], claims, self._jobs)
            report.add_lost_arrivals(lost_arrivals)
            if opened is ending:
                report.add_outside(own)
            report.write()
        return differences


def recover(root: Path) -> None:
    """Complete the checkpoints of the turns in which toh was killed during a call."""
    for scratch, activity in Scratch.abandoned(root):
        trees = [FileTree(Path(os.fsdecode(each)), watch=False) for each in activity.roots[1:]]
        turn = TurnRecord(activity.header, trees, activity.checkpoint)
        call = min(activity.calls, key=lambda each: bool(each.file))
        opened = turn.calls[0] = OpenCall(call, os.fsdecode(call.file))
        opened.named = {os.fsdecode(each.file) for each in activity.calls if each.file}
        with closing(Baseline(trees, scratch, lambda _: False, threading.Event())) as baseline:
            try:
                baseline.load()
                differences, _ = baseline.sync([*filter(baseline.covers, opened.named)])
                report = CallReport(root, turn, opened, baseline)
                report.add_differences([*filter(opened.may_change, differences)], [], {}, JobWrites())
                report.write(KILLED)
            except BaseException:
                scratch.close()
                raise
            finally:
                if turn.writer:
                    turn.writer.close()
        scratch.delete()
