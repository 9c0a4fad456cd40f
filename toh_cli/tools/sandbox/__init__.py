"""The OS sandbox, in which commands run without asking: any in `auto`, elsewhere those that only read."""

from __future__ import annotations

import errno
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from toh_cli.core.paths import find_program, real_path
from toh_cli.core.text import one_line
from toh_cli.tools.process import Launch
from toh_cli.tools.sandbox.layout import Layout, NoSandbox
from toh_cli.tools.temp_folder import TMP, TempFolder

_PROBE_TIMEOUT = 10
# Without --cap-drop, root could undo the mounts.
_ISOLATION = ("--unshare-all", "--cap-drop", "ALL")
_APPARMOR_SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")  # On since Ubuntu 24.04.
_APPARMOR_REMEDY = (
    "run `sudo apt install apparmor-profiles`, "
    "`sudo cp /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d` and "
    "`sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict`"
)


# Each one's AUDIT_ARCH, and the number of its `socket` call.
_MACHINES = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}

_IO_URING_SETUP = 425  # io_uring opens sockets without the system call.
_X32_CALLS = 0x40000000
_AF_NETLINK = 16

# Classic BPF, over `struct seccomp_data`.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCH, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM

# Seatbelt denies everything else: the network, sockets, and services that start programs or hold keys.
_PROFILE = """\
(version 1)
(deny default)
(allow process-exec process-fork)
(allow signal process-info* (target same-sandbox))
(allow file-read* sysctl-read user-preference-read ipc-posix-sem ipc-posix-shm pseudo-tty)
(allow sysctl-write (sysctl-name "kern.grade_cputype"))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo" "com.apple.bsd.dirhelper"))
(allow mach-lookup (global-name "com.apple.cfprefsd.daemon" "com.apple.cfprefsd.agent"))
(allow mach-lookup (local-name "com.apple.cfprefsd.agent"))
(allow file-write-data file-ioctl (literal "/dev/null" "/dev/zero" "/dev/ptmx") (subpath "/dev/fd"))
(allow file-write-data file-ioctl
  (require-all (regex #"^/dev/ttys[0-9]+") (extension "com.apple.sandbox.pty")))
(deny file-read-data (subpath "/Users") (subpath "/Volumes"))
"""
_LOOPBACK = """\
(allow network-bind network-inbound (local ip "localhost:*"))
(allow network-outbound (remote ip "localhost:*"))
(allow system-socket (socket-domain AF_UNIX))
"""
_TERMINAL = '(allow file-ioctl (regex #"^/dev/ttys[0-9]+"))'  # It was opened outside, so has no extension.
_RULES = {
    "write": ("allow file-read-data", "allow file-write*"),
    "read": ("allow file-read-data", "deny file-write*"),
    "hidden": ("deny file-read-data", "deny file-write*"),
    "blocked": ("deny file-read-data", "deny file-write*"),
}
_DARWIN_USER_TEMP_DIR = 65537  # A name for confstr(3).


def working_backend(root: Path) -> Bubblewrap | Seatbelt:
    """This system's sandbox, which has just run a command. Raises `NoSandbox`."""
    backend = Seatbelt() if sys.platform == "darwin" else Bubblewrap(root)
    launch = Launch(["/bin/sh", "-c", ":"], Path("/"), {})
    with launch.cleanup, closing(TempFolder()) as temp:
        try:
            layout = Layout(temp.path, is_writable=True, places={Path("/"): "read"})
        except OSError as error:
            raise NoSandbox(f"there is no temp folder to write to ({error.strerror}); set TMPDIR") from error
        backend.confine(launch, layout, background=False)
        if failure := _probe_failure(launch.arguments, launch.pass_fds):
            raise NoSandbox(f"{backend.name} does not start ({failure}); {backend.remedy}")
    return backend


def sandbox_status(root: Path) -> tuple[bool, str]:
    """Whether commands can be confined here, and the sandbox's name or else what would help."""
    try:
        return True, working_backend(real_path(root)).name
    except NoSandbox as reason:
        return False, str(reason)


def _probe_failure(arguments: Sequence[str], pass_fds: Sequence[int] = ()) -> str:
    """Why a program that should do nothing and succeed does not; empty if it does."""
    try:
        trial = subprocess.run(
            arguments,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            pass_fds=pass_fds,
            env={},
            timeout=_PROBE_TIMEOUT,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return one_line(str(error), 200)
    if not trial.returncode:
        return ""
    return one_line(trial.stderr.decode(errors="replace"), 200) or f"exit code {trial.returncode}"


def _socket_filter(architecture: int, socket_call: int) -> bytes:
    """A seccomp filter against the sockets that lead out of a network namespace, as a VM's vsock does."""
    allow, refuse = [_step(_RETURN, _ALLOW)], [_step(_RETURN, _REFUSE)]
    families = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, _AF_NETLINK)
    allow_families = (step for family in families for step in _when(_IF_EQUAL, family, allow))
    program = [
        _step(_LOAD, _ARCH),
        _step(_IF_EQUAL, architecture, skip_if_true=1),
        *refuse,
        _step(_LOAD, _NUMBER),
        *_when(_IF_AT_LEAST, _X32_CALLS, refuse),
        *_when(_IF_EQUAL, _IO_URING_SETUP, refuse),
        *_when(_IF_EQUAL, socket_call, [_step(_LOAD, _FIRST_ARGUMENT), *allow_families, *refuse]),
        *allow,
    ]
    return b"".join(program)


def _when(test: int, value: int, then: list[bytes]) -> list[bytes]:
    return [_step(test, value, skip_if_false=len(then)), *then]


def _step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", code, skip_if_true, skip_if_false, value)


class Bubblewrap:
    """The sandbox on Linux."""

    name = "bubblewrap"
    remedy = "allow unprivileged user namespaces, which a container can forbid"  # If it does not start.
    shares_network = True  # Whether a command can reach the server of a job.

    def __init__(self, root: Path) -> None:
        if not (program := find_program("bwrap", root)):
            raise NoSandbox("install bubblewrap, such as with `sudo apt install bubblewrap`")
        if (machine := os.uname().machine) not in _MACHINES:
            raise NoSandbox(f"toh has no sandbox for {machine} processors")
        self._filter = _socket_filter(*_MACHINES[machine])
        with suppress(OSError):
            if _APPARMOR_SWITCH.read_text().strip() == "1":
                self.remedy = _APPARMOR_REMEDY
        self._program = program
        self._nsenter = find_program("nsenter", root)
        self._holder: subprocess.Popen[bytes] | None = None  # Of the network that commands share.
        self._entry: list[str] = []  # The start of a command line that joins it.

    def confine(self, launch: Launch, layout: Layout, *, background: bool) -> None:
        reading, writing = os.pipe()
        launch.cleanup.callback(os.close, reading)
        with open(writing, "wb") as pipe:
            pipe.write(self._filter)
        if background and layout.is_writable:
            self._open_network()
            self.shares_network = bool(self._entry)
        # Once the holder is gone, its pid may be anyone's.
        entry = self._entry if layout.is_writable and self._holder and self._holder.poll() is None else []
        launch.arguments[:0] = [
            *entry,
            self._program,
            *_ISOLATION,
            *([] if launch.outlives_toh else ["--die-with-parent"]),
            *(["--share-net"] if entry else []),
            *_mounts(layout),
            *("--seccomp", str(reading), "--chdir", str(launch.folder), "--"),
            *(["setsid", "-c"] if launch.has_terminal else []),  # Or Ctrl-C would end the sandbox itself.
        ]
        # /tmp is read-only for a command that only reads, but `sort` and `tac` need temp files. Its /dev/shm
        # is private. A command that names $TMPDIR is looking for what earlier ones left there.
        temp = "/tmp" if layout.is_writable or "TMPDIR" in launch.arguments[-1] else "/dev/shm"
        launch.environment |= {"TMPDIR": temp, "XDG_CACHE_HOME": "/tmp/.cache"}
        launch.pass_fds.append(reading)
        launch.ends_children = True

    def close(self) -> None:
        if self._holder:
            self._holder.communicate(b"\n")  # A fork of this process can hold the pipe open.
            self._holder, self._entry = None, []

    def _open_network(self) -> None:
        """A loopback interface that leads nowhere else, so that a command can reach a background server.

        Where it cannot be had, each command has one to itself.
        """
        if self._holder or not self._nsenter:
            return
        # The shell holds the namespaces open until its input ends, which it does when toh does.
        holding = [self._program, "--unshare-user", "--unshare-net", "--dev-bind", "/", "/"]
        self._holder = subprocess.Popen(
            [*holding, "/bin/sh", "-c", "echo $$; read -r _"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={},
            start_new_session=True,
        )
        assert self._holder.stdout
        pid = self._holder.stdout.readline().decode().strip()
        entry = [self._nsenter, f"--target={pid}", "--user", "--net", "--preserve-credentials", "--"]
        nested = [self._program, *_ISOLATION, "--share-net", "--ro-bind", "/", "/", "--proc", "/proc"]
        if pid and not _probe_failure([*entry, *nested, "/bin/sh", "-c", ":"]):
            self._entry = entry


def _mounts(layout: Layout) -> list[str]:
    """The root is empty to begin with, so it has only what the layout names."""
    places = layout.outermost_first()
    own = [["--dev", "/dev"], ["--proc", "/proc"], ["--bind", str(layout.temp), str(TMP)]]
    mounts, sealed = [], [] if Path("/") in layout.places else ["/"]
    if not layout.is_writable and TMP not in layout.places:
        sealed.append(str(TMP))
    for path, access in places:
        name, around = str(path), layout.access(path.parent) if path.name else "hidden"
        if access == "write":  # Even inside another: a mount point cannot be renamed.
            mounts.append(["--bind-try", name, name])
        elif access == "read" and around != "read":
            mounts.append(["--ro-bind-try", name, name])
        elif access == "blocked":
            mounts.append(["--ro-bind", str(_unreadable(layout, is_folder=path.is_dir())), name])
        elif access == "hidden" and (around != "hidden" or path.parent == TMP):
            mounts.append(["--tmpfs", name])
            sealed.append(name)
        elif access == "hidden":
            mounts.append(["--dir", name])
    for link, target in layout.links.items():
        if layout.access(link) == "hidden" and link.parts[1] not in ("dev", "proc") and link.parent != TMP:
            mounts.append(["--symlink", target, str(link)])
    # A mount covers what is mounted below it, so the outer ones go first; on one path, the last one wins.
    mounts = sorted([*own, *mounts], key=lambda mount: mount[-1].rstrip("/").count("/"))
    mounts += [["--remount-ro", folder] for folder in sealed]
    return [argument for mount in mounts for argument in mount]


def _unreadable(layout: Layout, *, is_folder: bool) -> Path:
    """Something that nobody may open. The file is not empty, or tar would pack it without trying."""
    path = layout.temp.with_name("blocked-folder" if is_folder else "blocked-file")
    if is_folder:
        path.mkdir(0, exist_ok=True)
    elif not path.exists():
        path.write_text("The sandbox withholds this file.\n")
        path.chmod(0)
    return path


class Seatbelt:
    """The sandbox on macOS."""

    name = "Seatbelt"
    remedy = "run toh outside any other sandbox"
    shares_network = True

    def confine(self, launch: Launch, layout: Layout, *, background: bool) -> None:
        parameters: list[str] = []

        def parameter(path: Path) -> str:
            """No character of a parameter can be taken for part of the profile."""
            parameters.append(f"-DP{len(parameters)}={path}")
            return f'(param "P{len(parameters) - 1}")'

        rules = [_TERMINAL] if launch.has_terminal else []
        if layout.is_writable:
            rules += [f"(allow file-write* (subpath {parameter(path)}))" for path in _system_temp_folders()]
            # Other programs keep their sockets in those, so a command's own belong in $TMPDIR.
            temp = f"(subpath {parameter(layout.temp)})"
            rules += [_LOOPBACK, f"(allow file-write* {temp})"]
            rules.append(f"(allow network-bind network-inbound (local unix-socket {temp}))")
            rules.append(f"(allow network-outbound (remote unix-socket {temp}))")
        # Of the rules that match, the last one wins, so the deeper paths go last.
        for path, access in layout.outermost_first():
            if path != Path("/"):
                name = parameter(path)
                rules += [f"({action} (subpath {name}))" for action in _RULES[access]]
                rules.append(f"(deny file-write-unlink (literal {name}))")
        launch.arguments[:0] = ["/usr/bin/sandbox-exec", "-p", _PROFILE + "\n".join(rules), *parameters, "--"]
        launch.environment |= {"TMPDIR": str(layout.temp), "XDG_CACHE_HOME": str(layout.temp / ".cache")}

    def close(self) -> None:
        pass


def _system_temp_folders() -> list[Path]:
    """A bare `mktemp` ignores $TMPDIR, and a script that gets no folder from it can delete the wrong one."""
    folders = [Path("/private/tmp")]
    with suppress(ValueError, OSError):
        folders += map(real_path, filter(None, [os.confstr(_DARWIN_USER_TEMP_DIR)]))
    return folders
