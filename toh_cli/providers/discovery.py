"""Asks an endpoint which models it serves, and reads such JSON without relying on its shape."""

import asyncio
import re
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from msgspec.structs import replace

from toh_cli.core.errors import TohError
from toh_cli.core.messages import Json
from toh_cli.core.options import THINKING_LEVELS, ThinkingLevel, WireApi
from toh_cli.net.client import HttpClient
from toh_cli.providers.auth import request_headers
from toh_cli.providers.dialects import ANTHROPIC_VERSION
from toh_cli.providers.model_registry import DiscoveredModel
from toh_cli.providers.route import BUDGET_LEVELS, Control, Route

# Best first: a model's native format keeps its reasoning from step to step.
_COPILOT_ENDPOINTS: dict[str, WireApi] = {
    "/v1/messages": "anthropic_messages",
    "/responses": "responses",
    "/chat/completions": "chat_completions",
}

_TIME_LIMIT = 15.0
MAX_PAGES = 50

# Each server has its own name for a limit. The limit as served comes before the model's maximum.
_WINDOW_FIELDS = (
    *("max_model_len", "meta.n_ctx", "context_window", "context_length"),
    *("max_context_length", "max_input_tokens", "inputTokenLimit"),
)
_OUTPUT_FIELDS = (
    *("max_output_tokens", "max_completion_tokens", "top_provider.max_completion_tokens"),
    *("max_tokens", "outputTokenLimit"),
)
# Where a model list states an ability: a boolean at `PATH`, or `PATH:WORD` for a word in a list there.
_ABILITIES = {
    "tools": (
        *("capabilities.function_calling", "capabilities.supports.tool_calls", "supports_tools"),
        "supported_parameters:tools",
    ),
    "images": (
        *("capabilities.image_input.supported", "capabilities.vision", "capabilities.supports.vision"),
        *("supports_image_input", "input_modalities:image", "architecture.input_modalities:image"),
    ),
    "documents": ("capabilities.pdf_input.supported", "architecture.input_modalities:file"),
    "structured_output": (
        *("capabilities.structured_outputs.supported", "capabilities.supports.structured_outputs"),
        "supported_parameters:structured_outputs",
    ),
    "reasoning": (
        *("capabilities.thinking.supported", "capabilities.reasoning", "supports_reasoning", "thinking"),
        "supported_parameters:reasoning",
    ),
}
_EFFORT_LISTS = ("effort.supported_levels", "reasoning.supported_efforts", "supported_reasoning_levels")
_FIRST_PAGE = {"anthropic_messages": {"limit": "1000"}, "google_generative_ai": {"pageSize": "1000"}}

_LOCAL_TIMEOUT = 5.0

T = TypeVar("T")


async def discover_models(client: HttpClient, route: Route) -> list[DiscoveredModel]:
    address, _, query = route.base_url.partition("?")
    if route.identity == "opencode":  # One list serves all formats, so it is above their paths.
        address = address.replace("/inference/openai/", "/inference/").replace("/go/openai/", "/go/")
    url = f"{address}/models"
    discovered: dict[str, DiscoveredModel] = {}
    parameters = dict(parse_qsl(query)) | _FIRST_PAGE.get(route.api, {})
    for _ in range(MAX_PAGES):
        page = await fetch_json(client, route, "GET", url, params=parameters)
        entries = page.get("data", page.get("models")) if isinstance(page, dict) else page
        if entries is None and isinstance(page, dict) and "data" in page:  # Ollama, with no model pulled.
            entries = []
        if not isinstance(entries, list):
            raise no_list(url)
        discovered |= {found.id: found for entry in entries if (found := _parse_entry(entry, route))}
        following = _next_page(page) if isinstance(page, dict) else {}
        if following.items() <= parameters.items():
            break
        parameters |= following
    return list(discovered.values())


async def fetch_json(
    client: HttpClient,
    route: Route,
    method: str,
    url: str,
    timeout: float = _TIME_LIMIT,
    headers: dict[str, str] | None = None,
    **request: Any,
) -> Any:
    """The JSON that the route's provider answers with, or None when the answer is not JSON."""
    version = ANTHROPIC_VERSION if route.api == "anthropic_messages" else {}
    headers = version | (headers or {}) | await request_headers(client, route)
    limit = min(timeout, route.idle_timeout)
    try:
        async with asyncio.timeout(limit):  # The client's own limit is for each silence.
            body = await client.fetch(method, url, timeout=limit, headers=headers, **request)
    except TimeoutError as error:
        raise TohError("TIMEOUT", f"{url} did not answer within {limit:g} s.") from error
    try:
        return client.redactor.redact_content(msgspec.json.decode(body))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def value_at(value: Any, path: str) -> Any:
    """What is at the dotted path, or None."""
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def typed_at(value: Any, path: str, default: T) -> T:
    """What is at the dotted path, if it is of the same type as `default`."""
    found = value.get(path) if isinstance(value, dict) and "." not in path else value_at(value, path)
    return found if isinstance(found, type(default)) else default


def list_at(value: Any, path: str) -> list[Any]:
    return typed_at(value, path, [])


def count_at(value: Any, *paths: str) -> int | None:
    """The first positive whole number at one of the dotted paths."""
    for path in paths:
        found = value_at(value, path)
        if type(found) is int and 0 < found < 2**31:
            return found
    return None


def no_list(url: str) -> TohError:
    hint = "Check the URL and the wire API. A model id that you type works without the list."
    return TohError("PROVIDER_PROTOCOL_MISMATCH", f"{url} did not answer with a list of models.", hint)


def _next_page(page: Json) -> dict[str, str]:
    if page.get("nextPageToken"):
        return {"pageToken": str(page["nextPageToken"])}
    return {"after_id": str(page["last_id"])} if page.get("has_more") and page.get("last_id") else {}


def _parse_entry(entry: Any, route: Route) -> DiscoveredModel | None:
    fields = entry if isinstance(entry, dict) else {"id": entry}
    id = fields.get("id") or fields.get("slug") or fields.get("name")
    methods = fields.get("supportedGenerationMethods")
    if not (isinstance(id, str) and id.strip() and id.isprintable()):
        return None
    if isinstance(methods, list) and "generateContent" not in methods:
        return None
    # A signed-in account's list has some models that cannot be used.
    if route.dialect == "chatgpt" and fields.get("visibility", "list") != "list":
        return None
    names = (typed_at(fields, key, "") for key in ("displayName", "display_name", "name"))
    levels, controls = _thinking(fields)
    found = DiscoveredModel(
        id.removeprefix("models/") if route.api == "google_generative_ai" else id,
        next(filter(None, names), ""),
        count_at(fields, *_WINDOW_FIELDS),
        count_at(fields, *_OUTPUT_FIELDS),
        typed_at(fields, "owned_by", ""),
        thinking_levels=levels,
        thinking_controls=controls,
    )
    found = replace(found, **{ability: _has_ability(fields, paths) for ability, paths in _ABILITIES.items()})
    return _copilot(found, fields) if route.dialect == "copilot" else found


def _has_ability(entry: Json, places: tuple[str, ...]) -> bool | None:
    for place in places:
        path, _, word = place.partition(":")
        if word and (listed := list_at(entry, path)):
            return word in listed
        if isinstance(stated := value_at(entry, path), bool):
            return stated
    return None


def _thinking(entry: Json) -> tuple[tuple[ThinkingLevel, ...], tuple[Control, ...]]:
    """Keeps only the levels that toh knows. ChatGPT's list offers `ultra`, which its API rejects."""

    def supports(capability: str) -> Any:
        return value_at(entry, f"capabilities.{capability}.supported")

    controls: tuple[Control, ...] = ()
    if supports("thinking.types.adaptive"):
        offered, controls = [level for level in THINKING_LEVELS if supports(f"effort.{level}")], ("effort",)
    elif supports("thinking.types.enabled"):
        offered, controls = [*BUDGET_LEVELS], ("budget",)
    else:
        listed = (level for path in _EFFORT_LISTS for level in list_at(entry, path))
        offered = [value_at(level, "effort") or level for level in listed]
    is_optional = supports("thinking.types.disabled") or supports("thinking.types.enabled")
    has_off = is_optional or "none" in offered
    levels = tuple(level for level in THINKING_LEVELS if level in offered or (level == "off" and has_off))
    return levels, controls


def _copilot(found: DiscoveredModel, entry: Json) -> DiscoveredModel | None:
    if value_at(entry, "policy.state") == "disabled" or entry.get("model_picker_enabled") is False:
        return None
    limits, endpoints = value_at(entry, "capabilities.limits"), list_at(entry, "supported_endpoints")
    return replace(
        found,
        # The limit on the prompt is the one that a conversation runs into, and can be far below the window.
        context_window=count_at(limits, "max_prompt_tokens", "max_context_window_tokens"),
        max_output_tokens=count_at(limits, "max_output_tokens"),
        api=next((api for path, api in _COPILOT_ENDPOINTS.items() if path in endpoints), None),
    )


async def served_window(client: HttpClient, route: Route) -> int | None:
    """The context window that a local server really gives the model. Ollama silently drops the excess."""
    root, id = route.base_url.removesuffix("/v1"), route.model.id
    match route.window_from:
        case "ollama":
            return await _ollama_window(client, route, root)
        case "llama.cpp":
            query = {"model": id}
            props = await fetch_json(client, route, "GET", f"{root}/props", _LOCAL_TIMEOUT, params=query)
            return count_at(props, "default_generation_settings.n_ctx", "n_ctx")
        case "lmstudio":
            listing = await fetch_json(client, route, "GET", f"{root}/api/v0/models", _LOCAL_TIMEOUT)
            return count_at(_entry(listing, "data", id), "loaded_context_length")
        case _:
            discovered = await discover_models(client, route)
            return next((found.context_window for found in discovered if found.id == id), None)


async def _ollama_window(client: HttpClient, route: Route, root: str) -> int | None:
    async def while_loaded() -> int | None:
        running = await fetch_json(client, route, "GET", f"{root}/api/ps", _LOCAL_TIMEOUT)
        return count_at(_entry(running, "models", route.model.id), "context_length")

    if window := await while_loaded():
        return window
    model = {"model": route.model.id}
    shown = await fetch_json(client, route, "POST", f"{root}/api/show", _LOCAL_TIMEOUT, json=model)
    if fixed := re.search(r"\bnum_ctx\s+([1-9]\d*)", str(value_at(shown, "parameters"))):
        return int(fixed[1])
    # The server picks the window as it loads the model, which a request without a prompt makes it do.
    await fetch_json(client, route, "POST", f"{root}/api/generate", route.idle_timeout, json=model)
    return await while_loaded()


def _entry(listing: Any, field: str, id: str) -> Json | None:
    for entry in list_at(listing, field):
        if isinstance(entry, dict) and (entry.get("id") or entry.get("name")) in (id, f"{id}:latest"):
            return entry
    return None
