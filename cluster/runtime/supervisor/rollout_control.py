"""Ray's side of a rolling update: a supervisor watches the other deployments of its application."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress

from ray.exceptions import ActorDiedError, ActorUnavailableError

from ..actors.context import DeploymentContext
from ..actors.registry import current_deployment, find_supervisor, other_deployments
from ..placement.nodes import read_nodes
from .lifetime import HEARTBEAT_TIMEOUT_SECONDS
from .replica_manager import ReplicaManager
from .rollout import Rollout
from .status import DeploymentStatus

logger = logging.getLogger(__name__)

_STATUS_SECONDS = 5.0


class RolloutControl:
    def __init__(
        self,
        context: DeploymentContext,
        manager: ReplicaManager,
        own_status: Callable[[], DeploymentStatus],
    ) -> None:
        self._name, self._application = context.name, context.application
        self._manager, self._own_status = manager, own_status
        self.rollout = Rollout(context.engine_config.parallel_config, manager.limit)
        # When an ingress last had requests for this deployment, or might have got some.
        self._last_use = time.monotonic() if manager.replica_infos else -math.inf
        self._retired_at = math.inf
        self._current = self._application and current_deployment(self._application)
        # Its successor has taken over, and it holds nothing.
        self.is_replaced = False

    def on_use(self) -> None:
        self._last_use = time.monotonic()

    def admits(self, ingress_deployment: str) -> bool:
        """The ingress of an earlier config cannot reach the successor, and is about to end."""
        own = self._own_status()
        is_needed = ingress_deployment != self._current and bool(own.replicas)
        return own.has_served and (self.rollout.limit != 0 or is_needed)

    async def update(self, shutdown_timeout: float) -> None:
        """Nothing changes while another supervisor does not answer."""
        if self._application is not None:
            before = self.rollout.info
            with suppress(TimeoutError, ActorUnavailableError):
                await self._follow(self._application, shutdown_timeout)
            if (info := self.rollout.info) not in (before, None):
                level = logging.WARNING if info.state == "failed" else logging.INFO
                logger.log(level, "Deployment %s: %s", self._name, info.detail)

    async def _follow(self, application: str, shutdown_timeout: float) -> None:
        current = await asyncio.to_thread(current_deployment, application)
        if current != self._current:
            # It is named a moment before its supervisor exists.
            self._current = current
            return
        successor = None
        if current in (self._name, None):
            names = await asyncio.to_thread(other_deployments, application, self._name)
            found = await asyncio.gather(*map(read_status, names))
            predecessors = [status for status in found if status and status.has_served]
            self.rollout.set_current(predecessors)
            for status in predecessors:
                self._manager.keep_replicas(status.target or len(status.replicas))
        elif (successor := await read_status(current)) is None or successor.error:
            self.rollout.set_failed(current, successor and successor.error)
        else:
            nodes = await asyncio.to_thread(read_nodes)
            self.rollout.follow(successor, self._own_status(), nodes, time.monotonic())
        own, now, limit = self._own_status(), time.monotonic(), self.rollout.limit
        self._retired_at = min(self._retired_at, now) if limit == 0 else math.inf
        # No other replica could take over what the last one has queued.
        is_used = now - self._last_use < HEARTBEAT_TIMEOUT_SECONDS
        patience = shutdown_timeout + 2 * HEARTBEAT_TIMEOUT_SECONDS
        keeps_last = own.has_served and is_used and now - self._retired_at < patience
        self._manager.set_limit(limit, keeps_last)
        if successor is None or limit != 0 or own.replicas:
            self.is_replaced = False
        elif own.has_served:
            self.is_replaced = successor.has_served and not keeps_last
        else:
            # Its ingress may still serve, with the replicas of an older deployment.
            self.is_replaced = not is_used


async def read_status(deployment: str) -> DeploymentStatus | None:
    """None if it is gone. Raises TimeoutError."""
    async with asyncio.timeout(_STATUS_SECONDS):
        if (supervisor := await asyncio.to_thread(find_supervisor, deployment)) is not None:
            with suppress(ActorDiedError):
                return await supervisor.status.remote()
    return None
