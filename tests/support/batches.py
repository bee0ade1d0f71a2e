"""Batch files for tests, an engine that computes nothing, and a store that acts as a bucket."""

import asyncio
import contextlib
import json
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pyarrow.parquet as pq
from fsspec.implementations.memory import MemoryFileSystem

from podserve.cluster.batch.inputs.batch_input import BatchInput
from podserve.cluster.batch.inputs.files import find_files
from podserve.cluster.batch.options import BatchOptions
from podserve.cluster.frontend.client.scheduler_client import SchedulerClient
from podserve.cluster.scheduler_service.replica_info import READY, ReplicaInfo, WorkerInfo
from podserve.cluster.scheduler_service.service import SchedulerService
from tests.support.admin import versioned_worker


def request(custom_id, url="/v1/completions", **body) -> dict:
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def as_lines(entries) -> str:
    """A string among the entries is a line as it stands."""
    lines = (e if isinstance(e, str) else json.dumps(e, ensure_ascii=False) for e in entries)
    return "".join(f"{line}\n" for line in lines)


def write_lines(path: Path, entries) -> Path:
    path.write_text(as_lines(entries), encoding="utf-8")
    return path


def index_input(*names, output=None, **options) -> BatchInput:
    files = find_files([*map(str, names)], output, print)
    return BatchInput.index(files, BatchOptions(**options))


def requests_of(source: BatchInput) -> list:
    return [item.request for item in source.read(lambda _: False)]


def read_table(location) -> list[dict]:
    with fsspec.open(str(location), "rb", expand=False) as file:
        return pq.ParquetFile(file).read(use_threads=False).to_pylist()


def read_rows(location) -> list[dict]:
    if str(location).endswith(".parquet"):
        return [json.loads(record["batch_row"]) for record in read_table(location)]
    with fsspec.open(str(location), "rb", compression="infer", expand=False) as file:
        return [json.loads(line) for line in file.read().splitlines()]


@contextlib.asynccontextmanager
async def stand_in_engine(engine_config):
    hello, scheduler = engine_config.hello("secret"), SchedulerService(engine_config, "secret")
    address = await scheduler.start("127.0.0.1")
    async with versioned_worker(hello) as worker:
        scheduler.set_state(engine_config.initial_state())
        scheduler.set_replicas([ReplicaInfo(0, 1, READY, (WorkerInfo(worker.address, 0, "", 0),))])
        client = SchedulerClient(hello, lambda: asyncio.sleep(0, address))
        yield SimpleNamespace(
            engine_config=engine_config,
            new_client=lambda: client,
            is_gone=lambda: False,
            scheduler=scheduler,
        )
        await scheduler.stop()


class Bucket(MemoryFileSystem):
    """Whole objects only. After `writes_left` changes, all fail, as if the writer had died."""

    protocol = ("bucket",)
    store: dict = {}  # noqa: RUF012 - fsspec shares it between instances
    pseudo_dirs: list = [""]  # noqa: RUF012
    writes_left = float("inf")
    # While this is set, every read and write fails as in an outage.
    is_away = False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def _open(self, path, mode="rb", **options):
        self._reach()
        if mode not in ("rb", "wb", "xb"):
            raise NotImplementedError(f"a bucket has no mode {mode}")
        if mode != "rb":
            self._spend()
        return super()._open(path, mode, **options)

    def cp_file(self, *paths, **options):
        self._spend()
        super().cp_file(*paths, **options)

    def rm_file(self, path):
        self._spend()
        super().rm_file(path)

    def _reach(self):
        if Bucket.is_away:
            raise ConnectionError("503 Service Unavailable")

    def _spend(self):
        self._reach()
        if Bucket.writes_left <= 0:
            raise PermissionError("403 Forbidden")
        Bucket.writes_left -= 1

    @classmethod
    def reset(cls):
        cls.store.clear()
        cls.pseudo_dirs[:] = [""]
        cls.writes_left, cls.is_away = float("inf"), False


fsspec.register_implementation("bucket", Bucket, clobber=True)
