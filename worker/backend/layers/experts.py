"""One device's part of a mixture of experts, around a back end's grouped matrix product.

Each pair of a token and a chosen expert is one row, so no routing changes a shape or drops a token.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...models.spec import ClampedSwiglu, ExpertActivation
from ..tensors import scales_name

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
    gate_bias: T | None = None
    up_bias: T | None = None
    down_bias: T | None = None


def expert_weights[T](tensors: Mapping[str, T], name: str) -> ExpertWeights[T]:
    """Those of the experts that are declared under `name`."""
    gate, up, down = (
        (tensors[f"{name}.{part}"], tensors.get(scales_name(f"{name}.{part}")))
        for part in ("gate", "up", "down")
    )
    biases = (tensors.get(f"{name}.{part}_bias") for part in ("gate", "up", "down"))
    return ExpertWeights(*gate, *up, *down, *biases)


def fused_experts(
    grouped_matmul: GroupedMatmul,
    x: Array,  # [tokens, hidden]
    topk_ids: Array,  # [tokens, top_k], counted from this device's first expert
    topk_weights: Array,  # [tokens, top_k]
    weights: ExpertWeights[Array],
    activation: ExpertActivation = "silu",
) -> Array:
    """[tokens, hidden]: the weighted sum of the chosen experts that this device has."""
    num_experts, top_k = len(weights.gate), topk_ids.shape[1]
    is_local = (topk_ids >= 0) & (topk_ids < num_experts)
    # Padding and other devices' experts sort last, where no group covers them.
    experts = jnp.where(is_local, topk_ids, num_experts).reshape(-1)
    order = jnp.argsort(experts)
    sizes = (experts == jnp.arange(num_experts)[:, None]).sum(1)

    def project(rows: Array, matrices: Array, scales: Array | None, bias: Array | None) -> Array:
        out = grouped_matmul(rows, matrices, scales, sizes)
        return out if bias is None else out + jnp.take(bias, experts[order], axis=0, mode="clip")

    rows = x[order // top_k]
    gate = project(rows, weights.gate, weights.gate_scales, weights.gate_bias)
    up = project(rows, weights.up, weights.up_scales, weights.up_bias)
    inner = _gated(activation, gate, up)
    # A TPU's matrices are padded.
    rows = project(inner, weights.down, weights.down_scales, weights.down_bias)[:, : x.shape[1]]

    weighted = rows[jnp.argsort(order).reshape(-1, top_k)] * topk_weights[..., None]
    return jnp.where(is_local[..., None], weighted, 0).sum(1).astype(x.dtype)


def _gated(activation: ExpertActivation, gate: Array, up: Array) -> Array:
    if not isinstance(activation, ClampedSwiglu):
        return _ACTIVATIONS[activation](gate) * up
    gate, up = gate.clip(max=activation.limit), up.clip(-activation.limit, activation.limit)
    return gate * jax.nn.sigmoid(activation.alpha * gate) * (up + 1)
