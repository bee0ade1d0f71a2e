"""From a user's settings to an engine config and a Ray connection, with the two overlapped."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ....protos.errors import StartError
from ...config.engine import EngineConfig, build_engine_config
from ...config.parallel import make_parallel_config
from ...config.settings import Settings
from ..authentication import with_keys
from .ray_session import RaySession

# Ray starts a process ahead of time for each CPU. These need one each, beside the workers.
_CONTROL_PROCESSES = 2


@contextmanager
def configure_and_connect(
    settings: Settings, check: Callable[[EngineConfig], None], extra_processes: int = 0
) -> Iterator[EngineConfig]:
    """Inside, Ray is connected. `check` is called before the wait for that. Raises StartError."""
    _, replicas = settings.replica_range
    # On a cluster the parallel config depends on the slices that it has.
    private = RaySession(settings.ray_address).is_private
    workers = replicas * make_parallel_config(settings).workers_per_replica if private else 0
    session = RaySession(settings.ray_address, workers + _CONTROL_PROCESSES + extra_processes)
    if workers > (limit := 16 * (os.cpu_count() or 1)):
        raise StartError(
            f"{workers} workers are too many for this machine, which takes {limit}. Lower "
            f"{settings.replicas_flag}, or join a cluster with --ray-address."
        )
    with session:
        session.start()
        if not session.is_private:
            session.connect()
            from ..placement.nodes import with_cluster_tpu

            settings = with_cluster_tpu(settings)
        engine_config = build_engine_config(with_keys(settings))
        check(engine_config)
        session.connect()
        if session.is_private:
            _check_capacity(engine_config, replicas)
        yield engine_config


def _check_capacity(engine_config: EngineConfig, replicas: int) -> None:
    """No node ever joins a private Ray, so there is nothing to wait for."""
    from ..placement.nodes import read_nodes
    from ..placement.policy import choose_nodes

    nodes = [replace(node, free=node.total) for node in read_nodes().values()]
    taken: list[str] = []
    for placed in range(replicas):
        if (chosen := choose_nodes(engine_config.parallel_config, nodes, taken)) is None:
            room = f"room for {placed} of the {replicas} replicas" if placed else "no room"
            raise StartError(
                f"This machine has {room} on {engine_config.parallel_config}. Change --tpu or "
                f"{engine_config.settings.replicas_flag}, or join a Ray cluster that has the chips "
                "with --ray-address."
            )
        taken += chosen
