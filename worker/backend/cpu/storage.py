"""Converts between stored values and float32. A CPU stores FP8 as its bits, in uint8.

XLA would otherwise widen a whole KV cache, or all experts, to read a part of them in a loop.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def from_stored(values: Array) -> Array:
    if values.dtype == jnp.uint8:
        values = lax.bitcast_convert_type(values, jnp.float8_e4m3fn)
    return values.astype(jnp.float32)


def to_stored(values: Array, dtype: DTypeLike) -> Array:
    if dtype == jnp.uint8:
        return lax.bitcast_convert_type(values.astype(jnp.float8_e4m3fn), dtype)
    return values
