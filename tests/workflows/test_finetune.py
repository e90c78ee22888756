import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file
from sklearn import metrics
from support import json_lines, slow_except, topic_rows

import bertie
from bertie.datasets.splitting import Separation
from bertie.formats.tables.records import Record
from bertie.tasks.classify import Classify

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def finetune(pretrained, tmp_path):
    def run(rows, out="out", **settings):
        return bertie.finetune(
            rows, tmp_path / out, **({"model": pretrained, "max_steps": 2} | settings)
        )

    return run


def test_learns_and_logs(classifier):
    assert classifier.evaluate(topic_rows(60, seed=1))["accuracy"] > 0.9
    assert classifier.summary["valid"]["optimistic"] is True
    log = json_lines((classifier.path / "metrics.jsonl").read_text())
    losses = [line["loss"] for line in log if "loss" in line]
    assert losses[-1] < losses[0] / 2
    best = max(line["valid"]["accuracy"] for line in log if "valid" in line)
    assert classifier.summary["valid"]["accuracy"] == best


def test_transformers_pipeline_gives_the_same_probabilities(classifier):
    texts = ["My INVOICE was refused", "Crash, again!", "où est le van?"]
    pipeline = transformers.pipeline("text-classification", str(classifier.path), top_k=None)
    for ours, theirs in zip(classifier.predict(texts), pipeline(texts), strict=True):
        assert ours["scores"] == pytest.approx({c["label"]: c["score"] for c in theirs}, abs=1e-5)


@pytest.mark.hub
@pytest.mark.parametrize("seed", slow_except(range(5), 0))
def test_sixty_rows_get_enough_steps_to_learn(seed, tmp_path):
    rows = (EXAMPLES / "support-train.csv").read_text().splitlines()[:61]
    (tmp_path / "sixty.csv").write_text("\n".join(rows))
    model = bertie.finetune(
        tmp_path / "sixty.csv", tmp_path / "model", model="tiny", seed=seed, method="full"
    )
    assert model.evaluate(tmp_path / "sixty.csv", keep_overlap=True)["accuracy"] > 0.8


def test_a_model_that_has_not_learnt_says_so(finetune, capsys):
    finetune(topic_rows(60), lr=1.0, max_steps=20, test=topic_rows(30, seed=1))
    assert "has not learnt the task" in capsys.readouterr().err


def test_the_test_file_steers_nothing(finetune):
    plain, tested = (
        finetune(topic_rows(60), "a"),
        finetune(topic_rows(60), "b", test=topic_rows(9, 1)),
    )
    assert (plain.path / "model.safetensors").read_bytes() == (
        tested.path / "model.safetensors"
    ).read_bytes()
    assert "optimistic" not in tested.summary["test"]


def test_paper_recipe_trains_on_all_rows_and_keeps_the_last_step(finetune):
    summary = finetune(topic_rows(64), "a", recipe="paper", max_steps=None).summary
    assert (summary["steps"], "valid" in summary) == (6, False)
    summary = finetune(
        topic_rows(64), "b", recipe="paper", max_steps=None, valid=topic_rows(9)
    ).summary
    assert (summary["kept_step"], summary["valid"]["optimistic"]) == (6, False)


def test_a_model_is_never_overwritten_unasked(finetune, tmp_path):
    before = finetune(topic_rows(9)).predict("van")
    with pytest.raises(bertie.InputError, match="overwrite"):
        finetune(topic_rows(9), seed=1)
    assert bertie.predict(tmp_path / "out", "van") == before
    (tmp_path / "out" / "notes.txt").write_text("mine")
    assert finetune(topic_rows(9), seed=1, overwrite=True).predict("van") != before
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


def test_a_head_is_kept_only_for_the_same_labels(finetune, classifier, tmp_path, capsys):
    # Reversed names put the head's rows in an order that sorting would not give.
    start = shutil.copytree(classifier.path, tmp_path / "start")
    config = json.loads((start / "config.json").read_text())
    config["id2label"] = dict(enumerate(reversed(classifier.labels)))
    (start / "config.json").write_text(json.dumps(config))
    kept = finetune(topic_rows(9), "same", model=start, lr=1e-9)
    assert kept.predict("van")["scores"] == pytest.approx(
        bertie.predict(start, "van")["scores"], abs=1e-4
    )
    renamed = [row | {"label": row["label"][::-1]} for row in topic_rows(9)]
    fresh = finetune(renamed, "other", model=start, lr=1e-9)
    assert "a new one is trained" in capsys.readouterr().err
    heads = [
        load_file(path / "model.safetensors")["classifier.weight"] for path in (start, fresh.path)
    ]
    assert np.abs(heads[0] - heads[1]).mean() > 0.01


def test_regression_learns_large_values_and_continues_from_its_head(finetune):
    prices = {"billing": 250_000.5, "bug": 400_000.5, "delivery": 900_000.5}
    rows = [row | {"label": prices[row["label"]]} for row in topic_rows(90)]
    model = finetune(rows, lr=3e-3, max_steps=100)
    assert model.evaluate(rows)["r2"] > 0.9
    again = finetune(rows[:10], "again", model=model.path, lr=1e-9)
    assert again.predict("van")["value"] == pytest.approx(model.predict("van")["value"], rel=1e-4)


def test_freezing_leaves_the_lower_layers_unchanged(finetune, pretrained):
    before = load_file(pretrained / "model.safetensors")
    after = load_file(finetune(topic_rows(9), freeze=1).path / "model.safetensors")
    for name in before.keys() & after.keys():
        frozen = "embeddings" in name or "layer.0." in name
        assert np.array_equal(before[name], after[name]) == frozen or "key.bias" in name


def test_rare_classes_are_named_and_stay_in_training(finetune, capsys):
    labels = ["normal"] * 97 + ["fraud"] * 2 + ["legal"]
    rows = [{"text": f"claim {n}", "label": label} for n, label in enumerate(labels)]
    scores = finetune(rows, test=rows, keep_overlap=True).summary["test"]
    assert {"macro_f1", "recall/fraud", "recall/legal"} <= scores.keys()
    errors = capsys.readouterr().err
    assert "'legal (1)', 'fraud (2)'" in errors
    assert "also served in training" in errors


def test_a_text_with_two_labels_is_reported(finetune, capsys):
    finetune(
        [*topic_rows(9), {"text": "help", "label": "bug"}, {"text": "Help", "label": "billing"}]
    )
    assert "more than one label, as on lines 10 and 11" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(10))
def test_the_split_is_stratified_and_keeps_duplicates_together(seed):
    sizes = {"a": 200, "b": 60, "c": 20, "d": 1}
    records = [Record(f"{name} {n // 2}", label=name) for name in sizes for n in range(sizes[name])]
    fold = Separation().hold_out(records, [record.label for record in records], 0.1, seed)
    kept, held = ([records[index] for index in part] for part in fold)
    counts = Counter(record.label for record in held)
    assert all(abs(counts[name] - size / 10) <= 2 for name, size in sizes.items())
    assert len(kept) + len(held) == len(records)
    assert not {record.text for record in kept} & {record.text for record in held}
    assert {record.label for record in kept} == sizes.keys()


def test_evaluation_matches_labels_by_name(classifier, capsys):
    rows = topic_rows(30, seed=5)
    clean = classifier.evaluate(rows)
    shouted = [row | {"label": row["label"].upper()} for row in reversed(rows)]
    assert classifier.evaluate(shouted) == pytest.approx(clean)
    unseen = classifier.evaluate([*rows, {"text": "who", "label": "legal"}])
    assert unseen["accuracy"] == pytest.approx(clean["accuracy"] * 30 / 31)
    assert "never saw 'legal'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("labels", "weights", "positive"),
    [
        ("01", (1, 3), "1"),
        (("false", "true"), (1, 3), "true"),
        ("ab", (1, 3), "a"),
        ("abc", (1, 2, 3), None),
    ],
)
def test_scores_equal_scikit_learns(labels, weights, positive):
    gold, guessed = (random.Random(seed).choices(labels, weights, k=80) for seed in (0, 1))
    scores = Classify(labels=tuple(labels)).score(
        [Record("", label=label) for label in gold], [{"label": label} for label in guessed]
    )
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(gold, guessed))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(gold, guessed, average="macro"))
    positive = positive or scores.get("rare_label")
    of_positive = metrics.f1_score(gold, guessed, labels=[positive or "a"], average="macro")
    expected = positive and pytest.approx(of_positive)
    assert scores.get("f1") == expected


def test_an_argument_beats_the_config_file_which_beats_the_recipe(finetune, write):
    config = write("run.toml", 'recipe = "paper"\nlr = 0.001\nbatch-size = 3\n')
    out = finetune(topic_rows(9), config=config, lr=0.002).path
    plan = json.loads((out / "run.json").read_text())["plan"]
    assert (plan["lr"], plan["batch_size"], plan["bias_correction"]) == (0.002, 3, False)
    with pytest.raises(bertie.InputError, match="Did you mean 'epochs'"):
        finetune(topic_rows(9), config=write("bad.toml", "epocs = 3"))
