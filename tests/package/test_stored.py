"""What any earlier version stored still opens. `stored/write.py` made the samples."""

import json
import shutil
from pathlib import Path

import pytest
from stored.write import FINETUNE, PRETRAIN, ROWS, TEXTS
from support import close

import bertie

VERSIONS = sorted(path.parent for path in Path(__file__).parents[1].glob("stored/*/expected.json"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path):
    folder = shutil.copytree(request.param, tmp_path / "stored")
    return folder, json.loads((folder / "expected.json").read_text())


def same_as_stored(predictions, stored):
    """A later release may add keys."""
    return close([{key: row[key] for key in stored[0]} for row in predictions], stored)


@pytest.mark.parametrize("name", ["model", "export"])
def test_models_predict_as_they_did(stored, name):
    folder, expected = stored
    assert same_as_stored(bertie.predict(folder / name, TEXTS), expected["predictions"])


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
    assert model.summary["valid"]["mlm_loss"] == pytest.approx(expected["mlm_loss"], abs=1e-4)


def test_a_study_keeps_its_results_and_its_variant_scores_as_it_did(stored, capsys):
    folder, _ = stored
    earlier = json.loads((folder / "study/study.json").read_text())["runs"]
    assert bertie.study(folder / "study.toml", folder / "study")["runs"] == earlier
    assert "Fine-tuning" not in capsys.readouterr().err
    settings = {"input_format": "document-sentences", "max_examples": 2}
    scores = bertie.evaluate(folder / "study" / earlier[0]["model"], folder / "corpus", **settings)
    assert scores["mlm_loss"] == pytest.approx(earlier[0]["mlm_loss"], abs=1e-4)
