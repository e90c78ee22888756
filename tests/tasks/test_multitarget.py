"""Several class columns in one model."""

import csv
import random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score
from starlette.testclient import TestClient
from support import TOPICS, close, sentence, write_csv

import bertie
from bertie.formats.tables.records import Dataset, Reading, Record
from bertie.formats.tables.table import Table
from bertie.model.folder import ModelFolder
from bertie.serving.app import create_app
from bertie.serving.service import Service
from bertie.settings import FinetuneSettings, ServeSettings
from bertie.tasks.base import LOGITS
from bertie.tasks.columns import Encoded
from bertie.tasks.multitarget import Multitarget
from bertie.tasks.scoring.losses import losses_and_slopes

COLUMNS = ["team", "topic", "city"]
TEXT = "we saw the refund from oslo"
ANSWER = {"team": "billing", "topic": "refund", "city": "oslo"}


def ticket_rows(count, seed=0, missing=0.0):
    """A topic determines its team, and the city has nothing to do with either."""
    generator, rows = random.Random(seed), []
    for _ in range(count):
        team, city = generator.choice(list(TOPICS)), generator.choice(["oslo", "leeds"])
        labels = {"team": team, "topic": generator.choice(TOPICS[team]), "city": city}
        row = {"text": sentence(generator, labels["topic"], city, fillers=3)}
        rows.append(row | {c: "" if generator.random() < missing else n for c, n in labels.items()})
    return rows


def answer_of(prediction):
    return {column: own["label"] for column, own in prediction["targets"].items()}


def task_of(rows):
    columns = list(rows[0])
    records = [
        Record("", label=tuple(sorted(f"{c}={n}" for c, n in row.items() if n))) for row in rows
    ]
    return Multitarget.for_training(
        Dataset(Table(""), Reading(columns={"label": columns}), records), FinetuneSettings()
    )


def answers_to_noise(task, seed):
    logits = 3 * np.random.default_rng(seed).normal(size=(50, 1, len(task.labels)))
    return list(task.decode_many([Encoded(Record(""), [])] * 50, [[{LOGITS: x}] for x in logits]))


@pytest.fixture(scope="module")
def model(pretrained, tmp_path_factory):
    settings = {"model": pretrained, "label": COLUMNS, "method": "probe", "min_precision": 0.9}
    return bertie.finetune(ticket_rows(240, missing=0.2), tmp_path_factory.mktemp("m"), **settings)


def test_each_column_is_learnt_and_scored_as_scikit_learn_does(model):
    rows = ticket_rows(120, 1)
    for row in rows[:15]:
        row["city"] = {"oslo": "leeds", "leeds": "oslo"}[row["city"]]
    found, metrics = (
        list(map(answer_of, model.predict([r["text"] for r in rows]))),
        model.evaluate(rows),
    )
    for column in COLUMNS:
        gold, guessed = ([row[column] for row in side] for side in (rows, found))
        assert metrics[f"accuracy/{column}"] == pytest.approx(accuracy_score(gold, guessed))
        assert metrics[f"macro_f1/{column}"] == pytest.approx(
            f1_score(gold, guessed, average="macro")
        )
        assert metrics[f"accuracy/{column}"] > 0.8
    whole = [
        all(row[c] == answer[c] for c in COLUMNS) for row, answer in zip(rows, found, strict=True)
    ]
    assert metrics["accuracy"] == pytest.approx(np.mean(whole))
    assert (
        bertie.score(rows, model.predict([row["text"] for row in rows]))["accuracy"]
        == metrics["accuracy"]
    )


@given(st.integers(0, 999))
def test_tied_columns_never_contradict_each_other_whatever_the_heads_say(seed):
    generator = random.Random(seed)
    paths = [(f"a{n % 2}", f"b{n % 4}", f"c{n}") for n in range(8)] + [("a2", "", "")]
    paths += [("a0", "b0", "other"), ("a1", "b1", "other")]
    rows = [dict(zip("abcd", (*path, generator.choice("xy")), strict=True)) for path in paths * 12]
    rows.append({"a": "a1", "b": "b0", "c": "c0", "d": "x"})  # a slip, which must not count
    predictions = answers_to_noise(task_of(rows), seed)
    assert {tuple(answer_of(p)[c] or "" for c in "abc") for p in predictions} <= set(paths)
    for prediction in predictions:
        assert sum(prediction["targets"]["a"]["scores"].values()) == pytest.approx(1)
        assert (
            0
            < prediction["score"]
            <= min(own["score"] for own in prediction["targets"].values()) + 1e-9
        )


def test_columns_that_only_seem_tied_are_left_free():
    generator = random.Random(0)
    rare = [
        {"kind": f"k{n % 30}", "urgent": "yes" if generator.random() < 0.03 else "no"}
        for n in range(600)
    ]
    few = [{"kind": f"k{n}", "urgent": ["yes", "no"][n % 2]} for n in range(12)]
    assert task_of(rare).pairs == task_of(few).pairs == ()


def test_the_probes_loss_is_torchs_and_ignores_a_missing_label():
    logits = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    targets = np.array([[1, 0, 0, 0, 1], [0, 0, 0, 1, 0], [0, 1, 0, 0, 0]], float)
    parts = [(logits[:, :2], [0, -100, 1]), (logits[:, 2:], [2, 1, -100])]
    expected = sum(
        torch.nn.functional.cross_entropy(x, torch.tensor(y), reduction="none") for x, y in parts
    )
    expected.sum().backward()
    losses, slopes = losses_and_slopes(logits.detach().numpy(), targets, (2, 3))
    assert losses == pytest.approx(expected.detach().numpy())
    assert slopes == pytest.approx(logits.grad.numpy())


def test_fine_tuning_and_distilling_learn_every_column(model, pretrained, tmp_path):
    rows, settings = ticket_rows(200, missing=0.2), {"lr": 5e-3, "max_steps": 250}
    tuned = bertie.finetune(
        rows,
        tmp_path / "a",
        model=pretrained,
        label=COLUMNS,
        task="classify",
        patience=0,
        **settings,
    )
    student = bertie.distill(
        model, rows, tmp_path / "b", layers=1, variations=0, max_loss=0.2, **settings
    )
    for each in (tuned, student):
        metrics = each.evaluate(ticket_rows(100, 1))
        assert min(metrics[f"accuracy/{column}"] for column in COLUMNS) > 0.85


def test_it_runs_everywhere_but_in_transformers(model, tmp_path):
    expected = model.predict(TEXT, runtime="torch")
    assert answer_of(expected) == ANSWER
    bertie.export(model, tmp_path / "export", check=ticket_rows(20, 2))
    assert close(bertie.predict(tmp_path / "export", TEXT), expected, 1e-3)
    assert {word["text"] for word in model.predict(TEXT, explain=True)["evidence"][:2]} == {
        "refund",
        "oslo",
    }
    app = create_app(Service(ModelFolder(model.path), ServeSettings()))
    with TestClient(app, base_url="http://localhost:8080") as client:
        assert close(client.post("/predict", json={"inputs": TEXT}).json(), expected, 1e-3)
        (best,) = client.post("/", json={"inputs": TEXT, "parameters": {"top_k": 1}}).json()
    assert [each["label"] for each in best] == [f"{c}={name}" for c, name in ANSWER.items()]
    with pytest.raises(ValueError, match="bertie"):
        transformers.AutoModelForSequenceClassification.from_pretrained(model.path)


def test_review_finds_a_slip_in_any_column(pretrained):
    rows = ticket_rows(240)
    truth = {c: rows[7][c] for c in COLUMNS}
    rows[7]["city"] = {"oslo": "leeds", "leeds": "oslo"}[rows[7]["city"]]
    first = bertie.review(rows, model=pretrained, label=COLUMNS)[0]
    assert (first["line"], first["suggested"], first["label"]["city"]) == (
        8,
        truth,
        rows[7]["city"],
    )


def test_a_sheet_has_a_column_for_each_and_its_corrections_are_learnt(model, pretrained, tmp_path):
    sheet = tmp_path / "guesses.csv"
    model.predict([{"text": row["text"]} for row in ticket_rows(10, 3)], out=sheet)
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0])[:5] == ["text", "team", "team_score", "topic", "topic_score"]
    rows[4]["city"] = "paris"
    found = bertie.check([ticket_rows(30), write_csv(sheet, rows)], label=COLUMNS, model=pretrained)
    assert (found["examples"], found["files"][1]["labels"]) == (31, {"city=paris": 1})
    assert bertie.score(ticket_rows(10, 3), sheet)["accuracy/city"] <= 0.9


def test_a_later_file_overrules_only_the_columns_that_it_fills(pretrained):
    first = ticket_rows(30)
    later = [{"text": row["text"], "Team": row["team"]} for row in first[:5]]
    later[0]["Team"] = "other"
    found = bertie.check([first, later], label=COLUMNS, model=pretrained)
    assert (found["relabelled"], found["examples"], found["labels"]["team=other"]) == (1, 34, 1)


def test_a_column_of_numbers_among_them_is_refused(pretrained, tmp_path):
    rows = [row | {"price": 0.5 + n / 7} for n, row in enumerate(ticket_rows(30))]
    with pytest.raises(bertie.InputError, match="column 'price' is for regress"):
        bertie.finetune(rows, tmp_path, model=pretrained, label=["team", "price"])
