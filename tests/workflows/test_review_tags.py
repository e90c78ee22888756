import csv
import json

import pytest
from support import entities_in, json_lines, topic_rows, write_csv
from task_data import tag_rows, word_rows

import bertie


def first_with(rows, name, after=0):
    return next(n for n, row in enumerate(rows) if name in row["text"] and n > after)


@pytest.fixture(scope="module")
def slips():
    """Rows with one slip of each kind, and twenty that nobody has labelled."""
    rows = tag_rows(170)
    lines = {"wrong type": first_with(rows, "oslo"), "missed": first_with(rows, "ada", 20)}
    lines["wrong bounds"] = first_with(rows, "acme ltd", 40)
    rows[lines["wrong type"]]["entities"][0]["label"] = "PER"
    rows[lines["missed"]]["entities"] = []
    rows[lines["wrong bounds"]]["entities"][0]["end"] -= 4
    return rows[:150] + [{"text": row["text"], "entities": None} for row in rows[150:]], lines


def test_each_kind_of_slip_is_found_named_and_corrected(slips, pretrained):
    (rows, lines), truth = slips, tag_rows(170)
    found = bertie.review(rows, model=pretrained, top_k=4)
    assert {row["faults"][0].partition(":")[0]: row["line"] - 1 for row in found[:3]} == lines
    assert [(row["reason"], row["label"]) for row in found[-4:]] == [("label-next", None)] * 4
    for row in (*found[:3], *found[-4:]):
        places = [{k: v for k, v in entity.items() if k != "text"} for entity in row["suggested"]]
        assert places == truth[row["line"] - 1]["entities"]
    assert all(0 < row["score"] < 1 for row in found)


@pytest.mark.parametrize("as_words", [False, True])
def test_a_sheet_with_its_suggestions_pasted_in_is_a_training_file(as_words, pretrained, tmp_path):
    rows, label = (word_rows(100), "tags") if as_words else (tag_rows(100), "entities")
    truth, wrong = sorted(entities_in(rows)), first_with(tag_rows(100), "oslo")
    if as_words:
        rows[wrong]["tags"] = [tag.replace("LOC", "PER") for tag in rows[wrong]["tags"]]
    else:
        rows[wrong]["entities"][0]["label"] = "PER"
    sheet, more = tmp_path / "sheet.csv", ["we saw ada today please", "my van is help again we"]
    bertie.review(rows, model=pretrained, unlabelled=more, out=sheet)
    assert len(entities_in(sheet)) == 100  # the new rows are not taken to have no entity

    with sheet.open(encoding="utf-8-sig", newline="") as file:
        cells = list(csv.DictReader(file))
    assert "wrong type: 'oslo' may be LOC, not PER" in cells[0]["reason"]
    for row in (
        cells[0],
        next(row for row in cells if "label-next" in row["reason"] and "ada" in str(row)),
    ):
        row[label] = row["suggested"]
    write_csv(sheet, cells)
    assert sorted(entities_in(sheet)) == sorted([*truth, [("ada", "PER")]])
    model = bertie.finetune(sheet, tmp_path / "out", model=pretrained, method="probe")
    assert model.summary["valid"]["examples"] == 101


def test_a_sheet_keeps_rows_without_entities_and_all_that_else_the_file_says(pretrained, tmp_path):
    rows = [
        {"id": n, "text": row["text"], "entities": json.dumps([row["entities"][0] | {"kb": "Q1"}])}
        for n, row in enumerate(tag_rows(40))
    ]
    rows += [{"id": 99, "text": row["text"], "entities": ""} for row in topic_rows(12)]
    file, sheet = write_csv(tmp_path / "in.csv", rows), tmp_path / "sheet.csv"
    bertie.review(file, model=pretrained, out=sheet, empty_labels="none-apply")
    assert sorted(entities_in(sheet)) == sorted([*entities_in(tag_rows(40)), *[[]] * 12])
    assert sheet.read_text().count("Q1") == 40

    rows = [
        {"source": "mail", "text": " ".join(r["words"]), "tags": r["tags"]} for r in word_rows(20)
    ]
    bertie.review(rows, model=pretrained, out=sheet, overwrite=True)
    assert sheet.read_text().count("mail") == 20
    assert sorted(entities_in(sheet)) == sorted(entities_in(word_rows(20)))


def test_a_conll_file_gets_comments_and_reads_as_it_did(pretrained, write, tmp_path, cli):
    rows, wrong = word_rows(100), first_with(tag_rows(100), "oslo")
    rows[wrong]["tags"] = [tag.replace("LOC", "PER") for tag in rows[wrong]["tags"]]
    lines = ("".join(f"{w} {t}\n" for w, t in zip(*row.values(), strict=True)) for row in rows)
    file, out = write("in.conll", "\n".join(lines)), tmp_path / "out.conll"
    code, printed, _ = cli("review", file, "--model", pretrained, "--out", out, "--json")
    assert (code, json_lines(printed)[0]["text"]) == (0, " ".join(rows[wrong]["words"]))
    assert "# review = wrong type: 'oslo' may be LOC, not PER\n" in out.read_text()
    assert entities_in(out) == entities_in(file)
    more = write("more.txt", "a new text\n")
    code, _, said = cli("review", file, "--unlabelled", more, "--out", tmp_path / "b.conll")
    assert (code, "no place for rows" in said) == (2, True)


def test_with_hardly_any_tags_the_rows_to_label_are_only_varied(pretrained):
    rows = tag_rows(3) + [{"text": row["text"], "entities": None} for row in topic_rows(30)]
    found = bertie.review(rows, model=pretrained, top_k=5)
    assert [(row["reason"], row["suggested"]) for row in found] == [("label-next", None)] * 5


@pytest.mark.parametrize(
    ("other", "meaning", "learnt"),
    [
        ([[0, 3, "PER"]], "none-apply", 3),
        ([], None, 2),
        ([], "none-apply", 3),
        ([[0, 3, "PER"]], "unlabelled", 2),
    ],
)
def test_an_empty_cell_is_what_the_flag_says_or_else_unlabelled_beside_empty_lists(
    other, meaning, learnt, pretrained
):
    cells = ([[0, 3, "PER"]], other, None)
    rows = [{"text": f"ada saw {n}", "entities": cell} for n, cell in enumerate(cells)]
    found = bertie.check(rows, model=pretrained, empty_labels=meaning)
    assert (found["examples"], found["unlabelled"]) == (learnt, 3 - learnt)
