"""Rules like `bash:pytest *`: how they are written, what they allow, and where they are saved."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec import Struct

from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.paths import real_path, relative_if_inside
from toh_cli.core.project import Project
from toh_cli.core.shell_syntax import Word, parse_command
from toh_cli.core.storage import PRIVATE, Versioned, locked, read_document, write_atomically
from toh_cli.tools.globs import glob_matches, has_wildcard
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
    return "*" in wanted.text and fnmatchcase(word.text, re.sub(r"[?[]", r"[\g<0>]", wanted.text))


class _SavedRules(Versioned):
    workspaces: dict[str, list[str]]


def rules_file() -> Path:
    return paths.data_dir() / "permissions.json"


def saved_rules(root: Path) -> list[str]:
    saved = _load()
    folders = Project.of(root).folders if saved else ()
    return [rule for folder in folders for rule in saved.get(_key(folder), ())]


def save_rule(root: Path, rule: str) -> None:
    (project := Project.of(root)).save_location()
    with _editing() as saved:
        key = _key(project.main_folder)
        saved[key] = list(dict.fromkeys((*saved.get(key, ()), rule)))


def remove_saved_rule(root: Path, rule: str) -> None:
    with _editing() as saved:
        for key in saved.keys() & map(_key, Project.of(root).folders):
            saved[key] = [each for each in saved[key] if each != rule]


@contextmanager
def _editing() -> Iterator[dict[str, list[str]]]:
    with locked(rules_file()):
        yield (saved := _load())
        text = msgspec.json.format(msgspec.json.encode(_SavedRules(_VERSION, saved)))
        write_atomically(rules_file(), text + b"\n", PRIVATE)


def _key(root: Path) -> str:
    return str(root).encode(errors="backslashreplace").decode()


def _load() -> dict[str, list[str]]:
    try:
        stored = read_document(rules_file(), _SavedRules, _VERSION)
    except ValueError as error:
        hint = "Fix it, or delete it to forget the rules."
        raise TohError("CONFIG", f"Cannot read {rules_file()}: {error}.", hint) from error
    return stored.workspaces if stored else {}
