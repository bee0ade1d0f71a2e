"""Keeps the admin API's reads under --allowed-weights-path."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...protos.errors import StartError

_HUB = "hf://"
# What a store, a web server or fsspec may read as a way out of a folder.
_ESCAPE = re.compile(r"(^|/)\.\.?(/|$)|[\\%#*\x00-\x1f]|::")
_READ_SUFFIXES = (".json", ".safetensors")


class AllowedPaths:
    """Its methods raise StartError. Symbolic links are resolved at each call."""

    def __init__(self, allowed: Sequence[str]) -> None:
        allowed = [each.removeprefix("file://") for each in allowed]
        self._folders = [each for each in allowed if "://" not in each]
        self._urls = [_segments(each) for each in allowed if "://" in each]

    def resolve(self, location: str) -> str:
        """A folder's real path or a URL, with a hub name as hf://, if that is allowed."""
        name = location.removeprefix("file://")
        if "://" not in name and (name.startswith(("/", ".", "~")) or os.path.lexists(name)):
            if "\0" in name or not self._holds(folder := _real_path(name)):
                raise self._refusal(location)
            self.check_files(str(folder), _names_to_read(folder))
            return str(folder)
        url = name if "://" in name else _HUB + name
        is_plain = not _ESCAPE.search(url.partition("?")[0]) and "::" not in url
        # Only HTTP has a query. In a bucket, what follows a question mark is more of the path.
        is_plain &= "?" not in url or url.startswith(("http://", "https://"))
        if not (is_plain and any(_is_under(_segments(url), each) for each in self._urls)):
            raise self._refusal(location)
        return url

    def check_files(self, resolved: str, names: Iterable[str]) -> None:
        """For files that are to be read in a location that `resolve` gave."""
        for name in names:
            if name.startswith("/") or "?" in name or _ESCAPE.search(name):
                raise StartError(f"{name!r:.200} is no plain name of a file in {resolved}.")
            if "://" in resolved:
                continue
            path = _real_path(os.path.join(resolved, name))
            if not self._holds(path):
                raise self._refusal(f"The target of the link {name} in {resolved}")
            # Opening a pipe would wait for ever.
            if os.path.exists(path) and not os.path.isfile(path):
                raise StartError(f"{name:.200} in {resolved} is not a regular file.")

    def _holds(self, path: Path) -> bool:
        return any(path.is_relative_to(_real_path(folder)) for folder in self._folders)

    def _refusal(self, what: str) -> StartError:
        if not (self._folders or self._urls):
            return StartError("This server reads no weights: it has no --allowed-weights-path.")
        return StartError(f"{what:.500} is not under --allowed-weights-path.")


def _real_path(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _names_to_read(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name.endswith(_READ_SUFFIXES)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise StartError(f"Cannot read {folder!s:.500}: {error.strerror}.") from None


def _segments(url: str) -> list[str]:
    """The scheme, the host or bucket, and each step of the path."""
    scheme, _, rest = url.partition("?")[0].partition("://")
    return [scheme, *rest.rstrip("/").split("/")] if rest.strip("/") else [scheme, ""]


def _is_under(url: list[str], allowed: list[str]) -> bool:
    if url[0] == "hf" and len(url) > 2 and "@" not in "".join(allowed):
        # Any revision of an allowed repository.
        url = [*url[:2], url[2].partition("@")[0], *url[3:]]
    return url[: len(allowed)] == allowed
