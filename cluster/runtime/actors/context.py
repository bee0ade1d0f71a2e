"""What every actor of one deployment is given."""

import hashlib
import json
import secrets
from dataclasses import dataclass, field
from typing import Self

from ray.util.placement_group import PlacementGroup

from ....protos.handshake_pb2 import Hello
from ....worker.files.serialization import deserialize_files
from ...config.engine import EngineConfig
from ...config.http_settings import HTTP_ONLY
from ...config.settings import SCALING_FIELDS

# No worker reads these, so new values keep the warm workers. Any other setting replaces them.
NOT_OF_WORKERS = {
    # The ingress's.
    *HTTP_ONLY,
    *("disable_log_requests", "served_model_name", "allowed_media_domains", "seed"),
    *("chat_template", "default_chat_template_kwargs"),
    *("tool_call_parser", "enable_auto_tool_choice", "reasoning_parser"),
    *("generation_config", "override_generation_config"),
    # The scheduler's and the supervisor's.
    *("max_queued_requests", "step_timeout", "startup_timeout", "recovery_timeout"),
    *("replicas", *SCALING_FIELDS),
}


@dataclass(frozen=True)
class DeploymentContext:
    # Begins the name of each of the deployment's actors and placement groups.
    name: str
    engine_config: EngineConfig
    # The Serve application in front of it. None for a batch job's own workers.
    application: str | None
    # A placement group of the launcher's, which Ray removes when the launcher's process ends.
    lease: PlacementGroup | None
    secret: str = field(repr=False)
    # Passed as an argument, because Ray's dashboard shows a runtime environment.
    hub_environment: dict[str, str] = field(repr=False)

    @classmethod
    def create(
        cls,
        engine_config: EngineConfig,
        application: str | None,
        lease: PlacementGroup | None = None,
    ) -> Self:
        if application is None:
            name = f"job-{secrets.token_hex(8)}"
        else:
            name = deployment_name(application, engine_config)
        return cls(
            name,
            engine_config,
            application,
            lease,
            secrets.token_hex(32),
            _hub_environment(engine_config),
        )

    @property
    def hello(self) -> Hello:
        return self.engine_config.hello(self.secret)

    def kv_key(self, name: str) -> str:
        """For the GCS's store. An earlier deployment of the same name had other keys."""
        return f"{self.name}/{self.secret[:8]}/{name}"


def deployment_name(application: str, engine_config: EngineConfig) -> str:
    """Another model, revision or flag of the workers gives another name, and so other workers."""
    settings = engine_config.settings.model_dump(mode="json", exclude=NOT_OF_WORKERS)
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    digest.update(engine_config.hello("").SerializeToString(deterministic=True))
    digest.update(b"".join(adapter.digest for adapter in engine_config.loras))
    return f"{application}@{digest.hexdigest()[:16]}"


def _hub_environment(engine_config: EngineConfig) -> dict[str, str]:
    sources = [engine_config.files, engine_config.tokenizer_files]
    sources += filter(None, [engine_config.draft_files])
    sources += [deserialize_files(adapter.files) for adapter in engine_config.loras]
    allowed = engine_config.settings.allowed_weights_path
    may_use_hub = any(path.startswith("hf://") for path in allowed)
    if not may_use_hub and all(files.kind != "hub" for files in sources):
        return {}
    from huggingface_hub import get_token

    return {"HF_TOKEN": token} if (token := get_token()) else {}
