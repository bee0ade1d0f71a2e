"""Opens a file as text, whatever compression, encoding and line ends it was saved with."""

import bz2
import gzip
import io
import json
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from ..stores import BatchError, Location

_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xd0\xcf\x11\xe0": "a spreadsheet or another Office document",
    b"PAR1": "a Parquet file inside a compressed one",
    b"ARROW1": "an Arrow file",
    b"{\\rtf": "a rich text document",
}


@contextmanager
def open_text(location: Location) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 come out as lone surrogates, so they spoil only their own line."""
    with location.open() as file:
        stream: Any = file
        start = _peek(stream)
        for magic, decompress in _DECOMPRESSORS.items():
            if start.startswith(magic):
                stream = decompress(file)
        start = _peek(stream)
        for magic, kind in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise BatchError(
                    f"{location.name} is {kind}. Save it as Parquet, or as CSV or JSON lines, "
                    "plain or with gzip."
                )
        encoding = json.detect_encoding(start)
        yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def _peek(stream: Any) -> bytes:
    start = stream.read(8)
    stream.seek(0)
    return start
