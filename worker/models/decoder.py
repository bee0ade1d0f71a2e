"""The forward pass of a decoder, as functions of its spec and a dict of weights."""

import torch

from ..backend.linear import embedding, linear
from ..backend.tensors import Tensors
from .layers.attention import attention
from .layers.context import LayerContext
from .layers.gated_delta_net import gated_delta_net
from .layers.mlp import dense_mlp
from .layers.moe import moe, moe_with_branch_norms
from .layers.norm import rms_norm
from .spec import AttentionSpec, DecoderSpec, LayerSpec, MoeSpec


def embed(spec: DecoderSpec, weights: Tensors, tokens: torch.Tensor) -> torch.Tensor:
    """[tokens] to [tokens, hidden]."""
    return _scaled(embedding(tokens, weights, "embedding"), spec.embedding_scale)


def layer(
    spec: DecoderSpec, weights: Tensors, index: int, hidden: torch.Tensor, context: LayerContext
) -> torch.Tensor:
    """[tokens, hidden] to [tokens, hidden]."""
    layer, name = spec.layers[index], f"layers.{index}"
    for part, run in (("mixer", _mixer), ("mlp", _mlp)):
        x = run(layer, weights, name, hidden, context)
        if layer.output_norm:
            x = rms_norm(layer.output_norm, x, weights[f"{name}.{part}_output_norm"])
        hidden = hidden + _scaled(x, layer.residual_scale)
    return hidden * weights[f"{name}.layer_scalar"] if layer.has_layer_scalar else hidden


def logits(spec: DecoderSpec, weights: Tensors, hidden: torch.Tensor) -> torch.Tensor:
    """[rows, hidden] to [rows, vocabulary] in float32."""
    x = rms_norm(spec.final_norm, hidden, weights["final_norm"])
    x = linear(x, weights, "embedding" if spec.tied_embeddings else "head")
    x, cap = _scaled(x.float(), spec.logit_scale), spec.logit_softcap
    return (x / cap).tanh() * cap if cap else x


def _mixer(
    spec: LayerSpec, weights: Tensors, name: str, hidden: torch.Tensor, context: LayerContext
) -> torch.Tensor:
    x = rms_norm(spec.mixer_norm, hidden, weights[f"{name}.attention_norm"])
    if isinstance(spec.mixer, AttentionSpec):
        return attention(spec.mixer, weights, name, x, context)
    return gated_delta_net(spec.mixer, weights, name, x, context)


def _mlp(
    spec: LayerSpec, weights: Tensors, name: str, hidden: torch.Tensor, context: LayerContext
) -> torch.Tensor:
    if isinstance(spec.mlp, MoeSpec) and spec.mlp.branch_norm:
        return moe_with_branch_norms(spec.mlp, weights, name, hidden, context)
    x = rms_norm(spec.mlp_norm, hidden, weights[f"{name}.mlp_norm"])
    if isinstance(spec.mlp, MoeSpec):
        return moe(spec.mlp, weights, name, x, context)
    return dense_mlp(spec.mlp, weights, name, x)


def _scaled(x: torch.Tensor, scale: float) -> torch.Tensor:
    """In float32, where the constant is not rounded."""
    return x if scale == 1 else (x.float() * scale).to(x.dtype)
