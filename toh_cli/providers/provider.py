"""A provider: its `[providers.NAME]` table laid over its vendor's preset."""

import os
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from msgspec import Struct

from toh_cli.config.settings import (
    REFERENCE,
    ProviderApi,
    ProviderSettings,
    Settings,
    looks_like_key,
    variables_in,
)
from toh_cli.core.errors import TohError, suggest
from toh_cli.core.options import AuthKind, WireApi
from toh_cli.providers.catalog import Catalog, bundled_catalog, current_catalog
from toh_cli.providers.presets import VENDOR_ALIASES, Preset, all_presets, preset_for
from toh_cli.providers.route import KEY_HEADERS, Identity, KeySource, Model

_DEFAULT_PORTS = {"http": 80, "https": 443}
DEFAULT_AWS_REGION = "us-east-1"

CUSTOM = "custom"
OPENCODE = "https://opencode.ai"
_EMPTY_TABLE = ProviderSettings()


def checked_url(url: str, owner: str) -> str:
    """`url` without a trailing slash. Errors do not quote it, since it can hold a password or be a key."""
    if problem := _problem_with(url.strip()):
        raise TohError("PROVIDER_BASE_URL_INVALID", f"The URL of {owner} {problem}.")
    address, mark, query = url.strip().partition("?")
    return address.rstrip("/") + mark + query


def _problem_with(url: str) -> str:
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        return "has a malformed host or port"
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
        return "must start with http:// or https:// and a host"
    if " " in url or not url.isprintable():
        return "holds a space or a control character"
    if "@" in parts.netloc:
        return "holds a user name or password, which belongs in a key or a header"
    if parts.fragment or (parts.query and not re.fullmatch(r"api-version=[\w.-]+", parts.query)):
        return "can have no fragment, and no query other than api-version"
    return ""


def origin_of(url: str) -> str:
    """The scheme, host and port, spelled one way."""
    scheme, _, rest = url.strip().lower().partition("://")
    for mark in "/?#":
        rest = rest.partition(mark)[0]
    return f"{scheme}://{rest}".removesuffix(f":{_DEFAULT_PORTS.get(scheme)}")


def canonical_url(url: str) -> str:
    """One spelling for URLs that differ only in the host's case, a trailing slash or a trailing `/v1`."""
    path = url.strip().partition("://")[2].partition("/")[2]
    return origin_of(url) + f"/{path}".rstrip("/").removesuffix("/v1")


def fill_in(template: str) -> str:
    """A vendor's URL with its settings taken from the environment. Unset ones stay as `${NAME}`."""

    def setting(match: re.Match[str]) -> str:
        value = os.environ.get(match[1], "").strip()
        if match[1] == "AWS_REGION":
            return value or os.environ.get("AWS_DEFAULT_REGION") or DEFAULT_AWS_REGION
        return value or match[0]

    return re.sub(REFERENCE, setting, template) if "$" in template else template


class Provider(Struct, frozen=True, kw_only=True):
    id: str
    vendor: str
    preset: Preset
    table: ProviderSettings
    catalog: Catalog

    @property
    def name(self) -> str:
        return self.table.name or (self.is_preset and self.preset.name) or self.id

    @property
    def is_preset(self) -> bool:
        return self.id == self.vendor and self.vendor != CUSTOM

    @property
    def catalog_key(self) -> str:
        return self.preset.same_account_as or self.vendor

    @property
    def unchecked_url(self) -> str:
        return self.table.base_url or self._url_from_environment or fill_in(self.preset.base_url)

    @property
    def base_url(self) -> str:
        url, set_it = self.unchecked_url, f"toh providers edit {self.id} --base-url URL"
        if not url:
            hint = suggest("Run {}.", set_it, "/providers")
            raise TohError("PROVIDER_BASE_URL_INVALID", f"{self.id} has no base_url.", hint)
        if unset := variables_in(url):
            message = f"The URL of {self.id} lacks {unset[0]}."
            suggestion = "Run {}." if self.table.base_url else f"Set {unset[0]}, or run {{}}."
            hint = suggest(suggestion, set_it, "/providers")
            raise TohError("PROVIDER_BASE_URL_INVALID", message, hint)
        owner = f"{self.id} in {self.preset.url_variable}" if self._url_from_environment else self.id
        return checked_url(url, owner)

    def check_base_url(self) -> None:
        """Raise now what `base_url` would raise later."""
        _ = self.base_url

    @property
    def api(self) -> ProviderApi:
        return self.table.api or ("auto" if self.preset.routes else self.wire)

    @property
    def wire(self) -> WireApi:
        """The default wire API, for a model that is not routed to another."""
        if self.table.api is None or self.table.api == "auto" or self.table.api == "opencode_go":
            return self.preset.api or "chat_completions"
        return self.table.api

    @property
    def auth(self) -> AuthKind:
        implied: AuthKind | None = "bearer" if self.table.key_env and self.preset.auth == "none" else None
        return self.table.auth or implied or self.preset.auth or "bearer"

    @property
    def takes_key(self) -> bool:
        """Whether requests carry a key or an access token."""
        return self.auth not in ("none", "custom_headers")

    @property
    def oauth_url(self) -> str:
        return checked_url(self.table.oauth_url or self.preset.oauth_url, f"the sign-in of {self.id}")

    def check_oauth_url(self) -> None:
        _ = self.oauth_url

    @property
    def key(self) -> KeySource:
        if self.auth == "oauth":
            issuer = (self.table.oauth_url or self.preset.oauth_url).strip().rstrip("/")
            return KeySource(stored_as=self.id, origin=origin_of(self.unchecked_url), issuer=issuer)
        home = fill_in(self.preset.base_url)
        at_home = self.is_preset and origin_of(self.table.base_url or home) == origin_of(home)
        preset_variables = self.preset.key_variables if at_home else ()
        is_optional = self.preset.server is not None and not (self.table.key_env or self.table.auth)
        return KeySource(
            variables=(self.table.key_env,) if self.table.key_env else preset_variables,
            stored_as=self.catalog_key if at_home else self.id,
            origin=None if self._url_from_environment else origin_of(self.unchecked_url),
            optional=is_optional or self.auth == "aws_sdk_default",
        )

    def wire_for(self, model: Model) -> WireApi:
        if self.table.api not in (None, "auto", "opencode_go"):
            return self.wire
        if routed := self.preset.routes.get(model.id):
            return routed[0]
        return model.api or self.wire

    def base_url_for(self, model: Model, api: WireApi) -> str:
        """The catalog can give a model a URL of its own, which holds unless the user has overridden it."""
        usual = self.base_url + self.preset.api_paths.get(api, "")
        overridden = self.table.base_url or self.preset.url_variable or api != (model.api or self.wire)
        return checked_url(fill_in(model.base_url), self.id) if model.base_url and not overridden else usual

    def auth_for(self, api: WireApi) -> AuthKind:
        """A vendor that serves a model in another vendor's format takes the key in that format's header."""
        foreign = api != self.wire and api in KEY_HEADERS and self.auth in ("bearer", "azure_api_key")
        free_to_differ = not self.table.auth and self.preset.dialect != "copilot"
        return "api_key" if foreign and free_to_differ else self.auth

    @property
    def identity(self) -> Identity | None:
        if self.preset.dialect == "copilot":
            return "copilot"
        if self.is_preset and self.preset.harness_headers:
            return "harness"
        at_opencode = origin_of(self.unchecked_url) == OPENCODE or self.api == "opencode_go"
        return "opencode" if at_opencode or self.preset.dialect == "opencode" else None

    @property
    def _url_from_environment(self) -> str:
        if self.table.base_url or not self.is_preset or not self.preset.url_variable:
            return ""
        return os.environ.get(self.preset.url_variable, "").strip()


def find_provider(settings: Settings, id: str) -> Provider:
    catalog = current_catalog()
    if id not in settings.providers and preset_for(id, catalog) is None:
        if looks_like_key(id):
            remedy = suggest("{} asks for the key.", "toh login PROVIDER", "/login")
            raise TohError("USAGE", "That is a key, not a provider.", remedy)
        guess = VENDOR_ALIASES.get(id.lower()) or closest(id, [*settings.providers, *all_presets(catalog)])
        list_all = suggest("{} shows them all.", "toh providers list --all", "/providers")
        hint = list_all.after(f"Did you mean {guess}?") if guess else None
        raise TohError("PROVIDER_NOT_FOUND", f"There is no provider {id!r}.", hint)
    return make_provider(id, settings.providers.get(id, _EMPTY_TABLE), catalog)


def enabled_provider(settings: Settings, id: str) -> Provider:
    provider = find_provider(settings, id)
    if not provider.table.enabled:
        hint = suggest("Turn it on with {}.", f"toh providers enable {id}", "/providers")
        raise TohError("PROVIDER_DISABLED", f"The provider {id} is disabled.", hint)
    return provider


def all_providers(settings: Settings) -> list[Provider]:
    """The user's providers, then every other preset."""
    catalog = current_catalog()
    ids = {**settings.providers, **all_presets(catalog)}
    return [make_provider(id, settings.providers.get(id, _EMPTY_TABLE), catalog) for id in ids]


def make_provider(id: str, table: ProviderSettings, catalog: Catalog) -> Provider:
    vendor = VENDOR_ALIASES.get(table.vendor or "", table.vendor) or _vendor_of(id, table, catalog)
    if vendor == "openai" and table.auth == "oauth":
        vendor = "chatgpt"
    preset = preset_for(vendor, catalog) or Preset()
    return Provider(id=id, vendor=vendor, preset=preset, table=table, catalog=catalog)


def _vendor_of(id: str, table: ProviderSettings, catalog: Catalog) -> str:
    # A vendor that a refresh brought in must not take over a provider of the same name.
    named_in = bundled_catalog() if table.base_url else catalog
    if id in named_in.vendors or preset_for(id, named_in):
        return id
    if table.api == "opencode_go":
        return "opencode-go"
    if table.base_url and origin_of(table.base_url) == OPENCODE:  # OpenCode's URLs have many forms.
        return "opencode-go" if "/go/" in table.base_url else "opencode"
    if table.base_url:
        endpoint = canonical_url(table.base_url).replace("//127.0.0.1:", "//localhost:")
        for key, preset in all_presets(catalog).items():
            # Anything can listen on a local port, so only Ollama's unusual port identifies its server.
            is_distinctive = preset.base_url.startswith("https://") or key == "ollama"
            if is_distinctive and canonical_url(preset.base_url) == endpoint:
                return key
    return CUSTOM


def closest(mistyped: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    spelled = {name.lower(): name for name in known}
    return next((spelled[name] for name in get_close_matches(mistyped.lower(), spelled, 1, 0.8)), None)
