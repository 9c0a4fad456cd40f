"""The edit engine: finding the text to replace, and replacing it with line endings and secrets kept."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, islice, product
from typing import NamedTuple

from toh_cli.core.errors import ToolError
from toh_cli.core.secrets import MASK, mask_spans
from toh_cli.core.text import common_ends, occurrences, plural
from toh_cli.tools.changes import FileEdit, TextFile
from toh_cli.tools.masking import ResultRedactor
from toh_cli.tools.output import clip_line

_TAB_WIDTHS = (4, 8, 2, 3)
_MAX_QUOTED = 30
_MAX_QUOTED_MATCHES = 3
_MAX_PATTERN_LENGTH = 20_000
_MAX_COMPARED = 5000  # Lines searched for a similar one when none is equal.


class Replacement(NamedTuple):
    start: int
    end: int
    text: str
    exact: bool = True


class Lines(list[str]):
    """The lines of a text, which may lack its final newline."""

    def __init__(self, text: str) -> None:
        super().__init__(text.removesuffix("\n").split("\n") if text else ())
        self._starts = [0, *accumulate(len(line) + 1 for line in self)]
        self._size = len(text)

    def replacement(self, first: int, end: int, new: list[str]) -> Replacement:
        start, stop, text = self._starts[first], self._starts[end], "".join(f"{line}\n" for line in new)
        if stop > self._size:
            text = ("\n" if start > self._size else "") + text.removesuffix("\n")
        return Replacement(min(start, self._size), min(stop, self._size), text)


def edit_file(path: str, edits: Sequence[tuple[str, str, bool]]) -> FileEdit:
    """Each edit is the old text, the new text, and whether to replace every match."""

    def revise(file: TextFile, redactor: ResultRedactor) -> str:
        original, made = file.text, list[Replacement]()
        # A file that is all CRLF is converted once, and not for each edit.
        if is_crlf := 0 < original.count("\r\n") == original.count("\n") == original.count("\r"):
            file.text = original.replace("\r", "")
        for number, edit in enumerate(edits, 1):
            try:
                made += _edit(file, redactor, *edit)
            except ToolError as error:
                which = f"Edit {number} of {len(edits)} failed, so none was made: " if len(edits) > 1 else ""
                raise ToolError(which + error.message, error.advice) from None
        file.text = file.text.replace("\n", "\r\n") if is_crlf else file.text
        if file.text == original or all(old == new for old, new, _ in edits):
            raise ToolError("new_text is the same as what is there, so nothing would change.")
        line = original.replace("\r\n", "\n").count("\n", 0, min(each.start for each in made)) + 1
        report = f"Edited {path}: {plural(len(made), 'replacement')}, from line {line}."
        is_exact = all(each.exact for each in made)
        return (
            report if is_exact else f"{report} The whitespace differed; the file's own indentation was kept."
        )

    return FileEdit(path, revise)


def insert_lines(path: str, after: int, new: str) -> FileEdit:
    added = Lines(new.replace("\r\n", "\n") or "\n")

    def find(text: str) -> list[Replacement]:
        if after > len(lines := Lines(text)):
            length = plural(len(lines), "line")
            raise ToolError(f"insert_line is past the end of the file, which has {length}.")
        return [lines.replacement(after, after, added)]

    def revise(file: TextFile, redactor: ResultRedactor) -> str:
        replace_in(file, find, redactor)
        return f"Edited {path}: {plural(len(added), 'line')} inserted after line {after}."

    return FileEdit(path, revise)


def _edit(file: TextFile, redactor: ResultRedactor, old: str, new: str, every: bool) -> list[Replacement]:
    old, new = (text.replace("\r\n", "\n").removeprefix(file.bom.decode()) for text in (old, new))
    if not old:
        raise ToolError("old_text is empty.", "Give the text to replace, or use write.")
    if not (file.is_utf8 or (old + new).isascii()):
        raise ToolError(f"{file.name} is not UTF-8, so old_text and new_text must be plain ASCII.")
    if "\n" in old and "\r" in file.text and "\n" not in file.text:
        raise ToolError(f"The lines of {file.name} end in a lone CR.", "Write each line break as \\r.")
    if file.name.endswith(".ipynb"):
        return replace_in(file, lambda text: _find(text, *_as_in_notebook(text, old, new), every), redactor)
    return replace_in(file, partial(_find, old=old, new=new, every=every), redactor)


def _as_in_notebook(text: str, old: str, new: str) -> tuple[str, str]:
    """`read` shows a cell's source as plain lines, while the file holds each as a JSON string."""
    gap = re.search(r'"source": ?\[(\s*)"', text)
    between_strings = f'\\n",{gap[1] or " "}"' if gap else "\\n"
    for joint, is_ascii in product((between_strings, "\\n"), (False, True)):
        for pair in ((old, new), (old.removesuffix("\n"), new.removesuffix("\n"))):
            escaped_old, escaped_new = (
                joint.join(json.dumps(line, ensure_ascii=is_ascii)[1:-1] for line in part.split("\n"))
                for part in pair
            )
            if escaped_old and escaped_old in text:
                return escaped_old, escaped_new
    return old, new


def replace_in(
    file: TextFile, find: Callable[[str], list[Replacement]], redactor: ResultRedactor
) -> list[Replacement]:
    """Make the replacements that `find` chooses. It is given the text with LF for CRLF."""
    has_cr = "\r" in file.text
    text = file.text.replace("\r\n", "\n") if has_cr else file.text
    try:
        replacements = find(text)
    except ToolError:
        # The model may have copied a mask. An error, too, has to quote the lines as they were shown.
        if not (secrets := redactor.find(text)):
            raise
        masked = mask_spans(text, secrets)
        replacements = [_unmasked(replacement, masked, secrets) for replacement in find(masked)]
    if not file.is_utf8:
        if not all(each.text.isascii() for each in replacements):
            raise ToolError("The file is not UTF-8, so the new text must be plain ASCII.")
        if any(_splits_character(text, each.start) for each in replacements):
            raise ToolError("The file is not UTF-8, and the match may begin inside a character.")
    pieces, position = list[str](), 0
    for start, end, new, _ in _with_own_endings(file.text, replacements) if has_cr else replacements:
        pieces += (file.text[position:start], new)
        position = end
    file.text = "".join([*pieces, file.text[position:]])
    return replacements


def _unmasked(replacement: Replacement, masked: str, secrets: list[tuple[int, int]]) -> Replacement:
    """A replacement in the masked text as one in the real text. A secret in its unchanged ends is kept."""
    start, end, new, exact = replacement
    head, tail = common_ends(masked[start:end], new)
    start, end, new = start + head, end - tail, new[head : len(new) - tail]
    real_start, real_end, shift = start, end, 0
    for secret_start, secret_end in secrets:
        mask_start, mask_end = secret_start - shift, secret_start - shift + len(MASK)
        if mask_start < start < mask_end:  # A mask that is changed in part is replaced whole.
            real_start, new = secret_start, masked[mask_start:start] + new
        if mask_start < end < mask_end:
            real_end, new = secret_end, new + masked[end:mask_end]
        shift += secret_end - secret_start - len(MASK)
        real_start = start + shift if mask_end <= start else real_start
        real_end = end + shift if mask_end <= end else real_end
    return Replacement(real_start, real_end, new, exact)


def _splits_character(text: str, start: int) -> bool:
    """In GBK and Shift JIS, the second byte of a character can look like an ASCII letter."""
    return not text[start - 1 : start].isascii() and text[start : start + 1] >= "0"


def _with_own_endings(original: str, replacements: list[Replacement]) -> Iterator[Replacement]:
    """Map replacements in the LF text back to `original`. New lines get the ending of the line they join."""
    last_break = original.rfind("\n")
    end, line_end, passed = 0, -1, 0
    for replacement in replacements:
        start = _advance(original, end, replacement.start - passed)
        end, passed = _advance(original, start, replacement.end - replacement.start), replacement.end
        if line_end < start:
            line_end = original.find("\n", start) if start <= last_break else last_break
        ending = "\r\n" if line_end > 0 and original[line_end - 1] == "\r" else "\n"
        yield Replacement(start, end, replacement.text.replace("\n", ending))


def _advance(text: str, position: int, length: int) -> int:
    """The position after `length` more characters, of which a CRLF is one."""
    while length:
        position, length = position + length, text.count("\r\n", position, position + length + 1)
    return position


def _find(text: str, old: str, new: str, every: bool) -> list[Replacement]:
    """The replacements of `old`, in order. A missing or ambiguous match raises `ToolError`, with a quote."""
    if every:
        starts = list(occurrences(text, old))
    elif len(starts := list(islice(occurrences(text, old, overlap=True), 10))) > 1:
        firsts = list(dict.fromkeys(text.count("\n", 0, start) for start in starts))
        lines = ", ".join(str(first + 1) for first in firsts)
        count = old.removesuffix("\n").count("\n") + 1
        quotes = (_quote(text.split("\n"), first, count) for first in firsts[:_MAX_QUOTED_MATCHES])
        raise ToolError(
            f"old_text matches {max(text.count(old), len(starts))} places (lines {lines}).",
            "Add surrounding lines to make it unique, or set replace_all.\n" + "\n--\n".join(quotes),
        )
    return [Replacement(start, start + len(old), new) for start in starts] or [_loose_match(text, old, new)]


def _loose_match(text: str, old: str, new: str) -> Replacement:
    """The one run of whole lines that differs from `old` only at the ends of its lines."""
    lines, wanted = text.split("\n"), old.removesuffix("\n").split("\n")
    bare, bare_wanted = [line.strip() for line in lines], [line.strip() for line in wanted]
    if not any(bare_wanted):
        raise ToolError("old_text was not found.")
    haystack, needle = "\n".join(["", *bare, ""]), "\n".join(["", *bare_wanted, ""])
    firsts = [
        haystack.count("\n", 0, start) for start in islice(occurrences(haystack, needle, overlap=True), 2)
    ]
    first = firsts[0] if firsts else 0
    found = lines[first : first + len(wanted)]
    if len(firsts) != 1 or (replacement := reindent(new, wanted, found)) is None:
        if len(firsts) <= 1 and (match := _match_across_trailing_blanks(text, old, new)):
            return match
        if not firsts:
            raise ToolError("old_text was not found.", nearest_lines(lines, wanted))
        where, quote = "in several places" if len(firsts) > 1 else "here", _quote(lines, first, len(wanted))
        advice = f"But for that it matches {where}. Copy the tabs and spaces exactly:\n{quote}"
        raise ToolError("old_text was not found: the whitespace differs.", advice)
    start = sum(map(len, lines[:first])) + first
    end = start + len("\n".join(found))
    if old.endswith("\n"):
        if end < len(text):
            end += 1
        else:
            replacement = replacement.removesuffix("\n")
    return Replacement(start, end, replacement, exact=False)


def _match_across_trailing_blanks(text: str, old: str, new: str) -> Replacement | None:
    """The one match that ignores trailing blanks, for an `old` that starts or ends inside a line."""
    *whole, last = wanted = old.split("\n")
    if not wanted[0].strip() or len(old) > _MAX_PATTERN_LENGTH:
        return None
    pattern = "".join(rf"{re.escape(line.rstrip())}[ \t]*\n" for line in whole) + re.escape(last)
    if len(matches := list(islice(re.finditer(pattern, text), 2))) != 1:
        return None
    unchanged = dict(zip(whole, matches[0][0].split("\n"), strict=False))
    *lines, rest = new.split("\n")
    kept = "\n".join([*(unchanged.get(line, line) for line in lines), rest])
    return Replacement(*matches[0].span(), kept, exact=False)


class _IndentRule(NamedTuple):
    """How the indents that the model sent differ from the file's."""

    unit: tuple[str, str]  # One level as it was sent, and as the file has it.
    extra: str = ""
    missing: str = ""

    def convert(self, indent: str) -> str | None:
        indent = indent.replace(*self.unit)
        return self.missing + indent.removeprefix(self.extra) if indent.startswith(self.extra) else None


def reindent(new: str, wanted: list[str], found: list[str]) -> str | None:
    """`new`, indented as the file is, if one rule turns the indents that the model sent into the file's."""
    pairs = [(_indent(sent), _indent(real)) for sent, real in zip(wanted, found, strict=True) if sent.strip()]
    if not (rule := _indent_rule(pairs)):
        return None
    unchanged = dict(zip(wanted, found, strict=True))  # These keep their trailing blanks too.
    lines = []
    for line in new.split("\n"):
        if not line.strip():
            lines.append("")
        elif (indent := rule.convert(_indent(line))) is None:
            return None
        else:
            lines.append(unchanged.get(line, indent + line.lstrip(" \t")))
    return "\n".join(lines)


def _indent_rule(pairs: list[tuple[str, str]]) -> _IndentRule | None:
    units = [("", "")]
    for width in _TAB_WIDTHS:
        units += [(" " * width, "\t"), ("\t", " " * width)]
    units += [("    ", "  "), ("  ", "    ")] if len(set(pairs)) > 1 else []
    sent, real = min(pairs, key=lambda pair: len(pair[0]))
    # Changing tabs for spaces alone is a likelier slip than that and a shift as well.
    for shifted in (False, True):
        for unit in units:
            base = sent.replace(*unit)
            if base.endswith(real):
                rule = _IndentRule(unit, extra=base.removesuffix(real))
            else:
                rule = _IndentRule(unit, missing=real.removesuffix(base))
            shifts = bool(rule.extra or rule.missing)
            if shifts == shifted and all(rule.convert(each) == expected for each, expected in pairs):
                return rule
    return None


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def nearest_lines(lines: list[str], wanted: list[str]) -> str:
    squeezed = ["".join(line.split()) for line in lines]
    offsets = {"".join(line.split()): offset for offset, line in enumerate(wanted) if line.strip()}
    votes: Counter[int] = Counter()
    for number, line in enumerate(squeezed):
        if line in offsets:
            votes[max(0, number - offsets[line])] += len(line)
    if not votes:
        from difflib import get_close_matches

        longest = max(offsets, key=len)
        holding = [line for line in squeezed if longest in line][:1]
        candidates = [line for line in squeezed[:_MAX_COMPARED] if len(line) < 300]
        if not (alike := holding or get_close_matches(longest[:300], candidates, n=1)):
            return "Nothing like it is in the file. Read the file again."
        votes[max(0, squeezed.index(alike[0]) - offsets[longest])] = 1
    [(first, _)] = votes.most_common(1)
    only_spacing = "".join("".join(wanted).split()) in "".join(squeezed[first : first + len(wanted) + 2])
    cause = "The whitespace differs. " if only_spacing else ""
    return f"{cause}The nearest lines are:\n{_quote(lines, first, len(wanted))}"


def _quote(lines: list[str], first: int, count: int) -> str:
    start = max(0, first - 1)
    end = min(first + min(count, _MAX_QUOTED) + 1, len(lines) - (not lines[-1]))
    shown = lines[start:end]
    return "\n".join(f"{number}|{clip_line(line, 400)}" for number, line in enumerate(shown, start + 1))
