"""Both grouped products against plain experts. The TPU's runs in the interpreter."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podserve.worker.backend.cpu.backend import CpuBackend
from podserve.worker.backend.cpu.grouped_matmul import grouped_matmul as cpu_grouped_matmul
from podserve.worker.backend.layers.experts import ExpertWeights, fused_experts
from podserve.worker.backend.tpu.grouped_matmul import grouped_matmul as tpu_grouped_matmul
from tests.support.engine import Engine, Job, random_ids
from tests.support.models import greedy, tiny_model
from tests.support.tpu_interpreter import interpret_tpu

EXPERTS, HIDDEN, WIDTH, TOKENS = 4, 256, 128, 80
FP8 = "float8_e4m3fn"


def random_matrices(random, device, shape, dtype, block):
    """The values and scales as that device stores them, and the matrices that they stand for."""
    values = (random.normal(size=shape) * (20 if block else 1 / 16)).astype(dtype)
    scales, restored = None, np.float32(values)
    if block:
        width = min(block, shape[2])
        scales = np.float32(random.uniform(1, 3, (*shape[:2], shape[2] // width)) / 640)
        restored *= scales.repeat(width, 2)
    if device == "tpu":
        return *(None if x is None else x.swapaxes(1, 2) for x in (values, scales)), restored
    return values.view(np.uint8) if dtype == FP8 else values, scales, restored


def routings(random):
    """Ids outside of the device's experts are padding, or another device's."""
    skewed = random.choice(6, (TOKENS, 2), p=[0.1, 0.45, 0, 0.05, 0.3, 0.1]) - 1
    skewed[-9:] = -1
    return [skewed, np.tile([3, 1], (TOKENS, 1)), np.full((TOKENS, 2), -1)]


@pytest.mark.parametrize(
    ("device", "dtype", "stored", "block"),
    [
        ("cpu", "float32", "float32", None),
        ("cpu", "float32", FP8, 32),
        ("cpu", "bfloat16", "int8", HIDDEN),
        ("tpu", "bfloat16", FP8, 128),
        pytest.param("tpu", "bfloat16", "bfloat16", None, marks=pytest.mark.slow),
        pytest.param("tpu", "bfloat16", FP8, HIDDEN, marks=pytest.mark.slow),
        pytest.param("tpu", "float32", "int8", HIDDEN, marks=pytest.mark.slow),
    ],
)
def test_any_routing_gives_each_token_its_own_experts(device, dtype, stored, block):
    random = np.random.default_rng(0)
    shapes = [(EXPERTS, WIDTH, HIDDEN)] * 2 + [(EXPERTS, HIDDEN, WIDTH)]
    matrices = [random_matrices(random, device, shape, stored, block) for shape in shapes]
    weights = ExpertWeights(*(part for each in matrices for part in each[:2]))
    gate, up, down = (each[2].swapaxes(1, 2) for each in matrices)
    x = random.normal(size=(TOKENS, HIDDEN)).astype(dtype)
    # It must stay with its own token, whatever shares its tile.
    x[7] = np.nan
    wide = np.float32(x)
    every_expert = (np.asarray(jax.nn.silu(wide @ gate)) * (wide @ up)) @ down
    kernel = tpu_grouped_matmul if device == "tpu" else cpu_grouped_matmul
    run = jax.jit(partial(fused_experts, kernel))
    for ids in routings(random):
        shares = np.float32(random.uniform(size=ids.shape))
        chosen = every_expert[ids.clip(0, EXPERTS - 1), np.arange(TOKENS)[:, None]]
        is_local = ((ids >= 0) & (ids < EXPERTS))[..., None]
        expected = np.where(is_local, chosen * shares[..., None], 0).sum(1)
        with interpret_tpu() if device == "tpu" else nullcontext():
            found = np.float32(run(x, np.int32(ids), shares, weights))
        np.testing.assert_allclose(found, expected, 0, 1e-4 if dtype == "float32" else 0.08)


@pytest.mark.parametrize("rows", [8, 512])
@pytest.mark.parametrize(
    "stored",
    [
        [((64, 256, 256), "uint8"), ((64, 256, 2), "float32")],
        [((64, 256, 32), "int32"), ((64, 256, 8), "uint8")],
    ],
    ids=["fp8", "mxfp4"],
)
def test_the_cpu_s_product_holds_no_copy_of_its_experts(stored, rows):
    shapes = [((rows, 256), "float32"), *stored]
    arguments = [jax.ShapeDtypeStruct(*each) for each in (*shapes, ((64,), "int32"))]
    options = CpuBackend(None).compiler_options
    program = jax.jit(cpu_grouped_matmul).lower(*arguments).compile(options)
    assert program.memory_analysis().temp_size_in_bytes < 64 * 256 * 256 // 2


def test_padding_goes_to_no_expert():
    model, prompt = tiny_model("mixtral"), random_ids(5)

    def counting(x, matrices, scales, sizes):
        out = cpu_grouped_matmul(x, matrices, scales, sizes)
        return jnp.where(sizes.sum() == 2 * len(prompt), out, jnp.nan)

    with mock.patch.object(CpuBackend, "grouped_matmul_kernel", property(lambda _: counting)):
        engine = Engine(model, compile_cache=False, device="cpu")
        fitting, longer = (engine.generate(Job(each))[0] for each in (prompt, [*prompt, 9]))
    assert (fitting.failure, fitting.output) == (None, greedy(model, prompt, 1))
    assert "NaN" in longer.failure
