"""The real TPU kernel, interpreted on the CPU, with podserve's cache layout and arguments."""

from functools import partial
from math import prod
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.pallas import tpu as pltpu
from tokamax._src.ops.batched_rpa.kernel import configs, schedule, wrapper

from podserve.cluster.config.tpus import SLICES
from podserve.protos.shapes_pb2 import Shapes
from podserve.worker.backend.layers.kv_layout import kv_layout
from podserve.worker.backend.tpu import kernel_limits
from podserve.worker.backend.tpu.attention import block_sizes, paged_attention
from podserve.worker.backend.tpu.backend import TpuBackend
from podserve.worker.models.spec import AttentionSpec
from podserve.worker.weights.formats import FP8
from podserve.worker.weights.sizing import page_bytes
from tests.support.deployments import production_decoder
from tests.support.tpu_interpreter import abstract_tpu, interpret_tpu

MAX_SEQS = 8
TOLERANCES = {"float32": 1e-5, "bfloat16": 3e-2}
CHIPS = {tpu.chip.name: tpu.chip for tpu in SLICES}
# A step has the number of new tokens of each sequence in it, in the order of the flat batch.
# These are prompts, nothing, a decode with chunks of which one has one token, and decodes alone.
STEPS = [{0: 127, 1: 7}, {}, {0: 1, 1: 130, 2: 1, 3: 5}, {3: 1, 0: 1, 1: 1, 2: 1}]

attend = jax.jit(paged_attention, donate_argnames="cache", static_argnames="sliding_window")


def cache_shape(shapes, layout):
    return (shapes.num_pages, *TpuBackend(SimpleNamespace(shapes=shapes)).page_shape(layout))


class Sequences:
    """Random sequences, and a cache for them in which every unwritten value is NaN."""

    def __init__(
        self, heads, kv_heads, head_dim, dtype, page_size=128, tokens=144, context=256, fp8=False
    ):
        random = np.random.default_rng(0)
        self.qkv = [
            random.normal(size=(MAX_SEQS, context, count, head_dim)).astype(dtype)
            for count in (heads, kv_heads, kv_heads)
        ]
        if fp8:
            self.qkv[1:] = [x.astype(FP8).astype(dtype) for x in self.qkv[1:]]
        self.dtype, self.page_size, self.tokens = dtype, page_size, tokens
        self.pages = 1 + random.permutation(MAX_SEQS * context // page_size).reshape(MAX_SEQS, -1)
        self.lengths = np.zeros(MAX_SEQS, int)
        self.sinks = self.window = None
        mixer = AttentionSpec(heads, kv_heads, head_dim, None, cache_dtype="fp8" if fp8 else None)
        layout = kv_layout(mixer, "tpu", dtype, shards=1)
        shapes = Shapes(num_pages=1 + self.pages.size, page_size=page_size)
        self.cache = np.full(cache_shape(shapes, layout), np.nan, layout.dtype)

    def slots(self, seq):
        """The rows of the cache that the sequence has written."""
        page, offset = np.divmod(np.arange(self.lengths[seq]), self.page_size)
        return self.pages[seq, page] * self.page_size + offset

    def flatten(self, values, step, padding):
        flat, start = np.full((self.tokens, *values.shape[2:]), padding, values.dtype), 0
        for seq, new in step.items():
            flat[start : start + new] = values[seq, self.lengths[seq] - new : self.lengths[seq]]
            start += new
        return flat

    def metadata(self, step):
        def padded(values, size, filler=0):
            array = np.full((size, *np.shape(values)[1:]), filler, np.int32)
            array[: len(values)] = values
            return array

        seqs, starts = list(step), np.cumsum([0, *step.values()])
        slots = [slot for seq, new in step.items() for slot in self.slots(seq)[-new:]]
        return (
            padded(slots, self.tokens),
            padded(self.lengths[seqs], MAX_SEQS),
            padded(self.pages[seqs], MAX_SEQS),
            padded(starts, MAX_SEQS + 1, starts[-1]),
            padded([len(step)], 1),
        )

    def plain_attention(self):
        q, k, v = (torch.tensor(np.float32(x)).transpose(1, 2) for x in self.qkv)
        length = q.shape[2]
        is_seen = torch.ones(length, length, dtype=bool).tril().triu(1 - (self.window or length))
        mask = torch.zeros(q.shape[1], length, length + 1)
        mask[..., :-1].masked_fill_(~is_seen, -torch.inf)
        # A sink is one more key, of zeros, whose score the mask gives.
        mask[..., -1] = -torch.inf if self.sinks is None else torch.tensor(self.sinks)[:, None]
        k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(q, k, v, mask, enable_gqa=True).transpose(1, 2).numpy()

    def check(self, step, expected):
        """Padded rows go in as NaN and must come out as zeros, and write nowhere."""
        self.lengths[list(step)] += np.array(list(step.values()), int)
        qkv = [self.flatten(x, step, np.nan) for x in self.qkv]
        with interpret_tpu():
            options = {"sinks": self.sinks, "sliding_window": self.window}
            results = attend(*qkv, self.cache, *self.metadata(step), **options)
            out, self.cache = map(np.array, results)
        wanted = self.flatten(expected, step, 0)
        last_digit = float(jnp.finfo(self.dtype).eps)
        np.testing.assert_allclose(np.float32(out), wanted, last_digit, TOLERANCES[self.dtype])
        rows = np.float32(self.cache).reshape(prod(self.cache.shape[:2]), -1)
        written = np.flatnonzero(~np.isnan(rows).all(1))
        assert list(written) == sorted(slot for seq in range(MAX_SEQS) for slot in self.slots(seq))


@pytest.mark.parametrize(
    "model",
    [
        (9, 3, 64, "float32"),
        pytest.param((4, 1, 128, "bfloat16"), marks=pytest.mark.long),
        pytest.param((9, 3, 64, "bfloat16"), marks=pytest.mark.long),
        pytest.param((2, 1, 128, "float32"), marks=pytest.mark.long),
        pytest.param((2, 2, 96, "bfloat16"), marks=pytest.mark.long),
        pytest.param((32, 32, 128, "bfloat16"), marks=pytest.mark.long),
    ],
    ids=str,
)
def test_the_kernel_agrees_with_plain_attention(model):
    sequences = Sequences(*model)
    expected = sequences.plain_attention()
    for step in STEPS:
        sequences.check(step, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(4, 1), pytest.param(6, 3, marks=pytest.mark.long)]
)
def test_the_kernel_agrees_with_plain_attention_on_an_fp8_cache(heads, kv_heads):
    sequences = Sequences(heads, kv_heads, 128, "bfloat16", fp8=True)
    expected = sequences.plain_attention()
    for step in [STEPS[0], STEPS[2]]:
        sequences.check(step, expected)


@pytest.mark.parametrize(
    ("model", "fp8"),
    [
        pytest.param((4, 1, 64, "bfloat16"), False, marks=pytest.mark.slow, id="gpt-oss"),
        pytest.param((2, 1, 256, "bfloat16"), True, marks=pytest.mark.long, id="heads of 256"),
        pytest.param((2, 1, 512, "bfloat16"), True, marks=pytest.mark.long, id="heads of 512"),
    ],
)
def test_the_kernel_agrees_with_plain_attention_in_a_window_with_sinks(model, fp8):
    sequences = Sequences(*model, fp8=fp8)
    sequences.window, sequences.sinks = 37, np.arange(model[0], dtype=np.float32) + 1
    expected = sequences.plain_attention()
    for step in [STEPS[0], STEPS[2]]:
        sequences.check(step, expected)


def test_a_sequence_s_nan_stays_with_it_and_reaches_no_other():
    sequences = Sequences(4, 1, 128, "bfloat16")
    expected = sequences.plain_attention()
    sequences.qkv[2][0, 1], expected[0, 1:] = np.nan, np.nan
    # The second chunk follows the first in the kernel's sums, and the seventh in its buffers.
    sequences.check({0: 9} | dict.fromkeys(range(1, 7), 3), expected)
    sequences.check({0: 1, 1: 1}, expected)


@pytest.mark.parametrize(
    "page_size",
    [
        pytest.param(kernel_limits.PAGE_SIZES[-1], marks=pytest.mark.long),
        pytest.param(kernel_limits.PAGE_SIZES[0], marks=pytest.mark.long),
    ],
)
def test_a_sequence_spans_the_kernel_s_blocks_with_any_page_size(page_size):
    sequences = Sequences(2, 1, 128, "float32", page_size, tokens=528, context=1024)
    expected = sequences.plain_attention()
    for step in [{0: 511, 1: 9}, {0: 1, 1: 520}, {0: 1, 1: 1}]:
        sequences.check(step, expected)


@pytest.mark.long
def test_the_smallest_token_bucket_may_be_full():
    sequences = Sequences(4, 1, 128, "bfloat16", tokens=16)
    expected = sequences.plain_attention()
    for step in [{0: 16}, {0: 1, 1: 15}]:
        sequences.check(step, expected)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("model", "shards"), [("smollm-135m", 1), ("smollm-135m", 3), ("llama-8b", 1), ("llama-8b", 16)]
)
def test_each_device_gets_the_kernel_s_shape_in_the_bytes_that_were_sized(model, shards, dtype):
    decoder = production_decoder(model)
    mixer = decoder.layers[0].mixer
    shape = list(
        cache_shape(Shapes(num_pages=5, page_size=16), kv_layout(mixer, "tpu", dtype, shards))
    )
    shape[2] /= shards
    heads = max(1, mixer.num_kv_heads // shards)
    assert tuple(shape) == wrapper.get_kv_cache_shape(5, 16, heads, mixer.head_dim, dtype)
    sized = page_bytes(mixer, "tpu", dtype, shards, 1)
    assert prod(shape[2:]) * jnp.dtype(dtype).itemsize == sized


@pytest.mark.parametrize("head_dim", [64, 128, 192, 256, 512])
@pytest.mark.parametrize(("kv_heads", "shards"), [(1, 1), (3, 1), (8, 2), (4, 8), (6, 2)])
def test_an_fp8_cache_has_the_kernel_s_shape(kv_heads, shards, head_dim):
    mixer = AttentionSpec(24, kv_heads, head_dim, None, cache_dtype="fp8")
    layout = kv_layout(mixer, "tpu", "bfloat16", shards)
    shape = list(cache_shape(Shapes(num_pages=5, page_size=16), layout))
    shape[2] /= shards
    heads = max(1, kv_heads // shards)
    assert tuple(shape) == wrapper.get_kv_cache_shape(5, 16, heads, head_dim, FP8)


def kernel_configs(heads, kv_heads, shapes):
    """What tokamax derives for the decode call and the prefill call, in bfloat16."""
    q, k = (jax.ShapeDtypeStruct((16, count, 128), jnp.bfloat16) for count in (heads, kv_heads))
    seqs, pages = shapes.max_num_seqs, shapes.max_num_seqs * shapes.pages_per_slot
    call = partial(
        configs.RpaConfigs,
        model=configs.ModelConfigs(heads, kv_heads, 128, mask_value=0),
        serve=configs.ServingConfigs(seqs, shapes.page_size, 16, pages, *[q.dtype] * 3),
        vmem_limit_bytes=0,
    )
    decode, prefill = block_sizes(q, k, shapes.page_size)
    return call(decode, mode=configs.RpaCase.DECODE), call(prefill, mode=configs.RpaCase.MIXED)


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 1), (32, 8), (32, 32)])
def test_the_kernel_s_buffers_and_schedule_fit_the_device(chip, heads, kv_heads):
    for page_size in kernel_limits.PAGE_SIZES:
        for seqs, pages in [(1, 1), (128, 512), (1000, 33), (8, 8192)]:
            shapes = Shapes(page_size=page_size, max_num_seqs=seqs, pages_per_slot=pages)
            with abstract_tpu(chip.device_kind, chip.cores_per_device):
                vmem = pltpu.get_tpu_info().vmem_capacity_bytes
                for call in kernel_configs(heads, kv_heads, shapes):
                    assert 2 * (3 * prod(call.kv_vmem_shape) + 5 * prod(call.q_vmem_shape)) < vmem
                    assert call.bkv_sz == kernel_limits.KV_BLOCK
                    assert call.bq_sz in (1, kernel_limits.QUERY_BLOCK)
                    steps = schedule.RpaSchedule.max_steps_ub(call)
                    room = steps * call.max_schedule_size_multiplier * call.batch_size
                    assert kernel_limits.schedule_capacity(shapes) < room
