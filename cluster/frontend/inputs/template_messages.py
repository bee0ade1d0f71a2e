"""A chat's messages as the plain values that chat templates expect."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from ..errors import ApiError
from ..parsers.xml_values import as_mapping
from ..request import Image, Message, ToolCall

PlainMessage = dict[str, Any]

# What Mistral's templates require of a tool call's id.
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class MessageFormat:
    """What one template wants of messages."""

    has_developer_role: bool = False
    # Otherwise a call's arguments are a mapping.
    string_arguments: bool = False
    short_call_ids: bool = False
    # Whether it fails on arguments that are no mapping, as those of a cut-off call are.
    needs_mapping: bool = False


def plain_message(message: Message, format: MessageFormat) -> PlainMessage:
    content = message.content
    plain: PlainMessage = {
        "role": message.role,
        "content": content if isinstance(content, str) else [_part(part) for part in content],
    }
    if message.role == "developer" and not format.has_developer_role:
        plain["role"] = "system"
    if message.name is not None:
        plain["name"] = message.name
    if message.role == "tool" and format.short_call_ids:
        plain["tool_call_id"] = _short_id(message.tool_call_id)
    elif message.tool_call_id is not None:
        plain["tool_call_id"] = message.tool_call_id
    if message.reasoning:
        # Templates read one name or the other.
        plain["reasoning"] = plain["reasoning_content"] = message.reasoning
    if message.tool_calls:
        plain["tool_calls"] = [_call(call, format) for call in message.tool_calls]
    return plain


def as_text(messages: list[PlainMessage], why_no_images: str) -> list[PlainMessage]:
    """Joins lists of parts into strings, for a model that takes no images."""
    for i, message in enumerate(messages):
        if isinstance(parts := message["content"], list):
            for j, part in enumerate(parts):
                if part["type"] != "text":
                    param = f"messages[{i}].content[{j}]"
                    raise ApiError(f"{param} is an image, but {why_no_images}.", param)
            message["content"] = "\n".join(part["text"] for part in parts)
    return messages


def _short_id(given: str | None) -> str:
    given = given or ""
    return given if _SHORT_ID.fullmatch(given) else hashlib.sha256(given.encode()).hexdigest()[:9]


def _part(part: str | Image) -> dict[str, Any]:
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url}}
    return {"type": "text", "text": part}


def _call(call: ToolCall, format: MessageFormat) -> dict[str, Any]:
    arguments = call.arguments or "{}"
    if not format.string_arguments:
        arguments = _parsed(arguments) if isinstance(arguments, str) else arguments
        arguments = as_mapping(arguments) if format.needs_mapping else arguments
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    plain = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
    call_id = _short_id(call.id) if format.short_call_ids else call.id
    return plain | {"id": call_id} if call_id else plain


def _parsed(arguments: str) -> Any:
    """OpenAI sends arguments as a string of JSON, and most templates write them as JSON again."""
    try:
        parsed = json.loads(arguments.strip() or "{}")
        json.dumps(parsed, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        # A model may have written broken arguments, and its history must still be accepted.
        return arguments
    return parsed
