import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.agent import assert_calls_are_answered
from support.chat import call, calls, results, says
from support.program import COMMAND, DEEPSEEK, KEY, start, toh, toh_events, toh_json
from support.server import refusal
from support.waiting import wait_for

FULL = (*DEEPSEEK, "--mode", "full")


def test_a_pipe_gets_the_last_answer_alone_and_no_heavy_library_is_loaded(server, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    server.play(says("Looking.", call("find", pattern="*")), says("# Hi 世界 [/x]", reasoning="hmm"))
    done = toh(*DEEPSEEK, "--debug", "SECRET PROMPT")
    assert done.stdout == "# Hi 世界 [/x]\n"
    assert "› find *" in done.stderr
    assert "api=chat_completions" in done.stderr
    assert "SECRET PROMPT" not in done.stderr
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "httptools" in loaded
    assert not loaded & {
        "textual",
        "rich.markdown",
        "PIL",
        "keyring",
        "tomlkit",
        "mcp",
        "pydantic",
        "jsonschema",
    }


def test_a_plain_turn_loads_neither_typer_nor_httpx(server, monkeypatch):
    monkeypatch.delenv("ALL_PROXY")
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    server.play(says("Hi"))
    loaded = {line.rpartition("|")[2].strip() for line in toh(*FULL, "go").stderr.splitlines()}
    assert "httptools" in loaded
    assert not loaded & {"typer", "httpx", "anyio", "email", "rich"}


def test_events_come_in_order_and_end_with_the_result(server):
    server.play(calls(call("find", pattern="*"), reasoning="think"), says("done"))
    events = toh_events(*DEEPSEEK, "go")
    assert [kind for kind, _ in itertools.groupby(event["type"] for event in events)] == [
        *("start", "step", "reasoning", "tool_call_delta", "usage", "tool_call", "tool_result"),
        *("step", "text", "usage", "result"),
    ]
    assert events[-1]["tool_calls"] == [
        {"id": "c1", "name": "find", "arguments": {"pattern": "*"}, "status": "ok"}
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "reason"),
    [
        (["--bogus"], 2, "USAGE"),
        (["-r", "nosuch", "go"], 2, "USAGE"),
        (["-a", "missing.txt", "go"], 2, "USAGE"),
        ([], 2, "USAGE"),
        (["go"], 3, "AUTH"),
    ],
)
def test_every_failure_is_one_json_object_and_a_status(cli, server, arguments, status, reason):
    server.play(refusal(401, f"bad key {KEY}"))
    result = cli(*DEEPSEEK, *arguments, "--json", status=status).json
    assert (result["ok"], result["error"]["reason"]) == (False, reason)
    assert result["error"]["hint"]


def test_an_unfinished_answer_is_printed_with_status_6(cli, server):
    server.play(says("So far", finish="length"))
    assert cli(*DEEPSEEK, "go", status=6).out == "So far\n"


def test_the_first_run_says_how_to_start_in_three_lines():
    assert len(toh("hello there", status=2).stderr.splitlines()) == 3


def test_a_silent_pipe_is_mentioned_and_then_still_read(server):
    server.play(says("ok"))
    with start(*DEEPSEEK, "THE PROMPT", stdin=subprocess.PIPE) as process:
        assert b"--no-stdin" in process.stderr.readline()
        process.communicate(b"LATE DATA")
    content = server.posts[0].json["messages"][-1]["content"]
    assert content.index("THE PROMPT") < content.index("LATE DATA")


def test_piped_text_alone_is_the_prompt_and_its_mentions_attach_nothing(server):
    Path("notes.txt").write_text("PRIVATE")
    server.play(says("ok"))
    toh(*DEEPSEEK, input=b"\xef\xbb\xbfsee @notes.txt\r\n")
    assert server.posts[0].json["messages"][-1]["content"] == "see @notes.txt"


def test_endless_piped_input_is_refused(server):
    with open("/dev/zero", "rb") as endless, start(*DEEPSEEK, "go", stdin=endless) as process:
        assert process.wait(30) == 2
    assert not server.received


def test_a_prompt_that_is_not_utf8_still_makes_a_request(server):
    server.play(says("ok"))
    assert toh(*DEEPSEEK, b"caf\xe9 time").stdout == "ok\n"


@pytest.mark.parametrize("output", [[], ["--jsonl"]])
def test_a_closed_stdout_ends_toh_quietly(server, output):
    server.play(says("ok"))
    reading, writing = os.pipe()
    os.close(reading)
    with start(*DEEPSEEK, *output, "go", stdout=writing) as process:
        os.close(writing)
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("output", [[], ["--json"]])
def test_a_full_disk_under_stdout_is_a_failure_with_a_message(server, output):
    server.play(says("ok"))
    with open("/dev/full", "wb") as full, start(*DEEPSEEK, *output, "go", stdout=full) as process:
        said = process.stderr.read().decode()
    assert (process.returncode, len(said.splitlines())) == (1, 2)
    assert "No space left" in said


def test_a_user_without_a_home_folder_is_told_to_set_one(cli, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 2**31 - 3)
    monkeypatch.delenv("HOME")
    monkeypatch.delenv("TOH_HOME")
    assert "Set HOME" in cli(*DEEPSEEK, "--no-stdin", "go", status=2).err


@pytest.mark.parametrize("name", ["~no-such-user/a", "loop"])
@pytest.mark.parametrize(
    "command", [("go", "-C"), ("go", "--worktree", "w", "--add-dir"), ("providers", "import")]
)
def test_a_path_that_leads_nowhere_is_the_users_mistake(cli, workspace, command, name):
    (workspace / "loop").symlink_to("loop")
    assert name in cli(*command, name, status=2).err


@pytest.mark.skipif(sys.platform != "linux", reason="names on macOS are always UTF-8")
def test_a_locale_that_is_not_utf8_is_named_as_the_cause(server, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.setenv("PYTHONUTF8", "0")
    server.play(calls(call("write", path="世界", content="")), says("ok"))
    assert "UTF-8 locale" in toh(*FULL, "go", status=2).stderr
    server.respond = lambda _: refusal(404, "no balance")
    assert "UTF-8 locale" in toh("doctor").stdout


def test_an_unwritable_session_folder_fails_before_any_request(cli, server, home):
    (home / "sessions").write_text("not a folder")
    assert cli(*DEEPSEEK, "go", "--json", status=1).json["error"]["reason"] == "STORAGE"
    assert not server.received


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_session_stopped_in_a_command_resumes_without_running_it_again(server, stop):
    server.play(calls(call("bash", command="echo x >> ran; sleep 30")), says("ok"))
    with start(*FULL, "go") as process:
        wait_for(lambda: Path("ran").exists() and Path("ran").read_text())
        assert toh_json(*FULL, "-c", "too soon", status=1)["error"]["reason"] == "SESSION_BUSY"
        process.send_signal(stop)
        assert process.wait(10) == (130 if stop == signal.SIGINT else -stop)
    toh(*FULL, "-c", "go on")
    assert_calls_are_answered(server.posts[-1])
    assert "partly run" in results(server.posts[-1])[0]
    assert Path("ran").read_text() == "x\n"


def test_resume_last_takes_its_one_argument_as_the_prompt(cli, server):
    server.play(says("One."), says("Two."))
    cli(*DEEPSEEK, "first")
    cli("resume", "--last", "second")
    assert [each["content"] for each in server.posts[-1].json["messages"][1:]] == ["first", "One.", "second"]


def test_sessions_are_listed_searched_shown_and_deleted(cli, server):
    server.play(says("A NEEDLE \x1b[2J here"))
    cli(*DEEPSEEK, "--no-session", "forget this")
    id = cli(*DEEPSEEK, "keep this", "--json").json["session_id"]
    assert [(info["id"], info["title"]) for info in cli("sessions", "list", "--json").json] == [
        (id, "keep this")
    ]
    assert id in cli("sessions", "search", "needle").out
    shown = cli("sessions", "show", id[:6]).out
    assert "A NEEDLE" in shown
    assert "\x1b" not in shown
    cli("sessions", "delete", id, status=2)
    cli("sessions", "delete", id, "--yes")
    assert cli("sessions", "list", "--json").json == []


def test_a_mistyped_command_is_no_prompt(cli, server):
    assert "toh models" in cli("modles", status=2).err
    assert not server.received


def test_a_word_like_a_command_is_a_prompt_beside_an_option_for_prompts(cli, server):
    server.play(says("ok"))
    assert cli("what", *DEEPSEEK).out == "ok\n"


@pytest.mark.parametrize(("redirection", "status", "answer"), [(">&-", 141, b""), ("2>&-", 0, b"ok\n")])
def test_a_stream_that_is_closed_from_the_start_harms_no_other(server, redirection, status, answer):
    server.play(calls(call("find", pattern="*")), says("ok"))
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, *DEEPSEEK, "go"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (status, answer, b"")


def test_an_interruption_before_the_turn_is_json_too(server):
    with start(*DEEPSEEK, "--json", "go", stdin=subprocess.PIPE) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert (b'"ABORTED"' in process.stdout.read(), process.wait()) == (True, 130)


def test_a_run_without_a_session_does_not_offer_to_continue(cli, server):
    server.play(calls(call("find", pattern="*")))
    result = cli(*DEEPSEEK, "--no-session", "--max-steps", "1", "go", "--json", status=6).json
    assert result["error"]["hint"] == "Raise --max-steps to allow more. Run it again."


def test_a_valid_value_is_printed_on_one_line_even_after_a_denial(cli, server, workspace):
    (workspace / "s.json").write_text('{"type": "string"}')
    server.play(calls(call("bash", command="touch a")), says('"a\u2028b"'))
    assert cli(*DEEPSEEK, "--schema", "s.json", "go", status=6).out == '"a\\u2028b"\n'


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [(("login", "deepseek"), 2, "no terminal"), (("login", "deepseek", "--key-stdin"), 3, "is empty")],
)
def test_a_closed_stdin_counts_as_an_empty_one(server, arguments, status, said):
    done = subprocess.run(
        ["sh", "-c", '"$@" <&-', "sh", *COMMAND, *arguments], capture_output=True, text=True
    )
    assert done.returncode == status
    assert said in done.stderr


def test_a_plan_that_nobody_approved_does_not_pass_for_a_check(cli, server):
    server.play(says("A plan."))
    done = cli(*DEEPSEEK, "--check", "true", "/plan fix it", status=6)
    assert done.out == "A plan.\n"
    assert "The check did not run" in done.err


def test_json_holds_nothing_raw_that_a_terminal_would_obey(cli, server):
    server.play(says("é\x9b2J\u202e"))
    done = cli(*DEEPSEEK, "--json", "go")
    assert r"é\u009b2J\u202e" in done.out
    assert r"é\u009b2J\u202e" in cli("sessions", "export", done.json["session_id"], "--json").out


@pytest.mark.skipif(sys.platform == "darwin", reason="Its file names are always UTF-8")
def test_json_names_a_folder_that_is_not_utf8(cli, server, workspace, monkeypatch):
    (folder := workspace / "caf\udce9").mkdir()
    monkeypatch.chdir(folder)
    server.play(says("ok"))
    cli(*DEEPSEEK, "go")
    assert "caf?" in cli("sessions", "list", "--json").out


@pytest.mark.parametrize("saved", ['"{}"', "'{}'\r", "\ufeff{}"])
def test_a_key_is_sent_and_masked_without_what_a_file_left_around_it(server, monkeypatch, saved):
    monkeypatch.setenv("DEEPSEEK_API_KEY", saved.format(KEY))
    server.play(says(f"It is {KEY}."))
    assert toh(*DEEPSEEK, "go").stdout == "It is [redacted].\n"
    assert server.posts[0].headers["authorization"] == f"Bearer {KEY}"
