"""Granite MoE: experts, perhaps a shared one, and constants that scale four things."""

from dataclasses import replace

from ..config_values import HfConfig
from ..hf_config import read_attention, read_mlp, read_moe, uniform_decoder
from ..spec import DecoderSpec


def read_decoder(config: HfConfig) -> DecoderSpec:
    bias = config["attention_bias"]
    attention = read_attention(config, qkv_bias=bias, out_bias=bias)
    attention = replace(attention, scale=config["attention_multiplier"])
    moe = read_moe(config, "num_local_experts", "intermediate_size")
    if config["model_type"] == "granitemoeshared" and config["shared_intermediate_size"]:
        moe = replace(moe, shared_expert=read_mlp(config, "shared_intermediate_size"))
    return replace(
        uniform_decoder(config, attention, moe, residual_scale=config["residual_multiplier"]),
        embedding_scale=config["embedding_multiplier"],
        logit_scale=1 / config["logits_scaling"],
    )
