"""The workers of one replica: bringing them into lockstep, and telling slow from hung."""

from ...protos.worker_pb2 import Heartbeat, Step, StepResult, Welcome
from ..config import SchedulerConfig
from ..stats import SchedulerStats


class ReplicaFault(Exception):
    """A replica's workers cannot be trusted any more. The message says why."""


class WorkerMonitor:
    def __init__(
        self, replica_id: int, epoch: int, config: SchedulerConfig, stats: SchedulerStats
    ) -> None:
        self._epoch = epoch
        self._config = config
        self._stats = stats
        self._totals = stats.replicas[replica_id]
        self.num_workers = config.num_workers
        # The first host of the last stage: the one whose tokens count.
        self.sampling_rank = self.num_workers - config.hosts_per_stage
        self._welcomes: dict[int, list[Step]] = {}
        self._heartbeats = [Heartbeat() for _ in range(self.num_workers)]
        # Seconds since each worker's last message, and since any worker's last result.
        self._silent = [0.0] * self.num_workers
        self._stalled = 0.0
        # The first step of this scheduler, and the last one that each worker has answered.
        self.first_step = 0
        self._answered: list[int] = []

    def on_welcome(self, rank: int, welcome: Welcome) -> list[tuple[int, Step]] | None:
        """After the last Welcome: the steps that an earlier scheduler sent to only some ranks."""
        if welcome.epoch != self._epoch:
            raise ReplicaFault(f"worker {rank} is of epoch {welcome.epoch}, not {self._epoch}")
        self._silent[rank] = 0.0
        self._welcomes[rank] = welcome.recent_steps[:]
        if len(self._welcomes) < self.num_workers:
            return None
        last = {r: steps[-1].number if steps else 0 for r, steps in self._welcomes.items()}
        known = self._welcomes[max(last, key=last.__getitem__)]
        newest = max(last.values())
        if newest - min(last.values()) > len(known):
            raise ReplicaFault(f"its workers are too far apart, at steps {sorted(last.values())}")
        self._welcomes.clear()
        self.first_step = newest + 1
        self._answered = [newest] * self.num_workers
        return [(r, step) for r in last for step in known if step.number > last[r]]

    def on_result(self, rank: int, result: StepResult, last_sent: int) -> bool:
        """Records a result. False if it answers a step of another epoch or scheduler."""
        if result.epoch != self._epoch:
            return False
        number = result.number
        self._silent[rank] = self._stalled = 0.0
        if not self.first_step or number < self.first_step:
            return False
        if number != self._answered[rank] + 1 or number > last_sent:
            raise ReplicaFault(f"worker {rank} answered step {number} out of order")
        self._answered[rank] = number
        return True

    def on_heartbeat(self, rank: int, heartbeat: Heartbeat) -> None:
        stats, totals = self._stats, self._totals
        self._silent[rank] = 0.0
        before, self._heartbeats[rank] = self._heartbeats[rank], heartbeat
        if before.compiling or before.loading:
            self._stalled = 0.0
        stats.compilations += heartbeat.compilations - before.compilations
        stats.programs_compiled += heartbeat.programs_compiled - before.programs_compiled
        stats.programs_loaded += heartbeat.programs_loaded - before.programs_loaded
        for graph, runs in heartbeat.graph_runs.items():
            stats.graph_runs[graph] += runs - before.graph_runs.get(graph, 0)
        busy = max(heartbeat.busy_seconds - before.busy_seconds, 0)
        starved = max(heartbeat.starved_seconds - before.starved_seconds, 0)
        totals.busy_seconds += busy / self.num_workers
        totals.starved_seconds += starved / self.num_workers

    def check_deadlines(self, elapsed: float, has_steps: bool) -> None:
        """Counts `elapsed` more seconds, and raises ReplicaFault if a worker is overdue."""
        timeout = self._config.step_timeout
        is_excused = False
        for rank, heartbeat in enumerate(self._heartbeats):
            is_excused |= heartbeat.compiling or heartbeat.loading
            # A compile may hold up heartbeats too.
            limit = self._config.compile_timeout if heartbeat.compiling else timeout
            self._silent[rank] += elapsed
            if self._silent[rank] > limit:
                raise ReplicaFault(f"worker {rank} was silent for {limit:g} s")
        self._stalled = self._stalled + elapsed if has_steps and not is_excused else 0.0
        if self._stalled > timeout:
            raise ReplicaFault(f"a step took longer than --step-timeout ({timeout:g} s)")
