"""What adapters add to one projection on one device, for tokens that each have their own."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

# Sums the low-rank activations of the devices that each have a part of the inputs.
Reduce = Callable[[Array], Array]
# With the arguments and the result of `dense_lora`.
LoraKernel = Callable[[Array, Array, Array, Array, Reduce], Array]


def dense_lora(
    x: Array,  # [tokens, inputs]
    lora_a: Array,  # [slots, rank, inputs]
    lora_b: Array,  # [slots, rank, outputs]
    token_slots: Array,  # [tokens], counted from 1, with 0 for no adapter
    reduce: Reduce,
) -> Array:
    """[tokens, outputs]. Every token is multiplied by all slots, and keeps its own slot's part.

    Eight slots of rank 16 are just the width of a TPU's matrix unit.
    """
    is_own = token_slots[:, None] == jnp.arange(1, len(lora_a) + 1)
    precision = "highest" if x.dtype == jnp.float32 else "default"
    shrunk = reduce(jnp.einsum("ti,sri->tsr", x, lora_a, precision=precision))
    shrunk = jnp.where(is_own[..., None], shrunk, 0)
    # The zeros of other slots' tokens would not cancel a NaN. An adapter that was read has none.
    lora_b = jnp.where(is_own.any(0)[:, None, None], lora_b, 0)
    return jnp.einsum("tsr,sro->to", shrunk, lora_b, precision=precision)
