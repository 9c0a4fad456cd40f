"""From what the user chose to the route of one request."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

from msgspec import Struct

from toh_cli.config.settings import ModelOverride, Settings
from toh_cli.core import paths
from toh_cli.core.errors import LIST_MODELS, Hint, TohError, login_command, suggest
from toh_cli.core.options import ToolSet, WireApi
from toh_cli.providers.auth import configured_providers, has_stored_key
from toh_cli.providers.catalog import URL_VARIABLES, cache_file, utc_date
from toh_cli.providers.model_registry import default_model_of, discovered_models_file, model_of, typo_notes
from toh_cli.providers.presets import FIRST_RUN, PRESETS
from toh_cli.providers.provider import Provider, enabled_provider, find_provider
from toh_cli.providers.route import Route, WebSearch

if TYPE_CHECKING:
    from toh_cli.net.client import HttpClient

_HOW_TO_START = Hint(
    "",
    "Run {} (or anthropic, openai, google, openrouter), or set its key's variable.\n"
    "For another endpoint or a local server, add a provider with `toh providers add`.",
    login_command("deepseek"),
)
_HOSTS_SEARCH = ("responses", "anthropic_messages")
_ROUTE_VARIABLES = (
    *("TOH_WEB_SEARCH", "AWS_DEFAULT_REGION", *URL_VARIABLES),
    *{preset.url_variable for preset in PRESETS.values() if preset.url_variable},
)

_routes: dict[object, tuple[object, Route]] = {}  # By choice: the inputs, and the route built from them.


class ModelChoice(Struct, frozen=True):
    provider: str
    model: str
    notice: str = ""


def choose_model(settings: Settings, provider: str | None, model: str | None) -> ModelChoice:
    """With `provider`, `model` is a literal id. Without, it is `P/M`, or an id of the default provider."""
    if provider is None and model and "/" in model:
        provider, model = split_model(model)
    default = split_model(settings.model) if settings.model and not (provider and model) else None
    variable = None
    if provider is None:
        provider, variable = (default[0], None) if default else _first_run(settings)
    chosen = enabled_provider(settings, provider)
    if model is None:
        model = default[1] if default and default[0] == provider else default_model_of(chosen)
    if model is None:
        hint = suggest(
            "Name one, or list them with {}.", f"toh refresh-catalog --provider {provider}", "/model"
        )
        raise TohError("NO_MODEL", f"{provider} has no default model.", hint)
    if not model.strip():
        raise TohError("USAGE", "The model id is empty.", LIST_MODELS)
    notices = [f"Using {provider}/{model}, because {variable} is set."] if variable else []
    return ModelChoice(provider, model, " ".join(notices + typo_notes(chosen, model)))


def choose_model_hint(provider: str) -> Hint:
    return suggest("Choose one with {}.", f"toh models use {provider}/MODEL", "/model")


def split_model(reference: str) -> tuple[str, str]:
    provider, _, model = reference.strip().partition("/")
    if not (provider and model):
        hint = LIST_MODELS.after("Write it like deepseek/deepseek-flash.")
        raise TohError("USAGE", f"The model {reference!r} is not in the form PROVIDER/MODEL.", hint)
    return provider, model


def _first_run(settings: Settings) -> tuple[str, str]:
    for variable, id in FIRST_RUN.items():
        if os.environ.get(variable, "").strip() and find_provider(settings, id).table.enabled:
            return id, variable
    for provider in configured_providers(settings):
        if provider.table.enabled and has_stored_key(provider):
            message = f"{provider.id} has a key, but there is no default model yet."
            raise TohError("NO_MODEL", message, choose_model_hint(provider.id))
    raise TohError("NO_MODEL", "No model is set up yet.", _HOW_TO_START)


def resolve_route(
    settings: Settings,
    provider: str,
    model: str,
    *,
    web_search: bool | None = None,
    tool_set: ToolSet | None = None,
) -> Route:
    """Called for every request, so the route is rebuilt only if one of its inputs has changed."""
    choice, folders = (provider, model, web_search, tool_set), paths.folder_variables()
    files = _model_data_files(provider, folders)
    inputs = (
        settings.providers.get(provider),
        folders,
        list(map(os.environ.get, _ROUTE_VARIABLES)),
        [os.access(file, os.F_OK) and paths.stamp_of(os.stat(file)) for file in files],
        utc_date(),  # Prices go stale with time.
    )
    if choice not in _routes or _routes[choice][0] != inputs:
        _routes[choice] = inputs, route_of(enabled_provider(settings, provider), model, web_search, tool_set)
    return _routes[choice][1]


@lru_cache(maxsize=8)
def _model_data_files(provider: str, _folder_variables: object) -> tuple[str, str]:
    """The refreshed catalog, and the endpoint's own list."""
    return str(cache_file()), str(discovered_models_file(provider))


def route_of(
    provider: Provider, model_id: str, web_search: bool | None = None, tool_set: ToolSet | None = None
) -> Route:
    model = model_of(provider, model_id)
    override = provider.table.models.get(model_id, ModelOverride())
    api = override.api or provider.wire_for(model)
    tool_set = tool_set or override.tool_set or "standard"
    if tool_set == "minimal" and not override.web_search:
        web_search = bool(web_search)  # Off unless it is asked for.
    return Route(
        provider=provider.id,
        vendor=provider.catalog_key,
        model=model,
        api=api,
        base_url=provider.base_url_for(model, api),
        auth=provider.auth_for(api),
        dialect=provider.preset.dialect,
        headers=provider.table.headers,
        idle_timeout=provider.table.idle_timeout,
        retry=provider.table.retry,
        max_tokens=override.max_tokens or provider.preset.max_tokens,
        shows_reasoning=override.default_thinking != "omit",
        web_search=_web_search(provider, model_id, override, api, web_search),
        search_fee=provider.preset.search_fee,
        price_is_stale=bool(model.price and not override.price and provider.catalog.is_stale),
        developer_role=override.developer_role,
        tool_set=tool_set,
        files_api=provider.preset.files_api,
        image_limits=tuple(filter(None, (provider.table.image_limits, override.image_limits))),
        key=provider.key,
        identity=provider.identity,
        window_from=None if override.context_window else provider.preset.server,
    )


async def with_served_window(client: HttpClient, route: Route) -> Route:
    """The route with its local server's real context window, which can be far below the model's."""
    if route.window_from is None:
        return route
    from toh_cli.providers.discovery import served_window

    with suppress(TohError):  # The turn's own request reports a dead server.
        if window := await served_window(client, route):
            return route.with_window(window)
    return route


def _web_search(
    provider: Provider, model_id: str, override: ModelOverride, api: WireApi, asked: bool | None
) -> WebSearch:
    _, usual = provider.preset.routes.get(model_id, (api, "off"))
    if asked is None and os.environ.get("TOH_WEB_SEARCH", "").strip().lower() in ("0", "false", "no", "off"):
        asked = False
    if asked is None:
        asked = usual != "off" if override.web_search is None else bool(override.web_search)
    kind: WebSearch = "hosted" if usual == "off" else usual
    if isinstance(override.web_search, str):
        kind = override.web_search
    possible = api in _HOSTS_SEARCH if kind == "hosted" else provider.preset.web_tools
    return kind if asked and possible else "off"
