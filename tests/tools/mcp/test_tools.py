"""What the model is told of a server's tools, and what their calls give."""

import json

import pytest
from support.agent import assert_extends, collect, new_agent, turn
from support.chat import call, calls, results, says
from support.scripted_mcp import table, tool
from support.tools import make_files

from toh_cli.agent.turn import Hooks
from toh_cli.core.events import Notice, ToolCallStarted
from toh_cli.render.calls import ToolCallBlock
from toh_cli.render.feed import blocks_of

MANY = [tool(f"tool_{n}", "Does work. " * 20, text={"type": "string"}) for n in range(200)]
MANY[7] = tool("tool_7", "Closes a ticket.", id={"type": "integer"})


def offered(request):
    return [name for each in request.json["tools"] if "mcp" in (name := each["function"]["name"])]


def forward(tool_name, **arguments):
    return call("mcp_call", raw=json.dumps({"name": tool_name, "arguments": arguments}))


async def test_a_malformed_tool_is_named_and_the_others_work(server, configure):
    odd = [{"name": "bare"}, {"inputSchema": {}}, "text", None, tool("numbered") | {"description": 5}]
    untyped = {"name": "untyped", "inputSchema": {}, "outputSchema": 1, "annotations": "no"}
    configure(table(tools=[*odd, tool("good", anything=True), untyped]))
    server.play(calls(call("mcp__s__untyped")), says("done"))
    [notice] = (await turn()).of(Notice)
    assert "tool bare (inputSchema: Field required)" in notice.message
    assert offered(server.posts[0]) == ["mcp__s__good", "mcp__s__untyped"]
    assert results(server.posts[1]) == ['["untyped", {}]']


async def test_a_tool_that_is_filtered_out_cannot_be_called(server, configure):
    filters = 'tools = ["get_*", "list"]\ndisabled_tools = ["*_secret"]'
    configure(table("s", filters, tools=[tool(name) for name in ("get_a", "get_secret", "list", "drop")]))
    server.play(calls(call("mcp__s__drop")), says("done"))
    await turn()
    assert offered(server.posts[0]) == ["mcp__s__get_a", "mcp__s__list"]
    assert "There is no tool" in results(server.posts[1])[0]


@pytest.mark.parametrize(
    ("texts", "structured", "expected"),
    [
        ([], {"n": 1}, '{"n":1}'),
        (["Found one."], {"id": 7}, 'Found one.\n{"id":7}'),
        (['{\n "n": 1, "m": 2}'], {"m": 2, "n": 1}, '{\n "n": 1, "m": 2}'),
        (["a", "b"], {"result": ["a", "b"]}, "a\nb"),
    ],
)
async def test_a_structured_result_reaches_the_model_once(server, configure, texts, structured, expected):
    result = {"content": [{"type": "text", "text": text} for text in texts], "structuredContent": structured}
    configure(table(tools=[tool("get")], answers={"get": result}))
    server.play(calls(call("mcp__s__get")), says("done"))
    await turn()
    assert results(server.posts[1]) == [expected]


async def test_changed_instructions_arrive_as_a_note(server, configure):
    server.play(says("one"), says("two"))
    configure(table(tools=[tool("get")], instructions="Ask twice."))
    await turn()
    configure(table(tools=[tool("get")], instructions="Ask once."))
    await turn(resume=True)
    assert "Ask twice." in server.posts[0].json["messages"][0]["content"]
    assert "Ask once." in server.posts[1].json["messages"][-1]["content"]
    assert_extends(*server.posts)


async def test_a_new_tool_is_offered_in_the_same_turn(server, configure):
    configure(table(tools=[tool("open")], later={"tools": [tool("open"), tool("close")]}))
    server.play(calls(call("mcp__s__open")), calls(call("mcp__s__close")), says("done"))
    await turn()
    assert offered(server.posts[1]) == ["mcp__s__close", "mcp__s__open"]
    assert results(server.posts[2])[-1] == '["close", {}]'


async def test_a_list_that_only_claims_to_have_changed_keeps_the_prefix(server, configure):
    configure(table(tools=[tool("a"), tool("b")], later={"tools": [tool("b"), tool("a")]}))
    server.play(calls(call("mcp__s__a")), says("done"))
    await turn()
    assert_extends(*server.posts)
    assert server.posts[1].json["messages"][-1]["role"] == "tool"


async def test_many_tools_are_named_looked_up_and_called_with_the_tool_list_unchanged(server, configure):
    configure(table(tools=MANY, later={"tools": [*MANY[:50], tool("late")]}))
    server.play(
        calls(call("mcp_lookup", query="tool_15"), call("mcp_lookup", query="close tickets")),
        calls(call("mcp__s__tool_150", text="x")),
        calls(forward("mcp__s__late", a=1), forward("mcp__s__tool_150")),
        says("done"),
    )
    await turn()
    first, last = server.posts[0], server.posts[-1]
    assert offered(first) == ["mcp_lookup", "mcp_call"]
    assert "tool_150" in first.json["messages"][0]["content"]
    assert len(first.body) < 15_000
    named, searched, direct, late, gone = results(last)
    assert json.loads(named)["name"] == "mcp__s__tool_15"
    assert json.loads(searched)["parameters"]["properties"] == {"id": {"type": "integer"}}
    assert (direct, late) == ('["tool_150", {"text": "x"}]', '["late", {"a": 1}]')
    assert "There is no MCP tool" in gone
    assert "NAME: late, tool_0" in server.posts[2].json["messages"][-1]["content"]
    assert_extends(first, last)


async def test_a_forwarded_call_keeps_its_name_for_rules_hooks_and_transcripts(server, configure):
    class Watch(Hooks):
        async def before_tool(self, turn, call):
            seen.append(call.name)

    seen, names = [], ["mcp__s__tool_1", "mcp__s__tool_2"]
    configure(table(tools=MANY))
    server.play(*(calls(forward(name)) for name in names), says("done"))
    async with new_agent(mode="ask", allow=["mcp:s"], deny=["mcp:s__tool_2"], hooks=[Watch()]) as agent:
        events = await collect(agent, agent.run("go"))
        blocks = blocks_of(agent.session.context)
    assert [each.status for each in events.end.tool_calls] == ["ok", "denied"]
    assert seen == [event.call.name for event in events.of(ToolCallStarted)] == names
    assert [block.call.name for block in blocks if isinstance(block, ToolCallBlock)] == names


@pytest.mark.parametrize("limit", ["tools: mcp__s__tool_1*", "disallowedTools: mcp__s__tool_7"])
async def test_a_subagent_keeps_to_its_mcp_tools_also_through_mcp_call(server, configure, home, limit):
    configure(table(tools=MANY))
    make_files(home, {"agents/clerk.md": f"---\n{limit}\n---\nFile it."})
    made = calls(call("mcp__s__tool_7", "a"), forward("mcp__s__tool_7"), call("mcp__s__tool_1", "b"))
    server.play(calls(call("task", prompt="go", agent="clerk")), made, says("done"))
    await turn()
    direct, forwarded, allowed = results(server.posts[2])
    assert ("There is no" in direct, "There is no" in forwarded, allowed) == (True, True, '["tool_1", {}]')
    assert b"tool_7," not in server.posts[1].body


async def test_a_root_reference_keeps_its_arguments_and_an_empty_list_means_none(server, configure):
    arguments = {"id": {"type": "string"}}
    schemas = [{"$ref": "#/$defs/a", "$defs": {"a": {"properties": arguments}}}, {"properties": []}]
    configure(table(tools=[{"name": f"t{n}", "inputSchema": each} for n, each in enumerate(schemas)]))
    server.play(says("done"))
    await turn()
    sent = [each["function"]["parameters"]["properties"] for each in server.posts[0].json["tools"][-2:]]
    assert sent == [arguments, {}]
