"""The transcript's blocks, laid out on demand, and which of their rows are in view, selected or found."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate, groupby, islice, pairwise, takewhile
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from toh_cli.core.messages import Message, ToolResult
from toh_cli.render.feed import Feed, blocks_of
from toh_cli.render.markdown import AnswerBlock
from toh_cli.render.markdown.blocks import Code, Paragraph
from toh_cli.render.notices import Fold, PromptBlock, is_foldable
from toh_cli.render.rows import INDENT, Block, Row, text_of
from toh_cli.sessions.session import Session, Summary
from toh_cli.tui.drawing import Welcome

if TYPE_CHECKING:
    from textual.selection import Selection

_MAX_WHOLE_OUTPUT, _KEPT_END = 10_000_000, 500  # Characters.
# Keys are this far apart, so that a stored answer can be split into its blocks without renumbering.
_KEY_STEP = 1 << 24
_MAX_CACHED_LAYOUTS = 100  # More than a screen shows, so that a frame never evicts what the next one needs.
_ROWS_PER_KEY = 1 << 24

MAX_MATCHES = 100  # Each block with a match has to be laid out.
_MARKUP = r"(?:[\W_]|&\w+;)*"  # What can stand between two words in a block's source.


class Position(NamedTuple):
    """A row, named so that it stays the same row when heights above it are corrected."""

    key: int
    row: int

    @property
    def y(self) -> int:
        """As one number, which stands for the screen row in Textual's selection offsets."""
        return self.key * _ROWS_PER_KEY + self.row


START = Position(0, 0)


class PositionedRow(NamedTuple):
    position: Position
    row: Row

    def selected_range(self, selection: Selection) -> tuple[int, int] | None:
        """The selected characters of the row. Marks and line numbers in its margin are never among them."""
        span = selection.get_span(self.position.y)
        if span is None:
            return None
        margin = len(text_of(self.row.margin))
        length = margin + len(text_of(self.row.body))
        return max(span[0], margin), length if span[1] == -1 else min(span[1], length)


class BlockEntry(Struct, eq=False):
    key: int
    block: Block
    height: int = 0  # Real once it has been laid out, estimated before that, or 0 for neither.
    fold: BlockEntry | None = None  # The entry that stands for it until that is expanded.


def session_blocks(session: Session) -> list[Block]:
    # Until there is a summary, the context is the whole history, and the log need not be read again.
    return blocks_of(_shown_history(session) if session.inherited else session.context) or [Welcome()]


def _shown_history(session: Session) -> list[Message | Summary]:
    """Of a very long session, only the newest tool outputs are held whole. The others keep their ends."""
    messages: list[Message | Summary] = []
    size = oldest_whole = 0
    for message in session.transcript():
        messages.append(message)
        size += len(message.output) if isinstance(message, ToolResult) else 0
        while size > _MAX_WHOLE_OUTPUT:
            if isinstance(result := messages[oldest_whole], ToolResult):
                size -= len(result.output)
                if len(output := result.shown) > 3 * _KEPT_END:
                    ends = f"{output[:_KEPT_END]}\n[… /export has all of it.]\n{output[-_KEPT_END:]}"
                    messages[oldest_whole] = replace(result, output=ends)
            oldest_whole += 1
    return messages


class Document:
    """Events and blocks join its `feed`, and `update` takes them from there."""

    def __init__(self, blocks: Iterable[Block] = ()) -> None:
        self.feed = Feed(retry_key="Ctrl+R")
        self.entries: list[BlockEntry] = []
        self.width = 80
        self._committed = 0  # The entries after these are live, and replaced by each update.
        self._unfolded_from = 0  # The key at which the turn begins that `fold` has yet to see.
        self._expanded = False
        self._toggled: set[int] = set()  # The keys of the entries that differ from `_expanded`.
        self._layouts: dict[BlockEntry, list[Row]] = {}  # The least recently used comes first.
        self.feed.add(*blocks)
        self.fold()

    def update(self) -> None:
        update, previous = self.feed.take(), self.entries[self._committed :]
        del self.entries[self._committed :]
        if update.removed:
            gone = set(map(id, update.removed))
            self.entries = [entry for entry in self.entries if id(entry.block) not in gone]
        self._committed = len(self.entries) + len(update.committed)
        unchanged = {entry.key: entry for entry in previous}
        key = self.entries[-1].key // _KEY_STEP * _KEY_STEP if self.entries else -_KEY_STEP
        for block in (*update.committed, *update.live):
            key += _KEY_STEP
            entry = unchanged[key] if key in unchanged and unchanged[key].block == block else None
            if entry:
                del unchanged[key]
                entry.block = block  # Equal, but it is removed by identity.
            self.entries.append(entry or BlockEntry(key, block))
        for entry in unchanged.values():
            self._invalidate(entry)

    def fold(self, in_view: Collection[int] = ()) -> None:
        """Fold the reasoning and reads of the turns that have ended, unless the user is reading them."""
        self.update()
        start = bisect_left(self.entries, self._unfolded_from, key=attrgetter("key"))
        turns: list[list[BlockEntry]] = [[]]
        for entry in self.entries[start : self._committed]:
            if isinstance(entry.block, PromptBlock):
                turns.append([])
            turns[-1].append(entry)
            self._unfolded_from = entry.key // _KEY_STEP * _KEY_STEP + _KEY_STEP
        folded = [entry for turn in turns for entry in self._folded(turn, in_view)]
        self.entries[start : self._committed] = folded
        self._committed = start + len(folded)

    def _folded(self, turn: list[BlockEntry], in_view: Collection[int]) -> list[BlockEntry]:
        members = [entry for entry in turn if is_foldable(entry.block)]
        if len(members) < 2:
            return turn
        first = members[0]
        fold = BlockEntry(first.key, Fold(tuple(member.block for member in members)))
        is_read = any(member.key in in_view or member.key in self._toggled for member in members)
        if fold.key in self._toggled:
            self._toggled ^= {fold.key, fold.key + 1}
        if is_read and not self._expanded:
            self._toggled.add(fold.key)
        first.key += 1
        for member in members:
            member.fold = fold
        for previous, entry in pairwise(turn):
            if previous.fold and not entry.fold and not entry.block.gap:
                self.replace(entry, replace(entry.block, gap=True))
        position = turn.index(first)
        return [*turn[:position], fold, *turn[position:]]

    def is_hidden(self, entry: BlockEntry) -> bool:
        return entry.fold is not None and not self.is_expanded(entry.fold)

    def replace(self, entry: BlockEntry, block: Block) -> None:
        entry.block = block
        self._invalidate(entry)

    def resize(self, width: int) -> None:
        if width != self.width:
            self.width = width
            self._invalidate_all()

    def is_expanded(self, entry: BlockEntry) -> bool:
        return self._expanded != (entry.key in self._toggled)

    def toggle(self, entry: BlockEntry) -> None:
        self._toggled ^= {entry.key}
        self._invalidate(entry)

    def toggle_all(self) -> None:
        self._expanded = not self._expanded
        self._toggled.clear()
        self._invalidate_all()

    def index_of(self, key: int) -> int:
        """The index of the entry with that key or, if it is gone, of its neighbour."""
        return min(bisect_left(self.entries, key, key=attrgetter("key")), len(self.entries) - 1)

    def entry_at(self, position: Position) -> BlockEntry:
        return self.entries[self.index_of(position.key)]

    def split(self, index: int) -> int:
        """Replace a stored answer by its blocks. Returns how many entries now stand in its place."""
        entry = self.entries[index]
        if not isinstance(entry.block, AnswerBlock):
            return 1
        parts = [BlockEntry(entry.key + offset, block) for offset, block in enumerate(entry.block.split())]
        self.entries[index : index + 1] = parts
        self._committed += len(parts) - 1
        return len(parts)

    def rows(self, entry: BlockEntry) -> list[Row]:
        if self.is_hidden(entry):
            return []
        rows = self._layouts.pop(entry, None)
        if rows is None:
            rows = entry.block.rows(self.width, self.is_expanded(entry))
            entry.height = len(rows)
            if len(self._layouts) == _MAX_CACHED_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]
        self._layouts[entry] = rows
        return rows

    def lines_from(self, position: Position) -> Iterator[PositionedRow]:
        """The row at `position` and those below it."""
        index = self.index_of(position.key)
        while 0 <= index < len(self.entries):
            self.split(index)
            entry = self.entries[index]
            rows = self.rows(entry)
            first = min(position.row, len(rows) - 1) if rows and entry.key == position.key else 0
            for number in range(first, len(rows)):
                yield PositionedRow(Position(entry.key, number), rows[number])
            index += 1

    def lines_above(self, position: Position | None) -> Iterator[PositionedRow]:
        """The rows above `position`, or above the end, going upwards."""
        index = len(self.entries) - 1 if position is None else self.index_of(position.key)
        while index >= 0:
            if position is None or self.entries[index].key != position.key:
                index += self.split(index) - 1
            else:
                self.split(index)
            entry = self.entries[index]
            rows = self.rows(entry)
            stop = min(position.row, len(rows)) if position and entry.key == position.key else len(rows)
            for number in reversed(range(stop)):
                yield PositionedRow(Position(entry.key, number), rows[number])
            index -= 1

    def heights(self) -> list[int]:
        for entry in self.entries:
            entry.height = entry.height or entry.block.estimate(self.width)
        return [0 if self.is_hidden(entry) else entry.height for entry in self.entries]

    def _invalidate(self, entry: BlockEntry) -> None:
        self._layouts.pop(entry, None)
        entry.height = 0

    def _invalidate_all(self) -> None:
        for entry in self.entries:
            self._invalidate(entry)


class Viewport:
    def __init__(self, document: Document) -> None:
        self._document = document
        self.height = 0
        self.top: Position | None = None  # None follows the end.

    def resize(self, width: int, height: int) -> None:
        self._document.resize(max(width, 8))
        self.height = height

    def lines(self) -> list[PositionedRow]:
        """The rows in view. A view that reaches the end follows it from then on."""
        if self.top is not None:
            lines = list(islice(self._document.lines_from(self.top), self.height + 1))
            if len(lines) > self.height:
                self.top = lines[0].position
                return lines[:-1]
            self.top = None
        return list(islice(self._document.lines_above(None), self.height))[::-1]

    def hold(self) -> None:
        """Stop following, so that what is in view stays there."""
        if lines := self.lines():
            self.top = lines[0].position

    def scroll(self, rows: int) -> None:
        self.hold()
        if self.top is None:
            return
        if rows < 0:
            passed = list(islice(self._document.lines_above(self.top), -rows))
        else:
            passed = list(islice(self._document.lines_from(self.top), rows + 1))
        if passed:
            self.top = passed[-1].position

    def toggle(self, entry: BlockEntry) -> None:
        """Fold or unfold an entry. It grows downwards, and does not shrink out of view."""
        document = self._document
        height = len(document.rows(entry))
        self.hold()
        document.toggle(entry)
        if self.top and self.top.key == entry.key and len(document.rows(entry)) < height:
            self.top = Position(entry.key, 0)

    def reveal(self, position: Position) -> None:
        if all(line.position != position for line in self.lines()):
            above = list(islice(self._document.lines_above(position), self.height // 2))
            self.top = above[-1].position if above else position

    def extent(self) -> tuple[int, int]:
        """The number of rows above the view and in all, as far as they are known."""
        heights = self._document.heights()
        total = sum(heights)
        if self.top is None:
            return max(total - self.height, 0), total
        above = sum(heights[: self._document.index_of(self.top.key)]) + self.top.row
        return above, max(total, above + self.height + 1)

    def jump(self, above: int) -> None:
        """Go to where about that many rows are above the view."""
        starts = [0, *accumulate(self._document.heights())]
        if above >= starts[-1] - self.height:
            self.top = None
            return
        index = bisect_right(starts, above) - 1
        if self._document.split(index) > 1:
            self.jump(above)
        else:
            self.top = Position(self._document.entries[index].key, above - starts[index])


def selected_text(document: Document, selection: Selection) -> str:
    """The selection with wrapped lines joined again, and code as it was written."""
    start = Position(*divmod(selection.start.y, _ROWS_PER_KEY)) if selection.start else START
    lines = document.lines_from(start)
    selected = takewhile(lambda line: selection.get_span(line.position.y) is not None, lines)
    pieces: list[str] = []
    for _, group in groupby(selected, key=lambda line: line.position.key):
        pieces += _block_text(document, selection, list(group))
    return "".join(pieces[1:])


def _block_text(document: Document, selection: Selection, lines: list[PositionedRow]) -> list[str]:
    """Joiners and texts in turn."""
    entry = document.entry_at(lines[0].position)
    block = entry.block
    pieces: list[str] = []
    for line in lines:
        start, end = line.selected_range(selection) or (0, 0)
        if isinstance(block, Paragraph) and line.row.joiner == "\n":
            # Bullets and numbers are part of what Markdown says, unlike the marks of other blocks.
            start = max((selection.get_span(line.position.y) or (0, 0))[0], len(INDENT))
        pieces += (line.row.joiner, text_of(line.row.spans)[start:end])
    if isinstance(block, Code):
        rows = document.rows(entry)[block.gap :]
        drawn = pieces[-2 * len(rows) + 1 :]
        if drawn[::2] == [text_of(row.body) for row in rows]:  # Drawing turned its tabs into spaces.
            pieces[-len(drawn) :] = [block.content]
    return pieces


class SearchHit(NamedTuple):
    position: Position
    start: int


class HitRange(NamedTuple):
    """The characters of one row that a match covers."""

    start: int
    end: int
    match: SearchHit


class Finder:
    def __init__(self, document: Document, query: str) -> None:
        self._document = document
        self._pattern = re.compile(re.escape(query), re.IGNORECASE)
        words = _MARKUP.join(re.findall(r"[^\W_]+", query))
        self._in_source = re.compile(words or re.escape(query.strip()), re.IGNORECASE)
        self._unfolded: list[BlockEntry] = []  # Opened only to show a match in `_unfolded_for`.
        self._unfolded_for: BlockEntry | None = None
        self.current: SearchHit | None = None

    def step(self, origin: SearchHit, backwards: bool) -> SearchHit | None:
        """Make the next match from `origin` the current one, going round at the ends."""
        self.current = None
        for entry, wrapped in self._candidates(origin.position, backwards):
            if entry is not self._unfolded_for:
                self.refold()
            matches = self._matches(entry)
            if not wrapped:
                matches = [match for match in matches if (match < origin if backwards else match > origin)]
            if matches:
                self.current = matches[-1 if backwards else 0]
                break
        return self.current

    def count(self) -> int:
        """The number of matches, folded ones included, up to `MAX_MATCHES`."""
        total = 0
        for entry in self._likely(self._document.entries[::-1], backwards=True):
            total += len(_starts(self.pieces(entry.key, entry.block.rows(self._document.width, True))))
            if total >= MAX_MATCHES:
                break
        return min(total, MAX_MATCHES)

    def refold(self) -> None:
        """Fold what was opened only to show a match."""
        for entry in filter(self._document.is_expanded, self._unfolded):
            self._document.toggle(entry)
        self._unfolded, self._unfolded_for = [], None

    def pieces(self, key: int, rows: list[Row]) -> dict[int, list[HitRange]]:
        """What to highlight in a block, by row."""
        text = ""
        starts = []
        for row in rows:
            starts.append(len(text) + len(row.joiner))
            text += row.joiner + text_of(row.body)
        pieces = defaultdict(list)
        for found in self._pattern.finditer(text):
            match = None
            first_row = max(bisect_right(starts, found.start()) - 1, 0)
            for number in range(first_row, bisect_left(starts, found.end())):
                margin = len(text_of(rows[number].margin))
                start, end = (margin + max(edge - starts[number], 0) for edge in found.span())
                match = match or SearchHit(Position(key, number), start)
                pieces[number].append(HitRange(start, end, match))
        return pieces

    def _candidates(self, origin: Position, backwards: bool) -> Iterator[tuple[BlockEntry, bool]]:
        """From `origin` to one end, and then all of them, which are marked as wrapped."""
        for first, wrapped in ((self._document.index_of(origin.key), False), (None, True)):
            entries = self._document.entries[first :: -1 if backwards else 1]
            yield from ((entry, wrapped) for entry in self._likely(entries, backwards))

    def _likely(self, entries: list[BlockEntry], backwards: bool) -> Iterator[BlockEntry]:
        """Those whose source has the words in order, which spares laying out the rest."""
        document = self._document
        for entry in filter(self._may_match, entries):
            index = document.index_of(entry.key)
            count = document.split(index)
            parts = document.entries[index : index + count]
            yield from filter(self._may_match, reversed(parts) if backwards else parts)

    def _may_match(self, entry: BlockEntry) -> bool:
        return bool(self._in_source.search(entry.block.content))

    def _matches(self, entry: BlockEntry) -> list[SearchHit]:
        document = self._document
        pieces = self.pieces(entry.key, document.rows(entry))
        closed = [each for each in (entry.fold, entry) if each and not document.is_expanded(each)]
        if closed and not pieces and self.pieces(entry.key, entry.block.rows(document.width, expanded=True)):
            for each in closed:
                document.toggle(each)
                self._unfolded.append(each)
                if pieces := self.pieces(entry.key, document.rows(entry)):
                    break
            self._unfolded_for = entry
        return _starts(pieces)


def _starts(pieces: dict[int, list[HitRange]]) -> list[SearchHit]:
    return sorted({piece.match for row in pieces.values() for piece in row})
