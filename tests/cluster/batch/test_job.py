"""The job's loop, in front of a frontend that does what each test says."""

import asyncio
import io
import json
import re
import shutil
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from rich.console import Console
from yarl import URL

from podserve.cluster.batch import dispatch, progress, retries
from podserve.cluster.batch.dispatch import Dispatcher, open_dispatcher
from podserve.cluster.batch.inputs import files as input_files
from podserve.cluster.batch.inputs.requests import COMPLETIONS_URL
from podserve.cluster.batch.job import BatchLoop
from podserve.cluster.batch.outputs import lease, output_file, parts
from podserve.cluster.batch.outputs.fingerprint import Fingerprint
from podserve.cluster.batch.outputs.model_digest import model_digest_v1
from podserve.cluster.batch.outputs.resume import ResumeScan
from podserve.cluster.batch.pinned_state import PinnedState
from podserve.cluster.batch.progress import BatchProgress, summarize
from podserve.cluster.batch.retries import StoreRetries
from podserve.cluster.batch.stores import BatchError, Location
from podserve.cluster.config.engine import build_engine_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.frontend.client.engine_view import EngineView
from podserve.cluster.frontend.client.scheduler_client import SchedulerClient
from podserve.cluster.frontend.errors import ApiError, overloaded, unavailable
from podserve.cluster.images import fetching
from podserve.cluster.scheduler_service.replica_info import READY, ReplicaInfo, WorkerInfo
from podserve.cluster.scheduler_service.service import SchedulerService
from podserve.protos.engine_state_pb2 import EngineState
from podserve.protos.priorities import BACKGROUND_PRIORITY
from podserve.worker.files.model_files import ModelFiles
from tests.support.batches import Bucket, index_input, read_rows, request, write_lines
from tests.support.models import tiny_model
from tests.support.scripted_scheduler import until
from tests.support.standin_worker import ConstantModel, StandInWorker

SLOTS = 4
TARGET = "bucket://b/out.jsonl"
FINGERPRINT = Fingerprint({"W": "00"}, 100, str)
VERSION_1 = Path(__file__).with_name("version_1")


class StandIn:
    """Raises each prompt's scripted errors in turn, and answers once `gate` lets it."""

    def __init__(self, errors=None, passes=10**6):
        self.errors = errors or {}
        self.gate = asyncio.Semaphore(passes)
        self.open = 0
        self.priorities = set()

    async def complete(self, url, body, request_id, *, base_priority):
        self.priorities.add(base_priority)
        if pending := self.errors.get(body["prompt"]):
            raise pending.pop(0)
        self.open += 1
        try:
            await self.gate.acquire()
        finally:
            self.open -= 1
        return {"echo": body["prompt"], "usage": {"prompt_tokens": 1, "completion_tokens": 2}}


class Batch:
    """`lines` is an input, or the number of requests to write into one in `folder`."""

    def __init__(
        self,
        folder,
        frontend,
        lines,
        background=False,
        terminal=False,
        target=TARGET,
        fingerprint=FINGERPRINT,
        **options,
    ):
        if isinstance(lines, int):
            requests = [request(index, prompt=f"p{index}") for index in range(lines)]
            lines = write_lines(folder / "in.jsonl", requests)
        surveyed, shared = index_input(lines, **options), StoreRetries()
        new_scan = partial(ResumeScan, surveyed, fingerprint)
        self.output = output_file.open_output(Location.parse(str(target)), new_scan, shared, False)
        self.counts = self.output.resume.counts
        self.dispatcher = Dispatcher(frontend, EngineView(), SLOTS, 100, background)
        pinned = PinnedState(EngineState(), self.dispatcher.engine)
        self.job = BatchLoop(surveyed, fingerprint, self.output, self.dispatcher, shared, pinned)
        self.shown = io.StringIO()
        self.console = Console(file=self.shown, force_terminal=terminal, width=120)

    async def run(self):
        with BatchProgress(self.counts, self.console) as shown:
            await self.job.run(shown)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    Bucket.reset()
    monkeypatch.setattr(dispatch, "_LAST_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    # An output that a test leaves open must not renew its lock in the bucket of a later test.
    monkeypatch.setattr(lease, "RENEW_SECONDS", 10**6)
    monkeypatch.setattr(retries, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(retries, "_LAST_PAUSE_SECONDS", 0.001)


async def test_a_lost_host_or_a_full_queue_never_becomes_an_error_row(tmp_path):
    waits = [unavailable("no replica"), overloaded("full")] * 20
    errors = {"p0": waits, "p1": [ApiError("Too\x1b\nlong.", code="long")], "p2": [KeyError("bug")]}
    batch = Batch(tmp_path, StandIn(errors), 4)
    await batch.run()
    batch.output.close()

    rows = {row["custom_id"]: row for row in read_rows(TARGET)}
    assert [rows[index]["response"]["status_code"] for index in range(4)] == [200, 400, 500, 200]
    assert not waits
    assert rows[1]["error"] == {"code": "long", "message": "Line 2: Too\x1b\nlong.", "line": 2}
    assert "1 long, such as Line 2: Too  long.\n" in summarize(batch.counts, TARGET, None, False)


@pytest.mark.parametrize(("background", "priority"), [(False, 0), (True, BACKGROUND_PRIORITY)])
async def test_open_requests_follow_the_number_of_replicas(tmp_path, background, priority):
    frontend = StandIn(passes=0)
    batch = Batch(tmp_path, frontend, 100, background)
    running = asyncio.create_task(batch.run())
    for replicas in (1, 3):
        batch.dispatcher.resize(replicas)
        await until(lambda: frontend.open >= 2 * SLOTS * replicas)  # noqa: B023
        assert frontend.open == 2 * SLOTS * replicas
    batch.job.stop()
    await running
    assert (frontend.open, frontend.priorities) == (0, {priority})


async def test_large_requests_are_bounded_by_their_size(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "_MAX_OPEN_CHARS", 200)
    frontend = StandIn(passes=0)
    batch = Batch(tmp_path, frontend, 10)
    running = asyncio.create_task(batch.run())
    assert await until(lambda: frontend.open) == 2
    batch.job.stop()
    await running


async def test_a_stopped_job_stores_what_it_finished_and_the_next_does_the_rest(tmp_path):
    first = Batch(tmp_path, StandIn(passes=7), 300)
    running = asyncio.create_task(first.run())
    await until(lambda: first.counts.rows == 7)
    first.job.stop()
    await running
    first.output.close()

    second = Batch(tmp_path, StandIn(passes=293), 300)
    assert second.counts.rows == 7
    await second.run()
    second.output.close()
    echoes = sorted(
        (row["custom_id"], row["response"]["body"]["echo"]) for row in read_rows(TARGET)
    )
    assert echoes == [(index, f"p{index}") for index in range(300)]
    assert second.counts.completion_tokens == 600


async def test_quick_refusals_do_not_pass_for_a_high_error_rate(tmp_path):
    frontend = StandIn({f"p{index}": [ApiError("Bad.")] for index in range(0, 2000, 10)}, passes=0)
    batch = Batch(tmp_path, frontend, 2000, max_error_rate=0.12)
    batch.dispatcher.resize(400)
    running = asyncio.create_task(batch.run())
    await until(lambda: batch.counts.rows > 150)
    assert (batch.counts.succeeded, batch.job.failure) == (0, None)
    batch.job.stop()
    await running


async def test_a_store_that_fails_ends_the_job_with_its_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_SECONDS", 0)
    frontend = StandIn(passes=1)
    batch = Batch(tmp_path, frontend, 20)
    Bucket.writes_left = 0
    with pytest.raises(BatchError, match=r"Cannot write bucket://b/out\.jsonl: .*403"):
        await batch.run()
    assert frontend.open == 0


async def test_rows_wait_for_a_store_that_is_away(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_SECONDS", 0)
    batch = Batch(tmp_path, StandIn(), 20)
    Bucket.is_away = True
    running = asyncio.create_task(batch.run())
    await until(
        lambda: re.search(r"20/20 rows.*waiting: Cannot write.*503", batch.shown.getvalue())
    )
    Bucket.is_away = False
    await running
    batch.output.close()
    assert sorted(row["custom_id"] for row in read_rows(TARGET)) == list(range(20))


async def test_an_input_is_read_on_after_its_store_failed_in_mid_file(tmp_path, monkeypatch):
    batch, read_entries, failures = (
        Batch(tmp_path, StandIn(), 600),
        input_files.read_entries,
        [400, 300],
    )

    def read_until_a_failure(location):
        for entry in read_entries(location):
            if failures and entry.line == failures[-1]:
                with Location.parse(TARGET).explaining("read"):
                    raise ConnectionResetError(failures.pop())
            yield entry

    monkeypatch.setattr(input_files, "read_entries", read_until_a_failure)
    await batch.run()
    batch.output.close()
    assert sorted(row["custom_id"] for row in read_rows(TARGET)) == list(range(600))
    assert not failures


@pytest.mark.parametrize("end", ["signal", "deadline"])
async def test_the_wait_for_a_store_ends(tmp_path, monkeypatch, end):
    monkeypatch.setattr(retries, "OUTAGE_SECONDS", 0 if end == "deadline" else 10**6)
    batch = Batch(tmp_path, StandIn(), 2)
    Bucket.is_away = True
    running = asyncio.create_task(batch.run())
    if end == "signal":
        await until(lambda: "waiting: Cannot write" in batch.shown.getvalue())
        batch.job.stop()
    with pytest.raises(BatchError, match="503"):
        await running


async def test_errors_that_may_pass_are_tried_again_and_no_others(tmp_path):
    unfetched = fetching._failed(URL("https://example.com/a.png"), "it answered 503")
    errors = {"p0": [unfetched], "p1": [ApiError("", code="rejected")], "p2": [ApiError("Bad.")]}
    first = Batch(tmp_path, StandIn(errors), 4)
    await first.run()
    first.output.close()
    counts = Batch(tmp_path, StandIn(), 4).counts
    assert [counts.is_done(position) for position in (1, 2, 3, 4)] == [False, False, True, True]


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("torn.jsonl", ModelFiles("hub", "an-org/a-model", "0123456789abcdef" * 2 + "01234567")),
        ("parted.jsonl.gz", ModelFiles("folder", str(VERSION_1 / "model"))),
    ],
)
async def test_outputs_of_format_version_1_resume(tmp_path, name, files):
    """The files of version_1 stand for what users have stored. They must never be made anew."""
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    lines = b"".join(path.read_bytes() for path in folder.glob(f"{name}.parts/*"))
    stored = [*map(json.loads, (lines or (folder / name).read_bytes()).split(b"\n")[:-1])]

    def resume(quantization=None):
        fingerprint = Fingerprint(
            FINGERPRINT.digests, 100, partial(model_digest_v1, files, quantization)
        )
        return Batch(
            folder, StandIn(), folder / "input.jsonl", target=folder / name, fingerprint=fingerprint
        )

    with pytest.raises(BatchError, match="another model"):
        resume("int8")
    batch = resume()
    assert (batch.counts.prompt_tokens, dict(batch.counts.errors)) == (4, {"invalid_json": 1})
    await batch.run()
    batch.output.close()
    rows = read_rows(folder / name)
    assert len(stored) == 2 and all(row in rows[:2] for row in stored)
    new = [(row["custom_id"], row["response"]["body"]["echo"]) for row in rows[2:]]
    assert new == [("b", "Two"), ("line-5", "Bare")]

    again = resume()
    again.output.close()
    assert again.counts.is_complete and read_rows(folder / name) == rows
    write_lines(folder / "input.jsonl", [request("a", prompt="Edited")])
    with pytest.raises(BatchError, match="another input"):
        resume()


@pytest.mark.parametrize("terminal", [False, True])
async def test_progress_shows_rate_time_left_and_what_it_waits_for(tmp_path, terminal):
    batch = Batch(tmp_path, StandIn(passes=3), 9, terminal=terminal)
    batch.dispatcher.outage = "No replica is ready."
    running = asyncio.create_task(batch.run())
    line = r"3/9 rows, [\d.]+ rows/s, \d+ tokens/s, \d:\d\d:\d\d left, waiting: No replica"
    await until(lambda: re.search(line, batch.shown.getvalue()))
    batch.job.stop()
    await running
    assert ("\x1b" in batch.shown.getvalue()) == terminal


async def test_every_replica_of_the_real_scheduler_is_filled_also_one_that_joins(monkeypatch):
    monkeypatch.setattr(dispatch, "_RECOUNT_SECONDS", 0.01)
    engine_config = build_engine_config(
        parse_settings({"model": str(tiny_model()), "max_num_seqs": SLOTS})
    )
    hello, scheduler = engine_config.hello("secret"), SchedulerService(engine_config, "secret")
    address = await scheduler.start("127.0.0.1")
    client = SchedulerClient(hello, lambda: asyncio.sleep(0, address))
    engine = SimpleNamespace(
        engine_config=engine_config, new_client=lambda: client, is_gone=lambda: False
    )
    body = {"prompt": "x", "max_tokens": 1000, "ignore_eos": True}

    async def feed():
        async with asyncio.TaskGroup() as group:
            while True:
                await dispatcher.start(
                    group, lambda: dispatcher.answer(COMPLETIONS_URL, body, "id")
                )

    async def load():
        status = json.loads((await client.describe()).status_json)
        return [replica["running"] for replica in status["replicas"]], status["waiting"]

    async with AsyncExitStack() as stack, asyncio.timeout(120):
        stack.push_async_callback(scheduler.stop)
        dispatcher = await stack.enter_async_context(open_dispatcher(engine, False))
        stack.callback(asyncio.create_task(feed()).cancel)
        replicas = []
        for count in (1, 2, 3):
            worker = StandInWorker(hello, count, ConstantModel(50), step_seconds=0.02)
            await stack.enter_async_context(worker)
            replicas.append(
                ReplicaInfo(count, count, READY, (WorkerInfo(worker.address, 0, "", 0),))
            )
            scheduler.set_replicas(replicas)
            await client.wait_until_serving()
            while await load() != ([SLOTS] * count, SLOTS * count):
                await asyncio.sleep(0.01)


async def test_requests_end_with_the_cause_when_the_engine_is_stopped_for_good():
    async def locate():
        raise ConnectionError("no scheduler is running")

    engine_config = build_engine_config(parse_settings({"model": str(tiny_model())}))
    client = SchedulerClient(engine_config.hello("secret"), locate)
    engine = SimpleNamespace(
        engine_config=engine_config, new_client=lambda: client, is_gone=lambda: True
    )
    async with open_dispatcher(engine, True) as dispatcher, asyncio.timeout(120):
        with pytest.raises(BatchError, match="was stopped"):
            await dispatcher.answer(COMPLETIONS_URL, {"prompt": "x"}, "id")
