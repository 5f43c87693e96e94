"""A picture gives the same pixels however it is stored, or a clear error."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from jaxllm.errors import InvalidArgumentError
from jaxllm.media.decoding import MediaLimits, decode_image, missing_library
from jaxllm.media.decoding.images import FORMATS
from tests.support.exhaustive import IS_EXHAUSTIVE

_Y, _X = np.mgrid[:24, :40]
PIXELS = np.stack([6 * _X, 10 * _Y, 250 - 3 * _X - 5 * _Y], axis=-1).astype(np.uint8)
PICTURE = Image.fromarray(PIXELS)
GREY = PIXELS[..., 2]
GREY_AS_RGB = np.stack([GREY] * 3, axis=-1)
ALPHA = np.linspace(0, 255, 40).astype(np.uint8) * np.ones((24, 1), np.uint8)


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def png(values, depth=8, clear=None, size=None):
    """Written here, as Pillow cannot write 16-bit colour or 2-bit grey."""
    height, width = size or values.shape[:2]
    rows = values.reshape(len(values), -1).astype(">u2" if depth == 16 else np.uint8)
    if depth < 8:
        bits = np.unpackbits(rows[..., None], axis=-1)[..., -depth:]
        rows = np.packbits(bits.reshape(len(rows), -1), axis=-1)
    kind = 0 if values.ndim == 2 else {2: 4, 3: 2, 4: 6}[values.shape[2]]
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, kind, 0, 0, 0)]
    if clear is not None:
        chunks.append(b"tRNS" + np.asarray(clear).astype(">u2").tobytes())
    chunks += [b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)), b"IEND"]
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def assert_decodes_to(source, expected, tolerance=0):
    image = decode_image(source)
    assert image.mode == "RGB"
    np.testing.assert_allclose(np.asarray(image, int), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("mode", "format", "options", "tolerance"),
    [
        ("RGB", "PNG", {}, 0),
        ("RGB", "BMP", {}, 0),
        ("RGB", "TIFF", {"compression": "tiff_lzw"}, 0),
        ("CMYK", "TIFF", {}, 0),
        ("RGB", "WEBP", {"lossless": True}, 0),
        ("RGB", "JPEG", {"quality": 100, "subsampling": 0, "progressive": True}, 4),
        ("CMYK", "JPEG", {"quality": 100}, 2),
        ("RGB", "AVIF", {"quality": 100, "subsampling": "4:4:4"}, 4),
    ],
)
def test_formats(mode, format, options, tolerance):
    assert_decodes_to(saved(PICTURE.convert(mode), format, **options), PIXELS, tolerance)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(PICTURE, format, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert expected.shape[:2] == ((24, 40) if orientation < 5 else (40, 24))
    assert_decodes_to(data, expected)
    assert_decodes_to(Image.open(io.BytesIO(data)), expected)
    assert_decodes_to(decode_image(data), expected)


def test_damaged_tags_do_not_hide_a_picture():
    data = saved(PICTURE, "PNG", exif=b"Exif\0\0not a table of tags")
    assert_decodes_to(data, PIXELS)


def test_sixteen_bits_and_grey():
    assert_decodes_to(png(GREY), GREY_AS_RGB)
    assert_decodes_to(png(GREY * np.uint16(257), 16), GREY_AS_RGB)
    assert_decodes_to(png(PIXELS * np.uint16(257), 16), PIXELS)
    big_endian = Image.fromarray((GREY * np.uint16(257)).astype(">u2"))
    assert_decodes_to(saved(big_endian, "TIFF"), GREY_AS_RGB)
    assert_decodes_to(saved(Image.fromarray(GREY / np.float32(255)), "TIFF"), GREY_AS_RGB)
    assert_decodes_to(png(GREY > 99, 1), (GREY_AS_RGB > 99) * 255)


def test_an_alpha_channel_lies_over_white():
    def over_white(pixels):
        return 255 + (pixels - 255.0) * ALPHA[..., None] / 255

    layers = np.dstack([PIXELS, ALPHA])
    webp = saved(Image.fromarray(layers), "WEBP", lossless=True)
    for source in (png(layers), png(layers * np.uint16(257), 16), webp, layers):
        assert_decodes_to(source, over_white(PIXELS), 1)
    assert_decodes_to(png(np.dstack([GREY, ALPHA])), over_white(GREY_AS_RGB), 1)


@pytest.mark.parametrize(
    ("pixels", "depth"), [(PIXELS, 8), (PIXELS, 16), *((GREY, x) for x in (1, 2, 4, 8, 16))]
)
def test_a_transparent_colour_is_white(pixels, depth):
    values = pixels.astype(int) * 2**depth // 256
    clear = values[20, 20]
    expected = np.atleast_3d(pixels if depth > 8 else values * 255 // (2**depth - 1)) * [1, 1, 1]
    expected[np.atleast_3d(values == clear).all(axis=-1)] = 255
    assert_decodes_to(png(values, depth, clear), expected)


@pytest.mark.parametrize(("format", "clear"), [("GIF", 3), ("PNG", 3), ("PNG", b"\xff\xff\xff\0")])
def test_a_transparent_entry_of_a_palette_is_white(format, clear):
    indexed = PICTURE.quantize(8)
    expected = np.where(np.atleast_3d(indexed) == 3, 255, indexed.convert("RGB"))
    assert_decodes_to(saved(indexed, format, transparency=clear), expected)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(format):
    first = PICTURE.quantize(64).convert("RGB")
    rest = [ImageOps.invert(first)]
    assert_decodes_to(saved(first, format, save_all=True, append_images=rest, lossless=True), first)


def test_arrays():
    for array in (PIXELS, PIXELS / 255, PIXELS.astype(int), PIXELS.transpose(2, 0, 1)):
        assert_decodes_to(array, PIXELS)
    assert_decodes_to(GREY, GREY_AS_RGB)


def test_the_result_shares_nothing_with_the_caller():
    pixels, picture = PIXELS.copy(), PICTURE.copy()
    picture.info["note"] = "kept"
    images = decode_image(pixels), decode_image(picture)
    pixels[:] = 0
    picture.paste(0, (0, 0, 40, 24))
    assert all(np.array_equal(image, PIXELS) for image in images)
    assert picture.info == {"note": "kept"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "file is empty"),
        (b"hello", "another format; an image must be one of PNG, JPEG"),
        (saved(PICTURE, "EPS"), "another format"),
        (saved(PICTURE, "PPM"), "another format"),
        (b"\0\0\0\x18ftypmp42" + bytes(40), "video is not supported"),
        (b"\x1aE\xdf\xa3" + bytes(40), "video is not supported"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC is not supported"),
        (b"<svg></svg>", "SVG is not supported"),
        (png(PIXELS)[:-60], "damaged: .*truncated"),
        (png(GREY, size=(9000, 9000)), "is 9,000 x 9,000, and must have from 1 to 67,108,864"),
        (png(GREY, size=(90000, 90000)), "too many pixels"),
        ("picture.png", "must be a file's bytes, a Pillow image or an array"),
        (np.zeros((9, 9, 9)), "1 to 4 channels"),
        (np.zeros((0, 9, 3)), "is 9 x 0"),
        (PIXELS.astype(float), "must be from 0 to 1, got 0.0 to 250"),
        (np.full((2, 2), np.nan), "got nan"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_refusals(source, message):
    with pytest.raises(InvalidArgumentError, match=message):
        decode_image(source)


def test_limits_are_checked_before_decoding(monkeypatch):
    data = png(PIXELS)
    assert decode_image(data, MediaLimits(max_bytes=len(data), max_pixels=960)).size == (40, 24)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    with pytest.raises(InvalidArgumentError, match="from 1 to 959 pixels"):
        decode_image(data, MediaLimits(max_pixels=959))
    with pytest.raises(InvalidArgumentError, match="bytes, and the limit is 99"):
        decode_image(data, MediaLimits(max_bytes=99))


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("format", FORMATS)
def test_damage_is_refused_or_harmless(format):
    rng, data = np.random.default_rng(0), saved(PICTURE, format)
    whole, num_refused = np.asarray(decode_image(data)), 0
    for place in rng.integers(len(data), size=400 if IS_EXHAUSTIVE else 40):
        changed = data[:place] + rng.bytes(2) + data[place + 2 :]
        for damaged in (data[:place], changed):
            try:
                image = decode_image(damaged, MediaLimits(max_pixels=10**6))
            except InvalidArgumentError:
                num_refused += 1
            else:
                assert damaged is changed or np.array_equal(image, whole)
    assert num_refused > 30


def test_a_missing_library_is_named(monkeypatch):
    assert missing_library("image") is None
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(InvalidArgumentError, match=r"pip install 'jaxllm\[media\]'"):
        decode_image(PIXELS)


@pytest.mark.slow
def test_the_libraries_load_late_and_keep_their_settings():
    script = f"""
import sys
from jaxllm.media.decoding import decode_image
assert not {{"PIL", "av", "soxr"}} & set(sys.modules)
from PIL import Image, ImageFile
before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
decode_image({png(GREY)!r})
assert before == (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
