"""The projections around attention. The back end's paged kernel runs between them."""

import torch

from ...backend.linear import linear
from ...backend.tensors import Tensors
from ...weights.formats import FP8_MAX
from ..spec import FullAttentionSpec
from .norm import rms_norm
from .rotary import rotate


def project_qkv(
    spec: FullAttentionSpec, weights: Tensors, name: str, x: torch.Tensor, rotary: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """x: [tokens, hidden]. rotary: [tokens, head_dim]. Each result is [tokens, heads, head_dim]."""
    q, k, v = (linear(x, weights, f"{name}.{p}").reshape(len(x), -1, spec.head_dim) for p in "qkv")
    if spec.qk_norm:
        q = rms_norm(spec.qk_norm, q, weights[f"{name}.q_norm"])
        k = rms_norm(spec.qk_norm, k, weights[f"{name}.k_norm"])
    q, k = rotate(q, rotary), rotate(k, rotary)
    if spec.scale is not None:
        # The kernels divide by the root of the head's size.
        q = (q.float() * (spec.scale * spec.head_dim**0.5)).to(q.dtype)
    if spec.fp8_cache:
        # The kernels round to FP8, which has NaN in place of what is out of its range.
        k_scale, v_scale = weights[f"{name}.k_scale"], weights[f"{name}.v_scale"]
        q = (q * k_scale).to(q.dtype)
        k, v = ((x / scale).clamp(-FP8_MAX, FP8_MAX) for x, scale in ((k, k_scale), (v, v_scale)))
    return q, k, v


def project_output(
    spec: FullAttentionSpec, weights: Tensors, name: str, attended: torch.Tensor
) -> torch.Tensor:
    """[tokens, heads, head_dim] to [tokens, hidden]."""
    if spec.fp8_cache:
        attended = (attended * weights[f"{name}.v_scale"]).to(attended.dtype)
    return linear(attended.reshape(len(attended), -1), weights, f"{name}.out")
