"""The ingress's one stream to the scheduler, which outlives any one scheduler."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from ....protos.engine_state_pb2 import EngineState
from ....protos.flow_control import ACKNOWLEDGE_EVERY
from ....protos.handshake import GRPC_OPTIONS
from ....protos.handshake_pb2 import Hello
from ....protos.sampling_pb2 import TokenLogprobs
from ....protos.scheduler_pb2 import Description, Finish, FromIngress, ToIngress
from ....protos.scheduler_pb2_grpc import SchedulerStub
from ...images.sender import PixelSender
from ..errors import ApiError, aborted, model_not_found, overloaded, unavailable
from .engine_view import EngineView
from .outbox import Outbox
from .pacing import Pacer
from .request_state import RequestState, SequenceState

logger = logging.getLogger(__name__)

# A scheduler whose host vanished closes no connection, so only a ping can tell.
_OPTIONS = (
    *GRPC_OPTIONS,
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # A shared pool would make a new channel sit out the back-off of the one that failed.
    ("grpc.use_local_subchannel_pool", 1),
)
_CALL_SECONDS = 20.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.05, 1.0
_TICK_SECONDS = 1.0
# While a replica serves, a stream is only silent in the queue, and gets keep-alives less often.
_TICKS_PER_QUEUED_KEEPALIVE = 10


class SchedulerClient:
    """Carries requests to the scheduler at `await locate()`, and again to its successor.

    Everything here runs on one event loop.
    """

    def __init__(self, hello: Hello, locate: Callable[[], Awaitable[str]]) -> None:
        self.engine = EngineView()
        self._hello = hello
        self._locate = locate
        self._pixels = PixelSender(hello)
        self._pacer = Pacer()
        self._ids = itertools.count(1)
        self._open: dict[int, tuple[SequenceState, RequestState]] = {}
        # In order of arrival, which is the order in which they are submitted again.
        self._states: dict[RequestState, None] = {}
        # Those that name an adapter, and wait for the stream to say what the name stands for.
        self._unresolved: dict[RequestState, None] = {}
        self._tasks: list[asyncio.Task[None]] = []

        # Both are None while there is no stream.
        self._stub: SchedulerStub | None = None
        self._outbox: Outbox | None = None
        self._has_messages = asyncio.Event()
        self._serving = asyncio.Event()
        self._disconnected_at: float | None = time.monotonic()
        self._disconnect_reason = "no connection yet"
        self._accepted_requests = 0
        self._http_replies: Counter[tuple[str, int]] = Counter()

    @property
    def serving(self) -> bool:
        """Whether the scheduler is there and has a warm replica or is on standby."""
        return self._serving.is_set()

    @property
    def accepted_requests(self) -> int:
        """How many open requests a scheduler has taken, and so counts against its own limits."""
        return self._accepted_requests

    def start(self) -> None:
        if not self._tasks:
            self._tasks = [asyncio.create_task(run()) for run in (self._stay_connected, self._tick)]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._disconnect_reason = "the server is shutting down"
        for state in list(self._states):
            self._abort(state, unavailable("The server is shutting down."))
        await self._pixels.close()

    async def wait_until_serving(self) -> None:
        self.start()
        await self._serving.wait()

    async def describe(self) -> Description:
        """The cluster's status and metrics. Raises a 503 while the scheduler is away."""
        self.start()
        if self._stub is None:
            raise self._unreachable()
        try:
            return await self._stub.Describe(self._hello, timeout=_CALL_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise unavailable(f"The scheduler did not answer: {error.details()}.") from None
        except asyncio.CancelledError:
            # Closing a channel cancels its calls, which looks like a cancellation of the caller.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise self._unreachable() from None

    def submit(self, state: RequestState) -> None:
        self.start()
        self._states[state] = None
        for sequence in state.sequences:
            sequence.request.id = next(self._ids)
            sequence.weight_versions.begin(self.engine.weights.version, 0)
            self._open[sequence.request.id] = (sequence, state)
        self._finish_locally(state)
        self._enqueue(state)

    def cancel(self, sequence: SequenceState, *, stopped: bool = False) -> None:
        """Ends a sequence whose text reached a stop string, or whose caller left."""
        if sequence.finish is not None or sequence.cancel is not None:
            return
        sequence.cancel = Finish.STOP if stopped else Finish.CANCELLED
        state = self._open[sequence.request.id][1]
        if self._outbox is None or state in self._unresolved:
            self._finish(Finish(id=sequence.request.id, reason=sequence.cancel))
        else:
            self._outbox.cancel(sequence, state)
            self._has_messages.set()

    def count_reply(self, route: str, status: int) -> None:
        """The scheduler is told at the next tick at which it is there."""
        self._http_replies[route, status] += 1

    async def _stay_connected(self) -> None:
        pause = _FIRST_RETRY_SECONDS
        while True:
            try:
                async with asyncio.timeout(_CALL_SECONDS):
                    address = await self._locate()
                await self._run_stream(address)
                reason = "it closed the stream"
            except grpc.aio.AioRpcError as error:
                reason = error.details() or error.code().name
                refused = error.code() == grpc.StatusCode.PERMISSION_DENIED
                if refused and reason != self._disconnect_reason:
                    logger.error("The scheduler refuses this ingress: %s", reason)
            except Exception as error:
                # `locate` fails in its own ways while the rest of the cluster restarts.
                reason = f"{type(error).__name__}: {error}"
            self._disconnect_reason = reason
            if self._disconnected_at is None:
                logger.warning("Lost the scheduler (%s); open requests will resume", reason)
                self._disconnected_at, pause = time.monotonic(), _FIRST_RETRY_SECONDS
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LAST_RETRY_SECONDS)

    async def _run_stream(self, address: str) -> None:
        async with grpc.aio.insecure_channel(address, _OPTIONS) as channel:
            stub = SchedulerStub(channel)
            call = stub.Generate()
            writer = asyncio.create_task(self._write(call))
            try:
                async with asyncio.timeout(_CALL_SECONDS):
                    message = await call.read()
                if isinstance(message, ToIngress):
                    if not message.HasField("state"):
                        self._drop_partial_prompt_logprobs()
                    self._resubmit_all(stub)
                counts = itertools.count(1)
                while isinstance(message, ToIngress):
                    self._acknowledge(next(counts))
                    for each in (
                        map(ToIngress.FromString, message.batch) if message.batch else [message]
                    ):
                        self._receive(each)
                    self._pacer.release()
                    message = await call.read()
            finally:
                writer.cancel()
                self._stub = self._outbox = None
                self.engine.is_current = False
                self._serving.clear()
                for state in list(self._states):
                    self._finish_locally(state)

    async def _write(self, call: Any) -> None:
        # The reader meets the same failure, and reports it.
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            await call.write(FromIngress(hello=self._hello))
            while await self._has_messages.wait():
                self._has_messages.clear()
                while self._outbox:
                    await call.write(self._outbox.take())

    def _acknowledge(self, num_read: int) -> None:
        if self._outbox is not None and num_read % ACKNOWLEDGE_EVERY == 0:
            self._outbox.acknowledge(num_read)
            self._has_messages.set()

    def _resubmit_all(self, stub: SchedulerStub) -> None:
        self._stub, self._outbox, self._disconnected_at = stub, Outbox(), None
        for state in self._states:
            state.resubmissions += state.accepted
            self._enqueue(state)

    def _enqueue(self, state: RequestState) -> None:
        if self._outbox is None or not state.unfinished:
            return
        if state.lora_name is not None and not state.accepted:
            if not self.engine.is_current:
                self._unresolved[state] = None
                return
            state.lora = self.engine.loras.get(state.lora_name)
            if state.lora is None:
                self._abort(state, model_not_found(state.lora_name))
                return
        self._outbox.submit(state)
        self._has_messages.set()

    def _on_state(self, state: EngineState) -> None:
        before = self.engine.weights
        self.engine.update(state)
        if (before.id, before.version) != (state.weights.id, state.weights.version):
            self._drop_partial_prompt_logprobs()
            for sequence, _ in self._open.values():
                sequence.weight_versions.begin(state.weights.version, len(sequence.output))
        unresolved, self._unresolved = self._unresolved, {}
        for request in unresolved:
            self._enqueue(request)
        if self._outbox is not None:
            self._outbox.confirm(state.revision)
            self._has_messages.set()

    def _drop_partial_prompt_logprobs(self) -> None:
        """All the logprobs of one prompt come from one version of the weights."""
        for sequence, _ in self._open.values():
            if not sequence.has_prompt_logprobs():
                sequence.prompt_logprobs.clear()

    def _finish_locally(self, state: RequestState) -> None:
        """Ends the sequences that need nothing of a scheduler."""
        for sequence in state.sequences:
            if sequence.finish is None and (reason := sequence.local_finish_reason()) is not None:
                self._finish(Finish(id=sequence.request.id, reason=reason))

    def _receive(self, message: ToIngress) -> None:
        find = self._open.get
        if message.HasField("state"):
            self._on_state(message.state)
        if message.HasField("serving"):
            (self._serving.set if message.serving else self._serving.clear)()
        for accepted in message.accepted:
            if (found := find(accepted)) and not (state := found[1]).accepted:
                state.accepted = True
                self._accepted_requests += 1
                state.updated.set()
        for part in message.prompt_logprobs:
            if found := find(part.id):
                start = part.first_position - 1
                replaced = slice(start, start + len(part.logprobs))
                found[0].prompt_logprobs[replaced] = map(_detached, part.logprobs)
        ids, due = message.ids, self._pacer.due
        for sequence_id, token in zip(ids, message.tokens, strict=True):
            if found := find(sequence_id):
                sequence, state = found
                sequence.output.append(token)
                if state.wants_each_token:
                    state.changed[sequence] = None
                    if len(sequence.output) == 1:
                        state.updated.set()
                    else:
                        due[state] = None
        for row, logprobs in zip(message.logprob_rows, message.logprobs, strict=True):
            if found := find(ids[row]):
                found[0].logprobs.append(_detached(logprobs))
        for sequence_id, count in message.cached_tokens.items():
            if found := find(sequence_id):
                found[0].cached_tokens = count
        for finish in message.finishes:
            self._finish(finish)
        for transfer in message.pixel_transfers:
            if (found := find(transfer.id)) and found[0].images:
                self._pixels.deliver(transfer, found[0].images)

    def _finish(self, finish: Finish) -> None:
        if (found := self._open.pop(finish.id, None)) is None:
            return
        sequence, state = found
        if sequence.cancel is None and (error := _failure(finish, sequence)):
            state.fail(error)
        if state.unfinished == 1:
            del self._states[state]
            self._unresolved.pop(state, None)
            self._accepted_requests -= state.accepted
        state.end(sequence, finish)

    async def _tick(self) -> None:
        for tick in itertools.count(1):
            await asyncio.sleep(_TICK_SECONDS)
            self._report_replies()
            disconnected_for = (
                None if self._disconnected_at is None else time.monotonic() - self._disconnected_at
            )
            if self.serving and tick % _TICKS_PER_QUEUED_KEEPALIVE:
                continue
            for state in list(self._states):
                if (
                    disconnected_for is not None
                    and min(disconnected_for, state.age) >= state.recovery_timeout
                ):
                    self._abort(state, self._unreachable())
                # A keep-alive commits to status 200, so it waits until the scheduler accepts it.
                elif state.accepted or disconnected_for is not None:
                    state.needs_keep_alive = True
                    state.updated.set()

    def _report_replies(self) -> None:
        if self._outbox is not None and self._http_replies:
            self._outbox.report(self._http_replies)
            self._http_replies.clear()
            self._has_messages.set()

    def _abort(self, state: RequestState, error: ApiError) -> None:
        state.fail(error)
        for sequence in state.sequences:
            self._finish(Finish(id=sequence.request.id, reason=Finish.UNAVAILABLE))

    def _unreachable(self) -> ApiError:
        return unavailable(f"The scheduler cannot be reached: {self._disconnect_reason:.300}.")


def _detached(logprobs: TokenLogprobs) -> TokenLogprobs:
    """A copy, since a part of a message keeps the memory of all of it."""
    copy = TokenLogprobs()
    copy.CopyFrom(logprobs)
    return copy


def _failure(finish: Finish, sequence: SequenceState) -> ApiError | None:
    match finish.reason:
        case Finish.OVERLOADED:
            return overloaded(finish.message)
        case Finish.UNAVAILABLE | Finish.CANCELLED:
            return unavailable(finish.message or "The scheduler dropped the request.")
        case Finish.REJECTED:
            return ApiError(finish.message, code="rejected")
        # Half of an embedding, or of a prompt's logprobs, is no answer.
        case Finish.ABORTED if sequence.request.pooling or not sequence.has_prompt_logprobs():
            return aborted()
    return None
