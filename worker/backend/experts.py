"""One device's part of a mixture of experts, around a back end's grouped matrix product.

Each pair of a token and a chosen expert is one row, so no routing changes a shape or drops a token.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..models.spec import Activation
from .tensors import scales_name

# (rows sorted by expert, the experts' matrices, their scales, each expert's count of rows) to rows.
GroupedMatmul = Callable[[Array, Array, Array | None, Array], Array]

_ACTIVATIONS = {"silu": jax.nn.silu, "gelu_pytorch_tanh": jax.nn.gelu}


class ExpertWeights[T](NamedTuple):
    """Each is stacked over the experts. Scales are None unless the matrix is quantized."""

    gate: T
    gate_scales: T | None
    up: T
    up_scales: T | None
    down: T
    down_scales: T | None


def expert_weights[T](tensors: Mapping[str, T], name: str) -> ExpertWeights[T]:
    """Those of the experts that are declared under `name`."""
    gate, up, down = (
        (tensors[f"{name}.{part}"], tensors.get(scales_name(f"{name}.{part}")))
        for part in ("gate", "up", "down")
    )
    return ExpertWeights(*gate, *up, *down)


def fused_experts(
    grouped_matmul: GroupedMatmul,
    x: Array,  # [tokens, hidden]
    topk_ids: Array,  # [tokens, top_k], counted from this device's first expert
    topk_weights: Array,  # [tokens, top_k]
    weights: ExpertWeights[Array],
    activation: Activation = "silu",
) -> Array:
    """[tokens, hidden]: the weighted sum of the chosen experts that this device has."""
    num_experts, top_k = len(weights.gate), topk_ids.shape[1]
    is_local = (topk_ids >= 0) & (topk_ids < num_experts)
    # Padding and other devices' experts sort last, where no group covers them.
    experts = jnp.where(is_local, topk_ids, num_experts).reshape(-1)
    order = jnp.argsort(experts)
    sizes = (experts == jnp.arange(num_experts)[:, None]).sum(1)

    rows = x[order // top_k]
    gate = grouped_matmul(rows, weights.gate, weights.gate_scales, sizes)
    up = grouped_matmul(rows, weights.up, weights.up_scales, sizes)
    inner = _ACTIVATIONS[activation](gate) * up
    rows = grouped_matmul(inner, weights.down, weights.down_scales, sizes)

    weighted = rows[jnp.argsort(order).reshape(-1, top_k)] * topk_weights[..., None]
    return jnp.where(is_local[..., None], weighted, 0).sum(1).astype(x.dtype)
