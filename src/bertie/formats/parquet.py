"""Parquet files, streamed a batch at a time."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from bertie.formats.decoding import InputFile
from bertie.formats.tables.table import Row, Table

_PARQUET_BATCH = 512


def open_parquet(file: InputFile) -> Table:
    from pyarrow import parquet

    def read() -> Iterator[Any]:
        """The schema, then the batches."""
        with file.open_bytes() as content:
            stored = parquet.ParquetFile(content)
            yield stored.schema_arrow
            for batch in stored.iter_batches(_PARQUET_BATCH):
                yield [_values(column) for column in batch.columns]

    def rows() -> Iterator[Row]:
        cells = (row for columns in islice(read(), 1, None) for row in zip(*columns, strict=True))
        return (Row(line, list(row)) for line, row in enumerate(cells, 1))

    schema = next(read())
    return Table(file.name, schema.names, stream=rows, format="Parquet", schema=schema)


def _values(column: Any) -> list[Any]:
    """Python's own times end at microseconds, so finer ones are kept as text, or as a count."""
    if getattr(column.type, "unit", None) != "ns":
        return list(column.to_pylist())
    import pyarrow

    if pyarrow.types.is_timestamp(column.type):
        with suppress(pyarrow.ArrowInvalid):
            return list(column.cast(pyarrow.timestamp("us", column.type.tz)).to_pylist())
        return list(column.cast(pyarrow.string()).to_pylist())
    with suppress(ValueError):
        return list(column.to_pylist())
    return list(column.cast(pyarrow.int64()).to_pylist())
