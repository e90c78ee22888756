"""`evaluate --against`."""

import csv
import json

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score
from support import topic_rows, write_csv
from task_data import ROWS

import bertie
from bertie.formats.tables.records import Record
from bertie.inference.evaluation import Opened, judged_on_task
from bertie.inference.model_tasks import trained_task
from bertie.inference.runners import Runners
from bertie.model.folder import ModelFolder
from bertie.settings import EvaluateSettings
from bertie.tasks.classify import Classify
from bertie.tasks.scoring.tallies import difference, score_of, shares


@pytest.fixture(scope="module")
def confused(embedder, tmp_path_factory):
    """A model that takes one word of billing for a bug, and spells its labels in capitals."""
    rows = [
        row | {"label": "BUG" if "refund" in row["text"] else row["label"].upper()}
        for row in topic_rows(90)
    ]
    return bertie.finetune(rows, tmp_path_factory.mktemp("old"), model=embedder, method="probe")


@pytest.mark.parametrize("is_macro", [False, True])
def test_the_interval_is_scipys(is_macro):
    generator, labels = np.random.default_rng(0), np.array(["a", "b", "c"])
    gold = generator.integers(3, size=300)
    ours, theirs = (
        np.where(generator.random(300) < p, gold, generator.integers(3, size=300))
        for p in (0.8, 0.7)
    )
    task = Classify(labels=("a", "b"), class_weights={"a": 1.0} if is_macro else None)
    records = [Record("", label=name) for name in labels[gold]]
    tallies = [task.tallies(records, [{"label": n} for n in labels[x]]) for x in (ours, theirs)]

    def gap(gold, ours, theirs):
        a, b = (
            f1_score(gold, x, average="macro") if is_macro else np.mean(gold == x)
            for x in (ours, theirs)
        )
        return a - b

    resamples = 600 if is_macro else 5000
    expected = stats.bootstrap(
        (gold, ours, theirs),
        gap,
        paired=True,
        n_resamples=resamples,
        method="percentile",
        random_state=1,
    )
    assert difference(*tallies).interval == pytest.approx(expected.confidence_interval, abs=0.008)


def test_equally_good_models_are_called_different_about_one_time_in_twenty():
    generator, alarms = np.random.default_rng(0), []
    for _ in range(600):
        ease = generator.beta(4, 1, size=200)
        low, high = difference(*(shares(generator.random(200) < ease) for _ in range(2))).interval
        alarms.append(low > 0 or high < 0)
    assert 0.025 < np.mean(alarms) < 0.075


@pytest.mark.parametrize("task", ROWS)
def test_every_tasks_tallies_give_its_metric_and_a_model_is_the_same_as_itself(
    task, trained, pretrained, tmp_path
):
    model, rows = trained(task), ROWS[task](40)
    poor = bertie.finetune(
        rows,
        tmp_path / "poor",
        model=pretrained,
        max_steps=2,
        lr=1e-4,
        valid_share=0,
        keep_overlap=True,
    )
    folder = ModelFolder(poor.path)
    (judged,) = judged_on_task(
        [Opened(folder, Runners(folder))], trained_task(folder), rows, None, EvaluateSettings()
    )
    assert score_of(judged.tallies) == pytest.approx(judged.metrics[judged.metric])

    same = model.evaluate(rows, against=model.path, max_loss=0)
    assert [same[key] for key in ("verdict", "difference", "fixed", "broken")] == ["same", 0, 0, 0]
    found = model.evaluate(rows, against=poor, out=tmp_path / "changed.xlsx")
    assert (found["verdict"], found["fixed"] > found["broken"]) == ("better", True)
    assert found["difference_low"] <= found["difference"] <= found["difference_high"]


def test_a_worse_model_stops_a_pipeline_and_shows_what_broke(probe, confused, cli, tmp_path):
    rows = topic_rows(150, 1)
    answers = confused.predict([row["text"] for row in rows])
    broken = [r for r, a in zip(rows, answers, strict=True) if a["label"].lower() != r["label"]]
    broken[0]["text"] = "= " + broken[0]["text"]
    file, out = write_csv(tmp_path / "test.csv", rows), tmp_path / "changed.csv"
    command = [
        "evaluate",
        confused.path,
        file,
        "--against",
        probe.path,
        "--max-loss",
        0.02,
        "--keep-overlap",
    ]
    code, printed, said = cli(*command, "--out", out, "--json")
    found = json.loads(printed)
    assert (code, found["verdict"], found["broken"], found["fixed"]) == (1, "worse", len(broken), 0)
    assert found["difference"] == pytest.approx(found["accuracy"] - found["against"]["accuracy"])
    assert [label["label"] for label in found["worse_labels"]] == ["BILLING", "BUG"]
    assert "--max-loss is 0.02" in said
    with out.open(encoding="utf-8-sig", newline="") as changed:
        written = list(csv.DictReader(changed))
    assert {(r["before"], r["after"], r["change"]) for r in written} == {
        ("billing", "BUG", "broken")
    }
    assert written[0]["text"].startswith("'= ")

    assert cli(*command, "--out", out)[0] == 2  # the file is there now
    code, printed, _ = cli(
        "evaluate", probe.path, file, "--against", confused.path, "--max-loss", 0
    )
    assert (code, "is better than" in " ".join(printed.split())) == (0, True)


def test_each_model_reads_its_own_column(embedder, tmp_path):
    rows = [
        {"body": r["text"], "subject": f"help {n}", "label": r["label"]}
        for n, r in enumerate(topic_rows(60))
    ]
    old, new = (
        bertie.finetune(
            rows, tmp_path / c, model=embedder, method="probe", text=c, keep_overlap=True
        )
        for c in ("body", "subject")
    )
    found = new.evaluate(rows, against=old)
    assert (found["verdict"], found["against"]["accuracy"]) == (
        "worse",
        old.evaluate(rows)["accuracy"],
    )


def test_embedding_models_are_compared_too(embedder, pretrained):
    rows = [
        {"text": a["text"], "text_pair": b["text"], "score": 0.1 + (a["label"] == b["label"])}
        for a, b in zip(
            topic_rows(120), sorted(topic_rows(120, 1), key=lambda r: r["text"]), strict=True
        )
    ]
    found = bertie.evaluate(embedder, rows, against=pretrained, task="embed")
    assert (
        found["against"]["spearman"] == bertie.evaluate(pretrained, rows, task="embed")["spearman"]
    )
    assert found["verdict"] == "better"


def test_what_cannot_be_compared_is_refused(probe, trained):
    with pytest.raises(bertie.InputError, match="trained for tag, not classify"):
        probe.evaluate(topic_rows(9), against=trained("tag"))
    with pytest.raises(bertie.InputError, match="are for a comparison"):
        probe.evaluate(topic_rows(9), max_loss=0.1)
