"""How a tool changes files: work out the result, get permission, and save unless a file changed meanwhile."""

import ast
import asyncio
import codecs
import json
import os
import re
import stat
import sys
import threading
import tomllib
import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from toh_cli.core.cancellation import to_its_end
from toh_cli.core.diffs import describe_change
from toh_cli.core.errors import TohError, ToolError
from toh_cli.core.messages import FileChange, ToolResult
from toh_cli.core.paths import as_on_disk, real_path
from toh_cli.core.storage import write_atomically
from toh_cli.core.text import listed, plural, without_comments
from toh_cli.tools.masking import ResultRedactor
from toh_cli.tools.read import HEAD_SIZE, digest, read_whole, require_text, suggest_paths
from toh_cli.tools.tool import ToolContext

_MAX_PARSED_BYTES = 2 * 2**20  # Parsing more would hold up the edit.
_SOURCE_NAME = "<toh-edit>"
# Files whose readers take comments and trailing commas.
_JSON_WITH_COMMENTS = (
    r"/(\.vscode|\.devcontainer|\.zed|Code/User)/|/([tj]sconfig[^/]*|\.[^/]*|devcontainer|deno|biome|turbo"
    r"|tslint|typedoc|rush|nx|wrangler|api-extractor|appsettings[^/]*|launchSettings|pyrightconfig)\.json$"
)

_save_lock = threading.Lock()  # Subagents run side by side, and may change the same file.


class TextFile(Struct):
    """A file that is being revised."""

    name: str  # As the model gave it.
    text: str  # Without the BOM. Bytes that are not UTF-8 are held as surrogates, so they come back intact.
    bom: bytes
    is_utf8: bool
    exists: bool
    is_known: bool  # Whether the model has seen all of it.

    @classmethod
    def decode(cls, name: str, data: bytes | None, *, is_known: bool = False) -> "TextFile":
        exists, data = data is not None, data or b""
        bom = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
        try:
            return cls(name, data.decode("utf-8-sig"), bom, True, exists, is_known)
        except UnicodeDecodeError:
            return cls(name, data.decode("utf-8-sig", "surrogateescape"), bom, False, exists, is_known)

    def encode(self) -> bytes:
        return self.bom + self.text.encode(errors="surrogateescape")


class FileEdit(Struct, frozen=True):
    """What a call does to one file."""

    path: str
    # Changes the file's text, and returns what the model is told once it is saved. None deletes the file.
    revise: Callable[[TextFile, ResultRedactor], str] | None
    is_whole: bool = False  # Whether it gives all of the content, and so can create the file.
    move_to: str | None = None


class _Plan(Struct):
    """One file's content before the call, and after the edits so far. None means that it does not exist."""

    name: str
    before: bytes | None
    after: bytes | None
    is_known: bool  # Whether the model knows all of `after`.
    moved_from: Path | None = None
    change: FileChange | None = None


def write_file(path: str, content: str) -> FileEdit:
    def revise(file: TextFile, redactor: ResultRedactor) -> str:
        text = content
        if file.text:
            redactor.check_change(file.text, text)  # Reading the file, as advised below, would not help.
            if not file.is_utf8:
                raise ToolError(f"{path} is not UTF-8, and writing would change its encoding.", "Use edit.")
            if not file.is_known:
                message = f"{path} exists, and you have not read all of it as it is now."
                raise ToolError(message, "Read it first, or use edit.")
            # The model sees neither a BOM nor CRLF, so it cannot be asked to keep them.
            text = text.removeprefix("\ufeff") if file.bom else text
            if file.text.count("\r\n") * 2 > file.text.count("\n") and "\r" not in text:
                text = text.replace("\n", "\r\n")
        file.text = text
        lines = plural(text.count("\n") + (text[-1:] not in ("", "\n")), "line")
        return f"{'Replaced' if file.exists else 'Created'} {path} ({lines})."

    return FileEdit(path, revise, is_whole=True)


async def change_files(edits: list[FileEdit], context: ToolContext) -> ToolResult:
    """Make the edits in order: all of them, or none."""
    places = [(edit, *_resolve(edit, context)) for edit in edits]
    paths = list(dict.fromkeys(path for _, source, target in places for path in (source, target)))
    for path in paths:  # Refuse a denied call before any file is read, so that its errors reveal nothing.
        context.permissions.check(context.request("edit", str(path)))
    await context.find_secrets(*paths)
    plans: dict[Path, _Plan] = {}
    try:
        reports = await asyncio.to_thread(
            lambda: [_plan(*place, plans, context) for place in places] + _review(plans, context)
        )
    except ToolError:
        for path in paths:  # The error may quote a file.
            await context.require_permission("read", str(path))
        raise
    await _require_permission(plans, context)
    await _save({path: plan for path, plan in plans.items() if plan.change}, context)
    seen = {str(path): digest(p.after) for path, p in plans.items() if p.is_known and p.after is not None}
    changes = [plan.change for plan in plans.values() if plan.change]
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
        if as_on_disk(context.resolve(folder or ".") / name).is_symlink():  # `source` is the link's target.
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
        similar = suggest_paths(source, context)
        raise ToolError(f"{edit.path} does not exist.{similar}", "" if similar else "Create it with write.")
    if not edit.revise:
        plan.after = None
        return f"Deleted {edit.path}."
    require_text((plan.after or b"")[:HEAD_SIZE], source)
    file = TextFile.decode(edit.path, plan.after, is_known=plan.is_known)
    # Deleting a file first must not get a mask past the check.
    earlier = file.text if file.exists else TextFile.decode(edit.path, plan.before).text
    report = edit.revise(file, context.redactor)
    context.redactor.check_change(earlier, file.text)
    plan.after, plan.is_known = file.encode(), plan.is_known or edit.is_whole
    if target == source:
        return report
    if (moved := plans[target]).after is not None:
        raise ToolError(f"{edit.move_to} exists, so {edit.path} cannot be moved there.")
    moved.after, moved.is_known, moved.moved_from, plan.after = plan.after, plan.is_known, source, None
    return f"{report} Moved {edit.path} to {edit.move_to}.".lstrip()


def _review(plans: dict[Path, _Plan], context: ToolContext) -> list[str]:
    """Give each plan its diff, and return the warnings about syntax."""
    found = []
    for path, plan in plans.items():
        if plan.after == plan.before:
            continue
        texts = (TextFile.decode(plan.name, data).text for data in (plan.before, plan.after))
        before, after = ("" if "\0" in text[:HEAD_SIZE] and plan.after is None else text for text in texts)
        plan.change = describe_change(context.workspace.label(path), before, after)
        # A file that did not parse before may be a template, or in a newer dialect.
        earlier = plans[plan.moved_from or path].before or b""
        error = _syntax_error(path, plan.after or b"") if len(earlier) <= _MAX_PARSED_BYTES else ""
        if error and not _syntax_error(path, earlier):
            found.append(f"Warning: {plan.name} was saved, but does not parse as {error}.")
    return found


def _syntax_error(path: Path, data: bytes) -> str:
    if len(data) > _MAX_PARSED_BYTES or not data.strip():
        return ""
    try:
        if path.suffix in (".py", ".pyi"):
            # `catch_warnings` is not safe in a thread, so this filter stays, for this one name.
            warnings.filterwarnings("ignore", module=_SOURCE_NAME)
            ast.parse(data, _SOURCE_NAME)
        elif path.suffix in (".json", ".ipynb"):
            text = data.decode("utf-8-sig", "replace")
            has_comments = re.search(_JSON_WITH_COMMENTS, str(path))
            json.loads(without_comments(text) if has_comments else text, parse_int=str)
        elif path.suffix == ".toml":
            tomllib.loads(data.decode("utf-8-sig", "replace"))
    except SyntaxError as error:
        # The version is named because the project's own Python may be newer.
        return f"Python {sys.version_info[0]}.{sys.version_info[1]}: {error.msg} (line {error.lineno})"
    except ValueError as error:
        return f"{path.suffix[1:].upper()}: {error}"
    except (RecursionError, MemoryError, SystemError):  # The parser's limits, not the file's fault.
        pass
    return ""


async def _require_permission(plans: dict[Path, _Plan], context: ToolContext) -> None:
    """One answer can cover all the ordinary files. One that needs more care gets a question of its own."""
    questions = {path: context.permissions.check(context.request("edit", str(path))) for path in plans}
    asked = {path: question for path, question in questions.items() if question}
    ordinary = {path: change for path in asked if not asked[path].why and (change := plans[path].change)}
    is_covered = False
    for path, plan in plans.items():
        if not plan.change:
            await context.require_permission("read", str(path))
        elif path in asked and not (is_covered and path in ordinary):
            more = tuple(ordinary.values()) if ordinary.pop(path, None) else ()
            answer = await context.require_permission(
                "edit", str(path), change=plan.change, more_changes=more
            )
            is_covered = is_covered or bool(more and answer and answer.allows_more)


async def _save(plans: dict[Path, _Plan], context: ToolContext) -> None:
    await context.before_change(*plans)
    stop = threading.Event()
    await to_its_end(asyncio.to_thread(_store_all, plans, stop), on_cancel=stop.set)


def _store_all(plans: dict[Path, _Plan], stop: threading.Event) -> None:
    """A failure or an interrupt puts the files back. Deletions come last, so that a kill loses nothing."""
    statuses = {
        path: path.stat() for path, plan in plans.items() if plan.before is not None and path.exists()
    }
    new_folders = {folder for path in plans for folder in takewhile(_is_missing, path.parents)}
    saved: list[Path] = []

    def take_back() -> list[str]:
        """Restore the saved files, and return the names of any that could not be restored."""
        left = []
        for path in reversed(saved):
            plan = plans[path]
            try:
                _store(path, replace(plan, before=plan.after, after=plan.before), statuses.get(path))
            except (ToolError, TohError, OSError):
                left.append(plan.name)
        for folder in sorted(new_folders, reverse=True):
            with suppress(OSError):
                folder.rmdir()
        return left

    try:
        for path, plan in sorted(plans.items(), key=lambda item: item[1].after is None):
            if stop.is_set():
                take_back()
                return
            _store(path, plan, statuses.get(plan.moved_from or path))
            saved.append(path)
    except Exception as error:
        if left := take_back():
            message = (
                f"{plan.name} could not be saved, and the change to {listed(left)} could not be taken back."
            )
            raise ToolError(message, "Read them again.") from error
        raise


def _is_missing(folder: Path) -> bool:
    return not os.path.exists(folder)


def _store(path: Path, plan: _Plan, status: os.stat_result | None) -> None:
    """Delete the file, or write it with the owner in `status`. A moved file gets that mode too."""
    with _save_lock:
        if real_path(path) != path or read_whole(path) != plan.before:
            raise ToolError(f"{plan.name} changed meanwhile, so nothing was written.", "Read it again.")
        if plan.after is None:
            path.unlink()
            return
        mode = stat.S_IMODE(status.st_mode) if status and plan.before is None else None
        write_atomically(path, plan.after, mode, sync=status is not None)  # A new file has nothing to lose.
        if status and (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
            with suppress(PermissionError):  # Matters most for root, in a container on the user's files.
                os.chown(path, -1, status.st_gid)  # Any member of the group may do this much.
                os.chown(path, status.st_uid, -1)
