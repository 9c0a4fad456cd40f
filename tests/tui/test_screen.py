"""Keys and looks, under Textual's pilot."""

import asyncio

import PIL.Image
import pytest
from rich.color import ColorType
from support.chat import call, calls, delta, says
from support.chat_screen import chat_screen
from support.scenes import HOSTILE, ORIGIN
from support.server import Reply, refusal
from support.waiting import until
from textual import events

from toh_cli.core.events import TextDelta
from toh_cli.core.messages import AssistantMessage, Text, UserMessage
from toh_cli.sessions import store
from toh_cli.tui.dialogs import TextPrompt
from toh_cli.tui.drafts import History
from toh_cli.tui.terminal import KeyReader

ENDLESS = Reply([delta(content="Half an ans"), 60])


def last_prompt(server):
    return server.posts[-1].json["messages"][-1]["content"]


def long_session(workspace, turns):
    session = store.new_session(workspace, stored=False)
    for n in range(turns):
        session.append(UserMessage((Text(f"question {n}"),), f"t{n}"))
        session.append(AssistantMessage((Text(f"answer {n}"),), ORIGIN))
    return session


@pytest.fixture
def at_home(workspace, monkeypatch):
    monkeypatch.setenv("HOME", str(workspace.parent))


async def test_a_turn_with_its_queue_at_60_columns(server, at_home):
    server.play(ENDLESS)
    async with chat_screen((60, 13)) as screen:
        await screen.type("hello\r")
        await screen.shows("Writing")
        await screen.type("use tabs\rthen test\x1b\rnext")
        await screen.shows("› next")
        await screen.shows("↳ use tabs")
        await screen.pilot.pause()
        lines = screen.text().split("\n")
        assert lines.pop(5).endswith("Esc to interrupt")
        assert lines.pop().endswith("ask mode")
        assert lines == [
            "",
            "› hello",
            "",
            "  Half an ans",
            "",
            "↳ use tabs                                at the next step",
            "↳ then test                                after this turn",
            "─" * 58,
            "› next",
            "─" * 58,
            "  ~/project                deepseek-v4-pro · thinking high",
        ]
        await screen.press("escape")
        await screen.shows("⊘ Interrupted")
        assert screen.app.draft == "use tabs\n\nthen test\n\nnext"


async def test_an_approval_stands_above_the_editor_which_keeps_its_draft(server, workspace):
    (workspace / "calc.py").write_text("a - b\n")
    server.play(calls(call("edit", path="calc.py", old_text="-", new_text="+")), says("Done."))
    async with chat_screen((60, 24)) as screen:
        await screen.type("fix it\r")
        await screen.shows("interrupt the turn")
        await screen.pilot.pause()
        assert screen.text().split("\n")[-15:] == [
            "─ Approval " + "─" * 47,
            "? Edit calc.py?  +1 -1",
            "   1 - a - b",
            "   1 + a + b",
            "",
            "❯ y     Yes, once",
            "  s     Yes, and allow edit:calc.py for this session",
            "  a     Yes, and always allow edit:calc.py",
            "  e     Yes, but edit that rule first",
            "  auto  Yes, and switch to auto mode",
            "  n     No",
            "─" * 58,
            "› Or type what to do instead",
            "─" * 58,
            "  ↑↓ move · Enter choose · Esc interrupt the turn",
        ]
        await screen.type("my draft" + "\x1b[A" * 3 + "\r")
        await screen.shows("› edit:calc.py")
        await screen.type("\r")
        await screen.shows("› my draft")
        await screen.idle()
    assert (workspace / "calc.py").read_text() == "a + b\n"


async def test_a_click_chooses_but_an_approval_takes_two(server, workspace):
    server.play(calls(call("bash", command="touch made")), says("Done."))
    async with chat_screen() as screen:

        async def click(text, times=1):
            await screen.shows(text)
            await screen.pilot.pause()
            row = next(y for y, line in enumerate(screen.text().split("\n")) if text in line)
            await screen.pilot.click(offset=(8, row), times=times)

        await screen.type("/")
        await click("/thinking [level]")
        await screen.type("\r")
        await click("No reasoning")
        await screen.shows("thinking off")
        await screen.type("go\r")
        await click("Yes, once")
        await click("  No")
        await screen.shows("❯ n  ")
        await click("Yes, once", times=2)
        await screen.shows("Done.")
    assert (workspace / "made").exists()


@pytest.mark.parametrize("keys", ["\x04", "\x03\x03", "/quit\r"])
@pytest.mark.parametrize("question", ["Run this command?", "Choose a provider"])
async def test_every_way_to_quit_works_at_a_question(server, workspace, monkeypatch, question, keys):
    server.play(calls(call("bash", command="touch made")))
    unready = {"provider": None, "model": None} if question == "Choose a provider" else {}
    if unready:
        monkeypatch.delenv("DEEPSEEK_API_KEY")
    async with chat_screen(**unready) as screen:
        await screen.type("" if unready else "go\r")
        await screen.shows(question)
        for event in KeyReader().feed(keys.encode()):
            screen.app.post_message(event)
        await until(lambda: screen.app.return_code == 0)
    assert not (workspace / "made").exists()


async def test_keys_apply_in_order_and_only_enter_sends(server):
    server.play(says("Fine."))
    async with chat_screen() as screen:
        await screen.type("onx\x7fe\ntwo\x1b[13;2u世界 ")
        await screen.paste("a\r\nb\x1b[2J\rc\r")
        await screen.type("end")
        await screen.shows("end")
        assert not server.posts
        await screen.type("\r")
        await screen.shows("Fine.")
    assert last_prompt(server) == "one\ntwo\n世界 a\nb\nc\nend"


async def test_what_was_typed_at_the_first_frame_acts_as_if_typed_now(server):
    server.play(says("Fine."))
    typed = "/mode auto\rac\x1b[Db\x05\x1b[200~ d\re\x1b[201~\rnext 世界".encode()
    async with chat_screen(typed=typed) as screen:
        await screen.shows("Fine.")
        assert (screen.app.draft, screen.app.chat.agent.mode) == ("next 世界", "auto")
    assert last_prompt(server) == "abc d\ne"


async def test_a_prompt_typed_at_the_first_frame_goes_into_no_dialog_of_the_start(server, monkeypatch):
    monkeypatch.delenv("DEEPSEEK_API_KEY")
    async with chat_screen(typed=b"fix it\rand", provider=None, model=None) as screen:
        await screen.shows("Your prompt is sent once")
        assert (screen.app.draft, screen.app.chat.agent.queued) == ("and", [("fix it", False)])


async def test_ctrl_c_at_the_first_frame_takes_back_the_first_prompt(server):
    async with chat_screen(first=[Text("go")], typed=b"\x03") as screen:
        await screen.shows("ask mode")
        await screen.idle()
        assert (screen.app.draft, server.posts) == ("go", [])


@pytest.mark.parametrize("keys", [b"\x04", b"\x03" * 4, b"/quit\r"])
async def test_what_is_typed_after_quitting_is_not_for_the_chat(server, workspace, keys):
    async with chat_screen(typed=b"early\r" + keys + b"ls\r") as screen:
        await until(lambda: screen.app.return_code == 0)
    assert (server.posts, History(workspace).prompts) == ([], ["early"])


async def test_what_is_typed_after_an_early_ctrl_z_is_not_for_the_chat(server):
    async with chat_screen(typed=b"ab\x1afg\r") as screen:
        await screen.idle()
        assert (screen.app.draft, server.posts) == ("ab", [])


async def test_typing_does_not_answer_a_command_that_had_to_wait(server, workspace, monkeypatch):
    monkeypatch.setattr("toh_cli.tui.keyboard._TYPING_PAUSE_SECONDS", 60)
    server.play(calls(call("write", path="made", content="x")), says("Done."))
    async with chat_screen(mode="auto", typed=b"go\r/undo\rwh") as screen:
        await screen.shows("Done.")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(screen.shows("Undo the files"), 0.3)
        await screen.type("y")
        await screen.shows("› why")
    assert (workspace / "made").exists()


async def test_a_prompt_typed_after_one_shift_tab_too_many_does_not_confirm_full_mode(server):
    async with chat_screen(typed=b"\x1b[Z\x1b[Zfix my bug\r", mode="auto") as screen:
        await screen.shows("plan mode")
        await screen.idle()
        assert screen.app.chat.agent.mode == "plan"


@pytest.mark.parametrize(
    ("keys", "draft"),
    [
        ("/undo\r", "/undo"),
        ("/undo\rlater\t", "later"),
        ("later\x1b[15~", "later"),
        ("!ls\r/check make\rlater\t", "later"),
    ],
)
async def test_a_queued_command_does_not_return_to_the_editor_ahead_of_a_prompt(server, keys, draft):
    server.play(ENDLESS)
    async with chat_screen(typed=b"go\r") as screen:
        await screen.shows("Half an ans")
        await screen.type(keys)
        await screen.press("escape")
        await screen.shows("Interrupted")
        assert screen.app.draft == draft


async def test_spaces_and_joiners_of_every_script_can_be_typed(server):
    text = "世\u3000界\u00a0! می\u200cروم 👩\u200d🔬"
    async with chat_screen() as screen:
        await screen.type(f"{text}\t\x00")
        await screen.shows("🔬")
        assert screen.app.draft == text


async def test_a_long_paste_is_a_tag_that_one_backspace_removes(server):
    server.play(says("Fine."))
    async with chat_screen() as screen:
        await screen.paste("kept\n" * 50)
        await screen.paste("dropped\n" * 50)
        await screen.shows("[Paste 1: 50 lines][Paste 2: 50 lines]")
        await screen.type("\x7f\r")
        await screen.shows("Fine.")
    assert last_prompt(server) == "kept\n" * 50


async def test_a_dropped_image_is_attached_and_stays_if_the_model_cannot_see_it(server, workspace):
    PIL.Image.new("RGB", (8, 8), "red").save(workspace / "my shot.png")
    async with chat_screen() as screen:
        await screen.paste(f"'{workspace}/my shot.png' ")
        await screen.type("what is it?\r")
        await screen.shows("accepts text only")
        await screen.idle()
        assert screen.app.draft == "[Image 1: my shot.png] what is it?"
        await screen.press("ctrl+v")
        await screen.shows("There is no clipboard")


async def test_commands_and_files_are_completed(server, workspace):
    (workspace / "src").mkdir()
    (workspace / "src/my parser.py").touch()
    async with chat_screen() as screen:
        await screen.type("/cont")
        await screen.shows("❯ /context")
        await screen.type("\r")
        await screen.shows("Tool definitions")
        await screen.type("see @prsr\tnow")
        await screen.shows('› see @"src/my parser.py" now')


async def test_a_draft_survives_clearing_browsing_and_quitting(server, workspace):
    async with chat_screen() as screen:
        await screen.type("cleared\x03unsent\x1b[A")
        await screen.shows("› cleared")
    assert set(History(workspace).prompts) == {"cleared", "unsent"}


async def test_the_retry_key_retries_and_otherwise_searches_the_history(server):
    server.play(refusal(400, "Not today"), says("Now."))
    async with chat_screen() as screen:
        await screen.type("hello\r")
        await screen.shows("Ctrl+R to retry")
        await screen.idle()
        await screen.press("ctrl+r")
        await screen.shows("Now.")
        await screen.idle()
        await screen.press("ctrl+r")
        await screen.shows("❯ hello")


async def test_each_shortcut_opens_its_dialog(server, workspace):
    async with chat_screen(session=long_session(workspace, 1), mode="auto") as screen:
        dialogs = {
            ("question_mark",): "Keys",
            ("ctrl+p",): "Commands",
            ("ctrl+f",): "Find",
            ("shift+tab", "shift+tab"): "Switch to full mode?",
            ("escape", "escape"): "Go back to before a prompt",
        }
        for keys, title in dialogs.items():
            await screen.press(*keys)
            await screen.shows(f"─ {title} ─")
            await screen.press("escape")
            await screen.shows("› Ask")


async def test_outside_text_is_literal_in_every_part_of_the_screen(server, workspace):
    (workspace / "[b]x[").touch()
    server.play(calls(call("bash", command=f"touch {HOSTILE}")), refusal(400, HOSTILE))
    async with chat_screen((100, 40)) as screen:
        app = screen.app
        await screen.type("/rename [/tmp] title[b\r@x[")
        await screen.shows("❯ [b]x[")
        await screen.shows("[/tmp] title[b ─")
        await screen.type("\x03[/prompt]\r")
        await screen.shows("$ touch [/tmp] x[b \\x1b[2J")
        await screen.type("n\r")
        await screen.shows("answered 400: [/tmp] x[b")
        app.chat.tasks.start(app.open(TextPrompt(HOSTILE, [HOSTILE], placeholder=HOSTILE)))
        await screen.shows("› [/tmp] x[b")
        assert not {"\x1b", "\x9b", "\u202e"} & set(screen.text())


async def test_a_secret_is_masked_and_cannot_be_undone_into_the_draft(server):
    async with chat_screen() as screen:
        asking = screen.app.chat.tasks.start(screen.app.open(TextPrompt("Key", secret=True)))
        await screen.shows("─ Key ─")
        await screen.paste(" hunter2\n")
        await screen.shows("› •••••••")
        await screen.type("\r\x1f\x1f!")
        await screen.shows("shell command")
        assert (await asking, screen.app.draft) == ("hunter2", "!")


async def test_a_long_session_adds_no_widget_and_holds_its_place_when_scrolled(server, workspace):
    server.play(says("A new answer."))
    async with chat_screen(session=long_session(workspace, 1000)) as screen:
        app = screen.app
        await screen.shows("answer 999")
        assert len(app.screen.query("*")) < 10
        await screen.press("pageup")
        await until(lambda: "answer 999" not in screen.text())
        top = screen.text().split("\n")[:10]
        app.transcript.show(TextDelta("More.\n\n" * 50))
        await screen.idle()
        assert screen.text().split("\n")[:10] == top
        await screen.press("ctrl+home")
        await screen.shows("question 0")
        await screen.press("escape")
        await screen.shows("More.")


async def test_a_drag_copies_and_claims_no_more_than_is_known(server, workspace):
    async with chat_screen(session=long_session(workspace, 1)) as screen:
        await screen.shows("answer 0")
        row = screen.text().split("\n").index("  answer 0")
        await screen.pilot.mouse_down(offset=(3, row))
        await screen.pilot.hover(offset=(30, row))
        await screen.pilot.mouse_up(offset=(30, row))
        await screen.shows("Asked the terminal to copy 8 characters")
        assert screen.app.clipboard == "answer 0"
        assert screen.app.dock.editor.has_focus


@pytest.mark.parametrize(
    ("theme", "no_color", "kinds"),
    [
        ("auto", False, {ColorType.DEFAULT, ColorType.STANDARD}),
        ("light", False, {ColorType.TRUECOLOR}),
        ("light", True, {ColorType.DEFAULT}),
    ],
)
async def test_colours_are_the_terminals_the_themes_or_none(
    configure, monkeypatch, server, theme, no_color, kinds
):
    configure(f'[chat]\ntheme = "{theme}"')
    if no_color:
        monkeypatch.setenv("NO_COLOR", "1")
    async with chat_screen() as screen:
        await screen.shows("ask mode")
        widgets = [screen.app.transcript, *screen.app.query("Pane, Editor")]
        styles = [span.style for widget in widgets for strip in screen.strips(widget) for span in strip]
        colours = [colour for style in styles if style for colour in (style.color, style.bgcolor) if colour]
        assert {colour.type for colour in colours} == kinds


async def test_the_bell_rings_only_for_a_user_who_is_elsewhere(server, monkeypatch):
    server.play(says("Fine."))
    async with chat_screen() as screen:
        rings = []
        monkeypatch.setattr(screen.app, "bell", lambda: rings.append(True))
        await screen.idle()
        screen.app.post_message(events.AppBlur())
        await until(lambda: not screen.app.app_focus)
        assert not rings
        screen.app.keyboard.send("hello")
        await screen.idle()
        assert rings
