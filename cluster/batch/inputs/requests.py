"""Makes a request of an entry, or says what is wrong with it."""

import re
from dataclasses import dataclass, field
from typing import Any

import orjson

from ...api.pooling.protocol import SCORE_FIELDS
from ...api.serving import EMBEDDINGS_ROUTE, POOLING_ROUTES, ROUTES
from .entries import MAX_ENTRY_CHARS, InputEntry

CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"
RESPONSES_URL = "/v1/responses"
RERANK_URL = "/v1/rerank"

_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*("(?:[^"\\]|\\.){1,512}")')
_STRAY_BYTE = re.compile("[\udc80-\udcff]")

CustomId = str | int


@dataclass(frozen=True, slots=True)
class BatchRequest:
    custom_id: CustomId
    line: int
    url: str
    body: dict[str, Any]
    # Whether it is a prompt for which nothing names a route, so that the model decides.
    is_bare_prompt: bool = field(default=False, compare=False)

    def as_embedding(self) -> "BatchRequest":
        body = _with_prompt_for(EMBEDDINGS_ROUTE, self.body, {})
        return BatchRequest(self.custom_id, self.line, EMBEDDINGS_ROUTE, body)


@dataclass(frozen=True, slots=True)
class BadEntry:
    # None if the entry is too broken to tell.
    custom_id: CustomId | None
    line: int
    code: str
    cause: str


def parse_entry(
    entry: InputEntry, implied_id: str, defaults: dict[str, Any]
) -> BatchRequest | BadEntry:
    if entry.text is None:
        cause = f"The line is longer than the limit of {MAX_ENTRY_CHARS:,} characters."
        return BadEntry(None, entry.line, "line_too_long", cause)
    try:
        fields = orjson.loads(entry.text)
    except orjson.JSONDecodeError as error:
        cause = _explain(entry.text, error)
        return BadEntry(_salvage_id(entry.text), entry.line, "invalid_json", cause)
    if not isinstance(fields, dict):
        cause = f"A request is a JSON object, and this is {_show(fields)}."
        return BadEntry(None, entry.line, "invalid_request", cause)

    custom_id = fields.pop("custom_id", None)
    if custom_id is None:
        custom_id = implied_id
    if type(custom_id) not in (str, int):
        cause = f"custom_id must be a string or an integer, not {_show(custom_id)}."
        return BadEntry(None, entry.line, "invalid_request", cause)
    if entry.fault:
        return BadEntry(custom_id, entry.line, "invalid_row", entry.fault)
    return _read_fields(fields, custom_id, entry.line, defaults)


def route_of(url: object) -> str:
    """Raises ValueError if a batch has no such route."""
    path = "/" + str(url).strip("/ ")
    # Files written for Azure leave the version out.
    for route in (f"/v1{path}", path):
        if route in ROUTES:
            return route
    routes = ", ".join(route for route in ROUTES if route.startswith("/v1/"))
    raise ValueError(f"url must be one of {routes}, not {_show(url)}.")


def stray_byte(text: str) -> str | None:
    """Says which byte of `text` was not UTF-8, if one was."""
    if stray := _STRAY_BYTE.search(text):
        byte = ord(stray[0]) - 0xDC00
        return f"Byte {byte:#x} at character {stray.start() + 1} is not UTF-8. Save as UTF-8."
    return None


def _read_fields(
    fields: dict[str, Any], custom_id: CustomId, line: int, defaults: dict[str, Any]
) -> BatchRequest | BadEntry:
    method, url = fields.pop("method", None), fields.pop("url", None)
    body = fields.get("body", fields)
    if method is not None and str(method).strip().upper() != "POST":
        cause = f'method must be "POST", not {_show(method)}.'
        return BadEntry(custom_id, line, "invalid_method", cause)
    if not isinstance(body, dict):
        cause = f"body must be a JSON object, not {_show(body)}."
        return BadEntry(custom_id, line, "invalid_request", cause)
    if url is None and "url" not in defaults and "messages" not in body and "prompt" not in body:
        cause = (
            f'The request has neither "messages" nor "prompt". Its keys: {_show(list(body))}. '
            "If one of them holds the prompt, name it with --prompt-column."
        )
        return BadEntry(custom_id, line, "invalid_request", cause)
    try:
        route = route_of(_default_url(body, defaults) if url is None else url)
    except ValueError as error:
        return BadEntry(custom_id, line, "invalid_url", str(error))
    if url is None and "messages" not in body:
        body = _with_prompt_for(route, body, defaults)
    is_bare_prompt = url is None and "url" not in defaults and route == COMPLETIONS_URL
    return BatchRequest(custom_id, line, route, _with_defaults(body, defaults), is_bare_prompt)


def _default_url(body: dict[str, Any], defaults: dict[str, Any]) -> Any:
    if "url" in defaults:
        return defaults["url"]
    if "messages" in body or "messages" in defaults:
        return CHAT_URL
    return RERANK_URL if "query" in defaults else COMPLETIONS_URL


def _with_prompt_for(route: str, body: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Moves a prompt to the field in which the route takes it."""
    if route == COMPLETIONS_URL or "prompt" not in body:
        return body
    rest = {name: value for name, value in body.items() if name != "prompt"}
    if route in (RESPONSES_URL, EMBEDDINGS_ROUTE):
        return rest | {"input": body["prompt"]}
    if route in POOLING_ROUTES:
        name = next((second for first, second in SCORE_FIELDS if first in defaults), "documents")
        return rest | {name: body["prompt"]}
    return rest | {"messages": [{"role": "user", "content": body["prompt"]}]}


def _with_defaults(body: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Default messages, such as a system prompt, come before those of a chat."""
    if not defaults:
        return body
    shared = {name: value for name, value in defaults.items() if name not in ("url", "messages")}
    given = {name: value for name, value in body.items() if value is not None or name not in shared}
    if isinstance(messages := body.get("messages"), list):
        given["messages"] = [*defaults.get("messages", ()), *messages]
    return shared | given


def _explain(text: str, error: orjson.JSONDecodeError) -> str:
    return stray_byte(text) or f"Not valid JSON: {error.msg} at character {error.pos + 1}."


def _salvage_id(text: str) -> str | None:
    found = _CUSTOM_ID.search(text)
    try:
        return orjson.loads(found[1]) if found else None
    except orjson.JSONDecodeError:
        return None


def _show(value: object) -> str:
    try:
        text = orjson.dumps(value).decode()
    except orjson.JSONEncodeError:
        return "a deeply nested value"
    return text if len(text) <= 80 else text[:77] + "..."
