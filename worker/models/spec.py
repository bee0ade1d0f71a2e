"""The sizes and features of a model, as plain values. Nothing here needs torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's stretching of the slow rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class DecoderSpec:
    """The language model that every family shares, and the ways in which families differ."""

    num_layers: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    max_context: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_embeddings: bool = False
    # Windowed attention is not implemented. Within the window it equals full attention, so the
    # context may be this long and no longer.
    sliding_window: int | None = None
    # What the checkpoint's names of the decoder's tensors, and of the output head, may start with.
    prefixes: tuple[str, ...] = ("model.",)
    head_prefixes: tuple[str, ...] = ("",)


@dataclass(frozen=True)
class VisionSpec:
    """An image encoder: square tiles in, `tokens_per_tile` embeddings for each of them out."""

    family: str
    tile_size: int
    tokens_per_tile: int
    image_token_id: int


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    decoder: DecoderSpec
    vision: VisionSpec | None = None
