"""How a deployment gives its nodes to the one that replaces it. Nothing here needs Ray.

The outgoing deployment decides alone, from its successor's status. It lowers a limit on its own
replicas, which then leave as they do under autoscaling.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import chain

from ...config.parallel import ParallelConfig
from ...scheduler_service.replica_info import ReplicaInfo, RolloutInfo
from ..placement.node_info import NodeInfo
from ..placement.policy import choose_nodes, worker_resources
from .scale_down import choose_surplus
from .status import DeploymentStatus

# Nodes that a replica has just freed look busy for a moment, and the successor's status lags.
SETTLE_SECONDS = 5.0


class Rollout:
    def __init__(self, parallel_config: ParallelConfig, limit: int | None) -> None:
        self._parallel_config = parallel_config
        # The most replicas that this deployment keeps. None unless it is being replaced.
        self.limit = limit
        self.info: RolloutInfo | None = None
        self._lower_at = math.inf

    def set_current(self, predecessors: Collection[DeploymentStatus]) -> None:
        """This is the deployment that was deployed last."""
        names = " and ".join(each.name for each in predecessors)
        self.limit, self._lower_at = None, math.inf
        self.info = RolloutInfo("incoming", f"It replaces {names}.") if names else None

    def set_failed(self, name: str, error: str | None) -> None:
        """The successor cannot start, or is gone, so this one takes its nodes back."""
        self.limit, self._lower_at = None, math.inf
        if error or self.info is None or self.info.state != "failed":
            cause = error or "It is gone."
            self.info = RolloutInfo("failed", f"{name} did not replace it, so it stays. {cause}")

    def follow(
        self,
        successor: DeploymentStatus,
        own: DeploymentStatus,
        nodes: Mapping[str, NodeInfo],
        now: float,
    ) -> None:
        if not own.has_served:
            self.limit = 0
        elif self.limit is None:
            self.limit = sum(bool(info.nodes) and not info.leaving for info in own.replicas)
        wanted = self._wanted_limit(self.limit, successor, own.replicas, nodes)
        if wanted >= self.limit:
            self._lower_at = math.inf
        elif now < self._lower_at:
            self._lower_at = min(self._lower_at, now + SETTLE_SECONDS)
        else:
            self.limit, self._lower_at = wanted, math.inf
        ready = f"{successor.num_ready} of {successor.target or 'its'} replicas"
        self.info = RolloutInfo("outgoing", f"{successor.name} replaces it, and has {ready} ready.")

    def _wanted_limit(
        self,
        limit: int,
        successor: DeploymentStatus,
        infos: Collection[ReplicaInfo],
        nodes: Mapping[str, NodeInfo],
    ) -> int:
        if successor.is_complete:
            return 0
        if len(infos) > limit or not successor.needs_nodes:
            return limit
        for kept in range(len(infos), -1, -1):
            surplus = choose_surplus(infos, kept, self._parallel_config)
            freed = chain.from_iterable(info.nodes for info in infos if info.id in surplus)
            if _has_room(successor, self._without_workers(nodes, Counter(freed))):
                return limit if kept == len(infos) else kept
        # Its nodes are of no use to the successor, so it serves until that has all its own.
        return 0 if successor.target is None and successor.num_ready else limit

    def _without_workers(
        self, nodes: Mapping[str, NodeInfo], workers: Counter[str]
    ) -> list[NodeInfo]:
        ((resource, amount),) = worker_resources(self._parallel_config).items()

        def freed(node: NodeInfo) -> NodeInfo:
            free = node.free.get(resource, 0) + amount * workers[node.id]
            return replace(node, free={**node.free, resource: free})

        return list(map(freed, nodes.values()))


def _has_room(successor: DeploymentStatus, nodes: Collection[NodeInfo]) -> bool:
    taken = chain.from_iterable(info.nodes for info in successor.replicas)
    share_cpus = successor.target is not None
    return choose_nodes(successor.parallel_config, nodes, taken, share_cpus=share_cpus) is not None
