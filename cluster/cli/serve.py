"""`podserve serve`."""

import os
import sys
from typing import Annotated, Any

import typer

from ..config.settings import Settings
from .flags import engine_flags

_Detach = typer.Option(
    "--detach", help="Return once it is warm, and leave it running on the Ray cluster."
)


@engine_flags
def serve(settings: Settings, detach: Annotated[bool, _Detach] = False) -> None:
    """Serve a model over an OpenAI-compatible HTTP API.

    It joins the Ray cluster at --ray-address or RAY_ADDRESS, or else starts a private local one.
    Ctrl-C or SIGTERM ends it once its open requests have finished, or after --shutdown-timeout.
    """
    _hide_torch()
    from ..runtime.launcher.server import run_server

    run_server(settings, detach)


def _hide_torch() -> None:
    """transformers imports it to read a config: seconds for which every other part would wait."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
