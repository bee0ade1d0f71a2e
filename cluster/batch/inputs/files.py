"""Finds the files that `-i` names, and reads each in its format."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from ....protos.urls import without_secrets
from ..options import BatchOptions
from ..stores import BatchError, Location
from .entries import InputEntry, read_entries
from .tables.delimited import read_delimited
from .tables.json_objects import read_objects
from .tables.parquet import read_parquet
from .text import open_text

Format = Literal["json", "csv", "parquet"]

_COMPRESSED = r"(\.(gz|bz2|xz))?$"
_JSON_NAME = re.compile(rf"\.(jsonl?|ndjson){_COMPRESSED}", re.IGNORECASE)
_CSV_NAME = re.compile(rf"\.(csv|tsv){_COMPRESSED}", re.IGNORECASE)
_PARQUET_NAME = re.compile(r"\.(parquet|pq)$", re.IGNORECASE)
_JSON_LINE = re.compile(r"^[ \t\ufeff]*[\[{]", re.MULTILINE)
_SAMPLE_CHARS = 2**16


@dataclass(frozen=True)
class InputFile:
    location: Location
    format: Format
    # What tells it from the other files of the input, or nothing if it is the only one.
    label: str

    def entries(self, options: BatchOptions) -> Iterator[InputEntry]:
        with self.location.explaining("read"):
            if self.format == "parquet":
                yield from read_parquet(self.location, options)
            elif self.format == "csv":
                yield from read_delimited(self.location, options)
            elif options.prompt_column is not None or options.id_column:
                yield from read_objects(self.location, options)
            else:
                yield from read_entries(self.location)

    def implied_id(self, line: int, item: int | None) -> str:
        """The custom id of an entry that has none of its own."""
        unit = "item" if self.format == "json" else "row"
        name = f"line-{line}" if item is None else f"{unit}-{item}"
        return f"{self.label}:{name}" if self.label else name

    def place(self, line: int) -> str:
        """Where an entry is, for the start of a message."""
        place = f"{'Row' if self.format == 'parquet' else 'Line'} {line}"
        return f"{place} of {self.label}" if self.label else place


def find_files(
    names: Sequence[str], output: Location | None, note: Callable[[str], None]
) -> list[InputFile]:
    """In the order of `names`, and within a folder or a pattern in the order of their paths."""
    found: dict[tuple[object, str], Location] = {}
    for name in names:
        named = Location.parse(name)
        with named.explaining("read"):
            for location in _expand(named, output, note):
                path = os.path.realpath(location.path) if location.is_local else location.path
                found.setdefault((location.store.protocol, path), location)
    locations = list(found.values())
    # A file's name may hold bytes that are not UTF-8, which no row can.
    paths = [without_secrets(each.path).encode(errors="replace").decode() for each in locations]
    parts = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    start = sum(len(same[0]) + 1 for same in takewhile(lambda each: len(set(each)) == 1, parts))
    return [
        InputFile(location, _format_of(location), path[start:] if len(paths) > 1 else "")
        for location, path in zip(locations, paths, strict=True)
    ]


def _expand(
    named: Location, output: Location | None, note: Callable[[str], None]
) -> list[Location]:
    info = named.info()
    if info is None and not glob.has_magic(named.path):
        raise _not_found(named, "does not exist")
    if info is not None and info["type"] == "file":
        if output is not None and named.is_same_file(output):
            raise BatchError(f"The output {output.name} is the input. Name another file.")
        return [named]
    if info is not None and info["type"] != "directory":
        raise BatchError(
            f"The input {named.name} is a stream. Give a file: a batch reads its input twice, and "
            "again when it resumes."
        )
    root = named.path if info else re.split(r"[*?\[]", named.path)[0].rpartition("/")[0]
    matches: Any = {named.path: info} if info else named.store.glob(named.path, detail=True)
    paths, others = set(), set()
    for match, details in matches.items():
        is_folder = details["type"] == "directory"
        for path in map(str, named.store.find(match) if is_folder else [match]):
            if _is_hidden(path.removeprefix(root)) or _is_output(named.at(path), output):
                continue
            is_data = any(name.search(path) for name in (_JSON_NAME, _CSV_NAME, _PARQUET_NAME))
            (paths if is_data or not is_folder else others).add(path)
    if others := others - paths:
        note(
            f"Files in {named.name} that are left out, since they are not named as JSON, CSV, TSV "
            f"or Parquet: {len(others):,}, such as {min(others).rpartition('/')[2]!r}."
        )
    if not paths:
        raise _not_found(named, "is a folder with no requests" if info else "matches no file")
    return [named.at(path) for path in sorted(paths)]


def _is_hidden(path: str) -> bool:
    """Spark and others keep markers, checksums and unfinished files under such names."""
    parts = path.strip("/").split("/")
    return path.endswith("/") or any(
        part.startswith((".", "_", "~$")) and "=" not in part for part in parts
    )


def _is_output(location: Location, output: Location | None) -> bool:
    """An output may be in the folder of its input, and is there when the batch resumes."""
    folder, is_part, _ = location.path.rpartition(".parts/")
    if output is None or not is_part:
        return output is not None and location.is_same_file(output)
    return location.at(f"{folder}.parts").is_same_file(output.at(f"{output.path}.parts"))


def _not_found(named: Location, cause: str) -> BatchError:
    hint = (
        " Under `ray job submit` a path is looked up on the cluster: pass --working-dir, or use a "
        "URL such as gs://."
    )
    return BatchError(f"The input {named.name} {cause}.{hint if named.is_local else ''}")


def _format_of(location: Location) -> Format:
    with location.explaining("read"):
        with location.open() as file:
            if file.read(4) == b"PAR1" or _PARQUET_NAME.search(location.name):
                return "parquet"
        if _JSON_NAME.search(location.name):
            return "json"
        if _CSV_NAME.search(location.name):
            return "csv"
        with open_text(location) as file:
            return "json" if _JSON_LINE.search(file.read(_SAMPLE_CHARS)) else "csv"
