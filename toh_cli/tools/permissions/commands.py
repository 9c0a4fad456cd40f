"""Whether a shell command may run unasked: because rules allow its parts, or they only read what they may."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from toh_cli.core.git import tracked_files
from toh_cli.core.paths import holds_home, real_path, relative_if_inside, repository_root, trusted_path
from toh_cli.core.shell_syntax import UNKNOWN, Redirect, Word, parse_command
from toh_cli.tools.permissions.paths import MAX_SEARCHED_PATHS, PathPolicy, runs_only_git
from toh_cli.tools.permissions.readers import (
    FINDS_PROGRAMS,
    Reading,
    Step,
    files_of_commits,
    mentions_git,
    steps_of,
    what_it_reads,
    without_global_options,
)
from toh_cli.tools.permissions.rules import Rule, rule_for_command
from toh_cli.tools.permissions.shell_scan import (
    ScannedCommand,
    expand_word,
    folders_entered,
    scan_commands,
    with_folders,
)

_BUILTINS = (
    "echo",
    "printf",
    "true",
    "false",
    ":",
    "[",
    "[[",
    "test",
    "read",
    "set",
    "exit",
    "break",
    "continue",
)
_HARMLESS_WRAPPERS = frozenset({"timeout", "time", "nice", "env", "command", "xargs", "sh", "bash"})
# Those of a script, and those that only change how text is shown. Any other may choose a program.
_HARMLESS_VARIABLE = (
    r"(?!\w+\+?=)|([a-z]\w*|[A-Z]|FILES?|DIR|ROOT|SRC|BASE|START|END|LINE|PATTERN"
    r"|LC_\w+|LANG|TZ|IFS|COLUMNS|NO_COLOR)\+?=|\w*PAGER=cat$"
)

_CUTS_WORDS = r"\$\{\w+[^\w}]|\bIFS=\S|\bxargs\b.* (-d|--delim)"
# With an object's id, a pattern or one of these options, the paths do not say what git prints.
_ANY_FILE = r"[0-9a-f]{4,}|--full-diff|--follow|:.*|[^-].*[*?\[].*|.*\0.*|\*.*"
# Each of these matches the start of a command. The masks follow a value through base64 and the usual dumps.
_USUAL_DUMP = r"xxd\b(?!.* -[bceiE])|od( -[AN] ?\w+)* -(c|t ?x1z?)( -[AN]|$| [^-])|hexdump\b.* -C|hd\b"
_PACKS_AS_TEXT = (
    rf"(?!{_USUAL_DUMP})(xxd|od|hexdump|base32|basenc|uuencode)\b|openssl .*-(a|base64)\b"
    r"|openssl (rsa|dsa|ec|pkey) .*-text|(gpg|age) .*-(\w*a\b|-armor)"
)
_PACKS = rf"{_PACKS_AS_TEXT}|(gzip|bzip2|xz|zstd|lz4|brotli|zip|7z|tar|git archive|openssl|gpg|age)\b"
_PRINTS_BYTES = rf"{_PACKS_AS_TEXT}|{_USUAL_DUMP}|(openssl )?base64"
_PACKS_ANY_FILE = r"git archive|tar (.* )?(-?[a-z]*T\b|--files-from)"
_SAVES_ARCHIVE = (
    r"tar ([a-zA-Z]*f|(.* )?(-[a-zA-Z]*f|--file))[ =](?!-|/dev/)|git archive (.* )?(-o|--output)"
    r"|zip (?!(.* )?- )"
)
_SUMS_UP = r"\w+sum\b|wc\b|openssl (dgst|sha\d+|md5)\b|gpg (.* )?(--detach-sig|-[a-z]*b)"
_UNPACKS = r"base\d+ (.* )?-(d|D|-decode)\b|xxd (.* )?-r|tar -?[a-zA-Z]*[xt][a-zA-Z]* "
_SHOWS_START = r"head\b|xxd .*-l|od .*-N|(hexdump|hd) .*-n"
_ARCHIVES = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".enc", ".gpg", ".age")


class Violation(NamedTuple):
    why: str = ""  # Empty when it is just the mode.
    rule: str = ""  # One that would lift it, if any is safe to offer.


class CommandJudge(Struct, frozen=True):
    policy: PathPolicy
    denies_reading: Callable[[Path], bool]
    allows_path: Callable[[str, Path], bool]  # Whether the mode or a rule allows a "read" or an "edit".
    sandboxed: bool  # Whether the command will run with nothing writable.

    def only_reads(self, script: str) -> bool:
        return self._only_reads_in_sandbox(script) if self.sandboxed else not any(self.violations(script, ()))

    def violations(self, script: str, rules: Sequence[Rule]) -> Iterator[Violation]:
        """What keeps it from running unasked where there is no sandbox."""
        parts = parse_command(script)
        placed = list(with_folders(parts or [], self.policy.root))
        if parts is None or not all(folders for _, folders in placed):
            yield Violation("it uses shell syntax that rules cannot judge")
            return
        has_real_command = any(part.words and not _is_filler(part.words) for part in parts)
        has_reader = False  # A part that no rule allows.
        for part, folders in placed:
            for redirect in part.redirects:
                if not all(self._allows_plain_redirect(redirect, folder) for folder in folders):
                    verb = "reads" if redirect.access == "read" else "writes to"
                    yield Violation(f"it {verb} {redirect.target.source}")
            if not part.words or (has_real_command and _is_filler(part.words)):
                continue
            if any(rule.covers_command(part.words) for rule in rules):
                continue
            if self._is_reader(part.words, folders):
                has_reader = True
            else:
                yield Violation(rule=rule_for_command(part.words))
        if has_reader and (why := self._exposure(script)):
            yield Violation(why)

    def _only_reads_in_sandbox(self, script: str) -> bool:
        """There loops, variables and substitutions can do no harm."""
        try:
            commands = scan_commands(script)
        except RecursionError:
            return False
        only_reads = any(each.words and each.program not in _BUILTINS for each in commands) and all(
            folders and self._allows_scanned(command, folders)
            for command, folders in with_folders(commands, self.policy.root)
        )
        return only_reads and not self._exposure(script)

    def _exposure(self, script: str) -> str:
        """Why masking could miss a secret that `script` prints; empty if it could not."""
        for path in _exposed_files(script, self.policy, sandboxed=self.sandboxed):
            if os.path.isdir(path):
                return "it changes lines that may come from a secret file"
            if not self._may_read(path):
                return f"it changes lines that may come from {relative_if_inside(path, self.policy.root)}"
        return ""

    def _may_read(self, path: Path) -> bool:
        """What only a rule allows is not visible in the sandbox."""
        is_allowed = not self.policy.read_concern(path) if self.sandboxed else self.allows_path("read", path)
        return is_allowed and not self.denies_reading(path)

    def _is_reader(self, words: list[Word], folders: set[Path]) -> bool:
        """Whether one simple command only reads, in whichever of the folders it runs."""
        if words[0].text != "cd":
            return all(self._is_reader_in(words, folder) for folder in folders)
        entered = folders_entered(words, folders)
        return bool(entered) and all(self._may_read(self._resolve(folder)) for folder in entered)

    def _is_reader_in(self, words: list[Word], folder: Path) -> bool:
        if not words[0].literal or not (arguments := self._arguments(words, folder)):
            return False
        # What nobody approved runs without the workspace's folders on PATH, so these would miss a `.venv`.
        if " ".join(arguments).startswith(FINDS_PROGRAMS) and trusted_path(self.policy.root) != os.getenv(
            "PATH"
        ):
            return False
        if is_git := arguments[0] == "git":
            arguments, folder, is_harmless = without_global_options(arguments, folder)
            if not is_harmless:
                return False
        if not (reading := what_it_reads(arguments, sandboxed=self.sandboxed)) or not self._may_read(folder):
            return False
        # Which of a wildcard's matches comes first depends on the locale.
        written = "\0".join(word.text for word in words if not word.pattern)
        if not all(script in written for script in reading.scripts):
            return False
        if is_git and not self._allows_git(reading, folder):
            return False
        files = (self._resolve(folder / value) for value in reading.values if os.path.isfile(folder / value))
        if not all(map(self._may_read, files)):
            return False
        names = [name.partition(UNKNOWN)[0] for name in reading.paths if name not in ("-", os.devnull)]
        return all(self._allows_path(folder / name, reading) for name in names or ["."])

    def _resolve(self, path: Path) -> Path:
        """The sandbox has its own /tmp."""
        return self.policy.follow(self.policy.temp.locate(path, is_private=False) if self.sandboxed else path)

    def _allows_scanned(self, command: ScannedCommand, folders: set[Path]) -> bool:
        if not all(re.match(_HARMLESS_VARIABLE, word.source) for word in command.assignments):
            return False
        if not all(self._allows_redirect(each, folder) for each in command.redirects for folder in folders):
            return False
        if not command.words or command.words[0].text in _BUILTINS:
            return True
        if command.is_wrapper:
            writes_report = command.program == "time" and command.words[1].text.startswith(("-o", "-a", "--"))
            return command.words[0].text in _HARMLESS_WRAPPERS and not writes_report
        return self._is_reader(command.words, folders)

    def _allows_plain_redirect(self, redirect: Redirect, folder: Path) -> bool:
        name = redirect.target.text
        return redirect.target.literal and (
            name == os.devnull or self.allows_path(redirect.access, self._resolve(folder / name))
        )

    def _allows_redirect(self, redirect: Redirect, folder: Path) -> bool:
        name = os.path.expanduser(redirect.target.text.partition(UNKNOWN)[0])
        if name in (os.devnull, "/dev/stdout", "/dev/stderr"):
            return True
        return redirect.access == "read" and self._may_read(self._resolve(folder / name))

    def _arguments(self, words: list[Word], folder: Path) -> list[str] | None:
        arguments = []
        for word in words:
            if (expanded := expand_word(word, folder)) is None:
                if not self.sandboxed:
                    return None
                known, mark, rest = word.text.partition(UNKNOWN)
                expanded = [os.path.expanduser(known) + mark + rest]
            elif len(expanded) > 1 and not self._are_plain_matches(word, expanded, folder):
                return None
            arguments += expanded
        return arguments

    def _are_plain_matches(self, word: Word, names: list[str], folder: Path) -> bool:
        """Their order is not known, so none may be an option, or go unchecked as a search's pattern."""
        if word.text.startswith("--") and "=" in word.text.partition("{")[0]:
            return True  # As in `--include=*.{js,ts}`.
        if any(name.startswith("-") for name in names):
            return False
        return self.sandboxed or self._may_name(folder / names[0])

    def _may_name(self, path: Path) -> bool:
        """A secret file's name and size are no secret."""
        if self._may_read(real := self._resolve(path)):
            return True
        return not os.path.isdir(real) and self._may_read(real.parent) and not self.denies_reading(real)

    def _allows_path(self, path: Path, reading: Reading) -> bool:
        if reading.shows == "names":
            return self._may_name(path)
        if not self._may_read(real := self._resolve(path)):
            return False
        if self.sandboxed or reading.shows != "folders" or not os.path.isdir(real):
            return True
        # Only the secret files of a project are masked.
        holds_private = any(real in place.parents and os.path.exists(place) for place in self.policy.private)
        if holds_private or holds_home(real):
            return False
        return not reading.follows_links or self._has_only_harmless_links(real)

    def _has_only_harmless_links(self, folder: Path) -> bool:
        """Each link in it must lead to a file that may be read, or stay inside."""
        for number, path in enumerate(folder.rglob("*")):
            if number > MAX_SEARCHED_PATHS:
                return False
            if path.is_symlink():
                target = self._resolve(path)
                if not (target.is_relative_to(folder) or (not target.is_dir() and self._may_read(target))):
                    return False
        return True

    def _allows_git(self, reading: Reading, folder: Path) -> bool:
        top = repository_root(folder) or folder
        if not self._may_read(top) or not (self.sandboxed or runs_only_git(folder, self.policy.root)):
            return False
        files = files_of_commits([*reading.paths, *reading.values], folder)
        return all(self._may_read(self._resolve(file)) for file in files)


def _is_filler(words: list[Word]) -> bool:
    """Whether it only stands between other commands, as in `ls && echo --- && git status || true`."""
    if not all(word.literal for word in words):
        return False
    if words[0].text == "printf":  # With `-v` or `%n` it would set a variable.
        return len(words) > 1 and bool(re.fullmatch(r"(?!-v)([^%]|%[sd])*", words[1].text))
    return words[0].text in ("echo", "true")


def _exposed_files(script: str, policy: PathPolicy, *, sandboxed: bool) -> Iterator[Path]:
    """The secret files whose lines `script` may cut or rewrite, which could get a value past the masks.

    Git prints those that it tracks or once did, and without a sandbox a search prints any.
    """
    cuts_words = re.search(_CUTS_WORDS, script)
    for pipeline in _pipelines(script, policy.root):
        for step in pipeline if cuts_words or any(map(_rewrites, pipeline)) else ():
            if step.reading and step.reading.shows == "history":
                yield from _printed_by_git(step, step.reading.paths, policy)
            elif not sandboxed:
                yield from filter(os.path.exists, _below(_opened(step), policy.files_with_secrets))
            elif mentions_git(script):  # Only then does the sandbox show the tracked ones.
                yield from _tracked_secrets(_opened(step), policy)


def packed_files(script: str, policy: PathPolicy) -> Iterator[Path]:
    """The tracked secret files that `script` may print compressed, encrypted or as an unusual dump."""
    try:
        pipelines = _pipelines(script, policy.root) if re.search(rf"\b({_PRINTS_BYTES})", script) else []
    except RecursionError:
        return
    packed: list[Path] = []  # So far, perhaps into a file.
    as_text: dict[Path, list[Path]] = {}  # By the file that it has saved them in.
    saves_errors = re.search(r"2>>? ?[^\s&/>]", script)  # Then a redirect may leave the output alone.
    for pipeline in pipelines:
        packs, shows_start = (any(_runs(each, step) for step in pipeline) for each in (_PACKS, _SHOWS_START))
        piped: list[Path] = []  # Those in the bytes that reach the step.
        for step in pipeline:
            if _runs(_SUMS_UP, step):
                piped = [] if step.is_piped else piped
                continue
            places = _opened(step, step.arguments[1:] if _runs(_PACKS, step) else ())
            yield from (file for place in places for file in as_text.get(place, ()))
            packed += (new := list(_packed_by(step, places, policy)) if packs else [])
            piped += [] if _runs(_SAVES_ARCHIVE, step) else new
            if step.reading and any(path.suffix in _ARCHIVES or not os.path.exists(path) for path in places):
                piped += packed
            if step.reading and not shows_start and any(_is_local_archive(path, policy) for path in places):
                piped += _tracked_secrets(policy.tops, policy)
            if _runs(_PRINTS_BYTES, step) and not _runs(_UNPACKS, step):
                as_text |= (outputs := dict.fromkeys(_output_files(step), piped))
                yield from () if outputs and not saves_errors else piped


def _pipelines(script: str, root: Path) -> list[list[Step]]:
    """With loops, substitutions or inner commands, any command may see the output of any other."""
    steps = list(steps_of(script, root))
    has_inner = any(step.command.is_wrapper or step.command.program == "find" for step in steps)
    if has_inner or not parse_command(script):
        return [steps]
    return [list(group) for _, group in groupby(steps, lambda step: step.pipeline)]


def _runs(pattern: str, step: Step) -> bool:
    return bool(re.match(pattern, " ".join(step.arguments)))


def _packed_by(step: Step, places: list[Path], policy: PathPolicy) -> Iterable[Path]:
    """The secret files that a step brings into a pipeline that packs. It opens `places`."""
    if _runs(_UNPACKS, step):
        return ()
    if _runs(_PACKS_ANY_FILE, step):
        return _tracked_secrets(policy.tops, policy)
    if step.reading and step.reading.shows == "history":
        return _printed_by_git(step, step.reading.paths, policy)
    return _tracked_secrets(places, policy)


def _is_local_archive(path: Path, policy: PathPolicy) -> bool:
    """Whether an earlier command may have packed the project into it."""
    return path.suffix in _ARCHIVES and not tracked_files(path.parent, policy.root, [path])


def _output_files(step: Step) -> list[Path]:
    names = (each.target.text for each in step.command.redirects if each.access == "edit")
    return [real_path(step.shell_folder / name) for name in names if not re.match(f"/dev/|.*{UNKNOWN}", name)]


def _tracked_secrets(places: list[Path], policy: PathPolicy) -> Iterator[Path]:
    files = filter(os.path.exists, _below(places, policy.files_with_secrets))
    return (file for file in files if tracked_files(file.parent, policy.root, [file]))


def _rewrites(step: Step) -> bool:
    if step.command.program in ("read", "printf"):
        return step.command.program == "read" or UNKNOWN in "".join(step.arguments)
    return bool(step.reading and step.reading.rewrites)


def _opened(step: Step, operands: Iterable[str] = ()) -> list[Path]:
    """The files and folders whose content it may print."""
    names = [*operands, *(each.target.text for each in step.command.redirects if each.access == "read")]
    if (reading := step.reading) and not reading.only_counts:
        names += (*step.printed, *(UNKNOWN for script in reading.scripts if "getline" in script))
    return [Path("/") if UNKNOWN in name else real_path(step.folder / name) for name in names]


def _printed_by_git(step: Step, operands: list[str], policy: PathPolicy) -> list[Path]:
    """A folder stands for the secret files that have not been looked for yet."""
    top = repository_root(step.folder) or step.folder
    in_commits = files_of_commits(operands, step.folder)
    # Before a `--`, what looks like a path may be the value of a long option.
    has_paths = "--" in step.arguments[:-1] or (
        any(os.path.exists(step.folder / name) for name in operands)
        and not any(each.startswith("--") for each in step.arguments)
    )
    is_limited = has_paths or (in_commits and len(in_commits) == len(operands))
    places = [real_path(path) for path in (*in_commits, *(step.folder / name for name in operands))]
    if not is_limited or any(re.fullmatch(_ANY_FILE, each) for each in step.arguments):
        places = [top]
    if top not in policy.committed_secrets:
        return list(filter(os.path.isdir, places))
    return _below(places, policy.committed_secrets[top])


def _below(places: list[Path], files: frozenset[Path]) -> list[Path]:
    return sorted(file for file in files if any(map(file.is_relative_to, places)))
