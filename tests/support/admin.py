"""The admin API with no Ray or device: the real routes, state manager and scheduler."""

import asyncio
import contextlib
import copy

import httpx2

from podserve.cluster.api.app import build_app
from podserve.cluster.api.deployments import Deployment, DeploymentRouter
from podserve.cluster.config.engine import build_engine_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.frontend.client.scheduler_client import SchedulerClient
from podserve.cluster.frontend.frontend import Frontend
from podserve.cluster.runtime.supervisor.state_manager import EngineStateManager, SavedEngineState
from podserve.cluster.scheduler_service.replica_info import READY, ReplicaInfo, WorkerInfo
from podserve.cluster.scheduler_service.service import SchedulerService
from podserve.protos.errors import StartError
from podserve.protos.worker_pb2 import FromWorker, LoraLoaded
from tests.support.scripted_scheduler import PATIENCE
from tests.support.standin_worker import ConstantModel, StandInWorker

BASE_TOKEN = 70


class VersionedModel(ConstantModel):
    """Its token is BASE_TOKEN plus the id of its weights."""

    def __init__(self, send):
        super().__init__(BASE_TOKEN)
        self._send = send
        # Why it cannot load the weights of these versions, and any adapter.
        self.weights_errors: dict[str, str] = {}
        self.lora_error = ""
        # Of the adapter of each admission, or None for the base model.
        self.admitted: list[bytes | None] = []
        self._lora_slots = {}

    def run(self, step):
        if step.HasField("weights"):
            self._token = BASE_TOKEN + step.weights.id
        for adapter in step.lora_loads:
            loaded = LoraLoaded(step=step.number, digest=adapter.digest, error=self.lora_error)
            self._send(FromWorker(lora_loaded=loaded))
        self._lora_slots |= {each.lora_slot: each.digest for each in step.lora_activations}
        self.admitted += [self._lora_slots.get(each.lora_slot) for each in step.admissions]
        result = super().run(step)
        result.weights_error = self.weights_errors.get(step.weights.version, "")
        return result


def versioned_worker(hello, step_seconds=0.0) -> StandInWorker:
    worker = StandInWorker(hello, step_seconds=step_seconds)
    worker.model = VersionedModel(lambda message: worker._outbox.put_nowait(message))
    return worker


class AdminDeployment:
    """It stands in for Ray, which keeps the saved state and repeats calls after a restart."""

    def __init__(self, engine_config):
        self.engine_config = engine_config
        self.hello = engine_config.hello("secret")
        self.saved = SavedEngineState(engine_config.initial_state())
        self.worker = versioned_worker(self.hello, step_seconds=0.002)
        self.frontend = Frontend(engine_config, SchedulerClient(self.hello, self._locate))
        self._supervisor_calls, self._scheduler_calls = set(), set()

    def start_supervisor(self):
        """Takes the place of the one before."""
        self.stop_supervisor()
        saved = copy.deepcopy(self.saved)
        self.manager = manager = EngineStateManager(saved, self._save, self._publish, self, 120)

        async def finish_updates():
            while True:
                await manager.finish_update()

        self._supervisor_calls.add(asyncio.create_task(finish_updates()))

    def stop_supervisor(self):
        while self._supervisor_calls:
            self._supervisor_calls.pop().cancel()

    async def start_scheduler(self):
        scheduler = SchedulerService(self.engine_config, "secret")
        self._address = await scheduler.start("127.0.0.1")
        self.scheduler = scheduler
        while self._scheduler_calls:
            self._scheduler_calls.pop().cancel()
        self._publish()
        info = WorkerInfo(self.worker.address, 0, "", 0)
        scheduler.set_replicas([ReplicaInfo(0, 1, READY, (info,))])

    async def restart_scheduler(self):
        await self.scheduler.stop()
        await self.start_scheduler()

    async def engine_state(self):
        return self.manager.state

    async def apply(self, call_id, change):
        return await _repeated(lambda: self.manager.apply(call_id, change), self._supervisor_calls)

    async def start_profile(self, location):
        raise StartError("A stand-in worker has no device.")

    async def stop_profile(self):
        raise StartError("A stand-in worker has no device.")

    async def wait_until_applied(self, revision):
        calls = self._scheduler_calls
        return await _repeated(lambda: self.scheduler.wait_until_applied(revision), calls)

    async def prefetch_lora(self, adapter):
        return await _repeated(lambda: self.scheduler.prefetch_lora(adapter), self._scheduler_calls)

    def post(self, route, **body) -> "asyncio.Task[httpx2.Response]":
        return asyncio.ensure_future(asyncio.wait_for(self.http.post(route, json=body), PATIENCE))

    async def get(self, route):
        return (await self.http.get(route)).json()

    def _save(self, saved):
        self.saved = copy.deepcopy(saved)

    def _publish(self):
        assert self.manager.state == self.saved.state, "a state is told before it is saved"
        self.scheduler.set_state(self.manager.state)

    async def _locate(self):
        return self._address


async def _repeated(call, calls):
    while True:
        calls.add(task := asyncio.create_task(call()))
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if not task.cancelled():
            return task.result()


@contextlib.asynccontextmanager
async def admin_deployment(model, **settings):
    given = {"model": str(model), "enable_admin_api": True, "served_model_name": "base"}
    deployment = AdminDeployment(build_engine_config(parse_settings(given, settings)))
    transport = httpx2.ASGITransport(
        build_app(DeploymentRouter(Deployment(deployment.frontend, deployment)))
    )
    async with (
        deployment.worker,
        httpx2.AsyncClient(transport=transport, base_url="http://localhost") as deployment.http,
    ):
        deployment.start_supervisor()
        await deployment.start_scheduler()
        try:
            await deployment.frontend.client.wait_until_serving()
            yield deployment
        finally:
            deployment.stop_supervisor()
            await deployment.frontend.close()
            await deployment.scheduler.stop()
