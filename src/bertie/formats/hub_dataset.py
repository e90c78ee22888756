"""Data sets on the Hugging Face Hub, through the datasets library."""

from collections.abc import Iterator
from typing import Any

from bertie.errors import InputError
from bertie.formats.tables.table import Row, Table
from bertie.notes import note

HUB_PREFIX = "hf:"


def open_hub_dataset(source: str) -> Table:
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

    return Table(source, list(data.features), stream=rows)
