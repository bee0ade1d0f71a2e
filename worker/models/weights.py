"""The weights that a decoder declares. Loading, sharding and sizes all follow from these.

Nothing here needs torch, so the launcher and the ingress can size a model without importing it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .spec import DecoderSpec, DenseMlpSpec, FullAttentionSpec, MixerSpec

# What each dimension of a tensor counts: "heads", "kv_heads", "mlp", "vocab" or None.
Axes = tuple[str | None, ...]


@dataclass(frozen=True)
class Weight:
    # The names that a checkpoint may have for it. The first that exists is read.
    sources: tuple[str, ...]
    shape: tuple[int, ...]
    axes: Axes = ()
    # True for the [outputs, inputs] matrix of a linear layer.
    is_matrix: bool = False
    # Whose heads it holds, if an axis counts "heads" or "kv_heads".
    mixer: MixerSpec | None = None
    # If any are listed, only these rows of the checkpoint's tensor are stored.
    rows: tuple[int, ...] = ()


# By the name under which the forward pass finds each.
Weights = dict[str, Weight]


def embedding_weights(spec: DecoderSpec) -> Weights:
    # A checkpoint may keep a tied matrix under either of its names.
    sources = spec.embedding_names + (spec.head_names if spec.tied_embeddings else ())
    shape = (spec.vocab_size, spec.hidden_size)
    return {"embedding.weight": Weight(sources, shape, ("vocab", None))}


def layer_weights(spec: DecoderSpec, index: int) -> Weights:
    layer, hidden = spec.layers[index], spec.hidden_size
    weights = _attention_weights(layer.mixer, hidden) | _mlp_weights(layer.mlp, hidden)
    weights["attention_norm"] = Weight(("input_layernorm.weight",), (hidden,))
    weights["mlp_norm"] = Weight(("post_attention_layernorm.weight",), (hidden,))
    prefixes = [f"{prefix}layers.{index}." for prefix in spec.prefixes]
    return {f"layers.{index}.{name}": _under(prefixes, each) for name, each in weights.items()}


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
    return weights


def _mlp_weights(spec: DenseMlpSpec, hidden: int) -> Weights:
    size = spec.intermediate_size
    return (
        _linear("gate", "mlp.gate_proj", (size, hidden), ("mlp", None), spec.bias)
        | _linear("up", "mlp.up_proj", (size, hidden), ("mlp", None), spec.bias)
        | _linear("down", "mlp.down_proj", (hidden, size), (None, "mlp"), spec.bias)
    )


def _linear(name: str, source: str, shape: tuple[int, int], axes: Axes, has_bias: bool) -> Weights:
    """shape: [outputs, inputs]."""
    matrix = Weight((f"{source}.weight",), shape, axes, is_matrix=True)
    bias = Weight((f"{source}.bias",), shape[:1], axes[:1])
    return {f"{name}.weight": matrix} | ({f"{name}.bias": bias} if has_bias else {})


def _under(prefixes: Sequence[str], weight: Weight) -> Weight:
    sources = tuple(prefix + source for prefix in prefixes for source in weight.sources)
    return replace(weight, sources=sources)
