"""A provider's models: the catalog's data, then what the endpoint lists, then the user's model settings."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from toh_cli.config.settings import ModelOverride
from toh_cli.core import paths
from toh_cli.core.errors import Hint, suggest
from toh_cli.core.options import THINKING_LEVELS, ThinkingLevel, WireApi, clamp_thinking
from toh_cli.core.storage import write_atomically
from toh_cli.providers.catalog import REFRESH
from toh_cli.providers.presets import VENDOR_ALIASES
from toh_cli.providers.provider import CUSTOM, Provider, closest
from toh_cli.providers.route import Control, Model, Price

# A matching VENDOR/MODEL that can switch reasoning off may do so by default, so toh asks for this level.
_LEVELS_TO_ASK_FOR: dict[str, ThinkingLevel] = {
    "claude": "high",
    r"gpt-[5-9]": "medium",
    r"gemini-2\.5-flash-lite": "medium",
    "mistral": "high",
    "^groq/qwen": "medium",
}
# The real levels, by VENDOR/MODEL, where the catalog contradicts the vendor.
_TRUE_LEVELS: dict[str, tuple[ThinkingLevel, ...]] = {"mistral/mistral-large-4": ("low", "medium", "high")}
_STATED = ("max_output_tokens", "tools", "images", "documents", "structured_output", "reasoning")

# After any `org/` or Bedrock's `us.anthropic.`: a series' name, then the first number that is not a size.
_SERIES_AND_VERSION = r"(?:.*/)?(?:[a-z-]+\.)*([a-z]+)[a-z-]*(\d+(?:[.p-]\d\d?(?![\db]))?)(?![\db])"
_RELEASE_STAGES = {"latest", "preview", "beta", "exp"}


class DiscoveredModel(Struct, frozen=True, omit_defaults=True):
    """What an endpoint says about a model. An ability that it does not mention is None."""

    id: str
    name: str = ""
    context_window: int | None = None
    max_output_tokens: int | None = None
    owner: str = ""
    tools: bool | None = None
    images: bool | None = None
    documents: bool | None = None
    structured_output: bool | None = None
    reasoning: bool | None = None
    thinking_levels: tuple[ThinkingLevel, ...] = ()
    thinking_controls: tuple[Control, ...] = ()  # Without any, the levels are efforts.
    api: WireApi | None = None


class _Cache(Struct):
    version: Literal[1]
    base_url: str
    models: list[DiscoveredModel]


def load_discovered_models(provider: Provider) -> dict[str, DiscoveredModel]:
    """Empty when the cache is missing, damaged, or from the provider's earlier URL."""
    try:
        cache = msgspec.json.decode(discovered_models_file(provider.id).read_bytes(), type=_Cache)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return {}
    return {found.id: found for found in cache.models} if cache.base_url == provider.unchecked_url else {}


def save_discovered_models(provider: Provider, discovered: list[DiscoveredModel]) -> None:
    cache = _Cache(1, provider.unchecked_url, discovered)
    write_atomically(discovered_models_file(provider.id), msgspec.json.encode(cache))


def forget_discovered_models(provider_id: str) -> None:
    discovered_models_file(provider_id).unlink(missing_ok=True)


def discovered_models_file(provider_id: str) -> Path:
    return paths.cache_dir() / "models" / f"{quote(provider_id, safe='')}.json"


def model_of(provider: Provider, id: str) -> Model:
    """Any id gives a model. An unlisted one is assumed to be like its nearest sibling, or else text-only."""
    return _merged(provider, id, load_discovered_models(provider).get(id))


def models_of(provider: Provider) -> list[Model]:
    discovered = load_discovered_models(provider)
    return [_merged(provider, id, discovered.get(id)) for id in _listed(provider, discovered)]


def default_model_of(provider: Provider) -> str | None:
    shown, discovered = [m for m in models_of(provider) if not m.hidden], load_discovered_models(provider)
    # The catalog can call all of a vendor's models deprecated while the endpoint still serves them.
    models = [m for m in shown if not m.deprecated] or [m for m in shown if m.id in discovered]
    ids = [model.id for model in models]
    usual = provider.preset.default_model
    if (provider.is_preset and usual in ids) or (provider.preset.plan_for and not ids):
        return usual
    served = [id for id in ids if id in discovered] or ids
    if configured := [id for id in provider.table.models if id in ids]:
        return configured[0]
    if usual in served:
        return usual
    coders = [model for model in models if model.id in served and model.tools and "embed" not in model.id]
    # A free tier is throttled, and may train on requests. Under a subscription, no model has a price.
    if any(model.price and model.price.output for model in coders):
        coders = [model for model in coders if not model.price or model.price.output]
    coders = [model for model in coders if not re.search(r"\b(free|contributor)\b", model.id, re.IGNORECASE)]
    return max(coders, key=lambda model: model.released).id if coders else None


def suggest_model(provider: Provider, id: str) -> str | None:
    """The listed model that an unlisted id is probably a typo of. A suffix like `:nitro` is no typo."""
    listed = _listed(provider, load_discovered_models(provider))
    return None if not listed or id in listed or id.rpartition(":")[0] in listed else closest(id, listed)


def typo_notes(provider: Provider, id: str) -> list[str]:
    """An id that differs from a listed one only in its numbers is taken for a new version."""
    if not (guess := suggest_model(provider, id)):
        return []
    sibling = model_of(provider, id).guessed_from
    letters, *others = (re.sub(r"[^a-z]", "", each.lower()) for each in (id, sibling, guess))
    is_new_version = sibling and letters in others
    return [] if is_new_version else [f"{provider.id} does not list {id}. Did you mean {guess}?"]


def unknown_model_hint(provider: Provider, model: Model) -> Hint | None:
    """What toh assumes of a model that neither the catalog, the endpoint nor the user describes."""
    if model.guessed_from and model.window_is_guess:
        guess = f"so toh guesses that it works like {model.guessed_from}"
        unpriced = "" if model.price else " Its price is unknown."
        return REFRESH.after(f"{model.id} is not in the model catalog, {guess}.{unpriced}")
    is_listed = model.source != "user" or model.id in provider.table.models
    if is_listed or not model.window_is_guess or provider.preset.server:
        return None
    guess = f"so toh guesses that it reads only text, and up to {model.context_window:,} tokens"
    if provider.catalog.models(provider.catalog_key):
        return REFRESH.after(f"{model.id} is not in the model catalog, {guess}.")
    ask = suggest("{} asks the endpoint.", f"toh refresh-catalog --provider {provider.id}", "F5")
    return ask.after(f"Nothing is known about {model.id}, {guess}.")


def _listed(provider: Provider, discovered: Mapping[str, DiscoveredModel]) -> list[str]:
    # A local server has only what its owner downloaded, whatever the catalog lists for it.
    # Likewise, a signed-in account has only the models that it lists.
    lists_its_own = provider.preset.server or (discovered and provider.auth == "oauth")
    published = {} if lists_its_own else provider.catalog.models(provider.catalog_key)
    return list({**published, **discovered, **provider.table.models})


def _merged(provider: Provider, id: str, found: DiscoveredModel | None) -> Model:
    model = provider.catalog.models(provider.catalog_key).get(id) or _unlisted(provider, id, found)
    if found:
        model = _with_discovered(model, found)
    if provider.preset.doubles_at_peak and model.price:
        model = replace(model, price=replace(model.price, doubles_at_peak=True))
    name = f"{provider.vendor}/{id}"
    if provider.preset.default_thinking != "omit":
        model = replace(model, default_thinking=provider.preset.default_thinking)
    elif "off" in model.thinking_levels and provider.vendor != CUSTOM:
        usual = next((level for key, level in _LEVELS_TO_ASK_FOR.items() if re.search(key, name)), None)
        model = replace(model, default_thinking=clamp_thinking(usual or "omit", model.thinking_levels))
    if name in _TRUE_LEVELS and not (found and found.thinking_levels):
        model = replace(model, thinking_levels=_TRUE_LEVELS[name])
    if override := provider.table.models.get(id):
        model = _with_override(model, override)
    if provider.table.thinking == "disabled":
        model = replace(model, thinking_levels=("off",), default_thinking="off")
    return model


def _with_discovered(model: Model, found: DiscoveredModel) -> Model:
    if window := found.context_window:
        max_input = model.max_input_tokens if window == model.context_window else None
        model = replace(model, context_window=window, window_is_guess=False, max_input_tokens=max_input)
    stated = {name: value for name in _STATED if (value := getattr(found, name)) is not None}
    model = replace(model, **stated)
    if found.reasoning is False and model.guessed_from:
        model = replace(model, thinking_levels=(), thinking_controls=())
    if levels := found.thinking_levels:
        controls = found.thinking_controls or ("effort",)
        if "toggle" in model.thinking_controls and not found.thinking_controls:  # Effort lists omit `off`.
            levels, controls = tuple(dict.fromkeys(("off", *levels))), ("toggle", "effort")
        model = replace(model, reasoning=True, thinking_levels=levels, thinking_controls=controls)
    return replace(model, api=found.api, base_url="") if found.api else model


def _unlisted(provider: Provider, id: str, found: DiscoveredModel | None) -> Model:
    preset, name = provider.preset, (found and found.name) or id
    if known := _under_another_id(provider, id):
        price = None if preset.server or preset.plan_for else known.price
        model = replace(known, id=id, api=None, base_url="", price=price)
    elif sibling := _sibling(provider, id):
        model = replace(sibling, id=id, name=name, guessed_from=sibling.id, window_is_guess=True)
        model = replace(model, price=None, deprecated=False, released="")
    else:
        model = Model(id=id, name=name)
        if levels := preset.thinking_levels:
            model = replace(
                model, reasoning=True, thinking_levels=levels, thinking_controls=("toggle", "effort")
            )
    return replace(model, source="discovered" if found else "user")


def _sibling(provider: Provider, id: str) -> Model | None:
    """A local server has no siblings, since its owner chooses each model's name and limits."""
    if provider.preset.server:
        return None
    if own := provider.catalog.models(provider.preset.plan_for or provider.catalog_key):
        return nearest_sibling(id, own.values())
    sibling = nearest_sibling(id, _models_of_maker(provider, id).values())
    return sibling and replace(sibling, api=None, base_url="")


def _models_of_maker(provider: Provider, id: str) -> Mapping[str, Model]:
    """The models of the vendor that the id's prefix names, else the provider's. Vendors can share names."""
    *prefixes, _ = id.lower().split("/")
    own = provider.preset.plan_for or provider.catalog_key
    return provider.catalog.models(VENDOR_ALIASES.get(prefixes[-1], prefixes[-1]) if prefixes else own)


def _under_another_id(provider: Provider, id: str) -> Model | None:
    models, name = _models_of_maker(provider, id), id.lower().rpartition("/")[2]
    matches = [model for listed, model in models.items() if listed.lower().rpartition("/")[2] == name]
    return matches[0] if len(matches) == 1 else None


def _with_override(model: Model, override: ModelOverride) -> Model:
    chosen = override.thinking_levels
    levels = model.thinking_levels if chosen is None else tuple(x for x in THINKING_LEVELS if x in chosen)
    return replace(
        model,
        context_window=override.context_window or model.context_window,
        window_is_guess=model.window_is_guess and not override.context_window,
        max_input_tokens=None if override.context_window else model.max_input_tokens,
        max_output_tokens=max(model.max_output_tokens or 0, override.max_tokens or 0) or None,
        images=model.images if override.images is None else override.images,
        documents=model.documents if override.documents is None else override.documents,
        reasoning=model.reasoning or any(level != "off" for level in levels),
        thinking_levels=levels,
        default_thinking=clamp_thinking(override.default_thinking or model.default_thinking, levels),
        price=Price(**asdict(override.price)) if override.price else model.price,
        hidden=override.hidden,
        subagents=override.subagents,
    )


class _Name(Struct):
    series: str  # "claude"
    version: tuple[int, ...]  # (5, 5)
    words: set[str]  # {"claude", "sonnet"}


def nearest_sibling(id: str, models: Iterable[Model]) -> Model | None:
    """The model most like `id` in name, then the newest, in the latest two generations not newer than it."""
    if not (wanted := _parse_name(id)):
        return None
    earlier = [
        (model, name)
        for model in models
        if model.tools and (name := _parse_name(model.id)) and name.series == wanted.series
        if name.version <= wanted.version
    ]
    generations = sorted({name.version[0] for _, name in earlier})[-2:]

    def likeness(name: _Name) -> tuple[object, ...]:
        shared, extra = name.words & wanted.words, name.words - wanted.words
        return name.version[0] in generations, len(shared), name.version, -len(extra)

    return max(earlier, key=lambda pair: likeness(pair[1]))[0] if earlier else None


def _parse_name(id: str) -> _Name | None:
    if not (found := re.match(_SERIES_AND_VERSION, id.lower())):
        return None
    words = set(re.findall(r"\d+b|[a-z]+", id.lower())) - _RELEASE_STAGES
    version = found[2].replace(".20", ".2")  # Grok 4.20 came before 4.3.
    return _Name(found[1], tuple(map(int, re.findall(r"\d+", version))), words)
