"""The page about scripts is true: its tables match the code, and its examples run."""

import json
import os
import re
import runpy
import shlex
import subprocess
import textwrap
from pathlib import Path

import msgspec
import pytest
from jsonschema import Draft202012Validator
from msgspec.structs import astuple
from support.chat import call, calls, delta, says, usage
from support.program import COMMAND, installed, needs
from support.server import Reply, refusal
from support.streams import responses

from toh_cli.core.errors import REASONS
from toh_cli.core.events import AttemptResult, AttemptUpdated

ROOT = Path(__file__).parents[2]
SCRIPTING = (ROOT / "docs" / "scripting.md").read_text("utf-8")
SCHEMA_TEXT = (ROOT / "docs" / "output.schema.json").read_text("utf-8")
SCHEMA = json.loads(SCHEMA_TEXT)
FIELDS = {
    definition["properties"]["type"]["enum"][0]: definition["required"][1:]
    for definition in SCHEMA["$defs"].values()
    if "type" in definition["properties"]
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page)


def table(page, heading):
    """The cells of the first table under a heading."""
    rows = re.search(r"(?m)(^\|.*\n)+", page.partition(f"# {heading}\n")[2])[0].splitlines()[2:]
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in rows]


def names(cell):
    return re.findall(r"`(\w+?)(?:_<status>)?`", cell)


def test_the_output_schema_is_fresh():
    assert runpy.run_path(str(ROOT / "scripts" / "build_output_schema.py"))["build"]() == SCHEMA_TEXT
    Draft202012Validator.check_schema(SCHEMA)


def test_real_output_of_every_type_matches_the_schema(cli, server, configure, workspace):
    configure(f"""
        [providers.gw]
        base_url = "{server.url}"
        auth = "none"
        retry.initial_delay = 0
        models.m.context_window = 20000
    """)
    (workspace / "s.json").write_text('{"type": "array"}')
    server.play(
        Reply([delta(content="cut")]),
        calls(call("find", pattern="*"), reasoning="Look."),
        calls(call("read", raw="{"), used=usage(prompt=17_000)),
        says("a summary"),
        says("[1]"),
    )
    records = cli("--model", "gw/m", "--schema", "s.json", "go", "--jsonl").events
    server.play(responses("found", search="news"))
    records += cli("--model", "deepseek-v4-pro", "--check", "true", "go", "--jsonl").events
    records += [cli("--max-steps", "0", "--json", status=2).json, json.loads(blocks(SCRIPTING, "json")[0])]
    records.insert(0, json.loads(msgspec.json.encode(AttemptUpdated(AttemptResult(1, "gw/m")).to_json())))
    validator = Draft202012Validator(SCHEMA)
    for record in records:
        validator.validate(record)
        assert record.keys() - {"type", "data", "check", "attempts"} == set(FIELDS[record["type"]])
    assert {record["type"] for record in records} == FIELDS.keys()
    assert not validator.is_valid(records[-1] | {"usage": {}})


def test_the_table_of_events_matches_the_schema():
    documented = {names(kind)[0]: names(fields) for kind, fields, _ in table(SCRIPTING, "Events")}
    assert documented | {"result": FIELDS["result"]} == FIELDS


def test_the_table_of_errors_matches_the_code():
    documented = {
        reason: (names(code)[0], int(status), retried == "yes")
        for status, code, reasons, retried in table(SCRIPTING, "Errors and exit statuses")
        for reason in names(reasons)
    }
    assert documented == {reason: astuple(kind) for reason, (kind, _) in REASONS.items()}


@pytest.fixture
def shell(server, configure, workspace, tmp_path, monkeypatch):
    """Runs a script in a repository where a change to calc.py is staged."""
    installed("git")
    configure('model = "deepseek-official/deepseek-v4-pro"')
    program = tmp_path / "bin" / "toh"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")

    def run(script, *options, status=0):
        quiet = {"stdin": subprocess.DEVNULL, "capture_output": True, "start_new_session": True}
        done = subprocess.run(["bash", *options, "-c", script], text=True, timeout=60, **quiet)
        assert done.returncode == status, done.stderr
        return done.stdout

    run("""
        git init -q && git config user.name test && git config user.email test@example.com
        echo 'a + b' > calc.py && git add . && git commit -qm Start
        git update-ref refs/remotes/origin/main HEAD
        echo 'a - b' > calc.py && git add .
    """)
    return run


SUMMARY, WITH_SCHEMA, RECORD_AND_REPLAY, RESULT, EVENTS, COMMIT, RECORD = blocks(SCRIPTING, "sh")


def test_the_examples_of_the_reference(shell, server, workspace):
    write = calls(call("write", path="hello.txt", content="hi"))
    server.play(says("A summary."), says('{"tests": 0}'), write, says("done"))
    shell(SUMMARY)
    assert (workspace / "summary.md").read_text() == "A summary.\n"
    assert shell(WITH_SCHEMA) == '{"tests":0}\n'
    assert shell(RECORD_AND_REPLAY, "-e") == "done\ndone\n"
    assert (workspace / "hello.txt").exists()
    mismatch = shell("toh --replay smoke.jsonl 'Create bye.txt' 2>&1", status=2)
    assert blocks(SCRIPTING, "text")[0] in mismatch


@needs("jq")
def test_reading_the_result_with_jq(shell, server):
    server.play(
        says("It adds."), refusal(401, "bad key"), calls(call("find", pattern="test_*")), says("None.")
    )
    assert re.fullmatch(r"It adds.\n\([\d.e-]+ USD\)\n", shell(RESULT))
    assert shell(RESULT, status=5) == ""
    assert shell(EVENTS) == '["find",{"pattern":"test_*"}]\n'


def test_a_commit_gets_only_a_whole_message(shell, server):
    server.play(says("Subtr", finish="length"), says("Subtract\n\nIt's `$(shorter)`."))
    shell(COMMIT, status=6)
    shell(COMMIT)
    assert shell("git log --format=%B").split() == ["Subtract", "It's", "`$(shorter)`.", "Start"]
    assert "+a - b" in server.posts[-1].json["messages"][-1]["content"]
    assert "nothing is staged" in shell(f"({COMMIT}) 2>&1", status=1)
    assert len(server.posts) == 2


def test_the_steps_of_the_github_job(shell, server, monkeypatch):
    [job] = blocks(SCRIPTING, "yaml")
    smoke_test, review = map(textwrap.dedent, re.findall(r"run: \|\n((?: {10}.*\n)+)", job))
    finding = {"path": "calc.py", "line": 1, "severity": "high", "title": "Wrong sign", "body": ""}
    server.play(says("calc.py"), says(json.dumps({"findings": [finding]})))
    shell(f"{RECORD}git commit -qm Subtract", "-e")
    monkeypatch.setenv("GITHUB_BASE_REF", "main")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    assert shell(f"unset DEEPSEEK_API_KEY\n{smoke_test}", "-eo", "pipefail") == "calc.py\n"
    assert shell(review, "-eo", "pipefail", status=6).startswith("::error file=calc.py,line=1,")
    assert "+a - b" in server.posts[-1].json["messages"][-1]["content"]
