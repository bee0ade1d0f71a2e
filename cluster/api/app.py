"""The application: its middleware, its errors, and the routes of its state."""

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

from ..admin.changes import EngineControl
from ..config.engine import EngineConfig
from ..frontend import request_log
from ..frontend.errors import ApiError, unavailable
from ..frontend.frontend import Frontend
from .admin.protocol import ADMIN_ROUTES
from .admin.routes import add_admin_routes
from .docs_page import docs_page
from .http.access import AccessMiddleware, record_of
from .http.bodies import BodyReader
from .http.reply_counts import ReplyCountMiddleware
from .http.responses import error_response, json_response, route_of
from .live_page.routes import add_live_page
from .openai.routes import add_openai_routes
from .openapi import describe_api
from .routes import add_model_routes
from .serving import Serving

if TYPE_CHECKING:
    from .tracing.spans import RequestTracer

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def build_app(
    frontend: Frontend, control: EngineControl | None = None, *, sends_id: bool = True
) -> FastAPI:
    """The application opens the frontend's client when it starts, and closes both when it stops.

    Turn `sends_id` off behind a proxy that puts x-request-id on requests and replies itself.
    """
    settings = frontend.engine_config.settings
    tracer = _start_tracer(frontend.engine_config)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        frontend.client.start()
        yield
        await frontend.close()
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
    bodies = BodyReader(frontend.max_body_bytes)
    add_model_routes(app, Serving(frontend), bodies, tracer)
    add_openai_routes(app, frontend, bodies)
    _add_state(app, frontend)
    add_live_page(app, frontend.engine_config)
    app.add_route("/docs", docs_page, include_in_schema=False)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer_error)
    if control is not None and settings.enable_admin_api:
        add_admin_routes(app, frontend.engine_config, control, bodies)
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
    app.add_middleware(ReplyCountMiddleware, routes=app.routes, count=frontend.client.count_reply)
    app.openapi = functools.cache(lambda: describe_api(app, bool(settings.api_keys)))
    _route_request_log(not settings.disable_log_requests)
    return app


def _start_tracer(engine_config: EngineConfig) -> "RequestTracer | None":
    if (endpoint := engine_config.settings.otlp_traces_endpoint) is None:
        return None
    from .tracing.spans import RequestTracer

    return RequestTracer(endpoint, engine_config.served_names[0])


def _add_state(app: FastAPI, frontend: Frontend) -> None:
    client = frontend.client

    @app.get("/health", summary="200 if a replica is warm or a request starts one, else 503")
    async def health() -> Response:
        if frontend.draining:
            raise unavailable("The server is shutting down.")
        if not client.serving:
            raise unavailable("No replica is serving. /status says why.")
        return json_response({"status": "ok"})

    @app.get("/status", summary="The scheduler, the replicas and their load")
    async def status() -> Response:
        return Response((await client.describe()).status_json, media_type="application/json")

    @app.get("/metrics", summary="The whole cluster's metrics, for Prometheus")
    async def metrics() -> Response:
        return Response((await client.describe()).metrics_text, media_type=_PROMETHEUS_TEXT)

    @app.get("/version", summary="podserve's version")
    async def show_version() -> Response:
        return json_response({"version": app.version})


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
