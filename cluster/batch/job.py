"""The loop of a batch: read what has no row yet, answer it, store the row."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from .dispatch import Dispatcher
from .ledger import Ledger
from .outputs import Output
from .progress import Progress
from .requests import BadEntry, Request
from .rows import Row, answered_row, encode_row, refused_row
from .source import Item, Source

# Each read and write is a trip to a thread, so both go in bulk.
_READ_ITEMS = 256
_READ_CHARS = 2**22
_WRITE_SECONDS = 0.2
_MAX_UNWRITTEN_BYTES = 2**24


class Job:
    def __init__(
        self, source: Source, ledger: Ledger, output: Output, dispatcher: Dispatcher
    ) -> None:
        self._source = source
        self._ledger = ledger
        self._output = output
        self._dispatcher = dispatcher
        self._unwritten = bytearray()
        self._written = asyncio.Event()
        self._stopped = asyncio.Event()
        self._over = asyncio.Event()

    async def run(self, progress: Progress) -> None:
        """Every finished row reaches the output, also when the job is stopped or fails."""
        feeding = asyncio.create_task(self._feed())
        writing = asyncio.create_task(self._keep_writing(progress))
        for task in (feeding, writing):
            task.add_done_callback(lambda _: self.stop())
        try:
            await self._stopped.wait()
        finally:
            feeding.cancel()
            await asyncio.wait([feeding])
            self._over.set()
            await writing
        if error := None if feeding.cancelled() else feeding.exception():
            raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error

    def stop(self) -> None:
        """Drops the open requests. They have no row, so the next run sends them again."""
        self._stopped.set()

    async def _feed(self) -> None:
        items = self._source.read(self._ledger.is_done)
        async with asyncio.TaskGroup() as group:
            while some := await asyncio.to_thread(_take_some, items):
                for position, request, chars in some:
                    await self._wait_for_store()
                    if isinstance(request, BadEntry):
                        self._finish(position, refused_row(self._row_id(position), request))
                    else:
                        answer = partial(self._answer, position, request)
                        await self._dispatcher.start(group, answer, chars)

    async def _answer(self, position: int, request: Request) -> None:
        row_id = self._row_id(position)
        status, body = await self._dispatcher.answer(request.url, request.body, row_id)
        self._finish(position, answered_row(row_id, request, status, body))

    def _row_id(self, position: int) -> str:
        return self._ledger.stamp.row_id(position)

    def _finish(self, position: int, row: Row) -> None:
        self._unwritten += encode_row(row)
        self._ledger.record(position, row)

    async def _wait_for_store(self) -> None:
        while len(self._unwritten) > _MAX_UNWRITTEN_BYTES:
            self._written.clear()
            await self._written.wait()

    async def _keep_writing(self, progress: Progress) -> None:
        while not self._over.is_set() or self._unwritten:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WRITE_SECONDS):
                    await self._over.wait()
            rows, self._unwritten = bytes(self._unwritten), bytearray()
            await asyncio.to_thread(self._output.write, rows)
            self._written.set()
            progress.update(self._dispatcher.delay)
        await asyncio.to_thread(self._output.flush)


def _take_some(items: Iterator[Item]) -> list[Item]:
    some, chars = [], 0
    for item in items:
        some.append(item)
        chars += item.chars
        if len(some) == _READ_ITEMS or chars >= _READ_CHARS:
            break
    return some
