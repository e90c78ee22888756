"""GLUE's nine tasks: their folders, columns and metrics, and the leaderboard's files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bertie.errors import InputError, counted
from bertie.files import whole_file
from bertie.formats.decoding import InputFile
from bertie.formats.delimited import split_literally
from bertie.formats.tables.table import Row, Table, column_key


@dataclass(frozen=True)
class GlueTask:
    name: str
    texts: tuple[str, ...]
    label: str
    metrics: tuple[str, ...] = ("accuracy",)
    task: str = "classify"
    # The name of each part on the leaderboard, and what follows `dev` and `test` in its files.
    parts: Mapping[str, str] = field(default_factory=dict)

    def files(self, folder: Path, split: str) -> dict[str, Path]:
        """The `dev` or `test` files that the folder has, by part."""
        parts = self.parts or {self.name: ""}
        paths = {name: folder / f"{split}{ending}.tsv" for name, ending in parts.items()}
        if self.name == "MNLI" and split == "test":
            paths["AX"] = folder.parent / "diagnostic" / "diagnostic.tsv"
        return {name: path for name, path in paths.items() if path.exists()}


_PAIR = ("sentence1", "sentence2")
GLUE_TASKS = (
    GlueTask("CoLA", ("sentence",), "label", ("matthews",)),
    GlueTask("SST-2", ("sentence",), "label"),
    GlueTask("MRPC", ("#1 String", "#2 String"), "Quality", ("f1", "accuracy")),
    GlueTask("STS-B", _PAIR, "score", ("pearson", "spearman"), task="regress"),
    GlueTask("QQP", ("question1", "question2"), "is_duplicate", ("f1", "accuracy")),
    GlueTask("MNLI", _PAIR, "gold_label", parts={"MNLI-m": "_matched", "MNLI-mm": "_mismatched"}),
    GlueTask("QNLI", ("question", "sentence"), "label"),
    GlueTask("RTE", _PAIR, "label"),
    GlueTask("WNLI", _PAIR, "label"),
)
_COLA_COLUMNS = ["source", "label", "mark", "sentence"]  # its labelled files have no header


def find_tasks(roots: Sequence[Path]) -> dict[str, Path]:
    """Each task's folder: one of the roots, or a folder in one. An earlier root wins."""
    found: dict[str, Path] = {}
    for root in roots:
        if not root.is_dir():
            raise InputError(f"There is no folder {root}. Name the one that holds CoLA, MRPC...")
        for folder in (root, *sorted(root.iterdir())):
            if (folder / "train.tsv").exists():
                found.setdefault(column_key(folder.resolve().name), folder)
    return {t.name: found[column_key(t.name)] for t in GLUE_TASKS if column_key(t.name) in found}


def read_glue(task: GlueTask, path: Path, labelled: bool) -> Table:
    """The texts and the label, under the standard names. GLUE's files have no quoting."""
    lines = split_literally(InputFile(path).lines(), "\t")
    rows = [row for row in lines if row.cells != [""]]
    headless = not rows or (task.name == "CoLA" and labelled and "sentence" not in rows[0].cells)
    whole = Table(str(path), _COLA_COLUMNS if headless else rows.pop(0).cells, rows)
    wanted = [*task.texts, *([task.label] if labelled else [])]
    columns = [whole.column(name, f"GLUE's {task.name}").index for name in wanted]
    names = ["text", "text_pair"][: len(task.texts)] + (["label"] if labelled else [])
    table = Table(whole.source, names)
    for line, cells in rows:
        if len(cells) == len(whole.header):
            table.rows.append(Row(line, [cells[column] for column in columns]))
        else:
            fault = f"has {counted(len(cells), 'cell')}, not {len(whole.header)}"
            table.reject(line, fault)
    return table


def write_submission(path: Path, predictions: Sequence[Mapping[str, Any]]) -> None:
    # The leaderboard refuses similarities outside STS-B's scale.
    values = [
        p["label"] if "label" in p else f"{min(max(p['value'], 0), 5):.3f}" for p in predictions
    ]
    lines = ["index\tprediction", *(f"{index}\t{value}" for index, value in enumerate(values))]
    with whole_file(path) as partial:
        partial.write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")
