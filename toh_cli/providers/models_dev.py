"""Reads the `api.json` of https://models.dev. Fields and values that toh does not know are ignored."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import date
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field
from msgspec.structs import astuple

from toh_cli.config.settings import variables_in
from toh_cli.core.options import THINKING_LEVELS, ThinkingLevel, WireApi
from toh_cli.providers.catalog import URL_VARIABLES, CatalogData, Vendor, utc_date
from toh_cli.providers.route import BUDGET_LEVELS, GUESSED_WINDOW, Control, Model, Price

# The catalog names a wire API by the npm package that speaks it.
WIRE_OF_PACKAGE: dict[str, WireApi] = {
    "@ai-sdk/openai-compatible": "chat_completions",
    "@openrouter/ai-sdk-provider": "chat_completions",
    "@ai-sdk/openai": "responses",
    "@ai-sdk/azure": "responses",
    "@ai-sdk/anthropic": "anthropic_messages",
    "@ai-sdk/google": "google_generative_ai",
    "@ai-sdk/amazon-bedrock": "bedrock_converse",
}
_WIRE_OF_SHAPE: dict[str, WireApi] = {"responses": "responses", "completions": "chat_completions"}
_CONTROLS: dict[str, Control] = {"toggle": "toggle", "effort": "effort", "budget_tokens": "budget"}
_SECRET_VARIABLE = r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL|_PAT$"
S = TypeVar("S", bound=Struct)


class _Tier(Struct):
    type: str = "context"
    size: int = 0


class _Cost(Struct):
    input: float | None = None
    output: float | None = None
    cache_read: float | None = None
    cache_write: float | None = None
    reasoning: float | None = None
    tier: _Tier | None = None
    tiers: list[_Cost] = []
    context_over_200k: _Cost | None = None


class _Option(Struct):
    type: str = ""
    values: list[Any] = []
    min: int | None = None
    max: int | None = None


class _TokenLimits(Struct):
    context: int | None = None
    input: int | None = None
    output: int | None = None


class _Modalities(Struct):
    input: list[str] = field(default_factory=lambda: ["text"])
    output: list[str] = field(default_factory=lambda: ["text"])


class _Override(Struct):
    npm: str = ""
    api: str = ""
    shape: str = ""


class _ModelEntry(Struct):
    name: str = ""
    family: str = ""
    reasoning: bool = False
    reasoning_options: list[Any] = []
    tool_call: bool = True
    structured_output: bool = False
    interleaved: Any = None
    release_date: str = ""
    status: str = ""
    modalities: _Modalities = field(default_factory=_Modalities)
    limit: _TokenLimits = field(default_factory=_TokenLimits)
    cost: _Cost | None = None
    provider: _Override = field(default_factory=_Override)


class _Dates(Struct):
    release_date: date | None = None
    last_updated: date | None = None


class _VendorEntry(Struct):
    models: dict[str, Any] = {}
    name: str = ""
    npm: str = ""
    api: str | None = None
    env: list[str] = []


def read_models_dev(data: bytes) -> CatalogData:
    """The vendors and their text models. Raises ValueError for anything that is not such a catalog."""
    providers = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    contents = CatalogData({}, {})
    for key, raw in providers.items():
        provider = _readable_part(raw, _VendorEntry) or _VendorEntry()
        models = [model for id, entry in provider.models.items() if (model := _model(id, entry))]
        if models and re.fullmatch(r"[\w.-]+", key, re.ASCII):
            contents.vendors[key] = _vendor(key, provider)
            contents.models[key] = sorted(models, key=lambda model: model.id)
            contents.date = max(contents.date, _last_change(provider))
    if not contents.vendors:
        raise ValueError("it lists no provider with models")
    return contents


def _last_change(provider: _VendorEntry) -> str:
    """A date in the future is a mistake, and must not make the whole catalog look new."""
    dates = (_readable_part(entry, _Dates) or _Dates() for entry in provider.models.values())
    days = {day.isoformat() for each in dates for day in astuple(each) if day}
    return max((day for day in days if day <= utc_date()), default="")


def _readable_part(value: Any, shape: type[S], essential: str = "") -> S | None:
    """Without the fields whose values are of an unexpected kind. None if the essential one is among them."""

    def converted(fields: Any) -> S | None:
        try:
            return msgspec.convert(fields, shape, strict=False)
        except msgspec.ValidationError:
            return None

    if (whole := converted(value)) or not isinstance(value, dict):
        return whole
    return converted(
        {name: part for name, part in value.items() if name == essential or converted({name: part})}
    )


def _vendor(key: str, provider: _VendorEntry) -> Vendor:
    keys = tuple(name for name in provider.env if re.search(_SECRET_VARIABLE, name))
    return Vendor(provider.name or key, _url(provider.api or ""), WIRE_OF_PACKAGE.get(provider.npm), keys)


def _url(template: str) -> str:
    """Empty unless it is an HTTP URL that can put no secret into itself."""
    is_http = template.startswith(("http://", "https://", "${"))
    return template.rstrip("/") if is_http and URL_VARIABLES.issuperset(variables_in(template)) else ""


def _model(id: str, raw: Any) -> Model | None:
    entry = _readable_part(raw, _ModelEntry, essential="limit")
    if entry is None or not (id.strip() and id.isprintable()):
        return None
    if "text" not in entry.modalities.input or "text" not in entry.modalities.output:
        return None
    listed = filter(None, (_readable_part(each, _Option) for each in entry.reasoning_options))
    options = {_CONTROLS[option.type]: option for option in listed if option.type in _CONTROLS}
    window, prompt, output = (limit if limit and limit > 0 else None for limit in astuple(entry.limit))
    budget = options.get("budget")
    interleaved = entry.interleaved if isinstance(entry.interleaved, dict) else {}
    return Model(
        id=id,
        name=entry.name or id,
        source="bundled",
        context_window=window or GUESSED_WINDOW,
        window_is_guess=window is None,
        max_input_tokens=prompt if prompt and window and prompt < window else None,
        max_output_tokens=output,
        tools=entry.tool_call,
        images="image" in entry.modalities.input,
        documents="pdf" in entry.modalities.input,
        structured_output=entry.structured_output,
        reasoning=entry.reasoning,
        thinking_levels=_levels(options, entry.family),
        thinking_controls=tuple(options),
        thinking_budget=(budget.min, budget.max) if budget else (None, None),
        family=entry.family,
        reasoning_field=str(interleaved.get("field", "")),
        price=_price(entry.cost),
        deprecated=entry.status == "deprecated",
        released=entry.release_date,
        api=_WIRE_OF_SHAPE.get(entry.provider.shape) or WIRE_OF_PACKAGE.get(entry.provider.npm),
        base_url=_url(entry.provider.api),
    )


def _levels(options: Mapping[Control, _Option], family: str) -> tuple[ThinkingLevel, ...]:
    if "effort" in options:
        offered = [*options["effort"].values]
    elif "budget" in options:
        offered = [*BUDGET_LEVELS]
    else:
        offered = ["high"] if options else []  # It stands for a toggle's "on".
    # Claude thinks on a budget only when asked to, though the catalog lists no toggle for that.
    if "none" in offered or "toggle" in options or ("budget" in options and "claude" in family):
        offered.append("off")
    return tuple(level for level in THINKING_LEVELS if level in offered)


def _price(cost: _Cost | None) -> Price | None:
    if cost is None or cost.input is None or cost.output is None or min(cost.input, cost.output) < 0:
        return None
    above = {each.tier.size: each for each in cost.tiers if each.tier and each.tier.type == "context"}
    if not above and cost.context_over_200k:
        above = {200_000: cost.context_over_200k}
    tiers = tuple((size, price) for size in sorted(above) if (price := _price(above[size])))
    reasoning = None if cost.reasoning == cost.output else cost.reasoning
    return Price(cost.input, cost.output, cost.cache_read, cost.cache_write, reasoning, tiers)
