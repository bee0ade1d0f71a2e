"""The image encoder of Idefics3 and SmolVLM: a SigLIP tower, a pixel shuffle and one matrix.

The model can mask the padding of a tile, but its processor stretches every picture to whole
tiles, so there is never any.
"""

import torch

from ...backend.tensors import Tensors
from ..spec import VisionSpec
from .transformer import project, siglip


def encode(spec: VisionSpec, weights: Tensors, patches: torch.Tensor) -> torch.Tensor:
    """[tiles, patches, height * width * 3] to [tiles, tokens_per_tile, output]."""
    return project(weights, "proj", _shuffle(spec, siglip(spec, weights, patches)))


def _shuffle(spec: VisionSpec, hidden: torch.Tensor) -> torch.Tensor:
    """Joins each square of patches, row by row, into one token."""
    tiles, squares = len(hidden), spec.patches_per_side // spec.shuffle
    grid = hidden.reshape(tiles, squares, spec.shuffle, squares, -1)
    return grid.transpose(2, 3).reshape(tiles, spec.tokens_per_tile, -1)
