"""A mixture of experts: its router and its shared expert. The back end runs the routed ones."""

import torch

from ...backend.linear import linear
from ...backend.tensors import Tensors
from ..spec import MoeSpec, RmsNormSpec
from .context import LayerContext
from .mlp import dense_mlp
from .norm import rms_norm


def moe(
    spec: MoeSpec, weights: Tensors, name: str, x: torch.Tensor, context: LayerContext
) -> torch.Tensor:
    """[tokens, hidden] to [tokens, hidden]."""
    routed = context.run_experts(x, *_route(spec, weights, name, x))
    if spec.shared_expert is None:
        return routed
    shared = dense_mlp(spec.shared_expert, weights, f"{name}.shared_expert", x)
    if spec.has_shared_expert_gate:
        shared = shared * linear(x, weights, f"{name}.shared_expert_gate").sigmoid()
    return routed + shared


def moe_with_branch_norms(
    spec: MoeSpec, weights: Tensors, name: str, hidden: torch.Tensor, context: LayerContext
) -> torch.Tensor:
    """As `moe`, but it takes hidden states that are not yet normalized."""
    assert spec.branch_norm and spec.shared_expert
    norm: RmsNormSpec = spec.branch_norm

    def normalized(x: torch.Tensor, part: str) -> torch.Tensor:
        return rms_norm(norm, x, weights[f"{name}.{part}"])

    x = normalized(hidden, "router_norm") * hidden.shape[1] ** -0.5
    topk_ids, topk_weights = _route(spec, weights, name, x)
    scales = weights[f"{name}.expert_scales"].index_select(0, topk_ids.flatten())
    topk_weights = topk_weights * scales.reshape(topk_ids.shape)
    routed = context.run_experts(normalized(hidden, "experts_norm"), topk_ids, topk_weights)
    x = normalized(hidden, "mlp_norm")
    shared = dense_mlp(spec.shared_expert, weights, f"{name}.shared_expert", x)
    return normalized(shared, "shared_expert_output_norm") + normalized(
        routed, "experts_output_norm"
    )


def _route(
    spec: MoeSpec, weights: Tensors, name: str, x: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's experts and their weights, both [tokens, top_k]."""
    probabilities = linear(x, weights, f"{name}.router").float().softmax(-1)
    topk_weights, topk_ids = probabilities.topk(spec.top_k)
    if spec.renormalize:
        topk_weights = topk_weights / topk_weights.sum(-1, keepdim=True)
    return topk_ids.int(), topk_weights
