"""Side columns, the overlap of pairs, and the evidence in long texts."""

import datetime
import json
import random

import numpy as np
import pandas
import pytest
import transformers
from fastapi.testclient import TestClient
from support import NAMES, TOPICS, close, topic_rows

import bertie
from bertie.model.folder import ModelFolder
from bertie.serving.app import create_app
from bertie.serving.service import Service
from bertie.settings import ServeSettings
from bertie.sklearn import Classifier

FEATURES = ["Price", "Shop", "Member", "Day"]


def sheet(count, seed=0):
    """The text tells the topic. Only the price and the shop tell whether a row is urgent."""
    generator, rows = random.Random(seed), []
    for row in topic_rows(count, seed):
        price, shop = round(generator.uniform(0, 3000), 2), generator.choice(["North", "South"])
        is_urgent = price + 1200 * (shop == "North") + generator.gauss(0, 250) > 2100
        day = datetime.date(2024, 1, 1) + datetime.timedelta(generator.randrange(360))
        columns = {"Price": price, "Shop": shop, "Member": generator.random() < 0.5, "Day": day}
        rows.append({"text": row["text"], **columns, "label": ("calm", "urgent")[is_urgent]})
    return rows


@pytest.fixture
def finetune(embedder, tmp_path):
    def run(rows, name="model", **settings):
        settings = {"model": embedder, "method": "probe", "report": False} | settings
        return bertie.finetune(rows, tmp_path / name, **settings)

    return run


@pytest.fixture(scope="module")
def model(embedder, tmp_path_factory):
    out = tmp_path_factory.mktemp("side")
    return bertie.finetune(sheet(200), out, model=embedder, method="probe", feature=FEATURES)


def test_side_columns_are_learnt_and_each_gain_is_given(model):
    assert (
        model.evaluate(sheet(300, 1))["accuracy"]
        > 0.85
        > model.summary["estimate_without_features"]
    )
    scores = model.summary["valid"]["accuracy"], model.summary["estimate_without_features"]
    said = "gives {:.2f} with the side columns, and {:.2f} without".format(*scores)
    assert said in model.summary["verdict"]
    found = {line["column"]: line for line in model.summary["features"]}
    assert [found[name]["kind"] for name in FEATURES] == ["number", "category", "number", "date"]
    assert found["Price"]["gain"] > 0.1 > found["Member"]["gain"]


def test_every_path_gives_the_same_answer(model, tmp_path):
    rows = [row | {"Day": str(row["Day"])} for row in sheet(5, 1)]
    rows[0] |= {"Price": None, "Shop": "a new one", "Day": ""}
    expected = model.predict(rows)
    bertie.export(model, tmp_path / "export")
    assert close(bertie.predict(tmp_path / "export", rows), expected)
    with TestClient(create_app(Service(ModelFolder(model.path), ServeSettings()))) as client:
        served = client.post("/predict", json={"inputs": rows}).json()
        assert "'Price'" in client.post("/predict", json={"inputs": "my van"}).json()["error"]
    assert close([row[0]["score"] for row in served], [row["score"] for row in expected])
    assert model.embed("my van").ndim == 1


def test_a_missing_column_is_named_and_transformers_refuses_the_folder(model):
    with pytest.raises(bertie.InputError, match="lacks the column 'Shop'"):
        model.predict([{k: v for k, v in row.items() if k != "Shop"} for row in sheet(3)])
    with pytest.raises(
        bertie.InputError, match="line 1: 'cheap' in column 'Price' is not a number"
    ):
        model.predict([sheet(1)[0] | {"Price": "cheap"}, sheet(1)[0]])
    with pytest.raises(ValueError, match="bertie"):
        transformers.AutoModelForSequenceClassification.from_pretrained(model.path)
    stored = (model.path / "config.json").read_text()
    assert json.loads(stored)["bertie"]["format"] == 2
    assert not any(f" {row['Price']}," in stored for row in sheet(200) if row["Price"] % 1)


SPELLINGS = {
    "american": lambda p, m, d: (f"${p:,.2f}", "Yes" if m else "no", f"{d.month}/{d.day}/{d.year}"),
    "german": lambda p, m, d: (f"{p:.2f} \u20ac".replace(".", ","), int(m), f"{d:%d.%m.%Y}"),
    "words": lambda p, m, d: (f" {p} ", str(m).upper(), f"{d:%d %B %Y}"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_give_the_same_model(spelling, model, finetune):
    def respelt(rows):
        cells = (SPELLINGS[spelling](row["Price"], row["Member"], row["Day"]) for row in rows)
        names = ("Price", "Member", "Day")
        return [
            r | dict(zip(names, c, strict=True)) | {"Shop": r["Shop"].lower()}
            for r, c in zip(rows, cells, strict=True)
        ]

    other, fresh = finetune(respelt(sheet(200)), feature=FEATURES), sheet(20, 1)
    assert close(other.predict(fresh), model.predict(respelt(fresh)))


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([f"{1 + n % 12}/{1 + n % 7}/2024" for n in range(60)], "day first or its month"),
        ([f"customer number {n}" for n in range(60)], "nearly every row"),
        ([*map(str, range(59)), "sixty"], "'sixty' in column 'Other' is not a number"),
    ],
)
def test_a_column_that_is_in_doubt_is_refused(cells, cause, finetune):
    rows = [row | {"Other": cell} for row, cell in zip(topic_rows(60), cells, strict=True)]
    with pytest.raises(bertie.InputError, match=cause):
        finetune(rows, feature="Other")


def test_unused_columns_are_offered_and_not_used(finetune):
    rows = [row | {"Outcome": row["label"].upper()} for row in sheet(200)]
    model = finetune(rows)
    assert model.summary["offered_features"] == ["Price", "Shop"]
    assert "--feature Price --feature Shop" in model.summary["verdict"]
    assert model.summary["giveaway_columns"] == ["Outcome"]
    assert "label" in model.predict("my van")


@pytest.mark.parametrize("seed", range(3))
def test_noise_is_not_offered_and_does_no_harm(seed, finetune):
    def noisy(count, seed):
        pairs = zip(sheet(count, seed + 9), topic_rows(count, seed), strict=True)
        return [columns | row for columns, row in pairs]

    plain, asked = finetune(noisy(120, seed)), finetune(noisy(120, seed), "b", feature=FEATURES)
    assert "offered_features" not in plain.summary
    scores = [model.evaluate(noisy(300, 5))["accuracy"] for model in (plain, asked)]
    assert scores[1] > scores[0] - 0.02


@pytest.mark.parametrize("task", ["classify", "multilabel", "regress"])
def test_a_fine_tuned_encoder_learns_beside_the_columns(task, finetune):
    def rows(count, seed):
        labels = {
            "classify": lambda row: row["label"],
            "multilabel": lambda row: [row["label"], row["Shop"]],
            "regress": lambda row: row["Price"] + 0.25,
        }
        return [row | {"label": labels[task](row)} for row in sheet(count, seed)]

    settings = {"method": "full", "max_steps": 20, "lr": 1e-3, "task": task}
    summary = finetune(rows(150, 0), feature=FEATURES[:2], test=rows(150, 1), **settings).summary
    assert (summary["method"], summary["test"][summary["metric"]] > 0.8) == ("full", True)


def test_review_and_the_estimator_read_the_columns(embedder):
    rows = sheet(200)
    sure = max(range(200), key=lambda n: rows[n]["Price"] + 1200 * (rows[n]["Shop"] == "North"))
    rows[sure]["label"] = "calm"
    assert bertie.review(rows, model=embedder, feature=FEATURES[:2])[0]["line"] == sure + 1
    frame, fresh = pandas.DataFrame(rows), pandas.DataFrame(sheet(200, 1))
    estimator = Classifier(embedder, method="probe", feature=FEATURES)
    estimator.fit(frame.drop(columns="label"), frame["label"])
    assert estimator.score(fresh.drop(columns="label"), fresh["label"]) > 0.85


def products(count, seed):
    generator = random.Random(seed)

    def code():
        return "".join(generator.choices("abcdefgh0123456789", k=5)) + "7"

    codes = [(code(), code(), n % 3 == 0) for n in range(count)]
    return [
        {
            "text": f"van {a}",
            "text_pair": f"the van {a[:3]}-{a[3:]}" if same else f"the van {b[:3]}-{b[3:]}",
            "label": "same" if same else "other",
        }
        for a, b, same in codes
    ]


def test_pairs_get_their_overlap_unless_that_is_turned_off(finetune):
    model = finetune(products(120, 0))
    assert model.summary["text_features"] == "overlap"
    assert model.evaluate(products(120, 1))["accuracy"] > 0.95
    plain = finetune(products(120, 0), "plain", text_features=False)
    assert transformers.AutoModelForSequenceClassification.from_pretrained(plain.path)


def test_a_student_does_not_add_its_teachers_overlap_again(finetune, tmp_path):
    teacher, rows = finetune(products(120, 0)), products(60, 1)
    student = bertie.distill(
        teacher.path, rows, tmp_path / "student", layers=1, max_loss=1, max_steps=2, variations=0
    )
    assert [ModelFolder(model.path).own["format"] for model in (teacher, student)] == [2, 1]


def filler(generator, sentences):
    return " ".join(" ".join(generator.choices(NAMES, k=8)) + "." for _ in range(sentences))


@pytest.mark.parametrize("repeats", [1, 40])
def test_one_sentence_decides_among_any_amount_of_filler(repeats, probe, finetune):
    generator = random.Random(0)
    sets = finetune([row | {"label": [row["label"]]} for row in topic_rows(90)], task="multilabel")
    for label, words in TOPICS.items():
        parts = (
            filler(generator, 10) * repeats,
            f"the {words[0]} was my {words[1]} to the {words[2]}.",
            filler(generator, 3),
        )
        found = probe.predict(text := " ".join(parts), explain=True)
        assert (found["label"], words[0] in found["evidence"][0]["text"]) == (label, True)
        assert label in sets.predict(text)["labels"]


def test_long_texts_get_their_words_where_those_help_and_store_none(finetune):
    def letters(count, seed):
        generator, keys = random.Random(seed), {"a": "quokka", "b": "akkouq"}
        labels = [generator.choice("ab") for _ in range(count)]
        return [
            {"text": f"{filler(generator, 30)} {keys[n]} {filler(generator, 5)}", "label": n}
            for n in labels
        ]

    model = finetune(letters(60, 0))
    assert model.summary["text_features"] == "words"
    fresh = letters(30, 1)
    assert (
        np.mean(
            [a["label"] == b["label"] for a, b in zip(model.predict(fresh), fresh, strict=True)]
        )
        > 0.9
    )
    assert all(b"quokka" not in path.read_bytes() for path in model.path.glob("*.*"))
