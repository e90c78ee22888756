"""What any earlier version stored still opens. `stored/write.py` made the samples."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
from stored.write import (
    COLUMNS,
    DISTILL,
    FINETUNE,
    KINDS,
    LONG_TEXT,
    PAIRS,
    PRETRAIN,
    PROBED,
    ROWS,
    SEVERAL,
    TEXTS,
    VECTOR_FILES,
)
from support import close

import bertie
from bertie.model.folder import load_tokenizer

VERSIONS = sorted(path.parent for path in Path(__file__).parents[1].glob("stored/*/expected.json"))


def copied(version, tmp_path, monkeypatch):
    """Under the path at which it was written, which a stopped distillation remembers."""
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(version, Path("tests/stored", version.name))
    return folder, json.loads((folder / "expected.json").read_text())


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    return copied(request.param, tmp_path, monkeypatch)


@pytest.fixture(params=VERSIONS[1:], ids=lambda path: path.name)
def since_the_second(request, tmp_path, monkeypatch):
    return copied(request.param, tmp_path, monkeypatch)


@pytest.fixture(params=VERSIONS[2:], ids=lambda path: path.name)
def since_the_third(request, tmp_path, monkeypatch):
    return copied(request.param, tmp_path, monkeypatch)


def same_as_stored(predictions, stored):
    """A later release may add keys."""
    pairs = zip(predictions, stored, strict=True)
    return close([{key: row[key] for key in old} for row, old in pairs], stored)


@pytest.mark.parametrize("name", ["model", "export"])
def test_models_predict_as_they_did(stored, name):
    folder, expected = stored
    assert same_as_stored(bertie.predict(folder / name, TEXTS), expected["predictions"])


def test_an_int8_export_gives_its_recorded_labels(stored):
    folder, expected = stored
    predictions = bertie.predict(folder / "export-int8", TEXTS)
    assert [row["label"] for row in predictions] == [row["label"] for row in expected["int8"]]
    assert close(
        [row["score"] for row in predictions], [r["score"] for r in expected["int8"]], 1e-2
    )


@pytest.mark.parametrize(
    ("name", "said"), [("finetuning", "after step 3"), ("model", "already ended")]
)
def test_fine_tuning_resumes(stored, name, said, capsys):
    folder, expected = stored
    model = bertie.finetune(ROWS, folder / name, model=folder / "start", resume=True, **FINETUNE)
    assert said in capsys.readouterr().err
    assert same_as_stored(model.predict(TEXTS), expected["predictions"])


def test_pre_training_resumes_on_its_prepared_corpus(stored, capsys):
    folder, expected = stored
    settings = PRETRAIN | {"model": folder / "start", "resume": True}
    model = bertie.pretrain(folder / "corpus", folder / "pretraining", **settings)
    assert "after step 3" in capsys.readouterr().err
    # Releases up to 0.3.0 drew other masks for the steps that were left.
    assert model.summary["valid"]["mlm_loss"] == pytest.approx(expected["mlm_loss"], abs=0.05)


def test_a_study_keeps_its_results_and_its_variant_scores_as_it_did(stored, capsys):
    folder, _ = stored
    earlier = json.loads((folder / "study/study.json").read_text())["runs"]
    assert bertie.study(folder / "study.toml", folder / "study")["runs"] == earlier
    assert "Fine-tuning" not in capsys.readouterr().err
    settings = {"input_format": "document-sentences", "max_examples": 2}
    scores = bertie.evaluate(folder / "study" / earlier[0]["model"], folder / "corpus", **settings)
    assert scores["mlm_loss"] == pytest.approx(earlier[0]["mlm_loss"], abs=1e-4)


@pytest.mark.parametrize("name", [*KINDS, "probe", "student"])
def test_every_kind_of_model_answers_as_it_did(since_the_second, name):
    folder, expected = since_the_second
    inputs = KINDS[name][1] if name in KINDS else [*TEXTS, LONG_TEXT][: 2 + (name == "probe")]
    assert same_as_stored(bertie.predict(folder / name, inputs), expected["answers"][name])


@pytest.mark.parametrize("name", KINDS)
def test_an_ended_run_of_every_task_is_recognised(since_the_second, name, capsys):
    folder, _ = since_the_second
    bertie.finetune(KINDS[name][0], folder / name, model=folder / "start", resume=True, **FINETUNE)
    assert "already ended" in capsys.readouterr().err


@pytest.mark.parametrize("name", VECTOR_FILES)
def test_stored_vectors_give_the_same_hits(since_the_second, name):
    folder, expected = since_the_second
    hits = bertie.search(folder / "embedder", TEXTS, corpus=folder / name, top_k=2)
    assert close(hits, expected["hits"][name])


def test_an_embedding_run_resumes(since_the_second, capsys):
    folder, expected = since_the_second
    settings = FINETUNE | {"model": folder / "start", "resume": True}
    model = bertie.finetune(PAIRS, folder / "embedding", **settings)
    assert "after step 3" in capsys.readouterr().err
    assert close(model.embed(TEXTS), expected["answers"]["embedder"])


def test_a_distillation_resumes_without_asking_its_teacher(since_the_second, capsys):
    folder, expected = since_the_second
    settings = DISTILL | {"student": folder / "start", "resume": True}
    model = bertie.distill(folder / "probe", PROBED, folder / "distilling", **settings)
    said = capsys.readouterr().err
    assert "after step 3" in said
    assert "taken from the run that was stopped" in said
    assert same_as_stored(model.predict(TEXTS), expected["answers"]["student"])


def test_glue_keeps_its_results(since_the_second):
    folder, _ = since_the_second
    earlier = json.loads((folder / "glue/results.json").read_text())
    settings = FINETUNE | {"model": folder / "start", "resume": True}
    assert close(bertie.glue(folder / "glue-data", folder / "glue", **settings), earlier)


def test_a_pickle_a_vocabulary_a_sheet_and_predictions_open(since_the_second):
    folder, expected = since_the_second
    classifier = pickle.loads((folder / "classifier.pickle").read_bytes())
    assert close(classifier.predict_proba(TEXTS), expected["answers"]["classifier"])
    assert load_tokenizer(folder / "vocabulary").has_piece("van")
    assert bertie.check(folder / "sheet.csv", model=folder / "start")["labels"] == {
        "x": 12,
        "y": 12,
    }
    gold = [
        {"text": t, "label": p["label"]}
        for t, p in zip(TEXTS, expected["predictions"], strict=True)
    ]
    assert bertie.score(gold, folder / "predictions.csv")["accuracy"] == 1


@pytest.mark.parametrize("name", ["tag-probe", "columns"])
def test_a_tag_probe_and_several_columns_answer_as_they_did(since_the_third, name):
    folder, expected = since_the_third
    assert same_as_stored(bertie.predict(folder / name, TEXTS), expected["answers"][name])


def test_a_stopped_run_of_several_columns_resumes(since_the_third, capsys):
    folder, expected = since_the_third
    settings = FINETUNE | SEVERAL | {"model": folder / "start", "resume": True}
    model = bertie.finetune(COLUMNS, folder / "columns-stopped", **settings)
    assert "after step 3" in capsys.readouterr().err
    assert same_as_stored(model.predict(TEXTS), expected["answers"]["columns"])


def test_a_sheet_of_tags_opens(since_the_third):
    folder, _ = since_the_third
    found = bertie.check(folder / "tagged-sheet.csv", model=folder / "start")
    assert (found["examples"], found["labels"]) == (24, {"THING": 12})
