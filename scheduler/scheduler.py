"""The scheduler: events go in, each with its time, and steps and tokens come out.

A step has three parts. `schedule` builds it, the caller has the replica's workers run it, and
`update_from_output` applies their result.
"""

from dataclasses import dataclass
from itertools import count

from ..protos.engine_state_pb2 import EngineState, LoraAdapter
from ..protos.scheduler_pb2 import Finish, FromIngress, ToIngress
from ..protos.worker_pb2 import FromWorker, LoraLoaded, StepResult, ToWorker, Welcome
from .availability import Availability
from .cache.encoder_cache import EncoderCache
from .config import SchedulerConfig
from .intake import RequestIntake
from .policy.autoscaler import Load
from .policy.load import LoadMeter
from .policy.quarantine import Quarantine
from .policy.router import ReplicaSet, Router
from .replica.state import ReplicaState
from .replica.worker_monitor import ReplicaFault
from .requests.ingresses import IngressRegistry
from .requests.sequence import URGENT, Sequence
from .requests.waiting import WaitingQueue
from .speculation.methods import make_proposer
from .state_sync import EngineStateSync
from .stats import SchedulerStats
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
        # Replicas that may have a step to send, or room that they lacked.
        self._changed: ReplicaSet = {}
        replicas, ingresses, changed = self.replicas, self.ingresses, self._changed
        self._queue = queue = WaitingQueue()
        self._router = router = Router(queue, replicas)
        self._quarantine = quarantine = Quarantine(
            config, replicas, queue, router, ingresses, stats
        )
        self._sync = EngineStateSync(replicas, ingresses, quarantine.enqueue)
        self._intake = RequestIntake(
            config, replicas, changed, queue, router, quarantine, self._sync, ingresses, stats
        )
        self.availability = Availability(
            config, replicas, changed, self._intake, quarantine, ingresses, stats
        )
        self._meter = LoadMeter(config, replicas, queue, stats)
        proposer = make_proposer(config)
        self._builder = StepBuilder(config, proposer, self._intake.enqueue, stats)
        self._results = ResultProcessor(ingresses, proposer, stats)
        self._max_inflight = config.max_inflight_steps
        self._tickets = count(config.first_ticket)

        # For the next output.
        self._steps: list[tuple[ReplicaState, int | None, ToWorker]] = []
        self._failures: list[tuple[ReplicaState, str]] = []
        self._lora_errors: dict[bytes, str] = {}
        self._last_tick: float | None = None

    def schedule(self, now: float) -> SchedulerOutput:
        """Admits waiting sequences, and builds every step that the events so far allow."""
        while True:
            changed = self._changed.copy()
            self._changed.clear()
            for replica in changed:
                if replica.has_stale_caches and replica.ready_at is not None:
                    self._sync_replica(replica, now)
            if not self._sync.is_frozen:
                # With no suspects this is just `Router.route`.
                self._quarantine.route(changed, now)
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
                self.availability.update(now)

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
        self._intake.on_message(ingress_id, message, now)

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
        self.availability.check_deadlines(now)

    def open_ingress(self) -> int:
        return self.ingresses.open(self.availability.healthy)

    def close_ingress(self, ingress_id: int, now: float) -> None:
        self._intake.close_ingress(ingress_id, now)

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
        self._meter.set_paused(bool(state.pause) or state.HasField("next_weights"), now)
        sync.set(state)
        self._intake.apply_pause(is_new_pause, now)
        self._changed |= dict.fromkeys(self.replicas.values())

    def is_applied(self, revision: int) -> bool:
        """Whether all parts act on this revision of the state, or on a later one."""
        first = self._queue.peek()
        is_urgent = first is not None and first.tier == URGENT
        is_urgent = is_urgent or bool(self._quarantine.open_suspects())
        return self._sync.is_applied(revision, is_urgent, self.availability.is_scaled_to_zero)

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
            self.availability.update(now)

    def set_leaving(self, replica: ReplicaState, leaving: bool, now: float) -> None:
        """It admits nothing, and hands over what has not finished after `leave_timeout`."""
        if replica.leaving != leaving:
            replica.set_leaving(now if leaving else None)
            if leaving:
                self.report_removed(replica.id)
            self.availability.update(now)

    def measure_load(self, now: float) -> Load | None:
        """Call it about once a second. None if the load says nothing of the traffic just now."""
        suspects = self._quarantine.open_suspects()
        return self._meter.measure(any(not s.sequence.is_background for s in suspects), now)

    def fail_replica(self, replica: ReplicaState, reason: str, now: float) -> None:
        """Drops a replica for good, with whatever it may still send, and moves its sequences."""
        if self.replicas.get(replica.id) is not replica:
            return
        del self.replicas[replica.id]
        self.availability.on_failure(replica, reason, now)
        replica.mark_failed()
        self._failures.append((replica, reason))
        self._changed.pop(replica, None)
        self._router.refresh(replica)
        self.availability.update(now)

    def report_lost_node(self, id: int, epoch: int) -> None:
        """That replica's failure, past or to come, counts against no request."""
        self._quarantine.on_lost_node((id, epoch))

    def report_removed(self, id: int) -> None:
        """That replica will not be rebuilt, so no suspect waits for it."""
        self._quarantine.on_replica_removed(id)

    @property
    def serving(self) -> bool:
        return self.availability.serving

    @property
    def state(self) -> EngineState:
        return self._sync.state

    @property
    def num_running(self) -> int:
        """Of live traffic, as is `num_waiting`."""
        return sum(r.num_running - r.num_background for r in self.replicas.values())

    @property
    def num_waiting(self) -> int:
        return self._queue.size + self.num_suspects - self.num_background_waiting

    @property
    def num_background_running(self) -> int:
        return sum(replica.num_background for replica in self.replicas.values())

    @property
    def num_background_waiting(self) -> int:
        suspects = self._quarantine.suspects
        return self._queue.num_background + sum(each.sequence.is_background for each in suspects)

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
                self._intake.abort(sequence, reason, now, why)

    def _check_pixel_deadlines(self, replica: ReplicaState, elapsed: float, now: float) -> None:
        self._changed[replica] = None
        for sequence in replica.encoder_cache.check_deadlines(elapsed):
            if sequence.finish_reason is None:
                why = f"an image could not be delivered to replica {replica.id}"
                self._intake.abort(sequence, Finish.UNAVAILABLE, now, why)
