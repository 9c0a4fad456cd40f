"""Where the user's secrets are looked up: the environment, secret files, and their versions in git."""

import glob
import os
import re
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Literal

from toh_cli.core.file_tree import is_recent
from toh_cli.core.git import git_folders, query_git
from toh_cli.core.paths import claude_dir, codex_dir, real_path, repository_root, stamp_of
from toh_cli.core.secret_patterns import is_credential_variable
from toh_cli.tools.masking import parsing
from toh_cli.tools.permissions.paths import GuardedFiles, PathPolicy

_MAX_NAMED_FILES = 300
_MAX_FOLDERS = 9
_SMALL = 64_000  # A file or an output of this size can be looked through without a thread.
_AGENT_SETTINGS = (".mcp.json", ".claude/settings.json", ".claude/settings.local.json", ".codex/config.toml")
_USER_SETTINGS = r"\.\w*(rc|config|profile|env|environ)|config|.*\.(toml|conf|gradle)"  # Outside the project.
_GIT_SETTINGS = ("~/.gitconfig", "~/.config/git/config")
_PUBLIC_FILES = r".*\.pub|known_hosts.*|authorized_keys"
_WORD = r"""[^\s"'`;&|<>()=,]{1,300}"""
_QUOTED = r""""([^"\n]{1,300})"|'([^'\n]{1,300})'"""
_FILE_OF_HIT = r"\n([^\s:]{1,300}+):"  # As grep prints it.
_FILE_IN_DIFF = r"(?m)^diff --(?:git|cc|combined) .*?([^\s\"]+)\"?\n((?:(?!diff --).*\n?)*+)"
_SIDES_OF_DIFF = (r"(?m)^[ -](?!-- [a/])(.*)", r"(?m)^[ +](?!\+\+ )(.*)")  # The old lines, and the new.
# Reading a long history takes a second or two, which the usual commands that print no file are spared.
_GIT_THAT_PRINTS_FILES = (
    r"(?m)(?<![a-z.])git(?![a-z])(?! (add|branch|fetch|init|ls-files|pull|push|remote|rev-parse|switch)\b"
    r"| commit -a?m | (status|log)( -\d+| -n ?\d+| -[sb]+| --(short|oneline|stat|porcelain))* *($|[;&|]))"
)
# A script can run git too, so its history is also read once output has what looks like a credential.
_ASSIGNED_CREDENTIAL = ("TOKEN", "SECRET", "PASSWORD", "_KEY", 'token"', 'secret"', 'password"', "token =")

_MAX_FILE_BYTES = 4 * 2**20
_SECONDS_FOR_COMMITS = 2.0  # In one call. The newest come first, and the next call goes on from there.
_MAX_COMMITS = 100_000
_BATCH = 1000
_CHANGE = rb":+(?:\d+ )+((?:[0-9a-f]{40,} )+)[A-Z]+\0([^\0]+)"
_STAGED = rb"\d+ ([0-9a-f]+) \d\t([^\0]+)"


# Why a file is read. Of an ordinary one the private keys count, and the tokens too if a call names it,
# since a command may change their shape.
_Reason = Literal["secret", "settings", "named", "printed"]


class SecretSources:
    """Gives `learn` what it finds. A secret is never forgotten, since logs and copies outlast the file."""

    def __init__(
        self,
        root: Path,
        guarded_files: Callable[[Path], GuardedFiles],
        learn: Callable[[set[parsing.SecretValue]], None],
    ) -> None:
        self.variable_names: set[str] = set()
        self._root = root
        self._guarded_files = guarded_files
        self._learn = learn
        self._lock = threading.Lock()
        self._policy: PathPolicy | None = None
        self._marks: dict[Path, int] = {}  # Of each folder's tree, when its secret files were last listed.
        self._always_read: list[tuple[str, _Reason]] = []  # No watch reports a change to some of these.
        self._variables: set[tuple[bytes, bytes]] = set()
        self._versions: dict[tuple[str, _Reason], int] = {}  # A file's stamp, or a recent one's hash.
        self._parsed: dict[int, bool] = {}  # Whether each text, by its hash, had values.
        self._files_with_secrets: set[Path] = set()
        self._histories: dict[Path, _History] = {}

    def is_current(self, policy: PathPolicy) -> bool:
        """Whether no file of the workspace has changed since the last update, which was for `policy`."""
        return policy is self._policy and all(
            self._guarded_files(top).tree.is_unchanged_since(self._marks.get(top, -1))
            for top in _checkouts(policy)
        )

    def has_news(self, policy: PathPolicy, call: str, output: str, paths: Sequence[Path]) -> bool:
        """False if it is known at once that `update` would find nothing."""
        return (
            len(call) + len(output) > _SMALL
            or "*" in call
            or "diff --" in output
            or _may_show_history(call, output)
            or not self.is_current(policy)
            or not self._variables.issuperset(os.environb.items())
            or not all(self._is_read(*file) for file in self._files(call, output, paths))
            or self._lock.locked()
        )

    def update(self, policy: PathPolicy, call: str, output: str, paths: Sequence[Path]) -> None:
        """Take in what has changed, and what the text of a call, its output or `paths` lead to. It blocks."""
        with self._lock:
            self._read_environment()
            if not self.is_current(policy):
                self._list_secret_files(policy)
            for path, reason in self._files(call, output, paths):
                if not self._is_read(path, reason):
                    self._read_file(path, reason, policy)
            if _may_show_history(call, output):
                self._read_history(call, output, policy)
            for name, hunks in re.findall(_FILE_IN_DIFF, output) if "diff --" in output else ():
                for side in _SIDES_OF_DIFF if self._is_secret(name, policy) else ():
                    self._parse("\n".join(re.findall(side, hunks)))
            policy.files_with_secrets = frozenset(self._files_with_secrets)
            policy.committed_secrets = {
                repository: policy.files_with_secrets & history.files
                for repository, history in self._histories.items()
                if history.is_complete
            }

    def _read_environment(self) -> None:
        for variable in set(os.environb.items()) - self._variables:
            self._variables.add(variable)
            name, value = (part.decode(errors="replace") for part in variable)
            if is_credential_variable(name, value):
                self.variable_names.add(name)
                self._learn(parsing.values_of_variable(name, value))

    def _list_secret_files(self, policy: PathPolicy) -> None:
        guarded = list(map(self._guarded_files, _checkouts(policy)))
        marks = {each.tree.root: each.tree.mark() for each in guarded}
        if any(each.has_secret_links() for each in guarded):
            marks.clear()  # Where a link leads can change while nothing in the tree does.
        self._always_read = [(str(file), "secret") for each in guarded for file in each.secret_files(policy)]
        self._always_read += ((str(file), "settings") for file in dict.fromkeys(_settings_files(policy)))
        self._marks, self._policy = marks, policy

    def _files(self, call: str, output: str, paths: Sequence[Path]) -> Iterator[tuple[str, _Reason]]:
        named, folders = self._named_by(call)
        hits = islice(dict.fromkeys(re.findall(_FILE_OF_HIT, f"\n{output}")), _MAX_NAMED_FILES)
        yield from self._always_read
        yield from ((os.path.expanduser(name), "settings") for name in _GIT_SETTINGS if "config" in call)
        yield from ((path, "named") for path in named)
        yield from ((str(path), "printed") for path in paths)
        yield from ((os.path.join(folder, hit), "printed") for hit in hits for folder in folders)

    def _named_by(self, call: str) -> tuple[list[str], list[str]]:
        """The paths that it may mean, and the folders that it may work in."""
        words = _words(call)[:_MAX_NAMED_FILES]
        named = list(_existing(words, root := str(self._root)))
        folders = list(filter(os.path.isdir, named))[:_MAX_FOLDERS]
        return [*named, *(path for folder in folders for path in _existing(words, folder))], [root, *folders]

    def _is_secret(self, name: str, policy: PathPolicy) -> bool:
        return policy.is_secret(path := self._root / name) or policy.is_secret(policy.follow(path))

    def _is_read(self, path: str, reason: _Reason) -> bool:
        """Also true if there is nothing to read."""
        try:
            status, known = os.stat(path), self._versions.get((path, reason))
            if not stat.S_ISREG(status.st_mode) or not status.st_size or known == stamp_of(status):
                return True
            return status.st_size < _SMALL and known == hash(_read_start(path, _SMALL))
        except (OSError, ValueError):
            return True

    def _read_file(self, path: str, reason: _Reason, policy: PathPolicy) -> None:
        with suppress(OSError):
            status, data = os.stat(path), _read_start(path)
            is_secret = reason == "secret" or self._is_secret(path, policy)
            name = os.path.basename(path)
            is_users_config = re.fullmatch(_USER_SETTINGS, name) and not policy.is_in_project(real_path(path))
            if reason == "settings" or (is_users_config and not is_secret):
                self._learn(parsing.credentials_in_settings(data))
            elif is_secret and not re.fullmatch(_PUBLIC_FILES, name):
                self._parse_file(real_path(path), data)
            elif b"PRIVATE KEY" in data or b"Private-Lines" in data:
                self._learn(parsing.private_key_values(parsing.decode(data)))
            elif reason == "named":
                self._learn(parsing.token_values(parsing.decode(data)))
            self._versions[path, reason] = hash(data) if is_recent(status) else stamp_of(status)

    def _read_history(self, call: str, output: str, policy: PathPolicy) -> None:
        named = [
            word for word in _words(call) if ":" in word and self._is_secret(word.rpartition(":")[2], policy)
        ]
        folders = (*map(real_path, self._named_by(call)[1]), *policy.roots)
        for repository in filter(None, set(map(repository_root, folders))):
            history = self._histories.setdefault(repository, _History(repository, self._root))
            for path, data in history.new_versions(policy, named):
                self._parse_file(path, data)
        if re.search(_GIT_THAT_PRINTS_FILES, call) and not all(
            each.is_complete for each in self._histories.values()
        ):
            self._learn(parsing.random_credentials(output))

    def _parse_file(self, path: Path, data: bytes) -> None:
        text = parsing.decode(data)
        is_binary = bool(data) and not text  # As a key store is.
        if self._parse(text) or is_binary:
            self._files_with_secrets.add(path)

    def _parse(self, text: str) -> bool:
        """Learn the values in the text of a secret file. True if it has any."""
        if hash(text) not in self._parsed:
            self._learn(values := parsing.values_in_secret_file(text))
            self.variable_names |= parsing.variable_names(text)
            self._parsed[hash(text)] = bool(values)
        return self._parsed[hash(text)]


class _History:
    """The versions of secret files in a repository's branches, tags, stashes, reflogs and index."""

    def __init__(self, repository: Path, workspace: Path) -> None:
        self._repository = repository
        self._index = git_folders(repository)[0] / "index"
        self._git = partial(query_git, repository, workspace)
        self._index_time = 0
        self._tips: set[bytes] = set()  # All that these lead to has been listed.
        self._unread_commits: list[bytes] = []
        self._is_too_long = False
        self._seen: set[tuple[bytes, bytes]] = set()  # Each blob, with its path.

    @property
    def files(self) -> set[Path]:
        """The secret files that it has been found to track, now or once."""
        return {self._repository / os.fsdecode(path) for _, path in self._seen}

    @property
    def is_complete(self) -> bool:
        return not (self._unread_commits or self._is_too_long)

    def new_versions(self, policy: PathPolicy, named: Iterable[str]) -> Iterator[tuple[Path, bytes]]:
        """The files that no earlier call gave. `named` are wanted in any case, each as `REVISION:PATH`."""
        files = (*self._staged_files(), *self._committed_files())
        top = os.path.join(self._repository, "")
        names = {top + os.fsdecode(path): path for path in {path for _, path in files}}
        secret = {names[name] for name in policy.secret_among(names) if not name.endswith(".pub")}
        new = {(blob, path) for ids, path in files if path in secret for blob in ids.split()} - self._seen
        self._seen |= new
        new |= {(name, name.rpartition(b":")[2]) for name in map(os.fsencode, named)}
        return self._contents(list(new))

    def _staged_files(self) -> list[tuple[bytes, bytes]]:
        before = self._index_time
        self._index_time = self._index.stat().st_mtime_ns if self._index.exists() else 0
        if self._index_time == before:
            return []
        return re.findall(_STAGED, self._git("ls-files", "--stage", "-z"))

    def _committed_files(self) -> Iterator[tuple[bytes, bytes]]:
        options = ("--ignore-missing", "--all", "--reflog", "--parents", f"-{_MAX_COMMITS}", "--stdin")
        listed = self._git("rev-list", *options, lines=(b"^" + tip for tip in self._tips)).splitlines()
        commits = [line.partition(b" ")[0] for line in listed]
        self._tips = self._tips.union(commits).difference(*(line.split()[1:] for line in listed))
        self._unread_commits[:0] = commits
        self._is_too_long |= len(commits) == _MAX_COMMITS
        deadline = time.monotonic() + _SECONDS_FOR_COMMITS
        while self._unread_commits and time.monotonic() < deadline:
            batch, self._unread_commits = self._unread_commits[:_BATCH], self._unread_commits[_BATCH:]
            raw = ("--stdin", "--root", "-r", "-c", "--raw", "-z", "--no-renames")
            yield from re.findall(_CHANGE, self._git("diff-tree", *raw, lines=batch))

    def _contents(self, files: list[tuple[bytes, bytes]]) -> Iterator[tuple[Path, bytes]]:
        described = (
            self._git("cat-file", "--batch-check", lines=(name for name, _ in files)) if files else b""
        )
        wanted = [
            (blob[1], path)
            for line, (_, path) in zip(described.splitlines(), files, strict=False)
            if (blob := re.fullmatch(rb"([0-9a-f]+) blob (\d+)", line)) and int(blob[2]) <= _MAX_FILE_BYTES
        ]
        data, end = self._git("cat-file", "--batch", lines=(blob for blob, _ in wanted)) if wanted else b"", 0
        for _, path in wanted:
            if header := re.compile(rb"[0-9a-f]+ blob (\d+)\n").match(data, end):
                end = header.end() + int(header[1]) + 1
                yield self._repository / os.fsdecode(path), data[header.end() : end - 1]


def _may_show_history(call: str, output: str) -> bool:
    runs_git = "git" in call and re.search(_GIT_THAT_PRINTS_FILES, call)
    return bool(runs_git) or any(sign in output for sign in _ASSIGNED_CREDENTIAL)


def _checkouts(policy: PathPolicy) -> set[Path]:
    """Code in a worktree can load the main checkout's `.env`, as through an editable install."""
    return {*policy.tops, policy.main_checkout}


def _settings_files(policy: PathPolicy) -> Iterator[Path]:
    """Git's and other agents'. They are not secret files, but people keep tokens in them."""
    yield from (claude_dir() / "settings.json", codex_dir() / "config.toml")
    for folder in {policy.root, *_checkouts(policy)}:
        yield from (git_folders(folder)[1] / "config", *map(folder.joinpath, _AGENT_SETTINGS))


def _read_start(path: str | Path, size: int = _MAX_FILE_BYTES) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return file.read(size)


def _words(call: str) -> list[str]:
    quoted = (double or single for double, single in re.findall(_QUOTED, call))
    return [word for word in dict.fromkeys((*re.findall(_WORD, call), *quoted)) if "\0" not in word]


def _existing(words: list[str], folder: str) -> Iterator[str]:
    """What the words could mean to a shell in `folder`."""
    for word in words:
        name = os.path.expanduser(os.path.expandvars(word)) if word[0] == "~" or "$" in word else word
        if os.path.lexists(path := os.path.join(folder, name)):
            yield path
        elif 0 < path.count("*") < 4:
            yield from islice(glob.iglob(path), _MAX_NAMED_FILES)
