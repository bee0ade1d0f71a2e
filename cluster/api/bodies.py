"""Reading a request's body as JSON, within a budget of bytes."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

import orjson
from starlette.requests import Request

from ..frontend import limits
from ..frontend.errors import ApiError, overloaded

# How many bodies of the largest size may be in memory, arriving or being turned into prompts.
_LARGEST_BODIES = 8
# Ordinary requests get through however many large ones there are.
_ALWAYS_ADMITTED_BYTES = 64 << 10
# An upload that stalls must give its share of the budget back.
UPLOAD_SECONDS = 300


class BodyReader:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._free = _LARGEST_BODIES * max_bytes

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[Any]:
        """The parsed body, which counts against the budget until the block ends."""
        declared = request.headers.get("content-length", "")
        if declared.isdecimal():
            self._check_size(int(declared[:20]))
        data = bytearray()
        try:
            await self._receive(request, data)
            body = _parse(data)
        except BaseException:
            self._free += len(data)
            raise
        size = len(data)
        del data
        try:
            yield body
        finally:
            self._free += size

    async def _receive(self, request: Request, data: bytearray) -> None:
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for part in request.stream():
                    self._check_size(len(data) + len(part))
                    data += part
                    self._free -= len(part)
                    if self._free < 0 and len(data) > _ALWAYS_ADMITTED_BYTES:
                        raise overloaded("The ingress holds too many large bodies already.")
        except TimeoutError:
            message = f"The body did not arrive within the limit of {UPLOAD_SECONDS} seconds."
            raise ApiError(message, status=408) from None

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise _too_large(f"The body is larger than the limit of {self._max_bytes >> 20} MiB.")


def _parse(data: bytearray) -> Any:
    if len(data) > limits.MAX_BODY_VALUES and sum(map(data.count, b",[{")) > limits.MAX_BODY_VALUES:
        raise _too_large(f"The body holds more than the limit of {limits.MAX_BODY_VALUES} values.")
    with contextlib.suppress(orjson.JSONDecodeError):
        return orjson.loads(data)
    # The slower parser also reads a BOM and UTF-16. And it passes NaN and lone surrogates on to
    # validation, which can name their field.
    try:
        return json.loads(data)
    except RecursionError:
        message = f"The body is nested deeper than the limit of {limits.MAX_NESTING} levels."
    except UnicodeDecodeError as error:
        message = f"The body is not valid {error.encoding} at byte {error.start}. Send UTF-8."
    except ValueError as error:
        message = f"The body is not valid JSON: {error}."
    raise ApiError(message, code="invalid_json")


def _too_large(message: str) -> ApiError:
    return ApiError(message, status=413, code="body_too_large")
