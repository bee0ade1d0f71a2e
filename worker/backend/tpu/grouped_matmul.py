"""The grouped matrix product on one TPU device, by tokamax's kernel.

This is JAX, as the kernel is. Trace and lower it under a mesh that names the kind of device.
"""

import jax
import jax.numpy as jnp
import qwix
import tokamax

from ...weights.formats import FP4_PER_WORD, FP4_WORDS
from .mxfp4_matmul import mxfp4_matmul
from .tokamax_context import tokamax_context


def grouped_matmul(
    x: jax.Array,  # [rows, inputs], sorted by expert
    matrices: jax.Array,  # [experts, inputs, outputs]
    scales: jax.Array | None,  # [experts, blocks of inputs, outputs]
    group_sizes: jax.Array,  # [experts]
) -> jax.Array:
    """[rows, outputs]. The rows after the last group may hold anything."""
    is_mxfp4 = matrices.dtype == FP4_WORDS
    inputs = matrices.shape[1] * (FP4_PER_WORD if is_mxfp4 else 1)
    x = jnp.pad(x, ((0, 0), (0, inputs - x.shape[1])))
    with tokamax_context(x.dtype):
        if is_mxfp4:
            assert scales is not None
            return mxfp4_matmul(x, matrices, scales, group_sizes)
        weights = matrices if scales is None else qwix.QArray(matrices, scales)
        return tokamax.ragged_dot(
            x, weights, group_sizes, preferred_element_type=x.dtype, implementation="mosaic_tpu_v2"
        )
