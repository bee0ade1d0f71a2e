"""A request's events as a response: what the protocols share of sending one, whole or streamed."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from typing import Any

from ..frontend.errors import ApiError
from ..frontend.events import ChoiceOutput, KeepAlive, Usage
from ..frontend.outputs.stream import OutputStream
from ..frontend.request import GenerationRequest
from ..frontend.request_log import RequestRecord
from .http.write_buffer import WriteBuffer

Json = dict[str, Any]

_KEEP_ALIVE_COMMENT = b": keep-alive\n\n"
# Tokens may keep coming and show nothing, as those of a call that is sent whole.
_LONGEST_SILENCE_SECONDS = 10.0


class ProtocolResponse(ABC):
    """Whoever created it must close it, however it ends."""

    # Whether each event has its type as its name, and what follows the last event.
    _names_events = False
    _terminator = b""

    def __init__(self, response_id: str, stream: OutputStream) -> None:
        self.id = response_id
        self.is_streamed = stream.is_streamed
        # True from the moment that the last of it is handed over.
        self.is_complete = False
        self._stream = stream

    @property
    def was_aborted(self) -> bool:
        return self._stream.state.was_aborted

    def parts(self) -> AsyncGenerator[bytes, None]:
        """The HTTP body. An ApiError is raised only before the first part, which may be empty."""
        return self._event_parts() if self.is_streamed else self._json_parts()

    def close(self) -> None:
        self._stream.close(self.is_complete)

    @abstractmethod
    async def whole(self) -> Json: ...

    @abstractmethod
    def _json_parts(self) -> AsyncGenerator[bytes, None]:
        """The JSON of `whole`."""

    @abstractmethod
    async def _translate(self, event: ChoiceOutput | Usage) -> tuple[list[Json], bool]:
        """The protocol's events for one of the frontend's, and whether they are large."""

    @abstractmethod
    def _failure(self, error: ApiError) -> list[Json]:
        """The events that end a stream which has begun."""

    def _opening(self) -> list[Json]:
        """The events that are due once the scheduler has accepted the request."""
        return []

    def _keep_alive(self) -> Json | None:
        """The event that shows that the connection lives, or None for a comment."""
        return None

    async def _all_events(self) -> tuple[list[ChoiceOutput], Usage]:
        events = [event async for batch in self._stream.events() for event in batch]
        usage = events[-1]
        assert isinstance(usage, Usage)
        return [event for event in events if isinstance(event, ChoiceOutput)], usage

    async def _event_parts(self) -> AsyncGenerator[bytes, None]:
        """All the events that have piled up go into one part."""
        buffer, names, written_at = WriteBuffer(), self._names_events, None
        try:
            async with contextlib.aclosing(self._stream.events()) as batches:
                async for batch in batches:
                    if written_at is None:
                        buffer.add_events(self._opening(), names)
                    for event in batch:
                        if isinstance(event, KeepAlive):
                            self._add_keep_alive(buffer)
                            continue
                        events, is_large = await self._translate(event)
                        if is_large:
                            async for part in buffer.add_large_events(events, names):
                                yield part
                        else:
                            buffer.add_events(events, names)
                        if isinstance(event, Usage):
                            buffer += self._terminator
                            self.is_complete = True
                    now = time.monotonic()
                    if not buffer and written_at and now - written_at > _LONGEST_SILENCE_SECONDS:
                        self._add_keep_alive(buffer)
                    if buffer or written_at is None or self.is_complete:
                        written_at = now
                        yield buffer.take()
        except ApiError as error:
            if written_at is None:
                raise
            async for part in buffer.add_large_events(self._failure(error), names):
                yield part
            self.is_complete = True
            yield buffer.take() + self._terminator

    def _add_keep_alive(self, buffer: WriteBuffer) -> None:
        if event := self._keep_alive():
            buffer.add_events([event], self._names_events)
        else:
            buffer += _KEEP_ALIVE_COMMENT


# A body as the frontend's request, and what makes the response once that is submitted. The second
# keeps nothing of the first, which may hold megabytes of images.
Translation = tuple[GenerationRequest, Callable[[OutputStream, RequestRecord], ProtocolResponse]]
