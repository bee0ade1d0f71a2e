"""Mixtral: experts in every layer, and a sliding window whatever layer_types says."""

from ..config_values import HfConfig
from ..hf_config import read_attention, read_moe, uniform_decoder, with_windows
from ..spec import DecoderSpec


def read_decoder(config: HfConfig) -> DecoderSpec:
    moe = read_moe(config, "num_local_experts", "intermediate_size")
    return with_windows(uniform_decoder(config, read_attention(config), moe), config, None)
