"""Reads the keys of config.json that families share, and refuses what is not implemented."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from .config_values import HfConfig, invalid, read_size, unsupported
from .rope_config import read_max_context, read_rope
from .spec import (
    Activation,
    AttentionSpec,
    DecoderSpec,
    DenseMlpSpec,
    LayerSpec,
    MixerSpec,
    MlpSpec,
    MoeSpec,
    RmsNormSpec,
    VisionSpec,
)

# The key that limits how far back each type of layer attends.
_WINDOW_KEYS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_pytorch_tanh",
}
_VISION_ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "quick_gelu")


def read_attention(
    config: HfConfig,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    qk_norm: RmsNormSpec | None = None,
    partial_rope: bool = False,
) -> AttentionSpec:
    """`partial_rope` tells whether the family obeys partial_rotary_factor."""
    heads, kv_heads = read_heads(config, "num_attention_heads", "num_key_value_heads")
    usual = read_size("hidden_size", config["hidden_size"]) // heads
    head_dim = read_size("head_dim", config.get("head_dim") or usual)
    rope = read_rope(config, head_dim, partial_rope)
    return AttentionSpec(heads, kv_heads, head_dim, rope, qkv_bias, out_bias, qk_norm)


def read_heads(config: HfConfig, heads_key: str, kv_heads_key: str) -> tuple[int, int]:
    heads = read_size("num_heads", config[heads_key])
    kv_heads = read_size("num_kv_heads", config[kv_heads_key] or heads)
    if heads % kv_heads:
        raise invalid(f"{heads} heads cannot share {kv_heads} KV heads")
    return heads, kv_heads


def read_norm(config: HfConfig, *, zero_centered: bool = False) -> RmsNormSpec:
    return RmsNormSpec(config["rms_norm_eps"], zero_centered)


def read_mlp(
    config: HfConfig, size_key: str = "intermediate_size", *, bias: bool = False
) -> DenseMlpSpec:
    if config["hidden_act"] not in _ACTIVATIONS:
        raise unsupported(f"hidden_act={config['hidden_act']!r}")
    activation = _ACTIVATIONS[config["hidden_act"]]
    return DenseMlpSpec(read_size("mlp_size", config[size_key]), bias, activation)


def read_moe(
    config: HfConfig, experts_key: str, size_key: str, top_k_key: str = "num_experts_per_tok"
) -> MoeSpec:
    experts = read_size("num_experts", config[experts_key])
    top_k = read_size(top_k_key, config[top_k_key])
    if top_k > experts:
        raise invalid(f"a token cannot have {top_k} of {experts} experts")
    expert = read_mlp(config, size_key)
    return MoeSpec(experts, top_k, expert.intermediate_size, activation=expert.activation)


def decoder_of(
    config: HfConfig, layers: Iterable[LayerSpec], final_norm: RmsNormSpec
) -> DecoderSpec:
    spec = DecoderSpec(
        layers=tuple(layers),
        final_norm=final_norm,
        hidden_size=read_size("hidden_size", config["hidden_size"]),
        vocab_size=read_size("vocab_size", config["vocab_size"]),
        max_context=read_max_context(config),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
    )
    if spec.num_layers != read_size("num_layers", config["num_hidden_layers"]):
        raise invalid(f"layer_types lists {spec.num_layers} of {config['num_hidden_layers']}")
    return spec


def uniform_decoder(
    config: HfConfig, mixer: MixerSpec, mlp: MlpSpec, residual_scale: float = 1.0
) -> DecoderSpec:
    """A decoder whose layers are all alike."""
    norm, count = read_norm(config), read_size("num_layers", config["num_hidden_layers"])
    return decoder_of(config, [LayerSpec(norm, mixer, norm, mlp, residual_scale)] * count, norm)


def with_windows(
    full: DecoderSpec, config: HfConfig, layer_types: Sequence[str] | None
) -> DecoderSpec:
    """With the sliding window in the layers of that type, or without `layer_types` in all."""
    if layer_types is None:
        kind = "sliding_attention" if config["sliding_window"] else "full_attention"
        layer_types = [kind] * full.num_layers

    def windowed(layer: LayerSpec) -> LayerSpec:
        window = read_size("sliding_window", config["sliding_window"])
        return replace(layer, mixer=replace(layer.mixer, sliding_window=window))

    pairs = zip(full.layers, layer_types, strict=True)
    layers = (windowed(layer) if kind == "sliding_attention" else layer for layer, kind in pairs)
    return replace(full, layers=tuple(layers))


def within_foreign_windows(decoder: DecoderSpec, config: HfConfig) -> DecoderSpec:
    """Limits the context to any window that the config has and its family does not.

    transformers ignores such a window in a prompt, and obeys it in its cache.
    """
    known = {"full_attention", *(layer.mixer.layer_type for layer in decoder.layers)}
    kinds = set(config.get("layer_types") or _WINDOW_KEYS) - known
    if unknown := kinds - _WINDOW_KEYS.keys():
        raise unsupported(f"layer_types with {', '.join(sorted(unknown))}")
    windows = filter(None, (config.get(_WINDOW_KEYS[kind]) for kind in kinds))
    return replace(decoder, max_context=min([decoder.max_context, *windows]))


def with_experts(dense: DecoderSpec, config: HfConfig, moe: MoeSpec) -> DecoderSpec:
    """With `moe` for the MLP of every so many layers, but for those that are listed as dense."""
    step = read_size("decoder_sparse_step", config["decoder_sparse_step"])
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
