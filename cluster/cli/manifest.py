"""`podserve manifest`."""

import sys
from typing import Annotated, Literal

import typer

from ...protos.errors import StartError
from ..batch.options import BatchOptions
from ..config.settings import Settings
from ..kube.config import ManifestConfig
from ..kube.manifests import ray_job, ray_service
from . import batch_flags
from .flags import engine_flags

_KIND = typer.Option(help="A RayService, or a RayJob that runs a batch.")
_IMAGE = typer.Option(help="The image of every pod, built from deploy/Dockerfile.")
_NAME = typer.Option(help="The resource's name.", show_default="podserve, or podserve-batch")
_NAMESPACE = typer.Option(help="The resource's namespace.", show_default="kubectl's")
_SECRET = typer.Option(
    help="The Secret with the keys api-key, admin-key, hf-token and redis-password."
)
_ACCOUNT = typer.Option(help="The Kubernetes service account of the pods, for access to buckets.")
_CLAIM = typer.Option(
    help="A ReadWriteMany volume claim for the model cache.", show_default="each node's disk"
)
_REDIS = typer.Option(metavar="HOST:PORT", help="A Redis, which lets the cluster outlive its head.")
_SPOT = typer.Option("--spot", help="Run the TPU pods on spot slices.")
_SLICES = typer.Option(min=1, help="The slices to ask for with --replicas auto.", show_default="1")


@engine_flags
def manifest(
    settings: Settings,
    kind: Annotated[Literal["service", "job"], _KIND] = "service",
    input_file: Annotated[list[str] | None, batch_flags.INPUT] = None,
    output_file: Annotated[str | None, batch_flags.OUTPUT] = None,
    prompt_column: batch_flags.PromptColumn = None,
    id_column: batch_flags.IdColumn = None,
    request_defaults: batch_flags.RequestDefaults = None,
    max_error_rate: batch_flags.MaxErrorRate = None,
    retry_errors: batch_flags.RetryErrors = False,
    image: Annotated[str | None, _IMAGE] = None,
    name: Annotated[str | None, _NAME] = None,
    namespace: Annotated[str | None, _NAMESPACE] = None,
    secret: Annotated[str, _SECRET] = "podserve",
    service_account: Annotated[str | None, _ACCOUNT] = None,
    cache_claim: Annotated[str | None, _CLAIM] = None,
    redis_address: Annotated[str | None, _REDIS] = None,
    spot: Annotated[bool, _SPOT] = False,
    slices: Annotated[int | None, _SLICES] = None,
) -> None:
    """Print the KubeRay YAML of a deployment. It needs no network and no model files."""
    usual_name = "podserve" if kind == "service" else "podserve-batch"
    config = ManifestConfig(
        settings.at_max_replicas() if kind == "job" else settings,
        name=usual_name if name is None else name,
        image="podserve:latest" if image is None else image,
        secret=secret,
        namespace=namespace,
        service_account=service_account,
        cache_claim=cache_claim,
        redis_address=redis_address,
        spot=spot,
        slices=slices,
    )
    options = batch_flags.parse_batch_options(
        prompt_column, id_column, request_defaults, max_error_rate, retry_errors
    )
    if kind == "job" and input_file and output_file:
        print(ray_job(config, input_file, output_file, options), end="")
    elif kind == "service" and not input_file and output_file is None and options == BatchOptions():
        print(ray_service(config), end="")
    else:
        raise StartError(
            "--kind job needs both -i and -o. A service takes neither, nor a batch's other flags."
        )
    if kind == "job" and settings.autoscales:
        _warn(f"A job does not scale, and runs --max-replicas {settings.max_replicas}.")
    if image is None:
        _warn(f"No --image was given, so the pods name {config.image}, which is a placeholder.")


def _warn(text: str) -> None:
    print(f"podserve: {text}", file=sys.stderr)
