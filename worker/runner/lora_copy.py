"""Copies adapters from the host's memory into their slots on the device, a layer at a time."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch

from ..backend.layers.layer_graphs import LayerGraphs
from ..backend.tensors import Graph, StateSpec, Tensors, TensorSpec
from ..config import WorkerConfig


class LoraCopyGraphs:
    """Layers whose projections have equal shapes share a program. It has a pass for each."""

    def __init__(self, config: WorkerConfig, layers: LayerGraphs) -> None:
        self._config, self._layers = config, layers

    @cached_property
    def groups(self) -> list[list[int]]:
        """The layers of each `lora_copy` graph, by its number."""
        groups: dict[tuple[StateSpec, ...], list[int]] = {}
        for index in self._config.layers if self._config.shapes.max_loras else ():
            groups.setdefault(tuple(self._layers.lora_state(index).values()), []).append(index)
        return list(groups.values())

    def build(self, number: int) -> Graph:
        """It takes a slot's index, and a layer of a `PackedAdapter` at the full rank."""
        states = [self._layers.lora_state(index) for index in self.groups[number]]
        widths = [spec.shape[2] for spec in states[0].values()]

        def copy(resident: Tensors, index: torch.Tensor, packed: torch.Tensor) -> tuple[()]:
            for name, part in zip(states[0], packed.split(widths, dim=1), strict=True):
                resident[name] = resident[name].index_put((index,), part.unsqueeze(0))
            return ()

        packed = TensorSpec((self._config.shapes.max_lora_rank, sum(widths)), self._config.dtype)
        passes = tuple(dict(zip(states[0], each, strict=True)) for each in states)
        inputs = (TensorSpec((1,), "int32"), packed)
        return Graph("lora_copy", number, copy, inputs, updates=states[0], passes=passes)


def padded_layer(adapter: Mapping[int, np.ndarray], layer: int, spec: TensorSpec) -> np.ndarray:
    """All of a slot is overwritten, so nothing of its last adapter stays."""
    packed = adapter.get(layer)
    if packed is None:
        return np.zeros(spec.shape, spec.dtype)
    missing = spec.shape[0] - len(packed)
    return np.pad(packed, ((0, missing), (0, 0))) if missing else packed
