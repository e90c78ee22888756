"""Under default settings, a result is right or there is none."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tokenizers
import torch
import transformers
from families import write_small_model
from sklearn.base import clone
from support import TOPICS, close, topic_rows
from task_data import multilabel_rows

import bertie
from bertie.sklearn import Classifier, Embedder
from bertie.tasks.scoring.noise import chances_of_slips
from bertie.workflows.finetune import embedding
from bertie.workflows.reports.tables import lookalikes

FILLER = "the my was is today again please help we saw from to "


@pytest.fixture
def finetune(embedder, tmp_path):
    def run(rows, **settings):
        return bertie.finetune(
            rows, tmp_path / "out", **{"model": embedder, "overwrite": True} | settings
        )

    return run


def test_the_papers_recipe_keeps_a_published_split(finetune, capsys):
    rows = topic_rows(32)
    assert finetune(rows, recipe="paper", test=rows[:8]).summary["test"]["optimistic"]
    assert "Left out" not in capsys.readouterr().err


def test_the_estimator_takes_every_label_as_a_class(embedder):
    texts = [row["text"] for row in topic_rows(24)]
    for labels in ([-1, 0, 1, 2] * 6, ["-", "a", "b"] * 8):
        estimator = Classifier(embedder, method="probe").fit(texts, labels)
        assert estimator.predict_proba(texts).shape == (24, len(set(labels)))


@pytest.mark.parametrize("settings", [{"method": "probe"}, {"max_steps": 60, "lr": 2e-3}])
def test_an_offset_in_the_targets_changes_nothing(settings, finetune, tmp_path):
    def valued(offset, seed=0):
        values = dict(zip(TOPICS, (3.5, 20.25, 41.5), strict=True))
        return [row | {"label": offset + values[row["label"]]} for row in topic_rows(60, seed)]

    plain = finetune(valued(0), **settings).evaluate(valued(0, 1))["r2"]
    model, rows = finetune(valued(1.7e9), **settings), valued(1.7e9, 1)
    assert plain > 0.5
    assert model.evaluate(rows)["r2"] == pytest.approx(plain, abs=1e-3)
    assert bertie.export(model, tmp_path / "export", check=rows)["r2"] == pytest.approx(
        plain, abs=1e-3
    )
    assert close(bertie.predict(tmp_path / "export", rows), model.predict(rows), 1e-2)
    theirs = transformers.pipeline("text-classification", str(model.path), function_to_apply="none")
    assert theirs("my van")[0]["score"] == pytest.approx(model.predict("my van")["value"], rel=2e-7)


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
    assert all(
        word["end"] < 200 or word["start"] > len(text) - 200 for word in found["evidence"]
    ) == (long_text != "windows")


def test_no_text_is_flagged_by_its_top_probability_alone(finetune, probe):
    assert "out_of_scope" not in finetune(topic_rows(250), max_steps=2).predict("oslo")
    assert "out_of_scope" in probe.predict("oslo")


def test_flags_in_a_data_frame_are_true_or_false(probe):
    texts = pd.Series(["my parcel is today again", "oslo leeds acme", ""])
    frame = pd.DataFrame(probe.predict(texts))
    assert frame[["out_of_scope", "empty"]].dtypes.tolist() == [bool, bool]
    assert pd.DataFrame(probe.predict(list(texts)))["out_of_scope"].dtype == bool


def test_an_embedder_follows_its_parameters(embedder, pretrained):
    estimator = Embedder(embedder).fit(["my van"]).set_params(model=pretrained)
    assert close(estimator.transform(["my van"]), clone(estimator).transform(["my van"]))


@pytest.mark.parametrize("share", [0, 0.1])
def test_the_chance_of_a_wrong_label_is_a_probability(share):
    """The model is right about itself, and sure of itself only in some rows."""
    generator = np.random.default_rng(0)
    logits = 3 * generator.normal(size=(5000, 6))
    classes = (logits + generator.gumbel(size=logits.shape)).argmax(1)
    is_wrong = generator.random(5000) < share
    labels = (classes + is_wrong * generator.integers(1, 6, 5000)) % 6
    chances = chances_of_slips(logits, np.eye(6)[labels], 0.001)
    assert chances.mean() == pytest.approx(share, abs=0.015)
    if share:
        assert is_wrong[chances > 0.5].mean() == pytest.approx(
            chances[chances > 0.5].mean(), abs=0.07
        )
    else:
        assert (chances > 0.5).sum() < 5 < (logits.argmax(1) != labels).sum() / 100


@pytest.mark.parametrize(
    ("is_made_up", "gains", "is_kept"),
    [
        (False, [0.3, -0.4, -0.2, 0.1, 0, -0.1], True),
        (False, [-0.6, -0.7, -0.5, -0.4, -0.6, -0.5], False),
        (True, [0.3, -0.1, 0.2, 0.1, 0, -0.1], False),
        (True, [0.6, 0.7, 0.5, 0.4, 0.6, 0.5], True),
    ],
)
def test_only_a_difference_beyond_noise_decides_on_an_embedder(
    is_made_up, gains, is_kept, finetune, monkeypatch
):
    scores = iter([np.array(gains), np.zeros(6)])
    monkeypatch.setattr(embedding, "judged_pairs", lambda *_: ({}, next(scores)))
    rows = [{"text": f"{row['text']} {row['text']} {n}"} for n, row in enumerate(topic_rows(40))]
    if not is_made_up:
        rows = [{"query": row["text"], "positive": f"help {n}"} for n, row in enumerate(rows)]
    assert finetune(rows, task="embed", max_steps=1).summary["method"] == (
        "full" if is_kept else "none"
    )


def test_an_exports_tokeniser_cuts_for_other_programs(classifier, tmp_path):
    bertie.export(classifier, tmp_path)
    encoding = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(FILLER * 99)
    feeds = {
        "input_ids": encoding.ids,
        "attention_mask": encoding.attention_mask,
        "token_type_ids": encoding.type_ids,
    }
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (logits,) = session.run(None, {name: np.array([values]) for name, values in feeds.items()})
    ours = classifier.predict(FILLER * 99, long_text="cut")["score"]
    assert float(torch.tensor(logits).softmax(1).max()) == pytest.approx(ours, abs=1e-4)
    assert close(bertie.predict(tmp_path, FILLER * 99), classifier.predict(FILLER * 99))


def test_a_span_that_ends_inside_a_piece_is_still_learnt(tmp_path, capsys):
    write_small_model("roberta", "ForMaskedLM", start := tmp_path / "start")
    stored = json.loads((start / "tokenizer.json").read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary[".,"] = vocabulary.pop("~")
    stored["model"]["merges"].insert(0, [".", ","])
    (start / "tokenizer.json").write_text(json.dumps(stored))
    rows = [{"text": "from acme ltd., today", "entities": [[5, 14, "ORG"]]}] * 8
    model = bertie.finetune(rows, tmp_path / "out", model=start, max_steps=30, lr=5e-3)
    assert "'acme ltd.' starts or ends inside" in capsys.readouterr().err
    assert model.predict(rows[0]["text"])["entities"][0]["text"] == "acme ltd."


def test_two_columns_of_classes_are_explained(pretrained):
    rows = [row | {"team": "red"} for row in topic_rows(30)]
    with pytest.raises(bertie.InputError, match="column 'team' has fewer than two labels"):
        bertie.check(rows, label=["label", "team"], model=pretrained)
    with pytest.raises(bertie.InputError, match="Name one with label="):
        bertie.check(rows, label=["label", "team"], task="multilabel", model=pretrained)


@pytest.mark.parametrize(
    ("common", "rare", "is_slip"),
    [
        ("Late Flight", "Bad Flight", False),
        ("Late Flight Complaint", "Bad Flight Complaint", False),
        ("satisfied", "unsatisfied", False),
        ("Late Flight", "Late Fligth", True),
    ],
)
def test_another_word_is_no_misspelling(common, rare, is_slip, pretrained):
    rows = [row | {"label": common if n else rare} for n, row in enumerate(topic_rows(20))]
    warnings = bertie.check(rows, model=pretrained)["warnings"]
    assert any("looks like" in warning["message"] for warning in warnings) == is_slip


def test_the_only_two_labels_are_never_to_be_merged():
    assert lookalikes(list("aabb" * 5), list("abab" * 5)) == []
    assert lookalikes(list("aabbc" * 5), list("ababc" * 5))


def test_review_finds_a_wrong_set_of_labels(embedder):
    rows = multilabel_rows(120)
    rows[7]["labels"] = [name for name in TOPICS if name not in rows[7]["labels"]]
    assert [entry["line"] for entry in bertie.review(rows, model=embedder)] == [8]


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


def test_a_sheets_total_is_no_example(pretrained):
    rows = [row | {"label": n + 0.5} for n, row in enumerate(topic_rows(9))]
    assert (
        bertie.check([*rows, {"text": "Total", "label": 40.5}], model=pretrained)["examples"] == 9
    )
    assert (
        bertie.check([*topic_rows(9), {"text": "total", "label": "bug"}], model=pretrained)[
            "examples"
        ]
        == 10
    )


def test_answers_that_may_count_from_0_or_1_are_asked_about(pretrained):
    rows = [{"text": "my van", "choices": list("abcd"), "label": n} for n in (1, 2)]
    with pytest.raises(bertie.InputError, match="answers='from-0' or answers='from-1'"):
        bertie.check(rows, model=pretrained)
