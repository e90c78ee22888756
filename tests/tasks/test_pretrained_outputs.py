"""Fill-mask, next-sentence prediction and token features, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from support import VOCABULARY, json_lines

import bertie
from bertie.model.folder import ModelFolder


@pytest.fixture(scope="module")
def reference(pretrained):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    model = transformers.BertForPreTraining.from_pretrained(pretrained).requires_grad_(False)
    return lambda *texts: model(**tokenizer(*texts, return_tensors="pt"), output_hidden_states=True)


def test_fill_mask(pretrained, reference):
    texts = ("my [MASK] was", "[MASK] today")
    masks = bertie.predict(pretrained, texts, top_k=3)["masks"]
    best = reference(*texts).prediction_logits[0, [2, 5]].softmax(-1).topk(3)
    assert [[c["token"] for c in m] for m in masks] == [
        [VOCABULARY[i] for i in r] for r in best.indices
    ]
    np.testing.assert_allclose([[c["score"] for c in m] for m in masks], best.values, atol=1e-6)


def test_a_mask_far_into_a_long_text_is_filled(pretrained):
    masks = bertie.predict(pretrained, "[MASK] " + "the " * 900 + "[MASK]")["masks"]
    assert [len(candidates) for candidates in masks] == [5, 5]


def test_next_sentence(pretrained, reference, cli):
    (result,) = json_lines(cli("predict", pretrained, "my van", "--pair", "was refused")[1])
    expected = reference("my van", "was refused").seq_relationship_logits.softmax(-1)[0, 0]
    assert result == {"is_next": pytest.approx(expected.item(), abs=1e-6)}
    assert "is_next" in bertie.predict(pretrained, ("a [MASK]", "b"), task="next-sentence")


def test_a_missing_head_or_mask_is_refused(pretrained, classifier):
    with pytest.raises(bertie.InputError, match=r"line 2: there is no \[MASK\]"):
        bertie.predict(pretrained, ["a [MASK]", "b"])
    with pytest.raises(bertie.InputError, match="trained for classify"):
        classifier.predict("a [MASK]", task="fill-mask")


def test_an_untied_vocabulary_projection_is_used(copy_of_pretrained):
    config = transformers.BertConfig.from_pretrained(copy_of_pretrained, tie_word_embeddings=False)
    model = transformers.BertForMaskedLM(config).eval()
    model.save_pretrained(copy_of_pretrained)
    best = model(torch.tensor([[2, 4, 3]])).logits[0, 1].softmax(-1).max()
    ((first, *_),) = bertie.predict(copy_of_pretrained, "[MASK]")["masks"]
    assert first["score"] == pytest.approx(best.item(), abs=1e-6)
    with pytest.raises(bertie.ModelError, match="no trained head"):
        bertie.predict(copy_of_pretrained, ("a", "b"))


def test_features_for_tokens_and_words(pretrained, reference, tmp_path):
    model, text = bertie.load(pretrained), "My Xyz van!"
    states = [layer[0].numpy() for layer in reference(text).hidden_states]
    tokens = model.embed(text, pooling="none", layers=[-1, 0])
    np.testing.assert_allclose(tokens, np.hstack([states[2], states[0]]), atol=1e-5)
    words = model.embed(text, pooling="words", layers=[1, 2], combine="sum", details=True)
    assert words["words"] == ["My", "Xyz", "van", "!"]
    np.testing.assert_allclose(words["embedding"], (states[1] + states[2])[[1, 2, 5, 6]], atol=1e-5)

    each = model.embed([text, "", "van"], pooling="words", out=tmp_path / "v.npy")
    matrix, index = np.load(tmp_path / "v.npy"), json_lines((tmp_path / "v.rows.jsonl").read_text())
    assert [line["rows"] for line in index] == [[0, 4], [4, 4], [4, 5]]
    assert np.array_equal(matrix, np.vstack(each))


def test_windows_give_each_word_of_a_long_text_one_vector(pretrained):
    result = bertie.embed(
        pretrained, "my van " * 400, pooling="words", long_text="windows", details=True
    )
    assert (result["words"], result["embedding"].shape) == (["my", "van"] * 400, (800, 32))


def test_the_originals_feature_lines(pretrained, reference, cli, write):
    path = write("in.txt", "my van ||| was refused\nhelp\n")
    first, second = json_lines(
        cli("embed", pretrained, "--input", path, "--format", "original", "--layers=-1,-2")[1]
    )
    assert (first["linex_index"], second["linex_index"]) == (0, 1)
    assert " ".join(f["token"] for f in first["features"]) == "[CLS] my van [SEP] was refused [SEP]"
    layer = first["features"][4]["layers"][1]
    assert layer["index"] == -2
    np.testing.assert_allclose(
        layer["values"], reference("my van", "was refused").hidden_states[-2][0, 4], atol=1e-5
    )


@pytest.mark.large
def test_published_models():
    assert (
        bertie.predict("base", "The capital of France is [MASK].")["masks"][0][0]["token"]
        == "paris"
    )
    name, pair = "cross-encoder/ms-marco-MiniLM-L6-v2", ("Where is Oslo?", "Oslo is in Norway.")
    inputs = transformers.AutoTokenizer.from_pretrained(name)(*pair, return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**inputs)
    assert bertie.predict(name, pair) == {"value": pytest.approx(expected.logits.item(), abs=1e-4)}


@pytest.mark.large
def test_cased_base_is_kept_from_the_positions_that_it_never_learnt():
    folder = ModelFolder("base-cased")
    positions = next(x for name, x in folder.tensors(mapped=True).items() if "position" in name)
    positions = positions / np.linalg.norm(positions, axis=1, keepdims=True)
    like_the_next = (positions[:-1] * positions[1:]).sum(axis=1)
    assert np.flatnonzero(like_the_next > 0.25).max() + 2 == folder.trained_length

    text = "The meeting ended late and everyone went home. " * 49 + "Paris is the [MASK] of France."
    assert bertie.predict("base-cased", text)["masks"][0][0]["token"] == "capital"
