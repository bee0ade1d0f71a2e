"""What Ray Serve has no public API for: its address, its routes and its proxies."""

import asyncio
from collections.abc import Callable
from functools import cache
from typing import Any

from ray import serve
from ray.actor import ActorHandle
from ray.serve._private.long_poll import LongPollClient
from ray.serve.context import _get_global_client


def http_address() -> tuple[str | None, int] | None:
    """The proxies' host and port, or None if Serve does not run. Without proxies, no host."""
    client = _get_global_client(raise_if_no_controller_running=False)
    return client and (client.http_config.host, client.http_config.port)


def route_prefixes() -> dict[str, str | None]:
    """By application. Serve must be running."""
    client: Any = _get_global_client()
    applications = client.get_serve_details()["applications"]
    return {name: details["route_prefix"] for name, details in applications.items()}


def shutdown_timeout(application: str) -> float:
    """The seconds that its replicas have for their open requests. Serve must be running."""
    client: Any = _get_global_client()
    details = client.get_serve_details()["applications"].get(application, {})
    configs = [each["deployment_config"] for each in details.get("deployments", {}).values()]
    return max((each["graceful_shutdown_timeout_s"] for each in configs), default=0)


def begin_delete(application: str) -> None:
    """Returns at once. The blocking form gives up sooner than open requests may take."""
    serve.delete(application, _blocking=False)


async def get_proxies() -> set[ActorHandle]:
    client: Any = await asyncio.to_thread(_get_global_client)
    return set((await client._controller.get_proxies.remote()).values())


async def run_in_actor[T](actor: ActorHandle, function: Callable[[object], T]) -> T:
    """Calls `function` in the actor's process, with the actor's instance."""
    handle: Any = actor
    return await handle.__ray_call__.remote(function)


@cache
def stop_closed_pollers() -> None:
    """For a process that uses a deployment handle in an event loop that then ends.

    A handle that is shut down goes on polling the controller. At the first update that finds the
    loop closed, its poller would log an error and call the controller from a thread of Ray's. After
    `ray.shutdown` that call would join any cluster on the machine, or start one.
    """
    schedule = LongPollClient._schedule_to_event_loop

    def schedule_or_stop(self: LongPollClient, callback: Callable[[], None]) -> None:
        if not self.event_loop.is_running():
            self.stop()
        schedule(self, callback)

    LongPollClient._schedule_to_event_loop = schedule_or_stop
