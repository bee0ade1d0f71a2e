"""The scheduler: events go in, each with its time, and steps and tokens come out.

A step has three parts. `schedule` builds it, the caller has the replica's workers run it, and
`update_from_output` applies their result.
"""

from dataclasses import dataclass
from itertools import count

from ..protos.cache_groups import max_cached_length
from ..protos.engine_state_pb2 import EngineState, LoraAdapter
from ..protos.scheduler_pb2 import Finish, FromIngress, ToIngress
from ..protos.worker_pb2 import FromWorker, LoraLoaded, StepResult, ToWorker, Welcome
from .cache.encoder_cache import EncoderCache
from .config import SchedulerConfig
from .policy.crash_history import DENYLIST_MESSAGE
from .policy.quarantine import Quarantine
from .policy.router import ReplicaSet, Router
from .replica.state import ReplicaState
from .replica.worker_monitor import ReplicaFault
from .requests.ingresses import IngressRegistry
from .requests.sequence import ORDINARY, URGENT, Sequence
from .requests.validation import validation_error
from .requests.waiting import WaitingQueue
from .state_sync import EngineStateSync
from .stats import Failover, SchedulerStats
from .step.builder import StepBuilder
from .step.results import ResultProcessor

# A longer gap between two ticks means that the scheduler stalled, which is no worker's fault.
_LONGEST_TICK = 0.5
# How long a replica that could not read an adapter leaves it to those that have it.
_LORA_RETRY_SECONDS = 5.0


@dataclass(slots=True)
class SchedulerOutput:
    # For one worker of a replica, by rank, or with None for all of them. Keep their order.
    steps: list[tuple[ReplicaState, int | None, ToWorker]]
    # By ingress id.
    replies: dict[int, ToIngress]
    # Replicas that need a rebuild, and why.
    failures: list[tuple[ReplicaState, str]]
    # By digest: why a replica could not read an adapter.
    lora_errors: dict[bytes, str]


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
        self._sync = EngineStateSync(self.replicas, self.ingresses, self._quarantine.enqueue)
        self._builder = StepBuilder(config, self._enqueue, stats)
        self._results = ResultProcessor(self.ingresses, stats)
        self._max_inflight = config.max_inflight_steps
        self._max_cached_length = max_cached_length(config.shapes)
        self._tickets = count(config.first_ticket)

        # Replicas that may have a step to send, or room that they lacked.
        self._changed: ReplicaSet = {}
        # For the next output.
        self._steps: list[tuple[ReplicaState, int | None, ToWorker]] = []
        self._failures: list[tuple[ReplicaState, str]] = []
        self._lora_errors: dict[bytes, str] = {}
        self._last_tick: float | None = None
        # When the last replica went. None while one serves, and before the first one has.
        self._outage_since: float | None = None

    def schedule(self, now: float) -> SchedulerOutput:
        """Admits waiting sequences, and builds every step that the events so far allow."""
        while True:
            changed, self._changed = self._changed, {}
            for replica in changed:
                if replica.has_stale_caches and replica.ready_at is not None:
                    self._sync_replica(replica, now)
            self._route(changed, now)
            for replica in changed:
                if replica.ready_at is not None:
                    self._schedule_step(replica)
            if not self._changed:
                break
        replies = self.ingresses.take_replies()
        output = SchedulerOutput(self._steps, replies, self._failures, self._lora_errors)
        self._steps, self._failures, self._lora_errors = [], [], {}
        return output

    def update_from_output(
        self, replica: ReplicaState, rank: int, result: StepResult, now: float
    ) -> None:
        """Takes one worker's result, and applies the step once all workers have run it."""
        if not replica.monitor.on_result(rank, result, replica.inflight.last_number):
            return
        if replica.has_stale_caches:
            replica.weights.on_result(rank, result)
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
                case "lora_loaded":
                    self._on_lora_loaded(replica, rank, message.lora_loaded, now)
                case "fault":
                    raise ReplicaFault(f"worker {rank} failed: {message.fault}")
        except ReplicaFault as fault:
            self.fail_replica(replica, str(fault), now)
        else:
            self._changed[replica] = None

    def on_ingress_message(self, ingress_id: int, message: FromIngress, now: float) -> None:
        if message.HasField("state_revision"):
            self.ingresses.confirm(ingress_id, message.state_revision)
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

    def set_state(self, state: EngineState, now: float) -> None:
        sync = self._sync
        # To a new scheduler a pause is no change, and those that wait came after it.
        is_new_pause = state.pause != sync.pause and sync.has_state
        sync.set(state)
        self._router.urgent_only = state.pause == EngineState.WAIT
        if state.pause == EngineState.ABORT:
            for sequence in self.ingresses.open_sequences():
                if is_new_pause or sequence.has_output():
                    self._abort(sequence, Finish.ABORTED, now)
        elif state.pause == EngineState.WAIT:
            for sequence in self._queue.take_all():
                self._enqueue(sequence)
        self._changed |= dict.fromkeys(self.replicas.values())

    def is_applied(self, revision: int) -> bool:
        """Whether all parts act on this revision of the state, or on a later one."""
        first = self._queue.peek()
        is_urgent = first is not None and first.tier == URGENT
        return self._sync.is_applied(revision, is_urgent or bool(self._quarantine.open_suspects()))

    def update_error(self) -> str | None:
        """Why some replica could not load the state's `next_weights`."""
        return self._sync.update_error()

    def prefetch_lora(self, adapter: LoraAdapter) -> None:
        """Has each replica that has room read the adapter, before any sequence needs it."""
        for replica in self.replicas.values():
            if replica.usable and replica.lora_cache.load(adapter):
                self._changed[replica] = None

    def is_loading_lora(self, digest: bytes) -> bool:
        return any(replica.lora_cache.is_loading(digest) for replica in self.replicas.values())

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
    def state(self) -> EngineState:
        return self._sync.state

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

    def _route(self, changed: ReplicaSet, now: float) -> None:
        if not self._sync.is_frozen:
            # With no suspects this is just `Router.route`.
            self._quarantine.route(changed, now)

    def _sync_replica(self, replica: ReplicaState, now: float) -> None:
        try:
            if weights := self._sync.advance(replica):
                self._steps.append((replica, None, self._builder.build_update(replica, weights)))
        except ReplicaFault as fault:
            self.fail_replica(replica, str(fault), now)

    def _schedule_step(self, replica: ReplicaState) -> None:
        """Builds the replica's next step, and asks for another round if more could follow."""
        num_queued = self._queue.size
        if step := self._builder.build(replica, not self._sync.is_frozen):
            self._steps.append((replica, None, step))
            inflight = replica.inflight.steps
            if len(inflight) < self._max_inflight or (inflight[-1].chunks and replica.is_open()):
                self._changed[replica] = None
        if self._queue.size != num_queued:
            self._changed[replica] = None

    def _validate(self, sequence: Sequence) -> str | None:
        if self._quarantine.is_denylisted(sequence):
            return DENYLIST_MESSAGE
        return validation_error(sequence, self.config.shapes, self._max_cached_length)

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
        self._route(self._changed, now)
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
        elif self._sync.pause == EngineState.ABORT and sequence.has_output():
            self.ingresses.finish(sequence, Finish.ABORTED, now)
        else:
            self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        if self._router.urgent_only:
            sequence.set_tier(URGENT if sequence.has_output() else ORDINARY)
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
            reset = self._builder.build_reset(replica, self._sync.wanted_weights)
            self._steps.append((replica, None, reset))

    def _on_lora_loaded(
        self, replica: ReplicaState, rank: int, loaded: LoraLoaded, now: float
    ) -> None:
        """An adapter that no replica can have ends the sequences that wait for it."""
        digest = loaded.digest
        if not replica.lora_cache.on_loaded(rank, loaded) or not loaded.error:
            return
        self._lora_errors[digest] = loaded.error
        if any(r.usable and r.lora_cache.is_loaded(digest) for r in self.replicas.values()):
            replica.lora_cache.defer_retry(digest, now + _LORA_RETRY_SECONDS)
            return
        reason = Finish.UNAVAILABLE if loaded.transient else Finish.REJECTED
        for sequence in self.ingresses.open_sequences():
            if sequence.lora and sequence.lora.digest == digest:
                why = f"the adapter {sequence.lora.name!r} could not be loaded: {loaded.error}"
                self._abort(sequence, reason, now, why)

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
