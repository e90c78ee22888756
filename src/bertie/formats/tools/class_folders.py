"""A folder for each class, with a text file for each example."""

from pathlib import Path

from bertie.errors import InputError, counted, listed
from bertie.formats.decoding import InputFile, NotTextError
from bertie.formats.tables.table import Table
from bertie.notes import warn
from bertie.settings import ReadSettings

_UNLABELLED = ("unsup", "unlabelled", "unlabeled")


def read_class_folders(root: Path, settings: ReadSettings) -> Table:
    """A row for each file, in the order of their names. Files beside the folders are not read."""
    folders = [path for path in _visible(root) if path.is_dir()]
    if not folders:
        raise InputError(
            f"{root} is a folder, with neither brat's .ann files nor a folder for each class. "
            "Name one file in it."
        )
    rows, skipped = [], []
    for folder in folders:
        if inner := [path.name for path in _visible(folder) if path.is_dir()]:
            raise InputError(
                f"{folder} holds the folders {listed(inner, 4)}, where a class's texts should be. "
                "Name the folder that has one folder for each class."
            )
        label = None if folder.name in _UNLABELLED else folder.name
        for path in _visible(folder):
            file = InputFile(path, settings.encoding)
            try:
                text = file.visible_text().strip() if file.head else ""
            except NotTextError:
                skipped.append(path.name)
                continue
            rows.append({"id": f"{folder.name}/{path.name}", "text": text, "label": label})
    if skipped:
        warn(f"{root}: skipped {counted(len(skipped), 'file')} with no text: {listed(skipped, 3)}.")
    return Table(str(root)).rebuilt(list(enumerate(rows, 1)), format="a folder for each class")


def _visible(folder: Path) -> list[Path]:
    litter = ("Thumbs.db", "desktop.ini", "__MACOSX")
    return sorted(p for p in folder.iterdir() if not (p.name.startswith(".") or p.name in litter))
