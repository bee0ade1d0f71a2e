"""`podserve serve`."""

from typing import Annotated

import typer

from ..settings import Settings
from .flags import engine_flags

_Detach = typer.Option(
    "--detach", help="Return once it is warm, and leave it running on the Ray cluster."
)


@engine_flags
def serve(settings: Settings, detach: Annotated[bool, _Detach] = False) -> None:
    """Serve a model over an OpenAI-compatible HTTP API.

    It joins the Ray cluster at --ray-address or RAY_ADDRESS, or else starts a private local one.
    Ctrl-C or SIGTERM ends it once its open requests have finished.
    """
    from ..runtime.server import run_server

    run_server(settings, detach)
