"""Paged attention for one CPU device. csrc/attention.cc computes it."""

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from ..layers.kv_layout import KvLayout
from .native import call_native
from .storage import to_stored


def page_shape(page_size: int, kv: KvLayout) -> tuple[int, ...]:
    """[K or V, kv_heads * page_size, head_dim]."""
    return (2, kv.kv_heads * page_size, kv.head_dim)


def paged_attention(
    q: Array,  # [tokens, heads, head_dim]
    k: Array,  # [tokens, kv_heads, head_dim]
    v: Array,  # [tokens, kv_heads, head_dim]
    cache: Array,
    slot_mapping: Array,
    kv_lens: Array,
    page_indices: Array,
    cu_q_lens: Array,
    num_seqs: Array,
    sinks: Array | None = None,  # [heads]
    sliding_window: int | None = None,
    lookahead: Array | None = None,  # [tokens]
    tile_tokens: int = 0,  # unused: the kernel goes as far as `lookahead` says
) -> tuple[Array, Array]:
    """Writes k and v to the cache, and attends."""
    tokens, heads, head_dim = q.shape
    out, cache = call_native(
        "paged_attention",
        [ShapeDtypeStruct(q.shape, jnp.float32), ShapeDtypeStruct(cache.shape, cache.dtype)],
        q.astype(jnp.float32) * head_dim**-0.5,
        to_stored(jnp.stack([k, v], axis=1), cache.dtype),
        cache,
        *(slot_mapping, kv_lens, page_indices, cu_q_lens, num_seqs),
        jnp.full(heads, -jnp.inf, jnp.float32) if sinks is None else sinks.astype(jnp.float32),
        jnp.zeros(tokens, jnp.int32) if lookahead is None else lookahead,
        jnp.int32(sliding_window or 0),
        input_output_aliases={2: 1},
    )
    return out.astype(q.dtype), cache
