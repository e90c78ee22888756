"""Adding a corpus's words to a model."""

import numpy as np
import pytest
import transformers
from families import write_small_model
from hypothesis import given
from hypothesis import strategies as st
from support import close

import bertie
from bertie.model.folder import ModelFolder

SENTENCES = [
    "The kinase was refused today.",
    "We saw a kinase, and zebrafish.",
    "Help, kinase.",
] * 4
TABLE = "encoder.embeddings.words.weight"


@pytest.fixture(scope="module", params=["bert", "roberta", "xlm-roberta"])
def extended(request, pretrained, tmp_path_factory):
    work = tmp_path_factory.mktemp("extended")
    is_bert = request.param == "bert"
    start = pretrained if is_bert else write_small_model(request.param, "ForMaskedLM", work / "old")
    (work / "text.txt").write_text("\n".join(SENTENCES))
    found = bertie.vocab(work / "text.txt", work / "new", extend=start, add=2, lines="sentences")
    return ModelFolder(start), ModelFolder(work / "new"), found


def test_the_most_useful_words_start_from_their_pieces(extended):
    old, new, found = extended
    pieces = old.tokenizer.ids_after_space(["kinase", "zebrafish"])
    rows = new.tokenizer.ids_after_space(["kinase", "zebrafish"])
    assert rows == [[old.tokenizer.size], [old.tokenizer.size + 1]]
    for own, (row,) in zip(pieces, rows, strict=True):
        np.testing.assert_allclose(new.tensors()[TABLE][row], old.tensors()[TABLE][own].mean(0))
    if old.tokenizer.is_wordpiece:
        counts = [sum(map(len, folder.tokenizer.ids(SENTENCES))) for folder in (old, new)]
        assert [found["tokens_before"], found["tokens_after"]] == counts


@given(st.lists(st.sampled_from(["kinases", "prekinase", "kin", "the", "Zebra", ",", "fish"])))
def test_a_text_without_a_new_word_keeps_its_tokens(extended, words):
    old, new, _ = extended
    assert new.tokenizer.ids([" ".join(words)]) == old.tokenizer.ids([" ".join(words)])


def test_it_loads_in_transformers_and_trains_on(extended, corpus_file, tmp_path):
    _, new, _ = extended
    text = "the kinase, (zebrafish) and kinases"
    inputs = transformers.AutoTokenizer.from_pretrained(new.path)(text, return_tensors="pt")
    assert inputs.input_ids[0, 1:-1].tolist() == new.tokenizer.ids([text])[0]
    model = transformers.AutoModelForMaskedLM.from_pretrained(new.path)
    states = model(**inputs, output_hidden_states=True).hidden_states[-1][0]
    assert close(bertie.embed(new.path, text), states.mean(0).tolist())
    settings = {"max_steps": 1, "max_length": 32, "max_examples": 2, "whole_word_masking": True}
    trained = bertie.pretrain(corpus_file, tmp_path, model=new.path, **settings)
    assert ModelFolder(trained.path).tokenizer.ids([text]) == new.tokenizer.ids([text])
