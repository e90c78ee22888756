"""Tagging: whole entities, from the tag of each word's first piece or from a probe's two heads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any, Self

import numpy as np

from bertie.batch import Array, Example, offsets_of
from bertie.errors import InputError, Problem
from bertie.formats.annotations import TaggedSentence
from bertie.formats.tables.labels import match_names, report_rare, sorted_names
from bertie.formats.tables.records import Conventions, Dataset, Reading, Record, Span
from bertie.formats.tables.spans import SpanReader
from bertie.formats.tables.table import Roles, Table
from bertie.formats.tables.tagged import read_tagged, tag_conventions
from bertie.formats.tables.tags import OUTSIDE, Chunk, chunks_of, has_prefix, split_tag, tags_of
from bertie.model.config import EncoderConfig
from bertie.model.folder import ModelFolder
from bertie.model.tokenizer import Tokenizer
from bertie.notes import warn
from bertie.outputs import Output
from bertie.settings import FinetuneSettings, LongText
from bertie.tasks.base import LOGITS, Mistake, TrainableTask, through_head
from bertie.tasks.columns import Arrays, Encoded, Prediction, Results
from bertie.tasks.scoring.calibration import (
    FEWEST_TO_CALIBRATE,
    fit_platt,
    fit_temperature,
    log_odds,
    sigmoid,
    softmax,
    thresholds_by_label,
)
from bertie.tasks.scoring.entities import entity_outcomes, entity_scores
from bertie.tasks.scoring.metrics import Metrics
from bertie.tasks.scoring.tallies import f1_tallies
from bertie.tasks.sequences.contexts import WordWindows
from bertie.tasks.sequences.paths import best_valid_path, forbidden_steps
from bertie.tasks.sequences.sharing import SharedWindows
from bertie.tasks.sequences.words import (
    Words,
    has_compounds,
    is_unspaced,
    needs_characters,
    split_words,
    splits_a_word,
    words_around,
)
from bertie.tasks.span_heads import PARTS, ROLES, KnownNames, SpanScores
from bertie.tasks.teaching import OFFSETS, SOFT_TEMPERATURE, Teachable, mixed_target

# A model that has seen only sentences tags poorly far into a long window.
_SENTENCE_WINDOW = 128
_SPAN_HEADS = "spans"  # a probe's `head`


@dataclass(frozen=True, kw_only=True)
class Tag(TrainableTask, Teachable):
    name = "tag"
    architecture = "BertForTokenClassification"
    metric = "f1"
    answer_key = "entities"
    example_row = '{"text": "Ada left", "entities": [{"start": 0, "end": 3, "label": "PER"}]}'
    long_text_options = ("windows",)

    long_text: LongText = "windows"
    plain: bool = False  # each word has a tag of its own, as with parts of speech
    # Ours learn IOB2 and are held to it. Others' may use IOB1, where an entity opens with I-.
    strict: bool = False
    compounds: bool = True  # raw text keeps `a-b` as one word, as the training corpus did
    document_context: bool = False
    shared_windows: bool = False  # or else each sentence has a window centred on it
    marks_sentences: bool = False  # [SEP] stands between those of a document
    characters: bool = False  # in scripts that join words up, each character is a word
    # For tokenisers other than WordPiece, whose pieces depend on the spaces around them.
    one_by_one: bool = False  # each word is encoded alone, with a space before it
    tokenizer_words: bool = False  # words are the tokeniser's own
    min_precision: float | None = None
    review_below: float | None = None  # entities that score no higher are flagged
    review_labels_below: Mapping[str, float] | None = None  # for types that need a higher score
    # Only a probe has these.
    calibration: tuple[float, float] | None = None  # the slope and shift of a score's log-odds
    names: Mapping[str, Sequence[str]] | None = None  # the user's own, by type
    name_weight: float = 0.0

    @classmethod
    def conventions(cls, table: Table, roles: Roles, known: Conventions) -> Conventions:
        return tag_conventions(table, roles, known)

    @classmethod
    def read(cls, table: Table, reading: Reading) -> Dataset:
        dataset = read_tagged(table, reading)
        faults = {r.line: fault for r in dataset.records if (fault := _span_inside_a_word(r))}
        dataset.problems += [Problem(line, fault) for line, fault in faults.items()]
        dataset.records = [record for record in dataset.records if record.line not in faults]
        return dataset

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
        return cls(
            labels=_tags_for(sorted_names(found), plain),
            plain=plain,
            strict=not plain,
            compounds=has_compounds(records),
            characters=needs_characters(records),
            # Without spaces, a piece would often reach across the edge of an entity.
            one_by_one=any(r.words is not None or is_unspaced(r.text) for r in records),
            document_context=bool(settings.document_context),
            shared_windows=bool(settings.document_context),
            marks_sentences=bool(settings.document_context),
            min_precision=settings.min_precision,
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
                if any(start < edge < end for start, end in words.offsets for edge in span[:2]):
                    warn(
                        f"{dataset.source}, {record.place}: the span "
                        f"{record.text[span.start : span.end]!r} starts or ends inside one of the "
                        "model's pieces. So this tagger encodes each word alone."
                    )
                    return replace(task, one_by_one=True)
        return task

    def as_probe(self, config: EncoderConfig) -> Self:
        """The task with two heads on the sum of three layers in the upper part of the model."""
        step = max(round(config.num_hidden_layers / 5), 1)
        below = [n for n in (2 * step, step, 0) if n <= config.num_hidden_layers]
        layers, labels = tuple(-1 - n for n in below), _tags_for(self.label_names, self.plain)
        return replace(self, head=_SPAN_HEADS, layers=layers, combine="sum", labels=labels)

    @property
    def is_probe(self) -> bool:
        return self.head == _SPAN_HEADS

    @property
    def flags(self) -> tuple[str, ...]:
        return super().flags if self.review_below is None else ("review", *super().flags)

    @cached_property
    def label_names(self) -> tuple[str, ...]:
        types = self.labels if self.plain else [split_tag(label)[1] for label in self.labels]
        return sorted_names(filter(None, types))

    def check(self, config: EncoderConfig, tokenizer: Tokenizer) -> None:
        super().check(config, tokenizer)
        if self.is_probe and self.document_context:
            raise InputError(
                "This probe learnt from sentences alone. Leave out --document-context."
            )

    def check_records(self, records: Sequence[Record], source: str) -> None:
        if any(record.pair is not None for record in records):
            raise InputError(f"Tagging takes single texts, but {source} has pairs. Give one text.")
        labelled = [record for record in records if record.label]
        found = (span.label for record in labelled for span in record.label)
        names = match_names(found, self.label_names, source)
        for record in labelled:
            record.label = [span._replace(label=names[span.label]) for span in record.label]

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        if self.is_probe:
            return through_head(
                self, Output(name=LOGITS, size=self._probe_width, exported_name="span_heads")
            )
        return through_head(
            self, Output(name=LOGITS, size=len(self.labels), dropout=True, loss="softmax")
        )

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer) -> list[Encoded]:
        one_by_one = self.one_by_one and not tokenizer.is_wordpiece
        rules = (self.compounds, self.characters, one_by_one, self.tokenizer_words)
        split = split_words(records, tokenizer, *rules)
        reader = WordWindows(
            tokenizer=tokenizer,
            output=LOGITS,
            room=self.max_length - 2,
            stride=self.stride,
            are_shared=self.shared_windows,
            marks_sentences=self.marks_sentences,
            reads_every_piece=self.is_probe,
        )
        items = []
        for document, members in groupby(zip(records, split, strict=True), lambda m: m[0].document):
            grouped, sentences = zip(*members, strict=True)
            if self.document_context and document is not None:
                windows = list(reader.in_document(sentences))
            else:
                windows = [reader.alone(words) for words in sentences]
            for record, words, sequences in zip(grouped, sentences, windows, strict=True):
                items.append(Encoded(record, sequences, empty=not words.ids, layout=words))
        return items

    def gold_chunks(self, item: Encoded) -> list[Chunk]:
        """The record's entities, as runs of whole words."""
        spans = item.record.label
        tags = [(*item.layout.covering(span.start, span.end), span.label) for span in spans]
        return [(first, end, label) for first, end, label in tags if first < end]

    def _targets(self, item: Encoded) -> Array:
        """Each word's tag. One that the model never saw is -1."""
        tags = tags_of(self.gold_chunks(item), len(item.layout.offsets), self.plain)
        return np.array([self._numbers.get(tag, -1) for tag in tags], dtype=np.int64)

    def examples(self, item: Encoded) -> list[Example]:
        targets = self._targets(item)
        parts = np.split(targets, np.cumsum([len(s.rows[LOGITS]) for s in item.sequences]))
        return [
            Example([sequence], {LOGITS: part}, {LOGITS: np.ones(len(part), dtype=np.float32)})
            for sequence, part in zip(item.sequences, parts, strict=False)
        ]

    @property
    def first_stage(self) -> Self | None:
        """Sentences alone. A new head on long windows wears away the attention to neighbours."""
        if not (self.document_context and self.marks_sentences):
            return None
        return replace(self, document_context=False, shared_windows=False)

    def joined(self, examples: list[Example]) -> list[Example]:
        """The examples, with any that read the same sequence made one."""
        if not self.shared_windows:
            return examples
        return SharedWindows([one.sequences[0] for one in examples], LOGITS).joined(examples)

    def soft_targets(self, item: Encoded, results: Sequence[Arrays]) -> Arrays:
        offsets = np.array(item.layout.offsets, np.int64).reshape(-1, 2)
        return {LOGITS: self.word_logits(item, results).astype(np.float32), OFFSETS: offsets}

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
            tags = self._targets(item)
            gold = np.eye(len(self.labels))[tags] if tags.min() >= 0 else None
        targets = mixed_target(targets, gold)
        weights = (theirs[matches] == starts).astype(np.float32)
        edges = offsets_of([len(sequence.rows[LOGITS]) for sequence in item.sequences])
        return [
            Example([sequence], {LOGITS: targets[start:end]}, {LOGITS: weights[start:end]})
            for sequence, (start, end) in zip(item.sequences, pairwise(edges), strict=True)
        ]

    def as_label(self, prediction: Prediction) -> Any:
        return [Span.of_entity(entity) for entity in prediction["entities"]]

    def span_scores(self, item: Encoded, results: Sequence[Arrays]) -> SpanScores:
        """What a probe's heads say of the text."""
        pieces = _joined(results, self._probe_width)
        words, matches = item.layout, []
        if self.names:
            matches = list(self._known.matches(item.record.text, words.offsets, self.name_weight))
        return SpanScores(words.means(pieces), matches, self.plain)

    def word_logits(self, item: Encoded, results: Sequence[Arrays]) -> Array:
        """[words, labels]."""
        if self.is_probe:
            return np.log(self.span_scores(item, results).tag_chances().clip(min=1e-12))
        return _joined(results, len(self.labels))

    def word_tags(self, item: Encoded, results: Sequence[Arrays]) -> tuple[list[str], Array]:
        """Each word's tag, and its probability."""
        logits = self.word_logits(item, results)
        if self.is_probe:
            tags = tags_of(self._probed(item, results)[0], len(logits), self.plain)
            path = np.array([self._numbers[tag] for tag in tags], dtype=np.int64)
        else:
            path = best_valid_path(logits, self._forbidden) if self.strict else logits.argmax(1)
        return [self.labels[index] for index in path], softmax(logits)[np.arange(len(path)), path]

    def _tagged(self, item: Encoded, results: Sequence[Arrays]) -> tuple[list[Chunk], list[float]]:
        """The entities, each with the mean probability of its words' tags."""
        tags, confidence = self.word_tags(item, results)
        chunks = chunks_of(tags, self.plain)
        return chunks, [float(confidence[first:end].mean()) for first, end, _ in chunks]

    def _probed(self, item: Encoded, results: Sequence[Arrays]) -> tuple[list[Chunk], list[float]]:
        """The entities, each with the chance that both its place and its type are right."""
        heads = self.span_scores(item, results)
        if not heads.runs:
            return [], []
        types = softmax(np.stack([heads.type_logits(run) for run in heads.runs]))
        scores = types.max(1) * [heads.chance(run) for run in heads.runs]
        if self.calibration:
            slope, shift = self.calibration
            scores = sigmoid(slope * log_odds(scores) + shift)
        named = zip(heads.runs, types.argmax(1), strict=True)
        return [(*run, self.label_names[kind]) for run, kind in named], scores.tolist()

    def decode(self, item: Encoded, results: Sequence[Arrays]) -> Prediction:
        chunks, scores = (self._probed if self.is_probe else self._tagged)(item, results)
        words, entities = item.layout.offsets, []
        for (first, last, label), score in zip(chunks, scores, strict=True):
            span = Span(words[first][0], words[last - 1][1], label)
            entities.append(span.as_entity(item.record.text) | {"score": score})
        prediction: Prediction = {"entities": entities}
        if item.record.words is not None:
            prediction["tags"] = tags_of(chunks, len(words), self.plain)
        if self.review_below is not None:
            own = self.review_labels_below or {}
            for entity in entities:
                entity["review"] = entity["score"] <= own.get(
                    str(entity["label"]), self.review_below
                )
            prediction["review"] = any(entity["review"] for entity in entities)
        return prediction

    def sentence(self, record: Record, spans: Sequence[Span]) -> TaggedSentence:
        """The record's words, or else some that suit these spans, each with its tag."""
        offsets = words_around(record.text, spans) if record.words is None else record.words
        words = Words([], np.arange(0), offsets)
        chunks = [(*words.covering(span.start, span.end), span.label) for span in spans]
        texts = [record.text[start:end] for start, end in offsets]
        return TaggedSentence(texts, tags_of(chunks, len(texts), self.plain), record.document)

    def temperature(self, items: Sequence[Encoded], results: Results) -> float:
        if self.is_probe:
            return 1.0
        logits = _joined([one for windows in results for one in windows], len(self.labels))
        gold = np.concatenate([self._targets(item) for item in items])
        return fit_temperature(logits[gold >= 0], gold[gold >= 0])

    def with_calibration(self, items: Sequence[Encoded], results: Results) -> Self:
        """A probe with scores that fit validation data, which no temperature can make them."""
        predictions = replace(self, calibration=None).decode_many(items, results)
        scores, right = entity_outcomes([item.record.label for item in items], predictions)
        is_enough = len(scores) >= FEWEST_TO_CALIBRATE
        return replace(self, calibration=fit_platt(scores, right) if is_enough else None)

    def with_thresholds(self, items: Sequence[Encoded], results: Results) -> Self:
        if self.min_precision is None:
            return self
        predictions = list(self.decode_many(items, results))
        scores, right = entity_outcomes([item.record.label for item in items], predictions)
        types = np.array([entity["label"] for p in predictions for entity in p["entities"]])
        shared, own = thresholds_by_label(
            self.min_precision, scores, right, types, self.label_names
        )
        return replace(self, review_below=shared, review_labels_below=own)

    def parse(self, answer: Any, record: Record) -> Any:
        return [span._asdict() for span in SpanReader("the predictions").spans(answer, record)]

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Metrics:
        scores = entity_scores([record.label for record in records], predictions)
        return ({"accuracy": scores["recall"]} if self.plain else {}) | scores

    def tallies(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Array:
        return f1_tallies(
            (set(r.label) for r in records), map(set, map(self.as_label, predictions))
        )

    def shown(self, label: Any, record: Record) -> Any:
        return [span.as_entity(record.text) for span in label]

    def mistake(self, record: Record, prediction: Prediction) -> Mistake | None:
        """As confident as its surest wrong entity. Entities that were only missed come last."""
        found = {Span.of_entity(e): e["score"] for e in prediction["entities"]}
        if not (wrong := found.keys() ^ set(record.label)):
            return None
        # With a tag on every word, marking them all would hide the wrong ones.
        shown = [
            [s for s in side if s in wrong or not self.plain] for side in (record.label, found)
        ]
        return Mistake(max(found.get(span, 0.0) for span in wrong), record.text, shown[0], shown[1])

    def why_not_learnt(self, metrics: Metrics) -> str | None:
        return "it finds no entity correctly" if metrics["entities"] and not metrics["f1"] else None

    @property
    def _probe_width(self) -> int:
        return PARTS * (ROLES + len(self.label_names))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels)}

    @cached_property
    def _forbidden(self) -> Array:
        return forbidden_steps(self.labels)

    @cached_property
    def _known(self) -> KnownNames:
        return KnownNames(self.names or {}, self.label_names)


def _span_inside_a_word(record: Record) -> str | None:
    for start, end, _ in record.label if record.words is None else ():
        if splits_a_word(record.text, start) or splits_a_word(record.text, end):
            return (
                f"the span {record.text[start:end]!r} starts or ends inside a word, and only whole "
                "words can be tagged; correct its offsets, or put a space at its edge"
            )
    return None


def _tags_for(types: tuple[str, ...], plain: bool) -> tuple[str, ...]:
    return types if plain else (OUTSIDE, *(f"{role}-{kind}" for kind in types for role in "BI"))


def _joined(results: Sequence[Arrays], width: int) -> Array:
    """The rows of all of a text's windows."""
    return np.concatenate([np.zeros((0, width)), *(result[LOGITS] for result in results)])
