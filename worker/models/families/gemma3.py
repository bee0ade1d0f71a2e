"""Gemma 3: windowed layers between full ones, each type with its own RoPE, and six norms."""

from collections.abc import Iterable
from dataclasses import replace

from ..config_values import HfConfig, invalid, unsupported
from ..hf_config import decoder_of, read_attention, read_mlp, read_norm, with_windows
from ..spec import DecoderSpec, LayerSpec


def read_decoder(config: HfConfig) -> DecoderSpec:
    if config["attn_logit_softcapping"]:
        raise unsupported("attn_logit_softcapping")
    norm, bias = read_norm(config, zero_centered=True), config["attention_bias"]

    def read_layer(config: HfConfig) -> LayerSpec:
        attention = read_attention(config, qkv_bias=bias, out_bias=bias, qk_norm=norm)
        attention = replace(attention, scale=config["query_pre_attn_scalar"] ** -0.5)
        return LayerSpec(norm, attention, norm, read_mlp(config), output_norm=norm)

    return gemma_decoder(config, map(read_layer, layer_configs(config)))


def layer_configs(config: HfConfig) -> list[HfConfig]:
    """The config as each layer sees it, with the keys that other families have."""
    ropes = config["rope_parameters"]
    if "rope_type" in ropes or not set(config["layer_types"]) <= ropes.keys():
        raise invalid("rope_parameters needs an entry for each of the layer_types, and no other")
    common = {**config, "hidden_act": config["hidden_activation"]}
    return [common | {"rope_parameters": ropes[kind]} for kind in config["layer_types"]]


def gemma_decoder(config: HfConfig, layers: Iterable[LayerSpec]) -> DecoderSpec:
    if config["use_bidirectional_attention"] in (True, "all"):
        raise unsupported("use_bidirectional_attention for text")
    layers = tuple(layers)
    decoder = replace(
        decoder_of(config, layers, layers[-1].mlp_norm),
        embedding_scale=config["hidden_size"] ** 0.5,
        logit_softcap=config["final_logit_softcapping"],
    )
    return with_windows(decoder, config, config["layer_types"])
