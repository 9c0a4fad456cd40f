"""From a conversation to a Chat Completions request."""

from toh_cli.core.messages import AssistantMessage, Json, Reasoning, Text, ToolCall, ToolResult
from toh_cli.core.text import is_visible
from toh_cli.providers.dialects import Dialect
from toh_cli.providers.route import Route
from toh_cli.transports.request import Request, RequestImage, WireRequest, plain_if_text


def build_request(route: Route, request: Request) -> WireRequest:
    dialect = route.quirks
    body: Json = {"model": route.model.id, "stream": True}
    if dialect.asks_for_usage:
        body["stream_options"] = {"include_usage": True}
    if request.max_tokens:
        body[dialect.max_tokens_field] = request.max_tokens
    if dialect.takes_cache_key and request.session_id:
        body["prompt_cache_key"] = request.session_id
    body |= _thinking(route, request, dialect)
    if request.tools:
        body["tools"] = [{"type": "function", "function": tool} for tool in request.declare_tools(route)]
        body |= dialect.with_tools
    if schema := request.openai_schema(route):
        constrained = {"type": "json_schema", "json_schema": schema}
        body["response_format"] = {"type": "json_object"} if dialect.json_mode_only else constrained
    body["messages"] = _messages(route, request, dialect)
    return WireRequest("/chat/completions", body)


def _thinking(route: Route, request: Request, dialect: Dialect) -> Json:
    level, controls = request.thinking, route.model.thinking_controls
    has_efforts = "effort" in controls and dialect.effort != "never"
    if level == "omit":
        is_wanted = dialect.thinks_when_asked and request.shows_reasoning and route.model.reasoning
        return dialect.thinking_on if is_wanted else {}
    if level == "off":
        has_switch = dialect.any_model_takes_off or (controls and "off" in route.model.thinking_levels)
        return dialect.thinking_off or ({"reasoning_effort": "none"} if has_switch else {})
    if has_efforts or dialect.effort == "always" or (dialect.effort == "unless_denied" and not controls):
        effort = {"reasoning": {"effort": level}} if dialect.nests_effort else {"reasoning_effort": level}
        return dict(effort) if dialect.effort_alone else dialect.thinking_on | dict(effort)
    return dialect.thinking_on


def _messages(route: Route, request: Request, dialect: Dialect) -> list[Json]:
    filler = request.reasoning_filler(route)
    reasoning_field = dialect.reasoning_field or ("reasoning_content" if filler is not None else "")
    messages: list[Json] = []
    if request.system:
        role = "developer" if route.developer_role else "system"
        messages.append({"role": role, "content": request.system})
    omits_blank = route.is_family("claude", "kimi")  # These refuse blank text, even via a gateway.
    alternates = request.needs_alternating_roles(route)
    for message in request.with_alternating_roles(route) if alternates else request.messages:
        if isinstance(message, ToolResult):
            messages.append({"role": "tool", "tool_call_id": message.call_id, "content": message.output})
        elif isinstance(message, AssistantMessage):
            messages.append(_assistant(message, route, reasoning_field, filler, omits_blank))
        else:
            content = plain_if_text(request.user_content(message, _user_block))
            messages.append({"role": "user", "content": content})
    if dialect.marks_claude_cache and route.is_family("claude"):
        for marked in (messages[0], messages[-1]):
            _mark_for_cache(marked)
    return messages


def _user_block(part: str | RequestImage) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.file_id:
        return {"type": "file", "file_id": part.file_id}
    return {"type": "image_url", "image_url": {"url": part.data_url}}


def _assistant(
    message: AssistantMessage, route: Route, reasoning_field: str, filler: str | None, omits_blank: bool
) -> Json:
    """A part's `native` holds fields to send back as they came. For Reasoning it only names the field."""
    fields: Json = {"role": "assistant", "content": ""}
    calls, text, reasoning, came_in = [], "", "", ""
    for part in message.content:
        if isinstance(part, ToolCall):
            function = {"name": part.name, "arguments": part.arguments}
            calls.append({"id": part.id, "type": "function", "function": function} | (part.native or {}))
        elif isinstance(part, Reasoning):
            reasoning += part.text
            came_in = came_in or (part.native or {}).get("field", "")
        else:
            text += part.text if isinstance(part, Text) else ""
            fields |= part.native or {}
    fields["content"] = text
    if came_in == "content":  # Mistral
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]}
        fields["content"] = [thinking, {"type": "text", "text": text}] if text else [thinking]
    elif "reasoning_details" not in fields and (reasoning or filler is not None):
        catalog_field = "reasoning_content" if route.model.reasoning_field == "reasoning_content" else ""
        if name := reasoning_field or catalog_field or came_in:
            fields[name] = reasoning or filler
    if calls:
        fields["tool_calls"] = calls
        if omits_blank and not is_visible(text):
            fields["content"] = None
    return fields


def _mark_for_cache(message: Json) -> None:
    if isinstance(message["content"], str):
        message["content"] = [{"type": "text", "text": message["content"]}]
    message["content"][-1]["cache_control"] = {"type": "ephemeral"}
