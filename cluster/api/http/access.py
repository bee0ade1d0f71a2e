"""What every request passes first: it is given an id, and its key or its origin is checked."""

import hashlib
import hmac
import uuid

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...config.settings import Settings
from ...frontend.errors import ApiError
from ...frontend.request_log import RequestRecord
from ..live_page.routes import PAGE_FILES
from .origins import OriginCheck
from .request_ids import is_usable_id
from .responses import error_response, route_of

# Probes and scrapers have no key, and the page asks for it. A bare route prefix leads to the page.
_OPEN_ROUTES = ("/health", "/metrics", "", *PAGE_FILES)
_RECORD = "podserve.record"


def record_of(request: Request) -> RequestRecord:
    return request.scope[_RECORD]


class AccessMiddleware:
    """Plain ASGI middleware, since Starlette's own base class would hide disconnects."""

    def __init__(self, app: ASGIApp, settings: Settings, sends_id: bool) -> None:
        self._app = app
        self._sends_id = sends_id
        self._keys = [key.encode() for key in settings.api_keys]
        self._origins = OriginCheck(settings.allowed_origins, not settings.allow_unauthenticated)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        request_id = headers.get("x-request-id", "")
        if not is_usable_id(request_id):
            request_id = uuid.uuid4().hex
        route = route_of(scope)
        record = scope[_RECORD] = RequestRecord(request_id, route)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        reply = send_with_id if self._sends_id else send
        try:
            if not self._keys:
                self._origins.check(headers.get("host"), headers.get("origin"))
            elif route not in _OPEN_ROUTES:
                index = self._key_index(headers)
                record.key_number = index + 1
                record.key_digest = hashlib.sha256(self._keys[index]).digest()
        except ApiError as error:
            record.log_rejected(error)
            return await error_response(error, scope)(scope, receive, reply)
        await self._app(scope, receive, reply)

    def _key_index(self, headers: Headers) -> int:
        """Anthropic's clients may fill both headers, and one of them with a placeholder."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for given in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            for index, key in enumerate(self._keys):
                if given and hmac.compare_digest(given.strip(" ").encode("latin-1"), key):
                    return index
        raise ApiError(
            "This server needs its API key, in the header 'Authorization: Bearer KEY' or "
            "'X-Api-Key: KEY'.",
            status=401,
            code="invalid_api_key",
        )
