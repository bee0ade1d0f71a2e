"""The vision transformer that CLIP and SigLIP share, as functions of a dict of weights."""

import torch
from torch.nn import functional

from ...backend.linear import linear
from ...backend.tensors import Tensors
from ..layers.activations import ACTIVATIONS
from ..spec import VisionSpec


def embed_patches(weights: Tensors, patches: torch.Tensor) -> torch.Tensor:
    """[tiles, patches, height * width * 3] to [tiles, patches, hidden]. The checkpoint's
    convolution steps by its own size, which makes it one product of matrices."""
    name = "vision.embeddings.patch_embedding"
    matrix = weights[f"{name}.weight"].permute(0, 2, 3, 1).flatten(1)
    return functional.linear(patches.to(matrix.dtype), matrix, weights.get(f"{name}.bias"))


def add_positions(weights: Tensors, hidden: torch.Tensor) -> torch.Tensor:
    return hidden + weights["vision.embeddings.position_embedding.weight"]


def embed_siglip(spec: VisionSpec, weights: Tensors, patches: torch.Tensor) -> torch.Tensor:
    """[tiles, patches, height * width * 3] to [tiles, patches, hidden]."""
    return add_positions(weights, embed_patches(weights, patches))


def attention_sublayer(
    spec: VisionSpec, weights: Tensors, name: str, hidden: torch.Tensor
) -> torch.Tensor:
    """hidden: [tiles, tokens, hidden]. No tile sees another, so a padded one is inert."""
    x = layer_norm(spec, weights, f"{name}.layer_norm1", hidden)
    return hidden + _attention(spec, weights, f"{name}.self_attn", x)


def mlp_sublayer(
    spec: VisionSpec, weights: Tensors, name: str, hidden: torch.Tensor
) -> torch.Tensor:
    x = layer_norm(spec, weights, f"{name}.layer_norm2", hidden)
    x = ACTIVATIONS[spec.activation](project(weights, f"{name}.mlp.fc1", x))
    return hidden + project(weights, f"{name}.mlp.fc2", x)


def project(weights: Tensors, name: str, x: torch.Tensor) -> torch.Tensor:
    """[tiles, tokens, inputs] to [tiles, tokens, outputs]."""
    return linear(x, weights, f"vision.{name}")


def layer_norm(spec: VisionSpec, weights: Tensors, name: str, x: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    centred = wide - wide.mean(-1, keepdim=True)
    normal = centred * torch.rsqrt((centred * centred).mean(-1, keepdim=True) + spec.norm_eps)
    return normal.to(x.dtype) * weights[f"vision.{name}.weight"] + weights[f"vision.{name}.bias"]


def _attention(spec: VisionSpec, weights: Tensors, name: str, x: torch.Tensor) -> torch.Tensor:
    q, k, v = (
        project(weights, f"{name}.{p}_proj", x).unflatten(2, (spec.num_heads, -1)).transpose(1, 2)
        for p in "qkv"
    )
    scores = (q * q.shape[-1] ** -0.5) @ k.transpose(2, 3)
    attended = scores.float().softmax(-1).to(x.dtype) @ v
    return project(weights, f"{name}.out_proj", attended.transpose(1, 2).flatten(2))
