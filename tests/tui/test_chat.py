"""Prompts, the queue and approvals, without a screen."""

import pytest
from support.chat import call, calls, delta, results, says
from support.chat_view import plain_chat, say, settled
from support.program import KEY
from support.server import Reply, refusal
from support.waiting import until

from toh_cli.core.errors import TohError
from toh_cli.core.messages import Note, Text
from toh_cli.core.storage import locked
from toh_cli.sessions import store
from toh_cli.tui.drafts import History

ENDLESS = Reply([delta(content="Half an ans"), 60])
TOUCH = calls(call("bash", command="touch made"))


def prompts(request):
    return [message["content"] for message in request.json["messages"] if message["role"] == "user"]


async def streaming(chat):
    chat.submit("first")
    await until(lambda: "Half an ans" in str(chat.view.transcript))


async def test_a_prompt_is_answered_and_the_footer_learns_its_figures(server):
    server.play(says("Hello."))
    async with plain_chat() as chat:
        assert "› hi\n\n  Hello." in await say(chat, "hi")
        footer = chat.status.footer
    assert (footer.model, footer.thinking, footer.mode) == ("deepseek-v4-pro", "high", "ask")
    assert (footer.context_tokens, footer.cache_hit_rate) == (60, 0.6)
    assert footer.cost > 0


async def test_the_footer_names_the_model_that_a_command_has_chosen_while_its_turn_runs(server, home):
    (home / "commands").mkdir()
    (home / "commands/quick.md").write_text("---\nmodel: deepseek-official/deepseek-flash\n---\nBe quick.")
    server.play(ENDLESS)
    async with plain_chat() as chat:
        chat.submit("/quick")
        await until(lambda: server.posts)
        assert chat.status.footer.model == "deepseek-flash"
        chat.interrupt()
        await settled(chat)
        assert chat.status.footer.model == "deepseek-v4-pro"


async def test_steering_joins_the_next_step_and_a_follow_up_opens_the_next_turn(server):
    server.play(TOUCH, says("Done."), says("Next."))
    async with plain_chat() as chat:
        chat.submit("first")
        await chat.view.asked()
        chat.submit("afterwards", follow_up=True)
        chat.submit("use tabs")
        await until(lambda: len(chat.agent.queued) == 2)
        assert chat.agent.queued == [("use tabs", True), ("afterwards", False)]
        await chat.view.answer("y")
        await settled(chat)
        assert not chat.agent.queued
    follow_up = "<update>\n\nIn the working folder: made\n\n</update>\n\nafterwards"
    assert [prompts(request)[-1] for request in server.posts] == ["first", "use tabs", follow_up]


async def test_steering_that_comes_during_the_last_step_is_sent_once(server):
    first = says("Done.")
    first.parts.insert(2, 0.2)
    server.play(first, says("Also done."))
    async with plain_chat() as chat:
        chat.submit("first")
        await until(lambda: server.posts)
        await say(chat, "and this")
    assert prompts(server.posts[-1]) == ["first", "and this"]


async def test_an_interruption_keeps_the_partial_answer_and_hands_the_queue_back(server):
    server.play(ENDLESS)
    async with plain_chat() as chat:
        await streaming(chat)
        chat.submit("steer")
        await until(lambda: chat.agent.queued)
        chat.submit("later", follow_up=True)
        chat.view.draft = "typing"
        assert chat.interrupt()
        assert "Half an ans\n\n⊘ Interrupted" in await settled(chat)
        assert chat.view.draft == "steer\n\nlater\n\ntyping"
        assert chat.agent.session.context[-1].text == "Half an ans"
        assert not chat.interrupt()
    assert len(server.posts) == 1


async def test_a_failed_turn_holds_back_the_queue_and_can_be_retried(server):
    server.play(refusal(400, "Not today"), says("Now."))
    async with plain_chat() as chat:
        chat.submit("first")
        transcript = await say(chat, "second")
        assert "Not today" in transcript
        assert "Ctrl+R to retry" in transcript
        assert chat.view.draft == "second"
        assert "Now." in await say(chat, chat.retry_command)
        assert chat.retry_command == ""
    assert prompts(server.posts[1]) == ["first"]


async def test_a_prompt_that_never_joined_the_conversation_returns_to_the_editor(server):
    server.play(says("", finish="content_filter"), says("Fine."))
    async with plain_chat() as chat:
        await say(chat, "borderline")
        assert chat.view.draft == "borderline"
        await say(chat, "/retry")
        assert chat.view.draft == ""
    assert prompts(server.posts[1]) == ["borderline"]


async def test_a_mentioned_file_is_attached_and_an_unreadable_one_keeps_the_drafts(server, workspace):
    server.play(says("Read."))
    (workspace / "notes.txt").write_text("the content")
    (workspace / "blob").write_bytes(b"\0\1")
    async with plain_chat() as chat:
        await say(chat, "see @notes.txt")
        chat.submit("see @blob")
        assert "blob is binary data" in await say(chat, "then this")
        assert chat.view.draft == "see @blob\n\nthen this"
    assert [b"the content" in request.body for request in server.posts] == [True]


async def test_a_shell_command_needs_no_approval_sees_no_key_and_reaches_the_model(server):
    server.play(says("I see."))
    async with plain_chat(mode="read-only") as chat:
        assert "│ 42 []" in await say(chat, "!echo $((6 * 7)) [$DEEPSEEK_API_KEY]; seq 20")
        assert not server.posts
        await say(chat, "what was that?")
    assert b"42 []" in server.posts[0].body


async def test_a_shell_command_can_be_interrupted(server):
    async with plain_chat() as chat:
        chat.submit("!echo $((6 * 7)); sleep 60")
        await until(lambda: "│ 42" in str(chat.view.transcript))
        chat.interrupt()
        assert "sleep 60 · interrupted\n  │ 42" in await settled(chat)


@pytest.mark.parametrize(("key", "runs"), [("y", True), ("", True), ("n", False)])
async def test_a_call_runs_only_when_it_is_approved(server, workspace, key, runs):
    server.play(TOUCH, says("Done."))
    async with plain_chat() as chat:
        chat.submit("go")
        assert "$ touch made" in await chat.view.question()
        await chat.view.answer(key)
        assert "Done." in await settled(chat)
    assert (workspace / "made").exists() == runs


async def test_an_edited_rule_is_checked_and_then_spares_later_questions(server, workspace):
    server.play(TOUCH, calls(call("bash", command="touch other")), says("Done."))
    async with plain_chat() as chat:
        chat.submit("go")
        assert "always allow bash:touch" in await chat.view.question()
        await chat.view.answer("e")
        await chat.view.answer("nonsense")
        assert "nonsense" in await chat.view.question()
        await chat.view.answer("bash:touch *")
        await settled(chat)
    assert (workspace / "other").exists()


async def test_a_refusal_can_say_what_to_do_instead(server):
    server.play(TOUCH, says("All right."))
    async with plain_chat() as chat:
        chat.submit("go")
        await chat.view.answer("use mkdir")
        await settled(chat)
    assert "use mkdir" in results(server.posts[1])[0]


async def test_escape_at_an_approval_ends_the_turn(server, workspace):
    server.play(TOUCH)
    async with plain_chat() as chat:
        chat.submit("go")
        await chat.view.press("escape")
        assert "Interrupted" in await settled(chat)
    assert not (workspace / "made").exists()


async def test_a_command_that_changes_the_session_waits_for_the_turn(server):
    server.play(ENDLESS)
    async with plain_chat() as chat:
        await streaming(chat)
        chat.submit("/new")
        chat.submit("/mode auto")
        await until(lambda: chat.status.footer.mode == "auto")
        assert chat.agent.queued == [("/new", False)]


async def test_one_small_request_without_thinking_names_the_session(server, configure):
    configure("")
    server.play(says("Hello."), says('"A greeting."'), says("Again."))
    async with plain_chat() as chat:
        await say(chat, "hi")
        await say(chat, "more")
    request = server.posts[1].json
    assert (request["thinking"], request.get("tools"), len(server.posts)) == ({"type": "disabled"}, None, 3)
    assert [info.title for info in store.list_sessions()] == ["A greeting"]


async def test_a_failed_title_request_is_no_error(server, configure):
    configure("")
    server.play(says("Hello."), refusal(400, "No titles"))
    async with plain_chat() as chat:
        assert "No titles" not in await say(chat, "hi")
    assert [info.title for info in store.list_sessions()] == ["hi"]


async def test_a_chat_that_stores_nothing_leaves_no_file_and_asks_for_no_title(server, configure, home):
    configure("")
    server.play(says("Hello."))
    async with plain_chat(first=[Text("a secret plan")], stored=False) as chat:
        await settled(chat)
        await say(chat, "/new")
        await say(chat, "a secret plan")
    assert len(server.posts) == 2
    assert not [file for file in home.rglob("*") if file.is_file() and b"secret plan" in file.read_bytes()]


async def test_attachments_without_a_prompt_wait_in_the_draft(server):
    server.play(says("Seen."))
    async with plain_chat(first=[Note("the diff itself", "stdin (1 line)")]) as chat:
        await settled(chat)
        assert chat.view.draft == "[File 1: stdin] "
        await say(chat, f"{chat.view.draft} review {KEY}")
    assert b"the diff itself" in server.posts[0].body
    assert KEY.encode() not in server.posts[0].body


async def test_a_mistake_on_the_command_line_ends_the_chat(server):
    with pytest.raises(TohError, match="nowhere"):
        async with plain_chat(provider="nowhere"):
            pass


@pytest.mark.parametrize(("key", "mode"), [("y", "full"), ("", "ask")])
async def test_a_projects_settings_count_only_once_they_are_trusted(server, workspace, key, mode):
    (workspace / ".toh").mkdir()
    (workspace / ".toh/config.toml").write_text('mode = "full"')
    async with plain_chat() as chat:
        assert "work in the mode full instead of ask" in await chat.view.question()
        await chat.view.answer(key)
        await settled(chat)
        assert chat.agent.mode == mode


async def test_what_is_sent_during_a_shell_command_keeps_its_order(server):
    async with plain_chat() as chat:
        chat.submit("!sleep 60")
        await until(lambda: chat.status.activity)
        chat.submit("a prompt")
        chat.submit("/undo")
        await until(lambda: len(chat.agent.queued) == 2)
        assert chat.agent.queued == [("a prompt", False), ("/undo", False)]


async def test_a_locked_history_delays_no_turn_and_is_saved_in_order_afterwards(server, workspace, home):
    server.play(says("Hello."))
    async with plain_chat() as chat:
        chat.remember("one")
        await settled(chat)
        [file] = (home / "history").glob("*.json")
        with locked(file):
            for draft in ("two", "three"):
                chat.remember(draft)
            chat.submit("three")
            await until(lambda: "Hello." in str(chat.view.transcript))
            assert History(workspace).prompts == ["one"]
    assert History(workspace).prompts == ["one", "two", "three"]
