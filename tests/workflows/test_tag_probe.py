"""A tagger from a probe: training it, its known names, and all that is done with it afterwards."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import transformers
from seqeval.metrics import f1_score
from starlette.testclient import TestClient
from support import close, entities_in, json_lines, sentence
from task_data import tag_rows, word_rows

import bertie
from bertie.datasets.names import read_names
from bertie.model.folder import ModelFolder
from bertie.serving.app import create_app
from bertie.serving.service import Service
from bertie.settings import ServeSettings
from bertie.workflows.finetune import base_models, strategy
from bertie.workflows.finetune.base_models import BaseModel

TEXTS = ["we saw  Acme Ltd, from Oslo.", "", " ", "😀 ada\twas today", "my help " * 150 + "leeds"]


@pytest.fixture(scope="module")
def tagger(pretrained, tmp_path_factory):
    out = tmp_path_factory.mktemp("tagger")
    return bertie.finetune(tag_rows(90), out, model=pretrained, method="probe")


def named(prediction):
    return [(entity["text"], entity["label"]) for entity in prediction["entities"]]


def noisy_rows(count, seed):
    """`oslo` is always a place, and `leeds` only half of the time."""
    generator, rows = random.Random(seed), []
    for name in generator.choices(["oslo", "leeds"], k=count):
        text = sentence(generator, name)
        kind = "LOC" if name == "oslo" or generator.random() < 0.5 else "ORG"
        rows.append({"text": text, "entities": [{"text": name, "label": kind}]})
    return rows


def test_it_learns_and_its_score_is_seqevals(pretrained, tmp_path):
    rows = word_rows(150)
    for row in rows[110:120]:
        row["tags"] = [tag.replace("LOC", "PER") for tag in row["tags"]]
    model = bertie.finetune(rows[:100], tmp_path, model=pretrained, method="probe", test=rows[100:])
    found = [row["tags"] for row in model.predict([{"words": row["words"]} for row in rows[100:]])]
    expected = f1_score([row["tags"] for row in rows[100:]], found)
    assert 0.8 < expected < 1
    assert model.summary["test"]["f1"] == pytest.approx(expected)
    assert model.summary["steps"] == 0
    assert len(model.summary["learning_curve"]) == 3


def test_a_tag_for_every_word_is_learnt_too(pretrained, tmp_path):
    rows = [
        {"words": r["words"], "tags": [w[0].upper() * 2 for w in r["words"]]} for r in word_rows(60)
    ]
    model = bertie.finetune(rows, tmp_path, model=pretrained, method="probe")
    assert model.predict({"words": ["we", "saw", "oslo"]})["tags"] == ["WW", "SS", "OO"]


def test_every_runtime_and_the_server_give_the_same_entities(tagger, tmp_path):
    expected = tagger.predict(TEXTS, runtime="torch")
    assert named(expected[0]) == [("Acme Ltd", "ORG"), ("Oslo", "LOC")]
    assert ("leeds", "LOC") in named(tagger.predict(TEXTS[-1], max_length=8))
    for text, prediction in zip(TEXTS, expected, strict=True):
        assert all(text[e["start"] : e["end"]] == e["text"] for e in prediction["entities"])
    bertie.export(tagger, tmp_path / "export")
    assert close(tagger.predict(TEXTS, runtime="onnx"), expected, 1e-3)
    assert close(bertie.predict(tmp_path / "export", TEXTS), expected, 1e-3)
    assert named(tagger.predict(TEXTS[0], int8=True)) == named(expected[0])

    app = create_app(Service(ModelFolder(tagger.path), ServeSettings()))
    with TestClient(app, base_url="http://localhost:8080") as client:
        served = client.post("/", json={"inputs": TEXTS[0]}).json()
        by_word = {"inputs": TEXTS[0], "parameters": {"aggregation_strategy": "none"}}
        tags = [word["entity"] for word in client.post("/", json=by_word).json()]
    assert [(e["word"], e["entity_group"]) for e in served] == named(expected[0])
    assert tags == ["B-ORG", "I-ORG", "B-LOC"]


def test_it_predicts_without_torch(tagger):
    program = (
        "import sys, bertie; bertie.predict(sys.argv[1], 'oslo'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tagger.path], check=True)


def test_transformers_refuses_it_and_loads_its_student(tagger, tmp_path):
    with pytest.raises(ValueError, match="bertie"):
        transformers.AutoModelForTokenClassification.from_pretrained(tagger.path)
    texts = [row["text"] for row in tag_rows(200)]
    settings = {"layers": 1, "max_steps": 150, "lr": 5e-3, "variations": 0, "max_loss": 0.1}
    student = bertie.distill(tagger, texts, tmp_path, **settings)
    theirs = transformers.pipeline("ner", str(student.path), aggregation_strategy="first")
    assert [(e["word"], e["entity_group"]) for e in theirs("we saw acme ltd today")] == [
        ("acme ltd", "ORG")
    ]


def test_scores_are_chances_and_a_precision_is_kept(pretrained, tmp_path):
    settings = {"model": pretrained, "method": "probe", "min_precision": 0.9}
    model = bertie.finetune(noisy_rows(400, 0), tmp_path, **settings)
    rows = noisy_rows(400, 1)
    found = [
        entity for row in model.predict([r["text"] for r in rows]) for entity in row["entities"]
    ]
    mean = {n: np.mean([e["score"] for e in found if e["text"] == n]) for n in ("oslo", "leeds")}
    assert mean["oslo"] > 0.9
    assert mean["leeds"] == pytest.approx(0.5, abs=0.12)
    metrics = model.evaluate(rows, keep_overlap=True)
    assert metrics["covered_precision"] > 0.85 > metrics["precision"]
    assert metrics["coverage"] == pytest.approx(np.mean([not entity["review"] for entity in found]))
    assert model.predict("we saw leeds", review_below=1)["review"]


def test_the_rows_choose_the_start_and_few_are_not_fine_tuned(pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pretrained, "good")
    blind = transformers.BertModel.from_pretrained(shutil.copytree(pretrained, "blind"))
    blind.embeddings.word_embeddings.weight.data[:] = 0
    blind.save_pretrained("blind")
    table = (BaseModel("blind", "tag", 1, (2,)), BaseModel("good", "tag", 1, (1, 2)))
    monkeypatch.setattr(base_models, "BASE_MODELS", table)
    monkeypatch.setattr(strategy, "_CHEAP_OPERATIONS", 0)
    summary = bertie.finetune(tag_rows(60), "few").summary
    assert (summary["model"], len(summary["models"]), len(summary["candidates"])) == ("good", 2, 1)

    monkeypatch.setattr(strategy, "_FEWEST_ROWS_TO_TAG", 50)
    summary = bertie.finetune(tag_rows(60), "many", folds=2).summary
    assert [candidate["method"] for candidate in summary["candidates"]] == ["probe", "full"]
    assert summary["method"] == "probe"


def test_known_names_are_found_and_stay_with_the_model(tagger, pretrained, tmp_path, capsys):
    text, names = "we saw claim approved today", {"ORG": ["claim approved"], "LOC": ["oslo"]}
    assert ("claim approved", "ORG") not in named(tagger.predict(text))
    model = bertie.finetune(
        tag_rows(90), tmp_path / "a", model=pretrained, method="probe", names=names
    )
    assert "its folder holds them" in capsys.readouterr().err
    bertie.export(model, tmp_path / "export")
    bertie.finetune(tag_rows(60), tmp_path / "update", model=model.path, method="probe")
    for folder in ("a", "export", "update"):
        assert named(bertie.predict(tmp_path / folder, text)) == [("claim approved", "ORG")]


def test_a_fine_tuned_winner_says_that_it_lacks_the_names(trained, tmp_path):
    settings = {"model": trained("tag").path, "names": {"LOC": ["oslo"]}, "valid_share": 0}
    summary = bertie.finetune(tag_rows(30), tmp_path, **settings).summary
    assert summary["method"] == "full"
    assert any("does not use the known names" in warning for warning in summary["warnings"])


def test_names_that_do_harm_are_left_out(pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr("bertie.workflows.finetune.tag_probing._NAME_WEIGHTS", (50.0,))
    names = {"PER": ["please", "today", "help"]}
    model = bertie.finetune(tag_rows(90), tmp_path, model=pretrained, method="probe", names=names)
    assert model.summary["extras"] == {"known names": False}
    assert "please" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("n.csv", "name,type\nAcme Ltd,ORG\nOslo,loc\nLeeds,LOC\n"),
        ("n.csv", "Acme Ltd;ORG\nOslo;LOC\nLeeds;LOC\n"),
        ("n.tsv", "Art\tid\tText\nORG\t1\tAcme Ltd\nLOC\t2\tOslo\nLOC\t3\tLeeds\n"),
        ("n.csv", "ORG,LOC\nAcme Ltd,Oslo\n,Leeds\n"),
        ("n.json", '{"ORG": ["Acme Ltd"], "LOC": ["Oslo", "Leeds"]}'),
    ],
)
def test_names_are_read_in_the_shapes_that_people_keep_them(write, name, content):
    expected = {"LOC": ["Leeds", "Oslo"], "ORG": ["Acme Ltd"]}
    assert read_names(write(name, content), ("LOC", "ORG"), None) == expected


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"names": [{"name": "Oslo", "type": "CITY"}]}, "has none of the types"),
        ({"names": {"LOC": ["oslo"]}, "lr": 1e-3}, "Only a probe uses"),
        ({"method": "probe", "head": "bilstm"}, "is for fine-tuning"),
    ],
)
def test_what_cannot_work_is_refused(pretrained, tmp_path, settings, said):
    with pytest.raises(bertie.InputError, match=said):
        bertie.finetune(tag_rows(30), tmp_path, model=pretrained, **settings)


@pytest.mark.parametrize(
    ("name", "tool"),
    [
        ("p.conll", None),
        ("p.jsonl", None),
        ("p.csv", None),
        ("p.jsonl", "doccano"),
        ("p.json", "label-studio"),
    ],
)
def test_predictions_are_scored_as_the_same_entities_and_never_learnt(tagger, tmp_path, name, tool):
    rows = [
        {"id": n, "label": "urgent", "text": text} for n, text in enumerate(TEXTS) if text.strip()
    ]
    tagger.predict(rows, out=tmp_path / name, format=tool)
    with pytest.raises(bertie.InputError, match="No row has a label from a person"):
        entities_in(tmp_path / name)
    gold = [{"text": row["text"], **tagger.predict(row["text"])} for row in rows]
    assert bertie.score(gold, tmp_path / name)["f1"] == 1
    if tool or name == "p.conll":
        with pytest.raises(bertie.InputError, match="may hold your corrections"):
            tagger.predict(rows, out=tmp_path / name, format=tool)


def test_each_tool_gets_its_own_shape_and_unit(tagger, tmp_path, cli):
    for name, tool in (("d.jsonl", "doccano"), ("l.json", "label-studio")):
        assert (
            cli("predict", tagger.path, "😀 ada was", "--out", tmp_path / name, "--format", tool)[0]
            == 0
        )
    (line,) = json_lines((tmp_path / "d.jsonl").read_text(encoding="utf-8"))
    assert (line["text"], line["label"][-1]) == ("😀 ada was", [3, 6, "PER"])
    (task,) = json.loads((tmp_path / "l.json").read_text(encoding="utf-8"))
    result = task["predictions"][0]["result"][-1]
    assert task["data"] == {"text": "😀 ada was"}
    assert (result["from_name"], result["to_name"], result["type"]) == ("label", "text", "labels")
    assert result["value"] == {"start": 2, "end": 5, "text": "ada", "labels": ["PER"]}
    code, _, said = cli(
        "predict", tagger.path, "ada", "--out", tmp_path / "l.jsonl", "--format", "label-studio"
    )
    assert (code, "ends in .json," in said) == (2, True)


def test_a_conll_file_keeps_its_words_and_documents(tagger, write, tmp_path):
    text = "we\tO\nsaw\tO\noslo\tB-LOC\n\n-DOCSTART-\tO\n\nacme\tB-ORG\nltd\tI-ORG\nwas\tO\n\n"
    tagger.predict(input=write("in.conll", text), out=tmp_path / "out.conll")
    assert (tmp_path / "out.conll").read_text() == text
