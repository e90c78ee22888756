"""Looking up the pieces of known words gives what encoding each whole text does."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from bertie.model import tokenizer as module
from bertie.model.folder import ModelFolder

AWKWARD = [" ", "  ", "\t", "\n", "\xa0", "\u3000", "\u0301", "\x00", "\u200b", "\u03a3", "\u4e2d"]
PARTS = st.sampled_from([*AWKWARD, "my", "VAN", "oslo", "s", ",", "'", "[SEP]", "zyx", "a" * 60])
TEXTS = st.lists(st.lists(PARTS | st.text(max_size=3), max_size=12).map("".join), max_size=12)


@pytest.mark.parametrize("added", [[], ["zyx"], ["my van"], ["\u4e2dmy"]])
@given(texts=TEXTS)
def test_the_ids_are_those_of_transformers(added, pretrained, tokenizer, texts):
    ours = tokenizer.with_words(added) if added else tokenizer
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=ours._backend, split_special_tokens=True
    )
    texts = ["my van", *texts]
    assert ours.ids(texts) == theirs(texts, add_special_tokens=False)["input_ids"]


def test_the_known_words_are_bounded_and_no_caller_can_change_them(pretrained, monkeypatch):
    monkeypatch.setattr(module, "_MOST_KNOWN_CHARACTERS", 100)
    tokenizer = ModelFolder(pretrained).tokenizer
    expected = list(tokenizer.ids(["van"])[0])
    tokenizer.ids(["van"])[0].clear()
    assert tokenizer.ids(["van"]) == [expected]
    for number in range(1000):
        tokenizer.ids([f"word{number}"])
    assert 0 < len(tokenizer._known) < 30
