"""OpenAI's routes for the models, and vLLM's for the tokenizer."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response

from ...frontend.errors import model_not_found
from ...frontend.frontend import Frontend
from ..http.bodies import BodyReader
from ..http.responses import json_response, while_connected
from .tokenization import TokenizationServing


def add_openai_routes(app: FastAPI, frontend: Frontend, bodies: BodyReader) -> None:
    _add_tokenization(app, TokenizationServing(frontend), bodies)
    _add_models(app, frontend)


def _add_tokenization(app: FastAPI, serving: TokenizationServing, bodies: BodyReader) -> None:
    @app.post("/tokenize", summary="The token ids of a text or a chat")
    async def tokenize(request: Request) -> Response:
        async with bodies.read(request) as body:
            return json_response(await while_connected(request, serving.tokenize(body)))

    @app.post("/detokenize", summary="The text of token ids")
    async def detokenize(request: Request) -> Response:
        async with bodies.read(request) as body:
            return json_response(await while_connected(request, serving.detokenize(body)))

    @app.get("/tokenizer_info", summary="The special tokens and the chat template")
    async def tokenizer_info() -> Response:
        return json_response(serving.info())


def _add_models(app: FastAPI, frontend: Frontend) -> None:
    engine_config, created = frontend.engine_config, int(time.time())

    def card(name: str) -> dict[str, Any]:
        is_adapter = frontend.lora_name(name) is not None
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "podserve",
            "root": name if is_adapter else engine_config.settings.shown_model,
            "parent": engine_config.served_names[0] if is_adapter else None,
            "max_model_len": engine_config.shapes.max_model_len,
        }

    @app.get("/v1/models", summary="The names of the model and of its adapters")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card(n) for n in frontend.model_names]})

    @app.get("/v1/models/{name:path}", summary="One of those names")
    async def model(name: str) -> Response:
        if name and name not in frontend.model_names:
            raise model_not_found(name, frontend.model_names)
        return json_response(card(name)) if name else await models()
