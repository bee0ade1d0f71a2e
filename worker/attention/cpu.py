"""Paged attention for XLA's CPU device.

The shapes are static, but the loops take their trip counts from the batch, so that one graph
serves every context length and costs only what is live. PyTorch cannot trace such loops, so
this is written in JAX and embedded in the graph.
"""

from functools import partial

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from ..config import WorkerConfig
from ..sizing import kv_layout
from ..tensors import TensorSpec

_QUERY_BLOCK = 64
_KEY_BLOCK = 128


def cache_spec(config: WorkerConfig) -> TensorSpec:
    """One layer's cache: [pages, page_size, kv_heads, K or V, head_dim]."""
    shapes = config.shapes
    kv = kv_layout(config.spec.decoder, config.device, config.dtype, config.tensor_parallel_size)
    shape = (shapes.num_pages, shapes.page_size, kv.kv_heads, 2, kv.head_dim)
    return TensorSpec(shape, getattr(torch, config.dtype), (None, None, "kv_heads", None, None))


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
    tokens, _, head_dim = q.shape
    page_size, kv_heads = cache.shape[1:3]
    cache = cache.at[slots // page_size, slots % page_size].set(jnp.stack([k, v], axis=2))
    rows = min(_QUERY_BLOCK, tokens)
    queries = (q.astype(jnp.float32) * head_dim**-0.5).reshape(tokens, kv_heads, -1, head_dim)
    queries = jnp.pad(queries, ((0, rows), (0, 0), (0, 0), (0, 0)))

    def sequence(seq: Array, out: Array) -> Array:
        start, end = cu_q_lens[seq], cu_q_lens[seq + 1]

        def block(rows: int, index: Array, out: Array) -> Array:
            first = start + index * rows
            position = kv_lens[seq] - (end - first)
            length = jnp.minimum(position + rows, kv_lens[seq])
            part = lax.dynamic_slice_in_dim(queries, first, rows)
            attended = _attend_block(part, position, length, cache, page_indices[seq])
            # Rows past the sequence's end are overwritten by the next one, or are padding.
            return lax.dynamic_update_slice_in_dim(out, attended, first, 0)

        is_single = end - start == 1
        out = lax.fori_loop(0, is_single.astype(jnp.int32), partial(block, 1), out)
        blocks = jnp.where(is_single, 0, (end - start + rows - 1) // rows)
        return lax.fori_loop(0, blocks, partial(block, rows), out)

    out = lax.fori_loop(0, num_seqs[0], sequence, jnp.zeros_like(queries))
    return out[:tokens].reshape(q.shape).astype(q.dtype), cache


def _attend_block(q: Array, position: Array, length: Array, cache: Array, pages: Array) -> Array:
    """q: [rows, kv_heads, group, head_dim], from `position` on, over the first `length` keys."""
    page_size = cache.shape[1]
    count = max(1, _KEY_BLOCK // page_size)
    width = count * page_size
    positions = position + jnp.arange(q.shape[0])

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        best, total, out = carry
        keys = index * width + jnp.arange(width)
        ids = pages.at[index * count + jnp.arange(count)].get(mode="clip")
        kv = cache.at[ids].get(mode="clip").reshape(width, *cache.shape[2:]).astype(jnp.float32)
        # What lies past the sequence's end may be NaN, which a weight of 0 would not cancel.
        values = jnp.where((keys < length)[:, None, None], kv[:, :, 1], 0)
        scores = jnp.einsum("qhgd,khd->hqgk", q, kv[:, :, 0])
        visible = (keys <= positions[:, None]) & (keys < length)
        scores = jnp.where(visible[:, None], scores, -jnp.inf)
        new_best = jnp.maximum(best, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_best), jnp.exp(best - new_best)
        out = out * decay + jnp.einsum("hqgk,khd->hqgd", weights, values)
        return new_best, total * decay + weights.sum(-1, keepdims=True), out

    out = jnp.zeros_like(q).swapaxes(0, 1)
    start = (jnp.full_like(out[..., :1], -jnp.inf), out[..., :1], out)
    _, total, out = jax.lax.fori_loop(0, (length + width - 1) // width, step, start)
    return (out / total).swapaxes(0, 1)
