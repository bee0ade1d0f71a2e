"""Sends many requests through the frontend: enough at once to keep every replica full."""

import asyncio
import json
import logging
import random
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from ...protos.priorities import BACKGROUND_PRIORITY
from ..api.errors import error_body
from ..api.serving import Serving
from ..frontend.client.engine_view import EngineView
from ..frontend.errors import ApiError
from ..frontend.frontend import Frontend
from ..runtime.launcher.engine import Engine
from .stores import BatchError

log = logging.getLogger(__name__)

# Requests with images are large, so their number alone does not bound memory.
_MAX_OPEN_CHARS = 2**30
_RECOUNT_SECONDS = 5.0
_RECONNECT_SECONDS = 0.5
_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 5.0

Answer = tuple[int, dict[str, Any]]


class Dispatcher:
    def __init__(
        self,
        serving: Serving,
        engine: EngineView,
        slots_per_replica: int,
        queue: int,
        background: bool,
    ) -> None:
        self.engine = engine
        self._serving = serving
        self._slots_per_replica = slots_per_replica
        self._queue = queue
        self._priority = BACKGROUND_PRIORITY if background else 0
        self._window = 0
        self._open = 0
        self._open_chars = 0
        self._room = asyncio.Event()
        # Why requests are being sent again, for as long as some are.
        self._delays: dict[str, str] = {}
        self.outage: str | None = None
        self.abandoned = False
        self.resize(1)

    @property
    def delay(self) -> str | None:
        return self.outage or next(iter(self._delays.values()), None)

    def resize(self, replicas: int) -> None:
        """Twice the slots: whenever a request ends, the next is tokenized and queued already."""
        slots = self._slots_per_replica * max(replicas, 1)
        self._window = slots + min(slots, self._queue)
        self._room.set()

    async def start(
        self,
        group: asyncio.TaskGroup,
        work: Callable[[], Coroutine[Any, Any, None]],
        chars: int = 0,
    ) -> None:
        """Waits for room, then runs `work` in the group."""
        while self._open and (
            self._open >= self._window or self._open_chars + chars > _MAX_OPEN_CHARS
        ):
            self._room.clear()
            await self._room.wait()
        self._open += 1
        self._open_chars += chars

        def release(_: object) -> None:
            self._open -= 1
            self._open_chars -= chars
            self._room.set()

        group.create_task(work()).add_done_callback(release)

    async def answer(self, url: str, body: dict[str, Any], request_id: str) -> Answer:
        """The status and body that HTTP gives. Overload, outages and pauses are waited out."""
        pause = _FIRST_RETRY_SECONDS
        try:
            while not self.abandoned:
                try:
                    return 200, await self._serving.complete(
                        url, body, request_id, base_priority=self._priority
                    )
                except ApiError as error:
                    if not error.retryable:
                        return error.status, error_body(error, url)
                    self._delays[request_id] = str(error)
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _LAST_RETRY_SECONDS)
        except Exception:
            log.exception("Request %s failed", request_id)
            return 500, error_body(ApiError("The request met an internal error.", status=500), url)
        finally:
            self._delays.pop(request_id, None)
        raise BatchError("The podserve that ran these requests was stopped. Run again to resume.")


@asynccontextmanager
async def open_dispatcher(engine: Engine, background: bool) -> AsyncIterator[Dispatcher]:
    engine_config = engine.engine_config
    frontend = Frontend(engine_config, engine.new_client())
    slots, queue = engine_config.shapes.max_num_seqs, engine_config.settings.max_queued_requests
    dispatcher = Dispatcher(Serving(frontend), frontend.client.engine, slots, queue, background)
    following = asyncio.create_task(_follow_engine(engine, frontend, dispatcher))
    try:
        yield dispatcher
    finally:
        following.cancel()
        await frontend.close()


async def _follow_engine(engine: Engine, frontend: Frontend, dispatcher: Dispatcher) -> None:
    while not dispatcher.abandoned:
        try:
            status = json.loads((await frontend.client.describe()).status_json)
        except ApiError as error:
            dispatcher.outage = str(error)
            dispatcher.abandoned = await asyncio.to_thread(engine.is_gone)
            await asyncio.sleep(_RECONNECT_SECONDS)
        else:
            dispatcher.resize(len(status["replicas"]))
            dispatcher.outage = _outage(status)
            await asyncio.sleep(_RECOUNT_SECONDS)
    # Ends the open requests, which would otherwise wait for a scheduler until their deadline.
    await frontend.close()


def _outage(status: dict[str, Any]) -> str | None:
    if status["standby"]:
        return "The server is scaled to zero, and only live traffic starts a replica."
    return None if status["serving"] else "No replica is ready."
