"""Uploads image versions to the Files API. Each is uploaded once, and used until it is about to expire."""

import asyncio
import hashlib
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Meta, Struct

from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.storage import PRIVATE, Versioned, locked, read_document, write_atomically
from toh_cli.images.store import digest_in
from toh_cli.images.versions import ImageVersion, SharedWork
from toh_cli.net.classify import error_matches
from toh_cli.net.client import HttpClient
from toh_cli.providers.auth import request_headers
from toh_cli.providers.route import Route
from toh_cli.transports.images.selection import limits_for

OWN_PREFIX = "toh-"
_PURPOSE = "user_data"
_PAGE_SIZE = 1000
_INDEX_VERSION = 1
_STORAGE_FULL = r"quota|storage|stored files|file count|too many files"

T = TypeVar("T")
FileId = Annotated[str, Meta(min_length=1)]

_uploads = SharedWork[str]()


class RemoteFile(Struct, frozen=True):
    """Times are seconds since 1970."""

    id: FileId
    filename: str
    bytes: int
    created_at: int
    expires_at: int | None = None


class _UploadResponse(RemoteFile, frozen=True, kw_only=True):
    """An upload's reply, which is rejected if it lacks any of these fields."""

    object: Literal["file"]
    purpose: str
    expires_at: int


class _FileList(Struct):
    data: list[RemoteFile]
    has_more: bool = False


class Upload(Struct, frozen=True):
    file_id: FileId
    expires_at: int


class _IndexFile(Versioned):
    uploads: dict[str, Upload]


class UploadIndex:
    """Uploads by variant id. Every method blocks."""

    def __init__(self, scope: str) -> None:
        self._path = paths.cache_dir() / "uploads" / f"{scope}.json"

    def usable(self, margin: float) -> dict[str, Upload]:
        """The uploads with more than `margin` seconds to live. A damaged index reads as empty."""
        try:
            document = read_document(self._path, _IndexFile, _INDEX_VERSION)
        except ValueError:
            return {}
        uploads = document.uploads if document else {}
        deadline = time.time() + margin
        return {variant: upload for variant, upload in uploads.items() if upload.expires_at > deadline}

    def update(self, added: Mapping[str, Upload], removed: Collection[str] = ()) -> None:
        """`removed` holds file ids, not variants, so that another toh's fresh upload of a variant stays."""
        with locked(self._path):
            kept = {variant: each for variant, each in self.usable(0).items() if each.file_id not in removed}
            index = _IndexFile(_INDEX_VERSION, {**kept, **added})
            write_atomically(self._path, msgspec.json.encode(index), PRIVATE)


class Uploads:
    """One account's files at the Files API, and the local index of them."""

    def __init__(self, client: HttpClient, route: Route, headers: Mapping[str, str]) -> None:
        self._client, self._base_url, self._headers = client, route.base_url, headers
        self._limits = limits_for(route)
        self._timeout = min(self._limits.upload_timeout, route.idle_timeout)
        # An id means nothing at another endpoint or under another key.
        key = headers.get("authorization", "").removeprefix("Bearer ")
        self._scope = hashlib.sha256(f"{route.base_url}\0{key}".encode()).hexdigest()
        self._index = UploadIndex(self._scope)

    @classmethod
    async def open(cls, client: HttpClient, route: Route, session_id: str | None = None) -> Self:
        return cls(client, route, await request_headers(client, route, session_id=session_id))

    async def file_ids(self, versions: Sequence[ImageVersion]) -> dict[str, str]:
        """The file ids, by image id. If an upload fails, the earlier ones stay in the index."""
        known = await self._usable()
        ids = {v.image_id: known[v.variant].file_id for v in versions if v.variant in known}
        for version in versions:
            if version.image_id not in ids:
                ids[version.image_id] = await self._share_upload(version, in_use=set(ids.values()))
        return ids

    async def forget(self, file_ids: Collection[str]) -> None:
        await asyncio.to_thread(self._index.update, {}, file_ids)

    async def release(self, file_ids: Collection[str]) -> None:
        """Delete uploads. They leave the index first, so that no request names one that is gone."""
        await self.forget(set(file_ids))
        for file_id in file_ids:
            await self._delete(file_id)

    async def _usable(self) -> dict[str, Upload]:
        return await asyncio.to_thread(self._index.usable, self._limits.refresh_margin)

    async def _share_upload(self, version: ImageVersion, in_use: set[str]) -> str:
        try:
            async with asyncio.timeout(self._timeout):
                return await _uploads.run(
                    (self._scope, version.variant), lambda: self._resolve(version, in_use)
                )
        except TimeoutError as error:
            raise TohError("TIMEOUT", f"The upload took more than {self._timeout:g} s.") from error

    async def _resolve(self, version: ImageVersion, in_use: set[str]) -> str:
        if upload := (await self._usable()).get(version.variant):  # Another request got there first.
            return upload.file_id
        try:
            upload = await self._upload(version)
        except TohError as error:
            # An empty balance and a rate limit are called quotas too, and deleting files would cure neither.
            is_about_account = error.status in (None, 401, 402) or error.reason == "RATE_LIMIT"
            if is_about_account or not error_matches(error, _STORAGE_FULL):
                raise
            oldest = await self.own_files(self._limits.cleanup_batch)
            await self.release([file.id for file in oldest if file.id not in in_use])
            upload = await self._upload(version)
        await asyncio.to_thread(self._index.update, {version.variant: upload})
        return upload.file_id

    async def _upload(self, version: ImageVersion) -> Upload:
        suffix = version.media_type.removeprefix("image/")
        name = f"{digest_in(version.image_id)[:16]}-{version.variant[:8]}.{suffix}"
        data = await asyncio.to_thread(version.path.read_bytes)
        lifetime = self._limits.upload_lifetime
        expiry = {"expires_after[anchor]": "created_at", "expires_after[seconds]": lifetime}
        files = {"file": (OWN_PREFIX + name, data, version.media_type)}
        body = await self._fetch("POST", data={"purpose": _PURPOSE, **expiry}, files=files)
        stored = _decode(body, _UploadResponse)
        if stored.bytes != len(data):
            message = f"The Files API stored {stored.bytes} bytes of an upload of {len(data)}."
            raise TohError("MALFORMED_RESPONSE", message)
        return Upload(stored.id, stored.expires_at)

    async def own_files(self, at_most: int | None = None) -> list[RemoteFile]:
        """The files that any toh has uploaded to this account, oldest first."""
        query: dict[str, str | int] = {"purpose": _PURPOSE, "order": "asc", "limit": _PAGE_SIZE}
        own: dict[str, RemoteFile] = {}
        cursors: set[str] = set()
        while True:
            page = _decode(await self._fetch("GET", params=query), _FileList)
            own |= {file.id: file for file in page.data if file.filename.startswith(OWN_PREFIX)}
            if not (page.has_more and page.data) or (at_most and len(own) >= at_most):
                return list(own.values())[:at_most]
            query["after"] = cursor = page.data[-1].id
            if cursor in cursors:
                raise TohError("MALFORMED_RESPONSE", "The Files API sent the same page of its list twice.")
            cursors.add(cursor)

    async def _delete(self, file_id: str) -> None:
        """A file that is already gone counts as deleted."""
        try:
            body = await self._fetch("DELETE", f"/{quote(file_id, safe='')}")
        except TohError as error:
            if error.status == 404:
                return
            raise
        if not _decode(body, dict[str, Any]).get("deleted"):
            raise TohError("MALFORMED_RESPONSE", f"The Files API did not confirm that {file_id} is deleted.")

    async def _fetch(self, method: str, path: str = "", **request: Any) -> bytes:
        url = f"{self._base_url}/files{path}"
        return await self._client.fetch(method, url, timeout=self._timeout, headers=self._headers, **request)


def _decode(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise TohError("MALFORMED_RESPONSE", f"The Files API sent an unusable reply: {error}.") from error
