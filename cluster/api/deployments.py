"""Which deployment answers a request. There is one, except during a rolling update.

A request stays with the deployment that takes it, so all of its text comes from one model.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..admin.changes import EngineControl
from ..frontend.errors import overloaded, unavailable
from ..frontend.frontend import Frontend


@dataclass(eq=False)
class Deployment:
    frontend: Frontend
    control: EngineControl | None = None
    # What its supervisor said last.
    admits: bool = field(default=True, init=False)
    num_ready: int = field(default=1, init=False)
    error: str | None = field(default=None, init=False)
    # Requests that were routed to it, and that its frontend may not count yet.
    arriving: int = field(default=0, init=False)

    @property
    def num_requests(self) -> int:
        return self.frontend.open_requests + self.arriving


class DeploymentRouter:
    def __init__(self, current: Deployment, outgoing: Sequence[Deployment] = ()) -> None:
        """The settings of HTTP are those of `current`, which was deployed last."""
        self.current = current
        self.outgoing = list(outgoing)
        self._changed = asyncio.Event()
        self._num_held = 0

    @property
    def deployments(self) -> list[Deployment]:
        return [self.current, *self.outgoing]

    @property
    def primary(self) -> Deployment:
        """The one that speaks for the server: the current one, unless only another admits."""
        return next((each for each in self.deployments if each.admits), self.current)

    @property
    def is_rolling(self) -> bool:
        return bool(self.outgoing) and self.current.error is None

    @property
    def is_serving(self) -> bool:
        candidates = [self.primary, *(each for each in self.outgoing if each.admits)]
        return any(each.frontend.client.serving for each in candidates)

    @property
    def models(self) -> dict[str, Frontend]:
        """Each name that a request may use, with the newest frontend that has it."""
        found: dict[str, Frontend] = {}
        for deployment in (self.primary, *(each for each in self.outgoing if each.admits)):
            for name in deployment.frontend.model_names:
                found.setdefault(name, deployment.frontend)
        return found

    def update(
        self, deployment: Deployment, admits: bool, num_ready: int, error: str | None
    ) -> None:
        deployment.admits, deployment.num_ready, deployment.error = admits, num_ready, error
        self._changed.set()

    async def remove(self, deployment: Deployment) -> None:
        """For an outgoing one that has ended."""
        self.outgoing.remove(deployment)
        self._changed.set()
        await deployment.frontend.close()

    @contextlib.asynccontextmanager
    async def route(self, body: Any) -> AsyncIterator[Frontend]:
        """Submit the request inside. Raises ApiError."""
        model = body.get("model") if isinstance(body, dict) else None
        deployment = self._choose(model) or await self._wait_for(model)
        deployment.arriving += 1
        try:
            yield deployment.frontend
        finally:
            deployment.arriving -= 1

    def set_draining(self, draining: bool) -> None:
        for deployment in self.deployments:
            deployment.frontend.draining = draining

    async def drain(self, timeout: float) -> bool:
        """As `Frontend.drain`."""
        self._changed.set()
        drains = (each.frontend.drain(timeout) for each in self.deployments)
        return all(await asyncio.gather(*drains))

    async def close(self) -> None:
        self._changed.set()
        await asyncio.gather(*(each.frontend.close() for each in self.deployments))

    def _choose(self, model: object) -> Deployment | None:
        """The one with the fewest requests for each ready replica. None if it must wait."""
        current = self.current
        if not self.outgoing or current.frontend.draining:
            return current
        named = [each for each in self.deployments if model in each.frontend.model_names]
        if candidates := [each for each in named or self.deployments if each.admits]:
            return min(candidates, key=_load)
        if current.error is not None and named == [current]:
            raise unavailable(f"The deployment of this model did not start: {current.error}")
        return current if current.admits else None

    async def _wait_for(self, model: object) -> Deployment:
        """The old deployment has given up its last replica, and the new one is not warm yet."""
        settings = self.current.frontend.engine_config.settings
        if self._num_held >= settings.max_queued_requests:
            raise overloaded(f"{self._num_held} requests wait for the new deployment already.")
        self._num_held += 1
        try:
            async with asyncio.timeout(settings.recovery_timeout):
                while (deployment := self._choose(model)) is None:
                    self._changed.clear()
                    await self._changed.wait()
                return deployment
        except TimeoutError:
            limit = f"--recovery-timeout ({settings.recovery_timeout:g} s)"
            raise unavailable(f"The new deployment was not warm within {limit}.") from None
        finally:
            self._num_held -= 1


def _load(deployment: Deployment) -> tuple[bool, float]:
    is_up = deployment.num_ready > 0 and deployment.frontend.client.serving
    return not is_up, (deployment.num_requests + 1) / max(deployment.num_ready, 1)
