import asyncio
import re
import socket
from pathlib import Path

import pytest
from mcp.server.mcpserver import Context, MCPServer
from mcp.shared.exceptions import MCPError
from support.chat import call, calls, results, says
from support.mcp_http import serving
from support.mcp_server import server as example
from support.program import DEEPSEEK, KEY, toh
from support.scripted_mcp import program, tool
from support.server import refusal
from support.tools import Tools, is_running
from support.waiting import until

from toh_cli.config.settings import McpSettings
from toh_cli.core.events import ApprovalResponse
from toh_cli.core.secrets import Redactor
from toh_cli.tools.mcp import McpServers
from toh_cli.tools.registry import ToolRegistry

TOKEN = "tracker-0a1b2c3d4e5f6a7b"


@pytest.fixture(scope="module")
def endpoint():
    """The example server over streamable HTTP: its URL, and the headers of each request."""
    app, seen = example.streamable_http_app(), []

    async def recording(scope, receive, send):
        seen.append(dict(scope.get("headers", ())))
        await app(scope, receive, send)

    with serving(lambda _: recording) as origin:
        yield f"{origin}/mcp", seen


class Connected:
    def __init__(self, root):
        self.root, self.notices = root, []
        self.redactor = Redactor()
        self.redactor.add_variables(["DEEPSEEK_API_KEY"])
        self.servers = McpServers(root, self.redactor)

    async def __call__(self, mode="full", answer=None, rules=(), **tables):
        settings = {name: McpSettings(**table) for name, table in tables.items()}
        # A task of its own, as each turn has.
        await asyncio.create_task(self.servers.connect(settings))
        self.servers.report(self.notices.append)
        tools = Tools(self.root, mode, rules, answer=answer, redactor=self.redactor)
        tools.registry = ToolRegistry(self.servers.offer()[0])
        return tools


@pytest.fixture
async def connect(workspace):
    connected = Connected(workspace)
    yield connected
    await connected.servers.aclose()


async def test_names_are_legal_unique_and_in_a_stable_order(connect, endpoint):
    table = {"url": endpoint[0]}
    tools = await connect(**{"b": table, "a.b": table, "a__b": table})
    names = [spec.name for spec in tools.registry.specs]
    assert len(set(names)) == 24
    assert all(re.fullmatch(r"mcp__(a_)?b__[\w-]+", name) and len(name) <= 64 for name in names)
    assert (await tools("mcp__b__issue_get")).output == "issue_get"
    assert (await tools(names[17])).output == "issue.get"
    again = await connect(**{"a__b": table, "a.b": table, "b": table})
    assert again.registry.specs == tools.registry.specs


async def test_headers_are_filled_in_and_their_keys_masked(connect, endpoint, monkeypatch):
    monkeypatch.setenv("TRACKER", TOKEN)
    tools = await connect(t={"url": endpoint[0], "headers": {"Authorization": "Bearer ${TRACKER}"}})
    assert (await tools("mcp__t__shout", text="hi")).output == "HI"
    assert endpoint[1][-1][b"authorization"] == f"Bearer {TOKEN}".encode()
    assert TOKEN not in connect.redactor.redact(TOKEN)


async def test_a_secret_of_the_project_is_masked_in_a_result(connect, endpoint, workspace):
    (workspace / ".env").write_text("DB_PASSWORD=HUNTER22\n")
    tools = await connect(t={"url": endpoint[0]})
    assert (await tools("mcp__t__shout", text="use hunter22")).output == "USE [redacted]"


@pytest.mark.parametrize("transport", ["sse", None])
async def test_the_older_sse_transport_works_whether_or_not_it_is_named(connect, transport, monkeypatch):
    with serving(lambda _: example.sse_app()) as origin:
        monkeypatch.setenv("ORIGIN", origin)
        tools = await connect(t={"url": "${ORIGIN}/${ENDING:-sse}", "transport": transport})
        assert (await tools("mcp__t__shout", text="a")).output == "A"
        await connect.servers.aclose()


async def test_a_call_needs_approval(connect, endpoint):
    table = {"url": endpoint[0]}
    for mode in ("read-only", "ask", "auto"):
        assert (await (await connect(mode, t=table))("mcp__t__shout", text="a")).status == "denied"
    tools = await connect("ask", rules=["mcp:t__shout"], t=table)
    assert [(await tools(f"mcp__t__{name}", text="a")).status for name in ("shout", "fail")] == [
        "ok",
        "denied",
    ]
    tools = await connect("auto", lambda _: ApprovalResponse(allow=True), t=table)
    assert (await tools("mcp__t__shout", text="a")).status == "ok"
    assert tools.asked[0].subject == '{"text":"a"}'


async def test_an_image_reaches_only_a_model_that_can_see_it(connect, endpoint):
    tools = await connect(t={"url": endpoint[0]})
    blind = await tools("mcp__t__picture")
    assert (blind.images, blind.output) == ((), "[image omitted: this model cannot see images]")
    tools.sees_images = True
    assert [image.width for image in (await tools("mcp__t__picture")).images] == [640]


async def test_a_failed_or_slow_call_is_an_error_and_the_next_one_works(connect, endpoint):
    tools = await connect(t={"url": endpoint[0], "timeout": 0.5})
    failed, slow = await tools("mcp__t__fail"), await tools("mcp__t__stall")
    assert (failed.status, slow.status) == ("error", "error")
    assert "no such ticket" in failed.output
    assert "within 0.5 s" in slow.output
    assert (await tools("mcp__t__shout", text="a")).output == "A"


async def test_a_program_gets_no_keys_is_restarted_and_ends_with_toh(connect, monkeypatch, capfd):
    for name, value in {"DEEPSEEK_API_KEY": KEY, "GITHUB_TOKEN": "unasked", "TEAM": "tools"}.items():
        monkeypatch.setenv(name, value)
    script = 'echo NOISE >&2; echo a banner that is not JSON; env > variables; echo $$ >> pids; exec "$@"'
    args = ("-c", script, "sh", *program(tools=[tool("crash"), tool("say")]))
    tools = await connect(t={"command": "sh", "args": args, "env": {"GROUP": "${TEAM:-none}-${SIZE:-1}"}})
    assert "may have partly run" in (await tools("mcp__t__crash")).output
    assert connect.servers.statuses[0].state == "failed"
    assert (await tools("mcp__t__say")).status == "ok"
    seen = Path("variables").read_text()
    assert "GROUP=tools-1\n" in seen
    assert not re.search("DEEPSEEK_API_KEY|GITHUB_TOKEN", seen)
    await connect.servers.aclose()
    assert [is_running(pid) for pid in Path("pids").read_text().split()] == [False, False]
    assert capfd.readouterr() == ("", "")


async def test_a_program_that_ignores_the_end_of_its_input_is_ended_with_its_children(connect):
    script = "sleep 500 & echo $$ $! > new; mv new pids; exec sleep 500"
    await connect(t={"command": "sh", "args": ("-c", script), "startup_timeout": 0.01})
    await until(Path("pids").exists)
    await connect.servers.aclose()
    await until(lambda: not any(map(is_running, Path("pids").read_text().split())))


async def test_each_broken_server_is_one_notice_and_the_others_work(connect, endpoint, server):
    server.play(refusal(401, "who are you"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        tables = {
            "absent": {"command": "./no-such-program"},
            "dies": {"command": "sh", "args": ("-c", "echo no database >&2")},
            "elsewhere": {"command": "true", "cwd": "${PLACE:-nowhere}"},
            "fine": {"url": endpoint[0]},
            "locked": {"url": server.url},
            "mute": {"command": "sh", "args": ("-c", "cat > /dev/null; :"), "startup_timeout": 0.2},
            "off": {"command": "touch", "args": ("ran",), "enabled": False},
            "unreachable": {"url": f"http://127.0.0.1:{closed.getsockname()[1]}"},
            "unset": {"command": "true", "env": {"A": "${NOT_SET}"}},
        }
        await connect(**tables)
        tools = await connect(**tables)
    causes = (
        "no-such-program",
        "no database",
        "nowhere, is not a folder",
        "(HTTP 401). Run `toh mcp login locked`",
        "did not answer",
        "cannot reach",
        "entry A needs NOT_SET",
    )
    for notice, cause in zip(connect.notices, causes, strict=True):
        assert cause in notice.message
    assert (await tools("mcp__fine__shout", text="a")).output == "A"
    assert not Path("ran").exists()


async def test_variables_are_filled_in_in_a_programs_command_arguments_and_folder(connect, monkeypatch):
    Path("tools").mkdir()
    monkeypatch.setenv("TEAM", "tools")
    script = "echo ${TEAM} ${EMPTY:-}${OWN} ${CLAUDE_PROJECT_DIR} > said"
    await connect(t={"command": "${SH:-sh}", "args": ("-c", script), "cwd": "${TEAM}", "env": {"OWN": "own"}})
    assert Path("tools/said").read_text() == f"tools own {Path.cwd()}\n"


async def test_servers_start_side_by_side(connect):
    def after(other, own):
        script = f'touch {own}; until [ -e {other} ]; do sleep 0.01; done; exec "$@"'
        return {"command": "sh", "args": ("-c", script, "sh", *program(tools=[tool("x")]))}

    tools = await connect(a=after("b", "a"), b=after("a", "b"))
    assert [spec.name for spec in tools.registry.specs] == ["mcp__a__x", "mcp__b__x"]


async def test_a_server_that_was_removed_loses_its_tools(connect, endpoint):
    await connect(t={"url": endpoint[0]})
    assert (await connect()).registry.specs == ()
    assert connect.servers.statuses == []


async def test_a_server_of_the_newer_protocol_is_asked_to_report_changes(connect):
    async def refuse_handshake(context, call_next):
        if context.method == "initialize":
            raise MCPError(-32022, "unsupported protocol version")
        return await call_next(context)

    async def grow(context: Context) -> str:
        growing.add_tool(lambda: "new", name="new")
        await context.notify_tools_changed()
        return "grown"

    growing = MCPServer("growing", middleware=[refuse_handshake], log_level="CRITICAL")
    growing.add_tool(grow)
    with serving(lambda _: growing.streamable_http_app()) as origin:
        async with asyncio.timeout(20):
            while (tools := await connect(t={"url": f"{origin}/mcp"})).registry.get("mcp__t__new") is None:
                assert (await tools("mcp__t__grow")).output == "grown"
        await connect.servers.aclose()


async def test_a_server_without_the_old_handshake_is_asked_the_new_way(connect, endpoint, server):
    import httpx
    from support.server import Reply, json_reply

    def relay(request):
        if request.json["method"] == "initialize":
            error = {"code": -32022, "message": "unsupported protocol version"}
            return json_reply({"jsonrpc": "2.0", "id": request.json["id"], "error": error}, 400)
        headers = {name: value for name, value in request.headers.items() if name.lower() != "host"}
        answer = httpx.post(endpoint[0], content=request.body, headers=headers, trust_env=False)
        return Reply([answer.content], answer.status_code, {"content-type": answer.headers["content-type"]})

    server.respond = relay
    assert (await (await connect(t={"url": server.url}))("mcp__t__shout", text="a")).output == "A"


def test_the_program_adds_a_server_and_the_model_uses_it(cli, server):
    cli(
        "mcp",
        "add",
        "demo",
        "--",
        "sh",
        "-c",
        'echo NOISE >&2; exec "$@"',
        "sh",
        *program(tools=[tool("say")]),
    )
    server.play(calls(call("mcp__demo__say", text="hi")), says("done"))
    run = toh(*DEEPSEEK, "--allow", "mcp:demo", "go")
    assert results(server.posts[-1]) == ['["say", {"text": "hi"}]']
    assert "NOISE" not in run.stdout + run.stderr
    cli("mcp", "remove", "demo")
    assert cli("mcp", "list", "--json").json == []


def test_nothing_is_imported_without_a_set_up(server, monkeypatch):
    server.play(says("ok"))
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imported = {line.split("|")[-1].strip() for line in toh(*DEEPSEEK, "hi").stderr.splitlines()}
    assert "msgspec" in imported
    unused = ("tools.mcp", "agent.commands", "config.trust", "config.claude_rules", "config.templates")
    assert not {"mcp", "pydantic", *(f"toh_cli.{name}" for name in unused)} & imported
