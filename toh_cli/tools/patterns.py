"""A search's regular expression, which must mean the same to ripgrep and to the `regex` package."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from toh_cli.core.errors import ToolError

# The syntax that `portable` respells, and the escapes that it must step over whole.
_PARTS = r"""(?xs)
    \\Q (?P<quoted>.*?) (?:\\E|\Z)
    | \\[xu]\{ (?P<code>0*(?:10|[\da-fA-F])?[\da-fA-F]{1,4}) \}
    | \\[pPNgkxu]\{[^}]*\} | \\b\{(?:start|end)\} | \\g\d | \\[wds]-(?!-) | \\.
    | \{, (?P<most>\d+) \} | \{\d+,?\d*\} | \{
    | (?:&&|~~) (?!\[|\\[pP])
"""
_SPELLINGS = {
    **dict.fromkeys((r"\A", r"\G"), "^"),  # Ripgrep would take these for the ends of the file.
    **dict.fromkeys((r"\z", r"\Z"), "$"),
    **dict.fromkeys((r"\b{start}", r"\b{end}"), r"\b"),
    **{rf"\g{number}": rf"\{number}" for number in range(1, 10)},
    **{rf"\{kind}-": rf"\{kind}\-" for kind in "wds"},  # Ripgrep refuses `[\w-.]` as a range.
    r"\N": ".",
    r"\e": r"\x1b",
    "{": r"\{",  # To `regex`, the `{e}` of an f-string would permit any errors in what comes before it.
    "&&": r"&\&",  # To ripgrep, `[a&&b]` would be what `a` and `b` have in common.
    "~~": r"~\~",
}
_SET_OPERATION = r"(&&|~~|--)(\[|\\[pP])"  # As in `[\w&&[^_]]`.


def portable(pattern: str) -> str:
    """`pattern`, respelled so that ripgrep and `regex` both read it as Perl does."""

    def spelling(part: re.Match[str]) -> str:
        if part["most"]:
            return f"{{0,{part['most']}}}"
        if part["code"]:  # A surrogate is no character, and both refuse it.
            return part[0] if 0xD800 <= (code := int(part["code"], 16)) <= 0xDFFF else _literal(chr(code))
        return _SPELLINGS.get(part[0], part[0]) if part["quoted"] is None else _literal(part["quoted"])

    return re.sub(_PARTS, spelling, pattern)


def _literal(text: str) -> str:
    return "".join(each if each.isalnum() or each > "\x7f" else rf"\x{ord(each):02x}" for each in text)


def compile_search(pattern: str, *, ignore_case: bool) -> Callable[..., Any]:
    """The compiled pattern's `search` method. Unlike `re`, `regex` has Perl's syntax and takes a timeout."""
    import regex

    flags = regex.MULTILINE | (regex.IGNORECASE if ignore_case else 0)
    if re.search(_SET_OPERATION, pattern):
        with suppress(regex.error):
            return regex.compile(pattern, flags | regex.VERSION1).search
    try:
        return regex.compile(pattern, flags).search
    except (regex.error, RecursionError) as error:
        raise ToolError(f"The search failed: {error}.") from None
