"""Distillation: every task, another vocabulary, the ladder, and a run that is stopped."""

import json
import shutil

import numpy as np
import pandas
import pytest
import torch
import transformers
from families import write_small_model
from support import close, slow_except, topic_rows, write_csv
from task_data import ROWS

import bertie
from bertie.model.folder import ModelFolder
from bertie.tasks import TASKS
from bertie.training.state import Checkpoints
from bertie.workflows.distill import workflow
from bertie.workflows.distill.teacher import Teacher

QUICKLY = {"max_loss": 1, "max_steps": 150, "lr": 5e-3, "batch_size": 16, "variations": 0}


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    return write_small_model("roberta", "ForMaskedLM", tmp_path_factory.mktemp("roberta"))


@pytest.mark.parametrize(
    "name", slow_except(["classify", "multilabel", "regress", "tag", "qa"], "classify", "tag")
)
def test_a_student_with_another_vocabulary_learns_from_texts_alone(
    name, trained, roberta, tmp_path
):
    rows, teacher = ROWS[name](200), trained(name)
    texts = [dict(list(row.items())[:-1]) for row in rows]
    student = bertie.distill(teacher, texts, tmp_path, student=roberta, test=rows[:30], **QUICKLY)
    summary, metric = student.summary, TASKS[name]().metric
    assert (student.task, student.labels) == (name, teacher.labels)
    assert summary["test"][metric] == pytest.approx(student.evaluate(rows[:30])[metric])
    assert summary["test"][metric] > 0.85
    assert summary["teacher"]["test"][metric] == pytest.approx(teacher.evaluate(rows[:30])[metric])
    assert "No held-out row has a label" in summary["warnings"][0]


@pytest.mark.parametrize("name", ["tag", "qa"])
def test_the_teachers_own_layers_learn_from_labels_too(name, trained, tmp_path):
    student = bertie.distill(trained(name), ROWS[name](100), tmp_path, layers=1, **QUICKLY)
    assert bertie.inspect(student)["layers"] == 1
    assert student.summary["valid"]["f1"] > 0.9


def test_the_result_is_an_ordinary_calibrated_folder(embedder, cli, write, tmp_path):
    rows = [{"message": row["text"], "topic": row["label"]} for row in topic_rows(600)]
    data, out = write_csv(tmp_path / "rows.csv", rows), tmp_path / "student"
    bertie.finetune(data, tmp_path / "teacher", model=embedder, method="probe", min_precision=0.9)
    raw = write("more.txt", "\n".join(row["text"] for row in topic_rows(40, seed=3)))
    flags = ["--layers", 1, "--max-steps", 40, "--test", data, "--json"]
    settings = write("settings.toml", "variations = 100")
    code, printed, said = cli(
        "distill", tmp_path / "teacher", data, raw, "--out", out, "--config", settings, *flags
    )
    assert code == 0, said
    summary, own = json.loads(printed), ModelFolder(out).own
    assert summary["agreement"] > 0.95
    speeds = [model["rows_per_second"] for model in summary["students"]]
    assert summary["speedup"] == pytest.approx(speeds[1] / speeds[0])
    assert own["columns"] == ModelFolder(tmp_path / "teacher").own["columns"]
    assert None not in (own["review_below"], own["out_of_scope_below"])
    assert "Score against speed" in (out / "report.html").read_text()
    assert not (out / "checkpoint").exists()
    theirs = transformers.pipeline("text-classification", str(out))(rows[0]["message"])[0]
    assert theirs["score"] == pytest.approx(
        bertie.predict(out, rows[0]["message"])["score"], abs=1e-4
    )


def test_a_student_gives_an_embedders_vectors(embedder, roberta, tmp_path):
    from sentence_transformers import SentenceTransformer

    texts = [row["text"] for row in topic_rows(300)]
    student = bertie.distill(embedder, texts, tmp_path, student=roberta, **QUICKLY)
    ours = student.embed(texts[:20])
    assert (ours * bertie.embed(embedder, texts[:20])).sum(1).mean() > 0.95
    assert student.summary["agreement"] > 0.9
    assert close(ours, SentenceTransformer(str(tmp_path)).encode(texts[:20]))


def test_the_ladder_stops_at_the_first_student_that_is_good_enough(
    trained, roberta, pretrained, monkeypatch, tmp_path
):
    useless = shutil.copytree(pretrained, tmp_path / "useless")
    (useless / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n")
    rungs = [useless, pretrained, roberta]
    monkeypatch.setattr(workflow, "ladder", lambda *_: list(map(ModelFolder, rungs)))
    settings = QUICKLY | {"max_loss": 0.01}
    student = bertie.distill(trained("classify"), topic_rows(150), tmp_path / "out", **settings)
    assert [own["model"] for own in student.summary["students"]] == [
        "the teacher",
        "useless",
        pretrained.name,
    ]
    assert student.summary["warnings"] == []


def test_a_student_that_loses_too_much_replaces_nothing(classifier, cli, tmp_path):
    out, data = shutil.copytree(classifier.path, tmp_path / "out"), tmp_path / "rows.csv"
    write_csv(data, topic_rows(90, seed=3))
    words = ["distill", classifier.path, data, "--out", out, "--layers", 1, "--overwrite", "--json"]
    code, printed, said = cli(*words, "--max-steps", 20, "--lr", 1)
    assert code == 1
    assert "--max-loss is 0.01" in said
    assert json.loads(printed)["students"][1]["score"] < 0.9
    assert bertie.predict(out, "my van") == classifier.predict("my van")
    assert f"lies in {out / 'checkpoint/model'}" in said
    assert bertie.load(out / "checkpoint/model").labels == classifier.labels


def test_without_a_named_student_one_is_made(trained, tmp_path):
    student = bertie.distill(trained("classify"), topic_rows(60), tmp_path, max_steps=1, lr=1e-9)
    assert student.summary["student"] == "the teacher's first 1 layer"


def test_a_stopped_run_resumes_exactly_without_asking_the_teacher_again(
    trained, monkeypatch, tmp_path
):
    def run(out, **more):
        settings = QUICKLY | {"max_steps": 9, "save_every": 4, "layers": 1, "dropout": 0.1}
        return bertie.distill(trained("tag"), ROWS["tag"](60), tmp_path / out, **settings, **more)

    whole, save = run("whole"), Checkpoints.save

    def save_and_die(self, state):
        save(self, state)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save_and_die)
        with pytest.raises(KeyboardInterrupt):
            run("stopped")
    monkeypatch.delattr(Teacher, "_soft_targets")
    resumed = run("stopped", resume=True)
    np.testing.assert_equal(ModelFolder(resumed.path).tensors(), ModelFolder(whole.path).tensors())
    assert run("stopped", resume=True).summary["speedup"] == resumed.summary["speedup"]


def test_soft_answers_that_are_sure_give_the_hard_loss():
    from bertie.training.losses import _group_softmax

    values, offsets, right = torch.randn(7, 2), np.array([0, 3, 7]), torch.tensor([[1, 2], [0, 3]])
    sure = torch.zeros(7, 2)
    sure[[1, 3], 0] = sure[[2, 6], 1] = 1
    torch.testing.assert_close(
        _group_softmax(values, sure, offsets), _group_softmax(values, right, offsets)
    )


def test_what_cannot_be_distilled_is_refused(trained, pretrained, tmp_path):
    rows, teacher = topic_rows(60), trained("classify")
    for model, settings, message in [
        (pretrained, {}, "nothing to teach"),
        (trained("choice"), {}, "multiple choice"),
        (teacher, {"layers": 2}, "has 2 layers"),
        (teacher, {"layers": 1, "student": "tiny"}, "Leave one out"),
    ]:
        with pytest.raises(bertie.InputError, match=message):
            bertie.distill(model, rows, tmp_path, **settings)
    with pytest.raises(bertie.InputError, match="replace its teacher"):
        bertie.distill(teacher, rows, teacher.path, overwrite=True)


def test_rows_that_judge_a_student_are_not_learnt(classifier, capsys, write, tmp_path):
    rows, settings = topic_rows(45), {"layers": 1, "max_steps": 1, "variations": 0}
    texts = pandas.Series([row["text"] for row in rows] + ["amazon.com", None])
    files = {"valid": rows[:20], "test": rows[20:25] + topic_rows(6, seed=9)}
    test = bertie.distill(classifier, texts, tmp_path / "a", **files, **settings).summary["test"]
    said = capsys.readouterr().err
    assert "20 rows that valid= has too" in said
    assert (test["examples"], test["overlap"]) == (6, 5)  # which the teacher has learnt
    partly = [*rows, {"text": "my van", "label": None}]
    assert bertie.distill(classifier, partly, tmp_path / "b", **settings).summary["valid"]
    with pytest.raises(bertie.InputError, match="txt has no rows"):
        bertie.distill(
            classifier, rows, tmp_path / "c", valid=write("blank.txt", "\n \n"), **settings
        )
