"""What an endpoint has refused, and how the next request does without it."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from toh_cli.core.errors import TohError
from toh_cli.core.messages import Text, UserMessage
from toh_cli.core.options import THINKING_LEVELS
from toh_cli.net.classify import error_matches, window_stated_in
from toh_cli.providers.route import Route
from toh_cli.transports.request import Feature, Request, WireRequest

Builder = Callable[[Route, Request], WireRequest]

_MIN_OUTPUT_TOKENS = 256
_HEADROOM = 0.9  # A margin, since the next step has a longer prompt and less credit.

_LIMIT_FIELD = r"max_?(completion_|output_?|new_)?tokens"
_STATED_LIMIT = (
    r"(?:<=|or equal to|at most|\d >|\[1,|between 1 and|maximum(?: value)? (?:of|is)) ?`?(\d{3,7})\b"
)

# Each feature and field that a request can do without, with how vendors word its refusal.
_OPTIONAL: dict[str, str] = {
    Feature.ANSWER_SCHEMA: (
        r"response_format|json_schema|text\.format|output_config\.format|response_?(json_?)?schema"
    ),
    Feature.TOOL_SCHEMA_DETAILS: (
        r"invalid (function|tool) schema|schema for (function|tool)|input_?schema|function\.parameters"
        r"|function_?declarations|flavored json schema|schema conversion failed|tools[.\[]\d+.*schema"
    ),
    Feature.DEFAULT_LIMIT: _LIMIT_FIELD,
    Feature.SHOWN_REASONING: r"thinking|thought|reasoning",
    Feature.BETAS: r"eager_input_streaming|anthropic.beta|beta flag",
    "reasoning.summary": r"summar(y|ies)",
    # One refused effort does not rule out the others.
    **{
        f"{field}={effort}": field.replace("_", ".")
        for field in ("reasoning_effort", "reasoning.effort", "output_config.effort")
        for effort in ("none", *THINKING_LEVELS[1:])
    },
    "stream_options": r"stream_options|include_usage",
    "include": r"\binclude\b|encrypted content is not supported",
    **{
        field: rf"\b{field.rpartition('.')[2]}\b"
        for field in (
            *("prompt_cache_key", "store", "tool_stream", "enable_thinking"),
            *("chat_template_kwargs", "thinking.display", "thinking.clear_thinking"),
        )
    },
}
# A chat template's complaint about repeated roles. It can come with any status, often 500.
_NOT_ALTERNATING = r"roles must alternate|unexpected role .user. after role .tool|successive user"


def remedy(
    error: TohError, route: Route, request: Request, build: Builder, *, may_lower_limit: bool
) -> tuple[Request, str] | None:
    """The request without what `error` refuses and a notice that says so, or None if nothing would help."""
    if may_lower_limit and (limit := _lower_limit(error, request)):
        notice = (
            f"{route.provider} allows only a shorter reply, so toh now asks for at most {limit:,} tokens."
        )
        return replace(request, max_tokens=limit), notice
    names: list[str]
    if route.api == "chat_completions" and error_matches(error, _NOT_ALTERNATING):
        names = [] if request.needs_alternating_roles(route) else [Feature.REPEATED_ROLES]
    else:
        # Only a part that was sent can be the cause, so compare the requests with and without it.
        bare = replace(request, messages=[UserMessage((Text("."),))])
        suspects = _suspects(error, route, request)
        names = [name for name in suspects if build(route, _without(bare, name)) != build(route, bare)]
    if not names:
        return None
    if Feature.SHOWN_REASONING in names and len(names) > 1:  # Prefer the narrower cause.
        names.remove(Feature.SHOWN_REASONING)
    notice = f"{route.provider} refused the request's {' and '.join(names)}, so toh now does without."
    return _without(request, *names), notice


def _without(request: Request, *names: str) -> Request:
    return replace(request, refused=request.refused | set(names))


def _suspects(error: TohError, route: Route, request: Request) -> list[str]:
    if error.status not in (400, 422):
        return []
    if error.reason != "CONTEXT_WINDOW_EXCEEDED":
        return [name for name, pattern in _OPTIONAL.items() if error_matches(error, pattern)]
    is_smaller = (window_stated_in(error) or route.model.context_window) < route.model.context_window
    quotes_limit = error_matches(error, rf"\b{request.max_tokens}\b")
    return [Feature.DEFAULT_LIMIT] if quotes_limit and not is_smaller else []  # Else the agent adapts.


def _lower_limit(error: TohError, request: Request) -> int | None:
    """The output limit that the account's credit, its rate limit or the model would allow."""
    asked, limit = request.max_tokens, 0.0
    if found := re.search(r"can only afford (\d+)", error.detail):
        limit = int(found[1]) * _HEADROOM
    elif asked and (found := re.search(r"Limit (\d+), Requested ~?(\d+)", error.detail)):
        limit = (asked - int(found[2]) + int(found[1])) * _HEADROOM  # Requested includes `asked`.
    elif asked and error.reason == "INVALID_REQUEST" and error_matches(error, _LIMIT_FIELD):
        found = re.search(_STATED_LIMIT, error.detail)
        limit = int(found[1]) if found and "input" not in error.detail.lower() else 0
    return int(limit) if limit >= _MIN_OUTPUT_TOKENS and (not asked or limit < asked) else None
