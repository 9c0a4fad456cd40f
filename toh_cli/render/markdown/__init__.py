"""Parses Markdown into blocks as it streams, reading each line once.

markdown-it can only parse a whole document, so one long list, quote or fence would be parsed again for
every frame. This follows CommonMark's block rules, and leaves the text inside blocks to markdown-it.
No block grows past a fixed size: a longer one continues as another, at a place that the text alone decides,
so the blocks are the same however the text was split.
"""

import re
from collections.abc import Iterable
from copy import copy
from typing import Any, NamedTuple

from msgspec.structs import replace

from toh_cli.core.text import printable
from toh_cli.render.markdown.blocks import (
    Code,
    Leaf,
    Links,
    Margin,
    Paragraph,
    Rule,
    Table,
    inline_spans,
    link_definitions,
    read_alignments,
    split_cells,
)
from toh_cli.render.rows import INDENT, Block, Row, text_of

_MAX_PARAGRAPH_LENGTH = 1500
_MAX_CODE_LINES, _MAX_CODE_LENGTH = 8, 4000
_MAX_TABLE_ROWS, _MAX_TABLE_LENGTH = 60, 12_000
_MAX_LINE_LENGTH = 2000
_MAX_DEPTH = 12

_QUOTE = re.compile(r" {0,3}> ?")
_ITEM = re.compile(r" {0,3}([-+*]|[0-9]{1,9}[.)])(?: {1,4}(?! )|[ \t]|$)")
_TASK = re.compile(r"\[([ xX])\] ")
_RULE = re.compile(r" {0,3}([-*_])(?:[ \t]*\1){2,}[ \t]*$")
_HEADING = re.compile(r" {0,3}(#{1,6})(?:[ \t]|$)(.*?)(?: #+ *)?$")
_UNDERLINE = re.compile(r" {0,3}(=+|-+)[ \t]*$")
_FENCE = re.compile(r"( {0,3})(`{3,}(?=[^`]*$)|~{3,})[ \t]*([\w+#-]*)")
_BAR = "│ "
_STRING_QUOTES = ('"""', "'''", "`")
_BRACKETS = (("/*", "*/"), ("<!--", "-->"), ("<script", "</script"), ("<style", "</style"))
# The start of a line that could still become a bullet, a rule, a fence or a table's dashes.
_UNDECIDED = re.compile(r"[-\s>#*+=_`~|:.)0-9]{0,200}")


class _Container(NamedTuple):
    """An open list item or quote."""

    mark: str  # Drawn beside its first row.
    indent: int = 0  # The indentation of a list item's later lines; 0 for a quote.

    @property
    def continuation(self) -> str:
        return " " * len(self.mark) if self.indent else _BAR


class _Fence(NamedTuple):
    indent: int
    opener: str

    def is_closed_by(self, line: str) -> bool:
        text = line.strip()
        return text.startswith(self.opener) and not text.strip(self.opener[0]) and _indent(line) < 4


class BlockParser:
    """All of its state but `sealed` is immutable, so a shallow copy can try out an unfinished line."""

    def __init__(self, indent: str, links: Links) -> None:
        self.sealed: list[Leaf] = []
        self._indent = indent
        self._links = links
        self._open: Leaf | None = None
        self._fence: _Fence | None = None
        self._containers: tuple[_Container, ...] = ()
        self._marked = 0  # How many of the containers have had their mark drawn.
        self._after_blank = True

    def add_line(self, line: str) -> None:
        depth, line = self._continue_containers(line)
        inside = depth == len(self._containers)
        if self._fence and inside:
            if self._fence.is_closed_by(line):
                self.seal()
            else:
                self._add_code(_dedent(line, self._fence.indent))
        elif not line.strip():
            self._leave(depth)
            self._after_blank = True
        elif not (inside and self._redefine_paragraph(line)):
            self._add_content(line, depth)

    def add_overflow(self, text: str) -> None:
        """Add the next piece of a line that was too long to take at once."""
        if isinstance(self._open, Code):
            self._continue_block(self._open, lines=(text,), joiner="")
        else:
            self.seal()
            self._open = replace(Paragraph(text, **self._position()), gap=False)

    def seal(self) -> None:
        if self._open:
            self.sealed.append(self._open)
        self._open = self._fence = None

    def _continue_containers(self, line: str) -> tuple[int, str]:
        """How many of the open containers the line is in, and the line without their markup."""
        for depth, container in enumerate(self._containers):
            if container.indent and (_indent(line) >= container.indent or not line.strip()):
                line = _dedent(line, container.indent)
            elif not container.indent and (quote := _QUOTE.match(line)):
                line = line[quote.end() :]
            else:
                return depth, line
        return len(self._containers), line

    def _redefine_paragraph(self, line: str) -> bool:
        """Whether `line` underlines the open paragraph, which then becomes a heading or a table."""
        paragraph = self._open
        if not isinstance(paragraph, Paragraph):
            return False
        if underline := _UNDERLINE.match(line):
            self._open = replace(paragraph, heading=1 if "=" in underline[1] else 2)
            self.seal()
            return True
        before, _, header = paragraph.content.rpartition("\n")
        alignments = read_alignments(line) if "|" in header else ()
        if len(alignments) != len(split_cells(header)):
            return False
        if before:
            self.sealed.append(replace(paragraph, content=before))
        position = self._position() if before else {"gap": paragraph.gap, "margin": paragraph.margin}
        self._open = Table(header, alignments, **position | {"links": self._links})
        return True

    def _add_content(self, line: str, depth: int) -> None:
        while depth < _MAX_DEPTH and (opened := self._read_container(line, depth)):
            container, line = opened
            self._leave(depth)
            self._containers += (container,)
            depth += 1

        if fence := _FENCE.match(line):
            self._leave(depth)
            self._open = Code(language=fence[3].lower(), **self._position())
            self._fence = _Fence(len(fence[1]), fence[2])
        elif heading := _HEADING.match(line):
            self._leave(depth)
            self.sealed.append(Paragraph(heading[2], len(heading[1]), **self._position()))
        elif _RULE.match(line):
            self._leave(depth)
            self.sealed.append(Rule(**self._position()))
        else:
            self._add_text(line, depth)

    def _read_container(self, line: str, depth: int) -> tuple[_Container, str] | None:
        if quote := _QUOTE.match(line):
            return _Container(_BAR), line[quote.end() :]
        item = _ITEM.match(line)
        if not item or _RULE.match(line):
            return None
        marker, rest = item[1], line[item.end() :]
        numbered = len(marker) > 1
        interrupts = isinstance(self._open, Paragraph) and depth == len(self._containers)
        if interrupts and (not rest.strip() or (numbered and marker[:-1] != "1")):
            return None
        level = sum(1 for container in self._containers[:depth] if container.indent)
        mark = f"{marker} " if numbered else "◦ " if level % 2 else "• "
        if task := _TASK.match(rest):
            mark, rest = (mark if numbered else "") + ("☐ " if task[1] == " " else "☑ "), rest[task.end() :]
        return _Container(mark, max(len(item[0].expandtabs(4)), item.end(1) + 1)), rest

    def _add_text(self, line: str, depth: int) -> None:
        inside = depth == len(self._containers)
        match self._open:
            case Paragraph(content=source) as paragraph:  # CommonMark's lazy continuation.
                if len(source) < _MAX_PARAGRAPH_LENGTH:
                    self._open = replace(paragraph, content=f"{source}\n{line.lstrip()}")
                else:
                    self._continue_block(paragraph, content=line.lstrip())
            case Table(lines=lines) as table if inside and "|" in line:
                if len(lines) < _MAX_TABLE_ROWS and sum(map(len, lines)) < _MAX_TABLE_LENGTH:
                    self._open = replace(table, lines=(*lines, line))
                else:
                    self._continue_block(table, lines=(line,))
            case Code() if inside and _indent(line) >= 4:
                self._add_code(_dedent(line, 4))
            case _:
                self._leave(depth)
                if not line.strip():
                    self.sealed.append(Paragraph("", **self._position()))
                elif _indent(line) >= 4:
                    self._open = Code((_dedent(line, 4),), **self._position())
                else:
                    self._open = Paragraph(line.lstrip(), **self._position())

    def _add_code(self, line: str) -> None:
        code = self._open
        assert isinstance(code, Code)
        text = code.content
        if len(text) > _MAX_CODE_LENGTH or (
            len(code.lines) >= _MAX_CODE_LINES and _ends_outside_literal(text)
        ):
            self._continue_block(code, lines=(line,), joiner="\n")
        else:
            self._open = replace(code, lines=(*code.lines, line))

    def _continue_block(self, full: Leaf, **fields: object) -> None:
        """Seal a block that has reached its size, and open its continuation."""
        self.sealed.append(full)
        self._open = replace(full, gap=False, margin=Margin(full.margin.rest, full.margin.rest), **fields)

    def _leave(self, depth: int) -> None:
        """End the open block and the containers beyond `depth`."""
        self.seal()
        self._containers = self._containers[:depth]
        self._marked = min(self._marked, depth)

    def _position(self) -> dict[str, Any]:
        """The fields that place a new block in its containers. Their marks then count as drawn."""
        old, new = self._containers[: self._marked], self._containers[self._marked :]
        above = self._indent + "".join([container.continuation for container in old])
        first = above + "".join([container.mark for container in new])
        rest = above + "".join([container.continuation for container in new])
        gap = self._after_blank or not any(container.indent for container in self._containers)
        self._marked, self._after_blank = len(self._containers), False
        return {"gap": gap, "margin": Margin(first, rest, above), "links": self._links}


def _ends_outside_literal(code: str) -> bool:
    """Whether what follows `code` can be highlighted without it: no long string or comment is open."""
    return not any(code.count(quote) % 2 for quote in _STRING_QUOTES) and all(
        code.rfind(opener) <= code.rfind(closer) for opener, closer in _BRACKETS
    )


def _indent(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip(" \t"))].expandtabs(4))


def _dedent(line: str, columns: int) -> str:
    """`line` without up to `columns` columns of indentation. Tabs further in stay tabs."""
    removed = index = 0
    while removed < columns and line[index : index + 1] in (" ", "\t"):
        removed += 1 if line[index] == " " else 4 - removed % 4
        index += 1
    return " " * (removed - columns) + line[index:]


class MarkdownStream:
    def __init__(self, indent: str = "", links: Links = ()) -> None:
        self._parser = BlockParser(indent, links)
        self._unfinished = ""
        self._overflowing = False  # Whether the parser already has the start of the unfinished line.

    def feed(self, text: str) -> list[Leaf]:
        """Add text. Returns the blocks that it sealed, which nothing later can change."""
        *lines, unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            self._add(self._parser, self._feed_overlong(line))
            self._overflowing = False
        self._unfinished = self._feed_overlong(unfinished)
        sealed, self._parser.sealed = self._parser.sealed, []
        return sealed

    def tail(self) -> list[Leaf]:
        """The blocks after the sealed ones, as they look so far."""
        line = "" if _UNDECIDED.fullmatch(self._unfinished) else self._unfinished
        blocks = self._ended_with(line)
        if line and blocks and isinstance(last := blocks[-1], Paragraph):
            blocks[-1] = replace(last, content=_close_open_markup(last.content))
        return blocks

    def finish(self) -> list[Leaf]:
        """The blocks after the sealed ones, given that no more text comes."""
        return self._ended_with(self._unfinished)

    def _ended_with(self, line: str) -> list[Leaf]:
        trial = copy(self._parser)
        trial.sealed = []
        if line:
            self._add(trial, line)
        trial.seal()
        return trial.sealed

    def _feed_overlong(self, line: str) -> str:
        """Feed the parser the start of a very long line, cut at a sentence if possible. Returns the rest."""
        start = 0
        while len(line) - start > _MAX_LINE_LENGTH:
            limit = start + _MAX_LINE_LENGTH
            ends = (line.rfind(mark, limit - _MAX_LINE_LENGTH // 2, limit) for mark in (". ", "。", " "))
            end = next((found + 1 for found in ends if found >= 0), limit)
            self._add(self._parser, line[start:end])
            start, self._overflowing = end, True
        return line[start:]

    def _add(self, parser: BlockParser, line: str) -> None:
        if self._overflowing:
            parser.add_overflow(printable(line))
        else:
            parser.add_line(printable(line))


def _close_open_markup(source: str) -> str:
    """`source` with its unfinished code span or bold text closed, so that their markup does not flash."""
    pieces = source.split("`")
    if len(pieces) % 2 == 0:
        source = f"{source}`" if pieces[-1] else source[:-1]
    elif source.endswith("*") and not source.endswith("**"):
        source = source[:-1] if "".join(pieces[::2]).count("*") % 2 else source
    if "".join(source.split("`")[::2]).count("**") % 2:
        source = source[:-2] if source.endswith("**") else f"{source.rstrip()}**"
    return source


def parse_markdown(text: str, indent: str = "") -> list[Leaf]:
    """The blocks of a whole text, in which a link can also refer to a definition further down."""
    stream = MarkdownStream(indent, link_definitions(text))
    return stream.feed(text) + stream.finish()


def plain_text(markdown: str) -> str:
    """The words of `markdown` on one line, without markup."""
    texts = (
        leaf.content if isinstance(leaf, Code) else text_of(inline_spans(leaf.content))
        for leaf in parse_markdown(markdown)
    )
    return " ".join(" ".join(texts).split())


class AnswerBlock(Block, frozen=True):
    """A whole answer in Markdown."""

    content: str
    indent: str = INDENT

    def split(self) -> list[Block]:
        """The answer's blocks. There is always at least one."""
        return [*parse_markdown(self.content, self.indent)] or [Paragraph("")]

    def draw(self, width: int, expanded: bool) -> Iterable[Row]:
        first, *others = self.split()
        yield from first.draw(width, expanded)
        for block in others:
            yield from block.rows(width, expanded)
