"""A table as the output of whole runs."""

import pandas as pd
import pytest

from podserve.cluster.batch.outputs import parquet
from podserve.cluster.batch.stores import BatchError
from tests.support.batches import read_table, request
from tests.support.cloud_storage import cloud_storage

pytestmark = pytest.mark.parametrize("batch", ["{}/out.parquet"], indirect=True)


def prompts(*numbers):
    """The first takes the longest, so the rows finish in another order."""
    return [request(n, prompt=[9] * n, max_tokens=20 - n, ignore_eos=True) for n in numbers]


def test_a_table_in_gives_a_table_out_that_pandas_joins_to_it(batch, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", 1000)
    batch.input = tmp_path / "in.csv"
    batch.input.write_text("id;prompt\n007;Hi\n2;\n10;" + "long " * 99 + "\n1;Hi there\n")
    rows = batch.run(request_defaults={"max_tokens": 3})
    table = pd.read_parquet(batch.output)
    assert list(table) == [
        *("id", "text", "finish_reason", "prompt_tokens", "completion_tokens", "error", "batch_row")
    ]
    assert table["id"].tolist() == ["007", "2", "10", "1"]
    assert table["error"].str[:8].fillna("").tolist() == ["", "Line 3: ", "Line 4: ", ""]
    assert table["text"].isna().tolist() == [False, True, True, False]
    for record in table[table["error"].isna()].itertuples():
        body = rows[record.id]["response"]["body"]
        assert (record.text, record.finish_reason) == (body["choices"][0]["text"], "length")
        assert (record.prompt_tokens, record.completion_tokens) == (
            body["usage"]["prompt_tokens"],
            3,
        )


def test_the_rows_follow_the_order_of_the_input_also_after_it_is_edited(batch):
    before = batch.run(prompts(1, 2, 3, 4))
    assert [record["id"] for record in read_table(batch.output)] == [1, 2, 3, 4]
    assert batch.run(prompts(4, 3, 1, 2)) == before and batch.sent is None
    assert [record["id"] for record in read_table(batch.output)] == [4, 3, 1, 2]
    batch.run([*prompts(4, 5, 3, 2), request("x", prompt="Hi")])
    assert [record["id"] for record in read_table(batch.output)] == ["4", "5", "3", "2", "x"]
    assert len(batch.sent) == 2


def test_rows_that_pandas_dropped_are_made_again_and_its_other_tables_are_left_alone(batch):
    batch.run(prompts(1, 2, 3, 4))
    table = pd.read_parquet(batch.output)
    table[table["id"] != 2].to_parquet(batch.output)
    assert (list(batch.run()), len(batch.sent)) == ([1, 2, 3, 4], 1)
    for other, cause in [
        (table[1:].assign(label=1), "column 'label'"),
        (table[["id"]], "not the output"),
        (table.assign(batch_row=None), "not the output"),
    ]:
        other.to_parquet(batch.output)
        stored = batch.stored()
        with pytest.raises(BatchError, match=cause):
            batch.run()
        assert batch.stored() == stored


def test_every_protocol_fills_the_same_columns_in_cloud_storage(batch):
    batch.output = "gs://b/out.parquet"
    ask = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    entries = [
        request("chat", "/v1/chat/completions", **ask),
        request("response", "/v1/responses", input="Hi", max_output_tokens=2),
        request("message", "/v1/messages", **ask),
    ]
    with cloud_storage() as storage:
        batch.run(entries[:2])
        batch.run(entries)
        table = pd.DataFrame(read_table(batch.output)).drop(columns=["id", "batch_row"])
    assert (list(storage.objects), len(batch.sent)) == (["out.parquet"], 1)
    (same,) = table.drop_duplicates().itertuples()
    assert (len(same.text), same.finish_reason, same.completion_tokens) == (2, "length", 2)
