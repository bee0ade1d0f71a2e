"""Reads the file in a data: URL."""

import binascii
from urllib.parse import unquote_to_bytes

from . import limits
from .errors import ImageError

_URL_SAFE_ALPHABET = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n"
# Decoding holds the GIL, so it goes in pieces between which the event loop can run.
_PIECE = 1 << 18


def is_data_url(url: str) -> bool:
    return url[:64].lstrip().lower().startswith("data:")


def check_length(url: str) -> None:
    """Refuses at a glance what is too long for a file within the limit, even with line breaks."""
    if len(url) > 1.5 * limits.MAX_FILE_BYTES:
        limits.check_file_size(len(url))


def read_data_url(url: str) -> bytes:
    """The media type is often wrong and is ignored: the file's own first bytes tell its format."""
    header, comma, text = url.partition(",")
    if not comma:
        raise ImageError("The data: URL has no comma. Write it as data:image/png;base64,DATA.")
    payload = unquote_to_bytes(text) if "%" in text else text.encode(errors="replace")
    # Every image format has bytes outside ASCII, so this is base64 even if it does not say so.
    file = _from_base64(payload) if "base64" in header.lower() or payload.isascii() else payload
    limits.check_file_size(len(file))
    return file


def _from_base64(payload: bytes) -> bytes:
    if payload.startswith((b"b'", b'b"')):
        raise ImageError(
            "The base64 of the data: URL starts with b', as Python prints bytes. "
            "Call .decode() on it."
        )
    digits = payload.translate(_URL_SAFE_ALPHABET, _WHITESPACE).rstrip(b"=")
    pieces = (digits[start : start + _PIECE] for start in range(0, len(digits), _PIECE))
    try:
        return b"".join(
            binascii.a2b_base64(piece + b"=" * (-len(piece) % 4), strict_mode=True)
            for piece in pieces
        )
    except binascii.Error as error:
        raise ImageError(f"The image in the data: URL is not valid base64: {error}.") from None
