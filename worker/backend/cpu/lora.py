"""What adapters add to one projection, for XLA's CPU device."""

import jax.numpy as jnp
from jax import Array, lax

from ..layers.lora import Reduce
from .indexing import take


def gathered_lora(
    x: Array, lora_a: Array, lora_b: Array, token_slots: Array, reduce: Reduce
) -> Array:
    """Takes and gives what `dense_lora` does. Each token reads only its own adapter.

    These are products and sums, which XLA fuses with the read. A matrix product would first copy
    the adapters, or would need all of them for each token.
    """
    # The barriers keep each of the two sums an operation of its own, which XLA vectorizes. Without
    # the first, it would compute x again for each rank.
    wide, indices = lax.optimization_barrier((x.astype(jnp.float32), (token_slots - 1).clip(0)))
    shrunk = lax.optimization_barrier(reduce((take(lora_a, indices) * wide[:, None]).sum(-1)))
    delta = lax.optimization_barrier((take(lora_b, indices) * shrunk[..., None]).sum(1))
    return jnp.where(token_slots[:, None] > 0, delta, 0).astype(x.dtype)
