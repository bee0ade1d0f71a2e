"""podserve:http_requests_total, from two ingresses and a real scheduler that has no replica."""

import asyncio
from contextlib import AsyncExitStack

import httpx2
import pytest
import pytest_asyncio
from prometheus_client.parser import text_string_to_metric_families

from podserve.cluster.api.app import build_app
from podserve.cluster.api.deployments import Deployment, DeploymentRouter
from podserve.cluster.config.engine import build_engine_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.frontend.client.scheduler_client import SchedulerClient
from podserve.cluster.frontend.frontend import Frontend
from podserve.cluster.scheduler_service.service import SchedulerService
from tests.support.models import tiny_model
from tests.support.scripted_scheduler import PATIENCE, until

pytestmark = pytest.mark.asyncio(loop_scope="module")


class Cluster:
    def __init__(self, stack):
        settings = {"model": str(tiny_model()), "api_key": ["key"], "allowed_origins": ["http://a"]}
        self.config = build_engine_config(parse_settings(settings))
        self.stack = stack

    async def start_scheduler(self):
        self.scheduler = SchedulerService(self.config, "secret")
        self.stack.push_async_callback(self.scheduler.stop)
        self.address = await self.scheduler.start("127.0.0.1")

    async def add_ingress(self):
        frontend = Frontend(self.config, SchedulerClient(self.config.hello("secret"), self._locate))
        frontend.client.start()
        self.stack.push_async_callback(frontend.close)
        transport = httpx2.ASGITransport(
            build_app(DeploymentRouter(Deployment(frontend))), raise_app_exceptions=False
        )
        http = httpx2.AsyncClient(transport=transport, base_url="http://localhost")
        http.headers["authorization"] = "Bearer key"
        return frontend, await self.stack.enter_async_context(http)

    async def _locate(self):
        return self.address


async def counts_after(http, total):
    """Leaves out the scrapes that it makes itself."""
    async with asyncio.timeout(PATIENCE):
        while True:
            reply = await http.get("/metrics")
            counts = {
                (sample.labels["route"], int(sample.labels["status"])): sample.value
                for family in text_string_to_metric_families(reply.text * reply.is_success)
                for sample in family.samples
                if sample.name == "podserve:http_requests_total"
                and sample.labels["route"] != "/metrics"
            }
            if sum(counts.values()) >= total:
                return counts
            await asyncio.sleep(0.05)


@pytest_asyncio.fixture(loop_scope="module")
async def cluster():
    async with AsyncExitStack() as stack:
        cluster = Cluster(stack)
        await cluster.start_scheduler()
        yield cluster


async def test_every_reply_of_every_ingress_counts_once_under_a_declared_route(cluster):
    (frontend, first), (_, second) = await cluster.add_ingress(), await cluster.add_ingress()
    for index, http in enumerate([first, second, second]):
        await http.get("/version")
        await http.get(f'/nowhere/{index}"%0A')
        await http.get(f"/v1/models/a/{index}")
    await first.get("/health")
    await first.get("/v1/messages")
    await first.post("/v1/completions", json={})
    await first.post("/v1/completions", json={}, headers={"authorization": "wrong"})
    preflight = {"origin": "http://a", "access-control-request-method": "POST"}
    await first.options("/tokenize", headers=preflight)

    waiting = asyncio.create_task(first.post("/v1/completions", json={"prompt": "a"}))
    await until(lambda: frontend.client.accepted_requests)
    waiting.cancel()
    frontend.generate = None
    await first.post("/v1/completions", json={"prompt": "a"})

    assert await counts_after(second, 16) == {
        ("/version", 200): 3,
        ("other", 404): 3,
        ("/v1/models/{name}", 404): 3,
        ("/health", 503): 1,
        ("/v1/messages", 405): 1,
        ("/tokenize", 200): 1,
        **{("/v1/completions", status): 1 for status in (400, 401, 499, 500)},
    }


async def test_replies_while_the_scheduler_is_away_reach_its_successor(cluster):
    await cluster.scheduler.stop()
    _, http = await cluster.add_ingress()
    await http.get("/status")
    await cluster.start_scheduler()
    assert await counts_after(http, 1) == {("/status", 503): 1}
