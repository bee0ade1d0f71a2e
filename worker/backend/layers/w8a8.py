"""Products of int8 weights with activations that are rounded to int8, with a scale for each token.

They are written in JAX, since torch_xla traces no product of int8 that sums in int32.
"""

import jax.numpy as jnp
from jax import Array, lax

# The output head, tied or not. Rounding its input costs SmolLM2 a further 1% in perplexity.
UNROUNDED_INPUTS = ("embedding", "head")

_INT8_MAX = 127
# For a row of zeros.
_SMALLEST_SCALE = 1e-30


def w8a8_matmul(x: Array, matrix: Array) -> tuple[Array]:
    """[rows, inputs] by [outputs, inputs] to [rows, outputs].

    In float32, and without the matrix's own scales. No row affects another.
    """
    x = x.astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(x).max(1, keepdims=True) / _INT8_MAX, _SMALLEST_SCALE)
    rounded = jnp.round(x / scales).astype(jnp.int8)
    sums = lax.dot_general(rounded, matrix, (((1,), (1,)), ((), ())), None, jnp.int32)
    return (sums * scales,)
