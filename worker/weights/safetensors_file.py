"""One safetensors file, read by byte ranges and all from one version. Nothing here needs torch.

The safetensors library opens local files only, so the format is read here: eight bytes that give
the length of a JSON header, the header, then each tensor's bytes in row-major order.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

from ...protos.errors import StartError
from ..files.stores import FilesChangedError, FileVersion, file_version, read_file

# One connection to an object store gives far less than a host's network can take.
PARALLEL_RANGES = 16
RANGE_BYTES = 4 * 2**20
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_SAMPLE_BYTES = 16 * 2**10
# The format's types that are read: each one's name in torch and NumPy, and its bytes.
_DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "U8": ("uint8", 1),
}
FLOAT_DTYPES = _DTYPES.keys() - {"U8"}


@dataclass(frozen=True)
class TensorEntry:
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


class SafetensorsFile:
    def __init__(self, url: str, version: FileVersion) -> None:
        self.url, self.version = url, version
        if version.size is None:
            raise self._without_ranges()
        self.size: int = version.size

    @cached_property
    def entries(self) -> dict[str, TensorEntry]:
        if self.size < 8:
            raise self.damaged(f"it has only {self.size} bytes")
        prefix = self.read(range(8))
        if prefix == b"version ":
            raise StartError(
                f"{self.url} is a Git LFS pointer, not the weights. Run `git lfs pull` in the "
                "model's folder."
            )
        length = int.from_bytes(prefix, "little")
        if not 0 < length <= _MAX_HEADER_BYTES:
            raise self.damaged("it is not in the safetensors format")
        if 8 + length > self.size:
            raise self.damaged(f"it is truncated at {self.size:,} bytes, inside its header")
        try:
            entries = {
                name: TensorEntry(
                    str(fields["dtype"]),
                    tuple(map(_count, fields["shape"])),
                    8 + length + _count(fields["data_offsets"][0]),
                    8 + length + _count(fields["data_offsets"][1]),
                )
                for name, fields in json.loads(self.read(range(8, 8 + length))).items()
                if name != "__metadata__"
            }
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self.damaged("its header is not that of a safetensors file") from None
        needed = max((entry.end for entry in entries.values()), default=0)
        if needed > self.size:
            raise self.damaged(f"it is truncated at {self.size:,} of {needed:,} bytes")
        return entries

    def dtype(self, name: str) -> str:
        """Of a tensor of floats or of bytes. Raises StartError unless it has all of its values."""
        entry = self.entries[name]
        dtype, item_bytes = _DTYPES[entry.dtype]
        if entry.end - entry.start != math.prod(entry.shape) * item_bytes:
            raise self.damaged(f"the bytes of {name} do not match its shape")
        return dtype

    def read(self, span: range) -> bytes:
        try:
            data = read_file(self.url, span, self.version)
            if len(data) > len(span):
                raise self._without_ranges()
            if len(data) < len(span):
                raise self.damaged("it was truncated while being read")
        except StartError as error:
            # A read past the end of a shorter version fails in many ways.
            if type(error) is StartError:
                self.check_unchanged()
            raise
        return data

    def stream(self, start: int, end: int) -> Iterator[bytes]:
        """The bytes in order, a range at a time."""
        firsts = range(start, end, RANGE_BYTES)
        return self.read_all([range(first, min(first + RANGE_BYTES, end)) for first in firsts])

    def digest(self, sampled: bool) -> str:
        """Of every byte; or of the header, and the start, middle and end of each tensor."""
        digest = hashlib.sha256(repr(self.entries).encode() if sampled else b"")
        for data in self.read_all(self._samples()) if sampled else self.stream(0, self.size):
            digest.update(data)
        return digest.hexdigest()

    def check_unchanged(self) -> None:
        if file_version(self.url) != self.version:
            raise FilesChangedError(self.url)

    def damaged(self, cause: str) -> StartError:
        return StartError(f"Cannot load {self.url}: {cause}. Download or copy it again.")

    def _samples(self) -> list[range]:
        spans = []
        for entry in self.entries.values():
            length = min(_SAMPLE_BYTES, entry.end - entry.start)
            last = entry.end - length
            starts = sorted({entry.start, (entry.start + last) // 2, last})
            spans += [range(start, start + length) for start in starts if length]
        return spans

    def read_all(self, spans: Sequence[range]) -> Iterator[bytes]:
        with ThreadPoolExecutor(PARALLEL_RANGES) as pool:
            for first in range(0, len(spans), PARALLEL_RANGES):
                yield from pool.map(self.read, spans[first : first + PARALLEL_RANGES])

    def _without_ranges(self) -> StartError:
        return StartError(
            f"The server of {self.url} does not serve byte ranges. Use a store that does, or "
            "copy the model to a folder."
        )


def _count(value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(value)
    return value
