"""Normalization, which is computed in float32 whatever the model's dtype."""

import torch

from ..spec import RmsNormSpec


def rms_norm(spec: RmsNormSpec, x: torch.Tensor, scale: torch.Tensor | None = None) -> torch.Tensor:
    """x: [..., size]. scale: [size]."""
    wide = x.float()
    normal = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + spec.eps)
    if scale is None:
        return normal.to(x.dtype)
    if spec.zero_centered:
        return (normal * (1 + scale.float())).to(x.dtype)
    return normal.to(x.dtype) * scale
