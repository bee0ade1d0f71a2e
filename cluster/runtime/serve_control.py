"""Starts Ray Serve, and deploys, drains and removes one application on it."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.serve.schema import ApplicationStatus, ProxyStatus

from ...protos.errors import StartError
from ..config.settings import Settings
from .actors.registry import actor_names, kill_actor
from .environment import SERVE_VARIABLES
from .network import is_loopback
from .ray_compat import serve as serve_compat
from .ray_compat.names import SERVE_NAMESPACE, replica_actor_prefix

logger = logging.getLogger(__name__)
logging.getLogger("ray.serve").setLevel(logging.ERROR)


def serve_runtime_env() -> dict[str, Any]:
    """Serve's variables, for a cluster whose actors do not inherit this process's environment."""
    return {"env_vars": {name: os.environ.get(name, v) for name, v in SERVE_VARIABLES.items()}}


def with_proxy_address(settings: Settings) -> Settings:
    """With the host and port on which this cluster's Serve listens, if it runs already."""
    address = serve_compat.http_address() if ray.is_initialized() else None
    if address is None or address[0] is None:
        return settings
    return settings.model_copy(update={"host": address[0], "port": address[1]})


def check_available(host: str, port: int) -> bool:
    """Returns whether Serve listens there already.

    Raises StartError if it listens elsewhere, or if another application has the route /.
    """
    if (address := serve_compat.http_address()) is None:
        return False
    if not (routes := serve_compat.route_prefixes()):
        serve.shutdown()
        return False
    for name, route in routes.items():
        if route == "/":
            raise StartError(
                f"The Serve application {name!r} has the route / of this Ray cluster. End it "
                "first: `podserve stop` ends a podserve, and `serve shutdown` any application."
            )
    if address != (host, port):
        host_in_use, port_in_use = address
        raise StartError(
            f"Ray Serve listens on {host_in_use}:{port_in_use} for other applications of this "
            f"cluster, and has one address only. Use --host {host_in_use} --port {port_in_use}."
        )
    return True


def deploy_application(
    application: serve.Application, name: str, host: str, port: int, runtime_env: dict[str, Any]
) -> None:
    """Starts the proxy. The ingress starts in the background."""
    one_proxy = is_loopback(host)
    if one_proxy and runtime_env:
        # Otherwise an ingress on the proxy's own node would get every request.
        evenly = {"RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0"}
        runtime_env = {"env_vars": runtime_env["env_vars"] | evenly}
    try:
        # After a timeout the proxy is only slow, and `is_running` waits for it.
        with suppress(TimeoutError):
            serve.start(
                proxy_location="HeadOnly" if one_proxy else "EveryNode",
                http_options={"host": host, "port": port},
                logging_config={"enable_access_log": False},
                controller_options={"runtime_env": runtime_env} if runtime_env else None,
            )
    except Exception as error:
        cause = str(error).strip().splitlines()[-1:] or [type(error).__name__]
        raise StartError(f"Ray Serve cannot listen on {host}:{port}: {cause[0]}") from error
    serve.run_many(
        [serve.RunTarget(application, name=name, route_prefix="/")],
        wait_for_ingress_deployment_creation=False,
        wait_for_applications_running=False,
    )


def is_deployed(name: str) -> bool:
    return name in serve.status().applications


def is_running(name: str) -> bool:
    """Raises StartError if Serve has given up on it."""
    overview = serve.status()
    status = overview.applications.get(name)
    if status is not None and status.status == ApplicationStatus.DEPLOY_FAILED:
        messages = [each.message for each in status.deployments.values()] or [status.message]
        raise StartError(f"The ingress did not start: {messages[0].strip()[-500:]}")
    listens = ProxyStatus.HEALTHY in overview.proxies.values()
    return listens and status is not None and status.status == ApplicationStatus.RUNNING


def drain_application(name: str) -> None:
    """Deletes the application, and returns when its open requests have finished."""
    status = serve.status().applications.get(name)
    if status is not None and status.status == ApplicationStatus.RUNNING:
        serve_compat.stop_closed_pollers()
        try:
            # With Serve's fast path, a handle works only inside an event loop.
            asyncio.run(_drain_replicas(name, serve_compat.shutdown_timeout(name)))
        except Exception as error:
            logger.warning("An ingress did not drain, so new requests may get a 404: %r", error)
    _delete(name)


def remove_application(name: str, *, drain: bool = True) -> None:
    """Also shuts Serve down, which frees the port, unless other applications use it."""
    if drain:
        drain_application(name)
    elif is_deployed(name):
        serve_compat.begin_delete(name)
        _kill_replicas(name)
        _delete(name)
    if not serve.status().applications:
        serve.shutdown()


async def _drain_replicas(name: str, seconds: float) -> None:
    """Deleting alone would wait too, but answer 404 meanwhile, which no client retries."""
    asyncio.get_running_loop().set_exception_handler(_report_unless_cancelled)
    ingress: Any = serve.get_app_handle(name)
    try:
        calls = ingress.broadcast("drain")
        results = await calls.results_async(timeout_s=seconds + 10, return_exceptions=True)
    finally:
        await ingress.shutdown_async()
    for result in results:
        if isinstance(result, Exception):
            raise result


def _report_unless_cancelled(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A second Ctrl-C cancels the calls, which Serve's callbacks would show as a traceback."""
    if not isinstance(context.get("exception"), asyncio.CancelledError):
        loop.default_exception_handler(context)


def _delete(name: str) -> None:
    if not is_deployed(name):
        return
    deadline = time.monotonic() + serve_compat.shutdown_timeout(name) + 30
    serve_compat.begin_delete(name)
    while is_deployed(name) and time.monotonic() < deadline:
        time.sleep(0.2)


def _kill_replicas(name: str) -> None:
    for actor in actor_names(SERVE_NAMESPACE):
        if actor.startswith(replica_actor_prefix(name)):
            kill_actor(actor, SERVE_NAMESPACE)
