"""Qwen2-MoE: each token also goes through a shared expert, which has a gate of its own."""

from dataclasses import replace

from ..config_values import HfConfig
from ..hf_config import (
    read_attention,
    read_mlp,
    read_moe,
    uniform_decoder,
    with_experts,
    with_windows,
)
from ..spec import DecoderSpec


def read_decoder(config: HfConfig) -> DecoderSpec:
    moe = replace(
        read_moe(config, "num_experts", "moe_intermediate_size"),
        renormalize=config["norm_topk_prob"],
        shared_expert=read_mlp(config, "shared_expert_intermediate_size"),
        has_shared_expert_gate=True,
    )
    attention = read_attention(config, qkv_bias=config["qkv_bias"])
    decoder = with_experts(uniform_decoder(config, attention, read_mlp(config)), config, moe)
    return with_windows(decoder, config, config["layer_types"])
