"""One replica through its epochs: it waits for nodes, starts, serves, fails and starts again."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from ....protos.engine_state_pb2 import Weights
from ...scheduler_service.replica_info import READY, ReplicaInfo
from ..actors.context import DeploymentContext
from ..actors.worker import LoadProgress
from ..placement.groups import Reservation
from .restart_policy import RestartPolicy
from .worker_group import WorkerGroup, WorkerGroupError

logger = logging.getLogger(__name__)

WAITING, STARTING, FAILED = "waiting", "starting", "failed"


class ManagedReplica:
    """Owns a replica's nodes and workers. Others only read its attributes."""

    def __init__(
        self,
        context: DeploymentContext,
        info: ReplicaInfo,
        reservation: Reservation | None,
        on_change: Callable[[], None],
    ) -> None:
        self.info = info
        self.reservation = reservation
        self.progress = LoadProgress()
        # Those that the present workers were started on. None if they were adopted.
        self.start_weights: Weights | None = None
        # Why the present epoch must end. The manager's next round ends it.
        self.error: WorkerGroupError | None = None
        self._context = context
        self._on_change = on_change
        self._restarts = RestartPolicy(context.engine_config.settings.startup_timeout)
        self._task: asyncio.Task[None] | None = None

    @property
    def has_workers(self) -> bool:
        return self.info.state in (STARTING, READY)

    @property
    def should_start(self) -> bool:
        return not self.has_workers and self._restarts.may_start

    @property
    def resource_names(self) -> list[str]:
        """Of the actors and the placement group that it holds."""
        workers = WorkerGroup(self._context, self.info.epoch).names if self.has_workers else []
        return workers + ([self.reservation.name] if self.reservation else [])

    def set_startup_timeout(self, seconds: float) -> None:
        """A start that is under way keeps its deadline."""
        self._restarts.startup_timeout = seconds

    def mark_waiting(self, shortage: str) -> None:
        self._update(state=WAITING, detail=f"waits for {shortage}")

    def mark_draining(self) -> None:
        self._update(draining=True, detail="its node is being drained")

    def set_leaving(self, leaving: bool) -> None:
        self._update(leaving=leaving)

    def start(self, epoch: int, reservation: Reservation, weights: Weights) -> None:
        self.reservation, self.start_weights = reservation, weights
        self._set_progress(LoadProgress())
        self._update(nodes=reservation.nodes, slice_name=reservation.slice_name)
        self._update(epoch=epoch, state=STARTING, detail="")
        self._task = asyncio.create_task(self._run_epoch(reservation))

    def adopt(self) -> None:
        """Takes over the workers that an earlier supervisor started."""
        self._task = asyncio.create_task(self._run_epoch(None))

    def fail(self, error: WorkerGroupError, *, override: bool = False) -> None:
        """The first error of an epoch is kept, unless a later one overrides it."""
        if self.has_workers and (self.error is None or override):
            self.error = error
            self._on_change()

    def end_epoch(self, error: WorkerGroupError) -> float:
        """Stops the workers. Returns the seconds until the next start."""
        self.error = None
        self._stop_workers()
        delay = self._restarts.on_failure(error, while_starting=self.info.state == STARTING)
        # It keeps its nodes through a crash, or another job could take them.
        if error.lost_nodes or self._restarts.needs_other_nodes:
            self.release_nodes()
        self._update(state=FAILED, workers=(), detail=str(error), progress="")
        return delay

    def reason_to_give_up(self, error: WorkerGroupError) -> str | None:
        return self._restarts.reason_to_give_up(error)

    def release_nodes(self) -> None:
        if self.reservation is not None:
            self.reservation.release()
            self.reservation = None
            self._update(nodes=(), slice_name=None)

    def stop(self) -> None:
        self._stop_workers()
        self.release_nodes()

    def _stop_workers(self) -> None:
        if self._task is not None:
            self._task.cancel()
        if self.has_workers:
            WorkerGroup(self._context, self.info.epoch).stop()

    async def _run_epoch(self, reservation: Reservation | None) -> None:
        """Starts workers in `reservation`, or without one adopts those that are running."""
        workers = WorkerGroup(self._context, self.info.epoch)
        try:
            if reservation is None or self.start_weights is None:
                workers.adopt()
            else:
                await workers.start(reservation, self.start_weights)
            if self.info.state != READY:
                await self._warm_up(workers)
            if (downtime := self._restarts.on_ready()) is not None:
                logger.info("Replica %d is ready, %.0f s after it failed.", self.info.id, downtime)
            await workers.wait_for_death()
        except WorkerGroupError as error:
            self.fail(error)
        except Exception as error:
            logger.exception("The supervisor lost track of replica %d", self.info.id)
            self.fail(WorkerGroupError(f"{type(error).__name__}: {error}"))

    async def _warm_up(self, workers: WorkerGroup) -> None:
        timeout = self._restarts.startup_timeout
        try:
            async with asyncio.timeout(timeout):
                infos = await workers.warm_up(self._set_progress)
        except TimeoutError:
            reason = f"it was not warm after --startup-timeout {timeout:g} s"
            raise WorkerGroupError(reason) from None
        self._update(state=READY, workers=infos, progress="")

    def _set_progress(self, progress: LoadProgress) -> None:
        """Too frequent to wake the manager for. Its next round passes it on."""
        self.progress = progress
        error = self._restarts.last_start_error
        suffix = f". Its last start failed: {error}" if error else ""
        share = progress.done / progress.total if progress.total else None
        self.info = replace(self.info, progress=f"{progress}{suffix}", progress_share=share)

    def _update(self, **changes: object) -> None:
        info = replace(self.info, **changes)
        if info != self.info:
            self.info = info
            self._on_change()
