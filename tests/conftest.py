"""Every test runs in a scratch home and workspace, with an environment that names no real provider."""

import errno
import gc
import json
import os
import signal
import socket
import sys
import tempfile
from contextvars import copy_context
from types import SimpleNamespace

import pytest
from support.accounts import Vendor, signed_in
from support.files_api import Files
from support.program import KEY
from support.providers import MemoryKeyring
from support.server import Server

from toh_cli.cli import one_shot
from toh_cli.cli.main import main
from toh_cli.cli.output import console, redactor
from toh_cli.net.client import HttpClient
from toh_cli.providers import catalog, oauth

LOOPBACK = {None, "127.0.0.1", "::1", "localhost", b"127.0.0.1", b"localhost"}

# A shell's background job ignores SIGINT, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


# At the default of 700, the collector scans everything that has been imported again and again.
gc.set_threshold(50_000)

# Syncing is slow, and matters only if the machine dies. `fstat` refuses a bad descriptor just the same.
os.fsync = os.fstat


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers():
    """More workers than cores, since many tests wait."""
    return (yield) + 2


def pytest_collection_finish():
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=6, help="How often the reliability tests kill toh.")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """toh's own folder."""
    for name in os.environ.keys() - {"PATH", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    for name, folder in {"HOME": tmp_path / "user", "TOH_HOME": tmp_path / "toh"}.items():
        folder.mkdir()
        monkeypatch.setenv(name, str(folder))
    monkeypatch.setenv("LANG", "C.UTF-8")
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", "keyring.backends.fail.Keyring")
    # Keeps the tests offline: whatever is not on loopback goes to a proxy that refuses it.
    monkeypatch.setenv("ALL_PROXY", "http://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(catalog, "STALE_DAYS", 10_000)  # Or tests would change as the bundled one ages.
    return tmp_path / "toh"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Fails a test that looks up or connects to anything but loopback, as one that avoids the proxy could."""
    refused = []

    def guard(function, host_in):
        def guarded(*arguments, **options):
            if (host := host_in(*arguments)) not in LOOPBACK:
                refused.append(host)
                raise OSError(errno.ENETUNREACH, "The tests run offline")
            return function(*arguments, **options)

        return guarded

    def peer(_, address):
        return address[0] if isinstance(address, tuple) else None  # A Unix socket has a path.

    monkeypatch.setattr(socket, "getaddrinfo", guard(socket.getaddrinfo, lambda host, *_: host))
    monkeypatch.setattr(socket.socket, "connect", guard(socket.socket.connect, peer))
    yield
    assert not refused


@pytest.fixture
def stale_catalog(monkeypatch):
    monkeypatch.setattr(catalog, "STALE_DAYS", 0)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """The working folder."""
    folder = (tmp_path / "project").resolve()
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def server(home, monkeypatch):
    """A scripted server, which the DeepSeek presets point at."""
    with Server() as running:
        monkeypatch.setenv("DEEPSEEK_BASE_URL", running.url)
        monkeypatch.setenv("DEEPSEEK_API_KEY", KEY)
        yield running


@pytest.fixture
def configure(home):
    """Writes config.toml."""
    return lambda toml: (home / "config.toml").write_text(toml, encoding="utf-8")


@pytest.fixture
async def client():
    async with HttpClient() as opened:
        yield opened


@pytest.fixture
def os_keyring():
    """A keyring that works, in place of the one that always fails."""
    with MemoryKeyring() as backend:
        yield backend


@pytest.fixture
def files(server):
    return Files(server)


@pytest.fixture
def vendor(server, home, monkeypatch):
    monkeypatch.setattr(oauth, "RETRY_DELAYS", (0.01, 0.02))
    monkeypatch.setattr(oauth, "SLOW_DOWN_STEP", 0.05)
    return Vendor(server).configure(home)


@pytest.fixture
async def plan(vendor, client):
    """The vendor, with the row chatgpt signed in."""
    await signed_in(client)
    return vendor


@pytest.fixture
def cli(monkeypatch, capfd):
    """Runs toh in this process, with no terminal. It must exit with `status`, and never show the key."""
    monkeypatch.setattr(one_shot, "_TERMINAL", "/dev/no-terminal")
    # A turn would clear the timer of pytest-timeout, and keep Ctrl+C from pytest.
    unset = dict.fromkeys(("setitimer", "signal"), lambda *_: None)
    monkeypatch.setattr(one_shot, "signal", SimpleNamespace(**vars(signal) | unset))

    def run(*arguments, input="", status=0):
        monkeypatch.setattr(sys, "argv", ["toh", *map(str, arguments)])
        console.cache_clear()
        redactor.__init__()  # A new process knows no key from an earlier run.
        with tempfile.TemporaryFile("w+", encoding="utf-8") as stdin:
            stdin.buffer.write(input.encode() if isinstance(input, str) else input)
            stdin.seek(0)
            monkeypatch.setattr(sys, "stdin", stdin)
            with pytest.raises(SystemExit) as ended:
                copy_context().run(main)
        out, err = capfd.readouterr()
        assert "Traceback" not in err
        assert ended.value.code == status, out + err
        assert KEY not in out + err
        return SimpleNamespace(
            out=out,
            err=err,
            json=json.loads(out) if "--json" in arguments else None,
            events=list(map(json.loads, out.split("\n")[:-1])) if "--jsonl" in arguments else None,
        )

    return run
