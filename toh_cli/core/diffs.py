"""Unified diffs and merges in n log n time. difflib is quadratic on a large file with many changes."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from toh_cli.core.messages import FileChange
from toh_cli.core.text import well_formed

_CONTEXT = 3
_MAX_DEPTH = 6
_BLOCK = 4096  # Characters compared at once.
MAX_DIFF_LENGTH = 1_000_000  # Characters. The counts of lines stay exact past it.


class _Gap(NamedTuple):
    """A difference: the old lines `old:old_end` are replaced by the new lines `new:new_end`."""

    old: int
    old_end: int
    new: int
    new_end: int


def describe_change(path: str, before: str, after: str, limit: int = MAX_DIFF_LENGTH) -> FileChange:
    start, shared_end = _shared_ends(before, after)
    old, new = (_lines(text[start : len(text) - shared_end]) for text in (before, after))
    gaps = list(_differences(old, new, _Gap(0, len(old), 0, len(new)), _MAX_DEPTH))
    shown, size = [], 0
    for line in _unified(old, new, gaps, skipped=before.count("\n", 0, start)):
        shown.append(line)
        if (size := size + len(line)) > limit:
            shown[-1] = "\\ The rest of the diff is too long to show\n"
            break
    added = sum(gap.new_end - gap.new for gap in gaps)
    removed = sum(gap.old_end - gap.old for gap in gaps)
    return FileChange(path, added, removed, well_formed("".join(shown)))


def is_binary(content: bytes) -> bool:
    return b"\0" in content[:8192]


def merge(base: bytes, ours: bytes, theirs: bytes) -> bytes | None:
    """A three-way merge. None if the two sides' edits touch or overlap, or if any version is binary."""
    if any(map(is_binary, (base, ours, theirs))):
        return None
    old, *sides = (re.findall(r"[^\n]*\n|[^\n]+", each.decode("latin-1")) for each in (base, ours, theirs))
    edits = {
        (gap.old, gap.old_end, "".join(new[gap.new : gap.new_end]))
        for new in sides
        for gap in _differences(old, new, _Gap(0, len(old), 0, len(new)), _MAX_DEPTH)
    }
    merged, position = list[str](), 0
    for start, end, text in sorted(edits):
        if merged and start <= position:
            return None
        merged += (*old[position:start], text)
        position = end
    return "".join((*merged, *old[position:])).encode("latin-1")


def _shared_ends(before: str, after: str) -> tuple[int, int]:
    """The lengths of the unchanged start and end that no hunk shows, and so need no splitting into lines."""
    shortest, start, end = min(len(before), len(after)), 0, 0
    while start + _BLOCK <= shortest and after.startswith(before[start : start + _BLOCK], start):
        start += _BLOCK
    while start + end + _BLOCK <= shortest:
        block = before[-end - _BLOCK : -end or None]
        if not after.endswith(block, 0, len(after) - end):
            break
        end += _BLOCK
    stop = len(before) - end
    for _ in range(_CONTEXT + 1):
        start = before.rfind("\n", 0, max(start - 1, 0)) + 1
        stop = before.find("\n", stop) + 1 or len(before)
    return start, len(before) - stop


def _lines(text: str) -> list[str]:
    lines = text.split("\n")
    if last := lines.pop():
        lines.append(f"{last}\n\\ No newline at end of file")
    return lines


def _differences(old: list[str], new: list[str], gap: _Gap, depth: int) -> Iterator[_Gap]:
    """Patience diff: lines that occur once on each side anchor the two, and the rest is split there."""
    a, a_end, b, b_end = gap
    while a < a_end and b < b_end and old[a] == new[b]:
        a, b = a + 1, b + 1
    while a < a_end and b < b_end and old[a_end - 1] == new[b_end - 1]:
        a_end, b_end = a_end - 1, b_end - 1
    if a == a_end and b == b_end:
        return
    gap = _Gap(a, a_end, b, b_end)
    anchors = (_unique_pairs(old, new, gap) or _aligned_pairs(old, new, gap)) if depth else []
    if not anchors:
        yield gap
        return
    for x, y in (*anchors, (a_end, b_end)):
        if a < x or b < y:
            yield from _differences(old, new, _Gap(a, x, b, y), depth - 1)
        a, b = x + 1, y + 1


def _unique_pairs(old: list[str], new: list[str], gap: _Gap) -> list[tuple[int, int]]:
    in_old, in_new = Counter(old[gap.old : gap.old_end]), Counter(new[gap.new : gap.new_end])
    places = {new[y]: y for y in range(gap.new, gap.new_end) if in_new[new[y]] == 1 == in_old.get(new[y])}
    pairs = [(x, places[old[x]]) for x in range(gap.old, gap.old_end) if old[x] in places]
    # The longest increasing subsequence, so that the anchors are in the same order on both sides.
    ends: list[int] = []
    lengths = []
    for _, y in pairs:
        length = bisect_left(ends, y)
        ends[length : length + 1] = [y]
        lengths.append(length)
    run: list[tuple[int, int]] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(ends) - len(run) - 1:
            run.append(pair)
    return run[::-1]


def _aligned_pairs(old: list[str], new: list[str], gap: _Gap) -> list[tuple[int, int]]:
    """The equal lines at equal offsets. These are the anchors where no line is unique, as in a table."""
    pairs = zip(range(gap.old, gap.old_end), range(gap.new, gap.new_end), strict=False)
    return [(x, y) for x, y in pairs if old[x] == new[y]]


def _unified(old: list[str], new: list[str], gaps: list[_Gap], skipped: int) -> Iterator[str]:
    hunks: list[list[_Gap]] = []
    for gap in gaps:
        if hunks and gap.old - hunks[-1][-1].old_end <= 2 * _CONTEXT:
            hunks[-1].append(gap)
        else:
            hunks.append([gap])
    for hunk in hunks:
        first, last = hunk[0], hunk[-1]
        lead, trail = min(_CONTEXT, first.old), min(_CONTEXT, len(old) - last.old_end)
        position = first.old - lead
        before = _span(skipped + position, skipped + last.old_end + trail)
        after = _span(skipped + first.new - lead, skipped + last.new_end + trail)
        yield f"@@ -{before} +{after} @@\n"
        for gap in hunk:
            yield from _marked(" ", old[position : gap.old])
            yield from _marked("-", old[gap.old : gap.old_end])
            yield from _marked("+", new[gap.new : gap.new_end])
            position = gap.old_end
        yield from _marked(" ", old[position : position + trail])


def _marked(mark: str, lines: list[str]) -> Iterator[str]:
    return (mark + line.removesuffix("\r") + "\n" for line in lines)


def _span(start: int, end: int) -> str:
    return f"{start + 1 if end > start else start},{end - start}"
