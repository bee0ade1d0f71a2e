"""The `pool` graph, and running it: a step's hidden states to embeddings or scores.

Normalization and `dimensions` differ by request, and are left to the ingress.
"""

import numpy as np
import torch

from ..backend.tensors import Graph, StateSpec, Tensors, TensorSpec, weight_specs
from ..config import WorkerConfig
from ..models.pooling import pooler
from ..models.stages import output_weights
from .buffers import HostBuffers, ScheduledSequences, pad
from .input_batch import InputBatch


def pooler_state(config: WorkerConfig) -> dict[str, StateSpec]:
    """A mean adds up each slot's chunks. Padded tokens go to one more slot."""
    if not _is_mean(config):
        return {}
    shape = (config.shapes.max_num_seqs + 1, config.spec.decoder.hidden_size)
    return {"pooled_sums": StateSpec(shape, "float32", indexed_by="slot")}


def pool_graph(config: WorkerConfig, tokens: int) -> Graph:
    """It gives a row for each sequence that the step could finish."""
    decoder, rows = config.spec.decoder, _num_rows(config, tokens)

    def last(resident: Tensors, hidden: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor]:
        pooled = pooler.token_states(decoder, resident, hidden.index_select(0, indices))
        return (pooler.score(resident, pooled) if "score" in resident else pooled,)

    def mean(
        resident: Tensors,
        hidden: torch.Tensor,
        token_slots: torch.Tensor,
        lengths_before: torch.Tensor,
        row_slots: torch.Tensor,
    ) -> tuple[torch.Tensor]:
        # A product with a mask would spread one sequence's NaN to all, and a scatter does not.
        states = pooler.token_states(decoder, resident, hidden)
        kept = torch.where(lengths_before.unsqueeze(1) > 0, resident["pooled_sums"], 0)
        resident["pooled_sums"] = sums = kept.index_add(0, token_slots, states)
        lengths = lengths_before.index_add(0, token_slots, torch.ones_like(token_slots))
        return ((sums / lengths.unsqueeze(1)).index_select(0, row_slots),)

    hidden = TensorSpec((tokens, decoder.hidden_size), config.dtype)
    sizes = (tokens, config.shapes.max_num_seqs + 1, rows) if _is_mean(config) else (rows,)
    inputs = (hidden, *(TensorSpec((size,), "int32") for size in sizes))
    weights = weight_specs(config.weight_format, output_weights(config.spec))
    function = mean if _is_mean(config) else last
    return Graph("pool", tokens, function, inputs, weights, pooler_state(config))


class PoolerBuffers:
    """The inputs of the `pool` graph, after the hidden states."""

    def __init__(self, config: WorkerConfig, batch: InputBatch, buffers: HostBuffers) -> None:
        shapes = config.shapes
        self._config, self._batch = config, batch
        self._rows = buffers.allocate(shapes.max_num_seqs, np.int32)
        self._token_slots = buffers.allocate(shapes.token_buckets[-1], np.int32)
        self._lengths_before = buffers.allocate(shapes.max_num_seqs + 1, np.int32)

    def prepare(
        self, bucket: int, seqs: ScheduledSequences, finished: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """`finished` indexes the sequences whose last chunk this is."""
        rows = self._rows[: _num_rows(self._config, bucket)]
        if not _is_mean(self._config):
            return (pad(rows, (seqs.offsets + seqs.lengths - 1)[finished]),)
        padding = self._batch.padding
        self._lengths_before[:] = self._batch.columns["computed"]
        self._lengths_before[seqs.slots] = seqs.positions
        token_slots = pad(self._token_slots[:bucket], seqs.token_slots, padding)
        return token_slots, self._lengths_before, pad(rows, seqs.slots[finished], padding)


def _is_mean(config: WorkerConfig) -> bool:
    return config.spec.pooling is not None and config.spec.pooling.pooling_type == "mean"


def _num_rows(config: WorkerConfig, tokens: int) -> int:
    return min(tokens, config.shapes.max_num_seqs)
