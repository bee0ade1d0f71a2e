"""Ray's side of the engine's state: where it is saved, and the calls that reach its owner."""

import asyncio
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

from ray.exceptions import ActorDiedError, RayActorError, RayTaskError

from ....protos.engine_state_pb2 import EngineState, LoraAdapter
from ...admin.changes import Change, Outcome
from ...frontend.errors import unavailable
from ..actors.context import DeploymentContext
from ..actors.registry import KV_STORE, find_actor, scheduler_name
from .state_manager import EngineStateManager, SavedEngineState

_RETRY_SECONDS = 0.1


def recover_state_manager(
    context: DeploymentContext, on_change: Callable[[], None]
) -> EngineStateManager:
    """With what an earlier supervisor of this deployment saved, or else the launch's state."""
    key, engine_config = context.kv_key("engine-state"), context.engine_config
    data = KV_STORE.get(key)
    return EngineStateManager(
        pickle.loads(data) if data else SavedEngineState(engine_config.initial_state()),
        lambda saved: KV_STORE.put(key, pickle.dumps(saved)),
        on_change,
        _RemoteScheduler(context.name),
        engine_config.settings.startup_timeout,
    )


class RemoteEngineControl:
    """An ingress's handle of the supervisor. Ray repeats a call that a restart cut off."""

    def __init__(self, supervisor: Any) -> None:
        self._supervisor = supervisor

    async def engine_state(self) -> EngineState:
        return await self._call(self._supervisor.engine_state.remote())

    async def apply(self, call_id: str, change: Change) -> Outcome:
        return await self._call(self._supervisor.apply.remote(call_id, change))

    async def start_profile(self, location: str | None) -> None:
        await self._call(self._supervisor.start_profile.remote(location))

    async def stop_profile(self) -> list[str]:
        return await self._call(self._supervisor.stop_profile.remote())

    async def _call(self, call: Any) -> Any:
        try:
            return await call
        except RayTaskError as error:
            raise error.cause from None
        except ActorDiedError:
            raise unavailable("The server is shutting down.") from None


class _RemoteScheduler:
    def __init__(self, deployment: str) -> None:
        self._find = partial(find_actor, scheduler_name(deployment))
        self._actor: Any = None

    async def wait_until_applied(self, revision: int) -> str | None:
        return await self._call("wait_until_applied", revision)

    async def prefetch_lora(self, adapter: LoraAdapter) -> str | None:
        return await self._call("prefetch_lora", adapter)

    async def _call(self, method: str, argument: object) -> str | None:
        while True:
            if actor := self._actor or await asyncio.to_thread(self._find):
                self._actor = actor
                try:
                    return await getattr(actor, method).remote(argument)
                except RayActorError:
                    self._actor = None
            await asyncio.sleep(_RETRY_SECONDS)
