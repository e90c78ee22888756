"""`--model auto`, `--max-minutes` and the verdict, with small folders in place of the table's."""

import json
import random
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import transformers
from support import TOPICS, close, sentence, topic_rows, write_csv
from task_data import ROWS

import bertie
import bertie.sklearn
from bertie.model.folder import ModelFolder
from bertie.training import loop
from bertie.workflows.finetune import base_models, choosing, planning, tuning
from bertie.workflows.finetune.base_models import BaseModel

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXTS = ["my invoice was today", "we saw the van again"]


def faint_rows(count, seed=0):
    """One telling word among many, which only a model that knows the topics shows."""
    generator, labels = random.Random(seed), list(TOPICS) * (count // 3)
    return [
        {
            "text": sentence(generator, generator.choice(TOPICS[name]), fillers=12),
            "label": name,
        }
        for name in labels
    ]


@pytest.fixture(scope="module")
def shelf(pretrained, embedder, tmp_path_factory):
    """`poor` knows no topic. `good` has five layers, and the last of them forgets the text."""
    shelf = tmp_path_factory.mktemp("shelf")
    for name in ("poor", "base", "worldly", "large"):
        shutil.copytree(pretrained, shelf / name)
    good = shutil.copytree(embedder, shelf / "good")
    tensors = safetensors.numpy.load_file(good / "model.safetensors")
    for name in [name for name in tensors if ".layer.1." in name]:
        for layer in (2, 3, 4):
            tensors[name.replace(".layer.1.", f".layer.{layer}.")] = tensors[name].copy()
    tensors["bert.encoder.layer.4.output.LayerNorm.weight"][:] = 0
    safetensors.numpy.save_file(tensors, good / "model.safetensors", {"format": "pt"})
    config = json.loads((good / "config.json").read_text())
    (good / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 5}))
    return shelf


@pytest.fixture
def finetune(shelf, tmp_path, monkeypatch):
    monkeypatch.chdir(shelf)
    table = (
        BaseModel("poor", "texts", 1, (1, 2)),
        BaseModel("good", "texts", 1, (4, 5)),
        BaseModel("worldly", "texts", 1, (2,), is_multilingual=True),
        BaseModel("large", "texts", 1, (2,), is_large=True),
        BaseModel("poor", "pairs", 1, (2,)),
        BaseModel("large", "qa", 1),
    )
    monkeypatch.setattr(base_models, "BASE_MODELS", table)
    return lambda rows, out="out", **settings: bertie.finetune(rows, tmp_path / out, **settings)


def tried(model):
    return [start["model"] for start in model.summary["models"]]


def at_speed(monkeypatch, speed):
    monkeypatch.setattr(planning, "measured_speed", lambda job: speed)


def test_the_rows_choose_the_model_and_the_layer_and_the_folder_is_cut_there(finetune):
    model = finetune(faint_rows(90), method="probe")
    summary = model.summary
    assert (summary["model"], summary["layers"], tried(model)) == ("good", 4, ["poor", "good"])
    assert all(line.keys() == {"model", "layers", "score", "seconds"} for line in summary["models"])
    theirs, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
        model.path, output_loading_info=True
    )
    assert not any(loading.values())
    assert theirs.config.num_hidden_layers == 5  # with the layer that takes the mean
    answers = transformers.pipeline("text-classification", str(model.path))(TEXTS)
    assert close([{k: p[k] for k in ("label", "score")} for p in model.predict(TEXTS)], answers)
    assert model.evaluate(faint_rows(60, seed=1))["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("task", "names"), [("multilabel", ["poor", "good"]), ("regress", ["poor"]), ("qa", ["large"])]
)
def test_each_kind_of_input_has_its_own_starts(task, names, finetune):
    settings = {"max_steps": 2} if task == "qa" else {"method": "probe"}
    model = finetune(ROWS[task](60), **settings)
    summary = model.summary
    assert tried(model) == names
    assert summary["estimate_low"] <= summary["estimate"] <= summary["estimate_high"]
    assert ("counting words" in summary["verdict"].lower()) == (task != "qa")


def test_the_estimator_chooses_too(finetune):
    rows = faint_rows(60)
    classifier = bertie.sklearn.Classifier(method="probe")
    classifier.fit([row["text"] for row in rows], [row["label"] for row in rows])
    assert classifier.model_.summary["model"] == "good"


@pytest.mark.parametrize("settings", [{"recipe": "paper"}, {"freeze": 1}])
def test_settings_that_belong_to_one_model_start_from_base(settings, finetune):
    assert tried(finetune(topic_rows(33), max_steps=1, **settings)) == ["base"]
    assert tried(finetune(topic_rows(33), "b", model="auto", max_steps=1, **settings)) == ["base"]


def test_a_named_model_is_kept_whole(finetune):
    summary = finetune(faint_rows(60), model="good", method="probe").summary
    assert (summary["layers"], [line["layers"] for line in summary["models"]]) == (5, [5])


def test_too_few_rows_go_to_the_favourite(finetune, capsys):
    assert tried(finetune(topic_rows(6), method="probe")) == ["poor"]
    assert "Too few labelled rows to compare models" in capsys.readouterr().err


def test_text_that_splits_badly_brings_in_the_multilingual_model(finetune):
    rows = [row | {"text": row["text"] + " bitte schnell antworten"} for row in topic_rows(60)]
    assert tried(finetune(rows, method="probe")) == ["worldly", "poor", "good"]
    assert bertie.check(rows)["model"] == "worldly"


def test_without_a_network_the_cached_models_are_used(finetune, monkeypatch, capsys):
    def offline(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    absent = BaseModel("owner/absent", "texts", 1, (2,))
    monkeypatch.setattr(base_models, "BASE_MODELS", (absent, *base_models.BASE_MODELS))
    assert tried(finetune(faint_rows(60), method="probe")) == ["poor", "good"]
    assert "Going on without owner/absent" in capsys.readouterr().err
    monkeypatch.setattr(base_models, "BASE_MODELS", (absent,))
    assert tried(finetune(faint_rows(60), "other", method="probe")) == ["base"]


def test_a_download_is_announced_with_its_size_and_may_fail(finetune, monkeypatch, capsys):
    def fetch(location, megabytes=None):
        if location.name == "poor":
            monkeypatch.setattr(location, "_is_local", False)
            monkeypatch.setattr("bertie.model.hub._has_weights", lambda _: False)
        return real(location, megabytes)

    real = bertie.model.hub.Location.fetch_weights
    monkeypatch.setattr("bertie.model.hub.Location.fetch_weights", fetch)
    monkeypatch.setattr("bertie.model.hub.Location._listing", lambda _: 1 / 0)
    assert tried(finetune(faint_rows(60), method="probe")) == ["good"]
    said = capsys.readouterr().err
    assert "Downloading poor, 1 MB" in said
    assert "Going on without poor" in said


def test_long_texts_are_read_whole_in_short_windows(finetune):
    rows = [row | {"text": "today " * 260 + 9 * f"{row['text']} "} for row in topic_rows(30)]
    model = finetune(rows, method="probe")
    stored = ModelFolder(model.path).own
    assert (stored["max_length"], stored["stride"], stored["long_text"]) == (128, 126, "windows")
    assert "reads only the first 128 tokens" in (model.path / "README.md").read_text()
    endings = model.predict(["today " * 600 + word * 200 for word in ("van ", "crash ")])
    assert not any("truncated" in row for row in endings)
    assert [row["label"] for row in endings] == ["delivery", "bug"]


def test_fine_tuning_trains_the_top_layers_over_lower_ones_that_ran_once(finetune, monkeypatch):
    stores, real = [], tuning.stored_states
    monkeypatch.setattr(tuning, "stored_states", lambda *given: stores.append(1) or real(*given))
    monkeypatch.setattr(tuning.Tuning, "_is_chosen", lambda *_: True)
    before, after = (
        ModelFolder("good").tensors(),
        ModelFolder(finetune(faint_rows(60)).path).tensors(),
    )
    names = [f"encoder.layers.{layer}.expand.weight" for layer in range(4)]
    assert [np.array_equal(before[n], after[n]) for n in names] == [True, False, False, False]
    assert stores == [1]


def test_a_stopped_run_resumes_from_the_start_that_it_chose(finetune, monkeypatch):
    settings = {"max_steps": 8, "save_every": 2}
    whole, finish = finetune(faint_rows(60), "whole", **settings), loop.Stepper.finish

    def killed(stepper, started):
        if stepper._counters.step == 5:
            raise KeyboardInterrupt
        return finish(stepper, started)

    with monkeypatch.context() as patch:
        patch.setattr(loop.Stepper, "finish", killed)
        with pytest.raises(KeyboardInterrupt):
            finetune(faint_rows(60), **settings)
    monkeypatch.setattr(
        base_models, "BASE_MODELS", (BaseModel("base", "texts", 1, (2,)), *base_models.BASE_MODELS)
    )
    resumed = finetune(faint_rows(60), resume=True, **settings)
    assert resumed.summary["estimate"] == pytest.approx(whole.summary["estimate"])
    assert close(resumed.predict(TEXTS), whole.predict(TEXTS))


def as_stored_before_strategies(model, **recorded):
    record = json.loads((model.path / "run.json").read_text())
    for added in ("strategy", "separation", "asked"):
        del record["identity"][added]
    record["identity"] |= recorded
    (model.path / "run.json").write_text(json.dumps(record))


def test_a_run_from_before_the_choice_resumes_from_base(finetune, monkeypatch):
    """It was plain fine-tuning, and it keeps its length although the usual one has fallen."""
    model = finetune(topic_rows(33), model="base", method="full")
    as_stored_before_strategies(model)
    monkeypatch.setattr(ModelFolder, "trained_length", 16)
    assert finetune(topic_rows(33), resume=True).summary == model.summary


def test_a_run_from_before_strategies_resumes_with_its_model_and_its_budget(finetune):
    model = finetune(faint_rows(60))
    winner = json.loads((model.path / "run.json").read_text())["identity"]["strategy"]["winner"]
    start = {"model": "good", "layers": 4, "optimism": 0.0}
    as_stored_before_strategies(
        model, method="auto", start=start, effort=winner["training_budget"], folds=5
    )
    assert finetune(faint_rows(60), resume=True).summary == model.summary


def test_more_time_buys_larger_models_and_more_training(finetune, monkeypatch):
    at_speed(monkeypatch, 1e12)
    usual, timed = finetune(faint_rows(60), "a"), finetune(faint_rows(60), "b", max_minutes=60)
    assert ("large" in tried(usual), "large" in tried(timed)) == (False, True)
    less, more = (
        json.loads((model.path / "run.json").read_text())["identity"]["strategy"]["winner"][
            "training_budget"
        ]
        for model in (usual, timed)
    )
    assert (less["frozen"], more["frozen"], more["steps"]) == (1, 0, 2 * less["steps"])


def test_on_a_slow_machine_the_limit_leaves_a_probe_on_a_sample(finetune, monkeypatch, capsys):
    at_speed(monkeypatch, 1e6)
    model = finetune(topic_rows(600), max_minutes=10, valid=topic_rows(300, seed=1))
    summary = model.summary
    assert (summary["method"], tried(model)) == ("probe", ["poor"])
    assert "no time for more than a probe on" in summary["warnings"][-1]
    assert summary["verdict"].endswith("cut the run short.")
    assert summary["valid"]["examples"] < 300
    assert "no time to try good" in capsys.readouterr().err


@pytest.mark.parametrize("rows", [1000, 2000])
def test_a_sample_is_still_validated(rows, finetune, monkeypatch):
    at_speed(monkeypatch, 1e3)
    model = finetune(topic_rows(rows), model="good", max_minutes=1, min_precision=0.5)
    assert (model.summary["folds"], "review" in model.predict("my van")) == (3, True)


def test_a_short_limit_also_bounds_the_unlabelled_rows(finetune, monkeypatch):
    at_speed(monkeypatch, 1e3)
    summary = finetune(topic_rows(60), unlabelled=topic_rows(900, seed=1), max_minutes=1).summary
    assert "probe on 60 of" in summary["cut_short"]


def test_a_run_among_named_models_resumes_with_the_one_that_it_chose(finetune, shelf, monkeypatch):
    settings = {"model": [shelf / "poor", shelf / "good"], "method": "probe"}
    model = finetune(faint_rows(60), **settings)
    assert model.summary["model"] == str(shelf / "poor")  # as the other's last layer forgets
    assert str(shelf) not in (model.path / "run.json").read_text()
    monkeypatch.setattr(choosing, "NOISE", -np.inf)
    assert finetune(faint_rows(60), resume=True, **settings).summary["model"] == "poor"


def test_english_jargon_keeps_the_english_start_for_questions(finetune, monkeypatch):
    monkeypatch.setattr(
        base_models,
        "BASE_MODELS",
        (*base_models.BASE_MODELS, BaseModel("worldly", "qa", 1, (), True)),
    )
    for words, name in (
        (" of the angiogenesis" * 3, "large"),
        (" der Gefässbildung" * 9, "worldly"),
    ):
        rows = [row | {"context": row["context"] + words} for row in ROWS["qa"](8)]
        assert bertie.check(rows)["model"] == name


@pytest.mark.parametrize("rows", [topic_rows(6), topic_rows(6) * 8])
def test_a_handful_of_rows_get_no_score_in_the_verdict(rows, finetune):
    assert finetune(rows, method="probe").summary["verdict"].startswith("There are too few rows")


@pytest.mark.parametrize("task", ["tag", "embed"])
def test_the_limit_ends_training_that_would_go_on_for_hours(task, finetune):
    rows = ROWS["tag"](30) if task == "tag" else topic_rows(60)
    summary = finetune(rows, model="base", task=task, max_steps=10**6, max_minutes=0.01).summary
    assert 0 < summary["steps"] < 10**6
    assert task == "embed" or "no time for all 1,000,000 steps" in summary["warnings"][-1]
    assert summary["models"][0]["model"] == summary["model"] == "base"


def test_a_run_ends_on_its_verdict_and_the_next_command(finetune, cli, tmp_path):
    files = [write_csv(tmp_path / f"{seed}.csv", faint_rows(60, seed)) for seed in (0, 1)]
    flags = ["--out", tmp_path / "m", "--method", "probe", "--test", files[1]]
    code, out, _ = cli("finetune", files[0], *flags)
    summary = bertie.load(tmp_path / "m").summary
    _, verdict, following = out.split("\n\n")
    assert (code, " ".join(verdict.split())) == (0, summary["verdict"])
    assert following.startswith("Next: bertie predict")
    for key in ("accuracy", "accuracy_low", "accuracy_high", "tfidf_accuracy"):
        assert f"{summary['test'][key]:.2f}" in summary["verdict"]
    assert summary["verdict"].count(". ") == 2
    assert '</h1>\n<p id="verdict">The model' in (tmp_path / "m/report.html").read_text()


@pytest.mark.hub
def test_the_real_table_gives_a_good_plain_classifier(tmp_path):
    model = bertie.finetune(EXAMPLES / "support-train.csv", tmp_path, method="probe", report=False)
    assert len(model.summary["models"]) == 2
    assert model.evaluate(EXAMPLES / "support-test.csv")["accuracy"] > 0.88
    answers = transformers.pipeline("text-classification", str(tmp_path))(TEXTS)
    assert close([{k: p[k] for k in ("label", "score")} for p in model.predict(TEXTS)], answers)
