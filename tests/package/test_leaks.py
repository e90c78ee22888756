"""Under default settings, nothing leaves with a model, and nothing is left in the home folder."""

import os
import subprocess
import sys

import pytest
from support import topic_rows, write_csv
from task_data import ROWS

import bertie


def phrases(value):
    if isinstance(value, str):
        return [value] if value.count(" ") > 2 else []
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [phrase for item in inner for phrase in phrases(item)]


def quoted_in(folder, rows):
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert phrases(rows)
    # Markup may stand between a text's words, so any three in a row count.
    words = [phrase.split() for phrase in phrases(rows)]
    return [
        own
        for own in words
        for n in range(len(own) - 2)
        if " ".join(own[n : n + 3]).encode() in stored
    ]


@pytest.mark.parametrize("task", ROWS)
def test_a_model_folder_holds_no_training_text(task, pretrained, tmp_path):
    rows = ROWS[task](40)
    bertie.finetune(rows, tmp_path / "model", model=pretrained, valid_share=0.5, max_steps=1)
    assert "<td" in (tmp_path / "model/report.html").read_text().partition("-mistakes.html")[2]
    assert quoted_in(tmp_path / "model", rows) == []
    assert quoted_in(tmp_path, rows)


def test_nor_does_a_student_an_embedder_or_a_pre_trained_model(classifier, corpus_file, tmp_path):
    rows, settings = topic_rows(60), {"max_steps": 1, "batch_size": 2}
    bertie.distill(classifier, rows, tmp_path / "student", layers=1, max_loss=1, **settings)
    settings["model"] = classifier.path
    bertie.finetune(rows, tmp_path / "embedder", task="embed", **settings)
    assert quoted_in(tmp_path / "student", rows) == quoted_in(tmp_path / "embedder", rows) == []
    bertie.pretrain(corpus_file, tmp_path / "pretrained", **settings)
    assert not list(tmp_path.glob("pretrained/**/*.bin"))  # which would be the text, as tokens


def test_a_page_of_the_users_own_is_not_replaced_by_the_mistakes(pretrained, tmp_path):
    (page := tmp_path / "model-mistakes.html").write_text("mine")
    bertie.finetune(topic_rows(30), tmp_path / "model", model=pretrained, max_steps=1)
    assert page.read_text() == "mine"


def test_a_command_writes_nothing_in_a_new_home_folder(embedder, tmp_path):
    (home := tmp_path / "home").mkdir()
    data = write_csv(tmp_path / "rows.csv", topic_rows(30))
    own = ("XDG_", "MPL", "ORT_", "CI")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(own)}
    # It runs ONNX Runtime for the probe, torch to fine-tune, and matplotlib for the report.
    words = ["finetune", data, "--model", embedder, "--out", tmp_path / "model"]
    subprocess.run(
        [sys.executable, "-m", "bertie", *words], env=environment | {"HOME": str(home)}, check=True
    )
    assert "<img" in (tmp_path / "model/report.html").read_text()
    assert list(home.rglob("*")) == []
