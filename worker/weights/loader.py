"""Reads a stage's weights onto its devices, a tensor at a time.

A host reads whole rows or whole experts, and only its own share of them. A tensor that is cut along
another axis is so first placed by rows, and the devices then exchange its parts.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import jax
import numpy as np
import torch

from ...protos.errors import StartError
from ..backend.device import Device
from ..backend.tensors import Graph, Tensors, TensorSpec, to_numpy, weight_specs
from ..config import WorkerConfig
from ..models.declarations.weight import Weight
from ..models.stages import stage_weights
from .checkpoint import Checkpoint
from .formats import WeightFormat
from .reader import WeightReader
from .sharding import Index, split_axis
from .validation import check_tensors

# Runs the `reshard` graph of that number.
Reshard = Callable[[int, jax.Array], jax.Array]


class _Tensor(NamedTuple):
    name: str
    spec: TensorSpec
    read: Callable[[Index], np.ndarray]
    # The number of its `reshard` graph, if it needs one.
    reshard_number: int | None


def load_weights(
    config: WorkerConfig, device: Device, reshard: Reshard
) -> Iterator[tuple[str, jax.Array]]:
    """Each tensor that `weight_specs` lists for the stage's weights."""
    checkpoint = Checkpoint(config.files)
    for tensor in _tensors(config, checkpoint):
        yield tensor.name, _place(tensor, device, reshard)
    checkpoint.check_unchanged()


def replace_weights(
    config: WorkerConfig,
    device: Device,
    reshard: Reshard,
    resident: dict[str, jax.Array],
    on_first_change: Callable[[], None],
) -> None:
    """Frees each weight in `resident`, and reads that of `config.files` in its place.

    Raises StartError, but only after the last exchange in which other hosts count on this one.
    """
    exchanges = deque(_reshard_numbers(config).values())
    try:
        checkpoint = Checkpoint(config.files)
        check_tensors(checkpoint, config.spec, config.layers)
        on_first_change()
        for tensor in _tensors(config, checkpoint):
            resident.pop(tensor.name, None)
            resident[tensor.name] = _place(tensor, device, reshard)
            # The copy by rows is freed only then.
            if tensor.reshard_number is not None:
                device.wait([resident[tensor.name]])
                exchanges.popleft()
        checkpoint.check_unchanged()
    except StartError:
        specs = resharded_specs(config)
        for number in exchanges if config.hosts_per_stage > 1 else ():
            device.wait([reshard(number, device.zeros(_by_rows(specs[number], device.shards)))])
        raise


def resharded_specs(config: WorkerConfig) -> list[TensorSpec]:
    """The distinct tensors that are read by rows, and then cut otherwise."""
    return list(dict.fromkeys(_resharded(config).values()))


def reshard_graph(config: WorkerConfig, number: int) -> Graph:
    spec = resharded_specs(config)[number]

    def reshard(_: Tensors, by_rows: torch.Tensor) -> tuple[torch.Tensor]:
        return (by_rows[: spec.shape[0]],)

    inputs = (_by_rows(spec, config.tensor_parallel_size),)
    return Graph("reshard", number, reshard, inputs, output_axes=spec.axes)


def _tensors(config: WorkerConfig, checkpoint: Checkpoint) -> Iterator[_Tensor]:
    weight_format, fp8 = config.weight_format, config.spec.decoder.fp8_checkpoint
    read_shared, numbers = cache(checkpoint.read), _reshard_numbers(config)
    for name, weight in stage_weights(config.spec, config.layers).items():
        # Interleaved weights follow each other, and come from one read.
        if weight.fused_start == 0:
            read_shared.cache_clear()
        # So do a quantized matrix and its scales.
        read_rows = cache(WeightReader(checkpoint, fp8, weight_format, weight, read_shared).read)
        for part, (stored, spec) in enumerate(weight_specs(weight_format, {name: weight}).items()):

            def read(index: Index, part: int = part, rows: Callable = read_rows) -> np.ndarray:
                return to_numpy(rows(index[0].start, index[0].stop)[part])

            yield _Tensor(stored, spec, read, numbers.get(stored))


def _place(tensor: _Tensor, device: Device, reshard: Reshard) -> jax.Array:
    if tensor.reshard_number is None:
        return device.place(tensor.spec, tensor.read)
    by_rows = device.place(_by_rows(tensor.spec, device.shards), tensor.read)
    return reshard(tensor.reshard_number, by_rows)


def _resharded(config: WorkerConfig) -> dict[str, TensorSpec]:
    weights, weight_format = stage_weights(config.spec, config.layers), config.weight_format
    cut = {name: each for name, each in weights.items() if _is_resharded(each, weight_format)}
    return weight_specs(weight_format, cut)


def _reshard_numbers(config: WorkerConfig) -> dict[str, int]:
    """By the name of each tensor that needs a `reshard` graph, in the order of loading."""
    distinct = resharded_specs(config)
    return {name: distinct.index(spec) for name, spec in _resharded(config).items()}


def _is_resharded(weight: Weight, weight_format: WeightFormat) -> bool:
    return split_axis(weight_format.stored_as(weight)[0], weight_format.shards) not in (None, 0)


def _by_rows(spec: TensorSpec, shards: int) -> TensorSpec:
    """With rows of zeros, until each device has as many."""
    rows, *rest = spec.shape
    return TensorSpec((rows + -rows % shards, *rest), spec.dtype, ("rows",))
