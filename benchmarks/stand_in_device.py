"""A device that computes nothing and takes a fixed time for each step, under the real worker."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from podserve.worker.backend.tensors import BuildGraph, TensorSpec
from podserve.worker.config import WorkerConfig
from podserve.worker.runner.graphs import Graphs

# An ordinary word of the vocabulary.
_WORD = 2000


@dataclass(frozen=True)
class _Output:
    values: np.ndarray
    ready_at: float

    def __len__(self) -> int:
        return len(self.values)


class StandInDevice:
    """Queues like an accelerator: a run returns at once, and reading its result waits."""

    shards = 1

    def __init__(self, config: WorkerConfig, step_seconds: float) -> None:
        # For each run of the model: when it began and ended, and its number of sequences.
        self.runs: list[tuple[float, float, int]] = []
        self._step_seconds = step_seconds
        self._free_at = 0.0
        self._layout = Graphs(config).target.layout
        self._num_row_buckets = len(config.shapes.row_buckets)

    def upload(self, array: np.ndarray) -> np.ndarray:
        return array.copy()

    def place(self, spec: TensorSpec, read: Any) -> np.ndarray:
        return self.zeros(spec)

    def zeros(self, spec: TensorSpec) -> np.ndarray:
        return np.broadcast_to(np.zeros((), spec.dtype), spec.shape)

    def download(self, output: _Output) -> np.ndarray:
        time.sleep(max(0.0, output.ready_at - time.perf_counter()))
        return output.values

    def local_bytes(self, array: np.ndarray) -> int:
        return array.nbytes

    def compile(self, build: BuildGraph) -> Callable[..., list[Any]]:
        graph = build()
        seconds = self._step_seconds / len(graph.passes)

        def program(*arguments: Any) -> list[Any]:
            self._free_at = start = max(self._free_at, time.perf_counter())
            if graph.kind == "model":
                self._free_at += seconds
                self.runs.append((start, self._free_at, arguments[-1].item()))
            outputs = [_Output(np.full(graph.size, _WORD, np.int32), self._free_at)]
            if graph.kind == "embed":
                outputs += list(self._layout(graph.size).views(arguments[-1]).values())[1:]
            elif graph.kind == "rows":
                outputs *= self._num_row_buckets
            return [*(arguments[position] for position in graph.donated), *outputs]

        return program

    def end_compiling(self) -> None:
        pass

    def program_counts(self) -> Counter[str]:
        return Counter()

    def compilations(self) -> int:
        return 0
