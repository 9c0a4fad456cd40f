"""Questions that open by themselves take only a deliberate answer."""

import shutil
import subprocess

import pytest
from support.chat import call, calls, results, says
from support.chat_screen import chat_screen
from support.chat_view import plain_chat, settled
from support.program import DEEPSEEK
from support.waiting import until

from toh_cli.config.project import save_chat_mode, saved_chat_mode
from toh_cli.core.events import ApprovalRequest
from toh_cli.core.messages import Text
from toh_cli.tools.permissions.rules import saved_rules
from toh_cli.tui.drafts import History
from toh_cli.tui.questions import ask_approval

TOUCH = calls(call("bash", command="touch made"))
UP, DOWN = "\x1b[A", "\x1b[B"
OFFER = "Work without asking?"


@pytest.fixture
def repository(workspace, monkeypatch):
    """One in which the sandbox works."""
    subprocess.run(["git", "init", "-q"], check=True)
    monkeypatch.setattr("toh_cli.tools.sandbox.sandbox_status", lambda root: (True, "a sandbox"))
    return workspace


async def approval(screen, draft=""):
    """Start a turn whose question finds `draft` in the editor."""
    screen.app.keyboard.send("go")
    screen.app.draft = draft
    await screen.shows("Run this command?")


async def assert_unanswered(screen):
    await screen.pilot.pause(0.05)
    assert not screen.app.dock.question.answer.done()


@pytest.mark.parametrize(
    ("before", "after", "feedback"),
    [
        ("", "actually, keep that folder", "actually, keep that folder"),
        ("", "yes but later?", "yes but later?"),
        ("", "No, use mkdir", "use mkdir"),
        ("do it the other wa", "y", "do it the other way"),
        ("wait a moment", "", "wait a moment"),
    ],
)
async def test_a_sentence_refuses_and_says_what_to_do_instead(server, workspace, before, after, feedback):
    server.play(TOUCH, says("Done."))
    async with chat_screen() as screen:
        await approval(screen, before)
        await screen.type(after)
        await screen.shows("─ No, and do this instead ─")
        await screen.type("\r")
        await screen.shows("Done.")
        assert screen.app.draft == ""
    assert results(server.posts[1])[0].endswith(f"They said: {feedback}")
    assert (list(workspace.iterdir()), saved_rules(workspace)) == ([], [])
    assert History(workspace).prompts[-1] == before + after


@pytest.mark.parametrize(
    ("keys", "runs"),
    [("", True), ("y", True), (" Yes ", True), ("no", False), (UP, False), ("ac\x7f\x7f", True)],
)
async def test_enter_takes_a_whole_answer_or_the_pointer(server, workspace, keys, runs):
    server.play(TOUCH, says("Done."))
    async with chat_screen() as screen:
        await approval(screen)
        await screen.type(keys)
        await assert_unanswered(screen)
        await screen.type("\r")
        await screen.shows("Done.")
        assert screen.app.draft == ""
    assert ((workspace / "made").exists(), saved_rules(workspace)) == (runs, [])


@pytest.mark.parametrize(
    ("before", "keys"),
    [("y", "\r"), ("y", "es\r"), ("a", "\r"), ("", " \r"), ("", "\x1b[200~y\r\x1b[201~"), ("", "y\rmore")],
)
async def test_type_ahead_a_space_and_a_paste_answer_nothing(server, before, keys):
    server.play(TOUCH)
    async with chat_screen() as screen:
        await approval(screen, before)
        await screen.type(keys)
        await assert_unanswered(screen)


async def test_an_early_enter_answers_nothing_and_loses_nothing(server, workspace, enter_delay):
    server.play(TOUCH, says("Done."))
    enter_delay(60)
    async with chat_screen() as screen:
        await approval(screen)
        for keys in ("\r", "use tabs\r", "y\r", "n\r"):
            await screen.type(keys)
            await assert_unanswered(screen)
        await screen.shows("Too soon")
        await screen.shows("↳ use tabs")
        enter_delay(-60)
        await screen.type("\r")  # It confirms the "n".
        await screen.shows("Done.")
    assert server.posts[1].json["messages"][-1]["content"] == "use tabs"
    assert not (workspace / "made").exists()


async def test_a_held_enter_answers_one_question_and_leaves_the_draft(server, workspace, enter_delay):
    server.play(calls(call("bash", command="touch one"), call("bash", command="touch two")), says("Done."))
    async with chat_screen() as screen:
        await approval(screen, "half a thought")
        await screen.type(DOWN)
        await screen.type("\r")
        await until(lambda: (workspace / "one").exists())
        enter_delay(60)
        await screen.type("\r\n\r")
        await screen.shows("$ touch two")
        await screen.type("\r\r")
        await assert_unanswered(screen)
        assert screen.app.draft == "half a thought"


async def test_a_refusal_carries_its_long_paste_and_its_file(server, workspace):
    (workspace / "plan.md").write_text("The plan")
    server.play(TOUCH, says("Done."), says("Done."))
    async with chat_screen() as screen:
        await approval(screen, "follow @plan.md and ")
        await screen.paste("line\n" * 50)
        await screen.type("\r")
        await screen.idle()
    assert "line\n" * 49 in results(server.posts[1])[0]
    assert b"The plan" in server.posts[-1].body


@pytest.mark.parametrize(("key", "is_saved"), [("s", False), ("a", True)])
async def test_a_rule_lasts_for_the_session_or_is_saved_and_can_be_removed(server, workspace, key, is_saved):
    server.play(TOUCH, TOUCH, says("Done."))
    async with plain_chat(deny=["bash:rm *"]) as chat:
        chat.submit("go")
        await chat.view.answer(key)
        assert ("Saved the rule bash:touch" in await settled(chat)) == is_saved
        assert bool(saved_rules(workspace)) == is_saved
        chat.submit("/permissions")
        allowed, denied = (
            " ".join(row.split()) for row in (await chat.view.question()).split("\n") if ":" in row
        )
        assert allowed.endswith("saved for this project" if is_saved else "for this session")
        assert denied == "bash:rm * for this session"
        await chat.view.press("enter", "y", "escape")
        assert "Removed: bash:touch" in await settled(chat)
        assert ([rule.text for rule in chat.agent.rules()], saved_rules(workspace)) == (["bash:rm *"], [])


async def test_a_rule_is_removed_from_the_users_settings_but_not_from_a_projects(
    server, configure, home, workspace
):
    configure('# Mine\nallow = ["edit:a", "edit:b"]\n')
    (workspace / ".toh").mkdir()
    (workspace / ".toh/config.toml").write_text('deny = ["edit:c"]')
    async with plain_chat() as chat:
        await settled(chat)
        chat.agent.mode = "auto"
        chat.submit("/permissions")
        await chat.view.press("enter", "y", "down", "enter", "y")
        assert "is in a settings file" in await settled(chat)
        assert ([rule.text for rule in chat.agent.rules()], chat.agent.mode) == (["edit:c", "edit:b"], "auto")
    assert (home / "config.toml").read_text() == '# Mine\nallow = ["edit:b"]\n'


async def test_a_sentence_is_no_answer_to_a_yes_or_no_question(server):
    async with chat_screen() as screen:
        server.play(says("Done."))
        request = ApprovalRequest("c1", "deploy", "question", "To production?")
        asking = screen.app.chat.tasks.start(ask_approval(screen.app.chat, request))
        await screen.shows("❯ n  No")
        await screen.type("use tabs\r")
        await assert_unanswered(screen)
        await screen.type("yes\r")
        assert (await asking).allow


async def test_an_approval_can_switch_to_auto(server, workspace):
    server.play(*(calls(call("write", path=name, content="x")) for name in "ab"), says("Done."))
    async with plain_chat() as chat:
        chat.submit("go")
        await chat.view.answer("auto")
        await settled(chat)
        assert chat.status.footer.mode == "auto"
    assert (workspace / "b").exists()


async def test_a_prompt_typed_at_the_trust_question_waits_and_trusts_nothing(server, workspace):
    (workspace / ".toh").mkdir()
    (workspace / ".toh/config.toml").write_text('mode = "full"')
    server.play(says("Done."))
    async with chat_screen() as screen:
        await screen.shows("Trust these settings?")
        await screen.type("you there?\r")
        await assert_unanswered(screen)
        await screen.type("\r")
        await screen.shows("Done.")
        assert screen.app.chat.agent.mode == "ask"


async def test_settings_that_appear_during_a_chat_name_the_trust_command(server, workspace):
    server.play(says("Done."))
    async with plain_chat() as chat:
        await settled(chat)
        (workspace / ".toh").mkdir()
        (workspace / ".toh/config.toml").write_text('mode = "full"')
        chat.submit("go")
        assert "Review them with /trust." in await settled(chat)


@pytest.mark.parametrize(("answer", "mode"), [("y", "auto"), ("n", "ask")])
async def test_auto_is_offered_once_for_a_repository(server, repository, monkeypatch, answer, mode):
    async with plain_chat() as chat:
        assert OFFER in await chat.view.question()
        await chat.view.answer(answer)
        await settled(chat)
        assert chat.agent.mode == mode
    (repository / "app").mkdir()
    monkeypatch.chdir(shutil.move(repository, repository.with_name("renamed")) / "app")
    async with plain_chat() as chat:
        await settled(chat)
        assert chat.agent.mode == mode
        chat.submit("/permissions")
        assert f"Start chats in {mode} mode" in await chat.view.question()
        await chat.view.press("enter", "y", "escape")
        await settled(chat)
    async with plain_chat() as chat:
        assert OFFER in await chat.view.question()


@pytest.mark.parametrize("reason", ["flag", "setting", "project", "no sandbox", "no repository"])
async def test_auto_is_not_offered(server, repository, configure, monkeypatch, reason):
    if reason == "setting":
        configure('mode = "ask"')
    elif reason == "project":
        (repository / ".toh").mkdir()
        (repository / ".toh/config.toml").write_text('mode = "ask"')
    elif reason == "no sandbox":
        monkeypatch.setattr("toh_cli.tools.sandbox.sandbox_status", lambda root: (False, "none"))
    elif reason == "no repository":
        shutil.rmtree(repository / ".git")
    async with plain_chat(mode="ask" if reason == "flag" else None) as chat:
        await settled(chat)
        assert (chat.view.dialog, chat.agent.mode) == (None, "ask")


async def test_the_offer_gives_way_to_a_prompt(server, repository):
    server.play(says("Done."))
    async with chat_screen() as screen:
        await screen.type("yes and")
        await screen.shows(OFFER)
        await screen.type(" no\r")
        await screen.shows("Done.")
        await screen.idle()
    assert server.posts[0].json["messages"][-1]["content"] == "yes and no"
    assert saved_chat_mode(repository) is None


async def test_the_offer_follows_a_first_prompt_and_a_yes_then_is_for_the_model(server, repository):
    server.play(says("Shall I?"), says("Done."))
    async with chat_screen(first=[Text("go")]) as screen:
        await screen.shows(OFFER)
        await screen.type("yes\r")
        await screen.shows("Done.")
    assert saved_chat_mode(repository) is None


def test_a_one_shot_turn_keeps_asking(cli, server, repository):
    save_chat_mode(repository, "auto")
    server.play(calls(call("write", path="a", content="x")), says("Done."))
    assert cli(*DEEPSEEK, "go", "--json", status=6).json["error"]["reason"] == "PERMISSION_DENIED"
