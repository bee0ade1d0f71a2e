"""The forward pass of a decoder, as functions of its spec and a dict of weights."""

from collections.abc import Callable

import torch

from ..backend.linear import embedding, linear
from ..backend.tensors import Tensors
from .layers.attention import project_output, project_qkv
from .layers.mlp import dense_mlp
from .layers.moe import RunExperts, moe
from .layers.norm import rms_norm
from .spec import DecoderSpec, MoeSpec

# Attends over the layer's KV cache: (q, k, v), each [tokens, heads, head_dim], to the shape of q.
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def embed(spec: DecoderSpec, weights: Tensors, tokens: torch.Tensor) -> torch.Tensor:
    """[tokens] to [tokens, hidden]."""
    return _scaled(embedding(tokens, weights, "embedding"), spec.embedding_scale)


def layer(
    spec: DecoderSpec,
    weights: Tensors,
    index: int,
    hidden: torch.Tensor,
    rotary: torch.Tensor,
    attend: Attend,
    run_experts: RunExperts,
) -> torch.Tensor:
    """hidden: [tokens, hidden]. rotary: [tokens, head_dim]."""
    layer, name = spec.layers[index], f"layers.{index}"
    x = rms_norm(layer.mixer_norm, hidden, weights[f"{name}.attention_norm"])
    attended = attend(*project_qkv(layer.mixer, weights, name, x, rotary))
    x = project_output(layer.mixer, weights, name, attended)
    hidden = hidden + _scaled(x, layer.residual_scale)
    x = rms_norm(layer.mlp_norm, hidden, weights[f"{name}.mlp_norm"])
    if isinstance(layer.mlp, MoeSpec):
        x = moe(layer.mlp, weights, name, x, run_experts)
    else:
        x = dense_mlp(weights, name, x)
    return hidden + _scaled(x, layer.residual_scale)


def logits(spec: DecoderSpec, weights: Tensors, hidden: torch.Tensor) -> torch.Tensor:
    """[rows, hidden] to [rows, vocabulary] in float32."""
    x = rms_norm(spec.final_norm, hidden, weights["final_norm"])
    x = linear(x, weights, "embedding" if spec.tied_embeddings else "head")
    return _scaled(x.float(), spec.logit_scale)


def _scaled(x: torch.Tensor, scale: float) -> torch.Tensor:
    """In float32, where the constant is not rounded."""
    return x if scale == 1 else (x.float() * scale).to(x.dtype)
