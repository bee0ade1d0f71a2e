"""Attention in both directions inside an image's tile, around the interpreted TPU kernel."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from podserve.worker.backend.layers.kv_layout import kv_layout
from podserve.worker.backend.tpu.attention import paged_attention
from podserve.worker.models.spec import AttentionSpec
from podserve.worker.weights.formats import FP8
from tests.support.tpu_interpreter import interpret_tpu

HEADS, KV_HEADS, HEAD_DIM = 4, 2, 128
TOKENS, PAGE_SIZE, TILE = 48, 128, 12
# Where the tiles of each sequence start.
TILES = [[], [2, 17], [5]]
# Each sequence's new tokens. The first step ends the first two tiles. The second starts inside the
# third, as after a prefix hit, so near the end of the batch that a whole tile would overhang it.
STEPS = [{0: 3, 1: 31, 2: 9}, {0: 1, 1: 39, 2: 8}]


def plain_attention(q, k, v, starts, window):
    positions = torch.arange(len(q))
    distance = positions[:, None] - positions
    mask = distance >= 0
    for start in starts:
        mask[start : start + TILE, start : start + TILE] = True
    mask &= distance < (window or len(q))
    q, k, v = (torch.tensor(np.float32(x)).transpose(0, 1) for x in (q, k, v))
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(q, k, v, attn_mask=mask, enable_gqa=True).transpose(0, 1).numpy()


def flat(parts, filler):
    rows = np.concatenate(parts)
    padding = np.full((TOKENS - len(rows), *rows.shape[1:]), filler, rows.dtype)
    return np.concatenate([rows, padding])


@pytest.mark.parametrize(
    ("dtype", "fp8", "window", "tolerance"),
    [
        pytest.param("float32", False, 7, 1e-5, marks=pytest.mark.slow),
        pytest.param("bfloat16", False, None, 3e-2, marks=pytest.mark.long),
        pytest.param("bfloat16", True, 20, 3e-2, marks=pytest.mark.long),
    ],
)
def test_a_tile_attends_to_all_of_itself(dtype, fp8, window, tolerance):
    random = np.random.default_rng(0)
    q, k, v = (random.normal(size=(3, 80, n, HEAD_DIM)) for n in (HEADS, KV_HEADS, KV_HEADS))
    q, k, v = q.astype(dtype), *(x.astype(FP8 if fp8 else dtype).astype(dtype) for x in (k, v))
    expected = np.stack([plain_attention(*x, window) for x in zip(q, k, v, TILES, strict=True)])
    # A sequence beside the tiles is all NaN, which must reach no other.
    k[0], v[0], expected[0] = np.nan, np.nan, np.nan
    lookahead = np.zeros((3, 80), np.int32)
    for seq, starts in enumerate(TILES):
        for start in starts:
            lookahead[seq, start : start + TILE] = np.arange(TILE)[::-1]
    # Only the cached K and V of these rows are of use, as those of another request would be.
    lookahead[2, :9], expected[2, :9] = 0, plain_attention(q[2], k[2], v[2], [], window)[:9]

    layout = kv_layout(
        AttentionSpec(HEADS, KV_HEADS, HEAD_DIM, None, cache_dtype="fp8" if fp8 else None),
        "tpu",
        dtype,
        1,
    )
    packing = 4 // jnp.dtype(layout.dtype).itemsize
    shape = (4, PAGE_SIZE, 2 * KV_HEADS // packing, packing, HEAD_DIM)
    cache, lengths = np.full(shape, np.nan, layout.dtype), np.zeros(3, np.int32)
    attend = jax.jit(partial(paged_attention, sliding_window=window, tile_tokens=TILE))
    for step in STEPS:
        rows = [(seq, slice(lengths[seq], lengths[seq] + new)) for seq, new in step.items()]
        lengths += np.int32(list(step.values()))
        qkv = [flat([x[each] for each in rows], np.nan) for x in (q, k, v)]
        pages, starts = np.int32([[2], [3], [1]]), np.int32(np.cumsum([0, *step.values()]))
        metadata = (np.zeros(TOKENS, np.int32), lengths.copy(), pages, starts, np.int32([3]))
        later = flat([lookahead[each] for each in rows], 0)
        with interpret_tpu():
            out, cache = map(np.array, attend(*qkv, cache, *metadata, lookahead=later))
        wanted = flat([expected[each] for each in rows], 0)
        np.testing.assert_allclose(np.float32(out), wanted, jnp.finfo(dtype).eps, tolerance)
