"""A study from end to end. All input is checked before the first run."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bertie.datasets.corpus.shards import Corpus
from bertie.errors import InputError, counted, listed
from bertie.files import write_json
from bertie.model.config import EncoderConfig
from bertie.model.folder import ModelFolder
from bertie.notes import note, warn
from bertie.settings import PathLike, PretrainSettings, RunSettings
from bertie.training.run import joined_group, locked_by_main
from bertie.workflows.pretrain.workflow import require_suitable, resolve_recipe
from bertie.workflows.studies.arms import Arm, arms_of, check_spelling
from bertie.workflows.studies.comparison import compare, is_inconclusive
from bertie.workflows.studies.data import Downstream, StudyCorpus, model_identity, read_downstream
from bertie.workflows.studies.definition import Definition, StudyFile, Table, read_study, within
from bertie.workflows.studies.migrations import MARK_VERSION, Migration
from bertie.workflows.studies.outputs import PAGE, RESULTS, TABLE, write_outputs
from bertie.workflows.studies.runs import FORMAT_VERSION, Runs, Trial, trials_of

_MARK = "runs/.study"
_HELD_OUT_METRICS = ("mlm_loss", "lm_loss", "nsp_accuracy", "sop_accuracy")


def study(
    study: PathLike,
    out: PathLike,
    *,
    corpus: PathLike | Sequence[PathLike] | None = None,
    downstream: Sequence[tuple[PathLike, PathLike]] | None = None,
    scale: str | None = None,
    seeds: int | None = None,
    max_tokens: int | None = None,
    device: str = "auto",
    dry_run: bool = False,
) -> dict[str, Any]:
    """Runs a study, a TOML file or a shipped one's name, and returns what `study.json` holds.

    `corpus` and `downstream`, pairs of a training and a test file, replace the study's own.
    Runs that `out` already holds are not repeated. With `dry_run`, it only lists their costs.
    """
    out = Path(out).expanduser()
    migration = Migration.of(out / _MARK)
    changes = {"seeds": seeds, "tokens": max_tokens}
    file = read_study(study, scale, {k: v for k, v in changes.items() if v is not None}, migration)
    definition = file.definition
    device = RunSettings(device=device).device
    with within(file.path.name):
        for each in (definition, *file.other_scales.values()):
            check_spelling(each, migration)
        arms = arms_of(definition, migration)
    data = read_downstream(_downstream_entries(file, downstream), arms)
    text = _corpus(file, corpus, out, dry_run)
    if not data and definition.model and not dry_run:
        raise InputError("This study only fine-tunes. Add --downstream TRAIN TEST.")
    if not data:
        note("With no --downstream, arms are compared only on held-out text, and have no control.")
        arms = [arm for arm in arms if not arm.is_control]
    if definition.caveat:
        warn(definition.caveat)
    title = definition.title or file.path.stem
    facts = {"format": FORMAT_VERSION, "title": title, "scale": file.scale}
    if dry_run:
        return facts | _dry_run(definition, arms, data, text, device, out)

    from bertie.training.frozen import shared_states  # late, as it loads torch

    with joined_group(device) as group, locked_by_main(group, out), shared_states():
        group.on_main(lambda: _claim(out))
        start = Corpus(group.on_main(text.prepare)) if text else ModelFolder(definition.model or "")
        for arm in arms:
            if isinstance(start, Corpus) and arm.pretrain is not None:
                with within(f"the arm {arm.name!r}"):
                    require_suitable(start, resolve_recipe(PretrainSettings.of(arm.pretrain))[0])
        trials = _trials(definition, arms, text)
        runs, rows = Runs(out, start, data, device, group), []
        for number, trial in enumerate(trials, 1):
            note(f"\nRun {number} of {len(trials)}: {trial.arm.name}, seed {trial.seed}.")
            rows += runs.rows(trial)
        order = [arm.name for arm in arms]
        rows.sort(key=lambda row: (order.index(row["arm"]), row["checkpoint"], row["seed"]))
        metrics = [f"{dataset.name} {dataset.task.metric}" for dataset in data]
        metrics += [name for name in _HELD_OUT_METRICS if any(name in row for row in rows)]
        summary = {metric: compare(rows, arms, metric) for metric in metrics}
        results: Table = facts | {
            "corpus": _described(start),
            "definition": asdict(definition),
            "runs": rows,
            "summary": summary,
            "inconclusive": [metric for metric in summary if is_inconclusive(summary[metric])],
        }
        group.on_main(lambda: write_outputs(out, results, definition, arms))
        group.on_main(lambda: shutil.rmtree(out / "finetuning", ignore_errors=True))
        note(f"\nThe table is {out / TABLE}, and the page {out / PAGE}.")
    return results


def _downstream_entries(file: StudyFile, given: Sequence[Any] | None) -> list[Table]:
    if not given:
        return [
            {k: _beside(file, v) if k in ("train", "test") else v for k, v in entry.items()}
            for entry in file.definition.downstream or ()
        ]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in given):
        raise InputError("downstream takes a list of pairs: [(train file, test file), ...].")
    return [{"train": train, "test": test} for train, test in given]


def _beside(file: StudyFile, path: Any) -> Any:
    """A path from a study's file, which is relative to that file's folder."""
    return file.path.parent / Path(path).expanduser() if isinstance(path, str) else path


def _corpus(file: StudyFile, given: Any, out: Path, dry_run: bool) -> StudyCorpus | None:
    definition = file.definition
    paths = [definition.corpus] if isinstance(definition.corpus, str) else definition.corpus or []
    sources = given or [_beside(file, path) for path in paths]
    if definition.model:
        if sources:
            note(f"This study starts from {definition.model}, so the corpus is not used.")
        return None
    if not sources and not dry_run:
        raise InputError("This study pre-trains. Name its text with --corpus.")
    return StudyCorpus(sources, definition, out) if sources else None


def _trials(definition: Definition, arms: Sequence[Arm], text: StudyCorpus | None) -> list[Trial]:
    """Keyed by what the arms start from. A dry run may have neither corpus nor model."""
    source = text.identity if text else ""
    if definition.model:
        source = model_identity(definition.model)
    return list(trials_of(definition, arms, source))


def _claim(out: Path) -> None:
    if (out / _MARK).exists():
        return
    outputs = (RESULTS, TABLE, PAGE, "plots", "finetuning")
    if found := [name for name in outputs if (out / name).exists()]:
        raise InputError(f"{out} holds {listed(found)}, but no study. Choose another --out.")
    write_json(out / _MARK, {"format": MARK_VERSION})


def _described(start: Corpus | ModelFolder) -> str:
    if isinstance(start, ModelFolder):
        return f"none: every arm starts from {start.name}"
    tokens = counted(start.manifest["tokens"], "token")
    documents = counted(start.manifest["documents"], "document")
    return f"{tokens} in {documents}, with a vocabulary of {start.tokenizer.size:,}"


def _dry_run(
    definition: Definition,
    arms: Sequence[Arm],
    data: Sequence[Downstream],
    text: StudyCorpus | None,
    device: str,
    out: Path,
) -> Table:
    from bertie.workflows.studies.estimates import estimates

    vocab_size = definition.vocab_size or EncoderConfig.vocab_size
    if text and text.given:
        vocab_size = text.given.tokenizer.size
    rows = estimates(_trials(definition, arms, text), data, vocab_size, device, out)
    # A token takes two bytes, and stands for about four.
    shards = sum(path.stat().st_size for path in text.files) // 2 if text else 0
    scratch = max(row.pop("scratch_bytes") for row in rows)
    return {
        "dry_run": True,
        "runs": rows,
        "seconds": sum(row["seconds"] for row in rows),
        "bytes": sum(row["bytes"] for row in rows) + shards + scratch,
    }
