"""`send` over a real connection."""

from itertools import permutations

import pytest
from support.chat import delta, says
from support.scenes import user
from support.server import Reply, json_reply, refusal
from support.streams import STREAMS, anthropic_messages
from support.wires import read, route_to

from toh_cli.core.errors import TohError
from toh_cli.transports.request import Request
from toh_cli.transports.send import endpoint, send


@pytest.fixture
def ask(server, client):
    def asking(api="chat_completions", messages=(), schema=None, **provider_settings):
        request = Request(messages=messages or [user("go")], schema=schema)
        return send(client, route_to(api, url=server.url, **provider_settings), request, [].append)

    return asking


async def failure_of(asking):
    with pytest.raises(TohError) as caught:
        await asking
    return caught.value


@pytest.mark.parametrize("api", sorted(STREAMS.keys() - {"google_generative_ai"}))
async def test_a_reply_ends_at_its_last_event_though_the_socket_stays_open(api, ask, server):
    server.play(Reply([*STREAMS[api]("Hi").parts, 60]))
    assert (await ask(api, idle_timeout=5)).text == "Hi"


async def test_silence_is_a_timeout_but_comments_are_not(ask, server):
    server.play(Reply([delta(reasoning_content="hm"), 60]), Reply([*[b":\n", 0.1] * 15, *says("Hi").parts]))
    assert (await failure_of(ask(idle_timeout=0.1))).reason == "TIMEOUT"
    assert (await ask(idle_timeout=1.2)).text == "Hi"


async def test_a_stream_of_another_wire_api_names_the_fix(ask, server):
    for expected, spoken in permutations(STREAMS, 2):
        server.play(STREAMS[spoken]("Hi"))
        error = await failure_of(ask(expected))
        assert error.reason == "PROVIDER_PROTOCOL_MISMATCH"
        assert f"toh providers edit gw --api {spoken}" in error.failure.hint


@pytest.mark.parametrize("api", STREAMS)
async def test_a_web_page_is_no_reply(api, ask, server):
    server.play(Reply([b"<!doctype html><title>Welcome</title>"]))
    assert (await failure_of(ask(api))).reason == "PROVIDER_PROTOCOL_MISMATCH"


async def test_an_error_with_status_200_is_still_an_error(ask, server):
    server.play(json_reply({"error": "Unexpected endpoint"}, headers={"x-request-id": "r1"}))
    error = await failure_of(ask())
    assert (error.message[-19:], error.request_id) == ("Unexpected endpoint", "r1")


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ("No endpoints found for big-1.", "PROVIDER_MODEL_NOT_FOUND"),
        ("Cannot POST /model/big-1/converse-stream", "HTTP_404"),
        ("Not Found", "HTTP_404"),
    ],
)
async def test_a_404_is_about_the_model_only_if_it_names_it(message, reason, ask, server):
    server.play(refusal(404, message))
    assert (await failure_of(ask("bedrock_converse", model="big-1"))).failure.reason == reason


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, {"message": "The model `old` has been decommissioned and is no longer supported."}),
        (400, {"message": "Unable to access non-serverless model old.", "code": "model_not_available"}),
        (410, {"detail": "The model has reached its end of life on 2026-08-26"}),
        (410, {"detail": "old is gone"}),
    ],
)
async def test_a_retired_model_is_a_missing_one(status, error, ask, server):
    server.play(json_reply({"error": error}, status))
    assert (await failure_of(ask(model="old"))).reason == "PROVIDER_MODEL_NOT_FOUND"


async def test_refused_thinking_is_left_out_from_then_on(ask, server):
    api = "anthropic_messages"
    history = [user("go"), read(route_to(api), anthropic_messages("One", reasoning="STALE")), user("more")]
    server.play(
        refusal(400, "The block is bound to a different conversation."),
        anthropic_messages("Two", reasoning="FRESH"),
    )
    reply = await ask(api, history)
    await ask(api, [*history, reply, user("again")])
    assert [b"STALE" in request.body for request in server.posts] == [True, False, False]
    assert [block["type"] for block in server.posts[-1].json["messages"][3]["content"]] == [
        "thinking",
        "text",
    ]


async def test_a_refusal_that_lasts_is_tried_only_twice(ask, server):
    server.play(refusal(400, "The block is bound to a different conversation."))
    assert (await failure_of(ask("anthropic_messages"))).reason == "INVALID_REQUEST"
    assert len(server.posts) == 2


async def test_refused_options_are_dropped_one_after_another(ask, server):
    server.play(
        refusal(400, "Invalid schema for response_format"),
        refusal(422, "stream_options is not permitted"),
        says("Hi"),
    )
    assert (await ask(schema={"type": "object"}, model_fields={"structured_output": True})).text == "Hi"
    assert [len({"response_format", "stream_options"} & post.json.keys()) for post in server.posts] == [
        2,
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("base", "url"),
    [
        ("https://r.example", "https://r.example/openai/v1/responses"),
        ("https://r.example/openai", "https://r.example/openai/v1/responses"),
        ("https://r.example/openai/v1", "https://r.example/openai/v1/responses"),
        (
            "https://r.example/openai/deployments/d?api-version=1",
            "https://r.example/openai/deployments/d/responses?api-version=1",
        ),
        ("https://r.example/openai?api-version=1", "https://r.example/openai/responses?api-version=1"),
    ],
)
def test_azure_takes_each_form_of_its_url(base, url):
    assert endpoint(route_to("responses", "azure", url=base), "/responses") == url


@pytest.mark.parametrize(
    ("dialect", "reason"), [("cerebras", "CONTEXT_WINDOW_EXCEEDED"), ("generic", "INVALID_REQUEST")]
)
async def test_an_empty_400_is_an_overflow_only_where_that_is_the_custom(ask, server, dialect, reason):
    server.play(Reply([], 400))
    assert (await failure_of(ask(dialect=dialect))).reason == reason


async def test_a_refusal_stands_though_its_body_is_cut(ask, server):
    server.play(Reply([b'{"err'], 401, hang_up=True))
    assert (await failure_of(ask())).reason == "AUTH"
