"""Path patterns, as `find`, `grep` and permission rules read them."""

import re
from collections.abc import Callable
from fnmatch import translate
from functools import lru_cache

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_MAX_ALTERNATIVES = 256
_CACHE_SIZE = 4096  # Rules are tried in turn, so a cache that cannot hold them all never hits.

_Segments = tuple[Callable[[str], object] | None, ...]  # None stands for `**`.


def has_wildcard(pattern: str) -> bool:
    return any(character in pattern for character in "*?[{")


def glob_matches(pattern: str, path: str) -> bool:
    """`*` stays within a name, `**` spans folders, and a pattern without `/` matches at any depth."""
    names = path.split("/")
    return any(_matches(segments, names) for segments in _compile(pattern))


def search_glob_matches(pattern: str, path: str) -> bool:
    """As `glob_matches`, with every reading that may be meant. Too wide for an allow rule."""
    return glob_matches(_widen(pattern), path)


def required_text(pattern: str) -> str:
    """A substring, possibly empty, of every path that `search_glob_matches` accepts for `pattern`."""
    has_choices = re.search(r"[\[{|, \\]", pattern)
    return "" if has_choices else max(re.findall(r"\.?[\w-]+", pattern), key=len, default="")


@lru_cache(maxsize=_CACHE_SIZE)
def _widen(pattern: str) -> str:
    if re.fullmatch(r"\*[^,{} ]*([, ] *\*[^,{} ]*)+", pattern):  # A list, such as `*.c, *.h`.
        pattern = f"{{{re.sub('[, ]+', ',', pattern)}}}"
    pattern = re.sub(r"\\([][() ])", r"\1", pattern)
    pattern = re.sub(r"\.\{(\w+)\}", r".\1", pattern)
    pattern = re.sub(r"[@+]?\((\w+(\|\w+)+)\)", lambda found: f"{{{found[1].replace('|', ',')}}}", pattern)
    pattern = re.sub(r"\*\*(?=\.)", "**/*", pattern)
    # Brackets are a set of characters, or part of a name such as `[id]` or `[[...slug]]`.
    pattern = re.sub(
        r"\[[^]/,{}]*\]+", lambda found: f"{{{found[0]},{found[0].replace('[', '[[]')}}}", pattern
    )
    return pattern if re.search(r"[*?]|/$", pattern) else f"{pattern}{{,/}}"  # It may name a folder.


def _matches(segments: _Segments, names: list[str]) -> bool:
    if (last := segments[-1]) and not last(names[-1]):
        return False
    if len(segments) == 2 and segments[0] is None:  # The usual case, such as `*.py`.
        return True
    reached = {0}  # How many names the segments so far can have consumed.
    for segment in segments:
        if segment is None:
            reached = set(range(min(reached), len(names) + 1))
        elif not (reached := {n + 1 for n in reached if n < len(names) and segment(names[n])}):
            return False
    return len(names) in reached


@lru_cache(maxsize=_CACHE_SIZE)
def _compile(pattern: str) -> list[_Segments]:
    return [_segments(alternative) for alternative in _expand_braces(pattern)]


def _segments(pattern: str) -> _Segments:
    if "/" not in pattern.rstrip("/"):
        pattern = f"**/{pattern}"
    if pattern.endswith("/"):
        pattern += "**"
    names = pattern.removeprefix("./").split("/")
    return tuple(None if name == "**" else re.compile(translate(name)).match for name in names)


def _expand_braces(pattern: str) -> list[str]:
    pending, expanded = [pattern], list[str]()
    while pending and len(expanded) < _MAX_ALTERNATIVES:
        text = pending.pop()
        if braces := _BRACES.search(text):
            pending += [text[: braces.start()] + each + text[braces.end() :] for each in braces[1].split(",")]
        else:
            expanded.append(text)
    return expanded
