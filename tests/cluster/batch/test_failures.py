"""--max-error-rate and --retry-errors, in whole runs."""

import pytest

from podserve.cluster.batch.stores import BatchError
from podserve.cluster.frontend.errors import ApiError
from tests.support.batches import request

pytestmark = pytest.mark.parametrize("batch", ["{}/out.jsonl", "{}/out.parquet"], indirect=True)


def numbered(count):
    return [request(n, prompt="Hi", max_tokens=1, seed=n) for n in range(count)]


def refusing(is_refused):
    def on_request(body):
        if is_refused(body["seed"]):
            raise ApiError("Not today.", code="refused")

    return on_request


def test_too_many_errors_stop_the_batch_early_and_keep_its_rows(batch, capsys):
    batch.on_request = refusing(lambda n: n % 2)
    with pytest.raises(BatchError, match=r"more than --max-error-rate 0\.2"):
        batch.run(numbered(400), max_error_rate=0.2, max_num_seqs=4)
    assert 40 < len(batch.sent) < 100
    said = capsys.readouterr().out
    assert "Batch failed" in said and "refused, such as Line 2: Not today." in said

    with pytest.raises(BatchError, match="--max-error-rate"):
        batch.run(max_error_rate=0.2)
    assert batch.sent is None
    batch.on_request = refusing(lambda n: False)
    rows = batch.run(max_error_rate=0.2, retry_errors=True)
    assert len(rows) == 400 > len(batch.sent) and not any(row["error"] for row in rows.values())


def test_the_limit_holds_for_a_small_batch_and_may_be_reached(batch):
    batch.on_request = refusing(lambda n: n == 0)
    assert len(batch.run(numbered(4), max_error_rate=0.25)) == 4
    with pytest.raises(BatchError, match="1 of 4 requests failed"):
        batch.run(max_error_rate=0.24)


def test_retry_errors_runs_the_failed_rows_once_more_and_no_others(batch):
    batch.on_request = refusing(lambda n: n in (1, 3))
    before = batch.run(numbered(5))
    assert batch.run() == before and batch.sent is None
    batch.on_request = refusing(lambda n: n == 3)
    after = batch.run(retry_errors=True)
    assert [body["seed"] for body in batch.sent] == [1, 3]
    assert after[1]["error"] is None and after | {1: before[1]} == before
