"""The Serve application. `build_application` is the import path for `serve deploy` and KubeRay."""

import logging
from collections.abc import Mapping
from typing import Any

from ray import serve

from ..blueprint import Blueprint, build_blueprint
from ..settings import parse_settings
from .front_door import serve_environment
from .ingress import Ingress
from .local_ray import DRAIN_SECONDS
from .logs import publish_logs
from .preparation import fit_to_cluster, with_keys
from .survey import ingress_placement

logger = logging.getLogger(__name__)

# Serve's own limit would also hold up /health. The scheduler's queue is what refuses load.
_OPEN_CONNECTIONS = 100_000
# These pile up at a proxy only while no ingress runs.
_QUEUED_AT_PROXY = 4096


def build_application(args: Mapping[str, Any]) -> serve.Application:
    """`args` holds engine flags, spelled with dashes or underscores."""
    blueprint = build_blueprint(with_keys(fit_to_cluster(parse_settings(args))))
    publish_logs()
    for notice in blueprint.notices:
        logger.warning(notice)
    return bind_ingress(blueprint, None, serve_environment(inherited=False))


def bind_ingress(
    blueprint: Blueprint, launched: str | None, environment: dict[str, Any]
) -> serve.Application:
    deployment = serve.deployment(
        serve.ingress()(Ingress),
        name="ingress",
        num_replicas=blueprint.settings.ingress_replicas,
        ray_actor_options=ingress_placement() | {"runtime_env": environment},
        max_ongoing_requests=_OPEN_CONNECTIONS,
        max_queued_requests=_QUEUED_AT_PROXY,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        health_check_period_s=3,
        max_constructor_retry_count=3,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(blueprint, launched)
