"""Following a request's sequences to their end, as events."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable

from ..client.request_state import RequestState
from ..client.scheduler_client import SchedulerClient
from ..events import Event, KeepAlive, Usage
from ..offload import SMALL, TimeSlice
from ..request import GenerationRequest
from .processor import OutputProcessor


class OpenRequest(ABC):
    """The answer to one request. Whoever opened it must close it, however it ends."""

    is_streamed = False

    def __init__(
        self,
        client: SchedulerClient,
        state: RequestState,
        on_close: "Callable[[OpenRequest], None]",
    ) -> None:
        self.state = state
        # Set by `close`: whether the client got all of it.
        self.was_delivered = False
        self._client = client
        self._on_close = on_close

    def close(self, was_delivered: bool) -> None:
        """Cancels whatever still runs."""
        self.was_delivered = was_delivered
        for sequence in self.state.sequences:
            self._client.cancel(sequence)
        self._on_close(self)

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def finish_reasons(self) -> list[str]: ...


class OutputStream(OpenRequest):
    """The answer to a request that generates."""

    def __init__(
        self,
        client: SchedulerClient,
        state: RequestState,
        processors: list[OutputProcessor],
        request: GenerationRequest,
        on_close: Callable[[OpenRequest], None],
    ) -> None:
        super().__init__(client, state, on_close)
        self.is_streamed = request.stream
        self._processors = {processor.sequence: processor for processor in processors}
        self._n = request.sampling.n
        self.prompt_tokens = sum(len(s.request.prompt) for s in state.sequences[:: self._n])
        self.completion_tokens = 0

    async def events(self) -> AsyncGenerator[list[Event], None]:
        """All that has piled up, each time. Raises ApiError, after the events before the error.

        Nothing is yielded before the scheduler has accepted the request, so that a protocol can
        make a status code of its rejection. The first list may be empty.
        """
        state, has_begun = self.state, False
        while True:
            await state.updated.wait()
            # Taken first, since more may happen while the tokens are processed.
            error, is_over = state.error, not state.unfinished
            updated = await self._process_tokens()
            if not self.is_streamed:
                updated = list(self._processors.values()) if is_over and not error else []
            events = await _take_events(updated)
            if is_over and not error:
                yield [*events, self.usage()]
                return
            if state.needs_keep_alive and not (events or error):
                events.append(KeepAlive())
            state.needs_keep_alive = False
            if self.is_streamed and (events or (state.accepted and not (has_begun or error))):
                has_begun = True
                yield events
            if error:
                raise error

    def usage(self) -> Usage:
        reasoning = sum(each.reasoning_tokens for each in self._processors.values())
        return Usage(self.prompt_tokens, self._cached_tokens(), self.completion_tokens, reasoning)

    def finish_reasons(self) -> list[str]:
        return sorted({each.finish_reason or "abort" for each in self._processors.values()})

    async def _process_tokens(self) -> list[OutputProcessor]:
        """Returns the processors that have something new."""
        state, updated, time_slice = self.state, [], TimeSlice()
        state.updated.clear()
        changed, state.changed = state.changed, {}
        for sequence in changed:
            processor = self._processors[sequence]
            if processor.finish_reason:
                continue
            if processor.awaits_prompt_logprobs:
                state.changed[sequence] = None
                continue
            before = processor.length
            while processor.process(SMALL):
                await asyncio.sleep(0)
            self.completion_tokens += processor.length - before
            if processor.finish_reason:
                self._client.cancel(sequence, stopped=True)
            if processor.length > before or processor.finish_reason:
                updated.append(processor)
            if time_slice.is_over(processor.length - before):
                await asyncio.sleep(0)
        return updated

    def _cached_tokens(self) -> int:
        """A prompt's later choices find the pages of its first, which is no saving to report."""
        sequences, n = self.state.sequences, self._n
        return sum(
            min(
                min(s.finish.cached_tokens if s.finish else 0, len(s.request.prompt))
                for s in sequences[first : first + n]
            )
            for first in range(0, len(sequences), n)
        )


async def _take_events(processors: list[OutputProcessor]) -> list[Event]:
    events: list[Event] = []
    time_slice = TimeSlice()
    for processor in processors:
        events.append(output := processor.take())
        if time_slice.is_over(len(output.tokens)):
            await asyncio.sleep(0)
    return events
