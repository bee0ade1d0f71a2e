"""Decodes FP4 (e2m1) values on a device that cannot convert them itself."""

import jax.numpy as jnp
from jax import Array


def decode_fp4(codes: Array) -> Array:
    """int32 with a code in its lowest four bits, to float32. The other bits are ignored."""
    # Twice the magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12, which lie on three lines.
    index = codes & 7
    doubled = jnp.maximum(index, jnp.maximum(2 * index - 4, 4 * index - 16))
    return doubled.astype(jnp.float32) * jnp.where(codes & 8 == 0, 0.5, -0.5)
