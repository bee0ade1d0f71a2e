"""The workers of one replica in one epoch. They start together, and fail together."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, NoReturn

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ....protos.engine_state_pb2 import Weights
from ...scheduler_service.replica_info import WorkerInfo
from ..actors.context import DeploymentContext
from ..actors.registry import detached, find_actor, kill_actor
from ..actors.worker import LoadProgress, LoadStatus, WorkerActor
from ..placement.groups import Reservation
from ..placement.policy import worker_resources

_PROGRESS_SECONDS = 0.5
# Nodes that looked free may have gone to another job first.
_RESERVE_SECONDS = 60.0
# A worker may see a collective fail before Ray reports that another host died, and of what.
_DEATH_REPORT_SECONDS = 3.0


class WorkerGroupError(Exception):
    """Ends an epoch. The message says why."""

    def __init__(
        self,
        reason: str,
        *,
        refused: bool = False,
        transient: bool = False,
        lost_nodes: bool = False,
    ) -> None:
        super().__init__(reason)
        # See `LoadStatus`.
        self.refused, self.transient = refused, transient
        # Its nodes were lost or taken, which says nothing about the model or any request.
        self.lost_nodes = lost_nodes


class WorkerGroup:
    def __init__(self, context: DeploymentContext, epoch: int) -> None:
        self._context, self._epoch = context, epoch
        ranks = range(context.engine_config.parallel_config.workers_per_replica)
        self.names = [f"{context.name}/epoch-{epoch}/worker-{rank}" for rank in ranks]
        self._workers: list[Any] = []

    async def start(self, reservation: Reservation, weights: Weights) -> None:
        try:
            async with asyncio.timeout(_RESERVE_SECONDS):
                await reservation.group.ready()
        except (TimeoutError, RayError):
            raise WorkerGroupError("its nodes could not be reserved", lost_nodes=True) from None
        resources = worker_resources(self._context.engine_config.parallel_config)
        cpus = resources.pop("CPU", 0)
        self._workers = [
            ray.remote(WorkerActor)
            .options(
                **detached(name),
                num_cpus=cpus,
                resources=resources,
                scheduling_strategy=PlacementGroupSchedulingStrategy(reservation.group, rank),
            )
            .remote(self._context, self._epoch, rank, weights)
            for rank, name in enumerate(self.names)
        ]

    def adopt(self) -> None:
        """Takes over the workers of a supervisor that is gone."""
        self._workers = [find_actor(name) for name in self.names]
        if any(worker is None for worker in self._workers):
            raise WorkerGroupError("a worker ended while the supervisor was restarting")

    async def warm_up(self, on_progress: Callable[[LoadProgress], None]) -> tuple[WorkerInfo, ...]:
        states = [LoadStatus() for _ in self._workers]

        async def follow(rank: int) -> None:
            poll, coordinator = self._workers[rank].poll_load, await self._coordinator_of(rank)
            while states[rank].info is None:
                state = await self._call(rank, poll.remote(_PROGRESS_SECONDS, coordinator))
                if state.error is not None:
                    if coordinator and not (state.refused or state.transient):
                        await asyncio.sleep(_DEATH_REPORT_SECONDS)
                    raise WorkerGroupError(
                        state.error, refused=state.refused, transient=state.transient
                    )
                states[rank] = state
                first_loading = next((each for each in states if each.info is None), state)
                on_progress(first_loading.progress)

        await _gather(map(follow, range(len(states))))
        infos = tuple(state.info for state in states if state.info)
        next_stage = infos[self._context.engine_config.parallel_config.hosts_per_stage :]
        await _gather(
            self._call(rank, self._workers[rank].connect_next.remote(after.address))
            for rank, after in enumerate(next_stage)
        )
        return infos

    async def wait_for_death(self) -> NoReturn:
        await _gather(
            self._call(rank, each.wait_forever.remote()) for rank, each in enumerate(self._workers)
        )
        raise AssertionError("a call to `wait_forever` returned")

    def stop(self) -> None:
        # JAX aborts the other hosts of a stage when the first one ends.
        for name in reversed(self.names):
            kill_actor(name)

    async def _coordinator_of(self, rank: int) -> str | None:
        """The hosts of a pipeline stage meet at the first of them."""
        hosts = self._context.engine_config.parallel_config.hosts_per_stage
        if hosts == 1:
            return None
        first = rank - rank % hosts
        return await self._call(first, self._workers[first].coordinator_address.remote())

    async def _call(self, rank: int, call: Any) -> Any:
        try:
            return await call
        except RayError as error:
            raise WorkerGroupError(f"worker {rank} {_describe_error(error)}") from None


def _describe_error(error: RayError) -> str:
    if isinstance(error, OutOfMemoryError):
        return "was killed because its node ran out of memory"
    if isinstance(error, RayTaskError) or getattr(error, "actor_init_failed", False):
        return f"failed: {str(error).strip().splitlines()[-1]}"
    return "died"


async def _gather[T](calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
