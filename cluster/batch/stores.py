"""Where a batch's files are: a path or an fsspec URL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ...protos.errors import StartError
from ...protos.urls import without_secrets
from ...worker.files.retries import is_transient


class BatchError(StartError):
    """A batch that cannot start or go on. The rows written so far are kept."""


class StoreOutage(BatchError):
    """A failure of a remote store that may pass."""


@dataclass(frozen=True)
class Location:
    # As the user spelled it but for a password, for messages.
    name: str
    store: fsspec.AbstractFileSystem
    path: str

    @classmethod
    def parse(cls, name: str) -> "Location":
        try:
            store, path = fsspec.core.url_to_fs(name)
        except (ValueError, ImportError) as error:
            raise BatchError(f"Cannot open {name}: {error}") from error
        return cls(without_secrets(name), store, path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.store, LocalFileSystem)

    def at(self, path: str) -> "Location":
        """Another file of the same store."""
        name = path if self.is_local else without_secrets(self.store.unstrip_protocol(path))
        return Location(name, self.store, path)

    def is_same_file(self, other: "Location") -> bool:
        if self.is_local and other.is_local and self.store.exists(self.path):
            return other.store.exists(other.path) and os.path.samefile(self.path, other.path)
        return self.store.protocol == other.store.protocol and self.path == other.path

    def info(self) -> dict[str, Any] | None:
        """None if there is no such file. fsspec's `exists` says that of any failure too."""
        try:
            return self.store.info(self.path)
        except FileNotFoundError:
            return None

    def open(self) -> Any:
        """To read bytes."""
        # Cloud Storage sends such an object decompressed, and reads stop at its compressed size.
        encoding = self.store.info(self.path).get("contentEncoding")
        if encoding not in (None, "", "identity"):
            raise BatchError(
                f"{self.name} is stored with Content-Encoding: {encoding}, so it cannot be read "
                "in pieces. Run `gcloud storage objects update --clear-content-encoding` on it, "
                "or upload it without that encoding."
            )
        return self.store.open(self.path, "rb")

    @contextmanager
    def explaining(self, verb: str) -> Iterator[None]:
        """Names this file in any failure. Each store raises exception types of its own."""
        try:
            yield
        except BatchError:
            raise
        except Exception as error:
            cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            kind = StoreOutage if is_transient(error) and not self.is_local else BatchError
            raise kind(f"Cannot {verb} {self.name}: {cause}") from error
