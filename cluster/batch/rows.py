"""The rows of the output. Each row's id says whose it is, so the rows are all the resume state.

This is a stored format: every later release must resume from rows of version 1.
"""

import re
from dataclasses import dataclass
from typing import Any

import orjson

from .requests import BadEntry, Request
from .stores import BatchError

VERSION = 1

_ANY_VERSION = re.compile(r"batch_req_v(\d{1,9})_(.*)")
_VERSION_1 = re.compile(r"([0-9a-f]{16})_([0-9a-f]{12})_([1-9]\d{0,17})")
START_OVER = "Choose another output, or pass --overwrite to replace it."

Row = dict[str, Any]


@dataclass(frozen=True)
class Stamp:
    """The input and the model that an output belongs to, as SHA-256 digests in hex."""

    input: str
    model: str

    @property
    def prefix(self) -> str:
        return f"batch_req_v{VERSION}_{self.input[:16]}_{self.model[:12]}_"

    def row_id(self, position: int) -> str:
        return f"{self.prefix}{position}"

    def position_of(self, row: Row, name: str) -> int:
        """Which entry the row answers. Refuses the row of any other batch."""
        marked = _ANY_VERSION.fullmatch(str(row.get("id")))
        if marked and int(marked[1]) > VERSION:
            raise BatchError(
                f"{name} has rows of format {marked[1]}, and this podserve reads up to {VERSION}. "
                "Resume it with the release that wrote it."
            )
        parts = marked and _VERSION_1.fullmatch(marked[2])
        if not parts:
            raise not_an_output(name)
        if parts[1] != self.input[:16]:
            raise BatchError(f"{name} holds the output of another input. {START_OVER}")
        if parts[2] != self.model[:12]:
            raise BatchError(
                f"{name} holds the output of another model, revision or quantization. {START_OVER}"
            )
        return int(parts[3])

    def may_begin_a_row(self, fragment: bytes) -> bool:
        start = b'{"id":"' + self.prefix.encode()
        return start.startswith(fragment[: len(start)])


def not_an_output(name: str) -> BatchError:
    return BatchError(f"{name} exists and is not the output of a podserve batch. {START_OVER}")


def answered_row(row_id: str, request: Request, status: int, body: dict[str, Any]) -> Row:
    """`status` and `body` are what HTTP would have given."""
    error = None
    if status != 200:
        detail = body["error"]
        error = _error(detail["code"] or detail["type"], detail["message"], request.line)
    response = {"status_code": status, "request_id": row_id, "body": body}
    return {"id": row_id, "custom_id": request.custom_id, "response": response, "error": error}


def refused_row(row_id: str, entry: BadEntry) -> Row:
    error = _error(entry.code, entry.cause, entry.line)
    return {"id": row_id, "custom_id": entry.custom_id, "response": None, "error": error}


def encode_row(row: Row) -> bytes:
    return orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)


def decode_row(line: bytes) -> Row | None:
    try:
        row = orjson.loads(line.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError:
        return None
    return row if isinstance(row, dict) else None


def _error(code: str, cause: str, line: int) -> dict[str, Any]:
    return {"code": code, "message": f"Line {line}: {cause}", "line": line}
