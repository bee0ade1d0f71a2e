"""FP8 checkpoints equal transformers on their dequantized values, or are refused by name."""

import json
import re
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from podserve.protos.errors import StartError
from tests.support.engine import Engine, Job, engine_config_for, generate, random_ids
from tests.support.fp8 import (
    FORMATS,
    MATRICES,
    WEIGHTS,
    edited_copy,
    fp8_model,
    in_blocks,
    stacked_model,
)
from tests.support.models import (
    GEMMA4_EXPERTS,
    assert_generated_as_transformers,
    logits,
    reference,
    tiny_model,
)
from tests.support.plain_forward import loaded_logits, loading

PROMPT = random_ids(20)
FP8 = torch.float8_e4m3fn
EXPERT = "model.layers.1.mlp.experts.5.up_proj.weight"


def assert_loads_as(model, dequantized, **settings):
    found = loaded_logits(engine_config_for(model, dtype="float32", **settings), PROMPT)
    torch.testing.assert_close(found, logits(dequantized, PROMPT), atol=2e-4, rtol=0)


def stored_types(model, **settings):
    return {name: each.dtype for name, each in loading(engine_config_for(model, **settings))}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen2_moe", "qwen3_moe", "granitemoe"])
def test_each_format_stays_in_8_bits_and_equals_its_dequantized_values(family, name):
    model, dequantized = fp8_model(tiny_model(family), name)
    assert_loads_as(model, dequantized)
    types = stored_types(model)
    matrices = [
        each for each in types if re.search(r"\.(q|k|v|out|gate|up|down)(\.weight)?$", each)
    ]
    assert len(matrices) >= 14 and {types[each] for each in matrices} == {FP8}


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoeshared"])
def test_experts_load_stacked_as_they_do_one_by_one(family):
    model = stacked_model(tiny_model(family))
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(model / WEIGHTS))
    assert_loads_as(model, tiny_model(family))
    assert_loads_as(*fp8_model(model, "compressed blocks"))


@pytest.mark.reference
def test_a_worker_equals_transformers_where_only_some_layers_are_in_fp8():
    """The layers have one spec, so only their formats keep their programs apart."""
    model, dequantized = fp8_model(tiny_model("qwen3_moe"), "blocks", r"(?=.*layers\.1)" + MATRICES)
    ignoring = in_blocks(16, 32) | {"modules_to_not_convert": ["model.layers.0", "lm_head"]}
    model = edited_copy(model, quantization_config=ignoring)
    assert_generated_as_transformers(dequantized, generate(model, dtype="float32"))


def as_multimodal(model, model_type, quantization_config):
    """With the names and the config of a checkpoint that also has a vision tower."""
    tensors = {
        re.sub(r"^model\.(language_model\.)?", "model.language_model.", name): tensor
        for name, tensor in load_file(model / WEIGHTS).items()
    }
    folder = edited_copy(model, tensors | {"model.visual.merger.norm.weight": torch.ones(8)})
    text = json.loads((folder / "config.json").read_text())
    del text["quantization_config"]
    config = {"model_type": model_type, "tie_word_embeddings": text["tie_word_embeddings"]}
    config |= {"text_config": text, "quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def qwen3_5_in_blocks():
    matrices = rf"{MATRICES}|.*in_proj_(qkv|z)\.weight"
    model, dequantized = fp8_model(tiny_model("qwen3_5_moe_text"), "blocks", matrices)
    modules = ["mlp.gate", "mlp.shared_expert_gate"]
    modules += [f"linear_attn.{name}" for name in ("conv1d", "in_proj_a", "in_proj_b")]
    ignored = [f"model.language_model.layers.{i}.{name}" for i in range(3) for name in modules]
    ignored += ["lm_head", "model.language_model.embed_tokens", "model.visual.merger.linear_fc1"]
    config = in_blocks(16, 32) | {"modules_to_not_convert": ignored}
    return as_multimodal(model, "qwen3_5_moe", config), dequantized


def gemma4_in_channels():
    matrices = rf"(?!.*router){MATRICES}"
    model, dequantized = fp8_model(
        tiny_model("gemma4_text", **GEMMA4_EXPERTS), "channels", matrices
    )
    config = FORMATS["channels"][0] | {"ignore": ["lm_head", "re:.*vision.*", "re:.*router.proj"]}
    return as_multimodal(model, "gemma4", config), dequantized


@pytest.mark.parametrize("build", [qwen3_5_in_blocks, gemma4_in_channels])
def test_a_multimodal_checkpoint_s_matrices_stay_in_8_bits(build):
    types = stored_types(build()[0], language_model_only=True, dtype="float32")
    matrices = {
        name for name in types if re.search(r"\.(q|k|v|z|out|gate|up|down)(\.w\w+)?$", name)
    }
    assert "layers.0.v.weight" in matrices
    assert {name for name in types if types[name] == FP8} == matrices


@pytest.mark.long
@pytest.mark.reference
@pytest.mark.parametrize("build", [qwen3_5_in_blocks, gemma4_in_channels])
def test_a_multimodal_checkpoint_equals_its_dequantized_values(build):
    model, dequantized = build()
    results = generate(model, language_model_only=True, dtype="float32")
    assert_generated_as_transformers(dequantized, results)


def test_a_router_and_a_head_in_fp8_are_dequantized():
    everything = rf"{MATRICES}|lm_head\.weight|.*mlp\.gate\.weight"
    model, dequantized = fp8_model(tiny_model("qwen3_moe"), "channels", everything)
    assert_loads_as(model, dequantized)


def test_quantization_fp8_rounds_each_row_and_leaves_an_fp8_checkpoint_alone():
    plain = tiny_model("qwen3_moe")
    _, rounded = fp8_model(plain, "channels", rf"{MATRICES}|lm_head\.weight")
    assert_loads_as(plain, rounded, quantization="fp8")
    types = stored_types(plain, quantization="fp8", dtype="float32")
    assert (types["layers.0.experts.up"], types["layers.0.router.weight"]) == (FP8, torch.float32)
    assert_loads_as(*fp8_model(plain, "blocks"), quantization="fp8")
    with pytest.raises(StartError, match="int8 would round an FP8 checkpoint again"):
        engine_config_for(fp8_model(plain, "blocks")[0], quantization="int8")


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        (EXPERT, None, f"has no tensor {EXPERT}"),
        (EXPERT, lambda x: x[1:], rf"{EXPERT} has the shape \[31, 64\].*\[32, 64\]"),
        (EXPERT, torch.Tensor.float, f"{EXPERT} is not stored in FP8"),
        (EXPERT, lambda x: x.float().to(torch.float8_e5m2), f"{EXPERT} .* stored as F8_E5M2"),
        (f"{EXPERT}_scale_inv", None, f"without its scales, {EXPERT}_scale_inv"),
        (f"{EXPERT}_scale_inv", lambda x: x[:, :1], r"_scale_inv has the shape \[2, 1\].*\[2, 2\]"),
        (f"{EXPERT}_scale_inv", lambda x: x / 0, "_scale_inv .* not finite"),
        (f"{EXPERT}_scale_inv", torch.Tensor.byte, "_scale_inv .* stored as U8"),
        ("model.norm.weight", lambda x: x.to(FP8), "model.norm.weight is stored in FP8"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_refused_by_name(name, edit, message):
    model, _ = fp8_model(tiny_model("qwen3_moe"), "blocks")
    tensors = load_file(model / WEIGHTS)
    sound = tensors.pop(name)
    tensors |= {name: edit(sound).contiguous()} if edit else {}
    with pytest.raises(StartError, match=message):
        stored_types(edited_copy(model, tensors))


def test_fp8_without_its_config_and_a_block_across_gate_and_up_are_refused():
    model, _ = fp8_model(tiny_model(), "blocks")
    with pytest.raises(StartError, match=r"q_proj.weight is stored in FP8, but config.json has no"):
        stored_types(edited_copy(model, quantization_config=None))
    with pytest.raises(StartError, match=r"spans two of the matrices that .*shared_mlp"):
        stored_types(fp8_model(tiny_model("granitemoeshared"), "blocks")[0])


def with_weights(**changes):
    config = deepcopy(FORMATS["channels"][0])
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "awq", "bits": 4}, "quant_method='awq'"),
        (in_blocks(16, 32) | {"fmt": "e5m2"}, "fmt='e5m2'"),
        (in_blocks(16, 32) | {"expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        (in_blocks(16, 0), r"\[16, 0\], not two sizes"),
        (in_blocks(16, 32) | {"modules_to_not_convert": ["a("]}, "pattern"),
        (with_weights(type="int"), "type='int'"),
        (with_weights(num_bits=4), "num_bits=4"),
        (with_weights(strategy="group"), "strategy='group'"),
        (with_weights(symmetric=False), "symmetric=False"),
        (with_weights() | {"format": "pack-quantized"}, "pack-quantized"),
        (with_weights() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (with_weights() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("fp8", "config.json is not valid"),
    ],
)
def test_a_format_that_is_not_implemented_is_refused_by_name(config, named):
    with pytest.raises(StartError, match=named):
        engine_config_for(tiny_model(), hf_overrides=json.dumps({"quantization_config": config}))


# For each layer. The last clips: the largest of its values would be stored as over 448.
KV_SCALES = [{"k_scale": 0.37, "v_scale": 0.05}, {"k_scale": 1.9, "v_scale": 0.005}]


def with_kv_scales(scales, **config):
    tensors = load_file(tiny_model() / WEIGHTS)
    for index, layer in enumerate(scales):
        prefix = f"model.layers.{index}.self_attn"
        tensors |= {f"{prefix}.{name}": torch.tensor(value) for name, value in layer.items()}
    return edited_copy(tiny_model(), tensors, **config)


def logprobs_with_rounded_kv(scales, ids):
    def attention(module, q, k, v, *arguments, **options):
        k, v = (
            (x / scale).clamp(-448, 448).to(FP8).float() * scale
            for x, scale in zip((k, v), scales[module.layer_idx].values(), strict=True)
        )
        return sdpa_attention_forward(module, q, k, v, *arguments, **options)

    AttentionInterface.register("rounded_kv", attention)
    model = deepcopy(reference(tiny_model()))
    model.set_attn_implementation("rounded_kv")
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)


@pytest.mark.reference
@pytest.mark.parametrize("scales", [KV_SCALES, []], ids=["the checkpoint's scales", "none"])
def test_an_fp8_cache_equals_transformers_with_rounded_keys_and_values(scales):
    settings = {"kv_cache_dtype": "fp8", "dtype": "float32", "max_num_batched_tokens": 16}
    engine = Engine(with_kv_scales(scales), **settings)
    assert engine.programs.resident["layers.0.cache"].dtype.itemsize == 1
    (job,) = engine.generate(Job(random_ids(40), 4, {"logprobs": 0}), poison=True)
    ones = [{"k_scale": 1, "v_scale": 1}] * 2
    assert_generated_as_transformers(
        None,
        [(job.prompt, job.output, [entry.logprob for entry in job.logprobs])],
        lambda _, ids: logprobs_with_rounded_kv(scales or ones, ids),
    )


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (KV_SCALES[:1], r"no tensor model.layers.1.self_attn.k_scale"),
        ([{"k_scale": [1.0, 2.0]}], r"layers.0.self_attn.k_scale .* is \[1.0, 2.0\]"),
        ([{"k_scale": 1.0, "v_scale": 0.0}], r"layers.0.self_attn.v_scale .* is \[0.0\]"),
    ],
)
def test_a_missing_or_unusable_kv_scale_is_refused_only_for_an_fp8_cache(scales, message):
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor"}
    config = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": scheme}
    model = with_kv_scales(scales, quantization_config=config)
    assert_loads_as(model, tiny_model())
    with pytest.raises(StartError, match=message):
        stored_types(model, kv_cache_dtype="fp8")
