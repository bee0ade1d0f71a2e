"""The graphs from logits to tokens. Each method below `build` makes the graph of its own name.

Those that take the inputs of `sampling_specs` use as many of their rows as the logits have.
"""

import torch

from ..backend.layers.layer_context import InputKey
from ..backend.tensors import Graph, StateSpec, Tensors, TensorSpec
from ..config import WorkerConfig
from ..sampling import logits_processors, ops
from ..sampling.logprobs import compute_logprobs
from .state import some_state
from .step_inputs import (
    ROW_SLOTS,
    SAMPLING_KEYS,
    TEMPERATURE,
    THRESHOLD,
    TOP_K,
    sampling_specs,
)

_Outputs = tuple[torch.Tensor, ...]

_ROW_GRAPHS = (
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


class SamplingGraphs:
    def __init__(self, config: WorkerConfig) -> None:
        self._config, self._spec, self._shapes = config, config.spec.decoder, config.shapes

    def table(self) -> list[tuple[str, int]]:
        reports_processed = self._config.logprobs_mode == "processed_logprobs"
        names = (*_ROW_GRAPHS, "sample_processed") if reports_processed else _ROW_GRAPHS
        table = [(name, size) for name in names for size in self._shapes.row_buckets]
        return [*table, ("penalties_start", 1), ("bias_start", 1)]

    def build(self, name: str, size: int) -> Graph:
        return getattr(self, f"_{name}")(size)

    def _state(self, *names: str) -> dict[str, StateSpec]:
        return some_state(self._config, *names)

    def _logit_rows(self, rows: int) -> TensorSpec:
        return _floats(rows, self._spec.vocab_size)

    def _inputs(self, rows: int, *keys: InputKey) -> tuple[TensorSpec, ...]:
        specs = sampling_specs(self._shapes.row_buckets[-1])
        return self._logit_rows(rows), *map(specs.__getitem__, keys)

    def _sample_greedy(self, rows: int) -> Graph:
        def sample(resident: Tensors, logits: torch.Tensor, slots: torch.Tensor) -> _Outputs:
            return _store_samples(resident, slots[:rows], ops.argmax(logits))

        inputs = self._inputs(rows, ROW_SLOTS)
        return Graph("sample_greedy", rows, sample, inputs, updates=self._state("last_samples"))

    def _sample(self, rows: int) -> Graph:
        def sample(resident: Tensors, logits: torch.Tensor, *inputs: torch.Tensor) -> _Outputs:
            threshold, values, keys, slots = (each[:rows] for each in inputs)
            threshold = torch.minimum(threshold, values[:, 1:])
            tokens = ops.sample(logits, threshold, values[:, :1], keys)
            return _store_samples(resident, slots, tokens)

        inputs = self._inputs(rows, THRESHOLD, TEMPERATURE, SAMPLING_KEYS, ROW_SLOTS)
        return Graph("sample", rows, sample, inputs, updates=self._state("last_samples"))

    def _sample_top_k_top_p(self, rows: int) -> Graph:
        """Gives the threshold again, lowered."""

        def top_k_top_p(
            _: Tensors, logits: torch.Tensor, threshold: torch.Tensor, values: torch.Tensor
        ) -> _Outputs:
            lowered = ops.top_k_top_p(logits, threshold[:rows], *values[:rows].split(1, dim=1))
            return (torch.cat([lowered, threshold[rows:]]),)

        return Graph("sample_top_k_top_p", rows, top_k_top_p, self._inputs(rows, THRESHOLD, TOP_K))

    def _sample_processed(self, rows: int) -> Graph:
        """Gives the logits that `sample` draws from, for the same inputs."""

        def processed(_: Tensors, logits: torch.Tensor, *inputs: torch.Tensor) -> _Outputs:
            threshold, values = (each[:rows] for each in inputs)
            threshold = torch.minimum(threshold, values[:, 1:])
            return (ops.processed_logits(logits, threshold, values[:, :1]),)

        inputs = self._inputs(rows, THRESHOLD, TEMPERATURE)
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
