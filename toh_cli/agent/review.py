"""A read-only review of a change, whose findings are checked against the files that they cite."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from toh_cli.agent.agent import Agent, run_once
from toh_cli.agent.arguments import Prompt, RunOptions
from toh_cli.agent.schema import Schema, SchemaCheck
from toh_cli.agent.tokens import BYTES_PER_TOKEN
from toh_cli.agent.turn import TurnContext
from toh_cli.core import events
from toh_cli.core.commands import REVIEW
from toh_cli.core.diffs import describe_change, is_binary
from toh_cli.core.errors import TohError
from toh_cli.core.events import Emit, Finding, Notice, Severity, TurnResult
from toh_cli.core.git import require_repository, run_git, split_paths, try_git
from toh_cli.core.messages import AssistantMessage, Note, UserMessage
from toh_cli.core.text import listed, one_line, plural, well_formed
from toh_cli.sessions.session import UsageRecord

PROMPT = "Review this change."
_SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # The lowest first.
_DIFF_SHARE = 0.4  # Of the context window. The rest is for reading the code around it.
_MAX_NAMED_FILES = 200
_SHARED_OPTIONS = (
    *("cwd", "add_dir", "deny", "fallback_model", "system", "web_search", "tool_set"),
    *("max_tokens", "max_steps", "max_cost"),
)
# The reviewer's answer is JSON, which is shown as findings instead.
_SHOWN_EVENTS = (events.ToolCallStarted, events.ToolCallFinished, events.Notice, events.Retrying)
_INSTRUCTION = """\
You are reviewing {title} in the repository {top}. Change nothing.
Report the faults that this change brings and that its author would want to fix: wrong results, crashes, \
lost data, security holes, broken callers. Read the code around the change to confirm each one. Leave out \
style, guesses, and what was wrong before. No findings is a good answer for a sound change.
- path is relative to the repository. line is a line of the new file: the diff shows each one's number.
- severity is high if it must be fixed before merging, medium if it should be, and otherwise low.
- title is one line. body says in a few sentences when it goes wrong, and how to fix it."""
_FINDING = {
    "path": {"type": "string"},
    "line": {"type": "integer"},
    "severity": {"type": "string", "enum": [*_SEVERITIES]},
    "title": {"type": "string"},
    "body": {"type": "string"},
}

# The user's settings could otherwise colour the diff, reorder it, or have another program make it.
_DIFF = ("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--no-prefix", "--ignore-submodules=dirty")
_PLAIN_FORM = ("--find-renames", "--submodule=short", "--unified=5")


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


_SCHEMA = _object({"findings": {"type": "array", "items": _object(_FINDING)}})


class Reviewer(Agent):
    """An agent whose turn is a review, with the findings in the result's `data`. The prompt can give a focus.

    It reviews the uncommitted work, the branch since it left `base`, or one `commit`.
    """

    def __init__(
        self,
        *,
        base: str | None = None,
        commit: str | None = None,
        fail_on: Severity | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        if base and commit:
            raise ValueError("base and commit cannot be used together.")
        if fail_on not in (None, *_SEVERITIES):
            raise ValueError(f"Invalid fail_on: expected one of {', '.join(_SEVERITIES)}.")
        options["mode"], options["no_session"] = "read-only", True
        options["answer"] = options["review_plan"] = None
        super().__init__(**options)
        self._find_change, self._fail_on = partial(find_change, self.cwd, base, commit), fail_on

    async def _run_prompt(self, prompt: Prompt, attach: Sequence[str | Path]) -> None:
        change = await asyncio.to_thread(self._find_change)
        self._permissions.reload_deny_rules()
        hidden = await asyncio.to_thread(
            lambda: [name for name in change.paths if self._is_hidden(change.top / name)]
        )
        if hidden:
            self._runner.emit(Notice(f"Not reviewed, since secret or denied: {listed(hidden)}."))
        if len(hidden) < len(change.paths):
            self._builder.schema_hook = partial(_Review, change, hidden, self._fail_on)
            await super()._run_prompt(prompt, attach)
        else:
            self._runner.emit(Notice(f"There is nothing to review in {change.title}."))

    def _is_hidden(self, path: Path) -> bool:
        return self._permissions.policy.is_secret(path) or self._permissions.denies_reading(path)

    async def _end_turn(self, error: Exception | None) -> TurnResult:
        result = replace(await super()._end_turn(error), has_schema=True)
        return replace(result, data={"findings": []}) if result.ok and not result.data else result


def review(
    prompt: str = PROMPT,
    *,
    base: str | None = None,
    commit: str | None = None,
    fail_on: Severity | None = None,
    **options: Unpack[RunOptions],
) -> TurnResult:
    """Run one review, from code that is not async. The options are those of `Reviewer`."""
    return run_once(partial(Reviewer, base=base, commit=commit, fail_on=fail_on, **options), prompt)


async def review_for(agent: Agent, typed: str, show: Emit) -> TurnResult:
    """`/review`, in a conversation of its own, so that the author's reasons do not sway it."""
    options: dict[str, Any] = {
        name: value for name, value in agent.options.items() if name in _SHARED_OPTIONS
    }
    options |= {"model": agent.selection.reference, "thinking": agent.thinking}
    if target := re.match(r"--(base|commit)[= ]\s*(\S+)\s*", typed):
        options[target[1]], typed = target[2], typed[target.end() :]
    if typed.startswith("-"):
        message = f"/review does not take {typed.split()[0]!r} like that."
        raise TohError("USAGE", message, f"Use /review {REVIEW.argument_hint}.")
    async with Reviewer(**options) as reviewer:
        reviewer.subscribe(lambda event: show(event) if isinstance(event, _SHOWN_EVENTS) else None)
        try:
            return await reviewer.run(f"{PROMPT} {typed}".strip())
        finally:
            if agent.session.context:
                agent.session.append(UsageRecord.of(reviewer.session))


class _Review(SchemaCheck):
    hint = "Review again, or choose a stronger model."

    def __init__(self, change: Change, hidden: list[str], fail_on: Severity | None) -> None:
        super().__init__(Schema(_SCHEMA))
        self._change = change
        self._hidden = hidden
        self._fail_on = fail_on
        self._has_corrected_lines = False

    async def before_prompt(self, turn: TurnContext, prompt: UserMessage) -> UserMessage | None:
        change, permissions = self._change, turn.permissions
        room = int(turn.model.resolve().model.context_window * _DIFF_SHARE * BYTES_PER_TOKEN)
        diff, too_large = await asyncio.to_thread(change.diff, self._hidden, room)
        await turn.workspace.result_redactor.update(permissions.policy, change.command, diff)
        diff = await asyncio.to_thread(turn.workspace.result_redactor.redact, diff)
        text = [_INSTRUCTION.format(title=change.title, top=change.top), f"<diff>\n{diff}</diff>"]
        if too_large:
            turn.emit(
                Notice(f"The diff is too large to send whole. The model is to read {listed(too_large)}.")
            )
            how = f"with `{change.command} -- PATH`, or with read if it is new"
            text.append(f"These have changed too. Look at each {how}: {listed(too_large, _MAX_NAMED_FILES)}")
        note = Note(well_formed("\n\n".join(text)))
        return await super().before_prompt(turn, UserMessage((*prompt.content, note)))

    async def before_stop(self, turn: TurnContext, answer: AssistantMessage) -> str | None:
        if correction := await super().before_stop(turn, answer):
            return correction
        given = msgspec.convert(turn.data["findings"], list[Finding], strict=False)
        findings = sorted(dict.fromkeys(given), key=lambda each: -_SEVERITIES.index(each.severity))
        located = await asyncio.to_thread(lambda: [self._locate(each, turn.cwd) for each in findings])
        misplaced = [finding for finding, place in zip(findings, located, strict=True) if not place]
        turn.data = {"findings": msgspec.to_builtins([*filter(None, located)])}
        if misplaced and not self._has_corrected_lines:
            self._has_corrected_lines = True
            places = ", ".join(f"{finding.path}:{finding.line}" for finding in misplaced)
            return f"These lines do not exist: {places}. Reply with all the findings again, corrected."
        for finding in misplaced:
            said = one_line(f"{finding.severity}, {finding.path}:{finding.line}, {finding.title}", 300)
            turn.emit(Notice(f"Left out a finding that cites no real line: {said}"))
        # Misplaced findings count too: a wrong line number does not make a change sound.
        failing = _SEVERITIES[_SEVERITIES.index(self._fail_on) :] if self._fail_on else ()
        if count := sum(finding.severity in failing for finding in findings):
            message = f"The review has {plural(count, 'finding')} of severity {' or '.join(failing)}."
            raise TohError("CHECK_FAILED", message, "Fix what it found, and review again.")
        return None

    def _locate(self, finding: Finding, cwd: Path) -> Finding | None:
        """The finding with its path from the top of the repository, if that file has such a line."""
        for folder in (self._change.top, cwd):
            name = os.path.relpath(folder / finding.path, self._change.top)
            if 1 <= finding.line <= self._change.count_lines(name):
                return replace(finding, path=name)
        return None


class Change(Struct, frozen=True):
    title: str
    top: Path
    revisions: tuple[str, ...]  # The old one, and the new one unless that is the working tree.
    tracked: list[str]
    untracked: list[str]
    staged: list[str]  # Changed only in the index, which is what a commit takes.

    @property
    def paths(self) -> list[str]:
        return [*self.tracked, *self.untracked, *self.staged]

    @property
    def command(self) -> str:
        return f"git diff {' '.join(self.revisions)}"

    def diff(self, left_out: Sequence[str], limit: int) -> tuple[str, list[str]]:
        """The patches that fit in `limit` characters, the smallest first, and the names of the others."""
        excluded = (f":(exclude,literal){name}" for name in left_out)
        output = run_git(self.top, *_DIFF, *_PLAIN_FORM, *self.revisions, "--", ".", *excluded)
        if staged := [f":(literal){name}" for name in self.staged if name not in left_out]:
            cached = run_git(self.top, *_DIFF, *_PLAIN_FORM, "--cached", *self.revisions, "--", *staged)
            output += re.sub(rb"(?m)^diff --git .*\n", rb"\g<0>staged, but not in the working tree\n", cached)
        patches = re.split(r"(?m)^diff --git ", output.decode(errors="replace"))[1:]
        kept, too_large, room = [], [], limit
        for patch in sorted(patches, key=len):
            if len(patch) <= room and len(numbered := "".join(_numbered(patch))) <= room:
                kept.append(numbered)
                room -= len(numbered)
            else:
                too_large.append(_new_name(patch))
        for name in sorted(set(self.untracked).difference(left_out)):
            if os.lstat(self.top / name).st_size <= room and len(numbered := self._new_file(name)) <= room:
                kept.append(numbered)
                room -= len(numbered)
            else:
                too_large.append(name)
        return "".join(sorted(kept)), too_large

    def count_lines(self, name: str) -> int:
        """The line count of the new file or, if it was deleted, of the old one. 0 if there is neither."""
        if name.startswith("../") or "\0" in name:
            return 0
        if len(self.revisions) == 1 and name not in self.staged and os.path.lexists(self.top / name):
            content: bytes | None = _content(self.top / name)
        else:
            versions = (":0", *self.revisions) if name in self.staged else self.revisions[::-1]
            blobs = (try_git(self.top, "cat-file", "blob", f"{each}:{name}") for each in versions)
            content = next((blob for blob in blobs if blob is not None), None)
        return 0 if content is None else content.removesuffix(b"\n").count(b"\n") + 1

    def _new_file(self, name: str) -> str:
        content = _content(self.top / name) or b""
        text = "" if is_binary(content) else content.decode("utf-8-sig", errors="replace")
        return "".join(_numbered(f"{name} {name}\nnew file\n{describe_change(name, '', text).diff}"))


def find_change(folder: Path, base: str | None, commit: str | None) -> Change:
    top = require_repository(folder, "A review")
    revisions: tuple[str, ...]
    if commit:
        new = _commit_id(top, commit)
        parents = re.findall(
            r"(?m)^parent (\w+)$", _text(top, "cat-file", "commit", new).partition("\n\n")[0]
        )
        if parents and try_git(top, "cat-file", "-e", parents[0]) is None:
            raise TohError(
                "USAGE", f"This clone lacks the parent of {commit}.", "Run `git fetch --deepen 1`."
            )
        title, revisions = f"the commit {commit}", (parents[0] if parents else _empty_tree(top), new)
    elif base:
        if not (fork := try_git(top, "merge-base", _commit_id(top, base), "HEAD")):
            hint = "In a shallow clone, run `git fetch --unshallow`."
            raise TohError("USAGE", f"{base} and this branch have no commit in common.", hint)
        title, revisions = f"the work since {base}", (fork.decode().strip(),)
    else:
        has_commit = try_git(top, "rev-parse", "--verify", "HEAD")
        title, revisions = "the uncommitted work", ("HEAD" if has_commit else _empty_tree(top),)
    tracked = _changed_paths(top, *revisions)
    if commit:
        return Change(title, top, revisions, tracked, [], [])
    untracked = split_paths(run_git(top, "ls-files", "-z", "--others", "--exclude-standard"))
    staged = set(_changed_paths(top, "--cached", *revisions)).difference(tracked, untracked)
    return Change(title, top, revisions, tracked, untracked, sorted(staged))


def _changed_paths(top: Path, *arguments: str) -> list[str]:
    # Unlike --name-only, this passes over a file that was only touched.
    counts = split_paths(run_git(top, *_DIFF, "--no-renames", "--numstat", "-z", *arguments, "--"))
    return [each.split("\t", 2)[2] for each in counts]


def _text(top: Path, *arguments: str) -> str:
    return run_git(top, *arguments).decode(errors="replace").strip()


def _commit_id(top: Path, name: str) -> str:
    if found := try_git(top, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"):
        return found.decode().strip()
    raise TohError("USAGE", f"There is no commit or branch {name!r}.", "Check the name, or fetch it first.")


def _empty_tree(top: Path) -> str:
    return _text(top, "hash-object", "-t", "tree", "--stdin")


def _content(path: Path) -> bytes | None:
    """The content as git would store it, which for a link is its target."""
    if path.is_symlink():
        return os.fsencode(path.readlink())
    return path.read_bytes() if path.is_file() else None


def _new_name(patch: str) -> str:
    """A patch's first line has the old name and the new one, which are the same unless it says otherwise."""
    names = patch.partition("\n")[0]
    renamed = re.search(r"(?m)^rename to (.*)", patch.partition("\n@@")[0])
    return renamed[1] if renamed else names[: len(names) // 2]


def _numbered(patch: str) -> Iterator[str]:
    yield f"=== {_new_name(patch)}\n"
    number = None
    for line in patch.removesuffix("\n").split("\n")[1:]:
        if hunk := re.match(r"@@ -\S+ \+(\d+)", line):
            number = int(hunk[1])
            yield f"{line}\n"
        elif number is None:
            yield "" if line.startswith(("index ", "--- ", "+++ ")) else f"{line}\n"
        elif line.startswith(("-", "\\")):
            yield f"{'':{len(str(number))}} {line}\n"
        else:
            yield f"{number} {line}\n"
            number += 1
