"""Rotary position embeddings."""

import json

import torch

from ..hf_config import invalid
from ..spec import RopeScaling, RopeSpec


def rotary_table(spec: RopeSpec, length: int) -> torch.Tensor:
    """[length, head_dim] in float32: for each position the cosines, then the sines."""
    exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32) / spec.head_dim
    frequencies, factor = 1.0 / spec.theta**exponents, 1.0
    if spec.scaling:
        frequencies, factor = _scaled_frequencies(spec.scaling, spec.head_dim, length)
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * factor


def _scaled_frequencies(
    scaling: RopeScaling, head_dim: int, length: int
) -> tuple[torch.Tensor, float]:
    """Those of a sequence of `length`, and what the cosines and sines are multiplied by."""
    # These take a second to import, which a model without scaling is spared.
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = json.loads(scaling.parameters)
    config = LlamaConfig.from_dict(
        {
            "head_dim": head_dim,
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
    """x: [tokens, heads, head_dim]. rotary: [tokens, head_dim], rows of `rotary_table`."""
    cos, sin = rotary.unsqueeze(1).chunk(2, dim=-1)
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)
