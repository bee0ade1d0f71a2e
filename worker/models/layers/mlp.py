"""The MLP of a layer."""

import torch

from ...backend.linear import linear
from ...backend.tensors import Tensors
from ..spec import DenseMlpSpec
from .activations import ACTIVATIONS


def dense_mlp(spec: DenseMlpSpec, weights: Tensors, name: str, x: torch.Tensor) -> torch.Tensor:
    """[tokens, hidden] to [tokens, hidden]."""
    gate, up = (linear(x, weights, f"{name}.{part}") for part in ("gate", "up"))
    return linear(ACTIVATIONS[spec.activation](gate) * up, weights, f"{name}.down")
