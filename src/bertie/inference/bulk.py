"""Predicting for any number of rows: one pass to check them all, and one to run and write."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice, starmap, tee
from operator import attrgetter
from pathlib import Path
from typing import Any

from bertie.batch import within_budget
from bertie.datasets.reading import Unlabelled
from bertie.errors import counted
from bertie.files import write_json
from bertie.formats import annotations, conll
from bertie.formats.own_output import CHECKED, GUESS, guess_of
from bertie.formats.sheets import TABLE_SUFFIXES, Survey, distinct_names, finite, write_rows
from bertie.formats.sources import JSON_SUFFIXES
from bertie.formats.squad import prediction_files
from bertie.formats.tables.columns import SPAN_NAMES, TAG_NAMES, WORD_NAMES
from bertie.formats.tables.records import Record
from bertie.formats.tables.table import column_key
from bertie.formats.writing import require_no_corrections, require_replaceable, seal, write_objects
from bertie.inference.inputs import Listed
from bertie.inference.predictor import Predictor
from bertie.notes import note
from bertie.staging import locked, staged_folder
from bertie.tasks.base import Prediction, Task, TrainableTask
from bertie.tasks.classify import Classify
from bertie.tasks.multitarget import Multitarget
from bertie.tasks.qa import N_BEST, QuestionAnswering
from bertie.tasks.tag import Tag

FLAGS = ("review", "out_of_scope", "truncated", "empty")
_READ_BACK = {column_key(name) for name in ("text", GUESS, *WORD_NAMES, *TAG_NAMES, *SPAN_NAMES)}
_CHECKED_AT_ONCE = 20_000  # characters
_WHOLE_NUMBERS = ("start", "end")  # None where a question has no answer


def prediction_suffixes(task: Task, tool: str | None) -> tuple[str, ...]:
    """No suffix is a folder, for SQuAD's three files."""
    if tool:
        return annotations.TOOL_SUFFIXES[tool]
    more = ("",) if _is_squad(task) else conll.SUFFIXES_WRITTEN if isinstance(task, Tag) else ()
    return (*TABLE_SUFFIXES, *JSON_SUFFIXES, *more)


def _is_squad(task: Task) -> bool:
    return isinstance(task, QuestionAnswering)


class PredictionJob:
    def __init__(
        self, task: Task, source: Unlabelled | Listed, predictor_for: Callable[[Task], Predictor]
    ) -> None:
        """Reads every row, so that a fault in the last is found before the model loads."""
        self._task, self._source, self._predictor_for = task, source, predictor_for
        self._survey = Survey(len(source.table.header))
        self._flagged: Counter[str] = Counter()
        for records in within_budget(self._surveyed(), attrgetter("characters"), _CHECKED_AT_ONCE):
            task.check_records(records, source.table.source)

    def _surveyed(self) -> Iterator[Record]:
        """Each row's record alone, since its other cells may be far larger."""
        for record, cells in self._source.checked_rows():
            self._survey.add(cells)
            yield record

    def predictions(self) -> Iterator[Prediction]:
        return (prediction for _, _, prediction in self._rows())

    def write(self, out: Path, overwrite: bool, tool: str | None = None) -> None:
        suffix = out.suffix.lower()
        files = [out] if suffix else [out / name for name in prediction_files([])]
        if tool or suffix in conll.SUFFIXES_WRITTEN:
            require_no_corrections(out, overwrite)
        for file in files:
            require_replaceable(file, overwrite, "predict")
        if isinstance(self._task, Tag) and (tool or suffix in conll.SUFFIXES_WRITTEN):
            self._write_annotations(self._task, out, tool)
        elif _is_squad(self._task) and suffix in ("", ".json"):
            self._write_squad(out)
        else:
            self._survey.check_fits(out)
            self._write_beside_input(out)
        for file in files:
            seal(file, "predict")
        flagged = [
            f"{self._flagged[flag]:,} flagged {flag}" for flag in FLAGS if self._flagged[flag]
        ]
        note(
            ", ".join([f"Wrote {counted(self._survey.rows, 'prediction')} to {out}", *flagged])
            + "."
        )

    def _rows(self) -> Iterator[tuple[Record, list[Any], Prediction]]:
        # The copy for the cells lags by no more than the predictor's chunk.
        for_records, for_cells = tee(self._source.rows())
        records = (record for record, _ in for_records)
        predictions = self._predictor_for(self._task).predict(records, self._survey.rows)
        for prediction, (record, cells) in zip(predictions, for_cells, strict=True):
            for flag in filter(prediction.get, FLAGS):
                self._flagged[flag] += 1
            yield record, cells, prediction

    def _write_squad(self, out: Path) -> None:
        self._task = replace(self._task, top_k=self._task.top_k or N_BEST)
        files = prediction_files(list(self.predictions()))
        if out.suffix:
            write_json(out, files["predictions.json"])
            return
        with locked(out), staged_folder(out, "predictions.json") as staging:
            for name, content in files.items():
                write_json(staging / name, content)

    def _write_annotations(self, task: Tag, out: Path, tool: str | None) -> None:
        if tool is None:
            sentences = (task.sentence(record, task.as_label(p)) for record, _, p in self._rows())
            annotations.write_conll(out, sentences)
            return
        shaped = annotations.for_doccano if tool == "doccano" else annotations.for_label_studio
        columns = distinct_names(self._source.table.header, [])

        def as_object(record: Record, cells: list[Any], prediction: Prediction) -> dict[str, Any]:
            # Under their own names, old tags would be read in place of the new.
            others = {
                f"input_{name}" if column_key(name) in _READ_BACK else name: finite(cell)
                for name, cell in zip(columns, cells, strict=True)
                if name not in self._source.text_columns
            }
            return shaped(record.text, prediction["entities"], others)

        write_objects(out, starmap(as_object, self._rows()))

    def _write_beside_input(self, out: Path) -> None:
        """Every input column under its own name, then the prediction's."""
        table, as_json = self._source.table, out.suffix.lower() in JSON_SUFFIXES
        # All the scores are too wide for a sheet, unless --top-k asks for some.
        drops_scores = isinstance(self._task, Classify) and not (as_json or self._task.top_k)
        if drops_scores:
            self._task = replace(self._task, top_k=1)
        task, has_guess = self._task, isinstance(self._task, TrainableTask)

        def as_columns(prediction: Prediction) -> Prediction:
            columns = prediction
            if isinstance(task, Multitarget) and not as_json:
                columns = task.as_cells(prediction)
            return columns | {GUESS: guess_of(prediction)} if has_guess else columns

        rows = ((cells, as_columns(prediction)) for _, cells, prediction in self._rows())
        head = list(islice(rows, 1))
        first = head[0][1] if head else {}
        keys = [key for key in first if key not in ("id", *FLAGS)]
        if drops_scores and first:
            keys.remove("scores")
        if has_guess and table.find(CHECKED):  # whose marks are not about these answers
            keys.append(CHECKED)
            note(
                f"The input has a column {CHECKED!r}, so confirm guesses in the new one beside it."
            )
        flags = self._task.flags
        names = distinct_names(table.header, [*keys, *flags])

        def values(cells: list[Any], prediction: Prediction) -> list[Any]:
            return [*cells, *map(prediction.get, keys), *map(bool, map(prediction.get, flags))]

        lines = (values(*row) for row in chain(head, rows))
        kinds = [int if key in _WHOLE_NUMBERS else type(first.get(key, "")) for key in keys]
        kinds = [*self._survey.kinds(), *kinds, *[bool] * len(flags)]
        write_rows(out, names, lines, kinds, table.schema)
