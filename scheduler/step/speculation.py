"""Speculative decoding: draft tokens from a sequence's own text, for one step to verify.

A draft token is accepted only if it is the token that the step draws at its position, so no text
changes. Drafts stay within the page of their sequence's last token, and so never need a page.
"""

from array import array
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, cycle, islice, takewhile

from ..config import NgramConfig, SchedulerConfig
from ..replica.decode_batch import DecodeBatch
from ..replica.running import RunningSequence
from ..replica.state import ReplicaState
from ..requests.sequence import TOKEN_BYTES, Sequence

# No step is queued behind one with drafts, and each draft token takes a row of logits.
_MIN_SPEED_UP = 1.3
# How far back an n-gram is looked for.
_MAX_LOOKUP_TOKENS = 16384

# By slot.
Drafts = dict[int, list[int]]


def ngram_draft(tokens: "array[int]", config: NgramConfig, length: int) -> list[int]:
    """What followed the last earlier occurrence of the longest n-gram that `tokens` end with."""
    tokens = tokens[-_MAX_LOOKUP_TOKENS:]
    text, follower = tokens.tobytes(), None
    end = len(text) - TOKEN_BYTES
    for size in range(config.lookup_min, min(config.lookup_max, len(tokens) - 1) + 1):
        ngram = text[-size * TOKEN_BYTES :]
        while (start := text.rfind(ngram, 0, end)) > 0 and start % TOKEN_BYTES:
            end = start + len(ngram) - 1
        if start < 0:
            break
        # A longer n-gram ends no later than this one.
        end = start + len(ngram)
        follower = end // TOKEN_BYTES
    # A text that repeats itself goes on beyond its own end.
    return [] if follower is None else list(islice(cycle(tokens[follower:]), length))


@dataclass(frozen=True)
class _Candidate:
    slot: int
    tokens: list[int]
    acceptance_rate: float


class Speculator:
    def __init__(self, config: SchedulerConfig, ngram: NgramConfig) -> None:
        shapes = config.shapes
        self._ngram, self._overhead, self._page_size = ngram, config.step_overhead, shapes.page_size
        self._buckets = [*shapes.decode_buckets, *shapes.token_buckets]
        self._max_tokens = min(shapes.row_buckets[-1], shapes.max_num_batched_tokens)

    def propose(self, replica: ReplicaState, batch: DecodeBatch) -> Drafts:
        """The drafts that are worth their cost. They are only a guess while steps are in flight."""
        if replica.prefilling or batch.size * _MIN_SPEED_UP >= self._max_tokens:
            return {}
        candidates = []
        for running in replica.slots.running.values():
            if running.batch is batch and _takes_drafts(running.sequence):
                draft = self.draft(running, self._ngram.num_tokens)
                running.acceptance.update(running.sequence.tokens, draft)
                if draft := draft[: self._max_length(running)]:
                    candidates.append(_Candidate(running.slot, draft, running.acceptance.rate))
        lengths = self._choose_lengths(candidates, batch.size)
        return {c.slot: c.tokens[: lengths[c.slot]] for c in candidates if lengths[c.slot]}

    def draft(self, running: RunningSequence, length: int) -> list[int]:
        """Without stop tokens, so that only the last token of a step can end a sequence."""
        sequence = running.sequence
        tokens = ngram_draft(sequence.tokens, self._ngram, length)
        return list(takewhile(lambda token: token not in sequence.stop_tokens, tokens))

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

    def _choose_lengths(self, candidates: list[_Candidate], num_decodes: int) -> Counter[int]:
        """By slot. They fill the bucket that gives the most tokens for its cost."""
        chances = [
            (each.acceptance_rate ** (index + 1), each.slot)
            for each in candidates
            for index in range(len(each.tokens))
        ]
        chances = sorted(chances, reverse=True)[: self._max_tokens - num_decodes]
        expected = list(accumulate((chance for chance, _ in chances), initial=num_decodes))
        buckets = [bucket for bucket in self._buckets if bucket >= num_decodes]
        best_count, best_speed = 0, _MIN_SPEED_UP * num_decodes / (self._overhead + buckets[0])
        for bucket in buckets:
            count = min(bucket - num_decodes, len(chances))
            if (speed := expected[count] / (self._overhead + bucket)) > best_speed:
                best_count, best_speed = count, speed
        return Counter(slot for _, slot in chances[:best_count])


def _takes_drafts(sequence: Sequence) -> bool:
    """A worker's grammar matchers and counts for penalties follow one token a step."""
    sampling = sequence.sampling
    has_penalties = sampling.frequency_penalty or sampling.presence_penalty
    has_penalties = has_penalties or sampling.repetition_penalty not in (0, 1)
    return not (sequence.group.has_grammar or has_penalties)
