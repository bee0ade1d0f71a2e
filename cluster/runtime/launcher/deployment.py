"""A deployment that this process starts and watches, and that ends with it unless detached."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import ray
from ray.exceptions import ActorDiedError, ActorUnavailableError, GetTimeoutError
from ray.util.placement_group import remove_placement_group

from ....protos.errors import StartError
from ...config.engine import EngineConfig
from ..actors.context import DeploymentContext
from ..actors.logs import follow_logs
from ..actors.registry import remove_deployment, set_current_deployment
from ..gcs_watch import exit_without_gcs
from ..supervisor.actor import start_supervisor
from ..supervisor.lifetime import take_lease
from ..supervisor.replica import STARTING
from ..supervisor.status import DeploymentStatus
from .display import StartupDisplay
from .interrupts import raise_if_interrupted

_POLL_SECONDS = 0.4


class DeploymentLauncher:
    def __init__(
        self, engine_config: EngineConfig, application: str | None, display: StartupDisplay
    ) -> None:
        self._engine_config, self._application, self._display = engine_config, application, display
        self.is_detached = False

    def __enter__(self) -> Self:
        raise_if_interrupted()
        with ExitStack() as stack:
            stack.enter_context(exit_without_gcs(self._display.print_final))
            lease = take_lease()
            stack.callback(remove_placement_group, lease)
            self.context = DeploymentContext.create(self._engine_config, self._application, lease)
            stack.callback(self._remove)
            # Ends before the removal, which the parts would report as a failure.
            stack.enter_context(follow_logs(self._display.print, self._application))
            if self._application is not None:
                set_current_deployment(self._application, self.context.name)
            self._supervisor: Any = start_supervisor(self.context)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def wait_until_warm(
        self, is_ready: Callable[[DeploymentStatus], bool] = lambda _: True
    ) -> DeploymentStatus:
        """Until a replica serves, no other is starting, and `is_ready`. Raises StartError."""
        while True:
            status = self._get_status()
            if status is None:
                raise StartError("The deployment was stopped before it was warm.")
            if status.error is not None:
                raise StartError(status.error)
            self._display.show_status(status)
            starting = any(info.state == STARTING for info in status.replicas)
            if is_ready(status) and status.has_served and not starting:
                return status
            time.sleep(_POLL_SECONDS)

    def wait_until_stopped(self) -> None:
        """Until something else ends the deployment, as `podserve stop` does."""
        while self._get_status() is not None:
            time.sleep(2)

    def detach(self) -> None:
        ray.get(self._supervisor.detach.remote())
        self.is_detached = True

    def _get_status(self) -> DeploymentStatus | None:
        call = self._supervisor.status.remote()
        while True:
            raise_if_interrupted()
            try:
                return ray.get(call, timeout=1)
            except GetTimeoutError:
                continue
            except ActorUnavailableError:
                call = self._supervisor.status.remote()
            except ActorDiedError as error:
                if error.actor_init_failed:
                    cause = str(error).strip().splitlines()[-1]
                    raise StartError(f"The supervisor did not start: {cause}") from error
                return None

    def _remove(self) -> None:
        if not self.is_detached:
            remove_deployment(self.context.name)
