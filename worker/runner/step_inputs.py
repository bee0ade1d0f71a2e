"""All that a step's graphs take from the host, packed into one array so that it is one upload."""

from itertools import accumulate
from math import prod

import jax
import numpy as np
from jax import lax

from ..backend.layers.layer_context import InputKey
from ..backend.layers.layer_graphs import LayerGraphs
from ..backend.tensors import TensorSpec
from ..config import WorkerConfig

# [3, tokens]: each token's id, the slot whose last sample replaces that, and its row of the image
# cache. The last two are -1 for none.
TOKENS: InputKey = ("tokens",)

# These have a row for each of the largest row bucket, and a graph takes the first ones.
LOGITS_INDICES: InputKey = ("logits_indices",)
ROW_SLOTS: InputKey = ("row_slots",)
SAMPLING_KEYS: InputKey = ("sampling_keys",)
# The threshold that keeps every token.
THRESHOLD: InputKey = ("threshold",)
# The inverse temperature, and the threshold of min-p.
TEMPERATURE: InputKey = ("temperature",)
# The inverse temperature, top-k and top-p. Each of the two has 0 for the other.
TOP_K: InputKey = ("top_k",)
TOP_P: InputKey = ("top_p",)

DeviceInputs = dict[InputKey, jax.Array]
HostInputs = dict[InputKey, np.ndarray]


def sampling_specs(rows: int) -> dict[InputKey, TensorSpec]:
    ints = {LOGITS_INDICES: (rows,), ROW_SLOTS: (rows,), SAMPLING_KEYS: (rows, 2)}
    floats = {THRESHOLD: (rows, 1), TEMPERATURE: (rows, 2), TOP_K: (rows, 3), TOP_P: (rows, 3)}
    specs = {key: TensorSpec(shape, "int32") for key, shape in ints.items()}
    return specs | {key: TensorSpec(shape, "float32") for key, shape in floats.items()}


class InputLayout:
    """Where each input of one token bucket lies in the packed array of int32."""

    def __init__(self, config: WorkerConfig, layers: LayerGraphs, tokens: int) -> None:
        self.specs = {TOKENS: TensorSpec((3, tokens), "int32")} if config.is_first_stage else {}
        self.specs |= layers.input_specs(tokens)
        if config.is_last_stage and not config.spec.pooling:
            self.specs |= sampling_specs(config.shapes.row_buckets[-1])
        sizes = (prod(spec.shape) for spec in self.specs.values())
        *self._starts, self.size = accumulate(sizes, initial=0)

    def views(self, packed: np.ndarray) -> HostInputs:
        return {
            key: packed[start : start + prod(spec.shape)].view(spec.dtype).reshape(spec.shape)
            for start, (key, spec) in zip(self._starts, self.specs.items(), strict=True)
        }

    def unpack(self, packed: jax.Array) -> list[jax.Array]:
        """The same on a device, in the order of `specs`."""
        parts = lax.split(packed, [prod(spec.shape) for spec in self.specs.values()])
        return [
            lax.bitcast_convert_type(part, spec.dtype).reshape(spec.shape)
            for part, spec in zip(parts, self.specs.values(), strict=True)
        ]
