"""The whole program on a pseudo-terminal."""

import os
import re
import select
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
from support.chat import call, calls, delta, results, says
from support.program import DEEPSEEK
from support.scenes import assistant, user
from support.server import Reply

from toh_cli.cli.output import console
from toh_cli.cli.terminal_questions import read_answer
from toh_cli.cli.terminal_view import print_messages
from toh_cli.core.events import ApprovalRequest, ApprovalResponse
from toh_cli.core.messages import Reasoning
from toh_cli.tools.permissions.rules import saved_rules

# Takes the terminal on stdout as its controlling one, and becomes toh.
LAUNCH = (
    "import fcntl, termios; fcntl.ioctl(1, termios.TIOCSCTTY, 0); termios.tcsetwinsize(1, (12, 60));"
    "import runpy, toh_cli.render.approval as answers; answers._DELAY_SECONDS = {delay};"
    "runpy.run_module('toh_cli', run_name='__main__')"
)


def on_terminal(*arguments, keys=(), status=0, ahead=b"", delay=0):
    """Run toh, typing the next of `keys` at each prompt. Returns all that it wrote."""
    ours, theirs = os.openpty()
    os.write(ours, ahead)
    command = [sys.executable, "-c", LAUNCH.format(delay=delay), *DEEPSEEK, *arguments]
    streams = {"stdin": subprocess.DEVNULL, "stdout": theirs, "stderr": theirs}
    written, typed = b"", 0
    with subprocess.Popen(
        command, **streams, env=os.environ | {"TERM": "xterm"}, start_new_session=True
    ) as toh:
        os.close(theirs)
        with suppress(OSError):
            while select.select([ours], [], [], 30)[0] and (more := os.read(ours, 65536)):
                written += more
                if written.count("› ".encode()) > typed:
                    os.write(ours, keys[typed])
                    typed += 1
        try:
            assert toh.wait(10) == status, written
            assert termios.tcgetattr(ours)[3] & termios.ECHO
        finally:
            toh.kill()
            os.close(ours)
    return written.decode()


def scrollback(written):
    """What stays on a terminal that obeys the two sequences with which a tail is erased."""
    kept = [""]
    for piece in re.findall(r"\x1b\[[0-9;?]*[A-Za-z]|\n|[^\x1b\n\r]+", written):
        if piece == "\n":
            kept.append("")
        elif piece == "\x1b[1A":
            kept.pop()
        elif piece == "\x1b[2K":
            kept[-1] = ""
        elif not piece.startswith("\x1b"):
            kept[-1] += piece
    return [line.rstrip() for line in kept if line.strip()]


def test_a_turn_leaves_each_line_in_the_scrollback_once(server, configure, home):
    (home / "cache").mkdir()
    (home / "cache/catalog-reminded-cli").touch()  # Or the output would depend on the catalog's age.
    configure("[providers.deepseek-official]\nretry = { initial_delay = 0.01 }")
    long_command = "echo " + "x" * 90
    answer = says(
        "".join(f"- item {n}\n" for n in range(30)) + f"\x1b[2J\n```sh\n{long_command}\n```", reasoning="Hm"
    )
    answer.parts[30:30] = [0.12]
    server.play(Reply([delta(content="Wrong"), 0.12]), answer)
    written = on_terminal("hi")
    wrong, retry, _, void, *reply, closing = scrollback(written)
    assert (wrong, retry[:9], void) == ("Wrong", "↻ Retry 1", "  The unfinished reply above is discarded.")
    assert reply == ["  Hm", *(f"• item {n}" for n in range(30)), f"  {long_command}"]
    assert closing.startswith("─ 50 in (60% cached) · 10 out · ")
    assert "\x1b[2J" not in written
    assert written.rindex("\x1b[?25h") > written.rindex("\x1b[?25l")


def test_typed_answers_refuse_allow_and_remember(server, workspace):
    commands = ["touch refused", "touch once", "touch always", "touch always"]
    server.play(*(calls(call("bash", command=command)) for command in commands), says("Done"))
    shown = scrollback(on_terminal("hi", keys=[b"\n", b"n use make\n", b"y\n", b"a\n"]))
    assert sorted(os.listdir(workspace)) == ["always", "once"]
    assert "use make" in results(server.posts[-1])[0]
    assert [line for line in shown if "$ " in line] == [f"  $ {command}" for command in commands[:3]]


def test_the_models_questions_and_plan_are_answered_on_the_terminal(server, workspace, monkeypatch):
    monkeypatch.setenv("VISUAL", "sh -c 'test -t 0 && echo Mine > \"$0\"'")
    options = [{"label": label} for label in ("A", "> 5 `tries`", "C")]
    ask = call(
        "ask_user_question", questions=[{"question": "Which?", "options": options, "multi_select": True}]
    )
    propose, write = call("exit_plan_mode", plan="Its own"), call("write", path="a", content="x")
    server.play(*map(calls, (ask, propose, propose, write)), says("Done"))
    shown = on_terminal("/plan it", keys=[b"\n", b"3, 1\n", b"yes but later\n", b"e\n", b"auto\n"])
    assert "> 5 tries" in shown
    answered, sent_back, approved, _ = results(server.posts[-1])
    assert (answered[-4:], "yes but later" in sent_back, approved[:4]) == ("C; A", True, "Mine")
    assert os.listdir(workspace) == ["a"]


def test_a_plan_that_was_sent_back_does_not_pass_for_a_check(server):
    server.play(calls(call("exit_plan_mode", plan="Its own")), says("As you wish."))
    assert "no plan was approved" in on_terminal("--check", "true", "/plan it", keys=[b"not now\n"], status=6)


def test_a_rule_can_last_for_the_session_or_be_edited_and_the_mode_can_change(server, workspace):
    writes = [call("write", path=name, content="x") for name in ("a", "a", "b.md", "c.md", "d", "e")]
    server.play(*map(calls, writes), says("Done"))
    keys = [b"s\n", b"e\n", b"\x15nonsense\n", b"\x17edit:*.mdd\x7f\n", b"auto\n"]
    assert "Saved the rule edit:*.md" in on_terminal("hi", keys=keys)
    assert (sorted(os.listdir(workspace)), saved_rules(workspace)) == (
        ["a", "b.md", "c.md", "d", "e"],
        ["edit:*.md"],
    )


@pytest.mark.parametrize(
    ("ahead", "keys", "delay", "feedback"),
    [
        (b"the other wa", [b"y\n"], 0, "the other way"),
        (b"y", [b"\n", b"not that\n"], 0, "not that"),
        (b"", [b"y\nes\n"], 0, "y es"),
        (b"", [b"\x1b[200~y\n\x1b[201~not now\n"], 0, "y not now"),
        (b"", [b"y\n", b"a\n", b"\x04"], 60, "Do not try it another way."),
    ],
)
def test_half_a_sentence_a_paste_and_an_early_enter_allow_nothing(
    server, workspace, ahead, keys, delay, feedback
):
    server.play(calls(call("write", path="a.txt", content="new")), says("Done"))
    on_terminal("hi", keys=keys, ahead=ahead, delay=delay)
    assert results(server.posts[-1])[0].endswith(feedback)
    assert not os.listdir(workspace)


@pytest.mark.parametrize(("key", "status"), [(b"\x03", 130), (b"\x04", 0)])
def test_type_ahead_an_interrupt_and_the_end_of_input_allow_nothing(server, workspace, key, status):
    server.play(calls(call("write", path="a.txt", content="new\n")), says("Done"))
    assert "   1 + new" in scrollback(on_terminal("hi", keys=[key], status=status, ahead=b"y\n"))
    assert not os.listdir(workspace)


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        (" YES \r", ApprovalResponse(True)),
        ("a\n", None),
        ("no\n", ApprovalResponse(False)),
        ("No, use make\n", ApprovalResponse(False, feedback="use make")),
        ("no new files\n", ApprovalResponse(False, feedback="no new files")),
        ("yes but later\n", ApprovalResponse(False, feedback="yes but later")),
    ],
)
def test_only_a_plain_yes_allows(line, answer):
    assert read_answer(line, ApprovalRequest("c1", "bash", "command", "x > y")) == answer


def test_a_stored_conversation_is_piped_with_its_lines_whole(capsys):
    console.cache_clear()
    sentence = "word " * 40 + "end"
    print_messages([user("Why?"), assistant(Reasoning("Hm"), sentence)])
    assert capsys.readouterr().out == f"› Why?\n\n▾ Thought\n\n  Hm\n\n{sentence}\n"
