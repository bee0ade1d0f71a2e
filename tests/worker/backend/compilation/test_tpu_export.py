"""Production models' graphs, exported for each TPU generation as a worker exports them."""

import re
from dataclasses import replace
from functools import partial
from itertools import cycle

import pytest

from podserve.worker.backend.compilation.compiler import Compiler
from podserve.worker.backend.compilation.export import trace_exported
from podserve.worker.backend.compilation.export_process import ExportError, ExportProcess
from podserve.worker.backend.mesh import abstract_mesh
from podserve.worker.runner.graphs import Graphs
from tests.support.deployments import deployment

# Llama-3.1-70B has four hosts on each.
SLICES = {
    "llama-8b": ("v5e-4", "v5p-8", "v6e-1", "tpu7x-2"),
    "llama-70b": ("v5e-16", "v5p-32", "v6e-16", "tpu7x-32"),
    "qwen3-32b": ("v5e-8", "v5p-8", "v6e-4", "tpu7x-8"),
    "llava-7b": ("v5e-4", "v5p-8", "v6e-1", "tpu7x-2"),
}
DEPLOYMENTS = [(model, tpu) for model, slices in SLICES.items() for tpu in slices]
# Each model once, and each generation once.
DIAGONAL = DEPLOYMENTS[::5]
TOKEN_BUCKETS = (16, 32, 64, 128, 256, 512, 1024, 2048)
# Tracing and lowering the kernel takes seconds for each size, and any other graph hardly a tenth.
WITH_KERNEL = ("model", "check_attention")

# The axis that Megatron's scheme cuts, by the end of a tensor's name. All else is whole.
CUTS = {
    r"(q|k|v|gate|up|embedding|head)\.(weight|bias|weight\.scales)": 0,
    r"(out|down)\.weight": 1,
    r"cache": 2,
    r"(q|k|v|gate|up)\.lora_b": 2,
    r"(out|down)\.lora_a": 2,
}
# What each graph overwrites, beside the KV caches.
OVERWRITES = {
    "encode_projector": ["image_cache"],
    "sample": ["last_samples"],
    "sample_greedy": ["last_samples"],
    "penalties": ["history"],
    "penalties_start": ["history"],
    "bias_start": ["biases"],
    "check_attention": ["cache"],
}


@pytest.fixture(scope="module")
def export_process():
    process = ExportProcess()
    yield process
    process.close()


def worker_config(model, tpu, **settings):
    return deployment(model, tpu, compile_cache=False, **settings).worker_config(0)


def all_graphs(config):
    graphs = Graphs(config)
    return [*graphs.startup_table(), *graphs.table()]


def cut_axis(sharding, mesh):
    spec = sharding.spec
    return next((axis for axis, name in enumerate(spec) if name and mesh.size > 1), None)


def expected_cut(name):
    for pattern, axis in CUTS.items():
        if re.fullmatch(rf"(layers\.\d+\.)?{pattern}", name):
            return axis
    return None


def aliases(text):
    """For each argument of the module that is donated, the result that takes its buffer."""
    signature = re.search(r"func.func public @main\((.*)\) ->", text)[1]
    found = (re.search(r"tf.aliasing_output = (\d+)", each) for each in signature.split("%arg")[1:])
    return {position: int(match[1]) for position, match in enumerate(found) if match}


def check_shardings(config, graph, exported):
    mesh = abstract_mesh(config)
    arguments = [expected_cut(name) for name in (*graph.reads, *graph.updates)]
    results = [expected_cut(name) for name in graph.updates]
    is_by_rows = graph.name in ("reshard", "check_collectives")
    arguments += [0 if is_by_rows else None] * len(graph.inputs)
    results += [1 if graph.name == "reshard" else None] * (len(exported.out_avals) - len(results))
    if mesh.size == 1:
        arguments, results = [None] * len(arguments), [None] * len(results)
    assert exported.nr_devices == config.tensor_parallel_size
    assert [cut_axis(each, mesh) for each in exported.in_shardings_jax(mesh)] == arguments
    assert [cut_axis(each, mesh) for each in exported.out_shardings_jax(mesh)] == results


def check_donation(config, graph, text):
    caches = [f"layers.{index}.cache" for index in config.layers]
    overwritten = caches if graph.kind == "model" else OVERWRITES.get(graph.name, [])
    if graph.name == "lora_copy":
        projections = ("q", "k", "v", "out", "gate", "up", "down")
        overwritten = [f"layers.0.{name}.lora_{half}" for name in projections for half in "ab"]
    names = [*graph.reads, *graph.updates]
    assert aliases(text) == {names.index(name): i for i, name in enumerate(overwritten)}


def check_kernel_calls(config, graph, text):
    attentions = len(config.layers) if graph.kind == "model" else graph.name == "check_attention"
    assert len(re.findall(r"call @paged_attention\w*\(", text)) == attentions
    # All layers call one function, which has a schedule and attention for decode and for prefill.
    kernels = re.findall(r'@tpu_custom_call\(.*kernel_name = "([^"-]*)', text)
    schedule = "rpa_metadata_schedule"
    assert kernels == ([schedule, "RPAd", schedule, "RPAm"] if attentions else [])
    assert "podserve.kernel" not in text


def check_types(config, graph, text):
    assert not re.search(r"[<x]f64>", text)
    products = re.findall(r"stablehlo\.(?:dot|dot_general|convolution)\b.*", text)
    assert products or graph.kind not in ("model", "logits", "encode")
    if config.quantization == "w8a8" and graph.name != "logits":
        assert all(re.search(r"xi8>, tensor<\w+xi8>\) -> tensor<\w+xi32>", x) for x in products)
    elif config.dtype == "float32":
        assert [each for each in products if each.count("HIGHEST") != 2] == []
    else:
        assert [each for each in products if "HIGHEST" in each] == []


def check_graphs(export_process, config, table):
    graphs, compiler = Graphs(config), Compiler(config, None, export_process)
    assert table
    for entry in table:
        print(entry)
        graph, exported = graphs.build(*entry), compiler.export(partial(graphs.build, *entry))
        assert exported.platforms == ("tpu",)
        check_shardings(config, graph, exported)
        # What the compiler is given: the call of the export, with the export inside it.
        traced = trace_exported(graph, exported, abstract_mesh(config))
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
        for check in (check_donation, check_kernel_calls, check_types):
            check(config, graph, text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "tpu", "tokens"),
    [(*each, tokens) for each, tokens in zip(DEPLOYMENTS, cycle(TOKEN_BUCKETS))],
)
def test_each_kind_of_graph_of_each_model_on_each_generation(export_process, model, tpu, tokens):
    config = worker_config(model, tpu)
    assert model != "llama-70b" or config.hosts_per_stage == 4
    assert tuple(config.shapes.token_buckets) == TOKEN_BUCKETS
    table = all_graphs(config)
    if (model, tpu) in DIAGONAL:
        table = [(name, size) for name, size in table if name != "model"]
    else:
        table = [entry for entry in dict(sorted(table)).items() if entry[0] not in WITH_KERNEL]
    assert (("encode_mlp", 1) in table) == (model == "llava-7b")
    check_graphs(export_process, config, [*table, ("model", tokens)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "tpu", "settings"),
    [
        ("llava-7b", "v5p-8", {"dtype": "float32"}),
        # Its 9 heads and 3 KV heads of 64 are all padded.
        ("smollm-135m", "v5e-4", {"quantization": "int8"}),
    ],
)
def test_float32_int8_and_padded_heads(export_process, model, tpu, settings):
    config = worker_config(model, tpu, **settings)
    largest = dict(sorted(all_graphs(config)))
    del largest["check_attention"]
    check_graphs(export_process, config, list(largest.items()))


@pytest.mark.parametrize(
    ("model", "tpu", "settings"),
    [
        pytest.param("llama-70b", "v6e-16", {}, marks=pytest.mark.slow),
        pytest.param("smollm-135m", "v5e-4", {"quantization": "int8"}, marks=pytest.mark.long),
        pytest.param("llama-8b", "v5p-8", {"dtype": "float32"}, marks=pytest.mark.long),
    ],
)
def test_adapters_are_cut_as_their_projections_are(export_process, model, tpu, settings):
    lora = {"enable_lora": True, "max_loras": 8, "hf_overrides": {"num_hidden_layers": 2}}
    config = worker_config(model, tpu, **lora | settings)
    config = replace(config, logprobs_mode="processed_logprobs")
    table = [("model_lora", 16), ("lora_copy", 0), ("sample_processed", 8)]
    assert set(table) <= set(all_graphs(config))
    check_graphs(export_process, config, table)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "tpu", "settings", "gate"),
    [
        # It has fewer experts than there are devices to read them.
        ("mixtral-8x7b", "v5e-16", {}, (8, 4096, 896)),
        # A width of 768 is six blocks, and each of eight devices gets a whole one or zeros.
        ("qwen3-coder-30b-fp8", "v6e-8", {}, (128, 2048, 128)),
        (
            "qwen3-30b",
            "v5p-8",
            {"quantization": "int8", "enable_expert_parallel": True},
            (32, 2048, 768),
        ),
    ],
)
def test_experts_run_on_the_grouped_kernel(export_process, model, tpu, settings, gate):
    config = worker_config(model, tpu, hf_overrides={"num_hidden_layers": 2}, **settings)
    graphs, compiler = Graphs(config), Compiler(config, None, export_process)
    for entry in [*(each for each in all_graphs(config) if each[0] == "reshard"), ("model", 16)]:
        graph, exported = graphs.build(*entry), compiler.export(partial(graphs.build, *entry))
    shardings = dict(
        zip(graph.reads, exported.in_shardings_jax(abstract_mesh(config)), strict=False)
    )
    name = "layers.1.experts.gate"
    assert shardings[name].shard_shape(graph.reads[name].shape) == gate
    traced = trace_exported(graph, exported, abstract_mesh(config))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert len(re.findall(r"call @experts\w*\(", text)) == 2
    assert re.search(rf'kernel_name = "gmm_v2-g_{gate[0]}-.*k_{gate[1]}-.*n_{gate[2]}-', text)
    check_donation(config, graph, text)
    check_types(config, graph, text)


@pytest.mark.parametrize(
    ("tpu", "expert_parallel", "experts", "width"),
    [
        pytest.param("v6e-8", False, 128, 384, marks=pytest.mark.slow),
        pytest.param("tpu7x-8", True, 16, 2944, marks=pytest.mark.long),
        pytest.param("v5e-8", True, 16, 2944, marks=pytest.mark.long),
        pytest.param("v5p-8", False, 128, 768, marks=pytest.mark.long),
    ],
)
def test_gpt_oss_s_experts_stay_packed(export_process, tpu, expert_parallel, experts, width):
    config = worker_config("gpt-oss-120b", tpu, enable_expert_parallel=expert_parallel)
    graphs, compiler = Graphs(config), Compiler(config, None, export_process)
    startup = [each for each in all_graphs(config) if each[0] in ("reshard", "check_experts")]
    for entry in [*startup, ("model", config.shapes.token_buckets[-1])]:
        graph, exported = graphs.build(*entry), compiler.export(partial(graphs.build, *entry))
    traced = trace_exported(graph, exported, abstract_mesh(config))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert len(re.findall(r"call @experts\w*\(", text)) == 36
    assert re.search(rf'kernel_name = "gmm_v2-g_{experts}-.*k_2944-.*n_{width}-', text)
    # On a device, the only stacks of matrices are the words and the scales as they are stored.
    stacks = set(re.findall(rf"tensor<{experts}x(\d+x[\dx]*\d\d\d+x\w+)>", text))
    stored = {f"{2944 // 8}x{width}xi32", f"{2944 // 32}x1x{width}xf32"}
    stored |= {f"{width // 8}x2944xi32", f"{width // 32}x1x2944xf32"}
    whole = {
        "x".join([*map(str, spec.shape[1:]), "i32" if spec.dtype == "int32" else "f32"])
        for name, spec in graph.reads.items()
        if re.search(r"experts\.(gate|up|down)(\.scales)?$", name)
    }
    assert stored <= stacks <= stored | whole
    check_types(config, graph, text)


@pytest.mark.slow
def test_a_graph_that_cannot_be_exported_is_named_and_the_next_one_is_exported(export_process):
    config = worker_config("llama-8b", "v6e-4")
    unknown = replace(config, tpu=replace(config.tpu, device_kind="TPU v99"))
    with pytest.raises(ExportError, match=r"model\[16\] cannot be exported for a TPU: .*v99"):
        check_graphs(export_process, unknown, [("model", 16)])
    check_graphs(export_process, config, [("embed", 16)])


@pytest.mark.long
@pytest.mark.parametrize(("model", "tpu"), DEPLOYMENTS)
def test_every_size_of_every_graph(export_process, model, tpu):
    config = worker_config(model, tpu)
    check_graphs(export_process, config, all_graphs(config))


@pytest.mark.slow
def test_w8a8_multiplies_every_matrix_of_the_layers_in_int8(export_process):
    config = worker_config("smollm-135m", "v6e-4", quantization="w8a8")
    rows = config.shapes.row_buckets[0]
    check_graphs(export_process, config, [("embed", 16), ("model", 16), ("logits", rows)])
