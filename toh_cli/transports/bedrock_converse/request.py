"""From a conversation to a Converse request."""

from urllib.parse import quote

from toh_cli.core.messages import (
    AssistantMessage,
    AssistantPart,
    Json,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    as_text,
)
from toh_cli.core.text import is_visible
from toh_cli.providers.route import Route
from toh_cli.transports.anthropic_messages import request as claude
from toh_cli.transports.request import Request, RequestImage, WireRequest, add_turn, trim_reasoning

_CACHE_POINT = {"cachePoint": {"type": "default"}}


def build_request(route: Route, request: Request) -> WireRequest:
    is_claude = route.is_family("claude")
    # Other families refuse cache points, and a status on a tool result.
    caches = is_claude or route.is_family("nova")
    body: Json = {}
    if max_tokens := claude.output_limit(route.model, request) if is_claude else request.max_tokens:
        body["inferenceConfig"] = {"maxTokens": max_tokens}
    if thinking := _thinking(route, request):
        body["additionalModelRequestFields"] = thinking
    if schema := request.strict_schema(route, with_tools=is_claude):
        structure = {"jsonSchema": {"name": "answer", "schema": as_text(schema)}}
        body["outputConfig"] = {"textFormat": {"type": "json_schema", "structure": structure}}
    if request.tools:
        body["toolConfig"] = {"tools": [_tool(**tool) for tool in request.declare_tools(route)]}
    if request.system:
        body["system"] = [{"text": request.system}, *([_CACHE_POINT] if caches else [])]
    turns = body["messages"] = _messages(route, request, is_claude=is_claude, takes_status=caches)
    if caches:
        for turn in turns[-4:]:
            if turn["role"] == "user" and (is_claude or "text" in turn["content"][-1]):
                turn["content"].append(_CACHE_POINT)
    path = f"/model/{quote(route.model.id, safe='')}/converse-stream"
    return WireRequest(path, body, {"accept": "application/vnd.amazon.eventstream"})


def _thinking(route: Route, request: Request) -> Json:
    """Each family has its own fields. An application profile names no family, and is taken for Claude."""
    level = request.thinking
    effort = "low" if level == "minimal" else level
    three_steps = "high" if effort in ("xhigh", "max") else effort
    if route.is_family("gpt-oss"):
        fields: Json = {"reasoning_effort": three_steps}
    elif route.is_family("gpt-"):
        return {} if level == "omit" else {"reasoning": {"effort": "none" if level == "off" else effort}}
    elif route.is_family("nova"):
        fields = {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": three_steps}}
    elif route.model.family and not route.is_family("claude"):
        fields = {"reasoning_config": three_steps} if route.model.thinking_controls else {}
    elif route.is_family("qwen"):
        fields = {"reasoning_config": three_steps}
    else:
        fields = claude.thinking_fields(route.model, request)
        beta = {"anthropic_beta": [claude.INTERLEAVED_THINKING]} if claude.has_budget(fields) else {}
        return fields | beta
    return {} if level in ("omit", "off") else fields


def _tool(name: str, description: str, parameters: Json) -> Json:
    spec = {"name": name, "description": description or name, "inputSchema": {"json": parameters}}
    return {"toolSpec": spec}


def _messages(route: Route, request: Request, *, is_claude: bool, takes_status: bool) -> list[Json]:
    # Tool blocks are refused in a request that declares no tools, so there they become text.
    has_tools = bool(request.tools)
    keeps_results_apart = route.is_family("llama", "mistral")
    messages = request.with_alternating_roles(route) if keeps_results_apart else request.messages
    turns: list[Json] = []
    for message in messages:
        if isinstance(message, AssistantMessage):
            parts = trim_reasoning(message.content)
            blocks = (_block(part, has_tools=has_tools, needs_signature=is_claude) for part in parts)
            add_turn(turns, "assistant", list(filter(None, blocks)))
        elif not isinstance(message, ToolResult):
            add_turn(turns, "user", request.user_content(message, _user_block))
        elif has_tools:
            result: Json = {"toolUseId": message.call_id, "content": [{"text": message.output}]}
            if takes_status:
                result["status"] = "success" if message.status == "ok" else "error"
            add_turn(turns, "user", [{"toolResult": result}])
        else:
            add_turn(turns, "user", [{"text": f"[Result of {message.name}]\n{message.output}"}])
    return turns


def _block(part: AssistantPart, *, has_tools: bool, needs_signature: bool) -> Json | None:
    if isinstance(part, ToolCall):
        if not has_tools:
            return {"text": f"[Called {part.name} with {part.arguments}]"}
        arguments = {key: value for key, value in (part.parsed_arguments() or {}).items() if key}
        return {"toolUse": {"toolUseId": part.id, "name": part.name, "input": arguments}}
    if isinstance(part, Text):
        return {"text": part.text} if is_visible(part.text) else None
    if not (isinstance(part, Reasoning) and part.native):
        return None
    if redacted := part.native.get("redactedContent"):
        return {"reasoningContent": {"redactedContent": redacted}}
    if signature := part.native.get("signature"):
        return {"reasoningContent": {"reasoningText": {"text": part.text, "signature": signature}}}
    if needs_signature or not is_visible(part.text):
        return None
    return {"reasoningContent": {"reasoningText": {"text": part.text}}}


def _user_block(part: str | RequestImage) -> Json:
    if isinstance(part, str):
        return {"text": part}
    return {"image": {"format": part.media_type.removeprefix("image/"), "source": {"bytes": part.base64}}}
