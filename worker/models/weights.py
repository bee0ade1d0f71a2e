"""The weights that a decoder declares. Loading, sharding and sizes all follow from these.

Nothing here needs torch, so the launcher and the ingress can size a model without importing it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from .spec import DecoderSpec, DenseMlpSpec, Fp8Checkpoint, FullAttentionSpec, MixerSpec, MoeSpec

# What each dimension of a tensor counts: "heads", "kv_heads", "mlp", "experts", "expert_mlp",
# "vocab" or None.
Axes = tuple[str | None, ...]

# Checkpoints name the tensors of a mixture of experts by their family and their age.
_ROUTERS = (
    "mlp.gate.weight",
    "block_sparse_moe.gate.weight",
    "block_sparse_moe.router.weight",
    "block_sparse_moe.router.layer.weight",
)
_STACKED_GATE_UP, _STACKED_DOWN = (
    (f"mlp.experts.{name}", f"block_sparse_moe.experts.{name}", f"block_sparse_moe.{old}.weight")
    for name, old in (("gate_up_proj", "input_linear"), ("down_proj", "output_linear"))
)


@dataclass(frozen=True)
class Weight:
    # The names that a checkpoint may have for it. The first that exists is read. One with
    # {expert} in it is for a tensor of each expert.
    sources: tuple[str, ...]
    shape: tuple[int, ...]
    axes: Axes = ()
    # True for the [outputs, inputs] matrix of a linear layer, or a stack of one for each expert.
    is_matrix: bool = False
    # Whose heads it holds, if an axis counts "heads" or "kv_heads".
    mixer: MixerSpec | None = None
    # If any are listed, only these rows of the checkpoint's tensor are stored.
    rows: tuple[int, ...] = ()
    # The names of a tensor that holds the gate's rows and then those of up, and which half this is.
    fused_sources: tuple[str, ...] = ()
    fused_part: int = 0
    # If it stays in the FP8 of its checkpoint: the rows and the columns that share a scale.
    fp8_block: tuple[int | None, int | None] | None = None
    # The scale of a layer's cached keys or values, which is 1 if the checkpoint has none.
    is_kv_scale: bool = False

    @property
    def is_stacked(self) -> bool:
        return "experts" in self.axes


# By the name under which the forward pass finds each.
Weights = dict[str, Weight]


def embedding_weights(spec: DecoderSpec) -> Weights:
    # A checkpoint may keep a tied matrix under either of its names.
    sources = spec.embedding_names + (spec.head_names if spec.tied_embeddings else ())
    shape = (spec.vocab_size, spec.hidden_size)
    return {"embedding.weight": Weight(sources, shape, ("vocab", None))}


def layer_weights(spec: DecoderSpec, index: int) -> Weights:
    layer, hidden = spec.layers[index], spec.hidden_size
    weights = _attention_weights(layer.mixer, hidden)
    if isinstance(layer.mlp, MoeSpec):
        weights |= _moe_weights(layer.mlp, hidden)
    else:
        weights |= _mlp_weights(layer.mlp, hidden, "mlp")
    weights["attention_norm"] = Weight(("input_layernorm.weight",), (hidden,))
    weights["mlp_norm"] = Weight(("post_attention_layernorm.weight",), (hidden,))
    prefixes = [f"{prefix}layers.{index}." for prefix in spec.prefixes]
    return {
        f"layers.{index}.{name}": _with_fp8_block(spec.fp8_checkpoint, _under(prefixes, weight))
        for name, weight in weights.items()
    }


def head_weights(spec: DecoderSpec) -> Weights:
    norm = {"final_norm": _under(spec.prefixes, Weight(("norm.weight",), (spec.hidden_size,)))}
    if spec.tied_embeddings:
        return norm | embedding_weights(spec)
    shape = (spec.vocab_size, spec.hidden_size)
    return norm | {"head.weight": Weight(spec.head_names, shape, ("vocab", None), is_matrix=True)}


def _attention_weights(spec: FullAttentionSpec, hidden: int) -> Weights:
    q_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    weights = _linear("q", "self_attn.q_proj", (q_size, hidden), ("heads", None), spec.qkv_bias)
    for name in "kv":
        source, axes = f"self_attn.{name}_proj", ("kv_heads", None)
        weights |= _linear(name, source, (kv_size, hidden), axes, spec.qkv_bias)
    weights |= _linear("out", "self_attn.o_proj", (hidden, q_size), (None, "heads"), spec.out_bias)
    weights = {name: replace(weight, mixer=spec) for name, weight in weights.items()}
    if spec.qk_norm:
        for name in ("q_norm", "k_norm"):
            weights[name] = Weight((f"self_attn.{name}.weight",), (spec.head_dim,))
    if spec.fp8_cache:
        for part in "kv":
            names = (f"{part}_scale", f"{part}_proj.{part}_scale", f"{part}_proj.output_scale")
            sources = tuple(f"self_attn.{name}" for name in (*names, "kv_scale"))
            weights[f"{part}_scale"] = Weight(sources, (1,), is_kv_scale=True)
    return weights


def _mlp_weights(spec: DenseMlpSpec, hidden: int, module: str) -> Weights:
    size = spec.intermediate_size
    return (
        _linear("gate", f"{module}.gate_proj", (size, hidden), ("mlp", None), spec.bias)
        | _linear("up", f"{module}.up_proj", (size, hidden), ("mlp", None), spec.bias)
        | _linear("down", f"{module}.down_proj", (hidden, size), (None, "mlp"), spec.bias)
    )


def _moe_weights(spec: MoeSpec, hidden: int) -> Weights:
    """A router's rounding would change which experts run, so it is no matrix to quantize."""
    experts, size = spec.num_experts, spec.intermediate_size

    def sources(name: str, mixtral_name: str) -> tuple[str, ...]:
        return (
            f"mlp.experts.{{expert}}.{name}_proj.weight",
            f"block_sparse_moe.experts.{{expert}}.{mixtral_name}.weight",
        )

    shape, axes = (experts, size, hidden), ("experts", "expert_mlp", None)
    gate = Weight(sources("gate", "w1"), shape, axes, True, fused_sources=_STACKED_GATE_UP)
    shape, axes = (experts, hidden, size), ("experts", None, "expert_mlp")
    weights = {
        "router.weight": Weight(_ROUTERS, (experts, hidden)),
        "experts.gate": gate,
        "experts.up": replace(gate, sources=sources("up", "w3"), fused_part=1),
        "experts.down": Weight(sources("down", "w2") + _STACKED_DOWN, shape, axes, True),
    }
    if spec.shared_expert:
        weights |= _shared_expert_weights(spec.shared_expert, hidden)
    if spec.has_shared_expert_gate:
        gate = Weight(("mlp.shared_expert_gate.weight",), (1, hidden))
        weights["shared_expert_gate.weight"] = gate
    return weights


def _shared_expert_weights(spec: DenseMlpSpec, hidden: int) -> Weights:
    """Under Qwen's names, or Granite's."""
    gate, up, down = _mlp_weights(spec, hidden, "mlp.shared_expert").values()
    fused, output = ("shared_mlp.input_linear.weight",), ("shared_mlp.output_linear.weight",)
    return {
        "shared_expert.gate.weight": replace(gate, fused_sources=fused),
        "shared_expert.up.weight": replace(up, fused_sources=fused, fused_part=1),
        "shared_expert.down.weight": replace(down, sources=down.sources + output),
    }


def _linear(name: str, source: str, shape: tuple[int, int], axes: Axes, has_bias: bool) -> Weights:
    """shape: [outputs, inputs]."""
    matrix = Weight((f"{source}.weight",), shape, axes, is_matrix=True)
    bias = Weight((f"{source}.bias",), shape[:1], axes[:1])
    return {f"{name}.weight": matrix} | ({f"{name}.bias": bias} if has_bias else {})


def _under(prefixes: Sequence[str], weight: Weight) -> Weight:
    sources, fused_sources = (
        tuple(prefix + name for prefix in prefixes for name in names)
        for names in (weight.sources, weight.fused_sources)
    )
    return replace(weight, sources=sources, fused_sources=fused_sources)


def _with_fp8_block(checkpoint: Fp8Checkpoint | None, weight: Weight) -> Weight:
    """Any other weight that a checkpoint has in FP8 is dequantized while it loads."""
    if checkpoint is None or not weight.is_matrix:
        return weight
    names = (*weight.sources, *weight.fused_sources)
    modules = tuple(name.format(expert=0).removesuffix(".weight") for name in names)
    is_fp8 = _any_matches(checkpoint.targets, modules) and not _any_matches(
        checkpoint.ignored, modules
    )
    return replace(weight, fp8_block=checkpoint.block) if is_fp8 else weight


@lru_cache(maxsize=4096)
def _any_matches(patterns: tuple[str, ...], names: tuple[str, ...]) -> bool:
    return bool(patterns) and any(map(re.compile("|".join(patterns)).match, names))
