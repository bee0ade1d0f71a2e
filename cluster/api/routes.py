"""The routes that run the model, in every protocol."""

import contextlib
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response

from ..frontend.errors import ApiError
from .http.access import record_of
from .http.bodies import BodyReader
from .http.responses import GenerationResponse, json_response, while_connected
from .serving import COUNT_TOKENS_ROUTE, ROUTES, Serving

if TYPE_CHECKING:
    from .tracing.spans import RequestTracer


def add_model_routes(
    app: FastAPI, serving: Serving, bodies: BodyReader, tracer: "RequestTracer | None"
) -> None:
    async def answer(request: Request) -> Response:
        record = record_of(request)
        if tracer:
            tracer.trace(record, request.headers)
        async with contextlib.AsyncExitStack() as stack:
            try:
                body = await stack.enter_async_context(bodies.read(request))
            except ApiError as error:
                record.log_rejected(error)
                raise
            return GenerationResponse(await while_connected(request, serving.create(body, record)))

    for path, route in ROUTES.items():
        app.post(path, summary=route.summary, operation_id=route.operation_id)(answer)

    @app.post(COUNT_TOKENS_ROUTE, summary="The length of a prompt of the Messages API")
    async def count_tokens(request: Request) -> Response:
        async with bodies.read(request) as body:
            count = await while_connected(request, serving.count_tokens(body, record_of(request)))
            return json_response({"input_tokens": count})
