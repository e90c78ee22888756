"""Near copies stay together, and a row that a model has learnt is in no score."""

import json
import random
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import close, topic_rows, write_csv

import bertie
from bertie.datasets.copies import copy_groups
from bertie.formats.tables.records import Record

MAIL = "the parcel with my new desk has still not come"
WORDS = [f"w{number}" for number in range(500)]


def are_copies(*records):
    return (
        len(set(copy_groups([Record(*r) if isinstance(r, tuple) else Record(r) for r in records])))
        == 1
    )


def noise_rows(count, seed):
    """Texts whose labels nothing tells."""
    generator = random.Random(seed)
    return [
        {"text": " ".join(generator.sample("abcdefghijklmnopqrstuvwxyz", 7)), "label": "ab"[n % 2]}
        for n in range(count)
    ]


@pytest.fixture
def finetune(embedder, tmp_path):
    def run(rows, out="out", **settings):
        return bertie.finetune(
            rows, tmp_path / out, **{"model": embedder, "method": "probe"} | settings
        )

    return run


@pytest.mark.parametrize(
    ("text", "copy"),
    [
        (MAIL, f"RE: FW: {MAIL.title()}."),
        (MAIL, f"Hello, {MAIL}. Thanks"),
        ("Hi, no parcel", "No parcel. Thank you, best regards"),
        ("where is it \U0001f621", "Hello, where is it \U0001f621 Thanks"),
        ("colis égaré", "Colis e\u0301gare\u0301."),
        ("我的包裹还没有送到请尽快处理", "回复\uff1a我的包裹还没有送到请尽快处理谢谢"),
        (" ".join(WORDS[:90]), " ".join([*WORDS[:40], "other", *WORDS[41:90]])),
        ((MAIL, "yes"), (f"Fwd: {MAIL}", "Yes!")),
    ],
)
def test_these_are_copies(text, copy):
    assert are_copies(text, copy)


@pytest.mark.parametrize(
    ("text", "other"),
    [
        ("the film is good", "the film is not good"),
        ("where is the parcel with my desk", "where is the parcel with my lamp"),
        ("great \U0001f600", "great \U0001f621"),
        (":)", ":("),
        ("hello", "thanks"),
        ("card not working", "virtual card not working"),
        (("who left", MAIL * 9), ("who came", MAIL * 9)),
    ],
)
def test_these_are_not(text, other):
    assert not are_copies(text, other)


@given(st.integers(0, 10**6))
def test_a_shared_footer_joins_no_texts_and_hides_no_copies(seed):
    generator, footer = random.Random(seed), " ".join(WORDS[400:])
    texts = [" ".join(generator.sample(WORDS[:400], 9)) for _ in range(40)]
    groups = copy_groups([Record(f"{start}{t} {footer}") for t in texts for start in ("", "RE: ")])
    assert groups.tolist() == np.arange(40).repeat(2).tolist()


def test_forwarded_copies_promise_nothing(finetune):
    forms = ("{}", "RE: {}", "FW: {}", "{}.")
    rows = [row | {"text": form.format(row["text"])} for form in forms for row in noise_rows(60, 0)]
    summary = finetune(rows).summary
    assert summary["estimate_low"] < 0.5 < summary["estimate_high"] < 0.8
    assert summary["estimate_high"] - summary["estimate_low"] > 0.2  # as for 60 rows
    assert "which are copies of 60" in summary["verdict"]


def test_a_test_file_never_changes_the_model(finetune):
    cancelling = [{"text": f"claim {word}", "label": "cancel"} for word in ("refused", "approved")]
    rows, fresh = topic_rows(30) + cancelling, topic_rows(12, seed=1)
    tested = [row | {"text": f"{row['text'].upper()}."} for row in cancelling] + fresh
    alone, model = finetune(rows, "alone"), finetune(rows, test=tested)
    assert len({(m.path / "model.safetensors").read_bytes() for m in (alone, model)}) == 1
    for scores in (model.summary["test"], model.evaluate(tested)):
        assert (scores["examples"], scores["overlap"]) == (12, 2)
        assert scores["accuracy"] == model.evaluate(fresh)["accuracy"]


def test_a_file_that_was_learnt_whole_gets_no_score(finetune):
    rows = topic_rows(30)
    model = finetune(rows, test=rows[:8])
    assert model.summary["test"] == {"examples": 0, "overlap": 8}
    assert "held-out rows" in model.summary["verdict"]
    with pytest.raises(bertie.InputError, match="has been learnt in training"):
        model.evaluate(rows)
    assert model.evaluate(rows, keep_overlap=True)["optimistic"]


def test_validation_rows_and_training_rows_are_apart(finetune, capsys):
    rows, others = topic_rows(30), topic_rows(12, seed=1)
    assert finetune(rows, "a", valid=rows[:3] + others).summary["valid"]["examples"] == 12
    assert "Left out 3 validation rows" in capsys.readouterr().err
    held = finetune(rows + others, "b", valid=others)
    assert close(held.predict("my van"), finetune(rows, "c", valid=others).predict("my van"))
    with pytest.raises(bertie.InputError, match="Every training row"):
        finetune(rows, "d", valid=rows)


def test_fingerprints_lie_beside_the_folder_and_follow_the_model(finetune, tmp_path, capsys):
    rows, fresh = topic_rows(30), topic_rows(12, seed=1)
    first = finetune(rows)
    assert not list(first.path.glob("*learnt*"))
    bertie.export(first, tmp_path / "export")
    updated = finetune(topic_rows(30, seed=2), "updated", model=first.path)
    renamed = first.path.rename(tmp_path / "renamed")
    for model in (renamed, tmp_path / "export", updated):
        assert bertie.evaluate(model, rows + fresh)["overlap"] == 30

    shared = shutil.copytree(renamed, tmp_path / "elsewhere/out")
    shutil.copy(
        tmp_path / "updated-learnt.safetensors", tmp_path / "elsewhere/out-learnt.safetensors"
    )
    assert "overlap" not in bertie.evaluate(shared, rows + fresh)
    assert "Could not check whether" in capsys.readouterr().err


def test_a_gate_is_not_passed_by_learning_the_test(finetune, cli, tmp_path):
    rows, leaked = noise_rows(40, 0), noise_rows(40, 1)
    old, new = finetune(rows, "old"), finetune(rows + leaked * 3, "new")
    file = write_csv(tmp_path / "test.csv", rows[:5] + leaked + noise_rows(20, 2))
    for pair in ((new, old), (old, new)):
        found = json.loads(
            cli("evaluate", pair[0].path, file, "--against", pair[1].path, "--json")[1]
        )
        assert (found["examples"], found["overlap"], found["verdict"]) == (20, 45, "same")


def test_copies_of_one_text_do_not_tell_two_models_apart(finetune):
    rows = topic_rows(60)
    wrong = [row | {"label": "bug"} if "refund" in row["text"] else row for row in rows]
    wrong += [{"text": f"refund refund {n}", "label": "bug"} for n in ("today", "again", "please")]
    tested = [row for row in topic_rows(30, seed=1) if "refund" not in row["text"]]
    tested += [{"text": "ada saw a refund refund", "label": "billing"}] * 12
    found = finetune(rows).evaluate(tested, against=finetune(wrong, "old"))
    assert (found["fixed"] >= 12, found["verdict"]) == (True, "same")


def test_learnt_queries_leave_an_embedders_score(embedder, tmp_path):
    rows = [{"query": row["text"], "positive": f"help {n}"} for n, row in enumerate(topic_rows(30))]
    settings = {"model": embedder, "max_steps": 1, "valid_share": 0}
    model = bertie.finetune(rows[:20], tmp_path / "out", test=rows[14:], **settings)
    for scores in (model.summary["test"], model.evaluate(rows[14:])):
        assert (scores["examples"], scores["overlap"]) == (10, 6)


def test_the_papers_recipe_keeps_a_published_split(finetune, capsys):
    rows = topic_rows(32)
    model = finetune(rows, method="full", recipe="paper", test=rows[:8])
    assert model.summary["test"]["optimistic"]
    assert "Left out" not in capsys.readouterr().err
