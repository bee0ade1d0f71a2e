"""Reads a Parquet file a few rows at a time, however large its row groups are."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow.parquet as pq

from ...options import BatchOptions
from ...stores import Location
from ..entries import InputEntry
from .cells import row_entry
from .columns import choose_columns

_BATCH_ROWS = 128
_BUFFER_BYTES = 2**20


def read_parquet(source: Location, options: BatchOptions) -> Iterator[InputEntry]:
    with source.open() as file:
        table = open_parquet(file)
        names = table.schema_arrow.names
        columns = choose_columns(names, options, source.name)
        prompt = names[columns.prompt]
        id_name = None if columns.id is None else names[columns.id]
        wanted = [prompt] if id_name in (None, prompt) else [prompt, id_name]
        for number, row in enumerate(parquet_rows(table, wanted), 1):
            id_cell = None if id_name is None else row[id_name]
            yield row_entry(number, number, id_cell, row[prompt], columns.is_chat)


def open_parquet(file: Any) -> pq.ParquetFile:
    # With pyarrow's defaults, it reads all that a row group has of a column at once.
    return pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def parquet_rows(table: pq.ParquetFile, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    for batch in table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
        yield from batch.to_pylist(maps_as_pydicts="strict")
