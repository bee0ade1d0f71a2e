"""Gemma 3's image encoder: a SigLIP tower, average pooling, a norm and one matrix."""

import torch

from ...backend.tensors import Tensors
from ..layers.norm import rms_norm
from ..spec import RmsNormSpec, VisionSpec
from .transformer import siglip


def encode(spec: VisionSpec, weights: Tensors, patches: torch.Tensor) -> torch.Tensor:
    """[tiles, patches, height * width * 3] to [tiles, tokens_per_tile, output]."""
    norm = RmsNormSpec(spec.norm_eps, zero_centered=True)
    pooled = _pool(spec, siglip(spec, weights, patches))
    x = rms_norm(norm, pooled, weights["vision.mm_soft_emb_norm.weight"])
    return x @ weights["vision.mm_input_projection_weight"]


def _pool(spec: VisionSpec, hidden: torch.Tensor) -> torch.Tensor:
    """Each token is the mean of a square of patches."""
    squares = spec.patches_per_side // spec.shuffle
    grid = hidden.reshape(len(hidden), squares, spec.shuffle, squares, spec.shuffle, -1)
    return grid.float().mean((2, 4)).flatten(1, 2).to(hidden.dtype)
