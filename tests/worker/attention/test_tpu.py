"""The real TPU kernel, interpreted on the CPU, with podserve's cache layout and arguments."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from podserve.worker.attention import tpu
from tests.support.tpu_interpreter import interpret_tpu

PAGE_SIZE, NUM_PAGES, MAX_SEQS, PAGES_PER_SEQ, TOKENS = 16, 12, 4, 4, 64
# For each sequence of a step: its tokens that are already cached, and its new ones.
STEPS = [[(0, 33), (0, 7)], [(33, 1), (7, 40), (0, 5)]]
PAGES = np.array([[9, 2, 5, 0], [1, 8, 4, 0], [11, 0, 0, 0], [0, 0, 0, 0]], np.int32)


def arguments(step):
    slots = np.zeros(TOKENS, np.int32)
    live = [
        PAGES[seq, position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
        for seq, (cached, new) in enumerate(step)
        for position in range(cached, cached + new)
    ]
    slots[: len(live)] = live
    kv_lens = np.zeros(MAX_SEQS, np.int32)
    kv_lens[: len(step)] = [cached + new for cached, new in step]
    cu_q_lens = np.full(MAX_SEQS + 1, len(live), np.int32)
    cu_q_lens[: len(step) + 1] = np.cumsum([0] + [new for _, new in step])
    return slots, kv_lens, PAGES, cu_q_lens, np.array([len(step)], np.int32)


def flatten(sequences, step):
    """A step's tokens out of whole sequences. The padding is NaN, to show if it is ever used."""
    rows = [sequences[seq, cached : cached + new] for seq, (cached, new) in enumerate(step)]
    flat = np.full((TOKENS, *sequences.shape[2:]), np.nan, np.float32)
    flat[: sum(map(len, rows))] = np.concatenate(rows)
    return flat


def plain_attention(q, k, v):
    q, k, v = (torch.tensor(x).transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2).numpy()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "stored_kv_heads", "dtype", "tolerance"),
    [
        pytest.param(9, 3, 64, 4, jnp.float32, 1e-5, id="padded"),
        pytest.param(6, 2, 128, 2, jnp.bfloat16, 2e-2, id="bfloat16"),
    ],
)
def test_the_kernel_agrees_with_plain_attention(
    heads, kv_heads, head_dim, stored_kv_heads, dtype, tolerance
):
    random = np.random.default_rng(0)
    q, k, v = (
        random.normal(size=(3, 48, count, head_dim)).astype(dtype).astype(np.float32)
        for count in (heads, kv_heads, kv_heads)
    )
    expected = plain_attention(q, k, v)
    cache = jnp.full(tpu.cache_shape(NUM_PAGES, PAGE_SIZE, stored_kv_heads, 128), jnp.nan, dtype)
    for step in STEPS:
        new = [jnp.asarray(flatten(x, step), dtype) for x in (q, k, v)]
        with interpret_tpu():
            out, cache = tpu.attend(*new, cache, *map(jnp.asarray, arguments(step)))
            out = np.asarray(out, np.float32)
        # Padded tokens give zeros.
        np.testing.assert_allclose(out, np.nan_to_num(flatten(expected, step)), atol=tolerance)


def test_an_empty_step_writes_only_the_reserved_page():
    new = jnp.ones((TOKENS, 1, 128))
    cache = jnp.zeros(tpu.cache_shape(NUM_PAGES, PAGE_SIZE, 1, 128))
    with interpret_tpu():
        out, cache = tpu.attend(new, new, new, cache, *map(jnp.asarray, arguments([])))
        assert not out.any()
    assert not cache[1:].any()
