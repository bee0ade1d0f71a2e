"""The sizes and features of a model, as plain values. Nothing here needs torch."""

import json
from dataclasses import dataclass, replace
from typing import Literal

from .pooling.spec import PoolingSpec

CacheDtype = Literal["bfloat16", "fp8"]


@dataclass(frozen=True)
class RopeScaling:
    """Any type of RoPE but the default. transformers computes its frequencies."""

    # The JSON of config.json's rope_parameters.
    parameters: str
    max_position_embeddings: int


@dataclass(frozen=True)
class RopeSpec:
    # How many values at the start of a head are rotated.
    rotary_dim: int
    theta: float
    scaling: RopeScaling | None = None

    @property
    def short_context(self) -> int | None:
        """For LongRoPE, the longest context that has the short factors."""
        parameters = json.loads(self.scaling.parameters) if self.scaling else {}
        is_long_rope = parameters.get("rope_type") == "longrope"
        return parameters["original_max_position_embeddings"] if is_long_rope else None


@dataclass(frozen=True)
class RmsNormSpec:
    eps: float
    # Whether it multiplies by 1 + its weight.
    zero_centered: bool = False


@dataclass(frozen=True)
class AttentionSpec:
    """Causal attention, with grouped KV heads."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec
    qkv_bias: bool = False
    out_bias: bool = False
    # Applied to each head of the queries and keys, before RoPE.
    qk_norm: RmsNormSpec | None = None
    # What scores are multiplied by. None for the usual 1 / sqrt(head_dim).
    scale: float | None = None
    # None for the model's. FP8 has a scale for the layer's keys, and one for its values.
    cache_dtype: CacheDtype | None = None
    # How many tokens a query sees, its own included. None for the whole context.
    sliding_window: int | None = None
    # A sink is a score of each head that takes a share of the softmax, and has no value.
    has_sinks: bool = False
    # Whether the queries' projection also gives a sigmoid gate for each head's output.
    has_output_gate: bool = False
    # Applied to each head of the values, with no weight.
    v_norm: RmsNormSpec | None = None
    # Whether the keys' projection also gives the values.
    k_eq_v: bool = False

    @property
    def layer_type(self) -> str:
        return "sliding_attention" if self.sliding_window else "full_attention"


@dataclass(frozen=True)
class GatedDeltaNetSpec:
    """A short convolution, then a recurrence with a [k_head_dim, v_head_dim] state for each head.

    Value heads share key heads as attention's heads share KV heads, and are sharded alike.
    """

    num_heads: int
    num_kv_heads: int
    k_head_dim: int
    v_head_dim: int
    conv_kernel_size: int
    output_norm: RmsNormSpec

    @property
    def layer_type(self) -> str:
        return "linear_attention"


type Activation = Literal["silu", "gelu_pytorch_tanh"]


@dataclass(frozen=True)
class DenseMlpSpec:
    """down(activation(gate(x)) * up(x))"""

    intermediate_size: int
    bias: bool = False
    activation: Activation = "silu"


@dataclass(frozen=True)
class ClampedSwiglu:
    """gate * sigmoid(alpha * gate) * (up + 1), with gate at most `limit` and up within it of 0."""

    alpha: float
    limit: float


type ExpertActivation = Activation | ClampedSwiglu

# How many inputs of a matrix in MXFP4 share a scale.
MXFP4_BLOCK = 32


@dataclass(frozen=True)
class MoeSpec:
    """A router gives each token `top_k` experts, which are dense MLPs, and a weight for each."""

    num_experts: int
    top_k: int
    intermediate_size: int
    # Whether the weights of the chosen experts are made to sum to 1.
    renormalize: bool = True
    # Every token goes through it too, weighted by a sigmoid if it has a gate.
    shared_expert: DenseMlpSpec | None = None
    has_shared_expert_gate: bool = False
    activation: ExpertActivation = "silu"
    # Of the router, and of each of an expert's matrices.
    bias: bool = False
    # As in gpt-oss's checkpoints: the outputs of gate and up alternate in one tensor.
    is_interleaved: bool = False
    # Whether the experts' matrices are in MXFP4, in the checkpoint and on the device.
    is_mxfp4: bool = False
    # As in Gemma 4: the router, the experts and the shared expert each have a norm of their own,
    # as do the outputs of the last two, and each expert has a scale.
    branch_norm: RmsNormSpec | None = None


# The part of a layer that mixes tokens, and the part that transforms each token by itself.
type MixerSpec = AttentionSpec | GatedDeltaNetSpec
type MlpSpec = DenseMlpSpec | MoeSpec


@dataclass(frozen=True)
class LayerSpec:
    """All that a layer's program depends on. Layers with equal specs share compiled programs."""

    mixer_norm: RmsNormSpec
    mixer: MixerSpec
    mlp_norm: RmsNormSpec
    mlp: MlpSpec
    # What the outputs of both parts are multiplied by.
    residual_scale: float = 1.0
    # Applied to the outputs of both parts.
    output_norm: RmsNormSpec | None = None
    # Whether a weight of one value multiplies the layer's result.
    has_layer_scalar: bool = False


@dataclass(frozen=True)
class Fp8Checkpoint:
    """Which matrices a checkpoint has in FP8, and how they are scaled."""

    # The rows and the columns that share a scale. None for all of them.
    block: tuple[int | None, int | None]
    # Patterns for the start of a module's name.
    targets: tuple[str, ...]
    ignored: tuple[str, ...]
    has_kv_scales: bool


@dataclass(frozen=True)
class DecoderSpec:
    """A language model: an embedding, a list of layers, a norm and an output head."""

    layers: tuple[LayerSpec, ...]
    final_norm: RmsNormSpec
    hidden_size: int
    vocab_size: int
    max_context: int
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    # A tanh keeps logits within this of 0.
    logit_softcap: float | None = None
    # What the checkpoint's names of the decoder's tensors, and of the output head, may start with.
    prefixes: tuple[str, ...] = ("model.",)
    head_prefixes: tuple[str, ...] = ("",)
    fp8_checkpoint: Fp8Checkpoint | None = None

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def moes(self) -> list[MoeSpec]:
        """Its distinct mixtures of experts."""
        return list(dict.fromkeys(x.mlp for x in self.layers if isinstance(x.mlp, MoeSpec)))

    @property
    def ropes(self) -> list[RopeSpec]:
        """Its distinct rotary embeddings."""
        mixers = (x.mixer for x in self.layers if isinstance(x.mixer, AttentionSpec))
        return list(dict.fromkeys(mixer.rope for mixer in mixers))

    @property
    def short_context(self) -> int | None:
        """With LongRoPE, the longest context that has the short factors."""
        return min(filter(None, (rope.short_context for rope in self.ropes)), default=None)

    def with_cache_dtype(self, dtype: CacheDtype | None) -> "DecoderSpec":
        layers = (
            replace(x, mixer=replace(x.mixer, cache_dtype=dtype))
            if isinstance(x.mixer, AttentionSpec)
            else x
            for x in self.layers
        )
        return replace(self, layers=tuple(layers))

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
    # Those of Idefics3 and Gemma 3 merge a square of patches with this side into each token.
    shuffle: int = 1
    # Whether an image may be cut into several tiles.
    is_tiled: bool = False
    # Whether the decoder lets a tile's tokens attend to each other in both directions.
    is_bidirectional: bool = False
    # Gemma 3's tokens for the start and the end of an image.
    boundary_token_ids: tuple[int, int] | None = None

    @property
    def patches_per_side(self) -> int:
        return self.tile_size // self.patch_size

    @property
    def num_sublayers(self) -> int:
        """Attention and an MLP in each layer."""
        return 2 * self.num_layers


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    decoder: DecoderSpec
    vision: VisionSpec | None = None
    # None for a model that generates text.
    pooling: PoolingSpec | None = None
    # Whether the checkpoint has encoders of images or audio that are not implemented.
    has_unsupported_encoders: bool = False
    # In place of `vision`, if the server is to take no images. It is not loaded.
    skipped_vision: VisionSpec | None = None
    # The draft model of speculative decoding.
    draft: "ModelSpec | None" = None

    @property
    def has_processor(self) -> bool:
        """Whether chats are rendered as by a vision model's processor."""
        return bool(self.vision or self.skipped_vision)
