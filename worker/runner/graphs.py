"""Every graph that a worker runs. Warm-up compiles this list, and `podserve plan` checks it.

A graph is shaped by one bucket alone, of tokens, rows or tiles, so compile cost adds up and never
multiplies.
"""

from ..backend.registry import backend_for
from ..backend.tensors import Graph, StateSpec, TensorSpec
from ..config import WorkerConfig
from .decoder_graphs import DecoderGraphs
from .encoder_graphs import ENCODER_GRAPHS, encoder_graph
from .lora_copy import LoraCopyGraphs
from .pooler import pool_graph
from .sampling_graphs import SamplingGraphs
from .self_check.checks import CHECKS, check_table
from .state import runner_state


class Graphs:
    def __init__(self, config: WorkerConfig) -> None:
        vocab_size = config.spec.decoder.vocab_size
        self.backend = backend_for(config)
        self.target = DecoderGraphs(config, vocab_size)
        self.draft = config.draft and DecoderGraphs(config.draft, vocab_size, "draft_")
        self.decoders = [self.target, self.draft] if self.draft else [self.target]
        self.lora_copies = LoraCopyGraphs(config, self.target.layers)
        self._sampling = SamplingGraphs(config)
        self._config = config

    def __reduce__(self) -> tuple[type, tuple[WorkerConfig]]:
        return Graphs, (self._config,)

    def startup_table(self) -> list[tuple[str, int]]:
        """The graphs that run only while weights load. Each has a number in place of a size."""
        checks = check_table(self._config) if self.backend.needs_self_check else []
        return checks + [entry for each in self.decoders for entry in each.startup_table()]

    def table(self) -> list[tuple[str, int]]:
        """The name and size of each graph that the table of shapes calls for on this stage."""
        config, shapes = self._config, self._config.shapes
        table = [entry for each in self.decoders for entry in each.table()]
        table += [("lora_copy", number) for number in range(len(self.lora_copies.groups))]
        if config.is_first_stage:
            table += [(name, size) for name in ENCODER_GRAPHS for size in shapes.tile_buckets]
        if config.is_last_stage and config.spec.pooling:
            table += [("pool", size) for size in (*shapes.decode_buckets, *shapes.token_buckets)]
        elif config.is_last_stage:
            table += self._sampling.table()
        return table

    def build(self, name: str, size: int) -> Graph:
        if name in CHECKS:
            return CHECKS[name].graph(self._config, size)
        match name.partition("_")[0]:
            case "model" | "embed" | "unpack" | "rows" | "logits" | "reshard":
                return self.target.build(name, size)
            case "draft" if self.draft:
                return self.draft.build(name, size)
            case "encode":
                return encoder_graph(self._config, name, size)
            case "pool":
                return pool_graph(self._config, size)
            case "lora":
                return self.lora_copies.build(size)
        return self._sampling.build(name, size)

    def weights(self) -> dict[str, TensorSpec]:
        return {name: spec for each in self.decoders for name, spec in each.weights().items()}

    def state(self) -> dict[str, StateSpec]:
        """All tensors that stay on the device beside the weights. They start as zeros."""
        caches = {name: spec for each in self.decoders for name, spec in each.state().items()}
        return caches | runner_state(self._config)
