"""What the tools that change files share: show the diffs, get permission, and save what is still the same."""

from __future__ import annotations

import asyncio
import codecs
import os
import stat
import threading
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from toh_cli.core.errors import ToolError
from toh_cli.core.events import ApprovalKind
from toh_cli.core.messages import FileChange, ToolResult
from toh_cli.core.paths import as_on_disk, real_path
from toh_cli.core.storage import write_atomically
from toh_cli.tools.read import HEAD_SIZE, digest, read_whole, require_text
from toh_cli.tools.tool import Arguments, Tool, ToolContext

if TYPE_CHECKING:
    from toh_cli.tools.masking import ResultRedactor

_save_lock = threading.Lock()  # Subagents run side by side, and may change the same file.


class TextFile(Struct, frozen=True):
    name: str  # As the model gave it.
    text: str  # Without the BOM. Bytes that are not UTF-8 are held as surrogates, so they come back intact.
    bom: bytes
    exists: bool
    is_known: bool  # Whether the model has seen all of it.

    @classmethod
    def decode(cls, name: str, data: bytes | None, *, is_known: bool = False) -> TextFile:
        exists, data = data is not None, data or b""
        bom = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
        return cls(name, data.decode("utf-8-sig", "surrogateescape"), bom, exists, is_known)

    def encode(self, text: str) -> bytes:
        """`text` as this file's next content."""
        return self.bom + text.encode(errors="surrogateescape")

    @property
    def is_utf8(self) -> bool:
        try:
            self.text.encode()
        except UnicodeEncodeError:
            return False
        return True


class Revision(Struct, frozen=True):
    text: str
    report: str  # What the model is told once it is saved.


class FileEdit(Struct, frozen=True):
    """What a call does to one file."""

    path: str
    revise: Callable[[TextFile, ResultRedactor], Revision] | None  # None deletes the file.
    is_whole: bool = False  # Whether it gives all of the content, and so can create the file.
    move_to: str | None = None


class _Plan(Struct):
    """One file's content before the call, and after the edits so far. None is no file."""

    name: str
    before: bytes | None
    after: bytes | None
    is_known: bool  # Whether the model knows all of `after`.
    moved_from: Path | None = None
    change: FileChange | None = None


class FileTool(Tool[Arguments]):
    kind = "edit"
    subject_argument = "path"
    changes_files = True

    @abstractmethod
    def file_edits(self, arguments: Arguments) -> list[FileEdit]:
        """These are made in order, all or none."""

    async def run(self, arguments: Arguments, context: ToolContext) -> ToolResult:
        edits = await asyncio.to_thread(self.file_edits, arguments)
        places = [(edit, *_resolve(edit, context)) for edit in edits]
        paths = list(dict.fromkeys(path for _, source, target in places for path in (source, target)))
        for path in paths:  # A call that is sure to be denied is denied now, so that it learns nothing.
            context.permissions.check(context.request("edit", str(path)))
        await context.find_secrets(*paths)
        plans: dict[Path, _Plan] = {}
        reports = []
        for edit, source, target in places:
            try:
                reports.append(await asyncio.to_thread(_plan, edit, source, target, plans, context))
            except ToolError:
                for path in dict.fromkeys([*plans, source]):  # The error may quote a file.
                    await context.require_permission("read", str(path))
                raise
        reports += await asyncio.to_thread(_review, plans, context)
        await _require_permission(plans, context)
        changed = {path: plan for path, plan in plans.items() if plan.change}
        await _save(changed, context)
        seen = {str(path): digest(p.after) for path, p in plans.items() if p.is_known and p.after is not None}
        changes = [plan.change for plan in changed.values() if plan.change]
        return context.result(
            "\n".join(filter(None, reports)) or "Nothing changed.",
            change=changes[0] if changes else None,
            more_changes=tuple(changes[1:]),
            seen=seen or None,
        )


def _resolve(edit: FileEdit, context: ToolContext) -> tuple[Path, Path]:
    """Where the file is, and where it will be."""
    for name in (edit.path, edit.move_to or ""):
        if name.endswith("/"):
            raise ToolError(f"{name} names a folder, not a file.")
    source = context.resolve(edit.path, may_create=edit.is_whole)
    if edit.move_to or not edit.revise:
        folder, name = os.path.split(edit.path)
        if as_on_disk(context.resolve(folder or ".") / name).is_symlink():  # `source` is what it leads to.
            raise ToolError(f"{edit.path} is a symbolic link.", "Move or delete it with a command.")
    return source, context.resolve(edit.move_to, may_create=True) if edit.move_to else source


def _plan(edit: FileEdit, source: Path, target: Path, plans: dict[Path, _Plan], context: ToolContext) -> str:
    """Add one edit to `plans`, and return its report."""
    for path, name in ((source, edit.path), (target, edit.move_to or edit.path)):
        if path not in plans:
            data = read_whole(path)
            if data is not None and not os.access(path, os.W_OK):
                raise ToolError(f"{name} is read-only.", "Ask the user before changing that.")
            is_known = data is not None and context.session.seen.get(str(path)) == digest(data)
            plans[path] = _Plan(name, data, data, is_known)
    plan = plans[source]
    if plan.after is None and not edit.is_whole:
        from toh_cli.tools.read import suggest_paths

        similar = suggest_paths(source, context)
        raise ToolError(f"{edit.path} does not exist.{similar}", "" if similar else "Create it with write.")
    if not edit.revise:
        plan.after = None
        return f"Deleted {edit.path}."
    require_text((plan.after or b"")[:HEAD_SIZE], source)
    file = TextFile.decode(edit.path, plan.after, is_known=plan.is_known)
    revision = edit.revise(file, context.redactor)
    if plan.after is None and plan.before:  # Deleting a file first must not get a mask past the check.
        context.redactor.check_change(plan.before.decode(errors="replace"), revision.text)
    plan.after, plan.is_known = file.encode(revision.text), plan.is_known or edit.is_whole
    if target == source:
        return revision.report
    if (moved := plans[target]).after is not None:
        raise ToolError(f"{edit.move_to} exists, so {edit.path} cannot be moved there.")
    moved.after, moved.is_known, moved.moved_from, plan.after = plan.after, plan.is_known, source, None
    return f"{revision.report} Moved {edit.path} to {edit.move_to}.".lstrip()


def _review(plans: dict[Path, _Plan], context: ToolContext) -> list[str]:
    """Give each plan its diff, and return the warnings about syntax."""
    from toh_cli.core.diffs import describe_change
    from toh_cli.tools.syntax import syntax_warning

    warnings = []
    for path, plan in plans.items():
        if plan.after == plan.before:
            continue
        texts = (TextFile.decode(plan.name, data).text for data in (plan.before, plan.after))
        before, after = ("" if "\0" in text[:HEAD_SIZE] and plan.after is None else text for text in texts)
        plan.change = describe_change(context.workspace.label(path), before, after)
        if warning := syntax_warning(path, plans[plan.moved_from or path].before, plan.after or b""):
            warnings.append(f"Warning: {plan.name} was saved, but {warning}.")
    return warnings


async def _require_permission(plans: dict[Path, _Plan], context: ToolContext) -> None:
    """One answer can cover all the ordinary files. One that needs more care gets a question of its own."""
    ordinary = {}
    for path, plan in plans.items() if len(plans) > 1 else ():
        question = context.permissions.check(context.request("edit", str(path)))
        if plan.change and question and not question.why:
            ordinary[path] = plan.change
    allowed: set[Path] = set()
    for path, plan in plans.items():
        if path not in allowed:
            more = tuple(ordinary.values()) if ordinary.pop(path, None) else ()
            kind: ApprovalKind = "edit" if plan.change else "read"
            answer = await context.require_permission(kind, str(path), change=plan.change, more_changes=more)
            if more and answer and answer.allows_more:
                allowed = set(ordinary)


async def _save(plans: dict[Path, _Plan], context: ToolContext) -> None:
    """If one file fails, the others are put back. Deletions come last, so an interrupt loses nothing."""
    statuses = {
        path: path.stat() for path, plan in plans.items() if plan.before is not None and path.exists()
    }
    saved = []
    try:
        for path, plan in sorted(plans.items(), key=lambda item: item[1].after is None):
            await context.before_change(path)  # Undo records one file at a time.
            await asyncio.to_thread(_store, path, plan, statuses.get(plan.moved_from or path))
            saved.append((path, replace(plan, before=plan.after, after=plan.before)))
    except Exception:
        for path, plan in reversed(saved):
            await context.before_change(path)
            await asyncio.to_thread(_store, path, plan, statuses.get(path))
        raise


def _store(path: Path, plan: _Plan, status: os.stat_result | None) -> None:
    """Delete the file, or write it with the owner in `status`. One that was moved gets its mode too."""
    with _save_lock:
        if real_path(path) != path or read_whole(path) != plan.before:
            raise ToolError(f"{plan.name} changed meanwhile, so nothing was written.", "Read it again.")
        if plan.after is None:
            path.unlink()
            return
        mode = stat.S_IMODE(status.st_mode) if status and plan.before is None else None
        write_atomically(path, plan.after, mode)
        if status and (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
            with suppress(PermissionError):  # Matters most for root, in a container on the user's files.
                os.chown(path, status.st_uid, status.st_gid)
