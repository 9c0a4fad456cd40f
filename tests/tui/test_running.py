"""What the chat shows of the work beside the conversation, and how it calls for attention."""

import os

import pytest
from support.chat import call, calls, says
from support.chat_screen import chat_screen
from support.chat_view import plain_chat, say, settled
from support.program import KEY
from support.server import refusal
from support.waiting import until

from toh_cli.core.events import Notice
from toh_cli.tui.terminal import notification


async def test_ctrl_b_makes_a_job_that_the_footer_counts_and_jobs_shows_and_stops(server):
    server.play(calls(call("bash", command=f"echo '[b]old' {KEY};  sleep 500")), says("Moving on."))
    async with chat_screen(mode="full") as screen:
        await screen.type("go\r")
        await screen.shows("to move to the background")
        await screen.press("ctrl+b")
        await screen.shows("Moving on.")
        await screen.shows("1 job · context")
        await screen.type("/jobs\r")
        await until(lambda: "[b]old [redacted]\n" in screen.text().partition("─ Jobs ─")[2])
        assert ";  sleep 500" in screen.text().partition("─ Jobs ─")[2]
        await screen.type("x")
        await screen.shows("was stopped")
        await screen.press("escape")
        await screen.shows("full mode")
        assert "1 job" not in screen.text()
        await screen.type("ac\x02b")  # With no command running, it moves the cursor.
        await screen.shows("› abc")


async def test_new_output_is_announced_until_the_end_is_in_view(server):
    async with chat_screen() as screen:
        await screen.idle()
        screen.app.transcript.add_note("line\n" * 60)
        await screen.press("pageup")
        assert "New output" not in screen.text()
        screen.app.transcript.show(Notice("More"))
        await screen.shows("↓ New output · Ctrl+End")
        screen.app.transcript.scroll_rows(100)
        await until(lambda: "New output" not in screen.text())


async def test_two_chats_in_a_folder_are_told_of_each_other_once(server):
    server.play(says("One."), says("Two."))
    async with plain_chat() as first:
        assert "Another toh" not in await settled(first)
        async with plain_chat() as second:
            assert "Another toh is running in this folder" in await settled(second)
            await say(first, "one")
            assert (await say(first, "two")).count("Another toh") == 1
    async with plain_chat() as later:
        assert "Another toh" not in await settled(later)


async def test_a_notification_tells_how_the_turn_ended(server):
    server.play(says("## **All** done."), refusal(400, "No."))
    async with plain_chat() as chat:
        await say(chat, "go")
        await say(chat, "again")
    assert [message[:7] for message in chat.view.rung] == ["All don", "Failed:"]


@pytest.mark.parametrize(
    ("environment", "sequence"),
    [
        ({"TERM": "xterm-256color", "LC_TERMINAL": "iTerm2"}, "\x1b]9;toh · a,b: {x}, y\x07"),
        ({"TERM": "xterm-kitty"}, "\x1b]99;i=toh:d=0;toh · a,b\x1b\\\x1b]99;i=toh:d=1:p=body;{x}, y\x1b\\"),
        ({"TERM": "foot"}, "\x1b]777;notify;toh · a,b;{x}, y\x07"),
        ({"TERM": "xterm-256color"}, ""),
    ],
)
async def test_each_terminal_gets_its_one_sequence_around_plain_text(workspace, environment, sequence):
    assert await notification("a;b", "{x};\x07\x9c\x1b]52;c;QQ==\x07\ny", environment, workspace) == sequence


async def test_tmux_passes_a_notification_on_to_the_attached_terminal(
    workspace, tmp_path_factory, monkeypatch
):
    (tmux := tmp_path_factory.mktemp("bin") / "tmux").write_text(
        "#!/bin/sh\necho xterm-256color WezTerm 2024"
    )
    tmux.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmux.parent), prepend=os.pathsep)
    sequence = await notification("a", "b", {"TMUX": "x", "TERM": "xterm-kitty"}, workspace)
    assert sequence == "\x1bPtmux;\x1b\x1b]9;toh · a: b\x07\x1b\\"
