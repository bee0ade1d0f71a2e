"""A pooling request's outputs as one JSON body."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass

import numpy as np
import orjson

from ...frontend.offload import TimeSlice
from ...frontend.outputs.pooling import PoolingStream
from ...frontend.request import PoolingRequest
from ..http.write_buffer import WriteBuffer
from ..response import Json


@dataclass(frozen=True)
class PoolingReply:
    """How a route words its reply."""

    id_prefix: str
    # The key of the list, and its entries for the pooler's outputs.
    key: str
    entries: Callable[[list[np.ndarray]], Iterable[Json]]


PoolingTranslation = tuple[PoolingRequest, PoolingReply]


class PoolingResponse:
    """Whoever created it must close it, however it ends."""

    is_streamed = False

    def __init__(self, stream: PoolingStream, reply: PoolingReply, model: str) -> None:
        self.id = reply.id_prefix + uuid.uuid4().hex
        self.is_complete = False
        self._stream, self._reply = stream, reply
        self._head = {"id": self.id, "object": "list", "created": int(time.time()), "model": model}

    def close(self) -> None:
        self._stream.close(self.is_complete)

    async def whole(self) -> Json:
        entries = [entry async for entry in self._entries()]
        self.is_complete = True
        return {**self._head, self._reply.key: entries, "usage": self._usage()}

    async def parts(self) -> AsyncGenerator[bytes, None]:
        """The JSON of `whole`, with one entry in memory at a time."""
        buffer = WriteBuffer(orjson.dumps(self._head)[:-1])
        separator = b',"%b":[' % self._reply.key.encode()
        async for entry in self._entries():
            buffer += separator
            separator = b","
            async for part in buffer.add_json(entry, is_large=False):
                yield part
        self.is_complete = True
        yield buffer.take() + b'],"usage":%b}' % orjson.dumps(self._usage())

    async def _entries(self) -> AsyncGenerator[Json, None]:
        outputs, time_slice = await self._stream.outputs(), TimeSlice()
        for entry in self._reply.entries(outputs):
            yield entry
            if time_slice.is_over(len(outputs[0]) // 8):
                await asyncio.sleep(0)

    def _usage(self) -> Json:
        usage = self._stream.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": 0,
            "total_tokens": usage.prompt_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
