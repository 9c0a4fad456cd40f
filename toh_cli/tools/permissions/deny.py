"""Deny rules. An allow rule covers as little as its words permit, and a deny rule as much.

What one forbids is also found in a shell command, however it is wrapped or quoted.
"""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

from msgspec import Struct

from toh_cli.core.events import ApprovalRequest
from toh_cli.core.git import tracked_files
from toh_cli.core.paths import is_within, real_path, repository_root
from toh_cli.core.shell_syntax import UNKNOWN, Word, parse_command
from toh_cli.tools.globs import required_text, search_glob_matches
from toh_cli.tools.permissions.paths import MAX_SEARCHED_PATHS, PathPolicy
from toh_cli.tools.permissions.readers import Step, files_of_commits, steps_of, without_global_options
from toh_cli.tools.permissions.rules import Rule, routine_prefix, split_path_pattern
from toh_cli.tools.permissions.shell_scan import (
    SHELLS,
    ScannedCommand,
    expand_word,
    likely_arguments,
    scan_commands,
)

_NAME_NO_FILES = frozenset({"echo", "printf", "cd", "pushd", "test", "[", "[[", "export"})
_INTERPRETERS = (
    r"python[\d.]*|coverage|tox|node|tsx|ts-node|deno|bun|ruby|perl|php|lua|java|julia|Rscript|bats"
)
_COMPILERS = r"(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|rustc|go run) .*"
_COPIERS = frozenset({"cp", "rsync", "install", "scp"})
_CREATORS = _COPIERS | {"touch", "mkdir", "tee", "mv", "ln", "truncate"}
# These change all that is in a folder.
_RECURSIVE = r"(rm|mv|chmod|chown|git (rm|mv|clean|checkout|restore)) .*|find .*-delete.*"
# These pass on what files hold, without naming each one.
_EXPORTS_HISTORY = r"git (archive|bundle create|fast-export|format-patch|range-diff)\b"
_COPIES_FOLDERS = r"(cp|rsync|scp|zip) |tar ((.* -|-)?[a-z]*c|.*--create)"
_OVERRIDES_EXCLUSION = r"--(include|filter|anchored|no-wildcards)"
_OUTPUT_OPTIONS = ("-o", "--output", "--output-directory", "create")
_REWRITES = r"\b(black|isort|format|fmt)\b| --(fix|write|update)| -[wu]\b"

_ADVICE = "Do not try it another way."
_ADVICE_ON_SEARCH = (
    "It would print or copy files that the rule covers. Name other paths, or use the grep tool."
)


class _Place(Struct):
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
        self._tops = list(map(str, policy.tops))

    def against(self, request: ApprovalRequest, *, sandboxed: bool) -> tuple[str, str]:
        """The text of a rule that denies the call, if there is one, and advice for the model."""
        match request.kind:
            case "read" | "edit" as access:
                rule = self.for_path(access, request.subject)
            case "fetch":
                rule = self._for_url(request.subject)
            case "mcp":
                rule = self.for_name("mcp", request.tool)
            case "command" if self._of_kind("command", "read", "edit"):
                rule = self._for_command(request.subject, sandboxed)
                if not rule and (rule := self._for_search(request.subject, sandboxed)):
                    return rule, _ADVICE_ON_SEARCH
            case _:
                rule = ""
        return rule, _ADVICE

    def for_name(self, kind: str, *spellings: str) -> str:
        return _first(rule.text for rule in self._of_kind(kind) if any(map(rule.covers, spellings)))

    def for_path(self, access: str, path: str | Path) -> str:
        """What may not be read may not be edited either, since an edit shows the file."""
        by_path = (
            place
            for place, inside in self._around(str(path), self._places)
            if not place.pattern or search_glob_matches(f"{place.pattern}/**", inside)
        )
        by_link = (
            place for link in self._policy.known_links(path) for place in self._matching(link, self._places)
        )
        return _first(
            each.rule.text for each in chain(by_path, by_link) if each.rule.kind in ("read", access)
        )

    def paths(self, kind: str, candidates: Callable[[], Iterable[str | Path]]) -> list[Path]:
        places = [place for place in self._places if place.rule.kind == kind]
        found = {Path(place.base) for place in places if not place.pattern}
        if any(place.pattern in ("**/*", "**/**") and not place.base for place in places):
            found.update(self._policy.roots)
        if patterns := [place for place in places if place.pattern]:
            links = tuple(chain(*self._policy.followed_links.values()))  # Their targets need not match.
            for path in map(str, chain(links, candidates())):
                if self._matching(path, patterns):
                    found.add(self._policy.follow(Path(path)))
        if kind == "edit":  # No sandbox can write to the main checkout, and the user works on there.
            in_main = (path for path in found if is_within(path, self._policy.main_checkout))
            found -= {path for path in in_main if not self._policy.is_in_project(path)}
        return sorted(path for path in found if found.isdisjoint(path.parents))

    def _of_kind(self, *kinds: str) -> list[Rule]:
        return [rule for rule, _ in self._rules if rule.kind in kinds]

    def _for_url(self, url: str) -> str:
        try:
            parts = urlsplit(url)
            port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            return _first(rule.text for rule in self._of_kind("fetch"))
        host = (parts.hostname or "").rstrip(".")
        path = urljoin("/", "/" + "/".join(filter(None, unquote(parts.path).split("/"))))
        return self.for_name("fetch", *(f"{scheme}://{host}:{port}{path}" for scheme in ("http", "https")))

    def _for_contents(self, access: str, folder: Path, excluded: Sequence[str] = ()) -> str:
        """Also for whatever is in `folder`. One that is too large to search may match any pattern."""

        def is_included(path: str | Path) -> bool:
            inside = _inside(str(path), str(folder))
            names = inside.split("/") if inside and excluded else ()
            return inside is not None and not any(fnmatchcase(n, each) for n in names for each in excluded)

        places = [place for place in self._places if place.rule.kind in ("read", access)]
        for place in places:
            if not place.pattern and is_included(place.base) and os.path.lexists(place.base):
                return place.rule.text
        any_pattern = _first(place.rule.text for place in places if place.pattern)
        contents = enumerate(filter(is_included, chain([folder], folder.rglob("*") if any_pattern else ())))
        return _first(
            any_pattern if n > MAX_SEARCHED_PATHS else self.for_path(access, path) for n, path in contents
        )

    def _for_command(self, script: str, sandboxed: bool) -> str:
        """A sandbox itself stops edits of what exists, so there a command may name such a path."""
        try:
            commands = scan_commands(script)
        except RecursionError:
            return self._of_kind("command", "read", "edit")[0].text
        # What a variable, a substitution or `xargs` gives is taken to be any word that the script holds.
        texts = (word.text for each in commands for word in (*each.words, *each.assignments))
        inputs = (each.input for each in commands)
        mentioned = set(re.findall(r"""[^\s=;&|()<>'"`\0]+""", " ".join([*texts, *inputs])))
        for rule in self._of_kind("command"):
            if _matches_script(rule, commands, mentioned):
                return rule.text
        return _first(
            (self._for_contents if is_recursive else self.for_path)(access, self._policy.follow(path))
            for step in (steps_of(script, self._policy.root) if self._places else ())
            for access, path, is_recursive in _named_paths(step, mentioned, sandboxed)
        )

    def _for_search(self, script: str, sandboxed: bool) -> str:
        """For what `script` would print or copy without naming it. No sandbox can close git's history."""
        listed: list[Path] = []  # Where a `find` has looked, for its `-exec` or an `xargs`.
        for step in steps_of(script, self._policy.root) if self._of_kind("read") else ():
            reading, folder, line = step.reading, step.folder, " ".join(step.arguments)
            found: Iterable[str] = ()
            if (reading and reading.shows == "history") or re.match(_EXPORTS_HISTORY, line):
                files = _files_in_question(reading.paths if reading else _exported(step), folder)
                found = (self.for_path("read", file) for file in files)
            elif reading and step.command.program == "find":
                listed += [folder / name for name in reading.paths or ["."] if UNKNOWN not in name]
            elif not sandboxed:
                searched = listed.copy() if UNKNOWN in "".join(step.printed) else []
                if reading and reading.shows == "folders":
                    searched += [folder / name for name in step.printed if UNKNOWN not in name]
                elif re.match(_COPIES_FOLDERS, line):
                    searched += _copied(step)
                excluded, _ = _split_exclusions(step.arguments)
                found = (self._for_contents("read", real_path(path), excluded) for path in searched)
            if text := _first(found):
                return text
        return ""

    def _around(self, path: str, places: list[_Place]) -> Iterator[tuple[_Place, str]]:
        """Each place that may hold `path`, and the path from that place's folder."""
        folded = _fold(path)
        for place in places:
            if (
                place.required in folded
                and (inside := _inside(path, place.base or self._top_of(path))) is not None
            ):
                yield place, inside

    def _matching(self, path: str, places: list[_Place]) -> list[_Place]:
        """Those whose wildcard matches `path` itself, and not only a folder around it."""
        around = self._around(path, places)
        return [
            each for each, rest in around if rest and each.pattern and search_glob_matches(each.pattern, rest)
        ]

    def _top_of(self, path: str) -> str:
        """Where a name pattern starts to apply: the names of the folders above a project do not count."""
        return next((top for top in self._tops if _inside(path, top) is not None), "/")

    @cached_property
    def _places(self) -> list[_Place]:
        top, main, places = self._policy.repository, self._policy.main_checkout, list[_Place]()
        for rule, root in (each for each in self._rules if each[0].kind in ("read", "edit")):
            folder, pattern = split_path_pattern(rule.pattern, root)
            if pattern in ("./*", "./**"):  # So that a sandbox closes the folder, and with it new files too.
                pattern = ""
            bases = ["" if folder == root and pattern.startswith("**/") else str(real_path(folder))]
            # A rule holds in both a worktree and the main checkout, unless it names that whole checkout.
            if main != top and bases[0]:
                if (inside := _inside(bases[0], str(top))) is not None:
                    bases.append(str(real_path(main / inside)))
                elif inside := _inside(bases[0], str(main)):
                    bases.append(str(real_path(top / inside)))
            places += (
                _Place(rule, base, _fold(pattern), _fold(required_text(pattern) or base)) for base in bases
            )
        return places


def _first(texts: Iterable[str]) -> str:
    return next(filter(None, texts), "")


def _inside(path: str, folder: str) -> str | None:
    """`path` relative to `folder`, if it is inside. On strings, since a tree has many paths."""
    path, folder = _fold(f"{path}/"), _fold(os.path.join(folder, ""))
    return path[len(folder) : -1] if path.startswith(folder) else None


def _fold(text: str) -> str:
    """macOS opens `TESTS` as `tests`."""
    return text.lower() if sys.platform == "darwin" else text


def _exported(step: Step) -> list[str]:
    """The arguments of a git command that exports, without the place that it writes to."""
    return [each for before, each in pairwise(step.arguments[1:]) if before not in _OUTPUT_OPTIONS]


def _split_exclusions(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The name patterns that tar or rsync is sure to leave out, and the other arguments."""
    program, excluded, rest, remaining = arguments[0], list[str](), list[str](), iter(arguments)
    if program not in ("tar", "rsync") or any(re.match(_OVERRIDES_EXCLUSION, each) for each in arguments):
        return [], arguments
    for argument in remaining:
        option, _, pattern = argument.partition("=")
        # In tar it applies only to the operands after it.
        if option == "--exclude" and not (program == "tar" and _has_tar_operand(rest)):
            excluded.append(pattern or next(remaining, ""))
        else:
            rest.append(argument)
    return excluded, rest


def _has_tar_operand(arguments: list[str]) -> bool:
    """The archive's name and a folder to enter are none."""
    pairs = pairwise(arguments[1:])
    return any(each[:1] != "-" and not re.fullmatch(r"-?[a-zA-Z]*[fC]", before) for before, each in pairs)


def _copied(step: Step) -> list[Path]:
    """What a command copies or packs."""
    program, folder, paths = step.command.program, step.folder, []
    has_target = program in _COPIERS
    for before, each in pairwise(_split_exclusions(step.arguments)[1]):
        if program == "tar" and before in ("-C", "--directory"):
            folder /= each
        elif program == "tar" and each.startswith("--directory="):
            folder /= each.partition("=")[2]
        elif program == "cp" and (before == "-t" or each.startswith("--target-directory=")):
            has_target = False
        elif not each.startswith("-"):
            paths.append(folder / each)
    return [path for path in (paths[:-1] if has_target else paths) if UNKNOWN not in str(path)]


def _files_in_question(arguments: list[str], folder: Path) -> list[str]:
    """The files that a git command with these operands is about: those that it names, or else all."""
    top = repository_root(folder) or folder
    named = (*files_of_commits(arguments, folder), *(folder / each for each in arguments if "\0" not in each))
    places = (real_path(path) for path in named if os.path.exists(path))
    return tracked_files(top, top, (place for place in places if place.is_relative_to(top)))


def _matches_script(rule: Rule, commands: list[ScannedCommand], mentioned: set[str]) -> bool:
    """A rule that has several commands, as in `curl * | sh`, needs all of them."""
    wanted = [each.words for each in parse_command(rule.pattern) or ()]
    matches = [any(_matches(words, each, mentioned) for each in commands) for words in wanted if words]
    return rule.pattern == "*" or (bool(matches) and all(matches))


def _matches(rule: list[Word], command: ScannedCommand, mentioned: set[str]) -> bool:
    """The rule's options can be anywhere in the command, and its other words must be there in order."""
    while len(rule) > 1 and "=" in rule[0].text:
        rule = rule[1:]
    program, *wanted = (word.text for word in rule)
    program, wanted = program.rpartition("/")[2], [each for each in wanted if each != "*"]
    if not command.words:
        return False
    if UNKNOWN in command.program:
        names = {word.rpartition("/")[2] for word in mentioned}
        return all(any(_is_like(word, each) for word in mentioned | names) for each in (program, *wanted))
    arguments = likely_arguments(command.words[:1], Path("/"), wildcards=False)
    name = arguments.pop(0).rpartition("/")[2]
    # The name itself can be a wildcard, and macOS finds a program in any case.
    if not (_is_like(name.lower(), program.lower()) or (name != "*" and fnmatchcase(program, name))):
        return False
    arguments += likely_arguments(command.words[1:], Path("/"), wildcards=False)
    if name == "git" and wanted and not wanted[0].startswith("-"):
        is_aliased = any(each.startswith("alias.") for each in arguments)
        (_, *arguments), _, _ = without_global_options([name, *arguments], Path("/"))
        arguments = [UNKNOWN, *arguments] if is_aliased else arguments
    stand_ins = mentioned if any(UNKNOWN in each for each in arguments) else set()
    if not all(_has_option([*arguments, *stand_ins], each) for each in wanted if each.startswith("-")):
        return False
    operands = [each for each in wanted if not each.startswith("-")]
    is_subcommand = (
        len(rule) > 1 and bool(re.fullmatch(r"[a-z][\w:-]*", rule[1].text)) and name not in _CREATORS | {"rm"}
    )
    return _has_operands(arguments, operands, stand_ins, must_lead=is_subcommand)


def _is_like(argument: str, wanted: str) -> bool:
    pattern = wanted.replace("[", "[[]")
    return any(fnmatchcase(spell(argument), spell(pattern)) for spell in (str, os.path.normpath))


def _has_option(arguments: list[str], wanted: str) -> bool:
    """`-rf` is also `-fr` and `-f -r`, and `--force` also `--force=x`."""
    if any(_is_like(each, wanted) or each.startswith(f"{wanted}=") for each in arguments):
        return True
    letters = "".join(each[1:] for each in arguments if re.fullmatch(r"-[a-zA-Z]+", each))
    return bool(re.fullmatch(r"-[a-zA-Z]+", wanted)) and set(wanted[1:]) <= set(letters)


def _has_operands(arguments: list[str], wanted: list[str], stand_ins: set[str], *, must_lead: bool) -> bool:
    """With `must_lead`, only options and their values may come before the first, as in `npm -w x publish`."""
    remaining, previous = wanted.copy(), ""
    for argument in arguments:
        candidates = stand_ins if UNKNOWN in argument else {argument}
        while remaining and any(_is_like(each, remaining[0]) for each in candidates):
            del remaining[0]
            if UNKNOWN not in argument:
                break
        may_be_value = previous.startswith("-") and "=" not in previous
        is_operand = not argument.startswith(("-", "+", UNKNOWN)) and not may_be_value
        if must_lead and is_operand and remaining == wanted:
            return False
        previous = argument
    return not remaining


def _named_paths(step: Step, mentioned: set[str], sandboxed: bool) -> Iterator[tuple[str, Path, bool]]:
    """What the command may do to each path that it names, and whether to all that is in it too."""
    command, (_, arguments) = step.command, _split_exclusions(step.arguments)

    def paths(argument: str, folder: Path = step.folder) -> Iterator[Path]:
        names = {argument, *re.split(r"[=:@,]", argument)}  # As in `--file=x`, `HEAD:x` and `-d @x`.
        if UNKNOWN in argument:
            words = (Word(each, each, literal=False, pattern=each) for each in mentioned)
            found = (name for word in words for name in expand_word(word, folder) or ())
            names = {argument.partition(UNKNOWN)[0], *(name for name in found if name.strip("./"))}
        return (folder / os.path.expanduser(name) for name in names if name and not name.startswith("-"))

    for redirect in command.redirects:
        for name in likely_arguments([redirect.target], step.shell_folder):
            if not (name.startswith("/dev/") or (sandboxed and UNKNOWN in name)):
                yield from ((redirect.access, path, False) for path in paths(name, step.shell_folder))
    if not command.words or command.is_wrapper or command.program in _NAME_NO_FILES:
        return
    if step.reading:
        yield from (("read", path, False) for name in step.reading.paths for path in paths(name))
        return
    if "/" in command.words[0].text:
        yield from (("read", path, False) for path in paths(command.words[0].text))
    is_recursive = bool(re.fullmatch(_RECURSIVE, " ".join(arguments), re.DOTALL)) and not sandboxed
    for name, is_edited in _operands(command, arguments):
        for path in paths(name):
            # Any other word is taken for a path only if it looks like one.
            if command.program in _CREATORS or re.search(r"[/.]", name) or os.path.lexists(path):
                access = "edit" if is_edited and not (sandboxed and os.path.lexists(path)) else "read"
                is_target = command.program == "mv" and name == arguments[-1]
                yield access, path, is_recursive and not is_target


def _operands(command: ScannedCommand, arguments: list[str]) -> Iterator[tuple[str, bool]]:
    """The words of a command that is not known to only read, and whether it may change each."""
    program, *operands = arguments
    line = " ".join(arguments)
    if program in _COPIERS and "-t" not in operands and operands:
        *sources, target = operands
        yield from ((source, False) for source in sources)
        yield from (
            (os.path.join(target, os.path.basename(each)), True) for each in ("", *sources) if each[:1] != "-"
        )
    elif prefix := routine_prefix(line):  # It runs tests or checks, unless it is told to format.
        is_edited = bool(re.search(_REWRITES, line))
        yield from ((each, is_edited) for each in arguments[len(prefix.split()) :])
    elif re.fullmatch(_COMPILERS, line):
        yield from ((each, before in ("-o", "--out-dir")) for before, each in pairwise(arguments))
    elif re.fullmatch(_INTERPRETERS, program) or program in SHELLS or program in ("source", "."):
        is_inline = any(re.fullmatch(r"-\w*[ceEipr]\S*|--eval|eval", each) for each in operands[:2])
        code = f"{line if is_inline else ''}\n{command.input}"
        yield from ((text, True) for text in re.findall(r"""(?<=["'`])[^\s"'`]+(?=["'`])""", code))
        yield from ((each, is_inline) for each in operands)
    else:
        yield from ((each, True) for each in (operands[1:] if program == "git" else operands))
