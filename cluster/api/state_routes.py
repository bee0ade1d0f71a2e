"""The routes that show the server's state: its health, status, metrics and version."""

import asyncio
import json
from collections.abc import Iterable, Iterator

from fastapi import FastAPI, Response
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from ...protos.scheduler_pb2 import Description
from ..frontend.errors import ApiError, unavailable
from .deployments import Deployment, DeploymentRouter
from .http.responses import json_response

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def add_state_routes(app: FastAPI, router: DeploymentRouter) -> None:
    @app.get("/health", summary="200 if a replica is warm or a request starts one, else 503")
    async def health() -> Response:
        if router.current.frontend.draining:
            raise unavailable("The server is shutting down.")
        if not router.is_serving:
            raise unavailable("No replica is serving. /status says why.")
        return json_response({"status": "ok"})

    @app.get("/status", summary="The scheduler, the replicas and their load")
    async def status() -> Response:
        primary, *others = (json.loads(each.status_json) for each in await _describe(router))
        return json_response(primary | {"other_deployments": others})

    @app.get("/metrics", summary="The whole cluster's metrics, for Prometheus")
    async def metrics() -> Response:
        primary, *others = await _describe(router)
        text = generate_latest(_Merged(primary, others)) if others else primary.metrics_text
        return Response(text, media_type=_PROMETHEUS_TEXT)

    @app.get("/version", summary="podserve's version")
    async def show_version() -> Response:
        return json_response({"version": app.version})


async def _describe(router: DeploymentRouter) -> list[Description]:
    """The primary deployment, and then each other one whose scheduler answers."""

    async def describe_other(deployment: Deployment) -> Description | None:
        try:
            return await deployment.frontend.client.describe()
        except ApiError:
            return None

    primary = router.primary
    others = (describe_other(each) for each in router.deployments if each is not primary)
    found = await asyncio.gather(primary.frontend.client.describe(), *others)
    return [description for description in found if description is not None]


class _Merged(Collector):
    """The samples of the other deployments have the label `deployment`."""

    def __init__(self, primary: Description, others: Iterable[Description]) -> None:
        self._primary, self._others = primary, others

    def collect(self) -> Iterator[Metric]:
        parse = text_string_to_metric_families
        families = {family.name: family for family in parse(self._primary.metrics_text)}
        for other in self._others:
            label = {"deployment": json.loads(other.status_json)["deployment"] or "unknown"}
            for family in parse(other.metrics_text):
                samples, family.samples = family.samples, []
                merged = families.setdefault(family.name, family)
                merged.samples += [each._replace(labels=each.labels | label) for each in samples]
        yield from families.values()
