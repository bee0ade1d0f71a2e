"""The `podserve` command. Only the module of the command that is named gets imported."""

import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import Annotated

import typer

from ...protos.errors import StartError
from .arguments import Command

# Each is a function of that name, in the module of that name.
_COMMANDS = {
    "serve": "Serve a model over an OpenAI-compatible HTTP API.",
    "batch": "Run a table of prompts, or requests in OpenAI's batch format.",
    "plan": "Report whether a deployment fits a TPU type, with no TPU and no weights.",
    "compile": "Fill the compile cache with a deployment's programs, with no TPU and no weights.",
    "manifest": "Print the KubeRay YAML of a deployment.",
    "status": "Show the replicas, load and recent failovers of a running server.",
    "stop": "End a server that was left running on a Ray cluster.",
    "bench": "Measure any OpenAI-style server under load.",
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command, and exits with its code."""
    # With telemetry on, the hub's client makes a request of its own before the first of ours.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    words = list(sys.argv[1:] if arguments is None else arguments)
    named = words[0] if words and words[0] in _COMMANDS else None
    # From `plan`, 1 is an answer: the deployment does not fit.
    error_code = 2 if named == "plan" else 1
    try:
        typer.main.get_command(_build_app(named)).main(words, prog_name="podserve")
    except StartError as error:
        print(f"podserve: {error}", file=sys.stderr)
        sys.exit(error_code)
    except Exception:
        traceback.print_exc()
        sys.exit(error_code)


def _build_app(named: str | None) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        # Rich's tables cut long flags short in a narrow terminal.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 110},
    )
    app.callback()(_podserve)
    for name, summary in _COMMANDS.items():
        if name == named:
            app.command(name, cls=Command)(getattr(import_module(f".{name}", __package__), name))
        else:
            app.command(name, help=summary)(lambda: None)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(metadata.version("podserve"))
        raise typer.Exit


_Version = typer.Option(
    "--version", callback=_print_version, is_eager=True, help="Print the version."
)


def _podserve(version: Annotated[bool, _Version] = False) -> None:
    """An OpenAI-compatible LLM server for TPU pod slices."""


if __name__ == "__main__":
    main()
