"""What every request passes first: it is given an id, and its key or its origin is checked."""

import base64
import contextlib
import hashlib
import hmac
import uuid
from collections.abc import Iterator

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...config.settings import Settings
from ...frontend.errors import ApiError
from ...frontend.request_log import RequestRecord
from ..admin.protocol import ADMIN_ROUTES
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
        self._admin_keys = [key.encode() for key in settings.admin_keys]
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
            if self._admin_keys and route in ADMIN_ROUTES:
                self._check_admin(headers)
            if not self._keys:
                self._origins.check(headers.get("host"), headers.get("origin"))
            elif route not in _OPEN_ROUTES:
                keys = self._keys + self._admin_keys
                if (index := _key_index(headers, keys)) is None:
                    raise _needs_key("This server needs its API key")
                record.key_number = index + 1
                record.key_digest = hashlib.sha256(keys[index]).digest()
        except ApiError as error:
            record.log_rejected(error)
            return await error_response(error, scope)(scope, receive, reply)
        await self._app(scope, receive, reply)

    def _check_admin(self, headers: Headers) -> None:
        if _key_index(headers, self._admin_keys) is not None:
            return
        if _key_index(headers, self._keys) is None:
            raise _needs_key("This route needs the admin key")
        message = "This route needs the admin key, and that is an ordinary API key."
        raise ApiError(message, status=403, code="forbidden")


def _key_index(headers: Headers, keys: list[bytes]) -> int | None:
    for given in _given_keys(headers):
        for index, key in enumerate(keys):
            if given and hmac.compare_digest(given, key):
                return index
    return None


def _given_keys(headers: Headers) -> Iterator[bytes]:
    """Anthropic's clients may fill two headers, and one of them with a placeholder."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield token.strip(" ").encode("latin-1")
    # A client with no setting for a key, such as TRL's, takes one as the password in its URL. A
    # browser would send a password that it remembers along with any other site's request.
    elif scheme.lower() == "basic" and "origin" not in headers:
        with contextlib.suppress(ValueError):
            yield base64.b64decode(token).partition(b":")[2]
    yield headers.get("x-api-key", "").strip(" ").encode("latin-1")


def _needs_key(cause: str) -> ApiError:
    message = f"{cause}, in the header 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'."
    return ApiError(message, status=401, code="invalid_api_key")
