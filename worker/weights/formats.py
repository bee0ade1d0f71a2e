"""How a declared weight is stored on the device: plain, int8, FP8 or MXFP4. No torch is needed."""

from dataclasses import dataclass
from math import gcd
from typing import Literal

import numpy as np

from ..models.declarations.weight import Axes, Weight
from ..models.spec import MXFP4_BLOCK
from .sharding import ZEROS, stored_heads

# w8a8 stores matrices as int8 does, and also rounds the activations that they multiply.
OnlineQuantization = Literal["int8", "fp8", "w8a8"]

FP8 = "float8_e4m3fn"
# How a CPU stores the narrow floats that its kernels read in loops.
FP8_BITS, BFLOAT16_BITS = "uint8", "int16"
FP8_MAX = 448
# FP4 values are packed along a matrix's inputs, from the lowest bits of a word up.
FP4_WORDS, FP4_PER_WORD = "int32", 8
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "int8": 1, FP8: 1, FP4_WORDS: 4}
ITEM_BYTES |= {FP8_BITS: 1, BFLOAT16_BITS: 2}
# A TPU stores rows of this many values.
TPU_LANES = 128


@dataclass(frozen=True)
class StoredTensor:
    """On all devices of a stage together."""

    shape: tuple[int, ...]
    dtype: str
    axes: Axes


@dataclass(frozen=True)
class WeightFormat:
    dtype: str
    # What the matrices are quantized to while they load.
    quantization: OnlineQuantization | None
    # The devices among which a stage's weights are cut.
    shards: int
    device: str
    # Whether a device has whole experts, or a part of each.
    expert_parallel: bool

    def stored_as(self, weight: Weight) -> tuple[StoredTensor, StoredTensor | None]:
        """The weight's values, and their scales if they are quantized.

        A matrix is [..., outputs, inputs], and its scales are [..., outputs, blocks of inputs].
        Where `is_transposed` says so, both have those two axes the other way round.
        """
        shape = tuple(len(self.sources(weight, axis)) for axis in range(len(weight.shape)))
        axes = tuple(name if self._is_cut(name) else None for name in weight.axes)
        if weight.is_mxfp4:
            return self._stored_as_mxfp4(weight, shape, axes)
        is_rounded = weight.is_matrix or (weight.is_tied_head and self.quantization == "w8a8")
        quantization = "fp8" if weight.fp8_block else is_rounded and self.quantization
        if not quantization:
            dtype = "float32" if weight.is_float32 else self.dtype
            return self._tensor(weight, shape, dtype, axes), None
        fp8 = FP8_BITS if weight.is_stacked and self.device == "cpu" else FP8
        blocks = shape[-1] // self.block_width(weight)
        scale_axes = (*axes[:-1], axes[-1] if blocks > 1 else None) if axes else ()
        scale_dtype = "float32" if weight.fp8_block or weight.is_stacked else self.dtype
        return (
            self._tensor(weight, shape, fp8 if quantization == "fp8" else "int8", axes),
            self._tensor(weight, (*shape[:-1], blocks), scale_dtype, scale_axes),
        )

    def is_transposed(self, weight: Weight) -> bool:
        """The TPU's grouped product takes each expert as [inputs, outputs]."""
        return weight.is_stacked and weight.is_matrix and self.device == "tpu"

    def block_width(self, weight: Weight) -> int:
        """How many stored inputs share a scale.

        A block of the checkpoint is divided where a head or a device's share ends inside it.
        """
        inputs, name = len(self.sources(weight, -1)), weight.axes[-1] if weight.axes else None
        if not (weight.fp8_block and (block := weight.fp8_block[1])):
            return inputs
        if name == "heads":
            assert weight.mixer is not None
            return gcd(block, weight.shape[-1] // weight.mixer.num_heads)
        return gcd(block, inputs // self.shards if self._is_cut(name) else inputs)

    def sources(self, weight: Weight, axis: int) -> np.ndarray:
        """For each place along an axis of the stored tensor: the checkpoint's, or ZEROS."""
        size, name = weight.shape[axis], weight.axes[axis] if weight.axes else None
        if axis == 0 and weight.rows:
            return np.array(weight.rows)
        if name == "mlp" or (weight.is_stacked and name != "experts"):
            multiple = (self.shards if self._is_cut(name) else 1) * self._alignment(weight)
            return np.pad(np.arange(size), (0, -size % multiple), constant_values=ZEROS)
        if name not in ("heads", "kv_heads"):
            return np.arange(size)
        assert weight.mixer is not None
        stored = stored_heads(weight.mixer, self.shards)
        width = size // (weight.mixer.num_heads if name == "heads" else weight.mixer.num_kv_heads)
        heads = np.array(stored.queries if name == "heads" else stored.kv)[:, None]
        return np.where(heads == ZEROS, ZEROS, heads * width + np.arange(width)).ravel()

    def _stored_as_mxfp4(
        self, weight: Weight, shape: tuple[int, ...], axes: Axes
    ) -> tuple[StoredTensor, StoredTensor]:
        experts, outputs, inputs = shape
        words = self._tensor(weight, (experts, outputs, inputs // FP4_PER_WORD), FP4_WORDS, axes)
        blocks = inputs // MXFP4_BLOCK
        if self.device == "cpu":
            # The checkpoint's exponents.
            return words, StoredTensor((experts, outputs, blocks), "uint8", axes)
        # The kernel's own type and shape. Each step would copy any other, for all experts.
        scale_axes = (axes[0], axes[2], None, axes[1])
        return words, StoredTensor((experts, blocks, 1, outputs), "float32", scale_axes)

    def _alignment(self, weight: Weight) -> int:
        """What a device's share of an MLP's inputs or outputs is a multiple of."""
        if weight.is_stacked and self.device == "tpu":
            # A TPU would pad an expert's rows anyway, and the kernel wants whole ones.
            return TPU_LANES
        return MXFP4_BLOCK if weight.of_mxfp4_experts else 1

    def _is_cut(self, axis: str | None) -> bool:
        return axis not in (None, "expert_mlp" if self.expert_parallel else "experts")

    def _tensor(
        self, weight: Weight, shape: tuple[int, ...], dtype: str, axes: Axes
    ) -> StoredTensor:
        if self.is_transposed(weight):
            shape, axes = (shape[0], shape[2], shape[1]), (axes[0], axes[2], axes[1])
        return StoredTensor(shape, dtype, axes)
