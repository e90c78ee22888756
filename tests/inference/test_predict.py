import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import RuleRunner, close, topic_rows, write_csv

import bertie
from bertie.batch import pair_lengths
from bertie.inference.batching import run_sequences
from bertie.model.hub import SHORT_NAMES

TEXTS = [row["text"] for row in topic_rows(12)]


def test_shapes_of_input(classifier):
    one = classifier.predict("my van")
    assert one["label"] == "delivery"
    assert sum(one["scores"].values()) == pytest.approx(1)
    assert classifier.predict({"text": "my van"}) == one
    for many in (
        ["my van"],
        [{"text": "my van"}],
        pd.DataFrame({"text": ["my van"]}),
        pd.Series(["my van"]),
    ):
        assert classifier.predict(many) == [one]
    assert classifier.predict([]) == []
    assert list(classifier.predict("my van", top_k=1)["scores"]) == ["delivery"]
    with pytest.raises(bertie.InputError, match="trained on single texts"):
        classifier.predict(("my van", "my parcel"))
    with pytest.raises(bertie.InputError, match="Cannot read None"):
        classifier.predict(["my van", None])


def test_eight_threads_get_the_serial_results(classifier):
    shared = bertie.load(classifier.path)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(shared.predict, TEXTS * 4)) == [
            classifier.predict(t) for t in TEXTS * 4
        ]


def test_cut_and_empty_texts_are_flagged(classifier, capsys):
    results = classifier.predict(["van " * 600, " ", "van \ud83d"], long_text="cut")
    assert [(r.get("truncated"), r.get("empty")) for r in results] == [
        (True, None),
        (None, True),
        (None, None),
    ]
    assert "Cut 1 of 3 rows to fit 512 tokens" in capsys.readouterr().err


@given(st.integers(0, 40), st.integers(0, 40), st.integers(1, 40))
def test_pairs_are_cut_as_in_the_original(first, second, room):
    kept = pair_lengths(first, second, room)
    while first + second > room:
        first, second = (first - 1, second) if first > second else (first, second - 1)
    assert kept == (first, second)


def test_a_model_remembers_its_columns(pretrained, tmp_path):
    rows = [{"text": "not this", "ask": r["text"], "team": r["label"]} for r in topic_rows(9)]
    path = write_csv(tmp_path / "a.csv", rows)
    model = bertie.finetune(
        path, tmp_path / "out", model=pretrained, text="ask", label="team", max_steps=1
    )
    assert model.predict(input=path) == model.predict([row["ask"] for row in rows])
    assert model.evaluate(path, keep_overlap=True)["examples"] == 9


def reference_states(name, text, **options):
    inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", **options)
    with torch.no_grad():
        result = transformers.BertModel.from_pretrained(name)(**inputs, output_hidden_states=True)
    return [state[0].numpy() for state in result.hidden_states]


def test_embeddings_match_transformers(pretrained, tmp_path):
    states, model = reference_states(pretrained, TEXTS[0]), bertie.load(pretrained)
    for settings, expected in [
        ({}, states[2].mean(0)),
        ({"pooling": "cls"}, states[2][0]),
        ({"pooling": "max", "layers": [0]}, states[0].max(0)),
        ({"layers": [-1, -2]}, np.hstack([states[2], states[1]]).mean(0)),
        ({"layers": [0, 1], "combine": "sum"}, (states[0] + states[1]).mean(0)),
    ]:
        np.testing.assert_allclose(model.embed(TEXTS, **settings)[0], expected, atol=1e-5)
    matrix = model.embed(TEXTS, out=tmp_path / "v.npy")
    assert np.array_equal(np.load(tmp_path / "v.npy"), matrix)
    with pytest.raises(bertie.InputError, match="no layer 3"):
        model.embed("van", layers=[3])


@pytest.mark.hub
def test_a_sentence_model_keeps_its_pooling_normalisation_and_limit():
    text = "The parcel went to the wrong door again. " * 40
    mean = reference_states(SHORT_NAMES["minilm"], text, truncation=True, max_length=256)[-1].mean(
        0
    )
    result = bertie.embed("minilm", text, details=True)
    np.testing.assert_allclose(result["embedding"], mean / np.linalg.norm(mean), atol=1e-5)
    assert result["truncated"]


def test_a_sentence_model_with_other_modules(copy_of_pretrained):
    folder = copy_of_pretrained
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    (folder / "modules.json").write_text(json.dumps(modules))
    np.testing.assert_allclose(
        bertie.embed(folder, "van"), reference_states(folder, "van")[-1][0], atol=1e-5
    )
    modules.append({"path": "2_LSTM", "type": "sentence_transformers.models.LSTM"})
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(bertie.ModelError, match=r"LSTM.*pooling"):
        bertie.embed(folder, "van")


def test_one_long_text_does_not_pad_a_batch_of_short_ones(tokenizer):
    sequences = [tokenizer.sequence([9] * n, None, {"x": np.arange(1)}) for n in [3] * 30 + [90]]
    shapes = []

    def rule(batch):
        shapes.append(np.diff(batch.offsets).tolist())
        return batch.ids

    runner = RuleRunner(rule)
    runner.token_budget = 10_000
    assert len(run_sequences(runner, sequences, lambda _, outputs: outputs)) == 31
    assert shapes == [[92], [5] * 30]


def test_a_large_input_runs_side_by_side_on_the_weights_that_were_loaded(classifier, tmp_path):
    texts, folder = [row["text"] for row in topic_rows(200)], tmp_path / "model"
    expected = classifier.predict(texts, runtime="torch")
    assert close(classifier.predict(texts, threads=2, token_budget=30), expected)
    model = bertie.load(shutil.copytree(classifier.path, folder), threads=2, token_budget=30)
    model.predict(texts[0])
    with (folder / "model.safetensors").open("r+b") as file:  # in place, as cp does
        file.seek(-5000, 2)
        file.write(bytes(5000))
    assert close(model.predict(texts), expected)
    with pytest.raises(bertie.ModelError, match="Load it again"):
        model.predict(texts, int8=True)


@pytest.mark.parametrize("int8", [False, True])
def test_weights_that_are_not_copied_give_the_same_answers(int8, classifier, monkeypatch):
    monkeypatch.setattr("bertie.runtimes.base._MOST_ALWAYS_COPIED", 0)
    assert close(
        bertie.predict(classifier.path, "my van", int8=int8),
        classifier.predict("my van", int8=int8),
    )


def test_flags_in_a_data_frame_are_true_or_false(probe):
    texts = pd.Series(["my parcel is today again", "oslo leeds acme", ""])
    frame = pd.DataFrame(probe.predict(texts))
    assert frame[["out_of_scope", "empty"]].dtypes.tolist() == [bool, bool]
    assert pd.DataFrame(probe.predict(list(texts)))["out_of_scope"].dtype == bool
