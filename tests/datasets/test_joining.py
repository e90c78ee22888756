"""Several training files, and predictions among them."""

import csv
import json

import pandas
import pytest
from support import json_lines, topic_rows, write_csv
from task_data import tag_rows

import bertie


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def test_two_files_give_the_model_that_their_joined_rows_give(embedder, tmp_path, cli):
    rows = topic_rows(90)
    first = write_csv(
        tmp_path / "may.csv", [{"Body": r["text"], "Team": r["label"]} for r in rows[:60]]
    )
    second = write_lines(
        tmp_path / "june.jsonl", [r | {"label": r["label"].title() + " "} for r in rows[60:]]
    )
    flags = ["--model", embedder, "--method", "probe", "--json"]
    code, printed, _ = cli(
        "finetune", first, second, "--label", "Team", "--out", tmp_path / "two", *flags
    )
    assert (
        cli("finetune", write_csv(tmp_path / "all.csv", rows), "--out", tmp_path / "one", *flags)[0]
        == code
        == 0
    )
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("one", "two")]
    assert weights[0] == weights[1]
    files = json.loads(printed)["files"]
    assert [(f["file"], f["examples"], f["labels"]["bug"]) for f in files] == [
        ("may.csv", 60, 20),
        ("june.jsonl", 30, 10),
    ]
    assert str(tmp_path) not in (tmp_path / "two/run.json").read_text()


def test_the_later_file_wins_and_messages_name_the_files(pretrained, tmp_path, cli):
    rows = topic_rows(30)
    first = write_csv(tmp_path / "a.csv", rows)
    second = write_csv(
        tmp_path / "b.csv", [rows[0], {"text": rows[1]["text"].upper(), "label": "new"}]
    )
    code, printed, said = cli("check", first, second, "--model", pretrained, "--json")
    found = json.loads(printed)
    assert (code, found["examples"], found["relabelled"], found["conflicts"]) == (0, 31, 1, 0)
    assert found["labels"]["new"] == 1
    assert f"line 3 of {second} does over line 3 of {first}" in said
    assert f"as on line 2 of {first} and line 2 of {second}" in said

    second.write_text("text,label\nfine,bug\n,bug\n")
    for verb in (["check"], ["finetune", "--out", tmp_path / "out"]):
        code, _, said = cli(*verb, first, second, "--model", pretrained)
        assert (code, f"{second} has 1 bad row:\n  line 3" in said) == (2, True)


def test_tagged_files_join_across_formats_and_spellings(pretrained, write):
    found = bertie.check(
        [tag_rows(40), write("b.conll", "we O\nsaw O\nparis B-loc\n")], model=pretrained
    )
    assert (found["examples"], set(found["labels"])) == (41, {"LOC", "ORG", "PER"})


def test_pairs_do_not_join_single_texts(pretrained):
    pairs = [row | {"text_pair": "help"} for row in topic_rows(9)]
    with pytest.raises(bertie.InputError, match="table 1 has pairs, and table 2 single texts"):
        bertie.check([pairs, topic_rows(9)], model=pretrained)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize("own_column", [None, "label", "Team"])
def test_of_predictions_only_what_a_person_has_checked_is_learnt(
    suffix, own_column, probe, pretrained, tmp_path
):
    name = own_column or "label"
    first, file = (
        [{"text": r["text"], name: r["label"]} for r in topic_rows(30)],
        tmp_path / f"p{suffix}",
    )
    inbox = [
        {"text": row["text"]} | ({own_column: ""} if own_column else {})
        for row in topic_rows(12, 5)
    ]
    if own_column:
        inbox[0][own_column] = "given"
    probe.predict(inbox, out=file, review_below=1)  # so that every row is flagged
    assert bertie.check([first, file], model=pretrained)["examples"] == 30 + bool(own_column)

    text = file.read_text(encoding="utf-8-sig")
    rows = json_lines(text) if suffix == ".jsonl" else list(csv.DictReader(text.splitlines()))
    rows = [row | {"checked": "x" if n == 2 else ""} for n, row in enumerate(rows)]
    rows[1]["predicted_label" if own_column == "label" else "label"] = "corrected"
    (write_lines if suffix == ".jsonl" else write_csv)(file, rows)
    found = bertie.check([first, file], model=pretrained)
    assert found["examples"] == 32 + bool(own_column)
    assert found["labels"]["corrected"] == 1


@pytest.mark.parametrize(
    "tidy",
    [
        lambda frame: frame,
        lambda frame: frame.drop(columns=["truncated", "empty"]),
        lambda frame: frame[frame.columns[::-1]],
        lambda frame: frame.assign(checked="?"),
    ],
)
@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_guesses_alone_are_refused_however_the_file_was_tidied(tidy, suffix, probe, tmp_path):
    file = tmp_path / f"p{suffix}"
    probe.predict([row["text"] for row in topic_rows(12)], out=file)
    frame = pandas.read_csv(file) if suffix == ".csv" else pandas.read_json(file, lines=True)
    tidy(frame).to_parquet(tmp_path / "p.parquet")  # which gives every row's scores in one order
    with pytest.raises(bertie.InputError, match="No row has a label from a person"):
        bertie.finetune(tmp_path / "p.parquet", tmp_path / "out", model=probe.path)
    with pytest.raises(bertie.InputError, match="their own column is gone"):
        bertie.check(frame.rename(columns={"label": "category"}), model=probe.path)


def test_a_named_label_is_not_replaced_by_any_column_of_a_later_file(pretrained):
    later = [{"text": row["text"], "channel": row["label"][0]} for row in topic_rows(12)]
    with pytest.raises(bertie.InputError, match="no column 'label'"):
        bertie.check([topic_rows(12), later], label="label", model=pretrained)


def test_a_later_file_may_add_a_column_of_flags(pretrained):
    first = [
        {"text": row["text"], "a": n % 2, "b": n % 3 // 2} for n, row in enumerate(topic_rows(12))
    ]
    later = [row | {"text": row["text"] + " too", "c": n % 2} for n, row in enumerate(first)]
    assert bertie.check([first, later], model=pretrained)["labels"]["c"] == 6


def with_only(kind, rows):
    return [row | {"entities": [e for e in row["entities"] if e["label"] == kind]} for row in rows]


def two_types(numbers):
    spans = [{"start": 0, "end": 3, "label": "PER"}, {"start": 8, "end": 12, "label": "LOC"}]
    return [{"text": f"ada saw oslo on day {n}", "entities": spans} for n in numbers]


def test_files_that_each_tag_one_type_give_their_shared_texts_both(pretrained):
    rows = two_types(range(20))
    found = bertie.check([with_only("PER", rows), with_only("LOC", rows)], model=pretrained)
    assert (found["examples"], found["relabelled"]) == (20, 0)
    assert found["labels"] == {"PER": 20, "LOC": 20}


def test_on_other_texts_they_would_teach_that_a_type_is_no_entity(pretrained):
    files = [with_only("PER", two_types(range(20))), with_only("LOC", two_types(range(20, 40)))]
    with pytest.raises(bertie.InputError, match=r"table 2 has no 'PER'.*table 1 has no 'LOC'"):
        bertie.check(files, model=pretrained)


def test_a_correction_in_one_column_leaves_the_others(pretrained):
    first = [row | {"urgent": ["yes", "no"][n % 2]} for n, row in enumerate(topic_rows(12))]
    later = [{"text": row["text"], "label": "new"} for row in first[:4]]
    found = bertie.check([first, later], label=["label", "urgent"], model=pretrained)
    counts = [found["labels"][name] for name in ("label=new", "urgent=yes", "urgent=no")]
    assert (found["examples"], counts) == (12, [4, 6, 6])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([{"text_pair": "help"}] * 4, "has pairs"),
        ([{"label": "bug,billing"}, {"label": "bug"}], "task='classify' or task='multilabel'"),
        ([{"label": 0}, {"label": 1}], "they share none"),
    ],
)
def test_files_that_disagree_are_refused_in_either_order(changes, message, order, pretrained):
    other = [row | change for row, change in zip(topic_rows(4, 9), changes, strict=False)]
    with pytest.raises(bertie.InputError, match=message):
        bertie.check([topic_rows(12), other][::order], model=pretrained)


@pytest.mark.parametrize("order", [1, -1])
def test_single_classes_are_sets_beside_a_file_of_sets(order, pretrained):
    sets = [row | {"label": ["bug", "billing"]} for row in topic_rows(4, 9)]
    assert bertie.check([topic_rows(12), sets][::order], model=pretrained)["task"] == "multilabel"


def test_each_class_may_have_a_file_of_its_own(pretrained):
    files = [topic_rows(12)[n::3] for n in range(3)]
    assert len(bertie.check(files, model=pretrained)["labels"]) == 3


def test_labels_that_a_later_file_replaced_are_said_to_be(classifier, tmp_path):
    renamed = [row | {"label": row["label"] + "s"} for row in topic_rows(12)]
    with pytest.raises(bertie.InputError, match="A later file replaced the labels"):
        bertie.finetune([topic_rows(12), renamed], tmp_path, model=classifier.path)
