"""Keeps one output to one version of the weights, and of each adapter, on a server that changes."""

from ...protos.engine_state_pb2 import EngineState
from ..frontend.client.engine_view import EngineView
from .stores import BatchError

_WAY_OUT = "Restore it and run again to resume, or start another output."


class PinnedState:
    """The state that the batch's fingerprint was taken of."""

    def __init__(self, state: EngineState, engine: EngineView) -> None:
        self._weights = state.weights
        self._digests = {adapter.name: adapter.digest for adapter in state.loras}
        self._engine = engine

    def check(self, model: str, status: int) -> None:
        """Raises BatchError if an answer that has just come may be of another state."""
        engine = self._engine
        # A request may be refused before any scheduler has told its state.
        if status != 200 and not engine.is_current:
            return
        if engine.weights.id != self._weights.id:
            raise BatchError(
                f"The server's weights were updated to the version {engine.weights.version!r}, "
                f"and all stored rows are of {self._weights.version!r}. {_WAY_OUT}"
            )
        pinned, current = self._digests.get(model), engine.loras.get(model)
        if pinned is None and current is not None:
            raise BatchError(f"The adapter {model!r} was loaded meanwhile. Run again to resume.")
        if pinned != (current.digest if current else None):
            raise BatchError(f"The adapter {model!r} was replaced or unloaded. {_WAY_OUT}")
