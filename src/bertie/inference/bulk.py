"""Predicting for any number of rows: one pass to check them all, and one to run and write."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any

from bertie.datasets.reading import Part, Unlabelled
from bertie.errors import counted
from bertie.files import write_json
from bertie.formats import annotations, conll
from bertie.formats.own_output import CHECKED, GUESS, guess_of
from bertie.formats.sheets import (
    TABLE_SUFFIXES,
    Block,
    Survey,
    distinct_names,
    finite,
    write_blocks,
)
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
from bertie.tasks.base import Task, TrainableTask
from bertie.tasks.classify import Classify
from bertie.tasks.columns import Answers, Prediction
from bertie.tasks.multitarget import Multitarget
from bertie.tasks.qa import N_BEST, QuestionAnswering
from bertie.tasks.tag import Tag
from bertie.tasks.zero_shot import ZeroShot

FLAGS = ("review", "out_of_scope", "truncated", "empty")
_READ_BACK = {column_key(name) for name in ("text", GUESS, *WORD_NAMES, *TAG_NAMES, *SPAN_NAMES)}
_WHOLE_NUMBERS = ("start", "end")  # None where a question has no answer


def prediction_suffixes(task: Task, tool: str | None) -> tuple[str, ...]:
    """No suffix is a folder, for SQuAD's three files."""
    if tool:
        return annotations.TOOL_SUFFIXES[tool]
    more = ("",) if _is_squad(task) else conll.SUFFIXES_WRITTEN if isinstance(task, Tag) else ()
    return (*TABLE_SUFFIXES, *JSON_SUFFIXES, *more)


def _is_squad(task: Task) -> bool:
    return isinstance(task, QuestionAnswering)


def answered(
    source: Unlabelled | Listed, predictor: Predictor, total: int
) -> Iterator[tuple[Part, Answers]]:
    """The source's rows with their answers, a chunk at a time."""
    waiting = Part([], [])  # never more than the predictor has in hand

    def records() -> Iterator[list[Record]]:
        for part in source.parts():
            waiting.records.extend(part.records)
            waiting.cells.extend(part.cells)
            yield part.records

    for answers in predictor.answers(chain.from_iterable(records()), total):
        count = len(answers)
        yield Part(waiting.records[:count], waiting.cells[:count]), answers
        del waiting.records[:count], waiting.cells[:count]


class PredictionJob:
    def __init__(
        self, task: Task, source: Unlabelled | Listed, predictor_for: Callable[[Task], Predictor]
    ) -> None:
        """Reads every row, so that a fault in the last is found before the model loads."""
        self._task, self._source, self._predictor_for = task, source, predictor_for
        self._survey = Survey(len(source.table.header))
        self._flagged: Counter[str] = Counter()
        for part in source.checked_parts():
            self._survey.add(part.cells)
            task.check_records(part.records, source.table.source)

    def predictions(self) -> Iterator[Prediction]:
        return chain.from_iterable(answers for _, answers in self._parts())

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

    def _parts(self) -> Iterator[tuple[Part, Answers]]:
        predictor = self._predictor_for(self._task)
        for part, answers in answered(self._source, predictor, self._survey.rows):
            for flag in answers.columns.keys() & FLAGS:
                self._flagged[flag] += sum(answers.column(flag, False))
            yield part, answers

    def _rows(self) -> Iterator[tuple[Record, list[Any], Prediction]]:
        for part, answers in self._parts():
            yield from zip(part.records, part.cells, answers, strict=True)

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
        task, parts = self._task, self._parts()
        # All the scores are too wide for a sheet, unless --top-k asks for some.
        drops_scores = isinstance(task, Classify | ZeroShot) and not (as_json or task.top_k)
        has_guess, left_out = isinstance(task, TrainableTask | ZeroShot), {"id", *FLAGS}

        def columns_of(answers: Answers) -> dict[str, list[Any]]:
            shown = answers
            if isinstance(task, Multitarget) and not as_json:
                shown = Answers.of(list(map(task.as_cells, answers)))
            keys = [
                k
                for k in shown.columns
                if k not in left_out and not (drops_scores and k == "scores")
            ]
            columns = {key: shown.column(key) for key in keys}
            return columns | {GUESS: _guesses(task, answers)} if has_guess else columns

        head = list(islice(parts, 1))
        first = columns_of(head[0][1]) if head else {}
        keys, flags = list(first), task.flags
        if has_guess and table.find(CHECKED):  # whose marks are not about these answers
            keys.append(CHECKED)
            note(
                f"The input has a column {CHECKED!r}, so confirm guesses in the new one beside it."
            )

        def block(part: Part, answers: Answers) -> Block:
            columns, gap = columns_of(answers), [None] * len(answers)
            ours = [
                *(columns.get(key, gap) for key in keys),
                *(answers.column(f, False) for f in flags),
            ]
            return [*zip(*part.cells, strict=True), *ours]

        names = distinct_names(table.header, [*keys, *flags])
        kinds = [int if key in _WHOLE_NUMBERS else type(first.get(key, [""])[0]) for key in keys]
        kinds = [*self._survey.kinds(), *kinds, *[bool] * len(flags)]
        write_blocks(out, names, starmap(block, chain(head, parts)), kinds, table.schema)


def _guesses(task: Task, answers: Answers) -> list[Any]:
    """The second copy of each answer."""
    if isinstance(task, Multitarget | Tag):
        return list(map(guess_of, answers))
    return answers.column(task.answer_key)
