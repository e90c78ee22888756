"""Each input format and objective has the property that defines it."""

from random import Random

import numpy as np
import pytest

import bertie
from bertie.datasets.corpus.excerpts import ExcerptMaker, InputShape
from bertie.datasets.corpus.masking import Masker, NextTokens
from bertie.datasets.corpus.stream import ExampleSource
from bertie.settings import PretrainSettings
from bertie.tasks.objective import achieved_masking
from bertie.workflows.pretrain.plan import plan_pretraining
from bertie.workflows.pretrain.workflow import resolve_recipe


def excerpts(corpus, layout, room, loss="none", short_share=0.0):
    maker = ExcerptMaker(corpus, corpus.training, InputShape(layout, room, loss, short_share))
    found = list(maker.excerpts(range(len(corpus.training)), Random(0)))
    assert all(excerpt.tokens <= room for excerpt in found)
    return found


def examples(corpus, layout, loss, selector=None):
    shape = InputShape.of(corpus.tokenizer, 40, layout, loss)
    selector = selector or Masker(corpus.tokenizer)
    return ExampleSource(corpus, corpus.training, shape, selector, 0).first_pass(10_000)


def documents_of(corpus, excerpt):
    """The document of each range, which must lie in just one."""
    starts = corpus.sentence_starts[corpus.document_starts]
    firsts, lasts = (np.searchsorted(starts, np.array(excerpt.ranges) - [0, 1], "right") - 1).T
    assert firsts.tolist() == lasts.tolist()
    assert set(firsts) <= set(corpus.training)
    return firsts.tolist()


def sentences_in(corpus, span):
    """Fails unless the range is whole sentences."""
    starts = corpus.sentence_starts.tolist()
    return starts.index(span[1]) - starts.index(span[0])


def holds_every_token_once(corpus, found):
    places = [place for excerpt in found for span in excerpt.ranges for place in range(*span)]
    return places == [place for d in corpus.training for place in range(*corpus.token_range(d))]


@pytest.mark.parametrize("layout", ["segment-pairs", "sentence-pairs"])
def test_true_pairs_follow_on_and_random_ones_come_from_another_document(corpus, layout):
    pairs = excerpts(corpus, layout, 29, "nsp", 0.1)
    for pair in pairs:
        first, second = documents_of(corpus, pair)
        assert pair.is_false == (first != second)
        assert pair.is_false or pair.ranges[0][1] <= pair.ranges[1][0]
    assert 0.45 < np.mean([pair.is_false for pair in pairs]) < 0.75


def test_sentence_pairs_hold_one_sentence_a_side_and_segment_pairs_more(corpus):
    def counts(layout):
        pairs = excerpts(corpus, layout, 200, "nsp")
        return {sentences_in(corpus, span) for pair in pairs for span in pair.ranges}

    assert counts("sentence-pairs") == {1}
    assert max(counts("segment-pairs")) > 3


@pytest.mark.parametrize("layout", ["segment-pairs", "sentence-pairs"])
def test_sentence_order_swaps_consecutive_segments_half_the_time(corpus, layout):
    pairs = excerpts(corpus, layout, 35, "sop")
    for pair in pairs:
        earlier, later = pair.ranges[:: -1 if pair.is_false else 1]
        assert earlier[1] == later[0]
        assert len(set(documents_of(corpus, pair))) == 1
    assert np.mean([pair.is_false for pair in pairs]) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("room", [5, 30])
def test_document_sentences_stay_within_a_document(corpus, room):
    found = excerpts(corpus, "document-sentences", room, short_share=0.5)
    assert {len(documents_of(corpus, excerpt)) for excerpt in found} == {1}
    assert holds_every_token_once(corpus, found)


def test_full_sentences_are_whole_and_cross_documents_with_a_separator(corpus):
    found = excerpts(corpus, "full-sentences", 38)
    assert holds_every_token_once(corpus, found)
    assert all(sentences_in(corpus, span) for excerpt in found for span in excerpt.ranges)
    assert all(excerpt.tokens + 8 > 38 - len(excerpt.ranges) for excerpt in found[:-1])
    crossing = [documents_of(corpus, excerpt) for excerpt in found if len(excerpt.ranges) > 1]
    assert crossing
    assert all(len(set(documents)) == len(documents) for documents in crossing)

    sequences = [example.sequences[0] for example in examples(corpus, "full-sentences", "none")]
    assert {int((s.ids == corpus.tokenizer.sep_id).sum()) for s in sequences} == {1, 2}
    assert all(s.second_start == len(s) <= 40 for s in sequences)


@pytest.mark.parametrize("layout", ["full-sentences", "packed"])
def test_a_sentence_longer_than_a_sequence_loses_nothing(corpus, layout):
    assert holds_every_token_once(corpus, excerpts(corpus, layout, 5))


def test_packed_sequences_are_full(corpus):
    lengths = sorted(example.tokens for example in examples(corpus, "packed", "none"))
    assert set(lengths[1:]) <= {39, 40}  # a last place cannot hold a separator and a token too
    assert holds_every_token_once(corpus, excerpts(corpus, "packed", 38))


def test_dropping_the_sentence_loss_leaves_the_inputs_and_masks_as_they_were(corpus):
    with_loss, without = (examples(corpus, "segment-pairs", loss) for loss in ("nsp", "none"))
    for first, second in zip(with_loss, without, strict=True):
        assert first.sequences[0].ids.tolist() == second.sequences[0].ids.tolist()
        assert (set(first.targets), set(second.targets)) == ({"words", "is_next"}, {"words"})


def test_left_to_right_hides_nothing_and_predicts_every_word(corpus):
    tokenizer = corpus.tokenizer
    for example in examples(corpus, "segment-pairs", "none", NextTokens(tokenizer)):
        ids, rows = example.sequences[0].ids, example.sequences[0].rows["words"]
        words = [token for token in ids if token not in (tokenizer.cls_id, tokenizer.sep_id)]
        assert example.targets["words"].tolist() == words == ids[rows + 1].tolist()
        assert tokenizer.mask_id not in words


def planned(corpus, **settings):
    options, config = resolve_recipe(PretrainSettings(size="tiny", **settings))
    return plan_pretraining(options, config, corpus, "cpu", 512)


@pytest.mark.parametrize("rate", [0.05, 0.15, 0.4, 0.6, 0.8])
@pytest.mark.parametrize("mix", [[0.8, 0.1, 0.1], [1, 0, 0], [0, 0.8, 0.2]])
def test_a_runs_achieved_masking_is_what_was_asked(corpus, rate, mix):
    stream, _ = planned(corpus, mask_rate=rate, mask_mix=mix, input_format="packed", max_length=200)
    found = achieved_masking(stream.sample(300), corpus.tokenizer.mask_id)
    assert found["rate"] == pytest.approx(rate, abs=0.003)
    # In so small a vocabulary, about 1% of random tokens are [MASK], and 1% the token itself.
    assert [found["mask"], found["random"], found["same"]] == pytest.approx(mix, abs=0.03)


def test_a_recipes_batch_of_sentence_pairs_grows_to_the_same_tokens(corpus):
    stream, plan = planned(corpus, recipe="paper", input_format="sentence-pairs")
    assert plan.batch_size > 1000
    assert stream.tokens(1) == pytest.approx(256 * 128, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sentence_loss": "nsp", "input_format": "full-sentences"}, "needs two segments"),
        ({"sentence_loss": "sop", "input_format": "document-sentences"}, "needs two segments"),
        ({"objective": "left-to-right", "mask_rate": 0.4}, "masks nothing.*mask_rate"),
        ({"recipe": "wettig", "short_share": 0.1}, "does not apply to packed"),
        ({"recipe": "cramming", "embedding_size": 16}, "need the masked-LM transform"),
        ({"recipe": "robert"}, "roberta"),
    ],
)
def test_impossible_settings_are_refused_before_the_corpus_is_read(settings, message, tmp_path):
    with pytest.raises(bertie.InputError, match=message):
        bertie.pretrain(tmp_path / "absent.txt", tmp_path / "out", **settings)
