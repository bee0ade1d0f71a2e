"""What is not implemented is refused by name, never run wrongly."""

import pytest

from podserve.protos.errors import StartError
from podserve.worker.models.registry import read_spec

TYPES = ["full_attention", "sliding_attention"]
QWEN_WINDOW = {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 1}
GEMMA4 = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"model_type": "deepseek_v3"}, "deepseek_v3"),
        ({}, "model type"),
        ({"model_type": "qwen2", "rope_scaling": {"type": "su"}}, "RoPE type 'su'"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "9 of 8 experts"),
        ({"model_type": "mixtral", "hidden_act": "gelu"}, "hidden_act"),
        ({"model_type": "llama", "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "llama", "hidden_act": "gelu"}, "hidden_act"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}, "Sequence"),
        ({"model_type": "llama", "is_causal": False}, "is_causal=False"),
        ({"model_type": "llava", "text_config": {"is_causal": False}}, "is_causal=False"),
        ({"model_type": "llava", "vision_config": {"is_causal": True}}, "is_causal=True"),
        ({"model_type": "qwen3", "per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer"),
        ({"model_type": "llama", "configuration_files": ["config.4.0.0.json"]}, "configuration_f"),
        ({"model_type": "qwen2", "num_hidden_layers": 1, "layer_types": ["conv"]}, "layer_types"),
        ({"model_type": "llama", "hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma4"}, "hidden_size_per_layer_input=256"),
        (GEMMA4 | {"num_kv_shared_layers": 6}, "num_kv_shared_layers=6"),
        (GEMMA4 | {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config with rms"),
        (GEMMA4 | {"rope_parameters": {"rope_type": "default"}}, "rope_parameters"),
        ({"model_type": "qwen3_5_text", "linear_num_value_heads": 24}, "24 heads cannot share 16"),
    ],
)
def test_a_refusal_names_the_feature(config, named):
    with pytest.raises(StartError, match=named):
        read_spec(config)


@pytest.mark.parametrize(
    ("config", "windows"),
    [
        ({"model_type": "mistral", "sliding_window": 4096}, [4096, 4096]),
        ({"model_type": "mistral", "sliding_window": None}, [None, None]),
        ({"model_type": "mistral", "layer_types": TYPES, "sliding_window": 64}, [None, 64]),
        ({"model_type": "mixtral", "layer_types": TYPES, "sliding_window": 64}, [64, 64]),
        ({"model_type": "qwen3_moe"} | QWEN_WINDOW, [64, 64]),
        ({"model_type": "qwen2_moe"} | QWEN_WINDOW, [64, None]),
        ({"model_type": "qwen2"} | QWEN_WINDOW, [None, 64]),
        ({"model_type": "qwen3"} | QWEN_WINDOW, [None, 64]),
        ({"model_type": "qwen2"} | QWEN_WINDOW | {"use_sliding_window": False}, [None, None]),
        ({"model_type": "qwen2_moe"} | QWEN_WINDOW | {"use_sliding_window": False}, [None, None]),
    ],
)
def test_a_window_is_in_the_layers_that_transformers_masks(config, windows):
    decoder = read_spec(config | {"num_hidden_layers": 2, "max_position_embeddings": 9000}).decoder
    assert [layer.mixer.sliding_window for layer in decoder.layers] == windows
    assert decoder.max_context == 9000


@pytest.mark.parametrize("key", ["sliding_window", "attention_chunk_size"])
def test_a_window_that_the_family_lacks_limits_the_context(key):
    assert read_spec({"model_type": "llama", key: 64}).decoder.max_context == 64


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_number_that_is_not_finite_is_refused(value):
    with pytest.raises(StartError, match=f"final_logit_softcapping is {value}"):
        read_spec({"model_type": "gemma4", "text_config": {"final_logit_softcapping": value}})
