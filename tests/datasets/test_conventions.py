"""Readings that could go either way, and the net under them."""

import json
import subprocess
import sys

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet
from support import read_labelled, topic_rows

import bertie
from bertie.settings import ReadSettings
from bertie.workflows.reports.tables import lookalikes


def read(source, **options):
    kind, dataset = read_labelled(source, ReadSettings(**options), partly=True)
    return kind.name, [record.label for record in dataset.records]


def labelled(*labels):
    return [{"text": f"text number {n}", "label": label} for n, label in enumerate(labels)]


@pytest.mark.parametrize("style", [list, str, lambda flags: " ".join(map(str, flags))])
def test_multi_hot_rows_are_sets_of_labels_named_by_position(style):
    rows = labelled(*map(style, [[0, 0, 1], [1, 1, 0], [0, 0, 0]]))
    assert read(rows) == ("multilabel", [("2",), ("0", "1"), ()])


@pytest.mark.parametrize(
    ("labels", "kept", "said"),
    [
        (["entailment", "neutral", "contradiction", "-", "-"], 3, "2 rows marked '-'"),
        ([-1, 0, 1, 1], 4, "4 rows"),
        (["+", "-", "+"], 3, "3 rows"),
        ([-2, -1, 0, 1, 2], 5, "5 rows"),
    ],
)
def test_a_mark_for_no_label_is_no_class(labels, kept, said, capsys):
    assert len(read(labelled(*labels))[1]) == kept
    assert said in capsys.readouterr().err
    assert len(read(labelled(*labels), missing_label="none")[1]) == len(labels)


@pytest.mark.parametrize(
    ("labels", "mark"), [([0, 1, 2, -1, -1], "-1"), (["a", "b", "c", "-", "-"], "-")]
)
def test_a_mark_that_may_be_a_class_is_asked_about(labels, mark):
    with pytest.raises(bertie.InputError, match=f"missing_label='none'.*missing_label='{mark}'"):
        read(labelled(*labels))
    assert len(read(labelled(*labels), missing_label=mark)[1]) == 3
    assert len(read(labelled(*labels), missing_label="none")[1]) == 5


def test_the_layout_of_snli_needs_no_flag():
    rows = [{"premise": "a van", "hypothesis": "a car", "label": n} for n in (0, 1, 2, -1)]
    assert read(rows) == ("classify", ["0", "1", "2"])


@pytest.mark.parametrize(
    "rows",
    [
        labelled("a,b", "a", "b", ""),
        [{"text": "my van", "a": a, "b": b} for a, b in [(1, 1), (1, 0), (0, 1), ("", "")]],
    ],
)
def test_an_empty_cell_among_sets_of_labels_is_asked_about(rows):
    with pytest.raises(bertie.InputError, match=r"line 4.*'none-apply'.*'unlabelled'"):
        read(rows)
    sets = [("a", "b"), ("a",), ("b",)]
    assert read(rows, empty_labels="none-apply") == ("multilabel", [*sets, ()])
    assert read(rows, empty_labels="unlabelled") == ("multilabel", sets)


def test_a_model_remembers_how_its_file_marked_no_label(pretrained, tmp_path):
    model = bertie.finetune(
        labelled(0, 1, 2, -1), tmp_path, model=pretrained, max_steps=1, missing_label="-1"
    )
    assert model.evaluate(labelled(0, 1, -1), keep_overlap=True)["examples"] == 2


@pytest.mark.parametrize("options", [{}, {"text": "anchor"}])
def test_anchors_and_positives_are_never_classes(options, pretrained):
    rows = [{"anchor": f"where {n}", "positive": f"there {n}"} for n in range(4)]
    assert bertie.check(rows, model=pretrained, **options)["queries"] == 4
    with pytest.raises(bertie.InputError, match="embedding model"):
        read(rows, task="classify", **options)


@pytest.mark.parametrize(
    ("rows", "task", "message"),
    [
        (labelled(*(f"a reply of many words {n}" for n in range(5))), "classify", "new label"),
        (labelled("{'topic': 'a'}", "{'topic': 'b'}"), "classify", "part of a list"),
        (labelled("O B-PER", "O O", "B-LOC O"), "classify", "tags of words"),
        ([{"text": n, "label": "ab"[n % 2]} for n in range(6)], "classify", "texts are numbers"),
        (
            [{"tokens": list("12345"), "tags": ["O", "O", "O", "B-X", "O"]}],
            "tag",
            "words are numbers",
        ),
        ([{"tokens": ["Mira", "left"], "tags": [3, 0]}], "tag", "tags are numbers"),
        (
            [{"text": f"Ada left {n}", "entities": "PERSON: Ada"} for n in range(4)],
            "classify",
            "look like entities",
        ),
    ],
)
def test_an_absurd_reading_stops_until_the_task_is_named(rows, task, message):
    with pytest.raises(bertie.InputError, match=f"{message}.*add task='{task}'"):
        read(rows)
    assert read(rows, task=task)[0] == task


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Siparişim hâlâ gelmedi, çok geç kaldı ve yanlış ürün gönderilmiş", "cp1254"),  # noqa: RUF001
        ("Przesyłka zaginęła, a faktura ma złą kwotę i błędną datę", "cp1250"),
        ("Посылка так и не пришла, верните деньги", "cp1251"),
    ],
)
def test_legacy_encodings_give_the_right_letters(text, encoding, write):
    path = write("a.tsv", f"text\tlabel\n{text}\ta\nok\tb\n", encoding)
    assert read_labelled(path, ReadSettings())[1].records[0].text == text


def test_an_accent_late_in_a_large_file_is_found(write):
    path = write(
        "a.csv", "text,label\n" + "my van is late,a\n" * 20_000 + "the café is shut,b\n", "cp1252"
    )
    assert read_labelled(path, ReadSettings())[1].records[-1].text == "the café is shut"


def test_a_point_groups_thousands_where_the_file_has_decimal_commas(write):
    rows = "text;weight;label\na van;1,85;12.500\na car;1,4;3.200\na moped;0,09;950\n"
    assert read(write("a.csv", rows)) == ("regress", [12_500, 3200, 950])
    with pytest.raises(bertie.InputError, match=r"'12\.500' could have"):
        read(write("a.tsv", rows.replace(";", "\t")))


@pytest.mark.parametrize(
    "rows",
    [
        "text;label\na van;1.200\na car;3.200\n",
        "text,label\na van,1.200\na car,3.200\na bike,950\n",
    ],
)
def test_a_point_that_may_group_thousands_is_asked_about(rows, write):
    with pytest.raises(bertie.InputError, match="decimal_mark='point' or decimal_mark='comma'"):
        read(write("a.csv", rows))
    assert read(write("a.csv", rows), decimal_mark="point")[1][:2] == [1.2, 3.2]
    assert read(write("a.csv", rows), decimal_mark="comma", task="regress")[1][:2] == [1200, 3200]


def test_a_first_row_with_a_rare_label_is_no_header(write):
    rows = ["Wrong size sent,other", *(f"The parcel is late {n},{'ab'[n % 2]}" for n in range(6))]
    assert len(read(write("a.csv", "\n".join(rows)))[1]) == 7


def test_stray_quotes_around_whole_rows_are_refused_at_their_line(write):
    rows = (
        'text,label\nlate,post\n"Fast, they said,post\ntwice,billing\nit is 15",post\nup,billing\n'
    )
    with pytest.raises(bertie.BadRowsError, match="line 3"):
        read(write("a.csv", rows))


def test_answers_that_are_a_choices_text_are_not_indices():
    rows = [{"question": "How many?", "choices": ["1", "2", "3"], "answer": a} for a in ("2", "1")]
    assert read(rows) == ("choice", [1, 0])
    assert read(rows, answers="from-0") == ("choice", [2, 1])


def test_a_model_remembers_that_its_answers_count_from_one(pretrained, tmp_path):
    def rows(*answers):
        return [
            {"question": "who", "choices": ["van", "crash", "ada"], "answer": a} for a in answers
        ]

    model = bertie.finetune(rows(1, 2, 3), tmp_path, model=pretrained, max_steps=1)
    chosen = model.predict("who", choice=["van", "crash", "ada"])["choice"]
    assert model.evaluate(rows(1, 2), keep_overlap=True)["accuracy"] == (0.5 if chosen < 2 else 0)
    assert [model.evaluate(rows(n), keep_overlap=True)["accuracy"] for n in (1, 2, 3)][chosen] == 1


def test_spans_in_text_without_spaces_are_learnt_and_returned_exactly(pretrained, tmp_path):
    rows = [
        {"text": "きのうミラさんはきた。", "entities": [{"start": 3, "end": 5, "label": "PER"}]},
        {"text": "我买了QuillexPro手机。", "entities": [{"start": 3, "end": 10, "label": "ORG"}]},
    ]
    model = bertie.finetune(rows, tmp_path, model=pretrained, lr=5e-3, max_steps=150, dropout=0)
    assert [[e["text"] for e in row["entities"]] for row in model.predict(rows)] == [
        ["ミラ"],
        ["Quillex"],
    ]


def test_nanosecond_times_need_no_pandas(classifier, tmp_path):
    times = pyarrow.array(
        [1_700_000_000_123_456_789, 1_700_000_000_000_000_000], pyarrow.timestamp("ns")
    )
    parquet.write_table(
        pyarrow.table({"text": ["my van", "a crash"], "at": times}), tmp_path / "a.parquet"
    )
    (tmp_path / "pandas.py").write_text("raise ImportError")
    program = "import sys; from bertie.cli import main; sys.exit(main(sys.argv[1:]))"
    flags = ["--input", tmp_path / "a.parquet", "--out", tmp_path / "b.parquet"]
    command = [sys.executable, "-c", program, "predict", classifier.path, *flags]
    subprocess.run(command, check=True, cwd=tmp_path)
    assert parquet.read_table(tmp_path / "b.parquet")["at"].combine_chunks() == times


def test_a_far_off_cell_is_named_before_the_sheet_is_filled_in(tmp_path):
    book = openpyxl.Workbook()
    for row in (["text", "label"], ["my van", "a"], ["a crash", "b"]):
        book.active.append(row)
    book.active["XFD1048576"].number_format = "0.00"  # an empty cell costs nothing
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == ("classify", ["a", "b"])
    book.active["XFD1048576"] = "note"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(bertie.InputError, match="XFD1048576"):
        read(tmp_path / "a.xlsx")


def test_ten_thousand_labels_are_refused_at_the_stated_limit():
    with pytest.raises(bertie.InputError, match="10,000 different labels, and the limit is 8,192"):
        read(labelled(*(f"class {n % 10_000}" for n in range(20_000))))


CLASSES = ["billing", "bug", "van"]


@pytest.mark.parametrize(
    ("more", "labels"),
    [
        ({"user": "U_3"}, CLASSES),
        ({"channel": "E-mail"}, CLASSES),
        ({"word": "card", "sentence": "the card"}, CLASSES),
        ({"id": 1, "data": {"source": "web form", "lang": "en"}}, CLASSES),
        ({"cats": {"urgent": 1}}, CLASSES),
        ({"Comments": ""}, ["FOOD#QUALITY", "FOOD#PRICES"]),
        ({"lang": "en"}, ["E-commerce", "E-learning"]),
        ({}, ["O", "B-neg", "B-pos"]),
        ({}, ['TV [32"]', "radio"]),
        ({}, ["__label__1", "__label__2"]),
    ],
)
def test_an_ordinary_file_is_not_taken_for_what_it_resembles(more, labels):
    rows = [{"text": f"my card {n}", "label": x, **more} for n, x in enumerate(labels * 4)]
    assert read(rows, text="text") == ("classify", labels * 4)


@pytest.mark.parametrize("deleted", ["line", "suggested", "score", "reason"])
def test_a_review_sheet_may_lose_one_of_its_columns(deleted):
    ours = {"line": 2, "suggested": "bug", "score": 0.9, "reason": "likely-wrong"}
    del ours[deleted]
    rows = [{"text": f"my card {n}", "team": x, **ours} for n, x in enumerate(CLASSES * 4)]
    assert read(rows) == ("classify", CLASSES * 4)


def test_a_models_own_class_is_never_taken_for_no_label(pretrained, tmp_path):
    rows = [{"text": f"my van {n}", "label": n % 4 - 1} for n in range(12)]
    model = bertie.finetune(rows, tmp_path, model=pretrained, max_steps=1, missing_label="none")
    config = json.loads((model.path / "config.json").read_text())
    del config["bertie"]["conventions"]  # as release 0.1.0 wrote it
    (model.path / "config.json").write_text(json.dumps(config))
    assert bertie.evaluate(tmp_path, rows, keep_overlap=True)["examples"] == 12


def test_two_columns_of_classes_are_explained(pretrained):
    rows = [row | {"team": "red"} for row in topic_rows(30)]
    with pytest.raises(bertie.InputError, match="column 'team' has fewer than two labels"):
        bertie.check(rows, label=["label", "team"], model=pretrained)
    with pytest.raises(bertie.InputError, match="Name one with label="):
        bertie.check(rows, label=["label", "team"], task="multilabel", model=pretrained)


@pytest.mark.parametrize(
    ("common", "rare", "is_slip"),
    [
        ("Late Flight", "Bad Flight", False),
        ("Late Flight Complaint", "Bad Flight Complaint", False),
        ("satisfied", "unsatisfied", False),
        ("Late Flight", "Late Fligth", True),
    ],
)
def test_another_word_is_no_misspelling(common, rare, is_slip, pretrained):
    rows = [row | {"label": common if n else rare} for n, row in enumerate(topic_rows(20))]
    warnings = bertie.check(rows, model=pretrained)["warnings"]
    assert any("looks like" in warning["message"] for warning in warnings) == is_slip


def test_the_only_two_labels_are_never_to_be_merged():
    assert lookalikes(list("aabb" * 5), list("abab" * 5)) == []
    assert lookalikes(list("aabbc" * 5), list("ababc" * 5))


def test_a_sheets_total_is_no_example(pretrained):
    rows = [row | {"label": n + 0.5} for n, row in enumerate(topic_rows(9))]
    assert (
        bertie.check([*rows, {"text": "Total", "label": 40.5}], model=pretrained)["examples"] == 9
    )
    assert (
        bertie.check([*topic_rows(9), {"text": "total", "label": "bug"}], model=pretrained)[
            "examples"
        ]
        == 10
    )


def test_answers_that_may_count_from_0_or_1_are_asked_about(pretrained):
    rows = [{"text": "my van", "choices": list("abcd"), "label": n} for n in (1, 2)]
    with pytest.raises(bertie.InputError, match="answers='from-0' or answers='from-1'"):
        bertie.check(rows, model=pretrained)
