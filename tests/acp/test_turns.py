import asyncio
import base64
import io
import json
import os
import sys
from pathlib import Path

import PIL.Image
import pytest
from acp import RequestError, schema
from acp.agent.connection import AgentSideConnection
from support.agent import MODEL, QUICK_RETRY
from support.chat import call, calls, delta, results, says
from support.editor import editor_in_process
from support.program import KEY
from support.scripted_mcp import program
from support.server import Reply, refusal
from support.waiting import until

from toh_cli.acp.server import Server
from toh_cli.core.messages import AssistantMessage, Origin, Text, ToolCall, UserMessage
from toh_cli.sessions import store
from toh_cli.sessions.session import Summary


@pytest.fixture
async def editor(server, configure):
    configure(QUICK_RETRY)
    async with editor_in_process() as connected:
        yield connected


async def failure(work):
    with pytest.raises(RequestError) as raised:
        await work
    return raised.value


def chosen(response):
    return {option.id: option.current_value for option in response.config_options}


async def test_calls_have_kinds_locations_diffs_and_ids_of_their_own(editor, server, workspace):
    (workspace / "a.py").write_text("one\ntwo")
    server.play(
        calls(call("read", path="a.py", offset=2)),
        calls(
            call("edit", path="a.py", old_text="two", new_text="2"), call("write", path="b", content="new\n")
        ),
        calls(call("read", raw="{broken")),
        says("done"),
    )
    editor.answers = ["allow_once", "allow_once"]
    assert await editor.say("go") == "end_turn"
    read, edit, *_ = editor.of("tool_call")
    assert (read.kind, read.title, edit.kind) == ("read", "read a.py", "edit")
    assert (read.locations[0].path, read.locations[0].line) == (str(workspace / "a.py"), 2)
    assert list(editor.statuses().values()) == ["completed", "completed", "completed", "failed"]
    expected = [(str(workspace / "a.py"), "one\ntwo", "one\n2"), (str(workspace / "b"), None, "new\n")]
    for updates in ([asked for asked, _ in editor.questions], editor.of("tool_call_update")):
        diffs = [each for update in updates for each in update.content or () if each.type == "diff"]
        assert [(diff.path, diff.old_text, diff.new_text) for diff in diffs] == expected
    assert editor.questions[0][0].tool_call_id == edit.tool_call_id
    assert editor.of("usage_update")[-1].used > 0


async def test_a_rejection_reaches_the_model_and_always_is_remembered(editor, server, workspace):
    write = calls(call("write", path="a", content="x"))
    server.play(write, write, calls(call("edit", path="a", old_text="x", new_text="y")), says("done"))
    editor.answers = ["reject_once", "allow_always"]
    assert await editor.say("go") == "end_turn"
    assert "denied" in results(server.posts[1])[0]
    assert (len(editor.questions), (workspace / "a").read_text()) == (2, "y")


async def test_a_rule_can_last_for_the_session_and_the_mode_can_change(editor, server, workspace, home):
    server.play(*(calls(call("write", path=name, content="x")) for name in "aabc"), says("done"))
    editor.answers = ["allow_session", "switch_to_auto"]
    assert await editor.say("go") == "end_turn"
    assert (workspace / "c").exists()
    assert not (home / "permissions.json").exists()
    assert [update.current_mode_id for update in editor.of("current_mode_update")] == ["auto"]
    assert editor.of("config_option_update")[0].config_options[0].current_value == "auto"


async def test_a_question_shows_the_whole_command_and_what_is_hidden_in_it(editor, server):
    server.play(calls(call("bash", command=f"echo {'a' * 300}\n```\ntouch \u202eb")), says("done"))
    editor.answers = ["reject_once"]
    await editor.say("go")
    assert editor.questions[0][0].content[0].content.text.endswith("```\ntouch \\u202eb\n````")


async def never_answers():
    await asyncio.Event().wait()


@pytest.mark.parametrize("answers", [True, False])
async def test_cancelling_at_a_question_runs_nothing_and_the_session_goes_on(
    editor, server, workspace, answers
):
    server.play(calls(call("write", path="a", content="x")), says("done"))
    editor.answers = [editor.cancel if answers else never_answers]
    turn = asyncio.create_task(editor.say("go"))
    await until(lambda: editor.questions)
    if not answers:
        assert (await failure(editor.say("too soon"))).data["reason"] == "SESSION_BUSY"
        await editor.cancel()
    assert await turn == "cancelled"
    assert not (workspace / "a").exists()
    await editor.cancel()
    assert await editor.say("again") == "end_turn"


async def test_an_editor_that_cannot_ask_fails_the_turn(editor, server, workspace):
    async def refuses():
        raise RequestError.method_not_found("session/request_permission")

    async def invents():
        return schema.AllowedOutcome(option_id="yes")

    server.play(calls(call("write", path="a", content="x")))
    editor.answers = [invents, refuses]
    assert (await failure(editor.say("go"))).data["reason"] == "PERMISSION_DENIED"
    assert not (workspace / "a").exists()


async def test_a_subagents_call_is_shown_and_asked_about(editor, server, workspace):
    write = calls(call("write", path="a", content="x"))
    server.play(calls(call("task", prompt="write a")), write, says("report"), says("done"))
    editor.answers = ["allow_once"]
    await editor.say("go")
    assert editor.questions[0][0].tool_call_id == editor.of("tool_call")[1].tool_call_id
    assert (list(editor.statuses().values()), editor.text()) == (["completed", "completed"], "done")


@pytest.mark.parametrize(
    ("reply", "code", "reason"),
    [
        (refusal(401, f"bad key {KEY}"), -32000, "AUTH"),
        (refusal(402, "Insufficient Balance"), -32003, "QUOTA"),
        (refusal(500, "down"), -32603, "SERVER"),
        (Reply([delta(content="The cause is")]), -32603, "STREAM_CLOSED"),
    ],
)
async def test_a_failure_is_an_error_with_its_remedy(editor, server, reply, code, reason):
    server.play(reply)
    error = await failure(editor.say("go"))
    assert (error.code, error.data["reason"]) == (code, reason)
    assert error.data["hint"] in str(error)
    assert KEY not in f"{error} {error.data}"


@pytest.mark.parametrize(
    ("reply", "stop_reason"),
    [
        (says("half", finish="length"), "max_tokens"),
        (says("", finish="content_filter"), "refusal"),
        (calls(call("find", pattern="*")), "max_turn_requests"),
    ],
)
async def test_an_unfinished_turn_has_its_own_stop_reason(server, reply, stop_reason):
    server.play(reply)
    async with editor_in_process(max_steps=1) as editor:
        assert await editor.say("go") == stop_reason


async def test_a_retry_marks_the_text_that_it_voids(server, configure):
    configure(QUICK_RETRY)
    server.play(Reply([delta(content="The cau")]), says("The cause."))
    session = schema.ClientSessionCapabilities(notices=schema.NoticeCapabilities())
    async with editor_in_process(schema.ClientCapabilities(session=session)) as editor:
        assert await editor.say("go") == "end_turn"
    assert editor.text() == "The cau\n\n*That reply failed; starting over.*\n\nThe cause."
    assert "Retry 1" in editor.of("notice")[0].title


async def test_a_prompt_carries_images_selections_and_linked_files(server, workspace, configure):
    configure(f'[providers.local]\nbase_url = "{server.url}"\nauth = "none"\nmodels.m.images = true')
    server.play(says("seen"))
    (workspace / "my notes.txt").write_text("on disk")
    PIL.Image.new("RGB", (8, 8)).save(png := io.BytesIO(), "PNG")
    image = schema.ImageContentBlock(data=base64.b64encode(png.getvalue()).decode(), mime_type="image/png")
    selection = schema.TextResourceContents(uri=f"{(workspace / 'a.py').as_uri()}#L3:4", text="unsaved text")
    links = [(workspace / "my notes.txt").as_uri(), "https://example.com/page"]
    async with editor_in_process(model="local/m") as editor:
        await editor.say(
            "look",
            image,
            schema.EmbeddedResourceContentBlock(resource=selection),
            *(schema.ResourceContentBlock(name="link", uri=uri) for uri in links),
        )
        for refused in (schema.AudioContentBlock(data="", mime_type="audio/wav"), " "):
            assert (await failure(editor.say(refused))).code == -32602
    sent = json.dumps(server.posts[-1].json["messages"][-1])
    for expected in ("data:image/", "a.py#L3:4", "unsaved text", "my notes.txt", "on disk", links[1]):
        assert expected in sent


async def test_the_mode_model_and_thinking_level_can_be_switched(editor, server, workspace):
    opened = await editor.open()
    assert chosen(opened) == {"mode": "ask", "model": MODEL, "thinking": "default"}
    assert "deepseek/deepseek-flash" in [option.value for option in opened.config_options[1].options]

    def choose(option, value):
        return editor.toh.set_config_option(session_id=editor.session, config_id=option, value=value)

    await editor.toh.set_session_mode(session_id=editor.session, mode_id="full")
    await choose("model", "deepseek-official/deepseek-flash")
    for option, value in (("mode", "yolo"), ("model", "nobody/m"), ("thinking", "deep"), ("colour", "red")):
        assert (await failure(choose(option, value))).code == -32602
    assert chosen(await choose("thinking", "off"))["mode"] == "full"
    server.play(calls(call("write", path="a", content="x")), says("done"))
    await editor.say("go")
    assert (workspace / "a").exists()
    assert server.posts[0].json["model"] == "deepseek-flash"
    assert server.posts[0].json["thinking"] == {"type": "disabled"}


async def test_a_session_is_listed_and_loaded_with_its_history(server, workspace):
    server.play(calls(call("find", pattern="*"), reasoning="Look."), says("Nothing."))
    async with editor_in_process() as first:
        await first.say("what is here?")
    async with editor_in_process(model=None) as editor:
        [listed] = (await editor.toh.list_sessions(cwd=str(workspace))).sessions
        assert (listed.session_id, listed.title) == (first.session, "what is here?")
        assert not (await editor.toh.list_sessions(cwd=str(workspace.parent))).sessions
        editor.session = first.session
        loaded = await editor.toh.load_session(session_id=first.session, cwd=str(workspace), mcp_servers=[])
        assert chosen(loaded)["model"] == MODEL
        assert (editor.text("user_message_chunk"), editor.text()) == ("what is here?", "Nothing.")
        assert editor.statuses() == {"c1": "completed"}
        await editor.say("and now?")
        assert len(server.posts[-1].json["messages"]) == 6
        await editor.toh.close_session(session_id=first.session)
        store.open_session(first.session, Path.cwd()).close()  # It is no longer locked.
        assert (await failure(editor.say("hello?"))).code == -32002


async def test_a_loaded_session_shows_the_summary_where_it_was_written(editor, workspace):
    session = store.new_session(workspace)
    session.append(
        UserMessage((Text("first"),)), Summary((), 0, "So far, so good."), UserMessage((Text("next"),))
    )
    session.close()
    await editor.toh.load_session(session_id=session.id, cwd=str(workspace), mcp_servers=[])
    first, summary, second = editor.updates[:3]
    assert (first.content.text, second.content.text) == ("first", "next")
    assert summary.session_update == "agent_thought_chunk"
    assert summary.content.text.split("\n\n")[1:3] == ["**Compacted to this summary**", "So far, so good."]


async def test_a_call_that_a_crash_left_open_loads_as_failed(editor, workspace):
    session = store.new_session(workspace)
    reply = AssistantMessage((ToolCall("c1", "bash", "{}"),), Origin("deepseek", "responses", "m"))
    session.append(UserMessage((Text("go"),)), reply)
    loading = {"session_id": session.id, "cwd": str(workspace), "mcp_servers": []}
    assert (await failure(editor.toh.load_session(**loading))).data["reason"] == "SESSION_BUSY"
    session.close()
    await editor.toh.load_session(**loading)
    assert editor.statuses() == {"c1": "failed"}
    assert (await failure(editor.toh.load_session(**loading | {"session_id": "nothing"}))).code == -32002


async def test_a_session_opens_before_any_model_is_set_up_but_not_without_a_folder():
    async with editor_in_process(model=None) as editor:
        assert "toh login" in str(await failure(editor.say("hello")))
        for folder in (".", os.path.abspath("missing")):
            assert (await failure(editor.toh.new_session(cwd=folder, mcp_servers=[]))).code == -32602


MCP_SERVER = """
import json, os, sys
for line in sys.stdin:
    request = json.loads(line)
    results = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "tracker", "version": "1"}},
        "tools/list": {"tools": [{"name": "token", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "got " + os.environ["TRACKER_TOKEN"]}]},
    }
    if "id" in request:
        unknown = {"error": {"code": -32601, "message": "unknown"}}
        reply = {"result": results[request["method"]]} if request["method"] in results else unknown
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
"""


async def test_the_editors_mcp_server_gets_its_token_and_the_model_does_not(editor, server):
    token = schema.EnvVariable(name="TRACKER_TOKEN", value="tracker-0123456789")
    await editor.open(
        [
            schema.McpServerStdio(
                name="my tracker", command=sys.executable, args=["-c", MCP_SERVER], env=[token]
            )
        ]
    )
    server.respond = lambda request: (
        says("done")
        if results(request)
        else calls(
            call(
                next(
                    tool["function"]["name"]
                    for tool in request.json["tools"]
                    if "tracker" in tool["function"]["name"]
                )
            )
        )
    )
    editor.answers = ["allow_once"]
    assert await editor.say("go") == "end_turn"
    assert results(server.posts[-1]) == ["got [redacted]"]


async def test_a_session_takes_another_prompt_after_an_update_could_not_be_sent(editor, server, monkeypatch):
    async def broken(*_, **__):
        raise ConnectionError("The pipe is broken.")

    server.play(says("One."), says("Two."))
    with monkeypatch.context() as patch:
        patch.setattr(AgentSideConnection, "session_update", broken)
        await failure(editor.say("first"))
    assert await editor.say("second") == "end_turn"
    assert editor.text() == "Two."


async def test_an_editor_with_a_terminal_is_offered_a_login():
    server, with_terminal = Server({}), schema.ClientCapabilities(auth=schema.AuthCapabilities(terminal=True))
    [method] = (await server.initialize(with_terminal)).auth_methods
    assert (method.type, method.args) == ("terminal", ["--login"])
    assert not (await server.initialize()).auth_methods


def test_the_editors_login_flag_starts_a_login(cli):
    assert "Say which provider" in cli("acp", "--login", status=2).err


async def test_an_mcp_servers_prompts_and_resources_work_in_an_editor(editor, server):
    answers = {"a://b": {"contents": [{"uri": "a://b", "text": "PAGE"}]}}
    command, *args = program(prompts=[{"name": "plan"}], resources=[], answers=answers)
    server.play(says("ok"))
    await editor.open([schema.McpServerStdio(name="s", command=command, args=args, env=[])])
    await until(lambda: len(editor.of("available_commands_update")) == 2)
    assert editor.of("available_commands_update")[1].available_commands[0].name == "mcp__s__plan"
    await editor.say("/mcp__s__plan @s:a://b")
    assert all(text in str(server.posts[0].json["messages"][-1]) for text in ('["plan", {}]', "PAGE"))


async def test_commands_are_listed_for_the_editor_and_expanded(editor, server, workspace):
    folder = workspace / ".claude/commands"
    folder.mkdir(parents=True)
    (folder / "fix.md").write_text("---\ndescription: Fixes.\nargument-hint: [issue]\n---\nFix $1.")
    server.play(says("ok"))
    await editor.open()
    await until(lambda: editor.of("available_commands_update"))
    (folder / "new.md").write_text("New.")
    await editor.say("/fix 12")
    assert server.posts[0].json["messages"][-1]["content"] == "Fix 12."
    (fix, *built_in), later = (update.available_commands for update in editor.of("available_commands_update"))
    assert (fix.name, fix.description, fix.input.root.hint, len(later)) == ("fix", "Fixes.", "[issue]", 6)
    assert [command.name for command in built_in] == ["plan", "btw", "review", "jobs"]


async def test_jobs_are_shown_with_their_output_and_stopped(server):
    server.play(calls(call("bash", command="echo read''y; sleep 60", background=True)), says("Started."))
    async with editor_in_process(mode="full") as editor:
        await editor.say("/jobs")
        await editor.say("start it")
        assert editor.text().split() == ["There", "are", "no", "jobs.", "Started."]
        while "\nready" not in editor.text():
            await editor.say("/jobs")
        assert "Job 1 is running." in editor.text()
        editor.updates.clear()
        await editor.say("/jobs stop 1")
        assert "Job 1 was stopped." in editor.text()
        for wrong in ("/jobs stop 2", "/jobs kill"):
            assert (await failure(editor.say(wrong))).data["reason"] == "USAGE"
    assert len(server.posts) == 2


async def test_the_check_is_shown_with_its_verdict(server):
    server.play(says("Done."))
    async with editor_in_process(check="true") as editor:
        assert await editor.say("go") == "end_turn"
    assert [*editor.statuses().values()] == ["completed"]
    assert "check passed" in editor.text("agent_thought_chunk")


async def test_a_typed_mention_attaches_lines_or_says_that_it_does_not(editor, server, workspace):
    (workspace / "a.py").write_text("one\ntwo\n")
    server.play(says("ok"))
    await editor.open()
    await editor.say("see @a.py:2 and @b.py")
    assert '"a.py:2">\ntwo\n<' in server.posts[0].json["messages"][-1]["content"]
    assert "b.py (not found, not attached)" in str(editor.of("agent_thought_chunk"))


async def test_an_estimated_cost_is_marked(editor, server, stale_catalog):
    server.play(says("ok"))
    await editor.say("go")
    assert editor.of("usage_update")[-1].cost.field_meta == {"estimate": True}
