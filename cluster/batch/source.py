"""A batch's input. It is read twice: once to size and identify it, and once to run it."""

import hashlib
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .entries import Entry, read_entries
from .requests import BadEntry, CustomId, Request, parse_entry
from .stores import BatchError, Location


class Item(NamedTuple):
    # Its place among the input's entries, from 1.
    position: int
    request: Request | BadEntry
    chars: int


@dataclass(frozen=True)
class Source:
    location: Location
    size: int
    digest: str
    # Hashes that several custom ids share. Only those ids need be remembered and compared.
    repeated: frozenset[int]

    @classmethod
    def survey(cls, location: Location) -> "Source":
        """Keeps eight bytes for each request, and nothing of its text."""
        _check_is_file(location)
        digest, hashes, size = hashlib.sha256(), array("q"), 0
        for entry in read_entries(location):
            size += 1
            digest.update(_spell(entry))
            if isinstance(request := parse_entry(entry), Request):
                hashes.append(hash(request.custom_id))
        if not size:
            raise BatchError(f"The input {location.name} holds no requests.")
        ordered = np.frombuffer(hashes, np.int64)
        ordered.sort()
        repeated = frozenset(ordered[1:][ordered[1:] == ordered[:-1]].tolist())
        return cls(location, size, digest.hexdigest(), repeated)

    def read(self, is_done: Callable[[int], bool]) -> Iterator[Item]:
        """The entries that have no row yet."""
        digest = hashlib.sha256()
        first_lines: dict[CustomId, int] = {}
        for position, entry in enumerate(read_entries(self.location), 1):
            digest.update(_spell(entry))
            if position > self.size:
                break
            done = is_done(position)
            if done and not self.repeated:
                continue
            request = self._refuse_repeat(parse_entry(entry), first_lines)
            if not done:
                yield Item(position, request, len(entry.text or ""))
        if digest.hexdigest() != self.digest:
            raise BatchError(
                f"{self.location.name} changed while the batch ran, so the output may mix two "
                "inputs. Run again with --overwrite."
            )

    def _refuse_repeat(
        self, request: Request | BadEntry, first_lines: dict[CustomId, int]
    ) -> Request | BadEntry:
        if isinstance(request, BadEntry) or hash(request.custom_id) not in self.repeated:
            return request
        if request.custom_id not in first_lines:
            first_lines[request.custom_id] = request.line
            return request
        first = first_lines[request.custom_id]
        cause = f"custom_id {request.custom_id!r} is already used on line {first}."
        return BadEntry(request.custom_id, request.line, "duplicate_custom_id", cause)


def _check_is_file(location: Location) -> None:
    with location.explaining("read"):
        try:
            kind = location.store.info(location.path)["type"]
        except FileNotFoundError:
            hint = (
                " Under `ray job submit` a path is looked up on the cluster: pass --working-dir, "
                "or use a URL such as gs://."
            )
            raise BatchError(
                f"The input {location.name} does not exist.{hint if location.is_local else ''}"
            ) from None
    if kind != "file":
        raise BatchError(
            f"The input {location.name} is a {'folder' if kind == 'directory' else 'stream'}. "
            "Give one file: a batch reads its input twice, and again when it resumes."
        )


def _spell(entry: Entry) -> bytes:
    """What the digest covers. Outputs store that digest, so this can never change."""
    return f"{entry.line}:{entry.text or ''}\n".encode(errors="surrogatepass")
