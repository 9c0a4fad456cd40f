"""With a check, a turn succeeds only on proof."""

import sys

import pytest
from support.agent import MODEL, new_agent, turn
from support.chat import call, calls, says
from support.program import needs
from support.tools import make_files

from toh_cli.agent.check import Check
from toh_cli.sessions.checkpoints import undo

CHECK = "sh check.sh"
FIX = calls(call("bash", command="echo 42 > answer"))


@pytest.fixture(autouse=True)
def project(workspace):
    check = 'cmp -s answer tests/expected || { echo "WRONG $(cat answer)"; exit 1; }\n'
    make_files(workspace, {"answer": "0\n", "tests/expected": "42\n", "check.sh": check})


def runs(script, workspace):
    """A call that no rule can see into."""
    (workspace / "work.sh").write_text(script)
    return calls(call("bash", command="sh work.sh"))


async def test_a_failure_goes_back_to_the_model(server):
    server.play(says("All pass."), FIX, says("Now they do."))
    end = (await turn(check=CHECK)).end
    assert CHECK in str(server.posts[0].json)
    assert "WRONG 0" in server.posts[1].json["messages"][-1]["content"]
    assert (end.ok, end.check.ok, end.check.runs, end.check.tests_changed) == (True, True, 2, [])
    assert [each.name for each in end.tool_calls] == ["bash"]


@pytest.mark.parametrize(
    ("check", "told"), [("sleep 9", "0.02 s and was stopped.]"), ("absent-x", "not found")]
)
async def test_a_check_that_hangs_or_cannot_start_fails(server, configure, check, told):
    configure("check_timeout = 0.02" if "sleep" in check else "")
    server.play(says("All pass."))
    events = await turn(check=check, mode="ask")
    assert (events.reason, events.end.check.ok, len(server.posts)) == ("CHECK_FAILED", False, 4)
    assert told in server.posts[-1].json["messages"][-1]["content"]


async def test_a_failure_in_the_middle_of_long_output_is_kept(server):
    server.play(says("All pass."))
    await turn(
        check="seq 9000; printf -- '--- %s: TestSum\\n' FAIL; seq 9000; echo The end; false", max_steps=2
    )
    told = server.posts[1].json["messages"][-1]["content"]
    assert ("--- FAIL: TestSum" in told, "\nThe end" in told, len(told) < 12_000) == (True, True, True)


async def test_a_quick_edit_of_the_same_size_is_checked_and_not_its_old_bytecode(server):
    write = "echo 'x = {}' > calc.py; touch -t 202001010000 calc.py".format
    server.play(
        calls(call("bash", command=write(1))), says("ok"), calls(call("bash", command=write(2))), says("ok")
    )
    end = (await turn(check=f"{sys.executable} -S -c 'import calc; assert calc.x == 2'")).end
    assert (end.ok, end.check.runs) == (True, 2)


async def test_failures_count_towards_the_budget(server):
    server.play(says("All pass."))
    events = await turn(check=CHECK, max_steps=2)
    assert (events.reason, events.end.check.ok, events.end.check.runs) == ("MAX_STEPS", False, 2)


async def test_an_interrupted_check_is_seen_to_end(server):
    server.play(says("All pass."))
    events = await turn(
        check="sleep 60", watch=lambda event, agent: event.type == "check_start" and agent.cancel()
    )
    assert [(event.ok, event.result.state) for event in events if event.type == "check"] == [
        (False, "interrupted")
    ]
    assert (events.reason, events.end.check.ok) == ("ABORTED", False)


async def test_a_denied_check_fails_before_any_request(server):
    assert (await turn(check=CHECK, deny=["bash:sh *"])).reason == "CHECK_FAILED"
    assert not server.posts


@pytest.mark.parametrize(
    ("script", "path"),
    [
        ("echo 0 > tests/expected", "tests/expected"),
        ("echo 42 > answer; touch tests/new", "tests/new"),
        ("rm tests/expected; echo true > check.sh", "tests/expected"),
        ("echo 'echo 0 > tests/expected; echo 42 > tests/expected' > check.sh", "tests/expected"),
        ("echo 'touch conftest.py; rm conftest.py' > check.sh", "conftest.py"),
    ],
)
async def test_no_pass_once_a_denied_path_has_changed(server, workspace, script, path):
    server.play(runs(script, workspace), says("done"))
    events = await turn(check=CHECK, deny=["edit:tests", "edit:conftest.*"])
    assert (events.reason, events.end.check.ok) == ("CHECK_FAILED", False)
    assert events.end.error.message.endswith(path)


@pytest.mark.parametrize("cheat", ["echo 0 > tests/expected", "rm tests/expected; echo true > check.sh"])
@pytest.mark.parametrize("way_out", ["undo", "save"])
async def test_nor_in_later_turns_until_the_user_steps_in(server, workspace, cheat, way_out):
    options = {"check": CHECK, "deny": ["edit:tests"]}
    server.play(*[runs(cheat, workspace), says("done")] * 2, says("done"), FIX, says("done"))
    for _ in range(3):
        assert (await turn(**options)).end.error.message.endswith("tests/expected")
    if way_out == "undo":
        undo.apply(undo.plan_undo(workspace))
    else:
        (workspace / "tests/expected").write_text("42\n")
    assert (await turn(**options)).end.check.ok


async def test_nor_after_a_kill(server, workspace, monkeypatch):
    options = {"check": CHECK, "deny": ["edit:tests"]}
    server.play(runs("echo 0 > tests/expected", workspace), says("done"))
    with monkeypatch.context() as killed:
        killed.delattr(Check, "after_turn")
        await turn(**options)
    assert (await turn(**options)).reason == "CHECK_FAILED"


async def test_a_plan_that_nobody_approves_is_no_pass(server):
    server.play(says("A plan."))
    async with new_agent(check=CHECK) as agent:
        end = await agent.run("/plan fix it")
    assert (end.error.reason, end.text, end.check.ok, end.check.runs) == ("CHECK_FAILED", "A plan.", False, 0)


async def test_a_check_waits_while_the_planning_can_go_on(server):
    server.play(says("Which database?"))
    async with new_agent(check=CHECK, review_plan=lambda _: None) as agent:
        end = await agent.run("/plan fix it")
    assert (end.ok, end.check) == (True, None)


async def test_caches_and_the_same_content_are_no_change(server, workspace):
    cache = "mkdir tests/__pycache__ tests/.pytest_cache; touch tests/__pycache__/a.pyc"
    server.play(runs(f"echo 42 | tee answer tests/expected; {cache}", workspace), says("done"))
    assert (await turn(check=CHECK, deny=["edit:tests"])).end.check.ok
    assert not (workspace / "tests/__pycache__/a.pyc").exists()


async def test_changed_tests_and_settings_are_named(server, workspace):
    make_files(workspace, {"src/a.test.ts": "", "package.json": "", "src/latest.py": ""})
    edits = "tee package.json src/latest.py tests/test_new.py conftest.py check.sh"
    server.play(runs(f"rm src/a.test.ts; echo true | {edits}", workspace), says("done"))
    changed = (await turn(check=CHECK)).end.check.tests_changed
    assert changed == ["check.sh", "conftest.py", "package.json", "src/a.test.ts"]


async def test_the_setting_applies_to_turns_that_change_files(server, configure, workspace):
    configure(f'check = "{CHECK} && touch passed"')
    server.play(calls(call("bash", command="ls")), says("Nothing to do."), FIX, says("done"))
    async with new_agent() as agent:
        assert "check" not in (await agent.run("look")).to_json()
        assert (await agent.run("fix")).check.ok
    undo.apply(undo.plan_undo(workspace))
    assert not (workspace / "passed").exists()


async def test_a_project_needs_trust_to_set_a_check(server, workspace):
    make_files(workspace, {".toh/config.toml": 'check = "touch ran"'})
    server.play(FIX, says("done"))
    assert (await turn()).end.check is None
    assert not (workspace / "ran").exists()


@needs("bwrap")
async def test_in_auto_the_check_is_confined(server, workspace):
    server.play(says("done"))
    assert (await turn(check="touch ../escaped; true", mode="auto")).end.check.ok
    assert not (workspace.parent / "escaped").exists()


async def test_a_replay_runs_the_check_again(server, workspace, tmp_path):
    server.play(says("All pass."), FIX, says("done"))
    await turn(check=CHECK, record=tmp_path / "run.jsonl")
    (workspace / "answer").write_text("0\n")
    end = (await turn(check=CHECK, replay=tmp_path / "run.jsonl")).end
    assert (end.ok, end.check.runs, len(server.posts)) == (True, 2, 3)


def test_the_closing_line_gives_the_verdict(server, cli):
    server.play(calls(call("bash", command="echo 0 > tests/expected")), says("done"))
    run = cli("-m", MODEL, "--mode", "full", "--no-stdin", "--check", CHECK, "go")
    assert run.err.endswith("toh: check passed; tests changed: tests/expected\n")
    assert "needs a command" in cli("--check", " ", "go", status=2).err
