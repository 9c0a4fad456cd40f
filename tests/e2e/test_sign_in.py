"""The whole program, with a script for its browser."""

import shlex
import signal
import subprocess
import sys
import threading

import pytest
from support.accounts import expire
from support.program import COMMAND, KEY, start, toh, toh_json
from support.providers import files_holding
from support.server import Reply
from support.waiting import wait_for

from toh_cli.config.credentials import stored_keys

BROWSER = """
import os, sys, urllib.request
print("noise")
assert not {"DEEPSEEK_API_KEY", "COPY_OF_THE_KEY"} & os.environ.keys()
urllib.request.urlopen(sys.argv[1])
"""


def shown_url(process):
    return next(line for line in map(bytes.decode, process.stderr) if line.startswith("http")).strip()


@pytest.mark.parametrize(
    ("provider", "account"),
    [("chatgpt", "me@example.com"), ("github-copilot", "octo"), ("openrouter", "user_42")],
)
def test_each_flow_signs_in_runs_a_turn_renews_and_signs_out(
    cli, vendor, home, monkeypatch, provider, account
):
    monkeypatch.setenv("BROWSER", f"no-such-browser:{shlex.join([sys.executable, '-c', BROWSER])} %s")
    monkeypatch.setenv("COPY_OF_THE_KEY", KEY)
    login = toh("login", provider, "--account")
    assert (login.stdout, f"\n{vendor.url}/" in login.stderr) == ("", True)
    assert account in cli("providers", "list").out
    if renews := provider != "openrouter":  # It issues a key.
        expire(provider)
    result = toh_json("hi", "--record", str(home / "run.jsonl"))
    assert (result["provider"], result["text"], len(vendor.refreshes)) == (provider, "hello", renews)
    assert "-token-000" not in login.stderr + cli("logout", provider).err
    assert not files_holding(home, "-token-000")


def test_a_remote_machine_takes_the_pasted_address(vendor):
    with start("login", "chatgpt", stdin=subprocess.PIPE) as login:
        login.stdin.write(f"oops\n{vendor.return_address(shown_url(login))}\n".encode())
        login.stdin.flush()
        assert login.wait() == 0
        assert b"That is not the address" in login.stderr.read()
    assert stored_keys()["chatgpt"].label == "me@example.com"


def test_an_interrupt_after_the_sign_in_says_that_it_stands(vendor, server):
    usual = server.respond
    server.respond = lambda request: Reply([30.0]) if request.path.endswith("/models") else usual(request)
    with start("login", "chatgpt", stdin=subprocess.PIPE) as login:
        login.stdin.write(f"{vendor.return_address(shown_url(login))}\n".encode())
        login.stdin.flush()
        wait_for(lambda: vendor.sent_to("/models"))
        login.send_signal(signal.SIGINT)
        assert (login.wait(), b"chatgpt is signed in" in login.stderr.read()) == (130, True)


def test_an_interrupted_sign_in_changes_nothing(vendor):
    with start("login", "chatgpt", "--account", stdin=subprocess.PIPE) as login:
        shown_url(login)
        login.send_signal(signal.SIGINT)
        assert login.wait() == 130
        assert b"Traceback" not in login.stderr.read()
    assert not stored_keys()


def test_eight_processes_with_one_expired_token_cause_one_refresh(plan):
    expire()
    plan.delay = 1.5
    runs = [start("--no-session", "hi") for _ in range(8)]
    assert [(run.communicate()[0], run.returncode) for run in runs] == [(b"hello\n", 0)] * 8
    assert len(plan.refreshes) == 1


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_a_refresh_does_not_lose_the_new_token(plan, stop):
    expire()
    plan.delay = signalled = threading.Event()
    with start("hi") as run:
        wait_for(lambda: plan.refreshes)
        run.send_signal(stop)
        with pytest.raises(subprocess.TimeoutExpired):
            run.wait(0.3)  # It stays for the answer.
        signalled.set()
        assert run.wait() != 0
    assert stored_keys()["chatgpt"].grant.refresh.secret.reveal() == "refresh-token-0002"


@pytest.mark.parametrize(
    ("model", "needed"),
    [("deepseek/deepseek-flash", set()), ("chatgpt/gpt-6.1-sol", {"accounts", "oauth"})],
)
def test_a_turn_imports_no_more_of_sign_in_than_it_uses(plan, model, needed):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "-m", model, "hi"],
        capture_output=True,
        stdin=subprocess.DEVNULL,
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.decode().splitlines()}
    assert "toh_cli.providers.auth" in imported
    assert {name.rpartition(".")[2] for name in imported} & {"accounts", "oauth", "jwt"} == needed
    assert not {"jwt", "cryptography", "toh_cli.manage.login"} & imported
