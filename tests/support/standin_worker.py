"""A worker's gRPC service with no device behind it."""

import asyncio
from collections import deque
from contextlib import suppress

import grpc

from podserve.protos.handshake import GRPC_OPTIONS, refusal
from podserve.protos.handshake_pb2 import Hello
from podserve.protos.worker_pb2 import FromWorker, Heartbeat, Received, Step, StepResult, Welcome
from podserve.protos.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from tests.support.standin_model import StandInModel


class ConstantModel:
    """Gives every row the same token, at next to no cost. For benchmarks."""

    def __init__(self, token: int) -> None:
        self._token = token
        self._unfed: dict[int, int] = {}

    def run(self, step: Step) -> StepResult:
        for new in step.admissions:
            self._unfed[new.slot] = len(new.tokens) - new.computed
        rows = len(step.decode_slots)
        for slot, length in zip(step.chunk_slots, step.chunk_lengths, strict=True):
            self._unfed[slot] -= length
            rows += not self._unfed[slot]
        return StepResult(epoch=step.epoch, number=step.number, tokens=[self._token] * rows)


class StandInWorker(WorkerServicer):
    """One replica of one worker: `async with StandInWorker(hello) as worker: worker.address`."""

    def __init__(self, hello: Hello, epoch=1, model=None, step_seconds=0.0) -> None:
        self.model = model or StandInModel(hello.shapes)
        self.heartbeat = Heartbeat()
        # Clear it to hold steps back. Heartbeats go on.
        self.running = asyncio.Event()
        self.running.set()
        self._hello, self._epoch, self._step_seconds = hello, epoch, step_seconds
        self._recent: deque[Step] = deque(maxlen=32)
        self._steps: asyncio.Queue[Step] = asyncio.Queue()
        self._outbox: asyncio.Queue[FromWorker] = asyncio.Queue()

    async def __aenter__(self):
        self._server = grpc.aio.server(options=GRPC_OPTIONS)
        add_WorkerServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        await self._server.start()
        self._tasks = [asyncio.create_task(work) for work in (self._work(), self._beat())]
        return self

    async def __aexit__(self, *_):
        await self.kill()

    async def kill(self) -> None:
        await self._server.stop(grace=None)
        for task in self._tasks:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    async def Run(self, request_iterator, context):
        await self._check((await anext(request_iterator)).hello, context)
        outbox = self._outbox = asyncio.Queue()
        reader = asyncio.create_task(self._read(request_iterator))
        try:
            yield FromWorker(welcome=Welcome(epoch=self._epoch, recent_steps=self._recent))
            while True:
                yield await outbox.get()
        finally:
            reader.cancel()

    async def PutPixels(self, request_iterator, context):
        """The data stands for the image's digest."""
        first = await anext(request_iterator)
        await self._check(first.hello, context)
        self.model.pixels[first.ticket] = first.data
        self._outbox.put_nowait(FromWorker(pixels_ready=first.ticket))
        return Received()

    async def _check(self, hello: Hello, context) -> None:
        if reason := refusal(self._hello, hello):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, reason)

    async def _read(self, messages) -> None:
        async for message in messages:
            self._recent.append(message.step)
            self._steps.put_nowait(message.step)

    async def _work(self) -> None:
        while True:
            step = await self._steps.get()
            await self.running.wait()
            await asyncio.sleep(self._step_seconds)
            self._outbox.put_nowait(FromWorker(result=self.model.run(step)))

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(0.1)
            self._outbox.put_nowait(FromWorker(heartbeat=self.heartbeat))
