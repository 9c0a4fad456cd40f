"""Follows a turn's calls. What changes while one runs is that call's, and the rest is someone else's."""

import os
import threading
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import filterfalse
from math import inf
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from toh_cli.core.diffs import is_binary
from toh_cli.core.file_tree import FileTree
from toh_cli.core.paths import identity_of
from toh_cli.core.text import listed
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
from toh_cli.sessions.checkpoints.git import Reflog, describe_moves, may_delete_references, references
from toh_cli.sessions.checkpoints.provenance import JobWrites, status_of
from toh_cli.sessions.checkpoints.scratch import Activity, Entry, RunningCall, Scratch, busy_tohs, claim

MAX_TURN_BYTES = 512 << 20  # Past this, a turn saves only small files.
_SMALL_FILE_BYTES = 64 << 10
_HURRIED_SECONDS = 0.5  # After an interrupt, for copying new files.
_SAVING_SECONDS = 0.3  # And then for saving those.
# What a build writes anew each time, if git ignores it. To replace it is no loss.
_BUILD_OUTPUT = frozenset(
    (
        *("build", "_build", "dist", "out", "target", "bin", "obj", "coverage", "htmlcov", "site", "logs"),
        *(".next", ".nuxt", ".svelte-kit", ".turbo", ".gradle", ".cache", ".parcel-cache", ".hypothesis"),
        *("*.o", "*.obj", "*.d", "*.class", "*.pyc", "*.map", "*.log"),
    )
)

KILLED = "toh was killed during the turn, so this may be your work"
_OUTSIDE = "outside the workspace"
_TOO_MANY = "too many files to follow"
_GONE = "its earlier content is gone"
_NO_RECORD = "toh was killed during a call, and left no record of the files"
_SHARED = "another toh changed it too"
_OVERLAPPED = "another toh's command ran at the same time"
_OF_A_JOB = "a job writes to it"


class Recorder:
    """An agent's baseline, from one turn to the next.

    Its methods and those of its turns block, and only one may run at a time.
    """

    jobs: JobWrites

    def __init__(self, root: Path, is_secret: Callable[[Path], bool]) -> None:
        self.root = root
        self.closing = threading.Event()  # Once set, from any thread, slow work raises `Closed`.
        self.baseline: Baseline | None = None
        self.reflog = Reflog(root)
        self._is_secret = is_secret
        self._identity = identity_of(root)
        self._cleanup = ExitStack()

    def baseline_for(self, trees: Sequence[FileTree]) -> Baseline:
        is_same_folder = identity_of(self.root) == self._identity
        if self.baseline and is_same_folder and self.baseline.is_usable_for(trees):
            return self.baseline
        self.discard()
        recover(self.root)
        with ExitStack() as cleanup:
            self._identity = identity_of(self.root)
            self._folder = os.open(self.root, os.O_RDONLY)  # To see what becomes of it.
            cleanup.callback(os.close, self._folder)
            scratch = cleanup.enter_context(closing(Scratch.create()))
            cleanup.callback(scratch.delete)
            baseline = Baseline(self.root, trees, scratch, self._is_secret, self.closing)
            cleanup.callback(baseline.close)
            baseline.survey()
            self.baseline, self.jobs, self._cleanup = baseline, JobWrites(baseline), cleanup.pop_all()
        return baseline

    def is_renamed(self) -> bool:
        """If so, none of its files is where it was, and yet none is lost. Deleting it is another matter."""
        return identity_of(self.root) != self._identity and os.fstat(self._folder).st_nlink > 0

    def hurry(self) -> None:
        """For an interrupt, from any thread. What the turn replaced is still saved, if not all it made."""
        if baseline := self.baseline:
            baseline.deadline = time.monotonic() + _HURRIED_SECONDS

    def discard(self) -> None:
        self.baseline = None
        self._cleanup.close()


class _OpenCall(Struct, eq=False):
    running: RunningCall
    named: set[str] = set()  # Paths to cover even where nothing is watched.
    outside: dict[str, os.stat_result | None] = {}  # What it names outside the workspace, as it was before.
    reflog_size: int = 0
    references: dict[str, str] | None = None  # As they were, if it may delete some.

    def may_change(self, difference: Difference) -> bool:
        files, is_new_parent = self.running.files, difference.path in self.named and not difference.before
        return not files or os.fsencode(difference.path) in files or is_new_parent


class TurnRecorder:
    """Makes one turn's checkpoint. `jobs` are always the commands of those that are running."""

    def __init__(self, recorder: Recorder, header: Header, trees: Sequence[FileTree], name: str = "") -> None:
        self.recorder = recorder
        self.trees = trees  # Of the outermost folders that belong to the workspace.
        self.calls: dict[Hashable, _OpenCall] = {}
        self.spans: list[provenance.Span] = []  # Of the calls that have ended.
        self.writer: CheckpointWriter | None = None
        self._root = recorder.root
        self._header = header
        self._name = name or new_name()
        self._head_moves = b""  # What its commands have added to the reflog.
        self._deleted: dict[str, str] = {}  # The branches, tags and stashes that they have deleted.
        self._own_references: set[str] = set()  # Those that they made, which are no loss.

    def prepare(self) -> Baseline:
        """The slow part of a first call, which can be done while the model thinks."""
        baseline = self.recorder.baseline
        return baseline if baseline and self.calls else self.recorder.baseline_for(self.trees)

    def begin(
        self, key: Hashable, label: str, command: str, files: Sequence[Path], jobs: Sequence[str]
    ) -> None:
        """What changes until `end` is this call's. With `files`, only those are."""
        baseline = self.prepare()
        call = _OpenCall(RunningCall(label, command, frozenset(map(bytes, files))))
        call.references = references(self._root) if may_delete_references(command) else None
        for file in files:
            if baseline.covers(str(file)):
                call.named.update(filter(baseline.covers, map(str, (file, *file.parents))))
            else:
                call.outside[str(file)] = status_of(str(file))
        paths = provenance.named_paths(command, self._root)
        for path in paths:
            if not (baseline.covers(f"{path}/") or provenance.is_born_in(path, self.spans)):
                call.outside[path] = status_of(path)
        call.named.update(baseline.worth_naming(paths | provenance.words_as_paths(command, self._root)))
        baseline.complete()
        self.recorder.jobs.after_pause(jobs, self._settle(baseline, call.named))
        baseline.complete()
        self._open(baseline, key, call)

    def end(self, key: Hashable, jobs: Sequence[str] = (), has_failed: bool = False) -> None:
        """A call that names one file and `has_failed` changed nothing, whatever became of that file."""
        if (baseline := self.recorder.baseline) and (call := self.calls.get(key)):
            if not (has_failed and len(call.running.files) == 1) and not self.recorder.is_renamed():
                self._settle(baseline, ending=call, jobs=jobs)
            if (before := call.references) is not None:
                now = references(self._root)
                self._deleted |= {name: before[name] for name in before.keys() - now - self._own_references}
                self._own_references |= now.keys() - before
            baseline.complete()
            self._close(baseline, key)

    def begin_at_once(self, key: Hashable, label: str, command: str, jobs: Sequence[str]) -> bool:
        """`begin` for a command, if it is known that there is nothing to look at. This does not block."""
        if _may_change_unwatched(command) or not (baseline := self._quiet_baseline()):
            return False
        if any(map(baseline.needs_naming, provenance.words_as_paths(command, self._root))):
            return False
        self.recorder.jobs.after_pause(jobs, ())
        self._open(baseline, key, _OpenCall(RunningCall(label, command)))
        return True

    def end_at_once(self, key: Hashable, jobs: Sequence[str]) -> bool:
        """`end`, if it is known that nothing has changed. This does not block."""
        if key not in self.calls or not (baseline := self._quiet_baseline()):
            return False
        self.recorder.jobs.after_call(jobs, ())
        self._close(baseline, key)
        return True

    def so_far(self) -> Checkpoint | None:
        return read_checkpoint(self.writer.file) if self.writer else None

    def finish(self) -> Checkpoint | None:
        """None if the turn changed nothing. No checkpoint is kept of it then."""
        try:
            for key in reversed(list(self.calls)):
                self.end(key)
            moves = describe_moves(self._head_moves)  # Only now, since a later call may move it back.
            if reason := listed([*filter(None, (moves, *sorted(self._deleted.values())))]):
                history = Uncovered(b".git", reason, "changed", is_file=False)
                self.open_writer().add(Call("", time.time_ns(), uncovered=[history]))
        finally:
            if self.recorder.baseline:
                self.recorder.baseline.deadline = inf
            if self.writer:
                self.writer.close()
        if not self.writer:
            return None
        checkpoint = self.so_far()
        if not checkpoint or checkpoint.is_empty():
            delete_checkpoint(self.writer.file)
            return None
        with suppress(OSError):  # The turn is saved, and the next one tries again.
            prune(self.writer.file.parent)
        return checkpoint

    def end_killed(self, baseline: Baseline, calls: list[RunningCall]) -> None:
        """Whatever differs now is in conflict, since nobody saw when the calls ended."""
        files = {os.fsdecode(file) for call in calls for file in call.files}
        call = self.calls[0] = _OpenCall(min(calls, key=lambda call: bool(call.files)), files)
        report = _CallReport(self, call, baseline)
        try:
            if baseline.take_over():
                differences, _ = baseline.sync([*filter(baseline.covers, files)])
                report.add_differences([*filter(call.may_change, differences)], [], {})
            else:
                report.mark_uncovered(".", _NO_RECORD, "changed")
            report.write(KILLED)
        finally:
            self.finish()

    def open_writer(self) -> CheckpointWriter:
        self.writer = self.writer or CheckpointWriter(store_of(self._root), self._name, self._header)
        return self.writer

    def _quiet_baseline(self) -> Baseline | None:
        """None unless it is current, and no open call can change what no watch reports on."""
        running = (call.running for call in self.calls.values())
        if any(call.files or _may_change_unwatched(call.command) for call in running):
            return None
        baseline = self.recorder.baseline
        if not (baseline and baseline.is_usable_for(self.trees) and baseline.is_current()):
            return None
        baseline.scratch.take_claims()  # None of them is about a change here.
        return baseline

    def _open(self, baseline: Baseline, key: Hashable, call: _OpenCall) -> None:
        call.running.started, call.reflog_size = provenance.file_clock(), self.recorder.reflog.size()
        self.calls[key] = call
        self._announce(baseline)

    def _close(self, baseline: Baseline, key: Hashable) -> None:
        call = self.calls.pop(key)
        self.spans.append((call.running.started, time.time_ns()))
        if not call.running.files:
            self._head_moves += self.recorder.reflog.since(call.reflog_size)
        self._announce(baseline)

    def _announce(self, baseline: Baseline) -> None:
        roots = [bytes(self._root), *map(os.fsencode, baseline.trees)]
        calls = [call.running for call in self.calls.values()]
        baseline.scratch.announce(Activity(roots, self._name, self._header, calls) if calls else None)

    def _settle(
        self,
        baseline: Baseline,
        named: Collection[str] = (),
        ending: _OpenCall | None = None,
        jobs: Sequence[str] = (),
    ) -> list[Difference]:
        """Give what has changed since the last time to the open calls, newest first. Returns the rest."""
        calls, job_writes = [*reversed(self.calls.values())], self.recorder.jobs
        differences, lost_arrivals = baseline.sync({*named}.union(*(call.named for call in calls)))
        # A path that is named for the first time only seems new.
        differences = [each for each in differences if each.before or each.path not in named]
        others = [*busy_tohs(baseline.scratch).values()] if calls and differences else []
        claims = baseline.scratch.take_claims()
        for call in calls:
            own = [*filter(call.may_change, differences)]
            differences = [*filterfalse(call.may_change, differences)]
            report = _CallReport(self, call, baseline)
            if not call.running.files:
                own = [each for each in own if not job_writes.owns(each, call.running.command)]
            if call is ending:
                job_writes.after_call(jobs, own)
            report.add_differences(own, others, claims)
            report.add_lost_arrivals(lost_arrivals)
            if call is ending:
                report.add_outside(own)
            report.write()
        return differences


class _CallReport:
    """Turns what differs into a call's changes, saving the content that those need."""

    def __init__(self, turn: TurnRecorder, call: _OpenCall, baseline: Baseline) -> None:
        self._turn, self._baseline = turn, baseline
        self._root, self._jobs = turn.recorder.root, turn.recorder.jobs
        self._call, self._outside = call.running, call.outside
        self._is_command = not call.running.files
        self._changes: list[Change] = []
        self._uncovered: dict[bytes, Uncovered] = {}

    def add_differences(
        self, differences: list[Difference], others: list[Activity], claims: dict[bytes, list[Change]]
    ) -> None:
        """`others` are the busy tohs, and `claims` what they have changed."""
        moved_in = self._moved_in(differences) if self._is_command else ()
        for each in sorted(differences, key=lambda each: each.size):
            if (doubt := self._doubt(each, others) if self._is_command else "") is not None:
                self._add(each, claims.get(os.fsencode(each.path), []), doubt, each.path in moved_in)

    def add_lost_arrivals(self, paths: Collection[str]) -> None:
        for path in paths if self._is_command else ():
            self.mark_uncovered(path, provenance.MOVED_IN, "lost")

    def add_outside(self, differences: list[Difference]) -> None:
        """What the call is known to have done where nothing is watched."""
        if not self._is_command:
            for path, before in self._outside.items():
                self.mark_uncovered(path, _OUTSIDE, "lost" if before else "made", is_file=True)
            return
        arrived = {each.after.inode for each in differences if each.after}
        for path, before in self._outside.items():
            if before and not status_of(path) and before.st_ino not in arrived:
                self.mark_uncovered(path, _OUTSIDE, "lost")
        for path in provenance.named_paths(self._call.command, self._root):
            before = self._outside.get(path)
            is_known = self._baseline.covers(path) or provenance.is_temporary(path, self._root)
            if not is_known and provenance.has_written(self._call.command, self._call.started, path, before):
                self.mark_uncovered(path, _OUTSIDE, "lost" if before else "made")
        for prefix, tree in self._baseline.trees.items():
            if not tree.is_complete:
                self.mark_uncovered(f"{prefix}.", _TOO_MANY, "changed")

    def mark_uncovered(
        self, path: str, reason: str, effect: UncoveredEffect, *, is_file: bool = False
    ) -> None:
        name = self._name(path)
        self._uncovered[name] = Uncovered(name, reason, effect, is_file)

    def write(self, conflict: str = "") -> None:
        if not (self._changes or self._uncovered):
            return
        changes = [replace(each, conflict=conflict or each.conflict) for each in self._changes]
        changes.sort(key=lambda change: change.path)
        uncovered = [each for _, each in sorted(self._uncovered.items())]
        call = Call(self._call.label, time.time_ns(), changes, uncovered, not self._is_command)
        self._turn.open_writer().add(call)
        unsaved = [Change(each.path, None, None) for each in uncovered]
        claim(self._root, [*changes, *unsaved], self._baseline.scratch)

    def _add(self, difference: Difference, theirs: list[Change], doubt: str, is_moved_in: bool) -> None:
        path, before, after = difference
        reason = self._why_uncovered(difference)
        if reason or (old := self._baseline.read(before)) is None:
            if not theirs:
                self._add_uncovered(difference, reason or _GONE)
            return
        new = self._baseline.read(after)
        was, now = _version(before, old), _version(after, new)
        is_all_theirs = any(same(each.before, was) for each in theirs) and same(theirs[-1].after, now)
        if same(was, now) or is_all_theirs:
            return
        if after and after.reason:  # Its earlier content is worth having all the same.
            doubt = after.reason
            self._add_uncovered(Difference(path, None, after), after.reason)
        entries = [each for each in (before, after) if each]
        is_secret = not all(each.is_folder for each in entries) and self._baseline.is_secret(Path(path))
        for version, content in ((was, old), (now, new)):
            # To change a secret file's mode is no reason to store its content.
            if version and version.digest and content is not None and not (is_secret and old == new):
                self._turn.open_writer().save(version.digest, content)
        is_output = path in self._jobs.outputs or any(each.group for each in entries)
        change = Change(
            self._name(path),
            was,
            now,
            conflict=_SHARED if theirs else "",
            keep=provenance.MOVED_IN if is_moved_in else doubt,
            is_ignored=self._is_command and is_output,
            is_secret=is_secret,
            is_binary=is_binary(old) or is_binary(new or b""),
        )
        self._changes.append(change)

    def _moved_in(self, differences: list[Difference]) -> set[str]:
        """The paths that hold something which the turn cannot be shown to have created."""
        started = min(call.running.started for call in self._turn.calls.values())
        spans, found = [*self._turn.spans, (started, inf)], set[str]()
        # Where case is ignored, `mv a A` leaves a file under both names. That is no rename to take back.
        stayed = {each.before.inode for each in differences if each.before and each.is_in_place}
        renamed = {each.before.inode for each in differences if each.before} - stayed
        for each in differences:
            path, _, after = each
            if not after or after.reason or after.inode in renamed or each.is_in_place:
                continue
            if path.rpartition("/")[0] in found or not provenance.was_created(
                path, self._call.command, spans
            ):
                found.add(path)
        return found

    def _doubt(self, difference: Difference, others: list[Activity]) -> str | None:
        """Why a change during a command could be a job's or another toh's. None if it is another toh's."""
        path, name, command = difference.path, os.fsencode(difference.path), self._call.command
        doubt = _OF_A_JOB if self._jobs.may_own(difference, command) else ""
        for theirs in (call for toh in others if name.startswith(tuple(toh.roots[1:])) for call in toh.calls):
            if name in theirs.files:
                return None
            is_earlier = (status := status_of(path)) and status.st_ctime_ns < theirs.started
            if not (theirs.files or is_earlier or provenance.mentions(command, path)):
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
        return reasons.TOO_MUCH if is_full and difference.size > _SMALL_FILE_BYTES else ""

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
            self.mark_uncovered(name, reason, "lost", is_file=is_file)
        elif not earlier or (path == name and earlier.effect != "lost"):
            self.mark_uncovered(
                name, reason, "made" if not before and path == name else "changed", is_file=is_file
            )

    def _name(self, path: str) -> bytes:
        """The workspace itself is ".", and an added folder has its plain path."""
        return os.fsencode(path.removeprefix(os.path.join(self._root, "")).removesuffix("/."))


def _may_change_unwatched(command: str) -> bool:
    """Whether it may change what no watch reports on: files outside the workspace, or git's references."""
    return provenance.may_name_paths(command) or may_delete_references(command)


def _version(entry: Entry | None, content: bytes | None) -> Version | None:
    if not entry:
        return None
    digest = b"" if entry.is_folder or content is None else digest_of(content)
    return Version.of(entry.mode, digest, (entry.uid, entry.gid))


def recover(root: Path) -> None:
    """Complete the checkpoints of the turns in which toh was killed during a call."""
    for scratch, activity in Scratch.abandoned(root):
        trees = [FileTree(Path(os.fsdecode(each)), watch=False) for each in activity.roots[1:]]
        recorder = Recorder(root, lambda _: False)
        turn = TurnRecorder(recorder, activity.header, trees, activity.checkpoint)
        with closing(Baseline(root, trees, scratch, lambda _: False, recorder.closing)) as baseline:
            recorder.jobs = JobWrites(baseline)
            turn.end_killed(baseline, activity.calls)
        scratch.delete()
