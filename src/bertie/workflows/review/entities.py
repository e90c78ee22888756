"""Reviewing tagged texts, by a probe that has not seen the text that it judges."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bertie.batch import Array
from bertie.formats.own_output import LABEL_NEXT, LIKELY_WRONG
from bertie.formats.tables.records import Dataset, Span
from bertie.formats.tables.tags import Chunk
from bertie.inference.model_tasks import apply_settings
from bertie.inference.pooling import WordVectors
from bertie.model.folder import ModelFolder
from bertie.settings import FinetuneSettings, ReviewSettings
from bertie.tasks.columns import Encoded
from bertie.tasks.pooled import LEAST_WRONG
from bertie.tasks.scoring.calibration import fit_temperature, log_odds, softmax
from bertie.tasks.scoring.noise import chances_of_wrong_labels
from bertie.tasks.span_heads import Run, SpanScores
from bertie.tasks.tag import Tag
from bertie.workflows.finetune.base_models import favourite_base_model
from bertie.workflows.finetune.tag_probing import TaggedRows
from bertie.workflows.review.findings import (
    FEWEST_LABELLED,
    Finding,
    finding,
    folds_of,
    say_too_few,
    worth_labelling,
)

_CHANCE_WORTH_A_LOOK = 0.05  # lower than for a class, since a probe is less sure of an entity
# Where it disputes an entity's place, a probe is often sure and wrong, as with label noise.
_TRUST_IN_PLACES = 0.15


class Fault(NamedTuple):
    """A correction to one text: what to take out, and what to put in its place."""

    row: int
    chance: float
    given: Sequence[Chunk]
    suggested: Sequence[Chunk]


def reviewed_entities(
    dataset: Dataset, options: ReviewSettings
) -> tuple[list[Finding], list[Finding]]:
    """The texts to check, and those to label next."""
    records, every = dataset.records, [*dataset.records, *dataset.unlabelled]
    if options.model is None:
        folder = favourite_base_model(Tag, every)
    else:
        folder = ModelFolder(options.model, options.subfolder, options.revision)
        folder = folder.without_probe()
    can_learn = len(records) >= FEWEST_LABELLED and any(record.label for record in records)
    task = Tag.for_training(dataset, FinetuneSettings()) if can_learn else Tag(max_length=128)
    task = task.suited_to(dataset, folder).as_probe(folder.config)
    task = apply_settings(task, replace(options, top_k=None), folder)
    items = task.encode(every, folder.tokenizer)
    vectors = WordVectors(folder, [task.layers], options)(items)
    rows, labelled = TaggedRows(task, items, vectors), np.arange(len(records))

    wrong: list[Finding] = []
    if can_learn:
        order, results = rows.out_of_fold(folds_of(task, records, options))
        judged = [items[row] for row in order]
        wrong = _likely_wrong(task, judged, list(map(task.span_scores, judged, results)))
    else:
        say_too_few()
    waiting = np.array([row for row in range(len(records), len(every)) if len(vectors[row])])
    if not len(waiting):
        return wrong, []

    uncertainty, guesses = None, {}
    if can_learn:
        guesses = dict(zip(waiting, rows.results(rows.fit(labelled), waiting), strict=True))
        chances = (softmax(task.word_logits(items[row], guesses[row])) for row in waiting)
        doubtful_words = np.array([(1 - each.max(1)).sum() for each in chances])
        uncertainty = doubtful_words / (1 + doubtful_words)
    means = np.stack([vectors[row].mean(0) for row in waiting])
    label_next = []
    for place, score in worth_labelling(means, uncertainty, options):
        row, suggested = waiting[place], None
        if guesses:
            suggested = task.shown(task.as_label(task.decode(items[row], guesses[row])), every[row])
        label_next.append(finding(every[row], None, suggested, score, LABEL_NEXT))
    return wrong, label_next


def _likely_wrong(
    task: Tag, items: Sequence[Encoded], heads: Sequence[SpanScores]
) -> list[Finding]:
    gold = [task.gold_chunks(item) for item in items]
    by_row = defaultdict(list)
    for faults, trust in ((_wrong_places, _TRUST_IN_PLACES), (_wrong_types, 1)):
        for fault in faults(task, gold, heads):
            if fault.chance > _CHANCE_WORTH_A_LOOK:
                chance = trust * fault.chance / (trust * fault.chance + 1 - fault.chance)
                by_row[fault.row].append(fault._replace(chance=chance))
    found = [_corrected(task, items[row], faults) for row, faults in by_row.items()]
    return sorted(found, key=lambda entry: (-entry["score"], entry["line"]))


def _wrong_types(
    task: Tag, gold: Sequence[Sequence[Chunk]], heads: Sequence[SpanScores]
) -> Iterator[Fault]:
    types = task.label_names
    given = [(row, chunk) for row, chunks in enumerate(gold) for chunk in chunks]
    if len(types) < 2 or not given:
        return
    logits = np.stack([heads[row].type_logits(chunk[:2]) for row, chunk in given])
    targets = np.array([types.index(chunk[2]) for _, chunk in given])
    for (row, chunk), best, chance in zip(
        given, logits.argmax(1), _chances_wrong(logits, targets), strict=True
    ):
        if types[best] != chunk[2]:
            yield Fault(row, chance, [chunk], [(*chunk[:2], types[best])])


def _wrong_places(
    task: Tag, gold: Sequence[Sequence[Chunk]], heads: Sequence[SpanScores]
) -> Iterator[Fault]:
    """Each place where the file or the probe has an entity is a choice: it is one, or not."""
    given = [{chunk[:2] for chunk in chunks} for chunks in gold]
    places = [
        (row, run) for row, runs in enumerate(given) for run in sorted({*runs, *heads[row].runs})
    ]
    if task.plain or not places:
        return
    odds = log_odds(np.array([heads[row].chance(run) for row, run in places]))
    targets = np.array([run in given[row] for row, run in places], np.int64)
    chances = _chances_wrong(np.column_stack([np.zeros(len(odds)), odds]), targets)
    for (row, run), is_given, chance in zip(places, targets, chances, strict=True):
        touched = [chunk for chunk in gold[row] if _overlap(chunk, run)]
        if is_given and not any(_overlap(other, run) for other in heads[row].runs):
            yield Fault(row, chance, touched, [])
        elif not is_given:
            kind = task.label_names[int(heads[row].type_logits(run).argmax())]
            yield Fault(
                row, chance, touched, [(*run, touched[0][2] if len(touched) == 1 else kind)]
            )


def _chances_wrong(logits: Array, targets: Array) -> Array:
    calibrated = logits / fit_temperature(logits, targets)
    return chances_of_wrong_labels(calibrated, targets, LEAST_WRONG)


def _overlap(first: Chunk | Run | Span, second: Chunk | Run | Span) -> bool:
    return first[0] < second[1] and second[0] < first[1]


def _corrected(task: Tag, item: Encoded, faults: Sequence[Fault]) -> Finding:
    """The text with the likeliest corrections that do not get in each other's way."""
    record, words = item.record, item.layout.offsets

    def spans(chunks: Sequence[Chunk]) -> list[Span]:
        return [Span(words[first][0], words[end - 1][1], kind) for first, end, kind in chunks]

    suggested, added, said = list(record.label), list[Chunk](), []
    for fault in sorted(faults, key=lambda fault: -fault.chance):
        if not any(_overlap(new, earlier) for new in fault.suggested for earlier in added):
            old, new = spans(fault.given), spans(fault.suggested)
            kept = [
                s for s in suggested if s in spans(added) or not any(_overlap(s, o) for o in old)
            ]
            suggested, added = sorted(kept + new), [*added, *fault.suggested]
            said.append(_in_words(record.text, old, new))
    entities = task.shown(record.label, record), task.shown(suggested, record)
    chance = max(fault.chance for fault in faults)
    return finding(record, *entities, chance, LIKELY_WRONG) | {"faults": said}


def _in_words(text: str, old: Sequence[Span], new: Sequence[Span]) -> str:
    before, after = (" and ".join(repr(text[s.start : s.end]) for s in side) for side in (old, new))
    if not old:
        return f"missed: {after} may be {new[0].label}"
    if not new:
        return f"no entity: {before} may not be {old[0].label}"
    if old[0][:2] == new[0][:2]:
        return f"wrong type: {before} may be {new[0].label}, not {old[0].label}"
    return f"wrong bounds: {before} may be {after}"
