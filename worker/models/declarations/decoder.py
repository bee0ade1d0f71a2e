"""The weights of the embedding, of each layer and of the head, under a checkpoint's prefixes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from ..spec import DecoderSpec, Fp8Checkpoint, LayerSpec
from .mixers import mixer_weights
from .mlps import mlp_weights
from .weight import Weight, Weights, norm_weight


def embedding_weights(spec: DecoderSpec) -> Weights:
    # A checkpoint may keep a tied matrix under either of its names.
    sources = spec.embedding_names + (spec.head_names if spec.tied_embeddings else ())
    shape = (spec.vocab_size, spec.hidden_size)
    weight = Weight(sources, shape, ("vocab", None), is_tied_head=spec.tied_embeddings)
    return {"embedding.weight": weight}


def layer_weights(spec: DecoderSpec, index: int) -> Weights:
    layer, hidden = spec.layers[index], spec.hidden_size
    weights = mixer_weights(layer.mixer, hidden) | mlp_weights(layer.mlp, hidden)
    weights |= _norm_weights(layer, hidden)
    if layer.has_layer_scalar:
        weights["layer_scalar"] = Weight(("layer_scalar",), (1,))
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


def _norm_weights(layer: LayerSpec, hidden: int) -> Weights:
    sources = {"attention_norm": "input", "mlp_norm": "post_attention"}
    if layer.output_norm:
        sources |= {
            "mixer_output_norm": "post_attention",
            "mlp_norm": "pre_feedforward",
            "mlp_output_norm": "post_feedforward",
        }
    return {name: norm_weight(f"{source}_layernorm", hidden) for name, source in sources.items()}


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
