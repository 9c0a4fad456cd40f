"""Decodes an image to checked, upright 8-bit sRGB without metadata, and encodes it within a size limit."""

import asyncio
import io
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from PIL import Image, ImageOps, JpegImagePlugin

from toh_cli.core.errors import TohError
from toh_cli.images import MAX_STORED_SIDE, MIB, Size, fit_side

MAX_SOURCE_PIXELS = 64_000_000
MAX_SOURCE_SIDE = 8192
MAX_STORED_BYTES = 4 * MIB

_SAMPLE_SIDE = 128
_PALETTE = 256
_QUALITIES = (85, 80, 75)
_PLAIN_PNG_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"sRGB", b"pHYs", b"IDAT", b"IEND"}
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_DEPTH_OFFSET = 24
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error)


class Encoded(NamedTuple):
    data: bytes
    media_type: str
    size: Size


def open_image(data: bytes) -> Image.Image:
    """Reads only the header."""
    return Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP"))


def plain_pixels(image: Image.Image, size: Size) -> Image.Image:
    """The first frame in RGB or RGBA. `size` is measured before the image is turned upright."""
    image.draft(None, size)  # A JPEG decodes much faster at a half, a quarter or an eighth.
    image.load()
    # Lanczos keeps small text sharp. A photo looks no different with the cheaper filter.
    resampling = Image.Resampling.BICUBIC if image.format in ("JPEG", "MPO") else Image.Resampling.LANCZOS
    # Shrinking comes first, so that turning and colour management touch fewer pixels.
    pixels = _eight_bit(image).resize(size, resampling)
    pixels = _srgb(_upright(pixels), image.info.get("icc_profile"))
    pixels.info.clear()
    return pixels


def _eight_bit(image: Image.Image) -> Image.Image:
    """The image in a mode that can be resampled, with any transparency as an alpha channel."""
    if image.mode.startswith("I"):
        return _narrow_grey(image)
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    return image if image.mode == mode else image.convert(mode)


def _narrow_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit values at 255, which leaves the picture white."""
    wide, levels = image.convert("I"), range(1 << 16)
    grey = wide.point([level >> 8 for level in levels], "L")
    if (clear := grey.info.pop("transparency", None)) is not None:
        grey.putalpha(wide.point([0 if level == clear else 255 for level in levels], "L"))
    return grey


def _upright(pixels: Image.Image) -> Image.Image:
    with suppress(SyntaxError, ValueError, struct.error):  # Viewers ignore damaged EXIF data too.
        ImageOps.exif_transpose(pixels, in_place=True)
    return pixels


def _srgb(pixels: Image.Image, profile: bytes | None) -> Image.Image:
    has_alpha = pixels.mode.endswith("A")
    if profile:
        from PIL import ImageCms

        colours = pixels.convert(pixels.mode[:-1]) if has_alpha else pixels
        with suppress(ImageCms.PyCMSError, OSError):  # A profile that is damaged or made for another mode.
            source, target = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            converted = ImageCms.buildTransform(source, target, colours.mode, "RGB").apply(colours)
            if has_alpha:
                converted.putalpha(pixels.getchannel("A"))
            return converted
    return pixels.convert("RGBA" if has_alpha else "RGB")


class _Encoding(NamedTuple):
    format: str
    quality: int = 0


async def encode_within(
    pixels: Image.Image, max_bytes: int, qualities: Sequence[int], *, webp: bool = True
) -> Encoded:
    """Each attempt is a separate call in a thread, so cancelling stops the work after the current one."""
    encodings = await asyncio.to_thread(_encodings, pixels, qualities, webp)
    size = pixels.size
    while True:
        sizes = []
        for encoding in encodings:
            data = await asyncio.to_thread(_encode, pixels, size, encoding)
            if len(data) <= max_bytes:
                return Encoded(data, f"image/{encoding.format}", size)
            sizes.append(len(data))
        if size == (1, 1):
            raise TohError("CONFIG", f"No image fits in {max_bytes} bytes.", "Raise image_limits.max_bytes.")
        scale = min(0.9, 0.95 * (max_bytes / min(sizes)) ** 0.5)
        size = max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


def _encodings(pixels: Image.Image, qualities: Sequence[int], webp: bool) -> list[_Encoding]:
    has_alpha, flat = pixels.mode == "RGBA", _has_few_colours(pixels)
    if has_alpha and not webp:
        return [_Encoding("png")]
    lossy = "webp" if webp and (flat or has_alpha) else "jpeg"
    encodings = [_Encoding(lossy, quality) for quality in qualities]
    return [_Encoding("png"), *encodings] if flat else encodings


def _has_few_colours(pixels: Image.Image) -> bool:
    """True for screenshots and diagrams, whose small text a lossy format would blur."""
    sample = pixels.resize(fit_side(pixels.size, _SAMPLE_SIDE), Image.Resampling.NEAREST)
    return sample.point(lambda level: level & 0b11111000).getcolors(_PALETTE) is not None


def _encode(pixels: Image.Image, size: Size, encoding: _Encoding) -> bytes:
    sized, file = pixels.resize(size, Image.Resampling.LANCZOS), io.BytesIO()
    if encoding.format != "png":
        sized.save(file, encoding.format, quality=encoding.quality)
    elif sized.mode == "RGBA":
        sized.save(file, "png", compress_level=9)
    else:
        sized.quantize(_PALETTE, Image.Quantize.MAXCOVERAGE).save(file, "png", compress_level=9, bits=8)
    return file.getvalue()


async def normalise(data: bytes, name: str) -> Encoded:
    try:
        decoded = await asyncio.to_thread(_decode, data, name)
    except Image.DecompressionBombError as error:
        raise _too_large(f"{name} has too many pixels") from error
    except _DECODING_ERRORS as error:
        hint = "Save or download it again."
        raise TohError("UNSUPPORTED_CONTENT", f"The image {name} is damaged or cut short.", hint) from error
    if isinstance(decoded, Encoded):
        return decoded
    return await encode_within(decoded, MAX_STORED_BYTES, _QUALITIES)


def _decode(data: bytes, name: str) -> Encoded | Image.Image:
    """The encoded file if it needs no change, else its pixels."""
    if data.startswith(_PNG_SIGNATURE):
        data = _PNG_SIGNATURE + b"".join(chunk for chunk in _png_chunks(data) if _is_usable_chunk(chunk))
    image = open_image(data)
    width, height = image.size
    if max(width, height) > MAX_SOURCE_SIDE or width * height > MAX_SOURCE_PIXELS:
        raise _too_large(f"{name} is {width}x{height} pixels")
    _check_ending(data)
    size = fit_side(image.size, MAX_STORED_SIDE)
    if size == image.size and len(data) <= MAX_STORED_BYTES and _is_plain(image, data):
        image.load()
        return Encoded(data, f"image/{image.format}".lower(), size)
    return plain_pixels(image, size)


def _too_large(problem: str) -> TohError:
    limits = f"{MAX_SOURCE_SIDE} a side and {MAX_SOURCE_PIXELS:,} in all"
    return TohError("UNSUPPORTED_CONTENT", f"{problem}; the limit is {limits}.", "Crop it or scale it down.")


def _check_ending(data: bytes) -> None:
    """Decoding stops after the first frame, so it would miss a cut that comes later."""
    image = open_image(data)
    if image.format == "GIF" and not data.rstrip(b"\0\r\n").endswith(b";"):
        raise EOFError
    image.verify()


def _is_plain(image: Image.Image, data: bytes) -> bool:
    """Whether the file is one 8-bit sRGB frame and nothing else."""
    if image.mode not in ("RGB", "RGBA", "P") or getattr(image, "is_animated", False):
        return False
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        return all(segment == "APP0" for segment, _ in image.applist) and data.endswith(b"\xff\xd9")
    if image.format == "PNG":
        kinds = (chunk[4:8] for chunk in _png_chunks(data))
        return data[_PNG_DEPTH_OFFSET] <= 8 and _PLAIN_PNG_CHUNKS.issuperset(kinds)
    has_metadata = image.info.keys() & {"exif", "xmp", "icc_profile"}
    declared_size = 8 + int.from_bytes(data[4:8], "little")
    return image.format == "WEBP" and not has_metadata and len(data) == declared_size


def _png_chunks(data: bytes) -> Iterator[bytes]:
    """Each chunk whole, including those that Pillow skips and whatever follows the last."""
    start = len(_PNG_SIGNATURE)
    while start < len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4])
        yield data[start:end]
        start = end


def _is_usable_chunk(chunk: bytes) -> bool:
    """Viewers skip an optional chunk whose checksum is wrong, where Pillow refuses the whole file."""
    return not chunk[4:5].islower() or zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]
