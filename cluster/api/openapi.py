"""The OpenAPI schema. Routes read their own bodies, so FastAPI must be told what those hold."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from .admin.protocol import ADMIN_BODIES
from .anthropic.protocol import CountTokensRequest
from .errors import is_anthropic
from .openai import protocol
from .schema.fields import Body
from .serving import COUNT_TOKENS_ROUTE, ROUTES

_BODIES: dict[str, tuple[type[Body], ...]] = {
    **{path: (route.schema,) for path, route in ROUTES.items()},
    COUNT_TOKENS_ROUTE: (CountTokensRequest,),
    "/tokenize": (protocol.TokenizeTextRequest, protocol.TokenizeChatRequest),
    "/detokenize": (protocol.DetokenizeRequest,),
    **{path: (schema,) for path, schema in ADMIN_BODIES.items()},
}
_TEXT_OR_NULL = {"type": ["string", "null"]}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type", "param", "code"],
            "properties": {
                "message": {"type": "string"},
                "type": {"type": "string"},
                "param": _TEXT_OR_NULL,
                "code": _TEXT_OR_NULL,
            },
        }
    },
}
_ANTHROPIC_ERROR = {
    "type": "object",
    "required": ["type", "error"],
    "properties": {
        "type": {"const": "error"},
        "error": {
            "type": "object",
            "required": ["type", "message"],
            "properties": {"type": {"type": "string"}, "message": {"type": "string"}},
        },
    },
}


def describe_api(app: FastAPI, needs_key: bool) -> dict[str, Any]:
    document = get_openapi(
        title=app.title, version=app.version, description=app.description, routes=app.routes
    )
    served = {route: bodies for route, bodies in _BODIES.items() if route in document["paths"]}
    references, definitions = models_json_schema(
        [(body, "validation") for bodies in served.values() for body in bodies],
        ref_template="#/components/schemas/{model}",
    )
    errors = {"Error": _ERROR, "AnthropicError": _ANTHROPIC_ERROR}
    document["components"] = {"schemas": definitions["$defs"] | errors}
    for route, bodies in served.items():
        options = [references[body, "validation"] for body in bodies]
        schema = options[0] if len(options) == 1 else {"anyOf": options}
        operation = document["paths"][route]["post"]
        operation["requestBody"] = {"required": True, "content": _json(schema)}
        error = "AnthropicError" if is_anthropic(route) else "Error"
        operation["responses"]["default"] = {
            "description": "An error",
            "content": _json({"$ref": f"#/components/schemas/{error}"}),
        }
    if needs_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return document


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
