"""Qwen3: each head of the queries and keys is normalized."""

from ..config_values import HfConfig
from ..hf_config import read_attention, read_mlp, read_norm, uniform_decoder, with_windows
from ..spec import DecoderSpec


def read_decoder(config: HfConfig) -> DecoderSpec:
    bias = config["attention_bias"]
    attention = read_attention(config, qkv_bias=bias, out_bias=bias, qk_norm=read_norm(config))
    decoder = uniform_decoder(config, attention, read_mlp(config))
    return with_windows(decoder, config, config["layer_types"])
