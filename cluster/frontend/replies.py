"""Following a job to its end, as a stream of events or as one whole body."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

import orjson

from .errors import ApiError
from .jobs import Job
from .link import SchedulerLink
from .schemas import ChatRequest, Generation
from .writers import Writer

_KEEP_ALIVE = b": keep-alive\n\n"
_DONE = b"data: [DONE]\n\n"


def event(body: dict[str, Any]) -> bytes:
    return b"data: " + orjson.dumps(body) + b"\n\n"


class Reply:
    """The answer to one request. Whoever opened it must close it, however it ends."""

    def __init__(
        self,
        link: SchedulerLink,
        job: Job,
        writers: Sequence[Writer],
        request: Generation,
        model: str,
        on_close: "Callable[[Reply], None]",
    ) -> None:
        self.job = job
        self.streams = request.stream
        # True once the last of it was handed over.
        self.complete = False
        self._link = link
        self._writers = {writer.choice.sequence: writer for writer in writers}
        self._on_close = on_close
        self._n = request.n
        self._options = request.stream_options
        self._is_chat = isinstance(request, ChatRequest)
        self._needs_prompt_fields = self._is_chat

        kind = "text_completion"
        if self._is_chat:
            kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self.id = ("chatcmpl-" if self._is_chat else "cmpl-") + uuid.uuid4().hex
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._prompt_tokens = sum(len(s.request.prompt) for s in job.sequences[:: self._n])
        self._completion_tokens = 0

    async def whole(self) -> dict[str, Any]:
        job = self.job
        while True:
            await job.news.wait()
            self._read()
            if job.error:
                raise job.error
            if not job.unfinished:
                break
        choices = []
        for writer in self._writers.values():
            if choices:
                # Writing thousands of scored choices at once would hold up every stream.
                await asyncio.sleep(0)
            choices.append(writer.write(writer.choice.take()))
        self.complete = True
        return {**self._head, "choices": choices, "usage": self.usage(), **self._prompt_fields()}

    async def events(self) -> AsyncGenerator[bytes, None]:
        """Server-sent events, with all that has piled up in one write.

        Nothing is yielded before the scheduler's verdict, and a refusal is raised, so that it can
        be a status code. The first write may be empty. Later errors are events.
        """
        job, begun = self.job, False
        while True:
            await job.news.wait()
            data = b"".join([self._chunk(writer) for writer in self._read()])
            if job.error:
                if not (begun or data):
                    raise job.error
                yield data + _error_event(job.error)
                return
            if not job.unfinished:
                break
            if job.idle:
                job.idle, data = False, data or _KEEP_ALIVE
            if data or (job.accepted and not begun):
                begun = True
                yield data
        if self._options.include_usage:
            data += event({**self._head, "choices": [], "usage": self.usage()})
        self.complete = True
        yield data + _DONE

    def close(self) -> None:
        """Cancels whatever still runs."""
        for sequence in self.job.sequences:
            self._link.cancel(sequence)
        self._on_close(self)

    def usage(self) -> dict[str, Any]:
        return {
            **self._counts(),
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens()},
        }

    def finish_reasons(self) -> list[str]:
        return sorted({w.choice.finish_reason or "abort" for w in self._writers.values()})

    def _read(self) -> list[Writer]:
        """Reads the news, and returns the writers that have something new to write."""
        job, moved = self.job, []
        job.news.clear()
        changed, job.changed = job.changed, {}
        for sequence in changed:
            writer = self._writers[sequence]
            choice = writer.choice
            if choice.finish_reason:
                continue
            if not choice.length and not writer.scorer.is_scored():
                job.changed[sequence] = None
                continue
            before = choice.length
            choice.read()
            self._completion_tokens += choice.length - before
            if choice.finish_reason:
                self._link.cancel(sequence, stopped=True)
            if choice.length > before or choice.finish_reason:
                moved.append(writer)
        return moved

    def _chunk(self, writer: Writer) -> bytes:
        entry = writer.write(writer.choice.take())
        if entry is None:
            return b""
        chunk = {**self._head, "choices": [entry]}
        if self._options.include_usage:
            chunk["usage"] = self._counts() if self._options.continuous_usage_stats else None
        if self._needs_prompt_fields:
            chunk |= self._prompt_fields()
        return event(chunk)

    def _prompt_fields(self) -> dict[str, Any]:
        """A chat has one prompt, so what is said about it stands beside the choices, once."""
        self._needs_prompt_fields = False
        return self._writers[self.job.sequences[0]].prompt_fields() if self._is_chat else {}

    def _counts(self) -> dict[str, int]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }

    def _cached_tokens(self) -> int:
        """A prompt's later choices find the pages of its first, which is no saving to report."""
        sequences, n = self.job.sequences, self._n
        return sum(
            min(
                min(s.finish.cached_tokens if s.finish else 0, len(s.request.prompt))
                for s in sequences[first : first + n]
            )
            for first in range(0, len(sequences), n)
        )


def _error_event(error: ApiError) -> bytes:
    return event(error.body()) + _DONE
