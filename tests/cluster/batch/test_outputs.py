"""Storing and resuming, on a disk and in a bucket, without an engine."""

import gzip
import itertools
import shutil
from pathlib import Path

import pytest

from podserve.cluster.batch import outputs
from podserve.cluster.batch.identity import model_digest
from podserve.cluster.batch.ledger import Ledger
from podserve.cluster.batch.requests import BadEntry
from podserve.cluster.batch.rows import Stamp, encode_row, refused_row
from podserve.cluster.batch.source import Source
from podserve.cluster.batch.stores import BatchError, Location
from podserve.worker.files import ModelFiles
from tests.support.batches import Bucket, read_rows

STAMP = Stamp("1" * 64, "2" * 64)
SIZE = 5
EVERY_ID = [f"id-{position}" for position in range(1, SIZE + 1)]
VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture(autouse=True)
def a_part_for_each_write(monkeypatch):
    Bucket.reset()
    monkeypatch.setattr(outputs, "PART_SECONDS", 0)


@pytest.fixture(params=["{}/new/out.jsonl", "{}/out.jsonl.gz", "bucket://b/out.jsonl"])
def target(request, tmp_path):
    return request.param.format(tmp_path)


def row(position, stamp=STAMP):
    return refused_row(stamp.row_id(position), BadEntry(f"id-{position}", position, "bad", "é"))


def run(target, rows=SIZE, stamp=STAMP, overwrite=False):
    """Adds at most `rows` rows, last first, and returns their positions."""
    ledger = Ledger(stamp, SIZE)
    output = outputs.open_output(Location.parse(str(target)), ledger, overwrite)
    missing = [position for position in range(SIZE, 0, -1) if not ledger.is_done(position)][:rows]
    for position in missing:
        ledger.record(position, row(position, stamp))
        output.write(encode_row(row(position, stamp)))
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


@pytest.mark.parametrize("name", ["out.jsonl", "out[1].jsonl"])
def test_a_bucket_resumes_whichever_change_was_the_last(name):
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
        # The first write stores no row.
        assert len(run(target)) == max(SIZE - max(writes - 1, 0), 0)
        assert ids_in(target) == EVERY_ID
        assert list(Bucket.store) == [f"/b/{name}"]
    assert writes > 2 * SIZE


def test_two_runs_at_once_in_a_bucket_double_no_row():
    target, ledger = "bucket://b/out.jsonl", Ledger(STAMP, SIZE)
    slow = outputs.open_output(Location.parse(target), ledger)
    run(target, 2)
    slow.write(encode_row(row(5)) + encode_row(row(1)))
    assert run(target) == [3, 2]
    assert ids_in(target) == EVERY_ID


def test_a_second_writer_of_a_local_file_is_refused(tmp_path):
    first = outputs.open_output(Location.parse(f"{tmp_path}/out"), Ledger(STAMP, SIZE))
    with pytest.raises(BatchError, match="Another batch is writing"):
        run(tmp_path / "out", overwrite=True)
    first.close()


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
        (Stamp("3" * 64, STAMP.model), "another input"),
        (Stamp(STAMP.input, "3" * 64), "another model"),
    ],
)
def test_the_output_of_another_batch_is_kept_unless_overwritten(target, rows, other, cause):
    run(target, rows)
    with pytest.raises(BatchError, match=f"{cause}.*--overwrite"):
        run(target, stamp=other)
    assert len(run(target)) == SIZE - rows
    assert len(run(target, stamp=other, overwrite=True)) == SIZE
    assert [each["id"].startswith(other.prefix) for each in read_rows(target)] == [True] * SIZE


@pytest.mark.parametrize("target", ["{}/out.jsonl", "bucket://b/out.jsonl"], indirect=True)
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"my notes", "not the output"),
        (b"my notes\n", "not the output"),
        (bytes(10), "not the output"),
        (b'{"id": "batch_req_abc", "custom_id": "from OpenAI"}\n', "not the output"),
        (b'{"id":"batch_req_v1_ffff', "not the output"),
        (b'{"id":"batch_req_v2_anything"}\n', "format 2"),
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
            outputs.open_output(Location.parse(str(name)), Ledger(STAMP, SIZE))


def test_a_model_is_known_by_its_weights_and_not_by_where_its_folder_is(tmp_path):
    def digest(folder, quantization=None):
        return model_digest(ModelFiles.locate(str(folder)), quantization)

    moved = shutil.copytree(VERSION_1 / "model", tmp_path / "model")
    original = digest(VERSION_1 / "model")
    assert digest(moved) == original != digest(moved, "int8")
    (moved / "model.safetensors").write_bytes((moved / "model.safetensors").read_bytes()[::-1])
    assert digest(moved) != original


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("torn.jsonl", ModelFiles("hub", "an-org/a-model", "0123456789abcdef" * 2 + "01234567")),
        ("parted.jsonl.gz", ModelFiles("folder", str(VERSION_1 / "model"))),
    ],
)
def test_outputs_of_format_version_1_resume(tmp_path, name, files):
    """The files of version_1 stand for what users have stored. They must never be made anew."""
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    source = Source.survey(Location.parse(str(folder / "input.jsonl")))
    ledger = Ledger(Stamp(source.digest, model_digest(files, None)), source.size)
    outputs.open_output(Location.parse(str(folder / name)), ledger).close()
    assert [item.request.custom_id for item in source.read(ledger.is_done)] == ["b", "line-5"]
    assert (ledger.prompt_tokens, dict(ledger.errors)) == (4, {"invalid_json": 1})
