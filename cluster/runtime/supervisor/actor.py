"""The actor that owns a deployment: its nodes, workers, epochs, engine state and secret.

No request passes through it, so streams go on while Ray restarts it. Its loops reconcile the
replicas, keep the scheduler up to date, follow the load, decide updates of the weights, give way
to a successor, and end the deployment.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnavailableError, RayActorError

from ....protos.engine_state_pb2 import EngineState
from ...admin.changes import Change, Outcome
from ...config.engine import EngineConfig
from ...scheduler_service.replica_info import (
    READY,
    Failure,
    ReplicaInfo,
    ScalingInfo,
    SupervisorInfo,
)
from ..actors.context import DeploymentContext
from ..actors.current_config import save_engine_config, with_current_config
from ..actors.logs import publish_logs
from ..actors.registry import detached, remove_deployment, scheduler_name, supervisor_name
from ..actors.scheduler import SchedulerActor
from ..placement.nodes import control_placement, read_nodes
from .engine_control import recover_state_manager
from .lifetime import DeploymentLifetime
from .profiling import start_profile, stop_profile
from .replica_manager import ReplicaManager
from .rollout_control import RolloutControl
from .status import DeploymentStatus, HeartbeatReply

logger = logging.getLogger(__name__)

_NODE_POLL_SECONDS = 1.0
_LOAD_POLL_SECONDS = 1.0
_ROLLOUT_POLL_SECONDS = 1.0
_LIFETIME_POLL_SECONDS = 2.0
_RETRY_SECONDS = 0.1


def start_supervisor(context: DeploymentContext) -> Any:
    """Its handle. If one of that name runs already, that one is returned, with its own context."""
    options = detached(supervisor_name(context.name)) | control_placement()
    actor = ray.remote(Supervisor).options(**options, max_restarts=-1, max_task_retries=-1)
    return actor.remote(context)


class Supervisor:
    async def __init__(self, context: DeploymentContext) -> None:
        publish_logs()
        self._context = context = with_current_config(context)
        node = ray.get_runtime_context().get_node_id()
        self._info = SupervisorInfo(os.getpid(), node, context.name)
        self._needs_reconcile, self._snapshot_changed = asyncio.Event(), asyncio.Event()
        self._engine = recover_state_manager(context, self._snapshot_changed.set)
        self._manager = ReplicaManager(context, self._engine, self._needs_reconcile.set)
        self._lifetime = DeploymentLifetime(context)
        self._manager.recover()
        # What the scheduler is told. It is taken only after the manager has saved its state.
        self._snapshot = self._take_snapshot()
        self._has_served = self._manager.has_served
        self._has_ingress = False
        self._ingress_error: str | None = None
        self._scheduler: Any = None
        self._rollout = RolloutControl(context, self._manager, self._status)
        steps = (
            self._reconcile,
            self._run_scheduler,
            self._follow_load,
            self._follow_rollout,
            self._engine.finish_update,
        )
        self._loops = [asyncio.create_task(_repeat(step)) for step in steps]
        self._shutdown_task = asyncio.create_task(self._shut_down_when_unused())

    async def context(self) -> DeploymentContext:
        return self._context

    async def status(self) -> DeploymentStatus:
        return self._status()

    async def engine_state(self) -> EngineState:
        return self._engine.state

    async def apply(self, call_id: str, change: Change) -> Outcome:
        return await self._engine.apply(call_id, change)

    async def start_profile(self, location: str | None) -> None:
        await start_profile(self._context, self._manager.replica_infos, location)

    async def stop_profile(self) -> list[str]:
        return await stop_profile(self._context, self._manager.replica_infos)

    async def reconfigure(self, engine_config: EngineConfig) -> None:
        """From an ingress that Serve has started, whose config gives the same workers."""
        save_engine_config(self._context, engine_config)
        self._context = with_current_config(self._context)
        self._ingress_error = None
        self._manager.reconfigure(self._context)
        self._engine.set_update_timeout(engine_config.settings.startup_timeout)
        self._snapshot_changed.set()

    async def heartbeat(self, sender: str, is_serving: bool, is_used: bool) -> HeartbeatReply:
        """From an ingress of `sender`. `is_used`: it has requests, or may send some."""
        self._has_ingress |= is_serving
        self._lifetime.heartbeat()
        if is_used:
            self._rollout.on_use()
        status = self._status()
        return HeartbeatReply(self._rollout.admits(sender), status.num_ready, status.error)

    async def on_ingress_failure(self, reason: str) -> None:
        """Fails the first start. Serve may try again, but a launcher does not."""
        if not self._has_ingress and (self._lifetime.is_leased or not self._has_served):
            self._ingress_error = self._ingress_error or reason

    async def detach(self) -> None:
        """Lets the deployment outlive its launcher."""
        self._lifetime.release_lease()

    def _status(self) -> DeploymentStatus:
        return DeploymentStatus(
            name=self._context.name,
            parallel_config=self._context.engine_config.parallel_config,
            replicas=tuple(self._manager.replica_infos),
            target=self._manager.wanted_replicas,
            progress=self._manager.progress,
            error=self._manager.error or self._ingress_error,
            has_served=self._has_served,
            has_ingress=self._has_ingress,
        )

    async def _reconcile(self) -> None:
        self._manager.reconcile(await asyncio.to_thread(read_nodes))
        self._needs_reconcile.clear()
        if (snapshot := self._take_snapshot()) != self._snapshot:
            self._snapshot = snapshot
            self._snapshot_changed.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(_NODE_POLL_SECONDS):
                await self._needs_reconcile.wait()

    def _take_snapshot(self) -> tuple[list[ReplicaInfo], list[tuple[int, int]], ScalingInfo | None]:
        manager = self._manager
        return manager.replica_infos, manager.lost_with_node, manager.scaling_info

    async def _follow_load(self) -> None:
        await asyncio.sleep(_LOAD_POLL_SECONDS)
        if self._scheduler is not None and self._manager.needs_load:
            # `_run_scheduler` sees to a scheduler that is gone.
            with suppress(RayActorError):
                self._manager.on_load_report(await self._scheduler.report_load.remote())

    async def _follow_rollout(self) -> None:
        await self._rollout.update(self._context.engine_config.settings.shutdown_timeout)
        if (rollout := self._rollout.rollout.info) != self._info.rollout:
            self._info = replace(self._info, rollout=rollout)
            self._snapshot_changed.set()
        await asyncio.sleep(_ROLLOUT_POLL_SECONDS)

    async def _run_scheduler(self) -> None:
        """Returns when the scheduler's actor is dead for good."""
        scheduler = self._scheduler = await asyncio.to_thread(self._start_scheduler)
        while True:
            try:
                await self._sync_with(scheduler)
            except ActorDiedError:
                await asyncio.sleep(_RETRY_SECONDS)
                return
            except ActorUnavailableError:
                await asyncio.sleep(_RETRY_SECONDS)

    def _start_scheduler(self) -> Any:
        options = detached(scheduler_name(self._context.name)) | control_placement()
        return ray.remote(SchedulerActor).options(**options, max_restarts=-1).remote(self._context)

    async def _sync_with(self, scheduler: Any) -> None:
        """Sends the snapshot, then waits for the next one or for failures."""
        self._snapshot_changed.clear()
        replicas, lost_with_node, scaling = self._snapshot
        settings, state = self._context.engine_config.settings, self._engine.state
        await scheduler.update.remote(
            settings, state, replicas, lost_with_node, scaling, self._info
        )
        self._has_served |= any(info.state == READY for info in replicas)
        failures = asyncio.ensure_future(scheduler.poll_failures.remote())
        changed = asyncio.create_task(self._snapshot_changed.wait())
        try:
            await asyncio.wait([failures, changed], return_when=asyncio.FIRST_COMPLETED)
            if failures.done():
                await self._handle_failures(failures.result())
        finally:
            failures.cancel()
            changed.cancel()

    async def _handle_failures(self, failures: list[Failure]) -> None:
        for failure in failures:
            self._manager.on_failure(failure)
        # The scheduler repeats a failure until it is told of the rebuild.
        if failures:
            await self._snapshot_changed.wait()

    async def _shut_down_when_unused(self) -> None:
        await asyncio.sleep(_LIFETIME_POLL_SECONDS)
        while not await self._has_ended():
            await asyncio.sleep(_LIFETIME_POLL_SECONDS)
        try:
            await asyncio.to_thread(self._lifetime.remove_orphaned_application)
        finally:
            for loop in self._loops:
                loop.cancel()
            self._manager.stop()
            remove_deployment(self._context.name, from_supervisor=True)

    async def _has_ended(self) -> bool:
        if self._rollout.is_replaced:
            return True
        failed = self._status().error is not None
        try:
            return await asyncio.to_thread(self._lifetime.has_ended, failed)
        except Exception as error:
            # While Ray's head is unreachable nothing can be known, so the nodes are kept.
            logger.warning("Cannot tell whether the deployment is still wanted: %r", error)
            return False


async def _repeat(step: Callable[[], Awaitable[None]]) -> None:
    """Runs until it is cancelled. An error that recurs is logged once."""
    last_error = None
    while True:
        try:
            await step()
            last_error = None
        except Exception as error:
            if str(error) != last_error:
                logger.exception("The supervisor met an error, and goes on")
            last_error = str(error)
            await asyncio.sleep(1)
