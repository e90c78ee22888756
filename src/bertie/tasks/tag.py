"""Tagging: a tag from the first piece of each word, and whole entities out."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any, Self

import numpy as np

from bertie.batch import Array, Example, TokenSequence, offsets_of
from bertie.errors import InputError
from bertie.formats.tables.labels import match_names, report_rare, sorted_names
from bertie.formats.tables.records import Dataset, Record, Span, Table
from bertie.formats.tables.spans import SpanReader
from bertie.formats.tables.tagged import holds_tagged_text, read_tagged
from bertie.formats.tables.tags import OUTSIDE, chunks_of, has_prefix, split_tag, tags_of
from bertie.model.config import EncoderConfig
from bertie.model.folder import ModelFolder
from bertie.model.tokenizer import Tokenizer
from bertie.notes import warn
from bertie.outputs import Output
from bertie.settings import FinetuneSettings, LongText, ReadSettings
from bertie.tasks.base import (
    LOGITS,
    OFFSETS,
    SOFT_TEMPERATURE,
    Arrays,
    Encoded,
    Mistake,
    PaperSettings,
    Prediction,
    TrainableTask,
    mixed_target,
)
from bertie.tasks.scoring.calibration import softmax
from bertie.tasks.scoring.metrics import Metrics, micro_scores
from bertie.tasks.sequences.sharing import SharedWindows
from bertie.tasks.sequences.windows import best_windows, window_starts
from bertie.tasks.sequences.words import (
    Words,
    has_compounds,
    is_unspaced,
    needs_characters,
    split_words,
    splits_a_word,
)

# A model that has seen only sentences tags poorly far into a long window.
_SENTENCE_WINDOW = 128


@dataclass(frozen=True, kw_only=True)
class Tag(TrainableTask):
    name = "tag"
    architecture = "BertForTokenClassification"
    metric = "f1"
    answer_key = "entities"
    default_model = "base-cased"
    paper = PaperSettings(lr=5e-5, max_length=512)
    specific_settings = ("document_context",)
    fixed_at_start = ("one_by_one", "shared_windows")
    long_text_options = ("windows",)

    long_text: LongText = "windows"
    plain: bool = False  # each word has a tag of its own, as with parts of speech
    # Ours learn IOB2 and are held to it. Others' may use IOB1, where an entity opens with I-.
    strict: bool = False
    compounds: bool = True  # raw text keeps `a-b` as one word, as the training corpus did
    document_context: bool = False
    shared_windows: bool = False  # or else each sentence has a window centred on it
    characters: bool = False  # in scripts that join words up, each character is a word
    # For tokenisers other than WordPiece, whose pieces depend on the spaces around them.
    one_by_one: bool = False  # each word is encoded alone, with a space before it
    tokenizer_words: bool = False  # words are the tokeniser's own

    @classmethod
    def recognises(cls, table: Table, settings: ReadSettings) -> bool:
        return holds_tagged_text(table, settings)

    @classmethod
    def read(cls, table: Table, settings: ReadSettings, labelled: bool) -> Dataset:
        return read_tagged(table, settings, labelled)

    @classmethod
    def for_training(cls, dataset: Dataset, settings: FinetuneSettings) -> Self:
        records, plain = dataset.records, dataset.plain_tags
        found = [span.label for record in records for span in record.label]
        if not found:
            raise InputError(f"{dataset.source} marks no entity, so there is nothing to learn.")
        if settings.document_context and records[0].document is None:
            raise InputError(
                "--document-context needs sentences in documents: a CoNLL file, or word lists with "
                "a 'document' field. A text with spans is its own context."
            )
        report_rare(found, dataset.source)
        types = sorted_names(found)
        return cls(
            labels=types if plain else (OUTSIDE, *(f"{r}-{kind}" for kind in types for r in "BI")),
            plain=plain,
            strict=not plain,
            compounds=has_compounds(records),
            characters=needs_characters(records),
            # Without spaces, a piece would often reach across the edge of an entity.
            one_by_one=any(r.words is not None or is_unspaced(r.text) for r in records),
            document_context=bool(settings.document_context),
            shared_windows=bool(settings.document_context),
            max_length=512 if settings.document_context else _SENTENCE_WINDOW,
        )

    @classmethod
    def for_gold(cls, dataset: Dataset) -> Self:
        return cls(plain=dataset.plain_tags)

    @classmethod
    def from_config(cls, labels: tuple[str, ...], stored: Mapping[str, Any]) -> Self:
        plain = OUTSIDE not in labels and not any(map(has_prefix, labels))
        return super().from_config(labels, {"plain": plain, **stored})

    def suited_to(self, dataset: Dataset, folder: ModelFolder) -> Self:
        """Each word is encoded alone, if a piece would reach across a span's edge."""
        task, tokenizer = super().suited_to(dataset, folder), folder.tokenizer
        if self.one_by_one or tokenizer.is_wordpiece:
            return task
        split = split_words(dataset.records, tokenizer, self.compounds, self.characters)
        for record, words in zip(dataset.records, split, strict=True):
            for span in record.label:
                edges = [e for e in (span.start, span.end) if not splits_a_word(record.text, e)]
                if any(start < edge < end for start, end in words.offsets for edge in edges):
                    warn(
                        f"{dataset.source}, line {record.line}: the span "
                        f"{record.text[span.start : span.end]!r} starts or ends inside one of the "
                        "model's pieces. So this tagger encodes each word alone."
                    )
                    return replace(task, one_by_one=True)
        return task

    @property
    def label_names(self) -> tuple[str, ...]:
        types = self.labels if self.plain else [split_tag(label)[1] for label in self.labels]
        return sorted_names(filter(None, types))

    @property
    def reads_documents(self) -> bool:
        return self.document_context

    def check_records(self, records: Sequence[Record], source: str) -> None:
        if any(record.pair is not None for record in records):
            raise InputError(f"Tagging takes single texts, but {source} has pairs. Give one text.")
        labelled = [record for record in records if record.label]
        found = (span.label for record in labelled for span in record.label)
        names = match_names(found, self.label_names, source)
        for record in labelled:
            record.label = [span._replace(label=names[span.label]) for span in record.label]

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        return self.through_head(
            Output(name=LOGITS, size=len(self.labels), dropout=True, loss="softmax")
        )

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer) -> list[Encoded]:
        one_by_one = self.one_by_one and not tokenizer.is_wordpiece
        rules = (self.compounds, self.characters, one_by_one, self.tokenizer_words)
        split = split_words(records, tokenizer, *rules)
        items = []
        for document, members in groupby(zip(records, split, strict=True), lambda m: m[0].document):
            grouped, sentences = zip(*members, strict=True)
            if self.document_context and document is not None:
                windows = list(self._in_context(sentences, tokenizer))
            else:
                windows = [self._windows(words, [], [], tokenizer) for words in sentences]
            for record, words, sequences in zip(grouped, sentences, windows, strict=True):
                items.append(Encoded(record, sequences, empty=not words.ids, layout=words))
        return items

    def _in_context(
        self, sentences: Sequence[Words], tokenizer: Tokenizer
    ) -> Iterator[list[TokenSequence]]:
        """Each sentence amid as much of its document as fits, about evenly before and after."""
        whole, start = [piece for words in sentences for piece in words.ids], 0
        arrays: dict[int, Array] = {}  # by a window's start: those that hold one array run as one
        for words in sentences:
            end = start + len(words.ids)
            spare = max(self.max_length - 2 - len(words.ids), 0)
            first = start - min(start, max(spare // 2, spare - (len(whole) - end)))
            if self.shared_windows:
                first = self._shared_start(first, start - spare, start, len(whole))
            after = whole[end : end + spare - (start - first)]
            sequences = self._windows(words, whole[first:start], after, tokenizer)
            if len(sequences) == 1 and spare:
                sequences[0].ids = arrays.setdefault(first, sequences[0].ids)
            yield sequences
            start = end

    def _shared_start(self, centred: int, earliest: int, latest: int, length: int) -> int:
        """The nearest start that holds the sentence, of a few that lie half a window apart."""
        room = self.max_length - 2
        step = max(room // 2, 1)
        below = centred - centred % step
        above = min(below + step, max(length - room, 0))
        fitting = [start for start in (below, above) if earliest <= start <= latest]
        return min(fitting, key=lambda start: abs(start - centred), default=centred)

    def _windows(
        self, words: Words, before: list[int], after: list[int], tokenizer: Tokenizer
    ) -> list[TokenSequence]:
        """Each word is read once, in the window where it has the most context."""
        ids, firsts = before + words.ids + after, words.firsts + len(before)
        room = self.max_length - 2
        if len(ids) <= room:
            return [tokenizer.sequence(ids, None, {LOGITS: firsts + 1})] if len(firsts) else []
        starts = window_starts(len(ids), room, self.stride or room // 2)
        owners = np.maximum.accumulate(best_windows(len(ids), starts, room)[firsts])
        owned = np.split(firsts, np.searchsorted(owners, np.arange(1, len(starts))))
        return [
            tokenizer.sequence(ids[start : start + room], None, {LOGITS: rows - start + 1})
            for start, rows in zip(starts, owned, strict=True)
            if len(rows)
        ]

    def examples(self, item: Encoded) -> list[Example]:
        starts, ends = ([place[side] for place in item.layout.offsets] for side in (0, 1))
        chunks = [
            (bisect_right(ends, span.start), bisect_left(starts, span.end), span.label)
            for span in item.record.label
        ]
        tags = tags_of(chunks, len(starts), self.plain)
        targets = np.array([self._numbers[tag] for tag in tags], dtype=np.int64)
        parts = np.split(targets, np.cumsum([len(s.rows[LOGITS]) for s in item.sequences]))
        return [
            Example([sequence], {LOGITS: part}, {LOGITS: np.ones(len(part), dtype=np.float32)})
            for sequence, part in zip(item.sequences, parts, strict=False)
        ]

    def joined(self, examples: list[Example]) -> list[Example]:
        if not self.shared_windows:
            return examples
        return SharedWindows([one.sequences[0] for one in examples], LOGITS).joined(examples)

    def soft_targets(self, item: Encoded, results: Sequence[Arrays]) -> Arrays:
        no_rows = np.zeros((0, len(self.labels)), np.float32)
        logits = np.concatenate([no_rows, *(result[LOGITS] for result in results)])
        return {LOGITS: logits, OFFSETS: np.array(item.layout.offsets, np.int64).reshape(-1, 2)}

    def soft_examples(self, item: Encoded, taught: Arrays) -> list[Example]:
        """A word that does not start where one of the teacher's does is not learnt."""
        starts = np.array([start for start, _ in item.layout.offsets])
        theirs = taught[OFFSETS][:, 0]
        if not (len(starts) and len(theirs)):
            return []
        matches = np.searchsorted(theirs, starts).clip(max=len(theirs) - 1)
        targets, gold = softmax(taught[LOGITS][matches] / SOFT_TEMPERATURE), None
        # Labels become IOB2, which others' models may not use.
        if item.record.label is not None and (self.strict or self.plain):
            with suppress(KeyError):  # a type that the teacher lacks
                tags = np.concatenate([example.targets[LOGITS] for example in self.examples(item)])
                gold = np.eye(len(self.labels))[tags]
        targets = mixed_target(targets, gold)
        weights = (theirs[matches] == starts).astype(np.float32)
        edges = offsets_of([len(sequence.rows[LOGITS]) for sequence in item.sequences])
        return [
            Example([sequence], {LOGITS: targets[start:end]}, {LOGITS: weights[start:end]})
            for sequence, (start, end) in zip(item.sequences, pairwise(edges), strict=True)
        ]

    def as_label(self, prediction: Prediction) -> Any:
        return [Span(e["start"], e["end"], e["label"]) for e in prediction["entities"]]

    def word_tags(self, results: Sequence[Arrays]) -> tuple[list[str], Array]:
        """Each word's tag, and its probability."""
        logits = np.concatenate([np.zeros((0, len(self.labels))), *(r[LOGITS] for r in results)])
        path = _best_valid_path(logits, self._forbidden) if self.strict else logits.argmax(1)
        return [self.labels[index] for index in path], softmax(logits)[np.arange(len(path)), path]

    def decode(self, item: Encoded, results: Sequence[Arrays]) -> Prediction:
        tags, confidence = self.word_tags(results)
        chunks = chunks_of(tags, self.plain)
        entities = []
        for first, last, label in chunks:
            start, end = item.layout.offsets[first][0], item.layout.offsets[last - 1][1]
            text, score = item.record.text[start:end], float(confidence[first:last].mean())
            entities.append(
                {"text": text, "label": label, "start": start, "end": end, "score": score}
            )
        if item.record.words is None:
            return {"entities": entities}
        return {"entities": entities, "tags": tags_of(chunks, len(tags), self.plain)}

    def parse(self, answer: Any, record: Record) -> Any:
        return [span._asdict() for span in SpanReader("the predictions").spans(answer, record.text)]

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Metrics:
        gold = {(row, span) for row, record in enumerate(records) for span in record.label}
        guessed = {
            (row, Span(entity["start"], entity["end"], entity["label"]))
            for row, prediction in enumerate(predictions)
            for entity in prediction["entities"]
        }
        right, guesses, truths = (
            Counter(span.label for _, span in spans) for spans in (gold & guessed, guessed, gold)
        )
        scores = {"entities": len(gold)} | micro_scores(right, guesses, truths)
        return ({"accuracy": scores["recall"]} if self.plain else {}) | scores

    def mistake(self, record: Record, prediction: Prediction) -> Mistake | None:
        """As confident as its surest wrong entity. Entities that were only missed come last."""
        found = {Span(e["start"], e["end"], e["label"]): e["score"] for e in prediction["entities"]}
        if not (wrong := found.keys() ^ set(record.label)):
            return None
        # With a tag on every word, marking them all would hide the wrong ones.
        shown = [
            [s for s in side if s in wrong or not self.plain] for side in (record.label, found)
        ]
        return Mistake(max(found.get(span, 0.0) for span in wrong), record.text, shown[0], shown[1])

    def why_not_learnt(self, metrics: Metrics) -> str | None:
        return "it finds no entity correctly" if metrics["entities"] and not metrics["f1"] else None

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels)}

    @cached_property
    def _forbidden(self) -> Array:
        """[previous, next]: I-X follows only B-X or I-X. The last row is the start of the text."""
        tags = [split_tag(label) for label in self.labels]
        before = [*(kind for _, kind in tags), ""]
        return np.array([[role == "I" and kind != last for role, kind in tags] for last in before])


def _best_valid_path(logits: Array, forbidden: Array) -> Array:
    """Viterbi, with no transition scores but the bans."""
    path = logits.argmax(1)
    if not forbidden[np.append(-1, path)[:-1], path].any():
        return path
    penalty = np.where(forbidden, -np.inf, 0.0)
    totals, origins = penalty[-1] + logits[0], []
    for row in logits[1:]:
        candidates = totals[:, None] + penalty[:-1]
        origins.append(candidates.argmax(0))
        totals = candidates.max(0) + row
    path[-1] = totals.argmax()
    for index in reversed(range(len(origins))):
        path[index] = origins[index][path[index + 1]]
    return path
