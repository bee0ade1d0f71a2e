"""Translating a request's events to a whole JSON body, or to server-sent events."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any

import orjson

from ...frontend.errors import ApiError
from ...frontend.events import ChoiceOutput, Usage
from ...frontend.frontend import Frontend
from ...frontend.offload import SMALL, ThreadPools, TimeSlice
from ...frontend.outputs.stream import OutputStream
from ..http.write_buffer import WriteBuffer
from ..response import Json, ProtocolResponse, Translation
from .choices import ChoiceWriter, choice_writer
from .protocol import ChatRequest, CompletionRequest
from .requests import generation_request


def translate_choices(
    body: ChatRequest | CompletionRequest, raw: Json, frontend: Frontend
) -> Translation:
    request = generation_request(body, raw)
    writer = choice_writer(body, request, frontend.vocabulary)
    model = frontend.reply_model(body.model)
    return request, lambda stream, _: OpenAIResponse(stream, writer, model, frontend.pools)


class OpenAIResponse(ProtocolResponse):
    _terminator = b"data: [DONE]\n\n"

    def __init__(
        self, stream: OutputStream, writer: ChoiceWriter, model: str, pools: ThreadPools
    ) -> None:
        super().__init__(writer.id_prefix + uuid.uuid4().hex, stream)
        self._writer = writer
        self._pools = pools
        self._is_first_chunk = True
        self._head = {
            "id": self.id,
            "object": writer.object_name,
            "created": int(time.time()),
            "model": model,
        }
        self._time_slice = TimeSlice()

    async def whole(self) -> dict[str, Any]:
        outputs, usage = await self._all_events()
        choices = [await self._entry(output) for output in outputs]
        whole = {**self._head, "choices": choices, **await self._tail(outputs[0], usage)}
        self.is_complete = True
        return whole

    async def _json_parts(self) -> AsyncGenerator[bytes, None]:
        """The JSON of `whole`, with one choice in memory at a time. Most replies are one part."""
        outputs, usage = await self._all_events()
        buffer = WriteBuffer(orjson.dumps(self._head)[:-1])
        for output in outputs:
            buffer += b"," if output.index else b',"choices":['
            async for part in buffer.add_json(await self._entry(output), self._is_large(output)):
                yield part
        buffer += b"]"
        for name, value in (await self._tail(outputs[0], usage)).items():
            buffer += b',"%b":' % name.encode()
            async for part in buffer.add_json(value, self._is_large(outputs[0])):
                yield part
        self.is_complete = True
        yield buffer.take() + b"}"

    async def _translate(self, event: ChoiceOutput | Usage) -> tuple[list[Json], bool]:
        if isinstance(event, Usage):
            last = {**self._head, "choices": [], "usage": _usage(event)}
            return [last] if self._writer.stream_options.include_usage else [], False
        if (chunk := await self._chunk(event, self._is_first_chunk)) is None:
            return [], False
        self._is_first_chunk = False
        return [chunk], self._is_large(event)

    def _failure(self, error: ApiError) -> list[Json]:
        return [error.body()]

    async def _entry(self, output: ChoiceOutput) -> dict[str, Any] | None:
        size = self._writer.size(output)
        if self._time_slice.is_over(size):
            await asyncio.sleep(0)
        return await self._pools.run(size, self._writer.entry, output)

    async def _chunk(self, output: ChoiceOutput, is_first: bool) -> dict[str, Any] | None:
        if (entry := await self._entry(output)) is None:
            return None
        chunk, options, stream = (
            {**self._head, "choices": [entry]},
            self._writer.stream_options,
            self._stream,
        )
        if options.include_usage:
            chunk["usage"] = None
            if options.continuous_usage_stats:
                chunk["usage"] = _counts(stream.prompt_tokens, stream.completion_tokens)
        return chunk | await self._beside_choices(output) if is_first else chunk

    async def _tail(self, first: ChoiceOutput, usage: Usage) -> dict[str, Any]:
        """What follows the choices of a whole reply."""
        return {"usage": _usage(usage), **await self._beside_choices(first)}

    async def _beside_choices(self, first: ChoiceOutput) -> dict[str, Any]:
        assert first.prompt is not None
        writer = self._writer
        return await self._pools.run(writer.size(first), writer.beside_choices, first.prompt)

    def _is_large(self, output: ChoiceOutput) -> bool:
        return self._writer.size(output) > SMALL


def _counts(prompt_tokens: int, completion_tokens: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def _usage(usage: Usage) -> dict[str, Any]:
    details = {"prompt_tokens_details": {"cached_tokens": usage.cached_tokens}}
    return _counts(usage.prompt_tokens, usage.completion_tokens) | details
