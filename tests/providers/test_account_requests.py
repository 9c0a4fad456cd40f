import pytest
from support.accounts import signed_in
from support.agent import turn
from support.chat import call
from support.providers import route
from support.server import Reply, json_reply
from support.streams import STREAMS, named, responses

from toh_cli.config.settings import load_settings
from toh_cli.core.messages import Image, Text, ToolResult, UserMessage
from toh_cli.manage.models import list_models
from toh_cli.providers.auth import request_headers

MODEL = "chatgpt/gpt-6.1-sol"
ALLOWED = {
    "model",
    "stream",
    "store",
    "instructions",
    "input",
    "tools",
    "reasoning",
    "include",
    "prompt_cache_key",
}


def models(provider):
    return {listed.model.id: listed.model for listed in list_models(load_settings(), provider=provider)}


async def test_a_plan_has_the_models_that_it_lists_at_no_price(plan):
    listed = models("chatgpt")
    assert list(listed) == ["gpt-6.1-sol", "gpt-next"]
    sol = listed["gpt-6.1-sol"]
    assert (sol.context_window, sol.thinking_levels, sol.price) == (272000, ("low", "high"), None)
    assert listed["gpt-next"].images
    assert (await turn(model=MODEL, max_cost=1.0)).reason == "USAGE"


async def test_a_plans_requests_keep_to_its_restrictions(plan, workspace):
    (workspace / "a.txt").write_text("a")
    plan.model_replies = [responses("", call("read", path="a.txt")), responses("done")]
    plan.model_replies[1].headers = {}  # Its stream has no content type.
    assert (await turn(model=MODEL, max_tokens=500, thinking="high")).reason is None
    body = plan.sent_to("/responses")[1].json
    assert body.keys() <= ALLOWED
    assert (body["store"], body["stream"], [tool["type"] for tool in body["tools"]]) == (
        False,
        True,
        ["namespace"],
    )
    assert [item["namespace"] for item in body["input"] if item.get("type") == "function_call"] == ["toh"]
    assert all(item.get("role") != "system" for item in body["input"])


@pytest.mark.parametrize(
    ("code", "status", "reason", "saying"),
    [
        ("usage_limit_exceeded", 429, "QUOTA", "chatgpt.com/settings/usage"),
        ("usage_limit_exceeded", None, "QUOTA", "chatgpt.com/settings/usage"),
        ("workplace_individual_usage_limit_exceeded", 429, "QUOTA", "admin"),
        ("user_not_eligible", 403, "AUTH", "will not help"),
        ("route_not_supported", 403, "AUTH", "will not help"),
        ("unsupported_capability", 400, "PROVIDER_UNSUPPORTED_CAPABILITY", "tools[1]"),
        ("usage_unavailable", 503, None, ""),
        ("user_unavailable", None, None, ""),
    ],
)
async def test_a_plans_errors_are_retried_or_explained(plan, code, status, reason, saying):
    error = {"code": f"subscription_sharing_{code}", "message": "No.", "param": "tools[1]"}
    in_stream = Reply([named("response.failed", response={"status": "failed", "error": error})])
    plan.model_replies = [json_reply({"error": error}, status) if status else in_stream]
    events = await turn(model=MODEL)
    assert (events.reason, len(plan.sent_to("/responses")), plan.refreshes) == (
        reason,
        1 if reason else 2,
        [],
    )
    assert not reason or saying in events.end.error.message + events.end.error.hint


@pytest.mark.parametrize(
    ("model", "api", "path"),
    [
        ("claude-sonnet-5.5", "anthropic_messages", "/copilot/v1/messages"),
        ("claude-haiku-4.5", "chat_completions", "/copilot/chat/completions"),
        ("brand-new", "responses", "/copilot/responses"),
    ],
)
async def test_copilots_wire_api_follows_the_model(vendor, client, model, api, path):
    await signed_in(client, "github-copilot")
    vendor.model_replies = [STREAMS[api]("", call("find", pattern="*"))]
    assert (await turn(model=f"github-copilot/{model}")).reason is None
    sent = [request.headers for request in vendor.sent_to(path)]
    assert [headers["x-initiator"] for headers in sent] == ["user", "agent"]
    assert (sent[0]["openai-intent"], sent[0]["user-agent"][:4]) == ("conversation-edits", "toh/")
    assert not {"x-api-key", "editor-version", "copilot-integration-id"} & set(map(str.lower, sent[0]))


async def test_copilot_lists_only_what_the_account_may_use_and_is_told_of_images(vendor, client):
    await signed_in(client, "github-copilot")
    listed = models("github-copilot")
    assert list(listed) == ["claude-sonnet-5.5", "claude-haiku-4.5", "brand-new"]
    assert (listed["brand-new"].context_window, listed["brand-new"].images) == (128000, True)

    async def told(*messages, **options):
        sent = await request_headers(client, route("github-copilot/brand-new"), messages=messages, **options)
        return sent["x-initiator"], sent.get("copilot-vision-request")

    words, picture = UserMessage((Text("go"),)), UserMessage((Image("id", "image/png", 1, 1, 70),))
    assert await told(picture) == ("user", "true")
    assert await told(words, ToolResult("c1", "read", "ok"), picture) == ("agent", "true")
    assert await told(words, purpose="compaction") == ("agent", None)
