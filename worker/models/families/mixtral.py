"""Mixtral: experts in every layer, and a sliding window whatever layer_types says."""

from dataclasses import replace

from ..hf_config import HfConfig, read_attention, read_moe, uniform_decoder
from ..spec import DecoderSpec


def read_decoder(config: HfConfig) -> DecoderSpec:
    moe = read_moe(config, "num_local_experts", "intermediate_size")
    decoder = uniform_decoder(config, read_attention(config), moe)
    return replace(decoder, sliding_window=config["sliding_window"] or decoder.sliding_window)
