"""Attention on one TPU device, by tokamax's ragged paged kernel, which also writes K and V.

This is JAX, as the kernel is. Trace and lower it under a mesh that names the kind of device.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from tokamax._src.ops.batched_rpa.kernel import configs, tuning
from tokamax._src.ops.batched_rpa.pallas_mosaic_tpu import Config
from tokamax.ops import ragged_paged_attention

from .lookahead import add_later_keys
from .tokamax_context import tokamax_context

# The share of vector memory that tokamax lets its own estimate reach.
_VMEM_SHARE = 0.8


def paged_attention(
    q: jax.Array,  # [tokens, heads, head_dim]
    k: jax.Array,  # [tokens, kv_heads, head_dim]
    v: jax.Array,  # [tokens, kv_heads, head_dim]
    cache: jax.Array,  # this device's part of pages of `TpuBackend.page_shape`
    slot_mapping: jax.Array,  # unused: the kernel finds each token's place in the page table
    kv_lens: jax.Array,  # [seqs]
    page_indices: jax.Array,  # [seqs, pages_per_seq]
    cu_q_lens: jax.Array,  # [seqs + 1]
    num_seqs: jax.Array,  # [1]
    sinks: jax.Array | None = None,  # [heads]
    sliding_window: int | None = None,
    lookahead: jax.Array | None = None,  # [tokens]
    tile_tokens: int = 0,  # more than any value of `lookahead`
) -> tuple[jax.Array, jax.Array]:
    """No sequence may read a page that another writes in the same step."""
    tokens, heads, head_dim = q.shape
    # The kernel's buffers keep the rows of earlier sequences. It masks their keys, but multiplies
    # their values by 0. So a NaN moves from the value to its key, and harms only its own sequence.
    is_finite = jnp.isfinite(v)
    k, v = jnp.where(is_finite, k, jnp.nan), jnp.where(is_finite, v, 0)
    k, v = k.astype(cache.dtype), v.astype(cache.dtype)
    return_lse = lookahead is not None
    decode_blocks, prefill_blocks = block_sizes(q, k, cache.shape[1], return_lse)
    if sinks is None:
        # Sinks of no weight. With sinks, the kernel clears its sums between sequences. Without, it
        # multiplies them by 0, which would hand a NaN on.
        sinks = jnp.full(heads, -jnp.inf, jnp.float32)
    with tokamax_context(q.dtype):
        out, cache, *lse = ragged_paged_attention(
            q,
            k,
            v,
            cache,
            kv_lens,
            page_indices.reshape(-1),
            cu_q_lens,
            distribution(cu_q_lens, num_seqs[0]),
            sinks,
            sm_scale=head_dim**-0.5,
            sliding_window=sliding_window,
            decode_block_sizes=decode_blocks,
            prefill_block_sizes=prefill_blocks,
            return_lse=return_lse,
            implementation="mosaic_tpu",
        )
        if lookahead is not None:
            out = add_later_keys(out, lse[0], q, k, v, lookahead, tile_tokens)
    # The kernel writes its output over the queries, so padded rows still hold those.
    live = jnp.arange(tokens) < cu_q_lens[num_seqs[0]]
    return jnp.where(live[:, None, None], out, 0), cache


def block_sizes(
    q: jax.Array, k: jax.Array, page_size: int, return_lse: bool = False
) -> list[configs.BlockSizes]:
    """tokamax's own for decode and for prefill, with fewer blocks at once where they must be.

    Its defaults ignore the model: 32 KV heads would take 198 MiB of a vector memory of 128 or 64.
    """
    (tokens, heads, head_dim), usual, dtypes = q.shape, Config(), (q.dtype, k.dtype, q.dtype)
    layout = configs.LayoutConfig(heads, k.shape[1], head_dim, page_size, *dtypes)
    serving = configs.ServingConfigs(1, page_size, tokens, 1, *dtypes, return_lse=return_lse)
    budget = _VMEM_SHARE * pltpu.get_tpu_info().vmem_capacity_bytes

    def fitted(blocks: configs.BlockSizes) -> configs.BlockSizes:
        batch = blocks.batch_size
        needed = tuning.calculate_vmem_usage(layout, serving, batch, blocks.bq_sz, blocks.bkv_sz)
        if needed <= budget or batch == 1:
            return blocks
        return fitted(replace(blocks, batch_size=batch // 2))

    decode = configs.BlockSizes(1, 1, usual.bkv_sz, usual.decode_batch_size)
    prefill = configs.BlockSizes(
        usual.prefill_bq_sz, usual.prefill_bq_c_sz, usual.bkv_sz, usual.prefill_batch_size
    )
    return [fitted(decode), fitted(prefill)]


def distribution(cu_q_lens: jax.Array, num_seqs: jax.Array) -> jax.Array:
    """Where the decoding, the prefilling and the mixed sequences end.

    The leading sequences of one token decode. The kernel treats the other two kinds alike.
    """
    # The length after the last sequence's is 0.
    decoding = jnp.argmax(jnp.diff(cu_q_lens, append=cu_q_lens[-1:]) != 1)
    return jnp.stack([decoding, decoding, num_seqs])
