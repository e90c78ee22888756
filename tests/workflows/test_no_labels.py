"""A classifier from the names of its classes."""

import csv
import json

import numpy as np
import pytest
from support import TOPICS, topic_rows

import bertie
from bertie.tasks.zero_shot import named_head

# In the test model's vocabulary, a class is known by the first word of its topic.
NAMES = {label: words[0] for label, words in TOPICS.items()}
CLASSES = list(NAMES.values())


def rows_of(count, seed=0):
    return [
        {"text": row["text"], "label": NAMES[row["label"]]} for row in topic_rows(count, seed=seed)
    ]


def raw(count):
    return [{"text": row["text"]} for row in rows_of(count)]


def clusters(sizes, seed=0):
    """Vectors of names, the background and texts, which share a direction that means nothing."""
    generator = np.random.default_rng(seed)
    means, common = generator.normal(size=(len(sizes), 64)), 4 * generator.normal(size=64)
    gold = np.repeat(np.arange(len(sizes)), sizes)
    names = common + means + 1.5 * generator.normal(size=means.shape)
    background = common + means.mean(0) + 2 * generator.normal(size=(120, 64))
    return (
        names,
        background,
        common + means[gold] + 2.5 * generator.normal(size=(len(gold), 64)),
        gold,
    )


def accuracy(head, texts, gold):
    return np.mean((texts @ head[0].T + head[1]).argmax(1) == gold)


@pytest.mark.parametrize("seed", range(3))
def test_the_texts_improve_on_the_names(seed):
    names, background, texts, gold = clusters([150] * 4, seed)
    alone, taught = (named_head(names, background, x) for x in (texts[:0], texts))
    assert accuracy(taught, texts, gold) > accuracy(alone, texts, gold) + 0.05


@pytest.mark.parametrize("seed", range(3))
def test_an_uneven_file_is_not_spread_evenly(seed):
    names, background, texts, gold = clusters([500, 33, 33, 33], seed)
    assert accuracy(named_head(names, background, texts), texts, gold) > 0.8


def test_raw_texts_and_names_give_an_ordinary_model(cli, embedder, tmp_path):
    file, rows = tmp_path / "raw.csv", raw(90)
    with file.open("w", newline="") as opened:
        table = ((row["text"], ("mail", "chat")[n % 2], n % 5) for n, row in enumerate(rows))
        csv.writer(opened).writerows([("text", "channel", "stars"), *table])
    flags = ["--model", embedder, "--classes", ",".join(CLASSES), "--overwrite"]
    code, out, err = cli("finetune", file, *flags, "--out", tmp_path / "m", "--json")
    summary = json.loads(out)
    assert (code, "estimate" in summary, "not probabilities" in err) == (0, False, True)
    assert summary["label_shares"] == pytest.approx(dict.fromkeys(CLASSES, 1 / 3), abs=0.1)
    typical = summary["typical_texts"][CLASSES[0]][0]
    assert {"text": typical, "label": CLASSES[0]} in rows_of(90)
    assert all(typical.encode() not in path.read_bytes() for path in (tmp_path / "m").glob("*.*"))
    assert typical in cli("finetune", file, *flags, "--out", tmp_path / "m")[1]
    bertie.export(tmp_path / "m", tmp_path / "e", int8=True)
    assert bertie.evaluate(tmp_path / "e", rows_of(60, seed=1))["accuracy"] > 0.85


def test_a_file_without_labels_is_told_of_both_ways(embedder, tmp_path):
    with pytest.raises(bertie.InputError, match=r"classes=.*bertie review"):
        bertie.finetune(raw(30), tmp_path, model=embedder)


@pytest.mark.parametrize(
    ("classes", "cause"),
    [(["a b"], "two or more"), (["van", "VAN"], "different"), (["van", "7"], "says nothing")],
)
def test_names_that_cannot_be_classes_are_refused(classes, cause, embedder, tmp_path):
    with pytest.raises(bertie.InputError, match=cause):
        bertie.finetune(raw(30), tmp_path, model=embedder, classes=classes)


def test_descriptions_are_optional_and_a_test_is_scored(embedder, write, tmp_path):
    first, *others = CLASSES
    for content in (
        "label\n" + "\n".join(CLASSES),
        f"label,description\n{first},my {first}\n" + ",\n".join([*others, ""]),
    ):
        given = {"label_descriptions": write("d.csv", content), "test": rows_of(60, seed=1)}
        model = bertie.finetune(raw(60), tmp_path / "m", model=embedder, overwrite=True, **given)
        assert model.summary["test"]["accuracy"] > 0.85


def test_names_that_mean_the_same_are_pointed_out(embedder, tmp_path):
    twin = next(iter(TOPICS.values()))[1]
    summary = bertie.finetune(raw(90), tmp_path, model=embedder, classes=[*CLASSES, twin]).summary
    assert summary["alike_labels"] == [sorted([CLASSES[0], twin])]
    assert any("hardly tell" in warning for warning in summary["warnings"])


@pytest.mark.parametrize("count", [3, 30])
def test_a_class_with_no_labelled_row_is_kept(count, embedder, tmp_path):
    labelled = [row for row in rows_of(count, seed=2) if row["label"] != CLASSES[0]]
    model = bertie.finetune([*labelled, *raw(90)], tmp_path, model=embedder, classes=CLASSES)
    assert model.evaluate(rows_of(60, seed=1))[f"recall/{CLASSES[0]}"] > 0.7


def test_an_embedding_model_predicts_with_no_training(embedder, classifier, pretrained, tmp_path):
    rows = rows_of(60)
    found = bertie.predict(embedder, [row["text"] for row in rows], classes=CLASSES)
    assert np.mean([a["label"] == b["label"] for a, b in zip(found, rows, strict=True)]) > 0.85
    alone = bertie.predict(embedder, rows[0]["text"], classes=CLASSES)
    assert alone["scores"] == pytest.approx(found[0]["scores"], abs=1e-4)
    bertie.predict(embedder, raw(30), classes=CLASSES, out=tmp_path / "guessed.csv")
    with pytest.raises(bertie.InputError, match="No row has a label from a person"):
        bertie.finetune(tmp_path / "guessed.csv", tmp_path / "m", model=embedder)
    for model, cause in ((classifier, "labels of its own"), (pretrained, "not trained to embed")):
        with pytest.raises(bertie.ModelError, match=cause):
            bertie.predict(model, "my van", classes=CLASSES)


def test_a_review_suggests_a_class_for_each_row_and_its_sheet_trains(embedder, tmp_path):
    sheet, gold = tmp_path / "sheet.csv", {row["text"]: row["label"] for row in rows_of(150)}
    found = bertie.review(raw(150), classes=CLASSES, model=embedder, out=sheet)
    assert [row["reason"] for row in found] == ["label-next"] * 100 + ["label-later"] * 50
    assert np.mean([row["suggested"] == gold[row["text"]] for row in found]) > 0.85
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["label"] for row in rows} == {""}
    for row in rows[:12]:
        row["label"] = gold[row["text"]]
    model = bertie.finetune(rows, tmp_path / "m", model=embedder, classes=CLASSES)
    assert model.summary["valid"]["examples"] == 12
