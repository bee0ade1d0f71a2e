"""The set of replicas. Each call of `reconcile` brings it in line with the nodes and settings."""

import itertools
import logging
import math
import pickle
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ....scheduler.policy.autoscaler import Autoscaler, AutoscalerConfig
from ...scheduler_service.replica_info import READY, Failure, LoadReport, ReplicaInfo, ScalingInfo
from ..actors.context import DeploymentContext
from ..actors.registry import KV_STORE, remove_resources, scheduler_name, supervisor_name
from ..actors.worker import LoadProgress
from ..placement.groups import AutoscalerDemand, Reservation
from ..placement.node_info import NodeInfo
from ..placement.policy import choose_nodes, describe_shortage
from .replica import STARTING, WAITING, ManagedReplica
from .scale_down import choose_surplus
from .state_manager import EngineStateManager
from .worker_group import WorkerGroupError

logger = logging.getLogger(__name__)

# Ray may declare a silent node dead this long after its workers stopped answering.
_NODE_DEATH_DELAY_SECONDS = 300.0
# For the scheduler to learn of a drain and move the requests, before the workers are stopped.
_HANDOVER_SECONDS = 1.0


@dataclass
class _SavedState:
    """What a restarted supervisor needs to take the workers back."""

    # Tells this deployment from an earlier one of the same name, without giving the secret away.
    owner: str
    last_epoch: int = 0
    has_served: bool = False
    # Even with a minimum of 0 one replica starts, which shows whether the model can be served.
    target: int = 1
    # See `Rollout.limit`.
    limit: int | None = None
    error: str | None = None
    replicas: list[tuple[ReplicaInfo, Reservation | None]] = field(default_factory=list)


@dataclass(frozen=True)
class _EndedEpoch:
    replica: int
    epoch: int
    nodes: tuple[str, ...]
    time: float


class ReplicaManager:
    def __init__(
        self, context: DeploymentContext, engine: EngineStateManager, on_change: Callable[[], None]
    ) -> None:
        self._context, self._engine, self._on_change = context, engine, on_change
        self._parallel_config = context.engine_config.parallel_config
        self._settings = context.engine_config.settings
        self._replicas: dict[int, ManagedReplica] = {}
        self._demand = AutoscalerDemand(self._parallel_config)
        self._ended_epochs: list[_EndedEpoch] = []
        self._remove_drained_at = math.inf
        self._state = _SavedState(context.secret[:8])
        self._autoscaler = self._new_autoscaler()
        self._state_key = f"{context.name}/replicas"
        self._last_saved = b""
        # (replica, epoch) of recent failures that a lost node caused, and so no request did.
        self.lost_with_node: list[tuple[int, int]] = []
        self._keeps_last = False

    @property
    def error(self) -> str | None:
        """Why the first start cannot succeed. Once a replica has served, no failure is final."""
        return self._state.error

    @property
    def limit(self) -> int | None:
        return self._state.limit

    @property
    def wanted_replicas(self) -> int | None:
        """Whatever the limit. None with --replicas auto."""
        return None if self._settings.replicas == "auto" else self._autoscaler.target

    @property
    def has_served(self) -> bool:
        return self._state.has_served

    @property
    def replica_infos(self) -> list[ReplicaInfo]:
        return [self._replicas[key].info for key in sorted(self._replicas)]

    @property
    def progress(self) -> dict[int, LoadProgress]:
        return {key: replica.progress for key, replica in self._replicas.items()}

    @property
    def scaling_info(self) -> ScalingInfo | None:
        if not self._settings.autoscales:
            return None
        target, load = self._autoscaler.target, round(self._autoscaler.load, 2)
        return ScalingInfo(*self._settings.replica_range, target, load)

    @property
    def needs_load(self) -> bool:
        is_scaling = self._settings.autoscales or any(info.leaving for info in self.replica_infos)
        return is_scaling and self.has_served

    def recover(self) -> None:
        """Takes over what an earlier supervisor saved, and removes whatever else it left."""
        name = self._context.name
        keep = {supervisor_name(name)}
        saved = KV_STORE.get(self._state_key)
        if saved and (state := pickle.loads(saved)).owner == self._state.owner:
            self._state, self._keeps_last = state, bool(state.replicas)
            self._autoscaler = self._new_autoscaler()
            keep.add(scheduler_name(name))
            logger.warning("The supervisor restarted, and takes its workers back.")
        for info, reservation in self._state.replicas:
            replica = ManagedReplica(self._context, info, reservation, self._on_change)
            self._replicas[info.id] = replica
            keep.update(replica.resource_names)
            if replica.has_workers:
                replica.adopt()
        remove_resources(name, keep)
        self._save()

    def reconfigure(self, context: DeploymentContext) -> None:
        """Takes the counts and timeouts of a config that gives the same workers."""
        before, self._settings = self._settings, context.engine_config.settings
        self._context = context
        if self._settings != before:
            # A first start that was given up may succeed now.
            self._state.error = None
            for replica in self._replicas.values():
                replica.set_startup_timeout(self._settings.startup_timeout)
        self._state.target = max(self._autoscaler.target, len(self._staying))
        if (autoscaler := self._new_autoscaler()).config != self._autoscaler.config:
            self._autoscaler = autoscaler
        self._on_change()

    def keep_replicas(self, count: int) -> None:
        """Under autoscaling, a deployment takes over the count of the one that it replaces."""
        self._autoscaler.keep(count)

    def set_limit(self, limit: int | None, keeps_last: bool) -> None:
        """With `keeps_last`, a limit of 0 still leaves one replica."""
        before = self._target
        self._state.limit, self._keeps_last = limit, keeps_last
        if self._target != before:
            self._on_change()

    def on_failure(self, failure: Failure) -> None:
        """From the scheduler, which finds hung workers."""
        replica = self._replicas.get(failure.replica)
        if replica and replica.info.epoch == failure.epoch:
            replica.fail(WorkerGroupError(failure.reason))

    def on_load_report(self, report: LoadReport) -> None:
        for key, epoch in report.left:
            replica = self._replicas.get(key)
            if replica and replica.info.leaving and replica.info.epoch == epoch:
                logger.info("Replica %d has left.", key)
                self._remove(replica)
                self._on_change()
        before = self._autoscaler.target
        num_ready = sum(info.state == READY for info in self._staying)
        target = self._autoscaler.update(report.load, num_ready, time.monotonic())
        if target != before:
            logger.info("Scaling from %d to %d replicas.", before, target)
            self._on_change()

    def reconcile(self, nodes: Mapping[str, NodeInfo]) -> None:
        self._state.has_served |= any(info.state == READY for info in self.replica_infos)
        if self.has_served:
            self._state.error = None
        for replica in list(self._replicas.values()):
            self._check_nodes(replica, nodes)
            self._handle_error(replica)
        self._shed_surplus()
        self._remove_drained()
        self._update_lost_with_node(nodes)
        if self.error is not None:
            self._release_idle_nodes()
        elif not self._demand.release_granted():
            self._start_replicas(nodes)
        self._save()

    def stop(self) -> None:
        for replica in list(self._replicas.values()):
            self._remove(replica)
        self._demand.set(0)

    @property
    def _is_auto(self) -> bool:
        """Whether it takes every free node."""
        return self.wanted_replicas is None and self.limit is None

    @property
    def _target(self) -> int:
        if self.limit is None:
            return self._autoscaler.target
        limit, wanted = max(self.limit, int(self._keeps_last)), self.wanted_replicas
        return limit if wanted is None else min(limit, wanted)

    @property
    def _staying(self) -> list[ReplicaInfo]:
        return [info for info in self.replica_infos if not (info.draining or info.leaving)]

    def _new_autoscaler(self) -> Autoscaler:
        config = AutoscalerConfig(*self._settings.replica_range, self._settings.scale_down_delay)
        return Autoscaler(config, self._state.target)

    def _shed_surplus(self) -> None:
        """Also takes back those that leave, when the target has grown or another has failed."""
        replicas = [each for each in self._replicas.values() if not each.info.draining]
        infos = [replica.info for replica in replicas]
        target = len(infos) if self._is_auto else self._target
        surplus = choose_surplus(infos, target, self._parallel_config)
        for replica in replicas:
            key, leaves = replica.info.id, replica.info.id in surplus
            if leaves and replica.info.state != READY:
                self._remove(replica)
            elif leaves != replica.info.leaving:
                what = "leaves once its requests have ended" if leaves else "is taken back"
                logger.info("Replica %d %s.", key, what)
                replica.set_leaving(leaves)

    def _check_nodes(self, replica: ManagedReplica, nodes: Mapping[str, NodeInfo]) -> None:
        held = replica.reservation.nodes if replica.reservation else ()
        lost = next((node for node in held if node not in nodes), None)
        draining = next((node for node in held if node in nodes and nodes[node].draining), None)
        if not (lost or draining):
            return
        if not replica.has_workers:
            replica.release_nodes()
        elif lost or replica.info.state == STARTING:
            what = f"{lost[:8]} was lost" if lost else f"{draining!s:.8} is being drained"
            replica.fail(WorkerGroupError(f"its node {what}", lost_nodes=True), override=True)
        elif not replica.info.draining:
            logger.warning(
                "Node %.8s is being drained: replica %d moves.", draining, replica.info.id
            )
            replica.mark_draining()

    def _handle_error(self, replica: ManagedReplica) -> None:
        if (error := replica.error) is None:
            return
        self._record_end(replica)
        if replica.info.leaving:
            logger.warning("Replica %d failed as it left: %s.", replica.info.id, error)
        if replica.info.draining or replica.info.leaving:
            self._remove(replica)
            return
        had_wanted_weights = replica.start_weights == self._engine.wanted_weights
        if not error.lost_nodes and (had_wanted_weights or replica.info.state == READY):
            self._engine.on_replica_failure(replica.info.id, str(error), error.refused)
        delay = replica.end_epoch(error)
        if not self.has_served:
            self._state.error = self.error or replica.reason_to_give_up(error)
        if self.error is None:
            reason, when = str(error).rstrip("."), f"in {delay:g} s" if delay else "now"
            logger.warning(
                "Replica %d failed: %s. Rebuilding it %s.", replica.info.id, reason, when
            )

    def _remove_drained(self) -> None:
        """The last warm replica serves until its successor is warm, or its node goes."""
        draining = [each for each in self._replicas.values() if each.info.draining]
        has_successor = not self._target or any(info.state == READY for info in self._staying)
        if not (draining and has_successor):
            self._remove_drained_at = math.inf
            return
        now = time.monotonic()
        self._remove_drained_at = min(self._remove_drained_at, now + _HANDOVER_SECONDS)
        if now >= self._remove_drained_at:
            for replica in draining:
                self._record_end(replica)
                self._remove(replica)

    def _record_end(self, replica: ManagedReplica) -> None:
        if replica.info.state == READY and replica.reservation:
            info, nodes = replica.info, replica.reservation.nodes
            self._ended_epochs.append(_EndedEpoch(info.id, info.epoch, nodes, time.monotonic()))

    def _update_lost_with_node(self, nodes: Mapping[str, NodeInfo]) -> None:
        oldest = time.monotonic() - _NODE_DEATH_DELAY_SECONDS
        self._ended_epochs = [ended for ended in self._ended_epochs if ended.time > oldest]
        self.lost_with_node = [
            (ended.replica, ended.epoch)
            for ended in self._ended_epochs
            if any(node not in nodes or nodes[node].draining for node in ended.nodes)
        ]

    def _start_replicas(self, nodes: Mapping[str, NodeInfo]) -> None:
        while len(self._staying) < self._target:
            self._add()
        for replica in [each for each in self._replicas.values() if each.should_start]:
            if reservation := replica.reservation or self._reserve(nodes):
                self._start(replica, reservation)
            elif len(self._staying) > self._target:
                self._remove(replica)
            else:
                replica.mark_waiting(describe_shortage(self._parallel_config, nodes.values()))
        # A replica that is backing off will want its nodes again.
        while self._is_auto and self._all_placed() and (reservation := self._reserve(nodes)):
            self._start(self._add(), reservation)
        self._demand.set(sum(info.state == WAITING for info in self.replica_infos))

    def _release_idle_nodes(self) -> None:
        """The deployment that this one was to replace needs them back."""
        self._demand.set(0)
        for replica in self._replicas.values():
            if not replica.has_workers:
                replica.release_nodes()

    def _all_placed(self) -> bool:
        return all(replica.reservation for replica in self._replicas.values())

    def _reserve(self, nodes: Mapping[str, NodeInfo]) -> Reservation | None:
        """Nodes for the next epoch, if some are free."""
        held = [each.reservation.nodes for each in self._replicas.values() if each.reservation]
        taken = itertools.chain.from_iterable(held)
        config = self._parallel_config
        chosen = choose_nodes(config, nodes.values(), taken, share_cpus=not self._is_auto)
        if chosen is None:
            return None
        name = f"{self._context.name}/nodes-{self._state.last_epoch + 1}"
        return Reservation.create(name, config, [nodes[key] for key in chosen])

    def _start(self, replica: ManagedReplica, reservation: Reservation) -> None:
        # The workers are made after this round has saved the state, so no epoch is used twice.
        self._state.last_epoch += 1
        replica.start(self._state.last_epoch, reservation, self._engine.wanted_weights)

    def _add(self) -> ManagedReplica:
        key = next(key for key in itertools.count() if key not in self._replicas)
        info = ReplicaInfo(key, self._state.last_epoch, WAITING)
        self._replicas[key] = ManagedReplica(self._context, info, None, self._on_change)
        return self._replicas[key]

    def _remove(self, replica: ManagedReplica) -> None:
        replica.stop()
        del self._replicas[replica.info.id]

    def _save(self) -> None:
        self._state.target = self._autoscaler.target
        self._state.replicas = [(each.info, each.reservation) for each in self._replicas.values()]
        if (data := pickle.dumps(self._state)) != self._last_saved:
            KV_STORE.put(self._state_key, data)
            self._last_saved = data
