"""A run says only what its rows show, and all that the user has to know."""

import random

import numpy as np
import pytest
from support import sentence, topic_rows
from task_data import ROWS

import bertie
from bertie.model.folder import ModelFolder
from bertie.tasks.scoring.tallies import interval
from bertie.workflows.finetune import base_models
from bertie.workflows.finetune.base_models import BaseModel


@pytest.fixture
def probe_on(embedder, tmp_path):
    return lambda rows, **settings: bertie.finetune(
        rows,
        tmp_path / "out",
        **{"model": embedder, "method": "probe", "overwrite": True} | settings,
    )


@pytest.mark.parametrize("task", ["tag", "multilabel"])
def test_sixty_rows_promise_no_certainty(task, probe_on):
    summary = probe_on(ROWS[task](60)).summary
    assert summary["estimate"] > 0.95
    assert summary["estimate_low"] < 0.94


def test_rows_that_all_score_alike_leave_an_interval():
    low, high = interval(np.tile([[[2.0, 5.0]]], (60, 1, 1)))
    assert low < 0.35 < 0.45 < high


def test_more_rows_are_advised_only_where_they_clearly_helped(probe_on):
    generator = random.Random(0)
    verdicts = [
        probe_on([{"text": sentence(generator), "label": "ab"[n % 2]} for n in range(80)]).summary[
            "verdict"
        ]
        for _ in range(5)
    ]
    assert (
        sum("would help" in verdict for verdict in verdicts) <= 1
    )  # as chance does one time in 40
    rows = [
        {"text": sentence(generator, *[word] * 2, fillers=5), "label": word}
        for word in "abcdefghijklmnopqrstuvwxyz" * 8
    ]
    assert "More labelled rows would help" in probe_on(rows, label_names=False).summary["verdict"]


def test_the_score_for_names_that_are_not_listed_is_given_too(probe_on):
    generator, kinds = random.Random(0), ("shop", "product")
    names = ["".join(generator.sample("abcdefghij", 6)) for _ in range(60)]
    rows = [
        {"text": f"we saw {name}", "entities": [[7, 13, kinds[n % 2]]]}
        for n, name in enumerate(names)
    ]
    summary = probe_on(rows, names={"shop": names[::2], "product": names[1::2]}).summary
    assert summary["score_without_names"] < 0.7 < 0.9 < summary["estimate"]
    assert f"not in it, expect about {summary['score_without_names']:.2f}" in summary["verdict"]


def test_the_run_says_what_its_start_has_learnt(probe_on, embedder, monkeypatch, capsys):
    monkeypatch.setattr(
        base_models, "BASE_MODELS", (BaseModel(str(embedder), "texts", 1, (2,), has_learnt="SST"),)
    )
    assert probe_on(topic_rows(30), model=None).summary["start_has_learnt"] == "SST"
    assert "has learnt SST" in capsys.readouterr().err


def test_text_that_no_cached_model_can_read_stops_the_run(
    probe_on, embedder, monkeypatch, tmp_path
):
    absent = BaseModel(str(tmp_path / "absent"), "texts", 1, (2,), is_multilingual=True)
    monkeypatch.setattr(
        base_models, "BASE_MODELS", (BaseModel(str(embedder), "texts", 1, (2,)), absent)
    )
    rows = [{"text": f"我的包裹没有到 {n}", "label": "ab"[n % 2]} for n in range(20)]
    with pytest.raises(bertie.ModelError, match=r"needs a multilingual model.*absent"):
        probe_on(rows, model=None)


def test_answers_are_combinations_that_the_file_has(probe_on):
    paths = {
        "invoice": ("home", "bedding", "throws"),
        "crash": ("home", "floor", "other"),
        "van": ("garden", "tools", "other"),
        "oslo": ("garden", "tools", "shears"),
        "ada": ("toys", "other", None),
    }
    generator = random.Random(0)
    rows = [
        {"text": sentence(generator, word), **dict(zip("abc", path, strict=True))}
        for word, path in [*paths.items()] * 10
    ]
    mixed = [f"{first} {second}" for first in paths for second in paths]
    for columns in ("abc", "ac"):
        answers = probe_on(rows, label=list(columns), text="text").predict(mixed)
        found = {tuple(row["targets"][c]["label"] for c in columns) for row in answers}
        assert found == {tuple(row[c] for c in columns) for row in rows}


def test_texts_that_fit_no_group_count_in_none(embedder):
    strays = [{"text": "".join(random.Random(n).sample("0123456789+=", 9))} for n in range(3)]
    found = bertie.review(
        [{"text": r["text"]} for r in topic_rows(150)] + strays * 20, model=embedder
    )
    strays = [row for row in found if row["reason"] == "no-group"]
    assert len(strays) >= 20
    assert {(row["group"], row["group_size"], row["suggested"]) for row in strays} == {(None,) * 3}
    sizes = {row["group"]: row["group_size"] for row in found if row["group"]}
    assert sum(sizes.values()) + len(strays) == len(found)


def test_without_a_budget_the_size_suits_the_corpus(corpus, tmp_path):
    model = bertie.pretrain(corpus.folder, tmp_path, max_steps=1, batch_size=2, max_examples=2)
    assert ModelFolder(model.path).config.hidden_size == 128


def test_every_verb_stops_at_the_positions_that_were_learnt(pretrained, monkeypatch):
    config = ModelFolder(pretrained).config
    shape = (config.vocab_size, config.hidden_size)
    monkeypatch.setattr("bertie.model.folder._CASED_BASE_SHAPE", shape)
    found = bertie.embed(pretrained, ["my " * 380, "my " * 390], details=True)
    assert ["truncated" in row for row in found] == [False, True]
