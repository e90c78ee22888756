"""A finished study's files: the table, the page and its plots."""

import csv
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from bertie.files import read_json_object, write_json
from bertie.staging import staged_folder
from bertie.workflows.reports import plots
from bertie.workflows.reports.pages import write_page
from bertie.workflows.studies.arms import Arm
from bertie.workflows.studies.comparison import interval
from bertie.workflows.studies.definition import Definition, Published, Table

RESULTS, TABLE, PAGE = "study.json", "results.csv", "study.html"
_MASKING = ("rate", "mask", "random", "same")
_LAST_COLUMNS = ("model", "warnings")


def write_outputs(out: Path, results: Table, study: Definition, arms: Sequence[Arm]) -> None:
    """Replaces any earlier table, page and plots, all at once."""
    earlier, rows = read_json_object(out / RESULTS).get("summary", ()), results["runs"]
    with staged_folder(out, RESULTS, [_plot_name(metric) for metric in earlier]) as staging:
        _write_table(staging / TABLE, rows)
        figures = {metric: _plot(metric, lines) for metric, lines in results["summary"].items()}
        for metric, url in figures.items():
            plots.save(url, staging / _plot_name(metric))
        page: Table = {"results": results, "study": study, "arms": arms, "figures": figures}
        masking, published = _masking(rows, arms), asdict(Published.of(study.published))
        write_page("study.html", staging / PAGE, masking=masking, published=published, **page)
        write_json(staging / RESULTS, results)


def _write_table(path: Path, rows: Sequence[Table]) -> None:
    columns = dict.fromkeys(name for row in rows for name in row if name not in _LAST_COLUMNS)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [*columns, *_LAST_COLUMNS])
        writer.writeheader()
        writer.writerows(rows)


def _plot_name(metric: str) -> str:
    return "plots/" + (re.sub(r"\W+", "-", metric) + ".svg")


def _plot(metric: str, lines: Sequence[Table]) -> str:
    scored = [line for line in lines if line["mean"] is not None]
    if len({line["arm"] for line in scored}) == len(scored):
        return plots.intervals(metric, {s["arm"]: (s["values"], s["margin"]) for s in scored})
    series: dict[str, list[tuple[float, float, float]]] = {}
    for line in scored:
        point = line["checkpoint"], line["mean"], line["margin"] or 0.0
        series.setdefault(line["arm"], []).append(point)
    return plots.lines("share of the pre-training budget", metric, series)


def _masking(rows: Sequence[Table], arms: Sequence[Arm]) -> list[list[object]]:
    table: list[list[object]] = []
    for arm in arms:
        if masked := [row for row in rows if row["arm"] == arm.name and "masking_rate" in row]:
            means = (interval([row[f"masking_{name}"] for row in masked])[0] for name in _MASKING)
            table.append([arm.name, *means])
    return table
