"""What the supervisor and the scheduler tell each other about replicas."""

from dataclasses import dataclass
from typing import Literal

from ...scheduler.policy.autoscaler import Load

READY = "ready"


@dataclass(frozen=True)
class RolloutInfo:
    """A deployment's part in a rolling update."""

    state: Literal["incoming", "outgoing", "failed"]
    detail: str


@dataclass(frozen=True)
class SupervisorInfo:
    pid: int
    node: str
    deployment: str
    rollout: RolloutInfo | None = None


@dataclass(frozen=True)
class WorkerInfo:
    address: str
    pid: int
    node: str
    # The weights that it holds, over all its devices.
    weight_bytes: int


@dataclass(frozen=True)
class ReplicaInfo:
    id: int
    # Grows with each rebuild.
    epoch: int
    # READY once every worker is warm. Any other word is only shown in the status.
    state: str
    # In rank order: stage * hosts_per_stage + host.
    workers: tuple[WorkerInfo, ...] = ()
    # Its node is about to go, so its requests move to other replicas.
    draining: bool = False
    # For people: what it waits for, or why it failed.
    detail: str = ""
    # For people, while it starts: what it loads or compiles, and why its last start failed.
    progress: str = ""
    # The share that is done of the stage in `progress`, if the stage has a count.
    progress_share: float | None = None
    # The nodes that it holds, in rank order, and their TPU slice if they are in one.
    nodes: tuple[str, ...] = ()
    slice_name: str | None = None
    # It is no longer wanted, and is removed once it has no requests.
    leaving: bool = False


@dataclass(frozen=True)
class ScalingInfo:
    min_replicas: int
    max_replicas: int
    target: int
    # Smoothed, in replicas.
    load: float


@dataclass(frozen=True)
class LoadReport:
    load: Load | None
    # (replica, epoch) of those that leave, and have no requests any more.
    left: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Failure:
    """These workers are dead or hung, and the replica needs a rebuild."""

    replica: int
    epoch: int
    reason: str
