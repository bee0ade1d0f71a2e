"""gpt-oss: attention with sinks, in windows or full, and experts with biases and a clamp."""

from dataclasses import replace

from ..config_values import HfConfig, invalid
from ..hf_config import read_attention, read_moe, uniform_decoder, with_windows
from ..quantization_config import has_mxfp4_experts
from ..spec import MXFP4_BLOCK, ClampedSwiglu, DecoderSpec


def read_decoder(config: HfConfig) -> DecoderSpec:
    bias = config["attention_bias"]
    attention = replace(read_attention(config, qkv_bias=bias, out_bias=bias), has_sinks=True)
    moe = replace(
        read_moe(config, "num_local_experts", "intermediate_size"),
        activation=ClampedSwiglu(config["swiglu_alpha"], config["swiglu_limit"]),
        bias=True,
        is_interleaved=True,
        is_mxfp4=has_mxfp4_experts(config),
    )
    for key in ("hidden_size", "intermediate_size"):
        if moe.is_mxfp4 and config[key] % MXFP4_BLOCK:
            raise invalid(f"{key}={config[key]} is not whole MXFP4 blocks of {MXFP4_BLOCK}")
    return with_windows(uniform_decoder(config, attention, moe), config, config["layer_types"])
