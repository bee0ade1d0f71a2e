"""Qwen2: the queries, keys and values have biases."""

from ..config_values import HfConfig
from ..hf_config import read_attention, read_mlp, uniform_decoder, with_windows
from ..spec import DecoderSpec


def read_decoder(config: HfConfig) -> DecoderSpec:
    decoder = uniform_decoder(config, read_attention(config, qkv_bias=True), read_mlp(config))
    return with_windows(decoder, config, config["layer_types"])
