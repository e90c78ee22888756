import json
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import VOCABULARY

from bertie.datasets.corpus.excerpts import InputShape
from bertie.datasets.corpus.masking import Masker
from bertie.datasets.corpus.stream import ExampleSource, Phase, PhasedStream


def source(corpus, seed=0, room=29, copies=None):
    shape = InputShape("segment-pairs", room, "nsp", 0.1)
    return ExampleSource(corpus, corpus.training, shape, Masker(corpus.tokenizer), seed, copies)


def contents(examples):
    return [(e.sequences[0].ids.tolist(), e.targets["words"].tolist()) for e in examples]


@pytest.mark.parametrize("rate", [0.05, 0.15, 0.4, 0.8])
@pytest.mark.parametrize("mix", [(0.8, 0.1, 0.1), (1, 0, 0), (0, 0.8, 0.2)])
def test_selection_is_an_exact_count_with_the_asked_mix(tokenizer, rate, mix):
    batch = tokenizer.batch([([50] * 100, [50] * 97)] * 400)
    rows, originals = Masker(tokenizer, rate, mix).apply(batch, np.arange(400)[:, None])
    assert set(np.bincount(rows // 200)) == {round(rate * 200)}
    assert set(originals) == {50}
    assert set(np.delete(batch.ids, rows)) == {50, tokenizer.cls_id, tokenizer.sep_id}
    by_place = np.delete(np.bincount(rows % 200, minlength=200), [0, 101, 199])
    assert stats.chisquare(by_place).pvalue > 0.001
    shown = batch.ids[rows].tolist()
    masked, same = (shown.count(token) / len(shown) for token in (tokenizer.mask_id, 50))
    assert [masked, 1 - masked - same, same] == pytest.approx(mix, abs=0.03)


@given(
    st.lists(st.sampled_from(["oslo", "xyz", "qq"]), min_size=1, max_size=30), st.integers(0, 99)
)
def test_whole_word_masking_never_splits_a_word(tokenizer, words, seed):
    batch = tokenizer.batch([(tokenizer.ids([" ".join(words)])[0], None)] * 2)
    continues = [VOCABULARY[token].startswith("##") for token in batch.ids]
    rows, _ = Masker(tokenizer, 0.3, whole_words=True).apply(batch, np.array([[seed], [100]]))
    wanted, counts = (
        max(round(0.3 * batch.lengths[0]), 1),
        np.diff(rows.searchsorted(batch.offsets)),
    )
    assert all(max(wanted - 2, 1) <= count <= max(wanted, 3) for count in counts)
    for place in np.flatnonzero(continues):
        assert (place in rows) == (place - 1 in rows)


def test_a_step_depends_only_on_the_seed_and_its_number(corpus):
    def stream(seed=0):
        return PhasedStream([Phase(source(corpus, seed), 7, 1.0)])

    in_order, jumping = stream(), stream()
    steps = [contents(in_order.examples(step, 0)) for step in range(80)]
    jumping.examples(0, 0)
    assert contents(jumping.examples(79, 0)) == steps[79]
    assert contents(jumping.examples(3, 0, slice(1, None, 2))) == steps[3][1::2]
    assert contents(stream(seed=1).examples(0, 0)) != steps[0]


def test_static_masks_repeat_and_fresh_ones_do_not(corpus):
    for copies in (1, None):
        examples = source(corpus, copies=copies)
        count = examples.examples_a_pass
        first, second = (
            sorted(contents(examples.examples(range(start, start + count)))) for start in (0, count)
        )
        assert (first == second) == (copies == 1)


def test_phases_follow_the_share_of_the_budget(corpus):
    stream = PhasedStream([Phase(source(corpus, room=13), 8, 0.9), Phase(source(corpus), 8, 0.1)])
    longest = [max(e.tokens for e in stream.examples(step, step / 10)) for step in range(10)]
    assert max(longest[:9]) <= 16 < longest[9]


def test_a_ramp_grows_the_batch_and_draws_each_example_once(corpus):
    examples = source(corpus)
    stream = PhasedStream([Phase(examples, 64, 1.0)], ramp=0.6)
    steps = [stream.examples(step, step / 10) for step in range(10)]
    assert list(map(len, steps)) == pytest.approx([1, 12, 22, 33, 43, 54, 64, 64, 64, 64], abs=1)
    assert contents(e for step in steps for e in step) == contents(
        examples.examples(range(sum(map(len, steps))))
    )

    resumed = PhasedStream([Phase(source(corpus), 64, 1.0)], ramp=0.6)
    resumed.seek(json.loads(json.dumps(stream.position())))
    assert contents(resumed.examples(9, 0.9)) == contents(steps[9])


def test_the_next_step_is_drawn_ahead_and_on_another_thread(corpus, monkeypatch):
    drawn, examples = [], ExampleSource.examples

    def noted(self, numbers):
        drawn.append((numbers, threading.current_thread() is threading.main_thread()))
        return examples(self, numbers)

    monkeypatch.setattr(ExampleSource, "examples", noted)
    stream = PhasedStream([Phase(source(corpus), 7, 1.0)])
    for step in range(2):
        stream.examples(step, 0)
    stream.position()
    assert drawn == [(range(start, start + 7), False) for start in (0, 7, 14)]


@pytest.mark.parametrize("paired", [False, True])
def test_runs_are_marked_as_single_sequences_are(paired, tokenizer):
    runs = [[50, 51], [52], [53], [54, 55, 56]]
    batch = tokenizer.batch_of_runs(
        np.concatenate(runs), np.array([2, 1, 1, 3]), np.array([2, 2]), paired
    )
    pairs = zip(runs[::2], runs[1::2], strict=True)
    plain = tokenizer.batch(
        (a, b) if paired else ([*a, tokenizer.sep_id, *b], None) for a, b in pairs
    )
    for name in ("ids", "segments", "positions", "offsets"):
        assert getattr(batch, name).tolist() == getattr(plain, name).tolist()
