"""Where a model's files are: a folder, an fsspec URL such as gs://, or a commit on the hub."""

import json
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from .errors import StartError
from .text import decode_text, encoding_of

# What transformers reads for a config, a tokenizer, a chat template and an image processor.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
)
# What a tokenizer is built from when there is no tokenizer.json.
_VOCABULARY_FILES = ("vocab.json", "merges.txt", "tokenizer.model")


class MissingFileError(StartError, FileNotFoundError):
    """The model has no file of that name."""


@dataclass(frozen=True)
class ModelFiles:
    kind: Literal["folder", "url", "hub"]
    # An absolute path, a URL or a hub name.
    location: str
    # The pinned commit of a hub model.
    revision: str | None = None
    download_dir: str | None = None
    # The hub did not answer at the start, so an optional file that is not cached counts as absent.
    offline: bool = False
    # Files that were looked for in vain.
    absent: tuple[str, ...] = ()

    @classmethod
    def locate(
        cls,
        model: str,
        revision: str | None = None,
        download_dir: str | None = None,
        probe: str = "config.json",
    ) -> Self:
        """Finds `model`, which must hold the file `probe`. Raises StartError."""
        model = model.removeprefix("file://")
        if page := re.fullmatch(r"https://(?:huggingface|hf)\.co/([^/]+/[^/]+).*", model):
            raise StartError(f"{model} is a model's web page. Give its name: {page[1]}")
        if "://" in model:
            files = cls("url", model.rstrip("/"))
        elif _is_path(model):
            files = cls("folder", _folder(model))
        else:
            from . import hub

            cache_dir = download_dir and str(Path(download_dir).expanduser().absolute())
            commit, offline = hub.pin(model, revision, probe, cache_dir)
            return cls("hub", model, commit, cache_dir, offline)
        if revision is not None:
            raise StartError(f"--revision applies to a hub name, and {model} is a {files.kind}.")
        if not files.exists(probe):
            raise StartError(
                f"There is no {probe} in {model}. Name the folder that holds the model's files."
            )
        return files

    def __str__(self) -> str:
        return f"{self.location}@{self.revision}" if self.revision else self.location

    def exists(self, name: str) -> bool:
        """Whether the model has this file. One from the hub is downloaded to find out."""
        return self._find(name) is not None

    def url(self, name: str) -> str:
        """A local path, downloaded if need be, or an fsspec URL. Raises MissingFileError."""
        found = self._find(name, required=True)
        if found is None:
            raise MissingFileError(f"{self.location} has no {name}.")
        return found

    def read_text(self, name: str) -> str | None:
        data = self._read(name)
        try:
            return None if data is None else decode_text(data)
        except ValueError as error:
            raise StartError(f"Cannot read {name} of {self.location}: {error}.") from None

    def read_json(self, name: str) -> dict[str, Any] | None:
        text = self.read_text(name)
        if text is None:
            return None
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise StartError(f"{name} of {self.location} is not valid JSON: {error}.") from None
        if not isinstance(value, dict):
            raise StartError(f"{name} of {self.location} must hold a JSON object.")
        return value

    def small_files(self) -> Path:
        """A local folder with all but the weights, for transformers' `from_pretrained`."""
        found = self._find_small_files()
        if found and self.kind != "url" and all(map(_is_plain, found.values())):
            return Path(next(iter(found.values()))).parent
        return Path(_clean_copy(self, tuple(found)).name)

    def surveyed(self) -> Self:
        """Fetches the small files, and gives a copy that never again asks for the missing ones."""
        found = self._find_small_files()
        return replace(self, absent=tuple(name for name in _SMALL_FILES if name not in found))

    def _find_small_files(self) -> dict[str, str]:
        found = self._find_all(_SMALL_FILES)
        return found if "tokenizer.json" in found else found | self._find_all(_VOCABULARY_FILES)

    def _find_all(self, names: tuple[str, ...]) -> dict[str, str]:
        with ThreadPoolExecutor(len(names)) as pool:
            found = zip(names, pool.map(self._find, names), strict=True)
        return {name: url for name, url in found if url is not None}

    def _find(self, name: str, required: bool = False) -> str | None:
        if name in self.absent:
            return None
        if self.kind == "hub":
            from . import hub

            assert self.revision is not None
            get = hub.cached if self.offline and not required else hub.fetch
            return get(self.location, self.revision, name, self.download_dir)
        url = f"{self.location}/{name}"
        try:
            if self.kind == "folder":
                Path(url).stat()
            else:
                # `exists` would report a refused or unreachable store as a missing file.
                store, path = _store(url)
                store.info(path)
        except FileNotFoundError:
            return None
        except Exception as error:
            raise _unreadable(url, error) from None
        return url

    def _read(self, name: str) -> bytes | None:
        url = self._find(name)
        if url is None:
            return None
        try:
            if self.kind != "url":
                return Path(url).read_bytes()
            store, path = _store(url)
            return store.cat_file(path)
        except Exception as error:
            raise _unreadable(url, error) from None


def _is_path(model: str) -> bool:
    try:
        return model.startswith(("/", ".", "~")) or Path(model).exists()
    except (OSError, ValueError):
        return False


def _folder(model: str) -> str:
    path = Path(model).expanduser()
    if path.is_file():
        raise StartError(f"{model} is a file. Name the folder that holds config.json.")
    if not path.is_dir():
        raise StartError(f"There is no folder {model}.")
    return str(path.resolve())


def _store(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    return url_to_fs(url)


def _unreadable(url: str, error: Exception) -> StartError:
    return StartError(f"Cannot read {url}: {' '.join(str(error).split()) or type(error).__name__}")


def _is_plain(path: str) -> bool:
    """transformers reads UTF-8 with no byte order mark, and nothing else."""
    with open(path, "rb") as file:
        return path.endswith(".model") or encoding_of(file.read(4)) == "utf-8"


@cache
def _clean_copy(files: ModelFiles, names: tuple[str, ...]) -> tempfile.TemporaryDirectory[str]:
    """The cache keeps the folder until the process ends."""
    folder = tempfile.TemporaryDirectory(prefix="podserve-model-")

    def copy(name: str) -> None:
        is_binary = name.endswith(".model")
        data = files._read(name) if is_binary else (files.read_text(name) or "").encode()
        Path(folder.name, name).write_bytes(data or b"")

    with ThreadPoolExecutor() as pool:
        list(pool.map(copy, names))
    return folder
