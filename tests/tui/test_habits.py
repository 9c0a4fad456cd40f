"""What users of other agents try without reading the manual."""

from pathlib import Path

import pytest
from support.agent import turn
from support.chat import call, calls, says
from support.chat_screen import chat_screen
from support.chat_view import MODEL, plain_chat, say, settled, started_chat, text_in

from toh_cli.cli.flags import with_resume_value
from toh_cli.cli.launch import launch
from toh_cli.core.errors import TohError
from toh_cli.core.events import Finding
from toh_cli.core.messages import Text
from toh_cli.render.review import FindingBlock
from toh_cli.sessions import store
from toh_cli.tui import ChatStart
from toh_cli.tui.external import print_farewell


async def test_quitting_prints_the_last_exchange_and_the_totals(server, capsys):
    server.play(says("Old."), calls(call("read", path=".")), says("It is **new**.", reasoning="Hm."))
    async with plain_chat() as chat:
        await say(chat, "first")
        await say(chat, "second")
        print_farewell(chat.agent.session, chat.agent.redactor, False, chat.failure)
    *exchange, totals = filter(None, map(str.strip, capsys.readouterr().out.split("\n")))
    assert exchange == ["› second", "It is new."]
    assert totals.startswith("Session total: 150 in (60% cached) · 30 out · ")


async def test_quitting_after_a_failed_turn_says_so_until_another_succeeds(server, capsys):
    server.play(says("All fixed, and", finish="length"), says("Done."))
    async with plain_chat() as chat:
        for has_failed in (True, False):
            await say(chat, "go")
            print_farewell(chat.agent.session, chat.agent.redactor, False, chat.failure)
            assert ("The turn did not succeed" in capsys.readouterr().out) is has_failed


async def test_the_last_reply_is_copied_and_printed_after_a_compaction(server, capsys):
    server.play(says("The answer."), says("A summary."))
    async with plain_chat() as chat:
        for draft in ("go", "/compact", "/copy"):
            await say(chat, draft)
    print_farewell(chat.agent.session, chat.agent.redactor, False, chat.failure)
    assert (chat.view.copied, "The answer." in capsys.readouterr().out) == (["The answer."], True)


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("-r", "-r ?"),
        ("--mode auto --resume -m x", "--mode auto --resume ? -m x"),
        *((line, line) for line in ("-r abc hello", "--system -r", "-- -r")),
    ],
)
def test_resume_without_an_id_means_the_picker(line, meant):
    assert with_resume_value(line.split()) == meant.split()


@pytest.mark.parametrize(
    ("value", "error"), [("?", "needs a terminal"), ("fix it", "looks like a prompt"), ("", "no session ''")]
)
def test_resume_refuses_what_it_cannot_do(value, error):
    with pytest.raises(TohError, match=error):
        launch({"resume": value})


async def test_a_picked_session_opens_with_the_options_of_the_command_line(server):
    server.play(says("Earlier answer."))
    await turn("Earlier prompt")
    start = ChatStart(MODEL | {"model": "deepseek-flash"}, store.new_session(Path.cwd()), with_picker=True)
    async with started_chat(start) as chat:
        assert "Earlier prompt" in await chat.view.question()
        await chat.view.press("enter")
        assert "Earlier answer." in await settled(chat)
        assert chat.agent.selection.model == "deepseek-flash"


async def test_what_is_typed_ahead_of_the_picker_searches_and_is_never_sent(server):
    server.play(says("Earlier answer."))
    await turn("Earlier prompt")
    async with chat_screen(typed=b"earlier\r\rpro", with_picker=True) as screen:
        await screen.shows("❯ Earlier prompt")
        await screen.shows("› earlier pro")
        await screen.press("enter")
        await screen.idle()
        assert (screen.app.draft, len(server.posts)) == ("", 1)


async def test_copy_takes_one_code_block_as_it_was_written(server):
    server.play(says("1. Run\n   ```sh\n   make\n   ```\n\n````py\nif a:\n\tb = '```'\n````"))
    async with plain_chat() as chat:
        await say(chat, "go")
        await say(chat, "/copy 1")
        chat.submit("/copy code")
        await chat.view.press("down", "enter")
        assert "has 2 code blocks" in await say(chat, "/copy 3")
    assert chat.view.copied == ["make", "if a:\n\tb = '```'"]


async def test_the_title_of_a_finding_is_drawn_as_markdown():
    finding = Finding(path="a.py", line=1, severity="high", title="`f` is **wrong**", body="Fix it.")
    assert text_in(FindingBlock(finding).draw(40, False)).startswith("● f is wrong\n")


async def test_a_mention_that_attaches_nothing_is_marked(server):
    server.play(says("ok"))
    async with plain_chat() as chat:
        assert "! b.py (not found, not attached)" in await say(chat, "see @b.py")


async def test_only_a_near_command_is_suggested(server):
    async with plain_chat() as chat:
        for far in ("x", "commit", "doctor", "test", "vim"):
            assert "Did you mean" not in await say(chat, f"/{far}")
        for near, meant in {"hlep": "help", "permision": "permissions"}.items():
            assert f"Did you mean /{meant}?" in await say(chat, f"/{near}")


async def test_a_chosen_command_that_needs_an_argument_waits_for_it(server):
    async with chat_screen() as screen:
        await screen.type("/bt\rwhy")
        await screen.shows("› /btw why")
        await screen.type("\x15src\x10")
        await screen.shows("─ Commands")
        await screen.type("add-dir\r")
        await screen.shows("› /add-dir src")


async def test_backslash_and_enter_make_a_new_line_and_tab_goes_into_a_folder(server, workspace):
    (workspace / "src/deep").mkdir(parents=True)
    (workspace / "src/deep/a.py").touch()
    async with chat_screen() as screen:
        await screen.type("one\\\r@sr\t")
        await screen.shows("› one\n  @src/\n")
        await screen.shows("src/deep/a.py")
        screen.app.draft = ""
        await screen.type("!ls \\\r-l")
        await screen.shows("› !ls \\\n  -l")


async def test_text_that_starts_like_a_command_stays_a_prompt_at_the_start_and_when_recalled(server):
    server.play(says("ok"), says("ok"))
    async with plain_chat(first=[Text("!touch made")]) as chat:
        await settled(chat)
        chat.submit("/rewind")
        await chat.view.press("enter")
        await settled(chat)
        chat.remember(chat.pastes.tag_for("![badge](a.svg)"))
        assert (chat.view.draft, chat.history.prompts[-1]) == (" !touch made", " ![badge](a.svg)")
    assert (len(server.posts), Path("made").exists()) == (1, False)


async def test_piped_text_runs_no_command_and_attaches_no_file(server, workspace):
    server.play(says("ok"))
    (workspace / "a.txt").write_text("private")
    start = ChatStart(MODEL, store.new_session(workspace), [Text("/check make @a.txt")], is_piped=True)
    async with started_chat(start) as chat:
        await settled(chat)
    assert server.posts[0].json["messages"][-1]["content"] == " /check make @a.txt"


async def test_a_huge_command_is_still_a_command_when_it_is_folded(server):
    server.play(says("ok"))
    async with plain_chat(first=[Text("/plan " + "word " * 3000)]) as chat:
        await settled(chat)
        assert chat.agent.mode == "plan"
