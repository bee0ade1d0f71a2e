"""Qwen3-MoE: Qwen3 with experts, and with dense layers in between if the config says so."""

from dataclasses import replace

from ..config_values import HfConfig
from ..hf_config import read_moe, with_experts
from ..spec import DecoderSpec
from . import qwen3


def read_decoder(config: HfConfig) -> DecoderSpec:
    moe = read_moe(config, "num_local_experts", "moe_intermediate_size")
    moe = replace(moe, renormalize=config["norm_topk_prob"])
    # A sliding window is for all layers, whatever layer_types says.
    return with_experts(qwen3.read_decoder({**config, "layer_types": None}), config, moe)
