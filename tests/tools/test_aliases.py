import json

import pytest
from support.tools import make_files

from toh_cli.core.events import ApprovalResponse
from toh_cli.core.messages import ToolCall
from toh_cli.tools.aliases import respell
from toh_cli.tools.registry import WORKSPACE_TOOLS, ToolRegistry


@pytest.mark.parametrize(
    ("name", "given", "expected_name", "expected"),
    [
        ("Read", {"file_path": "a"}, "read", {"path": "a"}),
        ("edit", {"oldText": "a", "new_string": "b"}, "edit", {"old_text": "a", "new_text": "b"}),
        ("Edit", {"replaceAll": True}, "edit", {"replace_all": True}),
        ("exec_command", {"cmd": "ls", "cwd": "a"}, "bash", {"command": "ls", "workdir": "a"}),
        ("shell", {"command": ["bash", "-lc", "a | b"]}, "bash", {"command": "a | b"}),
        ("shell", {"command": ["ls", "a b"]}, "bash", {"command": "ls 'a b'"}),
        ("bash", {"timeoutMs": 500, "description": "List"}, "bash", {"timeout": 0.5}),
        ("Bash", {"timeout": 5000}, "bash", {"timeout": 5}),
        ("Bash", {"timeout": 60}, "bash", {"timeout": 60}),
        ("bash", {"timeout": 3000}, "bash", {"timeout": 3000}),
        ("job_kill", {"job_id": 1}, "job", {"id": 1, "stop": True}),
        ("job_output", {"job_id": 1, "wait": True, "timeout_ms": 5000}, "job", {"id": 1, "wait": 5}),
        ("job", {"wait": False}, "job", {"wait": 0}),
        ("write_stdin", {"session_id": 1, "chars": "y"}, "job", {"id": 1, "input": "y"}),
        ("str_replace_editor", {"old_string": "a"}, "str_replace_editor", {"old_str": "a"}),
        ("str_replace_editor", {"insert_text": "a"}, "str_replace_editor", {"new_str": "a"}),
        ("find", {"pattern": "*", "limit": 5}, "find", {"pattern": "*"}),
        ("Glob", {"pattern": "*"}, "find", {"pattern": "*"}),
        ("Grep", {"include": "*.py", "-n": True}, "grep", {"glob": "*.py"}),
        ("grep", {"-i": True, "-A": 3, "-B": 1}, "grep", {"ignore_case": True, "context": 3}),
        ("write", {"content": {"a": 1}}, "write", {"content": '{\n  "a": 1\n}'}),
        ("write", {"content": "[1]"}, "write", {"content": "[1]"}),
        ("grep", {"glob": ["*.c", "*.h"], "path": ["a"]}, "grep", {"glob": "*.c,*.h", "path": "a"}),
        ("grep", {"glob": ["*.c", "!a*"]}, "grep", {"glob": "*.c,!a*"}),
        ("Grep", {"query": "a", "multiline": False}, "grep", {"pattern": "a"}),
        ("Grep", {"type": "c"}, "grep", {"glob": "*.{c,h}"}),
        ("Grep", {"multiline": True}, "grep", {"multiline": True}),
        ("shell", {"timeout_ms": "500", "shell": "bash", "login": True}, "bash", {"timeout": 0.5}),
        ("edit", {"edits": {"oldText": "a"}}, "edit", {"edits": [{"old_text": "a"}]}),
        ("edit", {"edits": ['{"old_text": ["a"]}']}, "edit", {"edits": [{"old_text": '[\n  "a"\n]'}]}),
        ("read", json.dumps({"path": "a"}), "read", {"path": "a"}),
    ],
)
def test_another_spelling_becomes_tohs(name, given, expected_name, expected):
    call = ToolRegistry(WORKSPACE_TOOLS).respell(ToolCall("c", name, json.dumps(given)))
    assert (call.id, call.name, call.parsed_arguments()) == ("c", expected_name, expected)


PATCH = "*** Begin Patch\n*** Add File: b\n+it's $new\n*** End Patch"


@pytest.mark.parametrize(
    ("name", "given", "made"),
    [
        ("apply_patch", PATCH, "b"),
        ("apply_patch", json.dumps(PATCH), "b"),
        ("bash", {"command": f"apply_patch <<'EOF'\n{PATCH}\nEOF\n"}, "b"),
        ("bash", {"command": f"cd 'a a' && applypatch << PATCH\n{PATCH}\nPATCH", "workdir": "w"}, "w/a a/b"),
        ("shell", {"command": ["apply_patch", PATCH]}, "b"),
    ],
)
async def test_a_patch_runs_however_it_is_passed(tools, workspace, name, given, made):
    result = await tools(name, given if isinstance(given, str) else json.dumps(given))
    assert (result.name, (workspace / made).read_text()) == ("apply_patch", "it's $new\n")


def test_a_command_that_does_more_than_patch_stays_a_command():
    call = ToolCall("c", "bash", json.dumps({"command": f"apply_patch <<EOF\n{PATCH}\nEOF\nmake\nEOF"}))
    assert ToolRegistry(WORKSPACE_TOOLS).respell(call) == call


def test_any_tool_gets_json_in_the_form_that_it_wants_and_keeps_its_own_names():
    properties = {
        "labels": {"type": "array"},
        "filter": {"anyOf": [{"type": "object"}, {"type": "null"}]},
        "body": {"type": ["string", "null"]},
        "either": {"type": ["string", "array"]},
        "free": {},
    }
    given = {"labels": '["a"]', "filter": "{}", "body": [], "either": "[]", "free": "{}", "description": "x"}
    call = respell(ToolCall("c", "shell", json.dumps(given)), {"shell": {"properties": properties}})
    assert (call.name, call.parsed_arguments()) == (
        "shell",
        given | {"labels": ["a"], "filter": {}, "body": "[]"},
    )


@pytest.mark.parametrize("more", [{"dry_run": True}, {"cmd": "true"}])
async def test_an_argument_that_may_change_the_meaning_stops_the_call(tools, workspace, more):
    result = await tools("bash", command="touch made", **more)
    assert result.status == "error"
    assert f"there is no {next(iter(more))}" in result.output
    assert not (workspace / "made").exists()


async def test_another_spelling_meets_the_same_rules(open_tools, workspace):
    result = await open_tools("full", deny=["edit:a"])("Write", file_path="a", content="x")
    assert result.status == "denied"
    assert not (workspace / "a").exists()


async def test_all_of_a_command_runs_in_its_workdir_or_none_does(tools, workspace):
    make_files(workspace, {"-a b/f": ""})
    await tools("bash", command="true & touch one; touch two", workdir="-a b")
    assert sorted(path.name for path in (workspace / "-a b").iterdir()) == ["f", "one", "two"]
    result = await tools("bash", command="true; touch three", workdir="absent")
    assert result.status == "error"
    assert not (workspace / "three").exists()


async def test_a_workdir_is_judged_and_shown_with_its_command(open_tools, workspace):
    make_files(workspace, {"private/f": "", "src/f": ""})
    tools = open_tools(
        "ask", ["bash:make *"], deny=["read:private"], answer=lambda _: ApprovalResponse(allow=False)
    )
    assert (await tools("bash", command="rm f", workdir="private")).status == "denied"
    await tools("bash", command="make", workdir="src")
    assert not tools.asked
    await tools("bash", command="rm f", workdir="src")
    assert [request.subject for request in tools.asked] == ["cd ./src && rm f"]
