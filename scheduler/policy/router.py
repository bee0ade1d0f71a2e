"""Which replica gets which sequence. None is routed before a replica can start on it."""

from collections.abc import Iterable, Mapping

from ..cache.manager import PrefixMatch
from ..replica.running import RunningSequence
from ..replica.state import ReplicaState, WaitReason
from ..requests.sequence import ORDINARY, URGENT, Sequence
from ..requests.waiting import WaitingQueue

# Bounds the work of one round when a long queue waits for a prefix or for adapters.
_MAX_SKIPPED = 256

# A set that keeps its order, so that the same events give the same decisions.
ReplicaSet = dict[ReplicaState, None]
# A running sequence that could be preempted, with its replica.
_Victim = tuple[ReplicaState, RunningSequence]


class Router:
    def __init__(self, queue: WaitingQueue, replicas: Mapping[int, ReplicaState]) -> None:
        self._queue = queue
        self._replicas = replicas
        # Replicas with a free slot: those whose next step is full of prompts that go before
        # `_priority`, and the others with their loads. Under overload nearly all are busy.
        self._busy: ReplicaSet = {}
        self._loads: dict[ReplicaState, int] = {}
        self._priority = 0
        # Replicas that take only sequences of this tier and more urgent ones.
        self._max_tiers: dict[ReplicaState, int] = {}
        # During a pause that lets begun sequences finish.
        self.urgent_only = False
        # The head of the queue, if it fitted nowhere. Only a replica that has changed may take it.
        self._blocked: Sequence | None = None
        # No running sequence has a priority above this.
        self._max_priority = -(1 << 63)
        # A replica, and the step whose return frees the pages of the last preempted sequence.
        self._freeing: tuple[ReplicaState, int] | None = None

    def route(self, changed: ReplicaSet, now: float) -> None:
        """Admits waiting sequences in their order, and adds the replicas that this changes."""
        for replica in changed:
            self.refresh(replica)
        queue = self._queue
        if not queue.size or not (self._loads or queue.may_preempt(self._max_priority)):
            return
        skipped: list[Sequence] = []
        with_images = True
        while len(skipped) < _MAX_SKIPPED and (sequence := queue.peek(with_images)):
            if self.urgent_only and sequence.tier != URGENT:
                break
            if sequence.priority != self._priority:
                self._priority = sequence.priority
                for replica in list(self._busy):
                    self.refresh(replica)
            reason = self._try_admit(sequence, changed, now) if self._loads else WaitReason.NO_ROOM
            self._blocked = None
            if reason is None:
                continue
            if reason is WaitReason.NO_ROOM:
                self._blocked = sequence
                if sequence.lora:
                    self._prepare_lora_ahead(sequence, changed, now)
                if not self._preempt_for(sequence, changed):
                    break
            elif reason is WaitReason.ENCODER_BUSY:
                with_images = False
            else:
                queue.remove(sequence)
                skipped.append(sequence)
        for sequence in skipped:
            queue.push(sequence)

    def admit(
        self, sequence: Sequence, replica: ReplicaState, match: PrefixMatch, now: float
    ) -> None:
        replica.admit(sequence, match, now)
        self.refresh(replica)
        if sequence.priority > self._max_priority:
            self._max_priority = sequence.priority
        self._freeing = None

    def refresh(self, replica: ReplicaState) -> None:
        """Looks again at the room and the load of a replica that has changed."""
        self._loads.pop(replica, None)
        self._busy.pop(replica, None)
        if not replica.is_open():
            return
        if replica.prefilling and replica.is_busy(self._priority):
            self._busy[replica] = None
        else:
            self._loads[replica] = replica.load()

    def prepare_lora(
        self, sequence: Sequence, replica: ReplicaState, changed: ReplicaSet, now: float
    ) -> bool:
        """Has a replica make way for the sequence's adapter. False if it failed to read that."""
        assert sequence.lora is not None
        digest = sequence.lora.digest
        if replica.lora_cache.has_failed(digest, now):
            return False
        is_underway = any(each.lora_cache.is_loading(digest) for each in self._replicas.values())
        if not is_underway and replica.lora_cache.prepare(sequence, now):
            changed[replica] = None
        return True

    def max_tier(self, replica: ReplicaState) -> int:
        return self._max_tiers.get(replica, ORDINARY)

    def set_max_tier(self, replica: ReplicaState, tier: int) -> None:
        """Routes only sequences of this tier, and more urgent ones, to the replica."""
        if tier == ORDINARY:
            self._max_tiers.pop(replica, None)
        else:
            self._max_tiers[replica] = tier

    def _try_admit(self, sequence: Sequence, changed: ReplicaSet, now: float) -> WaitReason | None:
        """Gives the sequence to the replica where its load, less its cached tokens, is least."""
        loads = self._loads
        candidates: Iterable[ReplicaState] = loads
        if sequence is self._blocked:
            candidates = filter(loads.__contains__, changed)
        best: tuple[ReplicaState, PrefixMatch] | None = None
        least_cost, reason = 0, None
        without_lora: list[ReplicaState] = []
        max_saved = sequence.reusable_tokens()
        for replica in sorted(candidates, key=loads.__getitem__):
            if best is not None:
                # Those that follow have more load, so only a cached prefix could make up for it.
                if loads[replica] - max_saved >= least_cost:
                    break
                if not replica.kv_cache.may_match(sequence):
                    continue
            if self._max_tiers and sequence.tier > self.max_tier(replica):
                continue
            if sequence.lora and not replica.lora_cache.can_admit(sequence):
                without_lora.append(replica)
                reason = WaitReason.LORA_PENDING
                continue
            match = replica.kv_cache.match(sequence)
            cost = loads[replica] - match.num_tokens
            if best is not None and cost >= least_cost:
                continue
            its_reason = replica.reason_to_wait(sequence, match)
            if its_reason is None:
                best, least_cost = (replica, match), cost
            elif its_reason is not WaitReason.NO_ROOM:
                reason = its_reason
        for replica in without_lora:
            # A replica with less load gets the adapter too, or its traffic would never spread.
            has_less_load = best is None or loads[replica] < loads[best[0]]
            if not has_less_load or self.prepare_lora(sequence, replica, changed, now):
                break
        if best is None:
            return reason or WaitReason.NO_ROOM
        replica, match = best
        self._queue.remove(sequence)
        self.admit(sequence, replica, match, now)
        changed[replica] = None
        return None

    def _prepare_lora_ahead(self, sequence: Sequence, changed: ReplicaSet, now: float) -> None:
        """While the sequence waits for room. It can preempt only where its adapter is ready.

        A replica that is reserved for a suspect must keep that one's adapter.
        """
        usable = (replica for replica in self._replicas.values() if replica.usable)
        replicas = [replica for replica in usable if sequence.tier <= self.max_tier(replica)]
        if replicas and not any(replica.lora_cache.can_admit(sequence) for replica in replicas):
            self.prepare_lora(sequence, replicas[0], changed, now)

    def _preempt_for(self, sequence: Sequence, changed: ReplicaSet) -> bool:
        """Preempts one sequence, if any must give way and room is all that is lacking."""
        if sequence.tier == URGENT or not self._queue.may_preempt(self._max_priority):
            return False
        if self._freeing is not None:
            replica, number = self._freeing
            steps = replica.inflight.steps
            if replica.usable and steps and steps[0].number <= number:
                return False
        victim = self._less_important(sequence) or self._over_fair_share(sequence)
        if victim is None:
            return False
        replica, running = victim
        preempted = replica.preempt(running)
        # Left urgent, it would go first and take its place back.
        preempted.set_tier(ORDINARY)
        self._queue.push(preempted)
        self._freeing = (replica, replica.inflight.last_number)
        self.refresh(replica)
        changed[replica] = None
        return True

    def _less_important(self, sequence: Sequence) -> _Victim | None:
        if sequence.priority >= self._max_priority:
            return None
        least = {
            each: each.least_important() for each in self._replicas.values() if each.num_running
        }
        priorities = {replica: running.sequence.priority for replica, running in least.items()}
        self._max_priority = max(priorities.values(), default=sequence.priority)
        replicas = [
            replica
            for replica, priority in priorities.items()
            if priority > sequence.priority and self._would_take(replica, sequence)
        ]
        # Going by free pages keeps to one replica, when it takes several to make room.
        replica = max(
            replicas,
            key=lambda each: (priorities[each], each.kv_cache.main_pool.num_available),
            default=None,
        )
        return None if replica is None else (replica, least[replica])

    def _over_fair_share(self, sequence: Sequence) -> _Victim | None:
        """The latest sequence of a request that would still run as many as this one's."""
        group = self._queue.largest_running_group(sequence.priority)
        # A busy replica has a free slot, and will soon have time.
        if group is None or self._busy:
            return None
        members = self._queue.running_in(group)
        if len(members) < len(self._queue.running_in(sequence.group)) + 2:
            return None
        # On each replica. A running sequence always has a replica id.
        latest = {
            self._replicas[each.replica_id]: each for each in members if each.replica_id is not None
        }
        replicas = [replica for replica in latest if self._would_take(replica, sequence)]
        replica = max(
            replicas, key=lambda each: each.kv_cache.main_pool.num_available, default=None
        )
        if replica is None or replica.reason_to_defer(sequence, replica.kv_cache.match(sequence)):
            return None
        running = replica.find(latest[replica])
        return None if running is None else (replica, running)

    def _would_take(self, replica: ReplicaState, sequence: Sequence) -> bool:
        """Whether a slot and pages are all that the replica could lack for the sequence."""
        return (
            not replica.leaving
            and sequence.tier <= self.max_tier(replica)
            and not replica.is_busy(sequence.priority)
            and replica.lora_cache.can_admit(sequence)
        )
