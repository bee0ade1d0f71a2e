"""An ingress's link to one deployment: its frontend, and the heartbeats to its supervisor."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from ray.exceptions import ActorDiedError, RayError

from ...config.engine import EngineConfig
from ..actors.context import DeploymentContext
from ..actors.launch_files import with_launch_files
from ..actors.registry import locate_scheduler
from ..supervisor.engine_control import RemoteEngineControl
from ..supervisor.lifetime import HEARTBEAT_SECONDS
from ..supervisor.status import HeartbeatReply

if TYPE_CHECKING:
    from ...api.deployments import Deployment, DeploymentRouter

logger = logging.getLogger(__name__)


class DeploymentLink:
    def __init__(self, supervisor: Any, context: DeploymentContext, sender: str) -> None:
        """`sender` is the name of the ingress's own deployment."""
        self.supervisor, self.context, self._sender = supervisor, context, sender

    def load(self, engine_config: EngineConfig, rank: int) -> "Deployment":
        """Loads the tokenizer, which blocks. Raises StartError."""
        # The launcher imports this module too, and has no use for a tokenizer.
        from ...api.deployments import Deployment
        from ...frontend.client.scheduler_client import SchedulerClient
        from ...frontend.frontend import Frontend

        hello = engine_config.hello(self.context.secret)
        client = SchedulerClient(hello, partial(locate_scheduler, self.context.name))
        frontend = Frontend(with_launch_files(self.context, engine_config), client, rank)
        self._deployment = Deployment(frontend, RemoteEngineControl(self.supervisor))
        self._deployment.admits = False
        return self._deployment

    async def send_heartbeats(self, router: "DeploymentRouter") -> None:
        """Returns when the supervisor is gone for good."""
        client = self._deployment.frontend.client
        while await self.send_heartbeat(router):
            if client.serving:
                await asyncio.sleep(HEARTBEAT_SECONDS)
            else:
                # A launcher waits for the first heartbeat that says that the scheduler serves.
                await self.wait_until_serving(HEARTBEAT_SECONDS)

    async def send_heartbeat(self, router: "DeploymentRouter") -> bool:
        """Returns whether the supervisor still exists."""
        deployment = self._deployment
        is_used = deployment is router.current or deployment.admits or deployment.num_requests > 0
        try:
            is_serving = deployment.frontend.client.serving
            call = self.supervisor.heartbeat.remote(self._sender, is_serving, is_used)
            reply: HeartbeatReply = await call
            router.update(deployment, reply.admits, reply.num_ready, reply.error)
        except ActorDiedError:
            return False
        except RayError as error:
            logger.debug("The supervisor missed a heartbeat: %s", error)
        return True

    async def follow_outgoing(self, router: "DeploymentRouter") -> None:
        await self.send_heartbeats(router)
        await router.remove(self._deployment)

    async def wait_until_serving(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._deployment.frontend.client.wait_until_serving()
