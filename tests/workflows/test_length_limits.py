"""How much of a long text a trained model reads."""

import pytest
from support import topic_rows

import bertie

FILLER = "the my was is today again please help we saw from to "


@pytest.mark.parametrize("method", ["probe", "full"])
def test_a_long_text_is_classified_whole(method, finetune):
    def long_rows(seed):
        return [row | {"text": FILLER * 2 + row["text"]} for row in topic_rows(60, seed)]

    model = finetune(long_rows(0), method=method, max_length=16)
    assert "truncated" not in model.evaluate(long_rows(1))
    assert model.evaluate(long_rows(1))["accuracy"] > 0.8
    assert model.evaluate(long_rows(1), long_text="cut")["accuracy"] < 0.4


def test_the_papers_recipe_cuts(finetune):
    assert finetune(topic_rows(32), recipe="paper").predict(FILLER * 20)["truncated"]


@pytest.mark.parametrize("long_text", ["cut", "head-tail", "windows"])
def test_evidence_is_from_what_was_read_at_a_bounded_cost(long_text, probe, monkeypatch):
    from bertie.inference import predictor

    tokens, start = [], predictor.start_batches

    def counting(runner, batch, *others):
        tokens.append(len(batch.ids))
        return start(runner, batch, *others)

    monkeypatch.setattr(predictor, "start_batches", counting)
    words = "parcel courier van " * 4
    text = words + FILLER * 2000 if long_text == "cut" else FILLER * 2000 + words
    found = probe.predict(text, explain=True, long_text=long_text, max_length=32)
    assert sum(tokens) < (3 * 24_000 if long_text == "windows" else 32 * 32)
    best = found["evidence"][0]
    assert text[best["start"] : best["end"]] == best["text"]
    assert found["label"] != "delivery" or set(best["text"].split()) & set(words.split())
    if long_text != "windows":
        assert all(w["end"] < 200 or w["start"] > len(text) - 200 for w in found["evidence"])


def test_positions_that_were_never_trained_are_never_read(corpus, finetune, tmp_path):
    settings = {
        "size": "tiny",
        "max_length": 32,
        "max_steps": 1,
        "batch_size": 2,
        "max_examples": 2,
    }
    start = bertie.pretrain(corpus.folder, tmp_path / "start", **settings).path
    assert bertie.inspect(finetune(topic_rows(9), model=start, max_steps=1))["max_length"] == 32
    assert bertie.embed(start, FILLER * 4, details=True)["truncated"]
