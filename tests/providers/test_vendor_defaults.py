"""What each vendor is sent when the user chooses nothing, and what follows its refusals."""

import re

import pytest
from support.agent import new_agent, turn
from support.chat import call, calls, says
from support.server import refusal
from support.streams import STREAMS

from toh_cli.config.settings import Settings
from toh_cli.core.events import Notice
from toh_cli.providers.model_registry import default_model_of, model_of, models_of, typo_notes
from toh_cli.providers.provider import all_providers, find_provider

OSS = "groq/openai/gpt-oss-120b"
CLAUDE = "anthropic/claude-sonnet-5-5"
GPT = "openai/gpt-6.1-sol"
MINIMAX = "fireworks-ai/accounts/fireworks/models/minimax-m3"
ADAPTIVE = {"type": "adaptive", "display": "summarized"}


@pytest.fixture
def serve(server, configure, monkeypatch):
    def serving(model, *replies):
        monkeypatch.setenv("K", "sk-a-key-for-tests")
        configure(f'[providers."{model.partition("/")[0]}"]\nbase_url = "{server.url}"\nkey_env = "K"')
        server.play(*replies or [refusal(400, "enough")])

    return serving


@pytest.mark.parametrize(
    ("model", "thinking", "expected"),
    [
        (CLAUDE, None, {"thinking": ADAPTIVE, "output_config": None, "max_tokens": 128_000}),
        (CLAUDE, "omit", {"thinking": None}),
        ("anthropic/claude-haiku-4-5", None, {"thinking": {"type": "enabled", "budget_tokens": 16384}}),
        (
            "amazon-bedrock/us.anthropic.claude-opus-5-5",
            None,
            {"additionalModelRequestFields": {"thinking": ADAPTIVE}},
        ),
        (GPT, None, {"reasoning": {"summary": "auto"}}),
        ("openai/gpt-5.4", None, {"reasoning": {"effort": "medium", "summary": "auto"}}),
        ("openai/gpt-4.1", None, {"reasoning": None, "max_output_tokens": 32768}),
        (
            "google/gemini-3.8-flash",
            None,
            {"generationConfig": {"maxOutputTokens": 65536, "thinkingConfig": {"includeThoughts": True}}},
        ),
        (OSS, None, {"max_completion_tokens": 65536}),
        ("groq/qwen/qwen3.8-27b", None, {"reasoning_effort": "medium"}),
        ("anthropic/claude-sonnet-5-9", "high", {"thinking": ADAPTIVE, "max_tokens": 128_000}),
        ("minimax/MiniMax-M3", None, {"thinking": {"type": "adaptive"}}),
        ("minimax/MiniMax-M3", "off", {"thinking": {"type": "disabled"}}),
        ("minimax/MiniMax-M3.1-Flash", None, {"thinking": ADAPTIVE}),
        ("togetherai/meta-models/Muse-Spark-Open-816B-A42B", None, {"max_tokens": 131_072}),
        ("siliconflow/zai-org/GLM-5.3-Flash", None, {"max_tokens": 131_072, "enable_thinking": True}),
        ("groq/unlisted", None, {"max_completion_tokens": None}),
        ("mistral/zai-glm-5-3", None, {"max_tokens": 131_072}),
        (MINIMAX, None, {"max_tokens": 131_072}),
        ("zai/glm-5.3-flashx", None, {"thinking": {"type": "enabled", "clear_thinking": False}}),
        ("moonshotai/kimi-k3", "high", {"thinking": None, "reasoning_effort": "high"}),
        ("moonshotai/kimi-k2.6", "high", {"thinking": {"type": "enabled"}, "reasoning_effort": None}),
        ("mistral/mistral-large-4", None, {"reasoning_effort": "high"}),
        ("mistral/mistral-large-4", "low", {"reasoning_effort": "low"}),
        (
            "cloudflare-workers-ai/@cf/qwen/qwen3.8-27b",
            "off",
            {"reasoning_effort": None, "chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("ollama/qwen3", "off", {"reasoning_effort": "none"}),
        ("fireworks-ai/accounts/fireworks/models/kimi-k3", "off", {"reasoning_effort": "none"}),
    ],
)
async def test_reasoning_and_the_output_limit_suit_the_vendor(serve, server, model, thinking, expected):
    serve(model)
    await turn(model=model, thinking=thinking)
    assert {field: server.posts[-1].json.get(field) for field in expected} == expected


@pytest.mark.parametrize(
    ("vendor", "place"),
    [
        *((vendor, "prompt_cache_key") for vendor in ("xai", "mistral", "azure", "cerebras", "meta")),
        *((vendor, "x-session-affinity") for vendor in ("fireworks-ai", "baseten", "cloudflare-workers-ai")),
        *((vendor, "prompt_cache_key") for vendor in ("moonshotai", "kimi-for-coding")),
        ("mistral", "x-affinity"),
        ("openrouter", "x-session-id"),
    ],
)
async def test_a_vendor_that_routes_by_a_cache_key_gets_the_sessions_id(serve, server, vendor, place):
    serve(vendor)
    events = await turn(model=f"{vendor}/m")
    assert (server.posts[0].json.get(place) or server.posts[0].headers[place]) == events.end.session_id


async def test_nvidia_is_asked_to_hold_a_queued_request_open(serve, server):
    serve("nvidia")
    await turn(provider="nvidia", model=None)
    assert server.posts[0].headers["nvcf-poll-seconds"] == "3600"


async def test_kimi_gets_no_blank_text_beside_its_calls(serve, server):
    serve("kimi-for-coding", calls(call("read", path="a.txt")), says("ok"))
    await turn(model="kimi-for-coding/k3")
    assert server.posts[1].json["messages"][2]["content"] is None


def test_no_default_model_is_a_free_tier_or_a_bare_bedrock_id():
    defaults = {provider.id: default_model_of(provider) or "" for provider in all_providers(Settings())}
    assert not re.search("free|contributor", " ".join(defaults.values()))
    for provider in all_providers(Settings()):
        prices = {
            model.id: model.price.output for model in models_of(provider) if model.price and model.tools
        }
        assert prices.get(defaults[provider.id]) != 0 or not any(prices.values()), provider.id
    assert defaults["opencode-go"]
    assert defaults["amazon-bedrock"].startswith("global.")


def test_each_presets_own_default_is_a_current_model_with_tools():
    for provider in all_providers(Settings()):
        if id := provider.preset.default_model:
            model = provider.catalog.models(provider.preset.plan_for or provider.catalog_key)[id]
            assert (default_model_of(provider), model.tools, model.deprecated) == (id, True, False)


@pytest.mark.parametrize(
    ("model", "status", "message", "field", "value"),
    [
        (GPT, 400, "You must be verified to generate reasoning summaries", "reasoning", None),
        ("openai/gpt-5.4", 400, "Unsupported: 'reasoning.effort'", "reasoning", {"summary": "auto"}),
        (CLAUDE, 400, "thinking.adaptive.display: Extra inputs", "thinking", {"type": "adaptive"}),
        (CLAUDE, 400, "adaptive thinking is not supported", "thinking", None),
        (CLAUDE, 400, "max_tokens: 128000 > 64000, which is the maximum", "max_tokens", 64000),
        ("mistral/mistral-large-4", 422, "extra_forbidden: prompt_cache_key", "prompt_cache_key", None),
        (MINIMAX, 400, "max_tokens is out of range", "max_tokens", None),
        (MINIMAX, 400, "maximum context length exceeded with 131072 for the output", "max_tokens", None),
        (OSS, 413, "tokens per minute (TPM): Limit 8000, Requested 68536", "max_completion_tokens", 4500),
        (
            "openrouter/deepseek/deepseek-v4.1-flash",
            402,
            "You requested 64000, but can only afford 9000.",
            "max_completion_tokens",
            8100,
        ),
    ],
)
async def test_a_refusal_is_put_right_in_one_resend_and_remembered_for_the_session(
    serve, server, model, status, message, field, value
):
    api = {"openai": "responses", "anthropic": "anthropic_messages"}.get(
        model.partition("/")[0], "chat_completions"
    )
    serve(model, refusal(status, message), STREAMS[api]("ok"))
    first, second = await turn(model=model), await turn(resume=True)
    assert (first.reason, len(first.of(Notice)), second.of(Notice)) == (None, 1, [])
    assert [post.json.get(field) == value for post in server.posts] == [False, True, True]


@pytest.mark.parametrize(
    ("status", "message", "posts"),
    [
        (400, "max_tokens is out of range", 1),
        (400, "bad prompt_cache_key", 1),
        (402, "can only afford 9", 1),
        (402, "can only afford 900", 2),
    ],
)
async def test_a_refusal_stands_if_nothing_optional_explains_it(serve, server, status, message, posts):
    serve(OSS, refusal(status, message))
    events = await turn(model=OSS, max_tokens=5000)
    assert (events.end.error.status, len(server.posts)) == (status, posts)


async def test_a_lowered_limit_ends_with_the_reply_that_it_cuts_off(serve, server):
    serve(OSS, refusal(402, "can only afford 1000"), says("ok"), says("cut", finish="length"), says("ok"))
    for options in ({"model": OSS}, {"resume": True}, {"resume": True}):
        await turn(**options)
    assert [post.json["max_completion_tokens"] for post in server.posts] == [65536, 900, 900, 65536]


async def test_a_refusal_binds_neither_another_effort_nor_another_session(serve, server):
    serve(OSS, refusal(400, "reasoning_effort cannot be low"), says("ok"))
    await turn(model=OSS, thinking="low")
    await turn(resume=True, thinking="high")
    await turn(model=OSS, thinking="low")
    assert [post.json.get("reasoning_effort") for post in server.posts] == ["low", None, "high", "low"]


async def test_an_unknown_template_that_wants_alternating_roles_gets_them(serve, server):
    serve(OSS, refusal(401, "no"), refusal(500, "Jinja Exception: roles must alternate"), says("ok"))
    async with new_agent(model=OSS) as agent:
        await agent.run("one")
        assert (await agent.run("two")).text == "ok"
    assert [len(post.json["messages"]) for post in server.posts] == [2, 3, 2]


async def test_refused_tool_schemas_go_again_in_their_plainest_form(serve, server):
    serve(OSS, refusal(400, "Invalid schema for function 'read'"), says("ok"))
    assert (await turn(model=OSS)).end.text == "ok"
    assert [b"minimum" in post.body for post in server.posts] == [True, False]


async def test_a_relay_that_refuses_anthropics_betas_gets_none(serve, server):
    extra = "tools.0.custom.eager_input_streaming: Extra inputs are not permitted"
    serve(CLAUDE, refusal(400, extra), STREAMS["anthropic_messages"]("ok"))
    assert (await turn(model=CLAUDE)).end.text == "ok"
    assert [b"eager_input_streaming" in post.body for post in server.posts] == [True, False]


def test_a_new_generation_is_like_the_latest_release_and_is_no_typo():
    xai = find_provider(Settings(), "xai")
    assert model_of(xai, "grok-5").guessed_from == "grok-4.7"
    assert typo_notes(xai, "grok-5") == []


def test_a_routing_suffix_is_no_typo():
    assert not typo_notes(find_provider(Settings(), "openrouter"), "deepseek/deepseek-v4.1-flash:nitro")
