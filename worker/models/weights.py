"""How a model declares its weights, and the one way in which it multiplies by them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..tensors import Tensors


@dataclass(frozen=True)
class Weight:
    # The names that a checkpoint may have for it. The first that exists is read.
    sources: tuple[str, ...]
    shape: tuple[int, ...]
    # As in TensorSpec.
    axes: tuple[str | None, ...] = ()
    # True for the [outputs, inputs] matrix of a `linear`.
    is_matrix: bool = False


def declare_linear(
    name: str,
    sources: Sequence[str],
    shape: tuple[int, int],
    *,
    bias: bool,
    axes: tuple[str | None, str | None] = (None, None),
) -> dict[str, Weight]:
    """The weights that `linear` needs under `name`. `shape` is [outputs, inputs]."""
    matrix = Weight(tuple(f"{source}.weight" for source in sources), shape, axes, is_matrix=True)
    weights = {f"{name}.weight": matrix}
    if bias:
        biases = tuple(f"{source}.bias" for source in sources)
        weights[f"{name}.bias"] = Weight(biases, shape[:1], axes[:1])
    return weights


def linear(x: torch.Tensor, weights: Tensors, name: str) -> torch.Tensor:
    """[rows, inputs] to [rows, outputs]."""
    matrix, scales = weights[f"{name}.weight"], weights.get(f"{name}.weight.scales")
    y = (matrix @ x.T).T if scales is None else (matrix.to(x.dtype) @ x.T).T * scales
    bias = weights.get(f"{name}.bias")
    return y if bias is None else y + bias
