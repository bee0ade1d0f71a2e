"""One file on a disk or in a store: its version, and its bytes."""

import os
from dataclasses import dataclass
from typing import Any

from ...protos.errors import StartError
from .retries import http_status, start_error, with_retries

# Keys of fsspec's `info`. The first group names the contents, and the second changes with a write.
_CHECKSUM_KEYS = ("crc32c", "md5Hash", "ETag", "etag", "Content-MD5", "blob_id", "xet_hash")
_WRITE_KEYS = (
    "generation",
    "VersionId",
    "ETag",
    "Last-Modified",
    "LastModified",
    "mtime",
    "created",
)


class FilesChangedError(StartError):
    """Its argument is the path or URL of the file."""

    @property
    def url(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        return (
            f"The model's files changed after the server started: {self.url} is no longer "
            "the same. Restart the server to serve the new files."
        )


@dataclass(frozen=True)
class FileVersion:
    # None if an HTTP server does not tell.
    size: int | None
    # The store's own name for the contents, if it has one.
    checksum: str | None
    # Whatever the store tells of the last write.
    written: dict[str, Any]


def file_version(url: str) -> FileVersion | None:
    """None only if the store answers that there is no such file. Raises StartError."""
    try:
        return with_retries(lambda: _stored_version(url) if "://" in url else _local_version(url))
    except Exception as error:
        if _is_absent(error):
            return None
        raise start_error(f"Cannot read {url}", error) from None


def read_file(url: str, span: range | None = None, version: FileVersion | None = None) -> bytes:
    """A file that is known to exist, or a part of it. Raises StartError.

    A store that can is told to serve `version` and no other.
    """

    def read() -> bytes:
        return _read_stored(url, span, version) if "://" in url else _read_local(url, span)

    try:
        return with_retries(read)
    except Exception as error:
        if _is_absent(error) or http_status(error) == 412:
            raise FilesChangedError(url) from None
        raise start_error(f"Cannot read {url}", error) from None


def _is_absent(error: Exception) -> bool:
    return isinstance(error, FileNotFoundError) or http_status(error) == 404


def _local_version(path: str) -> FileVersion:
    found = os.stat(path)
    return FileVersion(found.st_size, None, {"mtime": found.st_mtime, "ctime": found.st_ctime})


def _read_local(path: str, span: range | None) -> bytes:
    with open(path, "rb") as file:
        if span is None:
            return file.read()
        file.seek(span.start)
        return file.read(len(span))


def _stored_version(url: str) -> FileVersion:
    store, path = _open_store(url)
    store.invalidate_cache(path)
    try:
        info = store.info(path)
    except FileNotFoundError as error:
        # fsspec reports every failure of an HTTP request as a missing file.
        if _is_http(store) and error.__cause__:
            raise error.__cause__ from None
        raise
    checksums = (str(info[key]) for key in _CHECKSUM_KEYS if info.get(key))
    # A weak ETag may stay the same for other bytes.
    checksum = next((each for each in checksums if not each.startswith("W/")), None)
    return FileVersion(info["size"], checksum, {k: info[k] for k in _WRITE_KEYS if info.get(k)})


def _read_stored(url: str, span: range | None, version: FileVersion | None) -> bytes:
    store, path = _open_store(url)
    options: dict[str, Any] = {} if span is None else {"start": span.start, "end": span.stop}
    if version and "generation" in version.written:
        options["generation"] = version.written["generation"]
    elif version and _is_http(store) and version.written.get("ETag", "").startswith('"'):
        condition = {"If-Match": version.written["ETag"], "Accept-Encoding": "identity"}
        options["headers"] = store.kwargs.get("headers", {}) | condition
    return store.cat_file(path, **options)


def _open_store(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    return url_to_fs(url)


def _is_http(store: Any) -> bool:
    return "http" in store.protocol
