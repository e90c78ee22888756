import csv

import numpy as np
import pytest
from support import TOPICS, json_lines, topic_rows, write_csv
from task_data import ROWS, multilabel_rows

import bertie
from bertie.tasks.scoring.noise import chances_of_wrong_labels

FLIPPED = {3: "bug", 40: "delivery", 77: "billing"}


@pytest.fixture
def tickets(tmp_path):
    """Columns that only their cells give away, three wrong labels, and thirty rows with none."""
    rows = [{"Anliegen": row["text"], "Team": row["label"]} for row in topic_rows(150)]
    for index, label in FLIPPED.items():
        rows[index]["Team"] = label
    for row in rows[120:]:
        row["Team"] = ""
    return write_csv(tmp_path / "tickets.csv", rows)


def test_wrong_labels_come_first_and_then_rows_to_label(tickets, embedder, cli):
    code, out, _ = cli("review", tickets, "--model", embedder, "--top-k", 5)
    found, truth = json_lines(out), topic_rows(150)
    assert code == 0
    assert found[0].keys() == {"line", "text", "label", "suggested", "score", "reason"}
    assert {row["line"] - 2 for row in found[:3]} == FLIPPED.keys()
    assert all(row["suggested"] == truth[row["line"] - 2]["label"] for row in found[:3])
    assert [(row["reason"], row["label"]) for row in found[-5:]] == [("label-next", None)] * 5
    assert all(row["line"] - 2 >= 120 for row in found[-5:])


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl", ".parquet"])
def test_the_sheet_goes_back_into_finetune_with_every_row(suffix, tickets, embedder, tmp_path):
    sheet = tmp_path / f"sheet{suffix}"
    bertie.review(tickets, model=embedder, out=sheet)
    before, after = (bertie.check(path, model=embedder) for path in (tickets, sheet))
    assert all(after[key] == before[key] for key in ("columns", "labels", "unlabelled"))


def test_a_corrected_sheet_trains_better_and_can_be_reviewed_again(tickets, embedder, tmp_path):
    sheet = tmp_path / "sheet.csv"
    bertie.review(tickets, model=embedder, out=sheet)
    rows = list(csv.DictReader(sheet.read_text(encoding="utf-8-sig").splitlines()))
    write_csv(sheet, [row | {"Team": row["suggested"] or row["Team"]} for row in rows])
    scores = [
        bertie.finetune(path, tmp_path / path.stem, model=embedder, method="probe").summary["valid"]
        for path in (tickets, sheet)
    ]
    assert (scores[1]["examples"], scores[1]["accuracy"] > scores[0]["accuracy"]) == (150, True)
    bertie.review(sheet, model=embedder, out=tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_text().count("suggested") == 1


@pytest.mark.parametrize(
    ("task", "field", "wrong"), [("multilabel", "labels", []), ("regress", "score", 30.5)]
)
def test_sets_of_labels_and_numbers_are_reviewed_too(task, field, wrong, embedder):
    rows = ROWS[task](120)
    rows[7][field] = wrong
    assert 8 in [row["line"] for row in bertie.review(rows, model=embedder)[:3]]


def test_with_one_label_the_rows_are_only_varied(embedder):
    rows = topic_rows(60)
    partly = [rows[0], *(row | {"label": ""} for row in rows[1:])]
    found = bertie.review(partly, model=embedder, top_k=6)
    assert {row["suggested"] for row in found} == {None}
    assert len({rows[row["line"] - 1]["label"] for row in found}) == 3


def test_a_sheet_that_may_hold_corrections_is_not_replaced(embedder, tmp_path):
    sheet = tmp_path / "sheet.csv"
    sheet.write_text("my corrections")
    with pytest.raises(bertie.InputError, match="overwrite"):
        bertie.review(topic_rows(30), model=embedder, out=sheet)
    assert sheet.read_text() == "my corrections"
    bertie.review(topic_rows(30), model=embedder, out=sheet, overwrite=True)
    assert "suggested" in sheet.read_text(encoding="utf-8")


@pytest.mark.parametrize("share", [0, 0.1])
def test_the_chance_of_a_wrong_label_is_a_probability(share):
    """The model is right about itself, and sure of itself only in some rows."""
    generator = np.random.default_rng(0)
    logits = 3 * generator.normal(size=(5000, 6))
    classes = (logits + generator.gumbel(size=logits.shape)).argmax(1)
    is_wrong = generator.random(5000) < share
    labels = (classes + is_wrong * generator.integers(1, 6, 5000)) % 6
    chances = chances_of_wrong_labels(logits, labels, 0.001)
    assert chances.mean() == pytest.approx(share, abs=0.015)
    if share:
        assert is_wrong[chances > 0.5].mean() == pytest.approx(
            chances[chances > 0.5].mean(), abs=0.07
        )
    else:
        assert (chances > 0.5).sum() < 5 < (logits.argmax(1) != labels).sum() / 100


def test_review_finds_a_wrong_set_of_labels(embedder):
    rows = multilabel_rows(120)
    rows[7]["labels"] = [name for name in TOPICS if name not in rows[7]["labels"]]
    assert [entry["line"] for entry in bertie.review(rows, model=embedder)] == [8]
