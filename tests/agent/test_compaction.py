import pytest
from support.agent import assert_calls_are_answered, collect, new_agent, turn
from support.chat import call, calls, results, says, usage
from support.server import refusal

from toh_cli.core.events import CompactionFinished, Notice

OVERFLOW = refusal(400, "This model's maximum context length is 1000 tokens.")


def is_summary(request):
    return b"replaced by your summary" in request.body


@pytest.fixture
def window(configure):
    table = '[providers.deepseek-official.models."deepseek-v4-pro"]\ncontext_window = {}'
    return lambda tokens: configure(table.format(tokens))


def strict_model(window, steps, width=1):
    """Makes `steps` steps of `width` reads, and refuses a request whose input and output do not fit."""
    remaining = iter(range(steps))

    def respond(request):
        tokens = len(request.body) // 4
        if tokens + request.json.get("max_tokens", 0) > window:
            return OVERFLOW
        used = usage(tokens, 0)
        if is_summary(request):
            return says("THE SUMMARY", used=used)
        if (step := next(remaining, None)) is None:
            return says("done", used=used)
        reads = [call("read", f"c{step}-{n}", path="big.txt", limit=2000 + step) for n in range(width)]
        return calls(*reads, reasoning=f"THOUGHT {step}", used=used)

    return respond


async def test_a_long_turn_fits_a_small_window_and_the_log_keeps_everything(server, workspace, window):
    window(16_000)
    (workspace / "big.txt").write_text("some ordinary words of a source file\n" * 150)
    server.respond = strict_model(16_000, steps=20)
    async with new_agent() as agent:
        events = await collect(agent, agent.run("THE TASK"))
        assert len(agent.session.context) < 20 < len([*agent.session.history()])
    assert (events.reason, events.end.text) == (None, "done")
    assert len(server.posts) == 21 + len(events.of(CompactionFinished)), "a request was refused"
    assert all(event.tokens_after < event.tokens_before for event in events.of(CompactionFinished))
    assert all(text in server.posts[-1].body for text in (b"THE TASK", b"THE SUMMARY", b"THOUGHT 19"))
    for request in server.posts:
        assert_calls_are_answered(request)

    first = next(n for n, request in enumerate(server.posts) if is_summary(request))
    *cached, _ = server.posts[first].json["messages"]
    assert server.posts[first - 1].json["messages"][: len(cached)] == cached
    assert server.posts[first].headers["x-theopen-harness-compact"] == "1"
    assert server.posts[first].json["tools"] == server.posts[0].json["tools"]

    before = server.posts[-1].json["messages"]
    server.play(says("ok"))
    window(1_000_000)
    await turn(resume=True)
    assert server.posts[-1].json["messages"][: len(before)] == before


async def test_the_output_cap_is_lowered_so_that_input_and_output_fit(server, window):
    window(1_000_000)
    server.play(calls(call("find", pattern="*"), used=usage(700_000, 0)), says("ok"))
    await turn(max_tokens=380_000)
    assert server.posts[0].json["max_tokens"] == 380_000
    assert 290_000 < server.posts[1].json["max_tokens"] < 300_000


@pytest.mark.parametrize("max_tokens", [None, 100])
async def test_a_cut_off_summary_blames_the_users_limit_only_if_that_applied(server, max_tokens):
    server.play(says("first answer"), OVERFLOW, says("THE SUM", finish="length"))
    await turn("FIRST TASK")
    error = (await turn("SECOND TASK", resume=True, max_tokens=max_tokens)).end.error
    assert (error.reason, "--max-tokens" in error.hint) == ("MAX_TOKENS", bool(max_tokens))


async def test_an_overflow_error_compacts_once_and_goes_on(server):
    server.play(says("first answer"), OVERFLOW, says("THE SUMMARY"), says("ok"))
    await turn("FIRST TASK")
    events = await turn("SECOND TASK", resume=True)
    assert (events.reason, events.end.text, events.end.usage.output) == (None, "ok", 20)
    assert all(text in server.posts[-1].body for text in (b"FIRST TASK", b"THE SUMMARY", b"SECOND TASK"))


async def test_a_summary_request_that_is_too_large_shrinks_and_then_gives_up(server):
    server.play(says("long answer " * 2000), OVERFLOW)
    await turn()
    assert (await turn(resume=True)).reason == "CONTEXT_WINDOW_EXCEEDED"
    sizes = [len(request.body) for request in server.posts if is_summary(request)]
    assert len(sizes) == 3
    assert sizes == sorted(sizes, reverse=True)


async def test_a_model_that_calls_a_tool_instead_of_summarising_is_asked_without_tools(server, workspace):
    server.play(says("answer"), calls(call("bash", command="touch a")), says("THE SUMMARY"))
    async with new_agent() as agent:
        await collect(agent, agent.run("go"))
        events = await collect(agent, agent.compact("THE FOCUS"))
    assert (events.reason, len(events.of(CompactionFinished))) == (None, 1)
    assert "tools" not in server.posts[-1].json
    assert b"THE FOCUS" in server.posts[-1].body
    assert not (workspace / "a").exists()


async def test_a_fixed_prompt_that_fills_the_window_stops_after_a_few_attempts(server, workspace, window):
    window(16_000)
    (workspace / "AGENTS.md").write_text("Follow this rule. " * 2600)
    (workspace / "big.txt").write_text("x")
    server.respond = strict_model(16_000, steps=50)
    events = await turn()
    assert events.reason == "CONTEXT_WINDOW_EXCEEDED"
    assert "AGENTS.md" in events.end.error.message
    assert len(server.posts) < 12


async def test_a_prompt_larger_than_the_window_is_refused_before_any_request(server, window):
    window(16_000)
    assert (await turn("word " * 20_000)).reason == "CONTEXT_WINDOW_EXCEEDED"
    assert not server.received


async def test_an_empty_session_has_nothing_to_compact(server):
    async with new_agent() as agent:
        [notice] = (await collect(agent, agent.compact())).of(Notice)
    assert "nothing to compact" in notice.message


async def test_a_window_far_below_the_guess_is_survived(server, workspace, configure):
    configure(f'[providers.local]\nbase_url = "{server.url}"\nauth = "none"')
    (workspace / "big.txt").write_text("some ordinary words of a source file\n" * 300)
    server.respond = strict_model(16_000, steps=8)
    events = await turn(model="local/unknown")
    assert (events.reason, bool(events.of(CompactionFinished))) == (None, True)


async def test_a_prompt_that_nearly_fills_the_window_blocks_no_later_step(server, workspace, window):
    window(16_000)
    (workspace / "big.txt").write_text("some ordinary words of a source file\n" * 100)
    server.respond = strict_model(16_000, steps=3)
    assert (await turn("THE TASK" + " log line" * 6300)).reason is None
    assert b"THE TASK" in server.posts[-1].body


async def test_one_short_answer_to_a_long_prompt_can_be_compacted(server):
    server.play(says("ok"), OVERFLOW, says("THE SUMMARY"), says("done"))
    await turn("a long prompt " * 20)
    assert (await turn(resume=True)).end.text == "done"


async def test_a_cap_that_overflows_the_served_window_is_lowered_without_a_summary(server):
    words = "The maximum context length is 65536 tokens. You requested 257000 (256000 in the completion)."
    server.play(refusal(400, words), calls(call("find", pattern="*")), says("done"))
    events = await turn()
    assert (events.reason, events.of(CompactionFinished)) == (None, [])
    assert [60_000 < post.json["max_tokens"] < 65_536 for post in server.posts] == [False, True, True]
    assert any("65,536" in notice.message for notice in events.of(Notice))


async def test_compaction_starts_below_a_models_input_limit(server, configure, monkeypatch):
    monkeypatch.setenv("GW_KEY", "sk-test-gateway-key")
    row = f'vendor = "openai"\nbase_url = "{server.url}"\napi = "chat_completions"\nkey_env = "GW_KEY"'
    configure(f"[providers.gw]\n{row}")
    server.play(says("first", used=usage(260_000, 0)), says("SUMMARY"), says("second"))
    await turn(model="gw/gpt-5")  # Its window is 400,000 tokens, of which input can take 272,000.
    assert (await turn(resume=True)).of(CompactionFinished)


async def test_one_steps_results_share_a_budget_and_outlast_the_summary(server, workspace, window):
    window(32_000)
    (workspace / "big.txt").write_text("some ordinary words of a source file\n" * 1000)
    server.respond = strict_model(32_000, steps=5, width=6)
    events = await turn()
    assert (events.reason, len(server.posts)) == (None, 6 + len(events.of(CompactionFinished)))
    assert events.of(CompactionFinished)
    for step, request in enumerate([post for post in server.posts if not is_summary(post)][1:]):
        assert_calls_are_answered(request)
        assert request.json["messages"][-1]["tool_call_id"] == f"c{step}-5"
        assert all("Continue with offset=" in result for result in results(request)[-6:])
        assert 25_000 < len("".join(results(request)[-6:])) < 32_000 * 4 * 0.3


async def test_what_short_results_leave_of_the_budget_goes_to_a_later_one(server, workspace, window):
    window(32_000)
    (workspace / "big.txt").write_text("some ordinary words of a source file\n" * 400)
    writes = [call("write", path=f"f{n}", content="x") for n in range(9)]
    server.play(calls(*writes, call("read", path="big.txt")), says("ok"))
    await turn()
    assert "400|" in results(server.posts[-1])[-1]


async def test_unseen_results_that_overflow_a_guessed_window_are_quoted(server, workspace, configure):
    configure(f'[providers.local]\nbase_url = "{server.url}"\nauth = "none"')
    (workspace / "big.txt").write_text("FIRST\n" + "some ordinary words of a source file\n" * 800 + "LAST")
    server.respond = strict_model(16_000, steps=1, width=4)
    assert (await turn(model="local/unknown")).reason is None
    assert [server.posts[-1].body.count(text) for text in (b"FIRST", b"LAST", b"did not fit")] == [4, 4, 4]


async def test_the_result_of_a_call_too_large_to_keep_is_quoted_whole(server, window):
    window(16_000)
    write = call("bash", command=f"echo RESULT-$((6*7)) # {'word ' * 10_000}")
    server.play(calls(write, used=usage(1_000, 0, 12_500)), says("THE SUMMARY"), says("done"))
    assert (await turn()).end.text == "done"
    assert b"RESULT-42" in server.posts[-1].body
    assert b"did not fit" not in server.posts[-1].body
    assert len(server.posts[-1].body) < 10_000


async def test_the_summary_is_followed_by_running_jobs_and_changed_files(server):
    work = calls(
        call("bash", command="git init -q; touch generated.txt", background=True),
        call("job", id=1, wait=5),
        call("bash", command="sleep 60", background=True),
        call("write", path="written.py", content="x"),
    )
    server.play(work, says("answer"), says("ONE"), says("more"), says("TWO"), says("ok"))
    async with new_agent() as agent:
        for _ in range(2):  # The second summary no longer sees the calls.
            await agent.run("go")
            await agent.compact()
        await agent.run("go")
    after = server.posts[-1].body.decode().partition("TWO\\n</summary>")[2]
    assert all(text in after for text in ("job 2: sleep 60", "- written.py", "?? generated.txt"))
    assert "job 1" not in after
