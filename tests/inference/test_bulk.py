import csv
import datetime
import io
import json
import sys
import tracemalloc
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from support import json_lines, topic_rows, write_csv

import bertie
from bertie.datasets import reading
from bertie.formats.tables import headers
from bertie.inference import predictor

AWKWARD = [
    {"id": "007", "text": 'my van é, "quoted"\nand a second line', "label": "x"},
    {"id": "008", "text": "", "label": "y"},
    {"id": "-9", "text": "=1+1", "label": "<r><b>z</r>"},
    {"id": "1e5", "text": "<script>alert(1)</script> 🚚", "label": "https://example.org"},
]


def read_back(path):
    if path.suffix == ".jsonl":
        return json_lines(path.read_text(encoding="utf-8"))
    if path.suffix == ".parquet":
        return pd.read_parquet(path).to_dict("records")
    if path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(path).active.rows
        assert not any(cell.data_type == "f" or cell.hyperlink for row in rows for cell in row)
        return [
            {a.value: "" if b.value is None else b.value for a, b in zip(header, row, strict=True)}
            for row in rows
        ]
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")  # or Excel would garble the accents
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl", ".parquet"])
def test_every_row_and_column_comes_out_as_text(suffix, classifier, tmp_path):
    source, out = write_csv(tmp_path / "in.csv", AWKWARD), tmp_path / f"out{suffix}"
    classifier.predict(input=source, out=out)
    rows, expected = read_back(out), classifier.predict([row["text"] for row in AWKWARD])
    assert list(rows[0])[:5] == ["id", "text", "label", "predicted_label", "score"]
    if suffix == ".csv":
        assert rows[2]["text"] == "'=1+1"
        rows[2]["text"] = "=1+1"
    assert [{key: row[key] for key in AWKWARD[0]} for row in rows] == AWKWARD
    assert [row["predicted_label"] for row in rows] == [p["label"] for p in expected]
    assert [float(row["score"]) for row in rows] == pytest.approx([p["score"] for p in expected])
    assert [str(row["empty"]).lower() for row in rows] == ["false", "true", "false", "false"]


@pytest.mark.parametrize("source", ["in.xlsx", "in.parquet"])
@pytest.mark.parametrize("out", ["out.xlsx", "out.parquet"])
def test_typed_columns_keep_their_types(source, out, classifier, tmp_path):
    opened = [datetime.datetime(2024, 2, 1, 9, 30), datetime.datetime(2024, 3, 5, 10)]
    frame = pd.DataFrame(
        {"n": [1, 2], "cost": [1.5, 2.0], "opened": opened, "text": ["van", "crash"]}
    )
    (frame.to_excel if "xlsx" in source else frame.to_parquet)(tmp_path / source, index=False)
    classifier.predict(input=tmp_path / source, out=tmp_path / out)
    rows = [{key: row[key] for key in frame} for row in read_back(tmp_path / out)]
    assert rows == frame.to_dict("records")


def test_parts_of_a_file_give_the_whole_files_answers(classifier, tmp_path, monkeypatch):
    rows = [{"words": row["text"], "note": ""} for row in topic_rows(30)]
    for index, row in enumerate(rows[10:]):
        row["note"] = f"prose that only later rows have {index}"
    monkeypatch.setattr(reading, "_PART_ROWS", 7)
    found = classifier.predict(input=write_csv(tmp_path / "in.csv", rows), header=True)
    assert found == classifier.predict([row["words"] for row in rows])


def test_memory_does_not_grow_with_the_file(classifier, tmp_path, monkeypatch):
    for module, name, value in (
        (reading, "_PART_ROWS", 50),
        (headers, "SAMPLE_ROWS", 50),
        (predictor, "_CHUNK_CHARACTERS", 20_000),
    ):
        monkeypatch.setattr(module, name, value)
    classifier.predict("loads the model")
    peaks = []
    for count in (2100, 6300):
        rows = [{"text": "van", "extra": f"{index:0400}"} for index in range(count)]
        source = write_csv(tmp_path / "in.csv", rows)
        tracemalloc.start()
        # A new file each time, since to replace one is to read its start.
        classifier.predict(input=source, out=tmp_path / f"{count}.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl", ".parquet"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_job_leaves_the_earlier_file(
    suffix, classifier, write, monkeypatch, tmp_path
):
    out, decode_all, calls = write(f"out{suffix}", "earlier"), predictor.decode_all, []

    def interrupting(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return decode_all(*arguments)

    monkeypatch.setattr(predictor, "_CHUNK_CHARACTERS", 100)
    monkeypatch.setattr(predictor, "decode_all", interrupting)
    with pytest.raises(KeyboardInterrupt):
        classifier.predict(topic_rows(30), out=out, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_faults_are_found_before_anything_is_predicted(classifier, write, tmp_path, monkeypatch):
    monkeypatch.setattr(predictor.Predictor, "answers", None)
    monkeypatch.setattr(reading, "_PART_ROWS", 2)
    source = write("in.csv", "id,text\n1,a\n2\n3,b\n4,c\n5,d\n6,e,f\n")
    with pytest.raises(bertie.BadRowsError) as refusal:
        classifier.predict(input=source, out=tmp_path / "out.csv")
    assert [problem.line for problem in refusal.value.problems] == [3, 7]
    with pytest.raises(bertie.InputError, match="would replace the input"):
        classifier.predict(input=source, out=source)
    with pytest.raises(bertie.InputError, match="32,767 characters a cell"):
        classifier.predict(["a" * 40_000], out=tmp_path / "out.xlsx")


def test_standard_input(cli, classifier, monkeypatch):
    piped = "".join(json.dumps(row) + "\n" for row in topic_rows(3)).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
    printed = json_lines(cli("predict", classifier.path, "--input", "-")[1])
    assert [row["label"] for row in printed] == ["billing", "bug", "delivery"]


def test_odd_values_and_names_survive(classifier, tmp_path, monkeypatch):
    frame = pd.DataFrame(
        {"text": ["van", "bug"], "day": [datetime.date(1850, 1, 1)] * 2},
        pd.Index(["T1", "T2"], name="ticket"),
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    classifier.predict(frame, out="~/out.xlsx")
    row = read_back(tmp_path / "out.xlsx")[0]
    assert (row["ticket"], row["day"]) == ("T1", "1850-01-01")
    with pytest.raises(bertie.InputError, match="would replace the input"):
        classifier.predict(input="~/out.xlsx", out=tmp_path / "out.xlsx")
    rows = [{"text": "van", "n": 2**53 + 1}, {"text": "bug", "n": float("nan")}]
    for suffix, expected in ((".parquet", [str(2**53 + 1), "nan"]), (".jsonl", [2**53 + 1, None])):
        classifier.predict(rows, out=(out := tmp_path / ("n" * 240 + suffix)))
        assert [row["n"] for row in read_back(out)] == expected


def test_the_input_is_opened_once(classifier, write, tmp_path, monkeypatch):
    source, opened, open_path = write("a.csv", "id,text\n1,my van\n2,a crash\n"), [], Path.open
    monkeypatch.setattr(
        Path, "open", lambda path, *a, **k: opened.append(path) or open_path(path, *a, **k)
    )
    classifier.predict(input=source, out=tmp_path / "out.csv")
    assert opened.count(source) == 1
