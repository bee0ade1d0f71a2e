"""The graphs that run a stage's layers.

The layers are cut into blocks. Blocks with equal layer specs and formats of weights share one
program, which is run with each block's weights and caches. Equal shapes are not enough for that:
layers that differ only in a constant would give wrong text with no error.
"""

from dataclasses import dataclass
from functools import cache, partial

import torch

from ..models import decoder
from ..models.spec import LayerSpec
from ..models.weights import layer_weights
from .attention_metadata import AttentionMetadata, metadata_specs
from .base import Backend
from .experts import expert_weights
from .tensors import Graph, StateSpec, Tensors, TensorSpec, weight_specs


@dataclass(frozen=True)
class BlockPlan:
    # The blocks of each distinct program, by the name of its graph.
    groups: dict[str, list[range]]
    # For each block in the model's order: its graph's name, and which pass of that it is.
    order: list[tuple[str, int]]


def cache_name(layer: int) -> str:
    return f"layers.{layer}.cache"


class LayerGraphs:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._config = backend, backend.config
        self._spec = backend.config.spec.decoder
        self._plan = cache(self._make_plan)
        self._weights = cache(self._layer_weights)

    def names(self, tokens: int) -> list[str]:
        """Of the graphs of one token bucket."""
        return list(self._plan(tokens).groups)

    def order(self, tokens: int) -> list[tuple[str, int]]:
        """The graphs and passes that run all of the stage's layers."""
        return self._plan(tokens).order

    def state(self) -> dict[str, StateSpec]:
        return self._caches(self._config.layers)

    def build(self, name: str, tokens: int) -> Graph:
        """Hidden states to hidden states. It traces the first block, and has a pass for each."""
        blocks = self._plan(tokens).groups[name]

        def model(
            resident: Tensors, hidden: torch.Tensor, rotary: torch.Tensor, *inputs: torch.Tensor
        ) -> tuple[torch.Tensor]:
            metadata = AttentionMetadata(*inputs)
            for index in blocks[0]:
                attend = partial(self._attend, resident, metadata, index)
                experts = partial(self._run_experts, resident, metadata, index)
                hidden = decoder.layer(self._spec, resident, index, hidden, rotary, attend, experts)
            return (hidden,)

        inputs = (
            TensorSpec((tokens, self._spec.hidden_size), self._config.dtype),
            TensorSpec((tokens, self._spec.rope.head_dim), "float32"),
            *metadata_specs(self._config.shapes, tokens),
        )
        reads, updates = self._block_weights(blocks[0]), self._caches(blocks[0])
        names = [[*self._block_weights(block), *map(cache_name, block)] for block in blocks]
        passes = tuple(dict(zip(names[0], each, strict=True)) for each in names)
        return Graph(name, tokens, model, inputs, reads, updates, passes)

    def _attend(
        self, resident: Tensors, metadata: AttentionMetadata, index: int, *qkv: torch.Tensor
    ) -> torch.Tensor:
        (q, k, v), cache = qkv, cache_name(index)
        out, resident[cache] = self._backend.attend(q, k, v, resident[cache], metadata)
        return out

    def _run_experts(
        self,
        resident: Tensors,
        metadata: AttentionMetadata,
        index: int,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
    ) -> torch.Tensor:
        rows = torch.arange(len(x), dtype=torch.int32, device=x.device).unsqueeze(1)
        topk_ids = topk_ids.masked_fill(rows >= metadata.cu_q_lens[-1], -1)
        name = f"layers.{index}.experts"
        weights, specs = expert_weights(resident, name), expert_weights(self._weights(index), name)
        return self._backend.run_experts(x, topk_ids, topk_weights, weights, specs)

    def _make_plan(self, tokens: int) -> BlockPlan:
        plan, depth = BlockPlan({}, []), self._backend.block_depth(tokens)
        names: dict[tuple[LayerSpec | TensorSpec, ...], str] = {}
        for start in self._config.layers[::depth]:
            block = range(start, start + depth)
            specs = (*self._spec.layers[start : block.stop], *self._block_weights(block).values())
            name = names.setdefault(specs, f"model_{len(names)}" if names else "model")
            blocks = plan.groups.setdefault(name, [])
            plan.order.append((name, len(blocks)))
            blocks.append(block)
        return plan

    def _layer_weights(self, index: int) -> dict[str, TensorSpec]:
        return weight_specs(self._config.weight_format, layer_weights(self._spec, index))

    def _block_weights(self, block: range) -> dict[str, TensorSpec]:
        return {name: spec for index in block for name, spec in self._weights(index).items()}

    def _caches(self, block: range) -> dict[str, StateSpec]:
        return {
            cache_name(index): self._backend.cache_spec(self._spec.layers[index].mixer)
            for index in block
        }
