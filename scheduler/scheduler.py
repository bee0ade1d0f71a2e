"""The scheduler: events go in, each with its time, and steps and tokens come out.

A step has three parts. `schedule` builds it, the caller has the replica's workers run it, and
`update_from_output` applies their result.
"""

from dataclasses import dataclass
from itertools import count

from ..protos.scheduler_pb2 import Finish, FromIngress, ToIngress
from ..protos.worker_pb2 import FromWorker, StepResult, ToWorker, Welcome
from .cache.encoder_cache import EncoderCache
from .config import SchedulerConfig
from .policy.crash_history import DENYLIST_MESSAGE
from .policy.quarantine import Quarantine
from .policy.router import ReplicaSet, Router
from .replica.state import ReplicaState
from .replica.worker_monitor import ReplicaFault
from .requests.ingresses import IngressRegistry
from .requests.sequence import URGENT, Sequence
from .requests.validation import validation_error
from .requests.waiting import WaitingQueue
from .stats import Failover, SchedulerStats
from .step.builder import StepBuilder
from .step.results import ResultProcessor

# A longer gap between two ticks means that the scheduler stalled, which is no worker's fault.
_LONGEST_TICK = 0.5


@dataclass(slots=True)
class SchedulerOutput:
    # For one worker of a replica, by rank, or with None for all of them. Keep their order.
    steps: list[tuple[ReplicaState, int | None, ToWorker]]
    # By ingress id.
    replies: dict[int, ToIngress]
    # Replicas that need a rebuild, and why.
    failures: list[tuple[ReplicaState, str]]


class Scheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.stats = stats = SchedulerStats()
        self.replicas: dict[int, ReplicaState] = {}
        self.ingresses = IngressRegistry(config.shapes, stats)
        self.serving = False
        self._queue = WaitingQueue()
        self._router = Router(self._queue, self.replicas)
        self._quarantine = Quarantine(
            config, self.replicas, self._queue, self._router, self.ingresses, stats
        )
        self._builder = StepBuilder(config, self._quarantine.enqueue, stats)
        self._results = ResultProcessor(self.ingresses, stats)
        self._max_inflight = config.max_inflight_steps
        self._tickets = count(config.first_ticket)

        # Replicas that may have a step to send, or room that they lacked.
        self._changed: ReplicaSet = {}
        # For the next output.
        self._steps: list[tuple[ReplicaState, int | None, ToWorker]] = []
        self._failures: list[tuple[ReplicaState, str]] = []
        self._last_tick: float | None = None
        # When the last replica went. None while one serves, and before the first one has.
        self._outage_since: float | None = None

    def schedule(self, now: float) -> SchedulerOutput:
        """Admits waiting sequences, and builds every step that the events so far allow."""
        while True:
            changed, self._changed = self._changed, {}
            # With no suspects this is just `Router.route`.
            self._quarantine.route(changed, now)
            for replica in changed:
                if replica.ready_at is not None:
                    self._schedule_step(replica)
            if not self._changed:
                break
        output = SchedulerOutput(self._steps, self.ingresses.take_replies(), self._failures)
        self._steps, self._failures = [], []
        return output

    def update_from_output(
        self, replica: ReplicaState, rank: int, result: StepResult, now: float
    ) -> None:
        """Takes one worker's result, and applies the step once all workers have run it."""
        if not replica.monitor.on_result(rank, result, replica.inflight.last_number):
            return
        if step := replica.inflight.on_result(rank, result):
            self._results.apply(replica, step, now)
            self._changed[replica] = None
            if replica.ready_at is None:
                replica.mark_ready(now)
                self._update_serving(now)

    def on_worker_message(
        self, replica: ReplicaState, rank: int, message: FromWorker, now: float
    ) -> None:
        if self.replicas.get(replica.id) is not replica:
            return
        try:
            match message.WhichOneof("kind"):
                case "result":
                    self.update_from_output(replica, rank, message.result, now)
                case "heartbeat":
                    replica.monitor.on_heartbeat(rank, message.heartbeat)
                    return
                case "welcome":
                    self._on_welcome(replica, rank, message.welcome)
                case "pixels_ready":
                    replica.encoder_cache.on_pixels_ready(message.pixels_ready, rank)
                case "grammar_ready":
                    if running := replica.slots.running.get(message.grammar_ready.slot):
                        running.on_grammar_ready(rank, message.grammar_ready.step)
                case "fault":
                    raise ReplicaFault(f"worker {rank} failed: {message.fault}")
        except ReplicaFault as fault:
            self.fail_replica(replica, str(fault), now)
        else:
            self._changed[replica] = None

    def on_ingress_message(self, ingress_id: int, message: FromIngress, now: float) -> None:
        for part in message.submissions[:]:
            if submission := self.ingresses.parse(ingress_id, part, self._validate, now):
                sequences, error = submission
                self._submit(sequences, error, now)
        for cancel in message.cancels[:]:
            if sequence := self.ingresses.sequences[ingress_id].get(cancel.id):
                self._abort(sequence, Finish.STOP if cancel.stopped else Finish.CANCELLED, now)
        for replies in message.http_replies[:]:
            self.stats.http_replies[replies.route, replies.status] += replies.count

    def tick(self, now: float) -> None:
        """Checks the deadlines. Call it several times a second."""
        last, self._last_tick = self._last_tick, now
        longest = min(_LONGEST_TICK, self.config.step_timeout / 4)
        elapsed = 0.0 if last is None else min(now - last, longest)
        for replica in list(self.replicas.values()):
            try:
                replica.monitor.check_deadlines(elapsed, bool(replica.inflight.steps))
            except ReplicaFault as fault:
                self.fail_replica(replica, str(fault), now)
                continue
            if replica.encoder_cache.has_work():
                self._check_pixel_deadlines(replica, elapsed, now)
        self._quarantine.expire_denylist(now)
        if not self.serving:
            self._check_recovery_deadline(now)

    def open_ingress(self) -> int:
        return self.ingresses.open(self.serving)

    def close_ingress(self, ingress_id: int, now: float) -> None:
        for sequence in list(self.ingresses.sequences[ingress_id].values()):
            self._abort(sequence, Finish.CANCELLED, now)
        self.ingresses.close(ingress_id)

    def add_replica(self, id: int, epoch: int, addresses: list[str]) -> ReplicaState:
        """Warm workers, in rank order. The replica serves once each has sent its Welcome."""
        config, first_stage = self.config, addresses[: self.config.hosts_per_stage]
        cache = EncoderCache(config, first_stage, self._tickets, self.ingresses, self.stats)
        self.replicas[id] = ReplicaState(id, epoch, config, cache, self._queue, self.stats)
        return self.replicas[id]

    def set_draining(self, replica: ReplicaState, draining: bool, now: float) -> None:
        if replica.draining != draining:
            replica.set_draining(draining)
            self._update_serving(now)

    def fail_replica(self, replica: ReplicaState, reason: str, now: float) -> None:
        """Drops a replica for good, with whatever it may still send, and moves its sequences."""
        if self.replicas.get(replica.id) is not replica:
            return
        del self.replicas[replica.id]
        if replica.draining:
            self.report_lost_node(replica.id, replica.epoch)
        if not replica.evacuated:
            self._record_failover(replica, reason, now)
            self._quarantine.on_replica_failure(replica, now)
        replica.mark_failed()
        self._failures.append((replica, reason))
        self._changed.pop(replica, None)
        self._router.refresh(replica)
        self._update_serving(now)

    def report_lost_node(self, id: int, epoch: int) -> None:
        """That replica's failure, past or to come, counts against no request."""
        self._quarantine.on_lost_node((id, epoch))

    @property
    def num_running(self) -> int:
        return sum(replica.num_running for replica in self.replicas.values())

    @property
    def num_waiting(self) -> int:
        return self._queue.size + self.num_suspects

    @property
    def num_suspects(self) -> int:
        return len(self._quarantine.suspects)

    def check_invariants(self) -> None:
        """Raises AssertionError if the state contradicts itself. Slow, and meant for tests."""
        running: list[Sequence] = []
        for replica in self.replicas.values():
            replica.check_invariants()
            running += [each.sequence for each in replica.slots.running.values()]
        self._queue.check_invariants(running)
        self._quarantine.check_invariants()
        suspects = [suspect.sequence for suspect in self._quarantine.open_suspects()]
        self.ingresses.check_invariants([*running, *self._queue, *suspects])

    def _schedule_step(self, replica: ReplicaState) -> None:
        """Builds the replica's next step, and asks for another round if more could follow."""
        num_queued = self._queue.size
        if step := self._builder.build(replica):
            self._steps.append((replica, None, step))
            inflight = replica.inflight.steps
            if len(inflight) < self._max_inflight or (inflight[-1].chunks and replica.is_open()):
                self._changed[replica] = None
        if self._queue.size != num_queued:
            self._changed[replica] = None

    def _validate(self, sequence: Sequence) -> str | None:
        if self._quarantine.is_denylisted(sequence):
            return DENYLIST_MESSAGE
        return validation_error(sequence, self.config.shapes)

    def _submit(self, sequences: list[Sequence], error: str | None, now: float) -> None:
        """Queues all sequences of an API request, or refuses all."""
        first = sequences[0]
        if error:
            self.ingresses.refuse(sequences, Finish.REJECTED, error)
        elif first.tier != URGENT and self._is_overloaded(first.priority, now):
            why = f"the queue is full (--max-queued-requests is {self.config.max_queued_requests})"
            self.ingresses.refuse(sequences, Finish.OVERLOADED, why)
        else:
            self.ingresses.outbox[first.ingress_id].accepted.append(first.id)
            for sequence in sequences:
                self._add_sequence(sequence, now)

    def _is_overloaded(self, priority: int, now: float) -> bool:
        limit = self.config.max_queued_requests
        if not self._queue.is_full(priority, limit, self.num_suspects):
            return False
        # A burst is no overload while replicas have room for it.
        self._quarantine.route(self._changed, now)
        return self._queue.is_full(priority, limit, self.num_suspects)

    def _add_sequence(self, sequence: Sequence, now: float) -> None:
        if earlier := self.ingresses.add(sequence):
            self._abort(earlier, Finish.REJECTED, now, f"the id {sequence.id} was submitted twice")
            return
        self.stats.resumed_requests += sequence.request.resumed
        if sequence.has_stopped():
            self.ingresses.finish(sequence, Finish.STOP, now)
        elif sequence.is_complete():
            self.ingresses.finish(sequence, Finish.LENGTH, now)
        else:
            self._quarantine.enqueue(sequence)

    def _abort(self, sequence: Sequence, reason: Finish.Reason, now: float, why: str = "") -> None:
        """Finishes a sequence, wherever it is."""
        if sequence.replica_id is not None and sequence.slot is not None:
            replica = self.replicas[sequence.replica_id]
            replica.remove(replica.slots.running[sequence.slot])
            self._changed[replica] = None
        elif sequence in self._queue:
            self._queue.remove(sequence)
        self.ingresses.finish(sequence, reason, now, why)

    def _on_welcome(self, replica: ReplicaState, rank: int, welcome: Welcome) -> None:
        missed = replica.monitor.on_welcome(rank, welcome)
        if missed is not None:
            self._steps += [(replica, behind, ToWorker(step=step)) for behind, step in missed]
            self._steps.append((replica, None, self._builder.build_reset(replica)))

    def _update_serving(self, now: float) -> None:
        """Empties draining replicas if others can serve, and tells ingresses whether any can."""
        ready = [replica for replica in self.replicas.values() if replica.ready_at is not None]
        has_successor = not all(replica.draining for replica in ready)
        for replica in ready:
            if not (replica.draining and has_successor):
                replica.reopen()
            elif not replica.evacuated:
                self._record_failover(replica, "its node is draining", now)
                for sequence in replica.evacuate():
                    self._quarantine.enqueue(sequence)
            self._changed[replica] = None
        if self.serving != bool(ready):
            self.serving = bool(ready)
            self._outage_since = None if ready else now
            self.ingresses.announce(self.serving)

    def _record_failover(self, replica: ReplicaState, reason: str, now: float) -> None:
        self.stats.failovers += 1
        failover = Failover(now, replica.id, replica.epoch, reason, replica.num_running)
        self.stats.recent_failovers.append(failover)

    def _check_pixel_deadlines(self, replica: ReplicaState, elapsed: float, now: float) -> None:
        self._changed[replica] = None
        for sequence in replica.encoder_cache.check_deadlines(elapsed):
            if sequence.finish_reason is None:
                why = f"an image could not be delivered to replica {replica.id}"
                self._abort(sequence, Finish.UNAVAILABLE, now, why)

    def _check_recovery_deadline(self, now: float) -> None:
        """Gives up on sequences that no replica came back for. The first start has no deadline."""
        timeout = self.config.recovery_timeout
        if self._outage_since is not None and now - self._outage_since < timeout:
            return
        why = f"no replica came back within --recovery-timeout ({timeout:g} s)"
        for sequence in self.ingresses.open_sequences():
            has_deadline = self._outage_since is not None or sequence.request.resumed
            if has_deadline and now - sequence.metrics.arrived_at >= timeout:
                self._abort(sequence, Finish.UNAVAILABLE, now, why)
