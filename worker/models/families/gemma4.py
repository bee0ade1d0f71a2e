"""Gemma 4: Gemma 3 with larger heads in its full layers, and perhaps experts beside each MLP."""

from dataclasses import replace

from ..config_values import HfConfig, unsupported
from ..hf_config import read_attention, read_mlp, read_moe, read_norm
from ..spec import DecoderSpec, LayerSpec, MlpSpec
from .gemma3 import gemma_decoder, layer_configs

# The features of the models for phones, E2B and E4B.
_UNSUPPORTED_KEYS = ("hidden_size_per_layer_input", "num_kv_shared_layers")
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


def read_decoder(config: HfConfig) -> DecoderSpec:
    for key in _UNSUPPORTED_KEYS:
        if config[key]:
            raise unsupported(f"{key}={config[key]} of Gemma 4")
    configs = layer_configs(config)
    for index, own in (config.get("per_layer_config") or {}).items():
        if unknown := own.keys() - _PER_LAYER_KEYS:
            raise unsupported(f"per_layer_config with {', '.join(sorted(unknown))}")
        configs[int(index)] = {**configs[int(index)], **own}
    return gemma_decoder(config, map(_read_layer, configs, config["layer_types"]))


def _read_layer(config: HfConfig, layer_type: str) -> LayerSpec:
    norm, bias = read_norm(config), config["attention_bias"]
    attention = replace(
        read_attention(config, qkv_bias=bias, out_bias=bias, qk_norm=norm),
        scale=1.0,
        v_norm=norm,
        k_eq_v=config["attention_k_eq_v"] and layer_type == "full_attention",
    )
    mlp: MlpSpec = read_mlp(config)
    if config["enable_moe_block"]:
        moe = read_moe(config, "num_experts", "moe_intermediate_size", "top_k_experts")
        mlp = replace(moe, shared_expert=mlp, branch_norm=norm)
    return LayerSpec(norm, attention, norm, mlp, output_norm=norm, has_layer_scalar=True)
