"""A model does what its authors meant, or says why it cannot."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import transformers
from support import as_sentence_model, close, edit_json, topic_rows

import bertie


def test_a_tokeniser_that_needs_mecab_is_refused_by_name(copy_of_pretrained):
    edit_json(copy_of_pretrained / "config.json", tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(bertie.ModelError, match="BertJapaneseTokenizer"):
        bertie.load(copy_of_pretrained)


def test_prompts_and_truncate_dim_are_honoured(copy_of_pretrained, tmp_path):
    folder = as_sentence_model(copy_of_pretrained)
    plain = {text: bertie.embed(folder, text) for text in ("who van", "where van")}
    usage = {
        "prompts": {"query": "who ", "passage": "where "},
        "default_prompt_name": "query",
        "truncate_dim": 8,
    }
    (folder / "config_sentence_transformers.json").write_text(json.dumps(usage))
    assert close(bertie.embed(folder, "van"), plain["who van"][:8])
    assert close(bertie.embed(folder, ["van"], prompt_name="passage")[0], plain["where van"][:8])
    bertie.export(folder, tmp_path / "export")
    assert close(bertie.embed(tmp_path / "export", "van"), plain["who van"][:8])
    with pytest.raises(bertie.InputError, match="Did you mean 'query'"):
        bertie.embed(folder, "van", prompt_name="qeury")


@pytest.mark.parametrize("settings", [{"method": "probe"}, {"max_steps": 1, "lr": 1e-9}])
def test_fine_tuning_keeps_a_sentence_models_pooling_and_length(
    settings, copy_of_pretrained, tmp_path
):
    folder, long = as_sentence_model(copy_of_pretrained), "my van was " * 20
    model = bertie.finetune(topic_rows(9), tmp_path / "out", model=folder, **settings)
    assert close(model.embed(long), bertie.embed(folder, long))
    assert model.predict(long, long_text="cut")["truncated"]


def test_tensors_that_are_not_used_are_named_once(copy_of_pretrained, capsys):
    path = copy_of_pretrained / "model.safetensors"
    safetensors.numpy.save_file(
        safetensors.numpy.load_file(path) | {"crf.transitions": np.ones(3)}, path
    )
    bertie.embed(copy_of_pretrained, "my van")
    assert capsys.readouterr().err.count("does not use: 'crf.transitions'") == 1


@pytest.mark.parametrize(
    ("kind", "labels", "task"), [("TokenClassification", 3, "tag"), ("QuestionAnswering", 2, "qa")]
)
def test_a_folder_that_transformers_saved_with_another_head_loads_by_that(
    kind, labels, task, classifier, tmp_path
):
    folder = shutil.copytree(classifier.path, tmp_path / "model")
    getattr(transformers, f"BertFor{kind}").from_pretrained(
        folder, num_labels=labels
    ).save_pretrained(folder)
    assert "bertie" in json.loads((folder / "config.json").read_text())
    assert bertie.load(folder).task == task
    assert bertie.predict(folder, ("who", "ada") if task == "qa" else "ada")


def test_a_model_whose_folder_is_overwritten_stays_whole(classifier, pretrained, tmp_path):
    folder = shutil.copytree(classifier.path, tmp_path / "model")
    unused, used = bertie.load(folder), bertie.load(folder)
    before = used.predict("my van")
    renamed = [row | {"label": row["label"][::-1]} for row in topic_rows(9)]
    new = bertie.finetune(renamed, folder, model=pretrained, max_steps=1, overwrite=True)
    assert close(used.predict("my van", runtime="torch"), before)
    assert (unused.predict("my van"), unused.labels) == (new.predict("my van"), new.labels)


def test_a_loaded_model_has_its_summary_and_pickles(classifier):
    model = bertie.load(classifier.path, int8=True)
    expected = model.predict("my [SEP] van")
    assert model.summary == classifier.summary
    assert pickle.loads(pickle.dumps(model)).predict("my [SEP] van") == expected


@pytest.mark.parametrize("dtype", [object, "string"])
def test_a_missing_value_in_a_series_is_an_empty_row(dtype, classifier):
    found = classifier.predict(pd.Series(["my van", None, np.nan], dtype=dtype))
    assert [row.get("empty") for row in found] == [False, True, True]


def test_whole_number_labels_come_back_as_text(pretrained, tmp_path):
    rows = [row | {"label": number % 2} for number, row in enumerate(topic_rows(8))]
    assert bertie.finetune(rows, tmp_path, model=pretrained, max_steps=1).labels == ["0", "1"]
