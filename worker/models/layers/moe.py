"""A mixture of experts: its router and its shared expert. The back end runs the routed ones."""

from collections.abc import Callable

import torch

from ...backend.linear import linear
from ...backend.tensors import Tensors
from ..spec import MoeSpec
from .mlp import dense_mlp

# The weighted sum of a layer's chosen experts: (x, topk_ids, topk_weights) to the shape of x.
RunExperts = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def moe(
    spec: MoeSpec, weights: Tensors, name: str, x: torch.Tensor, run_experts: RunExperts
) -> torch.Tensor:
    """[tokens, hidden] to [tokens, hidden]."""
    probabilities = linear(x, weights, f"{name}.router").float().softmax(-1)
    topk_weights, topk_ids = probabilities.topk(spec.top_k)
    if spec.renormalize:
        topk_weights = topk_weights / topk_weights.sum(-1, keepdim=True)
    routed = run_experts(x, topk_ids.int(), topk_weights)
    if spec.shared_expert is None:
        return routed
    shared = dense_mlp(weights, f"{name}.shared_expert", x)
    if spec.has_shared_expert_gate:
        shared = shared * linear(x, weights, f"{name}.shared_expert_gate").sigmoid()
    return routed + shared
