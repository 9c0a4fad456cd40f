import json
import time
from email.utils import formatdate

import httpx
import pytest

from toh_cli.core.secrets import Redactor
from toh_cli.net import Response
from toh_cli.net.classify import error_from_response


def classified(status, body, headers=None):
    if isinstance(body, str):
        body = {"error": {"message": body}}
    encoded = body if isinstance(body, bytes) else json.dumps(body).encode()
    return error_from_response(
        Response(status, httpx.codes.get_reason_phrase(status), httpx.Headers(headers), None), encoded
    )


@pytest.mark.parametrize(
    "message",
    [
        "Your input exceeds the context window of this model.",
        "This model's maximum context length is 1048576 tokens. However, you requested 2000000 tokens",
        "Input length 9 exceeds the maximum allowed input length of 8 tokens",
        "prompt is too long: 9 tokens > 8 maximum",
        "The input token count (9) exceeds the maximum number of tokens allowed (8).",
        "Input is too long for requested model.",
        "This model's maximum prompt length is 8",
        "Please reduce the length of the messages or completion.",
        "Prompt contains 9 tokens, too large for model with 8 maximum context length",
        "The input (9 tokens) is longer than the model's context length (8 tokens).",
        "Prompt exceeds max length",
        "the model is loaded with context length of only 8192 tokens",
        "Cannot truncate prompt with n_keep (15028) >= n_ctx (7424)",
        "Range of input length should be [1, 8]",
        "Your request exceeded model token limit: 8",
        "invalid params, context window exceeds limit",
        "prompt token count of 9 exceeds the limit of 8",
        "the request exceeds the available context size, try increasing it",
        "The number of tokens to keep is greater than the context length",
        "prompt too long; exceeded max context length by 1 tokens",
        {"error": {"message": "Input token exceed the limit", "code": "quota_limit_reached"}},
    ],
)
def test_an_overflow_is_recognised_in_any_vendors_words(message):
    assert classified(400, message).reason == "CONTEXT_WINDOW_EXCEEDED"


@pytest.mark.parametrize(
    ("status", "body", "reason"),
    [
        (403, "Not allowed to use this model", "AUTH"),
        (403, "Insufficient quota", "QUOTA"),
        (403, {"error": {"code": "insufficient_user_quota", "message": "no"}}, "QUOTA"),
        (403, "用户额度不足", "QUOTA"),
        (403, "Key limit exceeded (total limit)", "QUOTA"),
        (401, "Insufficient balance.", "QUOTA"),
        (429, {"error": {"code": "1308", "message": "Come back at noon"}}, "QUOTA"),
        (400, {"error": {"message": "Bad", "details": [{"reason": "API_KEY_INVALID"}]}}, "AUTH"),
        (402, "Pay", "QUOTA"),
        (400, "Your credit balance is too low", "QUOTA"),
        (429, {"error": {"message": "No", "code": "subscription_sharing_usage_limit_exceeded"}}, "QUOTA"),
        (429, "You exceeded your current quota", "QUOTA"),
        (
            429,
            [{"error": {"message": "Quota exceeded", "details": [{"quotaId": "RequestsPerMinute"}]}}],
            "RATE_LIMIT",
        ),
        (429, "Too many tokens", "RATE_LIMIT"),
        (400, {"message": "Too many tokens, please wait before trying again."}, "RATE_LIMIT"),
        (400, "Content Exists Risk", "CONTENT_FILTER"),
        (400, {"error": {"code": "content_filter", "message": "No"}}, "CONTENT_FILTER"),
        (400, "The supported API model names are a, b, but you passed c", "PROVIDER_MODEL_NOT_FOUND"),
        (404, "The model `x` does not exist or you do not have access to it.", "PROVIDER_MODEL_NOT_FOUND"),
        (
            404,
            {"type": "error", "error": {"type": "not_found_error", "message": "model: x"}},
            "PROVIDER_MODEL_NOT_FOUND",
        ),
        (404, "models/x is not found for API version v1beta", "PROVIDER_MODEL_NOT_FOUND"),
        (
            404,
            "This model is only supported in v1/responses and not in v1/chat/completions.",
            "PROVIDER_PROTOCOL_MISMATCH",
        ),
        (
            400,
            "Function tools with reasoning_effort are not supported for x in /v1/chat/completions.",
            "PROVIDER_PROTOCOL_MISMATCH",
        ),
        (400, {"error": "x does not support tools"}, "PROVIDER_UNSUPPORTED_CAPABILITY"),
        (400, "Invalid max_tokens value, the valid range of max_tokens is [1, 393216]", "INVALID_REQUEST"),
        (413, "Body over 48 MiB", "INVALID_REQUEST"),
        (400, {"error": {"code": "1261", "message": "超长"}}, "CONTEXT_WINDOW_EXCEEDED"),
        (400, {"error": {"code": "1211", "message": "模型不存在"}}, "PROVIDER_MODEL_NOT_FOUND"),
        (400, {"error": {"code": "Arrearage", "message": "Access denied"}}, "QUOTA"),
        (412, "Account a is suspended, possibly due to reaching the monthly spending limit", "QUOTA"),
        (403, 'a/b requires moderation on OpenAI. Your input was flagged for "violence"', "CONTENT_FILTER"),
        (413, b"", "CONTEXT_WINDOW_EXCEEDED"),
        (404, {"detail": "Not Found"}, "HTTP_404"),
        (422, {"detail": [{"msg": "Extra inputs"}]}, "HTTP_422"),
        (408, "Slow upload", "TIMEOUT"),
        (409, "Lock timeout", "SERVER"),
        (498, "Flex tier capacity exceeded", "SERVER"),
        (418, "Teapot", "HTTP_418"),
        (529, "Overloaded", "SERVER"),
    ],
)
def test_an_error_has_its_reason(status, body, reason):
    assert classified(status, body).failure.reason == reason


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (b"<html><style>p {}</style><h1>Bad\n Gateway</h1></html>", "Bad Gateway"),
        (b"", "Bad Gateway (it gave no reason)"),
        (b"caf\xe9 \x1b[2J!", "caf\ufffd !"),
        (b"[" * 5000, "[" * 599 + "…"),
        ({"error": {"message": "Provider error", "metadata": {"raw": "Busy"}}}, "Provider error Busy"),
    ],
)
def test_any_body_gives_one_readable_line(body, said):
    assert classified(502, body).message == f"The provider answered 502: {said}"


def test_a_key_is_masked_even_where_the_message_is_cut():
    key = "sk-made-up-0123456789"
    redactor = Redactor()
    redactor.add(key)
    error = classified(401, "x" * 590 + key).redact(redactor)
    assert "sk-made" not in error.message + error.detail


def test_a_redirect_is_reported_not_followed():
    error = classified(307, b"", {"location": "https://other.example/v1?token=1"})
    assert error.failure.reason == "HTTP_307"
    assert error.message.endswith("https://other.example/v1")


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "2"}, 2),
        ({"retry-after": "2", "retry-after-ms": "1500"}, 1.5),
        *(({"retry-after": value}, None) for value in ("0", "-1", "soon", "nan", "inf", formatdate(0))),
    ],
)
def test_a_servers_delay_is_kept(headers, seconds):
    assert classified(429, "Slow down", headers).retry_after == seconds


def test_a_delay_can_be_a_date_or_in_geminis_details():
    assert (
        20
        < classified(429, "x", {"retry-after": formatdate(time.time() + 30, usegmt=True)}).retry_after
        <= 30
    )
    assert classified(429, {"error": {"message": "x", "details": [{"retryDelay": "7s"}]}}).retry_after == 7


@pytest.mark.parametrize(("quota", "reason"), [("Requests", "RATE_LIMIT"), ("RequestsPerDay", "QUOTA")])
def test_a_quota_that_a_short_wait_cures_is_a_rate_limit(quota, reason):
    details = [{"quotaId": quota}, {"retryDelay": "7s"}]
    error = classified(429, {"error": {"message": "You exceeded your current quota", "details": details}})
    assert (error.reason, error.retry_after) == (reason, 7)
