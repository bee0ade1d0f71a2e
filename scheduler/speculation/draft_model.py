"""Drafts from a smaller model, which the workers run before the served one.

It computes a sequence's tokens only once that is to get a draft. So it delays no first token, and
costs nothing while the batch is full.
"""

from ...protos.worker_pb2 import Step
from ..config import DraftModelConfig, SchedulerConfig
from ..replica.draft_state import DraftState
from ..replica.running import RunningSequence
from ..replica.state import ReplicaState
from .proposer import DraftLengths, Proposer

_FIRST_RATE = 0.8
# Only a step can score a draft. So a low rate goes back by this share a token, and is tried again.
_RECOVERY = 0.01
# The share of its steps that a sequence is taken to save, against which catching up is weighed.
_EXPECTED_SAVING = 0.25


class DraftModelProposer(Proposer):
    def __init__(self, config: SchedulerConfig, draft: DraftModelConfig) -> None:
        super().__init__(config, draft.num_tokens, draft.cost)
        self._token_budget = config.shapes.max_num_batched_tokens

    def write(self, replica: ReplicaState, lengths: DraftLengths, step: Step) -> DraftLengths:
        """A sequence that the draft model cannot catch up with in this step gets no draft yet."""
        planned = [replica.slots.running[slot] for slot in lengths]
        states = [(each, state) for each in planned if (state := each.draft_state)]
        room, drafted = self._token_budget, {}
        for running, state in sorted(states, key=lambda pair: _backlog(*pair)):
            if not room:
                break
            tokens, start = running.sequence.tokens, state.num_computed
            state.num_computed = end = min(len(tokens), start + room)
            step.draft_chunks.add(slot=running.slot, position=start, tokens=tokens[start:end])
            replica.draft_cache.record(tokens, running.block_tables.pages, start, end)
            room -= end - start
            if end == len(tokens):
                drafted[running.slot] = lengths[running.slot]
        return drafted

    def on_verified(self, state: DraftState, num_drafted: int, num_accepted: int) -> None:
        for place in range(min(num_accepted + 1, num_drafted)):
            state.record(place < num_accepted)
        # The last draft token was drawn, and not computed.
        state.num_computed += min(num_accepted, num_drafted - 1)

    def _start(self, replica: ReplicaState, running: RunningSequence) -> DraftState:
        tokens = running.sequence.tokens
        cached = replica.draft_cache.num_cached(tokens, running.block_tables.pages)
        return DraftState(_FIRST_RATE, length=len(tokens), num_computed=cached)

    def _available(self, running: RunningSequence, state: DraftState) -> int:
        length = len(running.sequence.tokens)
        if (gap := _FIRST_RATE - state.acceptance_rate) > 0:
            state.acceptance_rate += gap * (1 - (1 - _RECOVERY) ** (length - state.length))
        state.length = length
        saving = (running.sequence.max_length - length) * self._overhead * _EXPECTED_SAVING
        return self._num_tokens if _backlog(running, state) * self._pass_cost <= saving else 0


def _backlog(running: RunningSequence, state: DraftState) -> int:
    return len(running.sequence.tokens) - state.num_computed
