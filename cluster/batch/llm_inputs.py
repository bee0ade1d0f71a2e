"""Turns the arguments of `LLM`'s methods into request bodies.

An argument of the wrong shape raises TypeError. A wrong item of a list only fails its own request.
Python iterates a dict by its keys, a table by its column names and bytes by their values, so
nothing is iterated before its type is known to mean a list.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from collections.abc import Set as AbstractSet
from difflib import get_close_matches
from functools import lru_cache
from numbers import Integral
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

Body = dict[str, Any]

_PROMPT_FIELDS = ("prompt", "messages", "input")
# pandas has these for a missing value, beside None and NaN.
_MISSING_TYPES = ("NAType", "NaTType")


def prompt_list(prompts: object, method: str) -> list[Any]:
    rule = f"{method} takes a list of prompts"
    listed = _as_list(prompts, rule, "For one, pass [prompt].")
    if listed and all(isinstance(each, Integral) for each in listed):
        raise TypeError(f"{rule}, not of numbers. For one prompt of token ids, pass [ids].")
    return listed


def chat_list(chats: object) -> list[Any]:
    rule = "chat takes a list of chats, each a list of messages"
    listed = _as_list(chats, rule, "For one, pass [[message]].")
    if listed and all(isinstance(each, str | Mapping | BaseModel) for each in listed):
        raise TypeError(f"{rule}, and not {_kind(listed[0])}. For one, pass [[message]].")
    return listed


def options_for_each(options: Any, count: int) -> list[Any]:
    """`options` is None, a list with a dict for each prompt, or a DataFrame of them."""
    if options is None:
        return [None] * count
    if hasattr(options, "columns") and hasattr(options, "iloc"):
        options = options.to_dict("records")
    listed = _as_list(options, "options is a dict, or a list with one for each prompt", "")
    if len(listed) != count:
        raise TypeError(f"There are {count:,} prompts, and options for {len(listed):,}.")
    return listed


def read_prompt(prompt: Any) -> str | list[int]:
    match prompt:
        case str():
            return str(prompt)
        # vLLM's TextPrompt and TokensPrompt.
        case {"prompt": str(text), **others} if not others:
            return str(text)
        case {"prompt_token_ids": ids, **others} if not others:
            return _token_ids(ids)
        case Mapping():
            raise TypeError(
                f"It has the keys {list(prompt)!r:.200}. A dict must hold either prompt, as text, "
                "or prompt_token_ids, and nothing else. Messages and images go to chat."
            )
    return _token_ids(prompt)


def read_chat(chat: Any) -> list[Body]:
    return [*map(_message, _as_list(chat, "A chat is a list of messages", ""))]


def read_options(options: Any, known: Collection[str], is_row: bool = False) -> Body:
    """The fields of a request. `known` holds the names that an option may have.

    In the options of one prompt, which may be a row of a table, a missing value is no option.
    """
    if _is_missing(options):
        return {}
    if not isinstance(options, Mapping):
        raise TypeError(f"Its options must be a dict, not {_kind(options)}.")
    fields = {name: each for name, each in options.items() if not (is_row and _is_missing(each))}
    extra = fields.pop("extra_body", None) or {}
    if not isinstance(extra, Mapping):
        raise TypeError(f"extra_body must be a dict of request fields, not {_kind(extra)}.")
    for name in fields:
        if name not in known:
            near = get_close_matches(str(name), known, n=1)
            advice = f"Did you mean {near[0]}?" if near else "Options lists the usual ones."
            raise TypeError(f"There is no option {name!r}. {advice}")
    fields |= extra
    for name in fields.keys() & _PROMPT_FIELDS:
        raise TypeError(f"{name} is not an option. Give prompts or chats as the first argument.")
    return {name: _plain(value) for name, value in fields.items()}


def response_model(body: Body) -> type[BaseModel] | None:
    model = body.get("response_format")
    return model if isinstance(model, type) and issubclass(model, BaseModel) else None


class _ClosedSchema(GenerateJsonSchema):
    """Allows no keys that pydantic would drop. A model could write those until it is cut off."""

    def model_schema(self, schema: Any) -> Body:
        described = super().model_schema(schema)
        if "properties" in described:
            described.setdefault("additionalProperties", False)
        return described


@lru_cache(maxsize=64)
def response_format(model: type[BaseModel]) -> Body:
    schema = model.model_json_schema(schema_generator=_ClosedSchema)
    return {"type": "json_schema", "json_schema": {"name": model.__name__, "schema": schema}}


def _token_ids(ids: Any) -> list[int]:
    rule = "A prompt is text or a list of token ids"
    listed = _as_list(ids, rule, "")
    if isinstance(ids, AbstractSet):
        raise TypeError(f"{rule}. A set has no order.")
    for each in listed:
        if isinstance(each, bool) or not isinstance(each, Integral):
            raise TypeError(f"{rule}, and this one holds {_kind(each)}.")
    return [int(each) for each in listed]


def _message(message: object) -> Body:
    # A reply of OpenAI's client that goes back into a conversation.
    if isinstance(message, BaseModel):
        return message.model_dump(exclude_none=True)
    if not isinstance(message, Mapping):
        raise TypeError(f"A message is a dict with role and content, not {_kind(message)}.")
    return {name: _plain(value) for name, value in message.items() if not _is_missing(value)}


def _plain(value: Any) -> Any:
    """With Python's own values in place of those of NumPy, pandas, PyTorch and pyarrow."""
    if isinstance(value, type):
        return value
    if to_python := getattr(value, "tolist", None) or getattr(value, "as_py", None):
        value = to_python()
    if isinstance(value, Mapping):
        return {str(_plain(name)): _plain(each) for name, each in value.items()}
    return [*map(_plain, value)] if isinstance(value, list | tuple) else value


def _as_list(value: Any, rule: str, way_out: str) -> list[Any]:
    is_table = hasattr(value, "columns")
    if not is_table and (to_list := getattr(value, "to_pylist", getattr(value, "tolist", None))):
        value = value if isinstance(value, memoryview) else to_list()
    is_single = isinstance(value, str | bytes | bytearray | memoryview | Mapping | BaseModel)
    if is_table or is_single or not isinstance(value, Iterable):
        advice = "Pass one column." if is_table else way_out
        raise TypeError(f"{rule}, not {_kind(value)}. {advice}".strip())
    return list(value)


def _is_missing(value: object) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ in _MISSING_TYPES


def _kind(value: object) -> str:
    return "a missing value" if _is_missing(value) else f"a value of type {type(value).__name__}"
