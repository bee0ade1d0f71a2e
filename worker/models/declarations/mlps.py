"""The weights of a dense MLP, and of a mixture of experts."""

from dataclasses import replace

from ..spec import DenseMlpSpec, MlpSpec, MoeSpec
from .weight import Axes, Weight, Weights, fused, interleaved, linear_weights, norm_weight

# Checkpoints name the tensors of a mixture of experts by their family and their age.
_ROUTERS = (
    "mlp.gate.weight",
    "mlp.router.weight",
    "router.proj.weight",
    "block_sparse_moe.gate.weight",
    "block_sparse_moe.router.weight",
    "block_sparse_moe.router.layer.weight",
)
_STACKED_GATE_UP, _STACKED_DOWN = (
    (
        *(f"{module}experts.{name}" for module in ("mlp.", "block_sparse_moe.", "")),
        f"block_sparse_moe.{old}.weight",
    )
    for name, old in (("gate_up_proj", "input_linear"), ("down_proj", "output_linear"))
)


def mlp_weights(spec: MlpSpec, hidden: int) -> Weights:
    if isinstance(spec, DenseMlpSpec):
        return _dense_weights(spec, hidden, "mlp")
    # A router's rounding would change which experts run, so it is no matrix to quantize.
    weights = {"router.weight": Weight(_ROUTERS, (spec.num_experts, hidden))}
    weights |= (_interleaved_weights if spec.is_interleaved else _routed_weights)(spec, hidden)
    if spec.bias:
        weights |= _bias_weights(spec, hidden)
    if spec.shared_expert:
        module = "mlp" if spec.branch_norm else "mlp.shared_expert"
        weights |= _shared_expert_weights(spec.shared_expert, hidden, module)
    if spec.has_shared_expert_gate:
        gate = Weight(("mlp.shared_expert_gate.weight",), (1, hidden))
        weights["shared_expert_gate.weight"] = gate
    if spec.branch_norm:
        weights |= {
            "router_norm": Weight(("router.scale",), (hidden,)),
            "expert_scales": Weight(("router.per_expert_scale",), (spec.num_experts,)),
            "experts_norm": norm_weight("pre_feedforward_layernorm_2", hidden),
            "experts_output_norm": norm_weight("post_feedforward_layernorm_2", hidden),
            "shared_expert_output_norm": norm_weight("post_feedforward_layernorm_1", hidden),
        }
    return weights


def _dense_weights(spec: DenseMlpSpec, hidden: int, module: str) -> Weights:
    size = spec.intermediate_size
    return (
        linear_weights("gate", f"{module}.gate_proj", (size, hidden), ("mlp", None), spec.bias)
        | linear_weights("up", f"{module}.up_proj", (size, hidden), ("mlp", None), spec.bias)
        | linear_weights("down", f"{module}.down_proj", (hidden, size), (None, "mlp"), spec.bias)
    )


def _routed_weights(spec: MoeSpec, hidden: int) -> Weights:
    experts, size = spec.num_experts, spec.intermediate_size

    def sources(name: str, mixtral_name: str) -> tuple[str, ...]:
        return (
            f"mlp.experts.{{expert}}.{name}_proj.weight",
            f"experts.{{expert}}.{name}_proj.weight",
            f"block_sparse_moe.experts.{{expert}}.{mixtral_name}.weight",
        )

    shape, axes = (experts, size, hidden), ("experts", "expert_mlp", None)
    halves = [Weight(sources(*each), shape, axes, True) for each in (("gate", "w1"), ("up", "w3"))]
    gate, up = fused(_STACKED_GATE_UP, halves)
    shape, axes = (experts, hidden, size), ("experts", None, "expert_mlp")
    return {
        "experts.gate": gate,
        "experts.up": up,
        "experts.down": Weight(sources("down", "w2") + _STACKED_DOWN, shape, axes, True),
    }


def _interleaved_weights(spec: MoeSpec, hidden: int) -> Weights:
    experts, size = spec.num_experts, spec.intermediate_size

    def matrix(name: str, shape: tuple[int, int], axes: Axes) -> Weight:
        source = f"mlp.experts.{name}_blocks" if spec.is_mxfp4 else f"mlp.experts.{name}"
        weight = Weight((source,), (experts, *shape), ("experts", *axes), is_matrix=True)
        return replace(
            weight, of_mxfp4_experts=spec.is_mxfp4, is_source_transposed=not spec.is_mxfp4
        )

    gate, up = interleaved(matrix("gate_up_proj", (size, hidden), ("expert_mlp", None)))
    down = matrix("down_proj", (hidden, size), (None, "expert_mlp"))
    return {"experts.gate": gate, "experts.up": up, "experts.down": down}


def _bias_weights(spec: MoeSpec, hidden: int) -> Weights:
    def bias(name: str, size: int, axis: str | None) -> Weight:
        sources, shape = (f"mlp.experts.{name}_bias",), (spec.num_experts, size)
        return Weight(sources, shape, ("experts", axis), of_mxfp4_experts=spec.is_mxfp4)

    gate, up = interleaved(bias("gate_up_proj", spec.intermediate_size, "expert_mlp"))
    return {
        "router.bias": Weight(("mlp.router.bias",), (spec.num_experts,)),
        "experts.gate_bias": gate,
        "experts.up_bias": up,
        "experts.down_bias": bias("down_proj", hidden, None),
    }


def _shared_expert_weights(spec: DenseMlpSpec, hidden: int, module: str) -> Weights:
    """Under `module`, or Granite's names."""
    *halves, down = _dense_weights(spec, hidden, module).values()
    gate, up = fused(("shared_mlp.input_linear.weight",), halves)
    down = replace(down, sources=(*down.sources, "shared_mlp.output_linear.weight"))
    return {
        "shared_expert.gate.weight": gate,
        "shared_expert.up.weight": up,
        "shared_expert.down.weight": down,
    }
