"""For how long a deployment may keep its nodes.

Its actors are detached, so Ray never ends them. The supervisor does, when the launcher's process
is gone, the Serve application is deleted, or another deployment has replaced it.
"""

import time

from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table

from ..actors.context import DeploymentContext
from ..actors.registry import KV_STORE

HEARTBEAT_SECONDS = 2.0
HEARTBEAT_TIMEOUT_SECONDS = 5 * HEARTBEAT_SECONDS


def take_lease() -> PlacementGroup:
    """A nearly empty placement group, which Ray removes when this process ends in any way."""
    return placement_group([{"memory": 1}])


class DeploymentLifetime:
    def __init__(self, context: DeploymentContext) -> None:
        self._context = context
        self._lease = None if KV_STORE.get(f"{context.name}/detached") else context.lease
        self._last_heartbeat = None if self._lease else time.monotonic()
        self._launcher_exited = False

    @property
    def is_leased(self) -> bool:
        return self._lease is not None

    def release_lease(self) -> None:
        KV_STORE.put(f"{self._context.name}/detached", b"1")
        self._lease = None

    def heartbeat(self) -> None:
        self._last_heartbeat = time.monotonic()

    def has_ended(self, failed: bool) -> bool:
        """`failed`: the first start was given up. This blocks on calls to Ray."""
        lease = self._lease
        if lease and placement_group_table(lease).get("state", "REMOVED") == "REMOVED":
            # The launcher may have released the lease while this call was under way.
            self._launcher_exited = self.is_leased
            return self._launcher_exited
        application = self._context.application
        if application is None or self._last_heartbeat is None:
            return False
        if time.monotonic() - self._last_heartbeat < HEARTBEAT_TIMEOUT_SECONDS:
            return False
        from ..serve_control import is_deployed

        return (failed and not lease) or not is_deployed(application)

    def remove_orphaned_application(self) -> None:
        """Does what a launcher that was killed could not. Open requests finish first."""
        if self._launcher_exited and self._context.application:
            from ..serve_control import remove_application

            remove_application(self._context.application)
