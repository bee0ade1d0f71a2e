"""The routes that run the model, in every protocol."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response

from ..frontend.errors import ApiError
from ..frontend.request_log import RequestRecord
from .deployments import DeploymentRouter
from .http.access import record_of
from .http.bodies import BodyReader
from .http.responses import GenerationResponse, json_response, while_connected
from .pooling.response import PoolingResponse
from .response import ProtocolResponse
from .serving import COUNT_TOKENS_ROUTE, ROUTES, Serving

if TYPE_CHECKING:
    from .tracing.spans import RequestTracer


def add_model_routes(
    app: FastAPI, router: DeploymentRouter, bodies: BodyReader, tracer: "RequestTracer | None"
) -> None:
    async def create(body: Any, record: RequestRecord) -> ProtocolResponse | PoolingResponse:
        async with contextlib.AsyncExitStack() as stack:
            with _logging_refusal(record):
                frontend = await stack.enter_async_context(router.route(body))
            return await Serving(frontend).create(body, record)

    async def count(body: Any, record: RequestRecord) -> int:
        async with router.route(body) as frontend:
            return await Serving(frontend).count_tokens(body, record)

    async def answer(request: Request) -> Response:
        record = record_of(request)
        if tracer:
            tracer.trace(record, request.headers)
        async with contextlib.AsyncExitStack() as stack:
            with _logging_refusal(record):
                body = await stack.enter_async_context(bodies.read(request))
            return GenerationResponse(await while_connected(request, create(body, record)))

    for path, route in ROUTES.items():
        app.post(path, summary=route.summary, operation_id=route.operation_id)(answer)

    @app.post(COUNT_TOKENS_ROUTE, summary="The length of a prompt of the Messages API")
    async def count_tokens(request: Request) -> Response:
        async with bodies.read(request) as body:
            tokens = await while_connected(request, count(body, record_of(request)))
            return json_response({"input_tokens": tokens})


@contextlib.contextmanager
def _logging_refusal(record: RequestRecord) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        record.log_rejected(error)
        raise
