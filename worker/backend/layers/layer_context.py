"""One layer in a graph: the names of its inputs and caches, and its calls of the kernels."""

from dataclasses import dataclass

import torch

from ....protos.shapes_pb2 import Shapes
from ...lora.slots import lora_names
from ...models.layers.context import DeltaNetInputs
from ...models.spec import AttentionSpec, DecoderSpec, LayerSpec, MoeSpec
from ..base import Backend
from ..tensors import Tensors, TensorSpec
from .attention_metadata import AttentionMetadata, RecurrentMetadata
from .cache_layout import LayerCache
from .experts import expert_weights

# A field of the metadata or "rotary", and the numbers that tell it from others of that field: none
# if all layers share it, or a cache group, or a group and its table, or a rotary embedding.
InputKey = tuple[str, *tuple[int, ...]]

# Each token's adapter: its slot, or 0 for none.
LORA_SLOTS: InputKey = ("lora_slots",)


def input_keys(
    decoder: DecoderSpec, shapes: Shapes, index: int, cache: LayerCache
) -> list[InputKey]:
    """What a layer needs of a step."""
    mixer, group = decoder.layers[index].mixer, cache.group
    shared: list[InputKey] = [("kv_lens", group), ("cu_q_lens",), ("num_seqs",)]
    if not isinstance(mixer, AttentionSpec):
        return [("read_pages", group), ("write_pages", group), *shared]
    if shapes.bidirectional_tiles:
        shared.append(("lookahead",))
    return [
        ("rotary", decoder.ropes.index(mixer.rope)),
        ("slot_mapping", group, cache.table),
        ("page_indices", group, cache.table),
        *shared,
    ]


@dataclass(frozen=True)
class TracedLayerContext:
    """The `LayerContext` of one layer of a graph that is being traced."""

    backend: Backend
    spec: LayerSpec
    # What the names of its weights start with, and those of its caches.
    name: str
    cache_owner: str
    # Of its weights, and of its adapters in a graph that has them.
    weight_specs: dict[str, TensorSpec]
    resident: Tensors
    # By field.
    inputs: Tensors

    @property
    def rotary(self) -> torch.Tensor:
        return self.inputs["rotary"]

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        assert isinstance(self.spec.mixer, AttentionSpec)
        metadata = AttentionMetadata(*map(self.inputs.__getitem__, AttentionMetadata._fields))
        cache, window = f"{self.cache_owner}.cache", self.spec.mixer.sliding_window
        out, self.resident[cache] = self.backend.attend(
            q, k, v, self.resident[cache], metadata, sinks, window, self.inputs.get("lookahead")
        )
        return out

    def gated_delta_rule(self, inputs: DeltaNetInputs[torch.Tensor]) -> torch.Tensor:
        metadata = RecurrentMetadata(*map(self.inputs.__getitem__, RecurrentMetadata._fields))
        conv, state = f"{self.cache_owner}.conv_state", f"{self.cache_owner}.state"
        out, self.resident[conv], self.resident[state] = self.backend.gated_delta_rule(
            inputs, self.resident[conv], self.resident[state], metadata
        )
        return out

    def lora_delta(self, projection: str, x: torch.Tensor) -> torch.Tensor | None:
        names = lora_names(projection)
        if names[0] not in self.weight_specs:
            return None
        adapters = [self.resident[name] for name in names]
        specs = [self.weight_specs[name] for name in names]
        return self.backend.lora_delta(x, adapters, specs, self.inputs["lora_slots"])

    def run_experts(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        assert isinstance(self.spec.mlp, MoeSpec)
        rows = torch.arange(len(x), dtype=torch.int32, device=x.device).unsqueeze(1)
        topk_ids = topk_ids.masked_fill(rows >= self.inputs["cu_q_lens"][-1], -1)
        name = f"{self.name}.experts"
        weights = expert_weights(self.resident, name)
        specs = expert_weights(self.weight_specs, name)
        activation = self.spec.mlp.activation
        return self.backend.run_experts(x, topk_ids, topk_weights, weights, specs, activation)
