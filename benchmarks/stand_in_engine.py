"""The real scheduler in front of a worker that computes nothing, as a process of its own."""

import asyncio
import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from podserve.cluster.config.engine import EngineConfig, build_engine_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.scheduler_service.replica_info import READY, ReplicaInfo, WorkerInfo
from podserve.cluster.scheduler_service.service import SchedulerService
from tests.support.models import SMOLLM
from tests.support.standin_worker import ConstantModel, StandInWorker

SECRET = "a benchmark's secret"
# An ordinary word of the vocabulary.
_WORD = 2000


def engine_config_for(streams: int) -> EngineConfig:
    """SmolLM2's tokenizer and template, with a slot and pages for every stream."""
    sizes = {"max_num_seqs": streams, "max_num_batched_tokens": 2048, "max_model_len": 1024}
    pool = {"num_gpu_blocks_override": streams * 24}
    return build_engine_config(parse_settings({"model": SMOLLM, **sizes, **pool}))


@contextlib.contextmanager
def stand_in_engine(streams: int, step_seconds: float) -> Iterator[str]:
    """The scheduler's address."""
    command = [sys.executable, "-m", __name__, str(streams), str(step_seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            address = child.stdout.readline().decode().strip()
            assert address, "the scheduler did not start"
            yield address
        finally:
            child.kill()


async def _run_engine(streams: int, step_seconds: float) -> None:
    engine_config = engine_config_for(streams)
    model = ConstantModel(_WORD)
    async with StandInWorker(engine_config.hello(SECRET), 1, model, step_seconds) as worker:
        scheduler = SchedulerService(engine_config, SECRET)
        address = await scheduler.start("127.0.0.1")
        info = WorkerInfo(worker.address, os.getpid(), "local", 0)
        scheduler.set_replicas([ReplicaInfo(0, 1, READY, (info,))])
        print(address, flush=True)
        # Its input closes when the benchmark ends, however that happens.
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_run_engine(int(sys.argv[1]), float(sys.argv[2])))
