"""Which version of the weights a replica's workers hold."""

from ...protos.engine_state_pb2 import Weights
from ...protos.worker_pb2 import Step, StepResult


class ReplicaWeights:
    def __init__(self) -> None:
        # Of those that the workers were last asked for. None while they have not been asked.
        self.id: int | None = None
        # Why some worker does not hold them.
        self.error: str | None = None
        # The number of the step that asked.
        self._step = 0

    def load(self, weights: Weights, step: Step) -> None:
        """Adds the request to a step that has its number."""
        step.weights.CopyFrom(weights)
        self.id, self.error, self._step = weights.id, None, step.number

    def on_result(self, rank: int, result: StepResult) -> None:
        if result.number == self._step and result.weights_error and self.error is None:
            self.error = f"worker {rank} could not load the weights: {result.weights_error}"
