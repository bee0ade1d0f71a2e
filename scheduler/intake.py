"""Taking sequences in from the ingresses, and ending those that may not go on."""

from collections.abc import Mapping

from ..protos.cache_groups import max_cached_length
from ..protos.engine_state_pb2 import EngineState
from ..protos.scheduler_pb2 import Finish, FromIngress
from .config import SchedulerConfig
from .policy.crash_history import DENYLIST_MESSAGE
from .policy.quarantine import Quarantine
from .policy.router import ReplicaSet, Router
from .replica.state import ReplicaState
from .requests.ingresses import IngressRegistry
from .requests.sequence import ORDINARY, URGENT, Sequence
from .requests.validation import validation_error
from .requests.waiting import WaitingQueue
from .state_sync import EngineStateSync
from .stats import SchedulerStats


class RequestIntake:
    def __init__(
        self,
        config: SchedulerConfig,
        replicas: Mapping[int, ReplicaState],
        changed: ReplicaSet,
        queue: WaitingQueue,
        router: Router,
        quarantine: Quarantine,
        sync: EngineStateSync,
        ingresses: IngressRegistry,
        stats: SchedulerStats,
    ) -> None:
        """It adds to `changed` the replicas that it gives or takes a sequence."""
        self._config, self._replicas, self._changed = config, replicas, changed
        self._queue, self._router, self._quarantine = queue, router, quarantine
        self._sync, self._ingresses, self._stats = sync, ingresses, stats
        self._max_cached_length = max_cached_length(config.shapes)

    def on_message(self, ingress_id: int, message: FromIngress, now: float) -> None:
        if message.HasField("state_revision"):
            self._ingresses.confirm(ingress_id, message.state_revision)
        for part in message.submissions[:]:
            if submission := self._ingresses.parse(ingress_id, part, self._validate, now):
                sequences, error = submission
                self._submit(sequences, error, now)
        for cancel in message.cancels[:]:
            if sequence := self._ingresses.sequences[ingress_id].get(cancel.id):
                self.abort(sequence, Finish.STOP if cancel.stopped else Finish.CANCELLED, now)
        for replies in message.http_replies[:]:
            self._stats.http_replies[replies.route, replies.status] += replies.count

    def close_ingress(self, ingress_id: int, now: float) -> None:
        for sequence in list(self._ingresses.sequences[ingress_id].values()):
            self.abort(sequence, Finish.CANCELLED, now)
        self._ingresses.close(ingress_id)

    def apply_pause(self, is_new: bool, now: float) -> None:
        """Ends or holds back the open sequences, as the mode of the present pause asks."""
        pause = self._sync.pause
        self._router.urgent_only = pause == EngineState.WAIT
        if pause == EngineState.ABORT:
            for sequence in self._ingresses.open_sequences():
                if is_new or sequence.has_output():
                    self.abort(sequence, Finish.ABORTED, now)
        elif pause == EngineState.WAIT:
            for sequence in self._queue.take_all():
                self.enqueue(sequence)

    def enqueue(self, sequence: Sequence) -> None:
        if self._router.urgent_only:
            sequence.set_tier(URGENT if sequence.has_output() else ORDINARY)
        self._quarantine.enqueue(sequence)

    def abort(self, sequence: Sequence, reason: Finish.Reason, now: float, why: str = "") -> None:
        """Finishes a sequence, wherever it is."""
        if sequence.replica_id is not None and sequence.slot is not None:
            replica = self._replicas[sequence.replica_id]
            replica.remove(replica.slots.running[sequence.slot])
            self._changed[replica] = None
        elif sequence in self._queue:
            self._queue.remove(sequence)
        self._ingresses.finish(sequence, reason, now, why)

    def _validate(self, sequence: Sequence) -> str | None:
        if self._quarantine.is_denylisted(sequence):
            return DENYLIST_MESSAGE
        return validation_error(sequence, self._config.shapes, self._max_cached_length)

    def _submit(self, sequences: list[Sequence], error: str | None, now: float) -> None:
        """Queues all sequences of an API request, or refuses all."""
        first = sequences[0]
        if error:
            self._ingresses.refuse(sequences, Finish.REJECTED, error)
        elif first.tier != URGENT and self._is_overloaded(first.priority, now):
            why = f"the queue is full (--max-queued-requests is {self._config.max_queued_requests})"
            self._ingresses.refuse(sequences, Finish.OVERLOADED, why)
        else:
            self._ingresses.outbox[first.ingress_id].accepted.append(first.id)
            self._stats.live_submissions += not first.is_background
            for sequence in sequences:
                self._add_sequence(sequence, now)

    def _is_overloaded(self, priority: int, now: float) -> bool:
        limit, quarantine = self._config.max_queued_requests, self._quarantine
        if not self._queue.is_full(priority, limit, len(quarantine.suspects)):
            return False
        # A burst is no overload while replicas have room for it.
        if not self._sync.is_frozen:
            quarantine.route(self._changed, now)
        return self._queue.is_full(priority, limit, len(quarantine.suspects))

    def _add_sequence(self, sequence: Sequence, now: float) -> None:
        if earlier := self._ingresses.add(sequence):
            self.abort(earlier, Finish.REJECTED, now, f"the id {sequence.id} was submitted twice")
            return
        self._stats.resumed_requests += sequence.request.resumed
        if sequence.has_stopped():
            self._ingresses.finish(sequence, Finish.STOP, now)
        elif sequence.is_complete():
            self._ingresses.finish(sequence, Finish.LENGTH, now)
        elif self._sync.pause == EngineState.ABORT and sequence.has_output():
            self._ingresses.finish(sequence, Finish.ABORTED, now)
        else:
            self.enqueue(sequence)
