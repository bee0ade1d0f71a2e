"""The sizes and features of a model, as plain values. Nothing here needs torch."""

from dataclasses import dataclass

from .pooling.spec import PoolingSpec


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's stretching of the slow rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class RopeSpec:
    head_dim: int
    theta: float
    scaling: Llama3Scaling | None = None


@dataclass(frozen=True)
class RmsNormSpec:
    eps: float


@dataclass(frozen=True)
class FullAttentionSpec:
    """Causal attention over the whole context, with grouped KV heads."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    out_bias: bool = False
    # Applied to each head of the queries and keys, before RoPE.
    qk_norm: RmsNormSpec | None = None


@dataclass(frozen=True)
class DenseMlpSpec:
    """down(silu(gate(x)) * up(x))"""

    intermediate_size: int
    bias: bool = False


# The part of a layer that mixes tokens, and the part that transforms each token by itself.
type MixerSpec = FullAttentionSpec
type MlpSpec = DenseMlpSpec


@dataclass(frozen=True)
class LayerSpec:
    """All that a layer's program depends on. Layers with equal specs share compiled programs."""

    mixer_norm: RmsNormSpec
    mixer: MixerSpec
    mlp_norm: RmsNormSpec
    mlp: MlpSpec


@dataclass(frozen=True)
class DecoderSpec:
    """A language model: an embedding, a list of layers, a norm and an output head."""

    layers: tuple[LayerSpec, ...]
    final_norm: RmsNormSpec
    # A step has one table of rotary angles, for all layers.
    rope: RopeSpec
    hidden_size: int
    vocab_size: int
    max_context: int
    tied_embeddings: bool = False
    # Windowed attention is not implemented. Within the window it equals full attention, so the
    # context may be this long and no longer.
    sliding_window: int | None = None
    # What the checkpoint's names of the decoder's tensors, and of the output head, may start with.
    prefixes: tuple[str, ...] = ("model.",)
    head_prefixes: tuple[str, ...] = ("",)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def embedding_names(self) -> tuple[str, ...]:
        return tuple(f"{prefix}embed_tokens.weight" for prefix in self.prefixes)

    @property
    def head_names(self) -> tuple[str, ...]:
        return tuple(f"{prefix}lm_head.weight" for prefix in self.head_prefixes)


@dataclass(frozen=True)
class VisionSpec:
    """An image encoder: square tiles in, `tokens_per_tile` embeddings for each of them out."""

    family: str
    tile_size: int
    tokens_per_tile: int
    image_token_id: int

    # The tower, a vision transformer. It counts only the layers whose output is used.
    patch_size: int
    num_layers: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    norm_eps: float
    activation: str

    # The projector gives embeddings of the decoder's hidden size.
    output_size: int
    # LLaVA's has two layers.
    projector_activation: str = "gelu"
    projector_bias: bool = False
    # That of Idefics3 has one, and merges a square of patches with this side into each token.
    shuffle: int = 1
    # Whether an image may be cut into several tiles.
    is_tiled: bool = False

    @property
    def patches_per_side(self) -> int:
        return self.tile_size // self.patch_size


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    decoder: DecoderSpec
    vision: VisionSpec | None = None
    # None for a model that generates text.
    pooling: PoolingSpec | None = None
