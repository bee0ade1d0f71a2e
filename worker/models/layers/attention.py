"""The projections around attention. The back end's paged kernel runs between them."""

import torch

from ...backend.linear import linear
from ...backend.tensors import Tensors
from ...weights.formats import FP8_MAX
from ..spec import AttentionSpec
from .context import LayerContext
from .norm import rms_norm
from .rotary import rotate


def attention(
    spec: AttentionSpec, weights: Tensors, name: str, x: torch.Tensor, context: LayerContext
) -> torch.Tensor:
    """[tokens, hidden] to [tokens, hidden]."""

    def project(part: str, width: int = spec.head_dim) -> torch.Tensor:
        return linear(x, weights, f"{name}.{part}").reshape(len(x), -1, width)

    if spec.has_output_gate:
        q, gate = project("q", 2 * spec.head_dim).chunk(2, dim=-1)
    else:
        q, gate = project("q"), None
    k = project("k")
    v = k if spec.k_eq_v else project("v")
    if spec.qk_norm:
        q = rms_norm(spec.qk_norm, q, weights[f"{name}.q_norm"])
        k = rms_norm(spec.qk_norm, k, weights[f"{name}.k_norm"])
    if spec.v_norm:
        v = rms_norm(spec.v_norm, v)
    q, k = rotate(q, context.rotary), rotate(k, context.rotary)
    if spec.scale is not None:
        # The kernels divide by the root of the head's size.
        q = (q.float() * (spec.scale * spec.head_dim**0.5)).to(q.dtype)
    attended = _attend(spec, weights, name, q, k, v, context)
    if gate is not None:
        attended = attended * gate.sigmoid()
    return linear(attended.flatten(1), weights, f"{name}.out")


def _attend(
    spec: AttentionSpec,
    weights: Tensors,
    name: str,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    context: LayerContext,
) -> torch.Tensor:
    sinks = weights[f"{name}.sinks"] if spec.has_sinks else None
    if spec.cache_dtype != "fp8":
        return context.attend(q, k, v, sinks)
    # The kernels round to FP8, which has NaN in place of what is out of its range.
    k_scale, v_scale = weights[f"{name}.k_scale"], weights[f"{name}.v_scale"]
    k, v = ((x / scale).clamp(-FP8_MAX, FP8_MAX) for x, scale in ((k, k_scale), (v, v_scale)))
    return (context.attend((q * k_scale).to(q.dtype), k, v, sinks) * v_scale).to(q.dtype)
