"""The projections around a gated delta net. The back end runs its convolution and recurrence."""

import torch

from ...backend.linear import linear
from ...backend.tensors import Tensors
from ..spec import GatedDeltaNetSpec
from .context import DeltaNetInputs, LayerContext
from .norm import rms_norm


def gated_delta_net(
    spec: GatedDeltaNetSpec, weights: Tensors, name: str, x: torch.Tensor, context: LayerContext
) -> torch.Tensor:
    """[tokens, hidden] to [tokens, hidden]."""
    projected = [linear(x, weights, f"{name}.{part}") for part in "qkvba"]
    constants = [weights[f"{name}.{part}"] for part in DeltaNetInputs._fields[len(projected) :]]
    mixed = context.gated_delta_rule(DeltaNetInputs(*projected, *constants))
    mixed = rms_norm(spec.output_norm, mixed, weights[f"{name}.delta_norm"]).flatten(1)
    gate = torch.nn.functional.silu(linear(x, weights, f"{name}.z").float())
    return linear((mixed * gate).to(x.dtype), weights, f"{name}.out")
