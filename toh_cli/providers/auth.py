"""Finding a provider's key, and the headers that authenticate and identify a request."""

from __future__ import annotations

import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from toh_cli.config.credentials import StoredKey, checked_key, persistent_id, secret_of, stored_keys
from toh_cli.config.settings import Settings, expand_variables, secret_variables_in
from toh_cli.core import paths
from toh_cli.core.errors import Hint, TohError, login_command
from toh_cli.core.messages import Message, ToolResult, UserMessage, images_in
from toh_cli.core.secrets import Redactor, Secret
from toh_cli.providers.catalog import current_catalog
from toh_cli.providers.presets import all_presets
from toh_cli.providers.provider import Provider, all_providers, make_provider
from toh_cli.providers.route import KEY_HEADERS, KeySource, Route

if TYPE_CHECKING:
    from toh_cli.net.client import HttpClient

# These tokens give access to more than models, so commands such as `gh` and `wandb` need them.
GENERAL_PURPOSE = frozenset(
    {
        *("GITHUB_TOKEN", "HF_TOKEN", "WANDB_API_KEY", "DATABRICKS_TOKEN", "SNOWFLAKE_CORTEX_PAT"),
        *("CLOUDFLARE_API_KEY", "DIGITALOCEAN_ACCESS_TOKEN", "VULTR_API_KEY"),
    }
)
_AWS_SECRETS = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def variable_in_use(source: KeySource) -> str | None:
    """The first of the key's variables that is set."""
    return next((name for name in source.variables if os.environ.get(name, "").strip()), None)


def stored_entry(source: KeySource) -> StoredKey | None:
    """The stored key or sign-in, if it was given for where the provider now points."""
    entry = stored_keys().get(source.stored_as)
    if entry is None or source.origin not in (None, entry.origin):
        return None
    return entry if source.issuer == (entry.grant and entry.grant.issuer) else None


async def find_key(source: KeySource, provider: str) -> Secret | None:
    """The provider's key. A missing one raises, unless the source is optional."""
    if source.given:
        return source.given
    if variable := variable_in_use(source):
        return checked_key(os.environ[variable], f"The key in {variable}")
    entry = stored_entry(source)
    if entry and (secret := await secret_of(entry)):
        return checked_key(secret.reveal(), f"The stored key of {provider}")
    if source.optional:
        return None
    message = f"{provider} has no key."
    if not entry and (elsewhere := stored_keys().get(source.stored_as)) and not elsewhere.grant:
        message = f"The key of {provider} was stored for {elsewhere.origin}, not for {source.origin}."
    or_set = f", or set {source.variables[0]}" if source.variables else ", or name its variable in key_env"
    raise TohError("MISSING_CREDENTIAL", message, Hint("", f"Run {{}}{or_set}.", login_command(provider)))


def add_known_keys(redactor: Redactor, settings: Settings, provider: str | None = None) -> Redactor:
    """Add the keys of toh's providers and MCP servers, from the environment and the credentials file.

    `provider` is the one in use, where that can differ from the default model's.
    """
    catalog = current_catalog()
    presets = all_presets(catalog)
    names = {name for preset in presets.values() for name in preset.key_variables} - GENERAL_PURPOSE
    for id in (provider, (settings.model or "").partition("/")[0]):
        if preset := presets.get(id or ""):
            names.update(preset.key_variables, _AWS_SECRETS if preset.auth == "aws_sdk_default" else ())
    for id, table in settings.providers.items():
        configured = make_provider(id, table, catalog)
        names.update(configured.key.variables, _AWS_SECRETS if configured.auth == "aws_sdk_default" else ())
        names.update(*map(secret_variables_in, table.headers.values()))
    redactor.add_variables(filter(os.environ.get, names.intersection(os.environ)))
    for server in settings.mcp.values():
        redactor.add(*server.keys())
    with suppress(TohError, OSError):  # A damaged store is reported when a key is needed from it.
        for entry in stored_keys().values():
            redactor.add(*entry.secrets_in_file)
    return redactor


async def request_headers(
    client: HttpClient,
    route: Route,
    *,
    session_id: str | None = None,
    purpose: str = "turn",
    messages: Sequence[Message] = (),
) -> dict[str, str]:
    """Names are in lower case, so that these replace a transport's own."""
    headers = await _authorization(client, route) | _session_headers(route, session_id, purpose)
    if route.identity == "copilot" and messages:
        headers |= _copilot_headers(messages, purpose)
    return headers | _own_headers(route, client.redactor)


async def _authorization(client: HttpClient, route: Route) -> dict[str, str]:
    if route.auth == "oauth":
        from toh_cli.providers.accounts import access_token

        token = (await access_token(client, route)).reveal()
        client.redactor.add(token)
        return {"authorization": f"Bearer {token}"}
    if route.auth in ("none", "custom_headers"):
        return {}
    key = await find_key(route.key, route.provider)
    if key is None:
        return {}
    client.redactor.add(key.reveal())
    if route.auth == "azure_api_key":
        return {"api-key": key.reveal()}
    if route.auth == "api_key" and route.api in KEY_HEADERS:
        return {KEY_HEADERS[route.api]: key.reveal()}
    return {"authorization": f"Bearer {key.reveal()}"}


def _session_headers(route: Route, session_id: str | None, purpose: str) -> dict[str, str]:
    if route.identity == "opencode":  # OpenCode Go refuses a request without a session.
        return {"x-opencode-session": session_id or str(uuid.uuid4()), "x-opencode-client": "toh"}
    name = route.quirks.session_header
    headers = route.quirks.headers | ({name: session_id} if name and session_id else {})
    if route.identity == "harness":
        if os.environ.get("DO_NOT_TRACK", "").strip().lower() in ("", "0", "false"):
            headers["x-theopen-harness-user-id"] = persistent_id(paths.data_dir() / "installation-id")
        if session_id:
            headers["x-theopen-harness-session-id"] = session_id
        if purpose == "compaction":
            headers["x-theopen-harness-compact"] = "1"
    return headers


def _copilot_headers(messages: Sequence[Message], purpose: str) -> dict[str, str]:
    # A tool's images travel in a user message of their own, directly after its result.
    prompted = isinstance(messages[-1], UserMessage) and not any(
        isinstance(message, ToolResult) for message in messages[-2:]
    )
    initiator = "user" if prompted and purpose in ("turn", "aside", "other") else "agent"
    vision = {"copilot-vision-request": "true"} if any(map(images_in, messages)) else {}
    return {"openai-intent": "conversation-edits", "x-initiator": initiator} | vision


def _own_headers(route: Route, redactor: Redactor) -> dict[str, str]:
    headers = {}
    for name, template in route.headers.items():
        owner = f"The header {name} of {route.provider}"
        value = expand_variables(template, owner).strip()
        redactor.add_variables(secret_variables_in(template))
        if not (value.isascii() and value.isprintable()):
            raise TohError("INVALID_CREDENTIAL", f"{owner} has a line break or a character outside ASCII.")
        headers[name.lower()] = value
    return headers


def configured_providers(settings: Settings) -> list[Provider]:
    """The user's providers, the default model's, and the presets that have a key."""
    default, stored = (settings.model or "").partition("/")[0], stored_keys()
    return [
        provider
        for provider in all_providers(settings)
        if provider.id in settings.providers
        or provider.id == default
        or variable_in_use(provider.key)
        or provider.key.stored_as in stored
    ]


def usable_providers(settings: Settings) -> list[Provider]:
    return [each for each in configured_providers(settings) if each.table.enabled and not needs_key(each)]


def has_stored_key(provider: Provider) -> bool:
    """Whether a key is stored, even one that is unused because a variable is set or the URL has changed."""
    return provider.key.stored_as in stored_keys()


def key_source(provider: Provider) -> str | None:
    if not provider.takes_key:
        return None
    if variable := variable_in_use(provider.key):
        return f"${variable}"
    if entry := stored_entry(provider.key):
        return "keyring" if entry.account else "file"
    return None


def needs_key(provider: Provider) -> bool:
    return provider.takes_key and not provider.key.optional and key_source(provider) is None
