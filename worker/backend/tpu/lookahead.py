"""Attention to the later tokens of an image, which tokamax's kernel masks whatever it is told.

Those tokens are in the step's own K and V. Their share is computed here, and merged with the
kernel's causal result by the log of each row's sum of weights.
"""

import jax
import jax.numpy as jnp
from jax import lax


def add_later_keys(
    out: jax.Array,  # [tokens, heads, head_dim]: causal attention
    lse: jax.Array,  # [tokens, heads]: the log-sum-exp of its scores
    q: jax.Array,  # [tokens, heads, head_dim]
    k: jax.Array,  # [tokens, kv_heads, head_dim]
    v: jax.Array,  # [tokens, kv_heads, head_dim], all finite
    lookahead: jax.Array,  # [tokens]
    tile_tokens: int,
) -> jax.Array:
    """The loop has a pass for each tile, and so none in a step of text."""
    (tokens, kv_heads, head_dim), size = k.shape, min(tile_tokens, len(k))
    is_first = (lookahead > 0) & (jnp.pad(lookahead, (1, 0))[:-1] == 0)
    tile_numbers = jnp.cumsum(is_first)

    def tile(number: jax.Array, out: jax.Array) -> jax.Array:
        first = jnp.argmax(tile_numbers > number)
        last, start = first + lookahead[first], jnp.minimum(first, tokens - size)
        rows = start + jnp.arange(size)

        def part(x: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(x, start, size)

        def grouped(x: jax.Array) -> jax.Array:
            """[size, kv_heads, group, head_dim or 1]"""
            return part(x).reshape(size, kv_heads, q.shape[1] // kv_heads, -1)

        keys, values = part(k).astype(q.dtype), part(v).astype(q.dtype)
        scores = jnp.einsum("qhgd,khd->qhgk", grouped(q), keys, preferred_element_type=jnp.float32)
        is_later = (rows > rows[:, None]) & (rows <= last)
        scores = jnp.where(is_later[:, None, None], scores * head_dim**-0.5, -jnp.inf)
        earlier = grouped(lse).astype(jnp.float32)
        total = jnp.logaddexp(earlier, jax.nn.logsumexp(scores, -1, keepdims=True))
        weights = jnp.exp(scores - total).astype(q.dtype)
        merged = jnp.einsum("qhgk,khd->qhgd", weights, values, preferred_element_type=jnp.float32)
        merged += grouped(out) * jnp.exp(earlier - total)
        is_own = ((rows >= first) & (rows < last))[:, None, None]
        merged = jnp.where(is_own, merged.reshape(size, -1, head_dim).astype(out.dtype), part(out))
        return lax.dynamic_update_slice_in_dim(out, merged, start, 0)

    return lax.fori_loop(0, tile_numbers[-1], tile, out)
