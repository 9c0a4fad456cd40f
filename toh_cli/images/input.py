"""Images from the user's terminal: the clipboard, and paths that are pasted or dropped."""

import asyncio
import base64
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from toh_cli.core.errors import TohError
from toh_cli.core.messages import Image
from toh_cli.core.paths import typed_path
from toh_cli.images import IMAGE_SUFFIXES
from toh_cli.images.store import looks_like_image, store_image

_TIMEOUT = 10.0  # PowerShell takes seconds to start.
_MEDIA_TYPES = ("image/png", "image/jpeg", "image/webp", "image/gif")
_POWERSHELL = (
    "Add-Type -AssemblyName System.Windows.Forms, System.Drawing; "
    "$image = [Windows.Forms.Clipboard]::GetImage(); "
    "if ($image) { $png = New-Object IO.MemoryStream; "
    "$image.Save($png, [Drawing.Imaging.ImageFormat]::Png); [Convert]::ToBase64String($png.ToArray()) }"
)

_MAX_PASTE_LENGTH = 16 * 1024
_WINDOWS_DRIVE = r"([A-Za-z]):[\\/](.*)"


class _ClipboardReader(NamedTuple):
    command: tuple[str, ...]
    decode: Callable[[bytes], bytes] = bytes


async def clipboard_image(environment: dict[str, str]) -> Image | None:
    """The clipboard's image, stored; None when it holds none. Raises when it cannot be read at all."""
    readers = [reader for reader in _readers() if shutil.which(reader.command[0])]
    if not readers:
        hint = "Install wl-clipboard or xclip. Over SSH, copy the file here and name it with @."
        raise TohError("UNSUPPORTED_CONTENT", "There is no clipboard that toh can read images from.", hint)
    for reader in readers:
        with suppress(ValueError):  # The program printed something other than an image.
            if looks_like_image(data := reader.decode(await _output_of(reader.command, environment))):
                return await store_image(data, "clipboard")
    return None


def _readers() -> Iterator[_ClipboardReader]:
    if sys.platform == "darwin":
        yield _ClipboardReader(("osascript", "-e", "the clipboard as «class PNGf»"), _from_applescript)
    if os.environ.get("WSL_DISTRO_NAME"):
        command = ("powershell.exe", "-NoProfile", "-NonInteractive", "-STA", "-Command", _POWERSHELL)
        yield _ClipboardReader(command, base64.b64decode)
    for media_type in _MEDIA_TYPES:
        if os.environ.get("WAYLAND_DISPLAY"):
            yield _ClipboardReader(("wl-paste", "--no-newline", "--type", media_type))
        if os.environ.get("DISPLAY"):
            yield _ClipboardReader(("xclip", "-selection", "clipboard", "-out", "-target", media_type))


def _from_applescript(printed: bytes) -> bytes:
    return bytes.fromhex(printed.decode().strip().removeprefix("«data PNGf").removesuffix("»"))


async def _output_of(command: tuple[str, ...], environment: dict[str, str]) -> bytes:
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
    )
    try:
        async with asyncio.timeout(_TIMEOUT):
            output, _ = await process.communicate()
    except TimeoutError as error:
        hint = "Copy the image again, or save it and name it with @."
        raise TohError("UNSUPPORTED_CONTENT", f"{command[0]} did not answer.", hint) from error
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    return output


def dropped_images(pasted: str, root: Path) -> list[Path]:
    """The image files that a paste names. Empty if it holds anything else, in which case it is text."""
    if len(pasted) > _MAX_PASTE_LENGTH:
        return []
    readings = [[line.strip().strip("\"'") for line in pasted.strip().splitlines()]]
    with suppress(ValueError):  # An unbalanced quote.
        readings.append(shlex.split(pasted))
    for words in readings:
        files = [typed_path(_local_name(word), root) for word in words]
        images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(file)]
        if len(images) == len(words):
            return images
    return []


def _local_name(word: str) -> str:
    if word.startswith("file://"):
        return unquote(word.removeprefix("file://").removeprefix("localhost"))
    if drive := re.fullmatch(_WINDOWS_DRIVE, word):  # Dropped from Explorer on a WSL terminal.
        return f"/mnt/{drive[1].lower()}/" + drive[2].replace("\\", "/")
    return word
