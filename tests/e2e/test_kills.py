"""toh is killed at seeded random moments. `scripts/test tests/e2e/test_kills.py --kills 200` tries more."""

import asyncio
import json
import random
import subprocess
import sys
import time

import pytest
from support.agent import assert_calls_are_answered
from support.chat import call, calls, says
from support.program import DEEPSEEK, start
from support.waiting import wait_for

import toh_cli
from toh_cli.config.credentials import delete_key, stored_keys
from toh_cli.config.project import saved_chat_mode
from toh_cli.config.settings import load_settings
from toh_cli.config.trust import TrustItem, is_trusted
from toh_cli.providers import catalog
from toh_cli.sessions.worktree import Worktree
from toh_cli.tools.permissions.rules import saved_rules

pytestmark = pytest.mark.timeout(900)

CATALOG = {"acme": {"name": "Acme", "models": {"m": {"id": "m", "name": "M"}}}}
VERSIONS = ["first\n" * 20_000, "second\n" * 20_000]

# Each rewrites one of toh's own files without pause, so that a kill is likely to land inside a write.
WRITERS = {
    "settings": """
from toh_cli.config.editing import editing_settings
def write(n):
    with editing_settings() as document:
        document["model"] = f"deepseek/m{n}"
""",
    "keys": """
import asyncio
from toh_cli.config.credentials import store_key
from toh_cli.core.secrets import Secret
def write(n):
    asyncio.run(store_key("row", "https://llm.example.com", Secret(f"sk-key-{n}")))
""",
    "catalog": """
import asyncio
from toh_cli.manage.refresh import refresh_catalog
from toh_cli.net.client import HttpClient
def write(n):
    asyncio.run(refresh_catalog(HttpClient(), "api.json"))
""",
    "rules": """
from pathlib import Path
from toh_cli.tools.permissions.rules import save_rule
def write(n):
    save_rule(Path.cwd(), f"bash:make target{n}")
""",
    "trust": """
from pathlib import Path
from toh_cli.config.trust import TrustItem, trust
def write(n):
    trust(Path.cwd(), [TrustItem(Path.cwd() / f"{n}.json", "content", ())])
""",
    "worktree": """
import os
from pathlib import Path
from toh_cli.sessions.worktree import Worktree
os.system("git init -q; git add .; git -c user.name=a -c user.email=a@example.com commit -qm Start")
def write(n):
    Worktree.open(Path.cwd(), "w").close()
""",
    "mode": """
from pathlib import Path
from toh_cli.config.project import save_chat_mode
def write(n):
    save_chat_mode(Path.cwd(), "auto")
""",
}
KEEP_WRITING = "write(0); print(flush=True)\nfor n in range(10**6): write(n)"


@pytest.fixture
def kills(request):
    return request.config.getoption("--kills")


def keeps_working(request):
    """Reads, rewrites and runs in a round that never ends, until it is told to stop."""
    messages = request.json["messages"]
    if messages[-1]["content"].endswith("stop"):
        return says("stopped")
    step = len(messages)
    old, new = ("first", "second") if step % 2 else ("second", "first")
    edit = call("edit", f"e{step}", path="work.txt", old_text=old, new_text=new, replace_all=True)
    return calls(edit, call("bash", f"b{step}", command="wc work.txt"), reasoning="Once more.")


async def test_a_turn_killed_anywhere_leaves_whole_files_and_a_session_that_resumes(server, workspace, kills):
    server.respond = keeps_working
    moments = random.Random(1)
    for n in range(kills):
        (workspace / "work.txt").write_text(VERSIONS[0])
        server.received.clear()
        with start(*DEEPSEEK, "--mode", "full", f"task {n}") as process:
            wait_for(lambda: server.posts)
            time.sleep(moments.uniform(0, 0.25))  # noqa: ASYNC251
            process.kill()
        assert (workspace / "work.txt").read_text() in VERSIONS
        result = await asyncio.to_thread(toh_cli.run, "stop", mode="full", continue_=True)
        assert (result.error, result.text) == (None, "stopped")
        resumed = server.posts[-1]
        assert f"task {n}".encode() in resumed.body
        assert_calls_are_answered(resumed)


@pytest.mark.parametrize("store", WRITERS)
def test_a_write_killed_anywhere_leaves_the_file_whole(store, workspace, kills):
    (workspace / "api.json").write_text(json.dumps(CATALOG))
    moments = random.Random(2)
    for _ in range(max(kills // 4, 1)):
        with subprocess.Popen(
            [sys.executable, "-c", WRITERS[store] + KEEP_WRITING],
            stdout=subprocess.PIPE,
        ) as writer:
            assert writer.stdout.readline()
            time.sleep(moments.uniform(0, 0.05))
            writer.kill()
        match store:
            case "settings":
                assert load_settings().model.startswith("deepseek/m")
            case "keys":
                assert stored_keys()["row"].secret.reveal().startswith("sk-key-")
            case "catalog":
                assert "m" in catalog.Catalog(catalog.cache_file().read_bytes()).models("acme")
            case "rules":
                assert "bash:make target0" in saved_rules(workspace)
            case "trust":
                assert is_trusted(workspace, TrustItem(workspace / "0.json", "content", ()))
            case "worktree":
                worktree = Worktree.open(workspace, "w")
                assert ((worktree.path / "api.json").exists(), worktree.close()) == (True, "")
            case "mode":
                assert saved_chat_mode(workspace) == "auto"


async def test_removing_a_key_removes_what_a_killed_write_left_of_it(home):
    dies_before_renaming = "write(0)\nimport os; os.replace = lambda *_: os._exit(9)\nwrite(1)"
    assert subprocess.run([sys.executable, "-c", WRITERS["keys"] + dies_before_renaming]).returncode == 9  # noqa: ASYNC221
    assert any(b"sk-key" in file.read_bytes() for file in home.iterdir())
    await delete_key("row")
    assert not any(b"sk-key" in file.read_bytes() for file in home.iterdir())
