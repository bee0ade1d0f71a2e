"""Stores rows so that a kill at any moment loses only work, and never spoils the output."""

import os
from collections.abc import Callable
from typing import Protocol

from ..retries import StoreRetries
from ..stores import BatchError, Location
from .local_files import create_like, is_at, lock
from .parquet import is_parquet
from .parts import MultipartOutput
from .resume import ResumeScan


class OutputFile(Protocol):
    # What became of the rows that were there. Its counts are the run's.
    resume: ResumeScan

    def write(self, rows: bytes) -> None:
        """Takes whole rows, or none: it is also how an output gets to act on the time."""

    def flush(self) -> None:
        """Makes every row so far last."""

    def close(self) -> None:
        """Flushes and, if every entry has a row, leaves the finished file or raises."""


def open_output(
    target: Location, new_scan: Callable[[], ResumeScan], retries: StoreRetries, overwrite: bool
) -> OutputFile:
    """`new_scan` begins a pass over the stored rows."""
    with target.explaining("write"):
        if target.store.isdir(target.path) or target.name.endswith("/"):
            raise BatchError(f"The output {target.name} is a folder. Name a file in it.")
        if target.is_local and os.path.exists(target.path) and not os.path.isfile(target.path):
            raise BatchError(f"The output {target.name} is a stream. A batch resumes from a file.")
        if target.is_local and not target.path.endswith(".gz") and not is_parquet(target.path):
            return _AppendedFile(target, new_scan, overwrite)
        return MultipartOutput(target, new_scan, retries, overwrite)


class _AppendedFile:
    """A local file, which grows row by row."""

    def __init__(
        self, target: Location, new_scan: Callable[[], ResumeScan], overwrite: bool
    ) -> None:
        self._target, self._new_scan = target, new_scan
        self.resume = new_scan()
        os.makedirs(os.path.dirname(target.path), exist_ok=True)
        self._file = open(target.path, "a+b")  # noqa: SIM115 - closed by close()
        try:
            lock(self._file, target)
            if overwrite:
                self._file.truncate(0)
            self._resume()
        except BaseException:
            self._file.close()
            raise
        self._size = self._file.seek(0, os.SEEK_END)
        self._has_grown = False

    def write(self, rows: bytes) -> None:
        with self._target.explaining("write"):
            self._check_is_untouched()
            self._size += self._file.write(rows)
            self._has_grown |= bool(rows)
            self._file.flush()

    def flush(self) -> None:
        with self._target.explaining("write"):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._target.explaining("write"), self._file:
            self.flush()
            self._check_is_untouched()
            if self._has_grown and self.resume.counts.is_complete:
                self._check_is_whole()

    def _resume(self) -> None:
        self._file.seek(0)
        self.resume.scan(self._file, self._target.name)
        self.resume.check_is_same_input(self._target.name)
        if self.resume.needs_rewrite:
            self._rewrite()
            return
        end = self._file.tell() - self.resume.torn_bytes
        if self.resume.torn_bytes:
            self._file.truncate(end)
        elif end and os.pread(self._file.fileno(), 1, end - 1) != b"\n":
            self._file.write(b"\n")

    def _rewrite(self) -> None:
        """Copies the rows that stay to a new file, which takes the old one's place when whole."""
        path = os.path.realpath(self._target.path)
        with self._file as old:
            self._file = create_like(f"{path}.rewriting", os.fstat(old.fileno()))
            try:
                lock(self._file, self._target)
                old.seek(0)
                kept = self._new_scan().kept_rows(old, self._target.name, final=self.resume.counts)
                self._file.writelines(each.line for each in kept)
                self._file.flush()
                self.flush()
            except BaseException:
                os.unlink(self._file.name)
                raise
            os.replace(self._file.name, path)

    def _check_is_untouched(self) -> None:
        """Rows that went on into a file with no name would be lost."""
        path = self._target.path
        if not is_at(self._file, path) or os.path.getsize(path) < self._size:
            raise self._tampered()

    def _check_is_whole(self) -> None:
        stored = self._new_scan()
        self._file.seek(0)
        stored.scan(self._file, self._target.name, retry=False)
        if stored.needs_rewrite or not stored.counts.is_complete:
            raise self._tampered()

    def _tampered(self) -> BatchError:
        return BatchError(
            f"{self._target.name} was edited, moved or removed while the batch ran. Run it again, "
            "without --overwrite, to make the rows that it lacks."
        )
