"""A batch's input. It is read twice: once to size and identify it, and once to run it."""

import bisect
import hashlib
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import orjson

from ..options import BatchOptions
from ..stores import BatchError
from .entries import InputEntry
from .files import InputFile
from .requests import BadEntry, BatchRequest, CustomId, parse_entry, route_of

# Where an entry's custom id comes from.
_GIVEN, _LINE, _ITEM = range(3)


class PendingRequest(NamedTuple):
    # Its place among the input's entries, from 1.
    position: int
    request: BatchRequest | BadEntry
    chars: int


class BatchInput:
    """The entries of all files. It keeps about 25 bytes for each, and nothing of its text."""

    def __init__(
        self, files: Sequence[InputFile], options: BatchOptions, repeated: frozenset[int]
    ) -> None:
        others = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
        self.name = files[0].location.name + others
        self.options = options
        self.has_bare_prompts = False
        self._files = files
        # For each file, the number of entries before it.
        self._starts: list[int] = []
        # Hashes that several custom ids share. Only those ids need be remembered and compared.
        self._repeated = repeated
        self._lines, self._checksums, self._id_kinds = array("I"), array("I"), bytearray()
        digest, keys, id_hashes = hashlib.sha256(), array("Q"), array("q")
        if options.request_defaults:
            digest.update(orjson.dumps(options.request_defaults))
        first_uses: dict[CustomId, int] = {}
        for file in files:
            self._starts.append(len(keys))
            for entry in file.entries(options):
                request = self._parse(file, entry, len(keys) + 1, first_uses)
                id_kind = _id_kind(file, entry, request)
                digest.update(spelled := _spell(entry))
                keys.append(_key(entry, request, id_kind))
                self._lines.append(entry.line)
                self._checksums.append(zlib.crc32(spelled))
                self._id_kinds.append(id_kind)
                self.has_bare_prompts |= (
                    isinstance(request, BatchRequest) and request.is_bare_prompt
                )
                if request.custom_id is not None:
                    id_hashes.append(hash(request.custom_id))
        self.size = len(keys)
        # Of the whole input, for rows of version 1.
        self.digest = digest.hexdigest()
        self._keys = np.frombuffer(keys, np.uint64)
        _tell_equal_keys_apart(self._keys)
        self._id_hashes = np.frombuffer(id_hashes, np.int64)
        self._id_hashes.sort()

    @classmethod
    def index(cls, files: Sequence[InputFile], options: BatchOptions) -> Self:
        if "url" in options.request_defaults:
            try:
                route_of(options.request_defaults["url"])
            except ValueError as error:
                raise BatchError(f"--request-defaults: {error}") from None
        source = cls(files, options, frozenset())
        if not source.size:
            raise BatchError(f"The input {source.name} holds no requests.")
        hashes = source._id_hashes
        repeated = frozenset(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
        # Only now can a second use of an id be told from a first, and it is another request.
        return cls(files, options, repeated) if repeated else source

    def key(self, position: int) -> int:
        """A digest of the entry's request. No other entry has the same."""
        return int(self._keys[position - 1])

    def place(self, position: int) -> str:
        """Where the entry is, such as "Line 7"."""
        return self._files[self._file_index(position)].place(self._lines[position - 1])

    def implied_id(self, position: int) -> str | None:
        """The custom id of a request that has none of its own."""
        kind = self._id_kinds[position - 1]
        if kind == _GIVEN:
            return None
        index = self._file_index(position)
        item = position - self._starts[index] if kind == _ITEM else None
        return self._files[index].implied_id(self._lines[position - 1], item)

    def find(self, key: int, likely: int) -> int | None:
        """The position of the entry with this key, which is `likely` unless it has moved."""
        if likely <= self.size and self.key(likely) == key:
            return likely
        rank = np.searchsorted(self._keys, np.uint64(key), sorter=self._by_key)
        position = int(self._by_key[min(rank, self.size - 1)]) + 1
        return position if self.key(position) == key else None

    def has_id(self, custom_id: object) -> bool:
        if not isinstance(custom_id, CustomId):
            return False
        rank = np.searchsorted(self._id_hashes, hash(custom_id))
        return self._id_hashes[rank : rank + 1].tolist() == [hash(custom_id)]

    def read(self, is_done: Callable[[int], bool]) -> Iterator[PendingRequest]:
        """The entries that have no row yet. Each is checked to be the one that was indexed."""
        first_uses: dict[CustomId, int] = {}
        ends = [*self._starts[1:], self.size]
        for file, position, end in zip(self._files, self._starts, ends, strict=True):
            for entry in file.entries(self.options):
                position += 1
                if position > end or zlib.crc32(_spell(entry)) != self._checksums[position - 1]:
                    raise _changed(file)
                done = is_done(position)
                if done and not self._repeated:
                    continue
                request = self._parse(file, entry, position, first_uses)
                if not done:
                    yield PendingRequest(position, request, len(entry.text or ""))
            if position < end:
                raise _changed(file)

    @cached_property
    def _by_key(self) -> np.ndarray:
        return np.argsort(self._keys)

    def _file_index(self, position: int) -> int:
        return bisect.bisect_left(self._starts, position) - 1

    def _parse(
        self, file: InputFile, entry: InputEntry, position: int, first_uses: dict[CustomId, int]
    ) -> BatchRequest | BadEntry:
        implied_id = file.implied_id(entry.line, entry.item)
        request = parse_entry(entry, implied_id, self.options.request_defaults)
        if isinstance(request, BadEntry) or hash(request.custom_id) not in self._repeated:
            return request
        if (first := first_uses.setdefault(request.custom_id, position)) == position:
            return request
        unit, _, rest = self.place(first).partition(" ")
        cause = f"custom_id {request.custom_id!r} is already used on {unit.lower()} {rest}."
        return BadEntry(request.custom_id, request.line, "duplicate_custom_id", cause)


def _changed(file: InputFile) -> BatchError:
    return BatchError(
        f"{file.location.name} changed while the batch ran. Run it again, without --overwrite: "
        "the rows whose requests are still the same are kept."
    )


def _id_kind(file: InputFile, entry: InputEntry, request: BatchRequest | BadEntry) -> int:
    if request.custom_id != file.implied_id(entry.line, entry.item):
        return _GIVEN
    return _LINE if entry.item is None else _ITEM


def _key(entry: InputEntry, request: BatchRequest | BadEntry, id_kind: int) -> int:
    """Covers what was asked, and not where or how it was written. Outputs store it."""
    given_id = request.custom_id if id_kind == _GIVEN else None
    if isinstance(request, BadEntry):
        asked = [given_id, request.code, ascii(request.cause)]
    else:
        asked = [given_id, request.url, _in_fixed_order(request.body)]
    try:
        data = orjson.dumps(asked)
    except orjson.JSONEncodeError:
        # orjson reads deeper nesting than it writes.
        data = (entry.text or "").encode()
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def _in_fixed_order(body: dict[str, Any]) -> list[tuple[str, Any]]:
    """Sorts the keys of a body and its messages. Elsewhere, as in a schema, their order matters."""
    if isinstance(messages := body.get("messages"), list):
        ordered = [sorted(each.items()) if isinstance(each, dict) else each for each in messages]
        body = body | {"messages": ordered}
    return sorted(body.items())


def _tell_equal_keys_apart(keys: np.ndarray) -> None:
    """Adds 1 to the second of equal requests, 2 to the third and so on: each has its own row."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    later = np.flatnonzero(ordered[1:] == ordered[:-1]) + 1
    keys[order[later]] += (later - np.searchsorted(ordered, ordered[later])).astype(np.uint64)


def _spell(entry: InputEntry) -> bytes:
    """What the digest covers. Outputs of version 1 store that digest, so this can never change."""
    return f"{entry.line}:{entry.text or ''}\n".encode(errors="surrogatepass")
