"""One model call that has images in it, and how it recovers from lost uploads and refused images."""

import asyncio
import base64
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from toh_cli.core.errors import TohError, explain
from toh_cli.core.events import Emit, Notice
from toh_cli.core.messages import AssistantMessage
from toh_cli.core.storage import write_atomically
from toh_cli.images.store import derived_folder
from toh_cli.images.versions import ImageVersion, has_alpha
from toh_cli.net.classify import error_matches, has_word
from toh_cli.net.client import HttpClient
from toh_cli.providers.route import Route
from toh_cli.transports.images.selection import ImagePlan, ImageSlot, limits_for, omission_notices
from toh_cli.transports.images.uploads import Uploads
from toh_cli.transports.request import Request, RequestImage

Exchange = Callable[[Request], Awaitable[AssistantMessage]]

_FILE = r"(?<![a-z])file"
_GONE = (
    r"expired|not[ _-]?found|deleted|do(es)? not exist|not created under (this|your) account"
    r"|invalid.{0,20}file[ _-]?(id|api)|file[ _-]?(id|api).{0,20}invalid"
)
_NO_VISION = r"(not support|no endpoints).{0,40}image|image.{0,40}(not|only) supported"
_BAD_IMAGE = (
    r"(unsupported|invalid|too many|at most|unknown variant"
    r"|(cannot|could not|unable to|failed to) (read|load|decode|process)).{0,40}image"
    r"|image.{0,40}(unsupported|invalid|not valid|cannot be decoded|exceed|too (large|small)|not allowed)"
)


class ImageSender:
    """Calls `exchange` with the request's images laid out and its `images` filled in.

    `exchange` is called again if the provider has lost an upload (once only), or refuses an image from an
    earlier turn. A refused image from this turn is an error.
    """

    def __init__(self, route: Route, request: Request, emit: Emit) -> None:
        self._route, self._request, self._emit = route, request, emit
        self._uploads: Uploads | None = None  # None when the request has to go inline.
        self._plan = ImagePlan(request.messages, limits_for(route))
        self._file_ids: dict[str, str] = {}  # By image id, as last sent.
        self._notified: set[str] = set()

    async def send(self, client: HttpClient, exchange: Exchange) -> AssistantMessage:
        if self._route.files_api:
            self._uploads = await Uploads.open(client, self._route, self._request.session_id)
        if self._route.model.images:
            await self._plan.choose_versions()
            for slot, version in self._plan.sent:
                if self._marker("refused", slot, version.variant).exists():
                    slot.outcome = "refused"
        may_upload_again = True
        while True:
            request = await self._prepare()
            try:
                return await exchange(request)
            except TohError as error:
                if await self._forget_stale_ids(error):
                    if not may_upload_again:
                        error.is_retried = False  # Whatever its status, more uploads would fare no better.
                        raise
                    may_upload_again = False
                elif self._plan.sent and _is_image_refused(error):
                    await self._leave_out_refused(error)
                else:
                    raise

    async def _prepare(self) -> Request:
        images = await self._uploaded() or await self._inline()
        if self._request.purpose == "turn" and (left_out := self._plan.left_out):
            untold = await asyncio.to_thread(lambda: [slot for slot in left_out if self._is_untold(slot)])
            self._notify(*omission_notices(untold, self._route.model.id))
        return replace(self._request, messages=self._plan.lay_out(), images=images)

    async def _uploaded(self) -> dict[str, RequestImage]:
        """Every image by id, or none: a request never mixes ids with inline images."""
        versions, self._file_ids = self._plan.versions, {}
        if not (self._uploads and versions):
            return {}
        try:
            self._file_ids = await self._uploads.file_ids(versions)
        except (TohError, OSError) as error:
            self._uploads = None
            if any(slot.is_new for slot in self._plan.slots):
                self._notify(f"Uploading failed, so images go inside the request. {explain(error).message}")
            return {}
        return {v.image_id: RequestImage(v.media_type, file_id=self._file_ids[v.image_id]) for v in versions}

    async def _inline(self) -> dict[str, RequestImage]:
        self._plan.fit_inline()
        versions = set(self._plan.versions)
        return await asyncio.to_thread(lambda: {version.image_id: _encode(version) for version in versions})

    async def _forget_stale_ids(self, error: TohError) -> bool:
        is_stale = error.status is not None and error_matches(error, _FILE) and error_matches(error, _GONE)
        if not (self._uploads and self._file_ids and is_stale):
            return False
        try:
            await self._uploads.forget(self._blamed_ids(error) or set(self._file_ids.values()))
        except (TohError, OSError):  # The index would offer the same ids again.
            self._uploads = None
        return True

    async def _leave_out_refused(self, error: TohError) -> None:
        named = self._blamed_ids(error)
        carried = self._plan.sent
        suspects = [(slot, v) for slot, v in carried if self._file_ids.get(v.image_id) in named] or carried
        refusal = await asyncio.to_thread(_refusal_error, error, suspects)  # It reads the images.
        # Images of earlier turns have usually been accepted before, so those of this turn go first.
        recent = [(slot, v) for slot, v in suspects if slot.in_this_turn and self._request.purpose == "turn"]
        for slot, version in recent or suspects:
            await asyncio.to_thread(write_atomically, self._marker("refused", slot, version.variant), b"")
            slot.outcome = "refused"
        if recent:
            raise refusal from error
        self._notify(refusal.message)

    def _blamed_ids(self, error: TohError) -> set[str]:
        return {id for id in self._file_ids.values() if has_word(error.detail, id)}

    def _is_untold(self, slot: ImageSlot) -> bool:
        """Whether the user has yet to be told that this image is left out. Also records them as told."""
        told = self._marker("told", slot, str(slot.outcome))
        if is_untold := not told.exists():
            with suppress(TohError, OSError):  # At worst the notice is repeated.
                write_atomically(told, b"")
        return is_untold

    def _marker(self, kind: str, slot: ImageSlot, detail: str) -> Path:
        """The empty file that records a fact about this attachment, for this session, model and `detail`."""
        context = f"{self._request.session_id}\0{self._route.provider}\0{self._route.model.id}"
        digest = hashlib.sha256(f"{context}\0{slot.anchor}\0{detail}".encode()).hexdigest()
        return derived_folder(slot.image.id) / f"{kind}-{digest}"

    def _notify(self, *messages: str) -> None:
        for message in messages:
            if self._request.purpose == "turn" and message not in self._notified:
                self._notified.add(message)
                self._emit(Notice(message))


def _encode(version: ImageVersion) -> RequestImage:
    return RequestImage(version.media_type, base64.b64encode(version.path.read_bytes()).decode())


def _is_image_refused(error: TohError) -> bool:
    if error.reason == "SERVER":  # Local servers answer 500 for a model that has no vision.
        return error_matches(error, _NO_VISION)
    if error.reason in ("AUTH", "QUOTA", "CONTEXT_WINDOW_EXCEEDED") or error.kind.retried:
        return False
    if error.status == 413:
        return True
    return error.status is not None and error_matches(error, f"{_BAD_IMAGE}|{_NO_VISION}")


def _refusal_error(error: TohError, suspects: Sequence[tuple[ImageSlot, ImageVersion]]) -> TohError:
    """`error`, saying which image it is about, or which ones it may be about."""
    described = "; ".join(_describe(slot, version) for slot, version in suspects)
    subject = "the image" if len(suspects) == 1 else "one of these images:"
    return TohError(
        "INVALID_REQUEST" if error.kind.retried else error.reason,
        f"The provider refused {subject} {described}. {error.message}",
        "The session can go on without it. To try again, attach it in another form or choose another model.",
        status=error.status,
        request_id=error.request_id,
    )


def _describe(slot: ImageSlot, version: ImageVersion) -> str:
    place = f"message {slot.message}, image {slot.position}"
    colours = "sRGBA" if has_alpha(version) else "sRGB"
    width, height = version.size
    return f"{slot.name} ({place}, {version.media_type}, 8-bit {colours}, {width}x{height})"
