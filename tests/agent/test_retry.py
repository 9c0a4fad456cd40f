import pytest
from support.agent import MODEL, QUICK_RETRY, collect, new_agent, turn
from support.chat import DONE, call, calls, delta, says
from support.server import Reply, refusal

from toh_cli.config.settings import RetrySettings
from toh_cli.core.errors import TohError
from toh_cli.core.events import Notice, Retrying
from toh_cli.transports.send import retry_delay

FRAGMENT = delta(content="The cause is in the par")


@pytest.mark.parametrize(
    "fault",
    [
        refusal(429, "Slow down"),
        refusal(503, "Busy"),
        Reply([FRAGMENT]),
        Reply([FRAGMENT], hang_up=True),
        Reply([FRAGMENT, b"data: {broken\n\n", DONE]),
        Reply([FRAGMENT, 30]),
        says(""),
    ],
    ids=["throttled", "overloaded", "clean close", "cut", "bad JSON", "silence", "empty"],
)
async def test_a_passing_fault_is_retried_and_leaves_no_fragment(server, configure, fault):
    configure(QUICK_RETRY + "idle_timeout = 2")
    server.play(fault, says("whole"))
    events = await turn()
    assert (events.reason, events.end.text, events.end.steps) == (None, "whole", 1)
    assert [event.attempt for event in events.of(Retrying)] == [1]
    assert server.posts[0].body == server.posts[1].body


async def test_retries_end_after_five(server, configure):
    configure(QUICK_RETRY)
    server.play(Reply([FRAGMENT]))
    events = await turn()
    assert (events.reason, events.end.text, len(server.posts)) == ("STREAM_CLOSED", "", 6)


async def test_mode_always_lifts_the_count_but_never_retries_a_bad_key(server, configure):
    configure('[providers.deepseek-official]\nretry = { mode = "always", initial_delay = 0 }')
    server.play(*[refusal(500, "down")] * 8, refusal(401, "bad key"))
    assert ((await turn()).reason, len(server.posts)) == ("AUTH", 9)


async def test_cancelling_interrupts_the_wait(server):
    server.play(refusal(429, "Slow down", {"retry-after": "50"}))
    events = await turn(watch=lambda event, stream: isinstance(event, Retrying) and stream.cancel())
    assert (events.reason, events.of(Retrying)[0].delay) == ("ABORTED", 50)


def test_delays_double_up_to_the_cap():
    policy = RetrySettings(max_retries=7, jitter=0)
    delays = [retry_delay(TohError("SERVER", "down"), attempt, policy) for attempt in range(1, 9)]
    assert delays == [0.5, 1, 2, 4, 8, 10, 10, None]


def test_the_default_retries_outlast_a_rate_limits_minute():
    error = TohError("RATE_LIMIT", "slow down")
    assert sum(retry_delay(error, attempt, RetrySettings(jitter=0)) for attempt in range(1, 6)) == 62
    assert retry_delay(error, 1, RetrySettings(initial_delay=0.1, jitter=0)) == 0.1


def test_jitter_stays_within_a_tenth():
    delays = {retry_delay(TohError("SERVER", "down"), 2, RetrySettings()) for _ in range(200)}
    assert 0.9 <= min(delays) < max(delays) <= 1.1


@pytest.mark.parametrize(
    ("mode", "asked", "waited"), [("normal", 60, 60), ("normal", 61, None), ("always", 600, 60)]
)
def test_retry_after_is_obeyed_up_to_a_minute(mode, asked, waited):
    error = TohError("RATE_LIMIT", "slow down", retry_after=asked)
    assert retry_delay(error, 1, RetrySettings(mode=mode)) == waited


SPARE = "deepseek-official/spare"


def models_asked(server):
    return [post.json["model"].rpartition("-")[2] for post in server.posts]


async def test_a_fallback_finishes_the_turn_and_the_next_tries_the_first_model_again(server, configure):
    configure(f'fallback_model = "{SPARE}"\n{QUICK_RETRY}')
    server.play(*[Reply([FRAGMENT])] * 6, calls(call("find", pattern="*")), says("ok"))
    async with new_agent() as agent:
        first, second = [await collect(agent, agent.run("go")) for _ in range(2)]
    assert (first.end.text, first.end.model, second.end.model) == ("ok", "spare", "deepseek-v4-pro")
    assert models_asked(server) == [*["pro"] * 6, "spare", "spare", "pro"]
    assert len(first.of(Retrying)) == 6
    assert SPARE in first.of(Notice)[0].message


async def test_each_usable_fallback_is_tried_once_with_its_own_retries(server, configure):
    configure(QUICK_RETRY)
    server.play(refusal(404, "model_not_found"), refusal(503, "Busy"))
    events = await turn(fallback_model=[MODEL, "groq/no-key", SPARE, SPARE])
    assert (events.reason, events.end.model, models_asked(server)) == (
        "SERVER",
        "spare",
        ["pro", *["spare"] * 6],
    )


@pytest.mark.parametrize("status", [400, 401, 402])
async def test_a_refusal_never_falls_back(server, status):
    server.play(refusal(status, "no"))
    assert ((await turn(fallback_model=[SPARE])).end.error.status, len(server.posts)) == (status, 1)


@pytest.mark.parametrize("option", ["fallback_model", "attempt_model"])
async def test_a_mistyped_further_model_fails_before_any_request(server, option):
    with pytest.raises(TohError, match="no provider"):
        await turn(**{option: ["nowhere/m"]})
