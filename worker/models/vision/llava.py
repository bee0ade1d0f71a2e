"""LLaVA 1.5's image encoder: a CLIP tower, read before its last layers, and a two-layer MLP."""

import torch

from ...backend.tensors import Tensors
from ..layers.activations import ACTIVATIONS
from ..spec import VisionSpec
from .transformer import add_positions, embed_patches, layer_norm, project


def embed(spec: VisionSpec, weights: Tensors, patches: torch.Tensor) -> torch.Tensor:
    """[tiles, patches, height * width * 3] to [tiles, 1 + patches, hidden]."""
    class_token = weights["vision.embeddings.class_embedding"].expand(len(patches), 1, -1)
    hidden = torch.cat([class_token, embed_patches(weights, patches)], dim=1)
    return layer_norm(spec, weights, "pre_layrnorm", add_positions(weights, hidden))


def projector(spec: VisionSpec, weights: Tensors, hidden: torch.Tensor) -> torch.Tensor:
    """The last layer's hidden states to [tiles, tokens_per_tile, output]."""
    # This drops the class token, unless the config counts it among a tile's tokens.
    features = hidden[:, -spec.tokens_per_tile :]
    activate = ACTIVATIONS[spec.projector_activation]
    x = activate(project(weights, "linear_1", features))
    return project(weights, "linear_2", x)
