"""Normalised images, each kept under the digest of its bytes, so that a session outlives the original."""

import asyncio
import hashlib
import os
import re
from contextvars import ContextVar
from pathlib import Path

from toh_cli.core import paths
from toh_cli.core.errors import TohError
from toh_cli.core.messages import Image
from toh_cli.core.storage import PRIVATE, write_atomically
from toh_cli.images import MAX_SOURCE_BYTES, MIB

_SIGNATURE = rb"(?s)\x89PNG\r\n\x1a\n|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP"
_temporary_folder: ContextVar[Path | None] = ContextVar("temporary images", default=None)


class ImageLost(Exception):
    """The store does not hold the image, or holds other bytes under its name."""


class TemporaryImages:
    """For a conversation that is not stored: its images go to a folder that `close` deletes."""

    def __init__(self, folder: Path | None = None) -> None:
        parent = os.environ.get("TMPDIR") or "/tmp"
        self._folder = folder or Path(parent, f"toh-images-{os.urandom(12).hex()}")

    def use(self) -> None:
        """Use the folder in the running task or thread, and in any that it starts."""
        _temporary_folder.set(_temporary_folder.get() or self._folder)

    def close(self) -> None:
        _remove_folder(self._folder)


def temporary_folder() -> Path | None:
    return _temporary_folder.get()


def looks_like_image(head: bytes) -> bool:
    """Whether a file that starts with `head`, 12 bytes or more, claims to be a PNG, JPEG, GIF or WebP."""
    return re.match(_SIGNATURE, head) is not None


async def store_image(data: bytes, name: str) -> Image:
    """Check, normalise and keep an image. `name` is what messages call it."""
    if not looks_like_image(data):
        hint = "Convert it to one of these, or leave it out."
        raise TohError("UNSUPPORTED_CONTENT", f"{name} is not a PNG, JPEG, WebP or GIF image.", hint)
    if len(data) > MAX_SOURCE_BYTES:
        message = f"The image {name} is larger than {MAX_SOURCE_BYTES // MIB} MiB."
        raise TohError("UNSUPPORTED_CONTENT", message, "Crop it or scale it down.")
    from toh_cli.images.processing import normalise

    stored = await normalise(data, name)
    image = Image(_id_of(stored.data), stored.media_type, *stored.size, len(stored.data), name)
    await asyncio.to_thread(write_atomically, stored_path(image.id), stored.data, PRIVATE)
    return image


def load_image(image: Image) -> bytes:
    try:
        data = stored_path(image.id).read_bytes()
    except OSError as error:
        raise ImageLost from error
    if _id_of(data) != image.id:
        raise ImageLost
    return data


def free_images(candidates: set[str], still_used: set[str]) -> None:
    """Delete the images among `candidates` that nothing uses, with all that was made from them."""
    for image_id in candidates - still_used:
        stored_path(image_id).unlink(missing_ok=True)
        _remove_folder(derived_folder(image_id))


def stored_path(image_id: str) -> Path:
    path, temporary = paths.data_dir() / "images" / digest_in(image_id), _temporary_folder.get()
    return temporary / path.name if temporary and not path.exists() else path


def derived_folder(image_id: str) -> Path:
    """Where the cache keeps what belongs to one image."""
    if (original := stored_path(image_id)).parent == _temporary_folder.get():
        return original.with_suffix(".versions")
    return paths.cache_dir() / "images" / digest_in(image_id)


def digest_in(image_id: str) -> str:
    """The id's hex digits. An id from a damaged log must not become a path that leaves the store."""
    match = re.fullmatch(r"sha256:([0-9a-f]{64})", image_id)
    return match[1] if match else "invalid"


def _id_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _remove_folder(folder: Path) -> None:
    if folder.exists():
        from shutil import rmtree

        rmtree(folder, ignore_errors=True)
