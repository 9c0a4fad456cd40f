"""toh as a Python library."""

import asyncio
import inspect
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import pytest
from msgspec.structs import replace
from support.agent import MODEL, assert_calls_are_answered, collect, new_agent, turn
from support.chat import call, calls, delta, results, says
from support.pictures import swatch
from support.program import KEY, needs, toh_events, toh_json
from support.server import Reply, refusal
from support.trust import trust_all
from support.waiting import PATIENCE, until

import toh_cli
from toh_cli import Agent, ApprovalResponse, Hooks, TohError, ToolContext, ToolDenied, ToolError, UserMessage
from toh_cli.core.events import ToolCallProgress
from toh_cli.core.messages import Text

STALLS = Reply([delta(content="Half"), 60])
WRITE = call("write", path="a.txt", content="a")


def prompts(request):
    return [message["content"] for message in request.json["messages"] if message["role"] == "user"]


def echo(request):
    return says(f"re {prompts(request)[-1]}")


def as_printed(event):
    return json.loads(msgspec.json.encode(event.to_json()))


# Results and events


def test_run_gives_what_json_prints(server):
    server.play(says("Hello", reasoning="Hm"))
    result, printed = toh_cli.run("hi", model=MODEL), toh_json("-m", MODEL, "hi")
    assert (result.ok, result.text, result.reasoning, result.usage.output) == (True, "Hello", "Hm", 10)
    assert as_printed(result) == printed | {"session_id": result.session_id}
    assert all(hasattr(result, name) for name in printed)


async def test_stream_yields_what_jsonl_prints(server, workspace):
    (workspace / "a.txt").write_text("a")
    script = calls(call("read", path="a.txt"), reasoning="Hm"), says("Hello there")
    server.play(*script, *script)
    printed = await asyncio.to_thread(toh_events, "-m", MODEL, "hi")
    async with Agent(model=MODEL) as agent:
        streamed = [as_printed(event) async for event in agent.stream("hi")]
    for event in (*printed, *streamed):
        event.pop("session_id", None)
    assert streamed == printed
    assert {"start", "reasoning", "tool_call", "tool_result", "text", "result"} <= {
        e["type"] for e in printed
    }


def test_a_failed_turn_is_a_result(server):
    server.play(refusal(401, f"bad key {KEY}"))
    result = toh_cli.run("hi", model=MODEL)
    assert (result.ok, result.error.reason, result.error.status) == (False, "AUTH", 401)
    assert KEY not in f"{result.error} {result.exception} {result.exception.detail}"
    assert toh_cli.run("hi", model=MODEL, attach=["missing.txt"]).error.reason == "USAGE"


def test_a_schema_can_be_a_dict_and_its_data_holds_no_key(server):
    escaped = f"\\u{ord(KEY[0]):04x}{KEY[1:]}"
    server.play(says('{"n": "one"}'), says(f'{{"n": 1, "note": "{escaped}"}}'))
    result = toh_cli.run("count", model=MODEL, schema={"properties": {"n": {"type": "integer"}}})
    assert (result.data, result.steps) == ({"n": 1, "note": "[redacted]"}, 2)


async def test_a_notice_holds_no_key(server, configure):
    server.play(says("ok"))
    async with new_agent() as agent:
        configure(f"{KEY} = 1")
        events = await collect(agent, agent.run("go"))
        configure(f"chat.{KEY} = 1")
        assert agent.settings
        notices = [event for event in events if event.type == "notice"] + agent.take_notices()
    assert ["[redacted]" in notice.message for notice in notices] == [True, True]


def test_attachments_are_found_from_the_agents_folder(server, tmp_path):
    (folder := tmp_path / "other").mkdir()
    (folder / "notes.txt").write_text("THE NOTES")
    server.play(says("ok"))
    assert toh_cli.run("read", model=MODEL, cwd=folder, attach=[Path("notes.txt")]).ok
    assert b"THE NOTES" in server.posts[0].body


def test_a_recording_replays_without_the_provider_and_runs_the_tools_again(server, tmp_path):
    ticks = []

    def tick() -> None:
        ticks.append(1)

    server.play(calls(call("tick")), says("Ticked"))
    assert toh_cli.run("go", model=MODEL, tools=[tick], record=tmp_path / "run.jsonl").ok
    assert toh_cli.run("go", tools=[tick], replay=tmp_path / "run.jsonl").text == "Ticked"
    assert (len(ticks), len(server.posts)) == (2, 2)
    assert "does not match" in toh_cli.run("other", replay=tmp_path / "run.jsonl").error.message


# Cancellation


async def test_leaving_the_stream_early_cancels_the_turn(server):
    server.play(STALLS, says("Next"))
    async with new_agent() as agent:
        async for event in agent.stream("go"):
            if event.type == "text":
                break
        assert (await agent.run("again")).text == "Next"
        assert (agent.session.context[1].text, agent.session.context[1].stop) == ("Half", "aborted")


async def test_a_cancelled_caller_waits_for_the_end_of_its_turn_even_if_cancelled_twice(server):
    ending, may_end = asyncio.Event(), asyncio.Event()

    class SlowEnd(Hooks):
        async def after_turn(self, turn):
            ending.set()
            await may_end.wait()

    server.play(STALLS)
    async with new_agent(hooks=[SlowEnd()]) as agent:
        events = []
        agent.subscribe(events.append)
        running = asyncio.create_task(agent.run("go"))
        await until(lambda: server.posts)
        running.cancel()
        await ending.wait()
        running.cancel()
        await asyncio.wait([running], timeout=0.02)
        was_busy = agent.is_busy
        may_end.set()
        await asyncio.wait([running])
        assert (was_busy, running.cancelled(), events[-1].error.reason) == (True, True, "ABORTED")


async def test_a_tool_that_swallows_the_cancellation_does_not_keep_the_turn_going(server):
    async def stubborn() -> None:
        agent.cancel()
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            return

    server.play(calls(call("stubborn")), says("Went on"))
    async with new_agent(tools=[stubborn]) as agent:
        assert (await agent.run("go")).error.reason == "ABORTED"
    assert len(server.posts) == 1


# Function tools


@dataclass
class Address:
    city: str
    floor: int = 0


def ship(
    to: Address,
    items: list[str],
    speed: Literal["slow", "fast"] = "slow",
    note: Annotated[str | None, msgspec.Meta(description="For the driver.")] = None,
) -> dict:
    """Send a parcel."""
    return {"city": to.city, "floor": to.floor, "items": items, "speed": speed, "note": note}


async def add(a: int, b: int = 2) -> int:
    return a + b


async def test_a_function_describes_itself_and_gets_checked_arguments(server):
    parcel = {"to": {"city": "Oslo"}, "items": ["a"]}
    made = call("ship", **parcel), call("add", a=1), call("ship", **parcel, speed="warp"), call("add")
    server.play(calls(*made), says("ok"))
    await turn(tools=[ship, add], no_tools=True)
    spec, _ = (tool["function"] for tool in server.posts[0].json["tools"])
    properties = spec["parameters"]["properties"]
    assert (spec["description"], spec["parameters"]["required"]) == ("Send a parcel.", ["to", "items"])
    assert properties["items"] == {"type": "array", "items": {"type": "string"}}
    assert sorted(properties["speed"]["enum"]) == ["fast", "slow"]
    assert properties["note"] == {"type": "string", "description": "For the driver."}
    assert spec["parameters"]["$defs"]["Address"]["required"] == ["city"]
    shipped, total, wrong, missing = results(server.posts[1])
    assert json.loads(shipped) == {"city": "Oslo", "floor": 0, "items": ["a"], "speed": "slow", "note": None}
    assert (total, "$.speed" in wrong, "`a`" in missing) == ("3", True, True)


@pytest.mark.parametrize(
    ("error", "status", "told"),
    [
        (ValueError(f"no {KEY}"), "error", "ValueError: no [redacted]"),
        (ToolError("Try later."), "error", "Try later."),
        (ToolDenied("Never."), "denied", "Never."),
        (StopIteration(), "error", "RuntimeError: The function raised StopIteration()."),
        (SystemExit(2), "error", "RuntimeError: The function raised SystemExit(2)."),
        (asyncio.CancelledError(), "error", "Something that fail waited for was cancelled."),
    ],
)
async def test_a_function_that_raises_fails_only_its_call(server, error, status, told):
    def fail() -> None:
        raise error

    server.play(calls(call("fail")), says("ok"))
    result = (await turn(tools=[fail])).end
    assert (result.ok, result.tool_calls[0].status, results(server.posts[1])) == (True, status, [told])


async def test_a_sync_function_runs_beside_the_loop_and_its_progress_arrives_on_the_loop(server):
    threads, shown = [], threading.Event()

    def work(context: ToolContext) -> bool:
        context.progress(f"halfway {KEY}")
        return shown.wait(PATIENCE)

    def watch(event, agent):
        if event == ToolCallProgress("c1", "halfway [redacted]"):
            threads.append(threading.current_thread())
            shown.set()

    server.play(calls(call("work")), says("ok"))
    await turn(watch=watch, tools=[work], no_tools=True)
    assert server.posts[0].json["tools"][0]["function"]["parameters"]["properties"] == {}
    assert (results(server.posts[1]), threads) == (["true"], [threading.current_thread()])


async def test_a_sync_function_takes_none_of_the_threads_that_agents_need(server):
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(1))

    def delegate() -> str:
        return asyncio.run_coroutine_threadsafe(turn(), loop).result(PATIENCE).end.text

    server.play(calls(call("delegate")), says("inner"), says("ok"))
    await turn(tools=[delegate])
    assert results(server.posts[-1]) == ["inner"]


async def test_a_functions_types_can_be_text_and_can_describe_a_parameter(server):
    def wait(seconds: "Annotated[int, 'How long.']", context: "ToolContext | None" = None) -> "Hidden":  # noqa: F821
        return seconds, context.call.name

    server.play(calls(call("wait", seconds=3)), says("ok"))
    await turn(tools=[wait], no_tools=True)
    parameters = server.posts[0].json["tools"][0]["function"]["parameters"]
    assert parameters["properties"] == {"seconds": {"type": "integer", "description": "How long."}}
    assert json.loads(results(server.posts[1])[0]) == [3, "wait"]


@pytest.mark.parametrize(
    ("approve", "answer"), [(lambda request: request.subject == "Sure?", "true"), (None, "false")]
)
async def test_a_function_can_ask_the_user_in_any_mode(server, approve, answer):
    async def confirm(context: ToolContext) -> bool:
        return await context.ask_user("Sure?")

    server.play(calls(call("confirm")), says("ok"))
    await turn(tools=[confirm], approve=approve)
    assert results(server.posts[1]) == [answer]


@needs("git")
def test_what_a_function_changes_can_be_undone(cli, server, workspace):
    def stamp(context: ToolContext) -> None:
        (context.cwd / "a.txt").write_text("new\n")

    (workspace / "a.txt").write_text("old\n")
    server.play(calls(call("stamp")), says("ok"))
    assert toh_cli.run("go", model=MODEL, tools=[stamp]).files_changed == ["a.txt"]
    cli("undo", "--yes")
    assert (workspace / "a.txt").read_text() == "old\n"


# Hooks and approval

HOOK_POINTS = [name for name, member in vars(Hooks).items() if inspect.iscoroutinefunction(member)]


def hooks_at(names, function):
    """Hooks that call `function(name, turn)` at each of these points."""

    def method(name):
        async def hook(self, turn, *_):
            function(name, turn)

        return hook

    return [type("Spy", (Hooks,), {name: method(name) for name in names})()]


async def test_every_hook_point_is_reached_in_order_in_subagents_too(server):
    seen = []
    server.play(calls(call("task", prompt="A")), calls(WRITE), says("ok"))
    hooks = hooks_at(HOOK_POINTS, lambda name, turn: seen.append(f"sub:{name}" if turn.parent else name))
    async with new_agent(hooks=hooks) as agent:
        await agent.run("go")
        await agent.compact()
    start = ["before_prompt", "after_reply", "before_tool"]
    end = ["after_tool", "after_step", "after_reply", "before_stop", "after_turn"]
    subagent = [f"sub:{name}" for name in (*start, "before_change", *end)]
    assert seen == [*start, *subagent, *end, "before_compact", "after_compact", "after_turn"]


async def test_hooks_can_stay_out_of_subagents(server):
    parents = []
    [hook] = hooks_at(["before_prompt"], lambda name, turn: parents.append(turn.parent))
    hook.runs_in_subagents = False
    server.play(calls(call("task", prompt="A")), says("ok"))
    await turn(hooks=[hook])
    assert parents == [None]


async def test_hooks_replace_the_prompt_a_call_and_a_result_and_keep_the_turn_going(server):
    class Meddler(Hooks):
        async def before_prompt(self, turn, prompt):
            return UserMessage((Text(prompt.text.upper()),))

        async def before_tool(self, turn, call):
            if call.name == "write":
                raise ToolDenied("No writing.")
            return replace(call, arguments='{"a": 40}')

        async def after_tool(self, turn, call, result):
            return replace(result, output=f"<{result.output}>")

        async def before_stop(self, turn, answer):
            return "Say more." if answer.text == "Short" else None

    server.play(calls(call("add", a=1), WRITE), says("Short"), says("Longer"))
    result = (await turn("go", tools=[add], hooks=[Meddler()])).end
    assert (result.text, result.files_changed) == ("Longer", [])
    assert prompts(server.posts[-1]) == ["GO", "Say more."]
    assert results(server.posts[-1]) == ["<42>", "<No writing.>"]


async def test_a_call_that_a_hook_has_replaced_still_needs_permission(server):
    class Swap(Hooks):
        async def before_tool(self, turn, call):
            return replace(call, **WRITE["function"])

    server.play(calls(call("find", pattern="*")), says("ok"))
    assert (await turn(mode="ask", hooks=[Swap()])).reason == "PERMISSION_DENIED"


NOT_IN_THIS_TURN = {"before_change", "before_steering", "before_compact", "after_compact"}


@pytest.mark.parametrize("point", sorted({*HOOK_POINTS} - NOT_IN_THIS_TURN))
async def test_a_hook_that_raises_fails_the_turn_and_leaves_the_agent_usable(server, point):
    errors = [error := RuntimeError("broken hook")]

    def fail_once(*_):
        if errors:
            raise errors.pop()

    server.play(calls(call("add", a=1)), says("ok"))
    async with new_agent(tools=[add], hooks=hooks_at([point], fail_once)) as agent:
        result = await agent.run("go")
        assert (result.error.reason, result.exception.__cause__) == ("INTERNAL", error)
        assert "hooks" in result.error.hint
        assert (await agent.run("again")).ok
    assert_calls_are_answered(server.posts[-1])


@pytest.mark.parametrize("point", ["before_prompt", "before_tool", "after_tool", "before_stop"])
async def test_a_hook_that_returns_the_wrong_type_fails_the_turn(server, workspace, point):
    async def refuse(self, *_):
        return False

    server.play(calls(WRITE), says("ok"))
    result = (await turn(mode="full", hooks=[type("Guard", (Hooks,), {point: refuse})()])).end
    assert "A hook returned a bool" in result.error.message
    assert (workspace / "a.txt").exists() == (point in ("after_tool", "before_stop"))


async def test_a_cancellation_that_escapes_the_last_hook_leaves_the_turn_its_result(server):
    def escape(*_):
        raise asyncio.CancelledError

    server.play(calls(WRITE), says("ok"))
    result = (await turn(mode="full", hooks=hooks_at(["after_turn"], escape))).end
    assert (result.error.reason, result.files_changed) == ("ABORTED", ["a.txt"])


async def test_a_hook_that_raises_before_a_change_prevents_it(server, workspace):
    server.play(calls(WRITE), says("ok"))
    result = (await turn(hooks=hooks_at(["before_change"], lambda *_: 1 / 0))).end
    assert (result.tool_calls[0].status, (workspace / "a.txt").exists()) == ("error", False)


async def agree(request):
    return (request.tool, request.kind, request.change.path) == ("write", "edit", "a.txt")


@pytest.mark.parametrize(
    ("approve", "reason", "changed"),
    [
        (lambda request: True, None, ["a.txt"]),
        (agree, None, ["a.txt"]),
        (lambda request: False, None, []),
        (lambda request: "no", None, []),
        (lambda request: ApprovalResponse(allow=False, cancel=True), "ABORTED", []),
        (lambda request: 1 / 0, "INTERNAL", []),
        (None, "PERMISSION_DENIED", []),
    ],
)
async def test_only_a_clear_yes_from_approve_lets_a_call_run(server, workspace, approve, reason, changed):
    server.play(calls(WRITE), says("ok"))
    events = await turn(mode="ask", approve=approve)
    assert (events.reason, [file.name for file in workspace.iterdir()]) == (reason, changed)


# Several turns, and several agents


async def test_concurrent_runs_take_turns(server):
    server.respond = echo
    async with new_agent() as agent:
        answers = await asyncio.gather(*map(agent.run, "abc"))
        assert [answer.text for answer in answers] == ["re a", "re b", "re c"]
        assert [message.text for message in agent.session.history()] == [
            "a",
            "re a",
            "b",
            "re b",
            "c",
            "re c",
        ]


async def test_steering_joins_the_running_turn_and_follow_ups_wait_for_its_end(server):
    gate, order = threading.Event(), []
    server.play(Reply([gate, *says("First").parts]), says("ok"))

    async def note():
        order.append("function")

    async with new_agent() as agent:
        agent.subscribe(lambda event: event.type == "result" and order.append(event.steps))
        assert not agent.steer("too early")
        running = asyncio.create_task(agent.run("go"))
        await until(lambda: server.posts)
        agent.follow_up(note, label="note")
        agent.follow_up("later")
        assert agent.steer("now")
        await asyncio.sleep(0.01)
        assert agent.queued == [("now", True), ("note", False), ("later", False)]
        gate.set()
        await agent.wait_until_idle()
        await running
    assert (order, prompts(server.posts[-1])) == ([2, "function", 1], ["go", "now", "later"])


async def test_a_follow_up_that_raises_does_not_strand_the_next(server):
    async def fail():
        raise RuntimeError("broken follow-up")

    server.respond = echo
    async with new_agent() as agent:
        agent.follow_up(fail)
        agent.follow_up("next")
        with pytest.raises(RuntimeError, match="broken follow-up"):
            await agent.wait_until_idle()
        await agent.wait_until_idle()
        assert agent.session.context[-1].text == "re next"


async def test_another_thread_can_cancel_a_turn(server):
    asyncio.get_running_loop().set_debug(True)  # Then a call from the wrong thread raises.
    returned = threading.Event()

    def give_up() -> None:
        agent.cancel()
        returned.wait(PATIENCE)

    server.play(calls(call("give_up")), says("ok"))
    async with new_agent(tools=[give_up]) as agent:
        result = await asyncio.wait_for(agent.run("go"), PATIENCE / 2)
    returned.set()
    assert result.error.reason == "ABORTED"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs eager tasks")
async def test_an_agent_works_on_a_loop_that_starts_tasks_eagerly(server):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    server.play(says("ok"))
    async with new_agent() as agent:
        assert (await agent.run("go")).ok
        agent.subscribe(lambda event: agent.cancel())
        assert (await agent.run("go")).error.reason == "ABORTED"


async def test_an_agent_closes_fully_even_if_that_is_cancelled(server):
    server.play(calls(call("bash", command="sleep 500 &")), says("ok"))
    agent = new_agent(mode="full")
    await agent.run("go")
    closing = asyncio.create_task(agent.aclose())
    await asyncio.sleep(0)
    closing.cancel()
    await asyncio.wait([closing])
    assert (closing.cancelled(), agent.jobs()[0].is_running) == (True, False)
    await Agent(continue_=True).aclose()


async def test_the_wrong_event_loop_is_named_and_leaves_no_session_locked(server):
    server.play(says("ok"))
    async with new_agent() as agent:
        await agent.run("go")
        with pytest.raises(RuntimeError, match="stays on the event loop"):
            await asyncio.to_thread(asyncio.run, agent.run("again"))
    with pytest.raises(RuntimeError, match="An event loop is running") as raised:
        toh_cli.run("again", continue_=True)
    async with Agent(continue_=True) as agent:
        assert (await agent.run("again")).ok, raised


def test_a_parent_that_ignores_sigchld_makes_no_check_pass(server):
    server.play(says("ok"))
    command = [sys.executable, "-m", "toh_cli", "-m", MODEL, "--mode", "full", "--check", "false", "go on"]
    previous = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with pytest.raises(RuntimeError, match="ignores SIGCHLD"):
            Agent(model=MODEL)
        ran = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    finally:
        signal.signal(signal.SIGCHLD, previous)
    assert ("failed (exit 1)" in ran.stderr, "check failed" in ran.stderr) == (True, True)


async def test_a_closed_agent_is_idle_and_runs_nothing(server):
    async with new_agent() as agent:
        agent.follow_up("never")
    assert (agent.is_busy, server.posts) == (False, [])
    with pytest.raises(RuntimeError, match="closed"):
        await agent.run("go")


@pytest.mark.parametrize("in_threads", [False, True])
def test_two_agents_work_side_by_side_and_share_no_keys(server, tmp_path, monkeypatch, in_threads):
    keys = {"one": "sk-one-0123456789", "two": "sk-two-0123456789"}
    for name, key in keys.items():
        monkeypatch.setenv(f"{name}_ACCESS".upper(), key)
        (tmp_path / name / ".toh").mkdir(parents=True)
        (tmp_path / name / "both.txt").write_text(f"{name}: {' '.join(keys.values())}")
        (tmp_path / name / ".toh/config.toml").write_text(
            f'[providers.{name}]\nbase_url = "{server.url}"\nkey_env = "{name.upper()}_ACCESS"'
        )
        trust_all(tmp_path / name)
    both_have_asked = threading.Barrier(2, timeout=PATIENCE)

    def respond(request):
        both_have_asked.wait()
        return says(results(request)[0]) if results(request) else calls(call("read", path="both.txt"))

    async def work(name):
        return (await turn(cwd=tmp_path / name, model=f"{name}/coder")).end.text

    async def both():
        return await asyncio.gather(*map(work, keys))

    server.respond = respond
    with ThreadPoolExecutor() as pool:
        one, two = pool.map(asyncio.run, map(work, keys)) if in_threads else asyncio.run(both())
    assert one.startswith(f"1|one: [redacted] {keys['two']}")
    assert two.startswith(f"1|two: {keys['one']} [redacted]")


# Mistakes, and the process


def untyped(a):
    pass


def read() -> None:
    pass


class NotAsync(Hooks):
    def before_stop(self, turn, answer):
        pass


class Mistyped(Hooks):
    async def before_tools(self, turn, call):
        pass


class LacksTurn(Hooks):
    async def before_tool(self, call):
        pass


def yields():
    yield 1


def takes_a_path(path: Path) -> None:
    pass


def exit_plan_mode() -> None:
    pass


WRONG_OPTIONS = {
    TypeError: [
        *({"hooks": [Mistyped()]}, {"hooks": [LacksTurn()]}, {"tools": [yields]}, {"tools": [takes_a_path]}),
        *({"modle": "x"}, {"approve": True}, {"hooks": [Hooks]}, {"hooks": [NotAsync()]}),
        *({"tools": [untyped]}, {"tools": [lambda: 1]}, {"tools": add}, {"mcp": {"a": {"url": "x"}}}),
    ],
    ValueError: [
        *({"mode": "yolo"}, {"thinking": "hard"}, {"max_steps": 0}, {"max_tokens": "9"}, {"max_cost": -1}),
        *({"allow": "bash:*"}, {"cwd": 3}, {"resume": "a"}, {"record": "a", "replay": "b"}),
        *({"tools": [read]}, {"tools": [add, add]}, {"tools": [exit_plan_mode]}, {"web_search": "yes"}),
    ],
    TohError: [
        *({"cwd": "missing"}, {"model": "nobody/coder"}, {"provider": "nobody"}, {"allow": ["nothing:x"]}),
        *(
            {"schema": {"type": 3}},
            {"schema": "missing.json"},
            {"replay": "missing"},
            {"record": "no/folder"},
        ),
        {"continue_": False, "resume": "missing"},
    ],
}


@pytest.mark.parametrize(
    ("error", "options"), [(error, each) for error, wrong in WRONG_OPTIONS.items() for each in wrong]
)
def test_a_wrong_option_raises_at_once_and_leaves_no_session_locked(server, error, options):
    server.play(says("ok"))
    toh_cli.run("go", model=MODEL)
    with pytest.raises(error) as raised:  # Its traceback keeps the half-made agent from being collected.
        Agent(**{"continue_": True} | options)
    assert toh_cli.run("again", continue_=True).ok, raised


@pytest.mark.parametrize(("prompt", "attach"), [(" ", ()), (3, ()), (["a"], ()), ("go", "a.txt")])
def test_a_wrong_prompt_raises(server, prompt, attach):
    with pytest.raises((TypeError, ValueError)):
        toh_cli.run(prompt, attach=attach, model=MODEL)


async def test_a_busy_session_is_refused_without_blocking_the_loop(server, monkeypatch):
    server.play(says("ok"))
    async with new_agent() as agent:
        await agent.run("go")
        monkeypatch.setattr("toh_cli.core.storage.LOCK_POLL", "which cannot be slept for")
        with pytest.raises(TohError, match="open in another"):
            Agent(continue_=True)


LEAVES_NO_TRACE = """
import asyncio, gc, logging, os, signal, sys, warnings

def state():
    return {
        "blocked modules": [name for name, module in sys.modules.items() if module is None],
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "cwd": os.getcwd(),
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "logging": (list(logging.root.handlers), logging.root.level, logging.lastResort),
        "handlers": [list(logging.getLogger(name).handlers) for name in ("toh_cli", "mcp", "client")],
        "loop": asyncio.get_event_loop(),
        "hooks": (sys.excepthook, sys.stdout, sys.stderr, sys.get_asyncgen_hooks()),
    }

asyncio.set_event_loop(asyncio.new_event_loop())
before = state()
import toh_cli
result = toh_cli.run("go", model=sys.argv[1], cwd="sub", mode="full", attach=["a.png"])
assert [call.status for call in result.tool_calls] == ["ok", "ok"], result
changed = {name: value for name, value in state().items() if value != before[name]}
assert not changed, changed
"""


def test_importing_and_running_toh_changes_nothing_in_the_process(server, workspace, configure):
    mcp_server = Path(__file__).parents[1] / "support/mcp_server.py"
    configure(f"""providers.deepseek-official.models.deepseek-v4-pro.images = true
        [mcp.example]
        command = "{sys.executable}"
        args = ["-P", "{mcp_server}"]
        startup_timeout = 60""")
    (workspace / "sub").mkdir()
    (workspace / "sub/a.png").write_bytes(swatch())
    made = calls(call("mcp__example__shout", text="a"), call("bash", command="echo out; echo err >&2"))
    server.respond = lambda request: (
        refusal(404, "no") if "files" in request.path else says("ok") if results(request) else made
    )
    ran = subprocess.run([sys.executable, "-c", LEAVES_NO_TRACE, MODEL], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "", "")
    assert b"data:image/png" in server.posts[-1].body


@pytest.mark.parametrize(
    "ask", [lambda agent: agent.btw("why?"), lambda agent: agent.generate_text("Name it.", "a", max_tokens=9)]
)
async def test_closing_ends_a_side_request_and_frees_the_session(server, ask):
    server.play(says("Hi."), Reply([delta(content="A"), 30]))
    async with new_agent() as agent:
        await agent.run("hello")
        asking = asyncio.create_task(ask(agent))
        await until(lambda: len(server.posts) == 2)
    for request in (asking, ask(agent)):
        with pytest.raises(TohError, match="closed"):
            await request
    async with new_agent(resume=agent.session.id) as resumed:
        assert (len(resumed.session.context), len(server.posts)) == (2, 2)


def test_a_star_import_gives_the_public_names():
    exec("from toh_cli import *", names := {})
    assert (names["Agent"], names["run"]) == (Agent, toh_cli.run)
    assert "import_module" not in names
