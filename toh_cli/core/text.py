"""Outside text, made fit to show."""

import re
from collections.abc import Iterator, Sequence
from itertools import compress, count, groupby
from operator import ne
from typing import AnyStr

# Controls other than tab and newline, reordering marks and lone surrogates.
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
# The UTF-8 of the non-ASCII controls and reordering marks, and of line separators.
_RAW_IN_JSON = rb"\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]"
_ASCII_CONTROLS = bytes([*range(0x09), *range(0x0B, 0x20), 0x7F])
_ESCAPE = r"""(?x)
    \x1b\[[0-?]*[ -/]*[@-~]                            # CSI: colours, cursor moves, screen switches
    | \x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)        # OSC and its kin: titles, links, the clipboard
    | \x1b[ -/]*[0-~]                                  # other escapes
"""
# Letters and marks that draw nothing, though Unicode does not class them as controls.
_BLANKS = "[\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\uffa0\ufe00-\ufe0e\U000e0100-\U000e01ef]"
# A string is matched first, so that what looks like a comment inside one is left alone.
_STRING = r'("(?:[^"\\]|\\.)*")'
_COMMENT = rf"(?s){_STRING}|//[^\n]*|/\*.*?\*/"
_LAST_COMMA = rf"{_STRING}|,(?=\s*[\]}}])"


def printable(text: str) -> str:
    """`text` without anything that a terminal would obey. A split sequence loses its ESC, so is safe too."""
    text = re.sub(_ESCAPE, "", text) if "\x1b" in text else text
    if text.isascii():  # Ten times as fast, on the usual output of a command.
        return text.encode().translate(None, _ASCII_CONTROLS).decode()
    return re.sub(_CONTROL, "", text)


def escaped_runs(text: str, keep: str = "\n") -> Iterator[tuple[str, bool]]:
    """`text` in runs, each with whether it was hidden and is now written as escapes, such as `\\x1b`."""

    def is_hidden(part: str) -> bool:
        can_be_seen = part.isprintable() and (part.isascii() or not re.search(_BLANKS, part))
        return not can_be_seen and part not in keep

    if not any(map(is_hidden, text.split("\n") if "\n" in keep else [text])):
        yield text, False
        return
    for hidden, characters in groupby(text, is_hidden):
        run = "".join(characters)
        yield (ascii(run)[1:-1] if hidden else run), hidden


def visible(text: str, keep: str = "\n") -> str:
    """`text` exactly, with an escape for each character that cannot be seen and is not in `keep`."""
    return "".join(run for run, _ in escaped_runs(text, keep))


def well_formed(text: str) -> str:
    """`text` without the lone surrogates that stand for undecodable bytes in arguments and paths."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def printable_json(data: bytes) -> bytes:
    """The same JSON, with an escape for what a terminal would obey or a reader of lines would split at."""
    if data.isascii():
        return data
    return re.sub(_RAW_IN_JSON, lambda found: b"\\u%04x" % ord(found[0].decode()), data)


def occurrences(text: str, part: str, *, overlap: bool = False) -> Iterator[int]:
    """The start index of each occurrence of `part`."""
    start = text.find(part)
    while start >= 0:
        yield start
        start = text.find(part, start + (1 if overlap else len(part)))


def common_ends(a: AnyStr, b: AnyStr) -> tuple[int, int]:
    """The lengths of the common prefix and the common suffix, which never overlap."""

    def shared(a: AnyStr, b: AnyStr) -> int:
        return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))

    start = shared(a, b)
    return start, shared(a[start:][::-1], b[start:][::-1])


def without_comments(json: str) -> str:
    """Strict JSON from JSON with comments and trailing commas. Line numbers stay. Empty text gives `{}`."""
    bare = re.sub(_COMMENT, lambda found: found[1] or "\n" * found[0].count("\n"), json)
    return re.sub(_LAST_COMMA, r"\1", bare).rstrip() or "{}"


def syntax_problem(error: Exception, text: str) -> str:
    """A JSON or TOML parser's message. It names a lookalike character at fault, such as a curly quote."""
    problem = re.sub(r" \(char \d+\)", "", str(error))
    if place := re.search(r"line (\d+),? column (\d+)", problem):
        line, column = (int(number) - 1 for number in place.groups())
        if not (found := "".join(text.split("\n")[line : line + 1])[column : column + 1]).isascii():
            import unicodedata

            return f"{problem}, where it has U+{ord(found):04X} {unicodedata.name(found, '')}".rstrip()
    return problem


def is_visible(text: str) -> bool:
    return bool(text) and not text.isspace()


def one_line(text: str, width: int) -> str:
    """The start of `text` as one printable line of at most `width` characters."""
    return _shortened(" ".join(printable(text[: width * 8]).split()), width)


def exact_start(text: str, width: int) -> str:
    """As `one_line`, but every space is kept, `↵` is a line break, and hidden characters are escaped."""
    return _shortened(visible(text[: width + 1]).replace("\n", "↵"), width)


def _shortened(line: str, width: int) -> str:
    return line if len(line) <= width else line[: width - 1] + "…"


def sentence(text: str) -> str:
    """`text` with a full stop, if it has no ending. A provider's own words often lack one."""
    return text if text.endswith((".", "!", "?", "…", "。")) else f"{text}."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def one_typo_apart(a: str, b: str) -> bool:
    """Whether one added, dropped or changed letter, or one swap of neighbours, turns `a` into `b`."""
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    return a[1:] == b or a == b[1:] or a[1:] == b[1:] or (a[:2] == b[:2][::-1] and a[2:] == b[2:])


def listed(names: Sequence[str], limit: int = 8) -> str:
    """The first `limit` names, and how many more there are."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
