"""Paged attention for XLA's CPU device.

The shapes are static, but the loops take their trip counts from the batch, so that one graph
serves every context length and costs only what is live. PyTorch cannot trace such loops, so
this is written in JAX and embedded in the graph.

A page holds each head's values as [page_size, head_dim] and its keys transposed, so that both
products read along rows.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import torch
from jax import Array, lax

from ..config import WorkerConfig
from ..sizing import kv_layout
from ..tensors import TensorSpec

_CHUNK_QUERIES, _CHUNK_KEYS = 64, 128
_DECODE_KEYS = 64

# No index here is negative, and allowing for that would cost a test in every inner loop.
_slice = partial(lax.dynamic_slice, allow_negative_indices=False)
_update = partial(lax.dynamic_update_slice, allow_negative_indices=False)
_at = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)


class _Context(NamedTuple):
    """What one sequence may read."""

    cache: Array
    page_indices: Array
    seq: Array
    length: Array


def cache_spec(config: WorkerConfig) -> TensorSpec:
    """One layer's cache: [pages, kv_heads, K or V, page_size * head_dim]."""
    shapes = config.shapes
    kv = kv_layout(config.spec.decoder, config.device, config.dtype, config.tensor_parallel_size)
    shape = (shapes.num_pages, kv.kv_heads, 2, shapes.page_size * kv.head_dim)
    return TensorSpec(shape, getattr(torch, config.dtype), (None, "kv_heads", None, None))


def paged_attention(
    q: Array,
    k: Array,
    v: Array,
    cache: Array,
    slots: Array,
    kv_lens: Array,
    page_indices: Array,
    cu_q_lens: Array,
    num_seqs: Array,
) -> tuple[Array, Array]:
    tokens, kv_heads, head_dim = k.shape
    cache = _write(cache, k, v, slots)
    rows = min(_CHUNK_QUERIES, tokens)
    queries = (q.astype(jnp.float32) * head_dim**-0.5).reshape(tokens, kv_heads, -1, head_dim)
    queries = jnp.pad(queries, ((0, rows), (0, 0), (0, 0), (0, 0)))
    group = queries.shape[2]

    def sequence(seq: Array, out: Array) -> Array:
        start, end, length = _at(cu_q_lens, seq), _at(cu_q_lens, seq + 1), _at(kv_lens, seq)
        is_single = end - start == 1

        context = _Context(cache, page_indices, seq, jnp.where(is_single, length, 0))
        alone = _attend(_at(queries, start), length - 1, context, 0, _DECODE_KEYS)
        out = _update(out, jnp.where(is_single, alone, 0)[None], (start, 0, 0, 0))

        def tile(index: Array, out: Array) -> Array:
            """Some rows of a chunk, for one KV head."""
            first, head = start + lax.div(index, kv_heads) * rows, lax.rem(index, kv_heads)
            corner, shape = (first, head, 0, 0), (rows, 1, group, head_dim)
            position = length - (end - first)
            last_keys = jnp.minimum(position + jnp.arange(rows * group) // group, length - 1)
            context = _Context(cache, page_indices, seq, jnp.minimum(position + rows, length))
            part = _slice(queries, corner, shape).reshape(1, -1, head_dim)
            attended = _attend(part, last_keys[:, None], context, head, _CHUNK_KEYS)
            # Rows past the sequence's end are overwritten by the next one, or are padding.
            return _update(out, attended.reshape(shape), corner)

        tiles = jnp.where(is_single, 0, _blocks(end - start, rows) * kv_heads)
        return out if tokens == 1 else lax.fori_loop(0, tiles, tile, out)

    out = lax.fori_loop(0, num_seqs[0], sequence, jnp.zeros_like(queries))
    return out[:tokens].reshape(q.shape).astype(q.dtype), cache


def _write(cache: Array, k: Array, v: Array, slots: Array) -> Array:
    """By single elements of the flattened cache: XLA does any other scatter on a copy."""
    _, heads, head_dim = k.shape
    page_size = cache.shape[-1] // head_dim
    page, offset = (part[:, None] for part in jnp.divmod(slots, page_size))
    channel = jnp.arange(head_dim)
    within = jnp.stack([channel * page_size + offset, offset * head_dim + channel], axis=1)
    rows = (page * heads + jnp.arange(heads))[..., None] * 2 + jnp.arange(2)
    places = (rows * cache.shape[-1])[..., None] + within[:, None]
    values = jnp.stack([k, v], axis=2).reshape(-1)
    target = cache.reshape(-1).at[places.reshape(-1)]
    return target.set(values, mode="promise_in_bounds").reshape(cache.shape)


def _attend(q: Array, last_keys: Array, context: _Context, head: Array | int, keys: int) -> Array:
    """Online softmax over blocks of about `keys` keys.

    q: [heads, rows, head_dim], for the KV heads from `head` on. Each row sees the keys up to its
    entry of `last_keys`.
    """
    heads, rows, head_dim = q.shape
    page_size = context.cache.shape[-1] // head_dim
    count = max(1, keys // page_size)
    width = count * page_size

    def block(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        best, total, out, k, v = carry
        k, v = _fetch(context, head, index * count, page_size, k, v)
        scores = jnp.where(index * width + jnp.arange(width) <= last_keys, q @ k, -jnp.inf)
        new_best = jnp.maximum(best, _row_max(scores))
        weights, decay = jnp.exp(scores - new_best), jnp.exp(best - new_best)
        out = out * decay + weights @ v
        return new_best, total * decay + weights.sum(-1, keepdims=True), out, k, v

    nothing, v = jnp.zeros((heads, rows, 1)), jnp.zeros((heads, width, head_dim))
    start = (nothing - jnp.inf, nothing, jnp.zeros_like(q), v.swapaxes(1, 2), v)
    _, total, out, _, _ = lax.fori_loop(0, _blocks(context.length, width), block, start)
    return out / total


def _fetch(
    context: _Context, head: Array | int, first: Array, page_size: int, k: Array, v: Array
) -> tuple[Array, Array]:
    """Copies the pages from `first` on into v, [heads, keys, head_dim], and k, its transpose."""
    heads, width, head_dim = v.shape

    def copy(index: Array, kv: tuple[Array, Array]) -> tuple[Array, Array]:
        page = _slice(context.page_indices, (context.seq, first + index), (1, 1))[0, 0]
        keys, values = (
            _slice(context.cache, (page, head, part, 0), (1, heads, 1, page_size * head_dim))
            for part in range(2)
        )
        # What lies past the sequence's end may be NaN, which a weight of 0 would not cancel.
        live = (first + index) * page_size + jnp.arange(page_size) < context.length
        values = jnp.where(live[:, None], values.reshape(heads, page_size, head_dim), 0)
        keys = keys.reshape(heads, head_dim, page_size)
        return (
            _update(kv[0], keys.astype(k.dtype), (0, 0, index * page_size)),
            _update(kv[1], values.astype(v.dtype), (0, index * page_size, 0)),
        )

    left = _blocks(context.length, page_size) - first
    return lax.fori_loop(0, jnp.minimum(width // page_size, left), copy, (k, v))


def _row_max(x: Array) -> Array:
    """Through integers in the same order: a maximum of floats is not vectorized."""

    def flip(bits: Array) -> Array:
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    largest = flip(lax.bitcast_convert_type(x, jnp.int32)).max(-1, keepdims=True)
    return lax.bitcast_convert_type(flip(largest), jnp.float32)


def _blocks(count: Array, size: int) -> Array:
    return lax.div(count + size - 1, size)
