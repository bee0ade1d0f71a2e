"""Sending bodies, errors and streams to a client that may leave, or stop reading."""

import asyncio
import contextlib
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..frontend.errors import ApiError
from ..frontend.limits import STALL_SECONDS
from ..frontend.replies import Reply

_RETRY_AFTER_SECONDS = "1"
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Keeps nginx from collecting the events.
    (b"x-accel-buffering", b"no"),
)


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    headers = {}
    if error.retryable:
        headers["retry-after"] = _RETRY_AFTER_SECONDS
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    return json_response(error.body(), error.status, headers)


class ReplyResponse(Response):
    """Sends a reply, and closes it as soon as it is sent or its client is gone."""

    def __init__(self, reply: Reply) -> None:
        super().__init__()
        self._reply = reply
        # Counts both the start and the end of each write, so it is odd during one.
        self._edges = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None) as self._limit:
                    watcher = asyncio.create_task(self._watch_client(receive))
                    self._watch_writes(0)
                    try:
                        await self._send(scope, receive, send)
                    finally:
                        watcher.cancel()
                        self._timer.cancel()
        finally:
            self._reply.close()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._reply.streams:
                return await self._stream(send)
            response = json_response(await self._reply.whole())
        except ApiError as error:
            response = error_response(error)
        self._edges += 1
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        reply = self._reply
        async with contextlib.aclosing(reply.events()) as events:
            async for data in events:
                self._edges += 1
                if self._edges == 1:
                    headers = list(_STREAM_HEADERS)
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                await send({"type": "http.response.body", "body": data, "more_body": True})
                self._edges += 1
        await send({"type": "http.response.body", "body": b"", "more_body": False})

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._abandon()

    def _watch_writes(self, edges_before: int) -> None:
        """Gives up on a write that lasted a whole period. A timer for each would slow streams."""
        if self._edges == edges_before and self._edges % 2:
            self._abandon()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(STALL_SECONDS, self._watch_writes, self._edges)

    def _abandon(self) -> None:
        if not self._limit.expired():
            self._limit.reschedule(0)
