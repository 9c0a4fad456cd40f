"""Rules like `bash:pytest *`: how they are written, what they allow or deny, and where they are saved."""

import glob
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

import msgspec
from msgspec import Struct

from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.paths import is_within, real_path, relative_if_inside
from toh_cli.core.project import Project
from toh_cli.core.shell_syntax import Word, parse_command
from toh_cli.core.storage import PRIVATE, Versioned, locked, read_document, write_atomically
from toh_cli.tools.globs import glob_matches, has_wildcard, required_text, search_glob_matches
from toh_cli.tools.permissions.paths import PathPolicy, is_secret_name

_KINDS = {
    "bash": "command",
    **dict.fromkeys(("read", "grep", "find"), "read"),
    **dict.fromkeys(("edit", "write"), "edit"),
    "web_fetch": "fetch",
    "mcp": "mcp",
    "env": "env",
}
_MCP_PREFIX = "mcp__"
_EXAMPLES = "Rules look like 'bash:pytest *', 'edit:src', 'web_fetch:python.org', 'mcp:SERVER' or 'env:NAME'."

_RUNNER = (
    r"(?:[A-Z_]+=[\w./:,-]* )*(?:timeout \d+[smh]? )?"
    r"(?:(?:uv|poetry|pdm|pipenv|hatch) run (?:--(?:frozen|locked|offline|no-sync) )*"
    r"|uvx |npx |bunx |(?:pnpm|yarn|bundle) exec |pnpm |yarn )?"
    r"(?:(?!-|(?:/usr)?/bin/test )[\w./-]*/)?"
)
_PYTHON = r"python[\d.]* "
_CHECK = r"(?:build|check|clippy|compile|fmt|format|lint|tests?|typecheck|verify|vet)"
_SCRIPT = r"(?!-|\S*(?:clean|delete|deploy|destroy|drop|exec|publish|push|release|reset))[\w:-]+"
# Commands whose further arguments do not change what kind of thing they do, so "always" can cover them.
_ROUTINE_COMMANDS = (
    rf"(?:{_PYTHON}-m )?(?:pytest|unittest|doctest|mypy|pyright|ruff|black|isort|flake8|pylint|py_compile)",
    r"tsc|eslint|prettier|biome|stylelint|jest|vitest|mocha|playwright test|node --test|(?:vite|next) build",
    r"rspec|rubocop|phpunit|phpstan|ctest|cmake --build|gofmt|golangci-lint run|rustfmt|shellcheck|echo",
    rf"(?:npm|pnpm|yarn|bun) (?:(?:--filter|--prefix|-[CFw]) [\w@./-]+ )?(?:run {_SCRIPT}|{_CHECK}[\w:-]*)",
    rf"(?:cargo|go|dotnet|mix|swift|zig|deno|flutter|dart|bazel|mvnw?|gradlew?|rake|rails) {_CHECK}",
    rf"cargo (?:nextest run|bench|doc|tree)|(?:make|just) {_CHECK}[\w-]*|git (?:add|commit)",
    rf"(?:{_PYTHON}(?:[\w./-]*/)?)?manage\.py (?:test|check)",
    # A project's own script, such as `scripts/lint` or `python tests/runtests.py`.
    rf"(?:(?:{_PYTHON}|node |(?:ba)?sh )(?!-)(?:[\w./-]*/)?|(?<=/))"
    rf"(?:run[_-]?)?{_CHECK}(?:[_-]\w+)*(?:\.\w+)?",
)
# These shell builtins evaluate array subscripts in their arguments, even quoted ones: printf -v 'a[$(…)]'.
_EVALUATING = frozenset({"[", "test", "printf", "read", "let", "declare", "typeset", "unset", "wait"})

_VERSION = 1

RuleSource = Literal["flag", "settings", "session", "saved", "command"]

MAX_SEARCHED_PATHS = 20_000  # More would hold up the call, so the cautious answer is given.


class Rule(Struct, frozen=True):
    text: str  # As it was written.
    kind: str  # As in `ApprovalRequest.kind`, or "env".
    pattern: str
    words: tuple[Word, ...] = ()  # The pattern of a command rule, when it is one simple command.

    def covers(self, subject: str) -> bool:
        """For a URL, an MCP tool, a variable, or a command as it is written."""
        match self.kind:
            case "fetch":
                return self.pattern == "*" or _covers_url(self.pattern, subject)
            case "mcp":
                name, pattern = subject.removeprefix(_MCP_PREFIX), self.pattern.removeprefix(_MCP_PREFIX)
                return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}__*")
            case "env":
                return fnmatchcase(subject, self.pattern)
            case _:
                return self.pattern in ("*", subject.strip())

    def covers_command(self, words: list[Word]) -> bool:
        """Word for word. `*` matches within a word, and at the end any further words too."""
        if not self.words or _may_evaluate(words):
            return False
        *wanted, last = self.words
        if last.source != "*":
            wanted.append(last)
        open_ended = last.source.endswith("*") and not last.literal
        if len(words) < len(wanted) or (len(words) > len(wanted) and not open_ended):
            return False
        return all(map(_word_matches, wanted, words))

    def covers_path(self, path: Path, policy: PathPolicy) -> bool:
        """A folder covers what is in it, but secret and protected files only if the rule names them."""
        base, pattern = split_path_pattern(self.pattern, policy.root)
        if not base.is_relative_to(policy.root):  # A link in the workspace could be made to lead anywhere.
            base = real_path(base)
        if not path.is_relative_to(base):
            return False
        if self.kind == "edit" and policy.is_protected(path) and not policy.is_protected(base):
            return False
        if policy.is_secret(path) and not policy.is_secret(base):
            name = pattern.rpartition("/")[2]
            if not (is_secret_name(name.replace("*", "")) and glob_matches(name, path.name)):
                return False
        return not pattern or glob_matches(f"{pattern}/**", str(path.relative_to(base)))

    def names_file(self, path: Path, policy: PathPolicy) -> bool:
        """Whether it means this very file, and not just a folder that holds it."""
        is_exact = split_path_pattern(self.pattern, policy.root) == (path, "")
        return is_exact or (policy.is_secret(path) and self.covers_path(path, policy))


class RuleInfo(Struct, frozen=True):
    """A rule in force, as it is listed for the user."""

    text: str
    effect: Literal["allow", "deny"]
    source: RuleSource


def split_path_pattern(written: str, root: Path) -> tuple[Path, str]:
    """The path before the first wildcard, and the glob within it, which is empty if there is none."""
    names = Path(os.path.expanduser(written)).parts
    fixed = next((n for n, name in enumerate(names) if has_wildcard(name)), len(names))
    base, pattern = Path(os.path.normpath(root.joinpath(*names[:fixed]))), "/".join(names[fixed:])
    if not pattern or pattern.startswith("**/"):
        return base, pattern
    return base, f"**/{pattern}" if len(names) == 1 else f"./{pattern}"


def parse_rule(text: str) -> Rule:
    """Raises USAGE, saying what is wrong, unless `text` is a rule."""
    tool, colon, pattern = (part.strip() for part in text.partition(":"))
    if tool.startswith(_MCP_PREFIX) and not colon:
        return Rule(text, "mcp", tool)
    if tool not in _KINDS:
        raise TohError("USAGE", f"The rule {text!r} does not start with a tool that takes rules.", _EXAMPLES)
    if (colon and not pattern) or "\0" in pattern:
        raise TohError("USAGE", f"The rule {text!r} has no pattern after the colon.", _EXAMPLES)
    if tool == "env" and not re.fullmatch(r"[\w*]+", pattern):
        raise TohError("USAGE", f"The rule {text!r} does not name a variable.", _EXAMPLES)
    if tool != "bash" or not pattern:
        return Rule(text, _KINDS[tool], pattern or "*")
    if not (parts := parse_command(pattern)):
        raise TohError("USAGE", f"The rule {text!r} is not a plain command.", _EXAMPLES)
    is_simple = len(parts) == 1 and not parts[0].redirects
    return Rule(text, "command", pattern, tuple(parts[0].words) if is_simple else ())


def routine_prefix(line: str) -> str:
    """The start of a command that tests, checks or builds, such as `uv run pytest`. Else empty."""
    routine = re.match(f"{_RUNNER}(?:{'|'.join(_ROUTINE_COMMANDS)})(?= |$)", line, re.ASCII)
    return routine[0] if routine else ""


def rule_for_command(words: list[Word]) -> str:
    """The rule to offer for a command; empty when a rule would cover more than it seems to."""
    written = " ".join(word.source for word in words)
    if prefix := routine_prefix(written):
        return f"bash:{prefix} *"
    return f"bash:{written}" if all(word.literal for word in words) and written.isprintable() else ""


def rule_for_path(kind: str, path: Path, root: Path) -> str:
    name = relative_if_inside(path, root)
    if has_wildcard(name) or name != name.strip() or not name.isprintable():
        return ""
    return f"{kind}:./{name}" if name.startswith("~") else f"{kind}:{name}"


def rule_for_url(url: str) -> str:
    host = re.match(r"https?://([\w.-]+(?::\d+)?)(?:[/?#]|$)", url)
    return f"web_fetch:{host[1]}" if host else ""


def _covers_url(pattern: str, url: str) -> bool:
    try:
        asked = urlsplit(url)
        allowed = urlsplit(pattern if "://" in pattern else f"//{pattern}")
        same_port = allowed.port in (None, asked.port)
    except ValueError:
        return False
    # Parsers disagree on where the host is when a URL holds a backslash or a user name.
    if "\\" in url or "@" in asked.netloc or ".." in unquote(asked.path).split("/"):
        return False
    path = allowed.path.rstrip("/")
    return (
        same_port
        and allowed.scheme in ("", asked.scheme)
        and fnmatchcase(asked.hostname or "", allowed.hostname or "")
        and (fnmatchcase(asked.path, path) or fnmatchcase(asked.path, f"{path}/*"))
    )


def _may_evaluate(words: list[Word]) -> bool:
    name, *arguments = words
    return name.text in _EVALUATING and any("[" in word.text or not word.literal for word in arguments)


def _word_matches(wanted: Word, word: Word) -> bool:
    if not word.literal:
        return word.source == wanted.source
    if wanted.literal:
        return word.text == wanted.text
    return fnmatchcase(word.text, "*".join(map(glob.escape, wanted.text.split("*")))) and "*" in wanted.text


class _SavedRules(Versioned):
    workspaces: dict[str, list[str]]


def rules_file() -> Path:
    return paths.data_dir() / "permissions.json"


def saved_rules(root: Path) -> list[str]:
    saved = _load().workspaces
    folders = Project.of(root).folders if saved else ()
    return [rule for folder in folders for rule in saved.get(_key(folder), ())]


def save_rule(root: Path, rule: str) -> None:
    (project := Project.of(root)).save_location()
    with locked(rules_file()):
        stored = _load()
        rules = stored.workspaces.setdefault(_key(project.main_folder), [])
        if rule not in rules:
            rules.append(rule)
            _store(stored)


def remove_saved_rule(root: Path, rule: str) -> None:
    with locked(rules_file()):
        stored = _load()
        for key in set(map(_key, Project.of(root).folders)) & set(stored.workspaces):
            stored.workspaces[key] = [each for each in stored.workspaces[key] if each != rule]
        _store(stored)


def _store(rules: _SavedRules) -> None:
    write_atomically(rules_file(), msgspec.json.format(msgspec.json.encode(rules)) + b"\n", PRIVATE)


def _key(root: Path) -> str:
    return str(root).encode(errors="backslashreplace").decode()


def _load() -> _SavedRules:
    try:
        return read_document(rules_file(), _SavedRules, _VERSION) or _SavedRules(_VERSION, {})
    except ValueError as error:
        hint = "Fix it, or delete it to forget the rules."
        raise TohError("CONFIG", f"Cannot read {rules_file()}: {error}.", hint) from error


class _Place(NamedTuple):
    rule: Rule
    base: str  # A real folder. A name pattern has none.
    pattern: str  # Within that.
    required: str  # Text that each of its paths holds. Looking for it is far faster than a match.


class DenyRules:
    """Each `for_` method returns the text of a rule that denies its argument, or else an empty string."""

    def __init__(self, rules: Sequence[tuple[Rule, Path]], policy: PathPolicy) -> None:
        """Each rule comes with the folder that its relative path starts from."""
        self._rules = rules
        self._policy = policy

    def of_kind(self, *kinds: str) -> list[Rule]:
        return [rule for rule, _ in self._rules if rule.kind in kinds]

    def for_path(self, access: str, path: str | Path) -> str:
        """What may not be read may not be edited either, since an edit shows the file."""
        for rule, pattern, inside in self._around(str(path), self._places):
            if rule.kind in ("read", access) and (
                not pattern or search_glob_matches(f"{pattern}/**", inside)
            ):
                return rule.text
        return ""

    def for_contents(self, access: str, folder: Path) -> str:
        """Also for whatever is in `folder`. One that is too large to search may match any pattern."""
        places = [place for place in self._places if place.rule.kind in ("read", access)]
        for rule, base, pattern, _ in places:
            if not pattern and _inside(base, str(folder)) is not None and os.path.lexists(base):
                return rule.text
        patterns = [place.rule.text for place in places if place.pattern]
        contents = (Path(entry.path) for entry in entries_below(folder)) if patterns else ()
        for number, path in enumerate(chain([folder], contents)):
            if text := patterns[0] if number > MAX_SEARCHED_PATHS else self.for_path(access, path):
                return text
        return ""

    def for_url(self, url: str) -> str:
        try:
            parts = urlsplit(url)
            port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            return next((rule.text for rule in self.of_kind("fetch")), "")
        host = (parts.hostname or "").rstrip(".")
        path = urljoin("/", "/" + "/".join(filter(None, unquote(parts.path).split("/"))))
        return self.for_name("fetch", *(f"{scheme}://{host}:{port}{path}" for scheme in ("http", "https")))

    def for_name(self, kind: str, *spellings: str) -> str:
        return next((rule.text for rule in self.of_kind(kind) if any(map(rule.covers, spellings))), "")

    def paths(self, kind: str, candidates: Callable[[], Iterable[str | Path]]) -> list[Path]:
        places = [place for place in self._places if place.rule.kind == kind]
        found = {Path(place.base) for place in places if not place.pattern}
        if any(place.pattern in ("**/*", "**/**") and not place.base for place in places):
            found.update(self._policy.roots)
        if patterns := [place for place in places if place.pattern]:
            for path in map(str, candidates()):
                for _, pattern, inside in self._around(path, patterns):
                    if inside and search_glob_matches(pattern, inside):
                        found.add(real_path(path))
        if kind == "edit":  # No sandbox can write to the main checkout, and the user works on there.
            in_main = (path for path in found if is_within(path, self._policy.main_checkout))
            found -= {path for path in in_main if not self._policy.is_in_project(path)}
        return sorted(path for path in found if found.isdisjoint(path.parents))

    def _around(self, path: str, places: list[_Place]) -> Iterator[tuple[Rule, str, str]]:
        """The rule and pattern of each place that may hold `path`, and the path from that place's folder."""
        folded = _fold(path)
        for rule, base, pattern, required in places:
            if required in folded and (inside := _inside(path, base or self._top_of(path))) is not None:
                yield rule, pattern, inside

    @cached_property
    def _places(self) -> list[_Place]:
        rules = ((rule, root) for rule, root in self._rules if rule.kind in ("read", "edit"))
        places = [(rule, *_place(rule.pattern, root)) for rule, root in rules]
        # What a rule closes in a worktree is just as closed in the main checkout.
        top, main = str(self._policy.repository), self._policy.main_checkout
        for rule, base, pattern in places.copy() if str(main) != top else ():
            if base and (inside := _inside(base, top)) is not None:
                places.append((rule, str(real_path(main / inside)), pattern))
        return [
            _Place(rule, base, _fold(pattern), _fold(required_text(pattern) or base))
            for rule, base, pattern in places
        ]

    @cached_property
    def _tops(self) -> list[str]:
        return list(map(str, self._policy.tops))

    def _top_of(self, path: str) -> str:
        """Where a name pattern starts to apply: the names of the folders above a project do not count."""
        return next((top for top in self._tops if _inside(path, top) is not None), "/")


def entries_below(folder: Path) -> Iterator[os.DirEntry[str]]:
    pending = [str(folder)]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)


def _place(written: str, root: Path) -> tuple[str, str]:
    base, pattern = split_path_pattern(written, root)
    if pattern in ("./*", "./**"):  # So that a sandbox closes the folder, and with it new files too.
        pattern = ""
    is_name_pattern = base == root and pattern.startswith("**/")
    return "" if is_name_pattern else str(real_path(base)), pattern


def _inside(path: str, folder: str) -> str | None:
    """`path` relative to `folder`, if it is inside. On strings, since a tree has many paths."""
    path, folder = _fold(f"{path}/"), _fold(os.path.join(folder, ""))
    return path[len(folder) : -1] if path.startswith(folder) else None


def _fold(text: str) -> str:
    """macOS opens `TESTS` as `tests`."""
    return text.lower() if sys.platform == "darwin" else text
