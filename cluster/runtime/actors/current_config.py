"""The engine config that was deployed last. Ray restarts an actor with that of the launch."""

import pickle
from dataclasses import replace

from ...config.engine import EngineConfig
from ...config.settings import KEY_VARIABLES
from .context import DeploymentContext
from .registry import KV_STORE

_KEY = "engine-config"


def save_engine_config(context: DeploymentContext, engine_config: EngineConfig) -> None:
    """Its `deployment_name` must be the context's. The keys are left out: no reader needs them."""
    settings = engine_config.settings.model_copy(update={field: [] for field in KEY_VARIABLES})
    KV_STORE.put(context.kv_key(_KEY), pickle.dumps(replace(engine_config, settings=settings)))


def with_current_config(context: DeploymentContext) -> DeploymentContext:
    saved = KV_STORE.get(context.kv_key(_KEY))
    return replace(context, engine_config=pickle.loads(saved)) if saved else context
