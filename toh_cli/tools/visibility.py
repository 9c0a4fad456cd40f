"""What the model may see outside the repository: the system, toolchains and installed libraries.

Everything else is hidden from sandboxed commands, and needs approval in the file tools.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from toh_cli.core.paths import home_folders, is_within, real_path
from toh_cli.core.project import Project
from toh_cli.core.storage import read_small_text

_SYSTEM = """
    /usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /opt /sys /var/lib /var/cache /snap /nix /gnu
    /home/linuxbrew/.linuxbrew /run/current-system /run/opengl-driver
    /Applications /Library /System/Library
"""
_IN_HOME = """
    bin go sdk perl5 node_modules anaconda3 miniconda3 miniforge3 mambaforge micromamba Android/Sdk flutter
    .asdf .bun .bundle/cache .cabal .cargo .conan2/p .conda .cpan .deno .dotnet .elan .espressif .fnm .gem
    .ghcup .goenv .gradle .gvm .hex/packages .ivy2/cache .jdks .jenv .julia .konan .linuxbrew .luarocks .m2
    .mamba .mix .nimble .nix-profile .node-gyp .nodenv .npm/_cacache .npm/_npx .nuget/packages .nvm .opam
    .pixi .platformio .pnpm-store .proto .pub-cache .pyenv .rbenv .rustup .rvm .rye .sbt/boot .sdkman .stack
    .swiftly .venv .venvs .virtualenvs .volta .yarn .terraform.d/plugin-cache .terraform.d/plugins
    .gitconfig .gitignore .gitattributes .config/git .config/go .config/mise .config/pip .config/ruff
    .config/uv .config/fontconfig .config/matplotlib .config/pypoetry/config.toml .fonts .terminfo
    .local/bin .local/include .local/lib .local/opt .local/pipx .local/state/mise .local/share/fnm
    .local/share/fonts .local/share/gem .local/share/hatch .local/share/jupyter/kernels .local/share/mamba
    .local/share/mise .local/share/pdm .local/share/pipx .local/share/pnpm .local/share/pypoetry
    .local/share/uv/python .local/share/uv/tools .local/share/virtualenvs
    Library/Android Library/Developer Library/Java Library/Python Library/pnpm Library/Caches/pypoetry
    Library/Caches/ms-playwright
"""
# Tools install programs and models in these parts of the cache, and a command could not download them again.
INSTALLED_IN_CACHE = (
    *("pypoetry/virtualenvs", "node/corepack", "node-gyp", "ms-playwright", "puppeteer", "Cypress"),
    *("huggingface/hub", "torch/hub", "deno", "coursier", "uv/archive-v0"),
)
# Tools look for these in every folder above the working folder.
_IN_PARENTS = """
    .tool-versions .python-version .node-version .nvmrc .ruby-version .editorconfig rust-toolchain.toml
    .cargo/config.toml node_modules
"""
# Variables that name where the user has been, or where settings and logins are kept.
_PERSONAL_VARIABLE = (
    r"(?i)_|(OLD)?PWD|CDPATH|INIT_CWD|(BASH_)?ENV|ZDOTDIR|MAIL|TE?MP(DIR)?|XDG_\w+_(HOME|DIR)|\w*HIST\w*"
    r"|(TOH|DIRENV|SSH|TMUX|DBUS|DOCKER|GH|AZURE|CODEX|CLAUDE)(_\w*)?|CLOUDSDK_CONFIG|AWS_CONFIG_FILE"
    r"|GNUPGHOME|KUBECONFIG|NETRC|KRB5\w+|\w*(AUTH|CREDENTIAL|PASS|SECRET|TOKEN|KEY|USERCONFIG)\w*"
)
_SHARED_FOLDERS = r"/(tmp|var|var/tmp|home|mnt|mnt/\w|media|srv|Users|Volumes|private/tmp|(proc|dev)(/.*)?)"
_RUNTIME_FOLDERS = r"/run(/user(/\d+)?)?"
_SETTINGS_FOLDERS = (".config", ".cache", ".local", ".local/share", ".local/state", "Library")
_PROFILES = """
    .profile .bashrc .bash_profile .bash_login .bash_aliases .zshrc .zshenv .zprofile .zlogin .cshrc .kshrc
    .config/fish/config.fish
"""
_COLLECTIONS = r"(?i)code|src|dev|git|repos|projects?|work(space)?|documents|desktop|downloads|\.?dotfiles"
_PROGRAM_FOLDERS = ("bin", "sbin", "shims", ".bin")
_FILES_IN_GIT_SETTINGS = r'(?im)^\s*(?:path|excludesfile|attributesfile|templatedir)\s*=\s*"?([^"\n]*[^"\s])'
_SITE_FOLDERS = "lib/python*/*-packages"
# setuptools writes a module with a table from each package's name to its path.
_MAPPED_PATH = r"""['"][\w.]+['"]: ['"](/[^'"]+)['"]"""


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def import_folders(main: Path, root: Path) -> Iterator[str]:
    """The import paths that installers have added to the Pythons on PATH, and to the project's own."""
    prefixes = [Path(folder).parent for folder in os.get_exec_path()]
    for folder in {main, Project.of(root).main_folder}:
        prefixes += (marker.parent for marker in folder.glob("*/pyvenv.cfg"))
    for site in (site for prefix in dict.fromkeys(prefixes) for site in prefix.glob(_SITE_FOLDERS)):
        for file in site.glob("*.pth"):
            yield from filter(os.path.isabs, read_small_text(file).splitlines())
        for file in site.glob("__editable__*_finder.py"):
            yield from map(os.path.dirname, re.findall(_MAPPED_PATH, read_small_text(file)))


def is_too_broad(folder: Path) -> bool:
    """Whether `folder` is a general place, such as /tmp, a home or ~/.config, and not one tool's."""
    if re.fullmatch(f"/|{_SHARED_FOLDERS}|{_RUNTIME_FOLDERS}", str(folder)):
        return True
    homes = map(real_path, home_folders())
    return any(is_within(home, folder) or folder in map(home.joinpath, _SETTINGS_FOLDERS) for home in homes)


class Visibility:
    """The places that are shown. Nothing in `workspace` adds a place, since the model can change that."""

    def __init__(self, workspace: Sequence[Path]) -> None:
        homes = [real_path(home) for home in home_folders()]
        # ~/go/src holds the user's projects, unless Go itself is installed in ~/go.
        go_projects = (home / "go/src" for home in homes if not os.path.exists(home / "go/VERSION"))
        self.hidden = [*homes, *map(real_path, go_projects)]
        self.places: set[Path] = set()  # Real paths.
        self.named: set[Path] = set()  # The places as programs name them, which can be through links.
        self.profiles: set[Path] = set()
        self._workspace = workspace
        for path in (*map(Path, _SYSTEM.split()), *self._toolchains()):
            self._add(path)
        known = set(self.places)
        for path in dict.fromkeys(self._from_variables()):
            self._add(path)
        # The folders that only an environment variable shows.
        self.pointed_at = [place for place in self.places - known if place.is_dir()]
        for path in self._interpreters():
            self._add(path)
        # A profile can be a link into a folder that is shown.
        profiles = (home / name for home in homes for name in _PROFILES.split())
        targets = (real_path(profile) for profile in profiles if os.path.islink(profile))
        self.profiles = {path for path in targets if os.path.isfile(path) and not self._is_in_workspace(path)}

    def shows(self, path: Path) -> bool:
        """The nearest place decides, since a home can be inside a system folder such as /var/lib."""
        nearest = (each for each in (path, *path.parents) if each in self.places or each in self.hidden)
        return next(nearest, None) in self.places and path not in self.profiles

    def _add(self, path: Path) -> None:
        if not (os.path.isdir(path) or os.path.isfile(path)) or self._is_in_workspace(path):
            return
        real = real_path(path)
        if not self.shows(real):
            if is_too_broad(real):
                return
            self.places.add(real)
        self.named.add(path)

    def _is_in_workspace(self, path: Path) -> bool:
        return any(is_within(path, folder) for folder in self._workspace)

    def _toolchains(self) -> Iterator[Path]:
        for home in home_folders():
            yield from (*map(home.joinpath, _IN_HOME.split()), *home.glob("R/*-library"))
            for folder in _entries(home):  # Toolchains that `_IN_HOME` lacks, but no dotfiles repository.
                is_toolchain = folder.name.startswith(".") and os.path.isdir(folder / "bin")
                if is_toolchain and not os.path.exists(folder / ".git") and "dotfiles" not in folder.name:
                    yield folder / "bin" if folder.name in (".codex", ".claude", ".docker") else folder
            for settings in (home / ".gitconfig", home / ".config/git/config"):
                with suppress(OSError):
                    for name in re.findall(_FILES_IN_GIT_SETTINGS, settings.read_text(errors="replace")):
                        yield settings.parent / os.path.expanduser(name)
        yield from map(user_cache().joinpath, INSTALLED_IN_CACHE)
        for parent in self._workspace[0].parents:
            if parent != Path("/tmp"):
                yield from map(parent.joinpath, _IN_PARENTS.split())

    def _from_variables(self) -> Iterator[Path]:
        for name, value in os.environ.items():
            if "/" in value and name != "PATH" and not re.fullmatch(_PERSONAL_VARIABLE, name):
                in_options = re.findall(r"(?:^|[\s=]|-[IL])(/[^\s:,'\"]+)", value)
                for path in map(Path, filter(os.path.isabs, {*value.split(os.pathsep), *in_options})):
                    if not is_within(real_path(path), Path("/run")):
                        yield from _with_installation(path)
        for folder in dict.fromkeys(map(Path, filter(os.path.isabs, os.get_exec_path()))):
            if self._is_in_workspace(folder):
                continue
            yield from _with_installation(folder)
            if str(folder) not in ("/usr/bin", "/usr/sbin", "/bin", "/sbin"):
                for link in _entries(folder, only_links=True):
                    if not is_within(target := real_path(link), real_path(folder)) and os.path.isfile(target):
                        yield from (*_with_installation(target), link)

    def _interpreters(self) -> Iterator[Path]:
        """The Python that a virtual environment of the workspace was made from."""
        for folder in self._workspace:
            for python in (folder / ".venv/bin/python", folder / "venv/bin/python"):
                prefix = real_path(python).parent.parent
                if python.is_symlink() and any(prefix.glob("lib/python3*/os.py")):
                    yield from (prefix, python.parent / os.readlink(python))


def _with_installation(path: Path) -> Iterator[Path]:
    """A program in `bin` needs the `lib` beside it."""
    for each in dict.fromkeys((path, real_path(path))):
        folder = each if os.path.isdir(each) else each.parent
        if folder.name in _PROGRAM_FOLDERS and os.path.exists(each):
            yield folder.parent / "lib" if _is_collection(folder.parent) else folder.parent
        yield each


def _is_collection(folder: Path) -> bool:
    """Whether a folder with a `bin` holds the user's projects or documents, and is no installation."""
    if folder.parts[1:2] in ((), ("usr",), ("nix",)):
        return False
    has_repositories = any(os.path.exists(f"{entry}/.git") for entry in _entries(folder))
    return bool(re.fullmatch(_COLLECTIONS, folder.name)) or has_repositories


def _entries(folder: Path, *, only_links: bool = False) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return [Path(entry.path) for entry in entries if not only_links or entry.is_symlink()]
    except OSError:
        return []
