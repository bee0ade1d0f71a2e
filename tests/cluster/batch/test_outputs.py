"""Storing and resuming, on a disk and in a bucket, without an engine."""

import gzip
import itertools
import os
import stat
from dataclasses import replace
from functools import partial

import pytest

from podserve.cluster.batch.inputs.requests import BatchRequest
from podserve.cluster.batch.outputs import lease, output_file, parts
from podserve.cluster.batch.outputs.fingerprint import Fingerprint
from podserve.cluster.batch.outputs.resume import ResumeScan
from podserve.cluster.batch.outputs.rows import RowId, answered_row, encode_row
from podserve.cluster.batch.retries import StoreRetries
from podserve.cluster.batch.stores import BatchError, Location, StoreOutage
from tests.support.batches import Bucket, as_lines, index_input, read_rows, request
from tests.support.cloud_storage import cloud_storage

SIZE = 5
EVERY_ID = [f"id-{position}" for position in range(1, SIZE + 1)]


def index(prompt, **options):
    place = Location.parse("bucket://b/in.jsonl")
    lines = as_lines(request(name, prompt=prompt) for name in EVERY_ID)
    place.store.pipe_file(place.path, lines.encode())
    return index_input(place.name, **options)


SOURCE, FINGERPRINT = index("x"), Fingerprint({"W": "11"}, 100, str)


@pytest.fixture(autouse=True)
def a_part_for_each_write(monkeypatch):
    monkeypatch.setattr(parts, "PART_SECONDS", 0)


JSON_LINES = ["{}/new/out.jsonl", "{}/out.jsonl.gz", "bucket://b/out.jsonl"]


@pytest.fixture(params=[*JSON_LINES, "{}/out.parquet", "bucket://b/out.parquet"])
def target(request, tmp_path):
    return request.param.format(tmp_path)


def row(position, source=SOURCE, fingerprint=FINGERPRINT):
    row_id = RowId(source.key(position), f"W{fingerprint.digests['W']}", position)
    return answered_row(
        row_id, BatchRequest(f"id-{position}", position, "", {}), "", 200, {"text": "é"}
    )


def begin(target, source=SOURCE, fingerprint=FINGERPRINT, overwrite=False):
    new_scan = partial(ResumeScan, source, fingerprint)
    return output_file.open_output(Location.parse(str(target)), new_scan, StoreRetries(), overwrite)


def add(output, position, **batch):
    output.resume.counts.record(position, row(position, **batch))
    output.write(encode_row(row(position, **batch)))


def run(target, rows=SIZE, overwrite=False, **batch):
    """Adds at most `rows` rows, last first, and returns their positions."""
    output = begin(target, overwrite=overwrite, **batch)
    counts = output.resume.counts
    missing = [position for position in range(SIZE, 0, -1) if not counts.is_done(position)][:rows]
    try:
        for position in missing:
            add(output, position, **batch)
    finally:
        output.close()
    return missing


def ids_in(target):
    return sorted(each["custom_id"] for each in read_rows(target))


def test_a_second_run_adds_only_what_is_missing_and_leaves_one_file(target):
    assert [run(target, 2), run(target), run(target)] == [[5, 4], [3, 2, 1], []]
    assert ids_in(target) == EVERY_ID
    place = Location.parse(target)
    assert place.store.ls(place.path.rpartition("/")[0], detail=False) == [place.path]


def test_a_file_torn_at_any_byte_resumes(tmp_path):
    path = tmp_path / "out.jsonl"
    stored = encode_row(row(2)) + encode_row(row(4))
    for torn in [stored[:end] for end in range(len(stored))] + [stored + bytes(99)]:
        path.write_bytes(torn)
        run(path)
        assert ids_in(path) == EVERY_ID


@pytest.mark.parametrize("name", ["out.jsonl", "out[1].jsonl", "out.parquet"])
def test_a_bucket_resumes_whichever_change_was_the_last(name, monkeypatch):
    monkeypatch.setattr(lease, "_MISSED_RENEWALS", 0)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 10**6)
    target = f"bucket://b/{name}"
    for writes in itertools.count():
        Bucket.reset()
        Bucket.writes_left = writes
        try:
            run(target)
            break
        except BatchError as error:
            assert "403 Forbidden" in str(error)
        assert f"/b/{name}" not in Bucket.store or ids_in(target) == EVERY_ID
        Bucket.writes_left = float("inf")
        # The lock and the first part hold no row.
        assert len(run(target)) == max(SIZE - max(writes - 2, 0), 0)
        assert ids_in(target) == EVERY_ID
        assert list(Bucket.store) == [f"/b/{name}"]
    assert writes > 2 * SIZE


def test_two_runs_at_once_in_a_bucket_double_no_row():
    target = "bucket://b/out.jsonl"
    slow = begin(target)
    del Bucket.store["/b/out.jsonl.parts/lock"]
    run(target, 2)
    slow.write(encode_row(row(5)) + encode_row(row(1)))
    slow.close()
    assert run(target) == [3, 2]
    assert ids_in(target) == EVERY_ID


@pytest.mark.parametrize("target", ["{}/out", "{}/out.gz", "gs://b/out"], indirect=True)
def test_a_second_writer_is_refused_and_disturbs_nothing(target, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    monkeypatch.setattr(lease, "_MISSED_RENEWALS", 10_000)
    with cloud_storage():
        first = begin(target)
        add(first, 1)
        for overwrite in (False, True):
            with pytest.raises(BatchError, match="Another batch is writing"):
                run(target, overwrite=overwrite)
        first.close()
        assert run(target) == [5, 4, 3, 2]


def test_an_answer_that_follows_an_error_counts_in_a_later_run_too(target):
    """As when a run with --retry-errors is stopped, and the next has no such flag."""
    body = {"error": {"code": "bad", "message": "Bad."}}
    output = begin(target)
    for position in range(1, SIZE + 1):
        row_id = RowId(SOURCE.key(position), "W11", position)
        failed = BatchRequest(f"id-{position}", position, "", {})
        error = answered_row(row_id, failed, SOURCE.place(position), 400, body)
        output.resume.counts.record(position, error)
        output.write(encode_row(error))
    output.close()
    assert run(target) == []
    assert run(target, 2, source=index("x", retry_errors=True)) == [5, 4]
    run(target)
    rows = {each["custom_id"]: each for each in read_rows(target)}
    assert (ids_in(target), rows["id-4"], rows["id-5"]) == (EVERY_ID, row(4), row(5))


def test_the_lock_passes_to_a_file_that_was_written_anew(tmp_path):
    (tmp_path / "real").write_bytes(encode_row(row(1)) * 2)
    (tmp_path / "link").symlink_to("real")
    first = begin(tmp_path / "link")
    with pytest.raises(BatchError, match="Another batch is writing"):
        run(tmp_path / "real")
    first.close()
    assert (tmp_path / "link").is_symlink() and ids_in(tmp_path / "real") == ["id-1"]


def replace_without_first_line(path):
    path.with_name("new").write_bytes(path.read_bytes().partition(b"\n")[2])
    path.with_name("new").replace(path)


@pytest.mark.parametrize("rows_before", [2, SIZE])
@pytest.mark.parametrize(
    "tamper",
    [
        replace_without_first_line,
        os.unlink,
        lambda path: os.truncate(path, 0),
        lambda path: path.rename(path.with_name("moved")),
        lambda path: path.write_bytes(encode_row(row(1)) * path.read_bytes().count(b"\n")),
    ],
)
def test_rows_that_vanish_while_the_batch_runs_fail_it(tmp_path, tamper, rows_before):
    output = begin(path := tmp_path / "out.jsonl")
    with pytest.raises(BatchError, match="edited, moved or removed"):
        try:
            for position in range(1, SIZE + 1):
                add(output, position)
                if position == rows_before:
                    tamper(path)
        finally:
            output.close()
    assert run(path)
    assert ids_in(path) == EVERY_ID


@pytest.mark.parametrize("mode", [0o600, 0o640])
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz"])
def test_an_outputs_mode_is_kept_by_every_file_that_holds_its_rows(tmp_path, name, overwrite, mode):
    def modes():
        files = (each for each in tmp_path.rglob("*") if each.is_file())
        return {stat.S_IMODE(each.stat().st_mode) for each in files}

    path, doubled = tmp_path / name, encode_row(row(1)) * 2
    path.write_bytes(gzip.compress(doubled) if name.endswith(".gz") else doubled)
    path.chmod(mode)
    run(path, 2, overwrite)
    assert modes() == {mode}
    assert not any(each.stat().st_mode & 0o007 for each in tmp_path.iterdir())
    run(path)
    assert (modes(), ids_in(path)) == ({mode}, EVERY_ID)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        # As gcsfs raises a 403.
        (OSError("Forbidden: b/b/o"), BatchError),
        (PermissionError("Access Denied"), BatchError),
        (ConnectionResetError("reset by peer"), StoreOutage),
    ],
)
def test_only_a_failure_that_may_pass_is_waited_out(error, kind):
    with pytest.raises(BatchError) as raised, Location.parse("bucket://b/out").explaining("write"):
        raise error
    assert raised.type is kind


def test_a_password_in_a_url_is_in_no_message():
    with pytest.raises(BatchError, match="nowhere://host/out") as raised:
        Location.parse("nowhere://me:hunter2@host/out")
    assert "hunter2" not in str(raised.value) + Location.parse("memory://me:hunter2@host/o").name


@pytest.mark.parametrize("target", JSON_LINES, indirect=True)
def test_rows_deleted_from_a_finished_output_are_made_again(target):
    kept = encode_row(row(1)).rstrip() + b"\r\n" + encode_row(row(3)).rstrip()
    run(target)
    place = Location.parse(target)
    place.store.pipe_file(place.path, gzip.compress(kept) if target.endswith(".gz") else kept)
    assert run(target) == [5, 4, 2]
    assert ids_in(target) == EVERY_ID


@pytest.mark.parametrize("rows", [2, SIZE])
@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"source": index("y")}, "another input"),
        ({"fingerprint": replace(FINGERPRINT, digests={"W": "33"})}, "another model"),
    ],
)
def test_the_output_of_another_batch_is_kept_unless_overwritten(target, rows, other, cause):
    run(target, rows)
    with pytest.raises(BatchError, match=f"{cause}.*--overwrite"):
        run(target, **other)
    assert len(run(target)) == SIZE - rows
    assert len(run(target, overwrite=True, **other)) == SIZE
    written = [row(position, **other) for position in range(SIZE, 0, -1)]
    assert read_rows(target) == (written[::-1] if target.endswith(".parquet") else written)


@pytest.mark.parametrize("target", ["{}/out.jsonl", "bucket://b/out.jsonl"], indirect=True)
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"my notes", "not the output"),
        (b"my notes\n", "not the output"),
        (bytes(10), "not the output"),
        (b'{"id": "batch_req_abc", "custom_id": "from OpenAI"}\n', "not the output"),
        (b'{"id":"batch_req_v1_ffff', "not the output"),
        (b'{"id":"batch_req_v2_anything"}\n', "not the output"),
        (b'{"id":"batch_req_v3_anything"}\n', "format 3"),
        (encode_row(row(1)) + b"oops\n" + encode_row(row(2)), "Line 2 of .* is not a row"),
    ],
)
def test_a_file_that_is_not_ours_is_never_touched(target, content, cause):
    place = Location.parse(target)
    place.store.pipe_file(place.path, content)
    with pytest.raises(BatchError, match=cause):
        run(target)
    assert place.store.cat_file(place.path) == content


def test_an_output_that_cannot_be_written_is_refused_on_opening(tmp_path):
    Bucket.writes_left = 0
    (tmp_path / "file").touch()
    causes = {"bucket://b/out": "403", tmp_path: "folder", tmp_path / "file/out": "Cannot write"}
    for name, cause in causes.items():
        with pytest.raises(BatchError, match=cause):
            begin(name)
