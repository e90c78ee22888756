"""A loaded model, and the three things that it does."""

import os
import threading
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bertie.errors import InputError, counted
from bertie.folder import ModelFolder
from bertie.formats import writing
from bertie.formats.records import Record, Table
from bertie.formats.sources import Source
from bertie.notes import note, warn
from bertie.outputs import Output
from bertie.predictor import Predictor, score_all
from bertie.settings import (
    EmbedSettings,
    EvaluateSettings,
    PathLike,
    PredictSettings,
    ReadSettings,
    RunSettings,
)
from bertie.tasks.base import Metrics, Prediction, Task, TrainableTask
from bertie.tasks.embed import Embed
from bertie.tasks.reading import read_for, record_of
from bertie.weights import Tensors
from bertie.workflows.heads import adjusted, no_head, trained_task

if TYPE_CHECKING:
    from bertie.nn import Encoder
    from bertie.nn.network import Network


class Model:
    """What `load` and `finetune` return. Threads may share one.

    The weights are read at first use, so that faulty input is refused before that cost.
    """

    def __init__(self, model: PathLike, **settings: Any) -> None:
        self._defaults = asdict(RunSettings.of(settings))
        self._folder = ModelFolder(model)
        self._trained = trained_task(self._folder)
        self._tensors: Tensors | None = None
        self._networks: dict[tuple[tuple[Output, ...], str], Network] = {}
        self._lock = threading.Lock()
        self.summary: dict[str, Any] | None = None  # what `finetune` measured

    def __repr__(self) -> str:
        return f"<bertie.Model {self._folder.name!r}, task {self.task}>"

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def task(self) -> str | None:
        """None for a model that has not been fine-tuned."""
        return None if self._trained is None else self._trained.name

    @property
    def labels(self) -> list[str]:
        return [] if self._trained is None else list(self._trained.labels)

    def encoder(self) -> "Encoder":
        """A copy of the encoder as a plain `torch.nn.Module`, on the CPU and in eval mode."""
        from bertie.nn.network import POOLER, Network

        folder = self._folder
        tensors = folder.tensors()
        if POOLER + "weight" not in tensors:
            note(f"{folder.name} has no pooler, so the encoder's is newly initialised.")
        return Network.from_tensors(folder.config, (), tensors, folder.name).encoder.eval()

    def predict(
        self,
        inputs: Any = None,
        *,
        pair: str | None = None,
        input: Source = None,
        out: PathLike | None = None,
        **settings: Any,
    ) -> Any:
        """One prediction for one input; a list for a list, a data frame or an `input` file."""
        options = PredictSettings.of(self._merged(settings))
        task = adjusted(self._task_for(options), options, self._folder)
        if out is not None:
            suffixes = (*writing.JSON_SUFFIXES, *writing.TABLE_SUFFIXES)
            writing.check_destination(Path(out), suffixes, inputs if input is None else input)
        table, records = self._read(task, inputs, pair, input, options)
        predictions = list(self._predictor(task, options).predict(records))
        if out is not None:
            _write_predictions(Path(out), table, records, predictions)
        return predictions[0] if _is_single(inputs) else predictions

    def evaluate(self, data: Source, **settings: Any) -> Metrics:
        """The task's metrics on a labelled file, list of dicts or data frame."""
        options = EvaluateSettings.of(self._merged(settings))
        task = adjusted(self._task_for(options), options, self._folder)
        assert isinstance(task, TrainableTask)
        _, dataset = read_for(task, data, options, self._columns, labelled=True)
        predictions = self._predictor(task, options).predict(dataset.records)
        metrics = score_all(task, dataset.records, predictions)
        if doubt := task.doubt(metrics):
            warn(f"The model does not fit {dataset.source}: {doubt}.")
        return metrics

    def embed(
        self,
        inputs: Any = None,
        *,
        pair: str | None = None,
        input: Source = None,
        out: PathLike | None = None,
        details: bool = False,
        **settings: Any,
    ) -> Any:
        """A vector for one input, and a matrix for many. With `details`, dicts with the flags."""
        options = EmbedSettings.of(self._merged(settings))
        task = adjusted(self._embedding_task(options), options, self._folder)
        if out is not None:
            suffixes = (*writing.JSON_SUFFIXES, ".npy")
            writing.check_destination(Path(out), suffixes, inputs if input is None else input)
        _, records = self._read(task, inputs, pair, input, options)
        results = list(self._predictor(task, options).predict(records))
        vectors = [result["embedding"] for result in results]
        matrix = np.stack(vectors) if vectors else np.zeros((0, task.width(self._folder.config)))
        if out is not None and Path(out).suffix.lower() == ".npy":
            writing.write_matrix(Path(out), matrix)
        elif out is not None:
            writing.write_json_lines(Path(out), results)
        answer = results if details else matrix
        return answer[0] if _is_single(inputs) else answer

    @property
    def _columns(self) -> Mapping[str, Any]:
        return dict(self._folder.own.get("columns", {}))

    def _merged(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return self._defaults | {
            name: value
            for name, value in settings.items()
            if value is not None or name not in self._defaults
        }

    def _task_for(self, options: ReadSettings) -> Task:
        if self._trained is None:
            raise no_head(self._folder)
        if options.task not in (None, self._trained.name):
            raise InputError(
                f"{self._folder.name} was trained for {self._trained.name}, not {options.task}. "
                "Leave out --task, or fine-tune a model for it."
            )
        return self._trained

    def _embedding_task(self, options: EmbedSettings) -> Embed:
        folder = self._folder
        task = Embed(
            max_length=folder.config.max_position_embeddings,
            layers=tuple(options.layers or [-1]),
            combine=options.combine,
        )
        if (folder.path / "modules.json").exists():
            return task.as_sentence_model(folder.path, folder.name, options.pooling is not None)
        return task

    def _read(
        self, task: Task, inputs: Any, pair: str | None, file: Source, options: ReadSettings
    ) -> tuple[Table | None, list[Record]]:
        if (inputs is None) == (file is None):
            raise InputError("Give either texts or an --input file, and not both.")
        if _is_single(inputs):
            inputs = [inputs]
        if file is None and (isinstance(inputs, os.PathLike) or _is_frame(inputs)):
            file = inputs
        elif file is None:
            inputs = list(inputs) if isinstance(inputs, Iterable) else [inputs]
            if inputs and all(isinstance(value, Mapping) for value in inputs):
                file = inputs
        if pair is not None:
            if file is not None:
                raise InputError("--pair goes with texts. For a file, name a --text-pair column.")
            inputs = [(text, pair) for text in inputs]
        if file is not None:
            table, dataset = read_for(task, file, options, self._columns, labelled=False)
            return table, dataset.records
        records = [replace(record_of(value), line=n) for n, value in enumerate(inputs, 1)]
        task.accept(records, "the input")
        return None, records

    def _predictor(self, task: Task, options: RunSettings) -> Predictor:
        from bertie.nn.device import pick_device
        from bertie.nn.network import Network
        from bertie.nn.runner import TorchRunner

        folder, device = self._folder, pick_device(options.device)
        outputs = task.outputs(folder.config)
        with self._lock:
            if (outputs, str(device)) not in self._networks:
                tensors = self._tensors = self._tensors or folder.tensors()
                heads = [
                    f"heads.{output.name}.projection.bias" for output in outputs if output.size
                ]
                if not all(name in tensors for name in heads):
                    raise no_head(folder)
                network = Network.from_tensors(folder.config, outputs, tensors, folder.name)
                self._networks[outputs, str(device)] = network.to(device).eval()
        runner = TorchRunner(self._networks[outputs, str(device)], options.token_budget)
        return Predictor(task, folder.tokenizer, runner)


def _is_single(inputs: Any) -> bool:
    return isinstance(inputs, str | tuple | Mapping)


def _is_frame(inputs: Any) -> bool:
    return hasattr(type(inputs), "columns") or hasattr(type(inputs), "column_names")


def _write_predictions(
    out: Path, table: Table | None, records: list[Record], predictions: list[Prediction]
) -> None:
    if out.suffix.lower() in writing.JSON_SUFFIXES:
        writing.write_json_lines(out, predictions)
    elif table is None:
        paired = any(record.pair is not None for record in records)
        rows = [[record.text, record.pair][: 1 + paired] for record in records]
        writing.write_table(out, ["text", "text_pair"][: 1 + paired], rows, predictions)
    else:
        cells = dict(table.rows)
        writing.write_table(out, table.columns, [cells[r.line] for r in records], predictions)
    note(f"Wrote {counted(len(predictions), 'prediction')} to {out}.")
