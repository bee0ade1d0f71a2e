"""How long a device waits for the host, with and without the next step queued behind it.

The device is a stand-in with a fixed time for each step. The worker around it, with its buffers
and threads, is the real one, and so are gRPC and the scheduler, in a process of its own. Requests
end and new ones arrive throughout, and each samples at random.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import time
from dataclasses import replace
from statistics import median
from unittest import mock

import grpc

from benchmarks.reporting import report
from benchmarks.stand_in_engine import SECRET
from podserve.cluster.config.engine import EngineConfig, build_engine_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.scheduler_service.replica_info import READY, ReplicaInfo, WorkerInfo
from podserve.cluster.scheduler_service.service import SchedulerService
from podserve.protos.handshake import GRPC_OPTIONS
from podserve.protos.scheduler_pb2 import FromIngress
from podserve.protos.scheduler_pb2_grpc import SchedulerStub
from tests.support.models import SMOLLM

_SEQUENCES = 256
_SETTLE_SECONDS = 2


def engine_config_with(overlap: bool) -> EngineConfig:
    sizes = {"max_num_seqs": _SEQUENCES, "max_num_batched_tokens": 2048, "max_model_len": 2048}
    pool = {"num_gpu_blocks_override": _SEQUENCES * 64, "enforce_eager": True}
    settings = {"model": SMOLLM, "async_scheduling": overlap, **sizes, **pool}
    return build_engine_config(parse_settings(settings))


def arrivals(first_id: int, count: int) -> FromIngress:
    message = FromIngress()
    for number in range(first_id, first_id + count):
        rng = random.Random(number)
        prompt = rng.choices(range(100, 40_000), k=rng.randint(32, 512))
        request = message.submissions.add().requests.add(id=number, prompt=prompt)
        request.max_tokens = rng.randint(16, 256)
        request.sampling.temperature, request.sampling.top_p = 1, 0.9
    return message


async def keep_full(engine_config: EngineConfig, worker: str, seconds: float) -> None:
    scheduler = SchedulerService(engine_config, SECRET)
    address = await scheduler.start("127.0.0.1")
    scheduler.set_replicas(
        [ReplicaInfo(0, 1, READY, (WorkerInfo(worker, os.getpid(), "local", 0),))]
    )
    async with grpc.aio.insecure_channel(address, GRPC_OPTIONS) as channel:
        call = SchedulerStub(channel).Generate()
        await call.write(FromIngress(hello=engine_config.hello(SECRET)))
        sent, end = _SEQUENCES + 32, time.monotonic() + seconds
        await call.write(arrivals(0, sent))
        while time.monotonic() < end:
            if finished := len((await call.read()).finishes):
                await call.write(arrivals(sent, finished))
                sent += finished
    await scheduler.stop()


def schedule(engine_config: EngineConfig, worker: str, seconds: float) -> None:
    asyncio.run(keep_full(engine_config, worker, seconds))


def idle_share(overlap: bool, step_seconds: float, seconds: float) -> tuple[float, float]:
    """And the mean number of sequences in a step."""
    from benchmarks.stand_in_device import StandInDevice
    from podserve.worker.service.server import WorkerServer

    engine_config = engine_config_with(overlap)
    # As on a TPU, all layers are one graph.
    config = replace(engine_config.worker_config(0), device="tpu")
    device = StandInDevice(config, step_seconds)
    worker = WorkerServer(config, engine_config.hello(SECRET), 1, "127.0.0.1")
    with mock.patch("podserve.worker.runner.programs.check_device"):
        worker.load(lambda *progress: None, device)
    arguments = (engine_config, worker.address, _SETTLE_SECONDS + seconds)
    scheduler = multiprocessing.get_context("spawn").Process(target=schedule, args=arguments)
    scheduler.start()
    scheduler.join()
    worker.stop()
    runs = [run for run in device.runs if run[0] > device.runs[0][0] + _SETTLE_SECONDS]
    busy = sum(end - start for start, end, _ in runs)
    return 1 - busy / (runs[-1][1] - runs[0][0]), sum(run[2] for run in runs) / len(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, default=15)
    parser.add_argument("--seconds", type=float, default=5, help="of each round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    timing = (options.step_ms / 1000, options.seconds)
    rounds = [
        (idle_share(True, *timing), idle_share(False, *timing)) for _ in range(options.rounds)
    ]
    report(
        "The share of its time that the device is idle",
        median(overlapped[0] for overlapped, _ in rounds),
        f"{rounds[0][0][1]:.0f} sequences in a step of {options.step_ms:g} ms; "
        f"{median(serial[0] for _, serial in rounds):.3f} with --no-async-scheduling",
        at_most=0.03,
    )


if __name__ == "__main__":
    main()
