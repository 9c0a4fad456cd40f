"""Of several attempts, only one that is proven reaches the workspace. Each is a process, so these are few."""

import asyncio
import itertools
import signal
import sys
import threading

import pytest
from support.agent import MODEL, assert_extends, new_agent, turn
from support.chat import call, calls, results, says
from support.program import needs
from support.server import Reply
from support.tools import make_files

from toh_cli import Hooks, ToolContext, ToolDenied
from toh_cli.agent.attempts import attempt
from toh_cli.core import events
from toh_cli.render.feed import Feed
from toh_cli.render.rows import rows_of, text_of
from toh_cli.sessions.checkpoints import undo

pytestmark = needs("bwrap")

AUTO = {"mode": "auto", "check": "sh .venv/bin/check"}
FIX = "sed -i s/0/42/ answer"


@pytest.fixture(autouse=True)
def project(workspace):
    """As an editable install does, the check names the workspace by its full path."""
    check = f"grep -qxf {workspace}/tests/expected {workspace}/answer || {{ echo WRONG; exit 1; }}\n"
    files = {"answer": "0\n\n\nend\n", "tests/expected": "42\n", ".env": "TOKEN=Dummy7Qx2Lm9Vt4Rz8Kp3Wn6\n"}
    make_files(workspace, files | {".venv/pyvenv.cfg": "", ".venv/bin/check": check})


def play(server, *firsts, then=lambda: None):
    """Each attempt gets the next reply or command, and then claims success."""
    replies = itertools.cycle(calls(call("bash", command=f)) if isinstance(f, str) else f for f in firsts)
    lock = threading.Lock()

    def respond(request):
        if results(request):
            then()
            return says("done")
        with lock:
            return next(replies)

    server.respond = respond


def in_attempts(monkeypatch, line):
    setup = f"from toh_cli.agent.attempts import copies; {line}\nworker.main("
    monkeypatch.setattr(attempt, "_PROGRAM", attempt._PROGRAM.replace("worker.main(", setup))


def copies(home):
    return list(home.glob("cache/attempts/*"))


@pytest.mark.parametrize(
    "setup", ["", "copies._MAX_COPIED_FILES = 0", "copies.enter_mount_namespace = lambda: False"]
)
async def test_the_winner_is_merged_as_one_turn(server, workspace, home, monkeypatch, setup):
    in_attempts(monkeypatch, setup)
    (workspace / ".gitignore").write_text("*.o\n")
    saves = iter([lambda: (workspace / "answer").write_text("0\n\n\nmine\n")])
    play(server, f"{FIX}; cat .env; touch .venv/junk; echo 1 > a.o", then=lambda: next(saves, dict)())
    async with new_agent(attempts=1, **AUTO) as agent:
        end = await agent.run("go")
        assert (end.ok, end.text, end.check.runs, end.files_changed) == (True, "done", 1, ["a.o", "answer"])
        assert (workspace / "answer").read_text() == "42\n\n\nmine\n"
        assert (workspace / "a.o").stat().st_mtime < (workspace / "answer").stat().st_mtime - 0.05
        assert ((workspace / ".venv/junk").exists(), copies(home)) == (False, [])
        assert "Dummy7" not in str(server.posts[-1].json)
        agent.attempts = None
        await agent.run("and?")
    assert results(server.posts[-1]) == results(server.posts[1])
    if "namespace" not in setup:
        assert_extends(server.posts[1], server.posts[2])
    undo.apply(undo.plan_undo(workspace))
    assert ((workspace / "answer").read_text(), (workspace / "a.o").exists()) == ("0\n\n\nmine\n", False)


async def test_a_file_is_not_deleted_if_what_became_of_it_is_left_out(server, workspace):
    (workspace / "notes").write_text("mine")
    play(server, f"{FIX}; mv notes big; truncate -s 11M big")
    seen = await turn(attempts=1, **AUTO)
    assert (seen.end.ok, seen.end.files_changed) == (True, ["answer"])
    assert events.Notice("The attempt's changes to big, notes were not applied.") in seen.of(events.Notice)


async def test_a_pass_that_does_not_hold_in_the_workspace_is_taken_back(server, workspace):
    play(server, "echo 1 > answer; echo true > .venv/bin/check", "echo 0 > tests/expected; echo 2 > answer")
    noisy = AUTO | {"check": f"mkdir -p out; mktemp out/XXXX > report; {AUTO['check']}"}
    seen = await turn(attempts=2, deny=["edit:tests"], attempt_model=["deepseek-flash"], **noisy)
    assert (seen.reason, seen.end.check.ok, seen.end.files_changed) == ("CHECK_FAILED", False, [])
    assert (workspace / "answer").read_text() == "0\n\n\nend\n"
    assert not any((workspace / name).exists() for name in ("out", "report"))
    assert {post.json["model"] for post in server.posts} == {"deepseek-flash", "deepseek-v4-pro"}
    assert seen.end.usage.output == 10 * len(server.posts)
    feed = Feed()
    for event in seen:
        feed.show(event)
    screen = "\n".join(text_of(row.spans) for row in rows_of(feed.take().committed, 120))
    assert all(
        text in screen for text in ("✗ attempt 2 failed", "once it was applied", "WRONG", "answer  +1")
    )


async def test_the_same_lines_are_not_overwritten_and_the_rest_is_stopped(server, workspace):
    silent = Reply([server.stopping])
    play(server, FIX, silent, then=lambda: (workspace / "answer").write_text("7\n"))

    def stop_after_a_failure(event, agent):
        if isinstance(event, events.AttemptUpdated) and event.attempt.status == "failed":
            agent.cancel()

    end = (await turn(watch=stop_after_a_failure, attempts=2, **AUTO)).end
    failed, stopped = sorted(end.attempts, key=lambda each: each.status)
    assert (end.error.reason, stopped.status, "conflict" in failed.error) == ("ABORTED", "stopped", True)
    assert (workspace / "answer").read_text() == "7\n"


@pytest.mark.parametrize("is_edit", [False, True])
async def test_a_save_that_shows_through_an_overlay_is_kept(server, workspace, monkeypatch, is_edit):
    """The command writes the file from what the attempt knew of it before the save."""
    in_attempts(monkeypatch, "copies._MAX_COPIED_FILES = 0")
    command = call("bash", command=r"printf '42\n\n\nend\n' > answer")
    change = call("edit", path="answer", old_text="0", new_text="42") if is_edit else command

    def respond(request):
        if results(request):
            return says("done")
        (workspace / "answer").write_text("0\n\n\nmine\n")
        return calls(change)

    server.respond = respond
    seen = await turn(attempts=1, **AUTO)
    assert (workspace / "answer").read_text() == f"{42 if is_edit else 0}\n\n\nmine\n"
    if not is_edit:
        assert (seen.reason, "answer (it was saved" in seen.end.attempts[0].error) == ("CHECK_FAILED", True)
        assert any("meanwhile: answer." in each.text for each in seen if isinstance(each, events.Notice))


async def test_the_programs_tools_and_hooks_work_on_the_copy(server, workspace):
    def fix(context: ToolContext) -> str:
        (context.cwd / "answer").write_text("42\n")
        return (workspace / "answer").read_text()[0]

    class NoCommands(Hooks):
        async def before_tool(self, turn, call):
            if call.name == "bash":
                raise ToolDenied("No commands.")

        async def after_reply(self, turn, reply, route):
            assert (route.reference, turn.session.context[-1]) == (MODEL, reply)

    play(server, calls(call("bash", command="touch junk"), call("fix")))
    end = (await turn(attempts=1, tools=[fix], hooks=[NoCommands()], **AUTO)).end
    assert (end.ok, end.files_changed, results(server.posts[1])) == (True, ["answer"], ["No commands.", "0"])


async def test_after_a_kill_the_next_start_takes_back_half_an_attempt(server, workspace, home):
    killed = f"""
import os, toh_cli
from toh_cli.sessions.checkpoints.revert import Reversion
put = Reversion._put
Reversion._put = lambda *arguments: (put(*arguments), os.kill(os.getpid(), 9))
toh_cli.run("go", model={MODEL!r}, attempts=1, **{AUTO})
"""
    play(server, f"{FIX}; touch other")
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", killed)
    assert await process.wait() == -signal.SIGKILL
    assert ((workspace / "answer").read_text()[:2], (workspace / "other").exists()) == ("42", False)
    async with new_agent() as agent:
        assert "taken back" in agent.take_notices()[0].text
    assert ((workspace / "answer").read_text(), copies(home)) == ("0\n\n\nend\n", [])


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"mode": "auto"}, "need a check"),
        ({"check": "true"}, "mode auto"),
        (AUTO | {"record": "r"}, "recorded"),
    ],
)
async def test_what_attempts_cannot_do_is_refused_before_any_request(server, options, told):
    assert told in (await turn(attempts=2, **options)).end.error.message
    assert not server.posts
