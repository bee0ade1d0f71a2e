"""The connected ingresses: the open sequences of each, and the next message to it."""

from collections import defaultdict
from collections.abc import Callable
from itertools import count

from ...protos.engine_state_pb2 import EngineState
from ...protos.scheduler_pb2 import Finish, Submission, ToIngress
from ...protos.shapes_pb2 import Shapes
from ..stats import SchedulerStats
from .group import SequenceGroup
from .sequence import Sequence

# The sequences of one API request, and why the first invalid one among them may not run.
ParsedSubmission = tuple[list[Sequence], str | None]


class IngressRegistry:
    def __init__(self, shapes: Shapes, stats: SchedulerStats) -> None:
        # By ingress id: the message that is being put together, to which anyone may add.
        self.outbox: defaultdict[int, ToIngress] = defaultdict(ToIngress)
        # By ingress id, and then by sequence id.
        self.sequences: dict[int, dict[int, Sequence]] = {}
        # Submissions whose last part has not come: by ingress id, and then by submission id.
        self._partial: dict[int, dict[int, ParsedSubmission]] = {}
        self._state: EngineState | None = None
        # By ingress id: the last revision of that state which it has confirmed.
        self._revisions: dict[int, int] = {}
        self._shapes = shapes
        self._stats = stats
        self._ingress_ids = count()
        self._arrivals = count()

    def open(self, healthy: bool) -> int:
        ingress_id = next(self._ingress_ids)
        self.sequences[ingress_id] = {}
        self._partial[ingress_id] = {}
        self._revisions[ingress_id] = -1
        self.outbox[ingress_id] = ToIngress(serving=healthy, state=self._state)
        return ingress_id

    def close(self, ingress_id: int) -> None:
        """Its sequences must have finished."""
        del self.sequences[ingress_id], self._partial[ingress_id], self._revisions[ingress_id]
        self.outbox.pop(ingress_id, None)

    def open_sequences(self) -> list[Sequence]:
        return [sequence for by_id in self.sequences.values() for sequence in by_id.values()]

    def take_replies(self) -> dict[int, ToIngress]:
        replies = {**self.outbox}
        self.outbox.clear()
        return replies

    def announce(self, healthy: bool) -> None:
        for ingress_id in self.sequences:
            self.outbox[ingress_id].serving = healthy

    def announce_state(self, state: EngineState) -> None:
        self._state = state
        for ingress_id in self.sequences:
            self.outbox[ingress_id].state.CopyFrom(state)

    def confirm(self, ingress_id: int, revision: int) -> None:
        self._revisions[ingress_id] = revision

    def have_confirmed(self, revision: int) -> bool:
        return all(each >= revision for each in self._revisions.values())

    def parse(
        self,
        ingress_id: int,
        part: Submission,
        validate: Callable[[Sequence], str | None],
        now: float,
    ) -> ParsedSubmission | None:
        """Reads one part of a submission. Returns the whole once the last part is here."""
        requests, partial = part.requests[:], self._partial[ingress_id]
        if not requests:
            return None
        if partial and part.id in partial:
            sequences, error = partial.pop(part.id)
            last, group = sequences[-1], sequences[-1].group
        else:
            sequences, error = [], None
            last, group = None, SequenceGroup(part.shared, requests[0].priority)
        for request in requests:
            arrival = next(self._arrivals)
            last = Sequence(request, group, last, ingress_id, self._shapes, arrival, now)
            sequences.append(last)
            error = error or validate(last)
        if part.has_more:
            partial[part.id] = (sequences, error)
            return None
        return sequences, error

    def add(self, sequence: Sequence) -> Sequence | None:
        """Opens a sequence. If its id is taken, returns the one that has it and opens nothing."""
        holder = self.sequences[sequence.ingress_id].setdefault(sequence.id, sequence)
        return None if holder is sequence else holder

    def refuse(self, sequences: list[Sequence], reason: Finish.Reason, why: str) -> None:
        """Answers sequences that were never opened."""
        for sequence in sequences:
            self.outbox[sequence.ingress_id].finishes.add(
                id=sequence.id, reason=reason, message=why
            )
        self._count_finishes(sequences[0], reason, len(sequences))

    def finish(self, sequence: Sequence, reason: Finish.Reason, now: float, why: str = "") -> None:
        """Closes a sequence that neither runs nor waits in the queue any more."""
        del self.sequences[sequence.ingress_id][sequence.id]
        sequence.mark_finished(reason)
        finish = self.outbox[sequence.ingress_id].finishes.add(
            id=sequence.id, reason=reason, replica=sequence.replica_id
        )
        if why:
            finish.message = why
        sequence.metrics.record_finish(finish, len(sequence.tokens), self._stats, now)
        self._count_finishes(sequence, reason, 1)

    def check_invariants(self, held: list[Sequence]) -> None:
        """`held` lists the sequences of the queue, the quarantine and all replicas."""
        assert self.outbox.keys() <= self.sequences.keys(), "a message is for a closed ingress"
        assert len(set(held)) == len(held), "a sequence is in two places"
        assert set(held) == set(self.open_sequences()), "a sequence is lost, or held past its end"
        assert all(each.finish_reason is None for each in held), "a finished sequence is open"

    def _count_finishes(self, sequence: Sequence, reason: Finish.Reason, number: int) -> None:
        stats = self._stats
        (stats.background_finishes if sequence.is_background else stats.finishes)[reason] += number
