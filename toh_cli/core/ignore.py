"""Which paths git would ignore."""

import os
import re
from collections.abc import Container
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from toh_cli.core import paths
from toh_cli.core.git import git_folders
from toh_cli.core.storage import read_small_text

# A glob's tokens: an escape, `**` as a whole segment, a run of stars, a bracketed set, or one character.
_GLOB_PARTS = r"\\.|(?<![^/])\*\*/|(?<=/)\*\*$|\*+|\[[!^]?+(?>\[:\w+:\]|\\.|.)+?\]|."
_SET_MEMBER = r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?"  # A named class, a character or a range.
_NAMED_SETS = {
    "digit": "0-9",
    "xdigit": "0-9A-Fa-f",
    "lower": "a-z",
    "upper": "A-Z",
    "alpha": "A-Za-z",
    "alnum": "0-9A-Za-z",
    "blank": r" \t",
    "space": r" \t\n\r",
    "punct": r"!-/:-@\[-`{-~",
}
_EXCLUDES_FILE = r'(?im)^\s*excludesfile\s*=\s*"?([^"\n]*[^"\s])'
_GLOB_MEANINGS = {"**/": "(?:.*/)?", "**": ".+", "?": "[^/]"}
_GLOB_MEANINGS |= dict.fromkeys("[\\", "\0")  # A rule with an unfinished set or escape matches nothing.


class RuleFile(NamedTuple):
    folder: str  # The folder that the rules are relative to, with a trailing slash.
    lines: list[str]  # The last rule first.
    # Both patterns have a group for each line. Most rules match a bare name, which is far quicker.
    by_name: re.Pattern[str]
    by_path: re.Pattern[str]


class IgnoreRules:
    """The .gitignore files of a workspace, which need not be a repository. Paths are absolute."""

    def __init__(self, root: Path, existing: Container[str]) -> None:
        """`existing` has the workspace's paths, which spares a look into every folder."""
        self._existing = existing
        outer: list[RuleFile] = []
        if top := paths.repository_root(root):
            outer = repository_rules(top)
            for folder in reversed(paths.up_to_repository_root(root)[1:]):
                outer += read_rules(folder / ".gitignore", folder)
            # Rules that ignore the workspace itself say nothing about what matters in it.
            if any(ignored_by(f"{each}/", outer) for each in paths.up_to_repository_root(root)[:-1]):
                outer = []
        self._folders = {str(root).rstrip("/"): ([*outer, *read_rules(root / ".gitignore", root)], "")}

    def ignored_part(self, path: str, *, is_folder: bool = False) -> str:
        """The outermost ignored folder around `path`, else `path` if that is ignored, else nothing."""
        rules, ignored = self._state_of(path if is_folder else path.rpartition("/")[0])
        return ignored or (path if not is_folder and ignored_by(path, rules) else "")

    def _state_of(self, folder: str) -> tuple[list[RuleFile], str]:
        if folder not in self._folders:
            rules, ignored = self._state_of(folder.rpartition("/")[0]) if folder else ([], "")
            ignored = ignored or (folder if ignored_by(f"{folder}/", rules) else "")
            if not ignored and (file := f"{folder}/.gitignore") in self._existing:
                rules = [*rules, *read_rules(file, folder)]
            self._folders[folder] = (rules, ignored)
        return self._folders[folder]


def ignored_by(path: str, rule_files: list[RuleFile], *, default: bool = False) -> bool:
    """Whether the last rule that matches `path` ignores it. A folder's path ends in a slash."""
    name_start = path.rfind("/", 0, -1) + 1
    for folder, lines, by_name, by_path in reversed(rule_files):
        if path.startswith(folder):
            matches = (by_name.fullmatch(path, name_start), by_path.fullmatch(path, len(folder)))
            if any(matches):
                return not lines[min(each.lastindex or 0 for each in matches if each) - 1].startswith("!")
    return default


def repository_rules(top: Path) -> list[RuleFile]:
    """The user's global rules, and the repository's own that are not checked in."""
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git")
    configured = "\n".join(map(read_small_text, (f"{settings}/config", os.path.expanduser("~/.gitconfig"))))
    *_, global_file = str(settings / "ignore"), *re.findall(_EXCLUDES_FILE, configured)
    files = (os.path.expanduser(global_file), git_folders(top)[1] / "info/exclude")
    return [rules for file in files for rules in read_rules(file, top)]


def read_rules(file: Path | str, folder: Path | str) -> list[RuleFile]:
    lines = [_without_padding(line) for line in reversed(read_small_text(file).splitlines())]
    lines = [line for line in lines if line.strip("!/") and not line.startswith("#")]
    return [RuleFile(os.path.join(folder, ""), lines, *_compile(tuple(lines)))] if lines else []


def _without_padding(line: str) -> str:
    bare = line.rstrip(" ")
    return line[: len(bare) + 1] if bare.endswith("\\") else bare  # An escaped space stays.


@lru_cache(maxsize=256)
def _compile(lines: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    def pattern(*, for_paths: bool) -> re.Pattern[str]:
        rules = (line.removeprefix("!") for line in lines)
        options = (_translate(rule) if ("/" in rule.rstrip("/")) == for_paths else "\0" for rule in rules)
        return re.compile("|".join(f"{option}()" for option in options), re.DOTALL)

    return pattern(for_paths=False), pattern(for_paths=True)


def _translate(rule: str) -> str:
    def meaning(match: re.Match[str]) -> str:
        part = match[0]
        if part in _GLOB_MEANINGS and (part != "**" or match.string[match.start() - 1 :] == "/**"):
            return _GLOB_MEANINGS[part]
        if part[0] == "[":
            negation, members = ("^", part[2:-1]) if part[1] in "!^" else ("", part[1:-1])
            return f"(?!/)[{negation}\0{re.sub(_SET_MEMBER, _translate_member, members)}]"
        return "[^/]*" if part[0] == "*" else re.escape(part[-1])

    glob = rule.rstrip("/")
    ending = "/" if rule.endswith("/") else "/?"
    return f"{re.sub(_GLOB_PARTS, meaning, glob).removeprefix('/')}(?<!/){ending}"


def _translate_member(match: re.Match[str]) -> str:
    name, first, last = match.groups()
    if name:
        return _NAMED_SETS.get(name, "")
    return f"{re.escape(first)}-{re.escape(last)}" if last and first < last else re.escape(first)
