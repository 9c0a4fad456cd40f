"""Refreshes the models.dev data, or one provider's own list of models."""

import asyncio
import gzip
import os
import zlib
from collections.abc import Callable
from io import BytesIO
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from toh_cli.config.settings import Settings
from toh_cli.core.errors import TohError
from toh_cli.core.storage import write_atomically
from toh_cli.manage.endpoints import served_models
from toh_cli.net.client import HttpClient
from toh_cli.providers.catalog import (
    Catalog,
    CatalogData,
    Vendor,
    cache_file,
    current_catalog,
    encode_catalog,
)
from toh_cli.providers.model_registry import load_discovered_models, save_discovered_models
from toh_cli.providers.models_dev import read_models_dev
from toh_cli.providers.presets import all_presets
from toh_cli.providers.provider import enabled_provider, origin_of
from toh_cli.providers.route import Model

MODELS_DEV = "https://models.dev/api.json"
_MAX_CATALOG_BYTES = 64 * 1024 * 1024
_GZIP_MARK = b"\x1f\x8b"

Progress = Callable[[int], None]


class ModelChanges(Struct, frozen=True):
    """What a refresh did. Models are named `PROVIDER/MODEL`."""

    total: int
    added: list[str]
    removed: list[str]
    changed: list[str]
    kept_hosts: list[str] = []  # Providers that the new data would have moved to another host.

    @property
    def by_kind(self) -> dict[str, list[str]]:
        return {"added": self.added, "removed": self.removed, "changed": self.changed}


async def refresh_catalog(
    client: HttpClient, source: str = MODELS_DEV, progress: Progress | None = None, *, only: str | None = None
) -> ModelChanges:
    """`progress` is told the bytes received so far.

    Vendors missing from `source` stay as they are. With `only`, so do all vendors but that one.
    """
    fresh = await fetch_catalog(client, source, progress)
    if only is not None:
        if only not in fresh.vendors:
            raise TohError("CATALOG_REFRESH_FAILED", f"{source} has no provider {only}.")
        fresh.vendors, fresh.date = {only: fresh.vendors[only]}, ""  # The catalog keeps its old date.
    return await asyncio.to_thread(_save_catalog, fresh)


def _save_catalog(fresh: CatalogData) -> ModelChanges:
    catalog = current_catalog()
    before, after = catalog.contents(), catalog.contents()
    guard = _KeyGuard(catalog)
    for key, vendor in fresh.vendors.items():
        after.vendors[key] = guard.vendor(key, vendor)
        after.models[key] = [guard.model(key, after.vendors[key], model) for model in fresh.models[key]]
    after.date = max(fresh.date, catalog.date)
    write_atomically(cache_file(), encode_catalog(after))
    return replace(_compare(_by_name(before), _by_name(after)), kept_hosts=guard.kept_hosts)


async def refresh_provider(client: HttpClient, settings: Settings, provider_id: str) -> ModelChanges:
    """Refresh the list that the provider's own endpoint reports."""
    provider = enabled_provider(settings, provider_id)
    before = load_discovered_models(provider)
    reports = await served_models(client, provider)
    await asyncio.to_thread(save_discovered_models, provider, reports)
    return _compare(
        {f"{provider_id}/{id}": report for id, report in before.items()},
        {f"{provider_id}/{report.id}": report for report in reports},
    )


async def fetch_catalog(client: HttpClient, source: str, progress: Progress | None = None) -> CatalogData:
    """From a URL, which gets no credential, or from a file, which can be gzipped."""
    is_url = source.lower().startswith(("http://", "https://"))
    try:
        data = await _download(client, source, progress) if is_url else _read(source)
        if data.startswith(_GZIP_MARK):
            data = gzip.GzipFile(fileobj=BytesIO(data)).read(_MAX_CATALOG_BYTES + 1)
        if len(data) > _MAX_CATALOG_BYTES:
            raise ValueError(f"it is larger than {_MAX_CATALOG_BYTES >> 20} MiB")
        return await asyncio.to_thread(read_models_dev, data)
    except TohError as error:
        message = f"Cannot download the catalog. {error.message}"
        raise TohError("CATALOG_REFRESH_FAILED", message, status=error.status) from error
    except (OSError, ValueError, msgspec.DecodeError, EOFError, RecursionError, zlib.error) as error:
        why = getattr(error, "strerror", None) or error
        hint = f"The previous catalog is still in use. The source must be in the format of {MODELS_DEV}."
        message = f"Cannot read a catalog from {source}: {why}."
        raise TohError("CATALOG_REFRESH_FAILED", message, hint) from error


def _compare(before: dict[str, object], after: dict[str, object]) -> ModelChanges:
    return ModelChanges(
        total=len(after),
        added=sorted(after.keys() - before.keys()),
        removed=sorted(before.keys() - after.keys()),
        changed=sorted(name for name in after.keys() & before.keys() if after[name] != before[name]),
    )


async def _download(client: HttpClient, url: str, progress: Progress | None) -> bytes:
    body = bytearray()
    async with client.stream("GET", url, timeout=30.0, follow_redirects=True) as reply:
        async for chunk in reply.chunks:
            body += chunk
            if progress:
                progress(len(body))
            if len(body) > _MAX_CATALOG_BYTES:
                break
    return bytes(body)


def _read(path: str) -> bytes:
    with Path(os.path.expanduser(path)).open("rb") as file:
        return file.read(_MAX_CATALOG_BYTES + 1)


def _by_name(contents: CatalogData) -> dict[str, object]:
    return {f"{key}/{model.id}": model for key, models in contents.models.items() for model in models}


class _KeyGuard:
    """Keeps downloaded data from sending a key to a host that did not get it before."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._presets = all_presets(catalog)
        self.kept_hosts: list[str] = []
        self._hosts_of_variable: dict[str, set[str]] = {}
        for preset in self._presets.values():
            for name in preset.key_variables:
                self._hosts_of_variable.setdefault(name, set()).add(origin_of(preset.base_url))

    def vendor(self, key: str, fresh: Vendor) -> Vendor:
        host = origin_of(fresh.base_url)
        if key not in self._presets:
            own = [name for name in fresh.key_variables if host in self._hosts_of_variable.get(name, {host})]
            return replace(fresh, key_variables=tuple(own))
        known = self._catalog.vendors.get(key, Vendor(fresh.name))
        kept = replace(fresh, api=fresh.api or known.api, key_variables=known.key_variables)
        if fresh.base_url and host in (origin_of(known.base_url), origin_of(self._presets[key].base_url)):
            return kept
        if fresh.base_url:
            self.kept_hosts.append(key)
        return replace(kept, base_url=known.base_url, api=known.api)

    def model(self, key: str, vendor: Vendor, fresh: Model) -> Model:
        if not fresh.base_url:
            return fresh
        known = self._catalog.models(key)
        home = self._presets[key].base_url if key in self._presets else vendor.base_url
        if origin_of(fresh.base_url) in map(origin_of, {home, *(model.base_url for model in known.values())}):
            return fresh
        previous = known.get(fresh.id)
        return replace(fresh, base_url=previous.base_url if previous else "", api=previous and previous.api)
