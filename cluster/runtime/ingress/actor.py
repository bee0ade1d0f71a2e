"""The Serve replica around the HTTP API."""

import asyncio
import logging
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ray import serve
from ray.exceptions import ActorDiedError

from ....protos.errors import StartError
from ...config.engine import EngineConfig
from ..actors.context import DeploymentContext
from ..actors.gc import lasting_objects
from ..actors.launch_files import save_launch_files
from ..actors.logs import publish_logs
from ..actors.registry import find_supervisor, other_deployments, set_current_deployment
from ..authentication import require_key
from ..gcs_watch import CLOSE_AT, DRAIN_AT, POLL_SECONDS, GcsWatch
from ..retries import retry_transient
from ..serve_control import with_proxy_address
from ..supervisor.actor import start_supervisor
from ..supervisor.lifetime import HEARTBEAT_SECONDS
from .link import DeploymentLink
from .slow_clients import drop_stalled_clients

if TYPE_CHECKING:
    from ...api.deployments import DeploymentRouter

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 20.0


class Ingress:
    async def __init__(self, engine_config: EngineConfig, deployment_name: str | None) -> None:
        """`deployment_name` is given by a launcher, which has started the supervisor already.

        Without one this starts the supervisor, and returns only after the first warm-up: that is
        when Serve and KubeRay send traffic, and when Serve stops the ingress that came before.
        """
        publish_logs()
        # An application may be built before Serve starts, or be run on another Serve.
        settings = await asyncio.to_thread(with_proxy_address, engine_config.settings)
        require_key(settings)
        engine_config = replace(engine_config, settings=settings)
        supervisor = await asyncio.to_thread(_get_supervisor, engine_config, deployment_name)
        context: DeploymentContext = await supervisor.context.remote()
        self._link = DeploymentLink(supervisor, context, context.name)
        os.environ.update(context.hub_environment)
        self._unhealthy_reason: str | None = None
        self._is_stopping = False
        self._shutdown_timeout = settings.shutdown_timeout
        self._tasks: list[asyncio.Task[None]] = []
        try:
            await self._start(engine_config, by_launcher=deployment_name is not None)
        except Exception as error:
            for task in self._tasks:
                task.cancel()
            known = isinstance(error, StartError)
            reason = str(error) if known else f"The ingress did not start: {error!r}"
            await supervisor.on_ingress_failure.remote(reason)
            raise
        loops = (drop_stalled_clients(settings.port), self._close_without_gcs())
        self._tasks += map(asyncio.create_task, loops)

    async def __serve_build_asgi_app__(self) -> Any:
        return self._app

    async def check_health(self) -> None:
        """Replicas that are down leave it healthy: it has streams to keep alive."""
        if self._unhealthy_reason is not None:
            raise RuntimeError(self._unhealthy_reason)

    async def drain(self) -> None:
        """Answers new requests with 503, and returns when the open ones have ended."""
        self._is_stopping = True
        if not await self._router.drain(self._shutdown_timeout):
            await self._router.close()

    async def _start(self, engine_config: EngineConfig, by_launcher: bool) -> None:
        link, settings = self._link, engine_config.settings
        outgoing = [] if by_launcher else await _find_outgoing(link.context)
        # While the ingresses before it still run, Serve counts on from their ranks.
        rank = getattr(serve.get_replica_context().rank, "rank", 0) % engine_config.ingress_replicas
        # The ingress of a later deployment needs the copy too, if this one's files are replaced.
        saves_files = settings.enable_admin_api or not by_launcher
        build = partial(_build_app, engine_config, link, outgoing, rank, saves_files)
        building = asyncio.ensure_future(
            asyncio.to_thread(retry_transient, build, settings.startup_timeout)
        )
        while not (await asyncio.wait([building], timeout=HEARTBEAT_SECONDS))[0]:
            link.supervisor.heartbeat.remote(link.context.name, False, True)
        self._app, self._router = building.result()
        await asyncio.gather(*(each.send_heartbeat(self._router) for each in outgoing))
        loops = (
            self._send_heartbeats(),
            *(each.follow_outgoing(self._router) for each in outgoing),
        )
        self._tasks += map(asyncio.create_task, loops)
        if not by_launcher:
            # Only now, so that a config with which no ingress can start changes nothing.
            await link.supervisor.reconfigure.remote(engine_config)
            await self._wait_for_warm_up()

    async def _send_heartbeats(self) -> None:
        await self._link.send_heartbeats(self._router)
        self._unhealthy_reason = "The supervisor of this deployment is gone."
        await self._router.close()

    async def _close_without_gcs(self) -> None:
        """Ray will kill this process, which would cut its streams off with no error event."""
        watch, is_lost = GcsWatch(), False
        while (left := await asyncio.to_thread(watch.seconds_left)) > CLOSE_AT:
            if is_lost != (left <= DRAIN_AT):
                is_lost = not is_lost
                self._router.set_draining(is_lost or self._is_stopping)
            await asyncio.sleep(POLL_SECONDS)
        self._unhealthy_reason = f"Ray's GCS at {watch.address} is gone."
        logger.error("%s Open requests end with an error.", self._unhealthy_reason)
        await self._router.close()

    async def _wait_for_warm_up(self) -> None:
        logged: set[str] = set()
        while not (status := await self._link.supervisor.status.remote()).has_served:
            if status.error is not None:
                raise StartError(status.error)
            outgoing = self._router.outgoing
            if outgoing and not any(deployment.admits for deployment in outgoing):
                # The first new replica needs the last old one's nodes, so requests must wait here.
                return
            lines = {f"Replica {info.id} {info.state}: {info.detail}" for info in status.replicas}
            for line in sorted(lines - logged):
                logger.info(line.removesuffix(": "))
            logged = lines
            await asyncio.sleep(0.5)
        # An ingress that restarts while all replicas are down must come up anyway, to answer 503.
        await self._link.wait_until_serving(_CONNECT_SECONDS)
        await self._link.send_heartbeat(self._router)


def _get_supervisor(engine_config: EngineConfig, deployment_name: str | None) -> Any:
    if deployment_name is not None:
        if (supervisor := find_supervisor(deployment_name)) is None:
            raise StartError("The supervisor is gone. Run `podserve stop`, then start again.")
        return supervisor
    application = serve.get_replica_context().app_name
    context = DeploymentContext.create(engine_config, application)
    set_current_deployment(application, context.name)
    return start_supervisor(context)


async def _find_outgoing(context: DeploymentContext) -> list[DeploymentLink]:
    """The application's other deployments that have served."""
    assert context.application is not None
    links = []
    for name in await asyncio.to_thread(other_deployments, context.application, context.name):
        if (supervisor := await asyncio.to_thread(find_supervisor, name)) is not None:
            with suppress(ActorDiedError):
                if (await supervisor.status.remote()).has_served:
                    found = await supervisor.context.remote()
                    links.append(DeploymentLink(supervisor, found, context.name))
    return links


@lasting_objects()
def _build_app(
    engine_config: EngineConfig,
    link: DeploymentLink,
    outgoing: list[DeploymentLink],
    rank: int,
    saves_files: bool,
) -> "tuple[Any, DeploymentRouter]":
    from ...api.app import build_app
    from ...api.deployments import DeploymentRouter

    if saves_files:
        save_launch_files(link.context)
    others = [each.load(each.context.engine_config, rank) for each in outgoing]
    router = DeploymentRouter(link.load(engine_config, rank), others)
    return build_app(router, sends_id=False), router
