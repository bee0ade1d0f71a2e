"""Finding a request that crashes workers, without refusing one that only ran beside it.

When a replica fails, its suspects are the sequences that were doing something new: running their
prompt, or decoding at the place where a replica failed under them before. They are retried one at
a time on one replica, which starts nothing else meanwhile. A retry that ends in another failure
adds to the request's crash count, and at the limit the request goes on the denylist.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from ...protos.scheduler_pb2 import Finish
from ..config import SchedulerConfig
from ..replica.state import ReplicaState
from ..requests.ingresses import IngressRegistry
from ..requests.metrics import SUCCESSES
from ..requests.sequence import ORDINARY, URGENT, Sequence
from ..requests.waiting import WaitingQueue
from ..stats import SchedulerStats
from .crash_history import DENYLIST_MESSAGE, Crash, CrashHistory, FailureId
from .router import ReplicaSet, Router

# A second retry waits until the replica has served this long. If it failed soon after its start, it
# must also outlast that uptime, so that kills at a steady interval cannot hit the same retry twice.
_MIN_UPTIME_SECONDS, _SHORT_UPTIME_SECONDS = 2.0, 20.0
# How long the denylist waits for a report that the last crash was a lost node.
_LOST_NODE_REPORT_SECONDS = 30.0
# More urgent than any sequence, so that a replica with this as its limit is routed none.
_NO_TIER = URGENT - 1


@dataclass(frozen=True)
class Suspect:
    sequence: Sequence
    fingerprint: bytes
    # The failure that made it one. None if it arrived with a crash count.
    failure_id: FailureId | None
    # It is cleared once it has this many tokens.
    cleared_at: int


class Quarantine:
    def __init__(
        self,
        config: SchedulerConfig,
        replicas: Mapping[int, ReplicaState],
        queue: WaitingQueue,
        router: Router,
        ingresses: IngressRegistry,
        stats: SchedulerStats,
    ) -> None:
        self._config = config
        self._replicas = replicas
        self._queue = queue
        self._router = router
        self._ingresses = ingresses
        self._stats = stats
        # A crash may lie this many tokens beyond the last one that came back.
        self._margin = config.max_inflight_steps + 1
        self._margin += config.speculation.num_tokens if config.speculation else 0

        # Those that wait for their retry, the one that is being retried, and the replica for that.
        self.suspects: list[Suspect] = []
        self._retrying: Suspect | None = None
        self._replica: ReplicaState | None = None
        self._history = CrashHistory()
        # Further retries wait for the rebuild of the replica that this crash took down.
        self._last_crash: Crash | None = None
        # How many tokens a sequence had when a replica last failed under it.
        self._failed_at: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()

    def route(self, changed: ReplicaSet, now: float) -> None:
        """Routes the waiting sequences, and a suspect when its turn has come."""
        if not self.suspects and self._replica is None:
            self._router.route(changed, now)
            return
        self._end_retry_if_done()
        self._reject_denylisted(now)
        if self._retrying is None:
            self._reserve(self._choose_replica(now), changed)
        self._router.route(changed, now)
        if self._retrying is None and self._replica is not None:
            self._start_retry(self._replica, changed, now)

    def enqueue(self, sequence: Sequence) -> None:
        """Sends a sequence that needs a slot to the waiting queue, unless it is a suspect."""
        if self._retrying is not None and self._retrying.sequence is sequence:
            self.suspects.append(self._retrying)
            self._retrying = None
        elif self._history.crashes and (key := sequence.fingerprint()) in self._history.crashes:
            self.suspects.append(Suspect(sequence, key, None, len(sequence.tokens) + self._margin))
        else:
            self._queue.push(sequence)

    def is_denylisted(self, sequence: Sequence) -> bool:
        return bool(self._history.denylist) and sequence.fingerprint() in self._history.denylist

    def expire_denylist(self, now: float) -> None:
        self._history.expire_denylist(now)

    def on_replica_failure(self, replica: ReplicaState, now: float) -> None:
        """Takes every sequence off a failed replica, to the queue or into quarantine."""
        self._end_retry_if_done()
        suspects: list[Suspect] = []
        if (replica.id, replica.epoch) not in self._history.lost_nodes:
            retrying = self._retrying
            running = replica.find(retrying.sequence) if retrying else None
            if retrying and running and running.admission_step:
                self._record_crash(retrying, replica, now)
            else:
                suspects = self._find_suspects(replica)
                self._history.record_failure({suspect.fingerprint for suspect in suspects}, now)
        self.suspects += suspects
        held = {suspect.sequence for suspect in suspects}
        for sequence in replica.evacuate():
            self._failed_at[sequence] = len(sequence.tokens)
            if sequence not in held:
                self.enqueue(sequence)

    def on_lost_node(self, failure_id: FailureId) -> None:
        """Undoes what that failure has counted against requests, and lets its suspects go."""
        self._history.record_lost_node(failure_id)
        if self._last_crash is not None and self._last_crash.failure_id == failure_id:
            self._last_crash = None
        if self._retrying is not None and self._retrying.failure_id == failure_id:
            self._retrying = None
        suspects = self.open_suspects()
        self.suspects = [suspect for suspect in suspects if suspect.failure_id != failure_id]
        for suspect in suspects:
            if suspect.failure_id == failure_id:
                self.enqueue(suspect.sequence)

    def on_replica_removed(self, replica_id: int) -> None:
        if self._last_crash is not None and self._last_crash.failure_id[0] == replica_id:
            self._last_crash = None

    def open_suspects(self) -> list[Suspect]:
        """A suspect that is cancelled stays in `suspects` until the next `route`."""
        return [suspect for suspect in self.suspects if suspect.sequence.finish_reason is None]

    def check_invariants(self) -> None:
        self._history.check_invariants()
        assert all(each.sequence.slot is None for each in self.suspects), "a waiting suspect runs"
        if self._retrying is not None:
            assert self._replica is not None, "a retry has no replica"
            assert self._retrying not in self.suspects, "a suspect waits while it is retried"
            assert self._router.max_tier(self._replica) == _NO_TIER, "a retry is not isolated"
        for replica in self._replicas.values():
            is_reserved = self._router.max_tier(replica) != ORDINARY
            assert is_reserved == (replica is self._replica), "the wrong replica is reserved"

    def _find_suspects(self, replica: ReplicaState) -> list[Suspect]:
        prefilling = {running for step in replica.inflight.steps for running in step.chunks}
        prefilling.update(replica.prefilling)
        failure_id, suspects = (replica.id, replica.epoch), []
        for running in replica.slots.running.values():
            sequence = running.sequence
            again = self._is_where_it_failed(sequence)
            if running.admission_step and (again or running in prefilling):
                cleared_at = len(sequence.tokens) + (self._margin if again else 1)
                suspects.append(Suspect(sequence, sequence.fingerprint(), failure_id, cleared_at))
        return suspects

    def _is_where_it_failed(self, sequence: Sequence) -> bool:
        length = self._failed_at.get(sequence)
        return length is not None and len(sequence.tokens) <= length + self._margin

    def _record_crash(self, suspect: Suspect, replica: ReplicaState, now: float) -> None:
        uptime = now - (replica.ready_at or 0.0)
        retry_after = _MIN_UPTIME_SECONDS + (uptime if uptime < _SHORT_UPTIME_SECONDS else 0.0)
        self._last_crash = Crash((replica.id, replica.epoch), now, retry_after)
        self._history.record_crash(suspect.fingerprint, self._last_crash)

    def _end_retry_if_done(self) -> None:
        if self._retrying is None:
            return
        sequence = self._retrying.sequence
        if len(sequence.tokens) >= self._retrying.cleared_at or sequence.finish_reason in SUCCESSES:
            self._history.clear(self._retrying.fingerprint)
            self._retrying = None
        elif sequence.finish_reason is not None:
            self._retrying = None

    def _reject_denylisted(self, now: float) -> None:
        """Suspects that have reached the crash limit go on the denylist first."""
        history = self._history
        for suspect in self.open_suspects():
            if suspect.fingerprint not in history.denylist and self._is_confirmed(suspect, now):
                history.deny(suspect.fingerprint, now)
                self._stats.denylisted_requests += 1
            if suspect.fingerprint in history.denylist:
                self._ingresses.finish(suspect.sequence, Finish.REJECTED, now, DENYLIST_MESSAGE)
        self.suspects = self.open_suspects()

    def _is_confirmed(self, suspect: Suspect, now: float) -> bool:
        if not self._history.has_reached_limit(suspect.fingerprint):
            return False
        last = self._history.crashes[suspect.fingerprint][-1]
        # The supervisor reports a lost node before it has rebuilt the replica.
        is_rebuilt = self._usable(last.failure_id[0]) is not None
        return is_rebuilt or now - last.time > _LOST_NODE_REPORT_SECONDS

    def _choose_replica(self, now: float) -> ReplicaState | None:
        """The replica for the next retry, or None if no retry is due."""
        if not self.suspects:
            return None
        replica = self._replica if self._replica is not None and self._replica.usable else None
        crash = self._last_crash
        any_crashed = any(each.fingerprint in self._history.crashes for each in self.suspects)
        rebuild_timeout = self._config.recovery_timeout / 2
        if any_crashed and crash is not None and now - crash.time < rebuild_timeout:
            replica = self._usable(crash.failure_id[0])
        elif replica is None:
            usable = [each for each in self._replicas.values() if each.usable]
            replica = min(usable, key=ReplicaState.load, default=None)
        return replica if replica is not None and self._next_suspect(replica, now) else None

    def _reserve(self, replica: ReplicaState | None, changed: ReplicaSet) -> None:
        """Keeps ordinary sequences off this replica, and opens the one before it again."""
        previous, self._replica = self._replica, replica
        if replica is previous and (replica is None or self._router.max_tier(replica) == URGENT):
            return
        for each, tier in ((previous, ORDINARY), (replica, URGENT)):
            if each is not None:
                self._router.set_max_tier(each, tier)
                changed[each] = None

    def _start_retry(self, replica: ReplicaState, changed: ReplicaSet, now: float) -> None:
        if not replica.is_open() or self._runs_possible_suspect(replica):
            return
        suspect = self._next_suspect(replica, now)
        if suspect is None:
            return
        if not replica.lora_cache.can_admit(suspect.sequence):
            self._router.prepare_lora(suspect.sequence, replica, changed, now)
            return
        match = replica.kv_cache.match(suspect.sequence)
        if replica.reason_to_wait(suspect.sequence, match) is None:
            self.suspects.remove(suspect)
            self._retrying = suspect
            self._router.set_max_tier(replica, _NO_TIER)
            self._router.admit(suspect.sequence, replica, match, now)
            changed[replica] = None

    def _runs_possible_suspect(self, replica: ReplicaState) -> bool:
        """Whether a failure now could be another sequence's doing."""
        return (
            any(step.chunks for step in replica.inflight.steps)
            or any(running.num_runnable_tokens() for running in replica.prefilling)
            or any(
                running.batch and self._is_where_it_failed(running.sequence)
                for running in replica.slots.running.values()
            )
        )

    def _next_suspect(self, replica: ReplicaState, now: float) -> Suspect | None:
        """Of those whose retry is due, the first with the lowest crash count."""
        uptime = now - (replica.ready_at or 0.0)
        best, fewest = None, 0
        for suspect in self.suspects:
            crashes = self._history.crashes.get(suspect.fingerprint)
            if not crashes:
                return suspect
            is_due = uptime >= crashes[-1].retry_after
            is_better = best is None or len(crashes) < fewest
            if is_due and is_better and not self._history.has_reached_limit(suspect.fingerprint):
                best, fewest = suspect, len(crashes)
        return best

    def _usable(self, replica_id: int) -> ReplicaState | None:
        replica = self._replicas.get(replica_id)
        return replica if replica is not None and replica.usable else None
