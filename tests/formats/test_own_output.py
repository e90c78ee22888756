"""A model's guess is never taken for a label, and a person's work is never lost."""

import csv
import json
import shutil
from pathlib import Path

import pandas
import pytest
import writers
from support import read_labelled, topic_rows, write_csv
from task_data import ROWS, tag_rows, word_rows

import bertie
from bertie.settings import ReadSettings

STORED = Path(__file__).parents[1] / "stored/3"
# For each task: its answer's column, what a person types there, and the label that this is.
CORRECTIONS = {
    "classify": ("label", "new", "new"),
    "multilabel": ("labels", "new, bug", ("bug", "new")),
    "regress": ("value", "99", 99),
    "tag": ("entities", '[{"text": "zed", "label": "NEW"}]', [(0, 3, "NEW")]),
    "qa": ("answer", "zed", [("zed", 0)]),
    "choice": ("choice", "2", 2),
}


def labels_in(source, **settings):
    return [r.label for r in read_labelled(source, ReadSettings(**settings))[1].records]


def rows_in(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def inputs_for(task):
    texts = [f"zed saw {name} today" for name in ("oslo", "ada", "van", "crash", "invoice")]
    if task == "qa":
        return [{"question": "where", "context": text} for text in texts]
    more = {"choice": {"choices": ["invoice", "the", "my"]}, "regress": {"text_pair": "help"}}
    return [{"text": text, **more.get(task, {})} for text in texts]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl", ".parquet"])
@pytest.mark.parametrize("task", ROWS)
def test_only_corrected_and_confirmed_rows_have_labels(task, suffix, trained, tmp_path):
    file, (column, typed, label) = tmp_path / f"p{suffix}", CORRECTIONS[task]
    trained(task).predict(inputs_for(task), out=file)
    with pytest.raises(bertie.InputError, match="No row has a label from a person"):
        trained(task).evaluate(file)
    opened = {".csv": pandas.read_csv, ".xlsx": pandas.read_excel, ".parquet": pandas.read_parquet}
    frame = opened[suffix](file) if suffix in opened else pandas.read_json(file, lines=True)
    frame = frame.astype(object).assign(checked=["", "", "no", "Yes", ""])
    frame.loc[1, column] = typed
    found = read_labelled(frame, ReadSettings())
    assert (found[0].name, [r.line for r in found[1].records]) == (task, [2, 4])
    assert found[1].records[0].label == label


@pytest.mark.parametrize("name", ["p.csv", "p.xlsx", "p.jsonl", "p.parquet"])
def test_an_earlier_result_is_replaced_only_while_it_is_unchanged(name, classifier, tmp_path):
    out = tmp_path / name
    for texts in (["my van"], ["a crash", "my van"]):
        classifier.predict(texts, out=out)
    changed = out.read_bytes() + b" "
    out.write_bytes(changed)
    with pytest.raises(bertie.InputError, match=r"has been changed.*overwrite"):
        classifier.predict(["my van"], out=out)
    assert out.read_bytes() == changed
    classifier.predict(["my van"], out=out, overwrite=True)


def test_a_change_shows_even_if_the_file_keeps_its_time(classifier, tmp_path):
    classifier.predict(["my van"], out=(out := tmp_path / "p.csv"))
    shutil.copy2(out, earlier := tmp_path / "earlier.csv")
    out.write_bytes(out.read_bytes().replace(b"van", b"car"))
    shutil.copystat(earlier, out)
    with pytest.raises(bertie.InputError, match="overwrite"):
        classifier.predict(["my van"], out=out)


@pytest.fixture
def guesses(classifier, tmp_path):
    classifier.predict([{"text": row["text"]} for row in topic_rows(8)], out=tmp_path / "p.csv")
    return rows_in(tmp_path / "p.csv")


@pytest.mark.parametrize("mark", ["todo", "incorrect", "unsure", "\u2717", "skip"])
def test_only_a_plain_yes_confirms(mark, guesses):
    rows = [row | {"checked": {1: "x", 2: mark}.get(n, "")} for n, row in enumerate(guesses)]
    with pytest.raises(bertie.InputError, match=f"line 3: '{mark}'"):
        labels_in(rows)


@pytest.mark.parametrize("tidy", [str.upper, lambda name: name.replace("_", " ").title()])
def test_the_header_may_be_respelt(tidy, guesses):
    guesses[2]["label"] = "new"
    assert labels_in([{tidy(k): v for k, v in row.items()} for row in guesses]) == ["new"]


def test_a_sheet_may_be_cut_down_to_its_label_and_its_guess(guesses):
    guesses[2]["label"] = "new"
    assert labels_in([{k: r[k] for k in ("text", "label", "guess")} for r in guesses]) == ["new"]


def test_predictions_of_predictions_keep_only_the_corrections(guesses, classifier, tmp_path):
    guesses[2]["label"] = "first"
    classifier.predict(guesses, out=tmp_path / "again.csv")
    again = rows_in(tmp_path / "again.csv")
    again[5]["predicted_label"] = "second"
    assert labels_in(again) == ["first", "second"]


def test_without_the_guess_a_mark_is_asked_for(guesses):
    rows = [{k: v for k, v in row.items() if k != "guess"} | {"review": True} for row in guesses]
    with pytest.raises(bertie.InputError, match="Add a column 'checked'"):
        labels_in(rows)
    assert len(labels_in([row | {"checked": n < 3} for n, row in enumerate(rows)])) == 3


@pytest.mark.parametrize("task", [task for task in ROWS if task != "classify"])
def test_the_sheets_of_release_three_give_what_a_person_confirms(task):
    rows = rows_in(STORED / f"predictions-{task}.csv")
    with pytest.raises(bertie.InputError, match="Add a column 'checked'"):
        labels_in(rows)
    found = read_labelled([rows[0] | {"checked": "x"}, *rows[1:]], ReadSettings())
    assert (found[0].name, len(found[1].records)) == (task, 1)


def test_in_those_sheets_a_typed_number_or_entity_shows():
    numbers, tagged = (rows_in(STORED / f"predictions-{task}.csv") for task in ("regress", "tag"))
    assert labels_in([numbers[0] | {"value": "99"}, numbers[1]]) == [99]
    typed = tagged[0] | {"entities": '[{"text": "a", "label": "X"}]'}
    assert labels_in([typed, tagged[1]]) == [[(0, 1, "X")]]


def test_a_column_that_a_spreadsheet_has_rounded_is_not_corrected(trained, tmp_path):
    trained("regress").predict(inputs_for("regress"), out=tmp_path / "p.csv")
    rows = [row | {"value": f"{float(row['value']):.1f}"} for row in rows_in(tmp_path / "p.csv")]
    rows[3]["value"] = "9.5"
    assert labels_in(rows) == [9.5]


def test_a_text_called_review_stays_beside_the_predictions(classifier, tmp_path):
    classifier.predict([{"review": row["text"]} for row in topic_rows(4)], out=tmp_path / "p.csv")
    rows = [row | {"checked": "x"} for row in rows_in(tmp_path / "p.csv")]
    records = read_labelled(rows, ReadSettings())[1].records
    assert [record.text for record in records] == [row["text"] for row in topic_rows(4)]


def test_a_list_of_words_is_corrected_in_its_tags(trained, tmp_path):
    words = [{"words": row["words"]} for row in word_rows(4)]
    trained("tag").predict(words, out=tmp_path / "p.csv")
    rows = rows_in(tmp_path / "p.csv")
    rows[0]["tags"] = json.dumps(["B-NEW"] + ["O"] * (len(words[0]["words"]) - 1))
    assert [[span.label for span in spans] for spans in labels_in(rows)] == [["NEW"]]
    rows[1]["entities"] = '[{"text": "the", "label": "NEW"}]'
    with pytest.raises(bertie.BadRowsError, match=r"line 2: .*correct its tags"):
        labels_in(rows)


def test_what_comes_back_from_doccano_is_learnt_where_it_was_changed(trained, tmp_path):
    trained("tag").predict(inputs_for("tag"), out=tmp_path / "d.jsonl", format="doccano")
    lines = (tmp_path / "d.jsonl").read_text().splitlines()
    rows = [{"id": n, **json.loads(line), "Comments": []} for n, line in enumerate(lines)]
    rows[2]["label"] = [[0, 3, "PER"]]
    assert labels_in(rows) == [[(0, 3, "PER")]]


def test_label_studios_predictions_are_not_its_annotations():
    tasks = writers.TAGGED["studio.json"]([(["we", "saw", "oslo"], ["O", "O", "B-LOC"])] * 3)
    first, *rest = json.loads(tasks)
    guessed = [task | {"annotations": [], "predictions": task["annotations"]} for task in rest]
    assert labels_in([first, *guessed]) == [[(7, 11, "LOC")]]
    with pytest.raises(bertie.InputError, match="No row has a label from a person"):
        labels_in(guessed)


@pytest.mark.parametrize("untouched", [[], None])
def test_untouched_documents_are_asked_about(untouched, tmp_path):
    rows = [
        {"id": n, "text": row["text"], "label": row["entities"] if n < 8 else untouched}
        for n, row in enumerate(tag_rows(40))
    ]
    if untouched is None:
        rows = write_csv(tmp_path / "a.csv", [r | {"label": r["label"] or ""} for r in rows])
    with pytest.raises(bertie.InputError, match=r"32 rows with an empty label.*empty_labels"):
        labels_in(rows)
    assert len(labels_in(rows, empty_labels="none-apply")) == 40
    settings = ReadSettings(empty_labels="unlabelled")
    assert len(read_labelled(rows, settings, partly=True)[1].records) == 8


def test_marks_that_the_input_had_confirm_no_guess(probe, tmp_path):
    rows = [{"text": row["text"], "checked": "yes"} for row in topic_rows(9)]
    probe.predict(input=write_csv(tmp_path / "in.csv", rows), out=tmp_path / "out.csv")
    with pytest.raises(bertie.InputError, match="No row has a label from a person"):
        labels_in(tmp_path / "out.csv")
    rows = rows_in(tmp_path / "out.csv")
    rows[0]["predicted_checked"] = "yes"
    assert labels_in(write_csv(tmp_path / "seen.csv", rows)) == [rows[0]["label"]]


def test_score_and_evaluate_read_the_same_rows(probe, tmp_path):
    rows = [
        row | {"split": "train" if n % 3 else "test"} for n, row in enumerate(topic_rows(30, 7))
    ]
    gold, out = write_csv(tmp_path / "gold.csv", rows), tmp_path / "out.csv"
    probe.predict(input=gold, out=out)
    assert bertie.score(gold, out)["examples"] == probe.evaluate(gold)["examples"] == 10

    probe.predict([row["text"] for row in rows], out=out)
    corrected = [row | {"checked": "x" * (n < 3)} for n, row in enumerate(rows_in(out))]
    assert bertie.score(write_csv(gold, corrected), out)["examples"] == 3


def test_a_sheet_from_review_keeps_every_split(embedder, tmp_path):
    rows = [row | {"split": "train" if n % 2 else "test"} for n, row in enumerate(topic_rows(30))]
    bertie.review(rows, model=embedder, out=tmp_path / "sheet.csv")
    assert len(rows_in(tmp_path / "sheet.csv")) == 30


def test_departments_are_no_splits():
    teams = ["Development", "Training", "Testing"]
    assert len(labels_in([r | {"team": teams[n % 3]} for n, r in enumerate(topic_rows(30))])) == 30
