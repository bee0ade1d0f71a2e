"""Products of int8 weights with activations that are rounded to int8, with a scale for each token.

They are written in JAX, since torch_xla traces no product of int8 that sums in int32.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

# [rows, inputs] by [outputs, inputs], both in int8, to [rows, outputs] in int32.
Int8Matmul = Callable[[Array, Array], Array]

_INT8_MAX = 127
# For a row of zeros.
_SMALLEST_SCALE = 1e-30


def int8_matmul(x: Array, matrix: Array) -> Array:
    return lax.dot_general(x, matrix, (((1,), (1,)), ((), ())), preferred_element_type=jnp.int32)


def w8a8_matmul(matmul: Int8Matmul, x: Array, matrix: Array) -> tuple[Array]:
    """In float32, and without the matrix's own scales. No row affects another."""
    x = x.astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(x).max(1, keepdims=True) / _INT8_MAX, _SMALLEST_SCALE)
    return (matmul(jnp.round(x / scales).astype(jnp.int8), matrix) * scales,)
