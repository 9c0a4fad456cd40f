"""From a conversation to a Messages request. Claude on Bedrock takes the same thinking fields."""

from collections import Counter
from collections.abc import Sequence

from toh_cli.core.messages import (
    AssistantMessage,
    AssistantPart,
    Json,
    Message,
    Opaque,
    Reasoning,
    Search,
    Text,
    ToolCall,
    ToolResult,
)
from toh_cli.core.text import is_visible
from toh_cli.providers.dialects import ANTHROPIC_VERSION
from toh_cli.providers.route import Model, Route
from toh_cli.transports.request import Feature, Request, RequestImage, WireRequest, add_turn, trim_reasoning

_CACHE = {"cache_control": {"type": "ephemeral"}}
_WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}

INTERLEAVED_THINKING = "interleaved-thinking-2025-05-14"  # Lets a budget model think between calls.

_MIN_BUDGET = 1024
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 16384, "max": 16384}
_DEFAULT_MAX_TOKENS = 32_000
_SAFE_MAX_TOKENS = 8192


def build_request(route: Route, request: Request) -> WireRequest:
    takes_betas = route.quirks.takes_betas and Feature.BETAS not in request.refused
    headers = ANTHROPIC_VERSION.copy()
    body: Json = {"model": route.model.id, "stream": True, "max_tokens": output_limit(route.model, request)}
    body |= thinking_fields(route.model, request)
    if takes_betas and has_budget(body):
        headers["anthropic-beta"] = INTERLEAVED_THINKING
    # Without this, the API holds back a long argument until it is complete.
    eager = {"eager_input_streaming": True} if takes_betas else {}
    tools: list[Json] = [tool | eager for tool in request.declare_tools(route, "input_schema")]
    if request.uses_hosted_search(route):
        tools.append(_WEB_SEARCH)
    elif schema := request.strict_schema(route):  # Structured output cannot go with search citations.
        body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": schema}
    if tools:
        body["tools"] = tools
    if request.system:
        body["system"] = [{"type": "text", "text": request.system, **_CACHE}]
    body["messages"] = _messages(route, request)
    return WireRequest("/messages", body, headers)


def _messages(route: Route, request: Request) -> list[Json]:
    paired = _paired_server_calls(request.messages)
    filler = request.reasoning_filler(route)
    turns: list[Json] = []
    for message in request.messages:
        if isinstance(message, ToolResult):
            result: Json = {"type": "tool_result", "tool_use_id": message.call_id, "content": message.output}
            add_turn(turns, "user", [result if message.status == "ok" else result | {"is_error": True}])
        elif isinstance(message, AssistantMessage):
            parts = trim_reasoning(message.content)
            blocks = [block for part in parts if (block := _block(part, paired))]
            if filler and blocks and not any(block.get("type") == "thinking" for block in blocks):
                blocks.insert(0, {"type": "thinking", "thinking": filler, "signature": ""})
            add_turn(turns, "assistant", blocks)
        else:
            add_turn(turns, "user", request.user_content(message, _user_block))
    # A second, older marker finds the last request's cache entry even after a step of over 20 blocks.
    for turn in [turn for turn in turns[-4:] if turn["role"] == "user"]:
        turn["content"][-1] |= _CACHE
    return turns


def _block(part: AssistantPart, paired: set[str]) -> Json | None:
    if isinstance(part, ToolCall):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": part.parsed_arguments()}
    if isinstance(part, Text):
        return {"type": "text", "text": part.text} | (part.native or {}) if is_visible(part.text) else None
    if not part.native:
        return None
    if isinstance(part, Reasoning):
        is_signed = "signature" in part.native  # Otherwise it is a redacted block, sent as it is.
        return {"type": "thinking", "thinking": part.text} | part.native if is_signed else part.native
    link = _server_call_id(part)
    return part.native if link is None or link in paired else None


def _server_call_id(part: AssistantPart) -> str | None:
    """For a hosted call or its result, the id that links the two; empty when that is missing."""
    block = (part.native if isinstance(part, Search | Opaque) else None) or {}
    if block.get("type") == "server_tool_use":
        return str(block.get("id") or "")
    if isinstance(part, Search) or "tool_use_id" in block:
        return str(block.get("tool_use_id") or "")
    return None


def _paired_server_calls(messages: Sequence[Message]) -> set[str]:
    """The ids of the hosted calls that can be replayed: with their result, or still awaiting it.

    A result can arrive in a later reply than its call, and a cancelled turn or a summary can separate them.
    """
    mentions: Counter[str] = Counter()
    awaited: set[str] = set()
    for message in messages:
        if not isinstance(message, ToolResult):
            awaited.clear()
        for part in message.content if isinstance(message, AssistantMessage) else ():
            if part.native and (id := _server_call_id(part)):
                mentions[id] += 1
                if "tool_use_id" not in part.native:
                    awaited.add(id)
    return awaited | {id for id, count in mentions.items() if count > 1}


def _user_block(part: str | RequestImage) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "source": {"type": "base64", "media_type": part.media_type, "data": part.base64}}


def output_limit(model: Model, request: Request) -> int:
    """Claude needs a limit even where none is known, and its thinking counts towards it."""
    if request.max_tokens:
        return request.max_tokens
    most = model.max_output_tokens or _SAFE_MAX_TOKENS + _BUDGETS.get(request.thinking, 0)
    return min(most, _DEFAULT_MAX_TOKENS, request.room or most)


def thinking_fields(model: Model, request: Request) -> Json:
    level = request.thinking
    # Some models give a signature without any text unless a summary is asked for.
    adaptive = {"thinking": {"type": "adaptive", "display": "summarized"}}
    is_wanted = request.shows_reasoning if level == "omit" else level != "off"
    if is_wanted and model.is_family("minimax") and model.thinking_controls == ("toggle",):
        return {"thinking": {"type": "adaptive"}}  # It has no budget, and thinks only when asked.
    if level == "omit":
        return adaptive if is_wanted and model.is_family("claude", "minimax") and _is_adaptive(model) else {}
    if level != "off" and _is_adaptive(model):
        return adaptive | {"output_config": {"effort": "low" if level == "minimal" else level}}
    max_tokens = output_limit(model, request)
    if level == "off" or max_tokens <= _MIN_BUDGET or _began_without_thinking(request.messages):
        return {"thinking": {"type": "disabled"}}
    budget = min(_BUDGETS[level], model.thinking_budget[1] or max_tokens, max_tokens - _MIN_BUDGET)
    return {"thinking": {"type": "enabled", "budget_tokens": max(budget, _MIN_BUDGET)}}


def has_budget(fields: Json) -> bool:
    return "budget_tokens" in fields.get("thinking", ())


def _is_adaptive(model: Model) -> bool:
    if "effort" not in model.thinking_controls:
        return False
    # Opus 4.5 lists efforts beside its budget but is not adaptive. Only its efforts end at `high`.
    return "budget" not in model.thinking_controls or "max" in model.thinking_levels


def _began_without_thinking(messages: Sequence[Message]) -> bool:
    """A budget cannot be switched on in the middle of a tool loop."""
    first_step = None
    for message in reversed(messages):
        if isinstance(message, AssistantMessage):
            if not message.calls:
                break
            first_step = message
            if any(isinstance(part, Reasoning) and part.native for part in message.content):
                return False
    return first_step is not None
