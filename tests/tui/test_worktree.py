"""What goes along when `/worktree` moves the chat."""

from contextlib import asynccontextmanager

import pytest
from support.chat import call, calls, says
from support.chat_view import plain_chat, say, settled, started_chat

from toh_cli.core.git import run_git


@pytest.fixture(autouse=True)
def repository(workspace):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.invalid"]
    run_git(workspace, "init", "-q")
    run_git(workspace, *identity, "commit", "-qm", "start", "--allow-empty")


@asynccontextmanager
async def moved_from(chat):
    try:
        async with started_chat(chat.next_start) as moved:
            yield moved
    finally:
        chat.next_start.worktree.close()


@pytest.mark.parametrize(("typed", "check"), [("", "false"), ("off", ""), ("true", "true")])
async def test_what_commands_have_set_holds_there(server, workspace, configure, typed, check):
    configure('check = "false"')
    folders = [workspace.parent / name for name in ("flagged", "added", "gone")]
    for folder in folders:
        folder.mkdir()
    async with plain_chat(add_dir=["../flagged"], allow=["bash:make", "bash:rm *"]) as chat:
        for command in ("/plan", f"/check {typed}", "/add-dir ../added", "/add-dir ../gone"):
            await say(chat, command)
        folders.pop().rmdir()
        await chat.agent.remove_rule("bash:rm *")
        await say(chat, "/worktree fix")
    async with moved_from(chat) as moved:
        agent = moved.agent
        assert (moved.root.name, agent.mode, agent.check, agent.added_dirs) == ("fix", "plan", check, folders)
        assert [rule.text for rule in agent.rules()] == ["bash:make"]


async def test_what_was_allowed_for_this_session_is_not_asked_again_there(server):
    server.play(*[calls(call("bash", command="touch made")), says("Done.")] * 2)
    async with plain_chat(mode="ask") as chat:
        chat.submit("go")
        await chat.view.answer("s")
        await say(chat, "/worktree fix")
    async with moved_from(chat) as moved:
        await say(moved, "again")
        assert (moved.root / "made").exists()


async def test_what_is_queued_behind_it_runs_there_and_the_draft_stays(server, workspace):
    server.play(says("Fine."))
    async with plain_chat(mode="ask") as chat:
        chat.view.draft = "unsent"
        for draft in ("/worktree fix", "!touch made", chat.pastes.tag_for("a\nlog")):
            chat.submit(draft)
        await settled(chat)
    assert (server.posts, (workspace / "made").exists()) == ([], False)
    async with moved_from(chat) as moved:
        assert "Now in the worktree fix." in await settled(moved)
        assert (moved.view.draft, (moved.root / "made").exists()) == ("unsent", True)
    assert server.posts[0].json["messages"][-1]["content"].endswith("a\nlog")
