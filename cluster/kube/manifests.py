"""A deployment as a KubeRay RayService or RayJob."""

import hashlib
import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from ...protos.errors import StartError
from ..batch.options import BatchOptions
from ..config.http_settings import HTTP_ONLY
from ..config.settings import flag_name
from .config import ManifestConfig
from .locations import check_input, check_output, refuse_password
from .pods import Json, job_cluster, job_submitter, service_cluster
from .yaml_dump import to_yaml

_JOB_RETRIES = 6
# How often the submitter is started again before the job counts as failed.
_SUBMITTER_RETRIES = 2
# The time that each attempt waits for all of its pods, while it holds those that it has.
_JOB_START_SECONDS = 3600


def ray_service(config: ManifestConfig) -> str:
    serve_config = to_yaml(_serve_config(config))
    digest = hashlib.sha256(serve_config.encode()).hexdigest()[:16]
    spec = {
        "serveConfigV2": serve_config,
        "excludeHeadPodFromServeSvc": True,
        # After an upgrade, the old cluster keeps its open streams for this long.
        "rayClusterDeletionDelaySeconds": config.settings.shutdown_timeout,
        "rayClusterConfig": service_cluster(config, digest),
    }
    needs = f"# The pods start once the Secret {config.secret} exists, with the key api-key.\n"
    if config.settings.allow_unauthenticated:
        needs = f"# Anyone may call it, unless the Secret {config.secret} has the key api-key.\n"
    if config.settings.enable_admin_api:
        needs += "# The pods also wait for its key admin-key, which opens the admin API.\n"
    needs += "# A gated model also needs its key hf-token.\n"
    return needs + _resource("RayService", config, spec)


def ray_job(
    config: ManifestConfig, input_files: Sequence[str], output_file: str, options: BatchOptions
) -> str:
    _check_job(config, input_files, output_file, options)
    arguments = dict(config.engine_arguments)
    inputs = [word for name in input_files for word in ("-i", name)]
    words = ["podserve", "batch", arguments.pop("model"), *inputs, "-o", output_file]
    unset = asdict(BatchOptions())
    arguments |= {name: value for name, value in asdict(options).items() if value != unset[name]}
    spec = {
        "entrypoint": _command([*words, *_flags(arguments)]),
        # Each retry gets a new cluster, and resumes from the output.
        "backoffLimit": _JOB_RETRIES,
        "preRunningDeadlineSeconds": _JOB_START_SECONDS,
        "shutdownAfterJobFinishes": True,
        "submitterConfig": {"backoffLimit": _SUBMITTER_RETRIES},
        "submitterPodTemplate": job_submitter(config),
        "rayClusterSpec": job_cluster(config),
    }
    needs = f"# A gated model needs the Secret {config.secret}, with the key hf-token.\n"
    return needs + _resource("RayJob", config, spec)


def _resource(kind: str, config: ManifestConfig, spec: Json) -> str:
    names = {"name": config.name, "namespace": config.namespace}
    metadata = {key: value for key, value in names.items() if value}
    resource = {"apiVersion": "ray.io/v1", "kind": kind, "metadata": metadata, "spec": spec}
    return _compile_cache_comment(config) + to_yaml(resource)


def _compile_cache_comment(config: ManifestConfig) -> str:
    location = config.engine_arguments.get("compile_cache")
    if location is None:
        return "# Every new TPU pod compiles. --compile-cache URL or --cache-claim saves that.\n"
    return (
        "# Whoever may write to the compile cache can run code in the pods.\n" if location else ""
    )


def _serve_config(config: ManifestConfig) -> Json:
    device = "cpu" if config.settings.device == "cpu" else "tpu"
    chosen = {"device": device, "ingress_replicas": config.ingress_replicas}
    ingress = {"name": "ingress", "max_replicas_per_node": 1, "ray_actor_options": {"num_cpus": 1}}
    application = {
        "name": "podserve",
        "route_prefix": "/",
        "import_path": "podserve.cluster.runtime.app:build_application",
        "args": config.engine_arguments | chosen,
        "deployments": [ingress],
    }
    return {
        "proxy_location": "EveryNode",
        "http_options": {"host": "0.0.0.0", "port": config.settings.port},
        "applications": [application],
    }


def _check_job(
    config: ManifestConfig, input_files: Sequence[str], output_file: str, options: BatchOptions
) -> None:
    for name in input_files:
        check_input(name, config.claim_path)
    check_output(output_file, config.claim_path)
    refuse_password("--request-defaults", json.dumps(options.request_defaults))
    if output_file in input_files:
        raise StartError(f"The output {output_file} is the input. Name another file.")
    if config.redis_address:
        raise StartError(
            "--redis-address is for a service. A job that loses its head is retried, and resumes."
        )
    for field in sorted(config.settings.model_fields_set.intersection(HTTP_ONLY)):
        raise StartError(f"{flag_name(field)} is for a service. A job serves no HTTP.")


def _flags(arguments: dict[str, Any]) -> Iterator[str]:
    for field, value in arguments.items():
        if isinstance(value, bool):
            yield flag_name(field if value else f"no_{field}")
            continue
        for each in value if isinstance(value, list) else [value]:
            text = each if isinstance(each, str) else json.dumps(each)
            if text.startswith("-"):
                yield f"{flag_name(field)}={text}"
            elif each is not None:
                yield from (flag_name(field), text)


def _command(words: list[str]) -> str:
    """Kubernetes expands $(NAME) and $$ before the shell sees quotes, so each $ ends its quote."""
    return shlex.join(words).replace("$", "$''")
