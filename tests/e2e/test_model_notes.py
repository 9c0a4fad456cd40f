"""What toh adds to a result for the model reaches the model, and none of the user's logs."""

import html
from pathlib import Path

from support.chat import call, calls, says
from support.chat_view import plain_chat, say
from support.program import DEEPSEEK

from toh_cli.core.messages import Note, ToolResult, UserMessage
from toh_cli.sessions import store
from toh_cli.sessions.session import Summary

COMMAND = "echo 'a   b'\n\texit 3"
WORK = calls(
    call("bash", "c1", command=COMMAND),
    call("bash", "c2", command="rm x"),
    call("bash", "c3", command="sleep 9", timeout=0.01),
)
NOTES = ("[Exit code 3]", "Do not try it another way", "Raise `timeout`")
FACTS = ("exit 3", "Denied by the user's rule bash:rm *.", "timed out after 0.01 s")


def assert_for_the_user(log):
    assert [note for note in NOTES if note in log] == []
    assert [fact for fact in FACTS if fact not in log] == []


def test_stderr_and_exports_leave_the_notes_out(cli, server):
    server.play(WORK, says("Done."))
    stderr = cli(*DEEPSEEK, "--mode", "full", "--deny", "bash:rm *", "go").err
    assert all(note in str(server.posts[-1].json) for note in NOTES)
    assert_for_the_user(stderr)
    assert "› bash echo 'a   b'\n  > \texit 3\n" in stderr
    [session] = store.list_sessions(Path.cwd())
    for format in ("markdown", "html"):
        export = html.unescape(cli("sessions", "export", session.id, "--format", format).out)
        assert_for_the_user(export)
        assert COMMAND in export


async def test_a_resumed_chat_shows_results_the_users_command_and_the_summary_as_the_live_one_did(server):
    server.play(WORK, says("Done."), says("The gist."))
    async with plain_chat(mode="full", deny=["bash:rm *"]) as chat:
        for draft in ("go", "!echo 'x   y'", "/compact"):
            live = await say(chat, draft)
        await chat.show_branch()
        for shown in (live, str(chat.view.transcript)):
            assert_for_the_user(shown)
            assert "\n! echo 'x   y'" in shown
            assert "Ctrl+O shows the summary" in shown
        assert [each.shown for each in chat.agent.session.transcript() if isinstance(each, Summary)] == [
            "The gist."
        ]


def test_records_of_the_first_release_show_well():
    assert ToolResult("c1", "bash", "oops\n[Exit code 1]", "error", exit_code=1).shown == "oops"
    note = Note("<summary of the earlier conversation>\nThe gist.\n</summary>\nCarry on from here.")
    assert Summary((UserMessage((note,)),), 0).shown == "The gist."


def test_output_that_only_looks_like_a_note_is_kept():
    assert ToolResult("c1", "bash", "[Exit code 1]", exit_code=0).shown == "[Exit code 1]"
