import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.calibration import calibration_curve
from support import topic_rows, write_csv
from task_data import ROWS

import bertie
from bertie.tasks.classify import Classify
from bertie.tasks.scoring import calibration
from bertie.tasks.scoring.calibration import softmax
from bertie.tasks.scoring.tallies import interval, shares
from bertie.workflows.finetune.assessment import assess


@pytest.fixture
def finetune(pretrained, tmp_path):
    settings = {"model": pretrained, "lr": 3e-3, "max_steps": 60, "overwrite": True}
    return lambda rows, **changes: bertie.finetune(rows, tmp_path / "model", **(settings | changes))


def noisy_rows(count, seed):
    """A third of the texts lack the word that tells their class."""
    rows = topic_rows(count, seed)
    for row in rows[: count // 3]:
        row["text"] = " ".join(
            np.random.default_rng(len(row["text"])).choice(["the", "my", "we", "to"], 5)
        )
    return rows


@given(st.integers(1, 500), st.floats(0, 1))
def test_the_interval_is_scipys(total, share):
    right = round(share * total)
    expected = stats.binomtest(right, total).proportion_ci(method="wilson")
    assert interval(shares(np.arange(total) < right)) == pytest.approx(tuple(expected), abs=1e-9)


def test_reliability_is_scikit_learns():
    generator = np.random.default_rng(0)
    scores = generator.random(500)
    right = generator.random(500) < scores**2
    _, claimed, delivered = calibration.reliability(scores, right)
    np.testing.assert_allclose([delivered, claimed], calibration_curve(right, scores, n_bins=15))
    assert calibration.calibration_error(scores, right) == pytest.approx(1 / 6, abs=0.04)


@pytest.mark.parametrize("temperature", [0.5, 1, 3])
def test_a_known_temperature_is_recovered(temperature):
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 2, (5000, 4))
    gold = (softmax(logits).cumsum(1) < generator.random((5000, 1))).sum(1)
    assert calibration.fit_temperature(logits * temperature, gold) == pytest.approx(
        temperature, 0.05
    )


def test_a_perfect_validation_score_does_not_buy_certainty():
    logits = np.tile([1.0, -1.0], (30, 1))
    temperature = calibration.fit_temperature(logits, np.zeros(30, dtype=int))
    assert 0.95 < softmax(logits / temperature)[0, 0] < 0.99


@given(st.lists(st.tuples(st.integers(1, 20), st.booleans()), min_size=1), st.floats(0.3, 0.95))
def test_a_threshold_keeps_its_promise_on_its_own_rows(rows, precision):
    scores, right = np.array([row[0] / 20 for row in rows]), np.array([row[1] for row in rows])
    sure = scores > calibration.threshold_for(precision, scores, right)
    assert right[sure].sum() >= precision * sure.sum()


def test_unsure_rows_are_flagged_and_the_rest_are_precise(finetune, capsys):
    settings = {"min_precision": 0.95, "keep_overlap": True, "max_steps": 120}
    model = finetune(noisy_rows(150, 0), valid=noisy_rows(150, 1), **settings)
    scores = model.evaluate(noisy_rows(150, 2))
    assert scores["accuracy"] < 0.85 < 0.93 < scores["covered_precision"]
    assert 0.3 < scores["coverage"] < 0.8
    assert f"{model.summary['valid']['coverage']:.0%} of the validation" in capsys.readouterr().err
    flags = [p.get("review") for p in model.predict(["the my we to", "my parcel was today", ""])]
    assert flags == [True, False, True]
    assert not model.predict("the my we to", review_below=0)["review"]


def test_a_precision_out_of_reach_or_without_validation_is_reported(finetune):
    assert (
        "every row will be flagged"
        in finetune(topic_rows(90), min_precision=0.99).summary["warnings"][-1]
    )
    with pytest.raises(bertie.InputError, match="needs validation rows"):
        finetune(topic_rows(90), min_precision=0.9, recipe="paper")


def test_calibration_is_in_the_saved_weights(finetune):
    import transformers

    rows = {"valid": noisy_rows(90, 1)}
    plain = finetune(noisy_rows(90, 0), calibrate=False, **rows).predict("my van")["scores"]
    model = finetune(noisy_rows(90, 0), **rows)
    cooled = softmax(np.log(list(plain.values())) / model.summary["temperature"])
    theirs = transformers.pipeline("text-classification", str(model.path), top_k=None)("my van")[0]
    assert abs(model.summary["temperature"] - 1) > 0.05
    assert [entry["score"] for entry in theirs] == pytest.approx(cooled.tolist(), abs=1e-4)


def test_class_weights_give_a_rare_class_its_turn(finetune):
    rows = [{"text": "the van", "label": "rare" if index < 10 else "usual"} for index in range(100)]
    scores = [
        finetune(rows, class_weights=weighted, valid_share=0, batch_size=100).predict("the van")[
            "scores"
        ]["rare"]
        for weighted in (False, True)
    ]
    assert scores == pytest.approx([0.1, 0.5], abs=0.05)


def test_the_score_stands_beside_its_interval_and_the_baselines(cli, pretrained, tmp_path):
    data = write_csv(tmp_path / "a.csv", topic_rows(90))
    _, _, err = cli(
        "finetune", data, "--model", pretrained, "--out", tmp_path / "o", "--max-steps", 1
    )
    page = (tmp_path / "o/report.html").read_text()
    assert all(
        words in page for words in ("95% interval", "commonest label", "word-counting model")
    )
    assert "has not learnt" in err


def test_losing_to_tfidf_and_missing_a_class_are_warned_of(classifier):
    metrics = classifier.evaluate(topic_rows(30)) | {"accuracy": 0.8, "accuracy_high": 0.85}
    task = Classify(labels=tuple(classifier.labels))
    assert assess(task, metrics | {"tfidf_accuracy": 0.7}, {}) == []
    lost, missed = assess(task, metrics | {"tfidf_accuracy": 0.9, "recall/bug": 0}, {})
    assert "below the 0.900 of counting words." in lost
    assert "'bug'" in missed


def test_check_finds_each_kind_of_fault(cli, write, pretrained):
    lines = [f"my invoice {index},billing" for index in range(8)]
    lines += ["my van,delivery", "My  van,delivery", "a crash,bug", "a crash,Billing ", "short"]
    lines += ["my refund,biling", "the " * 600 + ",bug", "a,b,c"]
    data = write("a.csv", "text,label\n" + "\n".join(lines))
    code, out, err = cli("check", data, "--model", pretrained, "--json")
    found = json.loads(out)
    assert (code, found["task"], found["examples"]) == (2, "classify", 14)
    assert found["labels"] == {"billing": 9, "delivery": 2, "bug": 2, "biling": 1}
    assert [problem["line"] for problem in found["problems"]] == [14, 17]
    assert (found["duplicates"], found["conflicts"], found["tokens"]["max"]) == (1, 1, 602)
    assert found["truncated_share"] == 0  # a long text is read in windows
    assert "'biling' (1 time, first on line 15) looks like 'billing'" in err
    code, out, _ = cli("check", data, "--model", pretrained, "--skip-bad-rows")
    assert (code, "cut at 512 tokens" in out) == (0, True)


def test_a_vocabulary_that_does_not_fit_points_to_the_multilingual_model(
    pretrained, finetune, capsys
):
    rows = [{"text": f"где моя посылка {index}", "label": "ab"[index % 2]} for index in range(9)]
    assert bertie.check(rows, model=pretrained)["unknown_rate"] == 0.75
    assert "model='multilingual" in capsys.readouterr().err
    finetune(rows, max_steps=1)
    assert "model='multilingual" in capsys.readouterr().err


@pytest.mark.parametrize("task", ROWS)
def test_check_passes_a_clean_file_of_each_task(task, pretrained):
    found = bertie.check(ROWS[task](12), model=pretrained)
    assert (found["task"], found["examples"], found["problems"]) == (task, 12, [])
