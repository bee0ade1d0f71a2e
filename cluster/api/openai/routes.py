"""OpenAI's routes for the models, and vLLM's for the tokenizer."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response

from ...frontend.errors import model_not_found
from ...frontend.frontend import Frontend
from ..deployments import DeploymentRouter
from ..http.bodies import BodyReader
from ..http.responses import json_response, while_connected
from .tokenization import TokenizationServing


def add_openai_routes(app: FastAPI, router: DeploymentRouter, bodies: BodyReader) -> None:
    _add_tokenization(app, router, bodies)
    _add_models(app, router)


def _add_tokenization(app: FastAPI, router: DeploymentRouter, bodies: BodyReader) -> None:
    def serving(body: Any = None) -> TokenizationServing:
        """A tokenizer needs no replica, so this waits for none."""
        model = body.get("model") if isinstance(body, dict) else None
        frontend = router.models.get(model) if isinstance(model, str) else None
        return TokenizationServing(frontend or router.primary.frontend)

    @app.post("/tokenize", summary="The token ids of a text or a chat")
    async def tokenize(request: Request) -> Response:
        async with bodies.read(request) as body:
            return json_response(await while_connected(request, serving(body).tokenize(body)))

    @app.post("/detokenize", summary="The text of token ids")
    async def detokenize(request: Request) -> Response:
        async with bodies.read(request) as body:
            return json_response(await while_connected(request, serving(body).detokenize(body)))

    @app.get("/tokenizer_info", summary="The special tokens and the chat template")
    async def tokenizer_info() -> Response:
        return json_response(serving().info())


def _add_models(app: FastAPI, router: DeploymentRouter) -> None:
    created = int(time.time())

    def card(name: str, frontend: Frontend) -> dict[str, Any]:
        engine_config, is_adapter = frontend.engine_config, frontend.lora_name(name) is not None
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
        cards = [card(name, frontend) for name, frontend in router.models.items()]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}", summary="One of those names")
    async def model(name: str) -> Response:
        known = router.models
        if name and name not in known:
            raise model_not_found(name, list(known))
        return json_response(card(name, known[name])) if name else await models()
