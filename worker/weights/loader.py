"""Reads a stage's weights onto its devices, a tensor at a time.

A host reads whole rows or whole experts, and only its own share of them. A tensor that is cut along
another axis is so first placed by rows, and the devices then exchange its parts.
"""

from collections.abc import Callable, Iterator
from functools import cache

import jax
import numpy as np
import torch

from ..backend.device import Device
from ..backend.tensors import Graph, Tensors, TensorSpec, to_numpy, weight_specs
from ..config import WorkerConfig
from ..models.declarations.weight import Weight
from ..models.stages import stage_weights
from .checkpoint import Checkpoint
from .formats import WeightFormat
from .reader import WeightReader
from .sharding import Index, split_axis

# Runs the `reshard` graph of that number.
Reshard = Callable[[int, jax.Array], jax.Array]


def load_weights(
    config: WorkerConfig, device: Device, reshard: Reshard
) -> Iterator[tuple[str, jax.Array]]:
    """Each tensor that `weight_specs` lists for the stage's weights."""
    checkpoint, weight_format = Checkpoint(config.files), config.weight_format
    resharded, fp8 = resharded_specs(config), config.spec.decoder.fp8_checkpoint
    read_shared = cache(checkpoint.read)
    for name, weight in stage_weights(config.spec, config.layers).items():
        # Interleaved weights follow each other, and come from one read.
        if weight.fused_start == 0:
            read_shared.cache_clear()
        # So do a quantized matrix and its scales.
        read_rows = cache(WeightReader(checkpoint, fp8, weight_format, weight, read_shared).read)
        specs = weight_specs(weight_format, {name: weight})
        for part, (stored, spec) in enumerate(specs.items()):

            def read(index: Index, part: int = part, rows: Callable = read_rows) -> np.ndarray:
                return to_numpy(rows(index[0].start, index[0].stop)[part])

            if _is_resharded(weight, weight_format):
                by_rows = device.place(_by_rows(spec, device.shards), read)
                yield stored, reshard(resharded.index(spec), by_rows)
            else:
                yield stored, device.place(spec, read)
    checkpoint.check_unchanged()


def resharded_specs(config: WorkerConfig) -> list[TensorSpec]:
    """The distinct tensors that are read by rows, and then cut otherwise."""
    weights, weight_format = stage_weights(config.spec, config.layers), config.weight_format
    cut = {name: each for name, each in weights.items() if _is_resharded(each, weight_format)}
    return list(dict.fromkeys(weight_specs(weight_format, cut).values()))


def reshard_graph(config: WorkerConfig, number: int) -> Graph:
    spec = resharded_specs(config)[number]

    def reshard(_: Tensors, by_rows: torch.Tensor) -> tuple[torch.Tensor]:
        return (by_rows[: spec.shape[0]],)

    inputs = (_by_rows(spec, config.tensor_parallel_size),)
    return Graph("reshard", number, reshard, inputs, output_axes=spec.axes)


def _is_resharded(weight: Weight, weight_format: WeightFormat) -> bool:
    return split_axis(weight_format.stored_as(weight)[0], weight_format.shards) not in (None, 0)


def _by_rows(spec: TensorSpec, shards: int) -> TensorSpec:
    """With rows of zeros, until each device has as many."""
    rows, *rest = spec.shape
    return TensorSpec((rows + -rows % shards, *rest), spec.dtype, ("rows",))
