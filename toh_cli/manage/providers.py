"""Adds, changes and removes the user's providers.

A provider is given as `fields`: the keys of its `[providers.NAME]` table. In an edit, None removes a key.
"""

from __future__ import annotations

import asyncio
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

from msgspec import Struct
from msgspec.structs import replace

from toh_cli.config.credentials import delete_key, sign_in_file, store_key, stored_keys
from toh_cli.config.editing import changed_table, editing_settings, merge
from toh_cli.config.settings import ProviderSettings, Settings, load_settings, looks_like_key
from toh_cli.core.errors import Command, Hint, TohError, suggest
from toh_cli.core.messages import Json
from toh_cli.core.secrets import Redactor, Secret
from toh_cli.core.text import plural, sentence
from toh_cli.manage.endpoints import (
    base_of,
    lacks_model_list,
    remember_models,
    served_models,
    server_behind,
    verify_key,
)
from toh_cli.manage.models import Note, adopt_default, login_hint
from toh_cli.net.client import HttpClient
from toh_cli.providers.accounts import revoke_credential
from toh_cli.providers.auth import (
    add_known_keys,
    configured_providers,
    key_source,
    needs_key,
    variable_in_use,
)
from toh_cli.providers.catalog import current_catalog
from toh_cli.providers.model_registry import DiscoveredModel, forget_discovered_models
from toh_cli.providers.presets import VENDOR_ALIASES, all_presets
from toh_cli.providers.provider import (
    CUSTOM,
    Provider,
    canonical_url,
    closest,
    find_provider,
    make_provider,
    origin_of,
)

_ID_PATTERN = r"\w[\w.-]{0,63}"
_VERSION_PATHS = {"azure": "openai/v1", "google_generative_ai": "v1beta"}


class ProviderDraft(Struct, frozen=True):
    """A valid provider that is not saved yet."""

    provider: Provider
    fields: Json

    def with_fields(self, **fields: object) -> ProviderDraft:
        table = changed_table(self.provider.table, fields)
        provider = make_provider(self.provider.id, table, self.provider.catalog)
        return ProviderDraft(provider, self.fields | fields)

    def taking_key(self) -> ProviderDraft:
        """Giving a key to a vendor that usually has none, such as Ollama, implies a way to send it."""
        has_auth = self.provider.takes_key or self.provider.table.auth
        return self if has_auth else self.with_fields(auth="bearer")

    @property
    def lacks_key(self) -> bool:
        return needs_key(self.provider) and not self.provider.table.key_env and self.provider.auth != "oauth"


def draft_provider(id: str, fields: Json) -> ProviderDraft:
    """Check a new provider offline, so that a mistake shows before a key is asked for."""
    settings = load_settings()
    check_new_id(settings, id)
    draft = checked_draft(settings, id, fields)
    provider = draft.provider
    stored = stored_keys().get(provider.key.stored_as)
    if provider.is_preset and stored and stored.origin != origin_of(provider.base_url):
        hint = suggest(f"Choose another name, with --vendor {id}; or first run {{}}.", f"toh logout {id}")
        raise TohError("USAGE", f"There is already a provider {id}, with a key for {stored.origin}.", hint)
    elsewhere = canonical_url(provider.base_url) != canonical_url(provider.preset.base_url)
    if provider.preset.routes and provider.table.base_url and elsewhere and not provider.table.api:
        # A relay of the vendor need not have all of its endpoints.
        return draft.with_fields(api=provider.wire)
    return draft


async def add_provider(
    client: HttpClient, draft: ProviderDraft, key: Secret | None = None, *, verify: bool = False
) -> list[Note]:
    """Save the provider, whether or not its endpoint lists its models.

    Returns what the user should be told. With `verify`, it raises and saves nothing if the endpoint is
    down or refuses the key.
    """
    draft, listing = await _probe_endpoint(client, draft, key)
    if verify and isinstance(listing, TohError) and (listing.kind.retried or listing.reason == "AUTH"):
        raise listing
    if verify and key:
        try:
            await verify_key(client, draft.provider, key)
        except TohError as error:
            if error.reason == "AUTH":
                raise
    id = draft.provider.id
    notes = await save_drafts([(draft, key)])
    if draft.provider.auth == "oauth" and needs_key(draft.provider):
        return [f"Added {id}.", login_hint(draft.provider, suggestion="Sign in with {}.")]
    if isinstance(listing, TohError):
        advice = f"Its models could not be listed. {sentence(listing.message)}"
        notes.append(Hint(advice, "Any id works: {}.", Command(f"toh -m {id}/MODEL")))
        listing = []
    await remember_models(draft.provider, listing)
    notes += await adopt_default(draft.provider, next(iter(draft.fields.get("models", ())), None))
    count = f" It lists {plural(len(listing), 'model')}." if listing else ""
    return [f"Added {id}.{count}", *notes]


async def save_drafts(drafts: Sequence[tuple[ProviderDraft, Secret | None]]) -> list[Note]:
    """Save all of the providers and their keys, or none. Returns where the keys went."""
    had_key, committing = set(stored_keys()), False
    notes: list[Note] = []
    try:
        with ExitStack() as editing:  # Entering waits for a lock and leaving syncs, so threads do both.
            document = await asyncio.to_thread(editing.enter_context, editing_settings())
            for draft, key in drafts:
                check_new_id(load_settings(), draft.provider.id)  # Again, now that no other toh can write.
                merge(document, {"providers": {draft.provider.id: draft.fields}})
                notes += await save_key(draft.provider, key) if key else []
            committing = True
            await asyncio.to_thread(editing.pop_all().close)
    except BaseException as error:
        if committing and isinstance(error, asyncio.CancelledError):
            raise  # The thread still saves the providers, so they keep their keys.
        for name in {draft.provider.key.stored_as for draft, key in drafts if key} - had_key:
            with suppress(TohError):
                await delete_key(name)
        raise
    return notes


async def save_key(provider: Provider, key: Secret) -> list[Note]:
    where = await store_key(provider.key.stored_as, origin_of(provider.base_url), key)
    return [f"The key of {provider.id} is stored {where}.", *override_notes(provider)]


def override_notes(provider: Provider) -> list[Note]:
    """A note if a variable is set, since it takes precedence over the credential that was just stored."""
    variable = variable_in_use(provider.key)
    return [f"{variable} is set, and is used instead until you unset it."] if variable else []


async def remove_credential(client: HttpClient, name: str) -> list[Note]:
    """Delete a stored key, or end a sign-in. Returns what is left for the user to do."""
    entry = stored_keys().get(name)
    if entry and entry.grant:
        notes: list[Note] = [*await revoke_credential(client, name)]
        forget_discovered_models(name)
        if not entry.grant.revoke_url:
            notes.append("The app stays authorised until you revoke it in the account's settings.")
        return notes
    await delete_key(name)
    if entry and entry.label:  # A sign-in issued it.
        return ["The key stays valid until you delete it in the account's settings."]
    return []


async def edit_provider(id: str, fields: Json, key: Secret | None = None) -> list[Note]:
    """Returns what the user should be told."""
    before, after = await asyncio.to_thread(_save_edit, id, fields, key)
    if key:
        return await save_key(after, key)
    if needs_key(before) or not needs_key(after):
        return []
    if key_source(before) and origin_of(before.unchecked_url) != origin_of(after.unchecked_url):
        why = "a key or a sign-in serves only the host it was given for"
        return [login_hint(after, f"{id} now has no key: {why}.")]
    return [login_hint(after, f"{id} now needs {'a sign-in' if after.auth == 'oauth' else 'a key'}.")]


def _save_edit(id: str, fields: Json, key: Secret | None) -> tuple[Provider, Provider]:
    """Returns the provider as it was before, and as it is now."""
    with editing_settings() as document:
        settings = load_settings()
        before = find_provider(settings, id)
        spelled = {name.lower(): name for name in before.table.headers}
        if headers := fields.get("headers"):
            respelled = {spelled.get(name.lower(), name): value for name, value in headers.items()}
            fields = fields | {"headers": respelled}
        draft = checked_draft(settings, id, fields)
        if key:
            _check_new_key(draft, key)
        merge(document, {"providers": {id: draft.fields}} if fields else {})
    return before, draft.provider


def set_enabled(id: str, enabled: bool) -> None:
    with editing_settings() as document:
        provider = find_provider(load_settings(), id)
        if provider.table.enabled != enabled:
            bare_preset = enabled and provider.is_preset and provider.table == ProviderSettings(enabled=False)
            change = None if bare_preset else {"enabled": None if enabled else False}
            merge(document, {"providers": {id: change}})


def check_removable(id: str) -> None:
    settings = load_settings()
    has_table = find_provider(settings, id).id in settings.providers
    if not (has_table or id in stored_keys() or sign_in_file(id, "json").exists()):
        hint = suggest("Turn it off with {}.", f"toh providers disable {id}")
        raise TohError("USAGE", f"{id} is a preset, with no settings or stored key to remove.", hint)


async def remove_provider(client: HttpClient, id: str) -> list[Note]:
    """Remove the provider's settings and stored key. Sessions that used it keep its name."""
    check_removable(id)
    notes = await remove_credential(client, id)
    sign_in_file(id, "json").unlink(missing_ok=True)  # The next sign-in can then be to another account.
    if await asyncio.to_thread(_remove_settings, id):
        notes.append(Hint("It had the default model.", "Choose another with {}.", Command("toh models use")))
    forget_discovered_models(id)
    return notes


def _remove_settings(id: str) -> bool:
    """Returns whether the default model was one of this provider's."""
    with editing_settings() as document:
        was_default = str(document.get("model", "")).partition("/")[0] == id
        merge(document, {"providers": {id: None}} | ({"model": None} if was_default else {}))
    return was_default


def suggested_name(fields: Json) -> str:
    """A free name for a new provider: its vendor's, or the main label of its host name."""
    host = origin_of(fields.get("base_url", "")).partition("://")[2]
    labels = re.findall(r"\b[a-z][a-z0-9-]+", host)
    wanted = fields.get("vendor", CUSTOM)
    if wanted == CUSTOM:
        wanted = labels[-2] if len(labels) > 1 else "local"
    settings = load_settings()
    in_use = {
        provider.id
        for provider in configured_providers(settings)
        if key_source(provider) or is_taken(settings, provider.id)
    }
    return next(id for id in numbered_ids(wanted) if id not in in_use)


def numbered_ids(id: str) -> Iterator[str]:
    yield id
    yield from (f"{id}-{number}" for number in itertools.count(2))


def parse_header(text: str) -> tuple[str, str | None]:
    """`Name: value`. Without a value it is None, which removes the header."""
    name, colon, value = text.partition(":")
    if not colon:
        raise TohError("USAGE", "A header needs a colon.", "Write it like 'X-Team: tools'.")
    return name.strip(), value.strip() or None


def _check_new_key(draft: ProviderDraft, key: Secret) -> None:
    check_takes_key(draft.provider)
    redactor = Redactor()
    redactor.add(key.reveal())
    _check_headers(redactor, draft.fields)


def check_takes_key(provider: Provider) -> None:
    if provider.auth == "oauth":
        raise TohError("USAGE", f"{provider.id} signs in, and takes no key.", login_hint(provider))
    if not provider.takes_key:
        hint = suggest("If it needs one, give it {} in `toh providers add` or `edit`.", "--auth bearer")
        raise TohError("USAGE", f"{provider.id} takes no key, because its auth is {provider.auth}.", hint)


def check_new_id(settings: Settings, id: str) -> None:
    if not re.fullmatch(_ID_PATTERN, id) or looks_like_key(id):
        hint = Hint("Choose a name such as work or openrouter-2.")
        raise TohError("USAGE", "A provider's name is up to 64 letters, digits, dots and hyphens.", hint)
    if is_taken(settings, id):
        hint = suggest("Change it with {}, or choose another name.", f"toh providers edit {id}")
        raise TohError("USAGE", f"There is already a provider {id}.", hint)


def is_taken(settings: Settings, id: str) -> bool:
    """A preset's name is free as long as its table holds only model settings."""
    if id not in settings.providers:
        return False
    provider = find_provider(settings, id)
    return not provider.is_preset or replace(provider.table, models={}) != ProviderSettings()


def provider_with(settings: Settings, id: str, fields: Json) -> Provider:
    """The provider as it would be with `fields` written into its table."""
    table = changed_table(settings.providers.get(id, ProviderSettings()), fields)
    return make_provider(id, table, current_catalog())


def checked_draft(settings: Settings, id: str, fields: Json) -> ProviderDraft:
    """A draft with the URL and the vendor normalised. Raises for a provider that could not work."""
    fields, table = dict(fields), provider_with(settings, id, fields).table
    if fields.get("vendor"):
        fields["vendor"] = resolve_vendor(fields["vendor"])
    if fields.get("base_url") is not None:
        fields["base_url"], api = base_of(fields["base_url"], id)
        if api and not table.api:
            fields["api"] = api
    provider = provider_with(settings, id, fields)
    if not provider.unchecked_url:
        hint = suggest("Give it {} or --vendor.", "--base-url")
        raise TohError("PROVIDER_BASE_URL_INVALID", f"{id} needs a URL.", hint)
    provider.check_base_url()  # The vendor's URL can lack a setting.
    if provider.auth == "oauth" and provider.preset.sign_in not in ("chatgpt", "copilot"):
        usual = "Auth oauth is only for the vendors chatgpt and github-copilot."
        hint = suggest("Leave --auth out, and use {}.", "toh login")
        raise TohError("USAGE", provider.preset.why_no_sign_in or usual, hint)
    if provider.table.oauth_url:
        provider.check_oauth_url()
    if provider.auth == "custom_headers" and not provider.table.headers:
        raise TohError(
            "USAGE", "Auth custom_headers needs a header.", suggest("Add {}.", "--header 'NAME: ${VARIABLE}'")
        )
    others = {(other.name or key).casefold() for key, other in settings.providers.items() if key != id}
    if not provider.name.strip() or (provider.table.name or id).casefold() in others:
        raise TohError("USAGE", f"The name {provider.name!r} is empty or in use.", "Choose another.")
    with_it = replace(settings, providers=settings.providers | {id: provider.table})
    _check_headers(add_known_keys(Redactor(), with_it), fields)
    return ProviderDraft(provider, fields)


def _check_headers(redactor: Redactor, fields: Json) -> None:
    """Refuse a header that holds a known key. The settings catch only values that are shaped like one."""
    for name, value in (fields.get("headers") or {}).items():
        if value and redactor.holds_key(value):
            hint = "Put it in a variable, and write ${VARIABLE} in the header."
            raise TohError("USAGE", f"The header {name} holds a key.", hint)


def resolve_vendor(vendor: str) -> str:
    """Also accepts a vendor with no URL in the catalog, whose model data is of use all the same."""
    key, catalog = VENDOR_ALIASES.get(vendor.lower(), vendor.lower()), current_catalog()
    if key in (CUSTOM, "openai-compatible"):
        return CUSTOM
    if key not in (vendors := {*all_presets(catalog), *catalog.vendors}):
        guess = closest(key, vendors)
        hint = f"Did you mean {guess}?" if guess else suggest("{} lists them.", "toh providers list --all")
        raise TohError("PROVIDER_NOT_FOUND", f"There is no vendor {vendor!r}.", hint)
    return key


async def _probe_endpoint(
    client: HttpClient, draft: ProviderDraft, key: Secret | None
) -> tuple[ProviderDraft, list[DiscoveredModel] | TohError]:
    """List the models, correcting the provider by what the endpoint turns out to be."""
    if key:
        draft = draft.taking_key()
        _check_new_key(draft, key)
    if key is None and draft.lacks_key:
        hint = suggest(
            "Give it with {}, name its variable with --key-env, or use --auth none.", "--key-stdin"
        )
        raise TohError("USAGE", f"{draft.provider.id} needs a key.", hint)

    async def listing_of(candidate: ProviderDraft) -> list[DiscoveredModel] | TohError:
        try:
            return await served_models(client, candidate.provider, key)
        except TohError as error:
            return error

    listing, url = await listing_of(draft), draft.provider.table.base_url
    unversioned = url and not re.search(r"/v\d|\?", url)
    # Some gateways answer 403 for a path that they do not have.
    if unversioned and isinstance(listing, TohError) and (lacks_model_list(listing) or listing.status == 403):
        version = _VERSION_PATHS.get(draft.provider.vendor) or _VERSION_PATHS.get(draft.provider.wire, "v1")
        versioned = draft.with_fields(base_url=f"{url}/{version}")
        second = await listing_of(versioned)
        if isinstance(second, list) or (second.reason == "AUTH" and listing.reason != "AUTH"):
            draft, listing = versioned, second
    if isinstance(listing, list) and draft.provider.vendor == CUSTOM and (server := server_behind(listing)):
        draft = draft.with_fields(vendor=server, auth=draft.provider.auth)
    return draft, listing
