"""The graphs that run a stage's layers.

The layers are cut into blocks. Blocks with equal layer specs and formats of weights share one
program, which is run with each block's weights, caches and block tables. Equal shapes are not
enough: layers that differ only in a constant would give wrong text with no error.

With LoRA each graph exists a second time, with adapters, for the steps in which a row has one.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from ....protos.cache_groups import pool_sizes
from ...lora.slots import slot_tensors
from ...models import decoder
from ...models.declarations.decoder import layer_weights
from ..base import Backend
from ..linear import using_lora
from ..tensors import Graph, StateSpec, Tensors, TensorSpec, weight_specs
from .attention_metadata import metadata_specs, table_width
from .cache_layout import layer_caches
from .layer_context import LORA_SLOTS, InputKey, TracedLayerContext, input_keys

_PLAIN, _WITH_LORA = "model", "model_lora"


class LayerGraphCall(NamedTuple):
    """Runs one block of layers."""

    graph: str
    # Which pass of that graph it is.
    number: int
    # Its inputs after the hidden states.
    inputs: list[InputKey]


@dataclass(frozen=True)
class BlockPlan:
    # The blocks of each distinct program, by the name of its graph.
    groups: dict[str, list[range]]
    # For each block, in the model's order.
    order: list[LayerGraphCall]


class LayerGraphs:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._config = backend, backend.config
        self._spec = spec = backend.config.spec.decoder
        shapes = backend.config.shapes
        self.caches = layer_caches(spec, shapes, self._config.layers)
        self._keys = {i: input_keys(spec, shapes, i, each) for i, each in self.caches.items()}
        self._plan = cache(self._make_plan)
        self._weights = cache(self._layer_weights)
        self._has_lora = bool(shapes.max_loras)

    def names(self, tokens: int) -> list[str]:
        """Of the graphs of one token bucket."""
        variants = (False, True) if self._has_lora else (False,)
        return [name for lora in variants for name in self._plan(tokens, lora).groups]

    def order(self, tokens: int, lora: bool = False) -> list[LayerGraphCall]:
        """What runs all of the stage's layers."""
        return self._plan(tokens, lora).order

    def state(self) -> dict[str, StateSpec]:
        state = self._block_state(self._config.layers)
        for index in self._config.layers if self._has_lora else ():
            state |= self.lora_state(index)
        return state

    def lora_state(self, index: int) -> dict[str, StateSpec]:
        """The adapters' slots in one layer."""
        config = self._config
        sizes = config.shapes.max_loras, config.shapes.max_lora_rank
        return {
            name: StateSpec(each.shape, each.dtype, each.axes, indexed_by="lora_slot")
            for name, each in slot_tensors(self._spec, config.weight_format, index, *sizes).items()
        }

    def input_specs(self, tokens: int) -> dict[InputKey, TensorSpec]:
        """All that the stage's layers take of a step."""
        keys = self._block_keys(self._config.layers, self._has_lora)
        return {key: self._input_spec(key, tokens) for key in keys}

    def build(self, name: str, tokens: int) -> Graph:
        """Hidden states to hidden states. It traces the first block, and has a pass for each."""
        lora = name.startswith(_WITH_LORA)
        blocks = self._plan(tokens, lora).groups[name]
        keys = self._block_keys(blocks[0], lora)

        def model(
            resident: Tensors, hidden: torch.Tensor, *inputs: torch.Tensor
        ) -> tuple[torch.Tensor]:
            by_key = dict(zip(keys, inputs, strict=True))
            for index in blocks[0]:
                context = TracedLayerContext(
                    self._backend,
                    self._spec.layers[index],
                    f"layers.{index}",
                    f"layers.{self.caches[index].owner}",
                    self._weights(index, lora),
                    resident,
                    {key[0]: by_key[key] for key in self._block_keys([index], lora)},
                )
                with using_lora(context.lora_delta):
                    hidden = decoder.layer(self._spec, resident, index, hidden, context)
            return (hidden,)

        inputs = (
            TensorSpec((tokens, self._spec.hidden_size), self._config.dtype),
            *(self._input_spec(key, tokens) for key in keys),
        )
        reads, updates = self._block_weights(blocks[0], lora), self._block_state(blocks[0])
        names = [[*self._block_weights(block, lora), *self._block_state(block)] for block in blocks]
        passes = tuple(dict(zip(names[0], each, strict=True)) for each in names)
        return Graph(name, tokens, model, inputs, reads, updates, passes)

    def _make_plan(self, tokens: int, lora: bool) -> BlockPlan:
        plan, depth = BlockPlan({}, []), self._backend.block_depth(tokens)
        names: dict[Hashable, str] = {}
        first = _WITH_LORA if lora else _PLAIN
        for start in self._config.layers[::depth]:
            block = range(start, start + depth)
            signature = (
                self._spec.layers[start : block.stop],
                tuple(self._block_weights(block, lora).values()),
                _repeats(self.caches[index].owner for index in block),
                _repeats(key for index in block for key in self._keys[index]),
            )
            name = names.setdefault(signature, f"{first}_{len(names)}" if names else first)
            blocks = plan.groups.setdefault(name, [])
            plan.order.append(LayerGraphCall(name, len(blocks), self._block_keys(block, lora)))
            blocks.append(block)
        return plan

    def _input_spec(self, key: InputKey, tokens: int) -> TensorSpec:
        field, *numbers = key
        if field == "rotary":
            return TensorSpec((tokens, self._spec.ropes[numbers[0]].rotary_dim), "float32")
        shapes = self._config.shapes
        width = table_width(shapes, shapes.cache_groups[numbers[0]]) if numbers else 0
        return metadata_specs(shapes.max_num_seqs, tokens, width)[field]

    def _layer_weights(self, index: int, lora: bool) -> dict[str, TensorSpec]:
        weights = weight_specs(self._config.weight_format, layer_weights(self._spec, index))
        return {**weights, **self.lora_state(index)} if lora else weights

    def _block_weights(self, block: range, lora: bool) -> dict[str, TensorSpec]:
        return {name: spec for index in block for name, spec in self._weights(index, lora).items()}

    def _block_keys(self, block: Iterable[int], lora: bool) -> list[InputKey]:
        keys = list(dict.fromkeys(key for index in block for key in self._keys[index]))
        return [*keys, LORA_SLOTS] if lora else keys

    def _block_state(self, block: range) -> dict[str, StateSpec]:
        sizes = pool_sizes(self._config.shapes)
        return {
            f"layers.{self.caches[index].owner}.{name}": spec
            for index in block
            for name, spec in self._backend.cache_specs(
                self._spec.layers[index].mixer, sizes[self.caches[index].pool]
            ).items()
        }


def _repeats(values: Iterable[Hashable]) -> tuple[int, ...]:
    """Which of the values are equal: (0, 1, 0) for a, b, a."""
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(value, len(numbers)) for value in values)
