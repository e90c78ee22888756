"""Exporting a model as one ONNX file in a folder of its own, and measuring what that costs."""

import time
from pathlib import Path
from typing import Any

from bertie.datasets.fingerprints import read_fingerprints, write_fingerprints
from bertie.datasets.reading import Unlabelled, read_for_model
from bertie.errors import ExportError, InputError, ModelError
from bertie.formats.sources import Source
from bertie.formats.tables.records import Record
from bertie.inference.model import Model
from bertie.inference.model_tasks import (
    embedding_task,
    no_head,
    pretrained_task,
    remembered_reading,
    trained_task,
)
from bertie.inference.runners import Runners
from bertie.inference.scored import for_scoring, score_all
from bertie.model.folder import FORMAT_VERSION, ModelFolder
from bertie.model.hub import ONNX_FILE, SMALL_FILES
from bertie.model.prompts import known_prompts
from bertie.model.saving import claim_folder, staged_model, write_config
from bertie.notes import note
from bertie.settings import EmbedSettings, ExportSettings, InferenceSettings, PathLike
from bertie.staging import copy_files, locked
from bertie.tasks.base import Task, TrainableTask
from bertie.tasks.embed import Embed
from bertie.tasks.pretrained import PRETRAINED_TASKS
from bertie.tasks.scoring.agreement import agreement

_LARGEST_FILE = 2**31 - 2**20  # protobuf's limit


def export(
    model: Model | PathLike, out: PathLike, *, check: Source = None, **settings: Any
) -> dict[str, Any]:
    """Writes the folder `out`, and returns its size and what `check` measured.

    If it loses more than `max_loss` on the file `check`, nothing is written, and `ExportError`
    holds the measurements.
    """
    from bertie.runtimes.onnx.network import covers
    from bertie.runtimes.onnx.padded import write_padded
    from bertie.runtimes.onnx.runner import network_writer

    options, out = ExportSettings.of(settings), Path(out).expanduser()
    folder = ModelFolder(
        model.name if isinstance(model, Model) else model, options.subfolder, options.revision
    )
    if out.resolve() == folder.path.resolve():
        raise InputError(f"The export would replace the model in {out}. Choose another --out.")
    claim_folder(out, options.overwrite)
    task = _task(folder, options.task)
    records = [] if check is None else _records(check, task, folder, options)
    outputs, tensors = task.outputs(folder.config), folder.tensors()
    output = outputs[0]
    if not covers(outputs):
        raise ModelError(
            f"{folder.name} has a BiLSTM head, and cannot be exported. Serve it as it is."
        )
    if output.size and f"heads.{output.name}.projection.bias" not in tensors:
        raise no_head(folder)
    fp32_bytes = sum(tensor.nbytes for tensor in tensors.values())
    if fp32_bytes > _LARGEST_FILE and not options.int8:
        raise ModelError(f"{folder.name} does not fit in ONNX's 2 GB. Export it with --int8.")

    writer = network_writer(folder, tensors, outputs, options.int8, portable=True)
    stored = dict(folder.own)
    if isinstance(task, Embed):
        write_padded(writer, outputs, task.pooling, task.normalize, task.dimensions, task.dense)
    else:
        write_padded(writer, outputs, offset=stored.pop("target_offset", 0))
    facts = {
        "task": task.name,
        "int8": options.int8,
        "output": output.name,
        "layers": folder.stored_layers(output),
        "source": folder.digest,
        "prompts": known_prompts(folder),
    }
    with locked(out), staged_model(out) as staging:
        size = (staging / ONNX_FILE).write_bytes(
            writer.graph.model(whole=True)[0].SerializeToString()
        )
        _copy_small_files(folder.path, staging)
        _limit_tokenizer(staging, folder, task)
        stored = {"format": FORMAT_VERSION, **stored, "export": facts}
        write_config(staging, folder.stored | {"bertie": stored})
        report: dict[str, Any] = {
            "task": task.name,
            "int8": options.int8,
            "bytes": size,
            "fp32_bytes": fp32_bytes,
        }
        if records:
            report |= _compared(options.task, records, folder, ModelFolder(staging))
            if report["loss"] > options.max_loss:
                raise ExportError(
                    f"The export loses {report['loss']:.4f}, and --max-loss is "
                    f"{options.max_loss:g}, "
                    "so nothing was written. Leave out --int8, or allow more.",
                    report,
                )
    if fingerprints := read_fingerprints(folder.path):
        write_fingerprints(out, fingerprints)
    note(f"Exported the model to {out}.")
    return report


def _task(folder: ModelFolder, name: str | None) -> Task:
    """A model that is not fine-tuned gives embeddings, unless one of its heads is named."""
    trained = trained_task(folder)
    if name == "embed" or (trained is None and name is None):
        return embedding_task(folder, EmbedSettings())
    if trained is None and name in PRETRAINED_TASKS:
        return pretrained_task(folder, name, [])
    if trained is None or name not in (None, trained.name):
        raise InputError(f"{folder.name} cannot be exported for {name}. Leave out --task.")
    return trained


def _copy_small_files(source: Path, staging: Path) -> None:
    paths = (path for pattern in SMALL_FILES for path in source.glob(pattern))
    copy_files(source, (path.relative_to(source).as_posix() for path in paths), staging)


def _limit_tokenizer(staging: Path, folder: ModelFolder, task: Task) -> None:
    """Other programs have no windows, and the graph has no place for a longer text."""
    is_windowed = "cut" not in task.long_text_options
    limit = folder.config.max_position_embeddings if is_windowed else task.max_length
    (staging / "tokenizer.json").write_text(folder.tokenizer.cutting_at(limit), encoding="utf-8")


def _records(
    source: Source, task: Task, folder: ModelFolder, options: ExportSettings
) -> list[Record]:
    like = remembered_reading(folder, task)
    if not isinstance(task, TrainableTask):
        return [
            record for record, _ in Unlabelled(type(task), source, options, like).checked_rows()
        ]
    records = read_for_model(task, source, options, like, "test,valid")
    if labelled := [record for record in records if record.label is not None]:
        return labelled
    note("Without labels, only agreement with fp32 is measured.")
    return records


def _compared(
    name: str | None, records: list[Record], original: ModelFolder, exported: ModelFolder
) -> dict[str, Any]:
    """What the export loses: in the task's metric, or without labels in agreement."""
    report: dict[str, Any] = {"examples": len(records)}
    answers, metric = [], None
    for prefix, folder in (("fp32_", original), ("", exported)):
        labelled = None if records[0].label is None else trained_task(folder)
        labelled = labelled and for_scoring(labelled, records)
        task = labelled or _task(folder, name)
        predictor = Runners(folder).predictor(task, InferenceSettings(device="cpu"))
        started = time.perf_counter()
        answers.append(list(predictor.predict(records)))
        report[f"{prefix}rows_per_second"] = len(records) / (time.perf_counter() - started)
        if labelled:
            metric = labelled.metric
            report[prefix + metric] = score_all(labelled, records, answers[-1])[metric]
    report["agreement"] = agreement(answers[0], answers[1], task.answer_key)
    lost = report[f"fp32_{metric}"] - report[metric] if metric else 1 - report["agreement"]
    return report | {"loss": lost}
