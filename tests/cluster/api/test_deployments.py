"""One ingress in front of an old and a new deployment, as during a rolling update."""

import asyncio
import contextlib

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from podserve.cluster.api.app import build_app
from podserve.cluster.api.deployments import Deployment, DeploymentRouter
from podserve.cluster.scheduler_service.replica_info import SupervisorInfo
from tests.support.admin import BASE_TOKEN, admin_deployment
from tests.support.models import tiny_model
from tests.support.scripted_scheduler import until

pytestmark = pytest.mark.asyncio

OLD, NEW = BASE_TOKEN, BASE_TOKEN + 1


class Update:
    def __init__(self, old, new):
        self.old, self.new = Deployment(old.frontend, old), Deployment(new.frontend, new)
        self.router = DeploymentRouter(self.new, [self.old])
        transport = httpx2.ASGITransport(build_app(self.router))
        self.http = httpx2.AsyncClient(transport=transport, base_url="http://localhost")

    def set_ready(self, old, new, error=None):
        self.router.update(self.old, old > 0, old, None)
        self.router.update(self.new, new > 0, new, error)

    def post(self, **body):
        body = {"prompt": [5, 6], "max_tokens": 20, "return_token_ids": True} | body
        return asyncio.ensure_future(self.http.post("/v1/completions", json=body))


async def source_of(call):
    """Each deployment has a token of its own, and a reply must hold only one."""
    response = await call
    assert response.status_code == 200, response.text
    (token,) = set(response.json()["choices"][0]["token_ids"])
    return token


@contextlib.asynccontextmanager
async def rolling_update(**settings):
    async with (
        admin_deployment(tiny_model(), served_model_name=["both", "old"]) as old,
        admin_deployment(tiny_model(), served_model_name=["both", "new"], **settings) as new,
    ):
        new.worker.model._token = NEW
        old.scheduler.set_supervisor(SupervisorInfo(1, "node", "app@old"))
        update = Update(old, new)
        async with update.http:
            yield update


async def test_requests_spread_by_ready_replicas_and_keep_to_the_model_that_they_name():
    async with rolling_update() as update:
        update.set_ready(old=3, new=1)
        await update.old.control.post("/pause?mode=keep")
        await update.new.control.post("/pause?mode=keep")
        calls = [update.post(model="both") for _ in range(8)]
        await until(lambda: sum(d.frontend.open_requests for d in (update.old, update.new)) == 8)
        assert (await update.http.post("/resume")).is_success
        assert sorted([await source_of(call) for call in calls]) == [OLD] * 6 + [NEW] * 2
        for name, token in (("old", OLD), ("new", NEW)):
            assert await source_of(update.post(model=name)) == token
        models = (await update.http.get("/v1/models")).json()["data"]
        assert [model["id"] for model in models] == ["both", "new", "old"]

        metrics = text_string_to_metric_families((await update.http.get("/metrics")).text)
        (family,) = (each for each in metrics if each.name == "vllm:generation_tokens")
        counts = {sample.labels.get("deployment"): sample.value for sample in family.samples}
        assert counts == {None: 3 * 20, "app@old": 7 * 20}
        status = (await update.http.get("/status")).json()
        assert [each["deployment"] for each in status["other_deployments"]] == ["app@old"]
        refused = await update.http.post("/pause")
        assert refused.status_code == 503 and "rolling update" in refused.text

        update.set_ready(old=0, new=1)
        assert await source_of(update.post()) == NEW
        assert (await update.post(model="old")).status_code == 404


@pytest.mark.parametrize("succeeds", [True, False])
async def test_requests_wait_while_neither_admits_and_go_to_the_one_that_comes_up(succeeds):
    async with rolling_update(max_queued_requests=2) as update:
        update.set_ready(old=0, new=0)
        either, named = update.post(), update.post(model="new")
        await until(lambda: update.router._num_held == 2)
        assert (await update.post()).status_code == 429
        if succeeds:
            update.set_ready(old=0, new=1)
            assert await source_of(either) == await source_of(named) == NEW
        else:
            update.set_ready(old=1, new=0, error="The weights are cut.")
            assert await source_of(either) == OLD
            assert (await named).status_code == 503 and "are cut" in (await named).text
            assert (await update.http.post("/reset_prefix_cache")).is_success


async def test_the_wait_for_a_new_deployment_ends_at_the_recovery_timeout():
    async with rolling_update(recovery_timeout=0.05) as update:
        update.set_ready(old=0, new=0)
        response = await update.post()
        assert response.status_code == 503 and "--recovery-timeout" in response.text
