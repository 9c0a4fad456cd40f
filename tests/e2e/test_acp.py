import asyncio
import json
import os
import subprocess
import sys

import pytest
from acp import schema
from support.agent import MODEL
from support.chat import call, calls, results, says
from support.editor import editor_with_program
from support.program import needs, start, toh
from support.waiting import until


@needs("git")
async def test_the_official_client_drives_an_approval_a_cancellation_and_a_hang_up(server, workspace):
    (workspace / "calc.py").write_text("a - b\n")
    wait = calls(call("bash", command="echo $$ > pid; echo waiting; exec sleep 60"))
    server.play(
        calls(call("edit", path="calc.py", old_text="-", new_text="+"), reasoning="A wrong sign."),
        says("Fixed."),
        wait,
    )
    async with editor_with_program("--model", MODEL) as (editor, process):
        editor.answers = ["allow_once"] * 3
        assert await editor.say("fix it") == "end_turn"
        assert (workspace / "calc.py").read_text() == "a + b\n"
        assert (editor.text("agent_thought_chunk"), editor.text()) == ("A wrong sign.", "Fixed.")

        async def start_waiting():
            editor.updates.clear()
            turn = asyncio.create_task(editor.say("wait"))
            await until(lambda: "waiting" in str(editor.of("tool_call_update")))
            return turn, int((workspace / "pid").read_text())

        turn, command = await start_waiting()
        await editor.cancel()
        assert await turn == "cancelled"
        assert list(editor.statuses().values()) == ["failed"]
        with pytest.raises(ProcessLookupError):
            os.kill(command, 0)

        turn, command = await start_waiting()
        process.stdin.close()
        with pytest.raises(ConnectionError):
            await turn
        assert (await process.wait(), await process.stderr.read()) == (0, b"")
        with pytest.raises(ProcessLookupError):
            os.kill(command, 0)


def test_stdout_holds_only_the_protocol_whatever_arrives(workspace, configure):
    configure("model = [")
    requests = [
        "not json",
        json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": 99}}),
        json.dumps({"jsonrpc": "2.0", "id": 2, "method": "session/nothing"}),
        json.dumps(
            {
                "jsonrpc": "2.0",
                "id": 3,
                "method": "session/new",
                "params": {"cwd": str(workspace), "mcpServers": []},
            }
        ),
    ]
    with start("acp", "--debug", stdin=subprocess.PIPE) as process:
        process.stdin.write("\n".join([*requests, ""]).encode())
        process.stdin.flush()
        replies = {reply["id"]: reply for reply in (json.loads(process.stdout.readline()) for _ in requests)}
        process.terminate()
        assert (process.stdout.read(), process.stderr.read(), process.wait()) == (b"", b"", 0)
    assert replies[1]["result"]["protocolVersion"] == 1
    assert [replies[id]["error"]["code"] for id in (None, 2)] == [-32700, -32601]
    assert replies[3]["error"]["data"]["reason"] == "CONFIG"


def test_no_input_is_a_clean_end():
    assert toh("acp").stdout == ""


async def test_a_deny_rule_holds_for_calls_and_for_the_editors_attachments(server, workspace):
    (plan := workspace / "plan.txt").write_text("hunter2")
    server.play(calls(call("bash", command="cat plan.txt")), says("No."))
    options = ("--model", MODEL, "--mode", "full", "--deny", "read:plan.txt")
    link = schema.ResourceContentBlock(name=plan.name, uri=plan.as_uri())
    async with editor_with_program(*options) as (editor, _):
        assert await editor.say("see", link) == "end_turn"
    assert "rule read:plan.txt" in results(server.posts[1])[0]
    assert b"hunter2" not in server.posts[1].body


def test_the_protocol_library_loads_without_building_its_models_and_pydantic_is_left_as_it_was():
    script = """
import pydantic, toh_cli.acp
from acp import schema
assert not schema.SessionNotification.__pydantic_complete__
assert not schema.SessionNotification.model_fields["session_id"].description
assert not pydantic.ConfigDict() and not pydantic.RootModel.model_config
"""
    subprocess.run([sys.executable, "-c", script], check=True)
