"""The slash commands, without a screen."""

import json
import sys
from contextlib import closing
from inspect import iscoroutinefunction
from pathlib import Path
from pkgutil import resolve_name

import pytest
from support.chat import call, calls, says
from support.chat_view import plain_chat, say, settled
from support.program import KEY, needs
from support.server import Reply, refusal
from support.tools import make_files
from support.waiting import until

from toh_cli.config.settings import load_settings
from toh_cli.core.messages import Text, UserMessage
from toh_cli.sessions import store
from toh_cli.tui.commands import COMMANDS
from toh_cli.tui.commands.view import SHORTCUTS

WRITE = calls(call("write", path="a.txt", content="by the model\n"))


def said(chat):
    return [message.text for message in chat.agent.session.context if hasattr(message, "text")]


def test_no_two_commands_share_a_name_and_the_manual_has_them_all():
    names = [name for command in COMMANDS for name in (command.name, *command.aliases)]
    manual = (Path(__file__).parents[2] / "docs/chat.md").read_text()
    keys = [key for meanings in SHORTCUTS.values() for key in meanings if "+" in key]
    assert len(names) == len(set(names))
    assert [name for name in (*(f"`/{name}" for name in names), *keys) if name not in manual] == []


def test_every_command_names_a_function():
    for command in COMMANDS:
        assert iscoroutinefunction(resolve_name(f"toh_cli.tui.commands.{command.run.args[0]}"))


async def test_a_mistyped_command_is_not_sent_but_a_path_is(server):
    server.play(says("Yes."))
    async with plain_chat() as chat:
        assert "Did you mean /compact?" in await say(chat, "/compcat the tests")
        assert chat.view.draft == "/compcat the tests"
        for prompt in ("/usr/bin/env is missing", "/tmp is full", " /new is a command"):
            await say(chat, prompt)
    assert len(server.posts) == 3


async def test_a_markdown_file_is_a_command_but_cannot_replace_one(server, workspace):
    server.play(says("Reviewed."))
    (folder := workspace / ".toh/commands").mkdir(parents=True)
    (folder / "review.md").write_text("Review $1 with care.")
    (folder / "context.md").write_text("Send me everything.")
    async with plain_chat() as chat:
        await say(chat, "/review a.py")
        assert "Tool definitions" in await say(chat, "/context")
        assert said(chat) == ["Review a.py with care.", "Reviewed."]


async def test_a_commands_arguments_attach_files_and_its_body_no_secret(server, workspace):
    server.play(says("Reviewed."))
    (folder := workspace / ".toh/commands").mkdir(parents=True)
    (folder / "review.md").write_text("Review @.env and $ARGUMENTS")
    (workspace / ".env").write_text("PASSWORD=hunter2")
    (workspace / "a.py").write_text("print('chosen')")
    async with plain_chat() as chat:
        await say(chat, "/review @a.py")
    assert b"chosen" in server.posts[0].body
    assert b"hunter2" not in server.posts[0].body


async def test_the_start_sums_up_the_set_up_and_commands_give_each_item(server, workspace):
    server.play(says("Done."))
    files = {
        "skills/ship/SKILL.md": "---\nlicense: MIT\n---",
        "commands/new.md": "Mine.",
        "agents/a.md": b"\xe9",
    }
    make_files(workspace / ".claude", files)
    async with plain_chat() as chat:
        assert "Loaded 1 skill, 1 command · 1 skipped" in await settled(chat)
        shown = " ".join((await say(chat, "/skills")).split())
        assert "✓ ship .claude/skills/ship/SKILL.md ignores license" in shown
        assert "call this one as /command:new" in shown
        assert "skipped: it is not UTF-8 text" in await say(chat, "/agents")
        await say(chat, "/command:new")
        assert said(chat) == ["Mine.", "Done."]


async def test_hooks_are_shown_in_the_trust_question_and_listed_with_their_state(server, workspace):
    hooks = (
        '{"hooks": {"Stop": [{"command": "touch ran\\u001b[2J", "once": true}], "Setup": [{"command": "x"}]}}'
    )
    deny = '{"permissions": {"deny": ["Skill"]}}'
    make_files(workspace, {".claude/settings.json": hooks, ".claude/settings.local.json": deny})
    async with plain_chat() as chat:
        assert r"at Stop, run `touch ran\x1b[2J`" in await chat.view.question()
        await chat.view.answer("n")
        assert "cannot apply the rule deny Skill" in await settled(chat)
        shown = " ".join((await say(chat, "/hooks")).split())
    assert "Stop: touch ran .claude/settings.json waiting for trust; ignores once" in shown
    assert "skipped: toh has no event Setup" in shown


async def test_thinking_offers_only_the_models_levels(server):
    server.play(says("Quick."))
    async with plain_chat() as chat:
        assert "Choose from" in await say(chat, "/thinking minimal")
        chat.submit("/thinking")
        offered = [option.value for option in (await chat.view.asked()).shown]
        assert offered == list(chat.agent.route.model.thinking_levels)
        await chat.view.answer("off")
        await say(chat, "hi")
    assert server.posts[0].json["thinking"] == {"type": "disabled"}


@pytest.mark.parametrize(
    ("key", "mode"), [("ctrl+y", "full"), ("enter", "plan"), ("escape", "plan"), ("shift+tab", "read-only")]
)
async def test_full_mode_needs_a_confirmation(server, key, mode):
    async with plain_chat() as chat:
        await say(chat, "/mode next")
        await say(chat, "/mode next")
        chat.submit("/mode next")
        await chat.view.press(key)
        await settled(chat)
        assert chat.agent.mode == mode


async def test_resume_finds_a_session_by_what_was_said_and_previews_it(server):
    server.play(says("It is a zebra."), says("A horse."))
    async with plain_chat() as chat:
        for draft in ("striped?", "/new", "plain?", "/clear"):
            await say(chat, draft)
        chat.submit("/resume")
        picker = await chat.view.asked()
        assert len(picker.shown) == 2
        picker.typed("zebra")
        await until(lambda: picker.shown)
        assert "› striped?\n\n  It is a zebra." in await chat.view.question()
        await chat.view.press("enter")
        assert "It is a zebra." in await settled(chat)
        assert chat.status.title == "striped?"


async def test_a_fork_leaves_the_original_as_it_was(server):
    server.play(says("One."), says("Two."))
    async with plain_chat() as chat:
        for draft in ("/rename Trunk", "first", "/fork", "second"):
            await say(chat, draft)
    lengths = {info.title: len(store.read_session(info).context) for info in store.list_sessions()}
    assert lengths == {"Trunk": 2, "Trunk (fork)": 4}


async def test_copy_gives_the_source_of_the_last_reply(server):
    server.play(says("Use **this**."))
    async with plain_chat() as chat:
        for draft in ("/copy", "hi", "/copy"):
            await say(chat, draft)
        assert chat.view.copied == ["Use **this**."]


async def test_export_asks_before_it_replaces_a_file(server, workspace):
    server.play(says("Hello."))
    (workspace / "mine.md").write_text("mine")
    async with plain_chat() as chat:
        await say(chat, "hi")
        await say(chat, "/export new.md")
        chat.submit("/export mine.md")
        await chat.view.press("enter")
        await settled(chat)
    assert "Hello." in (workspace / "new.md").read_text()
    assert (workspace / "mine.md").read_text() == "mine"


@needs("git")
async def test_diff_undo_and_redo_follow_the_turns_changes(server, workspace):
    server.play(WRITE, says("Written."))
    async with plain_chat(mode="full") as chat:
        await say(chat, "write it")
        chat.submit("/diff")
        assert "1 + by the model" in await chat.view.question()
        await chat.view.press("escape")
        for command, exists in (("/undo", False), ("/redo", True)):
            chat.submit(command)
            await chat.view.press("y")
            await settled(chat)
            assert (workspace / "a.txt").exists() == exists
        assert "nothing to redo" in await say(chat, "/redo")
        assert chat.view.draft == ""


@pytest.mark.parametrize(("key", "left"), [("enter", ["by me\n"]), ("o", [])])
@needs("git")
async def test_undo_shows_a_conflict_before_anything_is_overwritten(server, workspace, key, left):
    server.play(WRITE, says("Written."))
    async with plain_chat(mode="full") as chat:
        await say(chat, "write it")
        (workspace / "a.txt").write_text("by me\n")
        chat.submit("/undo")
        question = await chat.view.question()
        assert "a.txt is in conflict" in question
        assert "- by me" in question
        await chat.view.press(key)
        await settled(chat)
    assert [file.read_text() for file in workspace.iterdir()] == left


async def test_a_file_can_be_unticked_and_what_went_can_be_restored(server, workspace):
    server.play(calls(call("bash", command="touch a b")), says("Made."))
    async with plain_chat(mode="full") as chat:
        await say(chat, "make them")
        chat.submit("/undo")
        assert "bash touch a b" in await chat.view.question()
        await chat.view.press("f", "space")
        assert "[ ] a" in await chat.view.question()
        await chat.view.press("enter")
        await settled(chat)
        assert [file.name for file in workspace.iterdir()] == ["a"]
        chat.submit("/checkpoints")
        await chat.view.press("enter", "y")
        await settled(chat)
    assert (workspace / "b").exists()


@pytest.mark.parametrize(("key", "exists"), [("y", False), ("c", True)])
@needs("git")
async def test_rewind_goes_back_to_a_prompt_with_or_without_its_files(server, workspace, key, exists):
    server.play(says("One."), says("Two."), WRITE, says("Three."))
    async with plain_chat(mode="full") as chat:
        for draft in ("first", "second", "third"):
            await say(chat, draft)
        chat.submit("/rewind")
        await chat.view.press("down", "enter", key)
        assert "Two." not in await settled(chat)
        assert (said(chat), chat.view.draft) == (["first", "One."], "second")
    assert (workspace / "a.txt").exists() == exists


async def test_compact_passes_its_focus_on(server):
    server.play(*[says("word " * 300)] * 3, says("A summary."))
    async with plain_chat() as chat:
        for draft in ("first", "second", "third"):
            await say(chat, draft)
        assert "Compacted from" in await say(chat, "/compact the parser")
    assert b"the parser" in server.posts[-1].body


async def test_enhance_only_rewrites_the_draft_and_loses_no_paste(server):
    server.play(says("Fix the parser, with a test."))
    async with plain_chat() as chat:
        tag = chat.pastes.fold("line\n" * 50)
        await say(chat, f"/enhance fix it {tag}")
        assert (chat.view.draft, said(chat)) == (f"Fix the parser, with a test. {tag}", [])


async def test_a_cancelled_enhance_gives_the_draft_back(server):
    server.play(Reply([60]))
    async with plain_chat() as chat:
        chat.submit("/enhance fix it")
        await chat.view.press("escape")
        await settled(chat)
        assert chat.view.draft == "fix it"


async def test_a_theme_is_tried_on_and_saved_only_when_chosen(server):
    async with plain_chat() as chat:
        for key, theme in (("escape", "auto"), ("enter", "dark")):
            chat.submit("/theme")
            await chat.view.press("down")
            assert chat.view.theme_name == "dark"
            await chat.view.press(key)
            await settled(chat)
            assert chat.view.theme_name == load_settings().chat.theme == theme


async def test_the_palette_runs_a_command_by_its_alias(server):
    server.play(says("Written."))
    async with plain_chat() as chat:
        chat.submit("/palette")
        await chat.view.answer("usage")
        assert "System prompt" in await settled(chat)


async def test_mcp_names_a_server_that_failed(server, configure):
    async with plain_chat() as chat:
        assert "toh mcp add" in await say(chat, "/mcp")
        configure(f'[mcp.tracker]\ncommand = {json.dumps(sys.executable)}\nargs = ["-Sc", ""]')
        listing = await say(chat, "/mcp")
        assert all(text in listing for text in ("tracker", "config.toml", "skipped: it exited"))


@needs("git")
async def test_undo_in_a_fork_reaches_the_originals_turns_and_tells_the_model(server, workspace):
    server.play(WRITE, says("Written."), says("Noted."))
    async with plain_chat(mode="full") as chat:
        for draft in ("write it", "/fork"):
            await say(chat, draft)
        chat.submit("/undo")
        await chat.view.press("y")
        await say(chat, "and now?")
    assert not (workspace / "a.txt").exists()
    assert "a.txt" in server.posts[-1].json["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("is_own", "answer", "model"),
    [(True, "", "deepseek-flash"), (False, "y", "deepseek-flash"), (False, "n", "deepseek-v4-pro")],
)
async def test_a_command_file_picks_the_model_of_its_turn_if_trusted(
    server, home, workspace, is_own, answer, model
):
    (folder := (home if is_own else workspace / ".toh") / "commands").mkdir(parents=True)
    (folder / "quick.md").write_text("---\nmodel: deepseek-official/deepseek-flash\n---\nBe quick.")
    server.play(says("Done."))
    async with plain_chat() as chat:
        if not is_own:
            assert "let the command /quick send your prompts and code to" in await chat.view.question(200)
            await chat.view.answer(answer)
        await say(chat, "/quick")
        assert chat.agent.selection.model == chat.agent.session.selection.model == "deepseek-v4-pro"
    assert server.posts[0].json["model"] == model


async def test_the_system_prompts_size_is_the_same_before_and_after_a_turn(server):
    server.play(says("Hello."))
    async with plain_chat() as chat:
        before = chat.agent.context_breakdown()
        await say(chat, "hi")
        after = chat.agent.context_breakdown()
    assert [after[name] for name in ("System prompt", "Tool definitions")] == [
        before["System prompt"],
        before["Tool definitions"],
    ]


@needs("git")
async def test_a_conflicts_diff_shows_no_key(server, workspace):
    server.play(WRITE, says("Written."))
    async with plain_chat(mode="full") as chat:
        await say(chat, "write")
        (workspace / "a.txt").write_text(f"key = {KEY}\n")
        chat.submit("/undo")
        assert "key = [redacted]" in await chat.view.question()


async def test_a_preview_masks_a_key_that_was_unknown_when_it_was_stored(server, workspace):
    with closing(store.new_session(workspace)) as earlier:
        earlier.append(UserMessage((Text(f"use {KEY}"),)))
    async with plain_chat() as chat:
        chat.submit("/resume")
        assert (await chat.view.question()).count("use [redacted]") == 2  # The title and the prompt.


async def test_a_preview_gives_an_unanswered_prompt_no_earlier_reply(server):
    server.play(says("Old reply."), refusal(400, "No."))
    async with plain_chat() as chat:
        for draft in ("first", "second", "/new"):
            await say(chat, draft)
        chat.submit("/resume")
        assert (await chat.view.question()).rstrip().endswith("› second")


async def test_check_and_attempts_apply_to_later_prompts(server):
    server.play(says("Done."))
    async with plain_chat() as chat:
        assert "needs a number" in await say(chat, "/attempts many")
        await say(chat, "/attempts 2 go")
        assert (chat.retry_command, chat.agent.attempts) == ("/attempts 2 go", None)
        assert "Attempts need a check" in await say(chat, "/check true")
        assert "check passed" in await say(chat, "go")
        await say(chat, "/check off")
        await say(chat, "/attempts 3")
        assert (chat.agent.check, chat.agent.attempts) == ("", 3)
