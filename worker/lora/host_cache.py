"""The adapters in a host's memory. Threads of its own read them, so that no step waits."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from ...protos.errors import StartError, TransientStartError
from ...protos.worker_pb2 import LoraLoaded, Step
from ..config import WorkerConfig
from .packing import PackedAdapter, load_adapter

_log = logging.getLogger(__name__)
# One slow store should not hold up all other adapters.
_READ_THREADS = 4

_Read = Future[PackedAdapter]


class HostAdapters:
    """One thread calls this."""

    def __init__(self, config: WorkerConfig) -> None:
        # Called from any thread, once for each load.
        self.on_loaded: Callable[[LoraLoaded], None] = lambda loaded: None
        self._config = config
        self._pool = ThreadPoolExecutor(_READ_THREADS, thread_name_prefix="lora")
        # Both by digest. Spares were read for an earlier scheduler, and their files may be gone.
        self._reads: dict[bytes, _Read] = {}
        self._spares: dict[bytes, _Read] = {}

    def __len__(self) -> int:
        return len(self._reads) + len(self._spares)

    def __getitem__(self, digest: bytes) -> PackedAdapter:
        read = self._reads.get(digest)
        if read is None or not _has_succeeded(read):
            raise LookupError(f"the adapter {digest.hex()} has not been read")
        return read.result()

    def apply(self, step: Step) -> None:
        if step.reset:
            self._spares |= {key: read for key, read in self._reads.items() if _has_succeeded(read)}
        for digest in [*(self._reads if step.reset else ()), *step.dropped_loras]:
            if read := self._reads.pop(digest, None):
                read.cancel()
        for digest in step.dropped_loras:
            self._spares.pop(digest, None)
        for adapter in step.lora_loads:
            read = self._spares.pop(adapter.digest, None) or self._reads.get(adapter.digest)
            if read is None or not _has_succeeded(read):
                read = self._pool.submit(load_adapter, adapter, self._config)
            self._reads[adapter.digest] = read
            read.add_done_callback(partial(self._report, step.number, adapter.digest))
        while self._spares and len(self) > self._config.shapes.max_cpu_loras:
            del self._spares[next(iter(self._spares))]

    def _report(self, step: int, digest: bytes, read: _Read) -> None:
        loaded = LoraLoaded(step=step, digest=digest)
        if read.cancelled():
            loaded.error, loaded.transient = "The adapter was dropped before it was read.", True
        elif isinstance(error := read.exception(), StartError):
            loaded.error, loaded.transient = str(error), isinstance(error, TransientStartError)
        elif error:
            _log.error("Reading a LoRA adapter failed", exc_info=error)
            loaded.error = f"Reading the LoRA adapter failed with {type(error).__name__}."
        self.on_loaded(loaded)


def _has_succeeded(read: _Read) -> bool:
    return read.done() and not read.cancelled() and read.exception() is None
