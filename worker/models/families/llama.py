"""Llama: attention and the MLP have biases if the config says so."""

from ..config_values import HfConfig
from ..hf_config import read_attention, read_mlp, uniform_decoder
from ..spec import DecoderSpec


def read_decoder(config: HfConfig) -> DecoderSpec:
    bias = config["attention_bias"]
    attention = read_attention(config, qkv_bias=bias, out_bias=bias)
    return uniform_decoder(config, attention, read_mlp(config, bias=config["mlp_bias"]))
