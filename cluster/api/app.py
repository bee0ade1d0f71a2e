"""The application: its routes, its middleware and its errors."""

import contextlib
import functools
import logging
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from ..config.engine import EngineConfig
from ..frontend import request_log
from ..frontend.errors import ApiError
from .admin.protocol import ADMIN_ROUTES
from .admin.routes import add_admin_routes
from .deployments import DeploymentRouter
from .docs_page import docs_page
from .http.access import AccessMiddleware, record_of
from .http.bodies import BodyReader
from .http.reply_counts import ReplyCountMiddleware
from .http.responses import error_response, route_of
from .live_page.routes import add_live_page
from .openai.routes import add_openai_routes
from .openapi import describe_api
from .routes import add_model_routes
from .state_routes import add_state_routes

if TYPE_CHECKING:
    from .tracing.spans import RequestTracer


def build_app(router: DeploymentRouter, *, sends_id: bool = True) -> FastAPI:
    """The application opens the frontends' clients when it starts, and closes all when it stops.

    Turn `sends_id` off behind a proxy that puts x-request-id on requests and replies itself.
    """
    engine_config = router.current.frontend.engine_config
    settings, tracer = engine_config.settings, _start_tracer(engine_config)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        for deployment in router.deployments:
            deployment.frontend.client.start()
        yield
        await router.close()
        if tracer:
            await tracer.close()

    app = FastAPI(
        title="podserve",
        version=version("podserve"),
        description="An OpenAI-compatible LLM server. A field that is null counts as absent.",
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
    )
    bodies = BodyReader(max(each.frontend.max_body_bytes for each in router.deployments))
    add_model_routes(app, router, bodies, tracer)
    add_openai_routes(app, router, bodies)
    add_state_routes(app, router)
    add_live_page(app, router)
    app.add_route("/docs", docs_page, include_in_schema=False)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer_error)
    if router.current.control is not None and settings.enable_admin_api:
        add_admin_routes(app, router, bodies)
    app.state.sends_id = sends_id
    app.add_middleware(AccessMiddleware, settings=settings, sends_id=sends_id)
    # Outside the check of keys, since a browser's preflight request carries no key.
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=["x-request-id", "retry-after"],
        )

    def count_reply(route: str, status: int) -> None:
        router.primary.frontend.client.count_reply(route, status)

    app.add_middleware(ReplyCountMiddleware, routes=app.routes, count=count_reply)
    app.openapi = functools.cache(lambda: describe_api(app, bool(settings.api_keys)))
    _route_request_log(not settings.disable_log_requests)
    return app


def _start_tracer(engine_config: EngineConfig) -> "RequestTracer | None":
    if (endpoint := engine_config.settings.otlp_traces_endpoint) is None:
        return None
    from .tracing.spans import RequestTracer

    return RequestTracer(endpoint, engine_config.served_names[0])


async def _answer_error(request: Request, error: Exception) -> Response:
    scope = request.scope
    if isinstance(error, ApiError):
        return error_response(error, scope)
    if isinstance(error, ClientDisconnect):
        return error_response(ApiError("The client left before its reply began."), scope)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {scope['path']:.200}"
        if error.status_code == 404 and route_of(scope) in ADMIN_ROUTES:
            message += ". This route needs --enable-admin-api."
        response = error_response(ApiError(message, status=error.status_code), scope)
        response.headers.update(error.headers or {})
        return response
    # Starlette handles unexpected errors outside all middleware, so the id is not there yet.
    response = error_response(
        ApiError("The server failed. Its log has the cause.", status=500), scope
    )
    if request.app.state.sends_id:
        response.headers["x-request-id"] = record_of(request).request_id
    return response


def _route_request_log(wanted: bool) -> None:
    """Writes the lines bare, whatever format the process gives to its other logs."""
    logger = request_log.logger
    logger.setLevel(logging.INFO if wanted else logging.WARNING)
    logger.propagate = False
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
