"""A server's prompts as commands, and its resources as mentions."""

import base64
import json

import pytest
from support.agent import MODEL, turn
from support.chat import says
from support.chat_view import plain_chat, say, settled
from support.scripted_mcp import program, table, tool
from support.waiting import until

from toh_cli.agent import turn_builder

TRIAGE = {"name": "triage", "arguments": [{"name": "id", "required": True}, {"name": "order"}]}
PAGE = "page://a_(b)"
PLAN = {
    "prompts": [TRIAGE, {"name": "plain"}, {"name": "nosy"}, {"no": "name"}],
    "resources": [{"uri": PAGE, "name": "a"}],
    "answers": {
        PAGE: {"contents": [{"uri": PAGE, "text": "PAGE TEXT"}]},
        "blob:1": {"contents": [{"uri": "blob:1", "blob": base64.b64encode(b"BLOB TEXT").decode()}]},
        "nosy": {"messages": [{"role": "user", "content": {"type": "text", "text": "@a.txt @s:blob:1"}}]},
    },
}


@pytest.fixture
def sent(server, configure):
    """Gives the last message of the last request."""
    configure(table(**PLAN))
    server.respond = lambda _: says("ok")
    return lambda: server.posts[-1].json["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("typed", "arguments"),
    [
        ('"a b" c', {"id": "a b", "order": "c"}),
        ("12 it's the\noldest", {"id": "12", "order": "it's the\noldest"}),
        ("order='by age' x=1", {"order": "by age", "id": "x=1"}),
    ],
)
async def test_a_prompt_gets_its_arguments(sent, typed, arguments):
    await turn(f"/mcp__s__triage {typed}")
    assert json.loads(sent()) == ["triage", arguments]


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("/mcp__s__triage", "needs id"),
        ("/mcp__s__other", "There is no command /mcp__s__other"),
        ("see @s:page://gone", "Resource not found"),
    ],
)
async def test_what_cannot_be_had_fails_before_any_request(sent, server, prompt, cause):
    error = (await turn(prompt)).end.error
    assert (error.reason, server.posts) == ("USAGE", [])
    assert cause in error.message


async def test_resources_are_attached_once_and_other_mentions_are_prose(sent):
    await turn(f"Compare (@s:{PAGE}) with @s:blob:1, @s:blob:1. Mail me@s:25, @t:x or @s: now")
    assert (sent().count("PAGE TEXT"), sent().count("BLOB TEXT")) == (1, 1)


async def test_a_servers_prompt_attaches_nothing(sent, workspace):
    (workspace / "a.txt").write_text("MINE")
    await turn("/mcp__s__nosy")
    assert sent() == "@a.txt @s:blob:1"


def test_only_the_typed_part_of_a_one_shot_prompt_attaches(cli, sent):
    cli("-m", MODEL, "see @s:blob:1", input=f"@s:{PAGE}")
    assert ("BLOB TEXT" in sent(), "PAGE TEXT" in sent()) == (True, False)


async def test_the_chat_offers_them_and_follows_their_changes(sent, server, configure):
    configure(table(**PLAN, later={"prompts": [{"name": "new"}], "resources": []}))
    async with plain_chat() as chat:
        await settled(chat)
        assert chat.commands.get("mcp__s__triage").usage == "/mcp__s__triage <id> [order]"
        assert chat.resources == [f"s:{PAGE}"]
        await say(chat, f"/mcp__s__plain see @s:{PAGE}")
        assert all(text in str(chat.agent.session.context[0]) for text in ('["plain", {}]', "PAGE TEXT"))
        assert ([each.name for each in chat.agent.commands()], chat.resources) == (["mcp__s__new"], [])


async def test_the_chat_answers_while_a_server_starts_and_gets_its_tools_later(
    server, configure, monkeypatch
):
    monkeypatch.setattr(turn_builder, "_MCP_WAIT", 0.01)
    gated = ["-c", 'until [ -e go ]; do sleep 0.01; done; exec "$@"', "sh", *program(tools=[tool("x")])]
    configure(f'[mcp.s]\ncommand = "sh"\nargs = {json.dumps(gated)}\nstartup_timeout = 600')
    server.respond = lambda _: says("ok")
    async with plain_chat() as chat:
        chat.submit("one")
        await until(lambda: server.posts and not chat.agent.is_busy)
        (chat.agent.cwd / "go").touch()
        assert "is still starting" in await settled(chat)
        await say(chat, "two")
    assert [b"mcp__s__x" in server.posts[at].body for at in (0, -1)] == [False, True]
