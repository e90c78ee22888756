"""Tables that libraries read for us: workbooks, Parquet, and data sets on the Hub."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from bertie.errors import InputError, listed, suggestion
from bertie.formats.cells import has_names, is_filled, table_of_cells
from bertie.formats.decoding import InputFile
from bertie.formats.records import OpenTable, Row, column_key
from bertie.notes import note
from bertie.settings import Column, ReadSettings

HUB_PREFIX = "hf:"
_PARQUET_BATCH = 512


def open_workbook(file: InputFile, settings: ReadSettings, names: Collection[str]) -> OpenTable:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with file.open_bytes() as content:
            book = CalamineWorkbook.from_filelike(content)
        listing = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        if settings.sheet is None:
            wanted = [sheet.name for sheet in listing if sheet.visible == SheetVisibleEnum.Visible]
        else:
            wanted = [_sheet_named(settings.sheet, [sheet.name for sheet in listing], file.name)]
        sheets = {name: book.get_sheet_by_name(name) for name in wanted}
    except CalamineError as error:
        raise InputError(
            f"{file.name} cannot be read as a workbook ({error}). Save it again as .xlsx or CSV, "
            "with no password."
        ) from None

    def rows_of(name: str) -> Iterator[Row]:
        for line, cells in enumerate(sheets[name].iter_rows() if sheets[name].height else (), 1):
            # A sheet has only floats, but shows 7.0 as 7.
            yield Row(
                line, [int(c) if isinstance(c, float) and c.is_integer() else c for c in cells]
            )

    tops = {name: list(islice(filter(is_filled, rows_of(name)), 20)) for name in sheets}
    filled = [name for name, top in tops.items() if top]
    tables = [name for name in filled if any(has_names(row, names) for row in tops[name])] or filled
    if not tables:
        raise InputError(f"{file.name} is empty. Check the file, or name a hidden --sheet.")
    if len(tables) > 1:
        raise InputError(f"{file.name} has tables in {listed(tables)}. Choose one with --sheet.")
    if len(filled) > 1:
        note(f"{file.name}: reading the sheet {tables[0]!r}. To read another, use --sheet.")
    return table_of_cells(file.name, lambda: rows_of(tables[0]), settings.header, names)


def _sheet_named(sheet: Column, names: list[str], source: str) -> str:
    by_key = {str(number): name for number, name in enumerate(names, 1)}
    by_key |= {column_key(name): name for name in names if isinstance(sheet, str)}
    if column_key(str(sheet)) not in by_key:
        raise InputError(f"{source} has no sheet {sheet!r}. {suggestion(str(sheet), names)}")
    return by_key[column_key(str(sheet))]


def open_parquet(file: InputFile) -> OpenTable:
    import pyarrow
    from pyarrow import parquet

    def read() -> Iterator[Any]:
        """The schema, then the batches."""
        try:
            with file.open_bytes() as content:
                stored = parquet.ParquetFile(content)
                yield stored.schema_arrow
                for batch in stored.iter_batches(_PARQUET_BATCH):
                    yield [column.to_pylist() for column in batch.columns]
        except (pyarrow.ArrowException, ValueError, OverflowError) as error:
            raise InputError(
                f"{file.name} is not whole Parquet ({error}). Save it again."
            ) from None

    def rows() -> Iterator[Row]:
        cells = (row for columns in islice(read(), 1, None) for row in zip(*columns, strict=True))
        return (Row(line, list(row)) for line, row in enumerate(cells, 1))

    schema = next(read())
    return OpenTable(file.name, schema.names, rows, schema=schema)


def open_hub_dataset(source: str) -> OpenTable:
    """`hf:NAME`, `hf:NAME:SPLIT` or `hf:NAME:CONFIG:SPLIT`. Class numbers become their names."""
    try:
        import datasets
    except ImportError:
        raise InputError(f"{source} needs the datasets library: pip install datasets") from None
    name, *rest = source.removeprefix(HUB_PREFIX).split(":", 2)
    split = rest.pop() if rest else "train"
    try:
        data = datasets.load_dataset(name, *rest, split=split)
    except Exception as error:  # the library's errors share no base class
        raise InputError(
            f"Cannot load {source} ({error}). Write it as hf:NAME, hf:NAME:SPLIT or "
            "hf:NAME:CONFIG:SPLIT, and check the network."
        ) from None
    note(f"{source}: reading the split {split!r}.")

    def named(value: Any, feature: Any) -> Any:
        if isinstance(value, list) and hasattr(feature, "feature"):
            return [named(item, feature.feature) for item in value]
        if isinstance(feature, datasets.ClassLabel) and value is not None:
            return feature.int2str(value) if value >= 0 else None  # -1 stands for no label
        return value

    def rows() -> Iterator[Row]:
        for line, row in enumerate(data, 1):
            yield Row(line, [named(row[key], feature) for key, feature in data.features.items()])

    return OpenTable(source, list(data.features), rows)
