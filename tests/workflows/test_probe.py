import json
import random
import shutil

import numpy as np
import pytest
import transformers
from sklearn.metrics import roc_auc_score
from support import TOPICS, as_sentence_model, close, sentence, topic_rows, write_csv
from task_data import ROWS

import bertie
from bertie.datasets.descriptions import name_as_words
from bertie.training import fit

TEXTS = ["My INVOICE was refused", "we saw the crash, again!", "où est le van?"]
STRANGERS = [
    f"{a} {b} ada" for a in ("oslo", "leeds", "acme ltd") for b in ("who", "claim", "where")
]
DESCRIPTIONS = {label: f"the {words[0]} was today" for label, words in TOPICS.items()}


@pytest.fixture
def finetune(embedder, tmp_path):
    def run(rows, out="out", **settings):
        return bertie.finetune(rows, tmp_path / out, **({"model": embedder} | settings))

    return run


def faint_rows(count):
    """One telling word among many, which the mean of an untrained model hardly shows."""
    generator, labels = random.Random(0), list(TOPICS) * (count // 3)
    return [
        {"text": sentence(generator, generator.choice(TOPICS[label]), fillers=12), "label": label}
        for label in labels
    ]


def crossed_rows(count):
    """The label depends on two words together, which no linear head can learn from their mean."""
    generator, rows = random.Random(0), []
    first_words, second_words, _ = TOPICS.values()
    for _ in range(count):
        first, second = generator.randrange(2), generator.randrange(2)
        text = sentence(generator, first_words[first], second_words[second], fillers=1)
        rows.append({"text": text, "label": "same" if first == second else "mixed"})
    return rows


def test_a_probe_is_judged_on_every_row_and_takes_no_step(probe):
    summary = probe.summary
    assert (summary["method"], summary["steps"], summary["folds"]) == ("probe", 0, 5)
    assert summary["valid"]["examples"] == 90
    assert [candidate["method"] for candidate in summary["candidates"]] == ["probe"]
    assert [point["rows"] for point in summary["learning_curve"]] == pytest.approx(
        [18, 36, 72], abs=2
    )
    assert probe.evaluate(topic_rows(60, seed=1))["accuracy"] > 0.9


@pytest.mark.parametrize("task", ["classify", "multilabel", "regress"])
def test_a_probes_folder_is_plain_bert(task, finetune, tmp_path):
    rows = ROWS[task](60)
    model = finetune(rows, method="probe", test=rows, keep_overlap=True)
    tested = {key: value for key, value in model.summary["test"].items() if "tfidf" not in key}
    assert model.evaluate(rows) | {"optimistic": True, "overlap": 0} == pytest.approx(
        tested, abs=1e-4
    )
    inputs = [("help", text) for text in TEXTS] if task == "regress" else TEXTS
    ours = model.predict(inputs)
    assert close(model.predict(inputs, runtime="torch"), ours)
    bertie.export(model, tmp_path / "export")
    assert close(bertie.predict(tmp_path / "export", inputs), ours)

    _, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
        model.path, output_loading_info=True
    )
    assert not any(loading.values())
    pipeline = transformers.pipeline("text-classification", str(model.path), top_k=None)
    asked = [{"text": a, "text_pair": b} for a, b in inputs] if task == "regress" else inputs
    for own, theirs in zip(ours, pipeline(asked), strict=True):
        expected = {entry["label"]: entry["score"] for entry in theirs}
        assert own.get("scores", {"value": own.get("value")}) == pytest.approx(expected, abs=1e-4)


def test_a_probe_quantises_and_holds_no_training_text(probe, tmp_path):
    report = bertie.export(probe, tmp_path, int8=True, check=topic_rows(60, seed=1), max_loss=0.02)
    assert report["agreement"] > 0.95
    for path in probe.path.rglob("*"):
        if path.is_file() and path.name != "report.html":
            assert not any(row["text"].encode() in path.read_bytes() for row in topic_rows(90))


def test_auto_keeps_the_probe_unless_fine_tuning_is_better(
    finetune, cli, embedder, copy_of_pretrained, tmp_path
):
    data = write_csv(tmp_path / "a.csv", topic_rows(90))
    code, _, err = cli("finetune", data, "--model", embedder, "--out", tmp_path / "a")
    assert (code, "Fine-tuning, fold 1" in err) == (0, True)
    assert bertie.load(tmp_path / "a").summary["method"] == "probe"

    summary = finetune(
        crossed_rows(400), "b", model=as_sentence_model(copy_of_pretrained), batch_size=4
    ).summary
    _, full = summary["candidates"]
    assert (summary["method"], summary["steps"] > 0) == ("full", True)
    assert full["valid"]["accuracy"] > full["probe_score"] + 0.05
    texts = [row["text"] for row in crossed_rows(4)]
    theirs = transformers.pipeline("text-classification", str(tmp_path / "b"))(texts)
    assert close(
        [{k: p[k] for k in ("label", "score")} for p in bertie.predict(tmp_path / "b", texts)],
        theirs,
    )


def test_a_model_that_was_not_trained_to_embed_is_fine_tuned_as_it_would_be_alone(
    finetune, pretrained
):
    settings = {"model": pretrained, "valid": faint_rows(40), "keep_overlap": True}
    auto, full = (
        finetune(faint_rows(64), "a", **settings),
        finetune(faint_rows(64), "b", method="full", **settings),
    )
    assert auto.summary["method"] == "full"
    assert (auto.path / "model.safetensors").read_bytes() == (
        full.path / "model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize(
    "asked", [{"epochs": 1}, {"max_steps": 2}, {"recipe": "paper"}, {"lr": 1e-3}, {"freeze": 1}]
)
def test_a_training_setting_gets_plain_fine_tuning(asked, finetune):
    summary = finetune(topic_rows(33), **asked).summary
    assert [candidate["method"] for candidate in summary["candidates"]] == ["full"]
    with pytest.raises(bertie.InputError, match="is for fine-tuning"):
        finetune(topic_rows(33), "other", method="probe", **asked)


def test_the_probe_survives_ctrl_c_and_the_run_resumes(finetune, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(fit, "train", interrupt)
        with pytest.raises(KeyboardInterrupt):
            finetune(topic_rows(60))
    assert bertie.predict(tmp_path / "out", "my parcel")["label"] == "delivery"
    record = json.loads((tmp_path / "out/run.json").read_text())
    assert (record["finished"], record["summary"]["valid"]["examples"]) == (False, 60)
    resumed = finetune(topic_rows(60), resume=True)
    assert len(resumed.summary["candidates"]) == 2
    assert finetune(topic_rows(60), resume=True).summary == resumed.summary


def test_folds_also_judge_plain_fine_tuning(finetune):
    summary = finetune(ROWS["tag"](24), folds=3, max_steps=2).summary
    assert (summary["folds"], summary["valid"]["examples"]) == (3, 24)


@pytest.mark.parametrize("settings", [{"method": "probe"}, {"max_steps": 2}])
@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_a_probe_can_be_the_start_of_another_run(task, settings, probe, finetune):
    model = finetune(ROWS[task](30), model=probe.path, **settings)
    stored = json.loads((model.path / "config.json").read_text())["num_hidden_layers"]
    assert stored == (2 if task == "multilabel" and "max_steps" in settings else 3)
    assert bertie.inspect(model)["layers"] == 2
    assert model.predict("my van")["scores"].keys() == TOPICS.keys()


def test_too_few_rows_for_a_promise_are_said_to_be(finetune, capsys):
    warnings = finetune(topic_rows(45), method="probe", min_precision=0.95).summary["warnings"]
    assert "Too few rows to promise a precision of 0.95" in warnings[-1]
    finetune(topic_rows(12), "few", method="probe")
    assert "the scores are not calibrated" in capsys.readouterr().err


def test_descriptions_that_mislead_are_left_out(finetune):
    rows, texts = topic_rows(30), list(DESCRIPTIONS.values())
    wrong = [
        {"label": label, "description": f"{text} {n}"}
        for label, text in zip(TOPICS, texts[1:] + texts[:1], strict=True)
        for n in range(20)
    ]
    for name, given, used in (("a", DESCRIPTIONS, True), ("b", wrong, False)):
        summary = finetune(rows, name, method="probe", label_descriptions=given).summary
        assert summary["extras"]["label descriptions"] is used
        assert summary["valid"]["accuracy"] > 0.85


def test_unlabelled_texts_come_from_a_file_or_from_empty_labels(finetune, capsys):
    more = topic_rows(150, seed=1)
    apart = finetune(topic_rows(15), "a", method="probe", unlabelled=more)
    mixed = finetune(
        [*topic_rows(15), *({"text": row["text"]} for row in more)], "b", method="probe"
    )
    assert "150 more rows with an empty label" in capsys.readouterr().err
    assert "unlabelled rows" in apart.summary["extras"]
    assert close(apart.predict(TEXTS), mixed.predict(TEXTS))


@pytest.mark.parametrize(
    "content", [None, "text,label\nmy van,\n", "text\nmy van\n", "text,label\n"]
)
def test_descriptions_alone_give_a_zero_shot_model(content, cli, embedder, write, tmp_path):
    described = write(
        "d.csv", "label,description\n" + "".join(f"{k},{v}\n" for k, v in DESCRIPTIONS.items())
    )
    data = [write("a.csv", content)] if content else []
    flags = ["--model", embedder, "--out", tmp_path / "m"]
    assert cli("finetune", *data, *flags)[0] == 2
    code, _, err = cli("finetune", *data, *flags, "--label-descriptions", described)
    assert (code, "zero-shot" in err) == (0, True)
    assert bertie.evaluate(tmp_path / "m", topic_rows(60))["accuracy"] > 0.7


@pytest.mark.parametrize(
    ("label", "words"),
    [
        ("card_arrival", "card arrival"),
        ("CardArrival", "card arrival"),
        ("退款", "退款"),
        ("7", None),
        ("LABEL_3", None),
        ("true", None),
    ],
)
def test_which_label_names_are_words(label, words):
    assert name_as_words(label) == words


def test_none_of_these(probe, finetune, cli, write, tmp_path):
    rows = topic_rows(200, seed=1)
    inside, outside = probe.predict(rows), probe.predict(STRANGERS)
    assert 0.85 < np.mean([not row["out_of_scope"] for row in inside]) < 1
    scores = [row["in_scope"] for row in (*inside, *outside)]
    assert 0 <= min(scores) < max(scores) <= 1
    files = write_csv(tmp_path / "a.csv", rows), write("other.txt", "\n".join(STRANGERS))
    metrics = json.loads(
        cli("evaluate", probe.path, files[0], "--out-of-scope", files[1], "--json")[1]
    )
    expected = roc_auc_score([1] * len(inside) + [0] * len(outside), scores)
    assert metrics["out_of_scope_auroc"] == pytest.approx(expected, abs=1e-3)
    assert expected > 0.95
    assert metrics["out_of_scope_recall"] == np.mean([row["out_of_scope"] for row in outside]) > 0

    tuned = finetune(topic_rows(90), method="probe", out_of_scope=STRANGERS)
    assert all(row["out_of_scope"] for row in tuned.predict(STRANGERS))
    assert tuned.summary["valid"]["in_scope_recall"] > 0.8


def test_a_folder_that_lost_its_scope_file_is_refused(probe, tmp_path):
    folder = shutil.copytree(probe.path, tmp_path / "m", ignore=shutil.ignore_patterns("scope.*"))
    with pytest.raises(bertie.ModelError, match=r"lost its scope\.safetensors"):
        bertie.predict(folder, "my van")


def test_the_evidence_is_the_word_that_tells_the_label(probe, trained):
    text = "🚚 we saw the Courier today, again"
    explained = probe.predict(text, explain=True)
    first, *_ = evidence = explained.pop("evidence")
    assert close(explained, probe.predict(text))
    assert first["text"] == text[first["start"] : first["end"]] == "Courier"
    assert [word["weight"] for word in evidence] == sorted(
        (w["weight"] for w in evidence), reverse=True
    )

    model = trained("regress")
    first = model.predict(("help", "my van was"), explain=True)["evidence"][0]
    drop = (
        model.predict(("help", "my van was"))["value"] - model.predict(("help", "my was"))["value"]
    )
    assert (first["text"], first["in_pair"], first["weight"]) == (
        "van",
        True,
        pytest.approx(drop, abs=1e-4),
    )
    with pytest.raises(bertie.InputError, match="explain= does not apply to tag"):
        trained("tag").predict("oslo", explain=True)


def test_a_probe_that_transformers_has_trained_further_is_read_as_it_is(probe, tmp_path):
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(probe.path)
    theirs.bert.encoder.layer[-1].attention.self.query.bias.data += 1
    theirs.bert.encoder.layer[-1].attention.self.key.weight.data.normal_(std=0.3)
    folder = shutil.copytree(probe.path, tmp_path / "theirs")
    theirs.save_pretrained(folder)
    expected = transformers.pipeline("text-classification", str(folder))(TEXTS)
    ours = [{k: p[k] for k in ("label", "score")} for p in bertie.predict(folder, TEXTS)]
    assert close(ours, expected)
    assert not close(ours, [{k: p[k] for k in ("label", "score")} for p in probe.predict(TEXTS)])


@pytest.mark.parametrize("settings", [{"method": "probe"}, {"max_steps": 60, "lr": 2e-3}])
def test_an_offset_in_the_targets_changes_nothing(settings, finetune, tmp_path):
    def valued(offset, seed=0):
        values = dict(zip(TOPICS, (3.5, 20.25, 41.5), strict=True))
        return [row | {"label": offset + values[row["label"]]} for row in topic_rows(60, seed)]

    plain = finetune(valued(0), "plain", **settings).evaluate(valued(0, 1))["r2"]
    model, rows = finetune(valued(1.7e9), **settings), valued(1.7e9, 1)
    assert plain > 0.5
    assert model.evaluate(rows)["r2"] == pytest.approx(plain, abs=1e-3)
    assert bertie.export(model, tmp_path / "export", check=rows)["r2"] == pytest.approx(
        plain, abs=1e-3
    )
    assert close(bertie.predict(tmp_path / "export", rows), model.predict(rows), 1e-2)
    theirs = transformers.pipeline("text-classification", str(model.path), function_to_apply="none")
    assert theirs("my van")[0]["score"] == pytest.approx(model.predict("my van")["value"], rel=2e-7)


def test_no_text_is_flagged_by_its_top_probability_alone(finetune, probe):
    assert "out_of_scope" not in finetune(topic_rows(250), max_steps=2).predict("oslo")
    assert "out_of_scope" in probe.predict("oslo")
