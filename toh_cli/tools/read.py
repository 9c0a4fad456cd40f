"""The `read` tool: a page of a text file, an image, a folder's entries or a notebook's cells."""

import asyncio
import codecs
import hashlib
import io
import json
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from toh_cli.core.errors import ToolError
from toh_cli.core.events import Notice
from toh_cli.core.messages import ToolResult
from toh_cli.core.text import plural, well_formed
from toh_cli.images import MAX_SOURCE_BYTES
from toh_cli.images.store import looks_like_image, store_image
from toh_cli.tools.output import Redacts, clip_line
from toh_cli.tools.tool import ToolContext

_MAX_EDIT_BYTES = 32 * 2**20
HEAD_SIZE = 8192  # Bytes by which a file's kind is judged.
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_DEFAULT_LINES = 2000
_MAX_LINE_LENGTH = 4000  # Characters shown.
_LINE_BYTES = 32 * 1024  # The most that is read of one line: enough to mask a secret that straddles the cut.
_BATCH_BYTES = 64 * 1024
_CHUNK = 2**20
_NOTE_ROOM = 400

_MAX_SUGGESTIONS = 3
_MAX_COMPARED_NAMES = 5000
_MAX_OUTPUT_LINES = 20  # Shown of each output of a notebook's cell.

_Lines = str | list[str]


class _Page(Struct, kw_only=True):
    first: int
    limit: int
    lines: list[str] = []
    more: bool = False
    is_exact: bool = True  # False once a line is cut, masked or not UTF-8.
    total: int | None = None  # Lines in the file. Like the digest, unknown for one too large to edit.
    digest: str = ""

    @property
    def end(self) -> int:
        return self.first + len(self.lines)


async def read(context: ToolContext, name: str, first: int, limit: int, next_page: str) -> ToolResult:
    """`next_page` is how the model asks for the page that starts at a line."""
    path, page = context.resolve(name), _Page(first=max(1, first), limit=limit or _DEFAULT_LINES)
    is_asked = context.permissions.check(context.request("read", str(path))) is not None
    await context.require_permission("read", str(path))
    await context.find_secrets(path)
    context.shows_secrets = is_asked or _is_named_by_rule(path, context)
    is_plain = path.is_file() and path.suffix != ".ipynb"
    listing = None if is_plain else await asyncio.to_thread(_listing, path, context)
    with listing or open_regular(path) as file:
        if not listing:
            head = file.read(HEAD_SIZE)
            if looks_like_image(head):
                return await _read_image(file, context.workspace.label(path), context)
            require_text(head, path)
            file.seek(len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0)
        await asyncio.to_thread(_fill, page, file, context, is_numbered=not listing)
    if not page.lines and page.first > 1:
        length = "" if page.total is None else f", which has {plural(page.total, 'line')}"
        raise ToolError(f"Line {page.first} is past the end of the file{length}.")
    seen = {str(path): page.digest} if not listing and _is_whole_file_seen(path, page, context) else None
    notes = [] if page.lines else [f"(The {'folder' if listing else 'file'} is empty.)"]
    if listing and not path.is_dir():
        notes.append("[A notebook, shown as cells. Change a cell's source with edit.]")
    elif not (listing or page.is_exact):
        notes.append("[Some lines are cut, masked or not UTF-8, so change this file only with edit.]")
    if page.more:
        total = f" of {page.total}" if page.total else ""
        notes.append(
            f"[Lines {page.first}-{page.end - 1}{total}. Continue with {next_page.format(page.end)}.]"
        )
    return context.result("\n".join(page.lines), notes, seen=seen, details={"lines": len(page.lines)})


async def _read_image(file: BinaryIO, name: str, context: ToolContext) -> ToolResult:
    if not context.sees_images:
        context.emit(Notice(f"This model cannot see images, so it was not shown {name}."))
        return context.result(f"[image omitted: {name} is an image, and this model cannot see images]")
    file.seek(0)
    image = await store_image(await asyncio.to_thread(file.read, MAX_SOURCE_BYTES + 1), name)
    return context.result(f"Read the image {name} ({image.width}x{image.height}).", images=(image,))


def _listing(path: Path, context: ToolContext) -> BinaryIO | None:
    """The text to page through for a folder or a notebook. None for any other file."""
    if not path.exists():
        raise missing_path(path, context)
    if path.is_dir():
        lines = folder_entries(path, context.permissions.denies_reading)
    else:
        with open_regular(path) as file:
            if not (lines := _notebook_lines(file.read(_MAX_EDIT_BYTES), context)):
                return None
    return io.BytesIO("".join(f"{line}\n" for line in lines).encode())


def _is_named_by_rule(path: Path, context: ToolContext) -> bool:
    """Whether a rule allows this very file. Neither a rule for its folder nor the mode `full` counts."""
    permissions = context.permissions
    if not permissions.allows_secret_file(path):
        return False
    return permissions.policy.is_secret(path) or any(
        rule.text.startswith("read:") and context.resolve(rule.text.removeprefix("read:")) == path
        for rule in permissions.rules()
    )


def open_regular(path: Path) -> BinaryIO:
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise ToolError(f"{path} is a folder, not a file.")
    if not stat.S_ISREG(mode):
        raise ToolError(f"{path} is a pipe, socket or device, not a file.")
    # The path is already resolved and approved. The flags guard against a link or a pipe swapped in since.
    return open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb")


def read_whole(path: Path) -> bytes | None:
    """The content of a file that is to be changed; None if there is no file yet."""
    try:
        file = open_regular(path)
    except FileNotFoundError:
        return None
    with file:
        if os.fstat(file.fileno()).st_size > _MAX_EDIT_BYTES:
            limit = f"{_MAX_EDIT_BYTES >> 20} MiB"
            raise ToolError(f"{path} is over {limit}.", "Change it with a command such as sed.")
        return file.read()


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def require_text(head: bytes, path: Path) -> None:
    if head.startswith(UTF16_MARKS):
        raise ToolError(f"{path} is UTF-16 text, not UTF-8.", "Convert it with iconv.")
    if head.startswith(b"%PDF-"):
        raise ToolError(f"{path} is a PDF.", "Extract its text with a command such as pdftotext.")
    if b"\0" in head:
        raise ToolError(f"{path} is a binary file of {path.stat().st_size:,} bytes, not UTF-8 text.")


def _is_whole_file_seen(path: Path, page: _Page, context: ToolContext) -> bool:
    """Whether the model, with this page, has been shown every line of the file as it is now."""
    if page.total is None or not page.is_exact:
        return False
    digest, ranges = context.session.partly_seen.pop(path, ("", set()))
    ranges = {(page.first, page.end), *(ranges if digest == page.digest else ())}
    reached = 1
    for first, end in sorted(ranges):
        if first <= reached:
            reached = max(reached, end)
    if reached <= page.total:
        context.session.partly_seen[path] = (page.digest, ranges)
    return reached > page.total


def _fill(page: _Page, file: BinaryIO, context: ToolContext, *, is_numbered: bool) -> None:
    room = context.output_limit - _NOTE_ROOM
    if isinstance(file, io.BytesIO) or os.fstat(file.fileno()).st_size <= _MAX_EDIT_BYTES:
        page.total, page.digest = _count_and_digest(file)
    _skip_lines(file, page.first - 1)
    width = min(_MAX_LINE_LENGTH, room // 5)  # One line always fits, at four bytes a character.
    redactor = context.workspace.redactor if context.shows_secrets else context.redactor
    for raw, text in _masked_lines(file, redactor):
        shown = clip_line(text, width)
        line = f"{page.end}|{shown}" if is_numbered else shown
        room -= len(line.encode()) + 1
        if room < 0 or len(page.lines) == page.limit:
            page.more = True
            break
        page.lines.append(line)
        page.is_exact &= raw == shown.encode()


def _masked_lines(file: BinaryIO, redactor: Redacts) -> Iterator[tuple[bytes, str]]:
    """Each line as it is and as it is shown. Many are masked at once, which is far quicker."""
    while True:
        lines, size = [], 0
        while size < _BATCH_BYTES and (raw := file.readline(_LINE_BYTES)):
            lines.append(raw.removesuffix(b"\n").removesuffix(b"\r"))
            size += len(raw)
            if not raw.endswith(b"\n"):
                _skip_lines(file, 1)
        if not lines:
            return
        masked = redactor.redact(b"\n".join(lines).decode(errors="replace"))
        yield from zip(lines, masked.split("\n"), strict=True)


def _count_and_digest(file: BinaryIO) -> tuple[int, str]:
    """The number of lines from here on, and the digest of the whole file."""
    start = file.tell()
    file.seek(0)
    digest, breaks, last = hashlib.sha256(file.read(start)), 0, b"\n"
    while chunk := file.read(_CHUNK):
        digest.update(chunk)
        breaks, last = breaks + chunk.count(b"\n"), chunk
    file.seek(start)
    return breaks + (not last.endswith(b"\n")), digest.hexdigest()


def _skip_lines(file: BinaryIO, count: int) -> None:
    while count and (chunk := file.read(_CHUNK)):
        if (breaks := chunk.count(b"\n")) >= count:
            file.seek(-len(chunk.split(b"\n", count)[-1]), os.SEEK_CUR)
            return
        count -= breaks


def folder_entries(folder: Path, is_denied: Callable[[Path], object]) -> list[str]:
    """A folder's name ends in a slash. What a rule denies is left out."""
    paths = (folder / name for name in sorted(os.listdir(folder)))
    return [
        well_formed(path.name).replace("\n", "\\n") + ("/" if os.path.isdir(path) else "")
        for path in paths
        if not is_denied(path)
    ]


def missing_path(path: Path, context: ToolContext) -> ToolError:
    return ToolError(
        f"No such file or folder: {context.workspace.label(path)}.{suggest_paths(path, context)}"
    )


def suggest_paths(missing: Path, context: ToolContext) -> str:
    """A sentence that names the likeliest paths in the workspace, if there are any."""
    from difflib import get_close_matches

    policy = context.permissions.policy
    folder = next(parent for parent in missing.parents if os.path.isdir(parent))
    wrong, *rest = missing.relative_to(folder).parts
    near: list[Path] = []
    with suppress(OSError):
        names = {name.lower(): name for name in os.listdir(folder)[:_MAX_COMPARED_NAMES]}
        alike = get_close_matches(wrong.lower(), names, cutoff=0.75)
        alike += sorted(name for name in names if Path(name).stem == Path(wrong).stem.lower())
        near = [folder.joinpath(names[name], *rest) for name in alike]
    ending = f"/{missing.name.lower()}"
    for top in policy.tops:
        elsewhere = (
            name for name in context.workspace.tree(top).paths() if f"/{name.lower()}".endswith(ending)
        )
        near += (top / name for name in sorted(elsewhere, key=len)[:_MAX_SUGGESTIONS])
    labels = [
        context.workspace.label(path)
        for path in dict.fromkeys(near)
        if policy.is_in_workspace(path)
        and os.path.exists(path)
        and not context.permissions.denies_reading(path)
    ]
    return f" Did you mean {' or '.join(labels[:_MAX_SUGGESTIONS])}?" if labels else ""


class _Output(Struct):
    text: _Lines = ""
    data: dict[str, Any] = {}
    ename: str = ""
    evalue: str = ""


class _Cell(Struct):
    cell_type: str
    source: _Lines = ""
    outputs: list[_Output] = []


class _Notebook(Struct):
    cells: list[_Cell]


def _notebook_lines(data: bytes, context: ToolContext) -> list[str]:
    """The cells as text. Empty if `data` is not a notebook or has no cells, and so is better shown raw."""
    try:  # A plot's data can hold NaN, which only Python's own parser takes.
        cells = msgspec.convert(json.loads(data), _Notebook).cells
    except (ValueError, RecursionError):
        return []
    lines = []
    for number, cell in enumerate(cells, 1):
        lines += [f"[Cell {number}: {cell.cell_type}]", *_joined(cell.source).splitlines()]
        for output in cell.outputs:
            lines += _output_lines(output, context)
    return list(map(well_formed, lines))


def _output_lines(output: _Output, context: ToolContext) -> Iterator[str]:
    omitted = ", ".join(kind for kind in output.data if kind != "text/plain")
    yield f"[Output; {omitted} not shown]" if omitted else "[Output]"
    text = _joined(output.text or output.data.get("text/plain", ""))
    text = f"{output.ename}: {output.evalue}" if output.ename else re.sub(r"\x1b\[[\d;]*m", "", text)
    lines = context.redactor.redact(text).splitlines()  # Before the cut, which could split a secret.
    if (excess := len(lines) - _MAX_OUTPUT_LINES) > 1:
        half = _MAX_OUTPUT_LINES // 2
        lines[half:-half] = [f"[{excess} lines left out]"]
    yield from lines


def _joined(lines: object) -> str:
    return "".join(map(str, lines)) if isinstance(lines, list) else str(lines)
