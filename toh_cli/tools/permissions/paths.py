"""Which files are ordinary, and which need more care. Every file tool and the sandbox go by this."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.git import git_folders, query_git, split_paths
from toh_cli.core.paths import (
    holds_home,
    home_folders,
    is_within,
    real_path,
    repository_root,
    up_to_repository_root,
)
from toh_cli.core.project import owning_folder
from toh_cli.core.secret_patterns import holds_no_secret
from toh_cli.tools.temp_folder import TempFolder, is_free_in_tmp, name_in_tmp

if TYPE_CHECKING:
    from toh_cli.core.file_tree import FileTree
    from toh_cli.tools.visibility import Visibility

# In lower case, with one wildcard at most. Case is ignored because macOS opens `.ENV` as `.env`.
_SECRET_NAMES = (
    *(".env", ".env.*", ".env-*", ".env_*", "*.env", ".envrc", ".envrc.*", ".dev.vars", ".dev.vars.*"),
    *("*.tfstate", "*.tfvars", "*.tfvars.json", "secrets.*", ".secrets.*", "*.secret"),
    *("*.pem", "*.key", "*.p8", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.kdbx"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "ssh_host_*_key"),
    *(".netrc", ".npmrc", ".pypirc", ".pgpass", ".git-credentials", ".vault-token", ".my.cnf", ".s3cfg"),
    *("credentials.json", ".credentials.json", "credentials.toml", "client_secret*.json", ".htpasswd"),
    *("service-account*.json", "service_account*.json", "serviceaccount*.json", "*-service-account.json"),
    *("kubeconfig", "*.kubeconfig", "kubeconfig*.yaml", "kubeconfig*.yml"),
    *("credentials.yml", "credentials.yaml", "key.properties", "keystore.properties", "local.settings.json"),
    *(".sentryclirc", ".vault_pass", ".vault_pass.txt", ".django", ".postgres"),
    *("auth.json", "token.json", "*password.txt", "*token.txt", "*secret.txt", "*key.txt"),
)
SECRET_FOLDERS = frozenset((".ssh", ".gnupg", ".aws", ".azure", ".kube", ".password-store", ".secrets"))
# What is in these decides what git, toh and other agents run later, outside any sandbox.
AGENT_NAMES = (".toh", ".claude", ".codex", ".agents", ".mcp.json")
PROTECTED_NAMES = (".git", *AGENT_NAMES)

_SECRETS_AT_HOME = (
    *(".config/gh", ".config/gcloud", ".docker/config.json", ".codex/auth.json", ".pi/agent/auth.json"),
    *(".claude/.credentials.json", ".cargo/credentials.toml", ".cache/huggingface/token"),
    *(".config/git/credentials", ".gem/credentials", ".terraform.d/credentials.tfrc.json", ".claude.json"),
    *(".m2/settings.xml", ".gradle/gradle.properties", ".gemini/oauth_creds.json", ".config/github-copilot"),
    *(".bash_history", ".zsh_history", ".cc-switch", ".cargo/credentials", ".m2/settings-security.xml"),
    *(".local/share/keyrings", ".local/share/opencode/auth.json", "Library/Keychains"),
    ".local/share/gem/credentials",
)
_SYSTEM_SECRETS = (
    *("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/ssl/private"),
    *("/etc/ssh/ssh_host_rsa_key", "/etc/ssh/ssh_host_ecdsa_key", "/etc/ssh/ssh_host_ed25519_key"),
)

_EXACT_NAMES = frozenset((*_SECRET_NAMES, *SECRET_FOLDERS))
_ENDINGS = tuple(name[1:] for name in _SECRET_NAMES if name.startswith("*"))
_ENDING_BY_START = [name.split("*") for name in _SECRET_NAMES if "*" in name[1:]]
_STARTS = tuple(start for start, _ in _ENDING_BY_START)
# Templates, public keys, and the root certificates that libraries and conda's environments bring along.
_PUBLIC = (
    r"[._-](example|sample|template|dist|tpl|tmpl)$|^secrets\.(example|sample|template|dist)\.|\.pub$"
    r"|^(example|sample|template)\.(env|tfvars)$|^(cacerts?|ca-bundle|roots)\.pem$"
)
_BACKUP_WORDS = ("bak", "backup", "old", "orig", "save", "copy", "prev", "swo", "swp")
_BACKUP_ENDINGS = (*_BACKUP_WORDS, *"~_-0123456789")
_BACKUP = rf"(~|[._ -]({'|'.join(_BACKUP_WORDS)}|\d[\d_-]*))$"
# Names that ordinary files have too: modules, translations and the texts of emails.
AMBIGUOUS_NAME = (
    r"(?i)secrets\.(.*\.)?(py[ic]?|[cm]?[jt]sx?|go|rs|rb|java|kt|scala|swift|c|cc|cpp|h|hpp|cs|php|exs?|dart"
    r"|lua|vue|svelte|css|html|mdx?|rst|tf|nix|proto|sql|map|class|o)"
    r"|(auth|token)\.json|.*(password|token|secret|key)\.txt"
)
# Secret by name, but most hold no secret, and their content shows which.
_OFTEN_HARMLESS = r"(\.pem|/\.npmrc|/templates/(.+/)?[^/]+\.ya?ml)$"
_MAX_HARMLESS_BYTES = 2**19
# Diff drivers, filters and signature checkers, which no setting turns off as a class.
_PROGRAM_SETTING = rb"(?i)\b(external|command|textconv|clean|process|program)\s*=|\[include"
MAX_SEARCHED_PATHS = 20_000  # More would hold up the call, so the cautious answer is given.
_MAX_LINKS = 40  # As many as Linux follows.
_VISIBILITY_SECONDS = 10  # After which a newly installed toolchain is found.

OUTSIDE = "outside the workspace"
SECRET = "a secret file"
PROTECTED = "part of git's or an agent's settings"


def is_secret_name(name: str) -> bool:
    """Also true of a backup's name. It runs on every name of a large tree, so it starts with set lookups."""
    name = name.lower()
    if name in _EXACT_NAMES or name.endswith(_ENDINGS) or _has_secret_start(name):
        return not re.search(_PUBLIC, name)
    backup = re.search(_BACKUP, name) if name.endswith(_BACKUP_ENDINGS) else None
    return backup is not None and is_secret_name(name[: backup.start()])


def may_have_secret_name(names: Iterable[str]) -> bool:
    """If not, `is_secret_name` is false of each. A backup's name has the same start, and holds the ending."""
    text = f"/{'/'.join(names)}".lower()
    return any(pattern.search(text) for pattern in _hints_of_secret_names())


@cache
def _hints_of_secret_names() -> list[re.Pattern[str]]:
    """One for each first character, since a pattern with a fixed start is found many times faster."""
    hints = sorted({*_ENDINGS, *(f"/{name.partition('*')[0]}" for name in _EXACT_NAMES if name[0] != "*")})
    return [re.compile("|".join(map(re.escape, group))) for _, group in groupby(hints, lambda hint: hint[0])]


def _has_secret_start(name: str) -> bool:
    return name.startswith(_STARTS) and any(
        name.startswith(start) and name.endswith(ending) for start, ending in _ENDING_BY_START
    )


def links_to(path: Path) -> Iterator[Path]:
    """The links that are followed on the way to `path`, each in its real folder."""
    reached, names = Path("/"), list(reversed(path.parts[1:]))
    for _ in range(_MAX_LINKS):
        while names and not os.path.islink(reached := Path(os.path.normpath(reached / names.pop()))):
            pass
        if not os.path.islink(reached):
            return
        yield reached
        names += reversed(Path(os.readlink(reached)).parts)
        reached = reached.parent


@lru_cache(maxsize=16)
def _outermost(*folders: Path) -> list[Path]:
    return [folder for folder in dict.fromkeys(folders) if set(folders).isdisjoint(folder.parents)]


def _is_in_secret_folder(path: str) -> bool:
    return (path[:1] == "." or "/." in path) and not SECRET_FOLDERS.isdisjoint(path.lower().split("/"))


@lru_cache(maxsize=16)
def _tracked_namesakes(name: str, repository: Path, root: Path, index_stamp: int) -> set[Path]:
    """One question to git for them all, since a project can have an `auth.json` in each of its languages."""
    tracked = query_git(repository, root, "ls-files", "-z", "--", f"*{name}")
    return set(map(repository.joinpath, split_paths(tracked)))


def _ignore_stamps(folder: Path) -> list[int]:
    """Of the files that decide what git ignores in `folder`. It ignores nothing that is in its index."""
    own, shared = git_folders(folder)
    lists = (each / ".gitignore" for each in up_to_repository_root(folder))
    stamps = []
    for file in (*lists, shared / "info/exclude", own / "index"):
        with suppress(OSError):
            stamps.append(paths.stamp_of(os.stat(file)))
    return stamps


def runs_only_git(folder: Path, root: Path) -> bool:
    """Whether no settings of a repository could make even `git status` in `folder` run another program."""
    if repository_root(folder) != repository_root(root):
        return False
    # A clone can hold a bare repository with its own settings, and only git 2.38 can be told to skip it.
    inside = up_to_repository_root(folder) if repository_root(folder) else [folder, *folder.parents]
    if any(os.path.isfile(each / "HEAD") and each not in git_folders(root) for each in inside):
        return False
    names = ("config", "config.worktree", "modules/*/config", "modules/*/*/config")
    files = (file for each in git_folders(folder) for name in names for file in each.glob(name))
    return not any(re.search(_PROGRAM_SETTING, file.read_bytes()) for file in files if os.path.isfile(file))


class PathPolicy:
    """Judges real paths. A concern is why the mode alone does not settle an access; empty if none."""

    def __init__(self, root: Path) -> None:
        self.root = real_path(root)
        self.roots = [self.root]  # The working folder, then the added ones.
        self.temp = TempFolder()
        self.readable: tuple[Path, ...] = ()  # Outside the project: the user's skills, and saved output.
        # Where masking has found values: in these files, and by repository in those that git has had.
        self.files_with_secrets: frozenset[Path] = frozenset()
        self.committed_secrets: dict[Path, frozenset[Path]] = {}
        self.protected_files: Sequence[Path] = ()  # Hooks' scripts, and where links to settings lead.
        self.followed_links: dict[str, set[str]] = {}  # By their targets. A deny rule may match only a link.
        self._secret_links: dict[Path, set[Path]] = {}  # By the file that they lead to.
        self._ignored_by_name: set[Path] = set()  # For good, since the model can edit `.gitignore`.
        self._checked_names: dict[Path, list[int]] = {}  # With the stamps that git's answer depends on.
        self._visibility: tuple[float, Visibility] | None = None
        for name in (".env", ".env.local"):
            self.follow(self.root / name)

    def add_root(self, given: str | Path) -> Path:
        """Make a folder part of the workspace. A relative path starts from the working folder."""
        folder = paths.working_folder(self.root / os.path.expanduser(given))
        if holds_home(folder) or self.is_secret(folder):
            reason = "it holds your home folder" if holds_home(folder) else "it holds secrets"
            raise TohError("USAGE", f"{folder} cannot be added: {reason}.", "Add a project's folder.")
        if not self.is_in_workspace(folder):
            self.roots.append(folder)
            self._visibility = None
        return folder

    @cached_property
    def repository(self) -> Path:
        """The top of the repository, or else the working folder. A home kept in git does not count."""
        top = paths.repository_root(self.root)
        return top if top and not holds_home(top) else self.root

    @cached_property
    def main_checkout(self) -> Path:
        """The user's own, if the repository is a worktree that toh made. Else the repository."""
        return owning_folder(self.repository)

    @property
    def tops(self) -> list[Path]:
        """The repository and the added folders, none inside another."""
        return _outermost(self.repository, *self.roots)

    @property
    def visibility(self) -> Visibility:
        return self.fresh_visibility(_VISIBILITY_SECONDS)

    def fresh_visibility(self, max_age: float = _VISIBILITY_SECONDS / 2) -> Visibility:
        """By default one that will last for a while."""
        from toh_cli.tools.visibility import Visibility

        if not (known := self._visibility) or time.monotonic() > known[0] + max_age:
            known = self._visibility = (time.monotonic(), Visibility([*self.tops, *self.roots]))
        return known[1]

    @cached_property
    def private(self) -> tuple[Path, ...]:
        """The secret files and folders that are known by their place, not their name."""
        at_home = (home / name for home in home_folders() or [Path.home()] for name in _SECRETS_AT_HOME)
        return tuple(
            dict.fromkeys(map(real_path, (*self.own_folders, *at_home, *map(Path, _SYSTEM_SECRETS))))
        )

    @cached_property
    def own_folders(self) -> set[Path]:
        return set(map(real_path, (paths.config_dir(), paths.data_dir(), paths.cache_dir())))

    @cached_property
    def _index(self) -> Path:
        return git_folders(self.repository)[0] / "index"

    @cached_property
    def _private_prefixes(self) -> tuple[str, ...]:
        return tuple(os.path.join(place, "") for place in self.private)

    def follow(self, path: Path) -> Path:
        """The real path. If a link with a secret name leads to it, it is secret from now on."""
        real = real_path(path)
        if real != path and os.path.islink(path):
            self.followed_links.setdefault(str(real), set()).add(str(real_path(path.parent) / path.name))
        if real != path and os.path.isfile(real) and not re.search(_PUBLIC, real.name.lower()):
            for link in links_to(path):
                is_to_file = real_path(link) == real
                if self._has_secret_name(link) if is_to_file else link.name.lower() in SECRET_FOLDERS:
                    self._secret_links.setdefault(real, set()).add(link if is_to_file else path)
        return real

    def known_links(self, path: str | Path) -> list[str]:
        """Those that have been followed to `path`, and still lead there."""
        links = tuple(self.followed_links.get(str(path), ()))
        return [link for link in links if os.path.realpath(link) == str(path)]

    def secret_links(self, path: Path) -> list[Path]:
        """The links with a secret name that are known to lead to `path`."""
        return [link for link in tuple(self._secret_links.get(path, ())) if real_path(link) == path]

    def names_of(self, path: Path) -> list[Path]:
        """What a rule may call a file. A link counts only if it is all that makes the file a concern."""
        is_plain = self.secret_links(path) and self.is_in_project(path) and not self._is_secret_itself(path)
        return [path, *self.secret_links(path)] if is_plain else [path]

    def is_secret(self, path: Path) -> bool:
        return self._is_secret_itself(path) or bool(self.secret_links(path))

    def is_harmless(self, path: Path) -> bool:
        """Whether a secret file of the project plainly holds no secret now. It is masked all the same."""
        if not re.search(_OFTEN_HARMLESS, str(path)) or path in self.files_with_secrets:
            return False
        if not self.is_in_project(path) or self.is_secret(path.parent) or self.secret_links(path):
            return False
        with suppress(OSError, ValueError):
            if path.is_file() and path.stat().st_size < _MAX_HARMLESS_BYTES:
                return holds_no_secret(path.name, path.read_text("utf-8"))
        return False

    def secret_among(self, paths: Iterable[str]) -> Iterator[str]:
        """For many paths. Ruling most out as text is several times as fast as `is_secret`."""
        known = (*self._private_prefixes, *(f"{path}/" for path in tuple(self._secret_links)))
        likely = (path for path in paths if _is_guarded(path) or f"{path}/".startswith(known))
        return (path for path in likely if self.is_secret(Path(path)))

    def is_in_workspace(self, path: Path) -> bool:
        return any(is_within(path, root) for root in self.roots)

    def is_in_project(self, path: Path) -> bool:
        return self.is_in_workspace(path) or is_within(path, self.repository)

    def is_scratch(self, path: Path) -> bool:
        """Whether it is in the temp folder, or would start an entry of /tmp that no project's tools load."""
        if self.is_in_project(path) or self.is_secret(path):
            return False
        return self.temp.holds(path) or (is_free_in_tmp(path) and not any(map(name_in_tmp, self.tops)))

    def is_protected(self, path: Path) -> bool:
        root = next((root for root in self.roots if is_within(path, root)), Path("/"))
        if any(name.lower() in PROTECTED_NAMES for name in path.parts[len(root.parts) :]):
            return True
        private = (place for place in self.private if not is_within(root, place))
        return any(is_within(path, place) for place in (*self.protected_places(), *private))

    def protected_places(self) -> list[Path]:
        """Where `.git` and the agents' files really are: each can be a link, and `.git` a pointer."""
        names = (root / name for root in self.roots for name in PROTECTED_NAMES)
        own = (real_path(name) if os.path.islink(name) else name for name in names)
        return [*own, *self.protected_files, *(folder for root in self.roots for folder in git_folders(root))]

    def read_concern(self, path: Path) -> str:
        if (self.is_secret(self.follow(path)) or self._has_secret_name(path)) and not self.is_harmless(path):
            return SECRET
        if self.is_in_project(path) or self.temp.holds(path):
            return ""
        is_shown = any(is_within(path, place) for place in self.readable) or self.visibility.shows(path)
        return "" if is_shown else OUTSIDE

    def edit_concern(self, path: Path) -> str:
        if self.temp.holds(path) and not self.is_in_workspace(path):
            return ""
        if self.is_secret(path) and not self.is_harmless(path):
            return SECRET
        if self.is_protected(path):
            return PROTECTED
        return "" if self.is_in_workspace(path) else OUTSIDE

    def _is_secret_itself(self, path: Path) -> bool:
        if self._has_secret_name(path) or _is_in_secret_folder(str(path)):
            return True
        places = self.private if f"{path}/".startswith(self._private_prefixes) else ()  # Seldom.
        return any(is_within(path, place) and not self._opened(path, place) for place in places)

    def _has_secret_name(self, path: Path) -> bool:
        """An ambiguous name counts only if git ignores the file, by a rule with a word such as `secret`."""
        if not re.fullmatch(AMBIGUOUS_NAME, path.name):
            return is_secret_name(path.name)
        if path in self._ignored_by_name or not self.is_in_project(path):
            return path in self._ignored_by_name
        with suppress(OSError):
            stamp = paths.stamp_of(os.stat(self._index))
            if path in _tracked_namesakes(path.name, self.repository, self.root, stamp):
                return False
        if (stamps := _ignore_stamps(path.parent)) != self._checked_names.get(path):
            rule = query_git(path.parent, self.root, "check-ignore", "--verbose", "--", f"./{path.name}")
            if re.search(rb"(?i):\d+:(?!!)[^\t]*(secret|password|(auth|token|key)s?(?![a-z]))[^\t]*\t", rule):
                self._ignored_by_name.add(path)
            self._checked_names[path] = stamps
        return path in self._ignored_by_name

    def _opened(self, path: Path, private: Path) -> bool:
        """Whether `path` is in a part of a private folder that is meant to be read, as skills are."""
        parts = (place for place in (self.repository, *self.readable) if private in place.parents)
        return any(is_within(path, part) for part in parts)


class GuardedFiles:
    """A folder's secret files, and its `.git` and `.toh` entries, kept current without walking it again.

    Its methods block, the first time for as long as the tree's walk takes.
    """

    def __init__(self, tree: FileTree) -> None:
        self.tree = tree
        self._lock = threading.Lock()
        self._mark: int | None = None
        self._found: set[str] = set()

    def secret_files(self, policy: PathPolicy) -> list[Path]:
        """Real paths. That of a link with a secret name can be anywhere."""
        files = (path for path in self._paths() if path.name not in PROTECTED_NAMES and os.path.isfile(path))
        return [real for path in files if policy.is_secret(real := policy.follow(path))]

    def has_secret_links(self) -> bool:
        return any(path.name not in PROTECTED_NAMES and path.is_symlink() for path in self._paths())

    def protected(self) -> list[Path]:
        return [path for path in self._paths() if path.name in PROTECTED_NAMES and not path.is_symlink()]

    def _paths(self) -> list[Path]:
        with self._lock:
            if self._mark is None:
                self._mark, changed = self.tree.mark(), set(self._candidates())
            else:
                changes = self.tree.changes_since(self._mark)
                self._mark, changed = changes.mark, changes.paths
            # A path stays while it exists, even if the tree has since stopped listing its folder.
            found = self._found.union(filter(_is_guarded, changed))
            self._found = {path for path in found if os.path.lexists(f"{self.tree.root}/{path}")}
            return [self.tree.root / path for path in sorted(self._found)]

    def _candidates(self) -> Iterator[str]:
        """Most folders can be ruled out at a glance, which is much faster than judging each name."""
        for folder, names in self.tree.folders().items():
            is_protected = not names.keys().isdisjoint(PROTECTED_NAMES)
            if is_protected or _is_in_secret_folder(folder) or may_have_secret_name(names):
                yield from (f"{folder}/{name}" if folder else name for name in names)


def _is_guarded(path: str) -> bool:
    name = path.rpartition("/")[2]
    return name in PROTECTED_NAMES or is_secret_name(name) or _is_in_secret_folder(path)
