"""Placement groups: those that hold a replica's nodes, and those that ask for more nodes."""

import time
from dataclasses import dataclass
from typing import Self

from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

from ...config.parallel import ParallelConfig
from .node_info import NODE_ID, SLICE_NAME, TPU_TYPE, NodeInfo
from .policy import worker_resources

_PAUSE_SECONDS = 10.0


@dataclass(frozen=True)
class Reservation:
    name: str
    # Bundle i is on nodes[i], for the worker of rank i.
    nodes: tuple[str, ...]
    group: PlacementGroup
    slice_name: str | None

    @classmethod
    def create(cls, name: str, parallel_config: ParallelConfig, nodes: list[NodeInfo]) -> Self:
        """Detached, since Ray would end the workers in a group when the group's owner dies.

        Ray's SlicePlacementGroup cannot be: it holds a slice through a group that its caller owns.
        """
        bundles = [worker_resources(parallel_config) for _ in nodes]
        if parallel_config.tpu and parallel_config.replicas_per_slice == 1:
            # Ray's other users take this resource to mean that the slice is free.
            head = _head_resource(parallel_config)
            bundles[0] |= {head: 1} if nodes[0].free.get(head) else {}
        selectors = [{NODE_ID: node.id} for node in nodes]
        group = placement_group(
            bundles, name=name, lifetime="detached", bundle_label_selector=selectors
        )
        return cls(name, tuple(node.id for node in nodes), group, nodes[0].labels.get(SLICE_NAME))

    def release(self) -> None:
        remove_placement_group(self.group)


class AutoscalerDemand:
    """Shows Ray's autoscaler the replicas that wait for nodes, as pending groups."""

    def __init__(self, parallel_config: ParallelConfig) -> None:
        self._parallel_config = parallel_config
        self._groups: list[PlacementGroup] = []
        self._paused_until = 0.0

    def release_granted(self) -> bool:
        """A granted group holds the nodes that a replica needs. Returns whether there was one."""
        if all(placement_group_table(group).get("state") != "CREATED" for group in self._groups):
            return False
        self._paused_until = time.monotonic() + _PAUSE_SECONDS
        self.set(0)
        return True

    def set(self, replicas: int) -> None:
        if time.monotonic() < self._paused_until:
            replicas = 0
        while len(self._groups) > replicas:
            remove_placement_group(self._groups.pop())
        while len(self._groups) < replicas:
            self._groups.append(self._request_nodes())

    def _request_nodes(self) -> PlacementGroup:
        parallel_config = self._parallel_config
        bundles = [
            worker_resources(parallel_config) for _ in range(parallel_config.workers_per_replica)
        ]
        labels = {TPU_TYPE: parallel_config.tpu.ray_type} if parallel_config.tpu else {}
        return placement_group(bundles, bundle_label_selector=[labels] * len(bundles))


def _head_resource(parallel_config: ParallelConfig) -> str:
    assert parallel_config.tpu is not None
    return f"TPU-{parallel_config.tpu.ray_type}-head"
