"""The programs of a worker, the tensors that they share, and the check for late compiles."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from ...protos.errors import MultiHostStartError, StartError
from ..backend.device import Device, Program
from ..backend.distributed import wait_for_hosts
from ..backend.errors import xla_status
from ..backend.tensors import Graph, graph_kind
from ..config import WorkerConfig
from ..lora.packing import PackedAdapter
from ..weights.loader import load_weights
from .graphs import Graphs
from .lora_copy import padded_layer
from .self_check.checks import check_device

# (what is being done, how many are done, how many there are)
ReportProgress = Callable[[str, int, int], None]

# Compiling a large model's graph takes gigabytes.
_MAX_LOAD_THREADS = 8


class RecompilationError(Exception):
    """Something compiled after warm-up, under --check-recompilation."""


@dataclass(frozen=True)
class _CompiledGraph:
    graph: Graph
    program: Program
    # For each pass, the names of the resident tensors that it takes, and of those that it updates.
    passes: list[tuple[list[str], list[str]]]


class Programs:
    def __init__(self, config: WorkerConfig, device: Device) -> None:
        self.device = device
        self.graphs = Graphs(config)
        self.resident: dict[str, jax.Array] = {}
        # By kind of graph. These are the labels of podserve:graph_runs_total.
        self.runs: Counter[str] = Counter()
        # Told when a compile starts and ends, so that it is not taken for a hang.
        self.on_compiling: Callable[[bool], None] = lambda compiling: None
        self._config = config
        self._compiled: dict[tuple[str, int], _CompiledGraph] = {}
        self._programs_when_warm: int | None = None

    def load(self, progress: ReportProgress) -> None:
        """Checks the device, reads the weights and warms up. Programs are made meanwhile."""
        table = [] if self._config.enforce_eager else self.graphs.table()
        pool = ThreadPoolExecutor(_load_threads(), thread_name_prefix="compile")
        try:
            entries = (*self.graphs.startup_table(), *table)
            pending = {entry: pool.submit(self._compile, *entry) for entry in entries}
            with self._device_errors("The device failed while the worker loaded"):
                self._load_tensors(pending, progress)
            for done, (name, size) in enumerate(table):
                progress(f"warming up {name}[{size}]", done, len(table))
                self._compiled[name, size] = compiled = pending[name, size].result()
                self._run_on_zeros(compiled)
        finally:
            pool.shutdown(cancel_futures=True)
            self.device.end_compiling()
        progress("warm", len(table), len(table))
        self._programs_when_warm = self._programs_made()

    def weight_bytes(self) -> int:
        """On all of this host's devices."""
        return sum(self.device.local_bytes(self.resident[name]) for name in self.graphs.weights())

    def compilations_after_warmup(self) -> int:
        """A program that is loaded late counts too: it also holds up a step."""
        if self._programs_when_warm is None:
            return 0
        return self._programs_made() - self._programs_when_warm

    def run(self, name: str, size: int, *inputs: jax.Array | np.ndarray) -> list[jax.Array]:
        """Queues a graph on the device. Inputs on the host are uploaded first."""
        self.count_run(name)
        return self.run_pass(name, size, 0, self._upload(inputs))

    def run_pass(
        self, name: str, size: int, number: int, inputs: list[jax.Array]
    ) -> list[jax.Array]:
        """The same for one of a graph's passes. The caller counts all of them as one run."""
        return self._run_pass(self._find(name, size), number, inputs)

    def count_run(self, name: str) -> None:
        self.runs[graph_kind(name)] += 1

    def activate_lora(self, slot: int, adapter: PackedAdapter) -> None:
        """Overwrites a slot, counted from 1, in all of the stage's layers."""
        self.count_run("lora_copy")
        index, before = self.device.upload(np.array([slot - 1], np.int32)), []
        for number, layers in enumerate(self.graphs.lora_copies.groups):
            compiled = self._find("lora_copy", number)
            for each, layer in enumerate(layers):
                packed = self.device.upload(padded_layer(adapter, layer, compiled.graph.inputs[1]))
                self._run_pass(compiled, each, [index, packed])
                # The device has no room for a whole adapter on its way to a slot.
                self.device.wait(before)
                before = [self.resident[name] for name in compiled.passes[each][1]]

    def reshard(self, number: int, by_rows: jax.Array) -> jax.Array:
        return self._compiled["reshard", number].program(by_rows)[0]

    @contextmanager
    def detect_compiles(self, what: str) -> Iterator[None]:
        """Catches what compiles outside any graph, such as an operation on a device array."""
        before = self._stray_compilations()
        yield
        stray = self._stray_compilations() - before
        if stray and self._config.check_recompilation:
            raise RecompilationError(f"XLA compiled {stray} programs outside the table in {what}")

    def _load_tensors(
        self, pending: dict[tuple[str, int], Future[_CompiledGraph]], progress: ReportProgress
    ) -> None:
        def run(name: str, size: int, *arguments: jax.Array) -> list[jax.Array]:
            return pending[name, size].result().program(*arguments)

        def reshard(prefix: str, number: int, by_rows: jax.Array) -> jax.Array:
            return run(f"{prefix}reshard", number, by_rows)[0]

        if self.graphs.backend.needs_self_check:
            progress("checking the device", 0, 1)
            # A first collective gives the other hosts only seconds to arrive.
            for entry in self.graphs.startup_table():
                pending[entry].result()
            wait_for_hosts("self-check")
            check_device(self._config, self.device, run)
        total = len(self.graphs.weights())
        progress("loading weights", 0, total)
        for each in self.graphs.decoders:
            its_reshard = partial(reshard, each.prefix)
            for name, tensor in load_weights(each.config, self.device, its_reshard):
                self.resident[each.prefix + name] = tensor
                progress("loading weights", len(self.resident), total)
        # New weights need them again.
        self._compiled |= {key: each.result() for key, each in pending.items() if "reshard" in key}
        state = self.graphs.state()
        with ThreadPoolExecutor(_load_threads(), thread_name_prefix="allocate") as pool:
            zeros = pool.map(self.device.zeros, state.values())
            self.resident.update(zip(state, zeros, strict=True))

    def _run_on_zeros(self, compiled: _CompiledGraph) -> None:
        """A step of padding alone. A run is only queued, so a fault shows when it is awaited."""
        graph = compiled.graph
        with self._device_errors(f"The graph {graph.label} failed on the device in warm-up"):
            outputs = self._run_pass(compiled, 0, [self.device.zeros(s) for s in graph.inputs])
            self.device.wait([*outputs, *(self.resident[name] for name in compiled.passes[0][1])])

    @contextmanager
    def _device_errors(self, what: str) -> Iterator[None]:
        """An error of XLA's runtime refuses the start, unless another host may be its cause."""
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if (status := xla_status(error)) is None:
                raise
            if self._config.hosts_per_stage > 1 and not status.startswith("RESOURCE_EXHAUSTED"):
                raise MultiHostStartError(f"{what}: {status}.") from error
            raise StartError(
                f"{what}: {status}. If memory ran out, lower --gpu-memory-utilization or "
                "--max-num-batched-tokens."
            ) from error

    def _upload(self, inputs: tuple[jax.Array | np.ndarray, ...]) -> list[jax.Array]:
        return [self.device.upload(x) if isinstance(x, np.ndarray) else x for x in inputs]

    def _run_pass(
        self, compiled: _CompiledGraph, index: int, inputs: list[jax.Array]
    ) -> list[jax.Array]:
        taken, updated = compiled.passes[index]
        resident = self.resident
        results = compiled.program(*[resident[name] for name in taken], *inputs)
        resident.update(zip(updated, results, strict=False))
        return results[len(updated) :]

    def _find(self, name: str, size: int) -> _CompiledGraph:
        return self._compiled.get((name, size)) or self._compile_late(name, size)

    def _compile_late(self, name: str, size: int) -> _CompiledGraph:
        is_planned = self._config.enforce_eager and (name, size) in self.graphs.table()
        if self._config.check_recompilation and not is_planned:
            graph = self.graphs.build(name, size)
            shapes = ", ".join(str(list(spec.shape)) for spec in graph.inputs)
            raise RecompilationError(
                f"the graph {graph.label}, with inputs of the shapes {shapes}, is not in the table "
                "of shapes and would compile after warm-up"
            )
        self.on_compiling(True)
        try:
            self._compiled[name, size] = compiled = self._compile(name, size)
        finally:
            self.on_compiling(False)
        return compiled

    def _compile(self, name: str, size: int) -> _CompiledGraph:
        build = partial(self.graphs.build, name, size)
        graph = build()
        names = (*graph.reads, *graph.updates)
        passes = [
            ([swap.get(n, n) for n in names], [swap.get(n, n) for n in graph.updates])
            for swap in graph.passes
        ]
        return _CompiledGraph(graph, self.device.compile(build), passes)

    def _programs_made(self) -> int:
        return self.device.compilations() + self.device.program_counts()["loaded"]

    def _stray_compilations(self) -> int:
        return self.device.compilations() - self.device.program_counts()["compiled"]


def _load_threads() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_LOAD_THREADS)
