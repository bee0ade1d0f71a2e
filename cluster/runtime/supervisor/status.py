"""What a supervisor tells launchers, ingresses and the supervisors of other deployments."""

from dataclasses import dataclass

from ...config.parallel import ParallelConfig
from ...scheduler_service.replica_info import READY, ReplicaInfo
from ..actors.worker import LoadProgress
from .replica import WAITING


@dataclass(frozen=True)
class DeploymentStatus:
    name: str
    parallel_config: ParallelConfig
    replicas: tuple[ReplicaInfo, ...]
    # The replicas that its settings or its load call for. None with --replicas auto.
    target: int | None
    progress: dict[int, LoadProgress]
    # Why the deployment cannot start.
    error: str | None
    # Some replica has been warm, and the scheduler has been told.
    has_served: bool
    # An ingress has seen the scheduler serve.
    has_ingress: bool

    @property
    def num_ready(self) -> int:
        return sum(info.state == READY and not info.leaving for info in self.replicas)

    @property
    def is_complete(self) -> bool:
        return self.has_served and self.target is not None and self.num_ready >= self.target

    @property
    def needs_nodes(self) -> bool:
        """Whether it would start a replica on further nodes, and has none that is not warm yet."""
        states = {info.state for info in self.replicas}
        return states <= {READY, WAITING} and (WAITING in states or self.target is None)


@dataclass(frozen=True)
class HeartbeatReply:
    # Whether an ingress that has the choice may send it new requests.
    admits: bool
    num_ready: int
    error: str | None
