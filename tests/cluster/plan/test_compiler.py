"""The compile stage, and the programs that it makes: for CPU devices, and with libtpu for TPUs."""

import json
import os
import re
from dataclasses import replace
from math import prod
from unittest import mock

import pytest

from podserve.cluster.config.engine import build_engine_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.plan.compiler import CompileJob, run_job
from podserve.cluster.plan.report import assess
from podserve.protos.errors import StartError
from podserve.worker.runner.graphs import Graphs
from podserve.worker.weights.formats import ITEM_BYTES
from podserve.worker.weights.sharding import shard_shape
from tests.support.deployments import deployment
from tests.support.fp8 import in_blocks
from tests.support.models import UNOPTIMIZED

# An odd number of pages, so that no other tensor has as many values as a cache.
SMALL = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 16}
SMALL |= {"num_gpu_blocks_override": 210}
DENSE = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 64,
}
EXPERTS = DENSE | {"model_type": "mixtral", "num_local_experts": 4}
PADDED = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72}
GEMMA = {"model_type": "gemma3_text", "head_dim": 16, "sliding_window": 8, "num_hidden_layers": 3}
GEMMA |= {"sliding_window_pattern": 3}
QWEN3_5 = {"model_type": "qwen3_5_text", "head_dim": 16, "full_attention_interval": 2}
QWEN3_5 |= {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
QWEN3_5 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
VISION = {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14}
VISION |= {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48}
VISION |= {"num_attention_heads": 4}
LLAVA = {"model_type": "llava", "image_token_index": 3}
# By name: config.json, and settings.
MODELS = {
    "dense": (DENSE, {}),
    "tied": (DENSE | {"model_type": "qwen2", "tie_word_embeddings": True}, {}),
    "int8": (DENSE, {"quantization": "int8"}),
    "experts in FP8": (
        EXPERTS | {"quantization_config": in_blocks(16, 16)},
        {"kv_cache_dtype": "fp8"},
    ),
    "expert parallel": (EXPERTS, {"enable_expert_parallel": True}),
    # Its windowed layers share their cache with the full one.
    "window": (DENSE | GEMMA, {}),
    "recurrent": (DENSE | QWEN3_5, {}),
    "padded heads": (DENSE | PADDED | {"intermediate_size": 97}, {}),
    "image encoder": (LLAVA | {"text_config": DENSE, "vision_config": VISION}, {}),
}
COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


def cpu_config(folder, model, devices, **settings):
    (folder / "config.json").write_text(json.dumps(model))
    given = {"model": str(folder), "device": "cpu", "tensor_parallel_size": devices}
    return build_engine_config(parse_settings(given | SMALL | settings)).worker_config(0)


def instructions(text):
    """The operation of each, and the numbers of values in its results."""
    for result, operation in re.findall(r"^ +(?:ROOT )?%\S+ = (.*?) ([a-z-]+)\(", text, re.M):
        shapes = re.findall(r"\w\[([\d,]*)\]", result)
        yield operation, [prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]


def collectives(text):
    """The operation and the number of values, for each array that devices exchange."""
    found = ((operation.removesuffix("-start"), sizes) for operation, sizes in instructions(text))
    return [(name, size) for name, sizes in found if name in COLLECTIVES for size in sizes]


def shard_bytes(specs, config):
    sizes = ITEM_BYTES | {"int32": 4}
    shards = config.tensor_parallel_size
    return sum(prod(shard_shape(spec, shards)) * sizes[spec.dtype] for spec in specs.values())


@pytest.fixture(
    scope="module", params=[2, pytest.param(4, marks=pytest.mark.long)], ids="{} devices".format
)
def cpu_programs(request, tmp_path_factory):
    """By model: its config, and each graph that reads weights with its program."""
    configs = {
        name: cpu_config(tmp_path_factory.mktemp("model"), model, request.param, **settings)
        for name, (model, settings) in MODELS.items()
    }
    kinds = ("embed", "encode", "model", "logits")
    job = CompileJob(list(configs.values()), "compile", kinds=kinds, with_text=True)
    with mock.patch.dict(os.environ, UNOPTIMIZED):
        results, programs = iter(list(run_job(job))), {}
    for name, config in configs.items():
        graphs = Graphs(config)
        own = [next(results) for _ in (*graphs.startup_table(), *graphs.table())]
        assert [each.error_message for each in own if each.error_message] == []
        found = [(graphs.build(each.name, each.size), each.program) for each in own if each.program]
        assert len({graph.kind for graph, _ in found}) == 3 + (name == "image encoder")
        programs[name] = config, found
    return programs


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_a_cache_is_written_in_place_and_never_copied(cpu_programs, model):
    config, programs = cpu_programs[model]
    for graph, program in programs:
        assert program.aliased_bytes == shard_bytes(graph.updates, config), graph.label
        caches = {prod(shard_shape(s, config.tensor_parallel_size)) for s in graph.updates.values()}
        makers = {name for name, sizes in instructions(program.text) if caches & set(sizes)}
        assert bool(makers) == (graph.kind == "model" or graph.name == "encode_projector")
        assert not makers & {"copy", "copy-start", "transpose", *COLLECTIVES}, graph.label


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_devices_exchange_no_weight_and_activations_twice_a_layer(cpu_programs, model):
    config, programs = cpu_programs[model]
    decoder = config.spec.decoder
    for graph, program in programs:
        hidden = ("all-reduce", graph.size * decoder.hidden_size)
        expected = {
            "embed": [hidden],
            "encode": [],
            "model": [hidden] * 2 * sum(name.endswith("mlp_norm") for name in graph.reads),
            "logits": [("all-gather", graph.size * decoder.vocab_size)],
        }
        assert collectives(program.text) == expected[graph.kind], graph.label


@pytest.mark.slow
def test_the_report_takes_what_the_compile_stage_gives_and_the_cache_stays_empty(tmp_path):
    config = cpu_config(tmp_path, DENSE, 2, compile_cache=str(tmp_path / "programs"))
    results = list(run_job(CompileJob([config], "compile", quick=True, kinds=["model", "mask"])))
    assert not (tmp_path / "programs").exists()
    # The product never gives a CPU's programs to a TPU's report.
    report = assess(deployment("smollm-135m", "v5e-1"), results)
    assert report.fits and report.compiled
    assert [graph.name for graph in report.graphs] == ["model[16]", "mask[4]"]
    assert report.skipped_graphs == len(results) - 2
    assert report.startup_seconds > report.compile_seconds > 0
    # The masked logits of a step, and those of the step before.
    assert report.scratch_bytes >= 2 * 4 * 512 * 4


def test_a_dead_child_is_reported_with_its_log(monkeypatch):
    config = deployment("qwen-1.5b", "v5e-1").worker_config(0)
    monkeypatch.setenv("PYTHONHOME", "/nowhere")
    with pytest.raises(StartError, match=r"ended with code 1\. Its log ends: .*encodings"):
        list(run_job(CompileJob([config], "export")))


@pytest.mark.slow
def test_the_report_names_a_graph_that_cannot_be_exported():
    engine_config = deployment("qwen-1.5b", "v5e-1")
    config = engine_config.worker_config(0)
    config = replace(config, tpu=replace(config.tpu, device_kind="TPU v99"))
    job = CompileJob([config], "export", quick=True, kinds=["model", "embed"])
    report = assess(engine_config, list(run_job(job)))
    assert not report.fits and report.reason.startswith("model[2048] cannot be exported")
    assert [graph.name for graph in report.graphs] == ["embed[2048]"]


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(
    ("model", "tpu", "settings"),
    [
        ("llama-8b", "v5e-1", {"quantization": "int8"}),
        ("qwen3-32b", "v5p-8", {}),
        ("llama-70b", "v6e-16", {}),
        ("llava-7b", "tpu7x-2", {}),
    ],
)
def test_production_models_compile_for_a_tpu_within_the_allowances(model, tpu, settings):
    engine_config = deployment(model, tpu, **settings)
    config = engine_config.worker_config(0)
    results = list(run_job(CompileJob([config], "compile", quick=True, with_text=True)))
    report = assess(engine_config, results)
    assert report.fits and report.compiled, report.reason
    assert 0 < report.scratch_bytes <= report.scratch_allowance_bytes
    assert 0 < report.program_bytes <= report.program_allowance_bytes
    (layers,) = (each.program for each in results if each.name == "model" and each.program)
    assert layers.aliased_bytes == report.kv_bytes
    activations = config.shapes.token_buckets[-1] * config.spec.decoder.hidden_size
    assert all(size <= activations for _, size in collectives(layers.text))


@pytest.mark.tpu_compiler
def test_a_pool_that_is_too_large_is_refused_by_the_tpu_compiler():
    config = deployment("qwen-1.5b", "v5e-1").worker_config(0)
    config.shapes.num_pages *= 2
    results = run_job(CompileJob([config], "compile", quick=True, kinds=["model"]))
    (refused,) = (each for each in results if not each.skipped)
    assert "hbm" in refused.error_message.lower()
