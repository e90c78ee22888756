"""Extractive question answering over sliding windows, decoded as in the original."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from bertie.batch import UNIT_WEIGHT, Array, Example
from bertie.errors import InputError, Problem
from bertie.formats.squad import Answer, is_lost, read_questions
from bertie.formats.tables.records import (
    Conventions,
    Dataset,
    Reading,
    Record,
    Span,
    report_problems,
)
from bertie.formats.tables.table import Roles, Table, cell_text
from bertie.model.config import EncoderConfig
from bertie.model.tokenizer import Tokenizer
from bertie.outputs import Output
from bertie.settings import FinetuneSettings, LongText
from bertie.tasks.base import LOGITS, Mistake, TrainableTask, require_segments, through_head
from bertie.tasks.columns import Arrays, Encoded, Prediction, Results
from bertie.tasks.scoring.calibration import softmax
from bertie.tasks.scoring.metrics import Metrics
from bertie.tasks.scoring.squad import answer_f1, answer_words, gold_answers, squad_scores
from bertie.tasks.sequences.windows import best_windows, window_starts
from bertie.tasks.sequences.words import piece_offsets
from bertie.tasks.teaching import OFFSETS, SOFT_TEMPERATURE, Teachable, mixed_target

SPAN = "span"
N_BEST = 20
_STRIDE = 128


class _Layout(NamedTuple):
    offsets: Array  # [pieces, 2] in the passage
    starts: range  # each window's first piece
    room: int  # pieces in a full window
    shift: int  # where the passage begins in each sequence


class _Candidate(NamedTuple):
    start_logit: float
    end_logit: float
    start: int | None = None  # None for "no answer"
    end: int | None = None

    @property
    def total(self) -> float:
        return self.start_logit + self.end_logit


@dataclass(frozen=True, kw_only=True)
class QuestionAnswering(TrainableTask, Teachable):
    name = "qa"
    architecture = "BertForQuestionAnswering"
    metric = "f1"
    answer_key = "answer"
    example_row = '{"question": "Who left?", "context": "Ada left.", "answer": "Ada"}'
    long_text_options = ("windows",)

    labels: tuple[str, ...] = ("start", "end")
    max_length: int = 384
    long_text: LongText = "windows"
    max_answer_length: int = 30  # pieces
    max_question_length: int = 64
    always_answer: bool | None = None  # others' models do not say
    no_answer_threshold: float = 0.0

    @classmethod
    def conventions(cls, table: Table, roles: Roles, known: Conventions) -> Conventions:
        return {"empty_labels": known.get("empty_labels", "none-apply")}

    @classmethod
    def read(cls, table: Table, reading: Reading) -> Dataset:
        return read_questions(table, reading)

    @classmethod
    def for_training(cls, dataset: Dataset, settings: FinetuneSettings) -> Self:
        dataset.problems = [
            Problem(r.line, f"the answer to {r.id or r.text!r} is not in its passage")
            for r in filter(is_lost, dataset.records)
        ]
        dataset.records = [record for record in dataset.records if not is_lost(record)]
        report_problems(dataset.source, dataset.problems, settings.skip_bad_rows)
        if not any(record.label for record in dataset.records):
            raise InputError(f"No question in {dataset.source} has an answer. Check --label.")
        return cls(always_answer=all(record.label for record in dataset.records))

    @classmethod
    def from_config(cls, labels: tuple[str, ...], stored: Any) -> Self:
        return super().from_config(cls.labels, stored)

    def window_room(self, tokenizer: Tokenizer) -> int:
        return self.max_length - tokenizer.pair_special_tokens - self._question_room

    @property
    def _question_room(self) -> int:
        return min(self.max_question_length, self.max_length // 2 - 1)

    def check(self, config: EncoderConfig, tokenizer: Tokenizer) -> None:
        super().check(config, tokenizer)
        require_segments(config, tokenizer)

    def check_records(self, records: Sequence[Record], source: str) -> None:
        if any(record.pair is None for record in records):
            raise InputError(
                "A question needs a passage. Give it with --context, or in Python a dict with "
                "'question' and 'context'."
            )

    def strata(self, records: Sequence[Record]) -> list[str]:
        return [str(bool(record.label)) for record in records]

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        return through_head(self, Output(name=SPAN, size=2, loss="group"))

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer) -> list[Encoded]:
        contexts = list(dict.fromkeys(record.pair or "" for record in records))
        passages = {
            context: (pieces.ids, np.array(piece_offsets(context, pieces.offsets)).reshape(-1, 2))
            for context, pieces in zip(contexts, tokenizer.pieces(contexts), strict=True)
        }
        every_row, items = np.arange(self.max_length), []
        for record, whole in zip(records, tokenizer.ids([r.text for r in records]), strict=True):
            question, (ids, offsets) = whole[: self._question_room], passages[record.pair or ""]
            room = self.max_length - tokenizer.pair_special_tokens - len(question)
            starts = window_starts(len(ids), room, self.stride or min(_STRIDE, (room + 1) // 2))
            windows = [tokenizer.sequence(question, ids[s : s + room], {}) for s in starts]
            for window in windows:
                window.rows = {SPAN: every_row[: len(window)]}
            layout = _Layout(
                offsets, starts, room, len(question) + tokenizer.pair_special_tokens - 1
            )
            items.append(Encoded(record, windows, whole != question, not (ids and whole), layout))
        return items

    def examples(self, item: Encoded) -> list[Example]:
        """A window without the whole answer learns to point at `[CLS]`."""
        offsets, starts, room, shift = item.layout
        first = last = -1
        for answer in [answer for answer in item.record.label if answer.start is not None][:1]:
            first = int(np.searchsorted(offsets[:, 1], answer.start, "right"))
            last = int(np.searchsorted(offsets[:, 0], answer.start + len(answer.text))) - 1
        examples = []
        for start, window in zip(starts, item.sequences, strict=True):
            inside = start <= first <= last < start + room
            places = [first - start + shift, last - start + shift] if inside else [0, 0]
            target = np.array([places], dtype=np.int64)
            examples.append(Example([window], {SPAN: target}, {SPAN: UNIT_WEIGHT}))
        return examples

    def soft_targets(self, item: Encoded, results: Sequence[Arrays]) -> Arrays:
        """Each piece of the passage from its best window, and last the logits of "no answer"."""
        offsets, starts, room, shift = item.layout
        owners = best_windows(len(offsets), starts, room).tolist()
        rows = [results[w][SPAN][piece - starts[w] + shift] for piece, w in enumerate(owners)]
        nothing = min((result[SPAN][0] for result in results), key=sum)
        return {LOGITS: np.array([*rows, nothing]), OFFSETS: offsets.astype(np.int64)}

    def soft_examples(self, item: Encoded, taught: Arrays) -> list[Example]:
        """Whatever probability lies outside a window goes to its `[CLS]`."""
        (offsets, starts, room, shift), theirs = item.layout, taught[OFFSETS]
        if not len(offsets):
            return []
        chances = softmax(taught[LOGITS].T / SOFT_TEMPERATURE)[
            :, :-1
        ]  # [start or end, the teacher's pieces]
        firsts = np.searchsorted(offsets[:, 1], theirs[:, 0], "right")
        lasts = np.searchsorted(offsets[:, 0], theirs[:, 1]) - 1
        shares = np.stack(
            [
                np.bincount(pieces.clip(0, len(offsets) - 1), weights, len(offsets))
                for pieces, weights in zip((firsts, lasts), chances, strict=True)
            ],
            1,
        )
        has_gold = item.record.label is not None and not is_lost(item.record)
        golds, examples = self.examples(item) if has_gold else [], []
        for number, (start, window) in enumerate(zip(starts, item.sequences, strict=True)):
            inside, target, gold = shares[start : start + room], np.zeros((len(window), 2)), None
            target[shift : shift + len(inside)] = inside
            target[0] = (1 - inside.sum(0)).clip(min=0)
            if golds:
                gold = np.zeros_like(target)
                gold[golds[number].targets[SPAN][0], [0, 1]] = 1
            examples.append(
                Example([window], {SPAN: mixed_target(target, gold)}, {SPAN: UNIT_WEIGHT})
            )
        return examples

    def as_label(self, prediction: Prediction) -> Any:
        answer = prediction["answer"]
        return [] if answer is None else [Answer(answer, prediction["start"])]

    def with_thresholds(self, items: Sequence[Encoded], results: Results) -> Self:
        """The threshold with the best F1. It needs questions both with and without answers."""
        if self.always_answer or len({bool(item.record.label) for item in items}) < 2:
            return self
        answering, odds, gains = replace(self, always_answer=True), [], []
        for item, result in zip(items, results, strict=True):
            prediction, gold = answering.decode(item, result), gold_answers(item.record, False)
            odds.append(prediction["null_odds"])
            gains.append(answer_f1(prediction["answer"], gold) - answer_f1(None, gold))
        order = np.argsort(odds)
        # Answering the first n questions in this order, for each n from none to all.
        totals = np.append(0, np.cumsum(np.array(gains)[order]))
        edges = np.concatenate([[min(odds) - 2], np.sort(odds), [max(odds) + 2]])
        best = np.argmax(np.where(np.diff(edges) > 0, totals, -np.inf))
        return replace(self, no_answer_threshold=float(edges[best] + edges[best + 1]) / 2)

    def decode(self, item: Encoded, results: Sequence[Arrays]) -> Prediction:
        context = item.record.pair or ""
        nothing = min((_Candidate(*r[SPAN][0].tolist()) for r in results), key=lambda c: c.total)
        distinct: dict[str, _Candidate] = {}
        for candidate in self._spans(item.layout, results):
            distinct.setdefault(context[candidate.start : candidate.end], candidate)
            if len(distinct) >= max(N_BEST, self.top_k or 0):
                break
        spans = list(distinct.values())
        null_odds = nothing.total - spans[0].total if spans else 0.0
        abstains = not spans or (not self.always_answer and null_odds > self.no_answer_threshold)
        ranked = spans if spans and self.always_answer else [*spans, nothing]
        ranked.sort(key=lambda candidate: -candidate.total)
        answers = [
            {"answer": None if c.start is None else context[c.start : c.end]}
            | {"start": c.start, "end": c.end, "score": score}
            for c, score in zip(
                ranked, softmax(np.array([c.total for c in ranked])).tolist(), strict=True
            )
        ]
        prediction: Prediction = answers[ranked.index(nothing if abstains else spans[0])] | {
            "null_odds": null_odds
        }
        if self.top_k:
            pairs = zip(answers[: self.top_k], ranked, strict=False)
            prediction["answers"] = [
                a | {"start_logit": c.start_logit, "end_logit": c.end_logit} for a, c in pairs
            ]
        return prediction

    def _spans(self, layout: _Layout, results: Sequence[Arrays]) -> Iterator[_Candidate]:
        """Best first: each window's top starts paired with its top ends."""
        offsets, starts, room, shift = layout
        owners = best_windows(len(offsets), starts, room)
        found = []
        for window, (start, result) in enumerate(zip(starts, results, strict=True)):
            logits = result[SPAN]
            firsts, lasts = np.argsort(-logits, axis=0, kind="stable")[:N_BEST].T - shift + start
            stop = min(start + room, len(offsets))
            firsts, lasts = (p[(p >= start) & (p < stop)] for p in (firsts, lasts))
            firsts = firsts[owners[firsts] == window]
            lengths = lasts - firsts[:, None] + 1
            has_text = offsets[firsts, 0][:, None] < offsets[lasts, 1]
            valid = np.nonzero((lengths > 0) & (lengths <= self.max_answer_length) & has_text)
            firsts, lasts = firsts[valid[0]], lasts[valid[1]]
            scores = (logits[firsts - start + shift, 0], logits[lasts - start + shift, 1])
            found.append(np.column_stack([*scores, offsets[firsts, 0], offsets[lasts, 1]]))
        table = np.concatenate(found)
        for row in table[np.argsort(-table[:, :2].sum(1), kind="stable")]:
            yield _Candidate(float(row[0]), float(row[1]), int(row[2]), int(row[3]))

    def parse(self, answer: Any, record: Record) -> Any:
        return cell_text(answer, "answer")

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Metrics:
        return squad_scores(records, predictions)

    def shown(self, label: Any, record: Record) -> Any:
        """Its first answer, if it has a list of them."""
        return next((answer.text for answer in label), None) if isinstance(label, list) else label

    def mistake(self, record: Record, prediction: Prediction) -> Mistake | None:
        if answer_words(prediction["answer"]) in gold_answers(record, False):
            return None
        gold = [
            Span(a.start, a.start + len(a.text), "") for a in record.label if a.start is not None
        ]
        found = prediction["answer"] and [Span(prediction["start"], prediction["end"], "")]
        expected = gold[:1] or (record.label[0].text if record.label else "no answer")
        return Mistake(
            prediction["score"], record.pair or "", expected, found or "no answer", record.text
        )

    def why_not_learnt(self, metrics: Metrics) -> str | None:
        useless = metrics["f1"] <= metrics.get("never_answering_f1", 0) + 1e-9
        return "it does no better than never answering" if useless else None
