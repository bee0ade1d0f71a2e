"""How a declared weight is stored on the device: plain, or in int8. Nothing here needs torch."""

from dataclasses import dataclass

import numpy as np

from ..models.weights import Axes, Weight
from .sharding import ZEROS, stored_heads

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "int8": 1}


@dataclass(frozen=True)
class StoredTensor:
    """On all devices of a stage together."""

    shape: tuple[int, ...]
    dtype: str
    axes: Axes


@dataclass(frozen=True)
class WeightFormat:
    dtype: str
    quantization: str | None
    # The devices among which a stage's weights are cut.
    shards: int

    def stored_as(self, weight: Weight) -> tuple[StoredTensor, StoredTensor | None]:
        """The weight's values, and if they are quantized, the scale of each row."""
        shape = tuple(len(self.sources(weight, axis)) for axis in range(len(weight.shape)))
        if not (self.quantization and weight.is_matrix):
            return StoredTensor(shape, self.dtype, weight.axes), None
        scales = StoredTensor(shape[:1], self.dtype, weight.axes[:1])
        return StoredTensor(shape, "int8", weight.axes), scales

    def sources(self, weight: Weight, axis: int) -> np.ndarray:
        """For each place along an axis of the stored tensor: the checkpoint's, or ZEROS."""
        size, name = weight.shape[axis], weight.axes[axis] if weight.axes else None
        if axis == 0 and weight.rows:
            return np.array(weight.rows)
        if name == "mlp":
            return np.pad(np.arange(size), (0, -size % self.shards), constant_values=ZEROS)
        if name not in ("heads", "kv_heads"):
            return np.arange(size)
        assert weight.mixer is not None
        stored, head_dim = stored_heads(weight.mixer, self.shards), weight.mixer.head_dim
        heads = np.array(stored.queries if name == "heads" else stored.kv)[:, None]
        return np.where(heads == ZEROS, ZEROS, heads * head_dim + np.arange(head_dim)).ravel()
