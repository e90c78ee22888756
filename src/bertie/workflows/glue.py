"""GLUE: train each task that is found, pick its rate on dev, and write the submission."""

import os
import shutil
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from bertie.errors import InputError, listed, suggestion
from bertie.files import write_json
from bertie.formats.glue import GLUE_TASKS, GlueTask, find_tasks, read_glue, write_submission
from bertie.formats.tables.table import Table, column_key
from bertie.inference.model import Model
from bertie.model.folder import RUN_NAME
from bertie.model.hub import TOKENIZER_FILES
from bertie.model.saving import CARD_NAMES, LOG_NAME, REPORT_NAME, model_files
from bertie.notes import note
from bertie.settings import FinetuneSettings, PathLike
from bertie.staging import publish, staged_folder
from bertie.training.run import joined_group, locked_by_main
from bertie.workflows.finetune.workflow import finetune

RESULTS_FORMAT_VERSION = 1
_RESULTS = "results.json"
PAPER_RATES = (2e-5, 3e-5, 4e-5, 5e-5)


@dataclass(frozen=True)
class _Data:
    task: GlueTask
    train: Table
    dev: dict[str, Table]
    test: dict[str, Table]


def glue(
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    tasks: Sequence[str] | str | None = None,
    lrs: Sequence[float] | str | None = None,
    seeds: int = 1,
    config: PathLike | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Runs the GLUE tasks in the folders `data`, and returns what it writes to `results.json`.

    `lrs` are the rates to try, or "paper" for the paper's four. A task's score is the mean over
    `seeds` at its best rate. Its first seed at that rate is kept, and makes the submission.
    """
    options, out = FinetuneSettings.of(settings, config), Path(out).expanduser()
    rates = _rates(lrs, options)
    if not isinstance(seeds, int) or seeds < 1:
        raise InputError(f"--seeds must be at least 1, not {seeds!r}.")
    roots = [data] if isinstance(data, str | os.PathLike) else list(data)
    found = [_read(*entry, options) for entry in _chosen([Path(root) for root in roots], tasks)]
    with joined_group(options.device) as group, locked_by_main(group, out):
        draft = group.on_main(partial(_claim, out, found, options))
        results: dict[str, Any] = {"format": RESULTS_FORMAT_VERSION, "tasks": {}, "runs": []}
        submission: dict[str, Any] = {}
        for entry in found:
            runs: list[dict[str, Any]] = []
            folders: dict[float | None, Path] = {}
            for rate, seed in product(rates, range(options.seed, options.seed + seeds)):
                folder = draft / entry.task.name / f"lr-{rate or 'default'}-seed-{seed}"
                changes = {"lr": rate, "seed": seed, "task": entry.task.task}
                changes["method"] = options.method or "full"  # GLUE measures fine-tuning
                arguments = {"baseline": False, "keep_overlap": True} | settings | changes
                arguments["model"] = options.model or "base"
                model = finetune(entry.train, folder, config=config, **arguments)
                runs += [_run(entry, part, model, options) | changes for part in entry.dev]
                if folders.setdefault(rate, folder) != folder:
                    group.on_main(partial(_drop_weights, folder))
            means = {lr: statistics.mean(r["score"] for r in runs if r["lr"] == lr) for lr in rates}
            best = max(rates, key=means.__getitem__)
            for rate in set(rates) - {best}:
                group.on_main(partial(_drop_weights, folders[rate]))
            kept = Model(folders[best], device=options.device)
            submission |= {part: kept.predict(input=table) for part, table in entry.test.items()}
            results["runs"] += runs
            details = {"optimistic": len(rates) > 1, "model": str(folders[best].relative_to(draft))}
            for part in entry.dev:
                chosen = [run for run in runs if (run["part"], run["lr"]) == (part, best)]
                results["tasks"][part] = _summary(chosen, entry.task) | details
            group.on_main(partial(_write_results, draft, results, submission))
        if draft != out:
            group.on_main(lambda: publish(draft, out, _RESULTS, _earlier_files(out, found)))
        if submission:
            note(f"Wrote {out / 'submission.zip'}, with {listed(submission)}.")
    return results


def _claim(out: Path, found: Sequence[_Data], options: FinetuneSettings) -> Path:
    """The folder to work in: one within `out`, where that holds results which must last."""
    draft = out / "unfinished"
    ours = [_RESULTS, "submission", "submission.zip", draft.name, *(d.task.name for d in found)]
    present = [name for name in ours if (out / name).exists()]
    if present and not (options.overwrite or options.resume):
        raise InputError(
            f"{out} already holds {listed(present)}. Choose another --out, or add --overwrite."
        )
    if options.resume:
        return draft if draft.exists() else out
    return draft if (out / _RESULTS).exists() or draft.exists() else out


def _result_files() -> list[str]:
    parts = [part for task in GLUE_TASKS for part in task.parts or [task.name]]
    return [_RESULTS, "submission.zip", *(f"submission/{part}.tsv" for part in (*parts, "AX"))]


def _earlier_files(out: Path, found: Sequence[_Data]) -> list[str]:
    """The results in `out`, and the runs of the tasks that have been run again."""
    runs = [run for entry in found for run in out.glob(f"{entry.task.name}/lr-*-seed-*")]
    reports = (RUN_NAME, REPORT_NAME, LOG_NAME, CARD_NAMES[0])
    paths = [run / name for run in runs for name in (*model_files(run), *reports)]
    return [*_result_files(), *(path.relative_to(out).as_posix() for path in paths)]


def _write_results(out: Path, results: Mapping[str, Any], submission: Mapping[str, Any]) -> None:
    with staged_folder(out, _RESULTS, _result_files()) as staging:
        write_json(staging / _RESULTS, results)
        for part, predictions in submission.items():
            write_submission(staging / "submission" / f"{part}.tsv", predictions)
        if submission:
            shutil.make_archive(str(staging / "submission"), "zip", staging / "submission")


def _drop_weights(folder: Path) -> None:
    """Removes a run's model. Without its config the folder holds none, so --resume trains again."""
    for name in ("config.json", "model.safetensors", *TOKENIZER_FILES):
        (folder / name).unlink(missing_ok=True)


def _rates(lrs: Sequence[float] | str | None, options: FinetuneSettings) -> list[float | None]:
    if lrs is None:
        return [options.lr]
    if lrs == "paper":
        return list(PAPER_RATES)
    try:
        rates = [float(rate) for rate in (lrs.split(",") if isinstance(lrs, str) else lrs)]
    except (ValueError, TypeError):
        rates = []
    if not rates:
        raise InputError(f"--lrs takes rates and commas, or 'paper', not {lrs!r}.")
    return list(dict.fromkeys(FinetuneSettings(lr=rate).lr for rate in rates))


def _chosen(roots: list[Path], wanted: Sequence[str] | str | None) -> list[tuple[GlueTask, Path]]:
    folders = find_tasks(roots)
    known = {column_key(task.name): task.name for task in GLUE_TASKS}
    names = wanted.split(",") if isinstance(wanted, str) else wanted or list(folders)
    for name in names:
        if column_key(name) not in known:
            raise InputError(f"GLUE has no task {name!r}. {suggestion(name.lower(), known)}")
    chosen = [known[column_key(name)] for name in names]
    if absent := [name for name in chosen or known.values() if name not in folders]:
        raise InputError(
            f"Found no folder with a train.tsv for {listed(absent)} in {listed(roots)}. Name the "
            "folder that holds GLUE's task folders."
        )
    if wanted is None and len(folders) < len(known):
        note(f"Not found: {listed(name for name in known.values() if name not in folders)}.")
    return [(task, folders[task.name]) for task in GLUE_TASKS if task.name in chosen]


def _read(task: GlueTask, folder: Path, options: FinetuneSettings) -> _Data:
    """Reads every file now, so that a fault in the last task does not wait for the first."""
    train = read_glue(task, folder / "train.tsv", labelled=True)
    dev = {part: read_glue(task, path, True) for part, path in task.files(folder, "dev").items()}
    test = {part: read_glue(task, path, False) for part, path in task.files(folder, "test").items()}
    if not dev:
        raise InputError(f"{folder} has no dev file to score {task.name} on. Add GLUE's own.")
    # A submission needs every test row.
    for table in (*test.values(), *(() if options.skip_bad_rows else (train, *dev.values()))):
        table.require_whole()
    return _Data(task, train, dev, test)


def _run(data: _Data, part: str, model: Model, options: FinetuneSettings) -> dict[str, Any]:
    scores = model.evaluate(data.dev[part], skip_bad_rows=options.skip_bad_rows)
    metrics = {name: scores[name] for name in data.task.metrics}
    run: dict[str, Any] = {"part": part, "score": statistics.mean(metrics.values()), **metrics}
    return run | {key: scores[key] for key in ("examples", "majority_accuracy") if key in scores}


def _summary(runs: list[dict[str, Any]], task: GlueTask) -> dict[str, Any]:
    scores = [run["score"] for run in runs]
    return {
        "score": statistics.mean(scores),
        "deviation": statistics.stdev(scores) if len(runs) > 1 else None,
        "metrics": {name: statistics.mean(run[name] for run in runs) for name in task.metrics},
        "majority_accuracy": runs[0].get("majority_accuracy"),
        "lr": runs[0]["lr"],
        "seeds": len(runs),
    }
