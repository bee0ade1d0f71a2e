"""Counting every reply by route and status, for podserve:http_requests_total."""

from collections.abc import Callable, Sequence

from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...frontend.request_log import CLIENT_LEFT
from .responses import route_of

# The label of every path that is no route, so that clients cannot make new series.
_OTHER = "other"


class ReplyCountMiddleware:
    """A reply counts when its status is sent, so a stream that fails later counts as 200."""

    def __init__(
        self, app: ASGIApp, routes: Sequence[BaseRoute], count: Callable[[str, int], None]
    ) -> None:
        self._app = app
        self._count = count
        known = [route for route in routes if isinstance(route, Route)]
        self._paths = {route.path for route in known if not route.param_convertors}
        self._templates = [route for route in known if route.param_convertors]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        route, is_counted = self._label(route_of(scope)), False

        def count(status: int) -> None:
            nonlocal is_counted
            if not is_counted:
                is_counted = True
                self._count(route, status)

        async def watched_receive() -> Message:
            message = await receive()
            if message["type"] == "http.disconnect":
                count(CLIENT_LEFT)
            return message

        async def watched_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                count(message["status"])
            await send(message)

        try:
            await self._app(scope, watched_receive, watched_send)
        except Exception:
            count(500)
            raise
        finally:
            # Serve cancels the call when its client leaves.
            count(CLIENT_LEFT)

    def _label(self, path: str) -> str:
        """Not the router's own match, since a refusal of the key comes before routing."""
        if path in self._paths:
            return path
        return next((r.path_format for r in self._templates if r.path_regex.match(path)), _OTHER)
