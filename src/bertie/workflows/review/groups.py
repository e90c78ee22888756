"""Reviewing texts that have no label yet: their themes, and the rows to label first."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, pairwise

import numpy as np

from bertie.batch import Array
from bertie.errors import InputError, counted
from bertie.formats.own_output import IN_GROUP, LABEL_NEXT, NO_GROUP
from bertie.formats.tables.records import Record
from bertie.inference.model_tasks import apply_settings
from bertie.inference.pooling import MeanVectors
from bertie.model.folder import ModelFolder
from bertie.notes import note
from bertie.settings import ReviewSettings
from bertie.tasks.classify import Classify
from bertie.training.probes.clustering import Clusters, clustered
from bertie.training.probes.selection import uncertain_and_varied
from bertie.words import is_unspaced_run, words
from bertie.workflows.finetune.base_models import favourite_base_model
from bertie.workflows.review.findings import Finding, finding

_FEWEST_TEXTS = 4
_TO_LABEL, _MOST_VARIED = 3, 20  # of each group
_KEYWORDS, _MOST_WORDS = 4, 50_000
_KANJI_OR_KATAKANA = re.compile("[\u3005\u3400-\u9fff]{2,4}|[\u30a1-\u30ff]{2,}")
_TEXTS_AT_ONCE = 10_000


def grouped_texts(records: Sequence[Record], options: ReviewSettings) -> list[Finding]:
    """Every row. Each group's most typical text comes first, and then more of each in turn."""
    distinct = list({record.content: record for record in reversed(records)}.values())[::-1]
    if len(distinct) < max(_FEWEST_TEXTS, options.groups or 0):
        raise InputError(
            f"The file has no labels, and {counted(len(distinct), 'different text')}, which is too "
            f"few to make {options.groups or 'any'} groups of. Add rows, or check --text."
        )
    vectors = _vectors(distinct, options)
    clusters = clustered(vectors, options.groups, options.seed)
    numbers = {record.content: number for number, record in enumerate(distinct)}
    copies_of = np.array([numbers[record.content] for record in records])
    ranks = _ranks(vectors, clusters)
    fits = ~clusters.are_stray | (ranks == 0)
    sizes = np.bincount(clusters.groups[copies_of], fits[copies_of]).astype(int)
    keywords = _keywords(list(compress(distinct, fits)), clusters.groups[fits])

    def entry(record: Record, number: int) -> tuple[float, Finding]:
        group, rank, cosine = int(clusters.groups[number]), ranks[number], clusters.cosines[number]
        if not fits[number]:
            found = finding(record, None, None, cosine, NO_GROUP)
            return np.inf, found | {"group": None, "group_size": None}
        is_first_copy = record is distinct[number]
        reason = LABEL_NEXT if is_first_copy and rank < _TO_LABEL else IN_GROUP
        # A large group has its turn more often. Copies teach the least.
        turn = rank / sizes[group] ** 0.5 if is_first_copy else len(records)
        found = finding(record, None, keywords[group], cosine, reason)
        return turn, found | {"group": group + 1, "group_size": int(sizes[group])}

    entries = sorted(
        map(entry, records, copies_of), key=lambda each: (each[0], each[1]["group"] or 0)
    )
    strays = sum(found["reason"] == NO_GROUP for _, found in entries)
    note(f"{counted(len(sizes), 'group')}, and {counted(strays, 'text')} that fit none of them.")
    return [found for _, found in entries]


def _vectors(records: Sequence[Record], options: ReviewSettings) -> Array:
    if options.model is None:
        folder = favourite_base_model(Classify, [replace(record, pair=None) for record in records])
    else:
        folder = ModelFolder(options.model, options.subfolder, options.revision).without_probe()
    task = Classify().at_usual_length(folder.config)
    task = replace(task, max_length=min(task.max_length, folder.longest_text))
    task = apply_settings(task, replace(options, top_k=None), folder)
    embed, starts = MeanVectors(folder, options, int8=True), range(0, len(records), _TEXTS_AT_ONCE)
    parts = (
        task.encode(records[start : start + _TEXTS_AT_ONCE], folder.tokenizer) for start in starts
    )
    return np.concatenate([embed(items) for items in parts])


def _ranks(vectors: Array, clusters: Clusters) -> Array:
    """Each text's place in its group: the most typical, then some that cover it, then the rest."""
    ranks = np.zeros(len(vectors), np.int64)
    for group in np.unique(clusters.groups):
        members = np.flatnonzero(clusters.groups == group)
        members = members[np.lexsort((-clusters.cosines[members], clusters.are_stray[members]))]
        fitting = members[: max(int((~clusters.are_stray[members]).sum()), 1)]
        varied = uncertain_and_varied(vectors[fitting], np.ones(len(fitting)), _MOST_VARIED)
        ranks[members[list(dict.fromkeys([0, *varied, *range(len(members))]))]] = range(
            len(members)
        )
    return ranks


def _keywords(records: Sequence[Record], groups: Array) -> list[str]:
    """The words that many of a group's texts have, and far fewer of the others."""
    from sklearn.feature_extraction.text import CountVectorizer

    counter = CountVectorizer(analyzer=_possible_keywords, binary=True, max_features=_MOST_WORDS)
    try:
        has_word = counter.fit_transform(f"{r.text} {r.pair or ''}" for r in records)
    except ValueError:  # no text has a word
        return [""] * (groups.max() + 1)
    names, overall, keywords = counter.get_feature_names_out(), np.ravel(has_word.mean(0)), []
    for group in range(groups.max() + 1):
        share = np.ravel(has_word[groups == group].mean(0))
        weights = share * np.log((share + 1e-9) / overall)
        best = np.argsort(-weights, kind="stable")[:_KEYWORDS]
        keywords.append(", ".join(names[best[weights[best] > 0]]))
    return keywords


def _possible_keywords(text: str) -> list[str]:
    """Without spaces, only a short run of ideographs or one of katakana is likely to be a word."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    return [
        word
        for word, following in pairwise([*words(text), ""])
        if (_KANJI_OR_KATAKANA.fullmatch(word) if is_unspaced_run(word) else len(word) > 1)
        and not (word in ENGLISH_STOP_WORDS or any(map(str.isdigit, word)))
        and following != "t"  # the first half of "doesn't"
    ]
