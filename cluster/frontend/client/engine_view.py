"""What an ingress knows of the weights and the adapters, which change while it runs."""

from ....protos.engine_state_pb2 import EngineState, LoraAdapter, Weights


class EngineView:
    """The last state that a scheduler sent."""

    def __init__(self) -> None:
        self.weights = Weights()
        self.loras: dict[str, LoraAdapter] = {}
        # Whether the present stream sent it. Otherwise it may have changed unseen.
        self.is_current = False

    def update(self, state: EngineState) -> None:
        # A copy, since a part of a message keeps the memory of all of it.
        state = EngineState(weights=state.weights, loras=state.loras)
        self.weights = state.weights
        self.loras = {adapter.name: adapter for adapter in state.loras}
        self.is_current = True
