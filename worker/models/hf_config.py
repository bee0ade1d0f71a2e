"""Reads the keys of config.json that families share, and refuses what is not implemented."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...protos.errors import StartError
from .spec import (
    DecoderSpec,
    DenseMlpSpec,
    FullAttentionSpec,
    LayerSpec,
    MixerSpec,
    MlpSpec,
    MoeSpec,
    RmsNormSpec,
    RopeScaling,
    RopeSpec,
    VisionSpec,
)

# The contents of a config.json, with its family's defaults filled in.
HfConfig = Mapping[str, Any]

# The key that limits how far back each type of layer attends.
_WINDOW_KEYS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_VISION_ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "quick_gelu")


def read_attention(
    config: HfConfig, *, qkv_bias: bool = False, out_bias: bool = False, qk_norm: bool = False
) -> FullAttentionSpec:
    heads = _size("num_heads", config["num_attention_heads"])
    kv_heads = _size("num_kv_heads", config["num_key_value_heads"] or heads)
    if heads % kv_heads:
        raise invalid(f"{heads} heads cannot share {kv_heads} KV heads")
    norm = _read_norm(config) if qk_norm else None
    return FullAttentionSpec(heads, kv_heads, _read_head_dim(config), qkv_bias, out_bias, norm)


def read_mlp(
    config: HfConfig, size_key: str = "intermediate_size", *, bias: bool = False
) -> DenseMlpSpec:
    if config["hidden_act"] not in ("silu", "swish"):
        raise unsupported(f"hidden_act={config['hidden_act']!r}")
    return DenseMlpSpec(_size("mlp_size", config[size_key]), bias)


def read_moe(config: HfConfig, experts_key: str, size_key: str) -> MoeSpec:
    experts = _size("num_experts", config[experts_key])
    top_k = _size("num_experts_per_tok", config["num_experts_per_tok"])
    if top_k > experts:
        raise invalid(f"a token cannot have {top_k} of {experts} experts")
    return MoeSpec(experts, top_k, read_mlp(config, size_key).intermediate_size)


def uniform_decoder(
    config: HfConfig, mixer: MixerSpec, mlp: MlpSpec, residual_scale: float = 1.0
) -> DecoderSpec:
    """A decoder whose layers are all alike."""
    norm = _read_norm(config)
    layer = LayerSpec(norm, mixer, norm, mlp, residual_scale)
    theta = float(config["rope_parameters"]["rope_theta"])
    return DecoderSpec(
        layers=(layer,) * _size("num_layers", config["num_hidden_layers"]),
        final_norm=norm,
        rope=RopeSpec(mixer.head_dim, theta, _read_rope_scaling(config)),
        hidden_size=_size("hidden_size", config["hidden_size"]),
        vocab_size=_size("vocab_size", config["vocab_size"]),
        max_context=_read_max_context(config),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        sliding_window=_read_window(config),
    )


def with_experts(dense: DecoderSpec, config: HfConfig, moe: MoeSpec) -> DecoderSpec:
    """With `moe` for the MLP of every so many layers, but for those that are listed as dense."""
    step = _size("decoder_sparse_step", config["decoder_sparse_step"])
    layers = (
        layer if (i + 1) % step or i in config["mlp_only_layers"] else replace(layer, mlp=moe)
        for i, layer in enumerate(dense.layers)
    )
    return replace(dense, layers=tuple(layers))


def read_tower(
    family: str, tower: HfConfig, image_token_id: int, decoder: DecoderSpec
) -> VisionSpec:
    """A vision tower that runs all of its layers, and gives a token for each patch."""
    tile, patch = tower["image_size"], tower["patch_size"]
    if not isinstance(tile, int) or not isinstance(patch, int):
        raise unsupported(f"image_size={tile} with patch_size={patch}", "Supported: squares.")
    if tower["num_channels"] != 3:
        raise unsupported(f"num_channels={tower['num_channels']}", "Supported: 3.")
    if decoder.embedding_scale != 1:
        raise unsupported("images for a language model with an embedding_multiplier")
    if not 0 <= image_token_id < decoder.vocab_size:
        raise invalid(
            f"the image token {image_token_id} is outside the vocabulary of {decoder.vocab_size}"
        )
    return VisionSpec(
        family=family,
        tile_size=tile,
        tokens_per_tile=(tile // patch) ** 2,
        image_token_id=image_token_id,
        patch_size=patch,
        num_layers=tower["num_hidden_layers"],
        hidden_size=tower["hidden_size"],
        mlp_size=tower["intermediate_size"],
        num_heads=tower["num_attention_heads"],
        norm_eps=tower["layer_norm_eps"],
        activation=read_vision_activation(tower, "hidden_act"),
        output_size=decoder.hidden_size,
    )


def read_vision_activation(config: HfConfig, key: str) -> str:
    if config[key] not in _VISION_ACTIVATIONS:
        supported = f"Supported: {', '.join(_VISION_ACTIVATIONS)}."
        raise unsupported(f"{key}={config[key]!r} in an image encoder", supported)
    return config[key]


def unsupported(what: str, advice: str = "") -> StartError:
    return StartError(f"podserve does not implement {what}. {advice}".strip())


def invalid(cause: str) -> StartError:
    return StartError(f"config.json is not valid: {cause}.")


def _size(name: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise invalid(f"it makes {name} {value!r}")
    return value


def _read_norm(config: HfConfig) -> RmsNormSpec:
    return RmsNormSpec(config["rms_norm_eps"])


def _read_head_dim(config: HfConfig) -> int:
    usual = _size("hidden_size", config["hidden_size"]) // config["num_attention_heads"]
    return _size("head_dim", config.get("head_dim") or usual)


def _read_window(config: HfConfig) -> int | None:
    """In any family, transformers' cache forgets what lies beyond a layer's window."""
    kinds = set(config.get("layer_types") or _WINDOW_KEYS) - {"full_attention"}
    if unknown := kinds - _WINDOW_KEYS.keys():
        raise unsupported(f"layer_types with {', '.join(sorted(unknown))}")
    windows = [config.get(_WINDOW_KEYS[kind]) for kind in kinds]
    return min((window for window in windows if window), default=None)


def _read_rope_scaling(config: HfConfig) -> RopeScaling | None:
    rope, context = dict(config["rope_parameters"]), config["max_position_embeddings"]
    kind = rope.get("rope_type", "default")
    if kind not in _ROPE_TYPES:
        raise unsupported(f"the RoPE type {kind!r:.80}", f"Supported: {', '.join(_ROPE_TYPES)}.")
    if rope.get("partial_rotary_factor", 1.0) != 1.0 and kind != "proportional":
        raise unsupported(f"partial_rotary_factor={rope['partial_rotary_factor']}")
    if kind == "default":
        return None
    if original := config.get(_ORIGINAL_CONTEXT):
        rope[_ORIGINAL_CONTEXT] = original
    return RopeScaling(json.dumps(rope, sort_keys=True), context)


def _read_max_context(config: HfConfig) -> int:
    """As in vLLM, YaRN extends the context without a change of max_position_embeddings."""
    rope, context = config["rope_parameters"], config["max_position_embeddings"]
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        original = config.get(_ORIGINAL_CONTEXT) or rope[_ORIGINAL_CONTEXT]
        context = max(context, int(rope["factor"] * original))
    return _size("max_context", context)
