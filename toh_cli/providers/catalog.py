"""The models.dev data: the bundled snapshot, or a newer one that `refresh-catalog` cached.

A catalog file is one line of JSON, the index, followed by each vendor's models as compressed JSON
and a CRC-32 of it all. A turn therefore decodes the index and one vendor's part.
"""

import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from toh_cli.core import paths
from toh_cli.core.errors import Hint, suggest
from toh_cli.core.options import WireApi
from toh_cli.providers.route import Model

BUNDLED = Path(__file__).with_name("catalog.bin")
SOURCE = "https://models.dev (MIT licence)"
STALE_DAYS = 60
REFRESH = suggest("{} fetches the current one.", "toh refresh-catalog", "F5")
# The only variables that downloaded data may put into a URL.
URL_VARIABLES = {
    *("AWS_REGION", "AZURE_RESOURCE_NAME", "AZURE_COGNITIVE_SERVICES_RESOURCE_NAME", "CLOUDFLARE_ACCOUNT_ID"),
    *("DATABRICKS_HOST", "INFOMANIAK_PRODUCT_ID", "NEON_AI_GATEWAY_BASE_URL", "SNOWFLAKE_ACCOUNT"),
}
_DAY = 24 * 3600


class Vendor(Struct, frozen=True, omit_defaults=True):
    name: str
    base_url: str = ""
    api: WireApi | None = None  # None: a format that toh does not speak, or not known from the catalog.
    key_variables: tuple[str, ...] = ()


class CatalogData(Struct):
    """A whole catalog in memory."""

    vendors: dict[str, Vendor]
    models: dict[str, list[Model]]
    date: str = ""  # Of the newest change in the data, not of the download.


class _Index(Struct):
    version: Literal[1]
    source: str
    date: str
    vendors: dict[str, Vendor]
    parts: dict[str, tuple[int, int]]  # Where each vendor's models start and end.


class Catalog:
    def __init__(self, data: bytes) -> None:
        end = data.find(b"\n")
        self._index = msgspec.json.decode(data[:end], type=_Index)
        self._parts = memoryview(data)[end + 1 :]
        self._models: dict[str, dict[str, Model]] = {}
        self.date = self._index.date
        self.vendors: Mapping[str, Vendor] = self._index.vendors

    @property
    def is_stale(self) -> bool:
        return self.date < utc_date(days_ago=STALE_DAYS)

    @property
    def stale_hint(self) -> Hint:
        return REFRESH.after(f"The model catalog dates from {self.date}, so costs are estimates.")

    def models(self, vendor: str) -> Mapping[str, Model]:
        if vendor not in self._index.parts:
            return {}
        if vendor not in self._models:
            start, end = self._index.parts[vendor]
            listed = msgspec.json.decode(zlib.decompress(self._parts[start:end]), type=list[Model])
            self._models[vendor] = {model.id: model for model in listed}
        return self._models[vendor]

    def contents(self) -> CatalogData:
        models = {key: list(self.models(key).values()) for key in self.vendors}
        return CatalogData(dict(self.vendors), models, self.date)


def utc_date(days_ago: int = 0) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(time.time() - days_ago * _DAY))


def daily_reminder(front_end: str) -> Hint | None:
    """A reminder that the catalog is stale, given at most once a day in each front end."""
    catalog, reminded = current_catalog(), paths.cache_dir() / f"catalog-reminded-{front_end}"
    with suppress(OSError):  # A cache that cannot be written could not take a new catalog either.
        if catalog.is_stale and not (reminded.exists() and time.time() - reminded.stat().st_mtime < _DAY):
            reminded.parent.mkdir(parents=True, exist_ok=True)
            reminded.touch()
            return catalog.stale_hint
    return None


def cache_file() -> Path:
    return paths.cache_dir() / "catalog.bin"


def current_catalog() -> Catalog:
    path = cache_file()
    try:
        status = path.stat()
    except OSError:
        return bundled_catalog()
    return _cached_or_bundled(path, (status.st_ino, status.st_mtime_ns))


@lru_cache(maxsize=1)
def bundled_catalog() -> Catalog:
    return Catalog(BUNDLED.read_bytes())


@lru_cache(maxsize=1)
def _cached_or_bundled(path: Path, _revision: object) -> Catalog:
    bundled = bundled_catalog()
    try:
        data = path.read_bytes()
        if b"\n" not in data or zlib.crc32(memoryview(data)[:-4]).to_bytes(4) != data[-4:]:
            # No fsync, since this can run on the event loop. The checksum would catch a torn copy.
            path.write_bytes(BUNDLED.read_bytes())
            return bundled
        cached = Catalog(data)
    except (OSError, msgspec.DecodeError):  # Unreadable, or whole but written by another version of toh.
        return bundled
    return cached if cached.date >= bundled.date else bundled  # An upgrade of toh can bring newer data.


def encode_catalog(contents: CatalogData, source: str = SOURCE) -> bytes:
    body, parts = bytearray(), {}
    for key, models in sorted(contents.models.items()):
        start = len(body)
        body += zlib.compress(msgspec.json.encode(models), 9)
        parts[key] = (start, len(body))
    index = _Index(1, source, contents.date, dict(sorted(contents.vendors.items())), parts)
    data = msgspec.json.encode(index) + b"\n" + body
    return data + zlib.crc32(data).to_bytes(4)
