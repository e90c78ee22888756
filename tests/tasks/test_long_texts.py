import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bertie
from bertie.tasks.classify import Classify
from bertie.tasks.sequences.windows import fit_to_length, read_each_once

CLAIMS = ["the van " * 300 + f"claim {verdict}" for verdict in ("approved", "refused")]


def test_texts_that_differ_only_at_the_end(trained):
    regressor = trained("regress")
    for how, differ, flagged in [
        ("cut", False, True),
        ("head-tail", True, True),
        ("windows", True, None),
    ]:
        for results, key in [
            (regressor.predict([("help", claim) for claim in CLAIMS], long_text=how), "value"),
            (regressor.embed(CLAIMS, long_text=how, details=True), "embedding"),
        ]:
            assert (np.abs(results[0][key] - results[1][key]).max() > 1e-6) == differ
            assert [result.get("truncated") for result in results] == [flagged] * 2


@pytest.mark.parametrize("how", ["head-tail", "windows"])
def test_training_learns_from_the_end_and_the_model_remembers_how(how, pretrained, tmp_path):
    rows = [
        {"text": "the van " * (20 + n) + f"claim {verdict}", "label": verdict}
        for n in range(4)
        for verdict in ("approved", "refused")
    ]
    settings = {"max_length": 24, "long_text": how, "lr": 5e-3, "max_steps": 120, "batch_size": 16}
    scores = bertie.finetune(rows, tmp_path, model=pretrained, **settings).evaluate(
        rows, keep_overlap=True
    )
    assert (scores["accuracy"], scores.get("truncated")) == (1, 8 if how == "head-tail" else None)


@given(
    st.integers(0, 90),
    st.none() | st.integers(0, 90),
    st.integers(8, 40),
    st.none() | st.integers(1, 6),
)
def test_windows_fit_and_flag_exactly_when_they_lose_a_token(
    tokenizer, first, second, limit, stride
):
    part = (
        list(range(200, 200 + first)),
        None if second is None else list(range(300, 300 + second)),
    )
    task = Classify(max_length=limit, long_text="windows", stride=stride)
    parts, truncated = fit_to_length(part, task, tokenizer)
    assert all(len(tokenizer.sequence(*window, {})) <= limit for window in parts)
    seen = {token for window in parts for side in window for token in side or ()}
    assert truncated == (len(seen) < first + (second or 0))

    whole = tokenizer.sequence(*part, {}).ids
    sequences, places, _ = read_each_once(part, np.ones(len(whole), bool), "x", task, tokenizer)
    assert [i for s in sequences for i in s.ids[s.rows["x"]]] == whole[places].tolist()
    assert len(set(places)) == len(places) == len(seen) + (2 if second is None else 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_length": 1024}, "512 positions"),
        ({"long_text": "windows", "max_length": 64, "stride": 63}, "would skip tokens"),
        ({"stride": 8, "long_text": "cut"}, "Add long_text='windows'"),
    ],
)
def test_impossible_lengths_are_refused(settings, message, classifier):
    with pytest.raises(bertie.InputError, match=message):
        classifier.predict("van", **settings)
