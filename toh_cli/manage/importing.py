"""Imports providers from other programs or an export: first a plan to show, then all of it or nothing."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from toh_cli.config.credentials import stored_keys
from toh_cli.config.settings import Settings, load_settings
from toh_cli.core.errors import TohError, suggest
from toh_cli.core.messages import Json
from toh_cli.core.secrets import Redactor, Secret
from toh_cli.core.text import printable_json
from toh_cli.manage.import_sources import PROGRAMS, FoundProvider, ImportScan, contents, parse
from toh_cli.manage.models import Note, adopt_default, login_hint
from toh_cli.manage.providers import (
    ProviderDraft,
    checked_draft,
    is_taken,
    numbered_ids,
    provider_with,
    save_drafts,
)
from toh_cli.providers.auth import (
    add_known_keys,
    configured_providers,
    find_key,
    has_stored_key,
    key_source,
    needs_key,
)
from toh_cli.providers.catalog import current_catalog
from toh_cli.providers.model_registry import default_model_of
from toh_cli.providers.presets import VENDOR_ALIASES, preset_for
from toh_cli.providers.provider import Provider, canonical_url, find_provider, origin_of

_EXPORT_VERSION = 1


class PlannedProvider(Struct, frozen=True):
    draft: ProviderDraft
    key: Secret | None

    @property
    def lacks_key(self) -> bool:
        return self.key is None and self.draft.lacks_key


class ImportPlan(Struct, frozen=True):
    providers: list[PlannedProvider]
    notes: list[str]  # What is left out, and why.
    default_model: tuple[str, str] | None  # The source's, with the provider as toh will call it.
    is_export: bool

    @property
    def lacking_keys(self) -> list[Provider]:
        return [each.draft.provider for each in self.providers if each.lacks_key]


async def plan_import(source: str) -> ImportPlan:
    """`source` is one of `PROGRAMS`, an exported file, or `-` for stdin. Nothing is changed yet."""
    scan, is_export = ImportScan(), source not in PROGRAMS
    if is_export:
        _read_export(scan, source)
    else:
        PROGRAMS[source](scan)
        if not any(path.exists() for path in scan.searched):
            first = scan.searched[0]
            names = " or ".join(path.name for path in scan.searched if path.parent == first.parent)
            message = f"Found no provider to import from {source}: there is no {names} in {first.parent}."
            raise TohError("USAGE", message, suggest("Add one by hand with {}.", "toh providers add"))
    planner = _Planner(load_settings(), is_export)
    for found in scan.providers:
        try:
            await planner.add(found)
        except TohError as error:
            if is_export:
                message = f"{found.name}: {error.message}"
                raise TohError(error.reason, message, "Nothing was imported.") from error
            scan.notes.append(f"{found.name}: left out. {error.message}")
    default = scan.default_model
    if default:
        default = planner.ids.get(default[0], default[0]), default[1]
    return ImportPlan(planner.providers, scan.notes + planner.duplicates, default, is_export)


async def apply_import(plan: ImportPlan, keys: Mapping[str, Secret] | None = None) -> list[Note]:
    """`keys` are those that the user typed, by provider id. Returns what to tell the user."""
    keyed = [
        replace(each, key=each.key or (keys or {}).get(each.draft.provider.id)) for each in plan.providers
    ]
    notes = await save_drafts([(each.draft, each.key) for each in keyed])
    notes += [
        login_hint(each.draft.provider, suggestion="Run {} to give it a key.")
        for each in keyed
        if each.lacks_key
    ]
    return notes + await _adopt_default(plan)


async def _adopt_default(plan: ImportPlan) -> list[Note]:
    provider_id, model = plan.default_model or ("", "")
    if plan.is_export:
        with suppress(TohError):  # The export has no default, or its provider is unknown here.
            return await adopt_default(find_provider(load_settings(), provider_id), model)
        return []
    # A provider without a key must not displace one that a key's variable has selected until now.
    providers = [each.draft.provider for each in plan.providers if not needs_key(each.draft.provider)]
    for provider in sorted(providers, key=lambda provider: provider.id != provider_id):
        if chosen := (model if provider.id == provider_id else None) or default_model_of(provider):
            return await adopt_default(provider, chosen)
    return []


class _Planner:
    """Gives each found provider a free name, unless toh has the same one already."""

    def __init__(self, settings: Settings, is_export: bool) -> None:
        self.providers: list[PlannedProvider] = []
        self.duplicates: list[str] = []
        self.ids: dict[str, str] = {}  # By the source's name.
        self._settings = settings  # With the providers planned so far.
        self._existing = configured_providers(settings)
        self._is_export = is_export

    async def add(self, found: FoundProvider) -> None:
        draft = self._draft(found)
        duplicate = await self._duplicate_of(found, draft.provider)
        self.ids[found.name] = duplicate or draft.provider.id
        if duplicate:
            self.duplicates.append(f"{found.name}: already here, as {duplicate}.")
            return
        self.providers.append(PlannedProvider(draft, found.key if draft.provider.takes_key else None))
        providers = self._settings.providers | {draft.provider.id: draft.provider.table}
        self._settings = replace(self._settings, providers=providers)

    def _draft(self, found: FoundProvider) -> ProviderDraft:
        wanted, fields = _id_for(found.name), dict(found.fields)
        if wanted != found.name:
            fields.setdefault("name", found.name)
        id = next(id for id in numbered_ids(wanted) if self._is_free(id, found))
        # If the name implied a URL or a wire API, a renamed provider needs that vendor stated.
        vendor = wanted if "base_url" in fields else VENDOR_ALIASES.get(wanted, wanted)
        stands_alone = {"base_url", "api"} <= fields.keys()
        if id != vendor and not stands_alone and preset_for(vendor, current_catalog()):
            fields.setdefault("vendor", vendor)
        if str(fields.get("name")).casefold() in self._names():
            del fields["name"]
        if self._is_export:  # An export is restored as it was, even if its URL needs an unset variable.
            draft = ProviderDraft(provider_with(self._settings, id, fields), fields)
            if draft.provider.table.base_url:
                draft.provider.check_base_url()
            return draft
        draft = checked_draft(self._settings, id, fields)
        return draft.taking_key() if found.key else draft

    def _names(self) -> set[str]:
        return {(table.name or id).casefold() for id, table in self._settings.providers.items()}

    def _is_free(self, id: str, found: FoundProvider) -> bool:
        """An import may not replace a preset's stored key, nor move a key from a variable to another host."""
        if is_taken(self._settings, id) or any(each.draft.provider.id == id for each in self.providers):
            return False
        if id not in self._settings.providers and id.casefold() in self._names():
            return False
        provider = next((provider for provider in self._existing if provider.id == id), None)
        changes_it = bool({"base_url", "key_env", "vendor"} & found.fields.keys())
        if provider and has_stored_key(provider):
            return not (found.key or changes_it)
        if provider is None or self._is_export or not key_source(provider):
            return True
        url = found.fields.get("base_url", provider.unchecked_url)
        same_host = origin_of(url) == origin_of(provider.unchecked_url)
        return same_host and found.fields.get("key_env") in (None, *provider.key.variables)

    async def _duplicate_of(self, found: FoundProvider, new: Provider) -> str | None:
        """The id of a provider with the same endpoint, wire API and key or, lacking a key, the same name."""
        # A preset that only this shell's variables set up is temporary, so it counts only by the same name.
        wanted = _id_for(found.name)
        lasting = {*self._settings.providers, *stored_keys(), wanted}
        known = [(each.draft.provider, each.key) for each in self.providers]
        known += [(provider, None) for provider in self._existing if provider.id in lasting]
        endpoint = canonical_url(new.unchecked_url)
        for provider, key in known:
            if canonical_url(provider.unchecked_url) != endpoint or provider.wire != new.wire:
                continue
            if found.key:
                same = found.key in ([key] if key else await _keys_of(provider))
            elif new.table.key_env and not self._is_export:
                same = new.table.key_env in provider.key.variables
            else:
                renamed = new.id != wanted and bool(re.fullmatch(rf"{re.escape(wanted)}-\d+", provider.id))
                in_settings = provider.id in self._settings.providers or not found.fields
                changes_it = new.id == provider.id and new.table != provider.table
                same = in_settings and (renamed or provider.id == wanted) and not changes_it
            if same:
                return provider.id
        return None


def _id_for(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name).strip("-.")[:60] or "imported"


async def _keys_of(provider: Provider) -> list[Secret | None]:
    """The key in use, and a stored one that a variable hides."""
    keys = []
    for source in (provider.key, replace(provider.key, variables=())):
        with suppress(TohError):
            keys.append(await find_key(source, provider.id))
    return keys


class _Export(Struct, kw_only=True):
    """toh's own export: the provider settings and the default model, without any key."""

    version: int
    model: str | None = None
    providers: dict[str, Json]


def export_providers(settings: Settings) -> str:
    saved = {*settings.providers, *stored_keys()}
    providers = [provider for provider in configured_providers(settings) if provider.id in saved]
    tables = {provider.id: msgspec.to_builtins(provider.table) for provider in providers}
    data = msgspec.json.encode(_Export(version=_EXPORT_VERSION, model=settings.model, providers=tables))
    # A key could have been typed into a name.
    return add_known_keys(Redactor(), settings).redact(printable_json(msgspec.json.format(data)).decode())


def _read_export(scan: ImportScan, source: str) -> None:
    """`source` is a path, or `-` for stdin."""
    path = Path(os.path.expanduser(source))
    if source != "-" and not path.exists():
        hint = suggest(
            "Give claude-code, codex, opencode, pi, cc-switch, or a file from {}.", "toh providers export"
        )
        raise TohError("USAGE", f"There is no file {source}.", hint)
    data, name = (sys.stdin.buffer.read(), "the input") if source == "-" else (contents(path), source)
    export = parse(data, _Export, f"{name} as an export of toh's")
    if export.version > _EXPORT_VERSION:
        raise TohError("CONFIG", f"A newer toh wrote {name}.", "Upgrade toh.")
    scan.providers += [FoundProvider(id, fields) for id, fields in export.providers.items()]
    if export.model:
        provider, _, model = export.model.partition("/")
        scan.default_model = (provider, model)
