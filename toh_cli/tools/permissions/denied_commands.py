"""Finds what a deny rule forbids in a shell command, however it is wrapped or quoted."""

import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from toh_cli.core.paths import real_path
from toh_cli.core.shell_syntax import UNKNOWN, Word, parse_command
from toh_cli.tools.permissions.readers import (
    files_in_question,
    without_global_options,
)
from toh_cli.tools.permissions.rules import DenyRules, Rule, routine_prefix
from toh_cli.tools.permissions.shell_scan import (
    SHELLS,
    ScannedCommand,
    Step,
    expand_word,
    likely_arguments,
    scan_commands,
    steps_of,
)

_NAME_NO_FILES = frozenset({"echo", "printf", "cd", "pushd", "test", "[", "[[", "export"})
_INTERPRETERS = r"python[\d.]*|node|deno|bun|ruby|perl|php|lua"
_COPIERS = frozenset({"cp", "rsync", "install", "scp"})
_CREATORS = _COPIERS | {"touch", "mkdir", "tee", "mv", "ln", "truncate"}
# These change all that is in a folder.
_RECURSIVE = r"(rm|mv|chmod|chown|git (rm|mv|clean|checkout|restore)) .*|find .*-delete.*"
_REWRITES = r"\b(black|isort|format|fmt)\b| --(fix|write|update)| -[wu]\b"


def rule_against(script: str, denied: DenyRules, root: Path, *, sandboxed: bool) -> str:
    """The text of a deny rule that `script` goes against, or else an empty string.

    A sandbox itself stops edits of what exists, so there a command may name such a path.
    """
    try:
        commands = scan_commands(script)
    except RecursionError:
        return denied.of_kind("command", "read", "edit")[0].text
    # What a variable, a substitution or `xargs` gives is taken to be any word that the script holds.
    texts = (word.text for each in commands for word in (*each.words, *each.assignments))
    inputs = (each.input for each in commands)
    mentioned = set(re.findall(r"""[^\s=;&|()<>'"`\0]+""", " ".join([*texts, *inputs])))
    for rule in denied.of_kind("command"):
        if _matches_script(rule, commands, mentioned):
            return rule.text
    for step in steps_of(script, root) if denied.of_kind("read", "edit") else ():
        for access, path, is_recursive in _named_paths(step, mentioned, sandboxed):
            find_rule = denied.for_contents if is_recursive else denied.for_path
            if text := find_rule(access, real_path(path)):
                return text
    return ""


def rule_against_search(script: str, denied: DenyRules, root: Path, *, sandboxed: bool) -> str:
    """A rule for a file that `script` would print without naming it. No sandbox can close git's history."""
    listed: list[Path] = []  # Where a `find` has looked, for its `-exec` or an `xargs`.
    for step in steps_of(script, root) if denied.of_kind("read") else ():
        reading, folder = step.reading, step.folder
        found: Iterable[str] = ()
        if reading and reading.shows == "history":
            files = files_in_question(reading.paths, folder)
            found = (denied.for_path("read", file) for file in files)
        elif reading and step.command.program == "find":
            listed += [folder / name for name in reading.paths or ["."] if UNKNOWN not in name]
        elif not sandboxed:
            searched = listed.copy() if UNKNOWN in "".join(step.printed) else []
            if reading and reading.shows == "folders":
                searched += [folder / name for name in step.printed if UNKNOWN not in name]
            found = (denied.for_contents("read", real_path(path)) for path in searched)
        if text := next(filter(None, found), ""):
            return text
    return ""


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
    command, arguments = step.command, step.arguments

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
    elif re.fullmatch(_INTERPRETERS, program) or program in SHELLS or program in ("source", "."):
        is_inline = any(re.fullmatch(r"-\w*[ceEipr]\S*|--eval|eval", each) for each in operands[:2])
        code = f"{line if is_inline else ''}\n{command.input}"
        yield from ((text, True) for text in re.findall(r"""(?<=["'`])[^\s"'`]+(?=["'`])""", code))
        yield from ((each, is_inline) for each in operands)
    else:
        yield from ((each, True) for each in (operands[1:] if program == "git" else operands))
