"""Where a batch's files are: a path or an fsspec URL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ...worker.errors import StartError


class BatchError(StartError):
    """A batch that cannot start or go on. The rows written so far are kept."""


@dataclass(frozen=True)
class Location:
    # As the user spelled it, for messages.
    name: str
    store: fsspec.AbstractFileSystem
    path: str

    @classmethod
    def parse(cls, name: str) -> "Location":
        try:
            store, path = fsspec.core.url_to_fs(name)
        except (ValueError, ImportError) as error:
            raise BatchError(f"Cannot open {name}: {error}") from error
        return cls(name, store, path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.store, LocalFileSystem)

    def is_same_file(self, other: "Location") -> bool:
        if self.is_local and other.is_local and self.store.exists(self.path):
            return other.store.exists(other.path) and os.path.samefile(self.path, other.path)
        return self.store.protocol == other.store.protocol and self.path == other.path

    @contextmanager
    def explaining(self, verb: str) -> Iterator[None]:
        """Names this file in any failure. Each store raises exception types of its own."""
        try:
            yield
        except BatchError:
            raise
        except Exception as error:
            cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            raise BatchError(f"Cannot {verb} {self.name}: {cause}") from error
