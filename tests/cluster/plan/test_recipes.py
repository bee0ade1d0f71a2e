"""Google's recipes pass `plan` as they are, and no bound is below a published speed."""

import json
import subprocess
import sys

import pytest

from podserve.cluster.plan.report import assess
from podserve.protos.errors import StartError
from tests.support.deployments import deployment, production_model
from tests.support.launcher import PODSERVE
from tests.support.recipes import RECIPES

MODELS = {1: "qwen3-32b", 2: "qwen3-coder-30b-fp8", 3: "qwen3-coder-480b-fp8", 4: "gemma-4-26b"}
MODELS |= {5: "qwen3.5-35b", 6: "qwen3.5-35b-fp8", 7: "qwen3.5-397b-fp8"}
# A child's peak starts at its parent's size, so the command needs a small parent.
WITH_PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", MODELS)
def test_a_recipe_fits_and_the_largest_of_each_of_its_graphs_is_exported(number):
    recipe, model = RECIPES[number], production_model(MODELS[number])
    words = ["plan", model, f"--tokenizer={model}", f"--tpu={recipe.tpu}", *recipe.flags]
    command = [sys.executable, "-c", WITH_PEAK_MEMORY, *PODSERVE, *words, "--quick", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report, peak_kib = json.loads(done.stdout), int(done.stderr.splitlines()[-1])
    assert (report["fits"], report["reason"]) == (True, None)
    graphs = {graph["name"] for graph in report["graphs"]}
    assert f"model[{16384 if number == 7 else 8192}]" in graphs
    assert f"check_attention[{int(number == 4)}]" in graphs
    assert ("check_experts[0]" in graphs) == (number > 1)
    assert ("check_delta_rule[0]" in graphs) == (number > 4)
    assert report["expert_parallel"] == (number not in (1, 4))
    assert report["kv_cache_dtype"] == "fp8"
    # Of the larger of its two processes, so that both stay under 4 GB.
    assert peak_kib * 1024 < 2e9


# Output tokens a second for each chip, from vLLM's blog, tpu-recipes, sglang-jax's cookbook and
# vllm-torchtpu's baselines.
@pytest.mark.parametrize(
    ("model", "tpu", "lengths", "at_once", "published"),
    [
        ("llama-8b", "v6e-1", (1800, 128), 256, 1485),
        ("llama-70b", "v6e-8", (1000, 1000), 128, 443),
        ("qwen3-32b", "v6e-4", (1024, 1024), 256, 531),
        ("qwen3.8-27b", "v6e-4", (1000, 1000), 128, 624),
        ("qwen3-coder-30b-fp8", "tpu7x-8", (1000, 1000), 64, 1489),
    ],
)
def test_no_bound_is_below_a_published_speed(model, tpu, lengths, at_once, published):
    settings = {"max_model_len": sum(lengths), "max_num_seqs": at_once}
    config = deployment(model, tpu, enable_expert_parallel=True, **settings)
    chips = config.parallel_config.tpu.chips
    *decode, prefill = assess(config, []).step_bounds[1:]
    assert len(decode) == (3 if "coder" in model else 2)
    assert all(bound.tokens / bound.seconds / chips >= published for bound in decode)
    assert prefill.tokens / prefill.seconds / chips >= published * lengths[0] / lengths[1]


def test_a_bound_counts_the_active_experts():
    """Qwen3-30B-A3B has 30.5 billion parameters. A token uses 3.3, of which 0.3 are embeddings."""
    settings = {"max_num_seqs": 128, "max_num_batched_tokens": 2048}
    report = assess(deployment("qwen3-30b", "v5p-8", tensor_parallel_size=1, **settings), [])
    one, _, full, even, prefill = report.step_bounds
    assert report.weight_bytes == pytest.approx(2 * 30.5e9, rel=0.01)
    assert one.bytes == pytest.approx(2 * 3.04e9, rel=0.01)
    assert even.bytes - full.bytes == pytest.approx(2 * (30.5e9 - 3.35e9), rel=0.01)
    assert prefill.flops == pytest.approx(2048 * 2 * 2.73e9, rel=0.01)


def test_fp8_weights_take_a_byte_each_and_their_scales():
    config = deployment("qwen3-coder-480b-fp8", "tpu7x-8", enable_expert_parallel=True)
    assert 8 * assess(config, []).weight_bytes == pytest.approx(480e9 * (1 + 4 / 128), rel=0.01)


@pytest.mark.parametrize(("tpu", "ratio"), [("v6e-4", 0.5), ("v6e-8", 1)])
def test_an_fp8_cache_that_saves_nothing_is_noticed(tpu, ratio):
    plain, fp8 = (
        assess(deployment("qwen3-32b", tpu, kv_cache_dtype=dtype), []) for dtype in ("auto", "fp8")
    )
    assert plain.kv_tokens / fp8.kv_tokens == pytest.approx(ratio, abs=0.001)
    assert any("saves no memory" in notice for notice in fp8.notices) == (ratio == 1)


def test_experts_that_do_not_divide_are_refused_with_the_sizes_that_would():
    overrides = {"num_experts": 12}
    with pytest.raises(StartError, match=r"12 experts .* among 8 .*-size 1 or 2 or 4, or leave"):
        deployment("qwen3-30b", "v6e-8", enable_expert_parallel=True, hf_overrides=overrides)
    deployment("qwen3-30b", "v6e-8", hf_overrides=overrides)
