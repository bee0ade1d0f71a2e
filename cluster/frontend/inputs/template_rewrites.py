"""Rewriting an agent's chat into one that a simpler template can show."""

import itertools
import json
from typing import Any

from ..parsers.tool_calls import CallFormat
from .template_messages import PlainMessage

_Content = str | list[dict[str, Any]]
_SYSTEM_ROLES = ("system", "developer")


def with_tools_as_text(
    messages: list[PlainMessage], tools: list[dict[str, Any]] | None, call_format: CallFormat
) -> list[PlainMessage]:
    """The system message describes the tools, the assistant says its calls as the parser reads
    them, and the user says their results."""
    written: list[PlainMessage] = []
    for are_results, run in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        if are_results:
            tagged = (("<tool_response>", each["content"], "</tool_response>") for each in run)
            written.append({"role": "user", "content": _joined("\n", *itertools.chain(*tagged))})
        else:
            written += (_with_calls_as_text(each, call_format) for each in run)
    if not tools:
        return written
    empty = "" if isinstance(written[0]["content"], str) else []
    first = written.pop(0) if written[0]["role"] == "system" else {"content": empty}
    content = _joined("\n\n", first["content"], _description(tools, call_format))
    return [first | {"role": "system", "content": content}, *written]


def with_images_after_results(messages: list[PlainMessage]) -> list[PlainMessage]:
    """The images of tools' results follow those results, in a message of the user's."""
    moved: list[PlainMessage] = []
    for are_results, run in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        images = []
        for message in run:
            if are_results:
                parts = message["content"]
                images += (part for part in parts if part["type"] == "image")
                message = message | {"content": [part for part in parts if part["type"] != "image"]}
            moved.append(message)
        if images:
            moved.append({"role": "user", "content": images})
    return moved


def with_alternating_roles(messages: list[PlainMessage]) -> list[PlainMessage]:
    """The system messages at the start become one, and later ones join the user's turn."""
    turns: list[list[PlainMessage]] = []
    for message in messages:
        last = turns[-1][0]["role"] if turns else None
        if message["role"] in _SYSTEM_ROLES and last:
            message = message | {"role": last if last in _SYSTEM_ROLES else "user"}
        if last == message["role"] in (*_SYSTEM_ROLES, "user"):
            turns[-1].append(message)
        else:
            turns.append([message])
    return [
        turn[0] | {"content": _joined("\n\n", *(each["content"] for each in turn))}
        for turn in turns
    ]


def _with_calls_as_text(message: PlainMessage, call_format: CallFormat) -> PlainMessage:
    rest = dict(message)
    functions = [call["function"] for call in rest.pop("tool_calls", ())]
    if not functions:
        return message
    said = call_format.write((each["name"], each["arguments"]) for each in functions)
    return rest | {"content": _joined("\n", message["content"], said)}


def _description(tools: list[dict[str, Any]], call_format: CallFormat) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = call_format.write([("FUNCTION", {"PARAMETER": "VALUE"})])
    return f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}"


def _joined(separator: str, *contents: _Content) -> _Content:
    """A string, unless one of the contents is a list of parts."""
    if all(isinstance(content, str) for content in contents):
        return separator.join(str(content) for content in contents if content)
    parts: list[dict[str, Any]] = []
    for content in filter(None, contents):
        parts += [{"type": "text", "text": separator}] if parts else []
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts
