"""Where accuracy would hide a class, the run finds it, and says how well."""

import json
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from fastapi.testclient import TestClient
from sklearn import metrics
from support import sentence

import bertie
import bertie.sklearn
from bertie.model.folder import ModelFolder
from bertie.serving.app import create_app
from bertie.serving.service import Service
from bertie.settings import ServeSettings
from bertie.tasks.scoring.calibration import sigmoid, thresholds_by_label
from bertie.tasks.scoring.rare import rare_among, rare_threshold
from bertie.workflows.finetune.choosing import _best_layer, _Tried

UNSURE = "we crash saw crash the crash my crash again"


def rare_rows(count, seed):
    """One row in six has the telling word, and only two in five of those are angry."""
    generator = random.Random(seed)
    return [
        {
            "text": sentence(generator, *["invoice" if n % 6 else "crash"] * 4, fillers=5),
            "label": "angry" if n % 30 in (0, 6) else "calm",
        }
        for n in range(count)
    ]


@pytest.fixture(scope="module")
def model(embedder, tmp_path_factory):
    out = tmp_path_factory.mktemp("rare") / "model"
    return bertie.finetune(
        rare_rows(450, 0), out, model=embedder, method="probe", test=rare_rows(300, 1)
    )


@pytest.mark.parametrize(
    ("counts", "rare"),
    [
        ({"a": 95, "b": 5}, "b"),
        ({"a": 88, "b": 12}, "b"),
        ({"a": 80, "b": 20}, ""),
        ({"a": 70, "b": 30}, ""),
        ({"a": 180, "b": 11, "c": 9}, "cb"),
        ({"a": 120, "b": 74, "c": 6}, "c"),
        ({"a": 60, "b": 60, "c": 1}, ""),
        ({"a": 180, "b": 130, "c": 70, "d": 35}, ""),
    ],
)
def test_which_classes_are_rare(counts, rare):
    assert rare_among(Counter(counts)) == tuple(rare)


@pytest.mark.parametrize(("slope", "shift"), [(1, 0), (3, 2), (0.5, -1)])
def test_the_threshold_gives_nearly_the_best_f1_however_the_scores_are_scaled(slope, shift):
    generator = np.random.default_rng(0)
    logits = generator.normal(-3.5, 1.5, 20_000)
    right, scores = generator.random(20_000) < sigmoid(logits), sigmoid(slope * logits + shift)
    precision, recall, _ = metrics.precision_recall_curve(right, scores)
    best = np.max(2 * precision * recall / (precision + recall).clip(min=1e-9))
    assert (
        metrics.f1_score(right, scores >= rare_threshold(scores[:1000], right[:1000])) > best - 0.02
    )


def test_the_verdict_opens_with_the_finds_and_the_scores_are_scikit_learns(model):
    rows, summary = rare_rows(300, 1), model.summary
    scores = model.evaluate(rows, keep_overlap=True)
    gold, answers = [row["label"] == "angry" for row in rows], model.predict(rows)
    found, chances = (
        [a["label"] == "angry" for a in answers],
        [a["scores"]["angry"] for a in answers],
    )
    assert scores["average_precision"] == pytest.approx(
        metrics.average_precision_score(gold, chances)
    )
    expected = metrics.precision_recall_fscore_support(gold, found, average="binary")[:3]
    assert [scores[key] for key in ("precision", "recall", "f1")] == pytest.approx(expected)
    assert (summary["metric"], summary["rare_label"], summary["f1"] > 0.45) == ("f1", "angry", True)
    assert summary["verdict"].startswith(
        f"The model found {round(20 * summary['recall'])} of the 20 "
    )
    assert np.mean(chances) == pytest.approx(np.mean(gold), abs=0.02)  # they are still chances
    assert "Precision against recall" in (model.path / "report.html").read_text()


def test_every_path_gives_the_rare_label_though_it_is_not_the_likeliest(model, tmp_path):
    answer = model.predict(UNSURE)
    assert (answer["label"], answer["score"]) == ("angry", answer["scores"]["angry"])
    assert answer["score"] < 0.5
    bertie.export(model, tmp_path / "export")
    assert bertie.predict(tmp_path / "export", UNSURE)["label"] == "angry"
    assert list(model.predict(UNSURE, top_k=1, explain=True)["scores"]) == ["angry"]
    model.predict([UNSURE], out=tmp_path / "out.csv")
    assert f"{UNSURE},angry," in (tmp_path / "out.csv").read_text()
    with TestClient(create_app(Service(ModelFolder(model.path), ServeSettings()))) as client:
        for raw in (False, True):
            body = {"inputs": UNSURE, "raw_scores": raw}
            assert client.post("/predict", json=body).json()[0]["label"] == "angry"

    threshold = model.summary["rare_threshold"]
    assert f"{threshold:.6g}" in (model.path / "README.md").read_text()
    theirs = transformers.pipeline("text-classification", str(model.path), top_k=None)(UNSURE)[0]
    assert [entry["label"] for entry in theirs if entry["score"] >= threshold] == ["calm", "angry"]


def test_the_estimator_gives_it_too(embedder):
    texts, labels = zip(*(row.values() for row in rare_rows(450, 0)), strict=True)
    estimator = bertie.sklearn.Classifier(embedder, method="probe").fit(texts, labels)
    assert estimator.predict([UNSURE]).tolist() == ["angry"]


def test_fine_tuning_is_steered_by_the_rare_class(embedder, tmp_path):
    settings = {"model": embedder, "max_steps": 40, "lr": 2e-3, "valid": rare_rows(150, 2)}
    model = bertie.finetune(rare_rows(300, 0), tmp_path / "out", **settings)
    assert model.evaluate(rare_rows(300, 1))["f1"] > 0.4
    assert (
        "rare_label"
        in json.loads((model.path / "metrics.jsonl").read_text().splitlines()[-1])["valid"]
    )


def test_a_model_that_finds_none_is_not_called_better(embedder, tmp_path):
    tested = [row | {"text": row["text"].replace("crash", "invoice")} for row in rare_rows(90, 1)]
    settings = {"model": embedder, "method": "probe", "test": tested}
    verdict = bertie.finetune(rare_rows(300, 0), tmp_path / "out", **settings).summary["verdict"]
    assert verdict.startswith(
        "The model found none of the 6 test rows with the rare label 'angry'."
    )
    assert "better than counting" not in verdict


def test_a_precision_holds_for_each_label(embedder, tmp_path):
    settings = {"model": embedder, "method": "probe", "class_weights": True, "min_precision": 0.6}
    model = bertie.finetune(rare_rows(450, 0), tmp_path / "out", **settings)
    assert [
        row["review"] for row in model.predict([UNSURE, UNSURE.replace("crash", "invoice")])
    ] == [True, False]
    assert not model.predict(UNSURE, review_below=0)["review"]


def test_the_thresholds_of_labels_hold_on_new_rows():
    generator = np.random.default_rng(0)

    def drawn(rows):
        answers = generator.choice(["common", "rare"], rows, p=[0.9, 0.1])
        scores = generator.uniform(0.5, 1, rows)
        return (
            scores,
            generator.random(rows) < np.where(answers == "rare", scores**4, 0.97),
            answers,
        )

    precisions, (scores, right, answers) = [], drawn(50_000)
    for _ in range(20):
        _, own = thresholds_by_label(0.7, *drawn(1000), ["common", "rare"])
        assert list(own) == ["rare"]
        precisions.append(right[(answers == "rare") & (scores > own["rare"])].mean())
    assert np.mean(precisions) > 0.7


@pytest.mark.parametrize(
    ("is_rare", "gains", "kept"),
    [(False, [0.5, -0.4], 6), (True, [0.5, -0.4], 12), (True, [0.5, 0.4], 6)],
)
def test_with_a_rare_class_the_deepest_layer_has_to_be_beaten_beyond_noise(is_rare, gains, kept):
    job = SimpleNamespace(has_rare_class=is_rare, task=SimpleNamespace(reads_whole_texts=True))
    losses = {6: 1 - np.tile(gains, 10), 12: np.ones(20)}
    layers = [
        _Tried(job, depth, [], SimpleNamespace(row_losses=rows, loss=rows.mean()))
        for depth, rows in losses.items()
    ]
    assert _best_layer(layers).course == kept
