"""Production models as config.json alone, and their deployments."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

from podserve.cluster.config.engine import EngineConfig, build_engine_config
from podserve.cluster.config.parsing import parse_settings
from podserve.worker.models.registry import read_spec
from podserve.worker.models.spec import DecoderSpec


def _decoder(model_type, layers, hidden, mlp, heads, kv_heads, vocabulary, context, **rest):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        **rest,
    }


_LLAMA3 = {
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_QWEN3_MOE = {"head_dim": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
_QWEN3_30B = _decoder("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, 262144, **_QWEN3_MOE)
_QWEN3_30B |= {"num_experts": 128, "moe_intermediate_size": 768}
_QWEN3_480B = _decoder("qwen3_moe", 62, 6144, 8192, 96, 8, 151936, 262144, **_QWEN3_MOE)
_QWEN3_480B |= {"num_experts": 160, "moe_intermediate_size": 2560}
_FP8 = {
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head", *(f"model.layers.{i}.mlp.gate" for i in range(62))],
    }
}


def _multimodal(model_type, text, tied=False):
    architecture = model_type.capitalize().replace("_moe", "Moe")
    return {
        "model_type": model_type,
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "tie_word_embeddings": tied,
        "text_config": text | {"model_type": f"{model_type}_text"},
    }


_GEMMA3_27B = _decoder("", 62, 5376, 21504, 32, 16, 262208, 131072, head_dim=128)
_GEMMA3_27B |= {"sliding_window": 1024, "query_pre_attn_scalar": 168}
_GEMMA3_27B |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_GEMMA4 = {"head_dim": 256, "global_head_dim": 512, "sliding_window": 1024}
_GEMMA4 |= {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
_GEMMA4 |= {"final_logit_softcapping": 30.0, "use_bidirectional_attention": "vision"}
_GEMMA4_31B = _decoder("", 60, 5376, 21504, 32, 16, 262144, 262144, **_GEMMA4)
_GEMMA4_31B |= {"num_global_key_value_heads": 4}
_GEMMA4_26B = _decoder("", 30, 2816, 2112, 16, 8, 262144, 262144, **_GEMMA4)
_GEMMA4_26B |= {"num_global_key_value_heads": 2, "enable_moe_block": True, "num_experts": 128}
_GEMMA4_26B |= {"top_k_experts": 8, "moe_intermediate_size": 704}
_QWEN3_5_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
_QWEN3_5_ROPE |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
_QWEN3_5 = {"head_dim": 256, "rope_parameters": _QWEN3_5_ROPE}
_QWEN3_8_27B = _decoder("", 64, 5120, 17408, 24, 4, 248320, 262144, **_QWEN3_5)
_QWEN3_8_27B |= {"linear_num_value_heads": 48}
# Its experts and its delta net are the defaults of transformers.
_QWEN3_5_35B = _decoder("", 40, 2048, None, 16, 2, 248320, 262144, **_QWEN3_5)
_QWEN3_5_397B = _decoder("", 60, 4096, None, 32, 2, 248320, 262144, **_QWEN3_5)
_QWEN3_5_397B |= {"linear_num_value_heads": 64, "num_experts": 512, "num_experts_per_tok": 10}
_QWEN3_5_397B |= {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}
_SIGLIP = {"model_type": "siglip_vision_model", "num_hidden_layers": 27, "hidden_size": 1152}
_SIGLIP |= {"intermediate_size": 4304, "num_attention_heads": 16, "vision_use_head": False}
_SIGLIP |= {"image_size": 896, "patch_size": 14}
# All of its sizes are the defaults of transformers.
_GPT_OSS_120B = {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}
_GPT_OSS_120B |= {"quantization_config": {"quant_method": "mxfp4"}}
_CONFIGS = {
    "gpt-oss-120b": _GPT_OSS_120B,
    "gemma-3-27b": _multimodal("gemma3", _GEMMA3_27B, tied=True) | {"vision_config": _SIGLIP},
    "gemma-4-26b": _multimodal("gemma4", _GEMMA4_26B, tied=True),
    "gemma-4-31b": _multimodal("gemma4", _GEMMA4_31B, tied=True),
    "qwen3.8-27b": _multimodal("qwen3_5", _QWEN3_8_27B),
    "qwen3.5-35b": _multimodal("qwen3_5_moe", _QWEN3_5_35B),
    "qwen3.5-35b-fp8": _multimodal("qwen3_5_moe", _QWEN3_5_35B) | _FP8,
    "qwen3.5-397b-fp8": _multimodal("qwen3_5_moe", _QWEN3_5_397B) | _FP8,
    "mistral-7b": _decoder("mistral", 32, 4096, 14336, 32, 8, 32000, 32768, sliding_window=4096),
    "smollm-135m": _decoder("llama", 30, 576, 1536, 9, 3, 49152, 8192, tie_word_embeddings=True),
    "qwen-1.5b": _decoder("qwen2", 28, 1536, 8960, 12, 2, 151936, 32768, tie_word_embeddings=True),
    "qwen3-8b": _decoder("qwen3", 36, 4096, 12288, 32, 8, 151936, 40960, head_dim=128),
    "qwen3-32b": _decoder("qwen3", 64, 5120, 25600, 64, 8, 151936, 40960, head_dim=128),
    "qwen3-30b": _QWEN3_30B,
    "qwen3-coder-30b-fp8": _QWEN3_30B | _FP8,
    "qwen3-coder-480b-fp8": _QWEN3_480B | _FP8,
    "mixtral-8x7b": _decoder("mixtral", 32, 4096, 14336, 32, 8, 32000, 32768),
    "llama-8b": _decoder("llama", 32, 4096, 14336, 32, 8, 128256, 131072, **_LLAMA3),
    "llama-70b": _decoder("llama", 80, 8192, 28672, 64, 8, 128256, 131072, **_LLAMA3),
    "llava-7b": {
        "model_type": "llava",
        "image_token_index": 32000,
        "vision_feature_layer": -2,
        "vision_feature_select_strategy": "default",
        "text_config": _decoder("llama", 32, 4096, 11008, 32, 32, 32064, 4096),
        "vision_config": {
            "model_type": "clip_vision_model",
            "num_hidden_layers": 24,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_attention_heads": 16,
            "image_size": 336,
            "patch_size": 14,
        },
    },
}


@cache
def production_model(name: str) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="podserve-test-")) / name
    atexit.register(shutil.rmtree, folder.parent, ignore_errors=True)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(_CONFIGS[name]))
    return folder


def production_decoder(name: str) -> DecoderSpec:
    return read_spec(_CONFIGS[name]).decoder


def deployment(model: str, tpu: str, **settings) -> EngineConfig:
    given = {"model": str(production_model(model)), "tpu": tpu, "max_model_len": 4096}
    return build_engine_config(parse_settings(given | settings))
