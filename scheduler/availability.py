"""Which replicas take requests as they fail, drain and leave, and the wait while none does."""

from collections.abc import Mapping

from ..protos.scheduler_pb2 import Finish
from .config import SchedulerConfig
from .intake import RequestIntake
from .policy.quarantine import Quarantine
from .policy.router import ReplicaSet
from .replica.state import ReplicaState
from .requests.ingresses import IngressRegistry
from .stats import Failover, SchedulerStats


class Availability:
    def __init__(
        self,
        config: SchedulerConfig,
        replicas: Mapping[int, ReplicaState],
        changed: ReplicaSet,
        intake: RequestIntake,
        quarantine: Quarantine,
        ingresses: IngressRegistry,
        stats: SchedulerStats,
    ) -> None:
        self._config, self._replicas, self._changed = config, replicas, changed
        self._intake, self._quarantine = intake, quarantine
        self._ingresses, self._stats = ingresses, stats
        # Some replica is ready, and does not leave.
        self.serving = False
        # The supervisor wants no replica.
        self.is_scaled_to_zero = False
        # From then until one serves again, or has failed to for the recovery timeout.
        self.standby = False
        # Since when a replica is wanted and none serves. None before the first one has.
        self._outage_since: float | None = None
        self._was_healthy = False

    @property
    def healthy(self) -> bool:
        """Whether clients should send requests. On standby, a request is what starts a replica."""
        return self.serving or self.standby

    def set_scaled_to_zero(self, is_zero: bool, now: float) -> None:
        if is_zero != self.is_scaled_to_zero:
            self.is_scaled_to_zero, self.standby = is_zero, is_zero or not self.serving
            self._outage_since = None if is_zero or self.serving else now
            self._announce()

    def on_failure(self, replica: ReplicaState, reason: str, now: float) -> None:
        """Moves the sequences of a replica that the scheduler has just dropped."""
        if replica.draining:
            self._quarantine.on_lost_node((replica.id, replica.epoch))
        if not (replica.evacuated or replica.has_left):
            self._record_failover(replica, reason, now)
            self._quarantine.on_replica_failure(replica, now)

    def update(self, now: float) -> None:
        """Empties draining replicas if others can serve, and tells ingresses whether any can."""
        ready = [replica for replica in self._replicas.values() if replica.ready_at is not None]
        staying = [replica for replica in ready if not replica.leaving]
        has_successor = not all(replica.draining for replica in staying)
        for replica in ready:
            if not (replica.draining and has_successor):
                replica.reopen()
            elif not (replica.evacuated or replica.has_left):
                self._record_failover(replica, "its node is draining", now)
                for sequence in replica.evacuate():
                    self._quarantine.enqueue(sequence)
            self._changed[replica] = None
        if self.serving != bool(staying):
            self.serving, self.standby = bool(staying), self.is_scaled_to_zero
            self._outage_since = None if self.healthy else now
            self._announce()

    def check_deadlines(self, now: float) -> None:
        for replica in self._replicas.values():
            since = replica.leaving_since
            if since is not None and now - since >= self._config.leave_timeout:
                for sequence in replica.hand_over():
                    self._intake.enqueue(sequence)
                    self._changed.update(dict.fromkeys(self._replicas.values()))
        if not (self.serving or self.is_scaled_to_zero):
            self._check_recovery_deadline(now)

    def _announce(self) -> None:
        if self.healthy != self._was_healthy:
            self._was_healthy = self.healthy
            self._ingresses.announce(self.healthy)

    def _record_failover(self, replica: ReplicaState, reason: str, now: float) -> None:
        self._stats.failovers += 1
        failover = Failover(now, replica.id, replica.epoch, reason, replica.num_running)
        self._stats.recent_failovers.append(failover)

    def _check_recovery_deadline(self, now: float) -> None:
        """Gives up on sequences that no replica came back for. The first start has no deadline."""
        timeout = self._config.recovery_timeout
        if self._outage_since is not None and now - self._outage_since < timeout:
            return
        self.standby = False
        self._announce()
        why = f"no replica came back within --recovery-timeout ({timeout:g} s)"
        for sequence in self._ingresses.open_sequences():
            has_deadline = self._outage_since is not None or sequence.request.resumed
            if has_deadline and now - sequence.metrics.arrived_at >= timeout:
                self._intake.abort(sequence, Finish.UNAVAILABLE, now, why)
