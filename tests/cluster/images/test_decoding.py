"""Pictures as people send them give what a clean RGB file gives."""

import base64
import random
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageOps

from podserve.cluster.images import limits
from podserve.cluster.images.data_urls import check_length, read_data_url
from podserve.cluster.images.decoding import decode
from podserve.cluster.images.errors import ImageError
from tests.support.pictures import data_url, draw, saved

PICTURE = draw()
GREY = PICTURE.convert("L")
PALETTE = PICTURE.quantize()
# Larger than the pieces in which base64 is decoded.
FILE = b"\x89PNG" + random.Random(0).randbytes(300_000)


def distance(file, expected):
    picture = decode(file)
    assert (picture.mode, picture.size) == ("RGB", expected.size)
    return np.abs(np.asarray(picture, int) - np.asarray(expected.convert("RGB"), int))


def png(width, height, depth, colour_type, rows):
    """A PNG of a kind that Pillow does not write."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def sixteen_bits(picture, colour_type):
    rows = [row.tobytes() for row in (np.asarray(picture, np.uint16) * 257).astype(">u2")]
    return png(*picture.size, 16, colour_type, rows)


def moving(format, **options):
    return saved(PICTURE, format, save_all=True, append_images=[draw(1)], **options)


LOSSLESS = {
    "png": (saved(PICTURE), PICTURE),
    "bmp": (saved(PICTURE, "BMP"), PICTURE),
    "webp": (saved(PICTURE, "WEBP", lossless=True), PICTURE),
    "gif": (saved(PALETTE, "GIF"), PICTURE),
    "palette": (saved(PALETTE), PICTURE),
    "grey": (saved(GREY), GREY),
    "black and white": (saved(GREY.convert("1")), GREY.convert("1")),
    "opaque alpha": (saved(PICTURE.convert("RGBA")), PICTURE),
    "16-bit grey": (sixteen_bits(GREY, 0), GREY),
    "16-bit colour": (sixteen_bits(PICTURE, 2), PICTURE),
    "16-bit grey with alpha": (sixteen_bits(GREY.convert("LA"), 4), GREY),
    "16-bit colour with alpha": (sixteen_bits(PICTURE.convert("RGBA"), 6), PICTURE),
    "moving gif": (moving("GIF"), PICTURE),
    "moving png": (moving("PNG"), PICTURE),
    "moving webp": (moving("WEBP", lossless=True), PICTURE),
    "bytes after the end": (saved(PICTURE) + b"\r\n", PICTURE),
}


@pytest.mark.parametrize("kind", LOSSLESS)
def test_a_lossless_file_gives_the_same_pixels(kind):
    assert distance(*LOSSLESS[kind]).max() == 0


BEST = {"quality": 100, "subsampling": 0}
JPEGS = {
    "colour": (saved(PICTURE, "JPEG", **BEST), PICTURE),
    "progressive": (saved(PICTURE, "JPEG", progressive=True, **BEST), PICTURE),
    "grey": (saved(GREY, "JPEG", **BEST), GREY),
    "cmyk": (saved(PICTURE.convert("CMYK"), "JPEG", **BEST), PICTURE),
    "with a depth map, as phones save": (moving("MPO", **BEST), PICTURE),
    "damaged exif": (saved(PICTURE, "JPEG", exif=b"Exif\0\0nonsense", **BEST), PICTURE),
}


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_differs_by_rounding_alone(kind):
    assert distance(*JPEGS[kind]).max() <= 4


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    tagged = PICTURE.copy()
    tagged.info["exif"] = exif.tobytes()
    file = saved(PICTURE, format, exif=exif, lossless=True, **BEST)
    assert distance(file, ImageOps.exif_transpose(tagged)).max() <= 4


def test_what_is_transparent_becomes_white():
    hidden = np.asarray(PALETTE) == PALETTE.getpixel((0, 0))
    alpha = Image.fromarray(np.where(hidden, 0, 255).astype(np.uint8))
    expected = Image.composite(PICTURE, Image.new("RGB", PICTURE.size, "white"), alpha)
    with_alpha = Image.merge("RGBA", (*PICTURE.split(), alpha))
    for file in (
        saved(with_alpha),
        saved(with_alpha, "WEBP", lossless=True),
        saved(PALETTE, transparency=PALETTE.getpixel((0, 0))),
        saved(PALETTE, "GIF", transparency=PALETTE.getpixel((0, 0))),
        saved(PICTURE, transparency=PICTURE.getpixel((0, 0))),
    ):
        assert distance(file, expected).max() == 0


def test_greys_keep_their_transparency():
    half = saved(Image.new("LA", (4, 4), (0, 128)))
    assert decode(half).getpixel((0, 0)) == (127, 127, 127)
    keyed = saved(Image.fromarray(np.array([[1000, 1001]], np.uint16)), transparency=1000)
    assert np.asarray(decode(keyed)).tolist() == [[[255] * 3, [3] * 3]]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "is empty"),
        (b"hello", "broken, or of an unknown format"),
        (saved(PICTURE)[:-200], "is broken"),
        (saved(PICTURE, "JPEG")[:-200], "is broken"),
        (b"<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "a HEIC photo"),
        (saved(PICTURE, "EPS"), "unknown format"),
        # These have no pixel data, so only a check of the header can give this message.
        (png(9000, 9000, 8, 2, []), "9000x9000 pixels, more than the limit of 67,108,864"),
        (png(60000, 60000, 8, 2, []), "more pixels than the limit of 67,108,864"),
        (png(60000, 2, 8, 2, []), "at most 200 times"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(file, cause):
    with pytest.raises(ImageError, match=cause):
        decode(file)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_damaged_file_gives_a_picture_or_a_refusal(format):
    rng, refused = random.Random(0), 0
    for _ in range(60):
        file = bytearray(saved(draw(size=(24, 16)), format))
        file[rng.randrange(len(file))] = rng.randrange(256)
        try:
            assert (
                decode(bytes(file[: rng.choice([len(file), rng.randrange(len(file))])])).mode
                == "RGB"
            )
        except ImageError:
            refused += 1
    assert 0 < refused < 60


BASE64 = base64.b64encode(FILE).decode()
URLS = {
    "clean": data_url(FILE),
    "line breaks": "data:image/png;base64," + base64.encodebytes(FILE).decode(),
    "windows line breaks": " data:image/png;base64, "
    + base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
    "wrong type": f"data:text/plain;charset=utf-8;base64,{BASE64}",
    "no type": f"data:;base64,{BASE64}",
    "no word of base64": f"data:image/png,{BASE64}",
    "upper case": f"DATA:IMAGE/PNG;BASE64,{BASE64}",
    "no padding": f"data:image/png;base64,{BASE64.rstrip('=')}",
    "url-safe alphabet": "data:image/png;base64," + base64.urlsafe_b64encode(FILE).decode(),
    "escaped base64": "data:image/png;base64," + quote(BASE64, safe=""),
    "escaped bytes": "data:image/png," + quote(FILE),
}


@pytest.mark.parametrize("kind", URLS)
def test_a_data_url_gives_its_file_however_it_is_written(kind):
    assert read_data_url(URLS[kind]) == FILE


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:image/png;base64", "no comma"),
        ("data:image/png;base64,{image}", "not valid base64"),
        ("data:image/png;base64,AAAAA", "not valid base64"),
        ("data:image/png;base64,AA\ud800é", "not valid base64"),
        (f"data:image/png;base64,{b'AAAA'}", r"\.decode\(\)"),
    ],
)
def test_a_bad_data_url_is_refused_with_its_cause(url, cause):
    with pytest.raises(ImageError, match=cause):
        read_data_url(url)


def test_the_limit_on_a_file_is_exact(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", len(FILE))
    check_length(URLS["windows line breaks"])
    assert read_data_url(URLS["windows line breaks"]) == FILE
    with pytest.raises(ImageError, match="larger than the limit"):
        read_data_url(data_url(FILE + b"x"))
    with pytest.raises(ImageError, match="larger than the limit"):
        check_length(data_url(FILE * 2))
