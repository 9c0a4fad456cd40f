import asyncio
import time

import pytest
from support.agent import QUICK_RETRY, assert_calls_are_answered, collect, new_agent, turn
from support.chat import DONE, call, calls, delta, results, says, usage
from support.program import KEY, needs
from support.server import Reply, refusal

from toh_cli.agent.loop import INTERRUPTED, NOT_STARTED
from toh_cli.core.events import (
    ApprovalRequested,
    ApprovalResponse,
    Notice,
    Retrying,
    Steered,
    StepFinished,
    TextDelta,
    ToolCallFinished,
    ToolCallProgress,
    ToolCallStarted,
)
from toh_cli.core.messages import Usage
from toh_cli.sessions import store

MARKUP = '<｜DSML｜function_calls>\n<｜DSML｜invoke name="bash">touch ran</｜DSML｜invoke>'


async def test_a_task_is_read_edited_and_run(server, workspace):
    (workspace / "calc.py").write_text("print(2 - 3)\n")
    server.play(
        calls(call("read", path="calc.py")),
        calls(call("edit", path="calc.py", old_text="2 - 3", new_text="2 + 3")),
        calls(call("bash", command="cat calc.py")),
        says("Fixed.", reasoning="It adds now."),
    )
    end = (await turn()).end
    assert (end.error, end.text, end.reasoning, end.steps) == (None, "Fixed.", "It adds now.", 4)
    assert [(change.path, change.added, change.removed) for change in end.changes] == [("calc.py", 1, 1)]
    assert end.usage == Usage(input=80, cache_read=120, output=40)
    assert "2 + 3" in results(server.posts[-1])[-1]


async def test_results_keep_call_order_and_a_read_sees_the_write_before_it(server):
    server.play(
        calls(call("find", pattern="*"), call("write", path="a", content="NEW"), call("read", path="a")),
        says("ok"),
    )
    events = await turn()
    assert [event.result.call_id for event in events.of(ToolCallFinished)] == ["c1", "c2", "c3"]
    assert "NEW" in results(server.posts[-1])[2]


@pytest.mark.parametrize("finish", ["length", "stop"])
async def test_a_cut_off_call_is_not_run_and_the_model_is_told(server, workspace, finish):
    server.play(calls(call("write", raw='{"path":"a.py","content":"def ma'), finish=finish), says("ok"))
    assert (await turn()).reason is None
    assert not (workspace / "a.py").exists()
    assert "smaller pieces" in results(server.posts[-1])[0]


@pytest.mark.parametrize(("finish", "reason"), [("length", "MAX_TOKENS"), ("stop", "STUCK")])
async def test_calls_that_keep_being_cut_off_end_the_turn(server, finish, reason):
    server.respond = lambda _: calls(call("write", raw='{"path":"a' + "x" * len(server.posts)), finish=finish)
    assert (await turn()).reason == reason
    assert len(server.posts) <= 5


async def test_an_answer_cut_by_the_limit_is_kept_but_is_no_success(server):
    server.play(says("The cause is", finish="length"))
    events = await turn()
    assert (events.reason, events.end.text) == ("MAX_TOKENS", "The cause is")


async def test_a_call_written_as_prose_is_asked_for_again(server, workspace):
    server.play(says(MARKUP), says("done"))
    events = await turn()
    assert (events.end.text, len(events.of(Retrying))) == ("done", 1)
    assert b"DSML" not in server.posts[-1].body
    assert not (workspace / "ran").exists()


@pytest.mark.parametrize(
    ("text", "is_call"),
    [
        ("Looking.\n<function=read>\n<parameter=path>a</parameter>\n</function>", True),
        ('{"name": "read", "arguments": {"path": "a"}}', True),
        ('```json\n{"name": "read", "arguments": {"path": "a"}}\n```', True),
        ('<function=read>{"path": "a"}</function>', True),
        ('[TOOL_CALLS]read[ARGS]{"path": "a"}', True),
        ('[TOOL_CALLS] [{"name": "read", "arguments": {}}]', True),
        ("<|tool_call_begin|>functions.read:0<|tool_call_argument_begin|>{}<|tool_call_end|>", True),
        ('<minimax:tool_call>\n<invoke name="read">\n</invoke>', True),
        (']<]minimax[>[<tool_call>\n]<]minimax[>[<invoke name="read">', True),
        ("<tool_call>read\n<arg_key>path</arg_key>", True),
        ("Mistral marks a call with [TOOL_CALLS], and GLM with <tool_call> tags.", False),
        ('{"name": "Ada", "arguments": []}', False),
        ('```json\n{"name": "read", "parameters": {"type": "object"}}\n```', False),
        ('1. Like so:\n\n    ```\n    <tool_call>\n    <invoke name="read">\n    ```', False),
        ('Like so:\n```\n{"name": "read", "arguments": {}}\n```', False),
    ],
)
async def test_a_call_that_the_host_did_not_parse_is_no_answer(server, text, is_call):
    server.play(says(text), says("done"))
    assert (await turn()).end.text == ("done" if is_call else text)


async def test_calls_that_stay_prose_are_a_failure_even_when_retry_is_unlimited(server, configure):
    configure('[providers.deepseek-official]\nretry = { mode = "always" }')
    server.play(says(MARKUP))
    events = await turn()
    assert (events.reason, events.end.text, len(server.posts)) == ("MALFORMED_RESPONSE", "", 3)


@pytest.mark.parametrize(
    "quoted", [f"It looks like:\n```\n{MARKUP}\n```", "It sends `<｜DSML｜invoke name>`."]
)
async def test_quoted_markup_is_an_ordinary_answer(server, quoted):
    server.play(says(quoted))
    assert (await turn()).end.text == quoted
    assert len(server.posts) == 1


async def test_a_repeated_failing_call_is_warned_about_then_stopped(server):
    server.play(calls(call("read", path="missing")))
    assert (await turn()).reason == "STUCK"
    assert ["same failing call" in result for result in results(server.posts[-1])] == [
        False,
        False,
        True,
        True,
    ]


async def test_a_failing_test_run_between_edits_is_not_being_stuck(server):
    rounds = [
        calls(call("write", path=f"f{n}", content="x"), call("bash", command="false")) for n in range(6)
    ]
    server.play(*rounds, says("done"))
    assert (await turn()).reason is None


async def test_max_steps_stops_after_the_calls_have_run(server, workspace):
    server.play(says("Working.", call("write", path="a", content="x")))
    events = await turn(max_steps=1)
    assert (events.reason, events.end.text, len(server.posts)) == ("MAX_STEPS", "Working.", 1)
    assert (workspace / "a").exists()


async def test_a_stopped_turn_keeps_the_text_of_an_earlier_step(server):
    server.play(says("Looking.", call("find", pattern="a")), calls(call("find", pattern="b")))
    events = await turn(max_steps=2)
    assert (events.reason, events.end.text) == ("MAX_STEPS", "Looking.")


async def test_a_budget_holds_when_the_endpoint_reports_no_usage(server):
    server.play(calls(call("find", pattern="*"), used=usage(0, 0, 0)))
    assert (await turn(max_cost=0.0001)).reason == "MAX_COST"


async def test_a_denial_with_nobody_to_ask_fails_the_turn_and_names_the_rule(server, workspace):
    server.play(calls(call("bash", command="touch a")), says("I could not."))
    end = (await turn(mode="ask")).end
    assert (end.error.reason, end.text) == ("PERMISSION_DENIED", "I could not.")
    assert "--allow" in end.error.hint
    assert not (workspace / "a").exists()


async def test_a_refusal_by_the_mode_or_by_the_user_is_no_failure(server):
    refusal = ApprovalResponse(allow=False, feedback="use make")
    for options in ({"mode": "read-only"}, {"mode": "ask", "approve": lambda request: refusal}):
        server.play(calls(call("bash", command="touch a")), says("ok"))
        events = await turn(**options)
        assert (events.reason, events.end.tool_calls[0].status) == (None, "denied")
    assert "use make" in results(server.posts[-1])[0]


async def test_cancelling_keeps_the_partial_answer(server):
    server.play(Reply([delta(content="Half an ans"), 30]), says("ok"))
    events = await turn(watch=lambda event, stream: isinstance(event, TextDelta) and stream.cancel())
    assert (events.reason, events.end.text) == ("ABORTED", "Half an ans")
    await turn(resume=True)
    assert b"Half an ans" in server.posts[-1].body


async def test_cancelling_answers_every_call_with_what_it_had_printed(server, workspace):
    server.play(
        calls(call("bash", command="echo EARLY; sleep 30"), call("bash", command="touch a")), says("ok")
    )
    events = await turn(watch=lambda event, stream: isinstance(event, ToolCallProgress) and stream.cancel())
    assert (events.reason, len(events.of(ToolCallStarted)), len(events.of(ToolCallFinished))) == (
        "ABORTED",
        2,
        2,
    )
    await turn(resume=True)
    assert_calls_are_answered(server.posts[-1])
    assert results(server.posts[-1]) == [f"EARLY\n{INTERRUPTED}", NOT_STARTED]
    assert not (workspace / "a").exists()


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::pytest.PytestUnraisableExceptionWarning")
async def test_a_call_that_is_cancelled_at_its_question_was_not_run(server):
    server.play(calls(call("bash", command="touch a")))
    events = await turn(
        watch=lambda event, stream: isinstance(event, ApprovalRequested) and stream.cancel(),
        mode="ask",
        approve=lambda request: asyncio.sleep(60),
    )
    assert [event.result.output for event in events.of(ToolCallFinished)] == [NOT_STARTED]


async def test_a_withdrawn_first_prompt_leaves_its_model_chosen(server):
    server.play(refusal(400, "Content Exists Risk"), says("ok"))
    await turn()
    assert (await turn(resume=True)).end.model == "deepseek-v4-pro"


@pytest.mark.parametrize("first", [calls(call("find", pattern="*")), says("Finished.")])
async def test_steering_joins_at_the_next_step(server, first):
    server.play(first, says("ok"))
    async with new_agent() as agent:
        assert not agent.steer("TOO EARLY")
        events = await collect(
            agent, agent.run("go"), lambda event, _: event.type == "start" and agent.steer("ALSO THIS")
        )
    assert len(events.of(Steered)) == 1
    assert server.posts[-1].json["messages"][-1] == {"role": "user", "content": "ALSO THIS"}


async def test_a_prompt_that_is_refused_for_its_content_does_not_poison_the_session(server):
    server.play(says("one"), refusal(400, "Content Exists Risk"), says("ok"))
    await turn("FIRST")
    assert (await turn("REFUSED", resume=True)).reason == "CONTENT_FILTER"
    await turn("THIRD", resume=True)
    assert b"FIRST" in server.posts[-1].body
    assert b"REFUSED" not in server.posts[-1].body


async def test_a_result_that_the_content_filter_refuses_does_not_poison_the_session(server):
    server.play(
        calls(call("bash", command="echo $((1000 + 1))")),
        calls(call("bash", command="echo $((2000 + 2))")),
        refusal(400, "Content Exists Risk"),
        says("ok"),
    )
    assert (await turn()).reason == "CONTENT_FILTER"
    await turn(resume=True)
    kept, withheld = results(server.posts[-1])
    assert ("1001" in kept, "2002" in withheld, "content filter" in withheld) == (True, False, True)


async def test_retry_sends_the_prompt_once_whether_or_not_it_was_stored(server, monkeypatch, workspace):
    monkeypatch.delenv("DEEPSEEK_API_KEY")
    server.play(refusal(400, "no"), says("ok"))
    async with new_agent() as agent:
        assert (await collect(agent, agent.run("THE PROMPT"))).reason == "MISSING_CREDENTIAL"
        assert not store.list_sessions(workspace)
        monkeypatch.setenv("DEEPSEEK_API_KEY", KEY)
        assert (await collect(agent, agent.retry())).reason == "INVALID_REQUEST"
        assert (await collect(agent, agent.retry())).reason is None
    assert server.posts[-1].json["messages"][1:] == [{"role": "user", "content": "THE PROMPT"}]


async def test_a_key_in_the_prompt_or_the_reply_is_neither_sent_nor_stored(server, home):
    server.play(says(f"It is {KEY}"))
    assert KEY not in (await turn(f"is {KEY} valid?")).end.text
    assert KEY.encode() not in server.posts[0].body
    assert not [file for file in home.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


async def test_broken_settings_leave_a_running_chat_on_the_last_good_ones(server, configure):
    configure(QUICK_RETRY)
    server.play(Reply([DONE]), says("ok"))
    async with new_agent() as agent:
        configure("model = ")
        events = await collect(agent, agent.run("go"))
    assert events.reason is None
    assert events.of(Retrying)[0].delay < 0.01
    assert "last good settings" in events.of(Notice)[0].message


async def test_a_session_keeps_its_model_and_clamps_its_level_to_a_new_one(server, configure):
    configure('[providers.deepseek-official.models.other]\nthinking_levels = ["medium"]')
    server.play(says("ok"))
    await turn(thinking="low")
    await turn(resume=True)
    await turn(resume=True, model="other")
    sent = [(request.json["model"], request.json["reasoning_effort"]) for request in server.posts]
    assert sent == [("deepseek-v4-pro", "low"), ("deepseek-v4-pro", "low"), ("other", "medium")]


async def test_the_last_call_of_a_cut_reply_is_not_run_even_if_the_server_closed_its_json(server):
    writes = call("write", path="whole", content="x"), call("write", path="half", content="def ma")
    server.play(calls(*writes, finish="length"), says("ok"))
    assert [change.path for change in (await turn()).end.changes] == ["whole"]


async def test_a_model_is_not_stuck_before_it_has_seen_its_calls_fail(server):
    server.play(calls(*[call("read", path="missing")] * 6), says("ok"))
    assert (await turn()).reason is None


@needs("git")
async def test_a_cancellation_during_the_last_checkpoint_still_ends_with_the_changes(server):
    def cancel_at_the_end(event, stream):
        if isinstance(event, StepFinished) and len(server.posts) == 2:
            stream.cancel()

    server.play(calls(call("bash", command="touch made")), says("ok"))
    assert [change.path for change in (await turn(watch=cancel_at_the_end)).end.changes] == ["made"]


@needs("git")
async def test_what_the_user_saves_while_the_model_thinks_is_not_the_turns_change(server, workspace):
    def respond(request):
        if not results(request):
            return calls(call("bash", command="touch made"))
        time.sleep(0.03)  # The file system's clock has to tick.
        (workspace / "mine").touch()
        return says("ok")

    server.respond = respond
    assert [change.path for change in (await turn()).end.changes] == ["made"]


async def test_a_mistyped_model_is_corrected_in_the_hint(server):
    server.play(refusal(404, "No model deepseek-v4-por here"))
    error = (await turn(model="deepseek-official/deepseek-v4-por")).end.error
    assert error.hint.startswith("Did you mean deepseek-v4-pro?")


async def test_empty_replies_are_paid_for_and_so_count_against_the_budget(server, configure):
    configure(QUICK_RETRY)
    server.play(says("", reasoning="at length", used=usage(output=200_000)))
    events = await turn(max_cost=0.01)
    assert (events.reason, events.end.usage.output) == ("MAX_COST", 200_000)


async def test_a_file_read_before_a_resume_may_be_replaced_and_an_unread_one_may_not(server, workspace):
    for name in ("read", "unread"):
        (workspace / name).write_text("old")
    server.play(calls(call("read", path="read")), says("ok"))
    await turn()
    writes = [call("write", id=name, path=name, content="new") for name in ("read", "unread")]
    server.play(calls(*writes), says("ok"))
    await turn(resume=True)
    assert [(workspace / name).read_text() for name in ("read", "unread")] == ["new", "old"]


async def test_tool_results_shrink_for_a_small_context_window(server, configure, workspace):
    (workspace / "long.txt").write_text("".join(f"line {n} of a long file\n" for n in range(1000)))
    sizes = []
    for window in (1_000_000, 20_000):
        configure(f'[providers.deepseek-official.models."deepseek-v4-pro"]\ncontext_window = {window}')
        server.play(calls(call("read", path="long.txt")), says("ok"))
        assert (await turn()).reason is None
        sizes.append(len(results(server.posts[-1])[0]))
    roomy, small = sizes
    assert 6000 < small <= 12_000 < 20_000 < roomy


async def test_a_denial_does_not_fail_the_next_turn(server):
    server.play(calls(call("bash", command="touch a")), says("I could not."), says("Hello."))
    async with new_agent(mode="ask") as agent:
        reasons = [(await collect(agent, agent.run(prompt))).reason for prompt in ("go", "hello")]
    assert reasons == ["PERMISSION_DENIED", None]
