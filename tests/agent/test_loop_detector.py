import pytest
from support.agent import turn
from support.chat import call, calls, results, says

from toh_cli.agent import hooks

COUNT = "echo x >> ../log; wc -l < ../log"


def run(command):
    return calls(call("bash", command=command))


async def test_a_repeated_successful_call_is_warned_about_then_stopped(server, workspace):
    (workspace / "a").write_text("x")
    server.play(calls(call("read", path="a")))
    assert (await turn()).reason == "STUCK"
    assert ["same result" in result for result in results(server.posts[-1])] == [False] * 2 + [True] * 5


async def test_an_edit_that_is_made_and_taken_back_for_ever_is_stopped(server, workspace):
    (workspace / "a").write_text("one")
    there, back = (call("edit", path="a", old_text=a, new_text=b) for a, b in ["ox", "xo"])
    server.play(*[calls(there), run("false"), calls(back)] * 12, says("done"))
    assert (await turn()).reason == "STUCK"


@pytest.mark.parametrize("status", [0, 1])
async def test_a_timing_is_no_progress(server, status):
    server.play(*[run(f"echo 3 tests in 0.$({COUNT} | tr -d ' ')s; exit {status}")] * 9, says("done"))
    assert (await turn()).reason == "STUCK"


@pytest.mark.parametrize("status", [0, 1])
async def test_polling_that_makes_progress_goes_on(server, status):
    server.play(*[run("echo waiting"), run(f"{COUNT}; exit {status}")] * 10, says("done"))
    assert (await turn()).reason is None
    assert b"same " not in "".join(results(server.posts[-1])).encode()


async def test_polling_with_waits_goes_on_for_longer_but_ends(server, monkeypatch):
    monkeypatch.setattr(hooks, "_MIN_WAIT_SECONDS", 0.005)
    server.play(run("sleep 0.01; echo queued"))
    assert (await turn()).reason == "STUCK"
    assert len(server.posts) == 36


async def test_the_same_call_many_times_in_one_step_counts_once(server):
    server.play(calls(*[call("find", pattern="*")] * 10), says("done"))
    assert (await turn()).reason is None


async def test_the_name_of_a_saved_output_is_no_progress(server):
    server.play(*[run("seq 3000; false")] * 6, says("done"))
    assert (await turn()).reason == "STUCK"
