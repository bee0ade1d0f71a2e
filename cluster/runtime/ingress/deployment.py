"""The options that Serve runs the ingress with."""

from typing import Any

from ray import serve

from ...config.engine import EngineConfig
from ..placement.nodes import ingress_placement
from .actor import Ingress

# Serve's own limit would also hold up /health. The scheduler's queue is what refuses load.
_MAX_ONGOING_REQUESTS = 100_000
# These pile up at a proxy only while no ingress runs.
_MAX_QUEUED_AT_PROXY = 4096


def bind_ingress(
    engine_config: EngineConfig, deployment_name: str | None, runtime_env: dict[str, Any]
) -> serve.Application:
    """The first two arguments are those of `Ingress`."""
    deployment = serve.deployment(
        serve.ingress()(Ingress),
        name="ingress",
        num_replicas=engine_config.ingress_replicas,
        ray_actor_options=ingress_placement() | {"runtime_env": runtime_env},
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        max_queued_requests=_MAX_QUEUED_AT_PROXY,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=engine_config.settings.shutdown_timeout,
        health_check_period_s=3,
        max_constructor_retry_count=3,
        # The old ingresses serve until the new ones are ready, and for good if those fail.
        max_surge_percent=100,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(engine_config, deployment_name)
