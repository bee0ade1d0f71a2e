"""What is not implemented is refused by name, never run wrongly."""

import pytest

from podserve.protos.errors import StartError
from podserve.worker.models.registry import read_spec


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
    ],
)
def test_a_refusal_names_the_feature(config, named):
    with pytest.raises(StartError, match=named):
        read_spec(config)


@pytest.mark.parametrize(
    ("config", "window"),
    [
        ({"model_type": "mistral", "sliding_window": 4096}, 4096),
        ({"model_type": "mistral", "sliding_window": None}, None),
        ({"model_type": "mixtral", "sliding_window": 64}, 64),
        ({"model_type": "qwen3_moe", "sliding_window": 64, "use_sliding_window": True}, 64),
        ({"model_type": "qwen2_moe", "sliding_window": 64, "use_sliding_window": False}, None),
        ({"model_type": "llama", "sliding_window": 64}, 64),
        ({"model_type": "llama", "attention_chunk_size": 32}, 32),
        ({"model_type": "llama", "is_causal": True}, None),
        ({"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": False}, None),
        ({"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": True}, 64),
    ],
)
def test_a_window_counts_only_where_the_model_uses_it(config, window):
    assert read_spec(config).decoder.sliding_window == window
