import asyncio
import os
import random
import sys
import tracemalloc

import pytest
from support.tools import TOOL_KEY as KEY
from support.tools import git, is_running
from support.waiting import PATIENCE, until

from toh_cli.core.events import ToolCallProgress
from toh_cli.core.secrets import Redactor
from toh_cli.tools.output import Capture, WholeLines


def live(tools):
    return "".join(event.text for event in tools.events if isinstance(event, ToolCallProgress))


async def pid_in(file):
    await until(lambda: file.exists() and file.read_text())
    return int(file.read_text())


async def test_both_streams_and_the_exit_code_come_back(tools, workspace):
    result = await tools("bash", command="pwd; echo err >&2; exit 3")
    assert (result.output, result.status, result.exit_code) == (
        f"{workspace}\nerr\n[Exit code 3]",
        "error",
        3,
    )
    assert (await tools("bash", command="true")).output == "(no output)"
    assert (await tools("bash", command="kill -9 $$")).exit_code == 137


async def test_a_child_that_keeps_the_pipe_becomes_a_job_and_ends_with_toh(tools, workspace):
    result = await tools(
        "bash", command="(while :; do echo tick; sleep 0.02; done) & echo $! > pid; echo started"
    )
    assert (result.status, "started" in result.output, "job 1" in result.output) == ("ok", True, True)
    assert "tick\n[Job 1 is running.]" in (await tools("job", id=1, wait=1)).output
    await tools.workspace.aclose()
    pid = await pid_in(workspace / "pid")
    await until(lambda: not is_running(pid))


async def test_nothing_waits_for_a_person(tools, workspace, monkeypatch):
    monkeypatch.setenv("GIT_EDITOR", "sleep 100 #")
    git(workspace, "init", "-q")
    commit = "git -c user.name=a -c user.email=a@example.com commit --allow-empty"
    for command, exit_code in (("cat", 0), (commit, 1), ("read -r x < /dev/tty", 1)):
        assert (await tools("bash", command=command, timeout=20)).exit_code == exit_code


async def test_a_timeout_ends_the_group_gently_then_by_force_and_keeps_the_output(tools, workspace):
    command = "(trap '' TERM; exec sleep 500) & echo $! > pid; trap 'echo bye; exit' TERM; echo early; wait"
    result = await tools("bash", command=command, timeout=1.5)
    assert result.output.startswith("early\nbye\n[Timed out after 1.5 s")
    assert result.status == "error"
    pid = await pid_in(workspace / "pid")
    await until(lambda: not is_running(pid))


@pytest.mark.parametrize("background", [False, True])
async def test_cancelling_ends_the_group(tools, workspace, monkeypatch, background):
    monkeypatch.setattr("toh_cli.tools.bash._STARTUP_SECONDS", PATIENCE)
    command = "echo early; sleep 500 & echo $! > pid; sleep 500"
    running = asyncio.create_task(tools("bash", command=command, background=background))
    pid = await pid_in(workspace / "pid")
    assert running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    await until(lambda: not is_running(pid))
    assert tools.context.partial_output == ("" if background else "early")


async def test_a_child_that_writes_elsewhere_has_time_to_clean_up(tools, workspace, monkeypatch):
    monkeypatch.setattr("toh_cli.tools.jobs.Job.stop.__defaults__", (PATIENCE,))
    child = "trap 'sleep 0.1; touch cleaned; exit' TERM; echo 1 > pid; while :; do sleep 0.02; done"
    await tools("bash", command=f"({child}) &> /dev/null & wait", background=True)
    await pid_in(workspace / "pid")
    await tools("job", id=1, stop=True)
    assert (workspace / "cleaned").exists()


@pytest.mark.parametrize("has_pidfd", [True, False])
async def test_an_exit_status_that_the_program_around_toh_took_is_no_success(tools, monkeypatch, has_pidfd):
    def collect_twice(pid, options, collect=os.waitpid):
        collect(pid, options)
        return collect(pid, options)

    with monkeypatch.context() as patch:
        patch.setattr("os.waitpid", collect_twice)
        if not has_pidfd:
            patch.delattr("os.pidfd_open", raising=False)
        result = await tools("bash", command="exit 1")
    assert (result.status, result.exit_code) == ("error", 255)


async def test_a_fork_of_the_program_does_not_keep_toh_from_closing(tools):
    await tools("bash", command="true")
    inherited = os.dup(tools.workspace.watchdog._shell.stdin.fileno())
    try:
        await asyncio.wait_for(tools.workspace.aclose(), PATIENCE)
    finally:
        os.close(inherited)


async def test_a_flood_keeps_its_start_and_end_in_bounded_memory(tools):
    tracemalloc.start()
    output = (await tools("bash", command="echo first; yes | head -c 50000000; echo last")).output
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (output[:6], output[-5:]) == ("first\n", "\nlast")
    assert "50,000,011 bytes" in output
    assert output.count("\n") <= 2002
    assert peak < 8_000_000


async def test_binary_output_is_described(tools):
    assert (await tools("bash", command="head -c 9999 /dev/urandom")).output.startswith(
        "[9,999 bytes of binary"
    )
    assert (await tools("bash", command=r"printf 'first\0second\0'")).output == "first\nsecond"


async def test_escapes_and_keys_are_removed_even_when_they_arrive_in_pieces(tools):
    pieces = (r"\033[?10", rf"49h\033[2Jhello {KEY[:9]}", rf"\033[1m{KEY[9:]}\n")
    result = await tools("bash", command="".join(f"printf '{piece}'; sleep 0.1;" for piece in pieces))
    assert result.output == "hello [redacted]"
    assert "hello [redacted]\n".startswith(live(tools))


async def test_output_shows_while_the_command_runs(tools, workspace):
    running = asyncio.create_task(tools("bash", command="echo one; until [ -e go ]; do sleep 0.01; done"))
    await until(lambda: live(tools) == "one\n")
    assert not running.done()
    (workspace / "go").touch()
    assert (await running).output == "one"


def test_no_cut_leaves_part_of_a_key():
    rng, redactor = random.Random(1), Redactor()
    redactor.add(KEY)
    for _ in range(30):
        filler = rng.choice(["", "\n", "\x1b[0m" * 40])
        data = ((KEY + filler) * rng.choice([50, 3000, 12_000])).encode()
        whole, frame, lines, shown = Capture(), Capture(), WholeLines(), ""
        step = rng.randint(700, 70_000)
        for start in range(0, len(data), step):
            whole.add(data[start : start + step])
            if start < 4 * step:
                frame = Capture()
                frame.add(lines.feed(data[start : start + step]))
                shown += frame.text(2000, redactor)
        assert not set("QZ") & set(shown + whole.text(rng.randint(1000, 48_000), redactor))


async def test_tohs_keys_are_not_in_a_commands_environment_under_any_name(open_tools, workspace, monkeypatch):
    for name, value in {"MY_KEY": "short", "COPY": f"Bearer {KEY}", "OTHER": "kept"}.items():
        monkeypatch.setenv(name, value)
    await open_tools(hidden=["MY_KEY"])("bash", command="env > seen")
    names = {line.partition("=")[0] for line in (workspace / "seen").read_text().splitlines()}
    assert names & {"MY_KEY", "COPY", "OTHER"} == {"OTHER"}


async def test_a_job_can_be_started_read_and_stopped(tools, workspace):
    command = "echo $$ > pid; echo one; until [ -e go ]; do sleep 0.01; done; echo two; touch done; sleep 500"
    started = (await tools("bash", command=command, background=True)).output
    assert started.endswith("[Job 1 is running.]")
    (workspace / "go").touch()
    await until((workspace / "done").exists)
    stopped = (await tools("job", id=1, stop=True)).output
    assert stopped.endswith("[Job 1 was stopped.]")
    assert [(started + stopped).count(word) for word in ("one\n", "two\n")] == [1, 1]
    assert not is_running(await pid_in(workspace / "pid"))
    assert "There is no job 2: job 1 (echo" in (await tools("job", id=2)).output


async def test_a_job_that_fails_is_an_error(tools, monkeypatch):
    monkeypatch.setattr("toh_cli.tools.bash._STARTUP_SECONDS", PATIENCE)
    started = await tools("bash", command="printf oops; exit 4", background=True)
    ended = await tools("job", id=1, wait=20)
    assert "oops" in started.output
    assert (ended.status, ended.exit_code) == ("error", 4)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
async def test_a_child_with_a_process_group_of_its_own_is_ended_too(tools):
    result = await tools("bash", command="set -m; sleep 500 & echo $!; wait", timeout=1.5)
    await until(lambda: not is_running(int(result.output.split()[0])))


@pytest.mark.parametrize(
    ("command", "marker"), [("seq 99999", " bytes is cut"), ("head -c 900 /dev/zero", " binary output")]
)
async def test_only_the_model_is_told_how_to_get_what_was_left_out(tools, command, marker):
    result = await tools("bash", command=command)
    assert f"{marker}. " in result.output
    assert f"{marker}]" in result.shown
