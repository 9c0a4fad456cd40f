import json
import re
from itertools import pairwise, product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.scenes import user
from support.wires import body_for, route_to

from toh_cli.core.messages import AssistantMessage, Origin, Reasoning, Text, ToolCall, ToolResult, UserMessage
from toh_cli.transports.history import (
    FRESH_START,
    INTERRUPTED,
    NO_OUTPUT,
    HistoryCache,
    derive_history,
    encode_json,
)

ROUTE = route_to()


def reply(*content, origin=ROUTE.origin, stop="end"):
    return AssistantMessage(content, origin, stop)


def test_an_unanswered_call_is_said_to_be_interrupted():
    step = reply(ToolCall("a", "bash", "{}"), ToolCall("b", "bash", "{}"))
    history = derive_history([user("go"), step, user("stop"), ToolResult("b", "bash", "")], ROUTE)
    assert history[2:] == [
        ToolResult("a", "bash", INTERRUPTED, "error"),
        ToolResult("b", "bash", NO_OUTPUT),
        user("stop"),
    ]


@pytest.mark.parametrize(
    "written", ['{"command": ls}', "[1]", "", '{"a":"cut', '{"a":' * 200 + "1" + "}" * 200]
)
def test_arguments_go_back_as_an_object(written):
    history = derive_history([user("go"), reply(ToolCall("a", "bash", written))], ROUTE)
    assert history[1].calls[0].arguments == "{}"


def test_an_id_that_two_steps_share_is_made_unique():
    steps = [[reply(ToolCall("c1", "read", "{}")), ToolResult("c1", "read", str(n))] for n in range(3)]
    history = derive_history([user("go"), *(message for step in steps for message in step)], ROUTE)
    ids = [message.calls[0].id for message in history[1::2]]
    assert ids[0] == "c1"
    assert len(set(ids)) == 3
    assert [(result.call_id, result.output) for result in history[2::2]] == list(zip(ids, "012", strict=True))


def test_mistral_gets_ids_of_nine_characters():
    _, step, result = derive_history(
        [user("go"), reply(ToolCall("call_1", "read", "{}"))], route_to(dialect="mistral")
    )
    assert re.fullmatch("[A-Za-z0-9]{9}", result.call_id)
    assert step.calls[0].id == result.call_id


@pytest.mark.parametrize("name", ["functions.read", "", "1" * 99])
def test_a_made_up_tool_name_is_made_legal(name):
    history = derive_history([user("go"), reply(ToolCall("a", name, "{}"))], ROUTE)
    assert re.fullmatch(r"[A-Za-z_][\w-]{0,63}", history[1].calls[0].name)


def test_a_damaged_log_still_starts_with_the_user():
    history = derive_history(
        [ToolResult("lost", "read", "x"), reply(Text("hi")), ToolResult("lost", "read", "x")], ROUTE
    )
    assert [type(message) for message in history] == [UserMessage, AssistantMessage]


def test_a_reply_that_says_nothing_is_left_out():
    assert derive_history([user("a"), reply(Reasoning("hm"), stop="length"), user("b")], ROUTE) == [
        user("a"),
        user("b"),
    ]


def test_another_model_of_the_same_provider_is_foreign():
    step = reply(Reasoning("hm"), Text("hi", {"id": "1"}), origin=Origin("gw", "chat_completions", "other"))
    assert derive_history([user("a"), step], ROUTE)[1].content == (Text("hi"),)


MESSAGES = [
    user("go"),
    reply(Reasoning("hm", {"signature": "s"}), Text("hi")),
    reply(FRESH_START, Text("anew")),
    reply(ToolCall("a", "read", "{}")),
    reply(ToolCall("a", "read", "{}"), origin=Origin("gw", "chat_completions", "other")),
    ToolResult("a", "read", "text"),
]
REQUESTS = st.tuples(
    st.sampled_from([0, 0, 0, 1]),
    st.lists(st.sampled_from(MESSAGES), max_size=3),
    st.sampled_from([ROUTE, ROUTE, route_to(dialect="mistral")]),
    st.sampled_from([False, False, True]),
)


@given(st.lists(REQUESTS))
def test_a_cache_never_changes_the_history(requests):
    cache, messages = HistoryCache(), []
    for dropped, added, route, fresh_start in requests:
        messages = messages[dropped:] + added
        expected = derive_history(messages, route, fresh_start=fresh_start)
        assert derive_history(messages, route, fresh_start=fresh_start, cache=cache) == expected


@given(st.lists(st.lists(st.dictionaries(st.sampled_from("ab"), st.sampled_from(["x", "\ud800", []])))))
def test_a_cache_never_changes_the_body(histories):
    cache = HistoryCache()
    for items in histories:
        body = {"tools": [{}], "messages": items}
        assert json.loads(cache.encode(body)) == json.loads(encode_json(body))


@pytest.mark.parametrize("route", [route_to(dialect="self_hosted"), route_to(model="devstral")])
def test_any_history_alternates_for_a_template_that_wants_it(route):
    kinds = (
        user("ask"),
        reply(Text("answer")),
        reply(ToolCall("a", "read", "{}")),
        ToolResult("a", "read", "x"),
        reply(Reasoning("hm"), stop="length"),
    )
    for log in product(kinds, repeat=4):
        messages = body_for(route, [*log, user("ask")])["messages"][1:]
        turns = [m["role"] for m in messages if m["role"] != "tool" and "tool_calls" not in m]
        assert turns == ["user", "assistant"] * (len(turns) // 2) + ["user"], log
        assert ("tool", "user") not in pairwise(m["role"] for m in messages)
        assert str(messages).count("ask") == log.count(kinds[0]) + 1
