"""One run of `podserve batch`, from its flags to its summary."""

import asyncio
import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

from ...protos.engine_state_pb2 import EngineState
from ..config.engine import EngineConfig
from ..config.http_settings import HTTP_ONLY
from ..config.settings import Settings, flag_name
from ..runtime.launcher.engine import Engine, attach_engine, start_engine
from ..runtime.launcher.interrupts import raise_if_interrupted
from .dispatch import open_dispatcher
from .error_rate import error_rate_failure
from .inputs.batch_input import BatchInput
from .inputs.files import find_files
from .job import BatchLoop
from .options import BatchOptions
from .outputs.fingerprint import Fingerprint
from .outputs.output_file import OutputFile, open_output
from .outputs.resume import ResumeScan
from .outputs.row_counts import RowCounts
from .pinned_state import PinnedState
from .progress import BatchProgress, failure, print_status, summarize
from .retries import StoreRetries
from .stores import BatchError, Location

_RAY_WORKING_FOLDERS = "/runtime_resources/working_dir_files/"
_UNWRITTEN_FORMATS = (".csv", ".tsv", ".xlsx")


class _NothingLeft(Exception):
    """Stops the start of an engine that would have no work."""


class BatchRun:
    _counts: RowCounts
    _output: OutputFile
    _fingerprint: Fingerprint
    _state: EngineState

    def __init__(
        self, input_names: Sequence[str], output_name: str, options: BatchOptions, overwrite: bool
    ) -> None:
        self._target = Location.parse(output_name)
        if output_name.lower().endswith(_UNWRITTEN_FORMATS):
            raise BatchError(
                f"The output {self._target.name} is named as a spreadsheet, which a batch does not "
                "write. End its name in .parquet for a table, or in .jsonl."
            )
        if self._target.is_local and _RAY_WORKING_FOLDERS in os.path.realpath(self._target.path):
            raise BatchError(
                f"{output_name} is in the job's working folder, which Ray may delete after it. "
                "Give a URL such as gs://, or an absolute path outside that folder."
            )
        self._source = BatchInput.index(
            find_files(input_names, self._target, print_status), options
        )
        self._overwrite = overwrite
        self._retries = StoreRetries()
        self._closing = ExitStack()
        self._pace: str | None = None
        # Why the batch stopped at --max-error-rate, if it did.
        self._failure: str | None = None

    def complete(self, settings: Settings, attach: bool) -> None:
        """Returns once every entry has a row. Raises BatchError if it stops short or fails."""
        with self._closing, suppress(_NothingLeft):
            if attach:
                with attach_engine(settings.ray_address) as engine:
                    _check_attached(settings, engine.engine_config)
                    self._resume(engine.engine_config, engine.state())
                    asyncio.run(self._answer_all(engine, background=True))
            else:
                _note_unused(settings)
                with start_engine(settings, check=self._resume) as engine:
                    asyncio.run(self._answer_all(engine, background=False))
        if not self._counts.is_complete and not self._failure:
            raise BatchError(
                f"Stopped with {self._counts.rows:,} of {self._counts.size:,} rows stored. Run "
                f"it again{', without --overwrite,' if self._overwrite else ''} to resume."
            )
        cause = self._failure or self._error_rate_failure() or failure(self._counts)
        print(summarize(self._counts, self._target.name, self._pace, bool(cause)), flush=True)
        if cause:
            raise BatchError(cause)

    def _error_rate_failure(self) -> str | None:
        return error_rate_failure(self._counts, self._source.options.max_error_rate)

    def _resume(self, engine_config: EngineConfig, state: EngineState | None = None) -> None:
        source = self._source
        if _task(engine_config) == "classify" and source.has_bare_prompts:
            raise BatchError(
                "This model is a reranker, and scores each prompt for a query. Give that with "
                """--request-defaults '{"query": "..."}'."""
            )
        self._state = state or engine_config.initial_state()
        self._fingerprint = Fingerprint.of(engine_config, self._state)
        new_scan = partial(ResumeScan, source, self._fingerprint)
        self._output = open_output(self._target, new_scan, self._retries, self._overwrite)
        self._closing.callback(self._output.close)
        self._counts = self._output.resume.counts
        done = f", of which {self._counts.rows:,} are done already" if self._counts.rows else ""
        print_status(f"The input {source.name} has {source.size:,} requests{done}.")
        _note_dropped(self._output.resume)
        self._failure = self._error_rate_failure()
        if self._counts.is_complete or self._failure:
            raise _NothingLeft

    async def _answer_all(self, engine: Engine, background: bool) -> None:
        async with open_dispatcher(engine, background) as dispatcher:
            embeds = _task(engine.engine_config) == "embed"
            pinned = PinnedState(self._state, dispatcher.engine)
            job = BatchLoop(
                self._source,
                self._fingerprint,
                self._output,
                dispatcher,
                self._retries,
                pinned,
                embeds,
            )
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, job.stop)
            raise_if_interrupted()
            with BatchProgress(self._counts) as progress:
                await job.run(progress)
            self._pace, self._failure = progress.pace(), job.failure


def _task(engine_config: EngineConfig) -> str:
    return engine_config.spec.pooling.task if engine_config.spec.pooling else "generate"


def _check_attached(settings: Settings, served: EngineConfig) -> None:
    """A flag cannot change a server that runs already, so it must agree with that server."""
    theirs = served.settings.model_dump(mode="json")
    for field, value in settings.given().items():
        if field == "model" and value not in (theirs["model"], *served.served_names):
            raise BatchError(
                f"The server on this cluster has {theirs['model']}, not {value}. Leave the model "
                "out, or leave out --attach to start workers of the batch's own."
            )
        if field not in ("model", "ray_address") and value != theirs[field]:
            raise BatchError(
                f"{flag_name(field)} {value} is not the setting of the server that --attach "
                "uses. Leave out one of the two flags."
            )


def _note_dropped(resume: ResumeScan) -> None:
    counts = {
        "Rows to replace, since their requests have changed": resume.changed,
        "Rows to remove, since their requests have left the input": resume.removed,
        "Errors to try again": resume.retried,
    }
    for kind, count in counts.items():
        if count:
            print_status(f"{kind}: {count:,}.")


def _note_unused(settings: Settings) -> None:
    """A --config file is often shared with a server, so these are no reason to refuse."""
    if unused := [flag_name(field) for field in HTTP_ONLY if field in settings.model_fields_set]:
        print_status(f"A batch serves no HTTP, so it has no use for {', '.join(unused)}.")
