"""The providers and models on offer, the default model, and each one's settings. It needs no network."""

import asyncio
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from toh_cli.config.editing import changed_table, editing_settings, merge
from toh_cli.config.settings import ProviderApi, Settings, load_settings
from toh_cli.core.errors import Command, Hint, TohError, login_command
from toh_cli.core.messages import Json
from toh_cli.core.options import THINKING_LEVELS, AuthKind, ThinkingLevel
from toh_cli.providers.auth import (
    configured_providers,
    key_source,
    needs_key,
    stored_entry,
    usable_providers,
)
from toh_cli.providers.model_registry import default_model_of, model_of, models_of, typo_notes
from toh_cli.providers.provider import Provider, all_providers, enabled_provider, find_provider
from toh_cli.providers.resolve import choose_model, choose_model_hint, route_of, split_model
from toh_cli.providers.route import Model

Note = Hint | str  # Something to tell the user after a change. One that names a command is a `Hint`.

_CAPABILITIES = ("text", "tools", "vision", "documents", "reasoning", "json")


class ProviderInfo(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    vendor: str
    base_url: str | None  # None when it is missing or invalid.
    api: ProviderApi
    auth: AuthKind
    enabled: bool
    has_secret: bool
    has_oauth: bool  # The secret is a sign-in's grant, not a key.
    account: str | None  # The account's name, if the secret came from a sign-in.
    key_source: str | None  # "$VARIABLE", "keyring" or "file"
    key_variables: tuple[str, ...]
    needs_key: bool  # It cannot work until it gets one.
    configured: bool  # It has a table in the settings.
    headers: dict[str, str]
    models: list[str]  # Those that have model settings.


def list_providers(settings: Settings, *, every_preset: bool = False) -> list[ProviderInfo]:
    providers = all_providers(settings) if every_preset else configured_providers(settings)
    return [_info(settings, provider) for provider in providers]


def describe_provider(settings: Settings, id: str) -> ProviderInfo:
    return _info(settings, find_provider(settings, id))


def _info(settings: Settings, provider: Provider) -> ProviderInfo:
    try:
        base_url = provider.base_url
    except TohError:
        base_url = None
    source = key_source(provider)
    entry = stored_entry(provider.key) if source in ("keyring", "file") else None
    return ProviderInfo(
        id=provider.id,
        name=provider.name,
        vendor=provider.vendor,
        base_url=base_url,
        api=provider.api,
        auth=provider.auth,
        enabled=provider.table.enabled,
        has_secret=source is not None,
        has_oauth=bool(entry and entry.grant),
        account=(entry and entry.label) or None,
        key_source=source,
        key_variables=provider.key.variables if provider.takes_key else (),
        needs_key=needs_key(provider),
        configured=provider.id in settings.providers,
        headers=provider.table.headers,
        models=list(provider.table.models),
    )


class ListedModel(Struct, frozen=True, gc=False):
    provider: str
    model: Model
    is_default: bool = False

    @property
    def reference(self) -> str:
        return f"{self.provider}/{self.model.id}"

    @property
    def capabilities(self) -> list[str]:
        model = self.model
        has = (True, model.tools, model.images, model.documents, model.reasoning, model.structured_output)
        return [name for name, held in zip(_CAPABILITIES, has, strict=True) if held]


def list_models(
    settings: Settings, *, provider: str | None = None, search: str = "", everything: bool = False
) -> list[ListedModel]:
    """The models of the usable providers, or of `provider`.

    `everything` adds providers without a key, a second preset of one account, and hidden and deprecated
    models. Each word of `search` must be in a model's provider, id or name.
    """
    default, words, found = _default_of(settings), search.casefold().split(), []
    if provider:
        providers = [find_provider(settings, provider)]
    elif everything:
        providers = [each for each in all_providers(settings) if each.table.enabled]
    else:
        providers = _one_of_each_account(usable_providers(settings), default[0] if default else "")
    for each in providers:
        models = models_of(each)
        if default and default[0] == each.id and all(model.id != default[1] for model in models):
            models.append(model_of(each, default[1]))
        for model in models:
            text = f"{each.id}/{model.id} {model.name}".casefold() if words else ""
            is_default = (each.id, model.id) == default
            is_retired = model.deprecated and not is_default and model.id not in each.table.models
            if (everything or not (model.hidden or is_retired)) and all(word in text for word in words):
                found.append(_listed(each, model, is_default))
    return found


def _one_of_each_account(providers: list[Provider], default: str) -> list[Provider]:
    """Of presets that share an account, keep the default model's, else the main one."""
    preferred = sorted(providers, key=lambda each: (each.id == default, not each.preset.same_account_as))
    kept = {each.key.stored_as: each for each in preferred}
    return [each for each in providers if kept[each.key.stored_as] is each or each.table.models]


def model_named(settings: Settings, name: str) -> ListedModel | None:
    """The one usable model with that id or, failing that, any provider's with that `PROVIDER/MODEL`."""
    usable = [each for each in list_models(settings) if name in (each.reference, each.model.id)]
    named = usable or [each for each in list_models(settings, everything=True) if each.reference == name]
    return named[0] if len(named) == 1 else None


def use_model(reference: str) -> list[Note]:
    """Make `PROVIDER/MODEL` the default. Returns what the user should be told."""
    provider_id, model = split_model(reference)
    with editing_settings() as document:
        provider = enabled_provider(load_settings(), provider_id)
        merge(document, {"model": f"{provider_id}/{model}"})
    notes = [login_hint(provider, f"{provider_id} has no key yet.")] if needs_key(provider) else []
    return [*notes, *typo_notes(provider, model)]


def login_hint(provider: Provider, advice: str = "", suggestion: str = "Run {}.") -> Hint:
    return Hint(advice, suggestion, login_command(provider.id, account=provider.auth == "oauth"))


async def adopt_default(provider: Provider, model: str | None = None) -> list[Note]:
    """Make one of the provider's models the default if there is none yet. Returns what to tell the user."""
    if not provider.table.enabled or load_settings().model:
        return []
    if model := model or default_model_of(provider):
        return await asyncio.to_thread(_save_first_default, f"{provider.id}/{model}")
    return [choose_model_hint(provider.id).after(f"{provider.id} has no default model.")]


def _save_first_default(reference: str) -> list[Note]:
    with editing_settings() as document:
        if "model" in document:  # Another toh was quicker.
            return []
        merge(document, {"model": reference})
    return [f"The default model is now {reference}."]


def set_model_override(reference: str, fields: Json, *, reset: bool = False) -> tuple[ListedModel, list[str]]:
    """Change the keys of a model's table; None removes one. `reset` first removes them all."""
    provider_id, id = split_model(reference)
    with editing_settings() as document:
        provider = find_provider(load_settings(), provider_id)
        published = published_model(provider, id)
        # A value that agrees with the catalog is not stored, so that later corrections still apply.
        agreed = [key for key in ("images", "documents") if fields.get(key) == getattr(published, key)]
        if fields.get("thinking_levels") == list(published.thinking_levels):
            agreed.append("thinking_levels")
        changes = {"models": {id: fields | dict.fromkeys(agreed)}}
        after = _without_override(provider, id) if reset else provider
        if reset and id in provider.table.models:
            merge(document, {"providers": {provider_id: {"models": {id: None}}}})
        if fields or not reset:
            after = replace(provider, table=changed_table(after.table, changes))
            _check_override(after, id, fields)
            merge(document, {"providers": {provider_id: changes}})
    return _listed(after, model_of(after, id)), typo_notes(provider, id)


def published_model(provider: Provider, id: str) -> Model:
    """The model as it is without the user's settings for it."""
    return model_of(_without_override(provider, id), id)


def parse_count(text: str) -> int:
    digits = text.strip().replace(",", "").replace("_", "")
    if not digits.isdecimal() or len(digits) > 10 or not int(digits):
        hint = "Give a whole number, such as 131072."
        raise TohError("USAGE", f"{text!r} is not a number of tokens.", hint)
    return int(digits)


def parse_levels(text: str) -> list[ThinkingLevel]:
    levels = text.lower().replace(",", " ").split()
    for level in levels:
        if level not in THINKING_LEVELS:
            hint = f"Choose from {', '.join(THINKING_LEVELS)}."
            raise TohError("USAGE", f"There is no thinking level {level!r}.", hint)
    return [level for level in THINKING_LEVELS if level in levels]


def parse_price(text: str) -> dict[str, float | None]:
    try:
        dollars = [float(part.strip().removeprefix("$")) for part in text.split(",")]
    except ValueError:
        dollars = []
    if len(dollars) not in (2, 3) or not all(0 <= amount < 1e6 for amount in dollars):
        hint = "Give dollars for a million tokens as IN,OUT or IN,OUT,CACHED, such as 0.3,1.2."
        raise TohError("USAGE", f"{text!r} is not a price.", hint)
    return dict(zip(("input", "output", "cache_read"), [*dollars, None], strict=False))


def _without_override(provider: Provider, id: str) -> Provider:
    return replace(provider, table=changed_table(provider.table, {"models": {id: None}}))


def _check_override(provider: Provider, id: str, fields: Json) -> None:
    levels, wanted = model_of(provider, id).thinking_levels, fields.get("default_thinking")
    if wanted not in (None, "omit", *levels):
        hint = Hint(
            f"Choose from {', '.join(('omit', *levels))}.", "Or add it with {}.", Command("--thinking-levels")
        )
        raise TohError("UNSUPPORTED_REASONING_EFFORT", f"{id} has no thinking level {wanted}.", hint)
    if fields.get("web_search") and route_of(provider, id, web_search=True).web_search == "off":
        hint = Hint(
            "Hosted search needs the wire API responses or anthropic_messages.",
            "{} sets it.",
            Command("--api"),
        )
        raise TohError("USAGE", f"{provider.id}/{id} cannot search the web.", hint)


def _listed(provider: Provider, model: Model, is_default: bool = False) -> ListedModel:
    if (override := provider.table.models.get(model.id)) and override.max_tokens:
        model = replace(model, max_output_tokens=override.max_tokens)
    return ListedModel(provider.id, model, is_default)


def _default_of(settings: Settings) -> tuple[str, str] | None:
    with suppress(TohError):
        choice = choose_model(settings, None, None)
        return choice.provider, choice.model
    return None
