"""The programs that only read, and what a call of one reads.

Without a sandbox every option must be known to be harmless. In one with nothing writable no option can do
harm, so only those that would fail there are refused, and the user is asked instead.
"""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Literal, NamedTuple

from toh_cli.core.paths import real_path, repository_root
from toh_cli.core.shell_syntax import UNKNOWN, parse_command, redirects_into_a_file
from toh_cli.tools.permissions.shell_scan import ScannedCommand, likely_arguments, scan_commands, with_folders

# What a command prints of its paths. "folders" and "history" take in the files that are below them.
Shows = Literal["names", "files", "folders", "history"]

_OPTIONS_WITH_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")
_HARMLESS_OPTION = (
    r"(?s)-P|--no-pager|--no-optional-locks|-C .*|-c (color\.\w+=\w+|core\.(pager=cat|quote[pP]ath=\w+))"
)


class Reading(NamedTuple):
    paths: list[str]
    values: list[str]  # Of options. Another system's version of the program may take one for a file.
    scripts: list[str]  # Those that could write or run something, and have been found not to.
    shows: Shows
    follows_links: bool = False  # Also those that it finds in a folder.
    rewrites: bool = False  # Whether it may print a part of a line, or a changed one.
    only_counts: bool = False  # Whether it prints only numbers and the names of files.


class _Reader(NamedTuple):
    short: str = ""  # The harmless letters, as getopt takes them. Digits are always harmless.
    long: str = ""  # The harmless names. One that ends in `=` takes a value, and `*` is any ending.
    refused: str = ""  # A regex for the options that write, run a program or never end.
    shows: Shows = "files"
    has_script: bool = False  # Whether the first operand is a pattern or a program, unless `-e` gives it.
    max_operands: int | None = None  # One more would be written to.


_SEARCH = (
    "ignore-case invert-match word-regexp line-regexp line-number no-filename with-filename only-matching "
    "count quiet text null no-messages files-with-matches files-without-match fixed-strings byte-offset "
    "regexp= max-count= context after-context= before-context="
)
_GREP = _Reader(
    "EFGHILPRTUZabchilnoqrsvwxze:A:B:C:m:",
    f"{_SEARCH} extended-regexp perl-regexp basic-regexp recursive color colour line-buffered null-data "
    "no-group-separator include= exclude= exclude-dir= binary-files=",
    has_script=True,
)
_RIPGREP = _Reader(
    ".FHINPSUabchilnopqsuvwxe:g:t:T:r:A:B:C:M:m:d:j:",
    f"{_SEARCH} files hidden no-ignore* no-heading heading no-line-number smart-case case-sensitive column "
    "multiline* pcre2 json stats vimgrep trim count-matches no-config type-list max-columns-preview glob= "
    "iglob= type= type-not= color= sort= sortr= replace= max-depth= max-columns= max-filesize= context=",
    "--pre|--hostname-bin",
    "folders",
    has_script=True,
)
_AWK = _Reader("F:v:", "", "-[EdfilopD]|--(?!field-s|assign).*", has_script=True)
_DIFF = (
    "patch* no-patch stat* shortstat numstat summary compact-summary dirstat raw name-only name-status "
    "color* no-color unified word-diff* diff-filter ignore-*-space* ignore-space-* ignore-blank-lines "
    "no-ext-diff no-renames find-renames find-copies function-context no-prefix relative minimal histogram "
    "patience cached staged check quiet exit-code merge-base"
)
_LOG = (
    "oneline graph all branches tags remotes reverse follow merges no-merges first-parent abbrev* *decorate "
    "pretty format date max-count skip since until after before author committer grep all-match invert-grep "
    "regexp-ignore-case full-history *-order left-right cherry* ancestry-path parents source count no-walk"
)
_GIT_LOG = _Reader("BCEFMRUWabimnpqrstuwzS:G:L:", f"{_DIFF} {_LOG}", "--output|--ext-diff", "history")
_GIT_REFS = "list contains no-contains merged no-merged points-at sort= format= color no-color"

_READERS = {
    "pwd": _Reader("LP", shows="names"),
    "ls": _Reader(
        "ABCFGRSUXabcdfghiklmnopqrstuvx",
        "all almost-all human-readable color group-directories-first time-style full-time sort classify "
        "directory recursive reverse size",
        shows="names",
    ),
    "tree": _Reader(
        "CDFadfhinpstI:P:L:", "dirsfirst gitignore noreport prune charset= filelimit=", "-[oR]", "names"
    ),
    "du": _Reader("abcdhkmsx", "max-depth apparent-size summarize human-readable exclude=", shows="names"),
    "stat": _Reader("Lftxc:", "format= printf=", shows="names"),
    "fd": _Reader("FHIagilpsue:t:d:E:", "hidden no-ignore type= extension=", "-[xX]|--exec.*", "names", True),
    **dict.fromkeys(("basename", "dirname", "realpath", "readlink"), _Reader("efm", shows="names")),
    **dict.fromkeys(("test", "["), _Reader("Ldefrsx", shows="names")),
    "file": _Reader("LIbhi", "brief mime*", "-C|--compile"),
    "cat": _Reader("AETbenstuv", "number* show-* squeeze-blank"),
    "tac": _Reader(),
    "nl": _Reader("pb:n:w:s:v:i:", "body-numbering= number-*"),
    "head": _Reader("qvn:c:", "lines= bytes= quiet"),
    "tail": _Reader("qrvn:c:", "lines= bytes= quiet", "-[fF]|--f.*"),
    "wc": _Reader("Lclmw", "lines words bytes chars max-line-length"),
    "sort": _Reader("MVbdfghnrsuzk:t:", "reverse unique *-sort key= field-separator=", "-o|--o.*|--com.*"),
    "uniq": _Reader("Dcdiuf:s:w:", "count repeated unique ignore-case", max_operands=1),
    "cut": _Reader("sb:c:d:f:", "complement delimiter= fields= characters= output-delimiter="),
    "tr": _Reader("Ccds", shows="names"),
    "paste": _Reader("sd:"),
    "column": _Reader("txs:"),
    "fold": _Reader("bsw"),
    "comm": _Reader(),
    "cmp": _Reader("bls"),
    "diff": _Reader("BNUabcipqruwy", "brief unified color side-by-side ignore-* strip-trailing-cr"),
    "od": _Reader("abcdovxA:N:j:t:"),
    "xxd": _Reader("bpuc:g:l:s:", max_operands=1),
    "hexdump": _Reader("Cbcdnsvx"),
    **dict.fromkeys(("md5sum", "sha1sum", "sha256sum", "sha512sum", "shasum", "cksum"), _Reader("ab")),
    **dict.fromkeys(("grep", "egrep", "fgrep"), _GREP),
    "rg": _RIPGREP,
    "sed": _Reader(
        "Enrsuze:", "quiet silent regexp-extended expression=", "-[Iif]|--[if].*", has_script=True
    ),
    **dict.fromkeys(("awk", "gawk", "mawk"), _AWK),
    "jq": _Reader("CMRSacejnrs", "raw-output compact-output sort-keys slurp tab", has_script=True),
    **dict.fromkeys(("git log", "git show", "git diff", "git diff-tree", "git rev-list"), _GIT_LOG),
    **dict.fromkeys(("git stash list", "git stash show", "git reflog", "git reflog show"), _GIT_LOG),
    "git shortlog": _Reader("ens", f"{_LOG} summary numbered email", "--output", "names"),
    "git blame": _Reader("CMbeflnpstwL:", "porcelain line-porcelain date show-*", shows="history"),
    "git grep": _Reader(
        "EFGHILPWachilnopqvwze:A:B:C:",
        f"{_SEARCH} extended-regexp perl-regexp name-only cached heading break and or not color no-color",
        "-O|--op.*",
        "history",
        has_script=True,
    ),
    "git cat-file": _Reader("epst", shows="history"),
    "git status": _Reader("ablnosuz", "short branch long ignored porcelain untracked-files", shows="names"),
    "git ls-files": _Reader(
        "cdimostuz",
        "cached deleted modified others ignored stage exclude-standard error-unmatch",
        "",
        "names",
    ),
    "git ls-tree": _Reader("dlrtz", "name-only long full-*", shows="names"),
    "git rev-parse": _Reader("q", "abbrev-ref short verify show-* is-* git-dir symbolic*", shows="names"),
    "git describe": _Reader("", "tags always abbrev long all contains exact-match", shows="names"),
    "git merge-base": _Reader("a", "all is-ancestor fork-point", shows="names"),
    "git check-ignore": _Reader("nqv", "verbose", shows="names"),
    "git show-ref": _Reader("d", "heads tags verify", shows="names"),
    "git for-each-ref": _Reader("", f"{_GIT_REFS} count=", shows="names"),
    "git worktree list": _Reader("v", "porcelain", shows="names"),
    "git remote get-url": _Reader("", "push all", shows="names"),
    # These write unless they are told to list, so every option must be known in a sandbox too.
    "git remote": _Reader("v", "verbose", ".*", "names", max_operands=0),
    "git branch": _Reader("arv", f"{_GIT_REFS} all remotes show-current verbose", ".*", "names", False, 0),
    "git tag": _Reader("ln", _GIT_REFS, ".*", "names", max_operands=0),
    "git config": _Reader("l", "list get* local global show-origin", ".*", "names", False, 1),
}
FINDS_PROGRAMS = ("which", "type", "command -v")
_NAMES = _Reader(shows="names")
# Some of what these read is not named on their line, or they show the environment.
_READERS_IN_SANDBOX = {
    **dict.fromkeys(("zcat", "strings", "rev", "expand", "join", "base64"), _Reader(refused="-o|--output")),
    **dict.fromkeys(("uname", "whoami", "id", "nproc", "seq", "sleep", "printenv", *FINDS_PROGRAMS), _NAMES),
    **dict.fromkeys(("git name-rev", "git cherry", "git count-objects", "git submodule status"), _NAMES),
    **dict.fromkeys(("git check-attr", "git show-branch", "git version", "expr", "free", "lscpu"), _NAMES),
    **dict.fromkeys(("git diff-index", "git diff-files", "git whatchanged"), _GIT_LOG),
    "git symbolic-ref": _Reader(refused="-d|--d.*", shows="names", max_operands=1),
    "date": _Reader("I:d:f:r:", "date= file= reference=", "-s|--s.*", "names"),
    "zgrep": _GREP,
}
# The programs that print lines whole or not at all, each with a regex for the options that change that.
_WHOLE_LINES = {
    **dict.fromkeys(("cat", "nl", "sort", "uniq", "wc"), ""),
    **dict.fromkeys(("head", "tail"), "-c|--b.*"),
    **dict.fromkeys(("grep", "egrep", "fgrep", "zgrep", "git grep"), "-o|--on.*"),
    "rg": "-[orM]|--(only|replace|max-col).*",
    "tac": "-[brs]|--.*",
    "diff": "-y|--side.*",
    "git": "--(word-diff|color-words|binary).*",
}
_SED_THAT_PICKS_LINES = r"(/(\\.|[^/\\])*+/I?|[\s\d\0,$+~!;{}=pdqQn])*+"
_COUNTING_OPTIONS = frozenset({"-c", "-l", "--count", "--files-with-matches"})
_SCRIPT_OPTIONS = ("-e", "--regexp", "--expression")
_GIT_LISTS = frozenset(
    {"--list", "-l", "--contains", "--no-contains", "--merged", "--no-merged", "--points-at"}
)
# These print no line of a file, unless they have one of those options.
_GIT_WITHOUT_PATCH = frozenset(
    {"git log", "git rev-list", "git reflog", "git reflog show", "git stash list", "git whatchanged"}
    | {"git diff-files", "git diff-index", "git diff-tree"}
)
_PATCH_OPTION = r"-[LUWcpu]|--(patch|unified|word-diff|color-words|cc|dd|binary|check|diff-merges|remerge)"
_GIT_WRITES = frozenset({"expire", "delete", "drop", "write", "edit"})  # After `reflog` or `config`.

_FIND_TESTS = (
    r"-(i?(name|path|wholename|regex|lname)|regextype|x?type|(max|min)depth|size|[acm](time|min)|newer(mt)?"
    r"|perm|user|group|links|printf)"
)
_FIND_FLAGS = r"-([PE]|a|o|and|or|not|prune|print0?|ls|quit|empty|depth|xdev|true|false|readable|executable)"
_FIND_PROGRAMS = ("cat", "grep", "head", "ls", "wc")  # For `-exec`.
_FIND_REFUSED = r"-(delete|exec|execdir|ok|okdir|fls|fprint.*)"


class Step(NamedTuple):
    """One command of a script, in one of the folders that it may run in."""

    command: ScannedCommand
    shell_folder: Path  # Its redirects start from here.
    folder: Path  # Its operands start from here, which `git -C` makes another.
    arguments: list[str]  # The likely ones, without git's options before the subcommand.
    reading: Reading | None  # None unless it only reads.
    pipeline: int
    is_piped: bool  # Whether it reads the output of the command before it.

    @property
    def printed(self) -> list[str]:
        """The files and folders whose content it may print. A search that names none is of its folder."""
        if not self.reading or self.reading.shows == "names":
            return []
        searches = self.reading.shows == "folders" and not (self.is_piped and self.command.program == "rg")
        return self.reading.paths or (["."] if searches else [])


def steps_of(script: str, root: Path) -> Iterator[Step]:
    """Can raise RecursionError."""
    pipeline, is_piped = 0, False
    for command, folders in with_folders(scan_commands(script), root):
        pipeline += not is_piped
        for start in folders or {root}:
            arguments, folder = [command.program, *likely_arguments(command.words[1:], start)], start
            if command.program == "git":
                arguments, folder, _ = without_global_options(arguments, start)
            reading = what_it_reads(arguments, sandboxed=True)
            yield Step(command, start, folder, arguments, reading, pipeline, is_piped)
        is_piped = command.separator in ("|", "|&")


def what_it_reads(arguments: list[str], *, sandboxed: bool) -> Reading | None:
    """None unless the command only reads. For git, `arguments` are without those before its subcommand."""
    if arguments[0] == "find":
        return _find_reading(arguments[1:], sandboxed)
    readers = _READERS | _READERS_IN_SANDBOX if sandboxed else _READERS
    length = next((n for n in (3, 2, 1) if n <= len(arguments) and " ".join(arguments[:n]) in readers), 0)
    name = " ".join(arguments[:length])
    if not length or name.count(" ") != length - 1:
        return None
    reader = readers[name]
    if not (parsed := _parse_options(arguments[length:], reader, sandboxed)):
        return None
    options, operands = parsed
    given = {option for option, _ in options}
    is_listing = name in ("git branch", "git tag") and given & _GIT_LISTS
    if reader.max_operands is not None and len(operands) > reader.max_operands and not is_listing:
        return None
    if name in ("git reflog", "git config") and _GIT_WRITES.intersection(operands):
        return None
    has_script_option = reader.has_script and name not in ("jq", "fd")  # Their `-e` means something else.
    scripts = [value for option, value in options if has_script_option and option in _SCRIPT_OPTIONS]
    if reader.has_script and not scripts and not given & {"--files", "-f", "--file"}:
        scripts, operands = operands[:1], operands[1:]
    if not all(_is_harmless_script(name, script, sandboxed) for script in scripts):
        return None
    values = [value for _, value in options if value]
    if name in ("tr", "basename", "dirname"):
        operands = []  # They only work on the text.
    checked = scripts if name in ("sed", "jq") or reader is _AWK else []
    return Reading(
        operands,
        values,
        checked,
        _shows(name, reader, given),
        follows_links=name == "diff" or "-R" in given,
        rewrites=_rewrites(name, reader, given, scripts),
        only_counts=name == "wc" or (reader in (_GREP, _RIPGREP) and bool(given & _COUNTING_OPTIONS)),
    )


@lru_cache(maxsize=256)
def is_plain_read(script: str) -> bool:
    """Whether a transcript may fold it away. This goes by its text alone, so it permits nothing."""
    commands = ([word.text for word in part.words] for part in parse_command(script) or ())
    programs = [words for words in commands if words and words[0] not in ("cd", "echo", "true")]
    only_reads = all(what_it_reads(words, sandboxed=False) for words in programs)
    return bool(programs) and only_reads and not redirects_into_a_file(script)


def _rewrites(name: str, reader: _Reader, options: set[str], scripts: list[str]) -> bool:
    if name == "sed":
        return not all(re.fullmatch(_SED_THAT_PICKS_LINES, script) for script in scripts)
    if (changing := _WHOLE_LINES.get(name, _WHOLE_LINES.get(name.split()[0]))) is None:
        return reader.shows != "names" or name == "tr"
    return any(re.fullmatch(changing, option) for option in options)


def _shows(name: str, reader: _Reader, options: set[str]) -> Shows:
    if name == "diff" or (reader is _GREP and options & {"-r", "-R", "--recursive"}):
        return "folders"
    if name == "git status" and options & {"-v", "--verbose"}:
        return "history"
    is_log = name in _GIT_WITHOUT_PATCH
    shows_lines = any(re.match(_PATCH_OPTION, option) for option in options)
    is_summary = reader is _GIT_LOG and any(
        re.match(r"--(\w*stat|name-|no-patch|quiet)|-s", o) for o in options
    )
    if "--files" in options or ((is_log or is_summary) and not shows_lines):
        return "names"
    return reader.shows


def _parse_options(
    arguments: list[str], reader: _Reader, sandboxed: bool
) -> tuple[list[tuple[str, str]], list[str]] | None:
    """The options with their values, and the operands. None if an option is not allowed."""
    options, operands, rest = list[tuple[str, str]](), list[str](), arguments.copy()
    while rest:
        argument = rest.pop(0)
        if argument == "--":
            return options, operands + rest
        if argument == "-" or not argument.startswith("-"):
            operands.append(argument)
            continue
        if argument.startswith("--"):
            option, equals, value = argument.partition("=")
            takes_next = not equals and f"{option[2:]}=" in reader.long.split()
            is_known = any(fnmatchcase(option[2:], name.rstrip("=")) for name in reader.long.split())
        else:
            option, value = argument[:2], argument[2:]
            is_known = option[1].isdigit() or option[1] in reader.short.replace(":", "")
            takes_value = f"{option[1]}:" in reader.short
            takes_next = takes_value and not value
            if value and not takes_value:
                if value.startswith("-"):
                    return None
                rest.insert(0, f"-{value}")  # The other letters of a cluster.
                value = ""
        if not is_known and (not sandboxed or re.fullmatch(reader.refused, option)):
            return None
        if takes_next and rest:
            value = rest.pop(0)
            # If the value were optional after all, this would be an option that nobody has checked.
            if re.match(r"-\D", value) and option not in ("-e", "--regexp") and not sandboxed:
                return None
        options.append((option, value))
    return options, operands


def _find_reading(arguments: list[str], sandboxed: bool) -> Reading | None:
    paths, rest, actions = [], iter(arguments), list[Reading]()
    for argument in rest:
        if re.fullmatch(_FIND_TESTS, argument):
            if re.fullmatch(_FIND_REFUSED, next(rest, "")):  # In case this `find` counts otherwise.
                return None
        elif argument == "-exec":
            command = list(takewhile(lambda word: word not in (";", "+"), rest))
            is_plain = (
                command[-1:] == ["{}"] and command[0] in _FIND_PROGRAMS and "".join(command).count("{}") == 1
            )
            if not is_plain or not (action := what_it_reads(command, sandboxed=sandboxed)):
                return None
            actions.append(action)
        elif not argument.startswith("-"):
            paths += [] if argument in ("(", ")", "!", ",") else [argument]
        elif re.fullmatch(_FIND_REFUSED, argument) or not (sandboxed or re.fullmatch(_FIND_FLAGS, argument)):
            return None
    if not actions:
        return Reading(paths, [], [], "names")
    named = [path for action in actions for path in action.paths if path != "{}"]
    values = [value for action in actions for value in action.values]
    return Reading((paths or ["."]) + named, values, [], "folders", follows_links=True)


def _is_harmless_script(name: str, script: str, sandboxed: bool) -> bool:
    if name == "sed":
        return bool(re.fullmatch(_sed_script(), script.replace(UNKNOWN, "1")))
    if name == "jq":
        return sandboxed or not re.search(r"(?i)(?<![\w.])(env|import|include|modulemeta)\b", script)
    if not name.endswith("awk"):
        return True
    if sandboxed:
        code = re.sub(r'"(?:[^"\\]|\\.)*+"', "", script)
        return not re.search(r"\bsystem\b|\|&?\s*getline|\bprintf?\b[^;}\n]*(>(?!=)|(?<!\|)\|(?!\|))", code)
    # Only `print` can be redirected, and whatever may be a redirect counts as one.
    redirects = re.search(r"[>|]", re.sub(r">=|\|\|", "", script.partition("print")[2]))
    return not redirects and not re.search(
        r"system|getline|extension|ARG[CV]|ENVIRON|SYMTAB|@|\\\r?\n", script
    )


@cache
def _sed_script() -> str:
    """A regex for scripts without `w`, `r`, `e`, or the text after `a`, `i` and `c`, which could hide one."""
    brackets = r"\[\^?+\]?+(?:\[:\w+:\]|\[(?![.:=])|[^][\n])*+\]"

    def regex(end: str) -> str:
        return rf"(?:{brackets}|\\[^\n]|[^[\\\n{end}])*+[{end}]"

    address = rf"(?:[+~]?\d+(?:~\d+)?|\$|/{regex('/')}I?)"
    substitutions = (
        rf"s[{end}]{regex(end)}(?:\\[^\n]|[^\\\n{end}])*+[{end}][gpIiMm\d]*+" for end in "/|#,:@!"
    )
    command = rf"(?:{'|'.join(substitutions)}|[=DFGHNPdghlnpxz]|[Qq]\d*|[:Tbt] ?\w*+)(?= *(?:[;}}\n]|\Z))"
    return rf"(?:[\s;}}]|(?:{address}(?: *, *{address})?)? *!? *(?:\{{|{command}))*+"


def without_global_options(arguments: list[str], folder: Path) -> tuple[list[str], Path, bool]:
    """A git command without the options before its subcommand, and the folder that it works in.

    The last value says whether those options were harmless.
    """
    rest, is_harmless = arguments[1:], True
    while rest and rest[0].startswith("-"):
        option = rest.pop(0)
        value = rest.pop(0) if option in _OPTIONS_WITH_VALUE and rest else ""
        folder = real_path(folder / value) if option == "-C" else folder
        is_harmless &= bool(re.fullmatch(_HARMLESS_OPTION, f"{option} {value}".strip()))
    return [arguments[0], *rest], folder, is_harmless


def files_of_commits(arguments: list[str], folder: Path) -> list[Path]:
    """To git, what follows a colon is a file of a commit, or a pattern that starts at the top."""
    top = repository_root(folder) or folder
    names = (
        argument.rpartition(":")[2]
        for argument in arguments
        if re.fullmatch(r"[^\0]*:(?![!^(])[^\0]*", argument)
    )
    return [(folder if name.startswith(("./", "../")) else top) / name.lstrip("/") for name in names]


def mentions_git(script: str) -> bool:
    return bool(re.search(r"\bgit\b", script))
