"""What the checks have in common."""

from collections.abc import Callable
from dataclasses import dataclass

import jax

from ....protos.errors import StartError
from ...backend.device import Device
from ...backend.tensors import Graph
from ...config import WorkerConfig

# (a graph's name, its size, *its arguments) to its results
RunGraph = Callable[..., list[jax.Array]]


@dataclass(frozen=True)
class Check:
    # How many graphs it has on a stage. The other two take the number of one.
    count: Callable[[WorkerConfig], int]
    graph: Callable[[WorkerConfig, int], Graph]
    # Raises StartError.
    run: Callable[[WorkerConfig, int, Device, RunGraph], None]


def stage_mixers[Mixer](config: WorkerConfig, kind: type[Mixer]) -> list[Mixer]:
    """The distinct mixers of one kind among the stage's layers."""
    mixers = (config.spec.decoder.layers[index].mixer for index in config.layers)
    return list(dict.fromkeys(mixer for mixer in mixers if isinstance(mixer, kind)))


def failure(finding: str) -> StartError:
    return StartError(
        f"The device failed its self-check: {finding}. Its answers would be wrong, so the worker "
        "stops. Check that jax, tokamax and libtpu are the versions that podserve pins."
    )
