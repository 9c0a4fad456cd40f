"""From a conversation to a Responses request."""

from collections.abc import Sequence

from toh_cli.core.messages import (
    AssistantMessage,
    AssistantPart,
    Json,
    Reasoning,
    Search,
    Text,
    ToolCall,
    ToolResult,
)
from toh_cli.core.text import is_visible
from toh_cli.providers.dialects import Dialect
from toh_cli.providers.route import Route
from toh_cli.transports.request import Request, RequestImage, WireRequest, plain_if_text, trim_reasoning

_MIN_OUTPUT_TOKENS = 16


def build_request(route: Route, request: Request) -> WireRequest:
    dialect = route.quirks
    body: Json = {"model": route.model.id, "stream": True}
    if request.max_tokens and dialect.takes_max_tokens:
        body["max_output_tokens"] = max(request.max_tokens, _MIN_OUTPUT_TOKENS)
    if request.thinking != "omit":
        body["reasoning"] = {"effort": "none" if request.thinking == "off" else request.thinking}
    if dialect.stores_replies:
        body["store"] = False
        reasons_by_default = request.shows_reasoning and route.model.thinking_levels
        if request.thinking not in ("omit", "off") or (request.thinking == "omit" and reasons_by_default):
            body.setdefault("reasoning", {})["summary"] = "auto"
        if include := _include(route, request, dialect):
            body["include"] = include
    if dialect.takes_cache_key and request.session_id:
        body["prompt_cache_key"] = request.session_id
    if schema := request.openai_schema(route):
        body["text"] = {"format": {"type": "json_schema", **schema}}
    if request.system:
        body["instructions"] = request.system
    if tools := _tools(route, request, dialect):
        body["tools"] = tools
    body["input"] = _input(route, request, dialect)
    return WireRequest("/responses", body)


def _include(route: Route, request: Request, dialect: Dialect) -> list[str]:
    include = []
    if route.model.thinking_levels or request.thinking != "omit":  # Other models refuse it.
        include.append("reasoning.encrypted_content")
    if dialect.lists_sources and request.uses_hosted_search(route):
        include.append("web_search_call.action.sources")
    return include


def _tools(route: Route, request: Request, dialect: Dialect) -> list[Json]:
    # Without `strict`, every optional argument becomes a required one.
    tools: list[Json] = [
        {"type": "function", **tool, "strict": False} for tool in request.declare_tools(route)
    ]
    if tools and (name := dialect.tool_namespace):
        tools = [{"type": "namespace", "name": name, "description": "The agent's tools.", "tools": tools}]
    return [*tools, {"type": "web_search"}] if request.uses_hosted_search(route) else tools


def _input(route: Route, request: Request, dialect: Dialect) -> list[Json]:
    filler = request.reasoning_filler(route) if request.tools else None
    calls_last = dialect.folds_steps or route.is_family("deepseek")
    items: list[Json] = []
    for message in request.messages:
        if isinstance(message, ToolResult):
            result = {"call_id": message.call_id, "output": message.output}
            items.append({"type": "function_call_output", **result})
        elif isinstance(message, AssistantMessage):
            content = message.content
            if calls_last:
                content = tuple(sorted(content, key=lambda part: isinstance(part, ToolCall)))
            step = _step(trim_reasoning(content), dialect)
            if filler and not any(item.get("type") == "reasoning" for item in step):
                text = {"type": "reasoning_text", "text": filler}
                items.append({"type": "reasoning", "summary": [], "content": [text]})
            items += step
        else:
            blocks = request.user_content(message, _user_block)
            items.append({"role": "user", "content": plain_if_text(blocks)})
    return items


def _step(content: Sequence[AssistantPart], dialect: Dialect) -> list[Json]:
    """A part's `native` is its finished item. For a call, it lacks the fields that the part holds."""
    empty_reasoning = [part for part in content if isinstance(part, Reasoning) and not _carries_content(part)]
    # Where replies can be stored, an item's id is valid only beside the reasoning that led to it.
    linked = not (dialect.stores_replies and any(part.native for part in empty_reasoning))
    namespace = {"namespace": dialect.tool_namespace} if dialect.tool_namespace else {}
    items: list[Json] = []
    for part in content:
        native = (part.native if linked and part not in empty_reasoning else None) or {}
        if isinstance(part, ToolCall):
            call = {"call_id": part.id, "name": part.name, "arguments": part.arguments}
            items.append(namespace | native | {"type": "function_call"} | call)
        elif native and (native.get("id") or not isinstance(part, Search)):
            items.append(native)
        elif isinstance(part, Text) and is_visible(part.text):
            items.append({"type": "message", "role": "assistant", "content": part.text})
    return items


def _carries_content(reasoning: Reasoning) -> bool:
    item = reasoning.native or {}
    return bool(item.get("encrypted_content") or item.get("content"))


def _user_block(part: str | RequestImage) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    source = {"file_id": part.file_id} if part.file_id else {"image_url": part.data_url}
    return {"type": "input_image", **source, "detail": "auto"}
