"""Checking a body against its schema, so that every error names its field."""

import math
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ...frontend import limits
from ...frontend.errors import ApiError
from ...frontend.misspellings import misspelled
from .fields import RequestBody
from .unsupported import refuse_unsupported


def validate[Schema: RequestBody](schema: type[Schema], body: Any) -> Schema:
    """The checked form of a parsed JSON body."""
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    if len(body) > limits.MAX_FIELDS:
        raise ApiError(f"The body has {len(body)} fields; the limit is {limits.MAX_FIELDS}.")
    for name, value in body.items():
        _check_plain(str(name), value)
    lacking = {name: body[name] for name in body if name not in schema.model_fields}
    refuse_unsupported(lacking, schema.refused)
    try:
        return schema.model_validate(body)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False), body, schema.unions) from None


def unknown_fields(schema: type[RequestBody], body: dict[str, Any]) -> list[str]:
    """The fields that no API known to podserve has."""
    return list(body.keys() - schema.model_fields.keys() - schema.other_fields)


def _check_plain(name: str, field: Any) -> None:
    """Refuses what templates, tokenizers and JSON writers choke on, wherever it is in a field."""
    level = [field]
    for _ in range(limits.MAX_NESTING):
        below: list[Any] = []
        for value in level:
            if isinstance(value, int) or value is None:
                continue
            if isinstance(value, str):
                if not value.isascii() and not _is_unicode(value):
                    raise ApiError(f"{name} holds a lone surrogate, which is not text.", name)
            elif isinstance(value, list):
                below += value
            elif isinstance(value, dict):
                below += value
                below += value.values()
            elif not isinstance(value, float):
                raise ApiError(f"{name} holds a {type(value).__name__}, which JSON lacks.", name)
            elif not math.isfinite(value):
                raise ApiError(f"{name} holds {value}: numbers must be finite.", name)
        if not below:
            return
        level = below
    raise ApiError(f"{name} is nested deeper than the limit of {limits.MAX_NESTING} levels.", name)


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _explain(
    errors: list[ErrorDetails], body: dict[str, Any], unions: Mapping[str, str]
) -> ApiError:
    # A union fails once for each of its members. The deepest failure is in the one that was meant.
    field = errors[0]["loc"][:1]
    error = max((e for e in errors if e["loc"][:1] == field), key=lambda e: len(e["loc"]))
    param = _path(error, body)
    if error["type"] == "misspelled":
        context = error.get("ctx", {})
        return misspelled(f"{param}.{context['name']}".removeprefix("."), context["meant"])
    if error["type"] == "missing":
        return ApiError(f"{param} is required.", param)
    if field and (name := str(field[0])) in unions:
        return ApiError(f"{name} must be {unions[name]}.", name)
    value = error["input"]
    given = f" (got {value!r:.60})" if isinstance(value, int | float | str) else ""
    return ApiError(f"{param}: {error['msg']:.300}{given}.", param)


def _path(error: ErrorDetails, body: Any) -> str:
    """Like messages[0].content: the location of an error, less the names of union members."""
    path, value, location = "", body, error["loc"]
    for depth, step in enumerate(location, 1):
        if isinstance(value, list) and isinstance(step, int):
            path, value = f"{path}[{step}]", value[step]
        elif depth == len(location) and error["type"] == "missing":
            path = f"{path}.{step}"
        elif isinstance(value, dict) and step in value:
            path, value = f"{path}.{step!s:.60}", value[step]
    return path.removeprefix(".")
