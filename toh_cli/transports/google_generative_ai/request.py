"""From a conversation to a Gemini request."""

import re
from urllib.parse import quote

from toh_cli.core.messages import AssistantMessage, Json, Reasoning, Text, ToolCall, ToolResult
from toh_cli.core.options import ThinkingLevel, clamp_thinking
from toh_cli.core.text import is_visible
from toh_cli.providers.route import Model, Route
from toh_cli.transports.request import Request, RequestImage, WireRequest, add_turn
from toh_cli.transports.tool_schemas import normalize_schema

# Google's stand-in for the signature of a call that another model made.
_UNSIGNED = "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I="
_BUDGETS = {"off": 0, "minimal": 128, "low": 2048, "medium": 8192}
_DEFAULT_MAX_BUDGET = 24576
_LEVELS: tuple[ThinkingLevel, ...] = ("minimal", "low", "medium", "high", "xhigh")


def build_request(route: Route, request: Request) -> WireRequest:
    config: Json = {}
    if request.max_tokens:
        config["maxOutputTokens"] = request.max_tokens
    if request.thinking != "omit":
        config["thinkingConfig"] = _thinking(route.model, request.thinking)
    elif request.shows_reasoning and route.model.thinking_levels:
        config["thinkingConfig"] = {"includeThoughts": True}
    if schema := request.native_schema(route, with_tools=not _is_before_gemini_3(route.model)):
        config |= {"responseMimeType": "application/json", "responseJsonSchema": normalize_schema(schema)}
    body: Json = {"generationConfig": config} if config else {}
    if request.system:
        body["systemInstruction"] = {"parts": [{"text": request.system}]}
    if request.tools:
        body["tools"] = [{"functionDeclarations": request.declare_tools(route, "parametersJsonSchema")}]
    body["contents"] = _contents(request)
    model = quote(route.model.id.removeprefix("models/"))
    return WireRequest(f"/models/{model}:streamGenerateContent?alt=sse", body)


def _is_before_gemini_3(model: Model) -> bool:
    if {"budget", "effort"} & set(model.thinking_controls):
        return "effort" not in model.thinking_controls
    return re.search(r"gemini-[12]\b", model.id) is not None


def _thinking(model: Model, level: ThinkingLevel) -> Json:
    shown = {} if level == "off" else {"includeThoughts": True}
    if _is_before_gemini_3(model):
        least, most = model.thinking_budget
        budget = _BUDGETS.get(level, most or _DEFAULT_MAX_BUDGET)
        if budget or "off" not in model.thinking_levels:
            budget = max(budget, least or 0)
        return {**shown, "thinkingBudget": budget}
    offered = [name for name in _LEVELS if name in model.thinking_levels] or _LEVELS[:-1]
    return {**shown, "thinkingLevel": clamp_thinking(level, offered).upper()}


def _contents(request: Request) -> list[Json]:
    contents: list[Json] = []
    for message in request.messages:
        if isinstance(message, ToolResult):
            response = {"output" if message.status == "ok" else "error": message.output}
            answer = {"id": message.call_id, "name": message.name, "response": response}
            add_turn(contents, "user", [{"functionResponse": answer}], key="parts")
        elif isinstance(message, AssistantMessage):
            add_turn(contents, "model", _model_parts(message), key="parts")
        else:  # Never joined to tool results, which must have a content entry to themselves.
            contents.append({"role": "user", "parts": request.user_content(message, _user_part)})
    return contents


def _model_parts(message: AssistantMessage) -> list[Json]:
    """A part's `native` holds its signature. Unsigned thoughts are summaries, of no use to the model."""
    parts: list[Json] = []
    is_signed = any(part.native for part in message.content)
    for part in message.content:
        signature = part.native or {}
        if isinstance(part, ToolCall):
            if not is_signed:
                signature, is_signed = {"thoughtSignature": _UNSIGNED}, True
            call = {"id": part.id, "name": part.name, "args": part.parsed_arguments()}
            parts.append({"functionCall": call, **signature})
        elif isinstance(part, Text) and (signature or is_visible(part.text)):
            parts.append({"text": part.text, **signature})
        elif isinstance(part, Reasoning) and signature:
            parts.append({"text": part.text, "thought": True, **signature})
    return parts


def _user_part(part: str | RequestImage) -> Json:
    if isinstance(part, str):
        return {"text": part}
    return {"inlineData": {"mimeType": part.media_type, "data": part.base64}}
