"""The child process of `tests.support.server.serve`."""

import asyncio
import json
import os
import socket
import sys
import threading
from itertools import pairwise
from pathlib import Path

import uvicorn

from podserve.cluster.api.app import build_app
from podserve.cluster.api.deployments import Deployment, DeploymentRouter
from podserve.cluster.config.engine import EngineConfig, build_engine_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.frontend.client.scheduler_client import SchedulerClient
from podserve.cluster.frontend.frontend import Frontend
from podserve.cluster.runtime.actors.gc import lasting_objects
from podserve.cluster.scheduler_service.replica_info import READY, ReplicaInfo, WorkerInfo
from podserve.cluster.scheduler_service.service import SchedulerService

SECRET = "the test's secret"
HOST = "127.0.0.1"


def start_replica(engine_config: EngineConfig):
    """Each worker, with the bytes of its weights. They share this process, so a stage has one."""
    from podserve.worker.service.server import WorkerServer
    from tests.support.shared_programs import share_programs

    share_programs()
    ranks = range(engine_config.parallel_config.workers_per_replica)
    hello = engine_config.hello(SECRET)
    workers = [WorkerServer(engine_config.worker_config(rank), hello, 1, HOST) for rank in ranks]
    weight_bytes = [worker.load(lambda label, done, total: None) for worker in workers]
    for worker, following in pairwise(workers):
        worker.connect_next(following.address)
    return dict(zip(workers, weight_bytes, strict=True))


async def run(engine_config: EngineConfig, workers: dict, ready: Path) -> None:
    scheduler = SchedulerService(engine_config, SECRET)
    address = await scheduler.start(HOST)
    infos = tuple(WorkerInfo(w.address, os.getpid(), "local", held) for w, held in workers.items())
    scheduler.set_replicas([ReplicaInfo(0, 1, READY, infos)])

    async def locate() -> str:
        return address

    link = SchedulerClient(engine_config.hello(SECRET), locate)
    app = build_app(DeploymentRouter(Deployment(Frontend(engine_config, link))))
    listener = socket.create_server((HOST, 0), backlog=2048)
    # asyncio leaves Nagle's delay on for a socket that it did not make.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=3600)
    serving = asyncio.create_task(uvicorn.Server(config).serve([listener]))
    await link.wait_until_serving()

    found = {
        "url": f"http://{HOST}:{listener.getsockname()[1]}",
        "model": engine_config.served_names[0],
        "api_key": next(iter(engine_config.settings.api_keys), "none"),
    }
    draft = ready.with_suffix(".draft")
    draft.write_text(json.dumps(found))
    draft.rename(ready)

    # Nothing here rebuilds a replica, so a test must fail now and not wait for one.
    failing = asyncio.ensure_future(scheduler.failures())
    done, _ = await asyncio.wait([serving, failing], return_when=asyncio.FIRST_COMPLETED)
    print("The test server ends:", done.pop(), file=sys.stderr, flush=True)
    os._exit(1)


def exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with lasting_objects():
        engine_config = build_engine_config(parse_settings(json.loads(sys.argv[1])))
        workers = start_replica(engine_config)
    asyncio.run(run(engine_config, workers, Path(sys.argv[2])))
