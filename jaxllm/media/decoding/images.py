"""Turns a picture, however it is stored, into upright 8-bit RGB."""

from __future__ import annotations

import io
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxllm import _checks
from jaxllm.errors import InvalidArgumentError
from jaxllm.media.decoding.libraries import require_libraries
from jaxllm.media.decoding.limits import DEFAULT_LIMITS, MediaLimits

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows many more, and runs Ghostscript for one of them.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

# How files begin that people take for images, and what to say of each.
_OTHER_FILES = {
    rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)": "HEIC is not supported",
    rb"....(ftyp(?!avi)|moov)|\x1aE\xdf\xa3|RIFF....AVI ": "video is not supported",
    rb"\s*<(\?xml|svg)": "SVG is not supported",
    rb"\s*<(!DOCTYPE|!doctype|html)": "this file is a web page",
    rb"%PDF": "PDF is not supported",
}
_PNG_DEPTH_OFFSET = 24
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def decode_image(source: Any, limits: MediaLimits = DEFAULT_LIMITS) -> Image:
    """A new Pillow image in RGB, from a file's bytes, a Pillow image or an array of pixels."""
    require_libraries("image")
    import PIL.Image

    try:
        if isinstance(source, bytes | bytearray | memoryview):
            source = _open(bytes(source), limits)
        elif not isinstance(source, PIL.Image.Image):
            source = _from_array(source, limits)
        limits.check_pixels(*source.size)
        image = _upright(_over_white(source), source)
    except InvalidArgumentError:
        raise
    except PIL.Image.DecompressionBombError as error:  # Pillow's own limit, met in `open`
        raise InvalidArgumentError(f"the image has too many pixels: {error}") from None
    except Exception as error:  # Pillow's decoders raise errors of many types
        raise InvalidArgumentError(f"the image is damaged: {error}") from error
    image.info = {}  # or a second decoding would turn it again
    return image


def _open(data: bytes, limits: MediaLimits) -> Image:
    """Reads only the header."""
    import PIL.Image

    limits.check_file("image", data)
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
    except PIL.UnidentifiedImageError:
        known = (text for start, text in _OTHER_FILES.items() if re.match(start, data, re.DOTALL))
        reason = next(known, "this file is damaged or has another format")
        raise InvalidArgumentError(
            f"{reason}; an image must be one of {', '.join(FORMATS)}"
        ) from None
    if image.format == "PNG" and (clear := image.info.get("transparency")) is not None:
        # Pillow brings the pixels to 8 bits, but not the colour that stands for transparency.
        depth = data[_PNG_DEPTH_OFFSET]
        if image.mode == "L" and depth < 8 and clear < 2**depth:
            image.info["transparency"] = clear * 255 // (2**depth - 1)
        elif image.mode == "RGB" and max(clear) > 255:
            image.info["transparency"] = tuple(value >> 8 for value in clear)
    return image


def _from_array(source: Any, limits: MediaLimits) -> Image:
    import PIL.Image

    if not hasattr(source, "__array__"):
        _checks.refuse("an image", "a file's bytes, a Pillow image or an array", source)
    pixels = np.asarray(source)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and pixels.shape[2] > 4 >= pixels.shape[0]:  # as torch has them
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4:
        _checks.refuse("an image's shape", "[height, width] with 1 to 4 channels", pixels.shape)
    limits.check_pixels(pixels.shape[1], pixels.shape[0])
    pixels = _to_bytes(pixels)
    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _to_bytes(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind == "u" and pixels.itemsize == 2:
        return (pixels >> 8).astype(np.uint8)  # as Pillow reads 16-bit colour
    white = 255 if pixels.dtype.kind in "iu" else 1
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise InvalidArgumentError(
            f"an image's {pixels.dtype} values must be from 0 to {white}, "
            f"got {pixels.min()} to {pixels.max()}"
        )
    return np.rint(pixels.astype(np.float32) * (255 // white)).astype(np.uint8)


def _over_white(image: Image) -> Image:
    import PIL.Image

    clear = image.info.get("transparency")
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these at 255
        values = np.asarray(image)
        grey = _to_bytes(values)
        image = PIL.Image.fromarray(grey if clear is None else np.where(values == clear, 255, grey))
    elif image.mode == "La":
        image = image.convert("LA")
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image.convert("RGBA")
    white = PIL.Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white


def _upright(image: Image, source: Image) -> Image:
    """`ImageOps.exif_transpose` also writes the tags again, which fails on some cameras' files."""
    import PIL.Image

    turn = None
    with suppress(Exception):  # viewers too show a picture whose tags are damaged
        turn = _TURNS.get(source.getexif().get(_ORIENTATION_TAG, 1))
    return image if turn is None else image.transpose(PIL.Image.Transpose[turn])
