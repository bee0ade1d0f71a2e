"""Reads an adapter into the host's memory, in the form in which a stage's devices take it."""

from collections import defaultdict

import numpy as np

from ...protos.engine_state_pb2 import LoraAdapter
from ...protos.errors import StartError
from ..config import WorkerConfig
from ..files.serialization import deserialize_files
from ..files.stores import FilesChangedError
from ..weights.sharding import ZEROS
from .adapter import AdapterFile, adapter_errors
from .slots import lora_names, slot_tensors

# For each layer that it changes, [rank, width]: one slot of each of `slot_tensors`, side by side.
PackedAdapter = dict[int, np.ndarray]


def load_adapter(adapter: LoraAdapter, config: WorkerConfig) -> PackedAdapter:
    """Raises StartError, also if the files are no longer those of the digest."""
    weight_format = config.weight_format
    parts: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
    with adapter_errors(adapter.name):
        files = deserialize_files(adapter.files)
        file = AdapterFile(files, config.spec, config.shapes.max_lora_rank)
        for module, lora_a, lora_b in file.read():
            for each in module.projections if module.layer in config.layers else ():
                rows, columns = (weight_format.sources(each.weight, axis) for axis in (0, 1))
                stored = _take(lora_a, columns), _take(lora_b[each.first_output :].T, rows)
                for name, values in zip(lora_names(each.name), stored, strict=True):
                    parts[module.layer][name] = _rounded(values, config.dtype)
        if file.digest != adapter.digest:
            raise FilesChangedError(file.url)
    return {layer: _pack(config, layer, parts.pop(layer)) for layer in list(parts)}


def _take(values: np.ndarray, sources: np.ndarray) -> np.ndarray:
    return np.where(sources == ZEROS, 0, values[:, sources])


def _rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    rounded = values.astype(dtype)
    if not np.isfinite(rounded).all():
        raise StartError(f"It has weights that are too large for {dtype}.")
    return rounded


def _pack(config: WorkerConfig, layer: int, parts: dict[str, np.ndarray]) -> np.ndarray:
    """Lower ranks, and the projections that the adapter leaves alone, are filled with zeros."""
    rank, start = max(map(len, parts.values())), 0
    tensors = slot_tensors(config.spec.decoder, config.weight_format, layer, 1, rank)
    packed = np.zeros((rank, sum(each.shape[2] for each in tensors.values())), config.dtype)
    for name, tensor in tensors.items():
        if (values := parts.get(name)) is not None:
            packed[: len(values), start : start + tensor.shape[2]] = values
        start += tensor.shape[2]
    return packed
