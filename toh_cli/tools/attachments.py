"""Files, folders and piped bytes as parts of a user's message, given as such or mentioned with `@`."""

from __future__ import annotations

import asyncio
import os
import re
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from msgspec import Struct

from toh_cli.config.project import deny_rules
from toh_cli.core.errors import Command, Hint, TohError
from toh_cli.core.messages import NOT_ATTACHED, NOT_UTF8, Image, Note, Text, UserPart
from toh_cli.core.paths import real_path, typed_path
from toh_cli.core.text import one_line, one_typo_apart, plural
from toh_cli.images import IMAGE_SUFFIXES, MAX_SOURCE_BYTES, MIB
from toh_cli.images.store import looks_like_image, store_image
from toh_cli.providers.route import Route
from toh_cli.tools.permissions.paths import PathPolicy
from toh_cli.tools.permissions.rules import parse_rule

CLOSING_PUNCTUATION = ".,;:!?)]}>\"'）」"

# The `@` follows no ASCII word, which rules out mail addresses but not Chinese, written without spaces.
_MENTION = r"""(?x) (?<![A-Za-z0-9_@/\\.`]) @ (?:
    (?: "([^"\n]+)" | '([^'\n]+)' ) ([:\#][L\d-]+)?
    | ((?: \\[ ] | [\u00a0\u202f] | [^\s，。；：！？、] )+)
)"""
_LINES = r"(.+?)(?::|#L?)(\d{1,9})(?:-L?(\d{1,9})|:\d+)?"  # Also a link's #L10-L20, and a compiler's 10:5.
_MAX_NAME_LENGTH = 4096
_PLAIN_NAME = r"[\w ~./+-]*\w[\w ~./+-]*"
# Only these endings tell a file from `@functools.cache` or `@example.com`.
_FILE_ENDING = (
    r"(?i)\.(py[iw]?|ipynb|[cm]?[jt]sx?|vue|svelte|go|rs|rb|php|java|kts?|scala|swift|cs|[ch](pp)?|cc|lua|dart"
    r"|exs?|zig|sh|sql|tf|proto|html?|s?css|mdx?|rst|txt|log|[ct]sv|json[cl]?|ya?ml|toml|ini|cfg|conf|xml|lock"
    r"|diff|pdf|png|jpe?g|gif|webp|svg)$"
)

MAX_TEXT_BYTES = 8 * MIB  # About two million tokens, which no context window holds.
MAX_IMAGES_PER_MESSAGE = 20

_PDF = b"%PDF-"
_NAME_WIDTH = 300
_MAX_FOLDER_ENTRIES = 500
_MAX_UNREADABLE = 0.3  # A file with a larger share of invalid bytes is not UTF-8 text at all.


class Mention(Struct, frozen=True):
    name: str  # As it was typed.
    path: Path | None  # None if there is nothing of that name.
    lines: tuple[int, int] | None = None  # The first and the last, from 1.


def find_mentions(text: str, root: Path) -> list[Mention]:
    """The distinct `@` mentions. A name that does not exist counts only if path-like and outside code."""
    found: dict[object, Mention] = {}
    for match in re.finditer(_MENTION, text):
        word = match[4].replace("\\ ", " ") if match[4] else (match[1] or match[2]) + (match[3] or "")
        if len(word) > _MAX_NAME_LENGTH:
            continue
        # A no-break space can be in a name, or after it.
        starts = [word, *(word[: space.start()] for space in [*re.finditer("[\u00a0\u202f]", word)][::-1])]
        names = dict.fromkeys(name for each in starts for name in (each, each.rstrip(CLOSING_PUNCTUATION)))
        if mention := next(filter(None, (_existing(name, root) for name in names)), None):
            found.setdefault((mention.path, mention.lines), mention)
        elif _looks_like_path(name := [*names][-1], root) and not text.count("```", 0, match.start()) % 2:
            found[name] = Mention(name, None)
    return [*found.values()]


def _existing(name: str, root: Path) -> Mention | None:
    path = typed_path(name, root)
    # Unlike `Path`'s methods, `os.path` accepts a name of any length. `@/` and `@...` name no folder.
    if os.path.isfile(path) or (os.path.isdir(path) and re.search(r"\w|\./", name)):
        return Mention(name, path)
    if (part := re.fullmatch(_LINES, name)) and os.path.isfile(path := typed_path(part[1], root)):
        return Mention(name, path, (int(part[2]), int(part[3] or part[2])))
    return None


def _looks_like_path(name: str, root: Path) -> bool:
    """False for a decorator, a person's handle, or a package such as `@types/node`."""
    name = part[1] if (part := re.fullmatch(_LINES, name)) else name
    first, slash, _ = name.partition("/")
    is_in_folder = first and slash and os.path.isdir(typed_path(f"{first}/", root))
    is_path = is_in_folder or name.endswith("/") or re.search(_FILE_ENDING, name)
    return bool(re.fullmatch(_PLAIN_NAME, name) and (is_path or _is_near_a_name(name.lower(), root)))


def _is_near_a_name(typed: str, root: Path) -> bool:
    """Whether `typed` is a name in `root` with a typo or without its suffix. Short words would all match."""
    with suppress(OSError):
        names = map(str.lower, os.listdir(root) if len(typed) > 3 else ())
        return any(one_typo_apart(typed, name) or name.startswith(f"{typed}.") for name in names)
    return False


async def attach_file(path: Path, label: str) -> UserPart:
    """An image, a text file's content, or a reference to a PDF. `label` is the path as the user gave it."""
    name = one_line(label, _NAME_WIDTH)
    data = await asyncio.to_thread(_read, path, name)
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return await store_image(data, name)
    if data.startswith(_PDF) and path.is_file():
        return _pdf_reference(path, name)
    return await attach_bytes(data, name)


async def attach_bytes(data: bytes, name: str) -> UserPart:
    """An image or text. Anything else is refused."""
    if looks_like_image(data):
        return await store_image(data, name)
    text = text_in(data, name)
    details = plural(len(data.splitlines()), "line") if text else "empty"
    if unreadable := text.count("\ufffd"):
        details += f", {plural(unreadable, 'character')} {NOT_UTF8}"
    return Note(f'<attachment name="{name}">\n{text}\n</attachment>', f"{name} ({details})")


async def attach_mention(mention: Mention, is_denied: Callable[[Path], object]) -> UserPart:
    """A file, some of its lines, or the names in a folder without those that `is_denied`."""
    path, name = mention.path, one_line(mention.name, _NAME_WIDTH)
    if not path:
        return _not_attached(name, "not found", f"There is no {name}.")
    try:
        if path.is_dir():
            return await asyncio.to_thread(_folder_listing, path, name, is_denied)
        if not mention.lines:
            return await attach_file(path, name)
        if data := await asyncio.to_thread(_read_lines, path, *mention.lines):
            return await attach_bytes(data, name)
    except OSError as error:
        raise _unreadable(name, error) from error
    return _not_attached(name, "no such lines", f"{name} names lines that the file does not have.")


def warnings_about(parts: Sequence[UserPart]) -> list[str]:
    """The labels of the attachments that did not arrive as the user would expect."""
    return [part.label for part in parts if isinstance(part, Note) and part.is_warning]


async def prompt_parts(
    text: str, root: Path, files: Sequence[str | Path] = (), deny: Sequence[str] = ()
) -> list[UserPart]:
    return [*([Text(text)] if text.strip() else ()), *await attach_files(text, root, files, deny)]


def note_if_denied(path: Path, label: str, root: Path, deny: Sequence[str]) -> Note | None:
    """What is sent in place of a file that a rule of the settings, or one in `deny`, forbids reading."""
    rule = _denying_rule(root, deny)(real_path(path))
    return _denied(one_line(label, _NAME_WIDTH), rule) if rule else None


async def attach_files(
    text: str, root: Path, files: Sequence[str | Path] = (), deny: Sequence[str] = ()
) -> list[UserPart]:
    """The `files`, then what `text` mentions with `@`, each once."""
    named = {real_path(root / file): str(file) for file in files}
    parts = [
        note_if_denied(root / file, file, root, deny) or await attach_file(root / file, file)
        for file in named.values()
    ]
    if "@" not in text:
        return parts

    policy, seen = PathPolicy(root), set[object]((path, None) for path in named)
    denying_rule = _denying_rule(root, deny)
    for mention in find_mentions(text, root):
        path, name = mention.path, one_line(mention.name, _NAME_WIDTH)
        if (key := (real_path(path), mention.lines) if path else name) in seen:
            continue
        seen.add(key)
        if path and policy.is_secret(policy.follow(path)):  # No error: "ignore @.env" is a fair request.
            why = f"{name} may hold secrets, so its content is not attached."
            parts.append(_not_attached(name, "secret file", why))
        elif path and (rule := denying_rule(real_path(path))):
            parts.append(_denied(name, rule))
        else:
            parts.append(await attach_mention(mention, denying_rule))
    return parts


def check_images(parts: Sequence[UserPart], route: Route) -> None:
    """Refuse a new message whose images the model could not see."""
    names = [part.name for part in parts if isinstance(part, Image)]
    if names and not route.model.images:
        model = route.reference
        command = Command(f"toh models set {model} --images")
        hint = Hint("Choose a model with vision.", "If this one has it, run {}.", command)
        raise _refusal(f"{model} accepts text only, so it cannot see {', '.join(names)}.", hint)
    if len(names) > MAX_IMAGES_PER_MESSAGE:
        message = f"The message has {len(names)} images; the limit is {MAX_IMAGES_PER_MESSAGE}."
        raise _refusal(message, "Send the others in the next message.")


def _read(path: Path, name: str) -> bytes:
    try:
        # Without O_NONBLOCK, opening a named pipe that has no writer never returns.
        with open(path, "rb", opener=lambda file, flags: os.open(file, flags | os.O_NONBLOCK)) as file:
            mode = os.fstat(file.fileno()).st_mode
            os.set_blocking(file.fileno(), True)
            data = file.read(MAX_SOURCE_BYTES + 1) if stat.S_ISREG(mode) or stat.S_ISFIFO(mode) else b""
    except OSError as error:
        raise _unreadable(name, error) from error
    if not data and not stat.S_ISREG(mode):
        raise TohError("USAGE", f"Cannot attach {name}: it is a device or an empty pipe.", "Attach a file.")
    return data


def _read_lines(path: Path, first: int, last: int) -> bytes:
    """Stream the lines, so that the size limit applies to the range and not to the whole file."""
    data = bytearray()
    with path.open("rb") as file:
        for line in islice(file, max(first - 1, 0), last):
            data += line
            if len(data) > MAX_TEXT_BYTES:
                break
    return bytes(data)


def _folder_listing(folder: Path, name: str, is_denied: Callable[[Path], object]) -> Note:
    from toh_cli.tools.read import folder_entries

    entries = folder_entries(real_path(folder), is_denied)
    label = f"{name} (folder, {plural(len(entries), 'name')})"
    if len(entries) > _MAX_FOLDER_ENTRIES:
        entries[_MAX_FOLDER_ENTRIES:] = [f"[and {len(entries) - _MAX_FOLDER_ENTRIES:,} more]"]
    return Note("\n".join([f'<folder name="{name}">', *entries, "</folder>"]), label)


def _denying_rule(root: Path, deny: Sequence[str]) -> Callable[[Path], str]:
    from toh_cli.tools.permissions.deny import DenyRules

    written = (*((text, root) for text in deny), *deny_rules(root))
    rules = DenyRules([(parse_rule(text), folder) for text, folder in written], PathPolicy(root))
    return partial(rules.for_path, "read")


def text_in(data: bytes, name: str) -> str:
    if data.startswith(_PDF):
        raise _refusal(f"{name} is a PDF.", "Save it and attach the file, or pipe its text instead.")
    if len(data) > MAX_TEXT_BYTES:
        hint = "Send a part of it, or name the file in the prompt so that the model can search it."
        raise _refusal(f"{name} is larger than {MAX_TEXT_BYTES // MIB} MiB.", hint)
    text = data.decode("utf-8-sig", errors="replace")
    if "\0" in text or text.count("\ufffd") > len(text) * _MAX_UNREADABLE:
        hint = "Attach UTF-8 text, a PDF, or a PNG, JPEG, WebP or GIF image."
        raise _refusal(f"{name} is binary data, or text that is not UTF-8.", hint)
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")


def _pdf_reference(path: Path, name: str) -> Note:
    place = one_line(str(path.absolute()), 4096)
    return Note(
        f"The user attached the PDF {place} ({plural(path.stat().st_size, 'byte')}). Its content is not "
        "included here. To read it, run a command such as pdftotext.",
        f"{name} (PDF, by reference)",
    )


def _not_attached(name: str, reason: str, for_model: str) -> Note:
    return Note(for_model, f"{name} ({reason}, {NOT_ATTACHED})")


def _denied(name: str, rule: str) -> Note:
    return _not_attached(name, "denied by a rule", f"The user's rule {rule} denies reading {name}.")


def _unreadable(name: str, error: OSError) -> TohError:
    return TohError("USAGE", f"Cannot attach {name}: {error.strerror}.", "Check the path.")


def _refusal(message: str, hint: Hint | str) -> TohError:
    return TohError("UNSUPPORTED_CONTENT", message, hint)
