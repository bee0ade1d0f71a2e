"""Turns an image file into the RGB picture that a viewer would show."""

from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from .errors import ImageError
from .limits import MAX_PIXELS, check_dimensions

# Pillow knows dozens more, some of which run other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# What people send by mistake, by a mark among its first bytes.
_OTHER_FILES = {
    b"ftyphei": "a HEIC photo",
    b"ftypavi": "an AVIF image",
    b"II*\0": "a TIFF image",
    b"MM\0*": "a TIFF image",
    b"%PDF": "a PDF",
    b"<html": "a web page",
    b"<!DOCTYPE html": "a web page",
    b"<!doctype html": "a web page",
    b"<svg": "an SVG drawing",
}


def decode(file: bytes) -> Image.Image:
    """Upright, on white where it is transparent, and the first frame if it moves."""
    try:
        image = Image.open(BytesIO(file), formats=_FORMATS)
        # So far only the header has been read.
        check_dimensions(*image.size)
        image.load()
        turn = _upright_turn(image)
        picture = _to_rgb(image)
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise _unknown_format(file) from None
    except Image.DecompressionBombError:
        raise ImageError(
            f"The image has more pixels than the limit of {MAX_PIXELS:,}. Scale it down."
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise ImageError(f"The image file is broken: {error}.") from None
    return picture if turn is None else picture.transpose(turn)


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # A viewer shows a photo whose EXIF block is damaged.
        return None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        image = _to_eight_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _to_eight_bits(grey: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit greys at 255, which turns nearly all of them white."""
    values = np.asarray(grey)
    scaled = (values >> 8).astype(np.uint8)
    if "transparency" in grey.info:
        scaled[values == grey.info["transparency"]] = 255
    return Image.fromarray(scaled)


def _unknown_format(file: bytes) -> ImageError:
    start = file[:256]
    other = next((name for mark, name in _OTHER_FILES.items() if mark in start), None)
    what = other or ("broken, or of an unknown format" if file else "empty")
    return ImageError(f"The image file is {what}. Send a PNG, JPEG, WebP, GIF or BMP.")
