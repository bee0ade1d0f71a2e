"""The loop of a batch: read what has no row yet, answer it, store the row."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from .dispatch import Dispatcher
from .error_rate import error_rate_failure
from .inputs.batch_input import BatchInput, PendingRequest
from .inputs.requests import BadEntry, BatchRequest
from .outputs.fingerprint import Fingerprint
from .outputs.output_file import OutputFile
from .outputs.rows import Row, RowId, answered_row, encode_row, invalid_entry_row
from .pinned_state import PinnedState
from .progress import BatchProgress
from .retries import StoreRetries

# Each read and write is a trip to a thread, so both go in bulk.
_READ_ITEMS = 256
_READ_CHARS = 2**22
_WRITE_SECONDS = 0.2
_MAX_UNWRITTEN_BYTES = 2**24


class BatchLoop:
    def __init__(
        self,
        source: BatchInput,
        fingerprint: Fingerprint,
        output: OutputFile,
        dispatcher: Dispatcher,
        retries: StoreRetries,
        pinned: PinnedState,
        embeds: bool = False,
    ) -> None:
        self._pinned = pinned
        self._embeds = embeds
        self._source = source
        self._fingerprint = fingerprint
        self._counts = output.resume.counts
        self._output = output
        self._dispatcher = dispatcher
        self._retries = retries
        self._items: Iterator[PendingRequest] | None = None
        self._last_taken = 0
        self._open = 0
        # Why the loop stopped itself, if it did.
        self.failure: str | None = None
        self._unwritten = bytearray()
        self._written = asyncio.Event()
        self._stopped = asyncio.Event()
        self._over = asyncio.Event()

    async def run(self, progress: BatchProgress) -> None:
        """Every finished row reaches the output, also when the job is stopped or fails."""
        feeding = asyncio.create_task(self._feed())
        writing = asyncio.create_task(self._keep_writing(progress))
        for task in (feeding, writing):
            task.add_done_callback(lambda _: self._stopped.set())
        try:
            await self._stopped.wait()
        finally:
            feeding.cancel()
            await asyncio.wait([feeding])
            self._over.set()
            try:
                await writing
            except BaseException:
                self._retries.cancel()
                raise
        if error := None if feeding.cancelled() else feeding.exception():
            raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error

    def stop(self) -> None:
        """Drops the open requests. They have no row, so the next run sends them again."""
        self._retries.cancel()
        self._stopped.set()

    async def _feed(self) -> None:
        async with asyncio.TaskGroup() as group:
            while some := await asyncio.to_thread(self._retries.call, self._take_some):
                for position, request, chars in some:
                    await self._wait_for_store()
                    if isinstance(request, BadEntry):
                        row_id = RowId(self._source.key(position), "", position)
                        place = self._source.place(position)
                        self._finish(position, invalid_entry_row(row_id, request, place))
                    else:
                        answer = partial(self._answer, position, request)
                        await self._dispatcher.start(group, answer, chars)
                        self._open += 1

    def _take_some(self) -> list[PendingRequest]:
        """After a failed read it opens the input again, and goes on where the last call ended."""
        items, self._items = self._items or self._source.read(self._is_taken), None
        some, chars = [], 0
        for item in items:
            some.append(item)
            chars += item.chars
            if len(some) == _READ_ITEMS or chars >= _READ_CHARS:
                break
        self._items = items
        self._last_taken = some[-1].position if some else self._last_taken
        return some

    def _is_taken(self, position: int) -> bool:
        return position <= self._last_taken or self._counts.is_done(position)

    async def _answer(self, position: int, request: BatchRequest) -> None:
        if self._embeds and request.is_bare_prompt:
            request = request.as_embedding()
        row_id = RowId(self._source.key(position), "", position)
        status, body = await self._dispatcher.answer(request.url, request.body, row_id.request_id)
        self._pinned.check(str(request.body.get("model")), status)
        row_id = row_id._replace(fingerprint=self._fingerprint.for_answer(request, status, body))
        place = self._source.place(position)
        self._open -= 1
        self._finish(position, answered_row(row_id, request, place, status, body))

    def _finish(self, position: int, row: Row) -> None:
        self._unwritten += encode_row(row)
        self._counts.record(position, row)
        if row["error"] and not self.failure:
            limit = self._source.options.max_error_rate
            self.failure = error_rate_failure(self._counts, limit, self._open)
            if self.failure:
                self._stopped.set()

    async def _wait_for_store(self) -> None:
        while len(self._unwritten) > _MAX_UNWRITTEN_BYTES:
            self._written.clear()
            await self._written.wait()

    async def _keep_writing(self, progress: BatchProgress) -> None:
        while not self._over.is_set() or self._unwritten:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WRITE_SECONDS):
                    await self._over.wait()
            rows, self._unwritten = bytes(self._unwritten), bytearray()
            await self._store(partial(self._output.write, rows), progress)
            self._written.set()
        await self._store(self._output.flush, progress)

    async def _store(self, write: Callable[[], None], progress: BatchProgress) -> None:
        """A write may wait out an outage, and the progress line says so meanwhile."""
        writing = asyncio.create_task(asyncio.to_thread(write))
        while not writing.done():
            await asyncio.wait([writing], timeout=_WRITE_SECONDS)
            progress.update(self._retries.delay or self._dispatcher.delay)
        writing.result()
