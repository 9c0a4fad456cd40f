"""Every command that a script may run, with its arguments and its folder, as far as the text shows.

Unlike `parse_command`, the scanner reads any script and can be wrong. So it serves only to deny a command, or
to choose one for a sandbox in which nothing is writable.
"""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import islice, takewhile
from pathlib import Path
from typing import TypeVar

from msgspec import field

from toh_cli.core.paths import real_path
from toh_cli.core.shell_syntax import UNKNOWN, Redirect, SimpleCommand, Word, make_word, quoted, unquoted

ANY_WORD = Word(UNKNOWN, UNKNOWN, literal=False)
SHELLS = frozenset({"sh", "bash", "zsh", "dash", "ksh", "ash", "fish"})

_ARITHMETIC = r"\(\((?:[^()`]|(?<!\$)\([^()`]*\))*+\)\)"
_ASSIGNMENT = r"\w+(\[[^]]*\])?\+?="
_KEYWORDS = frozenset({"!", "{", "}", "if", "then", "elif", "else", "fi", "while", "until", "do", "done"})
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")

# Programs that run the rest of their line: the short and long options that take a value, and the operands.
_WRAPPERS = {
    **dict.fromkeys(("nohup", "command", "builtin", "coproc", "setsid", "busybox", "unbuffer"), ("", "", 0)),
    **dict.fromkeys(("poetry run", "pipenv run", "pdm run", "bundle exec", "pnpm exec"), ("", "", 0)),
    **dict.fromkeys(("npx", "bunx", "npm exec"), ("p", "package", 0)),
    **dict.fromkeys(("uv run", "uvx"), ("p", "with|from|python|project|directory|extra|group|package", 0)),
    **dict.fromkeys(("sudo", "doas"), ("CDRTUghprtu", "user|group|chdir|host|prompt", 0)),
    **dict.fromkeys(("chrt", "taskset", "chroot"), ("", "", 1)),
    "caffeinate": ("tw", "", 0),
    "env": ("Cu", "chdir|unset", 0),
    "exec": ("a", "", 0),
    "flock": ("Ew", "timeout|wait", 1),
    "ionice": ("cn", "class|classdata", 0),
    "nice": ("n", "adjustment", 0),
    "parallel": ("Ijn", "jobs", 0),
    "stdbuf": ("eio", "error|input|output", 0),
    "strace": ("eos", "output", 0),
    "time": ("fo", "format|output", 0),
    "timeout": ("ks", "kill-after|signal", 1),
    "watch": ("n", "interval", 0),
    "xargs": ("EIJLPadns", "arg-file|delimiter|max-args|max-chars|max-procs", 0),
}

_MAX_ARGUMENTS = 5000  # From one word.
_MAX_FOLDERS = 16  # That the `cd`s of one command can lead to.
# What bash and Python's glob read alike: no nested braces, sequences, negated sets or `~user`.
_PLAIN_BRACES = r"(?:[^{}]|\{(?:(?!\.\.)[^{}])*+\})*+"
_PLAIN_GLOB = r"(?!~[^/]|.*[=:]~)(?:[^\[]|\[(?:\w|[0-9]-[0-9]|\.)+\])++"

Command = TypeVar("Command", bound=SimpleCommand)


class ScannedCommand(SimpleCommand):
    assignments: list[Word] = field(default_factory=list)  # And the words of a `for` or a `case`.
    input: str = ""  # A here-document or a here-string.
    is_wrapper: bool = False  # It only runs other commands, which follow it in the list.

    @property
    def program(self) -> str:
        return self.words[0].text.rpartition("/")[2] if self.words else ""


@lru_cache(maxsize=1)  # One call is checked several times.
def scan_commands(script: str) -> list[ScannedCommand]:
    """With those in substitutions, and behind `timeout`, `sh -c` and the like. Can raise RecursionError."""
    scanner = _Scanner(script)
    scanner.read_commands()
    return [each for command in scanner.found for each in _with_inner_commands(command)]


class _Scanner:
    def __init__(self, text: str) -> None:
        self.found: list[ScannedCommand] = []
        self._text, self._position = text, 0
        self._here_documents: list[tuple[ScannedCommand, Word, bool]] = []

    def read_commands(self, *, is_nested: bool = False) -> None:
        """Up to the end, or to the parenthesis that closes a substitution."""
        command, depth, open_cases = ScannedCommand(), 0, 0
        while self._position < len(self._text):
            if self._take(rf"[ \t]+|\\\n|#[^\n]*|{_ARITHMETIC}"):
                continue
            if operator := self._take(r"(?:\d*|&)(?:<<[<-]?|<>|[<>]&|>[>|]|[<>](?!\())[ \t]*"):
                self._read_redirect(operator.strip("0123456789 \t"), command)
            elif separator := self._take(r"&&|\|\||[;&|()\n]"):
                first = self._finish(command, separator)
                command, open_cases = ScannedCommand(), open_cases + {"case": 1, "esac": -1}.get(first, 0)
                if separator == "\n":
                    self._read_here_documents()
                elif separator in "()" and not open_cases:
                    depth += 1 if separator == "(" else -1
                    if is_nested and depth < 0:
                        return
            else:
                command.words.append(self._read_word())
        self._finish(command, "")

    def _take(self, pattern: str) -> str:
        if not (match := re.compile(f"(?s){pattern}").match(self._text, self._position)):
            return ""
        self._position = match.end()
        return match[0]

    def _finish(self, command: ScannedCommand, separator: str) -> str:
        """Keep the command without the keywords and assignments before it. Returns its first word."""
        words = command.words
        while words and (words[0].source in (*_KEYWORDS, "function") or _is_timed_group(words)):
            del words[: 2 if words[0].source == "function" else 1]
        first = words[0].source if words else ""
        while words and (
            first in ("for", "select", "case", "esac") or re.match(_ASSIGNMENT, words[0].source)
        ):
            command.assignments.append(words.pop(0))
        command.separator = separator
        if words or command.assignments or command.redirects or self._here_documents:
            self.found.append(command)
        return first

    def _read_redirect(self, operator: str, command: ScannedCommand) -> None:
        target = self._read_word()
        if operator == "<<<":
            command.input += f"{target.text}\n"
        elif operator.startswith("<<"):
            self._here_documents.append((command, target, operator == "<<-"))
        elif not (operator.endswith("&") and re.fullmatch(r"\d+-?|-", target.text)):
            command.redirects.append(Redirect("edit" if ">" in operator else "read", target))

    def _read_here_documents(self) -> None:
        waiting, self._here_documents = self._here_documents, []
        for command, delimiter, strips_tabs in waiting:
            body = ""
            while line := self._take(r"[^\n]*\n?"):
                if (line.lstrip("\t") if strips_tabs else line).removesuffix("\n") == delimiter.text:
                    break
                body += line
            if delimiter.source == delimiter.text:  # Without quotes, so the shell expands the body.
                inner = _Scanner(body)
                body = inner._read_quoted("")
                self.found += inner.found
            command.input += body

    def _read_word(self) -> Word:
        start, pattern = self._position, ""
        while True:
            if self._take(r"\\\n"):
                continue
            if text := self._take(r"'[^']*'?"):
                pattern += quoted(text[1:].removesuffix("'"))
            elif text := self._take(r"\$'(?:[^'\\]|\\.)*+'"):
                pattern += quoted(
                    re.sub(r"\\(x[\da-fA-F]{1,2}|u[\da-fA-F]{4}|[0-7]{1,3}|.)", _unescape, text[2:-1])
                )
            elif self._take(r'\$?"'):
                pattern += quoted(self._read_quoted('"'))
            elif text := self._take(r"\\.?"):
                pattern += quoted(text[1:])
            elif self._take(r"[<>]\("):
                self.read_commands(is_nested=True)
                pattern += UNKNOWN
            elif text := self._read_expansion() or self._take(r"""[^ \t\n;&|()<>'"\\$`]+|\$"""):
                pattern += text
            else:
                return make_word(pattern, self._text[start : self._position])

    def _read_quoted(self, end: str) -> str:
        text = ""
        while self._position < len(self._text) and not (end and self._take(end)):
            if escaped := self._take(rf"\\[$`\\\n{end}]"):
                text += escaped[1].strip("\n")
            else:
                text += self._read_expansion() or self._take(rf"[^$`\\{end}]+|.")
        return text

    def _read_expansion(self) -> str:
        """What a variable or a substitution stands for. Empty if there is none here."""
        if self._take(r"\$HOME\b|\$\{HOME\}"):
            return os.path.expanduser("~")
        if self._take(r"\$PWD\b|\$\{PWD\}|\$\(pwd\)"):
            return "."
        if self._take(rf"\$(?:\w+|[@*#?$!-]|{_ARITHMETIC})"):
            return UNKNOWN
        if self._take(r"\$\("):
            self.read_commands(is_nested=True)
        elif self._take(r"\$\{"):
            self._read_quoted("}")
        elif text := self._take(r"`(?:[^`\\]|\\.)*+`?"):
            inner = _Scanner(re.sub(r"\\([$`\\])", r"\1", text[1:].removesuffix("`")))
            inner.read_commands()
            self.found += inner.found
        else:
            return ""
        return UNKNOWN


def _is_timed_group(words: list[Word]) -> bool:
    return words[0].source in ("time", "coproc") and len(words) > 1 and words[1].source in _KEYWORDS


def _unescape(escape: re.Match[str]) -> str:
    """The character that an escape in `$'…'` stands for."""
    code = escape[1]
    if code[0] in "01234567":
        return chr(int(code, 8))
    return chr(int(code[1:], 16)) if len(code) > 1 else {"n": "\n", "t": "\t"}.get(code, code)


def _with_inner_commands(command: ScannedCommand) -> Iterator[ScannedCommand]:
    if command.program == "find":
        actions = _take_find_actions(command.words)
        inner = [each for words in actions for each in _with_inner_commands(ScannedCommand(words))]
    elif (script := _script_of(command)) is not None:
        command.is_wrapper, inner = True, scan_commands(script)
    elif words := _wrapped_words(command):
        wrapped = ScannedCommand(words, separator=command.separator, input=command.input)
        command.is_wrapper, inner = True, list(_with_inner_commands(wrapped))
    else:
        inner = []
    yield command
    yield from inner


def _take_find_actions(words: list[Word]) -> Iterator[list[Word]]:
    """Cut each `-exec … ;` out of the words of a `find`, and yield its command."""
    while start := next((n for n, word in enumerate(words) if word.text in _FIND_ACTIONS), 0):
        action = list(takewhile(lambda word: word.text not in (";", "+"), words[start + 1 :]))
        del words[start : start + len(action) + 2]
        yield [_with_unknown(word, "{}") for word in action]


def _with_unknown(word: Word, placeholder: str) -> Word:
    if placeholder not in word.text:
        return word
    return Word(word.text.replace(placeholder, UNKNOWN), word.source, literal=False)


def _script_of(command: ScannedCommand) -> str | None:
    """The shell code that the command is given to run. From a pipe, that is `UNKNOWN`."""
    program, arguments = command.program, [word.text for word in command.words[1:]]
    if program in ("eval", "trap", "alias"):
        joined = " " if program == "eval" else "\n"
        return joined.join(re.sub(r"^\w+=", "", each) if program == "alias" else each for each in arguments)
    option = r"-[a-zA-Z]*S|--split-string" if program == "env" else r"-[a-zA-Z]*c[a-zA-Z]*|--command"
    if program in SHELLS or program in ("su", "runuser", "script", "flock", "env"):
        own = arguments if program != "env" else list(takewhile(lambda each: each[:1] == "-", arguments))
        if start := next((n for n, each in enumerate(own, 1) if re.fullmatch(option, each)), 0):
            rest = [each for each in arguments[start:] if each != "--"]
            return " ".join(rest) if program == "env" else next((e for e in rest if e[:1] != "-"), "")
    if program in SHELLS or program in ("source", "."):
        files = [each for each in arguments if not re.fullmatch(r"[-+].*|pipefail|/dev/stdin|\0", each)]
        if not files or "-s" in arguments:
            return command.input or UNKNOWN
    return None


def _wrapped_words(command: ScannedCommand) -> list[Word]:
    name, words = command.program, command.words[1:]
    if words and re.fullmatch(r"python[\d.]* -m", f"{name} {words[0].text}"):
        return words[1:]
    if words and f"{name} {words[0].text}" in _WRAPPERS:
        name = f"{name} {words.pop(0).text}"
    if name not in _WRAPPERS or (name == "command" and words and words[0].text in ("-v", "-V")):
        return []
    short, long, operands = _WRAPPERS[name]
    placeholder = "{}"
    while words and re.match(rf"-|{_ASSIGNMENT}", words[0].text):
        option = words.pop(0)
        takes_value = re.fullmatch(rf"-[^-{short}]*[{short}\0]|--(?:{long or '$.'})", option.text)
        value = words.pop(0).text if takes_value and words else ""
        if option.text.startswith("-I"):
            placeholder = value or option.text[2:] or placeholder
        elif not option.text.startswith("-"):
            command.assignments.append(option)
    words = words[operands:]
    if words and name in ("watch", "parallel") and " " in words[0].text:
        return [make_word("eval", "eval"), *words, ANY_WORD]
    if words and name in ("xargs", "parallel"):
        return [*(_with_unknown(word, placeholder) for word in words), ANY_WORD]
    return words


def expand_word(word: Word, folder: Path) -> list[str] | None:
    """The arguments that the shell passes for `word`, in some order. None if that cannot be known."""
    if word.literal:
        return [word.text]
    if not word.pattern or not re.fullmatch(_PLAIN_BRACES, word.pattern):
        return None
    patterns, arguments = [word.pattern], list[str]()
    while patterns and len(patterns) + len(arguments) < _MAX_ARGUMENTS:
        pattern = patterns.pop(0)
        if braces := re.search(r"\{([^{}]*,[^{}]*)\}", pattern):
            patterns += [
                pattern[: braces.start()] + each + pattern[braces.end() :] for each in braces[1].split(",")
            ]
        elif (matches := _expand_glob(pattern, folder)) is None:
            return None
        else:
            arguments += matches
    return None if patterns or len(arguments) >= _MAX_ARGUMENTS else arguments


def likely_arguments(words: list[Word], folder: Path, *, wildcards: bool = True) -> list[str]:
    """A word whose expansion cannot be known stays as it is."""

    def expand(word: Word) -> list[str] | None:
        return expand_word(word, folder) if wildcards or not re.search(r"[*?\[~]", word.text) else None

    return [each for word in words for each in expand(word) or [word.text]]


def _expand_glob(pattern: str, folder: Path) -> list[str] | None:
    if not re.fullmatch(_PLAIN_GLOB, pattern, re.ASCII):
        return None
    if pattern.startswith("~"):
        pattern = quoted(os.path.expanduser("~")) + pattern[1:]
    escaped = unquoted(pattern, escape=glob.escape)
    # Before 5.2, bash lets a wildcard match `..`.
    if any(name[:1] == "." and name != ".." and fnmatchcase("..", name) for name in escaped.split("/")):
        return None
    return sorted(islice(glob.iglob(escaped, root_dir=folder), _MAX_ARGUMENTS)) or [unquoted(pattern)]


def with_folders(commands: Sequence[Command], root: Path) -> Iterator[tuple[Command, set[Path]]]:
    """Each command, and the folders that it may run in. There are none once that cannot be followed."""
    current, visited, before = {root}, {root}, ""
    for command in commands:
        yield command, set(map(real_path, current))
        if command.words and command.words[0].text in ("cd", "pushd"):
            entered = folders_entered(command.words, current)
            if not entered or len(visited := visited | entered) > _MAX_FOLDERS:
                current = visited = set()
            elif command.separator == "&&" and before not in ("||", "|", "|&"):
                current = entered
            else:
                current = visited
        elif command.separator not in ("&&", "|", "|&"):
            current = visited  # A `cd` may have failed, been skipped, or been in a subshell.
        before = command.separator


def folders_entered(words: list[Word], folders: set[Path]) -> set[Path]:
    """Where a `cd` may lead. The shell takes `..` back along the links that it came by, if it can."""
    entered = set()
    for folder in folders:
        targets = expand_word(words[1], folder) if len(words) == 2 else None
        if not targets or len(targets) > 1 or targets[0].startswith(("-", "+")):
            return set()
        entered |= {Path(os.path.normpath(folder / targets[0])), real_path(folder / targets[0])}
    return entered
