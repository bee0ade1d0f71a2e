"""A worker's gRPC server."""

import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc

from ...protos.handshake import GRPC_OPTIONS, refusal
from ...protos.handshake_pb2 import Hello
from ...protos.urls import join_address
from ...protos.worker_pb2 import (
    Activations,
    FromWorker,
    PixelPart,
    Received,
    Step,
    ToWorker,
    Welcome,
)
from ...protos.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from ..backend.device import Device
from ..backend.profiler import Profiler
from ..config import WorkerConfig
from ..runner.model_runner import ModelRunner
from ..runner.pixels import Pixels, PixelStore
from ..runner.programs import ReportProgress
from .pipeline import PipelineReceiver, PipelineSender
from .step_loop import StepLoop

_HEARTBEAT_SECONDS = 0.2
_RECENT_STEPS = 32
_CALL_THREADS = 16
# A server that has keep-alives drops a caller that leaves a ping unanswered for a minute, and a
# scheduler that was only stalled would then find a healthy worker gone. This value turns them off.
_NO_KEEPALIVE = (("grpc.keepalive_time_ms", 2**31 - 1),)

_Outbox = queue.SimpleQueue[FromWorker | None]


class WorkerServer(WorkerServicer):
    """Listens at once, on a free port, and takes steps once `load` has returned."""

    def __init__(self, config: WorkerConfig, hello: Hello, epoch: int, bind_host: str) -> None:
        self._config, self._hello, self._epoch = config, hello, epoch
        self.profiler = Profiler()
        self._pixels = PixelStore()
        self._receiver = PipelineReceiver(config.dtype)
        self._loop: StepLoop | None = None
        self._sender: PipelineSender | None = None
        # Held to change the scheduler's stream or to take a step from it, so that the Welcome of a
        # new stream lists every step that the old one will ever deliver.
        self._lock = threading.Lock()
        self._outbox: _Outbox | None = None
        self._recent: deque[Step] = deque(maxlen=_RECENT_STEPS)

        options = GRPC_OPTIONS + _NO_KEEPALIVE
        self._server = grpc.server(ThreadPoolExecutor(_CALL_THREADS), options=options)
        add_WorkerServicer_to_server(self, self._server)
        port = self._server.add_insecure_port(join_address(bind_host, 0))
        self.address = join_address(bind_host, port)
        self._server.start()

    def load(self, progress: ReportProgress, device: Device | None = None) -> int:
        """Reads the weights and warms up. Returns the bytes of the weights that it holds."""
        runner = ModelRunner(self._config, device or Device(self._config), self._pixels)
        runner.load(progress)
        with self._lock:
            self._loop = StepLoop(self._config, runner, self._receiver, self._send)
            self._loop.sender = self._sender
        return runner.programs.weight_bytes()

    def connect_next(self, address: str) -> None:
        """Names the worker that takes this one's hidden states. Call it before the first step."""
        with self._lock:
            if self._sender is None:
                self._sender = PipelineSender(address, self._hello, self._epoch, self._fail)
            if self._loop:
                self._loop.sender = self._sender

    def stop(self) -> None:
        if self._loop:
            self._loop.stop()
        self._server.stop(grace=None).wait()

    def Run(
        self, request_iterator: Iterator[ToWorker], context: grpc.ServicerContext
    ) -> Iterator[FromWorker]:
        self._check(next(request_iterator, ToWorker()).hello, context)
        loop = self._loop or context.abort(grpc.StatusCode.UNAVAILABLE, "the worker is not warm")
        outbox = self._replace_stream(loop)
        context.add_callback(lambda: outbox.put(None))
        reader = threading.Thread(target=self._read_steps, args=(request_iterator, outbox, loop))
        reader.daemon = True
        reader.start()
        try:
            yield from _with_heartbeats(outbox, loop)
        finally:
            with self._lock:
                if self._outbox is outbox:
                    self._outbox = None

    def PutPixels(
        self, request_iterator: Iterator[PixelPart], context: grpc.ServicerContext
    ) -> Received:
        first = next(request_iterator, PixelPart())
        self._check(first.hello, context)
        data = bytearray(first.data)
        for part in request_iterator:
            data += part.data
        # A cancelled call ends like a complete one.
        if context.is_active():
            self._pixels.put(first.ticket, Pixels(data, tuple(first.scale), tuple(first.shift)))
            self._send(FromWorker(pixels_ready=first.ticket))
        return Received()

    def PutActivations(
        self, request_iterator: Iterator[Activations], context: grpc.ServicerContext
    ) -> Received:
        first = next(request_iterator, Activations())
        self._check(first.hello, context)
        if first.epoch != self._epoch:
            reason = f"the caller is of epoch {first.epoch}, and this worker of {self._epoch}"
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason)
        try:
            for message in request_iterator:
                self._receiver.put(message)
        finally:
            self._receiver.close()
        return Received()

    def _check(self, hello: Hello, context: grpc.ServicerContext) -> None:
        if reason := refusal(self._hello, hello):
            context.abort(grpc.StatusCode.PERMISSION_DENIED, reason)

    def _replace_stream(self, loop: StepLoop) -> _Outbox:
        outbox = _Outbox()
        with self._lock:
            self._pixels.mark_all_stale()
            outbox.put(FromWorker(welcome=Welcome(epoch=self._epoch, recent_steps=self._recent)))
            outbox.put(loop.heartbeat())
            displaced, self._outbox = self._outbox, outbox
        if displaced:
            displaced.put(None)
        if loop.fault:
            outbox.put(FromWorker(fault=loop.fault))
        return outbox

    def _read_steps(self, messages: Iterator[ToWorker], outbox: _Outbox, loop: StepLoop) -> None:
        with suppress(grpc.RpcError):
            for message in messages:
                with self._lock:
                    if self._outbox is not outbox:
                        return
                    self._accept(message.step, loop)

    def _accept(self, step: Step, loop: StepLoop) -> None:
        due = self._recent[-1].number + 1 if self._recent else 1
        if (step.epoch, step.number) == (self._epoch, due):
            self._recent.append(step)
            loop.submit(step)
        else:
            loop.fail(
                f"got step {step.number} of epoch {step.epoch}, "
                f"where step {due} of epoch {self._epoch} was due"
            )

    def _send(self, message: FromWorker) -> None:
        """With no scheduler there is nobody to tell: its successor starts afresh."""
        if outbox := self._outbox:
            outbox.put(message)

    def _fail(self, reason: str) -> None:
        if self._loop:
            self._loop.fail(reason)


def _with_heartbeats(outbox: _Outbox, loop: StepLoop) -> Iterator[FromWorker]:
    due = time.monotonic() + _HEARTBEAT_SECONDS
    while True:
        with suppress(queue.Empty):
            message = outbox.get(timeout=max(0.0, due - time.monotonic()))
            if message is None:
                return
            yield message
        if time.monotonic() >= due:
            yield loop.heartbeat()
            due = time.monotonic() + _HEARTBEAT_SECONDS
