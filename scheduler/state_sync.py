"""Bringing the replicas and the queue in line with the supervisor's `EngineState`.

New weights and a reset of the prefix cache take one path. A replica preempts all its sequences,
waits for its steps in flight, and starts with empty caches. So nothing that one version of the
weights computed is ever read under another.
"""

from collections.abc import Callable, Mapping

from ..protos.engine_state_pb2 import EngineState, Weights
from .replica.state import ReplicaState
from .replica.worker_monitor import ReplicaFault
from .requests.ingresses import IngressRegistry
from .requests.sequence import URGENT, Sequence


class EngineStateSync:
    def __init__(
        self,
        replicas: Mapping[int, ReplicaState],
        ingresses: IngressRegistry,
        requeue: Callable[[Sequence], None],
    ) -> None:
        self._replicas, self._ingresses, self._requeue = replicas, ingresses, requeue
        self.state = EngineState()
        self.has_state = False
        self.pause = EngineState.RUNNING
        self.is_updating = False
        # No sequence is admitted, and no step has tokens.
        self.is_frozen = False
        # Those that every replica should hold. None leaves the workers the ones that they have.
        self.wanted_weights: Weights | None = None

    def set(self, state: EngineState) -> None:
        before, self.state = self.state, state
        self.pause, self.is_updating = state.pause, state.HasField("next_weights")
        self.is_frozen = self.is_updating or self.pause in (EngineState.ABORT, EngineState.KEEP)
        if self.is_updating:
            self.wanted_weights = state.next_weights
        elif state.HasField("weights"):
            self.wanted_weights = state.weights
        for replica in self._replicas.values():
            is_stale = not self._was_asked(replica)
            if is_stale or state.cache_generation != before.cache_generation:
                for sequence in replica.begin_cache_reset():
                    sequence.set_tier(URGENT)
                    self._requeue(sequence)
        if self.has_state and before.weights.id != state.weights.id:
            for sequence in self._ingresses.open_sequences():
                sequence.restart_prompt_logprobs()
        self.has_state = True
        self._ingresses.announce_state(state)

    def advance(self, replica: ReplicaState) -> Weights | None:
        """Goes on with a replica whose caches are stale. Returns weights that it must load now.

        Raises ReplicaFault if it cannot have the weights that the others serve.
        """
        weights = replica.weights
        if weights.error and weights.id == self.state.weights.id:
            raise ReplicaFault(weights.error)
        if replica.inflight.steps:
            return None
        if not self._was_asked(replica):
            return self.wanted_weights
        if not weights.error:
            replica.end_cache_reset()
        return None

    def update_error(self) -> str | None:
        """Why the update under way cannot succeed."""
        if not self.is_updating:
            return None
        asked = (each for each in self._replicas.values() if self._was_asked(each))
        errors = (f"replica {r.id}: {r.weights.error}" for r in asked if r.weights.error)
        return next(errors, None)

    def is_applied(self, revision: int, has_urgent: bool, is_scaled_to_zero: bool) -> bool:
        """Whether all parts act on this revision or a later one.

        `has_urgent` says that a sequence which may finish during a pause waits for a slot.
        A deployment that is scaled to zero has no replica to wait for.
        """
        replicas = self._replicas.values()
        if self.state.revision < revision or not self._ingresses.have_confirmed(revision):
            return False
        if any(replica.has_stale_caches for replica in replicas):
            return False
        if self.is_updating:
            return bool(replicas) or is_scaled_to_zero
        if self.pause == EngineState.WAIT:
            has_urgent = has_urgent and not is_scaled_to_zero
            return not (has_urgent or any(replica.num_running for replica in replicas))
        return not (self.is_frozen and any(replica.inflight.steps for replica in replicas))

    def _was_asked(self, replica: ReplicaState) -> bool:
        return self.wanted_weights is None or replica.weights.id == self.wanted_weights.id
