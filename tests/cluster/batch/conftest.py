"""Whole runs of a batch, on the real frontend and scheduler with a stand-in worker."""

import contextlib
from pathlib import Path

import pytest
from anyio.from_thread import start_blocking_portal

from podserve.cluster.api.serving import Serving
from podserve.cluster.batch import run
from podserve.cluster.batch.options import BatchOptions
from podserve.cluster.batch.stores import Location
from podserve.cluster.config.engine import build_engine_config
from podserve.cluster.config.parsing import parse_settings
from tests.support.batches import Bucket, read_rows, stand_in_engine, write_lines
from tests.support.models import tiny_model


class Batch:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", str(folder / "out.jsonl")
        # The bodies that reached the frontend in the last run, or None if no engine started.
        self.sent = None
        self.on_request = lambda body: None

    def run(self, entries=None, **flags):
        self.complete(entries, **flags)
        return self.rows()

    def complete(self, entries=None, **flags):
        """`flags` are those of the batch and of the engine."""
        if entries is not None:
            write_lines(self.input, entries)
        self.sent = None
        own = {name: flags.pop(name) for name in vars(BatchOptions()) if name in flags}
        settings = parse_settings({"model": str(tiny_model()), "max_model_len": 64}, flags)
        job = run.BatchRun([str(self.input)], self.output, BatchOptions(**own), False)
        job.complete(settings, attach=False)

    def rows(self):
        rows = read_rows(self.output)
        by_id = {row["custom_id"]: row for row in rows}
        assert len(by_id) == len(rows)
        return by_id

    def stored(self):
        place = Location.parse(self.output)
        return place.store.cat_file(place.path)

    def delete_a_row(self):
        Path(self.output).write_bytes(self.stored().partition(b"\n")[2])


@pytest.fixture(autouse=True)
def empty_bucket():
    Bucket.reset()


@pytest.fixture
def batch(request, tmp_path, monkeypatch):
    batch, complete = Batch(tmp_path), Serving.complete
    batch.output = getattr(request, "param", "{}/out.jsonl").format(tmp_path)

    @contextlib.contextmanager
    def start(settings, check):
        check(engine_config := build_engine_config(settings))
        batch.sent = []
        with (
            start_blocking_portal() as portal,
            portal.wrap_async_context_manager(stand_in_engine(engine_config)) as engine,
        ):
            batch.engine = engine
            yield engine

    async def note_and_complete(frontend, url, body, *rest, **options):
        batch.sent.append(body)
        batch.on_request(body)
        return await complete(frontend, url, body, *rest, **options)

    monkeypatch.setattr(run, "start_engine", start)
    monkeypatch.setattr(Serving, "complete", note_and_complete)
    return batch
