"""Nothing of the user's is replaced, removed or changed unasked."""

import csv
import os
import stat
import subprocess
import sys

import pytest
from support import edit_json, topic_rows, write_csv

import bertie
from bertie.formats.sources import Expected, open_table
from bertie.settings import ReadSettings

PROGRAM = """
import os, pathlib, sys
from bertie.files import whole_file
from bertie.staging import locked
path = pathlib.Path(sys.argv[1])
"""
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


@pytest.fixture
def finetune(pretrained, tmp_path):
    return lambda rows=None, **settings: bertie.finetune(
        rows or topic_rows(9), tmp_path / "out", model=pretrained, max_steps=1, **settings
    )


@pytest.mark.parametrize("name", ["report.html", "run.json", "metrics.jsonl"])
def test_a_users_file_with_one_of_our_names_is_kept(name, finetune, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    with pytest.raises(bertie.InputError, match=f"{name}.*overwrite"):
        finetune()
    assert [(path.name, path.read_text()) for path in (tmp_path / "out").iterdir()] == [
        (name, "mine")
    ]


def test_prepare_removes_only_its_own_shards(corpus_file, pretrained, write, tmp_path):
    mine = write("tokens-mine.bin", "mine")
    bertie.prepare(corpus_file, tmp_path, vocab=pretrained)
    assert mine.read_text() == "mine"


def test_a_second_run_is_refused_and_a_dead_ones_lock_blocks_nothing(finetune, tmp_path):
    program = PROGRAM + "with locked(path): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path / "out"], **pipes) as first:
        first.stdout.readline()
        with pytest.raises(bertie.InputError, match="Another run"):
            finetune()
        first.kill()
    assert not [path for path in finetune().path.iterdir() if path.name.startswith(".")]


@posix
def test_a_replaced_file_keeps_its_permissions(classifier, finetune, write):
    out, weights = write("out.csv", "old"), finetune().path / "model.safetensors"
    for path in (out, weights):
        path.chmod(0o600)
    classifier.predict(["my van"], out=out, overwrite=True)
    finetune(overwrite=True)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (out, weights)] == [0o600, 0o600]


def test_the_next_write_clears_what_a_killed_one_left(classifier, tmp_path):
    program = PROGRAM + "with whole_file(path): os._exit(9)"
    subprocess.run([sys.executable, "-c", program, tmp_path / "out.csv"])
    assert len(list(tmp_path.glob(".*.partial"))) == 1
    classifier.predict(["my van"], out=tmp_path / "out.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_standard_output_is_a_message(classifier):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        command = [sys.executable, "-m", "bertie", "predict", classifier.path, "my van"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, "No space left" in done.stderr, "Traceback" in done.stderr) == (
        1,
        True,
        False,
    )


def test_a_sheet_with_no_room_for_the_predictions_is_refused(classifier, tmp_path):
    row = {"text": "my van"} | {f"c{number}": 1 for number in range(16_383)}
    with pytest.raises(bertie.InputError, match=r"16,384 columns.*\.csv"):
        classifier.predict([row], out=tmp_path / "out.xlsx")


def test_guarded_cells_read_back_as_they_were(trained, tmp_path, capsys):
    texts = ["=we saw oslo", "- ada was", "'@acme ltd", "'tis oslo"]
    trained("tag").predict(input=[{"text": text} for text in texts], out=tmp_path / "out.csv")
    assert "Offsets count without it" in capsys.readouterr().err
    written = csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    assert [row["text"] for row in written] == [*(f"'{text}" for text in texts[:3]), texts[3]]
    table = open_table(tmp_path / "out.csv", ReadSettings(), Expected()).loaded()
    assert table.columns[0].values == texts


def test_labels_that_look_like_formulas_score_as_in_evaluate(finetune, tmp_path):
    rows = [row | {"label": "+" if row["label"] == "bug" else "-"} for row in topic_rows(30)]
    gold, model = write_csv(tmp_path / "gold.csv", rows), finetune(rows, keep_overlap=True)
    model.predict(input=gold, out=tmp_path / "out.csv")
    assert (
        bertie.score(gold, tmp_path / "out.csv")["accuracy"] == model.evaluate(gold)["accuracy"] > 0
    )


def test_a_label_stays_text_in_the_model_card(finetune):
    from markdown_it import MarkdownIt

    hostile = "[a](http://example.org) ![b](c) *d* `e` <img src=x>"
    rows = [row | {"label": hostile if row["label"] == "bug" else "f_g"} for row in topic_rows(30)]
    page = (
        MarkdownIt("commonmark")
        .enable("table")
        .render((finetune(rows, test=rows, keep_overlap=True).path / "README.md").read_text())
    )
    assert not any(tag in page for tag in ("<a ", "<img", "<em>", "<code>e"))
    assert "[a](http://example.org) ![b](c) *d* `e` &lt;img src=x&gt;" in page


def test_a_later_run_record_is_refused_with_both_versions(finetune):
    model = finetune()
    edit_json(model.path / "run.json", format=7)
    with pytest.raises(bertie.InputError, match="format 7, and this bertie reads up to 1"):
        finetune(resume=True)
