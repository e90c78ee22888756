"""Parquet files, streamed a batch at a time."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from bertie.formats.decoding import InputFile
from bertie.tables.records import OpenTable, Row

_PARQUET_BATCH = 512


def open_parquet(file: InputFile) -> OpenTable:
    from pyarrow import parquet

    def read() -> Iterator[Any]:
        """The schema, then the batches."""
        with file.open_bytes() as content:
            stored = parquet.ParquetFile(content)
            yield stored.schema_arrow
            for batch in stored.iter_batches(_PARQUET_BATCH):
                yield [column.to_pylist() for column in batch.columns]

    def rows() -> Iterator[Row]:
        cells = (row for columns in islice(read(), 1, None) for row in zip(*columns, strict=True))
        return (Row(line, list(row)) for line, row in enumerate(cells, 1))

    schema = next(read())
    return OpenTable(file.name, schema.names, rows, schema=schema)
