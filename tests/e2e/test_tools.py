"""The tools inside the real program."""

import signal
import sys
from pathlib import Path

import pytest
from support.chat import call, calls, results, says
from support.program import DEEPSEEK, KEY, needs, start, toh, toh_json
from support.tools import is_running
from support.waiting import wait_for

from toh_cli.tools.sandbox import sandbox_status


def test_a_key_reaches_neither_a_command_nor_the_conversation(server, workspace, home):
    (workspace / "notes").write_text(f"key {KEY}\n")
    server.play(
        calls(call("bash", command="env | tee seen; cat notes"), call("read", path="notes")), says("ok")
    )
    toh_json(*DEEPSEEK, "--mode", "full", "debug")
    assert all("key [redacted]" in result for result in results(server.posts[-1]))
    written = [workspace / "seen", *(home / "sessions").rglob("*.*")]
    assert not any(KEY.encode() in file.read_bytes() for file in written)


@pytest.mark.parametrize("stop", [None, signal.SIGKILL])
@needs("ps")
def test_a_background_command_ends_with_toh(server, workspace, stop):
    serve = call("bash", command="sleep 500 & echo $! > pid; wait", background=True)
    waiting = call("bash", command="touch waiting; until [ -e go ]; do sleep 0.01; done")
    server.play(calls(serve, waiting), says("ok"))
    with start(*DEEPSEEK, "--mode", "full", "serve") as process:
        wait_for(lambda: Path("waiting").exists() and Path("pid").exists() and Path("pid").read_text())
        pid = int(Path("pid").read_text())
        assert is_running(pid)
        if stop:
            process.send_signal(stop)
        else:
            Path("go").touch()
        process.communicate(timeout=20)
    wait_for(lambda: not is_running(pid))


@pytest.mark.skipif(not sandbox_status(Path(__file__).parent)[0], reason="no sandbox")
@needs("nsenter")
def test_a_subagent_has_its_parents_folders_temp_files_and_servers(server, workspace):
    for name in ("app", "lib"):
        (workspace / name).mkdir()
    serve = "import socket; socket.create_server(('127.0.0.1', 8123)).accept()[0].send(b'served')"
    fetch = "until cat < /dev/tcp/127.0.0.1/8123; do sleep 0.05; done 2> /dev/null > ../lib/out"
    server.play(
        calls(call("bash", command=f'echo kept > /tmp/note; python3 -Sc "{serve}"', background=True)),
        calls(call("task", prompt="fetch it")),
        calls(call("bash", command=f"{fetch}; cp $TMPDIR/note .", timeout=15)),
        *[says("ok")] * 2,
    )
    toh_json(*DEEPSEEK, "-C", "app", "--add-dir", "../lib", "--mode", "auto", "go")
    assert [(workspace / name).read_text() for name in ("lib/out", "app/note")] == ["served", "kept\n"]


@pytest.mark.skipif(sys.platform == "darwin", reason="Its file names are always UTF-8")
def test_files_are_read_and_changed_in_a_folder_whose_name_is_not_utf8(server, workspace):
    (folder := workspace / "caf\udce9").mkdir()
    (folder / "a").write_text("old")
    server.play(calls(call("read", path="a")), calls(call("write", path="a", content="new")), says("ok"))
    assert toh_json(*DEEPSEEK, "-C", str(folder), "--mode", "full", "go")["files_changed"]
    assert (folder / "a").read_text() == "new"


def test_an_argument_that_is_not_utf8_is_called_that():
    assert "not UTF-8" in toh("mcp", "add", "s", "caf\udce9", status=2).stderr


def test_a_name_with_a_line_break_stays_on_its_line(server):
    server.play(calls(call("write", path="a\n    2 delete b", content="x")), says("ok"))
    toh(*DEEPSEEK, "--mode", "full", "go")
    assert "+++ b/a\\n    2 delete b\n" in toh("diff").stdout
    assert "1 delete    a\\n    2 delete b\n" in toh("undo", "--yes").stderr
