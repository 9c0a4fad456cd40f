"""Tells the model when the sandbox may have changed what a command did, whatever its exit status."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from msgspec import Struct

from toh_cli.core.paths import real_path, relative_if_inside
from toh_cli.core.text import listed
from toh_cli.tools.permissions.paths import PathPolicy
from toh_cli.tools.sandbox.layout import Layout
from toh_cli.tools.temp_folder import IS_MOUNTED, TMP, name_in_tmp
from toh_cli.tools.visibility import import_folders

# Phrases in lower case. To look for each in a long output is far quicker than one pattern is.
_REFUSED = (
    *("read-only file system", "read-only filesystem", "not permitted", "permission denied", "resource busy"),
    *("erofs", "eperm", "eacces", "ebusy"),
)
_OFFLINE = (
    *(
        "network is unreachable",
        "host is unreachable",
        "connection refused",
        "name resolution",
        "getaddrinfo",
    ),
    *("resolve host", "resolve proxy", "resolve address", "dns error", "no such host", "unknownhost"),
    *("failed to connect", "unable to connect", "couldn't connect", "cannot connect", "could not connect"),
    *("eai_again", "enotfound", "econnrefused", "enetunreach", "fetch failed", "name or service not known"),
    *("authentication agent", "error connecting to", "no server running", " - no response"),
)
_MISSING = (
    *("no such file", "not found", "enoent", "not exist"),
    *(f"{cannot} {verb}" for cannot in ("cannot", "can't") for verb in ("find", "open", "cd", "access")),
)
_NO_MODULE = ("no module named", "cannot find module", "cannot find package", "failed to resolve import")
_DOWNLOADS = r"\b(curl|wget)\b.*\bhttps?://(?!localhost|127\.|0\.0\.0\.0|\[::1)"
# Behind `| tail` these have printed nothing when they time out, or a failure that does not name the network.
_INSTALLS = (
    r"(?m)(^|[;&|(])[\w =./-]*\b((npm|pnpm|yarn|bun|pip3?|uv|poetry|cargo|go|bundle|gem|composer|apt-get) "
    r"(install|i|ci|add|sync|fetch|get|update|view)|git (fetch|pull|push|clone|ls-remote))\b"
)
_RUNS_CURL = r"(?m)(^|[;&|(]|\bdo|\buntil|\bif) *(timeout \w+ )?(curl|wget) "
_NO_ANSWER = r"(7|000)?"  # All that `curl -s` leaves when it cannot reach a server of the user's.
_SILENT_OR_FAILED = r"(?i)\A\Z|error|fatal|fail|unable|repository exists"
_HIDES_ERRORS = r"[2&]>|\bgrep\b.* -[a-zA-Z]*s"
_LISTS_PROCESSES = r"(^|[;&|(]\s*)(ps|pgrep|pkill|killall|lsof|ss|netstat)(\s|$)"
_LISTS_VARIABLES = r"(^|[;&|(]\s*)(env|printenv)\s*($|[|;&>])"
# Where these cannot lock the index, they fail without a word.
_QUIET_GIT = r"\bgit (stash\b(?! (list|show))|(add|commit|checkout|switch|restore|reset)\b[^;&|\n]*/dev/null)"
_GIT_IS_READ_ONLY = "It can read .git and .toh, but not change them."
_TOOL_ERROR = r"(?m)^[\w/-]+: .*"
_LOG = r"/tmp|TMPDIR|[./]logs?\b|\blogs?/|\.(out|err|txt)\b"
_WORD = r"""[^\s'"`‘’:;|&<>(),=]+"""
_NAME_GLOB = r"(?<![\w.-])(?:[\w.-]{2,}+\*[\w.*-]*|\*[\w.-]{2,}+\*?)"  # As `.env*` and `*.key`, but not `*`.
_ADD_DIR = "The user can add a folder with `--add-dir {}` or `/add-dir`."
_MAX_LINES = 20
_MAX_WORDS = 200


class Explainer(Struct):
    """Gives each note on one command once, since a job's output comes in pieces."""

    command: str
    layout: Layout
    policy: PathPolicy
    files: list[Path]  # The secret files that are withheld.
    variables: list[str]
    denied: list[Path]
    can_leave: Callable[[], bool] = lambda: False  # Whether anyone could grant `unsandboxed`.
    only_reads: Callable[[], bool] = lambda: False
    is_news: bool = False  # Whether the model has yet to be told of these files and variables.
    given: set[str] = set()

    def notes(self, output: str) -> list[str]:
        facts = [fact for fact in dict.fromkeys(self._facts(output)) if fact not in self.given]
        self.given.update(facts)
        if not facts:
            return []
        leave = " If that matters, call again with `unsandboxed`." if self.can_leave() else ""
        return [f"[It ran in the sandbox. {' '.join(facts)}{leave}]"]

    def _facts(self, output: str) -> Iterator[str]:
        if "worktree list" in self.command and "prunable" in output:
            yield "It cannot see other worktrees, so git takes them for prunable."
        # What a command that only reads prints is the text of files, apart from its own errors.
        if not self.layout.is_writable or self._quotes_errors(output):
            output = "\n".join(re.findall(_TOOL_ERROR, output))
        refusals = list(_lines_with(_REFUSED, output))
        suspects = "\n".join((self.command, *refusals, *_lines_with(_MISSING, output)))
        files = [file for file in self.files if self.is_news or self._is_mentioned(file, suspects)]
        text = f"{self.command}\n{output}"
        if files:
            names = [self._label(file) for file in files]
            rule = f"The user can allow one with a rule such as `read:{names[0]}`."
            yield f"These secret files are withheld, so opening them fails: {listed(names)}. {rule}"
        lists_all = self.is_news or re.search(_LISTS_VARIABLES, self.command)
        if variables := [name for name in self.variables if lists_all or _has_word(text, name)]:
            rule = f"The user can pass one with a rule such as `env:{variables[0]}`."
            yield f"These variables are withheld: {listed(variables)}. {rule}"
        for line in refusals:
            yield from self._why_refused(line, files)
        if re.search(_QUIET_GIT, self.command) and not re.search("Saved working|No local|Dropped", output):
            yield _GIT_IS_READ_ONLY
        if hidden := self._hidden_paths(output):
            yield f"Only the repository and toolchains are visible, not {listed(hidden)}."
            yield _ADD_DIR.format("DIR")
        if self.layout.is_writable and self._may_need_network(output):
            yield "It has no network, and reaches only the servers and sockets that your commands started."
        if IS_MOUNTED and self.layout.is_writable and any(_lines_with(["cross-device link"], output)):
            yield "It mounts /tmp and some folders apart, so copy between them; links and renames fail."
        if re.search(_LISTS_PROCESSES, self.command):
            yield "It sees only its own processes. Use `job` to stop a job."

    def _quotes_errors(self, output: str) -> bool:
        """Source code does. Those in a log may be the sandbox's doing."""
        has_errors = any(_lines_with((*_REFUSED, *_OFFLINE), output))
        return has_errors and not re.search(_LOG, self.command) and self.only_reads()

    def _may_need_network(self, output: str) -> bool:
        before_heredoc = self.command.partition("<<")[0]
        return bool(
            any(_lines_with(_OFFLINE, output))
            or re.search(_DOWNLOADS, self.command)
            or (re.search(_INSTALLS, self.command) and re.search(_SILENT_OR_FAILED, output))
            or (re.fullmatch(_NO_ANSWER, output) and re.search(_RUNS_CURL, before_heredoc))
        )

    def _why_refused(self, line: str, withheld: list[Path]) -> list[str]:
        policy = self.policy
        if denied := [self._label(path) for path in self.denied if self._is_named(path, line)]:
            return [f"The user's deny rules close {listed(denied)}."]
        if self.layout.is_writable:
            if re.search(r"\.(git|toh)\b", line):
                return [_GIT_IS_READ_ONLY]
            if re.search(r"\.(claude|codex|agents|mcp\.json)\b", line):
                return ["It can read the settings of other agents, but not change them."]
            if any(_has_word(line, file.name) for file in policy.protected_files):
                return ["It can read the files that hooks and settings use, but not change them."]
        if any(self._is_mentioned(file, line) for file in withheld):
            return []
        if not self.layout.is_writable:
            return ["As a command that only reads, it could write nothing."]
        if "denied" in line and not os.geteuid() and policy.root.is_dir() and policy.root.stat().st_uid:
            return ["The workspace is another user's, and in the sandbox root has no special rights."]
        folder = "DIR" if policy.is_in_workspace(policy.repository) else policy.repository
        return ["It can write only to /tmp and the workspace.", _ADD_DIR.format(folder)]

    def _hidden_paths(self, output: str) -> list[str]:
        """Those that the command names, or that its output misses."""
        missing = "\n".join(_lines_with(_MISSING, output))
        command = re.sub(r"\$\{?HOME\b\}?\"?", "~", self.command)
        named = (word for word in re.findall(_WORD, command) if word.startswith(("/", "~", "..")))
        missed = re.findall(_WORD, missing)
        words = islice(dict.fromkeys((*named, *self._linked_modules(output), *missed)), _MAX_WORDS)
        hidden: dict[str, str] = {}  # An error spells out the `~` of the command.
        for word in words:
            if self._is_hidden(word, is_missed=word in missed):
                hidden.setdefault(os.path.expanduser(word), word)
        return list(hidden.values())

    def _linked_modules(self, output: str) -> Iterator[str]:
        """Where the missing ones really are. `npm link` and `pip install -e` lead to other projects."""
        names = re.findall(r"""['"](\w+(?=\.)|@?\w[\w/-]*)""", "\n".join(_lines_with(_NO_MODULE, output)))
        top, root = self.policy.repository, self.policy.root
        folders = (f"{root}/node_modules", f"{top}/node_modules", *import_folders(top, root)) if names else ()
        paths = (f"{folder}/{name}{ending}" for folder in folders for name in names for ending in ("", ".py"))
        return map(os.path.realpath, filter(os.path.exists, paths))

    def _is_hidden(self, word: str, *, is_missed: bool) -> bool:
        path = real_path(self.policy.root / os.path.expanduser(word))
        nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
        if nearest in (Path("/"), TMP) or nearest.parts[1] in ("proc", "dev"):
            return False
        if name_in_tmp(path) and TMP / name_in_tmp(path) not in self.layout.places and not is_missed:
            return False  # The temp folder may have a file of that name.
        return self.layout.access(nearest) == "hidden"

    def _is_named(self, file: Path, text: str) -> bool:
        return any(_has_word(text, name) for name in self._names_of(file))

    def _is_mentioned(self, file: Path, text: str) -> bool:
        # An error would name the file, so a wildcard counts only where errors are hidden.
        globs = re.findall(_NAME_GLOB, text) if "*" in text and re.search(_HIDES_ERRORS, text) else ()
        is_matched = any(fnmatchcase(name, each) for each in globs for name in self._names_of(file))
        return is_matched or self._is_named(file, text)

    def _names_of(self, file: Path) -> list[str]:
        links = (*self.policy.secret_links(file), *map(Path, self.policy.known_links(file)))
        return [each.name for each in (file, *links)]

    def _label(self, path: Path) -> str:
        return relative_if_inside(path, self.policy.root)


def _lines_with(phrases: Iterable[str], output: str) -> Iterator[str]:
    """A phrase must start a word, or `ModuleNotFoundError` would pass for `ENOTFOUND`."""
    lowered = output.lower()
    found = "|".join(phrase for phrase in phrases if phrase in lowered)
    lines = output.splitlines() if found else []
    return islice(filter(re.compile(f"(?i)(?<![a-z])({found})").search, lines), _MAX_LINES)


def _has_word(text: str, word: str) -> bool:
    return word in text and bool(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-]|\.\w)", text))
