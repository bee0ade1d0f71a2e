"""`podserve batch`."""

from typing import Annotated

import typer

from ..config.settings import Settings
from ..runtime.launcher.interrupts import interrupt_on_signals, interruptible
from . import batch_flags
from .flags import engine_flags

_ATTACH = typer.Option(
    "--attach", help="Use the podserve that serves on this Ray cluster, behind its live traffic."
)
_OVERWRITE = typer.Option("--overwrite", help="Replace OUT, instead of resuming from it.")


@engine_flags
def batch(
    settings: Settings,
    input_file: Annotated[list[str], batch_flags.INPUT],
    output_file: Annotated[str, batch_flags.OUTPUT],
    prompt_column: batch_flags.PromptColumn = None,
    id_column: batch_flags.IdColumn = None,
    request_defaults: batch_flags.RequestDefaults = None,
    max_error_rate: batch_flags.MaxErrorRate = None,
    retry_errors: batch_flags.RetryErrors = False,
    attach: Annotated[bool, _ATTACH] = False,
    overwrite: Annotated[bool, _OVERWRITE] = False,
) -> None:
    """Run a table of prompts, or requests in OpenAI's batch format. Run it again to resume."""
    options = batch_flags.parse_batch_options(
        prompt_column, id_column, request_defaults, max_error_rate, retry_errors
    )
    interrupt_on_signals()
    with interruptible():
        from ..batch.run import BatchRun

        BatchRun(input_file, output_file, options, overwrite).complete(settings, attach)
