"""Each build of the native kernels that this processor can run, against NumPy in float64."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podserve.worker.backend.cpu import attention, matmul, native
from podserve.worker.backend.cpu.storage import from_stored, to_stored
from podserve.worker.backend.layers import w8a8
from podserve.worker.weights.formats import BFLOAT16_BITS, FP8, FP8_BITS

# Rows for dot products and for panels, and sizes that fill no vector, tile or task.
SHAPES = [(1, 64, 96), (3, 301, 7), (4, 5, 50), (7, 2100, 301), (9, 33, 1), (40, 301, 107)]


@cache
def register(build):
    library = native.load_library(build)
    for target in native.TARGETS:
        jax.ffi.register_ffi_target(f"{target}_{build}", jax.ffi.pycapsule(library[target]), "cpu")


@pytest.fixture(autouse=True, params=native.supported_builds())
def build(request, monkeypatch):
    def call(name, *arguments, **options):
        return native.call_native(f"{name}_{request.param}", *arguments, **options)

    register(request.param)
    for module in (attention, matmul):
        monkeypatch.setattr(module, "call_native", call)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", FP8])
def test_a_product_is_right_for_each_type_of_weight(dtype):
    for rows, inputs, outputs in SHAPES:
        x, matrix = normal(rows, inputs), (20 * normal(outputs, inputs)).astype(jnp.dtype(dtype))
        (found,) = matmul.matmul(x, matrix)
        np.testing.assert_allclose(found, x @ matrix.astype(float).T, rtol=1e-5, atol=5e-3)


def test_every_fp8_value_is_read_exactly():
    values = np.arange(256, dtype=np.uint8).view(jnp.dtype(FP8))[:, None]
    (found,) = matmul.matmul(np.ones((1, 1), np.float32), values)
    np.testing.assert_array_equal(found[0], values[:, 0].astype(np.float32))


def test_8_bit_products_equal_those_of_a_tpu_s_programs_and_never_saturate():
    for rows, inputs, outputs in SHAPES:
        x, matrix = normal(rows, inputs), (40 * normal(outputs, inputs)).clip(-127, 127)
        # Whole multiples of the scale, so that no rounding is a tie.
        x = np.round(127 * x / abs(x).max(1, keepdims=True)) / 8
        x[-1], matrix[-1] = -127 / 8, -127
        matrix = matrix.astype(np.int8)
        (found,), (general,) = matmul.w8a8_matmul(x, matrix), w8a8.w8a8_matmul(x, matrix)
        np.testing.assert_allclose(found, x @ matrix.astype(float).T, rtol=1e-6)
        np.testing.assert_allclose(found, general, rtol=1e-6)


def test_activations_are_rounded_to_the_nearest_step_of_their_own_row():
    x = np.array([[127, 0.4, -0.6, 2.6], [0, 0, 0, 0], [1, np.nan, 1, 1], [254, 2.9, 3.1, 0]], "f")
    (found,) = matmul.w8a8_matmul(x, np.eye(4, dtype=np.int8))
    np.testing.assert_array_equal(found, [[127, 0, -1, 3], [0] * 4, [np.nan] * 4, [254, 2, 4, 0]])


def plain_attention(q, k, v, window, sinks, lookahead):
    """For the last rows of one sequence."""
    k, v = (np.repeat(x.astype(float), q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    own, keys = np.arange(len(k) - len(q), len(k))[:, None], np.arange(len(k))
    is_seen = (keys <= own + lookahead[:, None]) & (keys > own - (window or len(k)))
    scores = np.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
    weights = np.exp(scores) * is_seen
    total = weights.sum(-1) + (0 if sinks is None else np.exp(sinks)[:, None])
    return np.einsum("hqk,khd->qhd", weights / total[..., None], v)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size", "stored", "window", "has_sinks"),
    [
        (9, 3, 64, 16, "float32", None, False),
        (4, 4, 10, 1, "float32", 5, True),
        (7, 1, 44, 7, BFLOAT16_BITS, 100, False),
        (4, 2, 24, 128, FP8_BITS, None, True),
    ],
)
def test_attention_is_right_in_a_cache_of_nan(
    heads, kv_heads, head_dim, page_size, stored, window, has_sinks
):
    """A step has the new tokens of each sequence. The last six of a long chunk see each other."""
    steps, seqs, context, tokens = [[130, 1, 2], [1, 120, 17], [1, 1, 1], [3, 1, 99]], 4, 256, 144
    width, random = -(-context // page_size), np.random.default_rng(0)
    tables = 1 + random.permutation(seqs * width).reshape(seqs, width).astype(np.int32)
    shape = (1 + tables.size, 2, kv_heads * page_size, head_dim)
    cache = to_stored(jnp.full(shape, np.nan), stored)
    q = random.standard_normal((seqs, context, heads, head_dim), np.float32)
    kv = random.standard_normal((2, seqs, context, kv_heads, head_dim), np.float32)
    k, v = np.asarray(from_stored(to_stored(jnp.array(kv), stored)))
    sinks, lengths = normal(heads) if has_sinks else None, np.zeros(seqs, np.int32)
    attend = jax.jit(partial(attention.paged_attention, sliding_window=window))

    for step in steps:
        seq = np.repeat(range(len(step)), step)
        position = np.concatenate([lengths[i] + np.arange(new) for i, new in enumerate(step)])
        lengths[: len(step)] += step
        ahead = lengths[seq] - 1 - position
        ahead *= (ahead < 6) & (np.array(step)[seq] > 6)
        slots = tables[seq, position // page_size] * page_size + position % page_size

        def padded(values, filler=0):
            rest = np.full((tokens - len(values), *values.shape[1:]), filler, values.dtype)
            return np.concatenate([values, rest])

        starts = np.cumsum([0, *step, 0], dtype=np.int32)
        out, cache = attend(
            *(padded(x[seq, position], np.nan) for x in (q, k, v)),
            cache,
            *(padded(slots), lengths.copy(), tables, starts, np.array([len(step)], np.int32)),
            sinks,
            lookahead=padded(ahead),
        )
        for i, new in enumerate(step):
            rows, end = slice(starts[i], starts[i + 1]), lengths[i]
            arguments = q[i, end - new : end], k[i, :end], v[i, :end], window, sinks, ahead[rows]
            np.testing.assert_allclose(out[rows], plain_attention(*arguments), atol=2e-5)
        assert not np.any(out[sum(step) :])
