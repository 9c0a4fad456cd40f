"""Reads the `api.json` of https://models.dev. Fields and values that toh does not know are ignored."""

import re
from codecs import BOM_UTF8
from collections.abc import Mapping
from datetime import date
from typing import Any

import msgspec

from toh_cli.config.settings import variables_in
from toh_cli.core.messages import Json
from toh_cli.core.options import THINKING_LEVELS, ThinkingLevel, WireApi
from toh_cli.providers.catalog import URL_VARIABLES, CatalogData, Vendor, utc_date
from toh_cli.providers.discovery import count_at, list_at, typed_at, value_at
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
_DATES = ("release_date", "last_updated")
_SECRET_VARIABLE = r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL|_PAT$"


def read_models_dev(data: bytes) -> CatalogData:
    """The vendors and their text models. Raises ValueError for anything that is not such a catalog."""
    contents, today = CatalogData({}, {}), utc_date()
    for key, provider in msgspec.json.decode(data.removeprefix(BOM_UTF8), type=Json).items():
        entries = typed_at(provider, "models", Json())
        models = [model for id in sorted(entries) if (model := _model(id, entries[id]))]
        if models and re.fullmatch(r"[\w.-]+", key, re.ASCII):
            contents.vendors[key], contents.models[key] = _vendor(key, provider), models
            days = {typed_at(entry, name, "") for entry in entries.values() for name in _DATES}
            # A date in the future is a mistake, and must not make the whole catalog look new.
            contents.date = max([contents.date, *(day for day in days if _is_date(day) and day <= today)])
    if not contents.vendors:
        raise ValueError("it lists no provider with models")
    return contents


def _is_date(text: str) -> bool:
    try:
        return date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False


def _vendor(key: str, provider: Json) -> Vendor:
    keys = tuple(name for name in map(str, list_at(provider, "env")) if re.search(_SECRET_VARIABLE, name))
    return Vendor(typed_at(provider, "name", "") or key, _url_of(provider), _api_of(provider), keys)


def _url_of(provider: Json) -> str:
    """The vendor's URL. Empty unless it is an HTTP URL and names no variable that could hold a secret."""
    template = typed_at(provider, "api", "")
    is_http = template.startswith(("http://", "https://", "${"))
    return template.rstrip("/") if is_http and URL_VARIABLES.issuperset(variables_in(template)) else ""


def _api_of(provider: Json) -> WireApi | None:
    shape, package = typed_at(provider, "shape", ""), typed_at(provider, "npm", "")
    return _WIRE_OF_SHAPE.get(shape) or WIRE_OF_PACKAGE.get(package)


def _model(id: str, entry: Any) -> Model | None:
    reads, writes = (typed_at(entry, f"modalities.{side}", ["text"]) for side in ("input", "output"))
    is_text_model = "text" in reads and "text" in writes
    if not (isinstance(entry, dict) and id.strip() and id.isprintable() and is_text_model):
        return None
    if not isinstance(value_at(entry, "limit.context"), int | None):  # The entry is in another format.
        return None
    window, prompt, output = (count_at(entry.get("limit"), name) for name in ("context", "input", "output"))
    kinds = {typed_at(option, "type", ""): option for option in list_at(entry, "reasoning_options")}
    options = {_CONTROLS[kind]: option for kind, option in kinds.items() if kind in _CONTROLS}
    least, most = map(options.get("budget", {}).get, ("min", "max"))
    family, served_by = typed_at(entry, "family", ""), entry.get("provider")
    return Model(
        id=id,
        name=typed_at(entry, "name", "") or id,
        source="bundled",
        context_window=window or GUESSED_WINDOW,
        window_is_guess=window is None,
        max_input_tokens=prompt if prompt and window and prompt < window else None,
        max_output_tokens=output,
        tools=typed_at(entry, "tool_call", True),
        images="image" in reads,
        documents="pdf" in reads,
        structured_output=typed_at(entry, "structured_output", False),
        reasoning=typed_at(entry, "reasoning", False),
        thinking_levels=_levels(options, family),
        thinking_controls=tuple(options),
        thinking_budget=(least if type(least) is int else None, most if type(most) is int else None),
        family=family,
        reasoning_field=typed_at(entry, "interleaved.field", ""),
        price=_price(entry.get("cost")),
        deprecated=entry.get("status") == "deprecated",
        released=typed_at(entry, "release_date", ""),
        api=_api_of(served_by) if served_by else None,
        base_url=_url_of(served_by) if served_by else "",
    )


def _levels(options: Mapping[Control, Json], family: str) -> tuple[ThinkingLevel, ...]:
    if "effort" in options:
        offered = [*list_at(options, "effort.values")]
    elif "budget" in options:
        offered = [*BUDGET_LEVELS]
    else:
        offered = ["high"] if options else []  # "high" stands for a toggle's "on".
    # Claude thinks on a budget only when asked to, though the catalog lists no toggle for that.
    if "none" in offered or "toggle" in options or ("budget" in options and "claude" in family):
        offered.append("off")
    return tuple(level for level in THINKING_LEVELS if level in offered)


def _price(cost: object) -> Price | None:
    if not isinstance(cost, dict):
        return None
    input, output, cache_read, cache_write, reasoning = (
        float(dollars) if isinstance(dollars := cost.get(name), int | float) and dollars >= 0 else None
        for name in ("input", "output", "cache_read", "cache_write", "reasoning")
    )
    if input is None or output is None:
        return None
    by_context = (each for each in list_at(cost, "tiers") if value_at(each, "tier.type") in ("context", None))
    above = {size: each for each in by_context if (size := count_at(each, "tier.size"))}
    above = above or {200_000: cost.get("context_over_200k")}
    tiers = tuple((size, price) for size in sorted(above) if (price := _price(above[size])))
    return Price(input, output, cache_read, cache_write, None if reasoning == output else reasoning, tiers)
