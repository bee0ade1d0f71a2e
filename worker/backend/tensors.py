"""Descriptions of tensors and graphs, which need no device and hold no data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import jax.numpy as jnp
import numpy as np
import torch

from ..models.declarations.weight import Axes, Weights
from ..weights.formats import WeightFormat

# Tensors by name, as a graph's function sees the weights and the state while it is traced.
Tensors = dict[str, torch.Tensor]


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, name)


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Like `tensor.numpy()`, which lacks bfloat16."""
    data = tensor.contiguous().reshape(-1).view(torch.uint8).numpy()
    return data.view(jnp.dtype(dtype_name(tensor))).reshape(tensor.shape)


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: str
    # Empty for a tensor that every device holds whole.
    axes: Axes = ()


def weight_specs(weight_format: WeightFormat, weights: Weights) -> dict[str, TensorSpec]:
    """The tensors that hold these weights on the device: each one's values, then its scales."""
    return {
        stored_name: TensorSpec(stored.shape, stored.dtype, stored.axes)
        for name, weight in weights.items()
        for stored_name, stored in zip(
            (name, scales_name(name)), weight_format.stored_as(weight), strict=True
        )
        if stored
    }


def scales_name(weight: str) -> str:
    return f"{weight}.scales"


@dataclass(frozen=True)
class StateSpec(TensorSpec):
    """A tensor that graphs update, and that stays on the device between steps."""

    # What its first axis counts, which tells what a step may rely on: the tokens of live pages,
    # the slots that are taken and the padding's, the rows of live images, or activated adapters.
    indexed_by: Literal["page", "slot", "image_token", "lora_slot"] = field(kw_only=True)


@dataclass(frozen=True)
class Graph:
    """One program at one padded size: `function(resident, *inputs) -> outputs`.

    The function finds the tensors of `reads` and `updates` in the dict `resident`, and replaces
    those of `updates`, whose buffers are then reused in place.
    """

    name: str
    size: int
    function: Callable[..., tuple[torch.Tensor, ...]]
    inputs: tuple[TensorSpec, ...]
    reads: Mapping[str, TensorSpec] = field(default_factory=dict)
    updates: Mapping[str, TensorSpec] = field(default_factory=dict)
    # The program runs once for each entry, with those resident tensors in place of its own.
    # That is how one compiled block of layers serves all blocks.
    passes: tuple[Mapping[str, str], ...] = field(default=({},))
    # How its outputs are sharded. By default each device has them whole, so any host can read them.
    output_axes: Axes = ()

    @property
    def kind(self) -> str:
        return graph_kind(self.name)

    @property
    def label(self) -> str:
        return f"{self.name}[{self.size}]"

    @property
    def arguments(self) -> tuple[TensorSpec, ...]:
        """Of `apply`, and of the program."""
        return (*self.reads.values(), *self.updates.values(), *self.inputs)

    @property
    def donated(self) -> range:
        """The positions of the arguments that the program overwrites."""
        return range(len(self.reads), len(self.reads) + len(self.updates))

    def apply(self, *arguments: torch.Tensor) -> list[torch.Tensor]:
        """As a flat function: (*reads, *updates, *inputs) to (*updates, *outputs)."""
        names = (*self.reads, *self.updates)
        resident = dict(zip(names, arguments, strict=False))
        outputs = self.function(resident, *arguments[len(names) :])
        return [*(resident[name] for name in self.updates), *outputs]


def graph_kind(name: str) -> str:
    """`sample` for `sample_greedy`: the label under which runs are counted."""
    return name.partition("_")[0]


# Gives a graph. It must pickle if the graph is for a TPU, which is traced in another process.
BuildGraph = Callable[[], Graph]
