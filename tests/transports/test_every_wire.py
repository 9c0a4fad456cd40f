"""What holds for all five wire APIs."""

import json
import random
import re
from itertools import product

import pytest
from msgspec.structs import replace
from support.chat import call, event
from support.scenes import user
from support.sdk_types import assert_valid
from support.streams import STREAMS, frame, named
from support.wires import body_for, failure, read, results_of, route_to, wire_request

from toh_cli.core.events import ReasoningDelta, TextDelta, ToolCallDelta
from toh_cli.core.messages import Image, Text, ToolSpec, Usage, UserMessage, encode_json
from toh_cli.transports import reader
from toh_cli.transports.request import RequestImage

each_wire = pytest.mark.parametrize("api", STREAMS)

MODELS = {"anthropic_messages": "claude-x", "bedrock_converse": "us.anthropic.claude-x"}
DIALECTS = {"chat_completions": "openai", "responses": "openai", "anthropic_messages": "anthropic"}
FACTS = {"thinking_levels": ("low", "high"), "thinking_controls": ("effort",), "structured_output": True}
STRICT = {
    "type": "object",
    "properties": {"a": {"type": "string"}},
    "required": ["a"],
    "additionalProperties": False,
}


def vendor_route(api):
    return route_to(
        api, DIALECTS.get(api, "generic"), MODELS.get(api, "m"), model_fields=FACTS, web_search="hosted"
    )


def busy_reply(api):
    calls = call("read", "fn.read:0", path="a.py"), call("read", "x" * 60, path="b")
    return STREAMS[api]("Héllo 世界 🙂\u2028", *calls, reasoning="PRIVATE thought", search="news")


def conversation(api):
    reply = read(vendor_route(api), busy_reply(api))
    answer = read(vendor_route(api), STREAMS[api]("Done.", reasoning="PRIVATE end"))
    return [user("go"), reply, *results_of(reply), answer, user("more")]


def joined(events, kind):
    return "".join(event.delta for event in events if isinstance(event, kind))


@each_wire
def test_a_reply_is_streamed_and_stored(api):
    events = []
    reply = read(route_to(api), busy_reply(api), events)
    assert reply.text == joined(events, TextDelta) == "Héllo 世界 🙂\u2028"
    assert reply.reasoning == joined(events, ReasoningDelta) == "PRIVATE thought"
    assert [made.parsed_arguments() for made in reply.calls] == [{"path": "a.py"}, {"path": "b"}]
    assert joined(events, ToolCallDelta) == "".join(made.arguments for made in reply.calls)
    assert (reply.stop, reply.usage) == ("end", Usage(input=20, cache_read=30, output=10))


@each_wire
def test_line_ends_stay_as_the_model_wrote_them(api):
    assert read(route_to(api), STREAMS[api]("a\r\nb\r\nc\rd\n")).text == "a\r\nb\r\nc\rd\n"


@each_wire
def test_any_split_into_chunks_gives_the_same_events(api):
    whole, expected = b"".join(busy_reply(api).parts), []
    read(route_to(api), [whole], expected)
    for seed in range(40):
        rng, events = random.Random(seed), []
        cuts = sorted(rng.sample(range(len(whole)), len(whole) if seed == 0 else rng.randint(1, 200)))
        read(route_to(api), [whole[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], events)
        assert events == expected, seed


@each_wire
def test_a_stream_cut_anywhere_is_no_answer(api):
    route = route_to(api, "deepseek" if api == "chat_completions" else "generic")
    whole = b"".join(STREAMS[api]("Hi", call("read")).parts)
    last = len(whole) if api == "bedrock_converse" else len(whole.rstrip())
    assert {failure(route, [whole[:end]]).reason for end in range(0, last, 3)} == {"STREAM_CLOSED"}


@each_wire
@pytest.mark.parametrize("text", ["", " \n"])
def test_a_reply_without_an_answer_is_empty(api, text):
    assert failure(route_to(api), STREAMS[api](text, reasoning="hm")).reason == "EMPTY_RESPONSE"


@pytest.mark.parametrize(
    ("api", "cut", "filtered"),
    [
        ("chat_completions", "length", "content_filter"),
        ("responses", "max_output_tokens", "content_filter"),
        ("anthropic_messages", "max_tokens", "refusal"),
        ("google_generative_ai", "MAX_TOKENS", "SAFETY"),
        ("bedrock_converse", "max_tokens", "guardrail_intervened"),
    ],
)
def test_only_a_normal_finish_is_an_answer(api, cut, filtered):
    route = route_to(api)
    assert read(route, STREAMS[api]("par", finish=cut)).stop == "length"
    assert failure(route, STREAMS[api]("par", finish=filtered)).reason == "CONTENT_FILTER"
    assert "novel_reason" in failure(route, STREAMS[api]("par", finish="novel_reason")).message


@pytest.mark.parametrize(
    ("api", "finish"),
    [
        ("chat_completions", "tool_calls"),
        ("anthropic_messages", "tool_use"),
        ("anthropic_messages", "schema_enforcement_failed"),
        ("google_generative_ai", "MALFORMED_FUNCTION_CALL"),
        ("bedrock_converse", "tool_use"),
        ("bedrock_converse", "malformed_tool_use"),
    ],
)
def test_the_words_before_a_lost_call_are_no_answer(api, finish):
    assert failure(route_to(api), STREAMS[api]("Let me look.", finish=finish)).reason == "MALFORMED_RESPONSE"


@pytest.mark.parametrize("api", sorted(STREAMS.keys() - {"bedrock_converse"}))
def test_unreadable_counts_do_not_cost_the_reply(api):
    whole = b"".join(STREAMS[api]("Hi", call("read", usage="kept")).parts)
    broken, changes = re.subn(rb'(_tokens|TokenCount)": ?\d+', rb'\1": "n/a"', whole)
    reply = read(route_to(api), [broken])
    assert changes
    assert (reply.text, reply.calls[0].parsed_arguments(), reply.usage) == ("Hi", {"usage": "kept"}, Usage())


@each_wire
def test_an_unknown_event_is_skipped(api):
    odd = {"delta": {"text": 1}, "index": "x", "item": 7}
    unknown = frame("novelty", **odd) if api == "bedrock_converse" else named("novelty", **odd)
    first, *rest = STREAMS[api]("Hello there").parts
    assert read(route_to(api), [unknown, first, unknown, *rest]).text == "Hello there"


@each_wire
def test_broken_json_fails_the_reply(api):
    first, *rest = STREAMS[api]("Hello there").parts
    for broken in (b'data: {"type":"x\n\n', b'data: {"a":%b1%b}\n\n' % (b"[" * 999_999, b"]" * 999_999)):
        assert failure(route_to(api), [first, broken, *rest]).reason == "MALFORMED_RESPONSE"


@pytest.mark.parametrize("api", sorted(STREAMS.keys() - {"bedrock_converse"}))
def test_an_error_in_the_stream_is_shown_in_the_servers_words(api):
    error = {"error": {"message": "Out of capacity", "code": 503}}
    forms = event(error), json.dumps(error).encode() + b"\n", json.dumps(error, indent=1).encode()
    for form in (*forms, b"event: error\n" + event(error["error"])):
        found = failure(route_to(api), [*STREAMS[api]("Hello there").parts[:2], form])
        assert (found.reason, found.status) == ("SERVER", 503)
        assert found.message.endswith("Out of capacity")


@each_wire
def test_a_reply_has_a_size_limit(api, monkeypatch):
    monkeypatch.setattr(reader, "REPLY_LIMIT", 20)
    assert "20 characters" in failure(route_to(api), STREAMS[api]("x" * 40)).message


@pytest.mark.parametrize(("source", "target"), list(product(STREAMS, STREAMS)))
def test_a_history_moves_to_any_wire_api(source, target):
    body = body_for(vendor_route(target), conversation(source), thinking="high", max_tokens=4000)
    assert_valid(target, body)
    sent = json.dumps(body, ensure_ascii=False)
    assert re.search("Héllo.*a.py.*result 1.*result 2.*Done.*more", sent)
    if source == target:
        assert "PRIVATE" in sent or "U0lHTkVE" in sent
        return
    assert not re.search("PRIVATE|U0lHTkVE|SEALED|rs_1|ws_1|srvtoolu|fn.read|x{41}", sent)
    first, second, *answers = re.findall(r"call_[0-9a-f]{24}", sent)
    assert first != second
    assert answers == [first, second]


@each_wire
def test_each_request_starts_with_the_bytes_of_the_one_before(api):
    def sent(messages):
        body = encode_json(wire_request(vendor_route(api), messages, thinking="high").body)
        return re.sub(rb',"cache_control":\{.*?\}|,\{"cachePoint":\{.*?\}\}', b"", body)

    messages = conversation(api) + conversation("responses")[1:] + conversation(api)[1:]
    whole = sent(messages)
    for end in (1, 4, 6, 9, 11, 14):
        assert whole.startswith(sent(messages[:end]).removesuffix(b"]}"))


@each_wire
def test_images_schemas_and_odd_tools_make_a_valid_request(api):
    image = Image("sha256:1", "image/png", 1, 1, 3)
    either = ToolSpec("pick", "", {"anyOf": [{"properties": {"const": {"const": 1}}}]})
    options = {"images": {image.id: RequestImage("image/png", "QUJD")}, "schema": STRICT, "tools": [either]}
    route = replace(vendor_route(api), web_search="off")
    body = body_for(route, [UserMessage((Text("see"), image))], **options)
    assert_valid(api, body)
    assert "QUJD" in str(body)
    assert "additionalProperties" in str(body)


@each_wire
def test_a_schema_is_not_sent_to_a_model_without_structured_output(api):
    assert "additionalProperties" not in str(body_for(route_to(api), schema=STRICT, tools=[]))


@each_wire
def test_the_sdk_check_notices_a_wrong_request(api):
    body = json.dumps(body_for(vendor_route(api), conversation(api)))
    with pytest.raises((AssertionError, ValueError)):
        assert_valid(api, json.loads(body.replace('"role": "user"', '"rolle": "user"')))


@each_wire
def test_a_lone_surrogate_in_a_prompt_is_still_sent(api):
    assert "caf?" in str(body_for(route_to(api), [user("caf\udce9")]))
