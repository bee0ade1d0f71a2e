"""Which files hold a model's weights, and that they stay the same. Nothing here needs torch."""

import socket
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from ...protos.errors import StartError
from ..files.model_files import MissingFileError, ModelFiles, PinnedFile
from ..files.stores import FilesChangedError, file_version
from ..models.spec import DecoderSpec
from .safetensors_file import FLOAT_DTYPES, SafetensorsFile

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
# Where a store has no checksum, weights up to this size are hashed whole, and larger ones sampled.
_WHOLE_DIGEST_BYTES = 1 << 30
# transformers adds or removes this, so that a checkpoint loads with or without the output head.
_BASE_PREFIX = "model."


class WeightFiles:
    """The files that transformers would load. One from the hub is downloaded when it is needed."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._opened: dict[str, SafetensorsFile | None] = {}
        self._index_name = files.weights_name or _INDEX_FILE
        self._index: dict[str, str] = {}
        single = files.weights_name or _SINGLE_FILE
        if single.endswith(".safetensors") and files.exists(single):
            self.names = [single]
        else:
            self._index = self._read_index() if self._index_name.endswith(".json") else {}
            self.names = sorted(set(self._index.values()))

    def existing(self) -> dict[str, SafetensorsFile]:
        """Those of `names` that are there. Loading a missing one says what to do about it."""
        return {name: file for name in self.names if (file := self._open(name))}

    def pinned(self) -> ModelFiles:
        """The model's files, with which a worker loads these weights or none."""
        files = self._files
        if files.kind == "hub":
            return files
        found = self.existing()
        sampled = sum(file.size for file in found.values()) > _WHOLE_DIGEST_BYTES
        pins = [_pin(name, file, sampled) for name, file in found.items()]
        self.check_unchanged()
        absent = {files.weights_name or _SINGLE_FILE, *self.names} - found.keys()
        files = replace(files, pins=(*files.pins, *pins), absent=(*files.absent, *sorted(absent)))
        return files.pin_files([self._index_name]) if self._index or not found else files

    def find(self, sources: Iterable[str]) -> str | None:
        """The checkpoint's name for a tensor that may have any of these."""
        return next((name for name in _candidate_names(sources) if name in self._weight_map), None)

    def has_any(self, sources: Iterable[str]) -> bool:
        """As `find`, with no download of weights."""
        snapshot = self._files.snapshot
        if snapshot and snapshot.cache_only and not self.names:
            raise StartError(_describe_missing(self._files))
        is_one_file = self.names and not self._index
        if snapshot and is_one_file and (names := snapshot.tensor_names(self.names[0])):
            return not names.isdisjoint(_candidate_names(sources))
        return bool(self.names) and self.find(sources) is not None

    def file_of(self, tensor: str) -> SafetensorsFile:
        """The file that holds it."""
        if tensor not in self._weight_map:
            raise StartError(
                f"The checkpoint has no tensor {tensor}. Check that the weights and config.json "
                "are of the same model."
            )
        file = self._open(self._weight_map[tensor])
        if file is None:
            raise StartError(
                f"The model lacks {self._weight_map[tensor]}, which {self._index_name} lists. "
                "Download the model again."
            )
        if tensor not in file.entries:
            raise StartError(
                f"{self._index_name} places {tensor} in {file.url}, which does not hold it. "
                "Download the model again."
            )
        return file

    def shape(self, tensor: str) -> tuple[int, ...]:
        return self.file_of(tensor).entries[tensor].shape

    def dtype(self, tensor: str, is_mxfp4: bool = False) -> str:
        """Raises StartError unless it can be read. The blocks and the scales of MXFP4 are bytes."""
        file = self.file_of(tensor)
        stored = file.entries[tensor].dtype
        if is_mxfp4 and stored != "U8":
            raise StartError(f"{tensor} in {file.url} is stored as {stored}, and MXFP4 needs U8.")
        if not is_mxfp4 and stored not in FLOAT_DTYPES:
            raise StartError(
                f"{tensor} in {file.url} is stored as {stored}. Use a checkpoint in bfloat16, "
                "float16, float32 or FP8 (e4m3); --quantization int8 quantizes it while loading."
            )
        return file.dtype(tensor)

    def has_own_head(self, decoder: DecoderSpec) -> bool:
        """Whether it has an embedding, and an output head that differs from that."""
        if not self.has_any(decoder.head_names):
            return False
        head, embedding = self.find(decoder.head_names), self.find(decoder.embedding_names)
        return head is not None and embedding is not None and not self.are_equal(head, embedding)

    def are_equal(self, first: str, second: str) -> bool:
        """Whether two tensors have the same type, shape and bytes."""
        one, other = self.file_of(first), self.file_of(second)
        a, b = one.entries[first], other.entries[second]
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        pairs = zip(one.stream(a.start, a.end), other.stream(b.start, b.end), strict=False)
        return all(ours == theirs for ours, theirs in pairs)

    def check_unchanged(self) -> None:
        """Raises FilesChangedError unless all that was read so far is of one version."""
        if self._files.kind == "hub":
            return
        for name, file in self._opened.items():
            if file is not None:
                file.check_unchanged()
                # Such a server tells nothing of a write, or only its second.
                if self._files.kind == "url" and file.version.checksum is None:
                    self._check_pin(name, file)

    @cached_property
    def _weight_map(self) -> dict[str, str]:
        """The file of each tensor. As in transformers, a shard's header counts over the index."""
        if not self.names:
            raise StartError(_describe_missing(self._files))
        weight_map = dict(self._index)
        if self._files.kind != "hub" or not self._index:
            for name in self.names:
                if file := self._open(name):
                    weight_map |= dict.fromkeys(file.entries, name)
        return weight_map

    def _read_index(self) -> dict[str, str]:
        index = self._files.read_json(self._index_name)
        if index is None:
            return {}
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict) or not all(
            isinstance(n, str) for n in weight_map.values()
        ):
            raise StartError(
                f"{self._index_name} has no weight_map. Save or download the model again."
            )
        for name in set(weight_map.values()):
            if name.startswith("/") or ".." in name.split("/"):
                raise StartError(f"{self._index_name} lists {name!r:.200}, outside its folder.")
        return weight_map

    def _open(self, name: str) -> SafetensorsFile | None:
        if name not in self._opened:
            try:
                url = self._files.url(name)
            except MissingFileError:
                self._opened[name] = None
                return None
            version = file_version(url)
            if version is None:
                raise FilesChangedError(url)
            file = SafetensorsFile(url, version)
            self._check_pin(name, file)
            self._opened[name] = file
        return self._opened[name]

    def _check_pin(self, name: str, file: SafetensorsFile) -> None:
        pin = self._files.find_pin(name)
        if pin is None:
            return
        if pin.size != file.size:
            raise FilesChangedError(file.url)
        now = _pin(name, file, pin.sampled)
        # Each host may have a copy of its own, with another time.
        is_same_copy = self._files.kind == "url" or now.host == pin.host
        if now.digest != pin.digest or (is_same_copy and now.modified != pin.modified):
            raise FilesChangedError(file.url)


def _pin(name: str, file: SafetensorsFile, sampled: bool) -> PinnedFile:
    if file.version.checksum is not None:
        return PinnedFile(name, file.size, file.version.checksum)
    if not sampled:
        return PinnedFile(name, file.size, file.digest(sampled=False))
    # Samples can miss a small edit, which the time of the last write gives away.
    written = file.version.written
    modified = str(written.get("mtime") or written)
    return PinnedFile(
        name, file.size, file.digest(sampled=True), True, socket.gethostname(), modified
    )


def _candidate_names(sources: Iterable[str]) -> list[str]:
    names = list(sources)
    shorter = [name.removeprefix(_BASE_PREFIX) for name in names]
    return [*names, *shorter, *(_BASE_PREFIX + name for name in names)]


def _describe_missing(files: ModelFiles) -> str:
    if files.snapshot and files.snapshot.cache_only:
        return f"The weights of {files} are not in the cache, and HF_HUB_OFFLINE is set."
    if named := files.weights_name:
        return f"The model lacks {named}, which transformers_weights in config.json names."
    return (
        f"The model has neither {_SINGLE_FILE} nor {_INDEX_FILE}. Weights in other formats, such "
        "as pytorch_model.bin or GGUF, are not read: convert them with transformers' "
        "from_pretrained and save_pretrained."
    )
