"""Tensor parallelism, really partitioned and run, on XLA's CPU devices."""

from functools import partial
from unittest import mock

import pytest

from podserve.protos.errors import StartError
from podserve.worker.backend.cpu.backend import CpuBackend
from podserve.worker.backend.cpu.gated_delta_rule import gated_delta_rule
from podserve.worker.backend.cpu.grouped_matmul import grouped_matmul
from podserve.worker.backend.device import Device
from podserve.worker.backend.tensors import TensorSpec
from podserve.worker.runner import programs
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import retrained
from tests.support.engine import Engine, Job, generate, random_ids
from tests.support.fp8 import fp8_model
from tests.support.lora_engine import assert_as_peft, generate_after_updates
from tests.support.models import (
    GEMMA4_EXPERTS,
    QWEN_WINDOWS,
    SMOLLM,
    assert_generated_as_transformers,
    greedy,
    reference,
    tiny_model,
)
from tests.support.mxfp4 import mxfp4_model
from tests.support.server import serve
from tests.support.sharded import cpu_devices


@pytest.fixture(scope="module")
def on_four():
    with cpu_devices(4) as run:
        yield run


def assert_same(results, expected):
    for (_, tokens, found), (_, wanted_tokens, wanted) in zip(results, expected, strict=True):
        assert tokens == wanted_tokens
        assert found == pytest.approx(wanted, abs=1e-4)


@pytest.fixture(scope="module")
def on_two():
    with cpu_devices(2) as run:
        yield run


@pytest.mark.parametrize(
    ("family", "config"),
    [
        pytest.param("gemma4_text", GEMMA4_EXPERTS, marks=pytest.mark.slow),
        # Each device has a copy of the one key head, and two of its three value heads or padding.
        ("qwen3_5_moe_text", {"linear_num_key_heads": 1, "linear_num_value_heads": 3}),
        *(
            pytest.param(family, {}, marks=pytest.mark.long)
            for family in ("gemma3_text", "gemma4_text", "qwen3_5_text")
        ),
        pytest.param("mistral", {"sliding_window": 7}, marks=pytest.mark.long),
        pytest.param("qwen2", QWEN_WINDOWS, marks=pytest.mark.long),
    ],
)
def test_windows_and_states_are_cut_by_their_heads(on_two, family, config):
    model = tiny_model(family, **config)
    assert_generated_as_transformers(model, on_two(generate, model))


def test_two_devices_give_the_tokens_of_one_and_of_transformers(on_two):
    # Tied, with norms on its heads, and with KV heads and a vocabulary that two does not divide.
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    model = tiny_model("qwen3", tie_word_embeddings=True, vocab_size=513, **heads)
    results = on_two(generate, model)
    assert_same(results, generate(model))
    assert results[0][1] == greedy(model, random_ids(45), 8)


@pytest.mark.long
def test_two_devices_take_new_weights_and_adapters(on_two, tmp_path):
    """The heads and the MLP are padded."""
    sizes = {"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 101}
    model = tiny_model(hidden_size=54, **sizes)
    new = retrained(model, tmp_path)
    errors, jobs = on_two(generate_after_updates, model, tiny_adapter(model), [new])
    assert errors == [""]
    assert_as_peft(new, jobs)


def shared_heads_model():
    """Two of four devices share each KV head. Its three query heads are padded to two on each."""
    return tiny_model("qwen2", hidden_size=96, num_attention_heads=6)


def test_four_devices_share_two_kv_heads(on_four):
    model = shared_heads_model()
    results = on_four(generate, model)
    assert_same(results, generate(model))
    assert_generated_as_transformers(model, results)


@pytest.mark.parametrize("method", ["int8", pytest.param("w8a8", marks=pytest.mark.long)])
def test_8_bits_do_not_depend_on_the_number_of_devices(on_four, method):
    model = shared_heads_model()
    assert_same(on_four(generate, model, quantization=method), generate(model, quantization=method))


@pytest.mark.parametrize(
    ("family", "name", "expert_parallel"),
    [
        # Each device has a quarter of an expert's one block. Four does not divide Mixtral's six.
        ("mixtral", "blocks", False),
        ("qwen2_moe", "channels", True),
    ],
)
def test_experts_in_fp8_are_cut_either_way(on_four, family, name, expert_parallel):
    model, dequantized = fp8_model(tiny_model(family), name)
    results = on_four(generate, model, enable_expert_parallel=expert_parallel)
    assert_generated_as_transformers(dequantized, results)


@pytest.mark.long
def test_three_devices_serve_smollm():
    settings = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    prompt = [504, 3575, 282, 4649, 314]
    with serve(SMOLLM, tensor_parallel_size=3, enforce_eager=True, **settings) as server:
        reply = server.complete(prompt=prompt, temperature=0, max_tokens=8, return_token_ids=True)
        (worker,) = server.status()["replicas"][0]["workers"]
    assert reply["choices"][0]["token_ids"] == greedy(SMOLLM, prompt, 8)
    assert worker["weight_bytes"] == pytest.approx(4 * reference(SMOLLM).num_parameters(), rel=1e-3)


def loses_a_shard(read, index):
    return read(index) * (index[0].start != 1)


def reverses_the_shards(read, index):
    return read((slice(3 - index[0].start, 4 - index[0].start), *index[1:]))


def check_with_faulty_placement(model, fault, **settings):
    place = Device.place
    with mock.patch.object(Device, "place", lambda *a: place(*a[:2], partial(fault, a[2]))):
        Engine(model, **settings)


def ignores_the_second_page(attention, q, k, v, cache, slot_mapping, kv_lens, pages, *rest, **kw):
    return attention(q, k, v, cache, slot_mapping, kv_lens, pages.at[:, 1].set(0), *rest, **kw)


def gives_nan(attention, *arguments, **options):
    out, cache = attention(*arguments, **options)
    return out * float("nan"), cache


def check_with_faulty_attention(model, fault, **settings):
    """Without the compile cache, whose keys cannot tell the faulty kernel from the sound one."""
    sound = CpuBackend.attention_kernel
    faulty = property(lambda backend: partial(fault, sound.__get__(backend)))
    with mock.patch.object(CpuBackend, "attention_kernel", faulty):
        Engine(model, compile_cache=False, **settings)


def ignores_the_window(attention, *arguments, **options):
    return attention(*arguments, **options | {"sliding_window": None})


def check_with_faulty_window(_, fault, **settings):
    check_with_faulty_attention(tiny_model("mistral"), fault, **settings)


def check_with_a_state_that_stays_in_its_page(_, fault, **settings):
    faulty = property(lambda _: lambda *a: fault(*a[:-4], a[-3], *a[-3:]))
    with mock.patch.object(CpuBackend, "delta_rule_kernel", faulty):
        Engine(tiny_model("qwen3_5_text"), compile_cache=False, **settings)


def check_with_experts_out_of_order(_, fault, **settings):
    faulty = property(lambda _: lambda x, matrices, *rest: fault(x, matrices[::-1], *rest))
    with mock.patch.object(CpuBackend, "grouped_matmul_kernel", faulty):
        Engine(tiny_model("mixtral"), compile_cache=False, **settings)


@pytest.mark.parametrize(
    ("check", "fault", "finding"),
    [
        (check_with_faulty_placement, loses_a_shard, "an all-reduce over 4 devices"),
        (check_with_faulty_placement, reverses_the_shards, r"placement of .* \[3, 2, 1, 0\]"),
        (check_with_faulty_attention, ignores_the_second_page, "differs from plain attention"),
        (check_with_faulty_attention, gives_nan, "differs from plain attention by nan"),
        (check_with_faulty_window, ignores_the_window, "differs from plain attention"),
        (check_with_a_state_that_stays_in_its_page, gated_delta_rule, "from the plain recurrence"),
        (check_with_experts_out_of_order, grouped_matmul, "differs from plain experts"),
    ],
)
def test_the_self_check_finds_a_faulty_device(on_four, check, fault, finding):
    with pytest.raises(StartError, match=f"failed its self-check: .*{finding}"):
        on_four(check, shared_heads_model(), fault)


def checks_run(model, **settings):
    with mock.patch.object(programs, "check_device", wraps=programs.check_device) as check:
        Engine(model, **settings)
    return check.call_count


def test_the_self_check_passes_in_bfloat16(on_four):
    assert on_four(checks_run, shared_heads_model(), dtype="bfloat16") == 1
    eight_bits = {"kv_cache_dtype": "fp8", "quantization": "fp8"}
    assert on_four(checks_run, tiny_model("mixtral"), dtype="bfloat16", **eight_bits) == 1


@pytest.mark.parametrize(
    "model",
    [
        lambda: mxfp4_model(tiny_model("gpt_oss"))[0],
        pytest.param(lambda: tiny_model("gemma4_text", **GEMMA4_EXPERTS), marks=pytest.mark.long),
    ],
    ids=["mxfp4 with biases", "gelu"],
)
def test_the_self_check_passes_for_other_experts(on_four, model):
    assert on_four(checks_run, model(), dtype="bfloat16") == 1


def run_with_a_weight_cut_the_other_way(model, **settings):
    engine, name = Engine(model, max_num_batched_tokens=16, **settings), "layers.1.down.weight"
    spec = engine.programs.graphs.weights()[name]
    by_rows = TensorSpec(spec.shape, spec.dtype, spec.axes[::-1])
    engine.programs.resident[name] = engine.programs.device.zeros(by_rows)
    engine.generate(Job(random_ids(5)))


def test_a_program_refuses_a_weight_that_is_cut_the_other_way(on_four):
    with pytest.raises(ValueError, match="sharding"):
        on_four(run_with_a_weight_cut_the_other_way, shared_heads_model())
