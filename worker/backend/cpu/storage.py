"""Converts between stored values and float32. A CPU stores narrow floats as their bits.

XLA would otherwise widen a whole KV cache, or all experts, to read a part of them in a loop.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ...weights.formats import FP4_WORDS
from ..layers.fp4 import decode_fp4


def from_stored(values: Array) -> Array:
    if values.dtype == FP4_WORDS:
        codes = values[..., None] >> jnp.arange(0, 32, 4)
        return decode_fp4(codes).reshape(*values.shape[:-1], -1)
    if values.dtype == jnp.int16:
        return lax.bitcast_convert_type(values.astype(jnp.int32) << 16, jnp.float32)
    if values.dtype == jnp.uint8:
        values = lax.bitcast_convert_type(values, jnp.float8_e4m3fn)
    return values.astype(jnp.float32)


def from_stored_scales(scales: Array) -> Array:
    """Those of MXFP4 are the eight bits of a float32's exponent."""
    if scales.dtype == jnp.uint8:
        return lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, jnp.float32)
    return scales


def to_stored(values: Array, dtype: DTypeLike) -> Array:
    if dtype == jnp.uint8:
        return lax.bitcast_convert_type(values.astype(jnp.float8_e4m3fn), dtype)
    if dtype == jnp.int16:
        return lax.bitcast_convert_type(values.astype(jnp.bfloat16), dtype)
    return values.astype(dtype)
