"""Checking a body against its schema, so that every refusal names its field."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from . import limits
from .errors import ApiError
from .schemas import Body

Schema = TypeVar("Schema", bound=Body)

_USE_STRUCTURED = "use structured_outputs or response_format"
_USE_SAMPLES = "use n to get several samples"

# Fields of OpenAI's and vLLM's APIs that podserve does not honour: the values that ask for nothing
# (as null and empty ones do), and the nearest thing that works.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "allowed_token_ids": ((), "use logit_bias or structured_outputs"),
    "audio": ((), "replies are text"),
    "bad_words": ((), "use logit_bias"),
    "best_of": ((1,), _USE_SAMPLES),
    "chat_template": ((), "start the server with --chat-template"),
    "early_stopping": ((False,), _USE_SAMPLES),
    "function_call": (("none",), "use tool_choice"),
    "functions": ((), "use tools"),
    "guided_choice": ((), _USE_STRUCTURED),
    "guided_decoding_backend": (("auto", "guidance"), _USE_STRUCTURED),
    "guided_grammar": ((), _USE_STRUCTURED),
    "guided_json": ((), _USE_STRUCTURED),
    "guided_regex": ((), _USE_STRUCTURED),
    "guided_whitespace_pattern": ((), _USE_STRUCTURED),
    "include_reasoning": ((True,), "leave it out, and skip the reply's reasoning field"),
    "kv_transfer_params": ((), "prefill and decode run on the same replica"),
    "length_penalty": ((1,), _USE_SAMPLES),
    "logits_processors": ((), "use logit_bias or structured_outputs"),
    "logprob_token_ids": ((), "use logprobs"),
    "media_io_kwargs": ((), "leave it out"),
    "mm_processor_kwargs": ((), "start the server with --mm-processor-kwargs"),
    "modalities": ((["text"],), "replies are text"),
    "prediction": ((), "leave it out"),
    "prompt_cache_retention": (("in-memory", "in_memory"), "prefixes stay while there is room"),
    "prompt_embeds": ((), "send text or token ids"),
    "request_id": ((), "send an x-request-id header"),
    "service_tier": (("auto", "default"), "use priority"),
    "spaces_between_special_tokens": ((True, False), "leave it out"),
    "store": ((False,), "replies are not kept"),
    "structural_tag": ((), _USE_STRUCTURED),
    "suffix": ((), "write the model's fill-in-the-middle tokens into the prompt"),
    "thinking_token_budget": ((), "use max_tokens"),
    "use_beam_search": ((False,), _USE_SAMPLES),
    "verbosity": (("medium",), "ask for it in a system message"),
    "vllm_xargs": ((), "leave it out"),
    "web_search_options": ((), "use tools"),
}
# Honoured on one route, and so known on the others.
_ELSEWHERE: dict[str, tuple[Any, ...]] = {
    "continue_final_message": (False,),
    "chat_template_kwargs": (),
    "messages": (),
    "prompt": (),
    "reasoning_effort": (),
    "tool_choice": ("none",),
    "tools": (),
    "top_logprobs": (0,),
}
_EMPTY = (None, "", [], {})


def validate(schema: type[Schema], body: Any) -> Schema:
    """The checked form of a parsed JSON body."""
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    known = schema.model_fields
    for name, value in body.items():
        _check_plain(str(name), value)
        if name not in known and value not in _EMPTY:
            _check_neutral(name, value)
    try:
        return schema.model_validate(body)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False), body) from None


def unknown_fields(schema: type[Body], body: dict[str, Any]) -> list[str]:
    """The fields that no API known to podserve has."""
    return [
        name
        for name in body.keys() - schema.model_fields.keys()
        if name not in _UNSUPPORTED and name not in _ELSEWHERE
    ]


def check_model(name: str | None, served: Sequence[str]) -> None:
    if name and name not in served:
        message = f"The model {name!r:.200} does not exist. This server has {', '.join(served)}."
        raise ApiError(message, "model", status=404, code="model_not_found")


def _check_neutral(name: str, value: Any) -> None:
    if name in _UNSUPPORTED:
        neutral, way_out = _UNSUPPORTED[name]
        if value not in neutral:
            raise ApiError(f"{name} is not supported: {way_out}.", name, code="unsupported")
    elif name in _ELSEWHERE and value not in _ELSEWHERE[name]:
        raise ApiError(f"{name} is not a field of this route.", name, code="unsupported")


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


def _explain(errors: list[ErrorDetails], body: dict[str, Any]) -> ApiError:
    # A union fails once for each of its members. The deepest failure is in the one that was meant.
    field = errors[0]["loc"][:1]
    error = max((e for e in errors if e["loc"][:1] == field), key=lambda e: len(e["loc"]))
    param = _path(error, body)
    if error["type"] == "missing":
        return ApiError(f"{param} is required.", param)
    if field == ("prompt",):
        shapes = "a string, a list of strings, a list of token ids or a list of such lists"
        return ApiError(f"prompt must be {shapes}.", "prompt")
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
        elif isinstance(value, dict) and step in value and not _is_tag(value, location, depth):
            path, value = f"{path}.{step!s:.60}", value[step]
    return path.removeprefix(".")


def _is_tag(value: dict[Any, Any], location: tuple[int | str, ...], depth: int) -> bool:
    """A content part's type, which pydantic puts in the location, is also one of its fields."""
    return value.get("type") == location[depth - 1] and isinstance(location[depth - 2], int)
