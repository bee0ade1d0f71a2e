"""MXFP4 checkpoints equal transformers on their dequantized values, or are refused by name."""

import json
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from podserve.cluster.plan.report import assess
from podserve.protos.errors import StartError
from podserve.worker.backend.cpu.grouped_matmul import grouped_matmul as cpu_grouped_matmul
from podserve.worker.backend.layers.experts import expert_weights, fused_experts
from podserve.worker.backend.tensors import to_numpy, weight_specs
from podserve.worker.backend.tpu.grouped_matmul import grouped_matmul as tpu_grouped_matmul
from podserve.worker.models.declarations.decoder import layer_weights
from podserve.worker.runner.self_check.experts import CHECK
from podserve.worker.weights.checkpoint import Checkpoint
from podserve.worker.weights.formats import WeightFormat
from podserve.worker.weights.reader import WeightReader
from podserve.worker.weights.sizing import stored_bytes
from tests.support.deployments import deployment, production_decoder
from tests.support.engine import engine_config_for, generate
from tests.support.fp8 import WEIGHTS, edited_copy, fp8_model
from tests.support.models import assert_generated_as_transformers, reference, tiny_model
from tests.support.mxfp4 import QUANTIZATION_CONFIG, mxfp4_model
from tests.support.plain_forward import loading
from tests.support.sharded import cpu_devices
from tests.support.tpu_interpreter import interpret_tpu

GATE_UP, DOWN = (f"model.layers.1.mlp.experts.{name}_proj" for name in ("gate_up", "down"))


def read_experts(model, weight_format):
    """Those of layer 1, as such a device stores them, and their activation."""
    config = engine_config_for(model).worker_config(0)
    checkpoint, decoder, stored = Checkpoint(config.files), config.spec.decoder, {}
    for name, weight in layer_weights(decoder, 1).items():
        if weight.is_stacked:
            reader = WeightReader(checkpoint, None, weight_format, weight, checkpoint.read)
            parts = map(to_numpy, reader.read(0, weight.shape[0]))
            stored |= zip(weight_specs(weight_format, {name: weight}), parts, strict=True)
    return expert_weights(stored, "layers.1.experts"), decoder.layers[1].mlp.activation


@pytest.mark.parametrize(
    ("chip", "dtype", "is_mxfp4"),
    [
        (None, "float32", True),
        pytest.param("TPU v6 lite", "bfloat16", True, marks=pytest.mark.slow),
        pytest.param("TPU7x", "bfloat16", True, marks=pytest.mark.long),
        pytest.param("TPU v5 lite", "float32", True, marks=pytest.mark.long),
        pytest.param("TPU v6 lite", "float32", False, marks=pytest.mark.long),
    ],
)
def test_each_grouped_product_gives_the_experts_of_transformers(chip, dtype, is_mxfp4):
    """A TPU pads both sizes, and its kernel runs in the interpreter."""
    quantized, dequantized = mxfp4_model(tiny_model("gpt_oss", hidden_size=160))
    weight_format = WeightFormat(dtype, None, 1, "tpu" if chip else "cpu", False)
    weights, activation = read_experts(quantized if is_mxfp4 else dequantized, weight_format)
    random = np.random.default_rng(0)
    x, shares = random.normal(size=(40, 160)).astype(dtype), random.random((40, 2), np.float32)
    # On a CPU the first expert's rows go in a tile, and the others' one by one.
    ids = np.stack([np.zeros(40, int), random.integers(2, 6, 40)], axis=1)
    with torch.no_grad():
        experts = reference(dequantized).model.layers[1].mlp.experts
        expected = experts(*map(torch.tensor, (np.float32(x), ids, shares))).numpy()
    kernel = tpu_grouped_matmul if chip else cpu_grouped_matmul
    run = jax.jit(partial(fused_experts, kernel, activation=activation))
    with interpret_tpu(chip) if chip else nullcontext():
        found = np.float32(run(x, np.int32(ids), shares, weights))
    tolerance = (1e-5 if dtype == "float32" else 0.015) * np.abs(expected).max()
    np.testing.assert_allclose(found, expected, 0, tolerance)


@pytest.mark.long
def test_the_self_check_passes_on_the_tpu_s_kernel():
    config = deployment("gpt-oss-120b", "v6e-4").worker_config(0)
    config = replace(config, tensor_parallel_size=1)
    names, activation = CHECK.graph(config, 0).reads, config.spec.decoder.moes[0].activation
    host = SimpleNamespace(place=lambda _, read: read(()), upload=np.array, download=np.array)

    def run(_name, _size, *arguments):
        weights = expert_weights(dict(zip(names, arguments, strict=False)), "experts")
        experts = jax.jit(partial(fused_experts, tpu_grouped_matmul, activation=activation))
        with interpret_tpu():
            return [experts(*arguments[len(names) :], weights)]

    CHECK.run(config, 0, host, run)
    with pytest.raises(StartError, match="differs from plain experts"):
        CHECK.run(config, 0, host, lambda name, size, gate, *rest: run(name, size, ~gate, *rest))


@pytest.mark.long
@pytest.mark.reference
def test_a_worker_equals_transformers():
    model, dequantized = mxfp4_model(tiny_model("gpt_oss"))
    results = generate(model, dtype="float32", quantization="mxfp4")
    assert_generated_as_transformers(dequantized, results)


@pytest.mark.long
@pytest.mark.parametrize("is_mxfp4", [True, False])
@pytest.mark.parametrize("expert_parallel", [True, False])
def test_two_devices_equal_transformers(is_mxfp4, expert_parallel):
    """Two does not divide an expert's three blocks. The self-check runs too."""
    model, dequantized = mxfp4_model(tiny_model("gpt_oss"))
    with cpu_devices(2) as run:
        served = model if is_mxfp4 else dequantized
        results = run(generate, served, enable_expert_parallel=expert_parallel)
    assert_generated_as_transformers(dequantized, results)


@pytest.mark.parametrize(
    ("device", "shards", "expert_parallel", "bits"),
    [
        ("cpu", 1, False, 4.25),
        # A width of 90 blocks is padded to 96.
        ("cpu", 8, False, 4.25 * 96 / 90),
        # Scales are in float32, and 2,880 is padded to a multiple of 128 on each device.
        ("tpu", 8, True, 5 * (2944 / 2880) ** 2),
        ("tpu", 8, False, 5 * (2944 / 2880) * (3072 / 2880)),
    ],
)
def test_the_bits_that_a_weight_takes(device, shards, expert_parallel, bits):
    weights = layer_weights(production_decoder("gpt-oss-120b"), 0)
    weight_format = WeightFormat("bfloat16", None, shards, device, expert_parallel)
    for name in ("gate", "up", "down"):
        held = shards * stored_bytes(weights[f"layers.0.experts.{name}"], weight_format)
        assert 8 * held / (128 * 2880 * 2880) == pytest.approx(bits)


def test_a_plan_names_the_format_and_counts_each_packed_weight_s_operations():
    """A token uses 5.13 billion parameters, of which the head has 0.58. The rest is padding."""
    settings = {"max_num_seqs": 16, "max_num_batched_tokens": 2048, "tensor_parallel_size": 1}
    report = assess(deployment("gpt-oss-120b", "v5p-8", **settings), [])
    assert (report.fits, report.quantization) == (True, "mxfp4")
    assert report.step_bounds[-1].flops == pytest.approx(2048 * 2 * 4.55e9, rel=0.04)


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        (f"{GATE_UP}_blocks", None, "has no tensor {}"),
        (f"{DOWN}_scales", None, "has no tensor {}"),
        (f"{DOWN}_bias", None, "has no tensor {}"),
        (f"{GATE_UP}_blocks", lambda x: x.flatten(2), r"{} has the shape .*\[6, 192, 2, 16\]"),
        (f"{DOWN}_scales", lambda x: x[..., 1:], r"{} has the shape \[6, 64, 2\].*\[6, 64, 3\]"),
        (f"{GATE_UP}_bias", lambda x: x[:, ::2], r"{} has the shape \[6, 96\].*\[6, 192\]"),
        (f"{DOWN}_blocks", torch.Tensor.char, "{} .* stored as I8, and MXFP4 needs U8"),
        (f"{GATE_UP}_scales", torch.Tensor.float, "{} .* stored as F32, and MXFP4 needs U8"),
        (f"{DOWN}_scales", lambda x: x | 255, "{} .* not finite"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_refused_by_name(name, edit, message):
    model, _ = mxfp4_model(tiny_model("gpt_oss"))
    tensors = load_file(model / WEIGHTS)
    sound = tensors.pop(name)
    tensors |= {name: edit(sound).contiguous()} if edit else {}
    with pytest.raises(StartError, match=message.format(name)):
        list(loading(engine_config_for(edited_copy(model, tensors))))


def test_a_plain_checkpoint_is_quantized_by_output_channels_and_one_in_fp8_is_refused():
    model = tiny_model("gpt_oss")
    loaded = dict(loading(engine_config_for(model, quantization="int8", dtype="float32")))
    up = load_file(model / WEIGHTS)[GATE_UP][..., 1::2].mT
    steps = up.abs().amax(-1, keepdim=True) / 127
    torch.testing.assert_close(loaded["layers.1.experts.up.scales"], steps)
    assert torch.equal(loaded["layers.1.experts.up"], (up / steps).round().char())
    with pytest.raises(StartError, match="gate_up_proj is stored in FP8"):
        list(loading(engine_config_for(fp8_model(model, "channels")[0])))


def test_the_flag_may_only_name_the_checkpoint_s_own_format():
    model, dequantized = mxfp4_model(tiny_model("gpt_oss"))
    assert engine_config_for(model, quantization="mxfp4").worker_config(0).quantization is None
    for other in ("int8", "fp8"):
        with pytest.raises(StartError, match=f"{other} would round an MXFP4 checkpoint again"):
            engine_config_for(model, quantization=other)
    with pytest.raises(StartError, match="mxfp4 needs a checkpoint that is in MXFP4"):
        engine_config_for(dequantized, quantization="mxfp4")


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("mixtral", {}, "quant_method='mxfp4'"),
        ("gpt_oss", {"intermediate_size": 100}, "intermediate_size=100 is not whole MXFP4 blocks"),
    ],
)
def test_a_model_that_cannot_be_in_mxfp4_is_refused(family, overrides, message):
    overrides = json.dumps(overrides | {"quantization_config": QUANTIZATION_CONFIG})
    with pytest.raises(StartError, match=message):
        engine_config_for(tiny_model(family), hf_overrides=overrides)
