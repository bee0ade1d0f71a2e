"""The Ray actor around the scheduler's service. Requests reach it by gRPC, never through Ray."""

import asyncio
from collections.abc import Sequence

import ray

from ....protos.engine_state_pb2 import EngineState, LoraAdapter
from ...config.settings import Settings
from ...scheduler_service.replica_info import (
    Failure,
    LoadReport,
    ReplicaInfo,
    ScalingInfo,
    SupervisorInfo,
)
from .context import DeploymentContext
from .current_config import with_current_config
from .logs import publish_logs

_POLL_SECONDS = 10.0


class SchedulerActor:
    """It keeps nothing across a restart: the supervisor and the ingress tell it all again."""

    def __init__(self, context: DeploymentContext) -> None:
        publish_logs()
        self._context = with_current_config(context)
        self._start_task: asyncio.Task[str] | None = None
        self._has_replicas = False

    async def address(self) -> str:
        self._start_task = self._start_task or asyncio.create_task(self._start())
        return await asyncio.shield(self._start_task)

    async def update(
        self,
        settings: Settings,
        state: EngineState,
        replicas: Sequence[ReplicaInfo],
        lost_with_node: Sequence[tuple[int, int]],
        scaling: ScalingInfo | None,
        supervisor: SupervisorInfo,
    ) -> None:
        await self.address()
        for replica, epoch in lost_with_node:
            self._service.report_lost_node(replica, epoch)
        self._service.set_supervisor(supervisor)
        self._service.set_settings(settings)
        self._service.set_state(state)
        self._service.set_scaling(scaling)
        self._service.set_replicas(replicas)
        self._has_replicas = True

    async def wait_until_applied(self, revision: int) -> str | None:
        await self.address()
        return await self._service.wait_until_applied(revision)

    async def prefetch_lora(self, adapter: LoraAdapter) -> str | None:
        await self.address()
        return await self._service.prefetch_lora(adapter)

    async def poll_failures(self) -> list[Failure]:
        """A long poll. After a restart it returns at once, to be sent the replicas again."""
        if not self._has_replicas:
            return []
        try:
            async with asyncio.timeout(_POLL_SECONDS):
                return await self._service.failures()
        except TimeoutError:
            return []

    async def report_load(self) -> LoadReport:
        await self.address()
        return self._service.report_load()

    async def _start(self) -> str:
        # Only this process needs the scheduler's code; the supervisor imports this module too.
        from ...scheduler_service.config import collect_garbage_rarely
        from ...scheduler_service.service import SchedulerService

        collect_garbage_rarely()
        node = ray.get_runtime_context().get_node_id()
        self._service = SchedulerService(self._context.engine_config, self._context.secret, node)
        return await self._service.start(ray.util.get_node_ip_address())
