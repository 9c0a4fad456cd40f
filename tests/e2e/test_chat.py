"""The real program in a pseudo-terminal."""

import os
import signal
import subprocess
import sys
import time

import pytest
from support.chat import delta, says
from support.program import COMMAND, DEEPSEEK, KEY
from support.server import Reply
from support.terminal import Terminal

from toh_cli.sessions import store
from toh_cli.tui.drafts import History

LEAVE_SCREEN = b"\x1b[?1049l"
# The program, with a fault in a handler that has the key among its locals.
FAULTY = """
import os, toh_cli.cli.main, toh_cli.tui.keyboard
async def press(self, event, key=os.environ["DEEPSEEK_API_KEY"]):
    raise RuntimeError(f"no way with {key}")
toh_cli.tui.keyboard.Keyboard.press = press
toh_cli.cli.main.main()
"""
# The program, which goes no further than its first frame until the file `go` exists.
HELD = """
import os, sys, time, toh_cli.cli.main
def hold(event, arguments):
    while event == "import" and arguments[0] == "textual" and not os.path.exists("go"):
        time.sleep(0.01)
sys.addaudithook(hold)
toh_cli.cli.main.main()
"""


def test_a_conversation_from_the_first_key_to_the_resume_line(server, monkeypatch):
    server.play(says("The **answer** \x1b]0;pwned\x07is here."))
    monkeypatch.setenv("EDITOR", "printf ' edited' >>")
    with Terminal(*DEEPSEEK) as terminal:
        terminal.expect("describe a change")
        terminal.type("世界\x07")
        terminal.expect("世界 edited")
        terminal.type("\r")
        terminal.expect("cached")
        assert any(terminal.watch(0.6) == b"" for _ in range(20)), "an idle view paints nothing"
        terminal.type("/copy\r")
        terminal.expect("Asked the terminal to copy")
        terminal.type("/mouse\r")
        terminal.expect("Mouse capture is off")
        assert terminal.output.rfind(b"\x1b[?1000l") > terminal.output.rfind(b"\x1b[?1000h")
        terminal.type("/print\r")
        terminal.expect("Press Enter")
        assert b"is here." in terminal.output.rpartition(LEAVE_SCREEN)[2]
        terminal.type("\r")
        terminal.expect("describe a change")
        terminal.type("\x04")
        assert terminal.wait() == 0
        assert terminal.echoes
    [session] = store.list_sessions()
    assert server.posts[0].json["messages"][-1]["content"] == "世界 edited"
    scrollback = terminal.output.rpartition(LEAVE_SCREEN)[2].decode()
    assert all(part in scrollback for part in ("世界 edited", "is here.", "total", f"toh -r {session.id}"))
    assert b"\x1b]52;c;" in terminal.output
    assert b"pwned" not in terminal.output


def test_a_prompt_typed_before_the_view_is_up_is_sent_and_shaded_for_the_terminal(server, monkeypatch):
    server.play(Reply([delta(content="Half an ans"), 60]))
    monkeypatch.setenv("COLORTERM", "truecolor")
    with Terminal(*DEEPSEEK) as terminal:
        terminal.type("hello\r")
        terminal.expect("Half an ans")
        assert b"\x1b]11;?" in terminal.output
        terminal.type("\x1b]11;rgb:0000/0000/0000\x07\x1b")
        terminal.expect("Interrupted")
        assert b"48;2;17;17;17" in terminal.output


def test_the_first_frame_shows_typing_and_loses_none_of_it_even_to_a_signal(server, workspace):
    with Terminal(*DEEPSEEK, "-i", "go", command=(sys.executable, "-c", HELD)) as terminal:
        terminal.expect("describe a change")
        terminal.type("acx\x7f 世界")
        terminal.expect("ac 世界")
        terminal.type("\x01\x1b[Cb\x05\x1b[200~\rpasted\x1b[201~")
        terminal.expect("ac 世界")
        terminal.process.send_signal(signal.SIGTERM)
        (workspace / "go").touch()
        assert terminal.wait() == 130
        assert terminal.echoes
    assert (History(workspace).prompts, server.posts) == (["go", "abc 世界\npasted"], [])
    assert terminal.output.count(b"\x1b[?1049h") == 1


def test_a_start_that_fails_gives_back_what_was_typed(workspace):
    with Terminal(*DEEPSEEK, "--add-dir", "gone", command=(sys.executable, "-c", HELD)) as terminal:
        terminal.expect("describe a change")
        terminal.type("a thoughx\x7ft\x1b[200~\rpasted\x1b[201~")
        terminal.expect("a thought")
        (workspace / "go").touch()
        assert terminal.wait() == 2
    assert b"a thought\r\npasted" in terminal.output.partition(LEAVE_SCREEN)[2]


def test_the_first_frame_has_a_cursor_without_colours_and_follows_a_resize(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    with Terminal(*DEEPSEEK, command=(sys.executable, "-c", HELD)) as terminal:
        terminal.expect("describe a change")
        assert b"\x1b[7mA" in terminal.output
        assert b"36m" not in terminal.output
        terminal.process.send_signal(signal.SIGWINCH)
        terminal.expect("describe a change")


def test_the_whole_screen_returns_after_a_suspension(server):
    with Terminal(*DEEPSEEK) as terminal:
        terminal.expect("ask mode")
        terminal.type("\x1a")
        assert os.WIFSTOPPED(os.waitpid(terminal.process.pid, os.WUNTRACED)[1])
        assert terminal.echoes
        terminal.watch(0.05)
        terminal.process.send_signal(signal.SIGCONT)
        terminal.expect("A coding agent")


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGHUP", "closed terminal"])
def test_being_ended_in_a_turn_keeps_the_answer_and_the_draft(server, workspace, ending):
    server.play(Reply([delta(content="Half an ans"), *[0.02, delta(content=" more")] * 3000]))
    with Terminal(*DEEPSEEK, "-i", "hello") as terminal:
        terminal.expect("Half an ans")
        terminal.type("unsent")
        terminal.expect("unsent")
        if ending in signal.Signals.__members__:
            terminal.process.send_signal(signal.Signals[ending])
            assert terminal.wait() == 130
            assert terminal.echoes
            assert b"toh -r " in terminal.output.rpartition(LEAVE_SCREEN)[2]
        else:
            terminal.hang_up()
            deadline = time.monotonic() + 5
            while terminal.process.poll() is None and time.monotonic() < deadline:
                terminal.process.send_signal(signal.SIGCONT)  # A shell that is hung up on sends one too.
                time.sleep(0.002)
            assert terminal.wait() == 130
    [session] = store.list_sessions()
    assert store.read_session(session).context[-1].text.startswith("Half an ans")
    assert History(workspace).prompts[-1] == "unsent"


def test_a_crash_is_a_short_message_without_the_key(server):
    with Terminal(*DEEPSEEK, command=(sys.executable, "-c", FAULTY)) as terminal:
        terminal.expect("ask mode")
        terminal.type("x")
        assert terminal.wait() == 1
        assert terminal.echoes
    assert b"RuntimeError: no way with [redacted]" in terminal.output
    assert b"Traceback" not in terminal.output
    assert KEY.encode() not in terminal.output


@pytest.mark.parametrize(("toml", "named"), [("mode = ", b"config.toml"), ('chat.theme = "pink"', b"pink")])
def test_broken_settings_give_the_usual_error(configure, toml, named):
    configure(toml)
    with Terminal() as terminal:
        assert terminal.wait() == 2
    assert named in terminal.output
    assert LEAVE_SCREEN not in terminal.output


def test_the_first_frame_needs_neither_textual_nor_the_agent_nor_the_highlighter():
    heavy = {"textual", "httpx", "markdown_it", "pygments", "PIL", "toh_cli.agent.agent"}
    code = "import sys, toh_cli.cli.launch, toh_cli.tui.run; print(*sys.modules)"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_piped_text_opens_the_chat_as_a_prompt_and_never_as_a_command(server, workspace):
    server.play(says("Read it."))
    piping = ("bash", "-c", 'echo "/check touch made" | "$@"', "bash", *COMMAND)
    with Terminal(*DEEPSEEK, "-i", command=piping) as terminal:
        terminal.expect("Read it.")
        terminal.type("\x04")
        assert terminal.wait() == 0
    assert server.posts[0].json["messages"][-1]["content"].startswith(" /check touch made")


def test_a_dumb_terminal_gets_a_message_and_no_escapes(monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    with Terminal(*DEEPSEEK) as terminal:
        terminal.expect("TERM is dumb")
        assert (terminal.wait(), b"\x1b" in terminal.output) == (2, False)
