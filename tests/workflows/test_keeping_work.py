"""Under default settings, nothing that a user has is lost."""

import csv
import shutil

import numpy as np
import pytest
from support import TOPICS, topic_rows, write_csv
from task_data import qa_rows, tag_rows

import bertie
from bertie.sklearn import Classifier
from bertie.training.optimizer import Adam
from bertie.workflows.finetune import workflow


@pytest.fixture
def good(classifier, tmp_path):
    """A folder with a good model, and a check that it is still as it was."""
    out = shutil.copytree(classifier.path, tmp_path / "out")
    before = {path: path.read_bytes() for path in out.iterdir()}
    return out, lambda: all(path.read_bytes() == content for path, content in before.items())


def interrupt(*_):
    raise KeyboardInterrupt


def test_the_old_model_stays_until_the_run_ends_well(good, embedder, monkeypatch, capsys):
    out, is_untouched = good
    settings = {"model": embedder, "valid_share": 0.3, "overwrite": True}
    with monkeypatch.context() as patch:
        patch.setattr(Adam, "update", interrupt)
        with pytest.raises(KeyboardInterrupt):
            bertie.finetune(topic_rows(30), out, **settings)
    assert is_untouched()
    interim = out / "checkpoint/model"
    assert f"Saved a probe to {interim}" in capsys.readouterr().err
    assert bertie.load(interim).summary["method"] == "probe"

    with monkeypatch.context() as patch:
        patch.setattr(workflow, "judged", interrupt)  # the last step before the report
        with pytest.raises(KeyboardInterrupt):
            bertie.finetune(topic_rows(30), out, **settings)
    assert is_untouched()
    bertie.finetune(topic_rows(30), out, resume=True, **settings)
    assert (out / "modules.json").exists()
    assert not (out / "checkpoint").exists()


@pytest.mark.parametrize("huge", [1e20, -9e11, 1e300])
def test_one_huge_target_is_refused_by_its_line(huge, good, embedder):
    out, is_untouched = good
    rows = [row | {"label": n % 7 + 0.5} for n, row in enumerate(topic_rows(30))]
    rows[4]["label"] = huge
    with pytest.raises(bertie.BadRowsError, match=r"line 5: the label .* too far"):
        bertie.finetune(rows, out, model=embedder, overwrite=True)
    assert is_untouched()


def test_shares_near_zero_are_no_fault(pretrained):
    rows = [row | {"label": 0.9 if n == 3 else n * 1e-9} for n, row in enumerate(topic_rows(40))]
    assert bertie.check(rows, model=pretrained)["problems"] == []


def test_a_long_tail_of_targets_is_no_fault(pretrained):
    values = np.random.default_rng(0).lognormal(3, 4, 200)
    rows = [row | {"label": value} for row, value in zip(topic_rows(200), values, strict=True)]
    assert bertie.check(rows, model=pretrained)["problems"] == []


def test_weights_that_are_not_finite_are_never_saved(good, embedder, monkeypatch):
    out, is_untouched = good
    monkeypatch.setattr("numpy.linalg.eigh", lambda x: (x[0] * np.nan, x))
    with pytest.raises(bertie.ModelError, match="not finite"):
        bertie.finetune(topic_rows(4), out, model=embedder, method="probe", overwrite=True)
    assert is_untouched()


def test_scores_that_are_not_finite_are_never_saved(good, embedder, monkeypatch):
    out, is_untouched = good
    monkeypatch.setattr("bertie.tasks.classify.calibration_error", lambda *_: np.nan)
    with pytest.raises(bertie.ModelError, match="scores are not finite"):
        bertie.finetune(topic_rows(30), out, model=embedder, method="probe", overwrite=True)
    assert is_untouched()


@pytest.mark.parametrize(
    ("verb", "suffix"),
    [
        *(("predict", suffix) for suffix in ("csv", "xlsx", "jsonl", "json", "parquet")),
        *(("embed", suffix) for suffix in ("npy", "jsonl", "parquet")),
        *(("search", suffix) for suffix in ("csv", "jsonl")),
    ],
)
def test_a_command_replaces_only_its_own_result(verb, suffix, probe, cli, tmp_path):
    data, out = write_csv(tmp_path / "rows.csv", topic_rows(12)), tmp_path / f"out.{suffix}"
    if suffix == "npy":
        np.save(out, np.ones(3))
    else:
        bertie.review(data, model=probe.path, out=out)
    mine = out.read_bytes()
    words = [
        verb,
        probe.path,
        "--input",
        data,
        "--out",
        out,
        *["--corpus", data] * (verb == "search"),
    ]
    code, _, said = cli(*words)
    assert (code, out.read_bytes()) == (2, mine)
    assert "--overwrite" in said
    assert cli(*words, "--overwrite")[0] == cli(*words)[0] == 0
    assert out.read_bytes() != mine


def test_predictions_with_a_column_of_the_users_are_not_replaced(probe, cli, tmp_path):
    data, out = write_csv(tmp_path / "rows.csv", topic_rows(12)), tmp_path / "out.csv"
    words = ["predict", probe.path, "--input", data, "--out", out]
    assert cli(*words)[0] == 0
    out.write_text("".join(f"checked,{line}\n" for line in out.read_text("utf-8-sig").splitlines()))
    assert cli(*words)[0] == 2
    assert out.read_text().startswith("checked,")


def test_answers_replace_only_earlier_answers(trained, tmp_path):
    (out := tmp_path / "predictions.json").write_text('{"name": "mine"}')
    for place in (out, tmp_path):
        with pytest.raises(bertie.InputError, match="overwrite=True"):
            trained("qa").predict(qa_rows(3), out=place)
    trained("qa").predict(qa_rows(3), out=tmp_path, overwrite=True)
    trained("qa").predict(qa_rows(3), out=tmp_path)
    assert "q0" in out.read_text()


def test_a_sheet_has_the_bad_rows_too(embedder, tmp_path):
    data, sheet = write_csv(tmp_path / "rows.csv", topic_rows(12)), tmp_path / "sheet.csv"
    data.write_text(data.read_text() + "my van, the parcel,delivery\n,bug\n")
    bertie.review(data, model=embedder, out=sheet, skip_bad_rows=True)
    rows = list(csv.DictReader(sheet.read_text("utf-8-sig").splitlines()))
    assert sorted(int(row["line"]) for row in rows) == list(range(2, 16))
    assert [(row["text"], row["label"], row["reason"]) for row in rows[:2]] == [
        ("my van, the parcel,delivery", "", "bad-row"),
        ("", "bug", "bad-row"),
    ]


def test_a_fit_that_is_refused_leaves_the_fitted_model(embedder):
    texts, labels = zip(*(row.values() for row in topic_rows(30)), strict=True)
    estimator = Classifier(embedder, method="probe").fit(texts, labels)
    before = estimator.predict(texts)
    with pytest.raises(bertie.InputError):
        estimator.fit(texts, ["one"] * 30)
    assert (estimator.predict(texts) == before).all()
    assert list(estimator.classes_) == list(TOPICS)


def test_an_update_never_forgets_labels_unasked(probe, trained, tmp_path):
    rows = [row for row in topic_rows(30) if row["label"] != "bug"]
    with pytest.raises(
        bertie.InputError, match=r"no row of 'bug'.*the earlier file.*forget_labels=True"
    ):
        bertie.finetune(rows, tmp_path, model=probe.path)
    places = [row for row in tag_rows(30) if row["entities"][0]["label"] == "LOC"]
    with pytest.raises(bertie.InputError, match="no row of 'ORG', 'PER'"):
        bertie.finetune(places, tmp_path, model=trained("tag").path)
    settings = {"model": probe.path, "method": "probe", "overwrite": True}
    assert len(bertie.finetune(rows, tmp_path, forget_labels=True, **settings).labels) == 2
    others = [row | {"label": f"new {row['label']}"} for row in rows]
    assert len(bertie.finetune(others, tmp_path, **settings).labels) == 2


def test_an_update_in_place_never_forgets_labels_unasked(probe, tmp_path):
    out = shutil.copytree(probe.path, tmp_path / "out")
    others = [row | {"label": f"new {row['label']}"} for row in topic_rows(30)]
    with pytest.raises(bertie.InputError, match="forget_labels=True"):
        bertie.finetune(others, out, model=out, overwrite=True)


def test_resuming_never_takes_the_old_model_for_the_result(good, embedder, monkeypatch):
    out, is_untouched = good
    with monkeypatch.context() as patch:
        patch.setattr(Adam, "update", interrupt)
        with pytest.raises(KeyboardInterrupt):
            bertie.finetune(topic_rows(30), out, model=embedder, valid_share=0.3, overwrite=True)
    with pytest.raises(bertie.InputError, match="would write over"):
        bertie.finetune(topic_rows(30), out, model=out / "checkpoint/model", overwrite=True)
    assert is_untouched()
    bertie.finetune(topic_rows(30), out, model=embedder, valid_share=0.3, resume=True)
    assert (out / "modules.json").exists()


def test_an_update_keeps_the_promise_of_precision(embedder, tmp_path):
    old = bertie.finetune(
        topic_rows(60), tmp_path / "a", model=embedder, method="probe", min_precision=0.9
    )
    new = bertie.finetune(topic_rows(60, 1), tmp_path / "b", model=old.path, method="probe")
    assert new.summary["valid"]["covered_precision"] >= 0.9
    assert new.predict("")["review"]
