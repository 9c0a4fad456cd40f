"""OpenAI's `*** Begin Patch` format, in which a hunk is placed by its context and not by line numbers."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby, islice, pairwise, starmap

from msgspec import Struct

from toh_cli.core.errors import ToolError
from toh_cli.core.text import one_line, plural
from toh_cli.tools.changes import FileEdit, TextFile, write_file
from toh_cli.tools.masking import ResultRedactor
from toh_cli.tools.replacements import Lines, Replacement, nearest_lines, reindent, replace_in

_MAX_AMBIGUITIES = 3
_PLAIN_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2011\u00a0", "''\"\"--- ")
# How lines are compared, from the strictest way to the loosest.
_COMPARISONS: tuple[Callable[[str], str], ...] = (
    str,
    str.rstrip,
    str.strip,
    lambda line: line.translate(_PLAIN_PUNCTUATION).strip(),
)


class _Hunk(Struct):
    anchors: list[str] = []  # Its `@@` lines, such as the headers of the enclosing class and function.
    lines: list[str] = []  # Each starts with a space, `-` or `+`.
    is_at_end: bool = False

    @property
    def old(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "+"]


def parse_patch(patch: str) -> list[FileEdit]:
    pattern = r"(?ms)^[ \t]*\*\*\* Begin Patch[ \t]*\n(.*)^\*\*\* End Patch"
    body = re.search(pattern, patch := patch.replace("\r\n", "\n"))
    # A file outside the markers, as in a second patch that was cut off, must not be dropped in silence.
    if not body or re.search(r"(?m)^\*\*\* \w+ File:", f"{patch[: body.start()]}\n{patch[body.end() :]}"):
        advice = "Start it with the line `*** Begin Patch`, and end it with `*** End Patch`."
        raise ToolError("The patch is incomplete, or in another format.", advice)
    sections = re.sub(r"(?m)^\*\*\* (Begin|End) Patch[ \t]*\n", "", body[1])  # Several may be joined.
    lead, *parts = re.split(r"(?m)^\*\*\* (Add|Update|Delete) File: *(.*\S)[ \t]*\n", sections)
    if lead.strip() or not parts:
        advice = "Start each file with `*** Update File: PATH`, or the same with Add or Delete."
        raise ToolError("The patch does not start with a file.", advice)
    return list(map(_file_edit, parts[::3], parts[1::3], parts[2::3]))


def _file_edit(action: str, path: str, text: str) -> FileEdit:
    lines = Lines(text.rstrip("\n"))[:]
    if action == "Delete":
        if wrong := next((line for line in lines if re.match(r"\s*\*\*\*(?! End of File)|\+", line)), None):
            raise _malformed(path, "After a deleted file comes the next file, or the patch's end", wrong)
        return FileEdit(path, None)
    if action == "Add":
        lines = [line for line in lines if line != "*** End of File"]
        if wrong := next((line for line in lines if line[:1] not in ("+", "")), None):
            raise _malformed(path, "Each line of a new file must start with +", wrong)
        return write_file(path, "".join(f"{line[1:]}\n" for line in lines))
    target = lines.pop(0).partition(":")[2].strip() if text.startswith("*** Move to:") else None
    hunks = _parse_hunks(path, lines)
    if not (target or any(line[0] != " " for hunk in hunks for line in hunk.lines)):
        raise ToolError(f"The patch changes nothing in {path}.", "It has no line that starts with - or +.")
    return FileEdit(path, partial(_apply_hunks, hunks), move_to=target)


def _parse_hunks(path: str, lines: list[str]) -> list[_Hunk]:
    hunks = [_Hunk()]
    for line in lines:
        if line.startswith("@@"):
            if hunks[-1].lines:
                hunks.append(_Hunk())
            if anchor := re.sub(r"^@@( -[\d,]+ \+[\d,]+ @@)?| @@$", "", line).removeprefix(" ").rstrip():
                hunks[-1].anchors.append(anchor)
        elif line.rstrip() == "*** End of File":
            hunks[-1].is_at_end = True
        elif line[:1] in " -+":
            hunks[-1].lines.append(line or " ")
        elif not line.startswith("\\ No newline"):
            raise _malformed(path, "Each line of a hunk must start with a space, - or +", line)
    return [hunk for hunk in hunks if hunk.lines]


def _malformed(path: str, rule: str, line: str) -> ToolError:
    return ToolError(f"The patch for {path} is malformed.", f"{rule}, unlike: {one_line(line, 80)}")


def _apply_hunks(hunks: list[_Hunk], file: TextFile, redactor: ResultRedactor) -> str:
    if "\r" in file.text and "\n" not in file.text:
        raise ToolError(f"The lines of {file.name} end in a lone CR.", "Change it with a command.")

    ambiguities: list[str] = []

    def find(text: str) -> list[Replacement]:
        lines, position = _IndexedLines(text), 0
        found: list[Replacement] = []
        placed: dict[int, _Hunk] = {}
        for number, (previous, hunk) in enumerate(pairwise([_Hunk(), *hunks]), 1):
            is_in_same_place = previous.anchors[: len(hunk.anchors)] == hunk.anchors
            try:
                first, position = _locate(hunk, lines, position, is_in_same_place=is_in_same_place)
                found += _replacements(hunk, lines, first)
                placed[first] = hunk
            except ToolError as error:
                message = f"Hunk {number} of {file.name} failed, so no file changed: {error.message}"
                raise ToolError(message, error.advice) from None
        found.sort(key=lambda replacement: replacement[:2])
        if any(earlier.end > later.start for earlier, later in pairwise(found)):
            raise ToolError(f"Two hunks change the same lines of {file.name}, so no file changed.")
        ambiguities[:] = islice(_other_matches(placed, lines), _MAX_AMBIGUITIES)
        return [*found[:1], *starmap(partial(_without_second_break, len(text)), pairwise(found))]

    original = file.text
    replace_in(file, find, redactor)
    report = f"Edited {file.name}: {plural(len(hunks), 'hunk')}."
    return " ".join([report, *ambiguities]) if file.text != original else ""


def _other_matches(placed: dict[int, _Hunk], lines: "_IndexedLines") -> Iterator[str]:
    """The format takes a hunk's first match, which the model may not have meant."""
    for first, hunk in placed.items():
        if hunk.anchors or hunk.is_at_end or not hunk.old:
            continue
        if others := [n for n in lines.places(hunk.old, first) if n not in placed]:
            yield f"A hunk went to line {first + 1}, though it also matches at line {others[0] + 1}."


def _without_second_break(size: int, earlier: Replacement, later: Replacement) -> Replacement:
    """Text appended to a file with no final newline starts with one. Drop it if the last line is deleted."""
    is_after_deleted_end = earlier.start < earlier.end == later.start == size and not earlier.text
    return later._replace(text=later.text.removeprefix("\n")) if is_after_deleted_end else later


class _IndexedLines(Lines):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._numbers: defaultdict[str, list[int]] = defaultdict(list)
        for number, line in enumerate(self):
            self._numbers[_COMPARISONS[-1](line)].append(number)

    def places(self, wanted: list[str], start: int) -> list[int]:
        """Where `wanted` begins from `start` on, by the strictest comparison that finds it."""
        numbers = [self._numbers[_COMPARISONS[-1](line)] for line in wanted]
        offset = numbers.index(rarest := min(numbers, key=len))
        firsts = [number - offset for number in rarest if number - offset >= start]
        for key in _COMPARISONS:
            goal = [*map(key, wanted)]
            if places := [n for n in firsts if [*map(key, self[n : n + len(goal)])] == goal]:
                return places
        return []


def _locate(hunk: _Hunk, lines: _IndexedLines, position: int, *, is_in_same_place: bool) -> tuple[int, int]:
    """The line where the hunk first matches from `position` on, and the position for the next hunk.

    Unless the hunk `is_in_same_place` as the previous one, an anchor before `position` can mean that the
    hunks are out of order, and then a later match would be in another function.
    """
    start = 0
    for depth, anchor in enumerate(hunk.anchors):
        holding = (n for n in range(start, len(lines)) if anchor.strip() in lines[n])
        if not (places := lines.places([anchor], start) or [*holding]):
            raise ToolError(f"The line after @@ was not found: {one_line(anchor, 200)}")
        # An outer anchor before `position` names the class or function that the previous hunk is in.
        # An inner anchor takes its first match, or it could be found again in the next class.
        start = places[0] if depth else next((place for place in places if place >= position), places[-1])
    if not (old := hunk.old):
        first = start + 1 if hunk.anchors and not hunk.is_at_end else len(lines)
        return first, first if hunk.anchors else position
    places = lines.places(old, max(start, position))
    if not (places and is_in_same_place):
        places = lines.places(old, start)
        if len(places) > 1 and places[0] < position:
            message = "Its lines match in several places, the first of them before the previous hunk's end."
            raise ToolError(message, "Put the hunks in order, or give more context.")
    if places:
        first = places[-1 if hunk.is_at_end else 0]
        return first, first + len(old)
    if hunk.lines[-1] == " ":  # A blank line that only sets the hunks apart.
        shorter = _Hunk(hunk.anchors, hunk.lines[:-1], hunk.is_at_end)
        return _locate(shorter, lines, position, is_in_same_place=is_in_same_place)
    nearest = nearest_lines([*lines, ""], old) if "".join(old).strip() else ""
    raise ToolError(f"Its lines were not found{' after the @@ line' if hunk.anchors else ''}.", nearest)


def _replacements(hunk: _Hunk, lines: Lines, first: int) -> Iterator[Replacement]:
    """One for each run of changed lines, so that the context stays as the file has it."""
    sent = hunk.old
    real = lines[first : first + len(sent)]
    sent = sent[: len(real)]
    is_shifted = any(
        a.strip() and a.removesuffix(a.lstrip()) != b.removesuffix(b.lstrip())
        for a, b in zip(sent, real, strict=True)
    )
    for is_context, group in groupby(hunk.lines, lambda line: line[0] == " "):
        run = list(group)
        new = [line[1:] for line in run if line[0] == "+"]
        end = first + len(run) - len(new)
        if new and is_shifted:
            if (shifted := reindent("\n".join(new), sent, real)) is None:
                raise ToolError("Its indentation differs.", "Copy the tabs and spaces exactly.")
            new = shifted.split("\n")
        if not is_context:
            yield lines.replacement(first, end, new)
        first = end
