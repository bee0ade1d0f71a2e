"""Finds, checks and reads a PEFT adapter's files. Nothing here needs torch."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import ml_dtypes
import numpy as np

from ...protos.engine_state_pb2 import LoraAdapter
from ...protos.errors import StartError
from ..files.model_files import ModelFiles
from ..files.serialization import serialize_files
from ..files.stores import FilesChangedError, file_version
from ..models.spec import ModelSpec
from ..weights.safetensors_file import SafetensorsFile
from .modules import LoraModule, find_modules
from .peft_config import CONFIG_FILE, read_peft_config

_WEIGHTS_FILE = "adapter_model.safetensors"


def read_adapter(
    name: str, location: str, spec: ModelSpec, max_rank: int, download_dir: str | None
) -> LoraAdapter:
    """From a folder, a URL or the hub. Raises StartError."""
    with adapter_errors(name):
        files = ModelFiles.locate(location, None, download_dir, (CONFIG_FILE,))
        files = files.pin_files([CONFIG_FILE])
        file = AdapterFile(files, spec, max_rank)
        for _ in file.read():
            pass
    return LoraAdapter(digest=file.digest, name=name, files=serialize_files(files))


class AdapterFile:
    """An adapter's weights. Opening them checks the config and the header. Raises StartError."""

    def __init__(self, files: ModelFiles, spec: ModelSpec, max_rank: int) -> None:
        config = read_peft_config(files.read_json(CONFIG_FILE) or {})
        if not files.exists(_WEIGHTS_FILE):
            raise StartError(
                f"{files} has no {_WEIGHTS_FILE}. Other formats, such as adapter_model.bin, are "
                "not read: save it with PEFT's save_pretrained."
            )
        self.url = files.url(_WEIGHTS_FILE)
        if (version := file_version(self.url)) is None:
            raise FilesChangedError(self.url)
        self._file = SafetensorsFile(self.url, version)
        self._modules = find_modules(self._file, config, spec, max_rank)
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> bytes:
        """Of all that `read` gave. It pins the weights, which an ETag or a time would not."""
        return self._hash.digest()

    def read(self) -> Iterator[tuple[LoraModule, np.ndarray, np.ndarray]]:
        """Each module with its lora_A and its scaled lora_B, in float32."""
        entries = self._file.entries
        names = (name for each in self._modules for name in (each.lora_a, each.lora_b))
        data = self._file.read_all([range(entries[n].start, entries[n].end) for n in names])
        for module in self._modules:
            lora_a = self._decode(module.lora_a, next(data), 1.0)
            yield module, lora_a, self._decode(module.lora_b, next(data), module.scaling)
        self._file.check_unchanged()

    def _decode(self, name: str, data: bytes, scaling: float) -> np.ndarray:
        dtype, shape = self._file.dtype(name), self._file.entries[name].shape
        self._hash.update(repr((name, dtype, shape, float(scaling))).encode())
        self._hash.update(data)
        with np.errstate(all="ignore"):
            values = np.frombuffer(data, getattr(ml_dtypes, dtype, dtype)).astype(np.float32)
            values *= scaling
        if not np.isfinite(values).all():
            raise StartError(f"{name} has values that are NaN or infinite.")
        return values.reshape(shape)


@contextmanager
def adapter_errors(name: str) -> Iterator[None]:
    """Names the adapter in each StartError."""
    failed = f"Cannot load the LoRA adapter {name!r:.200}."
    try:
        yield
    except FilesChangedError as error:
        raise StartError(f"{failed} {error.url} has changed or is gone. Load it again.") from None
    except StartError as error:
        raise type(error)(f"{failed} {error}") from None
