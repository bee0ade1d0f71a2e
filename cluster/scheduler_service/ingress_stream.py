"""The messages that wait to be written to one ingress."""

import asyncio
from collections import deque

from ...protos.flow_control import MAX_UNREAD_MESSAGES
from ...protos.scheduler_pb2 import ToIngress

# An ingress this far behind has stopped reading. It can reconnect and submit everything again.
MAX_BACKLOG_BYTES = 64 << 20
# What a small message holds in memory beyond its bytes.
_MESSAGE_OVERHEAD = 64
# A batch is closed at this size, so that reading it holds the ingress for milliseconds.
_BATCH_BYTES = 128 << 10


class IngressStream:
    def __init__(self) -> None:
        self._backlog: deque[bytes] = deque()
        self._bytes = 0
        self._num_sent = self._num_read = 0
        self._changed = asyncio.Event()
        self.overflowed = asyncio.Event()

    def put(self, message: ToIngress) -> None:
        if self._bytes > MAX_BACKLOG_BYTES:
            self.overflowed.set()
            return
        data = message.SerializeToString()
        self._backlog.append(data)
        self._bytes += len(data) + _MESSAGE_OVERHEAD
        self._changed.set()

    def on_read(self, count: int) -> None:
        self._num_read = count
        self._changed.set()

    async def get(self) -> bytes:
        """The next message to write."""
        # Once a message is lost, no later one may be delivered.
        while not self._backlog or self._is_behind() or self.overflowed.is_set():
            self._changed.clear()
            await self._changed.wait()
        least_left, batch = self._bytes - _BATCH_BYTES, [self._take()]
        while self._num_read and self._backlog and self._bytes > least_left:
            batch.append(self._take())
        self._num_sent += 1
        return batch[0] if len(batch) == 1 else ToIngress(batch=batch).SerializeToString()

    def _take(self) -> bytes:
        data = self._backlog.popleft()
        self._bytes -= len(data) + _MESSAGE_OVERHEAD
        return data

    def _is_behind(self) -> bool:
        return 0 < self._num_read <= self._num_sent - MAX_UNREAD_MESSAGES
