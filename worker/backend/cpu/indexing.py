"""Index arithmetic for the kernels' loops, in forms that XLA fuses with what reads the result."""

import jax.numpy as jnp
from jax import Array, lax


def find_owners(counts: Array, numbers: Array) -> tuple[Array, Array]:
    """For items in order, of which each owner has `counts`: whose each is, and which of its."""
    firsts = starts_of(counts)
    owners = (firsts[1:] <= numbers[..., None]).sum(-1)
    return owners, numbers - take(firsts, owners)


def starts_of(counts: Array) -> Array:
    """The sum of the counts before each."""
    owners = jnp.arange(len(counts))
    return jnp.where(owners < owners[:, None], counts, 0).sum(-1)


def take(array: Array, indices: Array) -> Array:
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def ceil_div(count: Array, size: int) -> Array:
    return lax.div(count + size - 1, size)
