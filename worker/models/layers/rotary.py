"""Rotary position embeddings."""

import json

import torch

from ..config_values import invalid
from ..spec import RopeScaling, RopeSpec


def rotary_table(spec: RopeSpec, length: int) -> torch.Tensor:
    """[length, rotary_dim] in float32: for each position the cosines, then the sines."""
    exponents = torch.arange(0, spec.rotary_dim, 2, dtype=torch.float32) / spec.rotary_dim
    frequencies, factor = 1.0 / spec.theta**exponents, 1.0
    if spec.scaling:
        frequencies, factor = _scaled_frequencies(spec.scaling, spec.rotary_dim, length)
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * factor


def _scaled_frequencies(
    scaling: RopeScaling, rotary_dim: int, length: int
) -> tuple[torch.Tensor, float]:
    """Those of a sequence of `length`, and what the cosines and sines are multiplied by."""
    # These take a second to import, which a model without scaling is spared.
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = json.loads(scaling.parameters)
    config = LlamaConfig.from_dict(
        {
            "head_dim": rotary_dim,
            "max_position_embeddings": scaling.max_position_embeddings,
            "rope_parameters": parameters,
        }
    )
    try:
        frequencies, factor = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, seq_len=length)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise invalid(f"rope_parameters {scaling.parameters:.200}: {error}") from None
    if not frequencies.isfinite().all():
        raise invalid(f"rope_parameters {scaling.parameters:.200} give no finite frequencies")
    return frequencies, factor


def rotate(x: torch.Tensor, rotary: torch.Tensor) -> torch.Tensor:
    """x: [tokens, heads, head_dim]. rotary: [tokens, rotary_dim], rows of `rotary_table`."""
    cos, sin = rotary.unsqueeze(1).chunk(2, dim=-1)
    wide, rotary_dim = x.float(), rotary.shape[1]
    first, second = wide[..., :rotary_dim].chunk(2, dim=-1)
    rest = [wide[..., rotary_dim:]] if rotary_dim < x.shape[-1] else []
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([*rotated, *rest], dim=-1).to(x.dtype)
