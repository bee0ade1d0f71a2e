"""The rows of the output. Each row's id says whose it is, so the rows are all the resume state.

This is a stored format: every later release must resume from rows of versions 1 and 2.
"""

import re
from typing import Any, NamedTuple

import orjson

from ..inputs.requests import BadEntry, BatchRequest
from ..stores import BatchError

VERSION = 2
START_OVER = "Choose another output, or pass --overwrite to replace it."

_ANY_VERSION = re.compile(r"batch_req_v(\d{1,9})_.*")
_VERSION_1 = re.compile(r"batch_req_v1_([0-9a-f]{16})_([0-9a-f]{12})_([1-9]\d{0,17})")
_VERSION_2 = re.compile(r"batch_req_v2_([0-9a-f]{16})_((?:[A-Z][0-9a-f]+)*)_([1-9]\d{0,17})")

Row = dict[str, Any]


class RowId(NamedTuple):
    # The digest of the request.
    key: int
    fingerprint: str
    # Where the request was in the input when it was answered. An edit may have moved it since.
    position: int

    @property
    def request_id(self) -> str:
        return f"batch_req_v{VERSION}_{self.key:016x}"

    def __str__(self) -> str:
        return f"{self.request_id}_{self.fingerprint}_{self.position}"


class RowIdV1(NamedTuple):
    # The first digits of the digests of the whole input and of the model.
    input: str
    model: str
    position: int


def read_id(row: Row, name: str) -> RowId | RowIdV1:
    """Refuses a row that no podserve wrote, or that a later one did."""
    text = str(row.get("id"))
    if parts := _VERSION_2.fullmatch(text):
        return RowId(int(parts[1], 16), parts[2], int(parts[3]))
    if parts := _VERSION_1.fullmatch(text):
        return RowIdV1(parts[1], parts[2], int(parts[3]))
    if (marked := _ANY_VERSION.fullmatch(text)) and int(marked[1]) > VERSION:
        raise BatchError(
            f"{name} has rows of format {marked[1]}, and this podserve reads up to {VERSION}. "
            "Resume it with the release that wrote it."
        )
    raise not_an_output(name)


def may_begin_a_row(fragment: bytes, input_digest: str) -> bool:
    starts = (f'{{"id":"batch_req_{rest}'.encode() for rest in ("v2_", f"v1_{input_digest[:16]}_"))
    return any(start.startswith(fragment[: len(start)]) for start in starts)


def not_an_output(name: str) -> BatchError:
    return BatchError(f"{name} exists and is not the output of a podserve batch. {START_OVER}")


def answered_row(
    row_id: RowId, request: BatchRequest, place: str, status: int, body: dict[str, Any]
) -> Row:
    """`status` and `body` are what HTTP would have given."""
    error = None
    if status != 200:
        detail = body["error"]
        error = _error(detail.get("code") or detail["type"], detail["message"], request.line, place)
    response = {"status_code": status, "request_id": row_id.request_id, "body": body}
    return {"id": str(row_id), "custom_id": request.custom_id, "response": response, "error": error}


def invalid_entry_row(row_id: RowId, entry: BadEntry, place: str) -> Row:
    error = _error(entry.code, entry.cause, entry.line, place)
    return {"id": str(row_id), "custom_id": entry.custom_id, "response": None, "error": error}


def is_server_error(row: Row) -> bool:
    return (row.get("response") or {}).get("status_code", 0) >= 500


def encode_row(row: Row) -> bytes:
    return orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)


def decode_row(line: bytes) -> Row | None:
    try:
        row = orjson.loads(line.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError:
        return None
    return row if isinstance(row, dict) else None


def _error(code: str, cause: str, line: int, place: str) -> dict[str, Any]:
    return {"code": code, "message": f"{place}: {cause}", "line": line}
