"""Makes an entry of the two cells of a row."""

import math
import re
from typing import Any

import orjson

from ..entries import MAX_ENTRY_CHARS, InputEntry
from ..requests import CustomId, stray_byte

_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")


def row_entry(line: int, item: int | None, id_cell: Any, prompt: Any, is_chat: bool) -> InputEntry:
    try:
        fields = {"custom_id": _custom_id(id_cell), **_request_fields(prompt, is_chat)}
        text = orjson.dumps(fields).decode()
    except (ValueError, orjson.JSONEncodeError) as error:
        return invalid_row(line, item, id_cell, str(error))
    return InputEntry(line, text if len(text) <= MAX_ENTRY_CHARS else None, item)


def invalid_row(line: int, item: int | None, id_cell: Any, cause: str) -> InputEntry:
    try:
        text = orjson.dumps({"custom_id": _custom_id(id_cell)}).decode()
    except (ValueError, orjson.JSONEncodeError):
        text = "{}"
    return InputEntry(line, text, item, cause)


def _custom_id(cell: Any) -> CustomId | None:
    # pandas keeps a column of integers as floats once one of them is missing.
    if isinstance(cell, float) and (cell.is_integer() or math.isnan(cell)):
        cell = None if math.isnan(cell) else int(cell)
    if cell is None or (type(cell) is int and -(2**63) <= cell < 2**64):
        return cell
    text = _text(cell, "id") if isinstance(cell, str | bytes) else str(cell)
    return text if text.strip() else None


def _request_fields(cell: Any, is_chat: bool) -> dict[str, Any]:
    if isinstance(cell, str | bytes):
        cell = _text(cell, "prompt")
        if not cell.strip():
            cell = None
        elif (messages := _parse_messages(cell, is_chat)) is not None:
            cell = messages
    if cell is None or cell == [] or (isinstance(cell, float) and math.isnan(cell)):
        raise ValueError("The prompt is empty.")
    if is_chat or _is_chat(cell):
        return {"messages": cell}
    if isinstance(cell, str) or (isinstance(cell, list) and type(cell[0]) is int):
        return {"prompt": cell}
    raise ValueError(f"A prompt is text, token ids or a list of messages, and not {cell!r:.60}.")


def _text(cell: str | bytes, what: str) -> str:
    text = cell if isinstance(cell, str) else cell.decode(errors="surrogateescape")
    if cause := stray_byte(text):
        raise ValueError(f"The {what} cannot be read. {cause}")
    return text


def _parse_messages(text: str, is_chat: bool) -> Any:
    """A CSV file has no lists, so a chat is in it as JSON. None if `text` is a plain prompt."""
    if not is_chat and not _LIST_OF_OBJECTS.match(text):
        return None
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if not is_chat:
            return None
        cause = f"{error.msg} at character {error.pos + 1}"
        raise ValueError(f"The messages must be a JSON list, and are no JSON: {cause}.") from None
    return value if is_chat or _is_chat(value) else None


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(each, dict) and "role" in each for each in value
    )
