"""The grouped matrix product on one TPU device, by tokamax's kernel.

This is JAX, as the kernel is. Trace and lower it under a mesh that names the kind of device.
"""

import jax
import qwix
import tokamax

from .tokamax_context import tokamax_context


def grouped_matmul(
    x: jax.Array,  # [rows, inputs], sorted by expert
    matrices: jax.Array,  # [experts, inputs, outputs]
    scales: jax.Array | None,  # [experts, blocks of inputs, outputs]
    group_sizes: jax.Array,  # [experts]
) -> jax.Array:
    """[rows, outputs]. The rows after the last group may hold anything."""
    weights = matrices if scales is None else qwix.QArray(matrices, scales)
    with tokamax_context(x.dtype):
        return tokamax.ragged_dot(
            x, weights, group_sizes, preferred_element_type=x.dtype, implementation="mosaic_tpu_v2"
        )
