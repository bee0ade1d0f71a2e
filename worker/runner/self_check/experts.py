"""Checks the grouped product on a few small experts, stored and cut as the model's are."""

from dataclasses import replace

import jax
import numpy as np
import torch

from ...backend.device import Device
from ...backend.experts import expert_weights
from ...backend.registry import backend_for
from ...backend.tensors import Graph, Tensors, TensorSpec, to_numpy, torch_dtype, weight_specs
from ...config import WorkerConfig
from ...models.declarations.decoder import layer_weights
from ...models.declarations.weight import Weight, Weights
from ...weights.formats import FP8, FP8_BITS, TPU_LANES
from ...weights.quantization import dequantize
from .base import Check, RunGraph, failure

_TOKENS, _TOP_K, _HIDDEN = 48, 2, 256
# Of the largest output. It leaves room for the rounding of bfloat16.
_TOLERANCE = 0.05


def _graph(config: WorkerConfig, number: int) -> Graph:
    backend = backend_for(config)
    reads = weight_specs(config.weight_format, _small_experts(config)[number])

    def run_experts(resident: Tensors, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
        x, ids, topk_weights = inputs
        weights, specs = expert_weights(resident, "experts"), expert_weights(reads, "experts")
        return (backend.run_experts(x, ids, topk_weights, weights, specs),)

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
    if config.weight_format.is_transposed(_small_experts(config)[number]["experts.gate"]):
        stored = {name: tensor.mT for name, tensor in stored.items()}
    expected = _plain_experts(stored, x.float(), ids, topk_weights).numpy()
    errors = device.download(out).astype(np.float32) - expected
    error = np.abs(errors).max() / np.abs(expected).max()
    if not error <= _TOLERANCE:
        raise failure(
            f"the grouped product differs from plain experts by {error:.3g} of their output, "
            f"where {_TOLERANCE} is allowed, in {graph.reads['experts.gate'].dtype}"
        )


def _small_experts(config: WorkerConfig) -> list[Weights]:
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
        if weights and weights not in kinds:
            kinds.append(weights)
    return kinds


def _random(name: str, spec: TensorSpec, generator: torch.Generator) -> torch.Tensor:
    if name.endswith(".scales"):
        return 0.25 + torch.rand(spec.shape, generator=generator)
    values = torch.randint(-4, 5, spec.shape, generator=generator).float()
    dtype = FP8 if spec.dtype == FP8_BITS else spec.dtype
    return values.to(torch_dtype(dtype)).view(torch_dtype(spec.dtype))


def _plain_experts(
    stored: Tensors, x: torch.Tensor, ids: torch.Tensor, topk_weights: torch.Tensor
) -> torch.Tensor:
    def matrices(values: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        values = values.view(torch_dtype(FP8)) if values.dtype == torch.uint8 else values
        return values.float() if scales is None else dequantize(values, scales)

    weights = expert_weights(stored, "experts")
    gate, up = matrices(weights.gate, weights.gate_scales), matrices(weights.up, weights.up_scales)
    inner = torch.nn.functional.silu(x @ gate.mT) * (x @ up.mT)
    every_expert = inner @ matrices(weights.down, weights.down_scales).mT
    shares = ((ids == torch.arange(len(gate))[:, None, None]) * topk_weights).sum(-1)
    return (every_expert * shares[..., None]).sum(0)


CHECK = Check(lambda config: len(_small_experts(config)), _graph, _run)
