import contextlib
import csv
import gzip
import io
import json

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_labelled

import bertie
from bertie.datasets.reading import Unlabelled
from bertie.formats.sources import Expected, open_table
from bertie.formats.tables.records import Reading
from bertie.settings import ReadSettings
from bertie.tasks.embed import Embed

ROWS = [
    ("The café charged me twice, again", "billing"),
    ("It crashes; every single time", "bug"),
    ('I was "refunded" nothing', "billing"),
    ("First line\nand a second line", "bug"),
]


def as_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **({"lineterminator": "\n"} | options)).writerows(rows)
    return text.getvalue()


def read(source, **settings):
    kind, dataset = read_labelled(source, ReadSettings(**settings))
    return kind.name, [(record.text, record.label) for record in dataset.records]


def labelled(*labels):
    return [{"text": f"text number {n}", "label": label} for n, label in enumerate(labels)]


CLEAN = as_csv([("text", "label"), *ROWS])
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]
SAVED = {
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": as_csv([("text", "label"), *ROWS], delimiter=";"),
    "declared.csv": "sep=;\n" + as_csv([("text", "label"), *ROWS], delimiter=";"),
    "spreadsheet.tsv": as_csv([("text", "label"), *ROWS], delimiter="\t"),
    "all-quoted.csv": as_csv([("text", "label"), *ROWS], quoting=csv.QUOTE_ALL),
    "cp1252.csv": CLEAN.encode("cp1252"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16-no-mark.csv": CLEAN.encode("utf-16-le"),
    "title.csv": "Tickets in March,\n,\n" + CLEAN,
    "empty-rows.csv": CLEAN.replace("billing\n", "billing\n\n,\n"),
    "no-header.csv": as_csv(ROWS),
    "other-names.csv": as_csv([("Anliegen", "Team"), *ROWS]),
    "capitals.csv": as_csv([(" TEXT", "Label "), *ROWS]),
    "label-first.csv": as_csv([(label, text) for text, label in ROWS]),
    "trailing-comma.csv": as_csv([("text", "label", ""), *[(*row, "") for row in ROWS]]),
    "zipped.csv.gz": gzip.compress(CLEAN.encode()),
    "lines.jsonl": "".join(json.dumps(row) + "\n" for row in OBJECTS),
    "array.json": json.dumps(OBJECTS, indent=1),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_saved_another_way_gives_the_clean_result(name, write):
    assert read(write(name, SAVED[name])) == ("classify", ROWS)


def test_lists_and_frames():
    assert read(OBJECTS) == read(pd.DataFrame(OBJECTS)) == ("classify", ROWS)
    with pytest.raises(bertie.BadRowsError, match="line 2: the label is empty"):
        read(pd.DataFrame(labelled("a", None, "b")))


@pytest.mark.parametrize(
    ("labels", "task", "expected"),
    [
        (["billing", "bug"], "classify", ["billing", "bug"]),
        (["1", "2", "5"], "classify", ["1", "2", "5"]),
        (["1.0", "2.0", "1"], "classify", ["1", "2", "1"]),
        (["007", "7"], "classify", ["007", "7"]),
        ([True, False], "classify", ["true", "false"]),
        (["Food, drink", "Travel"], "classify", ["Food, drink", "Travel"]),
        (["0.25", "3.8"], "regress", [0.25, 3.8]),
        (["0,05", "3,8", "4"], "regress", [0.05, 3.8, 4]),
        (["1,234.5", "12.25"], "regress", [1234.5, 12.25]),
        (["1.234,5", "12,25"], "regress", [1234.5, 12.25]),
    ],
)
def test_what_labels_mean(labels, task, expected, capsys):
    name, rows = read(labelled(*labels))
    assert (name, [label for _, label in rows]) == (task, expected)
    assert f"task {task}" in capsys.readouterr().err


@pytest.mark.parametrize("labels", [["4,27", "3"], [str(n * n) for n in range(50)]])
def test_labels_with_two_readings_ask_for_the_task(labels):
    with pytest.raises(bertie.InputError, match="task='regress' or task"):
        read(labelled(*labels))


def test_spellings_of_a_label_are_one_class_with_a_note(capsys):
    _, rows = read(labelled("Billing", "billing ", "Billing", "bug"))
    assert [label for _, label in rows] == ["Billing", "Billing", "Billing", "bug"]
    assert "'Billing', 'billing ' are read as one label" in capsys.readouterr().err


def test_only_an_empty_cell_is_missing(write):
    _, rows = read(write("a.csv", "text,label\nnull,a\nN/A,None\n404,a\n"))
    assert rows == [("null", "a"), ("N/A", "None"), ("404", "a")]


@pytest.mark.parametrize("closes_later", ["", '"'])
def test_an_unclosed_quote_in_a_tsv_loses_no_row(closes_later, write):
    texts = ['"It never ends', "plain one", f"five foot two{closes_later}", "last"]
    content = "text\tlabel\n" + "".join(f"{t}\t{n % 2}\n" for n, t in enumerate(texts))
    assert [text for text, _ in read(write("a.tsv", content))[1]] == texts


def test_bad_rows_are_reported_together_and_skipping_is_counted(write, capsys):
    path = write("a.csv", "text,label\none,a\nshort\nlong,b,c\n,a\ntwo,b\nthree,a\nfour,\n")
    with pytest.raises(bertie.BadRowsError, match="skip_bad_rows") as caught:
        read(path)
    assert [problem.line for problem in caught.value.problems] == [3, 4, 5, 8]
    assert read(path, skip_bad_rows=True)[1] == [("one", "a"), ("two", "b"), ("three", "a")]
    assert "skipped 4 bad rows" in capsys.readouterr().err


def test_bad_json_lines_are_reported_by_line(write):
    path = write("a.jsonl", '{"text": "a", "label": 1}\n{"text": \n[1]\n{"text": "b", "label": 0}')
    with pytest.raises(bertie.BadRowsError) as caught:
        read(path)
    assert [problem.line for problem in caught.value.problems] == [2, 3]


def test_columns_in_doubt_are_asked_for_and_can_be_named_numbered_or_joined(write):
    path = write("a.csv", "subject,details,label\nno parcel,it is late,a\nbad bill,too much,b\n")
    with pytest.raises(bertie.InputError, match=r"'subject', 'details'.*text"):
        read(path)
    assert read(path, text="details") == read(path, text=2) == read(path, text="2")
    assert read(path, text=["subject", "details"])[1][0] == ("no parcel\nit is late", "a")
    with pytest.raises(bertie.InputError, match="Did you mean 'details'"):
        read(path, text="detials")


def test_damaged_utf8_names_its_line(write):
    path = write("a.csv", ("text,label\n" + "thé et café,a\n" * 300).encode() + b"cut \xc3,b\n")
    with pytest.raises(bertie.InputError, match=r"line 302.*encoding"):
        read(path)


def test_one_column_keeps_empty_texts_and_commas(write):
    for path in (write("a.csv", 'text\n"a, b"\n\nc\n'), write("a.txt", "a, b\n\nc\n")):
        table = open_table(path, ReadSettings(), Expected()).loaded()
        assert [row.cells for row in table.rows] == [["a, b"], [""], ["c"]]


CELL = st.text(st.sampled_from('ab é東,;"\n|='), max_size=12).map(lambda text: f"x{text}")


@given(st.lists(st.tuples(CELL, st.sampled_from("ab")), min_size=1), st.sampled_from(",;\t"))
def test_random_tables_read_back(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "random.csv"
    path.write_bytes(as_csv([("text", "label"), *rows], delimiter=delimiter).encode())
    assert read(path, task="classify")[1] == rows


@given(
    st.sampled_from(sorted(SAVED)), st.integers(0, 200), st.integers(0, 30), st.binary(max_size=4)
)
def test_a_mutated_file_gives_rows_or_our_own_error(tmp_path_factory, name, at, lost, added):
    raw = SAVED[name] if isinstance(SAVED[name], bytes) else SAVED[name].encode()
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(raw[:at] + added + raw[at + lost :])
    try:
        result = read(path)[1]
    except bertie.InputError as error:
        result = name in str(error)
    assert result


def test_a_word_among_decimals_is_a_bad_row_and_not_a_class():
    with pytest.raises(bertie.BadRowsError, match="line 2: the label 'n/a' is not a number"):
        read(labelled("0.5", "n/a", "3.25"))


@pytest.mark.parametrize(
    "labels",
    [("1 200,5", "3,5"), ("1.200,5", "3,5"), ("1,200.5", "3.5"), ("1200.5", "\uff13.\uff15")],
)
def test_spellings_of_numbers(labels):
    task, rows = read(labelled(*labels))
    assert (task, [label for _, label in rows]) == ("regress", [1200.5, 3.5])


def test_a_stray_nul_does_not_make_a_file_binary(write):
    assert read(write("a.csv", "text,label\nvan\0,a\nbug,b\n"))[1] == [("van\0", "a"), ("bug", "b")]


def test_workbooks(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Read me first"])
    sheet = book.create_sheet("March")
    for row in [["Tickets"], [], ["Text", "Label"], *ROWS[:2], [], *ROWS[2:], [404, 7]]:
        sheet.append(row)
    book.save(path)
    assert read(path) == ("classify", [*ROWS, ("404", "7")])
    book.copy_worksheet(sheet).title = "April"
    book.save(path)
    with pytest.raises(bertie.InputError, match=r"'March', 'April'. Choose one with sheet"):
        read(path)
    assert read(path, sheet="april") == read(path, sheet=2)


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx"])
@given(at=st.floats(0, 1), lost=st.integers(0, 40), added=st.binary(max_size=8))
def test_a_mutated_binary_file_gives_rows_or_our_own_error(
    tmp_path_factory, suffix, at, lost, added
):
    path, frame = tmp_path_factory.getbasetemp() / f"mutated{suffix}", pd.DataFrame(OBJECTS)
    (frame.to_excel if suffix == ".xlsx" else frame.to_parquet)(path, index=False)
    assert read(path) == ("classify", ROWS)
    whole = path.read_bytes()
    place = int(at * len(whole))
    path.write_bytes(whole[:place] + added + whole[place + lost :])
    with contextlib.suppress(bertie.InputError):
        assert read(path)[1]


def test_a_data_set_of_the_datasets_library_has_its_class_names(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    rows = datasets.Dataset.from_list(OBJECTS).class_encode_column("label")
    rows.to_parquet(tmp_path / "set/test.parquet")
    assert read(f"hf:{tmp_path / 'set'}:test") == ("classify", ROWS)
    with pytest.raises(bertie.InputError, match="hf:NAME:SPLIT"):
        read(f"hf:{tmp_path / 'set'}")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("deep.jsonl", '{"text": %s, "label": "a"}\n' % ("[" * 100 + "]" * 100), "nested more"),
        ("deep.json", "[" * 100_000, "nested more"),
        ("long.csv", "text,label\n" + "a" * (2**24 + 1), "more than 16,777,216 characters"),
        ("wide.csv", "a," * 20_000, "more than 16,384 columns"),
    ],
    ids=lambda value: value[:10],
)
def test_records_beyond_the_limits_are_refused(name, content, message, write):
    with pytest.raises(bertie.InputError, match=message):
        read(write(name, content))


def unlabelled(source, remembered=None):
    table = Unlabelled(Embed, source, ReadSettings(), Reading(columns=remembered or {}))
    return [record.text for record, _ in table.checked_rows()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("frame.csv", ",text\n0,my van\n1, a crash\n"),
        ("piped", "id,text,Customer Satisfaction Rating\n1,my van,5\n2, a crash,4\n"),
        ("one-column", "text\nmy van\n a crash\n"),
        (
            "wrapped.json",
            '{"description": "May", "data": [{"text": "my van"}, {"text": " a crash"}]}',
        ),
    ],
)
def test_no_row_is_taken_for_a_title_or_lost_in_a_wrapper(name, content, write):
    assert unlabelled(write(name, content)) == ["my van", " a crash"]


def test_a_header_that_we_do_not_know_beats_a_value_that_we_do(write):
    rows = (
        "Nr;Anliegen;Typ;Notiz\n1;my van;Bug;\n2;a crash;Question;x\n3;a fee;Bug;y\n4;a b;Bug;z\n"
    )
    table = open_table(write("a.csv", rows), ReadSettings(), Expected()).loaded()
    assert (table.header[1], len(table.rows)) == ("Anliegen", 4)


def test_remembered_columns_never_pick_ids_or_half_a_text(write):
    numbered = {"text": ["1"], "label": ["2"]}
    assert unlabelled(write("a.csv", "1000,my van\n1001,a crash\n"), numbered) == [
        "my van",
        "a crash",
    ]
    with pytest.raises(bertie.InputError, match="lacks 'subject'"):
        unlabelled([{"Subject line": "a", "body": "b"}], {"text": ["subject", "body"]})
    with pytest.raises(bertie.InputError, match="found no text"):
        unlabelled([{"id": 7}])
