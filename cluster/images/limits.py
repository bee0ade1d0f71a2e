"""What one image may cost, and what all of them may cost together."""

from .errors import ImageError

MIB = 1 << 20

DEFAULT_IMAGES_PER_PROMPT = 16
MAX_FILE_BYTES = 20 * MIB
# Admits the photos of a phone with a sensor of 64 megapixels.
MAX_PIXELS = 8192 * 8192
# CLIP's processor scales the short side up to the tile, so a sliver would grow to gigabytes.
MAX_ASPECT_RATIO = 200

FETCH_SECONDS = 10.0
MAX_REDIRECTS = 5

# For each ingress replica: the images of its open requests, and tiles kept to save making them
# a second time.
HELD_BYTES = 1024 * MIB
SPARE_TILE_BYTES = 128 * MIB


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ImageError(
            f"The image file is larger than the limit of {MAX_FILE_BYTES // MIB} MiB. "
            "Scale it down, or save it as a JPEG."
        )


def check_dimensions(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ImageError(
            f"The image has {width}x{height} pixels, more than the limit of {MAX_PIXELS:,}. "
            "Scale it down."
        )
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ImageError(
            f"The image has {width}x{height} pixels, and one side may be at most "
            f"{MAX_ASPECT_RATIO} times the other. Crop it."
        )
