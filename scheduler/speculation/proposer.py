"""Choosing the lengths of a step's drafts, whatever makes their tokens."""

from abc import ABC, abstractmethod
from collections import Counter
from math import hypot

from ...protos.buckets import bucket_for
from ...protos.worker_pb2 import Step
from ..config import SchedulerConfig
from ..replica.decode_batch import DecodeBatch
from ..replica.draft_state import DraftState
from ..replica.running import RunningSequence
from ..replica.state import ReplicaState
from ..requests.sequence import Sequence

# No step is queued behind one with drafts, which costs so much of a plain step.
_LOST_OVERLAP = 0.3

# By slot.
DraftLengths = dict[int, int]


class Proposer(ABC):
    def __init__(self, config: SchedulerConfig, num_tokens: int, pass_cost: float = 0) -> None:
        """Each place in the drafts costs `pass_cost` of a step that decodes their sequences."""
        shapes = config.shapes
        self._num_tokens, self._pass_cost = num_tokens, pass_cost
        self._overhead, self._page_size = config.step_overhead, shapes.page_size
        self._buckets = [*shapes.decode_buckets, *shapes.token_buckets]
        self._max_tokens = min(shapes.row_buckets[-1], shapes.max_num_batched_tokens)

    def plan(self, replica: ReplicaState, batch: DecodeBatch) -> DraftLengths:
        """The drafts that are worth their cost. They are only a guess while steps are in flight."""
        if replica.prefilling or batch.size * (1 + _LOST_OVERLAP) >= self._max_tokens:
            return {}
        chances = []
        for running in replica.slots.running.values():
            if running.batch is batch and _takes_drafts(running.sequence):
                state = running.draft_state = running.draft_state or self._start(replica, running)
                length = min(self._available(running, state), self._max_length(running))
                rate = state.acceptance_rate
                chances += [(rate**place, -place, running.slot) for place in range(1, length + 1)]
        chances = sorted(chances, reverse=True)[: self._max_tokens - batch.size]
        return Counter(slot for *_, slot in chances[: self._best_count(chances, batch.size)])

    @abstractmethod
    def write(self, replica: ReplicaState, lengths: DraftLengths, step: Step) -> DraftLengths:
        """Adds what makes the drafts to a step that follows no other. Returns their lengths."""

    @abstractmethod
    def on_verified(self, state: DraftState, num_drafted: int, num_accepted: int) -> None: ...

    @abstractmethod
    def _start(self, replica: ReplicaState, running: RunningSequence) -> DraftState: ...

    @abstractmethod
    def _available(self, running: RunningSequence, state: DraftState) -> int:
        """The longest draft that it could make now. It also brings `state` up to date."""

    def _max_length(self, running: RunningSequence) -> int:
        sequence = running.sequence
        # Of the token that the step draws in any case.
        position = running.num_computed_tokens() + 1
        # A step has one row of biases for a slot, which either lets it stop or does not.
        may_stop_from = sequence.prompt_length + sequence.sampling.min_tokens
        end = sequence.max_length
        if position < may_stop_from:
            end = min(end, may_stop_from)
        return min(end - 1 - position, -position % self._page_size)

    def _best_count(self, chances: list[tuple[float, int, int]], num_decodes: int) -> int:
        """How many of the likeliest draft tokens give the most tokens for the step's cost."""
        plain, expected, longest = self._cost(num_decodes), float(num_decodes), 0
        best_count, best_speed = 0, num_decodes / plain
        for count, (chance, negative_place, _) in enumerate(chances, 1):
            expected, longest = expected + chance, max(longest, -negative_place)
            extra = (_LOST_OVERLAP + longest * self._pass_cost) * plain
            speed = expected / (self._cost(num_decodes + count) + extra)
            if speed > best_speed:
                best_count, best_speed = count, speed
        return best_count

    def _cost(self, tokens: int) -> float:
        """A step computes while it reads the weights, so a few more tokens cost it little."""
        return hypot(self._overhead, bucket_for(tokens, self._buckets))


def _takes_drafts(sequence: Sequence) -> bool:
    """A worker's grammar matchers and counts for penalties follow one token a step."""
    sampling = sequence.sampling
    has_penalties = sampling.frequency_penalty or sampling.presence_penalty
    has_penalties = has_penalties or sampling.repetition_penalty not in (0, 1)
    return not (sequence.group.has_grammar or has_penalties)
