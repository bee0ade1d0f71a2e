"""Qwen3.5, dense or with experts: gated delta nets between layers of gated attention."""

from dataclasses import replace

from ..config_values import HfConfig, read_size, unsupported
from ..hf_config import decoder_of, read_attention, read_heads, read_mlp, read_moe, read_norm
from ..spec import DecoderSpec, GatedDeltaNetSpec, LayerSpec, MlpSpec


def read_decoder(config: HfConfig) -> DecoderSpec:
    norm, bias = read_norm(config, zero_centered=True), config["attention_bias"]
    attention = replace(
        read_attention(config, qkv_bias=bias, out_bias=bias, qk_norm=norm, partial_rope=True),
        has_output_gate=True,
    )
    delta_net, mlp = _read_delta_net(config), _read_mlp(config)
    layers = (
        LayerSpec(norm, delta_net if kind == "linear_attention" else attention, norm, mlp)
        for kind in config["layer_types"]
    )
    prefixes = ("model.", "model.language_model.")
    return replace(decoder_of(config, layers, norm), prefixes=prefixes)


def _read_delta_net(config: HfConfig) -> GatedDeltaNetSpec:
    if config["hidden_act"] not in ("silu", "swish"):
        raise unsupported(f"hidden_act={config['hidden_act']!r} in a gated delta net")
    heads, k_heads = read_heads(config, "linear_num_value_heads", "linear_num_key_heads")
    keys = ("linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim")
    k_dim, v_dim, kernel_size = (read_size(key, config[key]) for key in keys)
    return GatedDeltaNetSpec(heads, k_heads, k_dim, v_dim, kernel_size, read_norm(config))


def _read_mlp(config: HfConfig) -> MlpSpec:
    if config["model_type"] == "qwen3_5_text":
        return read_mlp(config)
    return replace(
        read_moe(config, "num_experts", "moe_intermediate_size"),
        shared_expert=read_mlp(config, "shared_expert_intermediate_size"),
        has_shared_expert_gate=True,
    )
