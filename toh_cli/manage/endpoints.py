"""Finding out what is at a URL: its real base, its models, which server it is, and whether it replies."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from toh_cli.config.settings import ProviderSettings, Settings
from toh_cli.core.errors import Command, Failure, Hint, TohError
from toh_cli.core.events import Emit, Event, ReasoningDelta, TextDelta
from toh_cli.core.messages import AssistantMessage, Json, Text, ToolSpec, UserMessage
from toh_cli.core.options import WireApi, clamp_thinking
from toh_cli.core.secrets import Secret
from toh_cli.core.text import one_line, plural
from toh_cli.net.client import HttpClient
from toh_cli.providers.auth import find_key, key_source, request_headers
from toh_cli.providers.catalog import current_catalog
from toh_cli.providers.discovery import MAX_PAGES, discover_models, fetch_json, list_at, no_list, typed_at
from toh_cli.providers.model_registry import DiscoveredModel, default_model_of, save_discovered_models
from toh_cli.providers.provider import CUSTOM, Provider, checked_url, enabled_provider, make_provider
from toh_cli.providers.resolve import choose_model, route_of
from toh_cli.providers.route import Route
from toh_cli.transports.aws_signing import signature_headers
from toh_cli.transports.request import Request
from toh_cli.transports.send import send

# Ollama; LM Studio; llama.cpp (two, by version), TGI and LocalAI; vLLM; LiteLLM.
LOCAL_URLS = tuple(f"http://localhost:{port}/v1" for port in (11434, 1234, 8080, 9931, 8000, 4000))
_LOCAL_TIMEOUT = 2.0
_TINY_REPLY_TOKENS = 32
_TINY_REPLY_TOKENS_WITH_THINKING = 4096

_PASTED_PATHS: dict[str, WireApi | None] = {
    "/chat/completions": "chat_completions",
    "/responses": "responses",
    "/messages": "anthropic_messages",
    "/models": None,
}
# What each server puts in a model's `owned_by`.
_SERVER_OF_OWNER = {
    "llamacpp": "llama.cpp",
    "vllm": "vllm",
    "library": "ollama",
    "organization_owner": "lmstudio",
}

StepName = Literal["endpoint", "auth", "models", "reply", "tools"]
Tier = Literal["full", "standard", "limited", "unknown"]

_CLOCK = ToolSpec(
    "get_time",
    "Tells the time in a city.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)


class LocalEndpoint(Struct, frozen=True):
    vendor: str
    base_url: str
    models: list[str]

    @property
    def fields(self) -> Json:
        """The keys of a `[providers.NAME]` table for this server."""
        return {"vendor": self.vendor, "base_url": self.base_url, "auth": "none"}


def base_of(url: str, owner: str) -> tuple[str, WireApi | None]:
    """The base of a URL as typed, and the wire API if the URL ends in the path of an API's endpoint."""
    address, mark, query = checked_url(url, owner).partition("?")
    for path, api in _PASTED_PATHS.items():
        if address.endswith(path) and not address.endswith(f"/{path}"):
            return address.removesuffix(path) + mark + query, api
    return address + mark + query, None


def trial_route(provider: Provider, key: Secret | None, model: str = "") -> Route:
    """The provider's route with a key that is not stored yet."""
    route = route_of(provider, model, web_search=False)
    return replace(route, key=replace(route.key, given=key))


async def served_models(
    client: HttpClient, provider: Provider, key: Secret | None = None
) -> list[DiscoveredModel]:
    route = trial_route(provider, key)
    return await (_bedrock_models if route.api == "bedrock_converse" else discover_models)(client, route)


async def _bedrock_models(client: HttpClient, route: Route) -> list[DiscoveredModel]:
    """The models that can be called on demand, and the inference profiles that newer models need."""
    base = route.base_url
    if base.endswith(".amazonaws.com"):
        base = base.replace("//bedrock-runtime.", "//bedrock.")
    signs = route.auth == "aws_sdk_default" and await find_key(route.key, route.provider) is None

    async def entries_at(path: str, kind: str) -> AsyncIterator[tuple[DiscoveredModel, Any]]:
        url = f"{base}/{path}"
        for _ in range(MAX_PAGES):
            headers = await signature_headers(client.redactor, "GET", url) if signs else None
            if not isinstance(page := await fetch_json(client, route, "GET", url, headers=headers), dict):
                raise no_list(url)
            for entry in list_at(page, f"{kind}Summaries"):
                if id := typed_at(entry, f"{kind}Id", ""):
                    yield DiscoveredModel(id, typed_at(entry, f"{kind}Name", "")), entry
            if not (token := typed_at(page, "nextToken", "")):
                return
            url = f"{base}/{path}?nextToken={quote(token, safe='')}"

    models = [
        model
        async for model, entry in entries_at("foundation-models", "model")
        if entry.get("responseStreamingSupported")
        and "ON_DEMAND" in list_at(entry, "inferenceTypesSupported")
    ]
    return models + [profile async for profile, _ in entries_at("inference-profiles", "inferenceProfile")]


async def remember_models(provider: Provider, discovered: list[DiscoveredModel]) -> None:
    """Cache the list, ignoring a full or read-only cache, which must not fail the caller's work."""
    with suppress(TohError):
        await asyncio.to_thread(save_discovered_models, provider, discovered)


def lacks_model_list(error: TohError) -> bool:
    """Whether the endpoint answered, but has no list at that path."""
    return error.kind.code in ("PROVIDER_ERROR", "MODEL_NOT_CONFIGURED") and not error.kind.retried


def server_behind(discovered: list[DiscoveredModel]) -> str | None:
    return next(filter(None, (_SERVER_OF_OWNER.get(model.owner) for model in discovered)), None)


async def tiny_reply(
    client: HttpClient,
    route: Route,
    prompt: str = "Reply with the word OK.",
    tools: tuple[ToolSpec, ...] = (),
    emit: Emit = lambda _: None,
) -> AssistantMessage:
    """The cheapest request that the model allows."""
    thinking = clamp_thinking("off", route.model.thinking_levels)
    thinks = route.model.reasoning and thinking != "off"
    limit = _TINY_REPLY_TOKENS_WITH_THINKING if thinks else _TINY_REPLY_TOKENS
    if tools:  # A model that is not known to think may still do so before a call.
        limit = min(_TINY_REPLY_TOKENS_WITH_THINKING, route.model.context_window // 4)
        limit = min(limit, route.model.max_output_tokens or limit)
    messages = [UserMessage((Text(prompt),))]
    request = Request(messages=messages, tools=tools, thinking=thinking, max_tokens=limit, purpose="other")
    return await send(client, route, request, emit)


async def find_local_servers(client: HttpClient, urls: Iterable[str] = LOCAL_URLS) -> list[LocalEndpoint]:
    """The servers that list their models, without a key, at the usual ports of this machine."""

    async def look(url: str) -> LocalEndpoint | None:
        table = ProviderSettings(vendor=CUSTOM, base_url=url, auth="none", idle_timeout=_LOCAL_TIMEOUT)
        try:
            discovered = await served_models(client, make_provider("local", table, current_catalog()))
        except TohError:
            return None
        return LocalEndpoint(server_behind(discovered) or CUSTOM, url, [model.id for model in discovered])

    return [found for found in await asyncio.gather(*map(look, urls)) if found]


async def verify_key(client: HttpClient, provider: Provider, key: Secret) -> list[str]:
    """Raises if the key is refused or the provider is unreachable. Returns any doubt that remains."""
    try:
        if not await _list_proves_key(client, provider, key):
            model = default_model_of(provider)
            if model is None:
                return [f"The key is unchecked, because {provider.id} lists no model to try it on."]
            await tiny_reply(client, trial_route(provider, key, model))
    except TohError as error:
        if error.reason == "AUTH":
            error.hint = "Nothing was stored. Check the key and try again."
        elif error.kind.retried or error.reason == "CONFIG":
            suggestion = "Try again, or store the key unchecked with {}."
            error.hint = Hint("Nothing was stored.", suggestion, Command("--no-verify"))
        else:
            return [f"The key was not refused, but a request with it failed. {error.message}"]
        raise
    return []


async def _list_proves_key(client: HttpClient, provider: Provider, key: Secret) -> bool:
    try:
        discovered = await served_models(client, provider, key)
    except TohError as error:
        # A restricted key can be allowed to use models but not to list them.
        if lacks_model_list(error) or (error.status == 403 and default_model_of(provider)):
            return False
        raise
    await remember_models(provider, discovered)
    return not provider.preset.public_model_list


class SmokeStep(Struct):
    name: StepName
    status: Literal["ok", "failed", "skipped"] = "skipped"
    detail: str = ""
    seconds: float | None = None


class SmokeResult(Struct, kw_only=True, dict=True):
    ok: bool = False
    error: Failure | None = None
    provider: str
    model: str | None = None
    api: WireApi | None = None
    tier: Tier = "unknown"
    first_token_seconds: float | None = None
    steps: list[SmokeStep]
    advice = ""  # The part of the error's hint that names no command. Not a field, so not in the JSON.


async def smoke_test(
    client: HttpClient, settings: Settings, provider: str, model: str | None = None, *, tools: bool = False
) -> SmokeResult:
    """One attempt at each step. A failure is in the result; only an unknown or disabled provider raises."""
    test = _SmokeTest(client, enabled_provider(settings, provider), tools)
    try:
        await test.check_settings()
        await test.list_models()
        route = route_of(test.provider, choose_model(settings, provider, model).model, web_search=False)
        await test.ask_for_reply(route)
        if tools:
            await test.ask_for_call(route)
        test.result.ok, test.result.tier = True, _tier(test.provider, route, tools)
    except TohError as error:
        test.fail(error)
    return test.result


class _SmokeTest:
    def __init__(self, client: HttpClient, provider: Provider, tools: bool) -> None:
        names: list[StepName] = ["endpoint", "auth", "models", "reply", "tools"]
        self.client, self.provider = client, provider
        self.steps = {name: SmokeStep(name) for name in names if tools or name != "tools"}
        self.result = SmokeResult(provider=provider.id, steps=list(self.steps.values()))
        self._list_error: TohError | None = None
        self._begin("endpoint")

    async def check_settings(self) -> None:
        route = route_of(self.provider, "")
        self._begin("auth")
        await request_headers(self.client, route)

    async def list_models(self) -> None:
        """Many endpoints have no list, and some keys may not read it, so only the reply step can fail."""
        self._begin("models")
        try:
            reports = await served_models(self.client, self.provider)
        except TohError as error:
            if error.reason == "TRANSPORT":
                raise
            self._end("skipped", error.message)
            self._list_error = error
        else:
            self._end("ok", plural(len(reports), "model"))
            self._reached()
            await remember_models(self.provider, reports)
        self._begin("reply")

    async def ask_for_reply(self, route: Route) -> None:
        def note_first_token(event: Event) -> None:
            if isinstance(event, TextDelta | ReasoningDelta) and self.result.first_token_seconds is None:
                self.result.first_token_seconds = self._elapsed()

        self.result.model, self.result.api = route.model.id, route.api
        reply = await tiny_reply(self.client, route, emit=note_first_token)
        said = self.client.redactor.redact(reply.text or reply.reasoning)
        self._end("ok", f"{route.model.id}: {one_line(said, 50)}")
        self._reached()
        source = key_source(self.provider)
        self._pass("auth", f"key from {source}" if source else self.provider.auth)

    async def ask_for_call(self, route: Route) -> None:
        self._begin("tools")
        reply = await tiny_reply(self.client, route, "Use get_time to find the time in Oslo.", (_CLOCK,))
        if not any(call.parsed_arguments() is not None for call in reply.calls):
            hint = "Choose a model with tools. A local server can need them turned on, as vLLM does."
            message = f"{route.model.id} made no valid tool call."
            raise TohError("PROVIDER_UNSUPPORTED_CAPABILITY", message, hint)
        self._end("ok", f"called {one_line(reply.calls[0].name, 50)}")

    def fail(self, error: TohError) -> None:
        """Fail the step that the error is about, which can be earlier than the step that raised it."""
        if error.reason == "NO_MODEL" and self._list_error and not lacks_model_list(self._list_error):
            error = self._list_error
        if error.status:
            self._reached()
        if error.reason == "TRANSPORT":
            self._step = self.steps["endpoint"]
        elif error.reason == "AUTH":
            self._step = self.steps["auth"]
        self._end("failed", error.message)
        self.result.error, self.result.advice = error.failure, error.hint.advice

    def _reached(self) -> None:
        self._pass("endpoint", self.provider.base_url)

    def _pass(self, name: StepName, detail: str) -> None:
        """Pass an earlier step, which a later one has shown to work."""
        self.steps[name].status, self.steps[name].detail = "ok", detail

    def _begin(self, name: StepName) -> None:
        self._step, self._began = self.steps[name], time.monotonic()

    def _end(self, status: Literal["ok", "failed", "skipped"], detail: str) -> None:
        self._step.status, self._step.detail, self._step.seconds = status, detail, self._elapsed()

    def _elapsed(self) -> float:
        return round(time.monotonic() - self._began, 3)


def _tier(provider: Provider, route: Route, called_a_tool: bool) -> Tier:
    vendor_known = provider.vendor != CUSTOM and provider.preset.server is None
    if called_a_tool or vendor_known:
        return "full" if route.model.images and (called_a_tool or route.model.tools) else "standard"
    return "limited"
