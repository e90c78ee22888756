"""A loaded model, and the three things that it does."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from bertie.datasets.fingerprints import read_fingerprints, write_fingerprints
from bertie.datasets.pair_files import is_beir
from bertie.datasets.reading import UNKNOWN
from bertie.errors import InputError
from bertie.formats.sheets import TABLE_SUFFIXES
from bertie.formats.sources import JSON_SUFFIXES, Source
from bertie.formats.writing import check_destination, require_replaceable
from bertie.inference import vectors
from bertie.inference.bulk import FLAGS, PredictionJob, prediction_suffixes
from bertie.inference.comparison import Comparison
from bertie.inference.evaluation import Opened, judged_on_pairs, judged_on_task, scored_on_corpus
from bertie.inference.inputs import Inputs
from bertie.inference.model_tasks import (
    apply_settings,
    embedding_task,
    no_head,
    pretrained_task,
    remembered_reading,
    trained_task,
    with_given_prompt,
)
from bertie.inference.runners import Runners
from bertie.inference.search import search, write_hits
from bertie.inference.stored_vectors import origin_of, write_origin
from bertie.inference.zero_shot import class_names, vectors_of
from bertie.model.folder import ModelFolder, read_run
from bertie.model.names import POOLER
from bertie.model.saving import claim_folder, model_files, staged_model
from bertie.notes import note
from bertie.settings import (
    ComparisonSettings,
    CorpusEvaluateSettings,
    EmbeddingEvaluateSettings,
    EmbedSettings,
    EvaluateSettings,
    InferenceSettings,
    PathLike,
    PredictSettings,
    ReadSettings,
    SearchSettings,
)
from bertie.staging import copy_files, locked, locked_file
from bertie.tasks.base import Task, TrainableTask
from bertie.tasks.classify import Classify
from bertie.tasks.columns import Answers, Prediction
from bertie.tasks.embed import Embed
from bertie.tasks.features import Features, split_at_separator
from bertie.tasks.pretrained import PRETRAINED_TASKS
from bertie.tasks.scoring.metrics import Metrics
from bertie.tasks.zero_shot import ZeroShot, background_texts

if TYPE_CHECKING:
    from bertie.nn import Encoder


class Model:
    """What `load` and `finetune` return. Threads may share one.

    The weights are read at first use, so that faulty input is refused before that cost.
    """

    def __init__(self, model: PathLike, **settings: Any) -> None:
        options = InferenceSettings.of(settings)
        self._defaults = asdict(options)
        self._summary: dict[str, Any] | None = None
        self._is_temporary = False
        self._open(ModelFolder(model, options.subfolder, options.revision))

    def _open(self, folder: ModelFolder) -> None:
        self._folder, self._trained, self._runners = folder, trained_task(folder), Runners(folder)

    def _stay_whole(self) -> None:
        """Until its weights are read, a model follows its folder. After that it keeps its own."""
        if not self._runners.is_loaded and self._folder.has_changed:
            self._open(ModelFolder(self._folder.path))
            self._summary = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the model's name or folder, and not its weights."""
        if self._is_temporary:
            raise InputError("This model has no folder of its own yet. Call its save method first.")
        place = self.path.absolute() if Path(self.name).expanduser().is_dir() else self.name
        return partial(Model, place, **self.settings), ()

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that it was loaded with, and uses wherever a call gives no others."""
        return {k: v for k, v in self._defaults.items() if k not in ("subfolder", "revision")}

    @property
    def summary(self) -> dict[str, Any] | None:
        """What training measured. None for a model that bertie did not train."""
        self._stay_whole()
        return self._summary or read_run(self.path).get("summary")

    @summary.setter
    def summary(self, summary: dict[str, Any] | None) -> None:
        self._summary = summary

    def __repr__(self) -> str:
        return f"<bertie.Model {self._folder.name!r}, task {self.task}>"

    @property
    def name(self) -> str:
        """The Hub name or the path that it was loaded from."""
        return self._folder.name

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def task(self) -> str | None:
        """None for a model that has not been fine-tuned."""
        self._stay_whole()
        if self._folder.own.get("task") == Embed.name:
            return Embed.name
        return None if self._trained is None else self._trained.name

    @property
    def labels(self) -> list[str]:
        self._stay_whole()
        return [] if self._trained is None else list(self._trained.labels)

    def save(self, out: PathLike, overwrite: bool = False) -> Path:
        """Copies the model to a folder. To replace another model there takes `overwrite`."""
        self._stay_whole()
        self._folder.download()
        out, source = Path(out).expanduser(), self.path
        if out.resolve() != source.resolve():
            with locked(out):
                claim_folder(out, overwrite or _holds(out, self._folder))
                with staged_model(out) as staging:
                    copy_files(source, model_files(source), staging)
            if fingerprints := read_fingerprints(source):
                write_fingerprints(out, fingerprints)
        if self._is_temporary:
            self._open(ModelFolder(out))
            self._is_temporary = False
        return out

    def encoder(self) -> "Encoder":
        """A copy of the encoder as a plain `torch.nn.Module`, on the CPU and in eval mode."""
        from bertie.nn.network import Network

        self._stay_whole()
        folder, tensors = self._folder, self._runners.copied_weights()
        if POOLER + "weight" not in tensors:
            note(f"{folder.name} has no pooler, so the encoder's is newly initialised.")
        return Network.from_tensors(folder.config, (), tensors, folder.name).encoder.eval()

    def predict(
        self,
        inputs: Any = None,
        *,
        pair: str | None = None,
        context: str | None = None,
        choice: Sequence[str] = (),
        input: Source = None,
        out: PathLike | None = None,
        **settings: Any,
    ) -> Any:
        """One prediction for one input; a list for a list, a data frame or an `input` file.

        A `pair`, a `context` or the `choice` list goes with every text of `inputs`. With `out`,
        the predictions are streamed to that file, and nothing is returned.
        """
        given = Inputs(inputs, input, pair if context is None else context, choice)
        with locked_file(path := _expanded(out)):
            job = self._job(given, settings, context is not None, out)
            if path is not None:
                return job.write(path, bool(settings.get("overwrite")), settings.get("format"))
        predictions = list(job.predictions())
        if given.is_tabular:  # in a frame's column, an absent flag would be NaN, which is true
            used = [flag for flag in FLAGS if any(flag in row for row in predictions)]
            for row, flag in product(predictions, used):
                row.setdefault(flag, False)
        return predictions[0] if given.is_single else predictions

    def stream(
        self,
        inputs: Any = None,
        *,
        pair: str | None = None,
        context: str | None = None,
        choice: Sequence[str] = (),
        input: Source = None,
        **settings: Any,
    ) -> Iterator[Prediction]:
        """As `predict`, a prediction at a time, in memory that does not grow with the file."""
        given = Inputs(inputs, input, pair if context is None else context, choice)
        return self._job(given, settings, context is not None).predictions()

    def evaluate(
        self,
        data: Source,
        *,
        out_of_scope: Source = None,
        corpus: Source = None,
        against: "Model | PathLike | None" = None,
        out: PathLike | None = None,
        **settings: Any,
    ) -> Metrics:
        """The task's metrics on a labelled file, list of dicts or data frame.

        `out_of_scope` holds texts that fit no label. An embedding model is scored on a BEIR folder
        or on pairs, whose documents `corpus` may add to. A model that is only pre-trained is scored
        on raw text.

        With `against`, that model is scored on the same rows, and `out` gets the rows on which the
        two differ. If this one is worse by more than `max_loss`, `WorseModelError` has the metrics.
        """
        self._stay_whole()
        asked = {f.name: settings.pop(f.name, f.default) for f in fields(ComparisonSettings)}
        comparison = Comparison(
            ComparisonSettings.of(asked), _expanded(out), data, against is not None
        )
        if out_of_scope is not None and not isinstance(self._trained, Classify):
            raise InputError("--out-of-scope is for classifiers. Leave it out.")
        models = [
            Opened(self._folder, self._runners),
            *([] if against is None else [self._rival(against)]),
        ]
        given = self._merged(settings)
        if self._is_judged_as_embedder(data, settings.get("task")) or corpus is not None:
            judged = judged_on_pairs(models, data, corpus, EmbeddingEvaluateSettings.of(given))
        elif self._trained is not None:
            options = EvaluateSettings.of(given)
            judged = judged_on_task(models, self._trained_for(options), data, out_of_scope, options)
        elif against is not None:
            raise no_head(self._folder)
        else:
            return scored_on_corpus(models[0], data, CorpusEvaluateSettings.of(given))
        return judged[0].metrics if against is None else comparison.of(*judged)

    def _is_judged_as_embedder(self, data: Source, task: str | None) -> bool:
        if task is not None or is_beir(data):
            return task in (None, Embed.name)
        is_embedder = self._trained is None and self._folder.is_embedder
        return is_embedder and "pretraining" not in self._folder.own

    def _rival(self, model: "Model | PathLike") -> Opened:
        """The model to compare with. A loaded one is used as it is."""
        other = model if isinstance(model, Model) else Model(model)
        other._stay_whole()
        return Opened(other._folder, other._runners)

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
        """A vector for one input and a matrix for many; for tokens or words, a matrix for each.

        With `details`, dicts that also hold the flags and the tokens. To a Parquet `out`, the
        vectors are streamed beside the input's columns, and nothing is returned.
        """
        self._stay_whole()
        options = EmbedSettings.of(self._merged(settings))
        with locked_file(path := _expanded(out)):
            return self._embedded(Inputs(inputs, input, pair), path, details, options)

    def _embedded(
        self, given: Inputs, path: Path | None, details: bool, options: EmbedSettings
    ) -> Any:
        task = with_given_prompt(embedding_task(self._folder, options), options, self._folder)
        original, width = options.format == "original", task.width(self._folder.config)
        if path:
            suffixes = JSON_SUFFIXES if original else vectors.EMBEDDING_SUFFIXES
            check_destination(path, suffixes, given.source)
            require_replaceable(path, options.overwrite, "embed")
        source = given.open(type(task), options, remembered_reading(self._folder))
        predictor = partial(self._runners.predictor, task, options)
        if path and path.suffix.lower() == ".parquet":
            if not task.reads_whole_texts:
                raise InputError(
                    "Parquet takes one vector a text. Give --out a .npy or .jsonl name."
                )
            return vectors.write_table(path, source, predictor, origin_of(self._folder, task))
        rows = list(source.checked_rows())
        records = [split_at_separator(record) if original else record for record, _ in rows]
        found = Answers.joined(list(predictor().answers(records)))
        answers: Any = found
        if original and isinstance(task, Features):
            answers = [task.as_original(index, answer) for index, answer in enumerate(found)]
        if path and task.reads_whole_texts:
            is_matrix = path.suffix.lower() == ".npy"
            vectors.write_embeddings(
                path, found if is_matrix else vectors.beside(source, rows, found), width
            )
            empty = np.flatnonzero(found.column("empty", False)).tolist()
            origin = origin_of(self._folder, task) | {"text": source.text_columns, "empty": empty}
            write_origin(path, origin | {"truncated": sum(found.column("truncated", False))})
        elif path:
            vectors.write_embeddings(path, answers, width)
        if task.reads_whole_texts and not details:
            answers = vectors.stacked(found, width)
        else:
            answers = list(answers) if details or original else found.column("embedding")
        return answers[0] if given.is_single else answers

    def search(
        self,
        queries: Any = None,
        *,
        corpus: Source,
        input: Source = None,
        out: PathLike | None = None,
        **settings: Any,
    ) -> Any:
        """The nearest documents of `corpus`: `{query, hits}` for one query, and a list for many.

        `corpus` is texts, a folder of documents, or the vectors that `embed` wrote. With
        `duplicates` there are no queries, and each row lists the later rows that are like it.
        """
        self._stay_whole()
        options = SearchSettings.of(self._merged(settings))
        if options.duplicates and any(x is not None for x in (queries, input, options.rerank)):
            raise InputError(
                "--duplicates compares the rows of --corpus. Leave out queries and --rerank."
            )
        if path := _expanded(out):
            for source in (corpus, input):
                check_destination(path, (*JSON_SUFFIXES, *TABLE_SUFFIXES), source)
            require_replaceable(path, options.overwrite, "search")
        given = None if options.duplicates else Inputs(queries, input)
        with locked_file(path):
            results = search(self._folder, self._runners, given, corpus, options)
            if path:
                write_hits(path, results)
        return results[0] if given and given.is_single else results

    def _job(
        self, given: Inputs, settings: Mapping[str, Any], asks: bool, out: PathLike | None = None
    ) -> PredictionJob:
        self._stay_whole()
        options = PredictSettings.of(self._merged(settings))
        task: Task
        if self._trained is None and (asks or given.choices):
            raise no_head(self._folder)
        if options.classes:
            rows = given.open(Embed, options, UNKNOWN)
            task = self._by_names(options.classes, options)
        elif self._trained is None:
            rows = given.open(PRETRAINED_TASKS["fill-mask"], options, UNKNOWN)
            task = pretrained_task(self._folder, options.task, rows.sample)
        else:
            task = self._trained_for(options)
            rows = given.open(type(task), options, remembered_reading(self._folder))
        if given.choices and task.name != "choice":
            raise InputError(f"--choice does not apply to {task.name}. Leave it out.")
        task = apply_settings(task, options, self._folder)
        if options.format and (task.name != "tag" or out is None):
            raise InputError(
                f"--format={options.format} writes a tagger's entities to an --out file."
            )
        if out is not None:
            suffixes = prediction_suffixes(task, options.format)
            check_destination(Path(out).expanduser(), suffixes, given.source)
        return PredictionJob(task, rows, partial(self._runners.predictor, options=options))

    def _by_names(self, classes: Sequence[str], options: PredictSettings) -> ZeroShot:
        names = class_names(self._folder, self._trained is not None, classes)
        settings = EmbedSettings.shared_with(
            options, "format", long_text=options.long_text or "windows"
        )
        task = with_given_prompt(embedding_task(self._folder, settings), settings, self._folder)
        read = partial(vectors_of, self._runners.predictor(task, options))
        labels = [record.label for record in names]
        return ZeroShot.of(task, labels, read(names), read(background_texts()), options.top_k)

    def _merged(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        for name in ("subfolder", "revision"):
            if settings.get(name) not in (None, self._defaults[name]):
                raise InputError(f"The model is already loaded. Give {name} to bertie.load.")
        given = {k: v for k, v in settings.items() if v is not None or k not in self._defaults}
        return self._defaults | given

    def _trained_for(self, options: ReadSettings) -> TrainableTask:
        if self._trained is None:
            raise no_head(self._folder)
        if options.task not in (None, self._trained.name):
            raise InputError(
                f"{self._folder.name} was trained for {self._trained.name}, not {options.task}. "
                "Leave out --task, or fine-tune a model for it."
            )
        return self._trained


def _expanded(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _holds(out: Path, folder: ModelFolder) -> bool:
    """Whether this very model is there already, as when a notebook's cell is run again."""
    with suppress(InputError):
        return ModelFolder(out).digest == folder.digest
    return False


def saved_model(
    folder: Path,
    device: str,
    summary: dict[str, Any],
    scratch: "TemporaryDirectory[str] | None" = None,
) -> Model:
    """The model that a run has just written, with what it measured. Any `scratch` goes with it."""
    model = Model(folder, device=device)
    model.summary = summary
    if scratch is not None:
        model._is_temporary = True
        weakref.finalize(model, scratch.cleanup)
    return model
