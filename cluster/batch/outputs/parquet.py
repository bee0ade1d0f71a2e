"""An output as a Parquet table. It holds each row whole, so a batch can resume from it."""

import pickle
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from typing import IO, Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from ..inputs.tables.parquet import open_parquet, parquet_rows
from ..stores import BatchError
from .answers import finish_reason, first_embedding, first_score, first_text, token_counts
from .resume import KeptRow
from .rows import START_OVER, Row, decode_row, encode_row, not_an_output

# A table has those of these that its answers have.
_RESULTS = {"text": pa.string(), "embedding": pa.list_(pa.float32()), "score": pa.float64()}
_OTHERS = {
    "finish_reason": pa.string(),
    "prompt_tokens": pa.int64(),
    "completion_tokens": pa.int64(),
    "error": pa.string(),
    # The row of JSON lines, but for the vector that is in `embedding`.
    "batch_row": pa.string(),
}
# pandas stores its index there, in a table that it has filtered.
_INDEX = "__index_level_0__"
_ROW_GROUP_BYTES = 4 * 2**20

Record = dict[str, Any]


def is_parquet(path: str) -> bool:
    return path.lower().endswith((".parquet", ".pq"))


def write_table(rows: Iterable[KeptRow], size: int, file: Any, scratch: str | None) -> None:
    """Takes one row for each position, in any order. They are sorted in a file in `scratch`."""
    offsets = array("Q", [0]) * size
    results, has_integer_ids = set(), True
    with tempfile.TemporaryFile(dir=scratch) as spool:
        for position, row, _ in rows:
            record = _to_record(row)
            results |= {name for name in _RESULTS if record.get(name) is not None}
            has_integer_ids &= record["id"] is None or _is_int64(record["id"])
            offsets[position - 1] = spool.tell()
            pickle.dump(record, spool)
        columns = {name: kind for name, kind in _RESULTS.items() if name in (results or {"text"})}
        id_type = pa.int64() if has_integer_ids else pa.string()
        schema = pa.schema({"id": id_type} | columns | _OTHERS)
        # The statistics of every row group would stay in memory until the end.
        with pq.ParquetWriter(file, schema, compression="zstd", write_statistics=False) as writer:
            for records in _row_groups(spool, offsets):
                for record in records:
                    if not has_integer_ids and record["id"] is not None:
                        record["id"] = str(record["id"])
                writer.write_table(pa.Table.from_pylist(records, schema))


def read_lines(file: Any, name: str) -> Iterator[bytes]:
    """The rows of a table, as JSON lines."""
    if not file.read(1):
        return
    try:
        table = open_parquet(file)
    except pa.ArrowInvalid:
        raise not_an_output(name) from None
    names = table.schema_arrow.names
    if "batch_row" not in names:
        raise not_an_output(name)
    for added in sorted(set(names) - {"id", *_RESULTS, *_OTHERS, _INDEX}):
        raise BatchError(f"{name} has a column {added!r} that a batch would not keep. {START_OVER}")
    for record in parquet_rows(
        table, [each for each in names if each in ("batch_row", "embedding")]
    ):
        if (row := decode_row(str(record["batch_row"]).encode())) is None:
            raise not_an_output(name)
        if (item := _embedding_item(row)) is not None and item["embedding"] is None:
            item["embedding"] = record["embedding"]
        yield encode_row(row)


def _to_record(row: Row) -> Record:
    record: Record = {"id": row["custom_id"]}
    if row["error"]:
        record["error"] = row["error"]["message"]
    else:
        body = row["response"]["body"]
        record["text"], record["score"] = first_text(body), first_score(body)
        record["finish_reason"] = finish_reason(body)
        record["prompt_tokens"], record["completion_tokens"] = token_counts(body)
        record["embedding"] = first_embedding(body)
    if (item := _embedding_item(row)) is not None and isinstance(item["embedding"], list):
        item["embedding"] = None
    return record | {"batch_row": orjson.dumps(row).decode()}


def _embedding_item(row: Row) -> dict[str, Any] | None:
    data = None if row["error"] else row["response"]["body"].get("data")
    return data[0] if data and "embedding" in data[0] else None


def _is_int64(value: object) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def _row_groups(spool: IO[bytes], offsets: Iterable[int]) -> Iterator[list[Record]]:
    records, size = [], 0
    for offset in offsets:
        spool.seek(offset)
        records.append(pickle.load(spool))
        size += spool.tell() - offset
        if size >= _ROW_GROUP_BYTES:
            yield records
            records, size = [], 0
    if records:
        yield records
