"""The arrays of the prediction path give what one row at a time would."""

import csv
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import matthews_corrcoef
from support import VOCABULARY

from bertie.batch import Batch, TokenSequence, reduced
from bertie.formats.sheets import write_rows
from bertie.formats.tables.records import Record
from bertie.inference.scored import Scored
from bertie.model import tokenizer as tokenising
from bertie.tasks.classify import Classify
from bertie.tasks.columns import Answers
from bertie.tasks.scoring.metrics import matthews
from bertie.tasks.sequences.windows import LengthLimit, fit_to_length, fitted_chunk

texts = st.lists(st.sampled_from([*VOCABULARY[-20:], " ", "  ", ".", "\n", "é"]), max_size=90).map(
    " ".join
)


def as_lists(batch):
    parts = (batch.ids, batch.segments, batch.positions, batch.offsets)
    return [x.tolist() for x in (*parts, batch.rows["x"], batch.row_offsets["x"])]


@given(st.lists(st.integers(2, 9), min_size=1, max_size=9), st.randoms())
def test_taking_and_joining_batches_equals_packing_their_sequences(lengths, generator):
    sequences = [
        TokenSequence(np.arange(n) + n, generator.randint(1, n), {"x": np.arange(n % 3, n, 2)})
        for n in lengths
    ]
    whole, order = (
        Batch.of_sequences(sequences),
        generator.sample(range(len(lengths)), len(lengths)),
    )
    taken = Batch.joined([whole.take(part) for part in np.array_split(np.array(order), 2)])
    assert as_lists(taken) == as_lists(Batch.of_sequences([sequences[n] for n in order]))
    assert as_lists(Batch.of_sequences(list(whole.sequences()))) == as_lists(whole)
    means = reduced(whole.ids[:, None], whole.offsets)[:, 0]
    assert means.tolist() == pytest.approx([sequence.ids.mean() for sequence in sequences])


@pytest.mark.parametrize("long_text", ["cut", "head-tail", "windows"])
@given(st.lists(st.tuples(texts, st.none() | texts), min_size=1, max_size=3))
def test_reading_in_slices_keeps_what_reading_the_whole_would(long_text, tokenizer, rows):
    limit, expected = LengthLimit(max_length=9, long_text=long_text), []
    for row in rows:
        whole = tuple(None if text is None else tokenizer.pieces([text])[0].ids for text in row)
        parts, truncated = fit_to_length(whole, limit, tokenizer)
        expected.append(([tokenizer.sequence(*p, {}).ids.tolist() for p in parts], truncated))
    items = fitted_chunk([Record(*row) for row in rows], limit, tokenizer)
    assert [([s.ids.tolist() for s in i.sequences], i.truncated) for i in items] == expected


@pytest.mark.parametrize("long_text", ["cut", "head-tail"])
def test_a_huge_line_costs_what_the_limit_allows(long_text, classifier, monkeypatch):
    read, looked_up = [], tokenising.Tokenizer._looked_up
    monkeypatch.setattr(
        tokenising.Tokenizer,
        "_looked_up",
        lambda self, texts: read.extend(map(len, texts)) or looked_up(self, texts),
    )
    assert classifier.predict("van." * 2_500_000, long_text=long_text)["truncated"]
    assert 0 < sum(read) < 100_000


def test_scoring_many_classes_makes_no_dict_of_their_scores():
    task, rows = Classify(labels=tuple(map(str, range(500)))), 2000
    answers = task.answers_to(np.random.default_rng(0).normal(size=(rows, 500)))
    records = [Record(f"text {n}", label=str(n % 500)) for n in range(rows)]
    tracemalloc.start()
    metrics = Scored(task, records, answers).take(range(0, rows, 2)).metrics
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert metrics["examples"] == rows / 2
    assert peak < 8 * rows * 500


def test_answers_keep_the_keys_of_each_row():
    rows = [{"label": None, "empty": True}, {"label": ["a"]}, {"id": "7", "label": ["b"]}]
    joined = Answers.joined([Answers.of(rows[:2]), Answers.of(rows[2:])])
    assert (list(joined), joined[-1]) == (rows, rows[-1])
    assert joined.column("empty", False) == [True, False, False]


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abd")), min_size=1))
def test_matthews_correlation_is_scikit_learns(rows):
    gold, guessed = zip(*rows, strict=True)
    ours = matthews(sum(a == b for a, b in rows), Counter(guessed), Counter(gold))
    assert ours == pytest.approx(matthews_corrcoef(gold, guessed))


@given(st.lists(st.tuples(*[st.text('a, "\r\n\t')] * 2), max_size=4))
def test_the_csv_module_reads_back_what_is_written(tmp_path_factory, rows):
    out = tmp_path_factory.getbasetemp() / "cells.csv"
    write_rows(out, ["a", "b"], rows)
    with out.open(encoding="utf-8-sig", newline="") as file:
        assert list(map(tuple, csv.reader(file))) == [("a", "b"), *rows]
