"""Classifies a provider's error, which can come as a response or inside a stream."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from toh_cli.core.errors import Reason, TohError
from toh_cli.core.messages import Json, as_text
from toh_cli.core.text import one_line
from toh_cli.net import Response

_MESSAGE_WIDTH = 600
_MATCHED_WIDTH = 4000
REQUEST_ID_HEADERS = (
    "x-request-id",
    "x-deepseek-request-id",
    "request-id",
    "x-oai-request-id",
    "x-amzn-requestid",
    "apim-request-id",
    "x-ds-trace-id",
)
UNEXPLAINED = "(it gave no reason)"
_REFUSALS = (400, 413, 422)
_BY_STATUS: dict[int, Reason] = {
    400: "INVALID_REQUEST",
    408: "TIMEOUT",
    409: "SERVER",  # A lock that timed out.
    413: "INVALID_REQUEST",
    424: "SERVER",
    498: "SERVER",  # Groq is out of capacity.
}

# How vendors word their errors. Each pattern is matched without case against code, type and message.
_BAD_KEY = r"API_KEY_INVALID|API key (not valid|expired)|incorrect API key provided"

_FLAGGED = r"requires moderation.{0,80}input was flagged"  # OpenRouter sends this with 403.

_QUOTA = (
    r"insufficient[ _-]((user|account)[ _-])?(quota|balance|credit|funds)"
    r"|(quota|usage[ _-]limit)[ _-](exceeded|exhausted|reached)"
    r"|exceed(s|ed)?[ _-]((your|the)[ _-])?(current[ _-])?quota"
    r"|(balance|credits?)[ _-](exhausted|depleted|is too low)"
    r"|out[ _-]of[ _-](credit|budget)"
    r"|billing_error|billing_hard_limit|余额不足|额度(不足|已用尽)|使用上限"
    r"|(quota|balance) is (not enough|insufficient)|key limit exceeded"
    r"|reach(ed (your|its)|ing the) .{0,20}(usage|spending) limit|^Arrearage "
    r"|(used all available|n't have any) credits"
    r"|^(1113|1304|1308|1309|1310) "  # Z.AI's codes for an empty balance and for a plan's quotas.
)
# Gemini and Azure call their rate limits quotas, though a short wait cures them.
_PER_MINUTE = r"per[ _-]?(minute|second)|^(?!.*per[ _-]?day).*retryDelay"
_THROTTLED = r"rate[ _-]?limit|too many requests|throttl|please wait"

_OVERFLOW = "|".join(
    (
        r"context[ _-](length|window|size)[ _-](exceed|overflow|limit exceeded|has been exceeded)",
        r"max(imum)? ((allowed|supported) )?(context (length|window)|prompt length)",
        r"(request|prompt|input|messages?)\b.{0,40}"
        r"(too (large|long)|exceed|overflow|larger than).{0,40}context",
        r"(request|prompt|input) (is )?too (long|large) for (this|the|requested) model",
        r"exceeds? (the )?(available )?context (window|size|limit)",
        r"exceeds the maximum allowed input length",
        r"prompt (is )?too long|prompt exceeds max length",
        r"(longer|greater) than the (model's )?context length",
        r"input token count.{0,20} exceeds|input token exceed the limit",
        r"prompt token count of \d+ exceeds|decoded body exceeds",
        r"reduce the length of the messages|range of input length should be",
        r"exceeded model token limit|token limit exceeded|too many tokens",
        r"loaded with context length of only|reached context length of|n_keep.{0,12} >=? n_ctx",
        r"request_too_large|exceed_context_size_error|^1261 ",  # The number is Z.AI's code.
    )
)
_WINDOW = r"(?:maximum context length (?:is|of)|length of only|context limit: \d+ \+ \d+ >) (\d{4,9})\b"

# The model wrote something that the server could not parse; another sample may do.
_BAD_GENERATION = r"tool_use_failed|json_validate_failed|output_parse_failed"

_REASON_PATTERNS: tuple[tuple[Reason, str], ...] = (
    (
        "PROVIDER_PROTOCOL_MISMATCH",
        r"only (supported|available) (in|on|via) .{0,12}(responses|chat.completions|messages)"
        r"|not (supported|accessible) .{0,60}(in|via the|with the) /?(v1/)?(chat/completions|responses)"
        r"|unsupported_api_for_model|not a chat model|does not support (the )?responses api",
    ),
    (
        "CONTENT_FILTER",
        r"content[ _-](filter|policy|management policy)|content exists risk|data_?inspection_?failed"
        r"|invalid_prompt|(cyber|bio)_policy",
    ),
    (
        "PROVIDER_UNSUPPORTED_CAPABILITY",
        r"(does not|doesn't) support (tools|tool (use|call)|function.call|images?\b|vision|thinking)"
        r"|no endpoints found that support|unsupported_capability|enable-auto-tool-choice"
        r"|requires --jinja",
    ),
    (
        "PROVIDER_MODEL_NOT_FOUND",
        r"model_not_(found|supported)|DeploymentNotFound|not_found_error model:"
        r"|(?<!/)\bmodel(s/| |: )(\S+ )?(is |was )?(not found|does not exist|not exist)"
        r"|(unknown|invalid|no such) model(?! (output|response|param))|not a valid model"
        r"|supported API model names are|model identifier is invalid|模型不存在",
    ),
)

# An error inside a stream has no status of its own, but its type or code stands for one.
_STATUS_NAMES = (
    (401, r"authentication_error|invalid_api_key|UNAUTHENTICATED"),
    (403, r"permission_(error|denied)|accessDenied"),
    (429, r"rate_limit|throttlingException|RESOURCE_EXHAUSTED"),
    (404, r"not_found"),
    (400, r"invalid_(request|prompt|image|argument)|validationException"),
)


def error_from_response(response: Response, body: bytes) -> TohError:
    status, headers = response.status, response.headers
    if 300 <= status < 400 and "location" in headers:
        target = one_line(headers["location"].partition("?")[0], _MESSAGE_WIDTH)
        hint = "toh sends a key only to the URL it was given. If you trust that one, make it the base URL."
        message = f"The provider answered {status}, a redirect to {target}"
        error = TohError("HTTP", message, hint, status=status)
    elif status == 413 and not body:
        error = TohError("CONTEXT_WINDOW_EXCEEDED", "The provider answered 413: too large.", status=status)
    else:
        error = error_from_body(body.strip() or f"{response.reason} {UNEXPLAINED}".encode(), status)
    error.request_id = request_id_in(headers) or error.request_id
    error.retry_after = _retry_after(headers) or error.retry_after
    return error


def window_stated_in(error: TohError) -> int | None:
    found = re.search(_WINDOW, error.detail, re.IGNORECASE)
    return int(found[1]) if found and error.reason == "CONTEXT_WINDOW_EXCEEDED" else None


def error_matches(error: TohError, pattern: str) -> bool:
    """Whether what the provider said matches `pattern`."""
    # Nearly every 400 has this type, whose first word would pass for a verdict on an image or a file.
    detail = error.detail.replace("invalid_request_error", "")
    return re.search(pattern, detail, re.IGNORECASE | re.DOTALL) is not None


def has_word(text: str, word: str) -> bool:
    """`file-1` is not a word of `file-12`."""
    return re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", text, re.ASCII) is not None


def request_id_in(headers: Any) -> str | None:
    found = next(filter(None, map(headers.get, REQUEST_ID_HEADERS)), None)
    return found and str(found)


def error_from_body(body: bytes, status: int | None = None, *, label: str = "") -> TohError:
    """`label` is the error's type, for a provider that sends it outside the body."""
    try:
        payload = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        payload = body.decode(errors="replace")
        if payload.lstrip().startswith("<"):  # A proxy's page: its words, without the markup.
            payload = re.sub(r"(?is)<(style|script)\b.*?(</\1>|\Z)|<[^<>]*>", " ", payload)
    return error_from_payload({"type": label, "error": payload} if label else payload, status)


def error_from_payload(payload: Any, status: int | None = None) -> TohError:
    """`status` is None for an error inside a stream. It is then inferred from the error's type or code."""
    if isinstance(payload, list) and payload:  # Gemini wraps it in a list.
        payload = payload[0]
    outer = _as_object(payload)
    fields = outer | _as_object(outer.get("error") or outer)
    message = _message(fields)
    labels = " ".join(str(fields[key]) for key in ("code", "type", "status", "details") if fields.get(key))
    detail = f"{labels[:_MATCHED_WIDTH]} {message[:_MATCHED_WIDTH]}"
    lead = f"The provider answered {status}" if status else "The provider failed in the middle of its reply"
    status = status or _implied_status(fields, labels)
    delay = re.search(r"retryDelay': '(\d+(?:\.\d+)?)s", detail)
    return TohError(
        _reason(status, detail),
        f"{lead}:",
        quote=message,
        status=status,
        request_id=request_id_in({"request-id": str(fields.get("request_id") or "")}),
        retry_after=float(delay[1]) if delay else None,
        detail=f"{labels} {message}",
    )


def _as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {"message": value}


def _message(fields: Json) -> str:
    said = next(filter(None, map(fields.get, ("message", "Message", "detail", "msg", "code", "type"))), None)
    upstream = _as_object(fields.get("metadata")).get("raw")  # OpenRouter's own message says little.
    field = fields.get("param")
    parts = [said or fields, upstream]
    if isinstance(field, str) and field not in str(said):
        parts.append(f"({field})")
    return " ".join(map(as_text, filter(None, parts)))


def _implied_status(fields: Json, labels: str) -> int | None:
    for key in ("status_code", "code", "status"):
        if re.fullmatch(r"[45]\d\d", number := str(fields.get(key))):
            return int(number)
    return next((status for status, names in _STATUS_NAMES if re.search(names, labels, re.I)), None)


def _reason(status: int | None, detail: str) -> Reason:
    def says(pattern: str) -> bool:
        return re.search(pattern, detail, re.IGNORECASE) is not None

    if says(_FLAGGED):
        return "CONTENT_FILTER"
    is_spent = says(_QUOTA) and not says(_PER_MINUTE)
    # Relays answer spent credit with the status of a bad key.
    if (status in (401, 403) and not is_spent) or says(_BAD_KEY):
        return "AUTH"
    throttled = says(_THROTTLED)
    # Some servers report an overflow as their own failure, which no retry would cure.
    if (status in (None, 500, *_REFUSALS)) and not throttled and says(_OVERFLOW):
        return "CONTEXT_WINDOW_EXCEEDED"
    if status == 402 or is_spent:
        return "QUOTA"
    if status == 429 or (status in (None, 400) and throttled):
        return "RATE_LIMIT"
    if (status and status >= 500) or says(_BAD_GENERATION):
        return "SERVER"
    if status in (None, 404, *_REFUSALS):
        for reason, pattern in _REASON_PATTERNS:
            if says(pattern):
                return reason
    return _BY_STATUS.get(status, "HTTP") if status else "SERVER"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import parsedate_to_datetime

    seconds = 0.0
    value = headers.get("retry-after", "")
    with suppress(ValueError, OverflowError):
        seconds = parsedate_to_datetime(value).timestamp() - time.time()
    with suppress(ValueError):
        seconds = float(value)
    with suppress(ValueError):
        seconds = float(headers.get("retry-after-ms", "")) / 1000
    return seconds if 0 < seconds < math.inf else None
