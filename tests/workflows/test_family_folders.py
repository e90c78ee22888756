"""Training and using each relative of BERT, and handing the result back to transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from families import FAMILIES, write_small_model
from hypothesis import given
from hypothesis import strategies as st
from support import as_sentence_model, close, edit_json, topic_rows, write_csv
from task_data import ROWS

import bertie
from bertie.datasets.corpus.masking import Masker
from bertie.formats.tables.records import Record
from bertie.model.folder import ModelFolder
from bertie.tasks.sequences.words import split_words

TEXTS = ["my invoice was refused again", "the van is from oslo today, please help " * 4]
KINDS = ["roberta", "xlm-roberta"]  # byte-level BPE, and Unigram


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return {f: write_small_model(f, "ForMaskedLM", tmp_path_factory.mktemp(f)) for f in FAMILIES}


def reference(auto_class, folder):
    model, loading = getattr(transformers, auto_class).from_pretrained(
        folder, output_loading_info=True
    )
    assert not loading["missing_keys"]
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("method", ["probe", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_classifier_round_trips_and_exports(family, method, start, tmp_path):
    settings = {"method": "probe"} if method == "probe" else {"max_steps": 4, "lr": 1e-3}
    model = bertie.finetune(
        topic_rows(60), tmp_path / "model", model=start[family], baseline=False, **settings
    )
    ours = [[row["scores"][name] for name in model.labels] for row in model.predict(TEXTS)]
    assert close(model.predict(TEXTS), model.predict(TEXTS, runtime="torch"))
    bertie.export(model, tmp_path / "export")
    assert close(model.predict(TEXTS), bertie.predict(tmp_path / "export", TEXTS))
    assert close(
        model.predict(TEXTS[0])["scores"], model.predict(TEXTS[0], int8=True)["scores"], 0.2
    )

    if method == "probe" and family in ("mpnet", "albert"):
        with pytest.raises(ValueError, match="bertie"):
            transformers.AutoModel.from_pretrained(model.path)
        return
    theirs, tokenizer = reference("AutoModelForSequenceClassification", model.path)
    assert theirs.config.model_type == family
    logits = theirs(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
    assert close(ours, logits.softmax(1).tolist(), 1e-3 if method == "probe" else 1e-4)


@pytest.mark.parametrize("family", ["distilbert", "mpnet", "modernbert"])
def test_a_probe_is_saved_as_it_was_fitted_and_trains_on(family, tmp_path):
    folder = as_sentence_model(write_small_model(family, "Model", tmp_path / "start"))
    rows = topic_rows(60)
    probe = bertie.finetune(
        rows, tmp_path / "a", model=folder, method="probe", test=rows, keep_overlap=True
    )
    fitted, saved = probe.summary["test"], probe.evaluate(rows)
    assert saved["calibration_error"] == pytest.approx(fitted["calibration_error"], abs=1e-4)
    assert close(probe.embed(TEXTS), bertie.embed(folder, TEXTS))
    again = bertie.finetune(rows, tmp_path / "b", model=probe.path, max_steps=1, lr=1e-9)
    assert again.evaluate(rows)["accuracy"] == saved["accuracy"]
    tagger = bertie.finetune(ROWS["tag"](20), tmp_path / "c", model=probe.path, max_steps=1)
    assert reference("AutoModelForTokenClassification", tagger.path)[0].config.model_type == family


@pytest.mark.parametrize(
    ("task", "auto_class"),
    [
        ("tag", "AutoModelForTokenClassification"),
        ("qa", "AutoModelForQuestionAnswering"),
        ("choice", "AutoModelForMultipleChoice"),
    ],
)
@pytest.mark.parametrize("family", ["roberta", "electra", "modernbert"])
def test_other_tasks_round_trip_and_export(family, task, auto_class, start, tmp_path):
    rows = ROWS[task](12)
    model = bertie.finetune(
        rows, tmp_path / "model", model=start[family], max_steps=2, report=False
    )
    assert reference(auto_class, model.path)[0].config.model_type == family
    bertie.export(model, tmp_path / "export")
    assert close(model.predict(rows, runtime="torch"), bertie.predict(tmp_path / "export", rows))


@pytest.mark.parametrize("family", FAMILIES)
def test_continued_pretraining_fills_masks_as_transformers_does(
    family, start, corpus_file, tmp_path
):
    model = bertie.pretrain(
        corpus_file,
        tmp_path,
        model=start[family],
        max_steps=2,
        max_length=32,
        max_examples=4,
        whole_word_masking=True,
        report=False,
    )
    theirs, _ = reference("AutoModelForMaskedLM", model.path)
    tokenizer = ModelFolder(model.path).tokenizer
    before, after = tokenizer.ids(["my invoice", " again"])
    ids = tokenizer.sequence([*before, tokenizer.mask_id, *after], None, {}).ids
    expected = theirs(torch.tensor(ids)[None].long()).logits[0, len(before) + 1].softmax(0)
    for mask in ("[MASK]", "<mask>"):
        best = model.predict(f"my invoice {mask} again")["masks"][0][0]
        assert best["score"] == pytest.approx(expected.max().item(), abs=1e-4)
    found = bertie.inspect(model, TEXTS)
    assert found["family"] == family
    assert 0 < found["residual"][-1] <= 1.5


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize(("task", "key"), [("tag", "entities"), ("qa", "answer")])
def test_spans_have_no_stray_space(family, task, key, start, tmp_path):
    rows = ROWS[task](64)
    settings = {"lr": 5e-3, "max_steps": 120, "batch_size": 16, "patience": 0, "dropout": 0}
    model = bertie.finetune(
        rows, tmp_path, model=start[family], valid=rows, keep_overlap=True, **settings
    )
    assert model.summary["valid"]["f1"] > 0.9
    text = "we saw  oslo today"
    found = model.predict(text)[key][0] if task == "tag" else model.predict("where", context=text)
    assert text[found["start"] : found["end"]] == "oslo"


@pytest.mark.parametrize("family", KINDS)
@given(text=st.text("ab (é.,\n😀", max_size=20))
def test_words_cover_the_text_without_its_spaces(family, start, text):
    tokenizer = ModelFolder(start[family]).tokenizer
    for one_by_one in (False, True):
        (words,) = split_words([Record(text)], tokenizer, one_by_one=one_by_one)
        assert "".join(text[a:b] for a, b in words.offsets) == "".join(text.split())
        assert len(words.firsts) == len(words.offsets)


@pytest.mark.parametrize("family", KINDS)
def test_words_end_at_punctuation_and_are_masked_whole(family, start):
    tokenizer, text = ModelFolder(start[family]).tokenizer, "we saw (zanzibar), quietly"
    (words,) = split_words([Record(text)], tokenizer)
    assert [text[a:b] for a, b in words.offsets] == [
        "we",
        "saw",
        "(",
        "zanzibar",
        ")",
        ",",
        "quietly",
    ]
    pieces = tokenizer.ids_after_space(["zanzibar", "the", "quietly", "kept", "jumping"])
    owners = np.array([-1, *(n for n, word in enumerate(pieces) for _ in word), -1])
    for seed in range(20):
        batch = tokenizer.batch([([piece for word in pieces for piece in word], None)])
        rows, _ = Masker(tokenizer, 0.4, whole_words=True).apply(batch, np.array([[seed]]))
        assert rows.tolist() == np.flatnonzero(np.isin(owners, owners[rows])).tolist()


@pytest.mark.parametrize("family", [*KINDS, "modernbert"])
def test_a_tagger_of_word_lists_reads_raw_text_as_such_lists(family, start, tmp_path):
    words = ["ada", "saw", "U.S.", ",", "\u5317", "\u4eac", "!", ")"]
    rows = [{"tokens": words, "ner_tags": ["B-PER", "O", "B-LOC", "O", "B-LOC", "I-LOC", "O", "O"]}]
    model = bertie.finetune(
        rows * 8, tmp_path, model=start[family], max_steps=60, lr=5e-3, dropout=0
    )
    found = model.predict("ada saw U.S., \u5317\u4eac!)")["entities"]
    assert [entity["text"] for entity in found] == ["ada", "U.S.", "\u5317\u4eac"]
    theirs, tokenizer = reference("AutoModelForTokenClassification", model.path)
    inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    best = theirs(**inputs).logits[0].argmax(1)
    tags = [model.labels[best[inputs.word_to_tokens(n).start]] for n in range(len(words))]
    assert tags == rows[0]["ner_tags"]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("distilbert", {"drop": ["n_heads"]}, "without .n_heads"),
        ("albert", {"drop": ["embedding_size"]}, "without .embedding_size"),
        ("modernbert", {"rope_scaling": {"factor": 2}}, "rope_scaling"),
        ("roberta", {"position_embedding_type": "relative_key"}, "relative_key"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(family, changes, message, tmp_path):
    edit_json(write_small_model(family, "Model", tmp_path) / "config.json", **changes)
    with pytest.raises(bertie.ModelError, match=message):
        bertie.embed(tmp_path, "help")


def test_absent_and_unknown_settings_are_named(cli, tmp_path):
    config = write_small_model("roberta", "Model", tmp_path) / "config.json"
    assert "config.json" not in cli("embed", tmp_path, "help")[2]
    edit_json(config, drop=["layer_norm_eps"], use_alibi=True, attention_window=4)
    said = cli("embed", tmp_path, "help")[2]
    assert "layer_norm_eps 1e-12" in said
    assert "attention_window" in said


def test_of_several_models_the_best_goes_on(start, embedder, cli, tmp_path):
    data = write_csv(tmp_path / "rows.csv", topic_rows(45))
    models = ["--model", start["roberta"], "--model", embedder, "--model", start["albert"]]
    code, out, _ = cli(
        "finetune", data, "--out", tmp_path / "out", *models, "--method", "probe", "--json"
    )
    summary = json.loads(out)
    assert (code, summary["model"], len(summary["models"])) == (0, str(embedder), 3)
    assert summary["valid"]["accuracy"] == max(model["score"] for model in summary["models"])
    with pytest.raises(bertie.InputError, match="Give one model"):
        bertie.finetune(ROWS["qa"](60), tmp_path / "qa", model=[embedder, start["roberta"]])
