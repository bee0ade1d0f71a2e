"""Drafts from a sequence's own text.

Each is compared with the text that followed, whether or not a step verified it. So a sequence whose
drafts fail costs the devices nothing until they are right again.
"""

from array import array
from itertools import cycle, islice

from ...protos.worker_pb2 import Step
from ..config import NgramConfig, SchedulerConfig
from ..replica.draft_state import DraftState
from ..replica.running import RunningSequence
from ..replica.state import ReplicaState
from ..requests.sequence import TOKEN_BYTES
from .proposer import DraftLengths, Proposer

_FIRST_RATE = 0.25
# How far back an n-gram is looked for.
_MAX_LOOKUP_TOKENS = 16384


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


class NgramProposer(Proposer):
    def __init__(self, config: SchedulerConfig, ngram: NgramConfig) -> None:
        super().__init__(config, ngram.num_tokens)
        self._ngram = ngram

    def draft(self, running: RunningSequence, length: int) -> list[int]:
        return ngram_draft(running.sequence.tokens, self._ngram, length)

    def write(self, replica: ReplicaState, lengths: DraftLengths, step: Step) -> DraftLengths:
        for slot in step.decode_slots:
            if slot in lengths and (state := replica.slots.running[slot].draft_state):
                step.draft_tokens.extend(state.draft[: lengths[slot]])
        return lengths

    def on_verified(self, state: DraftState, num_drafted: int, num_accepted: int) -> None:
        """The next look-up scores the draft."""

    def _start(self, replica: ReplicaState, running: RunningSequence) -> DraftState:
        return DraftState(_FIRST_RATE)

    def _available(self, running: RunningSequence, state: DraftState) -> int:
        tokens = running.sequence.tokens
        for drafted, drawn in zip(state.draft, tokens[state.length :], strict=False):
            state.record(drafted == drawn)
            if drafted != drawn:
                break
        state.draft, state.length = self.draft(running, self._num_tokens), len(tokens)
        return len(state.draft)
