"""Every graph that a worker runs. Warm-up compiles this list, and `podserve plan` checks it.

A graph is shaped by one bucket alone, of tokens or of rows, so compile cost adds up and never
multiplies. Each method below builds the graph of its own name. Those of the layers come from
the back end.
"""

import torch

from ..backend.layers.layer_graphs import LayerGraphs
from ..backend.registry import backend_for
from ..backend.tensors import Graph, StateSpec, Tensors, TensorSpec, weight_specs
from ..config import WorkerConfig
from ..models import decoder
from ..models.declarations.decoder import embedding_weights, head_weights
from ..models.stages import stage_weights
from ..sampling import logits_processors, ops
from ..sampling.logprobs import compute_logprobs
from ..weights.loader import reshard_graph, resharded_specs
from .image_encoder import encoder_graph
from .lora_copy import LoraCopyGraphs
from .pooler import pool_graph, pooler_state
from .self_check.checks import CHECKS, check_table

_Outputs = tuple[torch.Tensor, ...]

_ROW_GRAPHS = (
    "logits",
    "sample_greedy",
    "sample",
    "sample_top_k_top_p",
    "logprobs",
    "bias",
    "penalties",
    "mask",
)


def _ints(*shape: int) -> TensorSpec:
    return TensorSpec(shape, "int32")


def _floats(*shape: int) -> TensorSpec:
    return TensorSpec(shape, "float32")


class Graphs:
    def __init__(self, config: WorkerConfig) -> None:
        self.backend = backend_for(config)
        self.layers = LayerGraphs(self.backend)
        self.lora_copies = LoraCopyGraphs(config, self.layers)
        self._config = config
        self._spec = config.spec.decoder
        self._shapes = config.shapes

    def __reduce__(self) -> tuple[type, tuple[WorkerConfig]]:
        return Graphs, (self._config,)

    def startup_table(self) -> list[tuple[str, int]]:
        """The graphs that run only while weights load. Each has a number in place of a size."""
        config = self._config
        checks = check_table(config) if self.backend.needs_self_check else []
        return checks + [("reshard", number) for number in range(len(resharded_specs(config)))]

    def table(self) -> list[tuple[str, int]]:
        """The name and size of each graph that the table of shapes calls for on this stage."""
        config, shapes = self._config, self._shapes
        token_buckets = [*shapes.decode_buckets, *shapes.token_buckets]
        table = [(name, size) for size in token_buckets for name in self.layers.names(size)]
        table += [("lora_copy", number) for number in range(len(self.lora_copies.groups))]
        if config.is_first_stage:
            table += [("embed", size) for size in token_buckets]
            table += [("encode", size) for size in shapes.tile_buckets]
        if config.is_last_stage and config.spec.pooling:
            table += [("pool", size) for size in token_buckets]
        elif config.is_last_stage:
            table += [("rows", size) for size in token_buckets]
            table += [(name, size) for name in _ROW_GRAPHS for size in shapes.row_buckets]
            table += [("penalties_start", 1), ("bias_start", 1)]
            if config.logprobs_mode == "processed_logprobs":
                table += [("sample_processed", size) for size in shapes.row_buckets]
        return table

    def build(self, name: str, size: int) -> Graph:
        if name.startswith("model"):
            return self.layers.build(name, size)
        if name in CHECKS:
            return CHECKS[name].graph(self._config, size)
        return getattr(self, f"_{name}")(size)

    def weights(self) -> dict[str, TensorSpec]:
        config = self._config
        return weight_specs(config.weight_format, stage_weights(config.spec, config.layers))

    def state(self) -> dict[str, StateSpec]:
        """All tensors that stay on the device beside the weights. They start as zeros."""
        config, shapes, state = self._config, self._shapes, self.layers.state()
        # Padded rows use one more slot, past the real ones.
        slots = shapes.max_num_seqs + 1
        state["last_samples"] = StateSpec((slots,), "int32", indexed_by="slot")
        if config.is_last_stage and config.spec.pooling:
            state |= pooler_state(config)
        elif config.is_last_stage:
            shape = (slots, self._spec.vocab_size)
            state["history"] = StateSpec(shape, "int32", indexed_by="slot")
            state["biases"] = StateSpec(shape, "float32", indexed_by="slot")
        if config.is_first_stage and shapes.num_cached_tiles:
            rows = self._hidden(shapes.num_cached_tiles * shapes.tokens_per_tile)
            state["image_cache"] = StateSpec(rows.shape, rows.dtype, indexed_by="image_token")
        return state

    def _state(self, *names: str) -> dict[str, StateSpec]:
        state = self.state()
        return {name: state[name] for name in names}

    def _hidden(self, rows: int) -> TensorSpec:
        return TensorSpec((rows, self._spec.hidden_size), self._config.dtype)

    def _logit_rows(self, rows: int) -> TensorSpec:
        return _floats(rows, self._spec.vocab_size)

    def _embed(self, tokens: int) -> Graph:
        """For each token: its id, the slot whose last sample replaces that, and its row of the
        image cache. The last two are -1 for none."""
        images = ("image_cache",) if self._shapes.num_cached_tiles else ()

        def embed(resident: Tensors, packed: torch.Tensor) -> _Outputs:
            ids, slots, image_rows = packed.unbind()
            samples = resident["last_samples"].index_select(0, slots.clamp(min=0))
            hidden = decoder.embed(self._spec, resident, torch.where(slots < 0, ids, samples))
            if images:
                embeddings = resident["image_cache"].index_select(0, image_rows.clamp(min=0))
                hidden = torch.where(image_rows.unsqueeze(1) < 0, hidden, embeddings)
            return (hidden,)

        weights = weight_specs(self._config.weight_format, embedding_weights(self._spec))
        reads = weights | self._state("last_samples", *images)
        return Graph("embed", tokens, embed, (_ints(3, tokens),), reads)

    def _encode(self, tiles: int) -> Graph:
        return encoder_graph(self._config, tiles, self._state("image_cache"))

    def _pool(self, tokens: int) -> Graph:
        return pool_graph(self._config, tokens)

    def _reshard(self, number: int) -> Graph:
        return reshard_graph(self._config, number)

    def _lora_copy(self, number: int) -> Graph:
        return self.lora_copies.build(number)

    def _rows(self, tokens: int) -> Graph:
        """Gathers hidden states. One size of result keeps token and row buckets independent."""

        def rows(_: Tensors, hidden: torch.Tensor, indices: torch.Tensor) -> _Outputs:
            return (hidden.index_select(0, indices),)

        inputs = (self._hidden(tokens), _ints(self._shapes.row_buckets[-1]))
        return Graph("rows", tokens, rows, inputs)

    def _logits(self, rows: int) -> Graph:
        def logits(resident: Tensors, picked: torch.Tensor) -> _Outputs:
            return (decoder.logits(self._spec, resident, picked[:rows]),)

        weights = weight_specs(self._config.weight_format, head_weights(self._spec))
        inputs = (self._hidden(self._shapes.row_buckets[-1]),)
        return Graph("logits", rows, logits, inputs, weights)

    def _sample_greedy(self, rows: int) -> Graph:
        def sample(resident: Tensors, logits: torch.Tensor, slots: torch.Tensor) -> _Outputs:
            return _store_samples(resident, slots, ops.argmax(logits))

        inputs = (self._logit_rows(rows), _ints(rows))
        return Graph("sample_greedy", rows, sample, inputs, updates=self._state("last_samples"))

    def _sample(self, rows: int) -> Graph:
        """`values` has each row's inverse temperature and the threshold of its min_p."""

        def sample(
            resident: Tensors,
            logits: torch.Tensor,
            threshold: torch.Tensor,
            values: torch.Tensor,
            keys: torch.Tensor,
            slots: torch.Tensor,
        ) -> _Outputs:
            threshold = torch.minimum(threshold, values[:, 1:])
            tokens = ops.sample(logits, threshold, values[:, :1], keys)
            return _store_samples(resident, slots, tokens)

        per_row = (_floats(rows, 1), _floats(rows, 2), _ints(rows, 2), _ints(rows))
        inputs = (self._logit_rows(rows), *per_row)
        return Graph("sample", rows, sample, inputs, updates=self._state("last_samples"))

    def _sample_top_k_top_p(self, rows: int) -> Graph:
        """`values` has each row's inverse temperature, top_k and top_p."""

        def top_k_top_p(
            _: Tensors, logits: torch.Tensor, threshold: torch.Tensor, values: torch.Tensor
        ) -> _Outputs:
            return (ops.top_k_top_p(logits, threshold, *values.split(1, dim=1)),)

        inputs = (self._logit_rows(rows), _floats(rows, 1), _floats(rows, 3))
        return Graph("sample_top_k_top_p", rows, top_k_top_p, inputs)

    def _sample_processed(self, rows: int) -> Graph:
        """Gives the logits that `sample` draws from, for the same `threshold` and `values`."""

        def processed(
            _: Tensors, logits: torch.Tensor, threshold: torch.Tensor, values: torch.Tensor
        ) -> _Outputs:
            threshold = torch.minimum(threshold, values[:, 1:])
            return (ops.processed_logits(logits, threshold, values[:, :1]),)

        inputs = (self._logit_rows(rows), _floats(rows, 1), _floats(rows, 2))
        return Graph("sample_processed", rows, processed, inputs)

    def _logprobs(self, rows: int) -> Graph:
        def logprobs(_: Tensors, logits: torch.Tensor, tokens: torch.Tensor) -> _Outputs:
            return compute_logprobs(logits, tokens, min(self._shapes.max_logprobs, logits.shape[1]))

        return Graph("logprobs", rows, logprobs, (self._logit_rows(rows), _ints(rows)))

    def _bias(self, rows: int) -> Graph:
        """A row of the table for each slot: scattering a list of entries is slow on a TPU."""

        def bias(resident: Tensors, logits: torch.Tensor, slots: torch.Tensor) -> _Outputs:
            return (logits + resident["biases"].index_select(0, slots),)

        inputs = (self._logit_rows(rows), _ints(rows))
        return Graph("bias", rows, bias, inputs, self._state("biases"))

    def _bias_start(self, rows: int) -> Graph:
        return self._overwrite_rows("bias_start", "biases", rows)

    def _penalties(self, rows: int) -> Graph:
        """`packed` has each row's slot, and 1 if the history lacks that slot's last sample."""

        def penalize(
            resident: Tensors, logits: torch.Tensor, packed: torch.Tensor, penalties: torch.Tensor
        ) -> _Outputs:
            slots, is_new = packed.unbind(1)
            samples = torch.where(is_new > 0, resident["last_samples"].index_select(0, slots), -1)
            known = resident["history"].index_select(0, slots)
            history = logits_processors.count_tokens(known, samples.unsqueeze(1))
            resident["history"] = resident["history"].index_put((slots,), history)
            return (logits_processors.penalize(logits, history, penalties),)

        inputs = (self._logit_rows(rows), _ints(rows, 2), _floats(rows, 3))
        reads, updates = self._state("last_samples"), self._state("history")
        return Graph("penalties", rows, penalize, inputs, reads, updates)

    def _penalties_start(self, rows: int) -> Graph:
        return self._overwrite_rows("penalties_start", "history", rows)

    def _mask(self, rows: int) -> Graph:
        def mask(_: Tensors, logits: torch.Tensor, words: torch.Tensor) -> _Outputs:
            return (logits_processors.apply_mask(logits, words),)

        inputs = (self._logit_rows(rows), _ints(rows, -(-self._spec.vocab_size // 32)))
        return Graph("mask", rows, mask, inputs)

    def _overwrite_rows(self, name: str, table: str, rows: int) -> Graph:
        def overwrite(resident: Tensors, slots: torch.Tensor, values: torch.Tensor) -> _Outputs:
            resident[table] = resident[table].index_put((slots,), values)
            return ()

        updates = self._state(table)
        values = TensorSpec((rows, *updates[table].shape[1:]), updates[table].dtype)
        return Graph(name, rows, overwrite, (_ints(rows), values), updates=updates)


def _store_samples(resident: Tensors, slots: torch.Tensor, tokens: torch.Tensor) -> _Outputs:
    """Leaves the samples on the device, where the next step's embedding finds them."""
    resident["last_samples"] = resident["last_samples"].index_put((slots,), tokens)
    return (tokens,)
