"""Checks an all-reduce, and the order in which the devices hold shards."""

import numpy as np
import torch

from ...backend.device import Device
from ...backend.tensors import Graph, Tensors, TensorSpec
from ...config import WorkerConfig
from .base import Check, RunGraph, failure


def _graph(config: WorkerConfig, number: int) -> Graph:
    def combine(_: Tensors, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return rows.sum(0), rows

    spec = TensorSpec((config.tensor_parallel_size, 128), "float32", ("heads", None))
    return Graph("check_collectives", number, combine, (spec,))


def _run(config: WorkerConfig, number: int, device: Device, run: RunGraph) -> None:
    graph = _graph(config, number)
    (spec,) = graph.inputs
    values = np.arange(1, 1 + device.shards * 128, dtype=np.float32).reshape(spec.shape)
    results = run(graph.name, graph.size, device.place(spec, values.__getitem__))
    total, gathered = map(device.download, results)
    if not np.array_equal(total, values.sum(0)):
        raise failure(
            f"an all-reduce over {device.shards} devices gave {total[0]:g} in place of "
            f"{values[:, 0].sum():g}"
        )
    if not np.array_equal(gathered, values):
        order = (gathered[:, 0] // 128).astype(int).tolist()
        raise failure(
            f"the placement of shards is wrong. The devices hold them in the order {order}"
        )


CHECK = Check(lambda config: int(config.tensor_parallel_size > 1), _graph, _run)
