"""Both kernels of the gated delta net against transformers. The TPU's is interpreted."""

from contextlib import nullcontext

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from podserve.worker.backend.cpu import gated_delta_rule as cpu
from podserve.worker.backend.tpu import gated_delta_rule as tpu
from tests.support.tpu_interpreter import interpret_tpu

SEQS, CONTEXT, TOKENS, PAGES = 5, 100, 96, 9
K_HEADS, HEADS, DIM, TAPS = 1, 2, 128, 4
CHANNELS = (2 * K_HEADS + HEADS) * DIM
# For each sequence in a step: its new tokens, and the page that gets its state.
STEPS = [
    {0: (70, 1), 1: (2, 2), 2: (1, 3)},
    {2: (1, 3), 0: (1, 4), 3: (9, 6), 1: (5, 5), 4: (2, 7)},
]


class Sequences:
    """Every page without a state, and every padded row, is NaN."""

    def __init__(self, device):
        random = np.random.default_rng(0)
        self.tokens = [
            random.normal(size=(SEQS, CONTEXT, size)).astype(np.float32)
            for size in (CHANNELS, HEADS, HEADS)
        ]
        shapes = ((CHANNELS, 1, TAPS), HEADS, HEADS)
        self.weights = [random.normal(size=shape).astype(np.float32) for shape in shapes]
        self.weights[1] -= 4
        shapes = ((PAGES, TAPS - 1, CHANNELS), (PAGES, HEADS, DIM, DIM))
        self.states = [np.full(shape, np.nan, np.float32) for shape in shapes]
        self.lengths, self.pages = np.zeros(SEQS, int), np.full(SEQS, PAGES - 1)
        self._kernel = KERNELS[device]
        self._context = interpret_tpu if device == "tpu" else nullcontext

    def expected(self):
        qkv, b, a, taps, a_log, dt_bias = map(torch.tensor, (*self.tokens, *self.weights))
        mixed = functional.conv1d(functional.pad(qkv.mT, (TAPS - 1, 0)), taps, groups=CHANNELS)
        heads = functional.silu(mixed).mT.unflatten(-1, (-1, DIM))
        decay = -a_log.exp() * functional.softplus(a + dt_bias)
        q, k, v = heads.split([K_HEADS, K_HEADS, HEADS], dim=2)
        options = {"g": decay, "beta": b.sigmoid(), "use_qk_l2norm_in_kernel": True}
        return torch_recurrent_gated_delta_rule(q, k, v, **options)[0].numpy()

    def check(self, step, expected):
        seqs, (new, pages) = list(step), zip(*step.values(), strict=True)

        def flat(values):
            parts = [values[s, self.lengths[s] :][:n] for s, n in zip(seqs, new, strict=True)]
            return np.concatenate(parts)

        def padded(values, size, filler=0, dtype=np.int32):
            array = np.full((size, *np.shape(values)[1:]), filler, dtype)
            array[: len(values)] = values
            return array

        inputs = [padded(flat(x), TOKENS, np.nan, np.float32) for x in self.tokens]
        by_seq = (self.lengths[seqs] + new, self.pages[seqs], pages)
        starts = padded(np.cumsum([0, *new]), SEQS + 1, sum(new))
        metadata = (*(padded(x, SEQS) for x in by_seq), starts, padded([len(step)], 1))
        before = [state.copy() for state in self.states]
        with self._context():
            results = self._kernel(*inputs, *self.weights, *self.states, *metadata)
            out, *self.states = map(np.array, results)
        np.testing.assert_allclose(out[: sum(new)], flat(expected), atol=2e-5)
        others = [page for page in range(1, PAGES) if page not in pages]
        for old, state in zip(before, self.states, strict=True):
            np.testing.assert_array_equal(state[others], old[others])
        self.lengths[seqs] += new
        self.pages[seqs] = pages


KERNELS = {"cpu": jax.jit(cpu.gated_delta_rule), "tpu": jax.jit(tpu.gated_delta_rule)}
DEVICES = ["cpu", pytest.param("tpu", marks=pytest.mark.slow)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_state_goes_from_page_to_page_and_a_nan_stays_with_its_sequence(device):
    sequences = Sequences(device)
    expected = sequences.expected()
    sequences.tokens[0][3], expected[3] = np.nan, np.nan
    for step in STEPS:
        sequences.check(step, expected)


def test_a_long_run_of_one_token_loses_no_precision():
    sequences = Sequences("cpu")
    sequences.tokens[0][:], sequences.tokens[1][:] = sequences.tokens[0][0, 0], 8
    sequences.weights[1] -= 4
    sequences.check({0: (TOKENS, 1)}, sequences.expected())
