"""The plan's report on production models: its arithmetic, and what it makes of given programs."""

import sys
from dataclasses import replace

import pytest
from rich.console import Console

from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.plan import report as report_module
from podserve.cluster.plan.compiler import GraphResult, ProgramStats
from podserve.cluster.plan.display import show
from podserve.cluster.plan.report import assess, make_plan
from podserve.protos.errors import StartError
from tests.support.deployments import deployment, production_model

MIB, GIB = 1 << 20, 1 << 30
LAYERS = ProgramStats(
    compile_seconds=10,
    aliased_bytes=10 * GIB,
    output_bytes=10 * GIB + 2 * MIB,
    scratch_bytes=100 * MIB,
    program_bytes=20 * MIB,
)
HEAD = ProgramStats(2, output_bytes=32 * MIB, scratch_bytes=8 * MIB, program_bytes=3 * MIB)
OTHERS = [
    # It is gone before there is a KV cache.
    GraphResult("reshard", 0, is_startup=True, program=ProgramStats(0, scratch_bytes=9 * GIB)),
    GraphResult("logits", 64, program=HEAD),
    *(GraphResult(*each, skipped=True) for each in [("model", 16), ("model", 32), ("logits", 8)]),
]


@pytest.fixture(autouse=True)
def jobs(monkeypatch):
    """There is no libtpu, and a plan's jobs are recorded instead of run."""
    jobs = []
    monkeypatch.setitem(sys.modules, "libtpu", None)
    monkeypatch.setattr(report_module, "run_job", lambda job: jobs.append(job) or [])
    return jobs


def assessed(layers=LAYERS, error_message=None):
    engine_config = deployment("llama-8b", "v6e-1", max_num_seqs=64, max_num_batched_tokens=64)
    model = GraphResult("model", 64, export_seconds=1, program=layers, error_message=error_message)
    return assess(engine_config, [*OTHERS, model])


def plan_of(name, tpu, **given):
    settings = parse_settings({"model": str(production_model(name)), "tpu": tpu}, given)
    return make_plan(settings, quick=True, progress=print)


def failed_plan_of(name, tpu, **given):
    report = plan_of(name, tpu, **given)
    assert not report.fits
    return report, {remedy.flags: remedy for remedy in report.remedies}


def test_lora_slots_are_counted_and_fewer_are_advised():
    lora = {"enable_lora": True, "max_model_len": 4096}
    report, plain = plan_of("llama-8b", "v6e-1", max_loras=8, **lora), plan_of("llama-8b", "v6e-1")
    # PEFT's count of trainable parameters at rank 16 on all projections.
    assert report.lora_bytes == 8 * 41_943_040 * 2 and plain.lora_bytes == 0
    assert report.kv_bytes < plain.kv_bytes - report.lora_bytes
    report, remedies = failed_plan_of("llama-8b", "v6e-1", max_loras=256, **lora)
    assert "--max-loras 128" in remedies and "LoRA slots of 20.0" in report.reason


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
def test_production_models_fit_with_their_published_sizes(model, tpu, parameters_a_chip):
    report = plan_of(model, tpu, max_model_len=4096)
    assert report.fits and not report.compiled
    assert report.weight_bytes == pytest.approx(2 * parameters_a_chip, rel=0.005)
    assert report.kv_tokens >= report.max_model_len == 4096


def test_8b_fits_one_v5e_chip_in_int8_and_not_in_bfloat16():
    quantized = plan_of("llama-8b", "v5e-1", max_model_len=4096, quantization="int8")
    assert quantized.fits
    report, remedies = failed_plan_of("llama-8b", "v5e-1", max_model_len=4096)
    assert report.weight_bytes > report.usable_bytes and report.kv_tokens == 0
    slices = ["v5e-4", "v5p-8", "v6e-1", "tpu7x-2"]
    assert list(remedies) == ["--quantization int8", *(f"--tpu {name}" for name in slices)]
    assert quantized.kv_tokens == remedies["--quantization int8"].kv_tokens


def test_a_context_that_is_too_long_is_answered_with_the_one_that_fits():
    report, remedies = failed_plan_of("llama-8b", "v6e-1", max_model_len=131072)
    longest = report.remedies[0].max_model_len
    assert report.remedies[0].flags == f"--max-model-len {longest}"
    # A token takes 128 KiB, of which a little under 13 GiB are left.
    assert 11 * GIB < longest * 128 * 1024 < 13 * GIB
    assert {"--quantization int8", "--tpu v6e-4"} <= remedies.keys()
    _, again = failed_plan_of("llama-8b", "v6e-1", max_model_len=longest + 1)
    assert f"--max-model-len {longest}" in again


def test_a_split_host_that_is_too_small_is_told_to_take_more_of_it():
    report, remedies = failed_plan_of("llama-70b", "v6e-8", tensor_parallel_size=1, replicas=16)
    assert (report.replicas_per_slice, report.slices) == (8, 2)
    assert "--tensor-parallel-size 8" in remedies


def test_the_kernel_s_limit_counts():
    flags = {"max_model_len": 32768, "block_size": 16}
    report, remedies = failed_plan_of("llama-8b", "v6e-8", **flags)
    assert "kernel's schedule" in report.reason
    assert list(remedies) == ["--max-model-len 14336", "no --block-size", "--max-num-seqs 32"]


def test_a_lowered_context_is_noticed_without_the_compiler_too():
    lowered, how_to_compile = plan_of("llama-8b", "v6e-1").notices
    assert "lowered from 131,072 to 94,720" in lowered
    assert "pip install '.[tpu]'" in how_to_compile


def test_a_skipped_graph_counts_as_the_largest_of_its_kind():
    report = assessed()
    assert report.fits and report.compiled and not report.notices
    assert (report.skipped_graphs, report.compile_seconds, report.startup_seconds) == (3, 12, 37)
    assert report.program_bytes == 66 * MIB
    # The layers' scratch and result, beside the logits of the step before.
    assert report.scratch_bytes == 134 * MIB


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("devices", [1, 4])
def test_a_step_is_bound_by_its_bytes_or_its_operations(devices, quantization):
    flags = {"max_model_len": 4096, "num_gpu_blocks_override": 100, "quantization": quantization}
    one, batch, with_kv, prefill = plan_of("llama-8b", f"v6e-{devices}", **flags).step_bounds
    assert [bound.tokens for bound in (one, batch, with_kv, prefill)] == [1, 128, 128, 2048]
    # Of the published 8.03 billion parameters, the embedding and the head each have these.
    head = 128256 * 4096
    weights = (8.030e9 - head) * (1 if quantization else 2) / devices
    assert one.limited_by == "memory"
    assert one.seconds == pytest.approx(weights / 1640e9, rel=0.002)
    # The pool has 25,600 tokens of 128 KiB.
    assert with_kv.bytes - batch.bytes == 25600 * 128 * 1024 / devices
    assert prefill.limited_by == "compute"
    flops = 2 * (8.030e9 - 2 * head) * 2048 / devices
    assert prefill.seconds == pytest.approx(flops / 918e12, rel=0.002)


def test_a_pipeline_exports_its_ends_and_is_bound_by_its_slowest_stage(jobs):
    report = plan_of("llama-8b", "v6e-4", pipeline_parallel_size=4)
    assert [(job.action, [each.stage for each in job.configs]) for job in jobs] == [
        ("export", [0, 3])
    ]
    head = 128256 * 4096
    last_stage = (8.030e9 - 2 * head) / 4 + head
    assert report.step_bounds[0].bytes == pytest.approx(2 * last_stage, rel=0.002)


def test_padded_heads_and_an_idle_device_are_noticed_whether_or_not_it_fits():
    assert "padded to 12 and 4" in plan_of("smollm-135m", "v5e-4").notices[0]
    report, _ = failed_plan_of("smollm-135m", "v5e-4", max_model_len=999, num_gpu_blocks_override=1)
    assert "padded to 12 and 4" in report.notices[0]
    assert "one device is idle" in plan_of("llama-8b", "tpu7x-2", tensor_parallel_size=1).notices[0]


def test_the_table_shows_every_graph_and_calls_the_bounds_bounds():
    console = Console(width=80, markup=False)
    with console.capture() as captured:
        show(assessed(), console)
    shown = captured.get()
    parts = ("model", "64:10.0s", "logits", "64:2.0s", "14.96 GiB", "not measurements", "It fits.")
    assert all(part in shown for part in parts)
    assert "…" not in shown and "not compiled" not in shown.lower()


def test_scratch_past_the_allowance_is_a_notice_and_past_the_chip_does_not_fit():
    tight = assessed(replace(LAYERS, scratch_bytes=3 * GIB))
    assert tight.fits and "more than the server allows" in tight.notices[0]
    over = assessed(replace(LAYERS, scratch_bytes=8 * GIB))
    assert not over.fits and over.remedies[0].flags.startswith("--gpu-memory-utilization 0.7")
    failed = assessed(None, error_message="out of vector memory")
    assert not failed.fits and "out of vector memory" in failed.reason


def test_a_plan_needs_a_tpu_type():
    with pytest.raises(StartError, match="--tpu v6e-8"):
        make_plan(parse_settings({"device": "cpu"}), quick=True, progress=print)
