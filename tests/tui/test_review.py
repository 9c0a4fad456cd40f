"""The review screen of /diff."""

import asyncio
from pathlib import Path

from support.chat import call, calls, says
from support.chat_screen import chat_screen
from support.chat_view import plain_chat, say, settled, text_of_dialog
from support.program import needs

from toh_cli.core.diffs import describe_change
from toh_cli.core.events import ApprovalRequest
from toh_cli.core.messages import FileChange
from toh_cli.render import diff
from toh_cli.tui.commands.review import ReviewScreen
from toh_cli.tui.questions import ask_approval

BEFORE = "".join(f"line {n}\n" for n in range(1, 41))
TWO_HUNKS = BEFORE.replace("line 2\n", "two\n").replace("line 30\n", "thirty\n")


def writes(files):
    return calls(
        *(call("write", f"c{n}", path=path, content=text) for n, (path, text) in enumerate(files.items()))
    )


def pointed(screen):
    return screen.change.path, screen.file.lines[screen.file.position].text


async def test_keys_move_by_line_hunk_and_file():
    screen = ReviewScreen(
        [describe_change(name, BEFORE, TWO_HUNKS) for name in "ab"] + [FileChange("c")], "it"
    )
    for key, place in [
        ("down", ("a", "two")),
        ("n", ("a", "line 30")),
        ("n", ("b", "line 2")),
        ("p", ("a", "line 30")),
        ("right", ("b", "line 2")),
        ("end", ("b", "line 33")),
    ]:
        screen.press(key)
        assert pointed(screen) == place
    screen.press("tab")
    assert "No lines to show" in text_of_dialog(screen, 80)


async def test_the_mouse_picks_files_and_lines_in_both_layouts():
    for width, first_line_row in ((80, 3), (160, 1)):
        screen = ReviewScreen([describe_change(name, BEFORE, TWO_HUNKS) for name in "ab"], "it").reopened()
        screen.draw(width, 20)
        screen.click(3, 1, 1)
        screen.draw(width, 20)
        screen.click(60, first_line_row + 2, 2)
        assert (pointed(screen), screen.answer.result()) == (("b", "two"), "remark")
        screen.wheel(3, 0, "up")
        screen.reopened().click(width - 4, first_line_row - 1, 1)
        assert (screen.change.path, screen.answer.result()) == ("a", "revert")


async def test_only_what_is_in_view_is_laid_out(monkeypatch):
    drawn, highlight = [], diff.highlight
    monkeypatch.setattr(diff, "highlight", lambda text, language: drawn.append(text) or highlight(text, ""))
    huge = describe_change("huge", "", "".join(f"{n}\n" for n in range(50_000)) + "x" * 100_000 + "\n")
    screen = ReviewScreen([huge, *(FileChange(f"file{n}") for n in range(500))], "it")
    screen.press("end")
    shown = text_of_dialog(screen, 160)
    assert "50000 + 49999" in shown
    assert "100,000 characters in all" in shown
    assert len(drawn) < 200


@needs("git")
async def test_remarks_become_one_prompt_in_which_cited_text_does_nothing(server):
    Path("private.txt").write_text("not for the model")
    server.play(writes({"!a": "one\nsee @private.txt\n", "b": "two\n"}), says("Written."), says("Fixed."))
    async with plain_chat(mode="full") as chat:
        await say(chat, "write")
        chat.submit("/diff")
        for key, remark in (("down", "Drop this"), ("right", "Why?")):
            await chat.view.press(key, "enter")
            await chat.view.answer(remark)
        await chat.view.press("escape")
        await settled(chat)
        await say(chat, chat.view.draft)
    prompt = server.posts[-1].json["messages"][-1]["content"]
    assert prompt.endswith("In !a:2\n> see @private.txt\nDrop this\n\nIn b:1\n> two\nWhy?")
    assert "not for the model" not in prompt


@needs("git")
async def test_reverting_asks_first_shows_a_conflict_and_tells_the_model(server):
    server.play(writes({"a": "one\n", "b": "two\n"}), says("Written."), says("Noted."))
    async with plain_chat(mode="full") as chat:
        await say(chat, "write")
        Path("b").write_text("mine\n")
        chat.submit("/diff")
        await chat.view.press("r", "y")
        assert "1 file changed" in await chat.view.question()
        await chat.view.press("r")
        assert "b is in conflict" in await chat.view.question()
        await chat.view.press("enter", "escape")
        assert "Reverted a." in await say(chat, "go on")
    assert (Path("a").exists(), Path("b").read_text()) == (False, "mine\n")
    assert "reverted your changes to 1 file: a" in server.posts[-1].json["messages"][-1]["content"]


async def test_a_diff_in_an_approval_has_the_transcripts_shade(server, configure):
    configure('[chat]\ntitles = false\ntheme = "dark"\n')
    server.play(writes({"a": "added\n"}), says("Written."))
    async with chat_screen(mode="ask") as screen:

        def shade(widget):
            return next(
                span.style.bgcolor
                for strip in screen.strips(widget)
                for span in strip
                if span.text == "added"
            )

        await screen.type("write\r")
        await screen.shows("1 + added")
        asked = shade(screen.app.dock.query_one("#above"))
        await screen.type("y\r")
        await screen.shows("Written.")
        assert asked == shade(screen.app.transcript) != screen.app.transcript.rich_style.bgcolor


async def test_an_approval_and_a_review_do_not_get_in_each_others_way(server):
    server.play(writes({"a": "one\n"}), says("Written."))
    async with chat_screen(allow=["edit:*"]) as screen:
        await screen.type("go\r")
        await screen.shows("Written.")
        await screen.type("/diff\r")
        await screen.shows("1 file changed")
        request = ApprovalRequest("c", "bash", "command", "make")
        asking = asyncio.create_task(ask_approval(screen.app.chat, request))
        await screen.shows("A question is waiting")
        await screen.type("\rWhy?\r")
        await screen.shows("↳ Why?")
        await screen.press("escape")
        await screen.shows("Run this command?")
        screen.app.draft = ""
        await screen.type("/diff\r")
        await screen.shows("1 file changed")
        await screen.type("qy\r")
        assert (await asking).allow
