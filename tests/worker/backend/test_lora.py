"""The LoRA kernels of a TPU and of a CPU, against one token at a time."""

import jax
import numpy as np
import pytest

from podserve.worker.backend.cpu.lora import gathered_lora
from podserve.worker.backend.layers.lora import dense_lora


@pytest.mark.parametrize("kernel", [dense_lora, gathered_lora])
def test_unused_slots_and_other_tokens_nan_reach_no_token(kernel):
    random = np.random.default_rng(0)
    x, a, b = (random.standard_normal(s, np.float32) for s in ((6, 9), (4, 3, 9), (4, 3, 5)))
    slots = np.array([2, 0, 4, 4, 3, 2], np.int32)
    a[0] = b[0] = x[2] = np.nan
    a[2] = b[2] = 1e38
    found = np.asarray(jax.jit(kernel, static_argnums=4)(x, a, b, slots, lambda each: each))
    assert not found[1].any()
    for token in (0, 3, 5):
        slot = slots[token] - 1
        assert found[token] == pytest.approx(x[token] @ a[slot].T @ b[slot], abs=1e-5)
    assert not np.isfinite(found[[2, 4]]).any()
