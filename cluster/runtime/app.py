"""The Serve application. `build_application` is the import path for `serve deploy` and KubeRay."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import ray
from ray import serve

from ..config.engine import build_engine_config
from ..config.settings import KEY_VARIABLES
from .actors.logs import publish_logs
from .authentication import parse_serve_arguments, require_key, with_keys
from .ingress.deployment import bind_ingress
from .placement.nodes import with_cluster_tpu
from .retries import retry_transient
from .serve_control import serve_runtime_env, with_proxy_address

logger = logging.getLogger(__name__)


def build_application(args: Mapping[str, Any]) -> serve.Application:
    """`args` holds engine flags, spelled with dashes or underscores."""
    publish_logs()
    settings = with_keys(with_proxy_address(parse_serve_arguments(args)))
    require_key(settings)
    shown = ray.get_runtime_context().runtime_env.env_vars() if ray.is_initialized() else {}
    for field, variable in KEY_VARIABLES.items():
        if variable in shown:
            logger.warning(
                "Ray's dashboard shows the %s of a runtime_env. Set it on the nodes instead, or "
                "name a file of keys in %s_file.",
                variable,
                field,
            )
    build = partial(build_engine_config, with_cluster_tpu(settings))
    engine_config = retry_transient(build, settings.startup_timeout)
    for notice in (*engine_config.notices, *engine_config.parallel_config.notices):
        logger.warning(notice)
    return bind_ingress(engine_config, None, serve_runtime_env())
