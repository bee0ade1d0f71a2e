"""The Ray actor around one worker. Steps never pass through it: they have a gRPC stream."""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import ray

from ....protos.engine_state_pb2 import Weights
from ....protos.errors import MultiHostStartError, StartError, TransientStartError
from ....protos.urls import join_address
from ...config.parallel import ParallelConfig
from ...scheduler_service.replica_info import WorkerInfo
from ..network import free_port
from ..ray_compat.core import wait_for_free_chips
from .context import DeploymentContext
from .gc import lasting_objects
from .launch_files import with_launch_files
from .logs import publish_logs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadProgress:
    label: str = "Starting the workers"
    done: int = 0
    total: int = 0

    def __str__(self) -> str:
        return f"{self.label} {self.done}/{self.total}" if self.total else self.label


@dataclass(frozen=True)
class LoadStatus:
    progress: LoadProgress = LoadProgress()
    # Set once it is warm.
    info: WorkerInfo | None = None
    error: str | None = None
    # The error is the model's or a setting's, so another attempt would fail too.
    refused: bool = False
    # Its cause is expected to pass, such as a store that is down or a chip that is still busy.
    transient: bool = False


class WorkerActor:
    """Loads in the background, so that a supervisor that restarts meanwhile can pick it up."""

    def __init__(self, context: DeploymentContext, epoch: int, rank: int, weights: Weights) -> None:
        publish_logs()
        os.environ.update(context.hub_environment)
        self._context, self._epoch, self._rank = context, epoch, rank
        self._weights = weights
        self._status = LoadStatus()
        self._loading: asyncio.Task[None] | None = None
        self._server: Any = None
        self._next_stage: str | None = None
        self._host = ray.util.get_node_ip_address()
        self._coordinator: str | None = None

    async def coordinator_address(self) -> str:
        """Where the other hosts of its stage join this worker, if it is the first of them."""
        self._coordinator = self._coordinator or join_address(self._host, free_port(self._host))
        return self._coordinator

    async def poll_load(self, seconds: float, coordinator: str | None) -> LoadStatus:
        """Starts the load if need be. Returns when that ends, or after `seconds`."""
        if self._loading is None:
            self._loading = asyncio.create_task(asyncio.to_thread(self._load, coordinator))
        await asyncio.wait([self._loading], timeout=seconds)
        return self._status

    async def connect_next(self, address: str) -> None:
        if address != self._next_stage:
            self._next_stage = address
            await asyncio.to_thread(self._server.connect_next, address)

    async def start_profile(self, location: str | None, name: str) -> None:
        await asyncio.to_thread(self._server.profiler.start, location, name)

    async def stop_profile(self) -> str | None:
        return await asyncio.to_thread(self._server.profiler.stop)

    async def wait_forever(self) -> None:
        """Never returns, so the call fails at the moment when Ray finds this actor dead."""
        await asyncio.Event().wait()

    def _load(self, coordinator: str | None) -> None:
        try:
            engine_config = with_launch_files(self._context, self._context.engine_config)
            config = engine_config.worker_config(self._rank, self._weights)
            if config.device == "tpu":
                wait_for_free_chips()
            with lasting_objects():
                from ....worker.backend.device import Device
                from ....worker.backend.distributed import Rendezvous
                from ....worker.service.server import WorkerServer

                rank = self._rank % config.hosts_per_stage
                rendezvous = Rendezvous(coordinator, rank, self._host) if coordinator else None
                device = Device(config, rendezvous)
            self._server = WorkerServer(config, self._context.hello, self._epoch, self._host)
            with _loading_threads(self._context.engine_config.parallel_config):
                weight_bytes = self._server.load(self._set_progress, device)
        except TransientStartError as error:
            self._status = replace(self._status, error=str(error), transient=True)
        except MultiHostStartError as error:
            self._status = replace(self._status, error=str(error))
        except StartError as error:
            self._status = replace(self._status, error=str(error), refused=True)
        except Exception as error:
            logger.exception("A worker could not start")
            self._status = replace(self._status, error=f"{type(error).__name__}: {error}")
        else:
            node = ray.get_runtime_context().get_node_id()
            info = WorkerInfo(self._server.address, os.getpid(), node, weight_bytes)
            self._status = replace(self._status, info=info)

    def _set_progress(self, label: str, done: int, total: int) -> None:
        self._status = LoadStatus(LoadProgress(label[:1].upper() + label[1:], done, total))


@contextmanager
def _loading_threads(parallel_config: ParallelConfig) -> Iterator[None]:
    """Ray leaves an actor one thread of PyTorch's, but converting weights needs the host's cores.

    Workers that share a TPU host share its cores. More threads than one were the user's choice.
    """
    import torch

    before, cores = torch.get_num_threads(), len(os.sched_getaffinity(0))
    if parallel_config.tpu:
        cores = max(
            cores * parallel_config.chips_per_worker // parallel_config.tpu.chips_per_host, 1
        )
    torch.set_num_threads(cores if before == 1 else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
