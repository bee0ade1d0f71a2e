"""Workers and a scheduler without HTTP, for batch jobs and the Python API.

Importing this module does not import Ray, whose settings must come first.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from ....protos.engine_state_pb2 import EngineState
from ....protos.errors import StartError
from ...config.engine import EngineConfig
from ...config.settings import Settings
from .display import StartupDisplay
from .ray_session import RaySession
from .startup import configure_and_connect

if TYPE_CHECKING:
    from ...frontend.client.scheduler_client import SchedulerClient
    from ..actors.context import DeploymentContext


@dataclass(frozen=True)
class Engine:
    _context: "DeploymentContext"

    @cached_property
    def engine_config(self) -> EngineConfig:
        from ..actors.launch_files import with_launch_files

        return with_launch_files(self._context, self._context.engine_config)

    def state(self) -> EngineState:
        """Its present weights and adapters. Raises StartError."""
        from ..actors.registry import engine_state

        return engine_state(self._context.name)

    def new_client(self) -> "SchedulerClient":
        """A new client of the scheduler, not yet started. The caller closes it."""
        from ...frontend.client.scheduler_client import SchedulerClient
        from ..actors.registry import locate_scheduler

        return SchedulerClient(self._context.hello, partial(locate_scheduler, self._context.name))

    def is_gone(self) -> bool:
        """Whether it was stopped for good. A supervisor that restarts keeps its name."""
        from ..actors.registry import find_supervisor

        return find_supervisor(self._context.name) is None

    async def status(self, seconds: float) -> dict[str, Any]:
        """The body of /status. Raises StartError if the scheduler is unreachable for `seconds`."""
        from ...frontend.errors import ApiError

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(ApiError),
            wait=wait_fixed(0.1),
            stop=stop_after_delay(seconds),
            reraise=True,
        )
        client = self.new_client()
        try:
            description: Any = await retrying(client.describe)
        except ApiError as error:
            raise StartError(str(error)) from None
        finally:
            await client.close()
        return json.loads(description.status_json)


@contextmanager
def start_engine(
    settings: Settings,
    ray_address: str | None = None,
    *,
    check: Callable[[EngineConfig], None] = lambda _: None,
) -> Iterator[Engine]:
    """Starts workers, which end with the block or with this process. Raises StartError.

    `check` sees the engine config before any of them starts, and what it raises passes through.
    """
    if ray_address is not None:
        settings = settings.model_copy(update={"ray_address": ray_address})
    autoscales, settings = settings.autoscales, settings.at_max_replicas()
    with configure_and_connect(settings, check) as engine_config, StartupDisplay() as display:
        from .deployment import DeploymentLauncher

        display.print_summary(engine_config)
        if autoscales:
            display.print(
                f"Note: A job does not scale, and runs --max-replicas {settings.replicas}."
            )
        with DeploymentLauncher(engine_config, None, display) as launcher:
            launcher.wait_until_warm()
            display.finish()
            yield Engine(launcher.context)


@contextmanager
def attach_engine(ray_address: str | None = None) -> Iterator[Engine]:
    """The workers of the podserve that serves on a Ray cluster. Raises StartError."""
    with join_cluster(ray_address):
        from ..actors.registry import serving_context

        yield Engine(serving_context())


@contextmanager
def join_cluster(ray_address: str | None) -> Iterator[None]:
    """For commands that act on a running cluster, and must never start one."""
    session = RaySession(ray_address)
    if session.is_private:
        raise StartError(
            "No Ray cluster is named. Run this with `ray job submit`, or give --ray-address or "
            "RAY_ADDRESS. A server on a private Ray takes HTTP alone, and ends with Ctrl-C."
        )
    with session:
        session.connect()
        yield
