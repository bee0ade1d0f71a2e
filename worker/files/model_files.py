"""Where a model's files are: a folder, an fsspec URL such as gs://, or a commit on the hub."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from ...protos.errors import StartError, TransientStartError
from ...protos.urls import join_url, without_secrets
from .stores import FilesChangedError, file_version, read_file
from .text import decode_text

if TYPE_CHECKING:
    from .hub import Snapshot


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
    # Of the templates in this folder, transformers chooses only these by itself.
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "processor_config.json",
)
# What a tokenizer is built from when there is no tokenizer.json.
VOCABULARY_FILES = (
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tekken.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)


class MissingFileError(StartError, FileNotFoundError):
    """The model has no file of that name."""


@dataclass(frozen=True)
class PinnedFile:
    """What a file of a folder or a URL was when the server started."""

    name: str
    size: int
    # The same for every copy of the file.
    digest: str
    # A digest of samples comes with the time of the last write, as the host that took it saw that.
    sampled: bool = False
    host: str | None = None
    modified: str | None = None


@dataclass(frozen=True)
class ModelFiles:
    kind: Literal["folder", "url", "hub"]
    # An absolute path, a URL or a hub name. A URL may hold a password: show `str(files)` instead.
    location: str = field(repr=False)
    # The pinned commit of a hub model.
    revision: str | None = None
    snapshot: "Snapshot | None" = None
    # The weights file or index that config.json names in place of the usual ones.
    weights_name: str | None = None
    # Files that were looked for in vain, and those that were found.
    absent: tuple[str, ...] = ()
    pins: tuple[PinnedFile, ...] = ()

    @classmethod
    def locate(
        cls,
        model: str,
        revision: str | None = None,
        download_dir: str | None = None,
        probes: Sequence[str] = ("config.json",),
    ) -> Self:
        """Finds `model`, which must hold one of `probes`: on the hub, the first of them."""
        model = model.removeprefix("file://")
        page = re.fullmatch(
            r"https://(?:huggingface|hf)\.co/([^/]+/[^/]+).*", without_secrets(model)
        )
        if page:
            raise StartError(f"{model} is a model's web page. Give its name: {page[1]}")
        if model.startswith("hf://") or not ("://" in model or _is_path(model)):
            from .hub import Snapshot, parse_url

            named = parse_url(model, revision) if "://" in model else (model, "", revision)
            if named is not None:
                cache_dir = download_dir and str(Path(download_dir).expanduser().absolute())
                snapshot = Snapshot.pin(*named, probes[0], cache_dir)
                location = f"{snapshot.repo}/{snapshot.subfolder}".rstrip("/")
                return cls("hub", location, snapshot.commit, snapshot)
        if "://" in model:
            files = cls("url", model.rstrip("/"))
        else:
            files = cls("folder", _folder(model, probes[0]))
        if revision is not None:
            raise StartError(f"--revision applies to a hub name, and {model} is a {files.kind}.")
        if not any(map(files.exists, probes)):
            raise StartError(
                f"There is no {probes[0]} in {model}. Name the folder that holds the model's files."
            )
        return files

    def __str__(self) -> str:
        return (
            f"{self.location}@{self.revision}" if self.revision else without_secrets(self.location)
        )

    @property
    def offline(self) -> bool:
        """The hub could not be asked, so the revision is the cache's."""
        return self.snapshot is not None and self.snapshot.offline

    def check_latest(self) -> None:
        """For a change of a running server: the cached commit may be the very one to replace."""
        if self.snapshot and self.offline and not self.snapshot.cache_only:
            raise TransientStartError(
                f"The hub did not answer, and the cached {self} may not be its latest version."
            )

    def find_pin(self, name: str) -> PinnedFile | None:
        return next((pin for pin in self.pins if pin.name == name), None)

    def exists(self, name: str) -> bool:
        if self.snapshot is not None:
            return name not in self.absent and self.snapshot.has(name)
        return self._find(name) is not None

    def url(self, name: str) -> str:
        """A local path, downloaded if need be, or an fsspec URL. Raises MissingFileError."""
        found = self._find(name, required=True)
        if found is None:
            raise MissingFileError(f"{self} has no {name}.")
        return found

    def read_text(self, name: str) -> str | None:
        data = self._read(name)
        try:
            return None if data is None else decode_text(data)
        except ValueError as error:
            raise StartError(f"Cannot read {name} of {self}: {error}.") from None

    def read_json(self, name: str) -> dict[str, Any] | None:
        text = self.read_text(name)
        if text is None:
            return None
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise StartError(f"{name} of {self} is not valid JSON: {error}.") from None
        if not isinstance(value, dict):
            raise StartError(f"{name} of {self} must hold a JSON object.")
        return value

    def small_files(self) -> Path:
        """A local folder with all but the weights, for transformers' `from_pretrained`."""
        found = _for_each(self._find, self._small_names())
        if found and self.kind != "url":
            name, path = next(iter(found.items()))
            folder = Path(path).parents[name.count("/")]
            has_new_files = any((folder / each).exists() for each in self.absent)
            if not has_new_files and all(map(self._is_plain, found)):
                return folder
        return Path(_clean_copy(self, tuple(found)).name)

    def pin_small_files(self) -> Self:
        """Fetches the small files, and gives a copy that has them as they are now."""
        files = self.pin_files(_SMALL_FILES)
        return files.pin_files([name for name in files._small_names() if name not in _SMALL_FILES])

    def pin_files(self, names: Sequence[str]) -> Self:
        """A copy that never asks for the missing ones of these, and refuses others that change."""
        found = _for_each(self._read, names)
        absent = [name for name in names if name not in found and name not in self.absent]
        # A commit on the hub cannot change.
        pins = [_pin(name, data) for name, data in found.items() if self.kind != "hub"]
        return replace(self, absent=(*self.absent, *absent), pins=(*self.pins, *pins))

    def _small_names(self) -> list[str]:
        # It is parsed only if need be: --tokenizer may replace one that is broken.
        is_versioned = b"fast_tokenizer_files" in (self._read("tokenizer_config.json") or b"")
        config = self.read_json("tokenizer_config.json") if is_versioned else None
        versioned = (config or {}).get("fast_tokenizer_files")
        others = versioned if isinstance(versioned, list) else []
        names = [*_SMALL_FILES, *(Path(str(name)).name for name in others)]
        return names if self._find("tokenizer.json") else [*names, *VOCABULARY_FILES]

    def _is_plain(self, name: str) -> bool:
        """transformers reads UTF-8 with no byte order mark, and nothing else."""
        data = self._read(name) or b""
        return name.endswith(".model") or json.detect_encoding(data) == "utf-8"

    def _find(self, name: str, required: bool = False) -> str | None:
        if name in self.absent:
            return None
        if self.snapshot is not None:
            return self.snapshot.fetch(name, required)
        url = join_url(self.location, name)
        if file_version(url) is not None:
            return url
        if self.find_pin(name) is None:
            return None
        if self.kind == "folder" and not os.path.isdir(self.location):
            raise StartError(f"There is no folder {self} on this host. Every host needs a copy.")
        raise FilesChangedError(url)

    def _read(self, name: str) -> bytes | None:
        url = self._find(name)
        if url is None:
            return None
        data = read_file(url)
        if (pin := self.find_pin(name)) and pin != _pin(name, data):
            raise FilesChangedError(url)
        return data


def _pin(name: str, data: bytes) -> PinnedFile:
    return PinnedFile(name, len(data), hashlib.sha256(data).hexdigest())


def _for_each[Found](look: Callable[[str], Found | None], names: Sequence[str]) -> dict[str, Found]:
    """By name, where something was found. A store is asked for all at once."""
    with ThreadPoolExecutor(len(names) or 1) as pool:
        found = zip(names, pool.map(look, names), strict=True)
    return {name: value for name, value in found if value is not None}


def _is_path(model: str) -> bool:
    try:
        return model.startswith(("/", ".", "~")) or Path(model).exists()
    except (OSError, ValueError):
        return False


def _folder(model: str, probe: str) -> str:
    path = Path(model).expanduser()
    if path.is_file():
        raise StartError(f"{model} is a file. Name the folder that holds {probe}.")
    if not path.is_dir():
        raise StartError(f"There is no folder {model}.")
    return str(path.resolve())


@cache
def _clean_copy(files: ModelFiles, names: tuple[str, ...]) -> tempfile.TemporaryDirectory[str]:
    """The cache keeps the folder until the process ends."""
    folder = tempfile.TemporaryDirectory(prefix="podserve-model-")

    def read(name: str) -> bytes | None:
        is_binary = name.endswith(".model")
        return files._read(name) if is_binary else (files.read_text(name) or "").encode()

    for name, data in _for_each(read, names).items():
        path = Path(folder.name, name)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    return folder
