"""Sends many requests through the frontend: enough at once to keep every replica full."""

import asyncio
import json
import logging
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from ..blueprint import Blueprint
from ..frontend.errors import ApiError
from ..frontend.frontend import BACKGROUND_PRIORITY, Frontend
from ..frontend.link import SchedulerLink

log = logging.getLogger(__name__)

# Requests with images are large, so their number alone does not bound memory.
_MAX_OPEN_CHARS = 2**30
_RECOUNT_SECONDS = 5.0
_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 5.0

Answer = tuple[int, dict[str, Any]]


class Dispatcher:
    def __init__(self, frontend: Frontend, slots_per_replica: int, background: bool) -> None:
        self._frontend = frontend
        self._slots_per_replica = slots_per_replica
        self._priority = BACKGROUND_PRIORITY if background else 0
        self._replicas = 1
        self._open = 0
        self._open_chars = 0
        self._room = asyncio.Event()
        # Why requests are being sent again, for as long as some are.
        self._delays: dict[str, str] = {}
        self.outage: str | None = None

    @property
    def delay(self) -> str | None:
        return self.outage or next(iter(self._delays.values()), None)

    def resize(self, replicas: int) -> None:
        self._replicas = max(replicas, 1)
        self._room.set()

    async def start(
        self, group: asyncio.TaskGroup, work: Callable[[], Awaitable[None]], chars: int = 0
    ) -> None:
        """Waits for room, then runs `work` in the group."""
        # Twice the slots: whenever a request ends, the next is tokenized and queued already.
        while self._open and (
            self._open >= 2 * self._slots_per_replica * self._replicas
            or self._open_chars + chars > _MAX_OPEN_CHARS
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
        """The status and body that HTTP gives. A full queue or a lost host is waited out."""
        pause = _FIRST_RETRY_SECONDS
        try:
            while True:
                try:
                    return 200, await self._frontend.complete(
                        url, body, request_id, base_priority=self._priority
                    )
                except ApiError as error:
                    if not error.retryable:
                        return error.status, error.body()
                    self._delays[request_id] = str(error)
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _LAST_RETRY_SECONDS)
        except Exception:
            log.exception("Request %s failed", request_id)
            return 500, ApiError("The request met an internal error.", status=500).body()
        finally:
            self._delays.pop(request_id, None)


@asynccontextmanager
async def open_dispatcher(
    blueprint: Blueprint, link: SchedulerLink, background: bool
) -> AsyncIterator[Dispatcher]:
    """Closes the link when it ends."""
    frontend = Frontend(blueprint, link)
    dispatcher = Dispatcher(frontend, blueprint.shapes.max_num_seqs, background)
    link.start()
    counting = asyncio.create_task(_follow_replicas(link, dispatcher))
    try:
        yield dispatcher
    finally:
        counting.cancel()
        await frontend.close()


async def _follow_replicas(link: SchedulerLink, dispatcher: Dispatcher) -> None:
    while True:
        try:
            replicas = json.loads((await link.describe()).status_json)["replicas"]
        except ApiError as error:
            dispatcher.outage = str(error)
            await asyncio.sleep(_FIRST_RETRY_SECONDS)
            continue
        dispatcher.resize(len(replicas))
        dispatcher.outage = None if link.serving else "No replica is ready."
        await asyncio.sleep(_RECOUNT_SECONDS)
