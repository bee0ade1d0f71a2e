"""The flags that `podserve batch` has, and that `podserve manifest` passes on to it."""

from typing import Annotated, Any

import orjson
import typer

from ...protos.errors import StartError
from ..batch.options import BatchOptions

INPUT = typer.Option(
    *("--input-file", "--input", "-i"),
    metavar="IN",
    help="A batch's requests, as JSON lines, Parquet, CSV or TSV: a file, a folder or a quoted "
    "pattern, as a path or a URL like gs://. It may be given several times.",
)
OUTPUT = typer.Option(
    *("--output-file", "--output", "-o"),
    metavar="OUT",
    help="Where a batch's rows go, as a path or a URL: JSON lines, or a table in OUT.parquet.",
)
_PROMPT_COLUMN = typer.Option(
    metavar="NAME", help="The column that holds the prompts.", show_default="prompt or messages"
)
_ID_COLUMN = typer.Option(
    metavar="NAME", help="The column that holds the ids.", show_default="custom_id or id"
)
_REQUEST_DEFAULTS = typer.Option(
    metavar="JSON", help='Fields for each request that lacks them, such as {"max_tokens": 64}.'
)
_MAX_ERROR_RATE = typer.Option(
    metavar="X", help="Stop and fail once more than this share of the rows, 0 to 1, are errors."
)
_RETRY_ERRORS = typer.Option("--retry-errors", help="Run the requests with an error row again.")

PromptColumn = Annotated[str | None, _PROMPT_COLUMN]
IdColumn = Annotated[str | None, _ID_COLUMN]
RequestDefaults = Annotated[str | None, _REQUEST_DEFAULTS]
MaxErrorRate = Annotated[float | None, _MAX_ERROR_RATE]
RetryErrors = Annotated[bool, _RETRY_ERRORS]


def parse_batch_options(
    prompt_column: str | None,
    id_column: str | None,
    request_defaults: str | None,
    max_error_rate: float | None,
    retry_errors: bool,
) -> BatchOptions:
    if prompt_column is not None and not prompt_column.strip():
        raise StartError("--prompt-column must not be empty.")
    if max_error_rate is not None and not 0 <= max_error_rate <= 1:
        raise StartError(
            f"--max-error-rate {max_error_rate:g}: it must be from 0 to 1, such as 0.05 for 5%."
        )
    defaults = {} if request_defaults is None else _parse_defaults(request_defaults)
    return BatchOptions(prompt_column, id_column, defaults, max_error_rate, retry_errors)


def _parse_defaults(text: str) -> dict[str, Any]:
    rule = """--request-defaults must be a JSON object, such as '{"max_tokens": 64}'"""
    try:
        defaults = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise StartError(f"{rule}: {error.msg} at character {error.pos + 1}.") from None
    if not isinstance(defaults, dict):
        raise StartError(f"{rule}.")
    for name in sorted(defaults.keys() & {"prompt", "custom_id", "method", "body"}):
        raise StartError(
            f"--request-defaults cannot set {name}. It takes url, and the fields of a request's "
            "body other than the prompt."
        )
    if not isinstance(defaults.get("messages", []), list):
        raise StartError("--request-defaults: messages must be a list of messages.")
    return defaults
