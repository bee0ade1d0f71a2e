"""The changes that an ingress asks of the supervisor."""

from dataclasses import dataclass
from typing import Protocol

from ...protos.engine_state_pb2 import EngineState, LoraAdapter


@dataclass(frozen=True)
class LoadLora:
    adapter: LoraAdapter
    # Whether it may replace an adapter of the same name.
    in_place: bool = False


@dataclass(frozen=True)
class UnloadLora:
    name: str


@dataclass(frozen=True)
class Pause:
    mode: EngineState.Pause


@dataclass(frozen=True)
class Resume:
    pass


@dataclass(frozen=True)
class ResetPrefixCache:
    pass


@dataclass(frozen=True)
class UpdateWeights:
    # Checked and pinned, as in Weights.files.
    files: bytes
    # None takes the update's number.
    version: str | None = None


Change = LoadLora | UnloadLora | Pause | Resume | ResetPrefixCache | UpdateWeights


@dataclass(frozen=True)
class Outcome:
    # Of the state that the change, or its failure, left.
    revision: int
    weight_version: str
    # Why nothing has changed.
    error: str | None = None


class EngineControl(Protocol):
    """The owner of the engine's state."""

    async def engine_state(self) -> EngineState: ...

    async def apply(self, call_id: str, change: Change) -> Outcome:
        """Returns once all parts act on the outcome. A repeated `call_id` changes nothing more."""
        ...

    async def start_profile(self, location: str | None) -> None:
        """On every worker that is ready. Raises StartError."""
        ...

    async def stop_profile(self) -> list[str]:
        """Returns where each worker's profile is. Raises StartError."""
        ...
