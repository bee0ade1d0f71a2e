"""Products with a matrix of weights, for one CPU device. csrc/matmul.cc computes them."""

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from .native import call_native

# As in csrc/tiles.h.
_PANEL_WIDTH = 16
# Up to so many rows, dot products are faster than a panel that is partly empty.
_FEW_ROWS = 8


def matmul(x: Array, matrix: Array) -> tuple[Array]:
    """[rows, inputs] by [outputs, inputs] to [rows, outputs]. It sums in float32."""
    return (_multiply(x.astype(jnp.float32), matrix).astype(x.dtype),)


def w8a8_matmul(x: Array, matrix: Array) -> tuple[Array]:
    """Takes and gives what the general `w8a8_matmul` does."""
    rows, inputs = x.shape
    results = (
        ShapeDtypeStruct((rows, -(-inputs // 2)), jnp.int32),
        ShapeDtypeStruct((rows, 1), jnp.float32),
    )
    pairs, scales = call_native("quantize_rows", results, x.astype(jnp.float32))
    return (_multiply(pairs, matrix) * scales,)


def _multiply(x: Array, matrix: Array) -> Array:
    """Packing is a call of its own, so that XLA shares it among the products of one input."""
    rows, words = x.shape
    if rows > _FEW_ROWS:
        panels = ShapeDtypeStruct((-(-rows // _PANEL_WIDTH), words, _PANEL_WIDTH), x.dtype)
        (x,) = call_native("pack_panels", [panels], x)
    return call_native("matmul", [ShapeDtypeStruct((rows, len(matrix)), jnp.float32)], x, matrix)[0]
