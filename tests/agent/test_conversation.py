"""What a conversation keeps, and what it forgets, across interrupts, undo, summaries and new sessions."""

import asyncio

import pytest
from support.agent import new_agent, turn
from support.chat import call, calls, delta, results, says
from support.program import needs, toh
from support.server import Reply, refusal
from support.waiting import spy_on, until

from toh_cli.agent.loop import _CallRun
from toh_cli.core.storage import locked
from toh_cli.sessions.checkpoints import store_of
from toh_cli.sessions.store import new_session, read_undo_notes
from toh_cli.tools.process import Watchdog

FAILING_TESTS = calls(call("bash", command="exit 1"))


def fix() -> None:
    pass


@pytest.mark.parametrize(
    ("attempt", "reason"),
    [
        (
            lambda n: [calls(call("task", prompt="A")), calls(call("write", path=n, content="")), says("ok")],
            None,
        ),
        (
            lambda n: [
                calls(call("task", prompt="A")),
                calls(call("bash", command=f"touch {n}")),
                says("ok"),
            ],
            None,
        ),
        (lambda n: [calls(call("fix"))], None),
        (lambda n: [calls(call("task", prompt="A")), says("I only looked.")], "STUCK"),
    ],
    ids=["subagent writes", "subagent runs a command", "function tool", "nothing changes"],
)
async def test_a_failing_call_is_no_loop_if_something_changes_in_between(server, attempt, reason):
    server.play(*(reply for n in "abcdef" for reply in (FAILING_TESTS, *attempt(n))), says("done"))
    assert (await turn(tools=[fix])).reason == reason


@pytest.mark.parametrize("order", [("slow", "quick"), ("quick", "slow")])
async def test_an_interrupt_keeps_the_report_of_a_subagent_that_had_finished(server, monkeypatch, order):
    runs = spy_on(monkeypatch, _CallRun, "execute")
    replies = {
        "go": calls(*(call("task", name, prompt=name) for name in order)),
        "quick": says("THE REPORT"),
        "slow": Reply([delta(content="Half"), 60]),
    }
    server.respond = lambda request: replies[request.json["messages"][1]["content"]]
    async with new_agent() as agent:
        running = asyncio.create_task(agent.run("go"))
        # No event tells that a call has ended while an earlier one runs.
        await until(lambda: len(server.posts) == 3 and any(run._result for run in runs))
        agent.cancel()
        assert (await running).error.reason == "ABORTED"
        outputs = {result.call_id: result.output for result in agent.session.context[2:]}
    assert outputs["quick"] == "THE REPORT"
    assert "Interrupted" in outputs["slow"]


@pytest.mark.parametrize(
    "key", ["deepseek", "deepseek-official", "deepseek-v4-pro", "chat_completions", "tool_call"]
)
async def test_a_key_that_is_also_a_word_of_the_log_does_not_damage_it(server, monkeypatch, key):
    monkeypatch.setenv("DEEPSEEK_API_KEY", key)
    server.play(calls(call("find", pattern="*"), reasoning="A thought"), says("First"), says("Second"))
    await turn("one")
    events = await turn("two", resume=True)
    assert (events.end.text, [event for event in events if event.type == "notice"]) == ("Second", [])
    assert server.posts[2].json["messages"][:4] == server.posts[1].json["messages"]


@pytest.mark.parametrize(
    ("summary", "reason"),
    [(says("Half a summ", finish="length"), "MAX_TOKENS"), (calls(call("find")), "EMPTY_RESPONSE")],
)
async def test_only_a_whole_summary_replaces_the_history(server, summary, reason):
    server.play(says("An answer " * 50), says("Another"), summary)
    async with new_agent() as agent:
        await agent.run("one")
        await agent.run("two")
        history = list(agent.session.context)
        assert (await agent.compact()).error.reason == reason
        assert agent.session.context == history
        server.play(summary, says("THE SUMMARY"))
        assert (await agent.compact()).ok
        assert "THE SUMMARY" in str(agent.session.context)


@pytest.fixture
async def undone(server):
    """An agent whose one turn has been undone."""
    server.play(calls(call("write", path="a.txt", content="a")), says("ok"))
    async with new_agent() as agent:
        await agent.run("go")
        await asyncio.to_thread(toh, "undo", "--yes")
        yield agent


@needs("git")
async def test_the_loop_runs_on_while_another_toh_has_locked_the_checkpoints(undone, workspace):
    with locked(store_of(workspace) / "notes"):
        running = asyncio.create_task(undone.run("next"))
        await until(lambda: len(undone.session.context) == 6)
        await asyncio.sleep(0.05)
        assert not running.done()
    assert (await running).ok
    assert read_undo_notes(workspace, undone.session.id) == []


@needs("git")
@pytest.mark.parametrize("refused", [refusal(413, "too large"), refusal(400, "Content Exists Risk")])
async def test_the_note_about_an_undo_outlasts_a_refused_prompt_and_is_sent_once(undone, server, refused):
    server.play(refused)
    assert not (await undone.run("refused")).ok
    server.play(says("ok"))
    await undone.run("next")
    await undone.run("last")
    assert b"refused" not in server.posts[-1].body
    assert [request.body.count(b"undid the changes") for request in server.posts[-2:]] == [1, 1]


async def test_closing_an_agent_does_not_wait_for_processes_on_the_loop(server, monkeypatch):
    close, loop = Watchdog.close, asyncio.get_running_loop()

    def close_once_the_loop_has_run(watchdog):
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(5)
        close(watchdog)

    monkeypatch.setattr(Watchdog, "close", close_once_the_loop_has_run)
    server.play(calls(call("bash", command="true")), says("ok"))
    assert (await turn()).end.ok


@pytest.mark.parametrize("first_read", [{"limit": 1}, {}], ids=["in part", "whole"])
@pytest.mark.parametrize("is_new", [True, False])
async def test_what_was_read_ends_with_its_session(server, workspace, first_read, is_new):
    (workspace / "a.txt").write_text("one\ntwo\n")
    rest, write = call("read", "c2", path="a.txt", offset=2), call("write", "c3", path="a.txt", content="new")
    server.play(calls(call("read", path="a.txt", **first_read)), says("ok"), calls(rest, write), says("ok"))
    async with new_agent() as agent:
        await agent.run("read")
        if is_new:
            agent.switch_session(new_session(workspace))
        await agent.run("write")
    assert ("have not read all" in results(server.posts[-1])[-1]) == is_new


@pytest.mark.parametrize(
    ("prompt", "attach"),
    [
        ("see @a.txt", ["a.txt"]),
        ("see @link", ["./a.txt"]),
        ("@a.txt and @link", []),
        ("see", ["a.txt", "link"]),
    ],
)
async def test_a_file_is_sent_once_however_often_it_is_named(server, workspace, prompt, attach):
    (workspace / "a.txt").write_text("THE CONTENT")
    (workspace / "link").symlink_to("a.txt")
    server.play(says("ok"))
    async with new_agent() as agent:
        await agent.run(prompt, attach=attach)
    assert server.posts[0].body.count(b"THE CONTENT") == 1
