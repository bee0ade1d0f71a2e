"""A device profile of all the workers that are ready."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any

from ray.exceptions import RayActorError, RayTaskError

from ....protos.errors import StartError, TransientStartError
from ...scheduler_service.replica_info import READY, ReplicaInfo
from ..actors.context import DeploymentContext
from ..actors.registry import find_actor
from .worker_group import WorkerGroup


async def start_profile(
    context: DeploymentContext, infos: Iterable[ReplicaInfo], location: str | None
) -> None:
    """A worker that is profiling goes on with that. Raises StartError."""
    started = time.strftime("%Y-%m-%dT%H-%M-%SZ", time.gmtime())
    workers = await asyncio.to_thread(_ready_workers, context, infos)
    if not workers:
        raise TransientStartError("No replica is ready, so there is nothing to profile.")
    await _gather(
        worker.start_profile.remote(location, f"{started}/{name}")
        for name, worker in workers.items()
    )


async def stop_profile(context: DeploymentContext, infos: Iterable[ReplicaInfo]) -> list[str]:
    """Returns the folder of each worker's profile. Raises StartError."""
    workers = await asyncio.to_thread(_ready_workers, context, infos)
    folders = await _gather(worker.stop_profile.remote() for worker in workers.values())
    if not any(folders):
        raise StartError("No worker has a profile. Call /start_profile first.")
    return [folder for folder in folders if folder]


def _ready_workers(context: DeploymentContext, infos: Iterable[ReplicaInfo]) -> dict[str, Any]:
    return {
        f"replica-{info.id}-rank-{rank}": worker
        for info in infos
        if info.state == READY
        for rank, name in enumerate(WorkerGroup(context, info.epoch).names)
        if (worker := find_actor(name)) is not None
    }


async def _gather(calls: Iterable[Any]) -> list[Any]:
    """A worker that dies takes its profile with it, and leaves those of the others."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, RayTaskError):
            raise result.cause
    return [result for result in results if not isinstance(result, RayActorError)]
