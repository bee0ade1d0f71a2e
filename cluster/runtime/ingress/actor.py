"""The Serve replica around the HTTP API."""

import asyncio
import logging
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ray import serve
from ray.exceptions import ActorDiedError, RayError

from ....protos.errors import StartError
from ...config.engine import EngineConfig
from ..actors.context import DeploymentContext
from ..actors.gc import lasting_objects
from ..actors.launch_files import save_launch_files, with_launch_files
from ..actors.logs import publish_logs
from ..actors.registry import find_supervisor, locate_scheduler, set_current_deployment
from ..authentication import require_key
from ..gcs_watch import CLOSE_AT, DRAIN_AT, POLL_SECONDS, GcsWatch
from ..retries import retry_transient
from ..serve_control import with_proxy_address
from ..supervisor.actor import start_supervisor
from ..supervisor.engine_control import RemoteEngineControl
from ..supervisor.lifetime import HEARTBEAT_SECONDS
from .slow_clients import drop_stalled_clients

if TYPE_CHECKING:
    from ...frontend.client.scheduler_client import SchedulerClient
    from ...frontend.frontend import Frontend

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 20.0


class Ingress:
    async def __init__(self, engine_config: EngineConfig, deployment_name: str | None) -> None:
        """`deployment_name` is given by a launcher, which has started the supervisor already.

        Without one this starts the supervisor, and returns only after the first warm-up: that is
        when Serve and KubeRay send traffic.
        """
        publish_logs()
        # An application may be built before Serve starts, or be run on another Serve.
        settings = await asyncio.to_thread(with_proxy_address, engine_config.settings)
        require_key(settings)
        engine_config = replace(engine_config, settings=settings)
        self._supervisor = await asyncio.to_thread(_get_supervisor, engine_config, deployment_name)
        context: DeploymentContext = await self._supervisor.context.remote()
        os.environ.update(context.hub_environment)
        self._client: SchedulerClient | None = None
        self._unhealthy_reason: str | None = None
        self._is_stopping = False
        self._shutdown_timeout = settings.shutdown_timeout
        self._heartbeat_task = asyncio.create_task(self._send_heartbeats())
        try:
            rank = getattr(serve.get_replica_context().rank, "rank", 0)
            build = partial(_build_app, engine_config, context, self._supervisor, rank)
            built = await asyncio.to_thread(retry_transient, build, settings.startup_timeout)
            self._app, self._frontend = built
            self._client = self._frontend.client
            if deployment_name is None:
                # Only now, so that a config with which no ingress can start changes nothing.
                await self._supervisor.reconfigure.remote(engine_config)
                await self._wait_for_warm_up()
        except Exception as error:
            self._heartbeat_task.cancel()
            known = isinstance(error, StartError)
            reason = str(error) if known else f"The ingress did not start: {error!r}"
            await self._supervisor.on_ingress_failure.remote(reason)
            raise
        self._slow_clients_task = asyncio.create_task(drop_stalled_clients(settings.port))
        self._gcs_task = asyncio.create_task(self._close_without_gcs())

    async def __serve_build_asgi_app__(self) -> Any:
        return self._app

    async def check_health(self) -> None:
        """Replicas that are down leave it healthy: it has streams to keep alive."""
        if self._unhealthy_reason is not None:
            raise RuntimeError(self._unhealthy_reason)

    async def drain(self) -> None:
        """Answers new requests with 503, and returns when the open ones have ended."""
        self._is_stopping = True
        if not await self._frontend.drain(self._shutdown_timeout):
            await self._frontend.close()

    async def _close_without_gcs(self) -> None:
        """Ray will kill this process, which would cut its streams off with no error event."""
        watch, is_lost = GcsWatch(), False
        while (left := await asyncio.to_thread(watch.seconds_left)) > CLOSE_AT:
            if is_lost != (left <= DRAIN_AT):
                is_lost = not is_lost
                self._frontend.draining = is_lost or self._is_stopping
            await asyncio.sleep(POLL_SECONDS)
        self._unhealthy_reason = f"Ray's GCS at {watch.address} is gone."
        logger.error("%s Open requests end with an error.", self._unhealthy_reason)
        await self._frontend.close()

    async def _wait_for_warm_up(self) -> None:
        logged: set[str] = set()
        while not (status := await self._supervisor.status.remote()).has_served:
            if status.error is not None:
                raise StartError(status.error)
            lines = {f"Replica {info.id} {info.state}: {info.detail}" for info in status.replicas}
            for line in sorted(lines - logged):
                logger.info(line.removesuffix(": "))
            logged = lines
            await asyncio.sleep(0.5)
        # An ingress that restarts while all replicas are down must come up anyway, to answer 503.
        await self._wait_until_serving(_CONNECT_SECONDS)

    async def _send_heartbeats(self) -> None:
        while True:
            serving = self._client is not None and self._client.serving
            try:
                if not await self._supervisor.heartbeat.remote(serving):
                    self._unhealthy_reason = "A newer version needs the nodes of this one."
            except ActorDiedError:
                self._unhealthy_reason = "The supervisor of this version is gone."
                return
            except RayError as error:
                logger.debug("The supervisor missed a heartbeat: %s", error)
            if self._client is None or serving:
                await asyncio.sleep(HEARTBEAT_SECONDS)
            else:
                # A launcher waits for the first heartbeat that says `serving`.
                await self._wait_until_serving(HEARTBEAT_SECONDS)

    async def _wait_until_serving(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._frontend.client.wait_until_serving()


def _get_supervisor(engine_config: EngineConfig, deployment_name: str | None) -> Any:
    if deployment_name is not None:
        if (supervisor := find_supervisor(deployment_name)) is None:
            raise StartError("The supervisor is gone. Run `podserve stop`, then start again.")
        return supervisor
    application = serve.get_replica_context().app_name
    context = DeploymentContext.create(engine_config, application)
    set_current_deployment(application, context.name)
    return start_supervisor(context)


@lasting_objects()
def _build_app(
    engine_config: EngineConfig, context: DeploymentContext, supervisor: Any, rank: int
) -> "tuple[Any, Frontend]":
    # The launcher imports this module too, and has no use for a tokenizer.
    from ...api.app import build_app
    from ...frontend.client.scheduler_client import SchedulerClient
    from ...frontend.frontend import Frontend

    client = SchedulerClient(
        engine_config.hello(context.secret), partial(locate_scheduler, context.name)
    )
    if engine_config.settings.enable_admin_api:
        save_launch_files(context)
    frontend = Frontend(with_launch_files(context, engine_config), client, rank)
    return build_app(frontend, RemoteEngineControl(supervisor), sends_id=False), frontend
