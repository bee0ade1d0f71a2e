"""Stores rows so that a kill at any moment loses only work, and never spoils the output."""

import fcntl
import glob
import gzip
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from typing import Any, Protocol

from .ledger import Ledger
from .stores import BatchError, Location

PART_SECONDS = 15.0
_PART_BYTES = 16 * 2**20
_PART_NAME = re.compile(r"\d{8}-[0-9a-f]{8}\.jsonl")


class Output(Protocol):
    def write(self, rows: bytes) -> None:
        """Takes whole rows, or none: it is also how an output gets to act on the time."""

    def flush(self) -> None:
        """Makes every row so far last."""

    def close(self) -> None:
        """Flushes and, if the ledger is complete, leaves the finished file."""


def open_output(target: Location, ledger: Ledger, overwrite: bool = False) -> Output:
    """Fills the ledger with the rows that `target` has already."""
    with target.explaining("write"):
        if target.store.isdir(target.path) or target.name.endswith("/"):
            raise BatchError(f"The output {target.name} is a folder. Name a file in it.")
        if target.is_local and os.path.exists(target.path) and not os.path.isfile(target.path):
            raise BatchError(f"The output {target.name} is a stream. A batch resumes from a file.")
        if target.is_local and not target.path.endswith(".gz"):
            return _AppendedFile(target, ledger, overwrite)
        return _PartedFile(target, ledger, overwrite)


class _AppendedFile:
    """A local file, which grows row by row."""

    def __init__(self, target: Location, ledger: Ledger, overwrite: bool) -> None:
        self._target = target
        os.makedirs(os.path.dirname(target.path), exist_ok=True)
        self._file = open(target.path, "a+b")  # noqa: SIM115 - closed by close()
        try:
            self._lock()
            self._trim(() if overwrite else self._file, ledger)
        except BaseException:
            self._file.close()
            raise

    def write(self, rows: bytes) -> None:
        with self._target.explaining("write"):
            self._file.write(rows)
            self._file.flush()

    def flush(self) -> None:
        with self._target.explaining("write"):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._target.explaining("write"), self._file:
            self.flush()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatchError(
                f"Another batch is writing {self._target.name}. Wait for it, or stop it."
            ) from None
        except OSError:
            # Some network file systems have no locks, and are still worth writing to.
            return

    def _trim(self, lines: Iterable[bytes], ledger: Ledger) -> None:
        self._file.seek(0)
        end, last = 0, b"\n"
        for last, _ in ledger.recover(lines, self._target.name):
            end += len(last)
        self._file.truncate(end)
        if not last.endswith(b"\n"):
            self.write(b"\n")


class _PartedFile:
    """A file that cannot grow. Rows go to small files in OUT.parts, which are joined at the end."""

    def __init__(self, target: Location, ledger: Ledger, overwrite: bool) -> None:
        self._target, self._store, self._ledger = target, target.store, ledger
        self._folder = f"{target.path}.parts"
        self._held = bytearray()
        self._stored_at = time.monotonic()
        # Two runs at once then repeat work, but never replace each other's parts.
        self._run = uuid.uuid4().hex[:8]
        if overwrite:
            self._remove([*self._parts(), target.path])
        self._count = len(self._parts())
        self._is_joined = self._recover()

    def write(self, rows: bytes) -> None:
        self._held += rows
        is_due = time.monotonic() - self._stored_at >= PART_SECONDS
        if is_due or len(self._held) >= _PART_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._held:
            with self._target.explaining("write"):
                self._store_part()

    def close(self) -> None:
        self.flush()
        with self._target.explaining("write"):
            if self._ledger.is_complete:
                if not self._is_joined:
                    self._join()
                self._remove_parts()

    def _recover(self) -> bool:
        """Returns whether the output file is whole already."""
        has_file = self._store.exists(self._target.path)
        if has_file:
            self._scan(self._target.path, self._ledger)
            if self._ledger.is_complete:
                return True
        for part in self._parts():
            self._scan(part, self._ledger)
        # Shows now, and not after the model has loaded, that the store refuses writes.
        self._store.makedirs(self._folder, exist_ok=True)
        self._store_part()
        return False

    def _store_part(self) -> None:
        self._count += 1
        name = f"{self._folder}/{self._count:08}-{self._run}.jsonl"
        self._store.pipe_file(name, bytes(self._held))
        self._held.clear()
        self._stored_at = time.monotonic()

    def _join(self) -> None:
        """Writes beside the output and then renames, so that the output is never seen in part."""
        path, joined = self._target.path, f"{self._folder}/joined"
        seen = Ledger(self._ledger.stamp, self._ledger.size)
        sources = [path] * self._store.exists(path) + self._parts()
        with self._store.open(joined, "wb") as file, self._packed(file, path, "wb") as packed:
            for source in sources:
                for row in self._new_rows(source, seen):
                    packed.write(row)
        if not seen.is_complete:
            raise BatchError(
                f"Parts of {self._target.name} were removed while the batch ran. Run it again."
            )
        # mv() would read brackets and stars in the name as a pattern.
        move = self._store.cp_file if glob.has_magic(joined) else self._store.mv
        move(joined, path)

    def _scan(self, path: str, ledger: Ledger) -> None:
        for _ in self._new_rows(path, ledger):
            pass

    def _new_rows(self, path: str, ledger: Ledger) -> Iterator[bytes]:
        name = self._target.name + path.removeprefix(self._target.path)
        with self._store.open(path, "rb") as file, self._packed(file, path, "rb") as packed:
            for line, is_new in ledger.recover(_lines(packed), name):
                if is_new:
                    yield line.rstrip() + b"\n"

    @staticmethod
    def _packed(file: Any, path: str, mode: str) -> Any:
        is_gzip = path.endswith(".gz")
        return gzip.GzipFile("", mode, 6, file) if is_gzip else nullcontext(file)

    def _parts(self) -> list[str]:
        self._store.invalidate_cache()
        names = (path.rpartition("/")[2] for path in self._store.find(self._folder, maxdepth=1))
        return [f"{self._folder}/{name}" for name in sorted(names) if _PART_NAME.fullmatch(name)]

    def _remove_parts(self) -> None:
        self._remove([*self._parts(), f"{self._folder}/joined"])
        # In a bucket the folder went with its last file.
        if self._store.exists(self._folder) and not self._store.ls(self._folder):
            self._store.rmdir(self._folder)

    def _remove(self, paths: list[str]) -> None:
        # One by one, since rm() reads brackets and stars in a name as a pattern.
        for path in paths:
            with suppress(FileNotFoundError):
                self._store.rm_file(path)


def _lines(file: Any) -> Iterator[bytes]:
    """Like iterating over the file, which fsspec's files do with a read for each line."""
    rest = b""
    while block := file.read(max(2**20, len(rest))):
        *lines, rest = (rest + block).split(b"\n")
        yield from (line + b"\n" for line in lines)
    if rest:
        yield rest
