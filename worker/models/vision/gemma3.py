"""Gemma 3's image encoder: a SigLIP tower, average pooling, a norm and one matrix."""

import torch

from ...backend.tensors import Tensors
from ..layers.norm import rms_norm
from ..spec import RmsNormSpec, VisionSpec
from .transformer import layer_norm


def projector(spec: VisionSpec, weights: Tensors, hidden: torch.Tensor) -> torch.Tensor:
    """The last layer's [tiles, patches, hidden] to [tiles, tokens_per_tile, output]."""
    norm = RmsNormSpec(spec.norm_eps, zero_centered=True)
    pooled = _pool(spec, layer_norm(spec, weights, "post_layernorm", hidden))
    x = rms_norm(norm, pooled, weights["vision.mm_soft_emb_norm.weight"])
    return x @ weights["vision.mm_input_projection_weight"]


def _pool(spec: VisionSpec, hidden: torch.Tensor) -> torch.Tensor:
    """Each token is the mean of a square of patches."""
    squares = spec.patches_per_side // spec.shuffle
    grid = hidden.reshape(len(hidden), squares, spec.shuffle, squares, spec.shuffle, -1)
    return grid.float().mean((2, 4)).flatten(1, 2).to(hidden.dtype)
