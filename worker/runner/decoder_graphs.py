"""The graphs of one decoder. Each method below `build` makes the graph of its own name."""

from dataclasses import replace
from functools import cache

import torch
from torch.nn import functional

from ..backend.compilation.tracing import call_jax
from ..backend.layers.layer_graphs import LayerGraphs
from ..backend.registry import backend_for
from ..backend.tensors import Graph, StateSpec, Tensors, TensorSpec, weight_specs
from ..config import WorkerConfig
from ..models import decoder
from ..models.declarations.decoder import embedding_weights, head_weights
from ..models.stages import stage_weights
from ..weights.loader import reshard_graph, resharded_specs
from .state import some_state
from .step_inputs import InputLayout

_Outputs = tuple[torch.Tensor, ...]


class DecoderGraphs:
    def __init__(self, config: WorkerConfig, vocab_size: int, prefix: str = "") -> None:
        """Its logits have `vocab_size` columns. `prefix` starts the names of its graphs, weights
        and caches, which tells a draft model's from the served model's."""
        self.config, self.prefix = config, prefix
        self.layers = LayerGraphs(backend_for(config))
        self.layout = cache(lambda tokens: InputLayout(config, self.layers, tokens))
        self._spec, self._shapes, self._vocab_size = config.spec.decoder, config.shapes, vocab_size

    def startup_table(self) -> list[tuple[str, int]]:
        numbers = range(len(resharded_specs(self.config)))
        return [(f"{self.prefix}reshard", number) for number in numbers]

    def table(self) -> list[tuple[str, int]]:
        config, shapes = self.config, self._shapes
        buckets = [*shapes.decode_buckets, *shapes.token_buckets]
        table = [(name, size) for size in buckets for name in self.layers.names(size)]
        table += [("embed" if config.is_first_stage else "unpack", size) for size in buckets]
        if config.is_last_stage and not config.spec.pooling:
            table += [("rows", size) for size in buckets]
            table += [("logits", size) for size in shapes.row_buckets]
        return [(self.prefix + name, size) for name, size in table]

    def weights(self) -> dict[str, TensorSpec]:
        config = self.config
        weights = weight_specs(config.weight_format, stage_weights(config.spec, config.layers))
        return {self.prefix + name: spec for name, spec in weights.items()}

    def state(self) -> dict[str, StateSpec]:
        return {self.prefix + name: spec for name, spec in self.layers.state().items()}

    def build(self, name: str, size: int) -> Graph:
        own = name.removeprefix(self.prefix)
        is_layers = own.startswith("model")
        graph = self.layers.build(own, size) if is_layers else getattr(self, f"_{own}")(size)
        if not self.prefix:
            return graph
        # Both models draw into the same table of samples.
        names = [each for each in (*graph.reads, *graph.updates) if each != "last_samples"]
        passes = ({n: self.prefix + swap.get(n, n) for n in names} for swap in graph.passes)
        return replace(graph, name=name, passes=tuple(passes))

    def _hidden(self, rows: int) -> TensorSpec:
        return TensorSpec((rows, self._spec.hidden_size), self.config.dtype)

    def _reshard(self, number: int) -> Graph:
        return reshard_graph(self.config, number)

    def _unpack(self, tokens: int) -> Graph:
        """Gives each input of the layout."""
        layout = self.layout(tokens)

        def unpack(_: Tensors, packed: torch.Tensor) -> _Outputs:
            return tuple(call_jax(layout.unpack, packed))

        return Graph("unpack", tokens, unpack, (TensorSpec((layout.size,), "int32"),))

    def _embed(self, tokens: int) -> Graph:
        """As `unpack`, with hidden states in place of the tokens."""
        images = ("image_cache",) if self._shapes.num_cached_tiles else ()
        unpack = self._unpack(tokens)

        def embed(resident: Tensors, packed: torch.Tensor) -> _Outputs:
            of_tokens, *others = unpack.function(resident, packed)
            ids, slots, image_rows = of_tokens.unbind()
            samples = resident["last_samples"].index_select(0, slots.clamp(min=0))
            hidden = decoder.embed(self._spec, resident, torch.where(slots < 0, ids, samples))
            if images:
                embeddings = resident["image_cache"].index_select(0, image_rows.clamp(min=0))
                hidden = torch.where(image_rows.unsqueeze(1) < 0, hidden, embeddings)
            return (hidden, *others)

        weights = weight_specs(self.config.weight_format, embedding_weights(self._spec))
        reads = weights | some_state(self.config, "last_samples", *images)
        return Graph("embed", tokens, embed, unpack.inputs, reads)

    def _rows(self, tokens: int) -> Graph:
        """Gathers hidden states. A result for each row bucket keeps the buckets independent."""
        buckets = self._shapes.row_buckets

        def rows(_: Tensors, hidden: torch.Tensor, indices: torch.Tensor) -> _Outputs:
            return tuple(hidden.index_select(0, indices[:size]) for size in buckets)

        inputs = (self._hidden(tokens), TensorSpec((buckets[-1],), "int32"))
        return Graph("rows", tokens, rows, inputs)

    def _logits(self, rows: int) -> Graph:
        # Models of one family may pad the same vocabulary differently.
        extra = self._vocab_size - self._spec.vocab_size

        def logits(resident: Tensors, hidden: torch.Tensor) -> _Outputs:
            values = decoder.logits(self._spec, resident, hidden)[:, : self._vocab_size]
            return (functional.pad(values, (0, extra), value=-torch.inf) if extra > 0 else values,)

        weights = weight_specs(self.config.weight_format, head_weights(self._spec))
        return Graph("logits", rows, logits, (self._hidden(rows),), weights)
