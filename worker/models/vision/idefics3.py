"""The image encoder of Idefics3 and SmolVLM: a SigLIP tower, a pixel shuffle and one matrix.

The model can mask the padding of a tile, but its processor stretches every picture to whole
tiles, so there is never any.
"""

import torch

from ...backend.tensors import Tensors
from ..spec import VisionSpec
from .transformer import layer_norm, project


def projector(spec: VisionSpec, weights: Tensors, hidden: torch.Tensor) -> torch.Tensor:
    """The last layer's [tiles, patches, hidden] to [tiles, tokens_per_tile, output]."""
    features = layer_norm(spec, weights, "post_layernorm", hidden)
    return project(weights, "proj", _shuffle(spec, features))


def _shuffle(spec: VisionSpec, hidden: torch.Tensor) -> torch.Tensor:
    """Joins each square of patches, row by row, into one token."""
    tiles, squares = len(hidden), spec.patches_per_side // spec.shuffle
    grid = hidden.reshape(tiles, squares, spec.shuffle, squares, -1)
    return grid.transpose(2, 3).reshape(tiles, spec.tokens_per_tile, -1)
