"""The real frontend, scheduler and workers in the test's own process, where it can replace them."""

import asyncio
from contextlib import asynccontextmanager
from itertools import pairwise

from podserve.cluster.api.serving import Serving
from podserve.cluster.frontend.client.scheduler_client import SchedulerClient
from podserve.cluster.frontend.frontend import Frontend
from podserve.cluster.scheduler_service.replica_info import READY, ReplicaInfo, WorkerInfo
from podserve.cluster.scheduler_service.service import SchedulerService
from podserve.worker.runner.model_runner import ModelRunner
from podserve.worker.service.server import WorkerServer
from tests.support.engine import engine_config_for

SECRET, HOST = "secret", "127.0.0.1"


class Cluster:
    def __init__(self, model, **settings):
        # Workers in one process share XLA's count of compiles, so each would see the others'.
        self.engine_config = engine_config_for(model, check_recompilation=False, **settings)
        self.hello = self.engine_config.hello(SECRET)
        self.workers, self.replicas = [], []
        self.frontend = Frontend(self.engine_config, SchedulerClient(self.hello, self._locate))

    async def start_scheduler(self):
        self.scheduler = SchedulerService(self.engine_config, SECRET)
        self.address = await self.scheduler.start(HOST)
        self.scheduler.set_replicas(self.replicas)

    def start_replica(self):
        """Takes the place of the one before."""
        parallel_config, epoch = self.engine_config.parallel_config, len(self.workers) + 1
        configs = map(self.engine_config.worker_config, range(parallel_config.workers_per_replica))
        workers = [WorkerServer(config, self.hello, epoch, HOST) for config in configs]
        self.workers += workers
        for worker in workers:
            worker.load(lambda *progress: None)
        for worker, following in pairwise(workers):
            worker.connect_next(following.address)
        infos = tuple(WorkerInfo(worker.address, 0, "local", 0) for worker in workers)
        self.replicas = [ReplicaInfo(epoch, epoch, READY, infos)]
        self.scheduler.set_replicas(self.replicas)

    async def generate(self, route, bodies, count):
        """The greedy replies, each of `count` tokens."""
        fixed = {
            "max_tokens": count,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        serving = Serving(self.frontend)
        return await asyncio.gather(*(serving.complete(route, fixed | b, "id") for b in bodies))

    async def metric(self, name):
        lines = (await self.frontend.client.describe()).metrics_text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    async def _locate(self):
        return self.address


@asynccontextmanager
async def running(model, **settings):
    cluster = Cluster(model, **settings)
    await cluster.start_scheduler()
    try:
        cluster.start_replica()
        yield cluster
    finally:
        await cluster.frontend.close()
        await cluster.scheduler.stop()
        for worker in cluster.workers:
            await asyncio.to_thread(worker.stop)


def interrupt(monkeypatch, when, event):
    """Runs `event` on this loop before the first step that `when` accepts, and holds that step."""
    loop, run, happened = asyncio.get_running_loop(), ModelRunner.run, []

    def run_after_event(runner, step, incoming=None):
        if not happened and when(step):
            happened.append(step)
            asyncio.run_coroutine_threadsafe(event(), loop).result()
        return run(runner, step, incoming)

    monkeypatch.setattr(ModelRunner, "run", run_after_event)
    return happened
