"""The plan's report on production models, from programs that the real TPU compiler made."""

from dataclasses import replace

import pytest

from podserve.cluster.plan.report import assess, make_plan
from podserve.cluster.settings import parse_settings
from podserve.worker.errors import StartError
from tests.support.deployments import compiled, production_model

GIB = 1 << 30


def report_on(model, tpu):
    blueprint, graphs = compiled(model, tpu)
    return assess(blueprint, {0: graphs})


def refusal_of(name, tpu, **given):
    settings = parse_settings({"model": str(production_model(name)), "tpu": tpu}, given)
    report = make_plan(settings, quick=True, progress=pytest.fail)
    assert not report.fits
    return report, {remedy.flags: remedy for remedy in report.remedies}


# The published counts of parameters. On 16 chips each of the 8 KV heads is held twice.
@pytest.mark.parametrize(
    ("model", "tpu", "parameters_a_chip"),
    [
        ("qwen-1.5b", "v5e-1", 1.544e9),
        ("llava-7b", "v6e-1", 7.063e9),
        ("llama-8b", "v6e-1", 8.030e9),
        ("llama-70b", "v6e-8", 70.554e9 / 8),
        ("llama-70b", "v6e-16", (70.554e9 + 80 * 2 * 1024 * 8192) / 16),
    ],
)
def test_production_models_fit_within_the_server_s_allowances(model, tpu, parameters_a_chip):
    report = report_on(model, tpu)
    assert report.fits and not report.notices
    assert report.weight_bytes == pytest.approx(2 * parameters_a_chip, rel=0.005)
    assert report.kv_tokens >= report.max_model_len == 4096
    assert 0 < report.scratch_bytes <= report.scratch_allowance_bytes
    assert 0 < report.program_bytes <= report.program_allowance_bytes
    assert {"model", "sample", "logprobs"} <= {g.name.partition("[")[0] for g in report.graphs}


@pytest.mark.parametrize(
    ("model", "tpu", "settings"),
    [
        ("llama-8b", "v6e-1", {}),
        ("llama-8b", "v5e-1", {"quantization": "int8"}),
        ("llama-70b", "v6e-16", {}),
    ],
)
def test_the_arithmetic_equals_what_the_compiler_lays_out(model, tpu, settings):
    blueprint, graphs = compiled(model, tpu, **settings)
    report = assess(blueprint, {0: graphs})
    embed, layers, head = (
        next(graph for graph in graphs if graph.kind == kind and not graph.skipped)
        for kind in ("embed", "model", "logits")
    )
    assert layers.aliased_bytes == report.kv_bytes
    weights = sum(graph.argument_bytes - graph.aliased_bytes for graph in (embed, layers, head))
    assert report.weight_bytes == pytest.approx(weights, rel=0.01)


def test_8b_fits_one_v5e_chip_in_int8_and_not_in_bfloat16():
    blueprint, graphs = compiled("llama-8b", "v5e-1", quantization="int8")
    quantized = assess(blueprint, {0: graphs})
    assert quantized.fits and not quantized.notices
    plain = blueprint.settings.given() | {"quantization": None}
    report, remedies = refusal_of("llama-8b", **plain)
    assert report.weight_bytes > report.usable_bytes and report.kv_tokens == 0
    assert list(remedies) == ["--quantization int8", "--tpu v5e-4", "--tpu v5p-8", "--tpu v6e-1"]
    assert quantized.kv_tokens == remedies["--quantization int8"].kv_tokens


def test_a_context_that_is_too_long_is_answered_with_the_one_that_fits():
    report, remedies = refusal_of("llama-8b", "v6e-1", max_model_len=131072)
    longest = report.remedies[0].max_model_len
    assert report.remedies[0].flags == f"--max-model-len {longest}"
    # A token takes 128 KiB, of which a little under 13 GiB are left.
    assert 11 * GIB < longest * 128 * 1024 < 13 * GIB
    assert {"--quantization int8", "--tpu v6e-4"} <= remedies.keys()
    _, again = refusal_of("llama-8b", "v6e-1", max_model_len=longest + 1)
    assert f"--max-model-len {longest}" in again


def test_a_split_host_that_is_too_small_is_told_to_take_more_of_it():
    report, remedies = refusal_of("llama-70b", "v6e-8", tensor_parallel_size=1, replicas=16)
    assert (report.replicas_per_slice, report.slices) == (8, 2)
    assert "--tensor-parallel-size 8" in remedies


def test_the_page_table_s_limit_counts():
    flags = {"max_model_len": 32768, "block_size": 16}
    report, remedies = refusal_of("llama-8b", "v6e-8", **flags)
    assert "page table" in report.reason
    assert list(remedies) == ["--max-model-len 16384", "no --block-size", "--max-num-seqs 64"]


def test_step_bounds_are_near_the_weights_over_the_peak_rates():
    bounds = {bound.step: bound for bound in report_on("llama-8b", "v6e-1").step_bounds}
    # Without the embedding and the head, the model has 6.98 billion parameters.
    decode, prefill = bounds["decode, one sequence"], bounds["prefill"]
    assert decode.limited_by == "memory"
    assert decode.seconds == pytest.approx(2 * 7.505e9 / 1640e9, rel=0.02)
    assert prefill.flops == pytest.approx(2 * 6.98e9 * prefill.tokens, rel=0.05)
    assert prefill.seconds == max(prefill.bytes / 1640e9, prefill.flops / 918e12)
    assert bounds["decode, full batch and KV"].seconds > 1.5 * decode.seconds


def test_scratch_past_the_allowance_is_a_notice_and_past_the_chip_a_refusal():
    blueprint, graphs = compiled("llama-8b", "v6e-1")

    def with_model(**change):
        changed = [
            replace(graph, **change) if graph.kind == "model" and not graph.skipped else graph
            for graph in graphs
        ]
        return assess(blueprint, {0: changed})

    tight = with_model(scratch_bytes=3 * GIB)
    assert tight.fits and "more than the server allows" in tight.notices[0]
    over = with_model(scratch_bytes=8 * GIB)
    assert not over.fits and over.remedies[0].flags.startswith("--gpu-memory-utilization 0.7")
    refused = with_model(refusal="out of vector memory")
    assert not refused.fits and "out of vector memory" in refused.reason


def test_a_plan_needs_a_tpu_type():
    with pytest.raises(StartError, match="--tpu v6e-8"):
        make_plan(parse_settings({"device": "cpu"}), quick=True, progress=print)
