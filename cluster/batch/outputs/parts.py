"""An output that cannot grow. Rows go to small files in OUT.parts, which are joined at the end."""

import glob
import gzip
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

from ..retries import StoreRetries
from ..stores import BatchError, Location
from .lease import OutputLease
from .local_files import create_like, folder_mode, lock_file
from .parquet import is_parquet, read_lines, write_table
from .resume import KeptRow, ResumeScan

PART_SECONDS = 15.0
_PART_BYTES = 16 * 2**20
_PART_NAME = re.compile(r"\d{8}-[0-9a-f]{8}\.jsonl")


class MultipartOutput:
    def __init__(
        self,
        target: Location,
        new_scan: Callable[[], ResumeScan],
        retries: StoreRetries,
        overwrite: bool,
    ) -> None:
        self._target, self._store = target, target.store
        self._new_scan, self._retries = new_scan, retries
        self._folder = f"{target.path}.parts"
        self._held = bytearray()
        self._stored_at = time.monotonic()
        # If a lock fails, two runs at once repeat work, but never replace each other's parts.
        self._run = uuid.uuid4().hex[:8]
        self._access: os.stat_result | None = None
        # On a disk a run has one part, which grows. This is its length.
        self._part_size: int | None = None
        self.resume = new_scan()
        with ExitStack() as stack:
            self._lock(stack)
            self._note_access(target.path, *self._parts()[:1])
            if overwrite:
                self._remove([*self._parts(), target.path])
            self._count = len(self._parts())
            self._is_joined = self._resume()
            self._unlocking = stack.pop_all()

    def write(self, rows: bytes) -> None:
        self._held += rows
        is_due = time.monotonic() - self._stored_at >= PART_SECONDS
        if is_due or self._target.is_local or len(self._held) >= _PART_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._held:
            self._persist(self._store_part)

    def close(self) -> None:
        with self._target.explaining("write"), self._unlocking:
            self.flush()
            if self.resume.counts.is_complete:
                if not self._is_joined:
                    self._persist(self._join)
                self._persist(lambda: self._remove([*self._parts(), f"{self._folder}/joined"]))

    def _persist(self, action: Callable[[], None]) -> None:
        self._retries.call(self._target.explaining("write")(action))

    def _lock(self, stack: ExitStack) -> None:
        path = f"{self._folder}/lock"
        stack.callback(self._remove_empty_folder)
        if self._target.is_local:
            self._note_access(self._target.path)
            os.makedirs(self._folder, folder_mode(self._access), exist_ok=True)
            stack.enter_context(lock_file(path, self._target, self._access))
        else:
            stack.callback(OutputLease(self._target, path).close)

    def _remove_empty_folder(self) -> None:
        # A store of objects has no folders. Any other refuses to remove one that holds parts.
        if not self._store.async_impl:
            with suppress(OSError):
                self._store.rmdir(self._folder)

    def _note_access(self, *paths: str) -> None:
        """New local files get the mode of the first of `paths` that exists."""
        if self._target.is_local:
            self._access = next(map(os.stat, filter(os.path.exists, paths)), self._access)

    def _resume(self) -> bool:
        """Returns whether the output file is whole already."""
        resume, is_whole = self.resume, False
        for path in self._sources():
            resume.scan(self._read(path), self._name(path))
            if path == self._target.path:
                is_exact = not resume.needs_rewrite and not resume.torn_bytes
                is_sorted = resume.is_in_order or not is_parquet(path)
                is_whole = resume.counts.is_complete and is_exact and is_sorted
        if is_whole and not resume.superseded:
            return True
        resume.check_is_same_input(self._target.name)
        # Shows now, and not after the model has loaded, that the store refuses parts.
        self._store_part()
        return False

    def _store_part(self) -> None:
        path = f"{self._folder}/{self._count + 1:08}-{self._run}.jsonl"
        if self._target.is_local:
            self._append_to_part(path)
        else:
            self._store.pipe_file(path, bytes(self._held))
            self._count += 1
        self._held.clear()
        self._stored_at = time.monotonic()

    def _append_to_part(self, path: str) -> None:
        if self._part_size is None:
            create_like(path, self._access).close()
            self._part_size = 0
        with open(path, "r+b") as file:
            # A write that failed may have left half a row.
            file.seek(self._part_size)
            file.write(self._held)
        self._part_size += len(self._held)

    def _join(self) -> None:
        """Writes beside the output and then renames, so that the output is never seen in part."""
        path, joined = self._target.path, f"{self._folder}/joined"
        self._note_access(path)
        is_local = self._target.is_local
        new = create_like(joined, self._access) if is_local else self._store.open(joined, "wb")
        with new as file, _packed(file, path, "wb") as packed:
            if is_parquet(path):
                scratch = self._folder if is_local else None
                write_table(self._kept_rows(), self.resume.counts.size, packed, scratch)
            else:
                for kept in self._kept_rows():
                    packed.write(kept.line)
        if is_local:
            os.replace(joined, path)
        else:
            # mv() would read brackets and stars in the name as a pattern.
            move = self._store.cp_file if glob.has_magic(joined) else self._store.mv
            move(joined, path)

    def _kept_rows(self) -> Iterator[KeptRow]:
        stored = self._new_scan()
        for source in self._sources():
            # An error of this run is final. One of an earlier run may have been tried again.
            retry = not source.endswith(f"-{self._run}.jsonl")
            lines, name = self._read(source), self._name(source)
            yield from stored.kept_rows(lines, name, retry, self.resume.counts)
        if not stored.counts.is_complete:
            raise BatchError(
                f"Parts of {self._target.name} were removed while the batch ran. Run it again."
            )

    def _sources(self) -> list[str]:
        parts = self._parts()
        return [self._target.path, *parts] if self._target.info() else parts

    def _name(self, path: str) -> str:
        return self._target.name + path.removeprefix(self._target.path)

    def _read(self, path: str) -> Iterator[bytes]:
        """Like iterating over the file, which fsspec's files do with a read for each line."""
        source = Location(self._name(path), self._store, path)
        with source.open() as file, _packed(file, path, "rb") as packed:
            if is_parquet(path):
                yield from read_lines(file, source.name)
                return
            rest = b""
            while block := packed.read(max(2**20, len(rest))):
                *lines, rest = (rest + block).split(b"\n")
                yield from (line + b"\n" for line in lines)
            if rest:
                yield rest

    def _parts(self) -> list[str]:
        self._store.invalidate_cache()
        try:
            names = [path.rpartition("/")[2] for path in self._store.ls(self._folder, detail=False)]
        except FileNotFoundError:
            return []
        return [f"{self._folder}/{name}" for name in sorted(names) if _PART_NAME.fullmatch(name)]

    def _remove(self, paths: list[str]) -> None:
        # One by one, since rm() reads brackets and stars in a name as a pattern.
        for path in paths:
            with suppress(FileNotFoundError):
                self._store.rm_file(path)


def _packed(file: Any, path: str, mode: str) -> Any:
    return gzip.GzipFile("", mode, 6, file) if path.endswith(".gz") else nullcontext(file)
