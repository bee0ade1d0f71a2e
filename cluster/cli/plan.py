"""`podserve plan`."""

import json
from typing import Annotated

import typer

from ..settings import Settings
from .flags import engine_flags


@engine_flags
def plan(
    settings: Settings,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Compile only the largest graph of each kind.")
    ] = False,
) -> None:
    """Compile a deployment for a TPU type, with no TPU and no weights, and report on it.

    Exits with 1 if it does not fit, and names what would.
    """
    from rich.console import Console

    from ..plan.display import show
    from ..plan.report import make_plan

    errors = Console(stderr=True, markup=False, highlight=False)
    with errors.status("reading config.json") as status:
        # A log or a pipe gets lines in place of a spinner.
        progress = status.update if errors.is_terminal else errors.print
        report = make_plan(settings, quick, progress)
    if as_json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        show(report, Console(markup=False, highlight=False, emoji=False))
    if not report.fits:
        raise typer.Exit(1)
