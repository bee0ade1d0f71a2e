"""The scheduler's service over real gRPC, with stand-in workers."""

import asyncio
import json
import re
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
import pytest_asyncio
from prometheus_client.parser import text_string_to_metric_families

from podserve.cluster.config.parallel import make_parallel_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.scheduler_service import ingress_stream
from podserve.cluster.scheduler_service.metrics import METRICS
from podserve.cluster.scheduler_service.replica_info import ReplicaInfo, ScalingInfo, WorkerInfo
from podserve.cluster.scheduler_service.service import SchedulerService
from podserve.protos.handshake import GRPC_OPTIONS, PROTOCOL
from podserve.protos.handshake_pb2 import Hello
from podserve.protos.priorities import BACKGROUND_PRIORITY
from podserve.protos.scheduler_pb2 import Finish, FromIngress, Request
from podserve.protos.scheduler_pb2_grpc import SchedulerStub
from podserve.protos.worker_pb2 import Heartbeat
from tests.support.standin_model import expected_answer, make_shapes
from tests.support.standin_worker import StandInWorker

# gRPC may finish a cancelled call after its test, and logs an error if that loop is closed.
pytestmark = pytest.mark.asyncio(loop_scope="module")
SHAPES = make_shapes(context=512, page_size=16)
MODEL = 'a "model"\nname\\'


def hello(secret="secret"):
    return Hello(secret=secret, protocol=PROTOCOL, model="stand-in", shapes=SHAPES)


def request(id, max_tokens=20):
    return Request(id=id, prompt=[id] * 40, max_tokens=max_tokens)


class Cluster:
    def __init__(self, stack: AsyncExitStack) -> None:
        self.stack = stack
        self.replicas: dict[int, ReplicaInfo] = {}

    async def start_scheduler(self, **flags):
        settings = parse_settings({"device": "cpu", **flags})
        engine_config = SimpleNamespace(
            settings=settings,
            parallel_config=make_parallel_config(settings),
            spec=SimpleNamespace(vision=None, draft=None),
            shapes=SHAPES,
            served_names=[MODEL],
            hello=hello,
        )
        self.service = SchedulerService(engine_config, "secret", node="control")
        self.stack.push_async_callback(self.service.stop)
        channel = grpc.aio.insecure_channel(await self.service.start("127.0.0.1"), GRPC_OPTIONS)
        self.stub = SchedulerStub(await self.stack.enter_async_context(channel))
        self.service.set_replicas(list(self.replicas.values()))

    async def add_worker(self, id=0, epoch=1, secret="secret"):
        worker = StandInWorker(hello(secret), epoch, step_seconds=0.001)
        await self.stack.enter_async_context(worker)
        self.replicas[id] = ReplicaInfo(
            id, epoch, "ready", (WorkerInfo(worker.address, 7, "n", 0),)
        )
        self.service.set_replicas(list(self.replicas.values()))
        if secret == "secret":
            await self.wait_for_status(lambda status: status["replicas"][id]["state"] == "ready")
        return worker

    async def submit(self, *requests):
        call = self.stub.Generate()
        submissions = [{"requests": [request]} for request in requests]
        await call.write(FromIngress(hello=hello(), submissions=submissions))
        return Stream(call)

    async def wait_for_status(self, condition):
        async with asyncio.timeout(120):
            while True:
                status = json.loads((await self.stub.Describe(hello())).status_json)
                if condition(status):
                    return status
                await asyncio.sleep(0.02)

    async def metrics(self):
        text = (await self.stub.Describe(hello())).metrics_text
        values = {}
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                assert sample.labels.pop("model_name") == MODEL
                values[" ".join([sample.name, *sample.labels.values()])] = sample.value
        return values


class Stream:
    def __init__(self, call) -> None:
        self.call = call
        self.messages, self.tokens, self.finishes = [], {}, {}

    async def read_until(self, condition):
        async with asyncio.timeout(120):
            while not condition():
                message = await self.call.read()
                self.messages.append(message)
                for id, token in zip(message.ids, message.tokens, strict=True):
                    self.tokens.setdefault(id, []).append(token)
                self.finishes |= {finish.id: finish for finish in message.finishes}

    async def check_answers(self, *requests):
        await self.read_until(lambda: len(self.finishes) == len(requests))
        for each in requests:
            assert self.finishes[each.id].reason == Finish.LENGTH
            assert [*each.output, *self.tokens[each.id]] == expected_answer(each).tokens

    def serving(self):
        return [message.serving for message in self.messages if message.HasField("serving")]


@pytest_asyncio.fixture(loop_scope="module")
async def cluster(caplog):
    async with AsyncExitStack() as stack:
        yield Cluster(stack)
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


async def test_each_ingress_gets_its_own_tokens_in_one_message_a_step(cluster):
    await cluster.start_scheduler()
    await cluster.add_worker()
    requests = [request(id) for id in (1, 2, 3)]
    other = Request(id=1, prompt=[9, 9], max_tokens=20)
    first, second = await cluster.submit(*requests), await cluster.submit(other)
    await first.check_answers(*requests)
    await second.check_answers(other)
    assert first.serving() == [True]
    assert [id for message in first.messages for id in message.accepted] == [1, 2, 3]
    steps = (await cluster.metrics())["podserve:steps_total 0"]
    assert sum(bool(message.tokens) for message in first.messages) <= steps < 60


@pytest.mark.parametrize("caller", [Hello(), hello("guess")], ids=["none", "wrong"])
async def test_a_call_without_the_secret_is_refused(cluster, caller):
    await cluster.start_scheduler()
    call = cluster.stub.Generate()
    await call.write(FromIngress(hello=caller, submissions=[{"requests": [request(1)]}]))
    for answer in (call.read(), cluster.stub.Describe(caller)):
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            await answer
        assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED
        assert "secret" in refusal.value.details()
    assert (await cluster.metrics())["vllm:num_requests_waiting"] == 0


async def test_a_worker_of_another_cluster_is_reported(cluster):
    await cluster.start_scheduler()
    await cluster.add_worker(secret="other")
    [failure] = await cluster.service.failures()
    assert "secret" in failure.reason


async def test_a_stream_outlives_the_only_worker(cluster):
    await cluster.start_scheduler()
    worker = await cluster.add_worker()
    long = request(1, max_tokens=400)
    stream = await cluster.submit(long)
    await stream.read_until(lambda: stream.tokens)
    await worker.kill()

    [failure] = await cluster.service.failures()
    assert (failure.replica, failure.epoch) == (0, 1)
    cluster.service.set_replicas(list(cluster.replicas.values()))
    assert await cluster.service.failures() == [failure]
    status = await cluster.wait_for_status(lambda status: not status["serving"])
    assert (status["replicas"][0]["state"], status["waiting"]) == ("failed", 1)
    assert [(each["replica"], each["requests"]) for each in status["failovers"]] == [(0, 1)]

    await cluster.add_worker(epoch=2)
    await stream.check_answers(long)
    assert stream.serving() == [True, False, True]
    metrics = await cluster.metrics()
    assert metrics["podserve:failovers_total"] == metrics["podserve:resumed_requests_total"] == 1


async def test_a_hung_worker_is_reported(cluster):
    await cluster.start_scheduler(step_timeout=2)
    worker = await cluster.add_worker()
    worker.running.clear()
    stream = await cluster.submit(request(1))
    [failure] = await cluster.service.failures()
    assert "--step-timeout" in failure.reason
    await cluster.add_worker(id=1)
    await stream.check_answers(request(1))


async def test_a_new_scheduler_takes_over_warm_workers(cluster):
    await cluster.start_scheduler()
    await cluster.add_worker()
    long = request(1, max_tokens=400)
    stream = await cluster.submit(long)
    await stream.read_until(lambda: stream.tokens)
    await cluster.service.stop()

    await cluster.start_scheduler()
    long.MergeFrom(Request(output=stream.tokens[1], resumed=True))
    await (await cluster.submit(long)).check_answers(long)
    assert (await cluster.metrics())["podserve:failovers_total"] == 0


async def test_the_pages_of_an_ingress_that_leaves_are_freed(cluster):
    await cluster.start_scheduler()
    worker = await cluster.add_worker()
    worker.running.clear()
    stream = await cluster.submit(*(request(id, 400) for id in range(20)))
    status = await cluster.wait_for_status(lambda status: status["running"])
    assert status["waiting"] and status["replicas"][0]["kv_usage"]
    stream.call.cancel()
    await cluster.wait_for_status(lambda status: not status["running"] and not status["waiting"])
    worker.running.set()
    await cluster.wait_for_status(lambda status: not status["replicas"][0]["kv_usage"])


async def test_an_ingress_that_stops_reading_is_cut_off(cluster, monkeypatch):
    monkeypatch.setattr(ingress_stream, "MAX_BACKLOG_BYTES", 100_000)
    await cluster.start_scheduler()
    stream = await cluster.submit(request(1))
    await cluster.wait_for_status(lambda status: status["waiting"])
    # Each is answered with a refusal, and those fill the transport's buffers and then the backlog.
    flood = FromIngress(submissions=[{"requests": [Request(id=2)] * 20_000}])
    while (await cluster.metrics())["vllm:num_requests_waiting"]:
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await stream.call.write(flood)
        await asyncio.sleep(0.05)
    with pytest.raises(grpc.aio.AioRpcError) as cut:
        await stream.read_until(lambda: False)
    assert cut.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


async def test_metrics_count_the_whole_cluster(cluster):
    await cluster.start_scheduler()
    before = await cluster.metrics()
    for graph in ("model", "sample", "logprobs"):
        assert before[f"podserve:graph_runs_total {graph}"] == 0
    for id in range(2):
        worker = await cluster.add_worker(id)
        worker.heartbeat = Heartbeat(compilations=1, graph_runs={"model": 4}, starved_seconds=id)
    await (await cluster.submit(request(1), request(2))).check_answers(request(1), request(2))
    await (await cluster.submit(request(1))).check_answers(request(1))
    async with asyncio.timeout(120):
        while (metrics := await cluster.metrics())["podserve:graph_runs_total model"] < 8:
            await asyncio.sleep(0.02)

    expected = {
        "vllm:num_requests_running": 0,
        "vllm:kv_cache_usage_perc": 0,
        "vllm:cache_config_info 16 512": 1,
        "vllm:prompt_tokens_total": 120,
        "vllm:generation_tokens_total": 60,
        "vllm:prefix_cache_queries_total": 120,
        "vllm:prefix_cache_hits_total": 32,
        "vllm:request_success_total length": 3,
        "vllm:time_to_first_token_seconds_count": 3,
        "vllm:inter_token_latency_seconds_bucket +Inf": 57,
        "vllm:e2e_request_latency_seconds_count": 3,
        "vllm:request_queue_time_seconds_count": 3,
        "vllm:request_prompt_tokens_bucket 20.0": 0,
        "vllm:request_prompt_tokens_bucket 50.0": 3,
        "vllm:request_prompt_tokens_sum": 120,
        "vllm:request_generation_tokens_bucket 10.0": 0,
        "vllm:request_generation_tokens_bucket 20.0": 3,
        "vllm:request_generation_tokens_sum": 60,
        "podserve:compilations_after_warmup_total": 2,
        "podserve:graph_runs_total model": 8,
        "podserve:device_wait_seconds_total 1": 1,
        "podserve:replicas_ready": 2,
    }
    assert {name: metrics[name] for name in expected} == expected
    padded, padding = (
        sum(metrics[f"podserve:{name}_tokens_total {id}"] for id in range(2))
        for name in ("step", "padding")
    )
    assert padded - padding == 120 - 32 + 57
    first, between, whole = (
        metrics[f"vllm:{name}_seconds_sum"]
        for name in ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
    )
    assert first + between == pytest.approx(whole)


async def test_programs_and_weights_are_reported_for_every_worker_through_a_rebuild(cluster):
    async def programs():
        metrics = await cluster.metrics()
        return [metrics[f"podserve:programs_total {source}"] for source in ("compiled", "loaded")]

    async def run_replica(epoch, *counts):
        infos = []
        for rank, (compiled, loaded) in enumerate(counts):
            worker = StandInWorker(hello(), epoch)
            worker.heartbeat = Heartbeat(programs_compiled=compiled, programs_loaded=loaded)
            await cluster.stack.enter_async_context(worker)
            infos.append(WorkerInfo(worker.address, 7, "n", weight_bytes=2**33 + rank))
        cluster.service.set_replicas([ReplicaInfo(0, epoch, "ready", tuple(infos))])

    async def wait_for_programs(expected):
        async with asyncio.timeout(120):
            while await programs() != expected:
                await asyncio.sleep(0.02)

    await cluster.start_scheduler(nnodes=2, tensor_parallel_size=2)
    assert await programs() == [0, 0]
    await run_replica(1, (9, 0), (5, 4))
    await wait_for_programs([14, 4])
    await run_replica(2, (0, 9), (1, 8))
    await wait_for_programs([15, 21])
    status = await cluster.wait_for_status(lambda status: status["serving"])
    assert [each["weight_bytes"] for each in status["replicas"][0]["workers"]] == [2**33, 2**33 + 1]


async def test_scaling_to_zero_is_no_failure_and_attached_batches_count_apart(cluster, caplog):
    await cluster.start_scheduler()
    worker, service = await cluster.add_worker(), cluster.service
    service.set_scaling(ScalingInfo(0, 2, 0, 0.0))
    service.set_replicas([replace(cluster.replicas[0], leaving=True)])
    assert service.report_load().left == ((0, 1),)
    await worker.kill()
    await service.failures()
    stream = await cluster.submit(
        Request(id=1, prompt=[1], priority=BACKGROUND_PRIORITY, max_tokens=1)
    )
    status = await cluster.wait_for_status(lambda status: status["batch"]["waiting"])
    assert (status["serving"], status["standby"], status["waiting"]) == (False, True, 0)
    assert (status["replicas"][0]["state"], status["failovers"]) == ("leaving", [])
    metrics = await cluster.metrics()
    assert metrics["podserve:healthy"] == metrics["podserve:batch_requests_waiting"] == 1
    assert metrics["vllm:num_requests_waiting"] == metrics["podserve:failovers_total"] == 0
    assert metrics["podserve:autoscaling_max_replicas"] == 2
    await stream.read_until(stream.serving)
    assert stream.serving() == [True] and "failed" not in caplog.text


async def test_the_manual_lists_every_metric():
    manual = (Path(__file__).parents[3] / "docs" / "metrics.md").read_text()
    assert set(re.findall(r"^\| `(\w+:\w+)", manual, re.MULTILINE)) == {
        metric.name for metric in METRICS
    }
