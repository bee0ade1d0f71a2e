"""Finding a deployment's actors by name, and removing all that it holds."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group

from ....protos.engine_state_pb2 import EngineState
from ....protos.errors import StartError
from ..environment import NAMESPACE
from ..ray_compat.core import KVStore
from .context import DeploymentContext

KV_STORE = KVStore(NAMESPACE)


def detached(name: str) -> dict[str, Any]:
    """Actor options. Ray ends an actor with its owner, and each part must survive the others."""
    return {"name": name, "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True}


def find_actor(name: str, namespace: str = NAMESPACE) -> Any | None:
    try:
        return ray.get_actor(name, namespace)
    except ValueError:
        return None


def supervisor_name(deployment: str) -> str:
    return f"{deployment}/supervisor"


def scheduler_name(deployment: str) -> str:
    return f"{deployment}/scheduler"


def find_supervisor(deployment: str) -> Any | None:
    return find_actor(supervisor_name(deployment))


def set_current_deployment(application: str, deployment: str) -> None:
    """The application's other deployments then give way to this one."""
    KV_STORE.put(f"current/{application}", deployment.encode())


def current_deployment(application: str) -> str | None:
    return (KV_STORE.get(f"current/{application}") or b"").decode() or None


def served_deployments() -> dict[str, str]:
    """The application of each deployment that has one. This needs no actor to answer."""
    names = {name.partition("/")[0] for name in actor_names()}
    return {name: name.rpartition("@")[0] for name in sorted(names) if "@" in name}


def other_deployments(application: str, deployment: str) -> list[str]:
    served = served_deployments()
    return [name for name in served if served[name] == application and name != deployment]


def serving_context() -> DeploymentContext:
    """The context of the one podserve that serves on this cluster. Raises StartError.

    During a rolling update that is the new deployment, once it has served.
    """
    served = served_deployments()
    if len(applications := sorted(set(served.values()))) > 1:
        names = " and ".join(applications)
        raise StartError(f"Several podserves serve on this Ray cluster: {names}.")
    found: dict[tuple[bool, bool], DeploymentContext] = {}
    for name, application in served.items():
        if (supervisor := find_supervisor(name)) is not None:
            with suppress(RayError):
                calls = [supervisor.status.remote(), supervisor.context.remote()]
                status, context = ray.get(calls, timeout=120)
                found[status.has_served, current_deployment(application) == name] = context
    if not found:
        raise StartError(
            "No podserve serves on this Ray cluster. Start one with `podserve serve --detach`."
        )
    return found[max(found)]


def engine_state(deployment: str) -> EngineState:
    """Raises StartError."""
    if (supervisor := find_supervisor(deployment)) is not None:
        with suppress(RayError):
            return ray.get(supervisor.engine_state.remote(), timeout=120)
    raise StartError(
        "The podserve on this Ray cluster does not answer. `podserve status` says why."
    )


async def locate_scheduler(deployment: str) -> str:
    """Its gRPC address, from the scheduler itself: the supervisor may be restarting."""
    scheduler = await asyncio.to_thread(find_actor, scheduler_name(deployment))
    if scheduler is None:
        raise ConnectionError("no scheduler is running")
    return await scheduler.address.remote()


def remove_resources(deployment: str, keep: Collection[str]) -> None:
    """Ends the deployment's actors and placement groups, but for those named in `keep`."""

    def is_unwanted(name: str) -> bool:
        return name.startswith(f"{deployment}/") and name not in keep

    for name in filter(is_unwanted, actor_names()):
        kill_actor(name)
    for key, group in placement_group_table().items():
        if is_unwanted(group["name"]) and group["state"] != "REMOVED":
            remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(key)))


def remove_deployment(deployment: str, *, from_supervisor: bool = False) -> None:
    """The supervisor goes first, or it would rebuild the rest; unless it is the caller."""
    supervisor = supervisor_name(deployment)
    if not from_supervisor:
        kill_actor(supervisor)
    remove_resources(deployment, keep={supervisor})
    KV_STORE.delete_prefix(f"{deployment}/")
    kill_actor(supervisor)


def kill_actor(name: str, namespace: str = NAMESPACE) -> None:
    if (actor := find_actor(name, namespace)) is not None:
        with suppress(ValueError):
            ray.kill(actor)


def actor_names(namespace: str = NAMESPACE) -> list[str]:
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    return [actor["name"] for actor in actors if actor["namespace"] == namespace]
