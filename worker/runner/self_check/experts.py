"""Checks the grouped product on a few small experts, stored and cut as the model's are."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
import torch

from ...backend.device import Device
from ...backend.layers.experts import expert_weights
from ...backend.registry import backend_for
from ...backend.tensors import (
    Graph,
    Tensors,
    TensorSpec,
    scales_name,
    to_numpy,
    torch_dtype,
    weight_specs,
)
from ...config import WorkerConfig
from ...models.declarations.decoder import layer_weights
from ...models.declarations.weight import Weight, Weights
from ...models.layers.activations import ACTIVATIONS
from ...models.spec import ClampedSwiglu, ExpertActivation, MoeSpec
from ...weights.formats import FP4_WORDS, FP8, FP8_BITS, TPU_LANES
from ...weights.quantization import dequantize, mxfp4_scales, unpack_fp4
from .base import Check, RunGraph, failure

_TOKENS, _TOP_K, _HIDDEN = 48, 2, 256
# Of the largest output. It leaves room for the rounding of bfloat16.
_TOLERANCE = 0.05


class _Experts(NamedTuple):
    weights: Weights
    activation: ExpertActivation


def _graph(config: WorkerConfig, number: int) -> Graph:
    backend, experts = backend_for(config), _small_experts(config)[number]
    reads = weight_specs(config.weight_format, experts.weights)

    def run_experts(resident: Tensors, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
        x, ids, topk_weights = inputs
        weights, specs = expert_weights(resident, "experts"), expert_weights(reads, "experts")
        return (backend.run_experts(x, ids, topk_weights, weights, specs, experts.activation),)

    choices = (TensorSpec((_TOKENS, _TOP_K), dtype) for dtype in ("int32", "float32"))
    inputs = (TensorSpec((_TOKENS, _HIDDEN), config.dtype), *choices)
    return Graph("check_experts", number, run_experts, inputs, reads)


def _run(config: WorkerConfig, number: int, device: Device, run: RunGraph) -> None:
    graph, generator = _graph(config, number), torch.Generator().manual_seed(0)
    stored = {name: _random(name, spec, generator) for name, spec in graph.reads.items()}
    x = (torch.randn(_TOKENS, _HIDDEN, generator=generator) / 32).to(torch_dtype(config.dtype))
    # Half of the tokens share an expert, and some choose none.
    ids = torch.randint(-1, len(stored["experts.gate"]), (_TOKENS, _TOP_K), generator=generator)
    ids[::2, 0] = 1
    topk_weights = torch.rand(_TOKENS, _TOP_K, generator=generator)

    def place(name: str) -> jax.Array:
        return device.place(graph.reads[name], to_numpy(stored[name]).__getitem__)

    inputs = (device.upload(to_numpy(each)) for each in (x, ids.int(), topk_weights))
    (out,) = run(graph.name, graph.size, *map(place, stored), *inputs)
    experts = _small_experts(config)[number]
    if config.weight_format.is_transposed(experts.weights["experts.gate"]):
        stored = {name: t.flatten(2).mT if t.ndim > 2 else t for name, t in stored.items()}
    expected = _plain_experts(stored, experts.activation, x.float(), ids, topk_weights).numpy()
    errors = device.download(out).astype(np.float32) - expected
    error = np.abs(errors).max() / np.abs(expected).max()
    if not error <= _TOLERANCE:
        raise failure(
            f"the grouped product differs from plain experts by {error:.3g} of their output, "
            f"where {_TOLERANCE} is allowed, in {graph.reads['experts.gate'].dtype}"
        )


def _small_experts(config: WorkerConfig) -> list[_Experts]:
    """The stage's distinct kinds of experts. Each device has two, or a part of each of four."""
    shards, kinds = config.tensor_parallel_size, []
    experts, width = (2 * shards, TPU_LANES) if config.expert_parallel else (4, shards * TPU_LANES)
    sizes = {"experts": experts, "expert_mlp": width, None: _HIDDEN}

    def shrunk(weight: Weight) -> Weight:
        shape = tuple(sizes[axis] for axis in weight.axes)
        return replace(weight, shape=shape, sources=(), fused_sources=())

    for index in config.layers:
        weights = {
            name.removeprefix(f"layers.{index}."): shrunk(weight)
            for name, weight in layer_weights(config.spec.decoder, index).items()
            if weight.is_stacked
        }
        mlp = config.spec.decoder.layers[index].mlp
        if isinstance(mlp, MoeSpec) and _Experts(weights, mlp.activation) not in kinds:
            kinds.append(_Experts(weights, mlp.activation))
    return kinds


def _random(name: str, spec: TensorSpec, generator: torch.Generator) -> torch.Tensor:
    if spec.dtype == FP4_WORDS:
        return torch.randint(-(2**31), 2**31, spec.shape, generator=generator).int()
    if name.endswith(".scales") and spec.dtype == "uint8":
        return torch.randint(125, 128, spec.shape, generator=generator).byte()
    if name.endswith(".scales"):
        return 0.25 + torch.rand(spec.shape, generator=generator)
    values = torch.randint(-4, 5, spec.shape, generator=generator).float()
    dtype = FP8 if spec.dtype == FP8_BITS else spec.dtype
    return values.to(torch_dtype(dtype)).view(torch_dtype(spec.dtype))


def _plain_experts(
    stored: Tensors,
    activation: ExpertActivation,
    x: torch.Tensor,
    ids: torch.Tensor,
    topk_weights: torch.Tensor,
) -> torch.Tensor:
    def project(rows: torch.Tensor, name: str) -> torch.Tensor:
        out = rows @ _plain_matrices(stored[name], stored.get(scales_name(name))).mT
        return out + stored[f"{name}_bias"].unsqueeze(1) if f"{name}_bias" in stored else out

    gate, up = project(x, "experts.gate"), project(x, "experts.up")
    if isinstance(activation, ClampedSwiglu):
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        inner = gate * (activation.alpha * gate).sigmoid() * (up + 1)
    else:
        inner = ACTIVATIONS[activation](gate) * up
    shares = ((ids == torch.arange(len(gate))[:, None, None]) * topk_weights).sum(-1)
    return (project(inner, "experts.down") * shares[..., None]).sum(0)


def _plain_matrices(values: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    if values.dtype == torch.uint8:
        values = values.view(torch_dtype(FP8))
    elif values.dtype == torch_dtype(FP4_WORDS):
        values = unpack_fp4(values)
    if scales is None:
        return values.float()
    return dequantize(values, mxfp4_scales(scales) if scales.dtype == torch.uint8 else scales)


CHECK = Check(lambda config: len(_small_experts(config)), _graph, _run)
