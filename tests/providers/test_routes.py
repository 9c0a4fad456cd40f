import calendar

import pytest
from support.providers import route

from toh_cli.config.settings import load_settings
from toh_cli.core.errors import TohError
from toh_cli.core.messages import Usage
from toh_cli.providers import catalog
from toh_cli.providers.model_registry import DiscoveredModel, save_discovered_models
from toh_cli.providers.provider import find_provider
from toh_cli.providers.route import Model, cost_of

GATEWAY = '[providers.gw]\nbase_url = "http://127.0.0.1:1/v1/"\n'


@pytest.mark.parametrize(
    ("reference", "api", "search"),
    [
        ("deepseek/deepseek-v4-pro", "responses", "hosted"),
        ("deepseek/deepseek-flash", "responses", "tools"),
        ("deepseek/deepseek-v4-flash", "responses", "tools"),
        ("deepseek/anything-else", "chat_completions", "off"),
        ("deepseek-official/deepseek-v4-pro", "chat_completions", "off"),
    ],
)
def test_deepseek_routes_by_model(reference, api, search):
    found = route(reference)
    assert (found.api, found.web_search, found.max_tokens, found.files_api) == (api, search, 256_000, True)
    assert (found.model.default_thinking, found.model.thinking_levels) == (
        "high",
        ("off", "low", "high", "max"),
    )


def test_settings_extend_and_override_deepseeks_routes(configure):
    configure('[providers.deepseek.models]\nv5 = { api = "responses", web_search = "tools" }')
    assert (route("deepseek/v5").api, route("deepseek/v5").web_search) == ("responses", "tools")
    configure('[providers.deepseek]\napi = "chat_completions"')
    found = route("deepseek/deepseek-v4-pro")
    assert (found.api, found.web_search) == ("chat_completions", "off")


def test_the_option_beats_the_variable_which_beats_the_model_settings(configure, monkeypatch):
    assert route("openai/gpt-4o").web_search == "off"
    configure('[providers.openai.models."gpt-4o"]\nweb_search = true')
    assert route("openai/gpt-4o").web_search == "hosted"
    assert route("openai/gpt-4o", web_search=False).web_search == "off"
    monkeypatch.setenv("TOH_WEB_SEARCH", "0")
    assert route("openai/gpt-4o").web_search == route("deepseek/deepseek-flash").web_search == "off"
    assert route("openai/gpt-4o", web_search=True).web_search == "hosted"


def test_the_thinking_lock_allows_only_off(configure):
    configure('[providers.deepseek]\nthinking = "disabled"\nmodels.m.thinking_levels = ["high"]')
    assert (route("deepseek/m").model.thinking_levels, route("deepseek/m").model.default_thinking) == (
        ("off",),
        "off",
    )
    configure('[providers.deepseek]\nthinking = "disabled"\nmodels.m.default_thinking = "high"')
    with pytest.raises(TohError, match="default_thinking"):
        route("deepseek/m")


def test_a_model_can_have_a_wire_api_and_url_of_its_own(configure, monkeypatch):
    monkeypatch.setenv("AZURE_RESOURCE_NAME", "mine")
    claude = route("azure/claude-haiku-4-5")
    assert (claude.api, claude.auth) == ("anthropic_messages", "api_key")
    assert claude.base_url == "https://mine.services.ai.azure.com/anthropic/v1"
    configure(GATEWAY + 'vendor = "opencode"\napi = "auto"')
    relayed = route("gw/claude-haiku-4-5")
    assert (relayed.api, relayed.base_url) == ("anthropic_messages", "http://127.0.0.1:1/v1")
    assert route("gw/unknown").api == "chat_completions"


def test_a_vendors_url_names_the_setting_that_it_lacks():
    with pytest.raises(TohError, match="AZURE_RESOURCE_NAME"):
        route("azure/m")
    assert route("amazon-bedrock/m").base_url == "https://bedrock-runtime.us-east-1.amazonaws.com"


@pytest.mark.parametrize(
    "url", ["ftp://h", "h/v1", "http://", "http://h:port", "http://me:pw@h", "http://h?key=pw"]
)
def test_a_bad_url_is_refused_without_being_shown(configure, url):
    configure(f'[providers.gw]\nbase_url = "{url}"')
    with pytest.raises(TohError) as raised:
        route("gw/m")
    assert (raised.value.reason, "pw" in raised.value.message) == ("PROVIDER_BASE_URL_INVALID", False)


def test_a_provider_is_matched_to_the_catalog_by_url_or_by_a_prefixed_id(configure):
    configure(GATEWAY + '[providers.second]\nbase_url = "https://API.groq.com:443/openai/v1/"')
    assert route("second/m").dialect == "groq"
    relayed = route("gw/deepseek-ai/DeepSeek-V4-Pro").model
    assert (relayed.id, relayed.context_window) == ("deepseek-ai/DeepSeek-V4-Pro", 1_048_576)
    assert (relayed.default_thinking, relayed.price.doubles_at_peak) == ("omit", False)


def test_a_bare_id_on_an_unknown_endpoint_is_a_guess(configure):
    configure(GATEWAY)
    found = route("gw/gpt-4o")
    assert (found.model.context_window, found.model.window_is_guess, found.max_tokens) == (
        128_000,
        True,
        None,
    )
    assert (found.model.images, found.model.thinking_levels, found.model.price) == (False, (), None)


@pytest.mark.parametrize(
    ("day", "hour", "factor"), [(4, 0, 1), (4, 1, 2), (4, 4, 1), (4, 6, 2), (8, 9, 2), (8, 10, 1), (9, 2, 1)]
)
def test_deepseek_costs_double_in_weekday_peak_hours(day, hour, factor):
    found, at = route("deepseek/deepseek-flash"), calendar.timegm((2027, 1, day, hour, 30, 0))
    price = found.model.price
    off_peak = price.input + 2 * price.cache_read + 3 * price.output
    usage = Usage(input=10**6, cache_read=2 * 10**6, output=3 * 10**6, reasoning=10**6)
    assert cost_of(found, usage, at) == pytest.approx(off_peak * factor)


def test_a_long_prompt_pays_its_tiers_price_throughout():
    found = route("openai/gpt-5.5")
    size, tier = found.model.price.tiers[0]
    assert cost_of(found, Usage(input=size)) == pytest.approx(size * found.model.price.input / 1e6)
    assert cost_of(found, Usage(input=size, cache_read=1)) == pytest.approx(
        (size * tier.input + tier.cache_read) / 1e6
    )


def test_a_users_price_is_taken_as_written(configure):
    configure("[providers.deepseek.models.deepseek-flash]\nprice = { input = 1, output = 2 }")
    peak = calendar.timegm((2027, 1, 4, 2, 0, 0))
    assert cost_of(route("deepseek/deepseek-flash"), Usage(cache_read=10**6, output=10**6), peak) == 3
    assert cost_of(route("deepseek/unknown"), Usage(input=1)) is None


def test_an_input_limit_below_the_window_holds_until_a_window_is_bound(configure):
    model = route("openai/gpt-5").model
    assert (model.context_window, model.prompt_window) == (400_000, 272_000)
    configure('[providers.openai.models."gpt-5"]\ncontext_window = 500000\n')
    assert route("openai/gpt-5").model.prompt_window == 500_000


@pytest.mark.parametrize(
    ("reference", "command"), [("gw/m", "toh providers enable gw"), ("opnai/m", "toh providers list --all")]
)
def test_a_hint_names_the_command_of_each_front_end(configure, reference, command):
    configure(GATEWAY + "enabled = false")
    with pytest.raises(TohError) as caught:
        route(reference)
    assert f"`{command}`" in str(caught.value.hint)
    assert "/providers" in caught.value.hint.for_chat()


def test_the_next_route_shows_a_change_to_anything_that_it_comes_from(configure, monkeypatch):
    for name in ("one", "two"):
        monkeypatch.setenv("DEEPSEEK_BASE_URL", f"https://{name}.test")
        monkeypatch.setenv("AWS_DEFAULT_REGION", name)
        assert route("deepseek/m").base_url == f"https://{name}.test"
        assert f".{name}." in route("amazon-bedrock/m").base_url
    for window in (1_000, 20_000):
        save_discovered_models(find_provider(load_settings(), "deepseek"), [DiscoveredModel("m", "", window)])
        assert route("deepseek/m").model.context_window == window
    bundled = catalog.bundled_catalog()
    newer = catalog.CatalogData(
        dict(bundled.vendors), {"deepseek": [Model(id="m", name="New")]}, bundled.date
    )
    catalog.cache_file().write_bytes(catalog.encode_catalog(newer))
    assert route("deepseek/m").model.name == "New"
    configure("providers.deepseek.enabled = false")
    with pytest.raises(TohError, match="disabled"):
        route("deepseek/m")
