"""The scheduler on an event loop: a clock, streams from ingresses, and streams to workers."""

import asyncio
import json
import logging
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

import grpc

from ...protos.engine_state_pb2 import EngineState, LoraAdapter
from ...protos.handshake import GRPC_OPTIONS, refusal
from ...protos.handshake_pb2 import Hello
from ...protos.scheduler_pb2 import Description, FromIngress
from ...protos.urls import join_address
from ...protos.worker_pb2 import FromWorker
from ...scheduler.replica.state import ReplicaState
from ...scheduler.scheduler import Scheduler
from ..config.engine import EngineConfig
from ..config.settings import Settings
from .config import scheduler_config, scheduler_limits
from .ingress_stream import IngressStream
from .metrics import render_metrics
from .replica_info import READY, Failure, LoadReport, ReplicaInfo, ScalingInfo, SupervisorInfo
from .status import build_status
from .worker_stream import WorkerStream

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
# An ingress whose host vanishes closes no stream, and would keep its sequences running.
_KEEPALIVE = (("grpc.keepalive_time_ms", 10_000), ("grpc.keepalive_timeout_ms", 20_000))


class SchedulerService:
    """Call every method on the event loop that ran `start`."""

    def __init__(self, engine_config: EngineConfig, secret: str, node: str = "") -> None:
        self._scheduler = Scheduler(scheduler_config(engine_config))
        self._hello = engine_config.hello(secret)
        self._model = engine_config.served_names[0]
        self._node = node
        self._supervisor: SupervisorInfo | None = None
        self._scaling: ScalingInfo | None = None
        self._replica_infos: dict[int, ReplicaInfo] = {}
        self._worker_streams: dict[ReplicaState, list[WorkerStream]] = {}
        self._ingress_streams: dict[int, IngressStream] = {}
        # The last failure of each replica.
        self._failures: dict[int, Failure] = {}
        self._failed = asyncio.Event()
        # Set after each `schedule`.
        self._scheduled = asyncio.Event()
        # For each call of `prefetch_lora` under way: the adapter's digest, and the errors so far.
        self._prefetches: list[tuple[bytes, list[str]]] = []
        self._schedule_is_due = False
        self._server: grpc.aio.Server | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[object]] = set()

    async def start(self, bind_host: str) -> str:
        """Listens on a free port, and returns the address."""
        methods = {
            # Replies are serialized when they are queued, so that a backlog has a known size.
            "Generate": grpc.stream_stream_rpc_method_handler(
                self._generate, FromIngress.FromString
            ),
            "Describe": grpc.unary_unary_rpc_method_handler(
                self._describe, Hello.FromString, Description.SerializeToString
            ),
        }
        handler = grpc.method_handlers_generic_handler("podserve.Scheduler", methods)
        self._server = grpc.aio.server(handlers=[handler], options=GRPC_OPTIONS + _KEEPALIVE)
        port = self._server.add_insecure_port(join_address(bind_host, 0))
        await self._server.start()
        self._tick()
        return join_address(bind_host, port)

    async def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._server is not None:
            await self._server.stop(grace=None)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def set_supervisor(self, supervisor: SupervisorInfo) -> None:
        self._supervisor = supervisor

    def set_settings(self, settings: Settings) -> None:
        """Takes those that may change while the workers stay."""
        self._scheduler.config.set_limits(**scheduler_limits(settings))
        self._model = settings.served_names[0]

    def set_scaling(self, scaling: ScalingInfo | None) -> None:
        """None without autoscaling. Call it before the `set_replicas` that follows from it."""
        self._scaling = scaling
        is_zero = scaling is not None and scaling.target == 0
        self._scheduler.availability.set_scaled_to_zero(is_zero, monotonic())
        self._schedule_soon()

    def report_load(self) -> LoadReport:
        scheduler = self._scheduler
        left = tuple((r.id, r.epoch) for r in scheduler.replicas.values() if r.has_left)
        return LoadReport(self._scaling and scheduler.measure_load(monotonic()), left)

    def set_state(self, state: EngineState) -> None:
        """Call it before the first `set_replicas`, so that no token is of unknown weights."""
        if state != self._scheduler.state:
            self._scheduler.set_state(state, monotonic())
            self._schedule_soon()

    async def wait_until_applied(self, revision: int) -> str | None:
        """Until all parts act on this revision. Returns why `next_weights` failed, if they did."""
        scheduler = self._scheduler

        def is_decided() -> bool:
            has_failed = scheduler.state.revision >= revision and scheduler.update_error()
            return bool(has_failed) or scheduler.is_applied(revision)

        await self._wait_until(is_decided)
        return scheduler.update_error()

    async def prefetch_lora(self, adapter: LoraAdapter) -> str | None:
        """Has the replicas read an adapter. Returns why one of them could not."""
        errors: list[str] = []
        self._prefetches.append((adapter.digest, errors))
        try:
            self._scheduler.prefetch_lora(adapter)
            self._schedule()
            await self._wait_until(lambda: not self._scheduler.is_loading_lora(adapter.digest))
            # An error comes out of the `schedule` that follows it.
            self._schedule()
        finally:
            self._prefetches = [each for each in self._prefetches if each[1] is not errors]
        return errors[0] if errors else None

    def set_replicas(self, replicas: Sequence[ReplicaInfo]) -> None:
        """Takes all replicas. The scheduler uses those that are ready, and drops any other."""
        scheduler, now = self._scheduler, monotonic()
        for removed in self._replica_infos.keys() - {info.id for info in replicas}:
            scheduler.report_removed(removed)
        self._replica_infos = {info.id: info for info in sorted(replicas, key=lambda info: info.id)}
        for replica in list(scheduler.replicas.values()):
            info = self._replica_infos.get(replica.id)
            if info is None:
                scheduler.fail_replica(replica, "it was removed", now)
            elif info.state != READY or info.epoch != replica.epoch:
                scheduler.fail_replica(replica, info.detail or "it is being rebuilt", now)
        self._schedule()
        # Those that are taken back come first, or for a moment none might serve.
        for info in sorted(self._replica_infos.values(), key=lambda info: info.leaving):
            if info.state == READY and not self._has_failed(info):
                replica = scheduler.replicas.get(info.id) or self._connect(info)
                scheduler.set_draining(replica, info.draining, now)
                scheduler.set_leaving(replica, info.leaving, now)
        self._failed.set()
        self._schedule_soon()

    async def failures(self) -> list[Failure]:
        """Waits until a replica that was last set as ready needs a rebuild. Lists all such."""
        while True:
            ready = [info for info in self._replica_infos.values() if info.state == READY]
            if failed := [self._failures[info.id] for info in ready if self._has_failed(info)]:
                return failed
            self._failed.clear()
            await self._failed.wait()

    def report_lost_node(self, replica: int, epoch: int) -> None:
        """Says that this failure, past or to come, is no request's fault."""
        self._scheduler.report_lost_node(replica, epoch)
        self._schedule_soon()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._scheduled.clear()
            await self._scheduled.wait()

    def _has_failed(self, info: ReplicaInfo) -> bool:
        failure = self._failures.get(info.id)
        return failure is not None and failure.epoch == info.epoch

    def _connect(self, info: ReplicaInfo) -> ReplicaState:
        addresses = [worker.address for worker in info.workers]
        replica = self._scheduler.add_replica(info.id, info.epoch, addresses)
        self._worker_streams[replica] = [
            WorkerStream(
                address,
                self._hello,
                partial(self._on_worker_message, replica, rank),
                partial(self._on_worker_lost, replica, rank),
            )
            for rank, address in enumerate(addresses)
        ]
        for stream in self._worker_streams[replica]:
            self._track(stream.task)
        return replica

    def _on_worker_message(self, replica: ReplicaState, rank: int, message: FromWorker) -> None:
        self._scheduler.on_worker_message(replica, rank, message, monotonic())
        self._schedule_soon()

    def _on_worker_lost(self, replica: ReplicaState, rank: int, how: str) -> None:
        self._scheduler.fail_replica(replica, f"worker {rank} {how}", monotonic())
        self._schedule_soon()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        self._scheduler.tick(monotonic())
        self._schedule()

    def _schedule_soon(self) -> None:
        """Events that are ready together share one `schedule`, and one message to each ingress."""
        if not self._schedule_is_due:
            self._schedule_is_due = True
            asyncio.get_running_loop().call_soon(self._schedule)

    def _schedule(self) -> None:
        """Sends out the next steps. Their results come back through `_on_worker_message`."""
        self._schedule_is_due = False
        output = self._scheduler.schedule(monotonic())
        for replica, rank, step in output.steps:
            streams = self._worker_streams[replica]
            for stream in streams if rank is None else [streams[rank]]:
                stream.send(step)
        for ingress_id, message in output.replies.items():
            self._ingress_streams[ingress_id].put(message)
        for replica, reason in output.failures:
            # The supervisor ends the workers of one that leaves, and logs any other end of them.
            if not replica.leaving:
                logger.warning(
                    "Replica %d failed in epoch %d: %s", replica.id, replica.epoch, reason
                )
            for stream in self._worker_streams.pop(replica):
                stream.task.cancel()
            self._failures[replica.id] = Failure(replica.id, replica.epoch, reason)
            self._failed.set()
        for digest, errors in self._prefetches:
            if digest in output.lora_errors:
                errors.append(output.lora_errors[digest])
        self._scheduled.set()

    def _track(self, task: asyncio.Task[object]) -> asyncio.Task[object]:
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception() is not None:
            logger.error("A task of the scheduler failed", exc_info=task.exception())

    async def _authenticate(self, hello: Hello, context: grpc.aio.ServicerContext) -> None:
        if why := refusal(self._hello, hello):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, why)

    async def _describe(self, hello: Hello, context: grpc.aio.ServicerContext) -> Description:
        await self._authenticate(hello, context)
        scheduler, replica_infos = self._scheduler, self._replica_infos.values()
        status = build_status(
            scheduler,
            replica_infos,
            self._failures,
            self._supervisor,
            self._scaling,
            self._model,
            self._node,
            monotonic(),
        )
        metrics = render_metrics(scheduler, self._scaling, self._model)
        return Description(status_json=json.dumps(status), metrics_text=metrics)

    async def _generate(self, _: object, context: grpc.aio.ServicerContext) -> None:
        first = await context.read()
        if not isinstance(first, FromIngress):
            return
        await self._authenticate(first.hello, context)
        ingress_id = self._scheduler.open_ingress()
        stream = self._ingress_streams[ingress_id] = IngressStream()
        tasks = [
            self._track(asyncio.create_task(work))
            for work in (
                self._read_ingress(ingress_id, first, context),
                self._write_ingress(stream, context),
                stream.overflowed.wait(),
            )
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            self._scheduler.close_ingress(ingress_id, monotonic())
            del self._ingress_streams[ingress_id]
            self._schedule_soon()
        if stream.overflowed.is_set():
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the ingress stopped reading")

    async def _read_ingress(
        self, ingress_id: int, message: object, context: grpc.aio.ServicerContext
    ) -> None:
        while isinstance(message, FromIngress):
            if message.num_read:
                self._ingress_streams[ingress_id].on_read(message.num_read)
            self._scheduler.on_ingress_message(ingress_id, message, monotonic())
            self._schedule_soon()
            try:
                message = await context.read()
            except grpc.aio.BaseError:
                return

    async def _write_ingress(
        self, stream: IngressStream, context: grpc.aio.ServicerContext
    ) -> None:
        try:
            while True:
                await context.write(await stream.get())
        except grpc.aio.BaseError:
            return
