"""Derived versions of a stored image: one within a model's budget, and a thumbnail. Each is made once."""

import asyncio
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from toh_cli.core.messages import Image
from toh_cli.core.storage import PRIVATE, write_atomically
from toh_cli.images import Size, fit_area, fit_side
from toh_cli.images.store import ImageLost, derived_folder, load_image, stored_path

T = TypeVar("T")

_TRANSFORM_VERSION = 1  # Raise it with any change that alters a version's bytes.
_QUALITIES = (85, 80)
# A cached file's name holds its size and format, so that a request which sends only an id never opens it.
_CACHED_NAME = r"[0-9a-f]+-(?P<width>\d+)x(?P<height>\d+)-(?P<bytes>\d+)\.(?P<format>\w+)"

Rgb = tuple[int, int, int]

_BACKGROUND = (128, 128, 128)  # Shows through transparent pixels, on a dark terminal or a light one.


class SharedWork(Generic[T]):
    """One task for all callers that want the same result. It is cancelled when the last one stops waiting."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[T]] = {}
        self._waiters = Counter[Hashable]()

    async def run(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        key = asyncio.get_running_loop(), key  # A task can be awaited only on its own event loop.
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(work())
        self._waiters[key] += 1
        try:
            return await asyncio.shield(self._tasks[key])
        finally:
            self._waiters[key] -= 1
            if not self._waiters[key]:
                del self._waiters[key]
                self._tasks.pop(key).cancel()


class ImageBudget(Struct, frozen=True):
    pixels: int
    bytes: int
    side: int
    webp: bool


class ImageVersion(Struct, frozen=True):
    variant: str  # The digest of everything that decides the bytes.
    image_id: str
    media_type: str
    size: Size
    bytes: int
    path: Path


_transforms = SharedWork[ImageVersion]()


async def request_version(image: Image, budget: ImageBudget) -> ImageVersion:
    """Raises `ImageLost` when the version has to come from a stored image that is gone."""
    recipe = msgspec.json.encode((_TRANSFORM_VERSION, image.id, budget, _QUALITIES))
    variant = hashlib.sha256(recipe).hexdigest()
    size = fit_area(fit_side((image.width, image.height), budget.side), budget.pixels)
    fits = size == (image.width, image.height) and image.size <= budget.bytes
    if fits and (budget.webp or image.media_type != "image/webp"):
        stored = ImageVersion(variant, image.id, image.media_type, size, image.size, stored_path(image.id))
        if not _is_whole(stored):
            raise ImageLost
        return stored
    if cached := _cached(image, variant):
        return cached
    return await _transforms.run(variant, lambda: _transform(image, variant, size, budget))


def has_alpha(version: ImageVersion) -> bool:
    from toh_cli.images.processing import open_image

    with suppress(OSError):
        return open_image(version.path.read_bytes()).has_transparency_data
    return False


def _cached(image: Image, variant: str) -> ImageVersion | None:
    for path in derived_folder(image.id).glob("*.*"):
        if path.name.startswith(variant) and (match := re.fullmatch(_CACHED_NAME, path.name)):
            size, media_type = (int(match["width"]), int(match["height"])), f"image/{match['format']}"
            version = ImageVersion(variant, image.id, media_type, size, int(match["bytes"]), path)
            if _is_whole(version):
                return version
    return None


def _is_whole(version: ImageVersion) -> bool:
    with suppress(OSError):
        return version.path.stat().st_size == version.bytes
    return False


async def _transform(image: Image, variant: str, size: Size, budget: ImageBudget) -> ImageVersion:
    from toh_cli.images.processing import encode_within, open_image, plain_pixels

    pixels = await asyncio.to_thread(lambda: plain_pixels(open_image(load_image(image)), size))
    made = await encode_within(pixels, budget.bytes, _QUALITIES, webp=budget.webp)
    (width, height), suffix = made.size, made.media_type.removeprefix("image/")
    path = derived_folder(image.id) / f"{variant}-{width}x{height}-{len(made.data)}.{suffix}"
    await asyncio.to_thread(write_atomically, path, made.data, PRIVATE)
    return ImageVersion(variant, image.id, made.media_type, made.size, len(made.data), path)


async def thumbnail(image: Image, columns: int, rows: int) -> list[list[Rgb]]:
    """Rows of pixels that fill at most `columns` by `rows` cells; empty when the image is lost.

    The number of rows is even: a `▀` shows one pixel in its foreground and the one below in its background.
    """
    try:
        return await asyncio.to_thread(_sample, image, columns, rows)
    except ImageLost:
        return []


def _sample(image: Image, columns: int, rows: int) -> list[list[Rgb]]:
    from PIL import Image as Pillow

    from toh_cli.images.processing import open_image, plain_pixels

    scale = min(1, columns / image.width, 2 * rows / image.height)
    width, height = max(1, round(image.width * scale)), 2 * max(1, round(image.height * scale / 2))
    pixels = plain_pixels(open_image(load_image(image)), (width, height)).convert("RGBA")
    flat = Pillow.alpha_composite(Pillow.new("RGBA", pixels.size, _BACKGROUND), pixels).tobytes()
    colours = list(zip(flat[0::4], flat[1::4], flat[2::4], strict=True))
    return [colours[start : start + width] for start in range(0, len(colours), width)]
